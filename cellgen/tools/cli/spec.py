"""From SPEC, --cell and --set to a cell and its constructor's keywords, or to an imported layer."""

from __future__ import annotations

import ast
import contextlib
import difflib
import functools
import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import typer

from ... import specs
from ...decorator import Cell
from ...errors import CellError
from ...frontend.context import location_of
from ...frontend.tracing.annotations import read_options
from ...ir.cell import TracedCell
from ..oracle.own_loop import equations_of, is_imported

SpecArgument = Annotated[
    str,
    typer.Argument(
        metavar="SPEC",
        help="A Python file, FILE:NAME for one cell or imported layer in it, or a shipped spec such as ln_lstm.",
    ),
]
CellOption = Annotated[str | None, typer.Option("--cell", metavar="NAME", help="Which cell, if the file has several.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Set an option or a width of the cell. Repeat it for several."),
]


class WrongCall(ValueError):
    """A mistake on the command line."""


class Spec(NamedTuple):
    load: Callable[[], Any]  # unlike the cell or imported layer that it gives, it can be sent to another process
    settings: dict[str, Any]  # keywords for the constructor
    traced: TracedCell
    imported: bool = False

    @property
    def cell(self) -> Cell:
        cell: Cell = self.load()
        return cell


def read_spec(spec: str, name: str | None, assignments: Sequence[str] | None, *, of_layer: bool = False) -> Spec:
    """With `of_layer`, the number of layers and directions can be set too."""
    file, colon, inner = spec.rpartition(":")
    if colon and inner.isidentifier() and not os.path.exists(os.path.expanduser(spec)):
        if name is not None:
            raise WrongCall(f"{spec} already names {inner}. Leave out --cell")
        spec, name = file, inner
    load = functools.partial(load_cell, spec, name)
    cell, texts = load(), dict(map(_split, assignments or ()))
    if not isinstance(cell, Cell):
        if texts:
            raise WrongCall(
                "--set is for a @cell. An imported layer has the sizes of its module: change them in the file"
            )
        return spec_of_layer(load)
    options = read_options(cell.function)
    settings = {key: _option(key, texts[key], default) for key, default in options.items() if key in texts}
    for key, default in options.items():
        if default is inspect.Parameter.empty and key not in settings:
            raise WrongCall(f"{cell.__name__} has the option {key}, with no default. Add --set {key}=VALUE")
    traced = cell._trace(settings)[0]
    counts = [*traced.dims, *["num_layers"] * of_layer]
    known = [*options, *counts, *["bidirectional", "chunked"] * (of_layer and traced.layout == "Steps")]
    for key, text in texts.items():
        if key not in known:
            raise WrongCall(f"{cell.__name__} has nothing named {key!r} to set. It has {', '.join(known)}")
        if key not in options:
            settings[key] = _count(key, text) if key in counts else _option(key, text, False)
    return Spec(load, settings, traced)


def spec_of_layer(load: Callable[[], Any]) -> Spec:
    return Spec(load, {}, equations_of(load()), imported=True)


def load_cell(spec: str, name: str | None) -> Any:
    """A `Cell` or an imported layer."""
    path = Path(os.path.expanduser(spec))
    if path.exists() and not path.is_dir():
        module = _run_file(os.path.abspath(path), path.read_bytes())
        cells = {key: value for key, value in vars(module).items() if isinstance(value, Cell)}
        layers = {key: value for key, value in vars(module).items() if is_imported(value)}
        own = {key: value for key, value in cells.items() if value.__module__ == module.__name__} or layers or cells
        cells |= layers
    elif spec in specs.__all__:
        own = cells = {spec: getattr(specs, spec)}
    else:
        close = difflib.get_close_matches(path.stem, specs.__all__, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The shipped specs are {', '.join(specs.__all__)}"
        problem = "is a folder, not a Python file" if path.is_dir() else "is neither a file nor a shipped spec"
        raise WrongCall(f"{spec} {problem}. {hint}")
    if not cells:
        raise WrongCall(
            f"{spec} has no cell. Put @cell above the function, or assign what from_module returns to a name, "
            "at the top level of the file"
        )
    if name is None and len(set(own.values())) > 1:
        raise WrongCall(f"{spec} has several cells: {', '.join(own)}. Choose one with --cell NAME")
    if name is not None and name not in cells:
        raise WrongCall(f"{spec} has no cell named {name!r}. It has {', '.join(cells)}")
    return next(iter(own.values())) if name is None else cells[name]


@contextlib.contextmanager
def sizes_from_the_user() -> Iterator[None]:
    """Around building a layer, which refuses sizes that break the cell's conditions."""
    try:
        yield
    except ValueError as cause:
        raise WrongCall(f"{cause}\nChoose widths with --set NAME=VALUE") from None


@functools.cache
def _run_file(path: str, source: bytes) -> ModuleType:
    """Runs it as Python runs a script, but not as `__main__`. Imports find its siblings, with or without a dot."""
    package = ModuleType("cellgen_spec_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12])
    package.__path__ = [os.path.dirname(os.path.realpath(path))]
    module = ModuleType(f"{package.__name__}.__spec__")
    module.__file__, module.__package__ = path, package.__name__
    sys.modules.update({package.__name__: package, module.__name__: module})
    sys.path.insert(0, package.__path__[0])
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except CellError:
        raise
    except SyntaxError as cause:
        where = (cause.filename or path, cause.lineno or 1, (cause.text or "").strip())
        raise CellError(f"the spec is not valid Python: {cause.msg}", *where) from None
    except (Exception, SystemExit) as cause:
        lines = [frame.lineno for frame in traceback.extract_tb(cause.__traceback__) if frame.filename == path]
        problem = f"running the spec raised {type(cause).__name__}: {cause}"
        raise CellError(problem, *location_of(path, lines[-1] or 1) if lines else (path, 1)) from None
    return module


def _split(assignment: str) -> tuple[str, str]:
    name, equals, text = assignment.partition("=")
    if not equals or not name.strip():
        raise WrongCall(f"--set takes NAME=VALUE, such as hidden_size=256, not {assignment!r}")
    return name.strip(), text.strip()


def _count(name: str, text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise WrongCall(f"{name} must be a positive integer, not {text!r}")
    return int(text)


def _option(name: str, text: str, default: object) -> Any:
    """A Python literal of the default's kind; bare words are strings."""
    words: Mapping[str, object] = {"true": True, "false": False, "none": None}
    try:
        value = words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = float(text) if text.lstrip("+-") == "inf" else text
    if isinstance(default, str):
        return value if isinstance(value, str) else text
    if isinstance(default, bool):
        if value not in (0, 1):
            raise WrongCall(f"{name} must be true or false, not {text!r}")
        return bool(value)
    if isinstance(default, int | float) and not isinstance(value, int | float | None):
        raise WrongCall(f"{name} must be a number, not {text!r}")
    if callable(default) and default is not inspect.Parameter.empty and value is not None:
        raise WrongCall(f"{name} is a function, which --set cannot give. Change its default in the spec")
    return value

"""`cellgen.explain`, `cellgen.check` and `cellgen.bench`: the commands, for an imported layer or a fused function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from ..bench import Workload
from ..oracle import CallArgs
from ..oracle.own_loop import borrowed, is_imported
from .bench import measure
from .check import BackendName, find_failures
from .explain import describe_spec
from .spec import Spec, spec_of_layer

Result = TypeVar("Result")


def _or_fused(command: Callable[..., Result]) -> Callable[..., Result]:
    """Lets the command also take a fused function or model, followed by the arguments to call it with."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> Any:
        if args and not is_imported(args[0]):
            from . import fused  # which imports the importer

            if fused.may_be_fused(args[0]):
                return getattr(fused, command.__name__)(functools.partial(args[0], *args[1:], **kwargs))
        return command(*args, **kwargs)

    return run


@_or_fused
def explain(layer: nn.Module, *, kernels: bool = False) -> None:
    """Prints what was hoisted, fused and saved, for the layer's first module in its present mode."""
    describe_spec(_spec(layer), kernels)


@_or_fused
def check(
    layer: nn.Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
) -> None:
    """Compares results and gradients with the module's own loop, prints them, and raises if any differ.

    Both sides are called with `args` and `kwargs`, or else on made-up inputs. By default it runs every back end, and
    compiles for sm_80 and sm_90.
    """
    if not isinstance(args, tuple | list | None) or (args is None and kwargs):
        raise TypeError("args must be a tuple of the layer's positional arguments, such as (x,) or (x, hx)")
    if unknown := set(_names("backends", backends)) - set(BackendName):
        raise ValueError(f"backends takes {', '.join(BackendName)}, not {min(unknown)!r}")
    call = None if args is None else CallArgs(tuple(args), dict(kwargs or {}))
    if failures := find_failures(
        _spec(layer), list(map(BackendName, backends or ())), _names("targets", targets), call
    ):
        raise AssertionError("; ".join(failures))


@_or_fused
def bench(layer: nn.Module, *, steps: int = 100, batch: int = 16, seconds: float = 2.0) -> dict[str, dict[str, Any]]:
    """Times the layer beside the module's own loop, prints the table, and returns its figures.

    It runs on made-up inputs, on the layer's own device, dtype and back end. For a tree layer `batch` counts trees.
    """
    for name, count in (("steps", steps), ("batch", batch)):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")
    chosen = _spec(layer)
    with borrowed(layer):
        results = measure(chosen, Workload.of_imported(chosen.load, steps, batch), None, seconds, fresh=False)[0]
    return {name: result.as_json() for name, result in results.items()}


def _spec(layer: object) -> Spec:
    if not is_imported(layer):
        raise TypeError(
            f"layer must come from from_module, from_tree_module or from_rnn, and this is a {type(layer).__name__}. "
            "A function or a model must have been through fuse. "
            "For a @cell use the command, as in `cellgen check my_cell.py`"
        )
    return spec_of_layer(lambda: layer)


def _names(keyword: str, names: Sequence[str] | None) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"{keyword} must be a list of names, such as [{names!r}]")
    return list(names or ())

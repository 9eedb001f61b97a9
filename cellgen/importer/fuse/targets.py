"""`fuse`, for a function, a method, a class or a Python module."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, overload

from torch import Tensor, nn

from ..scan.kernels import read_settings
from .sources import NoSource, fused_code

Target = TypeVar("Target")

_DEEPEST = 12  # wrappers around a function, counting their cells and dicts


@overload
def fuse(target: Target, *, backend: str = "auto", schedule: str = "auto", chunked: bool | None = None) -> Target: ...


@overload
def fuse(
    *, backend: str = "auto", schedule: str = "auto", chunked: bool | None = None
) -> Callable[[Target], Target]: ...


def fuse(target: Any = ..., *, backend: str = "auto", schedule: str = "auto", chunked: bool | None = None) -> Any:
    """Makes the `for` loops over steps in `target` run fused, with the results and effects that they had.

    For a function or a method it returns a new one. A class or a Python module it changes in place, and returns. A loop
    that cannot be fused runs as written, with a warning, or raises a `CellError` if `backend` names one.
    """
    settings = read_settings(backend, schedule, chunked)
    if target is ...:
        return functools.partial(fuse, **settings)
    failures: list[str] = []
    if isinstance(target, type | ModuleType):
        for function in list(_defined_in(target)):
            function.__code__ = _code(function, settings, failures)
    else:
        target = _copy(target, settings, failures)
    if failures:
        warnings.warn(f"fuse is leaving {'; and '.join(failures)}", RuntimeWarning, stacklevel=2)
    return target


def _code(function: FunctionType, settings: dict[str, Any], failures: list[str]) -> Any:
    try:
        return fused_code(function, settings)
    except NoSource as cause:
        code = function.__code__
        failures.append(f"{code.co_qualname} ({code.co_filename}, line {code.co_firstlineno}) as written: {cause}")
        return code


def _copy(target: Any, settings: dict[str, Any], failures: list[str]) -> Any:
    if isinstance(target, MethodType):
        return MethodType(_copy(target.__func__, settings, failures), target.__self__)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_copy(target.__func__, settings, failures))
    if type(target) is functools.partial:
        return functools.partial(_copy(target.func, settings, failures), *target.args, **target.keywords)
    if type(target) is property and target.fget is not None:
        return target.getter(_copy(target.fget, settings, failures))
    if not isinstance(target, FunctionType):
        hint = ". For a model, pass its class, or its forward method" if isinstance(target, nn.Module) else ""
        raise TypeError(
            f"fuse takes a function, a method, a class or a Python module, not a {type(target).__name__}{hint}"
        )
    cells, attributes = list(target.__closure__ or ()), dict(vars(target))
    for place, cell in enumerate(cells):  # a decorator's wrapper holds the user's function
        inner = next(iter(gc.get_referents(cell)), None)
        if type(inner) is FunctionType and inner is not target and inner is attributes.get("__wrapped__"):
            attributes["__wrapped__"] = _copy(inner, settings, failures)
            cells[place] = CellType(attributes["__wrapped__"])
    code = _code(target, settings, failures)
    new = FunctionType(code, target.__globals__, target.__name__, target.__defaults__, tuple(cells) or None)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(new, name, getattr(target, name))
    vars(new).update(attributes)
    return new


def _defined_in(target: type | ModuleType) -> Iterator[FunctionType]:
    """Follows what the target holds, through any wrapper, to the functions whose `def` is within it."""
    is_class = isinstance(target, type)
    module, prefix = (target.__module__, f"{target.__qualname__}.") if is_class else (target.__name__, "")
    layer, seen = list(vars(target).values()), {id(target)}
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for thing in layer:
            if id(thing) in seen or isinstance(thing, ModuleType | Tensor | nn.Module):
                continue
            seen.add(id(thing))
            if type(thing) is FunctionType:
                if thing.__globals__.get("__name__") == module and thing.__code__.co_qualname.startswith(prefix):
                    yield thing
                below += [*(thing.__closure__ or ()), *vars(thing).values(), *(thing.__defaults__ or ())]
            elif issubclass(type(thing), type):
                is_own = thing.__module__ == module and f"{thing.__qualname__}.".startswith(prefix)
                below += vars(thing).values() if is_own else ()
            elif callable(thing) or hasattr(type(thing), "__get__") or type(thing) in (CellType, dict, tuple, list):
                below += gc.get_referents(thing) if type(thing) is not dict or "__builtins__" not in thing else ()
        layer = below

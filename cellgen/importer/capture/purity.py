"""Classifies functions and objects by whether they can keep state that a watch would miss."""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from .. import internals
from .bytecode import MUTATORS, REFLECTIVE

# How a function is observed.
#   watched: line by line.
#   library: likewise if the step can reach it. If not, it is one that a library calls for its own ends.
#   trusted: not at all, though what it calls is. It changes at most the attributes of its own objects.
#   module: a trusted method of one of torch's modules, which may use any attribute of its `self`.
#   hash: a tensor's `__hash__`, through which a dict or a set tells it from an equal one.
#   sealed: neither it nor what it calls.
#   opaque: it transforms the function that it is given, so no recording can follow.
Trust = Literal["watched", "library", "trusted", "module", "hash", "sealed", "opaque"]
Kind = Literal[
    "atom", "object", "container", "wrapper", "buffer", "function", "builtin", "script", "class", "module", "opaque"
]

_LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "numpy")) - {"__main__", "test", "code"}
_SEALED = (
    *("importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", internals.COMPILER_MODULE),
    "torch.utils.module_tracker",  # its hooks tell a FLOP counter which module is running
)
_TRUSTED = (
    *("cellgen", "abc", "enum", "typing", "numbers", "numpy._core", "numpy.linalg", *internals.STATELESS_MODULES),
    *("torch.functional", "torch.nn.functional", "torch.nn.attention", "torch.nn.parameter", "torch.overrides"),
    *("torch.autograd", "torch.amp", "torch.cuda.amp", "torch.distributions", "torch.jit", "torch.compiler"),
    *("torch.utils.checkpoint", "torch.utils.hooks", "torch.fx", "pybind11_builtins"),
)
_PURE_MODULES = frozenset(
    ("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections")
) | {"types", "_warnings", "_bisect", "_struct", "re", "_sre", "decimal", "_weakref", "weakref", "typing", "_abc"}
_IMPURE_BUILTINS = REFLECTIVE | {"print", "input", "open", "exec", "eval", "globals", "breakpoint", "__import__"}
_IMPURE_BUILTINS |= {"attrgetter", "methodcaller", "fromfile", "exit", "quit"}
_STATEFUL = ("numpy.random", "torch.Generator", "torch.Stream", *internals.STATEFUL_NATIVES)
_SETTERS = ("set_", "_set_", "_cuda_set", "_jit_set")


class Unwatched:
    """A base for what a rehearsal hands to a step, and which keeps its own account of what the step does with it."""

    __slots__ = ()


class Disguised(Unwatched):
    """One that passes for a number or a list, to all but `type`."""

    __slots__ = ()


ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.SymInt))
_VALUES = (
    Unwatched,
    *(*ATOMS, range, slice, type(...), type(NotImplemented), types.CodeType, types.GenericAlias, types.UnionType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType, numpy.generic),
    *(types.MemberDescriptorType, types.ClassMethodDescriptorType, type(collections.namedtuple("T", "a").a)),  # type: ignore[attr-defined]
)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
MEMOIZED = type(functools.cache(int))
# What these hold cannot be replaced, and the garbage collector can list it.
_WRAPPERS: tuple[Any, ...] = (
    *(types.MethodType, types.MethodWrapperType, functools.partial, staticmethod, classmethod, property, super),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), operator.itemgetter),
    *(MEMOIZED, weakref.ref),
)
_WITH_ATTRIBUTES = (object, types.SimpleNamespace, threading.local, internals.TensorBase, internals.FunctionBase)
# Native objects whose whole state can be read.
READERS: dict[type, Callable[[Any], Any]] = {
    numpy.ndarray: numpy.ndarray.tobytes,
    array.array: bytes,
    bytearray: bytes,
    contextvars.ContextVar: lambda variable: variable.get(None),
    type(threading.Lock()): repr,
    type(threading.RLock()): repr,
}

_kinds: dict[int, Kind] = {}  # by the id of the class. A WeakKeyDictionary takes five times as long


@functools.cache
def trust_in(module: str | None, function: str = "") -> Trust:
    """How to observe the function of that name in that Python module."""
    if not isinstance(module, str):
        return "watched"
    if module.startswith(_SEALED):
        return "sealed"
    if module.startswith(internals.TRANSFORM_MODULES):
        return "opaque"
    if (module, function) == (internals.TENSOR_MODULE, "__hash__"):
        return "hash"
    if module.startswith("torch.nn.modules."):  # the machinery of a call reads only what its caller has named
        return "trusted" if function in internals.CALL_MACHINERY else "module"
    if f"{module}.".startswith(tuple(f"{package}." for package in _TRUSTED)) or module.startswith("namedtuple_"):
        return "trusted"
    return "library" if module.partition(".")[0] in _LIBRARIES else "watched"


def is_watched(module: Any) -> bool:
    return trust_in(module if isinstance(module, str) else None) in ("watched", "library")


def kind_of(cls: type) -> Kind:
    """How the instances of a class hold their state."""
    kind = _kinds.get(id(cls))
    if kind is None:
        weakref.finalize(cls, _kinds.pop, id(cls), None)
        kind = _kinds[id(cls)] = _classify(cls)
    return kind


def _classify(cls: type) -> Kind:
    native = next(base for base in cls.__mro__ if is_native(base))
    kinds: tuple[tuple[Any, Kind], ...] = (
        (types.FunctionType, "function"),
        (types.BuiltinFunctionType, "builtin"),
        (type, "class"),
        (types.ModuleType, "module"),
        (_CONTAINERS, "container"),
        (_WRAPPERS, "wrapper"),
        (tuple(READERS), "buffer"),
        (_VALUES, "atom"),
    )
    for bases, kind in kinds:
        if issubclass(cls, bases):
            return kind
    if cls.__module__ in (internals.OPERATOR_MODULE, "typing") or (
        cls.__module__.startswith("torch") and hasattr(cls, "__members__")
    ):
        return "atom"
    if cls.__module__.startswith("torch") and cls.__name__ in ("ScriptFunction", "ScriptMethod"):
        return "script"
    if native in _WITH_ATTRIBUTES or issubclass(cls, BaseException | Tensor):
        return "object"
    return "atom" if is_pure(native) and not hasattr(native, "__next__") and native is not memoryview else "opaque"


def is_native(cls: type) -> bool:
    """Whether it is written in C, so that its instances may have state that no attribute shows."""
    for member in vars(cls).values():
        is_slot = isinstance(member, types.WrapperDescriptorType | types.MethodDescriptorType)
        if (member.__objclass__ if is_slot else type(member) is types.BuiltinFunctionType and member.__self__) is cls:
            return True
    return False


def is_pure(native: Any) -> bool:
    """Whether a call of this function or class, which is written in C, reads and changes only what it is given."""
    module, name = str(getattr(native, "__module__", None)), native.__name__
    if f"{module}.{name}".startswith(_STATEFUL) or name in _IMPURE_BUILTINS:
        return False
    if native is sys.getrecursionlimit:  # `inspect` asks for it
        return True
    package = module.partition(".")[0]
    return module in _PURE_MODULES or package == "numpy" or (package == "torch" and not name.startswith(_SETTERS))


def may_mutate(function: Any) -> bool:
    """Whether this function, which is written in C, may change a container that it is given."""
    package = str(function.__module__).partition(".")[0]
    return function.__name__ in MUTATORS or package not in ("None", "builtins", "math", "_operator", "torch")


def is_pure_builtin(name: str) -> bool:
    """`getattr` and its like pass, since the watch opens all objects on a line that names one."""
    return name in REFLECTIVE or name not in _IMPURE_BUILTINS

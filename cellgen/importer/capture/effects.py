"""Finds what a step does outside torch, by following the lines of Python that it runs with `sys.settrace`.

Before a line runs, all that it can reach from the names in its bytecode is copied (see `reachable.py`). What differs
from those copies after the step is the step's effect.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import gc
import importlib.util
import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from ...frontend.context import is_library_file, location_of
from ...ir.graph import Location
from ...runtime.internals import is_any_autocast_on
from .. import internals
from ..internals import hidden_from_dynamo
from . import purity
from .bytecode import Line, lines_of, may_return_true
from .purity import ATOMS, Trust
from .reachable import MOST_OBJECTS, Reachable, Replace, tables_of
from .snapshots import Change
from .structures import flatten

_MOST_CODES = 4096
_REBUILDING = frozenset(("__class__", "__dict__", "__bases__"))  # assigning one replaces a table that was copied
MODES = "the gradient mode, autocast or the default dtype"
_ALL_HOOKS = "the hooks of all modules"


class Opaque(NamedTuple):
    name: str  # as the step calls it
    thing: Any
    where: Location | None


class Stopped(BaseException):
    """Ends a rehearsal before it does what could not be undone. A step's `except Exception` does not catch it."""


def stop() -> None:
    raise Stopped


class _Code(NamedTuple):
    code: types.CodeType  # kept alive, since its id is the key
    trust: Trust
    lines: dict[int | None, Line]
    inner: frozenset[int]  # the ids of the functions that it defines


class _Retrace:
    """When a trace function raises, Python stops tracing and drops `f_trace`. Put there, this starts it again.

    So the `finally` blocks and `with` exits of a stopped rehearsal are watched too, and can be undone.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._hooks = frame, (sys.gettrace(), frame.f_trace)

    def __del__(self) -> None:
        sys.settrace(self._hooks[0])
        self._frame.f_trace = self._hooks[1]


_codes: dict[int, _Code] = {}
_thread = threading.local()


def running_watch() -> Watch | None:
    return getattr(_thread, "watch", None)


class Watch(Reachable):
    """A context manager around one call of a step. `roots` are the step and the containers that it is given.

    `on_opaque` is called before the first line runs that uses something opaque.
    """

    opaque: Opaque | None

    def __init__(self, *roots: Any, on_opaque: Callable[[], None] = stop, replace: Replace | None = None) -> None:
        super().__init__(replace)
        self.ran: dict[tuple[int, int], types.CodeType] = {}  # the lines that have run, by the code's id and number
        self.tests_identity = False  # whether any of them could tell a tensor from an equal one
        self.hashed: set[int] = set()  # the ids of tensors that were used as keys
        self.is_in_torch = False  # while a torch function runs: what it calls is part of that function
        self.on_loop: Callable[[Any], Any] | None = None  # given what a fused function's loop in the step goes over
        self._opaque_names: set[str] = set()
        self._roots, self._on_opaque = roots, on_opaque
        self._writes_any_attribute = False  # whether a line has used `setattr` or its like
        self._defined: set[int] = set()  # the ids of the codes of functions that the step itself defines
        self._contexts: dict[int, Any] = {}  # by id, the context managers with followed methods that the step is in
        self._frame: FrameType | None = None  # the last one seen, for the line of a refusal
        self.is_sealed = False  # while a function runs that is not followed, and neither is what it calls

    def __enter__(self) -> Self:
        self.snapshot.wholes.append((None, MODES, _modes, _modes(None)))
        for hooks in internals.GLOBAL_HOOKS:
            self._reach(hooks, _ALL_HOOKS) if hooks else self.snapshot.tables.append((hooks, _ALL_HOOKS, hooks, {}))
        for root in self._roots:
            self._reach(root, "state" if isinstance(root, list | dict) else "step")
        self._outer = running_watch(), sys.gettrace(), gc.isenabled()
        _thread.watch, self._hook = self, self._on_call
        gc.disable()  # a finaliser that ran now would seem to be part of the step
        sys.settrace(self._hook)
        return self

    def __exit__(self, *_: Any) -> None:
        if sys.gettrace() in (self._hook, None):  # else the step has started a debugger
            sys.settrace(self._outer[1])
        else:
            self.opaque = self.opaque or Opaque("sys.settrace", sys.settrace, None)
        if self._outer[2]:
            gc.enable()
        _thread.watch, self._frame, self._on_opaque = self._outer[0], None, stop
        del self._hook, self._outer  # no cycle may keep the step's tensors alive

    def changes(self) -> list[Change]:
        """The changes that the step's lines could have made. Another thread may be making others."""

        def is_own(change: Change) -> bool:
            holder = change.holder
            if holder is None or purity.kind_of(type(holder)) in ("buffer", "wrapper"):
                return True
            if isinstance(holder, dict | list | set | collections.deque):
                is_root = any(holder is root for root in self._roots)  # which cellgen's own lines may change
                return self._mutates or is_root or hasattr(holder, "__missing__") or change.name in self.names
            is_trusted = not isinstance(holder, type | nn.Module) and not purity.is_watched(type(holder).__module__)
            return is_trusted or self._writes_any_attribute or change.name in self.names

        return list(filter(is_own, self.snapshot.changes()))

    def may_catch(self) -> bool:
        """Whether the step might catch an error that was raised now."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_trace == self._on_line)
        return any(map(_is_in_try, frames)) or any(map(_may_swallow, self._contexts.values()))

    def line_with(self, name: str) -> Location | None:
        """A line that has run and uses `name`. The user's own lines, and assignments, are preferred."""
        uses: list[tuple[Any, int, str, int]] = []
        for (_, number), code in self.ran.items():
            line = lines_of(code)[number]
            if name in (*line.attributes, *line.globals, *line.variables):
                rank = (is_library_file(code.co_filename), name not in line.stores, not line.mutates)
                uses.append((rank, len(uses), code.co_filename, number))
        return location_of(*min(uses)[2:]) if uses else None

    def refuse(self, name: str, thing: Any) -> None:
        frame: FrameType | None = self._frame
        while frame is not None and is_library_file(frame.f_code.co_filename):
            if frame.f_trace is not None and callable(thing):  # the user knows only the function that they called
                name = frame.f_code.co_name
            frame = frame.f_back
        self.opaque = self.opaque or Opaque(
            name, thing, frame and location_of(frame.f_code.co_filename, frame.f_lineno)
        )
        self._opaque_names.add(name)
        self.is_halted = self._on_opaque is not stop
        for own, _ in () if self.is_halted else traceback.walk_stack(sys._getframe()):
            if own.f_code in (Watch._on_call.__code__, Watch._on_line.__code__) and own.f_back is not None:
                own.f_back.f_trace = _Retrace(own.f_back)  # type: ignore[assignment]
                break
        self._on_opaque()

    @hidden_from_dynamo
    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        known = _codes.get(id(frame.f_code)) or _learn(frame)
        if known.trust == "trusted" or self.is_sealed or self.is_halted:
            return None
        code, trust, _, inner = known
        if trust == "sealed":
            self.is_sealed, frame.f_trace_lines = True, False
            return self._on_unsealing
        if trust == "hash":
            return self.hashed.add(id(frame.f_locals["self"]))
        self._frame = frame.f_back
        if trust == "opaque":
            return self.refuse(code.co_name, code)
        if trust == "module":
            return self._enter_module(frame.f_locals, code.co_name)
        if id(code) not in self.functions and id(code) not in self._defined:
            if trust != "library" and not self.is_in_torch:
                self.refuse(code.co_qualname, code)
            return None
        self._defined |= inner
        if code.co_name in ("__enter__", "__exit__") and code.co_argcount:
            manager = frame.f_locals[code.co_varnames[0]]
            self._contexts.pop(id(manager), None)
            self._contexts.update({id(manager): manager} if code.co_name == "__enter__" else {})
        for function in self.functions.get(id(code), ()):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._entry(function, name, "a default argument")
        return self._on_line

    def _on_unsealing(self, frame: FrameType, event: str, _: Any) -> Any:
        self.is_sealed = event != "return"
        return self._on_unsealing

    @hidden_from_dynamo
    def _on_line(self, frame: FrameType, event: str, value: Any) -> Any:
        code = frame.f_code
        if event == "return":  # the calling line may apply `getattr` to the result
            caller: Any = frame.f_back
            if caller is not None and caller.f_trace is not None and (line := _line_at(caller)) is not None:
                if line.reflects and id(value) in self.objects:
                    self._open(value)
                if "type" in line.globals or line.tests_identity:
                    self._check_disguises([value])
            return None
        line = _line_at(frame)
        if line is None or self.is_halted:
            return None
        self._frame = frame
        if self.opaque and (names := self._opaque_names & {*line.attributes, *line.globals, *line.variables}):
            self.refuse(names.pop(), None)
        if (key := (id(code), frame.f_lineno)) not in self.ran:
            self.ran[key] = code
            self._mutates |= line.mutates
            self._writes_any_attribute |= line.writes_any_attribute
            self.tests_identity |= line.tests_identity
            for name in line.stores & _REBUILDING:
                self.refuse(f"an assignment to {name}", None)
            self._use(line.attributes)
            for name in line.imports:
                self._import(name, frame.f_globals)
            for name in line.globals:
                self._global(name, frame.f_globals)
        if code.co_freevars:  # closures of one code may come into reach one by one
            for function in self.functions.get(id(code), ()):
                for name, cell in zip(code.co_freevars, function.__closure__):
                    if name in line.variables:
                        self._entry(cell, name)
        if line.reflects:
            self._reflect(line, frame)
        if ("type" in line.globals or line.tests_identity) and self.replace is not None:
            named = [change.present() for change in self.replaced if change.name in (*line.attributes, *line.globals)]
            self._check_disguises([*named, *map(frame.f_locals.get, line.variables)])
        return self._on_line

    def _check_disguises(self, values: list[Any]) -> None:
        if any(issubclass(type(leaf), purity.Disguised) for leaf in flatten(values)[0]):
            self.refuse("the type or identity of its index, a counter or a list", None)

    def _global(self, name: str, scope: dict[str, Any]) -> None:
        self._entry(scope, name)
        if name not in scope and not purity.is_pure_builtin(name):
            self.refuse(name, getattr(builtins, name, None))

    def _import(self, name: str, scope: dict[str, Any]) -> None:
        full = importlib.util.resolve_name(name, scope.get("__package__")) if name.startswith(".") else name
        with contextlib.suppress(ImportError):  # the line is about to import it, and to report any failure
            importlib.import_module(full)
        for part in (full, full.partition(".")[0]):
            self._reach(sys.modules.get(part), part)

    def _enter_module(self, variables: Mapping[str, Any], method: str) -> None:
        """A method of one of torch's own modules is about to run. Its lines are not followed."""
        if method in ("__setattr__", "__delattr__", "register_buffer", "register_parameter", "add_module"):
            self._use([str(variables.get("name"))])
        elif id(module := variables.get("self")) in self.objects and isinstance(module, nn.Module):
            if method.startswith("register_"):
                self.refuse(method, module)
            self._open(module)

    def _reflect(self, line: Line, frame: FrameType) -> None:
        """For a line with `getattr` or its like, which may use any attribute of any object that it names."""
        variables = frame.f_locals
        things = [variables.get(name) for name in line.variables] + [frame.f_globals.get(name) for name in line.globals]
        self._use([thing for thing in things if type(thing) is str])
        done: set[int] = set()
        for thing in things:  # which grows
            if id(thing) in self.objects and id(thing) not in done:
                done.add(id(thing))
                things += [table[name] for table in tables_of(thing) for name in line.attributes if name in table]
                if isinstance(thing, list | tuple | dict) and len(things) < MOST_OBJECTS:
                    things += [item for item in gc.get_referents(thing) if type(item) not in ATOMS]
                self._open(thing)


def _is_in_try(frame: FrameType | None) -> bool:
    return frame is not None and (line := _line_at(frame)) is not None and line.is_in_try


def _may_swallow(manager: Any) -> bool:
    """An `ExitStack` does only what the managers on it do, and a `contextmanager` what its generator does."""
    if type(manager).__module__ == "contextlib" and hasattr(manager, "gen"):
        return _is_in_try(manager.gen.gi_frame)
    code = getattr(type(manager).__exit__, "__code__", None)
    return type(manager) is not contextlib.ExitStack and (code is None or may_return_true(code))


def _modes(_: Any) -> tuple[Any, ...]:
    return torch.is_grad_enabled(), is_any_autocast_on(), torch.get_default_dtype()


def _learn(frame: FrameType) -> _Code:
    """Analyses the frame's code, once for all calls."""
    code = frame.f_code
    module = frame.f_globals.get("__name__")
    trust = purity.trust_in(module if isinstance(module, str) else None, code.co_name)
    if len(_codes) > _MOST_CODES:
        _codes.clear()
    lines = lines_of(code) if trust in ("watched", "library") else {}
    inner = frozenset(id(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return _codes.setdefault(id(code), _Code(code, trust, lines, inner))


def _line_at(frame: FrameType) -> Line | None:
    return (_codes.get(id(frame.f_code)) or _learn(frame)).lines.get(frame.f_lineno)

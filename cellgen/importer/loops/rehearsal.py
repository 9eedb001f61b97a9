"""Runs the body of a loop once, on stand-ins, and undoes all that it changes.

A variable or an attribute that the loop carries holds a stand-in meanwhile: a copy for a tensor, a `Varying` for a
number, a `GrowingList` for a list that it adds to. Which these are is learned from what earlier rehearsals changed.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, CellType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...errors import CellError
from ...ir.graph import Location
from ..capture.effects import Stopped, Watch
from ..capture.purity import Unwatched
from ..capture.reachable import Replace
from ..capture.recording import Recording
from ..capture.snapshots import Change, undo
from ..capture.steadiness import Unsteady
from ..capture.step_trace import check_recording, named, run_recorded
from ..capture.structures import LEAF, Structure, containers_in, flatten, parts_of, unflatten
from .exporting import Examples
from .lists import GrowingList
from .numbers import Clock, Varying, computed, has_varying
from .steps import Column, Steps, are_alike
from .windows import Call, Windows, off_tape

LEAVES = "leaves"  # what a body returns where the loop has `break` or `return`
PURE_BUILTINS = ("len", "bool", "int", "float", "abs", "all", "any", "max", "min", "sum")  # an export patches some


class Learned(Exception):
    """The rehearsal has shown what else needs a stand-in, and has to be repeated with that."""


@dataclasses.dataclass
class Names:
    """Of the variables and attributes that get stand-ins. A loop keeps them between calls, to save rehearsals."""

    variables: frozenset[str] = frozenset()  # of the loop's own function, which no attribute or key is taken for
    appended: frozenset[str] = frozenset()  # likewise, those that it appends to
    carried: frozenset[str] = frozenset()
    growing: frozenset[str] = frozenset()  # those that hold a list which the step adds to
    nesting: frozenset[str] = frozenset()  # those that hold a nest of such lists

    def all(self) -> frozenset[str]:
        return self.variables | self.appended | self.carried | self.growing | self.nesting


class Body(NamedTuple):
    """One run of a loop. `function(hooks, item)` is its body, which reaches its variables through `roots`."""

    function: Callable[[Rehearsal, Any], Any]
    roots: tuple[Any, ...]  # the last is the user's function
    steps: Steps
    where: Location
    names: Names
    # The variables that a step assigns before it reads them: by the id of their cell, whether they are used afterwards.
    temporaries: Mapping[int, bool] = {}
    joined_lists: frozenset[int] = frozenset()  # the ids of lists that may hold a `Block`
    changed_later: Sequence[Any] = ()  # values that the loop's function may change in place, before its backward
    writes_before_join: bool = False  # whether it may change an item of a joined list before it joins that
    examples: Examples | None = None  # under export


class Contents(NamedTuple):
    """A nest as it is at one moment."""

    leaves: list[Any]
    structure: Structure
    containers: list[Any]


class Place(NamedTuple):
    """A variable or an attribute with a stand-in."""

    change: Change  # with its real value
    before: Contents  # of the stand-in
    after: Contents


class Condition(NamedTuple):
    """The loop leaves its usual path at a step where `function(*values)` is true."""

    function: Callable[..., Any]
    values: list[Any]


class Given(NamedTuple):
    """The made-up tensors of an import, for a rehearsal that repeats `earlier`."""

    earlier: Rehearsal
    stand_ins: Mapping[int, Tensor]  # by their place in `Recording.lent`
    outside: Mapping[int, Tensor]  # by the id of the tensor from outside that each replaces
    sizes: tuple[int, int]  # of the batch: the real one, and the made-up one


class Rehearsal(Unwatched):
    """With `is_exact`, a stand-in requires a gradient only if its tensor does. Its user must be `isolated`."""

    def __init__(
        self, body: Body, step: int, count: int, is_exact: bool, given: Given | None = None, detailed: bool = False
    ) -> None:
        self.body, self.step, self.is_exact, self._given = body, step, is_exact, given
        self.names: Names = dataclasses.replace(body.names) if given is None else given.earlier.names
        self.clock = Clock(count)
        self.recording: Recording = Recording(
            [], None, detailed, told=given.earlier.recording.tape.asked if given else ()
        )
        self.windows: Windows = Windows(self.recording, self._lend, given.earlier.windows if given else None)
        self.watch = Watch(*body.roots, replace=Replace(self._replaced, None if body.examples else self.names.all()))
        self.recording.watch, self.recording.intercept = self.watch, self._intercept
        self.recording.takes_sparse, self.watch.on_loop = True, self.inner
        self.reals: dict[int, Any] = {}  # what each stand-in tensor or container is for, by its id
        self.places: list[Place] = []
        self.lists: dict[int, GrowingList] = {}  # by the id of the real one
        self.carried: list[Varying] = []
        self.conditions: list[Condition] = []
        self.stacked: list[
            tuple[Sequence[Tensor], Tensor]
        ] = []  # sequences of tensors that it indexed, and their stack
        self.changes: list[Change] = []
        self.longest_inner_loop = 0
        self._stand_ins: dict[int, Any] = {}  # whole values, by their id
        self._before: list[Contents] = []

    def run(self) -> None:
        """Raises a `CellError` if the step fails, or does what cannot be followed."""
        body, recording, watch = self.body, self.recording, self.watch
        try:
            result = run_recorded(recording, lambda: body.function(self, body.steps.picked(self.step, self._picked)))
        except CellError:
            if self.clock.stopped_by is None:
                raise
        finally:
            self._end()
            self.changes = watch.changes()
            for change, before in zip(watch.replaced, self._before):
                self.places.append(Place(change, before, _contents(change.present())))
            undo([*watch.replaced, *self.changes])
        if (guard := self.clock.stopped_by) is not None:
            raise Unsteady(guard.reason, *(guard.where or body.where))
        try:
            check_recording(recording, lambda: body.where)
            recording.end_forward()
        except CellError as refusal:
            self.carry(getattr(refusal, "thing", None))
            raise named(refusal, watch) from None
        if result == LEAVES:
            raise Unsteady("the step leaves the loop", *body.where)

    def carry(self, changed: Any) -> None:
        """Raises `Learned` if this tensor, which the step changes in place, has yet to be tried as a state."""
        name = self.watch.name_of(lambda value: any(leaf is changed for leaf in flatten(value)[0]))
        if type(changed) is Tensor and name is not None and name not in self.names.carried and self._given is None:
            self.body.names.carried |= {name}
            raise Learned from None

    def _end(self) -> None:
        """Also undoes the cycles of references, which would keep the loop's tensors alive until a collection."""
        self.clock.is_running, self.recording.intercept = False, None
        self.watch.on_loop = self.watch.replace = None
        del self.windows.lend
        for growing in self.lists.values():
            del growing.stand_in, growing.refuse

    def stops(self, function: Callable[..., Any], *values: Any) -> bool:
        """For `if condition: break`. With tensors the rehearsal goes on, and it is worked out later for each step."""
        if not any(isinstance(value, Tensor) for value in values):
            return bool(function(*values))
        kept = [value.clone() if isinstance(value, Tensor) and self._is_on_tape(value) else value for value in values]
        self.conditions.append(Condition(function, kept))
        return False

    def item(self, container: Any, index: Any) -> Any:
        """For `container[index]`, since a list cannot tell a `Varying` from a plain number."""
        if type(index) is not Varying or isinstance(container, Tensor) or type(container) is GrowingList:
            return container[index]
        is_table = type(container) in (list, tuple) or (type(container) is numpy.ndarray and container.ndim == 1)
        if is_table and len(container) and set(map(type, container)) in ({float}, {numpy.float64}):
            return computed(operator.getitem, tuple(container), index)
        with off_tape(self.recording):
            is_sequence = are_alike(container) and not any(map(self._is_on_tape, container))
        return self._piece(container, index) if is_sequence else container[index.picked()]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """For `math.sin(t)` and its like, which would otherwise ask for the plain number."""
        is_pure = any(function is one for one in (float, int, min, max)) or (
            type(function) is BuiltinFunctionType and function.__self__ is math
        )
        if is_pure and Varying in map(type, args) and all(type(arg) in (int, float, Varying) for arg in args):
            result = computed(function, *args)
            return result if type(result.now) in (int, float) else result.fixed()
        return function(*args)

    def inner(self, iterable: Any) -> Any:
        """For what a loop within the step runs over."""
        if type(iterable) in (range, Steps):
            self.longest_inner_loop = max(self.longest_inner_loop, Steps.of(iterable).length)  # type: ignore[union-attr]
            if self.longest_inner_loop > max(8, self.body.steps.length):  # it is the one that goes over steps
                self.clock.picks_object = True
                raise Stopped
        return iterable

    def _picked(self, column: Column, positions: range) -> Any:
        values = self._example(column.values)
        if type(values) is range:
            first, stride = values[positions[0]], values.step * positions.step
            return self.clock.given(range(first, first + stride * len(positions), stride))
        index = self.clock.given(positions)
        if not isinstance(values, Tensor):
            return self._piece(values, index)
        window = self.windows.window(values, 0, index)
        with off_tape(self.recording):
            window.is_read_only |= values.requires_grad  # as for any result of `unbind`
        return window.tensor

    def _piece(self, pieces: Sequence[Tensor], index: Varying) -> Tensor:
        stack = next((stack for known, stack in self.stacked if known is pieces), None)
        if stack is None:
            with off_tape(self.recording), torch.set_grad_enabled(self.recording.tape.grad):
                self.stacked.append((pieces, stack := torch.stack(list(pieces))))
        window = self.windows.window(stack, 0, index)
        window.is_read_only, window.is_view = True, False
        return window.tensor

    def _is_on_tape(self, tensor: Tensor) -> bool:
        slot = self.recording.find(tensor)
        return slot is not None and slot not in self.recording.tape.captured

    def _replaced(self, holder: Any, name: Any, value: Any) -> Any:
        if id(value) in self._stand_ins:  # a Python module's variables come into reach twice
            return value
        names = self.names
        if type(value) is list and (name in names.growing or (name in names.appended and type(holder) is CellType)):
            new = self._growing(value)
        elif name in names.carried or name in names.nesting or (name in names.variables and type(holder) is CellType):
            new = self._stand_in(value, name in names.nesting)
        elif self.body.examples is None or (new := self.body.examples.size(value)) is value:
            return value
        if new is not value:
            self._stand_ins[id(new)] = new
            self._before.append(_contents(new))
        return new

    def _stand_in(self, value: Any, is_nesting: bool = False) -> Any:
        value = self._example(value)
        kind = type(value)
        if kind is int or kind is float:
            self.carried.append(number := Varying(self.clock, value))
            return number
        if kind is Tensor:
            return self._lend(value) if value.layout == torch.strided and not self._is_on_tape(value) else value
        if kind is torch.Size or (parts := parts_of(value)) is None:
            return value
        leaves, structure = flatten(value)
        if leaves and leaves[0] is value:
            return value
        shallow = structure._replace(children=(LEAF,) * len(parts))  # type: ignore[union-attr]
        items = [
            self._growing(part) if is_nesting and _is_flat_list(part) else self._stand_in(part, is_nesting)
            for part in parts.values()
        ]
        new = unflatten(items, shallow)
        self.reals[id(new)], self._stand_ins[id(new)] = value, new
        return new

    def _example(self, value: Any) -> Any:
        if self.body.examples is None:
            return value
        with off_tape(self.recording):
            return self.body.examples.of(value)

    def _growing(self, real: list[Any]) -> GrowingList:
        if id(real) not in self.lists:
            self.lists[id(real)] = GrowingList(real, self.clock, self._stand_in, self.recording.refuse)
        return self.lists[id(real)]

    def _lend(self, real: Tensor) -> Tensor:
        recording = self.recording
        given, place = self._given, len(recording.lent)
        if given is not None and (place in given.stand_ins or id(real) in given.outside):
            tensor = given.stand_ins[place] if place in given.stand_ins else given.outside[id(real)]
        else:
            with off_tape(recording), torch.set_grad_enabled(recording.tape.grad):
                is_inexact = real.is_floating_point() or real.is_complex()
                wants = real.requires_grad if self.is_exact else recording.tape.grad and is_inexact
                tensor = (real.clone() if real.is_inference() else real.detach()).requires_grad_(wants).clone()
        with off_tape(recording):
            recording.lend(tensor)
        self.reals[id(tensor)] = real
        return tensor

    def _intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        changed, is_indexed = None, has_varying(args[1:2]) and getattr(function, "__name__", "").endswith("item__")
        if (examples := self.body.examples) is not None:
            with off_tape(self.recording):
                args = changed = examples.arguments(function, tuple(args), is_indexed)
                kwargs = dict(zip(kwargs, examples.arguments(None, tuple(kwargs.values()), False)))
        if (function is Tensor.__getitem__ or function is Tensor.__setitem__) and type(args[1]) is tuple:
            args = changed = (args[0], tuple(map(self._as_range, args[1])), *args[2:])
        if self._given is not None and self._given.outside:
            own = self._made_up(args[is_indexed:])
            args = changed = (*args[:is_indexed], *own)
            kwargs = dict(zip(kwargs, self._made_up(tuple(kwargs.values()))))
        return self.windows.intercept(function, args, kwargs) or (changed and (function, args, kwargs)) or None

    def _made_up(self, values: Any) -> Any:
        assert self._given is not None
        outside = self._given.outside
        return type(values)([self._made_up(v) if type(v) in (list, tuple) else outside.get(id(v), v) for v in values])

    def _as_range(self, index: Any) -> Any:
        """Makes `rows`, in `x[rows, tags]`, within the step, where the import can see that it counts the rows."""
        if type(index) is not Tensor or index.dtype != torch.int64 or index.dim() != 1 or self._is_on_tape(index):
            return index
        with off_tape(self.recording):
            if self.body.examples is not None or not torch.equal(index, torch.arange(len(index), device=index.device)):
                return index
        real, made_up = self._given.sizes if self._given else (0, 0)
        return torch.arange(made_up if len(index) == real else len(index), device=index.device)


class AsWritten(Unwatched):
    """The hooks of a body that is to run on the loop's own values."""

    item, inner = staticmethod(operator.getitem), staticmethod(lambda iterable: iterable)
    call = staticmethod(lambda function, *args: function(*args))


def _contents(value: Any) -> Contents:
    return Contents(*flatten(value), list(containers_in(value)))


def _is_flat_list(value: Any) -> bool:
    return type(value) is list and not (value and all(type(item) is list for item in value))

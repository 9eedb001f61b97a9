"""The ATen calls of one step.

Each tensor gets a *slot* when it is first seen. The tape's `events` say which operator was called on which slots. They
hold no number and no tensor, so they can be a key: the numbers, and the tensors from outside the step, lie beside them.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ir.graph import Location
from ..internals import storage_of
from .outline import Outline

# Placeholders among an event's arguments. A plain int there is a slot.
NUMBER, SIZE, TRUE, FALSE = (f"<{name}>" for name in ("number", "size", "true", "false"))


_GROWING = ("tensors", "events", "numbers", "sizes", "captured", "locations")


class KeyArgument(NamedTuple):
    """An argument whose value is part of the tape's key, such as a dtype or a string."""

    value: Any


class Attach(NamedTuple):
    """The end of an `autograd.Function`'s forward."""

    outputs: tuple[int | None, ...]  # None for what has no gradient
    inputs: tuple[int | None, ...]


class Backward(NamedTuple):
    """The backward of an `autograd.Function`. The nth `Backward` on a tape belongs to its nth `Attach`."""

    gradients: tuple[int | None, ...]
    events: tuple[Any, ...]
    results: tuple[int | None, ...]


class Tape:
    """An event is `(Operator, args, kwargs, result slots, whether no_grad cut it off)`, an `Attach` or a `Backward`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors = list(inputs)  # by slot, the step's arguments first
        self.inputs = len(inputs)
        self.events: list[Any] = []
        self.numbers: list[Any] = []  # ATen's scalars
        self.sizes: list[int] = []  # and its sizes, axes and bounds of slices
        self.captured: list[int] = []  # the slots of tensors from outside the step
        self.literals: set[int] = set()  # those of them that it made from Python data
        self.results: tuple[int, ...] = ()
        self.changed_inputs = 0  # how many of the results are inputs that the step changed in place
        self.grad = torch.is_grad_enabled()
        self.answers: list[tuple[Tensor, Location | None]] = []  # tensors that it turned into Python values
        self.asked: list[bool] = []  # the answers to its reads of `requires_grad`, `is_contiguous` and their like
        self.written: set[int] = set()  # the storages of those arguments whose numbers it changed in place
        self.reshaped: set[int] = set()  # the storages of those whose shapes it changed in place
        self.shares: list[bool] = []  # for each `reshape` or the like that it then wrote to, whether that made a view
        self.lacks_backward = False  # whether it called a Function none of whose inputs required a gradient
        self.methods: list[str] = []  # the torch functions that it called
        # Only in a detailed recording: the line and the torch function of each call and `Attach`.
        self.locations: list[tuple[Location | None, str]] = []
        self.outline: Outline | None = None  # likewise
        self.forward: list[int] | None = None  # the length of each of `_GROWING` before any backward was recorded
        self._slots = {id(tensor): slot for slot, tensor in enumerate(inputs)}

    def end_forward(self) -> None:
        self.forward = [len(getattr(self, name)) for name in _GROWING]

    def forward_only(self) -> Tape:
        tape = copy.copy(self)
        for name, length in zip(_GROWING, self.forward or ()):
            setattr(tape, name, getattr(self, name)[:length])
        tape._slots = {key: slot for key, slot in self._slots.items() if slot < len(tape.tensors)}
        return tape

    def slot(self, tensor: Tensor) -> int:
        slot = self._slots.get(id(tensor))
        if slot is None:
            self.captured.append(slot := self.add(tensor))
        return slot

    def add(self, tensor: Tensor) -> int:
        slot = self._slots.setdefault(id(tensor), len(self.tensors))
        if slot == len(self.tensors):
            self.tensors.append(tensor)
        return slot

    def find(self, tensor: Tensor) -> int | None:
        return self._slots.get(id(tensor))

    def captured_tensors(self) -> list[Tensor]:
        return [self.tensors[slot] for slot in self.captured]

    def key(self) -> tuple[Any, ...]:
        """All that decides what the step computes, apart from `numbers`, `sizes` and the shapes of its arguments."""
        captured = [(t.shape, t.dtype, t.requires_grad or type(t) is nn.Parameter) for t in self.captured_tensors()]
        dtypes = tuple([tensor.dtype for tensor in self.tensors])  # 2 and 2.0 are equal numbers, with unequal effects
        return tuple(self.events), tuple(self.captured), tuple(captured), dtypes, self.results, self.grad

    def sketch(self) -> tuple[Any, ...]:
        """What a rehearsal must share with the real step, even at sizes for which torch dispatches other operators."""
        return self.methods, self.shares

    def all_sizes(self) -> list[int]:
        """`sizes` and the shapes of all tensors, since a slice that takes everything at one size may cut at another."""
        return [*self.sizes, *[size for tensor in self.tensors for size in tensor.shape]]

    def with_rows(self) -> set[int]:
        """The storages whose numbers depend on the step's arguments or on chance."""
        return self.depending_on(self.tensors[: self.inputs])

    def depending_on(self, tensors: Sequence[Tensor], events: Sequence[Any] | None = None) -> set[int]:
        found, storages = set(map(storage_of, tensors)), list(map(storage_of, self.tensors))
        for event in (*self.events, *(events or ())):
            if type(event) is tuple and not event[0].takes_shape_only:
                operator, args, kwargs, results, _ = event
                if operator.draws or not found.isdisjoint(map(storages.__getitem__, slots_in(args + kwargs))):
                    found.update([storages[slot] for slot in results if slot is not None])
        return found


def slots_in(arguments: Any) -> Iterator[int]:
    for item in arguments:
        if type(item) is int:
            yield item
        elif type(item) is tuple:
            yield from slots_in(item)

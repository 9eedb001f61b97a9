"""Decides whether a traced step is *steady*: whether all later steps are sure to do the same.

A step's Python depends only on the objects that it can reach and on what it asks of its tensors. So the next step is
the same if this one leaves those objects unchanged. It may, however, replace a tensor that it did not read by a like
one.
"""

from __future__ import annotations

import array
import collections
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...errors import CellError
from ...ir.graph import Location
from ...runtime.memory import is_plain
from ..internals import storage_of
from .effects import Opaque, Watch
from .snapshots import Change, same
from .structures import flatten
from .tape import Tape

ASKS = (
    "the step branches on requires_grad, is_leaf or is_contiguous of a tensor, and the answer may differ between "
    "steps. Treat both cases alike"
)
IDENTITY = "the step tells tensors apart by identity, which differs between steps. Carry a flag as a state"
KNOWS_INIT = "the step uses init under another name too, so it can tell the first step from the others"
SHARED = (
    "the step changes an argument in place that shares its memory with another tensor, such as y, another state or a "
    "variable. Write h = h + x in place of h += x"
)
BY_LAYOUT = (
    "the step writes in place after reshape, flatten or contiguous, which copy or not as the tensor is laid out. "
    "Write v = v * 2 in place of v *= 2"
)

_ARRAYS = (numpy.ndarray, array.array, bytearray)

Reason = tuple[str, Location | None]


class Unsteady(CellError):
    """The next step may differ from the traced one. A later step may yet be steady, as when the first fills a cache."""


class _Like(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Arguments(NamedTuple):
    """A step's tensors as they were before it, since it may change them in place."""

    likes: list[Any]
    answers: list[tuple[Any, ...]]

    @staticmethod
    def of(inputs: Sequence[Tensor]) -> Arguments:
        return Arguments([_Like(one.shape, one.dtype) for one in inputs], list(map(_answers, inputs)))


def find_doubt(
    tape: Tape,
    watch: Watch,
    changes: Sequence[Change],
    before: Arguments,
    outputs: Sequence[Tensor],
    states: Sequence[Tensor],
) -> Reason | None:
    """Why the next step may differ from this one, or None. `states` are the ones that the step returned."""
    first = tape.inputs - len(states)
    old = tape.tensors[first : tape.inputs]
    places = {id(state): place for place, state in enumerate(old)}
    # The places that held a state. Each must now hold its new value, or the next step would find another tensor there.
    holders = collections.Counter(filter(places.__contains__, watch.tensors))
    for change in changes:
        for gone, new in _replaced_leaves(change):
            if not _is_unread_and_alike(gone, new, tape, places, states):
                return hidden_state(change.name, watch)
            holders[id(gone)] -= 1
            if watch.tests_identity and id(gone) not in places and any(new is state for state in states):
                return IDENTITY, None
    if any(holders[id(before)] > 0 and before is not after for before, after in zip(old, states)):
        return KNOWS_INIT, None
    if any(vars(tensor) for tensor in (*old, *states, *outputs) if type(tensor) is Tensor):
        return "the step keeps attributes on its tensors, and a fused loop would lose them. Carry them as states", None
    if watch.tests_identity and (_shares(tape, old, states) or _types(old) != _types(states)):
        return IDENTITY, None
    if tape.asked and before.answers[first:] != list(map(_answers, states)):
        return ASKS, asking_line(watch)
    if tape.shares and [answers[2] for answers in before.answers[first:]] != [state.stride() for state in states]:
        return BY_LAYOUT, None
    return None


def is_same_step(one: Tape, other: Tape) -> bool:
    """Whether `other` computes all that `one` does. Only a Function's backward may show in `other` alone."""

    def described(tape: Tape) -> tuple[Any, ...]:
        if not one.lacks_backward:
            return tape.events, tape.captured, repr(tape.numbers), tape.sizes
        tape = tape.forward_only()
        return [event for event in tape.events if type(event) is tuple], tape.captured, repr(tape.numbers), tape.sizes

    if described(one) != described(other):
        return False
    captured = zip(one.captured, one.captured_tensors(), other.captured_tensors())
    return one.results == other.results and all(
        a is b or (at in one.literals and _equal(a, b)) for at, a, b in captured
    )


def explain(opaque: Opaque) -> str:
    name, thing = opaque.name, opaque.thing
    if isinstance(thing, random.Random) or type(thing).__module__.startswith("numpy.random"):
        return (
            "the step draws from Python's or numpy's random numbers, which a fused loop cannot do. "
            "Use torch.rand_like, torch.bernoulli or dropout"
        )
    if isinstance(thing, torch.Generator):
        return "the step seeds or reads a generator, or draws with generator=. Leave that out, and seed before the loop"
    if hasattr(type(thing), "__next__"):
        return (
            f"the step uses the iterator {name}, so each step is another. Pass its values as a tensor, with the inputs"
        )
    return (
        f"the step uses {name}, which may keep a state or have effects that cannot be seen from outside it. "
        "Move it out of the step"
    )


def asking_line(watch: Watch) -> Location | None:
    return watch.line_with("requires_grad") or watch.line_with("is_contiguous") or watch.line_with("is_leaf")


def hidden_state(name: str, watch: Watch) -> Reason:
    what = f"the attribute {name}, or a variable of that name" if name.isidentifier() else name
    return (
        f"the step changes {what if ' ' in what else f'the item {name}'}, and a later step may depend on it. That "
        "is hidden state: carry it as a state, return it as an output, or pass what lasts a whole sequence as static",
        watch.line_with(name),
    )


def _replaced_leaves(change: Change) -> Iterator[tuple[Any, Any]]:
    (old, structure), (new, other) = flatten(change.old), flatten(change.new)
    pairs = zip(old, new) if structure == other else [(None, None)]
    return (pair for pair in pairs if structure != other or not same(*pair))


def _is_unread_and_alike(gone: Any, new: Any, tape: Tape, places: dict[int, int], states: Sequence[Tensor]) -> bool:
    if not isinstance(gone, Tensor) or not isinstance(new, Tensor):
        return False
    if (gone.shape, gone.dtype, gone.device, vars(gone)) != (new.shape, new.dtype, new.device, {}) or vars(new):
        return False
    if tape.asked and _answers(gone) != _answers(new):
        return False
    if id(gone) in places:
        return new is states[places[id(gone)]]
    slot = tape.find(new)
    return tape.find(gone) is None and slot is not None and slot not in tape.captured


def _shares(tape: Tape, old: Sequence[Tensor], states: Sequence[Tensor]) -> bool:
    """Whether a state, before or after, is the same object as another argument or a tensor from outside."""
    others = [*tape.tensors[: tape.inputs - len(old)], *tape.captured_tensors()]
    return any(len({*map(id, side)} - {*map(id, others)}) < len(side) for side in (old, states))


def is_shared_with_others(targets: Sequence[Tensor], tensors: Sequence[Any], watch: Watch) -> bool:
    """Whether an array or another storage lies in the memory of a target, as after `from_numpy` or `numpy`."""
    for own in [storage for storage in map(Tensor.untyped_storage, targets) if not storage.resizable()]:
        storages = [one.untyped_storage() for one in tensors if is_plain(one)]
        arrays = [numpy.asarray(one) for one in watch.objects.values() if isinstance(one, _ARRAYS)]
        spans = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages if one is not own]
        for one in arrays:  # whose strides may be negative
            reaches = [stride * (size - 1) for stride, size in zip(one.strides, one.shape)]
            start = one.ctypes.data + sum(reach for reach in reaches if reach < 0)
            spans.append((start, start + sum(map(abs, reaches)) + one.itemsize))
        if any(start < own.data_ptr() + own.nbytes() and own.data_ptr() < end for start, end in spans):
            return True
    return False


def is_aliased_write(tape: Tape, watch: Watch, outputs: Sequence[Tensor], states: Sequence[Tensor]) -> bool:
    """Whether a write to an argument, at this step or the next, also changes some other tensor."""
    if not tape.written and not tape.reshaped:
        return False
    arguments, first = tape.tensors[: tape.inputs], tape.inputs - len(states)
    if is_shared_with_others([one for one in arguments if storage_of(one) in tape.written], tape.tensors, watch):
        return True
    before = collections.Counter(map(storage_of, (*arguments, *tape.captured_tensors())))
    after = collections.Counter(map(storage_of, (*arguments[:first], *tape.captured_tensors(), *outputs, *states)))
    for place, argument in enumerate(arguments):
        storage = storage_of(argument)
        if storage in tape.written | tape.reshaped and before[storage] > 1:
            return True
        if place < first and storage in tape.written & tape.reshaped:
            return True
        if place >= first and storage in tape.written | tape.reshaped:
            new = states[place - first]
            if after[storage_of(new)] > 1 or (new is not argument and storage_of(new) in before):
                return True
    return False


def _answers(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.requires_grad, tensor.is_leaf, tensor.stride()


def _types(tensors: Sequence[Tensor]) -> list[type]:
    return list(map(type, tensors))


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.is_meta or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)

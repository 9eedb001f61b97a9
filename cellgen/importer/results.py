"""Makes what a fused loop computed into what the plain loop returns: in layout, identity and `requires_grad`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .look import Look
from .loop import Loop
from .structures import flatten, unflatten
from .tape import storage_of


class Needs(NamedTuple):
    """Which results require a gradient."""

    outputs: list[bool]
    last: list[bool]


def sources(loop: Loop, seen: Look, reaches: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The arguments and the leaves as the kernels are to get them."""
    tape, found = seen.tape, list(tensors)
    used = functools.reduce(operator.or_, reaches, ((1 << seen.states) - 1 << tape.inputs - seen.states) * loop.skips)
    for place, tensor in enumerate(tensors):
        if tensor.requires_grad and not used >> place & 1:  # its graph may have been freed
            found[place] = tensor.detach()
        if tape.written and place < tape.inputs and storage_of(tape.tensors[place]) in tape.written:
            found[place] = found[place].clone()  # backward needs what it holds now
    return found


def needs(loop: Loop, seen: Look, reaches: Sequence[int], tensors: Sequence[Tensor], fresh: Sequence[Tensor]) -> Needs:
    """`reaches` has, for each result of one step, a bit for each of `tensors` that gives it a gradient."""
    first, count = seen.tape.inputs - seen.states, seen.states
    flags = sum(tensor.requires_grad << at for at, tensor in enumerate(tensors))
    resets = sum(tensor.requires_grad << at for at, tensor in enumerate(fresh, first))
    states = (1 << count) - 1 << first
    history: list[int] = []  # the flags before each step, until they repeat
    while len(history) < loop.remaining and flags not in history:
        history.append(flags)
        new = sum(bool(sources & (flags | resets)) << at for at, sources in enumerate(reaches[seen.outputs :], first))
        flags = flags & ~states | new & states | (flags if loop.skips else 0)
    start = history.index(flags) if len(history) < loop.remaining else 0
    final = history[start + (loop.remaining - 1 - start) % (len(history) - start)]
    outputs = [any(sources & (flags | resets) for flags in history) for sources in reaches[: seen.outputs]]
    last = [bool(sources & (final | resets)) for sources in reaches[seen.outputs :]]
    if loop.skips:
        last[:count] = [need or bool(final >> at & 1) for at, need in enumerate(last[:count], first)]
    return Needs(outputs, last)


def outputs(
    loop: Loop, seen: Look, given: Sequence[Tensor], values: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    """The ys, as from `torch.stack`: contiguous, no views, and sharing no memory. It also writes the changed xs."""
    values = [value if need or not value.requires_grad else value.detach() for value, need in zip(values, needed)]
    count, found, storages = seen.outputs - seen.tape.changed_inputs, [], set()
    for slot, value in zip(seen.tape.results[count:], () if loop.skips else values[count:]):
        given[slot].copy_(value)
    for output in values[:count]:
        if storage_of(output) in storages or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        storages.add(storage_of(output))
        # Backward never reads the kernels' outputs, so they need not share a version counter with anything.
        found.append(torch.ops.aten._unsafe_view.default(output, output.shape) if output._is_view() else output)
    return found


def last_values(
    loop: Loop, seen: Look, given: Sequence[Tensor], values: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor]:
    """Of the states, and of what else the step writes. `given` are the loop's arguments, with time."""
    found: list[Tensor] = []
    slots = seen.tape.results[seen.outputs :]
    for place, (slot, value, need) in enumerate(zip(slots, values, needed)):
        value = value if need else value.detach()
        if loop.skips or slots.index(slot) == place:
            own = None if loop.skips or loop.reset is not None else _argument(loop, seen, given, slot, value)
            found.append(value.clone(memory_format=torch.contiguous_format) if own is None else own)
        else:
            found.append(found[slots.index(slot)])
    return found


def _argument(loop: Loop, seen: Look, given: Sequence[Tensor], slot: int, value: Tensor) -> Tensor | None:
    """The argument that the steps have handed on to this result, if it is one."""
    tape, first = seen.tape, seen.tape.inputs - seen.states
    if first <= slot < tape.inputs and storage_of(tape.tensors[slot]) in tape.written:
        return given[slot].copy_(value) if tape.results[seen.outputs + slot - first] == slot else None
    back = 0
    while first <= slot < tape.inputs:
        earlier = tape.results[seen.outputs + slot - first]
        if earlier == slot or back == loop.remaining - 1:
            return given[slot]
        slot, back = earlier, back + 1
    if slot < len(loop.xs):
        return given[slot].select(loop.dim, back if loop.reverse else -1 - back)
    return given[slot] if slot < first else None


def write_attributes(seen: Look, last: Sequence[Tensor]) -> None:
    """Gives what the step writes the values of the last step."""
    tape = seen.tape
    finals = dict(zip(tape.results[seen.outputs :], last))
    for change in seen.writes:
        leaves, structure = flatten(change.new)
        change.put(unflatten([finals.get(tape.find(leaf), leaf) for leaf in leaves], structure))  # type: ignore[arg-type]

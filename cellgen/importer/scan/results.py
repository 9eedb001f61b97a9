"""Makes what a fused loop computed into what the plain loop returns, in layout and identity."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import CellError
from ..capture.step_trace import Convention, StepTrace
from ..capture.structures import flatten, unflatten
from ..capture.tape import Tape
from ..internals import is_view, storage_of
from ..loops.aliases import View, whole_of
from .loop import ScanLoop
from .partial_gradients import GradientGuard, Result


def check_changed_inputs(loop: ScanLoop, traced: StepTrace, convention: Convention) -> None:
    """Refuses a step that writes to its `x` if the steps of `xs` overlap in memory."""
    for slot in traced.tape.results[traced.outputs - traced.tape.changed_inputs : traced.outputs]:
        if overlaps(loop.xs[slot]):
            message = "the step changes x in place, and the steps of xs share their memory. Pass xs.clone()"
            raise CellError(message, *convention.definition())


def overlaps(tensor: Tensor) -> bool:
    """Whether two of its elements may be at one place in memory."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def unshared(traced: StepTrace, sources: Sequence[Tensor]) -> list[Tensor]:
    """`sources`, with copies of those that the step changes in place, since backward needs their old values."""
    tape, found = traced.tape, list(sources)
    for place in range(tape.inputs) if tape.written else ():
        if storage_of(tape.tensors[place]) in tape.written:
            found[place] = found[place].clone()
    return found


def as_the_loops(
    loop: ScanLoop, traced: StepTrace, given: Sequence[Tensor], values: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The ys and the last values: contiguous, no views, and sharing no memory. `given` are the loop's arguments.

    It also writes those that the step changes in place.
    """
    tape, storages, found = traced.tape, set(), []
    for slot, value in zip(tape.results[: traced.outputs], values):
        found.append(Result(value, slot, None, storage_of(value) in storages or not value.is_contiguous()))
        storages.add(storage_of(value))
    slots, step = tape.results[traced.outputs :], None if loop.skips else -1  # a skip makes a copy of the state
    carries = list(zip(range(tape.inputs - traced.states, tape.inputs), slots))
    changed = {old: given[old] for old, new in carries if old == new and storage_of(tape.tensors[old]) in tape.written}
    for slot, value in zip(slots, values[traced.outputs :]):
        found.append(Result(value, slot, step, True, None if loop.has_flags else changed.pop(slot, None)))
    guard, count = GradientGuard(tape, carries), traced.outputs - tape.changed_inputs
    own = guard.joined(found)
    for slot, value in zip(tape.results[count : traced.outputs], () if loop.skips else own[count:]):
        given[slot].copy_(value)
    last = _last_values(loop, traced, given, own[traced.outputs :])
    for slot, value in {slot: value for slot, value in zip(slots, last) if slot < tape.inputs}.items():
        if is_view(value) and not any(value is one for one in given):  # a step of xs
            guard.watch(value, slot, -1)
    return own[:count], last if loop.skips else _as_views(guard, tape, slots, last)


def _as_views(guard: GradientGuard, tape: Tape, slots: Sequence[int], last: list[Tensor]) -> list[Tensor]:
    """`last`, with a view wherever the step makes one of them a view of another."""
    made = {slot: tape.tensors[slot] for slot in slots if slot >= tape.inputs}
    if len(made) < 2 or len(set(map(storage_of, made.values()))) == len(made):
        return last
    values = {id(tape.tensors[slot]): value for slot, value in zip(slots, last)}
    for slot, like in made.items():
        group = [one for one in made.values() if storage_of(one) == storage_of(like)]
        base = whole_of(sorted(group, key=lambda one: not one.requires_grad), group)
        if base is not None and base is not like and values[id(like)].requires_grad <= values[id(base)].requires_grad:
            values[id(like)] = View(base).like(like, values[id(base)], values[id(like)].requires_grad)
            guard.watch(values[id(like)], slot, -1)
    return [values[id(tape.tensors[slot])] for slot in slots]


def _last_values(loop: ScanLoop, traced: StepTrace, given: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    """Of the states and of the written attributes."""
    found: list[Tensor] = []
    slots = traced.tape.results[traced.outputs :]
    for place, (slot, value) in enumerate(zip(slots, values)):
        if loop.skips or slots.index(slot) == place:
            own = None if loop.has_flags else _argument(loop, traced, given, slot)
            found.append(value if own is None else own)
        else:
            found.append(found[slots.index(slot)])
    if loop.done and loop.skips:  # a row may have had its last real step already, which the watched step repeated
        runs = loop.rest(loop.running()).any(loop.dim)  # type: ignore[arg-type]
        for place in range(traced.states, len(found)):
            watched = traced.tape.tensors[slots[place]]
            found[place] = torch.where(runs.view(-1, *[1] * (watched.dim() - 1)), found[place], watched)
    return found


def _argument(loop: ScanLoop, traced: StepTrace, given: Sequence[Tensor], slot: int) -> Tensor | None:
    """The loop's own argument, if the steps only pass it on to this result. The plain loop returns that very tensor."""
    tape, first = traced.tape, traced.tape.inputs - traced.states
    if first <= slot < tape.inputs and storage_of(tape.tensors[slot]) in tape.written:
        return None
    back = 0
    while first <= slot < tape.inputs:
        earlier = tape.results[traced.outputs + slot - first]
        if earlier == slot or back == loop.remaining - 1:
            return given[slot]
        slot, back = earlier, back + 1
    if slot < len(loop.xs):
        return given[slot].select(loop.dim, back if loop.reverse else -1 - back)
    return given[slot] if slot < first else None


def write_attributes(traced: StepTrace, last: Sequence[Tensor]) -> None:
    """Gives the attributes and variables that the step writes their values after the last step."""
    tape = traced.tape
    finals = dict(zip(tape.results[traced.outputs :], last))
    for change in traced.writes:
        leaves, structure = flatten(change.new)
        change.put(unflatten([finals.get(tape.find(leaf), leaf) for leaf in leaves], structure))  # type: ignore[arg-type]

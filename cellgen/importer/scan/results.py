"""Makes what a fused loop computed into what the plain loop returns, in layout and identity."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import CellError
from ..capture.step_trace import Convention, StepTrace
from ..capture.structures import flatten, unflatten
from ..internals import is_view, storage_of, unsafe_view
from .loop import ScanLoop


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


def outputs(loop: ScanLoop, traced: StepTrace, given: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    """The ys, as from `torch.stack`: contiguous, no views, and sharing no memory. It also writes the changed xs."""
    count, found, storages = traced.outputs - traced.tape.changed_inputs, [], set()
    for slot, value in zip(traced.tape.results[count:], () if loop.skips else values[count:]):
        given[slot].copy_(value)
    for output in values[:count]:
        if storage_of(output) in storages or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        storages.add(storage_of(output))
        # Backward never reads the kernels' outputs, so they need not share a version counter with anything.
        found.append(unsafe_view(output, output.shape) if is_view(output) else output)
    return found


def last_values(loop: ScanLoop, traced: StepTrace, given: Sequence[Tensor], values: Sequence[Tensor]) -> list[Tensor]:
    """The last values of the states and of the written attributes. `given` are the loop's arguments."""
    found: list[Tensor] = []
    slots = traced.tape.results[traced.outputs :]
    for place, (slot, value) in enumerate(zip(slots, values)):
        if loop.skips or slots.index(slot) == place:
            own = None if loop.has_flags else _argument(loop, traced, given, slot, value)
            found.append(value.clone(memory_format=torch.contiguous_format) if own is None else own)
        else:
            found.append(found[slots.index(slot)])
    if loop.done and loop.skips:  # a row may have had its last real step already, which the watched step repeated
        runs = loop.rest(loop.running()).any(loop.dim)  # type: ignore[arg-type]
        for place in range(traced.states, len(found)):
            watched = traced.tape.tensors[slots[place]]
            found[place] = torch.where(runs.view(-1, *[1] * (watched.dim() - 1)), found[place], watched)
    return found


def _argument(loop: ScanLoop, traced: StepTrace, given: Sequence[Tensor], slot: int, value: Tensor) -> Tensor | None:
    """The loop's own argument, if the steps only pass it on to this result. The plain loop returns that very tensor."""
    tape, first = traced.tape, traced.tape.inputs - traced.states
    if first <= slot < tape.inputs and storage_of(tape.tensors[slot]) in tape.written:
        return given[slot].copy_(value) if tape.results[traced.outputs + slot - first] == slot else None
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

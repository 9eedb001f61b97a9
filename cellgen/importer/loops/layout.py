"""Rewrites a step's tape into the form that a cell has: its arguments come first, and each has the batch first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.operators import describe
from ..capture.recording import AppliedFunction, Recording
from ..capture.tape import SIZE, Attach, KeyArgument, Tape

aten = torch.ops.aten

_CONTIGUOUS = (("memory_format", KeyArgument(torch.contiguous_format)),)


class Layout(NamedTuple):
    """The batch axis of each tensor that enters or leaves a step. None stands for one that all rows share."""

    arguments: tuple[int | None, ...]  # the inputs, the statics and the states
    results: tuple[int | None, ...]  # the outputs and the new states
    statics: tuple[int, ...]  # the places of the statics among the tensors from outside
    size: int  # of the batch
    has_totals: bool = False  # whether these are for the part of the step that is left without its `Totals`


def with_rows(tensor: Tensor, axis: int | None, size: int, leading: int = 0) -> Tensor:
    """The tensor with the batch after its `leading` axes."""
    if axis is None:
        return tensor.unsqueeze(leading).expand(*tensor.shape[:leading], size, *tensor.shape[leading:])
    return tensor.movedim(leading + axis, leading) if axis else tensor


def as_written(tensor: Tensor, axis: int | None, leading: int = 0) -> Tensor:
    """Undoes `with_rows`."""
    if axis is None:
        return tensor.squeeze(leading) if tensor.shape[leading] == 1 else tensor.select(leading, 0)
    return tensor.movedim(leading, leading + axis) if axis else tensor


def rearranged(
    recording: Recording,
    arguments: Sequence[Tensor],
    results: Sequence[int],
    layout: Layout,
    outside: Mapping[int, Tensor],
) -> tuple[Tape, list[AppliedFunction]]:
    """A new tape, and its Functions. `outside` has the real tensors, by id, of stand-ins that turned out constant."""
    old = recording.tape
    tape = Tape([with_rows(tensor, axis, layout.size) for tensor, axis in zip(arguments, layout.arguments)])
    for name in ("numbers", "grad", "answers", "asked", "lacks_backward", "methods", "outline"):
        setattr(tape, name, getattr(old, name))

    def note(operator: Any, args: tuple[Any, ...], sizes: Sequence[int], result: Tensor, kwargs: Any = ()) -> int:
        tape.events.append((describe(operator), args, kwargs, (tape.add(result),), False))
        tape.sizes += sizes
        tape.locations += [(None, "")] * recording.detailed
        return tape.add(result)

    for slot, (tensor, axis) in enumerate(zip(arguments, layout.arguments)):
        if axis is None:
            note(aten.select.int, (slot, SIZE, SIZE), (0, 0), tensor)
        elif axis:
            order = [*range(1, axis + 1), 0, *range(axis + 1, tensor.dim())]
            view = note(aten.permute.default, (slot, (SIZE,) * len(order)), order, tensor.detach())
            note(aten.clone.default, (view,), (), tensor, _CONTIGUOUS)

    captured = set(old.captured)
    slots = [
        tape.slot(outside.get(id(tensor), tensor)) if slot in captured or id(tensor) in outside else tape.add(tensor)
        for slot, tensor in enumerate(old.tensors)
    ]

    def moved(items: Sequence[Any]) -> Any:
        return tuple([slots[one] if type(one) is int else moved(one) if type(one) is tuple else one for one in items])

    tape.events += [Attach(*moved(event)) if type(event) is Attach else moved(event) for event in old.events]
    tape.sizes += old.sizes
    tape.locations += old.locations
    tape.literals = {slots[slot] for slot in old.literals}

    made: dict[tuple[int, int | None], int] = {}
    for slot, axis in zip(results, layout.results):
        if (slot, axis) not in made:
            rows, source = with_rows(old.tensors[slot], axis, layout.size), slots[slot]
            if axis is None:
                source = note(aten.expand.default, (source, (SIZE,) * rows.dim()), rows.shape, rows)
            elif axis:
                order = [axis, *range(axis), *range(axis + 1, rows.dim())]
                source = note(aten.permute.default, (source, (SIZE,) * len(order)), order, rows)
            elif source < tape.inputs:  # or it would pass for unchanged, after a write in place
                source = note(aten.clone.default, (source,), (), rows.clone())
            made[slot, axis] = source
    tape.results = tuple([made[pair] for pair in zip(results, layout.results)])
    functions = [
        one._replace(outputs={place: slots[slot] for place, slot in one.outputs.items()}, inputs=moved(one.inputs))
        for one in recording.functions
    ]
    return tape, functions

"""Finds the leaves of a `scan` that all rows share, though their first axis happens to be as long as the batch.

Only what the step does with that axis can tell. A rehearsal shows it. Where there can be none, a real step has to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...errors import CellError
from ...runtime.internals import is_compiling
from .. import internals
from ..capture.effects import running_watch
from ..capture.isolation import isolated
from ..capture.operators import describe
from ..capture.replay import TapeCall, decode
from ..capture.step_trace import Convention, rehearse
from ..capture.structures import arranged, flatten, unflatten
from ..capture.tape import Tape
from ..loops.first_axes import FirstAxes
from ..specialize.weights import Slot
from .loop import ScanLoop, pair_of

Slots = Mapping[int, int]  # by place among the leaves of x, static and the state


def find_shared(loop: ScanLoop) -> None:
    """Sets `loop.shared` and `loop.attributes`, which may take the loop's next step."""
    if internals.RECORDING.problem() is not None:
        return
    x = unflatten([column[loop.time()] for column in loop.columns()], loop.x_structure)
    with contextlib.suppress(CellError, TypeError):  # the real step will say what is wrong
        if not (is_compiling() or internals.is_transformed() or running_watch()):
            return _by_rehearsal(loop, x)
    _by_real_step(loop, x)


def _by_rehearsal(loop: ScanLoop, x: Any) -> None:
    leaves, structure = flatten((x, loop.static, loop.state))
    slots = {place: slot for slot, place in enumerate(_tensors(leaves))}

    def run(tensors: Sequence[Tensor]) -> Any:
        x, static, state = unflatten(
            [tensors[slots[at]] if at in slots else v for at, v in enumerate(leaves)], structure
        )
        return loop.step(state, x, **static)

    def read(result: Any, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Any]:
        return list(_tensors(flatten(pair_of(result))[0]).values()), [], result

    arguments: Any = tuple([(f"input{place}", "input") for place in slots])
    with isolated():
        traced = rehearse(Convention("scan", arguments, run, read, (loop.step,), True), [leaves[at] for at in slots])
    tape, writes = traced.tape, [one for one in traced.writes if isinstance(one.new, Tensor) and len(one.place) == 2]
    calls = [call for call in decode(tape) if type(call) is TapeCall]
    axes = _settle(loop, tape, calls, slots, traced.details, tape.slot, {})
    written = ((change, tape.find(change.new)) for change in writes)
    loop.attributes = [change for change, slot in written if slot is not None and axes.is_batch(slot)]


def _by_real_step(loop: ScanLoop, x: Any) -> None:
    leaves, calls = flatten((x, loop.static, loop.state))[0], loop.calls(1)
    state, x, static = next(calls)  # in which the rows that sit the step out have other numbers
    given = _tensors(flatten((x, static, state))[0])
    kept = {at: one == leaves[at] for at, one in given.items() if getattr(leaves[at], "shape", None) == one.shape}
    with _Calls() as seen:
        slots = {place: seen.slot(leaf) for place, leaf in given.items()}
        loop.result = loop.step(state, x, **static)
    axes = _settle(loop, seen.tape, seen.calls, slots, loop.result, seen.slot, seen.first_axes)
    for place in (place for place, slot in slots.items() if axes.is_shared(slot)):
        if is_compiling() or place not in kept or not _all(kept[place]):
            raise ValueError(
                f"all {loop.batch} sequences share a tensor of shape {list(given[place].shape)}. As the step cannot "
                "be tried beforehand, scan took it for one with a row for each, and changed the rows that lengths, "
                "mask or reset leave out. Give it a first axis of size 1 within a step"
            )
    next(calls, None)  # which takes the result


def _settle(
    loop: ScanLoop, tape: Tape, calls: Sequence[TapeCall], slots: Slots, result: Any, slot_of: Any, firsts: Slots
) -> FirstAxes:
    """Sets `loop.shared`. `slots` are those of the step's arguments."""
    (state, y), inputs = pair_of(result), [*loop.xs, *loop.statics]
    news = _tensors([*inputs, *(arranged(state, flatten(loop.state)[1]) or ())])
    pairs = [(slots[place], slot_of(new)) for place, new in news.items() if place >= len(inputs) and place in slots]
    ys, states = (list(map(slot_of, _tensors(flatten(nest)[0]).values())) for nest in (y, state))
    axes = FirstAxes(tape, calls, loop.batch, [*slots.values()], ys, states, pairs, firsts)
    if axes.misplaced and loop.skips:
        shape = list(tape.tensors[axes.misplaced[0]].shape)
        raise ValueError(f"with lengths or mask, step must return the batch first. In its y of {shape} it comes later")
    used = {*ys, *states, *(slot for call in calls for slot in call.reads())}
    leaves = [*[x[0] for x in loop.columns()], *loop.statics, *flatten(loop.state)[0]]
    # A later step may share an input that this one does not use. It is left alone, unless its padding looks harmful.
    unused = (place for place in range(len(inputs)) if place in slots and slots[place] not in used)
    places = [
        *(at for at, slot in slots.items() if axes.is_shared(slot)),
        *(at for at in unused if _is_tame(inputs[at])),
    ]
    loop.shared = {place: leaves[place].shape for place in places if isinstance(leaves[place], Tensor)}
    return axes


def _tensors(leaves: Sequence[Any]) -> dict[int, Tensor]:
    return {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}


def _is_tame(values: Tensor) -> bool:
    return not is_compiling() and _all(values.isfinite() if values.dtype.to_real().is_floating_point else values >= 0)


def _all(flags: Tensor) -> bool:
    return bool(internals.unwrapped(flags)[0].all())


class _Calls(internals.LocalDispatchMode):
    """Notes operations for their axes alone, so unlike a `Recording` it refuses none."""

    def __init__(self) -> None:
        self.tape, self.calls = Tape(()), list[TapeCall]()
        self.first_axes: dict[int, int] = {}  # by slot. Under `vmap` it is not always axis 0

    def slot(self, tensor: Tensor) -> int:
        plain, axis = internals.unwrapped(tensor)
        self.first_axes[slot := self.tape.add(plain)] = axis
        return slot

    def dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (known := describe(operator)).is_composite and not known.is_special:
            with self:
                return internals.call_composite(operator, *args, **kwargs)
        result = operator(*args, **kwargs)
        given, named = internals.tree_map_only(Tensor, lambda tensor: Slot(self.tape.add(tensor)), (args, kwargs))
        made = tuple([self.tape.add(one) for one in flatten(result)[0] if isinstance(one, Tensor)])
        self.calls.append(TapeCall(known, given, named, made, False, None, ""))
        return result

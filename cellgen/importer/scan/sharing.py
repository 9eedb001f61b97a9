"""Finds the leaves of a `scan` that all rows share, though their first axis happens to be as long as the batch.

Only the axes that the step lines up can tell. A rehearsal shows those. Where there can be none, a real step has to.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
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
from ..capture.structures import flatten, unflatten
from ..capture.tape import Tape
from ..loops.batch_axes import unlike_the_batch
from ..specialize.weights import Slot
from .loop import ScanLoop, pair_of


def find_shared(loop: ScanLoop) -> None:
    """Sets `loop.shared`, which may take the loop's next step."""
    if internals.RECORDING.problem() is not None:
        return
    x = unflatten([column[loop.time()] for column in loop.columns()], loop.x_structure)
    leaves, structure = flatten((x, loop.static, loop.state))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    def run(tensors: Sequence[Tensor]) -> Any:
        given = dict(zip(places, tensors))
        x, static, state = unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        return loop.step(state, x, **static)

    arguments: Any = tuple([(f"input{place}", "input") for place in places])
    convention = Convention("scan", arguments, run, _read, (loop.step,), True)
    with contextlib.suppress(CellError, TypeError):  # the real step will say what is wrong
        if not (is_compiling() or internals.is_transformed() or running_watch()):
            with isolated():
                tape = rehearse(convention, [leaves[place] for place in places]).tape
            calls = [call for call in decode(tape) if type(call) is TapeCall]
            firsts = dict.fromkeys((*range(tape.inputs), *tape.results), 0)
            slots = unlike_the_batch(tape, calls, loop.batch, firsts)
            loop.shared = {places[slot]: leaves[places[slot]].shape for slot in slots}
            return
    _by_real_step(loop, leaves)


def _read(result: Any, _: Sequence[Tensor] = ()) -> tuple[list[Tensor], list[Tensor], None]:
    return [leaf for leaf in flatten(pair_of(result)[::-1])[0] if isinstance(leaf, Tensor)], [], None


def _by_real_step(loop: ScanLoop, leaves: Sequence[Any]) -> None:
    """`leaves` are the step's before any row that sits it out is given other numbers."""
    calls = loop.calls(1)
    state, x, static = next(calls)
    given = {at: leaf for at, leaf in enumerate(flatten((x, static, state))[0]) if isinstance(leaf, Tensor)}
    # Compared now, since the step may change them in place.
    kept = {at: one == leaves[at] for at, one in given.items() if getattr(leaves[at], "shape", None) == one.shape}
    with _Calls(list(given.values())) as seen:
        loop.result = loop.step(state, x, **static)
    seen.tape.results = tuple(map(seen.slot, _read(loop.result)[0]))
    slots = unlike_the_batch(seen.tape, seen.calls, loop.batch, seen.first_axes)
    loop.shared = {place: leaf.shape for place, leaf in given.items() if leaf.dim() and seen.slot(leaf) in slots}
    for place in loop.shared:
        if is_compiling() or place not in kept or not internals.unwrapped(kept[place])[0].all():
            raise ValueError(
                f"all {loop.batch} sequences share a tensor of shape {list(given[place].shape)}. As the "
                "step cannot be traced, scan took it for one with a row for each, and changed the rows that "
                "lengths, mask or reset leave out. Give it a first axis of size 1 within a step"
            )
    next(calls, None)  # which takes the result


class _Calls(internals.LocalDispatchMode):
    """Notes operations for their axes alone, so unlike a `Recording` it refuses none."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tape, self.calls = Tape(()), list[TapeCall]()
        self.first_axes: dict[int, int] = {}  # by slot. Under `vmap` it is not always axis 0
        for tensor in inputs:
            self.slot(tensor)
        self.tape.inputs = len(self.tape.tensors)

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

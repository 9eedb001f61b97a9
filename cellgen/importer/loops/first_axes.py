"""Tells what a step uses a first axis for, where that is as long as the batch.

No import proves the answer, so an axis counts as the batch unless the step plainly uses it as another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..capture.isolation import hint
from ..capture.replay import TapeCall
from ..capture.tape import Tape
from .batch_axes import Axes, Axis, dims_of

Part = tuple[Axis, int | None]  # an axis, and the one entry along it that a value comes from, or None for several


class FirstAxes:
    """`arguments`, `ys` and `states` hold slots, and `pairs` those of each state before and after the step.

    `firsts` has the first axis of a slot, where that is not axis 0.
    """

    def __init__(
        self,
        tape: Tape,
        calls: Sequence[TapeCall],
        batch: int,
        arguments: Sequence[int],
        ys: Sequence[int],
        states: Sequence[int],
        pairs: Sequence[tuple[int, int]],
        firsts: Mapping[int, int],
    ) -> None:
        self._axes = axes = Axes(tape, False)
        self._size, self._firsts = hint(batch), firsts
        worked_along = []  # by each call
        for call in calls:
            start = len(axes.mixed)
            axes.follow(call)
            worked_along.append(axes.mixed[start:])
        for old, new in pairs:
            axes.broadcast(old, new)
        made = {slot for call in calls for slot in call.results}
        given = [slot for slot in range(len(axes.shapes)) if slot in arguments or slot not in made]
        self.misplaced = [slot for slot in ys if self._has_batch_later(slot, given, arguments)]
        ys = [slot for slot in ys if slot not in self.misplaced]
        with_rows = [slot for slot in (*ys, *states) if self._first(slot)]
        largest = sorted(with_rows, key=lambda slot: -len(axes.shapes[slot]))[:1]
        self._batch = {self._first(slot) for slot in (*ys, *largest)} - {None}
        ends = ((slot, axis) for slot in (*arguments, *with_rows) for axis in range(len(axes.shapes[slot])))
        later = [(slot, axis) for slot, axis in ends if axis != firsts.get(slot, 0)]
        self._others = {*map(axes.root, (*later, *axes.contracted)), *self._spread(calls, worked_along)}

    def is_batch(self, slot: int) -> bool:
        return self._first(slot) in self._batch

    def is_shared(self, slot: int) -> bool:
        return bool(self._batch) and self._first(slot) in self._others - self._batch

    def _has_batch_later(self, slot: int, given: Sequence[int], arguments: Sequence[int]) -> bool:
        """Whether a later axis of a result is the rows of an argument, while its first is those of no given tensor."""
        axes, first = self._axes, self._first(slot)
        rows = {self._first(one) for one in arguments if len(axes.shapes[one]) > 1}
        is_later = any(axes.root((slot, axis)) in rows for axis in range(len(axes.shapes[slot])))
        return first is not None and is_later and first not in map(self._first, given)

    def _first(self, slot: int) -> Axis | None:
        axis = self._firsts.get(slot, 0)
        return self._axes.root((slot, axis)) if self._axes.shapes[slot][axis : axis + 1] == (self._size,) else None

    def _spread(self, calls: Sequence[TapeCall], worked_along: Sequence[Sequence[Axis]]) -> set[Axis]:
        """The axes whose entries, or sums, meet one another or the whole batch. In a loop over rows they do not."""
        axes, found, parts = self._axes, set[Axis](), dict[int, set[Part]]()
        for call, along in zip(calls, worked_along):
            name, reads = call.operator.name, call.reads()
            given = set[Part]().union(*[parts.get(slot, ()) for slot in reads if name not in ("stack", "cat")])
            roots = {axes.root((slot, axis)) for slot in reads for axis in range(len(axes.shapes[slot]))}
            for root in {root for root, _ in given}:
                entries = {entry for other, entry in given if other == root} - {None}
                found.update([root] * (len(entries) > 1 or not roots.isdisjoint(self._batch)))
            results = [slot for slot in call.results if slot is not None]
            is_known = bool([*dims_of(call)]) or [axes.shapes[slot] for slot in results] == [()]
            cut = [
                axes.root((slot, axis)) for slot, axis in along if is_known and axes.shapes[slot][axis] == self._size
            ]
            for place, slot in enumerate(results):
                entry = call.args[2] % self._size if name == "select" else place if name == "unbind" else None
                parts[slot] = given | {(root, entry) for root in cut}
        return found

"""Splits fused phases along axes whose entries never meet: heads, Mamba's channels, the columns of a delta rule.

A tile of such an axis is as independent as a row. It stays in a core's cache or a program's registers, and one sequence
can use many threads. Sums across the axis are allowed if the recurrence does not wait for them.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ...ir.buffers import Owner, Per
from ...ir.kernel import Load, Loop, Reduce, Split, Statement, Store, Variable, assigned_by, shape_of, used_by, walk
from ...ir.names import Namer
from ...ir.program import Phase, Product, Program, Rows, Tiling
from ...ir.types import size_of, without_ones
from ...ir.width import ZERO
from .axes import Axes, Axis, Shaped
from .partial_sums import following, lasts, part_at_sums, without_unused

_FEWEST_TAPS = 5
_TYPICAL_EXTENT = 128  # stands for a symbolic one, as the choice of axes is made once for all sizes
_VECTOR, _LEAST_ON_GPU = 16, 8


def split_phases(program: Program, for_gpu: bool, prefix: str) -> Program:
    """The names of the splits start with `prefix`."""
    if for_gpu and _has_stencil(program):
        parts = {part: _with_flat_work_apart(getattr(program, part)) for part in ("before", "loop", "after")}
        program = replace(program, **parts)  # type: ignore[arg-type]
    splitter = _Splitter(program, for_gpu, prefix)
    before = tuple(splitter.outside(program.before))
    loop, tails = splitter.loop()
    after = tuple(splitter.outside([*tails, *program.after]))
    return Program(before, loop, after, program.carries, tuple(splitter.tilings))


def _bulk(shaped: Shaped) -> tuple[int, int]:
    extents = without_ones(shaped.shape)
    return len(extents), math.prod(extent.number or _TYPICAL_EXTENT for extent in extents)


def _has_stencil(program: Program) -> bool:
    """Whether the loop loads one temporary block at several offsets. Such a block is an image, and may be large."""
    statements = (s for phase in program.loop if isinstance(phase, Rows) for s in phase.body)
    loads = (s for s in statements if isinstance(s, Load) and s.buffer.owner is Owner.PROGRAM)
    counts = Counter((s.buffer, s.shape, s.strides) for s in loads if len(without_ones(s.shape)) > 1)
    return max(counts.values(), default=0) >= _FEWEST_TAPS


def _with_flat_work_apart(phases: Sequence[Phase]) -> tuple[Phase, ...]:
    """A stencil's padded copy is flat. In a phase with blocks, one program would hold all of it."""
    found: list[Phase] = []
    for phase in phases:
        if not isinstance(phase, Rows) or any(isinstance(s, Loop) for s in phase.body):
            found.append(phase)
            continue

        def only(stores: Sequence[Statement], body: Sequence[Statement] = phase.body) -> list[Statement]:
            return without_unused([s for s in body if not isinstance(s, Store) or any(s is one for one in stores)])

        groups: dict[bool, list[Statement]] = defaultdict(list)
        for store in (s for s in phase.body if isinstance(s, Store)):
            groups[all(len(shape_of(s)) == 1 for s in only([store]))].append(store)
        found += (replace(phase, body=tuple(only(stores))) for stores in groups.values())
    return tuple(found)


class _Choice:
    """The axes chosen so far to split one phase, all of which its largest value has."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.axes = rows, Axes(rows.body)
        self.largest = max(reversed(self.axes.shaped), key=_bulk)
        self.extents, self.folds = self.axes.extents(), self.axes.folds()
        swept = {getattr(s.axis, "tile", None) for s in rows.body if isinstance(s, Loop)}
        self.mixed = self.axes.mixed() | {a for a, e in self.extents.items() if e.lengths or e in swept}
        self.has_loops = bool(swept or rows.lengths)
        self.groups: list[set[Axis]] = []  # the axes of each split
        self.summed: Axis | None = None

    def candidates(self) -> list[Axis]:
        """Those with no sum across them come first, and then leading ones, or of a matrix the longer side."""
        own = list(self.axes.of(self.largest).values())
        if len(own) == 2:  # splitting the shorter would leave partial sums as large as the matrix
            own.sort(key=lambda axis: -(self.extents[axis].number or _TYPICAL_EXTENT) * (axis in self.folds))
        unmixed = [axis for axis in own if axis not in self.mixed] * (len(own) > 1)
        return sorted(unmixed, key=lambda axis: axis in self.folds)

    def group_of(self, axis: Axis) -> set[Axis]:
        """`axis`, and axes of its extent in work that has nothing to do with it, which can share its tiles."""
        group, taken = {axis}, set().union(*self.groups)
        for other, extent in self.extents.items():
            is_free = other not in self.mixed and other not in self.folds and other not in taken
            if is_free and extent == self.extents[axis] and other not in self.axes.neighbours(group):
                group.add(other)
        return group

    def leads_all(self, group: Collection[Axis]) -> bool:
        """Whether it is the first axis of every value with several, as heads are."""
        firsts = (self.axes.of(one).get(0) for one in self.axes.shaped if len(one.shape) > 1)
        return all(first is None or first in group for first in firsts)

    def is_in_all_large(self, group: Collection[Axis]) -> bool:
        """Whether it is an axis of every value with as many as the largest."""
        return all(self.has(one, group) for one in self.axes.shaped if _bulk(one)[0] == _bulk(self.largest)[0])

    def divides_states(self, group: Collection[Axis]) -> list[bool]:
        """For each access to a state, whether each tile has its own part."""
        accesses = (s for s in walk(self.rows.body) if isinstance(s, Load | Store) and s.buffer.carried)
        return [self.has(s if isinstance(s, Store) else s.target, group) for s in accesses]

    def has(self, shaped: Shaped, group: Collection[Axis]) -> bool:
        return any(axis in group for axis in self.axes.of(shaped).values())

    def after_sums(self, axis: Axis) -> list[Statement] | None:
        """The statements that need the sums across `axis`, or None if they go back to that axis."""
        late = following(self.rows.body, self.folds[axis])
        shaped = (one for s in late for one in (*used_by(s), s if isinstance(s, Store) else getattr(s, "target", s)))
        return None if self.has_loops or any(self.has(one, {axis}) for one in shaped) else late  # type: ignore[arg-type]


class _Splitter:
    def __init__(self, program: Program, for_gpu: bool, prefix: str) -> None:
        self._program, self._for_gpu = program, for_gpu
        self._names = (f"{prefix}{number}" for number in itertools.count())
        self._buffer_name = Namer(taken=(buffer.name for buffer in program.buffers))
        self._read_in_loop = {buffer for phase in program.loop for buffer in phase.reads}
        self._is_heavy = program.multiplies_values or _has_stencil(program)  # then a barrier or a launch costs little
        self.tilings: list[Tiling] = []

    def outside(self, phases: Sequence[Phase]) -> Iterator[Phase]:
        for phase in phases:
            if not isinstance(phase, Rows):
                yield phase
                continue
            for rows in _by_largest_value(phase) if self._for_gpu and self._is_heavy else [phase]:
                choice = self._choose(rows, in_loop=False)
                yield from self._split(choice, self._new_splits(choice, in_loop=False))

    def loop(self) -> tuple[tuple[Phase, ...], list[Rows]]:
        """The loop's phases, and those that add their partial sums after it."""
        phases = self._program.loop
        if self._for_gpu and any(isinstance(phase, Product) for phase in phases):
            return phases, []  # a product needs many rows in a tile, and a large value few
        choices = {id(p): self._choose(p, in_loop=True) for p in phases if isinstance(p, Rows)}
        # Phases with the same tiles pass values on within one thread or program.
        shared: dict[object, tuple[Split, ...]] = {}
        found: dict[int, list[Rows]] = {}
        for key, choice in sorted(choices.items(), key=lambda item: _bulk(item[1].largest), reverse=True):
            extents = tuple(choice.extents[next(iter(group))] for group in choice.groups)
            shared[extents] = shared.get(extents) or self._new_splits(choice, in_loop=True)
            found[key] = self._split(choice, shared[extents])
        tails = [tail for key in choices for tail in found[key][1:]]
        return tuple(found[id(phase)][0] if id(phase) in found else phase for phase in phases), tails

    def _choose(self, rows: Rows, in_loop: bool) -> _Choice:
        choice = _Choice(rows)
        # Threads need only one axis. A program's registers need small tiles, so there one axis stays whole.
        most = _bulk(choice.largest)[0] - 1 if self._for_gpu else int(not choice.has_loops)
        for axis in choice.candidates():
            group, is_summed = choice.group_of(axis), axis in choice.folds
            if len(choice.groups) == most or (is_summed and (choice.summed or not in_loop)):
                break
            if is_summed and not self._may_wait(choice.after_sums(axis)):
                continue
            is_heads = not is_summed and choice.axes.of(choice.largest).get(0) == axis and choice.leads_all(group)
            divided = choice.divides_states(group)
            if not (is_heads or self._is_heavy or any(divided) or choice.is_in_all_large(group)):
                continue  # each tile would repeat most of the work
            if self._for_gpu and not is_heads:
                needs_barrier = len(self._program.loop) > 1 or not all(divided)
                if choice.has_loops or (in_loop and needs_barrier and not self._is_heavy):
                    continue
            choice.groups.append(group)
            choice.summed = axis if is_summed else choice.summed
        return choice

    def _may_wait(self, late: Sequence[Statement] | None) -> bool:
        """Whether these statements can be a phase after the loop."""
        written = [s.buffer for s in late or () if isinstance(s, Store)]
        is_needed = any(not lasts(b) or b.per is Per.SEQUENCE or b in self._read_in_loop for b in written)
        return late is not None and not is_needed

    def _new_splits(self, choice: _Choice, in_loop: bool) -> tuple[Split, ...]:
        own, multiplied = choice.axes.of(choice.largest), choice.axes.in_products()
        splits: list[Split] = []
        for group in choice.groups:
            least = _VECTOR if not multiplied.isdisjoint(group) else 1
            if least == 1 and (own[max(own)] in group or (splits and choice.summed in group)):
                least = _LEAST_ON_GPU if self._for_gpu else _VECTOR
            splits.append(Split(next(self._names), choice.extents[next(iter(group))], least))
        taken = set().union(*choice.groups)
        rest = size_of([choice.largest.shape[place] for place, axis in own.items() if axis not in taken])
        if splits:
            self.tilings.append(Tiling(tuple(splits), ZERO if choice.has_loops else rest, in_loop))
        return tuple(splits)

    def _split(self, choice: _Choice, splits: tuple[Split, ...]) -> list[Rows]:
        """The phase in tiles, and then any that adds its partial sums."""
        if not splits:
            return [choice.rows]
        body: Sequence[Statement] = choice.rows.body
        by_axis, tails = {axis: split for group, split in zip(choice.groups, splits) for axis in group}, []
        if choice.summed:
            sums = choice.folds[choice.summed]
            body, stores, tail = part_at_sums(body, sums, by_axis[choice.summed], self._buffer_name)
            tails.append(replace(choice.rows, body=tuple(tail)))
            for store in stores:
                choice.axes.add(store)
        return [replace(choice.rows, body=choice.axes.in_tiles(body, by_axis), splits=splits), *tails]


def _by_largest_value(rows: Rows) -> list[Rows]:
    """A phase for each shape of the largest value that a store needs, so that no tile repeats another's large work.

    Sums across heads get one more, as they would keep the rest from being split by heads.
    """
    if rows.lengths or any(isinstance(s, Loop) for s in rows.body):
        return [rows]
    largest: dict[Variable, Shaped] = {}
    across: set[Variable] = set()
    groups: dict[object, set[int]] = defaultdict(set)
    for s in rows.body:
        assert not isinstance(s, Loop)
        found = max([s if isinstance(s, Store) else s.target, *(largest[v] for v in used_by(s))], key=_bulk)
        largest |= dict.fromkeys(assigned_by(s), found)
        sums_heads = isinstance(s, Reduce) and -s.axis > 2 and _bulk(s.value)[0] > 2
        across.update(assigned_by(s) * (sums_heads or not across.isdisjoint(used_by(s))))
        if isinstance(s, Store):
            extents = tuple(sorted(map(str, without_ones(found.shape))))
            groups[extents if len(extents) > 2 else (), s.value in across].add(id(s))
    bodies = ([s for s in rows.body if not isinstance(s, Store) or id(s) in own] for own in groups.values())
    return [replace(rows, body=tuple(without_unused(body))) for body in bodies]

"""Copies, conversions, fills and sums around a pass. Many of them share one launch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from operator import add, itemgetter, mul

import torch

from .launch import LaunchContext
from .machines.machine import ANY_INTEGER, Grid, Options, Pointer
from .memory import ONE, Count, Move, Region
from .move_kernels import move
from .products import PassMemory
from .tiles import Card, ceil_div, power_above

_TILE = 4096  # elements


class MoveLaunch:
    """With `any_width`, the kernel gets the moves' widths and pitches at run time, so that it serves every length."""

    def __init__(self, context: LaunchContext, moves: Sequence[Move], finishing: bool, any_width: bool) -> None:
        regions, card = context.buffers.regions, context.card
        groups: dict[Hashable, list[Move]] = {}
        for one in moves:
            how, dtypes = _constants(one, card, any_width), [regions[name].dtype for name in _regions_of(one, regions)]
            groups.setdefault((repr(how), *dtypes), []).append(one)  # as text, -0.0 is not 0.0
        moves, bounds = list(chain(*groups.values())), pairwise(accumulate(map(len, groups.values()), initial=0))
        hows = [(*_constants(moves[first], card, any_width), first, stop) for first, stop in bounds]
        self._constants = tuple(word for how in hows for word in how[:3]), tuple(how[3:] for how in hows)
        self._moves, self._finishing, self._most_programs = moves, finishing, 1 if card.coarse else 2 * card.processors
        counts = [[m.rows, m.first, m.sheets, m.sheet_strides[0], *m.strides, m.sheet_strides[1]] for m in moves]
        for one, own in zip(moves if any_width else (), counts):
            own += Count("one", one.width), Count("one", one.pitch)
        self._numbers = len(counts[0])
        sizes, self._scales = zip(*chain.from_iterable(counts))
        self._sizes = itemgetter(*sizes)
        names = [name for one in moves for name in _regions_of(one, regions)]
        offsets = chain.from_iterable((one.source_offset, one.target_offset, 0) for one in moves)
        self._offsets = [offset * regions[name].dtype.itemsize for name, offset in zip(names, offsets)]
        self._addresses = itemgetter(*names)
        pointers = tuple(Pointer(regions[name].dtype, aligned=False) for name in names)
        numbers = (ANY_INTEGER,) * len(sizes)
        failed = Pointer(torch.int32, aligned=False) if finishing else None
        self._launch = context.machine.prepare(move, [pointers, numbers, 0, 0, failed, *self._constants], Options(8))

    def fit(self, sizes: Mapping[str, int]) -> tuple[Grid, tuple[int, ...]] | None:
        """The grid and the moves' counts for a block, or None if there is nothing to move."""
        outermost, most = sizes["last block" if self._finishing else "first block"], 0
        numbers = list(map(mul, self._sizes(sizes), self._scales))
        for one, rows in zip(self._moves, range(0, len(numbers), self._numbers)):
            if not (outermost or one.every_block):
                numbers[rows] = 0
            elif one.kind != "poison":
                most = max(most, numbers[rows] * numbers[rows + 2] * one.width)
        if not most and not (self._finishing and outermost):
            return None
        return (max(1, min(self._most_programs, ceil_div(most, _TILE))), len(self._moves), 1), tuple(numbers)

    def run(self, memory: PassMemory, fitted: tuple[Grid, tuple[int, ...]]) -> None:
        (grid, numbers), values = fitted, memory.values
        failed = values["failed"] if self._finishing else None
        addresses = tuple(map(add, self._addresses(values), self._offsets))
        self._launch(grid, (addresses, numbers, values["slots"], values["all rows"], failed, *self._constants))


def move_launches(context: LaunchContext, moves: Sequence[Move], finishing: bool, any_width: bool) -> list[MoveLaunch]:
    """The fewest launches that make these moves. A launch's arguments must fit in 4 KiB."""
    moves, most = [one for one in moves if one.width], 40 if any_width else 48
    return [
        MoveLaunch(context, moves[start : start + most], finishing, any_width) for start in range(0, len(moves), most)
    ]


def _constants(one: Move, card: Card, any_width: bool) -> tuple[object, ...]:
    """The compile-time arguments of `move_kernels.move_one`."""
    unit = "columns" if one.strides[1] == ONE else "rows" if one.strides[0] == ONE else ""
    widest = _TILE if card.coarse else 64 if unit == "rows" or one.kind == "total" else 256
    columns = widest if any_width and not card.coarse else min(widest, power_above(one.width))
    rows = max(16, _TILE // columns) if card.coarse else _TILE // columns
    if one.rows.size == "one":
        rows = min(rows, power_above(one.rows.scale))
    elif card.coarse:
        rows = min(rows, 64)
    order = one.order if one.order in ("", "reversed") else "table"
    width, pitch = (0, 0) if any_width else (one.width, one.pitch)
    return one.kind, order, unit, width, pitch, one.fill, rows, columns


def _regions_of(one: Move, regions: Mapping[str, Region]) -> tuple[str, str, str]:
    return one.source, one.target, one.order if one.order in regions else "arena"

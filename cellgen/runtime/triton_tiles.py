"""Chooses tile sizes from the widths and the card. None depends on the steps, the batch or the forest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from .triton_program import Dot, Program, Span, Stage

_SMALLEST_DOT = 16  # each side of a tensor-core instruction
_WARP_GROUP_ROWS = 64  # Hopper's wide instructions need this many rows of weights
_COMFORTABLE_BYTES = 100 * 1024  # of weights per program; more programs with less each finish a step sooner
_SPARE_BYTES = 6 * 1024  # of shared memory, for reductions and changes of layout
_LARGEST_TENSOR = 1 << 20  # elements; Triton's limit
_COARSE_COLUMNS = 512


class Card(NamedTuple):
    """What a device offers to one dtype."""

    name: str
    processors: int  # programs that are sure to run at the same time
    shared_bytes: int  # for one program
    itemsize: int
    precision: str  # of `tl.dot`
    tensor_cores: bool
    coarse: bool = False  # an operation costs the same at any size, as in the interpreter


class Tiles(NamedTuple):
    """The compile-time choices for one kernel."""

    rows: int  # per tile
    columns: int  # per tile and gate, at most
    whole_rows: int  # per tile of a stage that reduces over features
    warps: int
    team: int  # programs that share the same rows
    resident: bool = False  # each program keeps its tile of the weights in shared memory

    def form(self, program: Program) -> str:
        if program.barriers and self.team > 1:
            return "split by columns"
        alone = any(stage.dots or stage.whole_rows for stage in program.loop) or program.barriers
        return "split by rows" if alone else "a thread per column"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@cache
def stage_tiles(stage: Stage, card: Card) -> Tiles:
    """For a stage launched alone."""
    if stage.whole_rows:
        warps = _warps_for_rows([stage])
        rows = _rows_in_registers([stage], warps, card)
        return Tiles(rows, 0, rows, warps, 1)
    if card.coarse:
        rows, columns, warps = 64, _COARSE_COLUMNS, 4
    elif stage.dots:
        rows, warps = 32 if card.tensor_cores else 16, 4
        room = _columns_in_registers([stage], 2 * rows)  # the pipelined sum takes half
        columns = min(_streamed_columns(stage.dots), room)
    else:
        columns, warps = min(128, max(_block(span, 128) for span in stage.spans) if stage.spans else 16), 4
        rows = _power_below(max(1, min(4, 48 // max(1, len(stage.segments))))) * 128 // columns
    return Tiles(rows, columns, 1, warps, _tile_count([stage], columns))


@cache
def persistent_tiles(program: Program, card: Card, directions: int, tree: bool) -> Sequence[Tiles]:
    """A few ways to run the whole loop in one launch, the most promising first."""
    stages = program.loop
    dots = [dot for stage in stages for dot in stage.dots]
    processors = max(1, card.processors // directions)
    if not dots:
        return [_without_products(program, card, processors, tree)]

    def candidate(rows: int, columns: int, resident: bool, team: int | None = None) -> Tiles:
        height = max(dot.gates * _block(dot.span, columns) for dot in dots)
        warps = max(_warps_for_rows(stages), 4 if height == _WARP_GROUP_ROWS and card.tensor_cores else 8)
        team = team or _tile_count(stages, columns)
        whole_rows = min(_rows_in_registers(stages, warps, card), _power_above(ceil_div(rows, team)))
        return Tiles(rows, columns, whole_rows, warps, team, resident)

    def fits(tiles: Tiles) -> bool:
        return tiles.team <= processors and _shared_bytes(dots, tiles, card) <= card.shared_bytes

    found: list[Tiles] = []
    if card.tensor_cores:
        alone = candidate(_SMALLEST_DOT, max(_power_above(s.width) for s in _tiled_spans(stages)), resident=True)
        if not tree and alone.team == 1 and alone.columns * max(dot.gates for dot in dots) <= 512 and fits(alone):
            found.append(alone)
        shared = [candidate(_SMALLEST_DOT, columns, resident=True) for columns in (128, 64, 32, 16)]
        shared = [tiles for tiles in shared if fits(tiles)]
        roomy = [
            tiles
            for tiles in shared
            if tiles.columns * max(dot.gates for dot in dots) <= _WARP_GROUP_ROWS
            and tiles.columns <= _columns_in_registers(stages, tiles.rows)
            and _weight_bytes(dots, tiles, card) <= _COMFORTABLE_BYTES
        ]
        if shared:
            best = roomy[0] if roomy else shared[-1]
            found += filter(fits, (best, candidate(2 * _SMALLEST_DOT, best.columns, resident=True)))
    columns = min(_streamed_columns(dots), _columns_in_registers(stages, _SMALLEST_DOT))
    if card.coarse:
        widest = max(span.width for span in _tiled_spans(stages))
        columns = max(columns, min(_COARSE_COLUMNS, _power_above(widest // processors)))
    weights = sum(dot.gates * dot.span.width * dot.depth for dot in dots)
    if not found and not tree and weights <= 4096:
        found.append(candidate(_SMALLEST_DOT, columns, resident=False, team=1))
    streamed = candidate(_SMALLEST_DOT, columns, resident=False, team=min(processors, _tile_count(stages, columns)))
    return list(dict.fromkeys([*found[:2], streamed]))


@cache
def constants(stages: tuple[Stage, ...], tiles: Tiles, card: Card) -> Mapping[str, object]:
    """The kernels' compile-time arguments, by name."""
    values: dict[str, object] = {
        "ROWS": tiles.rows,
        "WHOLE_ROWS": tiles.whole_rows,
        "RESIDENT": tiles.resident,
        "PRECISION": card.precision,
    }
    for stage in stages:
        for span in stage.spans:
            values[f"BLOCK{span.number}"] = (
                _power_above(span.width) if stage.whole_rows else _block(span, tiles.columns)
            )
        if not stage.whole_rows:
            values[f"TILES{stage.number}"] = _tile_count([stage], tiles.columns)
        for dot in stage.dots:
            values[f"SLAB{dot.number}"], values[f"SPLIT{dot.number}"] = _slab(dot, tiles, card)
    return values


def _without_products(program: Program, card: Card, processors: int, tree: bool) -> Tiles:
    stages = program.loop
    if any(stage.whole_rows for stage in stages):
        warps = _warps_for_rows(stages)
        rows = _rows_in_registers(stages, warps, card) if tree or card.coarse else 1
        return Tiles(rows, _COARSE_COLUMNS if card.coarse else 32 * warps, rows, warps, 1)
    rows, columns = (16, _COARSE_COLUMNS) if card.coarse else (4 if tree else 1, 128)
    team = _tile_count(stages, columns)
    if program.barriers:  # columns feed one another: one program per row avoids the barriers, but not in a forest
        team = min(team, processors) if tree else 1
    return Tiles(rows, columns, 1, 4, team)


def _streamed_columns(dots: Sequence[Dot]) -> int:
    """Long sums into few columns take narrow tiles, whose warps split the sum."""
    if all(dot.depth >= 2 * dot.gates * dot.span.width for dot in dots):
        return _SMALLEST_DOT
    return max(_SMALLEST_DOT, _WARP_GROUP_ROWS // max(dot.gates for dot in dots))


def _slab(dot: Dot, tiles: Tiles, card: Card) -> tuple[int, int]:
    """How many terms of the sum one `tl.dot` takes, and between how many warps they are split."""
    if not card.tensor_cores:
        return _SMALLEST_DOT, 1
    height = dot.gates * _block(dot.span, tiles.columns)
    # Without the split, every warp would repeat the same few instructions on a tile this small.
    split = tiles.warps if height < _SMALLEST_DOT * tiles.warps and dot.depth >= _SMALLEST_DOT * tiles.warps else 1
    if tiles.resident:
        slab = 16 * 32 * tiles.warps // tiles.rows  # 16 values of the operand per thread
    else:
        slab = (
            _LARGEST_TENSOR // max(height, tiles.rows)
            if card.coarse
            else 16384 // ((height + tiles.rows) * card.itemsize)
        )
    least = _SMALLEST_DOT * split
    slab = max(least, min(_power_below(slab), _power_above(dot.depth)))
    while slab > least and -dot.depth % slab > dot.depth // 8 and (tiles.resident or not card.coarse):
        slab //= 2  # padding costs shared memory and time
    return slab, split


def _weight_bytes(dots: Iterable[Dot], tiles: Tiles, card: Card) -> int:
    total = 0
    for dot in dots:
        slab, _ = _slab(dot, tiles, card)
        total += dot.gates * _block(dot.span, tiles.columns) * ceil_div(dot.depth, slab) * slab
    return total * card.itemsize


def _shared_bytes(dots: Sequence[Dot], tiles: Tiles, card: Card) -> int:
    """An estimate, to avoid compiling what cannot fit. The compiled kernel has the last word."""
    operand = max(_slab(dot, tiles, card)[0] for dot in dots) * tiles.rows * card.itemsize
    return _weight_bytes(dots, tiles, card) + operand + _SPARE_BYTES


def _row_volume(stages: Iterable[Stage]) -> int:
    return max((sum(map(_power_above, stage.segments)) for stage in stages if stage.whole_rows), default=0)


def _warps_for_rows(stages: Iterable[Stage]) -> int:
    volume = _row_volume(stages)
    return 4 if volume <= 128 * 48 else 8 if volume <= 256 * 384 else 16


def _rows_in_registers(stages: Iterable[Stage], warps: int, card: Card) -> int:
    if card.coarse:
        return max(1, min(64, _power_below(_LARGEST_TENSOR // max(1, _row_volume(stages)))))
    values_per_thread = 48 if card.itemsize < 8 else 24
    return min(16, _power_below(32 * warps * values_per_thread // max(1, _row_volume(stages))))


def _columns_in_registers(stages: Iterable[Stage], rows: int) -> int:
    """The widest tile whose pointwise work four warps can hold."""
    segments = max([1, *(len(stage.segments) for stage in stages if not stage.whole_rows)])
    return max(_SMALLEST_DOT, _power_below(128 * 128 // (segments * rows)))


def _tiled_spans(stages: Iterable[Stage]) -> list[Span]:
    return [span for stage in stages if not stage.whole_rows for span in stage.spans]


def _block(span: Span, columns: int) -> int:
    return max(_SMALLEST_DOT, min(columns, _power_above(span.width // span.groups)))


def _tile_count(stages: Iterable[Stage], columns: int) -> int:
    counts = (span.groups * ceil_div(span.width // span.groups, _block(span, columns)) for span in _tiled_spans(stages))
    return max([1, *counts])


def _power_above(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


def _power_below(number: int) -> int:
    return 1 << max(1, number).bit_length() - 1

"""The compile-time choices for a kernel, and what they cost in registers and shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .program import SizedDot, SizedProgram, SizedSpan, SizedStage, SizedSweep

SMALLEST_DOT = 16  # the rows of weights, and the terms, of a tensor-core instruction
WARP_GROUP_ROWS = 64  # Hopper's wide instructions need this many rows of weights
COARSE_COLUMNS = 512
NARROW_COLUMNS = 4  # up to this width, each thread takes a row
_SPARE_BYTES = 6 * 1024  # of shared memory, for reductions and changes of layout
_LARGEST_TENSOR = 1 << 20  # elements; Triton's limit
_LIVE_BLOCKS = 8  # about how many values of the largest shape a stage has at once
_SWEEP_REGISTERS = 128  # per thread, for all the values of a tile of positions
_FEWEST_POSITIONS = 4  # a tile that would hold fewer gets more warps and fewer rows
_OPERAND_REGISTERS = 96  # per thread, for an operand's loads in flight
_VECTOR_REGISTERS = 40  # per thread, for vectors of weights that stay in registers across waves
_PREFETCH_REGISTERS = 80  # per thread, for the loads of the waves to come
_PREFETCH_STATEMENTS = 640  # a thread's work that lasts as long as a trip to memory


class Card(NamedTuple):
    """What a device offers to one dtype."""

    name: str
    processors: int  # programs that are sure to run at the same time
    shared_bytes: int  # for one program
    itemsize: int
    precision: str  # of products: "ieee", "tf32", or "split" for float32 as three pieces of bfloat16
    tensor_cores: bool
    coarse: bool = False  # tiles should be large, as an interpreted operation costs the same at any size
    positions: int = 256  # the most positions of a length in one tile
    prefetch: int = 16  # the most waves whose loads are made together

    @property
    def value_precision(self) -> str:
        """Values are float32 in a 16-bit layer too, and TF32 keeps more of them than its products of weights do."""
        return "tf32" if self.itemsize == 2 else self.precision

    @property
    def factor_bytes(self) -> int:
        """The bytes of shared memory that one number of a product's operand takes."""
        return 6 if self.precision == "split" else self.itemsize


class Tiles(NamedTuple):
    """A kernel's tile sizes and options. For a whole loop, this is a persistent schedule."""

    rows: int  # per tile
    columns: int  # per tile and gate, at most
    whole_rows: int  # per tile of a stage that reduces over features
    warps: int
    team: int  # programs that share the same rows
    resident: bool = False  # each program keeps its tile of the weights in shared memory
    parts: int = 1  # split-K: programs that share the terms of a product, where the stage allows it
    pipelined: bool = False  # each program has one tile of each stage for all waves, so it can work ahead
    library: bool = False  # torch has done the products

    def alone(self, stages: Sequence[SizedStage]) -> bool:
        """Whether one program has whole rows, in tiles of one shape."""
        same_rows = self.rows == self.whole_rows or not any(stage.whole_rows for stage in stages)
        return self.pipelined and self.team == 1 and same_rows and not any(stage.blocks for stage in stages)

    def barriers(self, program: SizedProgram) -> int:
        """The grid barriers in each wave."""
        return (program.barriers + program.further_barriers * (self.parts > 1)) * (self.team > 1 or not program.slotted)

    def form(self, program: SizedProgram) -> str:
        if self.team > 1 and self.barriers(program):
            return "split by columns"
        if self.columns <= NARROW_COLUMNS:
            return "a thread per sequence"
        by_rows = any(stage.dots or stage.whole_rows for stage in program.loop) or program.barriers
        by_tiles = any(stage.split_tiles for stage in program.loop)
        return "split by rows" if by_rows else "a program per tile of the state" if by_tiles else "a thread per column"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


def power_below(number: int) -> int:
    return 1 << max(1, number).bit_length() - 1


def stage_tiles(stage: SizedStage, card: Card, rows: int = 0, library: bool = False) -> Tiles:
    """The tiles of a stage that has a launch of its own. `rows` overrides the height of its products' tiles."""
    if stage.whole_rows or stage.split_tiles:
        warps = warps_for_rows([stage])
        rows = rows_in_registers([stage], warps, card)
        return Tiles(rows, 0, rows, warps, stage.split_tiles or 1)
    if columns := narrow_columns([stage]):
        rows, warps = 128, 4
    elif card.coarse:
        rows, columns, warps = 64, COARSE_COLUMNS, 4
    elif stage.dots and not library:
        rows, warps = (rows, 8) if rows else (32 if card.tensor_cores else 16, 4)
        most_columns = columns_in_registers([stage], 2 * rows, warps)  # the pipelined sum takes half
        tall = max(SMALLEST_DOT, 2 * WARP_GROUP_ROWS // max(dot.gates for dot in stage.dots))
        columns = min(tall if warps == 8 else streamed_columns(stage.dots), most_columns)
    else:
        columns, warps = min(128, max(block(span, 128) for span in stage.spans) if stage.spans else 16), 4
        rows = power_below(max(1, min(4, 48 // max(1, len(stage.segments))))) * 128 // columns
    return Tiles(rows, columns, 1, warps, tile_count([stage], columns), library=library)


def constants(stages: Sequence[SizedStage], tiles: Tiles, card: Card) -> dict[str, object]:
    """The kernels' compile-time arguments, by name."""
    alone = tiles.alone(stages)
    values: dict[str, object] = {
        "ROWS": tiles.rows,
        "WHOLE_ROWS": tiles.whole_rows,
        "RESIDENT": tiles.resident,
        "PIPELINED": tiles.pipelined,
        "ALONE": alone,
        "PINNED": tiles.pipelined and _vector_registers(stages, tiles) <= _VECTOR_REGISTERS,
        "PREFETCH": _prefetched_waves(stages, tiles, card),
        "LIBRARY": tiles.library,
        "PRECISION": card.precision,
        "VALUE_PRECISION": card.value_precision,
    }
    for stage in stages:
        for span in stage.spans:
            whole = max(_least_block(tiles.columns) if alone else 1, power_above(span.width))
            values[f"BLOCK{span.number}"] = (
                whole if stage.whole_rows or stage.split_tiles else block(span, tiles.columns)
            )
        for sweep in stage.sweeps:
            rows = tiles.whole_rows if stage.whole_rows else tiles.rows
            values[f"BLOCK{sweep.number}"] = positions(sweep, rows, tiles.warps, card)
        values[f"TILES{stage.number}"] = tile_count([stage], tiles.columns, tiles.parts)
        values[f"PARTS{stage.number}"] = parts_of(stage, tiles.parts)
        for dot in stage.dots:
            slab, split = _slab(dot, stages, tiles, card)
            ahead = max(1, _OPERAND_REGISTERS * 4 * 32 * tiles.warps // (slab * tiles.rows * card.factor_bytes))
            values |= {f"SLAB{dot.number}": slab, f"SPLIT{dot.number}": split, f"AHEAD{dot.number}": ahead}
    return values


def positions(sweep: SizedSweep, rows: int, warps: int, card: Card) -> int:
    """The positions in one tile of a sweep. They never depend on the length, which is not compiled in."""
    largest = position_volume(sweep)
    total = sum(volume_of(shape) * count for shape, count in sweep.values)
    live = min(max(total // largest, _LIVE_BLOCKS // 2), _LIVE_BLOCKS) * (2 if card.itemsize == 8 else 1)
    numbers = _LARGEST_TENSOR // _LIVE_BLOCKS if card.coarse else 32 * warps * _SWEEP_REGISTERS // live
    return min(power_below(numbers // (rows * largest)), card.positions * (1 if sweep.own else 16))


def position_volume(sweep: SizedSweep) -> int:
    return max(volume_of(shape) for shape, _ in sweep.values)


def volume_of(shape: Sequence[int]) -> int:
    return math.prod(map(power_above, shape))


def parts_of(stage: SizedStage, parts: int) -> int:
    """The split-K factor of a stage: `parts` if its sums are long enough to gain from it, and else 1."""
    long = all(dot.depth % parts == 0 and dot.depth >= parts * max(dot.span.width // 4, 16) for dot in stage.dots)
    return parts if stage.divisible and long else 1


def terms(dot: SizedDot, stages: Sequence[SizedStage], tiles: Tiles) -> int:
    """How many terms of each sum one program adds."""
    return dot.depth // next(parts_of(stage, tiles.parts) for stage in stages if dot in stage.dots)


def height(dot: SizedDot, columns: int) -> int:
    """The rows of weights in a tile."""
    return dot.gates * block(dot.span, columns)


def streamed_columns(dots: Sequence[SizedDot]) -> int:
    """Long sums into few columns take narrow tiles, whose warps split the sum."""
    if all(dot.depth >= 2 * dot.gates * dot.span.width for dot in dots):
        return SMALLEST_DOT
    return max(SMALLEST_DOT, WARP_GROUP_ROWS // max(dot.gates for dot in dots))


def shared_bytes(stages: Sequence[SizedStage], tiles: Tiles, card: Card) -> int:
    """Estimates the shared memory with resident weights, to avoid compiling what cannot fit."""
    weights = operand = 0
    for dot in (dot for stage in stages for dot in stage.dots):
        slab, _ = _slab(dot, stages, tiles, card)
        slabs = dot.segments if dot.segments and tiles.alone(stages) else ceil_div(terms(dot, stages, tiles), slab)
        weights += height(dot, tiles.columns) * slabs * slab
        operand = max(operand, slab * tiles.rows)
    return (weights + operand) * card.factor_bytes + _SPARE_BYTES


def _slab(dot: SizedDot, stages: Sequence[SizedStage], tiles: Tiles, card: Card) -> tuple[int, int]:
    """How many terms of the sum one `tl.dot` takes, and between how many warps they are split."""
    if dot.segments and tiles.resident and tiles.alone(stages):
        return max(SMALLEST_DOT, power_above(dot.depth // dot.segments)), 1
    if not card.tensor_cores:
        return SMALLEST_DOT, 1
    tall, depth = height(dot, tiles.columns), terms(dot, stages, tiles)
    # Without the split, every warp would repeat the same few instructions on a tile this small.
    small = tall * ceil_div(tiles.rows, 32) < SMALLEST_DOT * tiles.warps and tiles.rows <= 32
    split = tiles.warps if small and depth >= SMALLEST_DOT * tiles.warps else 1
    if tiles.resident:
        slab = min(1024, 32 * 1024 // (tiles.rows * card.factor_bytes))
        slab = min(slab, 512 * tiles.warps // tiles.rows) if card.precision == "split" else slab
    elif card.coarse:
        slab = _LARGEST_TENSOR // max(tall, tiles.rows)
    else:
        slab = (32768 if tiles.rows > 32 else 16384) // ((tall + tiles.rows) * card.factor_bytes)
    least = SMALLEST_DOT * split
    slab = max(least, min(power_below(slab), power_above(depth)))
    while slab > least and -depth % slab > depth // 8 and (tiles.resident or not card.coarse):
        slab //= 2  # padding costs shared memory and time
    return slab, split


def _prefetched_waves(stages: Sequence[SizedStage], tiles: Tiles, card: Card) -> int:
    """Enough waves that their work hides a trip to memory, as far as their loads fit in registers."""
    if card.coarse or any(stage.sweeps for stage in stages):
        return 1
    registers = statements = 0
    for stage in stages:
        widest = max((power_above(span.width) for span in stage.spans), default=1)
        held = max(map(volume_of, stage.blocks), default=widest if stage.whole_rows else min(widest, tiles.columns))
        per_thread = ceil_div(tiles.rows * held, 32 * tiles.warps)
        registers += stage.loads * per_thread * (2 if card.itemsize == 8 else 1)
        statements += stage.statements * per_thread
    most = min(_PREFETCH_REGISTERS // max(1, registers), _PREFETCH_STATEMENTS // max(1, statements))
    return min(card.prefetch, power_below(most))


def _vector_registers(stages: Iterable[SizedStage], tiles: Tiles) -> int:
    """The registers that vectors of weights take in a thread, which holds a few columns even of a narrow tile."""
    threads = 32 * tiles.warps
    return sum(
        max(power_above(width) // threads, min(4, tiles.whole_rows))
        if stage.whole_rows or stage.split_tiles
        else min(4, tiles.rows)
        for stage in stages
        for width in stage.vectors
    )


def _row_volume(stages: Iterable[SizedStage]) -> int:
    """How many numbers of one row a program holds, in the stages that cannot be tiled by columns."""

    def volume(stage: SizedStage) -> int:
        swept = (min(_FEWEST_POSITIONS * position_volume(sweep), 1024) for sweep in stage.sweeps)
        largest = max((*map(volume_of, stage.blocks), *swept), default=0)
        return max(sum(map(power_above, stage.segments)), _LIVE_BLOCKS * largest)

    return max((volume(stage) for stage in stages if stage.whole_rows or stage.split_tiles), default=0)


def warps_for_rows(stages: Sequence[SizedStage]) -> int:
    volume = _row_volume(stages)
    if all(stage.split_tiles and not stage.sweeps for stage in stages):  # one warp sums with no shared memory
        largest = max((volume_of(shape) for stage in stages for shape in stage.blocks), default=1)
        return max(1, largest // 256) if largest <= 1024 else 8 if largest <= 16384 else 16
    return 4 if volume <= 128 * 48 else 8 if volume <= 256 * 384 else 16


def rows_in_registers(stages: Iterable[SizedStage], warps: int, card: Card, values_per_thread: int = 48) -> int:
    if card.coarse:
        return max(1, min(64, power_below(_LARGEST_TENSOR // max(1, _row_volume(stages)))))
    values = values_per_thread // (2 if card.itemsize == 8 else 1)
    return min(16, power_below(32 * warps * values // max(1, _row_volume(stages))))


def columns_in_registers(stages: Iterable[SizedStage], rows: int, warps: int = 4) -> int:
    """The widest tile whose pointwise work the warps can hold."""
    segments = max([1, *(len(stage.segments) for stage in stages if not stage.whole_rows)])
    return max(SMALLEST_DOT, power_below(32 * warps * 128 // (segments * rows)))


def tiled_spans(stages: Iterable[SizedStage]) -> list[SizedSpan]:
    return [span for stage in stages if not stage.whole_rows and not stage.split_tiles for span in stage.spans]


def narrow_columns(stages: Sequence[SizedStage]) -> int:
    """The columns of a tile if all values are a few numbers in a row, and else 0."""
    if any(stage.dots or stage.blocks or stage.sweeps or stage.split_tiles for stage in stages):
        return 0
    widest = power_above(max([1, *(span.width for stage in stages for span in stage.spans)]))
    return widest if widest <= NARROW_COLUMNS else 0


def _least_block(columns: int) -> int:
    return 1 if columns <= NARROW_COLUMNS else SMALLEST_DOT


def block(span: SizedSpan, columns: int) -> int:
    return min(columns, max(_least_block(columns), power_above(span.width // span.groups)))


def tile_count(stages: Sequence[SizedStage], columns: int, parts: int = 1) -> int:
    counts = (
        parts_of(stage, parts) * span.groups * ceil_div(span.width // span.groups, block(span, columns))
        for stage in stages
        for span in tiled_spans([stage])
    )
    return max([1, *counts, *(stage.split_tiles for stage in stages)])

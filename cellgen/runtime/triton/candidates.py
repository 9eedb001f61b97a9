"""Lists the schedules that are worth trying for a loop, from its widths, the card and a rough batch size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from .program import SizedProgram, SizedStage
from .tiles import (
    COARSE_COLUMNS,
    SMALLEST_DOT,
    WARP_GROUP_ROWS,
    Card,
    Tiles,
    ceil_div,
    columns_in_registers,
    height,
    narrow_columns,
    parts_of,
    position_volume,
    positions,
    power_above,
    power_below,
    rows_in_registers,
    shared_bytes,
    streamed_columns,
    terms,
    tile_count,
    tiled_spans,
    volume_of,
    warps_for_rows,
)

_WARP = 32
_WIDEST_ALONE = 2048
_WORTH_A_BARRIER = 16384  # numbers of one value in a row, which one program would be slow to work through
_LARGE_BATCH = 64  # from here on, a step's products can fill the card by themselves

# Rough costs in clock cycles. They only decide which candidates are tried, and in which order.
_BARRIER, _TRIP, _EXCHANGE = 2000, 700, 500
_L2_BYTES, _SHARED_BYTES, _TENSOR_PRODUCTS = 40, 128, 2048  # per cycle and processor
_USUAL_LENGTH = 64  # stands for any `Length`, so that a new one compiles no new kernels


class Stepwise(NamedTuple):
    """The schedule with a launch for each stage of each wave."""

    rows: int = 0  # in a product's tile; 0 for the default
    library: bool = False  # torch does the products


Schedule = Stepwise | Tiles


def describe(schedule: Schedule, program: SizedProgram) -> str:
    if isinstance(schedule, Stepwise):
        return "step" + f", {schedule.rows} rows" * bool(schedule.rows) + ", library products" * schedule.library
    details = [schedule.form(program), f"{schedule.rows} x {schedule.columns} tiles"]
    details += [f"sums in {schedule.parts} parts"] * (schedule.parts > 1) + ["resident"] * schedule.resident
    return ", ".join(["persistent", *details])


def stepwise_schedules(program: SizedProgram, card: Card, batch: int) -> list[Stepwise]:
    """The default comes first, as the tuner compares the others with it."""
    dots = [dot for stage in program.loop for dot in stage.dots]
    found = [Stepwise()]
    if dots and batch >= _LARGE_BATCH:
        if card.tensor_cores:
            found.append(Stepwise(rows=64 if batch <= 256 else 128))
        if all(
            dot.groups == 1 and (card.itemsize > 2 or not program.buffers[dot.operand.buffer].exact) for dot in dots
        ):
            found.append(Stepwise(library=True))
    return found


@lru_cache(maxsize=256)
def persistent_schedules(program: SizedProgram, card: Card, directions: int, batch: int = 0) -> Sequence[Tiles]:
    """The cheapest by estimate comes first. Without a `batch`, they suit any batch size."""
    stages, processors = program.loop, max(1, card.processors // directions)
    if not any(stage.dots for stage in stages):
        return [_without_products(program, card, processors)]

    def cost(tiles: Tiles) -> float:
        return _cycles(program, tiles, card, processors, batch or SMALLEST_DOT)

    resident = sorted(_resident(program, card, processors, batch), key=cost) if card.tensor_cores else []
    unlike = {(tiles.rows, tiles.parts > 1, tiles.team == 1, tiles.warps): tiles for tiles in reversed(resident)}
    found = sorted(unlike.values(), key=cost)[: 3 if batch else 2]
    return found if found and batch and program.slotted else [*found[:2], _streamed(program, card, processors)]


def _tiles(
    stages: Sequence[SizedStage], card: Card, rows: int, columns: int, team: int, parts: int, pipelined: bool
) -> Tiles:
    """The result is pipelined only if `pipelined` asks for it and each program's tiles fit its registers."""
    tallest = max(height(dot, columns) for stage in stages for dot in stage.dots)
    one_group = tallest == WARP_GROUP_ROWS and card.tensor_cores and rows <= 32 and card.precision != "split"
    share = power_above(ceil_div(rows, team))
    # Triton moves a row with fewer numbers than threads through shared memory again and again, which doubles a wave.
    widths = [power_above(span.width) for stage in stages if stage.whole_rows for span in stage.spans]
    short_rows = card.tensor_cores and bool(widths) and share * max(widths) < 8 * _WARP
    warps = max(warps_for_rows(stages), 4 if one_group or short_rows else 8)
    rows_fit = share <= rows_in_registers(stages, warps, card, 192) or not any(stage.whole_rows for stage in stages)
    pipelined = pipelined and rows_fit and tile_count(stages, columns, parts) <= team
    whole_rows = share if pipelined else min(share, rows_in_registers(stages, warps, card))
    return Tiles(rows, columns, whole_rows, warps, team, parts=parts, pipelined=pipelined)


def _resident(program: SizedProgram, card: Card, processors: int, batch: int) -> Iterator[Tiles]:
    stages, slotted = program.loop, program.slotted
    dots = [dot for stage in stages for dot in stage.dots]
    widest = max(SMALLEST_DOT, *(power_above(span.width // span.groups) for span in tiled_spans(stages)))
    narrowest = 8 if all(dot.gates > 1 for dot in dots) else SMALLEST_DOT
    all_columns = [columns for columns in (8, 16, 32, 64, 128, 256, 512) if narrowest <= columns <= widest]
    all_parts = [parts for parts in (1, 2, 3, 4, 8) if parts == 1 or any(parts_of(s, parts) > 1 for s in stages)]
    for rows, columns, parts in itertools.product((8, 16, 32, 64), all_columns, all_parts):
        team = tile_count(stages, columns, parts)
        usual = (16, 32) if not slotted else (8,) if team == 1 else (16,)
        if team > processors or (team == 1 and columns < SMALLEST_DOT):
            continue
        if rows not in usual and not (slotted and rows <= batch):
            continue
        teams = dict.fromkeys((team, _with_a_program_per_row(stages, team, rows, processors)))
        forms = (False,) if not slotted else (True, False) if batch else (True,)
        for team, pipelined in itertools.product(teams, forms):
            tiles = _tiles(stages, card, rows, columns, team, parts, pipelined)._replace(resident=True)
            sums = sum(height(dot, columns) for dot in dots) * rows * (2 if card.precision == "split" else 1)
            in_registers = columns <= columns_in_registers(stages, rows, tiles.warps) and sums <= 64 * 32 * tiles.warps
            if in_registers and shared_bytes(stages, tiles, card) <= card.shared_bytes:
                yield tiles


def _streamed(program: SizedProgram, card: Card, processors: int) -> Tiles:
    stages, slotted = program.loop, program.slotted
    dots = [dot for stage in stages for dot in stage.dots]
    columns = min(streamed_columns(dots), columns_in_registers(stages, SMALLEST_DOT))
    if card.coarse:
        widest = max(span.width for span in tiled_spans(stages))
        columns = max(columns, min(COARSE_COLUMNS, power_above(widest // processors)))
    few_weights = slotted and not card.tensor_cores and sum(d.gates * d.span.width * d.depth for d in dots) <= 4096
    team = 1 if few_weights else min(processors, tile_count(stages, columns))
    team = _with_a_program_per_row(stages, team, SMALLEST_DOT, processors)
    return _tiles(stages, card, SMALLEST_DOT, columns, team, 1, pipelined=slotted)


def _with_a_program_per_row(stages: Sequence[SizedStage], team: int, rows: int, processors: int) -> int:
    """Enlarges a team whose stages loop along a length. That work pays even for programs with no product's tile."""
    return max(team, min(rows, power_below(processors))) if any(stage.sweeps for stage in stages) else team


def _without_products(program: SizedProgram, card: Card, processors: int) -> Tiles:
    stages = program.loop
    if program.slotted and (columns := narrow_columns(stages)):  # one warp, since each step waits for the last
        return Tiles(_WARP, columns, _WARP, 1, 1, pipelined=tile_count(stages, columns) <= 1)
    whole = any(stage.whole_rows for stage in stages)
    warps = warps_for_rows(stages)
    if whole or any(stage.split_tiles for stage in stages):
        rows = rows_in_registers(stages, warps, card) if card.coarse or not program.slotted else 1
    else:
        rows = 16 if card.coarse else 1 if program.slotted else 4
    columns = COARSE_COLUMNS if card.coarse else 32 * warps
    team = tile_count(stages, columns)
    if not program.slotted:
        return Tiles(rows, columns, rows, warps, 1 if whole else min(team, processors) if program.barriers else team)
    if program.barriers and any(s.split_tiles * _largest(s) >= _WORTH_A_BARRIER for s in stages):
        team = min(team, processors)
    elif whole or program.barriers:  # columns feed one another, and one program per row avoids the barriers
        widest = power_above(max([SMALLEST_DOT, *(span.width for span in tiled_spans(stages))]))
        team, columns = 1, widest if widest <= _WIDEST_ALONE else columns
    return Tiles(rows, columns, rows, warps, team, pipelined=tile_count(stages, columns) <= team)


def _largest(stage: SizedStage) -> int:
    return max(map(volume_of, stage.blocks), default=0)


def _cycles(program: SizedProgram, tiles: Tiles, card: Card, processors: int, batch: int) -> float:
    """Estimates the clock cycles of one wave."""
    stages, work = program.loop, 0.0
    alone = tiles.alone(stages)
    for stage in stages:
        work += 0 if alone else _TRIP * (1 if tiles.pipelined else 2)
        for dot in stage.dots:
            depth, tall = terms(dot, stages, tiles), height(dot, tiles.columns)
            work += (
                tiles.rows * depth * card.factor_bytes / _L2_BYTES + tall * depth * card.factor_bytes / _SHARED_BYTES
            )
            work += tall * depth * tiles.rows * (6 if card.precision == "split" else 1) / _TENSOR_PRODUCTS
            work += _EXCHANGE * (tall < SMALLEST_DOT * tiles.warps)
            work += tall * tiles.rows * 4 / _L2_BYTES + 100 * (parts_of(stage, tiles.parts) - 1)
        if stage.whole_rows:
            swept = _USUAL_LENGTH * sum(map(position_volume, stage.sweeps))
            trips = sum(
                ceil_div(_USUAL_LENGTH, positions(s, tiles.whole_rows, tiles.warps, card)) for s in stage.sweeps
            )
            work += (_TRIP + _EXCHANGE) * trips * ceil_div(tiles.rows, tiles.team * tiles.whole_rows)
            work += (sum(stage.segments) + swept) * ceil_div(tiles.rows, tiles.team) / 16
        else:
            work += len(stage.segments) * tiles.rows * tiles.columns / 16
    turns = ceil_div(ceil_div(batch, tiles.rows), processors // tiles.team)
    waiting = tiles.barriers(program) * (_BARRIER + 4 * tiles.team)
    return turns * (work + waiting) if tiles.pipelined else turns * work + waiting

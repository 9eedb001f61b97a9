"""Launches stages: over all rows, wave by wave, or the whole loop at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from inspect import signature
from itertools import pairwise
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .triton_layout import aligned
from .triton_machine import Grid, Options
from .triton_program import Kernel, Stage
from .triton_tiles import Tiles, ceil_div, constants, stage_tiles
from .triton_workspace import Workspace, exact_dtype

GAVE_UP = 1 << 62  # a barrier's counter after a program has stopped waiting; the kernels use the same number
_COUNTER_STRIDE = 16  # a cache line for each team's counter, as in the kernels
_GRID_ROWS = 65535  # CUDA's limit on the second axis


class Outcome(NamedTuple):
    """What a run of the loop leaves besides its buffers."""

    sums: list[tuple[Stage, Tensor]]
    counters: Tensor | None = None

    def barriers_held(self) -> Tensor | None:
        return None if self.counters is None else self.counters.max() < GAVE_UP


class StageLaunch:
    """One stage, ready to run on any range of rows."""

    def __init__(self, space: Workspace, stage: Stage, most_rows: int) -> None:
        card = space.machine.card(space.job.dtype)
        self._tiles = tiles = stage_tiles(stage, card)
        self._directions = space.directions
        most_lanes = max(1, 8 * card.processors // tiles.team) if stage.sums else _GRID_ROWS
        self._lanes = max(1, min(most_lanes, ceil_div(most_rows, tiles.rows)))
        values = _values(space, [stage], tiles, self._lanes) | {"wave": 0, "first": 0, "count": 0, "share": 0}
        arguments = _arguments(stage.kernel, space, values)
        self._launch = space.machine.prepare(stage.kernel, arguments, Options(tiles.warps))
        self._fixed = arguments[4:]
        self.sums = _sums([stage], values)

    def __call__(self, wave: int, first: int, count: int) -> None:
        if count:
            share = _share(count, self._lanes, self._tiles.rows)
            grid = (self._tiles.team, ceil_div(count, share), self._directions)
            self._launch(grid, (wave, first, count, share, *self._fixed))

    def identity(self) -> tuple[object, ...]:
        given = ((value.data_ptr(), value.dtype) if isinstance(value, Tensor) else value for value in self._fixed)
        return (self._tiles, self._directions, self._lanes, *given)


def run_everywhere(space: Workspace, stage: Stage) -> None:
    """A stage before or after the loop."""
    if space.unwanted.issuperset(stage.writes):
        return
    count = space.layout.bounds(stage.edges)[-1]
    launch = StageLaunch(space, stage, count)
    launch(0, 0, count)
    for _, sums in launch.sums:
        space.add_sums(stage.sum_runs, sums)


def run_steps(space: Workspace, waves: range) -> Outcome:
    """A launch per stage and wave."""
    program, layout = space.program, space.layout
    bounds = [layout.bounds(stage.edges) for stage in program.loop]
    launches = [StageLaunch(space, stage, _widest_wave(space, stage.edges)) for stage in program.loop]

    def launch_all() -> None:
        for wave in reversed(waves) if program.backward else waves:
            for launch, starts in zip(launches, bounds):
                launch(wave, starts[wave], starts[wave + 1] - starts[wave])

    if len(waves) == 1:
        launch_all()
    else:
        kernels = [(stage.kernel.fn, launch.identity()) for stage, launch in zip(program.loop, launches)]
        space.machine.repeat((waves, layout.starts, layout.edge_starts, *kernels), launch_all)
    return Outcome([sums for launch in launches for sums in launch.sums])


def run_persistent(space: Workspace, waves: range, tiles: Tiles) -> Outcome:
    """One launch. The grid is (members of a team, teams, directions), and each team takes a share of the rows."""
    program, layout, device = space.program, space.layout, space.job.device
    processors = space.machine.card(space.job.dtype).processors
    rows = max(1, _widest_wave(space, edges=False))
    meet = program.barriers > 0 and (space.tree or tiles.team > 1)
    # Programs that meet must all be running, and one per processor is all that is certain.
    most_teams = processors // (tiles.team * space.directions) if meet or tiles.resident else _GRID_ROWS
    if any(stage.sums for stage in program.loop):
        most_teams = min(most_teams, 8 * processors)
    most_teams, unit = max(1, most_teams), tiles.rows
    if ceil_div(rows, most_teams) < unit and any(stage.whole_rows for stage in program.loop):
        unit = min(unit, tiles.whole_rows * tiles.team)  # spare processors take rows that would wait their turn
    share = _share(rows, most_teams, unit)
    grid: Grid = (tiles.team, ceil_div(rows, share), space.directions)
    counters = torch.zeros(grid[1] * grid[2], _COUNTER_STRIDE, dtype=torch.int64, device=device) if meet else None
    values = _values(space, program.loop, tiles, grid[0] * grid[1]) | {
        "first_wave": waves.start,
        "waves": len(waves),
        "share": share,
        "starts": layout.device_bounds(False, device),
        "edge_starts": layout.device_bounds(True, device) if any(s.edges for s in program.loop) else None,
        "counters": counters,
        "patience": space.machine.patience,
    }
    arguments = _arguments(program.persistent, space, values)
    space.machine.prepare(program.persistent, arguments, Options(tiles.warps, cooperative=meet))(grid, arguments)
    return Outcome(_sums(program.loop, values), counters)


def _share(rows: int, programs: int, tile: int) -> int:
    return ceil_div(ceil_div(rows, programs), tile) * tile


def _widest_wave(space: Workspace, edges: bool) -> int:
    if not space.tree:
        return space.layout.slots
    starts = space.layout.bounds(edges)
    return max((stop - start for start, stop in pairwise(starts)), default=0)


def _values(space: Workspace, stages: Sequence[Stage], tiles: Tiles, lanes: int) -> dict[str, object]:
    job, layout = space.job, space.layout
    values: dict[str, object] = {
        **space.program.constants,
        **constants(tuple(stages), tiles, space.machine.card(job.dtype)),
        **layout.tables,
        "FLOAT": tl.float64 if job.dtype == torch.float64 else tl.float32,
        "live": None if layout.live is None else aligned(layout.live).view(torch.int8),
        "rows": layout.starts[-1],
        "slots": layout.slots,
        "lanes": lanes,
    }
    for stage in stages:
        for dot in stage.dots:
            values[f"weight{dot.number}"] = space.kernel_weight(dot)
        if stage.sums:
            shape = (space.directions, lanes, sum(target.width for target in stage.sum_runs))
            values[f"sums{stage.number}"] = torch.zeros(shape, dtype=exact_dtype(job), device=job.device)
    return values


def _sums(stages: Sequence[Stage], values: dict[str, object]) -> list[tuple[Stage, Tensor]]:
    found = ((stage, values.get(f"sums{stage.number}")) for stage in stages)
    return [(stage, sums) for stage, sums in found if isinstance(sums, Tensor)]


def _arguments(kernel: Kernel, space: Workspace, values: dict[str, object]) -> list[object]:
    return [space[name.removesuffix("_ptr")] if name.endswith("_ptr") else values[name] for name in _names(kernel.fn)]


@cache
def _names(function: Kernel) -> tuple[str, ...]:
    return tuple(signature(function).parameters)

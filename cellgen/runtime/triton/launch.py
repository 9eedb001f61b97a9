"""Launches stages: over all rows of a block, wave by wave, or the whole loop at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from inspect import signature
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton.language as tl

from .buffers import Buffers
from .candidates import Stepwise
from .machines.machine import Grid, Launcher, Machine, Options, Pointer
from .product_kernel import multiply_matrices
from .products import PassMemory, multiply
from .program import Kernel, SizedBatchedProduct, SizedColumns, SizedDot, SizedProgram, SizedStage
from .tiles import SMALLEST_DOT, Card, Tiles, ceil_div, constants, power_above, stage_tiles

_GRID_ROWS = 65535  # CUDA's limit on the second axis
_LONGEST_SUM = 256  # tiles that one program adds up; a longer running sum would drift
_SIZES = ("slots", "lanes", "first_wave", "last_wave", "origin", "ragged", "patience")


class LaunchContext(NamedTuple):
    """What all the launches of a plan share."""

    program: SizedProgram
    machine: Machine
    card: Card
    dtype: torch.dtype
    directions: int
    any_count: int  # kernels count rows in as many bits as this number needs
    buffers: Buffers
    fixed: dict[Hashable, Any]  # the kernel arguments that are the same in every call; `bind` adds to it

    def bind(
        self, kernel: Kernel, stages: Sequence[SizedStage], tiles: Tiles, own: Sequence[str], cooperative: bool = False
    ) -> tuple[Launcher, Callable[[Mapping[Hashable, Any]], tuple[Any, ...]]]:
        """Compiles `kernel`. Returns its launcher, and a getter of its arguments after the leading ones in `own`."""
        known: dict[str, object] = {f"PARTS{stage.number}": 1 for stage in self.program.loop}
        known |= {**self.program.constants, **constants(stages, tiles, self.card)}
        known["FLOAT"] = tl.float64 if self.dtype == torch.float64 else tl.float32
        dots = {dot.number: dot for stage in stages for dot in stage.dots}
        examples: list[object] = [self.any_count] * len(own)
        keys: list[Hashable] = []
        for name in _names(kernel.fn)[len(own) :]:
            region = None if name[0].isupper() or name in _SIZES else self._region(name, dots, tiles, cooperative)
            if region is not None:
                key: Hashable = region
                examples.append(Pointer(self.buffers.regions[region].dtype))
            elif name in _SIZES:
                key = name
                examples.append(self.any_count)
            else:
                value = known[name] if name[0].isupper() else None
                key = f"{name}={value!r}"  # every launch hashes it, and a string remembers its hash
                examples.append(self.fixed.setdefault(key, value))
            keys.append(key)
        return self.machine.prepare(kernel, examples, Options(tiles.warps, cooperative)), itemgetter(*keys)

    def _region(self, name: str, dots: Mapping[int, SizedDot], tiles: Tiles, cooperative: bool) -> str | None:
        buffers = self.buffers
        if name.endswith("_ptr"):
            return name[:-4] if buffers.exists(name[:-4]) else None
        if name.startswith("weight"):
            return buffers.kernel_weight(dots[int(name.removeprefix("weight"))])
        if name.startswith("held"):
            return buffers.library_result(dots[int(name.removeprefix("held"))]) if tiles.library else None
        if name == "counters":
            return buffers.counters() if cooperative else None
        # A dense call runs the same kernel as a ragged one, and does not read these.
        return name if name in buffers.regions else "arena" if name in ("starts", "lengths", "dense_rows") else None


class StageLaunch:
    """One stage, ready to run on any range of rows."""

    def __init__(self, context: LaunchContext, stage: SizedStage, schedule: Stepwise) -> None:
        self.stage, self._directions, self._processors = stage, context.directions, context.card.processors
        self._tiles = stage_tiles(stage, context.card, schedule.rows, schedule.library and bool(stage.dots))
        own = "wave", "first", "count", "share"
        self._launch, self.arguments = context.bind(stage.kernel, [stage], self._tiles, own)

    def lanes(self, rows: int) -> int:
        """How many programs divide the rows. A stage that sums gradients gets few, as each needs partial sums."""
        tiles = ceil_div(rows, self._tiles.rows)
        if not self.stage.sums:
            return max(1, min(_GRID_ROWS, tiles))
        busy = self._processors * (8 if self.stage.whole_rows else 32) // self._tiles.warps
        enough = max(busy // (self._tiles.team * self._directions), ceil_div(tiles, _LONGEST_SUM))
        return max(1, min(_GRID_ROWS, tiles, enough))

    def spread(self, count: int) -> tuple[Grid, int]:
        """The grid, and each lane's share of the rows."""
        share = _share(count, self.lanes(count), self._tiles.rows)
        return (self._tiles.team, ceil_div(count, share), self._directions), share

    def fit(self, sizes: Mapping[str, int]) -> tuple[Grid, int, int] | None:
        count = sizes["edges" if self.stage.edges else "rows"]
        return (*self.spread(count), count) if count else None

    def run(self, memory: PassMemory, fitted: tuple[Grid, int, int]) -> None:
        grid, share, count = fitted
        self._launch(grid, (0, 0, count, share, *self.arguments(memory.values)))

    def run_wave(self, wave: int, first: int, count: int, arguments: Sequence[object]) -> None:
        grid, share = self.spread(count)
        self._launch(grid, (wave, first, count, share, *arguments))


class BatchedLaunch:
    """A product of two values, for all rows of a block."""

    def __init__(self, context: LaunchContext, phase: SizedBatchedProduct) -> None:
        (_, left, _), (_, right, _) = sides = phase.left, phase.right
        self._names, regions = (phase.result, *[side[0].buffer for side in sides]), context.buffers.regions
        pitch, *pitches = (regions[name].pitch // context.directions for name in self._names)
        batch, sizes = tuple(map(max, left[-3::-1], right[-3::-1])) or (1,), (*left[-2:], right[-1])
        steps = [
            (columns.offset, own, *strides[-2:], *[s * (n > 1) for n, s in zip(shape[-3::-1], strides[-3::-1])], 0)
            for (columns, shape, strides), own in zip(sides, pitches)
        ]
        most = (256, 256, 256) if context.card.coarse else (64, 32, 64)
        tile = [min(limit, max(SMALLEST_DOT, power_above(size))) for size, limit in zip(sizes, most)]
        kinds = context.card.value_precision, tl.float64 if context.dtype == torch.float64 else tl.float32
        self._fixed = pitch, *steps, batch, *sizes, *tile, *kinds
        self._programs = context.directions * math.prod((*batch, *map(ceil_div, sizes[::2], tile[::2])))
        pointers = [Pointer(regions[name].dtype) for name in self._names]
        self._launch = context.machine.prepare(multiply_matrices, [*pointers, *self._fixed], Options(4))

    def fit(self, sizes: Mapping[str, int]) -> Grid | None:
        return (count, 1, 1) if (count := sizes["rows"] * self._programs) else None

    def run(self, memory: PassMemory, grid: Grid) -> None:
        self._launch(grid, (*[memory.values[name] for name in self._names], *self._fixed))


class StepLoop:
    """A launch per stage and wave."""

    def __init__(self, context: LaunchContext, schedule: Stepwise) -> None:
        self._program, self._machine = context.program, context.machine
        self._library = schedule.library and context.machine.computes
        self._launches = [StageLaunch(context, stage, schedule) for stage in context.program.loop]
        for dot in (dot for stage in context.program.loop for dot in stage.dots):
            context.buffers.exists(dot.operand.buffer)

    def teams(self, sizes: Mapping[str, int]) -> int:
        return 0

    def fit(self, sizes: Mapping[str, int]) -> range:
        return range(sizes["first_wave"], sizes["last_wave"])

    def run(self, memory: PassMemory, waves: range) -> None:
        values = memory.values
        order, origin = values["order"], values["origin"]
        arguments = [launch.arguments(values) for launch in self._launches]

        def launch_all() -> None:
            for wave in reversed(waves) if self._program.backward else waves:
                for launch, own in zip(self._launches, arguments):
                    starts = order.edge_starts if launch.stage.edges else order.starts
                    if count := starts[wave + 1] - starts[wave]:
                        for dot in launch.stage.dots if self._library else ():
                            self._multiply(memory, dot, wave, starts[wave] - origin, count)
                        launch.run_wave(wave, starts[wave] - origin, count, own)

        # A captured product would go on using cuBLAS's workspace, which torch frees with any graph of the same stream.
        if len(waves) > 1 and order.regular and not self._library:
            self._machine.repeat((self, waves, order.slots, *arguments), launch_all)
        else:
            launch_all()

    def _multiply(self, memory: PassMemory, dot: SizedDot, wave: int, first: int, count: int) -> None:
        operand, width = self._program.buffers[dot.operand.buffer], dot.stop - dot.start
        if operand.slots:
            first = (wave + (operand.role == "carry" and self._program.backward)) % 2 * memory.values["slots"]
        weight = memory.matrix(f"weight{dot.number}", width, dot.depth)
        result = SizedColumns(f"held{dot.number}", 0, width)
        multiply(memory.rows(dot.operand, first, count).to(weight.dtype), weight.mT, memory.rows(result, 0, count))


class PersistentLoop:
    """One launch. The grid is (members of a team, teams, directions), and each team takes a share of the rows."""

    def __init__(self, context: LaunchContext, tiles: Tiles) -> None:
        program, self._tiles, self._directions = context.program, tiles, context.directions
        self._whole_rows = any(stage.whole_rows for stage in program.loop)
        meet = tiles.barriers(program) > 0
        # Programs that share a barrier must run at once, which is certain only with one per processor.
        limit = context.card.processors // (tiles.team * context.directions) if meet or tiles.resident else _GRID_ROWS
        self._most_teams = max(1, limit)
        self._launch, self._arguments = context.bind(program.persistent, program.loop, tiles, ("share",), meet)

    def teams(self, sizes: Mapping[str, int]) -> int:
        return self._spread(sizes)[0] * self._directions

    def fit(self, sizes: Mapping[str, int]) -> tuple[Grid, int] | None:
        teams, share = self._spread(sizes)
        return ((self._tiles.team, teams, self._directions), share) if sizes["rows"] else None

    def run(self, memory: PassMemory, fitted: tuple[Grid, int]) -> None:
        grid, share = fitted
        self._launch(grid, (share, *self._arguments(memory.values)))

    def _spread(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        tiles, rows = self._tiles, max(1, sizes["widest wave"])
        unit = tiles.rows
        if not tiles.pipelined and self._whole_rows and ceil_div(rows, self._most_teams) < unit:
            unit = min(unit, tiles.whole_rows * tiles.team)  # spare processors take rows that would wait their turn
        share = _share(rows, self._most_teams, unit)
        return ceil_div(rows, share), share


def _share(rows: int, programs: int, tile: int) -> int:
    return ceil_div(ceil_div(rows, programs), tile) * tile


@lru_cache(maxsize=1024)
def _names(function: Kernel) -> tuple[str, ...]:
    return tuple(signature(function).parameters)

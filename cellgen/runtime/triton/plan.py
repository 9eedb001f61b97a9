"""Plans a pass's memory and launches once, so that a call only allocates, adds up addresses and launches."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from operator import add, itemgetter
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .buffers import Buffers
from .candidates import Schedule, Stepwise, describe
from .launch import BatchedLaunch, LaunchContext, PersistentLoop, StageLaunch, StepLoop
from .machines.machine import ANY_INTEGER, MemoryRange
from .memory import ARENA, SAVED, place
from .products import BlockProduct, BlockSequenceGradient, BlockWeightGradient, PassMemory
from .program import SizedBatchedProduct, SizedPhase, SizedProduct, SizedStage, SizedWeightGradient
from .request import PLAIN, PassRequest, stride_kind
from .tiles import ceil_div, parts_of
from .transfers import move_launches

# Each block of steps costs a few launches, so a pass has only one until its temporaries are worth saving.
ONE_BLOCK_BYTES = 64 << 20
_BLOCKS = 8
_SHAPES_KEPT = 64


class _Step(Protocol):
    def fit(self, sizes: Any) -> Any:
        """What `run` needs that depends only on a block's sizes, or None if the block gives it nothing to do."""

    def run(self, memory: PassMemory, fitted: Any, /) -> None: ...


class _PlannedBlock(NamedTuple):
    values: dict[Hashable, Any]
    offsets: list[int]  # of each inner region in its tensor
    work: list[tuple[_Step, Any]]  # each step with the result of its `fit`


class Plan:
    """One plan serves every request with the same `PassRequest.variant`, at any sizes."""

    def __init__(self, request: PassRequest, schedule: Schedule) -> None:
        program, job, machine = request.program, request.job, request.machine
        self.description = describe(schedule, program)
        self._backward, self._directions = program.backward, len(job.reverse)
        parts = 1 if isinstance(schedule, Stepwise) else schedule.parts
        buffers = Buffers(request, {name: parts_of(stage, parts) for stage in program.loop for name in stage.writes})
        self._fixed: dict[Hashable, Any] = {"patience": machine.patience}
        kind = request.card, job.dtype, self._directions, ANY_INTEGER if request.has_many_rows else 0
        context = LaunchContext(program, machine, *kind, buffers, self._fixed)
        loop = StepLoop(context, schedule) if isinstance(schedule, Stepwise) else PersistentLoop(context, schedule)
        work = [*_outside(context, program.before), loop, *_outside(context, program.after)]
        self._count_teams = loop.teams
        self._summing = [step for step in work if isinstance(step, StageLaunch) and step.stage.sums]
        any_width = bool(job.cell.lengths)
        before = move_launches(context, buffers.before, finishing=False, any_width=any_width)
        after = move_launches(context, buffers.after, finishing=True, any_width=any_width)
        self._steps: list[_Step] = [*before, *work, *after]
        self._regions = regions = buffers.regions
        # These regions lie at an offset in their tensors. All others start where their tensors do.
        self._inner = {name: r for name, r in regions.items() if r.tensor <= SAVED or r.all_blocks}
        self._names = list(self._inner | regions)
        self._fixed |= dict.fromkeys([*regions, "order"])  # so that a call's copy does not have to grow
        self._bases = itemgetter(*(regions[name].tensor for name in self._names))
        in_blocks = (r for r in regions.values() if r.tensor == ARENA and r.rows.size == "block capacity")
        # Edges reach across blocks, so a forest has only one.
        self._row_bytes = program.slotted * sum(region.pitch * region.dtype.itemsize for region in in_blocks)
        # A row with products of values is many steps. Small blocks would cost dozens of launches, on an idle card.
        has_long_rows = any(isinstance(phase, SizedBatchedProduct) for phase in (*program.before, *program.after))
        self._one_block_bytes = ONE_BLOCK_BYTES * (32 if has_long_rows else 1)
        self._strided = [i for i, t in enumerate(request.given) if t is not None and stride_kind(t) != PLAIN]
        self._shapes: dict[Hashable, tuple[int, list[_PlannedBlock]]] = {}

    def run(self, request: PassRequest, zeroed: bool = False) -> list[Tensor | None]:
        machine, device, order = request.machine, request.job.device, request.order
        strides = tuple((0, *request.given[place].stride())[-2:] for place in self._strided)  # type: ignore[union-attr]
        shape = order.starts, order.edge_starts, order.slots, request.job.rows, strides
        arena_bytes, blocks = self._shapes.get(shape) or self._measure(request, strides, shape)
        results = request.new_results()
        if zeroed:
            results = [None if result is None else result.zero_() for result in results]
        arena = machine.allocate(arena_bytes, device)
        tensors = [arena, request.saved, *machine.alarms, *request.given, *results, *order.tables.values()]
        bases = self._bases([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
        memory = PassMemory(tensors, self._regions, self._directions)
        for block in blocks:
            memory.values = values = block.values.copy()
            addresses = *map(add, bases, block.offsets), *bases[len(block.offsets) :]
            values.update(zip(self._names, addresses), order=order)
            if machine.watches:
                machine.watch(list(self._watched(tensors, values)))
            for step, fitted in block.work:
                step.run(memory, fitted)
        return results

    def _measure(
        self, request: PassRequest, strides: Sequence[Sequence[int]], shape: Hashable
    ) -> tuple[int, list[_PlannedBlock]]:
        job, order = request.job, request.order
        starts, forest = order.starts, order.kind == "forest"
        bounds = self._bounds(starts)
        capacity = max(starts[stop] - starts[start] for start, stop in bounds)
        sizes = {
            "one": 1,
            "all rows": job.rows,
            "all edges": job.edges,
            "edges": job.edges,
            "slots": order.slots,
            "leaves": starts[1] if forest else 0,
            "widest wave": _widest(starts) if forest else order.slots,
            "widest edges": _widest(order.edge_starts),
            "block capacity": capacity,
            "last copy": order.waves % 2 * order.slots,
            "ragged": int("starts" in order.tables),
            "lanes": max([1, *(step.lanes(capacity) for step in self._summing)]),
        }
        sizes["teams"] = self._count_teams(sizes)
        for index, (down, across) in zip(self._strided, strides):
            sizes |= {f"row stride {index}": down, f"column stride {index}": across}
        offsets, arena_bytes = place(self._inner, sizes)
        blocks = []
        for number, (start, stop) in enumerate(reversed(bounds) if self._backward else bounds):
            origin = starts[start]
            own = sizes | {"first_wave": start, "last_wave": stop, "origin": origin, "rows": starts[stop] - origin}
            own |= {"first block": number == 0, "last block": number == len(bounds) - 1}
            shifts = (origin * r.pitch * r.dtype.itemsize * r.all_blocks for r in self._inner.values())
            shifted = list(map(add, offsets, shifts)) if origin else offsets
            work = [(step, fitted) for step in self._steps if (fitted := step.fit(own)) is not None]
            blocks.append(_PlannedBlock(self._fixed | own, shifted, work))
        if len(self._shapes) >= _SHAPES_KEPT:
            self._shapes.clear()
        self._shapes[shape] = arena_bytes, blocks
        return arena_bytes, blocks

    def _bounds(self, starts: Sequence[int]) -> list[tuple[int, int]]:
        """Cuts the waves into blocks with about equal numbers of rows."""
        waves, rows = len(starts) - 1, starts[-1]
        if rows * self._row_bytes <= self._one_block_bytes or waves < 2:
            return [(0, waves)]
        cuts = (bisect_left(starts, ceil_div(rows * block, _BLOCKS)) for block in range(_BLOCKS))
        return list(pairwise(dict.fromkeys((*cuts, waves))))

    def _watched(self, tensors: Sequence[Tensor | None], values: dict[Hashable, Any]) -> Iterator[MemoryRange]:
        found: list[MemoryRange] = []
        for name, (index, dtype, pitch, rows, all_blocks, adjoins) in self._regions.items():
            tensor, size = tensors[index], dtype.itemsize
            assert tensor is not None
            if index > SAVED:
                found.append(MemoryRange.of(name, tensor))
                continue
            count = values["rows"] if all_blocks else values[rows.size] * rows.scale
            stop = values[name] + count * pitch * size
            found.append(found.pop()._replace(stop=stop) if adjoins else MemoryRange(name, values[name], stop, size))
        return reversed(found)  # a buffer's own name says more than that of the caller's tensor


def _outside(context: LaunchContext, phases: Sequence[SizedPhase]) -> Iterator[_Step]:
    buffers, described = context.buffers, context.program.buffers
    for phase in phases:
        if isinstance(phase, SizedStage):
            if any(map(buffers.wanted, phase.writes)):
                yield StageLaunch(context, phase, Stepwise())
        elif isinstance(phase, SizedBatchedProduct):
            for name in (phase.result, phase.left[0].buffer, phase.right[0].buffer):
                buffers.exists(name)
            yield BatchedLaunch(context, phase)
        elif buffers.wanted(phase.result):
            factor = phase.weight if isinstance(phase, SizedProduct) else phase.gradient.buffer
            own = [phase.own] if isinstance(phase, SizedWeightGradient) and phase.own else []
            for name in (phase.result, factor, phase.operand.buffer, *own):
                buffers.exists(name)
            if isinstance(phase, SizedProduct) and phase.skip_leaves and not described[phase.operand.buffer].edges:
                buffers.clear_leaves(phase.result)
            if not context.machine.computes:
                continue
            if isinstance(phase, SizedProduct):
                yield BlockProduct(phase, described)
            elif described[phase.result].sequences:
                yield BlockSequenceGradient(phase, described)
            else:
                same = [p for p in phases if isinstance(p, SizedWeightGradient) and p.result == phase.result]
                yield BlockWeightGradient(phase, described, context.dtype, phase is same[0], phase is same[-1])


def _widest(starts: Sequence[int]) -> int:
    return max((stop - start for start, stop in pairwise(starts)), default=0)


def plan_for(request: PassRequest, schedule: Schedule) -> Plan:
    key, plans = (schedule, request.card, *request.variant()), request.machine.plans.setdefault(request.job.cell, {})
    plan: Plan | None = plans.get(key)
    if plan is None:
        with request.machine.preparing_together():
            plan = Plan(request, schedule)
        plans[key] = plan
    return plan

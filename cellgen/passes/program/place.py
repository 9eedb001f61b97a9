"""Decides which fused phase stores each value, and which values are kept in memory rather than computed again."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...ir.buffers import Buffer, Owner, Per
from ...ir.graph import Node, ancestors, descendants, parts
from ...ir.ops import Kind
from ...ir.pointwise import POINTWISE
from ...ir.step import is_carry, reads_in_place
from ...ir.types import Outer, Ragged, without_ones
from ...ir.width import ONE, ZERO, Width
from .stage import AFTER, BEFORE, END, LOOP, START, Position, Stages

_EXPENSIVE = 100
_LEVELS_LOOKED_BACK = 4


class _Demand(NamedTuple):
    """A value that must be stored by a phase between two positions. Without a buffer it gets a temporary one."""

    value: Node
    buffer: Buffer | None
    first: Position
    last: Position


def place(stages: Stages, lean_loop: bool) -> Placement:
    """With `lean_loop`, reductions and weight sums that the recurrence does not wait for are kept out of the loop.

    That suits a GPU, where the loop is bound by latency. A CPU does better with fewer passes over memory.
    """
    return Placement(stages, lean_loop)


class Placement:
    def __init__(self, stages: Stages, lean_loop: bool) -> None:
        self.work, self.nodes, self.recurrent, self.feeds_loop, self.earliest, self.runs_at = stages
        self.lean_loop = lean_loop
        self.stores: dict[Position, list[tuple[Node, Buffer | None]]] = defaultdict(list)
        self.computes: dict[Position, set[Node]] = defaultdict(set)
        self.placed: set[Node] = set()  # what any phase computes
        self.kept: dict[Node, Position] = {}  # values in a temporary buffer, and the phase that stores them
        self.inside: dict[Node, tuple[Node, Width]] = {}  # values that were stored as a part of a kept one
        self.results: dict[Node, Buffer] = {}  # products that write straight to their destination
        self.read_late: set[Node] = set()  # kept values and products that a phase outside the loop touches
        self.loaded: set[Node] = set()  # kept values and products that a fused phase reads
        # Work on the largest values of several axes stays in the loop, which has them at hand. Elsewhere they would
        # be stored, or loaded once more, for each row.
        most_axes = max([2, *(len(without_ones(node.shape)) for node in self.recurrent)])
        self._blocks = {node for node in self.nodes if len(without_ones(node.shape)) >= most_axes}
        self._blocks |= {node for node in self.nodes if node.is_block and node.type.lengths}
        # With products of values outside the loop, those values go through memory anyway. Each tile of the state
        # would repeat the loop's other work, so the loop gets only what it must.
        self._is_bare = any(node.op == "batched_product" for node in self.nodes)
        self._blocks = set() if self._is_bare else self._blocks
        self._varying = descendants(self.nodes, _is_in_memory)
        self._from_blocks: set[Node] = set()
        for node in self.nodes if self._blocks & self.recurrent else ():
            if not _is_in_memory(node) and (node in self._blocks or not self._from_blocks.isdisjoint(node.args)):
                self._from_blocks.add(node)
        for demand in sorted(self._demands(), key=self._priority):
            self._place(demand)
        self._keep_across_phases()

    def _demands(self) -> Iterable[_Demand]:
        uses = Counter(arg for node in self.nodes for arg in node.args) + Counter(self.work.roots)
        reads = [node for node in self.nodes if reads_in_place(node)]
        yield from (_Demand(node, None, self.earliest[node], self.earliest[node]) for node in reads)
        ready = [self.earliest[node].later(2) for node in reads]
        after_reads = max([Position(LOOP, 0), *ready, *(self.earliest[n] for n in self.nodes if n.op == "put")])
        for node in self.nodes:
            if node.op == "matmul":
                yield from self._operand(node.args[0], self.runs_at[node])
            elif node.op == "batched_product":
                for operand in node.args:
                    yield from self._operand(operand, self.runs_at[node])
            elif node.op == "stash":
                yield _Demand(node.args[0], None, self.earliest[node.args[0]], self.earliest[node].later(-2))
            elif node.op == "outer_product":
                for operand in node.args:
                    yield from self._operand(operand, END)
        for write in self.work.writes:
            buffer, value = write
            if value.op == "outer_product":
                continue
            alone = value.op == "matmul" and uses[value] == 1 and not buffer.adds and buffer.owner is not Owner.SAVED
            if alone and value.width == buffer.width and (not buffer.carried or self._may_carry(value, buffer)):
                self.results[value] = buffer
            elif buffer.in_place:
                yield _Demand(value, buffer, after_reads, after_reads)
            elif write.in_loop:
                yield _Demand(value, buffer, max(self.earliest[value], Position(LOOP, 0)), Position(LOOP, END.level))
            else:
                yield _Demand(value, buffer, self.earliest[value], END)
            may_wait = self.lean_loop and buffer.adds and not write.in_loop
            if may_wait and value in self._from_blocks and self.earliest[value].stage == LOOP:
                yield _Demand(value, None, self.earliest[value], Position(LOOP, END.level))  # only the sum waits
        yield from self._folded_blocks()
        if self.lean_loop:
            yield from self._hoisted_operands() if self._is_bare else self._hoisted_statistics()

    def _may_carry(self, product: Node, carry: Buffer) -> bool:
        return product.attrs["transposed"] and carry.per is Per.SLOT and self.runs_at[product].stage == LOOP

    def _operand(self, value: Node, reader: Position) -> Iterable[_Demand]:
        base = value.args[0] if value.op == "reshape" else value  # a copy keeps its axes, by which it is split
        base = base.args[0] if base.op == "slice" and len(base.shape) == 1 else base
        if not self._readable_in_place(base, reader):
            yield _Demand(value, None, self.earliest[value], reader.later(-1))
        elif reader.stage != LOOP:
            self.read_late.add(base.args[0] if base.op == "stash" else base)
        if reader.stage != LOOP:
            self.read_late.add(value)

    def _readable_in_place(self, node: Node, reader: Position) -> bool:
        if is_carry(node):
            return reader.stage == LOOP and node.attrs["buffer"].per is Per.SLOT
        if node.op == "buffer":
            buffer = node.attrs["buffer"]
            return buffer.per is not Per.SEQUENCE and (not buffer.optional or buffer.owner is Owner.SAVED)
        return _is_in_memory(node)

    def _folded_blocks(self) -> Iterable[_Demand]:
        """Stores the reductions of the loop's large values, so that later phases need not load those values again."""
        folds = (node for node in self._from_blocks if node.op == "reduce" and node.args[0] in self._blocks)
        small = {node for node in folds if node not in self.feeds_loop and self.earliest[node].stage == LOOP}
        users = (node for node in self.nodes if node not in small)
        for node in dict.fromkeys(arg for user in users for arg in user.args if arg in small):
            yield _Demand(node, None, self.earliest[node], Position(LOOP, END.level))

    def _hoisted_statistics(self) -> Iterable[_Demand]:
        inputs_only = [node for node in self.nodes if node not in self.recurrent and node.width == ONE]
        inputs_only = [node for node in inputs_only if node not in self._from_blocks]
        statistics = descendants(inputs_only, lambda node: node.op == "reduce")
        frontier = {arg for node in self.nodes if node not in statistics for arg in node.args if arg in statistics}
        for node in self.nodes:
            if node in frontier:
                yield _Demand(node, None, self.earliest[node], Position(BEFORE, END.level))

    def _hoisted_operands(self) -> Iterable[_Demand]:
        """Stores what the recurrence needs of the inputs before the loop. The loop may still scale a large value."""
        waited_for = (node for node in self.nodes if node in self.recurrent and node in self.feeds_loop)
        pending = [(arg, True) for node in waited_for if not _is_in_memory(node) for arg in node.args]
        while pending:
            node, may_repeat = pending.pop()
            if node in self.recurrent or node not in self._varying or _is_in_memory(node):
                continue
            is_cheap = node.kind is Kind.POINTWISE and POINTWISE[node.op].cheap and node.width != ONE
            is_scaling = is_cheap and sum(arg.shape == node.shape for arg in node.args) < 2
            if node.kind is Kind.LAYOUT or (may_repeat and is_scaling):
                pending += ((arg, may_repeat and node.kind is Kind.LAYOUT) for arg in node.args)
            elif not node.type.ragged:
                yield _Demand(node, None, self.earliest[node], Position(BEFORE, END.level))

    @staticmethod
    def _priority(demand: _Demand) -> tuple[object, ...]:
        """Demands with one possible position go first, then late ones, so that the rest can join existing phases."""
        return demand.first != demand.last, demand.last.stage, -demand.first.stage, -demand.first.level

    def _place(self, demand: _Demand) -> None:
        value, buffer, first, last = demand
        if buffer is None and value in self.kept and self.kept[value] <= last:
            return
        existing = sorted(position for position in self.stores if first <= position <= last)
        position = next((position for position in existing if value in self.computes[position]), None)
        sums_rows = buffer is not None and buffer.adds
        may_wait = position is None and value not in self._from_blocks
        if self._is_bare and first.stage == BEFORE:
            position = next((position for position in existing if position.stage == BEFORE), first)
        elif (
            self._is_bare and last >= Position(AFTER, 0) and not (value in self.feeds_loop or self._copies_carry(value))
        ):
            first = max(first, Position(AFTER, 0))
            position = next((position for position in existing if position >= first), first)
        if self.lean_loop and last >= Position(AFTER, 0) and (sums_rows or (may_wait and self._adds_reduction(value))):
            first = max(first, Position(AFTER, 0))
            position = next((position for position in existing if position >= first), first)
        if position is None and self.lean_loop and self._from_blocks and first.stage == BEFORE and may_wait:
            position = next((position for position in existing if position.stage == BEFORE), first)
        if position is None:
            position = next((position for position in existing if position.stage >= LOOP), None)
            position = position or next(iter(existing), first)
        # A value that is ready many phases earlier will come from memory; following it would take quadratic time.
        horizon = position.later(-_LEVELS_LOOKED_BACK) if position.level > _LEVELS_LOOKED_BACK else START
        computed = ancestors([value], stop=lambda n: _is_in_memory(n) or START < self.earliest[n] < horizon)
        self.computes[position].update(computed)
        self.placed.update(computed)
        if buffer is None:
            self._keep(value, position)
        else:
            self.stores[position].append((value, buffer))

    def _copies_carry(self, value: Node) -> bool:
        return is_carry(value.args[0] if value.op == "reshape" else value)

    def _adds_reduction(self, value: Node) -> bool:
        def known(node: Node) -> bool:
            return _is_in_memory(node) or node in self.placed

        return any(node.op == "reduce" and not known(node) for node in ancestors([value], stop=known))

    def _keep_across_phases(self) -> None:
        """Walks the phases in order, and stores each value that an earlier phase has and that is costly to repeat."""
        home: dict[Node, Position] = {}
        loop_start = min((p for p in self.stores if p.stage == LOOP), default=Position(LOOP, 0))
        for position in sorted(self.stores):
            stack = [value for value, _ in self.stores[position]]
            seen = set(stack)
            while stack:
                node = stack.pop()
                if position.stage == AFTER and self._needs_loop(node):
                    home.setdefault(node, loop_start)
                    self._keep(node, home[node])
                elif node in home and not self.is_kept(node, position) and self._worth_keeping(node, position):
                    self._keep(node, home[node])
                if self.is_kept(node, position) or _is_in_memory(node):
                    holder = self.holder(node, position)[0]
                    stored = holder.args[0] if holder.op == "stash" else holder
                    self.loaded.add(stored)
                    if position.stage != LOOP:
                        self.read_late.add(stored)
                    continue
                unseen = [arg for arg in node.args if arg not in seen]
                seen.update(unseen)
                stack += unseen
            for node in seen:
                if not _is_in_memory(node):
                    home.setdefault(node, position)
            for value, buffer in self.stores[position]:
                if buffer is None and value.op == "concat" and len(value.shape) == 1:
                    self.inside |= {part: (value, offset) for offset, part in parts(value) if part not in self.inside}

    def _needs_loop(self, node: Node) -> bool:
        is_state = self._copies_carry(node) if self._is_bare else is_carry(node)
        return is_state or (node.op == "fold" and node.attrs["axis"] is Ragged.PARENTS)

    def _keep(self, node: Node, position: Position) -> None:
        if node not in self.kept or self.kept[node] > position:
            if node in self.kept:
                self.stores[self.kept[node]].remove((node, None))
            self.kept[node] = position
            self.stores[position].append((node, None))

    def is_kept(self, node: Node, reader: Position) -> bool:
        return self.kept.get(self.holder(node, reader)[0], END) < reader

    def holder(self, node: Node, reader: Position) -> tuple[Node, Width]:
        """The value whose buffer holds `node`, and the offset there."""
        if self.kept.get(node, END) >= reader and node in self.inside and not _is_in_memory(node):
            return self.inside[node]
        return node, ZERO

    def _worth_keeping(self, node: Node, reader: Position) -> bool:
        if node.outer < Outer.STEP or node.kind is Kind.LAYOUT or node not in self._varying:
            return False
        return node.kind is Kind.FOLD or node.width == ONE or self._cost(node, reader) > 1

    def _cost(self, node: Node, reader: Position) -> int:
        """How many wide rows must be loaded to recompute `node`; `_EXPENSIVE` if that also takes costly arithmetic."""

        def is_loaded(other: Node) -> bool:
            return other.width == ONE or other.op == "lift" or _is_in_memory(other) or self.is_kept(other, reader)

        def is_expensive(other: Node) -> bool:
            return other.kind is Kind.FOLD or (other.kind is Kind.POINTWISE and not POINTWISE[other.op].cheap)

        cost = 0
        for other in ancestors([node], stop=lambda other: is_loaded(other) or is_expensive(other)):
            if is_loaded(other):
                cost += other.width != ONE and other.op != "lift" and other.outer is Outer.STEP
            elif is_expensive(other):
                return _EXPENSIVE
        return cost


def _is_in_memory(node: Node) -> bool:
    return node.kind in (Kind.MEMORY, Kind.PRODUCT)

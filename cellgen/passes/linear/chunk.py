"""Builds the cell whose step is a chunk of a matrix state's steps: matrix products and one triangular solve.

In a chunk, what step `t` reads is its query times the chunk's first state, plus each earlier step's written value times
a *score*: the product of the query with that step's key, with the decays between the two. Where writes recall the
state, that makes a triangular system for the written values.

Decays are only ever multiplied, so they may be 0, negative or above 1. Two steps first fall into the same block of
2, 4, 8, ... steps at one size. There the decays between them are those after the first step to the end of its half,
times those from the start of the other half up to the second step.

A value has axes `[*heads, steps, features]`. What is masked is selected away and never multiplied by 0, which would
let a NaN through.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ...ir.cell import Argument, StateSpec, TracedCell
from ...ir.graph import Graph, Node
from ...ir.types import SEQUENCE, STEP, Type
from ...ir.width import ONE, Width
from .causal import causal_dot, finite, flaw, visible
from .matrix import MatrixUpdate, Read, Write


class _Level(NamedTuple):
    """The decays within blocks of `size` steps."""

    size: int
    before: Node  # from the start of the step's block, or of its episode, up to the step
    after: Node  # from after the step to the end of its block


def chunk_cell(
    cell: TracedCell, update: MatrixUpdate, names: Mapping[Node, str], steps: int, resets: bool
) -> TracedCell:
    """Its inputs are the update's nodes by their `names`, which are 0 at skipped steps, and `is running`.

    With `resets` it also takes `is cut`, which says that the state is reset after a step, and `reset state`.
    """
    chunk = _Chunk(update, names, steps, resets)
    spec = cell.states[update.state]
    state = chunk.graph.add("state", index=0, type=spec.type)
    chunk.graph.location = cell.new_states[update.state].location
    reads, new = chunk.step(state)
    emitted = {node.attrs["name"]: read for node, read in zip(update.reads, reads)}
    return cell._replace(
        name=f"{cell.name} in chunks",
        arguments=tuple(sorted(chunk.arguments.values(), key=lambda one: one.type.outer, reverse=True)),
        states=(StateSpec(spec.name, spec.type, 0.0),),
        parameters=(),
        output=reads[0] if reads else chunk.graph.full(0, STEP),
        new_states=(new,),
        emitted=emitted,
    )


class _Chunk:
    def __init__(self, update: MatrixUpdate, names: Mapping[Node, str], steps: int, resets: bool) -> None:
        self.graph, self.update, self.names, self.steps = Graph(), update, names, steps
        self.arguments: dict[str, Argument] = {}
        self.ones = (ONE,) * len(update.heads)
        counting = self.graph.move(self.graph.add("iota", width=Width.of(steps)), STEP)
        self.time = self.graph.reshape(counting, (*self.ones, counting.width, ONE))
        self.source_time = self.graph.reshape(counting, (*self.ones, ONE, counting.width))
        # An episode is the steps between two resets. They are numbered from 0 in each chunk.
        self.cut = self._input("is cut", (*self.ones, ONE)) if resets else None
        self.episode = self.cuts = None
        if self.cut is not None:
            earlier = (self.source_time < self.time).select(self.graph.transpose(self.cut), 0)
            self.episode, self.cuts = earlier.sum(), self.graph.reduce("sum", self.cut, -2)
        self.decay = self.flawed_decay = None
        self.levels: list[_Level] = []
        if update.decay is not None:
            given = self._input("is running", (*self.ones, ONE)).select(self._of(update.decay), 1)
            self.decay = _made_finite(given)
            self.flawed_decay = flaw(given)
            self.total = self._multiply_decays(self.decay)

    def step(self, state: Node) -> tuple[list[Node], Node]:
        """The results of the reads, `[steps, *heads, values]`, and the new state."""
        graph, update, count = self.graph, self.update, len(self.ones)
        order = [label.number for label in (*update.heads, *sorted((update.key, update.value)))]
        shape = [label.extent for label in update.labels]
        starts = [state]
        if self.cut is not None:
            starts.append(graph.move(self._argument("reset state", SEQUENCE.shaped(*state.shape)), STEP))
        starts = [graph.permute(graph.reshape(start, shape), order) for start in starts]
        keys_first = update.key < update.value
        by_key = starts if keys_first else [graph.transpose(start) for start in starts]

        written = self._written(by_key)
        reads = [self._read(read, by_key, written) for read in update.reads.values()]
        reads = [graph.permute(read, [count, *range(count), count + 1]) for read in reads]

        new = starts[0] if self.cuts is None else self.cuts.select(starts[1], starts[0])
        if self.decay is not None:
            new = new * (graph.transpose(self.total) if keys_first else self.total)
        for write, values in written:
            keys, values = self._in_last_episode(self._of(write.key)), self._in_last_episode(values)
            keys = keys * self._in_last_episode(self.levels[-1].after) if self.levels else keys
            left, right = (keys, values) if keys_first else (values, keys)
            new = new + graph.dot(graph.transpose(left), right)
        return reads, graph.reshape(graph.permute(new, [order.index(at) for at in range(len(order))]), state.shape)

    def _written(self, starts: Sequence[Node]) -> list[tuple[Write, Node]]:
        """Each write with the values that it writes."""
        graph, writes, update = self.graph, self.update.writes, self.update
        values = [_times(self._of(w.value.vector), self._scalar(w.value.scalar)) if w.value else None for w in writes]
        # A decay that is not finite counts as 0, as does such a key in a gradient. Each spoils the write instead.
        values = [_total([v, flaw(self._of(w.key)), self.flawed_decay]) for w, v in zip(writes, values)]
        shape = (*(label.extent for label in update.heads), self.time.shape[-2], update.value.extent)
        known = [(write, value) for write, value in zip(writes, values) if value and not write.recall]
        rows = [(write.recall, write, value) for write, value in zip(writes, values) if write.recall]
        if not rows:
            return known
        sides = [graph.broadcast_to(_total([v, self._read(recall, starts, known)]), shape) for recall, _, v in rows]
        scores = [[self._scores(recall, write.key) for _, write, _ in rows] for recall, _, _ in rows]
        widest = reduce(Node.__add__, (block for row in scores for block in row)).shape
        system = graph.concat([graph.concat([graph.broadcast_to(b, widest) for b in row]) for row in scores], -2)
        times, episodes = (one and graph.concat([one] * len(rows), -2) for one in (self.time, self.episode))
        assert times is not None
        solved = causal_dot(system, graph.concat(sides, -2), times, times, episodes, solves=self.steps)
        parts = (graph.slice(solved, shape[-2] * at, shape[-2], -2) for at in range(len(rows)))
        return [*known, *((write, part) for (_, write, _), part in zip(rows, parts))]

    def _read(self, read: Read, starts: Sequence[Node], written: Sequence[tuple[Write, Node]]) -> Node:
        graph, scale = self.graph, self._scale(read)
        if self.decay is not None:
            scale = _times(self.levels[-1].before, scale, self.decay if read.decayed else None)
        query = _times(self._of(read.query.vector), scale)
        if self.episode is None:
            total = graph.dot(query, starts[0])
        else:
            first, later = self.episode.select(0, query), self.episode.select(query, 0)
            total = self.episode.select(graph.dot(later, starts[1]), graph.dot(first, starts[0]))
        for write, values in written:
            scores = self._scores(read, write.key)
            total = total + causal_dot(scores, values, self._last_seen(read), self.time, self.episode)
        return total

    def _scale(self, read: Read) -> Node:
        """NaN where the query or the decay is not finite, so that it spoils the gradients as in the loop."""
        scalar = self._scalar(read.query.scalar) or self.graph.value(1)
        return _total([scalar, flaw(self._of(read.query.vector)), self.flawed_decay])

    def _last_seen(self, read: Read) -> Node:
        return self.time if read.written else self.time - 1

    def _scores(self, read: Read, key: Node) -> Node:
        """`[steps, steps]`: how much of each step's written value each step reads. It is 0 where it reads none."""
        graph, query, key = self.graph, self._of(read.query.vector), self._of(key)
        seen = visible(self._last_seen(read), self.time, self.episode)
        own, decay = self.time.map("eq", self.source_time), self.decay if read.decayed else None
        weights = self._scale(read)

        def plain(query: Node, key: Node) -> Node:
            return graph.dot(query, graph.transpose(key))

        def decayed(query: Node, key: Node) -> Node:
            scaled, diagonal = _times(query, decay), (query * key).sum() if read.written else graph.value(0)
            return self._by_level(diagonal, lambda level: plain(scaled * level.before, key * level.after))

        is_per_key = self.decay is not None and self.decay.width != ONE
        if self.decay is not None and not is_per_key:
            table = self._by_level(graph.value(1), lambda level: level.before * graph.transpose(level.after))
            table = seen.select(table if decay is None else own.select(1, table * decay), 0)
            weights = _times(table, weights)
        multiply = decayed if is_per_key else plain
        # A masked score has a gradient of 0, which a query or a key that is not finite would turn into NaN.
        safe = multiply(_made_finite(query), _made_finite(key))
        scores = graph.add("custom_grad", multiply(query, key), safe, graph.value(1))
        return _times(seen.select(scores, 0), seen.select(weights, 0))

    def _by_level(self, diagonal: Node, between: Callable[[_Level], Node]) -> Node:
        """For each pair of steps, what `between` gives at the last level that has them in different blocks."""
        table = diagonal
        for level in self.levels[:-1]:
            together = _block(self.time, level.size).map("eq", _block(self.source_time, level.size))
            table = together.select(table, between(level))
        return table

    def _multiply_decays(self, decay: Node) -> Node:
        """Fills `levels`, and returns the product of the decays of the chunk's last episode, `[1, keys]`."""
        graph, cut = self.graph, self.cut
        total = decay if cut is None else cut.select(1, decay)  # of the step's block, from its last reset on
        before = after = graph.value(1)
        is_open = graph.value(1)  # whether the block has no reset before the step
        for size in (1 << level for level in range(self.steps.bit_length() - 1)):
            self.levels.append(_Level(size, before, after))
            is_second = _block(self.time, size) - _block(self.time, 2 * size) * 2
            other = self._swapped(total, size)
            after = after * is_second.select(1, other)
            if cut is None:
                before, total = before * is_second.select(other, 1), total * other
                continue
            other_cut = self._swapped(cut, size)
            before = before * (is_second * is_open).select(other, 1)
            is_open = (is_second * other_cut).select(0, is_open)
            total = (is_second * cut).select(total, (other_cut - is_second > 0).select(other, total * other))
            cut = cut.map("maximum", other_cut)
        self.levels[0] = _Level(1, *[graph.full(1, self.time.type.resized(ONE, -2))] * 2)
        self.levels.append(_Level(self.steps, before, after))
        return graph.reduce("sum", self.time.select(0, total), -2)

    def _swapped(self, value: Node, size: int) -> Node:
        """With the first block of `size` steps in the place of the second, the third in that of the fourth, ..."""
        graph, (*heads, _, width) = self.graph, value.shape
        if width == ONE:  # a selection from a small table needs no trip through memory
            is_second = _block(self.time, size) - _block(self.time, 2 * size) * 2
            partner = is_second.select(self.time - size, self.time + size)
            picked = graph.transpose(partner).map("eq", self.time).select(value, 0)
            return graph.transpose(graph.reduce("sum", picked, -2))
        pairs = graph.reshape(value, (*heads, *map(Width.of, (self.steps // size // 2, 2)), width * size))
        return graph.reshape(graph.flip(pairs, -2), value.shape)

    def _in_last_episode(self, value: Node) -> Node:
        if self.episode is None or self.cuts is None:
            return value
        return self.episode.map("eq", self.cuts).select(value, 0)

    def _of(self, node: Node) -> Node:
        return self._input(self.names[node], (*(ONE,) * (len(self.ones) + 1 - len(node.shape)), *node.shape))

    def _scalar(self, node: Node | None) -> Node | None:
        if node is not None and node.op == "const":
            return self.graph.copy(node, [])
        return node and self._of(node)

    def _input(self, name: str, shape: Sequence[Width]) -> Node:
        """`shape` is that of one step. Rows hold the steps one after the other."""
        whole, count = STEP.shaped(Width.of(self.steps), *shape), len(self.ones)
        rows = self.graph.reshape(self._argument(name, STEP.shaped(whole.size)), whole.shape)
        return self.graph.permute(rows, [*range(1, count + 1), 0, count + 1])

    def _argument(self, name: str, whole: Type) -> Node:
        node = self.graph.add("input", name=name, type=self.arguments.setdefault(name, Argument(name, whole)).type)
        node.name = name
        return node


def _made_finite(value: Node) -> Node:
    """An entry that counts as 0 still gets its gradient."""
    return value.graph.add("custom_grad", finite(value), value, value.graph.value(1))


def _block(time: Node, size: int) -> Node:
    return time if size == 1 else (time * (1 / size)).map("floor")


def _times(first: Node, *others: Node | None) -> Node:
    return reduce(Node.__mul__, filter(None, others), first)


def _total(terms: Sequence[Node | None]) -> Node:
    return reduce(Node.__add__, filter(None, terms))

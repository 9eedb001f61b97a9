"""Reads the update of a matrix state as a decay and some writes, and all other uses of it as reads.

    new = decay[:, None] * S + sum(outer(key, value + recall @ S) for each write)
    read = query @ S, or query @ new

No decay, key, value, recall or query depends on `S`. Gated linear attention has no recall; the delta rule's is its key.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from ...ir.cell import TracedCell
from ...ir.graph import Node, ancestors, is_sum
from ...ir.types import STEP, without_ones
from ...ir.width import ONE, ZERO, Width
from .groups import NotChunked, StateFlow, fed_by
from .terms import MOST_UNROLLED, Expansion, Factor, Label, Labels, Role, Term, arranged, regrouped

_MOST_AXES = 4
_MOST_WRITES = 8


class NeedsWholeState(NotChunked):
    """The update has a chunked form, but another use of the state has none."""


class Scaled(NamedTuple):
    """A vector times a scalar, for each head. Apart, the vector can be the caller's own tensor."""

    vector: Node
    scalar: Node | None


class Read(NamedTuple):
    query: Scaled
    decayed: bool  # it reads the state after the step's decay
    written: bool = False  # and after its writes


class Write(NamedTuple):
    key: Node
    value: Scaled | None
    recall: Read | None


class MatrixUpdate(NamedTuple):
    """Each node has an axis for each of `heads` and one more. It has size 1 along heads that share it."""

    state: int  # its index
    labels: Labels  # its axes in memory
    heads: Labels
    key: Label
    value: Label
    decay: Node | None
    writes: tuple[Write, ...]
    reads: dict[Node, Read]  # by the input that stands for the result
    replaced: dict[Node, Node]  # each product with the state, in terms of those inputs


def find_matrix_update(flow: StateFlow, index: int, vectors: bool = False) -> MatrixUpdate:
    """Tries each pair of axes as keys and values. With `vectors`, the state has keys alone."""
    cell, failure = flow.cell, NotChunked("the state is no matrix", flow.cell.new_states[index])
    # Without the first round, a part of the keys could pass for heads that are summed.
    for sums_heads, shape in itertools.product((False, True), _shapes(cell, index)):
        shape = (*shape, *[ONE] * vectors)
        pairs = [pair for pair in itertools.permutations(range(len(shape)), 2) if shape[pair[0]] != ONE]
        pairs = [pair for pair in pairs if (shape[pair[1]] == ONE) == vectors]
        for key, value in sorted(pairs, key=lambda pair: (-shape[pair[1]].evaluate(flow.typical), -sum(pair))):
            roles = {key: Role.KEY, value: Role.VALUE}
            labels = tuple(Label(axis, extent, roles.get(axis, Role.HEAD)) for axis, extent in enumerate(shape))
            try:
                return _Reader(cell, index, labels, sums_heads).update()
            except NotChunked as cause:
                failure = failure if isinstance(failure, NeedsWholeState) else cause
    raise failure


def _shapes(cell: TracedCell, index: int) -> Iterator[tuple[Width, ...]]:
    """The ways in which the cell divides the state into axes, the finest first."""
    whole, nodes = cell.states[index].type, ancestors(cell.roots)
    reshapes, fed = [node for node in nodes if node.op == "reshape"], fed_by([index], nodes)
    views = [one for node in reshapes if node in fed for one in (node, node.args[0]) if one.type.size == whole.size]
    shapes = [without_ones(whole.shape), *(without_ones(view.shape) for view in views)]
    # Keys that several heads share, as by `repeat_interleave`, divide the heads into groups.
    grouping = [node for node in reshapes if node in fed or node.args[0].op == "expand"]
    pairs = dict.fromkeys(pair for node in grouping for pair in _merged_axes(node))
    for shape in [shape for shape in dict.fromkeys(shapes) if len(shape) > 2]:
        places = ((at, pair) for at, extent in enumerate(shape) for pair in pairs if pair[0] * pair[1] == extent)
        shapes += [(*shape[:at], *pair, *shape[at + 1 :]) for at, pair in places]
    yield from (shape for shape in sorted(dict.fromkeys(shapes), key=len, reverse=True) if len(shape) <= _MOST_AXES)


def _merged_axes(reshape: Node) -> Iterator[tuple[Width, Width]]:
    """The neighbouring axes on one side of a reshape that are one axis on the other."""
    for fine, coarse in itertools.permutations(without_ones(node.shape) for node in (reshape, reshape.args[0])):
        if len(fine) > len(coarse):
            yield from (pair for pair in itertools.pairwise(fine) if pair[0] * pair[1] in coarse)


def is_view(node: Node) -> bool:
    """Whether it has the numbers of its argument in the same order."""
    if node.op == "permute":
        moved = [axis for axis in node.attrs["order"] if node.args[0].shape[axis] != ONE]
        return moved == sorted(moved)
    return node.op == "reshape"


def viewed(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


class _Reader:
    def __init__(self, cell: TracedCell, index: int, labels: Labels, sums_heads: bool) -> None:
        self.cell, self.index, self.labels, self.new = cell, index, labels, cell.new_states[index]
        self.key, self.value = (next(one for one in labels if one.role is role) for role in (Role.KEY, Role.VALUE))
        self.heads = tuple(label for label in labels if label.role is Role.HEAD)
        self.graph, self.sums_heads = self.new.graph, sums_heads
        self.fed = fed_by([index], ancestors(cell.roots))
        self.old = {node for node in self.fed if node.op == "state"}
        self.decay: tuple[Factor, ...] | None = None  # if it is a single product
        self.reads: dict[Read, Node] = {}

    def update(self) -> MatrixUpdate:
        index = regrouped(self.labels, self.new.shape)
        if index is None or not any(node.op in ("reduce", "matmul") for node in self.fed):
            raise NotChunked("the state is never multiplied by a vector", self.new)
        terms = Expansion(self.fed, self.old, len(self.labels)).terms(self.new, index)
        orders = dict.fromkeys(self.old, self.labels)
        kept, by_key = list[Term](), dict[tuple[Factor, ...], list[Term]]()
        self._check(terms, orders, self.new)
        for term in terms:
            if term.state and term.along(self.value):
                raise NotChunked("the decay differs between the entries of a value", self.new)
            if term.state and self.key in term.state.labels:
                kept.append(term)
            else:
                by_key.setdefault(term.along(self.key), []).append(term)
        if not 0 < len(by_key) <= _MOST_WRITES:
            raise NotChunked(f"a step must write 1 to {_MOST_WRITES} outer products", self.new)
        if len(kept) == 1 and not kept[0].summed:
            self.decay = kept[0].factors
        decay = None if self.decay == () else self._sum(self._whole(term, self.key) for term in kept)
        writes = tuple(self._write(key, terms) for key, terms in by_key.items())
        replaced = self._replace_reads(orders)
        if not self.reads and not any(write.recall for write in writes):
            raise NotChunked("the state is never multiplied by a vector", self.new)
        reads = {node: read for read, node in self.reads.items()}
        return MatrixUpdate(self.index, self.labels, self.heads, self.key, self.value, decay, writes, reads, replaced)

    def _check(self, terms: list[Term], orders: dict[Node, Labels], node: Node) -> None:
        """A term may read the state along its keys, and must otherwise leave each entry in its place."""
        for term in terms:
            fits = all(len(factor.inner) <= 1 for factor in term.factors)
            if term.state:
                given = tuple(self.key if label in term.summed else label for label in term.state.labels)
                fits &= given == tuple(label for label in orders[term.state.node] if label.extent != ONE)
            if not fits:
                raise NotChunked("this mixes entries of the state other than along its keys", node)
        if {term.may_drop for term in terms if term.state} == {True}:
            raise NotChunked("this chooses whether to keep the state", node)

    def _write(self, key: tuple[Factor, ...], terms: list[Term]) -> Write:
        fresh, recalled = ([term for term in terms if bool(term.state) == reads] for reads in (False, True))
        value = self._scaled([(term, self.value) for term in fresh], self.value) if fresh else None
        return Write(self._vector(key, self.key), value, self._read(recalled) if recalled else None)

    def _read(self, terms: list[Term], written: bool = False) -> Read:
        pairs = [(term, next(one for one in term.summed if term.state and one in term.state.labels)) for term in terms]
        undecayed = [(self._without_decay(term, label), label) for term, label in pairs]
        if not written and all(term is not None for term, _ in undecayed):
            return Read(self._scaled([(term, label) for term, label in undecayed if term], self.key), True)
        return Read(self._scaled(pairs, self.key), written, written)

    def _without_decay(self, term: Term, label: Label) -> Term | None:
        """The term with the decay's factors struck out, if it has them all. Nothing is divided."""
        if self.decay is None:
            return None
        wanted = Counter(_renamed(factor, self.key, label) for factor in self.decay)
        found = Counter(term.factors)
        return term._replace(factors=tuple((found - wanted).elements())) if wanted <= found else None

    def _scaled(self, terms: Sequence[tuple[Term, Label]], along: Label) -> Scaled:
        """The sum of the terms' vectors, each along its own label, times their scalars."""
        scalars: dict[tuple[Factor, ...], list[Node | None]] = {}
        for term, label in terms:
            vector = tuple(_renamed(factor, label, along) for factor in term.along(label))
            scalars.setdefault(vector, []).append(self._scalar(term))
        parts = [
            Scaled(self._vector(vector, along), some[0] if len(some) == 1 else self._sum(some))
            for vector, some in scalars.items()
        ]
        return parts[0] if len(parts) == 1 else Scaled(self._sum(map(_product, parts)), None)

    def _scalar(self, term: Term) -> Node | None:
        """The product of the term's scalars, and of the sums of its vectors that do not read the state."""
        labels = [label for label in term.summed if not (term.state and label in term.state.labels)]
        sums = [self.graph.reduce("sum", self._vector(term.along(label), label)) for label in labels]
        return _product([*(arranged(factor, (*self.heads, self.key)) for factor in term.along(None)), *sums])

    def _vector(self, factors: Iterable[Factor], along: Label) -> Node:
        node = _product([arranged(factor, (*self.heads, along)) for factor in factors]) or self.graph.value(1)
        return self.graph.broadcast_to(self.graph.move(node, STEP), (*[ONE] * len(self.heads), along.extent))

    def _whole(self, term: Term, along: Label) -> Node | None:
        vectors = (arranged(factor, (*self.heads, along)) for factor in term.along(along))
        return _product([self._scalar(term), *vectors])

    def _sum(self, nodes: Iterable[Node | None]) -> Node:
        found = [node or self.graph.value(1) for node in nodes]
        return reduce(Node.__add__, found) if found else self.graph.value(0)

    def _replace_reads(self, orders: dict[Node, Labels]) -> dict[Node, Node]:
        """Each product of the state with a vector that the cell's other results use. Nothing else may use it."""
        core, order = self.new, self.labels
        while is_view(core) or core.op in ("permute", "to_float32"):
            if core.op == "permute" and not is_view(core):
                if (index := regrouped(order, core.shape)) is None:
                    break
                order = tuple(label for at in range(len(index)) for label in index[core.attrs["order"].index(at)])
            core = core.args[0]
        orders = {core: order} | orders
        others = [new for at, new in enumerate(self.cell.new_states) if at != self.index]
        roots = [self.cell.output, *self.cell.emitted.values(), *others]
        whole, replaced = set(orders), {}
        for node in ancestors(roots, stop=orders.__contains__):
            if node in whole or whole.isdisjoint(node.args):
                continue
            for total, rest in self._sums(node):
                if (found := self._as_reads(total, orders)) is not None:
                    found = self.graph.reduce("sum", found, rest) if rest else found
                    replaced[node] = self.graph.reshape(found, node.shape)
                    break
            else:
                whole.add(node)
        if used := next((root for root in roots if root in whole), None):
            used = next(node for node in reversed(ancestors([used])) if node in whole and not is_view(node))
            raise NeedsWholeState("this needs the whole state at each step, not only its product with a vector", used)
        return replaced

    def _sums(self, node: Node) -> Iterator[tuple[Node, int | None]]:
        """Ways to spell a node as a sum over keys, each with the axis of heads that is summed after it, if any."""
        graph, keys = self.graph, self.key.extent

        def fed(new: Node) -> Node:
            self.fed.add(new)
            return new

        if node.op == "matmul" and len(node.shape) == 1:  # the queries are a weight
            (rows, weight), groups = node.args, node.attrs["groups"]
            if (count := node.width.quotient(groups)) is not None:
                queries = graph.reshape(weight, (groups, count, weight.width))
                products = fed(fed(graph.reshape(rows, (groups, ONE, weight.width))) * queries)
                yield fed(graph.reduce("sum", products)), None
        elif node.op == "reduce" and is_sum(node):
            yield node, None
        if node.op == "reduce" and is_sum(node) and self.sums_heads:
            (arg,), axis = node.args, node.attrs["axis"]
            if is_sum(arg):
                yield fed(graph.reduce("sum", arg.args[0], axis)), arg.attrs["axis"]
            before, after = arg.shape[:axis], arg.shape[len(arg.shape) + axis + 1 :]
            if (heads := arg.shape[axis].quotient(keys)) is not None and heads != ONE:
                for pair, own, rest in (((heads, keys), axis, axis - 1), ((keys, heads), axis - 1, axis)):
                    yield fed(graph.reduce("sum", fed(graph.reshape(arg, (*before, *pair, *after))), own)), rest

    def _as_reads(self, node: Node, orders: dict[Node, Labels]) -> Node | None:
        """A sum in terms of reads. A head may have several queries, on one more axis."""
        own = tuple(label for label in (*self.heads, self.value) if label.extent != ONE)
        size = reduce(Width.__mul__, (label.extent for label in own), ONE)
        count = (node.type.size.quotient(size) or ZERO).number or 1
        if count > MOST_UNROLLED:
            return None
        extra = Label(-1, Width.of(count), Role.PICKED)
        for order in itertools.permutations((*own, *[extra] * (count > 1))):
            picks = [[x._replace(place=at) if x is extra else x for x in order] for at in range(count)]
            try:
                found = [self._terms_of_read(node, labels, orders) for labels in picks]
            except NotChunked:
                continue
            shape = [label.extent for label in (*self.heads, self.value)]
            rows = [self.graph.flatten(self.graph.broadcast_to(self._in_reads(terms), shape)) for terms in found]
            joined = extra._replace(role=Role.HEAD)
            every = Factor(self.graph.concat(rows), (*[joined] * (count > 1), *own))
            return self.graph.reshape(arranged(every, tuple(joined if x is extra else x for x in order)), node.shape)
        return None

    def _terms_of_read(self, node: Node, labels: Sequence[Label], orders: dict[Node, Labels]) -> list[Term]:
        index = regrouped(labels, node.shape)
        if index is None:
            raise NotChunked("this is no read", node)
        terms = Expansion(self.fed, orders, len(self.labels)).terms(node, index)
        self._check(terms, orders, node)
        return terms

    def _in_reads(self, terms: list[Term]) -> Node:
        reading: dict[tuple[bool, tuple[Factor, ...]], list[Term]] = {}
        for term in terms:
            if term.state:
                reading.setdefault((term.state.node not in self.old, term.along(self.value)), []).append(term)
        parts = [self._whole(term, self.value) for term in terms if not term.state]
        for (written, vectors), some in reading.items():
            read, whole = self._read(some, written), STEP.shaped(*(one.extent for one in (*self.heads, self.value)))
            if read not in self.reads:
                self.reads[read] = self.graph.add("input", name=f"read {len(self.reads)}", type=whole)
            parts.append(_product([self.reads[read], *(arranged(v, (*self.heads, self.value)) for v in vectors)]))
        return self.graph.move(self._sum(parts), STEP)


def _renamed(factor: Factor, old: Label, new: Label) -> Factor:
    return factor._replace(labels=tuple(new if label == old else label for label in factor.labels))


def _product(nodes: Iterable[Node | None]) -> Node | None:
    found = [node for node in nodes if node is not None]
    return reduce(Node.__mul__, found) if found else None

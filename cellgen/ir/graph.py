"""The graph level: typed values, each made by an operation of `ops.OPS`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from .ops import OPS, Leaves
from .types import PARAM, Outer, Ragged, Type, broadcast, size_of, without_ones
from .width import ONE, ZERO, Width


class Location(NamedTuple):
    file: str
    line: int
    source: str


Operand: TypeAlias = "Node | Width | float"

_LEAST_SIDE = 8  # of the matrices of a `dot`


class Node:
    """Equal nodes of one graph are one object. Only `name`, a hint for printers, changes after creation."""

    __slots__ = ("args", "attrs", "graph", "kind", "location", "name", "number", "op", "outer", "type", "width")

    def __init__(self, graph: Graph, op: str, args: tuple[Node, ...], attrs: dict[str, Any]) -> None:
        self.graph, self.op, self.args, self.attrs, self.kind = graph, op, args, attrs, OPS[op].kind
        self.type: Type = OPS[op].type(*(arg.type for arg in args), **attrs)
        self.outer, self.width = self.type.outer, self.type.width
        self.number = len(graph.nodes)
        self.location = graph.location
        self.name: str | None = None

    def __repr__(self) -> str:
        return f"%{self.number} = {self.op}({', '.join(f'%{arg.number}' for arg in self.args)}): {self.type}"

    @property
    def shape(self) -> tuple[Width, ...]:
        return self.type.shape

    @property
    def is_block(self) -> bool:
        """Whether it has several axes that are not of size 1."""
        return len(without_ones(self.shape)) > 1

    @property
    def hint(self) -> str:
        return self.name or str(self.attrs.get("how", self.op))

    @property
    def gradient_args(self) -> Sequence[Node]:
        return self.args[OPS[self.op].gradient_to]

    def __add__(self, other: Operand) -> Node:
        return self.graph.apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: float) -> Node:
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return self.graph.apply("div", self, other)

    def __neg__(self) -> Node:
        return self.graph.apply("neg", self)

    def __lt__(self, other: Operand) -> Node:
        return self.graph.apply("lt", self, other)

    def __gt__(self, other: Operand) -> Node:
        return self.graph.apply("lt", other, self)

    def map(self, op: str, *others: Operand) -> Node:
        return self.graph.apply(op, self, *others)

    def select(self, then: Operand, otherwise: Operand) -> Node:
        return self.graph.apply("where", self, then, otherwise)

    def sum(self) -> Node:
        return self.graph.reduce("sum", self)

    def mean(self) -> Node:
        return self.sum() / self.width


class Graph:
    """Makes and interns nodes. It trusts its callers: the front end checks the user, and `checks` the passes."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.location: Location | None = None  # given to new nodes

    def add(self, op: str, /, *args: Node, **attrs: Any) -> Node:
        # Floats go by their text, which tells -0.0 from 0.0 and makes NaN equal to itself.
        values = (attrs[name] for name in OPS[op].attributes)
        key = (op, args, *(repr(value) if isinstance(value, float) else value for value in values))
        node = self.nodes.get(key)
        if node is None:
            node = self.nodes[key] = Node(self, op, args, attrs)
        return node

    def copy(self, node: Node, args: Sequence[Node]) -> Node:
        if node.op == "lift" and args[0].outer >= node.outer:  # a rewrite has given the argument rows
            return self.move(args[0], node.type)
        return self.add(node.op, *args, **node.attrs)

    def value(self, operand: Operand) -> Node:
        if isinstance(operand, Node):
            return operand
        if isinstance(operand, Width) and operand.lengths:
            return self._counted(operand)
        number = operand.number if isinstance(operand, Width) else operand
        return self.add("const", value=operand if number is None else float(number))

    def _counted(self, width: Width) -> Node:
        """A width with lengths as a number, in which each length is the sequence's own count. It has no floor."""
        terms = []
        for monomial, coefficient in width.terms:
            factors = [Width([((factor,), Fraction(1))]) for factor in monomial]
            own = [self.add("length", name=factor.lengths[0]) for factor in factors if factor.lengths]
            fixed = size_of([ONE, *(factor for factor in factors if not factor.lengths)]) * coefficient
            terms.append(reduce(Node.__mul__, own + [self.value(fixed)] * (fixed != ONE or not own)))
        return reduce(Node.__add__, terms)

    def apply(self, op: str, *operands: Operand) -> Node:
        """A pointwise operation. Constants stay as they are, and the other operands get the rows of all."""
        args = [self.value(operand) for operand in operands]
        whole = broadcast(arg.type for arg in args)
        return self.add(op, *(arg if arg.outer is Outer.CONST else self.align(arg, whole) for arg in args))

    def align(self, node: Node, like: Type) -> Node:
        """`node` with the rows of `like` and as many axes. Among parameters, torch's broadcasting adds the axes."""
        shape = (ONE,) * (len(like.shape) - len(node.shape)) + node.shape if like.outer > Outer.PARAM else node.shape
        if node.outer is Outer.CONST:  # reshaped first, it would become a weight, and be rounded as one
            return self.reshape(self.move(node, like), shape)
        return self.move(self.reshape(node, shape), like)

    def move(self, node: Node, like: Type) -> Node:
        """The same value in the rows of `like`, which has at least those of `node`."""
        if node.outer is like.outer and node.type.ragged == like.ragged:
            return node
        if node.op == "lift":
            return self.move(node.args[0], like)
        if node.outer is Outer.STEP:
            (axis,) = like.ragged
            return self.add("spread", node, axis=axis)
        return self.add("lift", node, rows=like.rows)

    def expand(self, node: Node, width: Width) -> Node:
        return self.broadcast_to(node, (*node.shape[:-1], width))

    def broadcast_to(self, node: Node, shape: Sequence[Width]) -> Node:
        """Only axes of literal size 1, and missing ones, grow."""
        padded = (ONE,) * (len(shape) - len(node.shape)) + node.shape
        grown = tuple(new if old == ONE else old for old, new in zip(padded, shape))
        node = self.reshape(node, padded)
        return node if grown == padded else self.add("expand", node, shape=grown)

    def full(self, number: float, like: Type) -> Node:
        if len(like.shape) == 1:
            return self.move(self.expand(self.value(number), like.width), like)
        return self.broadcast_to(self.move(self.value(number), like), like.shape)

    def reshape(self, node: Node, shape: Sequence[Width]) -> Node:
        node = node.args[0] if node.op == "reshape" else node
        if tuple(shape) == node.shape:
            return node
        # A constant has one axis, as kernels have no rows to lay more out in.
        return self.add("reshape", self.move(node, PARAM) if node.outer is Outer.CONST else node, shape=tuple(shape))

    def flatten(self, node: Node) -> Node:
        """`node` with one axis. Undoing a reshape gives back its argument, whose width may be spelled otherwise."""
        return (
            node.args[0]
            if node.op == "reshape" and len(node.args[0].shape) == 1
            else self.reshape(node, (node.type.size,))
        )

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        if node.op == "permute":
            node, order = node.args[0], [node.attrs["order"][axis] for axis in order]
        return node if list(order) == sorted(order) else self.add("permute", node, order=tuple(order))

    def transpose(self, node: Node, first: int = -2, second: int = -1) -> Node:
        order = list(range(len(node.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permute(node, order)

    def flip(self, node: Node, axis: int = -1) -> Node:
        return node if node.shape[axis] == ONE else self.add("flip", node, axis=axis)

    def shift(self, node: Node, source: Node, target: Node, axis: int) -> Node:
        whole = broadcast(one.type for one in (node, source, target))
        return self.add("shift", *(self.align(one, whole) for one in (node, source, target)), axis=axis)

    def gather(self, node: Node, index: Node, axis: int) -> Node:
        return self.add("gather", *self._alike(node, index), axis=axis)

    def scatter(self, node: Node, index: Node, source: Node, axis: int, adds: bool = False) -> Node:
        return self.add("scatter", *self._alike(node, index, source), axis=axis, adds=adds)

    def stencil(
        self, node: Node, weights: Sequence[Node], offsets: Sequence[tuple[int, int]], reach: tuple[int, int]
    ) -> Node:
        return self.add("stencil", *self._alike(node, *weights), offsets=tuple(offsets), reach=reach)

    def _alike(self, *nodes: Node) -> list[Node]:
        """With the same rows, and equally many axes."""
        rows, rank = broadcast((PARAM, *(node.type.rows for node in nodes))), max(len(node.shape) for node in nodes)
        return [self.reshape(self.move(node, rows), (ONE,) * (rank - len(node.shape)) + node.shape) for node in nodes]

    def embedding(self, indices: Node, table: Node) -> Node:
        """A row of `table` for each index, on a new last axis."""
        column = indices if indices.shape == (ONE,) else self.reshape(indices, (*indices.shape, ONE))
        return self.add("embedding", self.move(column, PARAM) if column.outer is Outer.CONST else column, table)

    def reduce(self, how: str, node: Node, axis: int = -1) -> Node:
        return node if node.shape[axis] == ONE else self.add("reduce", node, how=how, axis=axis)

    def cumsum(self, node: Node, axis: int = -1) -> Node:
        if node.shape[axis] == ONE:
            return node
        return self.transpose(self.add("cumsum", self.transpose(node, axis), reverse=False), axis)

    def stash(self, node: Node, shape: Sequence[Width] | None = None) -> Node:
        return self.add("stash", node, shape=tuple(shape or node.shape))

    def fold(self, how: str, node: Node, axis: Ragged = Ragged.CHILDREN) -> Node:
        return self.add("fold", self.move(node, Type(Outer.STEP, (axis,), ONE)), how=how, axis=axis)

    def slice(self, node: Node, offset: Width, extent: Width, axis: int = -1) -> Node:
        if offset == ZERO and extent == node.shape[axis]:
            return node
        if node.shape[axis] == ONE:  # `extent` is then 1 at run time, and a scalar has no columns to cut
            return self.broadcast_to(node, node.type.resized(extent, axis).shape)
        if axis != -1 and node.outer is Outer.STEP:  # kernels cut the last axis only
            inner = size_of(node.shape[axis + 1 :])
            cut = self.slice(self._merged(node, axis), offset * inner, extent * inner)
            return self.reshape(cut, node.type.resized(extent, axis).shape)
        if node.op == "slice" and node.attrs["axis"] == axis:
            return self.slice(node.args[0], node.attrs["offset"] + offset, extent, axis)
        if node.op == "concat" and node.attrs["axis"] == axis:
            for start, part in parts(node):
                if start == offset and part.shape[axis] == extent:
                    return part
        return self.add("slice", node, offset=offset, extent=extent, axis=axis)

    def concat(self, nodes: Sequence[Node], axis: int = -1) -> Node:
        rows = broadcast(node.type.rows for node in nodes)
        if axis != -1 and rows.outer is Outer.STEP:
            whole = nodes[0].type.resized(sum((node.shape[axis] for node in nodes), ZERO), axis)
            return self.reshape(self.concat([self._merged(node, axis) for node in nodes]), whole.shape)
        nested = (node.args if node.op == "concat" and node.attrs["axis"] == axis else (node,) for node in nodes)
        flat = [self.move(part, rows) for inner in nested for part in inner]
        return flat[0] if len(flat) == 1 else self.add("concat", *flat, axis=axis)

    def _merged(self, node: Node, axis: int) -> Node:
        return self.reshape(node, (*node.shape[:axis], size_of(node.shape[axis:])))

    def matmul(self, node: Node, weight: Node, groups: Width = ONE, leaves: Leaves = Leaves.COMPUTED) -> Node:
        """`node @ weight.T`, done before any broadcast of `node` rather than after it."""
        if node.op in ("lift", "spread"):
            return self.move(self.matmul(node.args[0], weight, groups, leaves), node.type)
        node = self.move(node, PARAM) if node.outer is Outer.CONST else node
        is_score = weight.shape[0] == ONE and size_of(node.shape[:-1]) != ONE  # groups of one column would be slow
        if node.outer is Outer.STEP and (node.type.lengths or is_score):
            return self._multiply_at_each_position(node, weight, groups)
        if node.outer is Outer.STEP and len(node.shape) > 1:  # each vector in the row is one more group
            count, (height, width) = size_of(node.shape[:-1]), weight.shape
            if count != ONE:
                weight = self.reshape(self.broadcast_to(weight, (count, height, width)), (count * height, width))
            flat = self.matmul(self.flatten(node), weight, groups * count, leaves)
            return self.reshape(flat, (*node.shape[:-1], height))
        return self.add("matmul", node, weight, transposed=False, groups=groups, leaves=leaves, width=weight.shape[0])

    def _multiply_at_each_position(self, node: Node, weight: Node, groups: Width) -> Node:
        """The product as a multiplication and a sum, since a weight cannot be repeated along a length."""
        leading, (height, depth) = node.shape[:-1], weight.shape
        if node.op == "expand" and node.args[0].width == node.width:
            return self.broadcast_to(self.matmul(node.args[0], weight, groups), (*leading, height))
        if node.op == "concat" and node.attrs["axis"] == -1 and groups == ONE:
            return reduce(
                Node.__add__, (self.matmul(p, self.slice(weight, start, p.width)) for start, p in parts(node))
            )
        if height == ONE:
            return (node * weight).sum()
        grouped = (groups,) * (groups != ONE)
        blocks = self.transpose(self.reshape(weight, (*grouped, height // groups, depth)))
        terms = self.reshape(node, (*leading, *grouped, depth, ONE)) * blocks
        return self.reshape(self.reduce("sum", terms, -2), (*leading, height))

    def dot(self, left: Node, right: Node) -> Node:
        """`left @ right` for values that are matrices, whose leading axes broadcast."""
        whole = broadcast((left.type, right.type))
        if not suits_dot(whole, left.shape[-2], left.width, right.width) or left.type.lengths or right.type.lengths:
            rows = self.reshape(left, (*left.shape, ONE))
            columns = self.reshape(right, (*right.shape[:-2], ONE, *right.shape[-2:]))
            total = self.reduce("sum", rows * columns, -2)
            return self.reshape(total, (*total.shape[:-2], total.width))
        # An operand keeps its own last axis, so that its gradient is computed in the order in which it is stored.
        operands = [self.align(left, whole), self.align(right, whole)]
        transposed = tuple(o.op == "permute" and o.attrs["order"][-2] == len(o.shape) - 1 for o in operands)
        operands = [self.transpose(operand) if flag else operand for operand, flag in zip(operands, transposed)]
        return self.add("dot", *operands, transposed=transposed)

    def rewrite(self, roots: Iterable[Node], rule: Callable[[Node, list[Node]], Node | None]) -> dict[Node, Node]:
        """Maps `roots` and all they use into this graph. `rule` gets an old node and its new arguments."""
        new: dict[Node, Node] = {}
        for node in ancestors(roots):
            self.location = node.location
            args = [new[arg] for arg in node.args]
            result = new[node] = rule(node, args) or self.copy(node, args)
            result.name = result.name or node.name
        return new


def suits_dot(rows: Type, *sides: Width) -> bool:
    """Whether a product with these sides is worth more than a multiplication and a sum, which fuse with other work."""
    is_small = any(side.number is not None and side.number < _LEAST_SIDE for side in sides)
    return rows.outer > Outer.PARAM and not rows.ragged and not is_small


def viewed(node: Node, stop: Callable[[Node], bool] | None = None) -> tuple[Node, tuple[int | None, ...]]:
    """The value that `node` only permutes or repeats, and for each axis of `node` that value's axis, if it has one.

    It looks no further than a node that satisfies `stop`.
    """
    axes: list[int | None] = list(range(len(node.shape)))
    while node.args and not (stop and stop(node)):
        source = node.args[0]
        if node.op == "permute":
            inner: Sequence[int | None] = node.attrs["order"]
        elif node.op == "expand":
            inner = range(len(node.shape))
        elif node.op == "reshape" and without_ones(source.shape) == without_ones(node.shape):
            inner = kept_axes(node)
        else:
            break
        node, axes = source, [None if axis is None else inner[axis] for axis in axes]
    return node, tuple(None if axis is None or node.shape[axis] == ONE else axis for axis in axes)


def kept_axes(reshape: Node) -> tuple[int | None, ...]:
    """For each axis of a reshape that only adds or drops axes of size 1, that of its argument."""
    source = iter(axis for axis, extent in enumerate(reshape.args[0].shape) if extent != ONE)
    return tuple(None if extent == ONE else next(source) for extent in reshape.shape)


def is_sum(node: Node) -> bool:
    return node.attrs.get("how") == "sum"


def parts(concat: Node) -> list[tuple[Width, Node]]:
    """The parts of a concatenation, each with its offset."""
    offset, result = ZERO, []
    for part in concat.args:
        result.append((offset, part))
        offset += part.shape[concat.attrs["axis"]]
    return result


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`roots` and what they use, in order of creation. Nodes that satisfy `stop` are listed but not entered."""
    stack = list(roots)
    seen = set(stack)
    while stack:
        node = stack.pop()
        if stop is None or not stop(node):
            unseen = [arg for arg in node.args if arg not in seen]
            seen.update(unseen)
            stack += unseen
    return sorted(seen, key=lambda node: node.number)


def descendants(nodes: Iterable[Node], source: Callable[[Node], bool]) -> set[Node]:
    """Those of `nodes`, which are in order, that are a source or use one."""
    found: set[Node] = set()
    for node in nodes:
        if source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found

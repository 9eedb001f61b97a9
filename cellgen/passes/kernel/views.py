"""Leaves kernels only the reshapes that cost them nothing: those of memory, and those that add or drop axes of size 1.

A row is flat in memory, so it can be loaded or stored in any shape. A reshape of pointwise work on memory moves down to
the loads. Any other, and a `flip` or a `gather`, takes a trip through memory.
"""

from __future__ import annotations

from ...ir.graph import Graph, Node, ancestors
from ...ir.kernel import Shape
from ...ir.ops import Kind
from ...ir.step import Work, Write
from ...ir.types import Outer, size_of, without_ones
from ...ir.width import ONE, ZERO, Width

_MOST_REPEATED = 48  # operations that are done again in another shape, rather than stored


def is_addressable(node: Node) -> bool:
    """Whether `node` is a contiguous range of a buffer's row."""
    while node.op in ("lift", "reshape") or (node.op == "slice" and len(node.shape) == 1):
        node = node.args[0]
    return node.kind in (Kind.MEMORY, Kind.PRODUCT)


def settle_views(work: Work) -> Work:
    work = work._replace(writes=tuple(Write(buffer, _as_computed(value)) for buffer, value in work.writes))
    feeds_loop = work.feeding_loop()
    return work.rewritten(lambda graph, node, args: _settled(graph, node, args, node in feeds_loop))


def _as_computed(value: Node) -> Node:
    """Drops the reshape before a store, as rows are flat. A mere copy keeps its axes, by which a GPU divides work."""
    return value.args[0] if value.op == "reshape" and not is_addressable(value) else value


def _settled(graph: Graph, node: Node, args: list[Node], feeds_loop: bool) -> Node | None:
    if node.op in ("flip", "gather") and not is_addressable(args[0]):
        return graph.copy(node, [graph.stash(args[0]), *args[1:]])
    if node.op == "stash" and args[0].op == "reshape":
        return graph.stash(args[0].args[0], node.shape)
    if node.op != "reshape":
        return None
    source = args[0].args[0] if args[0].op in ("reshape", "stash") else args[0]
    if args[0].op == "stash":
        return graph.stash(source, node.shape)
    only_ones = without_ones(source.shape) == without_ones(node.shape)
    if only_ones and not feeds_loop and len(node.shape) == 1 < len(source.shape) and source.shape[0] != ONE:
        only_ones = False  # flattening here would stop a GPU from giving each head its own program
    if is_addressable(source) or (only_ones and len(source.shape) > 1):
        return None
    if _is_pointwise_on_memory(source):
        return _reshaped(graph, source, ZERO, node.shape, {})
    return None if only_ones else graph.stash(source, node.shape)


def _is_pointwise_on_memory(value: Node) -> bool:
    """Whether each of its numbers is computed from those at the same place in buffers, and from scalars."""

    def is_end(node: Node) -> bool:
        return node.type.size == ONE or is_addressable(node)

    def keeps_places(node: Node) -> bool:
        if node.op == "slice":
            return len(node.shape) == 1
        alike = all(arg.type.size == ONE or arg.shape == node.shape for arg in node.args)
        return node.op == "reshape" or (alike and (node.kind is Kind.POINTWISE or node.op == "spread"))

    inner = [node for node in ancestors([value], stop=is_end) if not is_end(node)]
    return value.type.size != ONE and len(inner) <= _MOST_REPEATED and all(map(keeps_places, inner))


def _reshaped(graph: Graph, node: Node, offset: Width, shape: Shape, done: dict[tuple[Node, Width], Node]) -> Node:
    """The numbers of `node` from `offset` on, in `shape`."""
    if (node, offset) not in done:
        if node.type.size == ONE:
            new = node if node.outer is Outer.CONST else graph.reshape(node, (ONE,) * len(shape))
        elif is_addressable(node):
            whole = offset == ZERO and node.type.size == size_of(shape)
            new = graph.reshape(node if whole else graph.slice(graph.flatten(node), offset, size_of(shape)), shape)
        elif node.op in ("slice", "reshape"):
            new = _reshaped(graph, node.args[0], offset + node.attrs.get("offset", ZERO), shape, done)
        else:
            new = graph.copy(node, [_reshaped(graph, arg, offset, shape, done) for arg in node.args])
            new.name = new.name or node.name
        done[node, offset] = new
    return done[node, offset]

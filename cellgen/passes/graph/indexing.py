"""Turns reads and writes at computed indices into what kernels have: loads at an index, selects and sums.

It runs after autodiff. No kernel adds at an index that another lane or thread may hold too, so none needs an atomic.
"""

from __future__ import annotations

from ...ir.graph import Graph, Node, ancestors
from ...ir.step import Work
from ...ir.width import ONE, Width
from ..kernel.views import is_addressable

_FEW_PAIRS = 32  # of an index and a place. Selecting among so few keeps a narrow cell's sequences in the lanes


def lowered_gather(source: Node, index: Node, axis: int) -> Node:
    """A load at the index, unless the source would have to be stored for just one, or has few places."""
    graph, extent, count = source.graph, source.shape[axis], index.shape[axis]
    if not _are_few(extent, count) and (count != ONE or is_addressable(source)):
        return graph.gather(source, index, axis)
    return _typed_like(source, _picked(counting(source, extent, axis), source, index, axis, adds=True)[0])


def lowered_scatter(target: Node, index: Node, source: Node, axis: int, adds: bool) -> Node:
    graph, extent, count = target.graph, target.shape[axis], index.shape[axis]

    def scattered(value: Node) -> Node:
        return graph.add("scattered", index, value, axis=axis, adds=adds, shape=target.shape)

    if ONE in (extent, count) or _are_few(extent, count):
        written = after_write(target, counting(target, extent, axis), index, source, axis, adds)
    elif adds:
        written = target + scattered(source)
    else:
        written = scattered(graph.align(graph.value(1), index.type)).select(scattered(source), target)
    return _typed_like(graph.scatter(target, index, source, axis, adds), written)


def compare_all_pairs(work: Work) -> Work:
    """For a GPU, whose threads cannot take turns to write: each place looks at every index."""

    def rule(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        if node.op != "scattered":
            return None
        places = counting(args[0], node.shape[node.attrs["axis"]], node.attrs["axis"])
        found = _picked(args[0], args[1], places, node.attrs["axis"], node.attrs["adds"])[0]
        return _typed_like(node, graph.broadcast_to(found, node.shape))

    return work.rewritten(rule) if any(node.op == "scattered" for node in ancestors(work.roots)) else work


def _are_few(extent: Width, count: Width) -> bool:
    return ((extent * count).number or _FEW_PAIRS + 1) <= _FEW_PAIRS


def after_write(old: Node, places: Node, index: Node, source: Node, axis: int, adds: bool) -> Node:
    """What a scatter leaves at `places`, which held `old`."""
    if index.shape[axis] == ONE:
        return index.map("eq", places).select(old + source if adds else source, old)
    found, is_written = _picked(index, source, places, axis, adds)
    return old + found if adds else is_written.select(found, old)


def _picked(keys: Node, values: Node, wanted: Node, axis: int, adds: bool) -> tuple[Node, Node]:
    """For each of `wanted`: the sum or else the last of the values with that key, and whether there is any."""
    graph, is_single = keys.graph, wanted.shape[axis] == ONE

    def with_axis(node: Node, after: bool) -> Node:
        place = len(node.shape) + axis + after
        return node if is_single else graph.reshape(node, (*node.shape[:place], ONE, *node.shape[place:]))

    def total(how: str, node: Node) -> Node:
        return graph.reduce(how, node, along)

    def without_axis(node: Node) -> Node:
        place = len(node.shape) + along
        return node if is_single else graph.reshape(node, (*node.shape[:place], *node.shape[place + 1 :]))

    along = axis - (not is_single)
    hits, order = with_axis(keys, True).map("eq", with_axis(wanted, False)), counting(keys, keys.shape[axis], along)
    last = total("max", hits.select(order, -1).map("as_indices"))
    chosen = hits if adds else order.map("eq", last)
    return without_axis(total("sum", chosen.select(with_axis(values, True), 0))), without_axis(last > -1)


def counting(like: Node, extent: Width, axis: int) -> Node:
    """0, 1, 2, ... up to `extent` along an axis, with the rows and as many axes as `like`."""
    graph = like.graph
    counted = graph.move(graph.value(0) if extent == ONE else graph.add("iota", width=extent), like.type)
    rank = max(len(like.shape), -axis)
    return graph.reshape(counted, [extent if place == axis else ONE for place in range(-rank, 0)])


def _typed_like(model: Node, node: Node) -> Node:
    return node.map("as_indices") if model.type.indices else node

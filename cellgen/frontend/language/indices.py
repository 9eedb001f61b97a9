"""Operations that make and use indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...ir.graph import Node
from ...ir.types import Outer, size_of
from ...ir.width import ONE, ZERO, Width
from ..context import LARGEST_INDEX, OPERATIONS, Trace, current, error, operation
from .axes import axis_of, check_broadcast, counting, positions, shown, with_axis, without_axes
from .lengths import keep_whole, unless_empty, with_rows
from .parameters import Initialiser, declare_parameter, path_of
from .parts import cut
from .shapes import merged
from .size import Size, extent_of, positive
from .value import Like, Value, as_index, as_node, numbers_of


@operation
def argmax(v: Value, dim: int = -1, keepdim: bool = False) -> Value:
    """The index of the largest number along an axis: the first, of equal ones or of NaNs."""
    trace = current()
    node = as_node(trace, v)
    axis = axis_of(node, dim, "argmax")
    indices = largest_and_place(trace, node, axis)[1]
    return Value(indices if keepdim else without_axes(indices, [axis]))


def largest_and_place(trace: Trace, node: Node, axis: int) -> tuple[Node, Node]:
    """The maximum, without a gradient, and its first index. Both keep the axis."""
    graph, extent = trace.graph, node.shape[axis]
    # A recomputed value may differ in its last bit from its maximum, and kernels never recompute a division. No buffer
    # rounds what is typed as indices.
    node = (graph.add("detach", node) / 1).map("as_indices")
    largest = graph.reduce("max", node, axis)
    place = -positions(node, axis)
    ranks = node.map("eq", largest).select(place, node.map("ne", node).select(place, -math.inf))
    indices = unless_empty(extent, 0 - graph.reduce("max", ranks.map("as_indices"), axis), 0).map("as_indices")
    trace.index_bounds[indices] = extent
    return largest + 0, indices


@operation
def one_hot(index: Value | Size | int, width: Size | int) -> Value:
    """On a new last axis, 1 at each index and 0 elsewhere."""
    trace = current()
    return Value(_one_hot(trace, _indices(trace, index, "one_hot"), extent_of(trace, width, "one_hot's width")))


@operation
def embedding(
    index: Value | Size | int, rows: Size | int, width: Size | int, name: str, *, init: Initialiser = None
) -> Value:
    """As `nn.Embedding`: on a new last axis, that row of a learned table for each index."""
    trace = current()
    indices = _indices(trace, index, "embedding")
    shape = positive(trace, rows, "embedding's rows"), positive(trace, width, "embedding's width")
    table = declare_parameter(trace, path_of(name, "weight"), shape, torch.nn.init.normal_ if init is None else init)
    return Value(rows_at(trace, table, indices))


@operation
def gather(v: Value, dim: int, index: Value | Size | int) -> Value:
    """As `torch.gather`: along `dim`, the entries of `v` at `index`, which gives the result its shape."""
    trace = current()
    node, indices = as_node(trace, v), _indices(trace, index, "gather")
    axis = _axis_for(node, indices, dim, "gather")
    return Value(taken(_cut_down(trace, node, indices, axis, "gather"), indices, axis))


@operation
def scatter(v: Value, dim: int, index: Value | Size | int, source: Like) -> Value:
    """As `torch.scatter`: `v`, with `source` at `index` along `dim`. Of equal indices the last wins."""
    return _scatter(v, dim, index, source, "scatter")


@operation
def scatter_add(v: Value, dim: int, index: Value | Size | int, source: Like) -> Value:
    """As `torch.scatter_add`: `v`, with `source` added at `index` along `dim`."""
    return _scatter(v, dim, index, source, "scatter_add")


def _scatter(v: Value, dim: int, index: object, source: Like, what: str) -> Value:
    trace = current()
    node, indices = as_node(trace, v), _indices(trace, index, what)
    axis, values = _axis_for(node, indices, dim, what), as_node(trace, source)
    for own, given in zip(node.type.resized(ONE, axis).shape, indices.type.resized(ONE, axis).shape):
        reason = f"{what}'s index {shown(indices.shape)} must be as large as {shown(node.shape)} along the other axes"
        trace.require_equal(own, given, f"{reason}, as expand makes it")
    if values.shape != (ONE,):
        _axis_for(values, indices, dim, what)
        values = _cut_down(trace, values, indices, None, what)
    if node.type.indices and what == "scatter":
        values = (as_index(trace, source) if values.op == "const" else None) or values
    return Value(written(node, indices, values, axis, adds=what == "scatter_add"))


def _axis_for(node: Node, indices: Node, dim: int, what: str) -> int:
    if len(indices.shape) != len(node.shape):
        raise error(
            f"{what}'s index has as many axes as its values, but {shown(indices.shape)} goes with {shown(node.shape)}. "
            "Use expand, or to read whole rows write v[..., index, :]"
        )
    return axis_of(node, dim, what)


def _cut_down(trace: Trace, node: Node, indices: Node, whole: int | None, what: str) -> Node:
    """Torch takes only as much of each axis but `whole` as the index has, and does not broadcast."""
    for axis, extent in enumerate(indices.shape, -len(indices.shape)):
        if axis != whole and extent != node.shape[axis]:
            reason = f"{what}'s index {shown(indices.shape)} must be no larger than {shown(node.shape)}"
            keep_whole(node, axis, f"{what} with a smaller index")
            trace.require_at_least(node.shape[axis], extent, reason)
            node = cut(node, ZERO, extent, axis)
    return node


def taken(node: Node, indices: Node, axis: int) -> Node:
    """A gather whose operands broadcast along the other axes."""
    found = node.graph.gather(node, _checked(node, indices, axis), axis)
    return node.graph.broadcast_to(found, indices.shape)


def written(node: Node, indices: Node, values: Node, axis: int, adds: bool) -> Node:
    """A scatter whose `indices` and `values` broadcast."""
    if adds or not (node.type.indices and values.type.indices):
        node, values = numbers_of(node), numbers_of(values)
    return node.graph.scatter(node, _checked(node, indices, axis), values, axis, adds)


def _checked(node: Node, indices: Node, axis: int) -> Node:
    """Without the repeats along other axes, so that kernels see that a whole row has one index."""
    graph, limit = node.graph, node.shape[axis]
    if limit.is_length and indices.shape[axis].is_length and max(node.outer, indices.outer) is Outer.STEP:
        raise error("indices along a Length cannot choose along a Length in a value that changes from step to step")
    if indices.op == "expand":
        indices = graph.broadcast_to(indices.args[0], indices.args[0].type.resized(indices.shape[axis], axis).shape)
    return graph.add("below", with_rows(indices, [limit]), limit=limit)


def rows_at(trace: Trace, table: Node, indices: Node) -> Node:
    """The rows of a parameter matrix, on a new last axis."""
    if indices.outer is Outer.STEP and indices.type.lengths:
        return trace.graph.matmul(_one_hot(trace, indices, table.shape[0]), trace.graph.transpose(table))
    return trace.graph.embedding(indices, table)


def merged_indices(trace: Trace, indices: Sequence[Node], extents: Sequence[Width]) -> Node:
    """One index into these axes, flattened. Each is checked against its own."""
    if len(indices) == 1:
        return indices[0]
    if size_of(extents).lengths:
        raise error("several indices cannot choose along a Length. Take one axis at a time")
    trace.require_at_least(Width.of(LARGEST_INDEX), size_of(extents), "axes that are indexed together have a limit")
    check_broadcast(trace, [index.shape for index in indices], "indexing by several indices")
    flat, *others = (trace.graph.add("below", index, limit=extent) for index, extent in zip(indices, extents))
    for index, extent in zip(others, extents[1:]):
        flat = flat * extent + index
    flat = flat.map("as_indices")
    trace.index_bounds[flat] = size_of(extents)
    return flat


def subscripted(v: Value, given: Sequence[Value], first: int) -> Value:
    """`v[..., i, j, :]`, where `i` is for the axis `first`. A single index drops its axis, as an integer does."""
    trace = current()
    graph, node, last = trace.graph, as_node(trace, v), first + len(given) - 1
    place = len(node.shape) + first
    before, extents, after = node.shape[:place], node.shape[place:][: len(given)], node.shape[place + len(given) :]
    indices = merged_indices(trace, [_indices(trace, one, "a subscript") for one in given], extents)
    own = () if indices.shape == (ONE,) else indices.shape
    if node.outer is Outer.PARAM and not before and not node.type.indices:
        found = rows_at(trace, graph.reshape(node, (size_of(extents), size_of((ONE, *after)))), indices)
    else:
        node = graph.reshape(
            merged(trace, node, first, last), (*before, *[ONE] * len(own[1:]), size_of(extents), *after)
        )
        found = taken(node, graph.reshape(indices, (*[ONE] * len(before), *indices.shape, *[ONE] * len(after))), last)
    return Value(graph.reshape(found, (*before, *own, *after) or (ONE,)))


def _indices(trace: Trace, index: object, what: str) -> Node:
    node = as_index(trace, index)
    if node is None:
        raise error(
            f"{what} takes indices, and this is a plain number. Indices come from an argument annotated with Index, "
            "from argmax, from v.long(), and from where and + - * % // between them; for a draw write "
            "argmax(categorical(logits))"
        )
    return node


def _one_hot(trace: Trace, indices: Node, width: Width) -> Node:
    indices = trace.graph.add("below", with_rows(indices, [width]), limit=width)
    column = indices if indices.shape == (ONE,) else with_axis(indices, -1)
    return counting(column, width, -1).map("eq", column)


OPERATIONS.update(subscripted=subscripted)

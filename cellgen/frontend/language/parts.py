"""Operations that cut a value along an axis, join values, or reorder one."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

from ...ir.graph import Node, ancestors
from ...ir.width import ONE, ZERO, Width
from ..context import MOST_PARTS, OPERATIONS, Trace, current, error, operation
from .axes import Dims, Shape, axes_of, axis_of, has_rows, is_matrix, listed, shown, with_axis, without_axes
from .lengths import flipped, keep_whole, picked, rolled, with_lengths_in_front
from .shapes import merged
from .size import Size, declare, positive
from .value import Like, Value, as_node, numbers_of


def chunk(v: Value, chunks: int, dim: int) -> tuple[Value, ...]:
    trace = current()
    node = as_node(trace, v)
    if not isinstance(chunks, int) or chunks < 1:
        raise error(f"chunk takes a positive integer, not {chunks!r}. To cut at widths use split")
    axis = axis_of(node, dim, "chunk")
    keep_whole(node, axis, "chunk")
    part = trace.divide(node.shape[axis], Width.of(chunks), f"chunk({chunks}) needs a width that it divides")
    return tuple(Value(cut(node, part * index, part, axis)) for index in range(chunks))


def split(v: Value, widths: Shape, dim: int) -> tuple[Value, ...]:
    trace = current()
    node = as_node(trace, v)
    axis = axis_of(node, dim, "split")
    keep_whole(node, axis, "split")
    if not isinstance(widths, Sequence):
        count = node.shape[axis].quotient(positive(trace, widths, "a part of split"))
        if count is None or count.number is None:
            raise error("split cannot tell how many parts that makes. Give it a list of widths")
        widths = [widths] * count.number
    offset, results = ZERO, []
    for size in widths:
        width = positive(trace, size, "a part of split")
        results.append(Value(cut(node, offset, width, axis)))
        offset += width
    trace.require_equal(offset, node.shape[axis], "the parts of split must add up to the whole")
    return tuple(results)


@operation
def unbind(v: Value, dim: int = -1) -> tuple[Value, ...]:
    """A value for each position along an axis of literal size."""
    node = as_node(current(), v)
    axis = axis_of(node, dim, "unbind")
    keep_whole(node, axis, "unbind")
    if (count := node.shape[axis].number) is None:
        raise error(f"unbind needs an axis of literal size, but dim={dim} of {shown(node.shape)} is not. Use chunk")
    return tuple(Value(without_axes(part._node, [axis])) for part in chunk(v, count, axis))


def index(v: Value, given: object) -> Value:
    trace = current()
    node = as_node(trace, v)
    shape: list[Width] = []
    axis, computed = -len(node.shape), dict[int, Value]()
    for item in _item_per_axis(node, given if isinstance(given, tuple) else (given,)):
        if isinstance(item, Value):
            computed[len(shape)], item = item, slice(None)
        if item is None:
            shape.append(ONE)
            continue
        if isinstance(item, slice):
            node = _sliced(trace, node, item, axis)
            shape.append(node.shape[axis])
        elif isinstance(item, Size | numbers.Integral) and not isinstance(item, bool):
            reason = f"the index {item} must lie inside its axis of {shown(v._node.shape)}"
            node = _at(trace, node, _position(trace, item, node.shape[axis]), axis, reason)
        else:
            raise error(
                f"an index is made of integers, indices, slices, None and one `...`, not {item!r}. To select use where"
            )
        axis += 1
    result = Value(trace.graph.reshape(node, shape or (ONE,)))
    if computed and max(computed) - min(computed) >= len(computed):
        raise error("indices in one subscript must be next to each other. Transpose first, or take one at a time")
    return OPERATIONS["subscripted"](result, [*computed.values()], min(computed) - len(shape)) if computed else result


def _item_per_axis(node: Node, items: tuple[object, ...]) -> tuple[object, ...]:
    """An integer or a slice for each axis, with any None among them."""
    everything, count = slice(None), len(node.shape)
    of_a_row = count == 1 and (len(items) == 1 or (len(items) == 2 and _is_everything(items[0])))
    if of_a_row and isinstance(items[-1], slice):  # torch code has a row as [B, width]
        return items[-1:]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    is_looked_up = not has_rows(node) and isinstance(items[0] if items else None, Value)
    if dots[:1] != [0] and not is_matrix(node) and not is_looked_up and (has_rows(node) or count > 1):
        if count == 1:
            raise error("a row's features are taken by a slice, such as v[k:k + 1]. Start any other index with `...`")
        raise error(
            f"an index of a value of shape {shown(node.shape)} starts with `...`, as in v[..., k, :], "
            "since axes are counted from the end"
        )
    place = dots[0] if dots else len(items)
    before, after = items[:place], items[place + 1 :]
    named = sum(item is not None for item in (*before, *after))
    if named > count:
        raise error(f"this index names {named} axes, but the value has shape {shown(node.shape)}, with no batch axis")
    return (*before, *[everything] * (count - named), *after)


def _is_everything(item: object) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


def _position(trace: Trace, given: object, extent: Width) -> Width:
    width = declare(trace, given, "a slice's bound")
    return extent + width if (ZERO - width - 1).plainly_nonnegative else width


def _at(trace: Trace, node: Node, position: Width, axis: int, reason: str) -> Node:
    if node.shape[axis].is_length:
        return picked(node, position, axis)
    trace.require_at_least(position, ZERO, reason)
    trace.require_at_least(node.shape[axis], position + 1, reason)
    return cut(node, position, ONE, axis)


def cut(node: Node, offset: Width, extent: Width, axis: int) -> Node:
    return with_lengths_in_front([node], axis, lambda nodes, at: node.graph.slice(nodes[0], offset, extent, at))


def _sliced(trace: Trace, node: Node, item: slice, axis: int) -> Node:
    if item.step is not None:
        raise error("a slice has no step here. For every other feature write v.unflatten(-1, (-1, 2))[..., 0]")
    if _is_everything(item):
        return node
    keep_whole(node, axis, "a slice")
    extent = node.shape[axis]
    start = ZERO if item.start is None else _position(trace, item.start, extent)
    stop = extent if item.stop is None else _position(trace, item.stop, extent)
    trace.require_at_least(start, ZERO, "a slice must start inside the value")
    trace.require_at_least(extent, stop, "a slice must end inside the value")
    trace.require_at_least(stop - start, ONE, "a slice must not be empty")
    return cut(node, start, stop - start, axis)


@operation
def concat(values: Sequence[Like], dim: int = -1) -> Value:
    """Joins values along an axis. They agree on the others."""
    trace = current()
    nodes = _alike_in_rank(trace, values, "concat")
    (axis,) = {axis_of(node, dim, "concat") for node in nodes}
    for node in nodes:
        keep_whole(node, axis, "concat")
    _require_same_shape(trace, nodes, "concat needs values that agree on the other axes", axis)
    return Value(_joined(trace, nodes, axis))


@operation
def stack(values: Sequence[Like], dim: int = -1) -> Value:
    """Joins values of one shape along a new axis."""
    trace = current()
    nodes = _alike_in_rank(trace, values, "stack")
    (axis,) = {axis_of(node, dim, "stack", new=True) for node in nodes}
    _require_same_shape(trace, nodes, "stack needs values of one shape")
    return Value(_joined(trace, [with_axis(node, axis) for node in nodes], axis))


def _alike_in_rank(trace: Trace, values: object, what: str) -> list[Node]:
    if not isinstance(values, list | tuple) or not values:
        raise error(f"{what} takes a list of values: {what}([a, b])")
    nodes = [as_node(trace, value) for value in values]
    for node in nodes:
        if len(node.shape) != len(nodes[0].shape):
            raise error(
                f"{what} cannot join {shown(nodes[0].shape)} with {shown(node.shape)}, which has another number of "
                "axes. Use unsqueeze, expand or flatten"
            )
    return nodes


def _require_same_shape(trace: Trace, nodes: Sequence[Node], reason: str, except_axis: int | None = None) -> None:
    first = nodes[0].shape
    for node in nodes[1:]:
        for axis in range(-len(first), 0):
            if axis != except_axis:
                trace.require_equal(
                    first[axis], node.shape[axis], f"{reason}, here {shown(first)} and {shown(node.shape)}"
                )


def _joined(trace: Trace, nodes: Sequence[Node], axis: int) -> Node:
    if _count_parts(trace, nodes) > MOST_PARTS:
        raise error(
            f"this concat, with those inside it, has more than {MOST_PARTS} parts. Does a loop double a value?",
            imported=f"this joins more than {MOST_PARTS} pieces into one tensor. Work on whole rows instead",
        )
    if not all(node.type.indices for node in nodes):
        nodes = [numbers_of(node) for node in nodes]
    return with_lengths_in_front(nodes, axis, trace.graph.concat)


def _count_parts(trace: Trace, nodes: Sequence[Node]) -> int:
    """How many parts were joined to make `nodes`. Kernels have code for each, even after pointwise work on them."""
    parts = trace.parts
    for node in ancestors(nodes, stop=parts.__contains__):
        if node not in parts:
            whole = (
                arg for arg in node.args if node.op == "reshape" or (arg.width == node.width and node.op != "matmul")
            )
            joins = node.op == "concat" and node.attrs["axis"] == -1
            parts[node] = (
                sum(parts[arg] for arg in node.args) if joins else max((parts[arg] for arg in whole), default=1)
            )
    return sum(parts[node] for node in nodes)


@operation
def repeat_interleave(v: Value, repeats: Size | int, dim: int | None = None) -> Value:
    """Each position along an axis, `repeats` times over."""
    trace = current()
    node, count = as_node(trace, v), positive(trace, repeats, "repeat_interleave's repeats")
    axis = axis_of(node, axes_of(node, None, "repeat_interleave")[0] if dim is None else dim, "repeat_interleave")
    keep_whole(node, axis, "repeat_interleave")
    single = with_axis(node, axis)
    return Value(
        merged(trace, trace.graph.broadcast_to(single, single.type.resized(count, axis).shape), axis - 1, axis)
    )


@operation
def flip(v: Value, dims: Dims | None = None) -> Value:
    node = as_node(current(), v)
    for axis in axes_of(node, dims, "flip"):
        node = flipped(node, axis) if node.shape[axis].is_length else node.graph.flip(node, axis)
    return Value(node)


@operation
def roll(v: Value, shifts: Shape, dims: Dims | None = None) -> Value:
    """Moves each position `shifts` further along an axis. What leaves at one end comes in at the other."""
    trace = current()
    node = as_node(trace, v)
    axes = axes_of(node, dims, "roll")
    if len(listed(shifts)) != len(axes):
        raise error(f"roll needs a shift for each dim, but has the shifts {shifts!r} and the dims {dims!r}")
    for shift, axis in zip(listed(shifts), axes):
        distance = declare(trace, shift, "roll's shift")
        if distance.lengths:
            raise error(f"roll's shift cannot use a Length, as {distance} does. A negative shift rolls backwards")
        node = rolled(trace, node, distance, axis) if node.shape[axis].is_length else _rolled(node, distance, axis)
    return Value(node)


def _rolled(node: Node, shift: Width, axis: int) -> Node:
    extent = node.shape[axis]
    backward = (ZERO - shift).plainly_nonnegative
    distance = shift * -1 if backward else shift
    if not (extent - distance).plainly_nonnegative:
        distance -= distance // extent * extent
    start = distance if backward else extent - distance
    if start in (ZERO, extent) or extent == ONE:
        return node
    if (start - 1).plainly_nonnegative and (extent - start - 1).plainly_nonnegative:
        parts = [cut(node, start, extent - start, axis), cut(node, ZERO, start, axis)]
        return with_lengths_in_front(parts, axis, node.graph.concat)
    twice = with_lengths_in_front([node, node], axis, node.graph.concat)  # as either part may be empty
    return cut(twice, start, extent, axis)


OPERATIONS.update(chunk=chunk, split=split, index=index)

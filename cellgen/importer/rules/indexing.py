"""ATen's operations that take indices. A few fixed ones only move the index map. Others gather or scatter."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...frontend.context import LARGEST_INDEX, error
from ...frontend.language import functions as f
from ...frontend.language import indices as language
from ...frontend.language.axes import counting
from ...frontend.language.lengths import own, with_rows
from ...frontend.language.value import Value
from ...frontend.tracing.integers import range_of
from ...ir.graph import Node
from ...ir.types import broadcast
from ...ir.width import ONE, Width
from ..lowering.refusals import unfusable
from ..lowering.rows import IndexMap, Operand, RowTensors, shape_of
from ..lowering.views import varies
from .layout import view
from .pointwise import scaled

aten = torch.ops.aten

_MOST_RUNS = 16  # of fixed indices that become slices. Kernels have code for each


def _indices(rows: RowTensors, operand: Operand, index: Value, extent: Width, wraps: bool = False) -> Node:
    """The node of an index. If it `wraps`, a computed one may count from the end."""
    node, trace = index._node, rows.trace
    if isinstance(operand, Tensor):  # torch has checked it: see `_shared`
        trace.index_bounds[node := node.map("as_indices")] = extent
    elif not node.type.indices:
        if wraps and range_of(trace, node)[0] < 0:
            node = ((node < 0) * (own(extent, node) + node > -1)).select(own(extent, node) + node, node)
        node = node.map("as_indices")
    return node


def _shared(rows: RowTensors, index: Operand, size: int, wraps: bool = False) -> Operand:
    """Torch checks the indices that all rows share, once per call, and counts the negative ones from the start."""
    if isinstance(index, IndexMap):
        return index
    if size % rows.batch == 0 or rows.views.has_length(size) or size > LARGEST_INDEX:
        raise unfusable("indices that all rows share must choose along an axis of fixed size that is not the batch")
    run = rows.recorder.run
    places = run(aten.arange.default, size, dtype=torch.int64, device=index.device)
    if wraps:
        return run(aten.index.Tensor, places, [index])  # type: ignore[no-any-return]
    chosen = run(aten.index_select.default, places, 0, run(aten.reshape.default, index, [-1]))
    return run(aten.reshape.default, chosen, index.shape)  # type: ignore[no-any-return]


def _is_fixed(rows: RowTensors, index: Operand | None) -> bool:
    """Whether it only moves the index map: it never changes, and is a mask or has few runs of even spacing."""
    if index is None or isinstance(index, IndexMap) or rows.recorder.is_variable(index):
        return index is None
    if index.dtype == torch.bool or any(size % rows.batch == 0 for size in index.shape):
        return True
    bends = (index.diff(2, axis).nonzero()[:, axis].unique() for axis in range(index.dim()))
    return all(len(places) <= _MOST_RUNS for places in bends)


def _take(rows: RowTensors, v: Operand, dim: int, index: Operand, wraps: bool = False) -> IndexMap:
    """A gather whose operands broadcast along the other axes."""

    def take(v: Value, at: Value, dims: Sequence[int]) -> Value:
        return Value(language.taken(v._node, _indices(rows, index, at, v._node.shape[dims[0]], wraps), dims[0]))

    result: IndexMap = rows.along(take, [v, _shared(rows, index, shape_of(v)[dim], wraps)], [dim])
    return result


def _write(
    rows: RowTensors, target: Operand, dim: int, index: Operand, source: Operand, adds: bool, wraps: bool = False
) -> IndexMap:
    """A scatter whose `index` and `source` broadcast."""

    def write(old: Value, at: Value, new: Value, dims: Sequence[int]) -> Value:
        node, (axis,) = old._node, dims
        places = _indices(rows, index, at, node.shape[axis], wraps)
        if not adds and places.shape[axis] == ONE and [_number(new), _number(old)] == [1, 0]:
            return Value(_flags(rows, places, node.shape[axis], axis))
        whole = broadcast(one.type.resized(ONE, axis) for one in (node, places, new._node))
        node = node.graph.broadcast_to(with_rows(node, whole.shape), whole.resized(node.shape[axis], axis).shape)
        return Value(language.written(node, places, new._node, axis, adds))

    operands = [rows.adopt(target), _shared(rows, index, shape_of(target)[dim], wraps), source]
    result: IndexMap = rows.along(write, operands, [dim])
    return result


def _number(v: Value) -> Any:
    """The constant that fills it, if one does."""
    node = v._node
    while node.op in ("reshape", "expand", "lift"):
        node = node.args[0]
    return node.attrs.get("value")


def _flags(rows: RowTensors, index: Node, extent: Width, axis: int) -> Node:
    checked = rows.trace.graph.add("below", with_rows(index, [extent]), limit=extent)
    return counting(checked, extent, axis).map("eq", checked)


def _one_hot(rows: RowTensors, index: IndexMap, num_classes: int = -1) -> IndexMap:
    if num_classes < 1:
        raise error("one_hot would take its width from the data. Give it num_classes")
    (width,) = rows.views.widths([num_classes])

    def flags(at: Value, _: Sequence[int]) -> Value:
        return Value(_flags(rows, _indices(rows, index, at, width), width, -1))

    result: IndexMap = rows.along(flags, [IndexMap(index.codes[..., None])], [-1], last=True)
    return result


def _merged(rows: RowTensors, indices: Sequence[Operand], sizes: Sequence[int]) -> Operand:
    """One index into several axes, flattened. Each is checked against its own."""
    if len(indices) == 1:
        return indices[0]
    extents = rows.views.widths(sizes)

    def merge(*values: Value) -> Value:
        nodes = [_indices(rows, *one, wraps=True) for one in zip(indices, values, extents)]
        return Value(language.merged_indices(rows.trace, nodes, extents))

    return rows.pointwise(merge, *(_shared(rows, index, size, wraps=True) for index, size in zip(indices, sizes)))


def _lookup(
    rows: RowTensors, table: Tensor, indices: Sequence[Operand], frozen: int = -1, wraps: bool = True
) -> IndexMap:
    """`table[indices]`. Its row `frozen` gets no gradient."""
    graph, sizes = rows.trace.graph, table.shape[: len(indices)]
    index = rows.adopt(_merged(rows, indices, sizes))
    matrix = rows.recorder.offer(table, [sizes.numel(), table.numel() // sizes.numel()])

    def look_up(at: Value, _: Sequence[int]) -> Value:
        node = _indices(rows, index, at, matrix.shape[0], wraps)
        found = language.rows_at(rows.trace, matrix, graph.reshape(node, node.shape[:-1] or (ONE,)))
        v = Value(graph.reshape(found, (*node.shape[:-1], found.width)))
        return v if frozen < 0 else f.where(at == frozen, f.detach(v), v)

    found = rows.along(look_up, [IndexMap(index.codes[..., None])], [-1], last=True)
    return IndexMap(found.codes.reshape(index.codes.shape + table.shape[len(indices) :]))


def _embedding(
    rows: RowTensors,
    table: Operand,
    index: Operand,
    padding_idx: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> IndexMap:
    if by_frequency or sparse or isinstance(table, IndexMap):
        raise unfusable(
            "an embedding with sparse gradients, scale_grad_by_freq or a table for each row cannot be fused"
        )
    return _lookup(rows, table, [index], padding_idx, wraps=False)


class _Subscript(NamedTuple):
    """`v[indices]` as a gather along `dim` of `v.flatten()[places]`, whose result is `shape` after a reordering."""

    places: Tensor
    dim: int
    chosen: Operand
    shape: torch.Size  # with the axes that became `dim` side by side
    order: list[int]  # which of those each axis of torch's result is


def _subscript(rows: RowTensors, shape: Sequence[int], indices: Sequence[Operand | None]) -> _Subscript:
    """The fixed indices move the index map. The others become one, whose own axes become one."""
    if any(isinstance(one, Tensor) and one.dtype == torch.bool for one in indices):
        raise unfusable("this chooses elements by a mask that may change, or by one beside indices. Use torch.where")
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    free = [axis for axis, one in given.items() if not _is_fixed(rows, one)] or [*given][-1:]
    common = torch.broadcast_shapes(*map(shape_of, given.values()))
    fixed = {axis: one.expand(common) for axis, one in given.items() if axis not in free and isinstance(one, Tensor)}
    kept = [axis for axis in range(len(common)) if any(varies(one, axis) for one in fixed.values())]
    kept += [axis for axis, size in enumerate(common) if size % rows.batch == 0 and axis not in kept]
    merged = [axis for axis in range(len(common)) if axis not in kept]
    outer, sizes = [common[axis] for axis in kept], [shape[axis] for axis in free]

    def arranged(one: Operand) -> Any:
        one = view(rows, view(rows, one, aten.expand.default, common), aten.permute.default, [*kept, *merged])
        return view(rows, one, aten.reshape.default, [*outer, math.prod(common[axis] for axis in merged)])

    every = dict(zip(free, torch.unravel_index(torch.arange(math.prod(sizes)).expand(*outer, -1), sizes)))
    every |= {axis: one.permute([*kept, *merged]).reshape(*outer, -1)[..., :1] for axis, one in fixed.items()}
    places = aten.index(
        torch.arange(math.prod(shape)).view(tuple(shape)), [every.get(at) for at in range(len(indices))]
    )
    # Torch puts the indices' axes where they were if they are adjacent, and otherwise first.
    before = min(given) if max(given) - min(given) < len(given) else 0
    dim = before + len(kept)
    index = arranged(_merged(rows, [given[axis] for axis in free], sizes))
    index = view(rows, index, aten.reshape.default, [*[1] * before, *shape_of(index), *[1] * (places.dim() - dim - 1)])
    own_shape = torch.Size([*places.shape[:dim], *(common[axis] for axis in merged), *places.shape[dim + 1 :]])
    order = list(range(len(own_shape)))
    order[before : before + len(common)] = [before + [*kept, *merged].index(axis) for axis in range(len(common))]
    return _Subscript(places, dim, index, own_shape, order)


def _index(rows: RowTensors, v: Operand, indices: Sequence[Any], wraps: bool = True) -> IndexMap:
    """`v[...]` with tensors among the indices."""
    if all(_is_fixed(rows, index) for index in indices):
        return IndexMap(aten.index(rows.adopt(v).codes, indices))
    if isinstance(v, Tensor) and None not in indices:
        return _lookup(rows, v, indices, wraps=wraps)
    places, dim, index, shape, order = _subscript(rows, shape_of(v), indices)
    found = _take(rows, IndexMap(rows.adopt(v).codes.take(places)), dim, index, wraps)
    return IndexMap(found.codes.reshape(shape).permute(order))


def _put(
    rows: RowTensors, target: Operand, indices: Sequence[Any], value: Operand, accumulate: bool = False
) -> IndexMap:
    """`target[...] = value` with tensors among the indices."""
    codes = rows.adopt(target).codes
    if not accumulate and all(_is_fixed(rows, index) for index in indices):
        is_constant = isinstance(value, Tensor) and not rows.recorder.is_variable(value)
        written = aten.index(torch.arange(codes.numel()).view(codes.shape), indices)
        if written.unique().numel() == written.numel() or is_constant:  # else each write gets a gradient
            return IndexMap(aten.index_put(codes, indices, rows.adopt(value).codes))
    places, dim, index, shape, order = _subscript(rows, codes.shape, indices)
    if places.unique().numel() < places.numel():
        raise unfusable("this writes at fixed indices that repeat, beside others. Use scatter or scatter_add")
    source = rows.adopt(value).codes.expand([shape[axis] for axis in order])
    source = source.permute([order.index(axis) for axis in range(len(order))])
    source = source.reshape(*places.shape[:dim], -1, *places.shape[dim + 1 :])
    new = _write(rows, IndexMap(codes.take(places)), dim, index, IndexMap(source), accumulate, wraps=True)
    return IndexMap(codes.contiguous().put(places, new.codes.expand_as(places)))


def put_where(
    rows: RowTensors, target: Operand, masks: Sequence[IndexMap], value: Operand, accumulate: bool = False
) -> IndexMap:
    """`target[mask] = value`, for a mask that depends on the data."""
    if accumulate or math.prod(shape_of(value)) != 1:
        raise error("with a mask that depends on the data, only `v[mask] = number` can be fused. Use torch.where")
    mask = masks[0].codes.reshape(*masks[0].codes.shape, *[1] * (len(shape_of(target)) - masks[0].codes.dim()))
    return rows.pointwise(f.where, IndexMap(mask), value, target)


def _along(rows: RowTensors, index: Operand, dim: int, rank: int) -> Any:
    return view(rows, index, aten.reshape.default, [-1 if axis == dim % rank else 1 for axis in range(rank)])


def _index_select(rows: RowTensors, v: Operand, dim: int, index: Operand) -> IndexMap:
    flat = view(rows, index, aten.reshape.default, [-1])
    return _index(rows, v, [*[None] * (dim % len(shape_of(v))), flat], wraps=False)


def _index_add(
    rows: RowTensors, target: Operand, dim: int, index: Operand, source: Operand, alpha: Any = 1
) -> IndexMap:
    places = _along(rows, index, dim, len(shape_of(target)))
    return _write(rows, target, dim, places, rows.pointwise(scaled, source, alpha), adds=True)


def _index_copy(rows: RowTensors, target: Operand, dim: int, index: Operand, source: Operand) -> IndexMap:
    if _is_fixed(rows, index):
        return IndexMap(rows.adopt(target).codes.index_copy(dim, index, rows.adopt(source).codes))  # type: ignore[arg-type]
    return _write(rows, target, dim, _along(rows, index, dim, len(shape_of(target))), source, adds=False)


def _index_fill(rows: RowTensors, target: Operand, dim: int, index: Operand, value: Any) -> IndexMap:
    number = value if isinstance(value, IndexMap) else rows.filled(value, ())
    return _put(rows, target, [*[None] * (dim % len(shape_of(target))), index], number)


def _within(rows: RowTensors, v: Operand, shape: Sequence[int], whole: int | None = None) -> Operand:
    """`v` cut down to `shape` from the start of each axis, except along `whole`."""
    for axis, size in enumerate(shape):
        if axis != whole and size != shape_of(v)[axis]:
            v = view(rows, v, aten.narrow.default, axis, 0, size)
    return v


def _gather(rows: RowTensors, v: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> IndexMap:
    if isinstance(index, Tensor) and _is_fixed(rows, index):
        return IndexMap(rows.adopt(v).codes.gather(dim, index))
    return _take(rows, _within(rows, v, shape_of(index), dim % len(shape_of(v))), dim, index)


def _scatter(
    rows: RowTensors, target: Operand, dim: int, index: Operand, source: Any, reduce: str | None = None
) -> IndexMap:
    if reduce not in (None, "add"):
        raise unfusable(f"a scatter with reduce={reduce!r} cannot be fused")
    dim, shape = dim % len(shape_of(target)), shape_of(index)
    has_shape = isinstance(source, IndexMap | Tensor) and len(shape_of(source)) > 0
    values = rows.adopt(_within(rows, source, shape)) if has_shape else rows.filled(source, shape)
    codes = rows.adopt(target).codes.clone()
    if reduce is None and isinstance(index, Tensor) and _is_fixed(rows, index):
        return IndexMap(codes.scatter(dim, index, values.codes))
    covered = codes[tuple(slice(None if axis == dim else size) for axis, size in enumerate(shape))]
    covered.copy_(_write(rows, IndexMap(covered), dim, index, values, adds=reduce == "add").codes)
    return IndexMap(codes)


RULES: dict[str, Callable[..., Any]] = {
    "embedding": _embedding,
    "index": _index,
    "index_select": _index_select,
    "index_add": _index_add,
    "index_copy": _index_copy,
    "index_fill": _index_fill,
    "index_put": _put,
    "one_hot": _one_hot,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda rows, target, dim, index, source: _scatter(rows, target, dim, index, source, "add"),
}

"""ATen's reductions, norms and other work along axes. In a tree, those over the children are folds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ...frontend.context import current, error
from ...frontend.language import children, indices, reductions
from ...frontend.language import functions as f
from ...frontend.language.parameters import layer_norm
from ...frontend.language.value import Value
from ...ir.types import EDGE
from ..lowering.refusals import BATCH_STATISTICS, mixes_rows, unfusable
from ..lowering.rows import Along, IndexMap, Operand, RowTensors
from .layout import view
from .pointwise import with_slopes

aten = torch.ops.aten

Dims: TypeAlias = Sequence[int] | int | None
Axes: TypeAlias = Sequence[int]

_LONGEST_PRODUCT = 16


def _sum(v: Value, dims: Axes) -> Value:
    return v.sum(dims, keepdim=True) if dims else v


def _mean(v: Value, dims: Axes) -> Value:
    return v.mean(dims, keepdim=True) if dims else v


def _amax(v: Value, dims: Axes) -> Value:
    return v.amax(dims, keepdim=True) if dims else v


def _sum_children(v: Value, dims: Axes) -> Value:
    return children.sum_children(_sum(v, dims))


def _mean_children(v: Value, dims: Axes) -> Value:
    return children.mean_children(_mean(v, dims))


def _amax_children(v: Value, dims: Axes) -> Value:
    if dims:
        raise unfusable(
            "a maximum over the children and the features at once cannot be fused. Take one, then the other"
        )
    return children.max_children(v)


def _logsumexp_children(v: Value, dims: Axes) -> Value:
    top = f.detach(children.max_children(_amax(v, dims)))
    top = f.where(abs(top) == math.inf, 0, top)
    return Value(reductions.shifted_log(_sum_children(f.exp(v - top), dims)._node, top._node))


def _reduce(
    rows: RowTensors, v: IndexMap, dim: Dims, keepdim: bool, function: Along, over_children: Along | None
) -> Any:
    if v.codes.dim() == 0:
        if not rows.trace.tree:
            raise mixes_rows()
        v, dim, keepdim = IndexMap(v.codes[None]), 0, False
    dims = tuple([dim] if isinstance(dim, int) else dim or range(v.codes.dim()))
    result = rows.along(function, [v], dims, over_children=over_children)
    if keepdim:
        return result
    if isinstance(result, IndexMap):
        return IndexMap(result.codes.squeeze(dims))
    return tuple(IndexMap(one.codes.squeeze(dims)) for one in result)


def _reduction(function: Along, over_children: Along | None = None) -> Callable[..., IndexMap]:
    return lambda rows, v, dim=None, keepdim=False, dtype=None: _reduce(rows, v, dim, keepdim, function, over_children)


def _of_largest(before: Callable[[Value], Value], after: Callable[[Value], Value]) -> Callable[..., IndexMap]:
    return _reduction(
        lambda v, dims: after(_amax(before(v), dims)), lambda v, dims: after(_amax_children(before(v), dims))
    )


def _same(v: Value) -> Value:
    return v


def _extreme(order: Callable[[Value], Value]) -> Callable[..., Any]:
    """`max` and `min`. With a `dim`, the gradient goes to the first extreme alone."""

    def first(v: Value, dims: Axes) -> tuple[Value, Value]:
        largest, index = indices.largest_and_place(current(), order(v)._node, dims[0])
        chosen = v._node.graph.gather(v._node, index, dims[0])  # only its derivative is ever computed
        return f.custom_grad(order(Value(largest)), Value(chosen), 1), Value(index)

    def first_child(v: Value, _: Axes) -> tuple[Value, Value]:
        rank = Value(v._node.graph.add("input", name="@ranks", type=EDGE))
        fixed = f.detach(order(v)) / 1  # as in `argmax`: kernels keep a quotient, and might round anything else anew
        wins = (fixed == children.max_children(fixed)) | (fixed != fixed)
        index = -children.max_children(f.where(wins, -rank, -math.inf))
        return children.sum_children(f.where(rank == index, v, 0)), index

    def rule(rows: RowTensors, v: IndexMap, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return _of_largest(order, order)(rows, v)
        return _reduce(rows, v, dim, keepdim, first, first_child)

    return rule


def _arg_extreme(order: Callable[[Value], Value]) -> Callable[..., IndexMap]:
    def rule(rows: RowTensors, v: IndexMap, dim: int | None = None, keepdim: bool = False) -> IndexMap:
        if dim is None:
            index = rule(rows, IndexMap(v.codes.flatten()), 0)
            return IndexMap(index.codes.view([1] * v.codes.dim() * keepdim))
        found: IndexMap = _extreme(order)(rows, v, dim, keepdim)[1]
        return found

    return rule


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def rule(rows: RowTensors, v: IndexMap, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
        if isinstance(correction, torch.Tensor):
            raise unfusable("a variance's correction must be the same in every call")

        def spread(v: Value, dims: Axes) -> Value:
            return (v.std if root else v.var)(dims, correction=1 if correction is None else correction, keepdim=True)

        found = _reduce(rows, v, dim, keepdim, spread, None)
        return (found, _reduce(rows, v, dim, keepdim, _mean, None)) if with_mean else found

    return rule


def _norm(
    rows: RowTensors, v: IndexMap, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> IndexMap:
    if isinstance(ord, torch.Tensor) or ord < 1:
        order = "an order that changes" if isinstance(ord, torch.Tensor) else f"order {ord}"
        raise error(f"a norm of {order} cannot be fused. Write it with abs, ** and sum")

    def norm(v: Value, dims: Axes) -> Value:
        return _sum(abs(v), dims) if ord == 1 else reductions.norm(v, ord, dims, True, "norm")

    result: IndexMap = _reduce(rows, v, dim, keepdim, norm, None)
    return result


def _products(rows: RowTensors, v: IndexMap, dim: int) -> list[IndexMap]:
    """The running products along `dim`: of the first factor, of the first two, and so on."""
    if v.codes.shape[dim] > _LONGEST_PRODUCT or rows.views.has_length(v.codes.shape[dim]):
        raise unfusable(
            f"a product takes up to {_LONGEST_PRODUCT} factors in a fused loop. Of positive ones, add up the logarithms"
        )
    found: list[IndexMap] = []
    for factor in map(IndexMap, v.codes.split(1, dim)):
        found.append(rows.pointwise(operator.mul, found[-1], factor) if found else factor)
    return found


def _product(
    rows: RowTensors, v: IndexMap, dim: int | None = None, keepdim: bool = False, dtype: Any = None
) -> IndexMap:
    if dim is None:
        return _product(rows, IndexMap(v.codes.flatten()), 0)
    result = _products(rows, v, dim)[-1]
    return result if keepdim else IndexMap(result.codes.squeeze(dim))


def _along(function: Callable[[Value, int], Value], over_children: Along | None = None) -> Callable[..., IndexMap]:
    def rule(rows: RowTensors, v: IndexMap, dim: int, *_: Any, dtype: Any = None) -> IndexMap:
        result: IndexMap = rows.along(lambda v, dims: function(v, dims[0]), [v], [dim], over_children=over_children)
        return result

    return rule


def _safe_softmax(v: Value, dim: int) -> Value:
    """A softmax that gives 0, and not NaN, where all scores are -inf."""
    hidden = f.detach(v.amax(dim, keepdim=True)) == -math.inf
    return f.where(hidden, 0, reductions.softmax(f.where(hidden, 0, v), dim))


def _normalised(rows: RowTensors, v: IndexMap, eps: Any) -> IndexMap:
    normal = functools.partial(layer_norm, eps=rows.number(eps))
    result: IndexMap = rows.along(lambda v, _: normal(v), [v], [-1], last=True)
    return result


def _affine(rows: RowTensors, normal: IndexMap, weight: Operand | None, bias: Operand | None) -> IndexMap:
    scaled = normal if weight is None else rows.pointwise(operator.mul, normal, weight)
    return scaled if bias is None else rows.pointwise(operator.add, scaled, bias)


def _layer_norm(rows: RowTensors, v: Operand, shape: Sequence[int], weight: Any, bias: Any, eps: Any) -> IndexMap:
    codes = rows.adopt(v).codes
    normal = _normalised(rows, IndexMap(codes.flatten(-len(shape))), eps)
    return _affine(rows, IndexMap(normal.codes.reshape(codes.shape)), weight, bias)


def _per_channel(rows: RowTensors, v: IndexMap, *vectors: Operand | None) -> list[Any]:
    shape = [-1] + [1] * (v.codes.dim() - 2)
    return [None if vector is None else view(rows, vector, aten.reshape.default, shape) for vector in vectors]


def _group_norm(
    rows: RowTensors, v: IndexMap, weight: Any, bias: Any, count: int, _channels: int, _area: int, groups: int, eps: Any
) -> IndexMap:
    normal = _normalised(rows, IndexMap(v.codes.reshape(count, groups, -1)), eps)
    return _affine(rows, IndexMap(normal.codes.reshape(v.codes.shape)), *_per_channel(rows, v, weight, bias))


def _batch_norm(
    rows: RowTensors, v: IndexMap, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: Any
) -> IndexMap:
    if training:
        raise unfusable(BATCH_STATISTICS)
    mean, variance, weight, bias = _per_channel(rows, v, mean, variance, weight, bias)
    normal = rows.pointwise(lambda v, m, s, eps: (v - m) * f.rsqrt(s + eps), v, mean, variance, eps)
    return _affine(rows, normal, weight, bias)


def _exported_batch_norm(
    rows: RowTensors, v: IndexMap, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> IndexMap:
    return _batch_norm(rows, v, weight, bias, mean, variance, False, None, rest[1])


def _binary_cross_entropy(rows: RowTensors, v: Operand, target: Operand, weight: Any = None, reduction: int = 1) -> Any:
    """Torch bounds the logarithms and the slope separately, so the slopes are not those of the value."""

    def loss(v: Value, target: Value, weight: Value | None) -> Value:
        hit, miss = f.log(v), f.log1p(-v)
        value = (target - 1) * f.maximum(miss, -100) - target * f.maximum(hit, -100)
        losses = with_slopes(value, (v, (v - target) / f.maximum(v * (1 - v), 1e-12)), (target, miss - hit))
        return losses if weight is None else losses * weight

    losses = rows.pointwise(loss, v, target, weight)
    return RULES["mean" if reduction == 1 else "sum"](rows, losses) if reduction else losses


RULES: dict[str, Callable[..., Any]] = {
    "sum": _reduction(_sum, _sum_children),
    "mean": _reduction(_mean, _mean_children),
    "amax": _of_largest(_same, _same),
    "amin": _of_largest(operator.neg, operator.neg),
    "any": _of_largest(lambda v: v != 0, _same),
    "all": _of_largest(lambda v: v == 0, lambda v: v == 0),
    "max": _extreme(_same),
    "min": _extreme(operator.neg),
    "argmax": _arg_extreme(_same),
    "argmin": _arg_extreme(operator.neg),
    "logsumexp": _reduction(lambda v, dims: v.logsumexp(dims, keepdim=True), _logsumexp_children),
    "var": _spread(root=False, with_mean=False),
    "std": _spread(root=True, with_mean=False),
    "var_mean": _spread(root=False, with_mean=True),
    "std_mean": _spread(root=True, with_mean=True),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _norm),
    "prod": _product,
    "cumprod": lambda rows, v, dim, dtype=None: IndexMap(torch.cat([p.codes for p in _products(rows, v, dim)], dim)),
    "cumsum": _along(reductions.cumsum),
    "_softmax": _along(reductions.softmax, lambda v, dims: children.softmax_children(v)),
    "_safe_softmax": _along(_safe_softmax),
    "_log_softmax": _along(reductions.log_softmax, lambda v, dims: v - _logsumexp_children(v, dims)),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _exported_batch_norm,
    "binary_cross_entropy": _binary_cross_entropy,
}

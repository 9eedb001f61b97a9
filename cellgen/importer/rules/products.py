"""ATen's products: of matrices, in convolutions, and the solving of small systems."""

from __future__ import annotations

import functools
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...frontend.language import functions as f
from ...frontend.language import matrices
from ...frontend.language.axes import counting, positions, without_axes
from ...frontend.language.children import sum_children
from ...frontend.language.convolution import correlated
from ...frontend.language.lengths import shifted
from ...frontend.language.products import einsum
from ...frontend.language.value import Value, numbers_of
from ...ir.width import ONE, Width
from ..lowering.iteration_space import ROWS
from ..lowering.refusals import unfusable
from ..lowering.rows import IndexMap, Operand, RowTensors, shape_of
from .layout import pad, view
from .pointwise import scaled

aten = torch.ops.aten

_LARGEST_EXPANSION = 4


def product(rows: RowTensors, left: Operand, right: Operand) -> IndexMap:
    """`left @ right`, of matrices or of stacks of them."""
    if isinstance(left, Tensor) and isinstance(right, IndexMap):
        return IndexMap(product(rows, _transposed(rows, right), _transposed(rows, left)).codes.mT)
    column = IndexMap(rows.adopt(left).codes.unsqueeze(-2))
    if isinstance(right, Tensor) and right.shape[-2] != rows.batch and right.shape[-1] != rows.batch:
        weight = rows.recorder.run(aten.unsqueeze.default, _transposed(rows, right), -3)
        if not any(map(rows.views.has_length, right.shape[-2:])):
            return IndexMap(rows.along(_times_weight, [column, weight], [-2, -1], last=True).codes[..., 0])

    if column.codes.shape[-1] == 1:
        return rows.pointwise(operator.mul, left, right)

    def summed(a: Value, b: Value, dims: Sequence[int]) -> Value:
        return (a * b).sum(dims, keepdim=True) if dims else a * b

    operands = [IndexMap(column.codes.mT), view(rows, right, aten.unsqueeze.default, -3)]
    return IndexMap(
        rows.along(summed, operands, [-2], over_children=lambda *a: sum_children(summed(*a))).codes[..., 0, :]
    )


def _transposed(rows: RowTensors, operand: Operand) -> Any:
    return view(rows, operand, aten.transpose.int, -1, -2)


def _times_weight(v: Value, weight: Value, _: Sequence[int]) -> Value:
    """`[..., 1, K]` and `[..., J, K]` to `[..., J, 1]`. A weight for each head makes a block-diagonal product."""
    node, graph = numbers_of(v._node), v._node.graph
    *groups, height, depth = weight._node.shape
    if all(extent == ONE for extent in groups):
        ones = [axis for axis in range(-len(node.shape), -1) if node.shape[axis] == ONE]
        result = graph.matmul(without_axes(node, ones), graph.reshape(weight._node, (height, depth)))
        return Value(graph.reshape(result, (*node.shape[:-2], height, ONE)))
    heads = string.ascii_uppercase[: len(groups)]
    return einsum(f"{heads}ik,{heads}jk->{heads}ji", v, weight)


def _matrix_vector(rows: RowTensors, matrix: Operand, vector: Operand) -> IndexMap:
    return IndexMap(product(rows, matrix, view(rows, vector, aten.unsqueeze.default, -1)).codes[..., 0])


def _dot(rows: RowTensors, left: Operand, right: Operand) -> IndexMap:
    return IndexMap(_matrix_vector(rows, view(rows, left, aten.unsqueeze.default, 0), right).codes[0])


def _plus(multiply: Callable[[RowTensors, Operand, Operand], IndexMap]) -> Callable[..., IndexMap]:
    """The rule for `addmm` and its like."""

    def combine(term: Value, base: Value, beta: Any, alpha: Any) -> Any:
        is_ignored = not isinstance(beta, Value) and beta == 0
        base = f.where(beta == 0, 0, base) if isinstance(beta, Value) else base  # torch then ignores a NaN in it
        return scaled(term, alpha) if is_ignored else scaled(term, alpha) + scaled(base, beta)

    def rule(rows: RowTensors, base: Operand, left: Operand, right: Operand, beta: Any = 1, alpha: Any = 1) -> IndexMap:
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            return rows.pointwise(combine, rows.recorder.run(aten.matmul.default, left, right), base, beta, alpha)
        return rows.pointwise(combine, multiply(rows, left, right), base, beta, alpha)

    return rule


def _convolution(
    rows: RowTensors,
    v: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> IndexMap:
    if transposed or len(shape_of(v)) > 4:
        raise unfusable("a convolution that is transposed or has three axes cannot be fused")
    if len(shape_of(v)) == 4:
        result = _over_two_axes(rows, v, weight, _pair(stride), _pair(padding), _pair(dilation), groups)
        column = None if bias is None else view(rows, bias, aten.reshape.default, [-1, 1, 1])
        return result if bias is None else rows.pointwise(operator.add, result, column)
    out, _, size = shape_of(weight)
    windows = _windows(rows, pad(rows, v, [padding[0]] * 2), size, stride[0], dilation[0]).codes
    windows = windows.unflatten(1, (groups, -1)).permute(0, 1, 3, 4, 2).flatten(-2)
    kernel = view(rows, _transposed(rows, weight), aten.reshape.default, [groups, out // groups, -1])
    result = IndexMap(product(rows, IndexMap(windows), _transposed(rows, kernel)).codes.mT.flatten(1, 2))
    return result if bias is None else rows.pointwise(operator.add, result, view(rows, bias, aten.unsqueeze.default, 1))


def _pair(setting: Sequence[int]) -> list[int]:
    return [*setting, *setting][:2]


def _over_two_axes(
    rows: RowTensors, v: Operand, weight: Operand, stride: Any, padding: Any, dilation: Any, groups: int
) -> IndexMap:
    """A stencil keeps the sizes, so its operand is padded, or its result cut."""
    if isinstance(weight, IndexMap) or any(map(rows.views.has_length, shape_of(v))):
        raise unfusable("a 2-D convolution must have fixed sizes, and the same weights for all rows")
    axes = list(zip(shape_of(v)[2:], weight.shape[2:], padding, dilation))
    height, width = (size + 2 * zeros - gap * (taps - 1) for size, taps, zeros, gap in axes)
    image = pad(rows, v, [0, max(width - shape_of(v)[3], 0), 0, max(height - shape_of(v)[2], 0)])
    kernel = rows.recorder.offer(weight, weight.shape)

    def convolve(v: Value, _: Sequence[int]) -> Value:
        return Value(correlated(numbers_of(v._node), kernel, Width.of(groups), dilation, padding))

    result: IndexMap = rows.along(convolve, [image], [-3, -2, -1], last=True)
    return IndexMap(result.codes[..., : height : stride[0], : width : stride[1]])


def _windows(rows: RowTensors, padded: IndexMap, size: int, stride: int, dilation: int) -> IndexMap:
    """`[B, C, L]` to `[B, C, positions, size]`."""
    reach = dilation * (size - 1)
    is_zero = (padded.codes // ROWS == rows.filled(0, ()).codes // ROWS).flatten(0, 1).all(0).tolist()
    kept = len(is_zero) - reach
    left = next((n for n in range(reach, -1, -1) if all(is_zero[:n] + is_zero[n + kept :])), None)
    if stride > 1 or size == 1 or left is None:
        return IndexMap(padded.codes.unfold(-1, reach + 1, stride)[..., ::dilation])

    def shift(v: Value, _: Sequence[int]) -> Value:
        here = positions(v._node, -3)
        offsets = scaled(Value(counting(v._node, Width.of(size), -2)), dilation)._node - left
        return Value(shifted(v._node, here + offsets, here - offsets, -3))

    windows: IndexMap = rows.along(
        shift, [IndexMap(padded.codes[..., left : left + kept, None])], [-2, -1, -3], last=True
    )
    return windows


def _on_matrices(rows: RowTensors, function: Callable[..., Value], *operands: Operand) -> IndexMap:
    if (size := shape_of(operands[0])[-1]) > matrices.LARGEST_MATRIX:
        raise unfusable(f"this takes matrices of size up to {matrices.LARGEST_MATRIX} in a fused loop, not {size}")
    result: IndexMap = rows.along(lambda *values: function(*values[:-1]), operands, [-2, -1], last=True)
    return result


def _solve(rows: RowTensors, A: Operand, B: Operand, left: bool = True, check_errors: bool = False) -> IndexMap:
    if len(shape_of(B)) == 1 or shape_of(B) == shape_of(A)[:-1]:
        return IndexMap(_solve_matrices(rows, A, view(rows, B, aten.unsqueeze.default, -1), left).codes[..., 0])
    return _solve_matrices(rows, A, B, left)


def _needs_inverse(rows: RowTensors, A: Operand, sides: int) -> bool:
    """Torch inverts a weight once per call, if it is too large for a kernel or its right sides are the batch."""
    return isinstance(A, Tensor) and (A.shape[-1] > matrices.LARGEST_MATRIX or sides % rows.batch == 0)


def _identity(rows: RowTensors, A: Operand) -> Any:
    run = rows.recorder.run
    return run(aten.diag_embed.default, run(aten.ones_like.default, run(aten.select.int, A, -1, 0)))


def _solve_matrices(rows: RowTensors, A: Operand, B: Operand, left: bool) -> IndexMap:
    if not left:
        return IndexMap(_solve_matrices(rows, _transposed(rows, A), _transposed(rows, B), True).codes.mT)
    if _needs_inverse(rows, A, shape_of(B)[-1]):
        return product(rows, rows.recorder.run(aten.linalg_inv_ex.default, A)[0], B)
    return _on_matrices(rows, matrices.solve, A, B)


def _triangle(A: Value, upper: bool, unit: bool = False) -> Value:
    down, across = (Value(positions(A._node, axis)) for axis in (-2, -1))
    inside = down <= across if upper else down >= across
    return f.where(down == across, 1, f.where(inside, A, 0)) if unit else f.where(inside, A, 0)


def _solve_triangular(
    rows: RowTensors, A: Operand, B: Operand, upper: bool, left: bool = True, unitriangular: bool = False
) -> IndexMap:
    if _needs_inverse(rows, A, shape_of(B)[-1 if left else -2]):
        kind = {"upper": upper, "unitriangular": unitriangular}
        inverse = rows.recorder.run(aten.linalg_solve_triangular.default, A, _identity(rows, A), **kind)
        return product(rows, inverse, B) if left else product(rows, B, inverse)
    return _solve_matrices(rows, _on_matrices(rows, lambda A: _triangle(A, upper, unitriangular), A), B, left)


def _cholesky_solve(rows: RowTensors, B: Operand, factor: Operand, upper: bool = False) -> IndexMap:
    def solve(factor: Value, B: Value) -> Value:
        given = factor.mT if upper else factor
        lower = f.custom_grad(_triangle(given, upper=False), given, 1)  # torch gives the other triangle a gradient too
        return matrices.solve(lower.mT, matrices.solve(lower, B))

    if _needs_inverse(rows, factor, shape_of(B)[-1]):
        return product(rows, rows.recorder.run(aten.cholesky_solve.default, _identity(rows, factor), factor, upper), B)
    return _on_matrices(rows, solve, factor, B)


def _cholesky(rows: RowTensors, A: Operand, upper: bool = False, check_errors: bool = False) -> IndexMap:
    return _on_matrices(rows, functools.partial(matrices.cholesky, upper=upper), A)


def _pivots(A: Value) -> list[Value]:
    """The pivots of an elimination with partial pivoting, with signs that make their product the determinant."""

    def picked(v: Value, chosen: Value, axis: int) -> Value:
        return f.where(chosen, v, 0).sum(axis, keepdim=True)

    down, across = (Value(positions(A._node, axis)) for axis in (-2, -1))
    size, found = A._node.width.evaluate({}), []
    for k in range(size - 1):
        column, here = picked(A, across == k, -1), down == k
        magnitude = f.where(down < k, -1, abs(f.detach(column)))
        place = f.where(magnitude == magnitude.amax(-2, keepdim=True), down, k).amax(-2, keepdim=True)
        chosen = down == place
        pivot = picked(column, chosen, -2)
        top = picked(A, chosen, -2) / f.where(pivot == 0, 1, pivot)
        A, column = (f.where(chosen, picked(v, here, -2), v) for v in (A, column))
        A = A - column * top
        found.append(f.where(place == k, pivot, -pivot))
    return [*found, picked(picked(A, across == size - 1, -1), down == size - 1, -2)]


def _of_pivots(
    rows: RowTensors, A: IndexMap, each: Callable[[Value], Value], join: Callable[[Value, Value], Value]
) -> IndexMap:
    return IndexMap(_on_matrices(rows, lambda A: functools.reduce(join, map(each, _pivots(A))), A).codes[..., 0, 0])


def _determinant(rows: RowTensors, A: IndexMap) -> IndexMap:
    """Uses the pivots. At a singular matrix it expands by minors, which loses digits but has a gradient there."""
    size = A.codes.shape[-1]
    if size <= 2:
        return _expanded(rows, A)
    found = _of_pivots(rows, A, lambda pivot: pivot, operator.mul)
    if size > _LARGEST_EXPANSION:
        return found
    return rows.pointwise(lambda a, b: f.where(a == 0, b, a), found, _expanded(rows, A))


def _expanded(rows: RowTensors, A: IndexMap) -> IndexMap:
    size = A.codes.shape[-1]

    def expansion(entries: Sequence[Value], columns: Sequence[int]) -> Value:
        """The minor of the last rows and these columns."""
        tops = [entries[(size - len(columns)) * size + column] for column in columns]
        if len(columns) == 1:
            return tops[0]
        terms = [top * expansion(entries, [*columns[:k], *columns[k + 1 :]]) for k, top in enumerate(tops)]
        return functools.reduce(lambda rest, term: term - rest, reversed(terms))

    entries = map(IndexMap, A.codes.flatten(-2).unbind(-1))
    return rows.pointwise(lambda *values: expansion(values, range(size)), *entries)


def _log_determinant(rows: RowTensors, A: IndexMap) -> tuple[IndexMap, IndexMap]:
    """Sums the logarithms of the pivots, since the determinant itself may be out of the floats' range."""
    sign = _of_pivots(rows, A, lambda pivot: (pivot > 0) - (pivot < 0), operator.mul)
    return sign, _of_pivots(rows, A, lambda pivot: f.log(abs(pivot)), operator.add)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm"), product),
    **dict.fromkeys(("addmm", "baddbmm"), _plus(product)),
    "mv": _matrix_vector,
    "addmv": _plus(_matrix_vector),
    "dot": _dot,
    "convolution": _convolution,
    "_linalg_solve_ex": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "linalg_inv_ex": lambda rows, A, check_errors=False: _on_matrices(rows, matrices.inverse, A),
    **dict.fromkeys(("linalg_cholesky_ex", "cholesky"), _cholesky),
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
}

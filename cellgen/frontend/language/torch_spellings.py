"""torch's spellings of the operations, with torch's argument names and defaults."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..context import OPERATIONS, error
from . import draws, functions, indices, matrices, parameters, parts, products, reductions, shapes
from .axes import axes_of, axis_of, has_rows, is_matrix, listed, permuted, positions, shown
from .value import Value, as_value


def _linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    matrix = as_value(weight)
    product = as_value(input) @ (matrix.mT if len(matrix.shape) == 2 else matrix.T)
    return product if bias is None else product + bias


def _affine(normal: Value, weight: Value | None, bias: Value | None) -> Value:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _over_last_axes(norm: Callable[..., Value], input: Value, normalized_shape: Any, eps: float) -> Value:
    v, count = as_value(input), len(listed(normalized_shape))
    if not 1 <= count <= len(v.shape):
        raise error(f"normalized_shape has {count} entries, but the value has the shape {shown(v._node.shape)}")
    normal = norm(v.flatten(-count), eps=eps)._node
    return Value(normal.graph.reshape(normal, v._node.shape))


def _layer_norm(input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    return _affine(_over_last_axes(parameters.layer_norm, input, normalized_shape, eps), weight, bias)


def _rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    if eps is None:  # one cell serves every dtype, so it finds out which it runs in
        is_double = as_value(1.0) + 2.0**-30 != 1
        eps = functions.where(is_double, torch.finfo(torch.float64).eps, torch.finfo(torch.float32).eps)
    return _affine(_over_last_axes(parameters.rms_norm, input, normalized_shape, eps), weight, None)


def _with_implied_dim(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    """Without a `dim`, torch's softmax takes the last axis only of what has at most two."""

    def spelled(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        node = as_value(input)._node
        if dim is None:
            dim = -1 if is_matrix(node) else axes_of(node, None, function.__name__)[0]
        return function(input, dim)

    return spelled


def _solve(A: Value, B: Value, *, left: bool = True) -> Value:
    return matrices.solve(A, B) if left else matrices.solve(as_value(A).mT, as_value(B).mT).mT


def _dropout(input: Value, p: float = 0.5, training: bool = True) -> Value:
    return draws.drop(input, p, "step", always=True) if training else input


def _extreme(pairwise: Callable[[Any, Any], Value], sign: int) -> Callable[..., Value]:
    def spelled(input: Value, other: Any = None, **more: Any) -> Value:
        if other is None and not more and not has_rows(as_value(input)._node):
            return _reduction("amax")(input * sign) * sign
        if not isinstance(other, Value) or more:
            remedy = (
                "largest feature use v.amax(), and for its place argmax(v)"
                if sign > 0
                else "smallest feature use -(-v).amax()"
            )
            raise error(f"max and min take two values here, or a parameter alone. For the {remedy}")
        return pairwise(input, other)

    return spelled


def _divide(input: Value, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "floor", "trunc"):
        raise error(f"div's rounding_mode is None, 'floor' or 'trunc', not {rounding_mode!r}")
    v = as_value(input)
    if rounding_mode is None:
        return v / other  # type: ignore[no-any-return]
    floored: Value = v // other
    if rounding_mode == "floor":
        return floored
    if floored._node.type.indices:  # a quotient of floats could round up to the next integer
        return (v - functions.fmod(v, other)) // other  # type: ignore[no-any-return]
    return functions.trunc(v / other)


def _reduction(name: str) -> Callable[..., Value]:
    """With torch's defaults, which differ from the methods' on a matrix: all of it, and the axis is dropped."""

    def spelled(input: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Value:
        v = as_value(input)
        if dim is None and is_matrix(v._node):
            if args or kwargs.get("keepdim"):
                raise error(f"torch.{name} of a whole matrix is a number here, so it cannot keep the axes")
            v = Value(v._node.graph.flatten(v._node))
        keywords = kwargs if args else {"keepdim": False} | kwargs
        result: Value = getattr(v, name)(dim, *args, **keywords)
        return result

    return spelled


def _permute(input: Value, *given: Any, dims: Any = None) -> Value:
    node = as_value(input)._node
    axes = axes_of(node, dims if dims is not None else given[0] if len(given) == 1 else given, "permute")
    if len(axes) != len(node.shape):
        raise error(f"permute needs a dim for each axis of {shown(node.shape)}, and none for the batch")
    return Value(permuted(node, [axis + len(axes) for axis in axes]))


def _movedim(input: Value, source: Any, destination: Any) -> Value:
    node = as_value(input)._node
    moved, places = axes_of(node, source, "movedim"), axes_of(node, destination, "movedim")
    if len(moved) != len(places):
        raise error(f"movedim needs a destination for each source, but has {source!r} and {destination!r}")
    axes, chosen = range(-len(node.shape), 0), dict(zip(places, moved))
    others = (axis for axis in axes if axis not in moved)
    return _permute(input, [chosen[axis] if axis in chosen else next(others) for axis in axes])


def _norm(
    input: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Value:
    whole = (-2, -1) if is_matrix(as_value(input)._node) else None
    return reductions.norm(input, 2 if p in ("fro", None) else p, whole if dim is None else dim, keepdim, "norm")


def _cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    both = as_value(x1) * x2
    axis, units = axis_of(both._node, dim, "cosine_similarity"), []
    for v in map(as_value, (x1, x2)):
        is_repeated = len(v.shape) < -axis or v._node.shape[axis] != both._node.shape[axis]
        units.append(reductions.normalize(functions.where(1, v, both) if is_repeated else v, 2, axis, eps))
    return (units[0] * units[1]).sum(axis, keepdim=False)


def _diagonal(input: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    if offset != 0:
        raise error("diagonal takes no offset here. Slice the matrix first")
    return products.einsum("...ii->...i", _movedim(input, (dim1, dim2), (-2, -1)))


def _diag_embed(input: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    if offset != 0:
        raise error("diag_embed takes no offset here")
    v = as_value(input)
    square = v[..., None, :].expand(*v.shape, v.width)
    on_diagonal = Value(positions(square._node, -2).map("eq", positions(square._node, -1)))
    return _movedim(functions.where(on_diagonal, square, 0), (-2, -1), (dim1, dim2))


def _like(draw: Callable[..., Value]) -> Callable[[Value], Value]:
    def spelled(input: Value) -> Value:
        if as_value(input)._node.type.ragged:
            raise error(f"{draw.__name__} draws for each node, so it cannot be like a value on edges")
        return draw(as_value(input).shape)

    return spelled


_REMEDIES = {
    "gumbel_softmax": "For a one-hot draw with a straight-through gradient use categorical",
    "multinomial": "For a drawn index use argmax(categorical(logits))",
    "index_select": "Write v[..., index] or v[..., index, :]",
    "index_add": "Use scatter_add",
    "pad": "Use concat or, along a Length, roll and where",
    "repeat": "Use expand, concat or repeat_interleave",
    "embedding": "Use cellgen's embedding, which declares its table",
    **{name: f"Use cellgen's {name}, which declares its weights" for name in ("conv1d", "conv2d")},
    **dict.fromkeys(("size", "dim", "ndim"), "Its sizes are v.shape"),
}
_REMEDY = "Write it with those that are, or hand a module to from_module, which knows more of torch"
_OPERATORS = "mul neg abs pow lt le gt ge eq ne matmul"

SPELLINGS: dict[str, Callable[..., Any]] = {
    **functions.BY_TORCH_NAME,
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: _reduction(name) for name in ("sum", "mean", "amax", "var", "std")},
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda tensors, dim=0: parts.concat(tensors, dim)),
    **dict.fromkeys(("clone", "contiguous", "float", "double"), lambda input: input),
    "add": lambda input, other, alpha=1: as_value(input) + (other if alpha == 1 else alpha * other),
    "sub": lambda input, other, alpha=1: as_value(input) - (other if alpha == 1 else alpha * other),
    "div": _divide,
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "linalg_matmul"), operator.matmul),
    "t": lambda input: input.T,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "remainder": lambda input, other: input % other,
    "floor_divide": lambda input, other: input // other,
    "gather": lambda input, dim, index: indices.gather(input, dim, index),
    "scatter": lambda input, dim, index, src=None, value=None: indices.scatter(
        input, dim, index, value if src is None else src
    ),
    "scatter_add": lambda input, dim, index, src: indices.scatter_add(input, dim, index, src),
    "lerp": lambda input, end, weight: functions.lerp(input, end, weight),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "max": _extreme(functions.maximum, 1),
    "min": _extreme(functions.minimum, -1),
    "clamp_min": lambda input, min: functions.clamp(input, min=min),
    "clamp_max": lambda input, max: functions.clamp(input, max=max),
    "detach": functions.detach,
    "relu6": lambda input: functions.hardtanh(input, 0, 6),
    "softmax": _with_implied_dim(reductions.softmax),
    "log_softmax": _with_implied_dim(reductions.log_softmax),
    "logsumexp": lambda input, dim, keepdim=False: reductions.logsumexp(input, dim, keepdim),
    "argmax": lambda input, dim=None, keepdim=False: as_value(input).argmax(dim, keepdim),
    "one_hot": lambda input, num_classes=-1: indices.one_hot(input, num_classes),
    "cumsum": lambda input, dim: reductions.cumsum(input, dim),
    "normalize": lambda input, p=2.0, dim=1, eps=1e-12, out=None: reductions.normalize(input, p, dim, eps),
    "reshape": lambda input, shape: shapes.reshape(input, shape),
    "flatten": lambda input, start_dim=None, end_dim=-1: shapes.flatten(input, start_dim, end_dim),
    "unflatten": lambda input, dim, sizes: shapes.unflatten(input, dim, sizes),
    "squeeze": lambda input, dim=None: shapes.squeeze(input, dim),
    "unsqueeze": lambda input, dim: shapes.unsqueeze(input, dim),
    "transpose": lambda input, dim0, dim1: shapes.transpose(input, dim0, dim1),
    "swapaxes": lambda input, axis0, axis1: shapes.transpose(input, axis0, axis1),
    "permute": _permute,
    "movedim": _movedim,
    "diagonal": _diagonal,
    "diag_embed": _diag_embed,
    "trace": lambda input: products.einsum("ii", input),
    "masked_fill": lambda input, mask, value: functions.where(mask, value, input),
    "amin": lambda input, dim=None, keepdim=False: -_reduction("amax")(-input, dim, keepdim=keepdim),
    "norm": _norm,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    "cosine_similarity": _cosine_similarity,
    "randn_like": _like(draws.normal),
    "rand_like": _like(draws.uniform),
    "broadcast_to": lambda input, size: shapes.expand(input, size),
    "expand_as": lambda input, other: shapes.expand(input, other.shape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda input, other: shapes.view(input, other.shape)),
    "stack": lambda tensors, dim=0: parts.stack(tensors, dim),
    "unbind": lambda input, dim=0: parts.unbind(input, dim),
    "repeat_interleave": lambda input, repeats, dim=None: parts.repeat_interleave(input, repeats, dim),
    "roll": lambda input, shifts, dims=None: parts.roll(input, shifts, dims),
    "flip": lambda input, dims: parts.flip(input, dims),
    "outer": lambda input, vec2: products.outer(input, vec2),
    "einsum": products.einsum,
    "linalg_solve": _solve,
    **dict.fromkeys(("inverse", "linalg_inv"), matrices.inverse),
    **dict.fromkeys(("cholesky", "linalg_cholesky"), lambda input, upper=False: matrices.cholesky(input, upper=upper)),
    "chunk": lambda input, chunks, dim=0: input.chunk(chunks, dim),
    "split": lambda tensor, split_size_or_sections, dim=0: tensor.split(split_size_or_sections, dim),
    "zeros_like": lambda input: functions.where(0, input, 0),
    "ones_like": lambda input: functions.where(0, input, 1),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "dropout": _dropout,
}


def call_torch_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", repr(function))
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, torch.Tensor):
            as_value(argument)  # raises, with the remedy
    if name not in SPELLINGS:
        raise error(f"torch's {name} is not an operation of the cell language. {_REMEDIES.get(name, _REMEDY)}")
    # A value is never changed in place, so only the result differs from the caller's argument.
    if kwargs.pop("inplace", False):
        raise error(f"{name} cannot work in place on a value. Leave out inplace=True and use its result")
    return SPELLINGS[name](*args, **kwargs)


def tensor_method(value: Value, name: str) -> Callable[..., Any]:
    if name == "where":
        return lambda condition, other: functions.where(condition, value, other)
    if name not in SPELLINGS:
        hint = _REMEDIES.get(name, "Use the cell language's operations")
        raise error(f"a value has no attribute {name!r}. {hint}")
    return functools.partial(SPELLINGS[name], value)


OPERATIONS.update(call_torch_function=call_torch_function, tensor_method=tensor_method)

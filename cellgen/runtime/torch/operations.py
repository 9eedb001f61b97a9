"""Operations that generated torch code calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..export.mode import is_symbolic

LONGEST_SUM = 64

# What becomes of a gradient: it is detached; it cannot be differentiated, as after `once_differentiable`; it is NaN.
GradientLimit = Literal["detached", "once", "unknown"]


def summable(value: Tensor, terms: int) -> Tensor:
    """`index_add` keeps one running sum, which drifts in float32. Apple's GPUs have nothing wider."""
    return value.double() if not is_symbolic() and terms > LONGEST_SUM and not value.is_mps else value


def rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest number that `dtype` has. It keeps its own dtype, and its gradient is not rounded."""
    return value if value.dtype == dtype else straight_through(value, value.detach().to(dtype).to(value.dtype))


def straight_through(value: Tensor, nearest: Tensor) -> Tensor:
    """`nearest`, with the gradient of `value`. The choice is for infinities, whose difference is NaN."""
    return torch.where(nearest == value, value, value + (nearest - value.detach()))


def _inside(places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which of these floats, NaN included, are an index below `count`; and integers that all are."""
    inside = (places >= 0) & (places < count)
    return inside, torch.where(inside, places, 0).long()


def _along(tensor: Tensor, axis: int, other: Tensor) -> Tensor:
    """`tensor`, broadcast with `other` along all axes but this."""
    shape = list(torch.broadcast_shapes(tensor.shape, other.narrow(axis, 0, 1).shape))
    return tensor.expand(shape)


def gather(value: Tensor, indices: Tensor, axis: int) -> Tensor:
    inside, places = _inside(indices, value.shape[axis])
    return torch.where(inside, _along(value, axis, places).gather(axis, _along(places, axis, value)), 0)


def scatter(value: Tensor, indices: Tensor, source: Tensor, axis: int, adds: bool) -> Tensor:
    """What is out of range goes to one more place, which is then cut off."""
    count = value.shape[axis]
    inside, places = _inside(indices, count)
    places = _along(torch.where(inside, places, count), axis, value)
    longer = torch.cat([value, torch.zeros_like(value.narrow(axis, 0, 1))], axis)
    write = torch.scatter_add if adds else torch.scatter
    return write(longer, axis, places, source.expand(places.shape)).narrow(axis, 0, count)


def stencil(image: Tensor, weights: Sequence[Tensor], offsets: Sequence[tuple[int, int]]) -> Tensor:
    (height, width), far = image.shape[-2:], max([max(abs(down), abs(across)) for down, across in offsets])
    padded = torch.nn.functional.pad(image, [far] * 4)
    moved = [padded.narrow(-2, far + down, height).narrow(-1, far + across, width) for down, across in offsets]
    first, *others = [weight * one for weight, one in zip(weights, moved)]
    return sum(others, first)


def embedding(indices: Tensor, table: Tensor, of_steps: bool) -> Tensor:
    """`indices` end in an axis of size 1. A row's gradient may have a term from each step, and so be a long sum."""
    inside, places = _inside(indices, table.shape[0])
    wide = summable(table, places.numel()) if of_steps and table.requires_grad else table
    return torch.where(inside, torch.nn.functional.embedding(places[..., 0], wide).to(table.dtype), 0)


def grouped_linear(rows: Tensor, weight: Tensor, groups: int) -> Tensor:
    blocks = weight.unflatten(0, (groups, -1))
    return torch.einsum("...gi,goi->...go", rows.unflatten(-1, blocks.shape[::2]), blocks).flatten(-2)


def mask_gradient(unused: Tensor | None, rows: Tensor) -> Tensor:
    """`rows`, of which the unused ones take no gradient, not even NaN."""
    if unused is None:
        return rows
    return torch.where(unused.view(-1, *[1] * (rows.dim() - 1)) != 0, rows.detach(), rows)


def masked_product(unused: Tensor | None, multiply: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`multiply(rows)`, whose weight takes no gradient from the unused rows either."""
    if unused is None:
        return multiply(rows)
    return torch.where(unused != 0, multiply(rows).detach(), multiply(torch.where(unused != 0, 0, rows)))


class _CustomGradient(torch.autograd.Function):
    """`value` may be narrower than `wrt` (a variance) or wider (a scalar that is broadcast)."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, wrt: Tensor, grad: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.value_shape, ctx.wrt_shape = output.shape, inputs[1].shape
        ctx.save_for_backward(inputs[2])
        ctx.save_for_forward(inputs[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None, None]:
        return None, None if gradient is None else _fit(gradient * ctx.saved_tensors[0], ctx.wrt_shape), None


class _CustomTangent(_CustomGradient):
    """Apart, since Dynamo refuses a Function that has a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, _value: Tensor, tangent: Tensor | None, _grad: Tensor) -> Tensor:
        if tangent is None:
            zeros: Tensor = ctx.saved_tensors[0].new_zeros(ctx.value_shape)
            return zeros
        return _fit(tangent * ctx.saved_tensors[0], ctx.value_shape)


def _fit(product: Tensor, shape: torch.Size) -> Tensor:
    """Broadcasts the axes that are too short, and sums those that are too long."""
    return (product + product.new_zeros(shape)).sum_to_size(shape)


def custom_grad(value: Tensor, wrt: Tensor, grad: Tensor) -> Tensor:
    function: Any = _CustomTangent
    if torch.compiler.is_dynamo_compiling():  # which would send zeros back through `grad`, where they may become NaN
        function, grad = _CustomGradient, grad.detach()
    result: Tensor = function.apply(value.detach(), wrt, grad)
    return result


class _LimitedGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, limit: GradientLimit) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, GradientLimit], output: Tensor) -> None:
        ctx.limit = inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        if ctx.limit == "unknown":  # a kernel gives zeros to an operand that takes no gradient
            return gradient.masked_fill(gradient != 0, torch.nan), None
        return once_differentiable(lambda _, g: g)(ctx, gradient) if ctx.limit == "once" else gradient.detach(), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _limit: None) -> Tensor:
        return tangent.masked_fill(tangent != 0, torch.nan) if ctx.limit == "unknown" else tangent.clone()


def limited_grad(value: Tensor, limit: GradientLimit) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # limits show only in higher derivatives, which a graph does not have
        return value
    result: Tensor = _LimitedGradient.apply(value, limit)  # type: ignore[no-untyped-call]
    return result

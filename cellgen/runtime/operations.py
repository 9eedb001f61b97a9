"""Operations that generated torch code calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def grouped_linear(rows: Tensor, weight: Tensor, groups: int) -> Tensor:
    blocks = weight.unflatten(0, (groups, -1))
    return torch.einsum("...gi,goi->...go", rows.unflatten(-1, blocks.shape[::2]), blocks).flatten(-2)


class _CustomGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, wrt: Tensor, grad: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.shape = inputs[1].shape
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        product = gradient * ctx.saved_tensors[0]
        return None, product.expand(torch.broadcast_shapes(product.shape, ctx.shape)).sum_to_size(ctx.shape), None


def custom_grad(value: Tensor, wrt: Tensor, grad: Tensor) -> Tensor:
    result: Tensor = _CustomGradient.apply(value.detach(), wrt, grad)
    return result

"""The graph's `causal_dot` for the torch back end: a product over the steps of a chunk that skips its masked terms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def causal_dot(
    solves: bool, matrix: Tensor, values: Tensor, last_seen: Tensor, time: Tensor, *episode: Tensor
) -> Tensor:
    visible = time.mT <= last_seen
    if episode:
        visible = visible & (episode[0] == episode[0].mT)
    return _apply(matrix, values, visible, solves)


class _CausalDot(torch.autograd.Function):
    """Autograd's own rules would multiply a gradient that is not finite by the masked zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, values: Tensor, visible: Tensor, solves: bool) -> Tensor:
        if solves:
            values = values + (matrix * 0).sum(-1, keepdim=True)
            matrix = torch.where(visible, _inverse(torch.where(matrix.isfinite(), matrix, 0), visible), 0)
        is_finite = values.isfinite()
        reached = visible.to(values.dtype) @ (~is_finite).to(values.dtype)
        return torch.where(reached > 0, torch.nan, matrix @ torch.where(is_finite, values, 0))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
        matrix, values, visible, ctx.solves = inputs
        ctx.save_for_backward(matrix, output if ctx.solves else values, visible)
        ctx.save_for_forward(matrix, output if ctx.solves else values, visible)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        matrix, right, visible = ctx.saved_tensors
        back = _apply(matrix.mT, gradient, visible.mT, ctx.solves)
        return (back if ctx.solves else gradient) @ right.mT, back, None, None

    @staticmethod
    def jvp(ctx: Any, of_matrix: Tensor, of_values: Tensor, *_: None) -> Tensor:
        matrix, right, visible = ctx.saved_tensors
        moved = _apply(of_matrix, right, visible, False)
        if ctx.solves:
            return _apply(matrix, of_values + moved, visible, True)
        return _apply(matrix, of_values, visible, False) + moved


def _inverse(strict: Tensor, visible: Tensor) -> Tensor:
    """Of `I - strict`, which is triangular once the rows that see the fewest come first."""
    order = visible.sum(-1, keepdim=True).argsort(dim=-2, stable=True)

    def reordered(matrix: Tensor, order: Tensor) -> Tensor:
        return matrix.take_along_dim(order, -2).take_along_dim(order.mT, -1)

    identity = torch.eye(strict.shape[-1], dtype=strict.dtype, device=strict.device)
    inverse = torch.linalg.solve_triangular(reordered(-strict, order), identity, upper=False, unitriangular=True)
    return reordered(inverse, order.argsort(-2))


def _apply(matrix: Tensor, values: Tensor, visible: Tensor, solves: bool) -> Tensor:
    result: Tensor = _CausalDot.apply(matrix, values, visible, solves)  # type: ignore[no-untyped-call]
    return result

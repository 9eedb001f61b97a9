"""Runs a job under autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import BackendError
from ..internals import has_dual_numbers, is_compiling, is_jit_tracing, is_traced, is_under_functorch
from ..memory import PLAIN_TYPES, is_plain
from ..torch import backend as torch_backend
from . import custom_op, saving
from .backends import kernels_of
from .job import Backend, Job, Tensors
from .unused import Usage, root_states, run_backward


def execute(job: Job, backend: str, operands: Tensors, needs_grad: bool | None) -> Sequence[Any]:
    """The job's outputs, None where not wanted, and then its final states; for a tree, those of all nodes.

    A cached plan gives `needs_grad`, and so vouches that the operands are plain and that nothing traces them.
    """
    if needs_grad is None and is_traced() and (is_compiling() or not _is_transformed()):
        return custom_op.execute(job, backend, operands)
    if backend == "torch" or job.rows == 0:
        return torch_backend.run_with_gradient_masks(job, operands)
    if needs_grad is None:
        needs_grad = False
        for operand in operands:
            if operand is not None:
                if type(operand) not in PLAIN_TYPES or operand.is_neg():  # see `is_plain`
                    return custom_op.execute(job, backend, operands)
                needs_grad = needs_grad or operand.requires_grad
    cell = job.cell
    kernels = kernels_of(cell, backend, job.dtype) if cell.lengths else cell.backends[backend]
    if needs_grad and torch.is_grad_enabled():
        return _apply(job, kernels, *operands)  # type: ignore[no-any-return]
    outputs, finals, _ = kernels.forward(job, operands, False)
    return (*outputs, *(finals or root_states(job, outputs)))


def is_plain_autograd() -> bool:
    return not (is_compiling() or _is_transformed())


def backend_under_transforms(backend: str) -> str:
    """Kernels know nothing of vmap or dual numbers, so those need torch operations."""
    if is_compiling():
        return backend
    if is_jit_tracing():
        raise BackendError(
            "torch.jit.trace cannot record a cellgen layer. Use torch.compile or torch.export; "
            "for ONNX, pass dynamo=True to torch.onnx.export"
        )
    if not _is_transformed():
        return backend
    if backend not in ("auto", "torch"):
        raise BackendError(
            f"the {backend} back end does not run under torch.func transforms or forward-mode differentiation. "
            "Use backend='torch' or 'auto'"
        )
    return "torch"


def _is_transformed() -> bool:
    return is_under_functorch() or has_dual_numbers()


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, kernels: Backend, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, finals, saved = kernels.forward(job, operands, True)
        ctx.job, ctx.kernels = job, kernels
        saving.save(ctx, job, saved, operands, plain=True)
        ctx.set_materialize_grads(False)
        return (*outputs, *(finals or map(Tensor.detach, root_states(job, outputs))))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        job, needed = ctx.job, ctx.needs_input_grad[2:]
        saved, operands = saving.restore(ctx)
        if torch.is_grad_enabled() or not all(g is None or is_plain(g) for g in gradients):
            # A second derivative, or a batch of gradients under vmap.
            return None, None, *torch_backend.differentiate(job, operands, gradients, needed)

        def by_kernels(asked: Sequence[bool]) -> Tensors:
            return run_backward(job, ctx.kernels, operands, saved, gradients, asked)

        return None, None, *Usage(job, gradients).gradients(operands, needed, by_kernels)


def plain_apply(function: Any) -> Any:
    """`Function.apply` without its Python wrapper, which only serves transforms and costs a tenth of a small step."""
    return super(torch.autograd.Function, function).apply


_apply = plain_apply(_Recurrence)

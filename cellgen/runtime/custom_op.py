"""A job as one opaque operator, for torch.compile. Eager calls avoid it, as it costs far more per call."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .job import Backend, Job, Steps, Tensors, Waves
from .signature import SIZED_CELLS

# Each emitted package has its own copy of this module.
_NAMESPACE = "cellgen_" + re.sub(r"[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):x}", __name__)


def execute(job: Job, backend: str, operands: Tensors) -> list[Tensor | None]:
    layout = job.layout
    sizes, indices = (list(layout[:2]), layout[2:]) if isinstance(layout, Steps) else ([], tuple(layout))
    tensors = [*operands, *indices]
    save = torch.is_grad_enabled() and any(operand is not None and operand.requires_grad for operand in operands)
    flags = [_bits(job.reverse), _bits(job.wanted), _bits([t is not None for t in tensors]), _bits([save])]
    recipe = "|".join([job.cell.key, backend, job.schedule, *flags])
    results = _forward(recipe, [job.rows, job.edges, *sizes], job.dtype, _present(tensors))[1:]
    return _spread(results, [*job.wanted, *[True] * (len(results) - sum(job.wanted))])


def _bits(flags: Iterable[bool]) -> str:
    return "".join(["1" if flag else "0" for flag in flags])


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Tensor], present: Iterable[bool]) -> list[Any]:
    supply = iter(tensors)
    return [next(supply) if flag else None for flag in present]


def _unpack(
    recipe: str, sizes: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]
) -> tuple[Job, Backend, Tensors, bool]:
    key, backend, schedule, *flags = recipe.split("|")
    reverse, wanted, present, (save,) = (tuple(bit == "1" for bit in bits) for bits in flags)
    cell, everything = SIZED_CELLS[key], _spread(tensors, present)
    count = len(everything) - (len(Waves._fields) if cell.compiled.tree else len(Steps._fields) - 2)
    layout = Waves(*everything[count:]) if cell.compiled.tree else Steps(sizes[2], sizes[3], *everything[count:])
    job = Job(cell, layout, sizes[0], sizes[1], reverse, dtype, tensors[0].device, wanted, schedule)
    return job, cell.backends[backend], everything[:count], save


@torch.library.custom_op(f"{_NAMESPACE}::forward", mutates_args=())
def _forward(recipe: str, sizes: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    job, kernels, operands, save = _unpack(recipe, sizes, dtype, tensors)
    outputs, finals, saved = kernels.forward(job, operands, save)
    return [tensors[0].new_empty(0, dtype=torch.uint8) if saved is None else saved, *_present(outputs), *finals]


@_forward.register_fake
def _forward_shapes(recipe: str, sizes: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    job, kernels, _, save = _unpack(recipe, sizes, dtype, tensors)
    signature, directions, new = job.cell.signature, len(job.reverse), tensors[0].new_empty
    results = [new(kernels.saved_bytes(job) if save else 0, dtype=torch.uint8)]
    results += [new(job.rows, directions * w, dtype=dtype) for w, want in zip(signature.outputs, job.wanted) if want]
    if isinstance(job.layout, Steps):
        exact = torch.promote_types(dtype, torch.float32)
        results += [new(directions, job.layout.batch, state.width, dtype=exact) for state in signature.states]
    return results


@torch.library.custom_op(f"{_NAMESPACE}::backward", mutates_args=())
def _backward(
    recipe: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    tensors: Sequence[Tensor],
    saved: Tensor,
    gradients: Sequence[Tensor],
    needed: str,
) -> list[Tensor]:
    job, kernels, operands, _ = _unpack(recipe, sizes, dtype, tensors)
    needs = iter(needed)
    flags = [operand is not None and next(needs) == "1" for operand in operands]
    spread = _spread(gradients, [*job.wanted, *[True] * (len(gradients) - sum(job.wanted))])
    found = kernels.backward(job, operands, saved, spread, flags)
    return _present(found)


@_backward.register_fake
def _backward_shapes(
    recipe: str, sizes: Any, dtype: Any, tensors: Sequence[Tensor], saved: Tensor, gradients: Any, needed: str
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors, needed) if need == "1"]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *ctx.description, tensors = inputs
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(output[0], *tensors)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    saved, *tensors = ctx.saved_tensors
    found = _backward(*ctx.description, tensors, saved, gradients[1:], _bits(ctx.needed))
    return None, None, None, _spread(found, ctx.needed)


_forward.register_autograd(_differentiate, setup_context=_remember)


def check_lengths(lengths: Tensor, steps: int, batch_first: bool) -> Tensor:
    """A private copy on the CPU, as the kernels trust it."""
    checked = lengths.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
    shortest, longest = map(int, checked.aminmax()) if checked.numel() else (0, 0)
    if shortest < 0:
        raise ValueError(f"lengths must not be negative, but one is {shortest}")
    if longest > steps:
        raise ValueError(
            f"lengths has a length of {longest}, but x has T={steps} steps. Is batch_first={batch_first} right?"
        )
    return checked


compiled_check_lengths = torch.library.custom_op(f"{_NAMESPACE}::check_lengths", check_lengths, mutates_args=())
compiled_check_lengths.register_fake(lambda lengths, *_: torch.empty(lengths.shape, dtype=torch.int64, device="cpu"))

"""A job as one opaque operator, for torch.compile. Eager calls avoid it, as it costs far more per call."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..internals import assume, is_compiling
from ..layouts import Steps
from ..signature import IN_GRAPHS, cell_of_key
from ..torch import backend as torch_backend
from . import flops, saving
from .backends import kernels_of
from .job import Backend, Job, Tensors, output_dtypes, with_initial_states
from .unused import Usage, root_states, run_backward

# Saved programs hold this name. Each emitted package has its own copy of this module, and so its own operators.
_OWNER = __name__.rsplit(".", 3)[0]
NAMESPACE = "cellgen"
if _OWNER != NAMESPACE:
    NAMESPACE += "_" + re.sub(r"[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):x}_", _OWNER)


def execute(job: Job, backend: str, operands: Tensors) -> list[Tensor | None]:
    _teach_flop_counters()
    layout = job.layout
    sizes, indices = (list(layout[:2]), layout[2:]) if isinstance(layout, Steps) else ([], tuple(layout))
    tensors = [*with_initial_states(job, operands), *indices]
    save = torch.is_grad_enabled() and any(operand is not None and operand.requires_grad for operand in operands)
    present = [tensor is not None for tensor in tensors]
    switches = [save, job.rounds_factors, job.mixed, job.batch_first, *job.wide_outputs]
    flags = [_bits(job.reverse), _bits(job.wanted), _bits(present), _bits(switches)]
    recipe = "|".join([job.cell.key, "torch" if is_false(job.rows != 0) else backend, job.schedule, *flags])
    return _of_results(job, _forward(recipe, [job.rows, job.edges, *sizes], job.dtype, _present(tensors))[1:])


def is_false(condition: bool) -> bool:
    """Under torch.compile a size may be read from a tensor's contents; a condition on one is then asserted instead."""
    if not is_compiling():
        return not condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return True
    assume(condition)
    return False


def _bits(flags: Iterable[bool]) -> str:
    return "".join(["1" if flag else "0" for flag in flags])


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Tensors, present: Iterable[bool]) -> list[Any]:
    supply = iter(tensors)
    return [next(supply) if flag else None for flag in present]


def _of_results(job: Job, tensors: Tensors) -> list[Tensor | None]:
    """With None in the place of each output that is not wanted."""
    return _spread(tensors, [*job.wanted, *[True] * (len(tensors) - sum(job.wanted))])


def _of_operands(operands: Tensors, bits: str) -> list[bool]:
    """From a bit per tensor that is present to a flag per operand."""
    supply = iter(bits)
    return [operand is not None and next(supply) == "1" for operand in operands]


def _unpack(
    recipe: str, sizes: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]
) -> tuple[Job, Backend, Tensors, bool]:
    key, backend, schedule, *flags = recipe.split("|")
    reverse, wanted, present, switches = (tuple(bit == "1" for bit in bits) for bits in flags)
    save, rounds, mixed, batch_first, *wide = switches
    cell = cell_of_key(key)
    layout, operands = cell.compiled.layout.taken_from(sizes[2:], _spread(tensors, present))
    exact = torch.promote_types(dtype, torch.float32)
    job = Job(cell, layout, sizes[0], sizes[1], reverse, dtype, tensors[0].device, wanted, schedule, exact, rounds)
    job = job._replace(mixed=mixed, wide_outputs=tuple(wide), batch_first=batch_first)
    kernels = kernels_of(cell, backend, dtype) if backend != "torch" else torch_backend.TorchBackend()
    return job, kernels, operands, save


@torch.library.custom_op(f"{NAMESPACE}::forward", mutates_args=())
def _forward(recipe: str, sizes: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    job, kernels, operands, save = _unpack(recipe, sizes, dtype, tensors)
    outputs, finals, saved = kernels.forward(job, operands, save)
    finals = finals or [output.clone() for output in root_states(job, outputs)]  # results must not share memory
    return [tensors[0].new_empty(0, dtype=torch.uint8) if saved is None else saved, *_present(outputs), *finals]


@_forward.register_fake
def _forward_shapes(recipe: str, sizes: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    job, kernels, _, save = _unpack(recipe, sizes, dtype, tensors)
    IN_GRAPHS.add(job.cell.base)
    saved = tensors[0].new_empty(kernels.saved_bytes(job) if save else 0, dtype=torch.uint8)
    return [saved, *_present(empty_results(job, tensors[0]))]


def empty_results(job: Job, like: Tensor) -> list[Tensor | None]:
    signature, directions, new = job.cell.signature, len(job.reverse), like.new_empty
    outputs = list(zip(signature.outputs, output_dtypes(job)))
    results = [
        new(job.rows, directions * w, dtype=kind) if use else None for (w, kind), use in zip(outputs, job.wanted)
    ]
    if isinstance(job.layout, Steps):
        results += [new(directions, job.layout.batch, state.width, dtype=job.state_dtype) for state in signature.states]
    else:
        results += [new(job.rows, outputs[place][0], dtype=outputs[place][1]) for place in job.cell.state_outputs]
    return results


@torch.library.custom_op(f"{NAMESPACE}::backward", mutates_args=())
def _backward(
    recipe: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    tensors: Sequence[Tensor],
    saved: Tensor,
    gradients: Sequence[Tensor],
    given: str,
    needed: str,
) -> list[Tensor]:
    job, kernels, operands, _ = _unpack(recipe, sizes, dtype, tensors)
    incoming, flags = _spread(gradients, [bit == "1" for bit in given]), _of_operands(operands, needed)
    return _present(run_backward(job, kernels, operands, saved.to(torch.uint8), incoming, flags))


@_backward.register_fake
def _backward_shapes(
    recipe: str,
    sizes: Any,
    dtype: Any,
    tensors: Sequence[Tensor],
    saved: Tensor,
    gradients: Any,
    given: str,
    needed: str,
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors, needed) if need == "1"]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    recipe, sizes, dtype, tensors = inputs
    ctx.description = recipe, sizes, dtype
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    job, _, operands, _ = _unpack(recipe, sizes, dtype, tensors)
    ctx.indices = tensors[len(_present(operands)) :]
    saving.save(ctx, job, output[0], operands)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
    _teach_flop_counters()
    saved, operands = saving.restore(ctx)
    tensors = [*_present(operands), *ctx.indices]
    recipe, sizes, dtype = ctx.description
    job = _unpack(recipe, sizes, dtype, tensors)[0]
    incoming = _of_results(job, gradients[1:])

    def by_operator(asked: Sequence[bool]) -> Tensors:
        given = _bits([gradient is not None for gradient in incoming])
        bits = _bits([ask for ask, operand in zip(asked, operands) if operand is not None])
        return _spread(_backward(recipe, sizes, dtype, tensors, saved, _present(incoming), given, bits), asked)

    needed = _of_operands(operands, _bits(ctx.needed))
    if torch.is_grad_enabled():
        found = torch_backend.differentiate(job, operands, incoming, needed)
    else:
        found = Usage(job, incoming).gradients(operands, needed, by_operator)
    of_tensors = [gradient for gradient, operand in zip(found, operands) if operand is not None]
    return None, None, None, [*of_tensors, *[None] * len(ctx.indices)]


def _forward_flops(*arguments: Any, **_: Any) -> int:
    return flops.of_forward(_unpack(*arguments)[0])


def _backward_flops(*arguments: Any, **_: Any) -> int:
    job, _kernels, operands, _save = _unpack(*arguments[:4])
    return flops.of_backward(job, _of_operands(operands, arguments[-1]))


def _teach_flop_counters() -> None:
    if not is_compiling():
        operators = getattr(torch.ops, NAMESPACE)
        flops.teach_counters({operators.forward: _forward_flops, operators.backward: _backward_flops})


_forward.register_autograd(_differentiate, setup_context=_remember)

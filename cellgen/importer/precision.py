"""The dtypes in which an imported step is computed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import CellError
from ..frontend.context import LARGEST_INDEX
from ..runtime.precision import PLAIN, Precision, autocast_dtype
from .importing import working_dtype
from .look import Convention, Look
from .tape import storage_of


def is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def precision_of(seen: Look, kind: str, counts: bool) -> Precision:
    """Under autocast, only a GPU's products gain from 16 bits. They cannot hold whole numbers exactly."""
    dtype, wide = working_dtype(seen), [tensor for tensor in seen.tape.tensors if tensor.dtype is torch.float64]
    if wide and dtype != torch.float64 and not seen.tape.with_rows().isdisjoint(map(storage_of, wide)):
        dtype = torch.float64  # the step asks for it on the way
    lower = autocast_dtype(kind)
    if lower and kind == "cuda" and dtype != torch.float64 and not counts and not torch.compiler.is_compiling():
        tape = seen.tape
        if any(tensor.dtype == lower for tensor in tape.tensors):
            is_low = all(tape.tensors[slot].dtype == lower for slot in tape.results[: seen.outputs])
            output = lower if is_low else torch.float32
            return Precision(torch.float32, torch.float32, lower, output, output, True)
    return PLAIN[torch.promote_types(dtype, torch.float32) if lower or counts else dtype]


def check_exact(integers: Sequence[Tensor], precision: Precision, convention: Convention) -> None:
    limit = 2**53 - 1 if precision.exact == torch.float64 else LARGEST_INDEX
    for tensor in integers:
        is_hidden = tensor.is_meta or torch.compiler.is_compiling()
        is_hidden = is_hidden or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
        if tensor.dtype.itemsize > 2 and not is_hidden and int(tensor.abs().max()) > limit:
            raise CellError(f"a cell holds integers as floats, and one here is above {limit}", *convention.definition())

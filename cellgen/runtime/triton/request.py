"""One pass as the launchers see it: the tensors that come in, and the results that are wanted."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..calls.job import Job
from .machines.machine import Machine
from .program import SizedBuffer, SizedProgram
from .row_order import RowOrder
from .tiles import Card

PLAIN, ADJACENT_COLUMNS, STRIDED = range(3)  # plain is contiguous and aligned, so that kernels can use it in place
MANY_ROWS = 1 << 24  # directions, copies and waves ahead multiply a count, which must stay under 2**31
_CONTIGUOUS = torch.contiguous_format


class Ports(NamedTuple):
    """Maps a buffer's `(role, position)` to the caller's tensors for it, one for each direction."""

    given: dict[tuple[str, int], range]  # places in `PassRequest.given`
    results: dict[tuple[str, int], Sequence[int]]  # places in the results. Forward, the directions share one
    saved: Sequence[SizedBuffer]


class PassRequest(NamedTuple):
    program: SizedProgram
    ports: Ports
    job: Job
    machine: Machine
    card: Card
    order: RowOrder
    given: Sequence[Tensor | None]  # each a vector or a matrix
    results: Sequence[tuple[Sequence[int], torch.dtype] | None]  # the shape and dtype of each that is wanted
    saved: Tensor | None

    def variant(self) -> tuple[Hashable, ...]:
        """The key of its plan: all that decides which kernels run on which buffers, apart from the sizes."""
        job = self.job
        given = [None if tensor is None else (tensor.dtype, stride_kind(tensor)) for tensor in self.given]
        results = [result and result[1] for result in self.results]
        rows = self.order.kind, self.has_many_rows
        return self.program, job.dtype, job.mixed, job.reverse, *rows, self.saved is None, *given, *results

    @property
    def has_many_rows(self) -> bool:
        """Whether kernels must count rows in 64 bits, which takes a simple loop three times the instructions."""
        return max(self.job.rows, self.job.edges, self.order.slots) >= MANY_ROWS

    def new_results(self) -> list[Tensor | None]:
        if not self.program.backward:
            device = self.job.device
            return [result and torch.empty(result[0], dtype=result[1], device=device) for result in self.results]
        # A gradient is like its operand, and `empty_like` takes half the time of `empty`.
        return [
            None if result is None or operand is None else torch.empty_like(operand, memory_format=_CONTIGUOUS)
            for result, operand in zip(self.results, self.given)
        ]


def stride_kind(tensor: Tensor) -> int:
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return PLAIN
    return ADJACENT_COLUMNS if tensor.stride(-1) == 1 else STRIDED


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_of(buffer: SizedBuffer, dtype: torch.dtype, mixed: bool) -> torch.dtype:
    """The dtype in which a job with this `dtype` and `mixed` holds the buffer."""
    return exact_dtype(dtype) if buffer.exact or (mixed and not buffer.lowered) else dtype

"""Where each buffer of a pass lives: in one arena, among the saved rows, or in place in a caller's tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..calls.job import Job
from .program import Buffer
from .request import dtype_of

# A pass's tensors are these, then those given, the results and the layout's tables.
ARENA, SAVED, FAILED, ALARM, FIRST_GIVEN = range(5)
_ALIGNMENT = 256  # bytes


class Count(NamedTuple):
    """A multiple of one of a block's sizes."""

    size: str
    scale: int = 1


class Region(NamedTuple):
    tensor: int
    dtype: torch.dtype
    pitch: int = 0  # elements from one row to the next. A row holds all directions
    rows: Count = Count("one", 0)
    all_blocks: bool = False  # it has the rows of the whole call, so its address moves on from block to block
    adjoins: bool = False  # it starts exactly where the region before it ends


def saved_region(buffer: Buffer, job: Job) -> Region:
    rows = Count("all edges" if buffer.edges else "all rows")
    dtype, pitch = dtype_of(buffer, job.dtype, job.mixed), len(job.reverse) * buffer.width
    return Region(SAVED, dtype, pitch, rows, all_blocks=not buffer.edges)


def saved_bytes(buffers: Sequence[Buffer], job: Job) -> int:
    """The sizes may be symbolic."""
    directions, total = len(job.reverse), 0
    for buffer in buffers:
        rows = job.edges if buffer.edges else job.rows
        total += _aligned(rows * directions * buffer.width * dtype_of(buffer, job.dtype, job.mixed).itemsize)
    return total


def place(regions: Mapping[str, Region], sizes: Mapping[str, int]) -> tuple[list[int], int]:
    """Each region's offset in its tensor, and the size of the arena, in bytes."""
    ends, offsets = [0, 0], []
    for tensor, dtype, pitch, rows, _, adjoins in regions.values():
        if tensor > SAVED:
            offsets.append(0)
            continue
        start = ends[tensor] if adjoins else _aligned(ends[tensor])
        offsets.append(start)
        ends[tensor] = start + sizes[rows.size] * rows.scale * pitch * dtype.itemsize
    return offsets, _aligned(ends[ARENA] + 1)


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT

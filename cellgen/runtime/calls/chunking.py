"""Decides whether a call runs a linear cell step by step or in chunks, and of how many steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..errors import CellError
from ..layouts import Steps
from ..signature import LinearForm, SizedCell

CHUNK_STEPS = (16, 32, 64)  # of a matrix state. A smaller product has no use for tensor cores


def check_setting(chunked: object) -> None:
    if chunked is not None and not isinstance(chunked, bool):
        raise ValueError(f"chunked must be None, False or True, not {chunked!r}")


def check_chunked(cell: SizedCell) -> LinearForm:
    form = cell.signature.linear
    if not isinstance(form, LinearForm):
        raise CellError(f"chunked=True needs a linear recurrence, but {form.reason}", *form.location)
    return form


def steps_of_chunk(cell: SizedCell, chunked: bool | None, layout: Steps, backend: str, results: Sequence[str]) -> int:
    """0 for step by step. `results` name what the call collects. The answer follows from sizes, never from a timing."""
    form = check_chunked(cell) if chunked else cell.signature.linear
    if chunked is False or not isinstance(form, LinearForm):
        return 0
    if missing := [name for name in results if name not in form.results]:
        if chunked:
            raise CellError(f"chunked=True cannot collect {missing[0]!r}, which chunks compute only at their ends")
        return 0
    if type(layout.steps) is not int or type(layout.batch) is not int:  # comparing them would make torch compile again
        return CHUNK_STEPS[1] if chunked else 0
    if not layout.batch or not (chunked or _pays(form, layout, backend)):
        return 0
    return _matrix_chunk(form, layout.steps, backend) if form.writes else _row_chunk(layout.steps)


def _pays(form: LinearForm, layout: Steps, backend: str) -> bool:
    if backend == "torch":
        return False
    if form.writes:
        return False
    if form.leaves_a_loop:  # which would be as long as the one that goes
        return False
    lanes = layout.batch * form.width
    if backend == "triton":
        return layout.steps >= 512 and lanes * (1 + form.block) <= 1 << 16
    return layout.steps >= 1 << 16 and lanes <= form.block * torch.get_num_threads()


def _matrix_chunk(form: LinearForm, steps: int, backend: str) -> int:
    """The work within a chunk grows with its length, and that on the state falls."""
    longest = 64 if backend == "triton" else 32
    if form.decays > 1 or form.recalls > 1:
        longest //= 2
    return max(CHUNK_STEPS[0], min(longest, 1 << (steps // 2).bit_length() >> 1))


def _row_chunk(steps: int) -> int:
    """About as many steps in a chunk as there are chunks. A divisor saves the padding."""
    root = math.isqrt(steps - 1) + 1
    return next((size for size in range(root, 2 * root) if steps % size == 0), root)

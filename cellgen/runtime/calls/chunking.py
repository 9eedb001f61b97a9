"""Decides whether a call runs a linear cell step by step or in chunks, and of how many steps."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from ..errors import CellError
from ..internals import is_static, is_traced
from ..layouts import Steps
from ..signature import LinearForm, SizedCell

CHUNK_STEPS = (16, 32, 64)  # of a matrix state. A smaller product has no use for tensor cores
_MANY_STEPS = 1024  # what a symbolic number of steps counts as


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
    if chunked is None and is_traced():  # extreme numbers could not send the call back to the loop
        return 0
    if missing := [name for name in results if name not in form.results]:
        if chunked:
            raise CellError(f"chunked=True cannot collect {missing[0]!r}, which chunks compute only at their ends")
        return 0
    if not (is_static(layout.steps) and is_static(layout.batch)):  # comparing them would make torch compile again
        if not form.writes:
            return CHUNK_STEPS[-1]
        layout = Steps(_MANY_STEPS, 1)
    if not layout.batch or not (chunked or _pays(form, layout, backend)):
        return 0
    return _matrix_chunk(form, layout.steps, backend) if form.writes else _row_chunk(layout.steps)


def _pays(form: LinearForm, layout: Steps, backend: str) -> bool:
    """Parts cost about a millisecond of Python, and a compile each. The CPU's bounds are measured for training."""
    area = form.keys * form.values
    if form.writes and (min(form.keys, form.values) < CHUNK_STEPS[0] or area < 32 * 32 or form.recalls > 2):
        return False
    if backend == "cpu":  # on which time as rows is three times the work, and copies besides
        least = 128 * 256 if form.decays > 1 or form.writes > 1 else 64 * 64
        return bool(form.writes) and layout.steps >= 64 and area >= least
    if backend != "triton":
        return False
    if form.writes:  # the loop then has more launches than the chunks, and some milliseconds of latency
        return layout.steps >= 512 and area >= 64 * 64
    # A GPU's loop takes as long for a few numbers as for enough to fill it. Another state's loop would do so too.
    return not form.leaves_a_loop and layout.steps >= 32768 and layout.batch * form.width * (1 + form.block) <= 8192


def _matrix_chunk(form: LinearForm, steps: int, backend: str) -> int:
    """The work within a chunk grows with its length, and that on the state falls."""
    area = form.keys * form.values
    if backend == "triton":
        best = 32 if form.decays > 1 or form.recalls > (area > 64 * 64) else 64  # the other length would spill
    else:
        best = 16 if area <= 64 * 64 else 32 if area <= 256 * 256 else 64
    return max([size for size in CHUNK_STEPS if size <= min(best, steps // 2)], default=CHUNK_STEPS[0])


def _row_chunk(steps: int) -> int:
    """About as many steps in a chunk as there are chunks. A divisor saves the padding."""
    steps = operator.index(steps)  # to Dynamo it may be a symbol with one value
    root = math.isqrt(steps - 1) + 1
    return next((size for size in (*range(root, 2 * root), *range(root, root // 2, -1)) if steps % size == 0), root)

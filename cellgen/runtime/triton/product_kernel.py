"""The kernel for products of two values outside the loop. Torch's would use no tensor cores in float32."""

import triton
import triton.language as tl

from . import library as lib


@triton.jit
def multiply_matrices(
    result, left, right, result_pitch, left_steps, right_steps, batch, height, depth, width, ROWS: tl.constexpr,
    TERMS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, FLOAT: tl.constexpr,
):
    """A program for each tile of each matrix of each row.

    An operand's `steps` are its offset, its pitch, and then its strides down, across, and along `batch`.
    """
    program, across = tl.cast(tl.program_id(0), tl.int64), tl.cdiv(width, COLUMNS)
    columns = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = program // across % tl.cdiv(height, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    rest, size = program // across // tl.cdiv(height, ROWS), height * width
    left, right = left + left_steps[0], right + right_steps[0]
    for axis in tl.static_range(len(batch)):  # the last first
        place, rest = rest % batch[axis], rest // batch[axis]
        left, right = left + place * left_steps[4 + axis], right + place * right_steps[4 + axis]
        result, size = result + place * size, size * batch[axis]
    left = left + rest * left_steps[1] + rows * left_steps[2]
    right = right + rest * right_steps[1] + columns * right_steps[3]

    sums = lib.no_sums(ROWS, COLUMNS, 1, FLOAT)
    for first in range(0, depth, TERMS):
        terms = first + tl.arange(0, TERMS)
        a = tl.load(left + terms[None, :] * left_steps[3], (rows < height) & (terms[None, :] < depth), 0).to(FLOAT)
        b = tl.load(right + terms[:, None] * right_steps[2], (terms[:, None] < depth) & (columns < width), 0).to(FLOAT)
        sums = lib.add_pieces(sums, lib.factors(a, PRECISION), lib.factors(b, PRECISION), PRECISION)
    inside = (rows < height) & (columns < width)
    tl.store(result + rest * result_pitch + rows * width + columns, lib.total_of(sums, PRECISION), inside)

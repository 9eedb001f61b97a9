"""The shapes that a fused phase works on, and whether any is a block: more than adjacent columns."""

from __future__ import annotations

from ...ir.buffers import Per
from ...ir.kernel import (
    Contract,
    Gather,
    Load,
    Loop,
    Scan,
    Shape,
    Statement,
    Store,
    Tiled,
    shape_of,
    walk,
)
from ...ir.program import Rows
from ...ir.width import ONE, Width


def shapes_of(rows: Rows) -> list[Shape]:
    products = [(s.target.shape, s.depth) for s in walk(rows.body) if isinstance(s, Contract)]
    operands = [side for shape, k in products for side in ((*shape[:-1], k), (*shape[:-2], k, shape[-1]))]
    return list(dict.fromkeys([*(shape_of(s) for s in walk(rows.body) if not isinstance(s, Loop)), *operands]))


def tiles_of(rows: Rows) -> dict[Width, Tiled]:
    return {s.axis.tile: s.axis for s in rows.body if isinstance(s, Loop) and isinstance(s.axis, Tiled)}


def block_strides(statement: Statement) -> Shape | None:
    """The strides of a load or a store, unless it is simply adjacent columns."""
    if isinstance(statement, Gather) and statement.buffer.per is Per.CALL and statement.strides == (ONE,):
        return None  # a table's row
    return statement.strides if isinstance(statement, Load | Gather | Store) else None


def has_blocks(rows: Rows) -> bool:
    """Whether it has anything but segments of adjacent columns, each computed from the same columns."""
    unlike = (isinstance(s, Scan) or block_strides(s) for s in walk(rows.body))
    return any(unlike) or bool(tiles_of(rows)) or any(len(shape) > 1 for shape in shapes_of(rows))

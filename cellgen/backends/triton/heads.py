"""Finds whether a fused phase does the same, separately, for each entry of a leading axis, such as a layer's heads.

Then each head gets a program of its own, which holds only that head's share of a large value.
"""

from __future__ import annotations

from ...ir.buffers import Per
from ...ir.kernel import (
    Contract,
    Gather,
    Load,
    Loop,
    Reduce,
    Scan,
    Shape,
    Statement,
    Store,
    Tiled,
    View,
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


def is_by_head(shape: Shape, heads: Width | None) -> bool:
    return len(shape) > 1 and shape[0] == heads


def heads_of(rows: Rows) -> Width | None:
    leading = {shape[0] for shape in shapes_of(rows) if len(shape) > 1} - {ONE}
    heads = leading.pop() if len(leading) == 1 else None
    if heads is None or heads in tiles_of(rows):
        return None
    return None if any(_mixes(statement, heads) for statement in walk(rows.body)) else heads


def _mixes(statement: Statement, heads: Width) -> bool:
    if isinstance(statement, Reduce):
        return is_by_head(statement.value.shape, heads) and -statement.axis == len(statement.value.shape)
    if isinstance(statement, Contract):
        by_head = is_by_head(statement.target.shape, heads)
        places = [axes.index(0) for v, axes in zip(statement.operands, statement.axes) if is_by_head(v.shape, heads)]
        firsts = [v for v, axes in zip(statement.operands, statement.axes) if axes[0] is not None]
        matches = all(is_by_head(v.shape, heads) == by_head for v in firsts)
        return any(places) or not matches or (by_head and len(statement.target.shape) == 2)
    if isinstance(statement, View):
        before, after = is_by_head(statement.value.shape, heads), is_by_head(statement.target.shape, heads)
        return before != after or (before and statement.axes[0] != 0)
    return False

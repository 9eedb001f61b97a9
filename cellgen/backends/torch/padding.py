"""Where torch code must fill the padding of a length.

The padding of a value may hold anything, and that of a gradient holds 0. An operation that would break this, or let the
padding reach a position that exists, gets its arguments through a `where`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ...ir.cell import TracedCell
from ...ir.graph import Node
from ...ir.ops import OPS, Kind
from ...ir.types import Outer, Type, broadcast
from ...ir.width import Width
from ..text import literal

_VIEWS = ("reshape", "permute", "expand")


def length_axes(cell: TracedCell, shape: Sequence[Width]) -> tuple[int | None, ...]:
    """As `runtime.torch.positions.Axes`."""
    return tuple(cell.lengths.index(extent.lengths[0]) if extent.is_length else None for extent in shape)


def extents(node: Node) -> str:
    return "wave.extents" if node.outer is Outer.STEP else "extents"


def filled(cell: TracedCell, node: Node, text: str, number: float, like: Type) -> str:
    if not like.lengths:
        return text
    return f"_runtime.filled({text}, {literal(number)}, {extents(node)}, {length_axes(cell, like.shape)})"


def is_view(node: Node, of: Collection[Node]) -> bool:
    """Whether it only rearranges one of those, and has no more lengths than that."""
    source = node
    while source not in of and source.op in _VIEWS:
        source = source.args[0]
    return source in of and len(source.type.lengths) == len(node.type.lengths)


def safe_arguments(cell: TracedCell, node: Node, args: list[str], zeroed: Collection[Node]) -> list[str]:
    """`zeroed` are values that were themselves filled with 0."""
    if node.outer < Outer.SEQUENCE or not any(arg.type.lengths for arg in node.args):
        return args
    first = node.args[0]
    if node.op == "reduce":
        if node.attrs["how"] == "max":
            return [filled(cell, node, args[0], -math.inf, first.type)]
        return [filled(cell, node, args[0], 0, first.type)] if first.shape[node.attrs["axis"]].is_length else args
    if node.op == "scatter":
        return [args[0], filled(cell, node, args[1], -1, node.args[1].type), args[2]]
    if node.op in ("cumsum", "shift", "gather"):
        return args if is_view(first, zeroed) else [filled(cell, node, args[0], 0, first.type), *args[1:]]
    if node.kind not in (Kind.POINTWISE, Kind.MARKER) or OPS[node.op].keeps_zero or not node.gradient_args:
        return args
    if node.op == "normalized":  # torch only reads its first argument
        return args
    # A zeroed factor gives the other a gradient of 0, and its own is filled. So a product copies no memory.
    if node.op == "mul" and any(is_view(arg, zeroed) and arg.type.lengths == node.type.lengths for arg in node.args):
        return args
    return [
        text if arg.outer is Outer.CONST else filled(cell, node, text, 1, broadcast((node.type, arg.type)))
        for arg, text in zip(node.args, args)
    ]

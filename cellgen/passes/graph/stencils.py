"""Turns a stencil into loads from one padded copy of its operand. It runs after autodiff."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ...ir.graph import Node
from ...ir.types import size_of
from ...ir.width import ONE
from .indexing import counting


def lowered_stencil(
    image: Node, weights: Sequence[Node], offsets: Sequence[tuple[int, int]], reach: tuple[int, int]
) -> Node:
    """The copy is flat, with zeros at both ends. So an offset is a load further on, masked where it left its row."""
    graph, shape = image.graph, image.shape
    if image.op == "expand" and image.args[0].shape[-2:] == shape[-2:]:  # as for the gradient of a sum over channels
        image = image.args[0]
    *channels, _, width = image.shape
    margin, size = width * reach[0] + reach[1], image.type.size
    zeros = graph.full(0, image.type.shaped(margin))
    line = graph.stash(graph.concat([zeros, graph.flatten(image), zeros])) if any(reach) else None

    def masked(node: Node, axis: int, step: int) -> Node:
        places = counting(image, shape[axis], axis)
        return node if not step else (places > -step - 1 if step < 0 else places < shape[axis] - step).select(node, 0)

    terms = []
    for weight, (down, across) in zip(weights, offsets):
        moved = graph.reshape(graph.slice(line, margin + width * down + across, size), image.shape) if line else image
        moved = masked(masked(moved, -1, across), -2, down * (size_of((ONE, *channels)) != ONE))
        terms.append(moved if _is_one(weight) else weight * moved)
    total = reduce(Node.__add__, terms)
    return graph.broadcast_to(total, shape)


def _is_one(node: Node) -> bool:
    return _is_one(node.args[0]) if node.op in ("lift", "reshape") else node.op == "const" and node.attrs["value"] == 1

"""For a GPU: the products of two values that the recurrence does not wait for leave the fused phases.

In a fused phase one program would hold a product's operands whole, step after step. As a phase of its own, the product
is done for all steps at once, in tiles that suit it.
"""

from __future__ import annotations

from ...ir.graph import Graph, Node, ancestors, descendants, viewed
from ...ir.kernel import Shape
from ...ir.ops import oriented
from ...ir.step import Work, is_carry
from ...ir.types import strides_of
from ...ir.width import ZERO


def batch_products(work: Work) -> Work:
    nodes = ancestors(work.roots)
    if not any(node.op == "dot" for node in nodes):
        return work
    in_loop = descendants(nodes, is_carry) & work.feeding_loop()

    def rule(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        if node.op != "dot" or node in in_loop:
            return None
        sources, layouts = zip(*map(_in_memory, args, node.attrs["transposed"]))
        return graph.add("batched_product", *sources, layouts=layouts, shape=node.shape)

    return work.rewritten(rule)


def _in_memory(operand: Node, transposed: bool) -> tuple[Node, tuple[Shape, Shape]]:
    """The value whose row holds the operand, and the operand's shape and strides in that row."""
    source, axes = viewed(operand)
    strides = [ZERO if axis is None else strides_of(source.shape)[axis] for axis in axes]
    layout = oriented(operand.shape, transposed), oriented(strides, transposed)
    return source, layout

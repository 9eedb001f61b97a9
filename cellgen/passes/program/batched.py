"""For a GPU: the products of two values that the recurrence does not wait for leave the fused phases.

In a fused phase one program would hold a product's operands whole, step after step. As a phase of its own, the product
is done for all steps at once, in tiles that suit it.
"""

from __future__ import annotations

from collections import defaultdict

from ...ir.graph import Graph, Node, ancestors, descendants, viewed
from ...ir.kernel import Shape
from ...ir.ops import oriented
from ...ir.step import Work, is_carry
from ...ir.types import is_matrix, strides_of
from ...ir.width import ZERO
from ..kernel.views import is_addressable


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

    batched = work.rewritten(rule)
    return batched if in_loop.issuperset(n for n in nodes if n.op == "dot") else _with_sums_stored(batched)


def _with_sums_stored(work: Work) -> Work:
    """Stores the sums along loaded matrices that no such matrix waits for, or matrices of several shapes.

    The work on each kind of matrix can then be a phase of its own, split along the axes that suit it.
    """
    nodes, loaded = ancestors(work.roots), set[Node]()
    for node in nodes:
        if is_matrix(node.shape) and (is_addressable(viewed(node)[0]) or not loaded.isdisjoint(node.args)):
            loaded.add(node)
    in_loop = descendants(nodes, is_carry) & work.feeding_loop()
    waiting: dict[Node, set[Shape | None]] = defaultdict(set, {node: {None} for node in in_loop})  # None is the loop
    for node in reversed(nodes):
        for arg in () if is_addressable(node) else (arg for arg in node.args if arg not in loaded):
            waiting[arg] |= waiting[node] | ({node.shape} if node in loaded else set())
    sums = (node for node in nodes if node.op == "reduce" and node.args[0] in loaded and None not in waiting[node])
    stored = {node for node in sums if len(waiting[node]) != 1}

    def rule(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        # The terms of a sum across heads are best computed head by head, and added with all heads at hand.
        if node.op == "reduce" and node.attrs["axis"] < -2 and node.args[0] in loaded and node not in in_loop:
            args = args if is_addressable(args[0]) else [graph.stash(args[0])]
        return graph.stash(graph.copy(node, args)) if node in stored else graph.copy(node, args)

    return work.rewritten(rule)


def _in_memory(operand: Node, transposed: bool) -> tuple[Node, tuple[Shape, Shape]]:
    """The value whose row holds the operand, and the operand's shape and strides in that row."""
    source, axes = viewed(operand)
    strides = [ZERO if axis is None else strides_of(source.shape)[axis] for axis in axes]
    layout = oriented(operand.shape, transposed), oriented(strides, transposed)
    return source, layout

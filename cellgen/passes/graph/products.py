"""Arranges matrix products so that there are few of them, and as little as possible of each is in the loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from ...ir.cell import TracedCell
from ...ir.graph import Graph, Node, ancestors, descendants, is_sum, suits_dot, viewed
from ...ir.ops import Leaves
from ...ir.types import EDGE, STEP, Outer, Type, without_ones
from ...ir.width import ONE, ZERO
from .reach import find_reach, is_finite_constant, over_time

Rule = Callable[[Node, list[Node]], Node | None]


def arrange_products(cell: TracedCell) -> TracedCell:
    for make_rule in (_find_dots, _split_concatenations, _skip_leaves, _merge_siblings, _multiply_zeros_once):
        graph = Graph()
        new = graph.rewrite(cell.roots, make_rule(graph, ancestors(cell.roots), cell))
        cell = cell.with_nodes(new)
    return cell


def _find_dots(graph: Graph, nodes: list[Node], cell: TracedCell) -> Rule:
    """A sum of products is a product of matrices if each factor has an axis that the other lacks."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "reduce" or not is_sum(node) or args[0].op != "mul" or args[0].type.lengths:
            return None
        shape, inner = args[0].shape, len(node.shape) + node.attrs["axis"]
        factors = [viewed(factor) for factor in args[0].args if len(factor.shape) == len(shape)]
        has = [{axis for axis, own in enumerate(axes) if own is not None} for _, axes in factors]
        if len(has) < 2 or inner not in has[0] & has[1] or has[0] <= has[1] or has[1] <= has[0]:
            return None
        (row, left), (column, right) = sorted(zip((max(has[0] - has[1]), max(has[1] - has[0])), factors))
        if not suits_dot(node.type, shape[row], shape[inner], shape[column]):
            return None
        batch = [axis for axis, extent in enumerate(shape) if extent != ONE and axis not in (row, inner, column)]
        product = graph.dot(_on_axes(*left, [*batch, row, inner]), _on_axes(*right, [*batch, inner, column]))
        order = [*batch, row, column]
        places = [order.index(axis) if axis in order else None for axis in range(len(shape))]
        return graph.broadcast_to(_on_axes(product, places, range(len(shape))), node.shape)

    return rule


def _on_axes(source: Node, axes: Sequence[int | None], wanted: Iterable[int]) -> Node:
    """The `wanted` axes of a view of `source`, as `viewed` describes one. They include all that are not of size 1."""
    graph, chosen = source.graph, [axes[axis] for axis in wanted]
    own = [axis for axis, extent in enumerate(source.shape) if extent != ONE]
    spare = iter(range(len(chosen) - len(own)))
    order = [next(spare) if axis not in own else len(chosen) - len(own) + own.index(axis) for axis in chosen]
    if [axis for axis in chosen if axis in own] == own:
        return graph.reshape(source, [ONE if axis is None else source.shape[axis] for axis in chosen])
    return graph.permute(graph.reshape(source, [*[ONE] * (len(chosen) - len(own)), *without_ones(source.shape)]), order)


def _is_row_product(node: Node) -> bool:
    return node.op == "matmul" and node.outer is Outer.STEP


def _split_concatenations(graph: Graph, nodes: list[Node], cell: TracedCell) -> Rule:
    """`concat([x, h]) @ W.T` becomes a product per part, so that the part of `x` can leave the loop."""
    recurrent = descendants(nodes, lambda node: node.op == "state")

    def kind(part: Node) -> tuple[bool, Type]:
        return part in recurrent, (part.args[0] if part.op in ("lift", "spread") else part).type.rows

    def rule(node: Node, args: list[Node]) -> Node | None:
        if not _is_row_product(node) or node.args[0].op != "concat" or node.attrs["groups"] != ONE:
            return None
        old_parts, new_parts = node.args[0].args, args[0].args
        total, offset = None, ZERO
        for (_, rows), run in groupby(zip(old_parts, new_parts), key=lambda pair: kind(pair[0])):
            operand = graph.concat([new if rows == node.type.rows else new.args[0] for _, new in run])
            leaves = Leaves.ABSENT if (rows, node.type.rows) == (STEP, EDGE) else Leaves.COMPUTED
            product = graph.matmul(operand, graph.slice(args[1], offset, operand.width), leaves=leaves)
            total = product if total is None else total + product
            offset += operand.width
        return total and graph.move(total, node.type)

    return rule


def _skip_leaves(graph: Graph, nodes: list[Node], cell: TracedCell) -> Rule:
    """Marks the products whose operand is zero at a leaf, or whose result only goes to edges."""
    zero: set[Node] = set()
    for node in nodes:
        in_zero = [arg in zero for arg in node.args]
        if (
            (node.op == "fold" and is_sum(node))
            or (node.op in ("add", "sub", "neg", "slice", "concat", "reshape") and all(in_zero))
            or (node.op == "mul" and all(arg in zero or is_finite_constant(arg) for arg in node.args) and any(in_zero))
        ):
            zero.add(node)
    needed = set(cell.roots)
    for node in reversed(nodes):
        if node in needed or node.op not in ("spread", "add", "slice"):
            needed.update(() if node.op == "spread" else node.args)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "matmul" or node.type.rows != STEP or node.attrs["leaves"]:
            return None
        leaves = Leaves.ZERO if node.args[0] in zero else Leaves.COMPUTED if node in needed else Leaves.UNREAD
        return graph.matmul(args[0], args[1], node.attrs["groups"], leaves)

    return rule


def _merge_siblings(graph: Graph, nodes: list[Node], cell: TracedCell) -> Rule:
    """Products of one operand become slices of one product, so gates written one by one cost no more."""
    reach = find_reach(cell.roots)
    onward = {2 << node.attrs["index"]: reach[node] for node in nodes if node.op == "state"}

    def family_key(node: Node) -> tuple[Node, Leaves, int]:
        """Products that some loss could tell apart stay apart. One that it leaves out would still multiply a gradient
        of 0 by its weight, which may be infinite."""
        lasting = over_time(reach[node], onward)
        return node.args[0], node.attrs["leaves"], -lasting if lasting & 1 else reach[node]

    families: dict[tuple[Node, Leaves, int], list[Node]] = defaultdict(list)
    for node in nodes:
        if _is_row_product(node) and node.attrs["groups"] == ONE:
            families[family_key(node)].append(node)
    # The first product of a family needs the weights of the later ones, which the rewrite has not reached.
    weights = graph.rewrite((n.args[1] for family in families.values() for n in family), lambda node, args: None)

    def rule(node: Node, args: list[Node]) -> Node | None:
        family = families.get(family_key(node), []) if node.op == "matmul" else []
        if len(family) < 2 or node not in family:
            return None
        stacked = graph.concat([weights[sibling.args[1]] for sibling in family], axis=-2)
        offset = sum((sibling.width for sibling in family[: family.index(node)]), ZERO)
        return graph.slice(graph.matmul(args[0], stacked, leaves=node.attrs["leaves"]), offset, node.width)

    return rule


def _multiply_zeros_once(graph: Graph, nodes: list[Node], cell: TracedCell) -> Rule:
    """Zeros times a weight or a gradient that is not finite give NaN. Torch works that out once, for all leaves."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "matmul" or node.attrs["leaves"] != Leaves.ZERO:
            return None
        counts = graph.add("input", name="@counts", type=STEP)
        return graph.copy(node, args) + counts.select(0, graph.flatten(args[1].sum()) * 0)

    return rule

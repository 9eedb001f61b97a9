"""Where a cell's indices come from, and what each must stay below."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .cell import TracedCell
from .graph import Node, ancestors
from .types import Outer
from .width import Width

# The names of outputs that a layer checks after each call. No name of a user's has a space.
LARGEST_INTEGER = "largest integer"  # among those that a float might not hold
INDEX_CHECK = "index check"  # and a number. It holds 0, or else a code for an index out of range; and then the limit


def index_limits(cell: TracedCell) -> dict[str, tuple[Width, ...]]:
    """For each argument or state whose indices choose elements as they are: the extents that they meet."""
    limits: dict[str, dict[Width, None]] = {}
    for user, limit in limited(cell):
        for origin in origins(cell, user.args[0]):
            if origin.op in ("input", "state"):
                name = origin.attrs["name"] if origin.op == "input" else cell.states[origin.attrs["index"]].name
                limits.setdefault(name, {})[limit] = None
    return {name: tuple(widths) for name, widths in limits.items()}


def limited(cell: TracedCell) -> Iterator[tuple[Node, Width]]:
    """Each node whose first argument holds indices that must be below a width, and that width."""
    for node in ancestors(cell.roots):
        if node.op == "embedding":
            yield node, node.args[1].shape[0]
        elif node.op == "below":
            yield node, node.attrs["limit"]


def origins(cell: TracedCell, indices: Node) -> list[Node]:
    """The inputs, states, constants and computed indices whose numbers `indices` may hold, at any step."""
    seen: set[Node] = set()
    found, stack = [], [indices]
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        is_computed = node.op == "as_indices" and node.args[0].outer is not Outer.CONST
        if is_computed or not node.args:
            found.append(node)
            stack += [cell.new_states[node.attrs["index"]]] if node.op == "state" else []
        else:
            stack += holders(node)
    return sorted(found, key=lambda node: node.number)


def holders(node: Node) -> Sequence[Node]:
    """The arguments whose numbers a node that moves or selects indices may hold."""
    return node.args[{"where": slice(1, None), "concat": slice(None), "scatter": slice(0, 3, 2)}.get(node.op, slice(1))]


def arithmetic_of(node: Node) -> Node:
    """The operation that a computed index comes from."""
    while node.op in ("as_indices", "detach") or (node.op == "add" and node.args[1].attrs.get("value") == 0):
        node = node.args[0]
    return node

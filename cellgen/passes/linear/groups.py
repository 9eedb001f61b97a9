"""Which states feed which, and whether the update of a group of them is linear."""

from __future__ import annotations

from collections.abc import Collection

from ...ir.cell import TracedCell
from ...ir.graph import Node, ancestors, descendants, is_sum
from ...ir.ops import Kind

Group = frozenset[int]  # states, by their index


class NotChunked(Exception):
    """Why a cell, or a group of its states, has no chunked form."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, node.location if node else None


class StateFlow:
    def __init__(self, cell: TracedCell) -> None:
        self.cell = cell
        self.sources = [_states_in(new) for new in cell.new_states]  # of each state, over any number of steps
        for middle in range(len(self.sources)):
            for sources in self.sources:
                sources |= self.sources[middle] if middle in sources else set()
        # A pass decides once for all sizes, so it compares them at the defaults.
        self.typical: dict[str, int] = {}
        for name, default in cell.dims.items():
            self.typical[name] = 128 if default is None else default.evaluate(self.typical)

    def cycles(self) -> list[Group]:
        """The groups of states that all feed one another, largest first. Then come the states with no memory."""
        states = range(len(self.sources))
        found = [frozenset({i, *(j for j in self.sources[i] if i in self.sources[j])}) for i in states]
        return sorted(dict.fromkeys(found), key=lambda group: (not self.remembers(group), -self.size(group)))

    def remembers(self, group: Collection[int]) -> bool:
        return any(index in self.sources[index] for index in group)

    def size(self, group: Collection[int]) -> int:
        return sum(self.cell.states[index].type.size.evaluate(self.typical) for index in group)

    def later(self, group: Group) -> Group:
        """The other states that `group` feeds."""
        return frozenset(i for i, sources in enumerate(self.sources) if i not in group and sources & group)

    def can_run_alone(self, group: Group) -> bool:
        """Whether each other state can run wholly before `group` or wholly after it."""
        return not any(self.sources[index] & self.later(group) for index in group)


def _states_in(root: Node) -> set[int]:
    return {node.attrs["index"] for node in ancestors([root]) if node.op == "state"}


def fed_by(group: Collection[int], nodes: list[Node]) -> set[Node]:
    return descendants(nodes, lambda node: node.op == "state" and node.attrs["index"] in group)


def update_of(cell: TracedCell, group: Collection[int]) -> list[Node]:
    """The nodes on the way from the group's states to their new values, in order."""
    nodes = ancestors(cell.new_states[index] for index in group)
    fed = fed_by(group, nodes)
    return [node for node in nodes if node in fed]


def named(cell: TracedCell, group: Collection[int]) -> str:
    return " and ".join(cell.states[index].name for index in sorted(group))


def check_linear(cell: TracedCell, group: Group) -> None:
    update = update_of(cell, group)
    inside = set(update)
    for node in update:
        if node.type.indices or not _is_linear(node, [arg in inside for arg in node.args]):
            raise NotChunked(f"the update of {named(cell, group)} stops being linear here, {_cause(node)}", node)


def _is_linear(node: Node, fed: list[bool]) -> bool:
    match node.op:
        case "state" | "add" | "sub" | "neg" | "cumsum" | "matmul" | "to_float32":
            return True
        case "mul":
            return not all(fed)
        case "div" | "shift":
            return not any(fed[1:])
        case "where":
            return not fed[0]
        case "reduce":
            return is_sum(node)
    return node.kind is Kind.LAYOUT and node.op not in ("embedding", "gather", "scatter")


def _cause(node: Node) -> str:
    if node.type.indices:
        return "as it holds indices"
    if node.kind is Kind.MARKER:
        return "as its gradient is not that of its value"
    causes = {"mul": "a product of two values that depend on it", "div": "a division by it", "where": "a choice by it"}
    causes["stencil"] = "a stencil, which mixes its entries"
    return f"in {causes.get(node.op) or node.attrs.get('how', node.op)}"

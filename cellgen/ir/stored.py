"""A traced cell as plain data, which names its cache entry and travels in pickles.

Whatever changes an operation's name, attributes or meaning needs a new `FORMAT`, and a step in `upgrades`.
"""

from __future__ import annotations

import os
from typing import Any

from .cell import Argument, Condition, ParameterSpec, StateSpec, TracedCell
from .graph import Graph, Location, Node, ancestors
from .ops import Leaves
from .types import Outer, Ragged, Type
from .upgrades import UPGRADES
from .width import Width

FORMAT = 3

Stored = dict[str, Any]


def store(cell: TracedCell) -> Stored:
    nodes = ancestors(cell.roots)
    numbers = {node: number for number, node in enumerate(nodes)}

    def plain(value: Any) -> Any:
        match value:
            case Width():
                return {"width": value.stored()}
            case Node():
                return {"node": numbers[value]}
            case Type(outer, axes, width, indices):
                return {"type": [outer.name, plain(axes), plain(width), *[True] * indices]}
            case Ragged():
                return {"axis": value.value}
            case Leaves():
                return {"leaves": value.name}
            case Location():  # without its folder, so that a cell compiles to the same bytes anywhere
                return {"location": [os.path.basename(value.file), value.line, value.source]}
            case dict():
                return {"items": [[key, plain(item)] for key, item in value.items()]}
            case tuple() | list():
                return [plain(item) for item in value]
        return value

    rows = [plain((n.op, n.args, dict(sorted(n.attrs.items())), n.location, n.name)) for n in nodes]
    return {"format": FORMAT, "nodes": rows, **{field: plain(value) for field, value in cell._asdict().items()}}


def without_source(stored: Stored) -> Stored:
    """Only the equations: none of the cell's lines, file names, variable names, docstring or options."""
    return stored | {
        "doc": "",
        "options": {"items": []},
        "nodes": [[*row[:3], None, None] for row in stored["nodes"]],
        "conditions": [[*condition[:-1], None] for condition in stored["conditions"]],
    }


def upgrade(stored: Stored) -> Stored:
    """What any release stored, in today's format."""
    if stored["format"] > FORMAT:
        raise ValueError(f"this layer was saved in format {stored['format']} by a newer cellgen; upgrade cellgen")
    while stored["format"] < FORMAT:
        stored = UPGRADES[stored["format"]](stored)
    return stored


def restore(stored: Stored) -> TracedCell:
    stored, graph = upgrade(stored), Graph()
    nodes: list[Node] = []

    def rich(value: Any) -> Any:
        match value:
            case {"width": terms}:
                return Width.restore(terms)
            case {"node": number}:
                return nodes[number]
            case {"type": [outer, axes, width, *indices]}:
                return Type(Outer[outer], rich(axes), rich(width), *indices)
            case {"axis": name}:
                return Ragged(name)
            case {"leaves": name}:
                return Leaves[name]
            case {"location": fields}:
                return Location(*fields)
            case {"items": items}:
                return {key: rich(item) for key, item in items}
            case list():
                return tuple(rich(item) for item in value)
        return value

    for row in stored["nodes"]:
        op, args, attrs, graph.location, name = rich(row)
        nodes.append(graph.add(op, *args, **attrs))
        nodes[-1].name = name
    cell = TracedCell(*(rich(stored[field]) for field in TracedCell._fields))
    return cell._replace(
        arguments=tuple(Argument(*argument) for argument in cell.arguments),
        states=tuple(StateSpec(*state) for state in cell.states),
        parameters=tuple(ParameterSpec(*parameter) for parameter in cell.parameters),
        conditions=tuple(Condition(*condition) for condition in cell.conditions),
    )

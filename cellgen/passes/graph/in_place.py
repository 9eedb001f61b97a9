"""States that a step reads and writes only at computed indices, such as a ring buffer, stay where they are.

A cell with such *tables* has a second form, in which a step costs a few elements and not a copy of each table. It
can neither reset nor collect them, so the runtime chooses for each call. A table's gradient is a table too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.cell import TracedCell
from ...ir.graph import Graph, Node, ancestors
from ...ir.step import Step, Work, Write
from ...ir.types import without_ones
from ...ir.width import ONE, ZERO, Width
from .indexing import after_write


class Table(NamedTuple):
    shape: tuple[Width, ...]  # without axes of size 1
    axis: int  # that it is indexed along
    indices: Width  # how many a step has along that axis, in all its reads and writes
    versions: frozenset[Node]  # the state, its views, and what writes make of them


def find_tables(cell: TracedCell) -> dict[int, Table]:
    """By the number of the state."""
    if cell.layout != "Steps" or any(new.op == "in_place" for new in cell.new_states):
        return {}
    nodes = ancestors(cell.roots)
    found = ((node.attrs["index"], _as_table(cell, node, nodes)) for node in nodes if node.op == "state")
    return {index: table for index, table in found if table}


def _as_table(cell: TracedCell, state: Node, nodes: list[Node]) -> Table | None:
    versions, layouts, count = {state}, set(), ZERO
    for node in nodes:
        if versions.isdisjoint(node.args):
            continue
        if node.op not in ("reshape", "gather", "scatter") or not versions.isdisjoint(node.args[1:]):
            return None
        if node.op != "reshape":
            whole, axis = node.args[0].type, node.attrs["axis"]
            if whole.shape[axis] == ONE or node.type.resized(ONE, axis).shape != whole.resized(ONE, axis).shape:
                return None
            if node.args[1].type.lengths or whole.resized(ONE, axis).lengths:
                return None
            layouts.add((without_ones(whole.shape), -len(without_ones(whole.shape[axis:]))))
            count += node.args[1].shape[axis]
        if node.op != "gather":
            versions.add(node)
    new, results = cell.new_states[state.attrs["index"]], [root for root in cell.roots if root in versions]
    return Table(*layouts.pop(), count, frozenset(versions)) if results == [new] and len(layouts) == 1 else None


def in_place_cell(cell: TracedCell) -> TracedCell:
    """The second form. Every use of a table sees it in one shape."""
    graph, tables = Graph(), find_tables(cell)
    table_of = {node: table for table in tables.values() for node in table.versions}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in ("gather", "scatter") or (table := table_of.get(node.args[0])) is None:
            return None
        kept = [axis for axis, extent in enumerate(node.args[0].shape) if extent != ONE]
        narrowed = [graph.reshape(arg, [arg.shape[axis] for axis in kept]) for arg in args]
        return graph.reshape(graph.add(node.op, *narrowed, **node.attrs | {"axis": table.axis}), node.shape)

    cell = cell.with_nodes(graph.rewrite(cell.roots, rule))
    marked = (graph.add("in_place", new) if index in tables else new for index, new in enumerate(cell.new_states))
    return cell._replace(name=f"{cell.name}, in place", new_states=tuple(marked))


def write_in_place(step: Step, work: Work) -> Work:
    """Each read goes to the table as the step found it, and each write stores what the step leaves at its index."""
    if not step.in_place:
        return work
    graph, tables = Graph(), set[Node]()

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "gather" and args[0] in tables:
            return _at(args[0], args[0].shape, args[1], node.attrs["axis"])
        new = graph.copy(node, args)
        is_state = node.op == "state" and node.attrs["index"] in step.in_place
        if is_state or (node.op == "buffer" and node.attrs["buffer"].in_place) or not tables.isdisjoint(args):
            tables.add(new)
        return new

    new, writes = graph.rewrite(work.roots, rule), list[Write]()
    for buffer, value in work.writes:
        puts = _puts(new[value]) if buffer.in_place else [new[value]]
        writes += (Write(buffer, put) for put in dict.fromkeys(puts))
    return work._replace(graph=graph, writes=tuple(writes))


def _puts(final: Node) -> Iterator[Node]:
    pending = [final]
    while pending:
        node = pending.pop()
        if node.op == "scatter":
            index, axis = node.args[1], node.attrs["axis"]
            value = _at(final, node.shape, index, axis)
            yield final.graph.add("put", index, value, axis=axis, table=node.shape)
        pending += node.args[: {"scatter": 1, "reshape": 1, "add": 2}.get(node.op, 0)]


def _at(table: Node, shape: Sequence[Width], places: Node, axis: int) -> Node:
    """The entries of a version of a table, seen in `shape`. Autodiff adds terms to one that are scatters into zeros."""
    graph = table.graph
    if table.op in ("state", "buffer", "const"):
        is_zero = table.op == "const"
        return graph.align(table, places.type) if is_zero else graph.gather(graph.reshape(table, shape), places, axis)
    first = _at(table.args[0], shape, places, axis)
    if table.op == "scatter":
        return after_write(first, places, table.args[1], table.args[2], **table.attrs)
    assert table.op in ("add", "reshape", "expand", "lift"), table
    return first + _at(table.args[1], shape, places, axis) if table.op == "add" else first

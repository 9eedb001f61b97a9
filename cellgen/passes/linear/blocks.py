"""Finds states whose entries meet only within small blocks, and builds the cells that run them with time as rows.

A chunk of such steps is `new = gain @ old + offset` in each block. The *summary* finds gain and offset for all chunks
side by side. The *carry* then steps from chunk to chunk, which gives each its true start.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ...ir.cell import Argument, StateSpec, TracedCell
from ...ir.graph import Graph, Node, ancestors
from ...ir.ops import Kind
from ...ir.types import PARAM, STEP, size_of, strides_of, without_ones
from ...ir.width import ONE, ZERO, Width
from .groups import Group, NotChunked, StateFlow, fed_by, named, update_of

LARGEST_BLOCK = 8
_MOST_TRIES = 256

Place = tuple[Width, Width]  # the extent and the stride of an axis along which entries never meet


class Blocks(NamedTuple):
    """A state divided into axes, of which one lies within a block. It has size 1 if the state is diagonal."""

    shape: tuple[Width, ...]
    axis: int  # from the end

    @property
    def entries(self) -> int:
        return self.shape[self.axis].evaluate({})

    @property
    def places(self) -> tuple[Place, ...]:
        pairs = enumerate(zip(self.shape, strides_of(self.shape)), -len(self.shape))
        return tuple(place for axis, place in pairs if axis != self.axis and place[0] != ONE)


def find_blocks(flow: StateFlow, group: Group) -> dict[str, Blocks]:
    """For each state of the group, by name."""
    found: dict[str, Blocks] = {}
    for members in _connected(flow, group):
        options = itertools.product(*(_divisions(flow.cell.states[index].type.shape) for index in members))
        choices = [choice for choice in itertools.islice(options, _MOST_TRIES) if _line_up(choice)]
        stop: Node | None = flow.cell.new_states[members[0]]
        for choice in sorted(choices, key=lambda choice: sum(blocks.entries for blocks in choice)):
            if (stop := _first_mixing(flow.cell, dict(zip(members, choice)))) is None:
                found |= {flow.cell.states[index].name: blocks for index, blocks in zip(members, choice)}
                break
        else:
            raise NotChunked(
                f"the update of {named(flow.cell, members)} is linear, but here it mixes more than {LARGEST_BLOCK} "
                "entries, and not as a decay and a few outer products do",
                stop,
            )
    return found


def _connected(flow: StateFlow, group: Group) -> list[list[int]]:
    sets: list[set[int]] = []
    for index in sorted(group):
        own = {index, *flow.sources[index] & group}
        sets = [*(other for other in sets if not other & own), own.union(*(other for other in sets if other & own))]
    return [sorted(members) for members in sets]


def _divisions(shape: Sequence[Width]) -> Iterator[Blocks]:
    axes = without_ones(shape)
    yield Blocks((ONE, *axes), -len(axes) - 1)
    if len(axes) > 1 and (size_of(axes).number or math.inf) <= LARGEST_BLOCK:
        yield Blocks((size_of(axes),), -1)
    for axis, extent in enumerate(axes, -len(axes)):
        before, after = axes[:axis], axes[len(axes) + axis + 1 :]
        if (extent.number or math.inf) <= LARGEST_BLOCK:
            yield Blocks(axes, axis)
        for count in map(Width.of, range(2, LARGEST_BLOCK + 1)):  # as by `chunk`, or by a view of pairs
            if (rest := extent.quotient(count)) not in (None, ONE):
                assert rest is not None
                yield Blocks((*before, count, rest, *after), axis - 1)
                yield Blocks((*before, rest, count, *after), axis)


def _line_up(choice: Sequence[Blocks]) -> bool:
    extents = {tuple(extent for extent, _ in blocks.places) for blocks in choice}
    return len(extents) == 1 and sum(blocks.entries for blocks in choice) <= LARGEST_BLOCK


def _first_mixing(cell: TracedCell, blocks: Mapping[int, Blocks]) -> Node | None:
    """The first node at which entries of different blocks meet, or an entry moves to another block."""
    places: dict[Node, tuple[Place | None, ...]] = {}
    for node in update_of(cell, blocks):
        if node.op == "state":
            places[node] = blocks[node.attrs["index"]].places
            continue
        found = {
            tuple(_moved(node, arg, place) for place in places[arg] if place) for arg in node.args if arg in places
        }
        places[node] = found.pop()
        if found or None in places[node]:
            return node
    ends = ((cell.new_states[index], own.places) for index, own in blocks.items())
    return next((new for new, wanted in ends if places.get(new, wanted) != wanted), None)


def _moved(node: Node, arg: Node, place: Place) -> Place | None:
    """Where an axis of blocks lies in `node`, given where it lies in `arg`. None if it does not stay whole."""
    if node.op == "reshape" or (node.shape == arg.shape and not node.attrs and node.op != "matmul"):
        return place
    (extent, stride), rank = place, len(arg.shape)
    within = enumerate(map(stride.quotient, strides_of(arg.shape)), -rank)
    holders = [(axis, inner) for axis, inner in within if inner and arg.shape[axis].quotient(inner * extent)]
    if not holders:
        return None
    axis, inner = holders[0]
    if node.op == "permute":
        axis = node.attrs["order"].index(axis + rank) - rank
    elif node.op == "matmul" and axis == -1:  # only the groups of a block-diagonal product stay apart
        depth, height = (width.quotient(node.attrs["groups"]) for width in (arg.width, node.width))
        if depth is None or height is None or (groups := inner.quotient(depth)) is None:
            return None
        inner = groups * height
    elif node.op in ("slice", "concat") and axis == node.attrs["axis"]:
        cuts = (node.attrs.get("offset", ZERO), node.shape[axis], *(part.shape[axis] for part in node.args))
        if any(cut.quotient(inner * extent) is None for cut in cuts):
            return None
    elif axis == node.attrs.get("axis", -1 if node.op == "cumsum" else None):
        return None
    return extent, inner * strides_of(node.shape)[axis]


def summary_cell(cell: TracedCell, blocks: Mapping[str, Blocks]) -> TracedCell:
    """`cell`, whose states are all in `blocks`, with further states that say how its states depend on their start.

    `gain of h by g 0` starts as entry 0 of each block of `g`, and follows the update without its inputs. `trace of h`
    does so from NaN, so it is a number only where a reset or a `where` has cut `h` off from the start.
    """
    graph, flow = cell.output.graph, StateFlow(cell)
    specs, updates = list(cell.states), list(cell.new_states)

    def follow(label: str, starts: Mapping[int, float | Node], scales: bool = True) -> list[Node]:
        leaves = {}
        for index, start in starts.items():
            name, whole, _ = cell.states[index]
            leaves[index] = graph.add("state", index=len(specs), type=whole)
            specs.append(StateSpec(label.format(name), whole, start))
        found = _without_inputs(cell, leaves, scales)
        return [found[index] or graph.full(0, cell.states[index].type) for index in starts]

    for source, spec in enumerate(cell.states):
        own, fed = blocks[spec.name], [at for at, sources in enumerate(flow.sources) if source in sources]
        for entry in range(own.entries if fed else 0):
            unit = _unit(graph, own, entry, spec)
            updates += follow(f"gain of {{}} by {spec.name} {entry}", dict.fromkeys(fed, 0.0) | {source: unit})
    traces = follow("trace of {}", dict.fromkeys(range(len(cell.states)), math.nan), scales=False)
    updates += (graph.add("detach", trace) for trace in traces)
    specs[: len(cell.states)] = (spec._replace(initial=0.0) for spec in cell.states)
    return cell._replace(
        name=f"{cell.name}, summed up",
        states=tuple(specs),
        new_states=tuple(updates),
        output=graph.full(0, STEP),
        emitted={},
    )


def with_float32_factors(cell: TracedCell) -> TracedCell:
    """For a summary in float64: all that no state feeds is rounded, so it has the factors and choices of float32."""
    graph, fed = cell.output.graph, fed_by(range(len(cell.states)), ancestors(cell.new_states))

    def rounded(node: Node, args: list[Node]) -> Node | None:
        computes = node.op == "const" or node.kind in (Kind.POINTWISE, Kind.FOLD, Kind.PRODUCT)
        return graph.copy(node, args).map("to_float32") if computes and node not in fed else None

    new = graph.rewrite(cell.new_states, rounded)
    return cell._replace(new_states=tuple(new[node] for node in cell.new_states))


def _unit(graph: Graph, blocks: Blocks, entry: int, spec: StateSpec) -> float | Node:
    if blocks.entries == 1:
        return 1.0
    along = graph.move(graph.add("iota", width=blocks.shape[blocks.axis]), PARAM).map("eq", entry)
    spread = graph.broadcast_to(graph.reshape(along, (along.width, *[ONE] * (-blocks.axis - 1))), blocks.shape)
    return graph.flatten(spread)


def _without_inputs(cell: TracedCell, leaves: Mapping[int, Node], scales: bool) -> list[Node | None]:
    """The linear part of each new state, as a function of `leaves`. None stands for 0, as do states without a leaf.

    Without `scales` it leaves out the factors too, so that one that is not finite cannot make a NaN of a 0.
    """
    graph, linear = cell.output.graph, dict[Node, Node]()
    dropped = ("add", "sub") if scales else ("add", "sub", "mul", "div")
    for node in ancestors(cell.new_states):
        graph.location = node.location
        if node.op == "state" and node.attrs["index"] in leaves:
            linear[node] = leaves[node.attrs["index"]]
        elif any(arg in linear for arg in node.args):
            args = [linear.get(arg, arg) for arg in node.args]
            if node.op in dropped and not all(arg in linear for arg in node.args):
                kept = args[0] if node.args[0] in linear else -args[1] if node.op == "sub" else args[1]
                linear[node] = graph.broadcast_to(kept, node.shape)
                continue
            if node.op in ("where", "concat"):
                first = node.op == "where"
                args[first:] = (linear.get(arg) or graph.full(0, arg.type) for arg in node.args[first:])
            linear[node] = graph.copy(node, args)
    return [linear.get(new) for new in cell.new_states]


def carry_cell(cell: TracedCell, summary: TracedCell, blocks: Mapping[str, Blocks]) -> TracedCell:
    """Its step is a chunk, and its inputs are the final states of `summary`. It emits `start of h` for each state."""
    graph, given = Graph(), {spec.name: Argument(spec.name, spec.type) for spec in summary.states}
    states = [graph.add("state", index=index, type=spec.type) for index, spec in enumerate(cell.states)]

    def read(name: str, like: Blocks) -> Node:
        return graph.reshape(graph.add("input", name=name, type=given[name].type), like.shape)

    updates = []
    for spec in cell.states:
        own = blocks[spec.name]
        terms, is_linked = [read(spec.name, own)], read(f"trace of {spec.name}", own) * 0
        for source, state in zip(cell.states, states):
            other = blocks[source.name]
            for entry in range(other.entries):
                if (name := f"gain of {spec.name} by {source.name} {entry}") in given:
                    start = graph.slice(graph.reshape(state, other.shape), Width.of(entry), ONE, other.axis)
                    start = graph.reshape(start, STEP.shaped(*own.shape).resized(ONE, own.axis).shape)
                    terms.append(is_linked.select(read(name, own), 0) * is_linked.select(start, 0))
        updates.append(graph.reshape(reduce(Node.__add__, terms), spec.type.shape))
    return cell._replace(
        name=f"{cell.name}, from chunk to chunk",
        arguments=tuple(given.values()),
        states=tuple(spec._replace(initial=0.0) for spec in cell.states),
        parameters=(),
        output=states[0],
        new_states=tuple(updates),
        emitted={f"start of {spec.name}": state for spec, state in zip(cell.states, states)},
    )

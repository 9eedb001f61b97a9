"""Gives a buffer to each value that passes from one phase to another, and lists the phases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...ir.buffers import Buffer, Lifetime, Owner, Per
from ...ir.graph import Location, Node
from ...ir.names import Namer
from ...ir.ops import Leaves
from ...ir.program import BatchedProduct, Columns, Matrices, Product, WeightGradient
from ...ir.step import Work, Write, reads_in_place
from ...ir.width import ONE, ZERO, Width
from .place import Placement
from .stage import AFTER, BEFORE, END, LOOP, Position


class Fused(NamedTuple):
    """A fused phase that is not yet kernel statements."""

    writes: list[Write]
    memory: Callable[[Node], Columns | None]  # where a value can be loaded from in this phase, if it can


Planned = Fused | Product | BatchedProduct | WeightGradient


class Draft(NamedTuple):
    parts: tuple[list[Planned], ...]  # before the loop, in it and after it
    carries: tuple[Buffer, ...]
    lengths: Mapping[Width, Buffer]


def allocate(placement: Placement) -> Draft:
    phases = sorted(_Memory(placement).phases(), key=lambda item: item[0])
    parts = tuple([phase for at, phase in phases if at.stage == part] for part in (BEFORE, LOOP, AFTER))
    return Draft(parts, placement.work.carries, placement.work.lengths)


class _Memory:
    def __init__(self, placement: Placement) -> None:
        self._placed, nodes, work = placement, placement.nodes, placement.work
        given = [write.buffer for write in work.writes] + [n.attrs["buffer"] for n in nodes if n.op == "buffer"]
        self._name = Namer(taken=(buffer.name for buffer in (*given, *work.lengths.values())))
        self._stashed = {node.args[0] for node in nodes if node.op == "stash"}
        self._stashed.update(one for node in nodes if node.op == "batched_product" for one in (node, *node.args))
        self._slotted = all(carry.per is Per.SLOT for carry in work.carries)
        self._only_for = _factors_of_one_sum(work, nodes)
        self.temporaries = {
            node: self._temporary(node, placement.kept[node]) for node in nodes if node in placement.kept
        }
        self.products = {
            node: placement.results.get(node) or self._temporary(node, at) for node, at in placement.runs_at.items()
        }

    def _temporary(self, node: Node, written: Position) -> Buffer:
        in_wave = written.stage == LOOP and node not in self._placed.read_late
        # Rounding a wave's values would save little, unless only products read them, which round them anyway.
        exact = node.width == ONE or node in self._stashed or (in_wave and node in self._placed.loaded)
        exact = exact or node.type.indices or reads_in_place(node)
        per = Per.EDGE if node.type.ragged else Per.SLOT if in_wave and self._slotted else Per.STEP
        lifetime = Lifetime.WAVE if in_wave else Lifetime.BLOCK
        buffer = Buffer(self._name(node.hint), Owner.PROGRAM, per, (node.type.size,), lifetime=lifetime, exact=exact)
        result = None if node in self._placed.loaded else self._only_for.get(node)
        return replace(buffer, optional=True, only_for=result) if result else buffer

    def columns(self, node: Node, reader: Position) -> Columns | None:
        if node in self.products:
            return Columns(self.products[node], ZERO, node.width)
        if node.op == "stash":
            return Columns(self.temporaries[node.args[0]], ZERO, node.width)
        if self._placed.is_kept(node, reader):
            holder, offset = self._placed.holder(node, reader)
            return Columns(self.temporaries[holder], offset, node.width)
        return Columns(node.attrs["buffer"], ZERO, node.width) if node.op == "buffer" else None

    def _operand(self, node: Node, reader: Position) -> Columns:
        is_view = node.op in ("slice", "reshape") and not self._placed.is_kept(node, reader)
        place = None if is_view else self.columns(node, reader)
        if place is None:
            whole = self._operand(node.args[0], reader)
            place = Columns(whole.buffer, whole.offset + node.attrs.get("offset", ZERO), node.width)
        return place

    def phases(self) -> Iterator[tuple[Position, Planned]]:
        for at, stores in self._placed.stores.items():
            if writes := [Write(buffer or self.temporaries[value], value) for value, buffer in stores]:
                yield at, Fused(writes, partial(self.columns, reader=at))
        for node, at in self._placed.runs_at.items():
            if node.op == "batched_product":
                places = zip(node.args, node.attrs["layouts"])
                a, b = (Matrices(self._operand(arg, at), *layout) for arg, layout in places)
                yield at, BatchedProduct(self.products[node], a, b, _sources(node))
                continue
            left, weight, how = self._operand(node.args[0], at), node.args[1].attrs["buffer"], node.attrs
            skip = how["leaves"] != Leaves.COMPUTED
            yield at, Product(self.products[node], left, weight, how["transposed"], how["groups"], skip, _sources(node))
        lengths = self._placed.work.lengths
        for buffer, node in self._placed.work.writes:
            if node.op == "outer_product":
                skip = node.attrs["leaves"] in (Leaves.ZERO, Leaves.ABSENT)
                first, second = (replace(self._operand(arg, END), own=lengths.get(arg.width)) for arg in node.args)
                how = node.attrs
                yield END, WeightGradient(buffer, first, second, how["groups"], skip, _sources(node), how["left"])


def _factors_of_one_sum(work: Work, nodes: list[Node]) -> dict[Node, Buffer]:
    """The values that only serve the gradient of one static or reset state, each with that gradient's buffer."""
    sums: dict[Node, set[Buffer | None]] = defaultdict(set)
    for buffer, value in work.writes:
        if value.op == "outer_product":
            sums[value].add(buffer if buffer.per is Per.SEQUENCE else None)
    results: dict[Node, set[Buffer | None]] = defaultdict(set)
    for node in nodes:
        for arg in node.args:
            results[arg] |= sums.get(node, {None})
    return {node: result for node, (result, *others) in results.items() if result and not others}


def _sources(node: Node) -> tuple[Location, ...]:
    return (node.location,) if node.location else ()

"""One step as the kernels see it, and the work that a program must do for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from .buffers import Buffer, Owner, Per
from .graph import Graph, Node, ancestors
from .types import Type
from .width import Width


class RowInput(NamedTuple):
    """An input of the kernels. `source` and `position` are those of `runtime.signature.RowInput`."""

    source: str
    position: int
    leaf: Node

    @property
    def differentiable(self) -> bool:
        return self.source in ("argument", "static", "reset_state") and not self.leaf.type.indices

    @property
    def per(self) -> Per:
        return Per.SEQUENCE if self.source in ("static", "reset_state", "length") else Per.of(self.leaf.type)

    @property
    def optional(self) -> bool:
        return self.source in ("keys", "reset", "reset_state", "unused")

    @property
    def exact(self) -> bool:
        return self.source in ("keys", "counts", "ranks", "reset_state", "length") or self.leaf.type.indices


class Step(NamedTuple):
    """A function of weights, row inputs and states."""

    graph: Graph
    weight_values: tuple[Node, ...]  # what torch evaluates for each weight
    static_values: tuple[Node, ...]  # and for each static input
    weights: tuple[Node, ...]
    inputs: tuple[RowInput, ...]
    states: tuple[Node, ...]
    outputs: tuple[Node, ...]  # the cell's output, then whatever else can be collected
    output_shapes: tuple[tuple[Width, ...], ...]  # as the caller sees them
    new_states: tuple[Node, ...]
    collectable: dict[str, int]  # name -> index into `outputs`; the states come first
    gradient_masks: dict[Node, Node]  # a value that the loss may not use -> whether it does not, in this row
    lengths: dict[Width, int]  # length -> index of the input that holds each sequence's count
    in_place: frozenset[int] = frozenset()  # states that are neither collected nor reset

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*self.weights, *(source.leaf for source in self.inputs), *self.states)

    @property
    def results(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.new_states)

    def weight_buffer(self, index: int, gradient: bool = False) -> Buffer:
        name, shape = f"{'d_' * gradient}weight_{index}", self.weights[index].shape
        # Fused phases sum a vector's gradient row by row.
        exact = len(shape) == 1 if gradient else self.weights[index].type.indices
        return Buffer(name, Owner.WEIGHT, Per.CALL, shape, index, gradient=gradient, optional=gradient, exact=exact)

    def input_buffer(self, index: int, gradient: bool = False) -> Buffer:
        source, name = self.inputs[index], f"{'d_' * gradient}input_{index}"
        per, shape, optional = source.per, source.leaf.shape, gradient or source.optional
        return Buffer(name, Owner.INPUT, per, shape, index, gradient=gradient, optional=optional, exact=source.exact)

    def output_buffer(self, index: int, gradient: bool = False) -> Buffer:
        name, shape = f"{'d_' * gradient}output_{index}", self.outputs[index].shape
        optional, exact = gradient or index > 0, self.outputs[index].type.indices
        return Buffer(name, Owner.OUTPUT, Per.STEP, shape, index, gradient=gradient, optional=optional, exact=exact)

    def state_buffer(self, index: int, gradient_part: int | None = None) -> Buffer:
        """A state that is read along edges needs a row for each step that writes it, and its gradient for each edge."""
        state, gradient = self.states[index], gradient_part is not None
        name = f"d_state{index}_{gradient_part}" if gradient else f"state_{index}"
        per = Per.SLOT if not state.type.ragged else Per.EDGE if gradient else Per.STEP
        in_place = index in self.in_place
        return Buffer(name, Owner.STATE, per, state.shape, index, gradient=gradient, exact=True, in_place=in_place)


class Write(NamedTuple):
    """`value` goes to `buffer`; a gradient that is summed after the loop has an `outer_product` as its value."""

    buffer: Buffer
    value: Node

    @property
    def in_loop(self) -> bool:
        """Whether the loop must do it. Elsewhere, steps of one sequence would add to its row at the same time."""
        return self.buffer.carried or (self.buffer.per is Per.SEQUENCE and self.value.op != "outer_product")


class Work(NamedTuple):
    """What one program must compute, before anything has been given a place in it."""

    graph: Graph
    writes: tuple[Write, ...]
    carries: tuple[Buffer, ...]
    lengths: Mapping[Width, Buffer] = MappingProxyType({})  # where to find how many positions a sequence has

    @property
    def roots(self) -> list[Node]:
        return [write.value for write in self.writes]

    def feeding_loop(self) -> set[Node]:
        """What only the loop can write or read, and all that it needs."""
        written = (write.value for write in self.writes if write.in_loop)
        return set(ancestors((*written, *filter(reads_in_place, ancestors(self.roots)))))

    def rewritten(self, rule: Callable[[Graph, Node, list[Node]], Node | None]) -> Work:
        graph = Graph()
        new = graph.rewrite(self.roots, lambda node, args: rule(graph, node, args))
        return self._replace(graph=graph, writes=tuple(Write(buffer, new[value]) for buffer, value in self.writes))


def read(graph: Graph, buffer: Buffer, seen_as: Type | None = None) -> Node:
    return graph.add("buffer", buffer=buffer, type=seen_as or buffer.type)


def is_carry(node: Node) -> bool:
    return node.op == "buffer" and node.attrs["buffer"].carried


def reads_in_place(node: Node) -> bool:
    """Whether it reads a carry that the same wave overwrites, so that no later phase could read it again."""
    source = node.args[0] if node.op == "gather" else node
    source = source.args[0] if source.op == "reshape" else source
    return node.op == "gather" and source.op == "buffer" and source.attrs["buffer"].in_place

"""Divides a cell between torch, which evaluates parameters and statics once per call, and the kernels.

Whatever crosses this boundary is flat, apart from a product's matrix.
"""

from __future__ import annotations

from ...ir.cell import TracedCell
from ...ir.graph import Graph, Node
from ...ir.step import RowInput, Step
from ...ir.types import STEP, Outer, Type
from ...ir.width import Width
from .reach import find_masked


def extract_step(cell: TracedCell) -> Step:
    graph = Graph()
    weights: dict[Node, Node] = {}
    statics: dict[Node, int] = {}
    inputs: dict[tuple[str, int, Type], RowInput] = {}

    def weight(value: Node) -> Node:
        if value not in weights:
            weights[value] = graph.add("weight", index=len(weights), type=value.type)
            weights[value].name = value.attrs["name"] if value.op == "param" else value.name
        return weights[value]

    def row_input(source: str, index: int, like: Node | None = None) -> Node:
        key = source, index, like.type.shaped(like.type.size) if like else STEP
        if key not in inputs:
            leaf = graph.add("row_input", index=len(inputs), type=key[2])
            leaf.name = like.name if like and source in ("argument", "static") else source
            inputs[key] = RowInput(source, index, leaf)
        return graph.reshape(inputs[key].leaf, like.shape) if like else inputs[key].leaf

    def state(index: int) -> Node:
        name, whole, _ = cell.states[index]
        leaf = graph.add("state", index=index, type=whole.shaped(whole.size))
        leaf.name = name
        return leaf

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.outer < Outer.STEP:
            return None
        if node.op == "in_place":
            return args[0]
        if node.op == "input":
            name = node.attrs["name"]
            if name.startswith("@"):
                return row_input(name[1:], 0, node)
            return row_input("argument", [a.name for a in cell.arguments].index(name), node)
        if node.op == "state":
            return graph.reshape(state(node.attrs["index"]), node.shape)
        if node.op in ("matmul", "embedding"):
            return graph.copy(node, [args[0], weight(node.args[1])])
        if node.op == "lift" and node.args[0].outer is Outer.PARAM:
            return graph.reshape(graph.copy(node, [weight(node.graph.flatten(node.args[0]))]), node.shape)
        if node.op == "lift" and node.args[0].outer is Outer.SEQUENCE:
            if node.args[0].op == "length":
                return row_input("length", cell.lengths.index(node.args[0].attrs["name"]))
            return row_input("static", statics.setdefault(node.graph.flatten(node.args[0]), len(statics)), node)
        return None

    new = graph.rewrite(cell.roots, rule)
    graph.location = None
    states = [state(index) for index in range(len(cell.states))]
    shaped = [new[node] for node in cell.new_states]
    new_states = list(map(graph.flatten, shaped))
    in_place = frozenset(index for index, node in enumerate(cell.new_states) if node.op == "in_place")
    named = {spec.name: shaped[index] for index, spec in enumerate(cell.states) if index not in in_place}
    named |= {name: new[node] for name, node in cell.emitted.items()}
    results = list(dict.fromkeys((new[cell.output], *named.values())))
    outputs = list(map(graph.flatten, results))
    leaves = [*weights.values(), *(source.leaf for source in inputs.values() if source.differentiable)]
    leaves += (state for state in states if not state.type.indices)
    gradient_masks = {
        node: row_input("unused", reach) for node, reach in find_masked(outputs, new_states, leaves).items()
    }
    for index, spec in enumerate(cell.states):
        if not spec.type.ragged and index not in in_place:  # only a state with one successor can be reset
            # A reset acts at the end of the step before, so that no phase has to run ahead of the products.
            reset, reset_to = row_input("reset", 0), row_input("reset_state", index, states[index])
            computed = shaped[index].args[0] if shaped[index].op == "reshape" else shaped[index]
            new_states[index] = graph.flatten(reset.select(graph.reshape(reset_to, computed.shape), computed))
    counts = [row_input("length", position) for position in range(len(cell.lengths))]
    return Step(
        graph=graph,
        weight_values=tuple(weights),
        static_values=tuple(statics),
        weights=tuple(weights.values()),
        inputs=tuple(inputs.values()),
        states=tuple(states),
        outputs=tuple(outputs),
        output_shapes=tuple(node.shape for node in results),
        new_states=tuple(new_states),
        collectable={name: results.index(node) for name, node in named.items()},
        gradient_masks=gradient_masks,
        lengths={Width.of_length(name): leaf.attrs["index"] for name, leaf in zip(cell.lengths, counts)},
        in_place=in_place,
    )

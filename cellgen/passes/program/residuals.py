"""Chooses what forward saves for backward: the fewest features from which the rest is pointwise work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import networkx

from ...ir.buffers import Buffer, Owner, Per
from ...ir.graph import Graph, Node, ancestors
from ...ir.indices import arithmetic_of
from ...ir.names import Namer
from ...ir.ops import Kind
from ...ir.pointwise import POINTWISE
from ...ir.step import Step, Work, Write, is_carry, read, reads_in_place
from ...ir.types import Outer
from ...ir.width import ONE, Floor
from ..graph.autocast import is_product
from ..graph.in_place import write_in_place
from ..graph.indexing import lowered_gather, lowered_scatter
from ..graph.stencils import lowered_stencil
from ..linear.causal import lower_causal_dot

_TESTS = ("lt", "le", "eq", "ne", "floor", "ceil", "trunc", "round", "fmod", "remainder", "floor_divide")


def _typical_sizes(nodes: list[Node]) -> dict[str, int]:
    """The choice is made once for all sizes, as if every dimension were 128, or 4 if it divides another."""
    floors = (f for node in nodes for monomial, _ in node.type.size.terms for f in monomial if isinstance(f, Floor))
    divisors = {name for floor in floors for monomial, _ in floor.denominator.terms for name in monomial}
    return defaultdict(lambda: 128, {name: 4 for name in divisors if isinstance(name, str)})


def split_work(step: Step, backward: Work, saves_costly: bool) -> tuple[Work, Work, tuple[Buffer, ...]]:
    """Forward work, backward work, and the buffers between them. All leaves of both are constants and buffers."""
    states = [step.state_buffer(index) for index in range(len(step.states))]
    inputs = [step.input_buffer(index) for index in range(len(step.inputs))]
    writes = [Write(step.output_buffer(index), node) for index, node in enumerate(step.outputs)]
    writes += map(Write, states, step.new_states)

    def to_memory(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        match node.op:
            case "weight":
                return read(graph, step.weight_buffer(node.attrs["index"]))
            case "row_input":
                return read(graph, inputs[node.attrs["index"]], node.type)
            case "state":
                return read(graph, states[node.attrs["index"]], node.type)
            case "causal_dot":
                return lower_causal_dot(graph, node, args)

            case "shift":  # its third argument only served its derivative
                return graph.gather(args[0], args[1], node.attrs["axis"])
            case "gather" if not reads_in_place(graph.copy(node, args)):
                return lowered_gather(args[0], args[1], node.attrs["axis"])
            case "stencil":
                return lowered_stencil(args[0], args[1:], **node.attrs)
            case "scatter":
                return lowered_scatter(args[0], args[1], args[2], **node.attrs)
            case "div" if args[1].width == ONE and args[1].outer is not Outer.CONST and node.width != ONE:
                return None if node in tested else args[0] * (graph.value(1) / args[1])
        return args[0] if node.kind is Kind.MARKER else None

    both = write_in_place(step, Work(step.graph, (*writes, *backward.writes), ()))
    tested = _tested([write.value for write in both.writes if not write.buffer.gradient])
    both = both.rewritten(to_memory)
    count = sum(not write.buffer.gradient for write in both.writes)
    lengths = {length: inputs[index] for length, index in step.lengths.items()}
    forward = Work(both.graph, both.writes[:count], tuple(states), lengths)
    backward = Work(both.graph, both.writes[count:], backward.carries, lengths)

    in_forward = set(ancestors(forward.roots))
    in_forward.update(
        node for node in ancestors(backward.roots) if node.op == "buffer" and node.attrs["buffer"] in states
    )
    used = [node for node in ancestors(backward.roots, stop=in_forward.__contains__) if node in in_forward]
    updates = ancestors(write.value for write in forward.writes if write.buffer.carried) if saves_costly else []
    costly, name = {node for node in updates if is_costly(node, step)}, Namer()
    saved = {
        node: Buffer(
            name(f"saved_{node.hint}"),
            Owner.SAVED,
            Per.of(node.type),
            (node.type.size,),
            index,
            optional=True,
            exact=node.width == ONE or node.type.indices,
            of_products=is_product(node),
        )
        for index, node in enumerate(_cheapest_cut(used, lambda node: node in costly or _cannot_recompute(node)))
    }
    forward = forward._replace(writes=forward.writes + tuple(Write(buffer, node) for node, buffer in saved.items()))
    backward = backward.rewritten(
        lambda graph, node, args: read(graph, saved[node], node.type) if node in saved else None
    )
    return forward, backward, tuple(saved.values())


def _tested(roots: list[Node]) -> set[Node]:
    """The nodes whose last bit may decide a comparison or a rounding. A product with a reciprocal would change it."""
    tests = [node for node in ancestors(roots) if node.op in _TESTS]
    return set(ancestors(tests, stop=lambda node: node.kind is Kind.PRODUCT))


def is_costly(node: Node, step: Step) -> bool:
    """Whether it is a costly function of a matrix as large as a state, such as Mamba's decay."""
    is_large = node.is_block and not node.type.lengths and not node.type.ragged and node.outer is Outer.STEP
    is_slow = node.kind is Kind.POINTWISE and not POINTWISE[node.op].cheap and node.op != "div"
    return is_slow and is_large and any(node.type.size == state.width for state in step.states)


def _cannot_recompute(node: Node) -> bool:
    """Whether backward could not get the value again by pointwise work, or by work on each position alone."""
    if node.op == "reduce" and node.is_block and node.type.lengths:
        return False
    if node.op == "as_indices" and arithmetic_of(node).op == "trunc":  # an operand saved in 16 bits could give another
        return True
    return node.kind in (Kind.PRODUCT, Kind.FOLD) or is_carry(node) or reads_in_place(node)


def _cheapest_cut(used: list[Node], is_source: Callable[[Node], bool]) -> list[Node]:
    nodes = [node for node in ancestors(used, stop=is_source) if node.outer is Outer.STEP]
    network, sizes = networkx.DiGraph(), _typical_sizes(nodes)
    network.add_nodes_from(("source", "sink"))
    for node in nodes:  # an edge without a capacity cannot be cut
        network.add_edge((node.number, "in"), (node.number, "out"), capacity=max(node.type.size.evaluate(sizes), 1))
        if is_source(node):
            network.add_edge("source", (node.number, "in"))
        else:
            network.add_edges_from(((arg.number, "out"), (node.number, "in")) for arg in node.args)
    network.add_edges_from(((node.number, "out"), "sink") for node in used)
    # Of equal cuts networkx gives the one nearest the sink, which leaves the least to recompute.
    _, (near_source, near_sink) = networkx.minimum_cut(network, "source", "sink")
    return [node for node in nodes if (node.number, "in") in near_source and (node.number, "out") in near_sink]

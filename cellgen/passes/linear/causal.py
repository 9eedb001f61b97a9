"""The operation `causal_dot`, a product over the steps of a chunk, in terms of those that kernels have.

In a plain product with a triangular matrix, a NaN in a later step would meet a 0 and spoil the earlier ones. Here such
numbers enter as 0, and the results that they do reach are then set to NaN. The derivative is the same operation,
transposed, so this runs after autodiff.
"""

from __future__ import annotations

import math

from ...ir.graph import Graph, Node


def causal_dot(
    matrix: Node, values: Node, last_seen: Node, time: Node, episode: Node | None = None, solves: int = 0
) -> Node:
    """See `ops.py`. `matrix` must be 0 outside `visible`."""
    graph, known = matrix.graph, (last_seen, time, *filter(None, [episode]))
    return graph.add("causal_dot", matrix, values, *known, transposed=False, solves=solves)


def visible(last_seen: Node, time: Node, episode: Node | None = None) -> Node:
    """From columns to a matrix: whether the step of each row sees that of each column."""
    graph = time.graph
    earlier = graph.transpose(time).map("le", last_seen)
    return earlier if episode is None else earlier * episode.map("eq", graph.transpose(episode))


def finite(value: Node) -> Node:
    """With 0 for what is infinite or NaN."""
    return (value * 0).select(0, value)


def flaw(value: Node) -> Node:
    """For each row, 0 if it is finite and otherwise NaN."""
    return value.graph.add("detach", (value * 0).sum())


def lower_causal_dot(graph: Graph, node: Node, args: list[Node]) -> Node:
    matrix, values, last_seen, time, *episode = args
    turned = graph.transpose if node.attrs["transposed"] else lambda value: value
    if steps := node.attrs["solves"]:
        values = values + turned(graph.reduce("sum", matrix * 0, -2 if node.attrs["transposed"] else -1))
        matrix = visible(last_seen, time, *episode).select(_inverse(finite(matrix), time, steps), 0)
    flawed = values * 0
    if episode:
        reached = graph.dot(turned(visible(last_seen, time, *episode)), flawed.select(1, 0))
    elif node.attrs["transposed"]:
        reached = time.map("le", graph.reduce("max", flawed.select(last_seen, -1), -2))
    else:
        reached = (-last_seen).map("le", graph.reduce("max", flawed.select(-time, -math.inf), -2))
    return reached.select(math.nan, graph.dot(turned(matrix), finite(values)))


def _inverse(lower: Node, time: Node, steps: int) -> Node:
    """Of `I - lower`, from the inverses of its diagonal blocks of 2, 4, 8, ... steps.

    The shorter product `(I + L)(I + L^2)(I + L^4)...` has terms that grow and then cancel.
    """
    graph = lower.graph

    def together(size: int) -> Node:
        block = (time * (1 / size)).map("floor")
        return block.map("eq", graph.transpose(block))

    places = graph.reshape(graph.move(graph.add("iota", width=lower.width), lower.type), time.shape)
    inverse = places.map("eq", graph.transpose(places)).select(1, together(2).select(lower, 0))
    for size in (1 << level for level in range(1, steps.bit_length() - 1)):
        joining = (together(2 * size) - together(size)).select(lower, 0)
        inverse = inverse + graph.dot(graph.dot(inverse, joining), inverse)
    return inverse

"""Keeps a cell's integers exact, although kernels hold them as floats.

A value whose type and operations do not keep it below 2**24 is *watched*: the cell emits the largest of those, and each
call checks that its floats could hold that.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence

from ...ir.graph import Node, ancestors, is_sum
from ...ir.indices import LARGEST_INTEGER, arithmetic_of, holders
from ...ir.ops import Kind
from ...ir.types import STEP
from ...ir.width import ONE, Width
from ..context import LARGEST_INDEX, Trace
from ..language.value import COMPARISONS

Range = tuple[float, float]

ANY: Range = (-math.inf, math.inf)
_MOST_TERMS = LARGEST_INDEX + 1  # positions of a length, or children of a node
_DIVISIONS = ("remainder", "fmod", "floor_divide")
_ARITHMETIC = ("add", "sub", "mul", "neg", "trunc", *_DIVISIONS)


def watch(trace: Trace, node: Node, margin: int = 1) -> None:
    trace.watched[node] = max(margin, trace.watched.get(node, 1))


def watch_indices(trace: Trace, results: Sequence[Node], new_states: Sequence[Node]) -> None:
    """Watches the arithmetic on indices whose last digit can matter. One that only serves as a number may round."""
    nodes = ancestors(results)
    needed = set(results)
    for node in reversed(nodes):
        if node.op in (*COMPARISONS, *_DIVISIONS, "below", "embedding"):
            needed.update(node.args)
        elif node in needed and node.op == "as_indices":
            if (made := arithmetic_of(node)).op in _ARITHMETIC and node not in trace.index_bounds:
                needed.update(made.args)
                watch(trace, node)
        elif node in needed and node.type.indices:
            needed.update(holders(node))
    for node in new_states:  # the next step takes a state to be in the range of its type
        if node.type.indices and largest(trace, node) > LARGEST_INDEX:
            trace.watched[node], trace.ranges[node] = 1, ANY


def emit_largest(trace: Trace) -> None:
    """Makes the cell emit the largest magnitude among the watched values."""
    sizes = []
    for node, margin in trace.watched.items():
        if largest(trace, node) * margin > LARGEST_INDEX + 1:
            size = largest_in_row(trace.graph.add("detach", node).map("abs"))
            sizes.append(size if margin == 1 else size * margin)
    if sizes:
        size = functools.reduce(lambda a, b: a.map("maximum", b), sizes)
        trace.emitted[LARGEST_INTEGER] = size.map("as_indices")  # so that no buffer rounds it


def largest_in_row(node: Node) -> Node:
    """Over all axes, and over a node's children. It is -inf if there are none."""
    graph = node.graph
    for axis in range(-len(node.shape), 0):
        node = graph.reduce("max", node, axis)
    node = graph.reshape(node, (ONE,))
    return graph.move(graph.fold("max", node) if node.type.ragged else node, STEP)


def largest(trace: Trace, node: Node) -> float:
    return max(map(abs, range_of(trace, node)))


def range_of(trace: Trace, value: Node) -> Range:
    """Bounds on a value that holds integers. `ANY` if it may be NaN."""
    ranges = trace.ranges
    for node in ancestors([value], stop=ranges.__contains__):
        if node not in ranges:
            ranges[node] = _range_from(trace, node, [ranges[arg] for arg in node.args])
    return ranges[value]


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges)
    return min(lows), max(highs)


def _range_from(trace: Trace, node: Node, given: Sequence[Range]) -> Range:
    if (bound := trace.index_bounds.get(node)) is not None:
        return 0, (bound.number or _MOST_TERMS) - 1
    if node.type.indices and not node.args:
        return -LARGEST_INDEX, LARGEST_INDEX
    if node.op in COMPARISONS:
        return 0, 1
    if node.op == "const" and isinstance(number := node.attrs["value"], Width):
        return 1 if (number - 1).plainly_nonnegative else -LARGEST_INDEX, LARGEST_INDEX
    if node.op == "const":
        return (number, number) if math.isfinite(number := node.attrs["value"]) else ANY
    if node.op in ("iota", "length"):
        return 0, (node.width.number or LARGEST_INDEX) if node.op == "iota" else _MOST_TERMS
    if node.op in ("where", "maximum", "minimum"):
        return _hull(given[-2:])
    if node.op == "cumsum" or is_sum(node):
        count = (node.op != "fold" and node.args[0].shape[node.attrs.get("axis", -1)].number) or _MOST_TERMS
        return _hull([(0, 0), (given[0][0] * count, given[0][1] * count)])
    if node.op in ("shift", "gather", "embedding"):
        return _hull([(0, 0), given[node.op == "embedding"]])
    if node.op == "scatter":
        return ANY if node.attrs["adds"] else _hull(given[::2])
    if node.kind is Kind.LAYOUT:
        return _hull(given)
    if node.kind is Kind.MARKER or node.op in ("reduce", "as_indices", "trunc"):
        return given[0]
    if node.op in ("neg", "abs"):
        low, high = given[0]
        return (-high, -low) if node.op == "neg" else (0, max(-low, high))
    if not all(math.isfinite(end) for pair in given for end in pair):
        return ANY
    if node.op in ("add", "sub", "mul"):
        ends = [getattr(operator, node.op)(a, b) for a in given[0] for b in given[1]]
        return min(ends), max(ends)
    if node.op in _DIVISIONS and given[1][0] >= 1:
        return (0, given[1][1] - 1) if node.op == "remainder" else _hull([(0, 0), given[0]])
    return ANY

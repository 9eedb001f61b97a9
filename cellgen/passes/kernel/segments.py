"""Finds where each value is cut into segments, so that kernels need no `chunk` or `concat`.

A concatenation must be cut between its parts, and so must everything computed from it. Where two such cuts cannot be
put in order for all sizes, the value goes through memory (a `stash`), from which any range can be loaded. So does one
that would be cut but must be computed whole, since its last axis was another, or is summed along.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from ...ir.algebra import precedes
from ...ir.graph import Graph, Node, ancestors, parts
from ...ir.ops import Kind
from ...ir.step import Work
from ...ir.width import ONE, ZERO, Width
from .views import is_addressable

Cuts = tuple[Width, ...]  # ascending offsets strictly inside a value

_MOST_CUTS = 32


def _is_uncut(node: Node) -> bool:
    """Whether `node` needs no cuts, because any range of its columns can be loaded or generated directly."""
    if node.op == "expand":
        return node.args[0].width == ONE
    loaded = node.op in ("flip", "embedding") or is_addressable(node)
    return node.kind in (Kind.LEAF, Kind.RANDOM) or (loaded and node.op not in ("slice", "lift"))


def _in_step(node: Node) -> tuple[Node, ...]:
    """The arguments of which a segment of `node` needs the same columns."""
    return node.args[1:] if node.op == "gather" else node.args


def _takes_whole_rows(node: Node) -> bool:
    """Whether `node` needs its argument as one segment, and is itself computed as one."""
    if node.op == "reshape":
        return not is_addressable(node) and node.width != node.args[0].width
    return node.op in ("cumsum", "dot", "scattered") or (
        node.op == "permute" and node.attrs["order"][-1] != len(node.shape) - 1
    )


def _is_whole(node: Node, whole: Container[Node]) -> bool:
    passes_on = node.width != ONE and not _is_uncut(node) and any(arg in whole for arg in _in_step(node))
    return passes_on or (node.width != ONE and _takes_whole_rows(node))


def ordered(cuts: Iterable[Width]) -> Cuts | None:
    distinct = list(dict.fromkeys(cuts))
    if len(distinct) > _MOST_CUTS:
        return None
    ranks = [sum(precedes(other, cut) for other in distinct) for cut in distinct]
    return tuple(distinct[ranks.index(i)] for i in range(len(ranks))) if len(set(ranks)) == len(ranks) else None


def _within(cuts: Cuts, offset: Width, width: Width) -> Cuts | None:
    """Those of `cuts` inside a range, relative to it."""
    end, inside = offset + width, []
    for cut in cuts:
        if precedes(offset, cut) and precedes(cut, end):
            inside.append(cut - offset)
        elif not (cut in (offset, end) or precedes(cut, offset) or precedes(end, cut)):
            return None
    return tuple(inside)


def _inherited(node: Node, cuts: Mapping[Node, Cuts]) -> Cuts | None:
    """The cuts that follow from those of the arguments; None if they have no certain order."""
    if _is_uncut(node) or (node.width == ONE and node.op != "slice"):
        return ()
    if node.op == "slice":
        return _within(cuts[node.args[0]], node.attrs["offset"], node.width)
    if node.op == "concat":
        if not all(precedes(ZERO, part.width) for part in node.args):
            return None
        joined = [offset + cut for offset, part in parts(node) for cut in (ZERO, *cuts[part])]
        return ordered(joined[1:])
    return ordered(cut for arg in _in_step(node) for cut in cuts[arg])


def stash_misaligned(work: Work) -> Work:
    cuts: dict[Node, Cuts] = {}
    whole: set[Node] = set()

    def stash(graph: Graph, node: Node) -> Node:
        stashed = graph.stash(node)
        cuts[stashed] = ()
        return stashed

    def rule(graph: Graph, node: Node, args: list[Node]) -> Node | None:
        if _takes_whole_rows(node):
            args = [stash(graph, arg) if cuts[arg] else arg for arg in args]
        elif node.op == "slice" or (node.op != "concat" and len(args) > 1 and any(cuts[arg] for arg in args)):
            args = [stash(graph, arg) if arg in whole else arg for arg in args]
        new = graph.copy(node, args)
        if (found := _inherited(new, cuts)) is None:
            if node.op == "concat":
                return stash(graph, new)
            new, found = graph.copy(node, [stash(graph, arg) if cuts[arg] else arg for arg in args]), ()
        cuts[new] = found
        whole.update([new] * _is_whole(new, whole))
        return new

    return work.rewritten(rule)


def choose_cuts(work: Work) -> dict[Node, Cuts]:
    """The cuts that values need, and where possible those that their users make, so each segment is computed once."""
    nodes = ancestors(work.roots)
    preferred: dict[Node, list[Width]] = defaultdict(list)
    for node in reversed(nodes):
        own = ordered(preferred[node]) or ()
        if node.op == "slice":
            start, source = node.attrs["offset"], node.args[0]
            bounds = (start + cut for cut in (ZERO, *own, node.width))
            preferred[source] += [cut for cut in bounds if precedes(ZERO, cut) and precedes(cut, source.width)]
        elif not _is_uncut(node) and node.op != "concat" and not _takes_whole_rows(node):
            for arg in _in_step(node):
                preferred[arg] += own if arg.width == node.width else ()
    needed: dict[Node, Cuts] = {}
    chosen: dict[Node, Cuts] = {}
    whole: set[Node] = set()
    for node in nodes:
        whole.update([node] * _is_whole(node, whole))
        # Only a concatenation under a stash has no order; it is stored part by part.
        needed[node] = _inherited(node, needed) or ()
        inherited = _inherited(node, chosen)
        merged = None if inherited is None else ordered((*needed[node], *inherited, *preferred[node]))
        chosen[node] = needed[node] if merged is None or node in whole else merged
    return chosen

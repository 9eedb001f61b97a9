"""Finds how early each value can be had, and so whether each product runs before the loop, in it or after it."""

from __future__ import annotations

from typing import NamedTuple

from ...ir.graph import Node, ancestors, descendants
from ...ir.step import Work, is_carry

BEFORE, LOOP, AFTER = range(3)


class Position(NamedTuple):
    """Fused row work has the even levels of a stage, and products the odd ones."""

    stage: int
    level: int

    def later(self, levels: int) -> Position:
        return Position(self.stage, self.level + levels)


START, END = Position(BEFORE, 0), Position(AFTER, 1 << 30)


class Stages(NamedTuple):
    work: Work
    nodes: list[Node]  # in order
    recurrent: set[Node]  # the nodes that depend on a carry
    feeds_loop: set[Node]  # the nodes that a carry depends on
    earliest: dict[Node, Position]  # the first row phase that could use the value
    runs_at: dict[Node, Position]  # the position of each product


def stage(work: Work) -> Stages:
    nodes = ancestors(work.roots)
    feeds_loop = work.feeding_loop()
    found = Stages(work, nodes, descendants(nodes, is_carry), feeds_loop, {}, {})
    is_bare = any(node.op == "batched_product" for node in nodes)  # the loop then does only what it must
    for node in nodes:
        ready = max((found.earliest[arg] for arg in node.args), default=START)
        if is_carry(node):
            ready = Position(LOOP, 0)
        elif node.op in ("matmul", "batched_product"):
            part = BEFORE if node not in found.recurrent else LOOP if node in feeds_loop else AFTER
            found.runs_at[node] = max(ready, Position(part, 0)).later(1)
            ready = found.runs_at[node].later(1)
        elif node.op == "stash":
            waits = node not in feeds_loop and node.shape != node.args[0].shape  # if so, it is read after the loop
            if is_bare and node in found.recurrent and node not in feeds_loop:
                ready = max(ready, Position(AFTER, 0))
            ready = max(ready.later(2), Position(AFTER, 0) if waits else START)
        found.earliest[node] = ready
    return found

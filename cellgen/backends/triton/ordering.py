"""Orders a stage's statements so that a wave, which is bound by latency, has fewer of them to wait for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...ir.kernel import Compute, Constant, Iota, Noise, Reduce, Statement, Variable, View, assigned_by, used_by
from .blocks import has_blocks
from .stages import KernelStage, Staged

_POINTWISE = (Compute, Constant, Iota, Noise, View)


def prepared(staged: Staged, stage: KernelStage, early: Iterable[Variable]) -> list[Statement]:
    """The arithmetic on a stage's `early` loads alone, which can run while the wave waits for another's product."""
    hidden = stage.part == "loop" and staged.slotted and any(other.dots and other is not stage for other in staged.loop)
    if not hidden or stage.rows is None or has_blocks(stage.rows):  # blocks would take too many registers meanwhile
        return []
    found = _independent(stage.body, early)
    return _needed_for(found, (statement.target for statement in found if isinstance(statement, Compute)))


def with_paired_sums(body: Sequence[Statement]) -> Iterator[Statement | tuple[Reduce, Reduce]]:
    """Pairs sums of a row that do not need each other, since two cost one exchange between warps, as one does."""
    left = list(body)
    while left:
        first = left.pop(0)
        if not (isinstance(first, Reduce) and first.op == "sum" and len(first.value.shape) == 1):
            yield first
            continue
        earlier = {v for s in left for v in used_by(s)}.difference(*map(assigned_by, (first, *left)))
        ready = _independent(left, earlier)
        available = earlier.union(*map(assigned_by, ready))
        sums = (s for s in left if isinstance(s, Reduce) and s.op == "sum" and s.value.shape == first.value.shape)
        second = next((s for s in sums if s.value in available), None)
        moved = _needed_for(ready, [second.value]) if second else []
        yield from moved
        yield (first, second) if second else first
        gone = {*map(id, moved), id(second)}
        left = [s for s in left if id(s) not in gone]


def _independent(body: Iterable[Statement], known: Iterable[Variable]) -> list[Statement]:
    """The pointwise statements that follow from the `known` variables alone."""
    found: list[Statement] = []
    available = set(known)
    for statement in body:
        if isinstance(statement, _POINTWISE) and available.issuperset(used_by(statement)):
            found.append(statement)
            available.add(statement.target)
    return found


def _needed_for(body: Sequence[Statement], results: Iterable[Variable]) -> list[Statement]:
    needed, found = set(results), []
    for statement in reversed(body):
        if not needed.isdisjoint(assigned_by(statement)):
            found.append(statement)
            needed.update(used_by(statement))
    return found[::-1]

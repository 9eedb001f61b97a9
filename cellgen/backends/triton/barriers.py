"""Places the fewest grid barriers that order every read after the write it needs, and every overwrite after its reads.

A tile's rows and columns belong to the same program in every stage, so only data between programs needs a barrier.
Buffers that live for one wave have two copies, used in turn, so overwriting them never needs a barrier of its own.
"""

from __future__ import annotations

from ...ir.buffers import Per
from .accesses import Access, loop_accesses
from .stages import Staged, may_overlap

Needs = set[tuple[int, int]]  # a barrier after one of the stages `first:stop`, counting on into later waves


def grid_barriers(staged: Staged) -> frozenset[int]:
    """The positions of the loop's stages that a barrier follows."""
    return _fewest_points(_needs(staged, divided=False), len(staged.loop))


def barriers_if_divided(staged: Staged) -> frozenset[int]:
    """The further barriers that split-K needs, where programs share the terms of products."""
    count, placed = len(staged.loop), grid_barriers(staged)
    unmet = {need for need in _needs(staged, divided=True) if placed.isdisjoint(gap % count for gap in range(*need))}
    return _fewest_points(unmet, count)


def _needs(staged: Staged, divided: bool) -> Needs:
    count, (reads, writes) = len(staged.loop), loop_accesses(staged)
    needs: Needs = set()
    for write in writes:
        in_parts = divided and write.buffer in staged.divided_by
        for read in reads[write.buffer]:
            if not may_overlap(write.columns, read.columns) or not (in_parts or _changes_hands(write, read)):
                continue
            if not read.buffer.carried:
                needs.add((write.position, read.position))
                continue
            needs.add((write.position, read.position + count))
            if read.buffer.per is Per.SLOT:  # the next wave overwrites the copy that this one read
                needs.add((read.position, write.position + count * (not read.buffer.in_place)))
    return needs


def _fewest_points(needs: Needs, count: int) -> frozenset[int]:
    """A least hitting set of circular arcs. With one point fixed the rest are intervals, where greedy is optimal."""
    if not needs:
        return frozenset()
    shortest = min((range(*need) for need in sorted(needs)), key=len)
    assert shortest, "a stage reads what another program writes in the same stage"

    def starting_at(origin: int) -> frozenset[int]:
        arcs = (((first - origin) % count, stop - first) for first, stop in needs)
        points = [0]
        for last, first in sorted((first + length - 1, first) for first, length in arcs if first + length <= count):
            if first > points[-1]:
                points.append(last)
        return frozenset((origin + point) % count for point in points)

    return min(map(starting_at, shortest), key=len)


def _changes_hands(write: Access, read: Access) -> bool:
    along_edges = read.buffer.carried and read.buffer.per is not Per.SLOT
    return read.owner is None or read.owner != write.owner or along_edges

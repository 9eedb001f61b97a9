"""Places the fewest grid barriers that order every read after the write it needs, and every overwrite after its reads.

A tile's rows and columns belong to the same program in every stage, so only data that changes hands needs a barrier.
Buffers that live for one wave have two copies, used in turn, so overwriting them never needs a barrier of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...ir.kernel import EdgeLoop, Load, Statement, Store
from ...ir.program import Buffer, Role
from ...ir.width import ONE, Width
from .stages import Stage, Staged


class _Access(NamedTuple):
    position: int  # of its stage in the loop
    buffer: Buffer
    offset: Width
    width: Width
    owner: Hashable | None  # equal owners mean the same program for each value; None if several read each
    from_earlier_wave: bool = False


def grid_barriers(staged: Staged) -> frozenset[int]:
    """The positions of the loop's stages that a barrier follows."""
    count = len(staged.loop)
    reads: defaultdict[Buffer, list[_Access]] = defaultdict(list)
    writes: list[_Access] = []
    for position, stage in enumerate(staged.loop):
        for access, writing in _accesses(stage, position, staged.tree):
            (writes if writing else reads[access.buffer]).append(access)
    needs: set[tuple[int, int]] = set()  # a barrier after one of the stages `first:stop`, counting on into later waves
    for write in writes:
        for read in reads[write.buffer]:
            if not _changes_hands(write, read, staged.tree):
                continue
            if not read.from_earlier_wave:
                needs.add((write.position, read.position))
                continue
            needs.add((write.position, read.position + count))
            if not staged.tree:  # the next wave overwrites the copy that this one read
                needs.add((read.position, write.position + count))
    return _fewest_points(needs, count)


def _fewest_points(needs: set[tuple[int, int]], count: int) -> frozenset[int]:
    """Hits every arc of a circle: fix one point, and the rest are intervals on a line, where greed is optimal."""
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


def _changes_hands(write: _Access, read: _Access, tree: bool) -> bool:
    if any((b.offset - a.offset - a.width).plainly_nonnegative for a, b in ((write, read), (read, write))):
        return False
    return read.owner is None or read.owner != write.owner or (tree and read.from_earlier_wave)


def _accesses(stage: Stage, position: int, tree: bool) -> Iterator[tuple[_Access, bool]]:
    """Each with whether it writes."""
    for dot in stage.dots:
        operand, span = dot.product.operand, dot.span
        carried = operand.buffer.role == Role.CARRY and not tree
        yield _Access(position, operand.buffer, operand.offset, operand.width, None, carried), False
        for offset in dot.offsets if dot.stored else ():
            owner = ("edge tiles" if stage.edges else "tiles", offset, span.width, span.groups)
            yield _Access(position, dot.product.result, offset, span.width, owner), True

    def of(statement: Statement, over: str | None) -> Iterator[tuple[_Access, bool]]:
        if isinstance(statement, Store):
            buffer, offset, width = statement.buffer, statement.offset, statement.width
            yield _Access(position, buffer, offset, width, _owner(stage, offset, width) or "first tile"), True
        elif isinstance(statement, Load) and stage.source_of(statement) is None:
            buffer, offset, width = statement.buffer, statement.offset, statement.target.width
            carried = over == "parents" or (buffer.role == Role.CARRY and (not tree or over is not None))
            yield _Access(position, buffer, offset, width, _owner(stage, offset, width), carried), False

    for statement in stage.body:
        if isinstance(statement, EdgeLoop):
            for inner in statement.body:
                yield from of(inner, statement.over)
        else:
            yield from of(statement, None)


def _owner(stage: Stage, offset: Width, width: Width) -> Hashable | None:
    if stage.whole_rows:
        return "whole rows"
    return None if width == ONE else ("tiles", offset, width, stage.row_spans[width].groups)

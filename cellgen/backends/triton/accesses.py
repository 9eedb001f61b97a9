"""What the stages of a loop read and write, and which program of a team does it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ...ir.buffers import Buffer
from ...ir.kernel import Gather, Load, Store, part_of, walk
from ...ir.width import ONE, Width
from .stages import ColumnRange, Dot, KernelStage, Staged, columns_touched


class Access(NamedTuple):
    position: int  # of its stage in the loop
    by: Dot | Load | Gather | Store
    buffer: Buffer
    columns: ColumnRange
    owner: Hashable | None  # equal owners touch each value from the same program; None if several programs read it

    @property
    def start(self) -> Width:
        return self.columns.offset if isinstance(self.by, Dot) else self.by.offset

    @property
    def block(self) -> Hashable | None:
        """Its shape and strides, unless it is adjacent columns."""
        return None if isinstance(self.by, Dot) or not self.by.strides else (self.by.shape, self.by.strides)


def loop_accesses(staged: Staged) -> tuple[defaultdict[Buffer, list[Access]], list[Access]]:
    """The reads by buffer, and the writes."""
    reads: defaultdict[Buffer, list[Access]] = defaultdict(list)
    writes: list[Access] = []
    for position, stage in enumerate(staged.loop):
        for access, writing in _accesses(stage, position):
            (writes if writing else reads[access.buffer]).append(access)
    return reads, writes


def _accesses(stage: KernelStage, position: int) -> Iterator[tuple[Access, bool]]:
    """A stage's accesses to memory, each with whether it is a write."""
    for dot in stage.dots:
        operand, span = dot.product.operand, dot.span
        yield Access(position, dot, operand.buffer, ColumnRange(operand.offset, operand.width), None), False
        for offset in dot.offsets if dot.stored else ():
            owner = ("edge tiles" if stage.edges else "tiles", offset, span.width, span.groups)
            yield Access(position, dot, dot.product.result, ColumnRange(offset, span.width), owner), True

    for s in walk(stage.body):
        if isinstance(s, Store):
            yield Access(position, s, s.buffer, columns_touched(s), _owner(stage, s) or "first tile"), True
        elif isinstance(s, Load | Gather) and stage.source_of(s) is None:
            yield Access(position, s, s.buffer, columns_touched(s), _owner(stage, s)), False


def _owner(stage: KernelStage, access: Load | Gather | Store) -> Hashable | None:
    if stage.whole_rows:
        return "whole rows"
    if isinstance(access, Gather):
        return None
    if not stage.splits:
        width = access.shape[-1]
        return None if width == ONE else ("tiles", access.offset, width, stage.row_spans[width].groups)
    return part_of(access, stage.splits)

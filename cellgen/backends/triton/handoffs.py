"""Finds the values that a persistent loop over sequences can pass in registers rather than through memory.

Whether it can depends on the tiles, so each finding is a condition on the kernel's compile-time arguments:

- `PIPELINED`: each program has at most one tile of each stage, and keeps it for all waves. What a program reads back
  in the shape that it wrote never leaves it.
- `ALONE`: also, one program has whole rows in every stage, so any reader can have any segment.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir.buffers import Buffer, Lifetime, Per
from ...ir.kernel import Gather, Load, Store
from ...ir.width import ONE, Width
from .accesses import Access, loop_accesses
from .stages import Dot, KernelStage, Staged, may_overlap

NEVER = "False"


class Handoff(NamedTuple):
    """A segment that the loop writes, and may read back from registers."""

    name: str  # of the variable. A carry's holds what the wave started from
    stage: KernelStage
    buffer: Buffer
    offset: Width
    by: Dot | Store
    held: str  # the condition under which some reader takes it from registers
    unstored: str  # the condition under which all readers do, so that it need not be stored

    @property
    def carried(self) -> bool:
        return self.buffer.carried

    @property
    def written(self) -> str:
        return f"{self.name}_next" if self.carried else self.name


class Source(NamedTuple):
    """Under `condition`, a load or a product's operand is these segments, side by side."""

    condition: str
    handoffs: tuple[Handoff, ...]


class Handoffs:
    def __init__(self, staged: Staged) -> None:
        self._staged = staged
        reads, writes = loop_accesses(staged)
        self.written = {write.buffer for write in writes}
        self.read_back = {buffer for buffer in self.written if reads[buffer]}
        self.by_segment: dict[tuple[Buffer, Width], Handoff] = {}
        self._sources: dict[int, Source] = {}
        # Adding to a sequence's row, or writing in place, meets what another warp may have stored in the wave before.
        conditions = [NEVER for buffer in self.written if buffer.per is Per.SEQUENCE or buffer.in_place]
        for buffer in (buffer for buffer in staged.program.buffers if buffer in self.read_back):
            own = [write for write in writes if write.buffer is buffer]
            found = [(read, *self._match(read, own)) for read in reads[buffer]]
            conditions += [condition for _, condition, _ in found]
            for number, write in enumerate(own):
                if takers := [condition for _, condition, parts in found if any(part is write for part in parts)]:
                    readers = [condition for read, condition, _ in found if may_overlap(read.columns, write.columns)]
                    unstored = NEVER if buffer.lifetime is Lifetime.BLOCK else _all(readers)
                    name, stage = f"{buffer.name}_part{number}", staged.loop[write.position]
                    assert isinstance(write.by, Dot | Store)
                    handoff = Handoff(name, stage, buffer, write.start, write.by, _any(takers), unstored)
                    self.by_segment[buffer, write.start] = handoff
            for read, condition, parts in found:
                if parts:
                    handoffs = tuple(self.by_segment[buffer, part.start] for part in parts)
                    self._sources[id(read.by)] = Source(condition, handoffs)
        self.without_memory = _all(conditions)  # nothing is read back from memory, so warps need not synchronise

    def source(self, reader: Load | Dot) -> Source | None:
        return self._sources.get(id(reader))

    def made_by(self, stage: KernelStage) -> list[Handoff]:
        return [handoff for handoff in self.by_segment.values() if handoff.stage is stage]

    def _match(self, read: Access, writes: Sequence[Access]) -> tuple[str, list[Access]]:
        # A product's single column is a tile with spare lanes, and no scalar.
        at = {write.start: write for write in writes if not (isinstance(write.by, Dot) and write.columns.width == ONE)}
        first = at.get(read.start)
        if not self._staged.slotted or first is None or first.block != read.block:
            return NEVER, []
        if isinstance(read.by, Gather) or self._is_in_tiles(read) or self._is_in_tiles(first):
            return NEVER, []
        width = first.columns.width
        if isinstance(read.by, Dot):
            count = read.columns.width.quotient(width)
            if width == ONE or read.by.product.groups != ONE or count is None or not count.number:
                return NEVER, []
            offsets = [read.start + width * index for index in range(min(count.number, len(at) + 1))]
            whole = all(offset in at and at[offset].columns.width == width for offset in offsets)
            return ("ALONE and RESIDENT", [at[offset] for offset in offsets]) if whole else (NEVER, [])
        if width != read.columns.width:
            return NEVER, []
        if read.owner is None or read.owner != first.owner:
            return "ALONE", [first]
        divider = self._staged.divided_by.get(read.buffer)
        return "PIPELINED" + (f" and PARTS{divider.number} == 1" if divider else ""), [first]

    def _is_in_tiles(self, access: Access) -> bool:
        tiles = self._staged.loop[access.position].tiles
        return not isinstance(access.by, Dot) and any(extent in tiles for extent in access.by.shape)


def _all(conditions: Iterable[str]) -> str:
    terms = dict.fromkeys(term for condition in conditions for term in condition.split(" and "))
    return NEVER if NEVER in terms else " and ".join(terms) or "True"


def _any(conditions: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(conditions))
    return "PIPELINED" if "PIPELINED" in distinct else " or ".join(distinct)

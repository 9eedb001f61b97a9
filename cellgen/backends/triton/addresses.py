"""Where a tile is: the lines that find its rows and columns, and the text of its addresses and masks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...ir.buffers import Buffer, Per
from ...ir.kernel import Gather, Load, Shape, Store, walk
from ...ir.types import Ragged, size_of
from ...ir.width import ONE, ZERO, Width
from .blocks import block_strides
from .stages import KernelStage, Staged


def pointer(buffer: Buffer) -> str:
    return f"{buffer.name}_ptr"


def factor(width: Width) -> str:
    text = width.python()
    return f"({text})" if " " in text else text


def identifiers(lines: Iterable[str]) -> dict[str, None]:
    """The names that the lines use, in order of first use."""
    return dict.fromkeys(re.findall(r"(?<![\w.])[A-Za-z_]\w*", "\n".join(lines)))


class Window(NamedTuple):
    """The part of a value in a tile. In a kernel, `columns<name>` are its offsets and `inside<name>` their mask."""

    name: str  # empty for a scalar of one axis, which needs neither
    rank: int = 1
    first: str = ""  # if several tiles of the same rows have the same numbers, the condition that picks one

    def by_row(self, column: str) -> str:
        """Adds axes to `column`, which has an entry for each row, so that it broadcasts against the window."""
        return column if self.rank == 1 else f"({column})[:, :{', None' * (self.rank - 1)}]"

    @property
    def nothing(self) -> str:
        return f"tl.zeros({(1,) * (self.rank + 1)}, FLOAT)"


class Addresses:
    """A tile is given by `tile`, by slots `start:end` of a wave whose rows begin at `first`, and by `wave`.

    In a stage that reduces over features `tile` picks rows, and otherwise columns or a part of its splits. `over`
    is the axis of the loop over edges around an access, if any.
    """

    def __init__(self, staged: Staged, stage: KernelStage) -> None:
        self._staged, self._stage = staged, stage
        self.height = "WHOLE_ROWS" if stage.whole_rows else "ROWS"
        accesses = (s for s in walk(stage.body) if isinstance(s, Load | Gather | Store) and block_strides(s))
        self._blocks = {key: n for n, key in enumerate(dict.fromkeys((s.shape, s.strides or ()) for s in accesses))}

    def located(self, lines: Iterable[str], tile: Width | None = None) -> list[str]:
        """`lines`, after the definitions that they use. With a `tile`, only those that change in its loop."""
        result = list(lines)
        used = set(identifiers(result))
        for definition in reversed([*(self._of_tile(tile) if tile else self._definitions()), *self._of_blocks(tile)]):
            targets, _, expression = definition.partition(" = ")
            if not used.isdisjoint(identifiers([targets])):
                result.insert(0, definition)
                used.update(identifiers([expression]))
        return result

    def _definitions(self) -> list[str]:
        stage = self._stage
        top = "start + tile * WHOLE_ROWS" if stage.whole_rows else "start"
        tile = "0" if not stage.in_columns else f"tile // PARTS{stage.number}" if stage.divisible else "tile"
        own = "slot" if stage.part == "loop" else "lib.slot_of(first + slot, present, dense_rows, ragged, slots)"
        lines = [
            "direction, directions = tl.program_id(2), tl.num_programs(2)",
            f"slot = {top} + tl.arange(0, {self.height})[:, None]",
            "present = slot < end",
            *["slot = tl.minimum(slot, end - 1)"] * bool(stage.dots),  # products read their rows with no mask
            "row = (first + slot) * directions + direction" if self._staged.slotted else "row = first + slot",
            "this_copy = ((wave & 1) * slots + slot) * directions + direction",
            "other_copy = ((1 - (wave & 1)) * slots + slot) * directions + direction",
            f"sequence = {own} * directions + direction",
        ]
        for order, split in enumerate(stage.splits):  # the first has no remainder taken, so spare tiles lie outside it
            inner = "".join(f" // {factor(other.count)}" for other in stage.splits[order + 1 :])
            lines.append(f"{split.place} = tile{inner}" + f" % {factor(split.count)}" * bool(order))
        splits = {split.tile: split for split in stage.splits}
        for number, width, groups in (span for span in stage.spans if span.width not in stage.tiles):
            if width in splits:
                left = splits[width].extent - splits[width].place * width
                lines.append(f"columns{number} = tl.arange(0, BLOCK{number})[None, :]")
                lines.append(f"inside{number} = columns{number} < {left.python()}")
            else:
                sizes = f"{width.python()}, {groups.python()}, BLOCK{number}"
                lines.append(f"columns{number}, inside{number} = lib.tile_columns({tile}, {sizes})")
            lines.append(f"mask{number} = present & inside{number}")
        return lines

    def _of_tile(self, tile: Width) -> list[str]:
        """The definitions inside a tiled loop. Along a length, `inside` differs from row to row."""
        number = self._stage.row_spans[tile].number
        return [
            f"columns{number} = position{number} + tl.arange(0, BLOCK{number})[None, :]",
            f"inside{number} = columns{number} < {self.limit(self._stage.tiles[tile].extent)}",
        ]

    def _of_blocks(self, tile: Width | None) -> Iterator[str]:
        for (shape, strides), number in self._blocks.items():
            if next((other for other in self._stage.tiles if other in shape), None) == tile:
                yield from self._block_definitions(Window(f"_block{number}", len(shape)), shape, strides)

    def limit(self, extent: Width, rank: int = 1) -> str:
        """How many positions there are: for a length, a column with each row's own count."""
        lengths = list(self._stage.lengths)
        return Window("", rank).by_row(f"own{lengths.index(extent)}") if extent in lengths else factor(extent)

    def _block_definitions(self, window: Window, shape: Shape, strides: Shape) -> Iterator[str]:
        ones, name = (1,) * (len(shape) + 1), window.name
        places, exist = [f"tl.zeros({ones}, tl.int32)"], [f"tl.full({ones}, 1, tl.int1)"]
        for axis, stride in enumerate(strides):
            if shape[axis] != ONE:
                places.append(self.along("columns", shape, axis) + f" * {factor(stride)}" * (stride != ONE))
                exist.append(self.along("inside", shape, axis))
        # A stage may have fewer tiles than the loop has programs, and an access need not have the axis that shows it.
        exist += (f"({s.place} < {s.count.python()})" for s in self._stage.splits[:1] if s.tile not in shape)
        yield f"columns{name} = {' + '.join(places)}"
        yield f"inside{name} = {' & '.join(exist)}"
        yield f"mask{name} = {window.by_row('present')} & inside{name}"

    def along(self, what: str, shape: Shape, axis: int) -> str:
        """The `columns` of one axis of a shape, or which are `inside`."""
        indices = ", ".join(":" if other == axis % len(shape) else "None" for other in range(len(shape)))
        return f"{what}{self._stage.row_spans[shape[axis]].number}" + f"[:, {indices}]" * (len(shape) > 1)

    def window(self, shape: Shape, strides: Shape | None = None, offset: Width = ZERO) -> Window:
        stage = self._stage
        firsts = [f"({split.place} == 0)" for split in stage.splits if not offset.mentions(split.place)]
        first = "(tile == 0)" if stage.in_columns and shape == (ONE,) else " & ".join(firsts)
        if strides:
            return Window(f"_block{self._blocks[shape, strides]}", len(shape), first)
        name = "" if len(shape) > 1 or shape == (ONE,) else str(stage.row_spans[shape[0]].number)
        return Window(name, len(shape), first)

    def window_of(self, store: Store) -> Window:
        return self.window(store.shape, store.strides, store.offset)

    def of(self, buffer: Buffer, offset: Width, window: Window, row: str) -> str:
        size = size_of(buffer.shape)
        start = f"{pointer(buffer)} + {row}" + ("" if size == ONE else f".to(tl.int64) * {factor(size)}")
        start = start if buffer.per is Per.CALL else window.by_row(start)
        if window.name:
            start += f" + columns{window.name}"
        # The offset comes last, so that a row's segments share one address register.
        return start if offset == ZERO else f"{start} + {factor(offset)}"

    def row(self, buffer: Buffer, over: Ragged | None, writing: bool) -> str:
        staged = self._staged
        if buffer.per is Per.CALL:
            return "direction"
        if buffer.per is Per.SEQUENCE:
            return "sequence"
        if buffer.per is Per.EDGE:
            return "edge" if over else "row"  # outside a loop, the stage's own rows are edges
        if buffer.per is Per.STEP:
            return "child" if over else "row"
        # Wave `w` starts from copy `w % 2` of a state, and backward it ends with the gradient in that copy.
        row = "other_copy" if buffer.carried and writing != staged.backward else "this_copy"
        if writing and buffer in staged.divided_by:
            return f"({row} + tile % PARTS{self._stage.number} * 2 * slots * directions)"
        return row

    def shape(self, shape: Shape) -> str:
        blocks = ("1" if extent == ONE else f"BLOCK{self._stage.row_spans[extent].number}" for extent in shape)
        return f"({', '.join([self.height, *blocks])})"

    @staticmethod
    def mask(window: Window, over: Ragged | None = None) -> str:
        if over is None:
            return f"mask{window.name}" if window.name else "present"
        return f"{window.by_row('linked')} & inside{window.name}" if window.name else "linked"

    def store_mask(self, window: Window, over: Ragged | None = None) -> str:
        return self.mask(window, over) + f" & {window.first}" * bool(window.first)

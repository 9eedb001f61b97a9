"""How a generated module describes its kernels and buffers to the Triton launchers. All sizes are plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Kernel = Any  # a function under `@triton.jit`; the launchers find its arguments by their names

FEWEST_IN_TILE, MOST_IN_TILE = 128, 4096  # numbers of a split stage's largest value
_PROGRAMS = 128  # about the processors of a large card


def is_move_kernel(kernel: Kernel) -> bool:
    """Whether the kernel is the runtime's own, and not generated for a cell."""
    return bool(kernel.fn.__module__.endswith(".move_kernels"))


def split_sizes(splits: Sequence[tuple[int, int]], rest: int, in_loop: bool) -> list[int]:
    """A power of two for each split, which is given as its extent and its least tile. The first shrinks first.

    `rest` numbers of the largest value go with each entry of them all. A step of the loop takes as long as its
    slowest program, so there tiles shrink until one sequence fills a card.
    """
    tiles = [1 << max(0, extent - 1).bit_length() for extent, _ in splits]
    most = MOST_IN_TILE if in_loop else MOST_IN_TILE // 2

    def is_large() -> bool:
        numbers = math.prod(tiles) << max(0, rest - 1).bit_length()
        programs = math.prod(-(-extent // tile) for (extent, _), tile in zip(splits, tiles))
        return not rest or numbers > most or (in_loop and numbers > FEWEST_IN_TILE and programs < _PROGRAMS)

    for place, (_, least) in enumerate(splits):
        while tiles[place] > least and is_large():
            tiles[place] //= 2
    return tiles


class SizedBuffer(NamedTuple):
    role: str  # the compiler's `Buffer.storage`
    width: int
    position: int = 0  # among the weights, inputs, outputs, states or saved buffers
    height: int = 1  # of a weight
    edges: bool = False  # has a row per edge
    slots: bool = False  # has a row per sequence, in two copies that waves use in turn
    sequences: bool = False  # has one row per sequence, by slot, which all its steps read or add to
    exact: bool = False  # is held in float32 at least
    lowered: bool = False  # keeps the products' dtype in a mixed job
    optional: bool = False  # kernels accept None for it
    only_for: str = ""  # of an optional temporary: the result without which it is absent
    gaps: bool = False  # some columns may never be written, and count as zero
    sheets: int = 0  # a weight's gradient that stages add up: how many rows of partial sums each program needs


class SizedColumns(NamedTuple):
    buffer: str
    offset: int
    width: int


class SizedProduct(NamedTuple):
    """A product over all rows, outside the loop."""

    result: str
    operand: SizedColumns
    weight: str
    transposed: bool
    groups: int
    skip_leaves: bool


SizedMatrices = tuple[SizedColumns, tuple[int, ...], tuple[int, ...]]  # where in a row, the shape and the strides


class SizedBatchedProduct(NamedTuple):
    """`left @ right` in each row, outside the loop."""

    result: str
    left: SizedMatrices
    right: SizedMatrices


class SizedWeightGradient(NamedTuple):
    result: str
    gradient: SizedColumns
    operand: SizedColumns
    groups: int
    skip_leaves: bool
    left: Literal["numbers", "one", "one_hot"] = "numbers"  # the compiler's `Left`
    own: str = ""  # if it holds an index for each position of a length: the buffer with the sequences' own counts


class SizedSpan(NamedTuple):
    """Columns that a kernel covers in tiles of `BLOCK<number>`. No tile crosses from one group into the next."""

    number: int
    width: int
    groups: int


class SizedSweep(NamedTuple):
    """A loop that covers an extent known only at run time, in tiles of `BLOCK<number>`."""

    number: int
    own: bool  # the extent is a length, and no multiple of one
    values: tuple[tuple[tuple[int, ...], int], ...]  # the shapes of its values at one position, with their counts


class SizedDot(NamedTuple):
    """A product inside a kernel. A tile holds the same columns of each of its `gates`."""

    number: int
    span: SizedSpan
    gates: int  # rounded up to a power of two
    depth: int  # the terms in each sum
    start: int  # it computes columns `start:stop` of the result
    stop: int
    operand: SizedColumns
    weight: str
    transposed: bool
    groups: int
    segments: int  # the equal pieces in which the operand can be passed in registers; 0 if it cannot


@dataclass(frozen=True, eq=False)
class SizedStage:
    """Phases that run as one, with no barrier inside."""

    number: int
    kernel: Kernel
    writes: tuple[str, ...]
    spans: tuple[SizedSpan, ...]
    segments: tuple[int, ...]  # the width of each load and store, as a guide to the registers it needs
    vectors: tuple[int, ...]  # those of them that load weights
    loads: int  # how many loads of rows it has, scalars included
    statements: int
    whole_rows: bool  # it reduces over features, so each span is a single tile
    edges: bool  # its rows are edges
    dots: tuple[SizedDot, ...]
    divisible: bool  # its products allow split-K, between `PARTS<number>` programs
    sums: bool  # it adds to weights' gradients
    blocks: tuple[tuple[int, ...], ...] = ()  # if it has values of several axes: the shapes that a tile has of a row
    split_tiles: int = 0  # if it is split along axes such as heads, into how many. Each span is then a single tile
    sweeps: tuple[SizedSweep, ...] = ()  # loops along lengths; the sizes above count one position of each


SizedPhase = SizedProduct | SizedBatchedProduct | SizedWeightGradient | SizedStage


@dataclass(frozen=True, eq=False)
class SizedProgram:
    name: str
    backward: bool
    constants: Mapping[str, int]  # the cell's sizes, as the kernels name them
    buffers: Mapping[str, SizedBuffer]
    before: tuple[SizedPhase, ...]
    loop: tuple[SizedStage, ...]
    after: tuple[SizedPhase, ...]
    persistent: Kernel  # the whole loop; None if that is empty
    barriers: int  # per wave, when several programs share a row
    further_barriers: int  # those that split-K adds

    @cached_property
    def slotted(self) -> bool:
        """Whether a sequence keeps its place from wave to wave. In a forest, any program may have written a row."""
        return any(buffer.slots for buffer in self.buffers.values())

    def names(self, role: str, position: int) -> list[str]:
        return self._names.get((role, position), [])

    @cached_property
    def _names(self) -> dict[tuple[str, int], list[str]]:
        names: dict[tuple[str, int], list[str]] = {}
        for name, buffer in self.buffers.items():
            names.setdefault((buffer.role, buffer.position), []).append(name)
        return names

"""How a generated module describes its kernels and buffers to the Triton launchers. All sizes are plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Kernel = Any  # a function under `@triton.jit`; the launchers find its arguments by their names


class Buffer(NamedTuple):
    role: str  # a value of the compiler's `Role`
    width: int
    position: int = 0  # among the weights, inputs, outputs, states or saved buffers
    height: int = 1  # of a weight
    edges: bool = False  # has a row per edge
    exact: bool = False  # is held in float32 at least
    optional: bool = False  # kernels accept None for it
    gaps: bool = False  # some columns may never be written, and count as zero


class Columns(NamedTuple):
    buffer: str
    offset: int
    width: int


class Product(NamedTuple):
    """A product over all rows, outside the loop."""

    result: str
    operand: Columns
    weight: str
    transposed: bool
    groups: int
    skip_leaves: bool

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.result, self.operand.buffer, self.weight)


class WeightGradient(NamedTuple):
    result: str
    gradient: Columns
    operand: Columns
    groups: int
    skip_leaves: bool

    @property
    def buffers(self) -> tuple[str, ...]:
        return (self.result, self.gradient.buffer, self.operand.buffer)


class Span(NamedTuple):
    """Columns that a kernel covers in tiles of `BLOCK<number>`. No tile crosses from one group into the next."""

    number: int
    width: int
    groups: int


class Dot(NamedTuple):
    """A product inside a kernel. A tile holds the same columns of each of its `gates`."""

    number: int
    span: Span
    gates: int  # rounded up to a power of two
    depth: int  # the terms in each sum
    start: int  # it computes columns `start:stop` of the result
    stop: int
    weight: str
    transposed: bool
    groups: int


class Stage(NamedTuple):
    """Phases that run as one, with no barrier inside."""

    number: int
    kernel: Kernel
    buffers: tuple[str, ...]
    writes: tuple[str, ...]
    spans: tuple[Span, ...]
    segments: tuple[int, ...]  # the width of each load and store, as a guide to the registers it needs
    whole_rows: bool = False  # it reduces over features, so each span is a single tile
    edges: bool = False  # its rows are edges
    dots: tuple[Dot, ...] = ()
    sums: tuple[Columns, ...] = ()  # weight gradients, for which each program keeps partial sums


Phase = Product | WeightGradient | Stage


class Program(NamedTuple):
    name: str
    backward: bool
    constants: Mapping[str, int]  # the cell's sizes, as the kernels name them
    buffers: Mapping[str, Buffer]
    before: tuple[Phase, ...]
    loop: tuple[Stage, ...]
    after: tuple[Phase, ...]
    persistent: Kernel  # the whole loop; None if that is empty
    barriers: int  # per wave, when several programs share a row

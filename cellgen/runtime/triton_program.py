"""How a generated module describes its kernels and buffers to the Triton launchers. All sizes are plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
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


@dataclass(frozen=True, eq=False)
class Stage:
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

    @cached_property
    def sum_runs(self) -> tuple[Columns, ...]:
        """`sums`, with neighbours joined: usually a whole weight each."""
        runs: list[Columns] = []
        for part in self.sums:
            if runs and (runs[-1].buffer, runs[-1].offset + runs[-1].width) == (part.buffer, part.offset):
                runs[-1] = runs[-1]._replace(width=runs[-1].width + part.width)
            else:
                runs.append(part)
        return tuple(runs)


Phase = Product | WeightGradient | Stage


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    backward: bool
    constants: Mapping[str, int]  # the cell's sizes, as the kernels name them
    buffers: Mapping[str, Buffer]
    before: tuple[Phase, ...]
    loop: tuple[Stage, ...]
    after: tuple[Phase, ...]
    persistent: Kernel  # the whole loop; None if that is empty
    barriers: int  # per wave, when several programs share a row

    def names(self, role: str, position: int) -> list[str]:
        return self._names.get((role, position), [])

    @cached_property
    def _names(self) -> dict[tuple[str, int], list[str]]:
        names: dict[tuple[str, int], list[str]] = {}
        for name, buffer in self.buffers.items():
            names.setdefault((buffer.role, buffer.position), []).append(name)
        return names

    @cached_property
    def steps(self) -> list[tuple[Phase | None, list[str]]]:
        """The phases, with None for the loop, each with the temporary buffers that nothing after it uses."""
        steps: list[tuple[Phase | None, list[str]]] = [(phase, []) for phase in (*self.before, None, *self.after)]
        last_use = {
            name: finished
            for phase, finished in steps
            for part in (self.loop if phase is None else [phase])
            for name in part.buffers
        }
        for name, finished in last_use.items():
            if self.buffers[name].role in ("input", "output_grad", "block", "wave"):
                finished.append(name)
        return steps

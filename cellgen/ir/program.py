"""The program level: buffers, and the phases that read and write them.

A program runs rows in *waves*. The rows of a wave are independent of one another: one step of every sequence that
is still running, or the nodes of a forest whose children are all done. A tree wave also owns the edges from its
nodes to their children.

    for each block of consecutive waves (a back end may take all of them as one block):
        `before` phases, on all rows of the block
        for each wave: `loop` phases, on the rows of the wave
        `after` phases, on all rows of the block

The backward program has the same form and takes the waves from last to first.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from .graph import Location, Space
from .kernel import Load, Statement, Store, walk
from .width import Width


class Role(Enum):
    """Who owns a buffer, and so how its rows are found."""

    WEIGHT = "weight"  # no rows: a vector or a matrix, operand `index` of the signature's weights
    WEIGHT_GRAD = "weight_grad"  # shaped like weight `index`; every write adds, over all rows
    INPUT = "input"  # the caller's rows of input `index`
    INPUT_GRAD = "input_grad"
    OUTPUT = "output"  # the caller's rows of output `index`
    OUTPUT_GRAD = "output_grad"
    SAVED = "saved"  # every row; forward only writes it and backward only reads it
    BLOCK = "block"  # the rows of one block
    WAVE = "wave"  # the rows of one wave; only the loop touches it
    # Passes state `index`, or its gradient, from wave to wave. Only the loop touches it.
    #   sequence: two copies of a row per sequence; a wave reads one and writes the other. Backward, several
    #     carries may hold parts of one state's gradient: the first of them starts as the final state's gradient,
    #     the others as zero, and their sum after the loop is the initial state's gradient.
    #   tree, forward: a row per node, stored by that node and loaded, at the child's row, in a loop over children.
    #   tree, backward: a row per edge, stored in a loop over children and loaded in a loop over parents.
    CARRY = "carry"


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str  # an identifier, unique within a program
    role: Role
    space: Space
    width: Width  # of a row; for a matrix, its columns
    index: int = 0
    height: Width | None = None  # the rows of a matrix
    optional: bool = False  # may be absent in a call: loads then give 0, and stores and products are skipped
    exact: bool = False  # must not be held in less than float32


@dataclass(frozen=True)
class Columns:
    """Adjacent columns of a buffer."""

    buffer: Buffer
    offset: Width
    width: Width


@dataclass(frozen=True)
class Product:
    """`result = operand @ weight.T`, or `operand @ weight` if `transposed`; it fills the whole result buffer.

    The weight is `[out, in // groups]`, as in `nn.Conv1d`: its rows are `groups` diagonal blocks, stacked.
    """

    result: Buffer
    operand: Columns
    weight: Buffer
    transposed: bool
    groups: Width
    skip_leaves: bool  # zeros will do as the result for the first wave of a forest
    sources: tuple[Location, ...]

    @property
    def space(self) -> Space:
        return self.operand.buffer.space

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.operand.buffer, self.weight)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)


@dataclass(frozen=True)
class WeightGradient:
    """`result += gradient.T @ operand`, group by group. It is always among the last phases of `after`."""

    result: Buffer
    gradient: Columns
    operand: Columns
    groups: Width
    skip_leaves: bool  # the first wave of a forest adds nothing
    sources: tuple[Location, ...]

    @property
    def space(self) -> Space:
        return self.gradient.buffer.space

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.gradient.buffer, self.operand.buffer)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Rows:
    """Fused pointwise work and reductions, run once for each step or node. It never loads what it stores."""

    body: tuple[Statement, ...]
    sources: tuple[Location, ...]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(s.buffer for s in walk(self.body) if isinstance(s, Load)))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(s.buffer for s in walk(self.body) if isinstance(s, Store)))


Phase = Product | WeightGradient | Rows


@dataclass(frozen=True)
class Program:
    before: tuple[Phase, ...]
    loop: tuple[Phase, ...]
    after: tuple[Phase, ...]
    carries: tuple[Buffer, ...]  # all of them, by state, even those that no phase touches

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return self.before + self.loop + self.after

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        used = (buffer for phase in self.phases for buffer in phase.reads + phase.writes)
        return tuple(dict.fromkeys((*self.carries, *used)))


@dataclass(frozen=True)
class Programs:
    """Both directions of differentiation. A gradient that no backward phase writes is zero."""

    forward: Program
    backward: Program
    saved: tuple[Buffer, ...]  # shared by the two; `index` is the position here

"""The program level: phases that read and write buffers.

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
from functools import cached_property

from .buffers import Buffer, Owner, Per
from .graph import Location
from .kernel import Contract, Gather, Load, Shape, Split, Statement, Store, walk
from .ops import Left
from .width import Width


@dataclass(frozen=True)
class Columns:
    """Adjacent columns of a buffer."""

    buffer: Buffer
    offset: Width
    width: Width
    own: Buffer | None = None  # if the width is a length, each sequence's count of valid columns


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
    segments: tuple[Width, ...] = ()  # the widths that the loop cuts the result into, such as an LSTM's gates

    @property
    def on_edges(self) -> bool:
        return self.operand.buffer.per is Per.EDGE

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.operand.buffer, self.weight)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)


@dataclass(frozen=True)
class WeightGradient:
    """`result += gradient.T @ operand`, group by group. It is always among the last phases of `after`.

    If the result has a row for each sequence, that row is the flat matrix of the sequence's own steps.
    """

    result: Buffer
    gradient: Columns
    operand: Columns
    groups: Width
    skip_leaves: bool  # the first wave of a forest adds nothing
    sources: tuple[Location, ...]
    left: Left = Left.NUMBERS  # what `gradient` stands for

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.gradient.buffer, self.operand.buffer, *filter(None, (self.gradient.own, self.operand.own)))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices in each row of a buffer."""

    columns: Columns
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class BatchedProduct:
    """`result = left @ right` in each row, outside a GPU's loop. The leading axes broadcast."""

    result: Buffer
    left: Matrices
    right: Matrices
    sources: tuple[Location, ...]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.left.columns.buffer, self.right.columns.buffer)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.result,)


@dataclass(frozen=True)
class Rows:
    """Fused pointwise work and reductions, run once for each step or node. It never loads what it stores."""

    body: tuple[Statement, ...]
    sources: tuple[Location, ...]
    lengths: tuple[tuple[Width, Buffer], ...] = ()  # each length that it iterates over, with the buffer of counts
    splits: tuple[Split, ...] = ()

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        loaded = (s.buffer for s in walk(self.body) if isinstance(s, Load | Gather))
        return tuple(dict.fromkeys((*loaded, *(buffer for _, buffer in self.lengths))))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(s.buffer for s in walk(self.body) if isinstance(s, Store)))


Phase = Product | BatchedProduct | WeightGradient | Rows


@dataclass(frozen=True)
class Tiling:
    """What the runtime needs to choose the tiles of some splits together."""

    splits: tuple[Split, ...]
    rest: Width  # the numbers of the largest value at one entry of each; 0 asks for the smallest tiles
    in_loop: bool


@dataclass(frozen=True)
class Program:
    before: tuple[Phase, ...]
    loop: tuple[Phase, ...]
    after: tuple[Phase, ...]
    carries: tuple[Buffer, ...]  # in the order of the states, including any that no phase touches
    tilings: tuple[Tiling, ...] = ()  # the extents of one may involve the tiles of those before it

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return self.before + self.loop + self.after

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        used = (buffer for phase in self.phases for buffer in phase.reads + phase.writes)
        return tuple(dict.fromkeys((*self.carries, *used)))

    @property
    def slotted(self) -> bool:
        """Whether a row's successor has the same place in the next wave, so that whoever runs one can run both."""
        return all(carry.per is Per.SLOT for carry in self.carries)

    @cached_property
    def multiplies_values(self) -> bool:
        """Whether it has products of two matrices. A step is then long, and has many large values."""
        statements = (s for phase in self.phases if isinstance(phase, Rows) for s in walk(phase.body))
        return any(isinstance(one, Contract | BatchedProduct) for one in (*statements, *self.phases))

    def serves(self, phase: Phase) -> frozenset[Buffer] | None:
        """The optional buffers that a phase's results reach. Without them it is skipped. None if it must always run."""
        return self._served[id(phase)]

    @cached_property
    def _served(self) -> dict[int, frozenset[Buffer] | None]:
        served: dict[int, frozenset[Buffer] | None] = {}
        reach: dict[Buffer, set[Buffer]] = {}
        for phase in reversed(self.phases):
            ends: set[Buffer] = set()
            for buffer in phase.writes:
                ends |= reach.get(buffer, set()) if buffer.owner is Owner.PROGRAM else {buffer}
            for buffer in phase.reads:
                reach.setdefault(buffer, set()).update(ends)
            served[id(phase)] = frozenset(ends) if all(buffer.optional for buffer in ends) else None
        return served


@dataclass(frozen=True)
class Programs:
    """The forward and the backward program. A gradient that no backward phase writes is zero."""

    forward: Program
    backward: Program
    saved: tuple[Buffer, ...]  # shared by the two; `index` is the position here
    replay: Program | None = None  # `forward` without the outputs, if that is worth a program of its own

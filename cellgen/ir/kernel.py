"""The kernel level: what one row does in a fused phase. C and Triton print these same statements.

A variable is a *segment*: a row's value, or adjacent columns of it. The variables of a statement have equally many
axes, and broadcast along those of literal size 1. Conditions are the numbers 0 and 1. Each variable is assigned once,
and one assigned inside a loop is not visible outside it.

Along an axis whose extent is a length, a statement works on the positions that its row has, and on no others.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from .buffers import Buffer
from .types import Ragged, without_ones
from .width import ONE, Width, generated_dim

Shape = tuple[Width, ...]


@dataclass(frozen=True, eq=False)
class Variable:
    name: str  # an identifier, unique within a phase, that ends in `_<number>` and so is no keyword
    shape: Shape

    @property
    def width(self) -> Width:
        return self.shape[-1]

    @property
    def scalar(self) -> bool:
        return not without_ones(self.shape)


@dataclass(frozen=True)
class Constant:
    target: Variable
    value: float | Width  # may be infinite or NaN


@dataclass(frozen=True)
class Load:
    """Reads a segment of a row. The buffer's `per` decides which row: the call's, the step's or the edge's."""

    target: Variable
    buffer: Buffer
    offset: Width
    strides: Shape | None = None  # one for each axis; None for a single axis of adjacent columns

    @property
    def shape(self) -> Shape:
        return self.target.shape


@dataclass(frozen=True)
class Gather:
    """A load that is `index * step` further on, and gives 0 unless `0 <= index < limit`. `limit` may be a length."""

    target: Variable
    buffer: Buffer
    offset: Width
    strides: Shape  # for each axis; some are 0
    index: Variable
    step: Width
    limit: Width

    @property
    def shape(self) -> Shape:
        return self.target.shape


@dataclass(frozen=True)
class View:
    """The same numbers on other axes. Those of size 1 may come and go."""

    target: Variable
    value: Variable
    axes: tuple[int | None, ...]  # for each axis of `target`, the axis of `value`; None for a new one


@dataclass(frozen=True)
class Iota:
    """The column indices `offset`, `offset + 1` and so on."""

    target: Variable
    offset: Width


@dataclass(frozen=True)
class Compute:
    target: Variable
    op: str  # a pointwise one
    args: tuple[Variable, ...]


@dataclass(frozen=True)
class Noise:
    """Uniform numbers in [0, 1) for columns `offset...`, as `runtime.noise.uniform` defines them."""

    target: Variable
    keys: tuple[Variable, Variable]  # scalars that hold integers below 2**24
    salt: int
    offset: Width


@dataclass(frozen=True)
class Reduce:
    """Brings an axis, counted from the end, down to size 1. `max` passes NaN on."""

    target: Variable
    op: Literal["sum", "max"]
    value: Variable
    axis: int


@dataclass(frozen=True)
class Scan:
    """Running sums along the last axis. If that is a tile, they go on from the tile before."""

    target: Variable
    value: Variable
    reverse: bool


@dataclass(frozen=True)
class Contract:
    """`[..., M, K] @ [..., K, N]`, with `depth` for K. Each operand is a view that may broadcast, even along K."""

    target: Variable
    operands: tuple[Variable, Variable]
    axes: tuple[tuple[int | None, ...], ...]  # for each operand, as in `View`
    depth: Width


@dataclass(frozen=True)
class Store:
    """Writes `value`, broadcast to `shape`, or adds it if the buffer says so."""

    buffer: Buffer
    offset: Width
    shape: Shape
    value: Variable
    strides: Shape | None = None

    @property
    def width(self) -> Width:
        return self.shape[-1]


@dataclass(frozen=True, kw_only=True)
class Scatter(Store):
    """A store to both copies of a carry that is `index * step` further on, and is left out unless the index is below
    `limit`. Equal indices have equal values, so their order does not matter."""

    index: Variable
    step: Width
    limit: Width


@dataclass(frozen=True)
class Scattered:
    """Zeros, with each `value` written or added at its `index` along an axis, in order. Only C has this."""

    target: Variable
    index: Variable
    value: Variable
    axis: int
    adds: bool
    shape: Shape  # that `index` and `value` broadcast to


@dataclass(frozen=True)
class Fold:
    """Inside a loop: folds `value` into `target`, which starts at 0 or -inf and is visible after the loop."""

    target: Variable
    op: Literal["sum", "max"]
    value: Variable


@dataclass(frozen=True)
class Tiled:
    """An extent that involves a length, taken a few positions at a time. A back end chooses how many.

    Variables have `tile` as the extent of that axis, and all that has a place along it counts from the tile's start.
    """

    extent: Width
    tile: Width  # a dimension of its own, unique within a phase
    reverse: bool  # the last tile comes first


@dataclass(frozen=True)
class Split:
    """An axis whose entries never meet in a phase, so that threads or programs each take a tile of it.

    Variables have `tile` as the extent of that axis, and offsets have a term for the tile's `place`. A store whose
    offset has none is the same in every tile, and is left to the first. The runtime chooses `tile` from the sizes.
    """

    name: str
    extent: Width
    least: int = 1  # a smaller tile would waste vectors or tensor cores

    @property
    def tile(self) -> Width:
        return generated_dim(f"TILE_{self.name}")

    @property
    def place(self) -> Width:
        return generated_dim(f"place_{self.name}")

    @property
    def count(self) -> Width:
        return (self.extent + self.tile - 1) // self.tile


@dataclass(frozen=True)
class Loop:
    """Runs `body` for each entry of the row along an axis, or for each tile."""

    axis: Ragged | Tiled | Split
    body: tuple[Statement, ...]


Statement = (
    Constant
    | Load
    | Gather
    | View
    | Iota
    | Compute
    | Noise
    | Reduce
    | Scan
    | Contract
    | Store
    | Fold
    | Loop
    | Scattered
)


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)


def shape_of(statement: Statement) -> Shape:
    """The shape that a statement iterates over."""
    assert not isinstance(statement, Loop)
    if isinstance(statement, Store | Scattered):
        return statement.shape
    return statement.value.shape if isinstance(statement, Reduce) else statement.target.shape


def part_of(access: Load | Gather | Store, splits: tuple[Split, ...]) -> Hashable | None:
    """Equal for accesses in which each tile touches the same part of the buffer. None if tiles share numbers."""
    if isinstance(access, Gather) or not access.strides or not all(split.tile in access.shape for split in splits):
        return None
    (split, *others), steps = splits, dict(zip(access.shape, access.strides))
    if not others and steps[split.tile] * split.extent == access.buffer.width:  # each tile has one range of the row
        return split
    return splits, access.offset, tuple(axis for axis in zip(access.shape, access.strides) if axis[0] != ONE)


def used_by(statement: Statement) -> tuple[Variable, ...]:
    """The variables that a statement reads; for a loop, those from outside it."""
    match statement:
        case Compute():
            return statement.args
        case Gather():
            return (statement.index,)
        case Noise():
            return statement.keys
        case Contract():
            return statement.operands
        case Scatter() | Scattered():
            return statement.value, statement.index
        case View() | Reduce() | Scan() | Store() | Fold():
            return (statement.value,)
        case Loop():
            inner = {v for s in statement.body for v in assigned_by(s)}
            return tuple(dict.fromkeys(v for s in statement.body for v in used_by(s) if v not in inner))
    return ()


def assigned_by(statement: Statement) -> tuple[Variable, ...]:
    """The variables that a statement makes visible to those after it."""
    if isinstance(statement, Loop):
        return tuple(s.target for s in statement.body if isinstance(s, Fold))
    return () if isinstance(statement, Store) else (statement.target,)

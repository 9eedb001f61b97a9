"""Memory that a program reads and writes: whose it is, how its rows are found, and how long it lasts."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from .types import EDGE, PARAM, STEP, Outer, Type
from .width import ONE, Width


class Owner(Enum):
    """The kind of tensor that a buffer stands for. `Buffer.index` picks one among a call's tensors of that kind."""

    WEIGHT = "weight"
    INPUT = "input"
    OUTPUT = "output"
    # A carry passes a state, or its gradient, from wave to wave. Only the loop touches it. Backward, several may hold
    # parts of one state's gradient: the first starts as the final state's gradient and the others as zero, and their
    # sum after the loop is the initial state's gradient.
    STATE = "carry"
    SAVED = "saved"  # forward only writes it, and backward only reads it
    PROGRAM = "scratch"


class Per(Enum):
    """What a buffer has a row for. Inside a loop over edges, a buffer by step is read at the edge's other end."""

    CALL = "call"  # one vector or matrix
    SEQUENCE = "sequence"  # all steps of a sequence have the same row. Only fused phases can read it
    SLOT = "slot"  # a place that a sequence keeps in every wave. A state has two copies, used in turn
    STEP = "step"
    EDGE = "edge"

    @staticmethod
    def of(value: Type) -> Per:
        return Per.EDGE if value.ragged else Per.CALL if value.outer is Outer.PARAM else Per.STEP


class Lifetime(Enum):
    CALL = "call"
    BLOCK = "block"
    WAVE = "wave"  # only the loop touches it


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str  # for printers: an identifier, unique within a program
    owner: Owner
    per: Per
    shape: tuple[Width, ...]  # of a row
    index: int = 0
    lifetime: Lifetime = Lifetime.CALL
    gradient: bool = False  # it holds the gradient of what `owner` names
    optional: bool = False  # may be absent in a call: loads then give 0, and stores and products are skipped
    exact: bool = False  # must not be held in less than float32
    of_products: bool = False  # a saved value that autocast would hold in the dtype of the products
    in_place: bool = False  # a carry that a wave reads and writes only at a few indices. Its two copies stay equal
    only_for: Buffer | None = None  # the optional result that this temporary exists for, if there is one

    @property
    def width(self) -> Width:
        return self.shape[-1]

    @property
    def type(self) -> Type:
        """The type of the values that are written to the buffer."""
        return {Per.CALL: PARAM, Per.EDGE: EDGE}.get(self.per, STEP).shaped(*self.shape)

    @property
    def carried(self) -> bool:
        return self.owner is Owner.STATE

    @property
    def adds(self) -> bool:
        """Whether writes add to it, as they must where steps share a row. It then starts at zero."""
        return self.gradient and self.per in (Per.CALL, Per.SEQUENCE)

    @property
    def is_flag(self) -> bool:
        """Whether it is an optional input that says something of each row: a reset or a gradient mask."""
        return (
            self.optional
            and self.owner is Owner.INPUT
            and self.per is Per.STEP
            and self.width == ONE
            and not self.gradient
        )

    @property
    def storage(self) -> str:
        """The buffer's storage class, which tells a runtime where to find it or how much to allocate."""
        if self.owner is Owner.PROGRAM:
            return str(self.lifetime.value)
        return str(self.owner.value) + "_grad" * (self.gradient and not self.carried)

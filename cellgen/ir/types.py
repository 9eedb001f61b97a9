"""The type of a value: how often it changes, and the axes of what one row holds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from .width import ONE, Width


class Outer(IntEnum):
    """What a value has a row for. Work is cheapest at the lowest that can hold it."""

    CONST = 0
    PARAM = 1
    SEQUENCE = 2
    STEP = 3  # a node of a forest is a step


class Ragged(Enum):
    """An axis whose extent differs from row to row. Its entries are edges, and lie in a row of their own each."""

    CHILDREN = "children"
    PARENTS = "parents"  # the same edges from their other end, which only gradients travel


Axis = Width | Ragged


class Type(NamedTuple):
    """Ragged axes come first. The last axis, `width`, stands apart: it is the one that kernels vectorise."""

    outer: Outer
    axes: tuple[Axis, ...]
    width: Width
    indices: bool = False  # it holds whole numbers, which take no gradient and which no buffer may round

    def __str__(self) -> str:
        axes = (axis.value if isinstance(axis, Ragged) else str(axis) for axis in (*self.axes, self.width))
        return f"{self.outer.name.lower()}[{', '.join(axes)}]" + " of indices" * self.indices

    @property
    def ragged(self) -> tuple[Ragged, ...]:
        return tuple(axis for axis in self.axes if isinstance(axis, Ragged))

    @property
    def shape(self) -> tuple[Width, ...]:
        """The axes of fixed extent."""
        return (*(axis for axis in self.axes if isinstance(axis, Width)), self.width)

    @property
    def lengths(self) -> tuple[Width, ...]:
        """The extents of those axes that are lengths."""
        return tuple(extent for extent in self.shape if extent.is_length)

    @property
    def size(self) -> Width:
        """How many numbers a row holds."""
        return size_of(self.shape)

    @property
    def rows(self) -> Type:
        """A single number in the same rows."""
        return Type(self.outer, self.ragged, ONE)

    def shaped(self, *shape: Width) -> Type:
        return Type(self.outer, (*self.ragged, *shape[:-1]), shape[-1], self.indices)

    def resized(self, extent: Width, axis: int = -1) -> Type:
        shape = list(self.shape)
        shape[axis] = extent
        return self.shaped(*shape)


def size_of(shape: Sequence[Width]) -> Width:
    return functools.reduce(operator.mul, shape, ONE)


def strides_of(shape: Sequence[Width]) -> tuple[Width, ...]:
    """The strides of a row in memory, whose last axis is contiguous."""
    return tuple(size_of((*shape[axis + 1 :], ONE)) for axis in range(len(shape)))


def is_matrix(shape: Sequence[Width]) -> bool:
    """Whether its last two axes are both longer than 1, unlike those of a row or a column for each head."""
    return len(without_ones(shape[-2:])) == 2


def without_ones(shape: Sequence[Width]) -> tuple[Width, ...]:
    return tuple(extent for extent in shape if extent != ONE)


CONST, PARAM, SEQUENCE, STEP = (Type(outer, (), ONE) for outer in Outer)
EDGE = Type(Outer.STEP, (Ragged.CHILDREN,), ONE)


def broadcast(types: Iterable[Type]) -> Type:
    """As in torch: from the right, along axes of literal size 1. Of extents that should be equal it takes the first."""
    given = list(dict.fromkeys(types))
    if len(given) == 1:
        return given[0]._replace(indices=False) if given[0].indices else given[0]
    shapes = [one.shape for one in given]
    extents = ([shape[axis] for shape in shapes if len(shape) >= -axis] for axis in range(-max(map(len, shapes)), 0))
    *fixed, width = (next((extent for extent in found if extent != ONE), ONE) for found in extents)
    ragged = dict.fromkeys(axis for one in given for axis in one.ragged)
    return Type(max(one.outer for one in given), (*ragged, *fixed), width)

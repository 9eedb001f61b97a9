"""What a loop runs over: a range, a tensor, the pieces of one, and `reversed`, `zip` and `enumerate` of those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import storage_of

# Gives a rehearsal the item of a column, from the column and its positions from the present step on.
Picker = Callable[["Column", range], Any]


class Column(NamedTuple):
    """One of the sequences that a loop goes through side by side."""

    values: Any  # a range, a tensor with time as its first axis, or a list or a tuple of like tensors
    positions: range

    def items(self, start: int) -> Iterator[Any]:
        values = self.values.unbind(0) if isinstance(self.values, Tensor) else self.values
        return map(values.__getitem__, self.positions[start:])


class Steps(NamedTuple):
    """A loop's items. Each is `build` of one item from each column."""

    columns: tuple[Column, ...]
    build: Callable[[Sequence[Any]], Any]
    length: int

    @staticmethod
    def of(values: Any) -> Steps | None:
        """None for what is not a sequence of steps."""
        if type(values) is Steps:
            return values
        is_tensor = isinstance(values, Tensor) and values.dim() > 0 and values.layout == torch.strided
        if (type(values) is range and abs(values.stop - values.start) < 1 << 31) or is_tensor or _are_pieces(values):
            return Steps((Column(values, range(len(values))),), lambda row: row[0], len(values))
        return None

    @staticmethod
    def zipped(parts: Sequence[Steps]) -> Steps:
        ends, length = [0, *itertools.accumulate(len(part.columns) for part in parts)], min(p.length for p in parts)
        columns = [Column(values, positions[:length]) for part in parts for values, positions in part.columns]

        def build(row: Sequence[Any]) -> tuple[Any, ...]:
            return tuple([part.build(row[start:end]) for part, start, end in zip(parts, ends, ends[1:])])

        return Steps(tuple(columns), build, length)

    def reversed(self) -> Steps:
        return self._replace(columns=tuple([Column(values, positions[::-1]) for values, positions in self.columns]))

    def item(self, step: int) -> Any:
        return self.build([values[positions[step]] for values, positions in self.columns])

    def items(self, start: int) -> Iterator[Any]:
        return map(self.build, zip(*[column.items(start) for column in self.columns]))

    def picked(self, step: int, pick: Picker) -> Any:
        return self.build([pick(column, column.positions[step:]) for column in self.columns])


def are_alike(values: Any) -> bool:
    """Whether it is a list or a tuple of plain tensors that `stack` joins without changing any."""
    if type(values) not in (list, tuple) or not values or any(type(value) is not Tensor for value in values):
        return False
    return len({(one.shape, one.dtype, one.device, one.layout, one.requires_grad) for one in values}) == 1


def _are_pieces(values: Any) -> bool:
    """Whether they came from `unbind` or `split`. Other lists of tensors hold weights, or the states of layers."""
    return (
        type(values) is tuple
        and are_alike(values)
        and values[0].layout == torch.strided
        and storage_of(values[0]) == storage_of(values[-1])
    )

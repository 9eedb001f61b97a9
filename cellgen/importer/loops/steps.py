"""What a loop runs over: a range, a tensor, a list of like tensors, and `reversed`, `zip` and `enumerate` of those."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, nn

from ..capture.isolation import hint, is_fake

# Gives a rehearsal the item of a column, from the column and its positions from the present step on.
Picker = Callable[["Column", range], Any]


class Column(NamedTuple):
    """One of the sequences that a loop goes through side by side."""

    values: Any  # a range, a tensor with time as its first axis, or a list or a tuple of like tensors
    positions: range

    def item(self, step: int) -> Any:
        values, place = self.values, self.positions[step]
        # Torch's rules for a write in place are those for a result of `unbind`.
        return values[place : place + 1].unbind(0)[0] if isinstance(values, Tensor) else values[place]

    def items(self, start: int) -> Iterator[Any]:
        values = self.values.unbind(0) if isinstance(self.values, Tensor) else self.values
        return map(values.__getitem__, self.positions[start:])


class Steps(NamedTuple):
    """A loop's items. Each is `build` of one item from each column."""

    columns: tuple[Column, ...]
    build: Callable[[Sequence[Any]], Any]
    length: int
    # If it goes over a list, which its steps may change: the loop's own iterator, and each list with a copy of it.
    iterator: Iterator[Any] | None = None
    lists: tuple[tuple[list[Any], tuple[Any, ...]], ...] = ()
    free_length: Any = None  # the symbol, if an export leaves the length free. The rest is then for the example

    @staticmethod
    def of(values: Any) -> Steps | None:
        """None for what is not a sequence of steps."""
        if type(values) is Steps:
            return values
        is_tensor = isinstance(values, Tensor) and (is_plain(values) or is_fake(values)) and values.dim() > 0
        if is_tensor and isinstance(length := values.shape[0], SymInt):
            return Steps((Column(values, range(hint(length))),), lambda row: row[0], hint(length), free_length=length)
        if (type(values) is range and abs(values.stop - values.start) < 1 << 31) or is_tensor or are_alike(values):
            steps = Steps((Column(values, range(len(values))),), lambda row: row[0], len(values))
            return (
                steps._replace(iterator=iter(values), lists=((values, tuple(values)),))
                if type(values) is list
                else steps
            )
        return None

    @staticmethod
    def zipped(parts: Sequence[Steps]) -> Steps:
        free = [part.free_length for part in parts]
        if None in free or len({str(length) for length in free}) > 1:
            parts = [part.fixed() for part in parts]
        ends, length = [0, *itertools.accumulate(len(part.columns) for part in parts)], min(p.length for p in parts)
        columns = [Column(values, positions[:length]) for part in parts for values, positions in part.columns]

        def build(row: Sequence[Any]) -> tuple[Any, ...]:
            return tuple([part.build(row[start:end]) for part, start, end in zip(parts, ends, ends[1:])])

        return Steps(
            tuple(columns),
            build,
            length,
            None,
            tuple([pair for part in parts for pair in part.lists]),
            parts[0].free_length,
        )

    def reversed(self) -> Steps:
        return self.fixed()._replace(
            columns=tuple([Column(values, positions[::-1]) for values, positions in self.columns])
        )

    def item(self, step: int) -> Any:
        return self.build([column.item(step) for column in self.columns])

    def fixed(self) -> Steps:
        """The same steps, for an export that is told to hold their number at the example's."""
        return self if self.free_length is None else self._replace(length=int(self.free_length), free_length=None)

    def is_unchanged(self) -> bool:
        return all(len(now) == len(old) and all(map(operator.is_, now, old)) for now, old in self.lists)

    def skip(self, count: int) -> None:
        """Takes the items of fused steps from the iterator, if there is one."""
        for _ in itertools.islice(self.iterator or (), count):
            pass

    def items(self, start: int) -> Iterator[Any]:
        """Those from this step on. The earlier ones must have been taken or skipped."""
        self.fixed()
        return self.iterator or map(self.build, zip(*[column.items(start) for column in self.columns]))

    def picked(self, step: int, pick: Picker) -> Any:
        return self.build([pick(column, column.positions[step:]) for column in self.columns])


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, and of no subclass that may give indexing another meaning."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def are_alike(values: Any) -> bool:
    """Whether it is a list or a tuple of plain tensors that `stack` joins without changing any."""
    if type(values) not in (list, tuple) or not all(type(one) is Tensor and is_plain(one) for one in values):
        return False
    return (
        not any(map(vars, values))
        and len({(one.shape, one.dtype, one.device, one.requires_grad) for one in values}) == 1
    )

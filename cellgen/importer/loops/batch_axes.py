"""Guesses which axis of each tensor of a step is the batch, from the axes that its operations line up.

A wrong guess does no harm: the import proves that the rows never meet, or refuses.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..capture.isolation import hint
from ..capture.replay import TapeCall
from ..capture.tape import Tape
from ..specialize.weights import Slot

Axis = tuple[int, int]  # a slot, and an axis of its tensor

_PRODUCTS = {
    **{"mm": "ik,kj,ij", "addmm": "ik,kj,ij", "bmm": "bik,bkj,bij", "baddbmm": "bik,bkj,bij"},
    **{"mv": "ik,k,i", "addmv": "ik,k,i", "dot": "k,k,"},
}
_RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "diagonal", "unfold", "repeat", "diag_embed")
_MOVES = ("slice", "split", "split_with_sizes", "unsafe_split", "cat", "select", "unbind", "flip", "roll", "stack")


class Batch(NamedTuple):
    size: int
    axes: dict[int, int]  # by slot. A tensor that is not here is shared by all rows


class Guesses(NamedTuple):
    batches: list[Batch]  # the likeliest first
    has_statistics: bool  # whether the step reduces over the first axis of a matrix, which is likely to be its batch


def guess_batches(
    tape: Tape,
    calls: Sequence[TapeCall],
    arguments: Sequence[int],
    results: Sequence[int],
    states: int,
    outside: Sequence[int],
) -> Guesses:
    """The sequences after `calls` hold slots. `arguments` and `results` each end with so many states."""
    found: list[Batch] = []
    for joins_minor in (False, True):
        axes = Axes(tape, joins_minor)
        for call in calls:
            axes.follow(call)
        for old, new in zip(arguments[::-1], results[::-1][:states]):
            axes.broadcast(old, new)
        useful = [batch for batch in axes.batches(arguments, outside) if not batch.axes.keys().isdisjoint(results)]
        found += [batch for batch in useful[:2] if batch not in found]
    reduced = {axes.root(axis) for axis in axes.reduced}
    return Guesses(found, any(tape.tensors[slot].dim() > 1 and axes.root((slot, 0)) in reduced for slot in arguments))


class Axes:
    """Sets of axes that are lined up with one another, as a union-find forest."""

    def __init__(self, tape: Tape, joins_minor: bool) -> None:
        self._tape, self._joins_minor = tape, joins_minor
        self.shapes = [tuple(map(hint, tensor.shape)) for tensor in tape.tensors]
        self._parents: dict[Axis, Axis] = {}
        self.mixed: list[Axis] = []  # those along which an operation cuts, moves or sums
        self.reduced: list[Axis] = []
        self.contracted: list[Axis] = []
        self._ranges: set[int] = set()  # the slots that `arange` has made

    def root(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = self._parents[axis]
        return axis

    def batches(self, arguments: Sequence[int], outside: Sequence[int]) -> list[Batch]:
        members: dict[tuple[Axis, int], dict[int, int]] = {}
        unfit = {(self.root(axis), self._size(axis)) for axis in self.mixed}
        ends = {*arguments, *outside}
        for slot, shape in enumerate(self.shapes):
            for axis, size in enumerate(shape):
                key = self.root((slot, axis)), size
                is_second = members.setdefault(key, {}).setdefault(slot, axis) != axis
                if size < 2 or (slot in ends and is_second) or type(self._tape.tensors[slot]) is nn.Parameter:
                    unfit.add(key)

        def rank(batch: Batch) -> tuple[int, int]:
            places = [batch.axes[slot] for slot in arguments if slot in batch.axes]
            return -len(places), sum(places)

        fit = [Batch(key[1], axes) for key, axes in members.items() if key not in unfit]
        fit = sorted([batch for batch in fit if rank(batch)[0]], key=rank)
        found = []
        for size, axes in fit:
            for other in fit:  # parts of the step that never meet
                axes = axes | other.axes if other.size == size and axes.keys().isdisjoint(other.axes) else axes
            found.append(Batch(size, axes))
        return found

    def follow(self, call: TapeCall) -> None:
        name, reads = call.operator.name.removesuffix("_"), call.reads()
        for result in [slot for slot in call.results if slot is not None]:
            if name == "arange" or (name in ("detach", "alias", "_to_copy") and reads[0] in self._ranges):
                self._ranges.add(result)
            if name.startswith("new_") or not reads:
                continue
            if name in _PRODUCTS:
                self._product(_PRODUCTS[name].split(","), reads, result)
            elif name in _RESHAPES:
                self._reshape(reads[0], result)
            elif name in ("permute", "transpose", "t"):
                order = list(call.args[1] if name == "permute" else range(len(self.shapes[result])))
                if name != "permute" and len(order) > 1:
                    one, other = call.args[1:] or (0, 1)
                    order[one], order[other] = order[other], order[one]
                for axis, source in enumerate(order):
                    self._join((result, axis), (reads[0], source % len(order)))
            elif name in ("embedding", "one_hot"):
                self._line_up(reads[-1], range(len(self.shapes[reads[-1]])), result)
            elif name == "nll_loss_forward" and self.shapes[result]:
                for slot in reads[:2]:
                    self._line_up(slot, [0], result)
            elif name in ("index", "index_put"):
                self._index(call, reads[0], result)
            elif name == "convolution":
                self._line_up(reads[0], [0], result)
                self.mixed += [(reads[0], axis) for axis in range(1, len(self.shapes[reads[0]]))]
            else:
                self._along(call, name, reads, result)

    def broadcast(self, slot: int, result: int, skipped: Collection[int] = ()) -> None:
        extra = len(self.shapes[result]) - len(self.shapes[slot])
        for axis in range(max(0, -extra), len(self.shapes[slot])):
            if axis not in skipped and self._size((slot, axis)) == self._size((result, axis + extra)):
                self._join((slot, axis), (result, axis + extra))

    def _along(self, call: TapeCall, name: str, reads: Sequence[int], result: int) -> None:
        """For a pointwise operation, or one that works along the axes that its `dim` names."""
        dims, shape = list(dims_of(call)), self.shapes[result]
        for slot in reads:
            own = self.shapes[slot]
            if name == "stack":
                self._line_up(slot, range(len(own)), result, dims[0] % len(shape))
                continue
            named = {dim % len(own) for dim in dims} if own else set()
            if not named and (len(shape) < len(own) or name == "roll"):
                named = set(range(len(own)))
            if name == "slice" and own == shape:
                named = set()
            if name == "index_select" and slot != reads[0]:
                self._line_up(slot, range(len(own)), result, first=dims[0] % len(shape))
                continue
            if len(own) - len(named) == len(shape) < len(own):
                self._line_up(slot, [axis for axis in range(len(own)) if axis not in named], result)
            else:
                self.broadcast(slot, result, named)
            if name == "constant_pad_nd":
                named = {axis for axis in range(len(own)) if own[axis] != shape[axis]}
            self.mixed += [(slot, axis) for axis in named]
            self.reduced += [(slot, axis) for axis in named if name not in _MOVES]

    def _product(self, letters: Sequence[str], reads: Sequence[int], result: int) -> None:
        for slot in reads[:-2]:
            self.broadcast(slot, result)
        for slot, own in zip(reads[-2:], letters):
            for axis, letter in enumerate(own):
                if letter in letters[-1]:
                    self._join((slot, axis), (result, letters[-1].index(letter)))
                else:
                    self.mixed.append((slot, axis))
                    self.contracted.append((slot, axis))

    def _reshape(self, slot: int, result: int) -> None:
        """Lines up axes with equally much before them, or after them if they are the minor part of a merged axis."""
        old, new = self.shapes[slot], self.shapes[result]
        for one, size in enumerate(old):
            for other, now in enumerate(new):
                is_major = math.prod(old[:one]) == math.prod(new[:other])
                is_minor = self._joins_minor and math.prod(old[one + 1 :]) == math.prod(new[other + 1 :])
                if min(size, now) > 1 and max(size, now) % min(size, now) == 0 and (is_major or is_minor):
                    self._join((slot, one), (result, other))

    def _index(self, call: TapeCall, source: int, result: int) -> None:
        used = {axis: item.number for axis, item in enumerate(call.args[1]) if type(item) is Slot}
        widest = max(used.values(), key=lambda slot: math.prod(self.shapes[slot]))
        rank, first = len(self.shapes[widest]), min(used) if max(used) - min(used) < len(used) else 0
        for axis, slot in used.items():
            self.broadcast(slot, widest)
            if slot in self._ranges and self.shapes[slot] == (self._size((source, axis)),):
                self._join((slot, 0), (source, axis))
            else:
                self.mixed.append((source, axis))
        if call.operator.name != "index":
            self.broadcast(source, result)
            self._line_up(widest, range(rank), call.reads()[-1], first=first)
            return
        self._line_up(widest, range(rank), result, first=first)
        for place, axis in enumerate(axis for axis in range(len(self.shapes[source])) if axis not in used):
            self._line_up(source, [axis], result, first=place if place < first else place + rank)

    def _line_up(self, slot: int, axes: Sequence[int], result: int, gap: int | None = None, first: int = 0) -> None:
        """Lines these axes up with those of `result` from `first` on, leaving out its axis `gap`."""
        for axis, other in zip(axes, [one for one in range(first, len(self.shapes[result])) if one != gap]):
            if self._size((slot, axis)) == self._size((result, other)):
                self._join((slot, axis), (result, other))

    def _join(self, one: Axis, other: Axis) -> None:
        self._parents[self.root(one)] = self.root(other)

    def _size(self, axis: Axis) -> int:
        return self.shapes[axis[0]][axis[1]]


def dims_of(call: TapeCall) -> Iterator[int]:
    for place, argument in enumerate(call.operator.arguments):
        if argument.name in ("dim", "dims"):
            value: Any = call.args[place] if place < len(call.args) else call.kwargs.get(argument.name)
            value = argument.default_value if value is None else value
            yield from [value] if type(value) is int else value or ()

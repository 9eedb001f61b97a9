"""Lists that a loop collects into: what a rehearsal has in their place, and how the kernels' outputs get into them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...runtime.internals import is_compiling
from ..capture.purity import Disguised
from ..capture.structures import flatten
from ..internals import is_view, unsafe_view, version_of
from .numbers import BRANCHES, Clock, Varying, computed

_READS = (
    "the step reads a list that it also adds to, so each step is another. Only its newest items can be read, as in "
    "outputs[-1]"
)


class GrowingList(Disguised):
    """Stands in for `real`. `stand_in` makes the step's copy of an item, and `refuse` makes an error."""

    def __init__(
        self, real: list[Any], clock: Clock, stand_in: Callable[[Any], Any], refuse: Callable[[str], Exception]
    ) -> None:
        self.real, self.stand_in, self.refuse = real, stand_in, refuse
        self.length = Varying(clock, len(real))  # at the start of the step
        self.added: list[Any] = []
        self.recalled: dict[int, Any] = {}  # stand-ins for items of earlier steps, by their distance from the end
        self.as_recalled: dict[int, Any] = {}  # their leaves and structures, before the step could change them
        self.is_at_front = False

    def append(self, item: Any) -> None:
        if self.is_at_front:
            self._read()
        self.added.append(item)

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def insert(self, index: Any, item: Any) -> None:
        if index != 0 or ((self.recalled or self.added) and not self.is_at_front):
            self._read()
        self.is_at_front = True
        self.added.append(item)

    def __iadd__(self, items: Any) -> GrowingList:  # type: ignore[misc]
        self.extend(items)
        return self

    def __getitem__(self, index: Any) -> Any:
        if type(index) is Varying and not self.is_at_front:
            index = computed(_from_end, index, computed(operator.add, self.length, len(self.added))).fixed()
        elif type(index) is int and index >= 0 and (self.is_at_front or not (self.recalled or self.added)):
            self.is_at_front, index = True, -1 - index  # a list that grows there has its newest item first
        elif self.is_at_front:
            self._read()
        if type(index) is not int or index >= 0:
            self._read()
        distance = -index - len(self.added)
        if distance > len(self.real):
            self.length.fixed()
            raise IndexError("list index out of range")
        return self.added[index] if distance <= 0 else self.recall(distance)

    def recall(self, distance: int) -> Any:
        if distance not in self.recalled:
            self.recalled[distance] = self.stand_in(self.real[distance - 1 if self.is_at_front else -distance])
            self.as_recalled[distance] = flatten(self.recalled[distance])
        return self.recalled[distance]

    def __bool__(self) -> bool:
        return bool(self.added or self.length.clock.guard(computed(bool, self.length), BRANCHES))

    def __len__(self) -> int:
        return int(self.length.clock.guard(self.length, _READS)) + len(self.added)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return list

    def _read(self, *_: Any) -> NoReturn:
        raise self.refuse(_READS)

    pop = remove = clear = sort = reverse = copy = index = count = _read
    __iter__ = __reversed__ = __contains__ = __setitem__ = __delitem__ = __repr__ = _read
    __add__ = __radd__ = __mul__ = __rmul__ = __imul__ = __eq__ = __ne__ = __lt__ = __gt__ = _read
    __hash__ = None  # type: ignore[assignment]


class Block:
    """Many items of a list as one tensor, with time first. It stays whole in a list that is only stacked or joined."""

    def __init__(self, values: Tensor, last: Tensor | None = None, constant_steps: Sequence[int] = ()) -> None:
        self.values, self.is_shared, self._constant_steps = values, False, constant_steps
        self.last = last  # the last item, if a variable holds it too, through which it may be changed in place
        self._version = None if last is None or last.is_inference() else version_of(last)

    def whole(self) -> Tensor:
        if self.last is None or (self._version is not None and version_of(self.last) == self._version):
            return self.values
        return torch.cat((self.values[:-1], self.last[None]))

    def items(self) -> list[Tensor]:
        """Tensors of their own, as the loop makes. Views of one tensor could not be changed in place."""
        items = list(torch.ops.aten.unbind_copy(self.values))
        for step in self._constant_steps:
            items[step] = items[step].detach()
        return items if self.last is None else [*items[:-1], self.last]


def joined(function: Any, items: Sequence[Any], dim: Any = 0, is_last_use: bool = True) -> Any:
    """`function(items, dim)` for `torch.stack` or `torch.cat`, where `items` may hold blocks."""
    blocks = [item.values for item in items if type(item) is Block]
    if not blocks:
        return function(items, dim)
    shape, stacks = blocks[0].shape[1:], function is torch.stack
    rank = len(shape) + stacks
    parts = [
        item.whole() if isinstance(item, Block) else item[None] for item in items if isinstance(item, Tensor | Block)
    ]
    is_regular = len(parts) == len(items) and all(part.shape[1:] == shape for part in parts)
    if not is_regular or type(dim) is not int or not -rank <= dim < rank:
        return function(expanded(items), dim)
    dim %= rank
    parts = [part.movedim(0, dim) for part in parts]
    if is_compiling():  # where a question about strides would fix the sizes
        result = torch.cat(parts, dim)
        return result if stacks else result.flatten(dim, dim + 1)
    if len(parts) > 1:
        result = torch.cat(parts, dim).contiguous()
    elif is_last_use and not items[0].is_shared and parts[0].is_contiguous():
        result = parts[0]
    else:
        result = parts[0].clone(memory_format=torch.contiguous_format)
    shape = result.shape if stacks else result.flatten(dim, dim + 1).shape
    return unsafe_view(result, shape) if is_view(result) or not stacks else result


def expanded(items: Sequence[Any]) -> list[Any]:
    return [one for item in items for one in (item.items() if type(item) is Block else (item,))]


def _from_end(index: int, length: int) -> int:
    return operator.index(index) - (length if index >= 0 else 0)

"""The torch functions that a step called. Two traces with one outline are one step, whatever operators torch chose."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import function_modes_bypassed

# Their integers are sizes, not axes.
_SHAPING = frozenset(("view", "reshape", "expand", "repeat", "unsqueeze", "new_zeros", "new_ones", "new_full"))
_SETTINGS = (bool, str, type(None), torch.dtype)


class FunctionUse(NamedTuple):
    name: str
    operands: tuple[Any, ...]  # where each tensor came from, and the settings
    integers: list[int]  # none if it took a number to compute with, which may be one of them
    from_front: list[int]  # the rank of each tensor, if an integer may be an axis that counts from its front
    shapes: list[Sequence[int]]  # of the results


class Outline:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.uses: list[FunctionUse] = []
        self._origins: dict[int, tuple[Any, Tensor]] = {}  # by id, with the tensor, which keeps that unique
        self._outside = itertools.count()
        for tensor in inputs:
            self.origin(tensor)

    def note(self, name: str, arguments: Sequence[Any], result: Any, took_numbers: bool) -> None:
        leaves = list(_leaves(arguments))
        results = [one for one in _leaves([result]) if isinstance(one, Tensor)]
        if name == "contiguous":  # whether it gives a new tensor depends on the layout
            self._origins[id(result)] = self.origin(leaves[0]), result
            return
        tensors, integers = [one for one in leaves if isinstance(one, Tensor)], [n for n in leaves if type(n) is int]
        operands = [self.origin(one) if isinstance(one, Tensor) else one for one in leaves if _is_operand(one)]
        with function_modes_bypassed():
            has_axis = name not in _SHAPING and any(number >= 0 for number in integers)
            ranks, shapes = [one.dim() for one in tensors if has_axis], [one.shape for one in results]
        self.uses.append(FunctionUse(name, tuple(operands), [] if took_numbers else integers, ranks, list(shapes)))
        self._origins.update({id(one): ((len(self.uses), place), one) for place, one in enumerate(results)})

    def sizes_like(self, usual: Outline) -> list[int] | None:
        """Its integers and the sizes of its results, in the order of `usual`'s. None if it is another step.

        A `squeeze` may have dropped a batch of 1 from the front, to which broadcasting and negative axes are blind.
        """
        found: list[int] = []
        for own, other in zip(self.uses, usual.uses):
            counts = [(len(use.integers), len(use.shapes)) for use in (own, other)]
            if own[:2] != other[:2] or own.from_front != other.from_front or counts[0] != counts[1]:
                return None
            found += own.integers
            for shape, like in zip(own.shapes, other.shapes):
                if len(shape) > len(like):
                    return None
                found += [*[1] * (len(like) - len(shape)), *shape]
        return found if len(self.uses) == len(usual.uses) else None

    def origin(self, tensor: Tensor) -> Any:
        """The use that made it, or else its place among the tensors that came from outside."""
        if id(tensor) not in self._origins:
            self._origins[id(tensor)] = next(self._outside), tensor
        return self._origins[id(tensor)][0]


def _is_operand(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value) in _SETTINGS


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is slice:
            yield from (value.start, value.stop, value.step)
        elif issubclass(type(value), tuple | list):
            yield from _leaves(value)
        else:
            yield value

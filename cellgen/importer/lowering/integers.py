"""Gives a step's integers the meaning of their dtypes, although the cell holds them as floats.

Types of up to 32 bits wrap round as torch's do. The others are watched, as `frontend.tracing.integers` describes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...frontend.context import LARGEST_INDEX
from ...frontend.language.functions import fmod
from ...frontend.language.value import Value
from ...frontend.tracing import integers
from ...frontend.tracing.integers import ANY, Range
from ...ir.graph import Node
from .casts import COMPARISONS, is_integer
from .refusals import unfusable
from .rows import IndexMap, RowTensors

aten = torch.ops.aten

_MOST_FACTORS = 8
_DIVISIONS = ("remainder", "fmod", "floor_divide", "div")
_OF_EACH = (*_DIVISIONS, "add", "sub", "rsub", "mul", "neg", "abs", "addcmul", "pow", "prod", "cumprod")
# In these a partial sum may be larger than the whole. Each has the place of its index argument, or -1.
_SUMS = {**dict.fromkeys(("sum", "cumsum", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution"), -1)}
_SUMS |= {"index_add": 2, "scatter_add": 2}


class Integers:
    def __init__(self, rows: RowTensors) -> None:
        self._rows = rows
        self._ranges = rows.trace.ranges
        self.is_used = False  # whether any that are not indices take part

    def follow(
        self, name: str, rule: functools.partial[Any], args: Sequence[Any], operands: Sequence[Any], result: torch.dtype
    ) -> Any:
        """`rule(*operands)`, made exact. `args` are the tensors and numbers that `operands` stand for."""
        if name in COMPARISONS:
            wholes = self._wholes(args, operands)
            # Rounding keeps an integer's order against a small one, such as a position, but not against a large one.
            if len(wholes) == 2 and all(self._largest(*whole) > LARGEST_INDEX for whole in wholes):
                self._watch_operands(args, operands)
        elif name in ("argmax", "argmin", "max", "min", "sort"):
            self._watch_operands(args[:1], operands)
        if result.is_floating_point or not (name in _OF_EACH or name in _SUMS):
            return rule(*operands)
        sources = {arg.dtype for place, arg in enumerate(args) if isinstance(arg, Tensor) and place != _SUMS.get(name)}
        if any(dtype.is_floating_point for dtype in sources) or (result == torch.bool and sources != {result}):
            raise unfusable(f"{name} with dtype={result} cannot be fused. Leave dtype= out, and convert its result")
        if result == torch.bool:
            total = rule(*operands)
            return total if name in ("mul", "prod") else self._rows.pointwise(lambda v: v != 0, total)
        if name == "div" and rule.keywords["rounding_mode"] == "trunc":  # a quotient of floats could round up
            rule = functools.partial(self._rows.pointwise, lambda a, b: (a - fmod(a, b)) // b)
        index_map = self._power(*operands) if name == "pow" else rule(*operands)
        self._watch_operands(args if name in _OF_EACH[:-2] else args[:1], operands)
        if name in _SUMS:
            sizes = [one if place == _SUMS[name] else self._size(one) for place, one in enumerate(operands)]
            self.watch(rule(*sizes))
        if name in ("mul", "neg", "addcmul", "prod", "cumprod", *_DIVISIONS):
            index_map = self._rows.pointwise(lambda v: v + 0.0, index_map)  # no integer is -0.0
        # A term that is scaled first may be as large as the other term and the sum together.
        self.watch(index_map, margin=2 if rule.keywords or len(args) > 2 else 1)
        return self.wrapped(index_map, result)

    def wrapped(self, index_map: IndexMap, dtype: torch.dtype) -> IndexMap:
        """Whole numbers, wrapped round into the range of that integer type."""
        if dtype == torch.int64:
            return index_map
        (least, most), period = _range_of(dtype), 2.0 ** (8 * dtype.itemsize)

        def wrap(v: Value) -> Value:
            low, high = self._range(v._node)
            if least <= low and high <= most:
                return v
            self._note(v._node, 2)
            turns = v._node * (1 / period)
            result = v._node - (turns + 0.5 if least else turns).map("floor") * period
            self._ranges[result] = least, most
            return Value(result)

        return self._rows.pointwise(wrap, index_map)

    def watch(self, operand: IndexMap | Tensor, dtype: torch.dtype | None = None, margin: int = 1) -> None:
        """Notes that these integers must be exact. With `dtype`, they are known to lie in its range."""
        self._note(self._node(operand, dtype), margin)

    def _note(self, node: Node, margin: int) -> None:
        if not node.type.indices:
            integers.watch(self._rows.trace, node, margin)

    def _node(self, operand: IndexMap | Tensor, dtype: torch.dtype | None) -> Node:
        """The operand's node. Its range is narrowed to that of `dtype`, or of its numbers if they are constant."""
        found: list[Node] = []

        def keep(v: Value) -> Value:
            found.append(v._node)
            return v

        self._rows.pointwise(keep, operand)
        if not found:  # it has no elements
            return self._rows.trace.graph.value(0)
        (low, high), (least, most) = self._range(found[0]), ANY if dtype is None else _range_of(dtype)
        if isinstance(operand, Tensor) and not self._rows.recorder.is_variable(operand):
            least, most = int(operand.min()), int(operand.max())
        self._ranges[found[0]] = max(low, least), min(high, most)
        self.is_used |= not found[0].type.indices and found[0].op != "const" and dtype != torch.bool
        return found[0]

    def _largest(self, operand: IndexMap | Tensor, dtype: torch.dtype | None) -> float:
        return max(map(abs, self._range(self._node(operand, dtype))))

    def _wholes(self, args: Sequence[Any], operands: Sequence[Any]) -> list[tuple[Any, torch.dtype | None]]:
        """The operands that are integers or bools, each with its dtype."""
        found: list[tuple[Any, torch.dtype | None]] = []
        for arg, operand in zip(args, operands):
            if isinstance(arg, Tensor) and not arg.is_floating_point():
                found.append((operand, arg.dtype))
            elif isinstance(arg, int):  # a tensor, if it changes between calls
                found.append((self._rows.filled(operand, ()), None))
        return found

    def _watch_operands(self, args: Sequence[Any], operands: Sequence[Any]) -> None:
        for operand, dtype in self._wholes(args, operands):
            self.watch(operand, dtype)

    def _size(self, operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return operand if operand.dtype == torch.bool else self._rows.recorder.run(aten.abs.default, operand)
        if not isinstance(operand, IndexMap):
            return operand
        return self._rows.pointwise(lambda v: v if self._range(v._node)[0] >= 0 else abs(v), operand)

    def _power(self, base: Any, exponent: Any) -> IndexMap:
        if type(exponent) is not int or not 0 < exponent <= _MOST_FACTORS:
            raise unfusable(
                f"a power of integers is fused only with a fixed exponent from 1 to {_MOST_FACTORS}. "
                "Convert the base with .float()"
            )
        return self._rows.pointwise(lambda v: functools.reduce(operator.mul, [v] * exponent), base)

    def _range(self, value: Node) -> Range:
        return integers.range_of(self._rows.trace, value)


def _range_of(dtype: torch.dtype) -> Range:
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_integer(dtype) else (0, 1)

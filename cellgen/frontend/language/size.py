"""Widths as the user writes them: `4 * H`, `Dim("proj_size")`, `v.width`."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, overload

from ...ir.width import ONE, Floor, Width
from ..context import OPERATIONS, Trace, active, error

if TYPE_CHECKING:
    from .value import Value


class Size:
    """A width whose value is not known until a layer is built. With anything but integers it acts as a number."""

    def __init__(self, width: Width, dims: tuple[Dim, ...] = ()) -> None:
        self._width, self._dims = width, dims

    def __repr__(self) -> str:
        return repr(self._width)

    def __hash__(self) -> int:
        return id(self)

    def _combine(self, other: Any, op: Callable[[Any, Any], Any], swap: bool = False) -> Any:
        if isinstance(other, numbers.Integral):
            other = Size(Width.of(int(other)))
        if isinstance(other, Size) and op in (operator.add, operator.sub, operator.mul, operator.floordiv):
            left, right = (other, self) if swap else (self, other)
            if op is operator.floordiv and right._width.number == 0:
                raise error("a width is divided by zero")
            return Size(op(left._width, right._width), self._dims + other._dims)
        if not swap and not isinstance(other, Size | numbers.Number):
            return NotImplemented  # the value's reflected operator knows that a width is whole
        return op(other, size_value(self)) if swap else op(size_value(self), other)

    @overload
    def __add__(self, other: Size | int) -> Size: ...
    @overload
    def __add__(self, other: Value | float) -> Value | Size: ...
    def __add__(self, other: Any) -> Any:
        return self._combine(other, operator.add)

    @overload
    def __sub__(self, other: Size | int) -> Size: ...
    @overload
    def __sub__(self, other: Value | float) -> Value | Size: ...
    def __sub__(self, other: Any) -> Any:
        return self._combine(other, operator.sub)

    @overload
    def __mul__(self, other: Size | int) -> Size: ...
    @overload
    def __mul__(self, other: Value) -> Value: ...
    @overload
    def __mul__(self, other: float) -> Value | Size: ...
    def __mul__(self, other: Any) -> Any:
        return self._combine(other, operator.mul)

    def __radd__(self, other: float) -> Size:
        return self._combine(other, operator.add, swap=True)  # type: ignore[no-any-return]

    def __rsub__(self, other: float) -> Size:
        return self._combine(other, operator.sub, swap=True)  # type: ignore[no-any-return]

    def __rmul__(self, other: float) -> Size:
        return self._combine(other, operator.mul, swap=True)  # type: ignore[no-any-return]

    def __floordiv__(self, other: Size | int) -> Size:
        return self._combine(other, operator.floordiv)  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: int) -> Size:
        return self._combine(other, operator.floordiv, swap=True)  # type: ignore[no-any-return]

    def __neg__(self) -> Size:
        return self * -1

    def __truediv__(self, other: Value | Size | float) -> Value:
        return size_value(self) / other

    def __rtruediv__(self, other: float) -> Value:
        return other / size_value(self)

    def __pow__(self, other: Value | Size | float) -> Value:
        return size_value(self) ** other

    def __rpow__(self, other: float) -> Value:
        return other ** size_value(self)

    def __eq__(self, other: object) -> bool:
        # `typing` compares the metadata of annotations, outside any trace.
        if active.get() is None or self is other or not isinstance(other, Size | numbers.Number):
            return self is other
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise error(
            f"the width {self} has no value while the cell is traced, so it cannot be counted, compared or passed to "
            "math. Use cellgen's sqrt and arithmetic on it, or take the number as a keyword-only option"
        )

    __bool__ = __int__ = __float__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = _refuse


class Dim(Size):
    """A width that the constructor's keyword `name` sets; without a `default` that keyword is required."""

    def __init__(self, name: str, default: Size | int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise error(f"a Dim is named by a keyword of the constructor, and {name!r} is not an identifier")
        super().__init__(Width.of(name), (self,))
        self.name, self.default = name, default


class Length(Size):
    """An axis whose size each call reads from its tensors. `<name>_lengths` or `<name>_mask` gives each sequence's."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise error(f"a Length's name starts keywords of the call, and {name!r} is not an identifier")
        super().__init__(Width.of_length(name))
        self.name = name


D = Dim("input_size")
H = Dim("hidden_size")


def size_value(size: Size) -> Value:
    value: Value = OPERATIONS["size_value"](size)
    return value


def declare(trace: Trace, size: object, what: str) -> Width:
    """The width that `size` stands for, once the trace knows its dimensions."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        return Width.of(int(size))
    if not isinstance(size, Size):
        raise error(f"{what} must be an integer or a width such as 4 * H, not {size!r}. Divide widths with //")
    _check_lengths(trace, size._width)
    for dim in size._dims:
        if dim.name not in ("input_size", "hidden_size"):
            if isinstance(dim.default, Size) and dim.default._width.lengths:
                raise error(f"the default of {dim.name} is fixed when the layer is built, so it cannot use a Length")
            default = None if dim.default is None else declare(trace, dim.default, f"the default of {dim.name}")
            if trace.dims.setdefault(dim.name, default) != default and default is not None:
                raise error(f"the Dim {dim.name!r} has two different defaults. Define it once and use that object")
    return size._width


def _check_lengths(trace: Trace, width: Width) -> None:
    for name in width.lengths:
        if name not in trace.lengths:
            raise error(
                f"no argument or state has the Length {name!r} as an axis, so a call cannot read its size. "
                "Put it in an annotation, as in Annotated[Static, (S, H)]"
            )
    floors = (factor for monomial, _ in width.terms for factor in monomial if isinstance(factor, Floor))
    if any(side.lengths for floor in floors for side in floor):
        raise error(f"a Length cannot be in a division with //, as in {width}. As a number it takes /")


def positive(trace: Trace, size: object, what: str) -> Width:
    """A width that is fixed when the layer is built."""
    width = declare(trace, size, what)
    if width.lengths:
        raise error(f"{what} is fixed when the layer is built, so it cannot use the Length {width.lengths[0]}")
    trace.require_at_least(width, ONE, f"{what} must be at least 1")
    return width


def extent_of(trace: Trace, size: object, what: str) -> Width:
    """The extent of an axis: such a width, or a length."""
    width = declare(trace, size, what)
    if width.lengths and not width.is_length:
        raise error(f"{what} is {width}, but a Length is always an axis of its own. Give the rest another axis")
    return width if width.is_length else positive(trace, size, what)

"""`Value`: what one row of the batch holds in a trace, with its operators and methods."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import torch

from ...ir.graph import Node
from ...ir.types import broadcast
from ..context import LARGEST_INDEX, OPERATIONS, Trace, current, error, operation
from .axes import Dims, Shape, axes_of, check_broadcast, is_matrix, shown
from .size import Size, declare

Like: TypeAlias = "Value | Size | float"

COMPARISONS = ("lt", "le", "eq", "ne")


def as_node(trace: Trace, value: object) -> Node:
    if isinstance(value, Value):
        if value._node.graph is not trace.graph:
            raise error("this value was kept from an earlier trace. Compute it inside the cell's function")
        return value._node
    if isinstance(value, Size):
        return trace.graph.value(declare(trace, value, "a width"))
    if isinstance(value, numbers.Real):
        return trace.graph.value(float(value))
    if isinstance(value, torch.Tensor):
        raise error(
            "a torch tensor cannot enter a cell. Declare it with param or buffer, or pass it as an Input. "
            "For an identity matrix use cellgen's eye. "
            "In place of a torch module use linear or layer_norm, or import the whole step with from_module"
        )
    if isinstance(value, tuple | list):
        raise error(f"expected one value, not a {type(value).__name__} of {len(value)}. Unpack it, or use concat")
    raise error(f"expected a value or a number, not {type(value).__name__}")


def as_numbers(trace: Trace, value: object) -> Node:
    """As `as_node`, but indices become plain numbers, so that a result made from them is not typed as indices."""
    return numbers_of(as_node(trace, value))


def numbers_of(node: Node) -> Node:
    return node + 0 if node.type.indices else node


def as_index(trace: Trace, value: object) -> Node | None:
    """The node of a value that holds indices, of an integer or of a fixed width. None for anything else."""
    node = as_node(trace, value)
    is_whole = isinstance(value, numbers.Integral | Size) and not isinstance(value, bool) and node.op == "const"
    if is_whole and isinstance(number := node.attrs["value"], float) and abs(number) > LARGEST_INDEX:
        raise error(f"an index is less than 2**24, and {value} is not")
    return node if node.type.indices else node.map("as_indices") if is_whole else None


def as_value(value: object) -> Value:
    return Value(as_node(current(), value))


@operation
def size_value(size: Size) -> Value:
    """A width as a number."""
    return as_value(size)


def pointwise(op: str, *values: object, what: str | None = None) -> Value:
    trace = current()
    nodes = [as_node(trace, value) for value in values]
    check_broadcast(trace, [node.shape for node in nodes], what or op)
    return Value(trace.graph.apply(op, *nodes))


def arithmetic(op: str, *values: object, what: str) -> Value:
    """Among indices, integers, widths and conditions the result is an index, if one of them is."""
    trace, result = current(), pointwise(op, *values, what=what)
    nodes = [as_node(trace, value) for value in values]
    if trace.is_imported or not any(node.type.indices for node in nodes):  # an imported step has dtypes to go by
        return result
    for value, node in zip(values, nodes):
        if not (isinstance(value, numbers.Integral | Size) or node.type.indices or is_condition(node)):
            return result
    return Value(whole(result._node))


def whole(node: Node) -> Node:
    """Whole numbers as indices. Adding 0 removes the sign of -0, which no integer has."""
    return (node if node.op in ("add", "sub") else node + 0).map("as_indices")


def is_condition(node: Node) -> bool:
    return node.op in COMPARISONS or (node.op in ("mul", "maximum") and all(a.op in COMPARISONS for a in node.args))


def select(cond: object, a: object, b: object) -> Value:
    """A `where` that gives plain numbers."""
    return pointwise("where", cond, *(Value(as_numbers(current(), choice)) for choice in (a, b)))


def with_gradient(value: Node, wrt: Node, grad: Node) -> Node:
    """`value`, whose gradient is multiplied by `grad` and goes to `wrt` alone."""
    graph, whole = value.graph, broadcast(node.type for node in (value, wrt, grad))
    in_rows = [graph.move(node, whole) for node in (value, wrt, grad)]
    return graph.add("custom_grad", *(graph.align(node, whole) for node in in_rows))


def _inverse_root(v: Value) -> Value:
    """`v ** -0.5`. In torch it is `rsqrt`, but its slope is a power, which ignores the sign of 0 and of infinity."""
    node = as_numbers(current(), v)
    root = node.map("rsqrt")
    slope = node.map("eq", -math.inf).select(0, (root * root * root).map("abs") * -0.5)
    return Value(with_gradient(root, node, slope))


def _operator(op: str, symbol: str, swap: bool = False) -> Callable[[Value, Like], Value]:
    def method(self: Value, other: Like) -> Value:
        apply = arithmetic if symbol in ("+", "-", "*", "%", "//") else pointwise
        return apply(op, *((other, self) if swap else (self, other)), what=f"`{symbol}`")

    return method


def _run(name: str, *args: object) -> Value:
    result: Value = OPERATIONS[name](*args)
    return result


class Value:
    """A small tensor for each step or node, often a row of features, or an expression of parameters."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def __repr__(self) -> str:
        shape = self._node.shape
        return f"Value(width={shape[0]})" if len(shape) == 1 else f"Value(shape={shown(shape)})"

    def __hash__(self) -> int:
        return id(self)

    @property
    def width(self) -> Size:
        return Size(self._node.width)

    @property
    def shape(self) -> tuple[Size, ...]:
        """Without a batch or time axis."""
        return tuple(map(Size, self._node.shape))

    __add__, __radd__ = _operator("add", "+"), _operator("add", "+", swap=True)
    __sub__, __rsub__ = _operator("sub", "-"), _operator("sub", "-", swap=True)
    __mul__, __rmul__ = _operator("mul", "*"), _operator("mul", "*", swap=True)
    __truediv__, __rtruediv__ = _operator("div", "/"), _operator("div", "/", swap=True)
    __mod__, __rmod__ = _operator("remainder", "%"), _operator("remainder", "%", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide", "//"), _operator("floor_divide", "//", swap=True)
    __lt__, __gt__ = _operator("lt", "<"), _operator("lt", ">", swap=True)
    __le__, __ge__ = _operator("le", "<="), _operator("le", ">=", swap=True)
    __eq__, __ne__ = _operator("eq", "=="), _operator("ne", "!=")  # type: ignore[assignment]
    __rpow__ = _operator("pow", "**", swap=True)

    def __pow__(self, other: Like) -> Value:
        shortcuts: dict[float, Callable[[], Value]] = {
            1: lambda: self,
            2: lambda: pointwise("mul", self, self),
            3: lambda: pointwise("mul", self**2, self),
            -1: lambda: 1 / self,
            0.5: lambda: pointwise("sqrt", self),
            -0.5: lambda: _inverse_root(self),
        }
        if isinstance(other, int | float) and other in shortcuts:
            return shortcuts[other]()
        return pointwise("pow", self, other, what="`**`")

    def __neg__(self) -> Value:
        return arithmetic("neg", self, what="`-`")

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return pointwise("abs", self)

    def __round__(self) -> Value:
        return pointwise("round", self)

    def __and__(self, other: Like) -> Value:
        return pointwise("mul", self != 0, as_value(other) != 0, what="`&`")

    def __or__(self, other: Like) -> Value:
        return pointwise("maximum", self != 0, as_value(other) != 0, what="`|`")

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        return self == 0

    def __matmul__(self, other: Value) -> Value:
        return _run("matmul", self, other)

    @property
    def T(self) -> Value:
        if not is_matrix(self._node) and len(self._node.shape) > 1:
            raise error(
                f"only a parameter matrix has .T. To swap the last two axes of {shown(self._node.shape)} use .mT"
            )
        return self.mT

    @property
    def mT(self) -> Value:
        if len(self._node.shape) == 1:
            raise error("only a matrix has a transpose, and this value is a row of features")
        return self.transpose(-2, -1)

    def sum(self, dim: Dims | None = None, keepdim: bool | None = None) -> Value:
        return _run("reduction", "sum", self, dim, keepdim)

    def mean(self, dim: Dims | None = None, keepdim: bool | None = None) -> Value:
        return _run("reduction", "mean", self, dim, keepdim)

    def amax(self, dim: Dims | None = None, keepdim: bool | None = None) -> Value:
        return _run("reduction", "amax", self, dim, keepdim)

    def var(
        self, dim: Dims | None = None, *, correction: float = 1, keepdim: bool | None = None, unbiased: bool = True
    ) -> Value:
        return _run("reduction", "var", self, dim, keepdim, correction if unbiased else 0)

    def std(
        self, dim: Dims | None = None, *, correction: float = 1, keepdim: bool | None = None, unbiased: bool = True
    ) -> Value:
        return _run("reduction", "std", self, dim, keepdim, correction if unbiased else 0)

    def logsumexp(self, dim: Dims | None = None, keepdim: bool = False) -> Value:
        return _run("logsumexp", self, dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Value:
        return _run("argmax", self, axes_of(self._node, None, "argmax")[0] if dim is None else dim, keepdim)

    def long(self) -> Value:
        """Rounds towards 0, and gives an index."""
        node = as_node(current(), self)
        return self if node.type.indices else Value(whole(node if is_condition(node) else node.map("trunc")))

    def gather(self, dim: int, index: Value | Size | int) -> Value:
        return _run("gather", self, dim, index)

    def scatter(self, dim: int, index: Value | Size | int, source: Like) -> Value:
        return _run("scatter", self, dim, index, source)

    def scatter_add(self, dim: int, index: Value | Size | int, source: Like) -> Value:
        return _run("scatter_add", self, dim, index, source)

    def cumsum(self, dim: int = -1) -> Value:
        return _run("cumsum", self, dim)

    def view(self, *shape: Shape) -> Value:
        return _run("view", self, *shape)

    reshape = view

    def flatten(self, start_dim: int | None = None, end_dim: int = -1) -> Value:
        return _run("flatten", self, start_dim, end_dim)

    def unflatten(self, dim: int, sizes: Shape) -> Value:
        return _run("unflatten", self, dim, sizes)

    def squeeze(self, dim: Dims | None = None) -> Value:
        return _run("squeeze", self, dim)

    def unsqueeze(self, dim: int) -> Value:
        return _run("unsqueeze", self, dim)

    def transpose(self, dim0: int, dim1: int) -> Value:
        return _run("transpose", self, dim0, dim1)

    def expand(self, *shape: Shape) -> Value:
        return _run("expand", self, *shape)

    def repeat_interleave(self, repeats: Size | int, dim: int | None = None) -> Value:
        return _run("repeat_interleave", self, repeats, dim)

    def roll(self, shifts: Shape, dims: Dims | None = None) -> Value:
        return _run("roll", self, shifts, dims)

    def flip(self, dims: Dims | None = None, *more: int) -> Value:
        return _run("flip", self, (dims, *more) if more else dims)

    def chunk(self, chunks: int, dim: int = -1) -> tuple[Value, ...]:
        """`chunks` equal parts."""
        return tuple(OPERATIONS["chunk"](self, chunks, dim))

    def split(self, widths: Shape, dim: int = -1) -> tuple[Value, ...]:
        """Parts of the given widths, which add up to the whole."""
        return tuple(OPERATIONS["split"](self, widths, dim))

    def unbind(self, dim: int = -1) -> tuple[Value, ...]:
        return tuple(OPERATIONS["unbind"](self, dim))

    def __getitem__(self, index: Any) -> Value:
        """As in torch, after `...`. A row also takes `v[a:b]`, and a parameter matrix any index, rows first."""
        return _run("index", self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise error("a value cannot be changed in place. Build a new one with scatter, concat or where")

    def __bool__(self) -> NoReturn:
        raise error(
            "a cell is traced once for all rows, so it cannot branch on a value (if, and, or, max, min). "
            "Use where(condition, a, b), & and |, maximum or minimum"
        )

    def _refuse_number(self, *_: object, **__: object) -> NoReturn:
        raise error(
            "a value has no number while the cell is traced, so math and numpy cannot use it. "
            "Use cellgen's operations: exp, tanh, sqrt and the others"
        )

    __float__ = __int__ = __index__ = __array__ = _refuse_number

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: object, **kwargs: object) -> Value:
        # A numpy scalar on the left of an operator arrives here.
        reflected = {"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "power": "rpow"}
        reflected |= {"less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le"}
        reflected |= {"equal": "eq", "not_equal": "ne", "remainder": "rmod", "floor_divide": "rfloordiv"}
        left = inputs[0].item() if isinstance(inputs[0], np.ndarray) and inputs[0].ndim == 0 else inputs[0]
        if method != "__call__" or ufunc.__name__ not in reflected or not isinstance(left, numbers.Real):
            self._refuse_number()
        result: Value = getattr(self, f"__{reflected[ufunc.__name__]}__")(left)
        return result

    def __iter__(self) -> NoReturn:
        raise error(
            "a value cannot be unpacked or looped over. Cut it with chunk, split or unbind, or reduce it with sum"
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return OPERATIONS["call_torch_function"](function, args, kwargs or {})

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return OPERATIONS["tensor_method"](self, name)

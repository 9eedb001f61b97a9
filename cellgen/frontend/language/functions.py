"""Pointwise and gradient operations, and `emit`.

Each public row of `POINTWISE`, such as `tanh`, is a function of this module too.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch

from ...ir.graph import is_sum
from ...ir.pointwise import POINTWISE
from ...ir.types import broadcast
from ..context import P, current, error, operation
from .axes import check_broadcast
from .lengths import with_rows
from .value import Like, Value, arithmetic, as_index, as_node, as_numbers, as_value, pointwise, select, with_gradient

SHARES_TIES = torch.__version__ >= "2.14"  # which changed the gradients of clamp, fmax and fmin

# The functions that stand for torch's function or tensor method of each name, and for ATen's operator.
BY_TORCH_NAME: dict[str, Callable[..., Value]] = {}
BY_ATEN_NAME: dict[str, Callable[..., Value]] = {}


def _as_in_torch(*aliases: str, aten: str | None = None) -> Callable[[Callable[P, Value]], Callable[P, Value]]:
    """Marks a public pointwise operation that torch has too, under the same name and with the same arguments."""

    def mark(function: Callable[P, Value]) -> Callable[P, Value]:
        public = operation(function)
        BY_TORCH_NAME.update(dict.fromkeys((function.__name__, *aliases), public))
        BY_ATEN_NAME[aten or function.__name__] = public
        return public

    return mark


def _add_primitive(name: str) -> None:
    def unary(v: Like) -> Value:
        return pointwise(name, v)

    def binary(a: Like, b: Like) -> Value:
        return pointwise(name, a, b)

    function: Callable[..., Value] = binary if "{1}" in POINTWISE[name].torch else unary
    function.__name__ = function.__qualname__ = name
    globals()[name] = _as_in_torch(*POINTWISE[name].aliases)(function)


for _name, _row in POINTWISE.items():
    if _row.public:
        _add_primitive(_name)

if TYPE_CHECKING:  # the types of the functions that the loop above makes

    class _Unary(Protocol):
        def __call__(self, v: Like) -> Value: ...

    def __getattr__(name: str) -> _Unary: ...
    def maximum(a: Like, b: Like) -> Value: ...
    def minimum(a: Like, b: Like) -> Value: ...


@_as_in_torch()
def where(cond: Like, a: Like, b: Like) -> Value:
    """`a` where `cond` is not 0, else `b`. What is not selected never matters, NaN included."""
    trace = current()
    if any(as_node(trace, v).type.indices for v in (a, b)) and all(as_index(trace, v) for v in (a, b)):
        return pointwise("where", cond, a, b)
    return select(cond, a, b)


@_as_in_torch()
def log(v: Like) -> Value:
    """Replaces the plain primitive, in order to turn the logarithm of a softmax into a `log_softmax`."""
    node = as_node(current(), v)
    if node.op == "div" and node.args[0].op == "exp" and node.args[1].op == "reduce" and is_sum(node.args[1]):
        weights, total = node.args
        if total.args[0] is weights:  # the reciprocal of a tiny probability would overflow in backward
            return Value(weights.args[0] - total.map("log"))
    return pointwise("log", v)


@_as_in_torch()
def fmod(a: Like, b: Like) -> Value:
    """The remainder with the sign of `a`, where `%` gives that of `b`. It keeps indices."""
    return arithmetic("fmod", a, b, what="fmod")


@_as_in_torch()
def frac(v: Like) -> Value:
    return pointwise("sub", v, pointwise("trunc", v))


@_as_in_torch("sgn")
def sign(v: Like) -> Value:
    return (as_value(v) > 0) - (as_value(v) < 0)


@_as_in_torch()
def relu(v: Like) -> Value:
    return select(as_value(v) <= 0, 0, v)


@_as_in_torch()
def leaky_relu(v: Like, negative_slope: float = 0.01) -> Value:
    v = as_value(v)
    return select(v > 0, v, v * negative_slope)


@_as_in_torch()
def elu(v: Like, alpha: float = 1.0) -> Value:
    below = as_value(v) <= 0
    return select(below, alpha * pointwise("expm1", select(below, v, 0)), v)


@_as_in_torch()
def gelu(v: Like, approximate: Literal["none", "tanh"] = "none") -> Value:
    v = as_value(v)
    if approximate not in ("none", "tanh"):
        raise error(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        return 0.5 * v * (1 + pointwise("tanh", math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))
    return 0.5 * v * (1 + pointwise("erf", v * math.sqrt(0.5)))


@_as_in_torch()
def silu(v: Like) -> Value:
    return pointwise("sigmoid", v) * v


@_as_in_torch()
def softplus(v: Like, beta: float = 1.0, threshold: float = 20.0) -> Value:
    is_plain = not isinstance(beta, Value) and beta == 1
    scaled = as_value(v) if is_plain else as_value(v) * beta
    smooth = pointwise("softplus", scaled)
    return select(scaled > threshold, v, smooth if is_plain else smooth / beta)


@_as_in_torch("log_sigmoid", aten="log_sigmoid_forward")
def logsigmoid(v: Like) -> Value:
    return -pointwise("softplus", -as_value(v))


@_as_in_torch()
def hardtanh(v: Like, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    v = as_value(v)
    return select(v <= min_val, min_val, select(v >= max_val, max_val, v))


@_as_in_torch()
def hardsigmoid(v: Like) -> Value:
    v = as_value(v)
    return select(abs(v) < 3, (v + 3) / 6, _limited(detach(v), 0, 1))


@_as_in_torch("clip")
def clamp(v: Like, min: Like | None = None, max: Like | None = None) -> Value:
    if min is None and max is None:
        raise error("clamp needs a min, a max or both")
    if isinstance(min, Value) or isinstance(max, Value):
        return _clamp_to_values(as_value(v), min, max)
    return clamp_to_numbers(as_value(v), min, max)


def clamp_to_numbers(v: Value, min: Like | None = None, max: Like | None = None) -> Value:
    """NaN gets no gradient, and from torch 2.14 nor does a value at a bound."""
    below: Callable[..., Value] = operator.lt if SHARES_TIES else operator.le
    inside = below(v, max) if min is None else below(min, v) if max is None else below(min, v) & below(v, max)
    return select(inside, v, _limited(detach(v), min, max))


def _clamp_to_values(v: Value, min: Like | None, max: Like | None) -> Value:
    """From torch 2.14, a value at a bound shares its gradient with the bound. Before, it keeps it."""
    limited = _limited(v, min, max)
    if min is None or max is None:
        bound: Any = max if min is None else min
        beyond = v > bound if min is None else v < bound
        return limited if SHARES_TIES else select(beyond, bound, select(limited == v, v, detach(limited)))
    min, max = as_value(min), as_value(max)
    to_min, to_max = v < min, (v > max) | (max < min)
    if SHARES_TIES:
        on_min, on_max = (min < max) & (v == min), (min < max) & (v == max)
        to_v, share = ~(to_min | (v > max)), select(on_min | on_max, 0.5, 1)
        to_min, to_max = to_min & (min <= max) | on_min, to_max & (min == min) | on_max
    else:
        to_v, to_min, share = (min <= v) & (v <= max), to_min & (min < max), as_value(1)
    return custom_grad(limited, select(to_v, v, 0) + select(to_min, min, 0) + select(to_max, max, 0), share)


def _limited(v: Value, min: Like | None, max: Like | None) -> Value:
    v = v if min is None else pointwise("maximum", v, min)
    return v if max is None else pointwise("minimum", v, max)


def lerp(start: Like, end: Like, weight: Like) -> Value:
    """From the nearer end, so that a weight of 1 gives exactly `end`."""
    gap = as_value(end) - start
    if isinstance(weight, numbers.Real):
        return start + gap * weight if abs(weight) < 0.5 else end + gap * (weight - 1)
    weight = as_value(weight)
    near = abs(weight) < 0.5
    return select(near, start, end) + gap * select(near, weight, weight - 1)


@operation
def detach(v: Like) -> Value:
    node = as_node(current(), v)
    return Value(node.graph.add("detach", node))


@operation
def custom_grad(value: Like, wrt: Value, grad: Like) -> Value:
    """`value`, with derivative `grad` to `wrt`, feature by feature, and none to anything else."""
    trace = current()
    nodes = [as_numbers(trace, v) for v in (value, wrt, grad)]
    check_broadcast(trace, [node.shape for node in nodes], "custom_grad")
    whole = broadcast(node.type for node in nodes)
    result = trace.graph.broadcast_to(with_rows(nodes[0], whole.shape), whole.shape)
    return Value(with_gradient(result, nodes[1], nodes[2]))


@operation
def emit(v: Value, name: str) -> Value:
    """Returns `v`, and offers it to the layer's `collect` under `name`."""
    trace = current()
    node = as_node(trace, v)
    if not isinstance(name, str) or name in trace.emitted or any(name == state.name for state in trace.states):
        raise error(f"emit needs a name of its own, and {name!r} is taken or not a string")
    if node.type.ragged:
        raise error("emit takes a row per step or node. Reduce a value on edges first, as with sum_children")
    trace.emitted[name] = node
    return v

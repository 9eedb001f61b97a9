"""Pointwise and gradient operations, and `emit`."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Literal

import torch

from ...ir.graph import is_sum
from ...ir.types import broadcast
from ..context import current, error, operation
from .axes import check_broadcast
from .lengths import with_rows
from .value import Like, Value, as_index, as_node, as_numbers, as_value, pointwise, select, with_gradient

SHARES_TIES = torch.__version__ >= "2.14"  # which changed the gradients of clamp, fmax and fmin


@operation
def where(cond: Like, a: Like, b: Like) -> Value:
    """`a` where `cond` is not 0, else `b`. What is not selected never matters, NaN included."""
    trace = current()
    if any(as_node(trace, v).type.indices for v in (a, b)) and all(as_index(trace, v) for v in (a, b)):
        return pointwise("where", cond, a, b)
    return select(cond, a, b)


@operation
def sigmoid(v: Like) -> Value:
    return pointwise("sigmoid", v)


@operation
def tanh(v: Like) -> Value:
    return pointwise("tanh", v)


@operation
def exp(v: Like) -> Value:
    return pointwise("exp", v)


@operation
def expm1(v: Like) -> Value:
    return pointwise("expm1", v)


@operation
def log(v: Like) -> Value:
    node = as_node(current(), v)
    if node.op == "div" and node.args[0].op == "exp" and node.args[1].op == "reduce" and is_sum(node.args[1]):
        weights, total = node.args
        if total.args[0] is weights:  # a softmax: the reciprocal of a tiny probability would overflow in backward
            return Value(weights.args[0] - total.map("log"))
    return pointwise("log", v)


@operation
def log1p(v: Like) -> Value:
    return pointwise("log1p", v)


@operation
def sqrt(v: Like) -> Value:
    return pointwise("sqrt", v)


@operation
def rsqrt(v: Like) -> Value:
    return pointwise("rsqrt", v)


@operation
def sin(v: Like) -> Value:
    return pointwise("sin", v)


@operation
def cos(v: Like) -> Value:
    return pointwise("cos", v)


@operation
def atan(v: Like) -> Value:
    return pointwise("atan", v)


@operation
def erf(v: Like) -> Value:
    return pointwise("erf", v)


@operation
def maximum(a: Like, b: Like) -> Value:
    return pointwise("maximum", a, b)


@operation
def minimum(a: Like, b: Like) -> Value:
    return pointwise("minimum", a, b)


@operation
def relu(v: Like) -> Value:
    return select(as_value(v) <= 0, 0, v)


@operation
def leaky_relu(v: Like, negative_slope: float = 0.01) -> Value:
    v = as_value(v)
    return select(v > 0, v, v * negative_slope)


@operation
def elu(v: Like, alpha: float = 1.0) -> Value:
    below = as_value(v) <= 0
    return select(below, alpha * expm1(select(below, v, 0)), v)


@operation
def gelu(v: Like, approximate: Literal["none", "tanh"] = "none") -> Value:
    v = as_value(v)
    if approximate not in ("none", "tanh"):
        raise error(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        return 0.5 * v * (1 + tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))
    return 0.5 * v * (1 + erf(v * math.sqrt(0.5)))


@operation
def silu(v: Like) -> Value:
    return sigmoid(v) * v


@operation
def softplus(v: Like, beta: float = 1.0, threshold: float = 20.0) -> Value:
    is_plain = not isinstance(beta, Value) and beta == 1
    scaled = as_value(v) if is_plain else as_value(v) * beta
    smooth = pointwise("softplus", scaled)
    return select(scaled > threshold, v, smooth if is_plain else smooth / beta)


@operation
def logsigmoid(v: Like) -> Value:
    return -pointwise("softplus", -as_value(v))


@operation
def hardtanh(v: Like, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    v = as_value(v)
    return select(v <= min_val, min_val, select(v >= max_val, max_val, v))


@operation
def hardsigmoid(v: Like) -> Value:
    v = as_value(v)
    return select(abs(v) < 3, (v + 3) / 6, _limited(detach(v), 0, 1))


@operation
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
        bound, beyond = (max, v > max) if min is None else (min, v < min)  # type: ignore[operator]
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
    v = v if min is None else maximum(v, min)
    return v if max is None else minimum(v, max)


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

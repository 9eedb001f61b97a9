"""ATen's pointwise operations, with ATen's argument names. An in-place one has the rule of its plain form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...frontend.language import functions as f
from ...frontend.language.torch_spellings import SPELLINGS
from ...frontend.language.value import Like, Value, as_value, pointwise
from ..lowering.refusals import unfusable

_AS_SPELLED = "abs clamp_max clamp_min eq ge gt le lerp logical_and logical_not logical_or lt mul ne neg pow reciprocal"
_AS_SPELLED += " div floor_divide remainder"
_HUGE = 2.0**28  # the square of a larger number is not changed by adding 1, even in float64


def _round(v: Value, decimals: Any = 0) -> Value:
    if isinstance(decimals, Value):
        raise unfusable("round's decimals must be the same in every call")
    scale = 10.0 ** abs(decimals)
    return round(v) if not decimals else round(v * scale) / scale if decimals > 0 else round(v / scale) * scale


def _is_one(factor: Like) -> bool:
    """A setting that changes between calls is a value."""
    return not isinstance(factor, Value) and factor == 1


def scaled(v: Any, factor: Like) -> Any:
    return v if _is_one(factor) else v * factor


def with_slopes(value: Value, *slopes: tuple[Value, Like]) -> Value:
    """`value` with torch's own derivative to each operand. That of its formula would be NaN at some special values."""
    first, *others = (f.custom_grad(-0.0 if place else value, *pair) for place, pair in enumerate(slopes))
    return sum(others, first)


def _is_negative(v: Value) -> Value:
    """Its sign bit, which -0 has too."""
    return (v < 0) | (1 / f.detach(v) < 0)


def _elu(v: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    below = v <= 0
    return f.where(below, scaled(f.expm1(scaled(f.where(below, v, 0), input_scale)), alpha * scale), scaled(v, scale))


def _hardswish(v: Value) -> Value:
    bent = f.where(v < 3, v, 0)
    return f.where(v < 3, bent * f.hardsigmoid(bent), v)


def _power_by_number(base: Value, exponent: Value) -> Value:
    """Torch takes roots for an exponent of ±0.5 that is a Python number. They differ from powers at -0 and -inf."""
    root = f.sqrt(f.where(abs(exponent) == 0.5, base, 1))
    value = f.where(exponent == 0.5, root, f.where(exponent == -0.5, 1 / root, base**exponent))
    lower = f.where(exponent == 0.5, 1 / root, base ** (exponent - 1))
    return f.custom_grad(value, f.where(exponent == 0, 0, base), exponent * lower)


def _logit(v: Value, eps: Any = None) -> Value:
    v = v if eps is None else f.where(v < eps, eps, f.where(v > 1 - eps, 1 - eps, v))
    return f.custom_grad(f.log(v) - f.log1p(-v), v, f.where((v < 0) | (v > 1), math.nan, 1 / abs(v * (1 - v))))


def _atan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    over, under = f.where(steep, x, y), f.where(steep, y, x)
    # 0 / 0 and inf / inf have the angle of their signs.
    over = f.where(abs(over) == math.inf, f.where(over < 0, -1, 1), over)
    is_corner = (under == 0) | ((abs(x) == math.inf) & (abs(y) == math.inf))
    angle = f.atan(over / f.where(is_corner, f.where(_is_negative(under), -1, 1), under))
    half_turn = f.where(_is_negative(y), -math.pi, math.pi)
    value = f.where(steep, 0.5 * half_turn - angle, f.where(_is_negative(x), angle + half_turn, angle))
    squares = x * x + y * y
    inverse = f.where(squares == 0, 0, 1 / f.where(squares == 0, 1, squares))
    return with_slopes(value, (y, x * inverse), (x, -y * inverse))


def _hypot(a: Value, b: Value) -> Value:
    scale = f.detach(f.maximum(abs(a), abs(b)))
    scale = f.where(scale == 0, 1, scale)
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    length = f.where(is_infinite, math.inf, scale * f.sqrt((a / scale) ** 2 + (b / scale) ** 2))
    return with_slopes(length, (a, a / length), (b, b / length))


def _asinh(v: Value) -> Value:
    size = abs(v)
    value = f.where(size > _HUGE, f.log(size) + math.log(2), f.log1p(size + v * v / (1 + f.sqrt(1 + v * v))))
    return f.custom_grad(f.where(_is_negative(v), -value, value), v, f.rsqrt(v * v + 1))


def _acosh(v: Value) -> Value:
    value = f.where(v > _HUGE, f.log(v) + math.log(2), f.log1p(v - 1 + f.sqrt(v - 1) * f.sqrt(v + 1)))
    return f.custom_grad(value, v, f.rsqrt(v * v - 1))


def _slope_of_asin(v: Value) -> Value:
    return f.rsqrt((1 - v) * (1 + v))


def _sinh_and_cosh(v: Value) -> tuple[Value, Value]:
    """From half the argument, since `exp(v)` overflows before they do."""
    up, down = f.expm1(0.5 * v), f.expm1(-0.5 * v)
    sinh, cosh = 0.5 * (up - down) * (up + down + 2), 1 + 0.5 * (up - down) * (up - down)
    return f.custom_grad(sinh, v, cosh), f.custom_grad(cosh, v, sinh)


def _unless_nan(a: Value, b: Value, a_wins: Value, extreme: Callable[[Value, Value], Value]) -> Value:
    value = f.where(a_wins | (b != b), a, b)
    return f.custom_grad(value, extreme(a, b), 1) if f.SHARES_TIES else value


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = f.where(a == b, 0, abs(a - b))  # of equal infinities too
    return with_slopes(f.maximum(a, b) + f.log1p(f.exp(-gap)), (a, f.sigmoid(a - b)), (b, f.sigmoid(b - a)))


RULES: dict[str, Callable[..., Any]] = {
    **{name: SPELLINGS[name] for name in _AS_SPELLED.split()},
    "add": lambda a, b, alpha=1: as_value(a) + scaled(b, alpha),
    "sub": lambda a, b, alpha=1: as_value(a) - scaled(b, alpha),
    "acos": lambda v: f.custom_grad(2 * f.atan(f.sqrt((1 - v) / (1 + v))), v, -_slope_of_asin(v)),
    "acosh": _acosh,
    "addcdiv": lambda base, a, b, value=1: base + scaled(a / b, value),
    "addcmul": lambda base, a, b, value=1: base + scaled(a * b, value),
    "asin": lambda v: f.custom_grad(f.atan(v * _slope_of_asin(v)), v, _slope_of_asin(v)),
    "asinh": _asinh,
    "atan2": _atan2,
    "atanh": lambda v: 0.5 * (f.log1p(v) - f.log1p(-v)),
    "bitwise_and": SPELLINGS["logical_and"],
    "bitwise_not": SPELLINGS["logical_not"],
    "bitwise_or": SPELLINGS["logical_or"],
    "bitwise_xor": SPELLINGS["ne"],
    "celu": lambda v, alpha=1: _elu(v, alpha, 1, 1 / alpha),
    "cosh": lambda v: _sinh_and_cosh(v)[1],
    "exp2": lambda v: f.exp(v * math.log(2)),
    "fmax": lambda a, b: _unless_nan(a, b, a >= b, f.maximum),
    "fmin": lambda a, b: _unless_nan(a, b, a <= b, f.minimum),
    "hardshrink": lambda v, lambd=0.5: f.where(abs(v) <= lambd, 0, v),
    "hardswish": _hardswish,
    "heaviside": lambda v, values: f.where(v == 0, values, v > 0),
    "hypot": _hypot,
    "isinf": lambda v: abs(v) == math.inf,
    "isnan": lambda v: v != v,
    "isneginf": lambda v: v == -math.inf,
    "isposinf": lambda v: v == math.inf,
    "log10": lambda v: f.log(v) / math.log(10),
    "log2": lambda v: f.log(v) / math.log(2),
    "logaddexp": _log_add_exp,
    "logical_xor": lambda a, b: (a != 0) != (as_value(b) != 0),
    "logit": _logit,
    "masked_fill": lambda v, mask, value: f.where(mask, value, v),
    "mish": lambda v: v * f.tanh(f.softplus(v)),
    "_prelu_kernel": lambda v, weight: f.where(v > 0, v, f.where(v > 0, 0, v) * weight),
    "rsub": lambda a, b, alpha=1: b - scaled(a, alpha),
    "sgn": f.sign,
    "sinh": lambda v: _sinh_and_cosh(v)[0],
    "softshrink": lambda v, lambd=0.5: f.where(abs(v) <= lambd, 0, v - lambd * ((v > 0) - (v < 0))),
    "tan": lambda v: f.sin(v) / f.cos(v),
    "threshold": lambda v, threshold, value: f.where(v <= threshold, value, v),
    "xlogy": lambda x, y: pointwise("xlogy", x, y),
    **f.BY_ATEN_NAME,  # a function of the language wins over a formula above
    "round": _round,
    "elu": _elu,  # ATen's has two more scales than the language's
}

# For when a Python number among the arguments changes between calls, and so is a value here. Torch does not treat it as
# it would a tensor.
WITH_NUMBERS: dict[str, Callable[..., Any]] = {
    "clamp": f.clamp_to_numbers,
    "clamp_min": f.clamp_to_numbers,
    "clamp_max": lambda v, max: f.clamp_to_numbers(v, max=max),
    "pow": _power_by_number,
}

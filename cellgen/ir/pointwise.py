"""Every pointwise operation, one row each: its derivative, its text for each target, and its properties.

The graph's operations, the back ends, the language's functions, torch's spellings and the importer's rules all read
this table. Derivatives keep torch's conventions at kinks and ties.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .width import ONE

Value = Any  # a node of the graph, which is built on this table
# (gradient of the result, the result, *arguments) -> a gradient, or None, for each argument
Derivative = Callable[..., Sequence[Value | None]]

# Selections among an operation's arguments.
NONE, FIRST, SECOND, ALL = slice(0), slice(1), slice(1, 2), slice(None)


class Pointwise(NamedTuple):
    """In a text, `{0}` is the first argument, and is always a plain name."""

    # A rule; None, if no gradient passes; or the function itself as a SymPy formula in `a`, for a smooth one. The rule
    # is then derived, and may use only functions that have a row.
    derivative: Derivative | str | None
    c: str  # on vectors, with the functions of the runtime's `maths.h` and `vector.h`
    triton: str  # `lib` is the runtime's `triton.library`
    torch: str  # which also serves `torch.export` and ONNX
    public: bool = False  # it is a function of the language, and torch's function, method and ATen operator of its name
    aliases: tuple[str, ...] = ()  # torch's other names for a public one

    # What correct numbers depend on.
    gradient_to: slice = ALL  # the arguments that autograd could reach through it
    abrupt: slice = NONE  # the arguments at some value of which it jumps, or has no bounded slope
    magnifies: slice = NONE  # the arguments at which a subnormal number gives a large result or a large derivative

    # What allows faster code. The defaults are always safe.
    cheap: bool = False  # computing it again costs less than a trip through memory
    keeps_zero: bool = False  # a gradient of 0 stays 0, whatever the values are
    vanishes: slice = NONE  # the result is 0 if all of these arguments are
    keeps_dtype: bool = False  # autocast leaves it in the dtype of its arguments, on every device
    bounded: bool = False  # its result is at most 1 in size, so it cannot overflow 16 bits


def _quotient(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return g / b, -((g * y).sum() / b) if b.width == ONE else -(g * (y / b))


def _power(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    to_base = b.map("eq", 0).select(0, g * (b * a.map("pow", b - 1)))
    to_exponent = g * (a.map("eq", 0) * (-b).map("le", 0)).select(0, y * a.map("log"))
    return to_base, to_exponent


def _x_log_y(g: Value, _: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """It is a primitive since a gradient of 0 must stay 0 where the logarithm is infinite, which no product does."""
    return (x.map("eq", 0) * y.map("le", 0)).select(0, g.map("xlogy", y)), g * x / y


def _to_extreme(g: Value, a_loses: Value, b_loses: Value, tie: Value) -> tuple[Value, Value]:
    share = tie.select(g * 0.5, g)
    return a_loses.select(0, share), b_loses.select(0, share)


def _arithmetic(derivative: Derivative, text: str, **properties: Any) -> Pointwise:
    return Pointwise(derivative, text, text, text, cheap=True, keeps_dtype=True)._replace(**properties)


def _extreme(name: str, derivative: Derivative) -> Pointwise:
    c, triton, torch = (f"{prefix}{name}({{0}}, {{1}})" for prefix in ("vec_", "lib.", "torch."))
    return Pointwise(derivative, c, triton, torch, public=True, cheap=True, vanishes=ALL, keeps_dtype=True)


def _comparison(test: str, **properties: Any) -> Pointwise:
    """Its result is the number 1 or 0."""
    c, triton, torch = f"truth({test})", f"({test}).to(FLOAT)", f"({test}).to(dtype)"
    return Pointwise(None, c, triton, torch, abrupt=ALL, cheap=True, **properties)


def _cast(dtype: str, triton: str) -> Pointwise:
    """It rounds to `dtype`, but stays in the kernel's own type. Its gradient is not rounded."""
    c, torch = f"vec_to_{dtype}({{0}})", f"_runtime.rounded({{0}}, torch.{dtype})"
    return Pointwise(lambda g, y, a: (g,), c, triton, torch, cheap=True, keeps_zero=True, vanishes=ALL)


def _rounding(name: str, triton: str) -> Pointwise:
    c, torch = f"vec_{name}({{0}})", f"{{0}}.detach().{name}()"
    return Pointwise(None, c, triton, torch, public=True, abrupt=ALL, cheap=True, vanishes=ALL)


def _division(name: str, derivative: Derivative | None, torch: str, **properties: Any) -> Pointwise:
    """One part of a division with remainder. It is exact however large the quotient is."""
    c, triton = (f"{prefix}{name}({{0}}, {{1}})" for prefix in ("vec_", "lib."))
    return Pointwise(derivative, c, triton, torch, abrupt=ALL, magnifies=SECOND, **properties)


def _smooth(formula: str, c: str, triton: str, torch: str, **properties: Any) -> Pointwise:
    """A public function whose derivative SymPy finds."""
    return Pointwise(formula, c, triton, torch, public=True)._replace(**properties)


POINTWISE: dict[str, Pointwise] = {
    "add": _arithmetic(lambda g, y, a, b: (g, g), "{0} + {1}", keeps_zero=True, vanishes=ALL),
    "sub": _arithmetic(lambda g, y, a, b: (g, -g), "{0} - {1}", keeps_zero=True, vanishes=ALL),
    # Triton's own negation is `0 - x`, which loses the sign of zero.
    "neg": _arithmetic(lambda g, y, a: (-g,), "-{0}", triton="{0} * -1", keeps_zero=True, vanishes=ALL),
    "mul": _arithmetic(lambda g, y, a, b: (g * b, g * a), "{0} * {1}"),
    "div": Pointwise(
        _quotient, "{0} / {1}", "lib.divide({0}, {1})", "{0} / {1}", abrupt=SECOND, magnifies=SECOND, vanishes=FIRST
    ),
    "pow": Pointwise(_power, "vec_pow({0}, {1})", "lib.power({0}, {1})", "{0} ** {1}", abrupt=ALL, magnifies=FIRST),
    "xlogy": Pointwise(
        _x_log_y,
        "choose(({0} == 0) & ({1} == {1}), splat(0), {0} * vec_log({1}))",
        "tl.where(({0} == 0) & ({1} == {1}), 0, {0} * tl.log({1}))",
        "torch.xlogy({0}, {1})",
        abrupt=SECOND,
        magnifies=SECOND,
    ),
    "abs": Pointwise(
        lambda g, y, a: (g * ((a > 0) - (a < 0)),), "vec_abs({0})", "tl.abs({0})", "{0}.abs()", cheap=True, vanishes=ALL
    ),
    "maximum": _extreme("maximum", lambda g, y, a, b: _to_extreme(g, a < b, b < a, a.map("eq", b))),
    "minimum": _extreme("minimum", lambda g, y, a, b: _to_extreme(g, b < a, a < b, a.map("eq", b))),
    "lt": _comparison("{0} < {1}", keeps_dtype=True),
    "le": _comparison("{0} <= {1}", keeps_dtype=True),
    "eq": _comparison("{0} == {1}"),
    "ne": _comparison("{0} != {1}"),
    "where": Pointwise(
        lambda g, y, c, a, b: (None, c.select(g, 0), c.select(0, g)),
        "choose(is_set({0}), {1}, {2})",
        "tl.where({0} != 0, {1}, {2})",
        "torch.where({0} != 0, {1}, {2})",
        gradient_to=slice(1, None),
        abrupt=FIRST,
        cheap=True,
        keeps_zero=True,
        vanishes=slice(1, None),
        keeps_dtype=True,
    ),
    "as_indices": Pointwise(None, "{0}", "{0}", "{0}", cheap=True),  # only the type changes
    "floor": _rounding("floor", "tl.floor({0})"),
    "ceil": _rounding("ceil", "tl.ceil({0})"),
    "trunc": _rounding("trunc", "lib.trunc({0})"),
    "round": _rounding("round", "lib.round_to_even({0})"),
    "fmod": _division("fmod", lambda g, y, a, b: (g, -g * (a / b).map("trunc")), "torch.fmod({0}, {1})", public=True),
    "remainder": _division(
        "remainder", lambda g, y, a, b: (g, -g * a.map("floor_divide", b)), "torch.remainder({0}, {1})"
    ),
    "floor_divide": _division("floor_divide", None, "torch.floor_divide({0}.detach(), {1}.detach())"),
    # Only imported steps have these three, for their casts.
    "to_float32": _cast("float32", "{0}.to(tl.float32).to(FLOAT)"),
    "to_float16": _cast("float16", "{0}.to(tl.float32).to(tl.float16).to(tl.float32).to(FLOAT)"),
    "to_bfloat16": _cast("bfloat16", "{0}.to(tl.float32).to(tl.bfloat16).to(tl.float32).to(FLOAT)"),
    "sigmoid": _smooth(
        "1 / (1 + exp(-a))", "vec_sigmoid({0})", "lib.sigmoid({0})", "{0}.sigmoid()", keeps_dtype=True, bounded=True
    ),
    "tanh": _smooth(
        "tanh(a)", "vec_tanh({0})", "lib.tanh({0})", "{0}.tanh()", vanishes=ALL, keeps_dtype=True, bounded=True
    ),
    # The language's function adds torch's `beta` and `threshold`. This torch text has no overflow and no -0.
    "softplus": Pointwise("log(1 + exp(a))", "vec_softplus({0})", "lib.softplus({0})", "0 - F.logsigmoid(-{0})"),
    "exp": _smooth("exp(a)", "vec_exp({0})", "tl.exp({0})", "{0}.exp()"),
    "expm1": _smooth("exp(a) - 1", "vec_expm1({0})", "lib.expm1({0})", "{0}.expm1()", vanishes=ALL),
    "log": _smooth("log(a)", "vec_log({0})", "tl.log({0})", "{0}.log()", abrupt=ALL, magnifies=ALL),
    "log1p": _smooth("log(1 + a)", "vec_log1p({0})", "lib.log1p({0})", "{0}.log1p()", abrupt=ALL, vanishes=ALL),
    "sqrt": _smooth("sqrt(a)", "vec_sqrt({0})", "lib.sqrt({0})", "{0}.sqrt()", abrupt=ALL, magnifies=ALL),
    "rsqrt": _smooth("1 / sqrt(a)", "1 / vec_sqrt({0})", "1 / lib.sqrt({0})", "{0}.rsqrt()", abrupt=ALL, magnifies=ALL),
    "sin": _smooth("sin(a)", "vec_sin({0})", "tl.sin({0})", "{0}.sin()", vanishes=ALL),
    "cos": _smooth("cos(a)", "vec_cos({0})", "tl.cos({0})", "{0}.cos()"),
    "atan": _smooth("atan(a)", "vec_atan({0})", "lib.atan({0})", "{0}.atan()", aliases=("arctan",), vanishes=ALL),
    "erf": _smooth("erf(a)", "vec_erf({0})", "tl.erf({0})", "{0}.erf()", vanishes=ALL),
}

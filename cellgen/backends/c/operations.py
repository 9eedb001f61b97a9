"""The C text of each pointwise operation. The functions are in the runtime's `maths.h` and `vector.h`."""

import math
from collections.abc import Container, Iterable

from ...ir.kernel import Compute, Variable
from ...ir.width import Width

TEXT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "vec_pow({0}, {1})",
    "xlogy": "choose(({0} == 0) & ({1} == {1}), splat(0), {0} * vec_log({1}))",
    "abs": "vec_abs({0})",
    "as_indices": "{0}",
    "maximum": "vec_maximum({0}, {1})",
    "minimum": "vec_minimum({0}, {1})",
    "lt": "truth({0} < {1})",
    "le": "truth({0} <= {1})",
    "eq": "truth({0} == {1})",
    "ne": "truth({0} != {1})",
    "where": "choose({0} != 0, {1}, {2})",
    "to_float32": "vec_to_float32({0})",
    "to_float16": "vec_to_float16({0})",
    "to_bfloat16": "vec_to_bfloat16({0})",
    "floor": "vec_floor({0})",
    "sigmoid": "vec_sigmoid({0})",
    "tanh": "vec_tanh({0})",
    "softplus": "vec_softplus({0})",
    "exp": "vec_exp({0})",
    "expm1": "vec_expm1({0})",
    "log": "vec_log({0})",
    "log1p": "vec_log1p({0})",
    "sqrt": "vec_sqrt({0})",
    "rsqrt": "1 / vec_sqrt({0})",
    "sin": "vec_sin({0})",
    "cos": "vec_cos({0})",
    "atan": "vec_atan({0})",
    "erf": "vec_erf({0})",
}

# Of reductions.
START = {"sum": "splat(0)", "max": "splat(-INF)"}
COMBINE = {"sum": "{} + {}", "max": "vec_maximum({}, {})"}


def computed(statement: Compute, args: Iterable[str], rounded: Container[Variable]) -> str:
    text = TEXT[statement.op].format(*args)
    return f"rounded({text})" if statement.target in rounded else text


def number(value: float | Width) -> str:
    if isinstance(value, Width):
        return f"(real)({value.c()})"
    return "NOT_A_NUMBER" if math.isnan(value) else repr(value).replace("inf", "INF")

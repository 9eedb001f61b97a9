"""The pointwise primitives: one row each, with its torch and C text and its derivative, to torch's conventions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .graph import Node
from .width import ONE


class Pointwise(NamedTuple):
    torch: str
    c: str
    # (gradient of the result, the result, *arguments) -> a gradient per argument; None for a step function
    derivative: Callable[..., Sequence[Node | None]] | None
    cheap: bool = False  # computing it again costs less than a trip through memory


def _quotient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return g / b, -((g * y).sum() / b) if b.width == ONE else -(g * (y / b))


def _power(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    to_base = b.map("eq", 0).select(0, g * (b * a.map("pow", b - 1)))
    to_exponent = g * (a.map("eq", 0) * (-b).map("le", 0)).select(0, y * a.map("log"))
    return to_base, to_exponent


def _extreme(g: Node, a_loses: Node, b_loses: Node, tie: Node) -> tuple[Node, Node]:
    share = tie.select(g * 0.5, g)
    return a_loses.select(0, share), b_loses.select(0, share)


POINTWISE: dict[str, Pointwise] = {
    "add": Pointwise("{0} + {1}", "{0} + {1}", lambda g, y, a, b: (g, g), cheap=True),
    "sub": Pointwise("{0} - {1}", "{0} - {1}", lambda g, y, a, b: (g, -g), cheap=True),
    "mul": Pointwise("{0} * {1}", "{0} * {1}", lambda g, y, a, b: (g * b, g * a), cheap=True),
    "div": Pointwise("{0} / {1}", "{0} / {1}", _quotient),
    "neg": Pointwise("-{0}", "-{0}", lambda g, y, a: (-g,), cheap=True),
    "pow": Pointwise("{0} ** {1}", "vec_pow({0}, {1})", _power),
    "abs": Pointwise("{0}.abs()", "vec_abs({0})", lambda g, y, a: (g * ((a > 0) - (a < 0)),), cheap=True),
    "maximum": Pointwise(
        "torch.maximum({0}, {1})",
        "vec_maximum({0}, {1})",
        lambda g, y, a, b: _extreme(g, a < b, b < a, a.map("eq", b)),
        cheap=True,
    ),
    "minimum": Pointwise(
        "torch.minimum({0}, {1})",
        "vec_minimum({0}, {1})",
        lambda g, y, a, b: _extreme(g, b < a, a < b, a.map("eq", b)),
        cheap=True,
    ),
    "lt": Pointwise("({0} < {1}).to(dtype)", "truth({0} < {1})", None, cheap=True),
    "le": Pointwise("({0} <= {1}).to(dtype)", "truth({0} <= {1})", None, cheap=True),
    "eq": Pointwise("({0} == {1}).to(dtype)", "truth({0} == {1})", None, cheap=True),
    "ne": Pointwise("({0} != {1}).to(dtype)", "truth({0} != {1})", None, cheap=True),
    "where": Pointwise(
        "torch.where({0} != 0, {1}, {2})",
        "choose({0} != 0, {1}, {2})",
        lambda g, y, c, a, b: (None, c.select(g, 0), c.select(0, g)),
        cheap=True,
    ),
    "sigmoid": Pointwise("{0}.sigmoid()", "vec_sigmoid({0})", lambda g, y, a: (g * (1 - y) * y,)),
    "tanh": Pointwise("{0}.tanh()", "vec_tanh({0})", lambda g, y, a: (g * (1 - y * y),)),
    # log(1 + exp(a)), with no overflow and no threshold
    "softplus": Pointwise("-F.logsigmoid(-{0})", "vec_softplus({0})", lambda g, y, a: (g * a.map("sigmoid"),)),
    "exp": Pointwise("{0}.exp()", "vec_exp({0})", lambda g, y, a: (g * y,)),
    "expm1": Pointwise("{0}.expm1()", "vec_expm1({0})", lambda g, y, a: (g * (y + 1),)),
    "log": Pointwise("{0}.log()", "vec_log({0})", lambda g, y, a: (g / a,)),
    "log1p": Pointwise("{0}.log1p()", "vec_log1p({0})", lambda g, y, a: (g / (a + 1),)),
    "sqrt": Pointwise("{0}.sqrt()", "vec_sqrt({0})", lambda g, y, a: (g / (y * 2),)),
    "rsqrt": Pointwise("{0}.rsqrt()", "1 / vec_sqrt({0})", lambda g, y, a: (g * -0.5 * (y * y * y),)),
    "sin": Pointwise("{0}.sin()", "vec_sin({0})", lambda g, y, a: (g * a.map("cos"),)),
    "cos": Pointwise("{0}.cos()", "vec_cos({0})", lambda g, y, a: (-(g * a.map("sin")),)),
    "atan": Pointwise("{0}.atan()", "vec_atan({0})", lambda g, y, a: (g / (a * a + 1),)),
    "erf": Pointwise(
        "{0}.erf()", "vec_erf({0})", lambda g, y, a: (g * ((-(a * a)).map("exp") * (2 / math.sqrt(math.pi))),)
    ),
}

FEATURE_REDUCTIONS = ("sum", "max")
EDGE_REDUCTIONS = ("sum_children", "max_children", "sum_parents")
REDUCTIONS = FEATURE_REDUCTIONS + EDGE_REDUCTIONS
GRADIENT_MARKERS = ("detach", "custom_grad", "normalized")

"""Decides which products the C compiler may fuse into a sum.

A fused product is not rounded, and the compiler chooses anew wherever a value is computed. So a value that backward or
a later pass computes again may differ in its last bit from the one whose mean or maximum was kept. That is harmless,
unless the difference is compared with something, or is all that a subtraction leaves. Rounding every product would be
simpler, but it lengthens the chain from one state to the next, which costs a narrow cell 13%.
"""

from __future__ import annotations

from collections import defaultdict

from ...ir.buffers import Buffer
from ...ir.kernel import Compute, Constant, Load, Store, Variable, View, walk
from ...ir.pointwise import POINTWISE
from ...ir.program import Program, Rows


def rounded_products(program: Program, every_one: bool = False) -> frozenset[Variable]:
    """The products to round as torch does: all that reach an `abrupt` argument, or a subtraction that may cancel."""
    body = [s for phase in program.phases if isinstance(phase, Rows) for s in walk(phase.body)]
    constants = {s.target for s in body if isinstance(s, Constant)}
    sources: dict[Variable | Buffer, list[Variable | Buffer]] = defaultdict(list)
    pending: list[Variable | Buffer] = []
    for s in body:
        if isinstance(s, Compute):
            sources[s.target] += s.args
            cancels = _may_cancel(s) and constants.isdisjoint(s.args)
            pending += s.args if cancels else s.args[POINTWISE[s.op].abrupt]
        elif isinstance(s, Load | View):
            sources[s.target].append(s.buffer if isinstance(s, Load) else s.value)
        elif isinstance(s, Store):
            sources[s.buffer].append(s.value)
    exact: set[Variable | Buffer] = set()
    while pending:
        if (item := pending.pop()) not in exact:
            exact.add(item)
            pending += sources[item]
    products = (s.target for s in body if isinstance(s, Compute) and s.op == "mul")
    return frozenset(product for product in products if every_one or product in exact)


def _may_cancel(s: Compute) -> bool:
    """Whether it could be a value less itself, or less its own mean or maximum."""
    return s.op == "sub" and (s.args[0] is s.args[1] or s.args[0].shape != s.args[1].shape)

"""Whether a `from_module` layer's last trace holds at the sizes of a call that cannot trace.

The module may slice by the batch size or by a length, or branch on one, and its cell then serves only some sizes.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CellError
from ...runtime.export.mode import is_exporting
from ...runtime.internals import is_compiling
from ..capture.isolation import hint
from ..capture.step_trace import Convention
from ..internals import call_now, guard_on
from ..specialize.free_sizes import Conditions, Exporter, FreeSizes, own_sizes
from .calling import Calling
from .tracing import like_of
from .untraced import run_untraced
from .wiring import computed_once


class _Known(NamedTuple):
    of: tuple[Any, Any]  # a variant's weights and shapes, which tell it from others
    symbols: Sequence[Any]  # for the batch size, and then for each length
    conditions: Conditions


_known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


def holds_at(layer: Any, index: int, batch: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether the stored cell of `cells[index]` serves these sizes. Symbolic ones get guards; `batch` may be None."""
    variant, calling = layer._stored()[index], layer._callings[index]
    forms = variant.cell.compiled.argument_forms[1 + len(calling.inputs) :]
    lengths: list[Any] = [None for _ in variant.cell.lengths]
    for place, (name, form) in enumerate(zip(calling.statics, forms), 1 + len(calling.inputs)):
        given = keywords.get(name)
        if isinstance(given, Tensor) and variant.shapes is not None and not form.has_lengths:
            fixed = variant.shapes[place][1:]  # by a module that could not leave it free, or has had no other yet
            if given.dim() == 1 + len(fixed) and tuple(given.shape[1:]) != tuple(fixed):
                return False
        for axis, length in enumerate(form.axes):
            if length is not None and isinstance(given, Tensor) and given.dim() >= len(form.axes):
                lengths[length] = given.shape[axis - len(form.axes)]
    holds, is_conditional = call_now(_check, layer, index, batch, *lengths)
    if is_conditional:  # a trace at other sizes may keep the cell, and change only its numbers
        guard_on(variant.shapes)
    return bool(holds)


def _check(layer: Any, index: int, *sizes: Any) -> tuple[bool, bool]:
    """Whether the stored cell serves these sizes, and whether some other sizes would fail."""
    variant, calling, module = layer._stored()[index], layer._callings[index], layer.cells[index]
    if variant.shapes is None:  # saved by a release that did not note them
        return True, False
    is_fixed = all(type(size) is int for size in sizes)
    if is_fixed and not is_compiling() and (0 in sizes or list(sizes) == _sizes_of(variant)):
        return True, False
    known = _known.get(module)
    if known is None or known.of[0] is not variant.weights or known.of[1] != variant.shapes:
        known = _known[module] = run_untraced(module, lambda: _find(module, calling, variant))
    given = {symbol: size for symbol, size in zip(known.symbols, sizes) if size is not None}
    conditions = known.conditions
    return _require(conditions, given, calling.convention(module)), bool(conditions.guards or conditions.special_at_one)


def _places(variant: Any) -> list[list[int | None]]:
    """For each axis of each argument, its place among the batch size and the lengths."""
    compiled = variant.cell.compiled
    pairs = zip((*compiled.argument_forms, *compiled.state_forms), variant.shapes)
    axes = [form.axes if form.has_lengths else [None] * len(shape[1:]) for form, shape in pairs]
    return [[0, *[None if length is None else 1 + length for length in own]] for own in axes]


def _sizes_of(variant: Any) -> list[int]:
    pairs = zip(_places(variant), variant.shapes)
    found = {place: size for places, shape in pairs for place, size in zip(places, shape) if place is not None}
    return [found[place] for place in range(len(found))]


def _find(module: nn.Module, calling: Calling, variant: Any) -> _Known:
    import sympy

    traced_sizes = _sizes_of(variant)
    sizes = own_sizes(traced_sizes)
    symbols, like = [size.node.expr for size in sizes], like_of(module, torch.empty(0))
    shapes = [
        [size if place is None else sizes[place] for place, size in zip(places, shape)]
        for places, shape in zip(_places(variant), variant.shapes)
    ]
    likes, found = [example.made(1, like) for example in calling.examples], None
    with contextlib.suppress(CellError), computed_once(module):
        found = FreeSizes(calling.convention(module)._replace(like=like), likes, shapes).conditions()
    ones = {symbol for symbol, size in zip(symbols, traced_sizes) if size == 1}
    if found is None or any(ones.issuperset(group) for group in found.special_at_one):
        found = Conditions(list(map(sympy.Eq, symbols, traced_sizes)), [], [])
    return _Known((variant.weights, variant.shapes), symbols, found)


def _require(conditions: Conditions, given: Mapping[Any, Any], convention: Convention) -> bool:
    import sympy

    needed = [*[guard.free_symbols for guard in conditions.guards], *conditions.special_at_one]
    if not set().union(*needed) <= given.keys():
        return False
    free = [size.node for size in given.values() if isinstance(size, torch.SymInt)]
    theirs = {symbol: sympy.Integer(size) if type(size) is int else size.node.expr for symbol, size in given.items()}
    hints = {symbol: sympy.Integer(hint(given[symbol])) for symbol in set().union(*needed)}
    exporter = Exporter(free[0].shape_env, convention) if free and is_exporting() else None
    for guard in conditions.guards:
        holds = bool(guard.xreplace(hints))
        if exporter and holds:
            exporter.require(guard.xreplace(theirs))
        elif free and not exporter:
            free[0].shape_env.evaluate_expr(guard.xreplace(theirs))
        if not holds:
            return False
    for group in conditions.special_at_one:
        if all(hints[symbol] == 1 for symbol in group):  # torch.compile traces a size of 1 anew
            return False
        if exporter:
            exporter.require_above_one([theirs[symbol] for symbol in group if hints[symbol] != 1])
    return True

"""ATen's operations that move, join and copy elements. The index map is moved alike, and the graph gains nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...frontend.language import functions as f
from ..lowering.rows import IndexMap, Operand, RowTensors, shape_of

aten = torch.ops.aten

_PADS = ("reflection_pad1d", "replication_pad1d", "reflection_pad2d", "replication_pad2d")


def view(rows: RowTensors, operand: Operand, operator: Any, *args: Any) -> Any:
    if isinstance(operand, IndexMap):
        return IndexMap(operator(operand.codes, *args))
    return rows.recorder.run(operator, operand, *args)


def pad(rows: RowTensors, v: Operand, widths: Sequence[int], value: Any = 0) -> IndexMap:
    return IndexMap(aten.constant_pad_nd(rows.adopt(v).codes, widths, int(rows.filled(value, ()).codes)))


def _join(join: Callable[..., torch.Tensor]) -> Callable[..., IndexMap]:
    return lambda rows, parts, dim=0: IndexMap(join([rows.adopt(part).codes for part in parts], dim))


def _moved(operator: Any) -> Callable[..., IndexMap]:
    return lambda rows, v, *args, **kwargs: IndexMap(operator(v.codes, *args, **kwargs))


def _pad_from_itself(operator: Any) -> Callable[..., IndexMap]:
    def rule(rows: RowTensors, v: IndexMap, widths: Sequence[int]) -> IndexMap:
        own = v.codes.shape[-len(widths) // 2 :]
        places = torch.arange(own.numel(), dtype=torch.float64).view(1, *own)  # torch pads only floats
        return IndexMap(v.codes.flatten(-len(own))[..., operator(places, widths)[0].long()])

    return rule


def _roll(rows: RowTensors, v: IndexMap, shifts: Sequence[int], dims: Sequence[int] = ()) -> IndexMap:
    if not dims:
        return IndexMap(v.codes.roll(shifts))
    for shift, dim in zip(shifts, dims):
        if v.codes.shape[dim] in rows.views.lengths:
            v = rows.along(lambda v, dims, shift=shift: v.roll(shift, dims), [v], [dim])
        else:
            v = IndexMap(v.codes.roll(shift, dim))
    return v


def _triangle(operator: Any) -> Callable[..., IndexMap]:
    def rule(rows: RowTensors, v: IndexMap, diagonal: int = 0) -> IndexMap:
        inside = operator(torch.ones(v.codes.shape[-2:], dtype=torch.bool), diagonal)
        return rows.pointwise(f.where, rows.recorder.literal(inside), v, 0)

    return rule


def _diag_embed(rows: RowTensors, v: IndexMap, offset: int = 0, dim1: int = -2, dim2: int = -1) -> IndexMap:
    line = pad(rows, v, [max(offset, 0), max(-offset, 0)])
    inside = rows.recorder.literal(torch.ones(v.codes.shape[-1], dtype=torch.bool).diag(offset))
    square = rows.pointwise(f.where, inside, IndexMap(line.codes.unsqueeze(-2)), 0)
    return IndexMap(square.codes.movedim((-2, -1), (dim1, dim2)))


def _copy(rows: RowTensors, target: Operand, source: Any, non_blocking: bool = False) -> IndexMap:
    if isinstance(source, IndexMap | torch.Tensor):
        return IndexMap(rows.adopt(source).codes.expand(shape_of(target)))
    return rows.filled(source, shape_of(target))


RULES: dict[str, Callable[..., Any]] = {
    "cat": _join(torch.cat),
    "stack": _join(torch.stack),
    **{name: _moved(getattr(aten, name)) for name in ("flip", "repeat", "diagonal_copy")},
    "roll": _roll,
    "constant_pad_nd": pad,
    **{name: _pad_from_itself(getattr(aten, name)) for name in _PADS},
    "tril": _triangle(torch.tril),
    "triu": _triangle(torch.triu),
    "diag_embed": _diag_embed,
    "clone": lambda rows, v, memory_format=None: v,
    **dict.fromkeys(("copy", "fill"), _copy),
    "zero": lambda rows, target: _copy(rows, target, 0),
}

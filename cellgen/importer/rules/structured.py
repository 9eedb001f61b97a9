"""The rules for ATen's operations that are not pointwise. A rule takes the `RowTensors`, then ATen's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...frontend.language import functions as f
from ...frontend.language.value import COMPARISONS, Value, is_condition
from ...ir.graph import ancestors
from ...ir.ops import Kind
from ..lowering.rows import IndexMap, RowTensors
from . import indexing, layout, products, reductions


def convert(rows: RowTensors, index_map: IndexMap, source: torch.dtype, target: torch.dtype) -> IndexMap:
    """Lowers a cast. The cell holds every number as a float, so only a cast that changes the numbers adds a node."""
    if target == torch.bool and source != torch.bool:
        return rows.pointwise(lambda v: v != 0, index_map)
    if not source.is_floating_point or target.is_floating_point:
        return index_map

    def truncated(v: Value) -> Value:
        is_whole = v._node.type.indices or is_condition(v._node)
        return v if is_whole else f.trunc(v) + 0.0  # no integer is -0.0

    return rows.pointwise(truncated, index_map)


def rounded_to(dtype: torch.dtype, v: Value) -> Value:
    """Rounds to a narrower float. A flag or an index is exact already, and stays usable as an index."""
    sources = ancestors([v._node], stop=lambda node: node.kind is not Kind.LAYOUT and node.op != "detach")
    is_flag = all(node.kind is Kind.LAYOUT or node.op in (*COMPARISONS, "detach") for node in sources)
    if is_flag or (v._node.type.indices and dtype == torch.float32):
        return v
    return Value(v._node.map("to_" + str(dtype).removeprefix("torch.")))


def _nan_to_num(rows: RowTensors, v: IndexMap, nan: Any = None, posinf: Any = None, neginf: Any = None) -> IndexMap:
    """For floats, the replay has filled in the defaults of the step's dtype."""

    def replaced(v: Value, nan: Any, posinf: Any, neginf: Any) -> Value:
        return f.where(v != v, nan, f.where(v == math.inf, posinf, f.where(v == -math.inf, neginf, v)))

    return rows.pointwise(replaced, v, *(0 if number is None else number for number in (nan, posinf, neginf)))


RULES: dict[str, Callable[..., Any]] = {
    **layout.RULES,
    **indexing.RULES,
    **products.RULES,
    **reductions.RULES,
    "nan_to_num": _nan_to_num,
}

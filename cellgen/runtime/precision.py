"""The dtypes of one call of a layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .signature import SizedCell

FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Precision(NamedTuple):
    parameters: torch.dtype  # and of the returned state
    exact: torch.dtype  # of what is carried between steps
    products: torch.dtype  # of their operands, where that is quicker
    output: torch.dtype
    lowered_output: torch.dtype  # of the signature's `lowered_outputs`
    mixed: bool  # values may have any dtype up to `exact`, and only products round them

    def of_output(self, cell: SizedCell, place: int) -> torch.dtype:
        return self.lowered_output if cell.signature.lowered_outputs[place] else self.output


def _plain(dtype: torch.dtype) -> Precision:
    return Precision(dtype, torch.promote_types(dtype, torch.float32), dtype, dtype, dtype, False)


PLAIN = {dtype: _plain(dtype) for dtype in FLOAT_TYPES}


def autocast_dtype(kind: str) -> torch.dtype | None:
    """What autocast lowers to on that kind of device, if it is on."""
    is_on = torch._C._is_any_autocast_enabled() and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def has_float32(nest: Any) -> bool:
    if isinstance(nest, tuple | list):
        return any([has_float32(item) for item in nest])  # noqa: C419 - for Dynamo
    return isinstance(nest, Tensor) and nest.dtype == torch.float32

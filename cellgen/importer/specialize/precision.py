"""The dtypes in which an imported step is computed. No value gets fewer bits than the step gives it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...runtime.export.mode import is_exporting
from ...runtime.precision import FLOAT_TYPES, PLAIN, Precision, autocast_dtype
from ..saved import by_stored_name
from .weights import real_dtype


@by_stored_name
class Dtypes(NamedTuple):
    """What a step's tape says."""

    rows: torch.dtype  # holds all that depends on the step's arguments. It has 16 bits only if all else has too
    weights: torch.dtype  # holds all that is computed once for a call
    products: torch.dtype | None  # the 16 bits in which the step does all its products with weights, or else all others
    is_uniform: bool  # all its numbers have one dtype, or are indices or bools
    rounds: bool = False  # a rounding to 16 bits is compiled in, which a change of dtype would outdate

    def precision(self, has_large_integers: bool, output: torch.dtype | None = None) -> Precision:
        """`output` is a dtype that all outputs have."""
        if self.is_uniform:
            return PLAIN[self.rows]
        if self.rows == torch.float64 or has_large_integers:
            return PLAIN[torch.float64]
        if self.products is None or is_exporting():  # a program goes by its tensors' dtypes
            return PLAIN[torch.float32]
        output = self.products if output == self.products else torch.float32
        return Precision(torch.float32, torch.float32, self.products, output, output, True)


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of the floats among them and the parts of the complex ones, and at least float32."""
    floats = [real_dtype(one) for one in dtypes if real_dtype(one) in FLOAT_TYPES]
    return functools.reduce(torch.promote_types, floats, torch.float32)


def autocast_for(precision: Precision, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Torch's share of a call, such as a product with a static, is then lowered only if the step's products are."""
    if precision.mixed or autocast_dtype(device.type) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)

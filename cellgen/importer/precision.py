"""The dtypes in which an imported step is computed. No value gets fewer bits than the step gives it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..runtime.precision import FLOAT_TYPES, PLAIN, Precision, autocast_dtype
from ..runtime.signature import SizedCell


class Dtypes(NamedTuple):
    """What a step's tape says. Pickled layers name this class."""

    rows: torch.dtype  # holds all that depends on the step's arguments. It has 16 bits only if all else has too
    weights: torch.dtype  # holds all that is computed once for a call
    products: torch.dtype | None  # the 16 bits in which the step does all its products with weights, if it does
    is_uniform: bool  # all its numbers have one dtype, or are indices or bools

    def precision(self, cell: SizedCell, exactly: bool, output: torch.dtype | None = None) -> Precision:
        """With `exactly`, integers are held as well as can be. `output` is a dtype that all outputs have."""
        if self.is_uniform:
            return PLAIN[self.rows]
        watches = cell.largest_integer is not None
        if self.rows == torch.float64 or (watches and exactly):
            return PLAIN[torch.float64]
        if self.products is None or torch.compiler.is_exporting():  # a program goes by its tensors' dtypes
            return PLAIN[torch.float32]
        output = self.products if output == self.products and not watches else torch.float32
        return Precision(torch.float32, torch.float32, self.products, output, output, True)


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of the floats among them, and at least float32."""
    return functools.reduce(torch.promote_types, [one for one in dtypes if one in FLOAT_TYPES], torch.float32)


def autocast_for(precision: Precision, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Torch's share of a call, such as a product with a static, is then lowered only if the step's products are."""
    if precision.mixed or autocast_dtype(device.type) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)

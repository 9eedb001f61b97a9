"""The dtypes of one call of a layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments.assertions import everywhere
from .internals import assert_on_device, is_any_autocast_on, is_compiling
from .memory import is_plain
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
    is_on = is_any_autocast_on() and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


class InexactInteger(ValueError):
    """An integer was too large for the floats that held it."""


def check_integers(cell: SizedCell, sizes: Tensor, is_final: bool = True) -> None:
    """Checks that the dtype of `sizes` holds every integer up to them.

    On a GPU the host waits for the answer only until one call has passed. Later calls assert it on the device.
    `is_final` says that the call has no further check.
    """
    bits, base = 53 if sizes.dtype == torch.float64 else 24, cell.base
    problem = (
        f"an integer in the step is near 2**{bits} or above, past which a fused loop cannot keep it exact, or it "
        "comes from a division by 0 or from NaN. Keep it smaller, as by subtracting an offset before the loop, or "
        f"convert it to a float{'. In float64 a layer holds integers up to 2**53' * (bits == 24)}"
    )
    fits = everywhere(sizes.detach() < 2**bits)
    is_hidden = is_compiling() or sizes.is_meta or not is_plain(fits)
    if is_hidden or (sizes.is_cuda and (base.has_small_integers or torch.cuda.is_current_stream_capturing())):
        assert_on_device(fits, problem)
    elif not fits:
        raise InexactInteger(problem)
    elif sizes.is_cuda and is_final:
        base.has_small_integers = True


def has_float32_parameter(parameters: Sequence[Sequence[Tensor]]) -> bool:
    return torch.float32 in [value.dtype for values in parameters for value in values]


def has_float32(nest: Any) -> bool:
    if isinstance(nest, tuple | list):
        return any([has_float32(item) for item in nest])  # noqa: C419 - for Dynamo
    return isinstance(nest, Tensor) and nest.dtype == torch.float32

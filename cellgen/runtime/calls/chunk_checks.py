"""Notices where chunks would lose range or accuracy that the loop keeps. Such a call then runs step by step.

Each check waits for the device once. Where the host cannot look, as under `torch.compile`, it is an assertion.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arguments.assertions import everywhere, is_hidden
from ..internals import assert_on_device

_GROWTH_WITH_RECALL = 4  # the recalls may cancel what the decays add, but not its rounding errors
_ROUNDINGS = 1 << 12  # by which a chunk's start may miss the end of the one before
_DRIFT = 2.0**-6  # the same for starts from float64, which are better than those ends


class Unfit(Exception):
    """This call has to run step by step."""


def check_products(
    factors: Sequence[Tensor], decays: Tensor | None, results: Sequence[Tensor], recalls: bool, batch_first: bool
) -> None:
    """Chunks of a matrix state multiply queries by keys and decays by decays, which the loop never does.

    `decays` are `[rows, steps, width]`. The others have a row for each chunk or sequence. The last factor is the start.
    """
    batch, dtype = len(factors[-1]), factors[-1].dtype
    limit = torch.finfo(dtype).max ** (1 / 6)  # three factors, with room for an incoming gradient
    everything = [one.detach() for one in (*factors, *results)]
    if not any(map(is_hidden, everything)):
        bounds = [bound for one in everything for bound in torch.aminmax(one)]
        found = torch.stack(bounds + ([] if decays is None else [decays.detach().abs().amax()])).tolist()
        if all(abs(bound) < limit for bound in found) and (decays is None or found[-1] <= 1):
            return
    sizes = [one.to(dtype).nan_to_num(0, 0, 0).abs().amax() for one in everything[: len(factors)]]
    fits = torch.stack(sizes).amax() < limit
    if decays is not None:
        logs = decays.detach().to(dtype).nan_to_num(1, 1, 1).abs().clamp(min=1 / limit).log().cumsum(1)
        growth = logs - logs.cummin(1).values.clamp(max=0)  # since any earlier step of the chunk
        fits = fits & (growth.amax() < math.log(_GROWTH_WITH_RECALL if recalls else limit))

    def are_finite(tensors: Sequence[Tensor]) -> Tensor:
        rows = [one.isfinite().all(1) for one in tensors]
        return torch.cat([one.view(batch, -1).T if batch_first else one.view(-1, batch) for one in rows]).all(0)

    _require(fits & (are_finite(results) | ~are_finite(factors)))


def check_starts(starts: Sequence[Tensor], finals: Sequence[Tensor], batch: int, is_wide: bool) -> None:
    """With time as rows, each chunk must have started where the one before it ended. Both are `[chunks * B, width]`."""
    start, final = (torch.cat(list(side), 1).detach().unflatten(0, (-1, batch)) for side in (starts, finals))
    numbers = torch.finfo(final.dtype)
    scale = torch.maximum(*[one.nan_to_num(0, 0, 0).abs().amax(0) for one in (final, start[:1])])
    allowed = scale * (_DRIFT if is_wide else _ROUNDINGS * numbers.eps) + numbers.tiny / numbers.eps
    agrees = ((start[1:] - final[:-1]).abs() <= allowed) | ~final[:-1].isfinite().all(-1, keepdim=True)
    _require(agrees & (scale < math.sqrt(numbers.max)))  # backward multiplies a start by a gradient, before its gain


def _require(holds: Tensor) -> None:
    if is_hidden(holds):
        assert_on_device(everywhere(holds), "chunks lose range or accuracy on these numbers. Set chunked=False")
    elif not holds.all():
        raise Unfit

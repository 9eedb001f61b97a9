"""Notices where chunks leave the dtype's range although the loop might not. Such a call then runs step by step.

Each check waits for the device once. Where the host cannot look, as under `torch.compile`, it is an assertion.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arguments.assertions import everywhere, is_hidden
from ..internals import assert_on_device

_DRIFT = 2.0**-6  # far more than rounding


class Overflow(Exception):
    """This call has to run step by step."""


def check_products(
    factors: Sequence[Tensor], decays: Tensor | None, start: Tensor, results: Sequence[Tensor], batch_first: bool
) -> None:
    """Chunks of a matrix state multiply queries by keys and decays by decays, which the loop never does.

    `decays` are `[rows, steps, width]`. The others have a row for each chunk, or for each sequence.
    """
    batch, most = len(start), torch.finfo(start.dtype).max
    limit, everything = most ** (1 / 3), [one.detach() for one in (*factors, *results)]  # three factors must fit
    if not any(map(is_hidden, everything)):
        bounds = [bound for one in everything for bound in torch.aminmax(one)]
        found = torch.stack(bounds + ([] if decays is None else [decays.detach().abs().amax()])).tolist()
        if all(abs(bound) < limit for bound in found) and (decays is None or found[-1] <= 1):
            return
    sizes = [one.to(start.dtype).nan_to_num(0, 0, 0).abs().amax() for one in everything[: len(factors)]]
    largest = torch.stack(sizes).amax().clamp(min=1)
    fits = largest < limit
    if decays is not None:
        growth = decays.detach().to(largest.dtype).nan_to_num(1, 1, 1).abs().clamp(min=1).log().sum(1)
        fits = fits & (growth.amax() + largest.log() < math.log(most))

    def are_finite(tensors: Sequence[Tensor]) -> Tensor:
        rows = [one.isfinite().all(1) for one in tensors]
        return torch.cat([one.view(batch, -1).T if batch_first else one.view(-1, batch) for one in rows]).all(0)

    _require(fits & (are_finite(results) | ~are_finite((*factors, start))))


def check_starts(starts: Sequence[Tensor], finals: Sequence[Tensor], batch: int) -> None:
    """With time as rows, each chunk must have started where the one before it ended. Both are `[chunks * B, width]`."""
    start, final = (torch.cat(list(side), 1).detach().unflatten(0, (-1, batch)) for side in (starts, finals))
    # A gain underflows before the state does only if that is above 1.
    scale = 1 + final.nan_to_num(0, 0, 0).abs().amax(0)
    _require(((start[1:] - final[:-1]).abs() <= _DRIFT * scale) | ~final[:-1].isfinite().all(-1, keepdim=True))


def _require(holds: Tensor) -> None:
    if is_hidden(holds):
        assert_on_device(everywhere(holds), "a product within a chunk leaves the dtype's range. Set chunked=False")
    elif not holds.all():
        raise Overflow

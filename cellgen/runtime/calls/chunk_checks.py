"""Notices where chunks would lose range or accuracy that the loop keeps. Such a call then runs step by step.

Each check waits for the device once. Where the host cannot look, as under `torch.compile`, it is an assertion.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..arguments.assertions import everywhere, is_hidden
from ..internals import assert_on_device
from ..signature import LinearForm

_GAIN = 4  # of a recall, or of the decays of a chunk that has one. Later recalls may cancel it, but not its rounding
_REFLECTING = 1.9  # a recall of such a gain hardly shrinks the state along its key, so errors there add up
_MOST_REFLECTIONS = 4  # in one direction within a chunk
_ROUNDINGS = 1 << 12  # by which a chunk's start may miss the end of the one before
_DRIFT = 2.0**-6  # the same for starts from float64, which are better than those ends


class Unfit(Exception):
    """This call has to run step by step."""


def check_products(
    form: LinearForm,
    given: Mapping[str, Tensor],
    start: Tensor,
    results: Sequence[Tensor],
    steps: int,
    batch_first: bool,
) -> None:
    """Chunks of a matrix state multiply queries by keys and decays by decays, which the loop never does.

    `given` and `results` have a row for each chunk of so many `steps`, or for each sequence.
    """
    batch, dtype, given = len(start), start.dtype, {name: one.detach() for name, one in given.items()}
    limit = torch.finfo(dtype).max ** (1 / 6)  # three factors, with room for an incoming gradient
    factors, results = [*given.values(), start.detach()], [one.detach() for one in results]
    decays = None if form.decay is None else given[form.decay].unflatten(1, (steps, -1))
    gains = _gains(form, given, steps)
    if not any(map(is_hidden, (*factors, *results))):
        bounds = [(bound, limit) for one in (*factors, *results) for bound in torch.aminmax(one)]
        bounds += [(one.amax(), _GAIN) for one in gains] + ([] if decays is None else [(decays.abs().amax(), 1)])
        found = torch.stack([bound for bound, _ in bounds]).tolist()
        for (key, _, _), gain, largest in zip(form.recalled, gains, found[2 * len(factors + results) :]):
            if not largest <= _REFLECTING:
                keys = given[key].reshape(len(given[key]), steps, -1, form.keys)
                _check_reflections(keys, gain)
        if all(abs(value) <= most for value, (_, most) in zip(found, bounds)):
            return
    pairs = [(one, limit) for one in factors] + [(one, _GAIN) for one in gains]
    fits = torch.stack([one.to(dtype).nan_to_num(0, 0, 0).abs().amax() <= most for one, most in pairs]).all()
    if decays is not None:
        logs = decays.to(dtype).nan_to_num(1, 1, 1).abs().clamp(min=1 / limit).log().cumsum(1)
        growth = logs - logs.cummin(1).values.clamp(max=0)  # since any earlier step of the chunk
        fits = fits & (growth.amax() < math.log(_GAIN if gains else limit))

    def are_finite(tensors: Sequence[Tensor]) -> Tensor:
        rows = [one.isfinite().all(1) for one in tensors]
        return torch.cat([one.view(batch, -1).T if batch_first else one.view(-1, batch) for one in rows]).all(0)

    _require(fits & (are_finite(results) | ~are_finite(factors)))


def _gains(form: LinearForm, given: Mapping[str, Tensor], steps: int) -> list[Tensor]:
    """For each write with a recall, by step and head, a bound on how much of the state it writes back."""
    names = dict.fromkeys([name for key, vector, _ in form.recalled for name in (key, vector)])
    norms = {name: torch.linalg.vector_norm(given[name].reshape(-1, form.keys), dim=1) for name in names}
    found = []
    for key, vector, scalar in form.recalled:
        rows = len(given[key]) * steps
        parts = [norms[key], norms[vector], *([given[scalar].abs()] if isinstance(scalar, str) else [])]
        parts = [part.reshape(rows, -1) for part in parts]
        heads = max([part.shape[1] for part in parts])
        gain = math.prod([part if part.shape[1] == heads else part.amax(1, keepdim=True) for part in parts])
        found.append(gain if isinstance(scalar, str) else gain * abs(scalar))
    return found  # type: ignore[return-value]


def _check_reflections(keys: Tensor, gain: Tensor) -> None:
    """Equal keys round their products alike at every step, where the loop's errors would average out.

    `keys` are `[chunks, steps, heads, size]`.
    """
    reflects = (gain > _REFLECTING).view(*keys.shape[:2], -1)
    reflects = (reflects if reflects.shape[2] == keys.shape[2] else reflects.any(2, keepdim=True)).unsqueeze(3)
    reflects, keys = (one.transpose(1, 2) for one in (reflects.expand(*keys.shape[:3], 1), keys))
    chosen = (reflects.sum((2, 3)) > _MOST_REFLECTIONS).nonzero(as_tuple=True)
    directions = (torch.nn.functional.normalize(keys[chosen], dim=2) * reflects[chosen]).nan_to_num(0)
    _require(((directions @ directions.mT).square().sum(2) <= _MOST_REFLECTIONS + 0.5).all())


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

"""ATen's operators that are written in torch, with operators that have a rule. They are lowered like the user's code.

A setting that changes between calls arrives as a tensor. A result that is left out serves only torch's own backward.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..internals import decomposed
from ..lowering.refusals import unfusable

_MOST_CHOSEN = 16  # by topk one at a time. For more it sorts


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _bent(gap: Tensor, bend: Any) -> Tensor:
    """A parabola up to `bend`, and beyond it a line of slope 1."""
    near = torch.where(gap >= bend, 0, gap)  # or an infinite gap would give the parabola a gradient of NaN
    return torch.where(gap >= bend, gap - 0.5 * bend, 0.5 * near * near / (bend + (bend == 0)))


def _huber(v: Tensor, target: Tensor, reduction: int = 1, delta: Any = 1.0) -> Tensor:
    gap = (v - target).abs()
    slope = torch.where(gap >= delta, delta, gap)
    return _reduced(slope * (gap - 0.5 * slope), reduction)


def _smooth_l1(v: Tensor, target: Tensor, reduction: int = 1, beta: Any = 1.0) -> Tensor:
    return _reduced(_bent((v - target).abs(), beta), reduction)


def _distances(a: Tensor, b: Tensor, p: Any = 2, mode: int | None = None) -> Tensor:
    if isinstance(p, Tensor):
        raise unfusable("a distance's order must be the same in every call")
    distances: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)
    return distances


def _trilinear(a: Tensor, weight: Tensor, b: Tensor, *axes: Any) -> Tensor:
    """`axes` are those that each operand lacks, and then those to sum over."""
    letters = string.ascii_lowercase[: a.dim() + len(axes[0])]
    first, middle, last, result = ("".join(c for at, c in enumerate(letters) if at not in out) for out in axes[:4])
    return torch.einsum(f"{first},{middle},{last}->{result}", a, weight, b)


def _windows(
    v: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, fill: float, beyond: float
) -> Tensor:
    """The pooling windows over the last two axes, with each window's elements on a new last axis.

    The padding is `fill`. With `ceil_mode` the last window may reach past that, where it holds `beyond`.
    """
    size, stride, padding, dilation = ((list(one) * 2)[:2] for one in (size, stride or size, padding, dilation))
    v, shifts = F.pad(v, [padding[1]] * 2 + [padding[0]] * 2, value=fill) if any(padding) else v, []
    for axis, count, step, pad, gap in zip((-2, -1), size, stride, padding, dilation):
        extent, span = v.shape[axis], gap * (count - 1) + 1
        last = (extent - span + (step - 1) * ceil_mode) // step * step
        last -= step * (ceil_mode and last >= extent - pad)  # no window starts in the padding
        if last + span > extent:
            v = F.pad(v, [0, 0] * (-1 - axis) + [0, last + span - extent], value=beyond)
        shifts.append([slice(start, start + last + 1, step) for start in range(0, span, gap)])
    v = v / 1  # kernels store a quotient, so each shift is a slice of one value
    return torch.stack([v[..., rows, columns] for rows, columns in itertools.product(*shifts)], -1)


def _is_largest(v: Tensor) -> Tensor:
    """Which elements equal the maximum along the last axis."""
    kept = v.detach() / 1  # kernels store a quotient; a recomputed value could differ in its last bit
    return kept == kept.amax(-1, keepdim=True)


def _max_pool(
    v: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> tuple[Tensor]:
    """The gradient goes to a window's last NaN, or else to its first maximum, and never to the padding."""
    windows = _windows(v, size, stride, padding, dilation, ceil_mode, -math.inf, -math.inf)
    wins = _is_largest(windows)
    if any(padding):
        wins = wins & (_windows(v.new_ones(v.shape[-2:]), size, stride, padding, dilation, ceil_mode, 0, 0) > 0)
    ranks = torch.where(windows.isnan(), torch.arange(windows.shape[-1]) + 2.0, wins.to(v.dtype))
    return (windows.gather(-1, ranks.argmax(-1, keepdim=True)).squeeze(-1),)


def _average_pool(
    v: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows = _windows(v, size, stride, padding, (1,), ceil_mode, 0, 0)
    if divisor or (counts_padding and not ceil_mode):
        return windows.sum(-1) / (divisor or windows.shape[-1])
    counted = _windows(v.new_ones(v.shape[-2:]), size, stride, padding, (1,), ceil_mode, float(counts_padding), 0)
    return windows.sum(-1) / counted.sum(-1)


def _sort(v: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """Each element's place is the number of those that go before it. It is stable, and NaN counts as the largest."""
    v = v.movedim(dim, -1)
    kept, places = v.detach() / 1, torch.arange(v.shape[-1])  # as in `_is_largest`
    own, others = kept[..., None, :], kept[..., :, None]
    small, large = (own, others) if descending else (others, own)
    is_less, is_more = (
        (small < large) | (large.isnan() & ~small.isnan()),
        (large < small) | (small.isnan() & ~large.isnan()),
    )
    ranks = (is_less | (~is_more & (places[:, None] < places))).sum(-2)
    order = torch.zeros_like(ranks).scatter(-1, ranks, places.expand_as(ranks))
    return v.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _top(v: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Tensor, Tensor]:
    """NaN counts as the largest number. Of equal elements the first wins, which torch leaves open."""
    if k > _MOST_CHOSEN:
        values, order = _sort(v, dim, largest)
        return values.narrow(dim, 0, k), order.narrow(dim, 0, k)
    v = v.movedim(dim, -1)
    scores = v.detach() if largest else -v.detach()
    places, indices = torch.arange(v.shape[-1]), list[Tensor]()
    is_free, is_nan = torch.ones_like(v, dtype=torch.bool), scores.isnan()
    for _ in range(k):
        # Scores may be -inf themselves, so that cannot mark the ones that are taken.
        wins = _is_largest(torch.where(is_free & ~is_nan, scores, -math.inf))
        ranks = torch.where(is_nan, 2.0 if largest else 0.5, wins.to(v.dtype))
        indices.append(torch.where(is_free, ranks, 0).argmax(-1, keepdim=True))
        is_free = is_free & (places != indices[-1])
    chosen = [v.gather(-1, index) for index in indices]
    return torch.cat(chosen, -1).movedim(-1, dim), torch.cat(indices, -1).movedim(-1, dim)


def _sinc(v: Tensor) -> Tensor:
    """Uses the series near 0, where the two terms of the quotient's gradient would cancel."""
    is_near = v.abs() < 0.03
    angle, square = math.pi * torch.where(is_near, 1, v), (math.pi * torch.where(is_near, v, 0)) ** 2
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    return torch.where(is_near, series, angle.sin() / angle)


# These take their formulas from torch's table of decompositions. That table is written for values, so list an operator
# here only if the formula's gradient is torch's too, also at infinities and NaN. `huber_loss` and `sinc` fail that.
_DECOMPOSED = "nansum count_nonzero glu linalg_cross mse_loss nll_loss_forward binary_cross_entropy_with_logits"

COMPOSITES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(decomposed, name) for name in _DECOMPOSED.split()},
    "sinc": _sinc,
    "sort": _sort,
    "topk": _top,
    **dict.fromkeys(("_cdist_forward", "_euclidean_dist"), _distances),
    "_trilinear": _trilinear,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
}

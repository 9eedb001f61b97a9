"""The running order of a batch of sequences: wave k holds the k-th running step of each, longest sequence first."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..layouts import Steps
from ..uploads import to_device


class Order(NamedTuple):
    """A batch in running order. The tensors are on the CPU."""

    wave_sizes: list[int]
    rows: Tensor  # the caller's row for each row in running order
    sequences: Tensor  # the sequence in each slot of a wave


def running_steps(layout: Steps, device: torch.device | None = None) -> Tensor:
    """Bool `[steps, batch]`: which steps run. Without a `device`, it is where the layout says so."""
    if layout.mask is not None:
        runs = layout.mask
    elif layout.batch_sizes is not None:
        runs = torch.arange(layout.batch, device="cpu") < layout.batch_sizes[:, None]
    elif layout.lengths is not None:
        runs = torch.arange(layout.steps, device=layout.lengths.device)[:, None] < layout.lengths
    else:
        runs = torch.ones(layout.steps, layout.batch, dtype=torch.bool, device=device or "cpu")
    return runs if device is None else to_device(runs, device)


def as_rows(by_step: Tensor, batch_first: bool) -> Tensor:
    """From `[T, B, ...]` to rows, which are in the order of `[B, T]` if `batch_first`."""
    return (by_step.transpose(0, 1) if batch_first else by_step).flatten(0, 1)


def as_steps(rows: Tensor, layout: Steps, batch_first: bool) -> Tensor:
    """Undoes `as_rows`."""
    if batch_first:
        return torch.unflatten(rows, 0, (layout.batch, layout.steps)).transpose(0, 1)
    return torch.unflatten(rows, 0, (layout.steps, layout.batch))


def packed_positions(layout: Steps, rows: int) -> Tensor:
    """Where each packed row would be in the padded batch."""
    return running_steps(layout).flatten().nonzero_static(size=rows)[:, 0]


def order_steps(layout: Steps, reverse: bool, batch_first: bool) -> Order:
    """Reads the mask or the lengths on the host."""
    runs = running_steps(layout).cpu()
    counts, sequences = runs.sum(0).sort(descending=True, stable=True)
    numbers = (torch.ones_like(runs) if layout.batch_sizes is None else runs).flatten().cumsum(0) - 1
    numbers, runs = as_steps(numbers, layout, batch_first)[:, sequences], runs[:, sequences]
    if reverse:
        numbers, runs = numbers.flip(0), runs.flip(0)
    alive = torch.arange(layout.steps, device="cpu")[:, None] < counts
    rows = numbers.gather(0, (~runs).argsort(dim=0, stable=True))[alive]
    return Order([size for size in alive.sum(1).tolist() if size], rows, sequences)

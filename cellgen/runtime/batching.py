"""The ways a batch of sequences can arrive, each turned into rows and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import checks
from .job import Steps
from .layer import packed_positions
from .ordering import running_steps


class Padded:
    """`[T, B, ...]`, `[B, T, ...]`, or `[T, ...]` without a batch."""

    def __init__(self, x: Any, batch_first: bool) -> None:
        self.data = checks.tensor("x", x)
        if x.dim() not in (2, 3):
            raise ValueError(f"x must be [T, B, D], [B, T, D] with batch_first, or [T, D], not {list(x.shape)}")
        self.batched = x.dim() == 3
        self.swapped = batch_first and self.batched
        self.steps = x.shape[1 if self.swapped else 0]
        self.batch = x.shape[0 if self.swapped else 1] if self.batched else 1
        if self.steps == 0:
            raise ValueError(f"x has no steps: its shape is {list(x.shape)} and batch_first={batch_first}")
        self.rows = self.steps * self.batch
        self.layout = Steps(self.steps, self.batch)
        self.input_axes = self.flag_axes = (
            tuple(x.shape[:-1]),
            "B, T, " if self.swapped else "T, " + "B, " * self.batched,
        )

    def by_step(self, value: Tensor) -> Tensor:
        """From the caller's leading axes to `[T, B]`."""
        return value.transpose(0, 1) if self.swapped else value if self.batched else value.unsqueeze(1)

    def unwrap(self, name: str, value: Any) -> Any:
        return value

    def to_rows(self, value: Tensor) -> Tensor:
        return self.by_step(value).reshape(self.rows, value.shape[-1])

    def from_rows(self, rows: Tensor) -> Any:
        if not self.batched:
            return rows
        padded = rows.view(self.steps, self.batch, rows.shape[1])
        return padded.transpose(0, 1) if self.swapped else padded

    def to_slots(self, value: Tensor) -> Tensor:
        """From the caller's order of sequences, on the last axis but one, to the rows' order."""
        return value if self.batched else value.unsqueeze(-2)

    def from_slots(self, value: Tensor) -> Tensor:
        return value if self.batched else value.squeeze(-2)


class Packed:
    """A `PackedSequence`. With a mask or resets it is padded, since they are given step by step."""

    batched = True

    def __init__(self, x: PackedSequence, batch_first: bool, pad: bool) -> None:
        self.x, self.data, self.swapped = x, checks.tensor("x.data", x.data), batch_first
        if x.data.dim() != 2:
            raise ValueError(f"a packed x must hold [rows, D], not {list(x.data.shape)}")
        sizes = x.batch_sizes
        if torch.compiler.is_compiling() and x.sorted_indices is not None:
            self.batch = x.sorted_indices.shape[0]
        else:
            self.batch = _check_packing(x)
        self.steps, self.rows = sizes.shape[0], x.data.shape[0]
        self.layout = Steps(self.steps, self.batch, batch_sizes=sizes.clone())
        self.input_axes = (self.rows,), "rows, "
        self.flag_axes = ((self.batch, self.steps), "B, T, ") if batch_first else ((self.steps, self.batch), "T, B, ")
        self.positions = packed_positions(self.layout, self.rows).to(x.data.device) if pad else None
        if pad:
            self.rows = self.steps * self.batch
            self.layout = Steps(self.steps, self.batch, lengths=running_steps(self.layout).sum(0))

    def by_step(self, value: Tensor) -> Tensor:
        by_step = value.T if self.swapped else value
        return by_step if self.x.sorted_indices is None else by_step.index_select(1, self.x.sorted_indices)

    def unwrap(self, name: str, value: Any) -> Any:
        if not isinstance(value, PackedSequence):
            raise TypeError(f"x is packed, so {name} must be a PackedSequence too, not {type(value).__name__}")
        for ours, theirs in zip(self.x[1:3], value[1:3]):
            if (ours is None) != (theirs is None) or (ours is not None and not torch.equal(ours, theirs)):
                raise ValueError(f"{name} must be packed like x, with the same lengths and order")
        return value.data

    def to_rows(self, value: Tensor) -> Tensor:
        if self.positions is None:
            return value
        return value.new_zeros(self.rows, value.shape[1]).index_copy(0, self.positions, value)

    def from_rows(self, rows: Tensor) -> Any:
        data = rows if self.positions is None else rows.index_select(0, self.positions)
        return PackedSequence(data, *self.x[1:])

    def to_slots(self, value: Tensor) -> Tensor:
        return value if self.x.sorted_indices is None else value.index_select(-2, self.x.sorted_indices)

    def from_slots(self, value: Tensor) -> Tensor:
        return value if self.x.unsorted_indices is None else value.index_select(-2, self.x.unsorted_indices)


def _check_packing(x: PackedSequence) -> int:
    """The number of sequences."""
    sizes = x.batch_sizes
    valid = sizes.dtype == torch.int64 and sizes.dim() == 1 and len(sizes) > 0 and int(sizes.sum()) == len(x.data)
    if not valid or sizes[-1] < 1 or sizes[0] > len(x.data) or bool((sizes[1:] > sizes[:-1]).any()):
        raise ValueError("x.batch_sizes must be positive, must never rise, and must add up to the rows of x.data")
    if any(indices is not None and indices.shape != (int(sizes[0]),) for indices in x[2:]):
        raise ValueError("x.sorted_indices and x.unsorted_indices must have an entry for each sequence")
    return int(sizes[0])


def with_mask(layout: Steps, mask: Tensor) -> Steps:
    """A private copy, as backward reads it again."""
    if layout.lengths is not None:
        lengths = layout.lengths.to(mask.device, non_blocking=True)
        mask = mask & (torch.arange(layout.steps, device=mask.device)[:, None] < lengths)
    return Steps(layout.steps, layout.batch, mask=mask.clone(memory_format=torch.contiguous_format))


def split_resets(layout: Steps, reset: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each sequence's first running step is reset, `[B, 1]`; and the running step after each row, `[rows, 1]`."""
    never = reset.new_zeros(1, layout.batch)
    if layout.mask is not None:
        times = torch.arange(layout.steps, device=reset.device)[:, None]
        next_running = torch.where(layout.mask, times, layout.steps).flip(0).cummin(0).values.flip(0)
        reset = torch.cat([reset, never]).gather(0, next_running)
    elif layout.lengths is not None:
        reset = reset & running_steps(layout).to(reset.device, non_blocking=True)
    return reset[0, :, None].clone(), torch.cat([reset[1:], never]).view(layout.steps * layout.batch, 1)

"""Puts rows in running order: wave after wave, and the same for both directions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .job import Job, Steps, Waves


@dataclass(frozen=True)
class Layout:
    """Wave `w` holds rows `starts[w]:starts[w + 1]`. A sequence keeps the same place, its *slot*, in every wave."""

    starts: Sequence[int]
    orders: Sequence[Tensor | None]  # per direction, the caller's row of each row; None if it is the same
    slots: int = 0
    slot_order: Tensor | None = None  # the caller's sequence in each slot
    lengths: Tensor | None = None  # per slot; None if all run in every wave
    live: Tensor | None = None  # bool [rows]: only the device knows which steps run, so every slot has a row
    edge_starts: Sequence[int] = (0,)
    edge_order: Tensor | None = None
    tables: dict[str, Tensor] = field(default_factory=dict)  # a forest's links, as the kernels name them

    @property
    def waves(self) -> int:
        return len(self.starts) - 1

    def bounds(self, edges: bool) -> Sequence[int]:
        return self.edge_starts if edges else self.starts

    def gather(self, tensors: Sequence[Tensor], edges: bool) -> Tensor:
        """From the caller's `[rows, width]` per direction to `[directions, rows, width]`, zero in dead rows."""
        orders = [self.edge_order] if edges else self.orders
        if len(tensors) == 1 and orders[0] is None:
            return aligned(tensors[0])[None]
        result = tensors[0].new_empty(len(tensors), self.bounds(edges)[-1], tensors[0].shape[1])
        for tensor, order, target in zip(tensors, orders, result):
            if order is None:
                target.copy_(tensor)
            else:
                torch.index_select(tensor, 0, order, out=target)
        return result if self.live is None else result.masked_fill_(~self.live[:, None], 0)

    def scatter(self, rows: Tensor, directions: Sequence[int], count: int, edges: bool = False) -> Tensor:
        """Back to the caller's `count` rows, with `directions` side by side and zeros at skipped steps."""
        orders = [self.edge_order] if edges else self.orders
        if len(rows) == 1 and orders[0] is None:
            return rows.squeeze_(0)  # in place, since autograd restricts what callers may do to a view
        width = rows.shape[2]
        result = (rows.new_empty if count == rows.shape[1] else rows.new_zeros)(count, len(directions) * width)
        for place, direction in enumerate(directions):
            target, order = result[:, place * width : (place + 1) * width], orders[direction]
            if order is None:
                target.copy_(rows[direction])
            else:
                target.index_copy_(0, order, rows[direction])
        return result

    def to_slots(self, states: Tensor) -> Tensor:
        """`states` is `[directions, batch, width]`."""
        return states if self.slot_order is None else states.index_select(1, self.slot_order)

    def from_slots(self, states: Tensor) -> Tensor:
        if self.slot_order is None:
            return states.clone(memory_format=torch.contiguous_format)
        return states.new_empty(states.shape).index_copy_(1, self.slot_order, states)

    def last_copy(self, carry: Tensor) -> Tensor:
        """Of a forward carry `[directions, 2, slots, width]`, the copy that each slot's last step wrote."""
        if self.lengths is None:
            return carry[:, self.waves % 2]
        return torch.where(self.lengths[:, None] % 2 == 1, carry[:, 1], carry[:, 0])

    def device_bounds(self, edges: bool, device: torch.device) -> Tensor:
        bounds = self.bounds(edges)
        if isinstance(bounds, range):  # made on the device, which a caller's CUDA graph can capture
            return torch.arange(bounds.start, bounds.stop, bounds.step, device=device)
        return _upload(torch.tensor(bounds, device="cpu"), device)


def aligned(tensor: Tensor) -> Tensor:
    """Kernels are compiled for contiguous tensors at multiples of 16 bytes."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def layout_of(job: Job) -> Layout:
    steps = job.layout
    if isinstance(steps, Waves):
        return _forest(steps, job.device)
    if steps.batch == 0:
        return Layout((0,), [None] * len(job.reverse))
    if steps.batch_sizes is not None:
        lengths = torch.searchsorted(-steps.batch_sizes, -torch.arange(steps.batch, device="cpu"))
        return _compact(job, lengths, steps.batch_sizes.cumsum(0) - steps.batch_sizes, None)
    if steps.mask is not None:
        return _masked(job, steps, steps.mask)
    if steps.lengths is None:
        return _dense(job, steps)
    if steps.lengths.device.type != "cpu":
        return _masked(job, steps, torch.arange(steps.steps, device=job.device)[:, None] < steps.lengths)
    lengths, sequences = steps.lengths.sort(descending=True, stable=True)
    return _compact(job, lengths, torch.arange(steps.steps, device="cpu") * steps.batch, sequences)


def _dense(job: Job, steps: Steps) -> Layout:
    flipped = None
    if any(job.reverse):
        flipped = torch.arange(job.rows, device=job.device).view(steps.steps, steps.batch).flip(0).flatten()
    orders = [flipped if reverse else None for reverse in job.reverse]
    return Layout(range(0, job.rows + 1, steps.batch), orders, steps.batch)


def _masked(job: Job, steps: Steps, mask: Tensor) -> Layout:
    """Each sequence's running steps come first, and its skipped ones follow as dead rows."""
    skipped = (~mask).to(torch.uint8)
    sequence = torch.arange(steps.batch, device=job.device)
    orders = []
    for reverse in job.reverse:
        step = (skipped.flip(0) if reverse else skipped).argsort(dim=0, stable=True)
        orders.append(((steps.steps - 1 - step if reverse else step) * steps.batch + sequence).flatten())
    lengths = mask.sum(0)
    live = (torch.arange(steps.steps, device=job.device)[:, None] < lengths).flatten()
    return Layout(range(0, job.rows + 1, steps.batch), orders, steps.batch, lengths=lengths, live=live)


def _compact(job: Job, lengths: Tensor, step_rows: Tensor, sequences: Tensor | None) -> Layout:
    """The host knows the lengths, longest first, so a skipped step has no row at all."""
    running = torch.arange(int(lengths[0]), device="cpu")[:, None] < lengths
    wave, slot = running.nonzero(as_tuple=True)
    sequence = slot if sequences is None else sequences[slot]
    orders = [
        None
        if sequences is None and not reverse
        else _upload(step_rows[lengths[slot] - 1 - wave if reverse else wave] + sequence, job.device)
        for reverse in job.reverse
    ]
    slot_order = None if sequences is None else _upload(sequences, job.device)
    starts = (0, *running.sum(1).cumsum(0).tolist())
    return Layout(starts, orders, len(lengths), slot_order, _upload(lengths, job.device))


def _forest(waves: Waves, device: torch.device) -> Layout:
    links = ("child_starts", "children", "parent_starts", "parent_edges")
    return Layout(
        tuple(waves.node_starts.tolist()),
        [_upload(waves.node_rows, device)],
        edge_starts=tuple(waves.edge_starts.tolist()),
        edge_order=_upload(waves.edge_rows, device),
        tables={name: aligned(_upload(getattr(waves, name), device)) for name in links},
    )


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)  # does not wait for the device
    return tensor.to(device)

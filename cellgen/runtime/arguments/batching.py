"""The ways in which a call's rows can arrive, each turned into flat rows and back."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..calls.ordering import packed_positions, running_steps
from ..internals import assume, is_compiling
from ..layouts import Steps, Waves
from ..request import Request
from ..signature import SizedCell
from ..uploads import to_device, uploaded_once
from . import checks

Axes = tuple[tuple[int, ...], str]  # sizes, and their names for a message, as in "T, B, "


def batch_of(request: Request, cell: SizedCell, batch_first: bool) -> Batching:
    """Checks the shape of `x`."""
    batch = _batching(request, cell, batch_first)
    batch.resets = request.reset is not None
    return batch


def _batching(request: Request, cell: SizedCell, batch_first: bool) -> Batching:
    shape = cell.signature.argument_shapes[0]
    if request.forest is not None:
        return Nodes(request.x, request.forest, cell)
    if request.is_step:
        return OneStep(request.x, shape)
    if not isinstance(request.x, PackedSequence):
        return Padded(request.x, batch_first, shape)
    if request.lengths is not None:
        raise ValueError("lengths cannot be given with a packed x, which has its own")
    pad = request.mask is not None or request.reset is not None or bool(cell.lengths)
    return Packed(request.x, batch_first, shape, request.inputs, pad)


def flat(value: Tensor, leading: int) -> Tensor:
    """With one axis after the `leading` ones."""
    count = value.dim() - leading
    return value if count == 1 else value.flatten(leading) if count else value.unsqueeze(-1)


class Batching:
    """Unless a subclass says otherwise, the caller's tensors are rows already."""

    layout: Steps | Waves
    device: torch.device
    rows: int
    edges = sequences = 0
    slots: tuple[int, ...] = ()  # the batch axis of a state or a static, if they have one
    leading: Mapping[str, Axes]  # by the kind of an argument, the axes before its shape
    flag_axes: Axes  # of a mask or a reset
    supplied: Mapping[str, Sequence[Tensor]]  # row inputs that describe the batch, by source
    resets = False
    can_chunk = True
    rows_batch_first = False  # whether the rows are in the order of `[B, T]`

    def _describe(self, layout: Steps, device: torch.device, axes: Axes, is_batched: bool = True) -> None:
        self.layout, self.device, self.rows, self.sequences = layout, device, layout.steps * layout.batch, layout.batch
        self.slots, self.flag_axes, self.supplied = (layout.batch,) * is_batched, axes, {}
        self.leading = {"Input": axes, "Static": (self.slots, "B, " * is_batched)}

    def unwrap(self, name: str, value: Any) -> Any:
        """The tensor in `x` or in a further input."""
        return value

    def by_step(self, value: Tensor) -> Tensor:
        """From the caller's leading axes to `[T, B]`."""
        return value.unsqueeze(0)

    def to_rows(self, value: Tensor) -> Tensor:
        return value

    def from_rows(self, rows: Tensor) -> Any:
        return rows

    def to_slots(self, value: Tensor) -> Tensor:
        """From the caller's order of sequences, on the last axis but one, to the rows' order."""
        return value

    def from_slots(self, finals: Sequence[Tensor]) -> Sequence[Tensor]:
        return finals


class Rows(Batching):
    """What one part of a linear cell hands to another."""

    def __init__(self, layout: Steps, device: torch.device) -> None:
        self._describe(layout, device, ((layout.steps * layout.batch,), "rows, "))


class OneStep(Batching):
    """`[B, ...]`."""

    can_chunk = False

    def __init__(self, x: Any, shape: tuple[int, ...]) -> None:
        sizes = checks.leading_sizes("x_t", x, shape, "B")
        if len(sizes) != 1:
            raise ValueError(f"x_t must be [B, D], not {list(x.shape)}")
        self._describe(Steps(1, sizes[0]), x.device, (sizes, "B, "))


class Padded(Batching):
    """`[T, B, ...]`, `[B, T, ...]`, or `[T, ...]` without a batch."""

    def __init__(self, x: Any, batch_first: bool, shape: tuple[int, ...]) -> None:
        sizes = checks.leading_sizes("x", x, shape, "B, T" if batch_first else "T, B", "T")
        if len(sizes) not in (1, 2):
            raise ValueError(f"x must be [T, B, D], [B, T, D] with batch_first, or [T, D], not {list(x.shape)}")
        self._is_batched = len(sizes) == 2
        self._is_swapped = batch_first and self._is_batched
        self._steps, batch = (sizes[1], sizes[0]) if self._is_swapped else (*sizes, 1)[:2]
        if self._steps == 0:
            raise ValueError(f"x has no steps: its shape is {list(x.shape)} and batch_first={batch_first}")
        names = "B, T, " if self._is_swapped else "T, " + "B, " * self._is_batched
        self._describe(Steps(self._steps, batch), x.device, (sizes, names), self._is_batched)

    def keep_order(self) -> None:
        """Leaves the rows in the order of the caller's tensors."""
        self.rows_batch_first = self._is_swapped

    def by_step(self, value: Tensor) -> Tensor:
        return value.transpose(0, 1) if self._is_swapped else value if self._is_batched else value.unsqueeze(1)

    def to_rows(self, value: Tensor) -> Tensor:
        return (value if self.rows_batch_first else self.by_step(value)).reshape(self.rows, value.shape[-1])

    def from_rows(self, rows: Tensor) -> Any:
        if not self._is_batched:
            return rows
        if self.rows_batch_first:
            return rows.view(self.sequences, self._steps, *rows.shape[1:])
        padded = rows.view(self._steps, self.sequences, *rows.shape[1:])
        return padded.transpose(0, 1) if self._is_swapped else padded

    def to_slots(self, value: Tensor) -> Tensor:
        return value if self._is_batched else value.unsqueeze(-2)

    def from_slots(self, finals: Sequence[Tensor]) -> Sequence[Tensor]:
        return finals if self._is_batched else [state.squeeze(-2) for state in finals]


class Packed(Batching):
    """A `PackedSequence`. With a mask or resets it is padded, since they are given step by step."""

    def __init__(
        self, x: PackedSequence, batch_first: bool, shape: tuple[int, ...], inputs: Mapping[str, Any], pad: bool
    ) -> None:
        if len(checks.leading_sizes("x.data", x.data, shape, "rows")) != 1:
            raise ValueError(f"a packed x must hold [rows, D], not {list(x.data.shape)}")
        self._x, self._is_swapped = x, batch_first
        batch, steps, rows = _count_sequences(x), x.batch_sizes.shape[0], x.data.shape[0]
        packed = Steps(steps, batch, batch_sizes=checks.batch_sizes(x.batch_sizes, rows, batch, _packings(x, inputs)))
        self._positions = to_device(packed_positions(packed, rows), x.data.device) if pad else None
        layout = Steps(steps, batch, lengths=running_steps(packed).sum(0)) if pad else packed
        self._describe(layout, x.data.device, ((rows,), "rows, "))
        self.rows = steps * batch if pad else rows
        self.flag_axes = ((batch, steps), "B, T, ") if batch_first else ((steps, batch), "T, B, ")

    def unwrap(self, name: str, value: Any) -> Any:
        if not isinstance(value, PackedSequence):
            raise TypeError(f"x is packed, so {name} must be a PackedSequence too, not {type(value).__name__}")
        return value.data

    def by_step(self, value: Tensor) -> Tensor:
        by_step = value.T if self._is_swapped else value
        return by_step if self._x.sorted_indices is None else by_step.index_select(1, self._x.sorted_indices)

    def to_rows(self, value: Tensor) -> Tensor:
        if self._positions is None:
            return value
        return value.new_zeros(self.rows, value.shape[1]).index_copy(0, self._positions, value)

    def from_rows(self, rows: Tensor) -> Any:
        return PackedSequence(rows if self._positions is None else rows.index_select(0, self._positions), *self._x[1:])

    def to_slots(self, value: Tensor) -> Tensor:
        return value if self._x.sorted_indices is None else value.index_select(-2, self._x.sorted_indices)

    def from_slots(self, finals: Sequence[Tensor]) -> Sequence[Tensor]:
        order = self._x.unsorted_indices
        return finals if order is None else [state.index_select(-2, order) for state in finals]


class Nodes(Batching):
    """A row for each node of a forest. The final states are those of its roots."""

    def __init__(self, x: Any, forest: Any, cell: SizedCell) -> None:
        self.device = device = x.device if isinstance(x, Tensor) else forest.device  # it is checked below
        if forest.device != device:
            forest = uploaded_once(forest._roots, device, functools.partial(forest.to, device, non_blocking=True))
        self.layout, self._roots = Waves(*forest._waves), forest._roots
        self.rows, self.edges = self.layout.node_rows.shape[0], self.layout.edge_rows.shape[0]
        shape, compiled = cell.signature.argument_shapes[0], cell.compiled
        axes = "[forest.num_nodes, input_size]" if len(shape) == 1 else "[forest.num_nodes, *shape]"
        checks.shaped("x", x, (self.rows, *shape), axes, device)
        if compiled.children_read is not None and forest._most_children > compiled.children_read:
            raise ValueError(
                f"node {forest._widest_node} of the forest has {forest._most_children} children, "
                f"but {compiled.name} reads only {compiled.children_read} with child()"
            )
        self.leading = {"Input": ((self.rows,), "nodes, "), "Edge": ((self.edges,), "edges, ")}
        read = dict(cell.input_places)
        tables = {"counts": forest._child_counts, "ranks": forest._sibling_ranks}
        self.supplied = {source: [table.unsqueeze(1)] for source, table in tables.items() if source in read}

    def from_slots(self, finals: Sequence[Tensor]) -> Sequence[Tensor]:
        return [state.index_select(0, self._roots).unsqueeze(0) for state in finals]


def _count_sequences(x: PackedSequence) -> int:
    sizes = checks.tensor("x.batch_sizes", x.batch_sizes)
    if sizes.dtype != torch.int64 or sizes.dim() != 1 or sizes.shape[0] == 0 or not sizes.is_cpu:
        raise ValueError("x.batch_sizes must be int64, on the CPU, with an entry for each step")
    if x.sorted_indices is None and x.unsorted_indices is None:
        batch = cast(int, sizes[0].item())
        if is_compiling():
            assume(batch >= 1)
        return batch
    batch = checks.tensor("x.sorted_indices", x.sorted_indices).numel()
    for name, indices in (("x.sorted_indices", x.sorted_indices), ("x.unsorted_indices", x.unsorted_indices)):
        checks.shaped(name, indices, (batch,), "[B]", x.data.device)
    return batch


def _packings(x: PackedSequence, inputs: Mapping[str, Any]) -> list[Tensor]:
    """Pairs of tensors that are equal if the packed ones among `inputs` are packed like `x`."""
    pairs = []
    for name, value in inputs.items():
        if isinstance(value, PackedSequence):
            if (x.sorted_indices is None) != (value.sorted_indices is None):
                raise ValueError(f"{name} must be packed like x, with the same enforce_sorted")
            pairs += [x.batch_sizes, value.batch_sizes, x.sorted_indices, value.sorted_indices]
    return [tensor for tensor in pairs if tensor is not None]


def with_mask(layout: Steps, mask: Tensor) -> Steps:
    """A private copy, as backward reads it again."""
    if layout.lengths is not None:
        lengths = to_device(layout.lengths, mask.device)
        mask = mask & (torch.arange(layout.steps, device=mask.device)[:, None] < lengths)
    return Steps(layout.steps, layout.batch, mask=mask.clone(memory_format=torch.contiguous_format))


def split_resets(layout: Steps, reset: Tensor) -> tuple[Tensor, Tensor | None]:
    """Whether each sequence's first running step is reset, `[B, 1]`; and the next one after each step, `[T, B]`."""
    if type(layout.steps) is int and layout.steps == 1:  # there is no next one
        is_dense = layout.mask is None and layout.lengths is None
        return (reset.clone() if is_dense else reset & running_steps(layout, reset.device)).T, None
    if layout.mask is not None:
        # Row k of the table is about each sequence's k-th running step. Skipped steps all write False to row 0.
        counts = layout.mask.long().cumsum(0)
        table = reset.new_zeros(layout.steps + 2, layout.batch)
        table = table.scatter(0, torch.where(layout.mask, counts, 0), reset & layout.mask)
        return table[1, :, None].clone(), table.gather(0, counts + 1)
    if layout.lengths is not None:
        reset = reset & running_steps(layout, reset.device)
    never = reset.new_zeros(1, layout.batch)
    return reset[0, :, None].clone(), torch.cat([reset[1:], never])

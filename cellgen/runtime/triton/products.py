"""The products that torch does: those over all rows of a block, and in one schedule those of each wave."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .memory import SAVED, Region
from .program import SizedBuffer, SizedColumns, SizedProduct, SizedWeightGradient
from .request import exact_dtype

_FEWEST_PADDED_WAVES = 64


class PassMemory:
    """The memory of one pass, at its current block."""

    values: dict[Hashable, Any]  # sizes, and each region's address

    def __init__(self, tensors: Sequence[Tensor | None], regions: Mapping[str, Region], directions: int) -> None:
        self._tensors, self._regions, self.directions = tensors, regions, directions
        self._typed: dict[tuple[int, torch.dtype], tuple[Tensor, Any]] = {}  # each with its storage's address
        self.totals: dict[str, Tensor] = {}  # float32 accumulators for the gradients of 16-bit weights

    def rows(self, columns: SizedColumns, first: int, count: int, transposed: bool = False) -> Tensor:
        """`[count, width]`, or `[directions, count, width]` if there are two."""
        name, offset, width = columns
        pitch = self._regions[name].pitch
        return self._view(name, first * pitch + offset, pitch // self.directions, count, width, pitch, transposed)

    def matrix(self, name: str, height: int, width: int, transposed: bool = False) -> Tensor:
        return self._view(name, 0, height * width, height, width, width, transposed)

    def dense_rows(self, first: int, count: int) -> Tensor:
        """A slice of the row order's `dense_rows`. `first` counts from the start of the block."""
        start = self.values["origin"] + first
        table: Tensor = self.values["order"].tables["dense_rows"]
        return table[start : start + count]

    def _view(
        self, name: str, offset: int, apart: int, height: int, width: int, pitch: int, transposed: bool
    ) -> Tensor:
        index, dtype = self._regions[name][:2]
        tensor = self._tensors[index]
        assert tensor is not None
        if index > SAVED and tensor.shape == (height, width):  # only a plain tensor is used in place: this is all of it
            return tensor.mT if transposed else tensor
        if (index, dtype) not in self._typed:
            typed = tensor.view(dtype) if index <= SAVED else tensor
            self._typed[index, dtype] = typed, typed.data_ptr() - typed.storage_offset() * dtype.itemsize
        tensor, storage = self._typed[index, dtype]
        offset += (self.values[name] - storage) // dtype.itemsize
        shape, strides = ((width, height), (1, pitch)) if transposed else ((height, width), (pitch, 1))
        if self.directions == 1:
            return tensor.as_strided(shape, strides, offset)
        return tensor.as_strided((2, *shape), (apart, *strides), offset)


class BlockProduct(NamedTuple):
    phase: SizedProduct
    buffers: Mapping[str, SizedBuffer]

    def fit(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        return _extent(self.buffers[self.phase.operand.buffer], self.phase.skip_leaves, sizes)

    def run(self, memory: PassMemory, extent: tuple[int, int]) -> None:
        phase, (skipped, count) = self.phase, extent
        whole, weight = SizedColumns(phase.result, 0, self.buffers[phase.result].width), self.buffers[phase.weight]
        operand, result = memory.rows(phase.operand, skipped, count), memory.rows(whole, skipped, count)
        matrix = memory.matrix(phase.weight, weight.height, weight.width, phase.groups == 1 and not phase.transposed)
        if operand.dtype != result.dtype or matrix.dtype != result.dtype:
            # An exact result of a half-precision product is computed in float32, which every device can do.
            operand, matrix = operand.to(result.dtype), matrix.to(result.dtype)
        if phase.groups == 1:
            multiply(operand, matrix, result)
            return
        blocks = matrix.unflatten(-2, (phase.groups, weight.height // phase.groups))
        parts = _by_group(operand, phase.groups) @ (blocks if phase.transposed else blocks.mT)
        _by_group(result, phase.groups).copy_(parts)


class BlockWeightGradient(NamedTuple):
    phase: SizedWeightGradient
    buffers: Mapping[str, SizedBuffer]
    dtype: torch.dtype
    first: bool  # of the phases that add to this gradient
    last: bool

    def fit(self, sizes: Mapping[str, int]) -> tuple[int, int, bool, bool]:
        extent = _extent(self.buffers[self.phase.gradient.buffer], self.phase.skip_leaves, sizes)
        return *extent, self.first and bool(sizes["first block"]), self.last and bool(sizes["last block"])

    def run(self, memory: PassMemory, fitted: tuple[int, int, bool, bool]) -> None:
        phase, (skipped, count, first, last) = self.phase, fitted
        gradient = memory.rows(phase.gradient, skipped, count, transposed=True)
        operand = memory.rows(phase.operand, skipped, count)
        result = memory.matrix(phase.result, self.buffers[phase.result].height, self.buffers[phase.result].width)
        exact, plain = exact_dtype(self.dtype), phase.groups == 1 and phase.left == "numbers"
        if phase.left == "numbers" and (gradient.dtype != self.dtype or operand.dtype != self.dtype):
            gradient, operand = gradient.to(self.dtype), operand.to(self.dtype)
        if plain and first and (last or self.dtype == exact):
            multiply(gradient, operand, result)
        elif plain and self.dtype == exact:
            (result.addmm_ if memory.directions == 1 else result.baddbmm_)(gradient, operand)
        else:
            if phase.left == "one_hot":
                part = self._by_index(memory, gradient.mT, operand.to(exact))
            else:
                part = (_by_group(gradient.mT, phase.groups).mT @ _by_group(operand, phase.groups)).flatten(-3, -2)
            if self.dtype == exact:
                result.copy_(part) if first else result.add_(part)
            elif last:
                result.copy_(part) if first else torch.add(memory.totals.pop(phase.result), part, out=result)
            else:
                memory.totals[phase.result] = part.to(exact) if first else memory.totals[phase.result].add_(part)

    def _by_index(self, memory: PassMemory, indices: Tensor, operand: Tensor) -> Tensor:
        """The gradient of an embedding table. Padding and indices out of range add to a spare last row."""
        height, width = self.buffers[self.phase.result].height, self.buffers[self.phase.result].width
        (count, positions), device = indices.shape[-2:], indices.device
        valid = (indices >= 0) & (indices < height)
        if self.phase.own:
            slots = memory.values["slots"]
            rows = memory.dense_rows(0, count) if memory.values["ragged"] else torch.arange(count, device=device)
            own = memory.rows(SizedColumns(self.phase.own, 0, 1), 0, slots)[..., rows % slots, :]
            valid &= torch.arange(positions, device=device) < own
        places = torch.where(valid, indices, height).long()
        if memory.directions == 2:
            places[1] += height + 1
        sums = operand.new_zeros(*indices.shape[:-2], height + 1, width)
        # On a GPU this sorts the indices, and so gives the same bits on every run, as `index_add_` would not.
        sums.view(-1, width).index_put_((places,), operand.unflatten(-1, (positions, width)), accumulate=True)
        return sums[..., :height, :]


class BlockSequenceGradient(NamedTuple):
    """The gradient of an input with a row per sequence: adds the block's steps to each sequence's row."""

    phase: SizedWeightGradient
    buffers: Mapping[str, SizedBuffer]

    def fit(self, sizes: Mapping[str, int]) -> list[range]:
        """Cuts the waves into runs. Each is padded to all slots, so a sparse block takes several to bound memory."""
        first, last, slots = sizes["first_wave"], sizes["last_wave"], sizes["slots"]
        if not sizes["rows"]:
            return []
        waves = max(_FEWEST_PADDED_WAVES, 4 * sizes["rows"] // slots)
        return [range(start, min(start + waves, last)) for start in range(first, last, waves)]

    def run(self, memory: PassMemory, runs: list[range]) -> None:
        phase, slots = self.phase, memory.values["slots"]
        result = memory.rows(SizedColumns(phase.result, 0, self.buffers[phase.result].width), 0, slots)
        result = result if memory.directions == 1 else result.transpose(0, 1).view(2 * slots, result.shape[-1])
        for waves in runs:
            operand = _by_sequence(memory, phase.operand, waves)
            if phase.left == "one":
                result.add_(operand.sum(1, dtype=result.dtype))
            else:
                gradient = _by_sequence(memory, phase.gradient, waves).to(result.dtype)
                matrices = result.unflatten(1, (phase.gradient.width, phase.operand.width))
                matrices.baddbmm_(gradient.mT, operand.to(result.dtype))


def _by_sequence(memory: PassMemory, columns: SizedColumns, waves: range) -> Tensor:
    """`[slots * directions, waves, width]`, with zeros after a sequence's end."""
    starts, slots = memory.values["order"].starts, memory.values["slots"]
    first, count = starts[waves.start] - memory.values["origin"], starts[waves.stop] - starts[waves.start]
    rows = memory.rows(columns, first, count)
    rows = rows if memory.directions == 1 else rows.transpose(0, 1)
    if count < len(waves) * slots:
        places = memory.dense_rows(first, count) - waves.start * slots
        rows = rows.new_zeros(len(waves) * slots, *rows.shape[1:]).index_copy_(0, places, rows)
    return rows.reshape(len(waves), slots * memory.directions, columns.width).transpose(0, 1)


def multiply(left: Tensor, right: Tensor, result: Tensor) -> None:
    (torch.mm if result.dim() == 2 else torch.bmm)(left, right, out=result)


def _extent(buffer: SizedBuffer, skip_leaves: bool, sizes: Mapping[str, int]) -> tuple[int, int]:
    """How many leading rows a product skips, and how many it then computes."""
    if buffer.edges:
        return 0, sizes["edges"]
    skipped = sizes["leaves"] if skip_leaves else 0
    return skipped, sizes["rows"] - skipped


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """`[..., groups, rows, width // groups]`"""
    return torch.unflatten(rows, -1, (groups, rows.shape[-1] // groups)).transpose(-3, -2)

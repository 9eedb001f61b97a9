"""The lengths and indices in a layer's tensors, and the positions that each sequence has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.width import Width
from ...runtime import signature
from ...runtime.signature import SizedCell


class NamedForm(NamedTuple):
    """The shape of one row of a tensor. Its methods work on the last axes, whatever comes before them."""

    extents: tuple[int | str, ...]  # a length goes by its name
    indices: bool

    @property
    def axes(self) -> int:
        """How many axes a row has in the caller's tensor, where a single index has none."""
        return 0 if self.indices and self.extents == (1,) else len(self.extents)

    @property
    def lengths(self) -> list[tuple[int, str]]:
        """Each axis that is a length, and that length's name."""
        return [(axis, name) for axis, name in enumerate(self.extents, -len(self.extents)) if isinstance(name, str)]

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[extent] if isinstance(extent, str) else extent for extent in self.extents)

    def read(self, value: Tensor, leading: int) -> Tensor:
        """The caller's tensor in float64, and with the last axis of width 1 that the caller may leave out."""
        return (value if value.dim() == leading + len(self.extents) else value[..., None]).double()

    def written(self, value: Tensor) -> Tensor:
        """A result as the caller gets it. A single index loses its axis, unless two directions make it two wide."""
        value = value if self.axes else value.squeeze(-1)
        return value.long() if self.indices else value

    def own(self, value: Tensor, positions: Mapping[str, Tensor]) -> Tensor:
        for axis, name in self.lengths:
            value = value.index_select(axis, positions[name].to(value.device))
        return value

    def placed(self, own: Tensor, positions: Mapping[str, Tensor], sizes: Mapping[str, int]) -> Tensor:
        """Undoes `own`, with zeros at the other positions."""
        for axis, name in self.lengths:
            shape = list(own.shape)
            shape[axis] = sizes[name]
            own = own.new_zeros(shape).index_copy(axis, positions[name].to(own.device), own)
        return own


def forms_of(cell: SizedCell) -> dict[str | None, NamedForm]:
    """The forms of the arguments, the states and, under None, the output. `result_forms` has the emitted values too."""
    arguments = zip(cell.signature.arguments, cell.signature.argument_shapes, cell.compiled.argument_forms)
    results = result_forms(cell)
    kept: list[str | None] = [None, *(state.name for state in cell.signature.states)]
    return {name: results[name] for name in kept} | {
        one.name: _form(cell, shape, form) for one, shape, form in arguments
    }


def result_forms(cell: SizedCell) -> dict[str | None, NamedForm]:
    """The forms of the states, the emitted values and, under None, the output."""
    places = [(None, 0), *((name, cell.compiled.collectable[name]) for name in cell.compiled.offered)]
    shapes, forms = cell.signature.output_shapes, cell.compiled.output_forms
    return {name: _form(cell, shapes[place], forms[place]) for name, place in places}


def _form(cell: SizedCell, shape: tuple[int, ...], form: signature.Form) -> NamedForm:
    names = cell.compiled.lengths
    return NamedForm(
        tuple(size if which is None else names[which] for size, which in zip(shape, form.axes)), form.indices
    )


def existing(name: str, keywords: Mapping[str, Any], batch: int, size: int) -> Tensor:
    """Bool `[batch, size]`: the positions of a length that a call's keywords leave."""
    found = torch.ones(batch, size, dtype=torch.bool)
    if (lengths := keywords.get(f"{name}_lengths")) is not None:
        found &= torch.arange(size) < torch.as_tensor(lengths).cpu().reshape(batch, 1)
    if (mask := keywords.get(f"{name}_mask")) is not None:
        found &= mask.cpu().reshape(batch, size)
    return found


def as_dims(sizes: Mapping[str, int]) -> dict[str, int]:
    """Sizes of lengths, keyed as `Width.evaluate` wants them."""
    return {str(Width.of_length(name).terms[0][0][0]): size for name, size in sizes.items()}

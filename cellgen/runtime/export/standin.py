"""Makes a described call again, through a layer that has the cells and is lent their parameters."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..layer import Layer
from ..layouts import Steps
from ..precision import autocast_dtype
from ..sequence import SequenceLayer
from ..signature import SizedCell
from ..tree import TreeLayer
from . import description, mode


class _Standin(Layer):
    _export = None
    _values: list[list[Tensor]]
    _drawing: bool

    def _read_parameters(self, cells: Sequence[SizedCell]) -> list[list[Tensor]]:
        return self._values

    def _draws(self) -> bool:
        return self._drawing

    def _run(self, *arguments: Any) -> Sequence[Any]:
        return (self._onnx_level and self._onnx_level(*arguments)) or super()._run(*arguments)


class _Sequences(_Standin, SequenceLayer):
    pass


class _Trees(_Standin, TreeLayer):
    pass


@functools.lru_cache(maxsize=256)
def _read(text: str) -> tuple[Layer, dict[str, Any], Callable[[str], Any]]:
    cells, fields = description.read(text)
    layer = (_Sequences if cells[0].compiled.layout is Steps else _Trees)(cells, (), **fields["settings"])
    layer.training, layer._drawing = fields["training"], fields["draws"]
    layer._lowered_outputs = fields.get("lowered_outputs", "all")
    return layer, fields, functools.cache(description.forest_of)


def run(text: str, tensors: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    """The call's results in order, without their nesting. `changes` are attributes for the layer."""
    shared, fields, forests = _read(text)
    layer, supply = object.__new__(type(shared)), iter(tensors)  # another thread may be making the same call
    values = [list(itertools.islice(supply, len(cell.signature.parameters))) for cell in shared._sized]
    vars(layer).update(vars(shared), _values=values, **changes)
    if mode.is_symbolic():  # a forest is then made of fake tensors, which must not be kept
        forests = description.forest_of
    arguments = {name: description.unpacked(data, tensors, forests) for name, data in fields["arguments"].items()}
    with _autocast(tensors[0].device.type, fields["autocast"]):
        return _leaves(getattr(layer, fields["method"])(**arguments))


def run_symbolically(text: str, tensors: Sequence[Tensor], execute: Any, **changes: Any) -> list[Tensor]:
    """`execute` takes the place of the back ends."""
    with mode.symbolic():
        return run(text, tensors, backend="torch", schedule="auto", _execute=execute, **changes)


def _autocast(kind: str, name: str | None) -> contextlib.AbstractContextManager[Any]:
    """As it was in the export, since the dtypes in the rest of the program are fixed."""
    if name == autocast_name(kind):
        return contextlib.nullcontext()
    return torch.autocast(kind, getattr(torch, name) if name else None, enabled=name is not None)


def autocast_name(kind: str) -> str | None:
    dtype = autocast_dtype(kind)
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _leaves(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor | PackedSequence):
        return [result if isinstance(result, Tensor) else result.data]
    return [leaf for item in (result.values() if isinstance(result, dict) else result) for leaf in _leaves(item)]

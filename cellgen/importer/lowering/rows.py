"""Follows the tensors that a cell computes, element by element.

Every such storage has an *index map* of integers, which says for each element which graph node, which of its numbers
and which row of the batch it holds. A view of the tensor is the same view of the map, so reshaping, slicing and writing
in place need no rules, and an operation that would mix rows of the batch shows itself whatever its spelling.

In a tree cell the rows are the node's children.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...frontend.context import Trace, error
from ...frontend.language.axes import MOST_AXES
from ...frontend.language.children import num_children
from ...frontend.language.value import Like, Value, as_node
from ...ir.graph import ancestors
from ...ir.types import SEQUENCE, Outer
from ...ir.width import Width
from ..internals import storage_of
from .iteration_space import (
    EVERY_ROW,
    ROWS,
    UNKNOWN,
    BatchAxis,
    IndexMap,
    IterationSpace,
    Operand,
    find_batch,
    shape_of,
)
from .refusals import mixes_rows
from .views import COLUMNS, Views
from .weight_recorder import WeightRecorder

__all__ = ["Along", "IndexMap", "Operand", "RowTensors", "shape_of"]

# Takes a value for each operand and then the dims. Its results keep every axis.
Along: TypeAlias = Callable[..., Any]


class RowTensors:
    """The index maps of one step. `batch` and the keys of `lengths` are primes that divide no other size."""

    def __init__(
        self, trace: Trace, recorder: WeightRecorder, batch: int, lengths: Mapping[int, Width] | None = None
    ) -> None:
        self.trace, self.recorder, self.batch = trace, recorder, batch
        self.views = Views(trace, lengths or {})
        self.is_one_sequence = False  # then a draw without a batch axis is still a row's own
        self.drawn: dict[int, Any] = {}  # the `draws.DrawLayout` of each salt
        self._index_maps: dict[int, Tensor] = {}

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor has an index map. One with no elements is a constant, whatever it was made from."""
        return storage_of(tensor) in self._index_maps and tensor.numel() > 0

    def uses_state(self, tensors: Sequence[Tensor]) -> bool | None:
        """Whether any of them depends on a state; None if none has rows."""
        codes = [self._view(tensor).flatten() for tensor in tensors if self.holds(tensor)]
        if not codes:
            return None
        numbers = (torch.cat(codes) // (ROWS * COLUMNS)).unique().tolist()
        nodes = [self.views.node_of(number * COLUMNS) for number in numbers if number != UNKNOWN]
        return any(node.op == "state" for node in ancestors(nodes))

    def read(self, tensor: Tensor) -> IndexMap:
        return IndexMap(self._view(tensor).clone())

    def write(self, tensor: Tensor, index_map: IndexMap | None) -> None:
        """Sets the tensor's index map. With None, a later use of the tensor is refused."""
        if not tensor.numel():
            return
        if not self.holds(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._index_maps[storage_of(tensor)] = torch.full((count,), UNKNOWN)
        if index_map is not None:
            self._view(tensor).copy_(index_map.codes)

    def widths(self, sizes: Sequence[int]) -> list[Width]:
        """The shape of the value that a tensor `[batch, *sizes]` is."""
        return self.views.widths(self._within_limit(sizes))

    def of_value(self, value: Value, shape: Sequence[int], is_shared: bool = False) -> IndexMap:
        """The index map of a tensor whose rows, along its first axis, are `value`. A tree's node has no such axis."""
        codes = self.views.features(value._node) * ROWS
        if self.trace.tree and not value._node.type.ragged:
            return IndexMap(codes.reshape(tuple(shape)) + EVERY_ROW)
        rows = torch.full((self.batch,), EVERY_ROW) if is_shared else torch.arange(self.batch)
        return IndexMap((codes.flatten() + rows[:, None]).view(tuple(shape)))

    def filled(self, number: Like | Tensor, shape: Sequence[int]) -> IndexMap:
        codes = self.views.features(as_node(self.trace, self.number(number))) * ROWS + EVERY_ROW
        return IndexMap(codes.reshape(()).expand(tuple(shape)))

    def number(self, number: Any) -> Any:
        """A setting such as `eps` as a rule needs it. It arrives as a tensor if it changes between calls."""
        return Value(self._space([number]).nodes()[0]) if isinstance(number, Tensor) else number

    def of_constant(self, tensor: Tensor) -> IndexMap | None:
        """The index map of a constant that is shaped by a length, such as `zeros(B, S)` or `arange(S)`."""
        if not tensor.numel() or tensor.is_complex() or not any(map(self.views.has_length, tensor.shape)):
            return None
        first = float(tensor.flatten()[0])
        if bool((tensor == first).all()):
            return self.filled(first, tensor.shape)
        if tensor.dim() > 1 or not torch.equal(tensor.double() - first, torch.arange(len(tensor)).double()):
            return None
        graph = self.trace.graph
        counted = graph.move(graph.add("iota", width=self.views.widths(tensor.shape)[0]), SEQUENCE)
        return IndexMap(self.views.features(counted + first if first else counted) * ROWS + EVERY_ROW)

    def adopt(self, operand: Operand) -> IndexMap:
        """A constant, such as `torch.zeros(batch, width)`, as an index map."""
        if isinstance(operand, IndexMap):
            return operand
        return self.pointwise(lambda value: value, operand)

    def value(self, index_map: IndexMap) -> Value:
        """The value, shaped as `widths` says, of a tensor that has the batch first. In a tree, the node's own."""
        codes = index_map.codes[None].expand(self.batch, *index_map.codes.shape) if self.trace.tree else index_map.codes
        if codes.shape[:1] != (self.batch,):
            raise error(
                f"this needs a row for each sequence, but a tensor of shape {list(codes.shape)} does not start with "
                f"the batch of {self.batch} that the step is tried on. Take the batch size from the input, as x.size(0)"
            )
        if find_batch([codes], codes.shape, self.batch) != BatchAxis(0, 1, 1):
            raise mixes_rows()
        return Value(self.views.exactly((codes[0] // ROWS).reshape(self._within_limit(codes.shape[1:]))))

    def pointwise(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> IndexMap:
        """Broadcasts as torch does. `function` gets a `Value` for each index map and each tensor."""
        given = dict(enumerate(args)) | kwargs
        operands = {key: operand for key, operand in given.items() if isinstance(operand, IndexMap | Tensor)}
        if any(0 in shape_of(operand) for operand in operands.values()):
            return IndexMap(torch.empty(torch.broadcast_shapes(*map(shape_of, operands.values())), dtype=torch.int64))
        space = self._space(list(operands.values()))
        nodes = space.nodes()
        among_indices = any(node.type.indices for node in nodes)
        for (key, operand), node in zip(operands.items(), nodes):
            is_whole = isinstance(operand, Tensor) and not operand.is_floating_point() and node.outer is Outer.CONST
            given[key] = Value(node.map("as_indices") if among_indices and is_whole else node)
        if self.trace.tree:  # as in `child_h.sum(0) / len(child_h)`
            given |= {key: num_children() for key, n in given.items() if isinstance(n, int | float) and n == self.batch}
        result = function(*(given[place] for place in range(len(args))), **{name: given[name] for name in kwargs})
        return space.index_map(as_node(self.trace, result))

    def along(
        self,
        function: Along,
        operands: Sequence[Operand],
        dims: Sequence[int],
        last: bool = False,
        over_children: Along | None = None,
    ) -> Any:
        """An index map for each result of `function`, which works along `dims` and maps over the other axes.

        With `last`, its values have those axes at the end. In a tree, `over_children` takes its place if one of them
        is the children's, and gets the others.
        """
        space = self._space(operands, dims, last)
        if space.crosses_rows:
            if not self.trace.tree or over_children is None:
                raise mixes_rows()
            function = over_children
        result = function(*map(Value, space.nodes()), space.dims)

        def index_map(value: Value) -> IndexMap:
            return space.index_map(value._node, folded=space.crosses_rows and not value._node.type.ragged)

        return tuple(map(index_map, result)) if isinstance(result, tuple) else index_map(result)

    def _space(self, operands: Sequence[Operand], whole: Sequence[int] = (), last: bool = False) -> IterationSpace:
        return IterationSpace(self.views, self.recorder, self.batch, operands, whole, last)

    def _within_limit(self, sizes: Sequence[int]) -> list[int]:
        merged = list(sizes) or [1]
        for axis in range(len(merged) - 1, 0, -1):
            if len(merged) > MOST_AXES and not self.views.has_length(merged[axis - 1] * merged[axis]):
                merged[axis - 1 : axis + 1] = [merged[axis - 1] * merged[axis]]
        return merged

    def _view(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():  # its index map has an entry for each part
            tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
        return self._index_maps[storage_of(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

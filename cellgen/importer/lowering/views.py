"""Between a graph node and its *features*: a tensor of integers that name each of its numbers.

Torch rearranges the features as it does the data. From the result this recovers the layout operations that the graph
needs: a strided view of one node, or a concatenation of such views. So code never grows with an extent.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import CellError
from ...frontend.context import Trace, error
from ...frontend.language.axes import permuted, positions
from ...frontend.language.lengths import with_rows
from ...frontend.language.parts import concat
from ...frontend.language.value import Value
from ...ir.graph import Node
from ...ir.width import ONE, Width, length_dim

MOST_PIECES = 64
_FEW_PIECES = 4  # of a row are cheaper as slices, which kernels keep in registers, than as another axis

COLUMNS = 1 << 32  # a feature is the node's number * COLUMNS + its place in the flattened node


class Run(NamedTuple):
    """Evenly spaced features."""

    size: int
    stride: int


class Views:
    def __init__(self, trace: Trace, lengths: Mapping[int, Width]) -> None:
        self.graph, self.lengths = trace.graph, lengths
        self._primes = {length_dim(width.lengths[0]): prime for prime, width in lengths.items()}
        self._nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def node_of(self, feature: int) -> Node:
        return self._nodes[feature // COLUMNS]

    def sizes(self, node: Node) -> list[int]:
        return [extent.evaluate(self._primes) for extent in node.shape]

    def has_length(self, size: int) -> bool:
        return any(size % prime == 0 for prime in self.lengths)

    def widths(self, sizes: Iterable[int]) -> list[Width]:
        sizes = list(sizes)
        if any(self.has_length(size) and size not in self.lengths for size in sizes):
            raise splits_length()
        return [self.lengths.get(size) or Width.of(size) for size in sizes] or [ONE]

    def features(self, node: Node) -> Tensor:
        """The node's features. A view has its argument's, so views that undo each other leave nothing in the graph."""
        sizes = self.sizes(node)
        match node.op:
            case "reshape":
                return self.features(node.args[0]).reshape(sizes)
            case "permute":
                return self.features(node.args[0]).permute(node.attrs["order"])
            case "expand":
                return self.features(node.args[0]).expand(sizes)
            case "slice":
                axis = node.attrs["axis"]
                return self.features(node.args[0]).narrow(axis, node.attrs["offset"].evaluate({}), sizes[axis])
        if node not in self._numbers:
            self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
        first = self._numbers[node] * COLUMNS
        return torch.arange(first, first + math.prod(sizes)).view(sizes)

    def gather(self, features: Tensor) -> Node:
        """A node that broadcasts to these features. It has all their axes, unless it is a single number."""
        for axis in range(features.dim()):
            features = features if varies(features, axis) else features.narrow(axis, 0, 1)
        dense = features.squeeze()
        node = self._strided(dense) or self._joined(dense)
        return self.graph.reshape(node, self.widths(features.shape if dense.dim() else ()))

    def exactly(self, features: Tensor) -> Node:
        return self.grown(self.gather(features), features.shape)

    def grown(self, node: Node, sizes: Iterable[int]) -> Node:
        """The node with its axes of size 1 broadcast to `sizes`."""
        shape = self.widths(sizes)
        return self.graph.broadcast_to(with_rows(node, shape), shape)

    def runs(self, line: Tensor) -> list[Run] | None:
        """The nested runs of one node's features that make up `line`, outermost first, if it is best seen so."""
        if int(line.min()) // COLUMNS != int(line.max()) // COLUMNS:
            return None
        node, runs, is_even = self.node_of(int(line[0])), list[Run](), True
        while len(line) > 1:
            steps = line.diff()
            changes = (steps != steps[0]).nonzero()
            size = int(changes[0]) + 1 if len(changes) else len(line)
            if len(line) % size:
                return None
            runs.insert(0, Run(size, int(steps[0])))
            is_even &= bool((line.reshape(-1, size).diff() == steps[0]).all())
            line = line[::size]
        if not is_even and len(runs) > 2:  # a rolled axis of 2**k places would pass for k nested pairs
            return None
        is_few = len(runs) == 2 and runs[0].size <= _FEW_PIECES and runs[1].stride in (0, 1)
        return None if is_few and not node.is_block and not node.type.lengths else runs

    def _strided(self, features: Tensor) -> Node | None:
        first = int(features[(0,) * features.dim()])
        node, runs = self.node_of(first), []
        for axis in range(features.dim()):
            if (nested := self.runs(line_of(features, axis))) is None:
                return None
            runs += nested
        expected = torch.tensor(first)
        for size, stride in runs:
            expected = expected[..., None] + stride * torch.arange(size)
        if not torch.equal(expected.view(features.shape), features):
            return None
        order = sorted((i for i, run in enumerate(runs) if run.stride), key=lambda i: -abs(runs[i].stride))
        forward = [Run(runs[i].size, abs(runs[i].stride)) for i in order]
        lengths = [run for run in _axes(self.sizes(node)) if run.size in self.lengths]
        if any(self.has_length(run.size) and run not in lengths for run in forward):
            raise splits_length()
        part = self._part(node, int(features.min()) % COLUMNS, forward)
        if part is None or not order:
            return part
        part = self.graph.reshape(part, self.widths(run.size for run in forward))
        for axis, i in enumerate(order, -len(order)):
            part = Value(part).flip(axis)._node if runs[i].stride < 0 else part
        part = permuted(part, [order.index(i) for i in sorted(order)])
        part = self.graph.reshape(part, self.widths(run.size if run.stride else 1 for run in runs))
        return self.graph.reshape(self.grown(part, (run.size for run in runs)), self.widths(features.shape))

    def _part(self, node: Node, first: int, runs: Sequence[Run]) -> Node | None:
        """A node with the numbers that `runs` pick from `node`, in any shape. Their strides are positive and fall."""
        runs, axes = _merged(runs), _axes(self.sizes(node))
        total, own = math.prod(axis.size for axis in axes), {axis.stride for axis in axes}
        fixed = {bound for size, stride in axes if size in self.lengths for bound in (stride, size * stride)}
        wanted = {run.stride for run in runs}
        if (part := self._box(node, first, runs)) is not None:
            return part
        for bounds in (own | wanted, fixed | wanted):  # a reshape is cheapest if it only splits axes
            falling = sorted({total, 1, *bounds}, reverse=True)
            if all(outer % inner == 0 for outer, inner in itertools.pairwise(falling)):
                shape = self.widths(outer // inner for outer, inner in itertools.pairwise(falling))
                if (part := self._box(self.graph.reshape(node, shape), first, runs)) is not None:
                    return part
        for (i, one), (j, other) in itertools.combinations(enumerate(axes, -len(axes)), 2):
            if one.size == other.size > 1 and Run(one.size, one.stride + other.stride) in runs:
                return self._diagonal(node, i, j, first, runs)
        span = runs[0].size * runs[0].stride
        if fixed or span >= total:
            return None
        start = min(first, total - span)
        return self._part(Value(self.graph.flatten(node))[start : start + span]._node, first - start, runs)

    def _box(self, node: Node, first: int, runs: Sequence[Run]) -> Node | None:
        """As `_part`, if it is a slice along each axis."""
        axes, last = _axes(self.sizes(node)), first + sum((size - 1) * stride for size, stride in runs)
        bounds = [(first // stride % size, last // stride % size + 1) for size, stride in axes]
        if _merged([Run(stop - start, axis.stride) for (start, stop), axis in zip(bounds, axes)]) != list(runs):
            return None
        index: list[slice | int] = []
        for (start, stop), (size, _) in zip(bounds, axes):
            if stop - start == size:
                index.append(slice(None))
            elif size not in self.lengths:
                index.append(slice(start, stop))
            elif stop - start == 1:
                index.append(start if 2 * start < size else start - size)  # counted from the nearer end
            else:
                raise splits_length()
        return Value(node)[(..., *index)]._node

    def _diagonal(self, node: Node, i: int, j: int, first: int, runs: Sequence[Run]) -> Node | None:
        """As `_part`, if it lies on the diagonal of axes `i` and `j`."""
        sizes = self.sizes(node)
        places = torch.tensor(first)
        for size, stride in runs:
            places = places[..., None] + stride * torch.arange(size)
        index = list(torch.unravel_index(places, sizes))
        if not torch.equal(index[i], index[j]):
            return None
        index[i] = torch.zeros_like(places)
        diagonal = self.graph.reduce("sum", positions(node, i).map("eq", positions(node, j)).select(node, 0), i)
        return self.exactly(self.features(diagonal)[tuple(index)])

    def _joined(self, features: Tensor) -> Node:
        choices = [(self._cuts(features, axis), axis) for axis in range(features.dim())]
        # Windows that overlap are evenly spaced along every axis.
        choices = [choice for choice in choices if choice[0]] or [
            (list(range(1, size)), axis) for axis, size in enumerate(features.shape)
        ]
        choices = [(cuts, axis) for cuts, axis in choices if not self.has_length(features.shape[axis])]
        if not choices:
            raise splits_length()
        cuts, axis = min(choices, key=lambda choice: len(choice[0]))
        if len(cuts) >= _FEW_PIECES and (period := _period(line_of(features, axis)) or self._row(features, axis)):
            return self.graph.reshape(self.exactly(features.unflatten(axis, (-1, period))), self.widths(features.shape))
        if len(cuts) >= MOST_PIECES:
            raise error(
                f"this takes each row apart into {len(cuts) + 1} pieces, and the limit is {MOST_PIECES}. Keep the "
                "features of each gate or head adjacent, as chunk does, or evenly spaced"
            )
        parts = [Value(self.exactly(part)) for part in features.tensor_split(cuts, axis)]
        return concat(parts, axis - features.dim())._node

    def _row(self, features: Tensor, axis: int) -> int | None:
        """The length of the rows that `axis` is made of, if they have few pieces, as those of a padded image do."""
        extent = features.shape[axis]
        for size in (size for size in range(2, extent // 2 + 1) if extent % size == 0):
            rows = features.unflatten(axis, (-1, size))
            if all(0 < len(self._cuts(rows, at)) < _FEW_PIECES < rows.shape[at] for at in (axis, axis + 1)):
                return size
        return None

    def _cuts(self, features: Tensor, axis: int) -> list[int]:
        """Where along `axis` another node begins, or else another run."""
        numbers = (features // COLUMNS).movedim(axis, 0).reshape(features.shape[axis], -1)
        if bool((numbers != numbers[0, 0]).any()):
            return [place + 1 for place in (numbers[1:] != numbers[:-1]).any(1).nonzero()[:, 0].tolist()]
        steps, cuts, start = line_of(features, axis).diff().tolist(), [], 0
        while start < len(steps):
            end = start + 1
            while end < len(steps) and steps[end] == steps[start]:
                end += 1
            is_jump = end == start + 1 and steps[start] not in (0, 1) and len(steps) > 1
            start = start + 1 if is_jump else end + 1
            cuts += [start] * (start <= len(steps))
        return cuts


def splits_length() -> CellError:
    return error(
        "this cuts, joins or merges an axis whose size changes from call to call. Work on the other axes, or select "
        "positions with torch.where"
    )


def varies(tensor: Tensor, axis: int) -> bool:
    if tensor.shape[axis] == 1 or tensor.stride(axis) == 0:
        return False
    line = line_of(tensor, axis)
    return bool(line[0] != line[1]) or not torch.equal(tensor, tensor.narrow(axis, 0, 1).expand_as(tensor))


def line_of(tensor: Tensor, axis: int) -> Tensor:
    """The elements along `axis`, at index 0 of all other axes."""
    return tensor.as_strided((tensor.shape[axis],), (tensor.stride(axis),))


def _axes(sizes: Sequence[int]) -> list[Run]:
    return [Run(size, math.prod(sizes[axis + 1 :])) for axis, size in enumerate(sizes)]


def _merged(runs: Iterable[Run]) -> list[Run]:
    """The same features in as few runs as can be."""
    merged: list[Run] = []
    for size, stride in runs:
        if merged and merged[-1].stride == size * stride:
            merged[-1] = Run(merged[-1].size * size, stride)
        elif size != 1:
            merged.append(Run(size, stride))
    return merged


def _period(line: Tensor) -> int | None:
    """The size of a block that repeats at even spacing, as when a concatenation for each head is flattened."""
    for size in (size for size in range(2, len(line) // 3 + 1) if len(line) % size == 0):
        steps = line.reshape(-1, size).diff(dim=0)
        if bool((steps == steps[0]).all()) and int(steps.abs().max()) < COLUMNS // 2:
            return size
    return None

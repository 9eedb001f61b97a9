"""Chooses the iteration space, the axes over which the cell does one of torch's operations.

Torch's axes are a poor guide: they merge the batch with heads, and a transpose or an `expand` has no cost there. So
they are factored into *digits*, and those are put in the order that the operands already have. What then differs from
torch's layout goes into the result's index map, and reaches the graph only if a later operation needs it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...frontend.context import error
from ...frontend.language.axes import counting
from ...ir.graph import Node
from ...ir.types import PARAM, Outer
from .refusals import SIDE_RESULT, mixes_rows
from .views import COLUMNS, Views, line_of, splits_length, varies
from .weight_recorder import WeightRecorder

aten = torch.ops.aten

ROWS = 1 << 12  # a code is a feature * ROWS + its row
EVERY_ROW = ROWS - 1  # the row of what has none of its own: a constant, or a tree's node among its children
UNKNOWN = -1

_LARGEST_REPEATED = 2048  # up to this size a parameter is repeated, if the work then stays flat
_IN_MEMORY = ("input", "state", "param", "matmul", "embedding", "noise")  # any reshape of these is free


class IndexMap(NamedTuple):
    """For each element of a tensor that the cell computes, a code for its node, its place in that node and its row."""

    codes: Tensor


Operand: TypeAlias = IndexMap | Tensor  # a tensor is the same for all sequences


class BatchAxis(NamedTuple):
    """Where the batch is: `axis` is `[outer, batch, inner]`, merged."""

    axis: int
    outer: int
    inner: int


class _Digit(NamedTuple):
    axis: int
    size: int


def shape_of(operand: Operand) -> torch.Size:
    return (operand.codes if isinstance(operand, IndexMap) else operand).shape


def find_batch(index_maps: Sequence[Tensor], shape: Sequence[int], batch: int) -> BatchAxis | None:
    """The axis along which these codes count the rows and change in nothing else. They broadcast to `shape`."""
    if any(int(codes.min()) == UNKNOWN for codes in index_maps):
        raise error(SIDE_RESULT)
    rows = [codes & EVERY_ROW for codes in index_maps]
    has_rows = [int(numbers.min()) != EVERY_ROW for numbers in rows]

    def fits(place: BatchAxis, codes: Tensor, numbers: Tensor, own: bool) -> bool:
        if codes.shape[place.axis] != shape[place.axis]:
            return not own
        split, axis = (place.outer, batch, place.inner), place.axis + 1
        numbers = numbers.unflatten(place.axis, split).movedim(axis, -1)
        in_order = not own or bool(((numbers == torch.arange(batch)) | (numbers == EVERY_ROW)).all())
        return in_order and not varies((codes >> 12).unflatten(place.axis, split), axis)

    for axis, size in enumerate(shape):
        if size == batch or (size % batch == 0 and any(has_rows)):
            for outer in (outer for outer in range(1, size // batch + 1) if size // batch % outer == 0):
                place = BatchAxis(axis, outer, size // batch // outer)
                if all(fits(place, *operand) for operand in zip(index_maps, rows, has_rows)):
                    return place
    if any(has_rows):
        raise mixes_rows()
    return None


class IterationSpace:
    """The axes of one operation, whose operands broadcast except along the `whole` axes.

    Each whole axis stays one axis. With `last` they come last, in their given order.
    """

    def __init__(
        self,
        views: Views,
        recorder: WeightRecorder,
        batch: int,
        operands: Sequence[Operand],
        whole: Sequence[int] = (),
        last: bool = False,
    ) -> None:
        self._views, self._recorder, self._batch, self._operands = views, recorder, batch, operands
        rank = max(bool(whole), *(len(shape_of(operand)) for operand in operands))  # a number has an axis 0 too
        self._shapes = [(1,) * (rank - len(shape_of(operand))) + tuple(shape_of(operand)) for operand in operands]
        self._shape = [max(sizes) for sizes in zip(*self._shapes)]
        self._whole = [axis % rank for axis in whole]
        codes = {i: one.codes.reshape(self._shapes[i]) for i, one in enumerate(operands) if isinstance(one, IndexMap)}
        self._place = find_batch(list(codes.values()), self._shape, batch)
        self.crosses_rows = self._place is not None and self._place.axis in self._whole

        self._digits: list[_Digit] = []
        self._row: int | None = None  # which digit is the batch
        for axis, size in enumerate(self._shape):
            if self._place is not None and axis == self._place.axis:
                self._row = len(self._digits) + 1
                self._digits += (_Digit(axis, part) for part in (self._place.outer, batch, self._place.inner))
            else:
                self._digits.append(_Digit(axis, size))
        self._cut_digits([self._first_row(i, one) >> 12 for i, one in codes.items()])
        self._features = {i: self._first_row(i, one) >> 12 for i, one in codes.items()}
        self._varying = [
            [d for d in range(len(self._digits)) if varies(self._features[i], d)] if i in codes else self._of_tensor(i)
            for i in range(len(operands))
        ]
        kept = [d for axis in self._whole for d in self._digits_of(axis) if d != self._row]
        self._kept = [d for d in kept if not self.crosses_rows or self._digits[d].size > 1]
        order = self._ordered()
        order = [d for d in order if d not in self._kept] + self._kept if last else order
        self._groups = [order] if self._is_flat(order) else [[d] for d in order]
        self.dims = [order.index(d) - len(order) for d in self._kept]  # where the whole axes are

    def nodes(self) -> list[Node]:
        """The graph node of each operand, arranged in this space."""
        nodes = {}
        for i, features in self._features.items():
            arranged = self._arranged(features)
            node = self._views.gather(arranged)
            nodes[i] = self._grown(node, arranged.shape) if self._whole else node
        like = max(nodes.values(), key=lambda node: node.outer, default=None)
        return [nodes.get(i) or self._constant(i, like) for i in range(len(self._operands))]

    def index_map(self, node: Node, folded: bool = False) -> IndexMap:
        """The index map of a result, whose node sets the sizes of the whole axes. If `folded`, it has no rows."""
        features, count = self._views.features(node), max(len(self._groups), 1)
        features = features.reshape((1,) * (count - features.dim()) + features.shape)
        sizes, own = [digit.size for digit in self._digits], [1] * len(self._digits)
        for group, size in zip(self._groups, features.shape):
            if group[0] in self._kept:
                sizes[group[0]] = size
            for d in group:
                own[d] = sizes[d] if size > 1 else 1
        order = self._order()
        codes = features.reshape([own[d] for d in order]).permute([order.index(d) for d in range(len(order))]) * ROWS
        if self._row is None or folded:
            codes = codes + EVERY_ROW
        else:
            codes = codes + torch.arange(self._batch).view(-1, *[1] * (len(sizes) - self._row - 1))
        if self._row is not None and folded:
            sizes[self._row] = 1
        shape = [math.prod(sizes[d] for d in self._digits_of(axis)) for axis in range(len(self._shape))]
        return IndexMap(codes.expand(sizes).reshape(shape))

    def _digits_of(self, axis: int) -> list[int]:
        return [d for d, digit in enumerate(self._digits) if digit.axis == axis]

    def _order(self) -> list[int]:
        """All digits: first those that the operation does not iterate over, then its own."""
        used = [d for group in self._groups for d in group]
        return [d for d in range(len(self._digits)) if d not in used] + used

    def _sizes(self, i: int) -> list[int]:
        """The size of operand `i` along each digit."""
        own = self._shapes[i]
        return [size if own[axis] == self._shape[axis] else own[axis] for axis, size in self._digits]

    def _first_row(self, i: int, tensor: Tensor) -> Tensor:
        tensor = tensor.reshape(self._sizes(i))
        return tensor if self._row is None else tensor.narrow(self._row, 0, 1)

    def _cut_digits(self, operands: Sequence[Tensor]) -> None:
        digits, row = list[_Digit](), self._row
        for d, (axis, size) in enumerate(self._digits):
            bounds = {1, size}
            if d == row:
                self._row = len(digits)
            elif axis not in self._whole:
                for bound in (bound for features in operands for bound in self._bounds(line_of(features, d))):
                    if all(bound % other == 0 or other % bound == 0 for other in bounds):
                        bounds.add(bound)
            parts = [outer // inner for outer, inner in itertools.pairwise(sorted(bounds, reverse=True))]
            digits += [_Digit(axis, part) for part in parts or [1]]
        self._digits = digits

    def _bounds(self, line: Tensor) -> Iterator[int]:
        """Periods of `line` at which its spacing changes, or its node has another axis."""
        inner, sizes = 1, self._views.sizes(self._views.node_of(int(line[0])))
        for size, stride in reversed(self._views.runs(line) or ()):
            for own in (math.prod(sizes[axis:]) for axis in range(1, len(sizes))):
                if stride and own % stride == 0 and size % (own // abs(stride)) == 0:
                    yield inner * own // abs(stride)
            inner *= size
            yield inner

    def _of_tensor(self, i: int) -> list[int]:
        """The digits along which a tensor may differ. Parameters that are equal today may not be tomorrow."""
        tensor = self._operands[i]
        assert isinstance(tensor, Tensor)
        self._recorder.slot(tensor)
        numbers, varying = tensor.detach().reshape(self._sizes(i)), []
        for d, size in enumerate(numbers.shape):
            if size == 1 or numbers.stride(d) == 0:
                continue
            if d == self._row or self._views.has_length(size):
                first = numbers.narrow(d, 0, 1).expand_as(numbers)
                if not torch.allclose(numbers.double(), first.double(), rtol=1e-5, atol=1e-7, equal_nan=True):
                    raise error(_DIFFERS_BY_ROW if d == self._row else _DIFFERS_BY_POSITION)
            elif self._recorder.is_variable(tensor) or varies(numbers, d):
                varying.append(d)
        return varying

    def _stride(self, i: int, d: int) -> int:
        line = line_of(self._features[i], d)
        return int(line[1] - line[0])

    def _node(self, i: int) -> Node:
        features = self._features[i]
        return self._views.node_of(int(features[(0,) * features.dim()]))

    def _ordered(self) -> list[int]:
        """The digits to iterate over, in the order that the largest operand has them."""

        def importance(i: int) -> tuple[int, int]:
            return math.prod(self._digits[d].size for d in self._varying[i]), self._node(i).outer

        leading = sorted(self._features, key=importance, reverse=True)
        wishes = [sorted(self._varying[i], key=lambda d, i=i: -abs(self._stride(i, d))) for i in leading]  # type: ignore[misc]
        order = list(wishes[0]) if wishes else []
        for wish in (*wishes, sorted({*self._kept, *itertools.chain(*self._varying)})):
            for d in wish:
                if d not in order:
                    choices = [[*order[:place], d, *order[place:]] for place in range(len(order), -1, -1)]
                    order = min(choices, key=lambda choice: (_swaps(choice, wish), _swaps(choice, sorted(choice))))
        if any(self._views.has_length(size := self._digits[d].size) and size not in self._views.lengths for d in order):
            raise splits_length()
        return order

    def _is_flat(self, order: Sequence[int]) -> bool:
        sizes = [self._digits[d].size for d in order]
        if len(order) < 2 or self._whole or any(map(self._views.has_length, sizes)):
            return False
        # Repeated, a decay for each head would look like one for each entry, which has no chunked form.
        has_matrix_state = any(node.op == "state" and node.is_block for node in map(self._node, self._features))
        for i, varying in enumerate(self._varying):
            if i not in self._features:
                if 0 < len(varying) < len(order) and (math.prod(sizes) > _LARGEST_REPEATED or has_matrix_state):
                    return False
            elif varying or self._node(i).outer > Outer.PARAM:
                node, strides = self._node(i), [self._stride(i, d) if d in varying else 0 for d in order]
                if len(varying) < len(order) or (node.is_block and not _is_loaded(node)):
                    return False
                pairs = zip(strides, strides[1:], sizes[1:])
                if any(outer != inner * size and abs(outer) < COLUMNS // 2 for outer, inner, size in pairs):
                    return False
        return True

    def _arranged(self, features: Tensor) -> Tensor:
        order, used = self._order(), sum(map(len, self._groups))
        moved = features.permute(order)[(0,) * (len(order) - used)]
        return moved.flatten() if len(self._groups) < 2 else moved

    def _grown(self, node: Node, sizes: Sequence[int]) -> Node:
        """The node with all axes of the space, and broadcast to its full size along the whole ones."""
        own = [1] * (len(sizes) - len(node.shape)) + self._views.sizes(node)
        return self._views.grown(node, (sizes[a] if a in self.dims else own[a] for a in range(-len(sizes), 0)))

    def _constant(self, i: int, like: Node | None) -> Node:
        tensor, views, run = self._operands[i], self._views, self._recorder.run
        assert isinstance(tensor, Tensor)
        sizes, used = self._sizes(i), [d for group in self._groups for d in group]
        needed = {*self._varying[i], *(d for d in self._kept if not views.has_length(sizes[d]))}
        if self._varying[i] and len(self._groups) < len(used):
            needed, wanted = set(self._varying[i]), [self._digits[d].size for d in used]
        else:
            wanted = [sizes[d] if d in needed else 1 for d in used]
        shape = wanted if len(self._groups) == len(used) else [math.prod(wanted)]
        whole_shape = [sizes[d] for d in used]
        is_literal = not self._recorder.is_variable(tensor)
        if is_literal and not self._varying[i] and not self._whole:
            return views.graph.value(float(tensor.flatten()[0]))

        repeated = [d for d, size in enumerate(sizes) if size > 1 and d not in needed]
        wide = [d for d in used if d in needed and sizes[d] > 1]
        grows = math.prod(wanted) > math.prod(sizes[d] for d in wide)
        if repeated or grows or wide != sorted(wide):
            tensor = run(aten.reshape.default, tensor, sizes)
            for d in repeated:
                tensor = run(aten.narrow.default, tensor, d, 0, 1)
            tensor = run(aten.permute.default, tensor, self._order())
            tensor = run(aten.expand.default, tensor, [1] * (len(sizes) - len(used)) + wanted) if grows else tensor
        count = math.prod(wanted)
        is_count = is_literal and not tensor.is_floating_point() and torch.equal(tensor.flatten(), torch.arange(count))
        if is_count and like is not None and like.outer > Outer.PARAM:  # a parameter would be rounded in half precision
            node = counting(like, views.widths([count])[0], -1)
        elif (
            is_literal and len(wide) == 2 and not views.lengths and _is_identity(tensor, sizes[wide[0]])
        ):  # which chunks must recognise
            node = views.graph.add("eye", type=PARAM.shaped(*views.widths([sizes[wide[0]]] * 2)))
        else:
            node = self._recorder.offer(tensor, [count // shape[-1], shape[-1]] if len(self._kept) > 1 else [count])
        node = views.graph.reshape(node, views.widths(shape if count > 1 or self._whole else ()))
        return self._grown(node, whole_shape) if self._whole else node


_DIFFERS_BY_ROW = (
    "this constant differs between the rows of the batch, and a fused loop treats all rows alike. "
    "Make it before the loop, and pass it in static="
)
_DIFFERS_BY_POSITION = (
    "this constant differs along an axis whose size changes from call to call. Compute it from torch.arange, "
    "or pass it with static="
)


def _is_identity(tensor: Tensor, size: int) -> bool:
    identity = torch.eye(size, dtype=tensor.dtype, device=tensor.device)
    return tensor.numel() == size * size and torch.equal(tensor.reshape(size, size), identity)


def _is_loaded(node: Node) -> bool:
    return node.op in _IN_MEMORY or node.outer < Outer.STEP


def _swaps(order: Sequence[int], wanted: Collection[int]) -> int:
    places = [list(wanted).index(d) for d in order if d in wanted]
    return sum(first > second for first, second in itertools.combinations(places, 2))

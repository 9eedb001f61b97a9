"""Runs a cell's own function on real tensors. Each operation is torch's; nothing here goes through the compiler."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...frontend.context import interpreter
from ...frontend.language.size import Size
from ...frontend.tracing.annotations import ArgumentKind, CellArgument
from ...ir.width import Width
from ...runtime.internals import pytree
from .values import Concrete, RowKind

# (space of the keys: "param", "sequence", "node" or "edge"; salt; shape) -> [rows in that space, *shape] in [0, 1)
Noise = Callable[[str, int, Sequence[int]], Tensor]

_OF_TORCH = "sigmoid tanh relu exp expm1 log log1p sqrt rsqrt sin cos atan erf maximum minimum detach"
_OF_TORCH += " frac fmod"
_STEPS = ("floor", "ceil", "round", "trunc", "sign")  # which pass no gradient, where torch passes zeros
_OF_FUNCTIONAL = "leaky_relu elu gelu silu softplus logsigmoid hardtanh"
_POINTWISE = {name: getattr(torch, name) for name in _OF_TORCH.split()}
_ACTIVATIONS = {name: getattr(F, name) for name in _OF_FUNCTIONAL.split()}
_METHODS = "view reshape flatten unflatten squeeze unsqueeze transpose expand unbind repeat_interleave roll flip"


class Family(NamedTuple):
    """Which node each edge belongs to, and its position among that node's edges: int64 `[edges]`."""

    parent: Tensor
    rank: Tensor
    most_children: int


def stand_in(rows: Tensor) -> Tensor:
    """A dummy row for a value with no rows. Every operation accepts it, since its matrices are the identity."""
    row = rows.new_ones(rows.shape[1:])
    return row.tril().triu() if row.dim() > 1 else row


def _with_spare_place(values: Tensor, dim: int) -> Tensor:
    """For the indices that are out of range. A layer checks none that no result depends on."""
    return torch.cat([values, torch.zeros_like(values.sum(dim, keepdim=True))], dim)


def _or_spare(places: Tensor, count: int) -> Tensor:
    return torch.where((places >= 0) & (places < count), places, count).long()


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, wrt: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient * ctx.saved_tensors[0], None


class Interpreter:
    """One run of a cell's function. The methods after the helpers are the operations, under their public names.

    `parameters` is keyed as under `cells.<i>.`. Without `noise` the cell runs in eval mode. `singles` says, for each
    `one_hot` and `embedding` in turn, whether it takes a single index, which the shape cannot tell where a length has
    one position. What it lacks is appended.
    """

    def __init__(
        self,
        x: Tensor,
        parameters: Mapping[str, Tensor],
        dims: Mapping[str, int],
        noise: Noise | None = None,
        family: Family | None = None,
        training: bool = True,
        singles: list[bool] | None = None,
        layer_dtype: torch.dtype | None = None,
    ) -> None:
        self.x, self.dtype, self.parameters, self.dims, self.noise = x, x.dtype, parameters, dims, noise
        self._family, self.training = family, training and noise is not None
        self.singles = [] if singles is None else singles
        self.layer_dtype = layer_dtype or x.dtype  # which some of torch's defaults depend on
        self.draws = self.lookups = 0
        self.emitted: dict[str, Tensor] = {}

    def step(
        self,
        function: Callable[..., Any],
        arguments: Sequence[CellArgument],
        values: Mapping[str, Tensor],
        options: Mapping[str, Any],
    ) -> dict[str | None, Tensor]:
        """One step of some sequences or nodes. Returns the output under None, the emitted values and the new states.

        `values` has a `[rows, *shape]` tensor per argument, all of one dtype, so indices are floats too. `Children`
        and `Edge` have a row per edge of the family.
        """
        rows = {ArgumentKind.CHILDREN: RowKind.EDGE, ArgumentKind.EDGE: RowKind.EDGE}
        given = [
            Concrete(self, values[name], rows.get(kind, RowKind.NODE), self.initial(initial))
            for name, kind, _, initial, _ in arguments
        ]
        result = self.call_user(function, *given, **options)
        returned = list(result) if isinstance(result, tuple | list) else [result]
        has_output = isinstance(returned[-1], tuple | list)
        names = [
            argument.name for argument in arguments if argument.kind in (ArgumentKind.STATE, ArgumentKind.CHILDREN)
        ]
        states = {
            name: self.spread(value, RowKind.NODE, values[name].dim() - 1).expand(-1, *values[name].shape[1:])
            for name, value in zip(names, returned[-1] if has_output else returned, strict=True)
        }
        output = self.spread(returned[0], RowKind.NODE) if has_output else states[names[0]]
        return dict([(None, output), *self.emitted.items(), *states.items()])

    def call_user(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """While the function runs, the language's operations come to `__call__`."""
        token = interpreter.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            interpreter.reset(token)

    def __call__(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        if operation in _POINTWISE:
            return self.apply(_POINTWISE[operation], *args, *kwargs.values())
        if operation in _STEPS:
            return self.apply(lambda rows: getattr(torch, operation)(rows.detach()), *args, *kwargs.values())
        if operation in _ACTIVATIONS:
            v = self.value(args[0] if args else kwargs.pop("v"))
            return v.like(_ACTIVATIONS[operation](v.tensor, *args[1:], **kwargs))
        if operation in (*_METHODS.split(), "logsumexp", "argmax"):
            return getattr(self.value(args[0] if args else kwargs.pop("v")), operation)(*args[1:], **kwargs)
        return getattr(self, operation)(*args, **kwargs)

    @property
    def family(self) -> Family:
        assert self._family is not None, "only a tree cell has children"
        return self._family

    def integer(self, size: Any) -> Any:
        return size._width.evaluate(self.dims) if isinstance(size, Size) else size

    def size(self, extent: int) -> Size:
        return Size(Width.of(extent))

    def numbers(self, result: Tensor) -> Tensor:
        """Every value is floats, so a comparison gives 1 or 0."""
        return result.to(self.dtype)

    def wrap(self, result: Tensor, rows: RowKind) -> Concrete:
        """The result of a function on all rows as a value. One that has lost its last axis has width 1."""
        has_axes = result.dim() > (rows is not RowKind.PARAM)
        return Concrete(self, self.numbers(result if has_axes else result.unsqueeze(-1)), rows)

    def value(self, v: Any) -> Concrete:
        if isinstance(v, Concrete):
            return v
        return Concrete(
            self, torch.full((1,), float(self.integer(v)), dtype=self.dtype, device=self.x.device), RowKind.PARAM
        )

    def initial(self, initial: Any) -> Tensor:
        """What the value of an `Init` stands for."""
        return self.value(self.call_user(initial) if callable(initial) else initial).tensor

    def tensor(self, v: Any, rows: RowKind, axes: int = 1) -> Tensor:
        """`v` as a tensor that broadcasts against values with those rows and that many axes."""
        value = self.value(v)
        tensor = value.tensor
        if value.rows is RowKind.PARAM:
            return tensor
        if (value.rows, rows) == (RowKind.NODE, RowKind.EDGE):
            tensor = tensor.index_select(0, self.family.parent)
        for _ in range(axes - len(value.extents)):
            tensor = tensor.unsqueeze(1)
        return tensor

    def spread(self, v: Any, rows: RowKind, axes: int = 1) -> Tensor:
        """`v` with every one of those rows."""
        value = self.value(v)
        if value.rows is RowKind.PARAM and rows is not RowKind.PARAM:
            value = Concrete(self, value.tensor.expand(self.count(rows), *value.extents), rows)
        return self.tensor(value, rows, axes)

    def count(self, rows: RowKind) -> int:
        return len(self.family.parent if rows is RowKind.EDGE else self.x)

    def rows_of(self, *values: Any) -> RowKind:
        return max((v.rows for v in values if isinstance(v, Concrete)), default=RowKind.PARAM)

    def apply(self, function: Callable[..., Tensor], *values: Any) -> Concrete:
        """Calls a function that broadcasts its arguments, on all rows at once."""
        rows, axes = self.rows_of(*values), max(len(v.extents) if isinstance(v, Concrete) else 1 for v in values)
        return Concrete(self, self.numbers(function(*(self.tensor(v, rows, axes) for v in values))), rows)

    def each_row(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of torch on one row at a time, so that it sees the values' own axes and no others."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        rows = self.rows_of(*leaves)

        def at(leaf: Any, row: int) -> Any:
            if not isinstance(leaf, Concrete):
                return self.integer(leaf)
            if leaf.rows is RowKind.PARAM:
                return leaf.tensor
            tensor = self.tensor(leaf, rows)
            return tensor[row] if len(tensor) else stand_in(tensor)

        def join(*results: Tensor) -> Concrete:
            stacked = torch.stack(torch.atleast_1d(results)).to(self.dtype)
            return Concrete(self, stacked[0] if rows is RowKind.PARAM else stacked[: self.count(rows)], rows)

        count = 1 if rows is RowKind.PARAM else max(self.count(rows), 1)
        calls = (pytree.tree_unflatten([at(leaf, row) for leaf in leaves], structure) for row in range(count))
        return pytree.tree_map(join, *(function(*positional, **named) for positional, named in calls))

    def draw(self, shape: Sequence[int], rows: RowKind, space: str = "node") -> Concrete:
        """Uniform numbers for each edge, if those are the rows, or else for each row of `space`."""
        assert self.noise is not None
        self.draws += 1
        drawn = self.noise("edge" if rows is RowKind.EDGE else space, self.draws - 1, shape)
        return (
            Concrete(self, drawn[0], RowKind.PARAM)
            if space == "param"
            else Concrete(self, drawn, max(rows, RowKind.NODE))
        )

    def by_child(self, v: Any, fill: float) -> Tensor:
        """`[nodes, most children, *shape]`, with `fill` where a node has fewer."""
        edges, (parent, rank, most) = self.spread(v, RowKind.EDGE), self.family
        return edges.new_full((len(self.x), most, *edges.shape[1:]), fill).index_put((parent, rank), edges)

    def size_value(self, size: Size) -> Concrete:
        return self.value(size)

    def where(self, cond: Any, a: Any, b: Any) -> Concrete:
        return self.apply(lambda chosen, first, second: torch.where(chosen != 0, first, second), cond, a, b)

    def clamp(self, v: Any, min: Any = None, max: Any = None) -> Concrete:
        if all(bound is None or isinstance(bound, numbers.Real) for bound in (min, max)):
            return self.apply(lambda rows: rows.clamp(min, max), v)
        if min is None or max is None:
            side, bound = ("max", max) if min is None else ("min", min)
            return self.apply(lambda rows, limit: rows.clamp(**{side: limit}), v, bound)
        return self.apply(torch.clamp, v, min, max)

    def hardsigmoid(self, v: Any) -> Concrete:
        # F.hardsigmoid's slope is 1/6 rounded to float32, in float64 too.
        return self.apply(lambda rows: F.hardtanh(rows, -3, 3) / 6 + 0.5, v)

    def softmax(self, v: Concrete, dim: int = -1) -> Concrete:
        return v.like(v.tensor.softmax(v.axis(dim)))

    def log_softmax(self, v: Concrete, dim: int = -1) -> Concrete:
        return v.like(v.tensor.log_softmax(v.axis(dim)))

    def cumsum(self, v: Concrete, dim: int = -1) -> Concrete:
        return v.like(v.tensor.cumsum(v.axis(dim)))

    def normalize(self, v: Concrete, p: float = 2.0, dim: int = -1, eps: float = 1e-12) -> Concrete:
        return v.like(F.normalize(v.tensor, float(p), v.axis(dim), float(eps)))

    def outer(self, a: Concrete, b: Concrete) -> Any:
        return self.each_row(torch.einsum, "...i,...j->...ij", a, b)

    def einsum(self, equation: str, *operands: Any) -> Any:
        return self.each_row(torch.einsum, equation, *operands)

    def solve(self, A: Concrete, b: Concrete) -> Any:
        return self.each_row(torch.linalg.solve, A, b)

    def inverse(self, A: Concrete) -> Any:
        return self.each_row(torch.linalg.inv, A)

    def cholesky(self, A: Concrete, *, upper: bool = False) -> Any:
        return self.each_row(torch.linalg.cholesky, A, upper=upper)

    def stack(self, values: Sequence[Any], dim: int = -1) -> Any:
        return Concrete.__torch_function__(torch.stack, (), ([self.value(v) for v in values], dim))

    def concat(self, values: Sequence[Any], dim: int = -1) -> Concrete:
        rows = self.rows_of(*values)
        parts = [self.spread(v, rows) for v in values]
        return Concrete(self, torch.cat(parts, dim if parts[0].dim() > 1 else -1), rows)

    def custom_grad(self, value: Any, wrt: Concrete, grad: Any) -> Concrete:
        surrogate: Callable[..., Tensor] = _Surrogate.apply
        return self.apply(lambda *three: surrogate(*torch.broadcast_tensors(*three)), value, wrt, grad)

    def emit(self, v: Concrete, name: str) -> Concrete:
        self.emitted[name] = self.spread(v, RowKind.NODE)
        return v

    def dropout(self, v: Concrete, p: float = 0.5, per: str = "step", always: bool = False) -> Concrete:
        if p == 0:
            return v
        if not (self.training or always):
            self.draws += 1
            return v.like(v.tensor)
        space = "param" if v.rows is RowKind.PARAM else "node" if per == "step" else per
        kept = self.draw(v.extents, v.rows, space).tensor >= p
        return v.like(v.tensor * (kept.to(self.dtype) / (1 - p) if p < 1 else 0))

    def zoneout(self, new: Concrete, old: Concrete, p: float) -> Concrete:
        if p == 0:
            return new
        expected = self.apply(lambda a, b: p * b + (1 - p) * a, new, old)
        if not self.training:
            self.draws += 1
            return expected
        return self.where(self.draw(expected.extents, expected.rows) < p, old, new)

    def uniform(self, shape: Any) -> Concrete:
        extents = shape if isinstance(shape, tuple | list) else (shape,)
        return self.draw([self.integer(extent) for extent in extents], RowKind.NODE)

    def normal(self, shape: Any) -> Concrete:
        first, second = self.uniform(shape), self.uniform(shape)
        return first.like((-2 * (1 - first.tensor).log()).sqrt() * (2 * math.pi * second.tensor).cos())

    def categorical(self, logits: Concrete) -> Concrete:
        drawn = self.draw((*logits.extents[:-1], 1), logits.rows)
        chances = self.spread(logits, drawn.rows).softmax(-1)
        if not chances.numel():
            return drawn.like(chances)
        running = chances.cumsum(-1)
        total = running.amax(-1, keepdim=True)
        index = ((running <= drawn.tensor * total) & (running < total)).sum(-1)
        return drawn.like(F.one_hot(index, chances.shape[-1]) + (chances - chances.detach()))

    def indices(self, index: Any, limit: int) -> Concrete:
        """int64, without a single index's axis. They are clamped, as a layer checks none that no result depends on."""
        value, place = self.value(index), self.lookups
        self.lookups += 1
        if place == len(self.singles):
            self.singles.append(value.extents == (1,))
        found = value.tensor.long().clamp(0, max(limit - 1, 0))
        return value.like(found.squeeze(-1) if self.singles[place] else found)

    def one_hot(self, index: Any, width: Any) -> Concrete:
        count = self.integer(width)
        found = self.indices(index, count)
        return found.like(F.one_hot(found.tensor, count + 1)[..., :count].to(self.dtype))  # torch refuses 0 classes

    def embedding(self, index: Any, rows: Any, width: Any, name: str, **inits: Any) -> Concrete:
        found = self.indices(index, self.integer(rows))
        return found.like(F.embedding(found.tensor, self.parameters[f"{name}.weight"]))

    def gather(self, v: Concrete, dim: int, index: Any) -> Any:
        def read(values: Tensor, places: Tensor) -> Tensor:
            return _with_spare_place(values, dim).gather(dim, _or_spare(places, values.shape[dim]))

        dim = self.value(v).from_end(dim)
        return self.for_all_rows(read, v, index)

    def scatter(self, v: Concrete, dim: int, index: Any, source: Any, write: Any = torch.scatter) -> Any:
        def written(values: Tensor, places: Tensor, new: Tensor) -> Tensor:
            count, new = values.shape[dim], new.expand_as(places) if is_number else new
            result: Tensor = write(_with_spare_place(values, dim), dim, _or_spare(places, count), new)
            return result.narrow(dim, 0, count)

        dim, is_number = self.value(v).from_end(dim), self.value(source).extents == (1,)
        return self.for_all_rows(written, v, index, source)

    def scatter_add(self, v: Concrete, dim: int, index: Any, source: Any) -> Any:
        return self.scatter(v, dim, index, source, torch.scatter_add)

    def subscripted(self, v: Concrete, parts: Sequence[Any]) -> Any:
        """`v[parts]`, with indices among them. A single index counts as an integer."""
        places = [self.indices(part, 1 << 24) for part in parts if isinstance(part, Concrete)]

        taking = [part for part in parts if part is not None]
        first = -len(taking) * (taking[0] is Ellipsis)
        axes = [axis for axis, part in enumerate(taking, first) if isinstance(part, Concrete)]

        def read(row: Tensor, *chosen: Tensor) -> Tensor:
            supply = iter([_or_spare(at.view(one.extents), row.shape[a]) for at, one, a in zip(chosen, places, axes)])
            longer = functools.reduce(_with_spare_place, axes, row)
            return longer[tuple(next(supply) if isinstance(part, Concrete) else part for part in parts)]

        return self.each_row(read, v, *places)

    def for_all_rows(self, function: Callable[..., Tensor], *values: Any) -> Concrete:
        """Calls a function that does not broadcast."""
        rows, axes = self.rows_of(*values), max(len(self.value(v).extents) for v in values)
        return Concrete(self, function(*(self.spread(v, rows, axes) for v in values)), rows)

    def conv1d(
        self, v: Concrete, channels: Any, kernel_size: Any, name: str, *, bias: bool = True, **inits: Any
    ) -> Concrete:
        weight, rows = self.parameters[f"{name}.weight"], v.tensor
        if not rows.numel():  # torch refuses it
            return v.like(rows @ weight[..., 0].T)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
            found = F.conv1d(
                rows.reshape(-1, *rows.shape[-2:]).mT,
                weight,
                self.parameters[f"{name}.bias"] if bias else None,
                padding="same",
            )
        return v.like(found.mT.reshape(-1, *rows.shape[1:-1], len(weight)))

    def conv2d(
        self,
        v: Concrete,
        channels: Any,
        kernel_size: Any,
        name: str,
        *,
        bias: bool = True,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Concrete:
        weight, offsets = self.parameters[f"{name}.weight"], self.parameters[f"{name}.bias"] if bias else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
            images = v.tensor.reshape(-1, *v.extents[-3:])
            found = F.conv2d(images, weight, offsets, 1, "same", dilation, self.integer(groups))
        return v.like(found.reshape(*[-1] * (v.rows is not RowKind.PARAM), *v.extents[:-3], *found.shape[1:]))

    def param(self, name: str, shape: Any, init: Any = None) -> Concrete:
        return Concrete(self, self.parameters[name], RowKind.PARAM)

    buffer = param

    def eye(self, width: Any) -> Concrete:
        return Concrete(self, torch.eye(self.integer(width), dtype=self.dtype, device=self.x.device), RowKind.PARAM)

    def linear(self, v: Any, width: Any, name: str, *, bias: bool = True, groups: Any = 1, **inits: Any) -> Concrete:
        weight, blocks = self.parameters[f"{name}.weight"], self.integer(groups)
        matrix = weight if blocks == 1 else torch.block_diag(*weight.chunk(blocks))
        return self.apply(lambda rows: F.linear(rows, matrix, self.parameters[f"{name}.bias"] if bias else None), v)

    def layer_norm(self, v: Concrete, name: str | None = None, *, eps: float = 1e-5, bias: bool = True) -> Concrete:
        gain = None if name is None else self.parameters[f"{name}.weight"]
        shift = self.parameters[f"{name}.bias"] if name is not None and bias else None
        return v.like(F.layer_norm(v.tensor, v.tensor.shape[-1:], gain, shift, float(eps)))

    def rms_norm(self, v: Concrete, name: str | None = None, *, eps: float = 1e-6) -> Concrete:
        gain = None if name is None else self.parameters[f"{name}.weight"]
        return v.like(torch.rms_norm(v.tensor, v.tensor.shape[-1:], gain, float(eps)))

    def num_children(self) -> Concrete:
        return self.sum_children(1)

    def sum_children(self, v: Any) -> Concrete:
        edges = self.spread(v, RowKind.EDGE)
        zeros = edges.new_zeros(len(self.x), *edges.shape[1:])
        return Concrete(self, zeros.index_add(0, self.family.parent, edges), RowKind.NODE)

    def mean_children(self, v: Any) -> Concrete:
        return self.apply(lambda total, count: total / count.clamp(min=1), self.sum_children(v), self.num_children())

    def max_children(self, v: Any) -> Concrete:
        if self.family.most_children == 0:
            return self.sum_children(v)
        return self.where(self.num_children(), Concrete(self, self.by_child(v, -math.inf).amax(1), RowKind.NODE), 0)

    def softmax_children(self, v: Any) -> Concrete:
        weights = self.by_child(v, torch.finfo(self.dtype).min).softmax(1)
        return Concrete(self, weights[self.family.parent, self.family.rank], RowKind.EDGE)

    def child(self, v: Any, k: int) -> Concrete:
        padded = self.by_child(v, 0)
        found = padded[:, k] if k < padded.shape[1] else padded.sum(1)  # not chosen; the others get a gradient of 0
        present = self.tensor(self.num_children(), RowKind.NODE, found.dim() - 1) > k
        return Concrete(self, torch.where(present, found, self.value(v).missing), RowKind.NODE)

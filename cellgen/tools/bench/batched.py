"""The oracle's interpreter, changed where it is slower than the torch code that a user would write.

The oracle goes row by row, spells out random draws and pads each node's children. Here each call takes the whole batch.
"""

from __future__ import annotations

import functools
import math
import numbers
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...frontend.language.size import Size
from ...frontend.tracing.annotations import ArgumentKind
from ...ir.width import Width
from ...runtime.internals import pytree
from ..oracle.interpreter import Family, Interpreter
from ..oracle.values import Concrete, RowKind
from .positions import PositionMasks
from .recording import RecordedCalls, Stage, Traced

_LOGICAL = (torch.logical_and, torch.logical_or, torch.logical_not)
_CLAMPS: dict[object, str] = {torch.maximum: "min", torch.minimum: "max"}


class Batched(Interpreter):
    """It runs on the examples of a `RecordedCalls`, and so leaves a recording. Indices stay int64."""

    def __init__(
        self,
        tape: RecordedCalls,
        positions: PositionMasks,
        x: Tensor,
        parameters: Mapping[str, Tensor],
        dims: Mapping[str, int],
    ) -> None:
        parent, rank = tape.rows([], ArgumentKind.EDGE, indices=True), tape.rows([1], ArgumentKind.EDGE, indices=True)
        super().__init__(x, parameters, dims, family=Family(parent, rank, 0), layer_dtype=tape.like.dtype)
        self.tape, self.positions, self.dtype = tape, positions, torch.float64
        self.ones = tape.rows([1], ArgumentKind.STATIC)  # a row for each sequence
        self.counts = tape.rows([1], ArgumentKind.STATE)  # each node's number of children

    # Numbers and sizes

    def numbers(self, result: Tensor) -> Tensor:
        converted = result if result.dtype == torch.int64 else result.to(self.dtype)
        if isinstance(converted, Traced) and isinstance(result, Traced) and result.dtype == torch.bool:
            converted.condition = result
        return converted

    def size(self, extent: int) -> Size:
        lengths = [name for name, prime in self.positions.primes.items() if prime == extent]
        return Size(Width.of_length(lengths[0])) if lengths else super().size(extent)

    def value(self, v: Any) -> Concrete:
        """As a number, a ragged length is each sequence's own count."""
        if not isinstance(v, Size) or self.positions.primes.keys().isdisjoint(v._width.lengths):
            return super().value(v)
        own: dict[Any, Any] = {name: self.positions.counts.get(size, size) for name, size in self.dims.items()}
        total: Any = sum(math.prod(own[name] for name in term) * float(scale) for term, scale in v._width.terms)
        return Concrete(self, total, RowKind.NODE)

    def apply(self, function: Callable[..., Tensor], *values: Any) -> Concrete:
        bounds = [float(v) for v in values if isinstance(v, numbers.Real)]
        if function in _CLAMPS and len(bounds) == 1:  # its backward is cheaper
            return self.clamp(
                next(v for v in values if not isinstance(v, numbers.Real)), **{_CLAMPS[function]: bounds[0]}
            )
        return super().apply(function, *map(self._true if function in _LOGICAL else self.value, values))

    def where(self, cond: Any, a: Any, b: Any) -> Concrete:
        has_indices = any(self.value(v).tensor.dtype == torch.int64 for v in (a, b))
        choices = (self._index(v) if has_indices and isinstance(v, int) else v for v in (a, b))
        return self.apply(torch.where, self._true(cond), *choices)

    def _true(self, v: Any) -> Concrete:
        value = self.value(v)
        condition = getattr(value.tensor, "condition", None)
        return value.like(value.tensor != 0 if condition is None else condition)

    def _index(self, v: Any) -> Concrete:
        return self.value(v).like(self.value(v).tensor.long())

    # Rows

    def spread(self, v: Any, rows: RowKind, axes: int = 1) -> Tensor:
        like = Concrete(self, self.family.rank if rows is RowKind.EDGE else self.x, rows)
        return self.tensor(self._with_rows([v], like)[0], rows, axes)

    def concat(self, values: Sequence[Any], dim: int = -1) -> Concrete:
        return super().concat(self._with_rows(values), dim)

    def stack(self, values: Sequence[Any], dim: int = -1) -> Any:
        return super().stack(self._with_rows(values), dim)

    def _with_rows(self, values: Sequence[Any], like: Concrete | None = None) -> list[Concrete]:
        """Parameters get the rows of `like`, or else of a value beside them, so that no work changes its stage."""
        given = [self.value(v) for v in values]
        like = like or max(given, key=lambda v: v.rows)
        return [
            like.like(self.tape.call(repeated, v.tensor, like.tensor)) if v.rows is RowKind.PARAM < like.rows else v
            for v in given
        ]

    def each_row(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The language counts axes from the end, so most functions do the same on a batch as on each of its rows."""
        values = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Concrete)]
        rows, rank, first = self.rows_of(*values), max(len(v.extents) for v in values), values[0]
        wrap = functools.partial(self.wrap, rows=rows)
        name = getattr(function, "__name__", "") if rows is not RowKind.PARAM else ""

        def unwrap(leaf: Any) -> Any:
            return self.tensor(leaf, rows, rank) if isinstance(leaf, Concrete) else self.integer(leaf)

        if name in ("matmul", "linalg_matmul", "dot"):
            return self._matmul(*values)
        if name == "linalg_solve":
            return self._solve(*self._with_rows(values))
        if name == "outer":
            return self.outer(*values)
        if name == "einsum":
            return wrap(torch.einsum(_with_batch(args[0], values), [self.tensor(v, rows) for v in values]))
        if name == "_indexed":
            return wrap(first.tensor[args[1] if args[1][0] is Ellipsis else (slice(None), *args[1])])
        if name in ("_reshaped", "flatten", "squeeze", "expand"):  # only the shape that a row gets matters
            shape = function(
                torch.empty(first.extents), *pytree.tree_map(unwrap, args[1:]), **pytree.tree_map(unwrap, kwargs)
            ).shape
            if name == "expand":
                return wrap(self.tensor(first, rows, len(shape)).expand(-1, *shape))
            return wrap(first.tensor.reshape(-1, *shape or [1]))
        if name in ("roll", "repeat_interleave") and len(args) + len(kwargs) == 2:  # of a row, with no dim
            args = (*args, -1)
        return pytree.tree_map(wrap, function(*pytree.tree_map(unwrap, args), **pytree.tree_map(unwrap, kwargs)))

    # Products

    def _matmul(self, a: Concrete, b: Concrete) -> Concrete:
        if b.rows is RowKind.PARAM and len(b.extents) <= 2:  # so the rows of `a` can be one more axis of the product
            return self.wrap(torch.matmul(a.tensor, b.tensor), a.rows)
        if len(b.extents) == 1:
            return _without(self._matmul(a, _with(b, -1)), -1)
        if len(a.extents) == 1:
            return _without(self._matmul(_with(a, -2), b), -2)
        return self.apply(torch.matmul, a, b)

    def _solve(self, A: Concrete, b: Concrete) -> Concrete:
        if len(b.extents) == 1 or b.extents == A.extents[:-1]:
            return _without(self._solve(A, _with(b, -1)), -1)
        return self.apply(torch.linalg.solve, A, b)

    def outer(self, a: Concrete, b: Concrete) -> Any:
        return _with(a, -1) * _with(b, -2)

    def linear(self, v: Any, width: Any, name: str, *, bias: bool = True, groups: Any = 1, **inits: Any) -> Concrete:
        if self.integer(groups) == 1:
            return super().linear(v, width, name, bias=bias)
        blocks = self.parameters[f"{name}.weight"].unflatten(0, [self.integer(groups), -1]).transpose(1, 2)
        product = self.tape.call(grouped_product, v.tensor, blocks)
        return self.value(v).like(product + self.parameters[f"{name}.bias"] if bias else product)

    # Other operations that the oracle spells out

    def hardsigmoid(self, v: Any) -> Concrete:
        return self.apply(F.hardsigmoid, v)

    def custom_grad(self, value: Any, wrt: Concrete, grad: Any) -> Concrete:
        value, fixed, grad = (self.apply(torch.detach, v) for v in (value, wrt, grad))
        result: Concrete = value + (wrt - fixed) * grad
        return result

    def indices(self, index: Any, limit: int) -> Concrete:
        found = self._index(index)
        return found.like(found.tensor.squeeze(-1)) if found.extents == (1,) else found

    def gather(self, v: Concrete, dim: int, index: Any) -> Any:
        return self.for_all_rows(lambda rows, places: rows.gather(v.from_end(dim), places.long()), v, index)

    def scatter(self, v: Concrete, dim: int, index: Any, source: Any, write: Any = torch.scatter) -> Any:
        def written(rows: Tensor, places: Tensor, new: Tensor) -> Any:
            new = new.to(rows.dtype) + torch.zeros_like(places) if self.value(source).extents == (1,) else new
            return write(rows, v.from_end(dim), places.long(), new)

        return self.for_all_rows(written, v, index, source)

    def subscripted(self, v: Concrete, parts: Sequence[Any]) -> Any:
        chosen = [at for at, part in enumerate(parts) if isinstance(part, Concrete)]
        places = [self.indices(parts[at], 0) for at in chosen]
        rows, rank = self.rows_of(v, *places), max(len(place.extents) for place in places)
        v = v[tuple(slice(None) if isinstance(part, Concrete) else part for part in parts)] if chosen[0] else v
        kept = [at for at, part in enumerate(parts) if not isinstance(part, int)]
        first = kept.index(chosen[0]) + (len(v.extents) - len(kept)) * (parts[0] is Ellipsis)
        given = [self.tensor(place, rows, rank) for place in places]
        if v.rows is RowKind.PARAM and not first:
            return self.wrap(v.tensor[(*given, *([] if chosen[0] else parts[len(given) :]))], rows)
        return self.wrap(self.tape.call(by_row, self.spread(v, rows), given, first + 1), rows)

    def one_hot(self, index: Any, width: Any) -> Concrete:
        counted = self.tape.call(torch.arange, self.integer(width), device=self.x.device)
        column = index if self.value(index).extents == (1,) else _with(index, -1)
        return self.apply(torch.eq, Concrete(self, counted, RowKind.PARAM), column)

    # Draws

    def dropout(self, v: Concrete, p: float = 0.5, per: str = "step", always: bool = False) -> Any:
        if per == "sequence" and v.rows is not RowKind.PARAM:
            return v * self.dropout(Concrete(self, self.ones, RowKind.NODE).expand(v.shape), p)
        return v.like(self.tape.call(torch.dropout, v.tensor, float(p), always or self.tape.training)) if p else v

    def zoneout(self, new: Concrete, old: Concrete, p: float) -> Concrete:
        return (
            self.apply(lambda *pair: self.tape.call(zoneout, *pair, float(p), self.tape.training), new, old)
            if p
            else new
        )

    def uniform(self, shape: Any) -> Concrete:
        return self.apply(torch.rand_like, self._zeros().expand(shape))

    def normal(self, shape: Any) -> Concrete:
        return self.apply(torch.randn_like, self._zeros().expand(shape))

    def categorical(self, logits: Concrete) -> Concrete:
        each_step = getattr(logits.tensor, "stage", Stage.CALL) & (Stage.INPUT | Stage.STATE)
        logits = logits if each_step else self._zeros() + logits
        return logits.like(self.tape.call(straight_through, self.positions.filled(logits.tensor, -1, -math.inf)))

    def _zeros(self) -> Any:
        """A number for each step, so that a draw of its shape is not moved out of the loop."""
        return Concrete(self, self.spread(0, RowKind.NODE), RowKind.NODE)

    # Children

    def num_children(self) -> Concrete:
        return Concrete(self, self.counts, RowKind.NODE)

    def sum_children(self, v: Any) -> Concrete:
        return self._fold(sum_by_parent, v)

    def max_children(self, v: Any) -> Concrete:
        return self._fold(max_by_parent, v)

    def softmax_children(self, v: Any) -> Any:
        edges = Concrete(self, self.spread(v, RowKind.EDGE), RowKind.EDGE)
        weights = (edges - self.max_children(edges).detach()).exp()
        return weights / self.sum_children(weights)

    def child(self, v: Any, k: int) -> Concrete:
        found = self.sum_children(self.where(Concrete(self, self.family.rank, RowKind.EDGE) == k, v, 0.0))
        missing = torch.as_tensor(self.value(v).missing, dtype=self.dtype)
        if not isinstance(missing, Traced) and not missing.any():
            return found
        return self.where(self.num_children() > k, found, Concrete(self, missing, RowKind.PARAM))

    def _fold(self, function: Callable[..., Tensor], v: Any) -> Concrete:
        edges = self.spread(v, RowKind.EDGE)
        folded = self.tape.call(function, edges.reshape(-1, edges.shape[1:].numel()), self.family.parent, self.counts)
        return Concrete(self, folded.reshape(-1, *edges.shape[1:]), RowKind.NODE)


def _with(v: Concrete, axis: int) -> Concrete:
    return v.like(v.tensor.unsqueeze(axis))


def _without(v: Concrete, axis: int) -> Concrete:
    """A single number keeps its axis."""
    return v.like(v.tensor.squeeze(axis)) if len(v.extents) > 1 else v


def _with_batch(equation: str, operands: Sequence[Concrete]) -> str:
    """An einsum's equation, with a letter for the rows of the operands that have them."""
    terms, arrow, result = equation.partition("->")
    batch = next(letter for letter in string.ascii_letters if letter not in equation)
    if not arrow:
        result = "..." * ("..." in terms) + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    batched = (batch * (v.rows is not RowKind.PARAM) + term for v, term in zip(operands, terms.split(",")))
    return f"{','.join(batched)}->{batch}{result}"


# The rival calls these as they are, so TorchScript must take them.


def repeated(v: Tensor, like: Tensor) -> Tensor:
    return v.expand([like.shape[0]] + list(v.shape))


def grouped_product(v: Tensor, blocks: Tensor) -> Tensor:
    by_group = v.reshape(-1, blocks.shape[0], blocks.shape[1]).transpose(0, 1)
    return torch.bmm(by_group, blocks).transpose(0, 1).reshape(list(v.shape[:-1]) + [blocks.shape[0] * blocks.shape[2]])


def straight_through(logits: Tensor) -> Tensor:
    """The draw is by Gumbel's trick, which unlike `multinomial` has no checks and fuses under `torch.compile`."""
    chances = torch.softmax(logits, -1)
    gumbel = -torch.log(-torch.log(torch.rand_like(logits, dtype=torch.float32)))
    # Not `scatter_`, whose result torch.compile makes float32 in torch 2.11.
    drawn = (logits.detach() + gumbel).argmax(-1, keepdim=True) == torch.arange(logits.shape[-1], device=logits.device)
    return drawn.to(chances.dtype) + (chances - chances.detach())


def zoneout(new: Tensor, old: Tensor, p: float, training: bool) -> Tensor:
    return torch.where(torch.rand_like(new) < p, old, new) if training else torch.lerp(new, old, p)


def sum_by_parent(v: Tensor, parent: Tensor, counts: Tensor) -> Tensor:
    return v.new_zeros(counts.shape[0], v.shape[1]).index_add(0, parent, v)


def max_by_parent(v: Tensor, parent: Tensor, counts: Tensor) -> Tensor:
    lowest = v.new_full((counts.shape[0], v.shape[1]), -math.inf)
    return torch.where(counts > 0, lowest.scatter_reduce(0, parent[:, None].expand_as(v), v, "amax"), 0.0)


def by_row(v: Tensor, indices: list[Tensor], first: int) -> Tensor:
    """Each row of `v`, at its own indices into the axes from `first` on."""
    flat = indices[0]
    for place in range(1, len(indices)):
        flat = flat * v.shape[first + place] + indices[place]
    moved = v.flatten(first, first + len(indices) - 1).movedim(first, 1)
    found = moved[torch.arange(v.shape[0], device=v.device)[:, None], flat.reshape(flat.shape[0], -1)].movedim(1, first)
    return found.reshape(list(v.shape[:first]) + list(flat.shape[1:]) + list(v.shape[first + len(indices) :]))

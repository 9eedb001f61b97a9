"""The oracle's value: a real tensor, on which every operator and torch spelling runs at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...frontend.language.size import Size
from ...runtime.internals import pytree

if TYPE_CHECKING:
    from .interpreter import Interpreter

_REDUCTIONS = ("sum", "mean", "amax", "var", "std", "logsumexp", "argmax")
_OTHER_REDUCTIONS = ("amin", "norm", "linalg_vector_norm")  # these have only torch's spellings
# On rows too, torch would take the batch for one of the axes that these work on...
_WITHIN_A_ROW = (
    "reshape reshape_as expand expand_as broadcast_to matmul linalg_matmul dot outer einsum permute movedim diag_embed"
)
# ...and that these do, unless they have a dim, whose place among the arguments this gives.
_PLACE_OF_DIM = {"flatten": 1, "squeeze": 1, "roll": 2, "repeat_interleave": 2}


class RowKind(IntEnum):
    """What a value has a row for. Its tensor is `[rows, *shape]`; a parameter has no rows, and is just `shape`."""

    PARAM = 0
    NODE = 1
    EDGE = 2


def _operator(function: Callable[..., Tensor], swap: bool = False) -> Callable[..., Concrete]:
    def method(self: Concrete, *others: Any) -> Concrete:
        return self.run.apply(function, *((*others, self) if swap else (self, *others)))

    return method


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.floor_divide(a.detach(), b.detach())


def _reduced(function: Callable[..., Tensor], row: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Over no positions every reduction is 0, where torch gives NaN, an infinity or an error."""
    if row.numel():
        return function(row, *args, **kwargs)
    # An empty axis is still there if the reduction left it alone, and this size tells which.
    mark = max(row.shape) + 2
    found = function(row.new_ones([extent or mark for extent in row.shape]), *args, **kwargs)
    return row.sum().expand([0 if extent == mark else extent for extent in found.shape])


def _reshaped(row: Tensor, *sizes: Any, **named: Any) -> Tensor:
    """torch cannot work out a size of -1 beside a length with no positions."""
    shape = pytree.tree_leaves((sizes, named))
    if -1 in shape and 0 in shape:
        shape[shape.index(-1)] = math.prod(filter(None, row.shape)) // -math.prod(filter(None, shape))
    return row.reshape(shape)


def _indexed(row: Tensor, parts: tuple[Any, ...]) -> Tensor:
    """A position that the sequence does not have holds 0."""
    taking = [part for part in parts if part is not None]
    for axis, part in enumerate(taking, -len(taking) if taking[:1] == [Ellipsis] else 0):
        if isinstance(part, int) and not -row.shape[axis] <= part < row.shape[axis]:
            shape = list(row.shape)
            shape[axis] = abs(part) + 1
            row = row.narrow(axis, 0, 0).sum(axis, keepdim=True).expand(shape)
    return row[parts]


class Concrete:
    __array_ufunc__ = None  # so that a numpy scalar on the left gives way

    def __init__(self, run: Interpreter, tensor: Tensor, rows: RowKind, missing: Any = 0.0) -> None:
        self.run, self.tensor, self.rows = run, tensor, rows
        self.missing = missing  # what `child` gives for a child that is not there

    __add__, __radd__ = _operator(torch.add), _operator(torch.add, swap=True)
    __sub__, __rsub__ = _operator(torch.sub), _operator(torch.sub, swap=True)
    __mul__, __rmul__ = _operator(torch.mul), _operator(torch.mul, swap=True)
    __truediv__, __rtruediv__ = _operator(torch.div), _operator(torch.div, swap=True)
    __mod__, __rmod__ = _operator(torch.remainder), _operator(torch.remainder, swap=True)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, swap=True)
    __rpow__ = _operator(torch.pow, swap=True)
    __neg__, __pos__, __abs__ = _operator(torch.neg), _operator(torch.positive), _operator(torch.abs)
    __lt__, __le__, __gt__, __ge__ = _operator(torch.lt), _operator(torch.le), _operator(torch.gt), _operator(torch.ge)
    __eq__, __ne__ = _operator(torch.eq), _operator(torch.ne)  # type: ignore[assignment]
    __and__ = __rand__ = _operator(torch.logical_and)
    __or__ = __ror__ = _operator(torch.logical_or)
    __invert__ = _operator(torch.logical_not)

    def __pow__(self, other: Any) -> Concrete:
        if isinstance(other, int | float):  # torch treats a literal exponent apart: ** 0.5 is sqrt
            return self if other == 1 else self.like(self.tensor**other)
        return self.run.apply(torch.pow, self, other)

    def __round__(self) -> Any:
        return self.run("round", self)

    def __matmul__(self, other: Concrete) -> Any:
        return self.run.each_row(torch.matmul, self, other)

    def __hash__(self) -> int:
        return id(self)

    def like(self, tensor: Tensor) -> Concrete:
        return Concrete(self.run, tensor, self.rows)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[self.rows is not RowKind.PARAM :])

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix of parameters. That is indexed rows first, and has its own reduction defaults."""
        return self.rows is RowKind.PARAM and self.tensor.dim() == 2

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(self.run.size, self.extents))

    @property
    def width(self) -> Size:
        return self.shape[-1]

    @property
    def mT(self) -> Concrete:
        return self.like(self.tensor.mT)

    T = mT

    def axis(self, dim: int) -> int:
        """A vector of parameters has one axis, however its features are named."""
        return dim if self.tensor.dim() > 1 else -1

    def from_end(self, dim: int) -> int:
        return -1 if len(self.extents) == 1 else dim if dim < 0 else dim - len(self.extents)

    def long(self) -> Concrete:
        return self.like(self.run.numbers(self.tensor.long()))

    def chunk(self, chunks: int, dim: int = -1) -> tuple[Concrete, ...]:
        return tuple(map(self.like, self.tensor.chunk(chunks, self.axis(dim))))

    def split(self, widths: Any, dim: int = -1) -> tuple[Concrete, ...]:
        return tuple(
            map(self.like, torch.split(self.tensor, pytree.tree_map(self.run.integer, widths), self.axis(dim)))
        )

    def unbind(self, dim: int = -1) -> Any:
        return self.__torch_function__(torch.unbind, (), (self, self.axis(dim)))

    def flip(self, dims: Any = -1, *more: int) -> Concrete:
        return self.like(self.tensor.flip(pytree.tree_leaves((-1 if dims is None else dims, more))))

    def __getitem__(self, index: Any) -> Any:
        def resolve(part: Any) -> Any:
            if isinstance(part, slice):
                return slice(*map(self.run.integer, (part.start, part.stop, part.step)))
            return self.run.integer(part)

        parts = tuple(map(resolve, index if isinstance(index, tuple) else (index,)))
        if any(isinstance(part, Concrete) for part in parts):
            return self.run.subscripted(self, parts)
        if len(self.extents) == 1 and parts[0] is not Ellipsis:  # `v[a:b]`, or `v[:, a:b]` with the batch
            parts = parts[len(parts) > 1 :]
        return self.run.each_row(_indexed, self, parts)

    def _reduce(self, name: str, dim: Any = None, keepdim: bool | None = None, **more: Any) -> Any:
        dim = -1 if dim is None else dim
        if keepdim is None:
            keepdim = self.is_matrix and name not in ("logsumexp", "argmax") and pytree.tree_leaves(dim) in ([-1], [1])
        return getattr(torch, name)(self, dim, keepdim=keepdim, **more)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: self.run.where(condition, self, other)
        if name in ("float", "double"):
            return lambda: self
        if name in _REDUCTIONS:  # as methods, they have the language's defaults
            return functools.partial(self._reduce, name)
        method = getattr(Tensor, name.replace("view", "reshape"))  # a value has no strides that could forbid a view
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), function.__name__
        values = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Concrete)]
        run, rows = values[0].run, max(value.rows for value in values)
        if name == "dropout":
            return run.dropout(args[0], kwargs["p"], always=True) if kwargs["training"] else args[0]
        if name == "where":
            return run.where(*args, **kwargs)
        if name in ("cat", "concat", "concatenate"):
            return run.concat(args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0))
        if name == "rms_norm" and kwargs.get("eps") is None:  # torch's default in the layer's dtype
            kwargs["eps"] = torch.finfo(torch.promote_types(run.layer_dtype, torch.float32)).eps
        if name == "hardsigmoid":
            return run.hardsigmoid(args[0])
        if name in ("softmax", "log_softmax"):
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return getattr(run, name)(args[0], -1 if dim is None else dim)
        if name == "masked_fill":
            named = dict(zip(("input", "mask", "value"), args)) | kwargs
            return run.where(named["mask"], named["value"], named["input"])
        if name in ("rand_like", "randn_like"):
            return (run.uniform if name == "rand_like" else run.normal)(values[0].shape)
        if name in ("mm", "bmm", "mv"):  # a row stands for torch's [batch, width]
            return run.each_row(torch.matmul, *values)
        if name in ("gather", "scatter", "scatter_add"):
            named = {
                {"input": "v", "src": "source", "value": "source"}.get(key, key): one for key, one in kwargs.items()
            }
            return getattr(run, name)(*args, **named)
        if name == "floor_divide":
            return args[0] // args[1]
        if name == "one_hot":
            return run.one_hot(*args, *kwargs.values())
        if name in (*_REDUCTIONS, *_OTHER_REDUCTIONS):
            function = functools.partial(_reduced, getattr(torch, name, function))
        if name == "reshape":
            function = _reshaped
        dims = (*args[_PLACE_OF_DIM.get(name, 0) :], *map(kwargs.get, ("dim", "dims", "start_dim")))
        if name in _WITHIN_A_ROW.split() or (name in _PLACE_OF_DIM and all(dim is None for dim in dims)):
            return run.each_row(function, *args, **kwargs)
        if any(len(value.extents) > 1 for value in values):
            return run.each_row(function, *args, **kwargs)
        if name in (*_REDUCTIONS, *_OTHER_REDUCTIONS):
            order = args[1:2] if name.endswith("norm") else ()
            return run.each_row(function, args[0], *order, **kwargs | {"dim": -1, "keepdim": True})

        def unwrap(leaf: Any) -> Any:
            if not isinstance(leaf, Concrete):
                return run.integer(leaf)
            return run.spread(leaf, rows) if name == "stack" else run.tensor(leaf, rows)

        # Only rows are left. torch sees them as `[batch, width]`, so that dim=1 is their features.
        args, kwargs = pytree.tree_map(unwrap, (args, kwargs))
        return pytree.tree_map(functools.partial(run.wrap, rows=rows), function(*args, **kwargs))

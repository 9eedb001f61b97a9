"""ATen's operations on complex tensors, written in torch on their real and imaginary parts.

They are lowered like the user's code. A complex tensor is its `view_as_real`, so views of one need no rules. Autograd's
gradient of a complex number is the pair of its parts' gradients, so that follows too.
"""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.operators import LIKE, Operator
from ..internals import tree_leaves, tree_map_only
from ..lowering.refusals import unfusable

aten = torch.ops.aten


class Pair(NamedTuple):
    """Each part is a tensor or a number. An imaginary part of None is 0, and takes no work."""

    real: Any
    imag: Any = None


def is_complex_call(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether it computes with complex numbers, or makes them. A view, or a new tensor like another, does neither."""
    if operator.overload.is_view or operator.name in (*LIKE, "_unsafe_view"):
        return operator.name == "_neg_view"
    given = (one.dtype if isinstance(one, Tensor) else one for one in tree_leaves((args, kwargs)))
    return operator.name in ("complex", "polar") or any(
        isinstance(one, complex) or (isinstance(one, torch.dtype) and one.is_complex) for one in given
    )


def on_parts(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    """The operator's result, from operations on reals of `dtype`."""
    name = operator.name.removesuffix("_")
    if name in _ON_EACH_PART:
        found = _on_each_part(getattr(aten, name), args, kwargs, dtype)
    elif name in RULES:
        found = RULES[name](
            *(_pair(one, dtype) if isinstance(one, Tensor | complex) else one for one in args), **kwargs
        )
    else:
        raise unfusable(f"the operation '{name}' cannot be fused on complex numbers")
    if not isinstance(found, Pair):
        return found
    first = next(part for part in found if isinstance(part, Tensor))
    parts = (part if isinstance(part, Tensor) else torch.full_like(first, part or 0, dtype=dtype) for part in found)
    result = torch.stack(torch.broadcast_tensors(*parts), -1)
    if not operator.written:
        return torch.view_as_complex(result)
    if args[0].is_conj() or not args[0].is_complex():
        raise unfusable("this writes complex numbers to a conjugate or a real tensor. Use its result instead")
    torch.view_as_real(args[0]).copy_(result)
    return args[0]


def _pair(value: Any, dtype: torch.dtype | None = None) -> Pair:
    if isinstance(value, Pair):
        return value
    if not isinstance(value, Tensor):
        return Pair(value.real, value.imag) if isinstance(value, complex) else Pair(value)
    if not value.is_complex():
        return Pair(value)
    parts = torch.view_as_real(value.conj() if value.is_conj() else value).to(dtype)
    return Pair(parts[..., 0], -parts[..., 1] if value.is_conj() else parts[..., 1])


def _on_each_part(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Pair:
    """For what only moves or adds numbers. Tensors of integers are indices."""

    def part(place: int, tensor: Tensor) -> Tensor:
        if not (tensor.is_complex() or tensor.is_floating_point()):
            return tensor
        return torch.zeros_like(tensor) if (found := _pair(tensor, dtype)[place]) is None else found

    if any(isinstance(one, complex) for one in (*args, *kwargs.values())) or (
        operator in (aten.constant_pad_nd, aten.scatter) and not isinstance(args[-1], Tensor | list) and args[-1] != 0
    ):
        raise unfusable("this fills a complex tensor with a number other than 0. Use torch.where or torch.cat")
    named = {key: value for key, value in kwargs.items() if key != "dtype"}
    return Pair(*(operator(*tree_map_only(Tensor, functools.partial(part, at), list(args)), **named) for at in (0, 1)))


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _add(a: Any, b: Any, alpha: Any = 1) -> Pair:
    b = _pair(b) if not isinstance(alpha, Pair | Tensor) and alpha == 1 else _mul(b, alpha)
    return Pair(*map(_plus, _pair(a), b))


def _sub(a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = _pair(a), _add(Pair(None), b, alpha)
    return Pair(*(x if y is None else -y if x is None else x - y for x, y in zip(a, b)))


def _bilinear(multiply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Pair]:
    def rule(a: Any, b: Any) -> Pair:
        same, crossed, mirrored, opposed = (
            None if x is None or y is None else multiply(x, y) for x in _pair(a) for y in _pair(b)
        )
        return Pair(same if opposed is None else same - opposed, _plus(crossed, mirrored))

    return rule


_mul = _bilinear(lambda a, b: a * b)
_matmul = _bilinear(torch.matmul)


def _plus_product(base: Pair, a: Pair, b: Pair, beta: Any = 1, alpha: Any = 1) -> Pair:
    term = _add(Pair(None), _matmul(a, b), alpha)
    return term if not isinstance(beta, Pair | Tensor) and beta == 0 else _add(term, base, beta)


def _div(a: Any, b: Any) -> Pair:
    a, b = _pair(a), _pair(b)
    if b.imag is None:
        return Pair(*(None if part is None else part / b.real for part in a))
    size = abs(b.real) + abs(b.imag)  # without it the squares would overflow long before the quotient
    size = size.detach() if isinstance(size, Tensor) else size
    real, imag = b.real / size, b.imag / size
    return _div(_mul(a, Pair(real, -imag)), size * (real * real + imag * imag))


def _abs(z: Pair) -> Tensor:
    """As in torch, its gradient at 0 is 0."""
    is_zero = (z.real == 0) & (z.imag == 0)
    return torch.where(is_zero, 0, torch.hypot(torch.where(is_zero, 1, z.real), z.imag))


def _polar(size: Any, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _as_radius(size: Tensor) -> Tensor:
    """Torch gives the radius of `polar` the gradient of its absolute value."""
    change = size.abs() - size.abs().detach()
    return size.detach() + torch.where(size.isfinite(), change, 0)


def _exp(z: Pair) -> Pair:
    return Pair(z.real.exp()) if z.imag is None else _polar(z.real.exp(), z.imag)


def _angle(z: Pair) -> Tensor:
    size = torch.maximum(z.real.abs(), z.imag.abs()).detach()  # unscaled, the gradient's squares would underflow
    size = torch.where((size > 0) & (size < cmath.inf), size, 1)
    return torch.atan2(z.imag / size, z.real / size)


def _log(z: Any) -> Pair:
    real, imag = _pair(z)
    if not isinstance(real, Tensor):
        return _pair(cmath.log(complex(real, imag or 0)) if real or imag else -cmath.inf)
    imag = torch.zeros_like(real) if imag is None else imag
    return Pair(torch.hypot(real, imag).log(), _angle(Pair(real, imag)))


def _pow(z: Any, exponent: Any) -> Pair:
    if type(exponent) in (int, float) and exponent in range(-_MOST_FACTORS, _MOST_FACTORS + 1) and exponent:
        product = functools.reduce(_mul, [z] * abs(int(exponent)))
        return _pair(product) if exponent > 0 else _div(1, product)
    if not isinstance(_pair(z).real, Tensor):
        return _exp(_mul(_log(z), exponent))
    # The logarithm of 0 would make NaN of the powers that exist there, and of their gradients.
    is_zeroth = _equal(exponent, 0)
    at_zero = Pair(_equal(z, 0) & (is_zeroth | (_pair(exponent).real > 0)))
    limit = _add(_mul(z, _equal(exponent, 1) * 1), is_zeroth * 1)
    return _where(at_zero, limit, _exp(_mul(_log(_where(at_zero, 1, z)), exponent)))


def _sigmoid(z: Pair) -> Pair:
    is_left = Pair(z.real < 0)
    small = _exp(_where(is_left, z, _mul(z, -1)))
    return _div(_where(is_left, small, 1), _add(small, 1))


def _sgn(z: Pair) -> Pair:
    size = _abs(z)
    return _where(Pair(size == 0), 0, _div(z, torch.where(size == 0, 1, size)))


def _tanh(z: Pair) -> Pair:
    return _div(Pair(z.real.tanh(), z.imag.tan()), Pair(1, z.real.tanh() * z.imag.tan()))


def _where(condition: Pair, a: Any, b: Any) -> Pair:
    return Pair(
        *(torch.where(condition.real, *(0 if p is None else p for p in two)) for two in zip(_pair(a), _pair(b)))
    )


def _equal(a: Any, b: Any) -> Any:
    real, imag = ((0 if x is None else x) == (0 if y is None else y) for x, y in zip(_pair(a), _pair(b)))
    return real & imag


def _to(z: Pair, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype is None or dtype.is_complex:
        return Pair(z.real * 1.0, z.imag)
    return ~_equal(z, 0) if dtype == torch.bool else z.real.to(dtype, copy=True)


def _like(target: Pair, source: Any, *_: Any) -> Pair:
    zeros = torch.zeros_like(target.real)
    return Pair(*(zeros + (0 if part is None else part) for part in _pair(source)))


_MOST_FACTORS = 8
_ON_EACH_PART = frozenset(
    "cat stack clone flip roll repeat constant_pad_nd neg sum mean cumsum tril triu diag_embed index "  # noqa: SIM905
    "index_select index_put index_add index_copy gather scatter scatter_add".split()
)

RULES: dict[str, Callable[..., Any]] = {
    "_neg_view": lambda v: -v.real,
    "complex": lambda real, imag: Pair(real.real, imag.real),
    "polar": lambda size, angle: _polar(_as_radius(size.real), angle.real),
    **dict.fromkeys(("conj_physical", "_conj_physical"), lambda z: Pair(z.real, -z.imag)),
    "_to_copy": _to,
    **dict.fromkeys(("copy", "fill"), _like),
    "zero": lambda z: _like(z, 0),
    "add": _add,
    "sub": _sub,
    "rsub": lambda a, b, alpha=1: _sub(b, a, alpha),
    "mul": _mul,
    "div": _div,
    "reciprocal": lambda z: _div(1, z),
    "addcmul": lambda base, a, b, value=1: _add(base, _mul(a, b), value),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _plus_product),
    "abs": _abs,
    "angle": _angle,
    "sgn": _sgn,
    "linalg_vector_norm": lambda z, *args, dtype=None: torch.linalg.vector_norm(_abs(z), *args),
    "exp": _exp,
    "log": _log,
    "pow": _pow,
    "sqrt": lambda z: _polar(_abs(z).sqrt(), _angle(z) / 2),
    "sin": lambda z: Pair(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda z: Pair(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "where": _where,
    "masked_fill": lambda z, mask, value: _where(mask, value, z),
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
}

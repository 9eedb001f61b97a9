"""Indices are integers to the caller, and exact floats to the kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..calls.custom_op import NAMESPACE
from ..export.mode import is_symbolic
from ..internals import assert_on_device, is_traced
from ..memory import is_plain
from ..signature import Form
from . import checks
from .assertions import everywhere, is_hidden

FROM_BELOW = "the output of the layer below"
_EXACT = 1 << 24  # the limit of an index that chooses no element
_LARGEST = 2.0**63


class BadIndex(ValueError):
    """Its arguments are the name of a tensor, and the index with what is wrong with it."""

    def __str__(self) -> str:
        return "{} has the index {}".format(*self.args)


def with_column(name: str, x: Any, form: Form, *leading: str) -> Any:
    """A first input with the last axis that a single index leaves out. `leading` is as for `checks.leading_sizes`."""
    if not form.bare:
        return x
    if isinstance(x, PackedSequence):
        return PackedSequence(with_column(f"{name}.data", x.data, form, "rows"), *x[1:])
    checks.integers(name, checks.tensor(name, x))
    if x.dim() not in [axes.count(",") + 1 for axes in leading]:
        forms = " or ".join(f"[{axes}]" for axes in leading)
        raise ValueError(f"{name} holds one index for each row, so it must be {forms}, not {list(x.shape)}")
    return x.unsqueeze(-1)


def float_dtype(nest: Any) -> torch.dtype | None:
    """That of the first tensor of floats, which a layer without parameters goes by when `x` holds indices."""
    for item in nest if isinstance(nest, tuple | list) else ():
        if (found := float_dtype(item)) is not None:
            return found
    return nest.dtype if isinstance(nest, Tensor) and nest.is_floating_point() else None


def as_floats(name: str, value: Tensor, limit: int, counts: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each must be below `limit`, and below its entry of `counts`, to which it broadcasts."""
    if is_symbolic():
        inside = (value >= _lowest(limit, counts)) & (value < limit)
        inside = inside if counts is None else inside & (value < counts.clamp(min=1))
        assert_on_device(inside.all(), f"{name} has an index that is out of range")
        return value.to(dtype).contiguous()
    hidden = is_traced() or not is_plain(value)
    checked: Tensor = (_operator if hidden or value.is_meta else _checked_floats)(name, value, limit, counts, dtype)
    return checked


def check_computed(reports: Tensor, line: str) -> None:
    """Each row has a pair for each direction: 0, or else a negative index or 1 more than a large one; and the limit."""
    codes, limits = reports.detach().unflatten(-1, (-1, 2)).unbind(-1)
    if is_hidden(codes):
        assert_on_device(everywhere(codes == 0), "the cell has computed an index that is out of range")
    elif codes.any():
        code, limit = (int(one[codes != 0][0].clamp(-_LARGEST, _LARGEST)) for one in (codes, limits))
        raise ValueError(f"the cell has computed the index {code - (code > 0)}, outside 0 to {limit - 1}{line}")


def as_result(value: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
    """As the caller gets it. `dtype` is for numbers that are not indices."""
    if not form.indices:
        return value if value.dtype == dtype else value.to(dtype)
    return value.long().squeeze(-1) if form.bare else value.long()  # two directions keep their axis


def _lowest(limit: int, counts: Tensor | None) -> int:
    """An index that looks nothing up may be a marker, like -1."""
    return 1 - limit if type(limit) is int and limit == _EXACT and counts is None else 0


def _checked_floats(name: str, value: Tensor, limit: int, counts: Tensor | None, dtype: torch.dtype) -> Tensor:
    lowest = _lowest(limit, counts)
    if value.is_cuda and torch.cuda.is_current_stream_capturing():  # the host cannot look, so each replay checks
        wide, bound = value.long(), limit if counts is None else counts.clamp(1, limit)
        assert_on_device(((wide >= lowest) & (wide < bound)).all(), f"{name} has an index that is out of range")
    elif value.numel():
        least, most = torch.stack(value.aminmax()).tolist()
        if least < lowest or most >= limit:
            raise BadIndex(name, f"{least if least < lowest else most}, outside {lowest} to {limit - 1}")
        if counts is not None and (outside := value >= counts.clamp(min=1)).any():
            index, count = (int(one.expand_as(outside)[outside][0]) for one in (value, counts))
            raise BadIndex(name, f"{index}, but its sequence has only {count} positions")
    return value.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _mapped(_: Any, axes: Any, name: str, value: Tensor, limit: int, counts: Any, dtype: Any) -> tuple[Tensor, int]:
    return _operator(name, value.movedim(axes[1], 0), limit, counts, dtype), 0


# Under torch.compile and vmap, what looks at a tensor's contents has to be an operator.
_operator = torch.library.custom_op(f"{NAMESPACE}::check_indices", _checked_floats, mutates_args=())
_operator.register_fake(lambda name, value, limit, counts, dtype: value.new_empty(value.shape, dtype=dtype))
_operator.register_vmap(_mapped)

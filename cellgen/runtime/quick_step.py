"""The short way through `step` on the CPU, where Python would otherwise cost more than the cell's arithmetic.

It takes only calls that are plainly right and need nothing special, and leaves the rest, and all errors, to the layer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import add, attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .autograd import is_plain_eager, record
from .backends import choose
from .job import Job, Steps
from .signature import SizedCell

_describe = attrgetter("shape", "dtype", "is_cpu")
_address = Tensor.data_ptr
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_CPU = torch.device("cpu")


class _Recipe(NamedTuple):
    expected: list[Any]  # the descriptions of x, the states, and each level's parameters
    state_bytes: tuple[int, ...]  # of one level
    before_x: int  # absent row inputs around x
    after_x: int
    job: Job  # of the first level


@functools.lru_cache(maxsize=64)
def _recipe(cells: tuple[SizedCell, ...], batch: int, dtype: torch.dtype) -> _Recipe | None:
    first = cells[0].signature
    sources = [spec.source for spec in first.inputs]
    alike = all(cell.compiled is cells[0].compiled and cell.signature.states == first.states for cell in cells)
    if not alike or not batch or dtype not in (torch.float32, torch.float64) or len(first.arguments) > 1:
        return None
    if "argument" not in sources or "static" in sources:
        return None
    shapes = [(batch, cells[0].dims[0]), *((len(cells), batch, state.width) for state in first.states)]
    shapes += [parameter.shape for cell in cells for parameter in cell.signature.parameters]
    place = sources.index("argument")
    return _Recipe(
        [(shape, dtype, True) for shape in shapes],
        tuple(batch * state.width * dtype.itemsize for state in first.states),
        place,
        len(sources) - place - 1,
        Job(cells[0], Steps(1, batch), batch, 0, (False,), dtype, _CPU, cells[0].first_only, "auto"),
    )


def quick_step(
    cells: Sequence[SizedCell], values: Sequence[Sequence[Tensor]], x: Tensor, state: Any, backend: str, training: bool
) -> tuple[Tensor, Any] | None:
    """The output and the next state, or None if the call must take the long way. It draws no random masks."""
    if not is_plain_eager():
        return None
    states = state if type(state) is tuple else (state,)
    tensors = [x, *states]
    for level in values:
        tensors += level
    batch, dtype = x.shape[0], x.dtype
    recipe = _recipe(tuple(cells), batch, dtype)
    if recipe is None or len(states) != len(recipe.state_bytes) or not _PLAIN_TYPES.issuperset(map(type, tensors)):
        return None
    if list(map(_describe, tensors)) != recipe.expected or not all(map(Tensor.is_contiguous, (x, *states))):
        return None
    for cell in cells:
        if x.is_neg() or choose(cell.key, backend, "auto", "cpu", dtype) != "cpu":
            return None

    finals: Sequence[Tensor]
    if torch.is_grad_enabled():
        if len(cells) > 1:
            return None
        weights = cell.prepare(cell.dims, values[0], (), {}, batch, training, dtype, _CPU)[0]
        operands = (*weights, *(None,) * recipe.before_x, x, *(None,) * recipe.after_x, *states)
        results = record(recipe.job, cell.backends["cpu"], operands)
        x, finals = results[0], results[len(cell.first_only) :]
    else:
        finals = tuple(map(torch.empty_like, states))
        before, after = map(_address, states), map(_address, finals)
        for level, cell in enumerate(cells):
            kernels: Any = cell.backends["cpu"]
            weights = cell.prepare(cell.dims, values[level], (), {}, batch, training, dtype, _CPU)[0]
            weights, width = tuple(map(Tensor.contiguous, weights)), cell.signature.outputs[0]
            y = torch.empty_like(x) if width == cell.dims[0] else x.new_empty((batch, width))
            if level:
                offsets = [level * size for size in recipe.state_bytes]
                before, after = (map(add, map(_address, stacked), offsets) for stacked in (states, finals))
            inputs = (0,) * recipe.before_x + (x.data_ptr(),) + (0,) * recipe.after_x
            unwanted = (0,) * (len(cell.first_only) - 1)
            kernels.step(dtype, batch, (*map(_address, weights), *inputs, *before, y.data_ptr(), *unwanted, *after))
            x = y
    return x, finals[0] if len(finals) == 1 else tuple(finals)

"""Between the tensors of an imported module and those of its cell, where they differ in axes or in dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...runtime.request import Request, Stack
from ..specialize.fused import MOST_AXES, as_complex, as_reals, packed
from .calling import Calling, Example, state_name

# From a tensor, its place, and its level if it is one of a list of states, to another tensor. The places of arguments
# are x, the further inputs, the statics and the states. Those of results are the output and the states.
Change = Callable[[Tensor, int, int], Tensor]


def map_request(change: Change, request: Request, names: Sequence[str], count: int) -> Request:
    """`names` are those of the further inputs and statics, and `count` is the number of states."""
    inputs = {
        name: _each(change, value, 1 + names.index(name)) if name in names else value
        for name, value in request.inputs.items()
    }
    state, reset_state = [_states(change, one, 1 + len(names), count) for one in (request.state, request.reset_state)]
    return request._replace(x=_each(change, request.x, 0), inputs=inputs, state=state, reset_state=reset_state)


def map_result(by_step: Change, at_the_end: Change, result: Any, count: int) -> Any:
    output, final, *collected = result
    places = {state_name(index): 1 + index for index in range(count)}
    collected = [{name: _each(by_step, value, places[name]) for name, value in one.items()} for one in collected]
    return _each(by_step, output, 0), _states(at_the_end, final, 1, count), *collected


def _states(change: Change, given: Any, first: int, count: int) -> Any:
    if count == 1 and not isinstance(given, tuple):
        return _each(change, given, first)
    if not isinstance(given, tuple | list) or len(given) != count:
        return given
    return tuple([_each(change, state, place) for place, state in enumerate(given, first)])


def _each(change: Change, value: Any, place: int, level: int = 0) -> Any:
    """What is no tensor is left to the layer's checks."""
    if isinstance(value, PackedSequence):
        return PackedSequence(change(value.data, place, level), *value[1:])
    if isinstance(value, list):
        return [_each(change, item, place, at) for at, item in enumerate(value)]
    return change(value, place, level) if isinstance(value, Tensor) else value


def has_other_forms(first: Calling, last: Calling) -> bool:
    """Whether a call needs `in_cells_forms`. A layer takes bools, or no last axis, only in a further input."""
    further = [*first.inputs.values(), *first.statics.values()]
    if any(len(one.shape) > MOST_AXES or one.dtype not in (None, torch.bool) for one in further):
        return True
    others = (first.x, *first.states, last.output or first.x)
    return any(one.dtype is not None or not 0 < len(one.shape) <= MOST_AXES for one in others)


def in_cells_forms(
    run: Callable[[Request], Any], stack: Stack, callings: Sequence[Calling], dtype: torch.dtype, request: Request
) -> Any:
    """`run`, for a cell whose values have one to four axes and hold floats of `dtype` or indices."""
    taking, giving, count = stack.cells[0].compiled, stack.cells[-1].compiled, len(callings[0].states)

    def enter(value: Tensor, place: int, level: int) -> Tensor:
        example = callings[min(level, len(callings) - 1)].examples[place]
        form = (*taking.argument_forms, *taking.state_forms)[place]
        leading = value.shape[: value.dim() - len(example.shape)]
        if example.dtype is not None and example.dtype.is_complex:
            value, example = (
                as_reals(value.to(torch.complex128 if dtype == torch.float64 else torch.complex64)).to(dtype),
                _in_pairs(example),
            )
        if value.shape[len(leading) :] == example.shape:
            value = value.reshape(*leading, *(() if form.bare else packed(example.shape)))
        return value if form.indices or example.dtype is None or value.is_floating_point() else value.to(dtype)

    def leave(value: Tensor, place: int, level: int, is_joined: bool = False) -> Tensor:
        example = (callings[level].output or callings[0].x, *callings[level].states)[place]
        if example.dtype is not None and example.dtype.is_complex:
            leading = value.shape[: -len(packed(_in_pairs(example).shape))]
            pairs = as_complex(value.reshape(*leading, *example.shape, -1, 2)).to(example.dtype)
            return pairs.mT.flatten(-2) if example.shape else pairs.squeeze(-1)  # directions join on its last axis
        own = () if (giving.output_forms[0], *giving.state_forms)[place].bare else packed(example.shape)
        if own != example.shape and not (is_joined and not example.shape):  # two directions keep their axis
            shape = (*example.shape[:-1], -1) if len(example.shape) > MOST_AXES else example.shape
            value = value.reshape(*value.shape[: value.dim() - len(own)], *shape)
        return value if example.dtype is None else value.to(example.dtype)

    result = run(map_request(enter, request, callings[0].names, count))
    return map_result(lambda value, place, _: leave(value, place, -1, stack.bidirectional), leave, result, count)


def _in_pairs(example: Example) -> Example:
    return Example((*example.shape, 2), None)

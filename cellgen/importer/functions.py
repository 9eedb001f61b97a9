"""An elementwise `autograd.Function` as a value with a derivative: its backward, followed on gradients of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..frontend.context import error
from ..frontend.language.functions import custom_grad
from ..frontend.language.value import Value, as_value
from .casts import Number
from .replay import Call, Function, Replay
from .tape import storage_of
from .weights import Slot

if TYPE_CHECKING:
    from .tracer import Tracer

_REMEDY = "Write it with plain operations, or as `smooth + (hard - smooth).detach()`"
# Linear in the first argument, whatever the others are.
_IN_THE_FIRST = (
    *("clone", "_to_copy", "detach", "alias", "view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "permute"),
    *("transpose", "t", "slice", "select", "neg", "div", "sum", "mean", "index", "flip", "roll"),
)


def with_gradients(replay: Replay, tracer: Tracer, function: Function, outputs: Sequence[int]) -> list[Tensor]:
    """New tensors for the Function's results. Call it outside the tracer's mode."""
    _check_linear(replay, function)
    results = []
    for slot in outputs:
        value = replay.slots[slot]
        direct = _before_sums(replay, function, value.shape)
        with torch.no_grad(), tracer:
            slopes = replay.backward(direct, {slot: torch.ones_like(value)})
        pairs = [(replay.slots[at], slope) for at, slope in zip(function.inputs, slopes) if slope is not None]
        _check_elementwise(replay, direct, slot, [tensor for tensor, _ in pairs])
        results.append(_attached(tracer, value, pairs))
    return results


def _attached(tracer: Tracer, value: Tensor, pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    if not any(map(tracer.rows.holds, (value, *(tensor for pair in pairs for tensor in pair)))):
        with tracer:  # of weights alone, so torch evaluates it
            result = value.detach().clone()
            for tensor, slope in pairs:
                result = result + ((tensor - tensor.detach()) * slope.detach()).to(value.dtype)
            return result

    def formula(value: Any, *others: Any) -> Value:
        terms = [
            custom_grad(0.0 if place else value, as_value(others[place]), others[place + 1])
            for place in range(0, len(others), 2)
        ]
        return sum(terms[1:], terms[0]) if terms else as_value(value)

    result = value.detach().clone().requires_grad_(bool(pairs)).clone()
    tracer.assign(result, formula, [value, *(tensor for pair in pairs for tensor in pair)])
    return result


def _before_sums(replay: Replay, function: Function, shape: torch.Size) -> Function:
    """An input that was broadcast, such as a learned threshold, may get its gradient already summed. The cell sums."""
    calls, results = list(function.backward), list(function.results)
    for place, slot in enumerate(results):
        chain = []
        while slot is not None and replay.tape.tensors[slot].shape != shape:
            makers = [call for call in calls if slot in call.results]
            if len(makers) != 1 or makers[0].operator.name not in ("sum", "view", "unsqueeze", "squeeze", "neg"):
                raise error(f"this autograd.Function is not elementwise, so its backward cannot be fused. {_REMEDY}")
            chain.append(makers[0])
            slot = makers[0].args[0].number
        if signs := [call for call in chain if call.operator.name == "neg"]:
            if len(signs) > 1:
                raise error(f"the backward of this autograd.Function cannot be fused. {_REMEDY}")
            calls.append(signs[0]._replace(args=(Slot(slot or 0),), results=(slot := -1 - place,)))
        calls, results[place] = [call for call in calls if not any(call is other for other in chain)], slot
    return function._replace(backward=calls, results=tuple(results))


def _check_linear(replay: Replay, function: Function) -> None:
    """By its operations, since numbers would miss a clamp that is rarely reached."""
    tensors = replay.tape.tensors
    linear = {storage_of(tensors[slot]) for slot in function.gradients if slot is not None}
    zeros: set[int] = set()

    def storage(item: Any) -> int | None:
        return storage_of(tensors[item.number]) if type(item) is Slot else None

    def vanishes(item: Any) -> bool:
        return item.value == 0 if type(item) is Number else storage(item) in linear | zeros

    for call in function.backward:
        name = call.operator.name.removesuffix("_")
        made = {storage_of(tensors[slot]) for slot in call.results if slot is not None}
        uses = [place for place, item in enumerate(call.args) if storage(item) in linear]
        count = sum(storage_of(tensors[slot]) in linear for slot in call.reads())
        if not count or call.operator.takes_shape_only:
            is_zero = "zero" in name or (name in ("scalar_tensor", "clone", "_to_copy") and vanishes(call.args[0]))
            is_zero = is_zero or (name == "lift_fresh" and not any(call.args[0][0]))
            zeros = zeros | made if is_zero else zeros - made if call.operator.written else zeros
        elif count == len(uses) and _is_linear(call, name, uses, [vanishes(item) for item in call.args]):
            linear |= made
        else:
            raise error(
                f"the backward of this autograd.Function is not linear in the gradient: it has {name!r} of it. "
                "Clip gradients after backward instead"
            )
    if not all(slot is None or vanishes(Slot(slot)) for slot in function.results):
        raise error(f"the backward of this autograd.Function is not linear in the gradient. {_REMEDY}")


def _is_linear(call: Call, name: str, uses: list[int], vanishes: list[bool]) -> bool:
    if name in _IN_THE_FIRST or name.endswith("_backward"):
        return uses == [0] and "rounding_mode" not in call.kwargs
    if name in ("add", "sub", "copy"):
        return all(vanishes[name == "copy" : 2])
    if name == "where":
        return 0 not in uses and all(vanishes[1:])
    if name in ("masked_fill", "index_put"):
        return 1 not in uses and vanishes[0] and vanishes[2]
    return name in ("mul", "mm", "bmm") and len(uses) == 1


def _check_elementwise(replay: Replay, function: Function, slot: int, inputs: Sequence[Tensor]) -> None:
    value, plain = replay.slots[slot], replay.plain()
    gradient = torch.randn_like(value)
    with torch.no_grad():
        slopes, found = (plain.backward(function, {slot: given}) for given in (torch.ones_like(value), gradient))
    fits = all(
        tensor.dim() <= value.dim() and all(a in (1, b) for a, b in zip(tensor.shape[::-1], value.shape[::-1]))
        for tensor in inputs
    )
    pairs = [(slope, result) for slope, result in zip(slopes, found) if slope is not None and result is not None]
    if not fits or not all(
        torch.allclose((slope * gradient).double(), result.double(), 1e-3, 1e-5, equal_nan=True)
        for slope, result in pairs
    ):
        raise error(f"this autograd.Function is not elementwise, so its backward cannot be fused. {_REMEDY}")

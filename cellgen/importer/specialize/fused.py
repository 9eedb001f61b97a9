"""An imported step, and how tensors of any shape and dtype get to its cell and back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.arguments.indices import BadIndex
from ...runtime.internals import is_compiling
from ...runtime.layer import call
from ...runtime.precision import InexactInteger, Precision, check_integers
from ...runtime.request import Request, Stack
from ...runtime.signature import Form, SizedCell
from ..capture.isolation import without_autocast
from ..lowering.casts import converted, is_integer
from .costs import Costs, Slower
from .precision import Dtypes, autocast_for
from .weights import Like, WeightProgram, moved, real_dtype

MOST_AXES = 4
_HUGE = 1e38  # `torch.full` refuses a number that overflows, where arithmetic takes it for infinity


class StepPlan(NamedTuple):
    """A step's compiled cell, and how to feed it. Caches keep it, so it holds none of the user's objects."""

    cell: SizedCell
    weights: WeightProgram
    sources: tuple[int, ...]  # for each input of `weights`, its place among the captured tensors and then `free`
    free: tuple[int, ...]  # the places, among the tape's numbers, of those that are not compiled in
    outputs: tuple[str | None, ...]  # the name under which each is collected; None for the cell's own output
    dtypes: Dtypes
    lengths: tuple[Any, ...] = ()  # the axes of the arguments that are Lengths
    reaches: tuple[int, ...] = ()  # see `gradients.reaches`
    costs: Costs = Costs()

    def parameters(self, captured: Sequence[Tensor], numbers: Sequence[Any], like: Like) -> list[Tensor]:
        """The cell's parameters, in the dtype of `like`, which is at least as wide as `dtypes.rows`."""
        dtype, like = like[0], (torch.promote_types(like[0], self.dtypes.weights), like[1])
        if self.free:
            free = [numbers[at] if abs(numbers[at]) < _HUGE else converted(numbers[at], like[0]) for at in self.free]
            captured = [*captured, *[torch.full((), number, dtype=like[0], device=like[1]) for number in free]]
        values = self.weights.apply([captured[source] for source in self.sources], like, numbers)
        # Torch lets a single number on the CPU meet tensors anywhere.
        return [moved(value, (dtype, like[1] if value.numel() == 1 else value.device)) for value in values]


def packed(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The shape of a value for a tensor that has `shape` after the batch."""
    if len(shape) > MOST_AXES:
        return (math.prod(shape[: 1 - MOST_AXES]), *shape[1 - MOST_AXES :])
    return tuple(shape) or (1,)


def as_reals(tensor: Tensor) -> Tensor:
    """A cell holds a complex number as a pair, on one more axis."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.to(torch.promote_types(pairs.dtype, torch.float32)).contiguous())


def entered(tensor: Tensor, leading: int, form: Form, precision: Precision) -> Tensor:
    """The tensor in the shape and dtype that the cell takes. It has `leading` axes before those of a value."""
    tensor = as_reals(tensor)
    if form.bare:
        tensor = tensor if tensor.dim() == leading else tensor.reshape(tensor.shape[:leading])
    elif tensor.dim() - leading != len(form.axes):
        tensor = tensor.reshape(*tensor.shape[:leading], *packed(tensor.shape[leading:]))
    if form.indices:
        return tensor if tensor.dtype == torch.int64 else tensor.long()
    fits = tensor.dtype == precision.parameters or (precision.mixed and tensor.dtype == precision.products)
    return tensor if fits else tensor.to(precision.parameters)


def check_kept(cell: SizedCell, state: Tensor, dtype: torch.dtype) -> None:
    """Checks that `dtype` holds an integer state, which the cell never sees in a sequence that takes no step."""
    if cell.largest_integer is not None and is_integer(state.dtype):
        check_integers(cell, state.to(dtype).abs(), is_final=False)


def left(tensor: Tensor, leading: int, like: Tensor) -> Tensor:
    """A layer's result with the dtype of `like`, and with its axes after the batch."""
    if like.is_complex():
        return as_complex(tensor.reshape(*tensor.shape[:leading], *like.shape[1:], 2)).to(like.dtype)
    if tensor.dim() - leading != like.dim() - 1 or like.dim() > MOST_AXES:
        tensor = tensor.reshape(*tensor.shape[:leading], *like.shape[1:])
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)


class Tensors(NamedTuple):
    inputs: Sequence[Tensor]  # with time
    statics: Sequence[Tensor]
    states: Sequence[Tensor]
    reset_states: Sequence[Tensor] | None = None  # the states after a reset


def run_step(
    plan: StepPlan,
    captured: Sequence[Tensor],
    numbers: Sequence[Any],
    tensors: Tensors,
    results: Sequence[Tensor],
    leading: tuple[int, int],
    settings: dict[str, Any],
    **keywords: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    """As `run`, on a tape's captured tensors and numbers, in the step's dtypes.

    The CPU tries integers in float32 first. Where that would mean waiting for them, they are float64 from the start.
    """
    device, dtypes = results[0].device, {real_dtype(result.dtype) for result in results[: len(plan.outputs)]}
    batch = leading[0 if settings.get("batch_first") else 1]
    is_free = (
        settings["backend"] == settings["schedule"] == "auto" and not settings.get("chunked") and not is_compiling()
    )
    if is_free and (loss := plan.costs.worst_loss(batch, device)):
        message = f"torch's own kernel for {loss.what} is faster at these sizes. To fuse it anyway, name a back end"
        raise Slower(message, *(loss.where or ()))
    watches = plan.cell.largest_integer is not None
    output = next(iter(dtypes)) if len(dtypes) == 1 and not watches else None

    def attempt(exactly: bool) -> tuple[list[Tensor], list[Tensor]]:
        precision = plan.dtypes.precision(watches and exactly, output)
        with without_autocast(device):
            values = plan.parameters(captured, numbers, (precision.parameters, device))
        try:
            with autocast_for(precision, device):
                return run(plan, values, tensors, results, leading, precision, settings, **keywords)
        except BadIndex as cause:  # its name for the tensor is not the user's
            remedy = ". For one that counts from the end, add the size of the axis before the loop"
            index = str(cause.args[1])
            raise ValueError(f"the step is given the index {index}{remedy * index.startswith('-')}") from None

    if device.type == "mps":  # which has no float64
        return attempt(False)
    if device.type == "cpu" and not is_compiling():
        with contextlib.suppress(InexactInteger):
            return attempt(False)
    return attempt(True)


def run(
    plan: StepPlan,
    values: list[Tensor],
    tensors: Tensors,
    results: Sequence[Tensor],
    leading: tuple[int, int],
    precision: Precision,
    settings: dict[str, Any],
    **keywords: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs at all steps, and the last of the other results. `results` are one step's, for shapes and dtypes.

    `leading` is T and B, in the order of the inputs. `settings` are for the `Stack`, `keywords` for the `Request`.
    """
    cell, device = plan.cell, results[0].device
    compiled, batch = cell.compiled, leading[0 if settings.get("batch_first") else 1]
    like: dict[str, Any] = {"dtype": precision.parameters, "device": device}
    # A cell needs an input and a state, even if the step has none.
    inputs = tensors.inputs or [torch.zeros((*leading, 1), **like)]
    x, *further = [
        entered(tensor, 2 if place < len(inputs) else 1, form, precision)
        for place, (tensor, form) in enumerate(zip((*inputs, *tensors.statics), compiled.argument_forms))
    ]
    last = results[len(plan.outputs) :]
    written = [torch.zeros((batch, *as_reals(result).shape[1:]), **like) for result in last[len(tensors.states) :]]

    def states(given: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        pairs = zip((*given, *written), compiled.state_forms)
        return tuple([entered(state, 1, form, precision).unsqueeze(0) for state, form in pairs]) or None

    for state in tensors.states if any(keywords.get(name) is not None for name in ("lengths", "mask")) else ():
        check_kept(cell, state, precision.exact)
    if tensors.reset_states is not None:
        keywords["reset_state"] = states(tensors.reset_states)
    named = dict(zip([argument.name for argument in cell.signature.arguments[1:]], further))
    names = tuple([name for name in plan.outputs if name is not None])
    request = Request(x, states(tensors.states), named, collect=names, **keywords)
    output, finals, *collected = call(Stack([cell], [values], precision=precision, **settings), request)
    outputs = [output if name is None else collected[0][name] for name in plan.outputs]
    return (
        [left(value, 2, result) for value, result in zip(outputs, results)],
        [left(v.squeeze(0), 1, result) for v, result in zip(finals if type(finals) is tuple else (finals,), last)],
    )

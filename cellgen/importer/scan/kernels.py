"""Runs the remaining steps of a loop in the kernels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime.calls.backends import BACKENDS, SCHEDULES
from ...runtime.calls.chunking import check_setting
from ...runtime.internals import is_compiling
from ...runtime.noise import keys_kept
from ...runtime.precision import FLOAT_TYPES
from ..capture.isolation import is_fake
from ..capture.step_trace import Convention, StepTrace
from ..capture.structures import arranged, flatten, unflatten
from ..internals import overrides_operations
from ..specialize import fused
from ..specialize.fused import StepPlan
from ..specialize.weights import real_dtype
from . import results
from .backward_guard import Kernels, PlainBackward
from .loop import ScanLoop
from .reach import GradientReach

_NUMBERS = (*FLOAT_TYPES, torch.complex64, torch.complex128)


class RunRefused(CellError):
    """The kernels were right for the step, but refused this call's numbers."""


def read_settings(backend: str, schedule: str, chunked: bool | None) -> dict[str, Any]:
    for name, value, choices in (("backend", backend, BACKENDS), ("schedule", schedule, SCHEDULES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    check_setting(chunked)
    return {"backend": backend, "schedule": schedule, "chunked": chunked}


def must_fuse(settings: dict[str, Any]) -> bool:
    """Whether a refusal is an error, and not a warning."""
    return settings["backend"] != "auto" or bool(settings["chunked"])


def run_fused(
    loop: ScanLoop,
    convention: Convention,
    traced: StepTrace,
    plan: StepPlan,
    settings: dict[str, Any],
    listed: Collection[int] = (),
) -> tuple[Any, Any]:
    """The state after the steps that `loop` has yet to run, and their ys. `listed` is as for `PlainBackward`."""
    tape, y_structure = traced.tape, traced.details
    states, structure = flatten(loop.state)
    given = [*map(loop.rest, loop.xs), *loop.statics, *states]
    reset_states = []
    if loop.reset is not None:
        reset_states = [one.expand_as(state) for one, state in zip(arranged(loop.init, structure) or (), states)]
    sources = [*given, *tape.captured_tensors()]
    kernels = _kernels(loop, traced, plan, settings)
    if is_compiling():
        ys, last = _checked(convention, kernels, [*sources, *reset_states])
        ys, last = [y.contiguous() for y in ys], [value.contiguous() for value in last]
        return unflatten(last, structure), unflatten(ys, y_structure)
    reach = GradientReach(loop, traced, plan.reaches, sources, reset_states)
    operands: Sequence[Tensor] = reach.gated([*results.unshared(traced, sources), *reset_states])
    if traced.backward or (listed and tape.grad):
        plain = PlainBackward(loop, traced, operands, listed, kernels)
        with keys_kept(plain.keys):
            ys, last = _checked(convention, kernels, plain.before_kernels())
        both = reach.applied(plain.after_kernels([*ys, *last]))
    else:
        ys, last = _checked(convention, kernels, operands)
        both = reach.applied([*ys, *last])
    ys, last = results.as_the_loops(loop, traced, given, both)
    results.write_attributes(traced, last)
    return unflatten(last, structure), unflatten(ys, y_structure)


def _kernels(loop: ScanLoop, traced: StepTrace, plan: StepPlan, settings: dict[str, Any]) -> Kernels:
    """Backward may keep the result, so it holds none of the user's objects, which may hold the loop's results."""
    tape, inputs, ends = traced.tape, len(loop.xs), len(loop.xs) + len(loop.statics)
    likes, sources = [tape.tensors[slot] for slot in tape.results], tape.inputs + len(tape.captured)
    keywords: dict[str, Any] = {"reverse": loop.reverse, "lengths": loop.lengths, "mask": loop.mask}
    if loop.done and loop.skips:
        keywords.update(lengths=None, mask=loop.rest(loop.running()))  # type: ignore[arg-type]
    if loop.reset is not None and traced.states:
        keywords["reset"] = loop.rest(loop.reset)
    leading = (loop.batch, loop.remaining) if loop.dim else (loop.remaining, loop.batch)

    def run(operands: Sequence[Tensor], **changes: Any) -> tuple[list[Tensor], list[Tensor]]:
        given, captured, after_reset = operands[: tape.inputs], operands[tape.inputs : sources], operands[sources:]
        tensors = fused.Tensors(given[:inputs], given[inputs:ends], given[ends:], after_reset or None)
        return fused.run_step(plan, captured, tape.numbers, tensors, likes, leading, settings, **keywords | changes)

    return run


def _checked(convention: Convention, kernels: Kernels, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    try:
        return kernels(operands)
    except ValueError as cause:  # such as a negative index, which torch may allow
        raise RunRefused(str(cause), *convention.definition()) from None


def check_usable(tensors: Sequence[Any], device: torch.device, convention: Convention) -> None:
    if not all(_is_usable(tensor, device) for tensor in tensors):
        raise CellError(
            "only plain, dense tensors of the usual dtypes, all on one device, can be fused", *convention.definition()
        )


def _is_usable(tensor: Any, device: torch.device) -> bool:
    if not isinstance(tensor, Tensor):
        return False
    if type(tensor) is not Tensor and overrides_operations(tensor):
        return is_fake(tensor) and is_compiling()
    is_known = tensor.dtype in _NUMBERS or not real_dtype(tensor.dtype).is_floating_point
    return is_known and tensor.layout == torch.strided and tensor.device == device and tensor.numel() > 0

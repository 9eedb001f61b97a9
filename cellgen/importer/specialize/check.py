"""Compares, in values and gradients, a tape with its step and a cell with its tape, before the cell is accepted."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime import noise
from ...runtime.precision import PLAIN, InexactInteger
from ..capture.generators import dummy_draw
from ..capture.operators import describe
from ..capture.replay import TapeReplay
from ..capture.step_trace import Convention, StepTrace
from ..internals import LocalDispatchMode
from ..rules.draws import SameDraws, read_draw
from . import fused
from .sandbox import Sandbox

# A wrong formula is wrong by far more. These only have to allow for rounding, whatever the order of the sums.
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}

Summary = dict[str, Tensor]


class GivenDraws(LocalDispatchMode):
    """Gives a replay the random numbers that the cell makes, and fails it on a matrix that has no Cholesky factor."""

    def __init__(self, same: SameDraws) -> None:
        self._same = same

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if describe(operator).name == "linalg_cholesky_ex":  # or torch gives arbitrary numbers, and the cell NaN
            return operator(*args, **kwargs | {"check_errors": True})
        draw = read_draw(operator, args, kwargs) if describe(operator).draws else None
        if draw is None:
            return operator(*args, **kwargs)
        numbers = self._same.numbers(draw)
        return dummy_draw(describe(operator), args, kwargs).copy_(numbers)


def unrecorded_difference(convention: Convention, traced: StepTrace, examples: Sequence[Tensor]) -> str | None:
    """The name of a result or gradient in which the tape differs from its step, if any.

    `traced` is a rehearsal on `examples` with `keep`, so that gradients reach them.
    """
    tape = traced.tape
    expected = [tape.tensors[slot] for slot in tape.results]
    with torch.autocast(examples[0].device.type, enabled=False):
        found = TapeReplay(tape).run([example.clone() for example in examples], tape.captured_tensors())
        sources = {name: example for (name, _), example in zip(convention.arguments, examples)}
        summaries = summarise(convention, traced, (expected, found), sources)
    is_rough = any(tensor.is_floating_point() and tensor.dtype.itemsize < 4 for tensor in tape.tensors)
    return next(iter(_differing(summaries[0], summaries[1], 0.1 if is_rough else 1e-3)), None)


def find_difference(
    convention: Convention,
    traced: StepTrace,
    examples: Sequence[Tensor],
    sandbox: Sandbox,
    captured: Mapping[str, Tensor],
    plan: fused.StepPlan,
    parameters: Callable[[torch.dtype], list[Tensor]],
) -> str | None:
    """The name of a result or gradient in which the cell differs from its tape, on these captured tensors, if any."""
    replay, roles = TapeReplay(traced.tape, sandbox), [role for _, role in convention.arguments]
    batch, precision = len(examples[0]), PLAIN[sandbox.dtype if plan.cell.largest_integer is None else torch.float64]
    # Each call checks its own indices, so a negative one must not condemn the step.
    forms = (*plan.cell.compiled.argument_forms["input" not in roles :], *plan.cell.compiled.state_forms)

    def run_both(seed: int, kind: str) -> list[Summary]:
        own = [sandbox.example(one[:1] if at in convention.shared else one, kind) for at, one in enumerate(examples)]
        tensors = [tensor.expand_as(example) for tensor, example in zip(own, examples)]
        tensors = [tensor.clamp(min=0) if form.indices else tensor for tensor, form in zip(tensors, forms)]
        rows = slice(1 if convention.is_one_sequence else None)  # the tape has only the first row's draws
        with noise.keys_from(seed):
            keys = noise.draw_keys(batch, torch.device("cpu"), precision.exact)[rows]
        with GivenDraws(SameDraws(keys)):
            expected = replay.run([tensor.clone() for tensor in tensors], list(captured.values()))
        inputs, statics, states = (
            [t for t, r in zip(tensors, roles) if r == role] for role in ("input", "static", "state")
        )
        given = fused.Tensors([tensor[None] for tensor in inputs], statics, states)
        values = parameters(precision.parameters)
        try:
            with noise.keys_from(seed):
                outputs, last = fused.run(plan, values, given, expected, (1, batch), precision, {"backend": "torch"})
        except InexactInteger as cause:
            if kind != "near":  # the numbers are made up, as are those that make the step itself fail
                raise
            raise CellError(str(cause), *convention.definition()) from None
        sources = {name: tensor for (name, _), tensor in zip(convention.arguments, own)} | dict(captured)
        sides = [expected, [*(output[0] for output in outputs), *last]]
        return summarise(convention, traced, [[value[rows] for value in side] for side in sides], sources)

    return lasting_difference(run_both, sandbox.dtype)


def lasting_difference(
    run_both: Callable[[int, str], list[Summary]], dtype: torch.dtype, last: str = "near"
) -> str | None:
    """Compares the two sides that `run_both` gives for a seed and a kind of example, of which `last` is the safest.

    Rounding can put one number on the other side of a kink, so a difference only counts if it comes again. Some steps,
    such as those that take a log or factor a matrix, give finite results only on some numbers.
    """
    difference = None
    for seed, kind in enumerate(("normal", "normal", "positive", last, last)):
        try:
            expected, found = run_both(seed, kind)
        except (RuntimeError, LookupError, ValueError) as cause:
            if seed > 2:
                return f"the result ({type(cause).__name__}: {cause})"
            continue
        if seed > 2 or all(bool(value.isfinite().all()) for value in expected.values()):
            wrong = _differing(expected, found, _TOLERANCES[dtype])
            if not wrong:
                return None
            if difference is not None:
                break
            difference = wrong[0]
    return difference


def summarise(
    convention: Convention, traced: StepTrace, sides: Sequence[Sequence[Tensor]], sources: Mapping[str, Tensor]
) -> list[Summary]:
    states = [f"the new {name}" for name, role in convention.arguments if role == "state"]
    labels = ["the output" if place == 0 else f"output {place}" for place in range(traced.outputs)] + states
    labels += [f"written tensor {place}" for place in range(len(sides[0]) - len(labels))]
    wanted = {f"the gradient of {name}": t for name, t in sources.items() if t.requires_grad and traced.tape.grad}
    generator = torch.Generator().manual_seed(0)
    sides = [list(map(fused.as_reals, side)) for side in sides]
    weights = [torch.randn(value.shape, generator=generator, device="cpu").to(value.device) for value in sides[0]]

    def summary(values: Sequence[Tensor]) -> Summary:
        found = dict(zip(labels, values))
        start = sum(fused.as_reals(tensor).flatten()[:0].sum() for tensor in wanted.values())
        loss: Any = sum(((value * weight).sum() for value, weight in zip(values, weights)), start)
        try:
            found |= _gradients(loss, wanted)
        except Exception as cause:  # a Function's backward may raise anything
            raise CellError(f"the step's backward fails: {cause}", *convention.definition()) from cause
        return {label: fused.as_reals(value).detach().cpu().double() for label, value in found.items()}

    return list(map(summary, sides))


def _gradients(loss: Tensor, sources: Mapping[str, Tensor]) -> Summary:
    """Leaves out those that pass through an operation for which torch has no derivative, such as `//`."""
    if not sources:
        return {}
    try:
        gradients = torch.autograd.grad(loss, list(sources.values()), retain_graph=True, materialize_grads=True)
        return dict(zip(sources, gradients))
    except RuntimeError as cause:
        if not str(cause).startswith("derivative for"):
            raise
    singly = [_gradients(loss, {name: one}) for name, one in sources.items() if len(sources) > 1]
    return {name: gradient for found in singly for name, gradient in found.items()}


def _differing(expected: Summary, found: Summary, tolerance: float) -> list[str]:
    sizes = {name: float(value.nan_to_num(0, 0, 0).norm()) for name, value in expected.items()}
    # A gradient that should cancel to zero, like that of a bias before a norm, is only as small as rounding lets it be.
    floor = 1e-3 * max(sizes.values(), default=0)

    def is_close(name: str) -> bool:
        if found[name].shape != expected[name].shape:
            return False
        distance = torch.where(expected[name].isfinite(), found[name] - expected[name], 0).norm()
        return float(distance) <= tolerance * (sizes[name] + floor)

    return [name for name in expected if not is_close(name)]

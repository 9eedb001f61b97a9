"""`scan`: a loop over plain torch code, run fused."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime.calls.backends import BACKENDS, SCHEDULES
from ...runtime.calls.chunking import check_setting
from ...runtime.internals import is_compiling
from ...runtime.precision import FLOAT_TYPES
from ..capture.effects import running_watch
from ..capture.isolation import has_saving_hooks, is_fake, isolated
from ..capture.steadiness import Unsteady
from ..capture.step_trace import Convention, Role, StepFailed, StepTrace, code_of
from ..capture.structures import arranged, flatten, refilled, shown, unflatten
from ..internals import is_transformed, without_dynamo
from ..specialize import fused
from ..specialize.fused import StepPlan
from ..specialize.plan_cache import find_plan
from . import backward_guard, exporting, fallback, results
from .loop import ScanLoop, check_outputs, pair_of
from .peeling import MOST_STEPS, Peeling
from .reach import GradientReach


def scan(
    step: Callable[..., Any],
    init: Any,
    xs: Any,
    *,
    static: Mapping[str, Any] | None = None,
    dim: int = 0,
    length: int | None = None,
    reverse: bool = False,
    lengths: Tensor | Sequence[int] | None = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
    schedule: str = "auto",
    chunked: bool | None = None,
) -> tuple[Any, Any]:
    """Returns `(state, ys)` of `state = init; for x in xs: state, y = step(state, x, **static)`, and runs it fused.

    `init`, `xs`, `y` and the values of `static` are tensors or nests of them, whose first axis within a step is the
    batch. `dim` is the time axis of `xs`, `ys`, `mask` and `reset`. A step that cannot be fused runs as the plain loop,
    with a warning, or raises a `CellError` if `backend` names one or `chunked` is True.
    """
    result: tuple[Any, Any] = _scan(
        step, init, xs, static, dim, length, reverse, lengths, mask, reset, backend, schedule, chunked
    )
    return result


@without_dynamo
def _scan(*arguments: Any) -> tuple[Any, Any]:
    *basics, lengths, mask, reset, backend, schedule, chunked = arguments
    for name, value, choices in (("backend", backend, BACKENDS), ("schedule", schedule, SCHEDULES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    check_setting(chunked)
    loop, refusal = ScanLoop(*basics), None
    loop.read_flags(lengths, mask, reset)
    if loop.batch != 0 and running_watch() is None:  # within a step of another loop, this one is part of that step
        settings = {"backend": backend, "schedule": schedule, "chunked": chunked, "batch_first": loop.dim == 1}
        try:
            return _exported(loop, settings) if is_compiling() else _peeled(loop, settings)
        except CellError as cause:
            message = f"step {cause.message}" if isinstance(cause, StepFailed) else cause.message
            refusal = CellError(message, *cause.args[1:])
            if backend != "auto" or chunked:
                raise refusal from cause.__cause__
        if has_saving_hooks():
            # Traced steps bypass saved-tensor hooks, and a checkpoint's hooks must get the same number of tensors when
            # it recomputes. So the same number of steps bypass them, however early the refusal came.
            with isolated(is_real=True):
                loop.run(min(MOST_STEPS, loop.steps) - len(loop.ys))
    loop.run(loop.remaining)
    result = loop.state, loop.stacked()
    if refusal is not None:  # only now, since an error of the step's own says more
        fallback.warn_once(refusal, code_of(loop.step))
    return result


def _peeled(loop: ScanLoop, settings: dict[str, Any]) -> tuple[Any, Any]:
    peeling = Peeling(loop, _convention)
    try:
        steady = peeling.find()
        rest = loop if steady is None else peeling.rest()
        if steady is None or not rest.remaining:
            peeling.give_up()
            return loop.state, loop.stacked()
        results.check_changed_inputs(loop, steady.traced, steady.convention)
        plan = find_plan(steady.convention, steady.traced, steady.examples, chunked=settings["chunked"])
        peeling.commit_kept_draws()
        state, ys = _fused(rest, steady.convention, steady.traced, plan, settings)
    except CellError:
        peeling.give_up()
        raise
    return refilled(steady.state, state, steady.lasting), _joined(rest, ys) if rest.ys else ys


def _exported(loop: ScanLoop, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Under export the loop's tensors have no data, so the step is rehearsed on made-up ones."""

    def fuse(rest: ScanLoop) -> tuple[Any, Any]:
        convention = _convention(rest)
        with isolated():
            traced, plan = exporting.trace_without_data(rest, convention, is_first=not loop.ys)
        exporting.check_mode(plan, traced.watch)
        return _fused(rest, convention, traced, plan, settings)

    try:
        return fuse(loop)
    except Unsteady:  # a first step may fill a cache, or give the state its shape or its dtype
        loop.run(1)
    if loop.steps == 1:
        return loop.state, loop.stacked()
    if not isinstance(loop.steps, torch.SymInt):
        state, ys = fuse(loop)
        return state, _joined(loop, ys)
    # T - 1 may be 0, so the fused loop has all T steps and skips one.
    is_first = torch.arange(loop.steps, device=loop.device) == (loop.steps - 1 if loop.reverse else 0)
    is_first, running = is_first[:, None].expand(-1, loop.batch).movedim(0, loop.dim), loop.running()
    rest = loop.at(0, loop.state)
    rest.lengths, rest.mask = None, ~is_first if running is None else running & ~is_first
    state, ys = fuse(rest)
    return state, _joined(loop, ys, is_first)


def _joined(loop: ScanLoop, ys: Any, is_first: Tensor | None = None) -> Any:
    """The ys of the steps that `loop` has run, joined with `ys`, which are those of the later steps."""
    later, structure = flatten(ys)
    first = arranged(loop.stacked(), structure)
    if first is None:
        raise ValueError(f"step returns {shown(loop.ys[0])} as y at the first step, and something else at later ones")
    if is_first is not None:
        joined = [torch.where(is_first[(..., *[None] * (y.dim() - 2))], one, y) for one, y in zip(first, later)]
    else:
        joined = [torch.cat(pair, loop.dim) for pair in (zip(later, first) if loop.reverse else zip(first, later))]
    return unflatten(joined, structure)


def _fused(
    loop: ScanLoop, convention: Convention, traced: StepTrace, plan: StepPlan, settings: dict[str, Any]
) -> tuple[Any, Any]:
    """The state after the steps that `loop` has yet to run, and their ys."""
    tape, y_structure = traced.tape, traced.details
    states, structure = flatten(loop.state)
    given = [*map(loop.rest, loop.xs), *loop.statics, *states]
    reset_states = []
    if loop.reset is not None:
        reset_states = [one.expand_as(state) for one, state in zip(arranged(loop.init, structure) or (), states)]
    is_exported = is_compiling()
    sources = [*given, *tape.captured_tensors()]
    if not is_exported:
        reach = GradientReach(loop, traced, plan.reaches, sources, reset_states)
        sources, reset_states = reach.gated(results.unshared(traced, sources), reset_states)
    ys, last = _run(loop, convention, traced, plan, sources, reset_states, settings)
    if is_exported:
        ys, last = [y.contiguous() for y in ys], [value.contiguous() for value in last]
    else:
        both = [*ys, *last]
        if traced.backward is not None:
            both = backward_guard.followed(loop, traced, sources, reset_states, both)
        both = reach.applied(both)
        ys = results.outputs(loop, traced, given, both[: traced.outputs])
        last = results.last_values(loop, traced, given, both[traced.outputs :])
        results.write_attributes(traced, last)
    return unflatten(last, structure), unflatten(ys, y_structure)


def _run(
    loop: ScanLoop,
    convention: Convention,
    traced: StepTrace,
    plan: StepPlan,
    sources: Sequence[Tensor],
    reset_states: Sequence[Tensor],
    settings: dict[str, Any],
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs the kernels. `sources` are the loop's arguments and then the tape's captured tensors."""
    tape, ends = traced.tape, (len(loop.xs), len(loop.xs) + len(loop.statics))
    given, captured = sources[: tape.inputs], sources[tape.inputs :]
    likes = [tape.tensors[slot] for slot in tape.results]

    keywords: dict[str, Any] = {"reverse": loop.reverse, "lengths": loop.lengths, "mask": loop.mask}
    if loop.ys and loop.skips:
        keywords.update(lengths=None, mask=loop.rest(loop.running()))  # type: ignore[arg-type]
    if loop.reset is not None and traced.states:
        keywords["reset"] = loop.rest(loop.reset)
    tensors = fused.Tensors(given[: ends[0]], given[ends[0] : ends[1]], given[ends[1] :], reset_states or None)
    leading = (loop.batch, loop.remaining) if loop.dim else (loop.remaining, loop.batch)
    try:
        return fused.run_step(plan, captured, tape.numbers, tensors, likes, leading, settings, **keywords)
    except ValueError as cause:  # such as a negative index, which torch may allow
        raise CellError(str(cause), *convention.definition()) from None


def _convention(loop: ScanLoop) -> Convention:
    """How to call the loop's next step. Refuses a loop whose tensors cannot be recorded."""
    states, structure = flatten(loop.state)
    count, ends = len(states), (len(loop.xs), len(loop.xs) + len(loop.statics))
    roles: tuple[tuple[Role, int], ...] = (("input", ends[0]), ("static", len(loop.statics)), ("state", count))
    arguments = tuple([(f"{role}{place}", role) for role, many in roles for place in range(many)])

    def run(tensors: Sequence[Tensor]) -> Any:
        x, static = unflatten(tensors, loop.x_structure), unflatten(tensors[ends[0] :], loop.static_structure)
        return loop.step(unflatten(tensors[ends[1] :], structure), x, **static)

    def read(result: Any, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Any]:
        state, y = pair_of(result)
        (ys, y_structure), (leaves, own) = flatten(y), flatten(state)
        check_outputs(ys)
        old = tensors[ends[1] :]
        if own != structure or not all(map(_is_like, leaves, old)):
            dtypes = ", ".join(str(getattr(leaf, "dtype", None)) for leaf in leaves)
            raise Unsteady(
                f"the state changes from {shown(unflatten(old, structure))} to {shown(state)} of {dtypes}, and a fused "
                "loop keeps its order, shapes and dtypes. Give init those of the state that step returns"
            )
        return ys, leaves, y_structure

    convention = Convention("scan", arguments, run, read, (loop.step,), True, keeps_writes=True)
    if is_transformed():
        raise CellError(
            "a step cannot be recorded under torch.func, dual numbers or jit.trace", *convention.definition()
        )
    if not all(_is_usable(tensor, loop) for tensor in (*loop.xs, *loop.statics, *states)):
        raise CellError("only dense tensors of real numbers, all on one device, can be fused", *convention.definition())
    return convention


def _is_like(new: Any, old: Tensor) -> bool:
    return isinstance(new, Tensor) and new.shape == old.shape and new.dtype == old.dtype


def _is_usable(tensor: Any, loop: ScanLoop) -> bool:
    if not isinstance(tensor, Tensor):
        return False
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return is_fake(tensor) and is_compiling()
    is_real = tensor.dtype in FLOAT_TYPES or not (tensor.is_floating_point() or tensor.is_complex())
    return is_real and tensor.layout == torch.strided and tensor.device == loop.device and tensor.numel() > 0

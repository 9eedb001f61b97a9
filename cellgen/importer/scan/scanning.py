"""`scan`: a loop over plain torch code, run fused."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime.internals import is_compiling
from ..capture.effects import running_watch
from ..capture.isolation import has_saving_hooks, isolated
from ..capture.snapshots import read
from ..capture.steadiness import Unsteady
from ..capture.step_trace import Convention, Role, StepFailed, code_of, definition_of
from ..capture.structures import arranged, flatten, labels, refilled, shown, unflatten
from ..internals import is_transformed, without_dynamo
from ..specialize.costs import Slower
from ..specialize.plan_cache import find_plan
from . import edges, exporting, fallback, general, results
from .kernels import RunRefused, check_usable, must_fuse, read_settings, run_fused
from .loop import ScanLoop, check_outputs, pair_of
from .peeling import MOST_STEPS, Peeling
from .sharing import find_shared


@dataclasses.dataclass
class _History:
    """What earlier calls of a step have shown."""

    peeled: int | None = None  # how many steps were watched before `general` fused the rest
    hopeless: Collection[str] = ()  # a refusal after which `general` has refused too
    slower: fallback.Pauses = dataclasses.field(default_factory=fallback.Pauses)  # by shapes, with the refusal


@functools.lru_cache(maxsize=256)
def _history_of(_: Hashable) -> _History:
    return _History()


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

    `init`, `xs`, `y` and the values of `static` are tensors or nests of them. `xs` may also hold ranges, and `init`
    numbers. `dim` is the time axis of `xs` and `ys`. A step that cannot be fused runs as the plain loop,
    with a warning, or raises a `CellError` if `backend` names one or `chunked` is True.
    """
    result: tuple[Any, Any] = _scan(
        step, init, xs, static, dim, length, reverse, lengths, mask, reset, backend, schedule, chunked
    )
    return result


@without_dynamo
def _scan(*arguments: Any) -> tuple[Any, Any]:
    step, init, xs, static, dim, length, reverse, lengths, mask, reset, *choices = arguments
    settings = read_settings(*choices)
    if type(dim) is not int:
        raise ValueError(f"dim must be an integer, the time axis of xs, not {dim!r}")
    if dim not in (0, 1):
        xs = _with_time_moved("xs", xs, dim, 1)
    loop = ScanLoop(step, init, xs, static, int(dim != 0), length, reverse)
    loop.read_flags(lengths, mask, reset)
    state, ys = _run(edges.with_fresh_starts(loop), settings) if loop.steps != 0 else (init, edges.no_ys(loop))
    return state, ys if dim in (0, 1) else _with_time_moved("ys", ys, 1, dim)


def _run(loop: ScanLoop, settings: dict[str, Any]) -> tuple[Any, Any]:
    refusal = None
    loop.find_shared = find_shared
    if loop.batch != 0 and running_watch() is None:  # within a step of another loop, this one is part of that step
        settings = {**settings, "batch_first": loop.dim == 1}
        try:
            return _fused(loop, settings)
        except CellError as cause:
            message = f"step {cause.message}" if isinstance(cause, StepFailed) else cause.message
            refusal = CellError(message, *cause.args[1:])
            if must_fuse(settings):
                raise refusal from cause.__cause__
    loop.run(loop.remaining)
    result = loop.state, loop.stacked()
    if refusal is not None:  # only now, since an error of the step's own says more
        fallback.warn_once(refusal, code_of(loop.step))
    return result


def _fused(loop: ScanLoop, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Most steps take all that varies as arguments, with the batch first. `general` takes the others."""
    if is_compiling():
        if not loop.is_batch_first:
            raise CellError("an exported loop takes only tensors with the batch first", *definition_of(loop.step))
        return _exported(loop, settings)
    variables = [read(cell, "") for cell in getattr(loop.step, "__closure__", None) or ()]
    known = _history_of(fallback.likeness([loop.step, *variables]))
    is_known = known.peeled is not None and not has_saving_hooks() and not loop.has_flags
    if is_known and loop.is_batch_first:  # as many steps run as written as when they were watched, for equal results
        loop.run(min(known.peeled or 0, loop.steps))
    if is_known or not loop.is_batch_first:
        peeled, known.peeled = known.peeled, None
        general.finish(loop, settings)
        known.peeled = peeled
        return loop.state, loop.stacked()
    # A checkpoint must find the same steps traced when it recomputes.
    shapes = None if must_fuse(settings) or has_saving_hooks() else _shapes(loop)
    if reason := known.slower.count_call(shapes):
        raise Slower(*reason)
    try:
        return _peeled(loop, settings)
    except CellError as cause:
        refusal = cause
    if isinstance(refusal, Slower) and shapes:
        known.slower.start(shapes, refusal.args)
    if has_saving_hooks():
        # Traced steps bypass saved-tensor hooks, and a checkpoint's hooks must get the same number of tensors when
        # it recomputes. So the same number of steps bypass them, however early the refusal came.
        with isolated(is_real=True):
            loop.run(min(MOST_STEPS, loop.steps) - loop.done)
    if isinstance(refusal, RunRefused | Slower | StepFailed):
        raise refusal
    done = loop.done
    if refusal.message not in known.hopeless or must_fuse(settings) or has_saving_hooks():
        with contextlib.suppress(CellError):
            if general.finish(loop, settings):
                known.peeled = done
                return loop.state, loop.stacked()
        known.hopeless = {refusal.message}
    raise refusal


def _shapes(loop: ScanLoop) -> Hashable:
    return loop.device, *[leaf.shape for leaf in (*loop.xs, *loop.statics, *flatten(loop.init)[0])]


def _with_time_moved(name: str, nest: Any, source: int, target: int) -> Any:
    """A leaf with one axis has only time. The ys become contiguous, as from `torch.stack`."""
    leaves, structure = flatten(nest)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.dim() > 1:
            if not all(-leaf.dim() <= axis < leaf.dim() for axis in (source, target)):
                label, dim = labels(name, structure)[place], source if name == "xs" else target
                raise ValueError(f"{label} has {leaf.dim()} axes with time, so dim={dim} cannot be its time axis")
            moved = leaf.movedim(source, target)
            leaves[place] = moved if name == "xs" else moved.clone(memory_format=torch.contiguous_format)
    return unflatten(leaves, structure)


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
        state, ys = run_fused(rest, steady.convention, steady.traced, plan, settings)
    except CellError:
        peeling.give_up()
        raise
    return refilled(steady.state, state, steady.lasting), _joined(rest, ys) if rest.done else ys


def _exported(loop: ScanLoop, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Under export the loop's tensors have no data, so the step is rehearsed on made-up ones."""

    def fuse(rest: ScanLoop) -> tuple[Any, Any]:
        convention = _convention(rest)
        with isolated():
            traced, plan = exporting.trace_without_data(rest, convention, is_first=not loop.done)
        exporting.check_mode(plan, traced.watch)
        return run_fused(rest, convention, traced, plan, settings)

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
    check_usable((*loop.xs, *loop.statics, *states), loop.device, convention)
    return convention


def _is_like(new: Any, old: Tensor) -> bool:
    return isinstance(new, Tensor) and new.shape == old.shape and new.dtype == old.dtype

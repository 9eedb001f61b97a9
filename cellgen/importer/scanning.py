"""`scan`: a loop over plain torch code, run fused."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CellError
from ..runtime.calls.backends import BACKENDS, SCHEDULES
from ..runtime.precision import FLOAT_TYPES
from . import exporting, fallback, fused
from .casts import is_integer
from .catalogue import find_plan
from .effects import Watch
from .look import Convention, Role, Unsteady, look
from .loop import Loop, check_outputs, pair_of
from .recording import StepFailed
from .structures import arranged, flatten, shown, unflatten
from .surroundings import apart, is_fake, is_transformed, without_dynamo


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
) -> tuple[Any, Any]:
    """Returns `(state, ys)` of `state = init; for x in xs: state, y = step(state, x, **static)`, and runs it fused.

    `init`, `xs`, `y` and the values of `static` are tensors or nests of them, whose first axis within a step is the
    batch. `dim` is the time axis of `xs`, `ys`, `mask` and `reset`. A step that cannot be fused runs as the plain loop,
    with a warning, or raises a `CellError` if `backend` names one.
    """
    result: tuple[Any, Any] = _scan(
        step, init, xs, static, dim, length, reverse, lengths, mask, reset, backend, schedule
    )
    return result


@without_dynamo
def _scan(*arguments: Any) -> tuple[Any, Any]:
    *basics, lengths, mask, reset, backend, schedule = arguments
    for name, value, choices in (("backend", backend, BACKENDS), ("schedule", schedule, SCHEDULES)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    loop, refusal = Loop(*basics), None
    loop.read_flags(lengths, mask, reset)
    if loop.batch != 0:
        settings = {"backend": backend, "schedule": schedule, "batch_first": loop.dim == 1}
        watch = Watch(loop.step)
        refusal = fallback.recall(loop, watch) if backend == "auto" else None
        try:
            if refusal is None:
                return _fused(loop, watch, settings)
        except CellError as cause:
            refusal = CellError(f"step {cause.message}", *cause.args[1:]) if isinstance(cause, StepFailed) else cause
            if backend != "auto":
                raise CellError(*refusal.args) from cause.__cause__
            refusal = fallback.note(loop, watch, refusal)
    loop.run(loop.steps - len(loop.ys))
    result = loop.state, loop.stacked()
    if refusal is not None:  # only now, since an error of the step's own says more
        fallback.warn_once(refusal)
    return result


def _fused(loop: Loop, watch: Watch, settings: dict[str, Any]) -> tuple[Any, Any]:
    try:
        return _fuse_rest(loop, watch, settings)
    except Unsteady:
        # A first step may fill a cache, or give the state its shape or its dtype. So that one runs as it is.
        loop.run(1)
    if loop.steps == 1:
        return loop.state, loop.stacked()
    rest, is_first = loop, None
    if isinstance(loop.steps, torch.SymInt):  # T - 1 may be 0, so an exported loop has all T steps and skips one
        is_first = torch.arange(loop.steps, device=loop.device) == (loop.steps - 1 if loop.reverse else 0)
        is_first, running = is_first[:, None].expand(-1, loop.batch).movedim(0, loop.dim), loop.running()
        rest = copy.copy(loop)
        rest.ys, rest.lengths, rest.mask = [], None, ~is_first if running is None else running & ~is_first
    state, ys = _fuse_rest(rest, Watch(loop.step), settings)
    later, structure = flatten(ys)
    first = arranged(loop.stacked(), structure)
    if first is None:
        raise ValueError(f"step returns {shown(loop.ys[0])} as y at the first step, and something else at later ones")
    if is_first is not None:
        joined = [torch.where(is_first[(..., *[None] * (y.dim() - 2))], one, y) for one, y in zip(first, later)]
        return state, unflatten(joined, structure)
    pairs = zip(later, first) if loop.reverse else zip(first, later)
    return state, unflatten([torch.cat(pair, loop.dim) for pair in pairs], structure)


def _fuse_rest(loop: Loop, watch: Watch, settings: dict[str, Any]) -> tuple[Any, Any]:
    states, structure = flatten(loop.state)
    convention = _convention(loop, structure, len(states))
    if is_transformed():
        raise CellError(
            "a step cannot be recorded under torch.func, dual numbers or jit.trace", *convention.definition()
        )
    given = (*loop.xs, *loop.statics, *states)
    if not all(_is_usable(tensor, loop) for tensor in given):
        raise CellError("only dense tensors of real numbers, all on one device, can be fused", *convention.definition())
    is_exported = torch.compiler.is_compiling()
    with apart():
        if is_exported:
            seen, plan = exporting.look_without_data(loop, watch, convention, states)
        else:
            examples = [*_first_rows(loop), *[tensor.detach() for tensor in (*loop.statics, *states)]]
            seen = look(convention, examples, watch=watch)
            plan = find_plan(convention, seen, examples)
    if is_exported:
        exporting.check_mode(plan, watch)
    tape, (y_structure, new_structure, order) = seen.tape, seen.details
    results = [tape.tensors[slot] for slot in tape.results]

    keywords: dict[str, Any] = {"reverse": loop.reverse, "lengths": loop.lengths, "mask": loop.mask}
    if loop.ys and loop.skips:
        keywords.update(lengths=None, mask=loop.rest(loop.running()))  # type: ignore[arg-type]
    fresh = None
    if loop.reset is not None and states:
        keywords["reset"], fresh = loop.rest(loop.reset), arranged(loop.init, structure)
        fresh = [one.expand_as(state) for one, state in zip(fresh or (), states)]
    steps = loop.steps - len(loop.ys)
    tensors = fused.Tensors(list(map(loop.rest, loop.xs)), loop.statics, states, fresh)
    leading = (loop.batch, steps) if loop.dim else (steps, loop.batch)
    try:
        ys, last = fused.run_step(plan, tape, tensors, results, leading, settings, **keywords)
    except ValueError as cause:  # such as a negative index, which torch may allow
        raise CellError(str(cause), *convention.definition()) from None

    finals = dict(zip(tape.results[seen.outputs :], last))
    for change in () if is_exported else seen.writes:
        leaves, own = flatten(change.new)
        change.put(unflatten([finals.get(tape.find(leaf), leaf) for leaf in leaves], own))  # type: ignore[arg-type]
    return unflatten([last[place] for place in order], new_structure), unflatten(ys, y_structure)


def _convention(loop: Loop, structure: Any, count: int) -> Convention:
    ends = len(loop.xs), len(loop.xs) + len(loop.statics)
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
        order = list(range(count)) if own == structure else arranged(unflatten(range(count), structure), own)
        if order is None or not all(_is_like(leaf, old[place]) for leaf, place in zip(leaves, order)):
            dtypes = ", ".join(str(getattr(leaf, "dtype", None)) for leaf in leaves)
            raise Unsteady(
                f"the state changes from {shown(unflatten(old, structure))} to {shown(state)} of {dtypes}, and a fused "
                "loop keeps its shapes and dtypes. Give init those of the state that step returns"
            )
        return ys, [leaf for _, leaf in sorted(zip(order, leaves), key=lambda pair: pair[0])], (y_structure, own, order)

    return Convention("scan", arguments, run, read, (loop.step,), True)


def _is_like(new: Any, old: Tensor) -> bool:
    return isinstance(new, Tensor) and new.shape == old.shape and new.dtype == old.dtype


def _is_usable(tensor: Tensor, loop: Loop) -> bool:
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return is_fake(tensor) and torch.compiler.is_compiling()
    is_real = tensor.dtype in FLOAT_TYPES or not (tensor.is_floating_point() or tensor.is_complex())
    return is_real and tensor.layout == torch.strided and tensor.device == loop.device and tensor.numel() > 0


def _first_rows(loop: Loop) -> list[Tensor]:
    """One step of `xs`. An index that is skipped may be anything, and the step would fail on it."""
    rows = [x.detach().select(loop.dim, loop.time()) for x in loop.xs]
    if loop.skips and any(is_integer(row.dtype) for row in rows):
        runs = loop.running().select(loop.dim, loop.time())  # type: ignore[union-attr]
        return [row * runs.view(-1, *[1] * (row.dim() - 1)) if is_integer(row.dtype) else row for row in rows]
    return rows

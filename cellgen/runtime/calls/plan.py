"""The plan of a call: all that follows from settings, shapes and dtypes. Making one checks them, so it is cached."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import checks, indices
from ..arguments.batching import Batching, Padded, batch_of
from ..arguments.states import check_states
from ..internals import is_plain_eager, tensor_guard
from ..memory import is_plain, span
from ..precision import PLAIN, Precision, autocast_dtype, has_float32, has_float32_parameter
from ..request import Request, Stack
from ..signature import IN_PLACE, SizedCell, Tables, load_part
from .autograd import backend_under_transforms
from .backends import preferred
from .job import Job
from .launch import Launch
from .parts import Parts, can_keep_order, plan_level, whole_of

_MOST_PLANS = 8  # for each cell and set of sizes
_FEWEST_PLACES = 32  # in a cell's `Tables`. Fewer are as quickly copied


class Direct(NamedTuple):
    """A `step` whose tensors are one job's operands and results as they are."""

    job: Job
    backend: str
    pick: Any  # the job's row inputs from `(*arguments, *statics, absent)`
    bound_step: Any  # see `CBackend`; None for other back ends
    absent: Tensor  # an empty tensor, which `bound_step` takes in the place of None
    zero: Tensor  # for a reset


class CallPlan(NamedTuple):
    batch: Batching
    precision: Precision
    levels: Sequence[Sequence[Launch | Parts]]  # one for each level, or one for each of its directions
    needs_grad: bool | None = None  # known for a cached plan, whose tensors are also known to be plain
    direct: Direct | None = None


class _Cached(NamedTuple):
    settings: tuple[Any, ...]
    guard: Any
    itemsizes: list[int]
    spans: list[int]
    plan: CallPlan


def plan_of(stack: Stack, request: Request) -> CallPlan:
    if request.forest is not None or stack.execute is not None or not is_plain_eager():
        return _make_plan(stack, request)
    cell, (settings, tensors) = stack.cells[0], _describe(stack, request)
    for known, guard, itemsizes, spans, plan in cell.plans:
        if known == settings and guard(*tensors):
            # A guard does not see a storage that has been freed or resized.
            starts = map(operator.mul, map(Tensor.storage_offset, tensors), itemsizes)
            ends = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
            if all(map(operator.ge, map(operator.sub, ends, starts), spans)):
                return plan  # type: ignore[no-any-return]
    plan = _make_plan(stack, request)
    # A cell of indices with no parameters may run in torch's default dtype, which a guard does not see.
    has_own_dtype = stack.parameters[0] or not cell.compiled.argument_forms[0].indices
    guard = tensor_guard(tensors) if has_own_dtype and all(map(is_plain, tensors)) else None
    if guard is not None and guard(*tensors):
        plan = _for_repeats(plan, stack, request, tensors)
        cached = _Cached(settings, guard, [one.itemsize for one in tensors], list(map(span, tensors)), plan)
        cell.plans = (cached, *cell.plans)[:_MOST_PLANS]
    return plan


def _describe(stack: Stack, request: Request) -> tuple[tuple[Any, ...], list[Any]]:
    """All that decides a plan: settings to compare, and tensors to guard."""
    x, state, inputs, mask, reset, reset_state, is_step, _, reverse, collect, _ = request
    tensors = [x, *inputs.values()]
    if state is not None:
        tensors += state if type(state) is tuple else (state,)
    nesting = type(state), len(tensors), type(reset_state), mask is None, reset is None
    if mask is not None:
        tensors.append(mask)
    if reset is not None:
        tensors.append(reset)
    if reset_state is not None:
        tensors += reset_state if type(reset_state) is tuple else (reset_state,)
    for parameters in stack.parameters:
        tensors += parameters
    forced = stack.backend == "auto" and os.environ.get("CELLGEN_BACKEND")
    return (is_step, reverse, collect, nesting, len(tensors), forced, stack[2:], *inputs, *stack.cells), tensors


def _make_plan(stack: Stack, request: Request) -> CallPlan:
    _check_mode(stack, request)
    cells, (x_name, state_name) = stack.cells, request.names
    batch = batch_of(request, cells[0], stack.batch_first)
    x = batch.unwrap(x_name, request.x)
    precision = stack.precision or _precision(stack, request, x)
    if len(cells[0].signature.argument_shapes[0]) == 1 and x.shape[-1] != cells[0].signature.arguments[0].width:
        raise ValueError(f"{x_name} has {x.shape[-1]} features, but input_size is {cells[0].dims[0]}")
    checks.numbers(x_name, x, cells[0].compiled.argument_forms[0], precision)
    for name, flags in (("mask", request.mask), ("reset", request.reset)):
        if flags is not None:
            checks.flags_of_shape(name, flags, batch.flag_axes[0], f"[{batch.flag_axes[1][:-2]}]")
    if request.inputs or cells[0].signature.arguments[1:]:
        per_step = [argument.name for argument in cells[0].signature.arguments if argument.kind == "Input"]
        inputs = {name: batch.unwrap(name, one) if name in per_step else one for name, one in request.inputs.items()}
        checks.further_inputs(cells[0], inputs, batch.leading, precision, batch.device)
    for name, given in ((state_name, request.state), ("reset_state", request.reset_state)):
        if given is not None:
            check_states(name, given, cells, batch, precision)

    if _can_stay_in_place(stack, request, batch.device):
        cells = [cell.parts[IN_PLACE] for cell in cells if load_part(cell.key, IN_PLACE)]
        stack = stack._replace(cells=cells)
    if isinstance(batch, Padded) and can_keep_order(stack, batch):
        batch.keep_order()
    reverse, levels = (False, True) if stack.bidirectional else (request.reverse,), []
    for first in range(0, len(cells), len(reverse)):
        end = first + len(reverse)
        wanted = _wanted(cells[first], request.collect if end == len(cells) else ())
        levels.append(plan_level(stack, batch, precision, first, reverse, wanted))
    return CallPlan(batch, precision, levels)


def _can_stay_in_place(stack: Stack, request: Request, device: torch.device) -> bool:
    """Whether kernels can leave the cells' `Tables` where they are, and would gain by it."""
    if request.is_step or request.reset is not None or stack.execute is not None or stack.chunked:
        return False
    for cell in stack.cells:
        tables = cell.signature.tables
        if not tables.names or not _gains(tables) or [name for name in request.collect if name in tables.names]:
            return False
    return preferred(backend_under_transforms(stack.backend), device.type) != "torch"


def _gains(tables: Tables) -> bool:
    return tables.places >= max(_FEWEST_PLACES, tables.pairs)


def _for_repeats(plan: CallPlan, stack: Stack, request: Request, tensors: Sequence[Tensor]) -> CallPlan:
    """With all that a guard on `tensors` lets later calls skip."""
    plan, cells = plan._replace(needs_grad=any(tensor.requires_grad for tensor in tensors)), stack.cells
    dtype, launches = plan.precision.exact, [launch for level in plan.levels for launch in level]
    dtypes = {tensor.dtype for tensor in tensors if tensor is not request.mask and tensor is not request.reset}
    if plan.precision != PLAIN[dtype] or dtypes != {dtype} or cells[0].converts:
        return plan
    levels = [[one._replace(casts=False) if isinstance(one, Launch) else one for one in level] for level in plan.levels]
    plan = plan._replace(levels=levels)
    return plan._replace(direct=_direct(whole_of(launches[0]))) if _is_direct(stack, request) else plan


def _is_direct(stack: Stack, request: Request) -> bool:
    cell, flags = stack.cells[0], request.reset
    if not request.is_step or len(stack.cells) > 1 or request.state is None or request.mask is not None:
        return False
    is_checked = cell.largest_integer is not None or cell.index_checks
    if cell.has_axes or is_checked or (stack.draws and cell.compiled.random_spaces):
        return False
    if not len(request.x) or any(value.dim() != 2 for value in request.inputs.values()):
        return False
    is_zero = not (cell.compiled.learned_states or any(state.initial for state in cell.states))
    return flags is None or (
        is_zero and request.reset_state is None and flags.dtype == torch.bool and flags.device == request.x.device
    )


def _direct(launch: Launch) -> Direct:
    cell = launch.job.cell
    starts = {"argument": 0, "static": len(cell.signature.arguments)}
    places = [starts[source] + position if source in starts else -1 for source, position in cell.input_places]
    bound_step = cell.backends["cpu"].bound_step(launch.job) if launch.backend == "cpu" else None
    with torch.inference_mode(False):
        absent, zero = torch.empty(0, device="cpu"), torch.zeros((), dtype=launch.job.dtype, device=launch.job.device)
    return Direct(launch.job, launch.backend, operator.itemgetter(*places), bound_step, absent, zero)


def _check_mode(stack: Stack, request: Request) -> None:
    if request.is_step and stack.bidirectional:
        raise ValueError("step cannot run a bidirectional layer, which needs the whole sequence")
    if request.reverse and stack.bidirectional:
        raise ValueError("reverse=True is for a one-directional layer, and this one is bidirectional")
    if request.reset is not None and (request.reverse or stack.bidirectional):
        raise ValueError("reset follows time forward, so it cannot be used with bidirectional or reverse")
    if request.reset is None and request.reset_state is not None:
        raise ValueError("reset_state was given without reset")
    spaces = [space for cell in stack.cells for space in cell.compiled.random_spaces]
    if request.is_step and stack.training and "sequence" in spaces:
        raise ValueError("step would redraw the cell's per-sequence dropout mask. Call the layer, or use eval()")


def _precision(stack: Stack, request: Request, x: Tensor) -> Precision:
    values, others = stack.parameters, (request.state, *request.inputs.values())
    if values[0]:
        dtype = values[0][0].dtype
    elif stack.cells[0].compiled.argument_forms[0].indices:
        dtype = indices.float_dtype((x, others, request.reset_state)) or torch.get_default_dtype()
    else:
        dtype = x.dtype
    if dtype not in PLAIN:
        raise TypeError(f"a layer computes in float32, float64, float16 or bfloat16, not {dtype}")
    lower = autocast_dtype(x.device.type)
    if lower is None and dtype.itemsize == 2 and has_float32_parameter(values):
        return PLAIN[dtype]._replace(mixed=True)  # as for a decay that is kept wide
    if lower is None or dtype == torch.float64:
        return PLAIN[dtype]
    # A parametrization that ran under autocast may have lowered the first parameter.
    dtype = torch.float32 if has_float32_parameter(values) or has_float32((x, others)) else dtype
    output = lower if stack.lowered_outputs == "all" else torch.promote_types(dtype, lower)
    lowered = output if stack.lowered_outputs == "none" else lower
    return Precision(dtype, torch.float32, lower, output, lowered, True)


def _wanted(cell: SizedCell, collect: Sequence[str]) -> tuple[bool, ...]:
    known = cell.compiled.collectable
    for name in collect:
        if name not in known:
            names = cell.compiled.offered
            raise ValueError(f"collect has {name!r}, but the cell's states and emitted values are {names}")
    places = [0, cell.largest_integer, *cell.index_checks, *cell.state_outputs, *[known[name] for name in collect]]
    return tuple([place in places for place in range(len(cell.signature.outputs))])

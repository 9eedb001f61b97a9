"""The one function under every layer, `step`, `scan` and exported program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments import checks, indices
from ..arguments.batching import Batching, flat, split_resets, with_mask
from ..arguments.conversion import Conversion
from ..arguments.states import initial_states, joined, state_rows
from ..layouts import Steps
from ..precision import Precision
from ..request import Request, Stack
from ..signature import Form, SizedCell
from .autograd import execute
from .chunk_checks import Unfit
from .launch import Shared
from .ordering import as_rows
from .parts import run_level, whole_of
from .plan import CallPlan, Direct, plan_of


def run(stack: Stack, request: Request) -> Any:
    """Returns `(output, state)`, and with `collect` also a dict of those values at every step."""
    conversion = Conversion(stack, request) if stack.cells[0].converts else None
    if conversion is not None:
        stack, request = conversion.stack, conversion.request
    plan = plan_of(stack, request)
    if plan.direct is not None:
        return _run_directly(plan.direct, plan.needs_grad, stack, request)
    try:
        return _run_levels(plan, stack, request, conversion)
    except Unfit:
        stack = stack._replace(chunked=False)
    return _run_levels(plan_of(stack, request), stack, request, conversion)


def _run_directly(direct: Direct, needs_grad: bool | None, stack: Stack, request: Request) -> Any:
    """`_run_levels` for a `step` that has nothing to convert. A small one spends most of its time in Python."""
    (job, backend, pick, bound_step, absent, zero), (x, state, inputs, _, reset) = direct, request[:5]
    cell = job.cell
    states: Sequence[Tensor] = state if type(state) is tuple else (state,)
    arguments = (x, *[inputs[argument.name] for argument in cell.signature.arguments[1:]]) if inputs else (x,)
    weights, statics = cell.prepare(
        cell.dims, stack.parameters[0], arguments, {}, job.rows, stack.training, job.dtype, job.device, ()
    )
    if bound_step is not None and not (needs_grad and torch.is_grad_enabled()):
        operands = (*weights, *pick((*arguments, *statics, absent)), *states)
        y, *finals = bound_step(operands, absent if reset is None else reset)
    else:
        if reset is not None:
            reset = reset.clone().unsqueeze(1)  # the caller may write to theirs before backward
            states = [torch.where(reset, zero, state) for state in states]
        if backend != "cpu":  # C reads a [1, B, width] state as it would [B, width], which saves a view
            states = [state[0] for state in states]
        results = execute(job, backend, (*weights, *pick((*arguments, *statics, None)), *states), needs_grad)
        y, finals = results[0], list(results[len(job.wanted) :])
    return y, finals[0] if len(finals) == 1 else tuple(finals)


def _run_levels(plan: CallPlan, stack: Stack, request: Request, conversion: Conversion | None) -> Any:
    batch, precision, top = plan.batch, plan.precision, whole_of(plan.levels[-1][-1]).job.cell
    x, shared = _enter(plan, stack, request, conversion)
    outputs: Sequence[Any] = ()
    finals: list[Sequence[Tensor]] = []  # of each job
    for level, launches in enumerate(plan.levels, 1):
        is_top = level == len(plan.levels)
        if level > 1:
            x = _from_below(outputs[0], stack, whole_of(launches[0]).job.cell, precision, conversion)
        for direction, launch in enumerate(launches):
            job, results = whole_of(launch).job, run_level(launch, stack, shared, x)
            if conversion is not None:
                results = conversion.leave(job.cell, results, len(job.reverse), is_top)
            own, states = results[: len(job.wanted)], batch.from_slots(results[len(job.wanted) :])
            if job.cell.has_axes:
                own = _shaped_outputs(job.cell, own, len(job.reverse))
                states = [state.unflatten(-1, shape) for state, shape in zip(states, job.cell.signature.state_shapes)]
            outputs = [a if a is None else torch.cat((a, b), -1) for a, b in zip(outputs, own)] if direction else own
            finals.append(states)

    def result(value: Tensor, form: Form, dtype: torch.dtype) -> Tensor:
        return indices.as_result(value if conversion is None else conversion.cropped(value, form), form, dtype)

    def output(place: int) -> Any:
        return batch.from_rows(
            result(outputs[place], top.compiled.output_forms[place], precision.of_output(top, place))
        )

    last = [
        result(parts[0], form, precision.parameters)
        if len(parts) == 1
        else joined([result(part, form, precision.parameters) for part in parts])
        for parts, form in zip(zip(*finals), top.compiled.state_forms)
    ]
    both = output(0), last[0] if len(last) == 1 else tuple(last)
    if not request.collect:
        return both
    return *both, {name: output(top.compiled.collectable[name]) for name in request.collect}


def _enter(plan: CallPlan, stack: Stack, request: Request, conversion: Conversion | None) -> tuple[Tensor, Shared]:
    """The caller's tensors as rows. Their values are checked here, and all else about them by the plan."""
    batch, cells, exact = plan.batch, stack.cells, plan.precision.exact
    layout, supplied = _layout(batch, stack, request), batch.supplied
    x = batch.to_rows(flat(batch.unwrap("x", request.x), len(batch.leading["Input"][0])))
    further = _further_rows(cells[0], batch, request, exact) if request.inputs else ()
    initial = None if request.state is None else state_rows(request.state, cells, batch)
    reset_states = None if request.reset_state is None else state_rows(request.reset_state, cells, batch)
    if conversion is not None:
        (x, *further), (initial, reset_states) = conversion.enter(
            batch, layout, exact, (x, *further), (initial, reset_states)
        )
    extents = () if conversion is None else conversion.extents

    if initial is None and cells[0].compiled.learned_states and isinstance(layout, Steps):  # a tree has no start
        initial = initial_states(stack, batch, exact)
    if request.reset is not None:
        assert isinstance(layout, Steps)
        at_start, later = split_resets(layout, batch.by_step(checks.as_flags("reset", request.reset, batch.device)))
        reset_states = reset_states or initial_states(stack, batch, exact)
        pairs = zip(reset_states, initial or initial_states(stack, batch, exact))
        initial = [[torch.where(at_start, *pair) for pair in zip(*level)] for level in pairs]
        supplied = {} if later is None else {"reset": [as_rows(later, batch.rows_batch_first).unsqueeze(1)]}
        reset_states = None if later is None else reset_states
    if conversion is not None:
        initial, reset_states = conversion.start(initial), conversion.start(reset_states)
        supplied = {**supplied, "length": [extent.counts for extent in extents]}
    skips = request.lengths is not None or request.mask is not None
    return x, Shared(layout if skips else None, further, supplied, extents, initial, reset_states, plan.needs_grad)


def _layout(batch: Batching, stack: Stack, request: Request) -> Any:
    """The batch's, with the steps that `lengths` and `mask` skip."""
    layout: Any = batch.layout
    if request.lengths is not None:
        hint = f". Is batch_first={stack.batch_first} right?"
        hint += "".join([f" Those of {name} go in {name}_lengths." for name in stack.cells[0].compiled.lengths])
        counts = checks.counts("lengths", request.lengths, layout.steps, batch.slots, "x has T={} steps", hint)
        layout = Steps(layout.steps, layout.batch, counts)
    if request.mask is not None:
        layout = with_mask(layout, batch.by_step(checks.as_flags("mask", request.mask, batch.device)))
    return layout


def _further_rows(cell: SizedCell, batch: Batching, request: Request, exact: torch.dtype) -> Sequence[Tensor]:
    rows = []
    for (name, kind, _), form in zip(cell.signature.arguments[1:], cell.compiled.argument_forms[1:]):
        value = batch.unwrap(name, request.inputs[name]) if kind == "Input" else request.inputs[name]
        value = flat(value, len(batch.leading[kind][0]))
        if not form.indices and (kind == "Static" or value.dtype == torch.bool):
            value = value.to(exact)
        rows.append(batch.to_slots(value) if kind == "Static" else batch.to_rows(value))
    return rows


def _from_below(
    output: Tensor, stack: Stack, cell: SizedCell, precision: Precision, conversion: Conversion | None
) -> Tensor:
    """The input of a level above the first."""
    if conversion is not None and cell.compiled.argument_forms[0].indices:
        return conversion.indices_from_below(cell, output, precision.exact)
    x = flat(output, 1)
    return nn.functional.dropout(x, stack.dropout, stack.training) if stack.dropout else x


def _shaped_outputs(cell: SizedCell, outputs: Sequence[Any], directions: int) -> list[Any]:
    """From rows that hold one direction after the other, to shapes with the directions joined on the last axis."""

    def shaped(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
        return torch.unflatten(rows, 1, (directions, *shape)).movedim(1, -2).flatten(-2)

    pairs = zip(outputs, cell.signature.output_shapes)
    return [rows if rows is None or len(shape) == 1 else shaped(rows, shape) for rows, shape in pairs]

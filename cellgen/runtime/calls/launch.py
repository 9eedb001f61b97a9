"""One job of a call: which back end runs it and in what dtypes, and its operands in the kernels' order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import checks, indices
from ..arguments.batching import Batching
from ..arguments.states import States
from ..layouts import Steps, Waves
from ..noise import draw_keys
from ..precision import Precision, check_integers, has_float32_parameter
from ..request import Stack
from ..signature import SizedArgument, SizedCell
from ..torch.positions import Extent, is_readable
from ..uploads import to_device
from .autograd import backend_under_transforms, execute
from .backends import TRITON_OR_TORCH, choose
from .job import Job, Tensors, with_initial_states
from .ordering import as_rows, as_steps, running_steps


class Launch(NamedTuple):
    """The part of a call's plan for the cells from `first` on, one for each of the job's directions."""

    job: Job  # as if no step were skipped
    first: int
    backend: str
    precision: Precision
    working: torch.dtype  # of torch's share of the work
    takes_any_dtype: bool  # see `job.Backend`
    transposes: bool  # the call's rows have the batch first, and the job's cannot
    casts: bool = True  # False if the call is known to have one dtype throughout


class Shared(NamedTuple):
    """What all jobs of a call share."""

    layout: Steps | Waves | None  # None if it is that of the plan
    further: Sequence[Tensor]  # the cell's arguments after the first, as rows
    supplied: Mapping[str, Sequence[Tensor]]  # row inputs that come from the layer, by source and position
    extents: Sequence[Extent]  # for each of the cell's lengths
    initial: States | None
    reset_states: States | None
    needs_grad: bool | None  # see `CallPlan`


def plan_launch(
    stack: Stack, batch: Batching, precision: Precision, first: int, reverse: tuple[bool, ...], wanted: tuple[bool, ...]
) -> Launch:
    key, asked = stack.cells[first].key, backend_under_transforms(stack.backend)
    backend = choose(key, asked, stack.schedule, batch.device.type, precision.products)
    return launch_on(backend, stack, batch, precision, first, reverse, wanted)


def launch_on(
    backend: str,
    stack: Stack,
    batch: Batching,
    precision: Precision,
    first: int,
    reverse: tuple[bool, ...],
    wanted: tuple[bool, ...],
) -> Launch:
    """It does not load the back end's kernels."""
    cell, device, parameters = stack.cells[first], batch.device, stack.parameters[first : first + len(reverse)]
    for values in parameters:
        checks.parameters(cell.signature.parameters, values, device)
    on_triton = backend in ("triton", TRITON_OR_TORCH)
    dtype = precision.products if on_triton else precision.exact
    mixed = on_triton and precision.mixed and dtype != precision.exact
    # Torch's share of the work is exact too, unless that would only widen weights to narrow them again.
    is_narrow = on_triton and not cell.prepares_exactly and not (mixed and has_float32_parameter(parameters))
    finals = precision.parameters if on_triton and not cell.index_states else precision.exact
    rounds = backend == "cpu" and precision.products == torch.bfloat16
    job = Job(
        cell, batch.layout, batch.rows, batch.edges, reverse, dtype, device, wanted, stack.schedule, finals, rounds
    )
    job = job._replace(batch_first=batch.rows_batch_first and not on_triton)
    if mixed:
        exact_outputs = enumerate(cell.signature.exact_outputs)
        wide = tuple([exact or precision.of_output(cell, place) != dtype for place, exact in exact_outputs])
        job = job._replace(mixed=True, wide_outputs=wide)
    working = precision.parameters if is_narrow else precision.exact
    return Launch(job, first, backend, precision, working, on_triton, batch.rows_batch_first and on_triton)


def run_launch(launch: Launch, stack: Stack, shared: Shared, x: Tensor) -> Sequence[Any]:
    """The job's outputs as rows, None where not wanted, and then its final states."""
    job, first, backend, precision, working, takes_any_dtype, transposes, casts = launch
    layout, further, supplied, extents, initial, reset_states, needs_grad = shared
    job = job if layout is None else job._replace(layout=layout)
    cell, layout, members = job.cell, job.layout, range(first, first + len(job.reverse))
    if stack.execute is not None and stack.onnx_level is not None and not supplied:
        results = stack.onnx_level(job, [stack.parameters[at] for at in members], initial and initial[first:], x)
        if results is not None:
            return results
    arguments, any_runs, batch = (x, *further), None, layout.batch if isinstance(layout, Steps) else 0
    if (cell.has_statics or extents) and isinstance(layout, Steps):
        arguments, extents, any_runs = _without_idle_statics(cell.signature.arguments, arguments, extents, layout)

    operands: list[Any] = []
    for member in members:
        values = stack.parameters[member]
        if casts:
            values = [value if value.dtype == working else value.to(working) for value in values]
        if any_runs is not None:  # if no sequence runs, its made-up statics must not give the parameters NaN
            values = [torch.where(any_runs, value, value.detach()) for value in values]
        keys = _random_keys(job, batch, precision.exact) if stack.draws and cell.compiled.random_spaces else {}
        weights, statics = cell.prepare(
            cell.dims, values, arguments, keys, batch, stack.training, working, job.device, extents
        )
        sources: dict[str, Any] = {"argument": arguments, "static": statics, **supplied}
        if keys:
            sources["keys"] = keys.get("node"), keys.get("edge")
        if reset_states is not None:
            sources["reset_state"] = reset_states[member]
        rows = [sources[source][position] if source in sources else None for source, position in cell.input_places]
        if transposes:
            pairs = zip(rows, cell.signature.inputs)
            rows = [one if spec.by_sequence else _transposed(one, layout, True) for one, spec in pairs]
        states = [None] * len(cell.states) if initial is None else initial[member]
        operands += _in_jobs_dtypes(launch, weights, rows, states) if casts or supplied else (*weights, *rows, *states)

    given = with_initial_states(job, operands) if initial is None and not takes_any_dtype else operands
    results = execute(job, backend, given, needs_grad) if stack.execute is None else stack.execute(job, given)
    check_reports(cell, results)
    if transposes:
        return [*[_transposed(rows, layout, False) for rows in results[: len(job.wanted)]], *results[len(job.wanted) :]]
    return results


def _transposed(rows: Tensor | None, layout: Any, batch_first: bool) -> Tensor | None:
    return None if rows is None else as_rows(as_steps(rows, layout, batch_first), not batch_first)


def check_reports(cell: SizedCell, outputs: Sequence[Any]) -> None:
    """Raises if the cell reports an integer that is too large, or an index that is out of range."""
    if cell.largest_integer is not None:
        check_integers(cell, outputs[cell.largest_integer])
    for place, line in cell.index_checks.items():
        indices.check_computed(outputs[place], line)


def _in_jobs_dtypes(launch: Launch, weights: Sequence[Tensor], rows: Tensors, states: Tensors) -> list[Tensor | None]:
    job, exact = launch.job, launch.precision.exact
    is_exact = [spec.exact or (job.mixed and spec.source == "argument") for spec in job.cell.signature.inputs]
    dtypes = [
        *[job.dtype] * len(weights),
        *[exact if flag else job.dtype for flag in is_exact],
        *[job.dtype] * len(states),
    ]
    return [
        one
        if one is None or one.dtype == dtype or (launch.takes_any_dtype and one.dtype.is_floating_point)
        else one.to(dtype)
        for one, dtype in zip((*weights, *rows, *states), dtypes)
    ]


def _random_keys(job: Job, batch: int, dtype: torch.dtype) -> dict[str, Tensor]:
    rows = {"param": 1, "sequence": batch, "node": job.rows, "edge": job.edges}
    return {space: draw_keys(rows[space], job.device, dtype) for space in job.cell.compiled.random_spaces}


def _without_idle_statics(
    specs: Sequence[SizedArgument], values: Sequence[Tensor], extents: Sequence[Extent], layout: Steps
) -> tuple[tuple[Tensor, ...], Sequence[Extent], Tensor | None]:
    """A sequence with no step borrows those of one that runs. NaN in its own would reach the weights' gradients.

    Last comes whether any sequence runs, or None if that is known to be so.
    """
    if (layout.lengths is None and layout.mask is None) or not (layout.batch and layout.steps):
        return tuple(values), extents, None
    runs = running_steps(layout).any(0)[:, None]
    if is_readable(runs) and runs.all():  # which spares a copy of each
        return tuple(values), extents, None
    has_lender = is_readable(runs) and bool(runs.any())
    runs = to_device(runs, values[0].device)
    lender, any_runs = runs.to(torch.uint8).argmax(0), runs.any()

    def borrowed(static: Tensor) -> Tensor:
        return torch.where(runs, static, torch.where(any_runs, static.detach().index_select(0, lender), 1))

    # An idle sequence takes the lender's counts too, so that it does not read the lender's padding.
    counts = [extent.counts if extent.mask is None else borrowed(extent.counts) for extent in extents]
    lent = [
        old if old.mask is None else Extent.of(new, old.mask.shape[1], new.dtype, new.device)
        for old, new in zip(extents, counts)
    ]
    given = tuple(borrowed(value) if spec.kind == "Static" else value for spec, value in zip(specs, values))
    return given, lent, None if has_lender else any_runs

"""Runs a linear cell as the parts that the compiler split it into. Each part is a cell, and so is one more launch.

Torch regroups the rows between them, under autograd. `passes/linear/parts.py` lists the parts and their names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments.batching import Batching, Rows
from ..internals import is_static
from ..layouts import Steps
from ..precision import PLAIN, Precision
from ..request import Stack
from ..signature import OUTPUT, LinearForm, SizedCell, load_part
from ..uploads import to_device
from .autograd import backend_under_transforms
from .backends import preferred
from .chunk_checks import check_products, check_starts
from .chunking import check_chunked, steps_of_chunk
from .job import output_dtypes
from .launch import Launch, Shared, check_reports, launch_on, plan_launch, run_launch
from .ordering import as_rows, as_steps, packed_positions, running_steps

Values = dict[str, Tensor]


class Parts(NamedTuple):
    """The plan of one direction of a level."""

    whole: Launch  # as if it ran step by step, which says what to return
    form: LinearForm
    steps: int  # of a chunk
    launches: Mapping[str, Launch | Parts]
    batch_first: bool  # the order of the rows


def plan_level(
    stack: Stack, batch: Batching, precision: Precision, first: int, reverse: tuple[bool, ...], wanted: tuple[bool, ...]
) -> list[Launch | Parts]:
    """For the cells from `first` on, one for each direction. They share a launch if they are one cell's steps."""
    cell, layout = stack.cells[first], batch.layout
    steps = 0
    if type(layout) is Steps and stack.execute is None and batch.can_chunk:
        backend = preferred(backend_under_transforms(stack.backend), batch.device.type)
        steps = steps_of_chunk(cell, stack.chunked, layout, backend, _results(cell, wanted)[1:])
    elif stack.chunked:
        check_chunked(cell)
    # Imported modules may differ between the directions.
    if len(reverse) > 1 and (steps or cell is not stack.cells[first + 1]):
        return [plan_level(stack, batch, precision, first + at, (reverse[at],), wanted)[0] for at in (0, 1)]
    if not steps:
        return [plan_launch(stack, batch, precision, first, reverse, wanted)]
    return [_plan_parts(stack, batch, launch_on(backend, stack, batch, precision, first, reverse, wanted), steps)]


def can_keep_order(stack: Stack, batch: Batching) -> bool:
    """Whether rows with the batch first save a copy. Triton's kernels cannot take them, but chunks regroup anyway."""
    cell, layout = stack.cells[0], batch.layout
    draws = stack.dropout or [one for one in stack.cells if one.compiled.random_spaces]  # which go by the row
    if not stack.batch_first or draws or cell.converts or stack.execute is not None or type(layout) is not Steps:
        return False
    backend = preferred(backend_under_transforms(stack.backend), batch.device.type)
    return backend != "triton" or steps_of_chunk(cell, stack.chunked, layout, backend, ()) > 0


def whole_of(planned: Launch | Parts) -> Launch:
    return planned.whole if isinstance(planned, Parts) else planned


def _results(cell: SizedCell, wanted: Sequence[bool]) -> list[str]:
    """A name for each output that is wanted."""
    names = {place: name for name, place in cell.compiled.collectable.items()} | {0: OUTPUT}
    return [names[place] for place, want in enumerate(wanted) if want]


def _plan_parts(stack: Stack, batch: Batching, whole: Launch, steps: int) -> Parts:
    job, layout, form = whole.job, whole.job.layout, check_chunked(whole.job.cell)
    assert isinstance(layout, Steps)
    chunks, launches = (layout.steps + steps - 1) // steps, {}
    resets = batch.resets and not (type(layout.steps) is int and layout.steps == 1)  # as in `split_resets`
    # The gains within a block may be large and nearly cancel, as a filter's do with poles near 1.
    widens = form.block > 1 and whole.precision.exact == torch.float32 and job.device.type != "mps"
    variants = {"chunk": f"chunk_{steps}{'_resets' * resets}", "summary": "summary" + "_wide" * widens}
    names = [variants.get(part, part) for part in form.parts]
    for name in names:
        load_part(job.cell.key, name)
    cells = [job.cell.parts[name] for name in names]
    handed_on = [argument.name for cell in cells for argument in cell.signature.arguments]
    results = [form.results[name] for name in _results(job.cell, job.wanted)]
    # In a loop no value but a product's operand is rounded to 16 bits, so none is between parts.
    precision = whole.precision
    if precision.products != precision.exact:
        precision = precision._replace(output=precision.exact, lowered_output=precision.exact, mixed=True)
    final_dtypes = [dtype for dtype, want in zip(output_dtypes(job), job.wanted) if want]
    narrow = [name for name, dtype in zip(results, final_dtypes) if dtype == job.dtype and name not in handed_on]

    for part, cell in zip(form.parts, cells):
        rows, reverse, may_split = Rows(Steps(chunks, layout.batch), job.device), (False,), False
        rows.rows_batch_first = part == "chunk" and batch.rows_batch_first
        if part in ("summary", "rerun"):
            rows = Rows(Steps(steps, chunks * layout.batch), job.device)
        elif part in ("before", "after"):
            rows, reverse, may_split = batch, job.reverse, not _has_no_state(cell)  # type: ignore[assignment]
            rows = Rows(Steps(1, job.rows), job.device) if _is_rowwise(cell) else rows
        outputs = cell.compiled.collectable
        places = [at for name, at in outputs.items() if part != "summary" and _is_used(name, handed_on + results)]
        wanted = tuple([at == 0 or at in places for at in range(len(cell.signature.outputs))])
        own = _stack_of(stack, whole, cell)._replace(chunked=None if may_split else False)
        is_wide = widens and part in ("summary", "carry")
        launch = plan_level(own, rows, PLAIN[torch.float64] if is_wide else precision, 0, reverse, wanted)[0]
        if isinstance(launch, Launch) and rows is not batch and _is_rowwise(cell) and stack.schedule == "auto":
            launch = launch._replace(job=launch.job._replace(schedule="step"))  # one step needs no persistent kernel
        launches[part] = _with_dtypes(launch, [outputs[name] for name in narrow if name in outputs])
    return Parts(whole, form, steps, launches, batch.rows_batch_first)


def _is_used(name: str, used: Sequence[str]) -> bool:
    """A state's own name stands for its values at all steps, which no part takes."""
    return name.startswith("start of ") or (name in used and name.startswith(("before ", "read ", "rerun ", "after ")))


def _with_dtypes(planned: Launch | Parts, narrow: Sequence[int]) -> Launch | Parts:
    """With exact final states. The outputs at the places `narrow` go to the caller in the job's own dtype."""
    launch = whole_of(planned)
    wide = tuple([is_wide and place not in narrow for place, is_wide in enumerate(launch.job.wide_outputs)])
    launch = launch._replace(job=launch.job._replace(state_dtype=launch.precision.exact, wide_outputs=wide))
    return planned._replace(whole=launch) if isinstance(planned, Parts) else launch


def _has_no_state(cell: SizedCell) -> bool:
    return cell.states[0].name == "no state"


def _is_rowwise(cell: SizedCell) -> bool:
    """Whether every row can be a sequence of its own, so that all run at once."""
    return _has_no_state(cell) and not cell.has_statics and "sequence" not in cell.compiled.random_spaces


def _stack_of(stack: Stack, whole: Launch, cell: SizedCell) -> Stack:
    return stack._replace(cells=[cell], parameters=[stack.parameters[whole.first] if cell.paths else []])


def run_level(planned: Launch | Parts, stack: Stack, shared: Shared, x: Tensor) -> Sequence[Any]:
    """As `run_launch`."""
    if not isinstance(planned, Parts):
        return run_launch(planned, stack, shared, x)
    job, call = planned.whole.job, _Call(planned, stack, shared, x)
    for part in planned.form.parts:
        if part == "chunk":
            call.run_chunks()
        elif part == "rerun":
            call.run_time_as_rows()
        elif part in ("before", "after"):
            call.run_steps(part)
    found = iter([call.values[planned.form.results[name]] for name in _results(job.cell, job.wanted)])
    outputs = [next(found).to(dtype) if want else None for dtype, want in zip(output_dtypes(job), job.wanted)]
    check_reports(job.cell, outputs)
    return [*outputs, *[call.states[state.name].to(job.state_dtype).unsqueeze(0) for state in job.cell.states]]


class _Call:
    """`values` has rows in the caller's order, or one for each sequence. `states` has the initial or the final ones."""

    def __init__(self, plan: Parts, stack: Stack, shared: Shared, x: Tensor) -> None:
        job, first = plan.whole.job, plan.whole.first
        self.plan, self.stack, self.shared, self.device = plan, stack, shared, job.device
        self.exact, names = plan.whole.precision.exact, [state.name for state in job.cell.states]
        layout: Any = shared.layout or job.layout
        self.layout: Steps = layout
        self.values: Values = dict(zip([one.name for one in job.cell.signature.arguments], (x, *shared.further)))
        starts = shared.initial[first] if shared.initial else self._initial_states(job.cell, self.layout.batch)
        self.states: Values = dict(zip(names, starts))
        self.reset_states: Values = dict(zip(names, shared.reset_states[first])) if shared.reset_states else {}
        self.chunks = (self.layout.steps + plan.steps - 1) // plan.steps
        self.padding = self.chunks * plan.steps - self.layout.steps
        self.pads = not is_static(self.padding) or self.padding > 0
        self.skips = self.layout.lengths is not None or self.layout.mask is not None
        self.running = running_steps(self.layout, job.device).unsqueeze(-1)
        self.positions = None
        if self.layout.batch_sizes is not None:
            self.positions = to_device(packed_positions(self.layout, job.rows), job.device)

    def run_steps(self, part: str) -> None:
        """Runs `before` or `after` on the caller's rows."""
        cell, layout, given = self._cell(part), self.shared.layout, self.values
        if _is_rowwise(cell):
            layout = Steps(1, self.plan.whole.job.rows, mask=self._as_rows(self.running).T) if self.skips else None
        if _has_no_state(cell):
            outputs = self._launch(part, given, None, layout)[0]
        else:
            resets = self.shared.supplied.get("reset")
            outputs, finals = self._launch(part, given, self.states, layout, resets, self.reset_states)
            self.states.update(finals)
        self.values.update(outputs)

    def run_chunks(self) -> None:
        cell, steps, batch_first = self._cell("chunk"), self.plan.steps, self.plan.batch_first
        whole = Steps(self.chunks, self.layout.batch)
        given = {"is running": self._regrouped(self.running.to(self.exact), 1)}
        if "reset" in self.shared.supplied:
            cuts = self._by_step(self.shared.supplied["reset"][0]) & self.running
            given["is cut"] = self._regrouped(cuts.to(self.exact), 1)
            given["reset state"] = self.reset_states[cell.states[0].name]
        for name, _, _ in cell.signature.arguments:
            if name not in given:
                by_step = self._by_step(self.values[name])
                given[name] = self._regrouped(torch.where(self.running, by_step, 0) if self.skips else by_step, 1)
        layout = None
        if self.device.type == "cpu" and (self.skips or self.positions is not None):  # a GPU would run them anyway
            layout = whole._replace(mask=as_steps(given["is running"].any(1), whole, batch_first).contiguous())
        outputs, finals = self._launch("chunk", given, self.states, layout)
        start = self.states[cell.states[0].name].to(self.exact)
        check_products(self.plan.form, given, start, [*outputs.values(), *finals.values()], steps, batch_first)
        for name, rows in outputs.items():
            by_step = self._in_callers_order(
                as_steps(rows.view(len(rows), steps, -1), whole, batch_first).transpose(1, 2)
            )
            self.values[name] = self._as_rows(torch.where(self.running, by_step, 0) if self.skips else by_step)
        self.states.update(finals)

    def run_time_as_rows(self) -> None:
        batch, steps, chunks = self.layout.batch, self.plan.steps, self.chunks
        given = {
            name: self.values[name].repeat(chunks, 1)
            if kind == "Static"
            else self._regrouped(self._by_step(self.values[name]), 0)
            for name, kind, _ in self._cell("rerun").signature.arguments
        }
        layout, resets, reset_states = None, self.shared.supplied.get("reset"), {}
        if self.pads and self.device.type == "cpu" and not (self.skips or self.positions is not None):
            left = (self.layout.steps - steps * torch.arange(chunks, device="cpu")).clamp(max=steps)
            layout = Steps(steps, chunks * batch, left.repeat_interleave(batch))  # which C runs faster than a mask
        elif self.skips or self.pads or self.positions is not None:
            layout = Steps(steps, chunks * batch, mask=self._regrouped(self.running, 0).view(steps, chunks * batch))
        if resets is not None:
            resets = [self._regrouped(self._by_step(resets[0]), 0)]
            reset_states = {name: state.repeat(chunks, 1) for name, state in self.reset_states.items()}

        cell = self._cell("summary")
        starts = dict(zip([state.name for state in cell.states], self._initial_states(cell, chunks * batch)))
        sums = self._launch("summary", given, starts, layout, resets, reset_states)[1]
        carried = self._launch("carry", sums, self.states)[0]
        starts = {name: carried[f"start of {name}"].to(self.exact) for name, _, _ in self._cell("rerun").states}
        outputs, finals = self._launch("rerun", given, starts, layout, resets, reset_states)
        is_wide = whole_of(self.plan.launches["carry"]).precision.exact != self.exact
        check_starts(list(starts.values()), list(finals.values()), batch, is_wide)
        for name, rows in outputs.items():
            self.values[name] = self._as_rows(
                self._in_callers_order(rows.view(steps, chunks, batch, -1).transpose(0, 1))
            )
        self.states.update({name: final[-batch:] for name, final in finals.items()})

    def _cell(self, part: str) -> SizedCell:
        return whole_of(self.plan.launches[part]).job.cell

    def _launch(
        self,
        part: str,
        values: Values,
        states: Values | None,
        layout: Any = None,
        resets: Sequence[Tensor] | None = None,
        reset_states: Mapping[str, Tensor] | None = None,
    ) -> tuple[Values, Values]:
        """What the part emits, and its final states. A state that `reset_states` lacks is reset to 0."""
        planned, cell = self.plan.launches[part], self._cell(part)
        stack, dtype = _stack_of(self.stack, self.plan.whole, cell), whole_of(planned).precision.exact

        def widened(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [one.to(dtype) if dtype != self.exact and one.is_floating_point() else one for one in tensors]

        x, *further = widened([values[argument.name] for argument in cell.signature.arguments])
        names = [state.name for state in cell.states]
        initial = None if states is None else [widened([states[name] for name in names])]
        after_reset = None
        if resets is not None and states is not None and reset_states is not None:
            found = [reset_states[n] if n in reset_states else torch.zeros_like(states[n]) for n in names]
            after_reset = [widened(found)]
        supplied = {} if resets is None else {"reset": resets}
        shared = Shared(layout, further, supplied, (), initial, after_reset, self.shared.needs_grad)
        results = run_level(planned, stack._replace(parameters=[widened(stack.parameters[0])]), shared, x)
        places = [(name, at) for name, at in cell.compiled.collectable.items() if name not in names]
        finals = results[len(cell.signature.outputs) :]
        outputs = {name: results[at] for name, at in places if results[at] is not None}
        return outputs, {name: final.squeeze(0) for name, final in zip(names, finals)}

    def _initial_states(self, cell: SizedCell, batch: int) -> list[Tensor]:
        """Of a cell whose parameters play no part in them."""
        rows = [None] * len(cell.states)
        if cell.compiled.learned_states:
            rows = cell.initial_states(cell.dims, (), self.exact, self.device)
        return [
            (torch.full((), initial, dtype=self.exact, device=self.device) if row is None else row).expand(batch, width)
            for (_, width, initial), row in zip(cell.states, rows)
        ]

    def _by_step(self, rows: Tensor) -> Tensor:
        """The caller's rows as `[T, B, width]`."""
        steps, batch = self.layout[:2]
        if self.positions is not None:
            rows = rows.new_zeros(steps * batch, rows.shape[1]).index_copy(0, self.positions, rows)
        return as_steps(rows, self.layout, self.plan.batch_first)

    def _as_rows(self, by_step: Tensor) -> Tensor:
        rows = as_rows(by_step, self.plan.batch_first).contiguous()
        return rows if self.positions is None else rows.index_select(0, self.positions)

    def _regrouped(self, by_step: Tensor, axis: int) -> Tensor:
        """Rows in running order. With `axis` 1, a row holds a chunk; with 0, each chunk is a sequence."""
        if self.plan.whole.job.reverse[0]:
            by_step = by_step.flip(0)
        if self.pads:
            by_step = torch.nn.functional.pad(by_step, (0, 0, 0, 0, 0, self.padding))
        chunks = torch.unflatten(by_step, 0, (self.chunks, self.plan.steps)).transpose(axis, axis + 1)
        chunks = chunks.transpose(0, 1) if axis and self.plan.batch_first else chunks
        return chunks.contiguous().view(-1, by_step.shape[2] * (self.plan.steps if axis else 1))

    def _in_callers_order(self, chunks: Tensor) -> Tensor:
        """From `[chunks, steps, B, width]` in running order to `[T, B, width]`."""
        by_step = chunks.movedim(2, 0).flatten(1, 2).movedim(0, 1) if self.plan.batch_first else chunks.flatten(0, 1)
        by_step = by_step[: self.layout.steps] if self.pads else by_step
        return by_step.flip(0) if self.plan.whole.job.reverse[0] else by_step

"""Runs a stretch of like steps in the kernels, and leaves their results where the loop would have."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime.internals import is_compiling
from ..capture.effects import Stopped, Watch
from ..capture.isolation import isolated
from ..capture.replay import TapeCall, decode
from ..capture.snapshots import undo
from ..capture.steadiness import Unsteady
from ..capture.step_trace import BackwardTraces, Convention, Role, StepTrace, as_argument
from ..capture.structures import flatten
from ..internals import storage_of
from ..scan.backward_guard import drop_zero_gradients
from ..scan.exporting import check_mode
from ..scan.kernels import check_usable, run_fused
from ..scan.loop import ScanLoop
from ..specialize.fused import StepPlan
from ..specialize.plan_cache import find_plan
from .batch_axes import Guesses, guess_batches
from .layout import Layout, as_written, rearranged, with_rows
from .numbers import as_range
from .rehearsal import AsWritten, Given, Learned, Rehearsal
from .roles import Roles
from .totals import Totals
from .windows import Window

STATE = "the state"  # the name under which a `scan` holds it
_MOST_LAYOUTS = 256
_MOST_COPIES = 16  # each row gets a copy of what all share, which may multiply the step's numbers by this at most
_layouts: collections.OrderedDict[Hashable, list[Layout]] = collections.OrderedDict()  # to try, by tape


class Flags(NamedTuple):
    """The `lengths`, `mask` and `reset` of a `scan`, as `[T, B]` in the order of the steps."""

    running: Tensor | None
    reset: Tensor | None
    init: Sequence[Any]  # the leaves of the state, which a reset puts back
    batch: int


class Results(NamedTuple):
    steps: int
    outputs: list[Tensor]  # each with time first, in the order of the steps
    states: list[Tensor]
    totals: dict[int, list[Tensor]]  # by the id of each output that torch computes, its items
    constant_steps: list[list[int]]  # for each output, the steps at which it requires no gradient, if it does at others


class Stretch:
    """A rehearsed step with its compiled plan. `joins_rows` lets a step that seems to have a batch be one sequence."""

    def __init__(self, roles: Roles, settings: dict[str, Any], joins_rows: bool, flags: Flags | None = None) -> None:
        self.roles, self._settings, self._flags = roles, settings, flags
        rehearsal = roles.rehearsal
        for pieces, stack in rehearsal.stacked if roles.kept or rehearsal.conditions else ():
            first = next(one.positions.now for one in rehearsal.windows.windows if one.source is stack)
            drop_zero_gradients(stack, pieces, first)
        slots = tuple(_result_slots(roles))
        tape, refusal = rehearsal.recording.tape, None
        shapes = tuple([tensor.shape for tensor in _stand_ins(roles)])
        key = tape.key(), tuple(tape.sizes), shapes, slots, joins_rows, flags and flags.batch
        if (layouts := _layouts.get(key)) is None:
            layouts = _layouts[key] = self._likely_layouts(joins_rows)
            if len(_layouts) > _MOST_LAYOUTS:
                _layouts.popitem(last=False)
        functions = rehearsal.recording.functions
        for layout in layouts:
            try:
                self._compile(layout)
            except CellError as cause:
                refusal = refusal or cause.args
                rehearsal.recording.tape, rehearsal.recording.functions = tape, functions
            else:
                _layouts[key] = [layout, *[other for other in layouts if other is not layout]]
                return
        raise CellError(*refusal or (_MIXES_ROWS, *rehearsal.body.where))

    @property
    def draws(self) -> bool:
        return any(type(event) is tuple and event[0].draws for event in self._traced.tape.events)

    def run(self, count: int, is_cut: bool = False) -> Results:
        """Computes so many steps, and changes nothing. If it `is_cut`, a like step follows as written."""
        roles, layout, flags = self._inner, self.layout, self._flags
        examples, steps = roles.rehearsal.body.examples, count
        if examples is not None:
            check_mode(self.plan, roles.rehearsal.watch)
            layout = layout._replace(size=examples.attach(self, count, is_cut))
            steps += examples.length - roles.rehearsal.body.steps.length
            _guard_sizes(roles.rehearsal)
        first = next((one for one in roles.inputs if type(one) is Window), None)
        evenly = first and as_range(first.positions.values()[:count])
        reverse = bool(evenly and evenly.step < 0) and (flags is None or flags.reset is None)
        targets = {storage_of(window.source) for window in self.roles.written}
        # Backward reads the kernels' operands, also those that the loop's own backward would have no need of.
        has_backward = torch.is_grad_enabled() and examples is None
        later = [one for one in flatten(roles.rehearsal.body.changed_later)[0] if type(one) is Tensor and has_backward]
        targets |= {storage_of(one) for one in later if one.layout == torch.strided}
        tape = self._traced.tape
        for slot in tape.captured if later else ():
            if storage_of(tape.tensors[slot]) in targets and self._traced.backward is None:
                tape.tensors[slot] = tape.tensors[slot].clone()
        xs = []
        for one, axis in zip(roles.inputs, layout.arguments):
            values = (one.positions if isinstance(one, Window) else one.number).values()[:count]
            x = one.sequence(values[::-1] if reverse else values)
            xs.append(with_rows(x.clone() if has_backward and storage_of(x) in targets else x, axis, layout.size, 1))
        statics = [one.clone() if has_backward else one for one in self.statics]
        states = [s.real.clone() if has_backward else s.real for s in roles.states]
        others = [
            with_rows(one, axis, layout.size) for one, axis in zip((*statics, *states), layout.arguments[len(xs) :])
        ]
        dim = int(bool(xs) and examples is None and layout.size > 1 and xs[0].stride(1) > xs[0].stride(0))
        xs, static = [x.movedim(0, dim) for x in xs], {"tensors": others[: len(statics)]}
        loop = ScanLoop(
            self._convention.roots[-1], others[len(statics) :], xs, static, dim, steps, reverse, layout.size
        )
        if flags is not None:
            step = roles.rehearsal.step
            parts = [None if one is None else one[step : step + count] for one in (flags.running, flags.reset)]
            loop.mask, loop.reset = (
                one if one is None else (one.flip(0) if reverse else one).movedim(0, dim) for one in parts
            )
            loop.init = self._reset_states() if flags.reset is not None else loop.init
        settings = {**self._settings, "batch_first": dim == 1}
        kept, own = self.roles.kept, set(map(id, self.roles.outputs))  # the others feed totals, which may be kept
        listed = [
            at for at, one in enumerate(roles.outputs) if storage_of(one) in kept or (kept and id(one) not in own)
        ]
        last, ys = run_fused(loop, self._convention, self._traced, self.plan, settings, listed)
        outputs = [as_written(y.movedim(dim, 0), axis, 1) for y, axis in zip(ys, layout.results)]
        finals: dict[int, Tensor] = {}
        for state, value, axis in zip(roles.states, last, layout.results[len(ys) :]):
            if id(state.after) not in finals or flags is not None:
                value = value if axis == 0 else as_written(value, axis).clone(memory_format=torch.contiguous_format)
                finals[id(state.after if flags is None else state.before)] = value
        states = [finals[id(state.after if flags is None else state.before)] for state in roles.states]
        outputs = [output.flip(0) if reverse else output for output in outputs]
        constant_steps = dict(zip(map(id, roles.outputs), self._constant_steps([*xs, *others], outputs)))
        totals: dict[int, list[Tensor]] = {}
        if self._totals is not None:
            outputs, states, totals = self._totals.finish(outputs, states, constant_steps)
        return Results(count, outputs, states, totals, [constant_steps[id(one)] for one in self.roles.outputs])

    def _constant_steps(self, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[list[int]]:
        """Follows which states require a gradient, until that stays as it is."""
        tape, found = self._traced.tape, [list[int]() for _ in outputs]
        first, masks = tape.inputs - self._traced.states, self.plan.reaches
        wanted = sum(one.requires_grad << at for at, one in enumerate((*arguments, *tape.captured_tensors())))
        others = wanted & ~((1 << tape.inputs) - (1 << first))
        has_gradients = not is_compiling() and any(output.requires_grad for output in outputs)
        for step in range(len(outputs[0]) if has_gradients else 0):
            after = others | sum(bool(mask & wanted) << first + at for at, mask in enumerate(masks[len(outputs) :]))
            for steps, output, mask in zip(found, outputs, masks):
                if output.requires_grad and not mask & wanted:
                    steps += range(step, len(output) if after == wanted else step + 1)
            if after == wanted:
                break
            wanted = after
        return found

    def _reset_states(self) -> list[Tensor]:
        assert self._flags is not None
        before = next(place.before.leaves for place in self.roles.rehearsal.places if place.change.name == STATE)
        inits = {id(leaf): init for leaf, init in zip(before, self._flags.init)}
        return [
            torch.as_tensor(inits[id(old)], dtype=real.dtype, device=real.device) for real, old, _ in self.roles.states
        ]

    def _likely_layouts(self, joins_rows: bool) -> list[Layout]:
        roles, tape = self.roles, self.roles.rehearsal.recording.tape
        layouts, guesses = _layouts_of(roles, [call for call in decode(tape) if type(call) is TapeCall])
        if guesses.has_statistics and self._flags is None and (totals := Totals(roles)).inner is not None:
            layouts += [one._replace(has_totals=True) for one in _layouts_of(totals.inner, totals.others)[0]]
        if joins_rows or not (guesses.batches or guesses.has_statistics):
            shared = (None,) * len(_stand_ins(roles)), (None,) * (len(roles.outputs) + len(roles.states))
            layouts.append(Layout(*shared, (), 1))
        if (flags := self._flags) is not None:
            first = {0 if flags.batch > 1 else None}
            layouts = [layout for layout in layouts if layout.size == flags.batch and set(layout.results) <= first]
        return layouts

    def _compile(self, layout: Layout) -> None:
        self._totals = Totals(self.roles) if layout.has_totals else None
        roles = self._inner = (self._totals and self._totals.inner) or self.roles
        body, outside = roles.rehearsal.body, _outside_tensors(roles) if layout.statics else []
        counts: tuple[tuple[Role, int], ...]
        counts = ("input", len(roles.inputs)), ("static", len(layout.statics)), ("state", len(roles.states))
        arguments = tuple([(f"{role}{place}", role) for role, count in counts for place in range(count)])
        shared = frozenset(place for place, axis in enumerate(layout.arguments) if axis is None)
        convention = Convention("scan", arguments, _unused, _unused, body.roots, True, shared=shared, where=body.where)
        convention = convention._replace(
            told=roles.rehearsal.recording.tape.asked, is_one_sequence=len(shared) == len(arguments)
        )
        statics = self.statics = [outside[place] for place in layout.statics]

        def rehearser(examples: Sequence[Tensor], detailed: bool, keep: bool) -> StepTrace:
            tensors = [one.clone() if keep else as_argument(one, convention) for one in examples]
            return _repeated(roles, layout, statics, convention, tensors, detailed)

        with isolated():
            traced = _traced(roles, layout, statics, convention)
        examples = traced.tape.tensors[: traced.tape.inputs]
        check_usable(examples, examples[0].device, convention)
        self.plan: StepPlan = find_plan(convention._replace(rehearser=rehearser), traced, examples)
        self.layout, self._convention, self._traced = layout, convention, traced


_MIXES_ROWS = (
    "the step mixes rows of the batch, or they share a large value that changes, and a fused loop sees one sequence at "
    "a time. Work along the features (dim=-1), and do the rest before or after the loop"
)


def _unused(*_: Any) -> Any:
    raise AssertionError("the convention of a loop's body has a rehearser")


def _guard_sizes(rehearsal: Rehearsal) -> None:
    """Runs the step on the exporter's tensors, and undoes it. A branch on the batch size leaves a guard there."""
    body = rehearsal.body
    assert body.examples is not None
    watch = Watch(*body.roots)
    watch.is_in_torch = True  # nothing that works out symbolic sizes is the step's own code
    with isolated(), torch.no_grad(), body.examples.as_symbols() as has_symbols:
        try:
            item = body.steps.item(rehearsal.step)
            with watch:
                if has_symbols:
                    body.function(AsWritten(), item)  # type: ignore[arg-type]
        except (Exception, Stopped) as cause:
            raise CellError(f"the step cannot run with sizes that are free: {cause}", *body.where) from cause
        finally:
            undo(watch.changes())


def _layouts_of(roles: Roles, calls: Sequence[TapeCall]) -> tuple[list[Layout], Guesses]:
    """Those with a batch."""
    tape, slot, count = roles.rehearsal.recording.tape, roles.rehearsal.recording.slot, len(roles.inputs)
    arguments, results = list(map(slot, _stand_ins(roles))), _result_slots(roles)
    outside = list(map(slot, _outside_tensors(roles, as_seen=True)))
    guesses, layouts = guess_batches(tape, calls, arguments, results, len(roles.states), outside), []
    for size, axes in guesses.batches:
        statics = tuple([place for place, one in enumerate(outside) if one in axes and one not in tape.literals])
        order = [*arguments[:count], *[outside[place] for place in statics], *arguments[count:]]
        ends = [*results[: len(roles.outputs)], *arguments[count:]]
        shared = sum(tape.tensors[one].numel() for one in arguments if one not in axes)
        if size * shared <= _MOST_COPIES * sum(tape.tensors[one].numel() for one in arguments) + 1024:
            layouts.append(Layout(tuple(map(axes.get, order)), tuple(map(axes.get, ends)), statics, size))
    return layouts, guesses


def _stand_ins(roles: Roles) -> list[Tensor]:
    return [*[one.tensor for one in roles.inputs], *[state.before for state in roles.states]]


def _result_slots(roles: Roles) -> list[int]:
    return list(map(roles.rehearsal.recording.slot, (*roles.outputs, *[state.after for state in roles.states])))


def _outside_tensors(roles: Roles, as_seen: bool = False) -> list[Tensor]:
    """The tensors from outside, each once. `as_seen` gives the stand-ins of those that had one."""
    recording = roles.rehearsal.recording
    seen = [*[one for one in recording.lent if id(one) in roles.constants], *recording.tape.captured_tensors()]
    found = {id(roles.constants.get(id(one), one)): one for one in seen}
    return [one if as_seen else roles.constants.get(id(one), one) for one in found.values()]


def _traced(roles: Roles, layout: Layout, statics: Sequence[Tensor], convention: Convention) -> StepTrace:
    recording, ends, count = roles.rehearsal.recording, _stand_ins(roles), len(roles.inputs)
    arguments = [*ends[:count], *statics, *ends[count:]]
    recording.returned(results := _result_slots(roles))
    recording.tape, recording.functions = rearranged(recording, arguments, results, layout, roles.constants)
    tape, structure = recording.tape, flatten(roles.outputs)[1]
    backward = BackwardTraces(convention, recording) if recording.functions else None
    shapes = tuple([tuple(tensor.shape) for tensor in tape.tensors[: tape.inputs]])
    watch = roles.rehearsal.watch
    return StepTrace(tape, len(roles.outputs), len(roles.states), shapes, [], watch, structure, None, backward)


def _repeated(
    roles: Roles,
    layout: Layout,
    statics: Sequence[Tensor],
    convention: Convention,
    examples: Sequence[Tensor],
    detailed: bool,
) -> StepTrace:
    """The same rehearsal again, on an import's made-up tensors."""
    earlier, count, size = roles.rehearsal, len(roles.inputs), len(examples[0])
    tensors = [
        as_written(example, axis).clone(memory_format=torch.contiguous_format)
        for example, axis in zip(examples, layout.arguments)
    ]
    places = {id(tensor): place for place, tensor in enumerate(earlier.recording.lent)}
    made_up, ends = tensors[count : count + len(statics)], tensors[:count] + tensors[count + len(statics) :]
    stand_ins = {places[id(old)]: new for old, new in zip(_stand_ins(roles), ends)}
    given = Given(earlier, stand_ins, dict(zip(map(id, statics), made_up)), (layout.size, size))
    rehearsal = Rehearsal(earlier.body, earlier.step, earlier.clock.steps, earlier.is_exact, given, detailed)
    rehearsal.run()
    try:
        again = Totals(Roles(rehearsal)).inner if layout.has_totals else Roles(rehearsal)
    except Learned:
        again = None
    if (
        again is None
        or len(again.outputs) != len(roles.outputs)
        or list(map(id, _stand_ins(again))) != list(map(id, ends))
    ):
        raise Unsteady("the step does something else on a batch of another size", *earlier.body.where)
    for tensor in made_up:
        again.constants.pop(id(tensor), None)
    try:
        return _traced(again, layout._replace(size=size), made_up, convention)
    except IndexError:
        raise Unsteady("the step gives other shapes on a batch of another size", *earlier.body.where) from None

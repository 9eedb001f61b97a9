"""Peels the first steps off a loop: runs and traces them in plain torch, until one is steady."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import CellError
from ..capture.generators import Draws
from ..capture.isolation import isolated
from ..capture.steadiness import KNOWS_INIT, Unsteady, is_same_step
from ..capture.step_trace import Convention, StepTrace, code_of, definition_of, rehearse, trace_real_step
from ..capture.structures import containers_in, flatten, has_repeats
from .loop import ScanLoop

# The first step may fill a cache, and only the second may show how the step treats a state that has a gradient.
MOST_STEPS = 3

# Steps that needed two traces at their last call, or copies of their arguments. One rehearsal does as well, sooner.
_rehearsed: weakref.WeakSet[Any] = weakref.WeakSet()


class Steady(NamedTuple):
    traced: StepTrace
    convention: Convention
    examples: list[Tensor]
    state: Any  # as the step returned it
    lasting: set[int]  # the ids of the lists and dicts that outlive a step


class _PeeledStep(NamedTuple):
    traced: StepTrace | None  # None if the step changed its arguments, so that it cannot be computed again
    state: Any  # before the step
    draws: int  # how many draws were pending before the step


class Peeling:
    """The peeled steps are real. Those that the fused loop can compute again are dropped, to save joining ys."""

    def __init__(self, loop: ScanLoop, convention_of: Callable[[ScanLoop], Convention]) -> None:
        self._loop, self._convention_of = loop, convention_of
        self._draws, self._steps = Draws(), list[_PeeledStep]()
        self._calls: Any = ()  # what remains to be done with the last step's result
        self._dropped: int | None = None  # the first draw of the steps that are dropped

    def find(self) -> Steady | None:
        """Traces steps until one is steady. None if the loop has a single step, which then need not be steady."""
        while True:
            try:
                return self._next()
            except Unsteady:
                self.keep()
                if self._loop.steps == 1:
                    return None
                if len(self._steps) >= min(MOST_STEPS, self._loop.steps):
                    raise

    def keep(self) -> None:
        """Makes the loop take the last peeled step's result, so that it goes on after that step."""
        for _ in self._calls:
            pass

    def give_up(self) -> None:
        self.keep()
        self._draws.commit()

    def rest(self) -> ScanLoop:
        """The loop for the kernels: it starts at the earliest peeled step from which all are like the steady one."""
        last, start = self._steps[-1].traced, len(self._steps)
        while last and start and (traced := self._steps[start - 1].traced):
            if traced is not last and not is_same_step(traced.tape, last.tape):
                break
            start -= 1
        if start == len(self._steps):
            self.keep()
            return self._loop.at(start, self._loop.state)
        self._dropped = self._steps[start].draws
        return self._loop.at(start, self._steps[start].state)

    def commit_kept_draws(self) -> None:
        self._draws.commit(self._dropped)

    def _next(self) -> Steady:
        loop, code = self._loop, code_of(self._loop.step)
        may_rehearse = code is not None and not self._steps and _has_no_lasting_containers(loop)
        if may_rehearse and code in _rehearsed:
            inputs = [*[x.select(loop.dim, loop.time()) for x in loop.xs], *loop.statics, *flatten(loop.state)[0]]
            if steady := _rehearsed_step(self._convention_of(loop), inputs):
                self._steps.append(_PeeledStep(steady.traced, loop.state, 0))
                return steady
            _rehearsed.discard(code)
            may_rehearse = False
        self._find_shared()
        convention, before, draws = self._convention_of(loop), loop.state, len(self._draws.pending)
        state, x, static = next(calls := loop.calls(1))
        states, containers = flatten(state), set(map(id, containers_in(state)))
        inputs = [*flatten(x)[0], *flatten(static)[0], *states[0]]
        with isolated(is_real=True):
            real = trace_real_step(convention, lambda: loop.step(state, x, **static), inputs, [static], self._draws)
        loop.result, self._calls, traced = real.result, calls, real.traced
        after = flatten(state)
        is_intact = after[1] == states[1] and all(one is other for one, other in zip(after[0], states[0]))
        is_repeatable = (
            is_intact and isinstance(traced, StepTrace) and not (traced.tape.written or traced.tape.reshaped)
        )
        self._steps.append(_PeeledStep(traced if is_repeatable else None, before, draws))  # type: ignore[arg-type]
        if isinstance(traced, CellError):
            # A step that makes its own state may do so in ways that later ones have no need of.
            raise Unsteady(*traced.args) if state is None and not isinstance(traced, Unsteady) else traced
        if traced.doubt is not None:
            if traced.doubt.message == KNOWS_INIT and may_rehearse and _stands_for(traced, inputs):
                _rehearsed.add(code)
            raise traced.doubt
        if containers and (has_repeats(containers_in((state, static))) or has_repeats(containers_in(real.result[0]))):
            raise Unsteady("the state holds one list or dict twice. Make one for each place", *convention.definition())
        lasting = containers | traced.watch.objects.keys()
        changed = {id(change.holder) for change in traced.writes}
        if not is_intact:
            changed |= containers | set(map(id, containers_in(real.result[0])))
        if not changed.isdisjoint(map(id, containers_in(real.result[1]))):
            message = "y is a list or a dict that later steps change. Return a new one"
            raise CellError(message, *convention.definition())

        convention = convention._replace(told=traced.tape.asked)
        examples = [_as_given(tensor, shape) for tensor, shape in zip(inputs, traced.shapes)]
        # The tape cannot tell two arguments apart, or a Function has not shown its backward.
        is_partial = len(set(map(id, inputs))) < len(inputs) or (traced.tape.lacks_backward and not traced.tape.asked)
        if is_partial:
            with isolated():
                general = rehearse(convention, examples)
            if general.tape.sketch() != traced.tape.sketch() or _handed_on(general) != _handed_on(traced):
                raise Unsteady("the step treats its first arguments unlike later ones", *convention.definition())
            traced = general
        if may_rehearse and (is_partial or loop.has_flags) and not traced.doubt and _stands_for(traced, inputs):
            _rehearsed.add(code)
        return Steady(traced, convention, examples, real.result[0], lasting)

    def _find_shared(self) -> None:
        loop, before = self._loop, _PeeledStep(None, self._loop.state, len(self._draws.pending))
        if loop.treats_rows_apart(1):
            with isolated(is_real=True):
                loop.update_shared(1)
        if loop.done > len(self._steps):
            self._steps.append(before)
            if not loop.remaining:
                raise Unsteady("the step cannot be tried on copies of its arguments", *definition_of(loop.step))


def _has_no_lasting_containers(loop: ScanLoop) -> bool:
    """With flags, each step gets a copy of the state's."""
    return next(containers_in((*loop.static.values(), None if loop.has_flags else loop.state)), None) is None


def _rehearsed_step(convention: Convention, inputs: list[Tensor]) -> Steady | None:
    """A rehearsal in place of the real first step, or None if the two could differ."""
    results: list[Any] = []

    def run(tensors: Sequence[Tensor]) -> Any:
        results.append(convention.run(tensors))
        return results[0]

    try:
        with isolated():
            traced = rehearse(convention._replace(run=run), inputs)
    except CellError:  # the real step will say why
        return None
    is_steady = traced.doubt is None and _stands_for(traced, inputs)
    is_new = traced.watch.objects.keys().isdisjoint(map(id, containers_in(results[0])))
    is_new = is_new and not has_repeats(containers_in(results[0]))
    return Steady(traced, convention, inputs, None, set()) if is_new and is_steady else None


def _stands_for(traced: StepTrace, inputs: Sequence[Tensor]) -> bool:
    """Whether the step has no way to tell these arguments from copies of them."""
    tape, watch = traced.tape, traced.watch
    if watch.tests_identity or not watch.hashed.isdisjoint(map(id, tape.tensors[: tape.inputs])):
        return False
    if tape.asked or tape.written or tape.reshaped or tape.shares:
        return False
    if any(slot < tape.inputs and not inputs[slot].is_contiguous() for slot in tape.results):
        return False  # `contiguous` hands on the copy itself, where it would copy the argument
    return all(type(tensor) is Tensor and not vars(tensor) for tensor in inputs)


def _handed_on(traced: StepTrace) -> list[bool]:
    """Which results are arguments themselves. After `contiguous`, that depends on their layout."""
    return [slot < traced.tape.inputs for slot in traced.tape.results]


def _as_given(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)

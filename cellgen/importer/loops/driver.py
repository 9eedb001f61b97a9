"""Decides, step by step, whether a loop's next steps run in the kernels or as they are written."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any, NamedTuple

import torch

from ...errors import CellError
from ..capture.isolation import has_saving_hooks, isolated
from ..capture.snapshots import undo
from ..capture.steadiness import Unsteady
from ..capture.step_trace import StepFailed
from ..internals import is_transformed
from ..scan.kernels import must_fuse
from .hazards import check_hazards
from .leftovers import leave, may_spoil_gradients, real_steps
from .numbers import AS_PYTHON, BRANCHES, Guard, Varying
from .rehearsal import Body, Learned, Rehearsal
from .roles import Roles
from .stretch import STATE, Flags, Results, Stretch

MOST_ODD_STEPS = 3  # in a row: the first may make the state, and the second give it a gradient
_MOST_STRETCHES, _MOST_REHEARSALS, _FIRST_BLOCK = 6, 6, 16
_NUMBERS_PER_OPERATION = 4000  # a pass over so many takes about as long as the call of an operation


def fewest_steps(operations: float = math.inf) -> float:
    """How many steps of so many small operations it takes to make up for a rehearsal and a launch.

    Sizes alone decide, never a timing, so that a seed gives the same numbers in every run.
    """
    return 10 + 400 / operations if torch.is_grad_enabled() else 20 + 1300 / operations


class NotOverSteps(Exception):
    """The loop goes over layers, names or the like, or has nothing to do with tensors."""


class Policy(NamedTuple):
    settings: dict[str, Any]  # for the `Stack`
    must_gain: bool = False  # whether steps that are too few to be faster in the kernels run as written
    joins_rows: bool = False  # as for a `Stretch`
    flags: Flags | None = None
    first: int = 0  # so many steps run as written before any is tried


class Driver:
    def __init__(self, body: Body, policy: Policy) -> None:
        self.body, self._policy = body, policy
        self.roles: Roles | None = None  # of the last step that was steady
        self.rehearsal: Rehearsal | None = None  # the last that was tried
        self.fused_steps = 0
        self.has_ended = False  # whether the last step was a fused one
        self.shortest = fewest_steps() if policy.must_gain else 1  # fewer steps than this run as written
        self.doubt: CellError | None = None  # why the last step that was tried could not be fused
        self.written_until = policy.first  # the steps before this one run as written
        self._odd_steps = self._stretches = 0
        self._block: int | None = None  # for a loop that may stop, how many steps the kernels run at once
        self._before: tuple[int, Any] = (-2, None)  # a step that was rehearsed, and the lines that it ran

    def advance(self, step: int) -> int:
        """Runs steps from this one on in the kernels, and returns how many. After 0, the caller runs one as written.

        Raises a `CellError` or `NotOverSteps` if all the remaining steps have to run as written.
        """
        try:
            results = self._results(step)
        except (CellError, NotOverSteps, Warning):
            raise
        except Exception as cause:  # nothing has been changed yet, so the loop can still run as written
            if must_fuse(self._policy.settings) or has_saving_hooks():  # a checkpoint ends its recomputation by raising
                raise
            raise CellError(f"fusing it failed with {type(cause).__name__}: {cause}", *self.body.where) from cause
        if results is None:
            return 0
        assert self.roles is not None
        flags = self._policy.flags
        leave(self.roles, results, flags is not None and flags.running is not None)
        self.fused_steps += results.steps
        return results.steps

    def _results(self, step: int) -> Results | None:
        """Of the steps from this one on that the kernels can run."""
        remaining = self.body.steps.length - step
        if remaining < max(self.shortest, 2 if self.fused_steps else 1):
            self.written_until, self.doubt = step + remaining, None
        if step < self.written_until:
            return None
        if is_transformed():
            raise CellError("a step cannot be recorded under torch.func, dual numbers or jit.trace", *self.body.where)
        try:
            roles = self._rehearse(step, remaining)
            count = self._like_steps(roles, step, remaining)
        except CellError as doubt:
            self._odd_steps += 1
            if self._odd_steps > MOST_ODD_STEPS:
                raise
            self.doubt = type(doubt)(*doubt.args)  # without the frames of its traceback
            return None
        self._odd_steps, self.doubt, cut = 0, None, real_steps(roles) if self._policy.flags is None else 0
        if self._policy.must_gain:
            tape = roles.rehearsal.recording.tape
            numbers = sum(tensor.numel() for tensor in tape.tensors)  # weights too, which each step reads
            self.shortest = fewest_steps(1 + len(tape.events) + numbers / _NUMBERS_PER_OPERATION)
        if count - cut < self.shortest and (self._policy.must_gain or self.fused_steps):
            self.written_until = step + count
            return None
        with contextlib.ExitStack() as stack:
            if self.body.examples is not None:  # an import leaves the example's sizes in the variables that it tries
                stack.enter_context(isolated())
                stack.callback(undo, roles.rehearsal.watch.replaced)
            stretch = Stretch(roles, self._policy.settings, self._policy.joins_rows, self._policy.flags)
        results, end = self._until_stop(stretch, count) if roles.rehearsal.conditions else (None, count)
        stops = results is not None and end < results.steps
        if end <= cut:
            results = None
        elif results is None or results.steps != end - cut:
            results = stretch.run(end - cut, cut > 0)
        if results is not None and stretch.draws and may_spoil_gradients(roles, results):
            self.written_until = step + remaining
            return None
        self.written_until = step + end + stops
        self.has_ended = results is not None and results.steps == remaining
        return results

    def is_steady(self, step: int) -> bool:
        """Whether this step could be fused if it came now. It runs nothing."""
        try:
            roles = self._rehearse(step, 1)
            Stretch(roles, self._policy.settings, self._policy.joins_rows, self._policy.flags)
            self._like_steps(roles, step, 1)
        except (CellError, NotOverSteps):
            return False
        return True

    def _rehearse(self, step: int, remaining: int) -> Roles:
        is_exact = False
        for _ in range(_MOST_REHEARSALS):
            rehearsal = self.rehearsal = Rehearsal(self.body, step, remaining, is_exact)
            try:
                with isolated():
                    try:
                        rehearsal.run()
                    finally:
                        if rehearsal.clock.picks_object:
                            raise NotOverSteps(AS_PYTHON) from None
                    if rehearsal.recording.tape.asked and not is_exact:
                        is_exact = True
                        raise Learned
                    roles, ran = Roles(rehearsal), rehearsal.watch.ran.keys()
                    before, self._before = self._before, (step, ran)
                    check_hazards(roles, is_repeated=before == (step - 1, ran))
            except Learned:
                continue
            if not (roles.states or roles.outputs) or not (roles.states or roles.inputs):
                if roles.count == remaining:
                    raise NotOverSteps("the step has no state and no input that is a tensor")
                raise Unsteady("the step does nothing with tensors", *self.body.where)
            self.roles = roles
            return roles
        raise CellError("the step changes other variables each time that it runs", *self.body.where)

    def _like_steps(self, roles: Roles, step: int, remaining: int) -> int:
        guard = roles.guard
        if guard is not None:
            self._stretches += roles.count > 1
            if self._stretches > _MOST_STRETCHES or _changes(guard) > _MOST_STRETCHES:
                self._odd_steps = MOST_ODD_STEPS
                raise Unsteady(guard.reason, *(guard.where or self.body.where))
        if roles.count < min(2, remaining):
            if guard is None:
                raise StepFailed("raises an error at the next step", *self.body.where)
            raise Unsteady(guard.reason, *(guard.where or self.body.where))
        for guard in roles.rehearsal.clock.guards if step and remaining == 1 else ():  # which no next step can break
            if guard.reason != BRANCHES and _changes(guard) > 1:
                raise Unsteady(guard.reason, *(guard.where or self.body.where))
        if self._policy.flags is not None:
            _check_for_flags(roles)
        return roles.count

    def _until_stop(self, stretch: Stretch, count: int) -> tuple[Results | None, int]:
        """A block of steps, and how many of them come before the first at which a condition holds."""
        conditions = stretch.roles.rehearsal.conditions
        if stretch.draws:
            message = "the loop draws random numbers and may stop early. Run all steps, and mask those after the end"
            raise CellError(message, *self.body.where)
        self._block = 2 * self._block if self._block else _FIRST_BLOCK
        results = stretch.run(min(count, self._block))
        outputs = dict(zip(map(id, stretch.roles.outputs), results.outputs))

        def column(value: Any) -> Any:
            if id(value) in outputs:
                return outputs[id(value)].detach().unbind(0)
            return value.values() if type(value) is Varying else itertools.repeat(value)

        rows = [zip(*map(column, values)) if values else itertools.repeat(()) for _, values in conditions]
        for step, *row in zip(range(results.steps), *rows):
            try:
                if any(condition.function(*values) for condition, values in zip(conditions, row)):
                    return results, step
            except Exception:  # the step raises it, as written
                return results, step
        return results, results.steps


def _changes(guard: Guard) -> int:
    return sum(1 for _ in itertools.groupby(guard.number.values()))


def _check_for_flags(roles: Roles) -> None:
    """A row that sits a step out keeps its state. The plain loop does that for nothing else that the step changes."""
    rehearsal = roles.rehearsal
    own = {id(leaf) for place in rehearsal.places if place.change.name == STATE for leaf in place.before.leaves}
    is_counting = any(new is not old for old, new in roles.updates if id(old) in {*map(id, rehearsal.carried)} - own)
    is_changed = any(id(state.before) not in own or roles.is_changed(state.before) for state in roles.states)
    is_changed = is_changed or bool(roles.written or roles.aliases)
    if is_counting or is_changed or sum(bool(one.added) for one in rehearsal.lists.values()) > 1:
        raise CellError(
            "with lengths, mask or reset, a step may change only its state, and not in place. Carry the rest as "
            "tensors in the state",
            *rehearsal.body.where,
        )

"""Refuses a step that depends on what kernels do not keep: the identity of tensors, and the memory that they share."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from torch import Tensor

from ..capture import steadiness
from ..capture.replay import TapeCall, decode
from ..capture.steadiness import Unsteady
from ..capture.structures import flatten
from ..internals import storage_of
from .roles import OVERLAP, Roles
from .windows import Window


def check_hazards(roles: Roles, is_repeated: bool) -> None:
    """If the step `is_repeated`, the one before ran the same lines."""
    rehearsal, tape, watch = roles.rehearsal, roles.tape, roles.rehearsal.watch
    if tape.reshaped or tape.shares:
        raise roles.refusal(steadiness.BY_LAYOUT)
    if any(vars(t) for state in roles.states for t in state) or any(map(vars, roles.outputs)):
        raise Unsteady("the step keeps attributes on its tensors, and a fused loop would lose them", *roles.where)
    reals = [rehearsal.reals[id(tensor)] for tensor in rehearsal.recording.lent]
    if watch.tests_identity or watch.hashed:
        if rehearsal.stacked:  # the items of a list are objects of their own, for which a window stands
            raise Unsteady(steadiness.IDENTITY, *roles.where)
        others = {*watch.tensors, *map(id, rehearsal.recording.lent)}
        afters = [id(state.after) for state in roles.states]
        olds = [id(one) for one in reals]
        if len({*olds} - others) < len(olds) or len({*afters} - others) < len(afters):
            raise Unsteady(steadiness.IDENTITY, *roles.where)
    if tape.asked:
        if rehearsal.stacked:
            raise Unsteady(steadiness.ASKS, *(steadiness.asking_line(watch) or roles.where))
        pairs = [(state.real, state.after) for state in roles.states]
        pairs += [(real, tensor) for real, tensor in zip(reals, rehearsal.recording.lent)]
        if any(_answers(one) != _answers(other) for one, other in pairs):
            raise Unsteady(steadiness.ASKS, *(steadiness.asking_line(watch) or roles.where))
    kept = {id(one) for place in rehearsal.places for one in place.after.containers}
    if not (is_repeated or roles.mutated <= kept):
        raise Unsteady("the step changes a list or a dict from before the loop, and then replaces it", *roles.where)
    _check_collected(roles, is_repeated)
    _check_writes(roles, is_repeated)


def _check_collected(roles: Roles, is_repeated: bool) -> None:
    """The items of a list stay views where the loop's are, since a later line may change either in place."""
    rehearsal, befores = roles.rehearsal, {storage_of(state.before) for state in roles.states}
    lists = [one.added for one in rehearsal.lists.values() if not roles.is_private(one)]
    for leaf in filter(roles.is_made, flatten((lists, [alias.base for alias in roles.aliases.values()]))[0]):
        outside = set(map(storage_of, (*roles.tape.captured_tensors(), *roles.constants.values())))
        outside |= {storage_of(one) for one in rehearsal.recording.lent if id(one) in roles.constants}
        outside |= set(map(storage_of, rehearsal.windows.copies))
        window = roles.window_of(leaf)
        if window is not None and not window.source.select(window.axis, 0).is_contiguous():  # as its stand-in is
            outside |= {storage_of(made) for _, made in rehearsal.recording.maybe_views}
        if storage_of(leaf) in outside or (window is not None and not window.holds(leaf)):
            raise roles.refusal("the step collects a view of a tensor from outside it. Collect a clone")
        if storage_of(leaf) in befores and window is None and id(leaf) not in roles.aliases and not is_repeated:
            raise Unsteady("the step collects a tensor from before the loop", *roles.where)


def _check_writes(roles: Roles, is_repeated: bool) -> None:
    """A write in place must reach no other tensor, at this step or the next."""
    changed = [state for state in roles.states if roles.is_changed(state.before)]
    if not changed and not roles.written:
        return
    rehearsal = roles.rehearsal
    targets = [*[state.real for state in changed], *[window.source for window in roles.written]]
    if steadiness.is_shared_with_others(targets, (*rehearsal.reals.values(), *roles.tape.tensors), rehearsal.watch):
        raise roles.refusal(steadiness.SHARED)
    kept = [value for condition in rehearsal.conditions for value in condition.values if isinstance(value, Tensor)]
    others = {storage_of(one) for one in (*_outside_reads(roles), *roles.constants.values(), *kept)}
    recalled = {id(one.tensor) for one in rehearsal.windows.windows}
    for window in roles.written:
        if storage_of(window.source) in others:
            raise roles.refusal(OVERLAP)
        # A state that is a view of it keeps its numbers only if the loop never comes back to that place.
        views = [s.real for s in roles.states if storage_of(s.real) == storage_of(window.source)]
        views = [view for view in views if not any(view is s.real and id(s.before) in recalled for s in roles.states)]
        places = set(window.positions.values()[: roles.count])
        if any(_place_of(view, window) in (None, *places) for view in views):
            raise Unsteady(OVERLAP, *roles.where)
    others |= {storage_of(window.source) for window in rehearsal.windows.windows}
    before = collections.Counter(storage_of(state.real) for state in roles.states)
    after = collections.Counter(map(storage_of, (*[state.after for state in roles.states], *roles.outputs)))
    lent = {storage_of(one) for one in (*rehearsal.recording.lent, *roles.tape.captured_tensors())}
    for real, old, new in changed:
        is_alone = before[storage_of(real)] == after[storage_of(new)] == 1 and storage_of(real) not in others
        is_own = new is old or (is_repeated and storage_of(new) not in lent)
        if not (is_alone and is_own) or (real.requires_grad and real.is_leaf and roles.tape.grad):
            raise Unsteady(steadiness.SHARED, *roles.where)


def _outside_reads(roles: Roles) -> Iterator[Tensor]:
    """The tensors from outside that the step computes with. It may also take views of them, to index those."""
    tape, captured = roles.tape, {storage_of(one) for one in roles.tape.captured_tensors()}
    yield from (tensor for tensor, _ in tape.answers)
    yield from (one for one in (*roles.outputs, *[s.after for s in roles.states]) if storage_of(one) in captured)
    targets = [*[one.source for one in roles.written], *[state.real for state in roles.states]]
    for call in () if captured.isdisjoint(map(storage_of, targets)) else decode(tape):
        if type(call) is TapeCall and not call.operator.takes_shape_only:
            made = {storage_of(tape.tensors[slot]) for slot in call.results if slot is not None}
            reads = [tape.tensors[slot] for slot in call.reads()]
            yield from (one for one in reads if storage_of(one) in captured and made != {storage_of(one)})


def _place_of(view: Tensor, window: Window) -> int | None:
    """The position at which `view` is the window's source, if it is at one."""
    source = window.source
    place, rest = divmod(int(view.storage_offset() - source.storage_offset()), source.stride(window.axis) or 1)
    if rest or not 0 <= place < source.shape[window.axis]:
        return None
    there = source.select(window.axis, place)
    return place if (there.shape, there.stride()) == (view.shape, view.stride()) else None


def _answers(tensor: Tensor) -> tuple[bool, bool, bool]:
    return tensor.requires_grad, tensor.is_leaf, tensor.is_contiguous()

"""Leaves in a loop's variables, attributes, lists and tensors what its steps would have left there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments.assertions import is_hidden
from ...runtime.internals import is_compiling
from ..capture.purity import ATOMS
from ..capture.structures import LEAF, containers_in, flatten, refilled, unflatten
from ..internals import storage_of
from ..scan.partial_gradients import GradientGuard, Result
from .aliases import View, delays
from .lists import Block, GrowingList
from .numbers import Varying
from .roles import Roles
from .stretch import Results


def real_steps(roles: Roles) -> int:
    """How many of the last steps must run as written. A value may be handed on through several states."""
    return _needs_real_step(roles) * (1 + max([0, *filter(None, delays(roles.states).values())]))


def _needs_real_step(roles: Roles) -> bool:
    """Whether the last step leaves something that the kernels' results do not give."""
    rehearsal = roles.rehearsal
    if roles.repeats_containers:
        return True
    known = {*[id(state.after) for state in roles.states], *map(id, roles.outputs)}
    lasting = [state.after for state in roles.states if id(state.before) not in map(id, roles.views)]
    shared = {*map(id, containers_in(tuple(growing.added for growing in rehearsal.lists.values())))}
    shared |= {id(one) for place in rehearsal.places for one in (*place.before.containers, *place.after.containers)}
    for change in roles.temporaries:
        for leaf in flatten(change.new)[0]:
            if id(leaf) in known:
                lasting.append(leaf)
            elif type(leaf) not in ATOMS and type(leaf) is not Varying:
                return True
        if any(id(one) in shared or id(one) in rehearsal.watch.objects for one in containers_in(change.new)):
            return True
    # What is a view of another tensor, or is one from outside, has to stay so.
    owners = {storage_of(one): one for one in roles.outputs}
    outside = {storage_of(one) for one in (*roles.views, *roles.constants.values(), *roles.tape.captured_tensors())}
    lent = {storage_of(state.before): state for state in roles.states}
    for tensor in lasting:
        state = lent.get(storage_of(tensor))
        if owners.setdefault(storage_of(tensor), tensor) is not tensor or storage_of(tensor) in outside:
            return True
        if not roles.is_made(tensor) or (state is not None and not state.after is state.before is tensor):
            return True
    return False


def may_spoil_gradients(roles: Roles, results: Results) -> bool:
    """For a step that draws, whose backward can leave out only the last steps, and no item before them."""
    items = [values for one, values in zip(roles.outputs, results.outputs) if storage_of(one) in roles.kept]
    return any(one.requires_grad and not is_hidden(one) and not one.detach().sum().isfinite() for one in items)


def _guarded(roles: Roles, results: Results, guard: GradientGuard | None) -> tuple[Results, dict[int, list[Tensor]]]:
    """`results`, and for each output the items that others get to see: all, the last one or none.

    It writes the states that the loop changes in place.
    """
    lasting = {id(leaf) for change in roles.temporaries for leaf in flatten(change.new)[0]}
    items: dict[int, list[Tensor]] = {}
    for one, values, constant_steps in zip(roles.outputs, results.outputs, results.constant_steps):
        if id(one) in results.totals:  # autograd skips the work of the ones that a loss leaves out
            own = results.totals[id(one)]
            if wanted := own if storage_of(one) in roles.kept else own[-1:] * (id(one) in lasting):
                items[id(one)] = [total.clone() for total in wanted]
        elif storage_of(one) in roles.kept:
            items[id(one)] = Block(values, None, constant_steps).items()
        elif id(one) in lasting:
            items[id(one)] = [(values.detach() if results.steps - 1 in constant_steps else values)[-1].clone()]
    targets = [state.real if state.after is state.before else None for state in roles.states]
    if guard is None:
        states = [value if target is None else target.copy_(value) for target, value in zip(targets, results.states)]
        return results._replace(states=states), items
    slot = roles.rehearsal.recording.slot
    found = [Result(values, slot(one), None) for one, values in zip(roles.outputs, results.outputs)]
    for state, value, target in zip(roles.states, results.states, targets):
        found.append(Result(value, slot(state.after), -1, target=target))
    for one in roles.outputs:
        own = items.get(id(one), [])
        found += [Result(item, slot(one), step) for step, item in enumerate(own, -len(own))]
    distinct = {id(result.tensor): result for result in sorted(found, key=lambda result: result.target is not None)}
    new = dict(zip(distinct, guard.joined(list(distinct.values()))))

    def renewed(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [new[id(tensor)] for tensor in tensors]

    results = results._replace(outputs=renewed(results.outputs), states=renewed(results.states))
    return results, {key: renewed(own) for key, own in items.items()}


def leave(roles: Roles, results: Results, skips: bool) -> None:
    rehearsal, count = roles.rehearsal, results.steps
    guard, slot = None, rehearsal.recording.slot
    if torch.is_grad_enabled() and not (skips or is_compiling()):  # a skip makes a copy of the state
        guard = GradientGuard(rehearsal.recording.tape, [(slot(old), slot(new)) for _, old, new in roles.states])
    results, items = _guarded(roles, results, guard)
    outputs = dict(zip(map(id, roles.outputs), results.outputs))
    for window in roles.written:
        window.write(window.positions.values()[:count], outputs[id(window.tensor)])
    for window in roles.written if guard else ():  # a read after the last write is a use of the whole tensor
        guard.watch(window.source, slot(window.tensor), -1, list(outputs).index(id(window.tensor)))  # type: ignore[union-attr]

    states, lasts = {}, {}  # by the id of the stand-in, and of the step's result
    for (_, old, new), value in zip(roles.states, results.states):
        states[id(old)] = lasts[id(new)] = value

    def last(leaf: Any) -> Any:
        if type(leaf) is Varying:
            return leaf.values()[count - 1]
        if id(leaf) in items:
            lasts.setdefault(id(leaf), items[id(leaf)][-1])
        return leaf.real if type(leaf) is GrowingList else lasts.get(id(leaf), roles.constants.get(id(leaf), leaf))

    for change in roles.temporaries:
        leaves, structure = flatten(change.new)
        change.put(unflatten(list(map(last, leaves)), structure))

    blocks = {key: Block(outputs[key], lasts.get(key), steps) for key, steps in zip(outputs, results.constant_steps)}
    uses = [id(leaf) for growing in rehearsal.lists.values() for leaf in flatten(growing.added)[0]]
    seen = {key: [*own[:-1], lasts.get(key, own[-1])] for key, own in items.items() if len(own) == count}
    column = _Columns(roles, blocks, count, seen, guard).of
    states |= {id(old): column(new)[-1] for _, old, new in roles.states if {id(old), id(new)} & roles.aliases.keys()}
    for growing in rehearsal.lists.values():
        leaves, structure = flatten(growing.added)
        if roles.is_block(growing):
            for leaf in leaves:
                blocks[id(leaf)].is_shared = uses.count(id(leaf)) > 1
            growing.real.append(unflatten([blocks[id(leaf)] for leaf in leaves], structure)[0])
            continue
        if structure.children == (LEAF,):  # type: ignore[union-attr]
            added = list(column(leaves[0]))
        else:
            rows = zip(*map(column, leaves)) if leaves else [()] * count
            added = [item for row in rows for item in unflatten(row, structure)]
        if growing.is_at_front:
            growing.real[:0] = added[::-1]
        else:
            growing.real += added

    for change, before, after in rehearsal.places:
        if change.place[0] in rehearsal.body.temporaries:
            continue
        leaves = [states[id(old)] if id(old) in states else last(new) for old, new in zip(before.leaves, after.leaves)]
        kept = {id(rehearsal.reals[id(old)]) for old, new in zip(before.containers, after.containers) if old is new}
        is_changed = any(old is not new or id(old) in states for old, new in zip(before.leaves, after.leaves))
        if is_changed or len(kept) < len(before.containers):
            change.put(refilled(change.old, unflatten(leaves, after.structure), kept))


class _Columns:
    def __init__(
        self,
        roles: Roles,
        blocks: Mapping[int, Block],
        count: int,
        items: Mapping[int, Any],
        guard: GradientGuard | None,
    ) -> None:
        self._roles, self._blocks, self._count, self._items, self._guard = roles, blocks, count, items, guard
        self._known: dict[int, Sequence[Any]] = {}

    def of(self, leaf: Any) -> Sequence[Any]:
        """What the loop has at each step, where the rehearsal has `leaf`."""
        if id(leaf) not in self._known:
            self._known[id(leaf)] = self._made(leaf)
        return self._known[id(leaf)]

    def _made(self, leaf: Any) -> Sequence[Any]:
        roles, count = self._roles, self._count
        if isinstance(leaf, Tensor) and (window := roles.window_of(leaf)) is not None and window.holds(leaf):
            source = window.source.detach() if leaf.requires_grad < window.tensor.requires_grad else window.source
            return self._watched(leaf, [source.select(window.axis, at) for at in window.positions.values()[:count]])
        if isinstance(alias := roles.aliases.get(id(leaf)), View):
            return self._watched(leaf, [alias.like(leaf, one, leaf.requires_grad) for one in self.of(alias.base)])
        if alias is not None:
            return (alias.firsts if len(alias.firsts) >= count else [*alias.firsts, *self.of(alias.base)])[:count]
        if id(leaf) in self._blocks:
            return self._items.get(id(leaf)) or self._blocks[id(leaf)].items()
        return leaf.values()[:count] if type(leaf) is Varying else [roles.constants.get(id(leaf), leaf)] * count

    def _watched(self, leaf: Tensor, views: list[Tensor]) -> list[Tensor]:
        if self._guard is not None:
            for step, view in enumerate(views, -len(views)):
                self._guard.watch(view, self._roles.rehearsal.recording.slot(leaf), step)
        return views

"""Reads from a rehearsal what is an input, a state and an output, and for how many steps that holds."""

from __future__ import annotations

import builtins
import collections
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import CellError
from ..capture.purity import ATOMS
from ..capture.replay import TapeCall, decode
from ..capture.snapshots import Change, same
from ..capture.steadiness import Unsteady
from ..capture.structures import containers_in, flatten, has_repeats
from ..internals import storage_of
from ..scan.results import overlaps
from .aliases import Earlier, View, find_aliases
from .lists import GrowingList
from .numbers import Varying
from .rehearsal import PURE_BUILTINS, Learned, Rehearsal
from .windows import NumberInput, Window

OVERLAP = (
    "the step writes a tensor at its index, and also uses it in another way than to read the last steps' places. "
    "Carry what it needs in a variable"
)


class State(NamedTuple):
    real: Tensor
    before: Tensor  # its stand-in
    after: Tensor


class Roles:
    """Raises `Learned`, or `Unsteady` if the next step may differ, or a `CellError` if no step can be fused."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.rehearsal, self.tape = rehearsal, rehearsal.recording.tape
        self.states: list[State] = []
        self.inputs: list[Window | NumberInput] = []
        self.outputs: list[Tensor] = []
        self.written: list[Window] = []
        self.updates: list[tuple[Varying, Any]] = []  # each carried number, and what it is after the step
        self.temporaries: list[Change] = []  # those that are used after the loop
        self.constants: dict[int, Tensor] = {}  # the real tensors, by the id of a stand-in that did not change
        self.mutated: set[int] = set()  # the ids of stand-ins for containers that the step changes in place
        self.aliases: dict[int, View | Earlier] = {}  # among the collected tensors, by id
        self.kept: set[int] = set()  # the storages of those that must become a tensor for each step
        self.count, self.guard = 0, None  # how many steps are like this one, and the guard that ends them

        self._read_changes()
        self._read_places()
        self._read_lists()
        unchanged = {id(number): number for number in rehearsal.carried}
        updates = {key: (number, number) for key, number in unchanged.items()} | {
            id(a): (a, b) for a, b in self.updates
        }
        rehearsal.clock.carry(list(updates.values()))
        self.count, self.guard = rehearsal.clock.alike_steps()
        self._read_windows()
        self._read_aliases()
        self.inputs += rehearsal.windows.numbers
        for condition in rehearsal.conditions:
            self._read_condition(condition.values)
        self._check_picked()

    def is_made(self, value: Any) -> bool:
        """Whether it is a tensor that the step made, or a stand-in that changes from step to step."""
        if not isinstance(value, Tensor) or id(value) in self.constants:
            return False
        slot = self.rehearsal.recording.find(value)
        return slot is not None and slot not in self.tape.captured

    def is_private(self, growing: GrowingList) -> bool:
        """Whether the list is only joined, and nothing can have changed its earlier items by then."""
        body = self.rehearsal.body
        if id(growing.real) not in body.joined_lists or not body.writes_before_join:
            return id(growing.real) in body.joined_lists
        outside = {*map(storage_of, (*self.rehearsal.recording.lent, *self.tape.captured_tensors(), *self.views))}
        return not any(storage_of(leaf) in outside for leaf in flatten(growing.added)[0] if self.is_made(leaf))

    def is_block(self, growing: GrowingList) -> bool:
        """Whether the list can take the items of all steps at once, as `Block`s."""
        is_joined = self.is_private(growing) and not growing.is_at_front
        leaves = flatten(growing.added)[0]
        is_computed = len(growing.added) == 1 and {*map(id, leaves)} <= {*map(id, self.outputs)}
        return is_joined and is_computed and self.kept.isdisjoint(map(storage_of, leaves))

    def window_of(self, tensor: Tensor) -> Window | None:
        """The window that this tensor is a view of."""
        windows = self.rehearsal.windows.windows
        return next((one for one in windows if storage_of(one.tensor) == storage_of(tensor)), None)

    @property
    def views(self) -> list[Tensor]:
        """What the step has in the place of views of the tensors that it indexes by the step."""
        windows = self.rehearsal.windows
        return [*[window.tensor for window in windows.windows], *windows.copies]

    @property
    def repeats_containers(self) -> bool:
        """Whether the step leaves one list or dict in two places that the next may read."""
        places = [one for one in self.rehearsal.places if one.change.place[0] not in self.rehearsal.body.temporaries]
        return has_repeats(one for place in places for one in place.after.containers)

    def is_changed(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self.tape.written

    def _read_changes(self) -> None:
        rehearsal, names = self.rehearsal, self.rehearsal.body.names
        places = {place.change.place for place in rehearsal.places}
        containers = {id(one): one for place in rehearsal.places for one in place.before.containers}
        known, unexplained = rehearsal.names, []
        for change in rehearsal.changes:
            name, is_copy = change.name, id(change.holder) in containers
            if type(change.holder) is list and name not in known.growing | known.nesting and _has_grown(change):
                if any(
                    value is change.holder and key == name for _, _, key, value in rehearsal.watch.snapshot.values()
                ):
                    names.growing |= {name}
                else:
                    names.nesting |= {name}
                unexplained.append(change)
            elif is_copy:
                self.mutated.add(id(change.holder))
            elif (is_used := rehearsal.body.temporaries.get(change.place[0])) is not None:
                self.temporaries += [change] * is_used
            elif change.place not in places:
                unexplained.append(change)
                names.carried |= {name} - (known.variables if change.holder is None else set())
        if unexplained and names != known:
            raise Learned
        for change in unexplained:
            raise self._hidden(change.name)
        changed = {id(rehearsal.reals[key]) for key in self.mutated} | {
            key for key, one in rehearsal.lists.items() if one.added
        }
        if any(id(values) in changed for values, _ in rehearsal.body.steps.lists):
            raise self.refusal("the loop changes the list that it goes over")
        # The step must not have had a second way to a container that it changes.
        copies = collections.Counter(id(rehearsal.reals[key]) for key in containers)
        for place in rehearsal.places:
            reals = [rehearsal.reals[id(one)] for one in place.before.containers if id(one) in self.mutated]
            reals += [leaf.real for leaf in place.before.leaves if type(leaf) is GrowingList and leaf.added]
            if any(copies[id(real)] > 1 or id(real) in rehearsal.watch.objects for real in reals):
                raise self._hidden(place.change.name)

    def _read_places(self) -> None:
        for change, before, after in self.rehearsal.places:
            if change.place[0] in self.rehearsal.body.temporaries:
                continue
            kept = {*map(id, before.containers), *self.rehearsal.watch.objects}
            pairs = zip(before.containers, after.containers)
            if before.structure != after.structure or any(new is not old and id(new) in kept for old, new in pairs):
                raise self._hidden(change.name)
            if self.mutated and self.repeats_containers and after.containers:
                raise self._hidden(change.name)
            self._carry(before.leaves, after.leaves, change.name)

    def _carry(self, before: Sequence[Any], after: Sequence[Any], name: str) -> None:
        reals = self.rehearsal.reals
        for old, new in zip(before, after):
            if type(old) is Varying:
                if type(new.now if type(new) is Varying else new) is not type(old.now):
                    raise self._hidden(name)
                self.updates.append((old, new))
            elif isinstance(old, Tensor) and id(old) in reals:
                if new is old and not self.is_changed(old):
                    self.constants[id(old)] = reals[id(old)]
                elif type(new) is Tensor and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device):
                    self.states.append(State(reals[id(old)], old, new))
                else:
                    raise Unsteady(f"{name} changes its shape or its dtype from step to step", *self._line_with(name))
            elif not same(old, new):
                raise self._hidden(name)

    def _read_lists(self) -> None:
        rehearsal = self.rehearsal
        lasting = {id(one) for place in rehearsal.places for one in place.before.containers}
        lasting |= rehearsal.watch.objects.keys()
        for growing in rehearsal.lists.values():
            added = growing.added
            self.updates.append((growing.length, Varying(rehearsal.clock, *_plus(growing.length, len(added)))))
            for distance in sorted(growing.recalled):
                earlier = distance - len(added)
                if earlier > 0 and earlier not in growing.recalled:
                    raise self.refusal("the step reads an item of a list, but not those after it. Read outputs[-1]")
                before, structure = growing.as_recalled[distance]
                after, own = flatten(added[-distance] if earlier <= 0 else growing.recalled[earlier])
                now, is_written = flatten(growing.recalled[distance]), any(map(self.is_changed, _tensors(before)))
                if not own == structure == now[1] or is_written or not all(map(same, before, now[0])):
                    raise Unsteady("the step changes an item that is in a list already", *self.where)
                self._carry(before, after, "the last item of a list")
            carried = {id(one) for place in rehearsal.places for one in place.after.containers}
            if any(id(one) in lasting or id(one) in carried for one in containers_in(tuple(added))):
                raise self.refusal("the step collects a list or a dict that later steps change. Collect a new one")
            for leaf in flatten(added)[0]:
                if self.is_made(leaf):
                    self._output(leaf)
                elif not (
                    type(leaf) in ATOMS or type(leaf) is Varying or id(leaf) in lasting or id(leaf) in self.constants
                ):
                    raise self.refusal(
                        f"the step collects a {type(leaf).__name__}, and a fused loop collects only tensors, numbers "
                        "and nests of them. Collect its tensors, and make it after the loop"
                    )

    def _read_condition(self, values: Sequence[Any]) -> None:
        for value in values:
            if self.is_made(value):
                self._output(value)
            elif not (isinstance(value, Tensor) or type(value) in (*ATOMS, Varying) or _is_pure_builtin(value)):
                raise self.refusal(f"the loop stops on a condition that reads a {type(value).__name__}. Use tensors")

    def _read_windows(self) -> None:
        windows = self.rehearsal.windows.windows
        self.written = [one for one in windows if not one.is_given or self.is_changed(one.tensor)]
        targets = {storage_of(one.source) for one in self.written}
        changed = {storage_of(state.real) for state in self.states if self.is_changed(state.before)}
        pieces = (
            {storage_of(piece) for pieces, _ in self.rehearsal.stacked for piece in pieces} if targets | changed else ()
        )
        if any(one.is_read_only for one in self.written) or self._is_copy_changed() or (targets | changed) & {*pieces}:
            raise self.refusal("the step changes in place what the loop runs over. Write x = x * 2 in place of x *= 2")
        self.inputs += [one for one in windows if storage_of(one.source) not in targets]
        for storage in targets:
            self._read_target([one for one in windows if storage_of(one.source) == storage])
        for window in self.written:
            self._output(window.tensor)

    def _read_target(self, windows: Sequence[Window]) -> None:
        """For all windows onto one tensor that the step writes."""
        source, axis = windows[0].source, windows[0].axis
        places = {id(one): list(one.positions.values()[: self.count]) for one in windows}
        written = [one for one in windows if one in self.written]
        all_written = [place for one in written for place in places[id(one)]]
        comes_back = len({*all_written}) < len(all_written)
        if comes_back or any(one.positions.operands[1].function is operator.mod for one in windows):
            self.rehearsal.carry(source)  # a ring buffer is a state
        if comes_back or any(one.source is not source or one.axis != axis for one in windows):
            raise self.refusal(OVERLAP)
        if (source.requires_grad and source.is_leaf and self.tape.grad) or overlaps(source):
            raise self.refusal(
                "the step writes to a tensor whose steps share their memory, or that is a leaf with a gradient"
            )
        if source.requires_grad and any(one is source for one in self.rehearsal.windows.written_without_gradient):
            raise self.refusal("the step writes under no_grad to a tensor that has a gradient. Write a detached value")
        when = {place: step for one in written for step, place in enumerate(places[id(one)])}
        sources, waiting = list(written), []
        for window in windows:
            is_fresh = all(when.get(place, self.count) > step for step, place in enumerate(places[id(window)]))
            if window in written or is_fresh:
                self.inputs += [window] * window.is_given
            else:
                waiting.append(window)
        if len(self.inputs) and any(one not in written and one not in waiting for one in windows):
            views = {storage_of(one.tensor) for one in windows if one not in written and one not in waiting}
            if any(storage_of(one) in views for one in (*self.outputs, *[state.after for state in self.states])):
                raise self.refusal(OVERLAP)
        for earlier in sources:  # which grows
            for window in [one for one in waiting if places[id(one)][1:] == places[id(earlier)][:-1]]:
                waiting.remove(window)
                sources.append(window)
                self.states.append(State(self.rehearsal.reals[id(window.tensor)], window.tensor, earlier.tensor))
                if places[id(window)][0] in when:
                    raise self.refusal(OVERLAP)
        if waiting:
            raise self.refusal(OVERLAP)

    def _read_aliases(self) -> None:
        kept, others = list[Tensor](), list[Tensor]()
        for growing in self.rehearsal.lists.values():
            leaves = [leaf for leaf in flatten(growing.added)[0] if self.is_made(leaf) and not self.window_of(leaf)]
            (others if self.is_private(growing) else kept).extend(leaves)
        states = [state for state in self.states if not self.is_changed(state.before)]
        aliases = find_aliases(kept, others, [one for one in states if not self.window_of(one.before)], self.count)
        if aliases is None:
            raise self.refusal("the step collects views of one tensor that overlap. Collect a clone")
        self.aliases, self.kept = aliases, set(map(storage_of, (*kept, *[one.base for one in aliases.values()])))
        for alias in self.aliases.values():
            if self.is_made(alias.base):
                self._output(alias.base)

    def _is_copy_changed(self) -> bool:
        copies = {storage_of(one) for one in self.rehearsal.windows.copies}
        calls = [call for call in decode(self.tape) if type(call) is TapeCall] if copies else []
        return any(c.operator.written and storage_of(self.tape.tensors[c.reads()[0]]) in copies for c in calls)

    def _check_picked(self) -> None:
        """A copy can stand for a view only if neither it nor its source changes while it is in use."""
        sources = {storage_of(copy): storage_of(source) for source, copy in self.rehearsal.windows.picked}
        unsafe = {storage_of(one) for one in (*self.outputs, *[state.after for state in self.states])} & sources.keys()
        made, stale, tensors = set[int](), set[int](), self.tape.tensors
        returning, ahead = set(map(storage_of, self.rehearsal.windows.written_back)), set[int]()
        for call in decode(self.tape) if sources else ():
            if type(call) is TapeCall:
                reads = [storage_of(tensors[slot]) for slot in call.reads()]
                unsafe |= stale.intersection(reads)
                if not call.operator.overload.is_view:  # a changed copy must go back before its source is used
                    due = {copy for copy in ahead if sources[copy] in reads}
                    unsafe, ahead = unsafe | (set() if call.operator.name == "index_copy_" else due), ahead - due
                made |= {storage_of(tensors[slot]) for slot in call.results if slot is not None} & sources.keys()
                if call.operator.written:
                    ahead |= made & {reads[0]}
                    stale |= {copy for copy in made if sources[copy] == reads[0]}
                    unsafe |= ahead - returning
        if unsafe or ahead:
            raise self.refusal(
                "the step keeps or changes a view of its own tensor at an index that moves. Write v[:, i].clone(), "
                "and assign to v[:, i]"
            )

    def _output(self, tensor: Tensor) -> None:
        if not any(tensor is known for known in self.outputs):
            self.outputs.append(tensor)

    @property
    def where(self) -> Any:
        return self.rehearsal.body.where

    def _line_with(self, name: str) -> Any:
        return self.rehearsal.watch.line_with(name) or self.where

    def _hidden(self, name: str) -> Unsteady:
        return Unsteady(
            f"the step changes {name} in a way that a fused loop cannot carry. It carries tensors of a fixed shape, "
            "numbers, nests of those, and lists that only grow",
            *self._line_with(name),
        )

    def refusal(self, reason: str, where: Any = None) -> CellError:
        return CellError(reason, *(where or self.where))


def _is_pure_builtin(value: Any) -> bool:
    return any(value is getattr(builtins, name) for name in PURE_BUILTINS)


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _plus(number: Varying, count: int) -> tuple[Any, ...]:
    return number.now + count, operator.add, (number, count)


def _has_grown(change: Change) -> bool:
    old, new = change.old, change.new
    return len(new) > len(old) and (same(old, new[: len(old)]) or same(old, new[len(new) - len(old) :]))

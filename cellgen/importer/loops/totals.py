"""Keeps out of the kernels what a step reduces to single numbers over its batch, as in `loss += error.mean()`.

The kernels give the tensors that are reduced, and torch then does those few operations step by step.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..capture.isolation import without_autocast
from ..capture.replay import TapeCall, TapeReplay, decode
from ..internals import storage_of
from .roles import Roles


class Totals:
    """`inner` are the roles for the kernels, or None if the step also feeds such a number back into its rows."""

    def __init__(self, roles: Roles) -> None:
        recording = roles.rehearsal.recording
        self._roles, self._slots = roles, {id(one): recording.slot(one) for one in _ends(roles)}
        self._tape = tape = copy.copy(recording.tape)
        calls = [call for call in decode(tape) if type(call) is TapeCall]
        storages, rows = list(map(storage_of, tape.tensors)), tape.depending_on(recording.lent)
        tape.events = []

        def made(call: TapeCall) -> list[int]:
            return [slot for slot in call.results if slot is not None]

        def is_total(call: TapeCall) -> bool:
            reads = [] if call.operator.takes_shape_only else call.reads()
            is_large = any(tape.tensors[slot].numel() > 1 and storages[slot] in rows for slot in reads)
            read = {storages[slot] for slot in reads}
            is_scalar = all(not tape.tensors[slot].dim() and storages[slot] not in read for slot in made(call))
            return (is_large and is_scalar) or not own.isdisjoint(read)

        own: set[int] = set()  # the storages of the totals
        for _ in range(len(roles.states) + 1):
            for call in filter(is_total, calls):
                own.update(storages[slot] for slot in made(call))
            own.update(storage_of(state.before) for state in roles.states if storage_of(state.after) in own)
        self.calls = list(filter(is_total, calls))
        reads = {slot: tape.tensors[slot] for call in self.calls for slot in call.reads()}
        self._given = [one for slot, one in reads.items() if storages[slot] not in own and roles.is_made(one)]
        self._slots |= {id(one): slot for slot, one in reads.items()}
        self._fixed = {slot: roles.constants.get(id(one), one) for slot, one in reads.items() if not roles.is_made(one)}
        self._states = [state for state in roles.states if storage_of(state.before) in own]

        self.others = [call for call in calls if not is_total(call)]
        later = itertools.dropwhile(lambda call: not is_total(call), calls)
        changed = {storages[call.reads()[0]] for call in later if call.operator.written}
        self.inner: Roles | None = None
        if (
            self._given
            and all(tensor.numel() == 1 for tensor, storage in zip(tape.tensors, storages) if storage in own)
            and all(storage_of(state.after) in own for state in self._states)
            and changed.isdisjoint(map(storage_of, self._given))
            and not any(call.operator.draws for call in self.calls)
            and not any(storages[slot] in own for one in recording.functions for slot in one.outputs.values())
            and not any(storage_of(one.tensor) in own for one in roles.inputs)
        ):
            self.inner = inner = copy.copy(roles)
            inner.states = [state for state in roles.states if storage_of(state.before) not in own]
            outputs = [one for one in roles.outputs if storage_of(one) not in own]
            inner.outputs = list({id(one): one for one in (*outputs, *self._given)}.values())
            inner.constants = roles.constants | {id(state.before): state.real for state in self._states}

    def finish(
        self, outputs: Sequence[Tensor], states: Sequence[Tensor], constant_steps: dict[int, list[int]]
    ) -> tuple[list[Tensor], list[Tensor], dict[int, list[Tensor]]]:
        """From the outputs and the last states of `inner` to those of the whole step, and the totals of each step.

        `constant_steps` is as for `Results`, by the id of each output, and gets those of the totals too.
        """
        assert self.inner is not None
        found, slots = dict(zip(map(id, self.inner.outputs), outputs)), self._slots
        wanted = [one for one in self._roles.outputs if id(one) not in found]
        replay, values, rows = TapeReplay(self._tape), [state.real.clone() for state in self._states], []
        with without_autocast(outputs[0].device):
            # Backward may read these, and an output may become a result that the caller changes in place.
            columns = [
                list(found[id(one)].clone(memory_format=torch.contiguous_format).unbind(0)) for one in self._given
            ]
            for one, column in zip(self._given, columns):
                for step in constant_steps[id(one)]:
                    column[step] = column[step].detach()
            for given in zip(*columns):
                known = self._fixed | {slots[id(one)]: value for one, value in zip(self._given, given)}
                known.update((slots[id(state.before)], value) for state, value in zip(self._states, values))
                for call in self.calls:
                    replay.call(call, known)
                values = [known[slots[id(state.after)]] for state in self._states]
                rows.append([known[slots[id(one)]] for one in wanted])
        items = {id(one): list(totals) for one, totals in zip(wanted, zip(*rows))}
        for key, totals in items.items():
            found[key] = torch.stack(totals)
            constant_steps[key] = [step for step, total in enumerate(totals) if not total.requires_grad]
        last = {
            id(state.before): value for state, value in zip((*self.inner.states, *self._states), (*states, *values))
        }
        outputs = [found[id(one)] for one in self._roles.outputs]
        return outputs, [last[id(one.before)] for one in self._roles.states], items


def _ends(roles: Roles) -> list[Tensor]:
    return [*roles.outputs, *[one for state in roles.states for one in (state.before, state.after)]]

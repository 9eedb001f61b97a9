"""Caches plans by tape. A list of guards on what may change is never complete, but a tape cannot go stale."""

from __future__ import annotations

import collections
import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CellError
from ...frontend.context import error
from ...runtime.errors import BackendError
from ...runtime.internals import is_any_autocast_on
from ...runtime.signature import LinearForm
from ..capture.isolation import isolated
from ..capture.step_trace import Convention, StepTrace, code_of
from ..capture.tape import Backward
from ..scan.fallback import warn_once
from .fused import StepPlan
from .importing import Import, import_step
from .probes import Axes, varying
from .sizes import fits

_MOST_FAMILIES, _MOST_EACH = 256, 64
_MOST_FIXED_SHAPES = 32  # of a step with a matrix state; more are taken for a length that keeps changing
MOST_COMPILES = 8  # for one step, whose Python values change but cannot be parameters
_KEEPS_CHANGING = (
    "a Python value that the step uses as an index, a shift, a count or a setting keeps changing, and each new one has "
    "to be compiled. Apply it before the loop, or pass indices or a mask in its place, as a tensor in static="
)

Importer = Callable[..., Import]
Shapes = tuple[tuple[int, ...], ...]


class _Entry(NamedTuple):
    found: Import
    numbers: list[Any]
    shapes: Shapes
    sizes: list[int]
    lengths: tuple[Axes, ...]
    origin: int  # see `_origin_of`

    def serves(self, traced: StepTrace) -> bool:
        tape, free = traced.tape, self.found.plan.free
        if tape.numbers != self.numbers and not _changed_numbers(self.numbers, tape.numbers).issubset(free):
            return False
        if traced.shapes == self.shapes and tape.sizes == self.sizes:
            return True
        return self.takes(traced) and fits(self.found.sizes, traced, self.lengths)

    def takes(self, traced: StepTrace) -> bool:
        """Whether the plan is for arguments of the traced shapes."""
        if traced.shapes == self.shapes:
            return True
        if self.found.sizes is None or 1 in varying(traced.shapes, self.lengths):
            return False
        expected = [[traced.shapes[0][0], *shape[1:]] for shape in self.shapes]
        for axes in self.lengths:
            for argument, axis in axes:
                expected[argument][axis] = traced.shapes[axes[0][0]][axes[0][1]]
        return list(map(list, traced.shapes)) == expected


class _Family:
    """The tapes that differ only in numbers and sizes."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.refusals: dict[Hashable, tuple[Any, ...]] = {}
        self.free: set[int] = set()
        self.fixed_sizes = self.fixed_numbers = False  # once Lengths, or numbers as parameters, have failed

    def newly_free(self, traced: StepTrace) -> set[int]:
        """The numbers that have changed for the first time, and may yet become parameters."""
        if self.fixed_numbers or not self.entries:
            return set()
        return _changed_numbers(self.entries[0].numbers, traced.tape.numbers) - self.free


class _History:
    """The shapes that one step has had. At a size of 1 its tape is often of another family."""

    def __init__(self) -> None:
        self.shapes: list[Shapes] = []
        self.has_matrix_state = False  # which runs in chunks only if its sizes are compiled in

    def lengths(self, shapes: Shapes) -> tuple[Axes, ...]:
        """The axes that have changed, grouped by their sizes so far."""
        groups: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for argument, shape in enumerate(shapes):
            for axis in range(1, len(shape)):
                sizes = tuple(known[argument][axis] for known in (*self.shapes, shapes))
                if len(set(sizes)) > 1:
                    groups.setdefault(sizes, []).append((argument, axis))
        return tuple(map(tuple, groups.values()))


_families: collections.OrderedDict[Hashable, _Family] = collections.OrderedDict()
_histories: dict[Hashable, _History] = {}
# One import at a time, since a rehearsal may change a variable of the step's for a moment.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def find_plan(
    convention: Convention,
    traced: StepTrace,
    examples: Sequence[Tensor],
    lengths: Sequence[Axes] = (),
    importer: Importer | None = None,
    chunked: bool | None = None,
) -> StepPlan:
    """The plan for a traced step, which is imported if its tape is new. `lengths` are axes that are known to change.

    No other axis becomes a Length if the step is to run in chunks.
    """
    tape, kind = traced.tape, examples[0].device.type
    autocast = is_any_autocast_on() and kind != "meta" and torch.is_autocast_enabled(kind)
    given = tuple([(example.dim(), example.dtype) for example in examples])
    kinds = convention.arguments, convention.shared, convention.is_one_sequence, convention.always_traces
    counts = convention.children and tuple([number == convention.children for number in tape.numbers])
    key = (convention.name, kinds, counts, given, autocast, traced.outputs, tape.key())
    family = _families.get(key) or _Family()
    for entry in family.entries:
        if entry.serves(traced) and set(lengths) <= set(entry.lengths) and not (chunked and entry.lengths):
            return entry.found.plan

    # A refusal holds for other sizes too, or each new one would cost an import. Small ones may be axes.
    largest = max(example.shape[1:].numel() for example in examples).bit_length() // 4
    sizes = [min(size, 4) for size in tape.sizes if (size,) != traced.shapes[0][:1]]
    code = code_of(convention.roots[-1])
    reason = (code, *traced.watch.ran, largest, traced.shapes[0][:1] == (1,), *sizes)
    if reason in family.refusals:
        raise CellError(*family.refusals[reason])
    with lock, isolated():
        origin = hash((key[:-1], _origin_of(traced)))
        earlier = [one for other in _families.values() for one in other.entries if one.origin == origin]
        if sum(one.takes(traced) for one in earlier) >= MOST_COMPILES and not family.newly_free(traced):
            _object_to_changes(convention)
        family = _families.setdefault(key, family)
        if len(_families) > _MOST_FAMILIES:
            _families.popitem(last=False)
        outside = tuple(one.shape for one in tape.captured_tensors())
        history = _histories.get(alike := (convention.name, convention.arguments, given, code, outside)) or _History()
        is_fixed = chunked or (history.has_matrix_state and len(history.shapes) < _MOST_FIXED_SHAPES)
        try:
            attempt = functools.partial(importer or import_step, convention, traced, examples)
            changed = () if is_fixed else history.lengths(traced.shapes)
            found, axes = _import(family, attempt, traced, tuple(lengths) or changed)
        except CellError as cause:
            _remember(family.refusals, reason, cause.args)
            raise
        history.shapes = [*history.shapes[: _MOST_EACH - 1], traced.shapes]
        form = found.plan.cell.signature.linear
        history.has_matrix_state |= isinstance(form, LinearForm) and form.writes > 0
        _remember(_histories, alike, history, _MOST_FAMILIES)
        entry = _Entry(found, tape.numbers, traced.shapes, tape.sizes, axes, origin)
        family.entries = [*family.entries[1 - _MOST_EACH :], entry]
    return entry.found.plan


def _object_to_changes(convention: Convention) -> None:
    """For a step that keeps recompiling: `scan` refuses it, and a layer, which has no plain loop to run, warns."""
    refusal = CellError(_KEEPS_CHANGING, *convention.definition())
    if convention.always_traces:
        raise refusal
    warn_once(refusal, code_of(convention.roots[-1]), "this layer is slow")


def _origin_of(traced: StepTrace) -> Hashable:
    """Identifies a step while its Python values change: by its lines, its kinds of operation and its weights."""
    tape = traced.tape
    outside = [one for slot, one in zip(tape.captured, tape.captured_tensors()) if slot not in tape.literals]
    weights = [(id(one) if isinstance(one, nn.Parameter) else one.shape, one.requires_grad) for one in outside]
    events = [one for event in tape.events for one in (event.events if type(event) is Backward else [event])]
    operations = [(event[0], event[4]) for event in events if type(event) is tuple]
    return *map(frozenset, (traced.watch.ran, tape.methods, operations, weights)), tape.grad


def _import(
    family: _Family, attempt: Importer, traced: StepTrace, lengths: tuple[Axes, ...]
) -> tuple[Import, tuple[Axes, ...]]:
    """Imports a cell with all sizes and numbers free that have changed so far. If that fails, it fixes them."""
    family.free |= family.newly_free(traced)
    all_lengths = [lengths, ()] if lengths and not family.fixed_sizes else [()]
    all_free = [family.free, set()] if family.free and not family.fixed_numbers else [set()]
    attempts = [(axes, free) for axes in all_lengths for free in all_free]
    for axes, free in attempts:
        try:
            found = _refusing(attempt, axes, free)
        except CellError:
            if (axes, free) == attempts[-1]:
                raise
        else:
            family.fixed_sizes |= axes != lengths
            family.fixed_numbers |= free != family.free
            return found, axes
    raise AssertionError


def _refusing(attempt: Importer, *arguments: Any) -> Import:
    """An import changes nothing, so whatever goes wrong in it, the plain loop can still run."""
    try:
        return attempt(*arguments)
    except BackendError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as cause:
        raise error(f"fusing it failed with {type(cause).__name__}: {cause}") from cause


def _changed_numbers(old: Sequence[Any], new: Sequence[Any]) -> set[int]:
    return {place for place, (a, b) in enumerate(zip(old, new)) if a != b and (a == a or b == b)}


def _remember(table: dict[Any, Any], key: Hashable, value: Any, most: int = _MOST_EACH) -> None:
    with lock:
        table[key] = value
        if len(table) > most:
            del table[next(iter(table))]

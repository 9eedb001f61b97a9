"""Finds the cell for a tape. Guards that list what may change are never complete; the tape itself cannot go stale."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CellError
from .fused import Plan
from .importing import Import, fits, import_step
from .look import Convention, Look, code_of
from .probes import Axes

_MOST_FAMILIES, _MOST_EACH = 256, 64
_MOST_COMPILES = 8  # for numbers that change but cannot be parameters

Shapes = tuple[tuple[int, ...], ...]


class _Entry(NamedTuple):
    found: Import
    numbers: list[Any]
    shapes: Shapes
    sizes: list[int]
    lengths: tuple[Axes, ...]

    def serves(self, seen: Look) -> bool:
        tape, free = seen.tape, self.found.plan.free
        if tape.numbers != self.numbers and not changed_numbers(self.numbers, tape.numbers).issubset(free):
            return False
        if seen.shapes == self.shapes and tape.sizes == self.sizes:
            return True
        expected = [[seen.shapes[0][0], *shape[1:]] for shape in self.shapes]
        for axes in self.lengths:
            for argument, axis in axes:
                expected[argument][axis] = seen.shapes[axes[0][0]][axes[0][1]]
        return list(map(list, seen.shapes)) == expected and fits(self.found.sizes, seen, self.lengths)


class _Family:
    """The tapes that differ only in numbers and sizes."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.refusals: dict[Hashable, tuple[Any, ...]] = {}
        self.free: set[int] = set()
        self.fixed_sizes = self.fixed_numbers = False  # once Lengths, or numbers as parameters, have failed


class _History:
    """The shapes that one step has had. At a size of 1 its tape is often of another family."""

    def __init__(self) -> None:
        self.shapes: list[Shapes] = []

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
# An import may change a variable of the step's for a moment.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def find_plan(convention: Convention, seen: Look, examples: Sequence[Tensor], lengths: Sequence[Axes] = ()) -> Plan:
    """Call it inside `tape.apart()`. `lengths` are axes that are known to change."""
    tape, kind = seen.tape, examples[0].device.type
    autocast = torch._C._is_any_autocast_enabled() and kind != "meta" and torch.is_autocast_enabled(kind)
    given = tuple([(example.dim(), example.dtype) for example in examples])
    key = (convention.name, convention.arguments, convention.looks_always, given, autocast, seen.outputs, tape.key())
    family = _families.get(key)
    if family is None:
        with lock:
            family = _families.setdefault(key, _Family())
            if len(_families) > _MOST_FAMILIES:
                _families.popitem(last=False)
    for entry in family.entries:
        if entry.serves(seen) and set(lengths) <= set(entry.lengths):
            return entry.found.plan

    # A refusal holds for other sizes too, or each new one would cost an import. Small ones may be axes.
    largest = max(example[0].numel() for example in examples).bit_length() // 4
    sizes = [min(size, 4) for size in tape.sizes if size != len(examples[0])]
    code = code_of(convention.roots[-1])
    reason = (code, *seen.watch.ran, largest, seen.shapes[0][0] == 1, *sizes)
    if reason in family.refusals:
        raise CellError(*family.refusals[reason])
    with lock:
        outside = tuple(leaf.shape for leaf in tape.outside())
        history = _histories.get(alike := (convention.name, convention.arguments, given, code, outside)) or _History()
        try:
            entry = _import(family, convention, seen, examples, tuple(lengths) or history.lengths(seen.shapes))
        except CellError as refusal:
            _remember(family.refusals, reason, refusal.args)
            raise
        history.shapes = [*history.shapes[: _MOST_EACH - 1], seen.shapes]
        _remember(_histories, alike, history, _MOST_FAMILIES)
        family.entries = [*family.entries[1 - _MOST_EACH :], entry]
    return entry.found.plan


def _import(
    family: _Family, convention: Convention, seen: Look, examples: Sequence[Tensor], lengths: tuple[Axes, ...]
) -> _Entry:
    """As general a cell as the changes so far call for, or else one for these sizes or these numbers alone."""
    tape = seen.tape
    if family.entries:
        family.free |= changed_numbers(family.entries[0].numbers, tape.numbers)
    all_lengths = [lengths, ()] if lengths and not family.fixed_sizes else [()]
    all_free = [family.free, set()] if family.free and not family.fixed_numbers else [set()]
    attempts = [(axes, free) for axes in all_lengths for free in all_free]
    for axes, free in attempts:
        if family.free and not free and len({repr(entry.numbers) for entry in family.entries}) >= _MOST_COMPILES:
            raise CellError(
                "a Python number in the step keeps changing, and the operation that takes it has to be compiled for "
                "each value. Keep it fixed, or write that operation with plain arithmetic",
                *convention.definition(),
            )
        try:
            found = import_step(convention, seen, examples, axes, free)
        except CellError:
            if (axes, free) == attempts[-1]:
                raise
        else:
            family.fixed_sizes |= axes != lengths
            family.fixed_numbers |= free != family.free
            return _Entry(found, tape.numbers, seen.shapes, tape.sizes, axes)
    raise AssertionError


def changed_numbers(old: Sequence[Any], new: Sequence[Any]) -> set[int]:
    return {place for place, (a, b) in enumerate(zip(old, new)) if a != b and (a == a or b == b)}


def _remember(table: dict[Any, Any], key: Hashable, value: Any, most: int = _MOST_EACH) -> None:
    with lock:
        table[key] = value
        if len(table) > most:
            del table[next(iter(table))]

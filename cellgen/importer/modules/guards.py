"""Checks in microseconds that all that a module read at its last trace is unchanged, for calls that cannot trace."""

from __future__ import annotations

import decimal
import enum
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.internals import own_parameters
from ...runtime.memory import is_plain
from ..capture.purity import ATOMS, kind_of
from ..capture.snapshots import MISSING, read, same
from ..capture.step_trace import StepTrace
from ..capture.structures import LEAF, flatten
from ..internals import HOOKS, FunctionBase, own_buffers, script_attributes, storage_of, tree_leaves, version_of
from .wiring import holders

Reader = Callable[[], Any]


class Guard:
    """Made outside `computed_once`, which changes hooks. It holds the user's objects, so it pickles as None.

    The module's own tensors may be replaced by like ones, since a layer reads them afresh. So may those that it writes.
    """

    def __init__(self, module: nn.Module, traced: StepTrace, writes: Any = None) -> None:
        self._module, self.backward, self.writes = module, traced.backward, writes
        self._readers: list[Reader] = []
        self._names: list[Any] = []
        self._tensors: list[tuple[Reader, Any, Any, Any, bool]] = []  # with the name, dtype, shape and `requires_grad`
        self._written: list[tuple[Reader, Any, Any]] = []  # with the name and the structure
        self._ties: list[tuple[Reader, Reader, Any]] = []
        watches = [traced.watch, *([] if traced.backward is None else [traced.backward.watch])]
        parts = [part for _, part in holders(module)]
        own = {id(table) for part in parts for table in (vars(part), own_parameters(part), own_buffers(part))}
        written = {change.place for change in traced.writes}
        self._is_per_thread = any(isinstance(thing, threading.local) for thing in traced.watch.objects.values())
        self._values, places = values_read(traced), dict[int, Reader]()
        wholes = [whole[:3] for watch in watches for whole in watch.snapshot.wholes if whole[0] is not None]
        self._wholes = [(thing, name, reader, reader(thing)) for thing, name, reader in wholes]
        for holder, name in (place for watch in watches for place in watch.places_read()):
            reader = _reader(holder, name)
            value = reader()
            if (id(holder), name) in written and _holds_tensors(value):
                self._written.append((reader, name, flatten(value)[1]))
            elif id(holder) in own and isinstance(value, Tensor):
                self._tensors.append((reader, name, value.dtype, value.shape, value.requires_grad))
                if places.setdefault(id(value), reader) is not reader:
                    self._ties.append((reader, places[id(value)], name))
            else:
                self._add(reader, name)
        self._pin_shared(traced.watch.tests_identity)
        for watch in watches:
            for thing in watch.objects.values():
                for reader, name in _native_state(thing, watch.names):
                    self._add(reader, name)
        hooks = [table for part in parts for name in HOOKS if isinstance(table := vars(part).get(name), dict)]
        for reader in [_reader(table, key) for table in hooks for key in table]:
            self._add(reader, "a hook")
        for name in vars(F).keys() & traced.tape.methods:  # which torch's own modules call, and a program may patch
            self._add(_reader(vars(F), name), name)
        self._tables = [vars(Tensor), *hooks, *(table for watch in watches for _, _, table, _ in watch.snapshot.tables)]
        self._sizes, self._expected = list(map(len, self._tables)), list(map(operator.call, self._readers))
        lists = [table for watch in watches for owner, _, table, _ in watch.snapshot.tables if owner is table]
        self._ordered = [one for one in (*hooks, *lists) if len(one) > 1 and ATOMS.issuperset(map(type, one))]
        self._orders = list(map(tuple, self._ordered))
        self._places_of_values = [places.get(id(leaf)) for leaf, _ in self._values]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def change(self, module: nn.Module) -> str | None:
        """The name of something that has changed. `module` is the one that the layer has now."""
        if module is not self._module:
            return "the module itself"
        if not all(map(operator.is_, map(operator.call, self._readers), self._expected)):
            for reader, name, expected in zip(self._readers, self._names, self._expected):
                if not same(reader(), expected):
                    return str(name)
        if list(map(len, self._tables)) != self._sizes or list(map(tuple, self._ordered)) != self._orders:
            return "the number or the order of hooks, attributes or entries"
        for reader, name, dtype, shape, requires_grad in self._tensors:
            if getattr(value := reader(), "dtype", None) is not dtype or value.shape != shape:
                return str(name)
            if value.requires_grad != requires_grad and is_plain(value):
                return str(name)
        if self.backward is not None and (name := self.backward.changed_tensor()):
            return name
        return next(self._rare_changes(), None) if self._written or self._ties or self._wholes or self._values else None

    def has_read_real_values(self) -> bool:
        """False if a value that the module turns into Python was made up for the trace, or was another thread's."""
        if self._is_per_thread:
            return False
        return all(place is None or place() is leaf for (leaf, _), place in zip(self._values, self._places_of_values))

    def _rare_changes(self) -> Iterator[str]:
        for reader, name, structure in self._written:
            if not _holds_tensors(value := reader()) or flatten(value)[1] != structure:
                yield str(name)
        yield from (f"what {name} is tied to" for one, other, name in self._ties if one() is not other())
        yield from (name for thing, name, reader, expected in self._wholes if not same(reader(thing), expected))
        for (leaf, expected), place in zip(self._values, self._places_of_values):
            now = leaf if place is None or not is_plain(place()) else place()
            if (now.shape, now.device) != (expected.shape, expected.device) or not torch.equal(now, expected):
                yield "the value of a tensor"

    def _pin_shared(self, tests_identity: bool) -> None:
        """A like tensor will not do for one that the module reads in another way too, or can tell from others."""
        held = [*map(operator.call, self._readers), *[contents for *_, contents in self._wholes]]
        items = [item for one in held for item in (one if type(one) is tuple else [one])]
        others = {id(one): one for one in items if isinstance(one, Tensor)}
        for reader, name, *_ in self._tensors:
            if tests_identity or id(reader()) in others or vars(reader()):
                self._add(reader, name)
        for one in others.values():  # whose `.data` may be replaced
            self._tensors.append((functools.partial(_itself, one), "a tensor", one.dtype, one.shape, one.requires_grad))

    def _add(self, reader: Reader, name: Any) -> None:
        self._readers.append(reader)
        self._names.append(name)


def _itself(value: Any) -> Any:
    return value


def _reader(holder: Any, name: Any) -> Reader:
    if isinstance(holder, dict):
        return functools.partial(dict.get, holder, name, MISSING)
    if isinstance(holder, type):
        return functools.partial(vars(holder).get, name, MISSING)
    return functools.partial(read, holder, name)


def _native_state(thing: Any, names: Set[str]) -> Iterator[tuple[Reader, str]]:
    """What a step that uses attributes of these `names` can read from an object, and no table of attributes holds."""
    if isinstance(thing, Tensor):
        if "grad" in names and thing.is_leaf:
            yield functools.partial(getattr, thing, "grad"), "grad"
        if "_version" in names and not thing.is_inference():
            yield functools.partial(version_of, thing), "the version of a tensor"
    elif thing is decimal.Decimal or isinstance(thing, decimal.Decimal):
        yield lambda: repr(decimal.getcontext()), "the context of decimal"
    elif kind_of(type(thing)) == "object" and not isinstance(thing, FunctionBase):
        yield functools.partial(type, thing), f"the class of a {type(thing).__name__}"
        if not isinstance(thing, nn.Module) and hasattr(thing, "__dict__"):  # a `threading.local` has one per thread
            yield functools.partial(vars, thing), f"the attributes of a {type(thing).__name__}"
    elif isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:  # as in `torch.backends`
        flags = [name for name in names & vars(type(thing)).keys() if not name.startswith("__")]
        yield from ((functools.partial(getattr, thing, name), name) for name in flags)
    elif isinstance(thing, numpy.ndarray | numpy.void):  # whose bytes say nothing of a shape or a mask
        yield functools.partial(_described, thing), "an array"
    elif isinstance(thing, int | float | str) and hasattr(thing, "__dict__") and not isinstance(thing, enum.Enum):
        yield from ((_reader(vars(thing), name), name) for name in names & vars(thing).keys())
    elif _is_torch_setting(thing):
        yield thing, "the gradient mode" if thing is torch.is_grad_enabled else thing.__name__
    if isinstance(thing, torch.jit.ScriptModule):
        yield from ((functools.partial(_scripted, thing, name), name) for name in script_attributes(thing))


def _described(array: Any) -> tuple[Any, ...]:
    record = type(array) is numpy.void and array.tobytes()  # which is a view of its array
    return array.shape, array.dtype.str, numpy.ma.getmask(array).tobytes(), record


def _scripted(module: nn.Module, name: str) -> tuple[Any, ...]:
    """TorchScript makes a new list or dict for each read."""
    return tuple(tree_leaves(getattr(module, name)))


def _is_torch_setting(thing: Any) -> bool:
    """Whether it is a function such as `is_grad_enabled`."""
    if not isinstance(thing, types.BuiltinFunctionType) or not str(thing.__module__).startswith("torch"):
        return False
    try:
        return thing.__name__.lstrip("_").startswith(("get_", "is_")) and type(thing()) in ATOMS
    except (TypeError, RuntimeError):  # it needs arguments
        return False


def _holds_tensors(value: Any) -> bool:
    leaves, structure = flatten(value)
    return isinstance(value, Tensor) if structure is LEAF else bool(leaves) and all(map(torch.is_tensor, leaves))


def values_read(traced: StepTrace) -> list[tuple[Tensor, Tensor]]:
    """The captured tensors, each with a copy, whose values reach Python or are written to an attribute."""
    tape = traced.tape
    slots = [tape.find(leaf) for change in traced.writes for leaf in flatten(change.new)[0]]
    fixed = [tape.tensors[slot] for slot in slots if slot is not None and slot not in tape.results]
    wanted = {storage_of(tensor) for tensor in (*fixed, *(tensor for tensor, _ in tape.answers))}
    leaves = [leaf for leaf in tape.captured_tensors() if wanted and not wanted.isdisjoint(tape.depending_on([leaf]))]
    return [(leaf, leaf.detach().clone()) for leaf in leaves if not leaf.is_meta]

"""Copies of the variables, attributes and containers that a step uses, to tell afterwards which have changed."""

from __future__ import annotations

import array
import collections
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()

_PLAIN_TABLES = (dict, types.MappingProxyType)
_SIZED_TABLES = (dict, collections.OrderedDict)  # whose length runs no code of the user's
_COMPARED = (int, float, str, bytes, torch.device, types.MethodType)


class Change(NamedTuple):
    name: str
    old: Any
    new: Any
    put: Callable[[Any], None]
    holder: Any = None  # the object whose attribute it is, or the container

    @property
    def place(self) -> tuple[Any, ...]:
        """The id of the table, and the key in it."""
        table, *key = self.put.args  # type: ignore[attr-defined]
        return id(table), *key

    def present(self) -> Any:
        """What the variable or the attribute holds now."""
        table, key = self.put.args  # type: ignore[attr-defined]
        return dict.get(table, key, MISSING) if isinstance(table, dict) else read(table, key)


class Snapshot:
    def __init__(self) -> None:
        # The owner, its name, its attributes or items, and their copy.
        self.tables: list[tuple[Any, str, Mapping[Any, Any], dict[Any, Any]]] = []
        # Single variables, of a Python module, a closure or an object with slots: holder, name and value.
        self.entries: list[tuple[Any, str, Any]] = []
        # What is compared as a whole: the object, its name, how to read it, and what that gave.
        self.wholes: list[tuple[Any, str, Callable[[Any], Any], Any]] = []

    def changes(self) -> Iterator[Change]:
        for owner, label, table, old in self.tables:
            if not old and type(table) in _SIZED_TABLES and not table:
                continue
            now: Any = table if type(table) in _PLAIN_TABLES else copy_of(table)
            if not _is_copy(now, old):
                now = copy_of(now)
                holder = owner if isinstance(owner, type) else table
                keys = [key for key in old | now if not same(old.get(key, MISSING), now.get(key, MISSING))]
                for key in keys:
                    name, put = key if type(key) is str else label, functools.partial(_put, holder, key)
                    yield Change(name, old.get(key, MISSING), now.get(key, MISSING), put, owner)
                if not all(map(same, old, now)) and old.keys() == now.keys() and owner is table:
                    yield Change(label, tuple(old), tuple(now), functools.partial(_reorder, table), owner)
        for holder, name, before in self.entries:
            if (after := read(holder, name)) is not before and not same(before, after):
                yield Change(name, before, after, functools.partial(_put, holder, name))
        for thing, name, reader, before in self.wholes:
            if not same(before, after := reader(thing)):
                yield Change(name, before, after, functools.partial(_refill, thing), thing)

    def values(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The owner, the holder, the name and the value of each variable, attribute and entry of a dict."""
        for holder, name, value in self.entries:
            yield None, holder, name, value
        for owner, _, table, old in self.tables:
            for name, value in old.items():
                yield owner, owner if isinstance(owner, type) else table, name, value


def copy_of(table: Any) -> dict[Any, Any]:
    """A plain copy of a dict, made without running any method of its subclass."""
    if type(table) in _PLAIN_TABLES:
        return table.copy()  # type: ignore[no-any-return]
    return dict(_base_of(table).items(table))


def _is_copy(now: Mapping[Any, Any], old: Mapping[Any, Any]) -> bool:
    is_ = operator.is_
    return len(now) == len(old) and all(map(is_, now, old)) and all(map(is_, now.values(), old.values()))


def _base_of(table: Any) -> Any:
    return collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict


def held(holder: Any, name: Any, value: Any) -> Change:
    """A `Change` for a variable that has not changed, through which its value can be replaced and put back."""
    return Change(str(name), value, value, functools.partial(_put, holder, name))


def undo(changes: Iterable[Change]) -> None:
    for change in reversed(list(changes)):
        change.put(change.old)


def same(one: Any, other: Any) -> bool:
    """Whether the two values are one object, or equal immutable ones, so that no step could tell them apart."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and (all(map(operator.is_, one, other)) or all(map(same, one, other)))
    return type(one) in _COMPARED and bool(one == other) and (type(one) is not float or repr(one) == repr(other))


def read(holder: Any, name: str) -> Any:
    if type(holder) is dict:
        return holder.get(name, MISSING)
    try:
        return holder.cell_contents if type(holder) is types.CellType else object.__getattribute__(holder, name)
    except (ValueError, AttributeError):
        return MISSING


def _put(holder: Any, name: Any, value: Any) -> None:
    """Assigns or deletes without the holder's own `__setitem__` or `__setattr__`, which have run already."""
    if isinstance(holder, dict):
        base = _base_of(holder)
        base.pop(holder, name, None) if value is MISSING else base.__setitem__(holder, name, value)
        return
    name, base = (
        "cell_contents" if type(holder) is types.CellType else name,
        type if isinstance(holder, type) else object,
    )
    if value is not MISSING:
        base.__setattr__(holder, name, value)
    elif name in vars(holder) if base is type else read(holder, name) is not MISSING:
        base.__delattr__(holder, name)


def _reorder(table: Any, keys: tuple[Any, ...]) -> None:
    for key in keys:
        table[key] = table.pop(key)


def _refill(thing: Any, contents: Any) -> None:
    if isinstance(thing, list | set | collections.deque):
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(contents)
    elif isinstance(thing, numpy.ndarray):
        thing[...] = numpy.frombuffer(contents, thing.dtype).reshape(thing.shape)
    elif isinstance(thing, bytearray | array.array):
        thing[:] = contents if isinstance(thing, bytearray) else array.array(thing.typecode, contents)

"""Flattens nests of tuples, lists, dicts, dataclasses and the classes of torch's pytree.

Unlike in pytree, None is part of the structure and not a leaf. This is also several times as fast, and a call of `scan`
flattens a dozen nests.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..internals import PYTREE_NODES


class Branch(NamedTuple):
    kind: type
    keys: Any  # of a dict; the fields of a dataclass; the context of a class that is registered with torch's pytree
    children: tuple[Any, ...]


class _TensorKeys(tuple[Any, ...]):
    """Compared as a dict compares its keys. `==` on tensors is elementwise."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and dict(zip(self, itertools.count())) == dict(zip(other, itertools.count()))

    __ne__, __hash__ = object.__ne__, tuple.__hash__


LEAF = "leaf"
Structure = Branch | str | None  # None stands for itself


def flatten(value: Any) -> tuple[list[Any], Structure]:
    if isinstance(value, Tensor):
        return [value], LEAF
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves)


def _flatten(value: Any, leaves: list[Any]) -> Structure:
    if value is None:
        return None
    kind, keys = type(value), None
    if isinstance(value, Tensor):
        items = None
    elif kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = value
    elif kind is dict:
        keys, items = (_TensorKeys if any(map(torch.is_tensor, value)) else tuple)(value), value.values()
    elif kind in PYTREE_NODES:
        items, keys = PYTREE_NODES[kind].flatten_fn(value)
    elif (fields := fields_of(value)) is not None:
        keys, items = tuple(fields), fields.values()
    else:
        items = None
    if items is None:
        leaves.append(value)
        return LEAF
    return Branch(kind, keys, tuple([_flatten(item, leaves) for item in items]))


def unflatten(leaves: Sequence[Any], structure: Structure) -> Any:
    return leaves[0] if structure is LEAF else _unflatten(iter(leaves), structure)


def _unflatten(leaves: Iterator[Any], structure: Structure) -> Any:
    if not isinstance(structure, Branch):
        return None if structure is None else next(leaves)
    kind, keys, children = structure
    items = [_unflatten(leaves, child) for child in children]
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict:
        return dict(zip(keys, items))
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make(items)
    if kind in PYTREE_NODES:
        return PYTREE_NODES[kind].unflatten_fn(items, keys)
    made: Any = object.__new__(kind)  # the `__post_init__` of a dataclass has had its effect on these values already
    for key, item in zip(keys, items):
        object.__setattr__(made, key, item)
    return made


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass that holds nothing else. None for any other object."""
    if not hasattr(type(value), "__dataclass_fields__") or isinstance(value, nn.Module | dict | list | tuple):
        return None
    names = [field.name for field in dataclasses.fields(value)]
    is_whole = all(hasattr(value, name) for name in names) and getattr(value, "__dict__", {}).keys() <= set(names)
    return {name: getattr(value, name) for name in names} if is_whole else None


def arranged(value: Any, structure: Structure) -> list[Any] | None:
    """The leaves of `value` in the order of `structure`. None if they differ beyond key order and kinds of sequence."""
    if not isinstance(structure, Branch):
        leaves, own = flatten(value)
        return leaves if own is structure else None
    if isinstance(value, dict) and issubclass(structure.kind, dict):
        keys = structure.keys if structure.kind is dict else unflatten([None] * count(structure), structure)
        items = [value[key] for key in keys] if value.keys() == set(keys) else None
    elif isinstance(value, tuple | list) and issubclass(structure.kind, tuple | list):
        items = list(value)
    else:
        leaves, own = flatten(value)
        return leaves if own == structure else None
    if items is None or len(items) != len(structure.children):
        return None
    parts = [arranged(item, child) for item, child in zip(items, structure.children)]
    return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]


def containers_in(value: Any) -> Iterator[Any]:
    """The lists, dicts and dataclasses of a nest, which a step may change in place."""
    if type(value) is not Tensor and (parts := parts_of(value)) is not None:
        if not isinstance(value, tuple):
            yield value
        for item in parts.values():
            if type(item) is not Tensor:
                yield from containers_in(item)


def has_repeats(containers: Iterable[Any]) -> bool:
    """Whether one comes twice. A nest that is built again from its leaves would have two in its place."""
    ids = list(map(id, containers))
    return len(set(ids)) < len(ids)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a tuple, a list, a dict or a dataclass holds, by index, key or field."""
    if issubclass(type(value), tuple | list):  # a stand-in may pass `isinstance`
        return dict(enumerate(value))
    return value if isinstance(value, dict) else fields_of(value)


def refilled(old: Any, new: Any, lasting: Collection[int]) -> Any:
    """The nest `new`, written into those containers of `old` whose ids are in `lasting`. Both have one structure."""
    if not lasting or not any(id(container) in lasting for container in containers_in(old)):
        return new
    news = parts_of(new) or {}
    items = {key: refilled(part, news[key], lasting) for key, part in (parts_of(old) or {}).items()}
    if isinstance(old, tuple):
        return getattr(old, "_make", tuple)(items.values())
    container = old if id(old) in lasting else new
    for key, item in items.items():
        (operator.setitem if isinstance(container, list | dict) else object.__setattr__)(container, key, item)
    return container


def count(structure: Structure) -> int:
    return sum(map(count, structure.children)) if isinstance(structure, Branch) else int(structure is LEAF)


def labels(name: str, structure: Structure) -> list[str]:
    """For each leaf, how the user would write it."""
    if not isinstance(structure, Branch):
        return [name] * (structure is LEAF)
    keys = structure.keys if structure.kind is dict else range(len(structure.children))
    return [label for key, child in zip(keys, structure.children) for label in labels(f"{name}[{key!r}]", child)]


def shown(value: Any) -> str:
    if isinstance(getattr(value, "shape", None), torch.Size):
        return f"Tensor{list(value.shape)}"
    if isinstance(value, tuple | list):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(shown, value)))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {shown(item)}" for key, item in value.items()) + "}"
    return "None" if value is None else type(value).__name__

"""Finds which collected items are one tensor, or views of one, since a later line may change either in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import storage_of


class View(NamedTuple):
    """An item is a view of what `base` is at the same step."""

    base: Tensor

    def like(self, view: Tensor, item: Tensor, requires_grad: bool) -> Tensor:
        """The view of `item` that `view` is of `base`."""
        item = item if requires_grad else item.detach()
        return item.as_strided(view.shape, view.stride(), item.storage_offset() + view.storage_offset())


class Earlier(NamedTuple):
    """An item is each of `firsts` in turn, and from then on what `base` was that many steps before."""

    base: Tensor
    firsts: list[Tensor]


def delays(states: Sequence[Any]) -> dict[int, int | None]:
    """By the id of each state's stand-in: through how many others it gets its value. None if they go round."""
    sources, found = {id(state.before): id(state.after) for state in states if state.after is not state.before}, {}
    for start in sources:
        key, count = sources[start], 0
        while key in sources and count < len(sources):
            key, count = sources[key], count + 1
        found[start] = None if key in sources else count
    return found


def find_aliases(kept: Sequence[Tensor], others: Sequence[Tensor], states: Sequence[Any], steps: int) -> Any:
    """By the id of each tensor that is an alias. None if some overlap in a way that neither kind can say.

    `kept` are in lists that others can see, and `others` in the rest. No step changes `states` in place.
    """
    carried, found = {id(state.before): state for state in states}, dict[int, View | Earlier]()
    circling = [carried[key].before for key, delay in delays(states).items() if delay is None]
    waiting, groups = [*kept, *circling], dict[int, dict[int, Tensor]]()
    for tensor in waiting:  # which grows
        group = groups.setdefault(storage := storage_of(tensor), {})
        if not group:
            waiting += [one for one in (*others, *[state.before for state in states]) if storage_of(one) == storage]
        if id(tensor) in carried and id(tensor) not in group:
            base, firsts = tensor, list[Tensor]()
            while id(base) in carried and len(firsts) < steps:
                real, _, base = carried[id(base)]
                firsts.append(real)
            found[id(tensor)] = Earlier(base, firsts)
            waiting.append(carried[id(tensor)].after)
        group[id(tensor)] = tensor

    def stays_contiguous(tensor: Tensor) -> bool:
        alias = found.get(id(tensor))
        return not isinstance(alias, Earlier) or all(one.is_contiguous() for one in (alias.base, *alias.firsts))

    for views in [list(group.values()) for group in groups.values() if len(group) > 1]:
        bases = [one for one in views if id(one) in carried] or sorted(views, key=lambda one: not one.requires_grad)
        if (whole := whole_of(filter(stays_contiguous, bases), views)) is not None:
            found |= {id(one): View(whole) for one in views if one is not whole}
        elif _overlap(views):
            return None
    return found


def whole_of(bases: Iterable[Tensor], views: Sequence[Tensor]) -> Tensor | None:
    """The first of `bases` that is laid out as a kernel's result is, if all `views` can be made from it."""
    whole = next((one for one in bases if one.is_contiguous() and one.nbytes == one.untyped_storage().nbytes()), None)
    return whole if whole is not None and all(_is_plain_view(one, whole) for one in views) else None


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    return view.dtype == base.dtype and view.requires_grad <= base.requires_grad and not view.is_conj()


def _overlap(views: Sequence[Tensor]) -> bool:
    if len({view.dtype for view in views}) > 1:
        return True
    places = torch.arange(views[0].untyped_storage().nbytes() // views[0].itemsize, device="cpu")
    each = [places.as_strided(view.shape, view.stride(), view.storage_offset()).unique() for view in views]
    return len(torch.cat(each).unique()) < sum(map(len, each))

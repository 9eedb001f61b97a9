"""Refuses a backward pass that asks for the gradient of a result which other results of the loop were computed from.

In the plain loop that gradient includes those uses. In a fused one they lie inside the kernels, so it would be partial.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...frontend.context import is_library_file
from ...runtime.calls.autograd import plain_apply
from ...runtime.internals import running_backward
from ..capture.step_trace import code_of
from ..capture.tape import Tape, slots_in
from ..internals import backward_calls, is_view, set_hooks

_PARTIAL = (
    "autograd.grad, retain_grad or a hook asks for the gradient of a fused loop's state or item. Other results in the "
    "loss were computed from it inside the kernels, so that gradient would lack their part. Add a tensor of zeros to "
    "it in the step and ask for the gradient of that, or leave the loop unfused"
)
_SECOND = -1  # stands for the loop's own gradients among the results that a loss uses


class Result(NamedTuple):
    tensor: Tensor
    slot: int  # of the value on the step's tape
    step: int | None  # from the end. None for a stack of all steps, from which the loop computes nothing
    is_copied: bool = False  # if not, it shares its memory with `tensor`, but is no view of it
    target: Tensor | None = None  # a state that the loop changes in place, which gets its numbers and is the result


class _Watched(NamedTuple):
    tensor: Any  # weak, as is the next
    hooks: Any  # which outlive it
    slot: int
    step: int
    base: int | None  # the place of the node's result that it is, or that was written to it


class GradientGuard:
    """`carries` are the slots of each state before and after a step."""

    def __init__(self, tape: Tape, carries: Sequence[tuple[int, int]]) -> None:
        self._events, self._carries, self._checked = tape.events, carries, -1
        self._places: list[tuple[int, int | None]] = []  # the slot and the step of each of the node's results
        self._watched: list[_Watched] = []

    def joined(self, results: Sequence[Result]) -> list[Tensor]:
        """The results as tensors of one node, which any backward through the loop then meets."""
        self._places = [(result.slot, result.step) for result in results]
        targets = {at: one.target for at, one in enumerate(results) if one.target is not None}
        # A node with several results cannot write to a view.
        own = {at: one for at, one in targets.items() if results[at].tensor.requires_grad and not is_view(one)}
        found = list(_apply(self, results, own, *[result.tensor for result in results], *own.values()))
        for at, result in enumerate(results):
            if result.step is not None:
                self.watch(found[at], result.slot, result.step, at)
            elif found[at].requires_grad:
                set_hooks(found[at], _Hooks())
            if at in targets and at not in own:
                found[at] = targets[at].copy_(found[at])
                self.watch(found[at], result.slot, -1, at)
        return found

    def watch(self, tensor: Tensor, slot: int, step: int, base: int | None = None) -> None:
        """For a result of the node, or a view or a copy that stands for the loop's value at that slot and step."""
        if tensor.grad_fn is not None:
            # Unlike a node's own hooks, a tensor's run even if `autograd.grad` has no need of the node.
            set_hooks(tensor, hooks := _Hooks(check=_Check(self.check)))
            self._watched.append(_Watched(weakref.ref(tensor), weakref.ref(hooks), slot, step, base))

    def check(self, _: Any = None) -> None:
        if self._checked == running_backward():
            return
        self._checked = running_backward()
        # A GPU's backward runs in another thread than its caller.
        calls = [call for frame in sys._current_frames().values() for call in backward_calls(frame)]
        inputs = [one for _, given in calls for one in given]
        named = {id(one) for one in inputs}
        edges = {one.output_nr for one in inputs if not isinstance(one, Tensor) and self._owns(one.node)}
        asked = [one for one in self._watched if id(one.tensor()) in named or one.base in edges or _is_observed(one)]
        used = self._used_by([root for roots, _ in calls for root in roots]) if asked else set()
        if any(self._is_partial(one, used) for one in asked):
            raise RuntimeError(_PARTIAL)

    def link(self) -> Tensor | None:
        """A result of the node, through which a second derivative can come by it."""
        alive = [one.tensor() for one in self._watched]
        found = next((one for one in alive if one is not None and self._owns(one.grad_fn)), None)
        if found is None and any(map(_is_observed, self._watched)):
            raise RuntimeError(_PARTIAL)
        return found

    def _owns(self, node: Any) -> bool:
        return getattr(node, "guard", None) is self

    def _used_by(self, roots: Sequence[Any]) -> set[int]:
        """The places of the node's results that these tensors or edges depend on."""
        waiting: list[Any] = [(one.grad_fn if isinstance(one, Tensor) else one.node, one.output_nr) for one in roots]
        seen, used = set[Any]([None]), set()
        for node, place in waiting:  # which grows
            if self._owns(node):
                used.add(place)
            elif getattr(node, "differentiates", None) is self:
                used.add(_SECOND)
            elif node not in seen:
                seen.add(node)
                waiting += node.next_functions
        return used

    def _is_partial(self, asked: _Watched, used: Collection[int]) -> bool:
        if _SECOND in used:
            return True
        sources, earlier = [asked.slot], dict(self._carries)
        while sources[-1] in earlier and earlier[sources[-1]] not in sources:  # a state that is only handed on
            sources.append(earlier[sources[-1]])
        first, fed = asked.step + 1 - len(sources), self._fed_by(sources)
        for _ in self._carries if first < -1 else ():
            fed = self._fed_by(fed | {before for before, after in self._carries if after in fed})
        others = [self._places[place] for place in used if place != asked.base]
        return any(slot in fed and (step is None or step >= first) for slot, step in others)

    def _fed_by(self, slots: Collection[int]) -> set[int]:
        """`slots`, and all that the step computes from them."""
        fed = set(slots)
        for operator, args, kwargs, results, _ in [event for event in self._events if type(event) is tuple]:
            if not operator.takes_shape_only and not fed.isdisjoint(slots_in((*args, *kwargs))):
                if operator.written and not fed.issuperset(results):  # the target may be a view of any other value
                    fed.update(slot for slot, _ in self._places)
                fed.update(results)
        return fed


def _is_observed(watched: _Watched) -> bool:
    """By `retain_grad` or the user's hook. Torch's, such as FSDP's, only want to know when backward gets there."""
    tensor, hooks = watched.tensor(), watched.hooks()
    if tensor is not None and tensor.retains_grad:
        return True
    codes = [code_of(hook.__wrapped__) for hook in list(hooks.values())[1:]] if hooks else ()
    return any(code is None or not is_library_file(code.co_filename) for code in codes)


class _Check(functools.partial[None]):
    __torch_unserializable__ = True  # or `torch.save` would warn of it


class _Hooks(dict[Any, Any]):
    """Autograd calls the hooks of all of a node's results, with None if one has no gradient. The loop's get none."""

    def __setitem__(self, key: Any, hook: Any) -> None:
        @functools.wraps(hook)
        def unless_absent(gradient: Tensor | None) -> Any:
            return None if gradient is None else hook(gradient)

        super().__setitem__(key, unless_absent)


class _OneNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, guard: GradientGuard, results: Sequence[Result], targets: Any, *tensors: Tensor) -> Any:
        ctx.guard, ctx.targets = guard, len(targets)
        ctx.set_materialize_grads(False)
        made = [
            old.clone(memory_format=torch.contiguous_format) if result.is_copied else old.detach()
            for old, result in zip(tensors, results)
        ]
        for place, target in targets.items():
            made[place] = target.copy_(made[place])
        ctx.mark_dirty(*targets.values())
        ctx.mark_non_differentiable(*[new for new, old in zip(made, tensors) if not old.requires_grad])
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.guard.check()
        if torch.is_grad_enabled() and (link := ctx.guard.link()) is not None:
            gradients = tuple(one if one is None else _Linked.apply(ctx.guard, one, link) for one in gradients)  # type: ignore[no-untyped-call]
        return None, None, None, *gradients, *[None] * ctx.targets


class _Linked(torch.autograd.Function):
    """Marks the graph of the loop's gradients. In the plain loop that graph uses every result."""

    @staticmethod
    def forward(ctx: Any, guard: GradientGuard, gradient: Tensor, _: Tensor) -> Tensor:
        ctx.differentiates = guard
        ctx.set_materialize_grads(False)
        return gradient.view_as(gradient)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None, gradient, None


_apply = plain_apply(_OneNode)

"""Refuses a backward pass that asks for the gradient of a result which other results of the loop were computed from.

In the plain loop that gradient includes those uses. In a fused one they lie inside the kernels, so it would be partial.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...frontend.context import is_library_file
from ...runtime.calls.autograd import plain_apply
from ..capture.step_trace import code_of
from ..capture.tape import Tape, slots_in
from ..internals import inputs_of_backward, is_view, set_hooks

_PARTIAL = (
    "autograd.grad, retain_grad or a hook asks for the gradient of a fused loop's state or item. Other results in the "
    "loss were computed from it inside the kernels, so that gradient would lack their part. Add a tensor of zeros to "
    "it in the step and ask for the gradient of that, or leave the loop unfused"
)


class Result(NamedTuple):
    tensor: Tensor
    slot: int  # of the value on the step's tape
    step: int | None  # from the end. None for a stack of all steps, from which the loop computes nothing
    is_copied: bool = False  # if not, it shares its memory with `tensor`, but is no view of it
    target: Tensor | None = None  # a state that the loop changes in place, which gets its numbers and is the result


def guarded(results: Sequence[Result], tape: Tape, carries: Sequence[tuple[int, int]]) -> list[Tensor]:
    """The results as tensors of one node. `carries` are the slots of each state before and after a step."""
    guard = _Guard(tape.events, carries, [result[1:3] for result in results])
    # A node with several results cannot write to a view.
    targets = {at: one.target for at, one in enumerate(results) if one.target is not None}
    own = {at: target for at, target in targets.items() if results[at].tensor.requires_grad and not is_view(target)}
    tensors: list[Tensor] = list(_apply(guard, results, own, *[result.tensor for result in results], *own.values()))
    for place, tensor in enumerate(tensors):
        if tensor.requires_grad:
            # Unlike a node's own hooks, a tensor's run even if `autograd.grad` has no need of the node.
            hooks = _Hooks(note=_Note(guard.note, place))
            set_hooks(tensor, hooks)
            guard.held[place] = weakref.ref(tensor), weakref.ref(hooks)
    return [targets[at].copy_(one) if at in targets and at not in own else one for at, one in enumerate(tensors)]


class _Guard:
    def __init__(self, events: Sequence[Any], carries: Sequence[tuple[int, int]], places: Sequence[Any]) -> None:
        self._events, self._carries, self._places = events, carries, places
        self._has_gradient: dict[int, bool] = {}
        self.held: dict[int, tuple[Any, Any]] = {}  # each tensor and its hooks, which outlive it

    def note(self, place: int, gradient: Tensor | None) -> None:
        self._has_gradient[place] = gradient is not None
        if place == next(reversed(self.held)):
            for asked in self._asked():
                if self._is_partial(asked):
                    raise RuntimeError(_PARTIAL)

    def _asked(self) -> Iterator[int]:
        for place, (tensor, hooks) in self.held.items():
            if ((one := tensor()) is not None and one.retains_grad and self._owns(one.grad_fn)) or _has_own(hooks()):
                yield place
        for frame in sys._current_frames().values():  # a GPU's backward runs in another thread than its caller
            for one in inputs_of_backward(frame):
                if self._owns(one.grad_fn if isinstance(one, Tensor) else one.node):
                    yield one.output_nr

    def _owns(self, node: Any) -> bool:
        return getattr(node, "guard", None) is self

    def _is_partial(self, asked: int) -> bool:
        slot, step = self._places[asked]
        if step is None:
            return False
        sources, earlier = [slot], dict(self._carries)
        while sources[-1] in earlier and earlier[sources[-1]] not in sources:  # a state that is only handed on
            sources.append(earlier[sources[-1]])
        first, fed = step + 1 - len(sources), self._fed_by(sources)
        for _ in self._carries if first < -1 else ():
            fed = self._fed_by(fed | {before for before, after in self._carries if after in fed})
        others = [self._places[place] for place, has in self._has_gradient.items() if has and place != asked]
        return any(slot in fed and (step is None or step >= first) for slot, step in others)

    def _fed_by(self, slots: Collection[int]) -> set[int]:
        """`slots`, and all that the step computes from them."""
        fed = set(slots)
        for operator, args, kwargs, results, _ in [event for event in self._events if type(event) is tuple]:
            if not operator.takes_shape_only and not fed.isdisjoint(slots_in((*args, *kwargs))):
                if operator.written and not fed.issuperset(results):  # the target may be a view of any other value
                    fed.update(slot for slot, _ in self._places if slot not in slots)
                fed.update(results)
        return fed


class _Note(functools.partial[None]):
    __torch_unserializable__ = True  # or `torch.save` would warn of it


class _Hooks(dict[Any, Any]):
    """Autograd calls the hooks of all of a node's results, with None if one has no gradient. The loop's get none."""

    def __setitem__(self, key: Any, hook: Any) -> None:
        @functools.wraps(hook)
        def unless_absent(gradient: Tensor | None) -> Any:
            return None if gradient is None else hook(gradient)

        super().__setitem__(key, unless_absent)


def _has_own(hooks: _Hooks | None) -> bool:
    """Whether the user has added a hook. Torch's, such as those of FSDP, only want to know when backward gets here."""
    codes = [code_of(hook.__wrapped__) for hook in list((hooks or {}).values())[1:]]
    return any(code is None or not is_library_file(code.co_filename) for code in codes)


class _OneNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, guard: _Guard, results: Sequence[Result], targets: Any, *tensors: Tensor) -> Any:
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
        return None, None, None, *gradients, *[None] * ctx.targets


_apply = plain_apply(_OneNode)

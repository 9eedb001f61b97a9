"""Links a fused loop's results to the same tensors as autograd links the plain loop's to.

So a result requires a gradient only where the loop's does, and a weight that the loss does not reach keeps a `grad` of
None. An optimiser skips such a weight, but would decay one whose gradient is zeros.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..capture.step_trace import StepTrace
from .loop import ScanLoop


class GradientReach:
    """Which tensors give each result of the loop a gradient, as a mask with a bit for each tensor.

    `of_step` has those masks for one step. Its bits are for `sources`: the step's arguments, then its captured tensors.
    """

    def __init__(
        self,
        loop: ScanLoop,
        traced: StepTrace,
        of_step: Sequence[int],
        sources: Sequence[Tensor],
        reset_states: Sequence[Tensor],
    ) -> None:
        self._tensors = [*sources, *reset_states]
        wanted = sum(tensor.requires_grad << at for at, tensor in enumerate(self._tensors)) if traced.tape.grad else 0
        shape = (
            traced.tape.inputs - traced.states,
            traced.states,
            traced.outputs,
            len(sources) if reset_states else None,
        )
        self._masks = [mask & wanted for mask in _of_loop(tuple(of_step), *shape, loop.remaining, loop.skips)]
        self._used = _union(self._masks)
        self._optional = _union(self._used & ~mask for mask in self._masks if mask)
        if self._used and True in [event[0].is_flat for event in traced.tape.events if type(event) is tuple]:
            self._optional = self._used
        # The tensors that any backward has reached so far. This is never reset, since a second derivative may arrive
        # through the graph of a first.
        self._reached = [0]

    def gated(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The sources and the reset states. One that no result depends on is detached, as its graph may be freed."""
        tensors = [
            tensor.detach() if tensor.requires_grad and not self._used >> at & 1 else tensor
            for at, tensor in enumerate(operands)
        ]
        if places := _bits(self._optional):
            gated = _Gate.apply(self._reached, places, *[tensors[at] for at in places])  # type: ignore[no-untyped-call]
            for at, tensor in zip(places, gated):
                tensors[at] = tensor
        return tensors

    def applied(self, results: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for result, mask in zip(results, self._masks):
            if result.requires_grad and not mask:
                result = result.detach()
            elif mask and not result.requires_grad:  # its derivative is 0, as that of `sign` is
                result = _Flat.apply(result, *[self._tensors[at] for at in _bits(mask)])  # type: ignore[no-untyped-call]
            elif mask & self._optional:
                node = result.grad_fn or (result := result.clone()).grad_fn
                node.register_prehook(functools.partial(_note, self._reached, mask, result.output_nr))  # type: ignore[union-attr]
            found.append(result)
        return found


@functools.lru_cache(maxsize=1024)
def _of_loop(
    of_step: tuple[int, ...], first: int, count: int, outputs: int, reset_states: int | None, steps: int, skips: bool
) -> list[int]:
    """The masks of the loop's results. `first` and `reset_states` are the bits of the first state and of its reset."""
    own = (1 << count) - 1 << first

    def after(states: Sequence[int], masks: Sequence[int]) -> list[int]:
        given = [mask | (0 if reset_states is None else 1 << reset_states + place) for place, mask in enumerate(states)]
        return [mask & ~own | _union(given[at - first] for at in _bits(mask & own)) for mask in masks]

    def last(states: Sequence[int]) -> list[int]:
        masks = after(states, of_step[outputs:])
        return [mask | (states[place] if skips and place < count else 0) for place, mask in enumerate(masks)]

    states = [1 << first + place for place in range(count)]
    history: list[list[int]] = []  # the states' bits before each step, until they repeat
    while len(history) < steps and states not in history:
        history.append(states)
        states = last(states)[:count]
    start = history.index(states) if len(history) < steps else 0
    final = history[start + (steps - 1 - start) % (len(history) - start)]
    return [*map(_union, zip(*[after(states, of_step[:outputs]) for states in history])), *last(final)]


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _bits(mask: int) -> list[int]:
    return [at for at in range(mask.bit_length()) if mask >> at & 1]


def _note(reached: list[int], mask: int, position: int, gradients: Sequence[Tensor | None]) -> None:
    if gradients[position] is not None:
        reached[0] |= mask


def _likes(tensors: Sequence[Tensor]) -> list[Callable[[], Tensor]]:
    """For each tensor, a function that makes zeros like it, and that does not keep it alive."""
    return [functools.partial(torch.zeros, one.shape, dtype=one.dtype, device=one.device) for one in tensors]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reached: list[int], places: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.reached, ctx.places, ctx.likes = reached, places, _likes(tensors)
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        found = [
            None if not ctx.reached[0] >> at & 1 else like() if gradient is None else gradient
            for at, gradient, like in zip(ctx.places, gradients, ctx.likes)
        ]
        return None, None, *found


class _Flat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.likes = _likes(sources)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *[like() for like in ctx.likes]

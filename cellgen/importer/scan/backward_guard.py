"""Runs a loop and its backward again, in plain torch from its tape, where the kernels' gradients would be wrong.

An `autograd.Function`'s backward is compiled during forward, so what it reads may have changed since. And a loss may
use only some items of a list: autograd skips the other steps, but kernels multiply theirs by 0, which may give NaN.
Only the kernels can repeat their random numbers, so they themselves run a step that draws again.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments.assertions import is_hidden
from ...runtime.noise import keys_kept
from ..capture.replay import TapeCall, TapeReplay
from ..capture.step_trace import BackwardTraces, StepTrace
from .loop import ScanLoop

_CHANGED = "the backward of an autograd.Function reads {}, which has changed since the forward pass"
_UNUSED = (
    "a fused loop's gradient is not finite. That may come from an item which the loss leaves out, and a step that "
    "draws random numbers cannot run again without it. Give every item a finite derivative, or leave the loop unfused"
)

Gradients = Sequence[Tensor | None]
Kernels = Callable[..., tuple[list[Tensor], list[Tensor]]]  # from the operands, and perhaps another `mask`


class PlainBackward:
    """`operands` are the loop's arguments, the captured tensors and the states after a reset. The outputs at the places
    `listed` become the items of a list."""

    def __init__(
        self, loop: ScanLoop, traced: StepTrace, operands: Sequence[Tensor], listed: Collection[int], kernels: Kernels
    ) -> None:
        self._kernels, self._batch, self.keys = kernels, loop.batch, dict[int, Tensor]()
        self.operands, self.listed, self.backwards, self._tape = operands, listed, traced.backward, traced.tape
        self._outside = list(map(id, traced.tape.captured_tensors()))
        self._counts = len(loop.xs), len(loop.statics), traced.states, traced.outputs
        self._course = loop.dim, loop.remaining, loop.reverse
        self._flags = [None if flag is None else loop.rest(flag) for flag in (loop.running(), loop.reset)]
        self.incoming: Gradients = ()  # while the kernels' backward runs

    def before_kernels(self) -> Sequence[Tensor]:
        """The operands for the kernels."""
        return _Before.apply(self, *self.operands) if self.listed else self.operands  # type: ignore[no-untyped-call]

    def after_kernels(self, results: Sequence[Tensor]) -> list[Tensor]:
        return list(_After.apply(self, len(results), *results, *self.operands))  # type: ignore[no-untyped-call]

    def after_change(self, name: str, incoming: Gradients) -> Gradients:
        assert self.backwards is not None
        replay = TapeReplay(self.backwards.record_again())
        if _draws(replay):
            raise RuntimeError(f"{_CHANGED.format(name)}. Change it after backward, or pass it to forward")
        warnings.warn(f"{_CHANGED.format(name)}, so scan's backward is a plain loop", RuntimeWarning, stacklevel=1)
        return self._gradients(replay, incoming)

    def unless_spoiled(self, found: Gradients) -> Gradients:
        """The kernels' gradients, or else those of only the steps that the loss uses."""
        incoming, self.incoming = self.incoming, ()
        if not incoming or _are_finite(found):
            return found
        replay = TapeReplay(self._tape)
        return self._without_last_steps(found, incoming) if _draws(replay) else self._gradients(replay, incoming)

    def _without_last_steps(self, found: Gradients, incoming: Gradients) -> Gradients:
        """From the kernels, with the same random numbers, and only up to the last step that the loss uses."""
        (dim, steps, reverse), outputs = self._course, self._counts[3]
        used = torch.zeros(outputs + 1, steps, dtype=torch.bool, device="cpu")  # in running order
        for place, gradient in enumerate(incoming):
            if gradient is not None and place < outputs:
                flags = gradient.ne(0).movedim(dim, 0).reshape(steps, -1).any(1).cpu() | (place not in self.listed)
                used[place] = flags.flip(0) if reverse else flags
            elif gradient is not None:
                used[outputs, -1] |= gradient.any().cpu()
        count = int(used.any(0).flip(0).cumsum(0).count_nonzero())
        if count < steps:
            runs = torch.arange(steps, device=self.operands[0].device) < count
            mask = (runs.flip(0) if reverse else runs)[:, None].expand(steps, self._batch).movedim(0, dim)
            is_second = torch.is_grad_enabled()
            with torch.enable_grad(), keys_kept(self.keys):
                operands = [one.view_as(one) for one in self.operands]
                found = _pulled_back(zip(self._kernels(operands, mask=mask)[0], incoming), operands, is_second)
        # An item that is a state feeds the next step in any case. In float16 an overflow is routine, and is skipped.
        states = self._tape.results[outputs:]
        own = [at for at in self.listed if self._tape.results[at] not in states and incoming[at] is not None]
        is_half = any(tensor.dtype == torch.float16 for tensor in self._tape.tensors)
        if not (used[own, :count].all() or is_half or _are_finite(found)) and _are_finite(incoming):
            raise RuntimeError(_UNUSED)
        return found

    def _gradients(self, replay: TapeReplay, incoming: Gradients) -> Gradients:
        is_second, (dim, _, reverse) = torch.is_grad_enabled(), self._course
        with torch.enable_grad():
            operands = [one.view_as(one) for one in self.operands]  # one may have been computed from another
            plain, pairs = self._run(replay, operands), list[Any]()
            for place, pair in enumerate(zip((*plain.stacked()[0], *plain.state, *plain.ys[-1][1]), incoming)):
                if place in self.listed and pair[1] is not None:
                    pairs += zip([y[0][place] for y in plain.ys[:: -1 if reverse else 1]], pair[1].unbind(dim))
                else:
                    pairs.append(pair)
            # An item or a last state that the loss leaves out has a gradient of zeros by now.
            pairs = [(a, b) for a, b in pairs if not self.listed or (b is not None and b.any())]
            return _pulled_back(pairs, operands, is_second)

    def _run(self, replay: TapeReplay, tensors: Sequence[Tensor]) -> ScanLoop:
        inputs, statics, states, outputs = self._counts
        first, end = inputs + statics, inputs + statics + states + len(self._outside)
        known = dict(zip(self._outside, tensors[first + states : end]))
        captured = [known.get(id(one), one) for one in replay.tape.captured_tensors()]

        def step(state: list[Tensor], x: list[Tensor], static: list[Tensor]) -> Any:
            made = copy.copy(replay).run([one.clone() for one in (*x, *static, *state)], captured)
            return made[outputs : outputs + states], (made[:outputs], made[outputs + states :])

        xs, static = list(tensors[:inputs]), {"static": list(tensors[inputs:first])}
        plain = ScanLoop(step, list(tensors[first : first + states]), xs, static, *self._course)
        plain.init, (plain.mask, plain.reset) = list(tensors[end:]), self._flags
        plain.run(plain.steps)
        return plain


def drop_zero_gradients(stack: Tensor, pieces: Sequence[Tensor], first: int) -> None:
    """For the stack of a list that a loop reads from `first` on. Autograd is to skip the work on unused items."""
    is_kept = [piece.is_leaf or place == first for place, piece in enumerate(pieces)]

    def dropped(gradients: Gradients, incoming: Gradients) -> Gradients:
        if incoming[0] is None or is_hidden(incoming[0]):
            return gradients
        used = incoming[0].ne(0).reshape(len(is_kept), -1).any(1).tolist()
        return tuple(one if keeps or use else None for one, keeps, use in zip(gradients, is_kept, used))

    if stack.grad_fn is not None:
        stack.grad_fn.register_hook(dropped)


def checked(backwards: BackwardTraces, results: Sequence[Any]) -> None:
    """Makes a layer's backward raise if such a change happened, since a layer has no plain loop to run."""

    def check(_: Any) -> None:
        if name := backwards.change():
            raise RuntimeError(f"{_CHANGED.format(name)}. Change it after backward, or pass it to forward")

    for result in results:
        if isinstance(result, Tensor) and result.grad_fn is not None:
            result.grad_fn.register_prehook(check)


def _pulled_back(pairs: Iterable[tuple[Tensor, Any]], operands: Sequence[Tensor], is_second: bool) -> Gradients:
    """From results, each with its gradient or None, to the gradients of `operands`."""
    if not (used := [(result, given) for result, given in pairs if result.requires_grad and given is not None]):
        return [None] * len(operands)
    (results, given), wanted = zip(*used), [one for one in operands if one.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, given, create_graph=is_second, allow_unused=True))
    return [next(found) if one.requires_grad else None for one in operands]


def _are_finite(gradients: Gradients) -> bool:
    """True also where the host cannot look."""
    given = [one for one in gradients if one is not None]
    if not given or any(map(is_hidden, given)):
        return True
    return bool(torch.stack([one.detach().sum().abs().to(given[0].device) for one in given]).isfinite().all())


def _draws(replay: TapeReplay) -> bool:
    return any(isinstance(call, TapeCall) and call.operator.draws for call in replay.steps)


def _handed_on(ctx: Any, plain: PlainBackward, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    ctx.plain = plain
    ctx.set_materialize_grads(False)
    results = tuple(tensor.detach() for tensor in tensors)
    ctx.mark_non_differentiable(*[new for new, old in zip(results, tensors) if not old.requires_grad])
    return results


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: PlainBackward, *operands: Tensor) -> tuple[Tensor, ...]:
        return _handed_on(ctx, plain, operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, *ctx.plain.unless_spoiled(gradients)


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: PlainBackward, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _handed_on(ctx, plain, tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        plain = ctx.plain
        if plain.backwards is not None and (name := plain.backwards.change()) is not None:
            return None, None, *[None] * len(gradients), *plain.after_change(name, gradients)
        plain.incoming = gradients if plain.listed else ()
        return None, None, *gradients, *[None] * len(plain.operands)

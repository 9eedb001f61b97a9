"""Gives the attributes that a module of `from_module` writes their values at the last step, as `scan` does.

The rows among them are further states of the module's cell, which the caller neither gives nor gets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime.layer import call
from ...runtime.request import Request, Stack
from ..capture.step_trace import StepTrace
from ..scan.results import write_attributes
from ..specialize.fused import packed


class Writes(NamedTuple):
    traced: StepTrace
    variant: Any  # the `Variant` whose cell has those states


def check_stack(writes: Sequence[Writes | None]) -> None:
    counts = {0 if one is None else len(_likes(one.traced)) - one.traced.states for one in writes}
    if len(counts) > 1:
        name = next(change.name for one in writes if one is not None for change in one.traced.writes)
        raise CellError(
            f"the modules of this stack write different numbers of tensors to attributes, such as {name}. "
            "Make a layer of each, or return those tensors as states"
        )


def with_writes(
    stack: Stack, writes: Sequence[Writes | None], count: int, rows: tuple[int, ...], request: Request
) -> Any:
    """`call`, for a caller who knows of `count` states. `rows` is `(B,)`, or empty."""

    def padded(state: Any) -> Any:
        own = state if isinstance(state, tuple) or count > 1 else (state,)
        forms = stack.cells[0].compiled.state_forms
        if state is None or len(forms) == count or not isinstance(own, tuple | list) or len(own) != count:
            return state
        tensors = [tensor for one in own for tensor in (one if isinstance(one, list) else [one])]
        like = next((one for one in tensors if torch.is_floating_point(one)), tensors[0])
        more: list[Any] = []
        for place, form in enumerate(forms[count:], count):
            shapes = [() if form.bare else packed(_likes(one.traced)[place].shape[1:]) for one in writes if one]
            zeros = [like.new_zeros((*rows, *shape), dtype=torch.int64 if form.indices else None) for shape in shapes]
            more.append(torch.stack(zeros) if len(set(shapes)) == 1 else zeros)
        return (*own, *more)

    output, finals, *rest = call(
        stack, request._replace(state=padded(request.state), reset_state=padded(request.reset_state))
    )
    finals = finals if isinstance(finals, tuple) else (finals,)
    for level, one in enumerate(writes):
        if one is not None:
            last = [(v if like.requires_grad else v.detach(), like) for v, like in zip(finals, _likes(one.traced))]
            write_attributes(one.traced, [v[level].reshape(-1, *like.shape[1:]).to(like.dtype) for v, like in last])
    return output, finals[0] if count == 1 else finals[:count], *rest


def _likes(traced: StepTrace) -> list[Tensor]:
    return [traced.tape.tensors[slot] for slot in traced.tape.results[traced.outputs :]]

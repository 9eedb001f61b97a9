"""Two cases that `scan` turns into others: a loop with no steps, and rows that start from None in the middle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CellError
from ..capture.isolation import isolated
from ..capture.step_trace import Convention, rehearse
from ..capture.structures import flatten, parts_of, unflatten
from .loop import ScanLoop, check_outputs, chosen, pair_of


def no_ys(loop: ScanLoop) -> Any:
    """Empty ys. A rehearsal on zeros gives their shapes."""
    xs = [x.new_zeros(x.shape[1:]) if isinstance(x, Tensor) else x.start for x in loop.columns()]

    def run(_: Sequence[Tensor]) -> Any:
        leaves, structure = flatten((loop.init, unflatten(xs, loop.x_structure)))
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return loop.step(*unflatten(copies, structure), **loop.static)

    convention = Convention(
        "scan", (), run, lambda result, _: ([], [], flatten(pair_of(result)[1])), (loop.step,), True
    )
    try:
        with isolated():
            ys, structure = rehearse(convention, []).details
    except CellError as cause:
        message = f"there are no steps, and a trial of step cannot give the shapes of ys: {cause.message}"
        raise CellError(message, *cause.args[1:]) from cause.__cause__
    check_outputs(ys)
    return unflatten([y.new_empty((0, *y.shape)).movedim(0, min(loop.dim, y.dim())).clone() for y in ys], structure)


def with_fresh_starts(loop: ScanLoop) -> ScanLoop:
    """If `init` holds None, a row that starts late or is reset needs the step to see None, while others need not.

    The step of the loop that this returns calls `step` both ways, and picks by row.
    """
    if not loop.has_flags or not _holds_none(loop.init):
        return loop
    running, reset = (None if one is None else one.movedim(loop.dim, 0) for one in (loop.running(), loop.reset))
    running = torch.ones_like(reset) if running is None else running  # type: ignore[arg-type]
    in_order = running.flip(0) if loop.reverse else running
    starts = in_order & (in_order.cumsum(0) == 1)
    starts[0] = False
    if reset is None and not starts.any():
        return loop
    starts = (starts.flip(0) if loop.reverse else starts) | (False if reset is None else reset & running)
    own_step, init, structure = loop.step, loop.init, flatten(loop.init)[1]

    def step(state: Any, given: Any, **static: Any) -> Any:
        x, is_fresh = given
        if flatten(state)[1] == structure:  # it still has its Nones
            return own_step(chosen(~is_fresh, state, init), x, **static)
        return chosen(~is_fresh, pair_of(own_step(state, x, **static)), pair_of(own_step(init, x, **static)))

    step.__wrapped__ = own_step  # type: ignore[attr-defined]
    xs = unflatten(loop.xs, loop.x_structure), starts.movedim(0, loop.dim)
    other = ScanLoop(step, init, xs, loop.static, loop.dim, loop.steps, loop.reverse, loop.batch)
    other.lengths, other.mask = loop.lengths, loop.mask
    return other


def _holds_none(nest: Any) -> bool:
    return nest is None or any(map(_holds_none, (parts_of(nest) or {}).values()))

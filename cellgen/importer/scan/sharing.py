"""Finds the leaves of a `scan` that all rows share, though their first axis happens to be as long as the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...errors import CellError
from ..capture.isolation import isolated
from ..capture.replay import TapeCall, decode
from ..capture.step_trace import Convention, StepFailed, rehearse
from ..capture.structures import flatten, unflatten
from ..loops.batch_axes import unlike_the_batch
from .loop import ScanLoop, pair_of


def shared_leaves(loop: ScanLoop) -> frozenset[int]:
    """Places among the leaves of a step's `x`, statics and state. A rehearsal shows which axes the step lines up."""
    x = unflatten([column[loop.time()] for column in loop.columns()], loop.x_structure)
    leaves, structure = flatten((x, loop.static, loop.state))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    def run(tensors: Sequence[Tensor]) -> Any:
        given = dict(zip(places, tensors))
        x, static, state = unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        return loop.step(state, x, **static)

    def read(result: Any, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], None]:
        return [leaf for leaf in flatten(pair_of(result)[::-1])[0] if isinstance(leaf, Tensor)], [], None

    convention = Convention(
        "scan", tuple([(f"input{place}", "input") for place in places]), run, read, (loop.step,), True
    )
    try:
        with isolated():
            tape = rehearse(convention, [leaves[place] for place in places]).tape
    except (StepFailed, TypeError):  # the real step will say what is wrong
        return frozenset()
    except CellError:
        _refuse_if_ambiguous([leaves[place] for place in places], loop.batch)
        return frozenset()
    calls = [call for call in decode(tape) if type(call) is TapeCall]
    return frozenset(places[slot] for slot in unlike_the_batch(tape, calls, loop.batch))


def _refuse_if_ambiguous(tensors: Sequence[Tensor], batch: int) -> None:
    """Without a rehearsal, a leaf that broadcasts against a larger one could have rows or be shared."""
    for leaf in tensors:
        for other in tensors:
            if leaf.shape[:1] == (batch,) and other.dim() > leaf.dim() and other.shape[-leaf.dim() :] == leaf.shape:
                raise ValueError(
                    f"with lengths, mask or reset, scan cannot tell whether a tensor of shape {list(leaf.shape)} has "
                    f"a row for each of the {batch} sequences or is shared, as the step cannot be traced. Give it as "
                    f"many axes as the one of shape {list(other.shape)}, with the batch first"
                )

"""A look at the step of a `scan` that is being exported, whose tensors have no data and sizes that are free."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..runtime.export.mode import is_for_onnx
from .catalogue import find_plan
from .effects import Watch
from .free_sizes import FreeSizes
from .fused import Plan
from .look import Convention, Look, look
from .loop import Loop


def check_mode(plan: Plan, watch: Watch) -> None:
    if plan.cell.compiled.random_spaces and is_for_onnx() and watch.sees_training():
        raise ValueError(
            "the step of scan uses a module in training mode, and draws random numbers that are not meant for ONNX. "
            "Call eval() on the model before exporting it"
        )


def look_without_data(loop: Loop, watch: Watch, convention: Convention, states: Sequence[Tensor]) -> tuple[Look, Plan]:
    """Each size that the exporter leaves open, other than T and B, is a Length."""
    shapes = [(x.shape[1 - loop.dim], *x.shape[2:]) for x in loop.xs] + [v.shape for v in (*loop.statics, *states)]
    sizes = FreeSizes(convention, watch, (*loop.xs, *loop.statics, *states), shapes)
    lengths = sizes.guard()
    sizes.check_numbers()
    with sizes.at({}) as examples:
        seen = look(convention, examples)
        return seen, find_plan(convention, seen, examples, lengths)

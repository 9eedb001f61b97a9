"""Why an operation cannot be imported, with only those remedies that apply to it."""

from __future__ import annotations

import re
from typing import Any

from ...errors import CellError
from ...frontend.context import error
from ...ir.graph import Location

# By the name of the torch function: what goes wrong inside these says nothing about the user's own line.
_INSIDE_TORCH = {
    "instance_norm": "torch computes it as a batch norm. Use F.group_norm with a group for each channel",
    "rrelu": "it draws its slopes out of sight. Use torch.where, with slopes from torch.rand_like",
}

_UNKNOWN = "the operation '{}' cannot be fused"

BRANCH = (
    "this turns a tensor into a Python value, to branch on it or to use it as a number, but the step is compiled once "
    "for all data. Use torch.where, torch.maximum or torch.clamp, and keep numbers as tensors"
)
ASSERTION = "a fused loop would leave this assertion out. Make it before or after the loop"
CAUGHT = (
    "this raises an error for some numbers, which the step may catch. A fused loop would go on with NaN. "
    "Make the numbers valid first, as with clamp or torch.where"
)
IN_A_LIST = (
    "this makes a tensor from a list that holds tensors, which torch reads as Python numbers. "
    "Use torch.stack, with detach if no gradient is to pass"
)
BY_MASK = "this chooses elements by a mask that depends on the data. Use torch.where"
CHECKPOINT = (
    "checkpointing within a step cannot be fused, and a fused loop chooses for itself what to save. "
    "Call the function directly"
)
GRADIENT_HOOK = (
    "a hook on a gradient would not run in a fused loop. Clip gradients after backward, "
    "or scale them with an elementwise autograd.Function"
)
BACKWARD_HOOK = (
    "{} has a backward hook, which would not run in a fused loop. "
    "Remove it, or register it on the parameters or on a module around the loop"
)
AUTOGRAD = "a step that calls autograd cannot be fused. Write the derivative as a formula"
NEW_DATA = (
    "the step replaces the .data of {}, and a fused loop would not. Use the new value directly, "
    "or change it outside the step (after the optimiser's step, say)"
)
IN_PLACE = (
    "the step changes {} in place, and a fused loop would not. "
    "Make it a state, or change it outside the step (after the optimiser's step, say)"
)
BACKWARD_IN_PLACE = "this backward changes a tensor of its forward in place. Work on a clone"
NESTED_FUNCTION = "this backward calls another autograd.Function. Write it with plain operations"
MEMORY = "this asks where a tensor lies in memory, which is another place at each step. Use its shape and its values"
REQUIRES_GRAD = (
    "this changes in place whether a tensor requires a gradient. Use v.detach(), and leave requires_grad as it is"
)
SIDE_RESULT = (
    "this uses a side result of an operation, such as the indices of a pooling, which a fused loop leaves out. "
    "Compute it apart, as with argmax"
)
BATCH_STATISTICS = (
    "batch normalisation takes statistics across the batch, and a fused loop sees one sequence at a time. "
    "nn.LayerNorm takes them across the features"
)


class Unnamed(CellError):
    """A refusal whose message has `{}` for the name of `thing`, a tensor or a module. A trace knows that name."""

    def __init__(self, message: str, thing: Any, where: Location | None) -> None:
        super().__init__(message, *(where or ()))
        self.thing = thing

    def named(self, name: str | None, otherwise: str) -> CellError:
        is_counter = name == "num_batches_tracked"  # the first thing that nn.BatchNorm1d changes
        return CellError(BATCH_STATISTICS if is_counter else self.message.format(name or otherwise), *self.args[1:])


class Unfusable(CellError):
    """An operation that no step can do. The lowerer adds whether it could be done outside the loop."""


def unfusable(reason: str) -> Unfusable:
    return Unfusable(*error(reason).args)


def unknown_operation(name: str) -> CellError:
    return unfusable(_UNKNOWN.format(name))


def mixes_rows() -> CellError:
    return unfusable(
        "this mixes rows of the batch, and a fused loop sees one sequence at a time. Work along the features (dim=-1), "
        "as nn.LayerNorm does. In place of a branch on data, use torch.where"
    )


def explain(refusal: CellError, function: str, uses_state: bool | None) -> CellError:
    """Words a refusal from inside the torch function `function`. `uses_state` is None if no operand has rows."""
    if function in _INSIDE_TORCH:
        return error(f"{function} cannot be fused, because {_INSIDE_TORCH[function]}")
    inner = re.fullmatch(_UNKNOWN.format(r"(\w+)"), refusal.message)
    if inner and function and not function.startswith("_") and inner[1] != function.rstrip("_"):
        refusal = unfusable(f"{_UNKNOWN.format(function)}, as torch computes it with {inner[1]!r}")
    if not isinstance(refusal, Unfusable) or uses_state is None:
        return CellError(*refusal.args)
    if uses_state:
        return error(f"{refusal.message}. It uses the state, so a step that needs it has to stay a plain loop")
    return error(f"{refusal.message}. It uses no state, so it can be done for the whole sequence before the loop")

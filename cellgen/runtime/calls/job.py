"""What a layer hands to a back end, and what a back end must offer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..layouts import Steps, Waves
from ..signature import SizedCell

Tensors = Sequence[Tensor | None]


class Job(NamedTuple):
    """One layer's work in one call, in all its directions."""

    cell: SizedCell
    layout: Steps | Waves
    rows: int  # of the caller's inputs and outputs
    edges: int
    reverse: tuple[bool, ...]  # one entry per direction
    dtype: torch.dtype  # of products' operands and, unless `mixed`, of all but states and exact operands
    device: torch.device
    wanted: tuple[bool, ...]  # per output; the first is always wanted
    schedule: str  # "auto", "step" or "persistent"
    state_dtype: torch.dtype  # of the final states
    rounds_factors: bool = False  # though `dtype` is float32, products may round their operands to bfloat16
    mixed: bool = False  # as under autocast: `dtype` has 16 bits, and what is not a product's stays float32
    wide_outputs: tuple[bool, ...] = ()  # in a mixed job, which outputs are float32
    batch_first: bool = False  # step `t` of sequence `b` is row `b * steps + t`. Never for Triton, or packed rows


def output_dtypes(job: Job) -> list[torch.dtype]:
    wide = torch.promote_types(job.dtype, torch.float32)
    return [wide if exact else job.dtype for exact in job.wide_outputs or job.cell.signature.exact_outputs]


def with_initial_states(job: Job, operands: Tensors) -> Tensors:
    """`operands`, with a tensor for each state that was left to start at its initial value."""
    if not isinstance(job.layout, Steps):
        return operands
    states, count = job.cell.signature.states, len(operands) // len(job.reverse)
    filled, dtype = list(operands), torch.promote_types(job.dtype, torch.float32)
    for end in range(count, len(operands) + 1, count):
        for place, state in enumerate(states, end - len(states)):
            if filled[place] is None:
                filled[place] = torch.full(
                    (job.layout.batch, state.width), state.initial, dtype=dtype, device=job.device
                )
    return filled


class Backend(Protocol):
    """The kernels of one cell at one set of sizes.

    `operands` holds, direction after direction, the signature's weights, its inputs (`[rows, width]`,
    `[edges, width]` or `[batch, width]` in the caller's order; None if absent) and, for sequences, its initial states
    (`[batch, width]`). They have been checked, have any strides, and are never written. Rows of skipped steps may hold
    anything. So may the padding of a length, in results and operands' gradients too; in results' gradients it is 0.
    `backward` gets the same, except that it may also get `unused` inputs, which `forward` never does.

    On a GPU each conversion would be a launch, so the Triton back end takes operands of any float dtype, and None for
    a state that starts at its initial value. Any other back end gets every state, and all in the job's dtype.
    """

    def saved_bytes(self, job: Job) -> int:
        """The size of what `forward` saves. It depends on no tensor's contents, and sizes may be symbolic."""

    def forward(self, job: Job, operands: Tensors, save: bool) -> tuple[Tensors, Sequence[Tensor], Tensor | None]:
        """Returns outputs, final states and, if `save`, a flat uint8 tensor for `backward`: all new and contiguous.

        An output is `[rows, directions * width]`, zero at skipped steps, or None if not wanted. A final state is
        `[directions, batch, width]`; trees have none.
        """

    def backward(
        self, job: Job, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        """From the gradients of outputs and final states (None is zero; any strides) to those of `needed` operands.

        Each is a new contiguous tensor with its operand's shape and dtype; the rest are None. `saved` is left as it
        is, so this may run again.
        """

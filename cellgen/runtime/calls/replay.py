"""Trades time for memory where states are large: backward runs the steps forward again, a block at a time.

The C driver does so itself. `Replay` does it for Triton.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, sym_max, sym_min

from ..errors import BackendError
from ..internals import add_to_each
from ..layouts import Steps
from ..signature import SizedCell
from .job import Backend, Job, Tensors, output_dtypes, with_initial_states
from .ordering import running_steps

_LEAST_WIDTH, _LEAST_RATIO = 1024, 8  # of all states together; and of that to the rest of a row
_LONGEST_SUM = 128  # blocks; a longer running sum would drift in float32


def is_worthwhile(cell: SizedCell) -> bool:
    """Whether states would be most of what forward saves."""
    signature = cell.signature
    copied = (state.width for state in cell.states if state.name in cell.compiled.collectable)  # the rest stay in place
    per_step = (argument.width for argument in signature.arguments if argument.kind != "Static")
    widest = max(*cell.dims[:2], signature.outputs[0], *per_step)
    return sum(copied) >= max(_LEAST_WIDTH, _LEAST_RATIO * widest)


def gpu_blocks(steps: int) -> Any:
    """Few, since each costs a dozen launches. `steps` may be symbolic, so it is not compared."""
    return sym_max(1, sym_min(steps // 16, 12))


class _Block(NamedTuple):
    """Consecutive steps in one direction."""

    job: Job
    rows: slice  # of the caller's
    operands: list[Any]


class Replay:
    """A `Backend` around another. What it saves is the states between blocks, in at least float32."""

    def __init__(self, cell: SizedCell, inner: Backend, block_count: Callable[[int], int]) -> None:
        self._inner, self._block_count = inner, block_count
        self._widths = [state.width for state in cell.states]
        self._first_input = len(cell.signature.weights)
        self._first_state = self._first_input + len(cell.signature.inputs)
        # For each operand before the states, whether every block gets all of it.
        self._whole = [True] * self._first_input + [row.by_sequence for row in cell.signature.inputs]

    def __getattr__(self, name: str) -> Any:
        """What a back end offers beyond the protocol has nothing to do with blocks."""
        return getattr(self._inner, name)

    def saved_bytes(self, job: Job) -> int:
        if not isinstance(job.layout, Steps):
            return self._inner.saved_bytes(job)
        cuts = self._count(job) - 1
        each = len(job.reverse) * job.layout.batch * sum(self._widths) * _exact(job.dtype).itemsize
        uncut: int = 1 - sym_min(cuts, 1)
        return cuts * each + uncut * self._inner.saved_bytes(job)

    def forward(self, job: Job, operands: Tensors, save: bool) -> tuple[Tensors, Sequence[Tensor], Tensor | None]:
        if not save or self._count(job) == 1:
            return self._inner.forward(job, operands, save)
        assert isinstance(job.layout, Steps)
        directions, device, batch = len(job.reverse), job.device, job.layout.batch
        saved = torch.empty(self.saved_bytes(job), dtype=torch.uint8, device=device)
        outputs = [
            torch.empty(job.rows, directions * width, dtype=dtype, device=device) if wanted else None
            for width, dtype, wanted in zip(job.cell.signature.outputs, output_dtypes(job), job.wanted)
        ]
        finals = [torch.empty(directions, batch, width, dtype=job.state_dtype, device=device) for width in self._widths]
        for direction, blocks in enumerate(self._blocks(job, operands, saved)):
            columns = _columns(outputs, direction, directions)
            ends = [*(block.operands[self._first_state :] for block in blocks[1:]), [f[direction] for f in finals]]
            for block, states in zip(blocks, ends):
                self._advance(block, columns, states)
        return outputs, finals, saved

    def backward(
        self, job: Job, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        if self._count(job) == 1:
            return self._inner.backward(job, operands, saved, gradients, needed)
        if saved.numel() != self.saved_bytes(job) or saved.device != job.device:
            raise BackendError(
                "what the layer saved for backward has another size or device. If saved_tensors_hooks are in use, "
                "they must give back tensors that are not floating point exactly as they got them"
            )
        if saved.storage_offset() or saved.data_ptr() & 15 or not saved.is_contiguous():  # a hook may have moved it
            saved = saved.clone(memory_format=torch.contiguous_format)
        directions, outputs = len(job.reverse), len(job.wanted)
        count, found = len(operands) // directions, list[Tensor | None]()
        for direction, blocks in enumerate(self._blocks(job, operands, saved)):
            own = slice(direction * count, (direction + 1) * count)
            of_outputs = _columns(gradients[:outputs], direction, directions)
            of_states = [None if gradient is None else gradient[direction] for gradient in gradients[outputs:]]
            asked = [need and operand is not None for need, operand in zip(needed[own], operands[own])]
            found += self._go_back(blocks, job.rows, of_outputs, of_states, asked)
        return found

    def _count(self, job: Job) -> int:
        return self._block_count(job.layout.steps) if isinstance(job.layout, Steps) else 1

    def _blocks(self, job: Job, operands: Tensors, saved: Tensor) -> list[list[_Block]]:
        """For each direction, in running order. All but the first start from states that are views of `saved`."""
        assert isinstance(job.layout, Steps)
        pieces, exact, batch = _cut(job.layout, self._count(job)), _exact(job.dtype), job.layout.batch
        directions, cuts, operands = len(job.reverse), len(pieces) - 1, with_initial_states(job, operands)
        parts = saved.view(exact).split([directions * cuts * batch * width for width in self._widths])
        kept = [part.view(directions, cuts, batch, width) for part, width in zip(parts, self._widths)]
        count, found = len(operands) // directions, []
        for direction, reverse in enumerate(job.reverse):
            own = operands[direction * count : (direction + 1) * count]
            given = [o.contiguous() if whole and o is not None else o for o, whole in zip(own, self._whole)]
            starts = [own[self._first_state :], *zip(*(states[direction].unbind() for states in kept))]
            blocks = []
            for (layout, rows), states in zip(reversed(pieces) if reverse else pieces, starts):
                part = job._replace(layout=layout, rows=rows.stop - rows.start, reverse=(reverse,), state_dtype=exact)
                inputs = [o if whole or o is None else o[rows] for o, whole in zip(given, self._whole)]
                blocks.append(_Block(part, rows, [*inputs, *states]))
            found.append(blocks)
        return found

    def _advance(self, block: _Block, outputs: Tensors, states: Sequence[Tensor]) -> None:
        """Writes the block's rows of `outputs`, and into `states` those that it ends with."""
        parts, finals, _ = self._inner.forward(block.job, block.operands, False)
        _write_rows(outputs, block.rows, parts)
        for state, final in zip(states, finals):
            state.copy_(final[0])

    def _go_back(
        self, blocks: Sequence[_Block], rows: int, of_outputs: Tensors, of_states: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        """The gradients of one direction's operands."""
        first_state, models = self._first_state, blocks[0].operands
        summed = [place for place, whole in enumerate(self._whole) if whole and needed[place]]
        of_operands = [
            model.new_empty(rows, model.shape[1]) if need and not whole else None
            for model, need, whole in zip(models, needed, self._whole)
        ]
        least = torch.float64 if len(blocks) > _LONGEST_SUM else torch.float32
        passing_on = [*needed[:first_state], *[True] * len(self._widths)]
        totals: list[Tensor] = []
        for block in reversed(blocks):
            gradients = [*_rows(of_outputs, block.rows), *(g if g is None else g[None] for g in of_states)]
            found = self._replay(block, gradients, needed if block is blocks[0] else passing_on)
            terms: list[Any] = [found[place] for place in summed]
            if totals:
                add_to_each(totals, terms)
            else:
                totals = [term.to(torch.promote_types(term.dtype, least)) for term in terms]
            _write_rows(of_operands, block.rows, found)
            of_states = found[first_state:]
            del found, terms  # so that the next block gets their memory
        for place, total in zip(summed, totals):
            of_operands[place] = total.to(models[place].dtype)
        return [*of_operands, *of_states]

    def _replay(self, block: _Block, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
        job, cell = block.job, block.job.cell
        unmasked = [None if place in cell.gradient_masks else operand for place, operand in enumerate(block.operands)]
        first_only = (True,) + (False,) * (len(job.wanted) - 1)
        saved = self._inner.forward(job._replace(wanted=first_only), unmasked, True)[2]
        assert saved is not None
        return self._inner.backward(job, block.operands, saved, gradients, needed)


def _cut(layout: Steps, count: int) -> list[tuple[Steps, slice]]:
    """Blocks of about equal steps, in time's order, each with its rows. All sequences are in every block."""
    steps, batch, lengths, mask, sizes = layout
    if lengths is not None and not lengths.is_cpu:  # each block would make its own mask of them
        lengths, mask = None, running_steps(layout)
    first_rows = range(0, steps * batch + 1, batch) if sizes is None else [0, *accumulate(sizes.tolist())]
    pieces = []
    for start, stop in pairwise(steps * block // count for block in range(count + 1)):
        left = None if lengths is None else (lengths - start).clamp_(0, stop - start)
        piece = Steps(stop - start, batch, left, *_rows((mask, sizes), slice(start, stop)))
        pieces.append((piece, slice(first_rows[start], first_rows[stop])))
    return pieces


def _exact(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _rows(tensors: Tensors, rows: slice) -> list[Tensor | None]:
    return [None if tensor is None else tensor[rows] for tensor in tensors]


def _columns(tensors: Tensors, direction: int, directions: int) -> list[Tensor | None]:
    return [None if tensor is None else tensor.tensor_split(directions, 1)[direction] for tensor in tensors]


def _write_rows(tensors: Tensors, rows: slice, parts: Tensors) -> None:
    for tensor, part in zip(tensors, parts):
        if tensor is not None and part is not None:
            tensor[rows].copy_(part)

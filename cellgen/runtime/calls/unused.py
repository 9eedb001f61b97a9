"""Keeps results that are outside the loss from touching any gradient.

A set of results is an integer with a bit for each output and then for each state, as in `Signature.reach`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..layouts import Steps, Waves
from ..signature import SizedCell
from ..uploads import to_device
from .job import Backend, Job, Tensors
from .ordering import as_rows, as_steps, packed_positions, running_steps


class _Course(NamedTuple):
    """The results that the loss uses in a row, by its distance from a sequence's end or a tree's root."""

    used: tuple[int, ...]
    cycle: int  # where the course goes on after its last entry

    def position(self, distance: Tensor) -> Tensor:
        period = len(self.used) - self.cycle
        return torch.where(distance < self.cycle, distance, (distance - self.cycle) % period + self.cycle)


@functools.lru_cache(maxsize=256)
def _course(cell: SizedCell, given: int) -> _Course:
    signature = cell.signature
    first, states = len(signature.outputs), signature.reach[-len(signature.states) :]
    used: list[int] = []
    now = given
    once = int(cell.compiled.layout is Waves)  # only a root is at distance 0
    while now not in used[once:]:
        used.append(now)
        kept = now if once and len(used) > 1 else 0  # so that only a node's longest path counts
        now = kept | given % (1 << first) | sum(1 << i for i, reach in enumerate(states, first) if reach & now)
    return _Course(tuple(used), used.index(now, once))


class Usage:
    """What follows from which of a job's results have a gradient."""

    def __init__(self, job: Job, gradients: Tensors) -> None:
        self._job = job
        self._given = sum([1 << i for i, gradient in enumerate(gradients) if gradient is not None])

    def operands(self) -> Sequence[bool]:
        """Whether the loss depends on each operand."""
        job, layout = self._job, self._job.layout
        skips = isinstance(layout, Steps) and (layout.mask is not None or layout.lengths is not None)
        # A traced size must not be compared.
        steps = layout.steps if isinstance(layout, Steps) and type(layout.steps) is int else None
        return _used_operands(job.cell.base, self._given, steps == 1, skips) * len(job.reverse)

    def gradients(
        self, operands: Tensors, needed: Sequence[bool], backward: Callable[[Sequence[bool]], Tensors]
    ) -> Tensors:
        """What `backward` gives for those `needed` operands that the loss depends on.

        Zeros for the others could turn into NaN further back, so only leaves get them, for DistributedDataParallel.
        """
        asked = [need and use for need, use in zip(needed, self.operands())]
        found = backward(asked) if any(asked) else [None] * len(operands)
        if asked == list(needed):
            return found
        return [
            torch.zeros_like(operand) if need and not ask and operand is not None and operand.is_leaf else gradient
            for operand, need, ask, gradient in zip(operands, needed, asked, found)
        ]

    def gradient_masks(self, operands: Tensors) -> dict[int, Tensor]:
        """The `unused` inputs that are not 0 throughout, by their place among `operands`."""
        job, found = self._job, {}
        count = len(operands) // len(job.reverse)
        for direction, reverse in enumerate(job.reverse if job.cell.gradient_masks else ()):
            reset = None if job.cell.reset is None else operands[direction * count + job.cell.reset]
            positions = None
            for place, pattern in _set_masks(job.cell.base, self._given, reset is not None):
                if all(pattern):
                    flags = torch.ones(job.rows, 1, dtype=job.dtype, device=job.device)
                elif reset is None and _is_dense(job.layout):
                    flags = self._flags_by_step(pattern, reverse)
                else:
                    positions = self._positions(reverse, reset) if positions is None else positions
                    # Comparisons, as a table would have to be copied to the device.
                    hits = [positions == position for position, is_set in enumerate(pattern) if is_set]
                    flags = functools.reduce(torch.logical_or, hits).to(job.dtype)[:, None]
                found[direction * count + place] = flags
        return found

    def differs_by_row(self, resets: bool) -> bool:
        """Whether a gradient mask is set in some rows only."""
        return not all(all(pattern) for _, pattern in _set_masks(self._job.cell.base, self._given, resets))

    def _flags_by_step(self, pattern: Sequence[bool], reverse: bool) -> Tensor:
        """A mask for a dense batch, by strided fills: arithmetic on all rows would cost more than a narrow kernel."""
        job, course = self._job, _course(self._job.cell.base, self._given)
        assert isinstance(job.layout, Steps)
        steps = job.layout.steps
        flags = torch.zeros(job.rows, 1, dtype=job.dtype, device=job.device)
        for position in (position for position, is_set in enumerate(pattern[:steps]) if is_set):
            period = steps if position < course.cycle else len(pattern) - course.cycle
            first, stop = (position, steps) if reverse else ((steps - 1 - position) % period, steps - position)
            as_steps(flags, job.layout, job.batch_first)[first:stop:period] = 1
        return flags

    def _positions(self, reverse: bool, reset: Tensor | None) -> Tensor:
        """Each row's place in `_courses`, laid end to end."""
        job, layout = self._job, self._job.layout
        to_the_end, *to_a_reset = _courses(job.cell.base, self._given, reset is not None)
        if isinstance(layout, Waves):
            return _depths(layout, len(to_the_end.used) - 1)
        runs = running_steps(layout, job.device)
        done = runs.cumsum(0)
        if reset is None:
            positions = to_the_end.position(done - 1 if reverse else done[-1] - done)
        else:
            never = layout.steps + 1
            is_reset = as_steps(reset.flatten(), layout, job.batch_first) != 0
            stops = torch.where(runs & is_reset, done, never).flip(0).cummin(0).values.flip(0)
            before_reset = to_a_reset[0].position(stops - done) + len(to_the_end.used)
            positions = torch.where(stops == never, to_the_end.position(done[-1] - done), before_reset)
        if layout.batch_sizes is None:
            return as_rows(positions, job.batch_first)
        return positions.flatten()[to_device(packed_positions(layout, job.rows), job.device)]


def _is_dense(layout: Steps | Waves) -> bool:
    """Whether every step of every sequence runs, and their number is not symbolic."""
    return isinstance(layout, Steps) and type(layout.steps) is int and all(part is None for part in layout[2:])


def _courses(cell: SizedCell, given: int, resets: bool) -> list[_Course]:
    """A reset cuts the rows before it off from the final states."""
    return [_course(cell, given), *[_course(cell, given % (1 << len(cell.signature.outputs)))] * resets]


@functools.lru_cache(maxsize=256)
def _set_masks(cell: SizedCell, given: int, resets: bool) -> list[tuple[int, list[bool]]]:
    """The gradient masks that are ever set: each one's place, and whether it is set at each position."""
    used = [results for course in _courses(cell, given, resets) for results in course.used]
    gradient_masks = [
        (place, [not cell.signature.reach[place] & results for results in used]) for place in cell.gradient_masks
    ]
    return [(place, pattern) for place, pattern in gradient_masks if any(pattern)]


@functools.lru_cache(maxsize=256)
def _used_operands(cell: SizedCell, given: int, one_step: bool, skips: bool) -> tuple[bool, ...]:
    signature = cell.signature
    ever = given if one_step else functools.reduce(int.__or__, _course(cell, given).used)
    used = [bool(reach & ever) for reach in signature.reach]
    first = len(used) - len(signature.states)
    if not cell.states:
        return tuple(used[:first])
    # A sequence without a step hands its initial states on as they are.
    finals = given >> len(signature.outputs) if skips else 0
    return (*used[:first], *(use or bool(finals >> i & 1) for i, use in enumerate(used[first:])))


def _depths(forest: Waves, most: int) -> Tensor:
    """Each node's longest path to a root, up to `most`, in the caller's order."""
    parents = torch.repeat_interleave(forest.child_starts.diff(), output_size=len(forest.children))
    depths = torch.zeros_like(forest.node_rows)
    for _ in range(most):
        depths = depths.scatter_reduce(0, forest.children, depths[parents] + 1, "amax")
    return torch.empty_like(depths).index_copy(0, forest.node_rows, depths)


def root_states(job: Job, outputs: Tensors) -> list[Tensor]:
    """A tree's states again, as results of which only the roots' rows are used. Backward relies on that."""
    return [output for position in job.cell.state_outputs if (output := outputs[position]) is not None]


def run_backward(
    job: Job, kernels: Backend, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool]
) -> Tensors:
    """`kernels.backward`, with the gradient masks, and the gradients of `root_states` added to those of the outputs."""
    operands = with_gradient_masks(job, operands, gradients)
    if job.cell.state_outputs:
        totals = list(gradients[: len(job.wanted)])
        for position, final in zip(job.cell.state_outputs, gradients[len(job.wanted) :]):
            if final is not None:
                totals[position] = final if (total := totals[position]) is None else total + final
        gradients = totals
    return kernels.backward(job, operands, saved, gradients, needed)


def with_gradient_masks(job: Job, operands: Tensors, gradients: Tensors) -> Tensors:
    """`operands` as a backward pass from `gradients` takes them."""
    gradient_masks = Usage(job, gradients).gradient_masks(operands)
    return (
        [gradient_masks.get(place, operand) for place, operand in enumerate(operands)] if gradient_masks else operands
    )

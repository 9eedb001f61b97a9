"""Traces a step at sizes that are primes, so that no other axis can pass for the batch or for a Length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import CellError
from ..capture.snapshots import Change, undo
from ..capture.steadiness import Unsteady, hidden_state
from ..capture.step_trace import Convention, StepFailed, StepTrace, rehearse, wants_gradient
from ..capture.structures import flatten
from ..lowering.casts import is_integer

Axes = tuple[tuple[int, int], ...]  # of the step's arguments, which have one size: (argument, axis)

_MOST_GUESSES = 24


class Probe(NamedTuple):
    traced: StepTrace
    examples: list[Tensor]
    primes: tuple[int, ...]  # the batch, then the lengths


def varying(shapes: Sequence[Sequence[int]], lengths: Sequence[Axes]) -> tuple[int, ...]:
    """The batch size, and then the size of each length."""
    return (shapes[0][0], *[shapes[axes[0][0]][axes[0][1]] for axes in lengths])


def take_probes(
    convention: Convention, real: StepTrace, examples: Sequence[Tensor], lengths: Sequence[Axes]
) -> tuple[Probe, Probe]:
    sizes, count = varying(real.shapes, lengths), 1 + len(lengths)
    primes = list(itertools.islice(_unused_primes(real), 2 * count))
    # A length is the larger, to leave room for a window.
    first, second = (primes[0], *primes[2::2]), (primes[1], *primes[3::2])

    def probe(primes: tuple[int, ...], guess: Sequence[tuple[Change, int]]) -> Probe:
        resized = [_resized(place, example, lengths, primes) for place, example in enumerate(examples)]
        for tensor, example in zip(resized, examples):
            tensor.requires_grad_(wants_gradient(example, convention))
        try:
            for change, which in guess:
                change.put(_replaced(change.old, sizes[which], primes[which]))
            return Probe(rehearse(convention, resized, detailed=True, keep=True), resized, primes)
        finally:
            undo(change for change, _ in guess)

    failure = None
    for guess in itertools.islice(_guesses(real, sizes), _MOST_GUESSES):
        try:
            return probe(first, guess), probe(second, guess)
        except (StepFailed, Unsteady) as refusal:
            failure = failure or refusal
    assert failure is not None
    raise _explained(failure, real, convention, first[0]) from failure.__cause__


def _unused_primes(real: StepTrace) -> Iterator[int]:
    sizes = {abs(size) for tensor in real.tape.tensors for size in tensor.shape} | set(map(abs, real.tape.sizes))
    for number in itertools.count(7):
        is_prime = all(number % factor for factor in range(2, math.isqrt(number) + 1))
        if is_prime and all(size % number for size in sizes if size):
            yield number


def _guesses(real: StepTrace, sizes: Sequence[int]) -> Iterator[list[tuple[Change, int]]]:
    """Sets of the step's variables that may hold a size, as `B` does in `h.view(B, -1)`, and so must change with it.

    A wrong guess does no harm: the cell is used only if it is what the step does at the caller's own sizes.
    """
    yield []
    places = [
        (change, which)
        for which, size in enumerate(sizes)
        for change in real.watch.holding(lambda value, size=size: type(value) is int and value == size)  # type: ignore[misc]
    ]
    for count in range(1, len(places) + 1):
        yield from map(list, itertools.combinations(places, count))


def _replaced(value: object, old: int, new: int) -> object:
    if not isinstance(value, tuple):
        return new
    place = value.index(old)
    return type(value)((*value[:place], new, *value[place + 1 :]))


def _resized(place: int, example: Tensor, lengths: Sequence[Axes], primes: Sequence[int]) -> Tensor:
    """The example at prime sizes. It repeats the caller's numbers, which may be indices or a covariance."""
    wanted = {0: primes[0]} | {
        axis: prime for axes, prime in zip(lengths, primes[1:]) for argument, axis in axes if argument == place
    }
    tensor = example.detach()
    for axis, size in wanted.items():
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    if lengths and is_integer(tensor.dtype):  # it may be a position
        return torch.where(tensor > 0, (tensor - 1) % (min(primes[1:]) - 1) + 1, tensor)
    return tensor


def _explained(failure: CellError, real: StepTrace, convention: Convention, batch: int) -> CellError:
    own, where = real.shapes[0][0], failure.args[1:] if failure.file else convention.definition()
    if convention.rehearser is not None:  # which has found the tensors with rows itself
        remedy = "Take the batch size from a tensor that the step computes with, as h.size(0)"
        return CellError(f"the step works on a batch of {own} only. {remedy}", *where)
    used = failure.tape.captured_tensors() if isinstance(failure, StepFailed) else []
    for change in real.writes:
        if any(captured is tensor for captured in used for tensor in flatten(change.new)[0]):
            message, line = hidden_state(change.name, real.watch)
            return CellError(message, *(line or where))
    for captured in (*used[::-1], *real.tape.captured_tensors()):
        if captured.shape[:1] == (own,) and not isinstance(captured, torch.nn.Parameter):
            name = real.watch.name_of(lambda tensor, captured=captured: tensor is captured)  # type: ignore[misc]
            return CellError(
                f"the step uses {name or 'a tensor'}, which is {list(captured.shape)} and so seems to have a row for "
                "each sequence. What a step closes over is shared by all rows: pass this one in static= instead",
                *where,
            )
    return CellError(
        f"the step works on a batch of {own}, but on one of {batch} it "
        f"{failure.message if isinstance(failure, StepFailed) else 'does not'}\n"
        "Take the batch size from its arguments, as x.size(0), and pass what has a row for each sequence in static=",
        *where,
    )

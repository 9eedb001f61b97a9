"""The slow import, which runs only for a tape that is new: from a trace of a step to a cell that has been checked."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import packages
from ...errors import CellError
from ...ir.cell import TracedCell
from ...ir.stored import store
from ...runtime.constructor import size_cell
from ...runtime.imports import whole_imports
from ...runtime.signature import SizedCell
from ..capture.isolation import is_fake
from ..capture.replay import TapeCall, decode, index_arguments
from ..capture.steadiness import BY_LAYOUT, hidden_state
from ..capture.step_trace import Convention, StepTrace, rehearse
from ..capture.tape import Tape
from ..lowering.step import LoweredStep, StandIns, lower_step
from .check import find_difference, unrecorded_difference
from .costs import estimate
from .fused import StepPlan
from .gradients import reaches
from .limits import check_tensors, check_weights
from .probes import Axes, take_probes
from .sandbox import Sandbox, dotted, sandboxed
from .sizes import CHANGES, Term, check_uses, fits, is_same_step, terms_of
from .weights import Path


class Import(NamedTuple):
    plan: StepPlan
    sizes: tuple[Term, ...] | None  # what `Tape.all_sizes` must be; None if the plan suits only the traced sizes


@whole_imports()
def import_step(
    convention: Convention, real: StepTrace, examples: Sequence[Tensor], lengths: Sequence[Axes], free: Collection[int]
) -> Import:
    """`lengths` are the axes that become Lengths, and `free` the numbers of the tape that become parameters."""
    if not lengths:  # with lengths, the probes are small whatever the real sizes are
        check_tensors(real.tape, len(examples[0]), convention.definition())
    first, second = take_probes(convention, real, examples, lengths)
    tape, sandbox = first.traced.tape, sandbox_for(real)
    order = _order_of_captured(tape, real.tape)
    by_size = {
        at for at, pair in enumerate(zip(tape.numbers, second.traced.tape.numbers)) if repr(pair[0]) != repr(pair[1])
    }
    if (
        tape.key() != second.traced.tape.key()
        or (by_size and not convention.always_traces)
        or order is None
        or order != _order_of_captured(second.traced.tape, real.tape)
    ):
        raise _depends_on_size(convention, tape, second.traced.tape)
    if real.tape.shares != tape.shares:
        raise CellError(BY_LAYOUT, *convention.definition())
    if len(real.tape.results) != len(tape.results):  # it has copied an attribute that held the real state
        names = [one.name for one in real.writes if real.tape.find(one.new) in range(tape.inputs)]
        message, where = hidden_state(next(iter(names), "an attribute"), real.watch)
        raise CellError(message, *(where or convention.definition()))
    free = tuple(sorted({*free, *by_size}))
    sizes = terms_of(first, second)
    if real.tape.key() != tape.key() or not _same_numbers(tape, real.tape, free) or not fits(sizes, real, lengths):
        # Torch takes other paths at some sizes, such as 1. The step itself must not.
        sizes, given, real = None, real.tape, rehearse(convention, examples, detailed=True)
        is_same = _same_numbers(tape, real.tape, free) and _same_numbers(given, real.tape, ())
        if (
            not is_same
            or not given.sketch() == real.tape.sketch() == tape.sketch()
            or order != _order_of_captured(tape, real.tape)
            or not is_same_step(first, second, real, lengths)
        ):
            raise _depends_on_size(convention, tape, real.tape)

    with sandboxed():
        stand = stand_ins_for(convention, real.tape, order, tape, free, sandbox)
        states = range(tape.inputs - real.states, tape.inputs)
        indices = index_arguments(tape, dict(zip(states, tape.results[real.outputs :])))
        lowered = [lower_step(convention, one.traced, stand, one.primes[1:], indices) for one in (first, second)]
        check_uses(tape, second.traced.tape, first.primes[0])
        if not _is_one_cell(lowered, stand, tape.numbers):
            raise _depends_on_size(convention, tape, second.traced.tape)
        cell, weights, outputs, dtypes = lowered[0]
    if not any(tensor.is_meta or is_fake(tensor) for tensor in tape.tensors):
        refuse_if(unrecorded_difference(convention, first.traced, first.examples), convention)

    # A path is only a hint at a name, so two captured tensors may have equal ones.
    places = {id(path): place for path, place in zip(stand.paths.values(), itertools.count())}
    sources = tuple(places[id(path)] for path in weights.paths)
    plan = StepPlan(sized_cell(cell, convention), weights, sources, free, outputs, dtypes)
    plan = plan._replace(costs=estimate(cell, real.tape, len(examples[0])))
    stand_ins, labels = list(stand.paths), [dotted(path) for path in stand.paths.values()]
    with sandboxed():
        plan = plan._replace(lengths=tuple(lengths), reaches=reaches(tape, first.examples, sandbox, order))
        for traced, tensors in [(second.traced, second.examples), *[(real, examples)] * (sizes is None)]:
            own = _order_of_captured(traced.tape, real.tape) or []
            captured = {labels[at] + "'" * labels[:at].count(labels[at]): stand_ins[at] for at in own}

            def parameters(dtype: torch.dtype, numbers: Sequence[Any] = traced.tape.numbers) -> list[Tensor]:
                return plan.parameters(stand_ins[: len(order)], numbers, (dtype, torch.device("cpu")))

            difference = find_difference(convention, traced, tensors, sandbox, captured, plan, parameters)
            if difference is not None and traced is real:
                raise _depends_on_size(convention, tape, real.tape)
            refuse_if(difference, convention)
    return Import(plan, sizes)


def sandbox_for(traced: StepTrace) -> Sandbox:
    return Sandbox({tensor.dtype for tensor in traced.tape.tensors})


def stand_ins_for(
    convention: Convention, real: Tape, order: Sequence[int], tape: Tape, free: Collection[int], sandbox: Sandbox
) -> StandIns:
    """Stand-ins for the captured tensors of `real` and the `free` numbers. `order` maps those of `tape` to them."""
    captured = [sandbox.stand_in(one) for one in real.captured_tensors()]
    numbers = {at: torch.tensor(float(tape.numbers[at]), dtype=sandbox.dtype) for at in free}
    known = convention.paths() if convention.paths else {}
    hints: list[Path] = [known.get(id(one), ((), "weight")) for one in real.captured_tensors()] + [
        ((), "number")
    ] * len(free)
    paths = {one: (parents, name) for one, (parents, name) in zip((*captured, *numbers.values()), hints)}
    return StandIns(sandbox, [captured[at] for at in order], numbers, paths)


def sized_cell(cell: TracedCell, convention: Convention) -> SizedCell:
    check_weights(cell, convention.definition())
    widths = {"input_size": cell.arguments[0].type.width, "hidden_size": cell.states[0].type.width}
    try:
        return size_cell(packages.load(cell), {name: width.number or 1 for name, width in widths.items()})
    except ValueError as cause:
        raise CellError(str(cause), *convention.definition()) from None


def _is_one_cell(lowered: Sequence[LoweredStep], stand: StandIns, numbers: Sequence[Any]) -> bool:
    """Whether the probes gave the same equations and parameters, so that no prime has gone into them."""
    tensors, like = (
        {id(path): tensor for tensor, path in stand.paths.items()},
        (stand.sandbox.dtype, torch.device("cpu")),
    )
    one, other = (
        step.weights.apply([tensors[id(path)] for path in step.weights.paths], like, numbers) for step in lowered
    )
    return repr(store(lowered[0].cell)) == repr(store(lowered[1].cell)) and all(
        torch.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True) for a, b in zip(one, other)
    )


def _order_of_captured(tape: Tape, real: Tape) -> list[int] | None:
    """For each captured tensor of `tape`, its place among those of `real`. None if they do not match."""
    places = {id(one): place for place, one in enumerate(real.captured_tensors())}
    literals = (place for place, slot in enumerate(real.captured) if slot in real.literals)
    order = []
    for slot, one in zip(tape.captured, tape.captured_tensors()):
        place = next(literals, None) if slot in tape.literals else places.get(id(one))
        if place is None or real.tensors[real.captured[place]].shape != one.shape:
            return None
        order.append(place)
    return order if len(order) == len(real.captured) else None


def _same_numbers(one: Tape, other: Tape, free: Collection[int]) -> bool:
    pairs = enumerate(zip(one.numbers, other.numbers))
    return len(one.numbers) == len(other.numbers) and all(at in free or repr(a) == repr(b) for at, (a, b) in pairs)


def _depends_on_size(convention: Convention, one: Tape, other: Tape) -> CellError:
    """The refusal of a step that depends on a size, at the first operation in which two detailed tapes differ."""

    def described(tape: Tape) -> list[tuple[Any, ...]]:
        calls = [step for step in decode(tape) if isinstance(step, TapeCall) and step.operator.name != "detach"]
        return [(call.where, call.operator, repr([tape.numbers[at] for at in call.numbers()])) for call in calls]

    pairs = itertools.zip_longest(described(one), described(other))
    where = next(((b or a)[0] for a, b in pairs if a != b), None)
    return CellError(CHANGES, *(where or convention.definition()))


def refuse_if(difference: str | None, convention: Convention) -> None:
    if difference is not None:
        raise CellError(
            f"{difference} differs between the step and its recording, so the step does something that torch's "
            "operations do not show (through .data, a hook, or code outside torch), or it magnifies rounding. "
            "Write it in plain torch, and subtract any large offset before the loop",
            *convention.definition(),
        )

"""From the tape of a step, recorded at prime sizes, to a cell."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CellError
from ...frontend.context import error
from ...frontend.language.size import Size
from ...frontend.language.value import Value
from ...frontend.tracing.trace import add_input, add_state, finish, tracing
from ...ir.cell import Argument, TracedCell
from ...ir.graph import ancestors
from ...ir.types import SEQUENCE, STEP
from ...ir.width import ONE, Width
from ...runtime.signature import LARGEST_INTEGER
from ..capture.operators import Operator, describe
from ..capture.replay import FunctionCall, TapeCall, TapeReplay
from ..capture.step_trace import Convention, StepTrace
from ..capture.tape import Tape
from ..internals import tree_map_only
from ..rules.complex_numbers import is_complex_call, on_parts
from ..rules.composites import COMPOSITES
from ..rules.decompositions import faithful_formula
from ..specialize.fused import as_reals, packed
from ..specialize.precision import Dtypes, widest
from ..specialize.sandbox import Sandbox
from ..specialize.weights import Free, Path, WeightProgram
from .casts import Number, is_integer
from .functions import with_gradients
from .lowerer import FreeNumber, Lowerer, free_number, has_rule
from .refusals import SIDE_RESULT
from .weight_recorder import tensors_in


class LoweringReplay(TapeReplay):
    """A replay whose operations go to a lowerer. `free` has a tensor for each number that is not compiled in."""

    def __init__(self, tape: Tape, sandbox: Sandbox, lowerer: Lowerer, free: Mapping[int, Tensor]) -> None:
        super().__init__(tape, sandbox)
        self._lowerer, self._free, self._real = lowerer, free, sandbox.dtype
        self._trace = lowerer.rows.trace
        self._start = self._trace.pinned
        self._of_rows: set[torch.dtype] = set()  # the step's dtypes, of what the cell computes
        self._of_products: set[torch.dtype | None] = set()
        self._of_value_products: set[torch.dtype | None] = set()  # they decide only if no product has a weight
        self._rounds = False

    def run(self, inputs: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
        try:
            results = [self._as_reals(result) for result in super().run(inputs, captured)]
            self._trace.pinned = self._start
            for result in results:
                self._lowerer.watch(result)
            return results
        except CellError:
            raise
        except (RuntimeError, LookupError, TypeError, ValueError) as cause:
            if isinstance(cause, KeyError) and type(cause.args[0]) is int:  # a slot that a composite has not filled
                raise error(SIDE_RESULT) from None
            raise error(f"this cannot be fused: on other tensors it raised {type(cause).__name__}: {cause}") from cause
        finally:
            self._trace.pinned = self._trace.graph.location = self._start

    def _as_reals(self, result: Tensor) -> Tensor:
        with self._lowerer if result.is_complex() else contextlib.nullcontext():
            result = self.operate(describe(torch.ops.aten.clone.default), [result], {}) if result.is_conj() else result
            return as_reals(result)

    def call(self, call: TapeCall, slots: dict[int, Tensor]) -> None:
        self._trace.pinned, self._lowerer.method = call.where or self._start, call.method
        if str(call.operator) == "aten.view.dtype":
            raise error("this reads a tensor's bits as another dtype, which cannot be fused. Do it outside the step")
        nodes, known = self._trace.graph.nodes, len(self._trace.graph.nodes)
        with contextlib.nullcontext() if self._lowerer.is_on else self._lowerer:
            super().call(call, slots)
        if any(self._lowerer.rows.holds(slots[slot]) for slot in call.results if slot in slots):
            self._of_rows.update(filter(None, (self.casts.result(call), self.casts.decides_in(call))))
            if any(node.op == "matmul" for node in itertools.islice(reversed(nodes.values()), len(nodes) - known)):
                self._of_products.add(self.casts.result(call))
            elif call.operator.name in ("bmm", "baddbmm"):
                self._of_value_products.add(self.casts.result(call))

    def dtypes(self, indices: Collection[int]) -> Dtypes:
        """The dtypes that the replayed step needs. `indices` are the arguments that hold indices."""
        tape = self.tape
        ends = [*range(tape.inputs), *tape.results]
        read = {slot for step in self.steps if isinstance(step, TapeCall) for slot in step.reads()}
        dtypes = (tape.tensors[slot].dtype.to_real() for slot in (*ends, *read))
        floats = {dtype for dtype in dtypes if dtype.is_floating_point}
        given = [slot for slot in (*range(tape.inputs), *read.intersection(tape.captured)) if slot not in indices]
        counts = self._lowerer.integers.is_used or any(is_integer(tape.tensors[slot].dtype) for slot in given)
        only, *others = floats or [torch.float32]
        # A Python number that is read on each call needs float32, which is what torch gives it.
        if not others and only.itemsize == 2 and not (counts or self._free):
            return Dtypes(only, only, only, True, self._rounds)
        rows = widest([*self._of_rows, *(tape.tensors[slot].dtype for slot in ends)])
        lower, *unlike = self._of_products or self._of_value_products or [None]
        products = lower if lower in (torch.float16, torch.bfloat16) and not unlike else None
        is_uniform = not others and only == rows and LARGEST_INTEGER not in self._trace.emitted
        return Dtypes(rows, widest(floats), products, is_uniform, self._rounds)

    def function(self, function: FunctionCall, outputs: Sequence[int]) -> Sequence[Tensor]:
        self._trace.pinned = function.where or self._start
        return with_gradients(self, self._lowerer, function, outputs)

    def backward(self, function: FunctionCall, gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
        results = super().backward(function, gradients)
        self._trace.pinned = function.where or self._start
        return results

    def number(self, number: Number, dtype: torch.dtype | None = None, decides: bool = False) -> Any:
        tensor, value = self._free.get(number.position), super().number(number, dtype)
        self._rounds |= dtype in (torch.float16, torch.bfloat16) and value != number.value
        if tensor is None:
            return value
        if dtype is None or not decides or (dtype == torch.int64 and type(number.value) is int):
            return free_number(value, number.position, tensor)
        if not dtype.is_floating_point:
            raise error(
                f"a Python number that changes cannot become a {dtype} here. Keep it fixed, or make it a tensor"
            )
        return free_number(value, number.position, self.rounded(tensor, dtype), is_rounded=True)

    def rounded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        self._rounds |= dtype.itemsize == 2
        return self._lowerer.rounded(tensor, dtype)

    def operate(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not any(map(self._lowerer.rows.holds, tensors_in(args))):
            return self._lowerer.operate(operator, args, kwargs)
        is_complex = is_complex_call(operator, args, kwargs)
        formula = COMPOSITES.get(operator.name)
        if not (is_complex or formula or has_rule(operator) or any(isinstance(one, FreeNumber) for one in args)):
            return self._decomposed(operator, args, kwargs)
        if not (is_complex or formula):
            return self._lowerer.operate(operator, args, kwargs)
        if operator.name in ("topk", "sort") and is_integer(args[0].dtype):  # their composites order them as floats
            self._lowerer.watch(args[0])
        args, kwargs = tree_map_only(FreeNumber, lambda number: number.tensor, (list(args), kwargs))
        return formula(*args, **kwargs) if formula and not is_complex else on_parts(operator, args, kwargs, self._real)

    def _decomposed(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """If its formula cannot be fused either, the refusal names the operator itself."""
        if formula := faithful_formula(operator, args, kwargs):
            with contextlib.suppress(CellError):
                return formula(*args, **kwargs)
        return self._lowerer.operate(operator, args, kwargs)


class LoweredStep(NamedTuple):
    cell: TracedCell
    weights: WeightProgram
    outputs: tuple[str | None, ...]  # as for a `StepPlan`
    dtypes: Dtypes


class StandIns(NamedTuple):
    """The tensors that stand in for the step's own while its tape is lowered."""

    sandbox: Sandbox
    captured: Sequence[Tensor]  # for the tape's captured tensors
    free: Mapping[int, Tensor]  # for some of its numbers, by position
    paths: Mapping[Tensor, Path]  # of all these


def lower_step(
    convention: Convention, traced: StepTrace, stand: StandIns, lengths: Sequence[int], indices: Collection[int]
) -> LoweredStep:
    """`lengths` are the primes that stand for Lengths, and `indices` the arguments that hold indices."""
    tape, batch = traced.tape, traced.shapes[0][0]
    widths = {prime: Width.of_length(f"length{place}") for place, prime in enumerate(lengths)}

    def extents(shape: Sequence[int]) -> list[Width]:
        sizes = packed(shape[1:])
        if any(size % prime == 0 and size != prime for size in sizes for prime in lengths) or 0 in sizes:
            raise error(
                "the step returns a tensor with an empty axis, or with one whose size is worked out from a size that "
                "changes between calls. Return it before it is cut, joined or reshaped, and do that after the loop"
            )
        return [widths.get(size) or Width.of(size) for size in sizes]

    with tracing(tree=False) as trace:
        trace.pinned = trace.graph.location = convention.definition()
        trace.lengths.update(name for width in widths.values() for name in width.lengths)
        lowerer = Lowerer(trace, stand.paths, batch, widths)
        lowerer.rows.is_one_sequence = convention.is_one_sequence
        tensors, arguments = [], []
        for place, ((name, role), shape) in enumerate(zip(convention.arguments, traced.shapes)):
            own = (*shape, 2) if tape.tensors[place].is_complex() else shape
            if role != "static" and sum(size in widths for size in shape) > 1:
                raise error(
                    f"{'a state' if role == 'state' else 'an input'} has several axes whose sizes change between "
                    "calls. Pad all but one to a fixed size"
                )
            if role == "state":
                value = add_state(trace, name, extents(own), 0.0, place in indices)
            else:
                rows = (STEP if role == "input" else SEQUENCE).shaped(*extents(own))
                arguments.append(Argument(name, rows._replace(indices=place in indices)))
                value = add_input(trace, arguments[-1])
            like = tape.tensors[place].new_zeros(shape) if tape.tensors[place].shape != shape else tape.tensors[place]
            tensors.append(stand.sandbox.example(like, "positive").clone())
            lowerer.give(as_reals(tensors[-1]), value, place in convention.shared)
        if not any(role == "input" for _, role in convention.arguments):
            arguments.insert(0, Argument("nothing", STEP))
            add_input(trace, arguments[0])

        values, lowering = [], LoweringReplay(tape, stand.sandbox, lowerer, stand.free)
        for tensor in tensors[len(tensors) - traced.states :]:  # even one that is not read: see `fused.check_kept`
            lowerer.watch(tensor)
        for result in lowering.run(tensors, stand.captured):
            if result.shape[:1] != (batch,):
                raise error(
                    f"tried on a batch of {batch}, the step returns or stores a tensor of shape {list(result.shape)}. "
                    "Only tensors with the batch as their first axis can leave a fused loop"
                )
            values.append(_shaped(lowerer.take(result), extents(result.shape)))
        outputs, states = values[: traced.outputs], values[traced.outputs :]
        for place, value in enumerate(states[traced.states :]):
            add_state(trace, f"written{place}", value._node.shape, 0.0)
        if not states:
            states = [add_state(trace, "nothing_kept", [ONE], 0.0)]
        trace.emitted.update({f"y{place}": value._node for place, value in enumerate(outputs) if place})
        cell = finish(trace, convention.name, "", arguments, outputs[0] if outputs else None, states)
    names = tuple(f"y{place}" if place else None for place in range(len(outputs)))
    return LoweredStep(*with_weights(cell, lowerer), names, lowering.dtypes(indices))


def with_weights(cell: TracedCell, lowerer: Lowerer) -> tuple[TracedCell, WeightProgram]:
    """The cell with only the parameters that it uses, and the program that makes them."""
    used = {node.attrs["name"] for node in ancestors(cell.roots) if node.op == "param"}
    cell = cell._replace(parameters=tuple(parameter for parameter in cell.parameters if parameter.name in used))
    program = lowerer.recorder.program([parameter.name for parameter in cell.parameters])

    def stored(item: Any) -> Any:
        return Free(item.position) if isinstance(item, FreeNumber) else item

    instructions = (
        one._replace(args=tuple(map(stored, one.args)), kwargs={key: stored(item) for key, item in one.kwargs.items()})
        for one in program.instructions
    )
    return cell, program._replace(instructions=tuple(instructions))


def _shaped(value: Value, shape: Sequence[Width]) -> Value:
    return value if value._node.shape == tuple(shape) else value.reshape(*map(Size, shape))

"""Runs a tape again, on other tensors, without the step's Python and without the work that no result needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.graph import Location
from ...runtime.torch.operations import rounded
from ..internals import storage_of
from ..lowering.casts import Casts, Number, converted, is_integer
from ..specialize.sandbox import Sandbox
from ..specialize.weights import Slot
from .generators import dummy_draw
from .operators import Operator, describe
from .portable import PORTABLE
from .tape import FALSE, NUMBER, SIZE, TRUE, Attach, Backward, KeyArgument, Tape

aten = torch.ops.aten

# The place of the indices among each one's arguments.
_LOOK_UP = {"one_hot": 0, **dict.fromkeys(("embedding", "index", "index_put", "take"), 1)}
_LOOK_UP |= dict.fromkeys(("gather", "scatter", "scatter_add", "index_select", "index_add", "index_copy"), 2)
# What these make is checked as it is computed, so their operands may be any integers.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "neg", "remainder", "fmod", "floor_divide", "div", "clamp", "sum", "cumsum")


class TapeCall(NamedTuple):
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int | None, ...]
    cut: bool  # it ran under no_grad
    where: Location | None
    method: str

    def reads(self) -> list[int]:
        return [item.number for item in _flat((self.args, list(self.kwargs.values()))) if type(item) is Slot]

    def numbers(self) -> list[int]:
        return [item.position for item in _flat((self.args, list(self.kwargs.values()))) if type(item) is Number]


class FunctionCall(NamedTuple):
    """An `autograd.Function` on a decoded tape. It follows the calls of its forward, and attaches their gradient."""

    outputs: tuple[int | None, ...]
    inputs: tuple[int, ...]
    gradients: tuple[int | None, ...]  # of the outputs, as `backward` takes them
    backward: list[TapeCall]
    results: tuple[int | None, ...]  # the gradient of each input
    where: Location | None


def decode(tape: Tape) -> list[TapeCall | FunctionCall]:
    """The tape's events as calls with their arguments. Only a detailed tape has the lines that they came from."""
    numbers = (Number(value, position) for position, value in enumerate(tape.numbers))
    sizes, places = iter(tape.sizes), itertools.chain(tape.locations, itertools.repeat((None, "")))

    def argument(item: Any) -> Any:
        if type(item) is tuple:
            return [argument(inner) for inner in item]
        if type(item) is str:
            return (
                next(numbers) if item == NUMBER else next(sizes) if item == SIZE else {TRUE: True, FALSE: False}[item]
            )
        return item.value if type(item) is KeyArgument else item if item is None else Slot(item)

    def call(event: Any) -> TapeCall:
        operator, args, kwargs, results, cut = event
        given = tuple(map(argument, args))
        return TapeCall(operator, given, {name: argument(item) for name, item in kwargs}, results, cut, *next(places))

    steps: list[Any] = []
    waiting: list[tuple[int, Any, Any]] = []
    for event in tape.events:
        if type(event) is Attach:
            waiting.append((len(steps), event, next(places)[0]))
            steps.append(None)
        elif type(event) is Backward:
            index, (outputs, inputs), where = waiting.pop(0)
            calls = _needed(tape, [_unpacked(tape, call(one), outputs) for one in event.events], event.results)
            steps[index] = FunctionCall(outputs, inputs, event.gradients, calls, event.results, where)
        else:
            steps.append(call(event))
    return steps


def _unpacked(tape: Tape, call: TapeCall, outputs: Sequence[int | None]) -> TapeCall:
    """Autograd hands a Function's saved result back as a detached tensor, to which it gives the result's node."""
    made = tape.tensors[call.results[0]] if call.operator.name == "detach" and call.results[0] is not None else None
    if made is None or made.grad_fn is None or made.output_nr >= len(outputs):
        return call
    slot = outputs[made.output_nr]
    if slot is None or tape.tensors[slot].grad_fn is not made.grad_fn:
        return call
    return call._replace(operator=describe(aten.alias.default), args=(Slot(slot),), cut=False)


def needed(tape: Tape) -> list[TapeCall | FunctionCall]:
    return _needed(tape, decode(tape), tape.results)


def _needed(tape: Tape, steps: Sequence[Any], results: Iterable[int | None]) -> list[Any]:
    def storages(slots: Iterable[int | None]) -> set[int]:
        return {storage_of(tape.tensors[slot]) for slot in slots if slot is not None}

    live, kept = storages(results), []
    for step in reversed(steps):
        if type(step) is FunctionCall:
            made, reads = step.outputs, [*step.inputs, *step.results, *(s for c in step.backward for s in c.reads())]
        else:
            reads = step.reads()
            made = (*step.results, *(reads if step.operator.written and not step.results else ()))
        if not live.isdisjoint(storages(made)):
            kept.append(step)
            live |= storages(reads)
    return kept[::-1]


def index_arguments(tape: Tape, states: Mapping[int, int]) -> frozenset[int]:
    """The step's integer arguments that choose elements. `states` maps each state's slot to that of its new value."""

    def integers(slots: Iterable[int | None]) -> set[int]:
        tensors = [tape.tensors[slot] for slot in slots if slot is not None]
        return {storage_of(t) for t in tensors if is_integer(t.dtype)}

    calls = [step for step in needed(tape) if type(step) is TapeCall]
    found: set[int] = set()
    for _ in range(len(states) + 1):
        for call in reversed(calls):
            if (name := call.operator.name.removesuffix("_")) in _LOOK_UP:
                found |= integers(item.number for item in _flat([call.args[_LOOK_UP[name]]]) if type(item) is Slot)
            if not (found.isdisjoint(integers(call.results)) or call.operator.takes_shape_only or name in _ARITHMETIC):
                found |= integers(call.reads())
        found |= integers(new for old, new in states.items() if not found.isdisjoint(integers([old])))
    return frozenset(slot for slot in range(tape.inputs) if not found.isdisjoint(integers([slot])))


class TapeReplay:
    """Runs a tape as it was recorded or, with a sandbox, on the CPU and in the one float dtype of a cell."""

    def __init__(self, tape: Tape, sandbox: Sandbox | None = None) -> None:
        self.tape, self.steps = tape, needed(tape)
        self.slots: dict[int, Tensor] = {}
        self._sandbox, self._in_backward = sandbox, False
        self._dtype = sandbox.dtype if sandbox else None
        calls = [call for step in self.steps for call in ([step] if isinstance(step, TapeCall) else step.backward)]
        self.casts = Casts(tape, calls, sandbox.narrow if sandbox else ())
        self._targets = {step.reads()[0] for step in self.steps if isinstance(step, TapeCall) and step.operator.written}

    def run(self, inputs: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
        self.slots = dict(enumerate(inputs)) | dict(zip(self.tape.captured, captured))
        for step in self.steps:
            if isinstance(step, TapeCall):
                self.call(step, self.slots)
            else:
                outputs = [slot for slot in step.outputs if slot is not None]
                self.slots.update(zip(outputs, self.function(step, outputs)))
        return [self.slots[slot] for slot in self.tape.results]

    def call(self, call: TapeCall, slots: dict[int, Tensor]) -> None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not call.cut):
            args = [self._operand(call, place, item, slots) for place, item in enumerate(call.args)]
            kwargs = {name: self._operand(call, name, item, slots) for name, item in call.kwargs.items()}
            made = self._evaluate(call, args, kwargs)
            if self._sandbox and (dtype := self.casts.of_ramp(call)):
                made = self.rounded(made, dtype)
            for slot, value in zip(call.results, made if isinstance(made, list | tuple) else (made,)):
                if slot is not None and call.cut and call.operator.overload.is_view and value.requires_grad:
                    value = value.detach()  # such a view claims to require a gradient, but passes none on
                if slot is not None:  # a constant, or a quotient of integers, has torch's default dtype
                    slots[slot] = value.to(self._sandbox.widened(value.dtype)) if self._sandbox else value

    def function(self, function: FunctionCall, outputs: Sequence[int]) -> Sequence[Tensor]:
        values, inputs = [self.slots[slot] for slot in outputs], [self.slots[slot] for slot in function.inputs]
        attached: Sequence[Tensor] = _Attached.apply((self, function, outputs, values), *inputs)  # type: ignore[no-untyped-call]
        return attached

    def backward(self, function: FunctionCall, gradients: Mapping[int, Tensor]) -> list[Tensor | None]:
        """From the gradients of some outputs, by slot, to those of the inputs."""
        slots = dict(self.slots)
        for slot, output in zip(function.gradients, (*function.outputs, *[None] * len(function.gradients))):
            if slot is not None and output is not None and output in gradients:
                slots[slot] = gradients[output].clone()
            elif slot is not None:
                like = self.tape.tensors[slot]
                placed = {name: self._argument(getattr(like, name), slots) for name in ("dtype", "device")}
                slots[slot] = torch.zeros(like.shape, **placed)
        self._in_backward = True
        for call in function.backward:
            self.call(call, slots)
        self._in_backward = False
        return [None if slot is None else slots[slot] for slot in function.results]

    def plain(self) -> TapeReplay:
        """A replay with the same values so far, but without the overrides of a subclass."""
        other = TapeReplay(self.tape, self._sandbox)
        other.slots = self.slots
        return other

    def number(self, number: Number, dtype: torch.dtype | None = None, decides: bool = False) -> Any:
        """The number as `dtype` holds it. If it `decides` a comparison or a choice, its last bit matters."""
        return number.value if dtype is None else converted(number.value, dtype)

    def rounded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return rounded(tensor, dtype)

    def operate(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator.draws and self._dtype is None:
            return dummy_draw(operator, args, kwargs)
        return operator.overload(*args, **kwargs)

    def _operand(self, call: TapeCall, key: int | str, item: Any, slots: Mapping[int, Tensor]) -> Any:
        dtype = self.casts.of_argument(call, key, item, self._in_backward) if self._sandbox else None
        if dtype is None:
            return self._argument(item, slots)
        if type(item) is Number:
            return self.number(item, dtype, self.casts.decides_in(call) is not None)
        tensor = slots[item.number]
        return self.rounded(tensor.to(self._dtype), dtype) if dtype.is_floating_point else tensor.to(dtype)

    def _evaluate(self, call: TapeCall, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = call.operator.name
        if name == "lift_fresh":
            data, shape, dtype, device = args[0]
            return torch.tensor(data, dtype=dtype, device=self._argument(device, {})).view(shape)
        if self._dtype is not None and name in PORTABLE:
            return PORTABLE[name](*args, **kwargs)
        if name.startswith("nan_to_num") and (dtype := self.casts.result(call)) and dtype.is_floating_point:
            given, largest = (*args[1:], None, None, None), torch.finfo(dtype).max
            args[1:] = [default if one is None else one for one, default in zip(given, (0.0, largest, -largest))]
        is_cast = name == "_to_copy" and self._dtype is not None and call.args[0].number in self.tape.captured
        if is_cast and kwargs.get("dtype", args[0].dtype) == args[0].dtype and call.results[0] not in self._targets:
            return args[0]  # so that autocast leaves the cell as it is
        if name in ("view", "_unsafe_view") and isinstance(args[1], list) and not args[0].is_contiguous():
            return args[0].reshape(args[1])  # a stand-in may have other strides
        return self.operate(call.operator, args, kwargs)

    def _argument(self, item: Any, slots: Mapping[int, Tensor]) -> Any:
        if type(item) is list:
            return [self._argument(inner, slots) for inner in item]
        if type(item) is Slot:
            return slots[item.number]
        if type(item) is Number:
            return self.number(item)
        if self._dtype is not None and isinstance(item, torch.device):
            return torch.device("cpu")
        return self._sandbox.widened(item) if self._sandbox and isinstance(item, torch.dtype) else item


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, known: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.known = known
        return tuple(value.detach().clone() for value in known[3])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        replay, function, outputs, _ = ctx.known
        return None, *replay.backward(function, dict(zip(outputs, gradients)))


def _flat(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) in (list, tuple):
            yield from _flat(item)
        else:
            yield item

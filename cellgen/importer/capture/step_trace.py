"""Traces one call of a step: records its tape, watches its Python, and checks whether it is steady.

The call is either a *real* step of the user's loop, which is never undone, or a *rehearsal* on made-up arguments, whose
effects are undone.
"""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CellError
from ...frontend.context import error, is_library_file, location_of
from ...ir.graph import Location
from ..internals import function_of, storage_of, version_of
from ..lowering.refusals import Unnamed
from ..specialize.weights import Like, Path
from . import steadiness, structures
from .effects import MODES, Stopped, Watch
from .generators import Draws
from .isolation import isolated
from .reachable import Replace
from .recording import Recording
from .snapshots import MISSING, Change, undo
from .steadiness import Unsteady
from .tape import Tape

Role = Literal["input", "static", "state"]


class Convention(NamedTuple):
    """How to call a step on a flat list of tensors. It refers to the user's objects, so no cache may keep it."""

    name: str  # of the cell
    arguments: tuple[tuple[str, Role], ...]  # the inputs come first, and the states last
    run: Callable[[Sequence[Tensor]], Any]
    # From a result and the arguments: the outputs, the new states, and whatever else its caller wants to know.
    read: Callable[[Any, Sequence[Tensor]], tuple[list[Tensor], list[Tensor], Any]]
    roots: tuple[Any, ...]  # the user's functions and modules; the last is the step itself
    # True for `scan`, which traces the step before every use of the cell. The cell can then take numbers that depend on
    # the batch size, and write back the inputs that the step changes in place.
    always_traces: bool
    paths: Callable[[], Mapping[int, Path]] | None = None  # of tensors by their id, for the names of parameters
    like: Like | None = None  # a module's dtype and device, which its other tensors are made to follow
    keeps_writes: bool = False  # whether the rows that the step writes to attributes are among the results
    told: Sequence[bool] = ()  # the real step's `Tape.asked`, which its rehearsals are told too
    # For a step that does not take its tensors as arguments: what `rehearse` calls, with all but its first argument.
    rehearser: Callable[[Sequence[Tensor], bool, bool], StepTrace] | None = None
    shared: frozenset[int] = frozenset()  # the places of the arguments whose rows are all the same
    is_one_sequence: bool = False  # the step has no batch, so all arguments are shared and the real batch is 1
    children: int | None = None  # how many a tree's node has here. That number in its arithmetic stands for any
    where: Location | None = None  # of the step, if it is not a function

    def definition(self) -> Location:
        return self.where or definition_of(self.roots[-1])


def definition_of(step: Any) -> Location:
    """The location of the step's `def` or, for one of torch's own modules, of the user's line that runs it."""
    code = code_of(step)
    if code is None or is_library_file(code.co_filename):
        here = error("")
        return Location(here.file or "", here.line or 0, here.source or "")
    return location_of(code.co_filename, code.co_firstlineno)


class StepFailed(CellError):
    """The step raised an error of its own, which is the `__cause__`."""

    tape: Tape


class BackwardTraces:
    """Records the backward of each `autograd.Function` on the step's tape, and notices when what they read changes."""

    def __init__(self, convention: Convention, recording: Recording) -> None:
        self._recording, self._where = recording, convention.definition()
        self._contexts = [function.node for function in recording.functions]
        self.watch, tape = self._record(), recording.tape
        self._versions = [
            (tensor, version_of(tensor)) for tensor in tape.captured_tensors()[len(tape.forward_only().captured) :]
        ]

    def change(self) -> str | None:
        """The name of a variable or a tensor that a backward read and that has changed since, if there is one."""
        changes = (one for one in self.watch.snapshot.changes() if self._is_read(one))
        return next((change.name for change in changes), None) or self.changed_tensor()

    def changed_tensor(self) -> str | None:
        for tensor, version in self._versions:
            if version_of(tensor) != version:
                return self.watch.name_of(functools.partial(_is_or_shares, tensor)) or "a tensor"
        return None

    @functools.cached_property
    def _places_read(self) -> set[tuple[int, Any]]:
        return {(id(holder), name) for holder, name in self.watch.places_read()}

    def _is_read(self, change: Change) -> bool:
        if change.name == MODES or id(change.holder) in map(id, self._contexts):
            return False
        is_new = change.old is MISSING and (isinstance(change.holder, dict) or change.name in self.watch.names)
        return is_new or len(change.place) == 1 or change.place in self._places_read

    def record_again(self) -> Tape:
        self._recording.tape = self._recording.tape.forward_only()
        with isolated():
            self._record()
        return self._recording.tape

    def _record(self) -> Watch:
        recording, contexts = self._recording, self._contexts
        watch = recording.watch = Watch(*contexts, *map(function_of, contexts))
        try:
            run_recorded(recording, recording.run_backwards)
        finally:
            undo(changes := watch.changes())
        try:
            check_recording(recording, lambda: self._where)
        except Unnamed as refusal:
            raise named(refusal, watch) from None
        for change in changes:
            if id(change.holder) not in map(id, contexts):
                raise CellError(
                    f"the backward of an autograd.Function changes {change.name}, and a fused loop would not run it",
                    *(watch.line_with(change.name) or self._where),
                )
        return watch


class StepTrace(NamedTuple):
    """One traced call. The tape's results are the outputs, the new states, and then the rows written to attributes."""

    tape: Tape
    outputs: int  # how many, counting at their end the inputs that the step changed in place
    states: int
    shapes: tuple[tuple[int, ...], ...]  # of the arguments, with the batch
    writes: list[Change]
    watch: Watch
    details: Any  # from `Convention.read`
    doubt: Unsteady | None  # why the next step may be unlike this one
    backward: BackwardTraces | None


class RealStep(NamedTuple):
    """What a real step returned, with either its trace or the reason why it cannot be fused."""

    result: Any
    traced: StepTrace | CellError


def trace_real_step(
    convention: Convention, call: Callable[[], Any], inputs: Sequence[Tensor], containers: Sequence[Any], draws: Draws
) -> RealStep:
    """Runs a real step. `inputs` are the tensors among its arguments, and `containers` those that outlive it."""
    recording = Recording(inputs, draws)
    recording.takes_sparse = convention.always_traces
    watch = recording.watch = Watch(*convention.roots, *containers, on_opaque=recording.give_up)
    before = steadiness.Arguments.of(inputs)
    try:
        with recording, watch:
            result = sys.call_tracing(call, ())  # or at a debugger's prompt the watch would see nothing
    except Exception as cause:
        tape = recording.tape
        if recording.is_over or watch.changes() or tape.written or tape.reshaped:
            draws.commit()
            raise
        # The recording may be the cause. The step has changed nothing, so the plain loop can try it again.
        raise _failure(cause, tape) from cause
    try:
        return RealStep(result, _read(convention, recording, result, before, watch.changes()))
    except CellError as refusal:
        return RealStep(result, named(refusal, watch))
    except Exception:
        draws.commit()
        raise


def rehearse(
    convention: Convention,
    examples: Sequence[Tensor],
    detailed: bool = False,
    keep: bool = False,
    replace: Replace | None = None,
) -> StepTrace:
    """Traces the step on copies of `examples`, and undoes its effects. The caller must be `isolated`.

    A `detailed` tape has the line of each operation. With `keep`, gradients reach the examples. `replace` is as for a
    `Reachable`.
    """
    if convention.rehearser is not None:
        return convention.rehearser(examples, detailed, keep)
    inputs = [example.clone() if keep else as_argument(example, convention) for example in examples]
    recording = Recording(inputs, None, detailed, convention.like, convention.told)
    recording.takes_sparse = convention.always_traces
    watch = recording.watch = Watch(*convention.roots, replace=replace)
    before, changes = steadiness.Arguments.of(inputs), None
    try:
        result = run_recorded(recording, functools.partial(convention.run, inputs))
        changes = watch.changes()
        return _read(convention, recording, result, before, changes)
    except Unnamed as refusal:
        raise named(refusal, watch) from None
    finally:
        undo([*watch.replaced, *(watch.changes() if changes is None else changes)])


def rehearse_steady(convention: Convention, examples: Sequence[Tensor], detailed: bool = False) -> StepTrace:
    """A rehearsal of a steady step. If the first leaves a doubt, a second runs on what it wrote, and must agree."""
    first = rehearse(convention, examples, detailed)
    if first.doubt is not None:
        for change in first.writes:
            change.put(change.new)
        try:
            second = rehearse(convention, examples)
        finally:
            undo(first.writes)
        if second.doubt is not None or not steadiness.is_same_step(first.tape, second.tape):
            raise second.doubt or first.doubt
    for place, answer in enumerate(first.tape.asked):  # the real tensors may give other answers than the examples
        other = convention._replace(told=(*first.tape.asked[:place], not answer))
        try:
            is_same = steadiness.is_same_step(first.tape, rehearse(other, examples).tape)
        except StepFailed:
            continue
        if not is_same:
            raise Unsteady(steadiness.ASKS, *(steadiness.asking_line(first.watch) or convention.definition()))
    return first


def code_of(function: Any) -> types.CodeType | None:
    """The code that a call of this function, module or other callable starts in."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, nn.Module):
        function = (
            getattr(type(function), "forward", None) if not isinstance(function, torch.jit.ScriptModule) else None
        )
    elif not isinstance(function, types.FunctionType | types.MethodType):
        function = getattr(type(function), "__call__", None)  # noqa: B004
    return getattr(inspect.unwrap(function), "__code__", None) if function is not None else None


def run_recorded(recording: Recording, call: Callable[[], Any]) -> Any:
    watch, result = recording.watch, None
    try:
        with recording, watch:
            result = sys.call_tracing(call, ())
    except Stopped:
        pass
    except Exception as cause:
        if recording.refusal is None and watch.opaque is None:
            raise _failure(cause, recording.tape) from cause
    return result


def _failure(cause: Exception, tape: Tape) -> StepFailed:
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if not is_library_file(frame.filename)]
    where = location_of(frames[-1].filename, frames[-1].lineno or 0) if frames else ()
    failure = StepFailed(f"raised {type(cause).__name__}: {cause}", *where)
    failure.tape = tape
    return failure


def _read(
    convention: Convention, recording: Recording, result: Any, before: steadiness.Arguments, changes: list[Change]
) -> StepTrace:
    tape, watch = recording.tape, recording.watch
    check_recording(recording, convention.definition)
    recording.end_forward()
    try:
        outputs, states, details = convention.read(result, before.likes)
    except CellError as refusal:
        raise type(refusal)(refusal.message, *convention.definition()) from None
    roles = [role for _, role in convention.arguments]
    changed = [slot for slot in range(tape.inputs) if tape.written and storage_of(tape.tensors[slot]) in tape.written]
    if any(roles[slot] == "static" for slot in changed):
        raise CellError("the step changes a tensor of static in place. Make it a state", *convention.definition())
    changed = [slot for slot in changed if roles[slot] == "input" and convention.always_traces]
    results = [*map(recording.slot, outputs), *changed, *map(recording.slot, states)]
    written = [
        tensor for change in changes for tensor in structures.flatten(change.new)[0] if isinstance(tensor, Tensor)
    ]
    others = [slot for slot in map(recording.find, written) if slot is not None]
    count = len(outputs) + len(changed)
    if (others := [slot for slot in others if slot not in results[count:]]) and convention.keeps_writes:
        rows = tape.with_rows()
        results += [slot for slot in dict.fromkeys(others) if storage_of(tape.tensors[slot]) in rows]
    tape.results, tape.changed_inputs = tuple(results), len(changed)
    recording.returned(results)

    reason = steadiness.find_doubt(tape, watch, changes, before, outputs, states)
    if reason is None and convention.always_traces and steadiness.is_aliased_write(tape, watch, outputs, states):
        reason = steadiness.SHARED, None
    doubt = None if reason is None else Unsteady(reason[0], *(reason[1] or convention.definition()))
    backward = BackwardTraces(convention, recording) if recording.functions else None
    shapes = tuple([tuple(like.shape) for like in before.likes])
    return StepTrace(tape, count, len(states), shapes, changes, watch, details, doubt, backward)


def check_recording(recording: Recording, definition: Callable[[], Location]) -> None:
    """Raises the recording's refusal again, since the step may have caught it or TorchScript have replaced it."""
    if recording.refusal is not None:
        raise recording.refusal from None
    if (opaque := recording.watch.opaque) is not None:
        raise Unsteady(steadiness.explain(opaque), *(opaque.where or definition()))


def as_argument(example: Tensor, convention: Convention) -> Tensor:
    """A copy that may require a gradient, as later steps' arguments do. Only then is a Function's backward seen."""
    wanted = wants_gradient(example, convention)
    example = example.clone() if example.is_inference() else example.detach()
    return example.requires_grad_(wanted).clone(memory_format=torch.contiguous_format)


def wants_gradient(example: Tensor, convention: Convention) -> bool:
    """Whether a rehearsal's argument requires a gradient. If the step asks about that, it must match the real one."""
    is_exact = bool(convention.told) and convention.always_traces
    return (
        torch.is_grad_enabled()
        and example.dtype.to_real().is_floating_point
        and (example.requires_grad or not is_exact)
    )


def named(refusal: CellError, watch: Watch) -> CellError:
    if not isinstance(refusal, Unnamed):
        return refusal
    name = watch.name_of(functools.partial(_is_or_shares, refusal.thing))
    return refusal.named(name, "a tensor from outside it" if torch.is_tensor(refusal.thing) else "a module")


def _is_or_shares(thing: Any, other: Any) -> bool:
    dense = all(type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided for one in (thing, other))
    return thing is other or (dense and storage_of(thing) == storage_of(other))

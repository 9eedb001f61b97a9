"""Runs one step, and notes its ATen calls on a tape. This happens on every call, so it is kept lean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ...errors import CellError
from ...frontend.context import location_of, too_many_operations, user_frame
from ...ir.graph import Location
from ...runtime.internals import below_autograd
from .. import internals
from ..internals import LocalDispatchMode, hidden_from_dynamo, storage_of
from ..lowering import refusals
from ..specialize.limits import MOST_CALLS
from ..specialize.weights import Like
from . import transfers
from .generators import Draws, dummy_draw
from .isolation import is_fake, real_like
from .methods import MethodWatcher, tensors_in_lists
from .operators import BATCH_NORMS, Operator, describe
from .outline import Outline
from .tape import FALSE, NUMBER, SIZE, TRUE, Attach, Backward, KeyArgument, Tape

aten = torch.ops.aten

_PLAIN = (Tensor, nn.Parameter)
_DETACH, _CLONE = describe(aten.detach.default), describe(aten.clone.default)
_SPARSE = (
    "a sparse tensor is fused only in a loop's product with a dense matrix, as COO or CSR with no gradient. "
    "Use index_select and index_add on its indices, or call .to_dense() on it before the loop"
)
_DEVICE = torch.ops.prim.device.default  # torch asks a tensor without data for it, now and then


def _user_location() -> Location | None:
    frame = user_frame()
    return frame and location_of(frame.f_code.co_filename, frame.f_lineno)


class AppliedFunction(NamedTuple):
    node: Any
    outputs: dict[int, int]  # slots, by position among the results
    inputs: tuple[int | None, ...]
    where: Location | None


class Recording(LocalDispatchMode):
    """A context manager around one call of a step whose arguments are `inputs`. It must be `isolated`.

    With `draws`, the step is a real one, which goes on unrecorded after a refusal. Without, it is a rehearsal, which a
    refusal stops before it changes any captured tensor. `told` answers a rehearsal's reads of `requires_grad` and its
    like. With `like`, tensors that do not go together are moved to that dtype and device.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        draws: Draws | None = None,
        detailed: bool = False,
        like: Like | None = None,
        told: Sequence[bool] = (),
    ) -> None:
        self.tape, self.draws, self.detailed, self.like, self.told = Tape(inputs), draws, detailed, like, told
        self.tape.outline = Outline(inputs) if detailed else None
        self._real: dict[int, Tensor] = {}  # stand-ins for captured tensors without data, by their id
        self.refusal: CellError | None = None
        self.busy = False  # while the recording itself calls torch
        self.is_over = False  # once a real step has been refused, and runs on unrecorded
        self.method = ""  # the torch function that the step is in
        self.arguments: tuple[Any, ...] = ()  # its args and kwargs, while it runs
        self.watch: Any = None
        self.intercept: Any = None  # maps a torch function, its args and kwargs to those to run instead, or to None
        self.lent: list[Tensor] = []  # arguments that the step got in other ways than as `inputs`
        self.takes_sparse = False  # only a loop that traces every call can see that a sparse matrix has changed
        self.exposed: list[tuple[Tensor, Tensor]] = []  # tensors whose memory the step has got, and their copies
        self.maybe_views: list[tuple[Tensor, Tensor]] = []  # the source and the result of `reshape` and its like
        self._events = self.tape.events
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}  # result and source, until the result is used
        self._pending: list[int] = []  # slots made in a Function's forward that has not been seen to end
        self._where: Location | None = None  # of the last operation in such a forward
        self.functions: list[AppliedFunction] = []
        self._gradients: list[Tensor] | None = None  # while a backward runs
        self._forward_slots = self._checked_captured = 0
        self._outside, self._arguments = dict[int, Tensor](), set[int]()  # storages, filled at the first write
        self._methods: Any = None

    def __enter__(self) -> Any:
        self._methods = MethodWatcher(self)
        self._methods.__enter__()
        return super().__enter__()

    def __exit__(self, *_: Any) -> None:
        if self._methods is not None:
            super().__exit__()
            self._methods.__exit__(None, None, None)
            self._methods = None

    @property
    def is_in_backward(self) -> bool:
        return self._gradients is not None

    def give_up(self) -> None:
        """Lets a real step go on as if nothing were recording it."""
        assert self.draws is not None
        self.is_over = True
        self.draws.commit()
        stacks = internals.top_dispatch_mode(), internals.top_function_mode()
        if stacks == (self, self._methods):
            self.__exit__()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy or self.is_over or func is _DEVICE:
            return func(*args, **kwargs)
        operator = describe(func)
        if operator.is_label:
            return func(*args, **kwargs)
        if operator.is_composite and not operator.is_special:
            internals.push_dispatch_mode(self)
            try:
                return internals.call_composite(func, *args, **kwargs)
            finally:
                internals.pop_dispatch_mode(None)
        try:
            return self.call(operator, args, kwargs)
        except CellError:
            if not self.is_over:
                raise
        return func(*args, **kwargs)

    def call(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.busy, tape = True, self.tape
        marks = len(tape.numbers), len(tape.sizes)
        try:
            # `Function.apply` turns forward-mode differentiation off. From torch 2.14 it has no frame to look for.
            inside = tape.grad and not internals.is_forward_grad_enabled()
            if operator is _DETACH and not inside and not self._real and self._gradients is None:
                # Autograd detaches each result that it saves. Left out, these keep `requires_grad` out of the key.
                result = operator.run(*args)
                self._detached[id(result)] = result, args[0]
                return result
            if inside and self.is_in_backward:
                raise self.refuse(refusals.NESTED_FUNCTION)
            if not tape.grad and torch.is_grad_enabled() and internals.any_requires_grad(*args, **kwargs):
                raise self.refuse("the step turns gradients on. Turn them on around the whole loop")
            if len(self._events) >= MOST_CALLS:
                raise self.refuse(too_many_operations())
            if self._pending and operator is not _DETACH:
                self._attach(inside)
            if operator.is_special and (result := self._special(operator, args, kwargs)) is not NotImplemented:
                return result
            stored = tuple(map(self._stored, args, operator.sizes))
            by_name = operator.sizes_by_name
            named = tuple([(k, self._stored(v, k in by_name)) for k, v in kwargs.items()]) if kwargs else ()
            if operator.written:
                self._check_writable(operator, args, kwargs)
            if self._real:
                args, kwargs = self._with_data(args), dict(zip(kwargs, self._with_data(kwargs.values())))
            elif operator.name in transfers.UPLOADING:
                args = transfers.on_device(operator.name, args, kwargs)
            if operator.draws:
                result = (dummy_draw if self.draws is None else self.draws.run)(operator, args, kwargs)
            else:
                result = operator.run(*args, **kwargs)
            if isinstance(result, Tensor):
                slots: tuple[int | None, ...] = (tape.add(result),)
            elif isinstance(result, list | tuple):
                slots = tuple([tape.add(item) if isinstance(item, Tensor) else None for item in result])
            else:
                slots = ()
            self._note((operator, stored, named, slots, tape.grad and not torch.is_grad_enabled()))
            if inside:
                self._pending += [slot for slot in slots if slot is not None]
                self._where = self._where if operator is _DETACH else _user_location()
            return result
        except Exception:  # the step may catch it, and then the failed call must not be on the tape
            del tape.numbers[marks[0] :], tape.sizes[marks[1] :]
            raise
        finally:
            self.busy = False

    def refuse(self, reason: str, where: Location | None = None, thing: Any = None) -> CellError:
        where = where or _user_location()
        refusal = CellError(reason, *(where or ())) if thing is None else refusals.Unnamed(reason, thing, where)
        self.refusal = self.refusal or refusal
        if self.draws is not None:
            self.is_over = True
            self.draws.commit()
        return self.refusal

    def lend(self, tensor: Tensor) -> None:
        """Makes a new tensor one that differs from step to step, and that the step may change."""
        self.tape.add(tensor)
        self.lent.append(tensor)
        if self.tape.outline is not None:
            self.tape.outline.origin(tensor)
        self._arguments.add(storage_of(tensor))

    def slot(self, tensor: Tensor) -> int:
        slot: int = self._stored(tensor, False)
        return slot

    def find(self, tensor: Tensor) -> int | None:
        return self.slot(tensor) if id(tensor) in self._detached else self.tape.find(tensor)

    def has_rows(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any of these tensors differs from step to step, or has no data."""
        tape = self.tape
        unknown = [*tape.tensors[: tape.inputs], *(self._gradients or ()), *filter(is_fake, tape.captured_tensors())]
        unknown += self.lent
        rows = tape.depending_on(unknown, None if self._events is tape.events else self._events)
        return any(
            is_fake(tensor) or (tensor.layout == torch.strided and storage_of(tensor) in rows) for tensor in tensors
        )

    def check_readable(self, tensors: Sequence[Tensor], reason: str = refusals.BRANCH) -> None:
        """Lets weights become Python values, as the tape shows what the step then does. Refuses values that vary."""
        if self.has_rows(tensors):
            raise self.refuse(reason)
        self.tape.answers += [(tensor, _user_location()) for tensor in tensors]
        for tensor in tensors:
            self.slot(tensor)

    def must_check(self) -> bool:
        """Whether to make a check of data that kernels leave out. Made-up numbers might fail it.

        It waits for a GPU, which the capture of a graph does not allow.
        """
        if self.watch.may_catch():
            raise self.refuse(refusals.CAUGHT)
        return self.draws is not None and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def returned(self, slots: Sequence[int]) -> None:
        if self.tape.outline is not None:
            self.tape.outline.note("return", [self.tape.tensors[slot] for slot in slots], None, False)

    def end_forward(self) -> None:
        if self._pending:
            self._attach(False)
        for tensor, copy in self.exposed:
            if not torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True):
                raise self.refuse(refusals.IN_PLACE, thing=tensor)

    def run_backwards(self) -> None:
        """Rehearses the backward of each Function, now that its context holds all that it will."""
        tape, self.draws = self.tape, None
        self._events, self._forward_slots = tape.events, len(tape.tensors)
        tape.end_forward()
        self._checked_captured = 0
        methods, asked = tape.methods[:], tape.asked[:]
        for node, outputs, inputs, where in self.functions:
            with internals.function_modes_bypassed(), internals.dispatch_modes_bypassed():
                gradients = self._made_up_gradients(node, outputs)
            self._gradients, self._events = [gradient for gradient in gradients if gradient is not None], []
            given = tuple(None if gradient is None else tape.add(gradient) for gradient in gradients)
            # As under `create_graph`, so that the tape shows what a second derivative may pass through.
            with torch.enable_grad(), below_autograd():
                made = node.apply(*gradients)
            made = made if isinstance(made, tuple) else (made,)
            needed = [value for value, needs in zip(made, node.needs_input_grad) if needs]
            if len(needed) != sum(slot is not None for slot in inputs):
                raise self.refuse("the backward of this autograd.Function does not give a result for each input", where)
            results = tuple(self._stored(value, False) if isinstance(value, Tensor) else None for value in needed)
            tape.events.append(Backward(given, tuple(self._events), results))
        self._events, tape.methods, tape.asked = tape.events, methods, asked

    def _made_up_gradients(self, node: Any, outputs: dict[int, int]) -> list[Tensor | None]:
        """Ones for each result of a Function that is on the tape, and zeros for its other tensors."""
        gradients: list[Tensor | None] = []
        for position, like in enumerate(internals.output_metadata_of(node)):
            if position in outputs:
                gradients.append(torch.ones_like(self.tape.tensors[outputs[position]], requires_grad=True))
            elif like is not None and like.dtype is not None:
                gradients.append(torch.zeros(like.shape, dtype=like.dtype, device=like.device))
            else:
                gradients.append(None)
        return gradients

    def _with_data(self, values: Any) -> list[Any]:
        return [self._with_data(v) if isinstance(v, list | tuple) else self._real.get(id(v), v) for v in values]

    def _note(self, event: Any, where: Location | None = None) -> None:
        self._events.append(event)
        if self.detailed:
            self.tape.locations.append((where or _user_location(), self.method))

    def _stored(self, value: Any, is_size: bool | None) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            slot = self.tape._slots.get(id(value))
            return self._unknown(value) if slot is None else slot
        if kind is int or kind is float:
            if is_size is None or (is_size and kind is float):
                return KeyArgument(value)
            (self.tape.sizes if is_size else self.tape.numbers).append(value)
            return SIZE if is_size else NUMBER
        if kind is list or kind is tuple or kind is torch.Size:
            return tuple([self._stored(item, is_size) for item in value])
        if kind is bool:
            return TRUE if value else FALSE
        if isinstance(value, Tensor):
            slot = self.tape.find(value)
            return self._unknown(value) if slot is None else slot
        if isinstance(value, torch.Generator):
            raise self.refuse("a draw with generator= cannot be fused. Leave it out, and seed with torch.manual_seed")
        if isinstance(value, torch.ScriptObject):
            raise self.refuse("this gives torch an object that may keep a state. Move it out of the step")
        if isinstance(value, torch.SymInt | torch.SymFloat):
            raise self.refuse("this uses a size that is not fixed. Take it from the step's own arguments")
        return value if value is None else KeyArgument(value)

    def _unknown(self, tensor: Tensor) -> int:
        if id(tensor) in self._detached and self._gradients is None:
            source = self.slot(self._detached.pop(id(tensor))[1])
            self._note((_DETACH, (source,), (), (self.tape.add(tensor),), False))
            return self.tape.add(tensor)
        if type(tensor) not in _PLAIN and is_fake(tensor):
            if not all(type(size) is int for size in tensor.shape):
                raise self.refuse("the step closes over a tensor whose size is not fixed. Pass it in static= instead")
            self._real[id(tensor)] = real_like(tensor)
        elif tensor.layout != torch.strided:
            raise self.refuse(_SPARSE)
        elif internals.overrides_operations(tensor) or internals.infects_results(tensor):
            raise self.refuse(f"this uses a tensor subclass with operations of its own: {type(tensor)}")
        if self._gradients is not None:  # autograd hands a saved result back as a new tensor
            place = (storage_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset())
            for slot, known in enumerate(self.tape.tensors):
                if (storage_of(known), known.shape, known.stride(), known.storage_offset()) == place:
                    self._note((_DETACH, (slot,), (), (self.tape.add(tensor),), True))
                    break
        return self.tape.slot(tensor)

    def _special(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = operator.name
        if name == "lift_fresh":  # the data of `torch.tensor`
            literal = args[0]
            if listed := list(tensors_in_lists(self.method, self.arguments)):
                self.check_readable(listed, refusals.IN_A_LIST)
            if (literal.is_floating_point() and self._gradients is None) or literal.is_meta:
                self.tape.literals.add(slot := self.tape.slot(literal.detach().clone()))
                self._note((_CLONE, (slot,), (), (self.tape.add(literal),), False))
            else:  # as indices, or as the zeros of a backward, these decide what the cell is
                data = KeyArgument((tuple(literal.flatten().tolist()), literal.shape, literal.dtype, literal.device))
                self._note((operator, (data,), (), (self.tape.add(literal),), False))
            return literal
        if name == "_assert_async" and self.method == name:  # torch's own functions use it too
            raise self.refuse(refusals.ASSERTION)
        if name in ("_linalg_check_errors", "_assert_async"):
            return operator.run(*args, **kwargs) if self.must_check() else None
        if operator.checks_data:
            self.must_check()
            masks = [one for one in args[1] if one is not None and one.itemsize == 1] if name == "index" else []
            if masks and self.has_rows(masks):  # the step may use just the size of the result
                raise self.refuse(refusals.BY_MASK)
            return NotImplemented
        if operator.is_effect and not name.startswith(("_assert", "sym_constrain")):
            raise self.refuse(f"{name} returns nothing, so a fused loop would leave it out. Move it out of the step")
        if operator.is_effect:
            return NotImplemented
        if "sparse" in name or "mkldnn" in name:
            raise self.refuse(_SPARSE)
        if name.startswith("as_strided"):
            given = (*self.tape.tensors[: self.tape.inputs], *self.tape.captured_tensors(), *self.lent)
            if storage_of(args[0]) in map(storage_of, given) or self.tape.find(args[0]) is None:
                raise self.refuse(
                    "as_strided of a weight or an input depends on its place in memory. Use view, slices or unfold"
                )
            return NotImplemented
        self.check_readable([value for value in args if isinstance(value, Tensor)])
        return operator.run(*args, **kwargs) if operator.answers else NotImplemented

    def _check_writable(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tape = self.tape
        outside, arguments = self._outside, self._arguments
        if not arguments:
            arguments.update(map(storage_of, tape.tensors[: tape.inputs]))
        for slot in tape.captured[self._checked_captured :]:
            outside[storage_of(tape.tensors[slot])] = tape.tensors[slot]
        self._checked_captured = len(tape.captured)
        for position, name in operator.written:
            value = args[position] if position < len(args) else kwargs.get(name)
            if operator.name in BATCH_NORMS and (not args[5] or value is None):
                return
            for target in value if isinstance(value, list | tuple) else [value]:
                if operator.name in BATCH_NORMS:
                    raise self.refuse(refusals.BATCH_STATISTICS)
                if not isinstance(target, Tensor):
                    continue
                if (storage := storage_of(target)) in outside:
                    raise self.refuse(refusals.IN_PLACE, thing=outside[storage])
                if storage not in arguments and not target.untyped_storage().resizable():
                    raise self.refuse("this writes to a tensor that shares its memory with an array. Work on a clone")
                if storage in map(storage_of, tape.tensors[: self._forward_slots]):
                    raise self.refuse(refusals.BACKWARD_IN_PLACE)
                pairs = [tuple(map(storage_of, pair)) for pair in self.maybe_views if self._gradients is None]
                tape.shares += [pair[0] == pair[1] for pair in pairs if storage in pair]
                if storage in arguments:
                    (tape.reshaped if operator.reshapes_in_place else tape.written).add(storage)
                if operator.reshapes_in_place:  # what was detached from it has its old shape
                    for result, source in list(self._detached.values()):
                        if source is target:
                            self.slot(result)

    def _attach(self, inside: bool) -> None:
        """Notes the end of each Function's forward, which shows in its results having got their autograd node."""
        tensors, nodes = self.tape.tensors, dict[Any, Any]()
        for slot in self._pending:
            node = tensors[slot].grad_fn
            if isinstance(node, BackwardCFunction):
                nodes.setdefault(node, {})[tensors[slot].output_nr] = slot
        self.tape.lacks_backward |= not nodes and not inside
        if nodes or not inside:
            self._pending = []
        for node, outputs in nodes.items():
            if type(node).__name__ == "CheckpointFunctionBackward":
                raise self.refuse(refusals.CHECKPOINT, self._where)
            inputs = tuple(self._source(*edge) for edge in node.next_functions if edge[0] is not None)
            self.functions.append(AppliedFunction(node, outputs, inputs, self._where))
            places = tuple(outputs.get(position) for position in range(max(outputs) + 1))
            self._note(Attach(places, inputs), self._where)

    def _source(self, node: Any, position: int) -> int:
        """The slot of the tensor that this edge of autograd's graph leads to."""
        if hasattr(node, "variable") and not isinstance(node, BackwardCFunction):
            return self.slot(node.variable)
        for slot in range(len(self.tape.tensors) - 1, -1, -1):
            if self.tape.tensors[slot].grad_fn is node and self.tape.tensors[slot].output_nr == position:
                return slot
        raise self.refuse("this autograd.Function changes an input in place, or does not use one", self._where)

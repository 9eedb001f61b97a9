"""What a step reads and writes at its index: a *window* onto a tensor from outside, or the number itself."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.uploads import to_device
from .. import internals
from ..capture.recording import Recording
from ..internals import storage_of
from .numbers import AS_PYTHON, Varying, as_range, computed, has_varying, mapped
from .steps import is_plain

_WIDEST_SLICE = 32
_ALL = slice(None)
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge")
# The torch functions in which a tensor with no axes does what a number does.
_TAKE_TENSORS = frozenset(
    (
        *(form.format(name) for name in _OPERATORS for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")),
        *("true_divide", "floor_divide", "remainder", "where", "masked_fill", "masked_fill_", "fill_"),
    )
)

Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]


@dataclasses.dataclass(eq=False)
class Window:
    """`source` at a position along `axis` that moves with the step."""

    source: Tensor
    axis: int
    positions: Varying
    tensor: Tensor  # what the step has in its place
    is_given: bool  # whether `tensor` started with the source's numbers. If not, the step overwrote them all
    is_read_only: bool = False  # the step has a copy where the loop has a view, so a write would be lost
    is_view: bool = True  # False if `source` is a stack of the loop's own tensors
    extra: Any = 0  # how many more steps than its example an export with a free length has, as a symbol

    def sequence(self, positions: Sequence[int]) -> Tensor:
        """The source at these positions, with time as its first axis."""
        evenly = as_range(positions)
        if evenly is None:
            return self.source.index_select(self.axis, self._indices(positions)).movedim(self.axis, 0)
        return self._part(evenly) if evenly.step > 0 else self._part(evenly[::-1]).flip(0)

    def holds(self, view: Tensor) -> bool:
        """Whether this view of `tensor` is the whole of it."""
        forms = {(one.shape, one.stride(), one.dtype, one.is_conj()) for one in (view, self.tensor)}
        return len(forms) == 1 and self.is_view

    def write(self, positions: Sequence[int], values: Tensor) -> None:
        evenly = as_range(positions)
        if evenly is None:
            self.source.index_copy_(self.axis, self._indices(positions), values.movedim(0, self.axis))
        elif evenly.step > 0 and type(size := self.source.shape[self.axis]) is int and len(evenly) == size:
            self.source.copy_(values.movedim(0, self.axis))  # through a view, backward would copy the gradient twice
        elif evenly.step > 0:
            self._part(evenly).copy_(values)
        else:
            self._part(evenly[::-1]).copy_(values.flip(0))

    def _part(self, places: range) -> Tensor:
        whole = self.source.movedim(self.axis, 0)
        if isinstance(self.extra, torch.SymInt) or isinstance(whole.shape[0], torch.SymInt):
            return whole.narrow(0, places[0], places[-1] + 1 - places[0] + self.extra)[:: places.step]
        return whole if len(places) == len(whole) else whole[places[0] : places[-1] + 1 : places.step]

    def _indices(self, positions: Sequence[int]) -> Tensor:
        return to_device(torch.tensor(positions, device="cpu"), self.source.device)


class NumberInput(NamedTuple):
    """A varying number that the step computes with, as a tensor with no axes."""

    number: Varying
    tensor: Tensor

    def sequence(self, values: Sequence[Any]) -> Tensor:
        return to_device(torch.tensor(values, dtype=self.tensor.dtype, device="cpu"), self.tensor.device)


class Windows:
    """Takes over the torch calls that are given a varying number. `lend` makes the step's stand-in for a tensor."""

    def __init__(self, recording: Recording, lend: Callable[[Tensor], Tensor], earlier: Windows | None) -> None:
        self._recording, self.lend, self._earlier = recording, lend, earlier
        self.windows: list[Window] = []
        self.numbers: list[NumberInput] = []
        self.written_without_gradient: list[Tensor] = []  # sources
        self.copies: list[Tensor] = []  # of several windows together, where the loop has a view
        self.picked: list[tuple[Tensor, Tensor]] = []  # the step's own tensors, and copies where the loop has a view
        self.written_back: list[Tensor] = []  # those of the copies that went back to their place, as after `+=`
        self._last_pick: tuple[Any, ...] = ()

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        if not has_varying(args) and not (kwargs and has_varying(kwargs.values())):
            return None
        name, found = getattr(function, "__name__", ""), None
        if name in ("select", "narrow") and len(args) == 3 + (name == "narrow") and type(args[1]) is int:
            at = args[2] if name == "select" else slice(args[2], args[2] + args[3])
            name, function = "__getitem__", Tensor.__getitem__
            args = (args[0], (*[_ALL] * range(args[0].dim())[args[1]], at))
        if name in ("__getitem__", "__setitem__"):
            found = self._indexed(function, *args)
        elif name in _TAKE_TENSORS and not has_varying(kwargs.values()):
            found = self._with_tensors(function, args, kwargs)
        elif name in ("tensor", "as_tensor", "new_tensor", "full", "full_like", "new_full") and not (
            has_varying((*args[:-1], *kwargs.values())) or kwargs.get("requires_grad")
        ):
            found = self._filled(function, args, kwargs)
        function, args, kwargs = found or (function, args, kwargs)
        return function, mapped(tuple(args), Varying.fixed), mapped(kwargs, Varying.fixed)

    def window(self, source: Tensor, axis: int, index: Varying, value: Tensor | None = None) -> Window:
        """The window at this index. `value` is about to be assigned to the whole of it."""
        with internals.function_modes_bypassed():
            size = source.shape[axis]
        if not -size <= index.now < size:
            index.fixed()
            raise IndexError(f"index {index.now} is out of bounds for dimension {axis} with size {size}")
        for known in self.windows:
            if known.source is source and known.axis == axis and known.positions.now == index.now % size:
                if index is not known.positions.operands[1]:
                    index.clock.guard(computed(_is_at, known.positions, size, index), AS_PYTHON)
                return known
        positions = computed(operator.getitem, range(size), index)
        with off_tape(self._recording), torch.set_grad_enabled(self._recording.tape.grad):
            view = source.select(axis, positions.now)
            is_given = value is None or (value.shape, value.device) != (view.shape, view.device)
            if self._earlier is not None:  # the sizes are made up
                is_given = self._earlier.windows[len(self.windows)].is_given
            tensor = self.lend(view) if is_given else None
        if tensor is None:
            tensor = torch.empty_like(value, dtype=source.dtype, memory_format=torch.contiguous_format)  # type: ignore[arg-type]
        self.windows.append(Window(source, axis, positions, tensor, is_given))
        return self.windows[-1]

    def _indexed(self, function: Any, source: Tensor, index: Any, *value: Any) -> Call | None:
        items = list(index) if type(index) is tuple else [index]
        value = tuple([self._number(v, source.dtype, source.device) if type(v) is Varying else v for v in value])
        place = next((place for place, item in enumerate(items) if has_varying([item])), None)
        if place is None:
            return function, (source, index, *value), {}
        item, axis = items[place], _axis_of(items, place, source.dim())
        width = _width_of(item)
        if axis is not None and width == 0 and source.layout == torch.strided and self._varies(source):
            return self._in_own(source, items, place, axis, *value)
        if axis is None or width is None or (value and width > 1) or self._varies(source):
            return None
        if value and self._recording.tape.grad and not torch.is_grad_enabled():
            self.written_without_gradient.append(source)
        if width:
            items[place] = _ALL
            ends = (item.start, item.stop)
            # Such a slice is empty, or cut short, once its ends have different signs.
            item.start.clock.guard(computed(lambda start, stop: (start < 0) == (stop < 0), *ends), AS_PYTHON)
            if (item.start.now < 0) != (item.stop.now < 0) or not -source.shape[axis] <= item.start.now:
                return None
            if item.stop.now > source.shape[axis]:
                return None
        else:
            del items[place]
        whole = value[0] if value and isinstance(value[0], Tensor) and all(map(_takes_all, items)) else None
        if whole is not None and width:
            whole = whole.squeeze(axis) if whole.dim() == source.dim() and whole.shape[axis] == 1 else None
        if width > 1:
            parts = [self.window(source, axis, item.start + shift) for shift in range(width)]
            self.copies.append(tensor := torch.stack([part.tensor for part in parts], axis))
            for part in parts:
                part.is_read_only = True
        else:
            tensor = self.window(source, axis, item.start if width else item, whole).tensor
            tensor = tensor.unsqueeze(axis) if width else tensor
        return function, (tensor, tuple(items) or ..., *value), {}

    def _in_own(self, source: Tensor, items: list[Any], place: int, axis: int, *value: Any) -> Call | None:
        """For a tensor of the step's own, such as a ring buffer, the position becomes a tensor of one index."""
        others = [*items[:place], _ALL, *items[place + 1 :]]
        if has_varying(others) or not all(item is None or item is ... or type(item) in (int, slice) for item in others):
            return None
        position = computed(operator.getitem, range(source.shape[axis]), items[place])
        at, view = self._number(position, torch.int64, source.device).view(1), source[tuple(others)]
        axis += sum((item is None) - (type(item) is int) for item in items[:place])
        if not value:
            self.picked.append((view, copy := view.index_select(axis, at)))
            self._last_pick = items[place], id(source), repr(others)
            return Tensor.squeeze, (copy, axis), {}
        if not isinstance(value[0], Tensor):
            return Tensor.index_fill_, (view, axis, at, value[0]), {}
        if value[0].dim() >= view.dim() or value[0].device != view.device:
            return None
        if self.picked and self._last_pick[0] is items[place] and self._last_pick[1:] == (id(source), repr(others)):
            self.written_back += [copy for _, copy in self.picked[-1:] if storage_of(copy) == storage_of(value[0])]
        new = value[0].to(view.dtype).expand_as(view.select(axis, 0)).unsqueeze(axis).clone()
        return Tensor.index_copy_, (view, axis, at, new), {}

    def _varies(self, source: Tensor) -> bool:
        recording = self._recording
        slot = recording.find(source)
        with off_tape(self._recording):
            if not is_plain(source):
                return True
            return slot is not None and slot not in recording.tape.captured and recording.has_rows([source])

    def _with_tensors(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        """The call with a tensor for each varying number, in a dtype that leaves the result's as it was."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not tensors or has_varying([arg for arg in args if type(arg) is not Varying]):
            return None

        def result_dtype(change: Callable[[Varying], Any]) -> torch.dtype | None:
            given = [torch.ones((1,) * arg.dim(), dtype=arg.dtype) if isinstance(arg, Tensor) else arg for arg in args]
            with contextlib.suppress(RuntimeError, TypeError):
                return function(*mapped(given, change), **kwargs).dtype  # type: ignore[no-any-return]
            return None

        def dtype_of(number: Varying) -> torch.dtype:
            dtype = torch.result_type(tensors[-1], number.now)
            # Torch keeps a number in float32 while it computes in 16 bits.
            return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

        with off_tape(self._recording):
            expected = result_dtype(lambda number: number.now)
            if expected is None or expected != result_dtype(lambda number: torch.ones((), dtype=dtype_of(number))):
                return None
        device = tensors[0].device
        return function, mapped(tuple(args), lambda number: self._number(number, dtype_of(number), device)), kwargs

    def _filled(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        """For `torch.full(shape, t)`, `torch.tensor([[t]])` and their like."""
        number = args[-1]
        while type(number) in (list, tuple) and len(number) == 1:
            number = number[0]
        if type(number) is not Varying:
            return None
        with off_tape(self._recording):
            like = function(*mapped(tuple(args), lambda number: number.now), **kwargs)
        return Tensor.clone, (self._number(number, like.dtype, like.device).expand(like.shape),), {}

    def _number(self, number: Varying, dtype: torch.dtype, device: torch.device) -> Tensor:
        for known, tensor in self.numbers:
            if known is number and tensor.dtype == dtype:
                return tensor
        if not dtype.is_floating_point and dtype != torch.bool:  # past its range torch may wrap, or raise
            limits = torch.iinfo(dtype)
            number.clock.guard(computed(lambda value: limits.min <= value <= limits.max, number), AS_PYTHON)
        with off_tape(self._recording):
            tensor = self.lend(torch.full((), number.now, dtype=dtype, device=device))
            self.numbers.append(NumberInput(number, tensor))
        return tensor


class off_tape:
    """For the torch calls with which a rehearsal makes its stand-ins, in the middle of the step. No mode sees them."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __enter__(self) -> None:
        self._was_busy, self._recording.busy = self._recording.busy, True
        self._is_popped = internals.top_dispatch_mode() is self._recording
        if self._is_popped:
            internals.pop_dispatch_mode(None)
        self._bypass = internals.function_modes_bypassed()  # which some versions of torch switch on at once
        self._bypass.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._bypass.__exit__(*details)
        if self._is_popped:
            internals.push_dispatch_mode(self._recording)
        self._recording.busy = self._was_busy


def _is_at(position: int, size: int, index: int) -> bool:
    return index in (position, position - size)


def _takes_all(item: Any) -> bool:
    return item is ... or (type(item) is slice and item.start is item.stop is item.step is None)


def _width_of(item: Any) -> int | None:
    """0 for an index, and the width of a slice such as `t : t + 2`. None for anything else."""
    if type(item) is Varying:
        return 0 if type(item.now) is int else None
    if type(item) is not slice or item.step is not None or not type(item.start) is type(item.stop) is Varying:
        return None
    width = computed(operator.sub, item.stop, item.start).fixed()
    return width if type(width) is type(item.start.now) is int and 0 < width <= _WIDEST_SLICE else None


def _axis_of(items: Sequence[Any], place: int, rank: int) -> int | None:
    """The axis that the item at this place of an index applies to."""
    counts = []
    for item in items:
        if isinstance(item, Tensor):
            counts.append(item.dim() if item.dtype in (torch.bool, torch.uint8) else 1)
        elif type(item) in (int, slice, Varying) or (type(item) is list and all(type(one) is int for one in item)):
            counts.append(1)
        elif item is None or item is ...:
            counts.append(0)
        else:
            return None
    if sum(counts) > rank or sum(item is ... for item in items) > 1:
        return None
    return rank - sum(counts[place:]) if any(item is ... for item in items[:place]) else sum(counts[:place])

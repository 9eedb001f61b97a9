"""Where a step's own dtypes show in its results, although a cell holds all values in one float, the widest.

Arithmetic may keep the extra bits. An explicit cast rounds, and so does each operand of a comparison. A Python number
is rounded as torch rounds it, since `x == 0.1` and a tie in `clamp` depend on its last bit.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..capture.tape import Tape
from ..internals import dispatch_modes_bypassed, storage_of
from ..specialize.weights import Slot

if TYPE_CHECKING:
    from ..capture.replay import TapeCall

COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
# These convert their numbers to the result's dtype. Other operations on 16 bits take theirs as float32.
_CHOICES = frozenset(
    "clamp clamp_min clamp_max maximum minimum fmax fmin where masked_fill fill index_fill scatter heaviside "  # noqa: SIM905
    "hardshrink threshold nan_to_num constant_pad_nd full full_like new_full scalar_tensor "
    "remainder fmod".split()
)
_FILLS = frozenset(
    ("fill", "constant_pad_nd", "full", "full_like", "new_full", "scalar_tensor")
)  # which choose nothing
# A last bit of their operand can change the whole result, as in a comparison.
_TESTS = frozenset(
    "sign sgn isinf isposinf isneginf nan_to_num heaviside threshold hardshrink argmax argmin max min topk "  # noqa: SIM905
    "floor ceil round trunc frac sort logical_not logical_and logical_or logical_xor any all count_nonzero".split()
)
# A last bit of their operand can decide where the gradient goes.
_KINKS = frozenset(
    "clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin amax amin max_pool2d_with_indices".split()  # noqa: SIM905
)
THRESHOLDS = (COMPARISONS | _CHOICES | _TESTS | _KINKS | {"relu", "leaky_relu", "elu", "abs", "softshrink"}) - _FILLS
_PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"))
# The torch functions whose casts the user wrote. TorchScript has no name for its own.
_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float", "copy_", "__setitem__", "as_tensor", "asarray", "")


class Number(NamedTuple):
    """A Python number among the arguments of a call."""

    value: Any
    position: int  # among the tape's


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def converted(number: Any, dtype: torch.dtype) -> Any:
    """The number as a tensor of that dtype would hold it."""
    if dtype.is_floating_point and number == 0:
        return number
    with dispatch_modes_bypassed():
        exact = torch.tensor(number, dtype=torch.int64 if type(number) is int else torch.float64, device="cpu")
        result = exact.to(dtype).item()
    return number if result == number else result


class Casts:
    """The conversions that a replay must make explicit. `narrow` are the floats that the cell may hold in more bits."""

    def __init__(self, tape: Tape, calls: Sequence[TapeCall], narrow: Collection[torch.dtype]) -> None:
        self._tensors, self.narrow = tape.tensors, narrow
        self._outside = self._storages(tape.captured)
        # Storages that anything but a product reads.
        self._read_whole = {storage_of(tape.tensors[slot]) for slot in tape.results}
        for call in reversed(calls):
            read, made = self._storages(call.reads()), self._storages(call.results)
            is_view = read == made and not call.operator.written
            only_moves = call.operator.name in ("cat", "stack", "clone") and made.isdisjoint(self._read_whole)
            if not (is_view or only_moves or call.operator.name in _PRODUCTS):
                self._read_whole |= read

    def decides_in(self, call: TapeCall) -> torch.dtype | None:
        """The dtype in which a call compares or chooses among its operands, if it does."""
        name = call.operator.name.removesuffix("_")
        if name in COMPARISONS:
            return torch.result_type(*[self._recorded(item) for item in call.args[:2]])
        return self.result(call) if name in _CHOICES else None

    def result(self, call: TapeCall) -> torch.dtype | None:
        slot = call.results[0] if call.results else None
        return None if slot is None else self._tensors[slot].dtype

    def of_ramp(self, call: TapeCall) -> torch.dtype | None:
        """The 16 bits of an `arange` or the like, in which positions run together from 256 or 2,048 on."""
        dtype = self.result(call) if call.operator.name in ("arange", "linspace") else None
        return dtype if dtype is not None and dtype in self.narrow and dtype.itemsize == 2 else None

    def of_argument(self, call: TapeCall, key: int | str, item: Any, in_backward: bool) -> torch.dtype | None:
        """The dtype that an argument is to be converted to first, if the cell could tell the difference."""
        if type(item) is Number:
            dtype = self._of_number(call, key)
        elif type(item) is Slot and not (key == 0 and call.operator.written):
            dtype = self._of_tensor(call, self._tensors[item.number], in_backward)
        else:
            return None
        return dtype if dtype is None or dtype in self.narrow or not dtype.is_floating_point else None

    def _of_number(self, call: TapeCall, key: int | str) -> torch.dtype | None:
        dtype, result = self.decides_in(call), self.result(call)
        is_threshold = call.operator.name.startswith("threshold") and key == 1
        if dtype is not None and not (is_threshold and dtype.itemsize == 2 and self._recorded(call.args[0]).is_cpu):
            return dtype
        return torch.promote_types(result, torch.float32) if result and result.is_floating_point else None

    def _of_tensor(self, call: TapeCall, tensor: Tensor, in_backward: bool) -> torch.dtype | None:
        name, source, dtype = call.operator.name.removesuffix("_"), tensor.dtype, self.decides_in(call)
        if source == torch.bool:
            return None
        if name in COMPARISONS:
            assert dtype is not None
            is_exact = source == dtype and (is_integer(dtype) or storage_of(tensor) in self._outside)
            return None if is_exact else dtype
        # A tensor without axes does not widen the others.
        is_narrowed = dtype is not None and not tensor.dim() and torch.promote_types(source, dtype) != dtype
        is_test = name in _TESTS or (name in _KINKS and source.itemsize == 2 and not is_narrowed)
        if is_test and source.is_floating_point:
            return None if storage_of(tensor) in self._outside else source
        if dtype is not None:
            return dtype if is_narrowed and name != "scatter" else None
        target = self.result(call)
        if name not in ("_to_copy", "copy") or target is None or in_backward:
            return None
        if not target.is_floating_point:
            return source if source.is_floating_point else None
        is_exact = source == target or (source.is_floating_point and source.itemsize < target.itemsize)
        is_read = not self._read_whole.isdisjoint(self._storages(call.results))
        return target if call.method in _CASTS and is_read and not is_exact else None

    def _recorded(self, item: Any) -> Any:
        return self._tensors[item.number] if type(item) is Slot else item.value if type(item) is Number else item

    def _storages(self, slots: Sequence[int | None]) -> set[int]:
        return {storage_of(self._tensors[slot]) for slot in slots if slot is not None}

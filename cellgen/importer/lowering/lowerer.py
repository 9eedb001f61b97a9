"""The dispatch mode that lowers each operation of a replayed step to the graph, or refuses it.

An operation on rows goes to its rule in `rules/`. One on weights alone goes to the `WeightRecorder`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CellError
from ...frontend.context import Trace, current, error
from ...frontend.language import functions
from ...frontend.language.value import Value
from ...ir.width import Width
from ...runtime.internals import dispatch_mode_count
from ...runtime.torch.operations import GradientLimit, rounded, straight_through
from .. import internals
from ..capture.generators import dummy_draw
from ..capture.operators import LIKE, Operator, describe
from ..internals import LocalDispatchMode, storage_of
from ..rules import draws, pointwise, structured
from ..rules.indexing import put_where
from ..specialize.weights import Fixed, Path
from .casts import COMPARISONS, is_integer
from .integers import Integers
from .refusals import BRANCH, BY_MASK, explain, mixes_rows, unfusable, unknown_operation
from .rows import IndexMap, RowTensors
from .weight_recorder import WeightRecorder, tensors_in

aten = torch.ops.aten

_UNSET = ("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided")


class FreeNumber:
    """A Python number that differs between calls. Rules get its `tensor` instead."""

    position: int
    tensor: Tensor
    is_rounded: bool  # then only `tensor` has the right value in a later call


class _Integer(FreeNumber, int):
    pass


class _Real(FreeNumber, float):
    pass


def free_number(value: float, position: int, tensor: Tensor, is_rounded: bool = False) -> FreeNumber:
    number = _Integer(value) if isinstance(value, int) else _Real(value)
    number.position, number.tensor, number.is_rounded = position, tensor, is_rounded
    return number


def has_rule(operator: Operator) -> bool:
    """Whether the lowerer knows it. It has no need of a rule for a view, a draw or a new tensor."""
    name = operator.name.removesuffix("_")
    is_plain = operator.overload.is_view or operator.draws or name in (*LIKE, *_UNSET, "_to_copy")
    return is_plain or name in pointwise.RULES or name in structured.RULES


class Lowerer(LocalDispatchMode):
    def __init__(
        self, trace: Trace, captured: Mapping[Tensor, Path], batch: int, lengths: Mapping[int, Width] | None = None
    ) -> None:
        trace.is_imported = True
        self.recorder = WeightRecorder(captured)
        self.rows = RowTensors(trace, self.recorder, batch, lengths)
        self.integers = Integers(self.rows)
        self.method = ""  # the torch function that the step was in
        self._owners: dict[int, Tensor] = {}  # the first tensor in each storage, which also keeps the key unique
        self._expected: tuple[Any, Sequence[Any], dict[str, Any]] | None = None

    @property
    def is_on(self) -> bool:
        return bool(dispatch_mode_count())

    def give(self, tensor: Tensor, value: Value, is_shared: bool = False) -> None:
        self._owners[storage_of(tensor)] = tensor
        self.rows.write(tensor, self.rows.of_value(value, tensor.shape, is_shared))

    def take(self, tensor: Tensor) -> Value:
        return self.rows.value(self.rows.adopt(self._operand(tensor)))

    def assign(self, tensor: Tensor, formula: Callable[..., Value], operands: Sequence[Tensor]) -> None:
        """Makes a new tensor a pointwise function of others."""
        self._owners[storage_of(tensor)] = tensor
        self.rows.write(tensor, self.rows.pointwise(formula, *self._operand(operands)))

    def sloped_zeros(self, wrt: Tensor, slope: Tensor, limit: GradientLimit | None) -> Tensor:
        """Zeros whose derivative to the weight `wrt` is `slope`."""
        result = self.recorder.sloped_zeros(wrt, self._operand(slope), limit)
        return self._owners.setdefault(storage_of(result), result)

    def rounded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor of the same dtype, whose numbers `dtype` could hold."""
        with internals.dispatch_modes_bypassed():
            if self.rows.holds(tensor):
                result = rounded(tensor, dtype).clone()
                self.assign(result, functools.partial(structured.rounded_to, dtype), [tensor])
                return result
            nearest = self.recorder.run(aten.detach.default, tensor)
            for target in (Fixed(dtype), tensor.dtype):
                nearest = self.recorder.run(internals.to_copy, nearest, dtype=target)
        return straight_through(tensor, nearest)

    def watch(self, tensor: Tensor) -> None:
        """Notes that the tensor's numbers must be exact, if they are integers."""
        if is_integer(tensor.dtype) and tensor.numel():
            with internals.dispatch_modes_bypassed():
                self.integers.watch(self._operand(tensor), tensor.dtype)

    def operate(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the operator through torch, so that autograd sees the call before `dispatch` does."""
        if operator.name == "one_hot":  # which the dispatcher would take apart
            with internals.dispatch_modes_bypassed():
                return self.dispatch(operator.overload, args, kwargs)
        self._expected = operator.overload, args, kwargs
        try:
            return operator.overload(*args, **kwargs)
        finally:
            self._expected = None

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._expected is not None and self._expected[0] is operator:  # with its `FreeNumber` numbers
            (_, args, kwargs), self._expected = self._expected, None
        try:
            current()
            result = self._follow(operator, args, kwargs)
        except CellError as refusal:
            uses_state = self.rows.uses_state(tensors_in((args, kwargs)))
            raise explain(refusal, self.method, uses_state) from None
        for tensor in tensors_in(result):
            self._owners.setdefault(storage_of(tensor), tensor)
        return result

    def _follow(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        given = tensors_in((args, kwargs))
        numbers = [item for item in (*args, *kwargs.values()) if isinstance(item, FreeNumber)]
        if name in ("nonzero", "masked_select") and any(map(self._varies, given)):
            raise error(BRANCH)
        if name == "lift_fresh":
            return self._constant(args[0])
        if name in _UNSET:  # whatever was in that memory must not reach the cell
            return self._constant(operator(*args, **kwargs).zero_())
        target = self._target(operator, args)
        if describe(operator).draws:
            draw = draws.read_draw(operator, args, kwargs)
            index_map = draws.follow(self.rows, draw, self._operand(draw.settings if draw else ()), name)
            if target is not None:
                self._store(target, index_map, target)
            return self._store(dummy_draw(describe(operator), args, kwargs), index_map, None)
        if name in LIKE or (not given and (not numbers or name in ("full", "scalar_tensor"))):
            result = operator(*args, **kwargs)
            if numbers:  # as in `full`
                made = self._constant(torch.zeros_like(result))
                return self._follow(aten.fill_.Tensor, (made, numbers[0].tensor), {})
            if name in LIKE or (isinstance(result, Tensor) and any(map(self.rows.views.has_length, result.shape))):
                return self._constant(result)
        if not any(map(self.rows.holds, given)):
            return self._of_weights(operator, args, kwargs, target, numbers)
        if name in ("squeeze_", "unsqueeze_", "t_", "transpose_"):
            return operator(*args, **kwargs)
        if target is not None:
            self._store(target, self._apply(name.removesuffix("_"), args, kwargs, target), target)
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        results, real = tensors_in(result), given[0].dtype.to_real()
        if results and all(self.rows.holds(tensor) and tensor.dtype.to_real() == real for tensor in results):
            return result  # views, which see the index map as they see the storage
        return self._store(result, self._apply(name, args, kwargs, results[0] if results else given[0]), None)

    def _constant(self, tensor: Tensor) -> Tensor:
        index_map = self.rows.of_constant(tensor)
        if index_map is None:
            return self.recorder.literal(tensor)
        self.rows.write(tensor, index_map)
        return tensor

    def _of_weights(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], target: Any, numbers: Sequence[FreeNumber]
    ) -> Any:
        operands = list(args[:1] if target is not None else ())
        operands += [a if isinstance(a, FreeNumber) else self._operand(a) for a in args[len(operands) :]]
        keywords = {name: a if isinstance(a, FreeNumber) else self._operand(a) for name, a in kwargs.items()}
        if numbers and numbers[0].is_rounded and describe(operator).name.removesuffix("_") in COMPARISONS:
            operator, operands[1], numbers = operator.overloadpacket.Tensor, numbers[0].tensor, ()
        result = self.recorder.run(operator, *operands, **keywords)
        if numbers and not all(map(self.recorder.is_variable, tensors_in(result))):
            # The recorder takes what depends on no captured tensor for a constant.
            always = self.recorder.run(aten.eq.Tensor, numbers[0].tensor, numbers[0].tensor)
            self.recorder.run(aten.copy_.default, result, self.recorder.run(aten.where.self, always, result, result))
        return result

    def _apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Any:
        operands, keywords = self._operand(args), {key: self._operand(value) for key, value in kwargs.items()}
        if result.is_complex():
            raise unfusable(f"the operation '{name}' cannot be fused, as it makes complex numbers")
        if result.dtype.is_floating_point and result.dtype.itemsize < 4:
            raise error(f"this makes a {result.dtype} value, which cannot be fused. Use float16 or bfloat16")
        if name in ("_to_copy", "copy"):
            source = args[name == "copy"]
            index_map = operands[0] if name == "_to_copy" else structured.RULES[name](self.rows, *operands)
            if is_integer(result.dtype) and is_integer(source.dtype) and source.dtype.itemsize < 4:
                self.integers.watch(index_map, source.dtype)  # which makes its range known
            index_map = structured.convert(self.rows, index_map, source.dtype, result.dtype)
            if is_integer(result.dtype) and source.is_floating_point():
                self.integers.watch(index_map)  # it may be NaN, or beyond any integer type
            is_whole = is_integer(result.dtype) and source.dtype not in (result.dtype, torch.bool)
            return self.integers.wrapped(index_map, result.dtype) if is_whole else index_map
        if name in structured.RULES:
            own = filter(self.rows.holds, tensors_in(args[1]) if name in ("index", "index_put") else ())
            is_masked = any(index.dtype == torch.bool for index in own)  # an index map has no dtype
            if is_masked and (name != "index_put" or len(args[1]) > 1):
                raise unfusable(BY_MASK)
            rule = functools.partial(put_where if is_masked else structured.RULES[name], self.rows, **keywords)
        elif name in pointwise.RULES and not (name.startswith("bitwise") and result.dtype != torch.bool):
            has_number = name in pointwise.WITH_NUMBERS and any(isinstance(item, FreeNumber) for item in args[1:])
            rules = pointwise.WITH_NUMBERS if has_number else pointwise.RULES
            rule = functools.partial(self.rows.pointwise, rules[name], **keywords)
        else:
            raise mixes_rows() if result.dim() == 0 else unknown_operation(name)  # such as `h.max()`
        return self.integers.follow(name, rule, args, operands, result.dtype)

    def _target(self, operator: Any, args: Sequence[Any]) -> Tensor | None:
        """The tensor that the operation changes in place, if any."""
        written = [i for i, a in enumerate(describe(operator).arguments) if a.alias_info and a.alias_info.is_write]
        if not written:
            return None
        if written != [0] or not isinstance(args[0], Tensor):
            raise error(f"{operator} writes to its arguments in a way that cannot be fused. Use its result instead")
        target = args[0]
        if self._owners.get(storage_of(target), target).requires_grad and not _passes_gradient(target):
            raise error(
                "this changes a value in place behind autograd's back (through .data, detach or no_grad), so its "
                "gradient is not that of any formula. Write `v + (changed - v).detach()`"
            )
        return target

    def _store(self, result: Any, index_maps: Any, target: Tensor | None) -> Any:
        if target is not None and not self.rows.holds(target):
            whole = self._owners.get(storage_of(target), target)
            if target.numel() < whole.numel():  # the rest of a constant keeps its numbers
                self.rows.write(whole, self.rows.adopt(whole))
        known = [index_maps] if isinstance(index_maps, IndexMap) else index_maps
        for index, tensor in enumerate(tensors_in(result)):
            self.rows.write(tensor, known[index] if index < len(known) else None)
        return result

    def _operand(self, value: Any) -> Any:
        """What a rule gets: an index map for a tensor with rows, detached wherever autograd has cut the tensor off."""
        if isinstance(value, list | tuple):
            return [self._operand(item) for item in value]
        if not isinstance(value, Tensor):
            return value.tensor if isinstance(value, FreeNumber) else value
        cut = value.is_floating_point() and not _passes_gradient(value)
        if not self.rows.holds(value):
            return self.recorder.run(aten.detach.default, value) if cut and self.recorder.is_learned(value) else value
        index_map = self.rows.read(value)
        # A tensor that never had a gradient was made from operands that were cut off already.
        if cut and value.numel() and self._owners.get(storage_of(value), value).requires_grad:
            return self.rows.pointwise(functions.detach, index_map)
        return index_map

    def _varies(self, tensor: Tensor) -> bool:
        return self.rows.holds(tensor) or self.recorder.is_variable(tensor)


def _passes_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()

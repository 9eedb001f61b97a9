"""Fuses a loop that is being exported, whose tensors have no data and may have a free batch size and length.

The rehearsal gets an *example* with data in place of each such tensor, and runs at the example's sizes. With free
sizes, only a loop that treats all of them alike is fused.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import SymInt, Tensor, nn

from ...errors import CellError
from ..capture.isolation import hint, is_fake, real_like
from ..capture.purity import ATOMS
from ..capture.structures import flatten
from .numbers import BRANCHES, Varying

if TYPE_CHECKING:
    from .roles import Roles
    from .stretch import Stretch

_SIZE_BLIND = (Tensor.dtype.__get__, Tensor.device.__get__, Tensor.dim, Tensor.ndim.__get__)  # type: ignore[attr-defined]


class Examples:
    """For one loop. `length` is its number of steps, which may be a symbol."""

    def __init__(self, length: Any) -> None:
        self.length = length
        self._examples: dict[int, Tensor] = {}  # by the id of the exporter's tensor
        self._exported: dict[int, Tensor] = {}  # by the id of the example
        self._sizes_seen: list[Any] = []  # the free sizes that a step has had a way to know

    def of(self, value: Any) -> Any:
        """The example for a tensor without data, other than a weight."""
        if not isinstance(value, Tensor) or not is_fake(value) or isinstance(value, nn.Parameter):
            return value
        if id(value) not in self._examples:
            self._examples[id(value)] = example = real_like(value).requires_grad_(value.requires_grad).clone()
            self._exported[id(example)] = value
        return self._examples[id(value)]

    def exported(self, example: Tensor) -> Tensor:
        return self._exported.get(id(example), example)

    def size(self, value: Any) -> Any:
        """The example for a variable that holds a free size."""
        if not isinstance(value, SymInt):
            return value
        self._sizes_seen.append(value)
        return hint(value)

    def arguments(self, function: Any, values: Sequence[Any], is_indexed: bool) -> Any:
        """Those of a torch function. If the first `is_indexed` at the step, the step does not see its length."""
        name = getattr(function, "__name__", "")
        for leaf in flatten(values[is_indexed or name.startswith("new_") or function in _SIZE_BLIND :])[0]:
            if isinstance(leaf, Tensor):
                self._sizes_seen += self.exported(leaf).shape
        return type(values)(
            [self.arguments(None, v, False) if type(v) in (list, tuple) else self.of(v) for v in values]
        )  # type: ignore[call-arg]

    def attach(self, stretch: Stretch, count: int, is_cut: bool) -> Any:
        """Turns the stretch from the examples to the exporter's tensors. Returns its batch size."""
        roles, layout = stretch.roles, stretch.layout
        rehearsal = roles.rehearsal
        windows, tape = rehearsal.windows.windows, rehearsal.recording.tape
        befores = {id(state.before) for state in roles.states}
        recalled = {
            id(one.tensor): self.exported(one.source).select(one.axis, one.positions.now)
            for one in windows
            if id(one.tensor) in befores
        }
        reals = [recalled.get(id(before), self.exported(real)) for real, before, _ in roles.states]
        shapes = [
            [size for axis, size in enumerate(self.exported(one.source).shape) if axis != one.axis]
            if one in windows
            else []
            for one in roles.inputs
        ]
        shapes += [list(one.shape) for one in (*map(self.exported, stretch.statics), *reals)]
        batches = [shape.pop(axis) for shape, axis in zip(shapes, layout.arguments) if axis is not None]
        batch = next(filter(_is_free, batches), layout.size)
        if rehearsal.conditions or rehearsal.stacked or layout.has_totals:
            raise self._refusal(roles, "stops early, sums over its batch or goes over a list")
        if any(id(window.source) not in self._exported and tape.find(window.source) is not None for window in windows):
            raise self._refusal(roles, "indexes a tensor that the step computes")
        if tape.answers:
            raise self._refusal(roles, "turns a tensor into a Python value")
        others = [size for shape in shapes for size in shape if _is_free(size)]
        others += [size for size in self._sizes_seen if _is_free(size) and not _is_same(size, batch)]
        if others or (_is_free(batch) and (stretch.plan.free or layout.size == 1)):
            raise self._refusal(roles, "depends on a size that the export leaves free")
        if _is_free(self.length) and (is_cut or rehearsal.step + count < hint(self.length) or not _is_plain(roles)):
            raise self._refusal(roles, "has a free length, and does more with its index than read and write at it")
        for size in batches:
            if size != batch:  # which the exporter notes as a guard
                raise self._refusal(roles, "has batches of several sizes")

        for window in windows:
            window.source, window.extra = self.exported(window.source), self.length - hint(self.length)
        roles.states[:] = [state._replace(real=real) for state, real in zip(roles.states, reals)]
        roles.constants.update({key: self.exported(value) for key, value in roles.constants.items()})
        roles.constants.update(self._exported)
        stretch.statics[:] = map(self.exported, stretch.statics)
        for slot in tape.captured:
            tape.tensors[slot] = self.exported(tape.tensors[slot])
        return batch

    @contextlib.contextmanager
    def as_symbols(self) -> Iterator[bool]:
        """For a run of the step on the exporter's own tensors, whose branches on sizes become guards of the export."""
        free = [one for one in self._exported.values() if any(map(_is_free, one.shape))]
        with free[0].fake_mode if free else contextlib.nullcontext():  # type: ignore[attr-defined]
            yield bool(free)

    def _refusal(self, roles: Roles, what: str) -> CellError:
        return CellError(f"it is being exported, and {what}", *roles.rehearsal.body.where)


def _is_free(size: Any) -> bool:
    return isinstance(size, SymInt) and not size.node.expr.is_number


def _is_same(size: Any, other: Any) -> bool:
    return _is_free(other) and size.node.expr == other.node.expr


def _is_plain(roles: Roles) -> bool:
    """Whether the steps past the example's length do the same, with each window one place further at each."""
    rehearsal = roles.rehearsal
    lengths = {id(growing.length) for growing in rehearsal.lists.values()}

    def is_index(number: Any) -> bool:
        if number.function is None:
            return not number.is_carried and number.now >= 0
        operands = number.operands
        is_shift = number.function in (operator.add, operator.sub) and list(map(type, operands)) == [Varying, int]
        return is_shift and number.now >= 0 and is_index(operands[0])

    def is_fixed(number: Any) -> bool:
        """For the guards of windows and slices, which compare indices with one another."""
        varying = [one for one in number.operands if type(one) is Varying]
        indices = [one.operands[1] if one.function is operator.getitem else one for one in varying]
        return len(indices) == 2 and all(map(is_index, indices))

    ends = [leaf for change in roles.temporaries for leaf in flatten(change.new)[0]]
    added = [growing for growing in rehearsal.lists.values() if growing.added]
    return (
        not rehearsal.windows.numbers
        and all(is_index(window.positions.operands[1]) for window in rehearsal.windows.windows)
        and all(guard.reason != BRANCHES and is_fixed(guard.number) for guard in rehearsal.clock.guards)
        and all(new is old or id(old) in lengths for old, new in roles.updates)
        and all(isinstance(leaf, Tensor) or type(leaf) in ATOMS for leaf in ends)
        and all(roles.is_block(growing) for growing in added)
    )

"""Python numbers that differ from step to step, such as the index of a loop or a counter.

A rehearsal gets a `Varying` in place of each. It knows its value at every later step, so the rehearsal can tell for how
many steps its branches stay the same.
"""

from __future__ import annotations

import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ...frontend.context import location_of, user_frame
from ...ir.graph import Location
from ..capture.effects import Stopped
from ..capture.purity import Disguised

BRANCHES = "the step branches on its index or on a counter, and the branch changes too often. Use torch.where"
AS_PYTHON = (
    "the step needs its index or a counter as a plain Python value, as for a list, a size or an open slice, so "
    "each step is another. Use it in arithmetic, or to index tensors from outside the loop"
)


class Guard(NamedTuple):
    """The rehearsal stands for the later steps for as long as `number` keeps its value."""

    number: Varying
    reason: str
    where: Location | None


class Clock:
    """The varying numbers of one rehearsal, which stands for up to `steps` steps."""

    def __init__(self, steps: int) -> None:
        self.steps, self.is_running = steps, True
        self.numbers: list[Varying] = []
        self.guards: list[Guard] = []
        self.stopped_by: Guard | None = None
        self.picks_object = False  # whether the index chose a module, a name or the like, as in a loop over layers

    def given(self, values: Sequence[Any]) -> Varying:
        return Varying(self, values[0], values=values[: self.steps])

    def guard(self, number: Varying, reason: str) -> Any:
        """The number's present value. It ends the rehearsal at once if the next step has another."""
        if self.is_running:
            frame = user_frame()
            self.guards.append(Guard(number, reason, frame and location_of(frame.f_code.co_filename, frame.f_lineno)))
            if not number.is_carried and self.steps > 1 and list(number.values()[1:2]) != [number.now]:
                self.stop()
        return number.now

    def stop(self) -> NoReturn:
        self.stopped_by = self.stopped_by or self.guards[-1]
        raise Stopped

    def carry(self, updates: Sequence[tuple[Varying, Any]]) -> None:
        """Works out the carried numbers, from what each is after one step. They get a value for after the last too."""
        rest = []
        for number, new in updates:
            stride = new.offset_from(number) if type(new) is Varying else None
            if stride is None:
                rest.append((number, new))
            else:
                last = number.now + stride * (self.steps + 1)
                number.known = range(number.now, last, stride) if stride else [number.now] * (self.steps + 1)
        columns: list[list[Any]] = [[number.now] for number, _ in rest]
        for step in range(self.steps if rest else 0):
            present = {id(number): column[-1] for (number, _), column in zip(rest, columns)}
            try:
                row = [new.at(step, present) if type(new) is Varying else new for _, new in rest]
            except (ArithmeticError, IndexError, ValueError):
                break
            if any(type(value) is not type(column[0]) for value, column in zip(row, columns)):
                break
            for column, value in zip(columns, row):
                column.append(value)
        for (number, _), column in zip(rest, columns):
            number.known = column
        self.steps = min([self.steps, *[len(column) - 1 for column in columns]])

    def alike_steps(self) -> tuple[int, Guard | None]:
        """How many steps do what the rehearsal did, and the guard that ends them, if one does."""
        count, cause = min([self.steps, *[len(number.values()) for number in self.numbers]]), None
        for guard in self.guards:
            if (length := sum(1 for _ in next(itertools.groupby(guard.number.values()), (0, ()))[1])) < count:
                count, cause = length, guard
        return count, cause


class Varying(Disguised):
    """Without `values` or a `function` it is carried: its later values follow from what the step does with it."""

    __slots__ = ("clock", "function", "is_carried", "known", "now", "operands")
    __array_ufunc__ = None  # so that numpy's scalars leave arithmetic to the methods below

    def __init__(
        self,
        clock: Clock,
        now: Any,
        function: Callable[..., Any] | None = None,
        operands: Sequence[Any] = (),
        values: Sequence[Any] | None = None,
    ) -> None:
        self.clock, self.now, self.function, self.operands, self.known = clock, now, function, operands, values
        self.is_carried: bool = values is None and (
            function is None or any(type(one) is Varying and one.is_carried for one in operands)
        )
        clock.numbers.append(self)

    def values(self) -> Sequence[Any]:
        """At this step and later ones. They end before one that would raise an error, or have another type."""
        if self.known is None:
            assert self.function is not None
            columns = [one.values() if type(one) is Varying else itertools.repeat(one) for one in self.operands]
            self.known = _until_error(
                map(self.function, *columns), self.now if self.function in (pow, min, max) else None
            )
        return self.known

    def at(self, step: int, present: dict[int, Any]) -> Any:
        """The value at a step, given those of the carried numbers there, by their ids."""
        if id(self) not in present:
            if self.function is None or not self.is_carried:
                return self.values()[step]
            operands = [one.at(step, present) if type(one) is Varying else one for one in self.operands]
            present[id(self)] = self.function(*operands)
        return present[id(self)]

    def offset_from(self, other: Varying) -> int | None:
        """The integer that has been added to `other` to give this number, if that is all."""
        number, total = self, 0
        while number is not other:
            if number.function is not operator.add or list(map(type, number.operands)) != [Varying, int]:
                return None
            number, total = number.operands[0], total + number.operands[1]
        return total if type(self.now) is int or self is other else None

    def fixed(self) -> Any:
        """The plain number, for a use that cannot follow it from step to step."""
        return self.clock.guard(self, AS_PYTHON)

    def picked(self) -> Any:
        """The plain number, to choose a Python object with."""
        self.clock.picks_object |= not self.is_carried and self.clock.steps > 1 and self.values()[-1] != self.now
        return self.fixed()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.now)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes torch's functions accept the number. A rehearsal takes over the calls that can follow it."""
        return function(*mapped(args, Varying.fixed), **mapped(kwargs or {}, Varying.fixed))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.now, name):
            raise AttributeError(f"{type(self.now).__name__!r} object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    def __index__(self) -> int:
        is_member = sys._getframe(1).f_globals.get("__name__") == "torch.nn.modules.container"
        operator.index(self.now)
        return operator.index(self.picked() if is_member else self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        hashed = hash(self.picked())
        if self.clock.is_running:  # a cache might keep what is computed from it
            self.clock.stop()
        return hashed

    def __repr__(self) -> str:
        return repr(self.picked())

    def __format__(self, specification: str) -> str:
        return format(self.picked(), specification)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self.clock.guard(computed(bool, self), BRANCHES))


def computed(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of numbers, at each step."""
    clock = next(one.clock for one in operands if type(one) is Varying)
    try:
        now = function(*[one.now if type(one) is Varying else one for one in operands])
    except Exception:  # the step may catch it, and then takes a branch that holds for this value alone
        mapped(operands, Varying.fixed)
        raise
    return Varying(clock, now, function, operands) if clock.is_running else now


def mapped(value: Any, change: Callable[[Varying], Any]) -> Any:
    """The arguments of a torch function, with each varying number changed."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(item, change) for item in value])
    if kind is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    return change(value) if kind is Varying else value


def has_varying(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is Varying or ((kind is tuple or kind is list) and has_varying(value)):
            return True
        if kind is slice and has_varying((value.start, value.stop, value.step)):
            return True
    return False


def as_range(values: Sequence[int]) -> range | None:
    """The same integers as a range, if they are evenly spaced and not all equal."""
    if isinstance(values, range):
        return values
    stride = values[1] - values[0] if len(values) > 1 else 1
    found = range(values[0], values[0] + stride * len(values), stride or 1)
    return found if stride and list(found) == values else None


def _until_error(values: Iterable[Any], like: Any) -> list[Any]:
    found: list[Any] = []
    try:  # noqa: SIM105
        found.extend(values if like is None else itertools.takewhile(lambda value: type(value) is type(like), values))
    except (ArithmeticError, IndexError, ValueError):  # the real step will raise it
        pass
    return found


def _operator(function: Callable[..., Any], is_reflected: bool = False, compares: bool = False) -> Any:
    def method(self: Varying, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        if not all(isinstance(other, numbers.Real) for other in others):
            return function(*[one.fixed() if one is self else one for one in operands])
        result = computed(function, *operands)
        return self.clock.guard(result, BRANCHES) if compares and type(result) is Varying else result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _function = pow if _name == "pow" else getattr(operator, f"__{_name}__")
    setattr(Varying, f"__{_name}__", _operator(_function))
    setattr(Varying, f"__r{_name}__", _operator(_function, is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name), compares=True))
for _function in (operator.neg, operator.pos, operator.invert, abs, round, math.floor, math.ceil, math.trunc):
    setattr(Varying, f"__{_function.__name__}__", _operator(_function))

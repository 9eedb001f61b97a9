"""What a rewritten function calls at each of its loops."""

from __future__ import annotations

import contextvars
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from ...errors import CellError
from ...frontend.context import location_of
from ...runtime.export.mode import is_exporting
from ...runtime.internals import is_compiling
from ..capture.effects import running_watch
from ..capture.isolation import has_saving_hooks, hint
from ..capture.purity import Unwatched
from ..capture.snapshots import MISSING, read
from ..capture.step_trace import StepFailed
from ..capture.structures import flatten
from ..internals import hidden_from_dynamo, without_dynamo
from ..loops import driver as driving
from ..loops import lists
from ..loops.driver import Driver, NotOverSteps, Policy
from ..loops.exporting import Examples
from ..loops.rehearsal import Body, Names
from ..loops.steps import Steps, is_plain
from ..scan import fallback
from ..scan.fallback import likeness
from ..scan.kernels import must_fuse
from .reports import Report, report_of

_FEW = 10  # steps, which never gain

is_off: contextvars.ContextVar[bool] = contextvars.ContextVar("cellgen_fuse_off", default=False)
reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("cellgen_reports", default=None)


class LoopFacts(NamedTuple):
    """What the source says about a loop."""

    line: int
    obstacle: tuple[str, int] | None  # why it cannot be fused, and the line
    carried: frozenset[str]  # the variables that a step assigns, and may read first
    growing: frozenset[str]  # the variables that it appends to
    temporaries: Mapping[str, bool]  # the other variables that it assigns, and whether each is used afterwards
    joined_lists: frozenset[str]  # the function's lists that are only stacked or joined
    changed: frozenset[str]  # the function's variables whose tensors it may change in place
    writes_before_join: bool
    changes_items: bool  # whether one of those is in the head of the loop
    indexes: bool  # whether it subscripts anything with its own item
    may_break: bool
    has_inner_loop: bool


class Site(Unwatched):
    """One loop. Dynamo follows the public methods, so they break its graph only for a loop that may be fused."""

    def __init__(self, file: str, settings: dict[str, Any], facts: Any) -> None:
        self._file, self.settings = file, settings
        self._facts: LoopFacts = facts
        self._names = Names(facts.carried, facts.growing) if facts else Names()
        self._pauses = fallback.Pauses()  # each with the most steps that it is for
        self._fewest = 1 if must_fuse(settings) else min(_FEW, driving.fewest_steps())

    def __reduce__(self) -> Any:  # for picklers that store a function's code
        return Site, (self._file, self.settings, self._facts)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For `range`, `zip`, `enumerate` and `reversed` in the head of the loop."""
        if function is range and not is_dynamo_compiling() and SymInt in map(type, args) and is_exporting():
            return _free_range(*args, **kwargs)
        if function is range or _is_strict_export() or not any(map(_may_be_steps, args)):
            return function(*args, **kwargs)
        return self._call(function, args, kwargs)

    @without_dynamo
    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps = _combined(function, args, kwargs)
        if steps is not None and not steps.lists:
            return steps
        # `reversed` takes a range, but no iterator.
        is_range = function is reversed and type(args[0]) is Steps and args[0].free_length is not None
        iterator = function(*map(_as_range if is_range else _plain, args), **kwargs)
        return iterator if steps is None else steps._replace(iterator=iterator)

    def cut(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For `unbind` and `split` in the head of the loop: if it can, a tensor whose rows are those pieces."""
        rows = None if is_dynamo_compiling() else _pieces_as_rows(function, args, kwargs)
        return function(*args, **kwargs) if rows is None else rows

    def join(self, function: Callable[..., Any], is_last_use: bool, items: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For `torch.stack(items, ...)` and its like, of a list that may hold blocks."""
        if not any(type(item) is lists.Block for item in items):
            return function(items, *args, **kwargs)
        return self._join(function, is_last_use, items, args, kwargs)

    @without_dynamo
    def _join(self, function: Any, is_last_use: bool, items: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dims = (*args, *[kwargs[name] for name in kwargs.keys() & {"dim", "axis"}])
        if function in _JOINS and len(dims) == len(args) + len(kwargs) <= 1:
            return lists.joined(function, items, dims[0] if dims else 0, is_last_use)
        items[:] = lists.expanded(items)
        return function(items, *args, **kwargs)

    def loop(self, iterable: Any, step: FunctionType | None) -> Any:
        """What the loop is to go over: the items of the steps that are not fused."""
        is_left = not _may_be_steps(iterable) or (type(iterable) is range and len(iterable[:_FEW]) < self._fewest)
        if _is_strict_export() or (is_left and (is_dynamo_compiling() or reports.get() is None)):
            return iterable
        return self._loop(iterable, step)

    @without_dynamo
    def _loop(self, iterable: Any, step: FunctionType | None) -> Any:
        if (watch := running_watch()) is not None:  # it is a part of another loop's step
            return _plain(iterable if watch.on_loop is None else watch.on_loop(iterable))
        steps = None if is_off.get() or (is_compiling() and not is_exporting()) else Steps.of(iterable)
        if steps is None:
            return self._as_written(iterable, "it is not over steps")
        must_gain = not must_fuse(self.settings) and steps.free_length is None
        # A loop that may stop early must not pay for a rehearsal before it has run long enough to afford one.
        first = int(4 * driving.fewest_steps()) if must_gain and self._facts.may_break else 0
        if steps.length - first < (driving.fewest_steps() if must_gain else 1):
            return self._as_written(iterable, "it is too short to gain")
        if step is None:
            reason, line = self._facts.obstacle or ("", 0)
            if (self._facts.indexes or type(iterable) is not range or self._facts.carried) and not steps.lists:
                self._refuse(CellError(reason, *location_of(self._file, line)))
            return self._as_written(iterable, reason)
        return self._after(first, steps, step) if first else self._from(0, steps, step)

    @hidden_from_dynamo
    def _after(self, first: int, steps: Steps, step: FunctionType) -> Iterator[Any]:
        try:
            yield from itertools.islice(steps.items(0), first)
        except GeneratorExit:
            self._as_written(None, "it stopped before fusing could gain")
            raise
        yield from self._from(first, steps, step)

    @without_dynamo
    def _from(self, first: int, steps: Steps, step: FunctionType) -> Any:
        values = {name: read(cell, name) for name, cell in zip(step.__code__.co_freevars, step.__closure__ or ())}
        # A checkpoint must find the same steps fused when it recomputes, so there a loop remembers nothing.
        may_pause = not (must_fuse(self.settings) or has_saving_hooks() or is_exporting()) and reports.get() is None
        key = likeness(values.values()) if may_pause else None
        if steps.length <= (self._pauses.count_call(key) or 0):
            return steps.items(first)
        return self._items(self._driver(steps, step, values), first, values, key)

    def _driver(self, steps: Steps, step: FunctionType, values: Mapping[str, Any]) -> Driver:
        facts, cells = self._facts, dict(zip(values, step.__closure__ or ()))
        temporaries = {id(cells[name]): is_used for name, is_used in facts.temporaries.items() if name in cells}
        joined = frozenset([id(values[name]) for name in facts.joined_lists if name in values])
        where = location_of(self._file, facts.line)
        changed = [values[name] for name in facts.changed if name in values]
        changed += [column.values for column in steps.columns if facts.changes_items]
        body = Body(step, (step,), steps, where, self._names, temporaries, joined, changed, facts.writes_before_join)
        if is_exporting():
            body = body._replace(examples=Examples(steps.length if steps.free_length is None else steps.free_length))
        # A variable that starts as None or 0 usually becomes a tensor in the first step.
        starts = [values.get(name, False) for name in facts.carried]
        is_odd = any(one is None or one is MISSING or (type(one) in (int, float) and not one) for one in starts)
        is_named = must_fuse(self.settings)
        return Driver(
            body, Policy(self.settings, not is_named and steps.free_length is None, is_named, first=int(is_odd))
        )

    @hidden_from_dynamo
    def _items(self, driver: Driver, step: int, values: Mapping[str, Any], key: Hashable) -> Iterator[Any]:
        steps = driver.body.steps
        try:
            while step < steps.length and (count := self._advance(driver, step, values, key)) is not None:
                steps.skip(count)
                if not count:
                    count = max(driver.written_until - step, 1)
                    if step + count == steps.length and not driver.fused_steps and driver.doubt is None:
                        self._pause(key, steps.length)
                    # One `unbind` has a cheaper backward than many `select`s.
                    is_whole = count > 2 or steps.iterator is not None
                    items = steps.items(step) if is_whole else map(steps.item, range(step, steps.length))
                    for _ in range(count):
                        if (item := next(items, MISSING)) is MISSING:  # the loop has shortened its list
                            return
                        yield item
                step += count
            if not driver.has_ended:
                steps.fixed()
            if step < steps.length or not steps.is_unchanged():
                yield from steps.items(step)
            elif driver.doubt is not None and not driver.fused_steps and steps.length > 1:
                self._give_up(driver, driver.doubt, values, key)
        finally:
            if (found := reports.get()) is not None:
                found.append(report_of(driver))

    @without_dynamo
    def _advance(self, driver: Driver, step: int, values: Mapping[str, Any], key: Hashable) -> int | None:
        """As `Driver.advance`, but None if all the remaining steps are to run as written."""
        try:
            if not driver.body.steps.is_unchanged():
                raise CellError("the loop changes the list that it goes over", *driver.body.where)
            return driver.advance(step)
        except (CellError, NotOverSteps) as cause:
            self._give_up(driver, cause, values, key)
        return None

    def _give_up(self, driver: Driver, cause: Exception, values: Mapping[str, Any], key: Hashable) -> None:
        if not driver.fused_steps:
            self._pause(key, math.inf)
        if not isinstance(cause, CellError) or not self._is_over_steps(driver, values):
            driver.doubt = CellError("it is not over steps")
            return
        message = f"a trial of the step {cause.message}" if isinstance(cause, StepFailed) else cause.message
        driver.doubt = CellError(message, *cause.args[1:])
        self._refuse(driver.doubt)

    def _pause(self, key: Hashable, longest: float) -> None:
        """Lets such calls run as written for a while, up to that many steps, without a rehearsal."""
        if key is not None:
            self._pauses.start(key, longest)

    def _is_over_steps(self, driver: Driver, values: Mapping[str, Any]) -> bool:
        """Of a loop that cannot be fused: whether it works on tensors, and is not just around the loop that does."""
        rehearsal = driver.rehearsal
        if rehearsal is None or driver.body.steps.lists:  # a list of tensors may hold anything
            return not driver.body.steps.lists
        carries = any(isinstance(leaf, Tensor) for place in rehearsal.places for leaf in place.before.leaves)
        if self._facts.has_inner_loop and not self._facts.carried and not carries:  # as over the rows of a batch
            return False
        if rehearsal.windows.windows:
            return True
        if rehearsal.longest_inner_loop >= driver.body.steps.length:
            return False
        return bool(rehearsal.recording.lent) or any(type(leaf) is Tensor for leaf in flatten(list(values.values()))[0])

    def _refuse(self, refusal: CellError) -> None:
        if must_fuse(self.settings):
            raise CellError(*refusal.args) from None
        loop = location_of(self._file, self._facts.line)
        fallback.warn_once(refusal, None, f"fuse is running the loop of line {loop.line} as written", loop)

    def _as_written(self, iterable: Any, reason: str) -> Any:
        if (found := reports.get()) is not None:
            found.append(Report(location_of(self._file, self._facts.line), reason=reason))
        return _plain(iterable)


_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)


def _is_strict_export() -> bool:
    return is_dynamo_compiling() and is_exporting()


def _free_range(*args: Any) -> Any:
    """`range(T)` or `range(start, T)` for a size that an export leaves free."""
    start, stop = (0, *args)[-2:]
    if len(args) > 2 or type(start) is not int or hint(stop) <= start:
        return range(*args)
    return Steps.of(range(start, hint(stop)))._replace(free_length=stop - start)  # type: ignore[union-attr]


def _combined(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps | None:
    parts: list[Any] = [Steps.of(arg) for arg in args]
    if function is reversed and len(args) == 1 and parts[0] and type(args[0]) in (range, tuple, list) and not kwargs:
        return parts[0].reversed()  # type: ignore[no-any-return]
    is_zip = function is zip and parts and all(parts) and kwargs.keys() <= {"strict"}
    if is_zip and (not kwargs.get("strict") or len({part.length for part in parts}) == 1):
        return Steps.zipped(parts)
    if function is enumerate and parts and parts[0] and kwargs.keys() <= {"start"}:
        start, *others = (*args[1:], *kwargs.values()) or (0,)
        if type(start) is int and not others and (counts := Steps.of(range(start, start + parts[0].length))):
            return Steps.zipped([counts._replace(free_length=parts[0].free_length), parts[0]])
    return None


def _pieces_as_rows(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if function is not torch.unbind and function is not torch.split:
        args = (getattr(function, "__self__", None), *args)
    if not args or type(whole := args[0]) is not Tensor or not is_plain(whole) or kwargs.keys() - {"dim"}:
        return None
    splits, settings = function.__name__ == "split", (*args[1:], *kwargs.values())
    if {*map(type, settings)} - {int} or len(settings) > 1 + splits or (splits and args[1:2] != (1,)):
        return None
    dim = settings[-1] if len(settings) > splits else 0
    if not -whole.dim() <= dim < whole.dim() or whole.shape[dim] < _FEW:
        return None
    dim %= whole.dim()
    return (whole.unsqueeze(dim + 1) if splits else whole).movedim(dim, 0)


def _may_be_steps(iterable: Any) -> bool:
    if type(iterable) in (tuple, list):
        return bool(iterable) and type(iterable[0]) is Tensor
    return isinstance(iterable, (range, Tensor, Steps))


def _as_range(steps: Steps) -> Any:
    is_range = len(steps.columns) == 1 and type(steps.fixed().columns[0].values) is range
    return steps.columns[0].values if is_range else _plain(steps)


def _plain(iterable: Any) -> Any:
    return iterable.items(0) if type(iterable) is Steps else iterable

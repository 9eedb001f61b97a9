"""Hands `loops/` a `scan` whose step has ranges, shared values, hidden state, or rows in the tensors that it reads."""

from __future__ import annotations

import weakref
from types import CodeType
from typing import Any

from ...errors import CellError
from ..capture.step_trace import code_of, definition_of
from ..capture.structures import flatten, unflatten
from ..loops.driver import Driver, NotOverSteps, Policy
from ..loops.rehearsal import Body, Names
from ..loops.steps import Column, Steps
from ..loops.stretch import STATE, Flags
from .loop import ScanLoop, pair_of

_YS = "the ys"
_names: weakref.WeakKeyDictionary[CodeType, Names] = weakref.WeakKeyDictionary()


def finish(loop: ScanLoop, settings: dict[str, Any]) -> bool:
    """Runs the remaining steps, and says whether any was fused. After a `CellError`, the plain loop can go on."""
    held = {STATE: loop.state, _YS: loop.ys}

    def function(_: Any, x: Any) -> None:
        held[STATE], y = pair_of(loop.step(held[STATE], x, **loop.static))
        held[_YS].append(y)

    order = range(loop.steps)[:: -1 if loop.reverse else 1]
    columns = tuple([Column(column, order) for column in loop.columns()])
    steps = Steps(columns, lambda row: unflatten(row, loop.x_structure), loop.steps)
    names, code, where = (
        Names(carried=frozenset([STATE]), growing=frozenset([_YS])),
        code_of(loop.step),
        definition_of(loop.step),
    )
    names = names if code is None else _names.setdefault(code, names)
    body = Body(function, (held, loop.static, loop.step), steps, where, names, joined_lists=frozenset([id(loop.ys)]))
    driver = Driver(body, Policy(settings, joins_rows=not loop.is_batch_first, flags=_flags(loop)))
    if not loop.remaining:  # the watched steps were all that there are
        return driver.is_steady(loop.steps - 1)
    while loop.remaining:
        held[STATE] = loop.state
        try:
            count = driver.advance(loop.done)
        except NotOverSteps as cause:
            raise CellError(str(cause), *where) from None
        if count:
            loop.state = loop.given = held[STATE]
            loop.done += count
        else:
            loop.run(1)
    if driver.doubt is not None and not driver.fused_steps and loop.steps > 1:
        raise driver.doubt
    return driver.fused_steps > 0


def _flags(loop: ScanLoop) -> Flags | None:
    flags = [None if one is None else one.movedim(loop.dim, 0) for one in (loop.running(), loop.reset)]
    if flags[0] is None and flags[1] is None:
        return None
    running, reset = (one.flip(0) if one is not None and loop.reverse else one for one in flags)
    return Flags(running, reset, flatten(loop.init)[0], loop.batch)

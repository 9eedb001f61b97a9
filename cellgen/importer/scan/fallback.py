"""The warning for a loop that runs as written, and how a loop remembers that it does."""

from __future__ import annotations

import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ...errors import CellError
from ...frontend.context import is_library_file, location_of
from ...ir.graph import Location

_MOST = 256
_PAUSE = 200  # calls

_warned: tuple[Any, set[str]] = (None, set())
_lock = threading.Lock()


def warn_once(
    refusal: CellError,
    step: CodeType | None,
    effect: str = "scan is running its plain loop",
    loop: Location | None = None,
) -> None:
    """Warns once for each line and reason. Python's own record of warnings is wiped whenever a filter changes."""
    global _warned
    message = f"{effect}, because {refusal}"
    if step is not None and step.co_filename != refusal.file and not is_library_file(step.co_filename):
        # The refusal's line may be deep in a library.
        message += "\n" + str(CellError("  called from the step", *location_of(step.co_filename, step.co_firstlineno)))
    if loop is not None and loop.file != refusal.file:
        message += "\n" + str(CellError("  called from the loop", *loop))
    with _lock:
        if _warned[0] is not warnings.filters or len(_warned[1]) > _MOST:  # as in `catch_warnings`
            _warned = (warnings.filters, set())
        # A message may hold sizes, which change.
        place = f"{refusal.file}:{refusal.line}:{''.join(c for c in refusal.message if not c.isdigit())}"
        place = place if loop is None else f"{loop.file}:{loop.line}"
        if place in _warned[1]:
            return
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((level for level, file in enumerate(files, 1) if not is_library_file(file)), 1)
    warnings.warn(message, RuntimeWarning, stacklevel=level)
    _warned[1].add(place)


class Pauses:
    """The kinds of call that were not fused, and are not traced again for a while. The plain loop is always right."""

    def __init__(self) -> None:
        self._left: dict[Hashable, tuple[int, Any]] = {}

    def start(self, key: Hashable, note: Any) -> None:
        self._left = {**(self._left if len(self._left) < _MOST else {}), key: (_PAUSE, note)}

    def count_call(self, key: Hashable) -> Any:
        """The note, or None if such calls are not paused."""
        calls, note = self._left.get(key, (0, None))
        if calls:
            self._left[key] = calls - 1, note
        return note if calls else None


def likeness(values: Iterable[Any]) -> Hashable:
    """Of a step's variables: differs between calls that are likely to run other code. It keeps none of them alive."""
    found: list[Any] = [torch.is_grad_enabled()]
    for value in values:
        for part in (value.__self__, value.__func__) if type(value) is MethodType else (value,):
            if isinstance(part, nn.Module) and type(part).__hash__ is object.__hash__:
                found += weakref.ref(part), part.training
            else:
                found.append(
                    part.__code__ if type(part) is FunctionType else part if type(part) is bool else type(part)
                )
    return tuple(found)

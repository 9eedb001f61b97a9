"""`@cell`: from a function to a constructor of layers."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from . import packages
from .errors import CellError
from .frontend.tracing.annotations import read_options, resolve_annotations
from .frontend.tracing.trace import trace_function
from .ir.cell import TracedCell
from .runtime.constructor import build_layer, option_text


class Cell:
    """A cell's equations. Calling it builds a layer, as calling `nn.LSTM` does."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function, ("__module__", "__name__", "__qualname__", "__doc__"), ())
        del self.__dict__["__wrapped__"]  # or help() would show the function's arguments as the constructor's

    def __repr__(self) -> str:
        return f"<cell {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__qualname__

    def __call__(
        self, input_size: int | None = None, hidden_size: int | None = None, num_layers: int = 1, **keywords: Any
    ) -> Any:
        """An `nn.Module`. Keywords: `batch_first`, `dropout`, `bidirectional`, `device`, `dtype`, `backend`,
        `schedule`, `chunked`, and the cell's own widths and options. A size that it does not use may be left out."""
        traced, custom_inits = self._trace(keywords)
        rest = {name: value for name, value in keywords.items() if name not in traced.options}
        return build_layer(packages.load(traced), input_size, hidden_size, num_layers, rest, custom_inits)

    def _trace(self, keywords: Mapping[str, Any]) -> tuple[TracedCell, dict[str, Any]]:
        """Traces with those of `keywords` that are options."""
        options = {name: keywords.get(name, default) for name, default in read_options(self.function).items()}
        for name, value in options.items():
            if value is inspect.Parameter.empty:
                raise TypeError(f"{self.__name__} needs the keyword {name}, an option without a default")
        traced, custom_inits = trace_function(self.function, options)
        return traced._replace(options={name: option_text(value) for name, value in options.items()}), custom_inits


def cell(function: Callable[..., Any]) -> Cell:
    """Marks a function as one step of a recurrence, or one node of a tree. It is traced when a layer is built."""
    if not inspect.isfunction(function):
        raise CellError(f"@cell decorates a function, not {type(function).__name__}. For a module use from_module")
    resolve_annotations(function, sys._getframe(1).f_locals)
    return Cell(function)

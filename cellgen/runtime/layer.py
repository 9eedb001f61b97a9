"""What sequence and tree layers share: their settings and parameters, which they hand to `call`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from torch import Tensor, nn

from . import parameters
from .calls.backends import BACKENDS, SCHEDULES
from .calls.chunking import check_chunked, check_setting
from .calls.run import run
from .export.mode import is_exporting
from .export.record import record
from .internals import check_torch, is_compiling, submodules
from .precision import Precision
from .request import Request, Stack
from .signature import SizedCell

FORMAT = 1  # of a pickled layer's attributes


def call(stack: Stack, request: Request) -> Any:
    """Runs the cells, or shows the call to an exporter."""
    return record(stack, request) if is_compiling() and is_exporting() else run(stack, request)


class Layer(nn.Module):
    """`cells[layer * directions + direction]` holds the parameters that `_sized[...]` at that index runs on."""

    cells: nn.ModuleList
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    batch_first: bool
    dropout: float
    backend: str
    schedule: str
    chunked: bool | None = None
    _sized: list[SizedCell]
    _custom_inits: parameters.CustomInits
    _lowered_outputs: Literal["all", "some", "none"] = "some"  # see `Stack`

    def __init__(
        self,
        sized: Sequence[SizedCell],
        cells: Sequence[nn.Module],
        *,
        bidirectional: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        backend: str = "auto",
        schedule: str = "auto",
        chunked: bool | None = None,
        custom_inits: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_torch()
        if isinstance(dropout, bool) or not isinstance(dropout, Real) or not 0 <= float(dropout) <= 1:
            raise ValueError(f"dropout must be a number from 0 to 1, not {dropout!r}")
        self._sized, self._custom_inits, self._format = list(sized), parameters.CustomInits(custom_inits or {}), FORMAT
        self.cells = nn.ModuleList(cells)
        self.input_size, self.hidden_size = sized[0].dims[:2]
        self.num_layers = len(sized) // (2 if bidirectional else 1)
        self.bidirectional, self.batch_first, self.dropout = bool(bidirectional), bool(batch_first), float(dropout)
        self.backend, self.schedule = backend, schedule
        self.chunked = dict(zip(sized[0].compiled.dims, sized[0].dims)).get("chunked", chunked)
        for cell in sized if chunked else ():
            check_chunked(cell)
        for name, size in ({"proj_size": 0} | dict(zip(sized[0].compiled.dims, sized[0].dims))).items():
            if not hasattr(self, name):
                setattr(self, name, size)

    def __setattr__(self, name: str, value: Any) -> None:
        choices = {"backend": BACKENDS, "schedule": SCHEDULES}.get(name)
        if choices and value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        if name == "chunked" and "chunked" not in self._sized[0].compiled.dims:
            check_setting(value)
        if name == "bidirectional" and value != self.__dict__.get(name, value):  # it decides what feeds each cell
            raise ValueError("bidirectional cannot change once a layer is built. Build another layer")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_format"] > FORMAT:
            raise ValueError(f"this layer was saved in format {state['_format']} by a newer cellgen; upgrade cellgen")
        check_torch()
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "batch_first": False, "dropout": 0, "bidirectional": False}
        settings = (defaults | {"backend": "auto", "schedule": "auto", "chunked": None}).items()
        changed = [f"{name}={getattr(self, name)!r}" for name, default in settings if getattr(self, name) != default]
        return ", ".join([self._sized[0].compiled.name, str(self.input_size), str(self.hidden_size), *changed])

    def reset_parameters(self) -> None:
        for cell, holder in zip(self._sized, self.cells):
            for spec, value in zip(cell.signature.parameters, parameters.read(holder, cell.paths)):
                parameters.initialise(value, spec, self.hidden_size, self._custom_inits)

    def flatten_parameters(self) -> None:
        """Does nothing; it is here for code written for `nn.LSTM`."""

    def _current_cells(self) -> Sequence[SizedCell]:
        return self._sized

    def _each_module(self) -> Iterable[nn.Module]:
        """`self.cells`, in a tenth of the time."""
        return submodules(submodules(self)["cells"]).values()

    def _run(self, request: Request) -> Any:
        cells = self._sized
        values = [parameters.read(holder, cell.paths) for cell, holder in zip(cells, self._each_module())]
        return call(self._stack(cells, values, self.training or cells[0].compiled.draws_in_eval), request)

    def _stack(
        self,
        cells: Sequence[SizedCell],
        values: Sequence[Sequence[Tensor]],
        draws: bool = True,
        precision: Precision | None = None,
    ) -> Stack:
        parameters.refuse_opacus(self, values)
        chunked = None if "chunked" in cells[0].compiled.dims else self.chunked  # it gives way to a width of that name
        settings = self.bidirectional, self.batch_first, self.dropout, self._lowered_outputs, precision, chunked
        return Stack(cells, values, self.backend, self.schedule, self.training, draws, *settings)

"""What sequence and tree layers share: their parameters, and running one level of the stack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import parameters
from .calls.autograd import backend_under_transforms, execute
from .calls.backends import BACKENDS, SCHEDULES, TRITON_OR_TORCH, choose
from .calls.job import Job, Tensors, with_initial_states
from .calls.ordering import running_steps
from .export.mode import is_exporting
from .internals import check_torch
from .layouts import Steps, Waves
from .memory import first_freed, freed
from .noise import draw_keys
from .parameters import Parameter
from .precision import PLAIN, Precision, autocast_dtype, check_integers, has_float32
from .signature import LARGEST_INTEGER, Argument, SizedCell
from .torch.positions import Extent, is_readable
from .uploads import to_device

FORMAT = 1  # of a pickled layer's attributes
_LOAD_IT = (
    "Give it values, as with .to_empty and load_state_dict. If accelerate offloads it, pass "
    "preload_module_classes=[type(layer).__name__] too, since the layer never calls its submodules"
)


class Call(NamedTuple):
    """What all levels of the stack share in one call."""

    layout: Steps | Waves
    rows: int
    edges: int
    device: torch.device
    precision: Precision
    further: Sequence[Tensor]  # the cell's arguments after the first, as rows
    supplied: Mapping[str, Tensor]  # row inputs that come from the layer, by source
    extents: Sequence[Extent] = ()  # for each of the cell's lengths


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
    _sized: list[SizedCell]
    _custom_inits: parameters.CustomInits
    _export: Any = None  # `export.record.record`, which takes over a call while it is being exported
    _onnx_level: Any = None  # `_run` as an operator that ONNX has of its own. It may decline, with None
    # Which outputs have the dtype of autocast: "all", as with `nn.GRU`, "none", or "some", as the signature says.
    _lowered_outputs = "some"
    _execute = staticmethod(execute)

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
        for name, size in ({"proj_size": 0} | dict(zip(sized[0].compiled.dims, sized[0].dims))).items():
            if not hasattr(self, name):
                setattr(self, name, size)

    def __setattr__(self, name: str, value: Any) -> None:
        choices = {"backend": BACKENDS, "schedule": SCHEDULES}.get(name)
        if choices and value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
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
        settings = (defaults | {"backend": "auto", "schedule": "auto"}).items()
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

    def _is_being_exported(self) -> bool:
        return torch.compiler.is_compiling() and self._export is not None and is_exporting()

    def _draws(self) -> bool:
        return self.training or self._sized[0].compiled.draws_in_eval

    def _read_parameters(self, cells: Sequence[SizedCell]) -> list[list[Tensor]]:
        holders: Any = self._modules["cells"]
        return [parameters.read(holder, cell.paths) for cell, holder in zip(cells, holders._modules.values())]

    def _precision(self, x: Tensor, values: Sequence[Sequence[Tensor]], others: Any = ()) -> Precision:
        """`others` is a nest of the call's states and further inputs."""
        dtype = values[0][0].dtype if values[0] else x.dtype
        if not values[0] and not x.is_floating_point() and self._sized[0].compiled.argument_forms[0].indices:
            dtype = torch.get_default_dtype()
        if dtype not in PLAIN:
            raise TypeError(f"a layer computes in float32, float64, float16 or bfloat16, not {dtype}")
        lower = autocast_dtype(x.device.type)
        if lower is None and dtype.itemsize == 2 and torch.float32 in [v.dtype for own in values for v in own]:
            return PLAIN[dtype]._replace(mixed=True)  # as for a decay that is kept wide
        if lower is None or dtype == torch.float64:
            return PLAIN[dtype]
        # A parametrization that ran under autocast may have lowered the first parameter.
        dtype = torch.float32 if has_float32((values, x, others)) else dtype
        output = lower if self._lowered_outputs == "all" else torch.promote_types(dtype, lower)
        lowered = output if self._lowered_outputs == "none" else lower
        return Precision(dtype, torch.float32, lower, output, lowered, True)

    def _wanted(self, cell: SizedCell, collect: Sequence[str]) -> tuple[bool, ...]:
        if not collect:
            return cell.first_only
        known = cell.compiled.collectable
        for name in collect:
            if name not in known:
                names = [name for name in known if name != LARGEST_INTEGER]
                raise ValueError(f"collect has {name!r}, but the cell's states and emitted values are {names}")
        indices = [known[name] for name in collect]
        return tuple(index == 0 or index in indices for index in range(len(cell.first_only)))

    def _run(
        self,
        call: Call,
        cell: SizedCell,
        x: Tensor,
        directions: Sequence[tuple[Sequence[Tensor], Tensors, Tensors]],
        reverse: tuple[bool, ...],
        wanted: tuple[bool, ...],
    ) -> Sequence[Any]:
        """Outputs and final states. A direction is its parameters, its initial states and the states after a reset."""
        precision, device, signature = call.precision, call.device, cell.signature
        asked = backend_under_transforms(self.backend)
        backend = choose(cell.key, asked, self.schedule, device.type, precision.products)
        converts = backend in ("triton", TRITON_OR_TORCH)  # see `job.Backend`
        dtype = precision.products if converts else precision.exact
        mixed = converts and precision.mixed and dtype != precision.exact
        arguments, extents, any_runs = (x, *call.further), call.extents, None
        if (cell.has_statics or extents) and isinstance(call.layout, Steps):
            arguments, extents, any_runs = _without_idle_statics(signature.arguments, arguments, extents, call.layout)
        batch = call.layout.batch if isinstance(call.layout, Steps) else 0
        # Torch's share of the work is exact too, unless that would only widen weights to narrow them again.
        is_narrow = converts and not cell.prepares_exactly and not (mixed and has_float32([d[0] for d in directions]))
        working = precision.parameters if is_narrow else precision.exact
        operands: list[Tensor | None] = []
        for values, initial, fresh in directions:
            parameters.refuse_opacus(self, values)
            values = conform(signature.parameters, values, working, device)
            if any_runs is not None:  # or the statics that stand in for idle ones could give them NaN
                values = [torch.where(any_runs, value, value.detach()) for value in values]
            keys = self._draw_keys(call, cell, batch) if cell.compiled.random_spaces and self._draws() else {}
            weights, statics = cell.prepare(
                cell.dims, values, arguments, keys, batch, self.training, working, device, extents
            )
            plain = converts or (dtype == working and not precision.mixed)
            operands += weights if plain else [weight.to(dtype) for weight in weights]
            for source, position, on_edges, _, exact in signature.inputs:
                row: Tensor | None
                if source == "argument":
                    row = arguments[position]
                elif source == "fresh":
                    row = fresh[position] if fresh else None
                elif source == "static":
                    row = statics[position]
                elif source == "length":
                    row = call.extents[position].counts
                elif source == "keys":
                    row = keys.get("edge" if on_edges else "node")
                else:
                    row = call.supplied.get(source)
                target = precision.exact if exact or (mixed and source == "argument") else dtype
                if row is not None and row.dtype != target and not (converts and row.is_floating_point()):
                    row = row.to(target)
                operands.append(row)
            operands += initial if converts else [s if s is None or s.dtype == dtype else s.to(dtype) for s in initial]
        finals = precision.parameters if converts and not cell.index_states else precision.exact
        if cell.largest_integer is not None:
            wanted = tuple([use or place == cell.largest_integer for place, use in enumerate(wanted)])
        rounds = backend == "cpu" and precision.products == torch.bfloat16
        job = Job(
            cell, call.layout, call.rows, call.edges, reverse, dtype, device, wanted, self.schedule, finals, rounds
        )
        if mixed:
            exact_outputs = enumerate(signature.exact_outputs)
            wide = tuple([exact or precision.of_output(cell, place) != dtype for place, exact in exact_outputs])
            job = job._replace(mixed=True, wide_outputs=wide)
        results = self._execute(job, backend, operands if converts else with_initial_states(job, operands))
        if cell.largest_integer is not None:
            check_integers(cell, results[cell.largest_integer])
        return results

    def _draw_keys(self, call: Call, cell: SizedCell, batch: int) -> dict[str, Tensor]:
        rows = {"param": 1, "sequence": batch, "node": call.rows, "edge": call.edges}
        return {
            space: draw_keys(rows[space], call.device, call.precision.exact) for space in cell.compiled.random_spaces
        }

    def _between_levels(self, x: Tensor) -> Tensor:
        x = x if x.dim() == 2 else x.flatten(1)
        return nn.functional.dropout(x, self.dropout, self.training) if self.dropout else x


def shaped_outputs(cell: SizedCell, outputs: Sequence[Any], directions: int) -> list[Any]:
    """From rows that hold one direction after the other, to shapes with the directions joined on the last axis."""

    def shaped(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
        return torch.unflatten(rows, 1, (directions, *shape)).movedim(1, -2).flatten(-2)

    pairs = zip(outputs, cell.signature.output_shapes)
    return [rows if rows is None or len(shape) == 1 else shaped(rows, shape) for rows, shape in pairs]


def shaped_states(cell: SizedCell, states: Sequence[Tensor]) -> list[Tensor]:
    return [state.unflatten(-1, shape) for state, shape in zip(states, cell.signature.state_shapes)]


def initial_states(
    cells: Sequence[SizedCell], values: Sequence[Sequence[Tensor]], batch: int, dtype: torch.dtype, device: torch.device
) -> list[list[Tensor]]:
    states = []
    for cell, given in zip(cells, values):
        signature = cell.signature
        given = conform(signature.parameters, given, dtype, device) if cell.compiled.learned_states else ()
        states.append(
            [
                torch.full((batch, width), initial, dtype=dtype, device=device)
                if row is None
                else row.to(dtype).expand(batch, width)
                for (_, width, initial), row in zip(
                    signature.states, cell.initial_states(cell.dims, given, dtype, device)
                )
            ]
        )
    return states


def check_device(name: str, parameter: Tensor, device: torch.device) -> None:
    if parameter.device != device:
        remedy = _LOAD_IT if parameter.is_meta else "Move one with .to"
        raise ValueError(f"x is on {device}, but the parameter {name!r} is on {parameter.device}. {remedy}")


def conform(
    specs: Sequence[Parameter], values: Sequence[Tensor], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Explains a parameter that the kernels cannot use; one that only has another dtype is converted."""
    for spec, value in zip(specs, values):
        check_device(spec.name, value, device)
        if value.shape != spec.shape:
            raise ValueError(f"the parameter {spec.name!r} must be {list(spec.shape)}, not {list(value.shape)}")
    if (place := first_freed(values)) is not None:
        raise ValueError(freed(f"the parameter {specs[place].name!r}"))
    return [value if value.dtype == dtype else value.to(dtype) for value in values]


def _without_idle_statics(
    specs: Sequence[Argument], values: Sequence[Tensor], extents: Sequence[Extent], layout: Steps
) -> tuple[tuple[Tensor, ...], Sequence[Extent], Tensor | None]:
    """A sequence with no step borrows those of one that runs. NaN in its own would reach the weights' gradients.

    Last comes whether any sequence runs, or None if that is known to be so.
    """
    if (layout.lengths is None and layout.mask is None) or not (layout.batch and layout.steps):
        return tuple(values), extents, None
    runs = running_steps(layout).any(0)[:, None]
    if is_readable(runs) and runs.all():  # which spares a copy of each
        return tuple(values), extents, None
    has_lender = is_readable(runs) and bool(runs.any())
    runs = to_device(runs, values[0].device)
    lender, any_runs = runs.to(torch.uint8).argmax(0), runs.any()

    def borrowed(static: Tensor) -> Tensor:
        return torch.where(runs, static, torch.where(any_runs, static.detach().index_select(0, lender), 1))

    # With them goes where their padding starts.
    counts = [extent.counts if extent.mask is None else borrowed(extent.counts) for extent in extents]
    lent = [
        old if old.mask is None else Extent.of(new, old.mask.shape[1], new.dtype, new.device)
        for old, new in zip(extents, counts)
    ]
    given = tuple(borrowed(value) if spec.kind == "Static" else value for spec, value in zip(specs, values))
    return given, lent, None if has_lender else any_runs

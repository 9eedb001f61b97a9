"""The C back end: a job is one call into the driver."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, sym_max, sym_min

from ..calls.job import Job, Tensors
from ..calls.replay import is_worthwhile
from ..errors import BackendError
from ..layouts import Steps
from ..signature import SizedCell
from . import memory, threads
from .build import build

_SAVED_HEADER_BYTES = 64
TILE_NUMBERS = 2048  # several values of this size stay in the first-level cache
_NO_FOREST = (0,) * 8
# `new_empty` takes two thirds of the time of `torch.empty`. No mode of torch sees these being made.
_LIKE = {dtype: torch.frombuffer(bytearray(8), dtype=dtype) for dtype in (torch.float32, torch.float64)}

_NOT_WHAT_WAS_SAVED = (
    "what the layer saved for backward has been changed. If saved_tensors_hooks are in use, they must give back "
    "tensors that are not floating point exactly as they got them"
)
# The exception for each error status of native/driver.c.
_FAILURES: dict[int, tuple[type[Exception], str]] = {
    -1: (MemoryError, "cellgen could not allocate the order of the rows"),
    -2: (BackendError, "a parameter has no memory of its own, so the cpu back end cannot read it"),
    -3: (BackendError, _NOT_WHAT_WAS_SAVED),
}


def tile_for_cache(extent: int, unit: int, rest: int) -> int:
    """The entries of a split axis in one tile, each of which has `rest` numbers of the largest value.

    It divides the extent, so that all loops have constant bounds.
    """
    fewest = -(-TILE_NUMBERS // max(1, rest * unit)) * unit
    return next((tile for tile in range(fewest, extent // 2 + 1, unit) if extent % tile == 0), max(1, extent))


def replayed_blocks(steps: int) -> Any:
    """Blocks of 8 to 32 steps, whose saved rows stay small. `8 + steps // 40` approximates a square root.

    `steps` may be symbolic, and comparing it would make torch.compile compile again.
    """
    return sym_max(sym_max(1, (steps + 31) // 32), sym_min(steps // 8, 8 + steps // 40))


class _Built(NamedTuple):
    run: Any
    forward: int  # the address of a `Program`
    backward: int
    node_bytes: int  # saved for each node or step
    edge_bytes: int
    can_replay: bool
    owners: Any  # keeps the programs' tables and their library alive


class CBackend:
    def __init__(self, cell: SizedCell, source: bytes, dims: Mapping[str, int], partly_written: Sequence[int]) -> None:
        self._signature, self._source, self._dims = cell.signature, source, dims
        self._lengths, self._partly_written = cell.dims[len(cell.compiled.dims) :], frozenset(partly_written)
        self._state_widths = [state.width for state in cell.states]
        self._operand_count = len(cell.signature.weights) + len(cell.signature.inputs) + len(self._state_widths)
        self.block_count = replayed_blocks if is_worthwhile(cell) else None
        self._built: dict[torch.dtype, _Built] = {}

    def build(self, dtype: torch.dtype) -> _Built:
        """Compiles and loads the kernels for a layer that computes in `dtype`, once."""
        dtype = torch.float32 if dtype == torch.float16 else dtype
        if dtype not in self._built:
            driver, kernels = build(self._source, self._dims, dtype)
            python = ctypes.pythonapi  # the driver releases the GIL itself, so that it can check for signals
            meet = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("meet_python", driver))
            meet(python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyErr_CheckSignals)
            run = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)(("run_program", driver))
            saved = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int)(("saved_row_bytes", driver))
            words = ctypes.c_int64.in_dll(kernels, "tables_bytes").value // 8
            tables, programs = (ctypes.c_int64 * words)(), (ctypes.c_size_t * 2)()
            kernels.describe(tables, (ctypes.c_int64 * len(self._lengths))(*self._lengths), programs)
            forward, backward = programs
            # Another thread may be running on tables that it made first.
            replays = bool(driver.can_replay(ctypes.c_void_p(forward)))
            built = _Built(run, forward, backward, saved(forward, 0), saved(forward, 1), replays, (tables, kernels))
            self._built.setdefault(dtype, built)
        return self._built[dtype]

    def _built_for(self, job: Job) -> _Built:
        dtype = torch.bfloat16 if job.rounds_factors else job.dtype
        return self._built.get(dtype) or self.build(dtype)

    def saved_bytes(self, job: Job) -> int:
        built, cuts = self._built_for(job), self._blocks(job) - 1
        rows = len(job.reverse) * job.rows * built.node_bytes + job.edges * built.edge_bytes
        if self.block_count is None or not isinstance(job.layout, Steps):
            return _SAVED_HEADER_BYTES + rows
        states = len(job.reverse) * job.layout.batch * sum(self._state_widths) * job.dtype.itemsize
        total: int = _SAVED_HEADER_BYTES + cuts * states + (1 - sym_min(cuts, 1)) * rows
        return total

    def _blocks(self, job: Job) -> Any:
        if self.block_count and isinstance(job.layout, Steps) and self._built_for(job).can_replay:
            return self.block_count(job.layout.steps)
        return 1

    def forward(self, job: Job, operands: Tensors, save: bool) -> tuple[Tensors, Sequence[Tensor], Tensor | None]:
        built, directions, empty = self._built_for(job), len(job.reverse), _LIKE[job.dtype].new_empty
        batch = job.layout.batch if isinstance(job.layout, Steps) else 0
        outputs = [
            empty(job.rows, directions * width) if wanted else None
            for width, wanted in zip(self._signature.outputs, job.wanted)
        ]
        finals = [empty(directions, batch, width) for width in self._state_widths]
        saved = memory.borrow(self.saved_bytes(job)) if save else None
        operands = _contiguous(operands)
        tensors = [*operands, *outputs, *finals]
        if directions == 2:
            results = tensors[len(operands) :]
            tensors = self._of_direction(0, operands, results) + self._of_direction(1, operands, results)
        self._call(job, built, built.forward, saved, tensors)
        return outputs, finals, saved

    def backward(
        self, job: Job, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        if saved.dtype != torch.uint8 or not saved.is_cpu or saved.numel() != self.saved_bytes(job):
            raise BackendError(_NOT_WHAT_WAS_SAVED)
        operands, gradients, unused = _contiguous(operands), _contiguous(gradients), [None] * len(gradients)
        found: list[Tensor | None] = []
        for index, (operand, need) in enumerate(zip(operands, needed)):
            new = torch.zeros_like if index % self._operand_count in self._partly_written else torch.empty_like
            found.append(new(operand) if need and operand is not None else None)
        tensors: list[Tensor | None] = []
        for direction in range(len(job.reverse)):
            tensors += self._of_direction(direction, operands, unused) + self._of_direction(direction, found, gradients)
        built = self._built_for(job)
        self._call(job, built, built.backward, saved.contiguous(), tensors)
        return found

    def _of_direction(self, direction: int, operands: Tensors, results: Tensors) -> list[Tensor | None]:
        """Directions share an output, each with its own columns, but have separate final states."""
        count, outputs = self._operand_count, len(self._signature.outputs)
        finals = [final[direction] if direction and final is not None else final for final in results[outputs:]]
        return [*operands[direction * count : (direction + 1) * count], *results[:outputs], *finals]

    def _call(self, job: Job, built: _Built, program: int, saved: Tensor | None, tensors: Tensors) -> None:
        layout = job.layout
        if isinstance(layout, Steps) and layout.lengths is None and layout.mask is None and layout.batch_sizes is None:
            sizes: Any = (layout.steps, layout.batch, job.batch_first, 0, 0, 0, 0, *_NO_FOREST)
        elif isinstance(layout, Steps):
            tables = _contiguous(layout[2:])
            sizes = (layout.steps, layout.batch, job.batch_first, *_addresses(tables), 0, *_NO_FOREST)
        else:
            tables = _contiguous(layout)
            sizes = (len(layout.node_starts) - 1, 0, 0, 0, 0, 0, 0, *_addresses(tables))
        kept = (0, 1) if saved is None else (saved.data_ptr(), self._blocks(job))
        head = (len(job.reverse), job.reverse[0], job.rows, job.edges, *kept)
        _invoke(built.run, program, (*head, *sizes, *_addresses(tensors)))

    def bound_step(self, job: Job) -> Callable[[Sequence[Tensor], Tensor], list[Tensor]]:
        """`forward` for one step that saves nothing, with all set-up done. It gives the first output and the states.

        It takes the operands, and flags for the sequences that start from 0 instead. An empty tensor, whose address
        is 0, stands for one that is absent.
        """
        built, empty = self._built_for(job), _LIKE[job.dtype].new_empty
        models = [empty(job.rows, self._signature.outputs[0]), *[empty(1, job.rows, w) for w in self._state_widths]]
        run, program, head = built.run, built.forward, (1, False, job.rows, 0, 0, 1, 1, job.rows, False, 0, 0, 0)
        unwanted = (empty(0),) * (len(job.wanted) - 1)

        def step(operands: Sequence[Tensor], from_zero: Tensor) -> list[Tensor]:
            output, *finals = results = list(map(torch.empty_like, models))
            given = list(map(Tensor.contiguous, (from_zero, *operands)))
            flags, *addresses = map(Tensor.data_ptr, (*given, output, *unwanted, *finals))
            _invoke(run, program, (*head, flags, *_NO_FOREST, *addresses))
            return results

        return step


def _invoke(run: Any, program: int, words: Sequence[int]) -> None:
    """`words` are the fields of a `Call` in native/plan.h, from `directions` on."""
    team, workspace, layout = threads.describe(), memory.take_workspace(), f"{5 + len(words)}q"
    while status := run(program, struct.pack(layout, *team, workspace.address, workspace.size, *words)):
        if status < 0:
            kind, message = _FAILURES[status]
            raise kind(message)
        workspace.grow(status)
    memory.keep_workspace(workspace)


def _contiguous(tensors: Tensors) -> list[Tensor | None]:
    return [t if t is None else t.contiguous() for t in tensors]


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if t is None else t.data_ptr() for t in tensors]

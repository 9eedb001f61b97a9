"""Where kernels run: what the launchers need from a device, and a GPU's way of giving it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .errors import BackendError
from .triton_graphs import Graphs
from .triton_program import Kernel
from .triton_tiles import Card

Grid = tuple[int, int, int]
Launcher = Callable[[Grid, Sequence[object]], None]

# The interpreter rewires `triton.language` for the whole process, so nothing may compile while it runs.
language_lock = threading.RLock()
_replacement: ContextVar[Machine | None] = ContextVar("cellgen_machine", default=None)
BARRIER_FAILED = "a persistent kernel gave up waiting at a grid barrier; use schedule='step' on this device"


class Options(NamedTuple):
    warps: int
    cooperative: bool = False  # the programs wait for one another, so all must run at once

    def keywords(self, nvidia: bool) -> dict[str, object]:
        # Left to itself, ptxas spills a few registers so that more programs fit, which are not there to be run.
        registers = {"maxnreg": min(255, 2048 // self.warps)} if nvidia else {}
        return {
            **registers,
            "num_warps": self.warps,
            "launch_cooperative_grid": self.cooperative,
            "num_stages": 1,  # a pipelined time loop would load a state before it has been stored
            "enable_fp_fusion": False,  # backward recomputes values, and must reach the same side of every tie
        }


class DoesNotFit(BackendError):
    """The device lacks the shared memory or registers for a kernel."""


class Machine(ABC):
    patience = 1 << 24  # polls of a barrier before a kernel gives up: some seconds
    computes = True  # False when kernels are only being compiled

    @abstractmethod
    def card(self, dtype: torch.dtype) -> Card: ...

    @abstractmethod
    def session(self) -> AbstractContextManager[object]:
        """Surrounds all the launches of one pass."""

    @abstractmethod
    def prepare(self, kernel: Kernel, arguments: Sequence[object], options: Options) -> Launcher:
        """The launcher also takes other arguments of the same types, with the same compile-time values."""

    def repeat(self, key: Hashable, launches: Callable[[], None]) -> None:
        """Runs `launches`, which does exactly the same whenever `key` is the same."""
        launches()

    def require_barriers_held(self, held: Tensor) -> None:
        if not held:
            raise BackendError(BARRIER_FAILED)

    def stopwatch(self) -> Callable[[Callable[[], object]], float] | None:
        """Something that gives the seconds that launches take, if that can be measured now."""
        return None


class Gpu(Machine):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs = Graphs(device)

    def card(self, dtype: torch.dtype) -> Card:
        return gpu_card(*_properties(self.device), dtype)

    def session(self) -> AbstractContextManager[object]:
        self._graphs.note_caller()
        return torch.cuda.device(self.device)  # Triton launches on the current device, and on its current stream

    def prepare(self, kernel: Kernel, arguments: Sequence[object], options: Options) -> Launcher:
        with language_lock:
            compiled = kernel.warmup(*arguments, grid=(1,), **options.keywords(nvidia=not torch.version.hip))
            try:
                compiled[1, 1, 1]  # loads the binary, which a graph capture must not see
            except triton.OutOfResources as error:
                raise DoesNotFit(f"{kernel.__name__} does not fit on {self.device}: {error}") from error
        return lambda grid, values: compiled[grid](*values)  # skips the dispatch, most of a launch's cost

    def repeat(self, key: Hashable, launches: Callable[[], None]) -> None:
        self._graphs.run(key, launches)

    def require_barriers_held(self, held: Tensor) -> None:
        torch._assert_async(held, BARRIER_FAILED)  # reading it here would make the host wait for the device

    def stopwatch(self) -> Callable[[Callable[[], object]], float] | None:
        return None if torch.cuda.is_current_stream_capturing() else _seconds_on_gpu


def gpu_card(name: str, processors: int, shared_bytes: int, has_tf32: bool, dtype: torch.dtype) -> Card:
    # `torch.set_float32_matmul_precision` sets this flag too, and its own getter raises once both have been used.
    tf32 = dtype == torch.float32 and has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Card(name, processors, shared_bytes, dtype.itemsize, "tf32" if tf32 else "ieee", tf32 or dtype.itemsize == 2)


def machine_for(device: torch.device) -> Machine:
    return _replacement.get() or _default_machine(device)


@contextmanager
def running_on(machine: Machine) -> Iterator[None]:
    """Sends this thread's launches to `machine`, to check or compile them."""
    token = _replacement.set(machine)
    try:
        yield
    finally:
        _replacement.reset(token)


@cache
def _default_machine(device: torch.device) -> Machine:
    if device.type == "cuda":
        return Gpu(device)
    if device.type != "cpu":
        raise BackendError(f"the triton back end runs on CUDA, ROCm and the CPU, not on {device}; use backend='torch'")
    from .triton_interpreter import Interpreter

    return Interpreter()


@cache
def _properties(device: torch.device) -> tuple[str, int, int, bool]:
    found: Any = torch.cuda.get_device_properties(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    has_tf32 = found.gcnArchName.startswith("gfx942") if torch.version.hip else found.major >= 8
    return found.name, found.multi_processor_count, shared_bytes, has_tf32


def _seconds_on_gpu(work: Callable[[], object]) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(4_000_000)  # some milliseconds, so that the host's preparations are not what is timed
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000

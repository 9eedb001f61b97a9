"""`Machine`: what the launchers need from a GPU, the interpreter, or a tool that only compiles."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...errors import BackendError
from ...memory import span
from ...signature import SizedCell
from ..program import Kernel
from ..tiles import Card

Grid = tuple[int, int, int]
Launcher = Callable[[Grid, Sequence[object]], None]
ANY_INTEGER = (1 << 40) + 1  # odd and 64 bits wide, so that Triton specialises nothing on it

# The interpreter rewires `triton.language` for the whole process, so nothing may compile while it runs.
language_lock = threading.RLock()
override: ContextVar[Machine | None] = ContextVar("cellgen_machine", default=None)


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


@dataclass(frozen=True)
class Pointer:
    """Stands for a tensor while a kernel is compiled. Launches then pass plain addresses."""

    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes, or a whole number of rows after that

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        """What Triton asks on AMD cards, where it would address a small tensor with 32 bits."""
        return 1 << 62


class MemoryRange(NamedTuple):
    """Memory that kernels may touch."""

    name: str
    start: int
    stop: int
    itemsize: int

    @staticmethod
    def of(name: str, tensor: Tensor) -> MemoryRange:
        return MemoryRange(name, tensor.data_ptr(), tensor.data_ptr() + span(tensor), tensor.itemsize)


class DoesNotFit(BackendError):
    """The device lacks the shared memory or registers for a kernel."""


class Machine(ABC):
    patience = 1 << 24  # polls of a barrier before a kernel gives up: some seconds
    computes = True  # False when kernels are only being compiled
    watches = False  # `watch` must be called before launches
    tunes = False  # `schedule="auto"` may time candidates now
    verifies = False  # kernels are compared with the torch back end at their first use
    on_host = False  # its kernels can reach only the CPU's memory

    def __init__(self) -> None:
        self.prepared: dict[Hashable, Any] = {}  # a cache of launchers, tuned schedules and the latest row order
        # Each length has a `SizedCell` of its own, whose plans are freed with it.
        self.plans: WeakKeyDictionary[SizedCell, dict[Hashable, Any]] = WeakKeyDictionary()
        self.barriers_trusted = True
        self.verified: dict[Hashable, int] = {}  # how far the check at first use has got, by kernel set

    @abstractmethod
    def card(self, dtype: torch.dtype) -> Card: ...

    @abstractmethod
    def session(self) -> AbstractContextManager[object]:
        """Surrounds all the launches of one pass."""

    @abstractmethod
    def prepare(self, kernel: Kernel, arguments: Sequence[object], options: Options) -> Launcher:
        """Compiles for example `arguments`. The launcher takes integers as wide, and an address for each `Pointer`."""

    def preparing_together(self) -> AbstractContextManager[object]:
        """Within it, `prepare` may compile in other threads. Its launchers then work only afterwards."""
        return nullcontext()

    def watch(self, memory: Sequence[MemoryRange]) -> None:  # noqa: B027
        """Says what the next launches may touch."""

    def allocate(self, size: int, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def repeat(self, key: Hashable, launches: Callable[[], None]) -> None:
        """Runs `launches`, which does exactly the same whenever `key` is the same."""
        launches()

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all that was launched."""

    def seconds(self, work: Callable[[], object]) -> float:
        """Times `work` by the wall clock, since the host takes most of the time of many small launches."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    @cached_property
    def alarms(self) -> tuple[Tensor, Tensor]:
        """Two flags that a barrier's timeout sets: one for later kernels, and one that the host reads with no wait."""
        return self._new_alarms()

    def _new_alarms(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(1, dtype=torch.int32, device="cpu"), torch.zeros(1, dtype=torch.int32, device="cpu")

    @cached_property
    def _alarm(self) -> memoryview:
        return self.alarms[1].numpy().data

    def barrier_failed(self) -> bool:
        """Whether a barrier has timed out in the kernels that have run so far. Each failure is reported once."""
        if not self._alarm[0]:
            return False
        self.synchronize()
        with torch.inference_mode():
            for alarm in self.alarms:
                alarm.zero_()
        self.synchronize()
        return True

    def require_barriers_held(self) -> None:
        if self.barrier_failed():
            self.barriers_trusted = False
            raise BackendError(
                "a persistent kernel gave up waiting at a grid barrier, so the results of its call, and of those since "
                "on this device, are NaN. Run them again with schedule='step', which 'auto' will use from now on"
            )


@contextmanager
def running_on(machine: Machine) -> Iterator[None]:
    """Sends this thread's launches to `machine`, to check or compile them."""
    token = override.set(machine)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or a GPU's backward would run in another thread
            yield
    finally:
        override.reset(token)

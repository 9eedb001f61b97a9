"""Runs kernels in the interpreter and reports races between programs, stray addresses and deadlock.

Each program has a vector clock, which only a release and a later acquire of the same address carry to another. So an
access that nothing orders is reported even when this run's interleaving happened to give the right values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...runtime.triton.machines.interpreter import Observer, TritonInterpreter
from ...runtime.triton.machines.machine import MemoryRange, running_on
from ...runtime.triton.program import Kernel, is_move_kernel


class KernelFault(AssertionError):
    """A kernel did something that a GPU could get wrong."""


class Race(KernelFault):
    pass


class OutOfBounds(KernelFault):
    pass


class Deadlock(KernelFault):
    pass


class Checker(TritonInterpreter):
    """An interpreter with a GPU's small tiles, so that even a narrow cell is shared between several programs."""

    watches = True

    def __init__(self, processors: int = 8, shared_bytes: int = 16 * 1024, seed: int = 0) -> None:
        super().__init__(processors, shared_bytes, coarse=False, seed=seed)
        self._card = self._card._replace(positions=4, prefetch=2)  # so that even a short call takes several turns
        self.launches: list[tuple[str, int, dict[str, object]]] = []  # kernel, programs, compile-time values
        self._watched: Sequence[MemoryRange] = ()

    def watch(self, memory: Sequence[MemoryRange]) -> None:
        self._watched = memory

    def observer(self, kernel: Kernel, programs: int, arguments: dict[str, object]) -> Observer:
        if not is_move_kernel(kernel):
            self.launches.append((kernel.__name__, programs, {k: v for k, v in arguments.items() if k.isupper()}))
        return _Clocks(kernel.__name__, programs, self._watched)


@contextmanager
def checking(processors: int = 8, shared_bytes: int = 16 * 1024, seed: int = 0) -> Iterator[Checker]:
    """Checks every Triton launch inside the block, in the interpreter; `seed` picks the order of the programs."""
    checker = Checker(processors, shared_bytes, seed)
    with running_on(checker):
        yield checker


class _AccessLog:
    """One buffer's elements: who last wrote each and when, and when each program last read it."""

    def __init__(self, watched: MemoryRange, programs: int) -> None:
        self.name, self.start, stop, self.itemsize = watched
        elements = (stop - self.start) // self.itemsize
        self.writer = np.zeros(elements, np.int32)
        self.written = np.zeros(elements, np.int32)
        self.read = np.zeros((elements, programs), np.int32)


class _Clocks(Observer):
    def __init__(self, kernel: str, programs: int, watched: Sequence[MemoryRange]) -> None:
        self._kernel, self._watched = kernel, watched
        self._clocks = np.eye(programs, dtype=np.int32)
        self._released: dict[int, np.ndarray] = {}
        self._logs: dict[MemoryRange, _AccessLog] = {}

    def access(self, program: int, addresses: np.ndarray, write: bool) -> None:
        if not addresses.size:
            return
        log = self._owner(program, int(addresses.min()), int(addresses.max()))
        elements, clock = (addresses - log.start) // log.itemsize, self._clocks[program]
        where = f"{self._kernel}: program {program} {'writes' if write else 'reads'} {log.name}"
        if (log.written[elements] > clock[log.writer[elements]]).any():
            raise Race(f"{where} with nothing to order it after another program's write")
        if not write:
            log.read[elements, program] = clock[program]
            return
        if (log.read[elements] > clock).any():
            raise Race(f"{where} with nothing to order it after another program's read")
        log.writer[elements], log.written[elements] = program, clock[program]

    def atomic(self, program: int, address: int, acquires: bool, releases: bool) -> None:
        self._owner(program, address, address)
        clock = self._clocks[program]
        released = self._released.setdefault(address, np.zeros_like(clock))
        if acquires:
            np.maximum(clock, released, out=clock)
        if releases:
            np.maximum(released, clock, out=released)
            clock[program] += 1

    def stalled(self, programs: Sequence[int]) -> None:
        raise Deadlock(f"{self._kernel}: programs {list(programs)} wait at a barrier that no other will reach")

    def _owner(self, program: int, lowest: int, highest: int) -> _AccessLog:
        for watched in self._watched:
            if watched.start <= lowest and highest < watched.stop:
                if watched not in self._logs:
                    self._logs[watched] = _AccessLog(watched, len(self._clocks))
                return self._logs[watched]
        raise OutOfBounds(f"{self._kernel}: program {program} reaches outside every tensor that it was given")

"""A real GPU, through Triton's launcher and torch's streams."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from ..program import Kernel
from ..tiles import Card
from .graphs import Graphs
from .machine import DoesNotFit, Launcher, Machine, Options, language_lock


class Gpu(Machine):
    verifies = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._graphs = Graphs(device)
        self._loaded: dict[int, object] = {}
        self._waiting: list[Callable[[], None]] | None = None  # loads, while kernels compile side by side

    @property
    def tunes(self) -> bool:  # type: ignore[override]
        return not torch.cuda.is_current_stream_capturing()

    def card(self, dtype: torch.dtype) -> Card:
        return gpu_card(*_properties(self.device), dtype)

    def session(self) -> AbstractContextManager[object]:
        self._graphs.note_caller()
        return torch.cuda.device(self.device.index)  # Triton launches on the current device, and on its current stream

    @contextmanager
    def preparing_together(self) -> Iterator[None]:
        with language_lock:
            self._waiting = waiting = list[Callable[[], None]]()
            try:
                # A kernel that fails is compiled again when it is loaded, and raises then.
                with (
                    ThreadPoolExecutor(torch.get_num_threads()) as pool,
                    triton.AsyncCompileMode(pool, ignore_errors=True),
                ):
                    yield
            finally:
                self._waiting = None
            for load in waiting:
                load()

    def prepare(self, kernel: Kernel, arguments: Sequence[object], options: Options) -> Launcher:
        build = partial(kernel.warmup, *arguments, grid=(1,), **options.keywords(nvidia=not torch.version.hip))
        stream, index = triton.runtime.driver.active.get_current_stream, self.device.index
        run: Any = None
        handles: tuple[object, ...] = ()

        def load() -> None:
            nonlocal run, handles
            compiled = build()
            try:
                compiled[1, 1, 1]  # loads the binary, which a graph capture must not see
            except triton.OutOfResources as error:
                raise DoesNotFit(f"{kernel.__name__} does not fit on {self.device}: {error}") from error
            # As Inductor does, this skips the dispatch and the launch hooks, which are most of a launch's cost.
            run, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
            self._loaded[id(compiled)] = compiled  # keeps the handles alive

        with language_lock:
            if self._waiting is None:
                load()
            else:
                build()
                self._waiting.append(load)
        return lambda grid, values: run(*grid, stream(index), *handles, *values)

    def repeat(self, key: Hashable, launches: Callable[[], None]) -> None:
        self._graphs.run(key, launches)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def _new_alarms(self) -> tuple[Tensor, Tensor]:
        zero = torch.zeros(1, dtype=torch.int32, device="cpu")
        return zero.to(self.device), zero.pin_memory()  # a device can write to pinned memory, at the same address


def gpu_card(name: str, processors: int, shared_bytes: int, modern: bool, dtype: torch.dtype) -> Card:
    """A `modern` card has tensor cores for TF32 and bfloat16."""
    precision = "ieee"
    if dtype == torch.float32 and modern:
        # `torch.set_float32_matmul_precision` sets this flag too, and its own getter raises once both have been used.
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "split"
    return Card(name, processors, shared_bytes, dtype.itemsize, precision, precision != "ieee" or dtype.itemsize == 2)


@cache
def _properties(device: torch.device) -> tuple[str, int, int, bool]:
    found: Any = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    modern = found.gcnArchName.startswith("gfx942") if torch.version.hip else found.major >= 8
    return found.name, found.multi_processor_count, shared_bytes, modern

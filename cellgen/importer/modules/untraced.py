"""Runs plain Python on a layer while torch is compiling, exporting or transforming a call of it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...runtime.internals import own_parameters
from ...runtime.memory import is_plain
from ..capture.isolation import isolated, real_like
from ..internals import own_buffers

T = TypeVar("T")


def run_untraced(module: nn.Module, work: Callable[[], T]) -> T:
    """What `work` gives if nothing traces it, with made-up numbers for the module's fake or wrapped tensors."""
    grad = torch.is_grad_enabled()

    def run() -> T:
        with torch.set_grad_enabled(grad), isolated(), _with_plain_tensors(module):
            return work()

    # Transforms and most tracers belong to one thread. An exporter's belongs to the process.
    with isolated(), ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


@contextlib.contextmanager
def _with_plain_tensors(module: nn.Module) -> Iterator[None]:
    made: dict[int, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for holder in module.modules():
            tables: Any = (own_parameters(holder), own_buffers(holder), vars(holder))
            for table in tables:
                for name, tensor in list(table.items()):
                    if isinstance(tensor, Tensor) and not is_plain(tensor):
                        plain = real_like(tensor)
                        plain = nn.Parameter(plain, tensor.requires_grad) if table is own_parameters(holder) else plain
                        stack.callback(table.__setitem__, name, tensor)
                        table[name] = made.setdefault(id(tensor), plain)
        yield

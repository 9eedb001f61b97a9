"""Copies from the host to a device that do not make the host wait, and are not made twice."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .memory import is_plain

KEPT = 128  # two for each forest, so that a data set of ready-made forests does not fill the device

T = TypeVar("T")

_copies: Any = WeakIdKeyDictionary()  # by original, oldest first: the stream that made the copy, and the copy
_lock = threading.Lock()
_captured: list[Tensor] = []  # every replay of a graph reads its uploads again


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Only CUDA has read a temporary by the time that a non-blocking copy returns. MPS may read it once it is freed."""
    return tensor.to(device, dtype or tensor.dtype, non_blocking=device.type == "cuda")


def upload(table: Tensor, device: torch.device) -> Tensor:
    """For more than a few numbers, which CUDA copies without waiting only from pinned memory."""
    if device.type == "cuda" and _is_real(table) and table.is_cpu:
        table = table.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured.append(table)
    return to_device(table, device)


def uploaded_once(original: Tensor, device: torch.device, make: Callable[[], T]) -> T:
    """What `make` puts on `device`. It is kept while `original`, which never changes, is alive and in use."""
    # A graph would go on reading a copy after it was forgotten, and what a capture uploads is not there until a replay.
    if device.type != "cuda" or not _is_real(original) or torch.cuda.is_current_stream_capturing():
        return make()
    stream = torch.cuda.current_stream(device)  # another would not wait for the copy
    with _lock:
        known: tuple[object, T] | None = _copies.pop(original, None)
        if known is None or known[0] != stream:
            with torch.inference_mode(False):  # a copy made during evaluation may be trained on later
                known = stream, make()
        _copies[original] = known
        if len(_copies) > KEPT:
            del _copies[next(iter(_copies.keys()))]
    return known[1]


def _is_real(tensor: Tensor) -> bool:
    """Whether nothing traces or transforms what is done to it."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return is_plain(tensor) and not torch._C._are_functorch_transforms_active()

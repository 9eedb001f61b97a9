"""Random masks as a hash, so that backward and every back end regenerate the same ones instead of storing them."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from .internals import is_compiling

_LOW_32 = 0xFFFFFFFF


class _Own(threading.local):
    generator: torch.Generator | None = None
    kept: dict[int, Tensor] | None = None


_own = _Own()


@contextlib.contextmanager
def keys_from(seed: int) -> Iterator[None]:
    """Draws this thread's keys from a private generator, leaving torch's alone. They must be on the CPU."""
    outer, _own.generator = _own.generator, torch.Generator().manual_seed(seed)
    try:
        yield
    finally:
        _own.generator = outer


@contextlib.contextmanager
def keys_kept(kept: dict[int, Tensor]) -> Iterator[None]:
    """Keeps this thread's keys in `kept`, by their rows. A later call with the same dict draws the same numbers."""
    outer, _own.kept = _own.kept, kept
    try:
        yield
    finally:
        _own.kept = outer


def draw_keys(rows: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Two integers below 2**24 per row, from torch's generator.

    A layer in training mode draws, for each layer and direction in turn, and only if the cell uses them: one row for
    parameters, a row per sequence, a row per step or node (in the caller's order), and a row per edge.
    """
    if not is_compiling() and _own.generator is not None:
        return torch.randint(1 << 24, (rows, 2), device=device, generator=_own.generator).to(dtype)
    if not is_compiling() and _own.kept is not None:
        if rows not in _own.kept:
            _own.kept[rows] = torch.randint(1 << 24, (rows, 2), device=device)
        return _own.kept[rows].to(dtype)
    return torch.randint(1 << 24, (rows, 2), device=device).to(dtype)


def uniform(keys: Tensor, salt: int, width: int) -> Tensor:
    """`[rows, width]` numbers in [0, 1). `salt` counts the cell's random operations; all arithmetic is modulo 2**32."""
    first, second = keys.to(torch.int64).unsqueeze(-1).unbind(-2)
    first = _mix(first + salt * 0x85EBCA6B)
    second = _mix(second ^ first)
    columns = torch.arange(width, device=keys.device)
    return (_mix((columns * 0x9E3779B1 + first) ^ second) >> 8).to(keys.dtype) * 2.0**-24


def _mix(bits: Tensor) -> Tensor:
    # The multipliers are those of Chris Wellons's `lowbias32`.
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) & _LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & _LOW_32
    return bits ^ (bits >> 16)


def random_like(keys: Tensor | None, salt: int, shape: list[int], device: torch.device) -> Tensor:
    """`uniform` in the shape of a value; a vector or a matrix of parameters is one row. Eval mode has no keys."""
    if keys is None:
        return torch.zeros(shape, device=device)
    one_row = type(keys.shape[0]) is int and keys.shape[0] == 1  # an exported batch is free to be 1
    return uniform(keys, salt, math.prod(shape if one_row else shape[1:])).view(shape)

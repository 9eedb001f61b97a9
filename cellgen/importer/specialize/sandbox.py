"""Where the slow import works: on the CPU, on stand-ins for the step's tensors, with random numbers of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from ...runtime.noise import keys_from
from ...runtime.precision import FLOAT_TYPES
from ..capture.isolation import is_fake, real_like
from ..lowering.casts import is_integer
from .precision import widest
from .weights import Path


class Sandbox:
    def __init__(self, dtypes: Collection[torch.dtype]) -> None:
        """For a step with these dtypes. The import computes in `dtype` wherever the step uses one of `lowered`."""
        self.dtype = widest(dtypes)
        self.lowered = {dtype for dtype in FLOAT_TYPES if dtype.itemsize < self.dtype.itemsize}
        # The floats that a cell may hold in more bits. It runs in float64 for the sake of large integers.
        self.narrow = self.lowered | ({torch.float32} if any(map(is_integer, dtypes)) else set())
        self.generator = torch.Generator().manual_seed(0)

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        """What the import computes in where the step uses `dtype`."""
        return self.dtype.to_complex() if dtype.is_complex else self.dtype if dtype in self.lowered else dtype

    def copy(self, tensor: Tensor) -> Tensor:
        dtype = self.widened(tensor.dtype)
        if tensor.is_meta or is_fake(tensor):  # only the check sees these numbers, since a call reads the real ones
            tensor = real_like(tensor, device=torch.device("cpu"))
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).resolve_conj()

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A copy with some noise, since zeros, or a mask that is all ones, would hide mistakes from the check.

        A frozen parameter counts as learned, since it may be unfrozen later.
        """
        copy, learned = self.copy(tensor), isinstance(tensor, nn.Parameter) or tensor.requires_grad
        if copy.is_complex():
            copy = torch.view_as_complex(self.stand_in(torch.view_as_real(copy)))
            return nn.Parameter(copy) if learned else copy
        if copy.dtype == torch.bool:
            return self._uniform(copy.shape, torch.float32) < 0.7
        if not copy.is_floating_point() or not copy.numel():
            return copy
        largest = float(copy.nan_to_num(0, 0, 0).abs().max())
        noise = self._uniform(copy.shape, copy.dtype)
        small = (0.1 if learned else 0.01) * min(largest or 1, 1)
        copy = torch.where(copy == 0, small * noise, copy * (1 - 0.01 * noise))
        return nn.Parameter(copy) if learned else copy

    def example(self, tensor: Tensor, kind: str) -> Tensor:
        """An argument for the step: "normal" or "positive" random numbers, or ones "near" those of `tensor`."""
        copy = self.copy(tensor)
        if copy.is_complex():
            return torch.view_as_complex(self.example(torch.view_as_real(copy), kind).detach()).requires_grad_()
        if copy.dtype == torch.bool and kind != "near":
            return self._uniform(copy.shape, torch.float32) < 0.5
        if not copy.is_floating_point():  # each call checks its own integers, and one import serves them all
            return copy.sign() + (copy - copy.sign()).fmod(1 << 12) if copy.dtype == torch.int64 else copy
        noise = torch.randn(copy.shape, dtype=copy.dtype, generator=self.generator)
        if kind == "near":
            noise = copy.nan_to_num(1, 1, 1) * (1 + 1e-3 * noise) + 1e-3 * noise.abs()
        return (noise.sigmoid() if kind == "positive" else noise).requires_grad_()

    def _uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.rand(tuple(shape), dtype=dtype, device="cpu", generator=self.generator)


@contextlib.contextmanager
def sandboxed() -> Iterator[None]:
    """Gradients on, autocast off, tensors on the CPU, and random keys that leave torch's generator alone."""
    with keys_from(0), torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def dotted(path: Path) -> str:
    return ".".join((*path[0], path[1]))

"""Hides a trace of a step from whatever is compiling, exporting or checkpointing the caller."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...runtime.internals import dispatch_mode_count, eagerly, is_any_autocast_on, is_compiling
from .. import internals
from ..internals import EXPORTING, RECORDING, require


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if not is_any_autocast_on() or device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


@contextlib.contextmanager
def isolated(is_real: bool = False) -> Iterator[None]:
    """Inside, a recording sees the step's own operations, and the caller's modes and hooks do not.

    Unless the step `is_real`, it also leaves inference mode, since an import takes gradients.
    """
    require(RECORDING)
    with contextlib.ExitStack() as stack:
        if is_compiling():
            _leave_export(stack)
        if dispatch_mode_count() or internals.is_exporter_listening():
            stack.enter_context(internals.dispatch_modes_popped())
        if torch.is_inference_mode_enabled() and not is_real:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if internals.top_saved_tensor_hooks(False) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        # The caller is the forward of an `autograd.Function`, which a recording would take for one of the step's.
        if not internals.is_forward_grad_enabled() and not torch.is_inference_mode_enabled():
            internals.set_forward_grad_enabled(True)
            stack.callback(internals.set_forward_grad_enabled, False)
        # TorchScript's fusers would hide operations, and so would autocast's cache of casts.
        stack.callback(internals.set_script_optimization, internals.set_script_optimization(False))
        if is_any_autocast_on():
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
        yield


def has_saving_hooks() -> bool:
    """Whether there are saved-tensor hooks. The plain loop asks too, also on a torch that cannot record."""
    return internals.top_saved_tensor_hooks is not None and internals.top_saved_tensor_hooks(False) is not None


def _leave_export(stack: contextlib.ExitStack) -> None:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    require(EXPORTING)
    stack.enter_context(eagerly())
    # The exporter counts module calls and keeps a stack of them, which a rehearsal that fails would leave unbalanced.
    mode = get_proxy_mode() if dispatch_mode_count() or internals.is_exporter_listening() else None
    for name in ("module_stack", "num_calls"):
        if mode is not None and (table := getattr(mode.tracer, name, None)) is not None:
            stack.callback(setattr, mode.tracer, name, table)
            setattr(mode.tracer, name, table.copy())
    while internals.function_mode_count():
        stack.callback(internals.push_function_mode, internals.pop_function_mode())


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def hint(size: Any) -> int:
    """The size that an exporter's example has. Unlike `int`, this does not fix it in the exported program."""
    return size if type(size) is int else int(size.node.hint)


def real_like(tensor: Tensor, shape: Any = None, device: torch.device | None = None) -> Tensor:
    """Values for a tensor without data, chosen so that few steps fail on them. An exporter must be `isolated`."""
    sizes, device = [hint(size) for size in (tensor.shape if shape is None else shape)], device or tensor.device
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.full(sizes, tensor.dtype == torch.bool, dtype=tensor.dtype, device=device)
    numbers = 0.1 + 0.1 * torch.rand(sizes, generator=torch.Generator().manual_seed(0), device="cpu")
    if len(sizes) > 1 and sizes[-1] == sizes[-2]:  # it may be a covariance
        numbers = 0.1 * (numbers + numbers.mT) / sizes[-1] + torch.eye(sizes[-1], device="cpu")
    return numbers.to(device, tensor.dtype)

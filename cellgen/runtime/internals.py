"""The private names of torch that layers rely on, and what to say when a release of torch has dropped one.

No other file of the runtime spells one. cellgen can be imported without them, and reports them when a layer is built.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from .errors import BackendError

F = TypeVar("F", bound=Callable[..., Any])

pytree = _pytree


class Names:
    """Dotted names below `torch`. Looking up all of them takes a few microseconds."""

    def __init__(self, *names: str) -> None:
        self.names, self._look_up = names, operator.attrgetter(*names)

    def bound(self, name: str) -> Any:
        """Adds `torch.<name>` and returns it, or None if it is gone."""
        self.names = (*self.names, name)
        self._look_up = operator.attrgetter(*self.names)
        try:
            return operator.attrgetter(name)(torch)
        except AttributeError:
            return None

    def problem(self) -> str | None:
        try:
            self._look_up(torch)
        except AttributeError:  # perhaps only a submodule that has yet to be imported
            for name in self.names:
                try:
                    pkgutil.resolve_name(f"torch.{name}")
                except (AttributeError, ImportError):
                    return _explained(f"torch.{name}")
        return None


RUNTIME = Names("autograd.forward_ad._current_level")

dispatch_mode_count = RUNTIME.bound("_C._len_torch_dispatch_stack")
dispatch_mode_at = RUNTIME.bound("_C._get_dispatch_stack_at")
is_jit_tracing = RUNTIME.bound("_C._is_tracing")
is_any_autocast_on = RUNTIME.bound("_C._is_any_autocast_enabled")
is_under_functorch = RUNTIME.bound("_C._are_functorch_transforms_active")
running_backward = RUNTIME.bound("_C._current_graph_task_id")  # -1 if there is none
below_autograd = RUNTIME.bound("_C._AutoDispatchBelowAutograd")
_excluding_key, _key_named = RUNTIME.bound("_C._SetExcludeDispatchKeyGuard"), RUNTIME.bound("_C._dispatch_key_parse")
has_storage = RUNTIME.bound("_C._has_storage")
is_zero_tensor = RUNTIME.bound("Tensor._is_zerotensor")
assert_on_device = RUNTIME.bound("_assert_async")  # the host does not wait for the answer, and a graph keeps it
assume = RUNTIME.bound("_check")  # tells a compiler of a condition on sizes that it cannot prove
add_to_each = RUNTIME.bound("_foreach_add_")


def check_torch() -> None:
    if (problem := RUNTIME.problem()) is not None:
        raise BackendError(problem)


@contextlib.contextmanager
def private_imports() -> Iterator[None]:
    """Around imports that take private names from torch."""
    try:
        yield
    except ImportError as cause:
        if (cause.name or "").partition(".")[0] != "torch":
            raise
        raise BackendError(_explained(f"a part of {cause.name}")) from cause


def _explained(what: str) -> str:
    try:
        own = f"cellgen {importlib.metadata.version('cellgen-rnn')}"
    except importlib.metadata.PackageNotFoundError:  # a compiled package runs without it
        own = "this code from cellgen"
    return f"{own} needs {what}, which torch {torch.__version__} does not have. Upgrade cellgen, or use an older torch"


def is_static(size: int) -> bool:
    """Whether a size is a plain number. To Dynamo a symbol is an `int` too."""
    if not is_compiling():
        return type(size) is int
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def constant_for_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo into every process."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


class _Thread(threading.local):
    is_eager = False


_thread = _Thread()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Meanwhile this thread's layers run on real tensors, although torch is compiling or exporting."""
    before, _thread.is_eager = _thread.is_eager, True
    try:
        yield
    finally:
        _thread.is_eager = before


def is_compiling() -> bool:
    """Use this in place of `torch.compiler.is_compiling`, whose flag all threads share."""
    return torch.compiler.is_compiling() and (torch.compiler.is_dynamo_compiling() or not _thread.is_eager)


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode sees each operation. Neither can see what a kernel does to memory."""
    return is_compiling() or dispatch_mode_count() > 0


def is_plain_eager() -> bool:
    """Whether nothing is tracing, transforming or casting the call."""
    return not (is_traced() or is_jit_tracing() or is_any_autocast_on() or is_under_functorch() or has_dual_numbers())


def has_dual_numbers() -> bool:
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def transforms_allowed() -> Iterator[None]:
    """A dispatch mode that passes an operator on leaves `torch.func` switched off."""
    with contextlib.ExitStack() as stack:
        for name in ("FuncTorchDynamicLayerFrontMode", "FuncTorchGradWrapper", "FuncTorchDynamicLayerBackMode"):
            stack.enter_context(_excluding_key(_key_named(name), False))
        yield


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def scan_operator() -> Any:
    """The public `scan` would send its body through Dynamo, to find what it closes over."""
    with private_imports():
        from torch._higher_order_ops.scan import scan_op
    return scan_op


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A test of whether other tensors have the types, shapes, strides, dtypes, devices, dispatch keys and
    `requires_grad` of these, in one C++ call. It fails if a tensor comes twice. None if torch has no such test."""
    guards = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)
    return guards and guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# A module's own tables. Its `getattr` takes ten times as long as they do, and its hooks have no public reader.


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def run_pre_hooks(module: nn.Module) -> None:
    """As a call with no arguments would."""
    for key, hook in module._forward_pre_hooks.items():
        hook(module, (), *([{}] if key in module._forward_pre_hooks_with_kwargs else []))

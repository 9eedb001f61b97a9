"""The private names of torch that layers rely on, and what to say when a release of torch has dropped one."""

from __future__ import annotations

import contextlib
import importlib.metadata
import operator
import pkgutil
from collections.abc import Iterator

import torch

from .errors import BackendError


class Names:
    """Dotted names below `torch`. Looking up all of them takes a few microseconds."""

    def __init__(self, *names: str) -> None:
        self.names, self._look_up = names, operator.attrgetter(*names)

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


RUNTIME = Names(
    *("_C._len_torch_dispatch_stack", "_C._get_dispatch_stack_at", "_C._is_tracing", "_C._is_any_autocast_enabled"),
    *("_C._are_functorch_transforms_active", "_C._AutoDispatchBelowAutograd", "_C._has_storage"),
    *("_C._current_graph_task_id", "_C._SetExcludeDispatchKeyGuard", "_C._dispatch_key_parse"),
    *("_check", "_assert_async", "_foreach_add_", "autograd.forward_ad._current_level", "Tensor._is_zerotensor"),
)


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

"""Chooses and loads the back end for a call."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import sys
import traceback
import warnings
from typing import Any

import torch

from ..errors import BackendError
from ..imports import whole_imports
from ..internals import constant_for_dynamo
from ..signature import SizedCell, cell_of_key
from ..triton.trials.verified import Verified
from . import replay
from .job import Backend

BACKENDS = ("auto", "triton", "cpu", "torch")
_GENERATED_MODULES = {"cpu": "c_kernels", "triton": "triton_kernels"}
SCHEDULES = ("auto", "step", "persistent")
TRITON_OR_TORCH = "triton or torch"  # what "auto" chooses on a GPU, where only running the kernels shows that they work

_log = logging.getLogger("cellgen")
_warned: set[str] = set()


@constant_for_dynamo
def choose(key: str, backend: str, schedule: str, device_type: str, dtype: torch.dtype) -> str:
    """The name of the back end that will run the cell with this key. `kernels_of` then has any kernels."""
    if backend == "auto":
        backend = os.environ.get("CELLGEN_BACKEND") or backend
    cell, request = cell_of_key(key), (backend, schedule, device_type, dtype)
    if request not in cell.choices:
        with whole_imports():
            cell.choices[request] = _choose_anew(cell, *request)
    return cell.choices[request]


@constant_for_dynamo
def preferred(backend: str, device_type: str) -> str:
    """The back end that `choose` tries first."""
    if backend == "auto":
        backend = os.environ.get("CELLGEN_BACKEND") or backend
    return backend if backend != "auto" else {"cpu": "cpu", "cuda": "triton"}.get(device_type, "torch")


def _choose_anew(cell: SizedCell, backend: str, schedule: str, device_type: str, dtype: torch.dtype) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"CELLGEN_BACKEND must be one of {BACKENDS}, not {backend!r}")
    name = backend if backend != "auto" else "cpu" if device_type == "cpu" else "triton"
    if schedule != "auto" and name != "triton":
        raise BackendError(f"schedule={schedule!r} is the Triton back end's, but this call would run on {name!r}")
    named = backend != "auto" or schedule != "auto"
    try:
        _load(cell, name, device_type, dtype)
    except BackendError as cause:
        if named:
            raise
        _warn(cause)
        name = "torch"
    _log.info("%s%s on %s in %s: back end %r", cell.compiled.name, cell.dims, device_type, dtype, name)
    if name == "triton" and not named:
        kernels_of(cell, name := TRITON_OR_TORCH, dtype)
    return name


def _fall_back(cell: SizedCell, dtype: torch.dtype, cause: BackendError) -> None:
    """Later calls go straight to the torch back end."""
    for request, name in list(cell.choices.items()):
        if name == TRITON_OR_TORCH and request[-1] == dtype:
            cell.choices[request] = "torch"
    cell.plans = ()
    _warn(cause)


def _warn(cause: BackendError) -> None:
    if str(cause) not in _warned:
        _warned.add(str(cause))
        message = f"cellgen is using its slow torch back end, because {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=_users_level())


def _users_level() -> int:
    """The `stacklevel` at which the caller's warning blames the line that called the layer."""
    libraries = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), torch.__file__))
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((level for level, file in enumerate(files, 1) if not file.startswith(libraries)), 1)


def _load(cell: SizedCell, name: str, device_type: str, dtype: torch.dtype) -> None:
    if name == "torch":
        return
    if device_type not in (("cpu",) if name == "cpu" else ("cpu", "cuda")):
        advice = ". The CPU is faster: move the layer and its inputs there" * (device_type == "mps")
        raise BackendError(f"the {name} back end cannot run on {device_type} tensors{advice}")
    if name == "triton" and importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed. On Linux, `pip install triton` provides it")
    kernels_of(cell, name, dtype)


def kernels_of(cell: SizedCell, name: str, dtype: torch.dtype) -> Backend:
    """The kernels of the back end that `choose` gave, loaded again if `SizedCell.at` has made the cell anew."""
    if name not in cell.backends:
        cell.backends.setdefault(name, _new_kernels(cell, name, dtype))  # another thread may have been first
    if name == "cpu":
        cell.backends[name].build(dtype)
    loaded: Backend = cell.backends[name]
    return loaded


def _new_kernels(cell: SizedCell, name: str, dtype: torch.dtype) -> Backend:
    if name == TRITON_OR_TORCH:
        named: Any = kernels_of(cell, "triton", dtype)
        return Verified(named.inner, functools.partial(_fall_back, cell))
    kernels: Backend = cell.compiled.module(_GENERATED_MODULES[name]).backend(cell)
    if name != "triton":
        return kernels
    return Verified(replay.Replay(cell, kernels, replay.gpu_blocks) if replay.is_worthwhile(cell) else kernels)

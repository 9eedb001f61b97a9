"""What `torch.cuda` says of the simulated device, and what passes between it and the host."""

import contextlib
import ctypes
import traceback
import types
import warnings
from typing import NamedTuple

import torch

NAME = "simulated GPU"
_state = types.SimpleNamespace(on_wait="default", capturing=False, logs=[])


class Event(NamedTuple):
    operation: str
    waits: bool
    uploads: bool
    line: str  # the innermost outside torch


@contextlib.contextmanager
def events():
    """Lists each wait for the device and each upload, of any thread."""
    _state.logs.append([])
    try:
        yield _state.logs[-1]
    finally:
        _state.logs.pop()


@contextlib.contextmanager
def capturing():
    """As in a graph capture, torch says that there is one and a wait is an error. Unlike there, the work is done."""
    _state.capturing = True
    try:
        yield
    finally:
        _state.capturing = False


def _hear(operation, waits, uploads):
    """Whether it is an error."""
    for log in _state.logs:
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_LIBRARIES)]
        line = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "autograd"
        log.append(Event(operation.decode(), waits, uploads, line))
    if waits and _state.on_wait == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    return waits and (_state.capturing or _state.on_wait == "error")


_LIBRARIES = (*torch.__path__, __file__)
_listener = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_bool, ctypes.c_bool)(_hear)


def _synchronize(device=None):
    if _hear(b"synchronize", True, False):
        raise RuntimeError("called a synchronizing CUDA operation")


def _storage_to(storage, *, device, non_blocking=False, copy=False):
    """`UntypedStorage`'s own constructor knows no CUDA in this build, and copying and unpickling need it."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device, non_blocking=non_blocking, copy=copy).untyped_storage()


def install():
    torch.UntypedStorage.to = _storage_to
    torch.UntypedStorage.clone = lambda storage: _storage_to(storage, device=storage.device, copy=True)
    generator = torch.Generator()
    torch.ops.simulated_gpu.start(torch.default_generator, generator, ctypes.cast(_listener, ctypes.c_void_p).value)
    properties = types.SimpleNamespace(name=NAME, major=9, minor=0, multi_processor_count=4)
    vars(torch.cuda).update(
        _initialized=True,
        default_generators=(generator,),
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        current_stream=lambda device=None: 0,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        get_device_properties=lambda device=None: properties,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: _state.capturing,
        set_sync_debug_mode=lambda mode: setattr(_state, "on_wait", mode),
        synchronize=_synchronize,
    )
    vars(torch.cuda.random).update(device_count=torch.cuda.device_count, current_device=torch.cuda.current_device)

"""A CUDA device for a CPU build of torch, whose memory is the host's and whose Triton kernels are interpreted.

Torch's own CUDA branches, CUDA autocast and autograd's device thread all run, and mixing devices is an error. It has
no cuDNN, streams or graphs. It lasts as long as the process, and must start before torch is imported.

| File | Holds |
|---|---|
| `device.cpp` | the allocator, the device guard, and running each operator's CPU kernel |
| `library.py` | building and loading that |
| `cuda.py` | `torch.cuda`, and the count of waits and uploads |
| `operators.py` | the operators that only CUDA has |
| `machine.py` | cellgen's `Gpu`, over the interpreter |
| `plugin.py`, `__main__.py` | starting it for pytest, and for a script |
"""

import sys

from .library import Unsupported, load

__all__ = ["Unsupported", "is_running", "start"]


def start():
    """Raises `Unsupported`, with the reason, where there can be no such device."""
    if is_running():
        return
    load()
    from . import cuda, machine, operators

    operators.register()
    cuda.install()
    machine.install()


def is_running():
    return f"{__name__}.machine" in sys.modules

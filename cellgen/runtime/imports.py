"""Keeps Ctrl-C from leaving a lazily imported package half loaded.

Python forgets a package whose import fails, but not its submodules. The next import then finds those in place, does not
bind them, and fails for the rest of the process. Some packages, such as torch's, cannot be loaded twice at all.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_RETRY_SECONDS = 0.05


@contextlib.contextmanager
def whole_imports() -> Iterator[None]:
    """Ctrl-C waits for the end of any import that starts inside. What another exception cuts short is forgotten."""
    before = set(sys.modules)
    try:
        with _interrupts_between_imports():
            yield
    except BaseException:
        for name in set(sys.modules) - before:
            packages = itertools.accumulate(name.split("."), "{}.{}".format)
            if not all(package in sys.modules for package in packages):
                sys.modules.pop(name, None)
        raise


@contextlib.contextmanager
def _interrupts_between_imports() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    outside = _imports_under_way(sys._getframe())
    retries: list[threading.Timer] = []  # one while an interrupt is waiting

    def cancel() -> None:
        while retries:
            retries.pop().cancel()

    def handler(number: int, frame: FrameType | None) -> None:
        cancel()
        if _imports_under_way(frame) > outside:
            retries.append(timer := threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
            timer.start()
        else:
            previous(number, frame)

    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handler:  # else the user's step has set its own
            signal.signal(signal.SIGINT, previous)
        if retries:
            cancel()
            previous(signal.SIGINT, None)


def _imports_under_way(frame: FrameType | None) -> int:
    return sum(one.f_code.co_name == "_find_and_load" for one, _ in traceback.walk_stack(frame))

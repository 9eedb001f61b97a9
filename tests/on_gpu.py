"""For the tests marked `gpu`, which run on a card or on the simulated device."""

import contextlib
import warnings
from typing import NamedTuple

import pytest
import simulated_gpu
import torch
from torch.profiler import ProfilerActivity, profile


def sized(full, tiny):
    """The simulated device interprets kernels, at some milliseconds for each step."""
    return tiny if simulated_gpu.is_running() else full


def on_a_card(*values):
    """Parameters of a test that the simulated device leaves out."""
    return pytest.param(*values, marks=pytest.mark.card)


class Traffic(NamedTuple):
    """Each entry says where one happened, as far as that is known. An upload that blocks is in both."""

    waits: list
    uploads: list


@contextlib.contextmanager
def traffic():
    """The host's waits for the device, and its copies to it. The lists are filled when the block ends."""
    found = Traffic([], [])
    if simulated_gpu.is_running():
        with simulated_gpu.cuda.events() as events:
            yield found
        found.waits.extend(event.line for event in events if event.waits)
        found.uploads.extend(event.line for event in events if event.uploads)
        return
    with profile(activities=[ProfilerActivity.CUDA]) as recording, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found.waits.extend(f"{one.filename}:{one.lineno}" for one in heard if "called a synchronizing" in str(one.message))
    found.uploads.extend(event.name for event in recording.events() if "Memcpy HtoD" in event.name)

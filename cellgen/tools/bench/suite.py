"""One workload from end to end: build the contenders, check them, time them."""

from __future__ import annotations

import os
import platform
import re
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .contenders import CHECKED_STEPS, OURS, Mismatch, check, contenders_for
from .fresh import run_fresh
from .timing import Timing, interleave
from .workload import Task, Workload


@dataclass
class Result:
    """What was not asked for, or could not be measured, is None."""

    forward: Timing | None = None
    training: Timing | None = None  # forward and backward
    peak_mib: float | None = None
    first_call_s: float | None = None  # with empty caches
    warm_first_call_s: float | None = None
    problem: str | None = None
    schedule: str | None = None  # the layer's, in training

    def as_json(self) -> dict[str, Any]:
        return {name: value._asdict() if isinstance(value, Timing) else value for name, value in vars(self).items()}


def checked_tasks(
    workload: Workload, layer: Any, rivals: Collection[str] | None, say: Callable[[str], object] = lambda _: None
) -> tuple[dict[str, Task], dict[str, str]]:
    """The layer and `rivals` (None for all) on one batch; and why each rival that cannot run here cannot."""
    makers = contenders_for(workload, layer)
    if unknown := set(rivals or ()) - set(makers):
        raise ValueError(f"{min(unknown)!r} is not a rival for this work. Choose from {', '.join(list(makers)[1:])}")
    short, whole = workload.shortened(CHECKED_STEPS).batch_for(layer), workload.batch_for(layer)
    ours = makers.pop(OURS)()
    say(f"building {OURS}")
    ours.bind(short).training()()  # a failure here must not pass for a rival's
    tasks, problems = {OURS: ours.bind(whole)}, {}
    for name, make in makers.items():
        if rivals is None or name in rivals:
            say(f"building and checking {name}")
            try:
                rival = make()
                check(name, rival, ours, short)
                tasks[name] = rival.bind(whole)
            except Mismatch:
                raise
            except Exception as cause:  # such as TorchScript without some operation, or no C++ compiler
                problems[name] = f"{type(cause).__name__}: {(str(cause).strip() or '?').splitlines()[0]}"
    return tasks, problems


def benchmark(
    workload: Workload,
    rivals: Collection[str] | None = None,
    *,
    seconds: float = 2.0,
    fresh: bool = True,
    say: Callable[[str], object] = lambda _: None,
) -> dict[str, Result]:
    """With `reset_state`, each contender also runs in a process of its own, for its first call and its peak memory."""
    layer = workload.layer()
    tasks, problems = checked_tasks(workload, layer, rivals, say)
    say("timing forward")
    forward = interleave({name: task.inference() for name, task in tasks.items()}, workload.device, seconds)
    say("timing forward and backward")
    training = interleave({name: task.training() for name, task in tasks.items()}, workload.device, seconds)
    results = {name: Result(forward[name], training[name]) for name in tasks}
    results[OURS].schedule = schedules_of(layer) or None
    for name, result in results.items() if fresh else ():
        say(f"first call and memory of {name}")
        with tempfile.TemporaryDirectory() as caches:
            try:
                result.first_call_s, result.peak_mib = run_fresh(workload, name, Path(caches))
                if name == OURS:
                    result.warm_first_call_s = run_fresh(workload, name, Path(caches)).first_call_s
            except RuntimeError as cause:
                result.problem = str(cause)
    return results | {name: Result(problem=problem) for name, problem in problems.items()}


def schedules_of(layer: Any) -> str:
    """How the latest calls of the layer's cells ran."""
    on_triton = layer.backend == "triton" or (layer.backend == "auto" and any(p.is_cuda for p in layer.parameters()))
    cells = [part for cell in layer._sized for part in (cell, *cell.parts.values())]
    used = (cell.backends["triton"] for cell in cells if on_triton and "triton" in cell.backends)
    passes = dict.fromkeys(f"{name}: {schedule}" for kernels in used for name, schedule in kernels.ran.items())
    return "; ".join(passes)


def machine(device: str) -> dict[str, Any]:
    """What a figure must be quoted with."""
    if device != "cpu":
        hardware = torch.cuda.get_device_name(device)
    else:
        text = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
        hardware = [*re.findall(r"model name\s*:\s*(.+)", text), platform.processor() or platform.machine()][0]
    return {
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }

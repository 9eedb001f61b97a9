"""Runs one of three commands on a GPU, each in under eight minutes: its tests, the headline specs, or the other loops.

It works in a bare checkout with no network: it needs torch, triton, numpy, jinja2, sympy and networkx, and for the
tests pytest and pytest-xdist. Each stage has processes and a time limit of its own, and figures are saved as they
arrive. A stage that fails or runs out of time makes the exit status 1.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import Report

ROOT = Path(__file__).resolve().parent.parent

# The seconds that are set aside for each stage. It also gets what the stages before it have left over.
# Those named `group:dtype` are in gpu_groups.py.
COMMANDS = {
    "tests": {"gpu-tests": 380, "sanitizer": 80},
    "headline": {
        "lstm:bfloat16": 110,  # before the others are compiled, so that a first figure arrives early
        "compile": 100,
        "ln_lstm:bfloat16": 45,
        "compiled:bfloat16": 55,
        "trees:float32": 35,
        "trees:bfloat16": 30,
        "ln_lstm:float32": 40,
        "compiled:float32": 45,
    },
    "loops": {
        "compile": 150,
        "delta_rule:bfloat16": 60,
        "first_order:float32": 40,
        "axes:bfloat16": 55,
        "attention:bfloat16": 65,
        "narrow:float32": 45,
        "ragged:bfloat16": 45,
    },
}
SECONDS = 460  # for one command. With its start and a stage's grace, that is under 8 minutes
ON_REQUEST = (
    "agreement:float32",
    "ln_lstm:tf32",
    "trees:tf32",
    "ragged:tf32",
    "compiled:tf32",
    "axes:float32",
    "attention:float32",
    "warp_scan:float32",
    "chunks:bfloat16",
    "time_as_rows:float32",
    "mamba:float32",
    "more-tests",
)
# Each group's parts that can be compiled side by side.
PARTS = {"ln_lstm": 4, "compiled": 4, "trees": 2, "ragged": 2, "axes": 2, "attention": 3, "narrow": 2}
_MOST_WORKERS = 16  # each has a CUDA context
_SELECTIONS = {"gpu-tests": ["-m", "gpu and not large"], "more-tests": ["-m", "not gpu and not large", "-k", "triton"]}
_LEAST_SECONDS = 10
_GRACE_SECONDS = 8  # for a stage that is interrupted to print where it was

# A shell's background job ignores this signal, and its stages would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def assemble(folder: Path) -> None:
    """Lays the checkout out as an install would."""
    for part in ("cellgen", "specs", "templates"):
        target = folder / "cellgen" / ("" if part == "cellgen" else part)
        shutil.copytree(ROOT / part, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def run(command: Sequence[str], environment: Mapping[str, str], deadline: float, quiet: bool = False) -> int | None:
    """The exit status, or None if the time ran out."""
    if time.monotonic() >= deadline:
        return None
    output = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, start_new_session=True) as process:
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then reports the failures so far, and a script its traceback
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which would disturb later timings


class Stages:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        assemble(scratch)
        search_path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
        # A cache of its own, so that every run tunes afresh. Triton's is the user's, and is shared by all stages.
        own = {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "CELLGEN_CACHE_DIR": str(scratch / "cache")}
        self._environment = os.environ | own
        self._cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        self._side_by_side = self._environment | {"OMP_NUM_THREADS": "1"}

    def obstacle(self, stage: str) -> str | None:
        if stage in _SELECTIONS and not all(map(importlib.util.find_spec, ("pytest", "xdist"))):
            return "pytest and pytest-xdist are not installed"
        if stage == "sanitizer" and (self._options.tiny or shutil.which("compute-sanitizer") is None):
            return "it needs a GPU, and compute-sanitizer on PATH"
        return None

    def run(self, stage: str, deadline: float) -> int | None:
        if ":" in stage:
            return run(self._group(stage, self._options.json), self._environment, deadline)
        print(f"\n== {stage}", flush=True)
        if stage == "compile":
            return self._compile(deadline)
        if stage == "sanitizer":
            # Without torch's caching allocator, each tensor's own bounds are checked.
            environment = self._environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            command = self._group("sanitized:float32", self._options.json)
            return run(["compute-sanitizer", "--error-exitcode=1", *command], environment, deadline)
        pytest = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        spread = [
            "-n",
            str(self._cores),
            "--maxschedchunk=1",
            "--max-worker-restart=99",
            "-o",
            "faulthandler_timeout=120",
        ]
        device = ["-p", "simulated_gpu.plugin"] * self._options.simulated
        return run([*pytest, *device, *spread, *_SELECTIONS[stage]], self._side_by_side, deadline)

    def _compile(self, deadline: float) -> int | None:
        """Runs the later benchmarks side by side, to fill the compilers' caches. What they tune is thrown away."""

        def warm(stage: str, part: int) -> int | None:
            own = self._scratch / f"{stage}-{part}".replace(":", "-")
            Report(own / "unused.json").save()
            command = [*self._group(stage, own / "unused.json"), "--warm", str(part)]
            environment = self._side_by_side | {"CELLGEN_CACHE_DIR": str(own), "FLA_CACHE_RESULTS": "0"}
            return run(command, environment, deadline, quiet=True)

        stages = self._options.stages
        groups = [stage for stage in stages[stages.index("compile") :] if ":" in stage]
        tasks = [(stage, part) for stage in groups for part in range(PARTS.get(stage.split(":")[0], 1))]
        with ThreadPoolExecutor(self._cores) as pool:
            statuses = list(pool.map(lambda task: warm(*task), tasks))
        return None if None in statuses else max([0, *(abs(status or 0) for status in statuses)])

    def _group(self, stage: str, report: Path) -> list[str]:
        options = self._options
        flags = ["--tiny"] * options.tiny + ["--simulated"] * options.simulated
        flags += ["--treebank", str(options.treebank.resolve())] if options.treebank else []
        python = [sys.executable, *[str(ROOT / "tests" / "simulated_gpu")] * options.simulated]
        return [*python, str(ROOT / "benchmarks" / "gpu_groups.py"), stage, str(report.resolve()), *flags]


def run_stage(stages: Stages, stage: str, seconds: float, path: Path) -> bool:
    """Whether it went well. What an earlier run of it saved is replaced."""
    report = Report(path, resume=True)
    report.forget(stage)
    earlier, obstacle, start = len(report.failures), stages.obstacle(stage), time.monotonic()
    status = stages.run(stage, start + seconds) if obstacle is None and seconds >= _LEAST_SECONDS else None
    report = Report(path, resume=True)
    report.group = stage
    # Whatever has not been compiled beforehand is compiled, or fails, in its own stage.
    complain = report.note if stage == "compile" or (stage == "sanitizer" and obstacle) else report.fail
    if obstacle:
        complain(f"did not run: {obstacle}")
    elif status is None:
        cause = "there was no time left" if seconds < _LEAST_SECONDS else f"stopped unfinished after {seconds:.0f} s"
        complain(cause + f". Run it alone: benchmarks/gpu.py {stage}" * (stage != "compile"))
    elif status:
        complain(f"exit status {status}")
    elif ":" not in stage:
        report.note(f"passed in {time.monotonic() - start:.0f} s")
    return len(report.failures) == earlier


def about(options: argparse.Namespace) -> dict[str, object] | None:
    """What the figures must be quoted with, or None if there is no GPU."""
    if options.tiny:
        return {"hardware": "simulated GPU" if options.simulated else "CPU", "tiny": True}
    import torch
    import triton

    if not torch.cuda.is_available():
        return None
    versions = {"torch": str(torch.__version__), "triton": triton.__version__, "cudnn": torch.backends.cudnn.version()}
    return {"hardware": torch.cuda.get_device_name(), **versions}


def results_of(card: str) -> Path:
    return ROOT / "benchmarks" / "results" / f"{re.sub('[^a-z0-9]+', '-', card.lower()).strip('-')}.json"


def main(arguments: Sequence[str] | None = None) -> int:
    known = list(dict.fromkeys([*(stage for stages in COMMANDS.values() for stage in stages), *ON_REQUEST]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="+", metavar="WHAT", help=f"one of {', '.join(COMMANDS)}; or any of {', '.join(known)}"
    )
    parser.add_argument("--minutes", type=float, default=SECONDS / 60, help="for everything (default: %(default).1f)")
    parser.add_argument("--json", type=Path, help="default: benchmarks/results/<card>.json")
    parser.add_argument("--treebank", type=Path, help="a CoNLL-U file; reading it needs the conllu package")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes on the CPU, to try the script")
    parser.add_argument("--simulated", action="store_true", help="likewise, on the tests' simulated device")
    options = parser.parse_args(arguments)
    options.tiny |= options.simulated
    deadline = time.monotonic() + 60 * options.minutes
    reserved = COMMANDS.get(" ".join(options.stages)) or dict.fromkeys(options.stages, 0)
    if unknown := set(reserved) - set(known):
        parser.error(f"there is no stage {min(unknown)!r}. Give one of {', '.join(COMMANDS)}, or {', '.join(known)}")
    if options.treebank and not options.treebank.is_file():
        parser.error(f"there is no file {options.treebank}")
    if (setting := about(options)) is None:
        parser.error("torch sees no GPU. --tiny and --simulated try this script without one")
    options.stages = list(reserved)
    options.json = options.json or (ROOT / "out" / "gpu.json" if options.tiny else results_of(str(setting["hardware"])))

    # The commands share a file, as long as their figures can be quoted together.
    report = Report(options.json, resume=options.json.exists())
    (report if report.about == setting else Report(options.json)).describe(setting)
    went_well, later = [], sum(reserved.values())
    with tempfile.TemporaryDirectory() as folder:
        stages = Stages(options, Path(folder))
        for stage, own in reserved.items():
            later -= own
            seconds = deadline - time.monotonic() - later * 60 * options.minutes / SECONDS
            went_well.append(run_stage(stages, stage, seconds, options.json))
    Report(options.json, resume=True).summarise()
    return int(not all(went_well))


if __name__ == "__main__":
    sys.exit(main())

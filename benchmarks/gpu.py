"""Runs the GPU tests and then the headline benchmarks, most important first, in under eight minutes.

It works in a bare checkout with no network: it needs torch, triton, numpy, jinja2, sympy and networkx, and pytest for
the tests. Each stage has a process and a time limit of its own, and figures are saved as they arrive.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from figures import Report

ROOT = Path(__file__).resolve().parent.parent

# Each stage's most seconds. Those named `group:dtype` are in gpu_groups.py.
STAGES = {
    "agreement:float32": 60,
    "tests": 100,
    "ln_lstm:bfloat16": 100,
    "lstm:bfloat16": 40,
    "trees:tf32": 80,
    "ragged:bfloat16": 40,
    "ln_lstm:tf32": 100,
    "compiled:bfloat16": 120,
    "sanitizer": 60,
    "ragged:tf32": 40,
    "compiled:tf32": 120,
    "trees:bfloat16": 80,
    "more-tests": 600,
}
_SELECTIONS = {"tests": ["-m", "gpu"], "more-tests": ["-m", "not gpu", "-k", "triton"]}
_LEAST_SECONDS = 10


def assemble(folder: Path) -> None:
    """Lays the checkout out as an install would."""
    for part in ("cellgen", "specs", "templates"):
        target = folder / "cellgen" / ("" if part == "cellgen" else part)
        shutil.copytree(ROOT / part, target, ignore=shutil.ignore_patterns("__pycache__"))


def command_for(stage: str, options: argparse.Namespace) -> list[str] | str:
    """The stage's command, or why it cannot run."""
    if stage in _SELECTIONS:
        if importlib.util.find_spec("pytest") is None:
            return "pytest is not installed"
        return [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *_SELECTIONS[stage]]
    prefix = []
    if stage == "sanitizer":
        if options.tiny or shutil.which("compute-sanitizer") is None:
            return "it needs a GPU, and compute-sanitizer on PATH"
        # Without torch's caching allocator, each tensor's own bounds are checked.
        prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
        stage = "sanitized:float32"
    flags = ["--tiny"] * options.tiny + (["--treebank", str(options.treebank.resolve())] if options.treebank else [])
    script = [sys.executable, str(ROOT / "benchmarks" / "gpu_groups.py")]
    return [*prefix, *script, stage, str(options.json.resolve()), *flags]


def run_stage(stage: str, options: argparse.Namespace, seconds: float, search_path: str) -> None:
    command = command_for(stage, options) if seconds >= _LEAST_SECONDS else "there was no time left"
    status = None
    if isinstance(command, list):
        if stage in _SELECTIONS:
            print(f"\n== {stage}", flush=True)
        try:
            environment = os.environ | {"PYTHONPATH": search_path}
            status = subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            print()
    report = Report(options.json, resume=True)
    report.group = stage
    if isinstance(command, str):
        report.note(f"did not run: {command}")
    elif status is None:
        report.note(f"stopped unfinished after {seconds:.0f} s. Run it alone: benchmarks/gpu.py {stage}")
    elif status:
        report.fail(f"exit status {status}")
    elif ":" not in stage:
        report.note("passed")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"only these, in all the time: {', '.join(STAGES)}")
    parser.add_argument("--minutes", type=float, default=7.8, help="the time for everything (default: %(default)s)")
    parser.add_argument("--json", type=Path, default=Path("out/gpu.json"), help="default: %(default)s")
    parser.add_argument("--treebank", type=Path, help="a CoNLL-U file; reading it needs the conllu package")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes on the CPU, to try the script")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}. Choose from {', '.join(STAGES)}")
    if options.treebank and not options.treebank.is_file():
        parser.error(f"there is no file {options.treebank}")
    deadline = time.monotonic() + 60 * options.minutes
    if not options.tiny:
        import torch

        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} sees no GPU. --tiny tries this script on the CPU")

    Report(options.json).save()
    with tempfile.TemporaryDirectory() as folder:
        assemble(Path(folder))
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        for stage in options.stages or STAGES:
            left = deadline - time.monotonic()
            run_stage(stage, options, left if options.stages else min(left, STAGES[stage]), search_path)
    report = Report(options.json, resume=True)
    report.summarise()
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())

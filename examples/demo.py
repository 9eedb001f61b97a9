"""Compiles the LayerNorm LSTM and the TreeLSTM, trains each briefly, and prints its speed beside plain PyTorch."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import char_model
import torch
import tree_relations
from training import positive

from cellgen.tools.bench import Workload, interleave, shipped
from cellgen.tools.bench.contenders import RIVALS
from cellgen.tools.bench.suite import checked_tasks, machine
from cellgen.tools.cli.compile import compile_spec

SPECS = Path(__file__).resolve().parent.parent / "specs"


def race(title: str, workload: Workload, rivals: Sequence[str], seconds: float) -> None:
    tasks, problems = checked_tasks(workload, workload.layer(), rivals)
    timings = interleave({name: task.training() for name, task in tasks.items()}, workload.device, seconds)
    print(f"forward and backward, {title}:")
    for name, timing in timings.items():
        ratio = f"{timing.best_ms / timings['cellgen'].best_ms:6.1f} times cellgen's" * (name != "cellgen")
        print(f"  {RIVALS.get(name, name):<38}{timing.best_ms:9.1f} ms {ratio}".rstrip())
    for name, problem in problems.items():
        print(f"  {RIVALS[name]} could not run: {problem}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out"), help="where the packages go (default: out)")
    parser.add_argument("--steps", type=positive, default=150, help="updates of each model's weights")
    parser.add_argument("--tiny", action="store_true", help="shrink every size, to try the script")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps, batch, hidden, trees, width, seconds = (4, 2, 8, 2, 8, 0) if options.tiny else (200, 16, 128, 50, 300, 2)
    training = ["--steps", str(options.steps), "--hidden", str(hidden)]
    print("On {hardware}, with {threads} threads and torch {torch}".format(**machine(device)))

    print("\n== LayerNorm LSTM: predicting the next character of Python's language reference")
    compile_spec(str(SPECS / "ln_lstm.py"), options.output)
    char_model.main(training + ["--limit", "40"] * options.tiny)
    workload = Workload(shipped("ln_lstm"), steps, batch, hidden, device=device)
    race(f"T={steps}, B={batch}, H={hidden}", workload, ["eager", "lstm"], seconds)

    print("\n== TreeLSTM: labelling the edges of syntax trees from Python's standard library")
    compile_spec(str(SPECS / "tree_lstm.py"), options.output)
    tree_relations.main([*training, "--limit", str(30 * trees)])
    workload = Workload(shipped("tree_lstm"), batch=trees, hidden_size=width, device=device)
    race(f"{trees} trees, {width} wide", workload, ["recursion", "levels"], seconds)


if __name__ == "__main__":
    main()

"""The measurements that gpu.py runs, one group to a process. All are of forward plus backward."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from figures import Report
from treebank import read_trees

from cellgen.bench import Task, Workload, interleave, shipped
from cellgen.bench.fresh import peak_mib
from cellgen.bench.suite import checked_tasks, machine
from cellgen.bench.workload import spread_lengths
from cellgen.verify import compare

Shape = tuple[int, int, int]

# (T, B, H), and whether it is bidirectional
SHAPES: dict[Shape, bool] = {(100, 64, 512): False, (1024, 16, 768): False, (200, 32, 128): False, (700, 20, 512): True}


class Groups:
    def __init__(self, report: Report, dtype: str, options: argparse.Namespace) -> None:
        self.report, self.dtype, self.tiny, self.treebank = report, dtype, options.tiny, options.treebank
        self.device = "cpu" if self.tiny else "cuda"
        if not self.tiny:
            torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
            torch.backends.cudnn.allow_tf32 = dtype == "tf32"

    def agreement(self) -> None:
        """Values and gradients against float64 autograd, wide enough for several programs and so for barriers."""
        for name in ("ln_lstm", "tree_lstm"):
            for schedule in ("step", "persistent"):
                self.compare(name, schedule)

    def sanitized(self) -> None:
        for name in ("ln_lstm", "tree_lstm"):
            self.compare(name, "persistent")

    def ln_lstm(self) -> None:
        for work, workload in self.headline_shapes():
            tasks = self.tasks(workload, ["eager", "lstm"])
            ours, eager = self.peak(tasks["cellgen"]), self.peak(tasks["eager"])
            ms = self.best(tasks)
            self.report.speed_up(work, ms, "lstm", 1)
            self.report.speed_up(work, ms, "eager", 25)
            self.report.add(work, "memory, cellgen / eager", ours / eager, f"{ours:.0f} / {eager:.0f} MiB", at_most=1)

    def compiled(self) -> None:
        for work, workload in self.headline_shapes():
            self.report.speed_up(work, self.best(self.tasks(workload, ["compile"])), "compile", 2, "; a CUDA graph")

    def lstm(self) -> None:
        rivals = ["eager", "lstm"] + ["lstm-half"] * (not self.tiny)
        ms, work = self.best(self.tasks(self.workload("lstm", (1024, 16, 768)), rivals)), "lstm (1024, 16, 768)"
        self.report.add(
            f"{work} {self.dtype}", "ms", ms["cellgen"], "the target is FlashRNN's on an H100", at_most=13.6
        )
        for rival in rivals:
            self.report.speed_up(f"{work} {self.dtype}", ms, rival, None)

    def trees(self) -> None:
        for count in (50, 500):
            workload = self.workload("tree_lstm", (1, count, 300))
            workload = workload._replace(trees=read_trees(self.treebank, workload.batch))
            ms = self.best(self.tasks(workload, ["levels", "recursion"]))
            for rival, target in (("levels", 5), ("recursion", 100)):
                self.report.speed_up(f"tree_lstm, {count} trees, 300 wide, {self.dtype}", ms, rival, target)

    def ragged(self) -> None:
        workload = self.workload("lstm", (200, 20, 320), num_layers=4, bidirectional=True)
        workload = workload._replace(lengths=spread_lengths(workload.steps, workload.batch))
        ms = self.best(self.tasks(workload, ["lstm-packed"]))
        self.report.speed_up(f"lstm, 4 x 320, ragged, both ways, {self.dtype}", ms, "lstm-packed", 1.5)

        dense = self.workload("ln_lstm", (700, 20, 512), bidirectional=True)
        padded = dense._replace(lengths=[dense.steps * 69 // 70] * dense.batch)
        ms = self.best({"dense": self.tasks(dense, [])["cellgen"], "lengths": self.tasks(padded, [])["cellgen"]})
        self.report.cost(f"ln_lstm, 690 of 700 steps, {self.dtype}", ms, "lengths", "dense", 1.05)

    def compare(self, name: str, schedule: str) -> None:
        sizes: dict[str, Any] = {"steps": 2, "batch": 2} if self.tiny else {"input_size": 70, "hidden_size": 200}
        found = compare(shipped(name)(), "triton", torch.float32, schedule, device=self.device, **sizes)
        detail = f"{found.worst:.1e} in {found.worst_name}"
        self.report.add(f"{name}, {schedule}", "error / tolerance", found.worst / found.tolerance, detail, at_most=1)
        if not found.passed:
            self.report.fail(f"{name} on the {schedule} schedule has a relative error of {detail}")

    def headline_shapes(self) -> Iterator[tuple[str, Workload]]:
        for shape, both in list(SHAPES.items())[-1 if self.tiny else 0 :]:
            work = f"ln_lstm {shape}{' both ways' * both} {self.dtype}"
            yield work, self.workload("ln_lstm", shape, bidirectional=both)

    def workload(self, name: str, shape: Shape, **settings: Any) -> Workload:
        settings["backend"] = "cpu" if self.tiny else "triton"
        dtype = torch.bfloat16 if self.dtype == "bfloat16" else torch.float32
        return Workload(shipped(name), *((4, 2, 8) if self.tiny else shape), settings, device=self.device, dtype=dtype)

    def tasks(self, workload: Workload, rivals: Sequence[str]) -> dict[str, Task]:
        tasks, problems = checked_tasks(workload, workload.layer(), rivals)
        if problems:
            raise RuntimeError(f"rivals could not run: {problems}")
        return tasks

    def best(self, tasks: Mapping[str, Task]) -> dict[str, float]:
        works = {name: task.training() for name, task in tasks.items()}
        return {name: t.best_ms for name, t in interleave(works, self.device, 0 if self.tiny else 1).items()}

    def peak(self, task: Task) -> float:
        """A later call's peak, with what the first call kept for itself; tuning's passing needs are left out."""
        work, before = task.training(), torch.cuda.memory_allocated()
        work()
        kept = (torch.cuda.memory_allocated() - before) / 2**20
        return max(kept + (peak_mib(work, self.device) or 0), 2**-8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", metavar="GROUP:DTYPE")
    parser.add_argument("json", type=Path)
    parser.add_argument("--treebank", type=Path)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    report, (group, dtype) = Report(options.json, resume=True), options.stage.split(":")
    groups = Groups(report, dtype, options)
    if not report.about:
        trees = options.treebank.name if options.treebank else "syntax trees of the standard library"
        report.describe(machine(groups.device) | {"trees": trees, "tiny": options.tiny})
    report.run(options.stage, getattr(groups, group))


if __name__ == "__main__":
    main()

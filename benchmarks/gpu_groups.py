"""The measurements that gpu.py runs, one group to a process. All are of forward plus backward."""

from __future__ import annotations

import argparse
import faulthandler
import importlib.metadata
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import handwritten
import kinds
import linear_steps
import torch
from figures import Report
from sizes import DECODERS
from treebank import read_trees

from cellgen.tools.bench import Task, Workload, interleave, shipped
from cellgen.tools.bench.contenders import Mismatch, contenders_for, of_layer
from cellgen.tools.bench.fresh import peak_mib
from cellgen.tools.bench.suite import checked_tasks, schedules_of
from cellgen.tools.bench.workload import spread_lengths
from cellgen.tools.oracle import compare

Shape = tuple[int, int, int]
Item = TypeVar("Item")

# (T, B, H), and whether it is bidirectional
HEADLINE = (1024, 16, 768)
SHAPES: dict[Shape, bool] = {HEADLINE: False, (100, 64, 512): False, (200, 32, 128): False, (700, 20, 512): True}
_FORESTS = 72  # taken in turn: more than a layer remembers, so that each is new to it


class Timed(NamedTuple):
    ms: dict[str, float]
    note: str  # names the schedules that ran


class Groups:
    def __init__(self, report: Report, dtype: str, options: argparse.Namespace) -> None:
        self.report, self.dtype, self.tiny, self.treebank = report, dtype, options.tiny, options.treebank
        self.device, self.warm = "cpu" if self.tiny and not options.simulated else "cuda", options.warm
        self.backend = "cpu" if self.device == "cpu" else "triton"
        self.half = ["lstm-half"] * (self.device == "cuda")  # cuDNN has its fastest kernel only for float16
        if dtype == "tf32":  # otherwise torch's defaults, under which nn.LSTM may use TF32 and nothing else does
            torch.set_float32_matmul_precision("high")

    def agreement(self) -> None:
        """Values and gradients against float64 autograd, wide enough for several programs and so for barriers."""
        for name in ("ln_lstm", "tree_lstm"):
            for schedule in ("step", "persistent"):
                self.compare(name, schedule)

    def sanitized(self) -> None:
        """The tests have compiled these very kernels."""
        for name in ("ln_lstm", "tree_lstm"):
            self.compare(name, "persistent")

    def ln_lstm(self) -> None:
        for work, shape, workload in self.headline_shapes():
            layer = workload.layer()
            tasks = self.tasks(workload, layer, ["eager", "lstm", *self.half])
            ms, note = self.best(layer, {name: task.training() for name, task in tasks.items()})
            most = 12 if shape == HEADLINE and self.dtype == "bfloat16" else None
            self.report.add(work, "ms", ms["cellgen"], note[2:], at_most=most)
            for rival, target in {"lstm": 1, "eager": 25, "lstm-half": None}.items():
                self.report.speed_up(work, ms, rival, target, note)
            ours, eager = self.peak(tasks["cellgen"]), self.peak(tasks["eager"])
            detail = f"{ours:.0f} / {eager:.0f} MiB{note}"
            self.report.add(work, "memory, cellgen / eager", ours / eager, detail, at_most=1)

    def compiled(self) -> None:
        for work, _, workload in self.headline_shapes():
            ms, note = self.race(workload, ["compile"])
            self.report.speed_up(work, ms, "compile", 2, f" as a CUDA graph{note}")

    def axes(self) -> None:
        cases = (("gated_delta", (256, 8, 256), {"heads": 4}), ("rssm", (64, 16, 512), {"action_size": 16}))
        for name, shape, settings in self.own(cases):
            ms, note = self.race(self.workload(name, shape, **settings), ["compile"])
            self.report.speed_up(f"{name} {shape} {self.dtype}", ms, "compile", 3, f" as a CUDA graph{note}")

    def attention(self) -> None:
        for name, (shape, positions, settings) in self.own(DECODERS.items()):
            workload = self.workload(name, shape, **{} if self.tiny else settings)
            ms, note = self.race(workload._replace(positions={"source": 3 if self.tiny else positions}), ["compile"])
            work = f"{name} {shape} S={positions} {self.dtype}"
            self.report.speed_up(work, ms, "compile", 2, f" as a CUDA graph{note}")

    def narrow(self) -> None:
        largest = (next(case for case in kinds.CASES if case.name == name) for name in ("bucket", "biquad"))
        for case in self.own(largest):
            workload = case.workload(self.backend, self.tiny)._replace(device=self.device)
            layer = workload.layer()
            works = kinds.checked_works(case.name, workload, layer)
            if workload.steps >= kinds.LONG_EAGER:
                del works["eager"]
            ms, note = self.best(layer, works)
            self.report.add(f"{case} float32", "ms", ms["cellgen"], note[2:])
            self.report.add(f"{case} float32, scan", "ms", ms["scan"], note[2:])
            self.report.speed_up(f"{case} float32", ms, "eager", None, note)

    def lstm(self) -> None:
        rivals, work = ["eager", "lstm", *self.half], f"lstm {HEADLINE} {self.dtype}"
        ms, note = self.race(self.workload("lstm", HEADLINE), rivals)
        self.report.add(work, "ms", ms["cellgen"], note[2:], at_most=7)
        for rival in rivals:
            self.report.speed_up(work, ms, rival, None, note)

    def trees(self) -> None:
        """The layer gets each forest on the CPU, as from a data loader. The rival's levels are ready on the device."""
        for count in self.own((50, 500)):
            workload = self.workload("tree_lstm", (1, count, 300))
            size, layer, forests = (
                workload.batch,
                workload.layer(),
                2 if self.tiny or self.warm is not None else _FORESTS,
            )
            trees = read_trees(self.treebank, size + forests)
            self.tasks(workload._replace(trees=trees[:size]), layer, ["levels"])  # which checks that they agree
            ours, rival = of_layer(layer), contenders_for(workload, layer)["levels"]()
            batches = [workload._replace(trees=trees[i:][:size]).batch_for(layer) for i in range(forests)]
            loaded = (batch._replace(forest=batch.forest.to("cpu")) for batch in batches)
            works = {"cellgen": _in_turn(map(ours.bind, loaded)), "levels": _in_turn(map(rival.bind, batches))}
            ms, note = self.best(layer, works)
            ms = {name: total / forests for name, total in ms.items()}
            note += f"; {self.treebank.name if self.treebank else 'syntax trees of the standard library'}"
            self.report.speed_up(f"tree_lstm, {count} trees, 300 wide, {self.dtype}", ms, "levels", 5, note)

    def delta_rule(self) -> None:
        self.beside_handwritten("delta_rule", ["fla's chunked delta rule"])

    def first_order(self) -> None:
        self.beside_handwritten("first_order", ["accelerated-scan, Triton", "fla's chunked HGRN"])

    def warp_scan(self) -> None:
        """Importing this rival builds it, with nvcc."""
        self.beside_handwritten("first_order", ["accelerated-scan, CUDA"])

    def chunks(self) -> None:
        """Plain steps through `scan`, at the sizes of today's models."""
        dtype = torch.bfloat16 if self.dtype == "bfloat16" and self.device == "cuda" else torch.float32
        for case in self.own(linear_steps.GPU_CASES):
            work, case = f"{case} {self.dtype}", case.tiny() if self.tiny else case
            given = case.given(self.device, dtype)
            tasks = {"cellgen": case.ours(given, backend=self.backend, chunked=True)}
            tasks["steps"] = case.ours(given, backend=self.backend, chunked=False)
            try:
                (rival := case.of_fla(given)).training()()
            except Exception as cause:  # it is not installed, or refuses this Triton on this card
                self.report.note(f"not compared with fla: {type(cause).__name__}: {cause}")
            else:
                tasks["fla"] = rival
            linear_steps.check_agreement(tasks, 3e-2)
            ms = self.best(None, {name: task.training() for name, task in tasks.items()}).ms
            self.report.add(work, "ms", ms["cellgen"])
            self.report.speed_up(work, ms, "fla", case.target)
            self.report.speed_up(work, ms, "steps", None)

    def mamba(self) -> None:
        """Mamba's selective scan in float32, with a program for each tile of channels."""
        for batch in self.own((1, 8)):
            sizes = (1, 4, 8) if self.tiny else (batch, 2048, 1536)
            tasks = linear_steps.mamba_tasks(*sizes, self.device, self.backend)
            linear_steps.check_agreement(tasks, 1e-3)
            ms = self.best(None, {"cellgen": tasks["cellgen"].training()}).ms
            self.report.add(f"mamba B={batch} T=2048 1536x16", "ms", ms["cellgen"])

    def time_as_rows(self) -> None:
        """Around the sizes from which the default takes that form."""
        for shape in self.own(((4096, 1, 512), (32768, 1, 512))):
            workload = self.workload("min_gru", shape)
            layers = {name: workload.layer() for name in ("cellgen", "steps")}
            layers["cellgen"].chunked, layers["steps"].chunked = True, False
            works = {name: of_layer(one).bind(workload.batch_for(one)).training() for name, one in layers.items()}
            self.report.speed_up(f"min_gru {shape} {self.dtype}", self.best(None, works).ms, "steps", None)

    def beside_handwritten(self, name: str, rivals: Sequence[str]) -> None:
        recurrence = handwritten.RECURRENCES[name]
        workload = self.workload(name, recurrence.shape)._replace(load_cell=lambda: recurrence.cell)
        layer, work = workload.layer(), f"{name} {recurrence.shape} {self.dtype}"
        batch = handwritten.batch_of(recurrence, workload, layer)
        works = {"cellgen": of_layer(layer).bind(batch).training()}
        ms, note = self.best(layer, works)
        self.report.add(work, "ms", ms["cellgen"], note[2:])
        for rival in rivals:
            distribution = handwritten.RIVALS[rival].distribution
            try:
                version = importlib.metadata.version(distribution)
                task = handwritten.checked_task(rival, recurrence, workload, layer, batch)
            except importlib.metadata.PackageNotFoundError:
                self.report.note(f"not compared with {rival}: {distribution} is not installed")
            except Mismatch:
                raise
            except Exception as cause:  # fla refuses some versions of Triton on some cards, for example
                self.report.note(f"{rival} could not run: {type(cause).__name__}: {cause}")
            else:
                ms, note = self.best(layer, works | {rival: task.training()})
                self.report.speed_up(work, ms, rival, None, f"; {distribution} {version}{note}")

    def ragged(self) -> None:
        for measure in self.own((self._packed, self._nearly_full)):
            measure()

    def _packed(self) -> None:
        workload = self.workload("lstm", (200, 20, 320), num_layers=4, bidirectional=True)
        ms, note = self.race(workload._replace(lengths=spread_lengths(workload.steps, workload.batch)), ["lstm-packed"])
        self.report.speed_up(f"lstm, 4 x 320, ragged, both ways, {self.dtype}", ms, "lstm-packed", 1.5, note)

    def _nearly_full(self) -> None:
        dense = self.workload("ln_lstm", (700, 20, 512), bidirectional=True)
        padded, layer = dense._replace(lengths=[dense.steps * 69 // 70] * dense.batch), dense.layer()
        works = {"dense": dense, "lengths": padded}
        ms, note = self.best(layer, {name: self.tasks(w, layer, [])["cellgen"].training() for name, w in works.items()})
        detail = f"{ms['lengths']:.4g} ms / {ms['dense']:.4g} ms{note}"
        work = f"ln_lstm, 690 of 700 steps, {self.dtype}"
        self.report.add(work, "time, lengths / dense", ms["lengths"] / ms["dense"], detail, at_most=1.05)

    def compare(self, name: str, schedule: str) -> None:
        sizes: dict[str, Any] = {"steps": 2, "batch": 2} if self.tiny else {"input_size": 70, "hidden_size": 200}
        found = compare(shipped(name)(), "triton", torch.float32, schedule, device=self.device, **sizes)
        detail = f"{found.worst:.1e} in {found.worst_name}"
        self.report.add(f"{name}, {schedule}", "error / tolerance", found.worst / found.tolerance, detail, at_most=1)
        if not found.passed:
            self.report.fail(f"{name} on the {schedule} schedule has a relative error of {detail}")

    def own(self, items: Iterable[Item]) -> list[Item]:
        """All of them, unless this process only warms one up."""
        return list(items) if self.warm is None else list(items)[self.warm : self.warm + 1]

    def headline_shapes(self) -> Iterator[tuple[str, Shape, Workload]]:
        for shape, both in self.own(list(SHAPES.items())[-1 if self.tiny else 0 :]):
            work = f"ln_lstm {shape}{' both ways' * both} {self.dtype}"
            yield work, shape, self.workload("ln_lstm", shape, bidirectional=both)

    def workload(self, name: str, shape: Shape, **settings: Any) -> Workload:
        settings["backend"] = self.backend
        dtype = torch.bfloat16 if self.dtype == "bfloat16" else torch.float32
        return Workload(shipped(name), *((4, 2, 8) if self.tiny else shape), settings, device=self.device, dtype=dtype)

    def tasks(self, workload: Workload, layer: Any, rivals: Sequence[str]) -> dict[str, Task]:
        if self.tiny and self.device == "cuda" and "compile" in rivals:
            self.report.note("not compared with torch.compile: the simulated device has no compiler and no graphs")
            rivals = [rival for rival in rivals if rival != "compile"]
        tasks, problems = checked_tasks(workload, layer, rivals)
        for rival, problem in problems.items():
            self.report.fail(f"the rival {rival!r} could not run: {problem}")
        return tasks

    def race(self, workload: Workload, rivals: Sequence[str]) -> Timed:
        # The rival's kernels need no more, and those of our ln_lstm are another's job.
        if self.warm is not None and "compile" in rivals and workload.load_cell() is shipped("ln_lstm")():
            workload, layer = workload.shortened(2), workload.layer()
            layer.backend = "torch"
        else:
            layer = workload.layer()
        return self.best(layer, {name: task.training() for name, task in self.tasks(workload, layer, rivals).items()})

    def best(self, layer: Any, works: Mapping[str, Callable[[], object]]) -> Timed:
        if self.warm is not None:
            works["cellgen" if "cellgen" in works else "lengths"]()
            return Timed(dict.fromkeys(works, 1.0), "")
        timings = interleave(works, self.device, 0 if self.tiny else 1)
        return Timed(
            {name: timing.best_ms for name, timing in timings.items()}, f"; {schedules_of(layer)}" if layer else ""
        )

    def peak(self, task: Task) -> float:
        """Of a warm call, so that tuning's passing needs are left out."""
        memory = "cpu" if self.tiny else self.device  # the simulated device's is the host's
        return 1.0 if self.warm is not None else max(peak_mib(task.training(), memory) or 0, 2**-8)


def _in_turn(tasks: Iterable[Task]) -> Callable[[], object]:
    works = [task.training() for task in tasks]
    return lambda: [work() for work in works]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", metavar="GROUP:DTYPE")
    parser.add_argument("json", type=Path)
    parser.add_argument("--treebank", type=Path)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--warm", type=int, metavar="PART", help="only compile this part; its figures mean nothing")
    options = parser.parse_args()
    faulthandler.register(signal.SIGINT, chain=True)  # says where it was, even while it waits for the GPU
    warnings.filterwarnings("error", "cellgen dropped")
    report, (group, dtype) = Report(options.json, resume=True), options.stage.split(":")
    groups, earlier_failures = Groups(report, dtype, options), len(report.failures)
    report.run(options.stage, getattr(groups, group))
    return int(len(report.failures) > earlier_failures)


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # Autograd's thread may still be freeing its last gradients, and aborts if Python shuts down then (pytorch#38228).
    os._exit(status)

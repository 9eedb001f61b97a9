"""Measures cellgen's speed and memory on the CPU, and prints each figure beside its target.

Figures are for float32, all of torch's threads, and forward plus backward unless marked. Each compares the best times
of contenders that took turns. Shapes are (T, B, H), and the input is H wide unless a group says otherwise.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import indexed
import kinds
import torch
from figures import Report
from sizes import DECODERS
from torch import Tensor, nn
from treebank import read_trees

import cellgen
from cellgen import H, Input, State, Value, cell, linear, sigmoid, specs, tanh
from cellgen.runtime.tree import TreeLayer
from cellgen.tools.bench import Batch, Task, Workload, interleave, plain, shipped
from cellgen.tools.bench.contenders import of_layer, of_rnn
from cellgen.tools.bench.fresh import run_fresh
from cellgen.tools.bench.suite import checked_tasks, machine
from cellgen.tools.bench.workload import spread_lengths

Shape = tuple[int, int, int]

HEADLINE: dict[Shape, float] = {(100, 64, 512): 1.9, (100, 32, 256): 2.7, (200, 16, 128): 5.5, (100, 8, 64): 15}
BETWEEN: list[Shape] = [(100, 48, 384), (100, 32, 300), (150, 24, 192), (100, 20, 150), (150, 12, 96)]
# The specs with several axes, at sizes that their papers use.
USUAL: list[tuple[str, int, dict[str, int]]] = [
    *((name, 4 * head, {"heads": 4}) for name in ("mlstm", "gated_delta", "rwkv7") for head in (64, 128)),
    ("rssm", 512, {"action_size": 16}),
    ("on_lstm", 1150, {"chunk_size": 10}),
    ("ltc", 64, {}),
    ("kalman", 4, {}),
]

FIRST_CALL = """
import time, torch
torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
start = time.perf_counter()
import cellgen
from cellgen.specs import {name}
layer = {name}(128, 128, backend={backend!r})
layer({arguments})[0].sum().backward()
print(time.perf_counter() - start)
"""


@cell
def lstm_by_gate(x: Input, h: State, c: State) -> tuple[Value, Value]:
    i, f, g, o = (linear(x, H, f"{gate}x") + linear(h, H, f"{gate}h") for gate in "ifgo")
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


class Groups:
    """Each public method is a group that can be named on the command line."""

    def __init__(self, report: Report, options: argparse.Namespace) -> None:
        self._report, self._options = report, options
        self._backend = {"backend": options.backend}
        self._best_gflops = 0.0

    def kinds(self) -> None:
        """A loop of each kind, as a `@cell` and through `scan`, against the eager loop and JAX."""
        for case in kinds.CASES:
            if self._chosen([case.name]):
                kinds.measure(self._report, self._best, case, self._options.backend, self._options.tiny)

    def chunks(self) -> None:
        """Linear recurrences through `scan`, against transformers' chunked code and against running step by step."""
        import linear_steps

        for case in linear_steps.CASES[: 1 if self._options.tiny else None]:
            if self._chosen([case.name]):
                linear_steps.against_transformers(
                    self._report, self._best, case, self._options.backend, self._options.tiny
                )

    def indexed(self) -> None:
        """A CRF, a feedback delay, a complex recurrence and a 2-D wave, against pytorch-crf and the eager loop."""
        for name, measure in indexed.CASES.items():
            if self._chosen([name]):
                measure(self._report, self._best, self._options.backend, self._options.tiny)

    def mamba(self) -> None:
        """One sequence of Mamba's selective scan, whose channels the threads share."""
        import linear_steps

        steps, channels = (16, 8) if self._options.tiny else (512, 1536)
        tasks = linear_steps.mamba_tasks(1, steps, channels, "cpu", self._options.backend)
        linear_steps.check_agreement(tasks, 1e-4)
        ms = self._best({name: task.training() for name, task in tasks.items()})
        self._report.speed_up("mamba B=1 T=512 1536x16", ms, "eager", None)

    def headline(self) -> None:
        """LayerNorm LSTM against the eager loop, plain nn.LSTM and the floor of its products."""
        self._ln_lstm(HEADLINE)

    def between(self) -> None:
        """The same at shapes between those."""
        self._ln_lstm(dict.fromkeys(BETWEEN))

    def inference(self) -> None:
        """One long sequence, forward only."""
        tasks = self._checked(self._workload("ln_lstm", (200, 1, 128)), ["eager", "lstm"])
        ms = self._best({name: task.inference() for name, task in tasks.items()})
        for rival, target in (("eager", 20), ("lstm", 1)):
            self._report.speed_up("ln_lstm (200, 1, 128) inference", ms, rival, target)

    def trees(self) -> None:
        """TreeLSTM against recursion, batching by level and the pytorch-tree-lstm package."""
        for count, hidden in ((50, 300), (25, 150)):
            workload = self._workload("tree_lstm", (1, count, hidden), input_size=self._width(300))
            workload = workload._replace(trees=read_trees(self._options.treebank, workload.batch))
            layer = workload.layer()
            tasks, batch = self._checked(workload, ["recursion", "levels"], layer), workload.batch_for(layer)
            if importlib.util.find_spec("treelstm"):
                tasks["pytorch-tree-lstm"] = package_task(layer, batch)
            else:
                self._report.note("not compared with pytorch-tree-lstm, which is not installed")
            ms = self._train(tasks)
            for rival, target in (("recursion", 35), ("pytorch-tree-lstm", 3), ("levels", 1.6)):
                if rival in ms:
                    work = f"tree_lstm, {count} trees, 300 to {hidden}"
                    self._report.speed_up(work, ms, rival, target, f"; {len(batch.x)} nodes")

    def from_rnn(self) -> None:
        """An imported bidirectional nn.LSTM on ragged lengths, against itself packed and padded."""
        workload = self._ragged("lstm", (200, 20, 320), bidirectional=True)
        batch = workload.batch_for(workload.layer())
        rnn = nn.LSTM(workload.hidden_size, workload.hidden_size, bidirectional=True)
        fast = cellgen.from_rnn(rnn, **self._backend)
        ours, packed = (of_rnn(module, packed=True).bind(batch) for module in (fast, rnn))
        torch.testing.assert_close(ours.forward(), packed.forward(), atol=1e-4, rtol=1e-4)
        padded = of_rnn(rnn, packed=False).bind(batch)
        ms = self._train({"cellgen": of_layer(fast).bind(batch), "packed lstm": packed, "padded lstm": padded})
        for rival, target in (("packed lstm", 4.5), ("padded lstm", 2)):
            self._report.speed_up("from_rnn (200, 20, 320) ragged, both ways", ms, rival, target)

    def ragged(self) -> None:
        """What lengths and packing cost, and what skipped steps save."""
        nearly_dense = self._workload("ln_lstm", (700, 20, 512), bidirectional=True)
        cases = {
            "690 of 700": (nearly_dense._replace(lengths=[nearly_dense.steps * 69 // 70] * nearly_dense.batch), 1.05),
            "10% to 100%": (self._ragged("ln_lstm", (200, 20, 512), bidirectional=True), 0.65),
        }
        for name, (workload, target) in cases.items():
            layer = workload.layer()
            batch, ours = workload.batch_for(layer), of_layer(layer)
            dense, packed = ours.bind(batch._replace(lengths=None)), of_rnn(layer, packed=True).bind(batch)
            ms = self._train({"dense": dense, "lengths": ours.bind(batch), "packed": packed})
            for form in ("lengths", "packed"):
                self._report.cost(f"ln_lstm B=20 H=512 both ways, {name}", ms, form, "dense", target)

    def step(self) -> None:
        """`step` at B=1, H=128 against the eager cell. Times are for 100 calls."""
        workload = self._workload("ln_lstm", (100, 1, 128))
        layer = workload.layer()
        x, by_hand = workload.batch_for(layer).x.detach().unbind(0), plain.LayerNormLSTM(layer.cells[0])
        zeros = torch.zeros(1, workload.hidden_size)

        def ours() -> Tensor:
            state = (zeros[None], zeros[None])
            for x_t in x:
                y, state = layer.step(x_t, state)
            return torch.as_tensor(y)

        def eager() -> Tensor:
            h = c = zeros
            for x_t in x:
                h, c = by_hand.cell(by_hand.project(x_t), h, c)
            return h

        torch.testing.assert_close(ours(), eager(), atol=1e-2, rtol=1e-2)
        tasks = {"cellgen": Task(ours, list(layer.parameters())), "eager": Task(eager, list(layer.parameters()))}
        modes: dict[str, Callable[[Task], Callable[[], object]]] = {
            "without grad": Task.inference,
            "with grad": lambda task: task.forward,
            "with backward": Task.training,
        }
        for mode, work in modes.items():
            ms = self._best({name: work(task) for name, task in tasks.items()})
            self._report.speed_up(f"ln_lstm step, B=1 H=128, {mode}", ms, "eager", None if "backward" in mode else 2)

    def acting(self) -> None:
        """`step` with `reset` and no gradients, against nn.LSTMCell with the reset by hand. Times are for 100 calls."""
        sizes = self._workload("lstm", (100, 8, 128))
        layer, by_hand = sizes.layer(), nn.LSTMCell(sizes.hidden_size, sizes.hidden_size)
        weights = layer.cells[0].state_dict().items()
        by_hand.load_state_dict({"_".join(name.split(".")[::-1]): value for name, value in weights})
        xs, dones = sizes.batch_for(layer).x.detach(), torch.rand(sizes.steps, sizes.batch) < 0.1
        rows, zeros = list(zip(xs, dones)), torch.zeros(2, 1, sizes.batch, sizes.hidden_size)

        def ours() -> Tensor:
            state = zeros.unbind()
            for x, done in rows:
                y, state = layer.step(x, state, reset=done)
            return torch.as_tensor(y)

        def eager() -> Tensor:
            h, c = zeros[:, 0]
            for x, done in rows:
                keep = ~done[:, None]
                h, c = by_hand(x, (h * keep, c * keep))
            return h

        torch.testing.assert_close(ours(), eager(), atol=1e-4, rtol=1e-4)
        ms = self._best({"cellgen": Task(ours, []).inference(), "LSTMCell": Task(eager, []).inference()})
        self._report.speed_up("lstm step with reset, B=8 H=128", ms, "LSTMCell", 2)

    def bfloat16(self) -> None:
        """An LSTM in bfloat16 against nn.LSTM in bfloat16. The target is for processors that have such products."""
        workload = self._workload("lstm", (100, 64, 512))._replace(dtype=torch.bfloat16)
        if self._options.tiny or torch.cpu._is_avx512_bf16_supported():
            ms = self._train(self._checked(workload, ["lstm"]))
            self._report.speed_up("lstm (100, 64, 512) bfloat16", ms, "lstm", 1.1)
        else:
            self._report.note("not measured, since this processor has no bfloat16 products")

    def first_call(self) -> None:
        """From `import cellgen` to the end of the first backward pass, in a fresh process."""
        calls = {
            "ln_lstm": "torch.ones(10, 4, 128)",
            "tree_lstm": "torch.ones(3, 128), cellgen.Forest.from_parents([[2, 2, -1]])",
        }
        for name, arguments in calls.items():
            command = [sys.executable, "-c", FIRST_CALL.format(name=name, arguments=arguments, **self._backend)]
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"CELLGEN_CACHE_DIR": cache}
                runs = 2 if self._options.tiny else 3
                cold, *warm = (float(subprocess.check_output(command, env=environment)) for _ in range(runs))
            self._report.add(name, "first call, cold cache, s", cold, at_most=3)
            self._report.add(name, "first call, warm cache, s", min(warm), at_most=0.2)

    def memory(self) -> None:
        """Peak growth of resident memory while training, each in a fresh process."""
        for shape in ((500, 32, 256), (500, 16, 128)):
            workload = self._workload("ln_lstm", shape)
            ours, eager = self._peak(workload, "cellgen"), self._peak(workload, "eager")
            detail = f"{ours:.0f} MiB / {eager:.0f} MiB; {ours * 2**18 / math.prod(shape):.1f} H per row"
            self._report.add(f"ln_lstm {shape}", "memory, cellgen / eager", ours / eager, detail, at_most=0.8)

    def scaling(self) -> None:
        """Ten times the trees."""
        forest = self._workload("tree_lstm", (1, 100, 128))
        trees = read_trees(self._options.treebank, forest.batch)
        small, large = forest._replace(trees=trees), forest._replace(trees=trees * 10)
        self._scaling("tree_lstm H=128, 100 to 1000 trees", small, large)

    def linear(self) -> None:
        """Each kind of loop at ten times the steps, and at ten times the batch."""
        found = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]  # the fresh processes import the loops
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, found))
        for case in kinds.GROWN:
            if self._chosen([case.name]):
                small = case.workload(self._options.backend, self._options.tiny)
                for letter, size in (("T", "steps"), ("B", "batch")):
                    large = small._replace(**{size: 10 * getattr(small, size)})
                    self._scaling(f"{case}, 10 {letter}", small, large, partial(kinds.batch_of, case.name))

    def gates(self) -> None:
        """An LSTM written with eight `linear` calls against the one with two."""
        for shape in ((100, 16, 128), (100, 32, 256)):
            two = self._workload("lstm", shape)
            eight = two._replace(load_cell=lambda: lstm_by_gate)
            ms = self._train({"two": self._checked(two, [])["cellgen"], "eight": self._checked(eight, [])["cellgen"]})
            self._report.cost(f"lstm gate by gate {shape}", ms, "eight", "two", 1.05)

    def specs(self) -> None:
        """Every shipped spec against its eager loop, or for trees against batching by level."""
        self._measure_products(16 * 100, 128)
        for name in self._chosen(specs.__all__):
            shape = (100, 16, {"kalman": 4, "ltc": 64}.get(name, 128))  # their work per row is H squared, or more
            workload, rival = self._workload(name, shape), "eager"
            layer, work = workload.layer(), f"{name} {shape}"
            if isinstance(layer, TreeLayer):
                workload, rival = (
                    workload._replace(trees=read_trees(self._options.treebank, 5 * workload.batch)),
                    "levels",
                )
                work = f"{name}, 80 trees, H=128"
            ms = self._train(self._checked(workload, [rival], layer), share=0.5)
            note = "" if rival == "levels" else f"; floor {self._floor_ms(workload, layer):.3g} ms"
            self._report.speed_up(work, ms, rival, 2, note)

    def axes(self) -> None:
        """Matrix states and samples against their eager loops; what is saved; first gradients from a cold cache."""
        for name, shape, settings, target in (
            ("gated_delta", (256, 8, 256), {"heads": 4}, 5),
            ("rssm", (64, 16, 512), {"action_size": 16}, 3),
        ):
            if self._chosen([name]):
                ms = self._train(self._checked(self._workload(name, shape, **settings), ["eager"]))
                self._report.speed_up(f"{name} {shape}", ms, "eager", target)
        if self._chosen(["gated_delta"]):
            workload = self._workload("gated_delta", (1024, 8, 256), heads=4, chunked=False)
            layer = workload.layer()
            saved = saved_bytes(of_layer(layer).bind(workload.batch_for(layer)))
            states = 4 * workload.steps * workload.batch * layer._sized[0].signature.states[0].width
            detail = f"{saved / 2**20:.0f} MiB / {states / 2**20:.0f} MiB"
            self._report.add(
                "gated_delta (1024, 8, 256) by steps", "bytes, saved / states", saved / states, detail, at_most=1 / 6
            )
        for name, width, settings in USUAL:
            if self._chosen([name]):
                workload = self._workload(name, (2, 8, width), **{} if self._options.tiny else settings)
                with tempfile.TemporaryDirectory() as caches:
                    seconds = run_fresh(workload, "cellgen", Path(caches)).first_call_s
                self._report.add(f"{name}, H={width}", "first gradient, cold cache, s", seconds, at_most=10)

    def attention(self) -> None:
        """Decoders against loops written by hand; their memory; ten times the source."""
        for name in self._chosen(list(DECODERS)):
            shape, positions, settings = DECODERS[name]
            workload = self._workload(name, shape, **{} if self._options.tiny else settings)
            workload = workload._replace(positions={"source": 3 if self._options.tiny else positions})
            layer, work = workload.layer(), f"{name} {shape} S={positions}"
            ms = self._train(self._checked(workload, ["eager", "hoisted"], layer))
            self._report.speed_up(work, ms, "eager", 2 if name == "location_attention" else 4)
            self._report.speed_up(work, ms, "hoisted", None)
            ragged = self._checked(workload._replace(ragged_positions=True), ["eager"], layer)
            self._report.speed_up(f"{work}, ragged", self._train(ragged), "eager", None)
            ours, eager = self._peak(workload, "cellgen"), self._peak(workload, "eager")
            self._report.add(
                work, "memory, cellgen / eager", ours / eager, f"{ours:.0f} MiB / {eager:.0f} MiB", at_most=1
            )
            longer = workload._replace(positions={"source": 10 * workload.positions["source"]})
            self._scaling(f"{name}, S={positions} to {10 * positions}", workload, longer)

    def imported(self) -> None:
        """Modules from the literature, through `from_module`, against their specs."""
        from literature import MODULES

        sizes = self._workload("lstm", (100, 16, 128))
        width, leading = sizes.hidden_size, (sizes.steps, sizes.batch)
        for name in self._chosen(list(MODULES)):
            entry = MODULES[name]
            batch = Batch(torch.randn(*leading, width, requires_grad=True), entry.inputs(leading, width), None, None)
            makers = {"module": entry.imported, "spec": entry.specified}
            tasks = {form: of_layer(make(width, width, **self._backend)).bind(batch) for form, make in makers.items()}
            self._report.cost(f"{name} (100, 16, 128)", self._train(tasks, share=0.5), "module", "spec", 1.15)

    def scan(self) -> None:
        """`scan` against a `@cell`; against the plain loop when it falls back; first gradients from a cold cache."""
        import scans

        backend, tiny = self._options.backend, self._options.tiny
        for name, shape in scans.WARM:
            if self._chosen([name]):
                scans.warm(self._report, self._train, name, shape, (4, 2, 8) if tiny else shape, backend)
        scans.falling_back(self._report, self._train, *(4, 2, 8) if tiny else (50, 16, 128))
        for name in self._chosen([*scans.STYLES, scans.TREE]):
            scans.cold(self._report, name, backend, tiny)

    def fuse(self) -> None:
        """`fuse` against the same loop written for `scan`, and against the original where it cannot gain."""
        import fused_loops

        fused_loops.measure(self._report, self._train, self._options.backend, self._options.tiny)

    def export(self) -> None:
        """A saved torch.export program against its layer; from_rnn against nn.LSTM, both in onnxruntime."""
        importlib.import_module("exported").measure(self._report, self._best, self._options.backend, self._options.tiny)

    def _ln_lstm(self, targets: Mapping[Shape, float | None]) -> None:
        floors = []
        for shape, target in targets.items():
            workload, work = self._workload("ln_lstm", shape), f"ln_lstm {shape}"
            layer = workload.layer()
            ms = self._train(self._checked(workload, ["eager", "hoisted", "lstm"] if target else ["lstm"], layer))
            for rival, at_least in (("eager", target), ("hoisted", None), ("lstm", 1.25)):
                if rival in ms:
                    self._report.speed_up(work, ms, rival, at_least)
            if shape[1] >= 32 and shape[2] >= 256:
                self._measure_products(workload.steps * workload.batch, workload.hidden_size)
                floors.append((work, workload, layer, ms["cellgen"]))
        for work, workload, layer, ours in floors:
            floor = self._floor_ms(workload, layer)
            detail = f"{ours:.4g} ms / {floor:.4g} ms at {self._best_gflops:.0f} GFLOP/s"
            self._report.add(work, "time, cellgen / floor", ours / floor, detail, at_most=1.25)

    def _scaling(
        self,
        work: str,
        small: Workload,
        large: Workload,
        batch_of: Callable[[Workload, Any], Batch] = Workload.batch_for,
    ) -> None:
        layer = small.layer()
        tasks = [of_layer(layer).bind(batch_of(workload, layer)) for workload in (small, large)]
        self._report.cost(work, self._train(dict(zip(("small", "large"), tasks))), "large", "small", 11)
        low, high = self._peak(small, "cellgen"), self._peak(large, "cellgen")
        self._report.add(work, "memory, large / small", high / low, f"{high:.0f} MiB / {low:.0f} MiB", at_most=11)

    def _measure_products(self, rows: int, hidden: int) -> None:
        """Keeps the best rate that torch has reached in this run, on square products and on the layer's own."""
        square = self._width(1024)
        shapes = [(square, square, square), (rows, hidden, 4 * hidden), (rows, 4 * hidden, hidden)]
        works = {
            str(index): partial(torch.mm, torch.randn(m, k), torch.randn(k, n), out=torch.empty(m, n))
            for index, (m, k, n) in enumerate(shapes)
        }
        rates = [2e-6 * math.prod(shape) / ms for shape, ms in zip(shapes, self._best(works, share=0.5).values())]
        self._best_gflops = max(self._best_gflops, *rates)

    def _floor_ms(self, workload: Workload, layer: Any) -> float:
        """Each matrix that multiplies rows does so once forward and twice backward."""
        entries = sum(math.prod(shape) for shape in layer._sized[0].signature.weights if len(shape) == 2)
        return float(6e-6 * entries * workload.steps * workload.batch / self._best_gflops)

    def _width(self, width: int) -> int:
        return 8 if self._options.tiny else width

    def _workload(self, name: str, shape: Shape, **settings: Any) -> Workload:
        steps, batch, hidden = (min(shape[0], 4), min(shape[1], 2), 8) if self._options.tiny else shape
        return Workload(shipped(name), steps, batch, hidden, self._backend | settings)

    def _ragged(self, name: str, shape: Shape, **settings: Any) -> Workload:
        workload = self._workload(name, shape, **settings)
        return workload._replace(lengths=spread_lengths(workload.steps, workload.batch))

    def _chosen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self._options.only or name in self._options.only]

    def _checked(self, workload: Workload, rivals: Sequence[str], layer: Any = None) -> dict[str, Task]:
        tasks, problems = checked_tasks(workload, layer or workload.layer(), rivals)
        if problems:
            raise RuntimeError(f"rivals could not run: {problems}")
        return tasks

    def _best(self, works: Mapping[str, Callable[[], object]], share: float = 1) -> dict[str, float]:
        seconds = 0 if self._options.tiny else share * self._options.seconds
        return {name: timing.best_ms for name, timing in interleave(works, seconds=seconds).items()}

    def _train(self, tasks: Mapping[str, Task], share: float = 1) -> dict[str, float]:
        return self._best({name: task.training() for name, task in tasks.items()}, share)

    def _peak(self, workload: Workload, name: str) -> float:
        peak = run_fresh(workload, name).peak_mib
        if peak is None:
            raise RuntimeError("peak memory is only measured on Linux")
        return max(peak, 2**-8)  # a page


def saved_bytes(task: Task) -> int:
    """Of all the memory that autograd keeps for backward, the input and the parameters included."""
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        task.forward()
    return sum(storage.nbytes() for storage in storages.values())


def package_task(layer: Any, batch: Batch) -> Task:
    """The pytorch-tree-lstm package with the layer's weights, checked against it. Its orders are made beforehand."""
    treelstm = importlib.import_module("treelstm")

    assert batch.forest is not None
    theirs, ours = treelstm.TreeLSTM(layer.input_size, layer.hidden_size), layer.cells[0]
    for from_x, from_h, (our_x, our_h) in (
        (theirs.W_iou, theirs.U_iou, (ours.ioux, ours.iouh)),
        (theirs.W_f, theirs.U_f, (ours.fx, ours.fh)),
    ):
        from_x.load_state_dict({"weight": our_x.weight, "bias": our_x.bias + our_h.bias})
        from_h.load_state_dict({"weight": our_h.weight})
    child, parent = batch.forest.edges
    adjacency = torch.stack([parent, child], 1)[torch.argsort(parent, stable=True)]
    orders = treelstm.calculate_evaluation_orders(adjacency.tolist(), len(batch.x))
    node_order, edge_order = map(torch.from_numpy, orders)
    task = Task(lambda: theirs(batch.x, node_order, adjacency, edge_order)[0], [batch.x, *theirs.parameters()])
    torch.testing.assert_close(task.forward(), layer(batch.x, batch.forest)[0], atol=1e-4, rtol=1e-4)
    return task


def main(arguments: Sequence[str] | None = None) -> int:
    groups = {name: method for name, method in vars(Groups).items() if not name.startswith("_")}
    listing = "groups:\n" + "\n".join(f"  {name:<11} {method.__doc__}" for name, method in groups.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="what to measure (default: everything)")
    parser.add_argument("--treebank", type=Path, help="a CoNLL-U file (default: the standard library's syntax trees)")
    parser.add_argument("--only", action="append", metavar="NAME", help="in the groups of several cells, this one")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time for one comparison")
    parser.add_argument("--backend", default="cpu", choices=("cpu", "torch"))
    parser.add_argument("--json", type=Path, default=Path("out/cpu.json"))
    parser.add_argument("--plot", type=Path, default=Path("out/cpu.png"))
    parser.add_argument("--tiny", action="store_true", help="shrink every size, to try the script")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - set(groups):
        parser.error(f"there is no group {min(unknown)!r}. Choose from {', '.join(groups)}")
    if options.treebank and not options.treebank.is_file():
        parser.error(f"there is no file {options.treebank}")

    trees = options.treebank.name if options.treebank else "syntax trees of the standard library"
    report = Report(options.json)
    report.describe(machine("cpu") | {"backend": options.backend, "trees": trees, "tiny": options.tiny})
    measurer = Groups(report, options)
    for name in options.groups or groups:
        report.run(name, getattr(measurer, name))
    report.summarise()
    if importlib.util.find_spec("matplotlib"):
        report.plot(options.plot)
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())

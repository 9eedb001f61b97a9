"""The parts that only a GPU runs for real: launching, graph replay and tuning. Stand-ins take the GPU's place."""

import contextlib
import threading
import types
import warnings

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from cellgen import BackendError, H, Input, State, cell, linear, specs, tanh
from cellgen.runtime import triton_graphs, triton_machine, triton_tuning
from cellgen.runtime.triton_interpreter import Interpreter
from cellgen.runtime.triton_machine import Gpu, running_on
from cellgen.verify import compare


def results(layer, x, **keywords):
    output = layer(x, **keywords)[0]
    return output, *torch.autograd.grad(output.square().sum(), list(layer.parameters()))


class FakeCuda:
    """Stands in for `torch.cuda`: while a graph is capturing, launches go into it instead of running."""

    def __init__(self, monkeypatch):
        self.capturing, self.captures, self.replays, self.user_is_capturing = None, 0, 0, False
        cuda = self

        class Graph(list):
            def capture_begin(self, capture_error_mode):
                cuda.capturing, cuda.captures = self, cuda.captures + 1

            def capture_end(self):
                cuda.capturing = None

            def replay(self):
                cuda.replays += 1
                for launch in self:
                    launch()

        def stream(device):
            return types.SimpleNamespace(wait_stream=lambda other: None)

        replacements = {"CUDAGraph": Graph, "Stream": stream, "current_stream": stream}
        replacements |= {"stream": contextlib.nullcontext, "device": contextlib.nullcontext}
        replacements["is_current_stream_capturing"] = lambda: self.user_is_capturing
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    def launch(self, work):
        work() if self.capturing is None else self.capturing.append(work)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def test_repeated_launches_are_replayed_once_each(cuda):
    graphs, runs = triton_graphs.Graphs(None), []
    for turn in range(6):
        graphs.run("same", lambda: cuda.launch(lambda: runs.append("same")))
        graphs.run(turn, lambda: cuda.launch(lambda: runs.append("other")))
    assert runs == ["same", "other"] * 6
    assert (cuda.captures, cuda.replays) == (1, 4)


def test_graphs_and_keys_are_bounded(cuda):
    graphs = triton_graphs.Graphs(None)
    for key in range(1000):
        for _ in range(1 + 2 * (key % 2)):
            graphs.run(key, lambda: None)
    assert len(graphs._graphs) == triton_graphs.GRAPHS_KEPT
    assert len(graphs._sightings) <= triton_graphs.KEYS_REMEMBERED


def test_a_users_capture_gets_plain_launches(cuda):
    graphs, runs = triton_graphs.Graphs(None), []
    for turn in range(6):
        cuda.user_is_capturing = turn >= 3
        graphs.run("same", lambda: cuda.launch(lambda: runs.append(1)))
    assert (len(runs), cuda.replays) == (6, 1)


def test_a_second_thread_or_a_failed_capture_ends_capturing(cuda):
    def launches():
        if cuda.capturing is not None:
            raise RuntimeError("not while capturing")
        runs.append(1)

    runs, failing, shared = [], triton_graphs.Graphs(None), triton_graphs.Graphs(None)
    shared.note_caller()
    thread = threading.Thread(target=shared.note_caller)
    thread.start()
    thread.join()
    for graphs in (failing, shared) * 8:
        graphs.run("same", launches)
    assert (len(runs), cuda.captures, cuda.replays) == (16, 1, 0)


def test_a_graphs_key_holds_everything_that_its_launches_use():
    class Recording(Interpreter):
        def prepare(self, kernel, arguments, options):
            def launch(grid, values):
                sent.append((kernel.fn, grid, *(v.data_ptr() if torch.is_tensor(v) else v for v in values)))

            return launch

        def repeat(self, key, launches):
            sent.clear()
            launches()
            assert seen.setdefault(key, list(sent)) == sent

    sent, seen = [], {}
    layer, x = specs.zoneout_lstm(3, 4, backend="triton", schedule="step"), torch.randn(3, 2, 3)
    with running_on(Recording()):
        for lengths in (None, [3, 1], [3, 2], [2, 2]) * 10:
            results(layer, x, lengths=lengths)
    assert len(seen) >= 8


@pytest.fixture
def driver(monkeypatch, cuda):
    """Triton's real dispatch and compiler, over a driver that only notes what it is asked to launch."""
    launches, limits = [], {"max_shared_mem": 227 * 1024}

    def launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, described, enter, leave, *arguments):
            assert (stream, len(arguments)) == ("current stream", len(source.fn.arg_names))
            launches.append((metadata.name, (x, y, z), metadata.launch_cooperative_grid))

        return launch

    fake = types.SimpleNamespace(
        get_current_device=object,  # a new one each time keeps these kernels out of Triton's caches for real devices
        get_current_stream=lambda device: "current stream",
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=types.SimpleNamespace(
            get_device_properties=lambda device: limits, load_binary=lambda *_: (None, None, 0, 0, 1024)
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", fake)
    monkeypatch.setattr(triton_machine, "_properties", lambda device: ("H100", 132, 227 * 1024, True))
    with running_on(Gpu(torch.device("cuda", 0))):
        yield launches, limits


@cell
def plain_rnn(x: Input, h: State):
    return tanh(linear(x, H, "ih") + linear(h, H, "hh"))


def test_launches_on_a_gpu(driver):
    launches, limits = driver
    layer = plain_rnn(8, 512, bidirectional=True, dtype=torch.bfloat16, backend="triton", schedule="step")
    x = torch.randn(3, 100, 8).bfloat16()
    with torch.no_grad():
        layer(x)
        assert launches == [("forward_loop0_kernel", (32, 4, 2), False)] * 3
        layer.schedule = "persistent"
        layer(x)
        assert launches[3:] == [("forward_persistent", (8, 7, 2), True)]
        limits["max_shared_mem"] = 1024
        with pytest.raises(BackendError, match="no persistent kernel fits on H100"):
            layer(x)


class Tuning(Interpreter):
    """An interpreter on which a launch takes a second, and whose persistent kernels can be made to go wrong."""

    def __init__(self, fault=None):
        super().__init__(processors=2)
        self.fault, self.launches, self.timings = fault, [], 0

    def prepare(self, kernel, arguments, options):
        real = super().prepare(kernel, arguments, options)

        def launch(grid, values):
            fault = self.fault if "persistent" in kernel.__name__ else None
            if fault == "refused":
                raise RuntimeError("too many blocks in cooperative launch")
            self.launches.append(kernel.__name__)
            if fault != "wrong":
                real(grid, values)

        return launch

    def stopwatch(self):
        def seconds(work):
            before, self.timings = len(self.launches), self.timings + 1
            work()
            return len(self.launches) - before

        return seconds


@pytest.fixture
def untuned(monkeypatch, tmp_path):
    """A layer, an input, and what the step schedule makes of them."""
    layer, x = plain_rnn(3, 5, backend="triton", schedule="step", dtype=torch.float64), torch.randn(4, 2, 3).double()
    expected = results(layer, x)
    layer.schedule = "auto"
    monkeypatch.setenv("CELLGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_tuning, "_choices", {})
    for name, value in {"_TIMINGS": 1, "_TIMED_WAVES": 3, "_CHECKED_WAVES": 2}.items():
        monkeypatch.setattr(triton_tuning, name, value)
    return layer, x, expected


def test_auto_tunes_once_and_remembers_on_disk(untuned):
    layer, x, expected = untuned
    with running_on(first := Tuning()):
        torch.testing.assert_close(results(layer, x), expected)
    assert first.timings > 0
    triton_tuning._choices.clear()
    with running_on(later := Tuning()):
        results(layer, torch.randn(5, 9, 3).double())
    assert later.timings == 0
    assert [name for name in later.launches if "after" not in name] == ["forward_persistent", "backward_persistent"]


def test_auto_leaves_a_forest_as_it_found_it(untuned):
    with running_on(machine := Tuning()), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert compare(specs.tree_gru, "triton", torch.float64, "auto", steps=8, batch=1).passed
    assert machine.timings > 0


@pytest.mark.parametrize(("fault", "reason"), [("wrong", "results differ"), ("refused", "too many blocks")])
def test_auto_drops_a_bad_candidate_with_a_warning(untuned, fault, reason):
    layer, x, expected = untuned
    with running_on(machine := Tuning(fault)):
        with pytest.warns(UserWarning, match=reason):
            torch.testing.assert_close(results(layer, x), expected)
        machine.launches.clear()
        results(layer, x)
    assert not any("persistent" in name for name in machine.launches)


def test_auto_goes_back_to_step_if_its_choice_stops_launching(untuned):
    layer, x, expected = untuned
    with running_on(Tuning()):
        results(layer, x)
    with running_on(Tuning("refused")), pytest.warns(UserWarning, match="too many blocks"):
        torch.testing.assert_close(results(layer, x), expected)


def test_auto_survives_a_damaged_record(untuned, tmp_path):
    layer, x, expected = untuned
    with running_on(Tuning()):
        results(layer, x)
    records = list(tmp_path.rglob("*.json"))
    assert len(records) == 2
    for record, text in zip(records, ['{"candidate": 99}', '{"cand']):
        record.write_text(text)
    triton_tuning._choices.clear()
    with running_on(machine := Tuning()):
        torch.testing.assert_close(results(layer, x), expected)
    assert machine.timings > 0


@pytest.mark.gpu
def test_replayed_steps_draw_fresh_masks():
    layer = specs.zoneout_lstm(8, 32, backend="triton", schedule="step", device="cuda")
    x, seen = torch.randn(6, 4, 8, device="cuda"), []
    for seed in [*range(8), *range(8)]:
        torch.manual_seed(seed)
        seen.append(results(layer, x)[-1].cpu())
    assert triton_machine.machine_for(x.device)._graphs._graphs
    assert all(map(torch.equal, seen[:8], seen[8:]))
    assert not torch.equal(seen[-1], seen[-2])


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["step", "persistent", "auto"])
def test_inside_a_users_graph(schedule):
    layer = specs.ln_lstm(8, 256, backend="triton", schedule=schedule, device="cuda").requires_grad_(False)
    x, graph = torch.randn(6, 4, 8, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(4):
        layer(x)
    with torch.cuda.graph(graph):
        output = layer(x)[0]
    x.normal_()
    graph.replay()
    assert torch.equal(output, layer(x)[0])

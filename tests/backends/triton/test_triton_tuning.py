"""`schedule="auto"`, in an interpreter that plays a GPU's part."""

import pytest
import torch
from conftest import SMALL, WIDEST

pytest.importorskip("triton")

from test_triton import assert_passed
from test_triton_graphs import results

from cellgen import Forest, H, Input, State, cell, linear, specs, tanh
from cellgen.runtime.triton.candidates import persistent_schedules
from cellgen.runtime.triton.machines.gpu import gpu_card
from cellgen.runtime.triton.machines.interpreter import TritonInterpreter
from cellgen.runtime.triton.machines.machine import running_on
from cellgen.runtime.triton.trials import records, tuning
from cellgen.tools.bench.suite import schedules_of
from cellgen.tools.oracle import compare_layer, example_inputs, example_layer

pytestmark = pytest.mark.filterwarnings("error:cellgen dropped")


def h100(dtype):
    return gpu_card("H100", 132, 227 * 1024, True, dtype)


class Tuning(TritonInterpreter):
    """A launch takes a second, unless it is in a graph. Persistent kernels can be made to go wrong."""

    tunes = True

    def __init__(self, fault=None, card=None, graph_seconds=None):
        super().__init__(processors=2)
        self.fault, self.graph_seconds, self.launches, self.timings, self.timing = fault, graph_seconds, [], 0, False
        self.card = card or self.card

    def prepare(self, kernel, arguments, options):
        real = super().prepare(kernel, arguments, options)
        saved = [place for place, name in enumerate(kernel.arg_names) if name.startswith("saved")]

        def launch(grid, values):
            fault = self.fault if "persistent" in kernel.__name__ else None
            if fault == "refused":
                raise RuntimeError("too many blocks in cooperative launch")
            if fault == "memory":
                raise torch.OutOfMemoryError("for now")
            self.launches.append(kernel.__name__)
            if fault == "saves wrongly" and "forward" in kernel.__name__:
                values = [values[saved[0]] if place in saved else value for place, value in enumerate(values)]
            if fault != "wrong" and not self.timing:
                real(grid, values)

        return launch

    def repeat(self, key, launches):
        before = len(self.launches)
        launches()
        if self.graph_seconds is not None:
            self.launches[before:] = ["graph"] * self.graph_seconds

    def seconds(self, work):
        before, self.timings, self.timing = len(self.launches), self.timings + 1, True
        work()
        self.timing = False
        return sum("move" not in name for name in self.launches[before:])


@pytest.fixture(autouse=True)
def _fresh_records(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "location", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_TIMINGS", 1)


@cell
def plain_rnn(x: Input, h: State):
    return tanh(linear(x, H, "ih") + linear(h, H, "hh"))


@pytest.fixture
def untuned():
    """A layer, an input, and what the step schedule makes of them."""
    layer, x = plain_rnn(3, 5, backend="triton", schedule="step", dtype=torch.float64), torch.randn(4, 2, 3).double()
    expected = results(layer, x)
    layer.schedule = "auto"
    return layer, x, expected


def keeps_persistent_kernels(name, width, dtype, machine):
    spec = getattr(specs, name)
    layer = example_layer(
        spec, backend="triton", dtype=dtype, hidden_size=WIDEST.get(name, width), **SMALL.get(name, {})
    )
    chain = Forest.from_parents([[1, 2, 3, -1]])
    with running_on(machine):
        call = example_inputs(layer, steps=4, batch=2, forest=chain)
        options = {key: value for key, value in SMALL.get(name, {}).items() if key in layer._sized[0].compiled.options}
        assert_passed(compare_layer(spec, layer, call, options=options))
    assert schedules_of(layer).count("persistent") == 2


@pytest.mark.parametrize(
    ("name", "width"),
    [
        *(("lstm", 128), ("sru", 128), ("tree_lstm", 128), ("luong", 8)),
        *(pytest.param(name, 128, marks=pytest.mark.large, id=name) for name in specs.__all__),
    ],
)
def test_auto_keeps_a_persistent_kernel_for_every_spec(name, width):
    keeps_persistent_kernels(name, width, torch.float32, Tuning())


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("ln_lstm", 32, torch.bfloat16),  # its saved correction of the mean is nothing but rounding
        *(pytest.param(name, 256, torch.float32, marks=pytest.mark.large) for name in specs.__all__),
        *(pytest.param("ln_lstm", 768, dtype, marks=pytest.mark.large) for dtype in (torch.float32, torch.bfloat16)),
    ],
    ids=str,
)
def test_auto_keeps_them_with_an_h100s_tiles(name, width, dtype):
    keeps_persistent_kernels(name, width, dtype, Tuning(card=h100))


@pytest.mark.parametrize("name", specs.__all__)
def test_an_h100_has_a_candidate_for_every_spec_at_real_widths(name):
    for width in (128, 256, 512, 768):
        layer = example_layer(getattr(specs, name), hidden_size=WIDEST.get(name, width), device="meta")
        (sized,) = layer._sized
        kernels = sized.compiled.module("triton_kernels").backend(sized)
        for program in (kernels._forward, kernels._backward):
            for dtype in (torch.float32, torch.bfloat16):
                best, *_ = persistent_schedules(program, h100(dtype), 1, 16)
                assert best.team <= 132 or not best.barriers(program)  # only those that meet must run at once
                assert best.resident or width > 128 or not any(stage.dots for stage in program.loop)


def test_auto_tunes_once_and_remembers_on_disk(untuned):
    layer, x, expected = untuned
    with running_on(first := Tuning()):
        torch.testing.assert_close(results(layer, x), expected)
    assert first.timings > 0
    with running_on(later := Tuning()):
        results(layer, torch.randn(5, 7, 3).double())
    assert later.timings == 0
    assert [name for name in later.launches if name.startswith(("forward", "backward_p", "backward_l"))] == [
        "forward_persistent",
        "backward_persistent",
    ]


def test_a_choice_made_on_a_few_steps_does_not_decide_for_many(untuned):
    layer, x, _ = untuned
    with running_on(machine := Tuning()), torch.no_grad():
        layer(x)
        timings, machine.timings = machine.timings, 0
        layer(torch.randn(20, 2, 3).double())
    assert machine.timings == timings > 0


def test_step_is_timed_as_a_graph_only_where_it_gets_one(untuned):
    layer, x, _ = untuned
    with running_on(Tuning(graph_seconds=0)):
        results(layer, x)
        assert schedules_of(layer) == "forward: step; backward: step"
        results(layer, x, lengths=[4, 3])
        assert schedules_of(layer).count("persistent") == 2


def test_running_out_of_memory_decides_nothing(untuned, tmp_path):
    layer, x, expected = untuned
    with running_on(machine := Tuning("memory")):
        torch.testing.assert_close(results(layer, x), expected)
        assert "persistent" not in schedules_of(layer) and not list(tmp_path.rglob("*.json"))
        machine.fault = None
        results(layer, x)
    assert schedules_of(layer).count("persistent") == 2


@pytest.mark.parametrize(
    ("fault", "reason"), [("wrong", "results differ"), ("saves wrongly", "results differ"), ("refused", "too many")]
)
def test_auto_drops_a_bad_candidate_with_a_warning(untuned, fault, reason, tmp_path):
    layer, x, expected = untuned
    with running_on(Tuning(fault)), pytest.warns(UserWarning, match=reason):
        torch.testing.assert_close(results(layer, x), expected)
    assert "forward: step" in schedules_of(layer)
    with running_on(Tuning()):  # the next process tries it again
        results(layer, x)
    assert "forward: persistent" in schedules_of(layer)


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
    files = list(tmp_path.rglob("*.json"))
    assert len(files) == 2
    for record, text in zip(files, ['{"number": 99}', '{"num']):
        record.write_text(text)
    with running_on(machine := Tuning()):
        torch.testing.assert_close(results(layer, x), expected)
    assert machine.timings > 0


def test_tuning_draws_nothing_from_the_callers_generator(untuned):
    layer, x, _ = untuned
    before = torch.get_rng_state()
    with running_on(Tuning()):
        results(layer, x, mask=torch.ones(4, 2, dtype=torch.bool))
    assert torch.equal(torch.get_rng_state(), before)

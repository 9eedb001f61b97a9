"""Every way to run a loop gives the oracle's results, free of races, and does what it is for."""

import pytest
import torch

pytest.importorskip("triton")

from schedules import choosing, fuzz_schedules
from test_triton import assert_passed, normalised_leak, plain_product
from torch.nn.utils.rnn import pack_padded_sequence
from torch.profiler import profile

from cellgen import specs
from cellgen.proofs import checking
from cellgen.runtime.triton import plan
from cellgen.runtime.triton.candidates import Stepwise
from cellgen.runtime.triton.machines.gpu import gpu_card
from cellgen.runtime.triton.machines.interpreter import TritonInterpreter
from cellgen.runtime.triton.machines.machine import Machine, running_on
from cellgen.runtime.triton.tiles import Tiles
from cellgen.tools.bench import Workload, contenders_for, shipped
from cellgen.tools.oracle import CallArgs, compare_layer, example_inputs, example_layer
from cellgen.tools.proofs import races

KINDS = {
    "library": lambda s: isinstance(s, Stepwise) and s.library,
    "tall step": lambda s: isinstance(s, Stepwise) and s.rows,
    "parts": lambda s: isinstance(s, Tiles) and s.parts > 1 and s.pipelined,
    "looped parts": lambda s: isinstance(s, Tiles) and s.parts > 1 and not s.pipelined,
    "narrow": lambda s: isinstance(s, Tiles) and s.columns == 8,
    "in turns": lambda s: isinstance(s, Tiles) and s.rows == 8 and s.team > 2 and s.pipelined,
}


def first_of(kind):
    return lambda schedules: next(filter(KINDS[kind], schedules), schedules[0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("lstm", kind) for kind in KINDS),
        *(("ln_lstm", kind) for kind in ("library", "parts")),
        ("gru", "parts"),
        ("tree_lstm", "library"),
    ],
)
def test_each_kind_of_schedule(name, kind):
    spec = getattr(specs, name)
    layer = example_layer(spec, backend="triton", dtype=torch.float64, hidden_size=24)
    call = example_inputs(layer, steps=3, batch=10 if kind == "in turns" else 2, ragged=True)
    with checking(processors=4, shared_bytes=1 << 20), choosing(first_of(kind)) as picked:
        assert_passed(compare_layer(spec, layer, call))
    assert any(map(KINDS[kind], picked))


@pytest.mark.parametrize("batching", ["dense", "lengths", "mask", "packed"])
@pytest.mark.parametrize(("schedule", "dtype"), [("persistent", torch.float64), ("step", torch.float16)], ids=str)
def test_blocks_of_steps(monkeypatch, batching, schedule, dtype):
    monkeypatch.setattr(plan, "ONE_BLOCK_BYTES", 0)
    both_ways = batching in ("lengths", "mask")
    layer = example_layer(specs.gru, backend="triton", dtype=dtype, schedule=schedule, bidirectional=both_ways)
    x, hx = example_inputs(layer, steps=4).args
    keywords = {"lengths": {"lengths": [1, 4, 0]}, "mask": {"mask": torch.rand(4, 3) < 0.6}}.get(batching, {})
    if batching == "packed":
        x = pack_padded_sequence(x.detach(), [4, 3, 1])
        x.data.requires_grad_()
    with checking() as checker:
        assert_passed(compare_layer(specs.gru, layer, CallArgs((x, hx), keywords)))
    assert sum("after" in name for name, _, _ in checker.launches) >= 3


@pytest.mark.parametrize("keywords", [{}, {"lengths": [2, 5, 0]}, {"mask": torch.arange(15).view(5, 3) % 4 > 0}])
@pytest.mark.parametrize("many_rows", [False, True])
def test_loads_of_several_waves_ahead_with_counts_of_either_width(monkeypatch, keywords, many_rows):
    if many_rows:
        monkeypatch.setattr("cellgen.runtime.triton.request.MANY_ROWS", 0)
    layer = example_layer(
        specs.indrnn, backend="triton", dtype=torch.float64, schedule="persistent", bidirectional=True
    )
    with checking() as checker:
        assert_passed(compare_layer(specs.indrnn, layer, CallArgs(example_inputs(layer, steps=5).args, keywords)))
    assert {values["PREFETCH"] for name, _, values in checker.launches if "persistent" in name} == {2}


@pytest.mark.parametrize("seed", range(4))
def test_random_cells_on_random_schedules(seed):
    assert_passed(fuzz_schedules(seed))


@pytest.mark.parametrize(
    ("spec", "width", "through_memory"),
    [
        (specs.sru, 40, set()),
        (normalised_leak, 40, set()),
        (specs.lstm, 16, set()),
        (specs.ln_lstm, 16, set()),
        (specs.lstm, 72, {"state_0_operand"}),  # split by columns: only what changes hands
    ],
)
def test_carries_stay_in_registers(monkeypatch, spec, width, through_memory):
    def accesses(steps):
        def access(self, program, addresses, write):
            if addresses.size and "persistent" in self._kernel:
                name = self._owner(program, addresses.min(), addresses.max()).name
                counts[name] = counts.get(name, 0) + 1

        counts = {}
        monkeypatch.setattr(races._Clocks, "access", access)
        with checking(shared_bytes=32 * 1024):
            layer(torch.randn(steps, 1, layer.input_size).half())[0].sum().backward()
        return {name: count for name, count in counts.items() if "state" in name and "saved" not in name}

    layer = example_layer(spec, backend="triton", dtype=torch.float16, schedule="persistent", hidden_size=width)
    few, more = accesses(1), accesses(2)
    assert few and {name for name in more if more[name] != few[name]} == through_memory


def product_on(precision, x, weight):
    machine = TritonInterpreter()
    machine.card = lambda dtype: TritonInterpreter.card(machine, dtype)._replace(precision=precision)
    layer = plain_product(1, x.shape[1], backend="triton")
    layer.load_state_dict({"cells.0.hh.weight": weight})
    with running_on(machine), torch.no_grad():
        return layer(torch.zeros(1, len(x), 1), x[None])[0][0]


def test_split_products_are_as_accurate_as_float32():
    x, weight = torch.randn(4, 64) * torch.tensor([1e-20, 1, 1e3, 1e20])[:, None], torch.randn(64, 64)
    exact, size = x.double() @ weight.double().T, x.double().abs() @ weight.double().abs().T
    assert ((product_on("split", x, weight) - exact).abs() / size).max() < 2**-22
    x[0, 0], x[1, 0] = torch.inf, torch.nan
    torch.testing.assert_close(product_on("split", x, weight)[:2], (x @ weight.T)[:2], equal_nan=True)


def test_tf32_operands_are_rounded_to_the_nearest():
    x = torch.tensor([[1 + 2**-10 - 2**-20], [-1 - 2**-12], [torch.inf], [0.0]])
    x[3].view(torch.int32).fill_(0x7FFFFFFF)  # a GPU's own NaN, which rounding would carry into the sign
    expected = torch.tensor([[1 + 2**-10], [-1], [torch.inf], [torch.nan]])
    torch.testing.assert_close(product_on("tf32", x, torch.ones(1, 1)), expected, rtol=0, atol=0, equal_nan=True)


class Idle(Machine):
    """Allocates as an H100 would, and launches nothing."""

    def card(self, dtype):
        return gpu_card("H100", 132, 227 * 1024, True, dtype)

    def session(self):
        return torch.no_grad()

    def prepare(self, kernel, arguments, options):
        return lambda grid, values: None


@pytest.mark.parametrize("bidirectional", [False, True])
def test_peak_memory_is_under_the_eager_loops(bidirectional):
    def peak(name):
        work = contenders_for(workload, layer)[name]().bind(batch).training()
        with profile(profile_memory=True) as recording:
            work()
        changes = (e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]")
        return torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()

    settings = {"backend": "triton", "schedule": "persistent", "bidirectional": bidirectional}
    workload = Workload(shipped("ln_lstm"), 100, 256, 64, settings)
    layer = workload.layer()
    batch = workload.batch_for(layer)
    with running_on(Idle()):
        assert peak("cellgen") < peak("eager")

"""Layers in `torch.export` programs and in ONNX files. Each is exported at one T, B and length, and run at others."""

import importlib
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Annotated

import pytest
import torch
from conftest import SMALL, needs_onnx
from plain import assert_close, assert_same_with_gradients, busy, leaves, randomised
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import cellgen
from cellgen import BackendError, Forest, H, Index, Input, Length, State, Static, cell, packages, specs
from cellgen.tools.bench.workload import Workload, shipped

ROOT = Path(__file__).parents[2]
large = pytest.mark.large
pytestmark = pytest.mark.filterwarnings("ignore:.*(The axis name|LeafSpec|in training mode)")

EXAMPLE, OTHER, ONES = (3, 2, 4), (9, 5, 7), (1, 1, 1)  # T, B and a length
S = Length("source")


@cell
def pointer(token: Annotated[Input, Index], memory: Annotated[Static, (S, H)], h: State, cover: Annotated[State, S]):
    weights = cellgen.softmax(memory @ h - cellgen.roll(cover, 1))
    cellgen.emit(cellgen.argmax(weights), "place")
    h = cellgen.tanh(cellgen.embedding(token, 6, H, "embed") + cellgen.linear(weights @ memory, H, "mix"))
    return h, (h, cover + weights)


class Model(nn.Module):
    def __init__(self, layer, method="__call__", **fixed):
        super().__init__()
        self.layer, self.method, self.fixed = layer, method, fixed
        self.eval()

    def forward(self, given):
        return getattr(self.layer, self.method)(**given, **self.fixed)


def free_axes(inputs):
    """`dynamic_shapes` for those axes whose size follows T, B or the length."""
    dims = dict(zip(zip(EXAMPLE, OTHER), torch.export.dims("T", "B", "S")))

    def axes(one, other):
        return {axis: dims[sizes] for axis, sizes in enumerate(zip(one.shape, other.shape)) if sizes[0] != sizes[1]}

    return {"given": tree_map(axes, inputs(*EXAMPLE), inputs(*OTHER))}


def program_of(model, inputs, **options):
    return torch.export.export(model, (inputs(*EXAMPLE),), dynamic_shapes=free_axes(inputs), **options)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def operators_of(graph):
    nested = [operators_of(attribute.g) for node in graph.node for attribute in node.attribute]
    return [(node.domain, node.op_type) for node in graph.node] + [one for inner in nested for one in inner]


def in_onnx(model, inputs):
    """A function that runs it in onnxruntime, or else in ONNX's reference evaluator, and the names of its operators."""
    import onnx
    import onnx.reference
    import onnxruntime

    given, free = {"given": inputs(*EXAMPLE)}, free_axes(inputs)
    proto = torch.onnx.export(model, kwargs=given, dynamo=True, dynamic_shapes=free, verbose=False).model_proto
    onnx.checker.check_model(proto, full_check=True)
    domains, operators = zip(*operators_of(proto.graph))
    assert set(domains) == {""} and not proto.functions
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(given, reference=False):
        feed = {one.name: value.numpy() for one, value in zip(session.get_inputs(), leaves(given), strict=True)}
        runtime = onnx.reference.ReferenceEvaluator(proto) if reference else session
        return [torch.from_numpy(result) for result in runtime.run(None, feed)]

    return run, operators


def check_onnx(model, inputs, exported=None):
    run, operators = exported or in_onnx(model, inputs)
    for sizes in (OTHER, ONES):
        given = inputs(*sizes)
        torch.testing.assert_close(run(given), [one.detach() for one in leaves(model(given))], atol=1e-5, rtol=1e-5)
    return operators


def lengths_for(steps, batch):
    """With the longest that is allowed, and 0."""
    return torch.linspace(steps, 0, batch).long()


def ragged(steps, batch, _length):
    return {"x": torch.randn(steps, batch, 5), "lengths": lengths_for(steps, batch)}


def for_pointer(steps, batch, length):
    mask = (torch.rand(batch, length) < 0.6).index_fill(1, torch.tensor(length - 1), True)
    return {
        "x": torch.randint(6, (steps, batch)),
        "lengths": lengths_for(steps, batch),
        "memory": torch.randn(batch, length, 5).masked_fill(~mask[..., None], torch.nan),
        "source_mask": mask,
    }


def for_busy(steps, batch, _length):
    mask, reset = torch.rand(2, batch, steps) < 0.6
    return {
        "x": torch.randn(batch, steps, 3).masked_fill(~mask[..., None], torch.nan),
        "hx": (torch.randn(2, batch, 5), [torch.randn(batch, 3), torch.randn(batch, 5)]),
        "mask": mask.clone(),
        "reset": reset.clone(),
        "dt": torch.rand(batch, steps),
        "site": torch.randn(batch, 2),
    }


def for_step(_steps, batch, _length):
    state = torch.randn(2, batch, 5), torch.randn(2, batch, 5)
    return {"x_t": torch.randn(batch, 5), "state": state, "reset": torch.rand(batch) < 0.5}


def pointer_model(backend, **settings):
    return Model(randomised(pointer(hidden_size=5, backend=backend, **settings)), collect=("place", "cover", "h"))


def busy_model(backend):
    return Model(randomised(busy(3, 5, 2, batch_first=True, backend=backend)), collect=("logit",))


# torch.export


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=large)])
def test_a_call_is_one_operator_that_still_checks_and_trains(strict, monkeypatch):
    monkeypatch.setenv("CELLGEN_BACKEND", "torch")  # it builds no C, and is only read when the program runs
    model = pointer_model("auto", bidirectional=True)
    program = program_of(model, for_pointer, strict=strict)
    assert [str(node.target) for node in program.graph.nodes if "cellgen" in str(node.target)] == [
        "cellgen.layer.default"
    ]
    given, loaded = for_pointer(*OTHER), reloaded(program)
    with torch.no_grad():
        assert_close(loaded(given), model(given), 0)
    given["memory"].requires_grad_()
    assert_same_with_gradients(program.module()(given), model(given), [given["memory"], *model.parameters()], 0)
    with pytest.raises(ValueError, match="x has the index 7"):
        loaded(given | {"x": torch.full_like(given["x"], 7)})


def test_saved_programs_run_in_a_fresh_process(run_python, tmp_path):
    """The stored one is in format 1, and is never written again."""
    model, given = Model(randomised(specs.gru(5, 5, backend="torch")), reverse=True), ragged(*OTHER)
    torch.export.save(program_of(model, ragged), tmp_path / "plain.pt2")
    torch.save((given, model(given)), tmp_path / "plain.pt")
    printed = run_python(f"""
        import logging, sys, pytest, torch
        plain, (given, expected) = torch.export.load("plain.pt2").module(), torch.load("plain.pt")
        torch.testing.assert_close(plain(given), expected)
        with pytest.raises(RuntimeError, match="lengths must be from 0"):
            plain(given | {{"lengths": given["lengths"] + 1}})
        with pytest.raises(RuntimeError, match="derivative"):
            plain(given)[0].sum().backward()
        assert "cellgen" not in sys.modules

        import cellgen
        logging.basicConfig(stream=sys.stdout)
        logging.getLogger("cellgen").setLevel("INFO")
        saved = {str(ROOT / "tests" / "saved" / "program-format1")!r}
        given, expected = torch.load(saved + ".pt")
        torch.testing.assert_close(torch.export.load(saved + ".pt2").module()(given), expected)
    """)
    assert "back end 'cpu'" in printed


@pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=large)])
def test_a_saved_program_or_layer_holds_none_of_the_cells_source(backend):
    @cell
    def leaky(x: Input, h: State, *, remark="secret"):
        """A secret recipe."""
        secret = cellgen.tanh(x + h)  # which is also a condition on the widths
        return 0.5 * secret

    class Scanning(Model):
        def forward(self, given):
            return super().forward(given), cellgen.scan(self.step, given["x"][0], given["x"], backend=backend)

        def step(self, h, x):
            return (secret := torch.tanh(x + h)), 0.5 * secret

    layer = leaky(5, 5, backend=backend)
    assert b"secret" not in pickle.dumps(layer) and b".py" not in pickle.dumps(layer)
    program = program_of(Scanning(layer), ragged)
    torch.export.save(program, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        assert [name for name in archive.namelist() if b"secret" in archive.read(name)] == []
    texts = [node.args[0] for node in program.graph.nodes if "cellgen" in str(node.target)]
    assert len(texts) == (2 if backend == "auto" else 0) and not any(".py" in text for text in texts)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="upgrade cellgen"):
        torch.ops.cellgen.layer(json.dumps({"format": 99}), [torch.ones(1)])


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=large)])
def test_a_tree_layer_keeps_its_forest_and_needs_cellgen(strict):
    forest, given = Forest.from_parents([[1, -1, 1], [-1]]), {"x": torch.randn(4, 5)}
    model = Model(randomised(specs.tree_lstm(5, 5, 2, backend="torch")), forest=forest, collect=("c",))
    with pytest.warns(RuntimeWarning, match="a tree layer .* will need cellgen"):
        program = torch.export.export(model, (given,), strict=strict)
    assert_close(reloaded(program)(given), model(given), 0)


@large
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_programs_of_all_that_a_call_takes(backend, strict):
    cases = [(busy_model(backend), for_busy), (pointer_model(backend), for_pointer)]
    cases.append((Model(randomised(specs.ln_lstm(5, 5, 2, backend=backend)), "step"), for_step))
    for model, inputs in cases:
        program, given = program_of(model, inputs, strict=strict), inputs(*OTHER)
        assert any("cellgen" in str(node.target) for node in program.graph.nodes) == (backend == "cpu")
        for one in (program, program.run_decompositions()):
            assert_close(reloaded(one)(given), model(given), 1e-5)


@large
def test_a_program_in_torchs_operators_takes_a_batch_of_one():
    """Transposing a result that has a Length must leave no guard on its strides."""
    model = Model(randomised(specs.luong(5, 5, batch_first=True, backend="torch")), collect=("weights",))

    def inputs(steps, batch, length):
        return {"x": torch.randn(batch, steps, 5), "memory": torch.randn(batch, length, 5)}

    program = reloaded(program_of(model, inputs))
    for sizes in (ONES, (3, 1, 2), OTHER):
        given = inputs(*sizes)
        assert_close(program(given), model(given), 1e-5)


@large
def test_a_program_draws_and_casts_as_its_layer_did_and_compiles():
    model, given = Model(randomised(specs.zoneout_lstm(5, 5, 2, dropout=0.5))).train(), ragged(*OTHER)
    with torch.autocast("cpu", torch.bfloat16):
        program = program_of(model, ragged).module()
        torch.manual_seed(1)
        expected = model(given)
    for run in (program, torch.compile(program, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        with torch.no_grad():
            assert_close(run(given), expected, 0)
    model.eval()
    fast = torch.compile(program_of(model, ragged).module(), fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(fast(given), model(given), model.parameters(), 1e-6)


@large
def test_a_program_with_packed_input():
    class Packs(Model):
        def forward(self, x):
            output, state = self.layer(x)
            return output.data, state

    model = Packs(specs.gru(5, 5))
    x = pack_padded_sequence(torch.randn(3, 2, 5), [2, 3], enforce_sorted=False)
    assert_close(torch.export.export(model, (x,)).module()(x), model(x), 0)


@large
def test_a_program_of_an_emitted_package_needs_only_that(run_python, tmp_path):
    packages.write(specs.gru._trace({})[0], tmp_path)
    start = "import sys; sys.modules['cellgen'] = None; import torch, gru; x = torch.ones(3, 2, 5)\n"
    run_python(
        f"{start}layer = gru.gru(5, 5); torch.save(layer(x), 'y.pt')\n"
        "torch.export.save(torch.export.export(layer, (x,)), 'gru.pt2')"
    )
    again = "[sys.modules.pop(name) for name in list(sys.modules) if name.startswith('gru')]; import gru\n"
    run_python(
        f"{start}{again}torch.testing.assert_close(torch.export.load('gru.pt2').module()(x), torch.load('y.pt'))"
    )


class Scanning(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.mix, self.run = nn.Linear(5, 5), run

    def forward(self, given):
        return self.run(self.mix, torch.zeros_like(given["x"][0]), **given)


def with_memory(steps, batch, length):
    return {"x": torch.randn(steps, batch, 5), "memory": torch.randn(batch, length, 5)}


@large
@pytest.mark.parametrize("size", ["T", "B", "S"])
def test_scan_does_not_keep_the_examples_size_as_a_number(size):
    def run(_mix, init, x, memory):
        steps = x.shape[0]

        def step(h, x_t, memory):
            return h + (x_t + memory.sum(1)) / {"T": steps, "B": h.shape[0], "S": memory.shape[1]}[size], None

        return cellgen.scan(step, init, x, static={"memory": memory}, backend="torch")

    with pytest.raises(cellgen.CellError, match="a size that the export leaves free"):
        program_of(Scanning(run), with_memory)


@large
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_whose_first_step_differs_takes_one_step(reverse):
    def run(mix, init, x, memory):
        cache = {}

        def step(h, x_t):
            if not cache:
                cache["weight"], h = mix.weight.tanh(), h + 1
            return (h @ cache["weight"] + x_t).tanh(), h

        return cellgen.scan(step, init, x, reverse=reverse, backend="torch")

    model = Scanning(run)
    program = reloaded(program_of(model, with_memory))
    for sizes in (OTHER, ONES):
        given = with_memory(*sizes)
        assert_close(program(given), model(given), 1e-5)


@large
def test_scan_with_lengths_needs_no_cellgen_and_every_axis_may_be_auto():
    def run(mix, init, x, lengths):
        return cellgen.scan(lambda h, x_t: (mix(h + x_t).tanh(), h), init, x, lengths=lengths, backend="torch")

    model, example, given = Scanning(run), ragged(*EXAMPLE), ragged(*OTHER)
    free = tree_map(lambda value: [torch.export.Dim.AUTO] * value.dim(), example)
    program = torch.export.export(model, (example,), dynamic_shapes=(free,))
    assert not any("cellgen" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(given), model(given), 1e-5)


@large
def test_a_module_that_changed_since_its_last_call_is_not_exported():
    class Leaky(nn.Module):
        def forward(self, x, h):
            return h + x / self.tau

    module, given = Leaky(), ragged(*OTHER)
    module.tau = 2.0
    model = Model(cellgen.from_module(module, torch.ones(2, 5), torch.ones(2, 5)))
    module.tau = 3.0
    with pytest.raises(ValueError, match=r"tau was 2.0 .* Call it once"):
        program_of(model, ragged)
    expected = model(given)
    assert_close(program_of(model, ragged).module()(given), expected, 1e-6)


# ONNX


@needs_onnx
def test_onnx_of_a_cell_is_one_loop():
    model = Model(randomised(specs.gru(5, 5, backend="torch")))
    run, _ = exported = in_onnx(model, ragged)
    assert check_onnx(model, ragged, exported).count("Scan") == 1
    with pytest.raises(Exception, match="out of data bounds"):
        run({"x": torch.ones(3, 1, 5), "lengths": torch.tensor([4])})


@large
@needs_onnx
def test_onnx_of_a_memory_and_indices():
    model, given = pointer_model("torch"), for_pointer(*OTHER)
    run, _ = exported = in_onnx(model, for_pointer)
    assert check_onnx(model, for_pointer, exported).count("Scan") == 1
    with pytest.raises(Exception, match="out of data bounds"):
        run(given | {"x": torch.full_like(given["x"], 6)})


@large
@needs_onnx
def test_onnx_of_masks_resets_and_further_inputs():
    assert check_onnx(busy_model("auto"), for_busy).count("Scan") == 2


@large
@needs_onnx
def test_onnx_of_a_step_has_no_loop():
    assert "Scan" not in check_onnx(Model(randomised(specs.ln_lstm(5, 5, 2)), "step"), for_step)


@needs_onnx
@pytest.mark.parametrize(
    ("kind", "settings", "keywords", "operator"),
    [
        (nn.LSTM, {"bidirectional": True}, {}, "LSTM"),
        pytest.param(nn.GRU, {"num_layers": 2, "bias": False}, {"reverse": True}, "GRU", marks=large),
        pytest.param(nn.GRU, {"bidirectional": True}, {}, "GRU", marks=large),
        pytest.param(nn.RNN, {"bidirectional": True, "nonlinearity": "relu"}, {}, "RNN", marks=large),
        pytest.param(nn.RNN, {}, {}, "RNN", marks=large),
        pytest.param(nn.LSTM, {"proj_size": 3}, {}, "Scan", marks=large),
        pytest.param(nn.LSTM, {}, {"collect": ("c",)}, "Scan", marks=large),
    ],
)
def test_onnx_of_from_rnn(kind, settings, keywords, operator):
    layer = cellgen.from_rnn(kind(5, 6, **settings), backend="torch")

    def inputs(*sizes):
        given = ragged(*sizes)
        return given | {"hx": tree_map(torch.randn_like, layer(given["x"])[1])}

    model = Model(layer, **keywords)
    run, operators = in_onnx(model, inputs)
    check_onnx(model, inputs, (run, operators))
    assert {"LSTM", "GRU", "RNN", "Scan"} & set(operators) == {operator}
    if operator in ("LSTM", "GRU"):  # the reference evaluator's run on past a sequence's end
        given = inputs(*OTHER)
        assert not run(given, reference=True)[0][torch.arange(OTHER[0])[:, None] >= given["lengths"]].any()


@large
@needs_onnx
@pytest.mark.parametrize("name", [name for name in specs.__all__ if "tree" not in name and name != "rssm"])
def test_onnx_of_every_spec(name):
    settings = SMALL.get(name, {}) | {"bidirectional": True, "backend": "torch"}
    workload = Workload(shipped(name), hidden_size=4 if name == "kalman" else 16, settings=settings)
    layer = workload.layer()

    def inputs(steps, batch, length):
        positions = dict.fromkeys(workload.capacities(layer), length)
        made = workload._replace(steps=steps, batch=batch, positions=positions, ragged_positions=True).batch_for(layer)
        counts = {f"{name}_lengths": counts for name, counts in made.counts.items()}
        given = {"x": made.x, **made.further, "lengths": lengths_for(steps, batch), **counts}
        return {name: value.detach() for name, value in given.items()}

    assert check_onnx(Model(layer), inputs).count("Scan") == 2


@large
@needs_onnx
def test_onnx_of_a_cell_that_draws_agrees_in_distribution():
    layer = randomised(specs.rssm(5, 8, action_size=2, backend="torch", bidirectional=True, **SMALL["rssm"]))
    model = Model(layer)

    def inputs(steps, batch, _length):
        return {"x": torch.ones(steps, batch, 5), "action": torch.ones(steps, batch, 2)}

    run, _ = in_onnx(model, inputs)
    given = inputs(4, 20_000, 0)
    found, expected = run(given)[0], model(given)[0]
    assert not torch.equal(found, run(given)[0])
    for moment in (lambda y: y.mean(1), lambda y: (y[1:] * y[:-1]).mean(1), lambda y: y[-1].T.cov()):
        torch.testing.assert_close(moment(found), moment(expected), atol=0.025, rtol=0)


@large
@needs_onnx
def test_onnx_keeps_small_and_large_numbers():
    @cell
    def extremes(x: Input, h: State):
        tiny = 1e-12 * x.abs()
        parts = cellgen.softplus(x), cellgen.logsigmoid(x), cellgen.expm1(tiny), cellgen.log1p(tiny), tiny + 1e-9
        others = cellgen.expm1(x), cellgen.log1p(x.abs()), cellgen.elu(x), cellgen.sqrt(x.abs()) + cellgen.atan(x)
        return cellgen.concat([*parts, *others, cellgen.rsqrt(x * x), cellgen.erf(x), cellgen.flip(x) ** 3, h]), (
            h + 1,
        )

    def inputs(steps, batch, _length):
        return {"x": torch.tensor([-60.0, -17, -1e-4, 0.3, 17, 60]).repeat(steps, batch, 1)}

    model, given = Model(extremes(6, 6, backend="torch")), inputs(*OTHER)
    torch.testing.assert_close(in_onnx(model, inputs)[0](given)[0], model(given)[0], atol=0, rtol=1e-5)


@large
@needs_onnx
def test_onnx_keeps_integers_exact_or_fails_and_keeps_a_nan():
    class Loop(nn.Module):
        def forward(self, x, v):
            return cellgen.scan(lambda total, xs: (total + xs[0], torch.xlogy(0 * xs[0], xs[1])), x[0], (x, v))

    def inputs(steps, batch, _length):
        return {"x": torch.full((steps, batch), 2**24 + 1), "v": torch.full((steps, batch), torch.nan)}

    model, given = Model(Loop()), inputs(*OTHER)
    run = in_onnx(model, inputs)[0]
    torch.testing.assert_close(run(given), list(leaves(model(given))), equal_nan=True)
    with pytest.raises(Exception, match="out of data bounds"):
        run(given | {"x": given["x"] << 30})


@cell
def ringing(x: Input, lag: Annotated[Input, Index], at: Annotated[State, Index], line: Annotated[State, 40]):
    v = cellgen.conv2d(x.view(1, 1, -1), 1, (1, 3), "near").flatten() * 3
    y = v % 0.7 + cellgen.round(v) + cellgen.fmod(v, 0.3) + line.gather(-1, (at - lag) % 40) + x.gather(-1, lag // 2)
    return y, ((at + 1) % 40, line.scatter(-1, at, y.mean()).scatter_add(-1, (v * 9).long() % 40, v))


def for_ringing(steps, batch, _length):
    return {"x": torch.randn(steps, batch, 5), "lag": torch.randint(4, (steps, batch))}


@large
@needs_onnx
def test_computed_indices_and_their_check():
    model, given = Model(ringing(5)), for_ringing(*OTHER)
    onnx, program = in_onnx(model, for_ringing), reloaded(program_of(model, for_ringing))
    check_onnx(model, for_ringing, onnx)
    assert_close(program(given), model(given), 1e-6)
    for run in (onnx[0], program):
        with pytest.raises(Exception, match=r"out of data bounds|index"):
            run(given | {"lag": given["lag"] + 10})


@large
def test_an_emitted_package_keeps_a_table_in_place(run_python, tmp_path):
    packages.write(ringing._trace({})[0], tmp_path)
    layer, given = ringing(5), for_ringing(*OTHER)
    torch.save((layer.state_dict(), given, layer(**given)), tmp_path / "case.pt")
    run_python(
        "import sys; sys.modules['cellgen'] = None; import torch, ringing\n"
        "weights, given, expected = torch.load('case.pt'); layer = ringing.ringing(5); layer.load_state_dict(weights)\n"
        "torch.testing.assert_close(layer(**given), expected)"
    )


@large
@needs_onnx
def test_from_module_and_scan():
    class Loop(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(5, 6), nn.Linear(6, 2)

        def forward(self, x, lengths):
            def step(h, x_t):
                h = self.cell(x_t, h)
                return h, self.head(h)

            return cellgen.scan(step, x.new_zeros(x.shape[1], 6), x, lengths=lengths)

    imported = cellgen.from_module(nn.GRUCell(5, 6), torch.randn(2, 5), torch.randn(2, 6))
    for model in (Model(imported), Model(Loop())):
        assert check_onnx(model, ragged).count("Scan") == 1
        given = ragged(*OTHER)
        assert_close(reloaded(program_of(model, ragged))(given), model(given), 1e-6)


@large
@needs_onnx
def test_scan_with_a_memory():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(5, 5)

        def forward(self, x, memory):
            def step(h, x_t, memory):
                weights = (memory @ h.unsqueeze(-1)).softmax(1)
                return torch.tanh(x_t + self.mix((weights * memory).sum(1))), weights.squeeze(-1)

            return cellgen.scan(step, torch.zeros_like(x[:, 0]), x, static={"memory": memory}, dim=1)

    def inputs(steps, batch, length):
        return {"x": torch.randn(batch, steps, 5), "memory": torch.randn(batch, length, 5)}

    assert check_onnx(Model(Reader()), inputs).count("Scan") == 1


@needs_onnx
def test_what_onnx_cannot_hold_says_so(monkeypatch):
    def refusal(model, x):
        with pytest.raises(torch.onnx.OnnxExporterError) as caught:
            torch.onnx.export(model, kwargs={"given": {"x": x}}, dynamo=True, verbose=False)
        return f"{type(caught.value.__cause__).__name__}: {caught.value}"

    x = torch.ones(2, 5)
    found = refusal(Model(specs.tree_lstm(5, 5), forest=Forest.from_parents([[1, -1]])), x)
    assert (
        found.startswith(BackendError.__name__) and "a tree layer cannot be exported to ONNX. Use torch.export" in found
    )
    assert "Call eval()" in refusal(Model(specs.zoneout_lstm(5, 5)).train(), x)

    def dropping(mix, init, x):
        return cellgen.scan(lambda h, x_t: (nn.functional.dropout(h + x_t, 0.5, mix.training), h), init, x)

    assert "Call eval()" in refusal(Scanning(dropping), x)
    monkeypatch.setattr("cellgen.runtime.export.record.OLDEST_TORCH", "99")
    assert "Upgrade to torch 99" in refusal(Model(specs.gru(5, 5)), x)


@large
@needs_onnx
def test_the_example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    figures = importlib.import_module("export_onnx").main(["--steps", "100", "--folder", str(tmp_path)])
    assert figures["whole"] < 1e-4 and figures["streamed"] < 1e-4 and figures["accuracy"] > 0.8

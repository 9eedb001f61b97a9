"""The benchmark's rivals compute the same cell, and its scripts run. Nothing here asserts a time."""

import json
import os
import re
import subprocess
import sys
import time
import types
from pathlib import Path
from typing import Annotated

import pytest
import torch
from conftest import HAS_TORCHSCRIPT, SMALL, needs_torchscript

import cellgen
from cellgen import Children, Edge, H, Index, Input, Length, State, Static, cell, specs
from cellgen.tools.bench import Mismatch, Task, Workload, check, contenders_for, interleave, shipped, syntax_trees
from cellgen.tools.bench.fresh import peak_mib
from cellgen.tools.bench.suite import checked_tasks, schedules_of
from cellgen.tools.bench.workload import spread_lengths

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@cell
def sundry(x: Input, context: Static, h: State, *, scale=2.0):
    joined = cellgen.concat([cellgen.dropout(x, 0.5, per="sequence"), context, cellgen.param("extra", 2)])
    v = cellgen.rms_norm(cellgen.linear(joined, H, "ih") + cellgen.linear(h, H, "hh", groups=2), "norm")
    v = cellgen.where((v > 0) & ~(v > 1), torch.nn.functional.gelu(v), cellgen.softmax(v)) / cellgen.sqrt(H)
    return cellgen.maximum(v - v.mean(), -0.1) * scale + v[:1].tanh() * v.std(), (cellgen.softplus(v) / H,)


@cell
def sundry_tree(x: Input, label: Edge, h: Children):
    message = cellgen.linear(cellgen.concat([h, label, x]), H, "message")
    gathered = cellgen.max_children(message) + cellgen.mean_children(h) + 0.1 * cellgen.num_children()
    return cellgen.tanh(gathered + cellgen.linear(x, H, "ih"))


@cell
def sundry_axes(x: Annotated[Input, (3, 4)], context: Annotated[Static, (4, 2)], S: Annotated[State, (2, 4, 4)]):
    W, row = cellgen.param("W", (4, 4)), x.mean(-2)
    v = cellgen.linear(x, 4, "ih", groups=2) @ (S + row * W) + torch.einsum("ik,k", x, row).unsqueeze(-1)
    v = cellgen.stack(v.cumsum(-2).roll(1, -1).unbind(-2)[::2], -2).repeat_interleave(2, -2).flip(-1)
    v = cellgen.where(row > 0, cellgen.log_softmax(v, -2), cellgen.normalize(v).mT) - torch.sum(v, -1)[..., None]
    A = context.mT @ context + cellgen.eye(2)
    solved = cellgen.solve(A, row @ context) @ (cellgen.inverse(A) + cellgen.cholesky(A))
    joined = cellgen.concat([solved.expand(2, 2), cellgen.logsumexp(v, -1), (W @ S)[..., 0], S.amax(-2)])
    return joined.view(-1, 1, 7).squeeze(-2), (cellgen.tanh(v + cellgen.outer(row, torch.flatten(x, -2)[:4])),)


@cell
def axes_tree(x: Input, S: Annotated[Children, (2, 4)]):
    key = x.view(2, 4)
    gathered = cellgen.sum_children(cellgen.softmax_children((S * key).sum(-1, keepdim=True)) * S)
    return cellgen.tanh(gathered + cellgen.max_children(S) + cellgen.mean_children(S) + cellgen.linear(key, 4, "ih"))


@cell
def noisy(x: Input, h: State, *, noise=0.2):
    drawn = cellgen.normal(H) + cellgen.uniform((2, H // 2)).flatten() + cellgen.categorical(cellgen.param("odds", H))
    return cellgen.tanh(cellgen.linear(x, H, "ih") + cellgen.linear(h, H, "hh") + noise * drawn)


S = Length("source")


@cell
def sundry_lengths(
    x: Input,
    memory: Annotated[Static, (S, 4)],
    prior: Annotated[Input, S],
    h: State,
    coverage: Annotated[State, S],
    heat: Annotated[State, S, cellgen.Init(0.5)],
):
    nearby = cellgen.conv1d(cellgen.stack([coverage, heat], -1), 4, 3, "nearby")
    scores = (memory + nearby) @ cellgen.linear(h, 4, "query") / cellgen.sqrt(S) + cellgen.layer_norm(prior)
    weights = scores.softmax(-1) * cellgen.normalize(prior) + cellgen.log_softmax(scores) / (2 * S + 1)
    pooled = [weights @ memory, memory.mean(-2), nearby.amax(-2), nearby.var(-2, correction=0), heat.sum()]
    pooled += [torch.einsum("s,sk->k", scores, memory), cellgen.one_hot(cellgen.argmax(scores), S) @ memory]
    h = cellgen.tanh(cellgen.linear(cellgen.concat([x, *pooled]), H, "ih"))
    return memory * scores.cumsum(-1)[..., None], (h, coverage + weights + 0.1, cellgen.sigmoid(scores))


@cell
def feedback(given: Annotated[Input, Index], forced: Annotated[Input, 1], h: State, choice: Annotated[State, Index]):
    letter = cellgen.where(forced > 0.7, given, choice)
    joined = cellgen.concat([cellgen.embedding(letter, 5, 4, "letters"), cellgen.one_hot(given, 3), h])
    h = cellgen.tanh(cellgen.linear(joined, H, "ih"))
    return h, cellgen.argmax(cellgen.linear(h, 5, "predict"))


@cell
def ringing(x: Input, at: Annotated[State, Index], line: Annotated[State, 6]):
    v = cellgen.conv2d(x.view(1, 2, -1), 1, 3, "near").flatten() * 3
    places = cellgen.round(v).long() % 6
    y = v % 0.7 + cellgen.gather(line, -1, places) + line[..., at] + cellgen.param("table", (6, 6))[at, (at * 5) % 6]
    return y, ((at + 1) % 6, cellgen.scatter_add(cellgen.scatter(line, -1, at, y.mean()), -1, places, v))


def small(load_cell, **settings):
    return Workload(load_cell, 4, 3, 8, {"backend": "torch", **settings}, dtype=torch.float64, positions={"source": 5})


def assert_rivals_agree(workload, rivals):
    layer = workload.layer().eval()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    batch, makers = workload.batch_for(layer), contenders_for(workload, layer)
    expected = makers["cellgen"]().bind(batch).training()()
    for name in rivals:
        rival = makers[name]()
        rival.module.eval()
        torch.testing.assert_close(rival.bind(batch).training()(), expected, atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("name", sorted({*specs.__all__} - {"rssm"}))  # that one samples
def test_rivals_equal_the_layer(name):
    if "tree" in name:
        assert_rivals_agree(small(shipped(name)), ["recursion", "levels"])
    else:
        # As wide as both directions, since a further input that is D wide goes to every layer.
        stack = small(shipped(name), input_size=16, bidirectional=True, num_layers=2, **SMALL.get(name, {}))
        assert_rivals_agree(stack._replace(lengths=[4, 1, 3], ragged_positions=True), ["eager", "hoisted"])


def test_rivals_take_the_rest_of_the_language():
    assert_rivals_agree(small(lambda: sundry, scale=3.0), ["eager", "hoisted", *["script"] * HAS_TORCHSCRIPT])
    assert_rivals_agree(small(lambda: sundry_tree), ["recursion", "levels"])


def test_rivals_take_values_with_several_axes():
    both_ways = small(lambda: sundry_axes, bidirectional=True)._replace(lengths=[4, 1, 3])
    assert_rivals_agree(both_ways, ["eager", "hoisted"])
    assert_rivals_agree(small(lambda: axes_tree), ["recursion", "levels"])


@pytest.mark.parametrize("ragged", [False, True])
def test_rivals_take_lengths(ragged):
    workload = small(lambda: sundry_lengths)._replace(ragged_positions=ragged)
    assert_rivals_agree(workload, ["eager", "hoisted", *["script"] * HAS_TORCHSCRIPT])


def test_rivals_take_indices():
    workload = small(lambda: feedback)
    assert_rivals_agree(workload, ["eager", "hoisted", *["script"] * HAS_TORCHSCRIPT])
    assert workload.batch_for(workload.layer()).x.unique().tolist() == [0, 1, 2]


def test_rivals_take_computed_indices_and_stencils():
    assert_rivals_agree(small(lambda: ringing), ["eager", "hoisted"])


@pytest.mark.parametrize("name", ["luong", "bahdanau", "location_attention"])
def test_a_recorded_decoder_masks_only_its_scores_and_computes_its_keys_once(name):
    copy = cell(getattr(specs, name).function)  # which has no rival written by hand
    workload = small(lambda: copy, **SMALL.get(name, {}))._replace(ragged_positions=True)
    assert_rivals_agree(workload, ["eager"])
    recorded = contenders_for(workload, workload.layer())["eager"]().module[0].recorded
    assert (recorded.cell.code.count("where("), recorded.per_call.code.count("linear(")) == (1, name != "luong")


def test_a_memory_trains_and_a_ragged_one_has_sources_of_all_sizes():
    workload = small(shipped("luong"))._replace(batch=10, positions={"source": 20}, ragged_positions=True)
    batch = workload.batch_for(workload.layer())
    assert [leaf.shape for leaf in batch.leaves] == [(4, 10, 8), (10, 20, 8)]
    assert sorted(batch.counts["source"].tolist()) == list(range(2, 21, 2))


@pytest.mark.parametrize(
    ("length", "status", "expected"),
    [("source=6", 0, "source=6, ragged"), ("target=6", 2, "no Length named 'target'"), ("6", 2, "source=50")],
)
def test_the_command_sets_a_length(length, status, expected, capsys):
    main = pytest.importorskip("cellgen.tools.cli").main
    flags = ["-T3", "-B2", "-H8", "--ragged", "--backend=torch", "--rival=eager", "--quick", "--seconds=0"]
    with pytest.raises(SystemExit) as stop:
        main(["bench", "luong", "--length", length, *flags])
    assert (stop.value.code or 0) == status and expected in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("workload", "rivals"),
    [
        (small(shipped("rssm"), **SMALL["rssm"]), ["eager"]),
        (small(lambda: noisy), ["eager", "hoisted", *["script"] * HAS_TORCHSCRIPT]),
    ],
    ids=["rssm", "noisy"],
)
def test_the_rivals_of_a_cell_that_samples_agree_in_distribution(workload, rivals):
    tasks, problems = checked_tasks(workload, workload.layer(), rivals)
    assert not problems
    assert not any(torch.equal(task.forward(), task.forward()) for task in tasks.values())


@pytest.mark.parametrize("noise", [0.0, 0.1, 0.4])
def test_a_rival_with_the_wrong_noise_is_noticed(noise):
    workload = small(lambda: noisy, noise=0.2)
    layer = workload.layer()
    wrong = contenders_for(small(lambda: noisy, noise=noise), layer)["eager"]()
    with pytest.raises(Mismatch, match="outputs of 'eager'"):
        check("eager", wrong, contenders_for(workload, layer)["cellgen"](), workload.batch_for(layer))


@pytest.mark.parametrize("name", ["ln_lstm", "zoneout_lstm", "lif", "gated_delta", "luong", "location_attention"])
@needs_torchscript
def test_torchscript_rivals_equal_the_layer(name):
    assert_rivals_agree(small(shipped(name)), ["script"])


@pytest.mark.parametrize("name", ["ln_lstm", "zoneout_lstm", "gated_delta", "bahdanau", "location_attention"])
def test_the_cell_is_one_graph_for_torch_compile(name, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda module, **keywords: compile(module, backend="eager", **keywords))
    assert_rivals_agree(small(shipped(name)), ["compile"])


def test_an_eager_rival_makes_the_calls_that_a_user_would():
    def step_of(name, form):
        workload = small(shipped(name))
        return contenders_for(workload, workload.layer())[form]().module[0].steps.cell.code

    assert (step_of("ligru", "eager").count("linear("), step_of("ligru", "eager").count("layer_norm(")) == (2, 1)
    assert (step_of("ligru", "hoisted").count("linear("), step_of("ligru", "hoisted").count("layer_norm(")) == (1, 0)
    assert "dropout" not in step_of("awd_lstm", "eager")  # the weights' mask is drawn once per call
    delta = step_of("gated_delta", "eager")
    assert (delta.count("einsum("), delta.count("normalize(")) == (2, 2)


@pytest.mark.parametrize("name", ["zoneout_lstm", "awd_lstm"])
def test_a_random_rival_is_checked_in_eval_mode_and_timed_in_training_mode(name):
    workload = small(shipped(name))
    tasks, problems = checked_tasks(workload, workload.layer(), ["eager"])
    assert not problems
    assert not any(torch.equal(task.forward(), task.forward()) for task in tasks.values())


def test_built_in_lstm_is_timed_packed_and_padded():
    workload = small(shipped("gru"))._replace(lengths=[4, 1, 3])
    layer = workload.layer()
    batch, makers = workload.batch_for(layer), contenders_for(workload, layer)
    check("lstm", makers["lstm"](), makers["cellgen"](), batch)
    assert makers["lstm"]().bind(batch).training()()[0].shape == (4, 3, 8)
    assert makers["lstm-packed"]().bind(batch).training()()[0].shape == (8, 8)


def test_contenders_take_turns():
    calls = []
    timings = interleave({name: lambda name=name: calls.append(name) for name in "ab"}, seconds=0, least_rounds=4)
    assert "".join(calls).endswith("abababab") and timings["a"].calls == 4


def test_workloads_are_as_described():
    assert sorted(spread_lengths(100, 10)) == list(range(10, 101, 10))
    assert all(8 <= len(tree) <= 50 and tree.count(-1) == 1 for tree in syntax_trees(20))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_sees_what_was_freed_again():
    assert 60 < peak_mib(lambda: torch.ones(2**24).sum(), "cpu") < 100


def test_the_cpu_script_reports_figures_and_targets(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import cpu

    groups = ["headline", "inference", "trees", "from_rnn", "ragged", "step", "gates", "specs", "imported", "scan"]
    groups += ["kinds", "acting", "bfloat16"]
    files = ["--json", str(tmp_path / "cpu.json"), "--plot", str(tmp_path / "cpu.png")]
    assert cpu.main([*groups, "--tiny", "--backend", "torch", "--only", "ln_lstm", "--only", "tree_gru", *files]) == 0
    figures = json.loads((tmp_path / "cpu.json").read_text())["figures"]
    assert {figure["group"] for figure in figures} == set(groups)
    assert all(f["met"] == (f["value"] >= f["at_least"]) for f in figures if f["at_least"])


def test_saved_bytes_counts_shared_memory_once(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import cpu

    x = torch.ones(100, requires_grad=True)
    assert cpu.saved_bytes(Task(lambda: (x[:50] * x[50:]).exp(), [x])) == 4 * (100 + 50)


def test_the_gpu_script_runs_from_a_bare_checkout(tmp_path):
    for absent in ("typer", "rich", "matplotlib", "conllu", "cloudpickle"):
        (tmp_path / f"{absent}.py").write_text(f"raise ImportError('{absent} is not installed')")
    command = [sys.executable, BENCHMARKS / "gpu.py", "--tiny", "--json", tmp_path / "gpu.json"]

    def run(*arguments, status=0):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads((tmp_path / "gpu.json").read_text())

    saved = run("ln_lstm:bfloat16", "sanitizer")
    assert [figure["at_least"] for figure in saved["figures"]] == [None, 1, 25, None]
    assert saved["notes"][0].startswith("sanitizer: did not run")
    figures = run("compile", "lstm:bfloat16")["figures"]
    assert figures[:4] == saved["figures"] and [figure["at_most"] for figure in figures[4:]] == [7, None, None]
    saved = run("headline", "--minutes", "0", status=1)
    assert not saved["figures"]  # each stage has replaced its own
    assert len(saved["failures"]) > 5 and all("no time left" in failure for failure in saved["failures"])


@pytest.mark.parametrize("command", ["tests", "headline", "loops"])
def test_each_gpu_command_reaches_all_its_stages_in_under_8_minutes(command, tmp_path, monkeypatch):
    import gpu
    import gpu_groups

    def overrun(stages, stage, seconds, path):
        given[stage] = seconds
        clock[0] += seconds + gpu._GRACE_SECONDS

    given, clock = {}, [0.0]
    monkeypatch.setattr(gpu, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(gpu, "assemble", lambda folder: None)
    monkeypatch.setattr(gpu, "run_stage", overrun)
    gpu.main([command, "--tiny", "--json", str(tmp_path / "gpu.json")])
    assert list(given) == list(gpu.COMMANDS[command]) and min(given.values()) > 20 and clock[0] < 470
    assert all(hasattr(gpu_groups.Groups, stage.split(":")[0]) for stage in given if ":" in stage)
    assert command != "headline" or next(iter(given.items())) == ("lstm:bfloat16", pytest.approx(110))
    assert gpu.results_of("NVIDIA H100 80GB HBM3") == BENCHMARKS.resolve() / "results" / "nvidia-h100-80gb-hbm3.json"


def test_a_handwritten_rival_is_checked_and_then_given_its_own_layout(monkeypatch):
    import handwritten

    def scan(forget, inputs):
        """As accelerated-scan's: on contiguous `[B, C, T]`."""
        assert forget.is_contiguous() and inputs.is_contiguous()
        states = [inputs[..., 0]]
        for step in range(1, inputs.shape[2]):
            states.append(forget[..., step] * states[-1] + inputs[..., step])
        return torch.stack(states, 2)

    recurrence, module = handwritten.RECURRENCES["first_order"], types.SimpleNamespace(scan=scan)
    monkeypatch.setitem(sys.modules, "accelerated_scan.scalar", module)
    workload = Workload(lambda: recurrence.cell, 5, 2, 3, {"backend": "torch"})
    layer = workload.layer()
    given = "accelerated-scan, Triton", recurrence, workload, layer, handwritten.batch_of(recurrence, workload, layer)
    assert [leaf.shape for leaf in handwritten.checked_task(*given).leaves] == [(2, 3, 5)] * 2
    module.scan = lambda forget, inputs: scan(inputs, forget)
    with pytest.raises(Mismatch):
        handwritten.checked_task(*given)


def test_a_gpu_stage_that_hangs_says_where_and_is_ended(tmp_path, capfd):
    import gpu

    script = "import subprocess, time; subprocess.Popen(['sleep', '60']); time.sleep(60)"
    assert gpu.run([sys.executable, "-S", "-c", script], os.environ, time.monotonic() + 2) is None
    assert "KeyboardInterrupt" in capfd.readouterr().err


def test_a_benchmark_names_the_schedules_that_ran():
    pytest.importorskip("triton")
    layer = specs.gru(3, 4, backend="triton", schedule="persistent")
    layer(torch.randn(2, 1, 3))[0].sum().backward()
    assert re.fullmatch("forward: persistent, split by rows.*; backward: persistent, .*", schedules_of(layer))

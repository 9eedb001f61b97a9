"""`chunked=`: what is found to be linear, and that chunks mean what the loop means. `fuzz_linear.py` runs any seeds."""

import copy
import math
import pickle
from typing import Annotated

import numpy
import pytest
import torch
import torch.nn.functional as F
from conftest import HAS_TRITON
from fuzz_linear import check_almost_linear, check_cell
from torch import nn
from torch.testing import assert_close

import cellgen
from cellgen import CellError, Dim, H, Input, State, cell, einsum, linear, outer, packages, scan, specs, tanh
from cellgen.passes.linear.parts import split
from cellgen.runtime.calls import chunking
from cellgen.runtime.calls.parts import Parts
from cellgen.runtime.layouts import Steps

FEEDBACK = torch.tensor([2 * 0.9997 * math.cos(0.003), -(0.9997**2)])  # 20 Hz at 44.1 kHz


@cell
def delta(
    q: Annotated[Input, 4],
    k: Annotated[Input, 4],
    v: Annotated[Input, 3],
    keep: Annotated[Input, 1],
    S: Annotated[State, (4, 3)],
):
    S = keep[..., None] * S
    S = S + outer(k, v - k @ S)
    return q @ S, (S,)


@cell
def gated(
    q: Annotated[Input, 4],
    k: Annotated[Input, 4],
    v: Annotated[Input, 3],
    keep: Annotated[Input, 1],
    S: Annotated[State, (4, 3)],
):
    S = keep[..., None] * S + outer(k, v)
    return q @ S, (S,)


@cell
def average(x: Annotated[Input, 2], keep: Annotated[Input, 1], h: Annotated[State, 2]):
    return keep * h + x


def inputs_of(layer, steps, batch=2, dtype=torch.float64, device="cpu"):
    given = {name: torch.randn(steps, batch, width) for name, _, width in layer._sized[0].signature.arguments}
    given["keep"] = 1 - 0.01 * torch.rand_like(given["keep"])
    if "k" in given:
        given["k"] = 0.5 * F.normalize(given["k"], dim=-1)
    return {name: value.to(device, dtype).requires_grad_() for name, value in given.items()}


def output_of(layer, given, **keywords):
    (_, x), *rest = given.items()
    return layer(x, **dict(rest), **keywords)[0]


def results_of(layer, chunked, given, **keywords):
    layer.chunked = chunked
    y = output_of(layer, given, **keywords)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), list(given.values()))


def ran_in_chunks(layer):
    return isinstance(layer._sized[0].plans[0].plan.levels[0][0], Parts)


@pytest.mark.parametrize(("name", "seed"), [*(("torch", seed) for seed in (1, 62, 564, 624)), ("cpu", 5)])
def test_random_linear_cell(name, seed):
    check_cell(seed, name)


def test_a_random_linear_step_in_plain_torch():
    check_cell(7, "torch", through_scan=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_cell_that_is_almost_linear_is_refused_at_its_line(seed):
    check_almost_linear(seed)


@pytest.mark.parametrize("equations", [delta, average])
def test_hard_decays_and_a_flaw_before_a_reset(equations, backend, device):
    layer = equations(backend=backend, dtype=torch.float64)
    given, reset = inputs_of(layer, 20, device=device), torch.zeros(20, 2, dtype=torch.bool, device=device)
    given["keep"].detach()[[1, 2, 11, 12, 17], 0, 0] = torch.tensor([0, -1, 1e-200, 3, 0]).to(given["keep"])
    next(iter(given.values())).detach()[5, 1, 0], given["keep"].detach()[6, 1], reset[9, 1] = math.inf, math.nan, True
    loop, chunks = (results_of(layer, chunked, given, reset=reset) for chunked in (False, True))
    assert ran_in_chunks(layer) and not chunks[0][5:9, 1].isfinite().all(-1).any()
    assert_close(chunks[0][:5], loop[0][:5])
    for ours, theirs in zip(chunks, loop):
        assert_close((ours[9:], ours[:, 0]), (theirs[9:], theirs[:, 0]))
        assert ours[9:].isfinite().all()


@pytest.mark.parametrize("name", ["q", "k", "v", "keep"])
@pytest.mark.parametrize("equations", [delta, gated])
def test_a_flawed_input_gives_no_finite_gradient_that_is_wrong(equations, name):
    layer = equations(backend="cpu", dtype=torch.float64)
    given, found = inputs_of(layer, 20), []
    given[name].detach()[7, 0, 0], reset = math.inf, torch.arange(20)[:, None].expand(20, 2) == 10
    for layer.chunked in (False, True):
        losses = output_of(layer, given).sum(), output_of(layer, given, reset=reset).sum()
        found.append([one for loss in losses for one in torch.autograd.grad(loss, list(given.values()))])
    for loop, chunks in zip(*found):
        assert_close(chunks[chunks.isfinite()], loop[chunks.isfinite()])


@pytest.mark.parametrize("equations", [delta, average])
def test_a_state_that_overflows_starts_afresh_after_a_reset(equations):
    layer = equations(backend="cpu", dtype=torch.float64)
    given, reset = inputs_of(layer, 40), torch.arange(40)[:, None].expand(40, 2) == 27
    given["keep"].detach()[4:27] = 1e20
    loop, chunks = (results_of(layer, chunked, given, reset=reset) for chunked in (False, True))
    assert not loop[0][26].isfinite().any()
    assert_close([chunks[0][:15], *(one[27:] for one in chunks)], [loop[0][:15], *(one[27:] for one in loop)])


def growing_from_zero(given, start):
    given["keep"][:16], given.get("v", given.get("x"))[:16] = 1e10, 0


def growing_from_tiny(given, start):
    given["keep"][:5], given.get("v", given.get("x"))[:16] = 1e10, 0
    start += 1e-30


def dipping(given, start):
    given["keep"][:8], given["x"][:16] = torch.tensor([1e-12] * 4 + [1e12] * 4)[:, None, None], 0
    start += 1e12


def large_keys_that_write_nothing(given, start):
    given["k"][:16], given["v"][:16] = 30, 0


def growth_that_the_recall_cancels(given, start):
    given["keep"][:], given["k"][:] = 2, torch.eye(4).repeat(16, 1)[:, None]


def writes_that_expand_and_contract(given, start):
    given["keep"][:], given["k"][:] = (
        1,
        torch.tensor([[101**0.5, 0, 0, 0], [0.99**0.5, 0, 0, 0]]).repeat(32, 1)[:, None],
    )


def huge_start(given, start):
    given["keep"][:] = 1e-4
    start += 1e30


def scaled(scale):
    return lambda given, start: [given[name].mul_(scale**power) for name, power in (("q", 1), ("k", 1), ("v", -1))]


OUT_OF_RANGE = [
    *[(equations, change) for equations in (delta, average) for change in (growing_from_zero, growing_from_tiny)],
    *((average, dipping), (delta, large_keys_that_write_nothing), (gated, scaled(1e20)), (gated, scaled(1e-22))),
    *((delta, growth_that_the_recall_cancels), (gated, huge_start), (average, huge_start)),
    (delta, writes_that_expand_and_contract),
]


def out_of_range(layer, change, device="cpu"):
    given = {name: value.detach() for name, value in inputs_of(layer, 64, 2, torch.float32).items()}
    start = torch.zeros(1, 2, *layer._sized[0].signature.state_shapes[0])
    change(given, start)
    return {name: value.to(device) for name, value in given.items()}, start.to(device)


@pytest.mark.parametrize(("equations", "change"), OUT_OF_RANGE)
def test_products_that_leave_the_range_where_the_loops_do_not(equations, change, backend, device):
    layer = equations(backend=backend, device=device)
    given, start = out_of_range(layer, change, device)
    loop, chunks = (output_of(layer, given, hx=start) for layer.chunked in (False, True))
    assert loop.isfinite().all()
    assert torch.equal(chunks, loop)


@pytest.mark.parametrize(("equations", "change"), OUT_OF_RANGE[::2])
def test_a_product_out_of_range_is_an_error_where_the_host_cannot_look(equations, change):
    layer = equations(chunked=True)
    given, start = out_of_range(layer, change)
    with pytest.raises(RuntimeError, match=r"these numbers\. Set chunked=False"):
        output_of(torch.compile(layer, backend="eager", fullgraph=True), given, hx=start)
    with pytest.raises(RuntimeError, match=r"these numbers\. Set chunked=False"):
        torch.func.vmap(lambda hx: output_of(layer, given, hx=hx))(start[None])


@pytest.mark.parametrize("equations", [delta, average])
def test_float32_chunks_are_about_as_accurate_as_the_loop(equations):
    layer = equations(backend="cpu")
    given = inputs_of(layer, 8192, dtype=torch.float32)
    exact = results_of(layer, False, {name: value.detach().double().requires_grad_() for name, value in given.items()})
    for loop, chunks, wanted in zip(results_of(layer, False, given), results_of(layer, True, given), exact):
        assert (chunks - wanted).norm() <= 2 * (loop - wanted).norm()


@pytest.mark.parametrize(("period", "is_loop"), [(1, True), (2, True), (4, False)])
def test_repeated_reflections_along_one_key_run_step_by_step(period, is_loop, monkeypatch):
    monkeypatch.setattr(chunking, "_matrix_chunk", lambda *_: 16)
    layer = delta(backend="cpu", chunked=True)
    given = {name: value.detach() for name, value in inputs_of(layer, 512, dtype=torch.float32).items()}
    keys = torch.linalg.qr(torch.randn(4, 4))[0][:period]
    given["k"][:], given["keep"][:] = 2.005**0.5 * keys.repeat(512 // period, 1)[:, None], 1
    loop, chunks = (output_of(layer, given) for layer.chunked in (False, True))
    assert torch.equal(chunks, loop) == is_loop and (chunks - loop).abs().max() < 2e-4 * loop.abs().max()


def test_a_filter_that_is_ill_conditioned_in_float64():
    pole = 0.99 * torch.exp(0.03j * torch.arange(1.0, 4, dtype=torch.float64))
    weights = torch.tensor(numpy.poly([*pole.tolist(), *pole.conj().tolist()]).real[1:])

    def step(s, x):
        w = x - sum(weight * one for weight, one in zip(weights, s))
        return (w, *s[:-1]), w

    xs, init = torch.randn(900, 1, dtype=torch.float64), tuple(torch.zeros(6, 1, dtype=torch.float64))
    loop, chunks = (scan(step, init, xs, backend="torch", chunked=chunked)[1] for chunked in (False, True))
    assert (chunks - loop).norm() < 1e-6 * loop.norm()


def test_the_default_never_asserts():
    layer, x = specs.gated_delta(4, 64, heads=1), torch.randn(64, 1, 4) * 1e8
    wanted = layer(x)[0]
    assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x)[0], wanted, equal_nan=True)


def test_a_resonant_filter_is_as_accurate_in_chunks():
    def step(s, x):
        w = torch.where(x == 0.1, 0, x) + FEEDBACK[0] * s[0] + FEEDBACK[1] * s[1]
        return (w, s[0]), w

    xs, zero = torch.randn(8192, 1), torch.zeros(1)
    xs[::5] = 0.1
    loop, chunks = (scan(step, (zero, zero), xs, backend="cpu", chunked=chunked)[1] for chunked in (False, True))
    exact = [0.0, 0.0]
    for x in torch.where(xs == 0.1, 0, xs)[:, 0].tolist():
        exact.append(x + float(FEEDBACK[0]) * exact[-1] + float(FEEDBACK[1]) * exact[-2])
    assert (chunks[:, 0] - torch.tensor(exact[2:])).norm() <= 2 * (loop[:, 0] - torch.tensor(exact[2:])).norm()


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_a_decay_that_the_step_computes_is_not_rounded_to_16_bits():
    @cell
    def slow(x: Input, h: State):
        return (1 - 1e-3 * x) * h + x

    x = torch.ones(256, 1, 1, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
    y, h = slow(1, 1, backend="triton", chunked=True)(x)
    assert y.dtype == h.dtype == x.dtype and y[-1].item() == h.item() == 226


def test_second_derivatives_and_transforms():
    layer = delta(dtype=torch.float64)
    given, found = inputs_of(layer, 18), []
    for layer.chunked in (False, True):
        (slope,) = torch.autograd.grad(output_of(layer, given).sin().sum(), given["k"], create_graph=True)
        rest = {name: value.detach() for name, value in given.items()}

        def of_keys(k, rest=rest):
            return output_of(layer, rest | {"k": k})

        pushed = torch.func.jvp(of_keys, (rest["k"],), (rest["q"],))[1]
        mapped = torch.func.vmap(of_keys)(torch.stack([rest["k"], -rest["k"] / 2]))
        found.append((*torch.autograd.grad(slope.square().sum(), list(given.values())), pushed, mapped))
    assert_close(*found)


def test_compiled_exported_and_pickled():
    torch.compiler.reset()  # earlier tests may have used up the recompilations of a layer
    layer = delta(dtype=torch.float64, chunked=True)
    given = inputs_of(layer, 20)
    expected, (_, x), *rest = output_of(layer, given), *given.items()
    for other in (
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        torch.export.export(layer, (x,), dict(rest)).module(),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
    ):
        assert torch.equal(output_of(other, given), expected)


def test_an_emitted_package_runs_in_chunks_without_cellgen(tmp_path, run_python):
    packages.write(specs.min_gru._trace({})[0], tmp_path)
    script = """
        import sys, torch
        sys.modules["cellgen"] = None
        from min_gru import min_gru
        layer, x = min_gru(3, 4, backend="torch"), torch.randn(9, 2, 3)
        expected, layer.chunked = layer(x), True
        torch.testing.assert_close(layer(x), expected)
        print(*layer._sized[0].parts)
    """
    assert run_python(script).split() == ["before", "summary", "carry", "rerun"]


def test_the_forms_of_the_specs():
    """Writes, recalls, and whether the decay differs by key. With no writes it is time as rows."""
    expected = {"gated_delta": (1, 1, False), "kda": (1, 1, True), "rwkv7": (2, 1, True), "mlstm": (1, 0, False)}
    expected |= {"mamba2": (1, 0, False), "mamba": (0, 0, False), "min_gru": (0, 0, False)}
    found = {name: split(getattr(specs, name)._trace({})[0]).sizes for name in expected}
    assert {name: (one.writes, one.recalls, one.decays.number != 1) for name, one in found.items()} == expected


@pytest.mark.parametrize(
    ("name", "width", "backend", "steps", "batch", "expected"),
    [
        ("gated_delta", 512, "cpu", 512, 1, 32),
        ("gated_delta", 512, "cpu", 20, 1, 0),
        ("gated_delta", 32, "cpu", 512, 1, 0),
        ("gated_delta", 512, "triton", 8192, 1, 64),
        ("gated_delta", 256, "triton", 8192, 1, 32),
        ("gated_delta", 512, "triton", 256, 1, 0),
        ("gated_delta", 512, "torch", 8192, 1, 0),
        ("min_gru", 512, "triton", 4096, 1, 0),
        ("min_gru", 512, "triton", 65536, 1, 256),
        ("min_gru", 512, "triton", 65536, 64, 0),
        ("min_gru", 512, "cpu", 4096, 1, 0),
    ],
)
def test_the_default_follows_from_sizes(name, width, backend, steps, batch, expected):
    sized = getattr(specs, name)(8, width, device="meta")._sized[0]
    assert chunking.steps_of_chunk(sized, None, Steps(steps, batch), backend, ()) == expected


def test_every_way_in_refuses_what_is_not_linear():
    def step(h, x):
        h = torch.tanh(h + x)
        return h, h

    layer, x = specs.gru(2, 2), torch.ones(5, 1, 2)
    layer.chunked = True
    for refused in (lambda: layer(x), lambda: layer.step(x[0]), lambda: specs.gru(2, 2, chunked=True)):
        with pytest.raises(CellError, match="the update of h stops being linear here, in sigmoid"):
            refused()
    with pytest.raises(CellError, match="stops being linear") as caught:
        scan(step, x[0], x, chunked=True)
    assert caught.value.source == "h = torch.tanh(h + x)"
    with pytest.raises(CellError, match="stops being linear"):
        cellgen.from_module(nn.RNNCell(2, 2), x[0], x[0], chunked=True)
    with pytest.raises(ValueError, match="chunked must be None, False or True, not 16"):
        layer.chunked = 16


def test_a_linear_state_that_is_mixed_as_a_whole_is_refused():
    @cell
    def dense(x: Input, h: State):
        return x + linear(h, H, "hh")

    with pytest.raises(CellError, match="is linear, but here it mixes more than 8") as caught:
        dense(2, 2, chunked=True)
    assert "linear(h" in caught.value.source


def test_a_refusal_names_the_read_that_needs_the_whole_state():
    def step(S, x):
        S = S + x[:, :, None] * (x - torch.einsum("bk,bkv->bv", x, S))[:, None]
        return S, S.amax(1)

    with pytest.raises(CellError, match="needs the whole state") as raised:
        scan(step, torch.zeros(1, 12, 12), torch.zeros(20, 1, 12), chunked=True)
    assert "amax" in raised.value.source


def test_a_matrix_state_is_collected_only_step_by_step():
    layer = delta(dtype=torch.float64, chunked=True)
    with pytest.raises(CellError, match="cannot collect 'S'"):
        output_of(layer, inputs_of(layer, 3), collect=("S",))


def test_a_vector_state_with_a_recall():
    @cell
    def least_mean_squares(x: Input, wanted: Annotated[Input, 1], w: State):
        error = wanted - einsum("k,k->", w, x)
        return tanh(error), (w + 0.05 * error * x,)

    layer = least_mean_squares(12, 12, backend="torch", dtype=torch.float64)
    given = {"x": torch.randn(20, 2, 12), "wanted": torch.randn(20, 2, 1)}
    given = {name: value.double().requires_grad_() for name, value in given.items()}
    assert_close(results_of(layer, True, given), results_of(layer, False, given))


def test_an_imported_module_in_both_directions():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(3, 3)

        def forward(self, x, h):
            return torch.lerp(x, h, self.gate(x).sigmoid())

    x = torch.randn(11, 2, 3, requires_grad=True)
    layer = cellgen.from_module([Decaying(), Decaying()], x[0], x[0], bidirectional=True, backend="torch", chunked=True)
    assert_close(*(results_of(layer, chunked, {"x": x}, lengths=[11, 4]) for chunked in (True, False)))


RATES = torch.tensor([0.9, -0.5])[:, None, None]
SPELLINGS = {
    "a fixed decay for each head": lambda S, k, v, a: RATES * S + k @ v.mT,
    "diag_embed and eye": lambda S, k, v, a: (torch.eye(9) - k @ k.mT) @ (torch.diag_embed(a[..., 0]) @ S) + k @ v.mT,
    "two writes, then lerp": lambda S, k, v, a: torch.lerp(
        (S := S + torch.cat((k, v), -1) @ torch.cat((v, a), -1).mT), S + k @ v.mT, a[:, :, :1]
    ),
    "keys that are a flattened matrix": lambda S, k, v, a: (
        S + (key := (k[:, :, :3] * a[:, :, :3].mT).view_as(k)) * (v.mT - key.mT @ S)
    ),
    "a mask": lambda S, k, v, a: torch.where(a[:, :, :1] > 0.5, S, S + k @ (v.mT - k.mT @ S)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_in_plain_torch_is_a_matrix_state(name, monkeypatch):
    def step(S, x):
        S = update(S, *x)
        return S, x[0].mT @ S

    update, S, xs = SPELLINGS[name], torch.randn(3, 2, 9, 9), tuple(torch.rand(3, 4, 3, 2, 9, 1) * 0.6)
    monkeypatch.setattr(chunking, "_row_chunk", None)
    assert_close(*(scan(step, S, xs, backend="torch", chunked=chunked) for chunked in (True, False)))


QUERIES = torch.randn(3, 9)
READS = {
    "over heads too": lambda q, S: torch.einsum("bnk,bnkv->bv", q, S),
    "over heads first": lambda q, S: (q[..., None] * S).sum((1, 2)),
    "by a weight": lambda q, S: QUERIES @ S,
}


@pytest.mark.parametrize("name", READS)
def test_a_spelling_of_a_read(name):
    def step(S, x):
        S = S + x[0][..., None] * (x[1] - (x[0][..., None] * S).sum(2))[..., None, :]
        return S, read(x[2], S)

    read, S, xs = READS[name], torch.randn(3, 2, 9, 9), tuple(torch.rand(3, 4, 3, 2, 9) * 0.6)
    assert_close(*(scan(step, S, xs, backend="torch", chunked=chunked) for chunked in (True, False)))


def test_a_step_is_still_chunked_at_a_second_size():
    def step(S, x):
        S = 0.5 * S + x[:, :, None] * x[:, None]
        return S, (S * x[:, None]).sum(-1)

    for width in (2, 3):
        x, S = torch.randn(5, 2, width), torch.zeros(2, width, width)
        assert_close(*(scan(step, S, x, backend="torch", chunked=chunked) for chunked in (None, True)))


def test_the_keyword_gives_way_to_a_cells_own_name():
    @cell
    def with_option(x: Input, h: State, *, chunked=1):
        return tanh(chunked * x + h)

    @cell
    def with_width(x: Input, h: Annotated[State, Dim("chunked")]):
        return tanh(x.sum() + h)

    x = torch.ones(1, 1, 1)
    assert_close(with_option(1, 1, chunked=3, backend="torch")(x)[0], torch.tanh(3 * x))
    layer = with_width(1, chunked=3, backend="torch")
    assert layer.chunked == 3 and layer(x)[0].shape == (1, 1, 3)


@pytest.mark.parametrize("batching", ["lengths", "mask and reset"])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_stack_with_the_batch_first(batching, backend):
    settings = {"batch_first": True, "bidirectional": batching == "lengths", "backend": backend, "dtype": torch.float64}
    layer, given = (
        specs.mlstm(4, 4, 1 + (batching != "lengths"), heads=2, **settings),
        {"x": torch.randn(3, 18, 4).double().requires_grad_()},
    )
    flags = {"mask": torch.rand(3, 18) < 0.8, "reset": torch.rand(3, 18) < 0.2}
    keywords = {"lengths": [18, 2, 17]} if batching == "lengths" else flags
    assert_close(*(results_of(layer, chunked, given, **keywords) for chunked in (True, False)))


@pytest.mark.parametrize("equations", [gated, average])
def test_the_batch_first_gives_the_same(equations, backend, device):
    layer = equations(backend=backend, dtype=torch.float64, device=device)
    given, reset = inputs_of(layer, 20, 3, device=device), torch.rand(20, 3, device=device) < 0.1
    wanted, layer.batch_first = results_of(layer, False, given, reset=reset), True
    swapped = {name: value.detach().transpose(0, 1).contiguous().requires_grad_() for name, value in given.items()}
    assert_close([one.transpose(0, 1) for one in results_of(layer, True, swapped, reset=reset.T)], wanted)

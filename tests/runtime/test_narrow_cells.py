"""Cells of a few numbers, which take a lane of a vector or a thread for each sequence."""

import contextlib
import random
from typing import Annotated

import pytest
import torch
from cpu import saved_bytes
from fuzz import random_batching
from loops import biquad, bucket

from cellgen import Input, State, cell, layer_norm, linear, param, tanh
from cellgen.tools.bench import Task
from cellgen.tools.oracle import compare_layer, example_inputs, example_layer

pytestmark = pytest.mark.optimised


@cell
def small_network(x: Annotated[Input, 2], h: Annotated[State, 3], scale: Annotated[State, 1]):
    new = tanh(layer_norm(linear(x, 3, "ih") + linear(h, 3, "hh"), "norm")) * param("gain", 1)
    return new * scale, (new, 0.5 * scale + new.mean())


CELLS = {"bucket": (bucket, 2), "biquad": (biquad, 1), "small_network": (small_network, 2)}


def narrow_layer(name, **settings):
    spec, width = CELLS[name]
    return spec, example_layer(spec, input_size=width, hidden_size=1, **settings)


def assert_right(spec, layer, call):
    result = compare_layer(spec, layer, call)
    assert result.passed, (result.errors, list(call.kwargs))


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_every_batching_across_lanes(name, bidirectional, batch_first, threads):
    settings = {"bidirectional": bidirectional, "batch_first": batch_first}
    spec, layer = narrow_layer(name, backend="cpu", dtype=torch.float64, **settings)
    rng = random.Random(name)
    for steps, batch in [(1, 1), (5, 1), (3, 2), (4, 9), (2, 16), (5, 17), (3, 37)] * 2:
        threads(rng.choice([1, 3]))
        call = example_inputs(layer, steps=steps, batch=batch, seed=batch)
        assert_right(spec, layer, random_batching(rng, layer, call, steps, batch))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_many_blocks_of_steps_on_several_threads(ragged, batch_first, threads):
    threads(3)
    _, layer = narrow_layer("bucket", dtype=torch.float64, bidirectional=True, batch_first=batch_first)
    x = 3 * torch.rand((50, 600, 2) if batch_first else (600, 50, 2)).double().requires_grad_()
    site = torch.randn(50, 4).double().requires_grad_()
    lengths, found = torch.randint(0, 601, (50,)) if ragged else None, []
    for layer.backend in ("cpu", "torch"):
        flow, state = layer(x, site=site, lengths=lengths)
        found.append([flow, state, torch.autograd.grad(flow.sin().sum(), [x, site])])
    torch.testing.assert_close(*found)


def test_a_narrow_cell_saves_no_padding():
    layer, x = biquad(1, 1, backend="cpu"), torch.zeros(1000, 8, 1)
    assert saved_bytes(Task(lambda: layer(x)[0], [])) < 4 * x.nbytes


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("schedule", ["step", "persistent"])
def test_on_triton(name, schedule):
    proofs, device = pytest.importorskip("cellgen.proofs"), "cuda" if torch.cuda.is_available() else "cpu"
    spec, layer = narrow_layer(name, backend="triton", dtype=torch.float64, schedule=schedule, device=device)
    call = example_inputs(layer, steps=3, batch=35, like=torch.zeros(0, dtype=torch.float64, device=device))
    call.kwargs["lengths"] = [row % 4 for row in range(35)]
    with proofs.checking() if device == "cpu" else contextlib.nullcontext():
        assert_right(spec, layer, call)


def test_a_thread_has_a_sequence_and_keeps_its_states_in_registers():
    proofs = pytest.importorskip("cellgen.proofs")
    layer, x = bucket(2, 1), torch.rand(4, 100, 2, requires_grad=True)
    kernels = proofs.kernel_resources(layer, x, site=torch.rand(100, 4), targets=[90], schedule="persistent")
    loops = [kernel for kernel in kernels if "persistent" in kernel.name]
    assert len(loops) == 2
    for kernel in loops:
        assert kernel.constants["ROWS"] == 32 * kernel.warps and kernel.constants["ALONE"]
        assert {size for name, size in kernel.constants.items() if name.startswith("BLOCK")} <= {1}
        assert not (kernel.spills or kernel.cooperative or kernel.shared)

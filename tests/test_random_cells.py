"""A quick run of the fuzzer, and the cells that it has caught out, reduced. `tests/fuzz.py` runs any seeds."""

from typing import Annotated

import pytest
import torch
from conftest import HAS_TRITON
from fuzz import worst_comparison

from cellgen import Children, D, H, Input, State, Static, cell, concat, linear, param, sin, sum_children, tanh, where
from cellgen.tools.oracle import compare, compare_layer, example_inputs, example_layer

pytestmark = pytest.mark.optimised


def assert_matches_the_oracle(seed, **settings):
    result = worst_comparison(seed, **settings)
    assert result.passed, f"{result.worst:.1e} in {result.worst_name}"


@pytest.mark.parametrize(("name", "seed"), [*(("torch", n) for n in range(12)), *(("cpu", n) for n in range(8))])
def test_random_cell(name, seed):
    assert_matches_the_oracle(seed, backend=name)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("schedule", ["step", "persistent"])
def test_random_cell_on_triton(schedule, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_matches_the_oracle(seed, backend="triton", schedule=schedule, device=device, small=True)


@pytest.mark.parametrize(("name", "seed"), [*(("torch", seed) for seed in range(6)), ("cpu", 0), ("cpu", 1)])
def test_random_cell_with_axes(name, seed):
    assert_matches_the_oracle(seed, backend=name, axes=True)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("schedule", "seed"), [("step", 1), ("persistent", 0)])
def test_random_cell_with_axes_on_triton(schedule, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_matches_the_oracle(seed, backend="triton", schedule=schedule, device=device, small=True, axes=True)


@pytest.mark.parametrize(("name", "seed"), [*(("torch", seed) for seed in (*range(5), 7010)), ("cpu", 0), ("cpu", 1)])
def test_random_cell_with_lengths(name, seed):
    assert_matches_the_oracle(seed, backend=name, lengths=True)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("schedule", "seed"), [("step", 1), ("persistent", 15)])
def test_random_cell_with_lengths_on_triton(schedule, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_matches_the_oracle(seed, backend="triton", schedule=schedule, device=device, small=True, lengths=True)


@pytest.mark.parametrize(("name", "seed"), [*(("torch", seed) for seed in range(6)), ("cpu", 0), ("cpu", 2)])
def test_random_cell_with_indices(name, seed):
    assert_matches_the_oracle(seed, backend=name, indices=True)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("schedule", "seed"), [("step", 1), ("persistent", 0)])
def test_random_cell_with_indices_on_triton(schedule, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_matches_the_oracle(seed, backend="triton", schedule=schedule, device=device, small=True, indices=True)


@cell
def gradient_wanted_by_two_products_after_the_loop(x: Input, h: State):
    total = x.sum()
    return tanh(where(h > 0.5, total, 0.5) + linear(x * total, H, "w"))


@cell
def variance_of_a_parameter(x: Input, h: State):
    return tanh(linear(x * param("p", H).var(), H, "w") + h.std())


@cell
def scalar_sliced_at_a_symbolic_width(x: Input, h: State):
    return tanh(linear(x, 1, "w")[1 - H : 1] + h)


@cell
def parameters_shared_by_nodes_and_edges(x: Input, h: Children):
    gain, own = param("gain", H), linear(x, H, "in")
    below = sum_children(linear(tanh(h * gain), H, "shared"))
    return tanh(linear(own * gain, H, "shared") + linear(tanh(below * gain), H, "shared"))


@cell
def slice_of_a_slice_lands_in_a_later_part(x: Input, h: State):
    last = tanh(sin(concat([linear(x, H, "a"), h, linear(h, H, "b")]))[2 * H :])
    return tanh(linear(last[H - D :], H, "c") + linear(last[H // 2 :], H, "d"))


REDUCED = [
    (slice_of_a_slice_lands_in_a_later_part, {}),
    (parameters_shared_by_nodes_and_edges, {}),
    (gradient_wanted_by_two_products_after_the_loop, {}),
    (variance_of_a_parameter, {}),
    (scalar_sliced_at_a_symbolic_width, {"hidden_size": 1}),
]


@pytest.mark.parametrize(("reduced", "sizes"), REDUCED, ids=[reduced.__name__ for reduced, _ in REDUCED])
def test_reduced_failure(reduced, sizes, backend, device):
    result = compare(reduced, backend, torch.float64, device=device, steps=2, **sizes)
    assert result.passed, result.errors


@cell
def two_statics(x: Input, a: Annotated[Static, H], b: Annotated[Static, H], h: State):
    return tanh(0.6 * (a + h + b) + linear(x, H, "w"))


@pytest.mark.parametrize("frozen", "ab")
def test_two_statics_share_a_gradient_that_only_one_wants(frozen, backend, device):
    layer = example_layer(two_statics, backend=backend, dtype=torch.float64, device=device)
    call = example_inputs(layer, steps=2)
    call.kwargs[frozen].requires_grad_(False)
    result = compare_layer(two_statics, layer, call)
    assert result.passed, result.errors

"""Sums of very many float32 terms, all alike, which is where a running sum drifts most."""

import copy

import pytest
import torch
from torch import nn

from cellgen import Children, Forest, H, Input, State, cell, from_rnn, linear, num_children, sum_children

pytestmark = pytest.mark.optimised


def assert_accurate(found, expected, tolerance=3e-6):
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.double() - exact).abs().max() <= tolerance * exact.abs().max()


def compare_with_float64(layer, x, *args, tolerance=3e-6, backend="cpu", device="cpu"):
    """The output, and the gradients of its mean. In float64 even a running sum is exact enough."""
    results = []
    for dtype, name in ((torch.float32, backend), (torch.float64, "torch")):
        layer, given = copy.deepcopy(layer).to(device, dtype), x.to(device, dtype).requires_grad_()
        layer.backend = name
        out = layer(given, *args)[0]
        results.append([out, *torch.autograd.grad(out.mean(), [given, *layer.parameters()])])
    assert_accurate(*results, tolerance)


@pytest.mark.parametrize(("steps", "batch", "count"), [(1000, 1024, 1), (3, 300_000, 3)])
def test_gradients_of_biases_and_matrices_over_a_million_rows(threads, steps, batch, count):
    threads(count)
    compare_with_float64(from_rnn(nn.RNN(1, 2)), torch.full((steps, batch, 1), 0.3))


@cell
def recurring(x: Input, h: State):
    return (linear(h, H, "hh") + x).tanh()


def test_gradients_over_very_many_steps_on_the_torch_back_end():
    compare_with_float64(recurring(2, 2), torch.full((8000, 1, 2), 0.3), backend="torch")


@cell
def gathering(x: Input, h: Children):
    each = linear(h, H, "edge")
    return x + (sum_children(each) + sum_children(each.mean() * x.amax())) / (num_children() + 1)


@pytest.mark.parametrize("direction", ["children", "parents"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_node_with_very_many_edges(threads, count, direction, backend, device):
    if count > 1 and backend != "cpu":
        pytest.skip("only the C back end has threads of its own")
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow for the interpreter")
    threads(count)
    star, layer = Forest.from_parents([[-1] + [0] * 100_000]), gathering(19, 19)
    for parameter in layer.parameters():
        parameter.data.abs_()
    x = torch.rand(19).expand(100_001, 19)
    forest = star if direction == "children" else star.reversed()
    tolerance = 3e-6 if backend == "cpu" else 1e-5  # the others leave a matrix's gradient to torch's own product
    compare_with_float64(layer, x, forest, tolerance=tolerance, backend=backend, device=device)


@cell
def subtree_total(x: Input, h: Children):
    return x + sum_children(h)


def test_small_children_count_after_a_large_one(backend, device):
    x = torch.tensor([0, 2.0**24, *[1] * 400], device=device)[:, None]  # in float32, 2**24 + 1 is 2**24
    root = subtree_total(1, 1, backend=backend, device=device)(x, Forest.from_parents([[-1] + [0] * 401]))[1]
    assert root.item() == pytest.approx(2**24 + 400, abs=64)


def test_a_long_sum_passes_infinity_on():
    layer, x = gathering(19, 19, backend="cpu"), torch.ones(201, 19)
    nn.init.ones_(layer.cells[0].edge.weight)
    x[100] = 3e38
    assert layer(x, Forest.from_parents([[-1] + [0] * 200]))[0][0].isposinf().all()


@cell
def narrowing(x: Input, h: State):
    return h + linear(x, H, "down", bias=False, init=0.3) + x.sum()


@cell
def widening(x: Input, h: State):
    return h + linear(x, H, "up", bias=False, init=0.3)


@pytest.mark.parametrize("batch", [1, 5], ids=["weights in place", "packed"])
def test_the_widest_rows(batch):
    width = 2**18 - 3
    compare_with_float64(narrowing(width, 2), torch.full((1, batch, width), 0.7), tolerance=1e-5)
    compare_with_float64(widening(2, width), torch.full((1, batch, 2), 0.7), tolerance=1e-5)

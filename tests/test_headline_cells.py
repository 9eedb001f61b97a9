"""`ln_lstm` and `tree_lstm` against plain PyTorch: outputs, final states and every gradient."""

import pytest
import torch
from plain import TOLERANCE, assert_same_with_gradients, dense_ln_lstm, randomised, recursive_tree_lstm

from cellgen import Forest
from cellgen.specs import ln_lstm, tree_lstm

pytestmark = pytest.mark.optimised

TREES = [[-1], [1, -1], [2, 2, 4, 4, -1, 4, 5]]
CASES = [(width, dtype) for width in (1, 37, 300) for dtype in TOLERANCE] + [(1500, torch.float32)]


def skip_if_slow(backend, device, width):
    if width == 1500 and backend != "cpu" and device.type == "cpu":
        pytest.skip("only compiled kernels are run at this width")


@pytest.mark.parametrize(("width", "dtype"), CASES, ids=str)
def test_ln_lstm(backend, device, width, dtype):
    skip_if_slow(backend, device, width)
    rnn = randomised(ln_lstm(5, width, backend=backend, dtype=dtype, device=device))
    x, h, c = (
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        for shape in [(3, 2, 5), (1, 2, width), (1, 2, width)]
    )
    found = rnn(x, (h, c))
    assert found[0].dtype == found[1][1].dtype == dtype
    assert_same_with_gradients(found, dense_ln_lstm(rnn, x, (h, c)), [x, h, c, *rnn.parameters()], TOLERANCE[dtype])


@pytest.mark.parametrize(("width", "dtype"), CASES, ids=str)
def test_tree_lstm(backend, device, width, dtype):
    skip_if_slow(backend, device, width)
    tree = randomised(tree_lstm(5, width, backend=backend, dtype=dtype, device=device))
    x = torch.randn(10, 5, dtype=dtype, device=device, requires_grad=True)
    found, expected = tree(x, Forest.from_parents(TREES)), recursive_tree_lstm(tree, x, TREES)
    assert_same_with_gradients(found, expected, [x, *tree.parameters()], TOLERANCE[dtype])


def test_stacked_tree_lstm(backend, device):
    tree = randomised(tree_lstm(5, 5, 2, backend=backend, dtype=torch.float64, device=device))
    x = torch.randn(10, 5, dtype=torch.float64, device=device, requires_grad=True)
    found, expected = tree(x, Forest.from_parents(TREES)), recursive_tree_lstm(tree, x, TREES)
    assert_same_with_gradients(found, expected, [x, *tree.parameters()])


def test_one_step_with_an_input_that_needs_no_gradient(backend, device):
    rnn = randomised(ln_lstm(5, 256, backend=backend, device=device))
    x = torch.randn(1, 2, 5, device=device)
    assert_same_with_gradients(rnn(x), dense_ln_lstm(rnn, x), rnn.parameters(), 1e-4)

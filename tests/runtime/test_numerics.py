"""Hard numbers, NaN, and getting the same bits again."""

import pytest
import torch
from plain import (
    assert_close,
    assert_same_with_gradients,
    dense_ln_lstm,
    gradients_of,
    leaves,
    randomised,
    recursive_tree_lstm,
)

import cellgen
from cellgen import Forest, Input, State
from cellgen.specs import ln_lstm, tree_lstm, zoneout_lstm

pytestmark = pytest.mark.optimised


@cellgen.cell
def normalised(x: Input, h: State):
    return cellgen.layer_norm(x + h)


@cellgen.cell
def total(x: Input, h: State):
    return h + x


@pytest.mark.parametrize("gain", [30.0, 1e4, 1e30])
def test_saturated_gates(backend, device, gain):
    rnn = randomised(ln_lstm(5, 5, backend=backend, device=device))
    with torch.no_grad():
        bias = rnn.cells[0].ln_ih.bias
        bias[::2] = gain * bias[::2].sign()
    x = torch.randn(3, 2, 5, device=device, requires_grad=True)
    assert_same_with_gradients(rnn(x), dense_ln_lstm(rnn, x), [x, *rnn.parameters()], 1e-4)


@pytest.mark.parametrize("centre", [0.0, 0.1, -3e4, 1e6])
def test_a_layer_norm_of_constant_rows_and_of_rows_far_from_zero(backend, device, centre):
    x = torch.full((1, 2, 37), centre, device=device)
    x[0, 1] += torch.randn(37, device=device)
    found = normalised(37, 37, backend=backend)(x.requires_grad_())[0]
    assert not found[0, 0].any()
    expected = torch.nn.functional.layer_norm(x.double() - x[..., :1].detach().double(), [37])
    for row in range(2):
        assert_close(found[0, row], expected[0, row], 1e-4)
    assert_close(gradients_of(found, [x])[0].unbind(1), gradients_of(expected, [x])[0].unbind(1), 1e-4)


def test_state_is_carried_in_float32_through_many_steps_of_bfloat16(backend, device):
    steps = 260 if backend == "triton" and device.type == "cpu" else 10_000  # bfloat16 stops counting at 256
    x = torch.ones(steps, 1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    out, _ = total(1, 1, backend=backend)(x)
    counts = torch.arange(1.0, steps + 1, device=device).bfloat16()
    assert torch.equal(out.flatten(), counts)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0].flatten(), counts.flip(0))


def test_ten_thousand_steps_of_ln_lstm_in_bfloat16():
    rnn, x = ln_lstm(5, 5, backend="cpu", dtype=torch.bfloat16), torch.randn(10_000, 1, 5).bfloat16()
    with torch.no_grad():
        rnn.cells[0].ln_hh.weight.mul_(0.25)  # so that the recurrence is not chaotic
        expected = dense_ln_lstm(rnn, x[-500:])[0]
    out, _ = rnn(x)
    assert_close(out[-100:], expected[-100:], 2e-2)
    assert all(gradient.isfinite().all() for gradient in gradients_of(out, rnn.parameters()))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_comes_out_where_it_went_in_and_nowhere_else(backend, device, bad):
    rnn, x = randomised(ln_lstm(5, 5, backend=backend, device=device)), torch.randn(3, 2, 5, device=device)
    x[1, 0, 2] = bad
    out, (_, c) = rnn(x.requires_grad_())
    assert out[1:, 0].isnan().all() and c[0, 0].isnan().all()
    assert out[0].isfinite().all() and out[:, 1].isfinite().all()
    d_x, d_weight = gradients_of(out, [x, rnn.cells[0].hh.weight])
    assert d_x[:, 0].isnan().all() and d_x[:, 1].isfinite().all() and d_weight.isnan().all()


def test_nan_in_a_tree_reaches_only_its_ancestors(backend, device):
    tree, x = randomised(tree_lstm(5, 5, backend=backend, device=device)), torch.randn(5, 5, device=device)
    x[0, 0], trees = torch.nan, [[2, 2, -1], [1, -1]]
    out, _ = tree(x, Forest.from_parents(trees))
    assert out[[0, 2]].isnan().all()
    assert_close(out[[1, 3, 4]], recursive_tree_lstm(tree, x, trees)[0][[1, 3, 4]], 1e-4)


@pytest.mark.parametrize("count", [1, 3])
def test_the_same_seed_and_thread_count_give_the_same_bits(backend, device, threads, count):
    small = backend == "triton" and device.type == "cpu"
    if small and count > 1:
        pytest.skip("the interpreter has one thread")
    steps, batch = (2, 2) if small else (20, 60)
    threads(count)

    def train(seed):
        torch.manual_seed(seed)
        rnn = zoneout_lstm(5, 5, 1 if small else 2, bidirectional=True, dropout=0.2, backend=backend, device=device)
        tree = tree_lstm(5, 37, backend=backend, device=device)
        x = torch.randn(steps, batch, 5, device=device, requires_grad=True)
        forest = Forest.from_parents([[-1] + [int(torch.randint(node, ())) for node in range(1, steps)]] * batch)
        results = rnn(x, lengths=torch.randint(1, steps + 1, (batch,))), tree(x.flatten(0, 1), forest)
        return leaves([results, gradients_of(results, [x, *rnn.parameters(), *tree.parameters()])])

    first = train(1)
    assert not torch.equal(first[0], train(2)[0])
    assert_close(train(1), first, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rms_norm_has_torchs_default_epsilon(backend, device, dtype):
    @cellgen.cell
    def normalised(x: Input, h: State):
        return torch.nn.functional.rms_norm(x, [2])

    x = torch.tensor([[[1e-5, 2e-5]]], dtype=dtype, device=device)
    torch.testing.assert_close(normalised(2, 2, backend=backend)(x)[0], torch.rms_norm(x, [2]))

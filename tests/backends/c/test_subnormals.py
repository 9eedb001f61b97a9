"""Numbers too small to be normal: kept where they can matter, and dropped where they would only be slow."""

import pytest
import torch

from cellgen import H, Input, State, cell, concat, exp, linear, log, sigmoid, softmax, specs, sqrt
from cellgen.backends.c.subnormals import choose_flushing
from cellgen.compiler import lower_cell

pytestmark = pytest.mark.optimised

TINY = torch.finfo(torch.float32).tiny


@cell
def magnifying(x: Input, h: State):
    mixed = linear(exp(x), H, "mix", bias=False, init=torch.nn.init.eye_)
    return concat([log(softmax(x)), log(sigmoid(x)), log(mixed), log(sqrt(exp(x / 2) * exp(x / 2)))]), (h,)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_log_makes_them_large_again(backend, device, batch):
    layer = magnifying(4, 4, backend=backend, device=device)
    x = torch.tensor([0.0, -88, 0, 0], device=device).repeat(1, batch, 1).requires_grad_()
    out = layer(x)[0]
    found = [out, *torch.autograd.grad(out.sum() / 64, [x, *layer.parameters()])]
    x, weight = x.double(), layer.cells[0].mix.weight.double()
    out = torch.cat([x.log_softmax(-1), x.sigmoid().log(), (x.exp() @ weight.T).log(), x / 2], -1)
    expected = [out, *torch.autograd.grad(out.sum() / 64, [x, weight])]
    assert found[0][0, 0, 1].item() == pytest.approx(-89.0986, abs=1e-3)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, check_dtype=False)


@cell
def log_probabilities(x: Input, h: State):
    return log(softmax(x))


def test_the_log_of_a_tiny_probability_has_a_finite_gradient(backend, device):
    x = torch.tensor([[[0.0, -88, 0, 0]]], device=device, requires_grad=True)
    log_probabilities(4, 4, backend=backend, device=device)(x)[0].sum().backward()
    assert x.grad.flatten().tolist() == pytest.approx([-1 / 3, 1, -1 / 3, -1 / 3])


@cell
def fading(x: Input, h: State):
    return 0.9 * h + x * x


@cell
def fading_with_a_log(x: Input, h: State):
    return 0.9 * h + log(x)


def test_an_output_keeps_them(backend, device):
    x = torch.full((2, 1, 1), 1e-20, device=device)
    out = fading(1, 1, backend=backend)(x)[0].flatten().cpu().double()
    torch.testing.assert_close(out, torch.tensor([1e-40, 1.9e-40], dtype=torch.float64), rtol=1e-4, atol=0)


@pytest.mark.parametrize("constructor", [fading, fading_with_a_log])
def test_a_fading_gradient_ends_at_zero(constructor):
    """Left alone it would stick at a few subnormal units, and slow down every earlier step."""
    x = torch.ones(2000, 1, 1, requires_grad=True)
    (gradient,) = torch.autograd.grad(constructor(1, 1, backend="cpu")(x)[1].sum(), x)
    assert not gradient[:1100].any() and (gradient[1200:] >= TINY).all()


@pytest.mark.parametrize("name", ["lstm", "ln_lstm", "ligru", "tree_lstm"])
def test_the_products_of_ordinary_cells_never_meet_them(name):
    programs = lower_cell(getattr(specs, name)._trace({})[0])[1]
    assert [flushing.products for flushing in choose_flushing(programs)] == ["FLUSH_ALL"] * 2

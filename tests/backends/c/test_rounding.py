"""Results that must be exact, whichever products the C compiler would like to fuse into sums."""

import platform

import pytest
import torch
from plain import gradients_of, randomised

from cellgen import H, Input, State, cell, param, softmax, sqrt
from cellgen.specs import ln_lstm

pytestmark = pytest.mark.optimised

# Tuning for Zen 3 makes gcc fuse other products in forward than in backward.
FLAGS = "-mtune=znver3 -mno-avx512f" if platform.machine() == "x86_64" else ""


@cell
def cancelling(x: Input, h: State):
    a, b = x * param("a", H), h * param("b", H)
    return sqrt(a - b) + (a - b != 0) + softmax(a * 1e30 + b * 1e30), (h,)


def test_a_layer_norm_of_one_number_passes_no_gradient(monkeypatch):
    monkeypatch.setenv("CELLGEN_CFLAGS", FLAGS)
    rnn = randomised(ln_lstm(5, 1, backend="cpu"))
    gradients = dict(zip(dict(rnn.named_parameters()), gradients_of(rnn(torch.randn(9, 4, 5))[0], rnn.parameters())))
    assert gradients["cells.0.ln_ho.bias"].all() and not gradients["cells.0.ln_ho.weight"].any()


@pytest.mark.parametrize("width", [1, 37])
def test_equal_products_cancel(width):
    layer, x = cancelling(width, width, backend="cpu"), torch.rand(1, 9, width) + 1
    with torch.no_grad():
        for weight in layer.parameters():
            weight.fill_(0.7)
    assert torch.equal(layer(x, x)[0], torch.nn.functional.one_hot(x.argmax(-1), width).float())

"""Products that round their operands to bfloat16: with the processor's instructions, and with a stand-in for them."""

import math
from pathlib import Path

import pytest
import torch

from cellgen import H, Input, State, cell, linear, specs
from cellgen.tools.oracle import compare

pytestmark = [pytest.mark.optimised, pytest.mark.xdist_group("bfloat16 products")]


@pytest.fixture(autouse=True, params=["the processor's", "emulated"])
def _paired_products(request, monkeypatch):
    info = Path("/proc/cpuinfo")
    if request.param == "emulated":
        monkeypatch.setenv("CELLGEN_CFLAGS", "-DEMULATE_BFLOAT16")
    elif not info.exists() or "avx512_bf16" not in info.read_text():
        pytest.skip("this processor has no bfloat16 products")


@cell
def total(x: Input, h: State):
    return h + linear(x, H, "w", bias=False)


def rounded(tensor):
    return tensor.detach().bfloat16().double()


@pytest.mark.parametrize(("rows", "width", "hidden"), [(67, 19, 37), (97, 33, 9), (600, 1101, 75)])
@pytest.mark.parametrize("count", [1, 3])
def test_operands_are_rounded_once_and_sums_are_not(rows, width, hidden, count, threads):
    threads(count)
    layer, x = total(width, hidden, backend="cpu"), torch.randn(1, rows, width, requires_grad=True)
    weight, seed = layer.cells[0].w.weight, torch.randn(1, rows, hidden)
    with torch.autocast("cpu", torch.bfloat16):
        state = layer(x)[1]
    found = [state, *torch.autograd.grad(state, [x, weight], seed)]
    x, weight, seed = map(rounded, (x, weight, seed))
    expected = [x @ weight.T, seed @ weight, seed[0].T @ x[0]]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, check_dtype=False)


def test_special_values_stay_in_their_rows():
    layer, x = total(19, 37, backend="cpu"), torch.randn(1, 40, 19)
    x[0, 0, 18], x[0, 1, 3], x[0, 2, 0], x[0, 3] = math.inf, math.nan, -3.4e38, 0
    x[0, 4, 9] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # adding to it would wrap
    with torch.autocast("cpu", torch.bfloat16):
        state = layer(x)[1]
    expected = rounded(x) @ rounded(layer.cells[0].w.weight).T
    torch.testing.assert_close(state, expected, atol=1e-5, rtol=1e-5, equal_nan=True, check_dtype=False)


def test_float16_and_float32_keep_exact_products():
    layer, x = total(19, 37, backend="cpu"), torch.randn(1, 40, 19)
    for enabled in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            state = layer(x)[1]
        torch.testing.assert_close(state, x @ layer.cells[0].w.weight.T)


@pytest.mark.parametrize("name", ["lstm", "tree_lstm"])
def test_whole_cells(name):
    result = compare(getattr(specs, name), "cpu", torch.bfloat16, steps=5, batch=13, input_size=21, hidden_size=43)
    assert result.worst < 2e-2, result.errors

"""A fused step holds no value in fewer bits than the loop does, keeps integers exact, and compares as torch does."""

import math

import pytest
import random_dtypes
import torch
from looping import assert_alike, by_hand, one_warning
from on_gpu import traffic
from torch import nn

from cellgen import CellError, scan

BF16 = torch.bfloat16
LARGE = [16000001, 16000002, -16000000, -16000000]


def column(values, dtype=None, device="cpu"):
    """As `xs`, for one sequence."""
    return torch.tensor(values, dtype=dtype, device=device)[:, None]


def assert_as_the_loop(step, init, xs, backend, tolerance=0):
    found = scan(step, init, xs, backend=backend)
    assert_alike(found, by_hand(step, init, xs), tolerance=tolerance)
    return found


def test_float32_from_outside_beside_a_bfloat16_state(backend, device):
    a, ones = torch.tensor([0.999], device=device), torch.ones(20, 1, dtype=BF16, device=device)
    last, _ = assert_as_the_loop(lambda h, x: ((a * h + (1 - a) * x).to(h.dtype), None), 0 * ones[0], ones, backend)
    assert float(last) == pytest.approx(0.02, rel=0.02)


def test_a_python_number_that_changes_stays_float32():
    ones = torch.ones(1, 1, dtype=BF16)
    for a in (0.5, 0.999, 0.1):
        (_, (slow, same)) = scan(lambda h, x, a=a: (h, (1 - a * x, 0.1 * x == a)), ones[0], ones, backend="torch")
        assert float(slow) == pytest.approx(1 - a, rel=0.01) and bool(same) == (a == 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_casts_round_as_torchs_do(backend, device, dtype):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 1e-39, 65519.9, 65520, 3.4e38]
    x = torch.tensor([[[*ties, 0.1, -0.1, -1e-7, 0.0, math.inf, -math.inf, math.nan]]], dtype=dtype, device=device)

    def step(h, x):
        return h, [x.to(narrow).to(dtype) for narrow in (BF16, torch.float16, torch.float32)]

    found, expected = scan(step, None, x, backend=backend)[1], by_hand(step, None, x)[1]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_comparisons_with_python_numbers(backend, device):
    def step(h, x):
        tests = [[v == 0.1, v > 0.1, v / 2 == 0.05, v.clamp(max=0.1) < v] for v in x]
        return h + x[0], tests

    xs = [column([0.1, 0.2], dtype, device) for dtype in (torch.float32, BF16, torch.float16)]
    _, tests = assert_as_the_loop(step, torch.zeros(1, dtype=torch.float64, device=device), xs, backend)
    assert all(equal[0] and half[0] for equal, _, half, _ in tests)


def test_other_tests_see_a_value_as_the_loop_does():
    def step(h, x):
        half, large = x[0] * x[0], x[1]
        return h, (half.isinf(), half.nan_to_num(), (x[0] + 4096).argmax(1), large.topk(1).indices, large.argmax(1))

    xs = torch.tensor([[[300, 300.5]]], dtype=torch.float16), torch.tensor([[[2**24, 2**24 + 1]]])
    assert_as_the_loop(step, None, xs, "torch")


def test_a_gradient_goes_by_the_rounded_operand():
    def step(h, x):
        return h, (h + x).clamp(max=2) + torch.maximum(h + x, h + h)

    one, xs = torch.ones(1, 1, dtype=BF16), torch.full((3, 1, 1), 1 + 2**-7, dtype=BF16, requires_grad=True)
    ours, theirs = scan(step, one, xs, backend="cpu")[1], by_hand(step, one, xs)[1]
    assert torch.equal(*(torch.autograd.grad(ys.sum(), xs)[0] for ys in (ours, theirs)))


def test_the_checks_own_numbers_refuse_no_step():
    def step(h, x):
        return h + x[0] // 2, (h.log().long(), 7 % x[1])

    assert_as_the_loop(step, torch.full((2, 1), 30.0), (torch.rand(3, 2, 1) * 9, torch.full((3, 2, 1), 4096)), "torch")


def test_integers_wrap_round(backend, device):
    def step(previous, x):
        small, total = x.to(torch.int8), x.int() * 2**23
        return x, (x - previous, small * small, -x, x.short() * 200, total + total, x == -5, (x > 7) + (x > 1))

    xs = column([10, 5, 251, 128], torch.uint8, device)
    assert assert_as_the_loop(step, 0 * xs[0], xs, backend)[1][0][1] == 251


def running_sum(total, x):
    return total + x, (x * x - x * (x - 1) == x).float()


def test_integers_that_float32_cannot_hold(backend, device):
    xs = column(LARGE, device=device)
    last, is_exact = assert_as_the_loop(running_sum, 0 * xs[0], xs, backend)
    assert int(last) == 3 and is_exact.all()
    ones = torch.ones_like(xs)
    assert int(scan(running_sum, ones[0] + 2**24, ones, lengths=[0], backend=backend)[0]) == 2**24 + 1


@pytest.mark.parametrize("values", [[2**53, 1, -(2**53)], [2**27 + 1]], ids=["sum", "product on the way"])
def test_integers_that_float64_cannot_hold(values):
    xs = column(values)
    with one_warning() as texts:
        assert_as_the_loop(running_sum, 0 * xs[0], xs, "auto")
    assert "2**53" in texts[0] and "def running_sum" in texts[0]


def test_a_comparison_with_positions_needs_no_float64(monkeypatch):
    def step(h, x):
        return h, torch.arange(3) < x[:, None]

    monkeypatch.setattr("cellgen.runtime.calls.launch.check_integers", None)
    assert_as_the_loop(step, None, column([2, 2**24 + 1, -(2**60)]), "torch")


def test_a_whole_number_is_not_the_float_that_equals_it():
    xs = column([200], torch.uint8)
    for factor in (2, 2.0):
        assert_as_the_loop(lambda h, x, factor=factor: (h, x * factor + 0.0), None, xs, "torch")


def test_integer_operations_that_are_not_exact_are_refused():
    for function in (lambda x: x**x, lambda x: x.float().sum(1, dtype=torch.int64), lambda x: x.sum(1, dtype=bool)):
        with pytest.raises(CellError, match="fused"):
            scan(lambda h, x, f=function: (h, f(x)), None, torch.ones(2, 1, 3, dtype=torch.int64), backend="torch")


def test_a_negative_index_is_left_to_the_loop_without_condemning_the_step():
    table = torch.randn(4, 2)

    def step(h, index):
        return h, table[index]

    with one_warning() as texts:
        assert_as_the_loop(step, None, column([1, -1]), "auto")
    assert "is given the index -1" in texts[0] and "add the size of the axis" in texts[0]
    assert_as_the_loop(step, None, column([3, 1]), "torch")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_integers_in_an_export(backend):
    class Model(nn.Module):
        def forward(self, xs):
            return scan(running_sum, torch.zeros_like(xs[0]), xs, backend=backend)[0]

    program = torch.export.export(Model(), (column([1, 2, 3, 4]),)).module()
    assert int(program(column(LARGE))) == 3
    with pytest.raises((ValueError, RuntimeError), match=r"2\*\*53"):
        program(column([2**53, 1, 1, 1]))


def test_products_are_lowered_only_if_all_of_the_steps_are(backend, device):
    weight = torch.tensor([[0.999]], device=device)

    def step(h, x):
        with torch.autocast(device.type, enabled=False):
            h = h @ weight
        return h, x @ weight

    with torch.autocast(device.type, BF16):
        ones = torch.ones(3, 1, 1, device=device)
        assert_as_the_loop(step, ones[0], ones, backend, 1e-6)


@pytest.mark.gpu
def test_an_integer_state_costs_no_wait():
    small, large = column([1, 2, 3, 4], device="cuda"), column(LARGE, device="cuda")
    with one_warning():  # the first call traces
        assert int(scan(running_sum, small[0] + 2**60, small)[0]) == 2**60 + 11
    for _ in range(2):
        scan(running_sum, 0 * small[0], small, backend="triton")
    with traffic() as found:
        last, _ = scan(running_sum, 0 * large[0], large, backend="triton")
    assert not found.waits and int(last) == 3


@pytest.mark.parametrize(("backend", "seeds"), [("torch", range(8)), ("cpu", [8]), ("triton", [9, 10])])
def test_random_steps(backend, seeds):
    if backend == "triton":
        pytest.importorskip("triton")
    for seed in seeds:
        random_dtypes.check(seed, backend)

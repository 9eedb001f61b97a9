"""`scan` takes a loop as it was: any time axis, ranges, shared values, rows from outside, and state in attributes."""

import copy
import dataclasses

import pytest
import torch
from looping import B, H, Work, assert_alike, assert_fused, by_hand, numbers, one_warning
from torch import nn

from cellgen import CellError, scan

T = 6
W = numbers(H, H)


def plain(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def leaky(h, x):
    h = torch.tanh(h @ W + x)
    return h, h


@pytest.mark.parametrize(("dim", "shape"), [(2, (B, H, T)), (-1, (B, H, T)), (-2, (B, T, H)), (-3, (T, B, H))])
def test_any_time_axis(dim, shape):
    init, xs = numbers(B, H), numbers(*shape)
    assert assert_fused(leaky, init, xs, [W], dim=dim)[1].is_contiguous()
    mask = torch.rand(B, T) < 0.6
    last, ys = scan(leaky, init, xs.movedim(dim, 1), dim=1, mask=mask, backend="torch")
    assert_alike(scan(leaky, init, xs, dim=dim, mask=mask, backend="torch"), (last, ys.movedim(1, dim)))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_no_steps(dim):
    class Counting(nn.Module):
        calls = 0

        def forward(self, h, x):
            self.calls += 1
            return h.add_(x), {"y": (x[:, :2] > 0)}

    init, step = torch.ones(B, H), Counting()
    last, ys = scan(step, init, torch.zeros(0, B, H).movedim(0, dim), dim=dim, backend="cpu")
    assert last is init and init.eq(1).all() and step.calls == 0
    assert (ys["y"].shape, ys["y"].dtype) == (torch.zeros(0, B, 2).movedim(0, dim).shape, torch.bool)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_range(reverse, backend):
    x, gains, init, steps = numbers(B, H, 2 * T), numbers(2 * T), numbers(B, H), range(1, 2 * T, 2)

    def step(h, t):
        h = torch.tanh(h * gains[t - 1] + x[:, :, t] / (t + 1))
        return h, h if t != 1 else -h

    last, ys = plain(step, init, steps[::-1] if reverse else steps)
    found = scan(step, init, steps, reverse=reverse, backend=backend)
    assert_alike(found, (last, ys.flip(0) if reverse else ys), [x, gains, init])


def test_a_range_compiles_once_for_all_lengths_and_batch_sizes(monkeypatch):
    work = Work(monkeypatch)
    for steps, batch in ((4, 2), (9, 5), (3, H)):
        x, init = numbers(batch, steps, H), numbers(batch, H)

        def step(h, t, x=x):
            return leaky(h * 0.25, x[:, t] * t)

        assert_alike(scan(step, init, range(steps), backend="torch"), plain(step, init, range(steps)), [x, W])
    assert work.imports == 1


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("size", [B, H])
def test_shared_leaves(size, backend):
    def step(state, x):
        (h, clock, gain), (drive, dt, bias) = state, x
        h = h + dt * torch.tanh(h @ W + drive + bias) * clock.cos() * gain
        return (h, clock + dt, gain * 0.9), (h, clock)

    init, xs = (numbers(size, H), numbers(), numbers(H)), (numbers(T, size, H), numbers(T), numbers(T, H))
    assert_fused(step, init, xs, [W], backend)


@pytest.mark.parametrize("width", [H, 2])
def test_no_batch_axis(width):
    reads = numbers(H, width)
    assert_fused(lambda h, x: (torch.tanh(W @ h + reads @ x), h.sum()), numbers(H), numbers(T, width), [W], "cpu")


@pytest.mark.parametrize("size", [B, H])
@pytest.mark.parametrize("lengths", [False, True])
def test_rows_from_outside(size, lengths):
    memory, rate, init, xs = numbers(size, H, H), numbers(H), numbers(size, H), numbers(T, size, H)

    def attend(h, x, memory=memory):
        weights = torch.bmm(memory, h.unsqueeze(2)).softmax(1)
        return leaky(h * rate, x + (weights * memory).sum(1))

    keywords = {"backend": "torch", "lengths": torch.arange(size) + 1 if lengths else None}
    for _ in range(2):
        found = scan(attend, init, xs, **keywords)
        assert_alike(found, scan(attend, init, xs, static={"memory": memory}, **keywords), [memory, rate, xs])


@dataclasses.dataclass
class Carry:
    h: object = None
    total: object = 0
    count: int = 0


def carrying(state, x):
    x, scale = x
    h = x.sin() if state.h is None else torch.tanh(state.h @ W + x * scale)
    return Carry(h, state.total + h, state.count + 1), h


MASK = torch.tensor([[1, 0, 1], [1, 0, 0], [0, 1, 1], [1, 1, 1], [1, 1, 0], [1, 0, 1]]).bool()


@pytest.mark.parametrize(
    "flags", [{}, {"lengths": [T, 2, 4]}, {"mask": MASK}, {"reset": ~MASK}, {"mask": MASK, "reset": MASK.flip(0)}]
)
def test_numbers_and_none_in_a_dataclass(flags):
    xs, scales = numbers(T, B, H), numbers(T)
    last, ys = scan(carrying, Carry(), (xs, scales), backend="torch", **flags)
    assert last.count == T
    for row in range(B):
        state, own = Carry(), []
        for t in range(T):
            runs = t < flags["lengths"][row] if "lengths" in flags else flags.get("mask", torch.ones(T, B))[t, row]
            state = Carry() if runs and "reset" in flags and flags["reset"][t, row] else state
            state, y = carrying(state, (xs[t, row], scales[t])) if runs else (state, xs.new_zeros(H))
            own.append(y)
        assert_alike((last.h[row], last.total[row], ys[:, row]), (state.h, state.total, torch.stack(own)), [xs, W])


def test_a_dataclass_that_the_step_changes_in_place():
    def step(state, x):
        state.h = torch.tanh(state.h + x)
        return state, state.h

    init, xs = Carry(numbers(B, H), None, None), numbers(T, B, H)
    expected = plain(step, copy.copy(init), xs)
    last, ys = scan(step, init, xs, backend="torch")
    assert last is init
    assert_alike((last.h, ys), (expected[0].h, expected[1]), [xs])


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.v, self.nfe, self.history = 0.0, 0, []

    def forward(self, state, x):
        self.v, self.nfe = 0.5 * self.v + x, self.nfe + 1
        self.history.append(self.v)
        return state, self.v / self.nfe


@pytest.mark.parametrize("steps", [2, T])
def test_attributes_that_a_later_step_reads(steps):
    fused, written, xs = Hidden(), Hidden(), numbers(steps, B, H)
    for _ in range(3):
        assert_alike(scan(fused, None, xs, backend="cpu")[1], by_hand(written, None, xs)[1], [xs])
        assert_alike([fused.v, *fused.history], [written.v, *written.history], [xs])
        assert fused.nfe == written.nfe and fused.history[-1] is fused.v


def test_a_seed_gives_the_same_numbers_at_the_first_call_and_at_later_ones():
    def step(_, x):
        neuron.v = neuron.v + torch.rand_like(x)
        return None, neuron.v

    neuron, found = Hidden(), []
    for _ in range(2):
        neuron.v = torch.zeros(B, H)
        torch.manual_seed(0)
        found.append(scan(step, None, torch.zeros(T, B, H), backend="torch")[1])
    assert torch.equal(*found)


def test_an_index_that_python_needs_falls_back():
    gains, init = [0.1 * t for t in range(T)], numbers(B, H)

    def step(h, t):
        return h * gains[t], h

    with one_warning() as texts:
        assert_alike(scan(step, init, range(T)), plain(step, init, range(T)))
    assert "plain Python value" in texts[0] and "gains[t]" in texts[0]
    with pytest.raises(CellError, match="plain Python value"):
        scan(step, init, range(T), backend="torch")


def test_a_start_from_none_beside_a_shared_leaf():
    def step(h, x):
        h = x[0] * 3 if h is None else torch.tanh(h * 0.5 + x[0] + x[1])
        return h, h

    xs = numbers(T, B, H), numbers(T)
    assert_alike(scan(step, None, xs, backend="torch"), plain(step, None, zip(*xs)), xs)

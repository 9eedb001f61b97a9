"""Under autocast, what is float32 in the eager loop stays so. Only the operands and results of products are lowered."""

import copy

import pytest
import torch
import torch.nn.functional as F
from on_gpu import sized
from torch import nn

import cellgen
from cellgen import Children, D, Forest, Input, State, cell, linear, param, specs

HALVES = [torch.bfloat16, torch.float16]
STEPS = 12


@cell
def drifting(x: Input, rate: Input, position: State, slow: State):
    push = linear(x, D, "push", bias=False)
    return param("decay", D, init=0.999) * position + push + 0.01 * x, rate * slow + push


@cell
def subtotals(x: Input, total: Children):
    return param("decay", D, init=0.999) * cellgen.sum_children(total) + x + linear(x, D, "push", bias=False)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.push, self.decay = nn.Linear(2, 2, bias=False), nn.Parameter(torch.full((2,), 0.999))

    def forward(self, x, state, rate):
        push = self.push(x)
        return self.decay * state[0] + push + 0.01 * x, rate * state[1] + push


def example(holder, device):
    """Products of these numbers are exact in 16 bits. 1e5 is past the range of float16."""
    with torch.no_grad():
        holder.push.weight.copy_(torch.eye(2))
    x, rate = torch.ones(STEPS, 1, 2, device=device), torch.full((STEPS, 1, 2), 0.999, device=device)
    state = torch.tensor([[[1000.3, 1e5]], [[1000.3, 3.001]]], device=device)
    return x.requires_grad_(), rate.requires_grad_(), state.requires_grad_()


def by_hand(holder, x, rate, state):
    positions = []
    for x_t, rate_t in zip(x, rate):
        state = Drifting.forward(holder, x_t, state, rate_t)
        positions.append(state[0])
    return torch.stack(positions), *state


def assert_as_in_float32(found, expected, exact, rounded):
    """The gradients of `rounded` pass through a product."""
    sides = []
    for side in (found, expected):
        loss = sum(value.sum() for value in side) * 0.7
        sides.append(
            ([*side, *torch.autograd.grad(loss, exact, retain_graph=True)], torch.autograd.grad(loss, rounded))
        )
    assert {value.dtype for value in expected} == {torch.float32}
    torch.testing.assert_close(sides[0][0], sides[1][0], rtol=1e-5, atol=0)
    torch.testing.assert_close(sides[0][1], sides[1][1], rtol=3e-2, atol=0)


class Holder:
    def __init__(self, own):
        self.decay, self.push = own.decay, lambda x: F.linear(x, own.push.weight)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_layer_and_its_step(backend, device, dtype):
    layer = drifting(2, 2, rate_size=2, backend=backend, device=device)
    own, (x, rate, state) = layer.cells[0], example(layer.cells[0], device)
    with torch.autocast(device.type, dtype):
        out, last = layer(x, tuple(state[:, None]), rate=rate)
        expected = by_hand(Holder(own), x, rate, state)
        y, stepped = layer.step(x[0], tuple(state[:, None]), rate=rate[0])
    torch.testing.assert_close([y, stepped[0][0]], [expected[0][0]] * 2, rtol=1e-6, atol=0)
    assert_as_in_float32((out, last[0][0], last[1][0]), expected, [rate, state, own.decay], [x, own.push.weight])


@cell
def gated(x: Input, h: State):
    return cellgen.sigmoid(linear(x, D, "gate", bias=False) + param("openness", D, init=7)) * h


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_backward_sees_a_gate_of_nearly_1(backend, device, dtype):
    layer = gated(2, 2, backend=backend, device=device)
    own, h = layer.cells[0], torch.ones(1, 1, 2, device=device, requires_grad=True)
    with torch.autocast(device.type, dtype):
        _, last = layer(torch.zeros(STEPS, 1, 2, device=device), h)
    found, expected = (
        torch.autograd.grad(side.sum(), [own.openness, h]) for side in (last, own.openness.sigmoid() ** STEPS * h)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_an_output_that_a_module_keeps_in_float32(dtype):
    class Pressure(nn.Linear):
        def forward(self, x, h):
            return super().forward(h).float() * 1e3 + 101325, h + x

    module, xs, h = Pressure(1, 1, bias=False), torch.ones(3, 1, 1), torch.zeros(1, 1)
    nn.init.ones_(module.weight)
    layer = cellgen.from_module(module, xs[0], h, backend="torch")
    tree = cellgen.from_tree_module(module, xs[0], h[None], call=lambda m, x, h: m(x, h.sum(0)), backend="torch")
    with torch.autocast("cpu", dtype):
        exported = torch.export.export(layer, (xs,)).module()
        found = [layer(xs)[0], exported(xs)[0], tree(xs[:, 0], Forest.from_parents([[1, 2, -1]]))[0]]
        assert layer.step(xs[0])[0].item() == 101325
    assert [one.flatten().tolist() for one in found] == [[101325, 102325, 103325]] * 3


def test_a_float32_parameter_among_others_of_16_bits(backend, device):
    layer = drifting(2, 2, rate_size=2, backend=backend, device=device).bfloat16()
    own, zeros = layer.cells[0], torch.zeros(STEPS, 1, 2, dtype=torch.bfloat16, device=device)
    own.decay.data = torch.full((2,), 0.999, device=device)
    out, _ = layer(zeros, (zeros[:1] + 1, zeros[:1]), rate=zeros)
    torch.testing.assert_close(out[-1], zeros[0] + 0.999**STEPS, rtol=0, atol=0)


def test_a_tree(backend, device):
    layer = subtotals(2, 2, backend=backend, device=device)
    own, x = layer.cells[0], torch.tensor([[1000.3, 0.999]] * 3, device=device, requires_grad=True)
    nn.init.zeros_(own.push.weight)
    with torch.autocast(device.type, torch.bfloat16):
        out, roots = layer(x, Forest.from_parents([[1, 2, -1]]))
    expected = [x[0], own.decay * x[0] + x[1]]
    expected = torch.stack([*expected, own.decay * expected[1] + x[2]])
    assert_as_in_float32((out, roots[0, 0]), (expected, expected[2]), [own.decay, x], [x])


def test_an_output_is_lowered_where_nothing_is_lost_and_where_torch_lowers_it():
    layers = {name: getattr(specs, name)(2, 2, backend="torch") for name in ("lstm", "gru", "indrnn")}
    layers["nn.GRU"] = cellgen.from_rnn(nn.GRU(2, 2), backend="torch")
    layers["all in 16 bits"] = copy.deepcopy(layers["gru"]).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.ones(1, 1, 2, dtype=torch.bfloat16)
        lowered = [name for name, layer in layers.items() if layer(x)[0].dtype == torch.bfloat16]
        assert layers["all in 16 bits"](x, torch.ones(1, 1, 2))[1].dtype == torch.float32
    assert lowered == ["lstm", "nn.GRU", "all in 16 bits"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", sized(HALVES, HALVES[1:]), ids=str)
def test_scan_and_an_imported_layer_on_a_gpu(dtype):
    module = Drifting().cuda()
    x, rate, state = example(module, "cuda")
    layer = cellgen.from_module(module, x[0], tuple(state), inputs={"rate": rate[0]}, backend="triton")

    def step(state, x):
        state = module(x[0], state, x[1])
        return state, state[0]

    for way in ("scan", "layer"):
        with torch.autocast("cuda", dtype):
            expected = by_hand(module, x, rate, state)
            if way == "scan":
                last, out = cellgen.scan(step, tuple(state), (x, rate), backend="triton")
            else:
                out, last = layer(x, tuple(state[:, None]), rate=rate)
        found = out, *(one.view(1, 2) for one in last)
        assert_as_in_float32(found, expected, [rate, state, module.decay], [x, module.push.weight])

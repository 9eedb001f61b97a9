"""Steps with complex tensors are the plain loop, in values and gradients."""

import pytest
import torch
from looping import B, H, T, assert_alike, assert_fused, by_hand, numbers
from torch import nn
from torch.utils._pytree import tree_map

from cellgen import from_module, scan
from cellgen.importer.rules import complex_numbers


def complexes(*shape):
    return torch.randn(shape, dtype=torch.complex128, requires_grad=True)


W, ORDER = complexes(H, H), torch.tensor([3, 0, 0, 2])


def written(a, b, r):
    z = a.clone()
    z[:, 0], z[:, 1], z[:, 2] = b[:, 3], r[:, 0], 1j
    z[:, 3].zero_()
    z.imag.mul_(2)
    return z.mul_(b)


def at(r):
    return r.argmax(1, keepdim=True)


# Of two complex tensors and a real one.
CASES = {
    "arithmetic": lambda a, b, r: (1 - a * b + r - 2j * a) / b + r / a - b / r + a.reciprocal() + a.add(b, alpha=2j),
    "parts": lambda a, b, r: torch.complex(a.imag, b.conj().imag) + torch.polar(r, a.real) + a.conj_physical(),
    "conjugates": lambda a, b, r: (a.conj() * b).conj(),
    "sizes": lambda a, b, r: a.abs() + b.angle() + a.sgn() + a.norm(dim=1, keepdim=True),
    "functions": lambda a, b, r: a.exp() + b.log() + a.sqrt() + b.sin() + a.cos() + b.tanh() + a.sigmoid(),
    "powers": lambda a, b, r: a**2 + b**-3 + a**0.7 + 2**b + a**b + torch.exp(1j * r),
    "products": lambda a, b, r: a @ W.mH + nn.functional.linear(b, W, W[0]) + (a @ W[1])[:, None] + a.addcmul(a, b),
    "of values": lambda a, b, r: (a.view(-1, 2, 3) @ b.view(-1, 3, 2)).flatten(1),
    "choices": lambda a, b, r: torch.where(r > 0, a, 2.0) + b.masked_fill(r > 1, 1j) + (a == b) + (a != 1),
    "sums": lambda a, b, r: a.sum(1, keepdim=True) - b.mean(1, keepdim=True) + (-a).cumsum(1),
    "layout": lambda a, b, r: torch.cat([a.flip(1), r, b.roll(1, 1).repeat(1, 2), nn.functional.pad(a, (1, 0))], 1),
    "indices": lambda a, b, r: a[:, ORDER] + a.gather(1, at(r)) + a.scatter(1, at(r), b[:, :1])[:, 2:],
    "pairs": lambda a, b, r: torch.view_as_complex(torch.view_as_real(a).flip(-1)) + r.to(a.dtype),
    "writes": written,
    "to reals": lambda a, b, r: (a * b).real,
}


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_operations(backend):
    xs = complexes(2, B, H), complexes(2, B, H), numbers(2, B, H)
    assert_fused(lambda _, x: (None, {name: case(*x) for name, case in CASES.items()}), None, xs, [W], backend)


def test_powers_of_zero():
    def step(_, z):
        return None, (z**0 + z, z**1, z**2, z**3.0, z**2.5, z**11, z ** torch.arange(2, H + 2))

    assert_fused(step, None, complexes(2, B, H) * (numbers(2, B, H) > 0), backend="cpu")


def test_tiny_results_keep_their_digits():
    def step(_, z):
        return None, torch.stack([z[:, 0].sigmoid(), z[:, 1].sqrt()], 1)

    xs = torch.tensor([-50 + 1j, 1e-25 + 1e-25j]).repeat(2, B, 1).requires_grad_()
    found, expected = scan(step, None, xs, backend="torch")[1], by_hand(step, None, xs)[1]
    sides = [(ys, torch.autograd.grad(ys.real.sum(), xs)) for ys in (found, expected)]
    torch.testing.assert_close(*sides, rtol=1e-4, atol=0)


def test_an_unknown_operation_is_refused_by_name():
    assert "acos" not in complex_numbers.RULES
    with pytest.warns(RuntimeWarning, match="'acos' cannot be fused on complex numbers"):
        scan(lambda h, x: ((h + x).acos(), None), complexes(B, H), complexes(T, B, H))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_complex_diagonal_runs_in_chunks_too(chunked, backend, device):
    decay, init, xs = tree_map(lambda v: v.to(device), (0.5 * complexes(H), complexes(2, H), complexes(5, 2, H)))

    def step(h, x):
        return (h := decay * h + x), h

    assert_alike(scan(step, init, xs, backend=backend, chunked=chunked), by_hand(step, init, xs), [decay, init, xs])


def test_single_precision_beside_large_integers():
    def step(state, x):
        return (state[0] * turn + x, state[1] * 3), state[0].abs()

    turn, xs = torch.randn(H, dtype=torch.complex64, requires_grad=True), torch.randn(T, B, H)
    init = torch.ones(B, H, dtype=torch.complex64), torch.full((B,), 2**23)
    assert_fused(step, init, xs, [turn], "cpu", tolerance=1e-4)


class Turning(nn.Module):
    def __init__(self):
        super().__init__()
        self.turn, self.inward = nn.Parameter(complexes(H)), nn.Linear(2, H, dtype=torch.complex128)

    def forward(self, x, h):
        return self.turn * h + self.inward(x)


def test_a_module_with_complex_states_in_both_directions():
    modules, x, start = [Turning(), Turning()], complexes(T, B, 2), complexes(2, B, H)
    out, last = from_module(modules, x[0], start[0], bidirectional=True, backend="cpu")(x, start)
    ends, (ahead, behind) = zip(
        *(by_hand(lambda h, x, m=m: (m(x, h),) * 2, h, xs) for m, h, xs in zip(modules, start, (x, x.flip(0))))
    )
    expected = torch.cat([ahead, behind.flip(0)], -1), torch.stack(ends)
    assert_alike((out, last), expected, [x, start, *modules[0].parameters(), *modules[1].parameters()])

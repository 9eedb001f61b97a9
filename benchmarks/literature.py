"""Cells from the literature as people write them in PyTorch, each in another style and each modelled on a shipped spec.

The importer's tests and the CPU benchmark both use `MODULES`. The papers are named in the specs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cellgen
from cellgen import specs

Pair = tuple[Tensor, Tensor]


def _uniform(*shape: int) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape) - 1) / math.sqrt(shape[-1]))


class OwnNorm(nn.Module):
    def __init__(self, features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.gain, self.bias, self.eps = nn.Parameter(torch.ones(features)), nn.Parameter(torch.zeros(features)), eps

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        std = x.std(-1, keepdim=True)
        return (x - mean) / (std + self.eps) * self.gain + self.bias


class LayerNormLSTM(nn.Module):
    """A norm class of its own; gates cut by slices; returns `(y, state)`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.i2h, self.h2h = nn.Linear(input_size, 4 * hidden_size), nn.Linear(hidden_size, 4 * hidden_size)
        self.ln_i2h, self.ln_h2h, self.ln_cell = (
            OwnNorm(4 * hidden_size),
            OwnNorm(4 * hidden_size),
            OwnNorm(hidden_size),
        )

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        h, c = state
        n = self.hidden_size
        preactivation = self.ln_i2h(self.i2h(x)) + self.ln_h2h(self.h2h(h))
        gates = preactivation[:, : 3 * n].sigmoid()
        candidate = preactivation[:, 3 * n :].tanh()
        c = torch.mul(c, gates[:, n : 2 * n]) + torch.mul(gates[:, :n], candidate)
        h = torch.mul(gates[:, -n:], self.ln_cell(c).tanh())
        return h, (h, c)


class GateByGateLSTM(nn.Module):
    """Eight `nn.Linear`s."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.from_x = nn.ModuleDict({gate: nn.Linear(input_size, hidden_size) for gate in "ifgo"})
        self.from_h = nn.ModuleDict({gate: nn.Linear(hidden_size, hidden_size) for gate in "ifgo"})

    def forward(self, x: Tensor, state: Pair) -> Pair:
        h, c = state
        i, f, g, o = (self.from_x[gate](x) + self.from_h[gate](h) for gate in "ifgo")
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class InPlaceGRU(nn.Module):
    """`addmm` with transposes, and in-place operations on chunks."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight_ih, self.weight_hh = _uniform(3 * hidden_size, input_size), _uniform(3 * hidden_size, hidden_size)
        self.bias_ih, self.bias_hh = _uniform(3 * hidden_size), _uniform(3 * hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        r_x, z_x, n_x = torch.addmm(self.bias_ih, x, self.weight_ih.t()).chunk(3, 1)
        r_h, z_h, n_h = torch.addmm(self.bias_hh, h, self.weight_hh.t()).chunk(3, 1)
        r, z = (r_x + r_h).sigmoid_(), (z_x + z_h).sigmoid_()
        n = r * n_h
        n += n_x
        n.tanh_()
        return (h - n).mul_(z).add_(n)


class ProjectedLSTM(nn.Module):
    """One matrix for `cat([x, h])`, stored input by output as in TensorFlow, and a fixed forget bias."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.kernel, self.bias = _uniform(input_size + hidden_size // 2, 4 * hidden_size), _uniform(4 * hidden_size)
        self.projection = _uniform(hidden_size, hidden_size // 2)

    def forward(self, x: Tensor, state: Pair) -> Pair:
        h, c = state
        i, j, f, o = torch.split(torch.cat([x, h], dim=1) @ self.kernel + self.bias, c.size(1), dim=1)
        c = c * torch.sigmoid(f + 1.0) + torch.sigmoid(i) * torch.tanh(j)
        return torch.mm(torch.tanh(c) * torch.sigmoid(o), self.projection), c


class LayerNormGRU(nn.Module):
    """`nn.LayerNorm`, and `F.linear` with weights cut by slices."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight_ih, self.weight_hh = _uniform(3 * hidden_size, input_size), _uniform(3 * hidden_size, hidden_size)
        self.norms = nn.ModuleList(nn.LayerNorm(k * hidden_size) for k in (2, 2, 1, 1))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        cut = 2 * h.shape[1]
        gates = self.norms[0](F.linear(x, self.weight_ih[:cut])) + self.norms[1](F.linear(h, self.weight_hh[:cut]))
        z, r = torch.sigmoid(gates).chunk(2, dim=-1)
        n = self.norms[2](F.linear(x, self.weight_ih[cut:])) + r * self.norms[3](F.linear(h, self.weight_hh[cut:]))
        return (1.0 - z) * h + z * torch.tanh(n)


class ZoneoutLSTM(nn.Module):
    """A wrapper round `nn.LSTMCell` that draws its own masks, and differs between training and eval."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.cell, self.rates = nn.LSTMCell(input_size, hidden_size), (0.05, 0.5)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, ...]:
        return tuple(map(self.zoneout, self.cell(x, state), state, self.rates))

    def zoneout(self, new: Tensor, old: Tensor, rate: float) -> Tensor:
        keep = old.new_empty(old.size()).bernoulli_(rate) if self.training else rate
        return keep * old + (1 - keep) * new


class WeightDropLSTM(nn.LSTMCell):
    """`nn.LSTMCell` itself, with dropout as a parametrization of its recurrent matrix."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        nn.utils.parametrize.register_parametrization(self, "weight_hh", nn.Dropout(0.5))


class MogrifierLSTM(nn.Module):
    """A Python loop over an `nn.ModuleList`, then `nn.LSTMCell`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        sizes = [(hidden_size, input_size), (input_size, hidden_size)]
        self.rounds = nn.ModuleList(nn.Linear(*sizes[k % 2], bias=False) for k in range(5))
        self.lstm = nn.LSTMCell(input_size, hidden_size)

    def forward(self, x: Tensor, state: Pair) -> Any:
        h, c = state
        for k, linear in enumerate(self.rounds):
            if k % 2 == 0:
                x = (2 * torch.sigmoid(linear(h))) * x
            else:
                h = (2 * torch.sigmoid(linear(x))) * h
        return self.lstm(x, (h, c))


class ScalarLSTM(nn.Module):
    """sLSTM, with `einsum` over heads. Its stabiliser starts at 0 like every imported state; pass `hx` for -inf."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.heads = 4
        self.input_gates = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = _uniform(4, self.heads, hidden_size // self.heads, hidden_size // self.heads)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        h, c, n, m = state
        by_head = h.view(len(h), self.heads, -1)
        i, f, z, o = (
            from_x + torch.einsum("bhi,hoi->bho", by_head, weight).flatten(1)
            for from_x, weight in zip(self.input_gates(x).chunk(4, dim=1), self.recurrent)
        )
        kept = F.logsigmoid(f) + m
        m = torch.max(kept, i)
        i, f = torch.exp(i - m), torch.exp(kept - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m


class LightGRU(nn.Module):
    """`nn.Sequential`, an in-place `nn.ReLU`, and a zero buffer in place of a bias."""

    no_bias: Tensor

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.w = nn.Sequential(nn.Linear(input_size, 2 * hidden_size, bias=False), nn.LayerNorm(2 * hidden_size))
        self.u, self.activation = _uniform(2 * hidden_size, hidden_size), nn.ReLU(inplace=True)
        self.register_buffer("no_bias", torch.zeros(2 * hidden_size))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        candidate, z = (self.w(x) + F.linear(h, self.u, self.no_bias)).chunk(2, 1)
        z = torch.sigmoid(z)
        active: Tensor = self.activation(candidate.clone())
        return z * h + (1 - z) * active


class SRU(nn.Module):
    """One product viewed as `[B, 4, H]`; vectors of shape `[1, H]` with `expand_as`; an output apart from the state."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = _uniform(input_size, 4 * hidden_size)
        self.v_f, self.v_r, self.b_f, self.b_r = (_uniform(1, hidden_size) for _ in range(4))

    def forward(self, x: Tensor, c: Tensor) -> Pair:
        u = x.mm(self.weight).view(x.size(0), 4, -1)
        f = (u[:, 0] + self.v_f.expand_as(c) * c + self.b_f.expand_as(c)).sigmoid()
        r = (u[:, 1] + self.v_r.expand_as(c) * c + self.b_r.expand_as(c)).sigmoid()
        c = (c - u[:, 2]) * f + u[:, 2]
        return (c - u[:, 3]) * r + u[:, 3], c


class IndRNN(nn.Module):
    """`addcmul`, with a recurrent vector that is clamped as it is used."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.linear, self.u = nn.Linear(input_size, hidden_size), nn.Parameter(torch.rand(hidden_size))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return F.relu(torch.addcmul(self.linear(x), self.u.clamp(-1, 1), h))


class MinGRU(nn.Module):
    """`lerp`, and a forward that takes its state first."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.to_gate, self.to_hidden = nn.Linear(input_size, hidden_size), nn.Linear(input_size, hidden_size)

    def forward(self, previous: Tensor, x: Tensor) -> Tensor:
        return torch.lerp(previous, self.to_hidden(x), self.to_gate(x).sigmoid())


class LeakyIntegrateAndFire(nn.Module):
    """A scalar parameter, a comparison, and a surrogate gradient by `detach`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.synapses, self.decay = nn.Linear(input_size, hidden_size), nn.Parameter(torch.tensor(0.9))

    def forward(self, x: Tensor, v: Tensor) -> Pair:
        v = self.decay * v + self.synapses(x)
        smooth = (v - 1) / (1 + 10 * (v - 1).abs())
        spike = (v > 1).to(v.dtype) + (smooth - smooth.detach())
        return spike, v - spike.detach()


class DaleRNN(nn.Module):
    """An expression of parameters, with a mask that is a plain attribute."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input, self.weight, self.alpha = (
            nn.Linear(input_size, hidden_size),
            _uniform(hidden_size, hidden_size),
            0.2,
        )
        self.mask = (1 - torch.eye(hidden_size)) * torch.where(torch.arange(hidden_size) < hidden_size // 2, 1, -1)

    def forward(self, x: Tensor, v: Tensor) -> Pair:
        drive = self.input(x) + F.linear(torch.relu(v), torch.abs(self.weight) * self.mask)
        v = v * (1 - self.alpha) + drive * self.alpha
        return torch.relu(v), v


class ClosedFormContinuous(nn.Module):
    """A further input with no feature axis, and four heads on one backbone."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.backbone = nn.Linear(input_size + hidden_size, hidden_size)
        self.early, self.late, self.rate, self.shift = (nn.Linear(hidden_size, hidden_size) for _ in range(4))

    def forward(self, x: Tensor, h: Tensor, dt: Tensor) -> Tensor:
        features = 1.7159 * torch.tanh(2 / 3 * self.backbone(torch.cat([x, h], 1)))
        gate = torch.sigmoid(self.rate(features) * dt.unsqueeze(1) + self.shift(features))
        return torch.tanh(self.early(features)) * (1.0 - gate) + gate * torch.tanh(self.late(features))


class DecayGRU(nn.Module):
    """GRU-D: two further inputs, and a state that is the last observed input."""

    mean: Tensor

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.decay_weight, self.decay_bias = _uniform(input_size), _uniform(input_size)
        self.decay_h = nn.Linear(input_size, hidden_size)
        self.z, self.r, self.n = (nn.Linear(2 * input_size + hidden_size, hidden_size) for _ in range(3))
        self.register_buffer("mean", torch.zeros(input_size))

    def forward(self, x: Tensor, state: Pair, seen: Tensor, delta: Tensor) -> Pair:
        h, last = state
        last = torch.where(seen > 0.5, x, last)
        trust = torch.exp(-torch.max(torch.zeros_like(delta), self.decay_weight * delta + self.decay_bias))
        x = torch.where(seen > 0.5, last, trust * last + (1 - trust) * self.mean)
        h = torch.exp(-F.relu(self.decay_h(delta))) * h
        joined = torch.cat((x, seen, h), 1)
        z, r = torch.sigmoid(self.z(joined)), torch.sigmoid(self.r(joined))
        return (1 - z) * h + z * torch.tanh(self.n(torch.cat((x, seen, r * h), 1))), last


class Entry(NamedTuple):
    build: Callable[[int, int], nn.Module]  # takes input_size and hidden_size
    spec: str
    widths: Callable[[int, int], tuple[int, ...]]  # of the states
    keywords: Mapping[str, Any] = {}  # for the spec's constructor
    call: Callable[..., Any] | None = None
    inputs: Callable[[tuple[int, ...], int], dict[str, Tensor]] = lambda leading, input_size: {}

    def state(self, batch: int, input_size: int, hidden_size: int) -> Any:
        zeros = tuple(torch.zeros(batch, width) for width in self.widths(input_size, hidden_size))
        return zeros if len(zeros) > 1 else zeros[0]

    def imported(self, input_size: int, hidden_size: int, **keywords: Any) -> Any:
        module, x = self.build(input_size, hidden_size), torch.zeros(1, input_size)
        state, inputs = self.state(1, input_size, hidden_size), self.inputs((1,), input_size)
        return cellgen.from_module(module, x, state, call=self.call, inputs=inputs, **keywords)

    def specified(self, input_size: int, hidden_size: int, **keywords: Any) -> Any:
        return getattr(specs, self.spec)(input_size, hidden_size, **self.keywords, **keywords)


def _alike(count: int) -> Callable[[int, int], tuple[int, ...]]:
    return lambda input_size, hidden_size: (hidden_size,) * count


def _missing_values(leading: tuple[int, ...], input_size: int) -> dict[str, Tensor]:
    return {"seen": torch.rand(*leading, input_size).round(), "delta": torch.rand(*leading, input_size)}


MODULES: dict[str, Entry] = {
    "ln_lstm": Entry(LayerNormLSTM, "ln_lstm", _alike(2)),
    "lstm": Entry(GateByGateLSTM, "lstm", _alike(2)),
    "gru": Entry(InPlaceGRU, "gru", _alike(1)),
    "lstmp": Entry(ProjectedLSTM, "lstmp", lambda input_size, hidden_size: (hidden_size // 2, hidden_size)),
    "ln_gru": Entry(LayerNormGRU, "ln_gru", _alike(1)),
    "zoneout_lstm": Entry(ZoneoutLSTM, "zoneout_lstm", _alike(2)),
    "awd_lstm": Entry(WeightDropLSTM, "awd_lstm", _alike(2)),
    "mogrifier": Entry(MogrifierLSTM, "mogrifier", _alike(2)),
    "slstm": Entry(ScalarLSTM, "slstm", _alike(4)),
    "ligru": Entry(LightGRU, "ligru", _alike(1)),
    "sru": Entry(SRU, "sru", _alike(1)),
    "indrnn": Entry(IndRNN, "indrnn", _alike(1)),
    "min_gru": Entry(MinGRU, "min_gru", _alike(1), call=lambda module, x, h: module(h, x)),
    "lif": Entry(LeakyIntegrateAndFire, "lif", _alike(1)),
    "ctrnn": Entry(DaleRNN, "ctrnn", _alike(1)),
    "cfc": Entry(ClosedFormContinuous, "cfc", _alike(1), inputs=lambda leading, _: {"dt": torch.rand(leading)}),
    "gru_d": Entry(
        DecayGRU, "gru_d", lambda input_size, hidden_size: (hidden_size, input_size), inputs=_missing_values
    ),
}

"""Modules that are changed at random between calls. `scan`, a layer and its `step` follow each change."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from looping import B, H, T, assert_alike, by_hand, numbers
from torch import nn

from cellgen import from_module, scan


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.low, self.enabled = base, nn.Linear(H, H, bias=False).double(), True

    def forward(self, x):
        return self.base(x) + self.low(x) if self.enabled else self.base(x)


def changeable():
    class Changeable(nn.Module):
        gain = 1.5

        def __init__(self):
            super().__init__()
            self.ih, self.hh, self.drop = nn.Linear(H, H), nn.Linear(H, H), nn.Dropout(0)
            self.hh.weight = self.ih.weight
            self.register_buffer("mask", torch.ones(H))
            self.act, self.limit, self.repeats = torch.tanh, None, 1
            self.options, self.config, self.extras = {"leak": 0.5}, SimpleNamespace(shift=0), nn.ModuleList()

        def forward(self, x, h):
            new = self.ih(x) * self.gain + self.config.shift
            for _ in range(self.repeats):
                new = self.act(new + self.hh(h)) * self.mask
            for extra in self.extras:
                new = extra(new)
            new = new if self.limit is None else new.clamp(max=self.limit)
            return self.options["leak"] * h + new + self.drop(x) * (0.1 if self.training else 0.2)

    return Changeable().double()


def linears(module):
    return [part for part in module.modules() if isinstance(part, nn.Linear)]


def unhook(module, rng):
    for part in module.modules():
        part._forward_hooks.clear()
        part._forward_pre_hooks.clear()


CHANGES = [
    lambda m, rng: setattr(type(m), "gain", rng.random()),
    lambda m, rng: setattr(m, "gain", rng.choice([0, 1, 2, rng.random()])),
    lambda m, rng: setattr(m, "limit", rng.choice([None, rng.random()])),
    lambda m, rng: setattr(m, "repeats", 3 - m.repeats),
    lambda m, rng: m.options.update(leak=rng.random()),
    lambda m, rng: setattr(m.config, "shift", rng.choice([1, rng.random()])),
    lambda m, rng: setattr(m.drop, "p", 1 - m.drop.p),
    lambda m, rng: setattr(m, "act", rng.choice([torch.sigmoid, F.softsign, torch.sin])),
    lambda m, rng: m.mask.uniform_(),
    lambda m, rng: setattr(m, "mask", torch.rand(H).double()),
    lambda m, rng: rng.choice(list(m.parameters())).data.mul_(0.5),
    lambda m, rng: setattr(rng.choice(linears(m)), "weight", nn.Parameter(numbers(H, H) / H)),
    lambda m, rng: setattr(rng.choice(linears(m)), "bias", None),
    lambda m, rng: setattr(m, "ih", nn.Linear(H, H).double()),
    lambda m, rng: setattr(m, "hh", Adapted(m.hh)),
    lambda m, rng: setattr(m.hh, "enabled", not getattr(m.hh, "enabled", False)),
    lambda m, rng: m.extras.append(nn.LayerNorm(H).double()),
    lambda m, rng: rng.choice(linears(m)).register_forward_hook(lambda _, given, result: result * 0.5),
    lambda m, rng: rng.choice([m, *linears(m)]).register_forward_pre_hook(lambda _, given: (-given[0], *given[1:])),
    unhook,
    lambda m, rng: rng.choice([m, m.drop]).train(rng.random() < 0.5),
]


def step(module, h, x):
    h = module(x, h)
    return h, h


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(3, 40))])
def test_the_result_is_the_modules_as_it_now_is(seed):
    rng, module, xs, init = random.Random(seed), changeable(), numbers(T, B, H), numbers(B, H)
    own = functools.partial(step, module)
    layer, stream = (from_module(module, xs[0], init, backend="torch") for _ in range(2))
    stream.step(xs[0], init[None])
    for change in rng.sample(CHANGES, 7):
        change(module, rng)
        expected, sources = by_hand(own, init, xs), [xs, init, list(module.parameters())]
        assert_alike(scan(own, init, xs, backend="torch"), expected, sources)
        ys, last = layer(xs, init[None])
        assert_alike((last[0], ys), expected, sources)
        last, ys = by_hand(lambda h, x: stream.step(x, h)[::-1], init[None], xs)
        assert_alike((last[0], ys), expected, sources)

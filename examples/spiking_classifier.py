"""A recurrent spiking network tells patterns of spikes apart by their timing.

The step is plain PyTorch, with a surrogate gradient in an `autograd.Function`, and `fuse` compiles its loop. Every
input fires equally often in every class, so counting spikes is no better than guessing.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from training import parser_for, train

from cellgen import fuse

CLASSES, INPUTS, STEPS = 10, 32, 50
JITTER = 2.0  # a spike's standard deviation, in steps
NOISE = 0.02  # the chance of a stray spike
TIMES = torch.randint(5, STEPS - 5, (CLASSES, INPUTS), generator=torch.Generator().manual_seed(0))


class Spike(torch.autograd.Function):
    """A step from 0 to 1, whose slope is taken to be a smooth bump."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        excess: Tensor = ctx.saved_tensors[0]
        return gradient / (1 + 5 * excess.abs()) ** 2


class Classifier(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.feed, self.back = nn.Linear(INPUTS, hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.keep = nn.Parameter(torch.linspace(0, 2.5, hidden))  # each neuron forgets at its own rate
        self.predict = nn.Linear(hidden, CLASSES)
        nn.init.normal_(self.feed.weight, std=0.7)

    @fuse
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of the classes, and all the spikes."""
        voltage = spikes = x.new_zeros(x.shape[1], len(self.keep))
        history = []
        for t in range(len(x)):
            voltage = self.keep.sigmoid() * voltage * (1 - spikes.detach()) + self.feed(x[t]) + self.back(spikes)
            spikes = Spike.apply(voltage - 1)  # type: ignore[no-untyped-call]
            history.append(spikes)
        fired = torch.stack(history)
        return self.predict(fired.sum(0)), fired


def patterns(batch: int, device: str) -> tuple[Tensor, Tensor]:
    """New spike trains, `[STEPS, batch, INPUTS]`, and their classes."""
    labels = torch.randint(CLASSES, (batch,))
    times = (TIMES[labels] + JITTER * torch.randn(batch, INPUTS)).round().clamp(0, STEPS - 1)
    fired = (torch.arange(STEPS)[:, None, None] == times) | (torch.rand(STEPS, batch, INPUTS) < NOISE)
    return fired.float().to(device), labels.to(device)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    options = parser_for(__doc__, None, steps=300, hidden=64).parse_args(arguments)
    fuse(Classifier, backend=options.backend)  # in place of the decorator's default
    torch.manual_seed(0)
    model = Classifier(options.hidden).to(options.device)

    def loss_of(batch: int) -> Tensor:
        x, labels = patterns(batch, options.device)
        return cross_entropy(model(x)[0], labels)

    train("spiking", model, loss_of, itertools.repeat(32), options.steps, rate=0.02)
    torch.manual_seed(1)
    x, labels = patterns(512, options.device)
    with torch.no_grad():
        scores, spikes = model(x)
    accuracy, rate = float((scores.argmax(-1) == labels).double().mean()), float(spikes.mean())
    print(f"{accuracy:.1%} right on new patterns, where guessing gets {1 / CLASSES:.0%}")
    print(f"A neuron fires at {rate:.1%} of the steps")
    return {"accuracy": accuracy, "rate": rate}


if __name__ == "__main__":
    main()

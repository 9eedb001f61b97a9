"""`conv2d` is `nn.Conv2d` with `padding="same"`."""

from typing import Annotated

import pytest
import torch
from torch import nn

from cellgen import CellError, Dim, Input, State, cell, conv2d, tanh
from cellgen.tools.oracle import compare

C, HEIGHT = Dim("channels", default=4), Dim("height", default=3)


@cell
def rippling(x: Annotated[Input, (2, HEIGHT, 5)], u: Annotated[State, (C, HEIGHT, 5)]):
    mixed = conv2d(tanh(u), 2, (2, 3), "mix", groups=2, dilation=(3, 2), bias=False)
    return u + conv2d(x * mixed, C, 3, "spread")


def test_it_matches_the_oracle(backend, device):
    result = compare(rippling, backend, torch.float64, device=device, steps=2, batch=2)
    assert result.passed, result.errors


def test_its_weights_are_those_of_torchs_module():
    @cell
    def filtering(x: Annotated[Input, (4, 6, 7)], h: Annotated[State, (6, 6, 7)]):
        return conv2d(x, 6, 3, "conv", groups=2)

    torch.manual_seed(1)
    ours = filtering(backend="torch")
    torch.manual_seed(1)
    theirs, x = nn.Conv2d(4, 6, 3, padding="same", groups=2), torch.randn(3, 4, 6, 7)
    torch.testing.assert_close(ours.cells[0].conv.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours(x[None])[0][0], theirs(x))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("For one channel", lambda u: conv2d(u[..., 0, :, :], 1, 3, "w")),
        ("kernel_size is a positive integer", lambda u: conv2d(u, 1, C, "w")),
        ("dilation is a positive integer", lambda u: conv2d(u, 1, 3, "w", dilation=0)),
        ("up to 121 places", lambda u: conv2d(u, 1, 13, "w")),
        ("groups must divide", lambda u: conv2d(u, 2, 3, "w", groups=2)),
    ],
)
def test_mistakes(message, call):
    @cell
    def wrong(x: Input, u: Annotated[State, (3, 4, 5)]):
        return call(u), (u,)

    with pytest.raises(CellError, match=message):
        wrong._trace({})

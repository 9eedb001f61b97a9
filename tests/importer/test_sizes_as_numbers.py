"""Steps that use a size for something other than a shape, behind a threshold that no made-up number passes."""

import pytest
import torch
import torch.nn.functional as F
from looping import assert_alike, by_hand, numbers
from torch import nn

from cellgen import CellError, from_tree_module, fuse, scan

pytestmark = pytest.mark.filterwarnings("ignore:(scan|fuse) is running")
TABLE = torch.tensor([0, 0, 0, 5, 0, 0, 0, 0] + [0] * 40)
USES = {
    "shift": lambda v, n: v.roll(n, 1),  # 7 and 11 shift four columns alike
    "clipped slice": lambda v, n: v[:, :n].sum(1, keepdim=True),
    "whole slice": lambda v, n: v.repeat(1, 8)[:, :n].sum(1, keepdim=True),
    "place": lambda v, n: v.repeat(1, 8)[:, n, None],
    "diagonal": lambda v, n: v[:, None].expand(-1, 4, 4).triu(n).sum(1),
    "stride": lambda v, n: v[:, ::n].sum(1, keepdim=True),
    "padding": lambda v, n: F.pad(v, (n, 0))[:, :4],
    "count": lambda v, n: v[..., None].expand(-1, -1, n).sum(2),
    "capped": lambda v, n: v.roll(min(n, 4), 1),
    "constants": lambda v, n: v * TABLE[:n].max(),
    "table": lambda v, n: v * TABLE[n],
    "end of a ramp": lambda v, n: v * torch.linspace(0, n, 4, dtype=v.dtype),
}


def gated(use, size_of):
    def step(h, x, **static):
        h = torch.where(x > 100, use(h, size_of(h, **static)), h + x)
        return h, h

    return step


def inputs(batch):
    return numbers(batch, 4), numbers(3, batch, 4) + torch.tensor([0, 1000, 0])[:, None, None]


@pytest.fixture(autouse=True)
def in_torch(monkeypatch):
    monkeypatch.setenv("CELLGEN_BACKEND", "torch")


@pytest.mark.parametrize("name", USES)
def test_the_batch_size(name):
    step = gated(USES[name], len)
    for batch in (5, 3, 1):
        given = inputs(batch)
        assert_alike(scan(step, *given), by_hand(step, *given), given[0], 1e-6)


@pytest.mark.parametrize("name", ["shift", "clipped slice", "capped", "constants"])
def test_the_size_of_a_static_that_changes(name):
    step = gated(USES[name], lambda _, memory: memory.shape[1])
    for size in (6, 5, 3):
        given, static = inputs(2), {"memory": numbers(2, size)}
        assert_alike(scan(step, *given, static=static, backend="torch"), by_hand(step, *given, static), given[0])


def test_the_batch_size_from_a_shape_alone():
    step, given = gated(lambda v, _: v * torch.ones_like(v).sum(0), len), inputs(3)
    assert_alike(scan(step, *given), by_hand(step, *given), given[0])


def test_the_batch_size_under_fuse():
    def loop(h, xs):
        for x in xs:
            h = torch.where(x > 100, h.roll(len(h), 1), h + x)
        return h

    for given in (inputs(3), inputs(5)):
        assert_alike(fuse(loop, backend="torch")(*given), loop(*given), given[0])


@pytest.mark.parametrize("name", ["shift", "whole slice", "constants"])
def test_the_number_of_children(name):
    class Node(nn.Module):
        def forward(self, x, h):
            return torch.where(x > 100, USES[name](x[None], len(h))[0], x + h.sum(0))

    with pytest.raises(CellError, match="number of children as a size"):
        from_tree_module(Node(), torch.zeros(4), torch.zeros(2, 4), backend="torch")

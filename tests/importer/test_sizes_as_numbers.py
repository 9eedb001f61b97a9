"""Steps that use a size for something other than a shape, behind a threshold that no made-up number passes."""

import pytest
import torch
import torch.nn.functional as F
from looping import assert_alike, by_hand, numbers
from torch import nn

from cellgen import CellError, Forest, from_tree_module, fuse, scan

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


LARGE = {
    "first rows": lambda v, n: v * (torch.arange(n) < 16)[:, None],
    "row in a group": lambda v, n: v.index_select(0, torch.arange(n) % 16),
    "running count": lambda v, n: v * (torch.ones(n, 1).cumsum(0) < 16),
    "table by row": lambda v, n: v * TABLE.flip(0)[torch.arange(n) + 20, None],
    "triangle": lambda v, n: v.triu(-16),
    "swapped operands": lambda v, n: v - v.sin() if n > 20 else v.sin() - v,
    "flag": lambda v, n: v + torch.tensor(n > 20),
    "other result": lambda v, n: (v.sin(), v.cos())[n > 20],
}


@pytest.mark.parametrize("name", LARGE)
def test_what_only_a_large_batch_shows(name):
    step, given = gated(LARGE[name], len), inputs(27)
    assert_alike(scan(step, *given), by_hand(step, *given), given[0])


@pytest.mark.parametrize(
    ("use", "batch"),
    [
        (lambda v, _: v.view(-1, 2, 2).squeeze(0).softmax(1).view_as(v), 1),
        (lambda v, _: torch.cross(v[:, :3], v[:, 1:]).sum(1, keepdim=True), 3),
    ],
)
@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_an_axis_that_torch_chooses_by_its_size(use, batch):
    step, given = gated(use, len), inputs(batch)
    assert_alike(scan(step, *given), by_hand(step, *given), given[0])


def test_a_squeeze_of_a_batch_of_one_that_changes_nothing_is_fused():
    step, given = gated(lambda v, _: v.squeeze().softmax(-1), len), inputs(1)
    assert_alike(scan(step, *given, backend="torch"), by_hand(step, *given), given[0])


def test_a_squeeze_of_a_memory_of_one():
    def step(h, x, memory):
        return torch.where(x > 100, memory.squeeze().softmax(-1).view(len(h), -1).sum(1, keepdim=True), h), None

    for size in (5, 6, 1):
        given, static = inputs(3), {"memory": numbers(3, size)}
        assert_alike(scan(step, *given, static=static), by_hand(step, *given, static), given[0])


def through_a_view_without_gradient(v, _):
    with torch.no_grad():
        column = v[:, :1]
    return column * v


def with_a_repeated_index(v, _):
    total = v * 2
    total[:, [0, 0, 1]] += v[:, :3]
    return total


@pytest.mark.parametrize("use", [through_a_view_without_gradient, with_a_repeated_index])
def test_gradients_behind_a_threshold(use):
    step, given = gated(use, len), inputs(3)
    assert_alike(scan(step, *given, backend="torch"), by_hand(step, *given), given[0])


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


@pytest.mark.parametrize(
    ("pool", "count"),
    [
        (lambda h: h[:20].sum(0), 32),
        (lambda h: h.amax(0) if len(h) == 2 else h.sum(0), 2),
        (lambda h: h.sum(0) * (2 if len(h) == 1 else 1), 1),
    ],
)
def test_a_branch_on_the_number_of_children(pool, count):
    class Node(nn.Module):
        def forward(self, x, h):
            return x + torch.where(x > 100, pool(h), h.sum(0))

    with pytest.raises(CellError, match=f"with {count} children"):
        layer = from_tree_module(Node(), torch.zeros(4), torch.zeros(2, 4), leaves="empty", backend="torch")
        layer(torch.ones(count + 1, 4), Forest.from_parents([[-1] + [0] * count]))


def test_a_factor_that_was_fixed_becomes_the_number_of_children():
    class Node(nn.Module):
        def forward(self, x, h):
            return x + torch.where(x > 100, h.sum(0) * self.factor(h), 0)

    module, x = Node(), torch.tensor([[1000.0], [3], [3]])
    for module.factor, wanted in ((lambda h: 3, 1018), (lambda h: 4, 1024), (len, 1012)):
        layer = from_tree_module(module, x[0], torch.zeros(2, 1), backend="torch")
        assert layer(x, Forest.from_parents([[-1, 0, 0]]))[0][0].item() == wanted

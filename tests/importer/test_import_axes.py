"""Steps whose values have several axes, indices or lengths: they equal their loops, and give the language's graphs."""

import math

import pytest
import torch
from imported import assert_same
from torch import distributions, linalg, nn
from torch.nn import functional as F

import cellgen
from cellgen.ir.graph import ancestors
from cellgen.ir.ops import Kind
from cellgen.ir.stored import restore
from cellgen.ir.types import Outer

N, K = 3, 4


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.gain = nn.Parameter(torch.randn(N, K, K)), nn.Parameter(torch.randn(N, 1))
        self.linear, self.table = nn.Linear(K, K), nn.Embedding(K, 2, padding_idx=1)
        self.same, self.even = nn.Conv1d(N, 2, 3, padding="same"), nn.Conv1d(N, 2, 2, padding=1)
        self.grouped = nn.Conv1d(N, 2 * N, 2, groups=N, stride=2)


def square(v):
    """Positive definite, `[B, N, N]`."""
    return v @ v.mT + torch.eye(N)


def first_of_each(v):
    mask = torch.zeros_like(v[:, 0])
    mask[torch.arange(len(v)), v[:, 1].argmax(1)] = 1
    return mask * v[:, 2]


# Each takes the weights, and two tensors [B, N, K].
VIEWS = [
    lambda m, a, b: a.mT.flatten(1) * b.flatten(1),
    lambda m, a, b: (a.transpose(0, 1).reshape(-1, K).softmax(-1).view(N, -1, K).transpose(0, 1) * b).mT,
    lambda m, a, b: a.view(-1, 6, 2).mT.flatten(1) * b.view(-1, N, K).mT.flatten(1),
    lambda m, a, b: a.tanh().flatten(1)[:, 1::2] * b.flatten(1)[:, 1:10].view(-1, N, N)[..., :2].flatten(1),
    lambda m, a, b: torch.stack([a.sin(), b], -1).flatten(1).cumsum(1),
    lambda m, a, b: torch.cat([a, b[..., :2].exp()], -1).flatten(1).log_softmax(1),
    lambda m, a, b: a.softmax(1).flip(1, 2) + b.roll((1, -1), (1, 2)),
    lambda m, a, b: a[..., 0].repeat_interleave(K, 1) * b.flatten(1) + a[:, 0].repeat(1, N),
    lambda m, a, b: (a[..., None] * b[:, :, None]).diagonal(dim1=-2, dim2=-1) * m.gain,
    lambda m, a, b: torch.diag_embed(a).sum(1).tril() + torch.diag_embed(b[:, 0, 1:], 1).triu(1),
    lambda m, a, b: F.pad(a, (1, 2, 0, 1), value=0.5).unfold(2, 3, 2).sum(-1),
    lambda m, a, b: F.pad(a, (1, 1), mode="reflect")[:, [2, 0]],
]
PRODUCTS = [
    lambda m, a, b: torch.einsum("bnk,nkv->bnv", a, m.heads),
    lambda m, a, b: (m.heads @ a[..., None])[..., 0] + m.linear(b),
    lambda m, a, b: torch.bmm(a.reshape(-1, K, 1), b.reshape(-1, 1, K)).view(-1, N, K, K) @ m.heads,
    lambda m, a, b: m.linear.weight @ a.mT @ b,
    lambda m, a, b: F.scaled_dot_product_attention(a[:, None], b[:, None], a[:, None], is_causal=True),
    lambda m, a, b: m.same(a) + m.even(b)[..., 1:],
    lambda m, a, b: m.grouped(a),
    lambda m, a, b: linalg.cross(a, b, dim=1),
]
MATRICES = [
    lambda m, a, b: linalg.solve(square(a), b) + linalg.solve(square(b), a[..., 0])[..., None],
    lambda m, a, b: linalg.solve(square(a), b.mT, left=False) @ linalg.inv(square(b)),
    lambda m, a, b: torch.cholesky_solve(b, linalg.cholesky(square(a))),
    lambda m, a, b: linalg.solve_triangular(square(a), b, upper=True),
    lambda m, a, b: linalg.det(a[..., 1:]) + square(b).logdet(),
]
REDUCTIONS = [
    lambda m, a, b: a.amax(1) + b.amin((1, 2))[:, None] + a.logsumexp(1) + b.var(1),
    lambda m, a, b: a.relu().max(1).values + b.clamp(min=0).min(1).values,
    lambda m, a, b: a.masked_fill(a < a.mean(1, keepdim=True), -math.inf).softmax(1),
    lambda m, a, b: F.normalize(a, dim=1) + F.layer_norm(b, (N, K)) + a.cumprod(1) + b.prod(2, keepdim=True),
    lambda m, a, b: torch.atan2(a, b) + (a / (b > 0)).detach().nan_to_num(0, 2, 3) + (a / (b > 0)).isfinite(),
    lambda m, a, b: distributions.Bernoulli(logits=a, validate_args=False).log_prob(b.sigmoid()),
    lambda m, a, b: distributions.Categorical(probs=a.softmax(-1)).entropy(),
]
INDICES = [
    lambda m, a, b: m.table(a.argmax(-1)) + m.table.weight[torch.where(b[:, 0, 0] > 0, a[:, 0].argmin(1), 2)][:, None],
    lambda m, a, b: b.gather(1, a.argmax(1, keepdim=True)) + b[torch.arange(len(a)), a[..., 0].argmax(1)][:, None],
    lambda m, a, b: a.scatter(2, b.argmax(2, keepdim=True), b[..., :1]).scatter_add(
        1, a.argmax(1, keepdim=True), b[:, :1]
    ),
    lambda m, a, b: m.table((a > 0).float().long()),
    lambda m, a, b: first_of_each(a),
    lambda m, a, b: F.one_hot(a.argmax(1), N) * b.mT,
]
DRAWS = [
    lambda m, a, b: torch.normal(a, b.exp()) + torch.normal(a, 2.0) + torch.randn(a.shape),
    lambda m, a, b: F.gumbel_softmax(a, hard=True) * F.dropout(b.transpose(0, 1), 0.5).transpose(0, 1),
    lambda m, a, b: distributions.OneHotCategoricalStraightThrough(logits=a).rsample(),
]
GROUPS = {"views": VIEWS, "products": PRODUCTS, "matrices": MATRICES, "reductions": REDUCTIONS, "indices": INDICES}
GROUPS["draws"] = DRAWS


def imported(functions, backend="torch"):
    """`from_module` compares values and gradients with the module's, on the same draws, and raises if they differ."""

    def call(m, x, h):
        a, b = x.view(-1, N, K), h.view(-1, N, K)
        return torch.cat([function(m, a, b).reshape(len(x), -1) for function in functions], 1), (x + h).tanh()

    example = torch.zeros(2, N * K, dtype=torch.float64)
    return cellgen.from_module(Weights().double(), example, example, call=call, backend=backend), call


@pytest.mark.parametrize("group", GROUPS)
def test_equals_its_module(group):
    layer, call = imported(GROUPS[group])
    if group != "draws":
        x, h = (torch.randn(2, N * K, dtype=torch.float64) for _ in range(2))
        torch.testing.assert_close(layer(x[None], h[None])[0][0], call(layer.cells[0], x, h)[0])


@pytest.mark.large
@pytest.mark.parametrize("function", [*VIEWS, *PRODUCTS, *MATRICES, *REDUCTIONS, *INDICES])
def test_equals_its_module_in_c(function):
    layer, call = imported([function], "cpu")
    x, h = (torch.randn(2, N * K, dtype=torch.float64, requires_grad=True) for _ in range(2))
    sources = [x, h, *layer.parameters()]
    assert_same([layer(x[None], h[None])[0][0] + h.sum()], [call(layer.cells[0], x, h)[0] + h.sum()], sources)


def nodes_of(layer):
    return ancestors(restore(*layer._current_cells()[0].compiled.recipe[1]).roots)


def test_a_matrix_state_has_the_same_graph_at_every_size():
    def graph(heads, width):
        def call(m, x, memory):
            query, key, value = m(x).view(-1, 3, heads, width).transpose(0, 1).flatten(1, 2)[:, :, None]
            memory = 0.5 * memory + torch.bmm(key.mT, value).view(memory.shape)
            return torch.bmm(query, memory.flatten(0, 1)).view(len(x), -1), memory

        examples = torch.zeros(2, 2), torch.zeros(2, heads, width, width)
        return nodes_of(cellgen.from_module(nn.Linear(2, 3 * heads * width), *examples, call=call, backend="torch"))

    small, large = graph(2, 3), graph(4, 64)
    assert [node.op for node in small] == [node.op for node in large]
    assert not {"concat", "permute"} & {node.op for node in large}


def test_pointwise_work_on_images_is_flat():
    image = torch.zeros(2, 4, 16, 16)
    layer = cellgen.from_module(nn.PReLU(4), image, image, call=lambda m, x, v: m(0.5 * v + x), backend="torch")
    assert all(len(node.shape) == 1 for node in nodes_of(layer) if node.kind is Kind.POINTWISE)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.score = nn.Linear(K, 2 * K), nn.Linear(K, 1)
        self.nearby = nn.Conv1d(2, K, 4, padding="same")

    def forward(self, x, state, memory, count):
        (h, weights), (batch, size, _) = state, memory.shape
        keys = self.key(memory.transpose(0, 1).reshape(-1, K)).view(size, batch, 2, K).permute(1, 2, 0, 3)
        place = self.nearby(torch.stack([weights.roll(1, 1), weights.cumsum(1).flip(1)], 1)).mT
        scores = self.score((keys + place[:, None] + (x + h)[:, None, None]).tanh())[..., 0]
        scores = scores.masked_fill(torch.arange(size) >= count[:, None, None], -math.inf).softmax(-1)
        weights = scores.mean(1) + x.new_zeros(batch, size).softmax(1)
        best = memory[torch.arange(batch), weights.argmax(1)]
        h = torch.bmm(scores.view(-1, 1, size), keys.flatten(0, 1)).view(batch, 2, K).sum(1)
        return h + memory[:, -1] + best, weights


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_memory_whose_length_changes():
    module = Attending().double()

    def call(size):
        static = {"memory": torch.randn(3, size, K).double().requires_grad_(), "count": torch.tensor([size, 2, 3])}
        return torch.randn(2, 3, K).double(), (torch.zeros(3, K).double(), torch.rand(3, size).double()), static

    x, state, static = call(5)
    layer = cellgen.from_module(module, x[0], state, static=static, backend="torch")
    for size in (6, 9):
        x, state, static = call(size)
        _, found = layer(x, tuple(one[None] for one in state), **static)
        expected = module(x[1], module(x[0], state, **static), **static)
        assert_same([one[0] for one in found], expected, [static["memory"], *module.parameters()])
    assert any(node.type.lengths for node in nodes_of(layer))
    assert [node.outer for node in nodes_of(layer) if node.op == "matmul"] == [Outer.SEQUENCE]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, a, b: a.flip(0), "mixes rows"),
        (lambda m, a, b: a.view(N, -1, K).sum(0), "mixes rows"),
        (lambda m, a, b: a * linalg.inv_ex(square(a)).info[:, None, None], "side result"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(cellgen.CellError, match=message):
        imported([function])

"""`from_tree_module`: a module for one node gives what its own recursion gives."""

import copy
import pickle

import pytest
import torch
from imported import assert_same
from torch import nn
from torch.nn import functional as F

from cellgen import CellError, Forest, from_tree_module, specs
from cellgen.compiler import lower_cell
from cellgen.importer.specialize import plan_cache
from cellgen.ir.program import Rows
from cellgen.ir.stored import restore

D, H = 3, 4
PARENTS = [[-1, 0, 0, 1, 1, 1, 1, 2], [-1], [2, 2, -1]]


class Node(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, 0.5
        self.ih, self.hh, self.fx, self.fh = nn.Linear(D, 3 * H), nn.Linear(H, 3 * H), nn.Linear(D, H), nn.Linear(H, H)

    def forward(self, x, children):
        return self.function(self, x, *children)


def child_sum(m, x, child_c, child_h):
    i, o, u = (m.ih(x) + m.hh(child_h.sum(dim=0, keepdim=True))).chunk(3, 1)
    f = torch.sigmoid(m.fh(child_h) + m.fx(x).repeat(len(child_h), 1))
    c = i.sigmoid() * u.tanh() + (f * child_c).sum(0, keepdim=True)
    return c, o.sigmoid() * c.tanh() * m.scale


def attending(m, x, child_c, child_h):
    keys = m.fh(child_h).tanh()
    weights = torch.softmax(keys @ m.fx(x), 0)
    joined = torch.cat([x.expand(len(child_h), -1), child_c[:, :1]], 1)
    pooled = keys.max(0).values + keys.amin(0) + joined.mean(0) + child_c.exp().sum(0) / len(child_c)
    return keys.logsumexp(0)[:2], (pooled.tanh(), weights @ keys)


def with_a_branch(m, x, child_c, child_h):
    if len(child_h) == 0:
        return m.fx(x), m.ih(x)[:H]
    return m.fh(child_c).amax(0) * m.fx(x), child_h.mean(0).tanh()


def dropping(m, x, child_c, child_h):
    return F.dropout(m.fh(child_c), 0.5).sum(0) + torch.randn(H), F.dropout(m.fx(x), 0.5) + child_h.sum(0)


def imported(function, leaves="zeros", backend="torch", x=(D,), **keywords):
    children = torch.zeros(2, H), torch.zeros(2, H)
    module = Node(function).double()
    return from_tree_module(module, torch.zeros(x), children, leaves=leaves, backend=backend, **keywords)


def assert_equals_recursion(tree, leaves="zeros", shape=(D,)):
    module, forest = tree.cells[0], Forest.from_parents(PARENTS)
    like = next(module.parameters())
    x = torch.randn(forest.num_nodes, D).to(like).requires_grad_()
    edges, outputs = list(zip(*(part.tolist() for part in forest.edges))), {}

    def states(node):
        below = [states(child) for child, parent in edges if parent == node]
        none = [like.new_zeros(int(leaves == "zeros"), H)] * 2
        first, rest = module(x[node].view(shape), [torch.stack(parts) for parts in zip(*below)] or none)
        outputs[node] = first.flatten()
        return [state.flatten() for state in (rest if isinstance(rest, tuple) else (first, rest))]

    roots = [torch.stack(parts)[None] for parts in zip(*map(states, forest.roots.tolist()))]
    out, found = tree(x, forest)
    expected = torch.stack([outputs[node] for node in range(len(x))])
    assert_same([out, *found], [expected, *roots], [x, *module.parameters()])


def loop_costs(layer):
    _, programs, _ = lower_cell(restore(*layer._current_cells()[0].compiled.recipe[1]))
    loops = programs.forward.loop, programs.backward.loop
    return [(len(loop), sum(not isinstance(phase, Rows) for phase in loop)) for loop in loops]


def test_child_sum_equals_its_recursion_and_costs_what_the_spec_does():
    tree = imported(child_sum, x=(1, D))
    assert isinstance(tree.cells[0], Node)
    assert_equals_recursion(tree, shape=(1, D))
    assert loop_costs(tree) == loop_costs(specs.tree_lstm(D, H))


def test_folds_see_a_child_of_zeros_at_a_leaf():
    assert_equals_recursion(imported(attending))


@pytest.mark.large
def test_folds_in_kernels(backend, device):
    assert_equals_recursion(imported(attending, backend=backend).to(device))


@pytest.mark.parametrize("function", [child_sum, with_a_branch])
def test_leaves_without_children(function):
    assert_equals_recursion(imported(function, "empty"), "empty")


@pytest.mark.parametrize("leaves", ["zeros", "empty"])
def test_draws_for_nodes_and_for_children(leaves):
    tree, x = imported(dropping, leaves), torch.ones(12, D, dtype=torch.float64)  # the import checks the same draws
    assert not torch.equal(*(tree(x, Forest.from_parents(PARENTS))[0] for _ in range(2)))


def test_follows_changes_also_after_a_pickle():
    tree = pickle.loads(pickle.dumps(copy.deepcopy(imported(child_sum, x=(1, D)))))
    module = tree.cells[0]
    for module.scale in (0.3, 0.2):
        assert_equals_recursion(tree, shape=(1, D))
    module.fh = nn.Linear(H, H).double()
    with torch.no_grad():
        tree(torch.randn(12, D).double(), Forest.from_parents(PARENTS))
    assert_equals_recursion(tree, shape=(1, D))


@pytest.mark.parametrize(
    "pool", [lambda h, most: h[:most].sum(0), lambda h, most: h.mean(0) if len(h) > most else h.sum(0)]
)
def test_each_number_of_children_is_checked_when_it_first_comes(pool):
    def node(m, x, c, h):
        return c.sum(0), pool(h, m.most) + m.fx(x)

    module = Node(node)
    module.most = 40
    tree = from_tree_module(module, torch.zeros(D), (torch.zeros(2, H),) * 2, backend="torch")
    x, star = torch.randn(31, D), Forest.from_parents([[-1] + [0] * 30])
    torch.testing.assert_close(tree(x, star)[1][1][0, 0], module.fx(x).sum(0))
    module.most = 20
    with pytest.raises(CellError, match="with 30 children"):
        tree(x, star)


class Rooted(nn.Module):
    def __init__(self, tree, forest):
        super().__init__()
        self.tree, self.forest = tree, forest

    def forward(self, x):
        return self.tree(x, self.forest)[1][1]


def per_sample_gradients(model, x):
    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x).sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x[None])


@pytest.mark.filterwarnings("ignore:a tree layer")
@pytest.mark.parametrize(
    "call",
    [
        per_sample_gradients,
        lambda model, x: torch.export.export(model, (x,)),
        pytest.param(lambda model, x: torch.export.export(model, (x,), strict=True), marks=pytest.mark.large),
    ],
    ids=["func", "export", "strict"],
)
def test_numbers_of_children_are_checked_in_calls_that_cannot_trace(call):
    module = Node(lambda m, x, c, h: (c.sum(0), h[:20].sum(0) + m.fx(x)))
    tree = from_tree_module(module, torch.zeros(D), (torch.zeros(2, H),) * 2, backend="torch")
    call(Rooted(tree, Forest.from_parents([[-1] + [0] * 20])), torch.randn(21, D))
    with pytest.raises(Exception, match="with 30 children"):
        call(Rooted(tree, Forest.from_parents([[-1] + [0] * 30])), torch.randn(31, D))


def test_a_pickle_that_lost_its_call_raises_on_a_change():
    tree = pickle.loads(pickle.dumps(imported(child_sum, x=(1, D), call=lambda m, x, children: m(x, children))))
    assert_equals_recursion(tree, shape=(1, D))
    tree.cells[0].scale = 2.0
    with pytest.raises(ValueError, match=r"scale was 0\.5"):
        assert_equals_recursion(tree, shape=(1, D))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x, c, h: (c[0], h.sum(0)), "picks out one child"),
        (lambda m, x, c, h: (c.sum(0), (h @ h.T @ h).sum(0)), "children meet each other"),
        (lambda m, x, c, h: (c, h.sum(0)), "one row for the node"),
        (lambda m, x, c, h: (c.sum(0) + m.fx(x), h.sum(0) + (len(h) == 2)), "0 to 5 children"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(CellError, match=message):
        imported(function)


def test_an_integer_that_keeps_changing_is_followed_with_a_warning(monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_COMPILES", 1)
    node, x = Node(lambda m, x, h, c: (m.fx(x).roll(m.shift, -1) + h.sum(0),) * 2), torch.randn(1, D)
    node.shift = 1
    layer = from_tree_module(node, x[0], (torch.zeros(2, H),) * 2, backend="torch")
    node.shift = 2
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        torch.testing.assert_close(layer(x, Forest.from_parents([[-1]]))[0], node.fx(x).roll(2, -1))


def test_a_shortcut_for_one_child_and_a_mean_of_none():
    class Mean(nn.Module):
        def forward(self, x, h):
            return x + (h[0] if len(h) == 1 and self.training else h.mean(0))

    x, forest = torch.tensor([[1.0], [2], [4]]), Forest.from_parents([[-1, 0, 1]])
    assert from_tree_module(Mean(), x[0], x, backend="torch")(x, forest)[0][0] == 7
    assert from_tree_module(Mean().eval(), x[0], x, leaves="empty", backend="torch")(x, forest)[0].isnan().all()

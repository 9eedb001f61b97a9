"""The tables of operations, and all that is derived from their rows."""

import pytest
import torch

import cellgen
from cellgen import Input, State, cell
from cellgen.backends.torch.operations import TEXT as TORCH
from cellgen.ir.graph import Graph, ancestors
from cellgen.ir.ops import OPS, Kind
from cellgen.ir.pointwise import NONE, POINTWISE
from cellgen.ir.types import STEP
from cellgen.passes.graph.slopes import through_smooth
from cellgen.runtime.torch import operations
from cellgen.tools.oracle import Oracle

SMOOTH = [name for name, op in POINTWISE.items() if isinstance(op.derivative, str)]
PUBLIC = [name for name, row in POINTWISE.items() if row.public]


def test_each_back_end_has_text_for_all_that_it_can_meet():
    assert POINTWISE.keys() == {name for name, op in OPS.items() if op.kind is Kind.POINTWISE}
    assert OPS.keys() - TORCH.keys() == {
        "arriving",
        "outer_product",
        "batched_product",
        "buffer",
        "stash",
        "in_place",
        "put",
        "scattered",
    }


def derived(name):
    graph = Graph()
    g, a = (graph.add("input", name=leaf, type=STEP) for leaf in "ga")
    return through_smooth(g, a.map(name))


def evaluate(root, **leaves):
    values = {}
    for node in ancestors([root]):
        if node.args:
            text = TORCH[node.op].format("first", "second")
            given = dict(zip(("first", "second"), (values[arg] for arg in node.args)))
            values[node] = eval(text, {"F": torch.nn.functional, **given})
        else:
            values[node] = leaves[node.attrs["name"]] if node.op == "input" else node.attrs["value"]
    return values[root]


@pytest.mark.parametrize("name", SMOOTH)
def test_a_derived_derivative_is_torchs_and_overflows_no_sooner(name):
    a = torch.tensor([-200, -30, -0.5, 0, 1e-3, 0.7, 30, 200, 1e30], requires_grad=True)
    y = eval(TORCH[name].format("a"), {"F": torch.nn.functional, "a": a})
    (expected,) = torch.autograd.grad(y, a, torch.full_like(a, 1.5))
    found = evaluate(derived(name), g=torch.tensor(1.5), a=a.detach())
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "exp", "expm1", "sqrt", "rsqrt"])
def test_a_derivative_uses_the_result_where_it_can(name):
    used = ancestors([derived(name)], stop=lambda node: node.op == name)
    assert {node.op for node in used} <= {name, "input", "const", "add", "sub", "mul", "div"}
    assert [node.attrs["name"] for node in used if node.op == "input"] == ["g"]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_row_is_exported_and_the_oracle_knows_each_of_its_spellings(name):
    assert name in cellgen.__all__
    names = [name, *POINTWISE[name].aliases]
    spellings = [getattr(cellgen, name), *(getattr(torch, one) for one in names)]
    spellings += [lambda v, *rest, one=one: getattr(v, one)(*rest) for one in names]

    @cell
    def spelled(x: Input, h: State):
        return sum(spelling(*[x, h + 0.3][: arity(name)]) for spelling in spellings)

    layer, x = spelled(3, 3, backend="torch", dtype=torch.float64), torch.rand(2, 1, 3, dtype=torch.float64)
    torch.testing.assert_close(layer(x), Oracle(spelled, layer)(x))
    assert [node.op for node in ancestors(spelled._trace({})[0].roots)].count(name) == 1


def arity(name):
    return 1 + ("{1}" in POINTWISE[name].torch)


@pytest.mark.filterwarnings("error")  # so that a fallback to the plain loop fails
def test_every_public_row_is_torchs_function_through_scan(backend, device):
    def step(h, x):
        results = torch.cat([getattr(torch, name)(*[x + h, 1.5 * x][: arity(name)]) for name in PUBLIC], -1)
        return h + x, results

    x, h = torch.rand(2, 2, 3, device=device, requires_grad=True), torch.full((2, 3), 0.25, device=device)
    _, found = cellgen.scan(step, h, x, backend=backend)
    expected = torch.stack([step(h, x[0])[1], step(h + x[0], x[1])[1]])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))


@pytest.mark.parametrize("name", [name for name, row in POINTWISE.items() if row.vanishes != NONE])
def test_an_operation_vanishes_where_its_row_says(name):
    args = torch.tensor([0.7, -1.3, 2.1])
    args[POINTWISE[name].vanishes] = 0
    assert eval(TORCH[name].format("a[0]", "a[1]", "a[2]"), {"torch": torch, "_runtime": operations, "a": args}) == 0

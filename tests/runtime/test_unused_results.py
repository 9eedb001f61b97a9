"""A result outside the loss touches no gradient, and a NaN that plain torch shows is never hidden."""

import math
from typing import Annotated

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from cellgen import (
    Children,
    Forest,
    H,
    Input,
    State,
    Static,
    cell,
    concat,
    emit,
    linear,
    log,
    param,
    softmax,
    sqrt,
    tanh,
    where,
)
from cellgen import sum_children as total
from cellgen.compiler import lower_cell
from cellgen.runtime.calls.unused import _set_masks
from cellgen.specs import ea_lstm, gru, ln_lstm, lstm
from cellgen.tools.oracle import CallArgs, Oracle, compare_layer


def norm(v):
    return sqrt((v * v).sum())


@cell
def logged(x: Input, h: State):
    h = tanh(linear(x, H, "ih", bias=False) + linear(h, H, "hh", bias=False))
    emit(norm(h), "norm")
    emit(linear(log(abs(h)), 1, "head"), "head")
    emit(h * sqrt(param("zero", H, init=0)), "scaled")
    return h


@cell
def norm_as_output(x: Input, h: State):
    h = tanh(linear(x, H, "ih", bias=False) + linear(h, H, "hh", bias=False))
    return norm(h), (h,)


@cell
def delayed(x: Input, a: State, b: State):
    """A step's `x` reaches the output two steps later."""
    return tanh(linear(b, H, "out")), (sqrt(abs(linear(x, H, "ih", bias=False))), a + 0.5 * b)


@cell
def watched(x: Input, site: Static, h: State, peak: Annotated[State, 1]):
    h = tanh(linear(x, H, "ih", bias=False) + linear(h, H, "hh", bias=False))
    return h, peak + norm(h) + norm(site)


@cell
def sized_subtrees(x: Input, size: Children, h: Children):
    h = linear(x, H, "ih", bias=False) + total(h)
    return norm(h), h


@cell
def passed_up(x: Input, h: Children):
    return tanh(linear(total(h), H, "out")), (sqrt(abs(linear(x, H, "ih", bias=False))),)


def build(spec, backend, device, **settings):
    return spec(2, 3, backend=backend, dtype=torch.float64, device=device, **settings)


def inputs(device, *shape, zero=()):
    x = torch.randn(*shape, 2, dtype=torch.float64, device=device)
    for index in zero:
        x[index] = 0
    return x.requires_grad_()


def check(spec, layer, call, in_loss, finite=True):
    """Compares with the oracle, whose gradient of `x` must be finite or not as the test expects."""
    result = compare_layer(spec, layer, call, in_loss=lambda _: in_loss)
    assert result.passed, result.errors
    output, state, *collected = Oracle(spec, layer)(*call.args, **call.kwargs)
    states = dict(zip([s.name for s in layer._sized[0].signature.states], state if type(state) is tuple else ()))
    named = {"output": output if torch.is_tensor(output) else output.data, "state": state}
    named |= {f"state {name}": value for name, value in states.items()}
    named |= {f"collect {name}": value for name, value in dict(*collected).items()}
    sources = list(layer.parameters())
    gradients = torch.autograd.grad(sum(named[name].sum() for name in in_loss), sources, materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients) == finite


@pytest.mark.parametrize("collect", [(), ("norm", "head", "scaled")])
def test_emitted_values_outside_the_loss(collect, backend, device):
    call = CallArgs((inputs(device, 2, 2, zero=[0]),), {"collect": collect})
    check(logged, build(logged, backend, device), call, ["output", "state"])


def test_an_emitted_value_in_the_loss_shows_its_nan(backend, device):
    call = CallArgs((inputs(device, 2, 2, zero=[0]),), {"collect": ("norm",)})
    check(logged, build(logged, backend, device), call, ["collect norm"], finite=False)


def test_a_gradient_of_zero_is_still_a_gradient(backend, device):
    x = inputs(device, 2, 1, zero=[0])
    (0 * build(norm_as_output, backend, device)(x)[0]).sum().backward()
    assert x.grad[0].isnan().all()


def test_the_output_outside_the_loss(backend, device):
    call = CallArgs((inputs(device, 2, 2, zero=[0]),), {})
    check(norm_as_output, build(norm_as_output, backend, device), call, ["state"])


def test_a_state_outside_the_loss(backend, device):
    call = CallArgs((inputs(device, 2, 2, zero=[0]),), {"site": inputs(device, 2, zero=[0])})
    check(watched, build(watched, backend, device, site_size=2), call, ["output", "state h"])


MASK = torch.tensor([[1, 1], [1, 0], [1, 1], [0, 1]]).bool()
RESET = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 0]]).bool()
LAST_TWO_STEPS = {
    "dense": ({}, [2, 3]),
    "reverse": ({"reverse": True}, [0, 1]),
    "lengths": ({"lengths": [4, 3]}, [2, 3, (1, 1)]),
    "mask": ({"mask": MASK}, [1, 2, 3]),
    "reset": ({"reset": RESET}, [2, 3, (0, 1), (1, 1)]),
}


@pytest.mark.parametrize(("keywords", "zero"), LAST_TWO_STEPS.values(), ids=LAST_TWO_STEPS)
def test_new_states_that_no_output_sees(keywords, zero, backend, device):
    check(delayed, build(delayed, backend, device), CallArgs((inputs(device, 4, 2, zero=zero),), keywords), ["output"])


def test_new_states_at_the_ends_of_packed_sequences(backend, device):
    x = inputs(device, 4, 2, zero=[2, 3, (0, 0), (1, 0)]).detach()
    call = CallArgs((pack_padded_sequence(x, [2, 4], enforce_sorted=False),), {})
    check(delayed, build(delayed, backend, device), call, ["output"])


@pytest.mark.parametrize(("zero", "in_loss"), [(1, ["output"]), (3, ["output", "state a"]), (2, ["state b"])])
def test_a_new_state_that_the_loss_sees_shows_its_nan(zero, in_loss, backend, device):
    call = CallArgs((inputs(device, 4, 1, zero=[zero]),), {})
    check(delayed, build(delayed, backend, device), call, in_loss, finite=False)


def test_steps_leave_out_what_one_call_would(backend, device):
    layer, x, state, outputs = build(delayed, backend, device), inputs(device, 4, 1, zero=[2, 3]), None, []
    for x_t in x:
        y, state = layer.step(x_t, state)
        outputs.append(y)
    (found,), (expected,) = (torch.autograd.grad(out.sum(), x) for out in (torch.stack(outputs), layer(x)[0]))
    torch.testing.assert_close(found, expected)


def test_a_trees_roots_and_its_other_nodes(backend, device):
    forest = Forest.from_parents([[1, 2, -1]])
    at_root, at_leaf = (CallArgs((inputs(device, 3, zero=[node]), forest), {}) for node in (2, 0))
    layer = build(passed_up, backend, device)
    check(passed_up, layer, at_root, ["output"])
    check(passed_up, layer, at_leaf, ["output"], finite=False)
    check(sized_subtrees, build(sized_subtrees, backend, device), at_leaf, ["state size"])


def test_transforms_and_second_derivatives_leave_results_out_too():
    layer, x = build(delayed, "auto", "cpu"), inputs("cpu", 4, 2, zero=[2, 3])

    def loss(x, module=layer):
        return module(x)[0].square().sum()

    def two_orders(module):
        (first,) = torch.autograd.grad(loss(x, module), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)[0]

    expected = two_orders(Oracle(delayed, layer))
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), 1, 1)(x), expected[0])
    torch.testing.assert_close(torch.func.vjp(loss, x)[1](x.new_ones(()))[0], expected[0])
    for layer.backend in ("cpu", "torch"):
        torch.testing.assert_close(two_orders(layer), expected)
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], expected[0])


def test_a_parameter_outside_the_loss_gets_zeros_from_kernels():
    layer = build(logged, "cpu", "cpu")
    layer(inputs("cpu", 2, 2))[0].sum().backward()
    assert not layer.cells[0].head.weight.grad.any()


@pytest.mark.parametrize("spec", [lstm, ln_lstm])
def test_the_usual_losses_on_an_lstm_set_no_gradient_mask(spec):
    sized = spec(2, 3, backend="torch")._sized[0]
    output, h, c = 1, 4, 8
    assert [_set_masks(sized, given, False) for given in (output, h, h | c, output | h | c)] == [[]] * 4
    assert _set_masks(sized, c, False)
    assert not lower_cell(gru._trace({})[0])[0].gradient_masks


@cell
def gated_sum(x: Input, h: Children):
    return tanh(linear(total(h) * x, H, "hh"))


@cell
def summed(x: Input, h: Children):
    return tanh(linear(total(h), H, "hh") + x)


@cell
def only_on_edges(x: Input, h: Children):
    return tanh(total(linear(x, H, "fx") * h) + 1)


@cell
def joined_on_edges(x: Input, h: Children):
    return tanh(total(linear(concat([x, h]), H, "f")) + 1)


@pytest.mark.parametrize(
    ("spec", "spoiled", "finite"),
    [(gated_sum, "x", False), (summed, "x", False), (summed, "weight", False), (only_on_edges, "x", False)],
)
def test_skipping_leaves_hides_no_nan(spec, spoiled, finite, backend, device):
    layer, x = spec(2, 2, backend=backend, dtype=torch.float64, device=device), inputs(device, 3)
    (x if spoiled == "x" else layer.cells[0].hh.weight).detach()[0, 0] = torch.nan
    check(spec, layer, CallArgs((x, Forest.from_parents([[-1], [1, -1]])), {}), ["output"], finite)


def test_a_product_on_edges_never_sees_a_leaf(backend, device):
    layer, x = build(joined_on_edges, backend, device), inputs(device, 3)
    x.detach()[0] = torch.nan
    check(joined_on_edges, layer, CallArgs((x, Forest.from_parents([[1, 2, -1]])), {}), ["output"])


@pytest.mark.parametrize("lengths", [[0, 2, 1], [0, 0, 0]])
@pytest.mark.parametrize("as_mask", [False, True])
def test_the_static_of_a_sequence_with_no_step_never_matters(backend, device, lengths, as_mask):
    layer = ea_lstm(2, 3, static_size=2, backend=backend, device=device)
    x, static = torch.randn(2, 3, 2, device=device), torch.rand(3, 2, device=device)
    which = {"mask": (torch.arange(2)[:, None] < torch.tensor(lengths)).to(device)} if as_mask else {"lengths": lengths}

    def gradients(first):
        given = static.index_fill(0, torch.tensor(0, device=device), first).requires_grad_()
        return torch.autograd.grad(layer(x, static=given, **which)[0].sum(), [given, *layer.parameters()])

    torch.testing.assert_close(gradients(torch.nan), gradients(0.5))


@cell
def pooled(x: Input, keys: Static, hidden: Annotated[Static, 2], h: State):
    weights = softmax(where(hidden, -math.inf, keys * param("w", keys.width)))
    return tanh(h + linear(x * weights, H, "ih"))


@pytest.mark.parametrize("which", [{"lengths": [0, 0]}, {"mask": torch.zeros(3, 2, dtype=torch.bool)}], ids=str)
def test_a_batch_with_no_step_adds_nothing_to_any_gradient(which, backend, device):
    layer = build(pooled, backend, device, keys_size=2)
    given = {name: value.to(device) if name == "mask" else value for name, value in which.items()}
    output, _ = layer(inputs(device, 3, 2), keys=inputs(device, 2), hidden=torch.eye(2, device=device) > 0, **given)
    assert not any(g.any() for g in torch.autograd.grad(output.sum(), [*layer.parameters()], materialize_grads=True))


@cell
def read_early(x: Input, h: State, spare: State):
    """Each product for the output has the operand of one for a state."""
    y = linear(h, H, "from_h", bias=False) + linear(x, H, "from_x", bias=False)
    new = tanh(linear(x, H, "ih", bias=False) + linear(h, H, "hh", bias=False))
    return y + spare, (new, linear(h, H, "to_spare", bias=False))


def test_an_infinite_weight_on_the_way_to_an_output_outside_the_loss(backend, device):
    layer = build(read_early, backend, device)
    with torch.no_grad():
        for name in ("from_h", "from_x", "to_spare"):
            getattr(layer.cells[0], name).weight[0, 0] = math.inf
    x, results = inputs(device, 3, 2), []
    for run in (layer, Oracle(read_early, layer)):
        results.append(torch.autograd.grad(run(x)[1][0].sum(), [x, *layer.parameters()], materialize_grads=True))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("keywords", [(), ("lengths",), ("reset",), ("mask", "reset")])
def test_the_same_rows_are_left_out_with_the_batch_first(keywords, backend):
    """The last steps' inputs are 0, where the derivative of the root is not finite."""
    layer, x, found = delayed(2, 2, backend=backend, dtype=torch.float64), torch.randn(7, 3, 2).double(), []
    x[-2:] = 0
    given = {"lengths": torch.tensor([7, 4, 6]), "reset": torch.rand(7, 3) < 0.3, "mask": torch.rand(7, 3) < 0.8}
    for layer.batch_first in (False, True):
        x_, *others = [one.movedim(0, layer.batch_first * (one.dim() > 1)).contiguous() for one in (x, *given.values())]
        y = layer(x_.requires_grad_(), **{name: one for name, one in zip(given, others) if name in keywords})[0]
        found.append([one.movedim(0, int(layer.batch_first)) for one in (y, *torch.autograd.grad(y.sum(), x_))])
        x = x.detach()
    assert found[0][1].isfinite().all()
    torch.testing.assert_close(*found)

"""Layers under tools that hook, offload, free or count."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from cellgen import Forest, from_module
from cellgen.specs import gru, gru_d, lstm, tree_lstm, zoneout_lstm


def free(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


def test_freed_storage_is_an_error(backend, device):
    layer = gru(2, 3, backend=backend, device=device)

    def new(*shape):
        return torch.ones(*shape, device=device)

    layer.step(new(1, 2), new(1, 1, 3))
    for name, call in [
        ("x", lambda: layer(free(new(2, 1, 2)))),
        ("x", lambda: layer(free(new(4, 1, 2)[2:], keep=16))),
        ("hx's h", lambda: layer(new(2, 1, 2), free(new(1, 1, 3)))),
        ("mask", lambda: layer(new(2, 1, 2), mask=free(new(2, 1).bool()))),
        ("x_t", lambda: layer.step(free(new(1, 2)), new(1, 1, 3))),
    ]:
        with pytest.raises(ValueError, match=f"{name} has no memory"):
            call()
    free(layer.cells[0].hh.weight)
    with pytest.raises(ValueError, match=r"'hh\.weight' has no memory"):
        layer.step(new(1, 2), new(1, 1, 3))


def test_storage_freed_before_backward_is_an_error(backend, device):
    if backend == "torch":
        pytest.skip("autograd keeps its own copy of x")
    x = torch.ones(2, 1, 2, device=device)
    out = gru(2, 3, backend=backend, device=device)(x)[0]
    free(x)
    with pytest.raises(RuntimeError, match="has no memory"):
        out.sum().backward()


def gradient_under(pack, unpack, backend, device):
    torch.manual_seed(1)
    layer, x = zoneout_lstm(4, 6, backend=backend, device=device), torch.randn(2, 2, 4, device=device)
    with saved_tensors_hooks(pack, unpack):
        out = layer(x)[0]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(out.sum(), list(layer.parameters()))])


def test_hooks_that_store_bfloat16(backend, device):
    exact = gradient_under(lambda t: t, lambda t: t, backend, device)
    hooks = [(lambda t: (t.dtype, t.bfloat16()), lambda stored: stored[1].to(stored[0]))]
    hooks += [(torch.Tensor.bfloat16, torch.Tensor.float)] * (backend != "torch")  # autograd needs its integers back
    for pack, unpack in hooks:
        assert (gradient_under(pack, unpack, backend, device) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (torch.Tensor.bfloat16, lambda t: t),
        (lambda t: (t.dtype, t.to(torch.float8_e5m2)), lambda stored: stored[1].to(stored[0])),
    ],
)
def test_hooks_that_spoil_what_was_saved_are_named(pack, unpack):
    with pytest.raises(RuntimeError, match="saved_tensors_hooks"):
        gradient_under(pack, unpack, "cpu", "cpu")


def offload(model):
    """Leaves each module's tensors on the meta device, except while its `forward` runs."""
    for module in model.modules():

        def forward(*args, module=module, inner=module.forward, real=dict(module._parameters), **kwargs):  # noqa: B006
            empty, module._parameters = module._parameters, real
            result = inner(*args, **kwargs)
            module._parameters = empty
            return result

        module._parameters = {name: nn.Parameter(value.to("meta")) for name, value in module._parameters.items()}
        module.forward = forward
    return model


def test_offloaded_parameters_are_brought_back(backend, device):
    layer, x = gru_d(2, 3, backend=backend, device=device), torch.rand(2, 1, 2, device=device)
    expected = layer(x, seen=x, delta=x)
    torch.testing.assert_close(offload(layer)(x, seen=x, delta=x), expected)


def test_an_offloaded_import_names_the_remedy():
    layer = offload(from_module(nn.GRUCell(2, 3), torch.ones(1, 2), torch.ones(1, 3), backend="torch"))
    with pytest.raises(ValueError, match="preload_module_classes"):
        layer(torch.ones(2, 1, 2))


def test_hooks_for_per_sample_gradients_are_refused():
    layer, x, state = gru(2, 3), torch.ones(2, 1, 2), torch.ones(1, 1, 3)
    layer.step(x[0], state)
    for value in layer.parameters():
        value.grad_sample = None
    layer(x)  # without hooks, the caller fills them in
    layer.cells[0].hh.register_forward_hook(lambda *_: None)
    for call in (lambda: layer(x), lambda: layer.step(x[0], state)):
        with pytest.raises(RuntimeError, match=r"Opacus.*vmap"):
            call()
    layer.eval()(x)


def test_flops_are_those_of_the_products(backend, device):
    layer, x = lstm(2, 3, bidirectional=True, backend=backend, device=device), torch.ones(2, 2, 2, device=device)
    from_x, from_h = (2 * 2 * 4 * 12 * width for width in (2, 3))
    with FlopCounterMode(display=False) as counter:
        out = layer(x)[0]
        assert counter.get_total_flops() == from_x + from_h
        out.sum().backward()
    assert counter.get_total_flops() == 2 * from_x + 3 * from_h  # `x` needs no gradient


def test_a_trees_flops_count_nodes_and_edges():
    with FlopCounterMode(display=False) as counter:
        tree_lstm(2, 3, backend="torch")(torch.ones(3, 2), Forest.from_parents([[2, 2, -1]]))
    assert counter.get_total_flops() == 2 * (3 * (12 * 2 + 9 * 3) + 2 * 3 * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_masks_and_resets_may_be_numbers(dtype, backend, device):
    layer, x = gru(2, 3, backend=backend, device=device), torch.randn(2, 2, 2, device=device)
    flags = {"mask": torch.tensor([[1, 0], [1, 1]]), "reset": torch.tensor([[0, 0], [1, 0]])}
    found, expected = ({name: value.to(kind) for name, value in flags.items()} for kind in (dtype, torch.bool))
    torch.testing.assert_close(layer(x, **found), layer(x, **expected))
    torch.testing.assert_close(layer.step(x[0], mask=found["mask"][0]), layer.step(x[0], mask=expected["mask"][0]))
    with pytest.raises(ValueError, match="mask must hold only 0 and 1"):
        layer(x, mask=found["mask"] - 1)


@pytest.mark.parametrize("how", ["compile", "export", "vmap"])
def test_other_numbers_are_an_error_where_they_cannot_be_looked_at(how):
    layer, x, flags = gru(2, 3, backend="torch"), torch.randn(2, 1, 2), torch.tensor([[0.0], [1.0]])
    run = {
        "compile": lambda: torch.compile(layer, backend="eager", fullgraph=True),
        "export": lambda: torch.export.export(layer, (x,), {"reset": flags}).module(),
        "vmap": lambda: lambda x, reset: [torch.vmap(lambda one: layer(x, reset=one)[0])(reset[None])[0]],
    }[how]()
    torch.testing.assert_close(run(x, reset=flags)[0], layer(x, reset=flags.bool())[0])
    with pytest.raises((RuntimeError, ValueError), match="reset must hold only 0 and 1"):
        run(x, reset=flags.log())


def test_specs_need_no_import_of_their_own(monkeypatch):
    import cellgen

    monkeypatch.delattr(cellgen, "specs")
    assert cellgen.specs.lstm is lstm

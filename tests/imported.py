"""Helpers for the importer's tests: the eager loop that an imported layer must equal."""

import torch
from torch import nn

import cellgen

D, H = 5, 8


class Step(nn.Module):
    """A module whose forward is `function(self, x, state, **inputs)`, with some parameters to use."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        self.ih, self.hh = nn.Linear(D, H), nn.Linear(H, H)
        self.W, self.U = nn.Parameter(torch.randn(2 * H, D) / 3), nn.Parameter(torch.randn(H, H) / 3)
        self.gain, self.scalar = nn.Parameter(torch.randn(1, H)), nn.Parameter(torch.tensor(0.3))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, state, **inputs):
        return self.function(self, x, state, **inputs)


def imported(module, widths=H, backend="torch", **keywords):
    state = torch.zeros(2, widths) if isinstance(widths, int) else tuple(torch.zeros(2, width) for width in widths)
    return cellgen.from_module(module, torch.zeros(2, D), state, backend=backend, **keywords)


def eager_loop(module, x, states, call=None, **inputs):
    """The outputs at every step, and the final states as a list."""
    outputs = []
    for t in range(len(x)):
        states = [state.clone() for state in states]
        given = (x[t].clone(), tuple(states) if len(states) > 1 else states[0])
        further = {name: value[t] for name, value in inputs.items()}
        result = module(*given, **further) if call is None else call(module, *given, **further)
        result = [result] if torch.is_tensor(result) else list(result)
        if len(result) == len(states) and all(map(torch.is_tensor, result)):
            y, states = result[0], result
        else:
            y, states = result[0], [result[1]] if torch.is_tensor(result[1]) else list(result[1])
        outputs.append(y)
    return torch.stack(outputs), states


def assert_same(found, expected, sources, tolerance=1e-9):
    """The two lists of results are equal, and so are the gradients that they send to `sources`."""
    weights = [torch.randn_like(value) for value in expected]

    def with_gradients(values):
        loss = sum((value * weight).sum() for value, weight in zip(values, weights))
        return [*values, *torch.autograd.grad(loss, sources, materialize_grads=True)]

    for one, other in zip(with_gradients(found), with_gradients(expected), strict=True):
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)


def assert_equals_eager(layer, call=None, batch=3, **inputs):
    """In float64, on a layer with one module."""
    layer.double()
    device = next(layer.parameters()).device
    like = {"dtype": torch.float64, "device": device, "requires_grad": True}
    x = torch.randn(4, batch, layer.input_size, **like)
    _, final = layer(x, **inputs)
    states = [torch.rand(state.shape[1:], **like) for state in (final if isinstance(final, tuple) else [final])]
    out, final = layer(x, tuple(state[None] for state in states), **inputs)
    found = [out, *(state[0] for state in (final if isinstance(final, tuple) else [final]))]
    out, final = eager_loop(layer.cells[0], x, states, call, **inputs)
    sources = [x, *states, *inputs.values(), *layer.parameters()]
    assert_same(found, [out, *final], [source for source in sources if source.requires_grad])

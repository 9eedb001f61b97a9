"""The gradient with respect to a result of a fused loop is the plain loop's, or an error. It is never a part of it."""

import io
import itertools
import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cellgen import fuse, scan

T, B, H = 4, 2, 3
PARTIAL = "would lack their part"


def gated(state, x):
    h, c, _ = state
    c = 0.5 * c + torch.tanh(x + h)
    new = torch.sigmoid(x) * torch.tanh(c)
    return (new, c, h), (new, 2 * x)


def by_scan(x, fused, **keywords):
    init = (torch.zeros(B, H), torch.zeros(B, H), torch.zeros(B, H))
    if fused:
        state, ys = scan(gated, init, x, backend="torch", **keywords)
        return [*state, *ys]
    state, ys = init, []
    for row in x:
        state, y = gated(state, row)
        ys.append(y)
    return [*state, *map(torch.stack, zip(*ys))]


def collecting(x):
    h, c, loss, states, logits, stacked = torch.zeros(B, H), torch.zeros(B, H), torch.zeros(()), [], [], []
    for t in range(len(x)):
        c = 0.5 * c + torch.tanh(x[t] + h)
        h = torch.tanh(c)
        logit = 3 * h
        y = logit.sin()
        loss = loss + y.square().mean()
        states.append(h)
        logits.append(logit)
        stacked.append(c)
    return [*states, *logits, torch.stack(stacked), c, y, loss]


def by_fuse(x, fused):
    return (fuse(collecting, backend="torch") if fused else collecting)(x)


def integrating(x):
    total, ys = x[0] * 2, []
    for row in x:
        total += row
        ys.append(total * 3)
    return [total, torch.stack(ys)]


def in_place_by_fuse(x, fused):
    return (fuse(integrating, backend="torch") if fused else integrating)(x)


def in_place_by_scan(x, fused):
    return (
        scan(lambda total, row: (total.add_(row), total * 3), x[0] * 2, x, backend="torch") if fused else integrating(x)
    )


def by_grad(loss, asked):
    return torch.autograd.grad(loss, asked, retain_graph=True, materialize_grads=True)[0]


def by_grad_with_the_input(loss, asked, x):
    return torch.autograd.grad(loss, [asked, x], retain_graph=True, materialize_grads=True)[0]


@pytest.mark.parametrize("run", [by_scan, by_fuse, in_place_by_scan, in_place_by_fuse])
def test_each_result_by_each_other(run):
    x = torch.randn(T, B, H, requires_grad=True)
    fused, plain = run(x, True), run(x, False)
    for asked, used in itertools.product(range(len(plain)), repeat=2):
        torch.testing.assert_close(*[by_grad(side[used].square().sum(), x) for side in (fused, plain)])
        wanted = by_grad(plain[used].square().sum(), plain[asked])
        for ask in (by_grad, lambda loss, one: by_grad_with_the_input(loss, one, x)):
            try:
                torch.testing.assert_close(ask(fused[used].square().sum(), fused[asked]), wanted)
            except RuntimeError as error:
                assert PARTIAL in str(error) and asked != used
                assert wanted.any() or run is by_fuse or asked == 2, "the gradient would have been right"


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda item: item.register_hook(lambda g: -g)])
@pytest.mark.parametrize("run", [by_scan, by_fuse])
def test_retain_grad_and_hooks(run, watch):
    x = torch.randn(T, B, H, requires_grad=True)
    results = run(x, True)
    watch(results[1])
    results[1].sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=PARTIAL):
        results[3].sum().backward()


def test_a_hook_outlives_its_tensor():
    results = by_fuse(torch.randn(T, B, H, requires_grad=True), True)
    results[1].register_hook(lambda g: -g)
    loss = results[-1]
    del results
    with pytest.raises(RuntimeError, match=PARTIAL):
        loss.backward()


def test_a_hook_on_a_result_outside_the_loss_is_not_called():
    calls, results = [], by_scan(torch.randn(T, B, H, requires_grad=True), True)
    results[3].register_hook(calls.append)
    results[0].sum().backward(retain_graph=True)
    assert calls == []
    results[3].sum().backward()
    assert len(calls) == 1


def test_with_a_mask_the_last_state_is_a_copy():
    x = torch.randn(T, B, H, requires_grad=True)
    h, _, _, ys, _ = by_scan(x, True, lengths=[T, 2])
    assert torch.equal(by_grad(h.sum() + ys.sum(), h), torch.ones(B, H))


def test_torchs_own_hooks_and_saving_a_result():
    class Model(torch.nn.Module):
        def forward(self, x):
            return by_scan(x, True)

    x = torch.randn(T, B, H, requires_grad=True)
    with FlopCounterMode(display=False):
        results = Model()(x)
        sum(map(torch.sum, results)).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(sum(map(torch.sum, by_scan(x, False))), x)[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save(results, io.BytesIO())

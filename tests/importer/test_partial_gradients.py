"""The gradient with respect to a result of a fused loop is the plain loop's, or an error. It is never a part of it."""

import io
import itertools
import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cellgen import from_module, fuse, scan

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


def by_plain_scan(step, state, x):
    for row in x:
        state, _ = step(state, row)
    return list(state)


def shared_state(x, fused):
    def step(state, row):
        k = state[1] * 0.9
        return (0.5 * state[0] + k * row, k), None

    init = torch.zeros(B, H), x[0, 0, 0] * 1
    return list(scan(step, init, x, backend="torch")[0]) if fused else by_plain_scan(step, init, x)


def token_shift(x, fused):
    def step(state, row):
        return (0.5 * state[0] + state[1] + 3 * row, row), None

    init = torch.zeros(B, H), torch.zeros(B, H)
    return list(scan(step, init, x, backend="torch")[0]) if fused else by_plain_scan(step, init, x)


def reading_back(x):
    out, ys = torch.zeros(T, B, H), []
    for t in range(len(x)):
        out[t] = x[t].tanh()
        ys.append(3 * out[t].sum(1))
    return [out, torch.stack(ys)]


def keeping_views(x):
    h, out, ys, rows, columns = torch.zeros(B, H), torch.zeros(T, B, H), [], [], []
    for t in range(len(x)):
        row = x[t]
        h = torch.tanh(h + row)
        out[t] = h
        column = h[:, :2]
        ys.append(3 * out[t].sum(1) + column.sum(1))
        rows.append(row)
        columns.append((h, column))
    return [out, torch.stack(ys), rows[1], columns[1][1]]


@pytest.mark.parametrize(
    ("run", "asked", "used"),
    [
        *((shared_state, 1, 0), (token_shift, 1, 0)),
        *[(lambda x, _: fuse(keeping_views, backend="torch")(x), asked, 1) for asked in (2, 3)],
        (lambda x, _: fuse(reading_back, backend="torch")(x), 0, 1),
    ],
)
def test_results_that_are_views_or_shared(run, asked, used):
    results = run(torch.randn(T, B, H, requires_grad=True), True)
    assert torch.equal(by_grad(results[asked].sum(), results[asked]), torch.ones_like(results[asked]))
    with pytest.raises(RuntimeError, match=PARTIAL):
        by_grad(results[asked].sum() + results[used].sum(), results[asked])
    results[asked].retain_grad()
    with pytest.raises(RuntimeError, match=PARTIAL):
        results[used].sum().backward()


def filling(x):
    h, out = torch.zeros(B, H), torch.zeros(T, B, H)
    for t in range(len(x)):
        h = torch.tanh(h + x[t])
        out[t] = h
    return out, h


def test_a_buffer_that_the_loop_only_fills_has_its_gradient():
    out, h = fuse(filling, backend="torch")(torch.randn(T, B, H, requires_grad=True))
    assert torch.equal(by_grad(out.sum() + h.sum(), out), torch.ones_like(out))


@pytest.mark.parametrize("run", [by_scan, by_fuse])
def test_a_second_derivative(run):
    x, found = torch.randn(T, B, H, requires_grad=True), []
    for fused in (False, True):
        results = run(x, fused)
        penalty = torch.autograd.grad(results[3].sum(), x, create_graph=True)[0].square().sum()
        found.append(by_grad(penalty, x))
    torch.testing.assert_close(*found)
    with pytest.raises(RuntimeError, match=PARTIAL):
        by_grad(penalty, results[1])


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


def test_a_flop_counters_hooks_on_the_modules_of_a_step():
    cell, x = torch.nn.GRUCell(H, H), torch.randn(T, B, H, requires_grad=True)
    layer, counts = from_module(cell, x[0], x[0], backend="torch"), []
    for run in (lambda: layer(x), lambda: scan(lambda h, row: (cell(row, h), None), x[0], x, backend="torch")):
        with FlopCounterMode(display=False) as counter:
            run()
        counts.append(counter.get_total_flops())
    assert counts == [2 * T * B * 6 * H * H] * 2

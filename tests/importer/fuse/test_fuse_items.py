"""The tensors that a fused loop collects, hands on or goes over are objects of their own, as the original's are."""

import pytest
import torch
from fusing import assert_fused

from cellgen import CellError, fuse

B, H = 3, 4


def before_and_after(x, h):
    older, old, lists = h * 2, h * 3, ([], [], [], [])
    for t in range(len(x)):
        lists[0].append(older)
        lists[1].append(h)
        older, old, h = old, h, torch.tanh(h * 0.5 + older + x[t])
        lists[2].append(h)
        lists[3].append(old)
    return *lists, [older, old, h]


def views(x, h):
    columns, earlier, traces, outputs = [], [], [], []
    for t in range(len(x)):
        earlier.append(h[:, 1:].T)
        h = torch.tanh(h * 0.5 + x[t])
        columns.append(h[:, 1])
        traces.append(h.detach())
        outputs.append(h)
    traces[3].mul_(2)
    return columns, earlier, traces, [torch.stack(outputs), h]


def swapped(x, h):
    other, total, lists = h * 2, h * 3, ([], [])
    for t in range(len(x)):
        h, other = other, h
        total = total * h + x[t]
        lists[0].append(h)
        lists[1].append(other)
    return *lists, [h, other, total]


def halves(x, h):
    lefts, rights = [], []
    for t in range(len(x)):
        left, right = (h + x[t]).chunk(2, 1)
        lefts.append(left)
        rights.append(right)
        h = torch.cat((right, left), 1).tanh()
    return lefts, rights


@pytest.mark.parametrize("function", [before_and_after, views, swapped, halves])
def test_collected_items_share_memory_where_the_loops_do(function):
    x, h = torch.randn(9, B, H, dtype=torch.float64), torch.randn(B, H, dtype=torch.float64)
    sides = []
    for run in (fuse(function, backend="torch"), function):
        sides.append(lists := run(x, h.clone()))
        for place, item in enumerate(item for items in lists for item in items):
            item.add_(place)
    torch.testing.assert_close(*sides)
    if function is not views:  # which spoils its own backward
        assert_fused(function, x.requires_grad_(), h)


def overlapping(x, h):
    lefts, rights = [], []
    for t in range(len(x)):
        v = h + x[t]
        lefts.append(v[:, :-1])
        rights.append(v[:, 1:])
        h = v.tanh()
    return lefts, rights


def test_collected_views_that_overlap_are_not_fused():
    with pytest.raises(CellError, match="views of one tensor that overlap"):
        fuse(overlapping, backend="torch")(torch.randn(9, B, H), torch.randn(B, H))


def stacked_after_a_write(x, state):
    h, before, seen = state, [], []
    for v in x:
        before.append(h)
        seen.append(v)
        h = 0.5 * h + v
    state.copy_(h)
    x.mul_(2)
    return torch.stack(before), torch.stack(seen)


def delayed(x, h):
    p = q = first = second = h
    outputs = []
    for v in x:
        q, p, second, first = p, h, first, v
        h = 0.5 * h + 0.1 * q + second
        outputs.append(h)
    q.zero_()
    x.add_(1)
    return torch.stack(outputs), p, first, second


@pytest.mark.parametrize("function", [stacked_after_a_write, delayed])
def test_a_write_after_the_loop_reaches_what_it_would(function):
    assert_fused(function, torch.randn(9, B, H, dtype=torch.float64), torch.randn(B, H, dtype=torch.float64))


def collecting(x, w):
    h, outputs = torch.zeros(B, H), []
    for v in x:
        h = (h * w + v).tanh()
        outputs.append(h)
    return outputs


def test_steps_whose_items_the_loss_leaves_out_give_it_no_nan():
    x, w = torch.randn(9, B, H), torch.rand(H, requires_grad=True)
    x[6:] = torch.nan
    found = [torch.autograd.grad(run(x, w)[5].sum(), w)[0] for run in (fuse(collecting, backend="torch"), collecting)]
    assert found[0].isfinite().all()
    torch.testing.assert_close(*found)


def norms(x, w):
    h, outputs = torch.zeros(B, H), []
    for v in x:
        h = (h * w + v).tanh()
        outputs.append((h * v).square().sum(1).sqrt())
    return outputs


def losses(x, w):
    h, outputs = torch.zeros(B, H), []
    for t in reversed(range(len(x))):
        h = (h * w + x[t]).tanh()
        outputs.append((h * x[t]).abs().sqrt().mean())
    return outputs[::-1]


def roots_of_totals(x, w):
    h, outputs = torch.zeros(B, H), []
    for v in x:
        h = (h * w + v).tanh()
        outputs.append((h * v).square().sum().sqrt())
    return outputs


def over_a_list(x, w):
    h, outputs, inputs = torch.zeros(B, H), [], [(v * w).abs().sqrt() for v in x.unbind(0)]
    for v in inputs:
        h = (h * w + v).tanh()
        outputs.append(h)
    return outputs


@pytest.mark.parametrize("function", [norms, losses, roots_of_totals, over_a_list])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_nor_do_finite_items_whose_derivative_is_not_finite(function, backend):
    x, w = torch.randn(9, B, H), torch.rand(H, requires_grad=True)
    x[6:] = 0
    runs = fuse(function, backend=backend), function
    found = [torch.autograd.grad(torch.stack(run(x.requires_grad_(), w)[:6]).sum(), (w, x)) for run in runs]
    assert found[0][0].isfinite().all()
    torch.testing.assert_close(*found)
    assert torch.autograd.grad(torch.stack(runs[0](x, w)).sum(), w)[0].isnan().all()


def dropping(x, w, order):
    h, outputs = torch.zeros(B, H), []
    for t in order:
        h = torch.nn.functional.dropout((h * w + x[:, t]).tanh(), 0.1)
        outputs.append(((h + 2) * x[:, t]).square().sum(1).sqrt())
    return outputs


@pytest.mark.parametrize("order", [range(9), range(8, -1, -1)])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_nor_do_the_last_items_of_a_step_that_draws(order, backend):
    x, w, run = torch.randn(B, 9, H), torch.rand(H, requires_grad=True), fuse(dropping, backend=backend)

    def gradient(zeros):
        given = x.clone()
        given[:, [order[at] for at in zeros]] = 0
        torch.manual_seed(0)
        return torch.autograd.grad(torch.stack(run(given, w, order)[1:6]).sum(), w)[0]

    assert gradient([]).isfinite().all()
    torch.testing.assert_close(gradient([6, 8]), gradient([]))
    with pytest.raises(RuntimeError, match="item which the loss leaves out"):
        gradient([0])


def until_large(inputs, w):
    h = torch.zeros(B, H)
    for v in inputs:
        h = (h * w + v).tanh()
        if v.sum() > 100:
            break
    return h


def test_nor_do_the_items_after_a_break():
    x, w = torch.rand(12, B, H), torch.rand(H, requires_grad=True)
    x[5], x[8:] = 1e4, torch.nan
    runs = fuse(until_large, backend="torch"), until_large
    found = [torch.autograd.grad(run([v * (w + 1) for v in x], w).sum(), w)[0] for run in runs]
    assert found[0].isfinite().all()
    torch.testing.assert_close(*found)


def test_a_vectorised_jacobian_of_an_item():
    x, w = torch.randn(9, B, H), torch.rand(H)
    runs = fuse(collecting, backend="torch"), collecting
    found = [torch.autograd.functional.jacobian(lambda w, run=run: run(x, w)[4], w, vectorize=True) for run in runs]
    torch.testing.assert_close(*found)


def by_gradient(items, h):
    for item in items:
        h = h + (item if item.grad is None else item.grad)
    return h


def by_attribute(items, h):
    for item in items:
        h = h + item * getattr(item, "scale", 1.0)
    return h


def by_layout(items, h):
    for item in items:
        h = h + (item if item.is_contiguous() else -item)
    return h


@pytest.mark.parametrize("function", [by_gradient, by_attribute, by_layout])
def test_a_step_sees_what_is_particular_to_one_item(function):
    items = [torch.ones(B, H, requires_grad=True) for _ in range(9)]
    items[4].grad, items[6] = torch.zeros(B, H), torch.ones(H, B).T.requires_grad_()
    if function is by_attribute:
        items[5].scale = 7.0
    torch.testing.assert_close(*(run(items, torch.zeros(B, H)) for run in (fuse(function, backend="torch"), function)))


def test_a_detached_slice_of_an_input_stays_detached():
    def logged(x, h):
        log = []
        for t in range(len(x)):
            h = torch.tanh(h + x[t])
            log.append(x[t].detach())
        return h, log

    assert_fused(logged, torch.randn(9, B, H, dtype=torch.float64, requires_grad=True), torch.zeros(B, H).double())


def test_views_of_an_input_stay_views_through_a_state():
    def delayed(x, h):
        x, earlier, row = x * 1, [], h
        for t in range(len(x)):
            earlier.append(row)
            h, row = torch.tanh(h + row), x[t]
        earlier[-1].detach().add_(1)
        return x, earlier

    def fixed(x, h):
        table, row = x.detach() * 1, h
        for t in range(len(x)):
            h, row = torch.tanh(h + row + x[t]), table[0]
        row += 1
        return table

    for function in (delayed, fixed):
        assert_fused(function, torch.randn(9, B, H), torch.zeros(B, H))


def filling_in_the_last_record(x, h):
    records = [{"state": h, "next": h}]
    for t in range(len(x)):
        h = h + x[t]
        records[-1]["next"] = h
        records.append({"state": h, "next": h})
    return records


def two_names_for_one_dict(x, h):
    now, before = {"v": h}, {"v": h}
    for t in range(len(x)):
        now["v"] = now["v"] * 0.5 + x[t]
        h = before["v"] - now["v"]
        before = now = dict(now)
    return h


@pytest.mark.parametrize("function", [filling_in_the_last_record, two_names_for_one_dict])
def test_a_write_that_reaches_a_dict_by_another_way(function):
    with pytest.raises(CellError, match="the step changes"):
        fuse(function, backend="torch")(torch.randn(9, B, H), torch.zeros(B, H))


def test_dicts_that_a_step_replaces_stay_the_objects_that_they_are():
    def written_first(x, state):
        for t in range(len(x)):
            state["c"] = state["c"] * 0.5 + x[t]
            state = {**state, "h": state["c"].tanh()}
        return state

    def under_two_names(x, state):
        other = dict(state)
        for t in range(len(x)):
            state = other = {"c": state["c"] + x[t], "h": other["h"] * state["c"]}
        return state is other, state

    for function in (written_first, under_two_names):
        assert_fused(function, torch.randn(9, B, H).double(), {name: torch.ones(B, H).double() for name in "ch"})


def copies_of_strided_inputs(x, h):
    x, kept = x.transpose(0, 1).contiguous(), []
    for t in range(x.size(1)):
        kept.append(v := x[:, t].contiguous())
        h = (h + v).tanh()
    kept[3].zero_()
    return x


def views_of_an_output(x, h):
    out, kept = torch.zeros_like(x), []
    for t in range(len(x)):
        out[t] = h = (h + x[t]).tanh()
        kept.append(out[t])
    out.zero_()
    return torch.stack(kept)


def views_of_two_steps(x, h):
    x, kept = x * 1, []
    for t in range(len(x) - 1):
        kept.append(both := x[t : t + 2])
        h = (h + both.sum(0)).tanh()
    x.zero_()
    return kept[3], both


@pytest.mark.filterwarnings("ignore:fuse is running")
@pytest.mark.parametrize("function", [copies_of_strided_inputs, views_of_an_output, views_of_two_steps])
def test_an_item_shares_its_memory_where_the_originals_does(function):
    x, h = torch.randn(400, B, H), torch.zeros(B, H)
    torch.testing.assert_close(fuse(function)(x, h), function(x, h))

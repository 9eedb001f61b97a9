"""`scan` means its loop: shapes of arguments, batching, and what makes it compile again."""

import collections
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from looping import B, H, T, Work, assert_alike, assert_fused, by_hand, numbers, one_warning
from torch import nn

from cellgen import scan

Pair = collections.namedtuple("Pair", "position velocity")


def elman(weight):
    def step(h, x):
        h = (x + h @ weight).tanh()
        return h, 2 * h

    return step


def test_a_module_on_each_back_end(backend, device):
    cell = nn.GRUCell(H, H).to(device)
    x = torch.randn(T, B, H, device=device, requires_grad=True)
    assert_fused(lambda h, x: (h := cell(x, h), h), x[0].detach(), x, cell.parameters(), backend, 1e-4)


def test_nests_of_any_rank_and_dtype():
    table = numbers(5, H)

    def step(state, x, gains):
        moved = state["body"].position + state["body"].velocity * gains[0][:, None] + table[x["token"]]
        is_on = (moved.sum(1) > 0) ^ state["on"]
        volume = state["volume"] * x["rate"].view(-1, 1, 1, 1, 1, 1)
        new = {"count": state["count"] + is_on, "on": is_on, "volume": volume, "body": Pair(moved, moved.sin())}
        return new, [moved.argmax(1), None, {"on": is_on, "energy": moved.square().sum(1)}]

    init = {"count": torch.tensor([0, -3, 7]), "on": torch.zeros(B, dtype=torch.bool)}
    init |= {"volume": numbers(B, 2, 1, 2, 2, 2), "body": Pair(numbers(B, H), numbers(B, H))}
    xs = {"token": torch.randint(5, (T, B)), "rate": numbers(T, B)}
    assert_fused(step, init, xs, [table], static={"gains": (numbers(B),)})


def test_no_input_no_output_and_no_state():
    assert_fused(lambda h, _: (h.cos(), None), numbers(B), None, length=T)
    assert_fused(lambda _, x: (None, x.cos()), None, numbers(T, B))


def test_a_first_step_may_give_the_state_its_form():
    def step(h, x):
        h = x if h is None else (h + x).tanh()
        return h, h

    x = numbers(T, B, H)
    assert_fused(step, None, x)
    assert_fused(step, torch.zeros(B, 1), x)
    assert_alike(scan(step, None, x.flip(0), reverse=True, backend="torch")[1].flip(0), by_hand(step, None, x)[1], [x])


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("flags", ["lengths reverse", "mask reset", "lengths mask"])
def test_batching_equals_each_row_alone(flags, fused):
    weight, init, x, bias = numbers(H, H), numbers(B, H), numbers(B, T, H), numbers(B, H)
    given = {"lengths": [T, 0, 2], "reverse": True}
    given |= {
        "mask": torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]]).bool(),
        "reset": torch.eye(T)[1:].flip(0).bool(),
    }
    given = {name: given[name] for name in flags.split()}
    runs = given.get("mask", True) & (torch.arange(T) < torch.tensor(given.get("lengths", [T] * B))[:, None])

    def step(h, x, bias):
        h = (x.square().log() + h @ weight + bias).tanh()
        return h, h if fused else h.i0()

    finals, ys = [], [[x.new_zeros(H)] * T for _ in range(B)]
    for row in range(B):
        h = init[row, None]
        for t in reversed(range(T)) if "reverse" in given else range(T):
            if runs[row, t]:
                h = init[row, None] if "reset" in given and given["reset"][row, t] else h
                h, (ys[row][t],) = step(h, x[row, t, None], bias[row, None])
        finals.append(h[0])
    xs, static = (
        x.masked_fill(~runs[..., None], torch.nan),
        {"bias": bias.masked_fill(~runs.any(1)[:, None], torch.nan)},
    )
    if fused:
        found = scan(step, init, xs, static=static, dim=1, backend="torch", **given)
    else:
        with one_warning():
            found = scan(step, init, xs, static=static, dim=1, **given)
    expected = torch.stack(finals), torch.stack([torch.stack(row) for row in ys])
    assert_alike(found, expected, [weight, init, x, bias])


def test_new_closures_and_sizes_import_nothing(monkeypatch):
    work = Work(monkeypatch)

    def run(steps, batch):
        weight = numbers(2, 3) * 2

        def step(h, x):
            h = (h.view(batch, 2, 3) * weight).flatten(1).atan() + x
            return h, h

        assert_fused(step, numbers(batch, H), numbers(steps, batch, H), [weight])

    for steps, batch in ((T, H), (2, 5), (1, 2), (7, 14)):
        run(steps, batch)
    assert work.imports == 1
    run(T, 1)
    with torch.no_grad():
        scan(lambda h, x: (h, x), numbers(B), numbers(T, B), backend="torch")
    assert len(work.cells) == 2


def test_numbers_that_change_cost_one_more_cell(monkeypatch):
    work, weight = Work(monkeypatch), numbers(H)
    for rate in (0.5, 0.25, 1, -0.3, 2.0):

        def step(h, x, rate=rate):
            h = torch.add(x * (weight * rate).exp(), h.clamp(max=rate), alpha=rate + 2)
            return h + torch.full_like(h, rate) + torch.tensor(rate + 0.5) * (torch.ones(H) * rate), None

        assert_fused(step, numbers(B, H), numbers(T, B, H), [weight], tolerance=1e-6)
    assert (work.imports, len(work.cells)) == (2, 2)


def test_an_axis_that_changes_costs_one_more_cell(monkeypatch):
    def step(state, x, memory):
        weights = ((memory @ (state[0] + x)[..., None])[..., 0] / memory.shape[1] ** 0.5 - state[1]).softmax(1)
        return ((weights[:, None] @ memory)[:, 0], state[1] + weights), weights

    work = Work(monkeypatch)
    for size in (4, 9, H, 1, 30):
        init = numbers(B, H), numbers(B, size)
        assert_fused(step, init, numbers(T, B, H), static={"memory": numbers(B, size, H)})
    assert len(work.cells) == 2


def test_a_slice_that_cuts_only_at_some_sizes():
    def step(h, x, memory):
        return h * x + torch.ops.aten.slice(memory, 1, 0, 40).sum(1), None

    for size in (2, 3, 50):
        assert_fused(step, numbers(B), numbers(T, B), static={"memory": numbers(B, size)})


def test_branches_on_the_batch_size_the_grad_mode_and_a_buffer():
    switch = torch.tensor(1)

    def step(h, x):
        h = h.clamp(-1e3, 1e3) if len(x) == 1 else h
        h = h + x if torch.is_grad_enabled() else h - x
        return (h if switch == 1 else -h), None

    for value in (1, 0):
        switch.fill_(value)
        assert_fused(step, numbers(B), numbers(T, B))
    with torch.no_grad():
        assert_fused(step, torch.randn(B), torch.randn(T, B))
    init, x = torch.full((1,), 1e4, dtype=torch.float64), numbers(T, 1)
    assert_fused(step, init, x)  # as one sequence


def test_a_step_may_change_its_arguments_in_place():
    init, x = torch.ones(B, H), torch.randn(T, B, H)
    state, _ = scan(lambda h, x: (h.add_(x.relu_()), None), init, x.clone(), backend="torch")
    torch.testing.assert_close(state, 1 + x.relu().sum(0))


def test_distributions_and_one_hot():
    def step(_, logits):
        choice = torch.distributions.OneHotCategorical(logits=logits, validate_args=True).sample()
        noise = torch.distributions.Normal(logits, 2.0).rsample() - logits
        return None, (choice, noise, F.one_hot(logits.argmax(1), 3))

    _, (choices, noise, modes) = scan(
        step, None, torch.tensor([0.2, 0.7, 0.1]).log().expand(50, 40, 3), backend="torch"
    )
    torch.testing.assert_close(choices.mean((0, 1)), torch.tensor([0.2, 0.7, 0.1]), rtol=0, atol=0.05)
    assert abs(noise.std() - 2) < 0.1 and modes.dtype == torch.int64 and modes[..., 1].all()


def test_nothing_of_the_users_is_kept_alive():
    weight = numbers(H, H)
    step = elman(weight)
    scan(step, numbers(B, H), numbers(T, B, H), backend="torch")
    references = weakref.ref(weight), weakref.ref(step)
    del weight, step
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"step": 3}, TypeError, "step must be a function"),
        ({"step": lambda h, x: h}, TypeError, r"must return \(state, y\)"),
        ({"step": lambda h, x: (h, 1.0)}, TypeError, "y of step must hold tensors"),
        ({"init": (torch.zeros(B, H), "0")}, TypeError, r"init\[1\] must be a tensor, a number"),
        ({"init": torch.zeros(T, H)}, RuntimeError, "must match the size"),
        ({"xs": None}, ValueError, "length must give"),
        ({"xs": torch.zeros(())}, ValueError, "must have a time axis"),
        ({"xs": None, "length": -1}, ValueError, "not be negative"),
        ({"length": T + 1}, ValueError, "length is 5"),
        ({"static": {"rate": 0.5}}, TypeError, "close over"),
        ({"dim": 3}, ValueError, "dim=3 cannot be its time axis"),
        ({"lengths": [1, 2, T + 1]}, ValueError, "length of 5"),
        ({"mask": torch.ones(B, T)}, ValueError, r"mask must be \[T, B\]"),
        ({"reset": torch.ones(T, B), "reverse": True}, ValueError, "reverse"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
        ({"step": lambda h, x: (h @ x, None)}, RuntimeError, "cannot be multiplied"),
    ],
)
def test_a_wrong_call(change, kind, message):
    with pytest.raises(kind, match=message):
        scan(**{"step": lambda h, x: (h + x, h), "init": torch.zeros(B, H), "xs": torch.zeros(T, B, H)} | change)


@pytest.mark.filterwarnings("ignore:scan is running its plain loop")
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("lengths", [[0, 0, 0], [0, 2, 1]], ids=str)
def test_rows_and_steps_that_never_run_add_nothing_to_any_gradient(lengths, is_fused):
    """Each row's x lies between its own state and its own top, and the first row's are all NaN."""
    w = numbers(H)

    def step(h, x, top, hidden):
        h = h if is_fused else h.i0().log()
        weights = (top * w).masked_fill(hidden, -torch.inf).softmax(1)
        return x, ((x - h) * (top - x) * w.exp()).log() * weights

    init = torch.tensor([torch.nan, 0, 10]).double()[:, None].expand(B, H)
    xs, static = torch.stack([init + 1, init + 2]), {"top": init + 3, "hidden": torch.eye(B, H) > 0}
    ys = scan(step, init, xs, static=static, lengths=lengths, backend="torch" if is_fused else "auto")[1]
    expected = 0 * w.sum()
    for row, count in enumerate(lengths):
        own = {name: value[[row]] for name, value in static.items()}
        expected = expected + (by_hand(step, init[[row]], xs[:count, [row]], own)[1].sum() if count else 0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, w) for loss in (ys.sum() + 0 * w.sum(), expected)))

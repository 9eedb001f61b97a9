"""With lengths, mask or reset, `scan` tells rows from a shared leaf that is as long as the batch."""

import types

import pytest
import torch
from looping import H, numbers
from torch.nn import functional as F

from cellgen import scan

T = 6
W = numbers(H, H)
pytestmark = pytest.mark.filterwarnings("ignore:scan is running")


def plain(step, state, xs):
    for x in xs:
        state, _ = step(state, x)
    return state, None


@pytest.mark.parametrize("flags", ["reverse", "left padding", "empty row", "reset"])
@pytest.mark.parametrize("shared", ["input", "projected input", "static", "init", "state"])
def test_a_shared_leaf_as_long_as_the_batch(shared, flags):
    def step(state, x, gain):
        h, drift = state
        h = torch.tanh(h * gain + x[0] + (x[1] @ W if shared == "projected input" else x[1]) + drift)
        return (h, drift + 0.1), h

    def leaf(*names, time=()):
        return numbers(*time, H) if shared in names else numbers(*time, H, H)

    xs, gain = (numbers(T, H, H), leaf("input", "projected input", time=[T])), leaf("static")
    init, lengths = (leaf("init"), leaf("state")), torch.tensor([T, 0 if flags == "empty row" else 2, *[5] * (H - 2)])
    runs, reset = torch.arange(T)[:, None] < lengths, torch.zeros(T, H, dtype=torch.bool)
    keywords = {"lengths": lengths, "reverse": flags == "reverse"}
    if flags == "left padding":
        keywords = {"mask": (runs := runs.flip(0))}
    if flags == "reset":
        keywords, runs, reset[3, 1] = {"reset": reset}, torch.ones_like(runs), True
    (h, drift), ys = init, [None] * T
    for t in range(T)[:: -1 if flags == "reverse" else 1]:
        h = torch.where(reset[t, :, None], init[0], h)
        drift = drift if shared == "state" else torch.where(reset[t, :, None], init[1], drift)
        (new, drifted), y = step((h, drift), (xs[0][t], xs[1][t]), gain)
        h, ys[t] = torch.where(runs[t, :, None], new, h), y * runs[t, :, None]
        drift = drifted if shared == "state" else torch.where(runs[t, :, None], drifted, drift)
    found = scan(step, init, xs, static={"gain": gain}, **keywords)
    torch.testing.assert_close(found, ((h, drift), torch.stack(ys)))


def with_a_shared_leaf(how, noisy):
    """Nothing in the shapes of the arguments shows that `gain`, as wide as the batch, has no rows."""

    def step(h, x):
        noisy and print(end="")
        h = torch.tanh(h + x[0] + (x[1] @ W[:, :2] if how == "product" else x[1][0]))
        return h, h

    return step


@pytest.mark.parametrize("how", ["product", "index"])
@pytest.mark.parametrize("under", ["print", "grad", "vmap", "inference", "another scan"])
def test_a_shared_leaf_of_a_step_that_cannot_be_traced(how, under):
    step, init, lengths = (
        with_a_shared_leaf(how, under in ("print", "inference")),
        numbers(H, 2),
        [T, 1, *[4] * (H - 2)],
    )
    xs, shared = numbers(T, H, 2), numbers(T, H)

    def by_rows(shared):
        rows = [plain(step, init[b], zip(xs[:count, b], shared))[0] for b, count in enumerate(lengths)]
        return torch.stack(rows).sum()

    def scanned(shared):
        return scan(step, init, (xs, shared), lengths=lengths)[0].sum()

    def run(function):
        if under == "vmap":
            return torch.func.vmap(function, -1)(shared[..., None] * torch.arange(H))
        if under == "another scan":
            return scan(lambda total, x: (total + x * function(shared), None), init, xs)[0]
        with torch.inference_mode(under == "inference"):
            return (torch.func.grad(function) if under == "grad" else function)(shared)

    torch.testing.assert_close(run(scanned), run(by_rows))


def test_a_shared_leaf_that_was_taken_for_rows_is_an_error():
    step, init, lengths = with_a_shared_leaf("product", noisy=True), numbers(H, 2), [T, 0, *[T] * (H - 2)]
    xs, shared = numbers(T, H, 2), numbers(T, H)
    with pytest.raises(ValueError, match="Give it a first axis of size 1"):
        scan(step, init, (xs, shared), lengths=lengths)
    last = scan(step, init, (xs, shared[:, None]), lengths=lengths)[0]
    torch.testing.assert_close(last[2:], plain(step, init, zip(xs, shared))[0][2:])


def test_rows_that_could_be_broadcast_are_rows_if_the_step_takes_them_so():
    def step(h, x, gain):
        print(end="")
        return h + x * gain[:, None], None

    xs, gain, lengths = numbers(T, H, H), numbers(H), torch.tensor([T, 0, *[T] * (H - 2)])
    last, _ = scan(step, 0 * xs[0], xs, static={"gain": gain}, lengths=lengths)
    torch.testing.assert_close(last, xs.sum(0) * (gain * (lengths > 0))[:, None])


def lorenz(s, x):
    a, b, c = s[1]
    return (s[0] + x[0] * a, torch.stack([b - a, a * c, a * b - c]) / 2), None


def scoring(s, x):
    h = (s[0] + x[0]).tanh()
    return (h, s[1] + F.cross_entropy(h, x[0].argmax(1), reduction="none")), h


def by_rows(s, x):
    return tuple(torch.stack([a + b.sum() for a, b in zip(one, x[0])]) for one in s), None


# Each with whether the second leaf of its state is shared. The second leaf of x always is.
STEPS = {
    "a loss for each row": (scoring, False),
    "a loop over rows": (by_rows, False),
    "a state that is unpacked": (lorenz, True),
    "an input that is used a step later": (lambda s, x: ((s[0] + x[0] * s[1], x[1]), None), True),
    "an input that Python reads": (lambda s, x: ((s[0] + x[0] * x[1].tolist()[1], s[1] + x[0][:, 0]), None), False),
    "an input that is summed": (lambda s, x: ((s[0] + x[0] * x[1].sum(), s[1] + 1), None), False),
}


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_each_row_gets_what_it_would_alone(name, noisy):
    (function, is_shared), lengths = STEPS[name], [T, 2, 4]
    init, xs = (numbers(3, 3), numbers(3)), (numbers(T, 3, 3), numbers(T, 3))

    def step(state, x):
        if noisy:
            print(end="")
        return function(state, x)

    found = scan(step, init, xs, lengths=lengths)[0]
    for b, count in enumerate(lengths):
        own = init[0][b : b + 1], init[1] if is_shared else init[1][b : b + 1]
        alone = plain(step, own, zip(xs[0][:count, b : b + 1], xs[1]))[0]
        for whole, row in list(zip(found, alone))[: 2 - is_shared]:
            torch.testing.assert_close(whole[b], row[0])


def test_an_attribute_with_rows_keeps_them_at_a_skipped_step():
    neuron, mask = types.SimpleNamespace(v=torch.zeros(3, 4)), torch.arange(T)[:, None] >= torch.tensor([0, 4, 2])
    mask[-1, 0] = False

    def step(state, x):
        neuron.v = neuron.v + x
        return state, neuron.v

    ys = scan(step, None, torch.ones(T, 3, 4), mask=mask)[1]
    assert neuron.v[:, 0].tolist() == [5, 2, 4] and torch.equal(ys[..., 0], (mask.cumsum(0) * mask).float())


@pytest.mark.filterwarnings("ignore:scan is running its plain loop")
@pytest.mark.parametrize("output", [lambda h, x: h.T, lambda h, x: torch.stack([h, x])])
def test_a_y_whose_first_axis_only_seems_to_be_the_batch(output):
    def run(**flags):
        return scan(lambda h, x: (h + x, output(h, x)), torch.zeros(2, 2), torch.ones(3, 2, 2), **flags)[0][:, 0]

    assert run(reset=torch.tensor([[False, False], [False, False], [True, False]])).tolist() == [1, 3]
    with pytest.raises(ValueError, match="must return the batch first"):
        run(lengths=[3, 1])

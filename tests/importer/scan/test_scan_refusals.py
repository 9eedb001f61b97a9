"""Why `scan` falls back is said in its user's terms, at the user's line, with a remedy that works."""

import re
import runpy

import pytest
import torch
from looping import B, H, Work, assert_alike, assert_fused, by_hand, numbers, one_warning
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from cellgen import CellError, from_module, scan
from cellgen.importer.specialize import importing, limits, plan_cache

NOT_THEIRS = re.compile(r"\b(cells?|layers?|import\w*|modules?|trace[ds]?|Index|Length|Statics?|Init)\b|inputs=")
W, TABLE, ORDER = numbers(H, H), numbers(3, H), torch.randperm(H)


def hooked(h, x):
    (h := h + x).register_hook(lambda gradient: gradient)
    return h


def counted(state, x):
    return (state[0] + TABLE[state[1]], state[1] + 1), None


def pooled_at(h, x):
    return h + F.max_pool1d(h[:, None], 2, return_indices=True)[1].sum(2)


def accumulated(h, x):
    return h.index_put((torch.arange(len(h)), x.argmax(1)), x[:, 0], accumulate=True)


# The new state, what the warning must say, and the new state once its remedy has been followed.
CASES = {
    "branch": (lambda h, x: h + x if x.sum() > 0 else h, "torch.where", lambda h, x: torch.where(x > 0, h + x, h)),
    "rows": (lambda h, x: h - h.mean(0), "mixes rows.*dim=-1", lambda h, x: h - h.mean(-1, keepdim=True)),
    "batch norm": (lambda h, x: F.batch_norm(h, None, None, training=True), "nn.LayerNorm", None),
    "instance norm": (lambda h, x: F.instance_norm(h[:, None])[:, 0], "group_norm", lambda h, x: F.group_norm(h, 1)),
    "sort": (lambda h, x: h.sort().values, "'sort'.*uses the state", None),
    "sort of x": (lambda h, x: h + x.sort().values, "no state.*before the loop", None),
    "quantile": (lambda h, x: h.quantile(0.5, 1, True) + x, "'quantile' cannot.*with 'sort'", None),
    "rounding": (lambda h, x: h.div(2, rounding_mode="floor"), "division that rounds", None),
    "norm": (lambda h, x: h * h.norm(0.5, 1, True), r"abs, \*\* and sum", lambda h, x: h.abs() ** 0.5),
    "conv2d": (lambda h, x: F.conv2d(h.view(-1, 1, 2, 3), W[:1, :1, None, None]).flatten(1), "convolution", None),
    "checkpoint": (lambda h, x: checkpoint(torch.tanh, h, use_reentrant=True), "directly", lambda h, x: h.tanh()),
    "hook": (hooked, "after backward", None),
    "batch size": (lambda h, x: h[:, : len(h)].sum(1, keepdim=True) + x, "batch", None),
    "by row": (lambda h, x: h + torch.arange(len(h))[:, None], "static=", None),
    "shared indices": (
        lambda h, x: h.gather(1, ORDER.expand(len(h), H)),
        r"torch.tensor\(indices.tolist\(\)\)",
        lambda h, x: h.gather(1, torch.tensor(ORDER.tolist()).expand(len(h), H)),
    ),
    "computed index": (lambda h, x: TABLE[x.argmax(1) - x.argmax(1)], "computed index", None),
    "large index": (lambda h, x: TABLE[(x * 0).argmax(1)], "argmax", None),
    "negative index": (lambda h, x: TABLE[torch.where(h[:, 0] > 0, x[:, :2].argmax(1), -1)], "negative", None),
    "side result": (pooled_at, "side result", None),
    "accumulate": (accumulated, "torch.where", None),
    "complex": (lambda h, x: torch.complex(h, x).abs(), "real numbers", None),
    "in place": (lambda h, x: h + W.detach()[0].mul_(1), "changes .* in place", None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_words_and_the_remedy(name):
    refused, words, mended = CASES[name]
    init, xs = numbers(B, H), numbers(2, B, H)
    with one_warning() as texts:
        found = scan(lambda h, x: (refused(h, x), None), init, xs)
    assert_alike(found, by_hand(lambda h, x: (refused(h, x), None), init, xs))
    reason, line = texts[0].split("\n")[:2]
    assert re.search(words, reason) and not NOT_THEIRS.search(reason) and __file__ in line
    if mended:
        scan(lambda h, x: (mended(h, x), None), init, xs, backend="torch")


def test_a_refusal_in_a_library_shows_the_users_step_too(tmp_path):
    (path := tmp_path / "neurons.py").write_text("def ranked(v):\n    return v.sort().values\n")
    ranked = runpy.run_path(str(path))["ranked"]
    with one_warning() as texts:
        scan(lambda h, x: (ranked(h + x), None), numbers(B, H), numbers(2, B, H))
    assert re.search(r"neurons.py.*v\.sort.*test_scan_refusals.py.*ranked\(h \+ x\)", texts[0], re.DOTALL)


def test_a_counter_that_chooses_elements():
    with pytest.raises(CellError, match="before the loop and pass them in") as refusal:
        scan(counted, (numbers(B, H), torch.zeros(B, dtype=torch.int64)), numbers(2, B, H), backend="torch")
    assert not NOT_THEIRS.search(refusal.value.message)
    scan(lambda h, at: (h + TABLE[at], None), numbers(B, H), torch.arange(2)[:, None].expand(2, B), backend="torch")


class Stepping(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x, h):
        return self.step(h, x)


def unrolled(h, x):
    for _ in range(limits.MOST_CALLS + 1):
        h = h + x
    return h


@pytest.mark.parametrize(
    ("step", "state", "words"),
    [
        (lambda h, x: h + x[:, None], (8200, 513), "4206600 numbers for each sequence"),
        (lambda h, x: (h[:, None] * x[..., None]).tanh().sum(1), (8200,), "4206600 numbers for each sequence"),
        (unrolled, (513,), "more than 10000 operations"),
    ],
)
def test_what_is_too_large_is_refused_before_any_copy_is_made(step, state, words, monkeypatch):
    monkeypatch.delattr(importing, "take_probes")
    init, xs = torch.zeros(2, *state), torch.zeros(1, 2, 513)
    with pytest.raises(CellError, match=words) as refusal:
        scan(lambda h, x: (step(h, x), None), init, xs, backend="torch")
    assert not NOT_THEIRS.search(refusal.value.message)
    with pytest.raises(CellError, match=words):
        from_module(Stepping(step), xs[0], init)


def test_the_limit_falls_on_the_axes_whose_entries_meet():
    init, xs = torch.ones(1, 513, 513), torch.zeros(1, 1)
    assert torch.equal(scan(lambda h, x: (h + h, None), init, xs, backend="torch")[0], 2 * init)
    with pytest.raises(CellError, match="263169 wide, all axes counted whose entries meet"):
        scan(lambda h, x: (h @ h, None), init, xs, backend="torch")


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x.roll(n, 1),
        lambda x, n: x[:, [n]],
        lambda x, n: W[: n + 1].sum(0) * x,
        lambda x, n: sum([x] * (n + 1)) * n,
    ],
    ids=["shift", "list", "slice of a weight", "count"],
)
def test_an_integer_that_keeps_changing_is_not_compiled_for_ever(use, monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_COMPILES", 2)
    monkeypatch.setenv("CELLGEN_BACKEND", "torch")
    work = Work(monkeypatch)

    def step(h, x):
        return h + use(x, n), None

    with one_warning() as texts:
        for n in range(H):
            init, xs = numbers(2 + n, H), numbers(2, 2 + n, H)
            assert_alike(scan(step, init, xs), by_hand(step, init, xs), [xs, W])
    assert work.imports == 2 and "keeps changing" in texts[0] and __file__ in texts[0]
    assert not NOT_THEIRS.search(texts[0].split("\n")[0])
    n = 1
    scan(step, init, xs, backend="torch")


def test_the_remedy_for_an_integer_that_keeps_changing(monkeypatch):
    work, init, xs = Work(monkeypatch), numbers(B, H), numbers(2, B, H)
    for n in range(3):
        static = {"at": torch.arange(H).roll(n).expand(B, H)}
        assert_fused(lambda h, x, at: (h.gather(1, at) + x, None), init, xs, static=static)
    assert work.imports == 1


def test_layers_may_each_have_their_own_integer_and_one_that_keeps_changing_says_so(monkeypatch):
    class Shifting(torch.nn.Linear):
        def forward(self, x, h):
            return super().forward(h).roll(self.shift, 1) + x

    monkeypatch.setattr(plan_cache, "MOST_COMPILES", 2)
    modules, init, xs = [Shifting(H, H).double() for _ in range(3)], numbers(B, H), numbers(2, B, H)
    for shift, module in enumerate(modules):
        module.shift = shift
        assert_fused(lambda h, x, module=module: (module(x, h), None), init, xs)
    layer = from_module(module, xs[0], init, backend="torch")
    with pytest.warns(RuntimeWarning, match="this layer is slow, because .* keeps changing"):
        for module.shift in (3, 4):
            torch.testing.assert_close(layer(xs, init[None])[0][0], module(xs[0], init))

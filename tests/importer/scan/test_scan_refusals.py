"""Why `scan` falls back is said in its user's terms, at the user's line, with a remedy that works."""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from looping import B, H, assert_alike, assert_fused, by_hand, numbers, one_warning
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import cellgen
from cellgen import scan
from cellgen.importer.rules import decompositions

NOT_THEIRS = re.compile(r"\b(cells?|layers?|import\w*|modules?|trace[ds]?|Index|Length|Statics?|Init)\b|inputs=")
W, TABLE = numbers(H, H), numbers(3, H)


def hooked(h, x):
    (h := h + x).register_hook(lambda gradient: gradient)
    return h


def pooled_at(h, x):
    return h + F.max_pool1d(h[:, None], 2, return_indices=True)[1].sum(2)


# The new state, what the warning must say, and the new state once its remedy has been followed.
CASES = {
    "branch": (lambda h, x: h + x if x.sum() > 0 else h, "torch.where", lambda h, x: torch.where(x > 0, h + x, h)),
    "rows": (lambda h, x: h - h.mean(0) @ W, "mixes rows.*dim=-1", lambda h, x: h - h.mean(-1, keepdim=True)),
    "batch norm": (lambda h, x: F.batch_norm(h, None, None, training=True), "nn.LayerNorm", None),
    "instance norm": (lambda h, x: F.instance_norm(h[:, None])[:, 0], "group_norm", lambda h, x: F.group_norm(h, 1)),
    "lgamma": (lambda h, x: h.lgamma(), "'lgamma'.*uses the state", None),
    "lgamma of x": (lambda h, x: h + x.lgamma(), "no state.*before the loop", None),
    "fft": (lambda h, x: torch.fft.rfft(h, 10).real + x, "'_fft_r2c' cannot.*complex", None),
    "norm": (lambda h, x: h * h.norm(0.5, 1, True), r"abs, \*\* and sum", lambda h, x: h.abs() ** 0.5),
    "conv3d": (
        lambda h, x: F.conv3d(h.view(-1, 1, 1, 2, 3), W[:1, :1, None, None, None]).flatten(1),
        "convolution",
        None,
    ),
    "checkpoint": (lambda h, x: checkpoint(torch.tanh, h, use_reentrant=True), "directly", lambda h, x: h.tanh()),
    "hook": (hooked, "after backward", None),
    "batch size": (lambda h, x: h[:, : len(h)].sum(1, keepdim=True) + x, "batch", None),
    "by row": (lambda h, x: h @ W + torch.arange(len(h))[:, None], "static=", None),
    "large index": (lambda h, x: TABLE[(x * 0).argmax(1)], "argmax", None),
    "negative index": (lambda h, x: TABLE[torch.where(h[:, 0] > 0, x[:, :2].argmax(1), -1)], "negative", None),
    "side result": (pooled_at, "side result", None),
    "complex": (lambda h, x: torch.complex(h, x).acos().abs(), "on complex numbers", None),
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


def test_torchs_decomposition_stands_in_for_a_rule_only_if_it_keeps_the_gradient(monkeypatch):
    def step(h, x):
        return F.soft_margin_loss(h, x.detach().sign(), reduction="none") + x, None

    assert_fused(step, numbers(B, H), numbers(2, B, H), backend="torch")
    monkeypatch.setattr(decompositions, "decomposition_of", lambda _: lambda v: (v * v).sqrt())  # NaN at 0
    operator = SimpleNamespace(overload=torch.abs, written=(), draws=False)
    assert decompositions.faithful_formula(operator, [torch.ones(50, requires_grad=True)], {}) is None


def test_a_refusal_in_a_library_shows_the_users_step_too(tmp_path):
    (path := tmp_path / "neurons.py").write_text("def ranked(v):\n    return v.lgamma()\n")
    ranked = runpy.run_path(str(path))["ranked"]
    with one_warning() as texts:
        scan(lambda h, x: (ranked(h + x), None), numbers(B, H), numbers(2, B, H))
    assert re.search(r"neurons.py.*v\.lgamma.*test_scan_refusals.py.*ranked\(h \+ x\)", texts[0], re.DOTALL)


def test_a_softmax_of_a_squeezed_number_falls_back():
    def step(h, x):
        return (h + x).squeeze().softmax(-1).reshape(h.shape) + x, None

    with pytest.warns(RuntimeWarning, match="mixes rows"):
        assert scan(step, torch.zeros(1, 1), torch.ones(5, 1, 1))[0].item() == 2


def test_a_function_that_keeps_a_tensor_on_its_class_is_refused():
    class Stashing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Stashing.x = x.detach()
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * Stashing.x.cos()

    class Cell(torch.nn.Module):
        def forward(self, x, h):
            return Stashing.apply(x + h)

    with pytest.raises(cellgen.CellError, match="backward fails"):
        cellgen.from_module(Cell(), torch.zeros(2, 3), torch.zeros(2, 3))

"""Recording a step changes nothing that other threads can see, and uses torch's private names in one file."""

import ast
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from looping import B, H, T, assert_alike, assert_fused, by_hand, numbers
from torch import nn
from torch.utils import _python_dispatch

from cellgen import scan
from cellgen.importer import internals
from cellgen.importer.capture.portable import PORTABLE
from cellgen.importer.capture.recording import Recording


def settings():
    cuda = torch.backends.cuda
    return {
        "libraries": (torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        "attention": (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        "modules": (nn.Module.__call__, nn.Module.__getattr__, F.scaled_dot_product_attention),
        "compiler": (torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        "modes": _python_dispatch.is_in_torch_dispatch_mode(),
    }


@pytest.fixture
def seen_elsewhere(monkeypatch):
    """What another thread finds at each operation that is recorded."""
    seen, call = [], Recording.call
    with ThreadPoolExecutor(1) as pool:

        def asking(*args):
            seen.append(pool.submit(settings).result())
            return call(*args)

        monkeypatch.setattr(Recording, "call", asking)
        yield seen


class Libraries(nn.Module):
    """Its step calls what torch would hand to a library."""

    def __init__(self):
        super().__init__()
        self.lstm, self.norm = nn.LSTM(H, H), nn.BatchNorm1d(H).eval()
        self.attention = nn.MultiheadAttention(H, 2, batch_first=True)

    def step(self, h, x):
        both = torch.stack([self.norm(x), self.lstm(x[None], (h[None], h[None]))[0][0]], 1)
        both = F.scaled_dot_product_attention(*[both[:, None]] * 3)[:, 0]
        h = self.attention(h[:, None], both, both, need_weights=False)[0][:, 0]
        return h, h

    def forward(self, xs):
        Libraries.before = settings()
        return scan(self.step, torch.zeros_like(xs[0]), xs, backend="torch")


@pytest.mark.parametrize("exported", [False, True])
def test_another_thread_sees_torch_unchanged(seen_elsewhere, exported):
    model, xs = Libraries(), torch.randn(T, B, H)
    found = (torch.export.export(model, (xs,)).module() if exported else model)(xs)
    assert seen_elsewhere and all(seen == Libraries.before for seen in seen_elsewhere)
    assert_alike(found, by_hand(model.step, torch.zeros(B, H), xs), tolerance=1e-5)


def test_a_rehearsal_that_fails_inside_a_module_leaves_the_exporters_stack_as_it_was():
    class Viewing(nn.Module):
        def forward(self, h):
            return h.view(self.batch, H).tanh()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Viewing()
            self.inner.batch = B

        def forward(self, xs):
            return scan(lambda h, x: (self.inner(h + x), h), xs[0], xs, backend="torch")[1].sin()

    model, xs = nn.Sequential(Model()), torch.randn(T, B, H)
    program = torch.export.export(model, (xs,))
    torch.testing.assert_close(program.module()(xs), model(xs))
    assert not any("inner" in str(node.meta.get("nn_module_stack")) for node in program.graph.nodes)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.LSTM, {"proj_size": 2, "num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"bidirectional": True, "batch_first": True}),
        (nn.RNN, {"num_layers": 2, "nonlinearity": "relu", "dropout": 0.5}),
        (nn.RNN, {"bias": False}),
    ],
)
def test_torchs_recurrent_layers_inside_a_step(kind, options):
    rnn = kind(H, 3, **options).double().eval()

    def step(h, x):
        output, last = rnn(torch.stack([h, x], int(rnn.batch_first)))
        last = [state.transpose(0, 1) for state in (last if kind is nn.LSTM else [last])]
        return h + x, (output if rnn.batch_first else output.transpose(0, 1), last)

    assert_fused(step, numbers(B, H), numbers(2, B, H), rnn.parameters())


@pytest.mark.parametrize("shape", [(B, 2, 3), (B, 2, 1, 3), (B, 1, 2, 1, 3)])
def test_attention_of_each_rank_with_a_row_that_is_all_masked(shape):
    def step(h, x):
        q, k = h.view(-1, *shape[1:]), x.view(-1, *shape[1:])
        return h + x, F.scaled_dot_product_attention(q, k, k, (q @ k.mT) > 0, scale=0.3)

    assert_fused(step, numbers(B, H), numbers(2, B, H))


def test_cudnns_batch_norm_is_lowered_as_torchs_own():
    x, weight, bias, mean, variance = torch.randn(B, H), *torch.rand(4, H)
    (found,) = PORTABLE["cudnn_batch_norm"](x, weight, bias, mean, variance, False, 0.1, 1e-5)
    torch.testing.assert_close(found, F.batch_norm(x, mean, variance, weight, bias))


def test_only_one_file_spells_private_names_of_torch():
    """A private attribute that the importer reads must be one that cellgen or Python defines."""
    assert not internals.RECORDING.problem() and not internals.EXPORTING.problem()
    importer = Path(internals.__file__).parent
    sources = "".join(path.read_text(encoding="utf-8") for path in importer.parent.rglob("*.py"))
    known = {*re.findall(r"(?:def |self\.|    )(_\w+)[(:, ]", sources), "_replace", "_make"}
    known |= {"_getframe", "_current_frames"}
    known |= vars(nn.Module()).keys()  # the tables of members and hooks
    for folder in ("scan", "capture", "specialize", "lowering", "rules"):
        for path in (importer / folder).glob("*.py"):
            text = path.read_text(encoding="utf-8")
            read = {node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
            assert {name for name in read if re.match("_[^_]", name)} <= known, path
            assert not re.search(r"\btorch(\.\w+)*( import |\.)_[^_]", text), path

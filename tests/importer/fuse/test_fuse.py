"""What `fuse` takes, when it warns or raises, and how it goes with torch's tools."""

import contextlib
import copy
import functools
import gc
import linecache
import pickle
import runpy
import sys
import textwrap
import traceback
import types
import warnings
import weakref

import pytest
import random_loops
import torch
from fusing import assert_fused, differences, run_with_reports
from loop_styles import STYLES
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import cellgen
from cellgen import CellError, fuse

T, B, H = 120, 3, 4


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(H, H)

    def plain(self, x):
        h, outputs = x.new_zeros(x.size(0), H), []
        for t in range(x.size(1)):
            h = self.cell(x[:, t], h)
            outputs.append(h)
        return torch.stack(outputs, 1)

    forward = fuse(plain)


def fused_steps(function, *args):
    return sum(report.fused_steps for report in run_with_reports(function, *args)[1])


@contextlib.contextmanager
def warned(count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (texts := [])
    texts += [str(one.message) for one in caught if str(one.message).startswith("fuse")]
    assert len(texts) == count, texts


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_drawn_functions(first, monkeypatch):
    monkeypatch.setenv("CELLGEN_BACKEND", "torch")
    with random_loops.settings():
        found = {seed: random_loops.compare(seed) for seed in range(first, first + 12)}
    assert {seed: wrong for seed, (wrong, _) in found.items() if wrong} == {}
    assert sum(is_fused for _, is_fused in found.values()) >= 3


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_back_end_by_name(backend):
    pytest.importorskip("triton") if backend == "triton" else None
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    x = torch.randn(B, 3, H, device=device, requires_grad=True)
    assert_fused(Encoder.plain, Encoder().to(device), x, backend=backend, tolerance=1e-4)


def test_a_function_is_copied_and_a_short_loop_is_left():
    model = Encoder()
    assert fused_steps(model, torch.randn(B, T, H)) == T and fused_steps(model.plain, torch.randn(B, T, H)) == 0
    with warned(0):
        assert fused_steps(model, torch.randn(B, 5, H)) == 0
    assert fuse(Encoder.forward).__code__ is Encoder.forward.__code__
    assert fused_steps(fuse(model.forward, backend="torch"), torch.randn(B, 5, H)) == 5
    assert Encoder.forward.__qualname__ == "Encoder.plain"


def test_a_decorated_function():
    @torch.no_grad()
    def total(x, *, scale=2):
        h = x[0]
        for row in x:
            h = h * scale + row
        return h

    x, fused = torch.rand(4, B, H, requires_grad=True), fuse(backend="torch")(total)
    assert fused_steps(fused, x) == 4 and fused_steps(total, x) == 0
    assert not fused(x).requires_grad and torch.allclose(fused(x), total(x))


LIBRARY = """
import functools, torch

def hidden(function):
    return lambda *args: function(*args)

class Wrapper:
    def __init__(self, function):
        self.function = function
    def __call__(self, *args):
        return self.function(*args)

{functions}

class Outer:
    class Inner:
{method}
"""
LOOP = "def {}(x):\n    h = x[0]\n    for row in x:\n        h = h.tanh() + row\n    return h\n"


def test_a_module_and_a_class_are_changed_in_place(tmp_path):
    decorators = {"a": "hidden", "b": "Wrapper", "c": "functools.partial", "d": "torch.no_grad()"}
    functions = "\n".join(f"@{decorator}\n{LOOP.format(name)}" for name, decorator in decorators.items())
    method = textwrap.indent("@staticmethod\n@hidden\n" + LOOP.format("e"), " " * 8)
    (path := tmp_path / "library.py").write_text(LIBRARY.format(functions=functions, method=method))
    module, x = types.ModuleType("library"), torch.randn(4, B, H)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    imported = [module.a, module.b, module.c, module.d, module.Outer.Inner.e]
    assert fuse(module.Outer, backend="torch") is module.Outer
    assert [fused_steps(function, x) for function in imported] == [0, 0, 0, 0, 4]
    assert fuse(fuse(module, backend="torch"), backend="torch") is module
    assert [fused_steps(function, x) for function in imported] == [4] * 5


def test_a_notebook_cell_has_source_and_other_text_has_none():
    text, name, x = (
        "import torch\n" + LOOP.format("f").replace("h.tanh()", "torch.tanh(h)"),
        "<cell 3>",
        torch.randn(T, 2),
    )
    exec(compile(text, name, "exec"), scope := {})
    with warned(1) as texts:
        assert fused_steps(fuse(scope["f"]), x) == 0
    assert "source cannot be found" in texts[0]
    # IPython compiles each statement by itself, and keeps the cell in linecache.
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile("\n" + text.partition("\n")[2], name, "exec"), scope)
    assert fused_steps(fuse(scope["f"], backend="torch"), x) == T


def test_a_file_that_has_changed_since_its_import(tmp_path):
    (path := tmp_path / "old.py").write_text(LOOP.format("f"))
    old, x = runpy.run_path(str(path))["f"], torch.randn(T, 2)
    path.write_text(LOOP.format("f").replace("+", "-"))
    with warned(1):
        assert torch.equal(fuse(old)(x), old(x))


def branching(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t] if h.sum() > 0 else h
    return h


def test_one_warning_or_an_error():
    fused, x = fuse(branching), torch.randn(T, B)
    with warned(1) as texts:
        for _ in range(3):
            assert torch.equal(fused(x), branching(x))
    assert "torch.where" in texts[0] and "h.sum() > 0" in texts[0] and __file__ in texts[0]
    for steps in (2, T):
        with pytest.raises(CellError, match=r"h\.sum\(\) > 0"):
            fuse(branching, backend="cpu")(x[:steps])


def test_a_failure_while_fusing_leaves_the_loop_as_written(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("no room")

    monkeypatch.setattr("cellgen.importer.loops.stretch.run_fused", out_of_memory)
    model, x = Encoder(), torch.randn(B, T, H)
    with warned(1) as texts:
        assert torch.equal(model(x), model.plain(x))
    assert "MemoryError: no room" in texts[0]


def test_a_constant_in_a_list_that_is_stacked():
    def repeating(x, constant):
        h, constants = x[0], []
        for row in x:
            h = h * constant + row
            constants.append(constant)
        return h, torch.stack(constants)

    assert_fused(repeating, torch.randn(4, B, H), torch.rand(B, H, requires_grad=True), tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:fuse is running")
def test_a_subclass_keeps_its_own_indexing():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result.as_subclass(torch.Tensor) if function is torch.Tensor.__getitem__ else result

    def total(x, h):
        for t in range(400):
            h = h + x[t]
        return h

    assert fuse(total)(torch.ones(400, B).as_subclass(Doubling), torch.zeros(B)).eq(800).all()


def _tripling_the_last_item(xs, h):
    for x in xs:
        h = (h * 0.5 + x) * (3 if x is xs[-1] else 1)
    return h


def _skipping_padding(xs, h):
    is_padding = lambda x: x is xs[-1]  # noqa: E731
    for t in range(len(xs)):
        x = xs[t]
        if not is_padding(x):
            h = h * 0.5 + x
    return h


def _looking_up_items(xs, h):
    gains = {xs[-1]: 3.0}
    for x in xs:
        h = (h * 0.5 + x) * gains.get(x, 1.0)
    return h


def _tripling_at_the_last_index(xs, h):
    x, end = torch.stack(xs), len(xs) - 1
    for t in range(len(x)):
        h = h * 0.5 + x[t]
        if t is end:
            h = h * 3
    return h


@pytest.mark.filterwarnings("ignore:fuse is running")
@pytest.mark.parametrize(
    "function", [_tripling_the_last_item, _skipping_padding, _looking_up_items, _tripling_at_the_last_index]
)
def test_a_branch_on_the_identity_of_an_item_or_the_index(function):
    xs, h = list(torch.randn(240, B, H)), torch.zeros(B, H)
    torch.testing.assert_close(fuse(function)(xs, h), function(xs, h))


def test_loops_that_are_not_over_steps_are_left_in_silence():
    def train(model, layers, loader):
        names = []
        for index in range(12):
            names.append(f"layer{index}")
        for _ in range(2):
            for x in loader:
                for index in range(len(layers)):
                    x = getattr(layers, str(index))(x)
                model(x).sum().backward()
        for size in [torch.ones(()) for _ in range(12)]:
            names.append(size.item())
        return names

    with warned(0):
        layers = nn.ModuleList(nn.Linear(H, H) for _ in range(12))
        assert fused_steps(fuse(train, backend="torch"), Encoder(), layers, [torch.randn(B, T, H)]) == 2 * T


@pytest.mark.parametrize(("end", "is_fused"), [(15, False), (190, True)])
def test_a_loop_that_may_stop_starts_as_written(end, is_fused):
    def decode(cell, h, ends):
        for t in range(200):
            h = cell(h, h)
            if (ends <= t).all():
                break
        return h, t

    given = nn.GRUCell(H, H), torch.randn(B, H), torch.full((B,), end)
    found, reports = run_with_reports(fuse(decode), *given)
    torch.testing.assert_close(found, decode(*given))
    assert [report.fused_steps > 0 for report in reports] == [is_fused]


def test_an_error_is_the_loops_own():
    def failing(x, seen):
        h = x[0]
        for t in range(len(x)):
            seen.append(h := h + 1)
            h = h + x[t + 1]

    with pytest.raises(IndexError) as raised:
        fuse(failing, backend="torch")(torch.zeros(6, B), seen := [])
    assert traceback.extract_tb(raised.tb)[-1].line == "h = h + x[t + 1]" and len(seen) == 6


@pytest.mark.parametrize(
    ("target", "keywords", "kind", "words"),
    [(Encoder(), {}, TypeError, "pass its class"), (branching, {"backend": "fast"}, ValueError, "backend must be")],
)
def test_a_wrong_call(target, keywords, kind, words):
    with pytest.raises(kind, match=words):
        fuse(target, **keywords)


def test_chunked_is_passed_on():
    with pytest.raises(CellError, match="linear"):
        fuse(Encoder.plain, chunked=True)(Encoder(), torch.randn(B, 4, H))


def compiled(model, x):
    return torch.compile(model, backend="eager")(x)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def in_parallel(model, x):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        (result := nn.parallel.DistributedDataParallel(copy.deepcopy(model))(x)).sum().backward()
        return model(x) + (result - result).detach()
    finally:
        x.grad = None
        torch.distributed.destroy_process_group()


TOOLS = {
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model))(x),
    "deepcopy": lambda model, x: copy.deepcopy(model)(x),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "autocast": under_autocast,
    "compile": compiled,
    "ddp": in_parallel,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_with_torchs_tools(tool):
    model, x = Encoder(), torch.randn(B, T, H, requires_grad=True)
    with warned(0):
        found, reports = run_with_reports(TOOLS[tool], model, x)
        expected = under_autocast(model.plain, x) if tool == "autocast" else model.plain(x)
        assert differences((found, x), (expected, x), 0.1 if tool == "autocast" else 1e-4) == []
    assert reports[0].fused_steps == T


def test_a_loop_that_is_left_does_not_break_a_compiled_graph():
    def stacked(layers, x):
        outputs = []
        for index, layer in enumerate(layers):
            for _ in range(2):
                outputs.append(x := layer(x) + index)
        return torch.stack(outputs)

    layers, x = nn.ModuleList([nn.Linear(H, H), nn.Tanh()]), torch.randn(B, H)
    assert torch.equal(torch.compile(fuse(stacked), backend="eager", fullgraph=True)(layers, x), stacked(layers, x))


class Exported(Encoder):
    def __init__(self, loop, backend="auto"):
        super().__init__()
        self.loop = fuse(loop, backend=backend)

    def forward(self, x):
        return self.loop(self, x)


def writing(self, x):
    size, steps = x.shape[:2]
    h, memory, out = x[:, 0], x.mean(1), torch.zeros_like(x)
    for t in range(1, steps):
        h = self.cell(x[:, t] + out[:, t - 1] + memory, h.view(size, H))
        out[:, t] = h
    return out


def iterating(self, x):
    h = x.new_zeros(x.size(0), H)
    for word in x.transpose(0, 1):
        h = self.cell(word, h)
    return h


def export(model, free, **keywords):
    shapes = {axis: torch.export.Dim(name, min=3) for axis, name in enumerate("BT") if name in free}
    return torch.export.export(model, (torch.randn(B, 6, H),), dynamic_shapes=(shapes,), **keywords)


@pytest.mark.parametrize(
    ("loop", "free"), [(Encoder.plain, ""), (Encoder.plain, "BT"), (writing, "BT"), (iterating, "T")]
)
def test_export(loop, free):
    model, x = Exported(loop, "cpu"), torch.randn(5 if "B" in free else B, 9 if "T" in free else 6, H)
    program = export(model, free)
    assert "cellgen.layer" in str(program.graph)
    torch.testing.assert_close(program.module()(x), loop(model, x))


def late_branch(self, x):
    h = x[:, 0]
    for t in range(x.size(1)):
        h = h + x[:, t] if t < 8 else h
    return h


def averaging(self, x):
    h = x[:, 0]
    for t in range(x.size(1)):
        h = h + x[:, t] / x.size(1)
    return h


def by_batch_size(self, x):
    h = x[:, 0]
    for t in range(x.size(1)):
        h = h + x[:, t] if h.size(0) < 40 else h
    return h


@pytest.mark.filterwarnings("ignore:fuse is running")
@pytest.mark.parametrize(("loop", "free"), [(late_branch, "T"), (averaging, "T"), (by_batch_size, "BT")])
def test_an_export_leaves_no_size_free_that_the_loop_depends_on(loop, free):
    with pytest.raises(Exception, match="Constraints violated"):
        export(Exported(loop), free)


def test_a_strict_export_is_the_loop_as_written():
    model, x = Exported(Encoder.plain), torch.randn(B, 6, H)
    torch.testing.assert_close(export(model, "", strict=True).module()(x), model.plain(x))


def test_draws_with_no_batch():
    def walk(h):
        path = []
        for _ in range(200):
            path.append(h := h.roll(1) + torch.randn_like(h))
        return torch.stack(path)

    path = fuse(walk, backend="cpu")(torch.zeros(8))
    strides = path[1:] - path[:-1].roll(1, 1)
    assert abs(strides.mean()) < 0.15 and 0.9 < strides.std() < 1.1 and len(strides.unique()) > 1500


def test_a_transform_runs_the_loop_as_written():
    model, x = Encoder(), torch.randn(B, 30, H)
    with warned(1):
        found = torch.func.grad(lambda x: model(x).sum())(x)
    torch.testing.assert_close(found, torch.func.grad(lambda x: model.plain(x).sum())(x))


def test_a_stopped_rehearsal_undoes_its_finally_blocks(capsys):
    def logged(h, log):
        try:
            print(end=".")
        finally:
            log.count += 1
        return h + 1

    def loop(h, log):
        for _ in range(T):
            h = logged(h, log)
        return h

    before = sys.gettrace()
    with warned(1):
        fuse(loop)(torch.zeros(B), log := types.SimpleNamespace(count=0))
    assert log.count == T and capsys.readouterr().out == "." * T and sys.gettrace() is before


@pytest.mark.parametrize("name", ["appending", "spiking", "catchment", "greedy", "summed_loss"])
def test_a_call_keeps_no_tensor_alive(name):
    function, arguments = STYLES[name]
    fused = fuse(function, backend="torch")
    fused(*arguments())
    gc.disable()
    try:
        given = arguments()
        references = [weakref.ref(one) for one in tree_leaves((given, fused(*given))) if torch.is_tensor(one)]
        del given
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_explain_check_and_bench(capsys, monkeypatch):
    model, x = Encoder(), torch.randn(B, T, H, requires_grad=True)
    cellgen.explain(model.forward, x=x)
    text = capsys.readouterr().out
    assert "for t in range(x.size(1))" in text and f"fused: {T} of {T} steps" in text
    assert "inputs: x\n  states: h\n  outputs: outputs" in text
    cellgen.check(model, x)
    assert "the gradient of cell.weight_hh" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="result differs"):
        cellgen.check(lambda x: model(x) + torch.rand(()), x)
    from cellgen.tools.cli import fused

    monkeypatch.setattr(fused, "interleave", functools.partial(fused.interleave, seconds=0, least_rounds=1))
    assert cellgen.bench(model, x).keys() == {"cellgen", "eager"}


def overwritten(x):
    line = torch.ones(3, 4)
    for t in range(len(x)):
        line = line.clone()
        old = line[:, t % 4]
        line[:, t % 4] = x[t]
        line = line + old[:, None]
    return line


def written_through(x):
    line = torch.ones(3, 4)
    for t in range(len(x)):
        line = line.clone()
        line[:, t % 4].add_(x[t])
    return line


def kept(x):
    line, outputs = torch.ones(3, 4), []
    for t in range(len(x)):
        line = line + 0
        line[:, t % 4] = x[t]
        outputs.append(line[:, t % 4])
    return outputs


def read_before_it_is_back(x):
    line = torch.ones(3, 4)
    for t in range(len(x)):
        line, at = line.clone(), t % 4
        column = line[:, at]
        column += x[t]
        mean = line.mean(1, keepdim=True)
        line[:, at] = column
        line = line - mean
    return line


@pytest.mark.parametrize("function", [overwritten, written_through, kept, read_before_it_is_back])
def test_a_view_at_a_moving_index_is_not_taken_for_a_copy(function):
    with pytest.raises(CellError, match="an index that moves"):
        fuse(function, backend="torch")(torch.randn(9, 3))

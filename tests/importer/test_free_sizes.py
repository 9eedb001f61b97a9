"""Steps that depend on a size which an export leaves free. At other sizes the export is right, or it raises."""

import math
import subprocess
import sys

import pytest
import torch
from conftest import needs_onnx
from torch import nn
from torch.export import Dim

import cellgen

large = pytest.mark.large
pytestmark = pytest.mark.filterwarnings("ignore:.*(The axis name|LeafSpec|in training mode|plain loop)")
EXAMPLE = {"T": 3, "B": 4, "S": 5}


class Reader(nn.Module):
    """Adds `read(memory, T)` at each step."""

    def __init__(self, read):
        super().__init__()
        self.read, self.mix = read, nn.Linear(2, 2)
        self.eval()

    def forward(self, x, memory, plain=False):
        steps, h = x.shape[0], torch.zeros_like(x[0])

        def step(h, x_t, memory):
            return self.mix(h + x_t).tanh() + self.read(memory, steps), None

        if not plain:
            return cellgen.scan(step, h, x, static={"memory": memory})[0]
        for x_t in x:
            h = step(h, x_t, memory)[0]
        return h


def inputs(**changes):
    sizes = EXAMPLE | changes
    return torch.randn(sizes["T"], sizes["B"], 2), torch.randn(sizes["B"], sizes["S"], 2)


def free(**dims):
    steps, batch, length = (dims.get(name, Dim.AUTO) for name in "TBS")
    return {0: steps, 1: batch}, {0: batch, 1: length}


def exported(model, **dims):
    return torch.export.export(model, inputs(), dynamic_shapes=free(**dims)).module()


def in_onnx(model, example, shapes):
    import onnxruntime

    try:
        proto = torch.onnx.export(model, example, dynamo=True, dynamic_shapes=shapes, verbose=False).model_proto
    except torch.onnx.OnnxExporterError as error:
        raise error.__cause__ from None
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = [one.name for one in session.get_inputs()]
    return lambda *given: torch.from_numpy(session.run(None, {n: v.numpy() for n, v in zip(names, given)})[0])


def assert_right(run, model, **sizes):
    given = inputs(**sizes)
    torch.testing.assert_close(run(*given), model(*given, plain=True), atol=1e-4, rtol=1e-4)


def case(name, read, size, value, marks=large):
    return pytest.param(read, size, value, id=name, marks=marks)


GUARDED = [
    case("slice", lambda m, _: m[:, :32].sum(1), "S", 40, ()),
    case("slice from the end", lambda m, _: m[:, -500:].sum(1), "S", 501),
    case("if S", lambda m, _: m.sum(1) if m.shape[1] < 32 else m.mean(1), "S", 40),
    case("if B", lambda m, _: m.sum(1) * (2 if m.shape[0] < 1000 else 3), "B", 1000),
    case("if T", lambda m, steps: m.sum(1) if steps < 32 else -m.sum(1), "T", 40, ()),
    case("one S", lambda m, _: m.sum(1) * (3 if m.shape[1] == 64 else 2), "S", 64),
    case("B and S", lambda m, _: m.sum(1) * (3 if m.shape[0] * m.shape[1] > 999 else 2), "S", 250),
    case("split", lambda m, _: m.split(32, 1)[0].sum(1), "S", 40),
    case("ceil", lambda m, _: m.sum(1) * math.ceil(int(m.shape[1]) / 32), "S", 40),
    case("floor as an index", lambda m, _: m[:, m.shape[1] // 32], "S", 40),
]
UNROLLED = [
    case("min", lambda m, _: m.sum(1) / min(m.shape[1], 4), "S", 2, ()),
    case("max", lambda m, _: m.sum(1) / max(m.shape[1], 32), "S", 40),
    case("floor", lambda m, _: m.sum(1) * (1 + m.shape[1] // 32), "S", 40),
    case("floor of B", lambda m, _: m.sum(1) * (1 + m.shape[0] // 32), "B", 40),
]
# Unrolled too, where a program has a guard of torch's own.
SLICE_TO_MIN = case("slice to min", lambda m, _: m[:, : torch.sym_min(m.shape[1], 32)].sum(1), "S", 40)


@pytest.mark.parametrize(("read", "size", "value"), [*GUARDED, SLICE_TO_MIN])
def test_a_program_raises_where_the_step_would_be_another(read, size, value):
    model = Reader(read)
    program = exported(model)
    assert_right(program, model)
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input|Runtime assertion"):
        program(*inputs(**{size: value}))


@pytest.mark.parametrize(("read", "size", "value"), UNROLLED)
def test_a_step_that_computes_with_a_size_is_unrolled(read, size, value):
    model = Reader(read)
    with pytest.warns(RuntimeWarning, match="a size that the export leaves free"):
        program = exported(model)
    assert_right(program, model, **{size: value})


@large
def test_a_guard_must_agree_with_the_range_of_a_dim():
    model = Reader(lambda m, _: m[:, :32].sum(1))
    with pytest.raises(Exception, match="Constraints violated"):
        exported(model, S=Dim("S"))
    assert_right(exported(model, T=Dim("T"), B=Dim("B"), S=Dim("S", max=31)), model, T=7, B=1, S=31)


@large
@pytest.mark.parametrize("axis", [0, 1])
def test_a_branch_on_a_size_of_one_is_refused(axis):
    model = Reader(lambda m, _: m.sum(1) if m.shape[axis] > 1 else -m.sum(1))
    with pytest.raises(ValueError, match=rf"memory'\]\.size\(\)\[{axis}\] > 1|x'\]\.size\(\)\[1\] > 1"):
        exported(model)
    assert_right(exported(model, B=Dim("B", min=3), S=Dim("S", min=3)), model, T=7, B=9, S=40)


@large
@needs_onnx
@pytest.mark.parametrize(("read", "size", "value"), GUARDED)
def test_onnx_refuses_what_needs_a_guard(read, size, value):
    with pytest.raises(ValueError, match="an ONNX file cannot check"):
        in_onnx(Reader(read), inputs(), free())


@large
@needs_onnx
@pytest.mark.parametrize(("read", "size", "value"), [*UNROLLED, SLICE_TO_MIN])
def test_onnx_of_a_step_that_computes_with_a_size(read, size, value):
    model = Reader(read)
    assert_right(in_onnx(model, inputs(), free()), model, **{size: value})


@large
@needs_onnx
def test_onnx_takes_a_slice_that_its_dim_implies_and_an_example_of_one():
    model = Reader(lambda m, _: m[:, :32].sum(1))
    run = in_onnx(model, inputs(B=1), free(T=Dim("T"), B=Dim("B"), S=Dim("S", max=31)))
    assert_right(run, model, T=7, B=3, S=31)


class TwoMemories(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x, one, other):
        def step(h, x_t, one, other):
            return h + x_t * self.read(one, other), None

        return cellgen.scan(step, torch.zeros_like(x[0]), x, static={"one": one, "other": other}, backend="torch")[0]


@large
@pytest.mark.parametrize("for_onnx", [False, pytest.param(True, marks=needs_onnx)])
@pytest.mark.parametrize(
    ("read", "sizes"),
    [(lambda a, b: a.mean(1) * b.amax(1), (9, 2)), (lambda a, b: (a * b).mean(1), (9, 9))],
    ids=["apart", "together"],
)
def test_free_axes_that_are_equal_in_the_example_are_one_only_if_the_step_needs_it(read, sizes, for_onnx):
    def given(first, second):
        return torch.randn(3, 4, 2), torch.randn(4, first, 2), torch.randn(4, second, 2)

    model, shapes = TwoMemories(read).eval(), [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {1: Dim.DYNAMIC}]
    if for_onnx:
        run = in_onnx(model, given(5, 5), shapes)
    else:
        run = torch.export.export(model, given(5, 5), dynamic_shapes=shapes).module()
    x, one, other = given(*sizes)
    torch.testing.assert_close(run(x, one, other), x.sum(0) * read(one, other))


class Cell(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.mix = read, nn.Linear(2, 2)

    def forward(self, x, h, memory):
        return self.mix(h + x).tanh() + self.read(memory, None)


class Imported(nn.Module):
    """As `Reader`, with `from_module`. It has been called at the example's sizes, and knows that S changes."""

    def __init__(self, read):
        super().__init__()
        x, memory = inputs(S=6)
        self.layer = cellgen.from_module(Cell(read), x[0], x[0], static={"memory": memory}, backend="torch")
        self.eval()(x, memory)
        self(*inputs())

    def forward(self, x, memory, plain=False):
        if not plain:
            return self.layer(x, memory=memory)[0][-1]
        h = torch.zeros_like(x[0])
        for x_t in x:
            h = self.layer.cells[0](x_t, h, memory)
        return h


IMPORTED = [
    *[one for one in GUARDED if one.id in ("slice", "if S", "if B", "split")],
    case("min", lambda m, _: m.sum(1) / min(m.shape[1], 4), "S", 2),
    case("B of 1", lambda m, _: m.sum(1) * (3 if m.shape[0] == 1 else 2), "B", 1),
]


@pytest.mark.parametrize(("read", "size", "value"), IMPORTED)
def test_a_module_at_sizes_that_its_last_trace_does_not_serve(read, size, value):
    model, given = Imported(read), inputs(**{size: value})

    def transformed(*tensors):
        return torch.func.vjp(model, *tensors)[0]

    with pytest.raises(ValueError, match="Call it once at these"):
        transformed(*given)
    with pytest.raises(ValueError, match="Call it once at these"):
        torch.export.export(model, given)
    with pytest.raises((AssertionError, RuntimeError, ValueError), match=r"Guard failed|Expected input|assertion|> 1"):
        exported(model)(*given)
    model(*given)
    assert_right(transformed, model, **{size: value})


@large
@pytest.mark.parametrize(("read", "size", "value"), IMPORTED)
def test_a_compiled_module_follows_its_sizes(read, size, value):
    torch.compiler.reset()
    model = Imported(read)
    compiled = torch.compile(model, backend="eager", dynamic=True)
    for sizes in ({}, {size: value}, {}, {size: value}):
        assert_right(compiled, model, **sizes)


@large
@pytest.mark.parametrize("strict", [False, True])
def test_a_module_is_exported_within_its_guards(strict):
    model = Imported(lambda m, _: m[:, :32].sum(1))
    program = torch.export.export(model, inputs(), dynamic_shapes=free(), strict=strict).module()
    assert_right(program, model, T=7, B=9, S=31)
    assert_right(lambda *tensors: torch.func.vjp(model, *tensors)[0], model, B=1, S=31)
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input|Runtime assertion"):
        program(*inputs(S=40))


def test_a_squeeze_that_moves_an_axis_at_a_size_of_one():
    model = Reader(lambda memory, _: memory.squeeze(0).softmax(1).view_as(memory)[:, 0])
    with pytest.raises(ValueError, match="> 1"):
        exported(model)


def test_an_export_may_be_the_first_use_of_scan():
    program = """
import torch, cellgen

class Model(torch.nn.Module):
    def forward(self, x):
        return cellgen.scan(lambda h, x: (h + x, None), x[0], x)[0]

x = torch.ones(3, 2, 1)
assert torch.export.export(Model(), (x,)).module()(x).eq(4).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)

"""Integers are exact, and reads and writes at computed indices are torch's."""

from typing import Annotated

import pytest
import torch

import cellgen as c
from cellgen import CellError, Dim, H, Index, Init, Input, Length, State, Static, cell, emit
from cellgen.compiler import lower_cell
from cellgen.ir.indices import LARGEST_INTEGER
from cellgen.ir.kernel import shape_of
from cellgen.ir.program import Rows
from cellgen.ir.types import size_of
from cellgen.passes.graph.in_place import in_place_cell
from cellgen.tools.oracle import compare_layer, example_inputs, example_layer

N, S = Dim("places", default=7), Length("source")


@cell
def counting(x: Annotated[Input, Index], scale: Annotated[Input, 1], n: Annotated[State, Index, Init(3)]):
    emit((n - x) // 3, "down")
    emit(c.fmod(x - n, 4), "rest")
    emit(torch.div(x - n, 4, rounding_mode="trunc"), "towards_zero")
    emit((scale * 5).long() + (scale > 0), "cut")
    return (31 * n - x) % 1009


def test_arithmetic_on_indices_is_that_of_int64(backend, device):
    x, scale = torch.randint(-500, 500, (4, 3), device=device), torch.randn(4, 3, device=device)
    names = ("down", "rest", "towards_zero", "cut")
    out, _, found = counting(backend=backend)(x, scale=scale, collect=names)
    n = torch.cat([torch.full_like(x[:1], 3), out[:-1]])
    assert torch.equal(out, (31 * n - x) % 1009)
    expected = (n - x) // 3, (x - n).fmod(4), (x - n).div(4, rounding_mode="trunc"), (scale * 5).long() + (scale > 0)
    torch.testing.assert_close(found, dict(zip(names, expected)))


def test_an_integer_that_a_float_cannot_hold_is_an_error():
    @cell
    def growing(x: Annotated[Input, Index], step: Annotated[Static, 1], n: Annotated[State, Index]):
        return n + 1 + x * 0 // step.long()

    layer, x, start = growing(), torch.zeros(3, 1, dtype=torch.int64), torch.tensor([[2**24 - 2]])
    with pytest.raises(ValueError, match=r"near 2\*\*24"):
        layer(x, start, step=torch.ones(1, 1))
    assert layer(x, start, step=torch.ones(1, 1).double())[1].item() == 2**24 + 1
    with pytest.raises(ValueError, match="division by 0"):
        layer(x, step=torch.zeros(1, 1))


def test_only_what_may_go_wrong_is_checked():
    @cell
    def turning(x: Annotated[Input, Index], n: Annotated[State, Index], h: State):
        return c.gather(h, -1, n) + 0.5 * (x * x), ((n + 1) % H, h)

    @cell
    def straying(x: Annotated[Input, Index], h: State):
        return h + c.gather(h, -1, x * x)

    assert not turning._trace({})[0].emitted
    assert set(straying._trace({})[0].emitted) == {LARGEST_INTEGER, "index check 0"}


@cell
def shuffling(
    x: Annotated[Input, (N, 3)],
    at: Annotated[Input, Index, (5, 3)],
    one: Annotated[Input, Index],
    memory: Annotated[Static, (S, 3)],
    h: Annotated[State, (N, 3)],
):
    near = (at + one) % N
    taken = c.gather(c.tanh(h + x), -2, near)
    table = c.param("table", (N, 4, 3))
    row = h[..., one % N, :] + table[near[..., 0, 0], one % 4] + memory[..., one % S, :] + x[..., one % N, one % 3]
    h = c.scatter_add(0.5 * h, -2, near, taken).scatter(-2, (one % N).expand(1, 3), c.sin(row)[..., None, :])
    return c.scatter(h, -2, at % 2, taken * 2).flatten(), (h,)


def test_reads_and_writes_match_the_oracle(backend, device):
    layer = example_layer(shuffling, backend=backend, dtype=torch.float64, device=device)
    call = example_inputs(layer, steps=2, batch=2, sizes={"source": 5})
    call.kwargs.update({name: torch.randint_like(call.kwargs[name], 99) for name in ("at", "one")})
    result = compare_layer(shuffling, layer, call)
    assert result.passed, result.errors


USES = {
    "gather": lambda h, i: c.gather(h, -1, i),
    "scatter": lambda h, i: c.scatter(h, -1, i, 1.0),
    "scatter_add": lambda h, i: h.scatter_add(-1, i, h.sum()),
    "first of two": lambda h, i: c.param("W", (H, 50))[i, i * 0],
    "embedding": lambda h, i: c.embedding(i, H, H, "table"),
}


def test_an_index_out_of_range_is_an_error_that_names_it(backend, device):
    @cell
    def straying(x: Annotated[Input, Index, len(USES)], h: State):
        return h + sum(use(h, x[..., place] - 1) for place, use in enumerate(USES.values()))

    layer = straying(hidden_size=40, backend=backend, device=device)
    for place, (name, given) in enumerate(zip(USES, (41, 0, 10**7, 41, -5))):
        x = torch.tensor([[1, 40], [5, 7]], device=device)[..., None].repeat(1, 1, len(USES))
        x[1, 1, place] = given
        with pytest.raises(ValueError, match=f'(?s)the index {given - 1}, outside 0 to 39.*"{name}": lambda'):
            layer(x)
    assert layer(x, lengths=[2, 1])[0].isfinite().all()  # a step that does not run has no index


MISTAKES = {
    "as many axes": lambda h, i: c.gather(h.view(2, -1), -1, i),
    "as expand makes it": lambda h, i: c.scatter(h.view(2, -1), -1, i.view(1, 1), 0),
    "gather takes indices": lambda h, i: c.gather(h, -1, i * 1.0),
    "next to each other": lambda h, i: h.view(2, 2, -1)[..., i, :, i],
    "the index 9 must fit": lambda h, i: c.gather(h[:3], -1, 9),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    @cell
    def wrong(x: Annotated[Input, Index], h: State):
        return MISTAKES[message](h, x), (h,)

    with pytest.raises(CellError, match=message):
        wrong._trace({})


@cell
def echoing(
    x: Annotated[Input, 2], lag: Annotated[Input, Index], at: Annotated[State, Index], line: Annotated[State, (N, 2)]
):
    y = x + c.param("gain", 2) * line[..., (at - lag) % N, :]
    return y, ((at + 1) % N, line.scatter(-2, at.expand(1, 2), c.tanh(y)[..., None, :]))


@pytest.mark.parametrize("keywords", [{}, {"lengths": [3, 1]}, {"collect": ("line",)}, {"reset": True}], ids=str)
def test_a_ring_buffer_stays_in_place_unless_it_is_collected_or_reset(keywords, backend, device):
    layer = example_layer(echoing, backend=backend, dtype=torch.float64, device=device, places=40)
    call = example_inputs(layer, steps=4, batch=2)
    call.kwargs.update(keywords, lag=torch.tensor([[1, 0], [1, 41], [2, -39], [3, 1]], device=device))
    if "reset" in keywords:
        call.kwargs["reset"] = call.kwargs["lag"] == 2
    result = compare_layer(echoing, layer, call)
    assert result.passed, result.errors
    is_in_place = layer._sized[0].plans[0].plan.levels[0][0].job.cell is not layer._sized[0]
    assert is_in_place == (backend != "torch" and keywords.keys() <= {"lengths"})


def test_no_step_in_place_works_on_a_whole_table():
    _, *targets = lower_cell(in_place_cell(echoing._trace({})[0]))
    phases = (phase for one in targets for program in (one.forward, one.backward) for phase in program.phases)
    shapes = {shape_of(s) for phase in phases if isinstance(phase, Rows) for s in phase.body}
    assert max(size_of(shape).evaluate({"places": 1000}) for shape in shapes) == 2

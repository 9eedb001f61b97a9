"""Indices are torch's, stay exact, and are never out of range."""

import math
from typing import Annotated

import pytest
import torch
import torch.nn.functional as F

import cellgen as c
from cellgen import CellError, Children, D, Dim, H, Index, Init, Input, Length, State, Static, cell, emit, linear
from cellgen.ir.indices import index_limits
from cellgen.ir.stored import restore, store
from cellgen.ir.width import Width

S, V = Length("source"), Dim("vocabulary")


@cell
def feeding(x: Annotated[Input, Index], forced: Annotated[Input, 1], last: Annotated[State, Index, Init(2)], h: State):
    token = c.where(forced, x, last)
    h = c.tanh(c.embedding(token, V, H, "table") + h + c.one_hot(token, V) @ c.param("W", (V, H)))
    return h, (c.argmax(linear(h, D, "out")), h)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_cell_feeds_back_its_own_choice(backend):
    layer = feeding(6, 5, vocabulary=7, backend=backend, dtype=torch.float64)
    x, forced, own = torch.randint(7, (8, 3)), torch.rand(8, 3) < 0.5, layer.cells[0]
    found, (choice, _) = layer(x, forced=forced)
    last, h, expected = torch.full((3,), 2), 0, []
    for given, is_forced in zip(x, forced):
        token = torch.where(is_forced, given, last)
        h = torch.tanh(own.table.weight[token] + h + own.W[token])
        last = F.linear(h, own.out.weight, own.out.bias).argmax(-1)
        expected.append(h)
    torch.testing.assert_close((found, choice[0]), (torch.stack(expected), last))
    losses = found.sin().sum(), torch.stack(expected).sin().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, [own.table.weight, own.W]) for loss in losses))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_argmax_takes_the_first_of_ties_and_of_nans(backend):
    @cell
    def largest(x: Annotated[Input, (3, 4)], scores: Annotated[Static, S], h: Annotated[State, 1]):
        emit(torch.argmax(x, -1), "last")
        emit(x.argmax(-2, keepdim=True), "inner")
        emit(c.argmax(scores + h), "own")
        return h

    x = torch.tensor([-math.inf, 0, 0, 1, 1, math.inf, math.nan])[torch.randint(7, (20, 3, 3, 4))]
    x[0] = -math.inf
    call = {"scores": torch.arange(4.0).expand(3, 4), "source_lengths": [4, 0, 2], "collect": ("last", "inner", "own")}
    found = largest(backend=backend)(x, **call)[2]
    expected = {"last": x.argmax(-1), "inner": x.argmax(-2, True), "own": torch.tensor([3, 0, 1]).expand(20, 3)}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_indices_along_a_length(backend):
    @cell
    def looking(x: Annotated[Input, Index, S], words: Annotated[Static, Index, S], h: Annotated[State, 3]):
        return (c.embedding(x, 5, 3, "table") * c.embedding(words, 5, 3, "table")).sum(-2)

    layer, x, words = looking(backend=backend), torch.randint(5, (2, 2, 4)), torch.randint(5, (2, 4))
    table, exists = layer.cells[0].table.weight, torch.arange(4) < torch.tensor([[4], [1]])
    found = layer(x, words=words, source_lengths=[4, 1])[0]
    expected = (table[x] * table[words] * exists[..., None]).sum(-2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), table) for result in (found, expected)))


def test_embedding_starts_as_torchs():
    layer = feeding(6, 100, vocabulary=100, backend="torch")
    assert abs(layer.cells[0].table.weight.std().item() - 1) < 0.05


def test_the_constructor_checks_the_cells_own_indices():
    with pytest.raises(ValueError, match="indices from argmax must fit"):
        feeding(8, 5, vocabulary=7)
    with pytest.raises(ValueError, match="the Init of 'last', the index 2 must fit"):
        feeding(2, 5, vocabulary=2)


def test_limits_follow_indices_back_to_the_caller():
    @cell
    def delayed(
        x: Annotated[Input, Index],
        pair: Annotated[Static, Index, 2],
        free: Annotated[Input, Index],
        a: Annotated[State, Index],
        b: Annotated[State, Index],
    ):
        return c.embedding(b, V, H, "table") + c.one_hot(pair[..., 1], H), (c.where(free, x, 1), c.detach(a))

    rows, hidden = (Width.of("vocabulary"),), (Width.of("hidden_size"),)
    assert index_limits(restore(store(delayed._trace({})[0]))) == {"x": rows, "a": rows, "b": rows, "pair": hidden}


def test_limits_follow_a_trees_children():
    @cell
    def tree(x: Annotated[Input, Index], label: Annotated[Children, Index]):
        return c.one_hot(c.child(label, 0), 3), (x,)

    assert index_limits(tree._trace({})[0]) == dict.fromkeys(("x", "label"), (Width.of(3),))


def traced(expression):
    @cell
    def one(x: Annotated[Input, Index], pair: Annotated[Input, Index, 2], v: Annotated[Static, S], h: State):
        emit(expression(x=x, pair=pair, v=v, h=h), "result")
        return h

    return one._trace({})[0].emitted["result"]


INDICES = [
    lambda x, h, **_: c.where(h.sum() > 0, x, H - 1),
    lambda x, **_: c.where(x == 3, -1, x),
    lambda x, pair, **_: c.concat([x, pair.flip(-1)])[..., None],
    lambda h, **_: h.argmax(),
    lambda x, h, **_: (H - x * 2) // 3 % S + (h > 0),
    lambda h, **_: h.long(),
    lambda x, pair, **_: pair.scatter(-1, x, 7).gather(-1, x),
]
NUMBERS = [
    lambda x, **_: c.where(x > 0, x, 0.5),
    lambda x, h, **_: c.where(x > 0, x, h),
    lambda x, **_: x + 1.0,
    lambda x, **_: x / 2,
    lambda x, h, **_: x * h,
    lambda x, **_: c.relu(x),
    lambda x, **_: c.clamp(x, 0, 3),
    lambda x, h, **_: c.concat([x, h])[:1],
    lambda x, h, **_: c.custom_grad(x, h, 1),
    lambda pair, **_: pair.sum(),
    lambda pair, **_: pair.cumsum(),
    lambda pair, **_: c.einsum("k->", pair),
]


def test_only_selecting_moving_and_whole_arithmetic_keep_an_index():
    assert all(traced(expression).type.indices for expression in INDICES)
    assert not any(traced(expression).type.indices for expression in NUMBERS)


MISTAKES = {
    "argmax(categorical(logits))": lambda h, **_: c.embedding(c.categorical(h), V, H, "table"),
    "one_hot takes indices": lambda x, **_: c.one_hot(x / 2, V),
    "cannot be negative": lambda x, **_: c.one_hot(c.where(x, x, -1), V),
    "the index 4 must fit": lambda x, **_: c.embedding(c.where(x, x, 4), 4, H, "table"),
    "from argmax must fit": lambda h, **_: c.one_hot(c.argmax(linear(h, 5, "scores")), 4),
    "one_hot of that same Length": lambda v, **_: c.embedding(c.argmax(v), V, H, "table"),
    "less than 2**24": lambda x, **_: c.where(x, x, 2**24),
    "needs its dim": lambda h, **_: h.view(2, -1).argmax(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_with_indices(message):
    with pytest.raises(CellError) as raised:
        traced(MISTAKES[message])
    assert message in str(raised.value) and message in raised.value.source


def test_a_state_keeps_its_kind():
    def counting(x: Input, step: Annotated[State, Index]):
        return step + 0.5

    def halfway(x: Input, step: Annotated[State, Index, Init(0.5)]):
        return step

    def both(x: Input, a: Annotated[State, Index], b: Annotated[State, 1]):
        return 3, c.argmax(x)

    for function, message in {counting: "must be an index or an integer", halfway: "must be an integer"}.items():
        with pytest.raises(CellError, match=message):
            cell(function)._trace({})
    assert [node.type.indices for node in cell(both)._trace({})[0].new_states] == [True, False]

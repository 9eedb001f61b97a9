"""Lengths and indices at a layer's edge: each sequence gets what it gets alone, and bad input is named."""

import copy
import pickle
import subprocess
from typing import Annotated

import pytest
import torch
from plain import assert_close, assert_same_with_gradients, gradients_of, leaves, randomised
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cellgen import (
    Children,
    D,
    Dim,
    Forest,
    H,
    Index,
    Init,
    Input,
    Length,
    State,
    Static,
    argmax,
    cell,
    conv1d,
    embedding,
    emit,
    linear,
    one_hot,
    softmax,
    specs,
    sqrt,
    sum_children,
    tanh,
    where,
)
from cellgen.runtime import signature

S, V = Length("source"), Dim("vocabulary", default=300)
F64 = torch.float64


@cell
def covering(
    x: Input, prior: Annotated[Input, S], memory: Annotated[Static, (S, H)], h: State, seen: Annotated[State, S]
):
    keys = tanh(linear(memory, H, "key")) + conv1d(seen[..., None], H, 3, "near")
    weights = emit(softmax((tanh(keys + h).sum(-1) + prior) / sqrt(S + 1)), "weights")
    return tanh(linear(x, H, "ih") + weights @ memory), seen + weights


@cell
def rescaling(x: Annotated[Input, (S, D)], total: Annotated[State, S]):
    total = tanh(total + linear(x, 1, "score")[..., 0].cumsum(-1))
    return x * total[..., None], (total,)


@cell
def writing(
    token: Annotated[Input, Index], own: Annotated[Input, 1], last: Annotated[State, Index, Init(299)], h: State
):
    read = emit(where(own, last, token), "read")
    h = tanh(embedding(read, V, H, "table") + linear(h, H, "hh"))
    logits = linear(h, V, "logits")
    return logits, (argmax(logits), h)


@cell
def pointing(at: Annotated[Input, Index], words: Annotated[Static, Index, S], h: State):
    h = tanh(one_hot(at, S) @ embedding(words, V, H, "table") + h)
    return argmax(embedding(words, V, H, "table") @ h), (h,)


def build(spec=covering, backend="torch", device="cpu", **settings):
    return randomised(spec(3, 3, backend=backend, dtype=F64, device=device, **settings))


def tensors(steps, batch, size, levels=1, device="cpu"):
    """x, prior, memory, h and seen."""
    shapes = (steps, batch, 3), (steps, batch, size), (batch, size, 3), (levels, batch, 3), (levels, batch, size)
    return [torch.randn(shape, dtype=F64, device=device, requires_grad=True) for shape in shapes]


def call(layer, x, prior, memory, h, seen, **keywords):
    return layer(x, (h, seen), prior=prior, memory=memory, collect=("weights",), **keywords)


def spoiled(given, exists, steps):
    """With NaN wherever it must not matter."""
    x = given[0]
    runs = torch.arange(len(x), device=x.device)[:, None] < torch.tensor(steps, device=x.device)
    keeps = runs[..., None], runs[..., None] & exists, (exists & runs.any(0)[:, None])[..., None], None, exists
    return [t if keep is None else t + torch.where(keep, 0, torch.nan) for t, keep in zip(given, keeps)]


def one_by_one(layer, given, exists, steps):
    x, prior, memory, h, seen = given
    directions, size = 1 + layer.bidirectional, exists.shape[1]
    out, final_h, final_seen = x.new_zeros(*x.shape[:2], 3 * directions), h.clone(), torch.where(exists, seen, 0)
    weights = x.new_zeros(*x.shape[:2], directions, size)
    for b, count in enumerate(steps):
        if count:
            own = exists[b]
            alone = x[:count, b], prior[:count, b][:, own], memory[b, own], h[:, b], seen[:, b][:, own]
            out[:count, b], (final_h[:, b], final_seen[:, b, own]), collected = call(layer, *alone)
            weights[:count, b][..., own] = collected["weights"].view(count, directions, int(own.sum()))
    return out, (final_h, final_seen), {"weights": weights.flatten(2)}


def in_torch(layer):
    twin = copy.copy(layer)
    twin.backend = "torch"
    return twin


HOLES = torch.tensor([[0, 1, 0, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 0, 0, 1]], dtype=torch.bool)
COUNTS, STEPS = [3, 5, 0, 2], [3, 1, 2, 0]
FRONT = torch.arange(5) < torch.tensor(COUNTS)[:, None]


@pytest.mark.parametrize("holes", [False, True])
def test_each_sequence_gets_what_it_gets_alone(backend, device, holes):
    if backend == "triton" and not holes:
        pytest.skip("kernels see only counts, which the mask tests too")
    layer, given = build(covering, backend, device, bidirectional=holes), tensors(3, 4, 5, 1 + holes, device)
    exists = (HOLES if holes else FRONT).to(device)
    source = {"source_mask": exists} if holes else {"source_lengths": COUNTS}
    found = call(layer, *spoiled(given, exists, STEPS), lengths=STEPS, **source)
    assert_same_with_gradients(found, one_by_one(in_torch(layer), given, exists, STEPS), [*given, *layer.parameters()])


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_packed_input_in_a_stack(backend):
    layer, given, steps = build(covering, backend, num_layers=2), tensors(3, 4, 5, 2), [1, 3, 2, 3]
    x, prior, *rest = spoiled(given, HOLES, steps)
    packed = [pack_padded_sequence(value, steps, enforce_sorted=False) for value in (x, prior)]
    out, state, collected = call(layer, *packed, *rest, source_mask=HOLES)
    found = pad_packed_sequence(out)[0], state, pad_packed_sequence(collected["weights"])[0]
    assert_same_with_gradients(found, one_by_one(layer, given, HOLES, steps), [*given, *layer.parameters()])


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_steps_equal_a_call_with_resets(backend):
    layer, given, (*_, h, seen) = build(covering, backend), tensors(3, 4, 5), tensors(3, 4, 5)
    x, prior, memory, *state = spoiled(given, HOLES, [3] * 4)
    reset = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 0]], dtype=torch.bool)
    keywords = {"memory": memory, "source_mask": HOLES, "reset_state": (h, seen + torch.where(HOLES, 0, torch.nan))}
    whole, outputs = layer(x, state, prior=prior, reset=reset, **keywords), []
    for t in range(3):
        y, state = layer.step(x[t], state, prior=prior[t], reset=reset[t], **keywords)
        outputs.append(y)
    assert_same_with_gradients((torch.stack(outputs), state), whole, [*given, h, seen, *layer.parameters()])


def test_blocks_that_are_replayed_add_up_a_memorys_gradient(monkeypatch):
    layer, given, steps = build(covering, "cpu"), tensors(20, 4, 5), [20, 3, 11, 0]
    call(layer, *given)
    sized = layer._sized[0].at((5,))
    monkeypatch.setattr(sized.backends["cpu"], "block_count", lambda steps: 3)
    found = call(layer, *spoiled(given, FRONT, steps), lengths=steps, source_lengths=COUNTS)
    assert_same_with_gradients(found, one_by_one(in_torch(layer), given, FRONT, steps), [*given, *layer.parameters()])


def test_an_output_with_a_length_feeds_the_next_layer():
    layer = randomised(rescaling(3, num_layers=2, backend="torch", dtype=F64, batch_first=True))
    x = torch.randn(4, 2, 5, 3, dtype=F64, requires_grad=True)
    out, expected = layer(x + torch.where(HOLES, 0, torch.nan)[:, None, :, None], source_mask=HOLES)[0], 0 * x
    for b, own in enumerate(HOLES):
        expected[b][:, own] = layer(x[b][:, own])[0]
    assert_same_with_gradients(out, expected, [x, *layer.parameters()])


def test_second_derivatives_and_transforms_ignore_the_padding():
    layer, given = build(covering, "cpu"), tensors(3, 4, 5)
    sources = [*given, *layer.parameters()]
    found = call(layer, *spoiled(given, HOLES, STEPS), lengths=STEPS, source_mask=HOLES)
    firsts = [gradients_of(one, sources, create_graph=True) for one in (found, one_by_one(layer, given, HOLES, STEPS))]
    assert_same_with_gradients(*firsts, sources)

    layer.backend = "auto"
    x, prior, memory, h, seen = (value.detach() for value in spoiled(given, FRONT, [3] * 4))

    def loss(memory):
        return call(layer, x, prior, memory, h, seen, source_lengths=COUNTS)[0].square().sum()

    (expected,) = torch.autograd.grad(loss(leaf := memory.clone().requires_grad_()), leaf)
    assert_close(torch.func.vmap(torch.func.grad(loss))(torch.stack([memory, memory]))[1], expected)


def test_work_on_statics_may_have_two_lengths():
    @cell
    def matching(x: Input, memory: Annotated[Static, (S, H)], other: Annotated[Static, (Length("other"), H)], h: State):
        matched = softmax(sqrt(abs(linear(memory, H, "key") @ other.mT))) @ other
        return tanh(linear(x, H, "ih") + softmax(matched @ h) @ matched + other.amax(-2))

    layer, (x, _, memory, *_), other = build(matching), tensors(2, 4, 5), tensors(2, 4, 5)[2]
    nans = [torch.where(exists, 0, torch.nan)[..., None] for exists in (HOLES, FRONT)]
    out, _ = layer(x, memory=memory + nans[0], other=other + nans[1], source_mask=HOLES, other_lengths=COUNTS)
    alone = [layer(x[:, b], memory=memory[b, HOLES[b]], other=other[b, FRONT[b]])[0] for b in range(4)]
    assert_same_with_gradients(out, torch.stack(alone, 1), [x, memory, other, *layer.parameters()])


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_a_memory_is_not_saved_for_each_step(backend):
    layer, (x, prior, memory, *state), saved = build(covering, backend), tensors(6, 4, 5), []

    def note(tensor):
        if tensor.numel() == memory.numel() and torch.equal(tensor.reshape(memory.shape)[0, :3], memory[0, :3]):
            saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x, state, prior=prior, memory=memory, source_lengths=[3, 4, 4, 4])
        for t in range(6 if backend == "cpu" else 0):
            state = layer.step(x[t], state, prior=prior[t], memory=memory, source_lengths=COUNTS)[1]
    assert len({tensor.data_ptr() for tensor in saved}) == (2 if backend == "torch" else 1)  # which zeroes it once


def test_no_sequences_and_no_positions():
    layer = build(covering, "cpu", bidirectional=True)
    for batch, size in (0, 5), (2, 0):
        given = tensors(2, batch, size, 2)
        out, (_, seen), collected = found = call(layer, *given)
        assert (seen.shape, collected["weights"].shape) == ((2, batch, size), (2, batch, 2 * size))
        assert out.isfinite().all() and all(g.isfinite().all() for g in gradients_of(found, given))


def test_new_sizes_build_nothing_and_are_not_all_kept(monkeypatch):
    layer, first = build(covering, "cpu"), tensors(2, 2, 101)
    pending, known = call(layer, *first), len(signature.SIZED_CELLS)
    monkeypatch.setattr(subprocess, "run", None)
    monkeypatch.setattr(signature, "_MOST_CAPACITIES", 10)
    layer._sized[0]._at_capacities.clear()
    with torch.no_grad():
        for size in range(1, 101):
            call(layer, *tensors(2, 2, size))
    assert len(layer._sized[0]._at_capacities) == 10 and len(signature.SIZED_CELLS) == known
    assert_same_with_gradients(pending, call(in_torch(layer), *first), first)


def test_copies_and_pickles():
    layer, given = build(), tensors(2, 4, 5)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(call(twin, *given, source_lengths=COUNTS), call(layer, *given, source_lengths=COUNTS), 0)


def test_mistakes_with_lengths_name_the_argument():
    layer, (x, prior, memory, h, seen) = build(), tensors(2, 4, 5)
    for changes, message in [
        ({"memory": memory[:, :4]}, "prior and memory disagree on the length 'source': prior has 5 positions"),
        ({"hx": (h, seen[..., :2])}, "prior and hx's seen disagree"),
        ({"source_mask": HOLES[:, :3]}, "prior and source_mask disagree"),
        ({"memory": memory[0]}, r"memory must be \[B, source, 3\], not \[5, 3\]"),
        ({"source_lengths": [1, 6, 1, 1]}, "source_lengths has a length of 6, but prior has 5 positions"),
        ({"source_lengths": [1, -1, 1, 1]}, "source_lengths must not be negative"),
        ({"source_lengths": [1, 1]}, r"source_lengths must be \[B\] = \[4\]"),
        ({"source_lengths": [1.0] * 4}, "source_lengths must hold integers"),
        ({"source_mask": HOLES[:3]}, r"source_mask must be \[B, source\] = \[4, 5\]"),
        ({"source_mask": HOLES, "source_lengths": COUNTS}, "source_lengths or source_mask, not both"),
        ({"memory_lengths": COUNTS}, "unexpected argument 'memory_lengths'.*takes source_lengths or source_mask"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            layer(x, **{"prior": prior, "memory": memory} | changes)


def test_stacks_that_make_no_sense():
    with pytest.raises(ValueError, match=r"cannot be stacked: a layer's output does not hold indices, but .*'token'"):
        writing(hidden_size=3, num_layers=2)

    @cell
    def pooling(x: Annotated[Input, (S, D)], h: State):
        return h + linear(x.sum(-2), H, "ih")

    with pytest.raises(ValueError, match=r"output is \[3\], but the next one's input 'x' is \[source, 3\]"):
        pooling(3, 3, num_layers=2)


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_indices_are_exact_in_half_precision(backend, device, how):
    layer = writing(hidden_size=3, backend=backend, device=device, dtype=torch.bfloat16 if how == "bfloat16" else None)
    with torch.no_grad():
        layer.cells[0].logits.bias[277] = 50
    tokens = torch.tensor([[257, 0], [283, 291], [0, -100]], device=device)
    own = torch.tensor([[0, 1], [0, 0], [1, 0]], dtype=torch.bool, device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"), torch.no_grad():
        out, (last, _), seq = layer(tokens, own=own, lengths=[3, 2], collect=("read",))
    assert out.dtype == torch.bfloat16 and last.dtype == seq["read"].dtype == torch.int64
    assert last.tolist() == [[277, 277]] and seq["read"].tolist() == [[257, 299], [283, 291], [277, 0]]


def test_indices_in_every_form_of_call():
    layer, tokens, own = build(writing), torch.randint(300, (3, 2)), torch.rand(3, 2) < 0.5
    start = torch.tensor([[7, 280]]), torch.randn(1, 2, 3, dtype=F64)
    out, final = layer(tokens, start, own=own)
    assert_close(
        layer(tokens[:, 1].int(), [s[:, 1] for s in start], own=own[:, 1]), (out[:, 1], [s[:, 1] for s in final])
    )
    packed = [pack_padded_sequence(value, [2, 3], enforce_sorted=False) for value in (tokens, own)]
    assert_close(layer(packed[0], start, own=packed[1])[1], layer(tokens, start, own=own, lengths=[2, 3])[1])
    state = start
    for t in range(3):
        y, state = layer.step(tokens[t], state, own=own[t])
    assert_close((y, state), (out[-1], final))
    mapped = torch.func.vmap(lambda tokens, own: layer(tokens, own=own)[0], 1, 1)
    assert_close(mapped(tokens, own), layer(tokens, own=own)[0])
    with pytest.raises(ValueError, match="x has the index 300"):
        mapped(torch.full_like(tokens, 300), own)


def test_mistakes_with_indices_name_the_argument():
    layer, tokens, h = build(writing), torch.zeros(3, 2, dtype=torch.int64), torch.zeros(1, 2, 3, dtype=F64)
    for x, hx, message in [
        (tokens + 300, None, "x has the index 300, outside 0 to 299"),
        (tokens - 1, None, "x has the index -1"),
        (tokens.double(), None, "x holds indices, so it must be torch.int64 or torch.int32, not torch.float64"),
        (tokens[..., None], None, r"must be \[T, B\] or \[T\], not \[3, 2, 1\]"),
        (tokens, (tokens[:1] + 2**40, h), "hx's last has the index 1099511627776"),
        (tokens, (tokens[:1].double(), h), "hx's last holds indices"),
        (tokens, (tokens[0], h), r"hx's last must be \[layers \* directions, B\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            layer(x, hx, own=tokens > 0)


def test_indices_along_a_length():
    layer, words = build(pointing, num_layers=2), torch.tensor([[5, -100, 299], [17, 280, 3]])
    at, exists = torch.tensor([[1, 2], [0, 1]]), words >= 0
    out, h = layer(at, words=words, source_mask=exists)
    assert_close((out[:, 0], h[:, 0]), layer(at[:, 0], words=words[0, ::2]))
    with pytest.raises(ValueError, match="x has the index 2, but its sequence has only 2 positions"):
        layer(at.flip(1), words=words, source_mask=exists)
    with pytest.raises(ValueError, match="words has the index -100"):
        layer(at, words=words)


def test_a_tree_of_tokens():
    @cell
    def tagging(token: Annotated[Input, Index], h: Children):
        h = tanh(embedding(token, V, H, "table") + sum_children(h))
        emit(argmax(h), "tag")
        return h

    layer, forest, tokens = build(tagging), Forest.from_parents([[2, 2, -1]]), torch.tensor([299, 4, 257])
    out, _, seq = layer(tokens, forest, collect=("tag",))
    rows = layer.cells[0].table.weight[tokens]
    assert_close(out[2], (rows[2] + rows[:2].tanh().sum(0)).tanh())
    assert torch.equal(seq["tag"], out.argmax(-1))
    with pytest.raises(ValueError, match="x has the index 300"):
        layer(tokens + 1, forest)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("aot_eager", marks=pytest.mark.large)])
def test_a_compiled_graph_serves_many_sizes(compiler):
    layer = build(covering, "cpu")
    fast = torch.compile(layer, fullgraph=True, backend=compiler, dynamic=True)
    for size, stance in (5, "default"), (32, "fail_on_recompile"):
        given, counts = tensors(2, 4, size), torch.tensor(COUNTS)
        with torch.compiler.set_stance(stance):
            found = call(fast, *given, source_lengths=counts)
        layer._sized[0]._at_capacities.clear()  # backward must find the cell again
        assert_same_with_gradients(found, call(layer, *given, source_lengths=counts), [*given, *layer.parameters()])
    torch.compiler.reset()


def test_compiled_indices_are_checked():
    layer, words, at = build(pointing), torch.tensor([[5, -100, 299], [17, 280, 3]]), torch.tensor([[1, 2], [0, 1]])
    fast, keywords = torch.compile(layer, fullgraph=True, backend="eager"), {"words": words, "source_mask": words >= 0}
    assert all(map(torch.equal, leaves(fast(at, **keywords)), leaves(layer(at, **keywords))))
    with pytest.raises(ValueError, match="x has the index 2, but its sequence"):
        fast(at + 1, **keywords)
    torch.compiler.reset()


def test_an_index_state_that_looks_nothing_up_may_be_a_negative_marker():
    @cell
    def marking(x: Input, last: Annotated[State, Index]):
        return x, (where(argmax(x) > 0, argmax(x), -1),)

    layer, x = marking(2, backend="torch"), torch.tensor([[1.0, 0.0], [0.0, 1.0]])
    state = layer.step(x)[1]
    assert state.tolist() == layer.step(x, state)[1].tolist() == [[-1, 1]]


def test_an_additive_mask_and_a_time_first_memory_get_their_own_remedies():
    layer, x = specs.luong(3, 4, backend="torch"), torch.zeros(1, 2, 3)
    with pytest.raises(ValueError, match="source_mask == 0"):
        layer(x, memory=torch.zeros(2, 2, 4), source_mask=torch.tensor([[0, -torch.inf]] * 2))
    with pytest.raises(ValueError, match="always starts with the batch, B=2"):
        layer(x, memory=torch.zeros(5, 2, 4))

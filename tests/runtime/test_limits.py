"""The stated limits, and long, deep and large inputs. `pytest -m large` runs those too big for CI."""

import gc
import random
import sys
from pathlib import Path

import pytest
import torch
from plain import assert_close, gradients_of, loss_of

import cellgen
from cellgen import CellError, Children, Forest, H, Input, State, cell, linear, sum_children, tanh
from cellgen.compiler import generate
from cellgen.specs import ln_lstm, tree_lstm

pytestmark = pytest.mark.optimised


@cell
def total(x: Input, h: State):
    return h + x


@cell
def subtree_total(x: Input, h: Children):
    return x + sum_children(h)


def deep_cell(depth):
    @cell
    def deep(x: Input, h: State):
        for level in range(depth):
            h = tanh(linear(h, H, f"level{level}") + x) * h + cellgen.layer_norm(h)
        return h

    return deep


def test_the_limits_are_refused_before_anything_is_compiled_or_allocated(monkeypatch):
    ln_lstm(1, 1)
    monkeypatch.setattr("cellgen.compiler.generate", None)
    monkeypatch.setattr("torch.empty", None)
    with pytest.raises(ValueError, match="262148 wide, all axes counted whose entries meet; the limit is 262144"):
        ln_lstm(1, 65_537)
    with pytest.raises(ValueError, match="the limit is 262144"):
        ln_lstm(10**30, 1)
    with pytest.raises(ValueError, match="num_layers is 1000000000; the limit is 10000"):
        ln_lstm(1, 1, 10**9)
    with pytest.raises(CellError, match="more than 10000 operations"):
        deep_cell(10**6)(1, 1)


def test_the_widest_value_works():
    x = torch.randn(2, 1, 262_144, requires_grad=True)
    out, _ = total(262_144, 262_144, backend="cpu")(x)
    assert torch.equal(out, x.cumsum(0))
    assert_close(gradients_of(out, [x]), gradients_of(x.cumsum(0), [x]), 1e-6)


def test_the_compilers_work_grows_about_linearly():
    def work(depth):
        """Python calls, which unlike seconds are the same on every run, and bytes generated."""
        traced, calls = deep_cell(depth)._trace({})[0], [0]

        def count(*_):
            calls[0] += 1

        before = sys.getprofile()
        sys.setprofile(count)
        try:
            files = generate(traced)
        finally:
            sys.setprofile(before)
        return calls[0], sum(map(len, files.values()))

    work(1)
    (calls, size), (more_calls, more_size) = work(3), work(12)
    assert more_calls < 6 * calls and more_size < 5 * size


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.large)])
def test_a_hundred_thousand_steps(backend):
    x = torch.randn(100_000, 2, 1, dtype=torch.float64, requires_grad=True)
    out, _ = total(1, 1, backend=backend)(x)
    assert_close((out, gradients_of(out, [x])), (x.cumsum(0), gradients_of(x.cumsum(0), [x])))


def test_a_hundred_thousand_steps_of_ln_lstm_equal_two_halves():
    rnn, x = ln_lstm(5, 5, backend="cpu", dtype=torch.float64), torch.randn(100_000, 1, 5, dtype=torch.float64)
    with torch.no_grad():
        rnn.cells[0].ln_hh.weight.mul_(0.25)  # so that the recurrence is not chaotic
    first, state = rnn(x[:50_000])
    whole, halves = rnn(x)[0], torch.cat([first, rnn(x[50_000:], state)[0]])
    assert_close((whole, gradients_of(whole, rnn.parameters())), (halves, gradients_of(halves, rnn.parameters())))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("nodes", "fan_out"), [(1_000_000, 3), (100_001, 100_000), (5_000, 1)], ids=["million", "wide", "chain"]
)
def test_large_trees(backend, nodes, fan_out):
    child = torch.arange(1, nodes)
    parent = (child - 1) // fan_out
    x = torch.ones(nodes, 1, dtype=torch.float64, requires_grad=True)
    out, root = subtree_total(1, 1, backend=backend)(x, Forest.from_edges(child=child, parent=parent, num_nodes=nodes))
    assert root.item() == nodes and torch.equal(out, x.index_add(0, parent, out[1:]))
    (depths,) = torch.autograd.grad(out.sum(), x)
    assert depths[0] == 1 and torch.equal(depths[1:], depths[parent] + 1)


def test_tree_lstm_on_a_node_with_a_hundred_thousand_children():
    tree, forest = tree_lstm(5, 5, dtype=torch.float64), Forest.from_parents([[-1] + [0] * 100_000])
    x, results = torch.randn(100_001, 5, dtype=torch.float64, requires_grad=True), []
    for tree.backend in ("cpu", "torch"):
        found = tree(x, forest)
        results.append((found, gradients_of(found, [x, *tree.parameters()])))
    assert_close(*results)


@pytest.mark.large
def test_offsets_past_two_to_the_31():
    """In elements for inference, which needs 9 GB; the input is untouched pages, which cost nothing."""
    steps, batch, width = 2**11 + 2, 2**10, 2**10
    x = torch.from_numpy(pytest.importorskip("numpy").zeros((steps, batch, width), "float32"))
    x[0], x[-2], x[-1, -1] = 1, 2, 4
    out, h = total(width, width, backend="cpu")(x)
    assert (out[-3] == 1).all() and (out[-1, :-1] == 3).all() and (out[-1, -1] == 7).all()
    assert torch.equal(h[0], out[-1])


@pytest.mark.large
def test_training_with_more_than_two_to_the_32_bytes_saved():
    rnn, x = ln_lstm(5, 37, backend="cpu"), torch.randn(40, 1, 5)
    expected = gradients_of(rnn(x)[1][0], rnn.parameters())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        h = rnn(x.expand(40, 90_000, 5))[1][0]
    assert max(saved) > 2**32
    assert_close(gradients_of(h[:, -1:], rnn.parameters()), expected, 1e-3)


@pytest.mark.large
def test_a_cell_near_the_limit_on_operations():
    rnn, x, results = deep_cell(300)(2, 2, dtype=torch.float64), torch.randn(1, 2, 2, dtype=torch.float64), []
    for rnn.backend in ("cpu", "torch"):
        results.append(rnn(x, x))
    assert_close(*results, 1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_training_steps_with_changing_shapes_do_not_grow_memory(threads):
    threads(1)  # threads that wait for one another crawl beside another test
    rnn, tree, rng = ln_lstm(5, 37, backend="cpu"), tree_lstm(5, 37, backend="cpu"), random.Random(0)

    def after(count):
        for _ in range(count):
            steps, batch = rng.randint(1, 30), rng.randint(1, 20)
            x, forest = torch.randn(steps, batch, 5), Forest.from_parents([list(range(-1, steps - 1))] * batch)
            lengths = torch.randint(steps + 1, (batch,))
            loss_of([rnn(x, lengths=lengths)[1], tree(x.flatten(0, 1), forest)[1]]).backward()
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, len(gc.get_objects())

    (memory, objects), (later_memory, later_objects) = after(200), after(1000)
    assert later_memory - memory < 16 << 20  # keeping what each step saves would take 600 MB
    assert later_objects - objects < 200

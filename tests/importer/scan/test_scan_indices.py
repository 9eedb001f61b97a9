"""Steps that compute indices, and read and write at them, are the plain loop."""

import warnings

import pytest
import torch
from looping import B, H, T, assert_fused, numbers

from cellgen import CellError, scan
from cellgen.runtime.calls import launch
from cellgen.runtime.calls.autograd import execute

PLACES, NODES, EDGES = 40, 150, 400


def integers(limit, *shape):
    return torch.randint(limit, shape)


def test_a_feedback_delay_stays_in_place(backend, device, monkeypatch):
    gain = numbers(1).detach().to(device).requires_grad_()

    def step(state, given):
        (line, at), (x, lag), rows = state, given, torch.arange(len(given[0]), device=device)
        y = x + gain * line[rows, at - lag]  # which may count from the end
        line = line.clone()
        line[rows, at] = y
        return (line, (at + 1) % line.shape[1]), y

    jobs = []
    monkeypatch.setattr(launch, "execute", lambda job, *rest: jobs.append(job) or execute(job, *rest))
    for places in (PLACES, PLACES + 3):  # the second makes it a Length
        init = numbers(B, places).to(device), torch.tensor([0, 38, 7], device=device)
        assert_fused(step, init, (numbers(T, B).to(device), integers(4, T, B).to(device)), [gain], backend)
        assert jobs[-1].cell.compiled.name.endswith("in place") == (backend != "torch")


def test_viterbi_and_its_backtrace(backend, device):
    moves = numbers(H, H).detach().to(device).requires_grad_()

    def forward(best, scores):
        best, previous = (best[:, :, None] + moves).max(1)
        return best + scores, previous

    def back(tag, previous):
        return (tag := previous.gather(1, tag[:, None])[:, 0]), tag

    best, table = assert_fused(forward, numbers(B, H).to(device), numbers(T, B, H).to(device), [moves], backend)
    assert_fused(back, best.argmax(1), table.flip(0), backend=backend)


def test_the_score_of_a_path():
    moves = numbers(H, H)

    def step(state, given):
        (total, last), (scores, tag) = state, given
        return (total + moves[last, tag] + scores[torch.arange(len(tag)), tag], tag), None

    assert_fused(step, (numbers(B), integers(H, B)), (numbers(T, B, H), integers(H, T, B)), [moves], "cpu")


@pytest.mark.parametrize("shape", [(NODES,), (NODES, 3)])
def test_messages_along_fixed_edges(shape):
    sources, targets = integers(NODES, 2, EDGES)

    def step(h, x):
        return torch.tanh(x.index_add(1, targets, h.index_select(1, sources) * h[:, targets], alpha=0.5)), None

    for _ in range(2):
        assert_fused(step, numbers(B, *shape), numbers(T, B, *shape), backend="cpu")
        sources.copy_(sources.roll(1))  # they are read again by each call


def test_integers_divide_and_wrap_as_their_dtype_does():
    def step(state, x):
        small, large = state
        quotients = large // (2 * x + 1), large.div(-7, rounding_mode="trunc"), large.fmod(5)
        return (small * 77 + x.to(torch.int8) % 3, (large * 48271 - x) % 2147483647 - 10**9), quotients

    assert_fused(step, (torch.ones(B, dtype=torch.int8), integers(99, B)), integers(99, 9, B), backend="cpu")


def test_an_index_out_of_range_is_the_loops_error():
    table = numbers(3, H)

    def step(state, x):
        return (state[0] + table[state[1]], state[1] + 1), None

    init = numbers(B, H), torch.zeros(B, dtype=torch.int64)
    assert_fused(step, init, numbers(3, B), [table], "cpu")
    with pytest.raises(CellError, match="the index 3, outside 0 to 2"):
        scan(step, init, numbers(9, B), backend="cpu")
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        scan(step, init, numbers(9, B))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_matrix_that_may_change_between_calls(layout):
    matrix = torch.sparse_coo_tensor(integers(NODES, 2, EDGES), numbers(EDGES).detach(), (NODES, NODES))
    matrix = matrix if layout == torch.sparse_coo else matrix.to_sparse_csr()

    def step(h, x):
        return torch.tanh(torch.sparse.mm(matrix, h.T).T + x @ matrix), None

    for _ in range(2):
        assert_fused(step, numbers(B, NODES), numbers(T, B, NODES), backend="cpu")
        matrix.mul_(0.5)


def test_auto_leaves_a_step_that_torchs_library_does_faster():
    def convolving(channels):
        weight, init = numbers(channels, channels, 3, 3), numbers(2, channels, 16, 16)
        return lambda h, x: (torch.conv2d(h, weight, padding=1).tanh() + x, None), init, numbers(T, 2, 1, 1, 1)

    wide = convolving(32)
    for _ in range(2):  # the second call does not trace it
        with pytest.warns(RuntimeWarning, match="(?s)convolution with many channels is faster.*torch.conv2d"):
            assert_fused(*wide, backend="auto")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_fused(*convolving(2), backend="auto")


def test_auto_leaves_a_dense_graph_whose_width_changes_between_calls():
    adjacency = numbers(NODES, NODES)

    def step(h, x):
        return torch.tanh(adjacency @ h + x), None

    scan(step, numbers(2, NODES, 2), numbers(2, 2, NODES, 2), backend="torch")
    with pytest.warns(RuntimeWarning, match="many vectors with one large weight"):
        scan(step, numbers(2, NODES, 32), numbers(2, 2, NODES, 32))


def test_a_periodic_grid_whose_sides_are_powers_of_two():
    def step(u, x):
        u = u.roll(1, 1) + u.roll(-1, 1) + u.roll(1, 2) * u.roll(-2, 2)
        u[:, 2, 2] += x
        return u, None

    assert_fused(step, numbers(2, 128, 128), numbers(2, 2), backend="torch")

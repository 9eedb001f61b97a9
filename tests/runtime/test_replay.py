"""Replay, forced on a small cell with blocks of two or three steps, gives what saving every step gives."""

import contextlib
from typing import Annotated

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from cellgen import BackendError, Dim, H, Init, Input, State, Static, cell, concat, dropout, emit, linear, sqrt, tanh
from cellgen.runtime.c.backend import replayed_blocks
from cellgen.runtime.calls import replay
from cellgen.specs import slstm

STEPS, BATCH = 7, 3


@cell
def mixed(x: Input, site: Annotated[Static, 2], h: State, peak: Annotated[State, 1, Init(0.5)]):
    """Where `x` is 0, `size` has an infinite derivative, which only a guard keeps from the gradients."""
    size = sqrt((x * x).sum())
    inner = tanh(linear(h, 32, "up"))  # so wide that C does not run the cell across lanes
    h = 0.5 * h + dropout(tanh(linear(concat([x, site]), H, "ih") + linear(inner, H, "hh")), 0.3)
    emit(h * peak, "scaled")
    return h, 0.9 * peak + size


@cell
def wide(x: Input, s: Annotated[State, Dim("width")]):
    s = 0.9 * s + linear(x, Dim("width"), "up")
    return linear(tanh(s), H, "down"), (s,)


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@contextlib.contextmanager
def forced(layer, count=lambda steps: torch.sym_max(1, steps // 2)):
    """The layer must have run, so that its kernels are loaded."""
    with pytest.MonkeyPatch.context() as patch:
        for sized in set(layer._sized):
            kernels = sized.backends[layer.backend]
            if layer.backend == "cpu":
                assert all(built.can_replay for built in kernels._built.values())
                patch.setattr(kernels, "block_count", count)
            else:
                patch.setitem(sized.backends, layer.backend, replay.Replay(sized, kernels, count))
        yield


def build(backend="cpu", device="cpu", dtype=torch.float64, **settings):
    schedule = "persistent" if backend == "triton" else "auto"  # the quicker in the interpreter
    return mixed(3, 4, backend=backend, schedule=schedule, device=device, dtype=dtype, **settings)


def leaf(layer, *shape):
    model = next(layer.parameters())
    return torch.randn(shape, dtype=model.dtype, device=model.device, requires_grad=True)


def states(layer, batch=BATCH):
    return leaf(layer, len(layer.cells), batch, 4), leaf(layer, len(layer.cells), batch, 1)


def packed(x, lengths):
    sequence = pack_padded_sequence(x.detach(), lengths, enforce_sorted=False)
    sequence.data.requires_grad_()
    return sequence


def floats(nest):
    return [value for value in tree_leaves(nest) if torch.is_tensor(value) and value.is_floating_point()]


def train(module, *args, in_loss=lambda results: results, **keywords):
    """The results, and then all gradients."""
    torch.manual_seed(1)
    results = floats(module(*args, **keywords))
    sources = [value for value in floats((args, keywords, list(module.parameters()))) if value.requires_grad]
    used = in_loss(results)
    return [*results, *torch.autograd.grad(used, sources, list(map(torch.randn_like, used)), materialize_grads=True)]


def check(layer, *args, tolerance=1e-12, **keywords):
    x = args[0]
    keywords["site"] = leaf(layer, int(x.batch_sizes[0]) if isinstance(x, PackedSequence) else x.shape[1], 2)
    expected = train(layer, *args, **keywords)
    with forced(layer):
        found = train(layer, *args, **keywords)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)  # this also refuses NaN
    return found, expected


def flags(chance):
    return torch.rand(STEPS, BATCH) < chance


CALLS = {
    "dense": lambda layer: {"hx": states(layer), "collect": ("scaled", "peak")},
    "absent states": lambda layer: {},
    "lengths": lambda layer: {"hx": states(layer), "lengths": [3, 0, STEPS]},
    "blocks in which nothing runs": lambda layer: {"hx": states(layer), "lengths": [1, 2, 0]},
    "mask": lambda layer: {"hx": states(layer), "mask": flags(0.5)},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("way", ["forward", "reverse", "both"])
def test_batches(call, way):
    layer = build(bidirectional=way == "both")
    check(layer, leaf(layer, STEPS, BATCH, 3), reverse=way == "reverse", **CALLS[call](layer))


def test_packed_rows_in_both_directions(backend, device):
    layer = build(backend, device, bidirectional=backend == "cpu")
    check(layer, packed(leaf(layer, 5, BATCH, 3), [1, 5, 2]), states(layer), reverse=backend != "cpu")


def test_resets_under_a_mask():
    layer = build()
    reset = {"reset": flags(0.4), "reset_state": states(layer)}
    check(layer, leaf(layer, STEPS, BATCH, 3), states(layer), mask=flags(0.7), **reset)


def test_lengths_on_a_device_become_one_mask_and_are_never_read():
    pieces = replay._cut(replay.Steps(7, 3, torch.empty(3, dtype=torch.int64, device="meta")), 3)
    assert [(piece.lengths, *piece.mask.shape) for piece, _ in pieces] == [(None, 2, 3), (None, 2, 3), (None, 3, 3)]


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["the output", "one state"])
def test_guards_close_in_every_block(used):
    layer = build(bidirectional=True)
    x = leaf(layer, STEPS, BATCH, 3)
    x.detach()[::2] = 0
    check(layer, x, states(layer), in_loss=lambda results: results[used])


def test_frozen_operands():
    layer = build()
    layer.cells[0].ih.requires_grad_(False)
    check(layer, leaf(layer, STEPS, BATCH, 3).detach(), (states(layer)[0].detach(), states(layer)[1]))


def test_half_precision_states_cross_blocks_unrounded(backend, device):
    layer = build(backend, device, torch.float16)
    found, expected = check(layer, leaf(layer, 4, BATCH, 3), lengths=[4, 1, 3], tolerance=1e-2)
    assert all(map(torch.equal, found[:4], expected[:4]))  # the results, and the gradient of x


def test_autocast():
    layer = build(dtype=torch.float32, bidirectional=True)
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = check(layer, leaf(layer, STEPS, BATCH, 3), tolerance=1e-2)
    assert found[0].dtype == torch.float32


def test_backward_twice_with_saved_tensors_moved_and_the_same_count_of_flops():
    layer = build()
    x, site = leaf(layer, STEPS, BATCH, 3), leaf(layer, BATCH, 2)

    def unaligned(tensor):
        return torch.cat([tensor[:1], tensor])[1:] if tensor.dtype == torch.uint8 else tensor

    def run():
        torch.manual_seed(1)
        with FlopCounterMode(display=False) as counter:
            with torch.autograd.graph.saved_tensors_hooks(unaligned, lambda tensor: tensor):
                loss = layer(x + 0, site=site + 0)[0].square().sum()
            gradients = [torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True) for _ in range(2)]
        return gradients, counter.get_total_flops()

    expected = run()
    with forced(layer):
        torch.testing.assert_close(run(), expected, rtol=1e-12, atol=1e-12)


def test_saved_states_of_another_size_are_refused():
    layer = build()
    x, site = leaf(layer, STEPS, BATCH, 3), leaf(layer, BATCH, 2)
    layer(x, site=site)

    def halved(tensor):
        return tensor[:120] if tensor.dtype == torch.uint8 and len(tensor) != 256 else tensor

    with forced(layer), torch.autograd.graph.saved_tensors_hooks(halved, lambda tensor: tensor):
        loss = layer(x, site=site)[0].sum()
    with pytest.raises(BackendError, match="saved for backward has"):
        loss.backward()


def saved_bytes(layer, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes * (t.dtype == torch.uint8)), id):
        layer(x)
    return max(sizes)


def test_only_large_states_are_replayed():
    def replayed(layer):
        return replay.is_worthwhile(layer._sized[0])

    assert replayed(wide(128, 128, width=1024, device="meta"))
    assert not any(replayed(wide(d, h, width=w, device="meta")) for d, h, w in [(2, 2, 1023), (129, 2, 1024)])
    assert not replayed(slstm(1, 4096, device="meta"))
    layer = wide(2, 2, width=1024, backend="cpu")
    assert saved_bytes(layer, torch.randn(1024, 1, 2)) == 64 + 32 * 1024 * 4
    state = None
    for _ in range(2):  # the second finds its plan cached
        y, state = layer.step(torch.randn(1, 2), state)
    assert torch.autograd.grad(y.sum(), layer.cells[0].up.weight)[0].any()


def test_the_sizes_of_blocks():
    for steps in range(1, 5000):
        on_cpu, on_gpu = replayed_blocks(steps), replay.gpu_blocks(steps)
        assert min(steps, 8) <= steps / on_cpu <= 32
        assert (8 if steps >= 128 else 1) <= on_gpu <= 16


def test_a_long_sum_of_blocks_does_not_drift():
    layer, x = wide(2, 2, width=1024, backend="cpu"), torch.zeros(32 * 500, 1, 2)
    gradient = torch.autograd.grad(layer(x)[0], layer.cells[0].down.bias, torch.full_like(x, 0.1))[0]
    torch.testing.assert_close(gradient, torch.full((2,), 0.1 * len(x)), rtol=1e-6, atol=0)


def test_one_compilation_serves_every_number_of_blocks():
    layer = wide(2, 2, width=1024, backend="cpu")
    fast = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    try:
        for steps in (20, 3, 70):
            x, lengths = leaf(layer, steps, 3, 2), torch.tensor([steps, 2, 1])
            with torch.compiler.set_stance("default" if steps == 20 else "fail_on_recompile"):
                found = train(fast, x, lengths=lengths)
            torch.testing.assert_close(found, train(layer, x, lengths=lengths))
    finally:
        torch.compiler.reset()

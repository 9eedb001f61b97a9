"""What passes between the host and a GPU: waits, uploads, and the tensors of a pass that is being checked."""

import contextlib
import gc
import weakref
from typing import Annotated

import pytest
import simulated_gpu
import torch

pytest.importorskip("triton")

from on_gpu import traffic
from test_triton_graphs import results
from torch.nn.utils.rnn import pack_padded_sequence

from cellgen import Forest, H, Index, Input, State, cell, embedding, from_module, scan, specs, tanh
from cellgen.proofs import checking
from cellgen.runtime import uploads

pytestmark = pytest.mark.gpu
TREES = [[1, 2, -1], [-1, 0, 0]]


@cell
def looking_up(x: Annotated[Input, Index], h: State):
    return tanh(h + embedding(x, 3, H, "table"))


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def steady_traffic(layer, call):
    """Of one update, after two others."""
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.01)

    def update():
        optimiser.zero_grad()
        output = call()[0]
        (output if torch.is_tensor(output) else output.data).square().mean().backward()
        optimiser.step()

    update()
    update()
    with traffic() as found:
        update()
    return len(found.waits), len(found.uploads)


@pytest.mark.parametrize(
    ("batching", "waits", "most_uploads"),
    [
        *(("dense", 0, 0), ("mask", 0, 0), ("reset", 0, 0), ("step", 0, 0), ("autocast", 0, 0)),
        *(("mask on the CPU", 0, 1), ("mask of numbers", 0, 0)),
        *(("lengths", 0, 1), ("packed", 0, 1), ("packed with a mask", 0, 2), ("lengths on the GPU", 1, 0)),
    ],
)
def test_a_steady_training_loop_waits_only_for_lengths_on_the_gpu(batching, waits, most_uploads):
    layer, x, flags, lengths = specs.gru(4, 4, device="cuda"), randn(2, 2, 4), randn(2, 2) < 0.5, torch.tensor([2, 1])
    packed, on_gpu = pack_padded_sequence(x, lengths), lengths.cuda()
    calls = {
        "dense": lambda: layer(x),
        "mask": lambda: layer(x, mask=flags),
        "mask on the CPU": lambda: layer(x, mask=torch.eye(2) > 0),
        "mask of numbers": lambda: layer(x, mask=flags.float()),
        "reset": lambda: layer(x, reset=flags),
        "step": lambda: layer.step(x[1], layer.step(x[0])[1], reset=flags[0]),
        "autocast": torch.autocast("cuda", torch.bfloat16)(lambda: layer(x)),
        "lengths": lambda: layer(x, lengths=lengths),
        "packed": lambda: layer(packed),
        "packed with a mask": lambda: layer(packed, mask=flags),
        "lengths on the GPU": lambda: layer(x, lengths=on_gpu),
    }
    found = steady_traffic(layer, calls[batching])
    assert found[0] == waits and found[1] <= most_uploads


class Habits(torch.nn.Module):
    """Each of these makes plain torch upload something, and wait."""

    def __init__(self):
        super().__init__()
        self.weight, self.order = torch.nn.Parameter(torch.randn(4)), torch.tensor([1, 0, 3, 2])
        self.scale, self.rate = torch.randn(4), torch.tensor(0.5)

    def forward(self, x, h):
        h = (h * self.weight[[3, 2, 1, 0]])[:, [1, 2, 3, 0]] + x[:, self.order] * self.scale.to(x.device) * self.rate
        h[:, (0, 2)] = x[:, torch.tensor([3, 1], device=x.device)]
        return h * torch.tensor([1.0, 2, 3, 4], device=x.device) + x.new_tensor(2)


@pytest.mark.parametrize("call", ["scan", "layer", "step"])
def test_what_a_step_takes_from_the_host_is_uploaded_once_and_never_stale(call):
    module, x, init = Habits(), randn(2, 2, 4), torch.zeros(2, 4, device="cuda")
    layer = from_module(module, x[0].cpu(), init.cpu()).cuda()
    run = {
        "scan": lambda: scan(lambda h, x: (module(x, h), None), init, x),
        "layer": lambda: layer(x)[::-1],
        "step": lambda: layer.step(x[1], layer.step(x[0])[1]),
    }[call]
    assert steady_traffic(layer, run) == (0, 0)
    module.scale.numpy()[3] += 1
    module.order.data[0] = 2
    torch.testing.assert_close(run()[0].view(2, 4), module(x[1], module(x[0], init)))


def test_a_plain_attribute_follows_its_layer_to_the_gpu_once():
    class Scaled(torch.nn.Linear):
        scale = torch.randn(4)

        def forward(self, x, h):
            return super().forward(h) + x * self.scale

    x = randn(2, 2, 4)
    layer = from_module(Scaled(4, 4), x[0].cpu(), x[0].cpu()).cuda()
    assert steady_traffic(layer, lambda: layer(x)) == (0, 0)
    torch.testing.assert_close(layer(x)[0][0], layer.cells[0].bias + x[0] * Scaled.scale.cuda())


@pytest.mark.parametrize(("where", "waits", "uploads"), [("cpu", 0, 1), ("cuda", 1, 0)])
def test_a_scan_with_lengths_and_a_counter_waits_only_for_lengths_on_the_gpu(where, waits, uploads):
    head, x, lengths = torch.nn.Linear(4, 4, device="cuda"), randn(2, 2, 4), torch.tensor([2, 1], device=where)
    zeros = torch.zeros(2, dtype=torch.long, device="cuda")

    def run():
        return scan(lambda count, x: (count + 1, head(x)), zeros, x, lengths=lengths)[::-1]

    assert steady_traffic(head, run) == (waits, uploads)
    assert run()[1].tolist() == [2, 1]


def test_mirrors_are_bounded_and_tell_tensors_apart_by_any_number(monkeypatch):
    monkeypatch.setattr(uploads, "_snapshots", {})
    monkeypatch.setattr(uploads, "_MOST_MIRRORED", 4 * 400)
    for place, size in [*((place, 100) for place in (99, 98, 0, 1, 2, 3, 4)), (0, 101)]:
        tensor = torch.eye(size)[place]
        assert torch.equal(uploads.mirrored(tensor, torch.device("cuda", 0)).cpu(), tensor)
    assert len(uploads._snapshots) == 4


def test_a_cpu_forest_is_uploaded_once_and_never_waited_for():
    layer, x = specs.tree_lstm(4, 4, device="cuda"), randn(6, 4)
    forests = [Forest.from_parents(TREES), Forest.from_parents(TREES[::-1])]
    with torch.inference_mode():  # a copy that is made here must serve training too
        layer(x, forests[0])
    assert steady_traffic(layer, lambda: layer(layer(x, forests[0])[0], forests[1])) == (0, 0)
    assert steady_traffic(layer, lambda: layer(x, Forest.from_parents(TREES))) == (0, 2)
    for forest in forests:
        assert torch.equal(layer(x, forest)[0], layer(x, forest.to("cuda"))[0])


def test_copies_go_with_their_originals_and_are_few(monkeypatch):
    monkeypatch.setattr(uploads, "_copies", type(uploads._copies)())
    originals, device = [torch.zeros(1) for _ in range(uploads.KEPT + 9)], torch.device("cuda", 0)
    copies = [weakref.ref(uploads.uploaded_once(original, device, original.cuda)) for original in originals]
    assert [copy() is not None for copy in copies] == [False] * 9 + [True] * uploads.KEPT
    originals.clear()
    gc.collect()
    assert not any(copy() is not None for copy in copies)


@pytest.mark.parametrize("forward_too", [True, False])
def test_checking_reaches_a_gpus_backward(forward_too):
    layer, x, lengths = specs.indrnn(4, 4, device="cuda"), randn(3, 2, 4), torch.tensor([1, 3], device="cuda")
    expected = results(layer, x, lengths=lengths)
    with checking() if forward_too else contextlib.nullcontext():
        output = layer(x, lengths=lengths)[0]
    with checking() as checker:
        gradients = torch.autograd.grad(output.square().sum(), list(layer.parameters()))
    assert any(name.startswith("backward") for name, _, _ in checker.launches)
    torch.testing.assert_close((output, *gradients), expected, rtol=1e-4, atol=1e-5)


def test_lengths_masks_and_indices_in_a_capture_are_checked_on_the_device():
    if not simulated_gpu.is_running():
        pytest.skip("on a card, an assertion that fails ends the process's use of it")
    layer, x = looking_up(hidden_size=4, device="cuda"), torch.ones(2, 2, dtype=torch.long, device="cuda")
    lengths, too_long = torch.tensor([[2, 1], [3, 1]], device="cuda")
    expected = layer(x, lengths=lengths)[0]
    with simulated_gpu.cuda.capturing():
        captured = layer(x, lengths=lengths)[0]
        with pytest.raises(RuntimeError, match="lengths must be from 0"):
            layer(x, lengths=too_long)
        with pytest.raises(RuntimeError, match="x has an index that is out of range"):
            layer(5 * x, lengths=lengths)
        with pytest.raises(RuntimeError, match="mask must hold only 0 and 1"):
            layer(x, mask=-x)
    assert torch.equal(captured, expected)

"""DistributedDataParallel and fully_shard on two gloo ranks, which fill one cold cache together."""

import sys

import pytest
import torch

SCRIPT = """
import copy, datetime, os, pytest, torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from plain import assert_close, loss_of
from cellgen import Forest, from_module
from cellgen.specs import ln_lstm, tree_lstm

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.tree = ln_lstm(5, 5, bidirectional=True, backend="cpu"), tree_lstm(10, 5, backend="cpu")

    def forward(self, x, lengths, forest):
        return self.tree(self.rnn(x, lengths=lengths)[0].flatten(0, 1), forest)[0]

def batch(rank):
    lengths, trees = [([3, 1], [[-1]] * 6), ([0, 2, 2, 1], [[1, 2, -1], [-1, 0, 0, 1, 1]])][rank]
    x = torch.randn(max(lengths), len(lengths), 5, generator=torch.Generator().manual_seed(rank))
    return x, lengths, Forest.from_parents(trees)

def shard(rank, rnn):
    x = batch(rank)[0]
    rnn.zero_grad()
    whole = fully_shard(copy.deepcopy(rnn))
    loss_of(whole(x)).backward()
    (sum(loss_of(rnn(batch(other)[0])) for other in range(2)) / 2).backward()
    assert_close([p.grad.full_tensor() for p in whole.parameters()], [p.grad for p in rnn.parameters()], 1e-3)
    for layer in (rnn, from_module(torch.nn.RNNCell(5, 5), x[0], x[0], backend="torch")):
        fully_shard(layer.cells[0])
        with pytest.raises(RuntimeError, match="Shard the whole layer"):
            layer(x)

def train(rank):
    store = dist.FileStore("rendezvous", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    alone = copy.deepcopy(model.module)
    alone.rnn.backend = alone.tree.backend = "torch"
    optimiser = torch.optim.SGD([*model.parameters(), *alone.parameters()], 0.1)
    for _ in range(3):  # a rank whose trees are all leaves must still give every parameter a gradient
        optimiser.zero_grad()
        loss_of(model(*batch(rank))).backward()
        (sum(loss_of(alone(*batch(other))) for other in range(2)) / 2).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()], 1e-3)
        optimiser.step()
    shard(rank, alone.rnn)
    dist.barrier()
    os.write(1, b"agreed ")

torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_gloo_available(), reason="needs gloo and fork")
def test_two_ranks_with_different_lengths_and_trees(run_python, tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    assert run_python(SCRIPT, CELLGEN_CACHE_DIR=tmp_path / "cold", **environment).split() == ["agreed"] * 2

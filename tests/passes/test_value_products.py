"""Products of two values: found however they are spelled, and never formed term by term."""

from typing import Annotated

import pytest
import torch
from conftest import HAS_TRITON
from fuzz import watching_for_races, worst_comparison

from cellgen import Dim, Input, State, cell, einsum, tanh
from cellgen.compiler import lower_cell
from cellgen.ir.kernel import Contract, shape_of
from cellgen.ir.program import BatchedProduct, Rows
from cellgen.tools.oracle import compare

N, C, K, V = (Dim(name) for name in ("heads", "chunk", "keys", "values"))
READS = {
    "@": lambda q, S: q @ S,
    "einsum": lambda q, S: einsum("nkv,nck->ncv", S, q),
    "transposed": lambda q, S: (S.mT @ q.mT).mT,
    "a product and a sum": lambda q, S: (q[..., None, :] * S.mT[..., None, :, :]).sum(-1),
}


def chunk_of_delta_rule(read):
    @cell
    def chunk(q: Annotated[Input, (N, C, K)], k: Annotated[Input, (C, K)], S: Annotated[State, (N, K, V)]):
        new = 0.5 * S + 0.1 * k.mT @ tanh(read(k[..., None, :, :] * q, S))
        return read(q, S) + (q @ k.mT) @ read(q, new) * 0.01, (new,)

    return chunk


def statements(phases):
    return [s for phase in phases if isinstance(phase, Rows) for s in phase.body]


@pytest.mark.parametrize("spelling", READS)
def test_no_statement_has_the_terms_of_a_product(spelling):
    _, cpu, gpu = lower_cell(chunk_of_delta_rule(READS[spelling])._trace({})[0])
    for program in (cpu.forward, cpu.backward, gpu.forward, gpu.backward):
        assert max(len([e for e in shape_of(s) if e.number != 1]) for s in statements(program.phases)) == 3
    assert sum(isinstance(s, Contract) for s in statements(cpu.forward.loop)) == 6
    # A GPU's loop keeps only the two that the next state waits for.
    assert sum(isinstance(s, Contract) for s in statements(gpu.forward.loop)) == 2
    assert sum(isinstance(phase, BatchedProduct) for phase in gpu.forward.phases) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_whose_sides_fill_no_tile(backend, device, dtype):
    keys = 17 if backend == "triton" else 261  # in C, more terms than a panel holds
    sizes = {"heads": 2, "chunk": 13, "keys": keys, "values": 19}
    result = compare(chunk_of_delta_rule(READS["@"]), backend, dtype, device=device, steps=2, batch=2, **sizes)
    assert result.passed, result.errors


@pytest.mark.parametrize(("name", "seed"), [*(("torch", n) for n in range(3)), *(("cpu", n) for n in range(5))])
def test_random_cell_with_matrices(name, seed):
    result = worst_comparison(seed, name, matrices=True)
    assert result.passed, result.errors


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("schedule", "seed"), [("step", 1), ("persistent", 0)])
def test_random_cell_with_matrices_under_the_race_checker(schedule, seed):
    with watching_for_races(seed):
        result = worst_comparison(seed, "triton", schedule, small=True, matrices=True)
    assert result.passed, result.errors

"""A quick run of the fuzzer; `tests/fuzz.py` runs any number of seeds."""

import pytest
import torch
from conftest import HAS_TRITON
from fuzz import random_case

from cellgen.verify import compare_layer


def assert_matches_the_oracle(seed, **settings):
    result = compare_layer(*random_case(seed, **settings), seed=seed)
    assert result.passed, f"{result.worst:.1e} in {result.worst_name}"


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["torch", "cpu"])
def test_random_cell(name, seed):
    assert_matches_the_oracle(seed, backend=name)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("schedule", ["step", "persistent"])
def test_random_cell_on_triton(schedule, seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_matches_the_oracle(seed, backend="triton", schedule=schedule, device=device, small=True)

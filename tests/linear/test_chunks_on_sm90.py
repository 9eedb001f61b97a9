"""What the chunked kernels are on an H100, which need not be there. `pytest -m large` runs today's models' sizes."""

import pytest
import torch

pytest.importorskip("triton")

from cellgen import specs
from cellgen.proofs import kernel_resources
from cellgen.runtime.triton.machines.machine import running_on
from cellgen.tools.proofs import binaries, resources

MODELS = [  # the spec, its heads, their width and the batch
    *(("gated_delta", 32, 128, 1), ("gated_delta", 4, 64, 8), ("kda", 8, 128, 1)),
    *(("mamba2", 24, 64, 1), ("mlstm", 4, 128, 2)),
]


class Counting(resources._Compiler):
    """Compiles nothing, and notes the programs of each launch."""

    def __init__(self):
        super().__init__(90)
        self.launches = []

    def prepare(self, kernel, arguments, options):
        return lambda grid, values: self.launches.append((kernel.__name__, grid[0] * grid[1] * grid[2]))


def launches_of(layer, steps):
    layer.backend, layer.schedule = "triton", "persistent"
    with running_on(machine := Counting()):
        y = layer(torch.zeros(steps, 1, layer.input_size))[0]
        y.backward(torch.empty_like(y))
    return machine.launches


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "heads", "width", "batch"), MODELS)
def test_chunks_use_tensor_cores_and_do_not_spill(name, heads, width, batch, dtype):
    layer = getattr(specs, name)(16, heads * width, heads=heads, chunked=True, dtype=dtype)
    kernels = kernel_resources(layer, torch.zeros(256, batch, 16, dtype=dtype), targets=[90], schedule="persistent")
    assert [kernel.name for kernel in kernels if kernel.spills or not kernel.fits] == []
    products = [binaries.instructions(kernel.binary) for kernel in kernels if kernel.name == "multiply_matrices"]
    assert products and all(any(one.opcode.startswith(("HMMA", "HGMMA")) for one in code) for code in products)


@pytest.mark.parametrize(("name", "chunked"), [("mamba2", True), ("mamba", None)])
def test_launches_do_not_grow_with_the_steps(name, chunked):
    layer = getattr(specs, name)(4, 128, chunked=chunked)
    assert len(launches_of(layer, 256)) == len(launches_of(layer, 2560))


@pytest.mark.parametrize(("chunked", "steps"), [(None, 32768), (True, 4096)])
def test_one_sequence_of_min_gru_fills_a_card(chunked, steps):
    launches = launches_of(specs.min_gru(4, 512, chunked=chunked), steps)
    for way in ("forward", "backward"):
        assert max(programs for name, programs in launches if name == f"{way}_persistent") >= 128

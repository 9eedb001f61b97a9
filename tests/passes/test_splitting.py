"""Axes whose entries never meet: which are found, and that tiles of them give the whole's results."""

from typing import Annotated

import pytest
import torch
from conftest import HAS_TRITON
from fuzz import as_if_large, watching_for_races

from cellgen import Dim, Input, State, cell, cumsum, exp, param, sigmoid, softmax, specs, tanh
from cellgen.compiler import lower_cell
from cellgen.ir.program import Rows
from cellgen.runtime.calls import replay
from cellgen.tools.oracle import compare_layer, example_inputs, example_layer

E, S = Dim("channels"), Dim("modes")


@cell
def selective(u: Annotated[Input, E], b: Annotated[Input, S], h: Annotated[State, (E, S)]):
    h = exp(-exp(param("A", (E, S))) * sigmoid(u)[..., None]) * h + u[..., None] * b
    return (h * tanh(b)).sum(-1), (h,)


def split_extents(spec, gpu):
    """Of the loop's one phase, forward and backward."""
    programs = lower_cell(spec._trace({})[0])[1 + gpu]
    phases = (phase for program in (programs.forward, programs.backward) for phase in program.loop)
    return [[str(split.extent) for split in phase.splits] for phase in phases if isinstance(phase, Rows)]


@pytest.mark.parametrize("gpu", [False, True])
def test_channels_are_split_though_a_gradient_sums_across_them(gpu):
    assert split_extents(selective, gpu) == [["channels"]] * 2


def test_the_longer_side_is_split_whichever_comes_first():
    @cell
    def modes_first(u: Annotated[Input, 96], b: Annotated[Input, (4, 1)], h: Annotated[State, (4, 96)]):
        h = sigmoid(u) * h + u * b
        return (h * b).sum(-2), (h,)

    assert split_extents(modes_first, gpu=True) == split_extents(modes_first, gpu=False) == [["96"]] * 2


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_one_sequence_of_mamba_fills_a_card_and_spills_nothing():
    from cellgen.proofs import kernel_resources

    layer = specs.mamba(8, 1536, chunked=False)
    kernels = kernel_resources(layer, torch.zeros(4, 1, 8), targets=[90], schedule="persistent")
    assert [kernel.name for kernel in kernels if kernel.spills or not kernel.fits] == []
    loops = [kernel for kernel in kernels if "persistent" in kernel.name]
    programs = [max(n for name, n in kernel.constants.items() if name.startswith("TILES")) for kernel in loops]
    assert programs == [192, 192] and not any(kernel.cooperative for kernel in loops)


def test_a_gpu_splits_the_columns_of_a_delta_rule_as_well_as_its_heads():
    assert split_extents(specs.gated_delta, gpu=True) == [["heads", "(hidden_size // heads)"]] * 2
    assert split_extents(specs.gated_delta, gpu=False) == [["heads"]] * 2


@pytest.mark.parametrize("mix", [lambda h: softmax(h, -2), lambda h: cumsum(h, -2), lambda h: h.mT, lambda h: h @ h])
def test_an_axis_that_the_recurrence_mixes_stays_whole(mix):
    @cell
    def mixing(x: Annotated[Input, (E, E)], h: Annotated[State, (E, E)]):
        return softmax(mix(h) * h + x, -1)

    assert split_extents(mixing, gpu=True) == split_extents(mixing, gpu=False) == [[], []]


def test_an_axis_that_most_of_the_work_lacks_stays_whole():
    """The synapses from the input have it, and those between the units do not."""
    assert not any(split_extents(specs.ltc, gpu=False) + split_extents(specs.ltc, gpu=True))


def test_the_limit_on_sizes_falls_on_a_tile():
    specs.gated_delta(1, 32 * 128, heads=32, device="meta")
    with pytest.raises(ValueError, match="8388608 wide, all axes counted; the limit is 4194304"):
        specs.gated_delta(1, 32 * 512, heads=32, device="meta")


@pytest.mark.parametrize(("batch", "count"), [(1, 2), (1, 3), (3, 4)])
def test_threads_share_the_tiles_of_one_sequence_and_replay_them(threads, batch, count):
    threads(count)
    layer = example_layer(selective, backend="cpu", dtype=torch.float64, channels=512, modes=17)
    call = example_inputs(layer, steps=19, batch=batch)
    call.kwargs["lengths"] = [17, 19, 5][:batch]
    assert replay.is_worthwhile(layer._sized[0])
    result = compare_layer(selective, layer, call)
    assert result.passed, result.errors


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("schedule", ["step", "persistent"])
def test_programs_share_tiles_that_do_not_divide_the_axis(schedule):
    with as_if_large(), watching_for_races(0):
        layer = example_layer(selective, backend="triton", schedule=schedule, dtype=torch.float64, channels=11, modes=3)
        call = example_inputs(layer, steps=3, batch=2)
        call.kwargs["lengths"] = [3, 2]
        result = compare_layer(selective, layer, call)
    assert result.passed, result.errors

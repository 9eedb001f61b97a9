"""What can be shown about the kernels without a GPU, and that the checks notice when a kernel is broken."""

import inspect
import re
import zlib

import pytest
import torch
from conftest import SMALL, WIDEST

pytest.importorskip("triton")

from stored.every_operation import every_index
from test_triton import assert_passed, normalised_leak

import cellgen.backends.triton
from cellgen import BackendError, H, Input, State, cell, layer_norm, linear, specs, tanh
from cellgen.proofs import Deadlock, OutOfBounds, Race, checking, fence_problems, kernel_resources, memory_trips
from cellgen.runtime.triton import library
from cellgen.runtime.triton.machines.interpreter import TritonInterpreter
from cellgen.runtime.triton.machines.machine import running_on
from cellgen.tools.oracle import CallArgs, compare, compare_layer, example_inputs, example_layer
from cellgen.tools.proofs.binaries import Instruction, instructions
from cellgen.tools.proofs.sass import _serial_trips

TARGETS = (80, 89, 90, 100, "gfx942")


def persistent_launches(checker):
    return [(programs, values.get("RESIDENT")) for name, programs, values in checker.launches if "persistent" in name]


def resources(spec, schedule, targets, dtype=torch.bfloat16, batch=3, **settings):
    layer = example_layer(spec, dtype=dtype, **settings)
    call = example_inputs(layer, steps=2, batch=batch)
    return kernel_resources(layer, *call.args, targets=targets, schedule=schedule, **call.kwargs)


@pytest.mark.parametrize("name", specs.__all__)
def test_every_spec_is_right_and_free_of_races_in_one_launch(name):
    width = 68 if name == "ctrnn" else 36  # too wide for one program
    with checking(processors=4, shared_bytes=32 * 1024) as checker:
        sizes = {"steps": 2, "hidden_size": min(width, WIDEST.get(name, width)), **SMALL.get(name, {})}
        assert_passed(compare(getattr(specs, name), "triton", torch.float64, "persistent", **sizes))
    launches = persistent_launches(checker)
    assert len(launches) == 2
    assert launches[0][0] > 1


@pytest.mark.parametrize(
    ("spec", "width", "shared_bytes", "expected"),
    [
        (specs.gru, 12, 64 * 1024, (6, True)),  # split by rows: three tiles of rows in each direction
        (specs.gru, 40, 64 * 1024, (12, True)),  # split by columns: three programs for each of two such tiles
        (specs.gru, 100, 1024, (12, False)),  # streamed: one team of six in each direction, for seven tiles
        (specs.indrnn, 130, 1024, (68, False)),  # a thread per column
        (normalised_leak, 20, 1024, (34, False)),  # a program per row
    ],
)
def test_each_form_in_both_directions_with_a_mask(spec, width, shared_bytes, expected):
    settings = {"hidden_size": width, "bidirectional": True}
    layer = example_layer(spec, backend="triton", dtype=torch.float64, schedule="persistent", **settings)
    call = CallArgs(example_inputs(layer, steps=2, batch=17).args, {"mask": torch.rand(2, 17) < 0.7})
    with checking(processors=12, shared_bytes=shared_bytes, seed=width) as checker:
        assert_passed(compare_layer(spec, layer, call))
    assert persistent_launches(checker)[0] == expected


@pytest.mark.parametrize("name", ["lstm", "tree_lstm"])
def test_step_kernels_are_free_of_races(name):
    with checking() as checker:
        assert_passed(compare(getattr(specs, name), "triton", torch.float64, "step", steps=2, hidden_size=20))
    assert max(programs for _, programs, _ in checker.launches) > 1


@pytest.fixture
def broken(monkeypatch, tmp_path):
    """Call it with edits to the generated source and its library, to get a two-barrier layer built from the result."""

    def build(*edits):
        name = f"edit{zlib.crc32(repr(edits).encode())}"  # it keeps this package apart from every other in the cache

        def edited(text):
            for old, new, *count in edits:
                text = text.replace(old, new, *count)
            return text

        def render(*arguments):
            ((file, text),) = original(*arguments).items()
            assert all(old in text + source for old, *_ in edits)
            return {file: edited(text).replace('f"{_runtime.__name__}.triton.library"', repr(name))}

        def two_barriers(x: Input, h: State):
            return tanh(layer_norm(linear(h, H, "hh")) + linear(x, H, name))

        original, source = cellgen.backends.triton.render, inspect.getsource(library)
        (tmp_path / f"{name}.py").write_text(edited(source))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(cellgen.backends.triton, "render", render)
        return cell(two_barriers)(4, 160, backend="triton", schedule="persistent")

    return build


NO_BARRIER = ("lib.wait(counter, goal, patience, failed, alarm)", "tl.debug_barrier()", 1)
NO_RELEASE = ('sem="release"', 'sem="relaxed"')
NO_ACQUIRE = ('0, sem="acquire"', '0, sem="relaxed"')
NEVER_ARRIVES = ("goal += tl.num_programs(0) *", "goal += 1 + tl.num_programs(0) *")


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (NO_BARRIER, Race),
        (NO_RELEASE, Race),
        (NO_ACQUIRE, Race),
        (NEVER_ARRIVES, Deadlock),
        (("present = slot < end", "present = slot <= end"), (OutOfBounds, Race)),
        (("inside = columns < WIDTH", "inside = columns < WIDTH + 10"), OutOfBounds),
    ],
)
def test_the_checker_catches(broken, edit, fault):
    layer = broken(edit)
    with checking(), pytest.raises(fault):
        layer(torch.randn(2, 1, 4))


def test_a_barrier_that_never_opens_raises_and_leaves_the_device_usable(broken):
    layer, machine, x = broken(NEVER_ARRIVES), TritonInterpreter(shared_bytes=1024), torch.randn(5, 1, 4)
    machine.patience = 20
    with running_on(machine):
        with pytest.raises(BackendError, match="gave up waiting at a grid barrier"):
            layer(x)
        layer.schedule, machine.tunes = "auto", True
        found = layer(x)
    layer.backend = "torch"
    torch.testing.assert_close(found, layer(x))


@pytest.mark.parametrize("keywords", [{}, {"lengths": [2, 1]}])
def test_until_the_host_sees_a_failed_barrier_all_results_are_nan(broken, keywords):
    layer, machine = broken(NEVER_ARRIVES), TritonInterpreter(shared_bytes=1024)
    machine.patience, machine.barrier_failed = 20, lambda: False  # as when the host has run ahead of a GPU
    x = torch.randn(2, 2, 4, requires_grad=True)
    with running_on(machine):
        output, state = layer(x, **keywords)
        layer.schedule = "step"
        gradients = torch.autograd.grad(output.sum(), [x, *layer.parameters()])
    assert all(tensor[0].isnan().all() for tensor in (output, state, *gradients))


@pytest.mark.parametrize("edits", [(), (NO_BARRIER,), (NO_RELEASE,), (NO_ACQUIRE,)])
def test_the_fence_check_passes_only_whole_barriers(broken, edits):
    layer = broken(*edits).requires_grad_(False)
    (kernel,) = kernel_resources(layer, torch.randn(2, 1, 4), targets=[90], schedule="persistent")
    assert bool(fence_problems(kernel, barriers=2)) == bool(edits)


@pytest.mark.parametrize("target", [80, 90, "gfx942", *(pytest.param(t, marks=pytest.mark.large) for t in (89, 100))])
def test_persistent_kernels_compile_and_keep_their_fences(target):
    kernels = resources(specs.lstm, "persistent", [target], hidden_size=256)
    assert all(kernel.fits and not kernel.spills for kernel in kernels)
    loops = [kernel for kernel in kernels if kernel.cooperative]
    assert [kernel.name for kernel in loops] == ["forward_persistent", "backward_persistent"]
    if target != "gfx942":
        assert [fence_problems(kernel, barriers=1) for kernel in loops] == [[], []]


@pytest.mark.parametrize("target", [90, pytest.param(80, marks=pytest.mark.large)])
@pytest.mark.parametrize("name", ["ln_lstm", "tree_lstm"])
def test_step_kernels_compile_without_spills(name, target):
    kernels = resources(getattr(specs, name), "step", [target], torch.float32, hidden_size=300)
    assert {kernel.target for kernel in kernels} == {f"sm_{target}"}
    assert [kernel for kernel in kernels if kernel.spills or not kernel.fits] == []


def test_new_steps_batch_and_lengths_compile_nothing():
    layer = specs.gru(8, 32, dtype=torch.float16).requires_grad_(False)
    calls = [((1, 1), None), ((16, 48), None), ((5, 3), [5, 0, 2])]
    for schedule in ("step", "persistent"):
        binaries = [
            kernel.binary.hash
            for shape, lengths in calls
            for kernel in kernel_resources(
                layer, torch.zeros(*shape, 8).half(), targets=[80], schedule=schedule, lengths=lengths
            )
        ]
        assert len(binaries) == len(calls)
        assert len(set(binaries)) == 1


def headline(name, width, precision, **settings):
    quick = [("ln_lstm", 768, "bfloat16"), ("lstm", 512, "float32"), ("tree_lstm", 300, "bfloat16")]
    marks = () if (name, width, precision) in quick and not settings else pytest.mark.large
    return pytest.param(name, width, precision, settings, marks=marks, id=f"{name}-{width}-{precision}-{len(settings)}")


PRECISIONS = ("bfloat16", "float32", "tf32")


@pytest.mark.parametrize(
    ("name", "width", "precision", "settings"),
    [
        *(headline(n, width, p) for n in ("ln_lstm", "lstm") for width in (128, 512, 768) for p in PRECISIONS),
        *(headline("ln_lstm", width, p, bidirectional=True) for width in (320, 512) for p in PRECISIONS),
        *(headline("tree_lstm", 300, p) for p in PRECISIONS),
    ],
)
def test_headline_shapes_run_on_tensor_cores_from_resident_weights(request, name, width, precision, settings):
    if precision == "tf32":
        request.getfixturevalue("tf32")
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    kernels = resources(getattr(specs, name), "persistent", [90], dtype, hidden_size=width, **settings)
    assert [kernel for kernel in kernels if kernel.spills or not kernel.fits] == []
    loops = [kernel for kernel in kernels if "persistent" in kernel.name]
    assert [kernel.constants["RESIDENT"] for kernel in loops] == [True, True]
    for kernel in loops:
        assert any(re.match("HG?MMA", one.opcode) for one in instructions(kernel.binary))
        assert not kernel.cooperative or fence_problems(kernel) == []
    if (name, width) == ("ln_lstm", 768):
        trips = [memory_trips(kernel) for kernel in loops]  # a count for the product and one for the rows
        assert all(len(counts) == 2 and min(counts) >= 1 and max(counts) <= 3 for counts in trips), trips
        # An operand that reached shared memory number by number would be transposed on the way, in one bank.
        assert not any(one.opcode == "STS.U16" for kernel in loops for one in instructions(kernel.binary))


@pytest.mark.parametrize(
    "name", ["gated_delta", *(pytest.param(n, marks=pytest.mark.large) for n in ("mlstm", "rwkv7"))]
)
def test_a_head_of_64_stays_in_registers_with_no_barrier(name):
    kernels = resources(getattr(specs, name), "persistent", [90], torch.float32, hidden_size=256, heads=4)
    assert [kernel for kernel in kernels if kernel.spills or not kernel.fits] == []
    loops = [kernel for kernel in kernels if "persistent" in kernel.name]
    assert [(kernel.constants["PIPELINED"], kernel.cooperative) for kernel in loops] == [(True, False)] * 2


def test_trips_are_counted_by_what_waits_for_what():
    def code(*lines):
        return [Instruction(0, *line.split(" ", 1)) for line in lines]

    together = code("LDG.E.128 R4, [R2.64]", "LDG.E R8, [R2.64+0x10]", "FADD R9, R7, R8", "STG.E [R2.64], R9")
    in_turn = code("LDG.E R4, [R2.64]", "STG.E [R2.64], R4", "LDG.E.64 R6, [R2.64]", "LDG.E R4, [R6.64]", "MOV R1, R4")
    to_shared = code("LDGSTS.E.128 [R3], [R4.64]", "LDGSTS.E.128 [R3+0x800], [R6.64]", "DEPBAR.LE SB0, 0x0")
    assert (_serial_trips(together), _serial_trips(in_turn), _serial_trips(to_shared)) == (1, 3, 1)


@pytest.mark.large
@pytest.mark.parametrize("schedule", ["step", "persistent"])
def test_computed_indices_and_stencils_compile(schedule):
    assert all(kernel.fits for kernel in resources(every_index, schedule, [90], input_size=64, hidden_size=64))


@pytest.mark.large
@pytest.mark.parametrize("name", specs.__all__)
@pytest.mark.parametrize("target", TARGETS)
def test_every_spec_compiles_for_every_target(name, target):
    spec, width = getattr(specs, name), WIDEST.get(name, 256 if name in ("mlstm", "gated_delta", "rwkv7") else 512)
    kernels = resources(spec, "persistent", [target], hidden_size=width)
    if target in (80, 90):
        kernels += resources(spec, "step", [target], hidden_size=width)
    assert all(kernel.fits for kernel in kernels)
    if target == 90:
        assert [kernel for kernel in kernels if kernel.spills] == []
    if target != "gfx942":
        assert [problem for kernel in kernels if kernel.cooperative for problem in fence_problems(kernel)] == []

"""What can be shown about the kernels without a GPU, and that the checks notice when a kernel is broken."""

import zlib

import pytest
import torch

pytest.importorskip("triton")

from test_triton import assert_passed, normalised_leak

import cellgen.backends.triton
from cellgen import BackendError, H, Input, State, cell, layer_norm, linear, specs, tanh
from cellgen.proofs import Deadlock, OutOfBounds, Race, checking, fence_problems, kernel_resources
from cellgen.runtime.triton_interpreter import Interpreter
from cellgen.runtime.triton_machine import running_on
from cellgen.verify import Call, compare, compare_layer, example_inputs, example_layer

TARGETS = (80, 89, 90, 100, "gfx942")


def persistent_launches(checker):
    return [(programs, values.get("RESIDENT")) for name, programs, values in checker.launches if "persistent" in name]


def resources(spec, schedule, targets, dtype=torch.bfloat16, batch=3, **settings):
    layer = example_layer(spec, dtype=dtype, **settings)
    call = example_inputs(layer, steps=2, batch=batch)
    return kernel_resources(layer, *call.args, targets=targets, schedule=schedule, **call.kwargs)


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("name", specs.__all__)
def test_every_spec_is_right_and_free_of_races_in_one_launch(name):
    width = 68 if name == "ctrnn" else 36  # too wide for one program
    with checking(processors=4, shared_bytes=32 * 1024) as checker:
        assert_passed(compare(getattr(specs, name), "triton", torch.float64, "persistent", steps=2, hidden_size=width))
    launches = persistent_launches(checker)
    assert len(launches) == 2
    assert launches[0][0] > 1


@pytest.mark.parametrize(
    ("spec", "width", "shared_bytes", "expected"),
    [
        (specs.gru, 12, 64 * 1024, (4, True)),  # split by rows: two tiles of rows in each direction
        (specs.gru, 40, 64 * 1024, (12, True)),  # split by columns: three programs for each of those
        (specs.gru, 100, 1024, (12, False)),  # streamed: one team of six in each direction, for seven tiles
        (specs.indrnn, 130, 1024, (68, False)),  # a thread per column
        (normalised_leak, 20, 1024, (34, False)),  # a program per row
    ],
)
def test_each_form_in_both_directions_with_a_mask(spec, width, shared_bytes, expected):
    settings = {"hidden_size": width, "bidirectional": True}
    layer = example_layer(spec, backend="triton", dtype=torch.float64, schedule="persistent", **settings)
    call = Call(example_inputs(layer, steps=2, batch=17).args, {"mask": torch.rand(2, 17) < 0.7})
    with checking(processors=12, shared_bytes=shared_bytes, seed=width) as checker:
        assert_passed(compare_layer(spec, layer, call))
    assert persistent_launches(checker)[0] == expected


@pytest.mark.parametrize("name", ["lstm", "tree_lstm"])
def test_step_kernels_are_free_of_races(name):
    with checking() as checker:
        assert_passed(compare(getattr(specs, name), "triton", torch.float64, "step", steps=2, hidden_size=20))
    assert max(programs for _, programs, _ in checker.launches) > 1


@pytest.fixture
def broken(monkeypatch):
    """Call it with edits to the generated source, to get a two-barrier layer built from the result."""

    def build(*edits):
        def render(*arguments):
            files = original(*arguments)
            for old, new, *count in edits:
                assert any(old in text for text in files.values()), old
                files = {name: text.replace(old, new, *count) for name, text in files.items()}
            return files

        def two_barriers(x: Input, h: State):
            # The name keeps this package apart from every other in the cache.
            return tanh(layer_norm(linear(h, H, "hh")) + linear(x, H, f"edit{zlib.crc32(repr(edits).encode())}"))

        original = cellgen.backends.triton.render
        monkeypatch.setattr(cellgen.backends.triton, "render", render)
        return cell(two_barriers)(4, 160, backend="triton", schedule="persistent")

    return build


NO_BARRIER = ("goal = lib.grid_barrier(counters, goal, patience, False)", "tl.debug_barrier()", 1)
NO_RELEASE = ('sem="release"', 'sem="relaxed"')
NO_ACQUIRE = ('0, sem="acquire"', '0, sem="relaxed"')
NEVER_ARRIVES = ("goal += tl.num_programs(0)\n", "goal += tl.num_programs(0) + 1\n")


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


def test_a_barrier_that_never_opens_raises_instead_of_hanging(broken):
    layer, machine = broken(NEVER_ARRIVES), Interpreter(shared_bytes=1024)
    machine.patience = 20
    with running_on(machine), pytest.raises(BackendError, match="gave up waiting at a grid barrier"):
        layer(torch.randn(3, 1, 4))


@pytest.mark.parametrize("edits", [(), (NO_BARRIER,), (NO_RELEASE,), (NO_ACQUIRE,)])
def test_the_fence_check_passes_only_whole_barriers(broken, edits):
    layer = broken(*edits).requires_grad_(False)
    (kernel,) = kernel_resources(layer, torch.randn(2, 1, 4), targets=[90], schedule="persistent")
    assert bool(fence_problems(kernel, barriers=2)) == bool(edits)


@pytest.mark.parametrize("target", TARGETS)
def test_persistent_kernels_compile_and_keep_their_fences(target):
    kernels = resources(specs.lstm, "persistent", [target], hidden_size=256)
    assert all(kernel.fits and not kernel.spills for kernel in kernels)
    loops = [kernel for kernel in kernels if kernel.cooperative]
    assert [kernel.name for kernel in loops] == ["forward_persistent", "backward_persistent"]
    if target != "gfx942":
        assert [fence_problems(kernel, barriers=1) for kernel in loops] == [[], []]


@pytest.mark.parametrize("name", ["ln_lstm", "tree_lstm"])
def test_step_kernels_compile_without_spills(name):
    kernels = resources(getattr(specs, name), "step", [80, 90], torch.float32, hidden_size=300)
    assert {kernel.target for kernel in kernels} == {"sm_80", "sm_90"}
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


def headline(name, width, dtype, quick=False, **settings):
    marks = () if quick else pytest.mark.large
    return pytest.param(name, width, dtype, settings, marks=marks, id=f"{name}-{width}-{dtype}-{len(settings)}")


@pytest.mark.parametrize(
    ("name", "width", "dtype", "settings"),
    [
        *(
            headline(name, width, dtype, quick=(name, width) == ("ln_lstm", 768))
            for name in ("ln_lstm", "lstm")
            for width in (128, 512, 768)
            for dtype in (torch.bfloat16, torch.float32)
        ),
        *(headline("ln_lstm", w, d, bidirectional=True) for w in (320, 512) for d in (torch.bfloat16, torch.float32)),
        headline("tree_lstm", 300, torch.bfloat16, quick=True),
        headline("tree_lstm", 300, torch.float32),
    ],
)
def test_headline_shapes_keep_their_weights_on_chip_without_spills(name, width, dtype, settings, tf32):
    kernels = resources(getattr(specs, name), "persistent", [90], dtype, hidden_size=width, **settings)
    assert [kernel for kernel in kernels if kernel.spills or not kernel.fits] == []
    loops = [kernel for kernel in kernels if "persistent" in kernel.name]
    assert [kernel.constants["RESIDENT"] for kernel in loops] == [True, True]


@pytest.mark.large
@pytest.mark.parametrize("name", specs.__all__)
@pytest.mark.parametrize("target", TARGETS)
def test_every_spec_compiles_for_every_target(name, target):
    spec = getattr(specs, name)
    kernels = resources(spec, "persistent", [target], hidden_size=512)
    if target in (80, 90):
        kernels += resources(spec, "step", [target], hidden_size=512)
    assert all(kernel.fits for kernel in kernels)
    if target == 90:
        assert [kernel for kernel in kernels if kernel.spills] == []
    if target != "gfx942":
        assert [problem for kernel in kernels if kernel.cooperative for problem in fence_problems(kernel)] == []

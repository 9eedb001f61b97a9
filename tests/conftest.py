"""Fixtures for all tests: a private cache, quick C builds, the back ends, and fresh processes."""

import gc
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch

from cellgen.runtime.c import build as c_build
from cellgen.runtime.signature import SIZED_CELLS

HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has none
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="needs TorchScript")
HAS_ONNX = all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime"))
needs_onnx = pytest.mark.skipif(not HAS_ONNX, reason="needs onnx, onnxscript and onnxruntime")
# For the tests that run every spec: settings under which it is quick, and fits their widths.
SMALL = {"rssm": {"variables": 3, "classes": 4, "blocks": 2}, "rwkv7": {"rank": 3}, "ltc": {"unfolds": 2}}
SMALL["location_attention"] = {"attention_size": 5, "filters": 2, "kernel_size": 3}
SMALL["mamba"] = SMALL["mamba2"] = {"state_size": 3}
WIDEST = {"kalman": 4, "ltc": 64}  # each row of these works on hidden_size squared values

_quick = []  # not empty while unoptimised kernels may be loaded


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="write tests/golden from the compiler as it is")


def pytest_configure(config):
    gc.set_threshold(50_000)  # compilers make many objects and little garbage
    if HAS_TRITON and not torch.cuda.is_available():
        import quick_triton

        quick_triton.install()
    if hasattr(config, "workerinput"):  # an xdist worker inherits the environment, and so the cache
        return
    os.environ.pop("CELLGEN_BACKEND", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each fresh process would compile all of cellgen again
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a worker's spinning threads would take the other's core
    search = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    folder = os.environ.get("CELLGEN_TEST_CACHE")  # set it to keep the cache warm between runs
    if not folder:
        folder = tempfile.mkdtemp(prefix="cellgen-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["CELLGEN_CACHE_DIR"] = folder


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would list all of the frozen heap as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        for item in items:
            item.add_marker(pytest.mark.filterwarnings("error:cellgen dropped"))


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    gc.freeze()  # or each collection would walk all that earlier files have imported and compiled


@pytest.fixture(autouse=True)
def _quick_builds(request, monkeypatch):
    """A cell's C is built with -O0, in a sixth of the time, unless the test is marked `optimised` or `large`.

    The driver is always optimised, since it is built only once.
    """
    if not any(map(request.node.get_closest_marker, ("optimised", "large"))):
        load = c_build._load_kernels

        def load_quickly(source, compiler, flags):
            _quick.append(True)
            return load(source, compiler, [*flags, "-O0"])

        monkeypatch.setattr(c_build, "_load_kernels", load_quickly)
    elif _quick:  # layers of equal sizes share their kernels
        _quick.clear()
        for base in list(SIZED_CELLS.values()):
            for cell in (base, *base._at_capacities.values()):
                cell.backends.pop("cpu", None)
                cell.choices.clear()
                cell.plans = ()


def pytest_runtest_teardown(item):
    """After some CUDA errors every later call fails too. An xdist worker then ends, and a fresh one takes its tests."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            if hasattr(item.config, "workerinput"):
                print(f"{item.nodeid} left the GPU unusable: {error}", file=sys.__stderr__, flush=True)
                os._exit(1)
            pytest.exit(f"{item.nodeid} left the GPU unusable: {error}", 1)


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    return request.param


@pytest.fixture
def device(backend):
    """Where a test of `backend` puts its tensors. Without a GPU, Triton's kernels run in its interpreter."""
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture
def threads():
    """Call it to set torch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def run_python(tmp_path):
    """Call it with a script, and environment variables by keyword, to get what a fresh process prints."""

    def run(source, timeout=240, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source), encoding="utf-8")
        search = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        usual = {"PYTHONPATH": search, "CELLGEN_CFLAGS": os.environ.get("CELLGEN_CFLAGS", "") + " -O0"}
        done = subprocess.run(
            [sys.executable, script],
            cwd=tmp_path,
            env=os.environ | usual | {name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run

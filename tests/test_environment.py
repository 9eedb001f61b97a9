"""Machines that lack Triton or a C compiler, and what each part of cellgen may import."""

import ast
import graphlib
import importlib.util
import pkgutil
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

import cellgen
from cellgen import BackendError, CellError, Input, State, cell, specs
from cellgen.runtime.calls.backends import choose
from cellgen.runtime.internals import RUNTIME, private_imports
from cellgen.runtime.uploads import to_device

PACKAGE = Path(cellgen.__file__).parent

# Each part may import itself and these.
BELOW = {"errors", "ir", "runtime", "frontend"}
ALLOWED = {
    "errors": {"runtime"},  # which holds `CellError`, as an emitted package raises it too
    "runtime": set(),
    "ir": set(),
    "frontend": {"errors", "ir"},
    "passes": {"errors", "ir"},
    "backends": {"errors", "ir", "passes"},
    "compiler": {"ir", "passes", "backends"},
    "packages": {"errors", "ir", "runtime", "passes", "compiler"},  # on a warm cache, parts need no compiler
    "decorator": BELOW | {"packages"},
    "importer": BELOW | {"packages", "decorator", "specs"},
}


def imports_of(path, package):
    """Late ones too, but not those that only a type checker makes."""
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_point_one_way(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert paths
    for path in paths:
        names = imports_of(path, ".".join(path.relative_to(PACKAGE.parent).parent.parts))
        assert {name.split(".")[1] for name in names if name.startswith("cellgen.")} <= {part, *ALLOWED[part]}, path


def test_no_modules_import_each_other_early_or_late():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): (path, name.rpartition(".")[0]) for name, path in paths.items()}
    graph = {
        name: {full if full in modules else full.rpartition(".")[0] for full in imports_of(*where)} - {name}
        for name, where in modules.items()
    }
    assert "cellgen.compiler" in graphlib.TopologicalSorter(graph).static_order()


def test_the_compiler_and_the_kernels_runtimes_know_of_no_tree():
    """They go by axes, and by how buffers are addressed."""
    for folder in ("ir", "passes", "backends", "runtime"):
        for path in (PACKAGE / folder).rglob("*.py"):
            names = {getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(ast.parse(path.read_bytes()))}
            assert "tree" not in names or path.name == "forest.py", path


def test_the_runtime_can_be_copied_into_a_package():
    allowed = {"copy_of", "torch", "numpy", "triton", "cloudpickle", *sys.stdlib_module_names}
    for path in (PACKAGE / "runtime").rglob("*.py"):
        package = ".".join(("copy_of", *path.relative_to(PACKAGE).parent.parts))
        assert {name.split(".")[0] for name in imports_of(path, package)} <= allowed, path


def test_specs_use_only_the_public_interface():
    for path in Path(specs.__file__).parent.glob("[!_]*.py"):
        names = {name for name in imports_of(path, "cellgen.specs") if name.startswith("cellgen")}
        assert names <= {f"cellgen.{name}" for name in cellgen.__all__}, path


def test_without_triton_the_rest_works_and_a_warm_call_imports_no_compiler(run_python):
    train = """
import sys
{first}
import torch, cellgen
from cellgen.specs import ln_lstm, tree_lstm
ln_lstm(5, 5)(torch.ones(3, 2, 5), lengths=[3, 1])[0].sum().backward()
tree_lstm(5, 5)(torch.ones(2, 5), cellgen.Forest.from_parents([[1, -1]]))[0].sum().backward()
"""
    without_triton = """
for backend in ("cpu", "torch", "triton"):
    try:
        print(ln_lstm(5, 5, backend=backend)(torch.ones(3, 5))[0].shape[0])
    except cellgen.BackendError as error:
        print(error)
import cellgen.compiler
print("triton_kernels.py" in cellgen.compiler.generate(ln_lstm._trace({})[0]))
"""
    lines = run_python(train.format(first="sys.modules['triton'] = None") + without_triton).splitlines()
    assert lines[:2] == ["3", "3"] and "pip install triton" in lines[2] and lines[3] == "True"
    slow = (
        "print(sorted({'sympy', 'jinja2', 'networkx', 'triton', 'typer', 'rich', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert run_python(train.format(first="") + slow).strip() == "[]"


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "no C compiler was found"), ("false", "C compiler .* failed")]
)
def test_without_a_c_compiler_auto_warns_once_and_cpu_raises(monkeypatch, compiler, message):
    @cell
    def doubled(x: Input, h: State):
        return h + 2 * x

    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("cellgen.runtime.calls.backends._warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (len(compiler), len(compiler), len(compiler) + 1):
            assert (doubled(width, width)(torch.ones(3, width))[1] == 6).all()
    (warning,) = caught
    assert "slow torch back end" in str(warning.message) and "Install gcc" in str(warning.message)
    assert warning.filename == __file__
    with pytest.raises(BackendError, match=message):
        doubled(1, 1, backend="cpu")(torch.ones(3, 1))


def test_on_mps_auto_says_that_the_cpu_is_faster(monkeypatch):
    monkeypatch.setattr("cellgen.runtime.calls.backends._warned", set())
    with pytest.warns(RuntimeWarning, match="cannot run on mps tensors. The CPU is faster"):
        assert choose(specs.gru(1, 13)._sized[0].key, "auto", "auto", "mps", torch.float32) == "torch"


def test_only_a_copy_to_cuda_is_left_unfinished():
    class Copied:
        dtype = torch.int64

        def to(self, device, dtype, non_blocking):
            return non_blocking

    kinds = ["cuda", "mps", "cpu", "xpu"]
    assert [kind for kind in kinds if to_device(Copied(), torch.device(kind))] == ["cuda"]
    sources = (PACKAGE / "runtime").rglob("*.py")
    deciding = {path.name for path in sources if re.search(r"non_blocking=", path.read_text(encoding="utf-8"))}
    assert deciding == {"uploads.py", "batching.py"}  # the latter asks `Forest.to`, which asks the former


def test_the_private_names_of_torch_stand_in_two_files():
    of_objects = {*vars(torch.nn.RNN(1, 1)), "_schema", "_overloadname", "_version", "_base", "_dynamo_marked_constant"}
    private = "|".join(name for name in of_objects if name.startswith("_"))
    pattern = re.compile(rf"\btorch(\.\w+)*\._(?!_)|from torch\S* import _|(?<!self)\.({private})\b")
    found = {path for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text(encoding="utf-8"))}
    assert found == {PACKAGE / "runtime" / "internals.py", PACKAGE / "importer" / "internals.py"}
    unlisted = re.findall(r"\btorch\.(_[a-zA-Z]\w*(?:\.\w+)?)", (PACKAGE / "runtime" / "internals.py").read_text())
    assert not RUNTIME.problem() and unlisted == ["_higher_order_ops.scan", "_C"]  # the optional ones


@pytest.mark.parametrize(
    "name",
    ["_assert_async", "_C._is_tracing", "_C._is_fwd_grad_enabled", "_C._autograd._top_saved_tensors_default_hooks"],
)
def test_without_a_private_name_scan_runs_its_plain_loop(name, monkeypatch):
    scan, from_module, calls = cellgen.scan, cellgen.from_module, []
    owner, _, last = f"torch.{name}".rpartition(".")
    module, x = torch.nn.RNNCell(1, 1), torch.ones(3, 2, 1)
    monkeypatch.delattr(pkgutil.resolve_name(owner), last)
    words = rf"cellgen [\d.]+ needs torch.*{last}, which torch {re.escape(torch.__version__)} does not have"
    with pytest.warns(RuntimeWarning, match="plain loop, because " + words):
        assert scan(lambda h, x: (h + x, calls.append(1)), x[0], x, lengths=[3, 1])[0].tolist() == [[4], [2]]
    assert len(calls) == 3
    with pytest.raises(CellError, match=words):
        from_module(module, x[0], x[0])
    if name in RUNTIME.names:
        with pytest.raises(BackendError, match=words):
            specs.gru(1, 1)


def test_an_import_of_a_private_name_that_is_gone():
    with pytest.raises(BackendError, match=r"needs a part of torch.utils, which torch"), private_imports():
        from torch.utils import _gone  # noqa: F401


INTERRUPTED = """
import signal, sys, torch, cellgen

class Interrupt:
    def __init__(self, module, how):
        self.module, self.how = module, how

    def find_spec(self, name, path, target=None):
        if name == self.module:
            sys.meta_path.remove(self)
            self.how(signal.SIGINT)

def run_out(_):
    raise MemoryError

def call():
    return cellgen.scan(lambda h, x: (h.tanh() + x, h), torch.zeros(1, 1), torch.ones(1, 1, 1), backend="torch")[0]

for module, how in [
    ("cellgen.importer.lowering.lowerer", signal.raise_signal),
    ("sympy.polys.polytools", run_out),
    ("sympy.solvers", signal.raise_signal),
]:
    sys.meta_path.insert(0, Interrupt(module, how))
    try:
        call()
    except (KeyboardInterrupt, MemoryError) as error:
        print(type(error).__name__, module in sys.modules)
print(call().item(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


def test_an_interrupt_during_the_first_calls_imports_leaves_the_next_call_working(run_python, tmp_path):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + INTERRUPTED
    assert run_python(script, CELLGEN_CACHE_DIR=tmp_path / "cold").splitlines() == [
        "KeyboardInterrupt True",
        "MemoryError False",
        "KeyboardInterrupt True",
        "1.0 True",
    ]

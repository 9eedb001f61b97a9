"""What users' code and files rely on: public names, signatures, and what release 0.1.0 saved.

The files in tests/saved were written once, by `save` and `save_every_operation` below, and must never be written
again. A release that changes a format adds files of its own. `python -m zipfile -l FILE` lists what one holds.
"""

import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch
from every_operation import every_index, every_node, every_step
from plain import assert_close, busy, randomised

import cellgen
from cellgen import Forest
from cellgen.ir import stored
from cellgen.specs import binary_tree_lstm, ln_lstm, tree_lstm, zoneout_lstm

SAVED = Path(__file__).parents[1] / "saved"
EVERY = (every_step, every_node, every_index)

POINTWISE = "sigmoid tanh relu silu logsigmoid hardsigmoid exp expm1 log log1p sqrt rsqrt sin cos atan erf detach"
POINTWISE += " floor ceil trunc frac sign"
SETTINGS = "backend='auto', schedule='auto'"
SIGNATURES = {
    **dict.fromkeys(f"{POINTWISE} sum_children mean_children max_children softmax_children".split(), "v"),
    "leaky_relu": "v, negative_slope=0.01",
    "elu": "v, alpha=1.0",
    "gelu": "v, approximate='none'",
    "softplus": "v, beta=1.0, threshold=20.0",
    "hardtanh": "v, min_val=-1.0, max_val=1.0",
    "fmod": "a, b",
    "gather": "v, dim, index",
    **dict.fromkeys(("scatter", "scatter_add"), "v, dim, index, source"),
    "maximum": "a, b",
    "minimum": "a, b",
    "clamp": "v, min=None, max=None",
    "where": "cond, a, b",
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "unbind"), "v, dim=-1"),
    **dict.fromkeys(("concat", "stack"), "values, dim=-1"),
    **dict.fromkeys(("view", "reshape", "expand"), "v, *shape"),
    "flatten": "v, start_dim=None, end_dim=-1",
    "unflatten": "v, dim, sizes",
    "squeeze": "v, dim=None",
    "unsqueeze": "v, dim",
    "transpose": "v, dim0, dim1",
    "repeat_interleave": "v, repeats, dim=None",
    "roll": "v, shifts, dims=None",
    "flip": "v, dims=None",
    "outer": "a, b",
    "einsum": "equation, *operands",
    "logsumexp": "v, dim=None, keepdim=False",
    "normalize": "v, p=2.0, dim=-1, eps=1e-12",
    "solve": "A, b",
    "inverse": "A",
    "cholesky": "A, *, upper=False",
    **dict.fromkeys(("normal", "uniform"), "shape"),
    "categorical": "logits",
    "argmax": "v, dim=-1, keepdim=False",
    "one_hot": "index, width",
    "embedding": "index, rows, width, name, *, init=None",
    "conv1d": "v, channels, kernel_size, name, *, bias=True",
    "conv2d": "v, channels, kernel_size, name, *, bias=True, groups=1, dilation=1",
    "Length": "name",
    "layer_norm": "v, name=None, *, eps=1e-05, bias=True",
    "rms_norm": "v, name=None, *, eps=1e-06",
    "child": "v, k",
    "num_children": "",
    "dropout": "v, p=0.5, per='step'",
    "zoneout": "new, old, p",
    "custom_grad": "value, wrt, grad",
    "emit": "v, name",
    "linear": "v, width, name, *, bias=True, groups=1, init=None, bias_init=None",
    "param": "name, shape, init=None",
    "buffer": "name, shape, init=0",
    "eye": "width",
    "cell": "function",
    "Dim": "name, default=None",
    "Init": "value",
    "from_module": "module, x, state, *, call=None, inputs=None, static=None, bidirectional=False, batch_first=False, "
    f"dropout=0.0, {SETTINGS}, chunked=None",
    "scan": "step, init, xs, *, static=None, dim=0, length=None, reverse=False, lengths=None, mask=None, reset=None, "
    + f"{SETTINGS}, chunked=None",
    "fuse": f"target=Ellipsis, *, {SETTINGS}, chunked=None",
    "from_rnn": f"rnn, {SETTINGS}",
    "from_tree_module": f"module, x, children, *, call=None, leaves='zeros', {SETTINGS}",
    "explain": "layer, *, kernels=False",
    "check": "layer, args=None, kwargs=None, *, backends=None, targets=None",
    "bench": "layer, *, steps=100, batch=16, seconds=2.0",
}
OTHER_NAMES = "BackendError Cell CellError Children D Edge Forest H Index Input State Static Value abs round"


def spelled(function):
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def test_public_names_and_signatures():
    assert sorted(cellgen.__all__) == sorted([*SIGNATURES, *OTHER_NAMES.split()])
    assert all(hasattr(cellgen, name) for name in cellgen.__all__)
    assert {name: spelled(getattr(cellgen, name)) for name in SIGNATURES} == SIGNATURES


def test_signatures_of_layers_and_forests():
    rnn, tree = ln_lstm(1, 1), tree_lstm(1, 1)
    flags = "mask=None, reset=None, reset_state=None"
    assert spelled(ln_lstm) == "input_size=None, hidden_size=None, num_layers=1, **keywords"
    assert spelled(rnn.forward) == f"x, hx=None, *, lengths=None, {flags}, reverse=False, collect=(), **inputs"
    assert spelled(rnn.step) == f"x_t, state=None, *, {flags}, **inputs"
    assert spelled(tree.forward) == "x, forest, *, collect=(), **inputs"
    assert spelled(Forest.from_parents) == spelled(Forest.from_heads) == "trees, order=None"
    assert spelled(Forest.from_edges) == "*, child, parent, num_nodes"
    assert spelled(Forest.from_nested).startswith("trees, children=") and spelled(Forest.batch) == "forests"
    defaults = {"batch_first": False, "dropout": 0, "bidirectional": False, "backend": "auto", "schedule": "auto"}
    assert {name: getattr(rnn, name) for name in defaults} == defaults
    assert rnn.flatten_parameters() is None


def test_importing_cellgen_installs_no_import_hook(run_python):
    script = """
        import sys, torch
        before = list(sys.meta_path), list(sys.path_hooks)
        import cellgen
        cellgen.scan, cellgen.from_module, cellgen.from_tree_module
        print([hook for hook in (*sys.meta_path, *sys.path_hooks) if hook not in before[0] + before[1]])
    """
    assert run_python(script).strip() == "[]"


def save(release):
    torch.manual_seed(0)
    x, forest = torch.randn(3, 2, 5, dtype=torch.float64), Forest.from_parents([[2, 2, -1]])
    rnn = randomised(ln_lstm(5, 5, 2, bidirectional=True).double()).requires_grad_(False)
    torch.save({"state_dict": rnn.state_dict(), "x": x, "results": rnn(x)}, SAVED / f"state_dict-{release}.pt")
    calls = [
        (busy(5, 5, batch_first=True), (x,), {"dt": x[..., 0], "site": x[:, 0, :2], "collect": ("logit",)}),
        (zoneout_lstm(5, 5, zoneout_h=0.25).eval(), (x,), {}),
        (binary_tree_lstm(5, 5), (x[:, 0], forest), {}),
    ]
    layers = [randomised(layer.double()).requires_grad_(False) for layer, *_ in calls]
    saved = [(layer, args, keywords, layer(*args, **keywords)) for layer, (_, args, keywords) in zip(layers, calls)]
    torch.save(saved, SAVED / f"layers-{release}.pt")


def save_every_operation(version):
    torch.manual_seed(0)
    x, forest = torch.randn(4, 2, 4, dtype=torch.float64), Forest.from_parents([[3, 3, 3, -1]])
    calls = [
        (every_step, (x,), {"site": x[0, :, :2], "collect": ("mixed",)}),
        (every_node, (x[:, 0], forest), {"label": x[:3, 1, 0]}),
        (every_index, (x,), {}),
    ]
    saved = []
    for spec, args, keywords in calls:
        layer = randomised(spec(4, 6).double())
        saved.append((layer, args, keywords, trained_once(layer, args, keywords)))
    torch.save(saved, SAVED / f"operations-format{version}.pt")


def trained_once(layer, args, keywords):
    """In eval mode, as torch does not promise the same random keys in every release."""
    results = layer.eval()(*args, **keywords)
    return [results[0].detach(), *torch.autograd.grad(results[0].square().sum(), list(layer.parameters()))]


@pytest.mark.parametrize("version", range(1, stored.FORMAT + 1))
def test_every_operation_of_every_format_loads(version, backend):
    saved = torch.load(SAVED / f"operations-format{version}.pt", weights_only=False)
    for (layer, args, keywords, results), spec in zip(saved, EVERY[: 2 + (version > 2)], strict=True):
        layer = pickle.loads(pickle.dumps(layer))
        layer.backend = backend
        assert_close(trained_once(layer, args, keywords), results)
        fresh = spec(4, 6, dtype=torch.float64)
        fresh.load_state_dict(layer.state_dict())
        outputs = [torch.manual_seed(1) and one.train()(*args, **keywords) for one in (layer, fresh)]
        assert_close(*outputs)


def test_storing_loses_nothing():
    for spec in EVERY:
        plain = json.loads(json.dumps(stored.store(spec._trace({})[0])))
        assert stored.store(stored.restore(plain)) == plain


def test_a_state_dict_of_the_first_release_loads():
    saved = torch.load(SAVED / "state_dict-0.1.0.pt")
    rnn = ln_lstm(5, 5, 2, bidirectional=True, dtype=torch.float64)
    names = [f"{name}.{kind}" for name in ("ih", "ln_ih", "hh", "ln_hh", "ln_ho") for kind in ("weight", "bias")]
    assert list(rnn.state_dict()) == [f"cells.{index}.{name}" for index in range(4) for name in names]
    rnn.load_state_dict(saved["state_dict"])
    assert_close(rnn(saved["x"]), saved["results"])


def test_pickled_layers_of_the_first_release_load():
    saved = torch.load(SAVED / "layers-0.1.0.pt", weights_only=False)
    assert len(saved) == 3
    for layer, args, keywords, results in saved:
        assert_close(layer(*args, **keywords), results)
        layer.reset_parameters()


def test_a_newer_format_is_refused():
    rnn = ln_lstm(1, 1)
    load, (plain,) = rnn._sized[0].compiled.recipe
    with pytest.raises(ValueError, match="format 99 by a newer cellgen"):
        load(plain | {"format": 99})
    rnn._format = 99
    with pytest.raises(ValueError, match="format 99 by a newer cellgen"):
        pickle.loads(pickle.dumps(rnn))

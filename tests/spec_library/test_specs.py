import pytest
import torch
from conftest import SMALL
from torch import nn

from cellgen import H, Input, State, cell, linear, specs, tanh
from cellgen.tools.oracle import Oracle, compare, compare_layer, example_inputs, example_layer

pytestmark = pytest.mark.optimised

# Nothing is a multiple of a vector's length, and sLSTM's four heads divide the hidden size.
SIZES = {"input_size": 5, "hidden_size": 12}
ONE_OF_EACH_KIND = ("ln_lstm", "lif", "tree_lstm", "gated_delta", "kalman", "bahdanau")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
@pytest.mark.parametrize("name", specs.__all__)
def test_spec_matches_its_own_function(name, dtype, backend, device):
    if backend == "cpu" and dtype == torch.float64 and name not in ONE_OF_EACH_KIND:
        pytest.skip("each is another build of C; -m large runs them")
    interpreted = backend == "triton" and device.type == "cpu"
    if interpreted and (dtype == torch.float64 or name not in ONE_OF_EACH_KIND):
        pytest.skip("test_triton_proofs.py runs every spec in float64")
    steps, batch = (2, 2) if interpreted else (5, 7)
    sizes = SIZES | SMALL.get(name, {})
    result = compare(getattr(specs, name), backend, dtype, device=device, steps=steps, batch=batch, **sizes)
    assert result.worst < {torch.float64: 1e-9, torch.float32: 1e-4}[dtype], result.errors


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in specs.__all__ if name not in ONE_OF_EACH_KIND])
def test_the_other_specs_match_in_float64_in_c(name):
    result = compare(getattr(specs, name), "cpu", torch.float64, steps=5, batch=7, **SIZES | SMALL.get(name, {}))
    assert result.worst < 1e-9, result.errors


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("zoneout_lstm", {"training": False}),
        ("awd_lstm", {"training": False}),
        ("awd_lstm", {"num_layers": 2, "bidirectional": True, "dropout": 0.5, "weight_dropout": 0.2}),
        ("lstmp", {"num_layers": 2, "proj_size": 3}),
        ("mogrifier", {"rounds": 2, "num_layers": 2}),
        ("slstm", {"heads": 1}),
        ("sru", {"project": False}),
        ("gru_d", {"num_layers": 2, "input_size": 6, "hidden_size": 6}),
        ("tree_gru", {"num_layers": 3, "dropout": 0.5}),
    ],
)
def test_options_and_stacks(name, settings):
    result = compare(getattr(specs, name), "torch", torch.float64, **settings)
    assert result.passed, result.errors


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("spec", "builtin", "settings"),
    [(specs.lstm, nn.LSTM, {}), (specs.gru, nn.GRU, {}), (specs.lstmp, nn.LSTM, {"proj_size": 3})],
)
def test_the_oracle_and_the_specs_agree_with_torchs_own_layers(spec, builtin, settings):
    settings = settings | {"num_layers": 2, "bidirectional": True, "dtype": torch.float64}
    ours, theirs = spec(5, 7, **settings), builtin(5, 7, **settings)
    with torch.no_grad():
        for key, value in ours.named_parameters():
            _, index, holder, kind = key.split(".")
            value.copy_(getattr(theirs, f"{kind}_{holder}_l{int(index) // 2}{'_reverse' * (int(index) % 2)}"))
    x, hx = example_inputs(ours).args
    packed = nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    torch.testing.assert_close(Oracle(spec, ours)(packed, hx), theirs(packed, hx), rtol=0, atol=1e-12)


@cell
def elman(x: Input, h: State):
    return tanh(linear(x, H, "ih") + linear(h, H, "hh"))


@pytest.mark.parametrize("factor", [1 + 1e-6, float("nan")])
def test_a_wrong_gradient_is_noticed_and_named(factor):
    layer = example_layer(elman, backend="torch", dtype=torch.float64)
    layer.register_forward_pre_hook(lambda _, args: (spoiled(args[0]), args[1]))

    def spoiled(x):
        alias = x.clone()
        alias.register_hook(lambda gradient: gradient * factor)
        return alias

    result = compare_layer(elman, layer, example_inputs(layer))
    assert not result.passed
    assert [name for name, error in result.errors.items() if error > 1e-9] == ["grad x"]


def test_comparing_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert compare(specs.zoneout_lstm, "torch").passed
    assert torch.equal(before, torch.get_rng_state())

"""Each feature on a GPU, as a user gets it by default: in float32 and under both autocasts, against plain torch."""

import copy
import functools
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from on_gpu import sized, traffic

from cellgen import Forest, H, Input, State, cell, from_module, from_rnn, linear, param, scan, specs
from cellgen.runtime.calls import replay
from cellgen.tools.bench.suite import schedules_of
from cellgen.tools.oracle import example_inputs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN"),
    pytest.mark.filterwarnings("error:.*(slow torch back end|scan)"),
]
STEPS, BATCH, WIDTH = sized((64, 20, 256), (6, 2, 8))
TOLERANCES = {None: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # of each result, by norm
precisions = pytest.mark.parametrize("autocast", TOLERANCES, ids=lambda dtype: str(dtype or torch.float32)[6:])


class Feature(NamedTuple):
    fused: Callable
    plain: Callable
    given: object  # a nest that holds all that gets a gradient


def randn(*shape):
    return torch.randn(*shape, device="cuda", requires_grad=True)


def with_reference(layer):
    """And the same on the torch back end, with the same parameters. The oracle would take minutes at a card's sizes."""
    reference = copy.copy(layer)
    reference.backend, reference.chunked = "torch", False
    return layer, reference


def of_spec(spec, steps, batching=(), **settings):
    layer = spec(**{"input_size": WIDTH, "hidden_size": WIDTH} | settings, device="cuda")
    deep = Forest.from_parents([[-1, *range(steps - 1), 0, 1]] * BATCH)
    (x, second), keywords = example_inputs(layer, steps=steps, batch=BATCH, ragged="ragged" in batching, forest=deep)
    for name, odds in (("mask", 0.8), ("reset", 0.2)):
        keywords |= {name: torch.rand(steps, BATCH, device="cuda") < odds} if name in batching else {}
    runs = (functools.partial(run, x, second, **keywords) for run in with_reference(layer))
    return Feature(*runs, [x, () if second is deep else second, keywords, *layer.parameters()])


def loop(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def stepping(steps):
    layer, xs = specs.gru(WIDTH, WIDTH, device="cuda"), randn(steps, BATCH, WIDTH)

    def fused():
        return loop(lambda state, x: layer.step(x, state)[::-1], None, xs)[::-1]

    return Feature(fused, lambda: with_reference(layer)[1](xs), [xs, *layer.parameters()])


def scanned(steps):
    gru, head = nn.GRUCell(WIDTH, WIDTH, device="cuda"), nn.Linear(WIDTH, 4, device="cuda")
    given = randn(BATCH, WIDTH), randn(steps, BATCH, WIDTH)

    def step(h, x):
        h = gru(x, h).float()
        return h, head(h).log_softmax(1)

    runs = (functools.partial(run, step, *given) for run in (scan, loop))
    return Feature(*runs, [given, *gru.parameters(), *head.parameters()])


def narrow(steps):
    friction = torch.tensor(0.1, device="cuda", requires_grad=True)
    given = (randn(16 * BATCH), randn(16 * BATCH)), randn(steps, 16 * BATCH)

    def swing(state, torque):
        angle, speed = state
        speed = speed + 0.01 * (torque - angle.sin() - friction * speed)
        return (angle + 0.01 * speed, speed), angle

    return Feature(*(functools.partial(run, swing, *given) for run in (scan, loop)), [given, friction])


def scanned_step(step, init, xs, *weights):
    return Feature(*(functools.partial(run, step, init, xs) for run in (scan, loop)), [init, xs, weights])


def ring_buffer(steps):
    places, gain = sized(5000, 40), randn(1)
    lags = torch.randint(1, 5, (BATCH, 1), device="cuda")

    def step(state, x):
        line, at, lag = state
        y = x + gain.tanh() * line.gather(1, (at - lag) % places)
        return (line.scatter(1, at, y), (at + 1) % places, lag), y

    return scanned_step(step, (randn(BATCH, places), places - lags, lags), randn(steps, BATCH, 1), gain)


def viterbi(steps):
    moves = randn(WIDTH // 2, WIDTH // 2)

    def step(best, scores):
        best, previous = (best[:, :, None] + moves).max(1)
        return best + scores, best + previous

    return scanned_step(step, randn(BATCH, len(moves)), randn(steps, BATCH, len(moves)), moves)


def stencil(steps):
    image, kernel = (BATCH, 1, *sized((100, 100), (3, 4))), randn(1, 1, 3, 3)

    def step(u, x):
        with torch.autocast("cuda", enabled=False), torch.backends.cudnn.flags(enabled=False):
            return (u := (0.1 * torch.conv2d(u, kernel, padding=1)).tanh() + x), u

    return scanned_step(step, randn(*image), randn(steps, *image), kernel)


def complex_decay(steps):
    phase, given = randn(WIDTH), (randn(BATCH, WIDTH, 2), randn(steps, BATCH, WIDTH))

    def step(pairs, x):
        h = torch.exp(1j * phase - 0.1) * torch.view_as_complex(pairs) + x
        return torch.view_as_real(h), h.abs()

    return scanned_step(step, *given, phase)


def imported_module(steps):
    module, xs = nn.LSTMCell(WIDTH, WIDTH, device="cuda"), randn(steps, BATCH, WIDTH)
    zeros = torch.zeros(BATCH, WIDTH, device="cuda")
    layer = from_module(module, xs[0], (zeros, zeros))

    def plain():
        return loop(lambda state, x: ((new := module(x, state)), new[0]), None, xs)[1]

    return Feature(lambda: layer(xs)[0], plain, [xs, *module.parameters()])


def imported_rnn(steps):
    rnn, xs = nn.GRU(WIDTH, WIDTH, bidirectional=True, batch_first=True, device="cuda"), randn(BATCH, steps, WIDTH)
    layer = from_rnn(rnn)

    def plain():
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN would use TF32
            return rnn(xs)

    return Feature(lambda: layer(xs), plain, [xs, *rnn.parameters()])


def replayed(steps):
    """Replay needs a state of 1,024 numbers, and 32 steps."""
    sizes = sized({}, {"input_size": 4, "hidden_size": 32, "heads": 1})
    feature = of_spec(specs.gated_delta, max(steps, 32) if steps == STEPS else steps, **sizes)
    assert replay.is_worthwhile(feature.fused.func._sized[0])
    return feature


FEATURES = {
    "lstm with lengths": lambda steps: of_spec(specs.lstm, steps, ["ragged"], bidirectional=True),
    "ln_lstm with a mask and resets": lambda steps: of_spec(specs.ln_lstm, min(steps, 24), ["mask", "reset"]),
    "tree_lstm": lambda steps: of_spec(specs.tree_lstm, steps),
    "attention with lengths": lambda steps: of_spec(specs.luong, min(steps, sized(30, 3)), ["ragged"]),
    "draws": lambda steps: of_spec(specs.zoneout_lstm, steps),
    "axes and replay": replayed,
    "chunks": lambda steps: of_spec(specs.gated_delta, steps, ["mask", "reset"], heads=sized(4, 1), chunked=True),
    "time as rows": lambda steps: of_spec(specs.min_gru, steps, ["mask"], chunked=True),
    "step": stepping,
    "scan": scanned,
    "narrow": narrow,
    "ring buffer": ring_buffer,
    "viterbi": viterbi,
    "stencil": stencil,
    "complex": complex_decay,
    "from_module": imported_module,
    "from_rnn": imported_rnn,
}


def trained(run, given, autocast=None):
    """Results, and the gradients of a loss that weighs each of their numbers differently."""
    torch.manual_seed(1)
    with torch.autocast("cuda", autocast, enabled=bool(autocast)):
        results = [result.float() for result in tree_leaves(run()) if result.is_floating_point()]
    weights = [torch.arange(result.numel(), device="cuda").view_as(result).mul(0.7).cos() for result in results]
    leaves = [leaf for leaf in tree_leaves(given) if leaf.requires_grad]
    gradients = torch.autograd.grad(results, leaves, weights, materialize_grads=True)
    return [result.detach() for result in results], gradients


@precisions
@pytest.mark.parametrize("name", FEATURES)
def test_values_and_gradients(name, autocast):
    fused, plain, given = FEATURES[name](STEPS)
    for found, expected in zip(trained(fused, given, autocast), trained(plain, given)):
        largest = max(float(tensor.norm()) for tensor in expected)
        for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            error = float((ours - theirs).norm()) / max(float(theirs.norm()), largest / 100)
            assert ours.shape == theirs.shape and error <= TOLERANCES[autocast], place


@pytest.mark.parametrize("name", FEATURES)
def test_a_warm_call_does_not_wait_for_the_device(name):
    fused, _, given = FEATURES[name](sized(STEPS, 2))
    trained(fused, given)
    with traffic() as found:
        trained(fused, given)
    # The host checks the indices that it is given, and the numbers of chunks.
    assert len(found.waits) == (name in ("chunks", "time as rows")) or name == "ring buffer"
    assert not found.uploads or "lengths" in name


@cell
def leaky(x: Input, h: State):
    return param("decay", H, 0.999) * h + linear(x, H, "ih", bias=False)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
def test_a_slow_decay_survives_autocast(autocast):
    """In 16 bits 0.999 is 1, or 0.99902, and a state of 1000 would not notice a step of 0.01."""
    steps, layer = sized(2000, 40), leaky(1, 1, device="cuda")
    nn.init.ones_(layer.cells[0].ih.weight)
    x, start = torch.full((steps, 1, 1), 2**-7, device="cuda"), torch.full((1, 1, 1), 1000.0, device="cuda")
    with torch.autocast("cuda", autocast):
        last = layer(x, start)[0][-1]
    decay = layer.cells[0].decay.detach().cpu().double().requires_grad_()
    expected = 1000 * decay**steps + 2**-7 * (1 - decay**steps) / (1 - decay)
    (last.sum() + expected.sum()).backward()
    assert last.item() == pytest.approx(expected.item(), rel=2e-5)
    assert layer.cells[0].decay.grad.item() == pytest.approx(decay.grad.item(), rel=1e-4)


def test_the_demos_two_models_train(monkeypatch):
    pytest.importorskip("conllu")
    pytest.importorskip("rich")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    char_model, corpus, training, trees = map(import_module, ("char_model", "corpus", "training", "tree_relations"))
    text, sentences = corpus.read_text(None)[: STEPS * BATCH], corpus.read_sentences(None, BATCH)
    vocabulary, updates = corpus.Vocabulary(text), sized(30, 3)
    window = vocabulary.encode(text).view(BATCH, STEPS).T.cuda()
    characters, relations = (
        char_model.CharModel(len(vocabulary), WIDTH, "auto"),
        trees.Labeller(sentences, WIDTH, "auto"),
    )
    for model, loss_of in (
        (characters, lambda _: characters.loss(window)[0]),
        (relations, lambda _: nn.functional.cross_entropy(*relations(sentences))),
    ):
        losses = training.train("", model.cuda(), loss_of, range(updates), updates)
        assert losses[-1] < losses[0]
    assert schedules_of(characters.rnn) and schedules_of(relations.tree)

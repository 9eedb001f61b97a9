"""What a step does besides returning: attributes, counters and generators. And when `scan` runs its plain loop."""

import copy
import inspect
import itertools
import random
import types

import numpy
import pytest
import torch
from looping import B, H, T, assert_alike, assert_fused, by_hand, numbers, one_warning
from torch import nn

from cellgen import CellError, scan

UNFUSED = {}


def unfused(message):
    """The reason must match `message`, and name the line that ends in `# here`."""

    def register(function):
        UNFUSED[function.__name__] = function, message
        return function

    return register


@unfused("branch")
def branch_on_data(m, h, x):
    return h + x if h.sum() > 0 else x  # here


@unfused("attribute previous.*hidden state")
def hidden_object(m, h, x):
    m.previous = types.SimpleNamespace(h=x if m.previous is None else m.previous.h + h)  # here
    return m.previous.h


@unfused("attribute count.*hidden state")
def counter_in_a_branch(m, h, x):
    m.config.count += 1  # here
    return h + x if m.config.count % 2 else h


@unfused("attribute history")
def history(m, h, x):
    m.history.append(h)  # here
    return h + len(m.history)


@unfused("changes total in place")
def parameter_changed_in_place(m, h, x):
    m.total += 1  # here
    return h + m.total


@unfused("random numbers")
def python_random(m, h, x):
    return h + x if random.random() < 0.9 else x  # here


@unfused("random numbers")
def own_numpy_generator(m, h, x):
    return h + m.generator.normal()  # here


@unfused("iterator")
def iterator(m, h, x):
    return h + next(m.ticks)  # here


@unfused("statistics across the batch")
def batch_norm(m, h, x):
    return m.norm(h + x)  # here


@unfused("'lgamma'")
def unknown_operation_after_a_draw(m, h, x):
    return (h + torch.rand_like(x)).lgamma()  # here


def holder():
    random.seed(0)
    torch.manual_seed(0)
    m = nn.Module()
    m.previous, m.config, m.history, m.total = (
        None,
        types.SimpleNamespace(count=0),
        [],
        nn.Parameter(torch.zeros(()), False),
    )
    m.generator, m.ticks, m.norm = (
        numpy.random.default_rng(0),
        itertools.count(),
        nn.BatchNorm1d(H),
    )
    return m


@pytest.mark.parametrize("name", UNFUSED)
def test_the_plain_loop_runs_as_if_nothing_had_been_tried(name):
    (function, message), init, x = UNFUSED[name], torch.randn(B, H), torch.randn(T, B, H)

    def twice(loop):
        m = holder()
        results = [loop(lambda h, x: (h := function(m, h, x), h), init, x) for _ in range(2)]
        return results, m.norm.state_dict(), torch.rand(1), torch.tensor([random.random(), m.generator.random()])

    with one_warning() as texts:
        assert_alike(twice(scan), twice(by_hand), tolerance=0)
    m = holder()
    with pytest.raises(CellError, match=message) as refusal:
        scan(lambda h, x: (h := function(m, h, x), h), init, x, backend="torch")
    lines, first = inspect.getsourcelines(function)
    line = first + next(index for index, text in enumerate(lines) if text.rstrip().endswith("# here"))
    assert (refusal.value.file, refusal.value.line) == (__file__, line) and f"line {line}" in texts[0]


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("potential", torch.zeros(0))
        self.weight, self.scaled = nn.Parameter(numbers(H)), None

    def forward(self, potential, x):
        self.scaled = self.weight.sigmoid() if self.scaled is None else self.scaled
        self.potential = potential
        self.gate = (self.potential * self.scaled).tanh()
        self.potential = self.gate + x
        return self.potential, None


def test_attributes_get_their_last_values_and_a_cache_is_made_once():
    init, x, neuron = numbers(B, H), numbers(T, B, H), Neuron()
    twin = copy.deepcopy(neuron)
    twin.weight = neuron.weight
    for _ in range(2):
        found, expected = scan(neuron, init, x, backend="torch"), by_hand(twin, init, x)
        sides = [(result, m.gate, m.potential) for result, m in ((found, neuron), (expected, twin))]
        assert_alike(*sides, [init, x, neuron.weight])


def test_a_variable_that_is_only_written():
    last = None

    def step(h, x):
        nonlocal last
        last = h * x
        return h + x, None

    init, x = numbers(B), numbers(T, B)
    scan(step, init, x, backend="torch")
    assert_alike(last, (init + x[:-1].sum(0)) * x[-1], [init, x])


def test_the_first_call_draws_what_a_later_one_does():
    def run():
        torch.manual_seed(3)
        ys = scan(lambda h, x: (h, nn.functional.dropout(x, 0.3)), torch.ones(B), torch.ones(T, B, 9), backend="torch")
        return ys, torch.rand(2)

    assert_alike(run(), run(), tolerance=0)


def test_a_step_that_keeps_being_refused_is_fused_once_it_can_be():
    mode = types.SimpleNamespace(is_unfusable=True)

    def step(h, x):
        return (h + x).lgamma() if mode.is_unfusable else h + x, None

    with one_warning():
        for _ in range(4):
            scan(step, numbers(B, H), numbers(T, B, H))
    mode.is_unfusable = False
    assert_fused(step, numbers(B, H), numbers(T, B, H))

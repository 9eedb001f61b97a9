"""Small programs that give the same under `scan` as under the plain loop, whether or not their step is fused."""

import bisect
import collections
import contextlib
import contextvars
import functools
import itertools
import logging
import math
import queue
import threading
import types
import warnings

import numpy
import pytest
import random_effects
import torch
from looping import by_hand
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from cellgen import scan

PROGRAMS = {}


def program(fused, gives=None):
    """The function takes a loop. `gives` is its result written out, where that is short."""

    def register(function):
        PROGRAMS[function.__name__] = function, fused, gives
        return function

    return register


def ones(steps):
    return torch.ones(steps, 1, dtype=torch.float64)


def zero():
    return torch.zeros(1, dtype=torch.float64)


def half():
    return torch.tensor(0.5, dtype=torch.float64, requires_grad=True)


def total(loop, amount, steps=20):
    """The sum over the steps of `amount()`."""
    return loop(lambda h, x: (h + x * amount(), None), zero(), ones(steps))[0].item()


# Python state in a step


@program(fused=False, gives=[20, 58])
def a_flag_that_makes_a_written_attribute_matter(loop):
    class Remembering(nn.Module):
        def __init__(self, flag):
            super().__init__()
            self.flag, self.prev = flag, zero()

        def forward(self, h, x):
            h = h + x + self.prev if self.flag else h + x
            self.prev = 2 * x
            return h, None

    return [loop(Remembering(flag), zero(), ones(20))[0].item() for flag in (False, True)]


def is_on(clock):
    return next(clock) >= 10


@program(fused=False, gives=(10, 20))
def an_iterator_in_a_helper(loop):
    clock = itertools.count()
    return total(loop, lambda: is_on(clock)), next(clock)


@program(fused=False)
def a_scheduler(loop):
    optimiser = torch.optim.SGD([half()], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 7, 0.5)
    optimiser.step()
    return total(loop, lambda: scheduler.step() or scheduler.get_last_lr()[0]), scheduler.last_epoch


@program(fused=False, gives=[(10, 20)] * 5)
def counters_in_odd_places(loop):
    def count_in(thing):
        thing.count += 1
        return thing.count > 10

    def count_at(table):
        table["count"] += 1
        return table["count"] > 10

    found = []
    for thing in (threading.local(), torch.zeros(1), type("Counting", (), {}), types.ModuleType("counting")):
        thing.count = 0
        found.append((total(loop, functools.partial(count_in, thing)), thing.count))
    table = collections.UserDict(count=0)
    return [*found, (total(loop, functools.partial(count_at, table)), table["count"])]


@program(fused=False, gives=(10, 20))
def a_counter_in_a_large_list(loop):
    counts = [0] * 5000

    def amount():
        counts[4321] += 1
        return counts[4321] > 10

    return total(loop, amount), sum(counts)


@program(fused=True, gives=8)
def a_first_step_told_by_identity(loop):
    init = zero()
    return loop(lambda h, x: (5 * x if h is init else h + x, None), init, ones(4))[0].item()


@program(fused=True, gives=[4, 8, 7, 4, 8])
def branches_on_requires_grad_and_layout(loop):
    k, wide = half(), torch.ones(4, 2, 6)

    def by_input(h, x):
        return h + (2 * x if x.requires_grad else x), None

    def by_state(h, x):
        return h + (4 if h.requires_grad else 2) * k * x, None

    def by_layout(h, x):
        return h + (x if x.is_contiguous() else 2 * x), None

    found = [loop(by_input, zero(), ones(4).requires_grad_(needs))[0] for needs in (False, True)]
    found.append(loop(by_state, zero(), ones(4))[0])
    found += [loop(by_layout, torch.zeros(2, 3), xs)[0][0, 0] for xs in (wide[..., :3].clone(), wide[..., ::2])]
    return [one.item() for one in found]


@program(fused=False)
def a_seed_in_the_step(loop):
    def step(h, x):
        torch.manual_seed(1)
        return h, torch.rand_like(x)

    return loop(step, zero(), ones(4))[1], torch.rand(1)


@program(fused=False, gives=[300])
def an_echo_through_a_deque(loop):
    line, xs = collections.deque([zero()] * 300, maxlen=300), torch.zeros(305, 1).double()
    xs[0] = 1

    def step(h, x):
        echo = line[0]
        line.append(x)
        return h, echo

    return loop(step, zero(), xs)[1][:, 0].nonzero()[:, 0].tolist()


@program(fused=False, gives=[(190, 20)] * 3)
def sources_that_are_used_up(loop):
    def counting():
        for number in itertools.count(-1):  # noqa: UP028 - it must take `send`
            yield number

    generator, numbers, waiting = counting(), iter(range(99)), queue.Queue()
    next(generator)
    for number in range(99):
        waiting.put(number)
    sources = (lambda: generator.send(1), lambda: next(itertools.islice(numbers, 1)), waiting.get)
    return [(total(loop, source), source()) for source in sources]


@program(fused=False, gives=(["step"] * 5, 5))
def a_log_is_written_at_each_step(loop):
    logger, lines = logging.Logger("steps"), []
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    return lines, total(loop, lambda: logger.warning("step") or 1, 5)


@program(fused=True, gives=[1, 1])
def a_memoized_draw(loop):
    def noisy(draw):
        return loop(lambda h, x: (h, x * draw(1)), zero(), ones(4))[1].unique().numel()

    return [noisy(memoize(torch.rand)) for memoize in (functools.cache, functools.lru_cache(2))]


@program(fused=True, gives=20)
def a_label_for_the_profiler(loop):
    def amount():
        with torch.profiler.record_function("amount"):
            return 1

    return total(loop, amount)


NOTED = []
note = torch.library.custom_op(
    "cellgen_tests::note", lambda v: NOTED.append(0), mutates_args=(), schema="(Tensor v) -> ()"
)


@program(fused=False, gives=4)
def an_operator_that_has_only_an_effect(loop):
    NOTED.clear()
    loop(lambda h, x: (h + x, torch.ops.cellgen_tests.note(x)), zero(), ones(4))
    return len(NOTED)


@program(fused=False, gives=[0.1] * 4)
def a_hook_on_a_node(loop):
    def step(h, x):
        h = h + x
        h.grad_fn.register_prehook(lambda gradients: tuple(g.clamp(max=0.1) for g in gradients))
        return h, None

    xs = ones(4).requires_grad_()
    loop(step, zero(), xs)[0].backward()
    return xs.grad[:, 0].tolist()


@program(fused=True, gives=[[27, 9, 3], [8, 4, 2]])
def a_backward_that_reads_a_value_changed_after_forward(loop):
    settings, found = {}, []

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            return v.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * settings["slope"]

    for later in (3.0, 2.0):
        xs, settings["slope"] = ones(3).requires_grad_(), 2.0
        last, _ = loop(lambda h, x: (Scaled.apply(h + x), None), zero(), xs)
        settings["slope"] = later
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            last.backward()
        found.append(xs.grad[:, 0].tolist())
    return found


@program(fused=False, gives=[19, 20])
def an_attribute_that_is_copied_from_another(loop):
    kept = types.SimpleNamespace(previous=zero(), current=zero())

    def step(h, x):
        kept.previous = kept.current
        kept.current = h = h + x
        return h, None

    loop(step, zero(), ones(20))
    return [kept.previous.item(), kept.current.item()]


@program(fused=False, gives=20)
def a_list_that_a_builtin_function_changes(loop):
    sizes = []
    loop(lambda h, x: (h + x, bisect.insort(sizes, 1)), zero(), ones(20))
    return len(sizes)


@program(fused=False, gives=30)
def an_object_that_changes_its_class(loop):
    class Odd:
        amount = 1

    class Even:
        amount = 2

    turn = Odd()

    def amount():
        turn.__class__ = Even if isinstance(turn, Odd) else Odd
        return turn.amount

    return total(loop, amount)


@program(fused=False, gives=[6, 15, 15, 15])
def a_dict_that_comes_to_have_init_as_a_key(loop):
    init, bonuses = zero(), {}

    def step(h, x):
        return h + x * (bonuses.get(h, 1) if bonuses else len(init)), None

    totals = [loop(step, init, ones(6))[0].item()]
    bonuses[init] = 10
    return totals + [loop(step, init, ones(6))[0].item() for _ in range(3)]


@program(fused=True)
def a_step_that_also_has_init_by_name(loop):
    init, weight = zero().requires_grad_(), half()

    def step(h, x):
        return h * weight + x * len(init), h

    results = [loop(step, init, ones(6)) for _ in range(3)]
    return results, torch.autograd.grad(results[-1][1].sum(), (init, weight))


# What it takes and returns


@program(fused=True)
def truncated_backpropagation(loop):
    k, state, found = half(), (zero(), zero()), []

    def step(state, x):
        h = k * state[0] + x
        return (h.detach(), state[1] + 1), h

    for _ in range(2):
        state, ys = loop(step, state, ones(3))
        ys.sum().backward()
        found.append((state, state[1].numpy().tolist(), k.grad.clone()))
    return found


@program(fused=True)
def a_gradient_that_takes_steps_to_reach_a_state(loop):
    k = half()
    return [loop(lambda s, x: ((k * x, s[0], s[1]), s[2]), (zero(), zero(), zero()), ones(n)) for n in (1, 2, 3, 4)]


@program(fused=True)
def results_are_changed_in_place_and_viewed(loop):
    k = half()

    def step(h, x):
        h = k * h + x
        return h, h

    last, ys = loop(step, zero(), ones(3))
    last.detach_()
    ys *= 2
    with torch.no_grad():
        warm, _ = loop(step, zero(), ones(3))
    warm += k
    _, rows = loop(step, torch.zeros(2, 3).double(), torch.ones(2, 4, 3).double(), dim=1)
    return last, ys, warm, rows.view(-1, 3), torch.autograd.grad(ys.sum() + warm, k)


@program(fused=True, gives=(6, 6, True))
def a_state_changed_in_place(loop):
    init = zero()
    for _ in range(2):
        last, _ = loop(lambda h, x: (h.add_(x), None), init, ones(3))
    return last.item(), init.item(), last is init


@program(fused=True, gives=(4, [1, 0, 3, 0]))
def an_input_changed_in_place(loop):
    xs = torch.tensor([[1.0], [-2], [3], [-4]]).double()
    return loop(lambda h, x: (h + x.relu_(), None), zero(), xs)[0].item(), xs[:, 0].tolist()


@program(fused=False, gives=[6, 6, 6])
def two_states_that_are_one_tensor(loop):
    def step(state, x):
        a, b = state
        a += x
        b += x
        return (a, b), None

    z = zero()
    return [one.item() for one in (*loop(step, (z, z), ones(3))[0], z)]


@program(fused=True)
def a_cache_updated_in_place(loop):
    def step(cache, x):
        cache["keys"][:, 1:] = cache["keys"][:, :-1].clone()
        cache["keys"][:, 0] = x
        cache["sum"] = cache["sum"] + x
        return cache, cache["keys"].sum(1)

    cache = {"keys": torch.zeros(1, 3).double(), "sum": zero()}
    results = [loop(step, cache, ones(5).cumsum(0)) for _ in range(2)]
    return results, cache, results[1][0] is cache


@program(fused=True, gives=[True, True, False])
def results_share_memory_as_the_loops_do(loop):
    init = (zero(), zero(), zero())
    (kept, a, b), (y, z) = loop(lambda s, x: ((s[0], v := s[1] + x, v), (v, v)), init, ones(3))
    return [kept is init[0], a is b, y.data_ptr() == z.data_ptr()]


@program(fused=False)
def a_dict_whose_order_changes(loop):
    def step(state, x):
        (a, first), (b, second) = state.items()
        return {b: second + x, a: first * 2}, None

    last, _ = loop(step, {"a": zero() + 1, "b": zero()}, ones(9))
    return list(last.items())


@pytest.mark.parametrize("method", ["contiguous", "flatten", "ravel"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_write_to_what_may_be_a_copy_or_a_view(method, transposed):
    def step(h, x):
        getattr(x, method)().mul_(2)
        return h + x, None

    def run(loop):
        xs = torch.arange(36.0).view(6, 2, 3)
        xs = xs.mT.contiguous().mT if transposed else xs
        return loop(step, torch.zeros(2, 3), xs)[0], xs

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "scan is running its plain loop")
        torch.testing.assert_close(run(scan), run(by_hand), rtol=0, atol=0)


@program(fused=False)
def a_write_to_inputs_that_overlap(loop):
    series = torch.ones(12, dtype=torch.float64)
    windows = series.unfold(0, 3, 1).unsqueeze(1)
    return loop(lambda h, x: (h + x.mul_(2), None), torch.zeros(1, 3).double(), windows)[0], series


@program(fused=False)
def gradients_that_the_step_turns_on(loop):
    weight = half()

    def step(h, x):
        with torch.enable_grad():
            return h * weight + x, None

    with torch.no_grad():
        last, _ = loop(step, zero(), ones(6))
    return last, torch.autograd.grad(last.sum(), weight)


@program(fused=True, gives=[True, 0])
def a_result_whose_derivative_is_zero(loop):
    weight = half()
    _, ys = loop(lambda h, x: (h + x, (x * weight).sign()), zero(), ones(6))
    ys.sum().backward()
    return [ys.requires_grad, weight.grad.item()]


@program(fused=True, gives=[6, None])
def a_weight_that_the_loss_does_not_reach(loop):
    used, unused = half(), half()
    last, _ = loop(lambda h, x: (h + x * used, x * unused), zero(), ones(6))
    last.sum().backward()
    return [used.grad.item(), unused.grad]


# Errors that depend on the data


def factored(matrix):
    return torch.linalg.cholesky(matrix[..., None]).sum(1)


def with_jitter(x):
    try:
        return factored(x)
    except RuntimeError:
        return factored(x + 5)


def with_suppression(x):
    with contextlib.suppress(ValueError), torch.no_grad():
        return torch.distributions.Normal(x, x, validate_args=True).stddev
    return x * 0


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


def with_a_generator(x):
    with forgiving():
        return factored(x)
    return x * 0


def with_a_try_around_a_with(x):
    try:
        with torch.no_grad():
            return nn.functional.binary_cross_entropy(x, x, reduction="none")
    except RuntimeError:
        return x * 0


@program(fused=False, gives=[[5, 3, 3, 0]] * 2)
def errors_that_the_step_catches(loop):
    def last(function, at):
        xs = ones(4)[..., None].index_fill(0, torch.tensor(at), -1)
        return loop(lambda h, x: (h + function(x), None), zero()[None], xs)[0].item()

    return [
        [last(one, at) for one in (with_jitter, with_suppression, with_a_generator, with_a_try_around_a_with)]
        for at in (0, 2)
    ]


@program(fused=False, gives=["_LinAlgError", "ValueError", "RuntimeError"])
def errors_that_the_step_does_not_catch(loop):
    def raised(function, at):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            loop(lambda h, x: (h, function(x)), zero()[None], ones(4)[..., None].index_fill(0, torch.tensor(at), -1))
        return caught.type.__name__

    checks = (
        factored,
        lambda x: torch.distributions.Normal(x, x, validate_args=True).mean,
        lambda x: torch._assert_async((x > 0).all()),
    )
    return list(map(raised, checks, (0, 0, 2)))


@contextlib.contextmanager
def tidying():
    try:
        yield
    finally:
        len("")


@program(fused=True, gives=6)
def a_lookup_within_blocks_that_catch_nothing(loop):
    table = torch.arange(3.0)

    def step(h, index):
        try:
            with contextlib.nullcontext(), tidying(), sdpa_kernel(SDPBackend.MATH):
                return h + table[index], None
        finally:
            len("")

    return loop(step, torch.zeros(1), torch.full((3, 1), 2))[0].item()


@program(fused=True, gives=2)
def a_factor_of_a_state_within_a_with(loop):
    def step(covariance, x):
        with torch.no_grad():
            return torch.linalg.cholesky(covariance), None

    return loop(step, 16 * torch.eye(2).double()[None], ones(2))[0][0, 0, 0].item()


@program(fused=False, gives=[3, 3])
def errors_of_operations_that_are_unused_or_asked_to_check(loop):
    def counting(attempt, error):
        def step(h, index):
            try:
                return h + 1 + 0 * attempt(index), None
            except error:
                return h, None

        return loop(step, zero(), torch.tensor([[1], [1], [9], [1]]))[0].item()

    def inverse(index):
        return torch.linalg.inv_ex((index - 9.0)[:, None, None], check_errors=True)[0][:, 0, 0]

    return [counting(lambda index: len(ones(5)[index]), IndexError), counting(inverse, RuntimeError)]


# Data that reaches Python where no operator shows it


@program(fused=False, gives=[[0, 1, 2]] * 5)
def tensors_in_a_list(loop):
    table = torch.arange(3.0)[:, None]
    ways = (
        lambda v: torch.tensor([v, 1.0]),
        lambda v: v.new_tensor([[v]])[0],
        lambda v: torch.Tensor([v]),
        lambda v: table[[v.long()], :][0],
        lambda v: torch.as_tensor(data=(v,)),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting a tensor")
        return [loop(lambda h, v, way=way: (h, way(v)), torch.zeros(()), table[:, 0])[1][:, 0].tolist() for way in ways]


@torch.library.custom_op("scan_tests::first", mutates_args=())
def first(v: torch.Tensor) -> float:
    return float(v[0])


LIBRARY = torch.library.Library("scan_tests", "FRAGMENT")
LIBRARY.define("through_numpy(Tensor v) -> Tensor")
LIBRARY.impl("through_numpy", lambda v: torch.from_numpy(v.detach().numpy() + 0), "CompositeImplicitAutograd")


def into_an_array(v):
    array = numpy.zeros(1, "float32")
    torch.from_numpy(array).copy_(v)
    return float(array[0])


def swapped_in(v):
    torch.utils.swap_tensors(other := torch.zeros(1), v * 1)
    return other


@program(fused=False, gives=[3] * 6)
def numbers_that_torch_reads_out_of_sight(loop):
    script = torch.jit.CompilationUnit("def first(v):\n    values: List[float] = v.tolist()\n    return values[0]\n")
    ways = (
        lambda v: len(torch.ones(4).tensor_split(v.long())[0]),
        *(script.first, first, torch.ops.scan_tests.through_numpy, into_an_array, swapped_in),
    )
    xs = torch.arange(3.0)[:, None]
    return [loop(lambda h, v, way=way: (h + way(v), None), torch.zeros(1), xs)[0].item() for way in ways]


@program(fused=False, gives=3)
def the_size_of_what_a_mask_chooses(loop):
    xs = torch.tensor([[0.0, 0], [0, 0], [9, 9], [9, 0]])
    return loop(lambda h, x: (h + len(x[x > 5]), None), torch.zeros(()), xs)[0].item()


@program(fused=True, gives=[[1, 1], [1, 1]])
def a_contiguous_copy_of_an_input_as_the_state(loop):
    xs, start = ones(16).view(2, 4, 2).transpose(0, 1), torch.zeros(2, 2).double()
    last = loop(lambda state, x: ((state[0] + x, x.contiguous()), None), (start, start), xs)[0][1]
    xs.zero_()
    return last.tolist()


# One object or one piece of memory under two names


@program(fused=False, gives=[[1.5, 1.875, 1.96875], [0, 2, 3]])
def one_container_twice_in_the_state(loop):
    def each_layer(layers, x):
        for layer in layers:
            layer["h"] = layer["h"] * 0.5 + x
        return layers, layers[0]["h"]

    def joining(state, x):
        state[0][0] = state[0][0] + x
        return ([state[0][0]],) * 2, state[1][0] * 1

    given = (each_layer, [{"h": zero()}] * 2), (joining, ([zero()], [zero()]))
    return [loop(step, init, ones(3))[1][:, 0].tolist() for step, init in given]


@program(fused=False, gives=[[1, 2, 3]] * 2)
def memory_that_numpy_shares(loop):
    array, other = numpy.zeros(1), numpy.zeros(1)
    count = torch.from_numpy(array)
    by_array = loop(lambda h, x: (h, x + 0 * count.add_(1) + float(array[0]) - 1), zero(), ones(3))[1]
    init = torch.from_numpy(other), torch.from_numpy(other)
    by_storage = loop(lambda s, x: ((s[0].add_(x), s[1]), s[1] * 1), init, ones(3))[1]
    return [by_array[:, 0].tolist(), by_storage[:, 0].tolist()]


@program(fused=True)
def results_that_are_views_of_one_another(loop):
    weight, kept = half(), types.SimpleNamespace(part=torch.zeros(1, 1).double(), seen=torch.zeros(1, 2).double())

    def step(h, x):
        h = h * weight + x
        kept.part, kept.seen = h[:, 1:], h.detach()
        return h, None

    last = loop(step, torch.zeros(1, 2).double(), ones(6).view(3, 1, 2))[0]
    last += 1
    return kept.part.clone(), kept.seen, torch.autograd.grad(kept.part.sum(), weight)


@program(fused=False, gives=[0, 0, 0])
def a_place_in_the_memory_of_xs(loop):
    xs = torch.arange(3.0)[:, None]
    return loop(lambda h, x: (h, x.as_strided((1,), (1,), 0) * 1), torch.zeros(()), xs)[1][:, 0].tolist()


@program(fused=False, gives=(3, 1))
def a_context_variable_and_a_tensor_as_a_key(loop):
    count, latest = contextvars.ContextVar("count", default=0), {}

    def remembering(h, x):
        latest.clear()
        latest[h + torch.zeros(2)] = 1
        return h + x, None

    total(loop, lambda: count.set(count.get() + 1) and 1, 3)
    loop(remembering, zero(), ones(3))
    return count.get(), len(latest)


@program(fused=False)
def a_weight_with_operations_of_its_own(loop):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result.as_subclass(torch.Tensor) if function is nn.functional.linear else result

    weight, xs = ones(1).as_subclass(Doubling), ones(3)[..., None].requires_grad_()
    last = loop(lambda h, x: (nn.functional.linear(h + x, weight), None), zero()[None], xs)[0]
    return last, torch.autograd.grad(last, xs, create_graph=True)[0].tolist()


@program(fused=False, gives=[0, 0])
def a_result_with_no_elements(loop):
    return list(loop(lambda h, x: (h + x, x.repeat(0, 0)), torch.zeros(()), torch.ones(3, 2))[1].shape[1:])


@program(fused=True, gives=[296, 296, 298, 300])
def positions_in_16_bits(loop):
    def step(h, x):
        return h + x * torch.arange(296, 300, dtype=torch.bfloat16).float(), None

    return loop(step, torch.zeros(1, 4), torch.tensor([0.0, 1]).view(2, 1, 1))[0][0].tolist()


# Python numbers that change between calls


@program(fused=True)
def the_bins_of_a_quantiser(loop):
    def bins(width):
        xs = (torch.arange(400.0) * width).view(2, 2, 100)
        return loop(lambda h, x: (h, ((x + h) / width).floor()), torch.zeros(2, 100), xs)[1]

    return list(map(bins, (0.1, 0.02, 0.07)))


@program(fused=True, gives=[[math.inf, math.inf, 1], [0.5, 0.25, math.inf]])
def a_factor_that_comes_to_zero_or_overflows(loop):
    one = torch.ones(1, 1)

    def last(function, value):
        return loop(lambda h, x: (h, function(h, x, value)), one, one.expand(2, 1, 1) * math.inf)[1][-1].item()

    added = [last(lambda h, x, value: torch.addmm(x, h, one, beta=value), value) for value in (0.5, 0.25, 0.0)]
    return [added, [last(lambda h, x, value: h * value, value) for value in (0.5, 0.25, 1e40)]]


@program(fused=True)
def a_remainder_in_16_bits_and_the_gradient_of_a_whole_quotient(loop):
    xs, weight = torch.full((2, 1, 1), 0.07).bfloat16(), half()
    ys = loop(
        lambda h, x: (h, torch.div(weight * x + h, 2, rounding_mode="floor")), half()[None, None], ones(2)[..., None]
    )
    return loop(lambda h, x: (h, (x + h) % 0.07), xs[0] * 0, xs)[1], torch.autograd.grad(ys[1].sum(), weight)


def described(result):
    return tree_map_only(torch.Tensor, lambda v: (v.tolist(), v.dtype, v.requires_grad, v.is_contiguous()), result)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_what_the_loop_gives(name):
    function, fused, gives = PROGRAMS[name]
    expected = described(function(by_hand))
    assert gives is None or expected == gives
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "scan is running its plain loop")
        for _ in range(2):
            assert described(function(functools.partial(scan, backend="cpu" if fused else "auto"))) == expected


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 2200), marks=pytest.mark.large)])
def test_random_programs(seeds, monkeypatch):
    monkeypatch.setenv("CELLGEN_BACKEND", "torch")
    fused = [random_effects.check(seed, "torch") for seed in seeds]
    assert fused.count(True) > len(seeds) / 2 and fused.count(False) > len(seeds) / 8


@pytest.mark.parametrize("way", ["fused", "first step kept", "plain loop"])
@pytest.mark.parametrize("reverse", [False, True])
def test_an_attribute_holds_each_rows_last_real_step(way, reverse):
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 0, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 1]]).T.bool()
    weight, kept = half(), types.SimpleNamespace(drive=torch.zeros(4, 1).double())
    xs = torch.arange(20.0).view(5, 4, 1).double().masked_fill(~mask[..., None], torch.nan).requires_grad_()

    def step(h, x):
        if way == "plain loop":
            h.sum().item()
        kept.drive = h * weight + (x.mul_(1) if way == "first step kept" else x)
        return kept.drive + 1, None

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "scan is running its plain loop")
        backend = "auto" if way == "plain loop" else "cpu"
        scan(step, torch.ones(4, 1).double(), xs, mask=mask, reverse=reverse, backend=backend)
    found, rows = kept.drive, []
    for row in range(4):
        own = xs[mask[:, row], row, None]
        h = zero() + 1
        for x in own.flip(0) if reverse else own:
            h, _ = step(h, x.clone())
        rows.append(kept.drive)
    sides = [(side, torch.autograd.grad(side.square().sum(), (weight, xs))) for side in (found, torch.cat(rows))]
    torch.testing.assert_close(*sides)


def test_the_import_of_a_function_draws_no_random_numbers():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            ctx.save_for_backward(v)
            return (v > 0).to(v.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1 + 7 * ctx.saved_tensors[0].abs())

    weight, before = half(), torch.get_rng_state()
    scan(lambda h, x: (h * weight + x - Spike.apply(h - weight), None), zero(), ones(6), backend="torch")
    assert torch.equal(torch.get_rng_state(), before)


def in_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_another_threads_writes_are_kept():
    model, lock, xs, results = nn.GRUCell(2, 2), threading.Lock(), torch.ones(3, 1, 2), []
    model.served = 0

    def step(h, x):
        return model(x, h), None

    def serve():
        for _ in range(100):
            results.append(scan(step, xs[0], xs, backend="torch")[0])
            with lock:
                model.served += 1

    in_threads(serve, serve)
    assert model.served == 200
    torch.testing.assert_close(results, [by_hand(step, xs[0], xs)[0]] * 200)


def test_another_threads_random_numbers_are_untouched_by_an_import():
    drawn, done = [], threading.Event()

    def draw():
        while not done.wait(1e-4):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    def run():
        scan(lambda h, x: (h.sin() * x.cos().exp(), None), zero(), ones(3), backend="torch")
        done.set()

    torch.manual_seed(5)
    in_threads(draw, run)
    torch.manual_seed(5)
    assert len(drawn) > 2 and drawn == [torch.rand((), dtype=torch.float64).item() for _ in drawn]

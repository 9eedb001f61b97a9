"""What cannot be imported exactly is refused, with the user's line and the way round."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from imported import D, H, Step, assert_equals_eager, imported
from torch import nn
from torch.utils.checkpoint import checkpoint

from cellgen import CellError, from_module

REFUSALS = {}


def refused(message):
    """The error must match `message`, and point at the line that ends in `# here`."""

    def register(function):
        REFUSALS[function.__name__] = function, message
        return function

    return register


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v: v)
    backward = staticmethod(lambda ctx, gradient: -gradient)


STRAY = torch.ones(H, requires_grad=True)


@refused("branch.*torch.where")
def branch_on_data(m, x, h):
    if h.sum(1)[0] > 0:  # here
        h = -h
    return h


@refused("branch.*torch.where")
def branch_on_the_largest(m, x, h):
    return h if h.max() < 10 else h / 10  # here


@refused("branch.*torch.where")
def branch_that_swallows_the_error(m, x, h):
    try:
        return h * h[0, 0].item()  # here
    except Exception:
        return h


@refused("Python value")
def number_from_a_parameter(m, x, h):
    return h * m.scalar.item()  # here


@refused("Python value")
def through_numpy(m, x, h):
    return torch.from_numpy(h.detach().numpy() ** 2)  # here


@refused("Python value")
def through_a_list(m, x, h):
    return h * m.gain.tolist()[0][0]  # here


@refused("mixes rows of the batch.*nn.LayerNorm")
def mean_across_the_batch(m, x, h):
    return h - h.mean(0)  # here


@refused("mixes rows")
def mean_of_everything(m, x, h):
    return h - h.mean()  # here


@refused("mixes rows")
def another_sequences_state(m, x, h):
    return h + h.roll(1, 0)  # here


@refused("mixes rows")
def similarity_between_sequences(m, x, h):
    return (h @ h.T) @ h  # here


@refused("statistics across the batch.*nn.LayerNorm")
def batch_norm(m, x, h):
    return m.norm(m.ih(x) + h)  # here


@refused("statistics across the batch")
def functional_batch_norm(m, x, h):
    return F.batch_norm(h, None, None, training=True)  # here


OF_THE_STATE = "(?!.*before the loop).*uses the state.*plain loop"


@refused("onvolution" + OF_THE_STATE)
def volume_convolution_of_the_state(m, x, h):
    return F.conv3d(h.view(-1, 1, 1, 2, 4), m.U[None, None, None, :1, :1]).flatten(1)  # here


@refused("onvolution.*uses no state.*before the loop")
def volume_convolution_of_the_input(m, x, h):
    return h + F.conv3d(m.ih(x).view(-1, 1, 1, 2, 4), m.U[None, None, None, :1, :1]).flatten(1)  # here


@refused("mixes rows" + OF_THE_STATE)
def mean_of_the_states(m, x, h):
    return h - h.mean(0)  # here


@refused("^(?!.*[Ww]rite it).*'lgamma'" + OF_THE_STATE)
def without_a_rule(m, x, h):
    return h.lgamma()  # here


@refused("instance_norm.*group_norm")
def instance_norm(m, x, h):
    return F.instance_norm(h[:, None])[:, 0]  # here


@refused("checkpointing.*directly")
def checkpointed(m, x, h):
    return checkpoint(m.hh, h, use_reentrant=True)  # here


@refused("float8")
def lower_precision(m, x, h):
    return h.to(torch.float8_e5m2).float()  # here


@refused("bits as another dtype")
def reinterpreted(m, x, h):
    return h.bfloat16().view(torch.float16).float()  # here


@refused("size of the batch")
def batch_size_as_a_number(m, x, h):
    h = h.tanh()
    return h / x.size(0)  # here


@refused("differs between the rows")
def row_numbers(m, x, h):
    return h + torch.arange(len(h))[:, None]  # here


@refused("changes U in place")
def weight_changed_in_place(m, x, h):
    m.U.data.clamp_(-0.1, 0.1)  # here
    return h @ m.U


@refused(".data of U")
def weight_replaced(m, x, h):
    m.U.data = m.U.data.clamp(-0.1, 0.1)  # here
    return h @ m.U


@refused("behind autograd's back")
def value_changed_without_gradient(m, x, h):
    v = m.ih(x) + h
    v.data.clamp_(-1, 1)  # here
    return v


@refused("attribute count.*as a state")
def step_counter(m, x, h):
    h = h * m.count
    m.count += 1  # here
    return h


@refused("attribute mask")
def mask_kept_between_steps(m, x, h):
    if not hasattr(m, "mask"):
        m.mask = torch.rand_like(h) < 0.5  # here
    return h * m.mask


@refused("attribute history")
def history(m, x, h):
    m.history.append(h.detach())  # here
    return h


@refused("Python's or numpy's random")
def python_random(m, x, h):
    h = h.tanh()
    return h if random.random() < 0.5 else -h  # here


@refused("shared by the whole batch.*parametrize")
def weight_dropout_at_every_step(m, x, h):
    return h @ F.dropout(m.U, 0.5, m.training)  # here


@refused("hook on a gradient")
def gradient_hook(m, x, h):
    h.register_hook(lambda gradient: gradient.clamp(-100, 100))  # here
    return h


@refused("hook on a gradient")
def hook_on_a_node(m, x, h):
    h.grad_fn.register_prehook(lambda gradients: gradients)  # here
    return h


@refused("not one of the module's")
def unregistered_parameter(m, x, h):
    return h * STRAY  # here


@refused("raised RuntimeError.*\n.*call=")
def fails_by_itself(m, x, h):
    return m.hh(x)  # here


@refused("cannot be fused")
def only_in_eval_mode(m, x, h):
    return h if m.training else h.lgamma()  # here


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(name):
    function, message = REFUSALS[name]
    module = Step(function, norm=nn.BatchNorm1d(H), count=1, history=[])
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with pytest.raises(CellError, match=message) as refusal:
        imported(module)
    lines, first = inspect.getsourcelines(function)
    line = first + next(index for index, text in enumerate(lines) if text.rstrip().endswith("# here"))
    assert (refusal.value.file, refusal.value.line) == (__file__, line)
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert (module.count, module.history, hasattr(module, "mask"), module.training) == (1, [], False, True)


def test_the_remedies_import():
    def step(m, x, h):
        cosine = (F.normalize(h, dim=-1) * F.normalize(m.ih(x), dim=-1)).sum(-1)
        heads = F.group_norm((m.ih(x) + h).view(-1, 2, 4), 2)
        attended = (heads @ heads.mT).softmax(-1) @ heads
        return attended.flatten(1) * (cosine + F.pairwise_distance(h, m.ih(x)))[:, None] / 9

    assert_equals_eager(imported(Step(step)))


NEAR_REFUSALS = {
    "custom_function": lambda m, x, h: Spike.apply(m.ih(x) + h),
    "custom_function_with_no_operations": lambda m, x, h: Reverse.apply(h),
    "custom_function_of_a_weight": lambda m, x, h: h @ Spike.apply(m.U),
    "convolution_of_the_state": lambda m, x, h: F.conv1d((m.ih(x) + h)[:, None], m.gain[None, :, :3], padding=1)[:, 0],
    "convolution_of_the_input": lambda m, x, h: h + F.conv1d(m.ih(x)[:, None], m.gain[None, :, :3], padding=1)[:, 0],
    "attention_kernel": lambda m, x, h: F.scaled_dot_product_attention(*[h.view(-1, 1, 2, 4)] * 3).flatten(1),
    "embedding_of_the_state": lambda m, x, h: F.embedding((h[:, 0] > 0).long(), m.U),
    "cumulative_sum": lambda m, x, h: h.cumsum(1),
    "maximum_with_indices": lambda m, x, h: h - h.max(1, keepdim=True).values,
    "interleaved_features": lambda m, x, h: h.repeat(1, 20)[:, ::2].tanh()[:, :H],
}


@pytest.mark.parametrize("name", NEAR_REFUSALS)
def test_what_comes_near_a_refusal_is_exact(name):
    assert_equals_eager(imported(Step(NEAR_REFUSALS[name])))


def test_a_step_with_too_many_operations(monkeypatch):
    def step(m, x, h):
        for _ in range(100):
            h = h.tanh()
        return h

    monkeypatch.setattr("cellgen.frontend.context.MOST_NODES", 50)
    with pytest.raises(CellError, match=r"^(?!.*Write one step).*more than 50 operations.*unrolled") as refusal:
        imported(Step(step))
    assert refusal.value.source == "h = h.tanh()"


def test_what_the_trace_cannot_see_is_caught_by_the_comparison(monkeypatch):
    monkeypatch.setattr("cellgen.importer.capture.purity._STATEFUL", ())  # or the watch would refuse it first

    def step(m, x, h):
        v = m.ih(x) + h
        with torch._C.DisableTorchFunction():
            v.register_hook(lambda gradient: 2 * gradient)
        return v.tanh()

    with pytest.raises(CellError, match="the gradient of x differs") as refusal:
        imported(Step(step))
    assert refusal.value.source.startswith("def forward")


def test_a_module_whose_own_backward_fails():
    with pytest.raises(CellError, match=r"backward fails.*inplace"):
        imported(Step(lambda m, x, h: m.hh(h).tanh().mul_(2)))


def test_a_backward_hook():
    module = Step(lambda m, x, h: m.hh(h))
    module.hh.register_full_backward_hook(lambda *_: None)
    with pytest.raises(CellError, match="hh has a backward hook"):
        imported(module)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m, x, h: (h, h, h), r"must return its new state.*Tensor\[\d+, 8\].*call="),
        (lambda m, x, h: x, r"the new h is \[\d+, 5\]"),
        (lambda m, x, h: (h.sum(), h), "the output must be"),
    ],
)
def test_a_wrong_result(step, message):
    with pytest.raises(CellError, match=message):
        imported(Step(step))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"module": torch.tanh}, TypeError, "module must be an nn.Module"),
        ({"module": nn.GRU(D, H)}, TypeError, "from_rnn"),
        ({"module": nn.LazyLinear(H)}, ValueError, "no values yet"),
        ({"x": torch.zeros(4, 2, D)}, CellError, "Check the examples"),
        ({"x": torch.zeros(2, D, dtype=torch.int64)}, CellError, "Check the examples"),
        ({"state": None}, TypeError, "state must be a tensor"),
        ({"state": (torch.zeros(1, 2, H),)}, CellError, "Check the examples"),
        ({"bidirectional": True}, ValueError, "two modules per layer"),
        ({"inputs": {"mask": torch.zeros(2, 1)}}, ValueError, "'mask'.*Rename"),
        ({"inputs": {"tag": torch.zeros(2, dtype=torch.int64)}}, CellError, "keyword argument 'tag'"),
        ({"call": "step"}, TypeError, "call must be a function"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
    ],
)
def test_a_wrong_call(change, kind, message):
    with pytest.raises(kind, match=message):
        from_module(**{"module": nn.GRUCell(D, H), "x": torch.zeros(2, D), "state": torch.zeros(2, H)} | change)

"""A `from_module` layer follows all that its module reads, however it is called, and writes what the module writes."""

import contextvars
import copy
import decimal
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
import torch
from imported import D, Step, imported
from looping import B, H, T, assert_alike, numbers
from torch import nn

from cellgen import CellError, from_module

GAIN, OFFSET = 1.0, torch.zeros(H, dtype=torch.float64)


def squash(v):
    return v.tanh()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.ih, self.config = nn.Linear(H, H).double(), SimpleNamespace(deep={"leaks": [0.5]})
        self.register_buffer("sign", torch.tensor(1))
        self.handle = self.ih.register_forward_hook(double)

    def forward(self, x, h):
        return self.config.deep["leaks"][0] * h + GAIN * squash(self.ih(x) + OFFSET)


def double(module, given, result):
    return 2 * result


def other_forward(self, x, h):
    return h - self.ih(x)


def swap_hook(module, monkeypatch):
    module.handle.remove()
    module.ih.register_forward_hook(lambda _, given, result: -result)


HERE = sys.modules[__name__]
CHANGES = [
    lambda m, patch: patch.setattr(HERE, "GAIN", 3.0),
    lambda m, patch: m.config.deep["leaks"].insert(0, -0.25),
    lambda m, patch: patch.setattr(HERE, "OFFSET", OFFSET + 1),
    lambda m, patch: patch.setattr(HERE, "squash", torch.sin),
    swap_hook,
    lambda m, patch: patch.setattr(Reader.forward, "__code__", other_forward.__code__),
]


def loop(module, xs, h):
    ys = []
    for x in xs:
        ys.append(h := module(x, h))
    return torch.stack(ys)


def stepped(layer):
    def run(xs):
        h, ys = None, []
        for x in xs:
            y, h = layer.step(x, h)
            ys.append(y)
        return torch.stack(ys)

    return run


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(lambda xs: layer(xs)[0], fullgraph=True, backend="eager")


CALLS = {
    "step": stepped,
    "compile": compiled,
    "func": lambda layer: (
        lambda xs: torch.func.vjp(
            lambda weights: torch.func.functional_call(layer, weights, xs)[0], dict(layer.named_parameters())
        )[0]
    ),
    "export": lambda layer: lambda xs: torch.export.export(layer, (xs,)).module()(xs)[0],
}


@pytest.mark.parametrize("call", CALLS)
def test_each_change_is_followed(call, monkeypatch):
    module, xs, zeros = Reader(), numbers(2, B, H).detach(), torch.zeros(B, H).double()
    run = CALLS[call](from_module(module, xs[0], zeros, backend="torch"))
    assert_alike(run(xs), loop(module, xs, zeros))
    for change in CHANGES:
        change(module, monkeypatch)
        assert_alike(run(xs), loop(module, xs, zeros))


@pytest.mark.parametrize("call", ["compile", "func", "export"])
def test_a_change_before_a_loaded_layers_first_call_is_followed(call, monkeypatch):
    module, xs, zeros, file = Reader(), numbers(2, B, H).detach(), torch.zeros(B, H).double(), io.BytesIO()
    torch.save(from_module(module, xs[0], zeros, backend="torch"), file)
    monkeypatch.setattr(HERE, "GAIN", 3.0)
    layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_alike(CALLS[call](layer)(xs), loop(module, xs, zeros))


@pytest.mark.parametrize("call", ["step", "func"])
def test_a_buffer_that_python_tests(call):
    class Switched(Reader):
        def forward(self, x, h):
            return h + self.ih(x) if self.sign > 0 else h - self.ih(x)

    module, xs, zeros = Switched(), numbers(2, B, H).detach(), torch.zeros(B, H).double()
    run = CALLS[call](from_module(module, xs[0], zeros, backend="torch"))
    for sign in (1, -1):
        module.sign.data.fill_(sign)
        assert_alike(run(xs), loop(module, xs, zeros))


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ih, self.seen, self.calls = nn.Linear(H, H).double(), {}, 0

    def forward(self, x, h):
        self.scale = self.ih.bias.sigmoid()
        self.gate = (self.ih(x) * self.scale).tanh()
        self.state = h = self.gate + 0.5 * h
        self.seen["largest"] = self.gate.amax(1)
        return h

    def written(self):
        return self.scale, self.gate, self.state, self.seen["largest"]


@pytest.mark.parametrize("call", ["whole", "step", "compile"])
def test_attributes_get_their_last_values(call):
    modules, xs, init = [Writer(), Writer()], numbers(T, B, H), numbers(2, B, H)
    twins = copy.deepcopy(modules)
    layer = from_module(modules, xs[0], init[0], backend="torch")
    assert not hasattr(modules[0], "gate"), "importing alone writes nothing"
    for _ in range(2):
        if call == "step":
            state = init
            for x in xs:
                y, state = layer.step(x, state)
        else:
            ys, state = (torch.compile(layer, backend="eager") if call == "compile" else layer)(xs, init)
            y = ys[-1]
        expected = loop(twins[1], loop(twins[0], xs, init[0]), init[1])[-1], [twin.written() for twin in twins]
        assert_alike((y, [module.written() for module in modules]), expected, [xs, init])
        assert state.shape == init.shape
        for module in (*modules, *twins):
            module.ih.bias.data.add_(1)


def test_step_follows_what_str_and_torchs_getters_read():
    class Asking(Reader):
        def forward(self, x, h):
            gain = 2 if "fast" in str(self.config) else 1
            return h + gain * self.ih(x) * (3 if torch.are_deterministic_algorithms_enabled() else 1)

    module, xs, zeros = Asking(), numbers(2, B, H).detach(), torch.zeros(B, H).double()
    module.config = SimpleNamespace(pace="slow")
    run = stepped(from_module(module, xs[0], zeros, backend="torch"))
    assert_alike(run(xs), loop(module, xs, zeros))
    module.config.pace = "fast"
    assert_alike(run(xs), loop(module, xs, zeros))
    try:
        torch.use_deterministic_algorithms(True)
        assert_alike(run(xs), loop(module, xs, zeros))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_stack_whose_modules_write_unequally_is_refused():
    with pytest.raises(CellError, match="different numbers of tensors"):
        from_module([Writer(), nn.GRUCell(H, H).double()], numbers(B, H), numbers(B, H))


def test_a_branch_on_requires_grad_is_refused():
    class Asking(Reader):
        def forward(self, x, h):
            return h + x if h.requires_grad else x

    class Careful(Reader):
        def forward(self, x, h):
            return h + self.ih(x if x.is_contiguous() else x.contiguous())

    with pytest.raises(CellError, match="branches on requires_grad"):
        from_module(Asking(), numbers(B, H), numbers(B, H))
    module, xs = Careful(), numbers(T, B, H)
    assert_alike(from_module(module, xs[0], xs[0], backend="torch")(xs)[0], loop(module, xs, 0 * xs[0]))


def test_a_pickle_without_its_call_notices_a_buffer_that_the_module_turns_into_a_number():
    def call(module, x, h):
        return torch.tanh(module.ih(x) + h) * float(module.level)

    module = Step(None)
    module.register_buffer("level", torch.tensor(2.0))
    layer, x = imported(module, call=call), torch.randn(2, 3, D)
    loaded = pickle.loads(pickle.dumps(layer))
    torch.testing.assert_close(loaded.double()(x.double())[0].float(), layer(x)[0])
    loaded.cells[0].level.fill_(4.0)
    with pytest.raises(ValueError, match="value of level"):
        loaded(x.double())


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gru, self.gain = nn.GRUCell(D, D), gain

    def forward(self, x, h):
        return self.gain * self.gru(x, h)


@pytest.mark.parametrize("how", ["step", "compile", "export", "func"])
def test_a_module_that_is_replaced_in_the_layer_is_followed(how):
    x, h = torch.randn(2, 5, D)
    layer = from_module(Scaled(0.9), x, h, backend="torch" if how == "func" else "cpu")
    call = {
        "step": lambda: layer.step(x, h[None])[0],
        "compile": lambda: torch.compile(layer, backend="eager")(x[None], h[None])[0][0],
        "export": lambda: torch.export.export(layer, (x[None], h[None])).module()(x[None], h[None])[0][0],
        "func": lambda: torch.func.vjp(lambda x: layer(x[None], h[None])[0][0], x)[0],
    }[how]
    torch.testing.assert_close(call(), layer.cells[0](x, h))
    layer.cells[0] = Scaled(0.2)
    torch.testing.assert_close(call(), layer.cells[0](x, h))


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_torchs_own_cells_serve_any_batch_size_without_a_new_trace(kind):
    h = torch.zeros(2, D)
    layer = from_module(kind(D, D), h, (h, h) if kind is nn.LSTMCell else h, backend="auto")
    free = ({1: torch.export.Dim("B")},)
    program = torch.export.export(layer, (torch.randn(2, 8, D),), dynamic_shapes=free).module()
    xs = [torch.randn(2, batch, D) for batch in (1, 2, 6)]
    found = [(program(x)[0], torch.func.vjp(lambda x: layer(x)[0], x)[0]) for x in xs]
    torch.testing.assert_close(found, [(layer(x)[0],) * 2 for x in xs])


def test_a_mistake_in_a_call_is_named_as_the_caller_knows_it():
    def attend(module, x, h, memory):
        module.last = h
        return torch.tanh(module.ih(x) + module.hh(memory).sum(1) + h)

    layer = imported(Step(attend), static={"memory": torch.zeros(2, 6, 8)})
    x, memory = torch.zeros(3, D), torch.zeros(3, 6, 8)
    with pytest.raises(TypeError, match="x must be a tensor, not ndarray"):
        layer(x[None].numpy(), memory=memory)
    with pytest.raises(CellError, match=r"'x': \[3, 5\], 'memory': \[3, 6, 7\], 'h': \[3, 8\]"):
        layer(x[None], memory=memory[..., :7])
    layer.step(x, memory=memory)
    with pytest.raises(ValueError, match="the parameter 'W' is on cpu"):
        layer.step(x.to("meta"), memory=memory)


def test_layers_under_transforms_leave_no_device_guard_of_a_dead_thread(monkeypatch):
    """A CUDA build of torch 2.11 with no GPU would crash at the second layer."""
    monkeypatch.setattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: pytest.fail("it was installed"), raising=False)
    x, h = torch.randn(2, 5, D)
    for gain in (0.3, 0.4):
        layer = from_module(Scaled(gain), x, h, backend="torch")
        found = torch.func.vjp(lambda x, layer=layer: layer(x[None], h[None])[0][0], x)[0]
        torch.testing.assert_close(found, layer.cells[0](x, h))


class Gaining(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x, h):
        return h + self.gain() * x


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = [1.0]

    def forward(self):
        return self.values[0] if self.training else 2.0


def in_a_script(change):
    script = torch.jit.script(Scripted())
    return script, lambda _: change(script)


def in_a_pattern():
    config = SimpleNamespace(gain=1.0)

    def gain():
        match config:
            case SimpleNamespace(gain=value):
                return value

    return gain, lambda _: vars(config).update(gain=2.0)


def in_a_gradient():
    weight = torch.ones((), requires_grad=True)
    weight.grad = torch.ones(())
    return lambda: weight.grad, lambda patch: patch.setattr(weight, "grad", torch.tensor(2.0))


def in_a_class():
    thing = type("One", (), {"gain": 1.0})()
    return lambda: thing.gain, lambda _: setattr(thing, "__class__", type("Two", (), {"gain": 2.0}))


def in_a_mask():
    array = numpy.ma.array([0.0, 2.0], mask=[False, False])
    return lambda: float(array.mean()), lambda _: array.__setitem__(0, numpy.ma.masked)


def in_a_version():
    tensor = torch.ones(1)
    return lambda: 1.0 + tensor._version, lambda _: tensor.add_(0)


def in_a_precision():
    return lambda: float(decimal.Decimal(3) / 2 > 1.6) + 1, lambda patch: patch.setattr(decimal.getcontext(), "prec", 1)


def in_a_flag():
    flags = torch.backends.mkldnn
    return lambda: 1.0 if flags.enabled else 2.0, lambda patch: patch.setattr(flags, "enabled", False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [
        lambda: in_a_script(lambda script: script.eval()),
        lambda: in_a_script(lambda script: setattr(script, "values", [2.0])),
        *(in_a_pattern, in_a_gradient, in_a_class, in_a_mask, in_a_version, in_a_precision, in_a_flag),
    ],
)
def test_step_follows_what_no_table_of_attributes_shows(make, monkeypatch):
    (gain, change), x = make(), torch.ones(1, 1)
    layer = from_module(Gaining(gain), x, x, backend="torch")
    assert [layer.step(x)[0].item() for _ in range(2)] == [1, 1]
    change(monkeypatch)
    assert layer.step(x)[0].item() == 2


def test_a_tensor_that_a_backward_reads_may_be_written_before_a_step():
    slope, x = torch.tensor(0.5), torch.ones(1, 1, requires_grad=True)

    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v):
            return v.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope.item()

    class Cell(nn.Module):
        def forward(self, x, h):
            return Surrogate.apply(h + x)

    layer = from_module(Cell(), x, x, backend="torch")
    for value in (0.5, 0.5, 0.25):
        slope.fill_(value)
        assert torch.autograd.grad(layer.step(x)[0], x)[0].item() == value


def test_a_detached_attribute_needs_no_gradient():
    class Logging(Reader):
        def forward(self, x, h):
            self.seen = self.ih(h).detach()
            return self.ih(x + h)

    module, xs = Logging(), numbers(T, B, H)
    module(xs[0], xs[0])
    assert from_module(module, xs[0], xs[0], backend="torch")(xs)[0].requires_grad and not module.seen.requires_grad


class Holder(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.register_buffer("bank", torch.ones(3, 2))
        self.register_buffer("old", torch.ones(2))
        self.read, self.kept, self.stages = read, [self.old], nn.ModuleDict({"a": nn.Sigmoid(), "b": nn.Softplus()})

    def forward(self, x, h):
        return h + self.read(self, x)


def through_stages(module, x):
    for stage in module.stages.values():
        x = stage(x)
    return x


SCALE = contextvars.ContextVar("scale", default=1.0)
HELD = {
    "size": (lambda m, x: x * m.bank.sum(0) / len(m.bank), lambda m: setattr(m, "bank", torch.ones(6, 2))),
    "list": (lambda m, x: x * torch.tensor([m.bank[0, 0], 1]), lambda m: m.bank.fill_(2)),
    "order": (through_stages, lambda m: m.stages.update({"a": m.stages.pop("a")})),
    "second name": (lambda m, x: x * m.kept[0] + m.old, lambda m: setattr(m, "old", torch.full((2,), 5.0))),
    "context": (lambda m, x: x * SCALE.get(), lambda m: SCALE.set(2.0)),
}


@pytest.mark.parametrize("call", ["step", "func"])
@pytest.mark.parametrize("name", HELD)
def test_a_change_of_a_size_an_order_or_a_second_name(name, call):
    (read, change), xs = HELD[name], torch.ones(2, 1, 2)
    module = Holder(read)
    run = CALLS[call](from_module(module, xs[0], xs[0], backend="torch"))

    def before_and_after():
        assert_alike(run(xs), loop(module, xs, xs[0] * 0), tolerance=1e-6)
        change(module)
        assert_alike(run(xs), loop(module, xs, xs[0] * 0), tolerance=1e-6)

    contextvars.copy_context().run(before_and_after)


def test_a_value_that_each_thread_has_for_itself():
    class Settings(threading.local):
        gain = 1.0

    settings, x = Settings(), torch.ones(1, 1)
    layer = from_module(Gaining(lambda: settings.gain), x, x, backend="torch")
    settings.gain = 2.0
    with pytest.raises(ValueError, match="Call the layer once by itself"):
        CALLS["func"](layer)(x[None])
    assert layer.step(x)[0].item() == CALLS["func"](layer)(x[None]).item() == 2
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(layer.step, x).result()[0].item() == 1

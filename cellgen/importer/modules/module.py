"""`from_module`: the user's own cells as a layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CellError
from ...frontend.tracing.trace import RESERVED
from ...runtime.internals import pre_hooks, submodules
from ..capture.generators import DummyDraws
from ..capture.isolation import without_autocast
from ..capture.step_trace import StepTrace
from ..specialize.weights import Like
from .calling import Adapter, Calling, Example
from .layers import ModuleLayer
from .mixed import keeps_a_product_in_float32
from .tracing import like_of
from .variants import Variant, imported
from .wiring import computed_once, holders


def from_module(
    module: nn.Module | Sequence[nn.Module],
    x: Tensor,
    state: Any,
    *,
    call: Callable[..., Any] | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    static: Mapping[str, Tensor] | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    backend: str = "auto",
    schedule: str = "auto",
    chunked: bool | None = None,
) -> ModuleLayer:
    """A layer that runs `module(x_t, state)` over whole sequences, fused, on the module's own Parameters.

    `x` is `[B, ...]`, `state` such a tensor or a tuple of them, `inputs` one step of each further input, and `static`
    what is the same at every step: examples that give only shapes. The module returns its new state or
    `(y, new_state)`; `call(module, x_t, state, **inputs, **static)` adapts any other convention. A list of modules is
    a stack, two per layer if `bidirectional`; if their states differ in width, `state` is a list with an example for
    each.
    """
    stacked = isinstance(module, list | tuple | nn.ModuleList)
    modules: list[Any] = list(module) if isinstance(module, list | tuple | nn.ModuleList) else [module]
    directions = 2 if bidirectional else 1
    if not modules or not all(isinstance(item, nn.Module) for item in modules):
        raise TypeError(f"module must be an nn.Module or a list of them, not {module!r}. For a function use @cell")
    if any(isinstance(item, nn.RNNBase) for item in modules) and call is None:
        raise TypeError("module must be one step of a cell. For an nn.LSTM, nn.GRU or nn.RNN use from_rnn")
    if len(modules) % directions:
        raise ValueError(f"a bidirectional stack needs two modules per layer, and module has {len(modules)}")
    if call is not None and not callable(call):
        raise TypeError(f"call must be a function (module, x_t, state, **inputs), not {type(call).__name__}")
    states = state if stacked and isinstance(state, list) else [state] * len(modules)
    if len(states) != len(modules):
        raise ValueError(f"state is a list of {len(states)} examples for {len(modules)} modules. Give one for each")
    further, statics = _read_named("inputs", inputs or {}), _read_named("static", static or {})
    if both := sorted(further.keys() & statics.keys()):
        raise ValueError(f"{both[0]!r} is in both inputs and static")

    variants: list[list[Variant]] = []
    callings: list[Calling] = []
    arriving = _example("x", x)
    for index, (item, example) in enumerate(zip(modules, states)):
        if index and index % directions == 0:
            outputs = [calling.output or arriving for calling in callings[-directions:]]
            width = sum((output.shape or (1,))[-1] for output in outputs)
            arriving = outputs[0] if directions == 1 else outputs[0]._replace(shape=(*outputs[0].shape[:-1], width))
        pack, own = _read_state(example)
        calling, pair = _import(item, Calling(Adapter(call, pack), arriving, further, statics, own), x)
        callings.append(calling)
        variants.append(pair)
        if len(own) != len(callings[0].states):
            raise ValueError("every module of a stack must have the same number of tensors in its state")
        if index % directions and pair[0].cell.compiled.collectable != variants[-2][0].cell.compiled.collectable:
            raise ValueError("in both directions of a layer the output must be the same state, or in both be none")
    settings = {"bidirectional": bidirectional, "batch_first": batch_first, "dropout": dropout, "chunked": chunked}
    return ModuleLayer(modules, variants, callings, backend=backend, schedule=schedule, **settings)


def import_both_modes(module: nn.Module, calling: Any, like: Like) -> tuple[Any, list[Variant], list[StepTrace]]:
    """Imports the module in eval and in training mode, so that a refusal comes now and compiled calls have both."""
    found = {}
    # With a `train` of its own, a module may keep some parts in one mode. Only a call can then tell.
    switches_itself = any(type(part).train is not nn.Module.train for part in module.modules())
    # Training mode goes first, since it is where most of what cannot be imported shows.
    for mode in (True, False):
        try:
            with undisturbed(module, mode, like[1]):
                examples = calling.made(like)
                found[mode] = imported(module, calling, examples, like)
                if mode == module.training:
                    with computed_once(module):
                        keeps_float32 = keeps_a_product_in_float32(calling.convention(module), examples)
                    calling = calling._replace(keeps_float32=calling.keeps_float32 or keeps_float32)
        except CellError:
            if mode == module.training or not switches_itself:
                raise
    both = [found.get(mode) or found[not mode] for mode in (False, True)]
    return calling, [variant for variant, _ in both], [traced for _, traced in both]


def check_initialised(module: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"the module's {name} has no values yet. Initialise the module, then import it")


def _import(module: nn.Module, calling: Calling, x: Tensor) -> tuple[Calling, list[Variant]]:
    check_initialised(module)
    calling, variants, traces = import_both_modes(module, calling, like_of(module, x))
    output, other = (Example.of(traced.tape.tensors[traced.tape.results[0]]) for traced in traces)
    if output != other:
        raise CellError(
            "the output has one width in training mode and another in eval mode",
            *calling.convention(module).definition(),
        )
    return calling._replace(output=output), variants


@contextlib.contextmanager
def undisturbed(module: nn.Module, training: bool, device: torch.device) -> Iterator[None]:
    """Puts the module in that mode, with gradients on, and then undoes what computing its weights has changed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(without_autocast(device))
        stack.enter_context(DummyDraws())
        is_other = module.training != training
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
            part.training = training if is_other else part.training
        for _, holder in holders(module):
            if pre_hooks(holder) or "parametrizations" in submodules(holder):
                stack.callback(vars(holder).update, {k: v for k, v in vars(holder).items() if isinstance(v, Tensor)})
                for part in holder.modules():  # as a spectral norm does, it may change buffers in place
                    for name, buffer in part.named_buffers(recurse=False):
                        stack.callback(setattr, part, name, buffer)
                        setattr(part, name, buffer.clone())
        yield


def _example(name: str, example: object) -> Example:
    if not isinstance(example, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(example).__name__}")
    if example.dim() == 0 or 0 in example.shape[1:]:
        raise ValueError(f"{name} must be one step, [B, ...] with no empty axis, not {list(example.shape)}")
    return Example.of(example)


def _read_state(example: Any) -> tuple[type | None, tuple[Example, ...]]:
    if not isinstance(example, tuple | list):
        return None, (_example("state", example),)
    if not example:
        raise ValueError("state must hold at least one tensor")
    return type(example), tuple(_example(f"state[{index}]", item) for index, item in enumerate(example))


def _read_named(keyword: str, examples: Mapping[str, Tensor]) -> dict[str, Example]:
    if not isinstance(examples, Mapping):
        raise TypeError(f"{keyword} must be a dict of examples by name, not {type(examples).__name__}")
    for name in examples:
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED:
            raise ValueError(
                f"{keyword} has {name!r}, which is a keyword of every layer or not a name. Rename it, and pass it on "
                "under the module's own name with call="
            )
    return {name: _example(f"{keyword}[{name!r}]", example) for name, example in examples.items()}

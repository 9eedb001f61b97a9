"""The private names of torch that the importer uses. Its other files spell none of them.

A release of torch may drop any of these. Importing this file succeeds all the same, and `require` reports what is
missing before a step starts, since a step that has half run cannot be run again as a plain loop.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..frontend.context import error
from ..runtime.internals import (
    RUNTIME,
    Names,
    TorchDispatchMode,
    constant_for_dynamo,
    has_dual_numbers,
    is_jit_tracing,
    is_under_functorch,
    pytree,
)

RECORDING = Names(*RUNTIME.names)
_bound = RECORDING.bound
_for_exporting: list[str] = []


def _getter(name: str) -> Callable[[Any], Any]:
    """Reads the last part of `name` from an object that is like the part before it."""
    _bound(name)
    return operator.attrgetter(name.rpartition(".")[2])


def _late(name: str) -> Callable[..., Any]:
    """Calls `torch.<name>`, which only an export needs, and whose module may take seconds to import."""
    _for_exporting.append(name)
    return lambda *args, **kwargs: pkgutil.resolve_name(f"torch.{name}")(*args, **kwargs)


# The calling thread's modes.
push_dispatch_mode = _bound("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = _bound("_C._pop_torch_dispatch_stack")
top_dispatch_mode = _bound("utils._python_dispatch._get_current_dispatch_mode")
dispatch_modes_popped = _bound("utils._python_dispatch._disable_current_modes")  # an exporter's too
dispatch_modes_bypassed = _bound("_C._DisableTorchDispatch")
function_mode_count = _bound("_C._len_torch_function_stack")
push_function_mode = _bound("_C._push_on_torch_function_stack")
pop_function_mode = _bound("_C._pop_torch_function_stack")
top_function_mode = _bound("overrides._get_current_function_mode")
function_modes_bypassed = _bound("_C.DisableTorchFunction")
_is_key_included = _bound("_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _bound("_C.DispatchKey.PreDispatch")

# The calling thread's autograd.
is_forward_grad_enabled = _bound("_C._is_fwd_grad_enabled")
set_forward_grad_enabled = _bound("_C._set_fwd_grad_enabled")
any_requires_grad = _bound("_C._any_requires_grad")
_RUN_BACKWARD = _bound("autograd.graph._engine_run_backward.__code__")
top_saved_tensor_hooks = _bound("_C._autograd._top_saved_tensors_default_hooks")

# Tensors, and the nodes of `autograd.Function`s.
TensorBase = _bound("_C.TensorBase")
FunctionBase = _bound("_C._FunctionBase")
version_of = _getter("Tensor._version")
# Methods of a COO tensor. Unlike the public ones, they take one that is not coalesced.
sparse_indices_of, sparse_values_of = _getter("Tensor._indices"), _getter("Tensor._values")
_bound("Tensor._backward_hooks"), _bound("_C._FunctionBase._register_hook_dict")
is_view = _bound("Tensor._is_view")
_address_of = _getter("UntypedStorage._cdata")
output_metadata_of = _getter("_C._FunctionBase._input_metadata")  # the inputs of a node are the Function's outputs
function_of = operator.attrgetter("_forward_cls")

_mapped_axis_of = _bound("_C._functorch.maybe_get_bdim")  # -1 unless `vmap` has wrapped the tensor

# ATen's operators.
schema_of = _getter("ops.aten.add.Tensor._schema")
overload_name_of = _getter("ops.aten.add.Tensor._overloadname")
native_call_of = _getter("ops.aten.add.Tensor._op")
_call_at_key_of = _getter("ops.aten.add.Tensor._op_dk")
_has_kernel = _bound("_C._dispatch_has_kernel")
_has_kernel_for = _bound("_C._dispatch_has_kernel_for_dispatch_key")
_COMPOSITE, _CPU = _bound("_C.DispatchKey.CompositeImplicitAutograd"), _bound("_C.DispatchKey.CPU")
to_copy = _bound("ops.aten._to_copy.default")
unsafe_view = _bound("ops.aten._unsafe_view.default")
softmax = _bound("ops.aten._softmax.default")
log_softmax = _bound("ops.aten._log_softmax.default")
_DECOMPOSITIONS = _bound("_decomp.decomposition_table")

# Tracing with symbolic sizes.
_for_exporting.append(_FAKE_MODE := "_subclasses.fake_tensor.FakeTensorMode")
constant_source = _late("_dynamo.source.ConstantSource")
python_dispatcher = _late("_dispatch.python.enable_python_dispatcher")  # some operators in C++ fix symbolic sizes
patch_shape_settings = _late("fx.experimental._config.patch")

EXPORTING = Names(*_for_exporting)

PYTREE_NODES, tree_leaves, tree_map_only = pytree.SUPPORTED_NODES, pytree.tree_leaves, pytree.tree_map_only

# Where an `nn.Module` keeps its members and its hooks, and which of its methods every call passes through.
MEMBERS = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [vars(nn.modules.module)[f"_global{name}"] for name in HOOKS]
CALL_MACHINERY = frozenset(("_wrapped_call_impl", "_call_impl", "inner", "__getattr__"))
COMPILED_CALL = "_compiled_call_impl"

# Torch's private Python modules, for the tables in `capture/purity.py`.
TENSOR_MODULE, OPERATOR_MODULE, COMPILER_MODULE = "torch._tensor", "torch._ops", "torch._dynamo.convert_frame"
TRANSFORM_MODULES = ("torch._higher_order_ops", "torch._functorch.vmap", "torch._functorch.eager_transforms")
STATEFUL_NATIVES = ("torch._C._distributed", "torch._C.Generator", "torch._C._swap", "torch._C.DisableTorch")
STATELESS_MODULES = (
    *(TENSOR_MODULE, OPERATOR_MODULE, "torch._tensor_str", "torch._VF", "torch._jit_internal", "torch._functorch"),
    *("torch.nn._reduction", "torch.utils._contextlib", "torch.utils._pytree"),
    *("torch._dynamo", "torch._compile", "torch._subclasses"),
)


def _if_present(owner: Any, *names: str) -> list[Any]:
    """What a function mode is given for a call or a read of each. A name that torch has dropped needs no handler."""
    found = [getattr(owner, name) for name in names if hasattr(owner, name)]
    return [one if callable(one) else one.__get__ for one in found]


MEMORY_QUERIES = _if_present(Tensor, "_version", "_base", "_is_view")
# These read a tensor's numbers in C++, before or without any operator.
READING_DATA = _if_present(torch, "_pad_packed_sequence", "_reshape_from_tensor", "choose_qparams_optimized")
READING_DATA += _if_present(torch, "fbgemm_linear_quantize_weight")
VALIDITY_CHECKS = _if_present(torch, "_is_all_true") + _if_present(Tensor, "_is_all_true")


def require(names: Names) -> None:
    if (problem := names.problem()) is not None:
        raise error(problem)


class LocalDispatchMode(TorchDispatchMode):
    """A dispatch mode that only its own thread can see. Entering a `TorchDispatchMode` also sets global flags."""

    def __init__(self) -> None:
        pass

    def __enter__(self) -> Any:
        push_dispatch_mode(self)
        return self

    def __exit__(self, *_: Any) -> None:
        pop_dispatch_mode(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would spend seconds importing Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def storage_of(tensor: Tensor) -> int:
    """A key that is the same for all views of one tensor, and unique while any of them is alive."""
    key: int = _address_of(tensor.untyped_storage())
    return key


def overrides_operations(tensor: Tensor) -> bool:
    """Whether it is of a subclass with operations of its own, which would run on what a fused loop does with it."""
    cls: Any = type(tensor)
    is_default = getattr(cls.__torch_function__, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ or (infects_results(tensor) and not is_default)


def infects_results(tensor: Tensor) -> bool:
    """Whether it is of a subclass that what is computed from it gets too. `nn.Parameter` is not one."""
    return type(tensor) is not Tensor and type(tensor).__torch_function__ is not nn.Parameter.__torch_function__


def set_hooks(tensor: Any, hooks: dict[Any, Any]) -> None:
    """Gives a new tensor that is no leaf the dict to which `register_hook` adds."""
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)


def backward_calls(frame: FrameType | None) -> Iterator[tuple[Any, Any]]:
    """The roots and the `inputs` of each `autograd.grad` or `backward` that this frame is running within."""
    while frame is not None:
        if frame.f_code is _RUN_BACKWARD:
            yield frame.f_locals["t_outputs"], frame.f_locals["args"][3]
        frame = frame.f_back


def unwrapped(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor that a dispatch mode sees under `torch.func`, and which of its axes is the first of `tensor`."""
    axis = 0
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        tensor, axis = inner, axis + (0 <= _mapped_axis_of(tensor) <= axis)
    return tensor, axis


def is_composite(overload: Any) -> bool:
    """Whether its only kernel is a call of other operators."""
    name = overload.name()
    return bool(_has_kernel(name) and _has_kernel_for(name, _COMPOSITE) and not _has_kernel_for(name, _CPU))


OPERATOR_TYPES = frozenset((type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)))


def namespace_of(operator: Any) -> str:
    """For an overload, or all overloads of one name."""
    name: str = getattr(operator, "overloadpacket", operator)._qualified_op_name
    return name.partition("::")[0]


def call_composite(overload: Any, *args: Any, **kwargs: Any) -> Any:
    return _call_at_key_of(overload)(_COMPOSITE, *args, **kwargs)


def decomposed(name: str, *args: Any, **kwargs: Any) -> Any:
    """Computes the ATen operator of that name with other operators, by torch's own formula."""
    return _DECOMPOSITIONS[getattr(torch.ops.aten, name).default](*args, **kwargs)


def decomposition_of(overload: Any) -> Callable[..., Any] | None:
    """Torch's own formula for an operator in terms of others, if it has one."""
    formula: Callable[..., Any] | None = _DECOMPOSITIONS.get(overload)
    return formula


def fake_tensor_mode(**settings: Any) -> Any:
    """With no GPU, torch's own installs a CUDA device guard that dies with its thread, and the next use crashes."""
    return type("FakeMode", (pkgutil.resolve_name(f"torch.{_FAKE_MODE}"),), {"avoid_device_init": False})(**settings)


def is_exporter_listening() -> bool:
    """Whether the calling thread's operations go to an exporter before they reach autograd."""
    return bool(_is_key_included(_PRE_DISPATCH))


def is_transformed() -> bool:
    """Whether tensors are wrapped, so that a recording would see other operations than the step's."""
    require(RUNTIME)
    return is_under_functorch() or has_dual_numbers() or is_jit_tracing()


def set_script_optimization(is_on: bool) -> bool:
    """Switches TorchScript's fusers for the calling thread, and returns how they were. A torch may have none."""
    if not hasattr(torch._C, "_set_graph_executor_optimize"):
        return False
    before: bool = torch._C._get_graph_executor_optimize()
    torch._C._set_graph_executor_optimize(is_on)
    return before


def script_methods(module: Any) -> dict[str, Any]:
    """The compiled methods of a TorchScript module, by name."""
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def script_attributes(module: Any) -> list[str]:
    """The names of a TorchScript module's attributes and tensors, which are not in its `__dict__`."""
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
    return [name for name in kind.get_attributes() if not name.startswith("_is_")]


def forget_optimized_graphs(script: Any) -> None:
    script._debug_flush_compilation_cache()


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of `function` and all that it calls. Dynamo takes seconds to import, so this never does that."""
    disabled = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return run


def hidden_from_dynamo(function: Callable[..., Any]) -> Any:
    """For a callback that runs inside a step with `torch.compile` on it. Unlike `without_dynamo`, it costs no time."""
    with contextlib.suppress(AttributeError, TypeError):  # without this interface, Dynamo only wastes time
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_answer = threading.local()


def call_now(function: Callable[..., Any], layer: nn.Module, *values: Any) -> Any:
    """`function(layer, *values)`. Dynamo calls it while it traces, and takes the result for a constant.

    `values` are constants, sizes, which may be symbolic, or objects.
    """
    if not torch.compiler.is_dynamo_compiling():
        return function(layer, *values)
    from torch._dynamo.comptime import comptime

    comptime(_call_while_tracing)
    return _take_answer()


def _call_while_tracing(context: Any) -> None:
    def real(variable: Any) -> Any:
        if hasattr(variable, "sym_num"):
            return variable.sym_num
        return variable.value if hasattr(variable, "value") else variable.as_python_constant()

    names = ("function", "layer", "values")
    function, layer, values = (context.get_local(n)._i_will_not_complain_if_bc_breaks_VariableTracker() for n in names)
    _answer.value = real(function)(real(layer), *map(real, values.items))


@constant_for_dynamo
def _take_answer() -> Any:
    return vars(_answer).pop("value")


@constant_for_dynamo
def guard_on(value: Any) -> None:
    """Makes Dynamo trace again when this constant changes."""


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def hook_counts(module: nn.Module) -> tuple[int, int, int]:
    """After `forward`, before it, and around backward."""
    backward = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return len(module._forward_hooks), len(module._forward_pre_hooks), backward


def set_pre_hooks(module: nn.Module, hooks: dict[int, Any]) -> None:
    module._forward_pre_hooks = hooks


def weight_names(rnn: nn.RNNBase) -> list[list[str]]:
    """For each layer and direction."""
    return [list(names) for names in rnn._all_weights]


RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")  # an `nn.RNNBase` holds its weights again in these

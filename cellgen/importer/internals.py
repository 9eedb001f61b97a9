"""The private names of torch that recording a step relies on.

They are looked for before a step starts, since one that has half run cannot be run again as a plain loop.
"""

from __future__ import annotations

from ..frontend.context import error
from ..runtime.internals import RUNTIME, Names

RECORDING = Names(
    *RUNTIME.names,
    *("_C._push_on_torch_dispatch_stack", "_C._pop_torch_dispatch_stack", "_C._DisableTorchDispatch"),
    *("_C._is_fwd_grad_enabled", "_C._set_fwd_grad_enabled", "_C._autograd._top_saved_tensors_default_hooks"),
    "_C._any_requires_grad",
    *("_C._dispatch_has_kernel", "_C._dispatch_has_kernel_for_dispatch_key", "_C.DispatchKey.PreDispatch"),
    *("_C._dispatch_tls_is_dispatch_key_included", "_C.DispatchKey.CompositeImplicitAutograd"),
    *("_C._get_cudnn_enabled", "_C._set_cudnn_enabled", "_C._get_mkldnn_enabled", "_C._set_mkldnn_enabled"),
    *("_C.DisableTorchFunction", "_C._FunctionBase._input_metadata", "overrides._get_current_function_mode"),
    *("utils._python_dispatch._disable_current_modes", "utils._python_dispatch._get_current_dispatch_mode"),
    *("UntypedStorage._cdata", "Tensor._version", "Tensor._is_view"),
    *("ops.aten.add.Tensor._op", "ops.aten.add.Tensor._op_dk", "ops.aten.add.Tensor._schema"),
)
EXPORTING = Names(
    *("_C._len_torch_function_stack", "_C._push_on_torch_function_stack", "_C._pop_torch_function_stack"),
    *("compiler._is_compiling_flag", "compiler._is_exporting_flag", "nn.Module._wrapped_call_impl"),
    *("_subclasses.fake_tensor.FakeTensorMode", "_dynamo.source.ConstantSource", "fx.experimental._config"),
)


def require(names: Names) -> None:
    if (problem := names.problem()) is not None:
        raise error(problem)

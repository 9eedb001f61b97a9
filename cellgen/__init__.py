"""cellgen compiles the equations of a recurrent cell into fused kernels and an `nn.Module`."""

import importlib
from builtins import abs, round  # noqa: UP029
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .decorator import Cell, cell
from .errors import CellError
from .frontend.language.children import child, max_children, mean_children, num_children, softmax_children, sum_children
from .frontend.language.convolution import conv1d, conv2d
from .frontend.language.draws import categorical, dropout, normal, uniform, zoneout
from .frontend.language.functions import (
    atan,
    ceil,
    clamp,
    cos,
    custom_grad,
    detach,
    elu,
    emit,
    erf,
    exp,
    expm1,
    floor,
    fmod,
    frac,
    gelu,
    hardsigmoid,
    hardtanh,
    leaky_relu,
    log,
    log1p,
    logsigmoid,
    maximum,
    minimum,
    relu,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
    trunc,
    where,
)
from .frontend.language.indices import argmax, embedding, gather, one_hot, scatter, scatter_add
from .frontend.language.matrices import cholesky, inverse, solve
from .frontend.language.parameters import buffer, eye, layer_norm, linear, param, rms_norm
from .frontend.language.parts import concat, flip, repeat_interleave, roll, stack, unbind
from .frontend.language.products import einsum, outer
from .frontend.language.reductions import cumsum, log_softmax, logsumexp, normalize, softmax
from .frontend.language.shapes import expand, flatten, reshape, squeeze, transpose, unflatten, unsqueeze, view
from .frontend.language.size import D, Dim, H, Length
from .frontend.language.value import Value
from .frontend.tracing.annotations import Children, Edge, Index, Init, Input, State, Static
from .runtime import BackendError, Forest
from .runtime.imports import whole_imports as _whole_imports
from .runtime.internals import private_imports as _private_imports

if TYPE_CHECKING:
    from .importer.fuse.targets import fuse
    from .importer.modules.module import from_module
    from .importer.modules.rnn import from_rnn
    from .importer.modules.trees import from_tree_module
    from .importer.scan.scanning import scan

    bench: Callable[..., Any]
    check: Callable[..., Any]
    explain: Callable[..., Any]

__all__ = [
    "BackendError",
    "Cell",
    "CellError",
    "Children",
    "D",
    "Dim",
    "Edge",
    "Forest",
    "H",
    "Index",
    "Init",
    "Input",
    "Length",
    "State",
    "Static",
    "Value",
    "abs",
    "argmax",
    "atan",
    "bench",
    "buffer",
    "categorical",
    "ceil",
    "cell",
    "check",
    "child",
    "cholesky",
    "clamp",
    "concat",
    "conv1d",
    "conv2d",
    "cos",
    "cumsum",
    "custom_grad",
    "detach",
    "dropout",
    "einsum",
    "elu",
    "embedding",
    "emit",
    "erf",
    "exp",
    "expand",
    "explain",
    "expm1",
    "eye",
    "flatten",
    "flip",
    "floor",
    "fmod",
    "frac",
    "from_module",
    "from_rnn",
    "from_tree_module",
    "fuse",
    "gather",
    "gelu",
    "hardsigmoid",
    "hardtanh",
    "inverse",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log1p",
    "log_softmax",
    "logsigmoid",
    "logsumexp",
    "max_children",
    "maximum",
    "mean_children",
    "minimum",
    "normal",
    "normalize",
    "num_children",
    "one_hot",
    "outer",
    "param",
    "relu",
    "repeat_interleave",
    "reshape",
    "rms_norm",
    "roll",
    "round",
    "rsqrt",
    "scan",
    "scatter",
    "scatter_add",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "softmax_children",
    "softplus",
    "solve",
    "sqrt",
    "squeeze",
    "stack",
    "sum_children",
    "tanh",
    "transpose",
    "trunc",
    "unbind",
    "unflatten",
    "uniform",
    "unsqueeze",
    "view",
    "where",
    "zoneout",
]

_IMPORTERS = {  # imported on first use, which takes a while
    "from_module": "modules.module",
    "from_rnn": "modules.rnn",
    "from_tree_module": "modules.trees",
    "fuse": "fuse.targets",
    "scan": "scan.scanning",
}


@_whole_imports()
def __getattr__(name: str) -> Any:
    if name in _IMPORTERS:
        with _private_imports():
            module = importlib.import_module(f".importer.{_IMPORTERS[name]}", __name__)
        return globals().setdefault(name, getattr(module, name))
    if name in ("bench", "check", "explain"):
        return getattr(importlib.import_module(".tools.cli.functions", __name__), name)
    if name == "specs":  # they import this module
        return importlib.import_module(".specs", __name__)
    raise AttributeError(f"module 'cellgen' has no attribute {name!r}")

"""What generated code needs to run. It imports nothing else of cellgen, and each emitted package has a copy."""

from .c.backend import CBackend, tile_for_cache
from .constructor import build_layer
from .errors import BackendError, CellError
from .forest import Forest
from .layouts import Steps, Waves
from .noise import random_like
from .parameters import Parameter
from .signature import (
    CompiledCell,
    Form,
    Limit,
    LinearForm,
    NotLinear,
    Signature,
    SizedArgument,
    SizedInput,
    State,
    Tables,
    WeightUse,
    require,
)
from .torch.causal import causal_dot
from .torch.operations import (
    custom_grad,
    embedding,
    gather,
    grouped_linear,
    limited_grad,
    mask_gradient,
    masked_product,
    rounded,
    scatter,
    stencil,
)
from .torch.positions import at_positions, filled

__all__ = [
    "BackendError",
    "CBackend",
    "CellError",
    "CompiledCell",
    "Forest",
    "Form",
    "Limit",
    "LinearForm",
    "NotLinear",
    "Parameter",
    "Signature",
    "SizedArgument",
    "SizedInput",
    "State",
    "Steps",
    "Tables",
    "Waves",
    "WeightUse",
    "at_positions",
    "build_layer",
    "causal_dot",
    "custom_grad",
    "embedding",
    "filled",
    "gather",
    "grouped_linear",
    "limited_grad",
    "mask_gradient",
    "masked_product",
    "random_like",
    "require",
    "rounded",
    "scatter",
    "stencil",
    "tile_for_cache",
]

"""What a recording needs to know of an ATen operator, worked out once for each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals

# These take only a shape, a dtype or a device from their argument.
LIKE = ("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty")
BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")  # with the same arguments
# How the names start of those that answer from a tensor's shape or layout alone.
_OF_METADATA = ("sym_", "size", "stride", "dim", "numel", "layout", "is_contiguous", "is_same_size", "_has_")
_SPECIAL = ("lift_fresh", "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
_LOOKUPS = ("index", "index_select", "embedding", "gather", "take")
# These raise an error for some numbers, where a kernel gives NaN, or leaves them out if their result is unused.
_RAISING = ("_linalg_check_errors", "binary_cross_entropy", "floor_divide", "remainder", "fmod", *_LOOKUPS)
_ROUNDING = ("sign", "sgn", "floor", "ceil", "round", "trunc")
_CHECK_THEIR_DATA = ("bernoulli", "bernoulli_", "multinomial", "normal", "poisson")

_known: dict[int, Operator] = {}


class Operator:
    """The facts about one overload. `describe` makes one object for each, so it is hashed by identity."""

    def __init__(self, overload: Any) -> None:
        schema = internals.schema_of(overload)
        self.arguments = arguments = schema.arguments
        self.overload, self.run = overload, internals.native_call_of(overload)
        self.name: str = overload.overloadpacket.__name__
        # For each argument, whether a Python int in it is a size or an axis. If not, it is a number to compute with.
        self.sizes = tuple(self.name == "arange" or "int" in str(argument.type).lower() for argument in arguments)
        self.sizes_by_name = {argument.name for argument, is_size in zip(arguments, self.sizes) if is_size}
        self.written = tuple(
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if (argument.alias_info and argument.alias_info.is_write)
            or (self.name in BATCH_NORMS and argument.name == "running_mean")  # which its schema leaves out
        )
        self.draws = torch.Tag.nondeterministic_seeded in overload.tags
        self.reshapes_in_place = torch.Tag.inplace_view in overload.tags
        self.takes_shape_only = self.name in LIKE
        values = ["Tensor" not in str(result.type) for result in schema.returns]
        reads_data = any(values) and not self.name.startswith(_OF_METADATA)
        self.answers = reads_data and all(values)  # it turns tensors into Python values, as `item` does
        # Autograd gives these a gradient of zeros, where kernels give none at all.
        self.is_flat = self.name.removesuffix("_") in _ROUNDING or any(a.name == "rounding_mode" for a in arguments)
        self.checks_data = self.name in (*_RAISING, *_CHECK_THEIR_DATA) or "check_errors" in str(schema)
        self.is_label = overload.namespace == "profiler"  # of `record_function`, which computes nothing
        self.is_effect = not schema.returns and not self.written
        is_shaped_by_data = torch.Tag.dynamic_output_shape in overload.tags and self.name != "one_hot"
        self.is_special = self.is_effect or reads_data or is_shaped_by_data or self.name in _SPECIAL
        self.is_special |= self.checks_data or "sparse" in self.name or "mkldnn" in self.name.split("_")[1:]

    @functools.cached_property
    def is_composite(self) -> bool:
        """Autograd splits such an operator into simpler ones. In inference mode the recording has to do that."""
        return internals.is_composite(self.overload)

    def __repr__(self) -> str:
        return str(self.overload)


def describe(overload: Any) -> Operator:
    return _known.get(id(overload)) or _known.setdefault(id(overload), Operator(overload))


def with_safe_settings(operator: Operator, args: Sequence[Any]) -> Sequence[Any]:
    """Replaces a draw's tensor arguments by 0.5, since a probability from made-up data may be out of range."""
    if operator.name not in _CHECK_THEIR_DATA:
        return args
    kept = len(operator.written)
    return [*args[:kept], *(torch.full_like(a, 0.5) if isinstance(a, Tensor) else a for a in args[kept:])]

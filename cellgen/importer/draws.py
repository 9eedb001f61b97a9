"""ATen's random operations as functions of uniform numbers: in the cell as values, and in the check as tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Uniform = Callable[[], Any]  # each call gives fresh numbers in [0, 1)


class Draw(NamedTuple):
    shape: Sequence[int]
    formula: Callable[..., Any]  # takes a `Uniform`, then the settings
    settings: tuple[Any, ...]  # numbers or tensors


def _bernoulli(uniform: Uniform, p: Any) -> Any:
    return uniform() < p


def _uniform(uniform: Uniform, low: float, high: float) -> Any:
    return uniform() if (low, high) == (0, 1) else low + (high - low) * uniform()


def _normal(uniform: Uniform, mean: Any, std: Any) -> Any:
    # Box and Muller's transform.
    return mean + std * ((-2 * (1 - uniform()).log()).sqrt() * (2 * math.pi * uniform()).cos())


def read_draw(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Draw | None:
    """None for an operation that is not random, or not one of those that can be imported."""
    name, schema = operator.overloadpacket.__name__, operator._schema.arguments
    given = {a.name: a.default_value for a in schema} | dict(zip((a.name for a in schema), args)) | dict(kwargs)
    if given.get("generator") is not None:
        return None
    shape = given["self"].shape if isinstance(given.get("self"), Tensor) else given.get("size", ())
    match name:
        case "bernoulli" | "bernoulli_":
            return Draw(shape, _bernoulli, (given.get("p", given["self"]),))
        case "rand" | "rand_like" | "uniform_":
            return Draw(shape, _uniform, (given.get("from", 0), given.get("to", 1)))
        case "randn" | "randn_like" | "normal_":
            return Draw(shape, _normal, (given.get("mean", 0), given.get("std", 1)))
    return None

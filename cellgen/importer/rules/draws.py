"""ATen's random operations as functions of uniform numbers: in the cell as values, and in the check as tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...frontend.context import error
from ...frontend.language import functions as f
from ...frontend.language.draws import noise
from ...frontend.language.value import Value
from ...ir.types import EDGE, STEP
from ...runtime.noise import uniform as hashed
from ..internals import schema_of
from ..lowering.iteration_space import EVERY_ROW, ROWS
from ..lowering.rows import IndexMap, RowTensors

_SMALLEST = 2.0**-25  # half the spacing of the uniform numbers


class Draw(NamedTuple):
    shape: Sequence[int]
    formula: Callable[..., Any]  # takes `uniforms` arrays of that shape, in [0, 1), and then the settings
    settings: tuple[Any, ...]  # numbers or tensors
    uniforms: int = 1


def _bernoulli(u: Any, p: Any) -> Any:
    return u < p


def _uniform(u: Any, low: Any, high: Any) -> Any:
    return u if _is(low, 0) and _is(high, 1) else low + (high - low) * u


def _normal(radius: Any, angle: Any, mean: Any, std: Any) -> Any:
    # Box and Muller's transform.
    standard = (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()
    return standard if _is(mean, 0) and _is(std, 1) else mean + std * standard


def _exponential(u: Any, rate: Any) -> Any:
    positive = -(-u.clamp(min=_SMALLEST)).log1p()  # never 0, since Gumbel noise takes its logarithm
    return positive if _is(rate, 1) else positive / rate


def _category(u: Any, chances: Any) -> Any:
    cumulative = chances.cumsum(-1)
    total = cumulative.amax(-1, keepdim=True)
    # The second test keeps rounding from passing the last class that has a chance.
    return ((cumulative <= u * total) * (cumulative < total)).sum(-1, keepdim=True)


def _is(setting: Any, number: float) -> bool:
    return isinstance(setting, int | float) and setting == number


def read_draw(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Draw | None:
    """None for an operation that is not random, or not one of those that can be fused."""
    name, schema = operator.overloadpacket.__name__, schema_of(operator).arguments
    given = {a.name: a.default_value for a in schema} | dict(zip((a.name for a in schema), args)) | dict(kwargs)
    if given.get("generator") is not None:
        return None
    shape = given["self"].shape if isinstance(given.get("self"), Tensor) else given.get("size", ())
    match name:
        case "bernoulli" | "bernoulli_":
            return Draw(shape, _bernoulli, (given.get("p", given["self"]),))
        case "rand" | "rand_like" | "uniform_":
            return Draw(shape, _uniform, (given.get("from", 0), given.get("to", 1)))
        case "randn" | "randn_like" | "normal_" | "normal":
            settings = given.get("mean", 0), given.get("std", 1)
            shape = torch.broadcast_shapes(shape, *(one.shape for one in settings if isinstance(one, Tensor)))
            return Draw(shape, _normal, settings, uniforms=2)
        case "exponential" | "exponential_":
            return Draw(shape, _exponential, (given["lambd"],))
        case "multinomial" if given["num_samples"] == 1:
            return Draw((*shape[:-1], 1), _category, (given["self"],))
    return None


class DrawLayout(NamedTuple):
    """How a row's random numbers are laid out in a drawn tensor, whose shape is seen as `sizes`."""

    sizes: list[int]
    rows: int | None  # which of them is the batch

    @staticmethod
    def of(shape: Sequence[int], batch: int, lengths: Collection[int] = ()) -> DrawLayout:
        merged = [axis for axis, size in enumerate(shape) if size % batch == 0]
        axis = min(merged, key=lambda axis: shape[axis] != batch, default=None)
        sizes, rows = list[int](), None
        for place, size in enumerate(shape):
            if place == axis:
                sizes, rows, size = [*sizes, batch], len(sizes), size // batch
            prime = next((prime for prime in lengths if size % prime == 0), 1)
            sizes += [part for part in (size // prime, prime) if part > 1]
        return DrawLayout(sizes, rows)

    @property
    def own(self) -> list[int]:
        return [size for axis, size in enumerate(self.sizes) if axis != self.rows]

    def arranged(self, numbers: Tensor, shape: Sequence[int]) -> Tensor:
        """Puts numbers of shape `[rows, count]` into the drawn tensor's `shape`."""
        return numbers.reshape(len(numbers), *self.own).movedim(0, self.rows or 0).reshape(tuple(shape))

    def numbers(self, keys: Tensor, salt: int, shape: Sequence[int]) -> Tensor:
        return self.arranged(hashed(keys, salt, math.prod(self.own)), shape)


def follow(
    rows: RowTensors, draw: Draw | None, settings: Sequence[Any] = (), name: str = "a random operation"
) -> IndexMap:
    """Lowers a draw. `settings` are the draw's, with an index map for each tensor that has one."""
    if draw is None:
        raise error(
            f"this use of {name!r} cannot be fused. Build it from dropout, bernoulli, rand_like, randn_like or "
            "multinomial of one sample, with no generator="
        )
    if 0 in draw.shape:  # for the children of a leaf
        return rows.filled(0, draw.shape)
    layout = DrawLayout.of(draw.shape, rows.batch, rows.views.lengths)
    if layout.rows is None and not rows.trace.tree and not rows.is_one_sequence:
        raise error(
            "these random numbers are shared by the whole batch, and drawn again at every step. Draw a row for "
            "each sequence, or draw them once before the loop. For weight dropout, from_module does that with "
            "torch.nn.utils.parametrize"
        )
    kind = EDGE if rows.trace.tree and layout.rows is not None else STEP
    numbers = torch.tensor([EVERY_ROW]) if layout.rows is None else torch.arange(rows.batch)
    uniforms = []
    for _ in range(draw.uniforms):
        rows.drawn[rows.trace.draws] = layout
        # Each mode of a module has its own cell, so one that draws does so whatever the layer's mode.
        features = rows.views.features(noise(rows.trace, rows.views.widths(layout.own), kind, always=True))
        uniforms.append(IndexMap(layout.arranged(features.flatten() * ROWS + numbers[:, None], draw.shape)))
    if draw.formula is not _category:
        return rows.pointwise(lambda *values: f.detach(draw.formula(*values)), *uniforms, *settings)

    def choose(u: Value, chances: Value, _: Sequence[int]) -> Value:
        index = _category(u, f.detach(chances))._node.map("as_indices")
        rows.trace.index_bounds[index] = chances._node.width
        return Value(index)

    chosen: IndexMap = rows.along(choose, [*uniforms, *settings], [-1], last=True)
    return chosen


class SameDraws:
    """The numbers that a cell draws in one step from `keys`, which has a row for each sequence."""

    def __init__(self, keys: Tensor) -> None:
        self._keys, self._salts = keys, itertools.count()

    def numbers(self, draw: Draw) -> Tensor:
        drawn: Tensor = draw.formula(*(self.uniform(draw) for _ in range(draw.uniforms)), *draw.settings)
        return drawn.detach()

    def uniform(self, draw: Draw) -> Tensor:
        return DrawLayout.of(draw.shape, len(self._keys)).numbers(self._keys, next(self._salts), draw.shape)

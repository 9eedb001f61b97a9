"""Compares an imported cell with its module, in values and gradients, before it is accepted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CellError
from ..runtime import noise
from .draws import read_draw
from .layers import ModuleLayer, Variant
from .sandbox import Sandbox, dotted
from .step import Convention, definition_of, state_name
from .tracer import OnTheCpu

# A wrong formula is wrong by far more. These only have to allow for rounding, whatever the order of the sums.
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}


class _SameDraws(OnTheCpu):
    """Gives the module the random numbers that the cell makes from `keys`."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keys, self._salt = keys, 0

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        draw = read_draw(operator, args, kwargs)
        result = operator(*args, **kwargs)
        if draw is None:
            return result
        batch, shape = len(self._keys), list(draw.shape)
        axis = shape.index(batch)

        def uniform() -> Tensor:
            self._salt += 1
            rows = noise.uniform(self._keys, self._salt - 1, math.prod(shape) // batch)
            return rows.view(batch, *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)

        return result.copy_(draw.formula(uniform, *draw.settings))


def find_difference(sandbox: Sandbox, convention: Convention, variant: Variant, batch: int) -> str | None:
    """What differs, if anything. `batch` is not the one that was traced."""
    layer = ModuleLayer([sandbox.module], [(variant, variant)], backend="torch")
    difference = None
    # Rounding can put one number on the other side of a kink, so a difference only counts if it comes again.
    # Some cells, such as those that take a log, give finite results only on positive numbers.
    for seed, positive in enumerate((False, False, True)):
        expected, found = _run_both(sandbox, convention, layer, batch, seed, positive)
        if positive or all(bool(value.isfinite().all()) for value in expected.values()):
            wrong = _differing(found, expected, _TOLERANCES[sandbox.dtype])
            if not wrong:
                return None
            if difference is not None:
                break
            difference = wrong[0]
    return difference


def _run_both(
    sandbox: Sandbox, convention: Convention, layer: ModuleLayer, batch: int, seed: int, positive: bool
) -> list[dict[str, Tensor]]:
    tensors = convention.examples(batch, sandbox.dtype, positive)
    x, states, inputs = convention.split(tensors)
    torch.default_generator.manual_seed(seed)
    y, final = layer.step(x, tuple(state[None] for state in states), **inputs)
    found = [y, *(state[0] for state in (final if isinstance(final, tuple) else (final,)))]
    torch.default_generator.manual_seed(seed)
    with _SameDraws(noise.draw_keys(batch, x.device, sandbox.dtype)):
        expected = convention.read(convention.run(sandbox.module, [tensor.clone() for tensor in tensors]), batch)

    names = [state_name(index) for index in range(len(states))]
    sources = dict(zip(("x", *names, *inputs), tensors)) | {dotted(path): t for t, path in sandbox.leaves.items()}
    sources = {f"the gradient of {name}": tensor for name, tensor in sources.items() if tensor.requires_grad}
    weights = [torch.randn(value.shape, dtype=sandbox.dtype) for value in expected]

    def summary(values: Sequence[Tensor]) -> dict[str, Tensor]:
        loss = sum(((value * weight).sum() for value, weight in zip(values, weights)), x.sum() * 0)
        try:
            gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
        except RuntimeError as cause:
            raise CellError(f"the module's backward fails: {cause}", *definition_of(sandbox.module)) from cause
        labels = ("the output", *(f"the new {name}" for name in names), *sources)
        return {label: value.detach().double() for label, value in zip(labels, (*values, *gradients))}

    return [summary(expected), summary(found)]


def _differing(found: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> list[str]:
    sizes = {name: float(value.nan_to_num(0, 0, 0).norm()) for name, value in expected.items()}
    # A gradient that should cancel to zero, like that of a bias before a norm, is only as small as rounding lets it be.
    floor = 1e-3 * max(sizes.values())

    def is_close(name: str) -> bool:
        if found[name].shape != expected[name].shape:
            return False
        distance = torch.where(expected[name].isfinite(), found[name] - expected[name], 0).norm()
        return float(distance) <= tolerance * (sizes[name] + floor)

    return [name for name in expected if not is_close(name)]

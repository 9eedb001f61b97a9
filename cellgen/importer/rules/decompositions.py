"""For an operator with no rule: torch's own decomposition, if it keeps the operator's gradient.

That table is written for values, so each formula is first tried on numbers at which gradients tend to go wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..capture.operators import Operator
from ..internals import decomposition_of, dispatch_modes_bypassed, storage_of, tree_leaves, tree_map_only

_ORDINARY = (0.0, 1.0, -1.0, 0.5, -0.3, 2.0, 3.0, -3.0)
_TRIALS = (_ORDINARY, (*_ORDINARY, 1e-30, 100.0, -100.0, 1e30), (*_ORDINARY, math.inf, -math.inf))


def faithful_formula(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    formula = decomposition_of(operator.overload)
    if formula is None or operator.written or operator.draws:
        return None
    generator = torch.Generator().manual_seed(0)
    with dispatch_modes_bypassed(), torch.enable_grad():
        for numbers in _TRIALS * 4:

            def drawn(like: Tensor, numbers: Sequence[float] = numbers) -> Tensor:
                if not like.is_floating_point():
                    return like
                places = torch.randint(len(numbers), like.shape, generator=generator)
                return torch.tensor(numbers, dtype=like.dtype)[places].requires_grad_(like.requires_grad)

            given = tree_map_only(Tensor, drawn, (list(args), kwargs))
            try:
                expected, found = (_with_gradients(function, *given) for function in (operator.overload, formula))
            except (RuntimeError, TypeError, ValueError, AssertionError):
                return None
            is_view = storage_of(expected[0]) in {storage_of(one) for one in given[0] if isinstance(one, Tensor)}
            if is_view or len(expected) != len(found) or not all(map(_agrees, expected, found)):
                return None
    return formula


def _with_gradients(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    results = [one for one in tree_leaves(function(*args, **kwargs)) if isinstance(one, Tensor)]
    leaves = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor) and one.requires_grad]
    ends = [one for one in results if one.requires_grad]
    weights = [torch.linspace(1, 2, one.numel(), dtype=one.dtype).view(one.shape) for one in ends]
    gradients = (
        torch.autograd.grad(ends, leaves, weights, materialize_grads=True) if ends else map(torch.zeros_like, leaves)
    )
    return [*results, *gradients]


def _agrees(expected: Tensor, found: Tensor) -> bool:
    """Where torch's own gives NaN, anything will do."""
    if expected.shape != found.shape:
        return False
    return bool((torch.isclose(found.double(), expected.double(), rtol=1e-3, atol=1e-4) | expected.isnan()).all())

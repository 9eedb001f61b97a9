"""Helpers for the tests of `fuse`: a fused function must equal its original in all that can be seen of it."""

import copy
import dataclasses
import types

import torch
from torch import Tensor, nn

from cellgen import fuse
from cellgen.importer.fuse import sites


def seen(value, path="result", visited=None):
    """All that can be read from a value, by path."""
    visited = set() if visited is None else visited
    if isinstance(value, nn.Module | types.SimpleNamespace) or dataclasses.is_dataclass(value):
        if id(value) in visited:
            return {}
        visited.add(id(value))
        own = {name: item for name, item in vars(value).items() if "hook" not in name and not callable(item)}
        return seen(dict(sorted(own.items())), path, visited)
    if isinstance(value, dict | list | tuple):
        found = {path: (type(value).__name__, len(value))}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            found |= seen(item, f"{path}[{key!r}]", visited)
        return found
    return {path: value}


def differences(found, expected, tolerance=1e-9, may_spoil_backward=False):
    """The paths at which two `(result, arguments)` differ: in type, value, `requires_grad` or any gradient."""
    sides = [seen(side) for side in (found, expected)]
    if list(sides[0]) != list(sides[1]):
        return sorted(sides[0].keys() ^ sides[1].keys()) or ["the order"]
    generator = torch.Generator().manual_seed(0)
    tensors = [path for path, value in sides[1].items() if isinstance(value, Tensor) and value.requires_grad]
    weights = {path: torch.randn(sides[1][path].shape, generator=generator) for path in tensors}
    wrong = [path for path in sides[1] if not _is_close(sides[0][path], sides[1][path], tolerance)]
    leaves = [path for path in tensors if sides[1][path].is_leaf]
    if wrong or not leaves:
        return wrong
    gradients = []
    for side in sides[::-1]:
        loss = sum((side[path] * weights[path]).sum() for path in tensors)
        try:
            gradients.append(torch.autograd.grad(loss, [side[path] for path in leaves], retain_graph=True))
        except RuntimeError:
            if side is sides[0] or not may_spoil_backward:
                raise
            return []  # the original has written to something that its own backward needs
    return [f"the gradient of {path}" for path, *pair in zip(leaves, *gradients) if not _is_close(*pair, tolerance)]


def _is_close(one, other, tolerance):
    if type(one) is not type(other):
        return False
    if not isinstance(one, Tensor):
        return callable(one) or one == other
    if (one.shape, one.dtype, one.requires_grad) != (other.shape, other.dtype, other.requires_grad):
        return False
    return torch.allclose(one.double(), other.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def run_with_reports(function, *args, **kwargs):
    token = sites.reports.set(reports := [])
    try:
        return function(*args, **kwargs), reports
    finally:
        sites.reports.reset(token)


def assert_fused(function, *args, backend="torch", tolerance=1e-9, calls=1):
    """Returns the reports of its loops. At least one must have been fused."""
    fused, own, others = fuse(function, backend=backend), copy.deepcopy(args), copy.deepcopy(args)
    for _ in range(calls):
        found, reports = run_with_reports(fused, *own)
        wrong = differences((found, own), (function(*others), others), tolerance)
        assert not wrong, wrong
        assert any(report.fused_steps for report in reports), list(map(str, reports))
    return reports

"""`cellgen.explain`, `cellgen.check` and `cellgen.bench`, for a function or a model that has been through `fuse`."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...importer.capture.structures import flatten, labels
from ...importer.fuse import sites
from ...importer.fuse.reports import Report
from ...importer.fuse.sources import is_fused
from ..bench import interleave

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3}  # relative, in norm. 16 bits get `_ROUGH`
_ROUGH = 5e-2

Call = functools.partial[Any]


def may_be_fused(target: Any) -> bool:
    if not isinstance(target, nn.Module):
        return isinstance(target, FunctionType | MethodType | functools.partial)
    members = [one for module in target.modules() for kind in type(module).__mro__ for one in vars(kind).values()]
    members += [value for module in target.modules() for value in vars(module).values()]
    functions = [one for member in members for one in (member, getattr(member, "__wrapped__", None))]
    scopes = {id(one.__globals__): one.__globals__ for one in functions if isinstance(one, FunctionType)}
    functions += [value for scope in scopes.values() for value in scope.values()]  # a fused module's helpers
    return any(is_fused(one.__code__) for one in functions if isinstance(one, FunctionType | MethodType))


def explain(call: Call) -> None:
    reports: list[Report] = []
    with _setting(sites.reports, reports):
        call()
    in_order = sorted(reports, key=lambda report: report.where)
    print("\n".join(dict.fromkeys(map(str, in_order))) or "No loop of a fused function ran.")


def check(call: Call) -> None:
    found, expected = _summary(_copied(call), True), _summary(_copied(call), False)
    failures = [f"{name} is missing on one side" for name in found.keys() ^ expected.keys()]
    floor = 1e-3 * max([_size(value) for value in expected.values() if isinstance(value, Tensor)], default=0)
    for name, value in expected.items():
        other = found.get(name, value)
        if not isinstance(value, Tensor) or not isinstance(other, Tensor):
            is_plain = isinstance(value, int | float | str) or isinstance(other, Tensor)
            failures += [f"{name} is {other!r}, not {value!r}"] * (is_plain and repr(other) != repr(value))
        elif (value.shape, value.dtype) != (other.shape, other.dtype):
            failures.append(f"{name} has another shape or dtype")
        else:
            is_equal = (other == value) | (other.isnan() & value.isnan())
            distance = torch.where(is_equal, 0, other.double() - value.double()).norm()
            print(f"{name}: relative error {(error := float(distance) / (_size(value) + floor or 1)):.1e}")
            tolerance = _TOLERANCES.get(value.dtype, _ROUGH if value.is_floating_point() else 0)
            failures += [f"{name} differs from the original's"] * (not error <= tolerance)
    if failures:
        raise AssertionError("; ".join(failures))


def bench(call: Call) -> dict[str, dict[str, Any]]:
    def work(fuses: bool) -> Callable[[], object]:
        return functools.partial(_summary, _copied(call), fuses, is_timed=True)

    tensors = [leaf for leaf in flatten((call.args, call.keywords))[0] if isinstance(leaf, Tensor)]
    device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    timings = interleave({"cellgen": work(True), "eager": work(False)}, device)
    for name, timing in timings.items():
        print(f"{name:8}{timing.best_ms:10.3f} ms{timings['eager'].best_ms / timing.best_ms:8.2f}x")
    return {name: timing._asdict() for name, timing in timings.items()}


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _copied(call: Call) -> Call:
    """The call on copies of its arguments and of its model, since it may change them."""
    parts = call.func, call.args, call.keywords
    tensors = [leaf for leaf in flatten(parts)[0] if isinstance(leaf, Tensor)]
    for _, model in _models(call):
        tensors += [leaf for module in model.modules() for leaf in flatten(vars(module))[0] if isinstance(leaf, Tensor)]
    # Torch cannot copy the result of an operation.
    memo = {id(one): one.detach().clone().requires_grad_() for one in tensors if not one.is_leaf}
    function, args, keywords = copy.deepcopy(parts, memo)
    return functools.partial(function, *args, **keywords)


def _models(call: Call) -> list[tuple[int, nn.Module]]:
    things = [getattr(call.func, "__self__", call.func), *flatten((call.args, call.keywords))[0]]
    return [(place, thing) for place, thing in enumerate(things) if isinstance(thing, nn.Module)]


def _summary(call: Call, fuses: bool, is_timed: bool = False) -> dict[str, Any]:
    """The results of one call and the gradients of a sum of them, by name."""
    with _setting(sites.is_off, not fuses):
        leaves, structure = flatten(call())
    summary = dict(zip(labels("result", structure), leaves))
    given, structure = flatten({"args": call.args, "kwargs": call.keywords})
    sources = dict(zip(labels("", structure), given))
    sources |= {f"{name} of model {at}": one for at, model in _models(call) for name, one in model.named_parameters()}
    sources = {name: one for name, one in sources.items() if isinstance(one, Tensor) and one.requires_grad}
    results = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    if results and sources:
        generator = torch.Generator().manual_seed(0)
        weights = [1 if is_timed else torch.randn(one.shape, generator=generator).to(one.device) for one in results]
        loss: Any = sum((result * weight).sum() for result, weight in zip(results, weights))
        gradients = torch.autograd.grad(loss, list(sources.values()), retain_graph=True, materialize_grads=True)
        summary |= {f"the gradient of {name}": gradient for name, gradient in zip(sources, gradients)}
    return {name: value.detach() if isinstance(value, Tensor) else value for name, value in summary.items()}


def _size(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())

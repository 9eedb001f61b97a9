"""Linear recurrences for which others have written GPU kernels by hand, and how to call those kernels."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from loops import LOOPS
from torch import Tensor

from cellgen import Cell, H, Input, State, Value, cell
from cellgen.tools.bench import Batch, Task, Workload
from cellgen.tools.bench.contenders import check, of_layer
from cellgen.tools.bench.workload import Contender

_CHECKED_STEPS = 128  # two of a chunked kernel's chunks. These recurrences forget, so rounding does not grow


@cell
def first_order(x: Annotated[Input, H], keep: Annotated[Input, H], h: State) -> Value:
    return keep * h + x


class Rival(NamedTuple):
    distribution: str
    function: str  # "module:name"
    arranged: Callable[..., Sequence[Tensor]]  # its arguments, from the cell's, which have time first
    restored: Callable[[Any], Tensor]  # the cell's output, as a view of its result
    keywords: Mapping[str, Any] = {}


class Recurrence(NamedTuple):
    cell: Cell
    shape: tuple[int, int, int]  # (T, B, H)
    realistic: Mapping[str, Callable[[Tensor], Tensor]]  # makes an input from normal numbers


def _for_delta_rule(x: Tensor, k: Tensor, v: Tensor, keep: Tensor, rate: Tensor) -> Sequence[Tensor]:
    return [value.transpose(0, 1) for value in (x, k, v, keep[..., 0].float().log(), rate[..., 0])]


def _time_last(x: Tensor, keep: Tensor) -> Sequence[Tensor]:
    return keep.permute(1, 2, 0), x.permute(1, 2, 0)


RECURRENCES = {
    "delta_rule": Recurrence(LOOPS["delta_rule"].cell, (2048, 8, 256), LOOPS["delta_rule"].realistic),
    "first_order": Recurrence(first_order, (4096, 8, 1536), {"keep": lambda v: (v + 2).sigmoid()}),
}
RIVALS = {
    "fla's chunked delta rule": Rival(
        "fla-core",
        "fla.ops.gated_delta_rule:chunk_gated_delta_rule",
        _for_delta_rule,
        lambda result: result[0].transpose(0, 1),
        {"scale": 1.0},
    ),
    "fla's chunked HGRN": Rival(
        "fla-core",
        "fla.ops.hgrn:chunk_hgrn",
        lambda x, keep: (x.transpose(0, 1), keep.log().transpose(0, 1)),
        lambda result: result[0].transpose(0, 1),
    ),
    "accelerated-scan, Triton": Rival(
        "accelerated-scan", "accelerated_scan.scalar:scan", _time_last, lambda result: result.permute(2, 0, 1)
    ),
    "accelerated-scan, CUDA": Rival(
        "accelerated-scan", "accelerated_scan.warp:scan", _time_last, lambda result: result.permute(2, 0, 1)
    ),
}


def batch_of(recurrence: Recurrence, workload: Workload, layer: Any) -> Batch:
    """Every input gets a gradient."""
    batch, generator = workload.batch_for(layer), torch.Generator(workload.device).manual_seed(2)
    further = {}
    for name, like in batch.further.items():
        normal = torch.randn(like.shape, generator=generator, device=like.device)
        further[name] = recurrence.realistic.get(name, torch.clone)(normal).to(like.dtype).requires_grad_()
    return batch._replace(further=further)


def checked_task(name: str, recurrence: Recurrence, workload: Workload, layer: Any, batch: Batch) -> Task:
    """The rival on `batch`, which it is given in its own layout, so that only its kernels are timed."""
    rival = RIVALS[name]
    module, attribute = rival.function.split(":")
    kernel = getattr(importlib.import_module(module), attribute)

    def arguments(batch: Batch) -> list[Tensor]:
        return [value.contiguous() for value in rival.arranged(batch.x, **batch.further)]

    def bind(batch: Batch) -> Task:
        return Task(lambda: rival.restored(kernel(*arguments(batch), **rival.keywords)), batch.leaves)

    short = batch_of(recurrence, workload.shortened(_CHECKED_STEPS), layer)
    check(name, Contender(bind, layer), of_layer(layer), short)
    leaves = [value.detach().requires_grad_() for value in arguments(batch)]

    def forward() -> Tensor:
        result = kernel(*leaves, **rival.keywords)
        return result if isinstance(result, Tensor) else result[0]

    return Task(forward, leaves)

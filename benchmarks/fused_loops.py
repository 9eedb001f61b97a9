"""What `fuse` costs: over the same loop written for `scan`, and over the original when it cannot gain."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from figures import Report
from scans import Train
from torch import Tensor, nn

import cellgen
from cellgen.tools.bench import Task


def appending(cell: nn.Module, x: Tensor) -> Tensor:
    h, outputs = x.new_zeros(len(x), x.size(2)), []
    for t in range(x.size(1)):
        h = cell(x[:, t], h)
        outputs.append(h)
    return torch.stack(outputs, 1)


def appending_by_scan(backend: str, cell: nn.Module, x: Tensor) -> Any:
    return cellgen.scan(lambda h, x_t: (cell(x_t, h),) * 2, x.new_zeros(len(x), x.size(2)), x, dim=1, backend=backend)[
        1
    ]


def preallocated(cell: nn.Module, x: Tensor) -> Tensor:
    h, out = x.new_zeros(len(x), x.size(2)), torch.empty_like(x)
    for t in range(x.size(1)):
        h = cell(x[:, t], h)
        out[:, t] = h
    return out


def from_none(cell: nn.Module, x: Tensor) -> Tensor:
    h, outputs = None, []
    for x_t in x.unbind(1):
        h = cell(x_t, h)
        outputs.append(h)
    return torch.stack(outputs, 1)


def selective(decay: Tensor, drive: Tensor, readout: Tensor) -> Tensor:
    state, outputs = torch.zeros_like(decay[:, :, 0].detach()), []
    for t in range(decay.size(2)):
        state = decay[:, :, t] * state + drive[:, :, t]
        outputs.append((state @ readout[:, t, :, None])[:, :, 0])
    return torch.stack(outputs, -1)


def selective_by_scan(backend: str, decay: Tensor, drive: Tensor, readout: Tensor) -> Any:
    def step(state: Tensor, x: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        state = x[0] * state + x[1]
        return state, (state @ x[2][:, :, None])[:, :, 0]

    xs = decay.movedim(2, 1), drive.movedim(2, 1), readout
    ys = cellgen.scan(step, torch.zeros_like(decay[:, :, 0].detach()), xs, dim=1, backend=backend)[1]
    return ys.movedim(1, -1).contiguous()


def branching(cell: nn.Module, x: Tensor) -> Tensor:
    h = x.new_zeros(len(x), x.size(2))
    for t in range(x.size(1)):
        h = cell(x[:, t], h)
        h = h / 2 if h.max() > 0.9 else h
    return h


def greedy(embed: nn.Module, cell: nn.Module, head: nn.Module, h: Tensor, ends: Tensor) -> Tensor:
    token, tokens = torch.zeros(len(h), dtype=torch.long), []
    for t in range(100):
        h = cell(embed(token), h)
        token = head(h).argmax(-1)
        tokens.append(token)
        if (ends <= t).all():
            break
    return h


def measure(report: Report, train: Train, backend: str, tiny: bool) -> None:
    steps, batch, width = (30, 2, 4) if tiny else (200, 16, 128)
    cell, x = nn.GRUCell(width, width), torch.randn(batch, steps, width, requires_grad=True)
    drives = [torch.rand(2, 2 * width, steps, 16, requires_grad=True) for _ in range(2)]

    def compare(work: str, target: float, arguments: tuple[Any, ...], **functions: Callable[..., Tensor]) -> None:
        leaves = [leaf for one in arguments for leaf in (one.parameters() if isinstance(one, nn.Module) else [one])]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        tasks = {name: Task(functools.partial(function, *arguments), leaves) for name, function in functions.items()}
        with warnings.catch_warnings(action="ignore"):  # that it falls back
            torch.testing.assert_close(*[task.forward() for task in tasks.values()], atol=1e-3, rtol=1e-3)
            report.cost(work, train(tasks), *functions, target)

    for loop, by_scan, arguments in (
        (appending, appending_by_scan, (cell, x)),
        (preallocated, appending_by_scan, (cell, x)),
        (from_none, appending_by_scan, (cell, x)),
        (selective, selective_by_scan, (*drives, torch.randn(2, steps, 16, requires_grad=True))),
    ):
        fused, scan = cellgen.fuse(loop, backend=backend), functools.partial(by_scan, backend)
        compare(f"{loop.__name__}, T={steps}", 1.15, arguments, fuse=fused, scan=scan)
    small = nn.GRUCell(16, 16)
    for loop, count in ((appending, 2), (appending, 8), (appending, 32), (branching, 2), (branching, steps)):
        arguments = small, torch.randn(4, count, 16, requires_grad=True)
        compare(f"{loop.__name__}, 16 wide, T={count}", 1.1, arguments, fuse=cellgen.fuse(loop), loop=loop)
    for end in (14, 99):
        parts = nn.Embedding(50, width), cell, nn.Linear(width, 50), x[:, 0].detach(), torch.full((batch,), end)
        compare(f"greedy, stops at step {end + 1} of 100", 1.1, parts, fuse=cellgen.fuse(greedy), loop=greedy)

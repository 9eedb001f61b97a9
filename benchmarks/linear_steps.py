"""Linear recurrences as plain steps through `scan`, beside the chunked code that their users have.

The rivals are transformers' torch code, and on a GPU flash-linear-attention's kernels. Each gets its inputs in the
layout that it prefers, and its best chunk size.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from figures import Report
from torch import Tensor

import cellgen
from cellgen.tools.bench import Task
from cellgen.tools.bench.fresh import peak_mib
from cellgen.tools.bench.timing import seconds_of

Best = Callable[[Mapping[str, Callable[[], object]]], dict[str, float]]  # each work's best time, in ms
Given = Sequence[Tensor]  # `[B, T, heads, ...]`, and then any parameters


def delta_step(S: Tensor, x: Given) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = x
    S = S * g.exp().view(*k.shape[:2], -1, 1)  # a decay for each head, or for each key
    S = S + k[..., None] * (beta[..., None] * (v - torch.einsum("bnk,bnkv->bnv", k, S)))[..., None, :]
    return S, torch.einsum("bnk,bnkv->bnv", q * q.shape[-1] ** -0.5, S)


def mamba2_step(A: Tensor, S: Tensor, x: Given) -> tuple[Tensor, Tensor]:
    u, dt, b, c = x
    S = torch.exp(A * dt)[..., None, None] * S + (dt[..., None] * u)[..., None] * b[:, :, None]
    return S, (S @ c[..., None])[..., 0]


def mamba_step(A: Tensor, S: Tensor, x: Given) -> tuple[Tensor, Tensor]:
    u, dt, b, c = x
    S = torch.exp(A * dt[..., None]) * S + (dt * u)[..., None] * b[:, None]
    return S, (S @ c[..., None])[..., 0]


def mamba_tasks(batch: int, steps: int, channels: int, device: str, backend: str) -> dict[str, Task]:
    """Mamba has a decay for each entry of its state, so it has no chunked form, and runs as tiles of channels."""
    u, b, c = (torch.randn(steps, batch, width, device=device) for width in (channels, 16, 16))
    rates = -torch.arange(1.0, 17, device=device).repeat(channels, 1)
    *xs, A = given = [x.requires_grad_() for x in (u, 0.1 * torch.rand_like(u), b, c, rates)]
    step, init = functools.partial(mamba_step, A), u.new_zeros(batch, channels, 16)

    def loop() -> Tensor:
        state, ys = init, []
        for x in zip(*xs):
            state, y = step(state, x)
            ys.append(y)
        return torch.stack(ys)

    fused = Task(lambda: cellgen.scan(step, init, tuple(xs), backend=backend)[1], given)
    return {"cellgen": fused, "eager": Task(loop, given)}


def mlstm_step(state: Given, x: Given) -> tuple[Given, Tensor]:
    """transformers' own."""
    q, k, v, i, f = x
    h, state = _of_transformers("xlstm", "mlstm_recurrent_step_native")(q, k, v, i[..., None], f[..., None], *state)
    return state, h


@functools.cache
def _of_transformers(model: str, name: str) -> Any:
    """Unwrapped, since a wrapper hands over to other packages' kernels where it finds them."""
    return inspect.unwrap(getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name))


class Case(NamedTuple):
    name: str
    batch: int
    steps: int
    state: tuple[int, int, int]  # heads, keys and values
    target: float | None

    def __str__(self) -> str:
        return f"{self.name} B={self.batch} T={self.steps} {'x'.join(map(str, self.state))}"

    def tiny(self) -> Case:
        return self._replace(batch=1, steps=16, state=(2, 4, 4))

    def given(self, device: str, dtype: torch.dtype) -> list[Tensor]:
        """Gates are in float32, as the kernels of the rivals want them."""
        (heads, keys, values), generator = self.state, torch.Generator().manual_seed(0)

        def drawn(*shape: int) -> Tensor:
            return torch.randn(self.batch, self.steps, *shape, generator=generator)

        q, k, v = (drawn(1 if self.name == "mamba2" else heads, width) for width in (keys, keys, values))
        if self.name == "mamba2":
            u, rates = drawn(heads, values), -torch.linspace(1, 8, heads)
            found = [u.to(dtype), F.softplus(drawn(heads) - 4), k.to(dtype), q.to(dtype), rates]
        elif self.name == "mlstm":
            found = [q.to(dtype), k.to(dtype), v.to(dtype), drawn(heads), drawn(heads) + 4]
        else:
            gate = F.logsigmoid(drawn(heads, *[keys] * (self.name == "kda")) + 4)
            found = [*(x.to(dtype) for x in (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v)), gate]
            found.append(drawn(heads).sigmoid().to(dtype))
        return [x.to(device).requires_grad_() for x in found]

    def ours(self, given: Given, **settings: Any) -> Task:
        (heads, keys, values), step, xs = self.state, delta_step, tuple(given)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(self.batch, heads, *shape, device=given[0].device)

        init: Any = zeros(keys, values)
        if self.name == "mamba2":
            step, init, xs = functools.partial(mamba2_step, given[-1]), zeros(values, keys), xs[:-1]
        elif self.name == "mlstm":
            step, init = mlstm_step, (init, zeros(keys), zeros(1))

        def forward() -> Tensor:
            """With 16-bit inputs the state stays in float32, as in the rivals' kernels."""
            with torch.autocast(given[0].device.type, torch.bfloat16, enabled=given[0].dtype == torch.bfloat16):
                return cellgen.scan(step, init, xs, dim=1, **settings)[1]

        return Task(forward, given)

    def of_transformers(self, given: Given, size: int) -> Task:
        if self.name == "mlstm":
            heads_first = [x.detach().transpose(1, 2).contiguous().requires_grad_() for x in given]
            chunkwise = _of_transformers("xlstm", "mlstm_chunkwise_native_autograd")
            return Task(lambda: chunkwise(*heads_first, chunk_size=size).transpose(1, 2), heads_first)
        if self.name == "mamba2":
            u, dt, b, c, rates = given
            return Task(lambda: _of_transformers("mamba2", "mamba2_chunk_scan")(u, dt, rates, b, c, size), given)
        source = {"gated_delta": ("qwen3_next", "torch_chunk_gated_delta_rule")}
        chunked = _of_transformers(*source.get(self.name, ("kimi_linear", "chunk_kimi_delta_attention")))
        return Task(lambda: chunked(*given, chunk_size=size)[0], given)

    def of_fla(self, given: Given) -> Task:
        ops = importlib.import_module("fla.ops")
        if self.name == "mamba2":  # gated linear attention with a decay for each head
            u, dt, b, c, rates = given

            def forward() -> Tensor:
                q, k = (x.expand(-1, -1, self.state[0], -1) for x in (c, b))
                return ops.chunk_simple_gla(q, k, (u * dt[..., None]).to(u.dtype), dt * rates, scale=1.0)[0]

            return Task(forward, given)
        kernel = ops.chunk_kda if self.name == "kda" else ops.chunk_gated_delta_rule
        return Task(lambda: kernel(*given[:3], g=given[3], beta=given[4])[0], given)


CASES = [
    Case("gated_delta", 1, 512, (32, 128, 128), 2),
    Case("gated_delta", 8, 256, (4, 64, 64), 2),
    Case("mamba2", 1, 512, (24, 128, 64), 2),
    Case("mlstm", 2, 256, (4, 64, 128), 1.5),
    Case("mlstm", 1, 256, (8, 256, 512), 1.25),
    Case("kda", 8, 256, (4, 64, 64), 6),
    Case("kda", 1, 512, (8, 128, 128), 6),
]
GPU_CASES = [
    Case("gated_delta", 1, 8192, (32, 128, 128), 1 / 1.5),
    Case("mamba2", 1, 8192, (24, 128, 64), 1 / 1.5),
    Case("kda", 1, 8192, (16, 128, 128), 1 / 1.5),
]


def against_transformers(report: Report, best: Best, case: Case, backend: str, tiny: bool) -> None:
    """Speed and peak memory against the rival; chunks against the loop; and ten times the steps."""
    work, case = str(case), case.tiny() if tiny else case
    if not importlib.util.find_spec("transformers") and case.name == "mlstm":
        report.note("mLSTM is not measured, since its step is that of transformers, which is not installed")
        return
    given, longer = case.given("cpu", torch.float32), case._replace(steps=10 * case.steps)
    tasks = {"cellgen": case.ours(given, backend=backend), "steps": case.ours(given, backend=backend, chunked=False)}
    peaks = {} if tiny else {"cellgen": _fresh_peak(case, backend), "longer": _fresh_peak(longer, backend)}
    if importlib.util.find_spec("transformers"):
        rivals = {size: case.of_transformers(given, size) for size in (16, 32, 64) if size <= case.steps}
        size = min(rivals, key=lambda size: min(seconds_of(rivals[size].training(), "cpu") for _ in range(3)))
        tasks["transformers"], peaks["transformers"] = rivals[size], _fresh_peak(case, backend, size)
    else:
        report.note("not compared with transformers, which is not installed")
    check_agreement(tasks, 1e-3)
    works = {name: task.training() for name, task in tasks.items()}
    ms = best(works)
    report.speed_up(work, ms, "transformers", case.target)
    report.speed_up(work, ms, "steps", None)
    works["longer"] = longer.ours(longer.given("cpu", torch.float32), backend=backend).training()
    report.cost(f"{work}, 10 T", best({name: works[name] for name in ("longer", "cellgen")}), "longer", "cellgen", 11)
    for name, base, target in (("cellgen", "transformers", 1), ("longer", "cellgen", 11)):
        if name in peaks and base in peaks:
            detail = f"{peaks[name]:.0f} MiB / {peaks[base]:.0f} MiB"
            report.add(work, f"memory, {name} / {base}", peaks[name] / peaks[base], detail, at_most=target)


def check_agreement(tasks: Mapping[str, Task], tolerance: float) -> None:
    ours, *others = (task.forward().detach().float() for task in tasks.values())
    for name, theirs in zip(list(tasks)[1:], others):
        if not (error := ((ours - theirs).norm() / theirs.norm()).item()) < tolerance:
            raise AssertionError(f"cellgen and {name} differ by {error:.1e}")


def _fresh_peak(case: Case, backend: str, size: int = 0) -> float:
    """In MiB; with a chunk `size`, the rival's. It takes a fresh process, since pools would hide the growth."""
    return float(subprocess.check_output([sys.executable, __file__, json.dumps([case, backend, size])]).split()[-1])


def _own_peak(case: Case, backend: str, size: int) -> float:
    def work(case: Case) -> Callable[[], object]:
        given = case.given("cpu", torch.float32)
        return (case.of_transformers(given, size) if size else case.ours(given, backend=backend)).training()

    work(case._replace(steps=min(case.steps, 128)))()  # compiles
    time.sleep(10 * (case.steps > 128))  # until cellgen's pool has given back what that took
    return max(peak_mib(work(case), "cpu") or 0, 2**-8)


if __name__ == "__main__":
    fields, *rest = json.loads(sys.argv[1])
    print(_own_peak(Case(*fields), *rest))

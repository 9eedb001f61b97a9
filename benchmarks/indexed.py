"""Loops with indices, complex numbers and stencils, through `scan`, beside pytorch-crf and the eager loop."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from figures import Report
from kinds import Best
from torch import Tensor

import cellgen
from cellgen import specs

Loop = Callable[..., tuple[Any, Any]]  # as `scan`


def eager(step: Any, state: Any, xs: Any) -> tuple[Any, Any]:
    ys = []
    for x in xs.unbind(0) if isinstance(xs, Tensor) else zip(*(x.unbind(0) for x in xs)):
        state, y = step(state, x)
        ys.append(y)
    return state, None if ys[0] is None else torch.stack(ys)


def training(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """It gives the result and then the gradients."""
    gradient = torch.randn_like(forward())

    def run() -> Sequence[Tensor]:
        result = forward()
        return result, *torch.autograd.grad(result, leaves, gradient)

    return run


def _agreeing(forwards: dict[str, Callable[[], Tensor]], leaves: Sequence[Tensor]) -> dict[str, Callable[[], object]]:
    works: dict[str, Any] = {}
    for name, forward in forwards.items():
        torch.manual_seed(0)
        works[name] = training(forward, leaves)
    expected, *others = (work() for work in works.values())
    for found in others:
        for ours, theirs in zip(found, expected):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 * float(theirs.detach().abs().max()))
    return works


def viterbi(loop: Loop, scores: Tensor, start: Tensor, transitions: Tensor, end: Tensor) -> Tensor:
    """The best tags, `[T, B]`."""

    def forward(best: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        best, previous = (best[:, :, None] + transitions).max(1)
        return best + x, previous

    def back(tag: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return (tag := previous.gather(1, tag[:, None])[:, 0]), tag

    best, table = loop(forward, start + scores[0], scores[1:])
    last = (best + end).argmax(1)
    return torch.cat([loop(back, last, table, reverse=True)[1], last[None]])


def crf(report: Report, best: Best, backend: str, tiny: bool) -> None:
    if not importlib.util.find_spec("torchcrf"):
        return report.note("no CRF is measured, since pytorch-crf is not installed")
    import torchcrf

    loop = functools.partial(cellgen.scan, backend=backend)
    for tags, target in ((17, 6), (128, 4))[: 2 - tiny]:
        steps, batch = (4, 2) if tiny else (128, 32)
        theirs, ours = torchcrf.CRF(tags), specs.crf(tags, backend=backend)
        own = ours.cells[0]
        own.start, own.transitions, own.end = theirs.start_transitions, theirs.transitions, theirs.end_transitions
        scores, mask = torch.randn(steps, batch, tags, requires_grad=True), torch.ones(steps, batch, dtype=torch.bool)
        forwards = {
            "pytorch-crf": functools.partial(theirs._compute_normalizer, scores, mask),
            "cellgen": lambda ours=ours, scores=scores: ours(scores)[0][-1, :, 0],
        }
        ms = best(_agreeing(forwards, [scores, *theirs.parameters()]))  # type: ignore[arg-type]
        report.speed_up(f"crf ({steps}, {batch}, {tags}), normaliser", ms, "pytorch-crf", target)

        def decode(given: Sequence[Tensor] = (scores, own.start, own.transitions, own.end)) -> Any:
            return viterbi(loop, *given).T.tolist()

        with torch.no_grad():
            assert decode() == theirs.decode(scores)
            ms = best({"pytorch-crf": functools.partial(theirs.decode, scores), "cellgen": decode})
            report.speed_up(f"crf ({steps}, {batch}, {tags}), Viterbi", ms, "pytorch-crf", 5)
            if tags == 128:
                ms = best(_maxima(loop, scores, own.transitions))
                report.cost(f"max over ({steps}, {batch}, {tags}, {tags})", ms, "with index", "amax", 2)


def _maxima(loop: Loop, scores: Tensor, transitions: Tensor) -> dict[str, Callable[[], object]]:
    def with_index(best: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        best, previous = (best[:, :, None] + transitions).max(1)
        return best + x, previous

    def alone(best: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return (best := (best[:, :, None] + transitions).amax(1) + x), best

    return {"with index": lambda: loop(with_index, scores[0], scores), "amax": lambda: loop(alone, scores[0], scores)}


def echo(loop: Loop, sound: Tensor, gain: Tensor, delay: int) -> Tensor:
    def step(state: tuple[Tensor, Tensor], x: Tensor) -> tuple[Any, Tensor]:
        line, at = state
        y = x + gain * line.gather(1, at)
        return (line.scatter(1, at, y), (at + 1) % line.shape[1]), y

    batch = sound.shape[1]
    result: Tensor = loop(step, (sound.new_zeros(batch, delay), sound.new_zeros(batch, 1).long()), sound)[1]
    return result


def delay(report: Report, best: Best, backend: str, tiny: bool) -> None:
    loop, gain = functools.partial(cellgen.scan, backend=backend), torch.tensor(0.6, requires_grad=True)
    sound = torch.randn(60 if tiny else 48_000, 4, 1, requires_grad=True)
    short = sound[:200].detach().requires_grad_()
    _agreeing(
        {name: functools.partial(echo, one, short, gain, 50) for name, one in (("eager", eager), ("scan", loop))},
        [short, gain],
    )
    works = {f"delay {n}": training(functools.partial(echo, loop, sound, gain, n), [sound, gain]) for n in (50, 5000)}
    report.cost(f"feedback delay {tuple(sound.shape[:2])}", best(works), "delay 5000", "delay 50", 2)


def lru(report: Report, best: Best, backend: str, tiny: bool) -> None:
    shape = (4, 2, 8) if tiny else (1024, 8, 256)
    inputs = torch.randn(shape, dtype=torch.complex64, requires_grad=True)
    decay = torch.polar(0.9 + 0.099 * torch.rand(shape[2]), 6.28 * torch.rand(shape[2])).requires_grad_()

    def forward(loop: Loop) -> Tensor:
        return loop(lambda h, x: ((h := decay * h + x), h), torch.zeros_like(inputs[0]), inputs)[1]  # type: ignore[no-any-return]

    loops = {"eager": eager, "cellgen": functools.partial(cellgen.scan, backend=backend)}
    works = _agreeing({name: functools.partial(forward, loop) for name, loop in loops.items()}, [inputs, decay])
    report.speed_up(f"complex diagonal {shape}", best(works), "eager", 5)


def wave(report: Report, best: Best, backend: str, tiny: bool) -> None:
    laplacian = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
    for steps, batch, side in [(4, 2, 6)] if tiny else [(200, 4, 100), (100, 2, 600)]:
        speed = (0.3 + 0.1 * torch.rand(side, side)).requires_grad_()
        source, pulses = torch.rand(side, side) < 0.01, torch.randn(steps, batch, 1, 1, 1)

        def forward(loop: Loop, speed: Tensor = speed, source: Tensor = source, pulses: Tensor = pulses) -> Tensor:
            def step(state: tuple[Tensor, Tensor], pulse: Tensor) -> tuple[Any, None]:
                now, before = state
                return (2 * now - before + speed * F.conv2d(now, laplacian, padding=1) + pulse * source, now), None

            rest = pulses.new_zeros(pulses.shape[1], 1, *speed.shape)
            return loop(step, (rest, rest.clone()), pulses)[0][0]  # type: ignore[no-any-return]

        loops = {"eager": eager, "cellgen": functools.partial(cellgen.scan, backend=backend)}
        forwards = {name: functools.partial(forward, loop) for name, loop in loops.items()}
        work = f"wave ({steps}, {batch}, {side} x {side})"
        report.speed_up(work, best(_agreeing(forwards, [speed])), "eager", 5)  # type: ignore[arg-type]
        kept = {name: _kept_bytes(one) for name, one in forwards.items()}
        detail = f"{kept['cellgen'] / 2**20:.1f} MiB / {kept['eager'] / 2**20:.1f} MiB"
        report.add(work, "saved for backward, of eager's", kept["cellgen"] / kept["eager"], detail, at_most=1)


def _kept_bytes(forward: Callable[[], Tensor]) -> int:
    storages: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(storages.values())


def unfused(report: Report, best: Best, backend: str, tiny: bool) -> None:
    """Steps that spend their time in torch's libraries: fused by force, and as `"auto"` runs them."""
    adjacency = torch.rand(207, 207) / 207
    cases: list[tuple[str, Callable[[Tensor], Tensor], tuple[int, ...]]] = [
        *((f"conv2d, {n} channels", torch.nn.Conv2d(n, n, 3, padding=1), (8, n, 16, 16)) for n in (4, 16, 32)),
        *((f"graph of 207 nodes, {n} features", adjacency.matmul, (8, 207, n)) for n in (4, 32)),
        *((f"sort of {n}", lambda h: h.sort(1).values, (8, n)) for n in (32, 400)),
    ]
    for work, mix, shape in cases[: 1 if tiny else None]:
        xs = torch.randn(4 if tiny else 64, *shape, requires_grad=True)

        def forward(loop: Loop, mix: Callable[[Tensor], Tensor] = mix, xs: Tensor = xs) -> Tensor:
            return loop(lambda h, x: ((h := torch.tanh(mix(h) / 2 + x)), h), torch.zeros_like(xs[0]), xs)[1]  # type: ignore[no-any-return]

        loops: dict[str, Loop] = {"eager": eager, "fused": functools.partial(cellgen.scan, backend=backend)}
        loops["auto"] = cellgen.scan
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ms = best({name: training(functools.partial(forward, loop), [xs]) for name, loop in loops.items()})
        report.cost(work, ms, "fused", "eager", None)
        report.cost(work, ms, "auto", "eager", 1.1)


CASES = {"crf": crf, "delay": delay, "lru": lru, "wave": wave, "unfused": unfused}

"""`schedule="auto"`: tries each persistent candidate against `step` on a few real waves, and remembers the winner."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from .cache import location
from .triton_launch import Outcome, run_persistent, run_steps
from .triton_tiles import Card, Tiles, persistent_tiles
from .triton_workspace import Workspace

_FEWEST_WAVES = 4  # in fewer, a persistent kernel cannot earn back loading its weights
_CHECKED_WAVES = 6  # few, since a chaotic cell turns rounding into disagreement
_TIMED_WAVES = 64
_TIMINGS = 6  # `step` is captured as a graph during the first of them
_STEP_HANDICAP = 1.2  # it is timed as a graph, which shapes that never repeat do not get
_ROW_BUCKETS = (16, 64, 256, 1024)

_log = logging.getLogger("cellgen")
_choices: dict[tuple[object, ...], Tiles | None] = {}


def choose(space: Workspace) -> Tiles | None:
    """The tiles of the best persistent kernel, or None for `step`. The workspace is left ready for the real run."""
    layout, program = space.layout, space.program
    if layout.waves < _FEWEST_WAVES:
        return None
    card = space.machine.card(space.job.dtype)
    bucket = sum(layout.starts[1] > limit for limit in _ROW_BUCKETS)
    shape = (*program.constants.values(), card, space.job.dtype, space.directions, bucket)
    key = (program.persistent.fn, *shape)
    if key in _choices:
        return _choices[key]
    stopwatch = space.machine.stopwatch()
    if stopwatch is None:
        return None
    candidates = persistent_tiles(program, card, space.directions, space.tree)
    identity = repr((space.job.cell.key, program.name, shape, candidates))
    name = hashlib.sha256(f"{identity} {triton.__version__} {torch.__version__}".encode()).hexdigest()[:32]
    place = _recall(name, len(candidates))
    if place is None:
        place, final = _Trial(space, card).best(candidates, stopwatch)
        if not final:
            return None
        _remember(name, place)
    choice = _choices[key] = candidates[place] if place >= 0 else None
    _log.info("%s on %s runs as %s", program.name, card.name, f"{choice.form(program)}, {choice}" if choice else "step")
    return choice


def reject(space: Workspace, tiles: Tiles, reason: object) -> None:
    """A winner has failed to launch after all, so this process goes back to `step`."""
    _warn(space, tiles, reason)
    for key, choice in list(_choices.items()):
        if key[0] is space.program.persistent.fn and choice == tiles:
            _choices[key] = None


class _Trial:
    """Runs the first waves of the loop several times, in the buffers of the real call."""

    def __init__(self, space: Workspace, card: Card) -> None:
        self._space = space
        written = dict.fromkeys(name for stage in space.program.loop for name in stage.writes)
        roles = {name: space.program.buffers[name].role for name in written}
        self._written = [name for name in written if roles[name] != "weight_grad" and space[name] is not None]
        carries = [name for name in self._written if roles[name] == "carry" and not space.tree]
        self._carries = {name: space.present(name).clone() for name in carries}
        self._tolerance = 5e-2 if card.itemsize == 2 else 1e-2 if card.precision == "tf32" else 1e-3

    def best(self, candidates: Sequence[Tiles], stopwatch: Callable[[Callable[[], object]], float]) -> tuple[int, bool]:
        """The winner's place, or -1 for `step`, and whether this call's data could tell right from wrong."""

        def seconds(run: Callable[[range], Outcome]) -> float:
            return min(stopwatch(partial(run, self._first(_TIMED_WAVES))) for _ in range(_TIMINGS))

        space = self._space
        try:
            expected = self._results(partial(run_steps, space))
            if not any(bool(result.nan_to_num(0, 0, 0).any()) for result in expected):
                return -1, False
            times = {-1: _STEP_HANDICAP * seconds(partial(run_steps, space))}
            for place, tiles in enumerate(candidates):
                run = partial(run_persistent, space, tiles=tiles)
                try:
                    if not all(map(self._agree, self._results(run), expected)):
                        raise ArithmeticError("its results differ from those of the step schedule")
                    times[place] = seconds(run)
                except Exception as error:  # whatever this card's compiler or driver may raise
                    _warn(space, tiles, error)
            return min(times, key=times.__getitem__), True
        finally:
            self._reset(self._first(_TIMED_WAVES))

    def _first(self, count: int) -> range:
        waves = range(self._space.layout.waves)
        # Sequences can start anywhere, and their first waves are the fullest. A forest's gradient starts at the roots.
        return waves[-count:] if self._space.program.backward and self._space.tree else waves[:count]

    def _touched(self, name: str, waves: range) -> Tensor:
        space, buffer = self._space, self._space.program.buffers[name]
        if buffer.role in ("carry", "wave") and not space.tree:
            return space.present(name)
        starts = space.layout.bounds(buffer.edges)
        return space.present(name)[:, starts[waves.start] : starts[waves.stop]]

    def _reset(self, waves: range) -> None:
        for name in self._written:
            if name in self._carries:
                self._space.present(name).copy_(self._carries[name])
            else:
                self._touched(name, waves).zero_()

    def _results(self, run: Callable[[range], Outcome]) -> list[Tensor]:
        waves = self._first(_CHECKED_WAVES)
        self._reset(waves)
        for name in self._carries if self._space.program.backward else ():
            carry = self._space.present(name)  # the real gradient may be zero here, which would prove nothing
            carry.copy_(torch.arange(carry.numel(), device=carry.device).view_as(carry).sin())
        outcome = run(waves)
        held = outcome.barriers_held()
        if held is not None and not held:
            raise TimeoutError("its programs did not all reach a barrier")
        buffers = [self._touched(name, waves).clone() for name in self._written]
        return buffers + [sums.sum(1) for _, sums in outcome.sums]

    def _agree(self, result: Tensor, expected: Tensor) -> bool:
        """By norm, so that one value landing on the other side of a threshold does not count."""
        if not torch.equal(result.isfinite(), expected.isfinite()):
            return False
        result, expected = (tensor.nan_to_num(0, 0, 0).double() for tensor in (result, expected))
        return bool((result - expected).norm() <= self._tolerance * expected.norm())


def _warn(space: Workspace, tiles: Tiles, reason: object) -> None:
    name, form = space.program.name, tiles.form(space.program)
    warnings.warn(f"cellgen dropped a persistent {name} kernel ({form}, {tiles}): {reason}", stacklevel=2)


def _recall(name: str, candidates: int) -> int | None:
    try:
        place = json.loads((location() / "schedules" / f"{name}.json").read_text())["candidate"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return place if isinstance(place, int) and -1 <= place < candidates else None


def _remember(name: str, place: int) -> None:
    with contextlib.suppress(OSError):  # a full or read-only disk only means tuning again in the next process
        folder = location() / "schedules"
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".tmp", delete=False) as file:
            json.dump({"candidate": place}, file)
        os.replace(file.name, folder / f"{name}.json")

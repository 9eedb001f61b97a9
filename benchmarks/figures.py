"""Measured figures beside their targets, printed and saved as they arrive."""

from __future__ import annotations

import json
import os
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Figure(NamedTuple):
    group: str
    work: str
    measure: str
    value: float
    at_least: float | None
    at_most: float | None
    detail: str

    @property
    def met(self) -> bool | None:
        """None for a figure that is only for information."""
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def __str__(self) -> str:
        target = f">= {self.at_least:g}" if self.at_least else f"<= {self.at_most:g}" if self.at_most else ""
        verdict = {True: "ok", False: "MISS", None: ""}[self.met]
        return f"{self.work:<42} {self.measure:<30} {self.value:7.2f} {target:<8} {verdict:<4} {self.detail}"


class Report:
    def __init__(self, path: Path, *, resume: bool = False) -> None:
        """With `resume` it goes on from what another process has saved."""
        saved = json.loads(path.read_text()) if resume else {}
        self.path, self.group = path, ""
        self.about: dict[str, Any] = saved.get("about", {})
        self.figures = [Figure(*(figure[field] for field in Figure._fields)) for figure in saved.get("figures", ())]
        self.notes: list[str] = saved.get("notes", [])
        self.failures: list[str] = saved.get("failures", [])
        path.parent.mkdir(parents=True, exist_ok=True)

    def describe(self, about: Mapping[str, Any]) -> None:
        self.about |= about
        print(", ".join(f"{name}: {value}" for name, value in about.items()), flush=True)
        self.save()

    def forget(self, group: str) -> None:
        self.figures = [figure for figure in self.figures if figure.group != group]
        self.notes = [note for note in self.notes if not note.startswith(f"{group}: ")]
        self.failures = [failure for failure in self.failures if not failure.startswith(f"{group} FAILED: ")]
        self.save()

    def add(
        self,
        work: str,
        measure: str,
        value: float,
        detail: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        work = f"tiny stand-in for {work}" if self.about.get("tiny") else work
        self.figures.append(Figure(self.group, work, measure, value, at_least, at_most, detail))
        print(self.figures[-1], flush=True)
        self.save()

    def speed_up(self, work: str, ms: Mapping[str, float], rival: str, target: float | None, note: str = "") -> None:
        """The rival's time over cellgen's, if it ran."""
        if rival not in ms:
            return
        detail = f"{ms[rival]:.4g} ms / {ms['cellgen']:.4g} ms{note}"
        self.add(work, f"speed over {rival}", ms[rival] / ms["cellgen"], detail, at_least=target)

    def cost(self, work: str, ms: Mapping[str, float], name: str, base: str, target: float | None) -> None:
        detail = f"{ms[name]:.4g} ms / {ms[base]:.4g} ms"
        self.add(work, f"time, {name} / {base}", ms[name] / ms[base], detail, at_most=target)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.group}: {text}")
        print(text, flush=True)
        self.save()

    def fail(self, text: str) -> None:
        self.failures.append(f"{self.group} FAILED: {text}")
        print(self.failures[-1], flush=True)
        self.save()

    def run(self, group: str, measure: Callable[[], None]) -> None:
        """A group that fails is recorded, and costs none of the others."""
        self.group, start = group, time.monotonic()
        print(f"\n== {group}", flush=True)
        try:
            measure()
        except Exception as cause:
            traceback.print_exc()
            self.fail(f"{type(cause).__name__}: {cause}")
        print(f"({time.monotonic() - start:.0f} s)", flush=True)

    def summarise(self) -> None:
        judged = [figure for figure in self.figures if figure.met is not None]
        missed = [figure for figure in judged if not figure.met]
        print(f"\n{len(judged) - len(missed)} of {len(judged)} targets met. Figures are in {self.path}")
        print(*missed, *self.notes, *self.failures, sep="\n")

    def save(self) -> None:
        figures = [figure._asdict() | {"met": figure.met} for figure in self.figures]
        draft = self.path.with_name(self.path.name + ".part")
        record = {"about": self.about, "figures": figures, "notes": self.notes, "failures": self.failures}
        draft.write_text(json.dumps(record, indent=1) + "\n")
        os.replace(draft, self.path)

    def plot(self, path: Path) -> None:
        """A row for each kind of loop as a `@cell`, with a bar for each rival, on a logarithmic axis."""
        import matplotlib.figure

        shown = [figure for figure in self.figures if figure.group == "kinds" and not figure.work.endswith("scan")]
        if not shown:
            return
        works = list(dict.fromkeys(figure.work for figure in shown))
        picture = matplotlib.figure.Figure(figsize=(8, 1.3 + 0.4 * len(works)), layout="constrained")
        axes = picture.subplots()
        for rival, label, shift in (("eager", "the eager loop", -0.2), ("jax", "JAX", 0.2)):
            own = [figure for figure in shown if figure.measure.endswith(rival)]
            places, values = [works.index(figure.work) + shift for figure in own], [figure.value for figure in own]
            bars = axes.barh(places, values, 0.4, log=True, label=f"over {label}")
            axes.bar_label(bars, [f"{value:,.{int(value < 10)}f}x" for value in values], padding=3, fontsize=8)
        axes.set_yticks(range(len(works)), works)
        axes.invert_yaxis()
        axes.legend(loc="lower right")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel="speed-up in training", xlim=(0.5, 3 * max(figure.value for figure in shown)))
        axes.set_title(f"{self.about['hardware']}, {self.about['threads']} threads", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.margins(y=0.01)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.savefig(path, dpi=110)

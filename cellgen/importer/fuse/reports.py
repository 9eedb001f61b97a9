"""What `cellgen.explain` says about the loops of a fused function."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ...ir.graph import Location
from ..loops.driver import Driver
from ..loops.windows import Window


class Report(NamedTuple):
    """One run of a loop."""

    where: Location
    fused_steps: int = 0
    steps: int = 0
    reason: str | None = None  # why steps ran as written
    inputs: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.where.file}, line {self.where.line}: {self.where.source}"]
        if self.fused_steps:
            lines.append(f"  fused: {self.fused_steps} of {self.steps} steps")
        else:
            lines.append(f"  runs as written: {self.reason or 'it is too short to gain'}")
        parts = {"inputs": self.inputs, "states": self.states, "outputs": self.outputs}
        return "\n".join(lines + [f"  {kind}: {', '.join(names)}" for kind, names in parts.items() if names])


def report_of(driver: Driver) -> Report:
    report = Report(driver.body.where, driver.fused_steps, driver.body.steps.length, str(driver.doubt or "") or None)
    if (roles := driver.roles) is None:
        return report
    rehearsal = roles.rehearsal

    def name(tensor: Any) -> str:
        return rehearsal.watch.name_of(lambda value: value is tensor) or "what the loop runs over"

    changing = {id(state.before) for state in roles.states}
    changing |= {id(old) for old, new in roles.updates if new is not old}
    lists = {id(growing) for growing in rehearsal.lists.values() if growing.added}

    def holding(wanted: set[int]) -> list[str]:
        return [place.change.name for place in rehearsal.places if not wanted.isdisjoint(map(id, place.before.leaves))]

    inputs = [name(one.source) if type(one) is Window else "the index" for one in roles.inputs]
    outputs = [*holding(lists), *[name(window.source) for window in roles.written]]
    return report._replace(inputs=_each_once(inputs), states=_each_once(holding(changing)), outputs=_each_once(outputs))


def _each_once(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))

"""Prints programs as C: a function for each fused phase, and tables that tell the driver the rest."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ...ir.buffers import Buffer, Owner, Per
from ...ir.kernel import Gather, Load, Store, part_of
from ...ir.printer import describe_phase
from ...ir.program import BatchedProduct, Columns, Phase, Product, Program, Programs, Rows
from ...ir.step import Step
from ...ir.width import dim_identifier
from ..text import render_template, source_lines
from .across import AcrossPrinter, narrowness
from .rounding import rounded_products
from .rows import RowsPrinter
from .subnormals import Flushing, choose_flushing

LEAN_LOOP = False  # fewer passes over memory matter more than a short loop


def render(programs: Programs, step: Step, dims: tuple[str, ...]) -> dict[str, str]:
    lengths = [length.c() for length in step.lengths]
    identifiers = tuple(map(dim_identifier, dims[: len(dims) - len(lengths)]))
    forward, backward = choose_flushing(programs)
    tables = [_Tables("forward", programs.forward, forward), _Tables("backward", programs.backward, backward)]
    if programs.replay:
        # Its own statements do not show which products reach a comparison in an output, and so must be rounded.
        tables.append(_Tables("replay", programs.replay, forward, rounds_all=bool(tables[0].rounded)))
    gradients = (buffer for buffer in programs.backward.buffers if buffer.gradient)
    written = {(buffer.owner, buffer.index) for buffer in gradients if buffer.adds or not buffer.width.lengths}
    operands = [(Owner.WEIGHT, i) for i in range(len(step.weights))]
    operands += [(Owner.INPUT, i) for i in range(len(step.inputs))]
    partial = tuple(place for place, operand in enumerate(operands) if operand not in written)
    tilings = [(*tiling.splits, tiling.rest) for one in tables for tiling in one.program.tilings]
    return {
        "kernels.c": render_template(
            "kernels.c.j2",
            dims=identifiers,
            lengths=lengths,
            programs=tables,
            splits=[split for split, _ in tilings],
            narrowness=narrowness(programs),
            step=step,
            saved=[_entry(buffer) for buffer in programs.saved],
            states=sum(carry.per is Per.SLOT for carry in programs.forward.carries),
        ),
        "c_kernels.py": render_template("c_kernels.py.j2", dims=identifiers, partial=partial, tilings=tilings),
    }


def _entry(buffer: Buffer, side: str = "", only_for: str | None = None) -> str:
    height = buffer.shape[0].c() if len(buffer.shape) > 1 else 0
    rows = ", ".join(str(int(buffer.per is per)) for per in (Per.EDGE, Per.SLOT, Per.SEQUENCE))
    index = buffer.index if buffer.owner is not Owner.PROGRAM else only_for or -1
    return f"{{{buffer.storage.upper()}{side}, {rows}, {index}, {buffer.width.c()}, {height}}}"


class _Tables:
    """The tables of one program's buffers and phases, as the template prints them."""

    def __init__(self, name: str, program: Program, flushing: Flushing, rounds_all: bool = False) -> None:
        self.name, self.program, self.flushing = name, program, flushing
        self.buffers: dict[str, str] = {}
        for buffer in program.buffers:  # the carries come first, as the driver expects
            if buffer.carried:
                self.buffers[self._view(buffer)] = _entry(buffer, "_IN")
                self.buffers[self._view(buffer, storing=True)] = _entry(buffer, "_OUT")
            else:
                only_for = self._view(buffer.only_for) if buffer.only_for else None
                self.buffers[self._view(buffer)] = _entry(buffer, only_for=only_for)
        self.rounded = rounded_products(program, rounds_all)
        self.across = AcrossPrinter(program, self._view, self.rounded)
        self.phases = [
            self._phase(f"{name}_{title}_{number}", phase, _needs_barrier(stage, number))
            for title, stage in (("before", program.before), ("loop", program.loop), ("after", program.after))
            for number, phase in enumerate(stage)
        ]

    def _view(self, buffer: Buffer, storing: bool = False) -> str:
        return f"{self.name}_{buffer.name}{'_next' * (storing and buffer.carried)}".upper()

    def _columns(self, columns: Columns) -> str:
        own = self._view(columns.own) if columns.own else -1
        return f"{{{self._view(columns.buffer)}, {own}, {columns.offset.c()}, {columns.width.c()}}}"

    def _phase(self, name: str, phase: Phase, barrier: bool) -> dict[str, Any]:
        rows = RowsPrinter(phase, self._view, self.flushing.stores, self.rounded) if isinstance(phase, Rows) else None
        fields: dict[str, Any]
        assert not isinstance(phase, BatchedProduct)
        if isinstance(phase, Rows):
            fields = {"kind": "ROWS", "run": name, "scratch": rows and rows.scratch}
            if phase.splits:
                fields |= {"tiles": phase.splits[0].count.c(), "keeps_states": int(_keeps_states(phase))}
        else:
            fields = {"kind": "PRODUCT" if isinstance(phase, Product) else "WEIGHT_GRADIENT"}
            fields |= {"result": self._view(phase.result, storing=True), "operand": self._columns(phase.operand)}
            if isinstance(phase, Product):
                fields |= {"weight": self._view(phase.weight), "transposed": int(phase.transposed)}
            else:
                fields |= {"gradient": self._columns(phase.gradient), "left": f"LEFT_{phase.left.name}"}
            fields |= {"groups": phase.groups.c(), "skip_leaves": int(phase.skip_leaves)}
        fields["barrier"] = int(barrier)
        if served := self.program.serves(phase):
            fields["serves"] = f"{name}_serves"
        return {
            "name": name,
            "rows": rows,
            "serves": sorted(map(self._view, served or ())),
            "fields": fields,
            "summary": describe_phase(phase),
            "sources": source_lines(phase.sources),
        }


def _keeps_states(phase: Rows) -> bool:
    """Whether each tile of a split phase reads and writes the same part of each state, which no other touches."""
    places = defaultdict(set)
    for s in phase.body:
        if isinstance(s, Load | Gather | Store) and s.buffer.carried:
            places[s.buffer].add(part_of(s, phase.splits))
    return all(len(found) == 1 and None not in found for found in places.values())


def _needs_barrier(stage: tuple[Phase, ...], number: int) -> bool:
    """Whether a barrier follows this phase. Consecutive products need none, unless one reads another's result."""
    phase, later = stage[number], stage[number + 1 :]
    if isinstance(phase, Rows) or not later or isinstance(later[0], Rows):
        return True
    return any(phase.result in other.reads for other in later if not isinstance(other, Rows))

"""Makes Triton functions of a stage's lines. Each takes just the arguments that its lines name."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ...ir.width import length_identifier
from ..text import source_lines, tuple_of
from .addresses import identifiers
from .body import BodyPrinter, dot_shape
from .handoffs import Handoffs
from .stages import Dot, KernelStage, Staged

# What callers work out: where the tile is, and the values that pass from one function to another.
_LOCAL = re.compile(r"tile|start|end|first|wave|(held|vectors|early|prepared|kept)\d+|\w+_part\d+")
_TABLES = ("live", "child_starts", "children", "parent_starts", "parent_edges", "dense_rows")
_COUNTS = ("slots", "lanes", "ragged")


class Function(NamedTuple):
    name: str
    parameters: list[str]
    lines: list[str]

    def call(self, **replaced: str) -> str:
        arguments = [replaced.get(name, name) for name in self.parameters]
        text = f"{self.name}({', '.join(arguments)})"
        return text if len(text) < 80 else f"{self.name}(\n{textwrap.indent(wrapped(arguments), '    ')}\n)"


def given(texts: Iterable[str]) -> list[str]:
    """The launcher's arguments that the texts name: counts, pointers, and then compile-time values."""
    names = identifiers(texts)
    pointers = [n for n in names if n in _TABLES or n.endswith("_ptr") or re.fullmatch(r"weight\d+", n)]
    pointers = [n for n in pointers if not n[0].isupper()]  # a size may be named like one
    counts = [*(n for n in _COUNTS if n in names), *sorted(filter(_is_length, names))]
    return [*counts, *pointers, *sorted(filter(_is_constant, names))]


def declaration(names: Iterable[str], wide: Collection[str] = ()) -> str:
    return wrapped(name + (": tl.constexpr" * _is_constant(name) or ": tl.int64" * (name in wide)) for name in names)


def kernel_signature(integers: Sequence[str], pointers: Sequence[str], texts: Iterable[str]) -> dict[str, Any]:
    """No integer is specialised, so that new sizes compile nothing. The launcher says how many bits count rows."""
    names = list(dict.fromkeys([*integers, *pointers, *given(texts)]))
    counts = [name for name in names if name in (*integers, *_COUNTS) or _is_length(name)]
    return {"integers": counts, "parameters": declaration(names, list(filter(_is_length, names)))}


def wrapped(items: Iterable[str]) -> str:
    text = " ".join(item.replace(" ", "\0") + "," for item in items)
    return textwrap.fill(text, 100, break_long_words=False).replace("\0", " ")


def stage_name(staged: Staged, stage: KernelStage) -> str:
    return f"{staged.name}_{stage.part}{stage.number}"


class StageFunctions:
    """The Triton functions of one stage. `whole` runs it on a range of rows.

    In a loop over sequences, `whole` calls `pieces`: the sections of one tile, which a pipelined loop interleaves.
    """

    def __init__(self, staged: Staged, stage: KernelStage, handoffs: Handoffs) -> None:
        self.stage, self.name = stage, stage_name(staged, stage)
        self.sources = source_lines(dict.fromkeys(source for phase in stage.phases for source in phase.sources))
        self._printer = printer = BodyPrinter(staged, stage, handoffs)
        self._made = handoffs.made_by(stage)
        self.carries = [handoff for handoff in self._made if handoff.carried]
        self.pieces: dict[str, Function] = {}
        self.results: dict[str, str] = {}  # what each piece's caller assigns to
        self.held = [(dot.number, self._hold(dot, handoffs)) for dot in stage.dots]
        if stage.part == "loop" and staged.slotted:
            self._make_pieces()
            absent = dict.fromkeys((handoff.name for handoff in handoffs.by_segment.values()), "None")
            calls = (self.statement(piece, **absent) for piece in ("vectors", "early", "prepare", "work", "keep"))
            self.tile = [line for call in calls for line in call.splitlines()]
        else:
            loads = (f"{name} = {load}" for name, load in (printer.vectors | printer.early).items())
            self.tile = printer.at.located([*loads, *printer.work(), *printer.keep()])
        self.opening, self.closing = list(printer.open_sums()), printer.at.located(printer.close_sums())
        sizes = ["WHOLE_ROWS"] if stage.whole_rows else ["ROWS", f"TILES{stage.number}"]
        held = [f"held{number}" for number, _ in self.held]
        names = given([*self.opening, *self.tile, *self.closing, *sizes])
        self.whole = Function(self.name, ["wave", "first", "begin", "end", *held, *names], [])
        alone = self.whole.call(**dict.fromkeys(("PIPELINED", "ALONE", "RESIDENT"), "False"))
        self.kernel = kernel_signature(["wave", "first", "count", "share"], held, [alone]) | {"call": alone}

    def statement(self, piece: str, **replaced: str) -> str:
        """The call of a piece, or nothing if the stage has no such piece."""
        if piece not in self.pieces:
            return ""
        return f"{self.results[piece]} = " * bool(self.results[piece]) + self.pieces[piece].call(**replaced)

    def _make_pieces(self) -> None:
        printer, number = self._printer, self.stage.number
        unpacking = []
        for piece, loads in (("vectors", printer.vectors), ("early", printer.early)):
            if loads:
                lines = [*(f"{name} = {load}" for name, load in loads.items()), f"return {_tuple(loads)}"]
                self._add(piece, lines, f"{piece}{number}")
                unpacking.append(f"{_tuple(loads)} = {piece}{number}")
        if prepared := printer.prepared_names:
            self._add("prepare", [*unpacking, *printer.prepare(), f"return {_tuple(prepared)}"], f"prepared{number}")
            unpacking.append(f"{_tuple(prepared)} = prepared{number}")
        kept = printer.kept_names
        returned = [_tuple(kept)] * bool(kept) + [handoff.written for handoff in self._made]
        assigned = [f"kept{number}"] * bool(kept) + [handoff.written for handoff in self._made]
        ending = [f"return {', '.join(returned)}"] * bool(returned)
        own = [handoff.name for handoff in self._made if not handoff.carried]
        self._add("work", [*unpacking, *printer.work(), *ending], ", ".join(assigned), own)
        if kept:
            self._add("keep", [f"{_tuple(kept)} = kept{number}", *printer.keep()])
        if names := [carry.name for carry in self.carries]:
            carries = ", ".join(names)
            self._add("recall", [*map(printer.recall, self.carries), f"return {carries}"], carries, names)
        if lines := [line for carry in self.carries for line in printer.leave(carry)]:
            self._add("leave", lines)

    def _add(self, piece: str, lines: Iterable[str], results: str = "", own: Collection[str] = ()) -> None:
        body = self._printer.at.located(lines)
        local = [name for name in identifiers(body) if _LOCAL.fullmatch(name) and name not in own]
        self.pieces[piece] = Function(f"{self.name}_{piece}", [*local, *given(body)], body)
        self.results[piece] = results

    def _hold(self, dot: Dot, handoffs: Handoffs) -> str:
        source = handoffs.source(dot)
        segments = f"{len(source.handoffs)} if ALONE else 0" if source else "0"
        return f"lib.hold(weight{dot.number}, {dot_shape(dot, self.stage)}, {segments})"


def prefetch_function(staged: Staged, loop: Sequence[StageFunctions]) -> Function:
    """Makes the early loads of all the loop's stages. Its `lines` are those of one wave."""
    lines = [line for one in loop for line in one.statement("early").splitlines()]
    places = ["start", "whole_end", "tile", "wave", "left", "starts", "origin"]
    return Function(f"{staged.name}_prefetch", [*places, *given([*lines, "slots ragged PREFETCH"])], lines)


def _is_constant(name: str) -> bool:
    return name[0].isupper() and name not in ("None", "True", "False") and not _is_length(name)


def _is_length(name: str) -> bool:
    return name.startswith(length_identifier(""))


def _tuple(names: Iterable[str]) -> str:
    items = list(names)
    text = tuple_of(items)
    return text if len(text) < 100 else f"(\n{textwrap.indent(wrapped(items), '    ')}\n)"

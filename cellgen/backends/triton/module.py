"""Assembles a package's Triton files: the kernels, and the description of them that the launchers read."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from ...ir.graph import Space
from ...ir.kernel import Load, Store, walk
from ...ir.program import Buffer, Columns, Product, Programs, Role, Rows, WeightGradient
from ...ir.width import ONE, ZERO, dim_identifier
from ..text import literal, render_template, source_lines
from .barriers import grid_barriers
from .body import BodyPrinter, dot_shape, pointer
from .stages import Span, Stage, Staged, stage

_LINKS = ("child_starts", "children", "parent_starts", "parent_edges")


def render(programs: Programs, dims: tuple[str, ...], tree: bool) -> dict[str, str]:
    """The files by name."""
    sizes = [dim_identifier(name) for name in dims]
    both = stage(programs.forward, False, tree), stage(programs.backward, True, tree)
    kernels = render_template(
        "triton_kernels.py.j2",
        tree=tree,
        sizes=sizes,
        programs=[_program(staged, sizes) for staged in both],
        saved=[_buffer(buffer, both[1]) for buffer in programs.saved],
    )
    return {"triton_kernels.py": kernels, "triton_library.py": render_template("triton_library.py.j2")}


def _program(staged: Staged, sizes: Sequence[str]) -> dict[str, Any]:
    barriers = grid_barriers(staged)
    stages = {stage.number: _stage(staged, stage, sizes) for stage in staged.stages}
    loop = [stages[stage.number] | {"barrier": place in barriers} for place, stage in enumerate(staged.loop)]
    integers = ["first_wave", "waves", "share", "patience", *_counts(staged)]
    values, constants = _parameters(staged, staged.loop, sizes)
    held = [(dot.number, dot_shape(dot)) for stage in staged.loop for dot in stage.dots]
    return {
        "name": staged.name,
        "backward": staged.backward,
        "stages": list(stages.values()),
        "loop": loop,
        "barriers": len(barriers),
        "held": held,
        "has_edge_stages": any(stage.edges for stage in staged.loop),
        "integers": integers,
        "parameters": _declaration(integers, ["starts", "edge_starts", "counters", *values], [*constants, "RESIDENT"]),
        "buffers": {buffer.name: _buffer(buffer, staged) for buffer in staged.program.buffers},
        "phases": [[_phase(staged, phase) for phase in part] for part in (staged.before, staged.loop, staged.after)],
    }


def _stage(staged: Staged, stage: Stage, sizes: Sequence[str]) -> dict[str, Any]:
    printer = BodyPrinter(staged, stage)
    values, constants = _parameters(staged, [stage], sizes)
    counts, held = _counts(staged), [f"held{dot.number}" for dot in stage.dots]
    integers = ["wave", "first", "count", "share", *counts]  # the launcher changes the first four from wave to wave
    buffers = (*stage.reads, *stage.writes)
    return {
        "name": _name(staged, stage),
        "number": stage.number,
        "sources": source_lines(dict.fromkeys(source for phase in stage.phases for source in phase.sources)),
        "whole_rows": stage.whole_rows,
        "edges": stage.edges,
        "products": bool(stage.dots),
        "copies": not staged.tree and any(buffer.role in (Role.CARRY, Role.WAVE) for buffer in buffers),
        "opening": list(printer.opening()),
        "tile": list(printer.tile()),
        "closing": list(printer.closing()),
        "integers": integers,
        "parameters": _declaration([], ["wave", "first", "begin", "end", *counts, *values, *held], constants),
        "kernel_parameters": _declaration(integers, values, constants),
        "arguments": _wrapped([*counts, *values, *held, *constants]),
        "streamed_arguments": _wrapped([*counts, *values, *["None"] * len(held), *constants]),
    }


def _name(staged: Staged, stage: Stage) -> str:
    return f"{staged.name}_{stage.part}{stage.number}"


def _counts(staged: Staged) -> list[str]:
    return ["lanes"] if staged.tree else ["lanes", "rows", "slots"]


def _parameters(staged: Staged, stages: Sequence[Stage], sizes: Sequence[str]) -> tuple[list[str], list[str]]:
    """The pointers and compile-time values of these stages, by the names that the launchers know."""
    values, constants = list(_LINKS) if staged.tree else ["live"], [*sizes, "FLOAT"]
    for one in stages:
        values += [pointer(buffer) for buffer in (*one.reads, *one.writes) if buffer.role != Role.WEIGHT_GRAD]
        values += [f"weight{dot.number}" for dot in one.dots] + [f"sums{one.number}"] * bool(one.sums)
        constants += ["WHOLE_ROWS"] if one.whole_rows else ["ROWS", f"TILES{one.number}"]
        constants += [f"BLOCK{span.number}" for span in one.spans]
        constants += [name for dot in one.dots for name in (f"SLAB{dot.number}", f"SPLIT{dot.number}", "PRECISION")]
    if staged.tree and stages is staged.loop:
        constants.append("ROWS")  # the driver shares out each wave in whole tiles
    return list(dict.fromkeys(values)), list(dict.fromkeys(constants))


def _declaration(integers: Iterable[str], values: Iterable[str], constants: Iterable[str]) -> str:
    return _wrapped([*(f"{n}: tl.int64" for n in integers), *values, *(f"{n}: tl.constexpr" for n in constants)])


def _wrapped(items: Iterable[str]) -> str:
    text = " ".join(item.replace(" ", "\0") + "," for item in items)
    return textwrap.fill(text, 104, break_long_words=False).replace("\0", " ")


def _buffer(buffer: Buffer, staged: Staged) -> str:
    stored = [store.width for store in staged.uses.stores[buffer]]
    # Rounding a wave's values would save little, unless only products read them, which round them anyway.
    reread = buffer.role == Role.WAVE and any(isinstance(phase, Rows) for phase in staged.uses.readers[buffer])
    details = {
        "position": buffer.index,
        "height": buffer.height,
        "edges": staged.tree and (staged.backward if buffer.role == Role.CARRY else buffer.space == Space.EDGE),
        "exact": buffer.exact
        or reread
        or buffer.role == Role.CARRY
        or (buffer.role == Role.WEIGHT_GRAD and bool(stored)),
        "optional": staged.may_be_absent(buffer),
        "gaps": bool(stored) and sum(stored, ZERO) != buffer.width,
    }
    keywords = "".join(f", {key}={literal(value)}" for key, value in details.items() if value)
    return f'Buffer("{buffer.role.value}", {buffer.width.python()}{keywords})'


def _phase(staged: Staged, phase: Stage | Product | WeightGradient) -> list[str]:
    """The lines of its description."""
    if isinstance(phase, Product):
        operands = f'"{phase.result.name}", {_columns(phase.operand)}, "{phase.weight.name}"'
        how = f"transposed={phase.transposed}, groups={phase.groups.python()}, skip_leaves={phase.skip_leaves}"
        return [f"Product({operands}, {how}),"]
    if isinstance(phase, WeightGradient):
        operands = f'"{phase.result.name}", {_columns(phase.gradient)}, {_columns(phase.operand)}'
        return [f"WeightGradient({operands}, groups={phase.groups.python()}, skip_leaves={phase.skip_leaves}),"]
    moved = (
        s.width if isinstance(s, Store) else s.target.width for s in walk(phase.body) if isinstance(s, Load | Store)
    )
    dots = (
        f"Dot({dot.number}, {_span(dot.span)}, gates={dot.padded_gates}, depth={dot.depth.python()}, "
        f"start={dot.start.python()}, stop={(dot.start + dot.span.width * dot.gates).python()}, "
        f'weight="{dot.product.weight.name}", transposed={dot.product.transposed}, '
        f"groups={dot.product.groups.python()})"
        for dot in phase.dots
    )
    fields = {
        "buffers": _tuple(f'"{buffer.name}"' for buffer in (*phase.reads, *phase.writes)),
        "writes": _tuple(f'"{buffer.name}"' for buffer in phase.writes),
        "spans": _tuple(map(_span, phase.spans)),
        "segments": _tuple(width.python() for width in moved if width != ONE),
        "whole_rows": str(phase.whole_rows),
        "edges": str(phase.edges),
        "dots": _tuple(dots),
        "sums": _tuple(_columns(Columns(store.buffer, store.offset, store.width)) for store in phase.sums),
    }
    lines = [f"{phase.number},", f"{_name(staged, phase)}_kernel,", *(f"{key}={text}," for key, text in fields.items())]
    wrapped = (
        part for line in lines for part in textwrap.wrap(line, 100, subsequent_indent="    ", break_long_words=False)
    )
    return ["Stage(", *("    " + part for part in wrapped), "),"]


def _span(span: Span) -> str:
    return f"Span({span.number}, {span.width.python()}, {span.groups.python()})"


def _columns(columns: Columns) -> str:
    return f'Columns("{columns.buffer.name}", {columns.offset.python()}, {columns.width.python()})'


def _tuple(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"

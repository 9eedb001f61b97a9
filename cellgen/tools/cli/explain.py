"""`cellgen explain`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from ... import packages
from ...ir.buffers import Per
from ...ir.cell import TracedCell
from ...ir.graph import Node, ancestors
from ...ir.printer import describe_phase, format_program
from ...ir.program import Program, Programs
from ...ir.step import Step
from ...ir.width import ZERO, Width
from ...passes.linear.groups import named
from ...passes.linear.parts import split
from ...runtime.signature import LinearForm, NotLinear
from .spec import CellOption, SetOption, Spec, SpecArgument, read_spec, sizes_from_the_user

_USUAL_WIDTH = 128
_USUAL_LENGTH = 50
_FROM_THE_LAYER = {
    "keys": "the keys of the random masks",
    "counts": "the number of children",
    "ranks": "a child's place among its siblings",
    "reset": "reset",
    "unused": "whether the loss leaves some results out",
}


def explain(
    spec: SpecArgument,
    cell: CellOption = None,
    settings: SetOption = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also print every statement of the fused phases.")] = False,
) -> None:
    """Show what the compiler made of the cell.

    It says whether the cell can run in chunks. It lists the work that was hoisted out of the loop and the phases that
    are left in it, each with the lines it came from; the launches and barriers per step on a GPU; and what is saved
    for the backward pass, in bytes per row. A fast cell has few products in its loop.

    \b
        cellgen explain ln_lstm --set hidden_size=512
        cellgen explain model.py:layer
    """
    describe_spec(read_spec(spec, cell, settings), kernels)


def describe_spec(chosen: Spec, kernels: bool) -> None:
    from ...backends.triton.summary import describe
    from ...compiler import lower_cell
    from ..oracle.forms import as_dims

    traced, layer = chosen.traced, chosen.load() if chosen.imported else _at_usual_widths(chosen)
    step, for_cpu, for_gpu = lower_cell(traced)
    names = _names(traced, step)
    dims = dict(zip(traced.dims, layer._current_cells()[0].dims)) | as_dims(
        dict.fromkeys(traced.lengths, _USUAL_LENGTH)
    )
    sections = {
        "In chunks": _chunks(traced, layer._current_cells()[0].signature.linear),
        "Operands, as the generated code numbers them": [f"{key} = {meaning}" for key, meaning in names.items()],
        "Forward on a CPU": _phases(for_cpu.forward, names),
        "Backward on a CPU": _phases(for_cpu.backward, names),
        "Forward on a GPU": _phases(for_gpu.forward, names),
        "Backward on a GPU": _phases(for_gpu.backward, names),
        "Launches and barriers on a GPU": describe(for_gpu),
        "Saved for backward": _saved(for_cpu, dims),
    }
    if kernels:
        sections["Forward kernels on a CPU"] = format_program(for_cpu.forward).splitlines()
        sections["Backward kernels on a CPU"] = format_program(for_cpu.backward).splitlines()
    states = ", ".join(f"{state.name} ({', '.join(map(str, state.type.shape))})" for state in traced.states)
    typer.echo(f"{traced.name}: a {'sequence' if for_cpu.forward.slotted else 'tree'} cell. States: {states}")
    for title, lines in sections.items():
        typer.echo("\n  ".join([f"\n{title}", *lines]))


def _chunks(traced: TracedCell, form: LinearForm | NotLinear) -> list[str]:
    if isinstance(form, NotLinear):
        where = ['File "{}", line {}: {}'.format(*form.location)] if form.location else []
        return [f"never, since {form.reason}", *where]
    found = split(traced)
    kind = f"time as rows, as each entry depends on about {form.block} of the last step"
    if found.update is not None:
        decay = "no decay" if found.update.decay is None else f"a decay per {'key' if form.decays > 1 else 'head'}"
        kind = f"a matrix of {form.keys} keys by {form.values} values, with {decay} and {form.writes} write(s) per step"
        kind += f", of which {form.recalls} recall(s) the state"
    others = {"before": found.earlier, "after": found.later}.items()
    return [
        f"{named(traced, found.group)}: {kind}",
        *(f"{named(traced, states)}: in a loop {when} the chunks" for when, states in others if states),
        "chunked=None takes this form where it is faster. The rest of this report is for running step by step.",
    ]


def _at_usual_widths(chosen: Spec) -> Any:
    dims, unused = chosen.traced.dims, packages.load(chosen.traced).unused_dims
    required = {name: _USUAL_WIDTH for name, default in dims.items() if default is None and name not in unused}
    with sizes_from_the_user():
        return chosen.cell(**(required | chosen.settings), device="meta")


def _names(traced: TracedCell, step: Step) -> dict[str, str]:
    names = {f"weight_{index}": _origin(value) for index, value in enumerate(step.weight_values)}
    for index, (source, position, _) in enumerate(step.inputs):
        if source == "argument":
            meaning = traced.arguments[position].name
        elif source == "static":
            meaning = _origin(step.static_values[position])
        elif source == "length":
            meaning = f"the number of {traced.lengths[position]} positions that the sequence has"
        else:
            meaning = _FROM_THE_LAYER.get(source) or f"{traced.states[position].name} after a reset"
        names[f"input_{index}"] = meaning
    return names | {f"state_{index}": state.name for index, state in enumerate(traced.states)}


def _origin(value: Node) -> str:
    leaves = [node for node in ancestors([value]) if node.op in ("param", "input") and node.attrs["name"][0] != "@"]
    if leaves == [value]:
        return str(value.attrs["name"])
    counts = [f"the {node.attrs['name']} lengths" for node in ancestors([value]) if node.op == "length"]
    sources = ", ".join([*(node.attrs["name"] for node in leaves), *counts]) or "constants and the training flag"
    return f"{value.name or 'a value'} made from {sources}: hoisted, so torch computes it once per call"


def _phases(program: Program, names: Mapping[str, str]) -> list[str]:
    def meaning_of(found: re.Match[str]) -> str:
        meaning = names.get(found[0], " ")
        return found[0] if " " in meaning else meaning

    lines = []
    for title, phases in (
        ("hoisted before the loop, on many rows at once", program.before),
        (f"in the loop, {len(program.loop)} phase(s) per {'step' if program.slotted else 'wave'}", program.loop),
        ("hoisted after the loop, on many rows at once", program.after),
    ):
        lines += [f"{title}:"] * bool(phases)
        for phase in phases:
            text = re.sub(r"(?<![a-z0-9])(weight|input|state)_\d+", meaning_of, describe_phase(phase))
            numbers = ", ".join(str(line) for line in sorted({source.line for source in phase.sources}))
            lines.append(f"  {text}" + (f"  [line{'s' * (',' in numbers)} {numbers}]" if numbers else ""))
    return lines


def _saved(programs: Programs, dims: Mapping[str, int]) -> list[str]:
    def lines(per: Per, row: str) -> Iterator[str]:
        buffers = [buffer for buffer in programs.saved if buffer.per is per]
        yield from (f"{buffer.name}: {buffer.type.size}" for buffer in buffers)
        total = sum((buffer.type.size for buffer in buffers), ZERO)
        yield f"in all {total} numbers, or {4 * total.evaluate(dims)} bytes per {row} in float32"

    rows = {Per.STEP: "row"} if programs.forward.slotted else {Per.STEP: "node", Per.EDGE: "edge"}
    sizes = ", ".join(f"{Width.of(name)}={size}" for name, size in dims.items())
    found = [line for per, row in rows.items() for line in lines(per, row)]
    return [*found, f"Bytes are for {sizes}. All else is recomputed, and inference saves nothing."]

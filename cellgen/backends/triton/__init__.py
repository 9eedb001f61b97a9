"""Prints programs as a Triton file: the kernels, and the description of them that the launchers read."""

from __future__ import annotations

from typing import Any

from ...ir.program import Programs
from ...ir.width import Width, dim_identifier
from ..text import render_template
from .barriers import barriers_if_divided, grid_barriers
from .description import describe_buffer, describe_phase, held_sizes
from .functions import StageFunctions, declaration, kernel_signature, prefetch_function
from .handoffs import Handoffs
from .stages import Staged, stage

LEAN_LOOP = True  # a step is bound by latency
TILED = True  # a whole length does not fit in registers


def render(programs: Programs, dims: tuple[str, ...]) -> dict[str, str]:
    """The files by name."""
    both = stage(programs.forward, False), stage(programs.backward, True)
    kernels = render_template(
        "triton_kernels.py.j2",
        slotted=both[0].slotted,
        sizes=[dim_identifier(name) for name in dims],
        programs=[_program(staged, both[1]) for staged in both],
        saved=[describe_buffer(buffer, both[1], both[1]) for buffer in programs.saved],
        declaration=declaration,
    )
    return {"triton_kernels.py": kernels}


def held_whole(programs: Programs) -> tuple[Width, ...]:
    """The sizes that a cell's limit falls on."""
    both = stage(programs.forward, False), stage(programs.backward, True)
    return tuple(dict.fromkeys(size for staged in both for size in held_sizes(staged)))


def _program(staged: Staged, backward: Staged) -> dict[str, Any]:
    handoffs = Handoffs(staged)
    functions = {stage: StageFunctions(staged, stage, handoffs) for stage in staged.stages}
    loop = [functions[stage] for stage in staged.loop]
    barriers, further = grid_barriers(staged), barriers_if_divided(staged)
    divided = " or ".join(f"PARTS{stage.number} > 1" for stage in staged.loop if stage.divisible)
    counters = dict.fromkeys(further, f"counter if {divided} else None") | dict.fromkeys(barriers, "counter")
    texts = [text for one in loop for text in (*one.whole.parameters, *(hold for _, hold in one.held))]
    has_products = any(stage.dots for stage in staged.loop)
    prefetches = staged.slotted and not has_products
    flags = "ROWS RESIDENT" + f" slots PIPELINED ALONE PINNED {handoffs.without_memory}" * staged.slotted
    integers = ["share", "first_wave", "last_wave", "origin", "patience", *["ragged"] * staged.slotted]
    tables = ["starts", "lengths" if staged.slotted else "edge_starts", "counters", "failed", "alarm"]
    parts = (staged.before, staged.loop, staged.after)
    return {
        "name": staged.name,
        "backward": staged.backward,
        "tilings": staged.program.tilings,
        "stages": list(functions.values()),
        "loop": loop,
        "counters": [counters.get(place, "None") for place in range(len(loop))],
        "barriers": len(barriers),
        "further_barriers": len(further),
        "without_memory": handoffs.without_memory,
        "has_products": has_products,
        "prefetch": prefetch_function(staged, loop) if prefetches else None,
        "prefetched": ", ".join(["first", "end", *(one.results["early"] for one in loop if "early" in one.pieces)]),
        "has_edge_stages": any(stage.edges for stage in staged.loop),
        **kernel_signature(integers, tables, [*texts, flags, "PREFETCH" * prefetches]),
        "buffers": {buffer.name: describe_buffer(buffer, staged, backward) for buffer in staged.program.buffers},
        "phases": [[describe_phase(phase, staged, handoffs) for phase in part] for part in parts],
    }

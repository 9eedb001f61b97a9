"""What `cellgen explain` says about the GPU schedules."""

from __future__ import annotations

from ...ir.program import Programs
from .barriers import barriers_if_divided, grid_barriers
from .stages import KernelStage, Staged, stage


def describe(programs: Programs) -> list[str]:
    lines = []
    for staged in (stage(programs.forward, False), stage(programs.backward, True)):
        barriers, unit = grid_barriers(staged), "step" if staged.slotted else "wave"
        launches = _counted(len(staged.loop), "launch", "launches")
        waits = _counted(len(barriers), "barrier", "barriers")
        further = len(barriers_if_divided(staged))
        lines.append(f"{staged.name}: step schedule, {launches} per {unit}; persistent, {waits} per {unit}")
        lines.append(f"  persistent form: {_form(staged, bool(barriers))}")
        lines += [f"  {further} more if programs share out the terms of a product's sums"] * bool(further)
        for place, one in enumerate(staged.loop):
            lines.append(f"  {place + 1}. {_work(one)}" + ("; barrier" if place in barriers else ""))
    return lines


def _form(staged: Staged, has_barriers: bool) -> str:
    if not staged.slotted:
        return "all waves in one launch, each shared between all programs"
    if any(one.dots for one in staged.loop):
        return "split by columns; split by rows, with no barrier, when the weights fit one program"
    if has_barriers or any(one.whole_rows for one in staged.loop):
        return "split by rows, so no program waits for another"
    return "a program per tile of the state" if any(one.splits for one in staged.loop) else "a thread per column"


def _work(one: KernelStage) -> str:
    if not one.dots:
        if one.in_columns:
            return "fused pointwise work"
        loops = f", with {_counted(len(one.tiles), 'loop', 'loops')} along lengths" * bool(one.tiles)
        axes = " and ".join(str(split.extent) for split in one.splits)
        return f"fused work on {f'tiles of {axes}' if one.splits else 'whole rows'}{loops}"
    text = _counted(len({dot.product for dot in one.dots}), "product", "products") + " over edges" * one.edges
    if one.rows is None:
        return text
    accumulators = _counted(sum(dot.gates for dot in one.dots), "accumulator", "accumulators")
    return f"{text} with the pointwise work as epilogue, {accumulators}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"

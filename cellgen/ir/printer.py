"""Programs and kernels as text for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .kernel import Compute, Constant, EdgeLoop, Fold, Load, Noise, Reduce, Statement, Store, walk
from .program import Buffer, Columns, Phase, Product, Program, Role, Rows
from .width import ZERO, Width


def describe_phase(phase: Phase) -> str:
    if isinstance(phase, Rows):
        statements = list(walk(phase.body))
        counts = {
            "operations": sum(isinstance(s, Compute | Noise | Fold) for s in statements),
            "reductions": sum(isinstance(s, Reduce) for s in statements),
            "edge loops": sum(isinstance(s, EdgeLoop) for s in statements),
        }
        summary = ", ".join(f"{count} {what[: -1 if count == 1 else None]}" for what, count in counts.items() if count)
        return f"fused rows ({summary or 'copies'}) -> {', '.join(buffer.name for buffer in phase.writes)}"
    note = " (leaves skipped)" if phase.skip_leaves else ""
    if isinstance(phase, Product):
        weight = phase.weight.name + ("" if phase.transposed else ".T")
        return f"product {phase.result.name} = {_columns(phase.operand)} @ {weight}{note}"
    return f"product {phase.result.name} += {_columns(phase.gradient)}.T @ {_columns(phase.operand)}{note}"


def format_program(program: Program) -> str:
    lines = []
    for title, phases in (("before", program.before), ("loop", program.loop), ("after", program.after)):
        lines.append(f"{title}:")
        for phase in phases:
            lines.append(f"  {describe_phase(phase)}")
            if isinstance(phase, Rows):
                lines += [f"    {line}" for line in _kernel(phase.body)]
    return "\n".join(lines)


def _columns(columns: Columns) -> str:
    return _range(columns.buffer, columns.offset, columns.width)


def _range(buffer: Buffer, offset: Width, width: Width) -> str:
    return buffer.name if (offset, width) == (ZERO, buffer.width) else f"{buffer.name}[{offset}:{offset + width}]"


def _kernel(body: Iterable[Statement]) -> Iterator[str]:
    for s in body:
        match s:
            case Constant():
                yield f"{s.target.name} = {s.value}"
            case Load():
                yield f"{s.target.name} = {_range(s.buffer, s.offset, s.target.width)}"
            case Compute():
                yield f"{s.target.name} = {s.op}({', '.join(arg.name for arg in s.args)})"
            case Noise():
                yield f"{s.target.name} = noise({s.keys[0].name}, {s.keys[1].name}, {s.salt}, {s.offset})"
            case Reduce():
                yield f"{s.target.name} = {s.op}({s.value.name}) over {s.width}"
            case Fold():
                yield f"{s.target.name} {s.op}= {s.value.name}"
            case Store():
                sign = "+=" if s.buffer.role is Role.WEIGHT_GRAD else "="
                yield f"{_range(s.buffer, s.offset, s.width)} {sign} {s.value.name}"
            case EdgeLoop():
                yield f"for {s.over}:"
                yield from (f"  {line}" for line in _kernel(s.body))

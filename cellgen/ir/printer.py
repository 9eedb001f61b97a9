"""Graphs, programs and kernels as text for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .buffers import Buffer, Per
from .graph import Node, ancestors
from .kernel import (
    Compute,
    Constant,
    Contract,
    Fold,
    Gather,
    Iota,
    Load,
    Loop,
    Noise,
    Reduce,
    Scan,
    Scatter,
    Scattered,
    Statement,
    Store,
    Tiled,
    View,
    walk,
)
from .ops import Left
from .program import BatchedProduct, Columns, Phase, Product, Program, Rows
from .types import Ragged
from .width import ZERO, Width

_SHOWN = ("name", "index", "offset", "how", "order", "reverse")  # the other attributes can be read off the types


def format_graph(roots: Iterable[Node]) -> str:
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in ancestors(roots):
        if node.op == "const":
            names[node] = str(node.attrs["value"])
            continue
        names[node] = f"%{len(lines)}"
        shown = (f"{key}={getattr(v, 'value', v)}" for key, v in node.attrs.items() if key in _SHOWN)
        call = f"{node.op}({', '.join([*(names[arg] for arg in node.args), *shown])})"
        lines.append(f"{names[node]}: {node.type} = {call}" + (f"  # {node.name}" if node.name else ""))
    return "\n".join(lines)


def describe_phase(phase: Phase) -> str:
    if isinstance(phase, Rows):
        statements = list(walk(phase.body))
        counts = {
            "operations": sum(isinstance(s, Compute | Noise | Fold) for s in statements),
            "reductions": sum(isinstance(s, Reduce | Scan) for s in statements),
            "products": sum(isinstance(s, Contract) for s in statements),
            "edge loops": sum(isinstance(s, Loop) and not isinstance(s.axis, Tiled) for s in statements),
            "tile loops": sum(isinstance(s, Loop) and isinstance(s.axis, Tiled) for s in statements),
        }
        summary = ", ".join(f"{count} {what[: -1 if count == 1 else None]}" for what, count in counts.items() if count)
        tiles = f" in tiles of {' and '.join(str(split.extent) for split in phase.splits)}" * bool(phase.splits)
        return f"fused rows{tiles} ({summary or 'copies'}) -> {', '.join(buffer.name for buffer in phase.writes)}"
    if isinstance(phase, BatchedProduct):
        left, right = (f"{_columns(one.columns)} as {list(one.shape)}" for one in (phase.left, phase.right))
        return f"product {phase.result.name} = {left} @ {right}"
    note = " (leaves skipped)" if phase.skip_leaves else ""
    if isinstance(phase, Product):
        weight = phase.weight.name + ("" if phase.transposed else ".T")
        return f"product {phase.result.name} = {_columns(phase.operand)} @ {weight}{note}"
    note += " (by sequence)" * (phase.result.per is Per.SEQUENCE)
    if phase.left is Left.ONE:
        return f"sum {phase.result.name} += {_columns(phase.operand)}{note}"
    left = f"one_hot({_columns(phase.gradient)})" if phase.left is Left.ONE_HOT else _columns(phase.gradient)
    return f"product {phase.result.name} += {left}.T @ {_columns(phase.operand)}{note}"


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


def _place(access: Load | Store) -> str:
    if access.strides:
        return f"{access.buffer.name}[from {access.offset}, shape {list(access.shape)}, strides {list(access.strides)}]"
    text = _range(access.buffer, access.offset, access.shape[-1])
    return text if text.endswith("]") else f"{text}[:]"


def _kernel(body: Iterable[Statement]) -> Iterator[str]:
    for s in body:
        match s:
            case Constant():
                yield f"{s.target.name} = {s.value}"
            case Load():
                yield f"{s.target.name} = {_place(s)}"
            case Gather():
                place = f"{s.offset} + {s.index.name} * ({s.step}), shape {list(s.shape)}, strides {list(s.strides)}"
                yield f"{s.target.name} = {s.buffer.name}[from {place}] if 0 <= {s.index.name} < {s.limit}"
            case View():
                yield f"{s.target.name} = {s.value.name} on axes {list(s.axes)}"
            case Iota():
                yield f"{s.target.name} = iota({s.offset}, {s.offset + s.target.width})"
            case Compute():
                yield f"{s.target.name} = {s.op}({', '.join(arg.name for arg in s.args)})"
            case Noise():
                yield f"{s.target.name} = noise({s.keys[0].name}, {s.keys[1].name}, {s.salt}, {s.offset})"
            case Reduce():
                yield f"{s.target.name} = {s.op}({s.value.name}) over {s.value.shape[s.axis]}"
            case Scan():
                yield f"{s.target.name} = cumsum({s.value.name}){' from the end' * s.reverse}"
            case Contract():
                operands = (f"{operand.name} on axes {list(axes)}" for operand, axes in zip(s.operands, s.axes))
                yield f"{s.target.name} = {' @ '.join(operands)}"
            case Fold():
                yield f"{s.target.name} {s.op}= {s.value.name}"
            case Scattered():
                yield f"{s.target.name} = zeros, {'+=' if s.adds else '='} {s.value.name} at {s.index.name}"
            case Scatter():
                yield f"{_place(s)} + {s.index.name} * ({s.step}) = {s.value.name} if 0 <= {s.index.name} < {s.limit}"
            case Store():
                yield f"{_place(s)} {'+=' if s.buffer.adds else '='} {s.value.name}"
            case Loop(axis):
                if isinstance(axis, Tiled):
                    yield f"for {axis.tile} of {axis.extent}{' from the end' * axis.reverse}:"
                elif isinstance(axis, Ragged):
                    yield f"for {axis.value}:"
                yield from (f"  {line}" for line in _kernel(s.body))

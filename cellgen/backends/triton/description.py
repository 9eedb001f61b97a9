"""Prints buffers and phases in the terms of `runtime.triton.program`."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator

from ...ir.buffers import Buffer, Owner, Per
from ...ir.kernel import Gather, Load, Loop, Shape, Store, Tiled, View, shape_of, walk
from ...ir.ops import Left
from ...ir.program import BatchedProduct, Columns, Product, WeightGradient
from ...ir.types import size_of
from ...ir.width import ONE, ZERO, Width
from ..text import indented, literal, tuple_of
from .addresses import factor
from .autocast import is_lowered
from .blocks import has_blocks, shapes_of
from .functions import stage_name
from .handoffs import Handoffs
from .stages import Dot, KernelStage, Outside, Span, Staged


def describe_buffer(buffer: Buffer, staged: Staged, backward: Staged) -> str:
    stores = ((s, stage) for stage in staged.stages for s in walk(stage.body) if isinstance(s, Store))
    stored = [_in_all_tiles(store, stage) for store, stage in stores if store.buffer is buffer]
    sheets = [sheet + 1 for stage in staged.stages for store, sheet in stage.sums if store.buffer is buffer]
    details = {
        "position": buffer.index,
        "height": len(buffer.shape) > 1 and buffer.shape[0],
        "edges": buffer.per is Per.EDGE,
        "slots": buffer.per is Per.SLOT,
        "sequences": buffer.per is Per.SEQUENCE,
        "exact": buffer.exact or (buffer.adds and buffer.per is Per.SEQUENCE),
        "lowered": is_lowered(buffer, (backward if buffer.owner is Owner.SAVED else staged).program),
        "optional": staged.may_be_absent(buffer),
        "only_for": buffer.only_for and buffer.only_for.name,
        "gaps": bool(stored)
        and not (buffer.adds or buffer.in_place)
        and sum(stored, ZERO) != buffer.width,  # always, if in tiles
        "sheets": max(sheets, default=0),
    }
    keywords = "".join(f", {key}={literal(value)}" for key, value in details.items() if value)
    return f'SizedBuffer("{buffer.storage}", {buffer.width.python()}{keywords})'


def describe_phase(phase: Outside, staged: Staged, handoffs: Handoffs) -> list[str]:
    if isinstance(phase, BatchedProduct):
        sides = (
            f"({_columns(m.columns)}, {literal(m.shape)}, {literal(m.strides)})," for m in (phase.left, phase.right)
        )
        return ["terms.SizedBatchedProduct(", *indented([f'"{phase.result.name}",', *sides]), "),"]
    if isinstance(phase, Product):
        operands = f'"{phase.result.name}", {_columns(phase.operand)}, "{phase.weight.name}"'
        how = f"transposed={phase.transposed}, groups={phase.groups.python()}, skip_leaves={phase.skip_leaves}"
        return [f"SizedProduct({operands}, {how}),"]
    if isinstance(phase, WeightGradient):
        operands = f'"{phase.result.name}", {_columns(phase.gradient)}, {_columns(phase.operand)}'
        how = f"groups={phase.groups.python()}, skip_leaves={phase.skip_leaves}"
        how += f', left="{phase.left.value}"' * (phase.left is not Left.NUMBERS)
        if phase.left is Left.ONE_HOT and phase.gradient.own:
            how += f', own="{phase.gradient.own.name}"'
        return [f"SizedWeightGradient({operands}, {how}),"]
    moved = [
        (s.buffer.per is Per.CALL and isinstance(s, Load), size_of(_held(s.shape, phase)))
        for s in walk(phase.body)
        if isinstance(s, Load | Gather | Store)
    ]
    fields = {
        "writes": tuple_of(f'"{buffer.name}"' for buffer in phase.writes),
        "spans": tuple_of(_span(span) for span in phase.spans if span.width not in phase.tiles),
        "segments": tuple_of(width.python() for _, width in moved if width != ONE),
        "vectors": tuple_of(width.python() for weight, width in moved if weight and width != ONE),
        "loads": str(sum(isinstance(s, Load) and s.buffer.per is not Per.CALL for s in phase.body)),
        "statements": str(len(list(walk(phase.body)))),
        "whole_rows": str(phase.whole_rows),
        "edges": str(phase.edges),
        "dots": tuple_of(_dot(dot, handoffs) for dot in phase.dots),
        "divisible": str(phase.divisible),
        "sums": str(bool(phase.sums)),
    }
    if phase.rows and has_blocks(phase.rows):
        blocks = (_held(shape, phase) for shape in shapes_of(phase.rows))
        fields |= {
            "blocks": literal(tuple(dict.fromkeys(blocks))),
        }
    if phase.splits:
        fields["split_tiles"] = " * ".join(factor(split.count) for split in phase.splits)
    if phase.tiles:
        fields["sweeps"] = tuple_of(_sweeps(phase))
    lines = [
        f"{phase.number},",
        f"{stage_name(staged, phase)}_kernel,",
        *(f"{k}={text}," for k, text in fields.items()),
    ]
    wrapped = (
        part for line in lines for part in textwrap.wrap(line, 100, subsequent_indent="    ", break_long_words=False)
    )
    return ["SizedStage(", *indented(wrapped), "),"]


def _held(shape: Shape, stage: KernelStage) -> Shape:
    """The part of `shape` that one program holds, at one position of any tiled axis."""
    return tuple(ONE if extent in stage.tiles else extent for extent in shape)


def _in_all_tiles(store: Store, stage: KernelStage) -> Width:
    """How many numbers of a row a store writes."""
    extents = {split.tile: split.extent for split in stage.splits}
    parts = (s.count for s in stage.splits if s.tile not in store.shape and store.offset.mentions(s.place))
    return size_of([*(extents.get(extent, extent) for extent in store.shape), *parts])


def held_sizes(staged: Staged) -> Iterator[Width]:
    """The sizes of the values that a program must hold whole, even with the smallest tiles."""
    for stage in staged.stages:
        # How many parts a sum has follows from its tiles.
        tiles = [
            width for tiling in staged.program.tilings for split in tiling.splits for width in (split.tile, split.count)
        ]
        for shape in shapes_of(stage.rows) if stage.rows and not stage.in_columns else ():
            yield size_of([extent for extent in _held(shape, stage) if extent not in tiles])


def _sweeps(stage: KernelStage) -> Iterator[str]:
    for loop in stage.body:
        if isinstance(loop, Loop) and isinstance(axis := loop.axis, Tiled):
            shapes = (shape_of(s) for s in loop.body if not isinstance(s, View))
            values = literal(tuple(Counter(_held(shape, stage) for shape in shapes if axis.tile in shape).items()))
            yield f"SizedSweep({stage.row_spans[axis.tile].number}, {axis.extent in stage.lengths}, {values})"


def _dot(dot: Dot, handoffs: Handoffs) -> str:
    product, source = dot.product, handoffs.source(dot)
    return (
        f"SizedDot({dot.number}, {_span(dot.span)}, gates={dot.padded_gates}, depth={dot.depth.python()}, "
        f"start={dot.start.python()}, stop={(dot.start + dot.span.width * dot.gates).python()}, "
        f'operand={_columns(product.operand)}, weight="{product.weight.name}", transposed={product.transposed}, '
        f"groups={product.groups.python()}, segments={len(source.handoffs) if source else 0})"
    )


def _span(span: Span) -> str:
    return f"SizedSpan({span.number}, {span.width.python()}, {span.groups.python()})"


def _columns(columns: Columns) -> str:
    return f'SizedColumns("{columns.buffer.name}", {columns.offset.python()}, {columns.width.python()})'

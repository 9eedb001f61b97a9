"""Turns the values that each fused phase stores into kernel statements on segments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Generator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ...ir.algebra import precedes
from ...ir.buffers import Buffer, Owner
from ...ir.graph import Location, Node, kept_axes, parts, viewed
from ...ir.kernel import Load, Shape, Store, walk
from ...ir.ops import Kind, oriented
from ...ir.program import Columns, Phase, Product, Program, Rows
from ...ir.types import CONST, broadcast, strides_of
from ...ir.width import ONE, ZERO, Width
from ..program.allocate import Draft, Fused, Planned
from ..program.stage import LOOP
from .arrange import Piece, arrange
from .segments import Cuts, ordered
from .tiling import in_tiles
from .views import is_addressable

# A value, an offset into its last axis, and the shape from there on. Of extents that are equal but spelled apart, the
# shape has its reader's.
Range = tuple[Node, Width, Shape]
# A range, and offsets known to be at or before its start. `v[2 * H :][H - D :]` starts at `3 * H - D`, and only the
# first slice tells that this is not before `2 * H`.
Request = tuple[Range, tuple[Width, ...]]


def lower(draft: Draft, cuts: Mapping[Node, Cuts], tiled: bool = False) -> Program:
    """If `tiled`, work along a length is put in loops."""
    loaded: dict[Buffer, dict[Width, Width]] = defaultdict(dict)  # start -> stop of each segment that the loop loads

    def lowered(phase: Planned, in_loop: bool) -> Phase:
        if not isinstance(phase, Fused):
            return phase
        rows = _lower_fused(phase, cuts, draft.lengths, tiled)
        for load in (statement for statement in walk(rows.body) if in_loop and isinstance(statement, Load)):
            if load.strides is None:
                loaded[load.buffer][load.offset] = load.offset + load.target.width
        return rows

    before, loop, after = (tuple(lowered(p, part == LOOP) for p in phases) for part, phases in enumerate(draft.parts))
    loop = tuple(_with_segments(phase, loaded[phase.result]) if isinstance(phase, Product) else phase for phase in loop)
    read = {buffer for phase in (*before, *loop, *after) for buffer in phase.reads}
    before, loop, after = (tuple(_without_unread(phase, read) for phase in part) for part in (before, loop, after))
    return Program(before, loop, after, draft.carries)


def _without_unread(phase: Phase, read: Container[Buffer]) -> Phase:
    """Placement keeps a large value's reductions in case a later phase wants them, and none may."""
    if not isinstance(phase, Rows):
        return phase
    body = (
        s for s in phase.body if not isinstance(s, Store) or s.buffer.owner is not Owner.PROGRAM or s.buffer in read
    )
    return replace(phase, body=tuple(body))


def _with_segments(product: Product, stops: Mapping[Width, Width]) -> Product:
    whole, bounds = product.result.width, [ZERO]
    while bounds[-1] in stops and len(bounds) <= len(stops):
        bounds.append(stops[bounds[-1]])
    if bounds[-1] != whole:  # some columns are not read
        bounds = list(ordered((ZERO, *stops, *stops.values(), whole)) or (ZERO, whole))
    return replace(product, segments=tuple(stop - start for start, stop in pairwise(bounds)))


def _lower_fused(phase: Fused, cuts: Mapping[Node, Cuts], lengths: Mapping[Width, Buffer], tiled: bool) -> Rows:
    writes, memory = phase
    segmenter = _Segmenter(memory, cuts, lengths)
    for buffer, value in sorted(writes, key=lambda write: write.value.number):
        if value.op == "put":
            segmenter.put(buffer, value)
            continue
        for start, part in parts(value) if value.op == "concat" and not memory(value) else [(ZERO, value)]:
            for _, offset, (*_, width) in segmenter.segments(part):
                shape, place = (*value.shape[:-1], width), (buffer, start + offset, _strides(value))
                segmenter.make(
                    "store", [segmenter.resolve((part, offset, shape))], place, shape, part, bool(value.type.ragged)
                )
    pieces = segmenter.order
    extents = {
        extent for piece in pieces for extent in (*piece.shape, *piece.attrs[4:])
    }  # a limit of indices comes fifth
    extents.update(extent for piece in pieces if piece.op == "scattered" for extent in piece.attrs[-1])
    own = tuple((length, buffer) for length, buffer in lengths.items() if length in extents)
    return Rows(tuple(arrange(in_tiles(pieces) if tiled else pieces)), tuple(sorted(segmenter.sources)), own)


class _Segmenter:
    def __init__(
        self, memory: Callable[[Node], Columns | None], cuts: Mapping[Node, Cuts], lengths: Mapping[Width, Buffer]
    ) -> None:
        self.memory, self.cuts, self.lengths = memory, cuts, lengths
        self.order: list[Piece] = []
        self.sources: set[Location] = set()
        self._interned: dict[tuple[Any, ...], Piece] = {}
        self._resolved: dict[Range, Piece] = {}

    def segments(self, node: Node) -> list[Range]:
        bounds = (ZERO, *self.cuts[node], node.width)
        return [(node, start, (*node.shape[:-1], stop - start)) for start, stop in pairwise(bounds)]

    def make(
        self, op: str, args: Sequence[Piece], attrs: tuple[Any, ...], shape: Shape, node: Node, edge: bool = False
    ) -> Piece:
        args = args if op in ("view", "noise", "dot") else [self._padded(arg, len(shape), node) for arg in args]
        key = (op, tuple(args), tuple(repr(a) if isinstance(a, float) else a for a in attrs), shape, edge)
        if key not in self._interned or op == "store":  # two equal stores to a weight's gradient both add
            folds = op == "fold"
            on_edge = not folds and (edge or any(arg.on_edge for arg in args))
            plain = attrs[0].name.rsplit("_", 1)[0] if op == "load" else attrs[0] if op in ("fold", "reduce") else op
            hint = node.name or (args[0].hint if op == "view" else plain)
            self._interned[key] = Piece(op, tuple(args), attrs, shape, on_edge, hint)
            self.order.append(self._interned[key])
            if node.location and op not in ("load", "const", "view"):
                self.sources.add(node.location)
        return self._interned[key]

    def put(self, buffer: Buffer, node: Node) -> None:
        axis, table = node.attrs["axis"], node.attrs["table"]
        strides = list(strides_of(table))
        step, strides[axis] = strides[axis], ZERO
        for _, offset, shape in self.segments(node):
            index, value = (self.resolve((arg, offset, shape)) for arg in node.args)
            self.make(
                "store", [value, index], (buffer, offset * strides[-1], tuple(strides), step, table[axis]), shape, node
            )

    def _padded(self, piece: Piece, rank: int, node: Node) -> Piece:
        """With leading axes of size 1, up to `rank`. A constant needs them, as it always has one axis."""
        missing = rank - len(piece.shape)
        return self._view(piece, (*[None] * missing, *range(len(piece.shape))), node) if missing else piece

    def _view(self, piece: Piece, axes: tuple[int | None, ...], node: Node) -> Piece:
        shape = tuple(ONE if axis is None else piece.shape[axis] for axis in axes)
        return self.make("view", [piece], (axes,), shape, node)

    def resolve(self, span: Range) -> Piece:
        """Runs `_build` with a stack of its own, as a long cell is deeper than Python's."""
        stack = [(span, self._build(span, ()))]
        answer: Any = None
        while stack:
            try:
                wanted, bounds = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self._resolved[stack.pop()[0]] = done.value
                continue
            answer = self._resolved.get(wanted)
            if answer is None:
                stack.append((wanted, self._build(wanted, bounds)))
        return self._resolved[span]

    def _build(self, span: Range, bounds: tuple[Width, ...]) -> Generator[Request, Piece, Piece]:
        node, offset, shape = span
        shape = tuple(ONE if own == ONE else wanted for own, wanted in zip(node.shape, shape[-len(node.shape) :]))
        if node.width == ONE:
            offset, bounds = ZERO, ()
        if self.memory(node) is not None or node.op == "flip" or (node.op == "reshape" and is_addressable(node)):
            return self._load(node, offset, shape)
        match node.op:
            case "const":
                return self.make("const", (), (node.attrs["value"],), shape, node)
            case "iota":
                return self.make("iota", (), (offset,), shape, node)
            case "lift" | "spread" | "expand":
                return (yield (node.args[0], offset, shape), bounds)
            case "slice":
                start = node.attrs["offset"]
                unplain = (
                    bound for bound in dict.fromkeys((ZERO, *bounds)) if not (offset - bound).plainly_nonnegative
                )
                return (yield (node.args[0], start + offset, shape), tuple(start + bound for bound in unplain))
            case "concat":
                known = (ZERO, offset, *bounds)
                start, part = [(s, p) for s, p in parts(node) if any(_not_after(s, k) for k in known)][-1]
                return (yield (part, offset - start, shape), tuple(bound - start for bound in bounds))
            case "reshape" | "permute":
                axes, source = node.attrs.get("order") or kept_axes(node), node.args[0]
                wanted = tuple(shape[axes.index(axis)] if axis in axes else ONE for axis in range(len(source.shape)))
                piece = yield (source, offset, wanted), bounds
                return self._view(self._padded(piece, len(wanted), node), axes, node)
            case "gather" | "embedding":
                index = yield (node.args[node.op == "gather"], offset, shape), bounds
                return self._gather(node, self._padded(index, len(shape), node), offset, shape)
            case "noise":
                keys = [(yield (node.args[0], ZERO, (ONE,)), ()), (yield (node.args[0], ONE, (ONE,)), ())]
                return self.make("noise", keys, (node.attrs["salt"], offset), shape, node)
            case "reduce" if node.attrs["axis"] == -1:
                return (yield from self._reduce_segments(node, shape))
            case "reduce":
                axis, extents = node.attrs["axis"], list(shape)
                extents[axis] = node.args[0].shape[axis]
                piece = yield (node.args[0], offset, tuple(extents)), bounds
                return self._reduce(node, self._padded(piece, len(shape), node), extents[axis])
            case "cumsum":
                piece = self._padded((yield (node.args[0], ZERO, shape), ()), len(shape), node)
                return self.make("cumsum", [piece], (node.attrs["reverse"],), (*piece.shape[:-1], shape[-1]), node)
            case "scattered":
                pairs = node.type.resized(node.args[0].shape[node.attrs["axis"]], node.attrs["axis"]).shape
                index, value = (yield (node.args[0], ZERO, pairs), ()), (yield (node.args[1], ZERO, pairs), ())
                return self.make(
                    "scattered", [index, value], (node.attrs["axis"], node.attrs["adds"], pairs), shape, node
                )
            case "dot":
                return (yield from self._dot(node, shape))
        assert node.kind in (Kind.POINTWISE, Kind.FOLD), node
        args = []
        for arg in node.args:
            args.append((yield (arg, offset, shape), bounds))
        attrs = (node.attrs["how"], node.attrs["axis"]) if node.op == "fold" else ()
        return self._combine(node.op, args, node, attrs)

    def _combine(self, op: str, args: Sequence[Piece], node: Node, attrs: tuple[Any, ...] = ()) -> Piece:
        shape = broadcast(CONST.shaped(*arg.shape) for arg in args).shape
        return self.make(op, args, attrs, (ONE,) * (len(node.shape) - len(shape)) + shape, node)

    def _load(self, node: Node, offset: Width, shape: Shape) -> Piece:
        strides = _strides(node)
        if node.op == "flip" and self.memory(node) is None:
            axis, steps = node.attrs["axis"], list(strides_of(node.shape))
            offset = (node.shape[axis] - 1) * steps[axis] + offset * (-1 if axis == -1 else 1)
            steps[axis] *= -1
            strides = tuple(steps)
        buffer, start, on_edges = self._address(node)
        return self.make("load", (), (buffer, start + offset, strides), shape, node, on_edges)

    def _address(self, node: Node) -> tuple[Buffer, Width, bool]:
        """The buffer and the offset that hold `node`, and whether its rows are edges."""
        offset = ZERO
        while (place := self.memory(node)) is None:
            offset, node = offset + node.attrs.get("offset", ZERO), node.args[0]
        return place.buffer, place.offset + offset, bool(node.type.ragged)

    def _gather(self, node: Node, index: Piece, offset: Width, shape: Shape) -> Piece:
        source = node.args[node.op == "embedding"]
        if node.op == "embedding":
            (limit, step), strides = source.shape, [*[ZERO] * (len(shape) - 1), ONE]
        else:
            axis, strides = node.attrs["axis"], list(strides_of(source.shape))
            limit, step, strides[axis] = source.shape[axis], strides[axis], ZERO
            strides = [ZERO if extent == ONE else stride for extent, stride in zip(source.shape, strides)]
        buffer, start, on_edges = self._address(source)
        place = buffer, start + offset * strides[-1], tuple(strides), step, limit
        return self.make("gather", [index], place, shape, node, on_edges)

    def _dot(self, node: Node, shape: Shape) -> Generator[Request, Piece, Piece]:
        def is_loaded(value: Node) -> bool:
            return self.memory(value) is not None or is_addressable(value)

        depth = oriented(node.args[0].shape, node.attrs["transposed"][0])[-1]
        extents = (*shape[:-1], depth), (*shape[:-2], depth, shape[-1])
        operands, views = [], []
        for arg, transposed, wanted in zip(node.args, node.attrs["transposed"], extents):
            source, axes = viewed(arg, is_loaded)
            axes = oriented(axes, transposed)
            own = tuple(wanted[axes.index(axis)] if axis in axes else ONE for axis in range(len(source.shape)))
            piece = self._padded((yield (source, ZERO, own), ()), len(own), node)
            operands.append(piece)
            views.append(tuple(None if axis is None or piece.shape[axis] == ONE else axis for axis in axes))
        return self.make("dot", operands, (tuple(views), depth), shape, node)

    def _reduce_segments(self, node: Node, shape: Shape) -> Generator[Request, Piece, Piece]:
        """Segments of one width are combined feature by feature first, which leaves one reduction for them all."""
        combine = "add" if node.attrs["how"] == "sum" else "maximum"
        by_width: dict[Width, Piece] = {}
        for source, offset, (*_, width) in self.segments(node.args[0]):
            piece, earlier = (yield (source, offset, (*shape[:-1], width)), ()), by_width.get(width)
            by_width[width] = piece if earlier is None else self._combine(combine, [earlier, piece], node)
        total, *others = (self._reduce(node, self._padded(p, len(shape), node), w) for w, p in by_width.items())
        for other in others:
            total = self._combine(combine, [total, other], node)
        return total

    def _reduce(self, node: Node, piece: Piece, extent: Width) -> Piece:
        how, axis, shape = node.attrs["how"], node.attrs["axis"], list(piece.shape)
        if shape[axis] != ONE:
            shape[axis] = ONE
            return self.make("reduce", [piece], (how, axis), tuple(shape), node)
        if how == "max" or extent == ONE:  # one number stands for the whole axis
            return piece
        if extent not in self.lengths:
            return self._combine("mul", [piece, self.make("const", (), (extent,), (ONE,), node)], node)
        count = self.make("load", (), (self.lengths[extent], ZERO, None), (ONE,), node)
        zero = self.make("const", (), (0.0,), (ONE,), node)  # an empty sum is 0, even of a number that is not finite
        return self._combine("where", [count, self._combine("mul", [piece, count], node), zero], node)


def _strides(node: Node) -> Shape | None:
    return strides_of(node.shape) if len(node.shape) > 1 else None


def _not_after(a: Width, b: Width) -> bool:
    return (b - a).plainly_nonnegative or precedes(a, b)

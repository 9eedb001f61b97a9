"""Groups phases into stages: what one tile does between two barriers, or in one launch."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ...ir.buffers import Buffer, Owner, Per
from ...ir.kernel import Gather, Load, Loop, Reduce, Split, Statement, Store, Tiled, walk
from ...ir.program import BatchedProduct, Phase, Product, Program, Rows, WeightGradient
from ...ir.width import ONE, ZERO, Width
from .blocks import has_blocks, shapes_of, tiles_of

_MOST_GATES = 8


class ColumnRange(NamedTuple):
    offset: Width
    width: Width


def may_overlap(a: ColumnRange, b: ColumnRange) -> bool:
    return not any((right.offset - left.offset - left.width).plainly_nonnegative for left, right in ((a, b), (b, a)))


def columns_touched(access: Load | Gather | Store) -> ColumnRange:
    """A range that includes every column of the access. For a strided one, that is the whole row."""
    return ColumnRange(ZERO, access.buffer.width) if access.strides else ColumnRange(access.offset, access.shape[-1])


class Span(NamedTuple):
    """A width, cut into tiles that stay inside its groups."""

    number: int
    width: Width
    groups: Width


class _Part(NamedTuple):
    """Adjacent segments of a product's result, all of one width."""

    start: Width
    gates: int
    width: Width
    groups: Width

    def serves(self, load: Load) -> bool:
        offsets = [self.start + self.width * gate for gate in range(self.gates)]
        return load.target.width == self.width and load.offset in offsets


class Dot(NamedTuple):
    """`gates` equal segments of a product's result, from column `start`. A tile computes the same columns of each."""

    number: int
    product: Product
    start: Width
    span: Span
    gates: int
    stored: bool  # if not, only the stage's epilogue reads the result, straight from the accumulators

    @property
    def padded_gates(self) -> int:
        return 1 << (self.gates - 1).bit_length()

    @property
    def depth(self) -> Width:
        return self.product.operand.width // self.product.groups

    @property
    def offsets(self) -> list[Width]:
        return [self.start + self.span.width * gate for gate in range(self.gates)]


@dataclass(frozen=True, eq=False)
class KernelStage:
    number: int
    part: str  # "before", "loop" or "after"
    dots: tuple[Dot, ...]
    rows: Rows | None  # after `dots`, it is their epilogue
    whole_rows: bool
    spans: tuple[Span, ...]
    row_spans: dict[Width, Span]  # for the extents in `rows`
    divisible: bool  # split-K is allowed: programs each sum a part of the terms, and readers add the parts

    @property
    def phases(self) -> tuple[Product | Rows, ...]:
        return (*dict.fromkeys(dot.product for dot in self.dots), *([self.rows] if self.rows else []))

    @property
    def body(self) -> tuple[Statement, ...]:
        return self.rows.body if self.rows else ()

    @property
    def splits(self) -> tuple[Split, ...]:
        return self.rows.splits if self.rows else ()

    @property
    def in_columns(self) -> bool:
        """Whether a tile is some columns of each segment. If not, it has all of them."""
        return not self.whole_rows and not self.splits

    @property
    def edges(self) -> bool:
        return any(dot.product.on_edges for dot in self.dots)

    @cached_property
    def tiles(self) -> dict[Width, Tiled]:
        """The tiled extents. Each has a span too, whose columns advance with its loop."""
        return tiles_of(self.rows) if self.rows else {}

    @cached_property
    def lengths(self) -> dict[Width, Buffer]:
        return dict(self.rows.lengths) if self.rows else {}

    @cached_property
    def sums(self) -> list[tuple[Store, int]]:
        """The stores to weights' gradients, each with the *sheet* of partial sums in which it overlaps no other."""
        placed: list[tuple[Store, int]] = []
        for store in walk(self.body):
            if isinstance(store, Store) and store.buffer.adds and store.buffer.per is Per.CALL:
                same = ((columns_touched(other), sheet) for other, sheet in placed if other.buffer is store.buffer)
                taken = {sheet for other, sheet in same if may_overlap(columns_touched(store), other)}
                placed.append((store, next(sheet for sheet in itertools.count() if sheet not in taken)))
        return placed

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        results = dict.fromkeys(dot.product.result for dot in self.dots if dot.stored)
        return (*results, *(self.rows.writes if self.rows else ()))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        """The buffers that the stage reads from memory, apart from the weights of its products."""
        loaded = (s.buffer for s in walk(self.body) if isinstance(s, Load | Gather) and self.source_of(s) is None)
        return tuple(dict.fromkeys((*(dot.product.operand.buffer for dot in self.dots), *loaded)))

    def source_of(self, load: Load | Gather) -> tuple[Dot, int] | None:
        """The accumulator that stands in for a load, as a product and a gate."""
        for dot in self.dots if isinstance(load, Load) else ():
            if dot.product.result is load.buffer and not load.buffer.carried and load.offset in dot.offsets:
                return dot, dot.offsets.index(load.offset)
        return None


Outside = KernelStage | Product | BatchedProduct | WeightGradient


class Uses:
    """What a program does with each buffer."""

    def __init__(self, program: Program) -> None:
        self.readers: defaultdict[Buffer, list[Phase]] = defaultdict(list)
        self.tiled_loads: defaultdict[Buffer, list[Load]] = defaultdict(list)  # by the loop, in tiles of columns
        self.loop_operands = {phase.operand.buffer for phase in program.loop if isinstance(phase, Product)}
        for phase in program.phases:
            for buffer in phase.reads:
                self.readers[buffer].append(phase)
        for phase in program.loop:
            for statement in walk(phase.body if isinstance(phase, Rows) and not reduces_features(phase) else ()):
                if isinstance(statement, Load):
                    self.tiled_loads[statement.buffer].append(statement)


@dataclass(frozen=True)
class Staged:
    """A program whose fused work is in stages. Products outside the loop stay as they are, for torch."""

    program: Program
    uses: Uses
    backward: bool
    before: tuple[Outside, ...]
    loop: tuple[KernelStage, ...]
    after: tuple[Outside, ...]

    @property
    def name(self) -> str:
        return "backward" if self.backward else "forward"

    @property
    def slotted(self) -> bool:
        """Whether this is a sequence cell. Its waves hold both directions side by side, and may have dead rows."""
        return self.program.slotted

    @property
    def stages(self) -> list[KernelStage]:
        return [phase for phase in (*self.before, *self.loop, *self.after) if isinstance(phase, KernelStage)]

    @cached_property
    def divided_by(self) -> dict[Buffer, KernelStage]:
        """The buffers that may be written in parts, each with the stage that writes it."""
        return {buffer: stage for stage in self.loop if stage.divisible for buffer in stage.writes}

    def may_be_absent(self, buffer: Buffer) -> bool:
        """Whether the kernels must accept None for it. Where that would be awkward, the launcher supplies it."""
        if buffer.storage in ("input", "output_grad"):
            return buffer.optional and buffer not in self.uses.loop_operands
        return buffer.only_for is not None or (buffer.optional and not self.uses.readers[buffer])


def stage(program: Program, backward: bool) -> Staged:
    program = program if backward else _with_operand_copies(program)
    uses = Uses(program)
    builder = _Builder(program, uses)
    before = builder.outside("before", program.before)
    loop = tuple(builder.loop())
    return Staged(program, uses, backward, before, loop, builder.outside("after", program.after))


def _with_operand_copies(program: Program) -> Program:
    """Has products read a state from a copy in their dtype, so that the float32 state can often stay in registers."""
    read = {phase.operand.buffer for phase in program.loop if isinstance(phase, Product)}
    copies = {b: replace(b, name=f"{b.name}_operand", exact=False) for b in program.carries if b in read}

    def with_copy(statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, Store) and statement.buffer in copies:
            yield replace(statement, buffer=copies[statement.buffer])
        yield statement

    def rewritten(phase: Phase) -> Phase:
        if isinstance(phase, Rows):
            return replace(phase, body=tuple(itertools.chain.from_iterable(map(with_copy, phase.body))))
        assert isinstance(phase, Product)
        operand = phase.operand
        return replace(phase, operand=replace(operand, buffer=copies.get(operand.buffer, operand.buffer)))

    return replace(program, loop=tuple(map(rewritten, program.loop)), carries=(*program.carries, *copies.values()))


def reduces_features(rows: Rows) -> bool:
    return has_blocks(rows) or any(isinstance(s, Reduce) for s in walk(rows.body))


class _Builder:
    def __init__(self, program: Program, uses: Uses) -> None:
        self._program, self._uses = program, uses
        self._stages, self._spans, self._dots = itertools.count(), itertools.count(), itertools.count()
        # Work on a width follows the tiles of a grouped product of that width, so that the two can share a program.
        products = (phase for phase in reversed(program.loop) if isinstance(phase, Product))
        self._groups = {product.result.width: product.groups for product in products if product.groups != ONE}

    def outside(self, part: str, phases: Sequence[Phase]) -> tuple[Outside, ...]:
        return tuple(self._stage(part, [], phase) if isinstance(phase, Rows) else phase for phase in phases)

    def loop(self) -> Iterator[KernelStage]:
        waiting: list[Product] = []  # independent of one another
        for phase in self._program.loop:
            assert isinstance(phase, Product | Rows)
            if isinstance(phase, Product):
                if any(earlier.result is phase.operand.buffer for earlier in waiting):
                    yield from self._product_stages(waiting)
                    waiting = []
                waiting.append(phase)
                continue
            fused = [product for product in waiting if self._is_epilogue(phase, product)]
            yield from self._product_stages([product for product in waiting if product not in fused])
            yield self._stage("loop", fused, phase)
            waiting = []
        yield from self._product_stages(waiting)

    def _product_stages(self, products: Sequence[Product]) -> Iterator[KernelStage]:
        for on_edges in dict.fromkeys(product.on_edges for product in products):
            yield self._stage("loop", [product for product in products if product.on_edges == on_edges], None)

    def _is_epilogue(self, rows: Rows, product: Product) -> bool:
        if reduces_features(rows) or product.on_edges or product.result.carried:
            return False
        parts = [p for p in self._parts(product) if p.width != ONE and p.groups == self._groups.get(p.width, ONE)]
        nested = {id(inner) for s in rows.body if isinstance(s, Loop) for inner in s.body}
        loads = [s for s in walk(rows.body) if isinstance(s, Load) and s.buffer is product.result]
        return bool(loads) and all(id(load) not in nested and any(p.serves(load) for p in parts) for load in loads)

    def _parts(self, product: Product) -> list[_Part]:
        """Cuts the result as its readers do, so that the program that computes a value is the one that needs it."""
        result = product.result
        if product.groups != ONE:
            return [_Part(ZERO, 1, result.width, product.groups)]
        loads = self._uses.tiled_loads[result]
        parts: list[_Part] = []
        start = ZERO
        for width in product.segments[: 2 * _MOST_GATES] if loads and ONE not in product.segments else ():
            if parts and parts[-1].width == width and parts[-1].gates < _MOST_GATES:
                parts[-1] = parts[-1]._replace(gates=parts[-1].gates + 1)
            else:
                parts.append(_Part(start, 1, width, self._groups.get(width, ONE)))
            start += width
        if start == result.width and all(any(part.serves(load) for part in parts) for load in loads):
            return parts
        return [_Part(ZERO, 1, result.width, self._groups.get(result.width, ONE))]

    def _stage(self, part: str, products: Sequence[Product], rows: Rows | None) -> KernelStage:
        groups = self._groups if part == "loop" else {}
        uncut = rows is not None and reduces_features(rows)
        spans: dict[tuple[Width, Width], Span] = {}

        def span(width: Width, count: Width) -> Span:
            if (width, count) not in spans:
                spans[width, count] = Span(next(self._spans), width, count)
            return spans[width, count]

        dots = []
        for product in products:
            shared = any(phase is not rows for phase in self._uses.readers[product.result])
            stored = shared or product.result.owner is not Owner.PROGRAM
            for start, gates, width, count in self._parts(product):
                dots.append(Dot(next(self._dots), product, start, span(width, count), gates, stored))
        shapes = shapes_of(rows) if rows else []
        widths = dict.fromkeys(w for shape in shapes for w in shape if w != ONE)
        row_spans = {width: span(width, ONE if uncut else groups.get(width, ONE)) for width in widths}
        divisible = rows is None and all(map(self._is_divisible, products))
        number, whole_rows = next(self._stages), uncut and not (rows and rows.splits)
        return KernelStage(number, part, tuple(dots), rows, whole_rows, tuple(spans.values()), row_spans, divisible)

    def _is_divisible(self, product: Product) -> bool:
        result = product.result
        return product.groups == ONE and result.per is Per.SLOT and result not in self._uses.loop_operands

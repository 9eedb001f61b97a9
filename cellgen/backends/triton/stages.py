"""Groups phases into stages: what one tile does between two barriers, or in one launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...ir.graph import Space
from ...ir.kernel import EdgeLoop, Fold, Load, Noise, Reduce, Statement, Store, walk
from ...ir.program import Buffer, Phase, Product, Program, Role, Rows, WeightGradient
from ...ir.width import ONE, Width

_MOST_GATES = 8


class Span(NamedTuple):
    """A width, cut into tiles that stay inside its groups."""

    number: int
    width: Width
    groups: Width


class Dot(NamedTuple):
    """A product whose result is `gates` equal segments; a tile computes the same columns of each."""

    number: int
    product: Product
    span: Span
    gates: int
    stored: bool  # else only the stage's own rows read the result, straight from the accumulators

    @property
    def padded_gates(self) -> int:
        return 1 << (self.gates - 1).bit_length()

    @property
    def depth(self) -> Width:
        return self.product.operand.width // self.product.groups

    @property
    def offsets(self) -> list[Width]:
        return [self.span.width * gate for gate in range(self.gates)]


@dataclass(frozen=True)
class Stage:
    number: int
    dots: tuple[Dot, ...]
    rows: Rows | None  # after `dots`, it is their epilogue
    whole_rows: bool
    spans: tuple[Span, ...]
    row_spans: dict[Width, Span]  # for the widths in `rows`

    @property
    def phases(self) -> tuple[Product | Rows, ...]:
        return (*(dot.product for dot in self.dots), *([self.rows] if self.rows else []))

    @property
    def body(self) -> tuple[Statement, ...]:
        return self.rows.body if self.rows else ()

    @property
    def edges(self) -> bool:
        return any(dot.product.space == Space.EDGE for dot in self.dots)

    @property
    def sums(self) -> list[Store]:
        return [s for s in walk(self.body) if isinstance(s, Store) and s.buffer.role == Role.WEIGHT_GRAD]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (*(dot.product.result for dot in self.dots if dot.stored), *(self.rows.writes if self.rows else ()))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        """From memory, apart from the weights of its products."""
        loaded = (s.buffer for s in walk(self.body) if isinstance(s, Load) and self.source_of(s) is None)
        return tuple(dict.fromkeys((*(dot.product.operand.buffer for dot in self.dots), *loaded)))

    def source_of(self, load: Load) -> tuple[Dot, int] | None:
        """The accumulator that stands in for a load, as a product and a gate."""
        for dot in self.dots:
            if dot.product.result is load.buffer and load.buffer.role != Role.CARRY:
                return dot, dot.offsets.index(load.offset)
        return None


@dataclass(frozen=True)
class Staged:
    """A program whose fused work is in stages. Products outside the loop stay as they are, for torch."""

    program: Program
    backward: bool
    tree: bool
    before: tuple[Stage | Product | WeightGradient, ...]
    loop: tuple[Stage, ...]
    after: tuple[Stage | Product | WeightGradient, ...]

    @property
    def name(self) -> str:
        return "backward" if self.backward else "forward"

    @property
    def stages(self) -> list[Stage]:
        return [phase for phase in (*self.before, *self.loop, *self.after) if isinstance(phase, Stage)]

    def may_be_absent(self, buffer: Buffer) -> bool:
        """Whether the kernels must accept None for it. Where that would be awkward, the launcher supplies it."""
        if buffer.role in (Role.INPUT, Role.OUTPUT_GRAD):
            return buffer.optional and all(d.product.operand.buffer is not buffer for s in self.loop for d in s.dots)
        unread = all(buffer not in phase.reads for phase in self.program.phases)
        return unread and (buffer.optional or buffer.role in (Role.SAVED, Role.INPUT_GRAD, Role.WEIGHT_GRAD))


def stage(program: Program, backward: bool, tree: bool) -> Staged:
    builder = _Builder(program)
    before = builder.outside(program.before)
    loop = tuple(builder.loop())
    return Staged(program, backward, tree, before, loop, builder.outside(program.after))


def reduces_features(rows: Rows) -> bool:
    return any(isinstance(s, Reduce) and s.value.width != ONE for s in walk(rows.body))


class _Builder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._stages, self._spans, self._dots = itertools.count(), itertools.count(), itertools.count()
        # Work on a width follows the tiles of a grouped product of that width, so that the two can share a program.
        products = (phase for phase in reversed(program.loop) if isinstance(phase, Product))
        self._groups = {product.result.width: product.groups for product in products if product.groups != ONE}

    def outside(self, phases: Sequence[Phase]) -> tuple[Stage | Product | WeightGradient, ...]:
        return tuple(self._stage([], phase, {}) if isinstance(phase, Rows) else phase for phase in phases)

    def loop(self) -> Iterator[Stage]:
        waiting: list[Product] = []  # they depend on none of each other
        for phase in self._program.loop:
            assert not isinstance(phase, WeightGradient)
            if isinstance(phase, Product):
                if any(earlier.result is phase.operand.buffer for earlier in waiting):
                    yield from self._product_stages(waiting)
                    waiting = []
                waiting.append(phase)
                continue
            fused = [product for product in waiting if self._is_epilogue(phase, product)]
            yield from self._product_stages([product for product in waiting if product not in fused])
            yield self._stage(fused, phase, self._groups)
            waiting = []
        yield from self._product_stages(waiting)

    def _product_stages(self, products: Sequence[Product]) -> Iterator[Stage]:
        for space in dict.fromkeys(product.space for product in products):
            yield self._stage([product for product in products if product.space == space], None, self._groups)

    def _is_epilogue(self, rows: Rows, product: Product) -> bool:
        if reduces_features(rows) or product.space == Space.EDGE or product.result.role == Role.CARRY:
            return False
        _, width, groups = self._tiling(product)
        nested = {id(inner) for s in rows.body if isinstance(s, EdgeLoop) for inner in s.body}
        loads = [s for s in walk(rows.body) if isinstance(s, Load) and s.buffer is product.result]
        return (
            bool(loads)
            and width != ONE
            and groups == self._groups.get(width, ONE)
            and all(id(load) not in nested and _is_gate(load, width, product.result) for load in loads)
        )

    def _tiling(self, product: Product) -> tuple[int, Width, Width]:
        """Gates, their width, and the groups that their tiles respect."""
        result = product.result
        if product.groups != ONE:
            return 1, result.width, product.groups
        readers = (phase for phase in self._program.loop if isinstance(phase, Rows) and not reduces_features(phase))
        loads = [s for rows in readers for s in walk(rows.body) if isinstance(s, Load) and s.buffer is result]
        width = loads[0].target.width if loads else result.width
        if width == ONE or not all(_is_gate(load, width, result) for load in loads):
            width = result.width
        return _gate_count(width, result) or 1, width, self._groups.get(width, ONE)

    def _stage(self, products: Sequence[Product], rows: Rows | None, groups: dict[Width, Width]) -> Stage:
        whole_rows = rows is not None and reduces_features(rows)
        spans: dict[tuple[Width, Width], Span] = {}

        def span(width: Width, count: Width) -> Span:
            if (width, count) not in spans:
                spans[width, count] = Span(next(self._spans), width, count)
            return spans[width, count]

        dots = []
        for product in products:
            gates, width, count = self._tiling(product)
            shared = any(phase is not rows and product.result in phase.reads for phase in self._program.phases)
            stored = shared or product.result.role not in (Role.WAVE, Role.BLOCK)
            dots.append(Dot(next(self._dots), product, span(width, count), gates, stored))
        widths = dict.fromkeys(width for s in walk(rows.body if rows else ()) if (width := _tiled_width(s)) != ONE)
        row_spans = {width: span(width, ONE if whole_rows else groups.get(width, ONE)) for width in widths}
        return Stage(next(self._stages), tuple(dots), rows, whole_rows, tuple(spans.values()), row_spans)


def _gate_count(width: Width, buffer: Buffer) -> int | None:
    return next((count for count in range(1, _MOST_GATES + 1) if width * count == buffer.width), None)


def _is_gate(load: Load, width: Width, buffer: Buffer) -> bool:
    gates = _gate_count(width, buffer) or 0
    return load.target.width == width and any(load.offset == width * gate for gate in range(gates))


def _tiled_width(statement: Statement) -> Width:
    """The width whose columns a statement needs to know."""
    match statement:
        case Load() | Noise() | Fold():
            return statement.target.width
        case Store():
            return statement.width
        case Reduce():
            return statement.value.width
    return ONE

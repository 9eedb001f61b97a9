"""Prints what a stage does to one tile. Every value is two-dimensional, rows by columns, or broadcasts to that."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.kernel import Compute, Constant, EdgeLoop, Fold, Load, Noise, Reduce, Statement, Store
from ...ir.program import Buffer, Role
from ...ir.width import ONE, ZERO, Width
from ..text import literal
from .stages import Dot, Stage, Staged

# Keyed like `ops.POINTWISE`. Names without `tl.` are in the package's `triton_library`.
POINTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "lib.divide({0}, {1})",
    "neg": "{0} * -1",  # Triton's own negation is `0 - x`, which loses the sign of zero
    "pow": "lib.power({0}, {1})",
    "abs": "tl.abs({0})",
    "maximum": "lib.maximum({0}, {1})",
    "minimum": "lib.minimum({0}, {1})",
    "lt": "({0} < {1}).to(FLOAT)",
    "le": "({0} <= {1}).to(FLOAT)",
    "eq": "({0} == {1}).to(FLOAT)",
    "ne": "({0} != {1}).to(FLOAT)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "sigmoid": "lib.sigmoid({0})",
    "tanh": "lib.tanh({0})",
    "softplus": "lib.softplus({0})",
    "exp": "tl.exp({0})",
    "expm1": "lib.expm1({0})",
    "log": "tl.log({0})",
    "log1p": "lib.log1p({0})",
    "sqrt": "lib.sqrt({0})",
    "rsqrt": "1 / lib.sqrt({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "atan": "lib.atan({0})",
    "erf": "tl.erf({0})",
}


def pointer(buffer: Buffer) -> str:
    return f"{buffer.name}_ptr"


def factor(width: Width) -> str:
    text = width.python()
    return f"({text})" if " " in text else text


def dot_shape(dot: Dot) -> str:
    """The compile-time arguments that the library's product functions share."""
    sizes = (dot.span.width, dot.span.groups, Width.of(dot.gates), Width.of(dot.padded_gates), dot.depth)
    names = (f"BLOCK{dot.span.number}", f"SLAB{dot.number}", f"SPLIT{dot.number}")
    return ", ".join((*(size.python() for size in sizes), *names))


class BodyPrinter:
    """The template provides `row`, `present` and, for sequences, `alive`, `this_copy` and `other_copy`."""

    def __init__(self, staged: Staged, stage: Stage) -> None:
        self._staged, self._stage = staged, stage
        self._height = "WHOLE_ROWS" if stage.whole_rows else "ROWS"
        self._sums = {id(store): f"total{number}" for number, store in enumerate(stage.sums)}
        self._absent = {buffer for buffer in (*stage.reads, *stage.writes) if staged.may_be_absent(buffer)}

    def opening(self) -> Iterator[str]:
        """Once per tile of columns."""
        for span in self._stage.spans:
            tile = "0" if self._stage.whole_rows else "tile"
            sizes = f"{span.width.python()}, {span.groups.python()}, BLOCK{span.number}"
            yield f"columns{span.number}, inside{span.number} = lib.tile_columns({tile}, {sizes})"
        for store in self._stage.sums:
            yield f"{self._sums[id(store)]} = tl.zeros({self._shape(store.width)}, FLOAT)"

    def tile(self) -> Iterator[str]:
        stage = self._stage
        for span in stage.spans:
            yield f"mask{span.number} = present & inside{span.number}"
        # An epilogue's loads go first, so that they arrive while the product runs.
        early = [s for s in stage.body if stage.dots and isinstance(s, Load) and stage.source_of(s) is None]
        for load in early:
            yield from self._statement(load, None)
        for dot in stage.dots:
            yield from self._dot(dot)
        hoisted = set(map(id, early))
        for statement in stage.body:
            if id(statement) not in hoisted:
                yield from self._statement(statement, None)

    def closing(self) -> Iterator[str]:
        """Adds this program's share of each weight gradient to its own row of partial sums."""
        stage, offset = self._stage, ZERO
        if stage.sums:
            lane = "tl.program_id(1)"
            if stage.whole_rows:
                lane += " * tl.num_programs(0) + tl.program_id(0)"
            width = sum((store.width for store in stage.sums), ZERO)
            yield f"own_sums = sums{stage.number} + (direction * lanes + {lane}) * {factor(width)}"
        for store in stage.sums:
            if store.width == ONE:
                address = f"own_sums + {offset.python()} + tl.zeros((1, 1), tl.int32)"
                mask = "None" if stage.whole_rows else "tile == 0"
            else:
                number = stage.row_spans[store.width].number
                address, mask = f"own_sums + {self._columns(offset, number)}", f"inside{number}"
            yield f"lib.add_rows({address}, {self._sums[id(store)]}, {mask})"
            offset += store.width

    def _dot(self, dot: Dot) -> Iterator[str]:
        product, number = dot.product, dot.number
        operand = product.operand
        start = self._row_start(operand.buffer, None, writing=False)
        if operand.offset != ZERO:
            start += f" + {factor(operand.offset)}"
        wanted = "wave > 0" if self._staged.tree and product.skip_leaves and not self._stage.edges else "True"
        parts = [f"product{number}"]
        yield f"{parts[0]} = lib.multiply("
        yield f"    {start}, weight{number}, held{number}, tile, {wanted},"
        yield f"    {dot_shape(dot)}, {product.groups != ONE}, PRECISION, FLOAT,"
        yield ")"
        while len(parts) < dot.padded_gates:
            for part in parts:
                yield f"{part}a, {part}b = lib.halves({part})"
            parts = [part + half for part in parts for half in "ab"]
        for gate, (part, offset) in enumerate(zip(parts, dot.offsets)):
            if dot.stored and product.result not in self._absent:  # as whoever reads it from memory will see it
                part += f".to({pointer(product.result)}.dtype.element_ty).to(FLOAT)"
            yield f"product{number}gate{gate} = {part}"
            if dot.stored:
                yield from self._store(product.result, offset, dot.span.number, f"product{number}gate{gate}", None)

    def _statement(self, statement: Statement, over: str | None) -> Iterator[str]:
        """`over` is the kind of the enclosing edge loop."""
        match statement:
            case Constant(target, value):
                yield f"{target.name} = tl.full((1, 1), {literal(value)}, FLOAT)"
            case Load(target):
                yield f"{target.name} = {self._load(statement, over)}"
            case Compute(target, op, args):
                yield f"{target.name} = {POINTWISE[op].format(*(arg.name for arg in args))}"
            case Noise(target, (first, second), salt, offset):
                number = self._span(target.width)
                at = (
                    f"tl.full((1, 1), {offset.python()}, tl.int32)" if number is None else self._columns(offset, number)
                )
                yield f"{target.name} = lib.uniform({first.name}, {second.name}, {salt}, {at})"
            case Reduce(target, op, value, width) if value.width == ONE:
                yield f"{target.name} = {value.name}" + (f" * {factor(width)}" if op == "sum" else "")
            case Reduce(target, op, value):
                yield f"{target.name} = lib.row_{op}({value.name}, inside{self._span(value.width)})"
            case Store(buffer, _, _, value) if buffer.role == Role.WEIGHT_GRAD:
                counts = "linked" if over else "present" if self._staged.tree else "alive"
                yield f"{self._sums[id(statement)]} += tl.where({counts}, {value.name}, 0)"
            case Store(buffer, offset, width, value):
                yield from self._store(buffer, offset, self._span(width), value.name, over)
            case Fold(target, "sum", value):
                yield f"{target.name} += tl.where(linked, {value.name}, 0)"
            case Fold(target, _, value):
                yield f"{target.name} = tl.where(linked, lib.maximum({target.name}, {value.name}), {target.name})"
            case EdgeLoop():
                yield from self._edge_loop(statement)

    def _edge_loop(self, loop: EdgeLoop) -> Iterator[str]:
        for fold in loop.body:
            if isinstance(fold, Fold):
                start = "0" if fold.op == "sum" else 'float("-inf")'
                yield f"{fold.target.name} = tl.full({self._shape(fold.target.width)}, {start}, FLOAT)"
        table = "child_starts" if loop.over == "children" else "parent_starts"
        yield f"first_link, degree = lib.links({table}, row, present)"
        yield "for rank in range(tl.max(degree)):"
        yield "    linked = rank < degree"
        if loop.over == "parents":
            yield "    edge = tl.load(parent_edges + first_link + rank, linked, 0)"
        else:
            yield "    edge = first_link + rank"
            if any(isinstance(s, Load) and s.buffer.role == Role.CARRY for s in loop.body):
                yield "    child = tl.load(children + edge, linked, 0)"
        for statement in loop.body:
            yield from ("    " + line for line in self._statement(statement, loop.over))

    def _load(self, load: Load, over: str | None) -> str:
        if source := self._stage.source_of(load):
            return f"product{source[0].number}gate{source[1]}"
        buffer, span = load.buffer, self._span(load.target.width)
        address = self._address(buffer, load.offset, span, over, writing=False)
        if buffer.role != Role.WEIGHT:
            text = f"tl.load({address}, {self._mask(span, over)}, 0).to(FLOAT)"
        elif span is None:
            text = f"tl.load({address} + tl.zeros((1, 1), tl.int32)).to(FLOAT)"
        else:
            text = f"tl.load({address}, inside{span}, 0).to(FLOAT)"
        if buffer in self._absent:
            return f"tl.zeros((1, 1), FLOAT) if {pointer(buffer)} is None else {text}"
        return text

    def _store(self, buffer: Buffer, offset: Width, span: int | None, value: str, over: str | None) -> Iterator[str]:
        mask = self._mask(span, over)
        if span is None and not self._stage.whole_rows:
            mask += " & (tile == 0)"  # every tile computes the row's scalars
        if not self._staged.tree:
            # A dead row keeps its state. All else that it writes is zero, which products may safely read.
            if buffer.role == Role.CARRY:
                mask += " & alive"
            else:
                value = f"tl.where(alive, {value}, 0)"
        line = f"tl.store({self._address(buffer, offset, span, over, writing=True)}, {value}, {mask})"
        if buffer in self._absent:
            yield f"if {pointer(buffer)} is not None:"
            line = "    " + line
        yield line

    def _address(self, buffer: Buffer, offset: Width, span: int | None, over: str | None, writing: bool) -> str:
        start = self._row_start(buffer, over, writing)
        if span is not None:
            start += f" + columns{span}"
        # The offset comes last, so that a row's segments share one address register.
        return start if offset == ZERO else f"{start} + {factor(offset)}"

    def _row_start(self, buffer: Buffer, over: str | None, writing: bool) -> str:
        staged = self._staged
        if buffer.role == Role.WEIGHT:
            row = "direction"
        elif over is not None:
            row = "child" if buffer.role == Role.CARRY and not staged.backward else "edge"
        elif staged.tree or buffer.role not in (Role.CARRY, Role.WAVE):
            row = "row"
        else:
            # Wave `w` starts from copy `w % 2` of a state, and backward it ends with the gradient in that copy.
            row = "other_copy" if buffer.role == Role.CARRY and writing != staged.backward else "this_copy"
        return f"{pointer(buffer)} + {row}" + ("" if buffer.width == ONE else f" * {factor(buffer.width)}")

    def _span(self, width: Width) -> int | None:
        return None if width == ONE else self._stage.row_spans[width].number

    def _shape(self, width: Width) -> str:
        return f"({self._height}, {'1' if width == ONE else f'BLOCK{self._span(width)}'})"

    @staticmethod
    def _columns(offset: Width, span: int) -> str:
        return f"columns{span}" if offset == ZERO else f"({offset.python()} + columns{span})"

    @staticmethod
    def _mask(span: int | None, over: str | None) -> str:
        if over is None:
            return "present" if span is None else f"mask{span}"
        return "linked" if span is None else f"linked & inside{span}"

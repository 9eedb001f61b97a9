"""Prints what a stage does to one tile. A variable has an axis for the rows before its own, or broadcasts to that.

A load cannot pass a store that may alias it, so all loads come first: together they cost one trip to memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...ir.buffers import Buffer, Per
from ...ir.kernel import (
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
    Shape,
    Statement,
    Store,
    Tiled,
    Variable,
    View,
    assigned_by,
    used_by,
)
from ...ir.pointwise import POINTWISE
from ...ir.types import Ragged, without_ones
from ...ir.width import ONE, ZERO, Width
from ..text import indented, literal
from .addresses import Addresses, Window, factor, pointer
from .blocks import block_strides
from .handoffs import NEVER, Handoff, Handoffs
from .ordering import prepared, with_paired_sums
from .stages import Dot, KernelStage, Staged

_NOTHING = "tl.zeros((1, 1), FLOAT)"


def dot_shape(dot: Dot, stage: KernelStage) -> str:
    """The compile-time arguments that the library's product functions share."""
    sizes = (dot.span.width, dot.span.groups, Width.of(dot.gates), Width.of(dot.padded_gates), dot.depth)
    parts = f"PARTS{stage.number}" if stage.divisible else "1"
    names = (parts, f"BLOCK{dot.span.number}", f"SLAB{dot.number}", f"SPLIT{dot.number}", "PRECISION")
    return ", ".join((*(size.python() for size in sizes), *names))


class BodyPrinter:
    """A tile's lines, in sections that a pipelined loop runs at different times.

    `vectors` and `early` are the loads that no wave waits for: of weights, and of rows. `prepare` is the arithmetic
    on those alone. `work` is all that other programs wait for, and `keep` the stores that they do not.
    """

    def __init__(self, staged: Staged, stage: KernelStage, handoffs: Handoffs) -> None:
        self._staged, self._stage, self._handoffs = staged, stage, handoffs
        self.at = Addresses(staged, stage)
        self._absent = {buffer for buffer in (*stage.reads, *stage.writes) if staged.may_be_absent(buffer)}
        self._totals = {id(store): f"total{number}" for number, (store, _) in enumerate(stage.sums)}
        self._sum_names: dict[int, str] = {}
        looping = stage.part == "loop"
        loads = [s for s in stage.body if isinstance(s, Load) and stage.source_of(s) is None]
        self._late = [load for load in loads if looping and load.buffer in handoffs.written]
        self._ahead = [load for load in loads if not (looping and load.buffer in handoffs.written)]
        if staged.program.multiplies_values:  # there are too many large values to hold them all at once
            self._ahead = [load for load in self._ahead if len(without_ones(load.shape)) < 2]
        self.vectors = {s.target.name: self._load(s, None) for s in self._ahead if s.buffer.per is Per.CALL}
        self.early = {s.target.name: self._load(s, None) for s in self._ahead if s.buffer.per is not Per.CALL}
        if staged.slotted:
            self.early["running"] = f"{_NOTHING} if live is None else tl.load(live + first + slot, present, 0)"
        for number, counts in enumerate(stage.lengths.values()):
            self.early[f"own{number}"] = f"tl.load({pointer(counts)} + sequence, present, 0)"
        stores = (
            s for s in stage.body if isinstance(s, Store) and looping and not (s.buffer.adds or s.buffer.in_place)
        )
        self._kept = {id(store): store for store in stores if store.buffer not in handoffs.read_back}
        self._prepared = prepared(staged, stage, (load.target for load in self._ahead))

    @property
    def prepared_names(self) -> list[str]:
        """What `work` and `keep` need from `prepare`."""
        done = set(map(id, self._prepared))
        used = {variable for s in self._stage.body if id(s) not in done for variable in used_by(s)}
        return [variable.name for s in self._prepared for variable in assigned_by(s) if variable in used]

    def prepare(self) -> Iterator[str]:
        used = {variable for statement in self._prepared for variable in used_by(statement)}
        yield from (self._widened(load) for load in self._ahead if load.target in used)
        for statement in self._prepared:
            yield from self._statement(statement, None)

    @property
    def kept_names(self) -> list[str]:
        """What `keep` needs from `work`."""
        return list(dict.fromkeys(["alive", *(store.value.name for store in self._kept.values())])) * bool(self._kept)

    def work(self) -> Iterator[str]:
        stage = self._stage
        for load in self._late:
            source, text = self._handoffs.source(load), self._load(load, None) + ".to(FLOAT)"
            forwarded = f"{source.handoffs[0].name} if {source.condition} else " if source else ""
            yield f"{load.target.name} = {forwarded}{text}"
        for dot in stage.dots:
            yield from self._multiply(dot)
        if self._staged.slotted:
            yield "alive = tl.full((1, 1), 1, tl.int1) if live is None else running != 0"
        for load in self._ahead:
            yield self._widened(load)
        yield from (f"own{number} = own{number}.to(tl.int32)" for number in range(len(stage.lengths)))
        yield from self._sums_so_far(stage.body)
        for dot in stage.dots:
            yield from self._results(dot)
        done = {*map(id, (*self._late, *self._ahead, *self._prepared)), *self._kept}
        for one in with_paired_sums([s for s in stage.body if id(s) not in done]):
            yield from [self._two_sums(*one)] if isinstance(one, tuple) else self._statement(one, None)

    def keep(self) -> Iterator[str]:
        for store in self._kept.values():
            yield from self._statement(store, None)

    def recall(self, carry: Handoff) -> str:
        """Loads a carry into registers, before the loop."""
        window = self._window_of(carry)
        address = self.at.of(carry.buffer, carry.offset, window, self.at.row(carry.buffer, None, writing=False))
        return f"{carry.name} = tl.load({address}, {self.at.mask(window)}, 0).to(FLOAT) if {carry.held} else {_NOTHING}"

    def leave(self, carry: Handoff) -> Iterator[str]:
        """Stores a carry after the loop. Both copies get it, since sequences end at odd and at even waves."""
        if carry.unstored != NEVER:
            window = self._window_of(carry)
            yield f"if {carry.unstored}:"
            for row in ("this_copy", "other_copy"):
                address = self.at.of(carry.buffer, carry.offset, window, row)
                yield f"    tl.store({address}, {carry.name}, {self.at.store_mask(window)})"

    def open_sums(self) -> Iterator[str]:
        over_edges = {id(inner) for loop in self._stage.body if isinstance(loop, Loop) for inner in loop.body}
        for store, _ in self._stage.sums:
            dtype = "tl.float64" if id(store) in over_edges else "FLOAT"  # see `_loop`
            yield f"{self._totals[id(store)]} = tl.zeros({self.at.shape(store.shape)}, {dtype})"

    def close_sums(self) -> Iterator[str]:
        """Adds this program's share of each weight gradient to its own row of partial sums."""
        for store, sheet in self._stage.sums:
            window = self.at.window_of(store)
            lane = f"{sheet} * lanes + " * bool(sheet) + "tl.program_id(1)"
            address = self.at.of(store.buffer, store.offset, window, f"(direction + ({lane}) * directions)")
            if window.name:
                mask = f"inside{window.name}" + f" & {window.first}" * bool(window.first)
            else:
                address, mask = address + " + tl.zeros((1, 1), tl.int32)", window.first or "None"
            yield from self._if_present(store.buffer, f"lib.add_rows({address}, {self._totals[id(store)]}, {mask})")

    def _multiply(self, dot: Dot) -> Iterator[str]:
        """Computes a product, and assigns each gate's tile of it to a variable."""
        product, number, span = dot.product, dot.number, dot.span.number
        gates = [f"product{number}gate{gate}" for gate in range(dot.gates)]
        yield "if LIBRARY:"
        row = "(slot * directions + direction)" if self._staged.slotted else "slot"
        for gate, name in enumerate(gates):
            address = f"held{number} + {row}.to(tl.int64) * {factor(dot.span.width * dot.gates)} + columns{span}"
            yield f"    {name} = tl.load({address} + {factor(dot.span.width * gate)}, mask{span}, 0).to(FLOAT)"
        yield "else:"
        operand = product.operand
        start = self.at.of(operand.buffer, operand.offset, Window(""), self.at.row(operand.buffer, None, writing=False))
        wanted = "wave > 0" if product.skip_leaves and not self._stage.edges else "True"
        parts = [f"product{number}"]
        from_memory = [
            f"{parts[0]} = lib.multiply(",
            f"    {start}, weight{number}, held{number}, tile, {wanted},",
            f"    {dot_shape(dot, self._stage)}, AHEAD{number}, {product.groups != ONE}, FLOAT,",
            ")",
        ]
        if source := self._handoffs.source(dot):
            segments = "".join(f"{handoff.name}, " for handoff in source.handoffs).strip()
            yield f"    if {source.condition}:"
            yield f"        {parts[0]} = lib.multiply_segments(({segments}), held{number}, PRECISION, FLOAT)"
            yield "    else:"
        yield from ("    " * (2 if source else 1) + line for line in from_memory)
        while len(parts) < dot.padded_gates:
            for part in parts:
                yield f"    {part}a, {part}b = lib.halves({part})"
            parts = [part + half for part in parts for half in "ab"]
        yield from (f"    {name} = {part}" for name, part in zip(gates, parts))

    def _results(self, dot: Dot) -> Iterator[str]:
        result = dot.product.result
        for gate, offset in enumerate(dot.offsets if dot.stored else ()):
            name = f"product{dot.number}gate{gate}"
            if self._stage.rows and result not in self._absent:
                yield f"{name} = {_as_stored(name, result)}"
            yield from self._store(result, offset, Window(str(dot.span.number)), name, None)

    def _statement(self, statement: Statement, over: Ragged | None) -> Iterator[str]:
        """`over` is the axis of the enclosing loop over edges."""
        match statement:
            case Constant(target, value):
                yield f"{target.name} = tl.full((1, 1), {literal(value)}, FLOAT)"
            case Load(target) if source := self._stage.source_of(statement):
                yield f"{target.name} = product{source[0].number}gate{source[1]}"
            case Load(target) | Gather(target):
                yield f"{target.name} = {self._load(statement, over)}.to(FLOAT)"
            case Compute(target, op, args):
                yield f"{target.name} = {POINTWISE[op].triton.format(*(arg.name for arg in args))}"
            case View():
                yield f"{statement.target.name} = {_viewed(statement.value, statement.axes)}"
            case Contract(target, operands, axes, depth):
                left, right = map(_viewed, operands, axes)
                inside = f"inside{self._stage.row_spans[depth].number}"
                yield f"{target.name} = lib.multiply_values({left}, {right}, {inside}, VALUE_PRECISION)"
            case Iota(target, offset):
                yield f"{target.name} = ({self._columns(target.shape, offset)}).to(FLOAT)"
            case Noise(target, (first, second), salt, offset):
                columns = self._columns(target.shape, offset)
                yield f"{target.name} = lib.uniform({first.name}, {second.name}, {salt}, {columns})"
            case Reduce(target, op, value, axis):
                place = f", {len(value.shape) + 1 + axis}" * (len(value.shape) > 1)
                yield f"{target.name} = lib.row_{op}({value.name}, {self.at.along('inside', value.shape, axis)}{place})"
            case Scan(target, value, reverse):
                inside = self.at.along("inside", target.shape, -1)
                yield f"{target.name} = lib.running_sums({value.name}, {inside}, {len(target.shape)}, {reverse})"
                if target.width in self._stage.tiles:
                    yield f"{target.name} = ({target.name} + {target.name}total).to(FLOAT)"
                    yield f"{target.name}total += lib.row_sum({value.name}, {inside}, {len(target.shape)})"
            case Scatter():
                yield from self._scatter(statement)
            case Store(buffer, _, _, value) if buffer.per is Per.SEQUENCE:
                address, mask = self._place_of_sum(statement)
                total = f"{self._sum_names[id(statement)]} + {value.name}"
                yield from self._if_present(buffer, f"tl.store({address}, {total}, {mask})")
            case Store(buffer, _, shape, value) if buffer.adds:
                counts = "linked" if over else "present & alive" if self._staged.slotted else "present"
                term = f"tl.where({self.at.window(shape).by_row(counts)}, {value.name}, 0)"
                yield f"{self._totals[id(statement)]} += {term}"
            case Store(buffer, offset, _, value):
                yield from self._store(buffer, offset, self.at.window_of(statement), value.name, over)
            case Fold(target, op, value) if over is None:  # the reduction of each tile has left out the padding
                name = target.name
                yield f"{name} += {value.name}" if op == "sum" else f"{name} = lib.maximum({name}, {value.name})"
            case Fold(target, op, value):
                name, linked = target.name, self.at.window(target.shape).by_row("linked")
                if op == "sum":
                    yield f"{name} += tl.where({linked}, {value.name}, 0).to(tl.float64)"
                else:
                    yield f"{name} = tl.where({linked}, lib.maximum({name}, {value.name}), {name})"
            case Loop():
                yield from self._loop(statement)

    def _scatter(self, s: Scatter) -> Iterator[str]:
        window, limit = self.at.window_of(s), self.at.limit(s.limit, len(s.shape))
        mask = f"{self.at.store_mask(window)} & {window.by_row('alive')} & lib.among({s.index.name}, {limit})"
        for row in ("this_copy", "other_copy"):
            address = f"{self.at.of(s.buffer, s.offset, window, row)} + {s.index.name}.to(tl.int64) * {factor(s.step)}"
            yield f"tl.store({address}, {s.value.name}, {mask})"

    def _two_sums(self, first: Reduce, second: Reduce) -> str:
        terms = f"{first.value.name}, {second.value.name}, {self.at.along('inside', first.value.shape, -1)}"
        return f"{first.target.name}, {second.target.name} = lib.two_row_sums({terms})"

    def _sums_so_far(self, body: Iterable[Statement]) -> Iterator[str]:
        """Loads what the stores to sequences' rows will add to. Only this program has those rows, in every wave."""
        for store in body:
            if isinstance(store, Store) and store.buffer.per is Per.SEQUENCE:
                name = self._sum_names[id(store)] = f"sum{len(self._sum_names)}"
                address, mask = self._place_of_sum(store)
                yield from self._if_present(store.buffer, f"{name} = tl.load({address}, {mask}, 0)")

    def _place_of_sum(self, store: Store) -> tuple[str, str]:
        window = self.at.window_of(store)
        mask = f"{self.at.store_mask(window)} & {window.by_row('alive')}"
        return self.at.of(store.buffer, store.offset, window, "sequence"), mask

    def _columns(self, shape: Shape, offset: Width) -> str:
        name = self.at.window(shape).name
        return (f"columns{name}" if name else "tl.zeros((1, 1), tl.int32)") + f" + {factor(offset)}" * (offset != ZERO)

    def _loop(self, loop: Loop) -> Iterator[str]:
        folds = [statement for statement in loop.body if isinstance(statement, Fold)]
        for fold in folds:  # there may be so many edges or tiles that a running sum in float32 would drift
            large = isinstance(loop.axis, Tiled) and len(without_ones(fold.target.shape)) > 1  # it would spill
            start = 'float("-inf"), FLOAT' if fold.op == "max" else "0, FLOAT" if large else "0, tl.float64"
            yield f"{fold.target.name} = tl.full({self.at.shape(fold.target.shape)}, {start})"
        if isinstance(loop.axis, Tiled):
            yield from self._over_tiles(loop.axis, loop.body)
        elif isinstance(loop.axis, Ragged):
            yield from self._over_edges(loop.axis, loop.body)
        yield from (f"{fold.target.name} = {fold.target.name}.to(FLOAT)" for fold in folds if fold.op == "sum")

    def _over_tiles(self, axis: Tiled, body: tuple[Statement, ...]) -> Iterator[str]:
        for scan in (s.target for s in body if isinstance(s, Scan) and s.target.width == axis.tile):
            yield f"{scan.name}total = tl.zeros({self.at.shape((*scan.shape[:-1], ONE))}, tl.float64)"
        number, limit = self._stage.row_spans[axis.tile].number, self.at.limit(axis.extent)
        most = f"tl.max({limit})" if axis.extent in self._stage.lengths else limit
        yield f"turns{number} = lib.tiles({most}, BLOCK{number})"
        yield f"for turn{number} in tl.range(turns{number}, disable_licm=True):"
        turn = f"(turns{number} - 1 - turn{number})" if axis.reverse else f"turn{number}"
        lines = [line for s in body if isinstance(s, Load) for line in self._statement(s, None)]
        lines += self._sums_so_far(body)
        lines += (line for s in body if not isinstance(s, Load) for line in self._statement(s, None))
        yield from indented([f"position{number} = {turn} * BLOCK{number}", *self.at.located(lines, axis.tile)])

    def _over_edges(self, axis: Ragged, body: tuple[Statement, ...]) -> Iterator[str]:
        table = "child_starts" if axis is Ragged.CHILDREN else "parent_starts"
        yield f"first_link, degree = lib.links({table}, row, present)"
        yield "for rank in range(tl.max(degree)):"
        yield "    linked = rank < degree"
        if axis is Ragged.PARENTS:
            yield "    edge = tl.load(parent_edges + first_link + rank, linked, 0)"
        else:
            yield "    edge = first_link + rank"
            if any(isinstance(s, Load | Gather) and s.buffer.per is Per.STEP for s in body):
                yield "    child = tl.load(children + edge, linked, 0)"
        for statement in sorted(body, key=lambda s: not isinstance(s, Load)):
            yield from indented(self._statement(statement, axis))

    def _load(self, load: Load | Gather, over: Ragged | None) -> str:
        """A load in the buffer's own dtype. Converting here would stall until the value has arrived."""
        buffer, window = load.buffer, self.at.window(load.shape, block_strides(load))
        address = self.at.of(buffer, load.offset, window, self.at.row(buffer, over, writing=False))
        mask = self.at.mask(window, over)
        if isinstance(load, Gather):
            address += f" + {load.index.name}.to(tl.int64)" + f" * {factor(load.step)}" * (load.step != ONE)
            mask += f" & lib.among({load.index.name}, {self.at.limit(load.limit, window.rank)})"
        elif buffer.per is Per.CALL and not window.name:
            return f"tl.load({address} + tl.zeros((1, 1), tl.int32))"
        elif buffer.per is Per.CALL:  # a program with no rows should not draw whole rows of weights
            has_rows = " & (start + tile * WHOLE_ROWS < end)" * self._stage.whole_rows
            return f"tl.load({address}, inside{window.name}{has_rows}, 0)"
        if divider := self._staged.divided_by.get(buffer):
            apart = f"(2 * slots * directions).to(tl.int64) * {factor(buffer.width)}"
            return f"lib.load_parts({address}, {mask}, {apart}, PARTS{divider.number})"
        text = f"tl.load({address}, {mask}, 0)"
        return f"({window.nothing} if {pointer(buffer)} is None else {text})" if buffer in self._absent else text

    def _widened(self, load: Load) -> str:
        name = load.target.name
        if load.buffer not in self._absent:
            return f"{name} = {name}.to(FLOAT)"
        return f"{name} = {self.at.window(load.shape).nothing} if {pointer(load.buffer)} is None else {name}.to(FLOAT)"

    def _store(self, buffer: Buffer, offset: Width, window: Window, value: str, over: Ragged | None) -> Iterator[str]:
        mask, stored, alive = self.at.store_mask(window, over), value, window.by_row("alive")
        if self._staged.slotted:
            # A dead row keeps its state. All else that it writes is zero, which products may safely read.
            if buffer.carried:
                mask += f" & {alive}"
            else:
                stored = f"tl.where({alive}, {value}, 0)"
        address = self.at.of(buffer, offset, window, self.at.row(buffer, over, writing=True))
        line = f"tl.store({address}, {stored}, {mask})"
        handoff = self._handoffs.by_segment.get((buffer, offset))
        if handoff is None:
            yield from self._if_present(buffer, line)
            return
        old = handoff.name if handoff.carried else "0"
        new = f"tl.where({self.at.mask(window)} & {alive}, {_as_stored(value, buffer)}, {old})"
        yield f"{handoff.written} = {new} if {handoff.held} else {_NOTHING}"
        yield from [line] if handoff.unstored == NEVER else [f"if not ({handoff.unstored}):", "    " + line]

    def _if_present(self, buffer: Buffer, line: str) -> Iterator[str]:
        yield from [f"if {pointer(buffer)} is not None:", "    " + line] if buffer in self._absent else [line]

    def _window_of(self, handoff: Handoff) -> Window:
        by = handoff.by
        return Window(str(by.span.number)) if isinstance(by, Dot) else self.at.window_of(by)


def _viewed(value: Variable, axes: tuple[int | None, ...]) -> str:
    """Summing an axis of size 1 drops it without moving anything between threads."""
    text, kept = value.name, [axis for axis in axes if axis is not None]
    for axis in reversed(range(len(value.shape))):
        text = text if axis in kept else f"tl.sum({text}, {axis + 1})"
    if kept != sorted(kept):
        text = f"tl.permute({text}, {(0, *(sorted(kept).index(axis) + 1 for axis in kept))})"
    indices = ", ".join("None" if axis is None else ":" for axis in axes)
    return f"{text}[:, {indices}]" if None in axes else text


def _as_stored(value: str, buffer: Buffer) -> str:
    """`value` rounded to the buffer's dtype, so that it equals what a reader would load from memory."""
    return value if buffer.exact else f"{value}.to({pointer(buffer)}.dtype.element_ty).to(FLOAT)"

"""Prints a fused phase as the body of a C function. Every value is a `vec`; a scalar fills all its lanes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...ir.buffers import Buffer, Owner, Per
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
    Scattered,
    Split,
    Statement,
    Store,
    Variable,
    View,
    assigned_by,
    shape_of,
    used_by,
    walk,
)
from ...ir.pointwise import POINTWISE
from ...ir.program import Rows
from ...ir.types import Ragged, without_ones
from ...ir.width import ONE, Width
from ..text import indented
from .operations import COMBINE, START, computed, number
from .passes import InnerLoop, Item, Pass, PassPlan, extents_of, is_in_step
from .places import Place, bound, capacity, counters_of, counting, in_buffer, in_scratch, long_axes

_LONG = 256  # terms, from which a sum along an inner axis is worth keeping from drift
_MOST_UNROLLED = 32  # statements


class RowsPrinter:
    def __init__(
        self,
        phase: Rows,
        view_name: Callable[[Buffer, bool], str],
        flushed: frozenset[Buffer],
        rounded: frozenset[Variable],
    ) -> None:
        """`view_name` gives the index of a buffer's view, for loading or for storing. `flushed` get no subnormals."""
        self._view_name, self._flushed, self._rounded = view_name, flushed, rounded
        self._plan = PassPlan(_with_loop_over_tiles(phase))
        self._phase = phase
        self._fetches: dict[int, list[Load | Store]] = {}  # by the id of the pass that makes them
        self._kept = [(f"{variable.name}_kept", capacity(variable.shape)) for variable in self._plan.spilled]
        summed = (*_sums(walk(phase.body), Fold), *_sums(filter(_is_inner, walk(phase.body)), Reduce))
        self._kept += [(f"{v.name}_total", capacity(v.shape)) for v in summed if not v.scalar]
        # Tests for what most rows lack cost a tenth of the work on a large state, so it gets a copy without them.
        states = (s for s in phase.body if isinstance(s, Store) and s.buffer.carried and len(extents_of(s)) > 1)
        has_copy = phase.splits and any(states) and not any(isinstance(s, Contract) for s in phase.body)
        buffers = (*phase.reads, *phase.writes) if has_copy else ()
        self._rare = [b for b in dict.fromkeys(buffers) if b.is_flag or _is_seldom_there(b)]
        self._on_edge = {id(inner) for loop in phase.body if isinstance(loop, Loop) for inner in loop.body}

    @property
    def scratch(self) -> str:
        """How many numbers of scratch memory it needs."""
        counts = Counter(size for _, size in self._kept)
        return " + ".join(f"{count} * {size}" for size, count in counts.items()) or "0"

    def is_lean(self) -> str:
        """The condition under which a row can run the lean copy. It is empty if there is no such copy."""
        views = ((f"frame->views[{self._view_name(b, False)}]", b.is_flag) for b in self._rare)
        return " && ".join(f"!*row_of(&{view}, row)" if is_flag else f"!{view}.stride" for view, is_flag in views)

    def setup(self) -> Iterator[str]:
        place = "frame->scratch"
        for name, size in self._kept:
            yield f"real *const {name} = {place};"
            place = f"{name} + {size}"
        accesses = (s for s in walk(self._phase.body) if isinstance(s, Load | Store))
        for buffer in dict.fromkeys(s.buffer for s in accesses if self._place(s).present):
            is_there = (
                "!lean && " * (buffer in self._rare) + f"frame->views[{self._view_name(buffer, False)}].stride != 0"
            )
            yield f"const int has_{buffer.name} = {is_there};"
        weights = (b for b in self._phase.reads + self._phase.writes if b.per is Per.CALL)
        for buffer in weights:
            yield f"real *const {buffer.name}_row = frame->views[{self._view_name(buffer, False)}].data;"

    def body(self) -> Iterator[str]:
        for length, buffer in self._phase.lengths:
            count = f"row_of(&frame->views[{self._view_name(buffer, False)}], row)"
            yield f"const int64_t {bound(length)} = own_count({count}, {length.c()});"
        yield from self._pointers(self._phase.body, "row", "row")
        yield from self._plan_fetches(self._plan.items, Per.STEP, "row + (row + 1 < last)")
        yield from self._items(self._plan.items)
        yield from self._count_terms(self._phase.body)

    def _count_terms(self, body: Iterable[Statement]) -> Iterator[str]:
        for buffer in dict.fromkeys(s.buffer for s in body if isinstance(s, Store)):
            if buffer.adds and buffer.per is Per.CALL:
                yield f"count_term(&frame->sums[{self._view_name(buffer, False)}]);"

    def _plan_fetches(self, items: Sequence[Item], per: Per, next_row: str) -> Iterator[str]:
        """Each row prefetches the next, since products evict rows from the cache. Longer passes take a larger share."""
        passes = [item for item in items if isinstance(item, Pass)]
        accesses = (
            s for loop in passes for s in loop.body if isinstance(s, Load | Store) and Per.of(s.buffer.type) is per
        )
        segments = {(s.buffer, s.offset, s.shape): s for s in accesses if not s.buffer.carried and not s.strides}
        self._fetches |= {id(loop): [] for loop in passes}
        for (_, _, shape), s in segments.items():
            fitting = (loop for loop in passes if loop.extents == shape)
            idlest = min(fitting, key=lambda loop: (len(self._fetches[id(loop)]) + 1) / len(loop.body))
            self._fetches[id(idlest)].append(s)
        for buffer in dict.fromkeys(buffer for buffer, _, _ in segments):
            view = f"&frame->views[{self._view_name(buffer, False)}]"
            yield f"const real *const {buffer.name}_ahead = row_of({view}, {next_row});"

    def _pointers(self, body: Iterable[Statement], row: str, other_end: str) -> Iterator[str]:
        accesses = [(s.buffer, isinstance(s, Store)) for s in body if isinstance(s, Load | Gather | Store)]
        for buffer, storing in dict.fromkeys(accesses + [(b, False) for b, _ in accesses if b.in_place]):
            if buffer.per is not Per.CALL:
                at = other_end if buffer.per is Per.STEP else row
                name = _pointer(buffer, storing, row == "edge")
                yield f"real *const {name} = row_of(&frame->views[{self._view_name(buffer, storing)}], {at});"

    def _items(self, items: Sequence[Item]) -> Iterator[str]:
        for item in items:
            if isinstance(item, Pass):
                yield from self._pass(item)
            elif isinstance(item, InnerLoop) and isinstance(item.loop.axis, Split):
                place = item.loop.axis.place.c()
                yield f"for (int64_t {place} = frame->first_tile; {place} < frame->last_tile; {place}++) {{"
                yield from (*indented(self._items(item.body)), "}")
            elif isinstance(item, InnerLoop):
                yield from self._edges(item)
            elif isinstance(item, Scan):
                yield from self._scan(item)
            elif isinstance(item, Contract):
                yield from self._contract(item)
            else:
                yield self._statement(item)

    def _edges(self, edges: InnerLoop) -> Iterator[str]:
        for fold in (s for s in edges.loop.body if isinstance(s, Fold)):
            yield f"vec {fold.target.name} = {START[fold.op]};" if fold.target.scalar else _filled(fold)
        sums = _sums(edges.loop.body, Fold)
        scalars, wide = [v.name for v in sums if v.scalar], [v for v in sums if not v.scalar]
        yield from (f"vec {name}_total = splat(0);" for name in scalars)
        yield from map(_long_sum, wide)
        if edges.loop.axis is Ragged.CHILDREN:
            yield "for (int64_t edge = frame->child_starts[row]; edge < frame->child_starts[row + 1]; edge++) {"
            next_edge = "edge + (edge + 1 < frame->child_starts[last])"
            yield from indented(self._plan_fetches(edges.body, Per.EDGE, next_edge))
        else:
            yield "for (int64_t link = frame->parent_starts[row]; link < frame->parent_starts[row + 1]; link++) {"
            yield "    const int64_t edge = frame->parent_edges[link];"
        yield from indented(self._pointers(edges.loop.body, "edge", "frame->children[edge]"))
        yield from indented(self._items(edges.body))
        yield from indented(self._count_terms(edges.loop.body))
        yield from (f"    settle_lanes(&{name}, &{name}_total);" for name in scalars)
        yield from (f"    count_term(&{v.name}_sum);" for v in wide)
        yield "}"
        yield from (f"{name} += {name}_total;" for name in scalars)
        yield from (f"finish_sum(&{v.name}_sum);" for v in wide)

    def _pass(self, loop: Pass) -> Iterator[str]:
        inner = [s for s in loop.body if isinstance(s, Reduce) and _is_inner(s)]
        yield from map(_filled, inner)
        yield from (_filled(s) for s in loop.body if isinstance(s, Scattered))
        yield from map(_long_sum, _sums(inner, Reduce))
        lanewise = (s for s in loop.body if not _is_inner(s))
        yield from (f"vec {v.name}_rows[LANES];" for v in _sums(lanewise, Reduce) if not v.scalar)
        lines = list(self._innermost(loop))
        for depth, extent in reversed(list(enumerate(loop.extents[:-1]))):
            held = _held(loop) * (depth == len(loop.extents) - 2)
            releases = [f"release({self._held(s, loop)}, {loop.extents[-1].c()});" for s in held]
            counts = [f"count_term(&{v.name}_sum);" for v in _sums((s for s in inner if _depth(s) == depth), Reduce)]
            lines += [f"if ({bound(extent)} > {_LONG}) {line}" for line in (*releases, *counts)]
            starts = [f"vec {s.target.name}_held[VECTORS];" for s in held]
            starts += [f"hold(BY_{s.op.upper()}, {s.target.name}_held, VECTORS);" for s in held]
            lines = [*starts, f"{counting(f'i{depth}', extent)} {{", *indented(lines), "}", *releases]
        if _is_unrolled(loop):
            lines = [
                "{",
                f"    enum {{ VECTORS = VECTORS_IF_SHORT({loop.extents[-1].c()}, {_most_unrolled(loop)}) }};",
                *indented(lines),
                "}",
            ]
        yield from lines
        yield from (f"finish_sum(&{v.name}_sum);" for v in _sums(inner, Reduce))

    def _innermost(self, loop: Pass) -> Iterator[str]:
        reductions = [s for s in loop.body if isinstance(s, Reduce) and not _is_inner(s)]
        yield from (f"vec {s.target.name} = {START[s.op]};" for s in reductions)
        sums, width = [variable.name for variable in _sums(reductions, Reduce)], bound(loop.extents[-1])
        counters = counters_of(loop.extents)
        yield from (f"vec {name}_total = splat(0);" for name in sums)
        yield from ['_Pragma("GCC unroll VECTORS")'] * _is_unrolled(loop)
        yield f"{counting('j', loop.extents[-1])} {{"
        yield f"    const int n = lanes_at(j, {width});"
        yield from (f"    const vec {v.name} = {_own(v).load(counters, 'LANES')};" for v in loop.reloaded)
        fetches, held, pairs = self._fetches.get(id(loop), []), _held(loop), _interleaved(loop, self._phase.splits)
        for place, statement in enumerate(loop.body):
            for s in fetches[len(fetches) * place // len(loop.body) : len(fetches) * (place + 1) // len(loop.body)]:
                yield f"    fetch({in_buffer(f'{s.buffer.name}_ahead', s.offset, None).at(counters)});"
            yield from indented(self._stream(statement, counters))
            if isinstance(statement, Reduce) and any(statement is s for s in held):
                yield f"    reduce_down({self._held(statement, loop)}, j, {width}, {statement.value.name});"
            elif id(statement) in pairs:
                yield from indented(self._store_pair(statement, pairs[id(statement)], counters))
            else:
                yield f"    {self._statement(statement)}"
            target = getattr(statement, "target", None)
            if isinstance(target, Variable) and self._plan.spilled.get(target) is loop:
                yield f"    {_own(target).store(counters, target.name, lanes='LANES')}"
        yield from (f"    settle_columns(&{name}, &{name}_total, j, {width});" for name in sums)
        yield "}"
        for reduction in reductions:
            yield from self._across_lanes(reduction, loop)

    def _store_pair(self, now: Statement, pair: tuple[Store, Store], counters: Sequence[str]) -> Iterator[str]:
        """Both stores at once, in the place of the one that comes last."""
        (first, second), place = pair, self._place(pair[0]).along(long_axes(pair[0].shape))
        if now is max(pair, key=self._plan.position):
            values = f"{self._stored(first, counters)}, {self._stored(second, counters)}"
            guard = f"if ({place.present}) " * bool(place.present)
            yield f"{guard}store_pairs({place.at(counters)}, {values}, n, {int(first.buffer.adds)});"

    def _stored(self, s: Store, counters: Sequence[str]) -> str:
        value = self._operand(s.value, s, counters)
        return f"flushed({value})" if s.buffer in self._flushed else value

    def _operand(self, variable: Variable, user: Statement, counters: Sequence[str]) -> str:
        in_register = variable.scalar or is_in_step(variable, user)
        return variable.name if in_register else self._where(variable, user).load(counters)

    def _across_lanes(self, reduction: Reduce, loop: Pass) -> Iterator[str]:
        target, counters, width = reduction.target, counters_of(loop.extents), bound(loop.extents[-1])
        name = target.name
        if reduction.op == "max":
            yield f"{name} = max_of_lanes({name});"
            if not target.scalar:
                yield f"*({_own(target).at(counters)}) = {name}[0];"
        elif target.scalar:
            yield f"{name} = sum_of_columns({name}, {name}_total, {width});"
        else:
            rows = f"{_own(target).at(counters[:-2])}, {name}_rows, {counters[-2]}, {bound(loop.extents[-2])}"
            yield f"sum_rows({rows}, {name}, {name}_total, {width});"

    def _held(self, reduction: Reduce, loop: Pass) -> str:
        """The C arguments for a reduction in registers: its kind, its row in scratch memory, and those registers."""
        row = self._where(reduction.target, reduction).at(counters_of(loop.extents)[:-1])
        return f"BY_{reduction.op.upper()}, {row}, {reduction.target.name}_held, VECTORS"

    def _stream(self, s: Statement, counters: Sequence[str]) -> Iterator[str]:
        """Prefetches memories and saved matrices. They leave the cache, and hardware prefetch stops at each page."""
        if isinstance(s, Load | Store) and len(counters) > 1:
            place = self._place(s).along(long_axes(s.shape))
            is_memory = s.buffer.per is Per.SEQUENCE and not (place.present and isinstance(s, Load))
            is_saved = s.buffer.owner is Owner.SAVED and not self._rare  # a large state's rows were just replayed
            if place.strides[-1] == "1" and (is_memory or is_saved):
                yield f"{f'if ({place.present}) ' * bool(place.present)}fetch({place.at(counters)} + STREAM_AHEAD);"

    def _scan(self, scan: Scan) -> Iterator[str]:
        extents, source = extents_of(scan), scan.value
        outer = counters_of(extents)[:-1]
        if source.scalar:
            place = Place(f"(const real[]){{{source.name}[0]}}", ["0"] * len(extents))
        else:
            place = self._where(source, scan)._replace(present="")
        rows = "".join(f"{counting(*pair)} " for pair in zip(outer, extents))
        sizes = f"{place.strides[-1]}, {bound(extents[-1])}, {int(scan.reverse)}"
        yield f"{rows}running_sums({_own(scan.target).at(outer)}, {place.at(outer)}, {sizes});"

    def _contract(self, product: Contract) -> Iterator[str]:
        *batch, height, width = product.target.shape
        counters = [f"i{axis}" for axis in range(len(batch))]
        places = [in_scratch(product.target).along(None if e == ONE else a for a, e in enumerate(product.target.shape))]
        for operand, axes in zip(product.operands, product.axes):
            source = self._plan.definition[operand]
            if operand.scalar:
                place = Place(f"(const real[]){{{operand.name}[0]}}", ())
            else:
                place = self._place(source) if isinstance(source, Load) else in_scratch(operand)
            places.append(place.along(axes))
        loops = [counting(counter, extent) for counter, extent in zip(counters, batch) if extent != ONE]
        yield " ".join([*loops, "multiply_values(frame, (ValueProduct){"])
        yield from (f"    {{{place.at(counters)}, {', '.join(place.strides[-2:])}}}," for place in places)
        yield f"    {height.c()}, {product.depth.c()}, {width.c()},"
        yield "});"

    def _place(self, access: Load | Gather | Store) -> Place:
        """An absent buffer has a dummy row. Costly accesses, with several axes or gaps, are skipped instead."""
        storing, buffer = isinstance(access, Store), access.buffer
        place = in_buffer(_pointer(buffer, storing, id(access) in self._on_edge), access.offset, access.strides)
        skips = (
            buffer.optional
            and buffer.per is not Per.CALL
            and (len(without_ones(access.shape)) > 1 or _is_apart(access))
        )
        return place._replace(present=f"has_{buffer.name}" * skips)

    def _where(self, variable: Variable, user: Statement) -> Place:
        """The place of a value that is complete in memory, with strides for the loops of its user's pass."""
        source, looped = self._plan.definition[variable], long_axes(shape_of(user))
        axes = [user.axes[axis] for axis in looped] if isinstance(user, View) else looped
        place = self._place(source) if isinstance(source, Load) else in_scratch(variable)
        return place.along(None if axis is None or variable.shape[axis] == ONE else axis for axis in axes)

    def _statement(self, s: Statement) -> str:
        assert not isinstance(s, Loop | Scan | Contract)
        counters = counters_of(extents_of(s))

        def text(variable: Variable) -> str:
            return self._operand(variable, s, counters)

        def indexed(place: Place, index: Variable, step: str, limit: Width) -> str:
            """The arguments that `gather` and `scatter` start with."""
            axes = long_axes(shape_of(s))
            place = place.along(axes)
            lanes = f"{place.strides[-1]}, n, {int(index.shape[axes[-1]] == ONE)}" if counters else "0, 1, 1"
            return f"{place.at(counters)}, {text(index)}, {step}, {bound(limit)}, {lanes}"

        if isinstance(s, Scattered):
            kept, limit = in_scratch(s.target), s.target.shape[s.axis]
            others = [None if axis == s.axis else axis for axis in range(-len(s.shape), 0)]
            place = indexed(kept.along(others), s.index, kept.strides[s.axis], limit)
            return f"scatter({place}, {text(s.value)}, {int(s.adds)});"
        if isinstance(s, Store):
            value = self._stored(s, counters)
            if isinstance(s, Scatter):
                copies = (
                    in_buffer(_pointer(s.buffer, is_next, False), s.offset, s.strides) for is_next in (False, True)
                )
                return " ".join(f"scatter({indexed(c, s.index, s.step.c(), s.limit)}, {value}, 0);" for c in copies)
            store = self._place(s).along(long_axes(s.shape)).store(counters, value, s.buffer.adds)
            is_shared = any(not s.offset.mentions(split.place) for split in self._phase.splits)
            return f"if (!frame->first_tile) {{ {store} }}" if is_shared else store
        name = s.target.name
        match s:
            case Reduce() if not _is_inner(s):
                value = f"first_lanes({s.value.name}, n, {'0' if s.op == 'sum' else '-INF'})"
                return f"{name} = {COMBINE[s.op].format(name, value)};"
            case Reduce() | Fold() if counters:
                total = self._where(s.target, s)
                combined = COMBINE[s.op].format(total.load(counters, "LANES"), s.value.name)
                return total.store(counters, combined, lanes="LANES")
            case Reduce() | Fold():
                return f"{name} = {COMBINE[s.op].format(name, s.value.name)};"
            case Constant():
                value = f"splat({number(s.value)})"
            case Load():
                value = self._place(s).along(long_axes(s.shape)).load(counters)
                if s.buffer in self._rare:
                    value = f"lean ? splat(-0.0) : {value}"  # adding -0 compiles to nothing
            case Gather():
                value = f"gather({indexed(self._place(s), s.index, s.step.c(), s.limit)})"
            case View():
                value = text(s.value)
            case Iota():
                value = f"iota({s.offset.c()} + j)" if counters else f"splat({s.offset.c()})"
            case Noise():
                columns = f"{s.offset.c()} + j, 1" if counters else f"{s.offset.c()}, 0"
                value = f"noise({s.keys[0].name}, {s.keys[1].name}, {s.salt}, {columns})"
            case Compute():
                value = computed(s, map(text, s.args), self._rounded)
        return f"const vec {name} = {value};"


def _with_loop_over_tiles(phase: Rows) -> Sequence[Statement]:
    """What is the same in all tiles is done once, before them."""
    if not phase.splits:
        return phase.body
    (split,), shared, own = phase.splits, [], []
    in_tile: set[Variable] = set()
    for s in phase.body:
        is_placed = isinstance(s, Load | Gather | Store | Iota | Noise) and s.offset.mentions(split.place)
        if is_placed or split.tile in shape_of(s) or not in_tile.isdisjoint(used_by(s)):
            own.append(s)
            in_tile.update(assigned_by(s))
        else:
            shared.append(s)
    return [*shared, Loop(split, tuple(own))]


def _is_seldom_there(buffer: Buffer) -> bool:
    """Whether it is for a collected value, or for the state after a reset."""
    is_further_output = buffer.owner is Owner.OUTPUT and buffer.index > 0
    return is_further_output or (buffer.optional and buffer.per is Per.SEQUENCE and buffer.exact)


def _depth(reduction: Reduce) -> int:
    """The depth of the loop that a reduction runs along, within its pass."""
    return long_axes(reduction.value.shape).index(len(reduction.value.shape) + reduction.axis)


def _is_inner(statement: Statement) -> bool:
    """Whether it is a reduction across vectors, rather than across their lanes."""
    return isinstance(statement, Reduce) and _depth(statement) < len(extents_of(statement)) - 1


def _is_unrolled(loop: Pass) -> bool:
    """Whether a short row gets no loop of its own, which would cost as much as cheap work on it."""
    is_plain = not any(isinstance(s, Gather | Scatter | Scattered | Noise) for s in loop.body)
    return is_plain and len(loop.extents) > 1 and not loop.extents[-1].lengths


def _most_unrolled(loop: Pass) -> int:
    """The vectors in a row that counts as short. Much or costly work would take too long to build for many."""
    is_cheap = all(POINTWISE[s.op].cheap for s in loop.body if isinstance(s, Compute))
    return 16 if is_cheap and len(loop.body) <= _MOST_UNROLLED else 2


def _held(loop: Pass) -> list[Reduce]:
    """The reductions down the columns of a short row, which stay in registers."""
    return [s for s in loop.body if isinstance(s, Reduce) and _is_unrolled(loop) and _depth(s) == len(loop.extents) - 2]


def _is_apart(access: Load | Gather | Store) -> bool:
    """Whether it takes every other column."""
    steps = [stride for stride, extent in zip(access.strides or (), access.shape) if extent != ONE]
    return steps[-1:] == [Width.of(2)]


def _interleaved(loop: Pass, splits: Sequence[Split]) -> dict[int, tuple[Store, Store]]:
    """The stores to every other column, in pairs that fill the columns between them. The keys are the stores' ids."""
    stores = (s for s in loop.body if type(s) is Store and _is_apart(s))
    places = {
        (s.buffer, s.offset, s.shape, s.strides): s for s in stores if all(s.offset.mentions(a.place) for a in splits)
    }
    found: dict[int, tuple[Store, Store]] = {}
    for (buffer, offset, *layout), first in places.items():
        second = places.get((buffer, offset + 1, *layout))  # type: ignore[arg-type]
        if second and id(first) not in found and id(second) not in found:
            found |= dict.fromkeys((id(first), id(second)), (first, second))
    return found


def _own(variable: Variable) -> Place:
    return in_scratch(variable).along(long_axes(variable.shape))


def _filled(total: Fold | Reduce | Scattered) -> str:
    kept, size = f"{total.target.name}_kept", capacity(total.target.shape)
    start = START["sum" if isinstance(total, Scattered) else total.op]
    return f"for (int64_t j = 0; j < {size}; j += LANES) store({kept} + j, {start}, LANES);"


def _long_sum(total: Variable) -> str:
    return f"LongSum {total.name}_sum = {{{total.name}_kept, {total.name}_total, {capacity(total.shape)}}};"


def _sums(body: Iterable[Statement], kind: type[Fold | Reduce]) -> list[Variable]:
    return [s.target for s in body if isinstance(s, kind) and s.op == "sum"]


def _pointer(buffer: Buffer, storing: bool, on_edge: bool) -> str:
    if storing and buffer.carried:
        return f"{buffer.name}_next"
    return f"{buffer.name}_{'edge' if on_edge and buffer.per is not Per.CALL else 'row'}"

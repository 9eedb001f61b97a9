"""Prints a whole program as one C function in which each lane of a vector is a sequence.

That suits narrow values, which would leave most lanes of a row's vectors empty. A value is an array with a vector for
each of its numbers. The function has the loop over steps, so states, temporaries and sums stay in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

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
    Shape,
    Statement,
    Store,
    Variable,
    View,
    shape_of,
)
from ...ir.ops import Left
from ...ir.printer import describe_phase
from ...ir.program import Phase, Product, Program, Programs, Rows, WeightGradient
from ...ir.types import size_of, without_ones
from ...ir.width import ONE, ZERO, Width
from ..text import indented, source_lines
from .operations import COMBINE, START, computed, number
from .places import factor, long_axes


def narrowness(programs: Programs) -> tuple[str, str] | None:
    """How many numbers a step works through, and in how many rows of vectors. None if it cannot run this way."""
    shapes: list[Shape] = []
    for program in (programs.forward, programs.backward):
        if not program.slotted or any(b.width.lengths or b.per is Per.EDGE for b in program.buffers):
            return None
        shapes += (buffer.shape for buffer in program.buffers)
        for phase in program.phases:
            if isinstance(phase, Rows):
                if phase.lengths or any(isinstance(s, Gather | Scatter | Scattered | Loop) for s in phase.body):
                    return None
                shapes += map(shape_of, phase.body)
            elif isinstance(phase, WeightGradient) and phase.left is Left.ONE_HOT:
                return None
    numbers = sum(map(size_of, shapes), ZERO)
    return numbers.c(), sum((size_of(without_ones(shape)[:-1]) for shape in shapes), ZERO).c()


class AcrossPrinter:
    def __init__(
        self, program: Program, view_name: Callable[[Buffer, bool], str], rounded: frozenset[Variable]
    ) -> None:
        self._program, self._view_name, self._rounded = program, view_name, rounded
        self._streams = [b for b in program.buffers if b.per is Per.STEP and b.owner is not Owner.PROGRAM]
        optional = [b for b in self._streams if b.optional]
        self._flags = [b for b in optional if b.is_flag]
        self._rare = [*self._flags, *(b for b in optional if b.owner is Owner.OUTPUT and b.index)]

    def is_lean(self) -> str:
        """Whether these steps have no reset, gradient mask or further output, which would slow every step."""
        views = [(self._view(buffer), buffer in self._flags) for buffer in self._rare]
        return " && ".join(f"is_blank({v}, n, steps)" if flag else f"!({v})->stride" for v, flag in views) or "1"

    def setup(self) -> Iterator[str]:
        for buffer in self._program.buffers:
            name, view = buffer.name, self._view(buffer)
            if buffer in self._streams:
                yield f"Track {name}_track = track_of({view});"
            elif buffer.adds:
                yield f"vec {name}_held[{_size(buffer)}] = {{}};"
            elif buffer.per is Per.CALL:
                yield f"const real *restrict const {name}_row = ({view})->data;"
            elif buffer.owner is not Owner.PROGRAM:
                yield f"vec {name}_held[{_size(buffer)}];"
                yield _each(buffer, f"{name}_held[j] = column_of({view}, slot, j, n);")

    def body(self) -> Iterator[str]:
        """The statements of one step."""
        written = [carry for carry in self._program.carries if any(carry in p.writes for p in self._program.phases)]
        yield from (f"vec {b.name}_held[{_size(b)}];" for b in self._program.buffers if b.owner is Owner.PROGRAM)
        yield from (f"vec {carry.name}_next[{_size(carry)}];" for carry in written)
        for phase in self._program.phases:
            yield from (f"// {line}" for line in source_lines(phase.sources) or [describe_phase(phase)])
            yield from ("{", *indented(self._phase(phase)), "}")
        yield from (_each(carry, f"{carry.name}_held[j] = {carry.name}_next[j];") for carry in written)
        for carry in (carry for carry in written if carry.gradient):  # flushed seldom, as the next step waits
            flush = _each(carry, f"{carry.name}_held[j] = flushed({carry.name}_held[j]);")
            yield f"if (__builtin_expect(steps % 16 == 0, 0)) {flush}"
        yield from (f"{'if (!lean) ' * (b in self._rare)}advance(&{b.name}_track);" for b in self._streams)

    def ending(self) -> Iterator[str]:
        for buffer in self._program.buffers:
            held = f"{buffer.name}_held[j]"
            if buffer.carried:
                yield _each(buffer, f"put_column({self._view(buffer, True)}, slot, j, {held}, n, 0);")
            elif buffer.adds and buffer.per is Per.SEQUENCE:
                yield _each(buffer, f"put_column({self._view(buffer)}, slot, j, {held}, n, 1);")
            elif buffer.adds:
                yield _each(buffer, f"add_lanes({self._view(buffer)}, j, {held}, n);")
                yield f"count_term(&frame->sums[{self._view_name(buffer, False)}]);"

    def _view(self, buffer: Buffer, storing: bool = False) -> str:
        return f"&frame->views[{self._view_name(buffer, storing)}]"

    def _read(self, buffer: Buffer, column: str) -> str:
        if buffer in self._streams:
            text = f"load({buffer.name}_track.row + ({column}) * n, n)"
            return f"(lean ? splat(-0.0) : {text})" if buffer in self._rare else text  # adding -0 compiles to nothing
        return f"splat({buffer.name}_row[{column}])" if buffer.per is Per.CALL else f"{buffer.name}_held[{column}]"

    def _write(self, buffer: Buffer, column: str, value: str) -> str:
        if buffer in self._streams:
            store = f"store({buffer.name}_track.row + ({column}) * n, {value}, n);"
            return f"if (!lean) {store}" if buffer in self._rare else store
        return f"{buffer.name}_{'next' if buffer.carried else 'held'}[{column}] {'+=' if buffer.adds else '='} {value};"

    def _phase(self, phase: Phase) -> Iterator[str]:
        if isinstance(phase, Rows):
            yield from (line for statement in phase.body for line in self._statement(statement))
        elif isinstance(phase, Product):
            yield from self._product(phase)
        else:
            assert isinstance(phase, WeightGradient)
            yield from self._outer_product(phase)

    def _product(self, product: Product) -> Iterator[str]:
        groups, operand = factor(product.groups), product.operand
        yield f"enum {{ DEPTH = {factor(operand.width)} / {groups} }};"
        yield f"enum {{ WIDTH = {factor(product.result.width)} / {groups} }};"
        entry = "(j / WIDTH * DEPTH + k) * WIDTH + j % WIDTH" if product.transposed else "j * DEPTH + k"
        left = self._read(operand.buffer, _column(operand.offset, ["j / WIDTH * DEPTH + k"]))
        yield f"EACH(j, {product.result.width.c()}) {{"
        yield "    vec sum = splat(0);"
        yield f"    EACH(k, DEPTH) sum += {left} * {self._read(product.weight, entry)};"
        yield f"    {self._write(product.result, 'j', 'sum')}"
        yield "}"

    def _outer_product(self, phase: WeightGradient) -> Iterator[str]:
        gradient, operand, groups = phase.gradient, phase.operand, factor(phase.groups)
        height = ONE if phase.left is Left.ONE else gradient.width
        yield f"enum {{ HEIGHT = {factor(height)} / {groups}, WIDTH = {factor(operand.width)} / {groups} }};"
        term = self._read(operand.buffer, _column(operand.offset, ["k / HEIGHT * WIDTH + j"]))
        if phase.left is Left.NUMBERS:
            term = f"{self._read(gradient.buffer, _column(gradient.offset, ['k']))} * {term}"
        yield f"EACH(k, {height.c()}) EACH(j, WIDTH) {self._write(phase.result, 'k * WIDTH + j', term)}"

    def _statement(self, s: Statement) -> Iterator[str]:
        assert not isinstance(s, Loop | Fold | Gather | Scattered)
        shape = shape_of(s)
        counters, loops = _counters(shape), _loops(shape)
        if isinstance(s, Store):
            yield loops + self._write(s.buffer, _address(s, counters), _at(s.value, counters))
            return
        target = _at(s.target, counters)
        declaration = f"vec {_at(s.target, [extent.c() for extent in s.target.shape])};"
        if isinstance(s, Reduce):
            yield f"{declaration} {_loops(s.target.shape)}{target} = {START[s.op]};"
            yield f"{loops}{target} = {COMBINE[s.op].format(target, _at(s.value, counters))};"
        elif isinstance(s, Scan):
            place = [*counters[:-1], f"{shape[-1].c()} - 1 - j" if s.reverse else "j"]
            running = f"EACH(j, {shape[-1].c()}) {_at(s.target, place)} = total += {_at(s.value, place)};"
            yield f"{declaration} {_loops(shape[:-1])}{{ vec total = splat(0); {running} }}"
        elif isinstance(s, Contract):
            places = [*counters[:-1], "k"], [*counters[:-2], "k", counters[-1]]
            term = " * ".join(map(_viewed, s.operands, s.axes, places))
            yield f"{declaration} {loops}{{ {target} = splat(0); EACH(k, {s.depth.c()}) {target} += {term}; }}"
        elif s.target.scalar:
            yield f"const vec {target} = {self._value(s, counters)};"
        else:
            yield f"{declaration} {loops}{target} = {self._value(s, counters)};"

    def _value(self, s: Constant | Load | View | Iota | Noise | Compute, counters: Sequence[str]) -> str:
        last = [counter for counter in counters if counter != "0"][-1:]
        match s:
            case Constant():
                return f"splat({number(s.value)})"
            case Load():
                return self._read(s.buffer, _address(s, counters))
            case View():
                return _viewed(s.value, s.axes, counters)
            case Iota():
                return f"splat({_column(s.offset, last)})"
            case Noise():
                return f"noise({s.keys[0].name}, {s.keys[1].name}, {s.salt}, {_column(s.offset, last)}, 0)"
        return computed(s, (_at(arg, counters) for arg in s.args), self._rounded)


def _size(buffer: Buffer) -> str:
    return size_of(buffer.shape).c()


def _each(buffer: Buffer, line: str) -> str:
    return f"EACH(j, {_size(buffer)}) {line}"


def _counters(shape: Shape) -> list[str]:
    return ["0" if extent == ONE else f"i{axis}" for axis, extent in enumerate(shape)]


def _loops(shape: Shape) -> str:
    return "".join(f"EACH(i{axis}, {shape[axis].c()}) " for axis in long_axes(shape))


def _at(variable: Variable, counters: Sequence[str]) -> str:
    return variable.name + "".join(f"[{counters[axis]}]" for axis in long_axes(variable.shape))


def _viewed(variable: Variable, axes: Sequence[int | None], counters: Sequence[str]) -> str:
    own = dict(zip(axes, counters))
    return _at(variable, [own.get(axis, "0") for axis in range(len(variable.shape))])


def _address(access: Load | Store, counters: Sequence[str]) -> str:
    steps = ((i, stride) for i, stride in zip(counters, access.strides or (ONE,)) if i != "0")
    return _column(access.offset, [i if stride == ONE else f"{i} * {factor(stride)}" for i, stride in steps])


def _column(offset: Width, terms: Sequence[str]) -> str:
    return " + ".join([offset.c()] * (offset != ZERO or not terms) + list(terms))

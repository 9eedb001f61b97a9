"""A verifier for each level: graph, work, program and kernel. A failure is a fault in the compiler."""

from __future__ import annotations

from collections.abc import Iterable

from .algebra import Equalities
from .buffers import Buffer, Lifetime, Owner, Per
from .graph import Node, ancestors
from .kernel import (
    Compute,
    Fold,
    Gather,
    Load,
    Loop,
    Scan,
    Shape,
    Statement,
    Store,
    Tiled,
    Variable,
    assigned_by,
    used_by,
    walk,
)
from .ops import OPS, Kind, Left
from .program import Program, Rows
from .step import Work
from .types import Outer, Ragged, size_of
from .width import ONE, ZERO, Width


def verify_graph(roots: Iterable[Node], equalities: Equalities) -> None:
    for node in ancestors(roots):
        op, types = OPS[node.op], [arg.type for arg in node.args]
        in_order = all(arg.graph is node.graph and arg.number < node.number for arg in node.args)
        _check(in_order, "{} is out of order", node)
        _check(set(node.attrs) == set(op.attributes), "{} has the wrong attributes", node)
        _check(node.type == op.type(*types, **node.attrs), "{} has the wrong type", node)
        for need in op.needs(*types, **node.attrs):
            _check(equalities.hold(*need) if isinstance(need, tuple) else need, "{} cannot take {}", node, node.args)


def verify_work(work: Work, equalities: Equalities) -> None:
    verify_graph(work.roots, equalities)
    for node in ancestors(work.roots):
        _check(
            node.kind not in (Kind.MARKER, Kind.LEAF) or node.outer is Outer.CONST, "{} has no place in memory", node
        )
    for buffer, value in work.writes:
        _check(buffer.adds or value.type.rows == buffer.type.rows, "{} lacks the rows of {}", buffer.name, value)
        size, whole = value.type.size, size_of(buffer.shape)
        if value.op == "outer_product":
            size, whole = _sizes_of_sum(value, buffer)
        elif value.op == "put":
            size = size_of(value.attrs["table"])
        _check(equalities.hold(size, whole), "{} is not as wide as {}", buffer.name, value)


def _sizes_of_sum(product: Node, buffer: Buffer) -> tuple[Width, Width]:
    left, right = (factor.width for factor in product.args)
    if product.attrs["left"] is Left.ONE_HOT:
        return right, left * buffer.width
    if buffer.per is Per.CALL:
        return left, buffer.shape[0]
    return right if product.attrs["left"] is Left.ONE else left * right, buffer.width


def verify_program(program: Program) -> None:
    _check(len({buffer.name for buffer in program.buffers}) == len(program.buffers), "two buffers have one name")
    written: set[Buffer] = set()
    segments: set[tuple[Buffer, Width]] = set()
    for stage in (program.before, program.loop, program.after):
        for phase in stage:
            for buffer in phase.reads + phase.writes:
                loops_own = buffer.carried or buffer.lifetime is Lifetime.WAVE
                _check(stage is program.loop or not loops_own, "{} is used outside the loop", buffer.name)
            for buffer in phase.reads:
                _check(buffer in written or buffer.owner is not Owner.PROGRAM, "{} is read early", buffer.name)
            for buffer in phase.writes:
                stores = (s for s in walk(phase.body) if isinstance(s, Store)) if isinstance(phase, Rows) else ()
                parts = {(buffer, s.offset) for s in stores if s.buffer is buffer} or {(buffer, ZERO)}
                _check(buffer.adds or segments.isdisjoint(parts), "{} is written twice", buffer.name)
                segments |= parts
            written.update(phase.writes)
            if isinstance(phase, Rows):
                verify_kernel(phase.body)
                by_sequence = any(buffer.per is Per.SEQUENCE for buffer in phase.writes)
                _check(stage is program.loop or not by_sequence, "steps of one sequence add to its row at once")
    _check(all(carry in written or carry.in_place for carry in program.carries), "a carry is never written")


def verify_kernel(body: Iterable[Statement], outside: Iterable[Variable] = (), axis: object = None) -> None:
    known, on_edge = set(outside), isinstance(axis, Ragged)
    for statement in body:
        _check(known.issuperset(used_by(statement)), "a variable is not in scope")
        if isinstance(statement, Loop):
            _check(axis is None, "loops nest")
            verify_kernel(statement.body, known, statement.axis)
        elif isinstance(statement, Scan) and isinstance(axis, Tiled) and axis.tile == statement.target.width:
            _check(axis.reverse == statement.reverse, "a scan gets its tiles out of order")
        elif isinstance(statement, Fold):
            _check(axis is not None, "a fold is outside a loop")
        elif isinstance(statement, Compute):
            _check(all(_broadcasts(arg.shape, statement.target.shape) for arg in statement.args), "widths differ")
        elif isinstance(statement, Load | Gather | Store) and (buffer := statement.buffer).per is not Per.CALL:
            at_other_end = not isinstance(statement, Store) and buffer.carried and buffer.per is Per.STEP
            _check((buffer.per is Per.EDGE or at_other_end) == on_edge, "{} has no such row", buffer.name)
        if isinstance(statement, Store):
            _check(_broadcasts(statement.value.shape, statement.shape), "widths differ")
        known.update(assigned_by(statement))


def _broadcasts(shape: Shape, whole: Shape) -> bool:
    return len(shape) == len(whole) and all(extent in (ONE, full) for extent, full in zip(shape, whole))


def _check(holds: bool, fault: str, *subjects: object) -> None:
    if not holds:
        raise AssertionError(f"cellgen built a faulty program ({fault.format(*subjects)}). Please report the cell")

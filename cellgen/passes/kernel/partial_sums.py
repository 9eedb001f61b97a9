"""Lets a phase be split along an axis that it sums over: each tile stores its part, and a later phase adds them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ...ir.buffers import Buffer, Lifetime, Owner, Per
from ...ir.kernel import (
    Contract,
    Gather,
    Load,
    Reduce,
    Scan,
    Scattered,
    Split,
    Statement,
    Store,
    Variable,
    View,
    assigned_by,
    used_by,
)
from ...ir.names import Namer
from ...ir.types import size_of, strides_of
from ...ir.width import ONE, ZERO


class Parted(NamedTuple):
    """A phase's statements on either side of its sums."""

    head: list[Statement]
    new_stores: list[Store]  # the end of `head`
    tail: list[Statement]


def lasts(buffer: Buffer) -> bool:
    """Whether a phase after the loop can use it."""
    return not buffer.carried and buffer.lifetime is not Lifetime.WAVE


def following(body: Iterable[Statement], sums: Collection[Reduce | Contract]) -> list[Statement]:
    """The statements that need the result of one of `sums`."""
    known, found = {s.target for s in sums}, []
    for statement in body:
        if not known.isdisjoint(used_by(statement)):
            found.append(statement)
            known.update(assigned_by(statement))
    return found


def part_at_sums(
    body: Sequence[Statement],
    sums: Collection[Reduce | Contract],
    split: Split,
    buffer_name: Namer,
) -> Parted:
    """The tail runs after the loop."""
    late = following(body, sums)
    in_tail = set(map(id, late))
    head = [s for s in body if id(s) not in in_tail]
    repeatable: set[Variable] = set()  # pointwise work on memory that lasts
    for s in head:
        is_gone = isinstance(s, Load | Gather) and not lasts(s.buffer)
        if (
            not is_gone
            and not isinstance(s, Reduce | Contract | Scan | Scattered)
            and repeatable.issuperset(used_by(s))
        ):
            repeatable.update(assigned_by(s))
    wanted = {variable for s in late for variable in used_by(s)}
    for s in reversed(head):
        if wanted.intersection(assigned_by(s)) & repeatable:
            wanted.update(used_by(s))

    stores, early = [], []
    variable_name = Namer(taken=(variable.name for s in body for variable in assigned_by(s)))
    for s in head:
        if isinstance(s, Store) or wanted.isdisjoint(assigned_by(s)):
            continue
        (value,) = assigned_by(s)
        if value in repeatable:
            early.append(s)
            continue
        is_partial = any(s is one for one in sums)
        size, strides = size_of(value.shape), strides_of(value.shape)
        width = split.count * size if is_partial else size
        hint = value.name.rsplit("_", 1)[0] + "_parts" * is_partial
        buffer = Buffer(buffer_name(hint), Owner.PROGRAM, Per.STEP, (width,), lifetime=Lifetime.BLOCK, exact=True)
        stores.append(Store(buffer, split.place * size if is_partial else ZERO, value.shape, value, strides))
        if not is_partial:
            early.append(Load(value, buffer, ZERO, strides))
            continue
        parts = Variable(variable_name(hint), (split.count, *value.shape))
        total = Variable(variable_name("total"), (ONE, *value.shape))
        early += [
            Load(parts, buffer, ZERO, (size, *strides)),
            Reduce(total, s.op if isinstance(s, Reduce) else "sum", parts, -len(parts.shape)),
            View(value, total, tuple(range(1, len(parts.shape)))),
        ]
    return Parted(without_unused([*head, *stores]), stores, [*early, *late])


def without_unused(body: Sequence[Statement]) -> list[Statement]:
    """The stores, and the statements that they need."""
    needed: set[Variable] = set()
    kept = []
    for statement in reversed(body):
        if isinstance(statement, Store) or not needed.isdisjoint(assigned_by(statement)):
            kept.append(statement)
            needed.update(used_by(statement))
    return kept[::-1]

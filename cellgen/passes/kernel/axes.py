"""Follows the axes of a fused phase from statement to statement, to find those whose entries never meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from networkx.utils import UnionFind

from ...ir.kernel import (
    Compute,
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
    Split,
    Statement,
    Store,
    Variable,
    View,
    used_by,
    walk,
)
from ...ir.width import ONE, ZERO, Width

# One axis of the phase, under the name of one of its occurrences: a variable's or a store's id, and the position there.
Axis = tuple[int, int]
Shaped = Variable | Store


class Axes:
    """Axes of two variables are one if a statement pairs their entries. Equal extents alone do not make them so."""

    def __init__(self, body: Iterable[Statement]) -> None:
        self._same = UnionFind()
        self.shaped: list[Shaped] = []
        self._scanned: list[Axis] = []
        self._folded: list[tuple[Axis, Reduce | Contract]] = []
        self._multiplied: list[Axis] = []
        for statement in walk(body):
            if not isinstance(statement, Loop):
                self.add(statement)

    def add(self, s: Statement) -> None:
        assert not isinstance(s, Loop)
        own = s if isinstance(s, Store) else s.target
        self.shaped.append(own)
        places = [(id(own), axis) if extent != ONE else None for axis, extent in enumerate(own.shape)]
        match s:
            case View():
                self._pair(s.value, s.axes, places)
            case Contract():
                depth = id(s), 0
                for operand, axes, sides in zip(s.operands, s.axes, ((places[-2], depth), (depth, places[-1]))):
                    self._pair(operand, axes, [*places[:-2], *sides])
                self._folded.append((depth, s))
                self._multiplied += filter(None, (depth, *places[-2:]))
            case Scattered():  # its loops are over all of its shape
                self._scanned += [(id(v), axis) for v in (own, *used_by(s)) for axis in range(len(places))]
            case Compute() | Gather() | Reduce() | Scan() | Store() | Fold():
                for variable in used_by(s):
                    self._pair(variable, range(len(places)), places)
        if isinstance(s, Reduce):
            self._folded.append(((id(s.value), len(places) + s.axis), s))
        elif isinstance(s, Scatter):  # whose indices may be equal
            self._scanned += [(id(own), axis) for axis, stride in enumerate(s.strides or ()) if stride == ZERO]
        elif isinstance(s, Scan):
            self._scanned.append((id(own), len(places) - 1))

    def _pair(self, variable: Variable, axes: Iterable[int | None], places: Iterable[Axis | None]) -> None:
        for axis, place in zip(axes, places):
            if axis is not None and place is not None and variable.shape[axis] != ONE:
                self._same.union((id(variable), axis), place)

    def of(self, shaped: Shaped) -> dict[int, Axis]:
        """Its axes that are not of size 1, by position."""
        return {axis: self._same[id(shaped), axis] for axis, extent in enumerate(shaped.shape) if extent != ONE}

    def extents(self) -> dict[Axis, Width]:
        return {axis: one.shape[place] for one in self.shaped for place, axis in self.of(one).items()}

    def folds(self) -> dict[Axis, list[Reduce | Contract]]:
        """The statements that sum along each axis, or take its maximum."""
        found = defaultdict(list)
        for axis, statement in self._folded:
            found[self._same[axis]].append(statement)
        return found

    def mixed(self) -> set[Axis]:
        """The axes that no tile could be run without the others: scanned, or paired with themselves."""
        found = {self._same[axis] for axis in self._scanned}
        for axes in (list(self.of(one).values()) for one in self.shaped):
            found.update(axis for axis in axes if axes.count(axis) > 1)
        for depth, s in self._folded:  # as in `a @ a`
            found |= {self._same[depth]} & {*self.of(s.target).values()}
        return found

    def in_products(self) -> set[Axis]:
        """The rows, terms and columns of products of matrices."""
        return {self._same[axis] for axis in self._multiplied}

    def neighbours(self, axes: Collection[Axis]) -> set[Axis]:
        """The axes that some value has together with one of these."""
        together = (set(self.of(one).values()) for one in self.shaped)
        return {axis for found in together if not found.isdisjoint(axes) for axis in found}

    def in_tiles(self, body: Iterable[Statement], splits: Mapping[Axis, Split]) -> tuple[Statement, ...]:
        """The statements for one tile of each of these axes."""
        new: dict[Variable, Variable] = {}
        splits = {self._same[axis]: split for axis, split in splits.items()}  # `add` may have renamed an axis

        def tiled(s: Statement) -> Statement:
            if isinstance(s, Loop):
                return replace(s, body=tuple(map(tiled, s.body)))
            own = s if isinstance(s, Store) else s.target
            cut = {place: splits[axis] for place, axis in self.of(own).items() if axis in splits}
            shape = tuple(cut[place].tile if place in cut else extent for place, extent in enumerate(own.shape))
            fields: dict[str, object] = {}
            for name, value in vars(s).items():
                if name in ("value", "index") and isinstance(value, Variable):
                    fields[name] = new[value]
                elif name in ("args", "operands", "keys"):
                    fields[name] = tuple(new[variable] for variable in value)
            if isinstance(s, Store):
                fields["shape"] = shape
            else:
                fields["target"] = new.setdefault(s.target, Variable(s.target.name, shape))
            if cut and isinstance(s, Load | Gather | Store):
                fields["strides"] = strides = s.strides or (ONE,)
                fields["offset"] = s.offset + _start(cut, strides)
            elif cut and isinstance(s, Iota | Noise):
                fields["offset"] = s.offset + _start(cut, (ONE,) * len(shape))
            elif isinstance(s, Contract) and (depth := self._same[id(s), 0]) in splits:
                fields["depth"] = splits[depth].tile
            return replace(s, **fields)  # type: ignore[arg-type]

        return tuple(map(tiled, body))


def _start(cut: Mapping[int, Split], strides: Shape) -> Width:
    return sum((split.place * split.tile * strides[place] for place, split in cut.items()), ZERO)

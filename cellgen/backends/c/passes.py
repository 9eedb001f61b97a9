"""Divides a kernel into passes over the columns of a row, for a machine whose registers hold one vector at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ...ir.kernel import (
    Compute,
    Contract,
    Fold,
    Load,
    Loop,
    Reduce,
    Scan,
    Scattered,
    Shape,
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
from ...ir.types import without_ones

_REPEATED_FOR_BLOCKS = 4


@dataclass
class Pass:
    """Nested loops over `extents`, the last in vectors. The innermost starts by loading `reloaded` from scratch."""

    extents: Shape
    reloaded: list[Variable] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


@dataclass
class InnerLoop:
    loop: Loop
    body: list[Item]


Item = Statement | Pass | InnerLoop  # a bare statement is on scalars, or a scan or a product


def extents_of(statement: Statement) -> Shape:
    return without_ones(shape_of(statement))


def is_in_step(variable: Variable, user: Statement) -> bool:
    """Whether `user` can share a pass with `variable`, because it reads each number once and in order."""
    if isinstance(user, View):
        axes = [axis for axis in user.axes if axis is not None and without_ones([variable.shape[axis]])]
        return axes == sorted(axes)
    return not isinstance(user, Scan | Contract) and without_ones(variable.shape) == extents_of(user)


class PassPlan:
    """A wide value is computed in the first pass that needs it. Later passes compute it again or find it in scratch."""

    def __init__(self, body: Sequence[Statement]) -> None:
        statements = [s for s in walk(body) if not isinstance(s, Loop)]
        self.definition = {v: s for s in statements for v in assigned_by(s)}
        self._position = {id(s): index for index, s in enumerate(statements)}
        self._first_pass: dict[Variable, Pass] = {}
        self.spilled: dict[Variable, Pass | None] = {}  # values in scratch -> the pass that stores them, if any
        self.items = self._block(body)

    def position(self, statement: Statement) -> int:
        return self._position[id(statement)]

    def _block(self, body: Sequence[Statement]) -> list[Item]:
        items: list[Item] = []
        for is_loop, run in groupby(body, key=lambda statement: isinstance(statement, Loop)):
            if not is_loop:
                items += self._straight(list(run))
                continue
            for loop in run:
                assert isinstance(loop, Loop)
                items += self._prepare_for(loop)
                self.spilled |= {v: None for v in assigned_by(loop) if not v.scalar}
                items.append(InnerLoop(loop, self._block(loop.body)))
        return items

    def _prepare_for(self, loop: Loop) -> list[Pass]:
        """Computes the node's values that the loop needs, so that it does not do so for each edge or tile."""
        missing: dict[Shape, list[Statement]] = defaultdict(list)
        for variable in used_by(loop):
            definition = self.definition[variable]
            computed = variable in self._first_pass or variable in self.spilled
            if not variable.scalar and not computed and not isinstance(definition, Load):
                missing[extents_of(definition)].append(definition)
        return [self._pass(extents, goals) for extents, goals in missing.items()]

    def _straight(self, statements: list[Statement]) -> list[Item]:
        """Schedules code with no loops in levels, each of scalar work and then a pass for each shape.

        A value that must be complete before it is used, such as a reduction's, is ready one level after its pass.
        """
        ready: dict[Variable, int] = {}
        alone: dict[int, list[Item]] = defaultdict(list)
        goals: dict[int, dict[Shape, list[Statement]]] = defaultdict(lambda: defaultdict(list))
        finished: dict[Variable, None] = {}
        for statement in statements:
            level = 0
            for variable in used_by(statement):
                source, at = self.definition[variable], ready.get(variable, 0)
                is_at_hand = variable.scalar or isinstance(source, Load | Reduce | Scan | Scattered | Contract | Fold)
                if waits := not is_at_hand and not is_in_step(variable, statement):
                    goals[at][extents_of(source)] += [source] * (variable not in finished)
                    finished[variable] = None
                # Within a level smaller passes run first, so a larger one need not wait for the next.
                is_larger = len(extents_of(source)) < len(extents_of(statement))
                level = max(level, at + (waits and (not is_larger or isinstance(statement, Scan | Contract))))
            ready |= dict.fromkeys(assigned_by(statement), level + isinstance(statement, Reduce | Scan | Scattered))
            if isinstance(statement, Reduce | Scan | Scattered | Contract) and not statement.target.scalar:
                self.spilled[statement.target] = None
            if not extents_of(statement) or isinstance(statement, Scan | Contract):
                alone[level].append(statement)
            elif isinstance(statement, Reduce | Scattered | Store | Fold):
                goals[level][extents_of(statement)].append(statement)
        items: list[Item] = []
        for level in sorted({*alone, *goals}):
            items += alone[level]
            for extents, wanted in sorted(goals[level].items(), key=lambda item: len(item[0])):
                if new := [goal for goal in wanted if not any(v in self._first_pass for v in assigned_by(goal))]:
                    items.append(self._pass(extents, new))
        for variable in finished:
            self.spilled.setdefault(variable, self._first_pass[variable])
        return items

    def _pass(self, extents: Shape, goals: list[Statement]) -> Pass:
        result = Pass(extents, body=list(goals))
        seen = {variable for goal in goals for variable in assigned_by(goal)}
        stack = list(goals)
        while stack:
            for variable in used_by(user := stack.pop()):
                if variable.scalar or variable in seen or not is_in_step(variable, user):
                    continue
                seen.add(variable)
                if variable in self._first_pass and not self._is_trivial(variable):
                    self.spilled.setdefault(variable, self._first_pass[variable])
                if variable in self.spilled:
                    result.reloaded.append(variable)
                else:
                    stack.append(self.definition[variable])
                    result.body.append(stack[-1])
        result.body.sort(key=self.position)
        for statement in result.body:
            if not isinstance(statement, Reduce | Scattered | Store | Fold | Loop):
                self._first_pass.setdefault(statement.target, result)
        return result

    def _is_trivial(self, variable: Variable) -> bool:
        """Whether `variable` is a few cheap operations on loads, which cost no more than a trip through scratch.

        That is one operation for a segment, and more for a value of several axes, which may not fit in the cache.
        """
        allowed = _REPEATED_FOR_BLOCKS if len(without_ones(variable.shape)) > 1 else 1
        pending = [self.definition[variable]]
        while pending:
            definition = pending.pop()
            if isinstance(definition, Load):
                continue
            if not allowed or not isinstance(definition, Compute) or not POINTWISE[definition.op].cheap:
                return False
            allowed -= 1
            computed = (a for a in definition.args if not a.scalar and a not in self.spilled)
            pending += (self.definition[a] for a in computed if is_in_step(a, definition))
        return True

"""Prints a package's constructor and its description of the cell."""

from __future__ import annotations

import hashlib
import json
import keyword

from ..ir.cell import Condition, TracedCell, store
from ..ir.graph import Space, ancestors
from ..ir.width import dim_identifier
from ..passes.boundary import Step
from .text import render_template

_KINDS = {Space.NODE: "Input", Space.SEQUENCE: "Static", Space.EDGE: "Edge"}
_RELATIONS = {
    "equal": ("{} == {}", "{} must equal {}"),
    "at_least": ("{} >= {}", "{} must be at least {}"),
    "multiple": ("({}) % ({}) == 0", "{} must be a multiple of {}"),
}


def render(cell: TracedCell, step: Step) -> dict[str, str]:
    usable = cell.name.isidentifier() and not keyword.iskeyword(cell.name)
    key_spaces = {n.space for n in ancestors(cell.roots) if n.op == "input" and n.attrs[0] == "@keys"}
    values = {
        "cell": cell,
        "step": step,
        "function": cell.name if usable else "cell",
        "fingerprint": hashlib.sha256(json.dumps(store(cell)).encode()).hexdigest()[:16],
        "identifiers": [dim_identifier(name) for name in cell.dims],
        "arguments": [(argument.name, _KINDS[argument.space], argument.width) for argument in cell.arguments],
        "weights": [(w.height, w.width) if w.height else (w.width,) for w in step.weights],
        "inputs": [(i.source, i.position, i.leaf.space == Space.EDGE, i.leaf.width, i.exact) for i in step.inputs],
        "outputs": tuple(node.width for node in step.outputs),
        "random_spaces": tuple(space.name.lower() for space in sorted(key_spaces)),
        "conditions": [_condition(condition) for condition in cell.conditions],
    }
    return {"__init__.py": render_template("init.py.j2", **values), "cell.py": render_template("cell.py.j2", **values)}


def _condition(condition: Condition) -> tuple[str, str]:
    """The test, and what to say when it fails."""
    test, rule = _RELATIONS[condition.relation]
    problem = f"{rule.format(condition.left, condition.right)}, but {{sizes}}: {condition.reason}"
    if condition.location:
        problem += '\n  File "{}", line {}\n    {}'.format(*condition.location)
    return test.format(condition.left.python(), condition.right.python()), problem

"""Prints a package's constructor and its description of the cell."""

from __future__ import annotations

import hashlib
import json
import keyword
import re
from typing import Any

from ..ir.cell import Condition, TracedCell
from ..ir.graph import Node, ancestors
from ..ir.indices import INDEX_CHECK, index_limits
from ..ir.step import Step
from ..ir.stored import restore, store
from ..ir.types import EDGE, SEQUENCE, STEP, Outer
from ..ir.width import ONE, ZERO, Width, dim_identifier, length_identifier
from ..passes.graph.autocast import lowered_results
from ..passes.graph.in_place import find_tables
from ..passes.graph.reach import depending_on, find_reach
from ..passes.linear.groups import NotChunked
from ..passes.linear.parts import split
from .text import KEYS, render_template
from .torch.padding import length_axes

_KINDS = {STEP: "Input", SEQUENCE: "Static", EDGE: "Edge"}
_LINE = '\n  File "{}", line {}\n    {}'
_RELATIONS = {
    "equal": ("{} == {}", "{} must equal {}"),
    "at_least": ("{} >= {}", "{} must be at least {}"),
    "multiple": ("({}) % ({}) == 0", "{} must be a multiple of {}"),
}


def render(cell: TracedCell, step: Step, held: tuple[Width, ...]) -> dict[str, str]:
    special = cell.name.startswith("__") and cell.name.endswith("__")  # these mean something to Python
    usable = cell.name.isidentifier() and not keyword.iskeyword(cell.name) and not special
    nodes, reach = ancestors(cell.roots), find_reach(step.results)
    reach |= {source.leaf: source.position for source in step.inputs if source.source == "unused"}
    draws = [node for node in nodes if node.op == "noise"]
    exact = tuple(node.type.indices for node in step.outputs)
    computed = ancestors(step.results) + ancestors(step.static_values)
    # Kernels see a joined row only as its segments, and need all of them at once to reduce it.
    held += tuple(node.args[0].width for node in computed if node.op == "reduce" and len(node.args[0].shape) == 1)
    values = {
        "cell": cell,
        "step": step,
        "function": cell.name if usable else "cell",
        "fingerprint": hashlib.sha256(json.dumps(store(cell)).encode()).hexdigest()[:16],
        "identifiers": [dim_identifier(name) for name in cell.dims],
        "lengths": [length_identifier(name) for name in cell.lengths],
        "forms": {
            "argument_forms": [_form(cell, given.shape, given.indices) for _, given in cell.arguments],
            "state_forms": [_form(cell, of.shape, of.indices) for _, of, _ in cell.states],
            "output_forms": [_form(cell, *output) for output in zip(step.output_shapes, exact)],
        },
        "limits": _limits(cell),
        "tables": _tables(cell),
        "index_checks": _index_checks(cell),
        "exact_outputs": exact,
        "lowered_outputs": _lowered_outputs(cell, step),
        "uses_indices": any(node.type.indices or node.op == "shift" for node in nodes),
        "arguments": [(name, _KINDS[given.rows], given.size) for name, given in cell.arguments],
        "states": [(name, of.size, 0.0 if isinstance(start, Node) else start) for name, of, start in cell.states],
        "argument_shapes": tuple(argument.type.shape for argument in cell.arguments),
        "state_shapes": tuple(state.type.shape for state in cell.states),
        "unused_dims": _unused_dims(cell),
        "learned_states": tuple(i for i, state in enumerate(cell.states) if isinstance(state.initial, Node)),
        "weights": [weight.shape for weight in step.weights],
        "inputs": [(i.source, i.position, bool(i.leaf.type.ragged), i.leaf.width, i.exact) for i in step.inputs],
        "outputs": tuple(node.width for node in step.outputs),
        "reach": tuple(reach[leaf] for leaf in step.operands),
        "products": _products(step),
        "widths": tuple(dict.fromkeys(node.type.size for node in computed if node.outer > Outer.PARAM)),
        "held": tuple(dict.fromkeys(held)),
        "draws_in_eval": any(draw.attrs["always"] for draw in draws),
        "random_spaces": tuple(name for rows, name in KEYS.items() if any(draw.type.rows == rows for draw in draws)),
        "conditions": [_condition(condition) for condition in cell.conditions],
        "linear": _linear(cell),
    }
    return {"__init__.py": render_template("init.py.j2", **values), "cell.py": render_template("cell.py.j2", **values)}


def _linear(cell: TracedCell) -> tuple[str, tuple[Any, ...]]:
    """A `runtime.signature.LinearForm` or a `NotLinear`, and its fields."""
    try:
        found = split(restore(store(cell)))  # which adds to the graph, and so gets a copy
    except NotChunked as cause:
        return "NotLinear", (cause.reason, tuple(cause.location or ()))
    return "LinearForm", (found.parts, found.results, found.leaves_a_loop, found.decay, found.recalled, *found.sizes)


def _form(cell: TracedCell, shape: tuple[Width, ...], indices: bool) -> tuple[tuple[int | None, ...], bool, bool]:
    """The fields of a `runtime.signature.Form`."""
    return length_axes(cell, shape), indices, indices and shape == (ONE,)


def _lowered_outputs(cell: TracedCell, step: Step) -> tuple[bool, ...]:
    named = {state.name: node for state, node in zip(cell.states, cell.new_states)} | cell.emitted
    results = {place: named[name] for name, place in step.collectable.items()} | {0: cell.output}
    lowered = lowered_results(cell)
    return tuple(results[place] in lowered for place in range(len(step.outputs)))


def _limits(cell: TracedCell) -> dict[str, tuple[tuple[Width, ...], tuple[int | None, ...]]]:
    """For each argument and state that holds indices: the fixed widths that they must be below, and the lengths."""
    found, limits = {}, index_limits(cell)
    for name, whole in (*cell.arguments, *((state.name, state.type) for state in cell.states)):
        if whole.indices:
            widths = (Width.of(1 << 24), *limits.get(name, ()))
            found[name] = (
                tuple(w for w in widths if not w.is_length),
                length_axes(cell, [w for w in widths if w.is_length]),
            )
    return found


def _tables(cell: TracedCell) -> tuple[tuple[str, ...], Width, Width]:
    """The states that can stay in place, their extents in all, and the pairs of indices that a step then compares."""
    tables = find_tables(cell)
    extents = sum((table.shape[table.axis] for table in tables.values()), ZERO)
    pairs = sum((table.indices * table.indices for table in tables.values()), ZERO)
    return tuple(cell.states[index].name for index in tables), extents, pairs


def _index_checks(cell: TracedCell) -> dict[str, str]:
    """The outputs that report an index out of range, each with the text of its line."""
    found = {name: node.location for name, node in cell.emitted.items() if name.startswith(INDEX_CHECK)}
    return {name: _LINE.format(*location) if location else "" for name, location in found.items()}


def _unused_dims(cell: TracedCell) -> dict[str, Width]:
    """`input_size` and `hidden_size`, if no equation uses them, each with the width that the layer then reports."""
    implied = {"input_size": cell.arguments[0].type.width, "hidden_size": cell.states[0].type.width}
    of_the_input = ("equal", Width.of("input_size"), implied["input_size"])
    widths = {width for node in ancestors(cell.roots) for width in (*node.shape, *node.attrs.values())}
    widths.update(width for condition in cell.conditions if condition[:3] != of_the_input for width in condition[1:3])
    widths.update(cell.dims.values(), *(parameter.shape for parameter in cell.parameters))
    widths.update(*(argument.type.shape for argument in cell.arguments), *(state.type.shape for state in cell.states))
    used = {word for width in widths if isinstance(width, Width) for word in re.findall(r"\w+", width.python())}
    return {name: width for name, width in implied.items() if dim_identifier(name) not in used}


def _products(step: Step) -> list[tuple[int, bool, tuple[int, ...]]]:
    """The fields of each `runtime.signature.Product`."""
    nodes = ancestors(step.results)
    users = [depending_on([leaf], nodes) for leaf in step.operands]
    return [
        (n.args[1].attrs["index"], bool(n.type.ragged), tuple(i for i, found in enumerate(users) if n.args[0] in found))
        for n in nodes
        if n.op == "matmul"
    ]


def _condition(condition: Condition) -> tuple[str, str]:
    """The Python test of a condition, and its error message."""
    test, rule = _RELATIONS[condition.relation]
    problem = f"{rule.format(condition.left, condition.right)}, but {{sizes}}: {condition.reason}"
    if condition.location:
        problem += _LINE.format(*condition.location)
    return test.format(condition.left.python(), condition.right.python()), problem

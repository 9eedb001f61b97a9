"""Runs a cell's function on symbolic values, and checks what it returns."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...errors import CellError
from ...ir.cell import Argument, StateSpec, TracedCell
from ...ir.graph import Node, ancestors
from ...ir.types import EDGE, SEQUENCE, STEP, Outer
from ...ir.width import Width
from ..context import Trace, active, error, is_library_file, location_of
from ..language.axes import declared_shape, grown, listed, shown
from ..language.lengths import check_one_length
from ..language.size import Size
from ..language.value import Value, as_index, as_node, numbers_of
from .annotations import ArgumentKind, CellArgument, Initial, definition_of, read_arguments
from .integers import emit_largest, watch_indices
from .ranges import require_in_range

_LAYER_KEYWORDS = (
    "input_size hidden_size num_layers batch_first dropout bidirectional device dtype backend schedule "
    "hx lengths mask reset reset_state reverse collect forest state x_t x self"
)
RESERVED = frozenset(_LAYER_KEYWORDS.split())

_ROWS = {ArgumentKind.INPUT: STEP, ArgumentKind.STATIC: SEQUENCE, ArgumentKind.EDGE: EDGE}


@contextlib.contextmanager
def tracing(tree: bool) -> Iterator[Trace]:
    trace = Trace(tree)
    token = active.set(trace)
    try:
        yield trace
    finally:
        active.reset(token)
        trace.frames.clear()
        trace.own_frame = None


def add_state(trace: Trace, name: str, shape: Sequence[Width], initial: float | Node, indices: bool = False) -> Value:
    whole = (EDGE if trace.tree else STEP).shaped(*shape)._replace(indices=indices)
    node = trace.graph.add("state", index=len(trace.states), type=whole)
    node.name = name
    trace.states.append(StateSpec(name, node.type, initial))
    value = Value(node)
    trace.state_values.append(value)
    return value


def add_input(trace: Trace, argument: Argument) -> Value:
    node = trace.graph.add("input", name=argument.name, type=argument.type)
    node.name = argument.name
    return Value(node)


def trace_function(function: Callable[..., Any], options: Mapping[str, Any]) -> tuple[TracedCell, dict[str, Any]]:
    """The cell, and those initialisers of its parameters that are not plain data."""
    declared = read_arguments(function)
    definition = definition_of(function)
    with tracing(any(argument.kind is ArgumentKind.CHILDREN for argument in declared)) as trace:
        trace.pinned = trace.graph.location = definition
        arguments: list[Argument] = []
        values = []
        _read_lengths(trace, declared)
        for name, kind, size, initial, indices in declared:
            shape = declared_shape(trace, size, f"the width of {name!r}")
            if kind is not ArgumentKind.STATIC and sum(extent.is_length for extent in shape) > 1:
                raise error(f"{name!r} changes from step to step, so it has at most one Length. A Static may have two")
            if kind in _ROWS:
                arguments.append(Argument(name, _ROWS[kind].shaped(*shape)._replace(indices=indices)))
                values.append(add_input(trace, arguments[-1]))
            else:
                values.append(add_state(trace, name, shape, _read_initial(trace, name, shape, initial), indices))
        first = next(argument for argument in arguments if argument.type.rows == STEP)
        arguments.remove(first)
        if len(first.type.shape) == 1 and not first.type.indices and not first.type.lengths:
            trace.require_equal(Width.of("input_size"), first.type.width, f"{first.name!r} is the layer's input")

        trace.pinned = None
        trace.code = inspect.unwrap(function).__code__
        result = _call(function, values, options)
        _name_values(trace)
        ends = [frame.f_lineno for frame in trace.frames.values() if frame.f_code is trace.code]
        trace.pinned = trace.graph.location = location_of(trace.code.co_filename, ends[0]) if ends else definition
        output, states = _read_result(trace, result)
        cell = finish(trace, function.__name__, inspect.getdoc(function) or "", [first, *arguments], output, states)

        trace.pinned = definition
        _check_keywords([argument.name for argument in arguments], [*list(trace.dims)[2:], *options], cell.lengths)
        return cell, trace.custom_inits


def finish(
    trace: Trace, name: str, doc: str, arguments: Sequence[Argument], output: object, states: Sequence[object]
) -> TracedCell:
    """Closes a trace. The first of `arguments` is the layer's input; with `output` None, the first state is."""
    new_states = tuple(_fit_state(trace, state, value) for state, value in zip(trace.states, states))
    cell = TracedCell(
        name=name,
        doc=doc,
        dims=trace.dims,
        options={},
        arguments=tuple(arguments),
        states=tuple(trace.states),
        parameters=tuple(trace.parameters.values()),
        children_read=trace.children_read,
        output=new_states[0] if output is None else _node_row(trace, output, "the output"),
        new_states=new_states,
        emitted={key: trace.graph.move(node, STEP) for key, node in trace.emitted.items()},
        conditions=(),
    )
    check_one_length(cell.roots)
    require_in_range(trace, cell)
    watch_indices(trace, cell.roots, new_states)
    emit_largest(trace)
    return cell._replace(conditions=tuple(trace.conditions.values()), emitted=trace.emitted | cell.emitted)


def _read_lengths(trace: Trace, declared: Sequence[CellArgument]) -> None:
    sizes = (size for argument in declared for size in listed(argument.shape) if isinstance(size, Size))
    trace.lengths.update(name for size in sizes for name in size._width.lengths)
    if trace.lengths and trace.tree:
        raise error("a tree cell cannot have a Length, which belongs to a sequence. Use a Dim, and where for padding")


def _call(function: Callable[..., Any], values: list[Value], options: Mapping[str, Any]) -> object:
    try:
        return function(*values, **options)
    except CellError:
        raise
    except Exception as cause:
        frames = [f for f in traceback.extract_tb(cause.__traceback__) if not is_library_file(f.filename)]
        where = location_of(frames[-1].filename, frames[-1].lineno or 0) if frames else definition_of(function)
        raise CellError(f"the cell's function raised {type(cause).__name__}: {cause}", *where) from cause


def _read_initial(trace: Trace, name: str, shape: Sequence[Width], initial: Initial) -> float | Node:
    """A number, or the state's numbers as one flat row."""
    if not callable(initial):
        return initial
    node = numbers_of(as_node(trace, _call(initial, [], {})))
    if node.type.lengths:
        raise error(f"the Init of {name!r} cannot have a Length. Leave that axis at size 1, and it is repeated")
    if node.outer > Outer.PARAM or any(other.op == "noise" for other in ancestors([node])):
        raise error(f"the Init of {name!r} must give a value made from parameters and buffers, with nothing random")
    return trace.graph.flatten(grown(trace, node, shape, f"the Init of {name!r} must be as wide as the state"))


def _name_values(trace: Trace) -> None:
    for frame in trace.frames.values():
        for name, value in frame.f_locals.items():
            if isinstance(value, Value) and value._node.name is None:
                value._node.name = name


def _read_result(trace: Trace, result: object) -> tuple[object, Sequence[object]]:
    names = [state.name for state in trace.states]
    output = None
    states = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
    if len(states) == 2 and isinstance(states[1], tuple | list):
        output, states = states[0], list(states[1])
    if len(states) != len(names):
        spelled = ", ".join(names)
        raise error(
            f"the cell returns {len(states)} value(s) for its {len(names)} state(s). Write `return {spelled}`, or "
            f"`return y, ({spelled}{',' * (len(names) == 1)})` for another output"
        )
    # Variables named after the states, in another order, are far more often a slip than a delay line.
    code_names = [_state_variable(trace, value, names) for value in states]
    if any(name in code_names and found != name for found, name in zip(code_names, names)):
        returned = ", ".join(found or "..." for found in code_names)
        raise error(
            f"the states are returned as {returned}, but the arguments are {', '.join(names)}. "
            "Return them in the order of the arguments; if the swap is meant, give the new values other names"
        )
    return output, states


def _state_variable(trace: Trace, value: object, names: Sequence[str]) -> str:
    """The state's name under which the function holds a newly computed `value`, if any."""
    if isinstance(value, Value) and value._node.op != "state" and trace.own_frame is not None:
        holders = [name for name in names if trace.own_frame.f_locals.get(name) is value]
        if len(holders) == 1:
            return holders[0]
    return ""


def _node_row(trace: Trace, value: object, what: str) -> Node:
    node = as_node(trace, value)
    if node.type.ragged:
        raise error(f"{what} has a row per child, not per node. Reduce it with sum_children, max_children or child")
    return trace.graph.move(node, STEP)


def _fit_state(trace: Trace, state: StateSpec, value: object) -> Node:
    what = f"the new {state.name!r}"
    given = as_index(trace, value) if state.type.indices else numbers_of(as_node(trace, value))
    if given is None and trace.is_imported:  # the step's own dtype says that it holds integers
        given = as_node(trace, value).map("as_indices")
    if given is None:
        raise error(
            f"{what} must be an index or an integer, as the state is annotated with Index. "
            "To make an index of a plain number, write v.long()"
        )
    if len(given.shape) > len(state.type.shape):
        raise error(
            f"{what} is {shown(given.shape)}, so it has more axes than the state's {shown(state.type.shape)}. "
            "Give the state that shape, as in Annotated[State, (H, H)], or use flatten, squeeze or a reduction"
        )
    node = grown(trace, _node_row(trace, Value(given), what), state.type.shape, f"{what} must be as wide as the old")
    node.name = node.name or state.name
    return node


def _check_keywords(inputs: Sequence[str], constructor_keywords: Sequence[str], lengths: Sequence[str]) -> None:
    of_lengths = {f"{length}_{suffix}": length for length in lengths for suffix in ("lengths", "mask")}
    for name in (*inputs, *constructor_keywords):
        if name in of_lengths:
            raise error(
                f"{name!r} is the call's keyword for the Length {of_lengths[name]!r}, so no input, option or Dim can "
                "have it. The layer leaves out the padding for you: remove it, or rename it"
            )
        if name in RESERVED:
            raise error(f"{name!r} is a keyword of every layer, so no input, option or Dim can have it. Rename it")
        if constructor_keywords.count(name) > 1:
            raise error(f"{name!r} is both an option and a Dim. Rename one")

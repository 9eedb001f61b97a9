"""The torch text of each operation: a pattern of its arguments, or a function of the cell, the node and those."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.cell import TracedCell
from ...ir.graph import Node
from ...ir.pointwise import POINTWISE
from ...ir.types import EDGE, SEQUENCE, STEP, Outer
from ...ir.width import ONE
from ..text import KEYS, literal
from .padding import extents, length_axes

_ROWS = {SEQUENCE: "batch", STEP: "wave.nodes", EDGE: "wave.edges"}
_LIKE = "dtype=dtype, device=device"


def _input(cell: TracedCell, node: Node) -> str:
    if node.attrs["name"] == "@keys":
        return f"keys.get({KEYS[node.type.rows]!r})"
    flat = f"arguments[{[argument.name for argument in cell.arguments].index(node.attrs['name'])}]"
    return flat if len(node.shape) == 1 else f"{flat}.unflatten(1, {literal(node.shape)})"


def _sizes(node: Node, like: str) -> str:
    """The sizes of a node's tensor. The number of rows is read from the tensor named `like`."""
    return ", ".join([*[f"{like}.shape[0]"] * (node.type.rows in _ROWS), *map(literal, node.shape)])


def _lift(_: TracedCell, node: Node, value: str) -> str:
    return f"{value}.expand({_ROWS[node.type.rows]}{', -1' * len(node.shape)})" if node.type.rows in _ROWS else value


def _permute(_: TracedCell, node: Node, value: str) -> str:
    order = [axis - len(node.shape) for axis in node.attrs["order"]]
    return f"{value}.permute({[0] * (node.type.rows in _ROWS) + order})"


def _reduce(_: TracedCell, node: Node, value: str) -> str:
    return f"{value}.{'sum' if node.attrs['how'] == 'sum' else 'amax'}({node.attrs['axis']}, keepdim=True)"


def _noise(_: TracedCell, node: Node, keys: str) -> str:
    rows = [_ROWS[node.type.rows]] if node.type.rows in _ROWS else []
    shape = ", ".join([*rows, *map(literal, node.shape)])
    return f"_runtime.random_like({keys}, {node.attrs['salt']}, [{shape}], device)"


def _matmul(cell: TracedCell, node: Node, value: str, weight: str) -> str:
    if node.outer < Outer.SEQUENCE or not node.type.lengths:
        return _linear(node, value, weight)
    axes = length_axes(cell, node.shape)
    return f"_runtime.at_positions(lambda v: {_linear(node, 'v', weight)}, {value}, {extents(node)}, {axes})"


def _linear(node: Node, value: str, weight: str) -> str:
    if node.attrs["groups"] == ONE:
        return f"F.linear({value}, {weight})"
    return f"_runtime.grouped_linear({value}, {weight}, {literal(node.attrs['groups'])})"


def _dot(_: TracedCell, node: Node, *operands: str) -> str:
    return " @ ".join(text + ".transpose(-2, -1)" * flag for text, flag in zip(operands, node.attrs["transposed"]))


def _slice(_: TracedCell, node: Node, value: str) -> str:
    return f"{value}.narrow({', '.join(literal(node.attrs[name]) for name in ('axis', 'offset', 'extent'))})"


TEXT: dict[str, str | Callable[..., str]] = {
    "const": lambda _, node: f"torch.full((1,), {literal(node.attrs['value'])}, {_LIKE})",
    "training": f"torch.full((1,), float(training), {_LIKE})",
    "eye": lambda _, node: f"torch.eye({literal(node.width)}, {_LIKE})",
    "iota": lambda _, node: f"torch.arange({literal(node.width)}, {_LIKE})",
    "param": lambda cell, node: f"parameters[{[p.name for p in cell.parameters].index(node.attrs['name'])}]",
    "input": _input,
    "length": lambda cell, node: f"extents[{cell.lengths.index(node.attrs['name'])}].counts",
    "state": lambda _, node: f"states[{node.attrs['index']}]",
    "weight": lambda _, node: f"weights[{node.attrs['index']}]",
    "row_input": lambda _, node: f"inputs[{node.attrs['index']}]",
    **{name: row.torch for name, row in POINTWISE.items()},
    "lift": _lift,
    "spread": "wave.from_parent({0})",
    "expand": lambda _, node, a: f"{a}.expand({_sizes(node, a)})",
    "slice": _slice,
    "concat": lambda _, node, *parts: f"torch.cat([{', '.join(parts)}], {node.attrs['axis']})",
    "reshape": lambda _, node, a: f"{a}.reshape({_sizes(node, a)})",
    "permute": _permute,
    "flip": lambda _, node, a: f"{a}.flip({node.attrs['axis']})",
    "shift": lambda _, node, a, source, target: f"_runtime.gather({a}, {source}, {node.attrs['axis']})",
    "gather": lambda _, node, a, index: f"_runtime.gather({a}, {index}, {node.attrs['axis']})",
    "scatter": lambda _, node, *args: (
        f"_runtime.scatter({', '.join(args)}, {node.attrs['axis']}, {node.attrs['adds']})"
    ),
    "embedding": lambda _, node, a, table: f"_runtime.embedding({a}, {table}, {node.outer is Outer.STEP})",
    "stencil": lambda _, node, a, *weights: f"_runtime.stencil({a}, [{', '.join(weights)}], {node.attrs['offsets']})",
    "reduce": _reduce,
    "cumsum": "{0}.cumsum(-1)",
    "dot": _dot,
    "fold": lambda _, node, a: f"wave.{node.attrs['how']}_children({a})",
    "matmul": _matmul,
    "causal_dot": lambda _, node, *args: f"_runtime.causal_dot({bool(node.attrs['solves'])}, {', '.join(args)})",
    "noise": _noise,
    "detach": "{0}.detach()",
    "custom_grad": "_runtime.custom_grad({0}, {1}, {2})",
    "limited_grad": lambda _, node, a: f"_runtime.limited_grad({a}, {node.attrs['limit']!r})",
    "normalized": "{0}",
    "below": "{0}",
}

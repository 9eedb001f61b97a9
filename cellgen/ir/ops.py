"""Every operation of the graph, one row each: its attributes, class, type rule and derivative.

The pointwise operations have their rows in `pointwise.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeVar

from .pointwise import ALL, NONE, POINTWISE, Derivative, Pointwise, Value
from .types import CONST, PARAM, SEQUENCE, STEP, Outer, Ragged, Type, broadcast, size_of
from .width import ONE, ZERO, Width

Need = bool | tuple[Width, Width]  # something that must hold, or two extents that must be equal
_T = TypeVar("_T")


class Kind(Enum):
    LEAF = "has no arguments"
    POINTWISE = "computes each number from those at the same place"
    LAYOUT = "only moves or repeats numbers"
    FOLD = "combines the numbers along an axis"
    PRODUCT = "multiplies by a matrix"
    RANDOM = "draws numbers"
    MARKER = "is its first argument, with another derivative"
    MEMORY = "is loaded, so any of its columns can be had"


class Leaves(IntEnum):
    """What a product does at a tree's leaves. All but the first skip them."""

    COMPUTED = 0
    ZERO = 1  # its operand is zero there
    UNREAD = 2  # its result only goes to edges; as in torch, the operand still enters the weight's gradient
    ABSENT = 3  # the cell wrote it on edges


class Left(Enum):
    """What the first factor of an `outer_product` stands for."""

    NUMBERS = "numbers"
    ONE = "one"  # whatever it holds, so the result is the plain sum of the second
    ONE_HOT = "one_hot"  # it holds an index for each of the second's equal parts, which goes to that row of the result


class Op(NamedTuple):
    """`type` and `needs` take the types of the arguments, and the attributes by keyword."""

    kind: Kind
    attributes: tuple[str, ...]
    type: Callable[..., Type]
    needs: Callable[..., Iterable[Need]]
    derivative: Derivative | str | None = None  # this field and the next two are as in `Pointwise`
    gradient_to: slice = ALL
    keeps_zero: bool = False


def _leaf(*attributes: str, kind: Kind = Kind.LEAF) -> Op:
    return Op(kind, (*attributes, "type"), lambda type, **_: type, lambda **_: (), gradient_to=NONE)


def _same_rows(*types: Type, **_: object) -> Iterator[Need]:
    yield len({one.rows for one in types} - {CONST}) <= 1


def _broadcasts(*types: Type, **_: object) -> Iterator[Need]:
    yield from _same_rows(*types)
    yield len({len(one.shape) for one in types if one.outer > Outer.PARAM}) <= 1  # or rows would meet another axis
    whole = broadcast(types).shape
    for one in types:
        yield from ((extent, full) for extent, full in zip(one.shape[::-1], whole[::-1]) if extent != ONE)


def _pointwise(row: Pointwise, type: Callable[..., Type] = lambda *types: broadcast(types)) -> Op:
    gradient_to = row.gradient_to if row.derivative else NONE
    return Op(Kind.POINTWISE, (), type, _broadcasts, row.derivative, gradient_to, row.keeps_zero)


def _selected(condition: Type, *choices: Type) -> Type:
    indices = any(one.indices for one in choices) and all(one.indices or one == CONST for one in choices)
    return broadcast((condition, *choices))._replace(indices=indices)


def _layout(attributes: str, *rules: Any) -> Op:
    return Op(Kind.LAYOUT, tuple(attributes.split()), *rules)._replace(keeps_zero=True)


def _marker(derivative: Derivative | None, gradient_to: slice) -> Op:
    return Op(Kind.MARKER, (), lambda first, *_: first, _broadcasts, derivative, gradient_to=gradient_to)


def _to_winners(g: Value, a: Value, combine: Callable[[str, Value], Value]) -> tuple[Value]:
    # A recomputed value may differ in its last bit from the saved maximum, so both come from one stored copy.
    fixed = a.graph.stash(a)
    winners = fixed.map("eq", combine("max", fixed))
    return (winners * (g / combine("sum", winners)),)


def _joined(*types: Type, axis: int) -> Type:
    rows = broadcast(one.rows for one in types)._replace(indices=all(one.indices for one in types))
    return rows.shaped(*types[0].shape).resized(sum((one.shape[axis] for one in types), ZERO), axis)


def _joins(*types: Type, axis: int) -> Iterator[Need]:
    yield from _same_rows(*types)
    yield len({len(one.shape) for one in types}) == 1
    for one in types[1:]:
        yield from zip(one.resized(ONE, axis).shape, types[0].resized(ONE, axis).shape)


def _parts_of_gradient(g: Value, y: Value, *parts: Value) -> list[Value]:
    offsets = [sum((part.width for part in parts[:index]), ZERO) for index in range(len(parts))]
    return [g.graph.slice(g, offset, part.width) for offset, part in zip(offsets, parts)]


def _multiplies(value: Type, matrix: Type, *, transposed: bool, groups: Width, width: Width, **_: object) -> list[Need]:
    sides = matrix.width * groups, matrix.shape[0]
    is_matrix = matrix.rows == PARAM and len(matrix.shape) == 2
    return [
        is_matrix,
        value.outer is not Outer.STEP or len(value.shape) == 1,
        (value.width, sides[transposed]),
        (width, sides[not transposed]),
    ]


def oriented(axes: Sequence[_T], transposed: bool) -> tuple[_T, ...]:
    """Something for each axis of an operand of `dot`, in the order in which the product takes them."""
    return (*axes[:-2], axes[-1], axes[-2]) if transposed else tuple(axes)


def _dot_terms(a: Type, b: Type, transposed: tuple[bool, bool]) -> tuple[Type, Type]:
    """The operands as `[..., M, K, 1]` and `[..., 1, K, N]`."""
    left, right = map(oriented, (a.shape, b.shape), transposed)
    return a.shaped(*left, ONE), b.shaped(*right[:-2], ONE, *right[-2:])


def _dotted(a: Type, b: Type, *, transposed: tuple[bool, bool]) -> Type:
    terms = broadcast(_dot_terms(a, b, transposed))
    return terms.shaped(*terms.shape[:-2], terms.width)


def _dots(a: Type, b: Type, *, transposed: tuple[bool, bool]) -> Iterator[Need]:
    left, right = _dot_terms(a, b, transposed)
    yield from _broadcasts(left, right)
    yield left.shape[-2], right.shape[-2]


def _through_dot(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    dot, flipped, (a_transposed, b_transposed) = g.graph.dot, g.graph.transpose, y.attrs["transposed"]
    left, right = flipped(a) if a_transposed else a, flipped(b) if b_transposed else b
    return (
        dot(right, flipped(g)) if a_transposed else dot(g, flipped(right)),
        dot(flipped(g), left) if b_transposed else dot(flipped(left), g),
    )


def _through_causal_dot(g: Value, y: Value, matrix: Value, values: Value, *order: Value) -> tuple[Value, Value]:
    back = g.graph.add("causal_dot", matrix, g, *order, transposed=True, solves=y.attrs["solves"])
    left, right = (back, y) if y.attrs["solves"] else (g, values)
    return g.graph.dot(left, g.graph.transpose(right)), back


def _gathered(a: Type, index: Type, *, axis: int) -> Type:
    return broadcast((a.resized(ONE, axis), index))._replace(indices=a.indices)


def _scatters(a: Type, index: Type, source: Type, *, axis: int, adds: bool) -> Iterator[Need]:
    yield from _broadcasts(index, source)
    yield from _broadcasts(*(one.resized(ONE, axis) for one in (a, index, source)))


def _to_gathered(g: Value, y: Value, a: Value, index: Value) -> tuple[Value, None]:
    axis = y.attrs["axis"]
    return g.graph.scatter(g.graph.full(0, g.type.resized(a.shape[axis], axis)), index, g, axis, adds=True), None


def _to_scattered(g: Value, y: Value, a: Value, index: Value, source: Value) -> tuple[Value, None, Value]:
    """As in torch, a source gets the gradient of its place even if a later one has overwritten it."""
    graph, axis = g.graph, y.attrs["axis"]
    return g if y.attrs["adds"] else graph.scatter(g, index, graph.value(0), axis), None, graph.gather(g, index, axis)


def _through_stencil(g: Value, y: Value, a: Value, *weights: Value) -> list[Value]:
    graph, offsets, reach = g.graph, y.attrs["offsets"], y.attrs["reach"]
    to_weights = (g * graph.stencil(a, [graph.value(1)], [offset], reach) for offset in offsets)
    return [graph.stencil(g, weights, [(-down, -across) for down, across in offsets], reach), *to_weights]


def _without(whole: Type, axis: Ragged) -> Type:
    return whole._replace(axes=tuple(other for other in whole.axes if other is not axis))


OPS: dict[str, Op] = {
    "const": Op(Kind.LEAF, ("value",), lambda value: CONST, lambda value: (), gradient_to=NONE),  # or a width
    "training": _leaf(),  # 1 in training mode, else 0
    "eye": _leaf(),
    "iota": Op(Kind.LEAF, ("width",), lambda width: CONST.shaped(width), lambda width: (), gradient_to=NONE),
    "param": _leaf("name"),
    "input": _leaf("name"),  # one whose name starts with `@` comes from the layer, not from the caller
    # How many positions of that length the sequence has.
    "length": Op(Kind.LEAF, ("name",), lambda name: SEQUENCE, lambda name: (), gradient_to=NONE),
    "state": _leaf("index"),  # before this step. In a tree it has the axis of the children
    **{name: _pointwise(row) for name, row in POINTWISE.items()},
    # These two also decide whether their result holds indices.
    "where": _pointwise(POINTWISE["where"], _selected),
    "as_indices": _pointwise(POINTWISE["as_indices"], lambda a: a._replace(indices=True)),
    # The same value in more rows. It has no derivative here, as its gradient is summed over rows.
    "lift": _layout(
        "rows",
        lambda a, rows: rows.shaped(*a.shape)._replace(indices=a.indices),
        lambda a, rows: [a.outer < rows.outer],
    ),
    "spread": _layout(
        "axis",
        lambda a, axis: a._replace(axes=(axis, *a.axes)),
        lambda a, axis: [a.outer is Outer.STEP and axis not in a.axes],
        lambda g, y, a: (g.graph.fold("sum", g, y.attrs["axis"]),),
    ),
    # An `axis` from here on counts the fixed axes from the end. Autodiff sums a gradient over those of extent 1.
    "expand": _layout(
        "shape",
        lambda a, shape: a.shaped(*shape),
        lambda a, shape: [len(a.shape) == len(shape), *((x, y) for x, y in zip(a.shape, shape) if x != ONE)],
        lambda g, *_: (g,),
    ),
    # Its gradient covers only its own columns of the argument.
    "slice": _layout(
        "offset extent axis",
        lambda a, offset, extent, axis: a.resized(extent, axis),
        lambda a, offset, extent, axis: [-axis <= len(a.shape)],
        lambda g, *_: (g,),
    ),
    "concat": _layout("axis", _joined, _joins, _parts_of_gradient),
    "reshape": _layout(
        "shape",
        lambda a, shape: a.shaped(*shape),
        lambda a, shape: [(a.size, size_of(shape))],
        lambda g, y, a: (g.graph.reshape(g, a.shape),),
    ),
    "permute": _layout(
        "order",  # for each axis of the result, the argument's, counted from 0
        lambda a, order: a.shaped(*(a.shape[axis] for axis in order)),
        lambda a, order: [sorted(order) == list(range(len(a.shape)))],
        lambda g, y, a: (g.graph.permute(g, [y.attrs["order"].index(axis) for axis in range(len(a.shape))]),),
    ),
    "flip": _layout(
        "axis",
        lambda a, axis: a,
        lambda a, axis: [-axis <= len(a.shape)],
        lambda g, y, a: (g.graph.flip(g, y.attrs["axis"]),),
    ),
    # (`a`, `source`, `target`), which broadcast. Along the axis, each place gets what `a` has at `source`, or 0 if that
    # is outside. No number goes to two places, and `target` says where each one does.
    "shift": _layout(
        "axis",
        lambda a, *places, axis: broadcast((a, *places))._replace(indices=a.indices),
        lambda a, source, target, axis: [*_broadcasts(a, source, target), (source.shape[axis], a.shape[axis])],
        lambda g, y, a, source, target: (g.graph.shift(g, target, source, y.attrs["axis"]), None, None),
    )._replace(gradient_to=slice(1)),
    # (`a`, `index`), which broadcast along the other axes. An index that is out of range reads 0.
    "gather": _layout(
        "axis", _gathered, lambda a, index, axis: _broadcasts(a.resized(ONE, axis), index), _to_gathered
    )._replace(gradient_to=slice(1)),
    # (`a`, `index`, `source`), of which the last two broadcast. An index that is out of range writes nothing. Of equal
    # indices the last wins, unless it `adds`.
    "scatter": _layout(
        "axis adds",
        lambda a, index, source, axis, adds: a._replace(indices=a.indices and source.indices and not adds),
        _scatters,
        _to_scattered,
    )._replace(gradient_to=slice(0, 3, 2)),
    # (indices of width 1, a matrix) to its rows, or zeros where it has none. Its gradient is an `outer_product`.
    "embedding": _layout(
        "",
        lambda indices, table: indices.resized(table.width)._replace(indices=False),
        lambda indices, table: [indices.width == ONE, table.rows == PARAM and len(table.shape) == 2],
        lambda *_: (None, None),
    )._replace(gradient_to=slice(1, None)),
    # The axis stays, at extent 1. `how` is "sum" or "max".
    "reduce": Op(
        Kind.FOLD,
        ("how", "axis"),
        lambda a, how, axis: a.resized(ONE, axis),
        lambda a, how, axis: [how in ("sum", "max"), -axis <= len(a.shape)],
        lambda g, y, a: (
            (g.graph.broadcast_to(g, a.shape),)
            if y.attrs["how"] == "sum"
            else _to_winners(g, a, lambda how, value: g.graph.reduce(how, value, y.attrs["axis"]))
        ),
    ),
    # Along the last axis.
    "cumsum": Op(
        Kind.FOLD,
        ("reverse",),
        lambda a, reverse: a,
        lambda a, reverse: (),
        lambda g, y, a: (g.graph.add("cumsum", g, reverse=not y.attrs["reverse"]),),
        keeps_zero=True,
    ),
    # `a @ b` of two values, whose leading axes broadcast. `transposed` says of each whether its last two are swapped.
    "dot": Op(Kind.FOLD, ("transposed",), _dotted, _dots, _through_dot),
    # Over a ragged axis, which goes. An empty maximum is -inf.
    "fold": Op(
        Kind.FOLD,
        ("how", "axis"),
        lambda a, how, axis: _without(a, axis),
        lambda a, how, axis: [how in ("sum", "max"), axis in a.axes],
        lambda g, y, a: (g.graph.move(g, a.type),) if y.attrs["how"] == "sum" else _to_winners(g, a, g.graph.fold),
    ),
    # As `program.Product`. The matrix's gradient is an `outer_product`, summed over rows.
    "matmul": Op(
        Kind.PRODUCT,
        ("transposed", "groups", "leaves", "width"),
        lambda a, matrix, width, **_: a.resized(width)._replace(indices=False),
        _multiplies,
        lambda g, y, a, w: (g.graph.add("matmul", g, w, **y.attrs | {"transposed": True, "width": a.width}), None),
    ),
    # (a matrix, values, last_seen, time, perhaps episode), of which the last three are columns. In `matrix @ values`,
    # row t has only the terms of rows s with `time[s] <= last_seen[t]`, in the same episode. If it `solves`, which is
    # then the number of steps, the matrix is strictly triangular in time, and stands for the inverse of `I - matrix`.
    "causal_dot": Op(
        Kind.PRODUCT,
        ("transposed", "solves"),
        lambda matrix, values, *_, **__: broadcast((matrix.resized(ONE), values)),
        _same_rows,
        _through_causal_dot,
        gradient_to=slice(2),
    ),
    # (`a`, a weight for each offset), which broadcast: the sum of each weight times `a` at that offset along the last
    # two axes, or 0 outside them. Weights do not vary along those. No offset is further than `reach`.
    "stencil": Op(
        Kind.PRODUCT,
        ("offsets", "reach"),
        lambda *types, **_: broadcast(types),
        lambda a, *weights, offsets, reach: [*_broadcasts(a, *weights), len(weights) == len(offsets)],
        _through_stencil,
    ),
    # Uniform numbers from a pair of keys. With `always` they are drawn in eval mode too.
    "noise": Op(
        Kind.RANDOM,
        ("salt", "always", "shape"),
        lambda keys, shape, **_: keys.shaped(*shape),
        lambda keys, **_: [(keys.width, Width.of(2))],
        gradient_to=NONE,
    ),
    "detach": _marker(None, NONE),
    # Indices that must be less than `limit`, which `indices.py` reads.
    "below": Op(Kind.MARKER, ("limit",), lambda a, limit: a, lambda a, limit: (), gradient_to=NONE),
    "custom_grad": _marker(lambda g, y, a, wrt, slope: (None, g * slope), slice(1, 2)),
    # `limit` is the runtime's `GradientLimit`. It shows only in higher derivatives, which torch takes.
    "limited_grad": Op(
        Kind.MARKER, ("limit",), lambda a, limit: a, lambda a, limit: (), lambda g, *_: (g,), keeps_zero=True
    ),
    # (`a` normalised, `a`, its scale). Kernels use this rule, and torch differentiates the first argument.
    "normalized": _marker(lambda g, y, _, a, scale: (None, (g - g.mean() - y * (g * y).mean()) * scale), slice(2)),
    # The passes make the rest: the kernels' operands, the gradient of a new state, and trips through memory.
    "weight": _leaf("index"),
    "row_input": _leaf("index"),
    "arriving": _leaf("index"),
    "outer_product": Op(Kind.PRODUCT, ("left", "groups", "leaves"), lambda g, operand, **_: g, _same_rows),
    # A `dot` from memory to memory. `layouts` has the shape and the strides in which it reads each argument.
    "batched_product": Op(
        Kind.PRODUCT, ("layouts", "shape"), lambda a, b, layouts, shape: STEP.shaped(*shape), _same_rows
    ),
    # A new state that differs from the old one at a few computed indices, and takes its place.
    "in_place": _marker(None, ALL),
    # (`index`, `value`), which broadcast: what is written to such a state, seen as `table`.
    "put": Op(
        Kind.LAYOUT,
        ("axis", "table"),
        lambda index, value, axis, table: value.shaped(*table).resized(index.shape[axis], axis),
        _broadcasts,
    ),
    # (`index`, `value`), which broadcast: a `scatter` into zeros of `shape`.
    "scattered": Op(
        Kind.FOLD,
        ("axis", "adds", "shape"),
        lambda index, value, axis, adds, shape: value.shaped(*shape),
        _broadcasts,
    ),
    "buffer": _leaf("buffer", kind=Kind.MEMORY),
    "stash": Op(
        Kind.MEMORY,
        ("shape",),  # in which it is read back
        lambda a, shape: a.shaped(*shape)._replace(outer=Outer.STEP),
        lambda a, shape: [(a.size, size_of(shape))],
    ),
}

"""Expands a value that is linear in a matrix state into a sum of products of vectors, whatever its spelling.

Axes get labels, as in `einsum`. The delta rule's `S + outer(k, v - k @ S)` has the terms `S[i, j]`, `k[i] v[j]` and
`-k[i] k[n] S[n, j]`, the last summed over `n`. Labels go from the result down to the leaves.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from ...ir.graph import Node, is_sum
from ...ir.types import size_of, without_ones
from ...ir.width import ONE, Width
from .groups import NotChunked

MOST_UNROLLED = 8  # entries of an axis that are taken one by one: writes in a step, or queries of a head
_MOST_TERMS = 512
CASTS = ("to_float32", "to_float16", "to_bfloat16")


class Role(Enum):
    HEAD = "entries along it never meet"
    KEY = "reads sum over it"
    VALUE = "entries along it never meet, and share their decays, keys and queries"
    SUMMED = "the term is summed over it"
    PICKED = "the term has one entry of it"


class Label(NamedTuple):
    number: int
    extent: Width
    role: Role
    place: int = 0  # of the entry that is picked, or of this piece
    whole: Any = None  # the label of which this is a piece, below a reshape that divides its axis

    @property
    def is_inner(self) -> bool:
        return self.role not in (Role.HEAD, Role.PICKED)


Labels = tuple[Label, ...]
Index = tuple[Labels, ...]  # for each axis of a node, the labels that it is made of, the slowest first


class Factor(NamedTuple):
    node: Node
    labels: Labels = ()  # in the order of its numbers

    @property
    def inner(self) -> Labels:
        return tuple(label for label in self.labels if label.is_inner)


class Term(NamedTuple):
    factors: tuple[Factor, ...]  # each is a scalar or a vector for each head
    state: Factor | None = None
    summed: Labels = ()
    may_drop: bool = False  # a `where` may leave out the state, and with it a NaN, which a factor of 0 would keep

    def times(self, other: Term) -> Term:
        state, may_drop = (self.state, self.may_drop) if self.state else (other.state, other.may_drop)
        return Term(self.factors + other.factors, state, self.summed + other.summed, may_drop)

    def along(self, label: Label | None) -> tuple[Factor, ...]:
        """The vectors along `label`; for None, the scalars."""
        found = (factor for factor in self.factors if factor.inner == ((label,) if label else ()))
        return tuple(sorted(found, key=lambda factor: factor.node.number))


def regrouped(labels: Sequence[Label], shape: Sequence[Width]) -> Index | None:
    """`labels` dealt out to axes that hold as many numbers. None if a label would be cut in two."""
    rest, index = [label for label in labels if label.extent != ONE], []
    for axis, extent in enumerate(shape):
        counts = [count for count in range(len(rest) + 1) if size_of([one.extent for one in rest[:count]]) == extent]
        if rest and extent != ONE and not without_ones(shape[axis + 1 :]):  # its width may be spelled otherwise
            size = size_of([one.extent for one in rest])
            counts = [len(rest)] * ({size.quotient(extent), extent.quotient(size)} <= {None, ONE})
            counts *= None in (size.number, extent.number) or size == extent
        if not counts:
            return None
        index.append(tuple(rest[: counts[0]]))
        rest = rest[counts[0] :]
    return None if rest else tuple(index)


class Expansion:
    """`fed` are the nodes that depend on the state. Terms end at `leaves`: the state, and perhaps its new value."""

    def __init__(self, fed: Collection[Node], leaves: Collection[Node], first_number: int) -> None:
        self._fed, self._leaves, self._numbers = fed, leaves, itertools.count(first_number)
        self._visits = 0

    def terms(self, node: Node, index: Index) -> list[Term]:
        self._visits += 1
        if self._visits > 64 * _MOST_TERMS:
            raise NotChunked("this has too many terms", node)
        whole = _whole(node, index)
        if node in self._leaves:
            return [Term((), whole)]
        if node.op == "eye" and len(whole.inner) == len(whole.labels):
            return [Term((whole,))]
        if node in self._fed or len(whole.inner) > 1:
            return self._expanded(node, index)
        if any(label.whole for labels in index for label in labels):
            return [Term((whole,))]
        # A vector is split into its factors too, so that `k` is recognised in `rate * k`.
        is_scaled = node.op == "div" and not node.args[1].args and node.args[1].type.size == ONE
        is_regrouped = node.op == "reshape" and _through_reshape(node, index) is not None
        if is_scaled or is_regrouped or node.op in ("mul", "neg", "lift", "expand", "permute"):
            return self._expanded(node, index)
        return [Term((whole,))]

    def _expanded(self, node: Node, index: Index) -> list[Term]:
        def of(arg: Node) -> list[Term]:
            return self.terms(arg, _of_arg(arg, index))

        def scaled(terms: list[Term], others: list[Term]) -> list[Term]:
            if len(terms) * len(others) > _MOST_TERMS or all(any(t.state for t in side) for side in (terms, others)):
                raise NotChunked("this is no sum of a few outer products", node)
            return [term.times(other) for term in terms for other in others]

        graph, args = node.graph, node.args
        minus = [Term((Factor(graph.value(-1)),))]
        match node.op:
            case "add" | "sub" if self._decays(*args):  # apart, the two would each make a write of every earlier key
                rate = args[1].args[args[1].args[0] is args[0]]
                return scaled(of(args[0]), of(graph.value(1).map(node.op, rate)))
            case "add":
                return of(args[0]) + of(args[1])
            case "sub":
                return of(args[0]) + scaled(of(args[1]), minus)
            case "neg":
                return scaled(of(args[0]), minus)
            case "mul":
                return scaled(of(args[0]), of(args[1]))
            case "div" if args[1] not in self._fed:
                inverse = _whole(graph.value(1) / args[1], _of_arg(args[1], index))
                if len(inverse.inner) <= 1:
                    return scaled(of(args[0]), [Term((inverse,))])
            case "where" if args[0] not in self._fed:
                return self._selected(node, index)
            case op if op in ("lift", "expand", *CASTS):
                return of(args[0])
            case "permute":
                return self.terms(args[0], tuple(index[node.attrs["order"].index(at)] for at in range(len(index))))
            case "reshape" if (inner := _through_reshape(node, index) or _in_pieces(node, index)) is not None:
                return self.terms(args[0], inner)
            case "reduce" if is_sum(node):
                return self._summed(node, index)
        raise NotChunked("this is no sum of a few outer products", node)

    def _decays(self, state: Node, change: Node) -> bool:
        """Whether `change` is `state` times something else, as in `S - rate * S`."""
        return change.op == "mul" and [arg for arg in change.args if arg in self._fed] == [state]

    def _selected(self, node: Node, index: Index) -> list[Term]:
        """A choice for each head, as in a mask or in `lerp`, is a choice of factors. A diagonal matrix is a product."""
        graph, (test, *choices) = node.graph, node.args
        zeros = [one.op == "const" and one.attrs["value"] == 0 for one in choices]
        branches = [[] if is_zero else self.terms(one, _of_arg(one, index)) for one, is_zero in zip(choices, zeros)]
        condition = _whole(test, _of_arg(test, index))
        if condition.inner:
            (diagonal, *others) = self.terms(test, _of_arg(test, index))
            if others or [factor.node.op for factor in diagonal.factors] != ["eye"] or not zeros[1]:
                raise NotChunked("this chooses between the entries of a head", node)
            return [diagonal.times(term) for term in branches[0]]
        shared = set.intersection(*({factor.node for term in terms for factor in term.factors} for terms in branches))
        drops = not all(any(term.state and not (term.summed or term.may_drop) for term in terms) for terms in branches)

        def chosen(factor: Factor, is_second: int) -> Factor:
            if factor.inner and factor.node in shared:  # left as it is, it still makes one write of both branches
                return factor
            labels = {label for label in (*condition.labels, *factor.labels) if label.role is not Role.PICKED}
            order = tuple(sorted(labels, key=lambda label: (label.is_inner, label.number)))
            flag, value = (arranged(one, order) for one in (condition, factor))
            return Factor(flag.select(0, value) if is_second else flag.select(value, 0), order)

        return [
            Term(tuple(chosen(f, at) for f in (Factor(graph.value(1)), *term.factors)), term.state, term.summed, drops)
            for at, terms in enumerate(branches)
            for term in terms
        ]

    def _summed(self, node: Node, index: Index) -> list[Term]:
        (arg,), axis = node.args, node.attrs["axis"]

        def at(label: Label) -> list[Term]:
            own = list(index)
            own[axis] = (label,)
            return self.terms(arg, tuple(own))

        label = Label(next(self._numbers), arg.shape[axis], Role.SUMMED)
        try:
            return [_without_identity(term, label) for term in at(label)]
        except NotChunked:
            if (count := label.extent.number or MOST_UNROLLED + 1) > MOST_UNROLLED:
                raise
        # All such labels have one number, so that a key is recognised however often the sum is expanded.
        return [term for place in range(count) for term in at(Label(-2, label.extent, Role.PICKED, place))]


def _whole(node: Node, index: Index) -> Factor:
    labels = list[Label]()
    for whole, group in itertools.groupby(itertools.chain(*index), key=lambda label: label.whole):
        pieces = list(group)
        if whole and [piece.place for piece in pieces] != [0, 1]:
            raise NotChunked("this takes the keys or the values apart", node)
        labels += [whole] if whole else pieces
    return Factor(node, tuple(labels))


def _of_arg(arg: Node, index: Index) -> Index:
    """For an operand that broadcasts to a value with `index`."""
    own = index[len(index) - len(arg.shape) :]
    return tuple(() if extent == ONE else labels for extent, labels in zip(arg.shape, own))


def _through_reshape(node: Node, index: Index) -> Index | None:
    shape = node.args[0].shape
    if without_ones(shape) != without_ones(node.shape):
        return regrouped(list(itertools.chain(*index)), shape)
    kept = iter(labels for extent, labels in zip(node.shape, index) if extent != ONE)
    return tuple(() if extent == ONE else next(kept) for extent in shape)


def _in_pieces(node: Node, index: Index) -> Index | None:
    """For a reshape whose argument has keys or values on two axes, as where the keys are a flattened matrix."""
    labels, shape = _whole(node, index).labels, node.args[0].shape
    for (at, label), (first, second) in itertools.product(enumerate(labels), itertools.pairwise(without_ones(shape))):
        if label.is_inner and first * second == label.extent:
            pieces = (label._replace(extent=one, place=place, whole=label) for place, one in enumerate((first, second)))
            if found := regrouped([*labels[:at], *pieces, *labels[at + 1 :]], shape):
                return found
    return None


def _without_identity(term: Term, label: Label) -> Term:
    """The term summed over `label`. A product with the identity matrix only renames it."""
    eye = next((factor for factor in term.factors if factor.node.op == "eye" and label in factor.labels), None)
    if eye is None or len(set(eye.labels)) != 2:
        return term._replace(summed=(*term.summed, label))
    names: Mapping[Label, Label] = {label: eye.labels[eye.labels[0] == label]}

    def renamed(factor: Factor) -> Factor:
        return factor._replace(labels=tuple(names.get(one, one) for one in factor.labels))

    factors = tuple(renamed(factor) for factor in term.factors if factor is not eye)
    return term._replace(factors=factors, state=term.state and renamed(term.state))


def arranged(factor: Factor, order: Labels) -> Node:
    """The factor's value with an axis for each of `order`, of size 1 where it does not vary."""
    node, labels, graph = factor.node, factor.labels, factor.node.graph
    if not labels:
        return node if len(node.shape) == 1 else graph.reshape(node, (ONE,))
    if any(label.role is Role.PICKED for label in labels):
        node = graph.reshape(node, [label.extent for label in labels])
        for axis, label in enumerate(labels, -len(labels)):
            if label.role is Role.PICKED:
                node = graph.slice(node, Width.of(label.place), ONE, axis)
        return arranged(Factor(node, tuple(label for label in labels if label.role is not Role.PICKED)), order)
    places = [labels.index(label) for label in order if label in labels]
    if places != sorted(places):
        node = graph.permute(graph.reshape(node, [label.extent for label in labels]), places)
    return graph.reshape(node, [label.extent if label in labels else ONE for label in order])

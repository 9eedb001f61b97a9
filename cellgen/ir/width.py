"""Symbolic widths: polynomials in a cell's dimensions, each of which is a positive integer.

A constructor sets each dimension, except a *length*, which a call reads from its tensors. As the extent of an axis, a
length stands for the positions that the row's sequence has. Anywhere else it is the capacity that all sequences get.

Tracing runs on every first call, to find the cached package, and importing SymPy would take longer than all the rest
of that call. So the arithmetic is here, and SymPy is left to the passes, for inequalities that are not plain to see.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, NamedTuple


class Floor(NamedTuple):
    numerator: Width
    denominator: Width


Factor = str | Floor
Monomial = tuple[Factor, ...]

_LENGTH = "@"  # starts the name of a length, and of no other dimension
_GENERATED = "%"  # starts the name of a dimension that the compiler made, and is followed by its identifier


def length_dim(name: str) -> str:
    """A length's name among the dimensions."""
    return _LENGTH + name


def generated_dim(identifier: str) -> Width:
    return Width.of(_GENERATED + identifier)


def length_identifier(name: str) -> str:
    return dim_identifier(length_dim(name))


def dim_identifier(name: str) -> str:
    """A dimension's name in generated Python and C."""
    if name.startswith(_GENERATED):
        return name[1:]
    short = {"input_size": "D", "hidden_size": "H"}
    prefix, name = ("LENGTH_", name[1:]) if name.startswith(_LENGTH) else ("DIM_", name)
    return (prefix == "DIM_" and short.get(name)) or prefix + re.sub(
        r"[^A-Za-z0-9_]|(?<=_)u(?=[0-9a-f]+(?:[^A-Za-z0-9]|$))", lambda m: f"_u{ord(m[0]):x}_", name
    )


def _shown(name: str) -> str:
    return name.removeprefix(_LENGTH).removeprefix(_GENERATED)


class Width:
    """Immutable, and equal polynomials compare equal. Its value is an integer whenever its conditions hold."""

    def __init__(self, terms: Iterable[tuple[Monomial, Fraction]]) -> None:
        total: dict[Monomial, Fraction] = {}
        for monomial, coefficient in terms:
            key = tuple(sorted(monomial, key=str))
            total[key] = total.get(key, Fraction(0)) + coefficient
        self.terms = tuple(sorted(((m, c) for m, c in total.items() if c), key=lambda t: (-len(t[0]), str(t[0]))))
        self._hash = hash(self.terms)

    @staticmethod
    def of(value: Width | int | Fraction | str) -> Width:
        """A number, or the dimension of that name."""
        if isinstance(value, Width):
            return value
        return _single(value)

    @staticmethod
    def of_length(name: str) -> Width:
        return Width.of(length_dim(name))

    @cached_property
    def lengths(self) -> tuple[str, ...]:
        """The names of the lengths that this width depends on."""
        found: list[str] = []
        for factor in (factor for monomial, _ in self.terms for factor in monomial):
            if isinstance(factor, Floor):
                found += factor.numerator.lengths + factor.denominator.lengths
            elif factor.startswith(_LENGTH):
                found.append(factor[1:])
        return tuple(dict.fromkeys(found))

    @cached_property
    def is_length(self) -> bool:
        return bool(self.lengths) and self == Width.of_length(self.lengths[0])

    def mentions(self, dim: Width) -> bool:
        """Whether a term has this dimension as a factor."""
        (((name,), _),) = dim.terms
        return any(name in monomial for monomial, _ in self.terms)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Width) and self._hash == other._hash and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Width | int) -> Width:
        return _sum(self, Width.of(other))

    def __sub__(self, other: Width | int) -> Width:
        return self + Width.of(other) * -1

    def __mul__(self, other: Width | int | Fraction) -> Width:
        return _product(self, Width.of(other))

    def __floordiv__(self, other: Width | int) -> Width:
        divisor = Width.of(other)
        if self.number is not None and divisor.number is not None:
            return Width.of(self.number // divisor.number)
        return self.quotient(divisor) or Width([((Floor(self, divisor),), Fraction(1))])

    def quotient(self, divisor: Width) -> Width | None:
        """`self / divisor`, if that is an integer for all dimensions."""
        if self == divisor:
            return ONE
        if len(divisor.terms) != 1:
            return None
        ((factors, scale),) = divisor.terms
        terms = []
        for monomial, coefficient in self.terms:
            rest = list(monomial)
            for factor in factors:
                if factor not in rest:
                    return None
                rest.remove(factor)
            if (coefficient / scale).denominator != 1:
                return None
            terms.append((tuple(rest), coefficient / scale))
        return Width(terms)

    @cached_property
    def number(self) -> int | None:
        """The value, if it depends on no dimension."""
        return None if any(monomial for monomial, _ in self.terms) else int(sum(c for _, c in self.terms))

    @property
    def plainly_nonnegative(self) -> bool:
        """Whether the signs of the coefficients prove it; a floor counts as possibly 0."""
        if any(c < 0 for monomial, c in self.terms if monomial):
            return False
        return sum(c for monomial, c in self.terms if all(isinstance(f, str) for f in monomial)) > -1

    def evaluate(self, dims: Mapping[str, int]) -> int:
        def value(factor: Factor) -> int:
            if isinstance(factor, str):
                return dims[factor]
            return factor.numerator.evaluate(dims) // max(factor.denominator.evaluate(dims), 1)

        return math.floor(sum(c * math.prod(map(value, monomial)) for monomial, c in self.terms))

    def python(self) -> str:
        """An integer expression over the dimensions' identifiers; parenthesise it to use it as an operand."""
        return self._text(dim_identifier, "({} // {})", "//")

    def c(self) -> str:
        return self._text(dim_identifier, "FLOOR_DIVIDE({}, {})", "/")

    def __repr__(self) -> str:
        return self._text(_shown, "({} // {})", "//")

    @lru_cache(maxsize=4096)  # noqa: B019
    def _text(self, name: Any, floor: str, divide: str) -> str:
        def operand(width: Width) -> str:
            text = width._text(name, floor, divide)
            return f"({text})" if " " in text else text

        def factor(f: Factor) -> str:
            return str(name(f)) if isinstance(f, str) else floor.format(operand(f.numerator), operand(f.denominator))

        denominator = math.lcm(*(c.denominator for _, c in self.terms))
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            scale = abs(int(coefficient * denominator))
            product = " * ".join(([str(scale)] if scale != 1 or not monomial else []) + [factor(f) for f in monomial])
            sign = "-" if coefficient < 0 else "+"
            text += f" {sign} {product}" if text else sign.strip("+") + product
        if denominator == 1:
            return text or "0"
        return f"({text}) {divide} {denominator}" if " " in text else f"{text} {divide} {denominator}"

    def stored(self) -> list[Any]:
        """As plain lists, strings and numbers."""
        return [
            [[f if isinstance(f, str) else [f[0].stored(), f[1].stored()] for f in m], c.numerator, c.denominator]
            for m, c in self.terms
        ]

    @staticmethod
    def restore(stored: list[Any]) -> Width:
        return Width(
            (tuple(f if isinstance(f, str) else Floor(*map(Width.restore, f)) for f in m), Fraction(top, bottom))
            for m, top, bottom in stored
        )


# A cell has few distinct widths, and the passes would spend a third of their time making them again.
@lru_cache(maxsize=4096)
def _single(value: int | Fraction | str) -> Width:
    return Width([((value,), Fraction(1))] if isinstance(value, str) else [((), Fraction(value))])


@lru_cache(maxsize=4096)
def _sum(one: Width, other: Width) -> Width:
    return Width(one.terms + other.terms)


@lru_cache(maxsize=4096)
def _product(one: Width, other: Width) -> Width:
    return Width((m + n, c * d) for m, c in one.terms for n, d in other.terms)


ZERO, ONE = Width.of(0), Width.of(1)

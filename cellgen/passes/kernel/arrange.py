"""Puts the pieces of a fused phase in order, and in loops, as kernel statements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ir.kernel import (
    Compute,
    Constant,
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
    Statement,
    Store,
    Tiled,
    Variable,
    View,
)
from ...ir.names import Namer
from ...ir.types import Ragged, without_ones
from ...ir.width import Width


@dataclass(eq=False)
class Piece:
    """A segment of a value, or a store of one."""

    op: str
    args: tuple[Piece, ...]
    attrs: tuple[Any, ...]
    shape: Shape
    on_edge: bool
    hint: str
    in_tile: bool = False  # it works on one tile of an extent that involves a length

    @property
    def looped(self) -> bool:
        return self.on_edge or self.in_tile


class Sweep(NamedTuple):
    """What a loop in tiles runs over."""

    extent: Width
    reverse: bool = False


def arrange(pieces: list[Piece]) -> Iterator[Statement]:
    """Each loop comes after the straight-line code that it needs, and recomputes the values along its own axis."""
    name, pieces = Namer(), _using_blocks_early(pieces)
    variables: dict[Piece, Variable] = {}
    done: set[Piece] = set()

    def statement(piece: Piece, tile: Width | None = None) -> Statement:
        args = tuple(variables[arg] for arg in piece.args)
        shape = tuple(tile if tile and extent.lengths else extent for extent in piece.shape)
        if piece.op == "store" and len(args) > 1:
            buffer, offset, strides, step, limit = piece.attrs
            return Scatter(buffer, offset, shape, args[0], strides, index=args[1], step=step, limit=limit)
        if piece.op == "store":
            return Store(piece.attrs[0], piece.attrs[1], shape, args[0], piece.attrs[2])
        target = variables[piece] = Variable(name(piece.hint), shape)
        match piece.op:
            case "const":
                return Constant(target, piece.attrs[0])
            case "load":
                return Load(target, *piece.attrs)
            case "gather":
                buffer, offset, strides, step, limit = piece.attrs
                return Gather(target, buffer, offset, strides, args[0], step, limit)
            case "view":
                return View(target, args[0], piece.attrs[0])
            case "iota":
                return Iota(target, piece.attrs[0])
            case "cumsum":
                return Scan(target, args[0], piece.attrs[0])
            case "scattered":
                return Scattered(target, args[0], args[1], *piece.attrs)
            case "dot":
                return Contract(target, (args[0], args[1]), *piece.attrs)
            case "noise":
                return Noise(target, (args[0], args[1]), *piece.attrs)
            case "reduce":
                return Reduce(target, piece.attrs[0], args[0], piece.attrs[1])
            case "fold":
                return Fold(target, piece.attrs[0], args[0])
        return Compute(target, piece.op, args)

    for number, (axis, ends) in enumerate(_loops(pieces)):
        wanted = set(ends)
        for piece in reversed(pieces):
            if piece in wanted:
                wanted.update(arg for arg in piece.args if arg not in done)
        inside = {piece for piece in wanted if piece.looped or piece.op == "fold"}
        yield from (statement(piece) for piece in pieces if piece in wanted and piece not in inside)
        if isinstance(axis, Ragged):
            yield Loop(axis, tuple(statement(piece) for piece in pieces if piece in inside))
        else:
            tile = Width.of(f"tile#{number}")
            body = tuple(statement(piece, tile) for piece in pieces if piece in inside)
            yield Loop(Tiled(axis.extent, tile, axis.reverse), body)
        done.update(piece for piece in wanted if not piece.looped)
    yield from (statement(piece) for piece in pieces if not piece.looped and piece not in done)


def _loops(pieces: list[Piece]) -> list[tuple[Ragged | Sweep, list[Piece]]]:
    """The loops in running order, each with the folds and stores that it computes."""
    rounds: dict[Piece, int] = {}  # the longest chain of loops that a piece depends on
    loops: dict[tuple[int, Ragged | Sweep], list[Piece]] = defaultdict(list)
    for piece in pieces:
        rounds[piece] = max((rounds[arg] for arg in piece.args), default=0)
        if piece.op == "fold":
            loops[rounds[piece], piece.attrs[1]].append(piece)
            rounds[piece] += 1
        elif piece.op == "store" and piece.looped:
            loops[rounds[piece], Ragged.CHILDREN if piece.on_edge else _sweep_of(piece)].append(piece)
    return [(key[1], loops[key]) for key in sorted(loops, key=lambda key: (key[0], str(key[1])))]


def _sweep_of(store: Piece) -> Sweep:
    (extent,), (value,) = (extent for extent in store.shape if extent.lengths), store.args
    return Sweep(extent, value.op == "cumsum" and value.attrs[0] and value.shape[-1] == extent)


def _using_blocks_early(pieces: list[Piece]) -> list[Piece]:
    """Moves the users of each computed value of several axes right behind it, which frees its registers early."""
    users: dict[Piece, list[Piece]] = defaultdict(list)
    for piece in pieces:
        for arg in piece.args:
            if arg.op not in ("load", "view") and len(without_ones(arg.shape)) > 1:
                users[arg].append(piece)
    order: dict[Piece, None] = {}
    for piece in pieces:
        stack = [piece]
        while stack:
            if (top := stack.pop()) not in order and all(arg in order for arg in top.args):
                order[top] = None
                stack += (user for done in (top, *top.args) for user in reversed(users[done]))
    return list(order)

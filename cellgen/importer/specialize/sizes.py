"""Proves that a cell, which is made at prime sizes, is the step at other sizes too.

No test on numbers could, since a size may matter only in a branch that those numbers do not take.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import CellError
from ..capture.replay import TapeCall, needed
from ..capture.step_trace import StepTrace
from ..capture.tape import Backward, Tape
from ..internals import storage_of
from .probes import Axes, Probe, varying

Term = tuple[int, tuple[int, ...]]  # a size, as a factor times powers of the batch size and of each length

CHANGES = (
    "this depends on the size of the batch, or changes from call to call, and a fused loop treats every row alike. "
    "Use a fixed number, or pass it to the step as a tensor with a row for each sequence"
)
# ATen's names for the arguments that give a tensor its shape, and for those that choose a part along `dim`.
_SHAPES = frozenset("size shape repeats n m N C HxW normalized_shape num_classes output_size input_sizes".split())  # noqa: SIM905
_PARTS = frozenset(("start", "end", "length", "index", "split_size", "split_sizes"))
_COUNTING = frozenset(("arange", "cumsum", "cumprod", "logcumsumexp", "sort", "topk"))  # along the batch, of constants
# What these make of the rows' numbers is the same in all rows of any batch, if it is in those of a small one.
_LINEAR = frozenset(("add", "sub", "rsub", "mul", "neg", "_to_copy", "clone", "repeat", "_unsafe_view", "cat", "stack"))
_INDEXING = frozenset(("index", "index_put", "index_select", "index_add", "index_copy", "gather", "scatter", "take"))


def terms_of(first: Probe, second: Probe) -> tuple[Term, ...] | None:
    """What `Tape.all_sizes` is at any sizes. None if one of them is no such product."""
    pairs = zip(first.traced.tape.all_sizes(), second.traced.tape.all_sizes())
    terms = [_term(size, other, first.primes, second.primes) for size, other in pairs]
    return None if None in terms else tuple(terms)  # type: ignore[arg-type]


def fits(sizes: Sequence[Term] | None, traced: StepTrace, lengths: Sequence[Axes]) -> bool:
    """Whether the sizes on this tape are those that `sizes` predict for its batch size and lengths."""
    given = varying(traced.shapes, lengths)
    if sizes is None or 1 in given:  # which `squeeze` and broadcasting treat unlike any other
        return False
    return traced.tape.all_sizes() == [
        factor if not powers else _value((factor, powers), given) for factor, powers in sizes
    ]


def is_same_step(first: Probe, second: Probe, traced: StepTrace, lengths: Sequence[Axes]) -> bool:
    """For a detailed trace that `fits` cannot vouch for, as when torch has taken another path within a function."""
    given, tapes = varying(traced.shapes, lengths), [one.tape for one in (first.traced, second.traced, traced)]

    def is_predicted(size: int, other: int, found: int) -> bool:
        if (term := _term(size, other, first.primes, second.primes)) is not None:
            return _value(term, given) == found
        lines = zip(first.primes, second.primes, given)  # as for the last place along a length
        return any((found - size) * (b - a) == (other - size) * (at - a) for a, b, at in lines)

    if 1 not in given and tapes[2].key() == tapes[0].key():
        return all(map(is_predicted, *[tape.all_sizes() for tape in tapes]))
    sizes = [outlined_sizes(tape, tapes[0]) for tape in tapes]
    return None not in sizes and all(map(is_predicted, *sizes))  # type: ignore[arg-type]


def outlined_sizes(tape: Tape, usual: Tape) -> list[int] | None:
    """See `Outline.sizes_like`. Both tapes are detailed."""
    assert tape.outline is not None and usual.outline is not None
    return tape.outline.sizes_like(usual.outline)


def check_uses(first: Tape, second: Tape, batch: int) -> None:
    """For a step's detailed tapes at two sets of primes, which may happen to have the same effect.

    Refuses a size that serves as a shift, a stride or the like, or as the number of constants that a result comes from,
    and a row's number that is used for more than to index that row. `batch` is the first tape's.
    """
    backwards = [event for event in first.events if type(event) is Backward]
    given = [*range(first.inputs), *(slot for one in backwards for slot in one.gradients if slot is not None)]
    with_rows = first.depending_on([first.tensors[at] for at in given], [e for one in backwards for e in one.events])
    counting: set[int] = set()  # the storages of constants that differ between rows, or might in a larger batch

    def differ(slots: Iterable[int | None], axes: Any = slice(None)) -> bool:
        return any(first.tensors[at].shape[axes] != second.tensors[at].shape[axes] for at in slots if at is not None)

    for call, other in zip(_calls(first), _calls(second)):
        ours, theirs, reads = _sizes_by_name(call), _sizes_by_name(other), call.reads()
        name, varied = call.operator.name.removesuffix("_"), {key for key in ours if ours[key] != theirs[key]}
        # Only an axis that changes may be cut at a place that changes.
        may_cut = not (varied & _PARTS and reads) or differ(reads[:1], ours.get("dim", 0))
        is_shape = varied <= _SHAPES | (_PARTS if may_cut else set()) or "strided" in name
        sources = set() if call.operator.takes_shape_only else {storage_of(first.tensors[slot]) for slot in reads}
        is_constant, counts = with_rows.isdisjoint(sources), not counting.isdisjoint(sources)
        is_folded = is_constant and not call.operator.takes_shape_only and not differ(call.results)
        is_linear = call.operator.overload.is_view or name in _LINEAR or (name in _INDEXING and differ(reads[:1]))
        if not is_shape or (is_folded and (varied or differ(reads))) or (counts and not is_linear):
            raise CellError(CHANGES, *(call.where or ()))
        if name in ("tril", "triu") and differ(reads, slice(-2, None)):
            raise CellError(CHANGES, *(call.where or ()))
        may_count = is_constant and name in _COUNTING
        for made in [first.tensors[slot] for slot in call.results if slot is not None]:
            if (counts and is_constant) or (may_count and made.dim() and made.shape[ours.get("dim", -1)] % batch == 0):
                counting.add(storage_of(made))


def _sizes_by_name(call: TapeCall) -> dict[str, Any]:
    given = dict(zip([argument.name for argument in call.operator.arguments], call.args)) | call.kwargs
    return {name: value for name, value in given.items() if name in call.operator.sizes_by_name}


def _calls(tape: Tape) -> list[TapeCall]:
    return [call for step in needed(tape) for call in ([step] if isinstance(step, TapeCall) else step.backward)]


def _term(size: int, other: int, first: Sequence[int], second: Sequence[int]) -> Term | None:
    """From its values at two sets of primes."""
    if size == other or not size:
        return (size, ()) if size == other else None
    powers = tuple(next(n for n in range(64) if size % prime ** (n + 1)) for prime in first)
    term = size // _value((1, powers), first), powers
    return term if _value(term, second) == other else None


def _value(term: Term, sizes: Sequence[int]) -> int:
    return term[0] * math.prod([size**power for size, power in zip(sizes, term[1])])

"""The arguments of `scan`, checked, and the plain loop that says what it means."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments import checks
from ...runtime.internals import is_compiling
from ...runtime.uploads import to_device
from ..capture import structures
from ..capture.snapshots import Change
from ..capture.structures import LEAF, arranged, flatten, parts_of, shown, unflatten
from ..loops.lists import Block, joined
from .repeats import Repeats


class ScanLoop:
    """A scan that may have run its first steps already. `dim` is 0 or 1, and a leaf of `xs` with one axis is shared."""

    def __init__(
        self,
        step: Callable[..., Any],
        init: Any,
        xs: Any,
        static: Mapping[str, Any] | None,
        dim: int,
        length: int | None,
        reverse: bool,
        batch: int | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function (state, x, **static), not {type(step).__name__}")
        if static is not None and not (isinstance(static, Mapping) and all(isinstance(key, str) for key in static)):
            raise TypeError(f"static must be a dict of tensors by name, not {type(static).__name__}")
        self.step, self.init, self.state, self.dim, self.reverse = step, init, init, dim, bool(reverse)
        self.static = dict(static or {})
        self.xs, self.x_structure = _leaves("xs", xs, (Tensor, range), "a tensor or a range")
        self.statics, self.static_structure = _leaves("static", self.static, (Tensor,), "a tensor")
        states = _leaves("init", init, (Tensor, numbers.Real), "a tensor, a number or None")[0]
        self.steps = self._read_length(length)
        tensors = [leaf for leaf in (*self.xs, *states, *self.statics) if isinstance(leaf, Tensor)]
        self.device = tensors[0].device if tensors else torch.get_default_device()
        # The first axis, within a step, of each leaf that has one.
        self._sizes = [x.shape[1 - dim] if isinstance(x, Tensor) and x.dim() > 1 else None for x in self.xs]
        self._sizes += [v.shape[0] if isinstance(v, Tensor) and v.dim() else None for v in (*states, *self.statics)]
        self.batch: int = next((size for size in (batch, *self._sizes) if size is not None), 1)
        self.lengths: Tensor | None = None
        self.mask: Tensor | None = None
        self.reset: Tensor | None = None
        self.done = 0  # how many steps have run
        self.ys: list[Any] = []  # of those steps. The ys of many may be one nest of `Block`s
        self.result: Any = None  # of the step that `calls` last gave the arguments for
        self.given: Any = None  # for each row, the state before its last real step
        # The shapes of the leaves that only seem to have rows, by their place among those of x, static and the state.
        self.shared: dict[int, torch.Size] = {}
        self.attributes: list[Change] = []  # those with rows that the step writes, which a skipped step must keep
        self.find_shared: Callable[[ScanLoop], None] | None = None
        self._searched: list[int] | None = None  # which leaves of the state seemed to have rows then

    @property
    def is_batch_first(self) -> bool:
        """Whether all that a step is given are tensors with one batch as their first axis."""
        return bool(self._sizes) and all(size is not None and size == self.batch for size in self._sizes)

    def read_flags(self, lengths: Any, mask: Any, reset: Any) -> None:
        if reset is not None and self.reverse:
            raise ValueError("reset follows time forward, so it cannot be used with reverse")
        if not self.is_batch_first:
            said = [flags.shape[1 - self.dim] for flags in (mask, reset) if getattr(flags, "ndim", 0) == 2]
            said += [len(lengths)] if isinstance(lengths, Sequence) or getattr(lengths, "ndim", 0) > 0 else []
            self.batch = next((size for size in said if size in self._sizes or not any(self._sizes)), self.batch)
        shape, axes = ((self.batch, self.steps), "[B, T]") if self.dim else ((self.steps, self.batch), "[T, B]")
        if lengths is not None:
            hint = ". Is dim right?"
            self.lengths = checks.counts("lengths", lengths, self.steps, (self.batch,), "there are T={} steps", hint)
        self.mask = None if mask is None else checks.flags("mask", mask, shape, axes, self.device)
        self.reset = None if reset is None else checks.flags("reset", reset, shape, axes, self.device)
        if self.lengths is not None and self.lengths.is_cuda:  # a layer would wait to check them again
            self.mask, self.lengths = self.running(), None

    def columns(self) -> list[Any]:
        """The leaves of `xs`, with time first."""
        return [x.movedim(1, 0) if self.dim and isinstance(x, Tensor) and x.dim() > 1 else x for x in self.xs]

    @property
    def remaining(self) -> int:
        return self.steps - self.done

    @property
    def skips(self) -> bool:
        return self.lengths is not None or self.mask is not None

    @property
    def has_flags(self) -> bool:
        return self.skips or self.reset is not None

    def running(self) -> Tensor | None:
        """Which rows run at each step, laid out as `xs` is."""
        if self.lengths is None:
            return self.mask
        within = torch.arange(self.steps, device=self.device)[:, None] < to_device(self.lengths, self.device)
        within = within.movedim(0, self.dim)
        return within if self.mask is None else within & self.mask

    def time(self) -> int:
        """The index in time of the next step."""
        return self.steps - 1 - self.done if self.reverse else self.done

    def rest(self, tensor: Tensor) -> Tensor:
        """The part of a tensor with a time axis that is for the remaining steps."""
        done = self.done
        return tensor.narrow(self.dim, 0 if self.reverse else done, self.steps - done) if done else tensor

    def at(self, done: int, state: Any) -> ScanLoop:
        """The same loop as it was after so many steps."""
        loop = object.__new__(ScanLoop)
        vars(loop).update(vars(self), done=done, ys=self.ys[:done], state=state)
        return loop

    def run(self, count: int) -> None:
        """Runs `count` more steps in plain torch."""
        end = self.done + count
        while (start := self.done) < end:
            last = start + 1 if self.update_shared(end - start) else end  # one step may give the state other shapes
            for state, x, static in self.calls(last - self.done):
                self.result = self.step(state, x, **static)

    def treats_rows_apart(self, count: int) -> bool:
        """Whether the next so many steps may, or the one after. A search is best done while all rows still run."""
        if self.batch < 2 or self.lengths is None or self.mask is not None or self.reset is not None or is_compiling():
            return self.batch > 1 and self.has_flags
        return int(self.lengths.min()) < (self.steps if self.reverse else min(self.done + count + 1, self.steps))

    def update_shared(self, count: int) -> bool:
        """Searches for shared leaves if these steps need that, and says whether it did. A search may run a step."""
        if self.find_shared is None or not self.treats_rows_apart(count):
            return False
        ranks = [leaf.dim() if _has_rows(leaf, self.batch) else 0 for leaf in flatten(self.state)[0]]
        is_new, self._searched = ranks != self._searched, ranks
        if is_new:
            self.find_shared(self)
        return is_new

    def calls(self, count: int) -> Iterator[tuple[Any, Any, Any]]:
        """Yields the arguments of `count` more steps. The caller runs each, and stores what it returns in `result`."""
        if not count:
            return
        first, direction, structure = self.time(), -1 if self.reverse else 1, self.x_structure
        times = slice(first, first + 1) if count == 1 else slice(None)
        columns, static = self.columns(), self.static
        running = self.running() if self.batch else None
        first_state = len(self.xs) + len(self.statics)
        if running is None:
            flags = None
        else:
            repeats = Repeats(running := running.movedim(self.dim, 0), self.reverse)
            columns = [
                repeats.inputs(x, times) if _has_rows(x, self.batch, 1) and at not in self.shared else x[times]
                for at, x in enumerate(columns)
            ]
            static = self._but_shared(self._each_by_row(repeats.static, static), static, len(self.xs))
            flags = running[times]
        rows = [column.unbind(0) if count > 1 and isinstance(column, Tensor) else column for column in columns]
        runs_by_step: list[list[bool]] = []
        for t in range(first, first + direction * count, direction):
            row = 0 if count == 1 and flags is not None else t
            x = rows[0][row] if structure is LEAF else unflatten([steps[row] for steps in rows], structure)
            state = before = self.state
            if self.reset is not None:
                state = self._but_shared(chosen(~self.reset.select(self.dim, t), state, self.init), state, first_state)
            if flags is not None:
                self.given = chosen(flags[row], state, self.given) if self.done else state
                state = self._but_shared(self._each_by_row(repeats.state, self.given), state, first_state)
            held = [(change, change.present()) for change in self.attributes]
            yield state, x, static
            (state, y), self.result = pair_of(self.result), None
            if flags is not None:
                runs_by_step = runs_by_step or flags.tolist()  # only now, as this waits for a GPU
                is_busy = any(runs_by_step[row])
                runs, (leaves, own) = flags[row], flatten(y)
                check_outputs(leaves)
                y = unflatten([_where(runs, v, 0) if is_busy else torch.zeros_like(v) for v in leaves], own)
                state = self._but_shared(chosen(runs, state, before, is_busy), state, first_state)
                for change, old in held:
                    if _has_rows(new := change.present(), self.batch):
                        change.put(_where(runs, new, old if getattr(old, "shape", None) == new.shape else 0))
            self.ys.append(y)
            self.state, self.done = state, self.done + 1

    def stacked(self) -> Any:
        """The outputs of the steps that have run."""
        ys = self.ys[::-1] if self.reverse else self.ys
        leaves, structure = flatten(ys[0])
        check_outputs([leaf for leaf in leaves if type(leaf) is not Block])
        rows = [[y] for y in ys] if structure is LEAF else [arranged(y, structure) for y in ys]
        for y, row in zip(ys, rows):
            if row is None:
                raise ValueError(f"step returns {shown(ys[0])} as y at one step, and {shown(y)} at another")

        def stacked(column: Sequence[Any]) -> Any:
            rank = column[0].values.dim() - 1 if type(column[0]) is Block else column[0].dim()
            column = [Block(y.values.flip(0)) if self.reverse and type(y) is Block else y for y in column]
            return joined(torch.stack, column, min(self.dim, rank))

        return unflatten(list(map(stacked, zip(*rows))), structure)

    def _but_shared(self, by_row: Any, whole: Any, first: int) -> Any:
        """`by_row`, with the leaves of `whole` that are shared. The first of them is at that place in `shared`."""
        if not self.shared:
            return by_row
        leaves, structure = flatten(by_row)
        for at, leaf in enumerate(flatten(whole)[0]):
            if getattr(leaf, "shape", ()) == self.shared.get(first + at):
                leaves[at] = leaf.clone()
        return unflatten(leaves, structure)

    def _each_by_row(self, change: Callable[[Tensor], Tensor], nest: Any) -> Any:
        leaves, structure = flatten(nest)
        return unflatten([change(leaf) if _has_rows(leaf, self.batch) else leaf for leaf in leaves], structure)

    def _read_length(self, length: Any) -> int:
        if length is not None and not isinstance(length, torch.SymInt):
            if isinstance(length, bool) or not hasattr(length, "__index__"):
                raise TypeError(f"length must be an integer, not {type(length).__name__}. For one per row, use lengths")
            length = operator.index(length)
        if length is None and not self.xs:
            raise ValueError("xs holds no tensor, so length must give the number of steps")
        counts = []
        for place, x in enumerate(self.xs):
            if isinstance(x, Tensor) and not x.dim():
                raise ValueError(f"{structures.labels('xs', self.x_structure)[place]} must have a time axis, but is []")
            counts.append(x.shape[min(self.dim, x.dim() - 1)] if isinstance(x, Tensor) else len(x))
        steps: int = counts[0] if length is None else length
        for place, count in enumerate(counts):
            if count != steps:
                source = f"length is {length}" if length is not None else f"the first of xs has {steps}"
                label = structures.labels("xs", self.x_structure)[place]
                raise ValueError(f"{label} has {count} steps along dim, but {source}")
        if steps < 0:
            raise ValueError(f"length must not be negative, but is {steps}")
        return steps


def pair_of(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step must return (state, y), not {shown(result)}. y may be None")
    return result[0], result[1]


def check_outputs(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"the y of step must hold tensors or be None, but it holds a {type(leaf).__name__}")


def chosen(flags: Tensor, new: Any, other: Any, is_any: bool = True) -> Any:
    """The state `new` in the flagged rows, and `other` in the rest. What has no rows is taken from `new`.

    A number in `other` stands for a tensor full of it, and None for zeros.
    """
    parts, others = parts_of(new), parts_of(other)
    if parts is not None and (other is None or (others is not None and parts.keys() == others.keys())):
        items = [chosen(flags, part, others and others[key], is_any) for key, part in parts.items()]
        return unflatten(items, flatten(new)[1]._replace(children=(LEAF,) * len(items)))  # type: ignore[union-attr]
    leaves, structure = flatten(new)
    if structure is not LEAF and new is not None and parts is None and flatten(other)[1] == structure:
        return unflatten([chosen(flags, *pair, is_any) for pair in zip(leaves, flatten(other)[0])], structure)
    if parts is not None or others is not None or (new is None and other is not None):
        raise ValueError(
            "with lengths, mask or reset, step must return a state like init, "
            f"but {shown(new)} is unlike {shown(other)}"
        )
    if not _has_rows(new, len(flags)) and not _has_rows(other, len(flags)):
        return new
    return _where(flags, new, 0 if other is None else other) if is_any or not _has_rows(other, len(flags)) else other


def _leaves(name: str, value: Any, kinds: tuple[type, ...], wanted: str) -> tuple[list[Any], structures.Structure]:
    leaves, structure = flatten(value)
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, kinds):
            remedy = ". Let step close over it" * (name == "static")
            remedy = ". A dataclass must hold its fields and nothing else" if dataclasses.is_dataclass(leaf) else remedy
            label = structures.labels(name, structure)[place]
            raise TypeError(f"{label} must be {wanted}, not {type(leaf).__name__}{remedy}")
    return leaves, structure


def _has_rows(value: Any, batch: int, axis: int = 0) -> bool:
    return isinstance(value, Tensor) and value.dim() > axis and value.shape[axis] == batch


def _where(flags: Tensor, new: Any, other: Any) -> Tensor:
    """`torch.where` with a flag for each row."""
    if not _has_rows(new, len(flags)):
        raise ValueError(f"with lengths, mask or reset, step must return the batch first, not {shown(new)}")
    other = other if isinstance(other, Tensor) else new.new_full((), other)
    return torch.where(flags.view(-1, *[1] * (new.dim() - 1)), new, other)

"""Finds for which values of an export's free sizes a step stays the same step, and holds the export to those.

A cell is recorded at a few sizes and used at all. So the step also runs on fake tensors whose sizes are symbols, where
each branch on a size, and each slice that may cut, leaves a guard. The symbols are our own: the exporter's would give
other guards for each of its settings, and would keep those that we only want to read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CellError
from ...runtime.export.mode import is_for_onnx
from .. import internals
from ..capture.effects import Stopped, Watch
from ..capture.isolation import hint, is_fake, real_like
from ..capture.reachable import Replace
from ..capture.snapshots import undo
from ..capture.step_trace import Convention, StepTrace, rehearse
from ..internals import LocalDispatchMode, hidden_from_dynamo, tree_leaves, tree_map_only
from .probes import Axes
from .sizes import outlined_sizes

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPUTES = (
    "the step computes with a size that the export leaves free, and the program would keep the example's. "
    "Pass it in static= as a tensor, such as x.new_full((B,), T), or use mean"
)


class Conditions(NamedTuple):
    """The conditions on the sizes under which a step does what it does at the example's."""

    guards: list[Any]
    special_at_one: list[tuple[Any, ...]]  # symbols that must not all be 1, a size for which torch keeps no guards
    shapes: list[Any]  # of the arguments, in which sizes that must be equal are one expression


class FreeSizes:
    """A step whose arguments have these shapes, and the dtypes and devices of `likes`. Its user must be `isolated`."""

    def __init__(self, convention: Convention, likes: Sequence[Tensor], shapes: Sequence[Sequence[Any]]) -> None:
        self.convention, self.likes, self.shapes = convention, likes, shapes
        examples = list(map(real_like, likes, shapes))
        # Variables that hold a symbolic size, such as a T in the step's closure.
        self._held = rehearse(
            convention, examples, replace=Replace(lambda _, __, value: _as_example(value))
        ).watch.replaced
        sizes = tree_leaves([list(one) if isinstance(one, tuple) else one for one in self._values()])
        free = [size.node for size in sizes if isinstance(size, torch.SymInt)]
        self._exporter = free[0].shape_env if free else None
        self.example = {symbol: _hints(self._exporter)[symbol] for node in free for symbol in node.expr.free_symbols}

    @contextlib.contextmanager
    def at(self, values: Mapping[Any, Any]) -> Iterator[list[Tensor]]:
        """Arguments with data, while the symbols have these values or else the example's."""
        with self._replaced(lambda size: int(size.node.expr.xreplace({**self.example, **values}))) as shapes:
            yield [real_like(like, shape) for like, shape in zip(self.likes, shapes)]

    def guard(self) -> list[Axes]:
        """Gives the exporter the step's guards. Returns the free axes but the batch, grouped if they must be equal."""
        if not self.example:
            return []
        found, exporter = self.conditions(), Exporter(self._exporter, self.convention)
        for guard in found.guards:
            exporter.require(guard, is_for_onnx() and self._fails_without(guard))
        for group in found.special_at_one:
            exporter.require_above_one(group)
        lengths: dict[Any, list[tuple[int, int]]] = {}
        for place, shape in enumerate(found.shapes):
            for axis, size in enumerate(shape):
                if axis and isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    lengths.setdefault(size.node.expr, []).append((place, axis))
        return [tuple(axes) for axes in lengths.values()]

    def conditions(self) -> Conditions:
        """Raises a CellError if the step computes with a size, and does not only shape tensors by it."""
        guards, shapes, is_polynomial = self._trace()
        start = {symbol: max(value, 2) for symbol, value in self.example.items()}
        if not is_polynomial or (usual := self._trace_at(start)) is None:
            raise CellError(_COMPUTES, *self.convention.definition())
        # Each symbol alone, and with those that equal it in the example, since the step may need them to.
        equals = [[one for one, own in self.example.items() if own == value] for value in self.example.values()]
        special = []
        for group in dict.fromkeys(map(tuple, [*equals, *[[symbol] for symbol in self.example]])):
            doubled = self._trace_at(start | {symbol: 2 * start[symbol] for symbol in group})
            if doubled and repr(doubled.tape.numbers) != repr(usual.tape.numbers):
                raise CellError(_COMPUTES, *self.convention.definition())
            one = self._trace_at(start | dict.fromkeys(group, 1))
            if one and not _is_alike_at_one(one, usual, doubled):
                special.append(group)
        return Conditions(guards, special, shapes)

    def _values(self) -> list[Any]:
        return [*map(tuple, self.shapes), *[change.old for change in self._held]]

    @contextlib.contextmanager
    def _replaced(self, replace: Callable[[torch.SymInt], Any]) -> Iterator[list[Any]]:
        """The shapes of the arguments, while the step's variables hold sizes that are replaced likewise."""

        def replaced(value: Any) -> Any:
            if isinstance(value, tuple):
                return type(value)([replaced(size) for size in value])
            return replace(value) if isinstance(value, torch.SymInt) else value

        values = list(map(replaced, self._values()))
        try:
            for change, value in zip(self._held, values[len(self.shapes) :]):
                change.put(value)
            yield values[: len(self.shapes)]
        finally:
            undo(self._held)

    def _trace_at(self, values: Mapping[Any, Any]) -> StepTrace | None:
        """A rehearsal with these values for the symbols, or None if the step fails at them."""
        with self.at(values) as examples, contextlib.suppress(CellError):
            return rehearse(self.convention, examples, detailed=True)
        return None

    def _trace(self) -> tuple[list[Any], list[Any], bool]:
        """The guards in the exporter's symbols, the shapes in ours, and whether all sizes were polynomials."""
        with internals.patch_shape_settings(backed_size_oblivious=False):
            free = dict(zip(self.example, own_sizes(list(map(int, self.example.values())))))
            own, hints = next(iter(free.values())).node.shape_env, {old: hint(new) for old, new in free.items()}
            ours = {old: new.node.expr for old, new in free.items()}

            def translated(size: torch.SymInt) -> Any:
                return own.create_symintnode(size.node.expr.xreplace(ours), hint=int(size.node.expr.xreplace(hints)))

            fake = internals.fake_tensor_mode(shape_env=own, allow_non_fake_inputs=True)
            with self._replaced(translated) as shapes:
                watch = Watch(*self.convention.roots)
                watch.is_in_torch = True  # nothing that works out symbolic sizes is the step's own code
                try:
                    with fake, internals.python_dispatcher(), _Sizes(fake) as sizes, watch:
                        self.convention.run(list(map(_empty, self.likes, shapes)))
                except (Exception, Stopped) as cause:
                    message = f"the step cannot run with sizes that are free: it raised {type(cause).__name__}: {cause}"
                    raise CellError(message, *self.convention.definition()) from cause
                finally:
                    undo(watch.changes())
        theirs = {new: old for old, new in ours.items()}
        is_polynomial = all(_is_polynomial(size.node.expr) for size in sizes.found)
        return [guard.expr.xreplace(theirs) for guard in own.guards], shapes, is_polynomial

    def _fails_without(self, guard: Any) -> bool:
        """Whether the guard only equates two sizes, and the step's own operations fail where they differ."""
        if not guard.is_Equality or not all(side.free_symbols for side in guard.args):
            return False
        return all(self._trace_at({symbol: 2 * self.example[symbol] + 1}) is None for symbol in guard.free_symbols)


class Exporter:
    """Hands a step's conditions to an exporter, whose sizes are those of `shape_env`."""

    def __init__(self, shape_env: Any, convention: Convention) -> None:
        self._env, self._convention = shape_env, convention

    def require(self, guard: Any, checks_itself: bool = False) -> None:
        """Adds a guard to the export. With `checks_itself`, the step's own operations fail where it does not hold."""
        if bool(self._env.bound_sympy(guard).lower):  # the range that the user gave implies it
            return
        if is_for_onnx() and not checks_itself:
            raise self._refusal(self._shown(guard), "an ONNX file cannot check that", "min= and max=")
        self._env.evaluate_expr(guard)

    def require_above_one(self, sizes: Sequence[Any]) -> None:
        """Requires that not all of these sizes are 1. An exported program checks no lower bound of 2 or less."""
        if all(size.free_symbols and self._env.bound_sympy(size).lower <= 2 for size in sizes):
            raise self._refusal(f"{self._shown(sizes[0])} > 1", "torch.export does not check that", "min=3")

    def _shown(self, expression: Any) -> str:
        """The expression as text, with each symbol named after the size of the model's input that it stands for."""
        text = str(expression)
        for symbol in sorted(expression.free_symbols, key=lambda symbol: -len(str(symbol))):
            for source in self._env.var_to_sources.get(symbol, [])[:1]:
                text = text.replace(str(symbol), source.name() if callable(source.name) else source.name)
        return text

    def _refusal(self, condition: str, reason: str, bounds: str) -> ValueError:
        where = self._convention.definition()
        return ValueError(
            f"the step at {where.file}:{where.line} slices by a free size or branches on one, so the export would be "
            f"right only while {condition}, and {reason}. Fix that size, bound its Dim with {bounds}, or move the "
            "slice or the branch out of the step"
        )


def own_sizes(values: Sequence[int]) -> list[Any]:
    """Symbolic sizes in a new ShapeEnv, with these example values. They are at least 2, since torch would fix a 1."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    env, hints = ShapeEnv(), [max(value, 2) for value in values]
    symbols = [
        env.create_symbol(n, internals.constant_source(f"size{at}"), DimDynamic.DYNAMIC) for at, n in enumerate(hints)
    ]
    return [env.create_symintnode(symbol, hint=value) for symbol, value in zip(symbols, hints)]


class _Sizes(LocalDispatchMode):
    """Collects the symbolic sizes that operations take and give."""

    def __init__(self, fake: Any) -> None:
        self._fake, self.found = fake, list[Any]()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tree_leaves((args, kwargs))
        is_known = not any(is_fake(value) or isinstance(value, _SYMBOLIC) for value in given)
        if is_known and torch.Tag.nondeterministic_seeded not in func.tags and not internals.schema_of(func).is_mutable:
            with internals.dispatch_modes_popped():  # the step may turn a constant into a Python value
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, self._ours, (args, kwargs or {}))
        result = func(*args, **kwargs)
        shapes = [size for value in tree_leaves(result) if isinstance(value, Tensor) for size in value.shape]
        self.found += [size for size in (*given, *shapes) if isinstance(size, _SYMBOLIC)]
        return result

    def _ours(self, tensor: Any) -> Any:
        """A weight is one of the exporter's fake tensors, which cannot meet ours."""
        if not is_fake(tensor) or tensor.fake_mode is self._fake:
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _as_example(value: Any) -> Any:
    if type(value) in (tuple, torch.Size) and any(isinstance(size, torch.SymInt) for size in value):
        return type(value)(list(map(_as_example, value)))
    return hint(value) if isinstance(value, torch.SymInt) else value


def _empty(like: Tensor, shape: Sequence[Any]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def _is_polynomial(expression: Any) -> bool:
    """`min(S, 32)` and `S // 32` are not: they leave no guard, and are constant over many sizes."""
    return bool(expression.is_Atom or (not expression.is_Relational and expression.is_polynomial()))


def _is_alike_at_one(one: StepTrace, usual: StepTrace, doubled: StepTrace | None) -> bool:
    """For traces at three values of some sizes. The other sizes must stay, which a `squeeze` may move."""
    found, expected, other = (traced and outlined_sizes(traced.tape, usual.tape) for traced in (one, usual, doubled))
    if found is None or repr(one.tape.numbers) != repr(usual.tape.numbers):
        return False
    return all(size == own or own != twice for size, own, twice in zip(found, expected or (), other or ()))


def _hints(exporter: Any) -> Any:
    """The example's value for each of the exporter's symbols. Older torch has only the second name."""
    return exporter.backed_var_to_val if hasattr(exporter, "backed_var_to_val") else exporter.var_to_val

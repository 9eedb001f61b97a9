"""`from_tree_module`: the user's own module for one node, as a tree layer. Pickles name its class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import CellError
from ..runtime import Forest
from ..runtime.export.mode import is_exporting
from ..runtime.signature import SizedCell
from ..runtime.tree import TreeLayer
from . import mixed
from .calling import Adapter, Example
from .layers import ModuleLayer, Variant, check_for_export, variant_of
from .look import Look, StepFailed, steady_look
from .module import undisturbed
from .nodes import NodeCalling, unused_prime
from .surroundings import apart, is_transformed, without_autocast, without_dynamo
from .tree_import import OneCall, check_counts, find_tree_plan
from .variants import Looked, check_answers, check_own, like_of
from .weights import Like
from .wiring import computed_once, outline_of


def from_tree_module(
    module: nn.Module,
    x: Tensor,
    children: Any,
    *,
    call: Callable[..., Any] | None = None,
    leaves: Literal["zeros", "empty"] = "zeros",
    backend: str = "auto",
    schedule: str = "auto",
) -> TreeModuleLayer:
    """A layer that runs `module(x, children)` at every node of a forest, fused, on the module's own Parameters.

    `x` is one node's input, `[D]` or `[1, D]`, and `children` a tuple with an `[n, width]` tensor for each state:
    examples that give only shapes. The module returns the node's states in that order, or `(y, states)`;
    `call(module, x, children)` adapts any other convention. A leaf gets one child of zeros, or none with
    `leaves="empty"`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}. For a function use @cell")
    if call is not None and not callable(call):
        raise TypeError(f"call must be a function (module, x, children), not {type(call).__name__}")
    if leaves not in ("zeros", "empty"):
        raise ValueError(f"leaves must be 'zeros' or 'empty', not {leaves!r}")
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.dtype == torch.int64):
        raise TypeError(
            f"x must be a tensor of floats or of int64 indices, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    if x.dim() > 2 or not x.numel() or (x.dim() == 2 and len(x) != 1):
        raise ValueError(f"x must be one node's input, [D] or [1, D], not {list(x.shape)}")
    is_bare = not isinstance(children, tuple | list)
    states = [children] if is_bare else list(children)
    if not states or not all(isinstance(state, Tensor) and state.is_floating_point() for state in states):
        raise TypeError("children must be a tuple with a tensor of floats for each state")
    for index, state in enumerate(states):
        if state.dim() < 2 or 0 in state.shape[1:]:
            raise ValueError(f"children[{index}] must be [n, width], a row for each child, not {list(state.shape)}")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"the module's {name} has no values yet. Initialise the module, then import it")

    adapter, like = Adapter(call, None if is_bare else type(children)), like_of(module, x)
    calling = NodeCalling(adapter, Example.of(x[None]), tuple(map(Example.of, states)), leaves, children=2)
    sizes: list[float] = []
    for mode in (True, False):  # with two children, so that the prime can be chosen apart from all that the module uses
        with undisturbed(module, mode, like[1]), computed_once(module), apart():
            tape = _look(module, calling, like).tape
        sizes += [*(size for tensor in tape.tensors for size in tensor.shape), *tape.numbers]
    calling, variants = calling._replace(children=unused_prime(sizes)), {}
    for mode in (True, False):
        with undisturbed(module, mode, like[1]), computed_once(module):
            variants[mode] = _variant(module, calling, _look_at(module, calling, like), like)
            if mode == module.training:
                keeps_float32 = mixed.keeps_a_product_in_float32(calling.convention(module), calling.examples(like))
    calling = calling._replace(keeps_float32=keeps_float32)
    return TreeModuleLayer(module, calling, (variants[False], variants[True]), backend=backend, schedule=schedule)


def _look(module: nn.Module, calling: NodeCalling, like: Like) -> Look:
    convention = calling.convention(module)
    try:
        return steady_look(convention, calling.examples(like))
    except StepFailed as failure:
        raise CellError(
            f"on x {list(calling.x.shape)}, with {calling.children} children and then with leaves={calling.leaves!r}, "
            f"the module {failure.message}\nCheck the examples, or adapt the call with call=",
            *(failure.args[1:] if failure.file else convention.definition()),
        ) from failure.__cause__


def _look_at(module: nn.Module, calling: NodeCalling, like: Like) -> Looked:
    """Call it inside `wiring.computed_once`, without autocast."""
    with apart():
        seen = _look(module, calling, like)
        check_answers(seen.tape)
        looked = Looked(seen, find_tree_plan(module, calling, seen, like))
    check_own(module, calling.convention(module), looked, calling.examples(like))
    return looked


def _variant(module: nn.Module, calling: NodeCalling, looked: Looked, like: Like) -> Variant:
    variant = variant_of(module, looked, like, 1 + len(calling.states))
    return variant._replace(outline=outline_of(module), blind=not torch.is_grad_enabled())


class TreeModuleLayer(TreeLayer):
    """The user's module holds the parameters. Each call looks at it again, unless a pickle has lost its `call`."""

    # For each mode, the numbers of children that have been checked since the module last changed.
    _checked: tuple[frozenset[int], ...] = (frozenset(), frozenset())

    def __init__(self, module: nn.Module, calling: NodeCalling, variants: Sequence[Variant], **settings: Any) -> None:
        super().__init__([variants[0].cell], [module], **settings)
        self._calling, self._variants = calling, list(variants)  # for eval mode, then for training mode
        self.training = module.training

    reset_parameters = ModuleLayer.reset_parameters

    def forward(self, x: Tensor, forest: Forest, *, collect: Sequence[str] = (), **inputs: Any) -> Any:
        if torch.compiler.is_compiling() and is_exporting():
            check_for_export(self._variants[1 if self.cells[0].training else 0], self.cells[0])
            variant = self._variants[1 if self.cells[0].training else 0]
            return self._call(self, variant, x, forest, collect, inputs)
        return self._looking(x, forest, collect, inputs)

    @without_dynamo
    def _looking(self, x: Tensor, forest: Forest, collect: Sequence[str], inputs: dict[str, Any]) -> Any:
        module = self.cells[0]
        variant = self._variants[module.training]
        if self._calling.adapter is None or not isinstance(x, Tensor) or is_transformed():
            unsure = variant.reads_values or (variant.blind and torch.is_grad_enabled())
            if change := variant.change_in(module) or (
                unsure and "a buffer or the gradient mode may have been another"
            ):
                remedy = (
                    "Call the layer once outside torch.func" if self._calling.adapter else "Import the module again"
                )
                raise ValueError(f"in cells[0], {change} when it was imported, and that is compiled in. {remedy}")
            values = mixed.parameters([variant], [module])[0]
            precision = mixed.precision_of([variant], [self._calling], x)
        else:
            like = like_of(module, x)
            with without_autocast(like[1]):
                with computed_once(module):
                    looked = _look_at(module, self._calling, like)
                    latest = _variant(module, self._calling, looked, like)
                    has_changed = variant.change_in(module) is not None
                    if has_changed or latest.cell != variant.cell:
                        self._checked = TreeModuleLayer._checked
                    self._check_counts(forest, like)
                if not latest.blind or has_changed:
                    self._variants[module.training] = latest
            variant, tape = latest, looked.seen.tape
            precision = mixed.precision_of([variant], [self._calling], x)
            with without_autocast(like[1]):
                like = like if precision is None else (precision.parameters, like[1])
                values = looked.plan.parameters(tape.outside(), tape.numbers, like)
        layer = object.__new__(OneCall)  # a copy, so that threads can share this one
        vars(layer).update(vars(self), _sized=[variant.cell], _values=[values], _given=precision)
        return self._call(layer, variant, x, forest, collect, inputs)

    def _call(self, layer: TreeLayer, variant: Variant, x: Any, forest: Forest, collect: Any, inputs: Any) -> Any:
        def run(x: Any, *_: Any) -> Any:
            return TreeLayer.forward(layer, x, forest, collect=collect, **inputs)

        precision = mixed.precision_of([variant], [self._calling], x)
        return run(x) if precision is None else mixed.converting(run, [variant], precision, (), x, None, {})

    def _check_counts(self, forest: Forest, like: Like) -> None:
        """The module may do something else with a number of children that its import did not try."""
        module, checked = self.cells[0], list(self._checked)
        if not isinstance(forest, Forest):  # which the layer reports
            return
        children = np.bincount(forest._links[1])  # on the CPU, wherever the forest is
        if counts := set(np.flatnonzero(np.bincount(children)).tolist()) - checked[module.training] - {0}:
            with apart():
                check_counts(module, self._calling, like, counts)
            checked[module.training] |= counts
            self._checked = tuple(checked)

    def _eager(self, index: int, x: Tensor, children: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """One plain call of the module: its output, and the node's states."""
        if self._calling.adapter is None:
            raise ValueError("this layer was saved without the way to call its module. Import it again")
        module = self.cells[index]
        given = children if len(children[0]) else self._calling.no_children(like_of(module, x))
        output, *states = self._calling.at_node(module, x, given)
        return output, states

    def _current_cells(self) -> Sequence[SizedCell]:
        return [self._variants[self.cells[0].training].cell]

    def _read_parameters(self, cells: Sequence[SizedCell]) -> list[list[Tensor]]:
        return mixed.parameters([self._variants[self.cells[0].training]], self.cells)

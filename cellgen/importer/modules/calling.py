"""How `from_module` calls a module: the shapes of its examples, and the forms that its result may have."""

from __future__ import annotations

import copy
import functools
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CellError
from ..capture.step_trace import Convention, Role
from ..capture.structures import shown
from ..lowering.casts import is_integer
from ..saved import by_stored_name, load
from ..specialize.weights import Like
from .wiring import paths_in

_BATCH = 3  # of the examples that an import traces


@by_stored_name
class Example(NamedTuple):
    """The shape and dtype of an argument or a result of the module."""

    shape: tuple[int, ...]  # after the batch
    dtype: torch.dtype | None  # None for floats, which are like the module's

    @staticmethod
    def of(tensor: Tensor) -> Example:
        return Example(tuple(tensor.shape[1:]), None if tensor.is_floating_point() else tensor.dtype)

    def made(self, batch: int, like: Like) -> Tensor:
        """A tensor of ones, or of zeros for integers, since few steps fail on those."""
        dtype = self.dtype or like[0]
        return torch.full((batch, *self.shape), not is_integer(dtype), dtype=dtype, device=like[1])


class Adapter:
    """The user's `call`, and the class of the state. A pickle keeps them only if they can be imported by name."""

    def __init__(self, call: Callable[..., Any] | None, pack: Any) -> None:
        self.call, self.pack = call, pack

    def run(self, module: nn.Module, x: Tensor, states: Sequence[Tensor], named: Mapping[str, Tensor]) -> Any:
        state = states[0] if self.pack is None else getattr(self.pack, "_make", self.pack)(states)
        return module(x, state, **named) if self.call is None else self.call(module, x, state, **named)

    def __deepcopy__(self, memo: dict[int, Any]) -> Adapter:
        return Adapter(copy.deepcopy(self.call, memo), self.pack)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            by_name = isinstance(self.call, types.FunctionType | None)
            return load, ("load_adapter", pickle.dumps((self.call, self.pack)) if by_name else None)
        except (pickle.PicklingError, AttributeError):
            return load, ("load_adapter", None)


def load_adapter(stored: bytes | None) -> Adapter | None:
    try:
        return None if stored is None else Adapter(*pickle.loads(stored))
    except (ImportError, AttributeError):
        return None


@by_stored_name
class Calling(NamedTuple):
    adapter: Adapter | None  # None after a pickle has lost it: the module can then not be traced again
    x: Example
    inputs: Mapping[str, Example]
    statics: Mapping[str, Example]
    states: tuple[Example, ...]
    output: Example | None = None
    keeps_float32: bool = False  # whether it turns autocast off for a product

    @property
    def examples(self) -> list[Example]:
        return [self.x, *self.inputs.values(), *self.statics.values(), *self.states]

    @property
    def names(self) -> tuple[str, ...]:
        return *self.inputs, *self.statics

    def made(self, like: Like) -> list[Tensor]:
        return [example.made(_BATCH, like) for example in self.examples]

    def described(self, tensors: Sequence[Tensor]) -> str:
        names = ("x", *self.names, *map(state_name, range(len(self.states))))
        return str({name: list(tensor.shape) for name, tensor in zip(names, tensors)})

    def run(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        assert self.adapter is not None
        return self.adapter.run(module, tensors[0], tensors[-len(self.states) :], dict(zip(self.names, tensors[1:])))

    def read(self, result: Any, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], None]:
        """The output, and the new states."""
        old = tensors[-len(self.states) :]
        output, states = split_result(result, len(old), "its new state", "the example", "new_state")
        for index, (state, before) in enumerate(zip(states, old)):
            if state.shape != before.shape:
                raise CellError(
                    f"the new {state_name(index)} is {list(state.shape)}, but the old one is {list(before.shape)}. "
                    "Return the states in the order and shapes of the example, or adapt them with call="
                )
        if output.shape[:1] != old[0].shape[:1]:
            raise CellError(f"the output must be [{len(old[0])}, ...], not {list(output.shape)}. Reshape it with call=")
        return [output], states, None

    def convention(self, module: nn.Module) -> Convention:
        assert self.adapter is not None
        arguments: list[tuple[str, Role]] = [(name, "input") for name in ("x", *self.inputs)]
        arguments += [(name, "static") for name in self.statics]
        arguments += [(state_name(index), "state") for index in range(len(self.states))]
        run, paths = functools.partial(self.run, module), functools.partial(paths_in, module)
        return Convention(
            type(module).__name__, tuple(arguments), run, self.read, (self.adapter.call, module), False, paths
        )


def split_result(result: Any, count: int, what: str, like: str, name: str) -> tuple[Tensor, list[Tensor]]:
    """Splits a module's result into its output and `count` states. The strings word the error."""

    def states_in(value: Any) -> list[Tensor] | None:
        items = list(value) if isinstance(value, tuple | list) else [value]
        return items if len(items) == count and all(map(torch.is_tensor, items)) else None

    states = states_in(result)
    output = states and states[0]
    if states is None and isinstance(result, tuple | list) and len(result) == 2:
        output, states = result[0], states_in(result[1])
    if states is None or not isinstance(output, Tensor):
        raise CellError(
            f"the module must return {what} ({count} tensor(s), like {like}) or `(y, {name})`, not {shown(result)}. "
            "Adapt it with call="
        )
    return output, states


def state_name(index: int) -> str:
    return ("h", "c")[index] if index < 2 else f"state{index}"

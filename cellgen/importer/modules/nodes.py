"""How `from_tree_module` calls a module: at one node, at a leaf, and over a small forest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CellError
from ..capture.step_trace import Convention, Role
from ..saved import by_stored_name
from ..specialize.weights import Like
from .calling import Adapter, Example, split_result, state_name
from .wiring import paths_in

Children = Sequence[Sequence[int]]  # of each node, which comes after its children


@by_stored_name
class NodeCalling(NamedTuple):
    adapter: Adapter | None  # None after a pickle has lost it
    x: Example  # all of the example's axes
    states: tuple[Example, ...]
    leaves: str
    children: int  # how many it is traced with: a prime that divides no other size
    keeps_float32: bool = False  # whether it turns autocast off for a product

    @property
    def names(self) -> tuple[str, ...]:
        """A node takes no further input."""
        return ()

    def described(self, tensors: Sequence[Tensor]) -> str:
        return f"x {list(self.x.shape)}, with {self.children} children and then with leaves={self.leaves!r},"

    def made(self, like: Like) -> list[Tensor]:
        """Examples for `convention`: x and the children of a node, and then those of a leaf."""
        x = self.x.made(1, like)[0]
        return [x, *[state.made(self.children, like) for state in self.states], x, *self.no_children(like)]

    def no_children(self, like: Like) -> list[Tensor]:
        count = int(self.leaves == "zeros")
        return [torch.zeros((count, *state.shape), dtype=like[0], device=like[1]) for state in self.states]

    def run(self, module: nn.Module, x: Tensor, children: Sequence[Tensor]) -> Any:
        assert self.adapter is not None
        return self.adapter.run(module, x, children, {})

    def read(self, result: Any) -> list[Tensor]:
        """The output, and then the new states."""
        output, states = split_result(result, len(self.states), "the node's states", "children", "states")
        for index, (state, example) in enumerate(zip(states, self.states)):
            if state.shape not in (example.shape, (1, *example.shape)):
                raise CellError(
                    f"the new {state_name(index)} is {list(state.shape)}, but a child's is {list(example.shape)}. "
                    "Return one row for the node, with the states in the order of children"
                )
        return [output, *states]

    def at_node(self, module: nn.Module, x: Tensor, children: Sequence[Tensor]) -> list[Tensor]:
        """As `read`, without any axis of size 1 for the node. `children` may be empty."""
        output, *states = self.read(self.run(module, x.reshape(self.x.shape), children))
        shaped = [state.reshape(example.shape) for state, example in zip(states, self.states)]
        return [output.reshape(row_shape(output.shape)), *shaped]

    def convention(self, module: nn.Module) -> Convention:
        """One tape for both calls, since a module may do something else at a leaf."""
        half = 1 + len(self.states)

        def run(tensors: Sequence[Tensor]) -> list[Any]:
            return [self.run(module, tensors[at], tensors[at + 1 : at + half]) for at in (0, half)]

        names = ["x", *map(state_name, range(len(self.states)))]
        names += [f"{name} at a leaf" for name in names]
        made = self._made(module, names, run, lambda both: [*self.read(both[0]), *self.read(both[1])])
        return made._replace(children=self.children)

    def over_forest(self, module: nn.Module, forest: Children, like: Like) -> Convention:
        """From x to the output and the states at every node."""

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            done: list[list[Tensor]] = []
            for x, children in zip(tensors[0], forest):
                below = [torch.stack(parts) for parts in zip(*(done[child][1:] for child in children))]
                done.append(self.at_node(module, x.clone(), below or self.no_children(like)))
            return [torch.stack(parts) for parts in zip(*done)]

        return self._made(module, ["x"], run, list)

    def _made(
        self, module: nn.Module, names: Sequence[str], run: Callable[..., Any], read: Callable[[Any], list[Tensor]]
    ) -> Convention:
        assert self.adapter is not None
        arguments: tuple[tuple[str, Role], ...] = tuple((name, "input") for name in names)
        roots, paths = (self.adapter.call, module), functools.partial(paths_in, module)
        return Convention(type(module).__name__, arguments, run, lambda r, _: (read(r), [], None), roots, False, paths)


def row_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a row of the layer's tensor, for a node's tensor of this shape."""
    return tuple(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape) or (1,)


def unused_prime(sizes: Sequence[float]) -> int:
    primes = (n for n in range(7, 4000) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(size % prime or not size for size in sizes))

"""The two arguments of every call: the layer's side, and the caller's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .precision import Precision
from .signature import SizedCell


class Stack(NamedTuple):
    """A layer as one call sees it. `cells[layer * directions + direction]` runs on the `parameters` at that index."""

    cells: Sequence[SizedCell]
    parameters: Sequence[Sequence[Tensor]]
    backend: str = "auto"
    schedule: str = "auto"
    training: bool = False
    draws: bool = True  # whether cells that have random numbers draw them
    bidirectional: bool = False
    batch_first: bool = False
    dropout: float = 0.0
    # Which outputs have the dtype of autocast: "all", as with `nn.GRU`, or "some", as the signature says.
    lowered_outputs: Literal["all", "some", "none"] = "none"
    precision: Precision | None = None  # an imported step's; otherwise it follows from the parameters
    chunked: bool | None = None
    execute: Callable[..., Sequence[Any]] | None = None  # an exporter's stand-in for the back ends
    onnx_level: Callable[..., Sequence[Any] | None] | None = None  # a level as one operator of ONNX, if it has one


class Request(NamedTuple):
    """The arguments of `forward` or `step`, unchecked but for `collect`."""

    x: Any
    state: Any
    inputs: Mapping[str, Any]
    mask: Any = None
    reset: Any = None
    reset_state: Any = None
    is_step: bool = False
    lengths: Any = None
    reverse: bool = False
    collect: tuple[str, ...] = ()
    forest: Any = None

    @property
    def names(self) -> tuple[str, str]:
        """What the caller calls `x` and `state`."""
        return ("x_t", "state") if self.is_step else ("x", "hx")

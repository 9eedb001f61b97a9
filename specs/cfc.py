"""Closed-form continuous-time cell: `dt` is the time since the step before.

Hasani et al., "Closed-form Continuous-time Neural Networks" (2022).
"""

from typing import Annotated

from cellgen import Dim, H, Input, State, Value, cell, concat, linear, sigmoid, tanh

BACKBONE = Dim("backbone_size", default=H)


@cell
def cfc(x: Input, dt: Annotated[Input, 1], h: State) -> Value:
    backbone = 1.7159 * tanh(2 / 3 * linear(concat([x, h]), BACKBONE, "backbone"))
    early, late, rate, shift = linear(backbone, 4 * H, "heads").chunk(4)
    gate = sigmoid(rate * dt + shift)
    return (1 - gate) * tanh(early) + gate * tanh(late)

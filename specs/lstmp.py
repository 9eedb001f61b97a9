"""LSTM with a projected output, as `nn.LSTM(proj_size=...)` has it: without peepholes.

Sak, Senior and Beaufays, "Long Short-Term Memory Recurrent Neural Network Architectures for Large Scale Acoustic
Modeling" (2014).
"""

from typing import Annotated

from cellgen import Dim, H, Input, State, Value, cell, linear, sigmoid, tanh

P = Dim("proj_size", default=H // 2)


@cell
def lstmp(x: Input, h: Annotated[State, P], c: State) -> tuple[Value, Value]:
    i, f, g, o = (linear(x, 4 * H, "ih") + linear(h, 4 * H, "hh")).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return linear(sigmoid(o) * tanh(c), P, "hr", bias=False), c

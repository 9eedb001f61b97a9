"""Entity-aware LSTM: the input gate depends only on `static`, a row per sequence.

Kratzert et al., "Towards Learning Universal, Regional, and Local Hydrological Behaviors via Machine Learning Applied
to Large-Sample Datasets" (2019).
"""

from cellgen import H, Input, State, Static, Value, cell, linear, sigmoid, tanh


@cell
def ea_lstm(x: Input, static: Static, h: State, c: State) -> tuple[Value, Value]:
    i = sigmoid(linear(static, H, "input_gate"))
    f, g, o = (linear(x, 3 * H, "ih") + linear(h, 3 * H, "hh", bias=False)).chunk(3)
    c = sigmoid(f) * c + i * tanh(g)
    return sigmoid(o) * tanh(c), c

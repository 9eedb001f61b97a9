"""LSTM, with the equations and gate order of `nn.LSTM`.

Hochreiter and Schmidhuber, "Long Short-Term Memory" (1997); the forget gate is from Gers, Schmidhuber and Cummins,
"Learning to Forget" (2000).
"""

from cellgen import H, Input, State, Value, cell, linear, sigmoid, tanh


@cell
def lstm(x: Input, h: State, c: State) -> tuple[Value, Value]:
    i, f, g, o = (linear(x, 4 * H, "ih") + linear(h, 4 * H, "hh")).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c

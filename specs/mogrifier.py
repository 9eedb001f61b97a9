"""LSTM whose input and state first gate each other in turn. Melis, Kočiský and Blunsom, "Mogrifier LSTM" (2020)."""

from cellgen import D, H, Input, State, Value, cell, linear, sigmoid, tanh


@cell
def mogrifier(x: Input, h: State, c: State, *, rounds: int = 5) -> tuple[Value, Value]:
    for k in range(1, rounds + 1):
        if k % 2:
            x = 2 * sigmoid(linear(h, D, f"q{k}", bias=False)) * x
        else:
            h = 2 * sigmoid(linear(x, H, f"r{k}", bias=False)) * h
    i, f, g, o = (linear(x, 4 * H, "ih") + linear(h, 4 * H, "hh")).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c

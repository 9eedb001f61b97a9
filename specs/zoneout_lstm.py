"""LSTM whose units keep their old state at random.

Krueger et al., "Zoneout: Regularizing RNNs by Randomly Preserving Hidden Activations" (2017).
"""

from cellgen import H, Input, State, Value, cell, linear, sigmoid, tanh, zoneout


@cell
def zoneout_lstm(
    x: Input, h: State, c: State, *, zoneout_h: float = 0.05, zoneout_c: float = 0.5
) -> tuple[Value, Value]:
    i, f, g, o = (linear(x, 4 * H, "ih") + linear(h, 4 * H, "hh")).chunk(4)
    new_c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    new_h = sigmoid(o) * tanh(new_c)
    return zoneout(new_h, h, zoneout_h), zoneout(new_c, c, zoneout_c)

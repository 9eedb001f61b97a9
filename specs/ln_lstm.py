"""LSTM with layer normalisation. Ba, Kiros and Hinton, "Layer Normalization" (2016)."""

from cellgen import H, Input, State, Value, cell, layer_norm, linear, sigmoid, tanh


@cell
def ln_lstm(x: Input, h: State, c: State) -> tuple[Value, Value]:
    gates = layer_norm(linear(x, 4 * H, "ih"), "ln_ih") + layer_norm(linear(h, 4 * H, "hh"), "ln_hh")
    i, f, g, o = gates.chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(layer_norm(c, "ln_ho")), c

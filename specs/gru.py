"""GRU as `nn.GRU` has it: the reset gate acts after the recurrent product.

Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder for Statistical Machine Translation" (2014).
"""

from cellgen import H, Input, State, Value, cell, linear, sigmoid, tanh


@cell
def gru(x: Input, h: State) -> Value:
    r_x, z_x, n_x = linear(x, 3 * H, "ih").chunk(3)
    r_h, z_h, n_h = linear(h, 3 * H, "hh").chunk(3)
    z = sigmoid(z_x + z_h)
    n = tanh(n_x + sigmoid(r_x + r_h) * n_h)
    return (1 - z) * n + z * h

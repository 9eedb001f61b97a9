"""Light GRU: no reset gate, and a ReLU candidate.

Ravanelli, Brakel, Omologo and Bengio, "Light Gated Recurrent Units for Speech Recognition" (2018). The paper
batch-normalises the input products; a cell sees one row at a time, so this one normalises them over features.
"""

from cellgen import H, Input, State, Value, cell, layer_norm, linear, relu, sigmoid


@cell
def ligru(x: Input, h: State) -> Value:
    from_x = layer_norm(linear(x, 2 * H, "ih", bias=False), "ln_ih")
    z, candidate = (from_x + linear(h, 2 * H, "hh", bias=False)).chunk(2)
    z = sigmoid(z)
    return z * h + (1 - z) * relu(candidate)

"""GRU with layer normalisation. Ba, Kiros and Hinton, "Layer Normalization" (2016)."""

from cellgen import H, Input, State, Value, cell, layer_norm, linear, sigmoid, tanh


@cell
def ln_gru(x: Input, h: State) -> Value:
    zr_x, n_x = linear(x, 3 * H, "ih", bias=False).split([2 * H, H])
    zr_h, n_h = linear(h, 3 * H, "hh", bias=False).split([2 * H, H])
    z, r = sigmoid(layer_norm(zr_x, "ln_zr_x") + layer_norm(zr_h, "ln_zr_h")).chunk(2)
    n = tanh(layer_norm(n_x, "ln_n_x") + r * layer_norm(n_h, "ln_n_h"))
    return (1 - z) * h + z * n

"""Child-sum Tree-GRU. Zhou, Liu and Pan, "Modelling Sentence Pairs with Tree-structured Attentive Encoder" (2016)."""

from cellgen import Children, H, Input, Value, cell, linear, sigmoid, sum_children, tanh


@cell
def tree_gru(x: Input, h: Children) -> Value:
    z_x, r_x, n_x = linear(x, 3 * H, "ih").chunk(3)
    total = sum_children(h)
    z = sigmoid(z_x + linear(total, H, "z_h", bias=False))
    r = sigmoid(r_x + linear(h, H, "r_h", bias=False))
    n = tanh(n_x + linear(sum_children(r * h), H, "n_h", bias=False))
    return z * total + (1 - z) * n

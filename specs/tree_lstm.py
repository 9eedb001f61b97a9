"""Child-sum Tree-LSTM.

Tai, Socher and Manning, "Improved Semantic Representations From Tree-Structured Long Short-Term Memory Networks"
(2015).
"""

from cellgen import Children, H, Input, Value, cell, linear, sigmoid, sum_children, tanh


@cell
def tree_lstm(x: Input, h: Children, c: Children) -> tuple[Value, Value]:
    i, o, u = (linear(x, 3 * H, "ioux") + linear(sum_children(h), 3 * H, "iouh")).chunk(3)
    f = sigmoid(linear(x, H, "fx") + linear(h, H, "fh"))
    c = sigmoid(i) * tanh(u) + sum_children(f * c)
    return sigmoid(o) * tanh(c), c

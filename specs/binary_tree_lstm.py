"""N-ary Tree-LSTM with N = 2: each child's place has its own weights.

Tai, Socher and Manning, "Improved Semantic Representations From Tree-Structured Long Short-Term Memory Networks"
(2015).
"""

from cellgen import Children, H, Input, Value, cell, child, concat, linear, sigmoid, tanh


@cell
def binary_tree_lstm(x: Input, h: Children, c: Children) -> tuple[Value, Value]:
    iou_x, f_x = linear(x, 4 * H, "ih").split([3 * H, H])
    from_h = linear(concat([child(h, 0), child(h, 1)]), 5 * H, "hh", bias=False)
    iou_h, f_left, f_right = from_h.split([3 * H, H, H])
    i, o, u = (iou_x + iou_h).chunk(3)
    c = sigmoid(i) * tanh(u) + sigmoid(f_x + f_left) * child(c, 0) + sigmoid(f_x + f_right) * child(c, 1)
    return sigmoid(o) * tanh(c), c

"""Tree-LSTM that weighs its children by attention.

Zhou, Liu and Pan, "Modelling Sentence Pairs with Tree-structured Attentive Encoder" (2016). There the query is the
other sentence's vector; here it is the node's own input, to which that vector can be joined.
"""

from cellgen import Children, H, Input, Value, cell, linear, sigmoid, softmax_children, sum_children, tanh


@cell
def attentive_tree_lstm(x: Input, h: Children, c: Children) -> tuple[Value, Value]:
    score = linear(tanh(linear(h, H, "key", bias=False) + linear(x, H, "query")), 1, "score", bias=False)
    summary = tanh(linear(sum_children(softmax_children(score) * h), H, "summary"))
    i, o, u = (linear(x, 3 * H, "ioux") + linear(summary, 3 * H, "iouh")).chunk(3)
    f = sigmoid(linear(x, H, "fx") + linear(h, H, "fh"))
    c = sigmoid(i) * tanh(u) + sum_children(f * c)
    return sigmoid(o) * tanh(c), c

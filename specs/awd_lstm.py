"""Weight-dropped LSTM: one dropout mask on the recurrent matrix per call.

Merity, Keskar and Socher, "Regularizing and Optimizing LSTM Language Models" (2018).
"""

from cellgen import H, Input, State, Value, cell, dropout, linear, param, sigmoid, tanh


@cell
def awd_lstm(x: Input, h: State, c: State, *, weight_dropout: float = 0.5) -> tuple[Value, Value]:
    recurrent = dropout(param("weight_hh", (4 * H, H)), weight_dropout)
    i, f, g, o = (linear(x, 4 * H, "ih") + h @ recurrent.T).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c

"""Each unit recurs on itself alone. Li et al., "Independently Recurrent Neural Network (IndRNN)" (2018)."""

from torch.nn.init import uniform_

from cellgen import H, Input, State, Value, cell, linear, param, relu


@cell
def indrnn(x: Input, h: State) -> Value:
    return relu(linear(x, H, "ih") + param("u", H, init=uniform_) * h)

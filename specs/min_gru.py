"""A GRU whose gates see only the input. Feng et al., "Were RNNs All We Needed?" (2024)."""

from cellgen import H, Input, State, Value, cell, linear, sigmoid


@cell
def min_gru(x: Input, h: State) -> Value:
    z, candidate = linear(x, 2 * H, "ih").chunk(2)
    z = sigmoid(z)
    return (1 - z) * h + z * candidate

"""sLSTM: an exponential input gate, a normaliser `n`, a stabiliser `m`, and recurrence only within each head.

Beck et al., "xLSTM: Extended Long Short-Term Memory" (2024).
"""

import math
from typing import Annotated

from cellgen import H, Init, Input, State, Value, cell, exp, linear, logsigmoid, maximum, sigmoid, tanh


@cell
def slstm(
    x: Input, h: State, c: State, n: State, m: Annotated[State, Init(-math.inf)], *, heads: int = 4
) -> tuple[Value, Value, Value, Value]:
    # A grouped product's outputs go head by head, so each gate has a product of its own.
    i, f, z, o = (
        from_x + linear(h, H, f"r{gate}", bias=False, groups=heads)
        for gate, from_x in zip("ifzo", linear(x, 4 * H, "ih").chunk(4))
    )
    kept = logsigmoid(f) + m
    m = maximum(kept, i)
    i, f = exp(i - m), exp(kept - m)
    c = f * c + i * tanh(z)
    n = f * n + i
    return sigmoid(o) * c / n, c, n, m

"""Mamba's selective state space: each channel has a few decaying sums, and the input sets how much time passes.

Gu and Dao, "Mamba: Linear-Time Sequence Modeling with Selective State Spaces" (2023).
"""

from functools import partial
from typing import Annotated

from torch.nn.init import uniform_

from cellgen import Dim, H, Input, State, Value, cell, exp, linear, outer, param, silu, softplus

N = Dim("state_size", default=16)
RANK = Dim("rank", default=(H + 31) // 32)


@cell
def mamba(x: Input, S: Annotated[State, (H, N)]) -> tuple[Value, tuple[Value]]:
    u, gate = silu(linear(x, 2 * H, "ih", bias=False)).chunk(2)
    b, c = (linear(u, N, name, bias=False) for name in "bc")
    low = linear(u, RANK, "elapsed_down", bias=False)
    elapsed = softplus(linear(low, H, "elapsed", bias_init=partial(uniform_, a=-6.9, b=-2.3)))  # from 0.001 to 0.1
    rates = exp(param("log_decay", (H, N), partial(uniform_, a=0, b=2.77)))
    S = exp(-rates * elapsed[..., None]) * S + outer(elapsed * u, b)
    return (S @ c + param("skip", H, 1) * u) * gate, (S,)

"""Mamba-2: each head's matrix `S` has one decay, and all heads share the key `b` and the query `c`.

Dao and Gu, "Transformers are SSMs" (2024).
"""

from functools import partial
from typing import Annotated

from torch.nn.init import uniform_

from cellgen import Dim, H, Input, State, Value, cell, exp, linear, outer, param, rms_norm, silu, softplus

N = Dim("heads", default=4)
P = H // N
K = Dim("state_size", default=128)


@cell
def mamba2(x: Input, S: Annotated[State, (N, P, K)]) -> tuple[Value, tuple[Value]]:
    u, gate = (silu(linear(x, H, name, bias=False)) for name in ("u", "gate"))
    b, c = (silu(linear(x, K, name, bias=False)) for name in "bc")
    elapsed = softplus(linear(x, N, "elapsed", bias_init=partial(uniform_, a=-6.9, b=-2.3)))  # from 0.001 to 0.1
    keep = exp(-exp(param("log_decay", N, partial(uniform_, a=0, b=2.77))) * elapsed)
    S = keep.view(N, 1, 1) * S + outer(elapsed.view(N, 1) * u.view(N, P), b)
    y = S @ c + param("skip", N, 1).view(N, 1) * u.view(N, P)
    return rms_norm(y.flatten() * gate, "norm", eps=1e-5), (S,)

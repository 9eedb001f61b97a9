"""Kimi Delta Attention: the gated delta rule, with a decay for each feature of the keys.

Kimi Team, "Kimi Linear: An Expressive, Efficient Attention Architecture" (2025).
"""

from functools import partial
from typing import Annotated

from torch.nn.init import uniform_

from cellgen import (
    Dim,
    H,
    Input,
    State,
    Value,
    cell,
    einsum,
    exp,
    linear,
    normalize,
    outer,
    param,
    sigmoid,
    silu,
    softplus,
    sqrt,
)

N = Dim("heads", default=4)
K = H // N


@cell
def kda(x: Input, S: Annotated[State, (N, K, K)]) -> tuple[Value, tuple[Value]]:
    q, k, v = (silu(linear(x, H, name, bias=False)).view(N, K) for name in "qkv")
    q, k = normalize(q) / sqrt(K), normalize(k)
    low = linear(x, K, "elapsed_down", bias=False)
    elapsed = softplus(linear(low, H, "elapsed", bias_init=partial(uniform_, a=-6.9, b=-2.3)))  # from 0.001 to 0.1
    keep = exp(-exp(param("log_decay", N, partial(uniform_, a=0, b=2.77))).view(N, 1) * elapsed.view(N, K))
    rate = sigmoid(linear(x, N, "rate", bias=False)).view(N, 1)
    S = keep[..., None] * S
    S = S + outer(k, rate * (v - einsum("nk,nkv->nv", k, S)))
    return einsum("nk,nkv->nv", q, S).flatten(), (S,)

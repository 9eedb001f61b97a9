"""A continuous-time rate network under Dale's law, by Euler steps: `alpha` is the step over the time constant.

Song, Yang and Wang, "Training Excitatory-Inhibitory Recurrent Neural Networks for Cognitive Tasks" (2016). The first
half of the units excite and the rest inhibit; write to the buffer `sign` for another split.
"""

from cellgen import H, Input, State, Value, buffer, cell, eye, linear, param, relu


@cell
def ctrnn(x: Input, v: State, *, alpha: float = 0.2) -> tuple[Value, tuple[Value]]:
    recurrent = abs(param("weight_hh", (H, H))) * buffer("sign", H, init=(1, -1)) * (1 - eye(H))
    v = (1 - alpha) * v + alpha * (relu(v) @ recurrent.T + linear(x, H, "ih"))
    return relu(v), (v,)

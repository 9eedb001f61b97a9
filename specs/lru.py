"""A linear recurrence with a complex diagonal, as its real and imaginary parts.

Orvieto et al., "Resurrecting Recurrent Neural Networks for Long Sequences" (2023).
"""

import math
from functools import partial

from torch.nn.init import normal_, uniform_

from cellgen import D, H, Input, State, Value, cell, concat, cos, exp, expm1, linear, param, sin, sqrt


@cell
def lru(
    x: Input, real: State, imag: State, *, r_min: float = 0.9, r_max: float = 0.999, max_phase: float = math.tau
) -> tuple[Value, tuple[Value, Value]]:
    rates = partial(uniform_, a=math.log(-math.log(r_max)), b=math.log(-math.log(r_min)))
    phases = partial(uniform_, a=math.log(max_phase / 100), b=math.log(max_phase))
    rate, phase = exp(param("nu_log", H, rates)), exp(param("theta_log", H, phases))
    cosine, sine = exp(-rate) * cos(phase), exp(-rate) * sin(phase)
    gain = sqrt(-expm1(-2 * rate))  # keeps the state's variance that of its input
    to_real, to_imag = linear(x, 2 * H, "B", bias=False).chunk(2)
    real, imag = cosine * real - sine * imag + gain * to_real, sine * real + cosine * imag + gain * to_imag
    return linear(concat([real, -imag]), D, "C", bias=False) + param("D", D, normal_) * x, (real, imag)

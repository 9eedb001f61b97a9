"""Simple recurrent unit. Lei et al., "Simple Recurrent Units for Highly Parallelizable Recurrence" (2018).

The highway is a projection of the input, so any sizes work. With `project=False` it is the input itself.
"""

from cellgen import H, Input, State, Value, cell, linear, param, sigmoid


@cell
def sru(x: Input, c: State, *, project: bool = True) -> tuple[Value, tuple[Value]]:
    f, r = linear(x, 2 * H, "gates").chunk(2)
    f = sigmoid(f + param("v_f", H) * c)
    r = sigmoid(r + param("v_r", H) * c)
    c = f * c + (1 - f) * linear(x, H, "candidate", bias=False)
    highway = linear(x, H, "highway", bias=False) if project else x
    return r * c + (1 - r) * highway, (c,)

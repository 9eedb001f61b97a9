"""Leaky integrate-and-fire neurons, reset by subtraction, with a fast sigmoid's slope as the spike's derivative.

Neftci, Mostafa and Zenke, "Surrogate Gradient Learning in Spiking Neural Networks" (2019).
"""

from cellgen import H, Input, State, Value, cell, custom_grad, detach, linear


@cell
def lif(
    x: Input, v: State, *, decay: float = 0.9, threshold: float = 1.0, slope: float = 10.0
) -> tuple[Value, tuple[Value]]:
    v = decay * v + linear(x, H, "ih")
    spike = custom_grad(v > threshold, wrt=v, grad=1 / (1 + slope * abs(v - threshold)) ** 2)
    return spike, (v - threshold * detach(spike),)

"""Convolutions along one axis of a value, or two."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ...ir.graph import Node
from ...ir.width import ONE, Width
from ..context import current, error, operation
from .axes import counting, positions, shown, with_axis
from .lengths import shifted
from .parameters import FanIn, declare_parameter, path_of
from .size import Size, positive
from .value import Value, as_numbers

MOST_TAPS = 121  # kernels have code for each

_AS_IN_TORCH = functools.partial(torch.nn.init.kaiming_uniform_, a=math.sqrt(5))


@operation
def conv1d(v: Value, channels: Size | int, kernel_size: Size | int, name: str, *, bias: bool = True) -> Value:
    """From `(..., length, features)` to `(..., length, channels)`, as `nn.Conv1d` with `padding="same"`."""
    trace = current()
    graph, node = trace.graph, as_numbers(trace, v)
    if len(node.shape) < 2 or node.width.is_length:
        raise error(
            f"conv1d needs a value of shape [..., length, features], not {shown(node.shape)}. "
            "For one feature write v[..., None]; for several, stack([a, b], -1)"
        )
    out, size = positive(trace, channels, "conv1d's channels"), positive(trace, kernel_size, "conv1d's kernel_size")
    weight = declare_parameter(trace, path_of(name, "weight"), (out, node.width, size), _AS_IN_TORCH)
    result = graph.matmul(_windows(node, size), graph.reshape(graph.transpose(weight), (out, size * node.width)))
    if bias:
        result += declare_parameter(trace, path_of(name, "bias"), (out,), FanIn(size * node.width))
    return Value(result)


@operation
def conv2d(
    v: Value,
    channels: Size | int,
    kernel_size: int | tuple[int, int],
    name: str,
    *,
    bias: bool = True,
    groups: Size | int = 1,
    dilation: int | tuple[int, int] = 1,
) -> Value:
    """Over `(..., channels, height, width)`, as `nn.Conv2d` with `padding="same"`."""
    trace = current()
    node = as_numbers(trace, v)
    if len(node.shape) < 3 or node.type.lengths:
        raise error(
            f"conv2d needs a value of shape [..., channels, height, width] with no Length, not {shown(node.shape)}. "
            "For one channel write v[..., None, :, :]"
        )
    sizes, gaps = _pair(kernel_size, "kernel_size"), _pair(dilation, "dilation")
    out, blocks = positive(trace, channels, "conv2d's channels"), positive(trace, groups, "groups")
    trace.divide(out, blocks, "groups must divide conv2d's channels")
    depth = trace.divide(node.shape[-3], blocks, "groups must divide the channels of conv2d's input")
    weight = declare_parameter(trace, path_of(name, "weight"), (out, depth, *map(Width.of, sizes)), _AS_IN_TORCH)
    result = correlated(node, weight, blocks, gaps, [gap * (size - 1) // 2 for gap, size in zip(gaps, sizes)])
    if bias:
        offsets = declare_parameter(trace, path_of(name, "bias"), (out,), FanIn(depth * math.prod(sizes)))
        result += trace.graph.reshape(offsets, (out, ONE, ONE))
    return Value(result)


def _pair(given: object, what: str) -> tuple[int, int]:
    first, second, *more = given if isinstance(given, tuple | list) and len(given) > 1 else (given, given)
    if more or not all(type(one) is int and one > 0 for one in (first, second)):
        raise error(f"conv2d's {what} is a positive integer or a pair of them, not {given!r}")
    return first, second


def correlated(node: Node, weight: Node, groups: Width, gaps: Sequence[int], padding: Sequence[int]) -> Node:
    """A convolution with so many zeros before each of the last two axes, and as many after as keep their sizes."""
    graph, (out, depth, *window) = node.graph, weight.shape
    height, width = (size.evaluate({}) for size in window)
    if height * width > MOST_TAPS:
        raise error(f"a 2-D convolution has up to {MOST_TAPS} places in its kernel, and this one has {height * width}")
    offsets = [(i * gaps[0] - padding[0], j * gaps[1] - padding[1]) for i in range(height) for j in range(width)]
    reach = max(abs(down) for down, _ in offsets), max(abs(across) for _, across in offsets)
    # Of the axes for groups, outputs and inputs, only those that are not of size 1.
    each = current().divide(out, groups, "groups must divide the channels")
    pairs = [pair for pair in ((groups, groups), (ONE, each), (depth, depth)) if pair != (ONE, ONE)]
    image = graph.reshape(node, (*node.shape[:-3], *(own for own, _ in pairs), *node.shape[-2:]))
    taps = graph.reshape(weight, (out, depth, Width.of(len(offsets))))
    shape = (*(whole for _, whole in pairs), ONE, ONE)
    weights = [graph.reshape(graph.slice(taps, Width.of(tap), ONE), shape) for tap in range(len(offsets))]
    terms = graph.stencil(image, weights, offsets, reach)
    total = terms if depth == ONE else graph.reduce("sum", terms, -3)
    return graph.reshape(total, (*node.shape[:-3], out, *node.shape[-2:]))


def _windows(node: Node, size: Width) -> Node:
    """At each position, the features of the `size` positions around it, one position after another."""
    if size == ONE:
        return node
    single = with_axis(node, -2)
    here, offsets = positions(single, -3), counting(single, size, -2) - (size - 1) // 2
    windows = shifted(single, here + offsets, here - offsets, -3)
    return node.graph.reshape(windows, (*node.shape[:-1], size * node.width))

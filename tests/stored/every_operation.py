"""Cells that between them trace to every operation of formats 1 and 3. Saved layers were made from them."""

from typing import Annotated

import torch
import torch.nn.functional as F

import cellgen as cg
from cellgen import Children, Dim, Edge, H, Init, Input, State, Static, cell, concat, linear, param


@cell
def every_step(x: Input, site: Annotated[Static, 2], h: State, m: Annotated[State, 1, Init(0.5)]):
    top, bottom = param("W", (2 * H, H)).chunk(2, dim=0)
    matrix = concat([cg.dropout(top, 0.2) + cg.eye(H), (bottom / (1 + bottom.amax() ** 2)).T], dim=0)
    a, b = (F.linear(h, matrix) + linear(concat([x, site]), 2 * H, "ih", groups=1)).chunk(2)
    a = cg.layer_norm(linear(a, H, "heads", groups=Dim("heads", 2)), "norm") * cg.dropout(
        cg.sigmoid(b), 0.1, "sequence"
    )
    size = 1 + abs(a)
    smooth = cg.log(size) + cg.log1p(size) - cg.sqrt(size) * cg.rsqrt(size) + size ** cg.sin(b) / cg.exp(-cg.cos(b))
    bent = cg.maximum(cg.atan(a), cg.erf(b)) + cg.minimum(cg.softplus(a), cg.expm1(cg.tanh(b))) + (a == b) - (a != 1)
    spike = cg.custom_grad(a <= b, wrt=b, grad=cg.detach(size)) + cg.custom_grad(m, wrt=a, grad=0.5)
    new = cg.zoneout(cg.tanh(cg.emit(smooth + bent, "mixed") * spike), h, 0.1)
    return torch.where(a < 0, new, m), m * 0.5 + new.amax() / H


@cell
def every_node(x: Input, label: Annotated[Edge, 1], h: Annotated[Children, Init(0.25)]):
    own = linear(x, H, "own")
    return cg.tanh(cg.max_children(cg.dropout(h, 0.1) * label) + cg.sum_children(h * own) + cg.child(h, 2) + own)


@cell
def every_index(x: Input, at: Annotated[State, cg.Index], line: Annotated[State, 40]):
    """What format 3 added."""
    v = linear(cg.conv2d(x.view(1, 2, -1), 2, 2, "near").flatten(), H, "in") * 3
    steps = cg.floor(v) + cg.ceil(v) + cg.round(v) + cg.trunc(v) + cg.fmod(v, 0.7) + v % 0.3 + v // 0.4
    places = (v * 9).long() % 40
    line = line.scatter(-1, at, v.mean()).scatter_add(-1, places, steps)
    return line.gather(-1, 39 - places.flip(-1)) + param("table", (40, 2, H))[at, at % 2], ((at + 7) % 40, line)

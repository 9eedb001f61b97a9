"""Estimates whether a step would be slower fused than as the plain loop, so that `"auto"` leaves it alone.

Fusing saves torch's calls, and the trips through memory between them. It loses where torch has a library that kernels
do not match. The figures are rough nanoseconds on one core, forward plus backward, fitted to `unfused` in
`benchmarks/indexed.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...errors import CellError
from ...ir.cell import TracedCell
from ...ir.graph import Location, Node, ancestors
from ..capture.replay import TapeCall, needed
from ..capture.tape import Tape
from ..internals import storage_of

_CALL, _CONVOLUTION_CALL, _ELEMENT = 10_000, 200_000, 0.7  # saved
_TERM, _PAIR, _STREAMED = 0.25, 0.6, 0.7  # lost: to a convolution, to a sort, and for each number of a repeated weight
_CACHED_NUMBERS, _LARGE_WEIGHT = 1 << 18, 1 << 14
_MANY_VECTORS = "a product of many vectors with one large weight"
_CORES_OF_A_GPU = 100  # a guess


class Slower(CellError):
    """The step can be fused, but its plain loop is faster."""


class Loss(NamedTuple):
    by_step: float
    by_row: float
    what: str
    where: Location | None


class Costs(NamedTuple):
    saved_by_step: float = 0
    saved_by_row: float = 0
    losses: tuple[Loss, ...] = ()

    def worst_loss(self, rows: int, device: torch.device) -> Loss | None:
        """None if fusing gains, for a batch of so many rows."""
        if not self.losses:
            return None
        cores = torch.get_num_threads() if device.type == "cpu" else _CORES_OF_A_GPU
        lost = {loss: loss.by_step + rows * loss.by_row / min(cores, rows) for loss in self.losses}
        is_slower = sum(lost.values()) > self.saved_by_step + rows * self.saved_by_row / cores
        return max(lost, key=lost.__getitem__) if is_slower else None


def estimate(cell: TracedCell, tape: Tape, rows: int) -> Costs:
    """`tape` is of a step on so many rows."""
    by_step, by_row, losses, with_rows = 0.0, 0.0, [], tape.with_rows()
    nodes = list(ancestors(cell.roots))
    summed = next(filter(_is_summed_product, nodes), None)
    for call in needed(tape):
        if not isinstance(call, TapeCall) or call.operator.overload.is_view or not call.results:
            continue
        name, result = call.operator.name, tape.tensors[call.results[0] or 0]
        by_step += _CONVOLUTION_CALL if name == "convolution" else _CALL
        if storage_of(result) not in with_rows:
            continue
        by_row += _ELEMENT * result.numel() / rows
        given = [tape.tensors[slot] for slot in call.reads()]
        if name == "convolution" and result.dim() == 4 and given[1].shape[1] > 1:
            terms = result.numel() * given[1].shape[1:].numel() / rows
            losses.append(Loss(0, _TERM * terms, "a convolution with many channels", call.where))
        elif name in ("mm", "bmm", "addmm") and summed is not None:
            terms = result.numel() * given[-1].shape[-2] / rows
            losses.append(Loss(0, _TERM * terms, _MANY_VECTORS, summed.location))
        elif name in ("sort", "topk"):
            axis = next((size for size, own in zip(result.shape, given[0].shape) if size != own), max(result.shape[1:]))
            losses.append(Loss(0, _PAIR * given[0].numel() * axis / rows, f"{name} of many numbers", call.where))
    for node in nodes:
        weight = node.args[1] if node.op == "matmul" else node
        is_repeated = node.op == "matmul" and weight.op == "reshape" and weight.args[0].op == "expand"
        if is_repeated and (size := weight.type.size.number or 0) > _CACHED_NUMBERS:
            losses.append(Loss(_STREAMED * size, 0, _MANY_VECTORS, node.location))
    return Costs(by_step, by_row, tuple(losses))


def _is_summed_product(node: Node) -> bool:
    """Along a length, a state's product with a weight is a multiplication and a sum."""
    if node.op != "mul" or not node.type.lengths:
        return False
    has_weight = any(one.op == "lift" and (one.type.size.number or 0) >= _LARGE_WEIGHT for one in node.args)
    return has_weight and any(one.op == "state" for one in ancestors([node]))

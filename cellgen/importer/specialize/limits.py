"""Refuses a step whose tensors are too large, before an import makes several copies of them."""

from __future__ import annotations

from ...errors import CellError
from ...frontend.context import MOST_NODES
from ...ir.cell import TracedCell
from ...ir.graph import Location, ancestors
from ...runtime.constructor import LARGEST_VALUE, MOST_FEATURES
from ..capture.tape import Tape
from ..internals import storage_of

MOST_CALLS = 2 * MOST_NODES  # on a tape. Views, and work on weights alone, do not count against the cell's limit


def check_tensors(tape: Tape, rows: int, where: Location) -> None:
    """Checks the tensors of a step that ran on `rows` sequences. An expanded view takes no memory, and passes."""
    results = {storage_of(tape.tensors[slot]) for slot in tape.results}
    large = [tensor for tensor in tape.tensors if tensor.numel() > rows * LARGEST_VALUE and 0 not in tensor.stride()]
    with_rows = tape.with_rows() if large else ()
    for tensor in large:
        is_by_row = rows in tensor.shape and storage_of(tensor) in with_rows
        if is_by_row and not results.isdisjoint(tape.depending_on([tensor])):
            raise CellError(
                f"a tensor of shape {list(tensor.shape)} has {tensor.numel() // rows} numbers for each sequence, and a "
                f"fused loop takes up to {LARGEST_VALUE}. If they fall into parts that never meet, such as heads, make "
                "that axis a part of the batch",
                *where,
            )


def check_weights(cell: TracedCell, where: Location) -> None:
    """Checks the sides of the cell's weights, where the line that uses one is still known."""
    for node in ancestors(cell.roots):
        matrix = node.args[1].shape if node.op in ("matmul", "embedding") else ()
        if (size := max((extent.number or 0 for extent in matrix), default=0)) > MOST_FEATURES:
            message = (
                f"a weight has a side of {size}, and a fused loop takes up to {MOST_FEATURES}. Use it outside the loop"
            )
            raise CellError(message, *(node.location or where))

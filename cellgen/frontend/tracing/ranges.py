"""Keeps the indices that a cell makes itself in range. A layer checks those that its caller gives.

The constructor checks those from `argmax` and integers. For those from arithmetic the cell emits a report, which each
call reads. Until then, kernels read 0 and write nothing at an index that is out of range.
"""

from __future__ import annotations

from ...ir.cell import TracedCell
from ...ir.graph import Node
from ...ir.indices import INDEX_CHECK, arithmetic_of, limited, origins
from ...ir.types import STEP
from ...ir.width import ONE, ZERO, Width
from ..context import Trace, error
from ..language.lengths import own
from .integers import largest_in_row, range_of


def require_in_range(trace: Trace, cell: TracedCell) -> None:
    returned, checked = trace.pinned, dict[tuple[Node, Width], None]()
    for user, limit in limited(cell):
        trace.pinned = trace.graph.location = user.location
        for origin in origins(cell, user.args[0]):
            if origin in trace.index_bounds:
                _require_below(trace, trace.index_bounds[origin], limit, "the indices from argmax")
            elif origin.op == "const":
                _require_literal(trace, origin.attrs["value"], limit, "the index")
            elif origin.op == "state":
                name, _, initial = cell.states[origin.attrs["index"]]
                assert not isinstance(initial, Node)
                _require_literal(trace, initial, limit, f"the Init of {name!r}, the index")
            elif origin.args and not _is_below(trace, origin, limit) and (user.args[0], limit) not in checked:
                trace.emitted[f"{INDEX_CHECK} {len(checked)}"] = _report(user.args[0], limit)
                checked[user.args[0], limit] = None
    trace.pinned = trace.graph.location = returned


def _is_below(trace: Trace, index: Node, limit: Width) -> bool:
    """Whether a computed index is certain to be in range. One that is NaN fails the check of `integers`."""
    made, (low, high) = arithmetic_of(index), range_of(trace, index)
    if made.op == "remainder" and not limit.lengths and arithmetic_of(made.args[1]) is trace.graph.value(limit):
        return True
    return low >= 0 and high < (limit.number or 1)


def _report(index: Node, limit: Width) -> Node:
    """See `INDEX_CHECK`. A sequence with no positions still takes the index 0, which `argmax` gives for it."""
    graph = index.graph
    index = index if index.type.ragged else graph.move(index, STEP)
    count = own(limit, index).map("maximum", 1) if limit.lengths else graph.value(limit)
    above, below = largest_in_row((index < count).select(0, index + 1)), largest_in_row(-index)
    code = (above > 0).select(above, (below > 0).select(-below, 0))
    return graph.concat([code, own(limit, code)]).map("as_indices")


def _require_literal(trace: Trace, number: Width | float, limit: Width, what: str) -> None:
    index = number if isinstance(number, Width) else Width.of(int(number))
    trace.require_at_least(index, ZERO, f"{what} {index} chooses an element, so it cannot be negative")
    _require_below(trace, index + 1, limit, f"{what} {index}")


def _require_below(trace: Trace, bound: Width, limit: Width, what: str) -> None:
    reason = f"{what} must fit the axis that it chooses along, such as embedding's rows or one_hot's width"
    if bound not in (ONE, limit) and (bound.lengths or limit.lengths):
        raise error(
            f"{reason}, but {bound} cannot be compared with {limit} before a call. "
            "An index along a Length goes to one_hot of that same Length"
        )
    trace.require_at_least(limit, bound, reason)

"""From each stored format to the next. These work on plain data, so that no later change to the IR alters them."""

from __future__ import annotations

from typing import Any

_ONE = {"width": [[[], 1, 1]]}
_CHILDREN = {"axis": "children"}
_STEP, _EDGE = 3, 4


def _type(space: int, width: Any, height: Any = None) -> dict[str, Any]:
    outer = ("CONST", "PARAM", "SEQUENCE", "STEP", "STEP")[space]
    return {"type": [outer, [_CHILDREN] if space == _EDGE else [height] if height else [], width]}


def _operation(op: str, attrs: list[Any], space: int, width: Any, height: Any) -> tuple[str, dict[str, Any]]:
    own = {"type": _type(space, width, height)}
    match op:
        case "const":
            return op, {"value": attrs[0]}
        case "training" | "eye":
            return op, own
        case "param" | "input":
            return op, {"name": attrs[0], **own}
        case "state":
            return op, {"index": attrs[0], **own}
        case "spread":
            return "lift", {"rows": _type(space, _ONE)}
        case "from_parent":
            return "spread", {"axis": _CHILDREN}
        case "expand":
            return op, {"shape": [height, width] if height else [width]}
        case "transpose":
            return "permute", {"order": [1, 0]}
        case "slice":
            return op, {"axis": -1, "extent": width, "offset": attrs[0]}
        case "slice_rows":
            return "slice", {"axis": -2, "extent": height, "offset": attrs[0]}
        case "concat" | "concat_rows":
            return "concat", {"axis": -1 if op == "concat" else -2}
        case "sum" | "max":
            return "reduce", {"axis": -1, "how": op}
        case "sum_children" | "max_children":
            return "fold", {"axis": _CHILDREN, "how": op[:3]}
        case "matmul":
            return op, {"groups": attrs[1], "leaves": {"leaves": "COMPUTED"}, "transposed": False, "width": width}
        case "noise":
            return op, {"always": False, "salt": attrs[0], "shape": [height, width] if height else [width]}
    return op, {}


def _from_first(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had a `tree` flag, attributes by position, and for each node a numbered space and a height."""

    def nodes(numbers: list[int]) -> list[dict[str, int]]:
        return [{"node": number} for number in numbers]

    rows = []
    for op, args, attrs, space, width, height, location, name in old["nodes"]:
        op, named = _operation(op, attrs, space, width, height)
        items = [list(item) for item in named.items()]
        rows.append([op, nodes(args), {"items": items}, location and {"location": location}, name])
    state_space = _EDGE if old["tree"] else _STEP
    return {key: value for key, value in old.items() if key != "tree"} | {
        "format": 2,
        "nodes": rows,
        "arguments": [[name, _type(space, width)] for name, space, width in old["arguments"]],
        "states": [[name, _type(state_space, width), initial] for name, width, initial in old["states"]],
        "conditions": [[*fields, location and {"location": location}] for *fields, location in old["conditions"]],
        "output": {"node": old["output"]},
        "new_states": nodes(old["new_states"]),
        "emitted": {"items": [[name, {"node": number}] for name, number in old["emitted"]["items"]]},
    }


def _from_second(old: dict[str, Any]) -> dict[str, Any]:
    """Format 3 only has more operations."""
    return old | {"format": 3}


UPGRADES = {1: _from_first, 2: _from_second}

"""A call of a layer as JSON text and a list of tensors. Saved programs hold both, so this is a stored format.

It names only what is public or is stored elsewhere too: a cell's equations, its sizes, its parameters and the caller's
arguments. So a later release may compile the cell quite differently. Any change here needs a new `FORMAT`, code that
reads the old one, and a fixture in `tests/saved`.

| Key | Holds |
|---|---|
| `sources` | for each distinct cell, `["equations", stored]`, or `["package", name, fingerprint]` if it was emitted |
| `cells` | for each layer and direction, the number of its source, and its sizes by name |
| `settings`, `training`, `draws`, `autocast` | the layer's, and the dtype that autocast had, if any |
| `lowered_outputs` | as in a `Stack`. If it is absent, "all" |
| `chunked` | the layer's. If it is absent, None |
| `method`, `arguments` | `forward` or `step`, and its arguments by name, as `packed` gives them |

The tensors are the parameters, cell after cell in the order of their equations, and then those of the arguments.
"""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..arguments.checks import collected_names
from ..forest import Forest
from ..internals import constant_for_dynamo
from ..precision import autocast_dtype
from ..request import Request, Stack
from ..signature import CompiledCell, cell_of_key, cell_of_package

FORMAT = 1

_SETTINGS = ("bidirectional", "batch_first", "dropout", "backend", "schedule")
_KEYWORDS = (
    "mask",
    "reset",
    "reset_state",
    "lengths",
    "forest",
)  # the fields of a `Request` that are stored as they are


def describe(stack: Stack, request: Request, device_type: str) -> tuple[str, list[Tensor]]:
    tensors = [value for values in stack.parameters for value in values]
    named = dict(zip(request.names, (request.x, request.state))) | {name: getattr(request, name) for name in _KEYWORDS}
    named |= {"reverse": request.reverse or None, "collect": request.collect or None}
    arguments = [(name, value) for name, value in named.items() if value is not None] + list(request.inputs.items())
    fields = {
        "method": "step" if request.is_step else "forward",
        "arguments": {name: packed(name, value, tensors) for name, value in arguments},
        "settings": {name: getattr(stack, name) for name in _SETTINGS},
        "training": stack.training,
        "draws": stack.draws,
        "autocast": autocast_name(device_type),
        "lowered_outputs": stack.lowered_outputs,
        "chunked": stack.chunked,
    }
    return _as_text([cell.key for cell in stack.cells], fields), tensors


@constant_for_dynamo
def _as_text(keys: Sequence[str], fields: Mapping[str, Any]) -> str:
    cells = [cell_of_key(key) for key in keys]
    distinct = list(dict.fromkeys(cell.compiled for cell in cells))
    sources = [
        ["equations", one.equations] if one.equations else ["package", one.package, one.fingerprint] for one in distinct
    ]
    sized = [[distinct.index(cell.compiled), dict(zip(cell.compiled.dims, cell.dims))] for cell in cells]
    return json.dumps({"format": FORMAT, **fields, "cells": sized, "sources": sources}, separators=(",", ":"))


def autocast_name(device_type: str) -> str | None:
    dtype = autocast_dtype(device_type)
    return None if dtype is None else str(dtype).removeprefix("torch.")


def read(text: str) -> tuple[Stack, dict[str, Any]]:
    """The stack without its parameters, and all fields."""
    fields = json.loads(text)
    if fields["format"] > FORMAT:
        raise ValueError(f"this program was saved in format {fields['format']} by a newer cellgen; upgrade cellgen")
    sources = [_compiled(*source) for source in fields["sources"]]
    pairs = [(sources[number], sizes) for number, sizes in fields["cells"]]
    cells = [source.sized(tuple(sizes[name] for name in source.dims)) for source, sizes in pairs]
    modes = {"training": fields["training"], "draws": fields["draws"], "chunked": fields.get("chunked")}
    return Stack(cells, (), lowered_outputs=fields.get("lowered_outputs", "all"), **modes, **fields["settings"]), fields


def _compiled(kind: str, content: Any, fingerprint: str | None = None) -> CompiledCell:
    if kind == "equations":  # they need the compiler, so they name the same loader as a pickled layer does
        cell: CompiledCell = pkgutil.resolve_name("cellgen.packages:load_stored")(content)
    elif (cell := cell_of_package(content)).fingerprint != fingerprint:
        raise ValueError(f"the package {content!r} holds other equations than when this program was exported")
    return cell


def request_of(fields: Mapping[str, Any], tensors: Sequence[Tensor], forests: Callable[[str], Forest]) -> Request:
    inputs = {name: unpacked(data, tensors, forests) for name, data in fields["arguments"].items()}
    named = {name: inputs.pop(name, None) for name in _KEYWORDS}
    reverse, collect = bool(inputs.pop("reverse", False)), collected_names(inputs.pop("collect", ()))
    request = Request(None, None, inputs, is_step=fields["method"] == "step", reverse=reverse, collect=collect, **named)
    x, state = [inputs.pop(name, None) for name in request.names]
    return request._replace(x=x, state=state)


def packed(name: str, value: Any, tensors: list[Tensor]) -> Any:
    """The argument `name` as plain data. Its tensors join `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (tuple, list, range)):
        kind = "packed" if isinstance(value, PackedSequence) else "tuple" if isinstance(value, tuple) else "list"
        return {kind: [packed(name, item, tensors) for item in value]}
    if hasattr(value, "_waves"):  # a Forest, of this package or another. It is a constant of the program
        child, parent, key = value._links
        return {"forest": _links(child, parent, key, value.num_nodes)}
    if isinstance(value, (np.ndarray, np.generic)):
        return packed(name, value.tolist(), tensors)
    raise TypeError(f"{name} holds a {type(value).__name__}, which cannot be exported. Pass a tensor")


@constant_for_dynamo
def _links(child: Any, parent: Any, sibling_key: Any, num_nodes: int) -> str:
    return json.dumps([child.tolist(), parent.tolist(), sibling_key.tolist(), num_nodes], separators=(",", ":"))


def forest_of(links: str) -> Forest:
    child, parent, sibling_key, num_nodes = json.loads(links)
    return Forest._from_links(child, parent, sibling_key, num_nodes, None)


def unpacked(data: Any, tensors: Sequence[Tensor], forests: Callable[[str], Forest]) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "forest":
        return forests(content)
    items = [unpacked(item, tensors, forests) for item in content]
    return PackedSequence(*items) if kind == "packed" else tuple(items) if kind == "tuple" else items

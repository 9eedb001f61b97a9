"""Builds a layer from a compiled cell and the constructor's arguments."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from . import parameters
from .layer import Layer
from .layouts import Steps, Waves
from .precision import FLOAT_TYPES
from .sequence import SequenceLayer
from .signature import CompiledCell, Form, SizedCell
from .tree import TreeLayer

MOST_FEATURES = 1 << 18
LARGEST_VALUE = 1 << 22  # if kernels can take it in parts
MOST_LAYERS = 10_000

_SETTINGS = ("dropout", "backend", "schedule")
_LAYERS: dict[type, tuple[Any, tuple[str, ...]]] = {
    Steps: (SequenceLayer, (*_SETTINGS, "batch_first", "bidirectional", "chunked")),
    Waves: (TreeLayer, _SETTINGS),
}


def option_text(value: Any) -> str:
    """An option's value in a form that is the same in every process."""
    return getattr(value, "__qualname__", None) or repr(value)


def build_layer(
    compiled: CompiledCell,
    input_size: int | None,
    hidden_size: int | None,
    num_layers: int,
    keywords: Mapping[str, Any],
    custom_inits: Mapping[str, Any] | None = None,
) -> Layer:
    layer_class, settings = _LAYERS[compiled.layout]
    settings = tuple(name for name in settings if name not in (*compiled.dims, *compiled.options))
    known = (*settings, "device", "dtype", *list(compiled.dims)[2:], *compiled.options)
    for name, value in keywords.items():
        if name not in known:
            raise TypeError(f"{compiled.name} has no keyword {name!r}; it has {', '.join(known)}")
        if name in compiled.options and option_text(value) != compiled.options[name]:
            raise ValueError(
                f"this package was compiled with {name}={compiled.options[name]}. "
                f"For another value run `cellgen compile --set {name}={option_text(value)}`"
            )
    if keywords.get("dtype") not in (None, *FLOAT_TYPES):
        raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, not {keywords['dtype']}")
    directions = 2 if keywords.get("bidirectional") else 1
    sized: list[SizedCell] = []
    if _count("num_layers", num_layers) > MOST_LAYERS:
        raise ValueError(f"num_layers is {num_layers}; the limit is {MOST_LAYERS}")
    given = {**keywords, "input_size": input_size, "hidden_size": hidden_size}
    for _ in range(num_layers):
        sized += [_cell_above(sized[-1], directions, given) if sized else size_cell(compiled, given)] * directions
    shapes = zip(*(cell.signature.argument_shapes[1:] for cell in sized))
    for argument, (first, *above) in zip(sized[0].signature.arguments[1:], shapes):
        if other := next((shape for shape in above if shape != first), None):
            raise ValueError(
                f"further inputs go to every layer, but {argument.name!r} would be {' by '.join(map(str, first))} wide "
                f"in the first and {' by '.join(map(str, other))} above it. Give it a width that does not depend on D, "
                "or stack single layers"
            )
    holders = [parameters.create(c.signature.parameters, keywords.get("device"), keywords.get("dtype")) for c in sized]
    chosen = {name: keywords[name] for name in settings if name in keywords}
    layer: Layer = layer_class(sized, holders, custom_inits=custom_inits, **chosen)
    layer.reset_parameters()
    return layer


def _cell_above(below: SizedCell, directions: int, given: Mapping[str, Any]) -> SizedCell:
    *leading, width = below.signature.output_shapes[0]
    arriving, cell = (*leading, directions * width), below
    taken_form = _check_forms(below, directions)
    if len(arriving) == len(taken_form.axes) and taken_form.axes[-1] is None and not taken_form.bare:
        try:
            cell = size_cell(below.compiled, {**given, "input_size": arriving[-1]})
        except ValueError as broken:
            why = f"the output of one layer, {list(arriving)}, sets the input_size of the next"
            raise ValueError(f"{below.compiled.name} cannot be stacked, as {why}: {broken}") from None
    if (taken := cell.signature.argument_shapes[0]) != arriving:
        joined = ", with both directions joined on its last axis," * (directions - 1)
        raise ValueError(
            f"{below.compiled.name} cannot be stacked: a layer's output{joined} is {list(arriving)}, but the next "
            f"one's input {cell.signature.arguments[0].name!r} is {list(taken)}. Give the output the input's shape, "
            "as with flatten or view, and write D for the input's last axis; or stack single layers"
        )
    return cell


def _check_forms(below: SizedCell, directions: int) -> Form:
    """That of the first input, if an output can be one."""
    compiled, name = below.compiled, below.signature.arguments[0].name
    made, taken = compiled.output_forms[0], compiled.argument_forms[0]

    def described(form: Form, shape: tuple[int, ...]) -> str:
        sizes = (str(size) if axis is None else compiled.lengths[axis] for axis, size in zip(form.axes, shape))
        return f"[{', '.join(sizes)}]"

    if made.indices != taken.indices:
        holds = ["holds indices" if form.indices else "does not hold indices" for form in (made, taken)]
        why = f"a layer's output {holds[0]}, but the next one's input {name!r} {holds[1]}"
    elif (made.has_lengths or taken.has_lengths) and made.axes != taken.axes:
        why = (
            f"a layer's output is {described(made, below.signature.output_shapes[0])}, "
            f"but the next one's input {name!r} is {described(taken, below.signature.argument_shapes[0])}"
        )
    elif directions > 1 and made.axes[-1] is not None:
        why = f"its directions would be joined along the length {compiled.lengths[made.axes[-1]]!r}"
    else:
        return taken
    raise ValueError(f"{compiled.name} cannot be stacked: {why}. Use single layers, one after the other")


def size_cell(compiled: CompiledCell, given: Mapping[str, Any]) -> SizedCell:
    dims: list[int] = []
    for name, default in compiled.dims.items():
        if given.get(name) is not None:
            dims.append(_count(name, given[name]))
        elif default is not None:
            dims.append(_count(name, default(*dims)))
        elif name in compiled.unused_dims:
            dims.append(0)
        else:
            raise TypeError(f"{compiled.name} needs the keyword {name}, which is one of its widths")
    # A stand-in below 1 breaks one of the cell's conditions, which `sized` explains.
    dims = [size or compiled.unused_dims[name](*dims) for name, size in zip(compiled.dims, dims)]
    sized = compiled.sized(tuple(dims))
    signature = sized.signature
    sides = (size for shape in signature.weights if len(shape) > 1 for size in shape)
    for widest, limit, counted in (
        (max(*dims, *sides, *signature.held), MOST_FEATURES, "all axes counted whose entries meet"),
        (max(signature.widths), LARGEST_VALUE, "all axes counted"),
    ):
        if widest > limit:
            raise ValueError(f"{compiled.name} would have a value {widest} wide, {counted}; the limit is {limit}")
    return sized


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        shown = repr(value) if value is None or isinstance(value, numbers.Number | str) else f"a {type(value).__name__}"
        raise TypeError(f"{name} must be an integer, not {shown}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)

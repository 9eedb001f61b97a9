"""The torch back end: the generated step function, run wave by wave under autograd."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls import saving
from ..calls.job import Job, Tensors, output_dtypes, with_initial_states
from ..calls.ordering import order_steps
from ..calls.unused import Usage, root_states, with_gradient_masks
from ..internals import is_under_functorch, transforms_allowed
from ..layouts import Steps, Waves
from ..uploads import upload
from .operations import LONGEST_SUM, summable
from .positions import Extent


class Wave(NamedTuple):
    nodes: int
    edges: int = 0
    parents: Any = None  # for each edge, its parent's position in the wave
    extents: Sequence[Extent] = ()  # of the sequences in its slots

    def from_parent(self, value: Tensor) -> Tensor:
        return _gathered(value, self.parents)

    def mask_at_edges(self, unused: Tensor | None) -> Tensor | None:
        return None if unused is None else self.from_parent(unused)

    def zero_leaves(self, value: Tensor) -> Tensor:
        is_parent = torch.zeros(self.nodes, 1, dtype=torch.bool, device=value.device).index_fill(0, self.parents, True)
        return torch.where(is_parent, value, 0)

    def sum_children(self, value: Tensor) -> Tensor:
        terms = summable(value, self.edges)
        return terms.new_zeros(self.nodes, *value.shape[1:]).index_add(0, self.parents, terms).to(value.dtype)

    def max_children(self, value: Tensor) -> Tensor:
        empty = value.new_full((self.nodes, *value.shape[1:]), -torch.inf)
        return empty.scatter_reduce(0, self.parents.view(-1, *[1] * (value.dim() - 1)).expand_as(value), value, "amax")


def _gathered(rows: Tensor, index: Tensor) -> Tensor:
    """Its gradient is an `index_add`."""
    return summable(rows, len(index)).index_select(0, index).to(rows.dtype)


def run(job: Job, operands: Tensors, run_direction: Any = None) -> list[Tensor | None]:
    """Outputs and then final states, as `Backend.forward` gives them, but differentiable to any order."""
    inner = torch.promote_types(job.dtype, torch.float32)
    operands = [None if operand is None else operand.to(inner) for operand in with_initial_states(job, operands)]
    count = len(operands) // len(job.reverse)
    kind = job.device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if casts else contextlib.nullcontext():
        directions = [
            (run_direction or _run_direction)(job, operands[i * count : (i + 1) * count], reverse, inner)
            for i, reverse in enumerate(job.reverse)
        ]
    outputs, finals = (list(zip(*results)) for results in zip(*directions))
    joined = [
        torch.cat(parts, 1).to(dtype) if wanted else None
        for parts, dtype, wanted in zip(outputs, output_dtypes(job), job.wanted)
    ]
    return [*joined, *(torch.stack(parts).to(job.state_dtype) for parts in finals), *root_states(job, joined)]


def bind(job: Job, weights: Any, given: Tensors, everything: Wave, sequences: int, dtype: torch.dtype) -> Any:
    """What the generated `bind` returns for one direction's row inputs, and then the extents of the cell's lengths."""
    cell, inputs = job.cell, list[Any]()
    for spec, value in zip(cell.signature.inputs, given):
        if value is None and spec.source not in ("keys", "unused"):
            rows = sequences if spec.by_sequence else everything.edges if spec.on_edges else everything.nodes
            value = torch.zeros((), dtype=dtype, device=job.device).expand(rows, spec.width)
        inputs.append(value)
    counts = {spec.position: value for spec, value in zip(cell.signature.inputs, inputs) if spec.source == "length"}
    extents = [Extent.of(counts[place], capacity, dtype, job.device) for place, capacity in enumerate(cell.lengths)]
    code, wave = cell.compiled.module("torch_ops"), everything._replace(extents=extents)
    return *code.bind(cell.dims, weights, inputs, wave, dtype, job.device), extents


def _run_direction(job: Job, operands: Any, reverse: bool, dtype: torch.dtype) -> tuple[list[Any], list[Tensor]]:
    signature, code, layout = job.cell.signature, job.cell.compiled.module("torch_ops"), job.layout
    first_input = len(signature.weights)
    first_state = first_input + len(signature.inputs)
    if isinstance(layout, Waves):
        rows, edge_rows, sequences = layout.node_rows, layout.edge_rows, layout.node_rows[:0]
        everything = Wave(job.rows, job.edges, torch.repeat_interleave(layout.child_starts.diff()))
    else:
        sizes, rows, sequences = order_steps(layout, reverse, job.batch_first)
        rows = edge_rows = upload(rows, job.device)
        sequences = upload(sequences, job.device)
        everything = Wave(len(rows))
    orders = [sequences if spec.by_sequence else edge_rows if spec.on_edges else rows for spec in signature.inputs]
    inputs = [one if one is None else one.index_select(0, order) for one, order in zip(operands[first_input:], orders)]
    dims, weights = job.cell.dims, operands[:first_input]
    hoisted, statics, constants, of_wave, extents = bind(job, weights, inputs, everything, len(sequences), dtype)
    shared = _for_each_wave([*weights, *statics])

    def step(values: Sequence[Tensor], states: Sequence[Tensor], wave: Wave) -> Any:
        given = next(shared)
        running = [static if len(static) == wave.nodes else static[: wave.nodes] for static in given[first_input:]]
        if extents:
            wave = wave._replace(extents=[extent.first(wave.nodes) for extent in extents])
        return of_wave(dims, given[:first_input], constants, running, values, states, wave)

    if isinstance(layout, Steps):
        by_wave, finals = _run_steps(step, hoisted, sizes or [0], operands[first_state:], sequences)
    else:
        widths = [state.width for state in signature.states]
        empty = [torch.empty(0, width, dtype=dtype, device=job.device) for width in widths]
        by_wave, finals = _run_forest(step, hoisted, code.HOISTED_ON_EDGES, layout, everything, empty), []

    def in_callers_order(parts: Sequence[Tensor]) -> Tensor:
        return parts[0].new_zeros(job.rows, parts[0].shape[1]).index_copy(0, rows, torch.cat(list(parts)))

    return [in_callers_order(parts) if wanted else None for parts, wanted in zip(zip(*by_wave), job.wanted)], finals


def _for_each_wave(weights: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Autograd keeps one running sum for a weight's or a static's gradient. Here those of runs of waves are joined
    in float64."""
    yield from itertools.repeat(weights, LONGEST_SUM)
    wide = [summable(weight, LONGEST_SUM + 1) if weight.requires_grad else weight for weight in weights]
    while True:
        yield from itertools.repeat([copy.to(weight.dtype) for copy, weight in zip(wide, weights)], LONGEST_SUM)


def _split(value: Tensor | None, sizes: list[int]) -> Sequence[Tensor | None]:
    return [None] * len(sizes) if value is None else torch.split(value, sizes)


def _run_steps(
    step: Any, hoisted: Sequence[Tensor], sizes: list[int], initial: Sequence[Tensor], sequences: Tensor
) -> tuple[list[Any], list[Tensor]]:
    by_wave, finished = [], []
    states = [state.flatten(0, -2).index_select(0, sequences) for state in initial]  # a `step` keeps a layer axis
    for size, *values in zip(sizes, *(_split(value, sizes) for value in hoisted)):
        if size < len(states[0]):
            finished.append([state[size:] for state in states])
            states = [state[:size] for state in states]
        outputs, states = step(values, states, Wave(size))
        by_wave.append(outputs)
    slots = sequences.argsort()
    return by_wave, [torch.cat(parts).index_select(0, slots) for parts in zip(states, *reversed(finished))]


def _run_forest(
    step: Any, hoisted: Sequence[Tensor], on_edges: Sequence[bool], forest: Waves, everything: Wave, empty: list[Tensor]
) -> list[Any]:
    node_starts, edge_starts = forest.node_starts.tolist(), forest.edge_starts.tolist()
    node_counts, edge_counts = forest.node_starts.diff(), forest.edge_starts.diff()
    sizes = node_counts.tolist() or [0], edge_counts.tolist() or [0]
    pieces = [_split(value, sizes[edges]) for value, edges in zip(hoisted, on_edges)]
    children = forest.children.cpu()
    wave_of_child = torch.searchsorted(forest.node_starts, children, right=True) - 1
    by_wave: list[Any] = []
    done: list[Sequence[Tensor]] = []
    for number, (nodes, edges) in enumerate(zip(*sizes)):
        span = slice(edge_starts[number], edge_starts[number] + edges)
        states = empty
        if edges:
            # Only the waves that hold children are joined, which keeps a deep tree linear.
            sources, source = wave_of_child[span].unique(return_inverse=True)
            joined_starts = node_counts[sources].cumsum(0) - node_counts[sources]
            index = (children[span] - forest.node_starts[sources][source] + joined_starts[source]).to(empty[0].device)
            states = [_gathered(torch.cat(parts), index) for parts in zip(*(done[s] for s in sources.tolist()))]
        wave = Wave(nodes, edges, everything.parents[span] - node_starts[number])
        outputs, new_states = step([piece[number] for piece in pieces], states, wave)
        by_wave.append(outputs)
        done.append(new_states)
    return by_wave


def differentiate(job: Job, operands: Tensors, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    """What `Backend.backward` gives, by running forward again. With grad enabled, it is itself differentiable."""
    with torch.enable_grad():
        # Aliases make these partial derivatives, as they must be when one operand was computed from another.
        aliases = [o.view_as(o) if o is not None and need else o for o, need in zip(operands, needed)]
        results = run(job, with_gradient_masks(job, aliases, gradients))
    pairs = [(r, g) for r, g in zip(results, gradients) if r is not None and g is not None and r.requires_grad]
    if not pairs:
        return [None] * len(operands)
    sources = [alias for alias, need in zip(aliases, needed) if alias is not None and need]
    ends, incoming = zip(*pairs)
    found = iter(torch.autograd.grad(ends, sources, incoming, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if need else None for need in needed]


def _pull_back(job: Job, operands: Tensors, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    """`differentiate` for where autograd is off or taken over: inside an operator, and under `torch.func`."""

    def results(*sources: Tensor) -> list[Tensor | None]:
        supply = iter(sources)
        everything = run(job, [next(supply) if need else operand for operand, need in zip(operands, needed)])
        return [result for result, gradient in zip(everything, gradients) if gradient is not None]

    pull_back = torch.func.vjp(results, *(operand for operand, need in zip(operands, needed) if need))[1]
    found = iter(pull_back([gradient for gradient in gradients if gradient is not None]))
    return [next(found) if need else None for need in needed]


def run_with_gradient_masks(job: Job, operands: Tensors) -> Sequence[Tensor | None]:
    """`run`, for a loss that may leave some of the results out."""
    results = run(job, operands)
    if not job.cell.gradient_masks or not any(result is not None and result.requires_grad for result in results):
        return results
    # In a closure, or transforms would take the job apart.
    masked: Tensors = _MaskedGradients.apply(lambda: job, len(results), *results, *operands)  # type: ignore[no-untyped-call]
    return masked


class _MaskedGradients(torch.autograd.Function):
    """Hands results on. Autograd skips a tensor that the loss does not use, but not some of a tensor's rows. When that
    matters, backward runs the job again with its gradient masks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(get_job: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if result is None else result.clone() for result in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        get_job, ctx.count, *tensors = inputs
        ctx.job, operands = get_job(), tensors[ctx.count :]
        ctx.resets = ctx.job.cell.reset is not None and operands[ctx.job.cell.reset] is not None
        ctx.transformed = is_under_functorch()
        if ctx.transformed:
            ctx.save_for_backward(*operands)
            ctx.save_for_forward(*operands)
        else:
            saving.save(ctx, ctx.job, None, operands)
        ctx.shapes = [None if result is None else (result.shape, result.dtype) for result in output]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        job, usage = ctx.job, Usage(ctx.job, gradients)
        needed = [need and use for need, use in zip(ctx.needs_input_grad[2 + ctx.count :], usage.operands())]
        if not any(needed) or not usage.differs_by_row(ctx.resets):
            return None, None, *gradients, *[None] * len(needed)
        if ctx.transformed:
            found = _pull_back(job, with_gradient_masks(job, ctx.saved_tensors, gradients), gradients, needed)
        else:
            found = differentiate(job, saving.restore(ctx)[1], gradients, needed)
        return None, None, *[None] * ctx.count, *found

    @staticmethod
    def jvp(ctx: Any, _job: None, _count: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(
            like and torch.zeros(like[0], dtype=like[1], device=ctx.job.device) if tangent is None else tangent.clone()
            for tangent, like in zip(tangents, ctx.shapes)
        )


class TorchBackend:
    """The same behind the back ends' interface, so that torch.compile sees one operator and not a loop."""

    def saved_bytes(self, job: Job) -> int:
        return 0

    def forward(self, job: Job, operands: Tensors, save: bool) -> tuple[Tensors, Sequence[Any], Tensor | None]:
        results, count = run(job, operands), len(job.wanted)
        finals = results[count : count + len(job.cell.states)]
        return results[:count], finals, torch.empty(0, dtype=torch.uint8, device=job.device) if save else None

    def backward(
        self, job: Job, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        with transforms_allowed():
            found = _pull_back(job, operands, gradients, needed)
        return [
            None if gradient is None else gradient.clone(memory_format=torch.contiguous_format) for gradient in found
        ]

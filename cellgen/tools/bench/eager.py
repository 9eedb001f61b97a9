"""Any cell as plain PyTorch: a loop over steps, recursion over nodes, or a loop over levels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...frontend.tracing.annotations import ArgumentKind, read_arguments
from ...runtime import Forest, parameters
from ..oracle.forms import as_dims
from ..oracle.own_loop import bottom_up, children_of
from .batched import Batched
from .levels import Levels
from .positions import PositionMasks
from .recording import RecordedCalls, Stage, extract, frontier
from .workload import Workload


class Recorded(nn.Module):
    """One of a layer's cells in three stages, each from lists of tensors to a list.

    `per_call` does what depends only on parameters and statics. With `hoist`, `per_row` does what depends only on
    those parameters and the inputs. `cell` does the rest, and returns the output and then the states.
    """

    def __init__(self, workload: Workload, layer: Any, index: int, hoist: bool):
        super().__init__()
        cell, base, capacities = workload.load_cell(), layer._sized[index], workload.capacities(layer)
        sized, compiled = base.at(tuple(capacities.values())), base.compiled
        self.sized, self.signature = sized, sized.signature
        self.values = parameters.read(layer.cells[index], sized.paths)
        self.like = torch.empty(0, device=workload.device, dtype=workload.dtype)
        self.ragged = list(capacities) * workload.ragged_positions
        widths = [*base.dims, *base.signature.widths, *(extent for value in self.values for extent in value.shape)]
        tape = RecordedCalls(self.like)
        positions = PositionMasks(tape, {name: capacities[name] for name in self.ragged}, widths)
        example = base.at(tuple((capacities | positions.primes).values()))

        weights = {spec.name: tape.weight(value) for spec, value in zip(self.signature.parameters, self.values)}
        arguments = read_arguments(cell.function)
        names = [one.name for one in (*self.signature.arguments, *self.signature.states)]
        shapes = dict(zip(names, (*example.signature.argument_shapes, *example.signature.state_shapes)))
        values = {one.name: tape.rows(shapes[one.name], one.kind, one.indices) for one in arguments}
        # The output's padding is 0, and so is that of the states that start at 0.
        zeroed = [one.name for one in arguments if one.kind is ArgumentKind.STATE and one.initial == 0]
        for name in zeroed:
            positions.known_zero(values[name])
        dims = dict(zip(compiled.dims, sized.dims)) | as_dims(capacities | positions.primes)
        run = Batched(tape, positions, values[names[0]], weights, dims)
        options = {name: value for name, value in workload.settings.items() if name in compiled.options}
        new = run.step(cell.function, arguments, values, options)
        states = [state.name for state in self.signature.states]
        new |= {one.name: new[one.name].long() for one in arguments if one.indices and one.name in states}
        results = [positions.filled(new[name]) if name in (None, *zeroed) else new[name] for name in (None, *states)]

        def of_kind(kind: ArgumentKind) -> list[Tensor]:
            return [values[argument.name] for argument in arguments if argument.kind is kind]

        given = [*weights.values(), *tape.constants, *of_kind(ArgumentKind.STATIC), run.ones, *positions.masks.values()]
        self.operands = [*self.values, *tape.constants.values()]
        fixed = frontier(results, [Stage.CALL, Stage.SEQUENCE]) or [run.ones]
        by_row = (frontier(results, [Stage.INPUT]) if hoist else []) or of_kind(ArgumentKind.INPUT)
        carried: list[Tensor] = [values[name] for name in states]
        if of_kind(ArgumentKind.CHILDREN):
            carried += [*of_kind(ArgumentKind.EDGE), run.family.parent, run.counts, run.family.rank]
        self.per_call = extract([given], fixed)
        self.per_row = extract([fixed, of_kind(ArgumentKind.INPUT)], by_row)
        self.cell = extract([fixed, by_row, carried], results)

    def arguments(self, kind: str, x: Tensor, further: Mapping[str, Tensor]) -> list[Tensor]:
        """An index gets the axis of width 1 that the caller leaves out."""
        found = []
        for argument, shape in zip(self.signature.arguments, self.signature.argument_shapes):
            if argument.kind == kind:
                value = further.get(argument.name, x)
                rank = len(shape) + (2 if kind == "Input" and self.sized.states else 1)
                found.append(value if value.dim() == rank else value.unsqueeze(-1))
        return found

    def initial(self, rows: int) -> list[Tensor]:
        like, forms = self.like, self.sized.compiled.state_forms
        learned = self.sized.initial_states(self.sized.dims, self.values, like.dtype, like.device)
        states = [
            like.new_full((rows, *shape), initial) if row is None else row.expand(rows, width).reshape(rows, *shape)
            for (_, width, initial), shape, row in zip(self.signature.states, self.signature.state_shapes, learned)
        ]
        return [state.long() if form.indices else state for state, form in zip(states, forms)]


class StepsLoop(nn.Module):
    """The loop alone, in a form that TorchScript takes."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, fixed: list[Tensor], rows: list[list[Tensor]], state: list[Tensor]) -> Tensor:
        outputs = []
        for row in rows:
            results = self.cell(fixed, row, state)
            outputs.append(results[0])
            state = results[1:]
        return torch.stack(outputs)


class SequenceLoop(nn.Module):
    def __init__(self, recorded: Recorded) -> None:
        super().__init__()
        self.recorded, self.steps = recorded, StepsLoop(recorded.cell)

    def forward(self, x: Tensor, **further: Tensor) -> Tensor:
        recorded, batch = self.recorded, x.shape[1]
        statics, masks = recorded.arguments("Static", x, further), [further[f"{n}_mask"] for n in recorded.ragged]
        fixed = recorded.per_call([*recorded.operands, *statics, recorded.like.new_ones(batch, 1), *masks])
        rows = recorded.per_row(fixed, [value.flatten(0, 1) for value in recorded.arguments("Input", x, further)])
        by_step = [list(row) for row in zip(*(value.unflatten(0, (-1, batch)).unbind(0) for value in rows))]
        output: Tensor = self.steps(fixed, by_step, recorded.initial(batch))
        return output.squeeze(2) if recorded.sized.compiled.output_forms[0].bare else output


def by_level(recorded: Recorded, x: Tensor, further: Mapping[str, Tensor], forest: Forest) -> Callable[[], Tensor]:
    plan, no_children = Levels(forest), recorded.initial(0)
    structure = [[level.parent, level.counts.to(recorded.like.dtype), level.ranks] for level in plan.levels]

    def forward() -> Tensor:
        fixed = recorded.per_call([*recorded.operands, recorded.like.new_ones(1, 1)])
        inputs = [value.index_select(0, plan.order) for value in recorded.arguments("Input", x, further)]
        rows = list(zip(*(value.split(plan.sizes) for value in recorded.per_row(fixed, inputs))))
        on_edges = recorded.arguments("Edge", x, further)

        def step(index: int, children: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            edges = [value[plan.levels[index].edges] for value in on_edges]
            results = recorded.cell(fixed, rows[index], [*(children or no_children), *edges, *structure[index]])
            return results[0], results[1:]

        return plan.run(step)

    return forward


def by_recursion(recorded: Recorded, x: Tensor, further: Mapping[str, Tensor], forest: Forest) -> Callable[[], Tensor]:
    children, order, no_children = children_of(forest), bottom_up(forest), recorded.initial(0)
    edge_to = {child: edge for edge, child in enumerate(forest.edges.child.tolist())}
    on_edges, structure = recorded.arguments("Edge", x, further), []
    for below in children:
        ranks = torch.arange(len(below), device=x.device)
        edges = [value[[edge_to[child] for child in below]] for value in on_edges]
        structure.append([*edges, torch.zeros_like(ranks), recorded.like.new_full((1, 1), len(below)), ranks[:, None]])

    def forward() -> Tensor:
        fixed = recorded.per_call([*recorded.operands, recorded.like.new_ones(1, 1)])
        rows = list(zip(*(value.split(1) for value in recorded.arguments("Input", x, further))))
        results: list[list[Tensor]] = [[] for _ in order]
        for node in order:
            states = [torch.cat(parts) for parts in zip(*(results[child][1:] for child in children[node]))]
            results[node] = recorded.cell(fixed, rows[node], [*(states or no_children), *structure[node]])
        return torch.cat([result[0] for result in results])

    return forward

"""From the tape of a tree's node to a cell that has been checked on a forest."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CellError
from ...frontend.context import error
from ...frontend.language.value import Value
from ...frontend.tracing.trace import add_input, add_state, finish, tracing
from ...ir.cell import Argument
from ...ir.graph import Node, ancestors
from ...ir.types import STEP
from ...runtime import Forest, noise
from ...runtime.calls.run import run
from ...runtime.imports import whole_imports
from ...runtime.request import Request, Stack
from ..capture.replay import TapeReplay
from ..capture.step_trace import StepFailed, StepTrace, rehearse
from ..capture.tape import Tape
from ..lowering.casts import THRESHOLDS
from ..lowering.lowerer import Lowerer
from ..lowering.refusals import mixes_rows
from ..lowering.step import LoweringReplay, StandIns, with_weights
from ..lowering.tree_leaves import with_own_branch, with_zero_child
from ..modules.calling import state_name
from ..modules.nodes import Children, NodeCalling, row_shape, unused_prime
from ..rules.draws import Draw, DrawLayout, SameDraws
from . import check, importing, plan_cache
from .fused import StepPlan
from .sandbox import dotted, sandboxed
from .sizes import check_uses, outlined_sizes
from .weights import Like

_FOREST = ((), (), (), (0,), (1, 2), (), (), (), (), (), (3, 4, 5), (6, 7, 8, 9, 10))
_CHANGES = (
    "A cell treats all numbers of children but 0 alike: reduce over them with sum, mean, max or softmax, and use "
    "len(children) only as it is, to multiply or divide a tensor"
)
_SINGLES_OUT = (
    "this picks out one child, or has children meet each other. An imported node treats its children alike, and "
    "reduces them with sum, mean, max, softmax or a product with weights. For positions, write a @cell with child(v, k)"
)

Draws = Sequence[tuple[int, DrawLayout]]  # the salt and the layout of each array of uniform numbers in one call


def node_importer(module: nn.Module, calling: NodeCalling, like: Any) -> plan_cache.Importer:
    """In the place of `import_step`. Its cell serves only the sizes that it was made for."""
    return lambda *given: importing.Import(_import(module, calling, like, tuple(sorted(given[-1]))), None)


def check_counts(module: nn.Module, calling: NodeCalling, like: Like, counts: Collection[int]) -> None:
    """That the cell is right for nodes with so many children too. Call it inside `surroundings.isolated()`."""
    convention = calling.convention(module)
    usual = rehearse(convention, calling.made(like), detailed=True).tape

    def tape_of(count: int) -> Tape:
        try:
            return rehearse(convention, calling._replace(children=count).made(like), detailed=count == 1).tape
        except StepFailed as failure:
            where = failure.args[1:] if failure.file else convention.definition()
            raise CellError(f"on nodes with {count} children, the module {failure.message}", *where) from None

    tapes = {count: tape_of(count) for count in sorted(counts)}
    if others := [count for count, tape in tapes.items() if not _is_scaled(usual, calling.children, tape, count)]:
        shown = " or ".join(map(str, others))
        if any(map(_has_threshold, (usual, *[tapes[count] for count in others]))):
            message = f"the module does something else on nodes with {shown} children. {_CHANGES}"
            raise CellError(message, *convention.definition())
        with plan_cache.lock:
            _import(module, calling, like, (), [*[()] * others[-1], *map(range, others)], shown)


def _has_threshold(tape: Tape) -> bool:
    """If not, another branch that is equal on random numbers is equal on all."""
    return any(type(event) is tuple and event[0].name.removesuffix("_") in THRESHOLDS for event in tape.events)


def _is_scaled(usual: Tape, prime: int, tape: Tape, count: int) -> bool:
    """Whether `tape` is `usual` with `count` in the place of `prime`."""

    def scaled(size: int) -> int:
        return size if size % prime else size // prime * count

    def leaves(of: Tape) -> list[Any]:
        pairs = zip(of.captured, of.captured_tensors())
        return [repr(leaf.tolist()) if slot in of.literals and not leaf.is_meta else id(leaf) for slot, leaf in pairs]

    numbers = [type(number)(count) if number == prime else number for number in usual.numbers]
    if repr(numbers) != repr(tape.numbers) or leaves(usual) != leaves(tape):
        return False
    if count == 1 and usual.key() != tape.key():  # torch itself takes other paths at that size
        found, expected = (outlined_sizes(one, usual) for one in (tape, usual))
        return found is not None and all(new in (old, scaled(old)) for old, new in zip(expected or (), found))
    return (
        usual.key() == tape.key()
        and all(new in (old, scaled(old)) for old, new in zip(usual.sizes, tape.sizes))
        and all(tuple(map(scaled, old.shape)) == new.shape for old, new in zip(usual.tensors, tape.tensors))
    )


@whole_imports()
def _import(
    module: nn.Module,
    calling: NodeCalling,
    like: Like,
    free: tuple[int, ...],
    nodes: Children = _FOREST,
    counts: str = "0 to 5",
) -> StepPlan:
    """The cell is checked on `nodes`, which have `counts` children."""
    convention, examples = calling.convention(module), calling.made(like)
    traced = rehearse(convention, examples, detailed=True)
    tape, sandbox = traced.tape, importing.sandbox_for(traced)
    again, half = _with_more_children(module, calling, like, traced), len(tape.methods) // 2
    # If the module calls the same methods at a leaf, a cell with no branch for leaves is tried first. A cell's mean of
    # no children is 0, where torch's is NaN.
    is_alike = tape.methods[:half] == tape.methods[half:] and not (calling.leaves == "empty" and "mean" in tape.methods)
    for branches in (False, True) if is_alike else (True,):
        with sandboxed():
            stand = importing.stand_ins_for(convention, tape, range(len(tape.captured)), tape, free, sandbox)
            try:
                plan, draws = _trace(module, calling, traced, stand, branches)
            except CellError as refusal:
                if refusal.message.startswith(mixes_rows().message):
                    raise CellError(_SINGLES_OUT, *refusal.args[1:]) from None
                raise
            if again and _trace(module, *again, stand, branches)[0].cell.key != plan.cell.key:
                raise CellError(
                    f"the module uses its number of children as a size. {_CHANGES}", *convention.definition()
                )
        try:
            difference = _difference(module, calling, like, traced, stand, plan, draws, nodes)
        except StepFailed as failure:
            where = failure.args[1:] if failure.file else convention.definition()
            message = f"on nodes with {counts} children, the module {failure.message}"
            raise CellError(message, *where) from failure.__cause__
        if difference is None:
            return plan
    raise CellError(
        f"{difference} differs between the module and its trace on nodes with {counts} children. {_CHANGES}",
        *convention.definition(),
    )


def _with_more_children(
    module: nn.Module, calling: NodeCalling, like: Like, traced: StepTrace
) -> tuple[NodeCalling, StepTrace] | None:
    """A trace at another prime, which must give the same cell. None if the module takes another branch there."""
    sizes = [*traced.tape.all_sizes(), *traced.tape.numbers]
    batch, calling = calling.children, calling._replace(children=unused_prime(sizes))
    convention = calling.convention(module)
    with contextlib.suppress(StepFailed):
        other = rehearse(convention, calling.made(like), detailed=True)
        if other.tape.key() == traced.tape.key():
            try:
                check_uses(traced.tape, other.tape, batch)
            except CellError as cause:
                raise CellError(f"this uses the number of children as a size. {_CHANGES}", *cause.args[1:]) from None
            return calling, other
    return None


def _trace(
    module: nn.Module, calling: NodeCalling, traced: StepTrace, stand: StandIns, branches: bool
) -> tuple[StepPlan, tuple[Draws, Draws]]:
    """With `branches`, a leaf runs its own half of the tape. Also the draws of a node with children, and of a leaf."""
    tape, half, convention = traced.tape, 1 + len(calling.states), calling.convention(module)
    with tracing(tree=True) as trace:
        trace.pinned = trace.graph.location = convention.definition()
        lowerer = Lowerer(trace, stand.paths, calling.children)
        rows = lowerer.rows
        kind = STEP.shaped(*rows.widths(row_shape(calling.x.shape)))._replace(indices=calling.x.dtype == torch.int64)
        argument = Argument("x", kind)
        x = add_input(trace, argument)
        states = [add_state(trace, state_name(at), rows.widths(s.shape), 0.0) for at, s in enumerate(calling.states)]
        tensors = [stand.sandbox.example(tensor, "positive").clone() for tensor in tape.tensors[: tape.inputs]]
        for tensor, value in zip(tensors, (x, *states, x)):
            lowerer.give(tensor, value)
        for tensor in tensors[half + 1 :]:
            lowerer.assign(tensor, lambda _: Value(trace.graph.value(0)), [torch.zeros(tensor.shape)])

        def taken(result: Tensor, shape: Sequence[int]) -> Node:
            if any(size % calling.children == 0 for size in result.shape):
                raise error("the module returns a row for each child. Reduce them to the node, as with sum(dim=0)")
            return trace.graph.move(trace.graph.reshape(lowerer.take(result)._node, rows.widths(shape)), STEP)

        lowering = LoweringReplay(tape, stand.sandbox, lowerer, stand.free)
        results = lowering.run(tensors, stand.captured)
        shapes = [row_shape(results[0].shape), *(state.shape for state in calling.states)]
        if math.prod(shapes[0]) != results[half].numel():
            raise error(f"the output is {list(results[0].shape)} at a node, but {list(results[half].shape)} at a leaf")
        roots, at_leaves = (list(map(taken, part, shapes)) for part in (results[:half], results[half:]))
        own, others = (_draws_of(nodes, lowerer.rows.drawn) for nodes in (roots, at_leaves))
        if not branches:
            others = [(salt, layout) for salt, layout in own if layout.rows is None or calling.leaves == "zeros"]
        if branches:
            roots = with_own_branch(roots, at_leaves)
        elif calling.leaves == "zeros":
            roots = with_zero_child(roots)
        output, *new_states = map(Value, roots)
        cell, weights = with_weights(finish(trace, convention.name, "", [argument], output, new_states), lowerer)
    places = {id(path): place for place, path in enumerate(stand.paths.values())}
    sources = tuple(places[id(path)] for path in weights.paths)
    sized, dtypes = importing.sized_cell(cell, convention), lowering.dtypes([0, half] * kind.indices)
    return StepPlan(sized, weights, sources, tuple(stand.free), (None,), dtypes), (own, others)


def _draws_of(roots: Sequence[Node], drawn: Mapping[int, DrawLayout]) -> Draws:
    return sorted((node.attrs["salt"], drawn[node.attrs["salt"]]) for node in ancestors(roots) if node.op == "noise")


class _SameDraws(SameDraws):
    """Gives a replay over a forest the cell's random numbers, for one node after another."""

    def __init__(
        self, spaces: Collection[str], draws: tuple[Draws, Draws], dtype: torch.dtype, nodes: Children
    ) -> None:
        counts = {"node": len(nodes), "edge": sum(map(len, nodes))}
        keys = {space: noise.draw_keys(counts[space], torch.device("cpu"), dtype) for space in spaces}
        unread = torch.zeros((len(nodes), 2), dtype=dtype)
        self._coming: list[tuple[Tensor, int, DrawLayout]] = []
        for node, (children, end) in enumerate(zip(nodes, itertools.accumulate(map(len, nodes)))):
            for salt, layout in draws[0 if children else 1]:
                if layout.rows is not None and children:
                    self._coming.append((keys["edge"][end - len(children) : end], salt, layout))
                else:
                    self._coming.append((keys.get("node", unread)[node : node + 1], salt, layout))

    def uniform(self, draw: Draw) -> Tensor:
        if 0 in draw.shape:
            return torch.zeros(tuple(draw.shape))
        keys, salt, layout = self._coming.pop(0)
        return layout.numbers(keys, salt, draw.shape)


def _difference(
    module: nn.Module,
    calling: NodeCalling,
    like: Like,
    traced: StepTrace,
    stand: StandIns,
    plan: StepPlan,
    draws: tuple[Draws, Draws],
    nodes: Children,
) -> str | None:
    """What differs between the module's recursion over a forest and the cell."""
    convention, sandbox = calling.over_forest(module, nodes, like), stand.sandbox
    example = calling.x._replace(shape=row_shape(calling.x.shape)).made(len(nodes), like)
    example = example if example.is_floating_point() else example.squeeze(1)  # a single index has no axis
    given = example if like[1].type == "meta" else sandbox.example(example, "positive").detach().to(example)
    given.requires_grad_(given.is_floating_point())
    whole = rehearse(convention, [given], detailed=True, keep=True)
    if not any(tensor.is_meta for tensor in whole.tape.tensors):
        importing.refuse_if(check.unrecorded_difference(convention, whole, [given]), convention)

    stand_ins = {id(real): leaf for real, leaf in zip(traced.tape.captured_tensors(), stand.captured)}
    pairs = [(child, parent) for parent, children in enumerate(nodes) for child in children]
    forest = Forest.from_edges(child=[c for c, _ in pairs], parent=[p for _, p in pairs], num_nodes=len(nodes))
    names = tuple(map(state_name, range(len(calling.states))))
    learned = {f"{dotted(path)}" + "'" * at: leaf for at, (leaf, path) in enumerate(stand.paths.items())}

    def leaves_of(other: StepTrace) -> list[Tensor]:
        tape = other.tape
        pairs = zip(tape.captured, tape.captured_tensors())
        return [
            sandbox.copy(t) if at in tape.literals or id(t) not in stand_ins else stand_ins[id(t)] for at, t in pairs
        ]

    def run_both(seed: int, kind: str) -> list[check.Summary]:
        x = sandbox.example(example, kind)
        with (
            noise.keys_from(seed),
            check.GivenDraws(_SameDraws(plan.cell.compiled.random_spaces, draws, sandbox.dtype, nodes)),
        ):
            expected = TapeReplay(whole.tape, sandbox).run([x.clone()], leaves_of(whole))
        dtype = sandbox.dtype if plan.cell.largest_integer is None else torch.float64
        values = plan.parameters(leaves_of(traced), traced.tape.numbers, (dtype, torch.device("cpu")))
        request = Request(x.to(dtype) if x.is_floating_point() else x, None, {}, collect=names, forest=forest)
        with noise.keys_from(seed):
            output, _, states = run(Stack([plan.cell], [values], "torch"), request)
        found = [value.reshape(other.shape) for value, other in zip((output, *map(states.get, names)), expected)]
        return check.summarise(convention, whole, (expected, found), {"x": x} | learned)

    with sandboxed():
        difference = check.lasting_difference(run_both, sandbox.dtype, "positive")
    return difference and difference.rstrip("'")

"""Chooses a cell's linear states, and splits the cell into parts that run one after the other.

| Part | Does |
|---|---|
| `before` | the states that the linear ones do not feed, and what the others need of the inputs |
| `chunk` | a matrix state, a chunk at a step |
| `summary`, `carry`, `rerun` | or else states in small blocks, with time as rows |
| `after` | the remaining states and results |

Each is an ordinary cell, so `before` and `after` may be split again. Parts hand values on by name: an input is called
what an earlier part emits. No name of a user's has a space.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ...ir.cell import Argument, StateSpec, TracedCell
from ...ir.graph import Graph, Node, ancestors, descendants
from ...ir.ops import Kind
from ...ir.types import STEP, Outer, size_of
from ...ir.width import ONE, Width
from .blocks import Blocks, carry_cell, find_blocks, summary_cell, with_float32_factors
from .chunk import chunk_cell
from .groups import Group, NotChunked, StateFlow, check_linear, fed_by
from .matrix import MatrixUpdate, NeedsWholeState, find_matrix_update, viewed

OUTPUT = "the output"  # among the names of a cell's results


class Sizes(NamedTuple):
    """What the choice between the loop and this form goes by. See `runtime.signature.LinearForm`."""

    width: Width
    keys: Width
    values: Width
    writes: int
    recalls: int
    decays: Width
    block: int


def split(cell: TracedCell) -> Split:
    """Raises `NotChunked` if a state with no chunked form is larger than all those that have one."""
    if cell.layout != "Steps":
        raise NotChunked("the nodes of a tree form no sequence")
    if cell.lengths:
        along = next((node for node in ancestors(cell.roots) if node.args and node.type.lengths), None)
        raise NotChunked("a cell with a Length runs step by step", along)
    flow, forms, failures = StateFlow(cell), dict[Group, MatrixUpdate | None](), dict[Group, NotChunked]()
    cycles = flow.cycles()
    for group in [group for group in cycles if flow.remembers(group)] or cycles:
        try:
            forms[group] = _form_of(flow, group)
        except NotChunked as cause:
            failures[group] = cause
    if max(map(flow.size, failures), default=0) > sum(map(flow.size, forms)):
        raise next(iter(failures.values()))
    group, update = next(iter(forms.items()))
    if update is not None:
        return Split(flow, group, update, {})
    blocks = find_blocks(flow, group)
    for _ in range(2):  # a state may only be able to join once one between it and the group has
        for other in cycles:
            if other not in failures and not forms.get(other) and flow.can_run_alone(group | other):
                with contextlib.suppress(NotChunked):
                    check_linear(cell, group | other)
                    blocks, group = find_blocks(flow, group | other), group | other
    return Split(flow, group, None, blocks)


def all_parts(cell: TracedCell, steps: Iterable[int]) -> Iterator[tuple[str, TracedCell, bool]]:
    """Each with its name, and whether it may be split in turn. A chunk has one of `steps`."""
    try:
        found = split(cell)
    except NotChunked:
        return
    variants = {
        "chunk": [f"chunk_{count}{resets}" for count in steps for resets in ("", "_resets")],
        "summary": ["summary", *["summary_wide"] * (found.sizes.block > 1)],
    }
    for name in (name for part in found.parts for name in variants.get(part, [part])):
        yield name, found.part(name), bool({"before": found.earlier, "after": found.later}.get(name))


def _form_of(flow: StateFlow, group: Group) -> MatrixUpdate | None:
    """None stands for small blocks."""
    check_linear(flow.cell, group)
    index, *others = group
    misread = None
    try:
        if not others:
            return find_matrix_update(flow, index)
    except NotChunked as cause:
        misread = cause if isinstance(cause, NeedsWholeState) else None
    try:
        find_blocks(flow, group)
    except NotChunked as mixing:
        with contextlib.suppress(NotChunked):
            if not others:
                return find_matrix_update(flow, index, vectors=True)
        raise misread or mixing from None
    return None


class Split:
    def __init__(self, flow: StateFlow, group: Group, update: MatrixUpdate | None, blocks: dict[str, Blocks]) -> None:
        self.cell = cell = flow.cell
        self.group, self.update, self.blocks, self.later = group, update, blocks, flow.later(group)
        self.earlier = frozenset(range(len(cell.states))) - group - self.later
        self.leaves_a_loop = bool(self.earlier | self.later)
        self.names: dict[Node, str] = {}  # of the values that pass between parts
        self._emitted: dict[str, dict[str, Node]] = {"before": {}, "rerun": {}, "after": {}}
        results = {OUTPUT: cell.output, **{s.name: new for s, new in zip(cell.states, cell.new_states)}, **cell.emitted}
        if update is not None:
            del results[cell.states[update.state].name]
            new = cell.output.graph.rewrite(results.values(), lambda node, args: update.replaced.get(node))
            results = {name: new[node] for name, node in results.items()}
            self.names |= {read: read.attrs["name"] for read in update.reads}
        self._new_states = [results.get(spec.name, new) for spec, new in zip(cell.states, cell.new_states)]
        self._nodes = ancestors([*results.values(), *self._operands()])
        reads = descendants(self._nodes, self.names.__contains__)
        self._fed, self._late = fed_by(group, self._nodes), fed_by(self.later, self._nodes) | reads
        self._fed.update(self._new_states[index] for index in group)  # even one that has no memory
        for operand in self._operands():
            self.names[operand] = self._hand_on(operand)
        self.results = {name: self._hand_on(node, is_result=True) for name, node in results.items()}
        self._inputs = {part: self._find_inputs(part) for part in ("after", "rerun")}

    @property
    def parts(self) -> tuple[str, ...]:
        middle = ("chunk",) if self.update else ("summary", "carry", "rerun")
        first, last = ((part,) * bool(self._emitted[part]) for part in ("before", "after"))
        return (*first, *middle, *last)

    @property
    def decay(self) -> str | None:
        """The name under which a chunk gets it."""
        return self.names[self.update.decay] if self.update and self.update.decay else None

    @property
    def recalled(self) -> tuple[tuple[str, str, str | float], ...]:
        def scalar(node: Node | None) -> str | float:
            return 1.0 if node is None else float(node.attrs["value"]) if node.op == "const" else self.names[node]

        pairs = [(one.key, one.recall.query) for one in (self.update.writes if self.update else ()) if one.recall]
        return tuple((self.names[key], self.names[query.vector], scalar(query.scalar)) for key, query in pairs)

    @property
    def sizes(self) -> Sizes:
        width = sum((self.cell.states[index].type.size for index in self.group), Width.of(0))
        if (update := self.update) is None:
            gains = (spec for spec in self.part("summary").states if spec.name.startswith("gain of "))
            return Sizes(width, ONE, ONE, 0, 0, ONE, len(list(gains)) // len(self.group))
        recalls, decays = sum(bool(w.recall) for w in update.writes), update.decay.width if update.decay else ONE
        return Sizes(width, update.key.extent, update.value.extent, len(update.writes), recalls, decays, 0)

    def part(self, name: str) -> TracedCell:
        """A chunk is asked for by its steps, as `chunk_32` or `chunk_32_resets`. `summary_wide` runs in float64."""
        if name.startswith("chunk"):
            assert self.update is not None
            _, steps, *resets = name.split("_")
            return chunk_cell(self.cell, self.update, self.names, int(steps), bool(resets))
        if name in self._emitted:
            return self._cut_out(name)
        rerun = self._cut_out("rerun")
        summary = summary_cell(rerun, self.blocks)
        if name == "carry":
            return carry_cell(rerun, summary, self.blocks)
        return summary if name == "summary" else with_float32_factors(summary)

    def _operands(self) -> list[Node]:
        """What a chunk needs of each step."""
        if (update := self.update) is None:
            return []
        reads = [*update.reads.values(), *(write.recall for write in update.writes if write.recall)]
        scaled = [*(read.query for read in reads), *(write.value for write in update.writes if write.value)]
        scalars = (one.scalar for one in scaled if one.scalar and one.scalar.op != "const")
        vectors = (*(one.vector for one in scaled), *(write.key for write in update.writes))
        return [*vectors, *scalars, *filter(None, [update.decay])]

    def _hand_on(self, node: Node, is_result: bool = False) -> str:
        """The name under which later parts and the caller find a value. A result is never the caller's own tensor."""
        source = viewed(node.graph.move(node, STEP))
        if source.op == "input" and (source in self._late or not is_result):
            return str(source.attrs["name"])
        part = "after" if node in self._late else "rerun" if node in self._fed else "before"
        emitted = self._emitted[part]
        name = next((name for name, value in emitted.items() if value is source), f"{part} {len(emitted)}")
        emitted[name] = source
        return name

    def _states_of(self, part: str) -> list[int]:
        return sorted({"before": self.earlier, "rerun": self.group, "after": self.later}[part])

    def _roots(self, part: str) -> list[Node]:
        return [*self._emitted[part].values(), *(self._new_states[index] for index in self._states_of(part))]

    def _find_inputs(self, part: str) -> dict[Node, str]:
        """The values that `part` takes from earlier ones. It repeats pointwise work, which may be on larger values."""
        if part == "rerun" and self.update:
            return {}
        remembered = fed_by(self.earlier, self._nodes)
        drawn = descendants(self._nodes, lambda node: node.op == "noise")  # only one part may draw random numbers

        def is_given(node: Node) -> bool:
            if node in self._late or node.outer is not Outer.STEP:
                return False
            if node in self._fed:
                return part == "after"
            is_costly = node.op in ("state", "matmul", "noise") or (node.kind is Kind.FOLD and node in remembered)
            return is_costly or (node.op == "lift" and node in drawn)

        return {node: self._hand_on(node) for node in ancestors(self._roots(part), stop=is_given) if is_given(node)}

    def _cut_out(self, part: str) -> TracedCell:
        states = self._states_of(part)
        updates = {index: self._new_states[index] for index in states}
        return _sub_cell(self.cell, part, self._emitted[part], updates, self._inputs.get(part, {}))


def _sub_cell(
    cell: TracedCell, part: str, emitted: Mapping[str, Node], updates: Mapping[int, Node], inputs: Mapping[Node, str]
) -> TracedCell:
    graph, numbers = Graph(), {index: number for number, index in enumerate(updates)}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node in inputs:
            flat = graph.add("input", name=inputs[node], type=node.type.shaped(size_of(node.shape)))
            return graph.reshape(flat, node.shape)
        if node.op == "state" and node.attrs["index"] in numbers:
            return graph.add("state", index=numbers[node.attrs["index"]], type=node.type)
        return None

    new = graph.rewrite([*emitted.values(), *updates.values()], rule)
    # The runtime hands every part its initial states. A cell needs a state and an input, even if it uses none.
    specs = [cell.states[index]._replace(initial=0.0) for index in updates] or [StateSpec("no state", STEP, 0.0)]
    return cell._replace(
        name=f"{cell.name}, {part}",
        arguments=_arguments(new[root] for root in (*emitted.values(), *updates.values())) or cell.arguments[:1],
        states=tuple(specs),
        output=new[next(iter(emitted.values()))],
        new_states=tuple(new[node] for node in updates.values()) or (graph.full(0, STEP),),
        emitted={name: new[node] for name, node in emitted.items()},
    )


def _arguments(roots: Iterable[Node]) -> tuple[Argument, ...]:
    types = {n.attrs["name"]: n.type for n in ancestors(roots) if n.op == "input" and n.attrs["name"][0] != "@"}
    return tuple(Argument(*pair) for pair in sorted(types.items(), key=lambda pair: -pair[1].outer))

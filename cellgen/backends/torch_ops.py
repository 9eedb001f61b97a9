"""Prints a cell as torch operations: the work on parameters that every back end needs, and the torch back end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..ir.cell import TracedCell
from ..ir.graph import Node, Space, ancestors, descendants
from ..ir.names import Namer
from ..ir.ops import POINTWISE
from ..ir.width import ONE, dim_identifier
from ..passes.boundary import Step
from .text import literal, render_template, source_lines

_ROWS = {Space.SEQUENCE: "batch", Space.NODE: "wave.nodes", Space.EDGE: "wave.edges"}


def render(cell: TracedCell, step: Step) -> dict[str, str]:
    once = _Printer(cell)
    prepare = list(once.lines(ancestors((*step.weight_values, *step.static_values))))

    roots = (*step.outputs, *step.new_states)
    nodes = ancestors(roots)
    recurrent = descendants(nodes, lambda node: node.op == "state")
    # A broadcast is free, so the loop makes its own instead of receiving one.
    in_loop = recurrent | {n for n in ancestors(roots, stop=lambda n: n not in recurrent) if n.op == "spread"}
    crossing = [n for n in ancestors(roots, stop=lambda n: n not in in_loop) if n not in in_loop]
    hoisted = [node for node in crossing if node.space >= Space.NODE]
    rows = _Printer(cell)
    text = render_template(
        "torch_ops.py.j2",
        name=cell.name,
        dims=", ".join(map(dim_identifier, cell.dims)),
        prepare=prepare,
        weights=once.tuple(step.weight_values),
        statics=once.tuple(step.static_values),
        before=list(rows.lines(ancestors(crossing))),
        loop=list(rows.lines(node for node in nodes if node in in_loop)),
        hoisted=rows.tuple(hoisted),
        on_edges=tuple(node.space == Space.EDGE for node in hoisted),
        outputs=rows.tuple(step.outputs),
        new_states=rows.tuple(step.new_states),
    )
    return {"torch_ops.py": text}


class _Printer:
    def __init__(self, cell: TracedCell) -> None:
        self.cell = cell
        self.names: dict[Node, str] = {}
        self._namer = Namer()

    def tuple(self, nodes: Iterable[Node]) -> str:
        names = [self.names[node] for node in nodes]
        return f"({', '.join(names)}{',' * (len(names) == 1)})"

    def lines(self, nodes: Iterable[Node]) -> Iterator[str]:
        location = None
        for node in nodes:
            if node.location and node.location != location and node.args:
                location = node.location
                yield f"# {source_lines([location])[0]}"
            if node not in self.names:
                self.names[node] = self._namer(node.name or (node.attrs[0] if node.op == "param" else node.op))
            yield f"{self.names[node]} = {self._expression(node, [self.names[arg] for arg in node.args])}"

    def _expression(self, node: Node, args: list[str]) -> str:
        if node.op in POINTWISE:
            return POINTWISE[node.op].torch.format(*args)
        width = node.width.python()
        match node.op:
            case "const":
                return f"torch.full((1,), {literal(node.attrs[0])}, dtype=dtype, device=device)"
            case "training":
                return "torch.full((1,), float(training), dtype=dtype, device=device)"
            case "eye":
                return f"torch.eye({width}, dtype=dtype, device=device)"
            case "param":
                return f"parameters[{[p.name for p in self.cell.parameters].index(node.attrs[0])}]"
            case "input" if node.attrs[0] == "@keys":
                return f"keys.get({node.space.name.lower()!r})"
            case "input" if node.space == Space.SEQUENCE:
                return f"arguments[{[a.name for a in self.cell.arguments].index(node.attrs[0])}]"
            case "input" | "weight" | "state":
                return f"{node.op}s[{node.attrs[0]}]"
            case "noise":
                leading = [node.height.python()] if node.height else [_ROWS[node.space]] if node.space in _ROWS else []
                return f"_runtime.random_like({args[0]}, {node.attrs[0]}, [{', '.join([*leading, width])}], device)"
            case "spread":
                return f"{args[0]}.expand({_ROWS[node.space]}, -1)" if node.space in _ROWS else args[0]
            case "expand":
                return f"{args[0]}.expand(*{args[0]}.shape[:-1], {width})"
            case "slice":
                return f"{args[0]}.narrow(-1, {literal(node.attrs[0])}, {width})"
            case "slice_rows":
                return f"{args[0]}.narrow(0, {literal(node.attrs[0])}, {literal(node.height)})"
            case "concat" | "concat_rows":
                return f"torch.cat([{', '.join(args)}], {-1 if node.op == 'concat' else 0})"
            case "transpose":
                return f"{args[0]}.T"
            case "sum" | "max":
                return f"{args[0]}.{'sum' if node.op == 'sum' else 'amax'}(-1, keepdim=True)"
            case "sum_children" | "max_children" | "from_parent":
                return f"wave.{node.op}({args[0]})"
            case "matmul" if node.attrs[1] == ONE:
                return f"F.linear({args[0]}, {args[1]})"
            case "matmul":
                return f"_runtime.grouped_linear({args[0]}, {args[1]}, {literal(node.attrs[1])})"
            case "detach":
                return f"{args[0]}.detach()"
            case "custom_grad":
                return f"_runtime.custom_grad({', '.join(args)})"
        assert node.op == "normalized", node
        return args[0]

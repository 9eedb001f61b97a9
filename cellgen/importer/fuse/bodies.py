"""Makes of a loop's body the function that rehearsals call. Real steps never run it: they run the loop itself."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection
from typing import Any

from ..loops.rehearsal import LEAVES, PURE_BUILTINS
from .variables import assigned, in_scope

NAME, _HOOKS, _ITEM = "__cellgen_step__", "__cellgen__", "__cellgen_item__"

_REFUSED: dict[Any, str] = {
    **dict.fromkeys((ast.Try, ast.TryStar), "try, and a fused loop raises no errors to catch"),
    **dict.fromkeys((ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith), "yield or await"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "an import"),
    **dict.fromkeys((ast.Global, ast.Nonlocal), "global or nonlocal"),
    **dict.fromkeys((ast.ClassDef, ast.AsyncFunctionDef, ast.Delete, ast.Match), "del, match or a definition"),
}
# What a condition may call and still be worked out apart from its step: none of these changes anything.
_METHODS = frozenset(
    (
        *("all", "any", "sum", "mean", "max", "min", "amax", "amin", "abs", "norm", "item", "count_nonzero", "numel"),
        *("eq", "ne", "lt", "le", "gt", "ge", "equal", "allclose", "isclose", "isnan", "isinf", "isfinite", "size"),
        *("logical_not", "logical_and", "logical_or", "bool", "int", "long", "float", "argmax", "sigmoid", "pow"),
        *("square", "sqrt", "cpu", "detach", "squeeze"),
    )
)
_PLAIN = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Constant, ast.keyword)


def obstacle(loop: ast.For) -> tuple[str, int] | None:
    """A statement that keeps the body from being a function, and its line."""
    found = next((node for node in in_scope(loop.body) if type(node) in _REFUSED), None)
    return None if found is None else (f"the step has {_REFUSED[type(found)]}", found.lineno)  # type: ignore[attr-defined]


def body_function(loop: ast.For, globals_: Collection[str], first_argument: str | None) -> ast.stmt:
    names = assigned([loop.target, *loop.body])
    function: Any = ast.parse(f"def {NAME}({_HOOKS}, {_ITEM}): _ = {_ITEM}").body[0]
    for node in ast.walk(function):
        ast.copy_location(node, loop.target)
    function.body[0].targets = [copy.deepcopy(loop.target)]
    for kind, own in ((ast.Global, names & {*globals_}), (ast.Nonlocal, names - {*globals_})):
        function.body[:0] = [ast.copy_location(kind(sorted(own)), loop.target)] if own else []
    function.body += map(_Body(first_argument).visit, copy.deepcopy(loop.body))
    return function  # type: ignore[no-any-return]


class _Body(ast.NodeTransformer):
    def __init__(self, first_argument: str | None) -> None:
        self._first_argument, self._depth = first_argument, 0  # of loops within the step

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            return node
        return ast.copy_location(super().visit(node), node)

    def visit_For(self, node: ast.For | ast.While) -> Any:
        orelse, node.orelse = node.orelse, []
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        node.orelse = list(map(self.visit, orelse))
        if isinstance(node, ast.For):
            node.iter = _hook("inner", node.iter)
        return node

    visit_While = visit_For

    def visit_Return(self, node: ast.stmt) -> Any:
        return ast.Return(ast.Constant(LEAVES))

    def visit_Break(self, node: ast.Break) -> Any:
        return node if self._depth else self.visit_Return(node)

    def visit_Continue(self, node: ast.Continue) -> Any:
        return node if self._depth else ast.Return()

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """A variable of the enclosing function cannot be annotated."""
        return ast.Pass() if node.value is None else self.generic_visit(ast.Assign([node.target], node.value))

    def visit_If(self, node: ast.If) -> Any:
        exits = (ast.Return, ast.Raise) if self._depth else (ast.Return, ast.Raise, ast.Break)
        if isinstance(node.body[-1], exits) and (test := self._deferred(node.test)) is not None:
            return ast.If(test, [self.visit_Return(node)], list(map(self.visit, node.orelse)))
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> Any:
        test = self._deferred(ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node))
        return self.generic_visit(node) if test is None else ast.Assert(ast.UnaryOp(ast.Not(), test))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        is_index = not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
        return _hook("item", node.value, node.slice) if is_index and isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self._first_argument:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self._first_argument)]
        self.generic_visit(node)
        name = ast.unparse(node.func) if isinstance(node.func, ast.Name | ast.Attribute) else ""
        is_numeric = name in ("float", "int", "min", "max") or name.startswith("math.")
        return _hook("call", node.func, *node.args) if is_numeric and not node.keywords else node

    def _deferred(self, test: ast.expr) -> ast.expr | None:
        """A call of `stops` with the condition as a function of the values that it reads, if it only reads."""
        values: list[ast.expr] = []

        def is_torch(node: ast.expr) -> bool:
            return ast.unparse(node) in ("torch", "torch.linalg")

        def parameterised(node: Any) -> Any:
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
                values.append(node)
                return ast.Name(f"_{len(values)}", ast.Load())
            if isinstance(node, ast.Call):
                own = node.func
                if isinstance(own, ast.Attribute) and own.attr in _METHODS:
                    own = own if is_torch(own.value) else ast.Attribute(parameterised(own.value), own.attr, ast.Load())
                elif isinstance(own, ast.Name) and own.id in PURE_BUILTINS:
                    own = parameterised(own)  # the name may mean something else here
                else:
                    raise LookupError
                return ast.Call(own, list(map(parameterised, node.args)), list(map(parameterised, node.keywords)))
            if isinstance(node, ast.expr) and not isinstance(node, _PLAIN):
                raise LookupError
            pairs = zip(node.ops, node.comparators) if isinstance(node, ast.Compare) else ()
            if any(isinstance(op, ast.Is | ast.IsNot) and not isinstance(other, ast.Constant) for op, other in pairs):
                raise LookupError
            if not isinstance(node, ast.AST):
                return list(map(parameterised, node)) if isinstance(node, list) else node
            return type(node)(**{name: parameterised(value) for name, value in ast.iter_fields(node)})

        try:
            condition = parameterised(test)
        except LookupError:
            return None
        parameters = [ast.arg(f"_{place + 1}") for place in range(len(values))]
        function = ast.Lambda(ast.arguments([], parameters, None, [], [], None, []), condition)
        return ast.copy_location(_hook("stops", function, *map(self.visit, values)), test)


def _hook(name: str, *arguments: ast.expr) -> ast.expr:
    """A call of that method of the `Rehearsal`."""
    return ast.Call(ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load()), list(arguments), [])

"""What the syntax tree says about the variables of a function and of its loops. Every answer errs on the safe side."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Iterator, Sequence

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
JOINS = ("stack", "cat", "concat", "concatenate")


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all below them, but not inside a function or a class that they define."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables of their own scope that these nodes assign to."""
    found: set[str] = set()
    own: set[int] = set()  # the targets of comprehensions, which have a scope of their own
    for node in in_scope(nodes):
        if isinstance(node, ast.comprehension):
            own.update(map(id, ast.walk(node.target)))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and id(node) not in own:
            found.add(node.id)
        elif isinstance(node, ast.FunctionDef):
            found.add(node.name)
    return found


def read(node: ast.AST, skipped: Sequence[ast.AST] = ()) -> set[str]:
    """The names whose values the node may need, in any scope."""
    if any(node is other for other in skipped):
        return set()
    found = {node.id} if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    return found.union(*[read(child, skipped) for child in ast.iter_child_nodes(node)])


def read_first(loop: ast.For) -> set[str]:
    """The names that a step of the loop may read before it has assigned to them."""
    early = read(loop.target)
    _follow(loop.body, _plain_targets([loop.target]), early)
    return early


def read_after(function: ast.FunctionDef, loop: ast.For) -> set[str]:
    """The names whose values at the end of the loop may be read."""
    parents = {id(child): node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    early: set[str] = set()
    _follow(loop.orelse, set(), early)
    node: ast.AST = loop
    while node is not function:  # each block starts afresh, since `break` or an error may skip those within it
        parent = parents[id(node)]
        for block in [value for _, value in ast.iter_fields(parent) if type(value) is list and node in value]:
            rest = block[block.index(node) + 1 :]
            _follow([statement for statement in rest if isinstance(statement, ast.stmt)], set(), early)
        if isinstance(parent, ast.For):
            early |= read_first(parent).union(*map(read, parent.orelse))
        elif not isinstance(parent, ast.If | ast.With | ast.FunctionDef):
            early |= read(parent, loop.body)
        node = parent
    return early


def temporaries(function: ast.FunctionDef, loop: ast.For) -> dict[str, bool]:
    """The variables whose values no step gets from an earlier one, and whether each may be read after the loop."""
    inside = set(map(id, ast.walk(loop)))
    # A closure may read a variable at any time.
    closures = [node for node in in_scope(function.body) if isinstance(node, (*SCOPES, ast.GeneratorExp))]
    shared = declared(function).union(*[read(node) for node in closures if id(node) not in inside])
    later = read_after(function, loop).union(*[read(node) for node in closures if id(node) in inside])
    return {name: name in later for name in assigned([loop.target, *loop.body]) - read_first(loop) - shared}


def changed_in_place(function: ast.FunctionDef) -> set[str]:
    """The variables whose tensors a line of the function may change in place."""
    found: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.AugAssign):
            found |= read(node.target) | assigned([node.target])
        elif (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and node.attr.endswith("_")
        ):
            found |= read(node.value)
    return found


def may_write_after(function: ast.FunctionDef, loop: ast.For) -> bool:
    """Whether a line that may run after the loop assigns to a part of something, or calls for an effect."""
    outer = [node for node in ast.walk(function) if isinstance(node, ast.For | ast.While) and loop in ast.walk(node)]
    inside, first = set(map(id, ast.walk(loop))), min(node.lineno for node in outer)
    return any(
        isinstance(node, ast.AugAssign | ast.Expr)
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Attribute) and node.attr.endswith("_"))
        or (isinstance(node, ast.keyword) and node.arg in ("out", "inplace"))
        for node in ast.walk(function)
        if getattr(node, "lineno", 0) >= first and id(node) not in inside
    )


def declared(function: ast.FunctionDef, kinds: tuple[type, ...] = (ast.Global, ast.Nonlocal)) -> set[str]:
    return {name for node in in_scope(function.body) if isinstance(node, kinds) for name in node.names}  # type: ignore[attr-defined]


def joined_lists(function: ast.FunctionDef) -> dict[str, list[ast.Call]]:
    """The variables that hold a new list which is only appended to and joined, with the calls that join each."""
    fine: set[int] = set()
    calls: dict[str, list[ast.Call]] = collections.defaultdict(list)
    for node in in_scope(function.body):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pairs = [(targets[0], node.value)] if len(targets) == 1 else []
            if pairs and isinstance(targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(targets[0].elts, node.value.elts))
                pairs = [] if any(isinstance(one, ast.Starred) for pair in pairs for one in pair) else pairs
            fine.update(id(target) for target, value in pairs if isinstance(value, ast.List) and not value.elts)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr == "append":
                fine.add(id(node.func.value))
            elif node.func.attr in JOINS and node.args and isinstance(node.args[0], ast.Name):
                fine.add(id(node.args[0]))
                calls[node.args[0].id].append(node)
    unfit, made = declared(function), set[str]()
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            (made if isinstance(node.ctx, ast.Store) else set()).add(node.id)
            unfit.update([node.id] * (id(node) not in fine))
        else:  # the other ways to bind a name
            unfit.update(str(getattr(node, field, "")) for field in ("arg", "name", "asname", "rest"))
    return {name: found for name, found in calls.items() if name in made - unfit}


def _follow(statements: Sequence[ast.stmt], known: set[str], early: set[str]) -> set[str]:
    """Adds to `early` what they may read that is not `known` or assigned first. Returns what is then known."""
    for node in statements:
        if isinstance(node, ast.If):
            early |= read(node.test) - known
            known = _follow(node.body, known, early) & _follow(node.orelse, known, early)
        elif isinstance(node, ast.For):
            early |= (read(node.iter) | read(node.target)) - known
            _follow(node.body, known | _plain_targets([node.target]), early)
            _follow(node.orelse, known, early)
        elif isinstance(node, ast.With):  # whose manager may swallow an error half way through
            early |= set().union(*map(read, node.items)) - known
            _follow(node.body, known, early)
        else:
            early |= read(node) - known
            if isinstance(node, ast.Assign):
                known = known | _plain_targets(node.targets)
            elif isinstance(node, ast.AnnAssign) and node.value is not None:
                known = known | _plain_targets([node.target])
            elif isinstance(node, ast.FunctionDef):
                known = known | {node.name}
    return known


def _plain_targets(targets: Iterable[ast.expr]) -> set[str]:
    found: set[str] = set()
    for target in targets:
        if isinstance(target, ast.Tuple | ast.List):
            found |= _plain_targets(target.elts)
        elif isinstance(target, ast.Starred):
            found |= _plain_targets([target.value])
        elif isinstance(target, ast.Name):
            found.add(target.id)
    return found

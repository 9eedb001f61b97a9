"""Rewrites the loops of a function's syntax tree.

    for t in range(T):      becomes      def __cellgen_step__(__cellgen__, __cellgen_item__):
        h = f(h, x[t])                       nonlocal h, t
                                             t = __cellgen_item__
                                             h = f(h, __cellgen__.item(x, t))
                                         for t in SITE.loop(range(T), __cellgen_step__):
                                             h = f(h, x[t])

`SITE.loop` yields the items of only those steps that are not fused. So the loop keeps its own `break`, `else`, `return`
and line numbers. `SITE` is a global variable, since the code of a function cannot be given new cells.
"""

from __future__ import annotations

import ast
from collections.abc import Callable

from . import bodies, variables
from .sites import LoopFacts

_SEES_LOCALS = frozenset(("locals", "vars", "eval", "exec", "dir"))
_TRAINING = ("backward", "zero_grad")

# From what is known of a loop, or None for a call outside any: the name of its `Site`.
NewSite = Callable[[LoopFacts | None], str]


def rewrite(function: ast.FunctionDef, new_site: NewSite, class_name: str) -> None:
    """Changes the tree in place, with the functions that it defines. `class_name` mangles its private names."""
    nodes = list(variables.in_scope(function.body))
    loops = [node for node in nodes if isinstance(node, ast.For) and _may_be_steps(node, function)]
    sees_locals = any(
        isinstance(node, ast.Call) and getattr(node.func, "id", "") in _SEES_LOCALS and (not node.args or _runs(node))
        for node in nodes
    )
    lists = variables.joined_lists(function) if loops and not sees_locals else {}
    facts = [_facts(function, loop, set(lists), sees_locals, class_name) for loop in loops]
    repeated = {id(one) for node in nodes if isinstance(node, _REPEATING) for one in ast.walk(node)}
    for calls in lists.values():
        for call in calls:
            is_last_use = len(calls) == 1 and id(call) not in repeated
            call.func, call.args = _method(new_site(None), "join"), [call.func, ast.Constant(is_last_use), *call.args]

    globals_, arguments = variables.declared(function, (ast.Global,)), [*function.args.posonlyargs, *function.args.args]
    first = arguments[0].arg if arguments and class_name else None
    steps = [None if fact.obstacle else bodies.body_function(loop, globals_, first) for loop, fact in zip(loops, facts)]
    for loop, fact, step in zip(loops, facts, steps):
        site, argument = new_site(fact), ast.Constant(None) if step is None else ast.Name(bodies.NAME, ast.Load())
        loop.iter = ast.copy_location(
            ast.Call(_method(site, "loop"), [_lazy(loop.iter, site), argument], []), loop.iter
        )
        for block in (
            value for node in (function, *nodes) for _, value in ast.iter_fields(node) if type(value) is list
        ):
            if step is not None and loop in block:
                block.insert(block.index(loop), step)
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            rewrite(node, new_site, class_name)


_REPEATING = (ast.For, ast.While, *variables.COMPREHENSIONS)


def _runs(call: ast.Call) -> bool:
    return call.func.id in ("eval", "exec")  # type: ignore[attr-defined]


def _may_be_steps(loop: ast.For, function: ast.FunctionDef) -> bool:
    """A constructor's loops build things, and one that calls `backward` trains."""
    called = {getattr(node.func, "attr", "") for node in ast.walk(loop) if isinstance(node, ast.Call)}
    return function.name != "__init__" and called.isdisjoint(_TRAINING)


def _facts(function: ast.FunctionDef, loop: ast.For, lists: set[str], sees_locals: bool, class_name: str) -> LoopFacts:
    def mangled(name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__") and class_name.strip("_")
        return f"_{class_name.lstrip('_')}{name}" if is_private else name

    obstacle = ("the function reads its variables by name, as with locals or eval", loop.lineno)
    temporaries, growing = variables.temporaries(function, loop), set()
    for node in variables.in_scope(loop.body):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("append", "extend"):
            growing.add(getattr(node.func.value, "id", ""))  # type: ignore[attr-defined]
    changed = variables.changed_in_place(function) - variables.assigned([loop.target])
    subscripts = [node.slice for node in ast.walk(loop) if isinstance(node, ast.Subscript)]
    return LoopFacts(
        loop.lineno,
        obstacle if sees_locals else bodies.obstacle(loop),
        frozenset(map(mangled, variables.assigned([loop.target, *loop.body]) - temporaries.keys())),
        frozenset(map(mangled, growing - temporaries.keys())),
        {mangled(name): is_used for name, is_used in temporaries.items()},
        frozenset(map(mangled, lists)),
        frozenset(map(mangled, changed)),
        variables.may_write_after(function, loop),
        not changed.isdisjoint(variables.read(loop.iter)),
        any(not variables.assigned([loop.target]).isdisjoint(variables.read(index)) for index in subscripts),
        any(isinstance(node, ast.Break) for node in ast.walk(loop)),
        any(isinstance(node, ast.For | ast.While) for node in variables.in_scope(loop.body)),
    )


def _lazy(iterable: ast.expr, site: str, may_cut: bool = True) -> ast.expr:
    """`zip` and its like hide what they go over, and `range` fixes an export's free size. So the site calls them.

    It also calls `unbind` and `split`, to spare making pieces that the kernels would need joined again.
    """
    if not isinstance(iterable, ast.Call):
        return iterable
    name = getattr(iterable.func, "id", "")
    if name in ("range", "zip", "enumerate", "reversed"):
        method, arguments = "call", [_lazy(argument, site, name != "reversed") for argument in iterable.args]
    elif getattr(iterable.func, "attr", "") in ("unbind", "split") and may_cut:
        method, arguments = "cut", iterable.args
    else:
        return iterable
    return ast.copy_location(ast.Call(_method(site, method), [iterable.func, *arguments], iterable.keywords), iterable)


def _method(site: str, name: str) -> ast.expr:
    return ast.Attribute(ast.Name(site, ast.Load()), name, ast.Load())

"""From a function's code to its syntax tree, and from the rewritten tree to code that can take the old code's place."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import uuid
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from .rewriting import rewrite
from .sites import LoopFacts, Site

# These differ with how the compiler was called, as in a notebook or for a name that the file imports.
_UNCOMPARED = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "PRECALL")
_SITE = "__cellgen_site_"

_rewritten: dict[tuple[Any, ...], tuple[CodeType, dict[str, Site]]] = {}
_originals: dict[CodeType, CodeType] = {}


class NoSource(Exception):
    """The function's source cannot be found, or is not what the function was compiled from."""


def is_fused(code: CodeType) -> bool:
    inner = [one for one in code.co_consts if isinstance(one, CodeType)]
    return any(name.startswith(_SITE) for name in code.co_names) or any(map(is_fused, inner))


def fused_code(function: FunctionType, settings: dict[str, Any]) -> CodeType:
    """Also puts the sites that the code calls among the function's globals."""
    code = _originals.get(function.__code__, function.__code__)
    if code.co_name == "<lambda>" or is_fused(code) or not _has_loops(code):
        return code
    key = code, code.co_filename, code.co_qualname, *settings.values()
    if key not in _rewritten:  # a function that is defined within another is fused at each call of that
        _rewritten[key] = _rewrite(code, function.__globals__, settings)
        _originals.update({_rewritten[key][0]: code} if _rewritten[key][1] else {})
    function.__globals__.update(_rewritten[key][1])
    return _rewritten[key][0]


def _has_loops(code: CodeType) -> bool:
    inner = [one for one in code.co_consts if isinstance(one, CodeType) and not one.co_name.startswith("<")]
    return dis.opmap["FOR_ITER"] in code.co_code[::2] or any(map(_has_loops, inner))


def _rewrite(code: CodeType, scope: dict[str, Any], settings: dict[str, Any]) -> tuple[CodeType, dict[str, Site]]:
    tree, class_name = _definition(code, scope)
    sites: dict[str, Site] = {}
    if not isinstance(tree, ast.FunctionDef):
        return code, sites
    if _outline(_compiled(tree, code, class_name)) != _outline(code):
        raise NoSource("its source is not what it was compiled from")

    def new_site(facts: LoopFacts | None) -> str:
        sites[name := f"{_SITE}{uuid.uuid4().hex}__"] = Site(code.co_filename, settings, facts)
        return name

    rewrite(tree, new_site, class_name)
    return _compiled(tree, code, class_name) if sites else code, sites


def _definition(code: CodeType, scope: dict[str, Any]) -> tuple[ast.AST, str]:
    """A copy of the function's tree, and the name of the class that it is in, or ""."""

    def search(node: ast.AST, class_name: str) -> Iterator[tuple[ast.AST, str]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                line = min(one.lineno for one in (child, *child.decorator_list))
                if (child.name, line) == (code.co_name, code.co_firstlineno):
                    yield copy.deepcopy(child), class_name
            if not isinstance(child, ast.expr):
                yield from search(child, child.name if isinstance(child, ast.ClassDef) else class_name)

    linecache.checkcache(code.co_filename)
    found = next(search(_parsed("".join(linecache.getlines(code.co_filename, scope))), ""), None)
    if found is None:
        raise NoSource("its source cannot be found")
    return found


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when the file was first compiled
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _compiled(tree: ast.FunctionDef, like: CodeType, class_name: str) -> CodeType:
    """Compiles the tree where it has the same variables from outside as `like`, and the same private names."""
    outer = ", ".join(name for name in like.co_freevars if name != "__class__")
    module: Any = ast.parse(f"def outer({outer}):\n class ___{class_name}: pass")
    function = copy.copy(tree)
    function.decorator_list, function.returns, function.args = [], None, copy.deepcopy(tree.args)
    function.args.defaults, function.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    module.body[0].body[0].body = [function]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_qualname.count(".") < 3 or code.co_name != tree.name:
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    prefix = code.co_qualname

    def finished(constant: Any) -> Any:
        if not isinstance(constant, CodeType):
            if type(constant) is str and constant.startswith(f"{prefix}."):  # the name of a class within it
                return like.co_qualname + constant.removeprefix(prefix)
            return constant
        name = like.co_qualname + constant.co_qualname.removeprefix(prefix)
        return constant.replace(co_consts=tuple(map(finished, constant.co_consts)), co_qualname=name)

    made: CodeType = finished(code)
    if made.co_freevars != like.co_freevars:
        raise NoSource("it uses super() in a way that cannot be compiled again")
    return made


def _outline(code: CodeType) -> list[Any]:
    found: list[Any] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    kept = [one for one in dis.get_instructions(code) if one.opname not in _UNCOMPARED]
    for one in kept:
        value = one.argval
        if one.opcode in dis.hasjrel:
            value = sum(other.offset < value for other in kept)
        elif isinstance(value, CodeType):
            value = _outline(value)
        elif not isinstance(value, frozenset):
            value = repr(value)
        found.append((one.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return found

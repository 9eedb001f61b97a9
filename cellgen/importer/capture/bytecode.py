"""The names that each line of a Python function uses, read from its bytecode."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import types
from collections.abc import Sequence, Set
from typing import NamedTuple

# Builtins and methods that reach an attribute whose name is computed.
REFLECTIVE_WRITES = frozenset(("setattr", "delattr", "vars", "__dict__", "__setattr__", "__delattr__"))
REFLECTIVE = REFLECTIVE_WRITES | {"getattr", "hasattr", "__getattribute__", "__getattr__"}
# The methods that change a list, a dict, a set or a deque.
MUTATORS = frozenset(
    (
        *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear"),
        *("sort", "reverse", "rotate", "update", "setdefault", "move_to_end", "add", "discard", "subtract"),
        *("difference_update", "intersection_update", "symmetric_difference_update", "__init__"),
        *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"),
        *("setitem", "delitem", "iadd", "iconcat", "imul", "ior", "iand", "isub", "ixor"),  # in `operator`
    )
)
# Functions whose result can differ between a tensor and an equal one.
_IDENTITY = frozenset(("id", "hash", "is_", "is_not", "is_set_to"))
_CATCHING = frozenset(("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "POP_EXCEPT"))  # the last as a `finally` that returns has


class Line(NamedTuple):
    attributes: frozenset[str]
    globals: tuple[str, ...]
    variables: tuple[str, ...]  # local ones, and those of the closure
    imports: tuple[str, ...]  # relative ones start with dots
    stores: frozenset[str]  # the names that it assigns to or deletes
    reflects: bool
    writes_any_attribute: bool
    mutates: bool  # whether it could change a container
    tests_identity: bool
    is_in_try: bool


def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    groups: dict[int | None, list[dis.Instruction]] = collections.defaultdict(list)
    number = code.co_firstlineno
    for instruction in (instructions := list(dis.get_instructions(code))):
        number = (instruction.positions and instruction.positions.lineno) or number
        if instruction.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL"):
            groups[number].append(instruction)
    tried, matches = _tried(code, instructions), any(one.opname == "MATCH_CLASS" for one in instructions)
    return {number: _line(group, tried, matches) for number, group in groups.items()}


def may_return_true(code: types.CodeType) -> bool:
    """As an `__exit__` does that swallows an error."""
    for before, own in itertools.pairwise(dis.get_instructions(code)):
        value = own if own.opname == "RETURN_CONST" else before
        if own.opname in ("RETURN_VALUE", "RETURN_CONST") and (value.argval or not value.opname.endswith("_CONST")):
            return True
    return False


def _tried(code: types.CodeType, instructions: Sequence[dis.Instruction]) -> set[int]:
    """The offsets of the instructions whose errors may reach an `except`, also by way of a `with` or a `finally`."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = {offset: entry.target for entry in entries for offset in range(entry.start, entry.end)}

    @functools.cache
    def catches(handler: int) -> bool:
        kinds = [one.opname for one in instructions if one.offset >= handler]
        own = itertools.takewhile(lambda kind: kind not in ("RERAISE", "WITH_EXCEPT_START"), kinds)
        if kinds[0] == "PUSH_EXC_INFO" and (kinds[1] == "POP_TOP" or not _CATCHING.isdisjoint(own)):
            return True
        return handlers.get(handler, -1) > handler and catches(handlers[handler])

    return {offset for offset, handler in handlers.items() if catches(handler)}


def _line(instructions: Sequence[dis.Instruction], tried: Set[int], matches: bool) -> Line:
    """A function that `matches` a class may read any attribute of what another of its lines names."""
    attributes, globals_, variables, imports, stores, reflective = (set[str]() for _ in range(6))
    mutates = tests_identity = False
    for place, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        before = instructions[place - 1]
        if kind.endswith(("_ATTR", "_METHOD")) or kind == "IMPORT_FROM":
            attributes.add(name)
            reflective.update(REFLECTIVE & {name})
        elif kind.endswith(("_GLOBAL", "_NAME")) and kind != "IMPORT_NAME":
            globals_.add(name)
            constant = _constant_attribute(instructions[place + 1 :]) if name in ("getattr", "hasattr") else None
            reflective.update(() if constant else REFLECTIVE & {name})
            attributes.update([constant] if constant else ())
        elif "_FAST" in kind or kind.endswith(("_DEREF", "_CLASSDEREF", "_CLOSURE")):
            variables.update(name if isinstance(name, tuple) else [name])
        elif kind == "IMPORT_NAME":
            imports.add("." * instructions[place - 2].argval + name)
        elif kind == "IS_OP":
            tests_identity |= before.opname != "LOAD_CONST"
        if kind.startswith(("STORE_", "DELETE_")) and isinstance(name, str):
            stores.add(name)
        is_in_place = kind == "BINARY_OP" and instruction.argrepr.endswith("=")
        mutates |= is_in_place or kind in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
    names = attributes | globals_
    return Line(
        frozenset(attributes),
        tuple(sorted(globals_)),
        tuple(sorted(variables)),
        tuple(sorted(imports)),
        frozenset(stores),
        bool(reflective) or matches,
        not REFLECTIVE_WRITES.isdisjoint(reflective),
        mutates or bool(reflective) or not MUTATORS.isdisjoint(names),
        tests_identity or not _IDENTITY.isdisjoint(names),
        any(instruction.offset in tried for instruction in instructions),
    )


def _constant_attribute(arguments: Sequence[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")`, also with a constant as the default."""
    kinds = [instruction.opname for instruction in arguments]
    place = next((place for place, kind in enumerate(kinds) if place and kind != "LOAD_ATTR"), len(kinds))
    is_call = kinds[place : place + 2] == ["LOAD_CONST", "CALL"]
    is_call = is_call or kinds[place : place + 3] == ["LOAD_CONST", "LOAD_CONST", "CALL"]
    return arguments[place].argval if is_call and isinstance(arguments[place].argval, str) else None

"""Walks the objects that a step can reach, and takes a snapshot of each before the step can change it.

The walk is lazy: it follows an attribute only once a line of the step has used an attribute of that name. An object
with state that no snapshot shows, such as an iterator, a file or a clock, is *opaque*, and the walk refuses it.
"""

from __future__ import annotations

import collections
import contextvars
import gc
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import internals
from ..internals import HOOKS, MEMBERS
from . import purity
from .purity import ATOMS
from .snapshots import MISSING, Change, Snapshot, copy_of, held, read

MOST_OBJECTS, _MOST_BYTES = 20_000, 1 << 24

# Python and torch use these attributes without any line naming them.
_IMPLICIT = frozenset(
    (
        *("forward", "backward", "setup_context", internals.COMPILED_CALL, "__wrapped__", "__torch_function__"),
        *("__call__", "__enter__", "__exit__", "__getattr__", "__get__", "__set__", "__next__", "__missing__"),
        *("__post_init__", "__matmul__", "__rmatmul__", "__array__", "__instancecheck__", "__class_getitem__"),
        *(name for kind in (int, list, set) for name in dir(kind) if name.startswith("__")),
        *(f"__i{name}__" for name in ("truediv", "floordiv", "mod", "pow", "matmul", "lshift", "rshift")),
    )
) - {"__class__", "__doc__"}
_MODULES_OWN = frozenset(vars(nn.Module()))
_FUNCTION_BASES = torch.autograd.Function.__mro__  # whose `forward` only raises
_UNSEEN_IN_SCRIPTS = ("prim::SetAttr", "prim::Print", "prim::tolist", "aten::tensor_split")
_SETTER = contextvars.Context()  # an opaque object
_IMMUTABLE = 1 << 8  # among a class's flags: it cannot be given attributes
# These give the items of a container without running a method of its subclass.
_ITEMS: dict[type, Any] = {
    base: lambda container, base=base: tuple(base.__iter__(container))
    for base in (tuple, frozenset, list, set, collections.deque)
}


class Replace(NamedTuple):
    """Gives a step other values in the variables and attributes that come into its reach."""

    function: Callable[[Any, Any, Any], Any]  # from a holder, a name and its value to the value that the step is to see
    names: Set[str] | None = None  # those to replace, if not all


class Reachable:
    def __init__(self, replace: Replace | None) -> None:
        self.snapshot = Snapshot()
        self.names = set(_IMPLICIT)  # of the attributes that the step has used, on any object
        self.objects: dict[int, Any] = {}  # all that is in reach, by id
        self.tensors: list[int] = []  # the id of each tensor in reach, once for each place that holds it
        self.functions: dict[int, list[Any]] = {}  # those in reach, by the id of their code
        self.replaced: list[Change] = []
        self.opaque: Any = None  # set by `refuse`
        self.is_halted = False  # once a real step has used something opaque, nothing more is copied
        self.replace = replace
        self._mutates = False  # whether anything that the step has run or reached could change a container
        self._scopes: list[dict[str, Any]] = []  # the copies of tables of attributes
        self._namespaces: list[dict[str, Any]] = []  # the tables of Python modules, whose entries are copied one by one
        self._entries: set[tuple[int, str]] = set()  # that have been copied
        self._classes: set[int] = set()  # that have been copied, with their bases
        self._opened: set[int] = set()  # objects all of whose attributes are in reach

    def refuse(self, name: str, thing: Any) -> None:
        """`thing`, which the step calls `name`, is opaque."""
        raise NotImplementedError

    def places_read(self) -> Iterator[tuple[Any, Any]]:
        """The holder and the name of each variable, attribute and entry of a dict that the step may have read."""
        yield from ((holder, name) for holder, name, _ in self.snapshot.entries)
        for owner, _, table, copy in self.snapshot.tables:
            is_whole = isinstance(owner, dict | types.SimpleNamespace) or id(owner) in self._opened  # as by `str`
            names: Any = copy.keys() if is_whole else copy.keys() & self.names
            if isinstance(owner, nn.Module):
                names = (names - _MODULES_OWN) | {"training"}
            yield from ((owner if isinstance(owner, type) else table, name) for name in names)

    def holding(self, wanted: Callable[[Any], bool]) -> Iterator[Change]:
        """The step's variables and attributes that hold a wanted value, alone or in a shape."""
        for owner, holder, name, value in self.snapshot.values():
            is_used = owner is None or isinstance(owner, dict) or name in self.names
            if is_used and any(map(wanted, value if type(value) in (tuple, torch.Size) else (value,))):
                yield held(holder, name, value)

    def name_of(self, wanted: Callable[[Any], bool]) -> str | None:
        return next((str(name) for _, _, name, value in self.snapshot.values() if wanted(value)), None)

    def _use(self, names: Iterable[str]) -> None:
        """Follows these attributes, on all objects that are in reach now or come into reach later."""
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for value in [table[name] for table in self._scopes if name in table]:
                    self._reach(value, name)
                for table in [table for table in self._namespaces if name in table]:
                    self._entry(table, name)

    def _open(self, thing: Any) -> None:
        """Follows all attributes of this one object."""
        if id(thing) not in self._opened:
            self._opened.add(id(thing))
            for table in filter(None, tables_of(thing)):
                names = [name for name in table.keys() - _MODULES_OWN if type(table[name]) not in ATOMS]
                self._reach_in(table, [name for name in names if not str(name).startswith("__")])

    def _entry(self, holder: Any, name: str, label: str | None = None) -> None:
        """Copies one variable."""
        if (key := (id(holder), name)) not in self._entries:
            self._entries.add(key)
            value = read(holder, name) if self.replace is None else self._replaced(holder, name, read(holder, name))
            self.snapshot.entries.append((holder, name, value))
            if value is not MISSING and type(value) not in ATOMS:
                self._reach(value, label or name)

    def _replaced(self, holder: Any, name: Any, value: Any) -> Any:
        assert self.replace is not None
        function, names = self.replace
        if names is not None and name not in names:
            return value
        if (new := function(holder, name, value)) is not value:
            self.replaced.append(held(holder, name, value))
            self.replaced[-1].put(new)
        return new

    def _table(self, owner: Any, label: str, table: Any) -> dict[Any, Any]:
        """Copies a dict, and follows none of its values."""
        copy = table.copy() if type(table) is dict else copy_of(table)
        if self.replace is not None and copy and isinstance(table, dict):
            names = self.replace.names
            if names is None or not names.isdisjoint(copy):
                for name in [name for name in copy if names is None or name in names]:
                    copy[name] = self._replaced(table, name, copy[name])
        self.snapshot.tables.append((owner, label, table, copy))
        return copy

    def _scope(self, owner: Any, label: str, table: Mapping[str, Any]) -> None:
        """Copies a table of attributes, whose values come into reach when a line names them."""
        if copy := self._table(owner, label, table):
            self._scopes.append(copy)
            self._reach_in(copy, self.names.intersection(copy))

    def _reach_in(self, table: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if type(value := table[name]) not in ATOMS:
                self._reach(value, name)

    def _reach(self, value: Any, name: str) -> None:
        cls, key = type(value), id(value)
        if cls in ATOMS:
            return
        if issubclass(cls, Tensor):
            self.tensors.append(key)
        if key in self.objects or self.is_halted:
            return
        self.objects[key] = value
        kind = "function" if cls is types.FunctionType else purity.kind_of(cls)
        if kind == "opaque" or len(self.objects) > MOST_OBJECTS:
            self.refuse(name, value)
        elif kind != "atom":
            try:
                _VISITORS[kind](self, value, name)
            except RecursionError:  # such as a long linked list
                self.refuse(name, value)

    def _function(self, function: types.FunctionType, name: str) -> None:
        self.functions.setdefault(id(function.__code__), []).append(function)
        if function.__dict__:
            self._scope(function, name, function.__dict__)
        else:  # a shortcut for the usual case, since a step reaches dozens of functions
            self.snapshot.tables.append((function, name, function.__dict__, {}))

    def _builtin(self, function: Any, name: str) -> None:
        owner = function.__self__
        self._mutates = self._mutates or purity.may_mutate(function)
        if owner is not None and not isinstance(owner, types.ModuleType) and type(owner).__name__ != "PyCapsule":
            self._reach(owner, name)
            self._use([function.__name__])
        elif not purity.is_pure(function):
            self.refuse(name, function)

    def _class(self, cls: type, name: str) -> None:
        if purity.is_native(cls) and not purity.is_pure(cls):
            self.refuse(name, cls)
        self._bases(cls)
        self._bases(type(cls))

    def _bases(self, cls: type) -> None:
        if id(cls) in self._classes:
            return
        for base in cls.__mro__[:-1]:
            if id(base) not in self._classes:
                self._classes.add(id(base))
                if base is nn.Module or base is Tensor or base.__flags__ & _IMMUTABLE:
                    continue
                if purity.is_watched(base.__module__) or ("forward" in vars(base) and base not in _FUNCTION_BASES):
                    self._scope(base, base.__name__, vars(base))

    def _module(self, module: types.ModuleType, name: str) -> None:
        table = vars(module)
        self._namespaces.append(table)
        for used in table.keys() & self.names:
            self._entry(table, used)
        if module.__name__.partition(".")[0] != "torch":  # the step may give it a new attribute
            self._table(module, name, table)

    def _object(self, thing: Any, name: str) -> None:
        cls = type(thing)
        is_module, is_local = issubclass(cls, nn.Module), issubclass(cls, threading.local)
        self._bases(cls)
        if cls.__dictoffset__ or is_local:
            table = vars(thing) if is_local else object.__getattribute__(thing, "__dict__")
            self._scope(thing, name, table)
            if is_module:
                self._torch_module(thing, table)
        for base in cls.__mro__[:-1] if hasattr(cls, "__slots__") else ():
            for slot, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    self._entry(thing, slot)
        if not (is_module or issubclass(cls, Tensor) or purity.is_watched(cls.__module__)):
            self._open(thing)  # the lines of its methods are not followed, so they may use any attribute

    def _torch_module(self, module: Any, table: dict[str, Any]) -> None:
        for name in MEMBERS:
            if type(members := table.get(name)) is dict and not members:
                self.snapshot.tables.append((members, name, members, {}))
            elif type(members) is dict or isinstance(members, collections.OrderedDict):
                self._scope(members, name, members)
            elif members is not None and name == MEMBERS[-1]:  # the submodules of a TorchScript module
                for label, method in internals.script_methods(module).items():
                    self._script(method, label)
                for label, child in members.items():
                    self._reach(child, label)
        for name in HOOKS:
            if hooks := table.get(name):
                self._reach(hooks, "a hook")

    def _script(self, script: Any, name: str) -> None:
        internals.forget_optimized_graphs(script)  # a script that has run a few times hides its operations
        graph = script.inlined_graph
        texts = [node for kind in ("aten::str", "aten::format") for node in graph.findAllNodes(kind)]
        shows_tensor = any("Tensor" in str(value.type()) for node in texts for value in node.inputs())
        if shows_tensor or any(map(graph.findAllNodes, _UNSEEN_IN_SCRIPTS)):
            self.refuse(name, script)

    def _container(self, container: Any, name: str) -> None:
        cls = type(container)
        if isinstance(container, dict):
            items = (*(copy := self._table(container, name, container)), *copy.values())
            if isinstance(container, collections.defaultdict):
                self._reach(container.default_factory, name)
        else:
            base = cls if cls in _ITEMS else next(base for base in _ITEMS if issubclass(cls, base))
            items = _ITEMS[base](container)
            if base not in (tuple, frozenset):
                self.snapshot.wholes.append((container, name, _ITEMS[base], items))
        for item in [item for item in items if type(item) not in ATOMS]:
            self._reach(item, name)
        if not cls.__flags__ & _IMMUTABLE:
            self._object(container, name)

    def _wrapper(self, wrapper: Any, name: str) -> None:
        self._mutates |= isinstance(wrapper, types.MethodWrapperType)
        if type(wrapper) is purity.MEMOIZED:  # a step that fills a cache does more than later ones
            self.snapshot.wholes.append((wrapper, name, _misses, _misses(wrapper)))
        if type(wrapper) in (staticmethod, classmethod):  # whose other attributes no lookup finds
            return self._reach(wrapper.__func__, name)
        for item in [wrapper()] if isinstance(wrapper, weakref.ref) else gc.get_referents(wrapper):
            if item is not type(wrapper):
                self._reach(item, name)

    def _buffer(self, thing: Any, name: str) -> None:
        reader = next(reader for cls, reader in purity.READERS.items() if isinstance(thing, cls))
        if getattr(thing, "nbytes", 0) > _MOST_BYTES or getattr(getattr(thing, "dtype", None), "hasobject", False):
            self.refuse(name, thing)
        self.snapshot.wholes.append((thing, name, reader, contents := reader(thing)))
        self._reach(contents, name)
        if type(thing) is contextvars.ContextVar:  # one that has been set cannot be unset
            self._scopes.append(setters := dict.fromkeys(("set", "reset"), _SETTER))
            self._reach_in(setters, self.names.intersection(setters))


_VISITORS: dict[str, Callable[[Reachable, Any, str], None]] = {
    kind: getattr(Reachable, f"_{kind}")
    for kind in ("object", "container", "wrapper", "buffer", "function", "builtin", "script", "class", "module")
}


def tables_of(thing: Any) -> list[Any]:
    """The dicts in which a lookup of an attribute of `thing` could find something of the user's."""
    if isinstance(thing, types.ModuleType):
        return [] if thing.__name__.partition(".")[0] in ("torch", "math", "operator") else [vars(thing)]
    bases = (thing if isinstance(thing, type) else type(thing)).__mro__
    tables: list[Any] = [
        vars(base) for base in bases if not base.__flags__ & _IMMUTABLE and purity.is_watched(base.__module__)
    ]
    own = read(thing, "__dict__")
    if type(own) is dict:
        tables += [own, *[own[name] for name in MEMBERS if isinstance(own.get(name), dict)]]
    return tables


def _misses(memoized: Any) -> int:
    return int(memoized.cache_info().misses)

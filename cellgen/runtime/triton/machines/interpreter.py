"""Runs ordinary `@triton.jit` kernels on CPU tensors. It uses private names of Triton 3.6 to 3.9.

Triton's interpreter is switched on for the length of a pass, not by `TRITON_INTERPRET`, so the same process can also
compile. Programs that wait for one another each get a thread; one runs at a time, and they switch at atomics.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from .. import library
from ..program import Kernel
from ..tiles import Card
from .machine import Grid, Launcher, Machine, Options, Pointer, language_lock

_builder = interpreter.interpreter_builder
_block_types: dict[tuple[str, tuple[int, ...]], Any] = {}


class Observer:
    """Sees what the programs of one launch do to memory. Programs are numbered from 0."""

    def access(self, program: int, addresses: np.ndarray, write: bool) -> None:
        """Comes before a load or store."""

    def atomic(self, program: int, address: int, acquires: bool, releases: bool) -> None:
        """Comes before an atomic on one address."""

    def stalled(self, programs: Sequence[int]) -> None:
        """Every program that has not finished is polling, and nothing has changed since it last looked."""


class TritonInterpreter(Machine):
    patience = 1000  # a program polls again only after the counter has changed, so few polls are needed
    on_host = True

    def __init__(self, processors: int = 4, shared_bytes: int = 32 * 1024, coarse: bool = True, seed: int = 0) -> None:
        super().__init__()
        self._card = Card("interpreter", processors, shared_bytes, 4, "ieee", tensor_cores=True, coarse=coarse)
        self._seed = seed

    def card(self, dtype: torch.dtype) -> Card:
        split = dtype == torch.float32 and not self._card.coarse  # six times the work, so only under `checking()`
        return self._card._replace(itemsize=dtype.itemsize, precision="split" if split else "ieee")

    def allocate(self, size: int, device: torch.device) -> torch.Tensor:
        """Fills the memory with NaN in every float dtype, so that a read of unwritten memory shows in the results."""
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)

    @contextmanager
    def session(self) -> Iterator[None]:
        with language_lock, np.errstate(all="ignore"), _restoring(_interpreted_language()):
            yield

    def observer(self, kernel: Kernel, programs: int, arguments: dict[str, object]) -> Observer | None:
        return None

    def prepare(self, kernel: Kernel, arguments: Sequence[object], options: Options) -> Launcher:
        function = _as_python(kernel.fn)
        parameters = inspect.signature(kernel.fn).parameters

        def launch(grid: Grid, values: Sequence[object]) -> None:
            places = [(x, y, z) for z, y, x in itertools.product(*map(range, reversed(grid)))]
            named = dict(zip(parameters, values))
            bound = [
                value if parameter.annotation is tl.constexpr else _as_value(value, example, parameter.annotation)
                for parameter, value, example in zip(parameters.values(), values, arguments)
            ]
            _builder.set_grid_dim(*grid)
            run = _Run(places, self.observer(kernel, len(places), named), self._seed)
            with _restoring(run.watch_memory()):
                (run.together if options.cooperative else run.in_turn)(lambda: function(*bound))

        return launch


class _Stopped(BaseException):
    """Unwinds a program after another has failed."""


class _Run:
    """The programs of one launch."""

    def __init__(self, places: Sequence[Grid], observer: Observer | None, seed: int) -> None:
        self._places = places
        self._observer = observer
        self._random = random.Random(seed)
        self._current = 0
        self._turns: list[threading.Semaphore] = []
        self._unfinished: set[int] = set()
        self._waiting: dict[int, int] = {}  # program -> the address that it polled in vain
        self._last_poll: dict[int, tuple[int, int]] = {}
        self._errors: list[BaseException] = []

    def in_turn(self, body: Callable[[], None]) -> None:
        for program in range(len(self._places)):
            self._enter(program)
            body()

    def together(self, body: Callable[[], None]) -> None:
        self._turns = [threading.Semaphore(0) for _ in self._places]
        self._unfinished = set(range(len(self._places)))
        threads = [threading.Thread(target=self._program, args=(p, body), daemon=True) for p in self._unfinished]
        for thread in threads:
            thread.start()
        self._switch()
        try:
            for thread in threads:
                thread.join()
        except BaseException as error:  # Ctrl-C: the programs must stop before their tensors are freed
            self._errors.append(error)
            for thread in threads:
                thread.join()
        if self._errors:
            raise self._errors[0]

    def watch_memory(self) -> Any:
        scope = interpreter._LangPatchScope()
        load, store, update = _builder.create_masked_load, _builder.create_masked_store, _builder.create_atomic_rmw
        observer = self._observer

        def report(pointers: Any, mask: Any, write: bool) -> None:
            assert observer is not None
            used = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
            observer.access(self._current, pointers.data[used].astype(np.int64), write)

        def on_load(pointers: Any, mask: Any, *rest: Any, **keywords: Any) -> Any:
            report(pointers, mask, write=False)
            return load(pointers, mask, *rest, **keywords)

        def on_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
            report(pointers, mask, write=True)
            return store(pointers, value, mask, *rest)

        def on_atomic(operation: Any, pointer: Any, value: Any, mask: Any, order: Any, reach: Any) -> Any:
            address = int(pointer.data.item())
            if observer is not None:
                observer.atomic(self._current, address, "ACQUIRE" in order.name, "RELEASE" in order.name)
            old = update(operation, pointer, value, mask, order, reach)
            if self._turns:
                self._yield_after_atomic(address, int(old.data.item()), changed=bool(value.data.any()))
            return old

        scope.set_attr(_builder, "create_atomic_rmw", on_atomic)
        if observer is not None:
            scope.set_attr(_builder, "create_masked_load", on_load)
            scope.set_attr(_builder, "create_masked_store", on_store)
        return scope

    def _yield_after_atomic(self, address: int, seen: int, changed: bool) -> None:
        program = self._current
        if changed:
            self._waiting = {other: polled for other, polled in self._waiting.items() if polled != address}
        elif self._last_poll.get(program) == (address, seen):
            self._waiting[program] = address
        self._last_poll[program] = (address, -1 if changed else seen)
        self._switch()
        self._await_turn(program)

    def _program(self, program: int, body: Callable[[], None]) -> None:
        try:
            self._await_turn(program)
            with np.errstate(all="ignore"):
                body()
        except _Stopped:
            pass
        except Exception as error:
            self._errors.append(error)
        finally:
            self._unfinished.discard(program)
            self._switch()

    def _switch(self) -> None:
        unfinished = sorted(self._unfinished)
        ready = [program for program in unfinished if program not in self._waiting]
        if unfinished and not ready and not self._errors and self._observer is not None:
            try:
                self._observer.stalled(unfinished)
            except Exception as error:
                self._errors.append(error)
        if unfinished:
            self._turns[self._random.choice(ready or unfinished)].release()

    def _await_turn(self, program: int) -> None:
        self._turns[program].acquire()
        if self._errors:
            raise _Stopped
        self._enter(program)

    def _enter(self, program: int) -> None:
        self._current = program
        _builder.set_grid_idx(*self._places[program])


@contextmanager
def _restoring(scope: Any) -> Iterator[None]:
    try:
        yield
    finally:
        scope.restore()


@lru_cache(maxsize=1024)
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    rewritten: Callable[..., Any] = interpreter.InterpretedFunction(function).rewrite()
    return rewritten


def _as_value(argument: Any, example: object, annotation: object = None) -> object:
    if isinstance(example, tuple):
        return tuple(map(_as_value, argument, example))
    if isinstance(example, Pointer):
        kind = tl.pointer_type(getattr(tl, str(example.dtype).removeprefix("torch.")))
        return tl.tensor(interpreter.TensorHandle(np.array([argument], dtype=np.uint64), kind), kind)
    if isinstance(example, int):
        bits = "int64" if annotation is tl.int64 or example >> 31 else "int32"
        return tl.tensor(interpreter.TensorHandle(np.array([argument], bits), getattr(tl, bits)), getattr(tl, bits))
    return argument


def _splat(block: Any, scalar: Any) -> Any:
    """Replaces Triton's `create_splat`, which gives a comparison's result the type of its operands."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _broadcast(left: Any, right: Any) -> tuple[Any, Any]:
    """Replaces Triton's broadcast, which spends half of the interpreter's time building types."""
    shapes = [value.handle.data.shape if value.type.is_block() else () for value in (left, right)]
    if shapes[0] == shapes[1]:
        return left, right
    shape = np.broadcast_shapes(*shapes)
    left = left if shapes[0] == shape else _stretch(left, shape)
    return left, right if shapes[1] == shape else _stretch(right, shape)


def _stretch(value: Any, shape: tuple[int, ...]) -> Any:
    key = value.dtype.name, shape
    if key not in _block_types:
        _block_types[key] = tl.block_type(value.dtype, list(shape))
    data = np.full(shape, value.handle.data, value.handle.data.dtype)
    return tl.tensor(interpreter.TensorHandle(data, value.handle.dtype), _block_types[key])


def _interpreted_language() -> Any:
    scope = interpreter._patch_lang(_interpreted_language)  # patches the modules among this file's globals
    interpreter._patch_builtin(tl.core, _builder, scope)  # `tl.sum` and its kin call through `core`
    interpreter._patch_lang_core(tl.core, scope)
    scope.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: _as_python(self.fn)(*args, **kwargs))
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with numpy 2.4
    scope.set_attr(_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False))
    scope.set_attr(interpreter.interpreter_semantic, "broadcast_impl_value", _broadcast)
    scope.set_attr(_builder, "create_splat", _splat)
    cast, dot, any_reduce = _builder.cast_impl, _builder.create_dot, interpreter.ReduceOps.apply_impl

    # The interpreter holds bfloat16 as uint16, truncates to it, and multiplies the bit patterns.
    def widen(handle: Any) -> Any:
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def exact_cast(source: Any, target: Any) -> Any:
        if target.scalar != tl.bfloat16:
            return cast(widen(source), target)
        rounded = torch.from_numpy(np.array(widen(source).data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def reduce(self: Any, terms: Any) -> Any:  # Triton's own would take a pair of sums number by number
        return tuple(map(self.sum, terms)) if self.combine_fn is library.add_pairs else any_reduce(self, terms)

    scope.set_attr(interpreter.ReduceOps, "apply_impl", reduce)
    scope.set_attr(_builder, "cast_impl", exact_cast)
    scope.set_attr(_builder, "create_dot", lambda a, b, *rest: dot(widen(a), widen(b), *rest))
    return scope

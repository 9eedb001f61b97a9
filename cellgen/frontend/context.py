"""The trace in progress: its graph, what the cell has declared so far, and the user's current line."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from fractions import Fraction
from types import CodeType, FrameType
from typing import Any, Literal, ParamSpec, TypeVar

import torch

from ..errors import CellError
from ..ir.cell import Condition, ParameterSpec, StateSpec
from ..ir.graph import Graph, Location, Node
from ..ir.width import ONE, Width

MOST_NODES = 10_000
MOST_PARTS = 1_000  # of one concatenation, counting the parts of nested ones
LARGEST_INDEX = 2**24 - 1  # kernels hold indices in float32

_NOT_THE_USERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)

P = ParamSpec("P")
R = TypeVar("R")


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_library_file(path: str) -> bool:
    # An installed cellgen keeps its specs inside the package, and their lines count as a user's.
    return path.startswith(_NOT_THE_USERS) and not path.startswith(_NOT_THE_USERS[0] + "specs")


def location_of(file: str, line: int) -> Location:
    return Location(file, line, linecache.getline(file, line).strip())


def error(message: str, *, imported: str | None = None) -> CellError:
    """A mistake at the line that is being traced, or else that is running.

    `imported` says it to someone who wrote plain torch, and knows nothing of the language.
    """
    trace = active.get()
    message = imported if imported and trace is not None and trace.is_imported else message
    if trace is not None and trace.pinned:
        return CellError(message, *trace.pinned)
    frame = user_frame()
    return CellError(message, *location_of(frame.f_code.co_filename, frame.f_lineno)) if frame else CellError(message)


def too_many_operations() -> str:
    """The message for an imported step that is too large."""
    return (
        f"the step has more than {MOST_NODES} operations, which is the limit. A Python loop inside it is unrolled: "
        "work on whole rows instead of single features, or repeat less"
    )


class Trace:
    def __init__(self, tree: bool) -> None:
        self.tree = tree
        self.is_imported = False  # whether it follows plain torch code
        self.graph = Graph()
        self.dims: dict[str, Width | None] = {"input_size": None, "hidden_size": None}
        self.lengths: set[str] = set()  # those of the arguments and states
        self.index_bounds: dict[Node, Width] = {}  # what the result of each argmax is less than
        self.ranges: dict[Node, tuple[float, float]] = {}  # see `tracing.integers`
        self.watched: dict[Node, int] = {}  # integers, each with how many times its size the cell's floats must hold
        self.states: list[StateSpec] = []
        self.state_values: list[object] = []  # the very objects that the function was given
        self.parameters: dict[str, ParameterSpec] = {}
        self.custom_inits: dict[str, Any] = {}
        self.conditions: dict[tuple[str, Width, Width], Condition] = {}
        self.emitted: dict[str, Node] = {}
        self.parts: dict[Node, int] = {}  # how many values were joined to make each
        self.children_read: int | None = None
        self.draws = 0  # random operations so far: the next one's salt
        self.pinned: Location | None = None  # stands in for the running line, when that is not the user's
        self.frames: dict[int, FrameType] = {}  # their variables give values their names
        self.code: CodeType | None = None  # of the cell's function
        self.own_frame: FrameType | None = None  # the one that runs it, below any helper's

    def locate(self) -> None:
        """Notes the user's line, for the nodes that are made next."""
        if len(self.graph.nodes) > MOST_NODES:
            raise error(
                f"the cell has more than {MOST_NODES} operations, which is the limit. A Python loop inside it is "
                "unrolled: work on whole rows instead of single features, and write one step only, as the layer loops",
                imported=too_many_operations(),
            )
        frame = None if self.pinned else user_frame()
        if frame is not None:
            self.frames[id(frame)] = frame
            if self.own_frame is None and self.code is not None:
                self.own_frame = next((f for f, _ in traceback.walk_stack(frame) if f.f_code is self.code), None)
        self.graph.location = location_of(frame.f_code.co_filename, frame.f_lineno) if frame else self.pinned

    def require_equal(self, left: Width, right: Width, reason: str) -> None:
        if left != right:
            if left.lengths or right.lengths:
                raise error(
                    f"{reason}, but {left} is never {right}: a Length equals only itself. "
                    "Line the axes up with v[..., None] or .mT, or reduce over the Length"
                )
            if (left - right - 1).plainly_nonnegative or (right - left - 1).plainly_nonnegative:
                raise error(f"{reason}, but {left} is never {right}. Use linear, chunk or a slice to match them")
            self._require("equal", left, right, reason)

    def require_at_least(self, left: Width, right: Width, reason: str) -> None:
        if not (left - right).plainly_nonnegative:
            if (right - left - 1).plainly_nonnegative:
                raise error(f"{reason}, but {left} is less than {right}")
            self._require("at_least", left, right, reason)

    def divide(self, width: Width, divisor: Width, reason: str) -> Width:
        """The exact quotient, on condition that there is one."""
        self.require_at_least(divisor, ONE, "a divisor must be positive")
        if (quotient := width.quotient(divisor)) is not None:
            return quotient
        if width.number is not None and divisor.number is not None:
            raise error(f"{reason}, but {width} is not a multiple of {divisor}")
        self._require("multiple", width, divisor, reason)
        return width * Fraction(1, divisor.number) if divisor.number else width // divisor

    def _require(self, relation: Literal["equal", "at_least", "multiple"], a: Width, b: Width, reason: str) -> None:
        if a.lengths or b.lengths:
            raise error(f"{reason}, which cannot be told from {a} and {b}, since each call sets a Length anew")
        self.conditions.setdefault((relation, a, b), Condition(relation, a, b, reason, self.graph.location))


active: ContextVar[Trace | None] = ContextVar("cellgen_trace", default=None)

# When set, it is called as `(name, *args, **kwargs)` in place of each operation: that runs a cell without tracing it.
interpreter: ContextVar[Callable[..., Any] | None] = ContextVar("cellgen_interpreter", default=None)

# By name, for the methods of widths and values: the operations are built on those, so they cannot import them.
OPERATIONS: dict[str, Callable[..., Any]] = {}


def current() -> Trace:
    """The trace in progress, with its line brought up to date."""
    trace = active.get()
    if trace is None:
        raise error(
            "cellgen's operations only run inside a function decorated with @cell, while a layer is built. "
            'In an annotation, put them in a function: Init(lambda: param("h0", H))'
        )
    trace.locate()
    return trace


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a public operation of the language."""
    takes_only_a_shape = list(inspect.signature(function).parameters) == ["shape"]

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        run = interpreter.get()
        if run is None or active.get() is not None:
            if len(args) > 1 and takes_only_a_shape:
                raise error(f"a shape is one tuple: write {function.__name__}(({', '.join(map(str, args))}))")
            return function(*args, **kwargs)
        result: R = run(function.__name__, *args, **kwargs)
        return result

    OPERATIONS[function.__name__] = dispatch
    return dispatch

"""What a generated package says about its cell, and the cell at one set of sizes."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .imports import whole_imports
from .internals import constant_for_dynamo
from .layouts import Steps, Waves
from .parameters import Parameter, paths_of

_MOST_CAPACITIES = 256  # sets of lengths that a cell at one set of sizes remembers
_MOST_RECENT = 128  # cells at one set of sizes that stay loaded though no layer has them
_MOST_POSITIONS, _WIDEST = 1 << 24, (1 << 31) - 1  # counts are floats, and kernels index a row in 32 bits
_lock = threading.RLock()

# A cell emits this if it has integers that a float might not hold. No name of a user's has a space.
LARGEST_INTEGER = "largest integer"
IN_PLACE = "in_place"  # the name of a part: see `Tables`
OUTPUT = "the output"  # among the names of a cell's results


class SizedArgument(NamedTuple):
    name: str
    kind: Literal["Input", "Static", "Edge"]
    width: int


class State(NamedTuple):
    name: str
    width: int
    initial: float  # unless the cell lists it in `learned_states`


class SizedInput(NamedTuple):
    """A row per step, node, edge or sequence that the kernels read.

    | `source` | Holds |
    |---|---|
    | `argument`, `static` | argument `position` of the cell; static value `position`, by sequence |
    | `length` | how many positions of length `position` the sequence has |
    | `keys` | what the random masks are made from; absent in eval mode |
    | `counts`, `ranks` | a node's number of children; an edge's position among its siblings |
    | `reset`, `reset_state` | whether the next step that runs is reset; what state `position` then becomes |
    | `unused` | 1 where the loss uses none of the set of results `position`. Only backward reads it |

    An absent `reset`, `reset_state` or `unused` is 0.
    """

    source: str
    position: int
    on_edges: bool
    width: int
    exact: bool  # at least float32, whatever the job's dtype

    @property
    def by_sequence(self) -> bool:
        """Whether it is `[batch, width]`, and so is its gradient."""
        return self.source in ("static", "reset_state", "length")


class Form(NamedTuple):
    """What a tensor of the caller's holds, apart from its shape."""

    axes: tuple[int | None, ...]  # for each, which of the cell's lengths it is
    indices: bool
    bare: bool  # it is a single index, for which the caller's tensors have no axis

    @property
    def has_lengths(self) -> bool:
        return self.axes.count(None) < len(self.axes)


class Limit(NamedTuple):
    """What the indices of an argument or a state must be below."""

    size: int
    lengths: tuple[int, ...]  # and the sequence's own number of positions of each of these


class WeightUse(NamedTuple):
    weight: int
    on_edges: bool
    sources: tuple[int, ...]  # the operands that its left side passes a gradient to


class LinearForm(NamedTuple):
    """How a cell can run in chunks: with a matrix state if it has `writes`, and otherwise with time as rows."""

    parts: tuple[str, ...]  # the cells that it is split into, in running order
    results: Mapping[str, str]  # for the output and all that can be collected, the name that a part gives it
    leaves_a_loop: bool  # whether other states run outside the chunks
    decay: str | None  # the name of that input of a chunk
    recalled: tuple[tuple[str, str, str | float], ...]  # likewise each key that has a recall, its vector and its scalar
    width: int  # of the states that run in them
    keys: int  # the sides of a head's matrix
    values: int
    writes: int  # outer products in a step
    recalls: int  # those of them that read the state
    decays: int  # for each head
    block: int  # with time as rows, about how many entries of the states feed each one


class NotLinear(NamedTuple):
    reason: str
    location: tuple[Any, ...]  # the user's file, line and source, if they are known


class Tables(NamedTuple):
    """The states that a step reads and writes only at computed indices. The part `IN_PLACE` does not copy them."""

    names: tuple[str, ...]
    places: int  # along the indexed axes
    pairs: int  # of indices, which that part compares at each step


class Signature(NamedTuple):
    """The first three fields and the shapes face the caller; the rest, with `states`, face the kernels.

    Kernels see flat rows, so a width here counts all the numbers of a shape.
    """

    arguments: tuple[SizedArgument, ...]
    parameters: tuple[Parameter, ...]
    states: tuple[State, ...]
    weights: tuple[tuple[int, ...], ...]  # shapes
    inputs: tuple[SizedInput, ...]
    products: tuple[WeightUse, ...]
    outputs: tuple[int, ...]  # widths
    # For each weight, input and state, the results of a step that pass it a gradient: a bit for each output, and then
    # for each new state.
    reach: tuple[int, ...]
    widths: tuple[int, ...]  # of all values that have rows
    held: tuple[int, ...]  # of the parts of them that one program of a GPU must hold at once
    argument_shapes: tuple[tuple[int, ...], ...]
    state_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]
    exact_outputs: tuple[bool, ...]  # at least float32, whatever the job's dtype
    lowered_outputs: tuple[bool, ...]  # under autocast the caller gets these in its dtype, and the rest in float32
    limits: Mapping[str, Limit]  # by the name of each argument and state that holds indices
    tables: Tables
    linear: LinearForm | NotLinear


class CompiledCell:
    """One generated package. Its modules `torch_ops`, `c_kernels` and `triton_kernels` load on first use."""

    def __init__(
        self,
        *,
        package: str,
        fingerprint: str,
        name: str,
        layout: type[Steps | Waves],
        dims: Mapping[str, Callable[..., int] | None],
        unused_dims: Mapping[str, Callable[..., int]],
        lengths: Sequence[str],
        argument_forms: Sequence[Form],
        state_forms: Sequence[Form],
        output_forms: Sequence[Form],
        index_checks: Mapping[str, str],
        uses_indices: bool,
        options: Mapping[str, str],
        collectable: Mapping[str, int],
        random_spaces: Sequence[str],
        draws_in_eval: bool,
        learned_states: Sequence[int],
        children_read: int | None,
        signature: Callable[..., Signature],
    ) -> None:
        self.package, self.fingerprint, self.name, self.layout = package, fingerprint, name, layout
        self.dims = dict(dims)  # each default takes the dimensions before it
        self.unused_dims = dict(unused_dims)  # each takes all dimensions, and stands in for one that is left out
        self.lengths = tuple(lengths)  # the names of the sizes that a call sets
        self.argument_forms, self.state_forms = tuple(argument_forms), tuple(state_forms)
        self.output_forms, self.uses_indices = tuple(output_forms), uses_indices  # anywhere, even only inside a step
        self.index_checks = dict(index_checks)  # see `ir.indices.INDEX_CHECK`; each with the text of its line
        self.options, self.collectable = dict(options), dict(collectable)
        self.offered = [
            name for name in collectable if name != LARGEST_INTEGER and name not in index_checks
        ]  # to users
        self.random_spaces, self.draws_in_eval, self.children_read = tuple(random_spaces), draws_in_eval, children_read
        self.learned_states = tuple(learned_states)  # these start at what `torch_ops.initial_states` gives
        self._signature = signature
        self._sized = weakref.WeakValueDictionary[tuple[int, ...], SizedCell]()
        self.recipe: tuple[Callable[..., CompiledCell], tuple[Any, ...]] = (cell_of_package, (package,))
        self.equations: Any = None  # without their source, for pickles and programs, which otherwise name the package
        self.restore_files: Callable[[], None] = lambda: None  # for a package in a cache, which may be cleared
        self.load_part: Callable[[str], CompiledCell] = functools.partial(_import_part, package)

    def module(self, name: str) -> Any:
        path = f"{self.package}.{name}"
        if path in sys.modules:
            return importlib.import_module(path)
        self.restore_files()
        # The cell's constructor may have the name of this module, or of the runtime that it imports.
        package = vars(sys.modules[self.package])
        before = {key: package[key] for key in (name, "_runtime") if key in package}
        package["_runtime"] = sys.modules[f"{self.package}._runtime"]
        try:
            with whole_imports():
                return importlib.import_module(path)
        finally:
            package.update(before)

    def sized(self, dims: tuple[int, ...]) -> SizedCell:
        """The cell at the constructor's `dims`, and at lengths of 1."""
        sized = self._sized.get(dims) or SizedCell(self, (*dims, *[1] * len(self.lengths)))
        with _lock:
            sized = SIZED_CELLS[sized.key] = self._sized.setdefault(dims, sized)
            _recent[sized] = _recent.pop(sized, None)
            while len(_recent) > _MOST_RECENT:
                del _recent[next(iter(_recent))]
        return sized

    def __reduce__(self) -> tuple[Any, ...]:
        return (self.recipe[0], (self.equations,)) if self.equations else self.recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledCell:
        return self


class SizedCell:
    """Shared by all layers with these sizes, so it is where loaded kernels live. It pickles as its cell and sizes."""

    def __init__(self, compiled: CompiledCell, dims: tuple[int, ...], base: SizedCell | None = None) -> None:
        signature, count = compiled._signature(*dims), len(compiled.dims)
        self.compiled, self.dims, self.signature = compiled, dims, signature  # the constructor's dims, then the lengths
        self.base, self.lengths = base or self, dims[count:]  # a layer holds the base, whose lengths are 1
        self.key = f"{compiled.package}:{compiled.fingerprint}:{dims[:count]}"
        if base is not None:
            self.key += "".join(f"@{capacity}" for capacity in self.lengths)
        self._at_capacities: dict[tuple[int, ...], SizedCell] = {}
        code = compiled.module("torch_ops")
        self.prepare, self.initial_states = code.prepare, code.initial_states
        # A sequence's states come in and go out as tensors of their own. A forest has none to come in, and its roots'
        # are taken from outputs: see `unused.root_states`.
        self.states = signature.states if compiled.layout is Steps else ()
        self.state_outputs = tuple(compiled.collectable[state.name] for state in signature.states[len(self.states) :])
        sources = list(enumerate((row.source for row in signature.inputs), len(signature.weights)))
        # Places among a direction's operands.
        self.gradient_masks = tuple(place for place, source in sources if source == "unused")
        self.reset = next((place for place, source in sources if source == "reset"), None)
        self.keys = tuple(place for place, source in sources if source == "keys")
        # Where a call finds each row input: by its source, and then by position. Keys come for nodes, then for edges.
        self.input_places = [
            (row.source, int(row.on_edges) if row.source == "keys" else row.position) for row in signature.inputs
        ]
        self.paths = paths_of(signature.parameters)
        self.has_statics = any(argument.kind == "Static" for argument in signature.arguments)
        # Whether the caller's tensors are not simply the kernels': see `conversion`.
        self.converts = bool(self.lengths or signature.limits) or any(signature.exact_outputs)
        self.index_states = any(form.indices for form in compiled.state_forms)
        # Whether `prepare` makes more than weights that the kernels would round anyway.
        self.prepares_exactly = self.has_statics or compiled.uses_indices or bool(self.lengths)
        shapes = (*signature.argument_shapes, *signature.state_shapes, *signature.output_shapes)
        self.has_axes = any(len(shape) > 1 for shape in shapes)  # then the layer reshapes at its edge
        self.largest_integer = compiled.collectable.get(LARGEST_INTEGER)  # its place among the outputs
        self.index_checks = {compiled.collectable[name]: line for name, line in compiled.index_checks.items()}
        self.has_small_integers = False  # whether a call has seen that they fit: see `precision.check_integers`
        self.backends: dict[str, Any] = {}  # each a `job.Backend`
        self.choices: dict[tuple[Any, ...], str] = {}  # see `backends.choose`
        self.distrusted: set[Any] = set()  # of a base: the dtypes in which its Triton kernels failed on a GPU
        self.plans: tuple[Any, ...] = ()  # of calls in which it is the first cell: see `plan.plan_of`
        self.parts: dict[str, SizedCell] = {}  # of its `LinearForm` or `Tables`, once `load_part` has them

    def at(self, lengths: tuple[int, ...]) -> SizedCell:
        """The cell with the capacity for these lengths, each at least 1. It may be forgotten, and then made again."""
        base = self.base
        if lengths == base.lengths:
            return base
        cell = base._at_capacities.get(lengths)
        if cell is None:
            made = SizedCell(self.compiled, (*self.dims[: len(self.compiled.dims)], *lengths), base)
            if max(lengths) > _MOST_POSITIONS or max(made.signature.widths) > _WIDEST:
                raise ValueError(
                    f"the lengths {dict(zip(self.compiled.lengths, lengths))} are too large: each may be at most "
                    f"{_MOST_POSITIONS}, and a value of one sequence may hold {_WIDEST} numbers"
                )
            with _lock:
                cell = base._at_capacities.setdefault(lengths, made)
                if len(base._at_capacities) > _MOST_CAPACITIES:
                    del base._at_capacities[next(iter(base._at_capacities))]
        return cell

    def at_symbolic(self, lengths: tuple[int, ...]) -> SizedCell:
        """For one call that is being exported. It has no kernels, and so no key of its own."""
        cell = SizedCell(self.compiled, (*self.dims[: len(self.compiled.dims)], *lengths))
        cell.base = self.base
        return cell

    def __reduce__(self) -> tuple[Any, ...]:
        if self.base is not self:
            return SizedCell.at, (self.base, self.lengths)
        return sized_cell, (self.compiled, self.dims[: len(self.compiled.dims)])

    def __deepcopy__(self, memo: dict[int, Any]) -> SizedCell:
        return self


# An operator of torch.compile takes no objects, so it finds its cell by key. This holds only bases.
SIZED_CELLS = weakref.WeakValueDictionary[str, SizedCell]()
IN_GRAPHS: set[SizedCell] = set()  # a compiled backward may run after its layer has gone
_recent: dict[SizedCell, None] = {}  # the least recently asked for come first


def cell_of_key(key: str) -> SizedCell:
    if key in SIZED_CELLS:
        return SIZED_CELLS[key]
    base, _, lengths = key.rpartition(")@")
    return SIZED_CELLS[f"{base})"].at(tuple(map(int, lengths.split("@"))))


def cell_of_package(package: str) -> CompiledCell:
    cell: CompiledCell = importlib.import_module(f"{package}.cell").CELL
    return cell


@constant_for_dynamo
def load_part(key: str, name: str) -> bool:
    cell = cell_of_key(key)
    if name not in cell.parts:
        cell.parts[name] = cell.compiled.load_part(name).sized(cell.dims[: len(cell.compiled.dims)]).at(cell.lengths)
    return True


def _import_part(package: str, name: str) -> CompiledCell:
    """An emitted package holds its parts as packages, which share its runtime."""
    path, runtime = f"{package}._{name}", sys.modules[f"{package}._runtime"]
    with whole_imports():
        sys.modules[f"{path}._runtime"] = vars(importlib.import_module(path))["_runtime"] = runtime
        return cell_of_package(path)


def sized_cell(compiled: CompiledCell, dims: tuple[int, ...]) -> SizedCell:
    return compiled.sized(dims)


def require(holds: bool, problem: str, dims: Mapping[str, int]) -> None:
    if not holds:
        raise ValueError(problem.replace("{sizes}", ", ".join(f"{name}={size}" for name, size in dims.items()), 1))

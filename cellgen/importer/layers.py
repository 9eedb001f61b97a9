"""The layers that `from_module` and `from_rnn` return. Pickles name these classes, so they keep their place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..runtime.export.mode import is_exporting
from ..runtime.layer import check_device
from ..runtime.precision import Precision, autocast_dtype
from ..runtime.sequence import SequenceLayer
from ..runtime.signature import SizedCell
from . import edges, mixed, rnn_onnx
from .calling import Calling
from .fused import for_one_call
from .surroundings import is_transformed, without_autocast, without_dynamo
from .variants import Looked, check_own, like_of, look_for_call
from .weights import Like, WeightProgram, read_attributes, run_weight_hooks
from .wiring import Settings, changed_setting, computed_once, outline_of, paths_in, reads, settings_of, wired

_SUBCLASS = "subclass"


class Variant(NamedTuple):
    """A module as it was at the last look in one mode, for calls that cannot look."""

    cell: SizedCell
    weights: WeightProgram
    settings: Settings  # attributes whose values are fixed in the cell
    modes: tuple[bool, ...] | None = None  # from 0.1.0: `training` of each submodule, if the modes differ
    outline: tuple[Any, ...] | None = None
    reads_values: bool = False  # whether the step turns a buffer into a Python value, which only a look can follow
    blind: bool = False  # whether the look was under no_grad
    ends: mixed.Ends | None = None

    def change_in(self, module: nn.Module) -> str | None:
        """What a glance shows."""
        if self.outline is not None and self.outline != outline_of(module):
            return "a submodule, a hook or a mode was another"
        if self.modes is not None and self.modes != modes_of(module):
            return "all submodules were in one mode"
        return changed_setting(module, self.settings)


def check_for_export(variant: Variant, module: nn.Module) -> None:
    if (change := variant.change_in(module)) is not None:
        raise ValueError(f"{change} at the layer's last call in this mode. Call it once before exporting it")


def modes_of(module: nn.Module) -> tuple[bool, ...]:
    below = [child for name, child in module._modules.items() if child is not None and name != "parametrizations"]
    return (module.training, *[mode for child in below for mode in modes_of(child)])


def variant_of(module: nn.Module, looked: Looked, like: Like, results: int) -> Variant:
    """Call it inside `computed_once`. `results` counts the output and the states."""
    (seen, plan), tape = looked, looked.seen.tape
    numbers = [torch.tensor(float(tape.numbers[at]), dtype=torch.float64, device="cpu") for at in plan.free]
    weights = wired(plan, tape, paths_in(module), numbers)
    settings, ends = settings_of(module, seen.watch, tape), mixed.Ends.of(plan, tape, like[0], results)
    if plan.dtypes.rounds or not ends.is_plain:  # then the cell does not follow the module's `.to`
        tensors = zip(weights.paths, read_attributes(module, weights.paths, run_hooks=False))
        settings += tuple([((*path, "dtype"), tensor.dtype) for path, tensor in tensors])
    return Variant(plan.cell, weights, settings, None, None, bool(tape.answers), ends=ends)


class ModuleLayer(SequenceLayer):
    """A stack of the user's own modules. They hold the parameters; their `forward` has been compiled.

    A whole call looks at each module again. `step` and compiled calls use the last look, after a glance.
    """

    _callings: Sequence[Calling] = ()  # a layer saved by 0.1.0 has none
    _adapts = False  # whether the caller's tensors are not simply the cells'
    _latest: tuple[Any, Sequence[Variant], Sequence[Any]] = (None, (), ())  # the last look's occasion, result and keys

    def __init__(
        self,
        modules: Sequence[nn.Module],
        variants: Sequence[Sequence[Variant]],
        callings: Sequence[Calling],
        **settings: Any,
    ) -> None:
        super().__init__([both[0].cell for both in variants], modules, **settings)
        self._variants = [tuple(both) for both in variants]  # for each module: eval, then training
        self._callings, self._adapts = list(callings), edges.are_needed(callings[0], callings[-1])
        self.training = modules[0].training

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_latest"}  # type: ignore[no-untyped-call]

    def train(self, mode: bool = True) -> Self:
        vars(self).pop("_latest", None)
        return super().train(mode)

    def forward(self, x: Any, hx: Any = None, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() and self._can_trace():
            return self._call(self, "forward", x, hx, keywords)
        return self._looking("forward", x, hx, keywords)

    def step(self, x_t: Tensor, state: Any = None, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            if self._can_trace():
                return self._call(self, "step", x_t, state, keywords)
        else:
            occasion, variants, _ = self._latest
            if occasion == self._occasion(x_t, state, keywords) and self._is_unchanged(variants):
                return self._call(self, "step", x_t, state, keywords)
        return self._looking("step", x_t, state, keywords)

    def reset_parameters(self) -> None:
        """Calls `reset_parameters` of every submodule that has one, the innermost first, as constructors do."""

        def reset(module: nn.Module) -> None:
            if callable(own := getattr(module, "reset_parameters", None)):
                own()

        self.cells.apply(reset)

    def _eager(self, index: int, x: Tensor, states: Sequence[Tensor], **inputs: Tensor) -> tuple[Tensor, Any]:
        """One plain call of a module: its output, and its new states."""
        if not self._can_look():
            raise ValueError("this layer was saved without the way to call its modules. Import them again")
        calling = self._callings[index]
        tensors = [x, *[inputs[name] for name in (*calling.inputs, *calling.statics)], *states]
        outputs, new, _ = calling.read(calling.run(self.cells[index], tensors), tensors)
        return outputs[0], tuple(new)

    def _call(
        self, layer: SequenceLayer, method: str, x: Any, state: Any, keywords: dict[str, Any], variants: Any = None
    ) -> Any:
        """`variants` are those of `layer`, if it is a copy."""
        run, variants = SequenceLayer.step if method == "step" else SequenceLayer.forward, variants or self._in_use()
        precision = mixed.precision_of(variants, self._callings, x)

        def adapted(x: Any, state: Any, keywords: dict[str, Any]) -> Any:
            if not self._adapts:
                return run(layer, x, state, **keywords)
            dtype = like_of(self.cells[0], x.data)[0] if precision is None else precision.parameters
            return edges.through(run, layer, self._callings[0], self._callings[-1], dtype, x, state, keywords)

        if precision is None:
            return adapted(x, state, keywords)
        names = (*self._callings[0].inputs, *self._callings[0].statics)
        return mixed.converting(adapted, variants, precision, names, x, state, keywords)

    @without_dynamo
    def _looking(self, method: str, x: Any, state: Any, keywords: dict[str, Any]) -> Any:
        first = x.data if isinstance(x, PackedSequence) else x
        if not self._can_look() or not isinstance(first, Tensor) or is_transformed():
            vars(self).pop("_latest", None)
            for index, (variant, module) in enumerate(zip(self._stored(), self.cells)):
                if (change := variant.change_in(module)) is not None:
                    raise ValueError(
                        f"in cells[{index}], {change} when it was imported, and that is compiled in. "
                        + ("Call the layer once outside torch.func" if self._can_look() else "Import the module again")
                    )
            return self._call(self, method, x, state, keywords)
        batch, variants, keys, found = self._batch_of(method, x), list[Variant](), [], []
        directions = 2 if self.bidirectional else 1
        _, known, known_keys = self._latest
        for index, (module, calling) in enumerate(zip(self.cells, self._callings)):
            like = like_of(module, first)
            if like[1] != first.device:
                for name, parameter in module.named_parameters():
                    check_device(name, parameter, first.device)
            below: Any = variants[index // directions * directions - 1].ends if index >= directions else None
            given = mixed.dtypes_given(calling, index, below.results[0] if below else first.dtype, state, keywords)
            casts = autocast_dtype(like[1].type) is not None
            with without_autocast(like[1]):
                with computed_once(module):
                    looked, examples = look_for_call(module, calling, batch, like, keywords, given, casts)
                    leaves, numbers = looked.seen.tape.outside(), looked.seen.tape.numbers
                    keys.append((id(looked.plan), numbers, [id(leaf) for leaf in leaves], looked.plan))
                    is_same = (
                        known and known_keys[index][:3] == keys[-1][:3] and reads(known[index].weights, module, leaves)
                    )
                    if not is_same:
                        check_own(module, calling.convention(module), looked, examples)
                    is_same = is_same and changed_setting(module, known[index].settings) is None
                    variant = known[index] if is_same else variant_of(module, looked, like, 1 + len(calling.states))
                variants.append(variant._replace(outline=outline_of(module)))
                found.append((looked.plan, leaves, numbers, like))
        precision = mixed.precision_of(variants, self._callings, x)
        with without_autocast(first.device):
            values = [
                plan.parameters(leaves, numbers, like if precision is None else (precision.parameters, like[1]))
                for plan, leaves, numbers, like in found
            ]
        vars(self)["_latest"] = (self._occasion(x, state, keywords) if method == "step" else None, variants, keys)
        self._keep(variants)
        layer = for_one_call(self, _sized=[variant.cell for variant in variants], _values=values, _given=precision)
        return self._call(layer, method, x, state, keywords, variants)

    def _keep(self, variants: Sequence[Variant]) -> None:
        """For compiled calls and pickles. A look under no_grad may have missed what only gradients need."""
        pairs = list(zip(self._variants, variants, self.cells))
        if torch.is_grad_enabled():
            kept = [(both[0], new) if module.training else (new, both[1]) for both, new, module in pairs]
        else:
            kept = [_after_blind_look(both, new, module) for both, new, module in pairs]
        vars(self)["_variants"] = kept

    def _can_trace(self) -> bool:
        if not is_exporting():
            return self._is_unchanged(self._stored())
        for variant, module in zip(self._stored(), self.cells):
            check_for_export(variant, module)
        return True

    def _can_look(self) -> bool:
        return bool(self._callings) and all(calling.adapter is not None for calling in self._callings)

    def _batch_of(self, method: str, x: Any) -> int:
        if isinstance(x, PackedSequence):
            return int(x.batch_sizes[0])
        leading = x.dim() - len(self._callings[0].x.shape)
        if method == "step" or leading == 2:
            return int(x.shape[0 if method == "step" or self.batch_first else 1]) or 2 if x.dim() else 2
        return 1

    def _occasion(self, x: Any, state: Any, keywords: Mapping[str, Any]) -> Any:
        """What a step may branch on, apart from the module."""
        shapes = [getattr(value, "shape", None) for value in keywords.values()] if keywords else None
        dtype, given = getattr(x, "dtype", None), (*keywords.values(), *(state if type(state) is tuple else (state,)))
        others = [(at, one.dtype) for at, one in enumerate(given) if getattr(one, "dtype", dtype) != dtype]
        return getattr(x, "shape", ()), dtype, others, torch.is_grad_enabled(), shapes

    def _stored(self) -> list[Variant]:
        return [both[1 if module.training else 0] for both, module in zip(self._variants, self.cells)]

    def _is_unchanged(self, variants: Sequence[Variant]) -> bool:
        modules: Any = self._modules["cells"]
        for variant, module in zip(variants, modules._modules.values()):
            if variant.reads_values or variant.change_in(module) is not None:
                return False
            if variant.blind and torch.is_grad_enabled():
                return False
        return True

    def _in_use(self) -> Sequence[Variant]:
        return self._stored() if torch.compiler.is_compiling() or self._latest[0] is None else self._latest[1]

    def _current_cells(self) -> Sequence[SizedCell]:
        return [variant.cell for variant in self._in_use()]

    def _read_parameters(self, cells: Sequence[SizedCell]) -> list[list[Tensor]]:
        modules: Any = self._modules["cells"]
        return mixed.parameters(self._in_use(), modules._modules.values())

    def _precision(self, x: Tensor, values: Sequence[Sequence[Tensor]], others: Any = ()) -> Precision:
        return mixed.precision_of(self._in_use(), self._callings, x) or super()._precision(x, values, others)

    def _draws(self) -> bool:
        return True  # the module decides: if it draws nothing in eval mode, neither does that mode's cell


def _after_blind_look(both: Sequence[Variant], new: Variant, module: nn.Module) -> tuple[Variant, Variant]:
    old = both[1 if module.training else 0]
    kept = old if old.change_in(module) is None and not old.blind else new._replace(blind=True)
    return (both[0], kept) if module.training else (kept, both[1])


class RNNLayer(SequenceLayer):
    """Stands in for an `nn.LSTM`, `nn.GRU` or `nn.RNN`, and holds its Parameters under the same names."""

    _has_wide_outputs = False
    _resets_itself = False  # whether the original was of a subclass with its own `reset_parameters`

    def __init__(self, rnn: nn.RNNBase, sized: Sequence[SizedCell], backend: str, schedule: str) -> None:
        resets_itself = type(rnn).reset_parameters is not nn.RNNBase.reset_parameters
        super().__init__(
            sized,
            (),
            bidirectional=rnn.bidirectional,
            batch_first=rnn.batch_first,
            dropout=rnn.dropout,
            backend=backend,
            schedule=schedule,
            custom_inits={_SUBCLASS: _without_tensors(rnn)} if resets_itself else None,
        )
        self.mode, self.bias, self.training = rnn.mode, rnn.bias, rnn.training
        if isinstance(rnn, nn.RNN):
            self.nonlinearity = rnn.nonlinearity
        for name, parameter in rnn.named_parameters(recurse=False, remove_duplicate=False):
            self.register_parameter(name, parameter)
        for name, buffer in rnn._buffers.items():  # a subclass may have these, and its checkpoints then do too
            self.register_buffer(name, buffer, persistent=name not in rnn._non_persistent_buffers_set)
        for name, module in rnn._modules.items():
            self.add_module(name, module)
        self._resets_itself = resets_itself
        self._groups = [list(names) for names in rnn._all_weights]
        directions = ("", "_reverse")[: 1 + rnn.bidirectional]
        suffixes = [f"_l{level}{direction}" for level in range(rnn.num_layers) for direction in directions]
        self._paths = [
            ((), parameter.name + suffix)
            for cell, suffix in zip(sized, suffixes)
            for parameter in cell.signature.parameters
        ]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._groups]

    def forward(self, input: Any = None, hx: Any = None, **keywords: Any) -> Any:  # type: ignore[override]
        """The sequence may be named `input`, as torch names it, or `x`, as any other layer does."""
        if (input is None) == ("x" not in keywords):
            raise TypeError("the layer takes one sequence: give it first, or as input=")
        return super().forward(keywords.pop("x", input), hx, **keywords)

    def step(self, x_t: Tensor, state: Any = None, **keywords: Any) -> tuple[Tensor, Any]:
        if self._forward_pre_hooks:  # a call runs them itself
            run_weight_hooks(self)
        return super().step(x_t, state, **keywords)

    def _onnx_level(self, *arguments: Any) -> Any:
        return rnn_onnx.level(self.mode, *arguments)

    def reset_parameters(self) -> None:
        if self._resets_itself:
            # The method may call `super()` or others of its class, so it gets an instance, which shares our tensors.
            kind, attributes = self._custom_inits[_SUBCLASS]
            twin = object.__new__(kind)
            vars(twin).update(attributes | vars(self))
            twin._flat_weights = [getattr(self, name) for name in twin._flat_weights_names]
            twin.reset_parameters()
            return
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def _read_parameters(self, cells: Sequence[SizedCell]) -> list[list[Tensor]]:
        values, each = read_attributes(self, self._paths, run_hooks=False), len(self._paths) // len(cells)
        return [values[start : start + each] for start in range(0, len(values), each)]


def _without_tensors(rnn: nn.RNNBase) -> tuple[type, dict[str, Any]]:
    """Its class, and the attributes that the new layer does not take over."""
    taken = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
    return type(rnn), {name: value for name, value in vars(rnn).items() if name not in taken}

"""From a module's tensors to a cell's parameters, on every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ...runtime.export.mode import is_exporting
from ...runtime.internals import own_parameters, pre_hooks, submodules
from ...runtime.torch.operations import GradientLimit, custom_grad, limited_grad
from ...runtime.uploads import mirrored
from ..saved import by_stored_name

# Forward pre-hooks that only compute a weight. They run on every call; any other hook is traced with the module.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
SLOPED = ("cellgen", "sloped_zeros", "")  # the one operator of a `WeightInstruction` that is not torch's

Path = tuple[tuple[str, ...], str]  # submodules, then an attribute of the last
Like = tuple[torch.dtype, torch.device]


@by_stored_name
class Slot(NamedTuple):
    """Stands for a tensor among the arguments of a `WeightInstruction`."""

    number: int


class Free(NamedTuple):
    """Stands for a Python number that changes from call to call."""

    position: int  # among the numbers of a tape


@by_stored_name
class Fixed(NamedTuple):
    """A dtype that the step rounds to. Any other float among the arguments stands for the program's own."""

    dtype: torch.dtype


@by_stored_name
class WeightInstruction(NamedTuple):
    operator: tuple[str, str, str]  # namespace, name and overload, under `torch.ops`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[int | None, ...]  # slots


@by_stored_name
class WeightProgram(NamedTuple):
    """What the module computes from its parameters and constants alone."""

    paths: tuple[Path, ...]
    leaves: tuple[int, ...]  # the slot of each path
    literals: dict[int, Tensor]
    instructions: tuple[WeightInstruction, ...]
    results: tuple[int, ...]  # the slot of each of the cell's parameters

    def run(self, module: nn.Module, dtype: torch.dtype | None = None) -> list[Tensor]:
        """On attributes of the module, in `dtype` or else in that of the first."""
        tensors = read_attributes(module, self.paths, run_hooks=True)
        like = next((tensor for tensor in tensors if real_dtype(tensor.dtype).is_floating_point), None)
        if like is None and dtype is not None:
            like = next(iter((*tensors, *self.literals.values())), None)
        return self.apply(tensors, None if like is None else (dtype or real_dtype(like.dtype), like.device), ())

    def apply(self, tensors: Sequence[Tensor], like: Like | None, numbers: Sequence[Any]) -> list[Tensor]:
        """`tensors` are the leaves, in the order of `paths`."""
        slots = dict(zip(self.leaves, tensors))
        if self.instructions or self.literals:
            slots = {slot: moved(tensor, like).contiguous() for slot, tensor in slots.items()}
            slots.update({slot: moved(tensor, like).clone() for slot, tensor in self.literals.items()})
            for names, args, kwargs, results in self.instructions:
                operator = _DIRECT.get(names) or getattr(getattr(getattr(torch.ops, names[0]), names[1]), names[2])
                keywords = {key: _fill(value, slots, like, numbers) for key, value in kwargs.items()}
                made = operator(*[_fill(value, slots, like, numbers) for value in args], **keywords)
                for slot, value in zip(results, made if isinstance(made, list | tuple) else (made,)):
                    if slot is not None:
                        slots[slot] = value
        return [slots[slot] for slot in self.results]


def sloped_zeros(wrt: Tensor, slope: Tensor, limit: GradientLimit | None) -> Tensor:
    """Zeros with that derivative to `wrt`."""
    if is_exporting():  # which cannot keep a Function's backward, and takes no second derivative
        return (wrt - wrt.detach()) * slope.detach()
    zeros = custom_grad(slope.new_zeros(torch.broadcast_shapes(wrt.shape, slope.shape)), wrt, slope)
    return zeros if limit is None else limited_grad(zeros, limit)


# Every parameter passes through the last two, which take a tenth of the time as methods.
_DIRECT: dict[tuple[str, str, str], Any] = {
    SLOPED: sloped_zeros,
    ("aten", "reshape", "default"): Tensor.reshape,
    ("aten", "to", "dtype"): Tensor.to,
}


def read_attributes(root: nn.Module, paths: Sequence[Path], run_hooks: bool) -> list[Tensor]:
    """The tensors as they are now. `run_hooks` is for holders that are not called, and so have not run their own."""
    tensors = []
    refreshed = []
    for parents, name in paths:
        holder: Any = root
        for part in parents:
            holder = submodules(holder)[part]
        if run_hooks and pre_hooks(holder) and holder not in refreshed:
            refreshed.append(holder)
            run_weight_hooks(holder)
        plain = own_parameters(holder)
        value = plain[name] if name in plain else None  # noqa: SIM401 - TorchScript's table has no `get`
        tensors.append(getattr(holder, name) if value is None else value)
    return tensors


def run_weight_hooks(holder: nn.Module) -> None:
    for hook in pre_hooks(holder).values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(holder, ())


def moved(tensor: Tensor, like: Like | None) -> Tensor:
    """Tensors that are plain attributes do not follow `.to`, so they follow the parameters here."""
    if like is None:
        return tensor
    dtype = _followed(tensor.dtype, like[0])
    return tensor if tensor.dtype == dtype and tensor.device == like[1] else mirrored(tensor, like[1], dtype)


def _followed(dtype: torch.dtype, floats: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128 if floats == torch.float64 else torch.complex64
    return floats if dtype.is_floating_point else dtype


def _fill(value: Any, slots: dict[int, Tensor], like: Like | None, numbers: Sequence[Any]) -> Any:
    if isinstance(value, Slot):
        return slots[value.number]
    if isinstance(value, Fixed):
        return value.dtype
    if isinstance(value, Free):
        return numbers[value.position]
    if isinstance(value, list):
        return [_fill(item, slots, like, numbers) for item in value]
    if like is not None and isinstance(value, torch.device):
        return like[1]
    if like is not None and isinstance(value, torch.dtype):
        return _followed(value, like[0])
    return value


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """As `dtype.to_real()`, which Dynamo cannot trace."""
    pairs = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}
    return pairs[dtype] if dtype.is_complex else dtype

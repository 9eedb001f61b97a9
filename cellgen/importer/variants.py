"""A look at a module of `from_module`, and what is kept of it for calls that do not look."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CellError
from .calling import Calling
from .catalogue import find_plan
from .fused import Plan
from .look import Convention, Look, StepFailed, look, steady_look
from .refusals import BRANCH
from .replay import Call, decode
from .surroundings import apart
from .tape import Tape, storage_of
from .weights import Like
from .wiring import paths_in


class Looked(NamedTuple):
    seen: Look
    plan: Plan


def like_of(module: nn.Module, x: Tensor) -> Like:
    """The dtype and the device that the module computes in. If its parameters have several, `x` chooses."""
    for tensors in (module.parameters(), module.buffers(), [x]):
        for tensor in tensors:
            if tensor.is_floating_point():
                is_mixed = tensor.dtype != x.dtype and x.is_floating_point()
                is_mixed = is_mixed and any(other.dtype == x.dtype for other in module.parameters())
                return x.dtype if is_mixed else tensor.dtype, tensor.device
    return torch.get_default_dtype(), x.device


def look_at(module: nn.Module, calling: Calling, examples: Sequence[Tensor], like: Like | None) -> Looked:
    """Call it inside `wiring.computed_once`, without autocast."""
    convention = calling.convention(module)._replace(like=like)
    with apart():
        try:
            seen = steady_look(convention, examples)
        except StepFailed as failure:
            shapes = {name: list(example.shape) for (name, _), example in zip(convention.arguments, examples)}
            raise CellError(
                f"on {shapes} the module {failure.message}\nCheck the examples, or adapt the call with call=",
                *(failure.args[1:] if failure.file else convention.definition()),
            ) from failure.__cause__
        check_answers(seen.tape)
        return Looked(seen, find_plan(convention, seen, examples))


def look_for_call(
    module: nn.Module,
    calling: Calling,
    batch: int,
    like: Like,
    keywords: Mapping[str, Any],
    given: Sequence[Any],
    casts: bool,
) -> tuple[Looked, list[Tensor]]:
    """At the dtypes that the call has `given` for the arguments, if the module takes those, and at a steady state's.

    `casts` says that the call is under autocast.
    """
    count = len(calling.states)
    looked, examples = _look_at_sizes(module, calling, batch, like, keywords)
    for _ in range(count + 1):
        dtypes = [_own_dtype(example, dtype, casts) for example, dtype in zip(examples, given)]
        if dtypes != [example.dtype for example in examples]:
            with contextlib.suppress(CellError), torch.inference_mode(False):  # the layer then names the dtype
                others = [example.to(dtype) for example, dtype in zip(examples, dtypes)]
                looked, examples = look_at(module, calling, others, None), others
        tape = looked.seen.tape
        given = [example.dtype for example in examples]
        new = [torch.promote_types(a, tape.tensors[b].dtype) for a, b in zip(given[-count:], tape.results[1:])]
        if new == given[-count:]:
            break
        given[-count:] = new
    return looked, examples


def _own_dtype(example: Tensor, given: torch.dtype | None, casts: bool) -> torch.dtype:
    """A look is made without autocast, so it cannot take what only autocast would let the module take."""
    if given is None or not (given.is_floating_point and example.is_floating_point()):
        return example.dtype
    return torch.promote_types(given, example.dtype) if casts else given


def _look_at_sizes(
    module: nn.Module, calling: Calling, batch: int, like: Like, keywords: Mapping[str, Any]
) -> tuple[Looked, list[Tensor]]:
    """At the sizes of the call's statics. Other axes of a size that changes there are tried with it, and without."""
    examples, first = calling.examples, 1 + len(calling.inputs)
    changed: dict[int, int] = {}
    for place, (name, example) in enumerate(calling.statics.items(), first):
        given = keywords.get(name)
        if isinstance(given, Tensor) and given.dim() - len(example.shape) in (0, 1) and given.numel():
            shape = tuple(given.shape[given.dim() - len(example.shape) :])
            changed |= {old: new for old, new in zip(example.shape, shape) if old != new}
            examples[place] = example._replace(shape=shape)
    others = [place for place in range(len(examples)) if not first <= place < first + len(calling.statics)]
    others = [place for place in others if not changed.keys().isdisjoint(examples[place].shape)]
    choices = [chosen for count in range(len(others) + 1) for chosen in itertools.combinations(others, count)]
    for chosen in choices[:16]:
        resized = [
            one._replace(shape=tuple(changed.get(size, size) for size in one.shape)) if place in chosen else one
            for place, one in enumerate(examples)
        ]
        with torch.inference_mode(False):
            tensors = [example.made(batch, like) for example in resized]
        try:
            return look_at(module, calling, tensors, like), tensors
        except CellError:
            if chosen == choices[:16][-1]:
                raise
    raise AssertionError


def check_own(module: nn.Module, convention: Convention, looked: Looked, examples: Sequence[Tensor]) -> None:
    """That all that is learned can be found in the module, and so is in its `state_dict` and its copies."""
    paths = paths_in(module)
    if any(leaf.requires_grad and id(leaf) not in paths for leaf in looked.seen.tape.outside()):
        with apart():
            tape = look(convention, examples, detailed=True).tape
        strays = {
            slot for slot in tape.leaves if tape.tensors[slot].requires_grad and id(tape.tensors[slot]) not in paths
        }
        uses = (step.where for step in decode(tape) if isinstance(step, Call) and not strays.isdisjoint(step.reads()))
        raise CellError(
            "this uses a tensor that is learned but is not one of the module's. Register it as an nn.Parameter "
            "(in an nn.ParameterList or nn.ModuleList, not a plain list), pass it with static=, or use scan",
            *(next(uses, None) or convention.definition()),
        )


def check_answers(tape: Tape) -> None:
    """A Python value made from a parameter would change with every step of the optimiser."""
    if tape.answers:
        learned = tape.depending_on([leaf for leaf in tape.outside() if isinstance(leaf, nn.Parameter)])
        for tensor, where in tape.answers:
            if storage_of(tensor) in learned:
                raise CellError(BRANCH, *(where or ()))

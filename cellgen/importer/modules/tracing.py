"""Traces one call of a module, at the sizes and dtypes of a layer's call, and finds its cell."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CellError
from ..capture.isolation import isolated
from ..capture.replay import TapeCall, decode
from ..capture.step_trace import Convention, StepFailed, StepTrace, rehearse, rehearse_steady
from ..capture.tape import Tape
from ..internals import storage_of
from ..lowering.refusals import BRANCH
from ..specialize.fused import StepPlan
from ..specialize.plan_cache import find_plan
from ..specialize.probes import Axes
from ..specialize.tree_import import node_importer
from ..specialize.weights import Like, real_dtype
from .calling import Calling
from .nodes import NodeCalling
from .wiring import paths_in


class PlannedTrace(NamedTuple):
    traced: StepTrace
    plan: StepPlan
    writing: StepPlan | None = None  # for a module that writes attributes: with their rows as further states


def like_of(module: nn.Module, x: Tensor) -> Like:
    """The dtype and the device that the module computes in. If its parameters have several, `x` chooses."""
    for tensors in (module.parameters(), module.buffers(), [x]):
        for tensor in tensors:
            if tensor.is_complex():
                return real_dtype(tensor.dtype), tensor.device
            if tensor.is_floating_point():
                is_mixed = tensor.dtype != x.dtype and x.is_floating_point()
                is_mixed = is_mixed and any(other.dtype == x.dtype for other in module.parameters())
                return x.dtype if is_mixed else tensor.dtype, tensor.device
    return torch.get_default_dtype(), x.device


def trace_module(
    module: nn.Module, calling: Any, examples: Sequence[Tensor], like: Like | None, lengths: Sequence[Axes] = ()
) -> PlannedTrace:
    """Traces the module on `examples` and finds its cell. It must run inside `computed_once`, without autocast."""
    convention = calling.convention(module)
    if isinstance(calling, NodeCalling):
        importer = node_importer(module, calling, like)
    else:
        convention, importer = convention._replace(like=like, keeps_writes=True), None
    with isolated():
        traced = rehearse_module(calling, convention, examples)
        check_answers(traced.tape)
        plan, tape = find_plan(convention, traced, examples, lengths, importer), copy.copy(traced.tape)
        if not (convention.keeps_writes and traced.writes):
            return PlannedTrace(traced, plan)
        tape.results = tape.results[: traced.outputs + traced.states]
        own = find_plan(convention._replace(keeps_writes=False), traced._replace(tape=tape), examples, lengths)
        return PlannedTrace(traced, own, plan)


def rehearse_module(calling: Any, convention: Convention, examples: Sequence[Tensor]) -> StepTrace:
    try:
        return rehearse_steady(convention, examples)
    except StepFailed as failure:
        raise CellError(
            f"on {calling.described(examples)} the module {failure.message}\n"
            "Check the examples, or adapt the call with call=",
            *(failure.args[1:] if failure.file else convention.definition()),
        ) from failure.__cause__


def trace_for_call(
    module: nn.Module,
    calling: Calling,
    batch: int,
    like: Like,
    keywords: Mapping[str, Any],
    given: Sequence[Any],
    casts: bool,
) -> tuple[PlannedTrace, list[Tensor]]:
    """Traces at the `given` dtypes, if the module takes those, and again until its states keep their dtypes.

    `casts` says that the call is under autocast.
    """
    count = len(calling.states)
    planned, examples = _trace_at_sizes(module, calling, batch, like, keywords)
    for _ in range(count + 1):
        dtypes = [_own_dtype(example, dtype, casts) for example, dtype in zip(examples, given)]
        if dtypes != [example.dtype for example in examples]:
            with contextlib.suppress(CellError), torch.inference_mode(False):  # the layer then names the dtype
                others = [example.to(dtype) for example, dtype in zip(examples, dtypes)]
                planned, examples = trace_module(module, calling, others, None), others
        tape = planned.traced.tape
        given = [example.dtype for example in examples]
        new = [torch.promote_types(a, tape.tensors[b].dtype) for a, b in zip(given[-count:], tape.results[1:])]
        if new == given[-count:]:
            break
        given[-count:] = new
    return planned, examples


def _own_dtype(example: Tensor, given: torch.dtype | None, casts: bool) -> torch.dtype:
    """A trace is made without autocast, so it cannot take what only autocast would let the module take."""
    if given is None or not (given.is_floating_point and example.is_floating_point()):
        return example.dtype
    return torch.promote_types(given, example.dtype) if casts else given


def _trace_at_sizes(
    module: nn.Module, calling: Calling, batch: int, like: Like, keywords: Mapping[str, Any]
) -> tuple[PlannedTrace, list[Tensor]]:
    """Traces at the sizes of the call's statics. Another argument may share a size that changed, so both are tried."""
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
    failures = []
    for chosen in choices[:16]:
        resized = [
            one._replace(shape=tuple(changed.get(size, size) for size in one.shape)) if place in chosen else one
            for place, one in enumerate(examples)
        ]
        with torch.inference_mode(False):
            tensors = [example.made(batch, like) for example in resized]
        try:
            return trace_module(module, calling, tensors, like), tensors
        except CellError as failure:
            failures.append(failure)
    raise failures[0]  # at the caller's own shapes


def check_own(module: nn.Module, convention: Convention, planned: PlannedTrace, examples: Sequence[Tensor]) -> None:
    """Refuses a learned tensor that the module does not hold, which its `state_dict` and copies would lack."""
    paths = paths_in(module)
    if any(leaf.requires_grad and id(leaf) not in paths for leaf in planned.traced.tape.captured_tensors()):
        with isolated():
            tape = rehearse(convention, examples, detailed=True).tape
        strays = {
            slot for slot in tape.captured if tape.tensors[slot].requires_grad and id(tape.tensors[slot]) not in paths
        }
        uses = (
            step.where for step in decode(tape) if isinstance(step, TapeCall) and not strays.isdisjoint(step.reads())
        )
        raise CellError(
            "this uses a tensor that is learned but is not one of the module's. Register it as an nn.Parameter "
            "(in an nn.ParameterList or nn.ModuleList, not a plain list), pass it with static=, or use scan",
            *(next(uses, None) or convention.definition()),
        )


def check_answers(tape: Tape) -> None:
    """Refuses a Python value made from a parameter, which would change with every step of the optimiser."""
    if tape.answers:
        learned = tape.depending_on([leaf for leaf in tape.captured_tensors() if isinstance(leaf, nn.Parameter)])
        for tensor, where in tape.answers:
            if storage_of(tensor) in learned:
                raise CellError(BRANCH, *(where or ()))

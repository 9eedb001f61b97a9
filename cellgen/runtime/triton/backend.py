"""The Triton back end: each pass of a job becomes a `PassRequest`, which gets a schedule and then a `Plan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..calls.backends import kernels_of
from ..calls.job import Job, Tensors, output_dtypes
from ..calls.ordering import running_steps
from ..errors import BackendError
from ..imports import whole_imports
from ..internals import is_any_autocast_on, pytree
from ..layouts import Steps
from ..signature import SizedCell
from .candidates import Schedule, Stepwise, persistent_schedules
from .machines.gpu import Gpu
from .machines.machine import Machine, override
from .memory import saved_bytes
from .plan import plan_for
from .program import SizedBuffer, SizedProgram
from .request import PassRequest, Ports
from .row_order import row_order_of
from .trials import tuning

_GRADIENT_ROLES = {"weight": "weight_grad", "input": "input_grad", "carry": "carry"}
_WIDEST_ROW = (1 << 31) - 1  # kernels count columns in 32 bits

T = TypeVar("T")


class TritonBackend:
    def __init__(
        self, cell: SizedCell, forward: SizedProgram, backward: SizedProgram, saved: Sequence[SizedBuffer]
    ) -> None:
        widest = max(buffer.width for program in (forward, backward) for buffer in program.buffers.values())
        if widest > _WIDEST_ROW:
            raise BackendError(
                f"one step of one sequence has a value of {widest} numbers, and Triton takes under 2**31"
            )
        self._forward, self._backward, self._saved = forward, backward, saved
        self._signature = cell.signature
        self._states = len(cell.states)
        self._ports = {directions: self._ports_for(directions) for directions in (1, 2)}
        # Describes the schedules of the latest forward and backward pass. A cell shares it across its lengths.
        base: Any = None if cell.base is cell else kernels_of(cell.base, "triton", torch.float32)
        self.ran: dict[str, str] = {} if base is None else base.ran
        self.machine_for = machine_for  # for `Verified`, which must be importable without Triton

    def saved_bytes(self, job: Job) -> int:
        return saved_bytes(self._saved, job)

    def forward(self, job: Job, operands: Tensors, save: bool) -> tuple[Tensors, Sequence[Tensor], Tensor | None]:
        if _needs_host_copy(job.device):
            return _moved(self.forward(_on_host(job), _moved(operands, "cpu"), save), job.device)
        saved = torch.empty(self.saved_bytes(job), dtype=torch.uint8, device=job.device) if save else None
        results = self._run(job, lambda machine: self.forward_request(job, operands, saved, machine))
        count = len(job.wanted)
        return results[:count], [final for final in results[count:] if final is not None], saved

    def backward(
        self, job: Job, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        if _needs_host_copy(job.device):
            operands, saved, gradients = _moved((operands, saved, gradients), "cpu")
            return _moved(self.backward(_on_host(job), operands, saved, gradients, needed), job.device)
        if saved.data_ptr() & 15 or not saved.is_contiguous():  # a saved-tensor hook may have copied it
            saved = saved.clone(memory_format=torch.contiguous_format)
        return self._run(job, lambda machine: self.backward_request(job, operands, saved, gradients, needed, machine))

    def forward_request(self, job: Job, operands: Tensors, saved: Tensor | None, machine: Machine) -> PassRequest:
        directions, signature, order = len(job.reverse), self._signature, row_order_of(job, machine)
        outputs = zip(signature.outputs, output_dtypes(job), job.wanted)
        results: list[tuple[Sequence[int], torch.dtype] | None]
        results = [((job.rows, directions * width), dtype) if wanted else None for width, dtype, wanted in outputs]
        results += [((directions, order.slots, s.width), job.state_dtype) for s in signature.states[: self._states]]
        ports, card = self._ports[directions][0], machine.card(job.dtype)
        return PassRequest(self._forward, ports, job, machine, card, order, operands, results, saved)

    def backward_request(
        self, job: Job, operands: Tensors, saved: Tensor, gradients: Tensors, needed: Sequence[bool], machine: Machine
    ) -> PassRequest:
        directions, given = len(job.reverse), list(operands)
        for position, gradient in enumerate(gradients):
            if gradient is None:
                given += [None] * directions
            elif position >= len(job.wanted):
                given += gradient.unbind(0)
            else:
                width = self._signature.outputs[position]
                given += [gradient] if directions == 1 else gradient.split_with_sizes((width, width), 1)
        results = [(t.shape, t.dtype) if need and t is not None else None for t, need in zip(operands, needed)]
        ports, card, order = self._ports[directions][1], machine.card(job.dtype), row_order_of(job, machine)
        return PassRequest(self._backward, ports, job, machine, card, order, given, results, saved)

    def _ports_for(self, directions: int) -> tuple[Ports, Ports]:
        """The ports of the forward program, and those of the backward one."""
        signature = self._signature
        counts = {"weight": len(signature.weights), "input": len(signature.inputs), "carry": self._states}
        keys = [(role, position) for role, count in counts.items() for position in range(count)]
        operands = {key: range(place, directions * len(keys), len(keys)) for place, key in enumerate(keys)}
        counts = {"output": len(signature.outputs), "carry": self._states}
        ends = [(role, position) for role, count in counts.items() for position in range(count)]
        forward = Ports(operands, {key: [place] * directions for place, key in enumerate(ends)}, self._saved)
        arriving = {
            (role.replace("output", "output_grad"), position): range(place * directions, (place + 1) * directions)
            for place, (role, position) in enumerate(ends, len(keys))
        }
        gradients = {(_GRADIENT_ROLES[role], position): places for (role, position), places in operands.items()}
        return forward, Ports(operands | arriving, {**gradients}, self._saved)

    def _run(self, job: Job, ask: Callable[[Machine], PassRequest]) -> list[Tensor | None]:
        """The request is made inside the machine's session, since ordering masked rows is a launch."""
        if torch.is_grad_enabled() or is_any_autocast_on():
            with torch.no_grad(), torch.autocast(job.device.type, enabled=False):
                return self._run_in_session(job, ask)
        return self._run_in_session(job, ask)

    def _run_in_session(self, job: Job, ask: Callable[[Machine], PassRequest]) -> list[Tensor | None]:
        machine = machine_for(job.device)
        with machine.session():
            machine.require_barriers_held()
            request = ask(machine)
            if job.schedule == "step" or not request.program.loop:
                results = self._execute(request, Stepwise())
            elif job.schedule == "persistent":
                results = self._persistent(request)
            else:
                results = self._automatic(request)
            machine.require_barriers_held()
        if not machine.computes:  # unwritten memory would pass for a report of a bad index
            return [None if result is None else result.zero_() for result in results]
        return results

    def _execute(self, request: PassRequest, schedule: Schedule) -> list[Tensor | None]:
        plan = plan_for(request, schedule)
        self.ran[request.program.name] = plan.description
        return plan.run(request)

    def _persistent(self, request: PassRequest) -> list[Tensor | None]:
        problems, card = [], request.card
        for tiles in persistent_schedules(request.program, card, len(request.job.reverse)):
            try:
                return self._execute(request, tiles)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as problem:  # too much shared memory, or more programs than may run at once
                problems.append(str(problem))
        raise BackendError(f"no persistent kernel fits on {card.name}; use schedule='step'. " + "; ".join(problems))

    def _automatic(self, request: PassRequest) -> list[Tensor | None]:
        schedule = tuning.choose(request, self.backward_request)
        if schedule != Stepwise():
            try:
                return self._execute(request, schedule)
            except torch.OutOfMemoryError:
                raise
            except Exception as problem:  # a pass changes nothing that it is given, so it can start again
                tuning.reject(request, schedule, problem)
        return self._execute(request, Stepwise())


def _needs_host_copy(device: torch.device) -> bool:
    """Whether a GPU's tensors are to run in the interpreter, which reads only host memory, as under `checking()`."""
    machine = override.get()
    return machine is not None and machine.on_host and device.type != "cpu"


def _on_host(job: Job) -> Job:
    layout = job.layout
    if isinstance(layout, Steps) and layout.lengths is not None and not layout.lengths.is_cpu:
        layout = layout._replace(lengths=None, mask=running_steps(layout))  # so that rows are saved in the same order
    return job._replace(layout=_moved(layout, "cpu"), device=torch.device("cpu"))


def _moved(nested: T, device: torch.device | str) -> T:
    moved: T = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device), nested)
    return moved


def machine_for(device: torch.device) -> Machine:
    return override.get() or _default_machine(device)


@cache
@whole_imports()
def _default_machine(device: torch.device) -> Machine:
    if device.type == "cuda":
        return Gpu(device)
    if device.type != "cpu":
        raise BackendError(f"the triton back end runs on CUDA, ROCm and the CPU, not on {device}; use backend='torch'")
    from .machines.interpreter import TritonInterpreter  # it uses private names, which a GPU should not depend on

    return TritonInterpreter()

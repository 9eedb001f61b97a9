"""`cellgen check`."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import torch
import typer

from ...runtime import BackendError
from ...runtime.c.build import find_compiler
from .. import oracle
from ..oracle.comparison import Comparison, draws
from ..oracle.examples import CallArgs, as_leaves
from ..oracle.own_loop import borrowed, like_layer
from .output import print_table, progress
from .spec import CellOption, SetOption, Spec, SpecArgument, WrongCall, read_spec, sizes_from_the_user

_SCHEDULES = ("step", "persistent")


class BackendName(StrEnum):
    torch = "torch"
    cpu = "cpu"
    triton = "triton"


class _Subject(NamedTuple):
    """A cell or an imported layer, ready to be checked."""

    layer: Any  # and a call of it, to compile for GPUs
    call: CallArgs
    compare: Callable[[str, str, torch.dtype], Comparison]  # from the back end, the schedule and one of `dtypes`
    dtypes: tuple[torch.dtype, ...]
    on_gpu: bool
    missing: dict[str, str]  # back ends that cannot run it, and why


def check(
    spec: SpecArgument,
    cell: CellOption = None,
    settings: SetOption = None,
    backends: Annotated[
        list[BackendName] | None, typer.Option("--backend", help="Only this back end; repeat it for several.")
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="GPU", help="Compile for this GPU, such as sm_89 or gfx942; or for none."),
    ] = None,
) -> None:
    """Check outputs and gradients on every back end, and compile for GPUs.

    Each back end is compared with your function run directly under float64 autograd, on random parameters and inputs.
    Without a GPU, Triton's kernels run in its interpreter, which is slow at large widths. They are then compiled
    for sm_80 and sm_90, which needs no GPU, and their registers, spills and shared memory are printed. A back end that
    is not installed is skipped, unless you name it. An imported layer is compared with its module's own loop, with its
    own parameters and dtype.

    \b
        cellgen check my_cell.py
        cellgen check slstm --set heads=2 --set hidden_size=512 --backend cpu --target sm_90
        cellgen check model.py:layer
    """
    if find_failures(read_spec(spec, cell, settings, of_layer=True), backends, targets):
        raise typer.Exit(1)


def find_failures(
    chosen: Spec, backends: Sequence[BackendName] | None, targets: Sequence[str] | None, call: CallArgs | None = None
) -> list[str]:
    """Prints all that it finds. `call` is for an imported layer."""
    has_triton = importlib.util.find_spec("triton") is not None
    if set(targets or ()) - {"none"} and not has_triton:
        raise WrongCall("--target needs Triton. On Linux, `pip install triton` provides it")
    with_triton = has_triton and (targets or BackendName.triton in (backends or BackendName))
    gpus = _gpus(targets or ("sm_80", "sm_90")) if with_triton else []
    with _of_layer(chosen, call) if chosen.imported else contextlib.nullcontext(_of_cell(chosen)) as subject:
        missing = {} if backends else _missing() | subject.missing
        names = [backend.value for backend in dict.fromkeys(backends or BackendName) if backend not in missing]
        failures = _compare(subject, names)
        for name, reason in missing.items():
            typer.echo(f"{name} was skipped: {reason}")
        if gpus and not like_layer(subject.layer).is_cuda:  # there the comparison has compiled them
            failures += _compile_for_gpus(subject, gpus)
    typer.echo("\n" + ("\n".join(f"FAILED: {failure}" for failure in failures) or "All checks passed."))
    return failures


def _of_cell(chosen: Spec) -> _Subject:
    with sizes_from_the_user():
        layer = oracle.example_layer(chosen.cell, **chosen.settings)
    sized = layer._sized[0]
    sizes = ", ".join(f"{name}={size}" for name, size in zip(sized.compiled.dims, sized.dims))
    typer.echo(f"{chosen.traced.name} at {sizes}, against float64 autograd\n")
    if lengths := " and ".join(chosen.traced.lengths):
        typer.echo(f"Sequences differ in steps and in {lengths} positions, with NaN in the padding\n")
    on_gpu = torch.cuda.is_available()

    def compare(backend: str, schedule: str, dtype: torch.dtype) -> Comparison:
        device, holes = "cuda" if backend == "triton" and on_gpu else "cpu", dtype == torch.float32
        steps = 20 if chosen.settings.get("chunked") is True else 3  # more than one chunk
        return oracle.compare(
            chosen.cell, backend, dtype, schedule, device=device, steps=steps, holes=holes, **chosen.settings
        )

    return _Subject(layer, oracle.example_inputs(layer), compare, (torch.float64, torch.float32), on_gpu, {})


@contextlib.contextmanager
def _of_layer(chosen: Spec, given: CallArgs | None) -> Iterator[_Subject]:
    """The layer itself and not a copy, since a module may hold what cannot be copied, or cast."""
    layer = chosen.load()
    like = like_layer(layer)
    call = oracle.example_inputs(layer, steps=3, like=like) if given is None else as_leaves(given)

    def compare(backend: str, schedule: str, dtype: torch.dtype) -> Comparison:
        layer.backend, layer.schedule = backend, schedule
        return oracle.compare_imported(layer, call)

    with borrowed(layer), torch.enable_grad():
        typer.echo(f"{layer.extra_repr()}, against the module's own loop\n")
        if draws(layer, call):
            how = "in distribution" if draws(layer.eval(), call) else "where it does not"
            typer.echo(f"It draws random numbers, so it is compared in eval mode, {how}\n")
        missing = {"cpu": "the layer is on a GPU"} if like.is_cuda else {}
        yield _Subject(layer, call, compare, (like.dtype,), like.is_cuda, missing)


def _gpus(names: Sequence[str]) -> list[int | str]:
    from ..proofs.resources import CARDS

    known = {f"sm_{target}" if isinstance(target, int) else target: target for target in CARDS}
    if unknown := set(names) - {*known, "none"}:
        raise WrongCall(f"--target takes {', '.join(known)} or none, not {min(unknown)!r}")
    return [known[name] for name in dict.fromkeys(names) if name != "none"]


def _missing() -> dict[str, str]:
    missing = {} if importlib.util.find_spec("triton") else {"triton": "Triton is not installed"}
    try:
        find_compiler()
    except BackendError as cause:
        missing["cpu"] = str(cause)
    return missing


def _compare(subject: _Subject, backends: Sequence[str]) -> list[str]:
    rows, failures = [], []
    runs = [(name, schedule) for name in backends for schedule in (_SCHEDULES if name == "triton" else ("auto",))]
    with progress() as say:
        for backend, schedule in runs:
            where = f", {schedule}, {'on the GPU' if subject.on_gpu else 'interpreted'}" * (backend == "triton")
            for number_type in subject.dtypes:
                dtype = str(number_type).removeprefix("torch.")
                say(label := f"{backend}{where} in {dtype}")
                try:
                    found = subject.compare(backend, schedule, number_type)
                except BackendError as cause:
                    failures.append(f"{label} could not run: {cause}")
                    continue
                verdict = "ok" if found.passed else "FAILED"
                rows.append([backend + where, dtype, verdict, found.worst_name, f"{found.worst:.1e}", found.tolerance])
                if not found.passed:
                    failures.append(f"{label}: {found.worst_name} has a relative error of {found.worst:.1e}")
    print_table(["back end", "dtype", "", "worst", "error", "limit"], rows, text_columns=4)
    return failures


def _compile_for_gpus(subject: _Subject, gpus: Sequence[int | str]) -> list[str]:
    from ..proofs.resources import kernel_resources

    layer, call = subject.layer, subject.call
    dtype = str(like_layer(layer).dtype).removeprefix("torch.")
    rows: list[list[Any]] = []
    failures = []
    with progress() as say:
        for schedule in _SCHEDULES:
            say(f"compiling the {schedule} schedule for GPUs")
            try:
                kernels = kernel_resources(layer, *call.args, targets=gpus, schedule=schedule, **call.kwargs)
            except Exception as cause:  # Triton's passes and assemblers raise many kinds
                failures.append(f"the {schedule} schedule did not compile: {type(cause).__name__}: {cause}")
                continue
            rows += [[schedule, k.name, k.target, k.registers, k.spills, k.shared] for k in kernels]
            failures += [f"{k.name} needs more shared memory than {k.target} has" for k in kernels if not k.fits]
    typer.echo(f"\nTriton kernels at these sizes, in {dtype}. Spills and shared memory are in bytes\n")
    print_table(["schedule", "kernel", "target", "registers", "spills", "shared"], rows, text_columns=3)
    return failures

"""The compiler's stages, from a traced cell to the files of its package."""

from __future__ import annotations

from typing import NamedTuple

from .backends import c, signature, torch, triton
from .ir.algebra import Equalities
from .ir.buffers import Buffer, Owner
from .ir.cell import TracedCell
from .ir.checks import verify_graph, verify_program, verify_work
from .ir.graph import ancestors
from .ir.program import Program, Programs, Rows
from .ir.step import Step, Work
from .ir.width import length_dim
from .passes.graph.autodiff import differentiate
from .passes.graph.boundary import extract_step
from .passes.graph.indexing import compare_all_pairs
from .passes.graph.products import arrange_products
from .passes.kernel.lower import lower
from .passes.kernel.segments import choose_cuts, stash_misaligned
from .passes.kernel.splitting import split_phases
from .passes.kernel.tiling import stash_for_tiles
from .passes.kernel.views import settle_views
from .passes.program.allocate import allocate
from .passes.program.batched import batch_products
from .passes.program.place import place
from .passes.program.residuals import is_costly, split_work
from .passes.program.stage import stage


class Derived(NamedTuple):
    """A step's work, parted by what is saved."""

    forward: Work
    backward: Work
    saved: tuple[Buffer, ...]


def derive(cell: TracedCell) -> tuple[Step, Derived, Derived]:
    """The cell's step, and its work for a CPU and for a GPU."""
    equalities = Equalities(cell.conditions)
    verify_graph(cell.roots, equalities)
    # Cell to cell: products are split, merged and marked.
    cell = arrange_products(cell)
    verify_graph(cell.roots, equalities)
    # Cell to step: what depends on no row is left to torch.
    step = extract_step(cell)
    verify_graph(step.results, equalities)
    # Step to backward work, in the same graph.
    gradients = differentiate(step)
    verify_graph(gradients.roots, equalities)
    # A CPU does better to save a large state's costly values, which stay in its cache, than to compute them again.
    for_gpu = _parted(step, gradients, equalities, saves_costly=False)
    has_costly = any(is_costly(node, step) for node in ancestors(step.new_states))
    return step, _parted(step, gradients, equalities, saves_costly=True) if has_costly else for_gpu, for_gpu


def _parted(step: Step, gradients: Work, equalities: Equalities, saves_costly: bool) -> Derived:
    # A minimum cut parts the two, and is what gets saved.
    forward, backward, saved = split_work(step, gradients, saves_costly)
    for work in (forward, backward):
        verify_work(work, equalities)
    # Reshapes move to the loads and stores. What is left of them goes through memory, as do values whose segments
    # cannot be lined up.
    for rewrite in (settle_views, stash_misaligned):
        forward, backward = rewrite(forward), rewrite(backward)
        for work in (forward, backward):
            verify_work(work, equalities)
    return Derived(forward, backward, saved)


def schedule(work: Work, name: str, lean_loop: bool, tiled: bool = False) -> Program:
    # Where lanes cannot write in turn, a scatter of many numbers compares each index with each place.
    work = compare_all_pairs(work) if lean_loop else work
    # Where lengths are taken in tiles, some values along them go through memory.
    work = stash_for_tiles(work) if tiled else work
    # Where the loop must be lean, products of two values leave it if they can.
    work = batch_products(work) if lean_loop else work
    # Each product goes before the loop, in it or after it.
    stages = stage(work)
    # All other work joins a fused phase.
    placement = place(stages, lean_loop)
    # What passes between phases gets a buffer.
    draft = allocate(placement)
    # Fused phases become statements on segments.
    program = lower(draft, choose_cuts(work), tiled)
    verify_program(program)
    # Axes whose entries never meet are cut into tiles.
    program = split_phases(program, for_gpu=lean_loop, prefix=name)
    verify_program(program)
    return program


def programs_for(derived: Derived, lean_loop: bool, tiled: bool = False) -> Programs:
    forward = schedule(derived.forward, "F", lean_loop, tiled)
    backward = schedule(derived.backward, "B", lean_loop, tiled)
    # A large state is replayed, which needs no outputs. Only the C driver has a program for that.
    is_large = len(forward.loop) == 1 and isinstance(forward.loop[0], Rows) and forward.loop[0].splits
    if lean_loop or not is_large or forward.multiplies_values or not forward.slotted:
        return Programs(forward, backward, derived.saved)
    kept = tuple(write for write in derived.forward.writes if write.buffer.owner is not Owner.OUTPUT)
    return Programs(forward, backward, derived.saved, schedule(derived.forward._replace(writes=kept), "R", lean_loop))


def lower_cell(cell: TracedCell) -> tuple[Step, Programs, Programs]:
    """The cell's step, and its programs for a CPU and for a GPU."""
    step, for_cpu, for_gpu = derive(cell)
    return step, programs_for(for_cpu, c.LEAN_LOOP), programs_for(for_gpu, triton.LEAN_LOOP, triton.TILED)


def generate(cell: TracedCell) -> dict[str, str]:
    """The generated files by name. A package is these and the runtime."""
    step, for_cpu, for_gpu = lower_cell(cell)
    dims = (*cell.dims, *map(length_dim, cell.lengths))
    return {
        **signature.render(cell, step, triton.held_whole(for_gpu)),
        **torch.render(cell, step),
        **c.render(for_cpu, step, dims),
        **triton.render(for_gpu, dims),
    }

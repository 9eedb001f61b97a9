"""Compares random cells, on random batches, with the oracle.

python tests/fuzz.py 0 2000 --backend cpu
python tests/fuzz.py 0 200 --backend triton --schedule persistent
python tests/fuzz.py 0 200 --axes --backend triton --races
python tests/fuzz.py 0 500 --matrices --backend cpu
python tests/fuzz.py 0 500 --lengths --backend cpu
python tests/fuzz.py 17 18 --show
"""

import argparse
import contextlib
import linecache
import random
import sys
import traceback
from functools import partial
from unittest.mock import patch

import torch
from random_axes import random_cell_with_axes, random_cell_with_matrices
from random_cells import random_cell
from random_indices import random_cell_with_indices
from random_lengths import random_cell_with_lengths
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

from cellgen import Forest
from cellgen.runtime.c import backend as c_backend
from cellgen.runtime.calls import plan
from cellgen.tools.oracle import CallArgs, compare_layer, example_forest, example_inputs, example_layer, spoil_padding


def cell_from_source(source, name="fuzzed"):
    file = "<fuzzed>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {}
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


def random_forest(rng, most_children, small):
    if rng.random() < 0.6:
        forest = example_forest(rng.randint(1, 3 if small else 9), rng.randint(1, 5), most_children, rng.random())
        return forest.reversed() if most_children is None and rng.random() < 0.2 else forest
    count = rng.randint(1, 6 if small else 10)
    names = rng.sample(range(count), count)
    edges = [
        (names[rng.randrange(parent)], names[parent])
        for parent in range(1, count)
        for _ in range(rng.randint(0, most_children or 3))
    ]
    rng.shuffle(edges)
    return Forest.from_edges(child=[c for c, _ in edges], parent=[p for _, p in edges], num_nodes=count)


def with_zeros(rng, call):
    """Sets some features, some rows or all of each tensor to exactly 0."""
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    for leaf in tree_leaves((call.args, call.kwargs)):
        if isinstance(leaf, torch.Tensor) and rng.random() < 0.8:
            shape = rng.choice([leaf.shape, (*leaf.shape[:-1], 1), (*leaf.shape[:-1], 1), ()])
            leaf.detach().masked_fill_((torch.rand(shape, generator=generator) < 0.4).to(leaf.device), 0)
    return call


def some_results(rng, call, names):
    """Those that the loss uses."""
    if rng.random() < 0.3:
        return names
    chosen = [name for name in names if rng.random() < 0.4] or [rng.choice(names)]
    # Steps before a reset reach no final state, and kernels assume that the loss uses something of every step.
    return chosen if "reset" not in call.kwargs or "output" in chosen else ["output", *chosen]


def random_batching(rng, layer, call, steps, batch):
    """Adds some of lengths, mask, reset, reverse and packing to a dense call."""
    (x, hx), kwargs = call.args, dict(call.kwargs)

    def flags(chance):
        return torch.tensor([rng.random() < chance for _ in range(steps * batch)], device=x.device).view(x.shape[:2])

    def packed(value, lengths):
        sequence = pack_padded_sequence(value.detach(), lengths, layer.batch_first, enforce_sorted=False)
        sequence.data.requires_grad_(value.requires_grad)
        return sequence

    if not layer.bidirectional and rng.random() < 0.2:
        kwargs["reverse"] = True
    elif not layer.bidirectional and rng.random() < 0.4:
        kwargs["reset"] = flags(0.35)
        if rng.random() < 0.5:
            kwargs["reset_state"] = tree_map(
                lambda state: (state.detach() - 0.4).requires_grad_() if state.is_floating_point() else state.roll(1),
                hx,
            )
    if rng.random() < 0.3:
        kwargs["mask"] = flags(0.7)
    if rng.random() < 0.3:
        kwargs["lengths"] = [rng.randint(0, steps) for _ in range(batch)]
    elif rng.random() < 0.25 and all(leaf.numel() for leaf in tree_leaves((x, kwargs)) if torch.is_tensor(leaf)):
        lengths = rng.sample([steps] + [rng.randint(1, steps) for _ in range(batch - 1)], batch)
        x = packed(x, lengths)
        for name, kind, _ in layer._sized[0].signature.arguments[1:]:
            kwargs[name] = packed(kwargs[name], lengths) if kind == "Input" else kwargs[name]
    return CallArgs((x, hx if rng.random() < 0.75 else None), kwargs)


def random_positions(rng, sizes, batch, device):
    """For each length its lengths, its mask or neither."""
    kwargs = {}
    for name, size in sizes.items():
        if rng.random() < 0.5:
            counts = [rng.randint(0, size) for _ in range(batch)]
            kwargs[f"{name}_lengths"] = rng.choice([counts, torch.tensor(counts, device=device)])
        elif rng.random() < 0.75:
            flags = [rng.random() < 0.65 for _ in range(batch * size)]
            kwargs[f"{name}_mask"] = torch.tensor(flags, dtype=torch.bool, device=device).view(batch, size)
    return kwargs


def by_steps(layer, x, hx, *, lengths=None, collect=(), **kwargs):
    """What a call gives, from calls of `step`."""
    time, outputs = int(layer.batch_first), []
    arguments = layer._sized[0].signature.arguments[1:]
    per_step = {"mask", "reset", *(name for name, kind, _ in arguments if kind == "Input")}
    for t in range(x.shape[time]):
        now = {name: value.select(time, t) if name in per_step else value for name, value in kwargs.items()}
        if lengths is not None:
            now["mask"] = (t < torch.tensor(lengths, device=x.device)) & now.get("mask", True)
        y, hx = layer.step(x.select(time, t), hx, **now)
        outputs.append(y)
    return torch.stack(outputs, time), hx


def can_step(layer, call):
    compiled = layer._sized[0].compiled
    draws = compiled.draws_in_eval or (layer.training and (compiled.random_spaces or layer.dropout))
    return not (draws or layer.bidirectional or "reverse" in call.kwargs) and isinstance(call.args[0], torch.Tensor)


def random_call(rng, made, layer, like, small, padded=False):
    """With `padded`, whatever the call leaves out holds NaN."""
    seed, many, zeros = rng.randrange(1 << 30), rng.random() < 0.15, rng.random() < 0.5 and made.takes_zeros
    if made.is_tree:
        forest = Forest.batch([random_forest(rng, made.most_children, small) for _ in range(6 if many else 1)])
        call = example_inputs(layer, forest=forest, seed=seed, like=like)
        call = with_zeros(rng, call) if zeros else call
    else:
        steps = rng.randint(1, 3 if small else 5)
        batch = rng.choice([17, 34] if many else [1, 2, 3] if small else [1, 2, 3, 5, 7, 13])
        choices = [0, 1, 2, 3, 3, 5, 5] + ([] if small else [4, 7, 8, 9, 17, 35])
        sizes = {name: rng.choice(choices) for name in layer._sized[0].compiled.lengths}
        call = example_inputs(layer, steps=steps, batch=batch, sizes=sizes, seed=seed, like=like)
        call.kwargs.update(random_positions(rng, sizes, batch, like.device))
        call = random_batching(rng, layer, with_zeros(rng, call) if zeros else call, steps, batch)
        if padded:
            spoil_padding(layer, *call.args, call.kwargs)
    call.kwargs["collect"] = tuple(name for name in made.collectable if rng.random() < 0.5)
    some_frozen = rng.random() < 0.3  # gradients that are not needed take other paths
    for leaf in (call.args[0], *call.kwargs.values(), *layer.parameters()):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            leaf.requires_grad_(not some_frozen or rng.random() < 0.5)
    return call


def worst_comparison(
    seed,
    backend,
    schedule="auto",
    dtype=torch.float64,
    device="cpu",
    small=False,
    show=False,
    axes=False,
    lengths=False,
    matrices=False,
    indices=False,
):
    """Runs one random cell on two random batches: the first with gradients, the second perhaps without."""
    write = random_cell_with_lengths if lengths else random_cell_with_axes if axes else random_cell
    write = random_cell_with_matrices if matrices else random_cell_with_indices if indices else write
    rng, made = random.Random(f"calls {seed}"), write(seed, small)
    if show:
        print(made.source)
    cell = cell_from_source(made.source, made.name)
    settings = made.settings | {"dropout": rng.choice([0.0, 0.3])}
    layer = example_layer(cell, backend=backend, schedule=schedule, dtype=dtype, device=device, seed=seed, **settings)
    results = []
    for with_gradients in (True, rng.random() < 0.5):
        layer.train(rng.random() < 0.7)
        call = random_call(
            rng, made, layer, torch.zeros(0, dtype=dtype, device=device), small, padded=lengths or indices
        )
        run = partial(by_steps, layer) if lengths and can_step(layer, call) and rng.random() < 0.35 else None
        if run:
            call.kwargs["collect"] = ()
        with torch.set_grad_enabled(with_gradients), tables_in_place():
            results.append(
                compare_layer(cell, layer, call, seed=seed, in_loss=partial(some_results, rng, call), run=run)
            )
        if show:
            print(
                layer.extra_repr(), f"training={layer.training} step={bool(run)}", list(call.kwargs), results[-1].errors
            )
    return max(results, key=lambda result: result.worst)


def watching_for_races(seed):
    from cellgen.proofs import checking  # needs Triton

    return checking(seed=seed)


def tables_in_place():
    """However small they are."""
    return patch.object(plan, "_gains", lambda tables: True)


@contextlib.contextmanager
def as_if_large():
    """Kernels that are built inside split even a tiny state, and in C replay it in blocks of a step or two."""
    from cellgen.runtime.triton import program

    in_c = {"TILE_NUMBERS": 1, "is_worthwhile": lambda cell: True, "replayed_blocks": lambda steps: 1 + steps // 2}
    with patch.multiple(c_backend, **in_c), patch.multiple(program, FEWEST_IN_TILE=1, MOST_IN_TILE=16):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--schedule", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"])
    parser.add_argument("--threads", type=int, default=3, help="seeds take turns at using 1 up to this many")
    parser.add_argument("--small", action="store_true", help="small cells; always so in Triton's interpreter")
    parser.add_argument("--axes", action="store_true", help="cells whose values have several axes")
    parser.add_argument("--matrices", action="store_true", help="cells with products of values, and large states")
    parser.add_argument("--lengths", action="store_true", help="cells with lengths, indices and convolutions")
    parser.add_argument("--indices", action="store_true", help="cells with integers, computed indices and stencils")
    parser.add_argument("--races", action="store_true", help="run Triton's interpreter under proofs.checking()")
    parser.add_argument("--show", action="store_true", help="print each cell, its call and any traceback")
    given = parser.parse_args()
    interpreted = (given.backend, given.device) == ("triton", "cpu")
    if given.races and not interpreted:
        parser.error("--races watches Triton's interpreter, so it needs --backend triton and --device cpu")
    small = given.small or interpreted
    dtype, failed = getattr(torch, given.dtype), []
    for seed in range(given.first, given.end):
        torch.set_num_threads(1 + seed % given.threads)
        try:
            tiles = as_if_large() if seed % 4 else contextlib.nullcontext()
            with tiles, watching_for_races(seed) if given.races else contextlib.nullcontext():
                result = worst_comparison(
                    seed,
                    given.backend,
                    given.schedule,
                    dtype,
                    given.device,
                    small,
                    given.show,
                    given.axes,
                    given.lengths,
                    given.matrices,
                    given.indices,
                )
            passed, report = result.passed, f"{result.worst:.1e} in {result.worst_name}"
        except Exception as error:
            passed, report = False, traceback.format_exc() if given.show else repr(error)[:300]
        print(f"seed {seed}: {'ok' if passed else 'FAILED'} {report}", flush=True)
        failed += [] if passed else [seed]
    print(f"{given.end - given.first} cells, {len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Compares random linear cells in chunks with the oracle and with running them step by step.

python tests/linear/fuzz_linear.py 0 1000 --backend cpu
python tests/linear/fuzz_linear.py 0 100 --backend triton --races
python tests/linear/fuzz_linear.py 0 300 --backend torch --scan
python tests/linear/fuzz_linear.py 17 18 --show
"""

import argparse
import contextlib
import math
import random
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from random_linear import random_linear_cell

sys.path.append(str(Path(__file__).parents[1]))
from fuzz import cell_from_source, random_batching, some_results, watching_for_races

import cellgen
from cellgen.runtime.calls import chunk_checks
from cellgen.tools.oracle import compare_layer, example_inputs, example_layer, spoil_padding


def hard_decays(rng, keep):
    """Some are 0, tiny, negative or above 1."""
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    choices = torch.tensor(rng.choice([[0.0], [1e-200, 1e-30], [-1.0, -0.5], [1.3, 1.0], [0.0, -1.0, 1e-30, 1.2]]))
    hard = choices.double()[torch.randint(len(choices), keep.shape, generator=generator)]
    usual = 1 - 0.2 * torch.rand(keep.shape, generator=generator)
    keep.detach().copy_(torch.where(torch.rand(keep.shape, generator=generator) < 0.25, hard, usual))


def dense_call(rng, layer, steps, batch, like):
    call = example_inputs(layer, steps=steps, batch=batch, seed=rng.randrange(1 << 30), like=like)
    if "keep" in call.kwargs:
        hard_decays(rng, call.kwargs["keep"])
    return call


@mock.patch.object(chunk_checks, "_require", lambda holds: None)  # or wrong chunks could hide behind the loop
def check_cell(seed, backend, device="cpu", small=False, show=False, through_scan=False):
    rng, made = random.Random(f"calls {seed}"), random_linear_cell(seed)
    if show:
        print(made.source)
    cell, like = cell_from_source(made.source), torch.zeros(0, dtype=torch.float64, device=device)
    settings = made.settings | {"bidirectional": not through_scan and rng.random() < 0.15, "chunked": True}
    settings["batch_first"] = not through_scan and seed % 4 == 1
    layer = example_layer(cell, backend=backend, dtype=like.dtype, device=device, seed=seed, **settings)
    assert layer._sized[0].signature.linear.writes or not made.writes, "its matrix state was not recognised"
    steps, batch = rng.choice([17, 20] if small else [1, 5, 16, 33, 48, 70]), rng.randint(1, 2 if small else 4)
    if through_scan:
        return check_scan(made, layer.eval(), dense_call(rng, layer, steps, batch, like), backend)
    call = random_batching(rng, layer, dense_call(rng, layer, steps, batch, like), steps, batch)
    if isinstance(call.args[0], torch.Tensor):
        spoil_padding(layer, *call.args, call.kwargs)
    call.kwargs["collect"] = tuple(name for name in made.collectable if rng.random() < 0.5)
    if show:
        print(layer._sized[0].signature.linear, steps, batch, list(call.kwargs))
    for layer.chunked in (False, True):
        result = compare_layer(cell, layer, call, seed=seed, in_loss=partial(some_results, random.Random(seed), call))
        assert result.passed, f"chunked={layer.chunked}: {result.worst:.1e} in {result.worst_name}"
    if not (layer.bidirectional or layer.batch_first):
        check_flaw_is_contained(rng, layer.eval(), dense_call(rng, layer, steps, batch, like), "reset" in call.kwargs)


def check_flaw_is_contained(rng, layer, call, resets):
    """One number of one input is not finite."""
    (x, hx), kinds = call.args, {name: kind for name, kind, _ in layer._sized[0].signature.arguments}
    inputs = [x, *(value for name, value in call.kwargs.items() if kinds[name] == "Input")]
    steps, batch = x.shape[:2]
    t, b, spoiled = rng.randrange(steps), rng.randrange(batch), rng.choice(inputs).detach()
    flaw, entry = rng.choice([math.nan, math.inf]), rng.randrange(spoiled[t, b].numel())
    reset = torch.tensor([[resets and rng.random() < 0.15 for _ in range(batch)] for _ in range(steps)]).to(x.device)
    episodes = reset.cumsum(0)
    in_episode = (episodes == episodes[t, b]) & (torch.arange(batch, device=x.device) == b)

    def run(chunked):
        layer.chunked = chunked
        y = layer(x, hx, reset=reset if resets else None, **call.kwargs)[0]
        return [y.detach(), *torch.autograd.grad((y * y).sum(), inputs, materialize_grads=True)]

    if flaw == math.inf:
        spoiled[t, b].view(-1)[entry] = 1e30
    clean = run(False)
    spoiled[t, b].view(-1)[entry] = flaw
    by_steps = run(False)
    # The loop's gradients have the flaw times 0 where a step drops or saturates a value. Chunks may have the true ones.
    is_dropped = torch.equal(by_steps[0], clean[0])
    for place, (loop, chunks) in enumerate(zip(by_steps, run(True))):
        loop = torch.where(loop.isnan() & chunks.isfinite() & ((clean[place] == 0) | is_dropped), clean[place], loop)
        is_safe = ~in_episode | (torch.arange(steps, device=x.device)[:, None] < t) & (place == 0)
        compared = is_safe.view(steps, batch, *[1] * (loop.dim() - 2)) | chunks.isfinite()
        torch.testing.assert_close(chunks[compared.expand_as(loop)], loop[compared.expand_as(loop)], equal_nan=True)


def check_scan(made, layer, call, backend):
    """The same text as plain torch code, on the layer's parameters."""
    weights, (x, hx) = dict(layer.cells[0].named_parameters()), call.args
    namespace = made.sizes | {
        "torch": torch,
        "linear": lambda v, _, name: torch.nn.functional.linear(v, weights[f"{name}.weight"], weights[f"{name}.bias"]),
        "param": lambda name, _: weights[name],
        "outer": lambda a, b: a[..., None] * b[..., None, :],
        "eye": lambda size: torch.eye(size, dtype=x.dtype, device=x.device),
        "dropout": lambda v, *_, **__: v,
        "emit": lambda v, _: v,
    }
    exec("from __future__ import annotations\n" + made.source.partition("@cell\n")[2], namespace)
    kinds = {name: kind for name, kind, _ in layer._sized[0].signature.arguments}
    xs, static = ({k: v for k, v in call.kwargs.items() if kinds[k] == kind} for kind in ("Input", "Static"))
    names, function = [state.name for state in layer._sized[0].states], namespace["fuzzed"]

    def step(states, now, **static):
        return function(**now, **static, **dict(zip(names, states)))[::-1]

    init = tuple(state[0] for state in (hx if isinstance(hx, tuple) else (hx,)))
    ours = cellgen.scan(step, init, {"x": x, **xs}, static=static, backend=backend, chunked=True)[1]
    layer.chunked, leaves = False, [x, *call.kwargs.values(), *weights.values()]
    found = [
        (y, *torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True))
        for y in (ours, layer(x, hx, **call.kwargs)[0])
    ]
    torch.testing.assert_close(*found)


def check_almost_linear(seed):
    made = random_linear_cell(seed, flawed=True)
    try:
        cell_from_source(made.source)(chunked=True, **made.settings)
    except cellgen.CellError as error:
        assert error.source == made.flaw, str(error)
    else:
        raise AssertionError(f"it was chunked in spite of {made.flaw}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2, help="seeds take turns at using 1 up to this many")
    parser.add_argument("--scan", action="store_true", help="import each cell's text as plain torch code")
    parser.add_argument("--almost", action="store_true", help="cells with one line that is not linear")
    parser.add_argument("--races", action="store_true", help="run Triton's interpreter under proofs.checking()")
    parser.add_argument("--show", action="store_true", help="print each cell, its call and any traceback")
    given = parser.parse_args()
    small, failed = (given.backend, given.device) == ("triton", "cpu"), []
    for seed in range(given.first, given.end):
        torch.set_num_threads(1 + seed % given.threads)
        try:
            with watching_for_races(seed) if given.races else contextlib.nullcontext():
                if given.almost:
                    check_almost_linear(seed)
                else:
                    check_cell(seed, given.backend, given.device, small, given.show, given.scan)
            print(f"seed {seed}: ok", flush=True)
        except Exception as error:
            print(f"seed {seed}: FAILED", traceback.format_exc() if given.show else repr(error)[:300], flush=True)
            failed.append(seed)
    print(f"{given.end - given.first} cells, {len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Random steps that mix floats of every width with integers and bools. As a script, it compares them with the loop:

python tests/importer/random_dtypes.py 0 300 [backend]

`draw(rng)` gives a `Case`. A fused loop may keep more bits than the step, so a rounded float could fall on the other
side of a threshold. Decisions are therefore only taken on floats that are *sharp*: exactly the loop's.
"""

import random
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from cellgen import CellError, scan

FLOATS = ("float16", "bfloat16", "float32", "float32", "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64", "int64")
NUMBERS = (0.1, 0.3, -0.7, 0.5, 0.999, 1e-3)  # inputs have these too, so that comparisons and clamps meet ties
STEPS, BATCH, WIDTH = 4, 2, 3

# By the kind of the result. `f` is any float, `s` a sharp one, `i` an integer, `b` a bool; `n` and `k` are numbers,
# `F` and `I` dtypes, and `w` and `c` tensors from outside: floats, and integers.
FORMULAS = {
    "f": (
        *("{f} * {n}", "{f} + {f}", "{f} - {n}", "{w} * {f} + (1 - {w}) * {f}", "{f}.tanh() * {f}", "{f}.to({F})"),
        *(
            "torch.where({b}, {f}, {n})",
            "{f} * {b}",
            "{f}.mean(-1, keepdim=True) + {f}",
            "{i}.to(torch.float32).tanh()",
        ),
        *("({i} / 7).tanh()", "{s}.to(matrix.dtype) @ matrix", "{f} * {w}.half().float()", "{f}.clone().add_({f})"),
    ),
    "s": (
        *("{s}.to({F})", "{s}.to({F}).to({F})", "{s}.clamp({n}, 1)", "{s}.clamp(max={n})", "-{s}", "{s}.abs()"),
        *("torch.where({b}, {s}, {n})", "{s}.masked_fill({b}, {n})", "torch.maximum({s}, {s})", "{b}.to({F})"),
        *(
            "F.threshold({s}, {n}, 0.5)",
            "F.hardshrink({s}, abs({n}))",
            "torch.zeros_like({s}).copy_({s})",
            "{s}.flip(1)",
        ),
        *("torch.where({b}, {n}, {n})", "torch.full_like({s}, {n})", "{w}.to({F}) * {b}", "torch.minimum({s}, point)"),
    ),
    "i": (
        *(
            "{i} + {i}",
            "{i} - {i}",
            "{i} * {k}",
            "{i} + {k}",
            "{k} - {i}",
            "-{i}",
            "{i}.abs()",
            "{i} + {b}",
            "{i} * {b}",
        ),
        *(
            "{i}.to({I})",
            "{b}.to({I})",
            "{i}.cumsum(1)",
            "{i}.sum(1, keepdim=True) - {i}",
            "{b}.cumsum(1)",
            "{i} + {c}",
        ),
        *("{i}.to(torch.int8) * {i}.to(torch.int16)", "{i}.to(torch.uint8) ** 2", "torch.where({b}, {i}, {k})"),
        *("{i}.clamp(max={k})", "torch.maximum({i}, {i})", "{i}.clone().sub_({i})", "torch.add({i}, {i}, alpha=3)"),
        *("{i}.cumsum(1, dtype={I})", "{i}.argmax(1, keepdim=True) + {i}", "{i}.masked_fill({b}, 2.7)", "{i} + count"),
    ),
    "b": (
        *(
            "{s} == {n}",
            "{s} < {n}",
            "{s} >= {n}",
            "{s} != {s}",
            "{s} <= {s}",
            "{s} > point",
            "{s} == {w}",
            "{i} > {k}",
        ),
        *(
            "{i} == {i}",
            "{i} < {i}",
            "{i} == -1",
            "{i} > 0.5",
            "{i} <= {c}",
            "{b} + {b}",
            "{b} * {b}",
            "{b} ^ {b}",
            "~{b}",
        ),
        *("{i}.bool()", "({w} > {n}) & {b}", "{i} == count", "{i} == {i}.amax(1, keepdim=True)"),
    ),
}


class Case(NamedTuple):
    """`step(state, x)` takes and returns tuples. Integers and bools must be the loop's exactly."""

    step: Callable
    init: tuple
    xs: tuple
    shared: tuple  # the tensors that the step closes over
    tolerance: float  # of floats and their gradients, as a share of the largest of each, or of 1
    source: str


def draw(rng: random.Random, statements: int = 8) -> Case:
    floats, integers = rng.sample(FLOATS, rng.choice((1, 2, 2, 3))), rng.sample(INTEGERS, 2)

    def tensor(kind, *shape):
        def each():
            if kind == "i":
                return rng.choice((rng.randint(-3, 3), rng.randint(-300, 300), rng.randint(-1, 1) + rng.choice(large)))
            return rng.random() < 0.5 if kind == "b" else rng.choice((rng.choice(NUMBERS), rng.uniform(-1, 1)))

        dtype = getattr(torch, {"i": rng.choice(integers), "b": "bool"}.get(kind) or rng.choice(floats))
        values = [each() for _ in range(torch.Size(shape).numel())]
        made = torch.tensor(values, dtype=torch.int64 if kind == "i" else torch.float64).to(dtype).view(shape)
        return made.requires_grad_(made.is_floating_point())

    large = rng.choice(((0,), (0,), (2**15,), (2**24, -(2**24)), (2**31, 2**40)))
    shared = {"w": tensor("s", WIDTH), "c": tensor("i", WIDTH), "matrix": tensor("s", WIDTH, WIDTH)}
    shared |= {"point": tensor("s"), "count": tensor("i")}
    inputs, states = "ssiib", rng.choice(("f", "fi", "fi", "fsib", "ffii"))
    names = {kind: [f"x[{at}]" for at, own in enumerate(inputs) if own == kind] for kind in FORMULAS}
    for at, kind in enumerate(states):
        names[kind].append(f"h[{at}]")

    class Field(dict):
        def __missing__(self, key):
            choices = {"n": NUMBERS, "k": (1, 3, 100), "w": "w", "c": "c", "f": names["f"] * 2 + names["s"]}
            choices |= {"F": [f"torch.{name}" for name in floats], "I": [f"torch.{name}" for name in INTEGERS]}
            pool = choices.get(key) or names[key]
            return rng.choice(pool[-2:] if key in names and key != "f" and rng.random() < 0.5 else pool)

    lines, results = ["def step(h, x):"], []
    for number in range(statements):
        kind = rng.choice("ffssiiibb")
        lines.append(f"    v{number} = " + rng.choice(FORMULAS[kind]).format_map(Field()))
        names[kind].append(f"v{number}")
        results.append(f"v{number}")
    new = "".join(f"{names[kind][-1 - states[:at].count(kind)]}.to(h[{at}].dtype), " for at, kind in enumerate(states))
    lines.append(f"    return ({new}), ({', '.join(rng.sample(results[-5:], 3))})")
    source, scope = "\n".join(lines), {"torch": torch, "F": torch.nn.functional, **shared}
    exec(compile(source, "<random step>", "exec"), scope)
    used = [*floats, "float32", *["float16"] * ("half" in source)]
    tolerance = 20 * max(torch.finfo(getattr(torch, name)).eps for name in used)
    init, xs = [tensor(kind, BATCH, WIDTH) for kind in states], [tensor(kind, STEPS, BATCH, WIDTH) for kind in inputs]
    return Case(scope["step"], tuple(init), tuple(xs), tuple(shared.values()), tolerance, source)


def plain_loop(case: Case):
    state, ys = case.init, []
    for x in zip(*case.xs):
        state, y = case.step(state, x)
        ys.append(y)
    return state, tuple(map(torch.stack, zip(*ys)))


def assert_same(case: Case, found, expected):
    """In dtypes, values and gradients."""
    sides = [tree_leaves(found), tree_leaves(expected)]
    sources = [tensor for tensor in (*case.init, *case.xs, *case.shared) if tensor.requires_grad]
    for side in sides:
        ramp = torch.linspace(0.5, 1, WIDTH, dtype=torch.float64)
        loss = sum(((value * ramp).sum() for value in side if value.is_floating_point()), 0 * sources[0].sum())
        side += torch.autograd.grad(loss, sources, materialize_grads=True)
    # Terms of a gradient may cancel, so it is only as exact as the largest of all.
    count, size = len(tree_leaves(found)), max(float(v.abs().max()) for v in sides[1][-len(sources) :])
    for place, (ours, theirs) in enumerate(zip(*sides, strict=True)):
        scale = max(1, float(theirs.detach().abs().max()), size * (place >= count)) if theirs.is_floating_point() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=case.tolerance * scale, msg=lambda text, at=place: f"{at}: {text}\n{case.source}"
        )


def check(seed: int, backend: str):
    """With a back end named, a step that is not fused is an error. But one in 300 has integers that grow too far."""
    case = draw(random.Random(seed))
    try:
        assert_same(case, scan(case.step, case.init, case.xs, backend=backend), plain_loop(case))
    except CellError as refusal:
        if "2**53" not in refusal.message:
            raise


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    failed = []
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            check(seed, sys.argv[3] if sys.argv[3:] else "torch")
        except Exception:
            print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
            failed.append(seed)
    print(f"{len(failed)} failed: {failed}")
    sys.exit(bool(failed))

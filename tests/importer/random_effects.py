"""Random programs whose steps have effects in Python. As a script, it compares `scan` with the loop on them:

python tests/importer/random_effects.py 0 2000 [backend]

Each program is run in two scopes of its own, by `scan` in one and by the loop in the other.
"""

import functools
import linecache
import random
import sys
import textwrap
import traceback
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from cellgen import scan

BATCH, WIDTH, CALLS = 2, 3, 3

PRELUDE = """\
import collections, contextvars, dataclasses, functools, heapq, io, itertools, logging, queue, random, threading, types
import numpy, torch
from torch import nn
def numbers(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=SOURCE, dtype=torch.float64).to(dtype)
class Plain:
    pass
class Slotted:
    __slots__ = ("value",)
class Hidden:
    value = property(lambda self: self._value, lambda self, new: vars(self).update(_value=new))
class Forwarding:
    def __init__(self):
        vars(self)["table"] = {}
    def __getattr__(self, name):
        return self.table[name]
    def __setattr__(self, name, new):
        self.table[name] = new
k, w = numbers().requires_grad_(), numbers(3).requires_grad_()
linear = nn.Linear(3, 3).double()
linear.load_state_dict({"weight": numbers(3, 3), "bias": numbers(3)})
"""

# Where a value is kept: how that is made, and an expression that can be assigned to. `@` is a name of its own.
PLACES = (
    *[(f"@ = {made}", "@.value") for made in ("Plain()", "Slotted()", "Hidden()", "Forwarding()", "nn.Module()")],
    *[(f"@ = {made}", "@.value") for made in ("threading.local()", "types.SimpleNamespace()", "torch.zeros(1)")],
    *[(f"@ = {made}", "@.value") for made in ("lambda: 0", "type('Kind', (), {{}})", "types.ModuleType('library')")],
    *[(f"@ = collections.{kind}()", "@['key']") for kind in ("UserDict", "OrderedDict", "ChainMap", "Counter")],
    ("@ = type('Mixed', (nn.Module, Hidden), {{}})()", "@.value"),
    ("@ = type('Mixed', (dict, Hidden), {{}})()", "@.value"),
    ("@ = None", "@"),
    ("@ = [None] * {size}", "@[-1]"),
    ("@ = dict.fromkeys(range({size}))", "@[{size} - 1]"),
    ("@ = collections.deque([None] * {size})", "@[{size} // 2]"),
    ("@ = collections.defaultdict(dict)", "@['a']['b']"),
    ("@ = ([{{'deep': [Plain()]}}],)", "@[0][0]['deep'][0].value"),
    ("@ = nn.Sequential(nn.Identity(), nn.Sequential(nn.Identity()))", "@[1][0].value"),
    ("@ = dataclasses.make_dataclass('Config', ['value'])(None)", "@.value"),
    ("@ = Plain()", "vars(@)['val' + 'ue'.lower()]"),
    ("def @(box=[None]): return box", "@()[0]"),
    ("@ = functools.cache(Plain)", "@().value"),
    ("@ = (lambda box: lambda: box)(Plain())", "@().value"),
    ("@ = functools.partial(lambda box: box, {{}})", "@()[0]"),
)

# How a place, `$`, is used: whether the step must still be fused, its first value, the step's lines, and a change
# between calls. The lines read `h` and `x`, and change `v`.
USES = (
    (True, "0.5", "v = v * $", "$ += 0.25"),
    (True, "False", "v = v.tanh() if $ else v + h", "$ = not $"),
    (True, "numbers(3)", "v = v + $", "$ = numbers(3).requires_grad_()"),
    (True, "torch.sin", "v = ($)(v)", "$ = torch.cos"),
    (True, "None", "$ = v * k", ""),
    (True, "None", "$ = (v, x * 2)\nv = $[0] - $[1]", ""),
    (True, "None", "if $ is None:\n    $ = w.detach().exp()\nv = v * $", "$ = None"),
    (True, "0", "$ = 3\nv = v * $", "$ = 0"),
    (False, "0", "$ += 1\nv = -v if $ % {period} == 0 else v", ""),
    (False, "0", "$ += 1\nv = v + h if $ > {period} else v", "$ = 0"),
    (False, "0", "$ += 1", ""),
    (False, "1.0", "$ *= 0.5\nv = v * $", ""),
    (False, "True", "v = v * 3 if $ else v\n$ = False", "$ = True"),
    (False, "True", "$ = not $\nv = v + $", ""),
    (False, "numbers(2, 3)", "v, $ = v + $, x * 2", ""),
    (False, "None", "v, $ = v if $ is None else v + $, v", "$ = None"),
    (False, "numbers(3)", "$.mul_(0.5)\nv = v + $.clone()", ""),
    (False, "[]", "$.append(v)", ""),
    (False, "[0] * {size}", "$.append(0)\nv = v + len($) % {period}", ""),
    (False, "collections.deque([numbers(2, 3)] * {period}, {period})", "v = v + $[0]\n$.append(x * 2)", ""),
    (False, "collections.deque([0] * {period} + [1])", "$.rotate()\nv = v + $[0]", ""),
    (False, "[0] * {period} + [1] * 99", "v = v + heapq.heappop($)", ""),
    (False, "set()", "$.add(len($))\nv = v + (len($) > {period})", ""),
    (False, "numpy.zeros({size})", "$[-1] += 1\nv = v + float($[-1] > {period})", ""),
    (False, "bytearray({size})", "$[0] += 1\nv = v + ($[0] > {period})", ""),
    (False, "contextvars.ContextVar('n', default=0)", "$.set($.get() + 1)\nv = v + ($.get() > {period})", ""),
    (False, "itertools.count()", "v = v + (next($) > {period})", ""),
    (False, "itertools.cycle([0] * {period} + [1])", "v = v + $.__next__()", ""),
    (False, "(n // {period} for n in range(999))", "for item in $:\n    break\nv = v + item", ""),
    (False, "iter([0] * {period} + [1] * 99)", "v = v + sum(itertools.islice($, 1))", ""),
    (False, "queue.Queue()", "$.put(0)\nv = v + ($.qsize() > {period})", ""),
    (False, "io.StringIO()", "print('step', file=$)", ""),
    (False, "random.Random(1)", "v = v + ($.random() > 0.8)", ""),
    (False, "numpy.random.default_rng(1)", "v = v + float($.random() > 0.8)", ""),
    (False, "torch.Generator().manual_seed(1)", "v = v + torch.rand(3, generator=$)", ""),
    (False, "nn.BatchNorm1d(3).double()", "v = v + ($)(v) * 0.1", ""),
    (
        False,
        "torch.optim.lr_scheduler.StepLR(torch.optim.SGD([k], 1.0), {period})",
        "$.step()\nv = v * $.get_last_lr()[0]",
        "",
    ),
)

# Lines of the step itself. `a` and `b` are states of floats, `n` one of integers, and `i` an input of integers.
LINES = (
    *[(True, line) for line in ("v = linear(v)", "v = v * w + b", "v = v.detach() + h * 0.5", "v = v.clone().add_(x)")],
    *[(True, line) for line in ("b = (b * 0.5 + v).to(b.dtype)", "b = v.detach().to(b.dtype)", "b = b + 1")],
    *[(True, line) for line in ("n = n + i", "n = n - i * 3", "v = torch.where(n > i, v, x)", "n = n + (x > 0)")],
    (True, "b = h.to(b.dtype)"),
    *[(False, line) for line in ("n += i", "b += 1", "b.copy_(v)", "x.relu_()", "i.add_(1)", "h.mul_(0.5)")],
    *[(False, line) for line in ("b[:, 0] = x[:, 1]", "b = v", "b = x", "v = x", "n = i", "b = b.double()")],
    *[(False, f"v = v * 2 if {test} else v") for test in ("h is b", "h is FIRST", "h.requires_grad", "b.is_leaf")],
    (False, "v = v * 2 if x.is_contiguous() else v"),
)
NESTS = ("({}, {}, {})", "[{}, {}, {}]", "{{'h': {}, 'b': {}, 'n': {}}}")


class Case(NamedTuple):
    source: str
    must_fuse: bool


def draw(rng: random.Random) -> Case:
    is_tame, setup, body, between, kept = rng.random() < 0.4, [], [], [], []
    for number in range(rng.choice((0, 1, 1, 2, 3))):
        name, sizes = f"place{number}", {"size": rng.choice((1, 3, 70, 300, 5000)), "period": rng.randint(2, 7)}
        made, place = (text.format(**sizes).replace("@", name) for text in rng.choice(PLACES))
        _, first, lines, change = rng.choice([use for use in USES if use[0] or not (is_tame or rng.random() < 0.5)])
        first, lines, change = (text.format(**sizes).replace("$", place) for text in (first, lines, change))
        setup += [made, f"{place} = {first}"]
        if rng.random() < 0.5:
            helper = f"def helper{number}(v, h, x):\n" + _indented([f"global {name}", lines, "return v"])
            setup, lines = [*setup, helper], f"v = helper{number}(v, h, x)"
        body.append(lines)
        between.append(change)
        kept.append(place)
    for _ in range(rng.randint(0, 3)):
        lines = [line for is_fused, line in LINES if is_fused or not is_tame]
        body.insert(rng.randint(0, len(body)), rng.choice(lines))
    names, nest = f"global FIRST{''.join(f', place{number}' for number in range(len(kept)))}", rng.choice(NESTS)
    returned = ["state = " + nest.format("v", "b", "n")]
    if nest[0] != "(" and rng.random() < 0.5:
        returned = ["state[0], state[1], state[2] = v, b, n" if nest[0] == "[" else "state.update(h=v, b=b, n=n)"]
    y = rng.choice(("None", "v", "v, v", "b, n", "h", "{'y': v * k, 'n': n}", "x", "v.detach()"))
    unpacked = "h, b, n = state.values()" if nest[0] == "{" else "h, b, n = state"
    step = [names, unpacked, "x, i = x", "v = (k * h + x).tanh()", *body, *returned, f"return state, ({y})"]
    floats, integers = rng.choice(("float64", "float32")), rng.choice(("uint8", "int16", "int64"))
    other = "FIRST" if floats == "float64" and rng.random() < 0.3 else f"numbers(2, 3, dtype=torch.{floats})"
    whole = f"(numbers(*shape) * 60).abs().to(torch.{integers})"
    start = [names, f"FIRST, shape = numbers(2, 3){rng.choice(('', '.requires_grad_()', ' * k'))}, (2, 3)"]
    functions = {
        "step(state, x)": step,
        "start()": [*start, "return " + nest.format("FIRST", other, whole)],
        "inputs(*shape)": [f"return numbers(*shape){rng.choice(('', '.requires_grad_()', ' * k'))}, {whole}"],
        "between()": [names, *between],
        "kept()": [f"return [{', '.join(kept)}]"],
    }
    defined = [f"def {head}:\n{_indented(lines)}" for head, lines in functions.items()]
    return Case("\n".join([PRELUDE, *setup, *defined, ""]), is_tame)


def _indented(lines):
    return textwrap.indent("\n".join(filter(None, lines)), "    ")


def plain_loop(step, state, xs, dim, reverse):
    ys, rows = [], list(zip(*(x.unbind(dim) for x in xs)))
    for x in reversed(rows) if reverse else rows:
        state, y = step(state, x)
        ys.insert(0 if reverse else len(ys), y)
    return state, tree_map(lambda *column: None if column[0] is None else torch.stack(column, dim), *ys)


def shown(value):
    """What can be told of something that the step keeps. It uses up an item of an iterator, on both sides."""
    kind = type(value).__name__
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if kind in ("deque", "set", "ndarray", "bytearray"):
        return list(value)
    if hasattr(value, "getvalue"):
        return len(value.getvalue())
    for method in ("__next__", "qsize", "random", "get_last_lr", "get"):
        if hasattr(value, method):
            return getattr(value, method)()
    return None if callable(value) else value


def outcome(case: Case, seed: int, loop):
    """For each call: its results and all that it may have changed, as tensors and numbers; then their gradients."""
    rng, scope = random.Random(seed), {"SOURCE": torch.Generator().manual_seed(seed), "__name__": "program"}
    name = f"<program {seed}>"
    linecache.cache[name] = (0, None, case.source.splitlines(True), name)
    exec(compile(case.source, name, "exec"), scope)
    calls, init = [], scope["start"]()
    for _ in range(CALLS):
        steps, dim, reverse = rng.choice((1, 2, 3, 5, 9, 9)), int(rng.random() < 0.3), rng.random() < 0.2
        xs = scope["inputs"](*((BATCH, steps) if dim else (steps, BATCH)), WIDTH)
        sources = [scope["k"], scope["w"], *scope["linear"].parameters(), *tree_leaves((init, xs))]
        sources = [source for source in sources if source.requires_grad and source.is_leaf]
        with torch.set_grad_enabled(rng.random() < 0.85):
            state, ys = loop(scope["step"], init, xs, dim=dim, reverse=reverse)
        leaves = [
            leaf for leaf in tree_leaves((state, ys, init, xs, list(map(shown, scope["kept"]())))) if leaf is not None
        ]
        tensors, ends = list(filter(torch.is_tensor, leaves)), tree_leaves((init, state))
        facts = [*(v.requires_grad for v in tensors), *(a is b for a in ends for b in ends), state is init]
        loss = sum(v.sin().sum() * (1 + at % 3) for at, v in enumerate(tensors) if v.requires_grad)
        try:
            gradients = torch.autograd.grad(loss + 0 * scope["k"], sources, retain_graph=True, materialize_grads=True)
        except RuntimeError as error:  # a write in place may spoil what backward needs
            gradients = str(error)
        calls.append((tree_map(lambda v: v.detach().clone() if torch.is_tensor(v) else v, leaves), facts, gradients))
        if rng.random() < 0.5:
            scope["between"]()
        init = rng.choice((init, state, scope["start"]()))
    return calls


def check(seed: int, backend: str):
    """Returns whether every call was fused, or None if the program is invalid, so that the loop itself raises."""
    case = draw(random.Random(seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            expected = outcome(case, seed, plain_loop)
        except RuntimeError:
            return None
        try:
            found = outcome(case, seed, functools.partial(scan, backend=backend if case.must_fuse else "auto"))
            tolerance = 1e-4 if "float32" in case.source else 1e-9
            for ours, theirs in zip(found, expected):
                assert ours[1] == theirs[1], "requires_grad or identity differs"
                torch.testing.assert_close(ours[0], theirs[0], rtol=tolerance, atol=tolerance)
                if not isinstance(theirs[2], str):
                    assert not isinstance(ours[2], str), ours[2]
                    torch.testing.assert_close(ours[2], theirs[2], rtol=tolerance, atol=tolerance)
        except Exception as error:
            error.add_note(case.source.removeprefix(PRELUDE))
            raise
    return not any("plain loop" in str(warning.message) for warning in caught)


if __name__ == "__main__":
    results = {}
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            results[seed] = check(seed, sys.argv[3] if sys.argv[3:] else "torch")
        except Exception:
            print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
            results[seed] = "failed"
    counts, failed = list(results.values()).count, [seed for seed, one in results.items() if one == "failed"]
    print(f"{counts(True)} fused, {counts(False)} fell back, {counts(None)} invalid, {len(failed)} failed: {failed}")
    sys.exit(bool(failed))

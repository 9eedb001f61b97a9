"""Draws Python functions with loops, and compares each with itself under `fuse`.

    python tests/importer/random_loops.py FIRST_SEED COUNT [BACKEND]

A function is a method with a loop of a few drawn statements. Some are what `fuse` takes, and some are what it must
leave as written. Both runs must agree in results, gradients, arguments, attributes, aliases, output and exceptions.
"""

import collections
import contextlib
import copy
import io
import linecache
import math
import random
import sys
import traceback
import warnings

import torch
from fusing import differences, run_with_reports, seen
from torch import nn

from cellgen import fuse
from cellgen.importer.loops import driver

HEADS = (  # each gives the step t and v
    "for t in range(T):\n    v = x[t]",
    "for t in range(1, T):\n    v = x[t] - x[t - 1]",
    "for t in range(T - 1, -1, -1):\n    v = xb[:, t]",
    "for t in reversed(range(0, T, 2)):\n    v = xl[..., t]",
    "for t, v in enumerate(x):",
    "for t, v in zip(range(T), xb.unbind(1)):",
    "for t, (v, u) in enumerate(zip(x, reversed(x))):\n    v = v * u",
    "for t, v in enumerate(xb.split(1, 1)):\n    v = v.squeeze(1)",
    "for t in range(T):\n    v = xb[:, t : t + 1][:, 0] + table['p'][t]",
    "for t in range(T):\n    v = pieces[t]",
    "for t, v in enumerate(pieces):",
    "for v, t in zip(reversed(pieces), range(T)):",
    "for t in range(T):\n    v = xb.select(1, t) + x[-1 - t]",
    "for t in range(T):\n    v = xb.transpose(0, 1)[t // 2]",
)
STARTS = ("x.new_zeros(B, H)", "x[0] * 1", "first", "first", "c", "0", "0.5", "x.new_ones(1, H)")
FUSED = (
    "h = torch.tanh(h * w + v)",
    "h = torch.tanh(self.linear(v + h))",
    "h, c = c * 0.5 + v, torch.sin(h + v)",
    "c = c * 0.9 + h",
    "c += v",
    "h += v",
    "h *= 0.5",
    "c = h + v",
    "c = v",
    "h = (h + v).detach()",
    "h = h + rows * v",
    "h = h + v * grid[t]",
    "h = h + v * t / T",
    "h = h + v * (T - t) ** 0.5",
    "h = h + torch.full_like(v, t)",
    "h = torch.where((counts > t)[:, None], h + v, h * v)",
    "h = v + h + x[t, torch.arange(B), tags[t]][:, None]",
    "h = h + v + x[t + 1]",
    "y = h * v",
    "y = c",
    "y = (h + v)[:, :2]",
    "y: torch.Tensor = v * 2",
    "outs.append(h + v)",
    "outs.append(c)",
    "outs.append(v)",
    "outs.append(first)",
    "outs += [c * 2]",
    "self.log['c'].append(c)\nc = c * 0.5 + v\nouts.append(c)",
    "self.log['c'].append(c[:, 1:])\nouts.append(c)",
    "self.log['c'].append(c.detach())\njoined.append(c)",
    "kept[:, t % 3] = v[:, 0] + kept[:, (t + 1) % 3]",
    "h = h + v + outs[-1]",
    "h = v + (outs[-2] if len(outs) > 1 else 0)",
    "h = v + (outs[t - 1] if outs else 1)",
    "joined.append(c)",
    "joined.append(h + v)",
    "things.append((t, c, 'a'))",
    "things.insert(0, {'c': c + v})",
    "self.log['c'].append(c)",
    "out[t] = h + v",
    "out[t] += v",
    "out[t, :, 0] = c[:, 1]",
    "out[t] = 1.5",
    "out[t].mul_(2)",
    "h = h + out[t - 1]",
    "h = v + out[t]",
    "c = out[t]",
    "outb[:, t] = c",
    "outb[:, t : t + 1] = c[:, None]",
    "total += c",
    "total = total + (c * v).sum()",
    "total += c.sum(1, keepdim=True)",
    "n += 1",
    "n += t",
    "h = h + v * n",
    "clock += 0.25",
    "clock *= 0.5",
    "h = h + v * clock",
    "self.calls += 1",
    "self.memory = self.memory * 0.5 + v",
    "self.memory += v",
    "c = c + self.memory",
    "self.last = h + v",
    "self.__hidden = self.__hidden * 0.5 + c",
    "__own = c * 2\nc = __own - v",
    "c = super().mix(c, v)",
    "nest['a'] = nest['a'] * 0.5 + v",
    "nest = {'a': nest['b'][0] + v, 'b': [nest['a']]}",
    "nest['b'][0] = c + nest['b'][0]",
    "for _ in range(2):\n    c = torch.tanh(c + v)",
    "for name in table:\n    c = c + table[name][t]",
    "for k in range(3):\n    if k == 1:\n        continue\n    c = c * 0.5 + k",
    "c = sum(c * k for k in (0.1, 0.2)) + v",
    "if t == 0:\n    c = v * 1",
    "if t == T - 1:\n    c = c * 2",
    "if t > 2:\n    c = c + 1\nelse:\n    h = h + v",
    "if t < 2:\n    continue",
    "if t == 4:\n    break",
    "if (counts <= t).all():\n    break",
    "if c.abs().max() > 2.5:\n    break",
    "if c.sum().item() > 3:\n    return c, t",
    "assert c.abs().max() < 4, t",
    "if not seen:\n    seen, c = True, c + 1",
    "with torch.no_grad():\n    y = c * v\nc = c + y",
    "c = c + math.sin(t) * float(n) + (0.5, 1.5, 2.0)[t % 3]",
    "h = h + x[max(t - 1, 0)] / math.sqrt(5 - t)",
    "kept.mul_(0.5).add_(v)",
    "total += (c - v).square().mean()",
    "things.append(c.max())",
    "bump()",
    "c = c + shifted()",
    "global_count()",
    "if isinstance(t, int):\n    c = c + v",
)
OTHERS = (
    "if t % 2:\n    c = c * 0.5",
    "if c.sum() > 0:\n    c = c * 0.5",
    "pieces[-1] = c",
    "if t < 2:\n    pieces.append(c)",
    "if t == 1:\n    pieces.pop()",
    "with torch.no_grad():\n    out[t] = c",
    "c = c + x[: t + 1].mean(0)",
    "c = c + out.sum(0)",
    "c = c - c.mean(0)",
    "c = c * len(outs)",
    "c = c + torch.stack(outs).mean(0)",
    "c = c + next(ticks)",
    "print(t)",
    "things.append(lambda: t)",
    "things.append(f'{t}')",
    "things.append(nest)",
    "things.append(type(t).__name__)",
    "slots[t] = c",
    "marks[t] = c",
    "outs.pop()\nouts.append(c)",
    "alias.append(c)",
    "v *= 2",
    "first += 1",
    "x[t] *= 2",
    "c = c + (c is first)",
    "try:\n    c = c + x[t + 2]\nexcept IndexError:\n    n += 10\nfinally:\n    self.calls += 1",
    "self.guarded(t)",
    "with self.counting():\n    print(end='')",
    "if t == 3:\n    raise KeyError(t)",
    "c = c + 1 / (4 - t)",
    "if t == 3:\n    return h",
    "del v\nv = c",
    "while n < t:\n    n += 2",
    "c = c + (k := t + 1) * k",
    "n = locals()['n'] + 1",
    "self.last = t",
    "y = [t, c]",
)
AFTER = ("c += 1", "c = c * 2", "out[T - 1] += 1", "first += 1", "outs[-1] += 1", "pass", "pass", "pass")
AFTER += ("[item.detach().add_(place) for place, item in enumerate((*outs, *self.log['c']))]",) * 2
TEMPLATE = """
COUNT = 0

def global_count():
    global COUNT
    COUNT += 1

class Base(nn.Module):
    def mix(self, a, b):
        return torch.lerp(a, b, 0.25)

    def guarded(self, t):
        try:
            if t == 2:
                print("two")
        finally:
            self.tries += 1

    @contextlib.contextmanager
    def counting(self):
        try:
            yield
        finally:
            self.exits += 1

class Model(Base):
    def __init__(self, B, H):
        super().__init__()
        self.linear, self.calls, self.tries, self.exits, self.log = nn.Linear(H, H), 0, 0, 0, {{"c": []}}
        self.memory, self.__hidden = torch.zeros(B, H), torch.ones(B, H)

    def forward(self, x, w, rows, grid, counts, tags, table):
        global COUNT
        (T, B, H), COUNT = x.shape, 0
        x = x * 1
        xb, xl, pieces, ticks = x.transpose(0, 1).clone(), x.permute(1, 2, 0) * 1, list(x * 1), iter(range(99))
        first, c, y, t, seen = rows * 1, x.new_zeros(B, H), None, -1, False
        h = {start}
        out, outb, total, n, clock = x.new_ones(T, B, H), x.new_zeros(B, T, H), 0, 0, 1.0
        outs, things, slots, marks, nest = [c + 1], [], [None] * T, {{}}, {{"a": c + 2, "b": [c + 3]}}
        joined, kept = [], rows * 2
        alias, inner, bumps = outs, nest["b"], 0

        def bump():
            nonlocal bumps
            bumps += 2

        def shifted():
            return x[{shift}]

{loop}
        {after}
        things = [thing() if callable(thing) else thing for thing in things]
        whole = {join}
        same = [c is h, c is first, c is y, c is outs[-1], nest["b"] is inner]
        return h, c, outs, whole, things, out, outb, total, n, clock, nest, inner, x, first, kept, same, {results}
"""


def draw(seed):
    """The source of a module."""
    rng = random.Random(seed)
    statements = rng.choices(FUSED, k=rng.randint(1, 5)) + rng.choices(OTHERS, k=rng.random() < 0.3)
    rng.shuffle(statements)
    body = "\n".join(statements)
    loop = f"{rng.choice(HEADS)}\n{_indented(body, 1)}"
    loop += "\nelse:\n    n -= 100" * (rng.random() < 0.15)
    if rng.random() < 0.15:
        loop = rng.choice(("for _ in range(2):", "for _ in 'ab':", "if T:")) + "\n" + _indented(loop, 1)
    join = rng.choice(("torch.stack(joined)", "torch.stack(joined, dim=1)", "torch.cat(joined, -1)"))
    return TEMPLATE.format(
        start=rng.choice(STARTS),
        shift="t" if "shifted" in body else 0,
        loop=_indented(loop, 2),
        after=rng.choice(AFTER),
        join=join if "joined" in body else None,
        results=", ".join(["slots", "marks", "bumps", "COUNT", *rng.sample(("t", "y", "seen", "v"), 2)]),
    )


def _indented(text, levels):
    return "\n".join("    " * levels + line for line in text.split("\n"))


def _outcome(function, arguments, file):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        try:
            value, reports = run_with_reports(function, *arguments)
            result = "returned", value
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            result, reports = ("raised", issubclass(type(error), NameError) or repr(error), lines), []
    return (result, printed.getvalue(), arguments), any(report.fused_steps for report in reports)


def compare(seed):
    """What differs for this seed's function, and whether any of it was fused."""
    source, file, rng = draw(seed), f"<loop {seed}>", random.Random(seed)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"torch": torch, "nn": nn, "math": math, "contextlib": contextlib, "__name__": "drawn"}
    exec(compile(source, file, "exec"), scope)
    torch.manual_seed(seed)
    B, H = rng.choice(((3, 4), (3, 4), (3, 3), (1, 4)))
    original = scope["Model"].forward
    fused, model = fuse(original), scope["Model"](B, H)
    models, is_fused = (model, copy.deepcopy(model)), False
    for T in (rng.choice((5, 6, 7)), rng.choice((0, 1, 2, 3, 8))):
        shapes = (T, B, H), (H,), (B, H), (T,), (T, B, H)
        *floats, p = (torch.randn(shape, requires_grad=rng.random() < 0.7) for shape in shapes)
        given = (*floats, torch.randint(7, (B,)), torch.randint(H, (T, B)), {"p": p})
        with torch.set_grad_enabled(rng.random() < 0.8), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found, ran_fused = _outcome(fused, (models[0], *copy.deepcopy(given)), file)
            expected, _ = _outcome(original, (models[1], *copy.deepcopy(given)), file)
        is_fused |= ran_fused
        if expected[0][0] == "raised" and "is a view" in str(expected[0][1]):
            break  # autograd forbids this write in place, and need not notice it in a fused loop
        own = [str(one.message).split(",")[0] for one in caught if str(one.message).startswith("fuse")]
        if failures := [str(one.message) for one in caught if "fusing it failed" in str(one.message)]:
            return failures, is_fused
        if has_stale_view(expected):
            break  # the original leaves a tensor that autograd refuses to look at
        wrong = differences(found, expected, 1e-7, may_spoil_backward=True)
        if wrong := wrong or ["the warnings"] * (len(own) > len(set(own))):
            return [f"T={T}", *wrong, *[side[0] for side in (found, expected) if side[0][0] == "raised"]], is_fused
    return [], is_fused


def has_stale_view(outcome):
    try:
        [value.grad_fn for value in seen(outcome).values() if isinstance(value, torch.Tensor)]
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def settings():
    """Float64, and no loop is too short."""
    before, dtype = driver.fewest_steps, torch.get_default_dtype()
    driver.fewest_steps = lambda operations=0: 0.2
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        driver.fewest_steps = before
        torch.set_default_dtype(dtype)


if __name__ == "__main__":
    import os

    os.environ["CELLGEN_BACKEND"] = sys.argv[3] if len(sys.argv) > 3 else "torch"
    counts = collections.Counter()
    with settings():
        for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
            wrong, is_fused = compare(seed)
            counts.update(functions=1, fused=is_fused, wrong=bool(wrong))
            if wrong:
                loop = draw(seed).split("return x[")[1].split("things = [thing")[0].split("\n", 2)[2]
                print(f"seed {seed}: {str(wrong)[:500]}\n{loop}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["wrong"]))

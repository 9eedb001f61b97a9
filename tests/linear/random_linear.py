"""Random linear cells in random spellings. A cell's text runs as a `@cell`, and also as plain torch code on a batch."""

import random
import re
from typing import NamedTuple

HEADER = """\
from typing import Annotated

import torch
from cellgen import Dim, Input, State, Static, cell, dropout, emit, eye, linear, outer, param
"""


class LinearCell(NamedTuple):
    source: str
    sizes: dict[str, int]
    settings: dict[str, int]  # those sizes that are the constructor's
    collectable: list[str]
    writes: bool  # it has a matrix state, and otherwise runs with time as rows
    flaw: str | None  # the line that makes it not linear


class Writer:
    def __init__(self, seed, flawed):
        self.rng, self.flawed, self.flaw = random.Random(seed), flawed, None
        self.lines, self.arguments, self.states, self.collectable, self.count = [], [], {}, [], 0

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, p):
        return self.rng.random() < p

    def let(self, text, name=None):
        self.count += 1
        name = name or f"v{self.count}"
        self.lines.append(f"{name} = {text}")
        return name

    def given(self, *shape, name=None):
        """A value that does not depend on a state."""
        self.count += 1
        own, axes = name or f"in{self.count}", f"({', '.join(shape)},)"
        source = "input" if name else self.pick("input", "input", "linear", "linear", "linear", "static", "param")
        if source == "linear":
            return self.let(f"linear(x, {' * '.join(shape)}, '{own}').unflatten(-1, {axes})")
        if source == "param":
            return self.let(f"param('{own}', {axes}) * torch.cos(x[..., :1]){'[..., None]' * (len(shape) - 1)}")
        self.arguments.append(f"{own}: Annotated[{source.title()}, {axes}]")
        return own

    def small(self, *shape):
        return self.let(f"{self.pick('0.4 * torch.tanh({})', 'torch.sin({}) / 3')}".format(self.given(*shape)))

    def decay(self, *shape):
        """The caller sets `keep` to values that are 0, tiny, negative or above 1."""
        if not any(one.startswith("keep") for one in self.arguments) and self.chance(0.6):
            return self.given(*shape, name="keep")
        return self.let(self.pick("torch.sigmoid({} + 2)", "torch.exp(-{0} * {0})").format(self.given(*shape)))

    def total(self, *terms):
        terms = self.rng.sample(terms, len(terms))
        return " + ".join(terms) if self.chance(0.7) else " - -".join(f"({term})" for term in terms)

    def spoil(self, state):
        """Makes the update almost linear."""
        if self.flawed and self.flaw is None:
            texts = [
                "torch.tanh({0})",
                "{0}.clamp(-9, 9)",
                "{0} + 1e-9 * ({0} * {0})",
                "{0}.detach()",
                "torch.relu({0})",
            ]
            texts += ["{0} / (9 + {0}.sum(-1, keepdim=True))", "torch.where({0} > 9, 0.0, {0})"]
            self.let(self.pick(*texts).format(state), state)
            self.flaw = self.lines[-1]

    def finish(self, output, sizes, writes):
        if self.chance(0.15):  # a state that the linear ones feed
            self.states["late"] = "(1,)"
            self.let(f"torch.tanh(linear({output}, 1, 'up') + 0.5 * late)", "late")
            output = self.let(f"{output} * late")
        if self.chance(0.2):
            self.let(f"emit(torch.sin({output}), 'extra')")
            self.collectable.append("extra")
        used = set(re.findall(r"\w+", " ".join(self.states.values())))
        symbolic = [name for name in "GKV" if name in used and self.chance(0.4) and sizes[name] > 1]
        header = [f"{n} = Dim('size_{n}', default=32)" if n in symbolic else f"{n} = {v}" for n, v in sizes.items()]
        states = [f"{name}: Annotated[State, {shape}]" for name, shape in self.states.items()]
        arguments = ", ".join(["x: Annotated[Input, 5]", *self.arguments, *states])
        body = [*self.lines, f"return {output}, ({', '.join(self.states)},)"]
        source = "\n".join([HEADER, *header, "", "", "@cell", f"def fuzzed({arguments}):", *(f"    {s}" for s in body)])
        settings = {f"size_{name}": sizes[name] for name in symbolic}
        return LinearCell(source + "\n", sizes, settings, self.collectable, writes, self.flaw)


class MatrixWriter(Writer):
    def cell(self):
        rng = self.rng
        sizes = {
            "G": rng.randint(1, 2),
            "R": self.pick(1, 1, 2),
            "K": self.pick(2, 3, 4, 9),
            "V": self.pick(2, 3, 4, 17),
        }
        self.heads = self.pick(["G * R"], ["G * R"], ["G * R"], ["G", "R"], [])
        self.keys_first, self.is_shared = self.chance(0.5), sizes["R"] > 1 and self.heads and self.chance(0.7)
        self.axes = "".join("ab"[: len(self.heads)])
        shape = [*self.heads, *("KV" if self.keys_first else "VK")]
        is_flat = self.chance(0.15)
        self.states["S"] = f"({(' * ' if is_flat else ', ').join(shape)},)"
        if is_flat:
            self.let(f"S.unflatten(-1, ({', '.join(shape)}))", "S")
        reads = [self.query("S")] if self.chance(0.25) else []
        decay = self.pick(None, "1", "1", "1", "K", "K")
        kept = decay and self.decay(*self.heads, decay)
        if self.chance(0.2):  # a stabiliser, as in mLSTM
            self.states["m"] = f"({', '.join([*self.heads, '1'])},)"
            self.let(f"torch.maximum(0.5 * m, {self.given(*self.heads, '1')})", "m")
            kept = self.let(f"{kept or 1} * torch.exp(-0.1 * m * m)")
        writes = self.pick(1, 1, 1, 2, 2, 3)
        at_decay = self.pick(0, 0, 0, 1)
        for number in range(writes):
            self.write(kept if number == min(at_decay, writes - 1) else None)
            if self.chance(0.15):
                reads.append(self.query("S"))
        self.spoil("S")
        reads += [self.query("S") for _ in range(self.pick(1, 1, 2))] if not reads or self.chance(0.8) else []
        output = self.let(self.total(*reads))
        if self.chance(0.25):  # a normaliser
            self.states["n"] = f"({', '.join([*self.heads, 'K'])},)"
            self.let(f"{kept or 0.9} * n + {self.small(*self.heads, 'K')}", "n")
            output = self.let(f"{output} / (1 + (n * n).sum(-1, keepdim=True))")
        if self.chance(0.3):
            output = self.let(f"torch.tanh({output}) * {self.given(*self.heads, 'V')}")
        if is_flat:
            self.let(f"S.flatten(-{len(shape)})", "S")
        return self.finish(self.let(f"{output}.flatten(-{len(self.heads) + 1})"), sizes, True)

    def key(self):
        if not self.is_shared:
            return self.small(*self.heads, "K")
        if len(self.heads) == 2:
            return self.small("G", "1", "K")
        return self.let(f"{self.small('G', 'K')}.repeat_interleave(R, dim=-2)")

    def along_keys(self, k):
        return f"{k}[..., None]" if self.keys_first else f"{k}[..., None, :]"

    def read(self, k, S):
        a, own = self.axes, "kv" if self.keys_first else "vk"
        product = self.rng.sample([self.along_keys(k), S], 2)
        return self.let(
            self.pick(
                f"torch.einsum('...{a}k,...{a}{own}->...{a}v', {k}, {S})",
                f"({' * '.join(product)}).sum({-2 if self.keys_first else -1})",
                f"({k}[..., None, :] @ {S}{'.mT' * (not self.keys_first)})[..., 0, :]",
                f"({S}{'.transpose(-1, -2)' * self.keys_first} @ {k}.unsqueeze(-1)).squeeze(-1)",
            )
        )

    def query(self, S):
        if self.chance(0.15):  # several queries for each head
            both = f"{self.given(*self.heads, '2', 'K')} @ {S}{'.mT' * (not self.keys_first)}"
            return self.let(f"torch.sin({both}).sum(-2)")
        return self.read(self.let(self.key() + self.pick("", " * 0.5", " / 3")), S)

    def outer(self, k, v):
        left, right = (k, v) if self.keys_first else (v, k)
        return self.pick(
            f"outer({left}, {right})",
            f"({right})[..., None, :] * ({left})[..., None]",
            f"torch.einsum('...i,...j->...ij', {left}, {right})",
            f"({left})[..., None] @ ({right})[..., None, :]",
            f"outer({right}, {left}).mT",
        )

    def write(self, kept):
        k, v, rate = (
            self.key(),
            self.given(*self.heads, "V"),
            self.let(f"torch.sigmoid({self.given(*self.heads, '1')})"),
        )
        decayed = "S"
        if kept:
            a = self.along_keys(kept)
            decayed = self.let(self.pick(f"{a} * S", f"S * {a}", f"S - (1 - {a}) * S"))
        recalled, kind = (
            self.pick("S", decayed),
            self.pick("plain", "plain", "delta", "delta", "apart", "matrix", "many"),
        )
        if kind == "plain":
            terms = [self.pick(self.outer(k, v), f"{rate}[..., None] * ({self.outer(k, v)})")]
        elif kind == "many":
            pair = self.small(*self.heads, "2", "K"), self.given(*self.heads, "2", "V")
            terms = ["{}.mT @ {}".format(*pair if self.keys_first else pair[::-1])]
        elif kind == "delta":
            error = f"({v} - {self.read(k, recalled)})"
            terms = [self.pick(self.outer(k, f"{rate} * {error}"), self.outer(f"{k} * {rate}", error))]
        elif kind == "apart":
            erased = self.read(self.pick(k, self.key()), recalled)
            terms = [f"-({self.outer(f'{rate} * {k}', erased)})", self.outer(self.pick(k, self.key()), v)]
        else:
            mix, terms = f"outer({k}, {rate} * {self.pick(k, self.key())})", [self.outer(k, v)]
            if self.chance(0.5):
                mix = f"(eye(K) - {mix})"
                decayed = self.let(f"{mix} @ {decayed}" if self.keys_first else f"{decayed} @ {mix}")
            else:
                terms.append(f"{mix} @ {recalled}" if self.keys_first else f"{recalled} @ {mix}")
        new = self.total(decayed, *terms)
        if self.chance(0.12):
            flag = self.given(*self.heads, "1")
            new = self.pick(f"torch.where({flag}[..., None] > 0, S, {new})", f"torch.lerp(S, {new}, {rate}[..., None])")
        self.let(new, "S")


class BlockWriter(Writer):
    def cell(self):
        sizes = {"K": self.pick(1, 2, 3, 9), "V": self.pick(2, 5), "M": self.pick(2, 3)}
        output = self.pick(self.diagonal, self.diagonal, self.coupled, self.halves, self.small_matrix, self.delays)()
        return self.finish(output, sizes, False)

    def diagonal(self):
        shape = self.pick(["K"], ["K", "V"])
        self.states["h"] = f"({', '.join(shape)},)"
        a, b, old = self.decay(*shape), self.given(*shape), self.let("h")
        if self.chance(0.25):
            self.states["m"] = f"({', '.join(shape)},)"
            self.let(f"torch.maximum(0.5 * m, {self.given(*shape)})", "m")
            b = self.let(f"{b} * torch.exp(-m * m)")
        if self.chance(0.2):
            b = self.let(f"dropout({b}, 0.3, per='{self.pick('step', 'sequence')}')")
        texts = [self.total(f"{a} * h", b), f"h + (1 - {a}) * ({b} - h)", f"torch.lerp({b}, h, {a})"]
        self.let(self.pick(*texts, f"torch.where({b} > 0.8, {b}, {a} * h + {b})", f"(h + {b}) / (1 + {a} * {a})"), "h")
        self.spoil("h")
        self.collectable.append("h")
        return self.let(self.pick("h", f"torch.tanh({old} + h)") + f".flatten(-{len(shape)})")

    def coupled(self):
        self.states |= {"h": "(K,)", "g": "(K,)"}
        y = self.let(f"{self.given('K')} + h")
        self.let(f"{self.small('K')} * {y} + 0.5 * g", "h")
        self.spoil("h")
        self.let(f"{self.given('K')} - 0.6 * {self.decay('K')} * {y}", "g")
        return y

    def halves(self):
        self.states["h"] = "(2 * K,)"
        self.let("h.chunk(2, dim=-1)", "real, imaginary")
        a, b = self.let(f"0.7 * {self.decay('K')}"), self.small("K")
        turned = f"{a} * real - {b} * imaginary + {self.given('K')}, {b} * real + {a} * imaginary"
        self.let(f"torch.cat([{turned}], dim=-1)", "h")
        self.spoil("h")
        return self.let("torch.sin(h)")

    def small_matrix(self):
        self.states["h"] = "(K, M)"
        A = self.pick(self.small("K", "M", "M"), "0.3 * torch.tanh(param('A', (K, M, M)))")
        moved = self.pick(f"torch.einsum('...kij,...kj->...ki', {A}, h)", f"({A} @ h[..., None])[..., 0]")
        self.let(self.total(moved, self.given("K", "M")), "h")
        self.spoil("h")
        return self.let("h.sum(-1)")

    def delays(self):
        self.states["h"] = "(M, K)"
        y = self.let(f"{self.given('K')} + ({self.small('M', 'K')} * h).sum(-2)")
        self.let(f"torch.cat([{y}[..., None, :], h[..., :-1, :]], dim=-2)", "h")
        self.spoil("h")
        return y


def random_linear_cell(seed, flawed=False):
    """With `flawed`, one line makes it not linear."""
    return (BlockWriter if seed % 3 == 2 else MatrixWriter)(seed, flawed).cell()

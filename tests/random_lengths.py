"""Writes random cells that attend over lengths, and that use indices. Every one is valid and well conditioned."""

import dataclasses
import random

import sympy
from random_axes import AXES_HEADER, AxesWriter
from random_cells import ONE, Term
from random_shapes import MOST_AXES, THREE, TWO, D, H, K, N, P, as_tuple, indexed, replaced, spell

S, R, V = sympy.symbols("S R V", integer=True, positive=True)

LENGTHS_HEADER = (
    AXES_HEADER.replace("\n\nN = ", "\nfrom cellgen import Index, Length, argmax, conv1d, embedding, one_hot\n\nN = ")
    + """S, R = Length("source"), Length("other")
V = Dim("words", default=WORDS)
"""
)
# {0} is the value, {1} a length's axis, {2} that length.
OVER_A_LENGTH = [
    *("{0}.sum({1}{keep}) * 0.5", "torch.mean({0}, {1}{keep})", "{0}.mean({1}{keep})", "{0}.amax({1}{keep})"),
    *("logsumexp({0}, {1}{keep})", "tanh({0}).var({1}, correction=0{keep})", "{0}.sum({1}{keep}) / (1 + {2})"),
    *("({0} / sqrt({2})).sum({1}{keep})", "tanh({0}).var({1}, correction=-1{keep})"),
]
ALONG_A_LENGTH = [
    *("softmax({0}, {1})", "softmax({0}, {1})", "F.log_softmax({0}, dim={1})", "cumsum({0}, {1}) * 0.4"),
    *("normalize({0} + 0.37, dim={1})", "{0}.roll(1, {1})", "{0}.roll(-2, {1})", "torch.roll({0}, 7, {1})"),
    *("{0}.flip({1})", "{0} / {2}", "softmax({0}, {1}) * log(softmax({0}, {1}))"),
]
# Of a positive value. They are not finite at 0, which is what stands in for the padding.
NEEDS_POSITIVE = ["log({0})", "0.2 / {0}", "sqrt({0})", "{0} / {0}.sum(-1, keepdim=True)", "0.3 * rsqrt({0})"]


def random_cell_with_lengths(seed, small=False):
    """With `small`, a few operations on tiny axes: for Triton's interpreter."""
    return LengthsWriter(random.Random(f"lengths {seed}"), small).write()


def is_length(extent):
    return extent in (S, R)


def lengths_in(shape):
    return [extent for extent in shape if is_length(extent)]


class LengthsWriter(AxesWriter):
    """A value has at most one length. Indices are kept apart from the other values, each below `V`."""

    def __init__(self, rng, small):
        super().__init__(rng, small)
        self.is_tree, self.lead, self.children_read = False, (), None
        self.settings |= {"bidirectional": self.chance(0.2), "batch_first": self.chance(0.2)}
        self.lengths = rng.choice([[S]] * 7 + [[S, R]] * 2 + [[]])
        self.values |= {S: 3 if small else 5, R: 3, V: rng.choice([1, 2, 3, 5] + ([] if small else [19]))}
        self.most_numbers = 100 if small else 900
        self.memories, self.statics, self.indices = [], [], []
        self.needs_positive = False

    def allows(self, shape):
        return super().allows(shape) and len(lengths_in(shape)) < 2

    def shape_with(self, length):
        while True:
            fixed = self.rng.choice([(), (H,), (H,), (K,), (P,), (N, K), (self.any_extent(),), self.any_shape((1, 2))])
            shape = [length, *fixed]
            if self.chance(0.35):
                self.rng.shuffle(shape)
            if self.allows(shape):
                return tuple(shape)

    def shape_of_any_kind(self, chance):
        if self.lengths and self.chance(chance):
            return self.shape_with(self.rng.choice(self.lengths))
        return (H,) if self.chance(0.6) else self.any_shape((1, 1, 2))

    def pick_axis(self):
        """A value and one of its axes of fixed extent."""
        term = self.pick()
        if len(lengths_in(term.shape)) == len(term.shape):
            term = self.unsqueeze(term)
        return term, self.rng.choice([axis for axis in self.axes(term) if not is_length(term.shape[axis])])

    def pick_length(self):
        """A value and one of its lengths' axes."""
        term = self.pick()
        if not lengths_in(term.shape):
            term = self.rng.choice([other for other in self.terms if lengths_in(other.shape)])
        return term, self.rng.choice([axis for axis in self.axes(term) if is_length(term.shape[axis])])

    def with_features(self, term):
        """With a fixed last axis."""
        if not is_length(term.width):
            return term
        if len(term.shape) > 1 and not is_length(term.shape[-2]):
            return self.swapped(term, -1, -2)
        return (
            self.let(f"{term.text}[..., None]", (*term.shape, ONE), term)
            if len(term.shape) < MOST_AXES
            else self.projection((K,))
        )

    def swapped(self, term, a, b):
        shape = replaced(replaced(term.shape, a, term.shape[b]), b, term.shape[a])
        return self.let(f"{term.text}.transpose({a}, {b})", shape, term)

    def projection(self, shape):
        term = super().projection(tuple(ONE if is_length(extent) else extent for extent in shape))
        for length in lengths_in(shape):
            memory = self.rng.choice([memory for memory in self.memories if length in memory.shape])
            wanted = tuple(ONE if is_length(extent) and extent != length else extent for extent in shape)
            while len(memory.shape) > 1:
                memory = self.drop(memory, self.rng.choice([a for a in self.axes(memory) if memory.shape[a] != length]))
            memory = self.fit(memory, wanted, broadcast=True)
            so_far = tuple(new if new == length else old for old, new in zip(term.shape, shape))
            term = self.let(f"{term.text} * cos({memory.text})", so_far, term, memory)
        return term

    def parameter(self, shape):
        return self.projection(shape) if lengths_in(shape) else super().parameter(shape)

    def fit(self, term, shape, broadcast=False):
        if not lengths_in((*term.shape, *shape)):
            return super().fit(term, shape, broadcast)
        for length in lengths_in(term.shape):
            if length not in shape:
                term = self.drop(term, term.shape.index(length) - len(term.shape))
        while len(term.shape) > len(shape):
            term = self.drop(term, self.rng.choice([a for a in self.axes(term) if not is_length(term.shape[a])]))
        while len(term.shape) < len(shape):
            term = self.unsqueeze(term)
        for length in lengths_in(term.shape):
            a, b = (each.index(length) - len(shape) for each in (term.shape, shape))
            term = term if a == b else self.swapped(term, a, b)
        for axis in sorted(self.axes(term), key=lambda axis: self.size(shape[axis]) - self.size(term.shape[axis])):
            if term.shape[axis] not in (shape[axis], ONE):
                to_one = is_length(shape[axis])
                term = self.reduced(term, axis, keep=True) if to_one else self.resize(term, axis, shape[axis])
        if broadcast or term.shape == shape:
            return term
        if not term.varies:  # a parameter cannot have a length
            row = super().projection((ONE,))
            term = self.let(f"{term.text} + {row.text}", term.shape, term, row)
        return self.let(f"{term.text}.expand({spell(*shape)})", shape, term)

    def reduced(self, term, axis, keep):
        if not is_length(term.shape[axis]):
            return super().reduced(term, axis, keep)
        text = self.rng.choice(OVER_A_LENGTH).format(term.text, axis, term.shape[axis], keep=", keepdim=True" * keep)
        return self.let(text, replaced(term.shape, axis, *[ONE] * keep) or (ONE,), term)

    def drop(self, term, axis):
        if not is_length(term.shape[axis]):
            return super().drop(term, axis)
        if self.chance(0.8):
            return self.reduced(term, axis, keep=False)
        text = indexed(term, axis, self.rng.choice([0, 0, -1, -1, 2, -3]))
        return self.let(text, replaced(term.shape, axis) or (ONE,), term)

    def gain(self):
        term = self.pick()
        shape = tuple(ONE if is_length(extent) else extent for extent in term.shape[-2:])
        self.let(f"{term.text} * param({self.name('p')!r}, {as_tuple(shape)})", term.shape, term)

    def regroup(self):
        term, axis = self.pick_axis()
        if term.shape[axis] == H:
            sizes = self.rng.choice(["(N, K)", "(N, -1)"])
            self.offer([f"{term.text}.unflatten({axis}, {sizes})"], replaced(term.shape, axis, N, K), term)
        elif axis < -1 and not is_length(term.shape[axis + 1]):
            shape = replaced(replaced(term.shape, axis), axis + 1, term.shape[axis] * term.shape[axis + 1])
            self.offer([f"{term.text}.flatten({axis}, {axis + 1})", f"{term.text}.view({spell(*shape)})"], shape, term)

    def along(self):
        term, axis = self.pick_axis()
        spellings = [f"softmax({term.text}, {axis})", f"cumsum({term.text}, {axis}) * {self.scale(term.shape[axis])}"]
        name = "" if is_length(term.width) else f", {self.name('n')!r}"
        self.offer(
            [*spellings, f"layer_norm({term.text}{name}, eps=0.01)", f"rms_norm({term.text}{name}, eps=0.1)"],
            term.shape,
            term,
        )

    def along_a_length(self):
        term, axis = self.pick_length()
        self.let(self.rng.choice(ALONG_A_LENGTH).format(term.text, axis, term.shape[axis]), term.shape, term)

    def over_a_length(self):
        term, axis = self.pick_length()
        if self.chance(0.6):
            self.drop(term, axis)
        else:
            total = self.reduced(term, axis, keep=True)
            self.let(f"{term.text} - tanh({total.text})", term.shape, term, total)

    def linear(self):
        term, width = self.with_features(self.pick_row()), self.any_extent()
        if self.allows(replaced(term.shape, -1, width)):
            self.product(term, width)

    def convolve(self):
        term = self.with_features(self.pick_length()[0] if self.lengths and self.chance(0.7) else self.pick_row())
        if len(term.shape) == 1:
            term = self.let(f"{term.text}[..., None]", (*term.shape, ONE), term)
        channels, kernel = self.rng.choice([ONE, TWO, THREE, K, P]), self.rng.choice([1, 2, 3, 3, 4, 5, 9])
        text = f"conv1d({term.text}, {channels}, {kernel}, {self.name('w')!r}{', bias=False' * self.chance(0.3)})"
        self.offer([text], replaced(term.shape, -1, channels), term)

    def on_the_memory(self):
        term = self.rng.choice(self.memories)
        if self.chance(0.5):
            self.needs_positive = True
            term = self.let(self.rng.choice(NEEDS_POSITIVE).format(term.text), term.shape, term)
        if not is_length(term.width) and self.chance(0.7):
            self.product(term, self.rng.choice([K, P, TWO]))

    def across_memories(self):
        """Attention between positions, which only statics may have."""
        if self.statics:
            a, b = (self.rng.choice(self.statics) for _ in range(2))
            keys = f"linear({b.text}, {spell(a.width)}, {self.name('w')!r})"
            text = f"softmax({a.text} @ {keys}.mT * {self.scale(a.width)}, {self.rng.choice([-1, -1, -2])}) @ {b.text}"
            self.let(text, (a.shape[0], b.width), a, b)

    def attend(self):
        length, kind = self.rng.choice(self.lengths), self.rng.choice(["dot", "additive", "heads"])
        memory = self.rng.choice([memory for memory in self.memories if length in memory.shape])
        width = memory.width if memory.shape == (length, memory.width) else self.rng.choice([K, P])
        memory = self.fit(memory, (length, width))
        query = self.fit(self.rng.choice(self.carried), (self.rng.choice([K, P]),))
        if kind == "heads":
            keys, values = (self.product(memory, N * K) for _ in range(2))
            keys, values = (self.let(f"{v.text}.view({length}, N, K)", (length, N, K), v) for v in (keys, values))
            query = self.product(query, N * K)
            text = f"einsum('nk,snk->ns', {query.text}.view(N, K), {keys.text}) / sqrt(K)"
            weights = self.let(f"softmax({text}, -1)", (N, length), query, keys)
            spellings = [f"einsum('ns,snk->nk', {weights.text}, {values.text})"]
            spellings += [f"({weights.text}[..., None, :] @ {values.text}.transpose(-3, -2)).squeeze(-2)"]
            return self.let(self.rng.choice(spellings), (N, K), weights, values)
        if kind == "dot":
            query = self.product(query, width)
            scores = self.let(f"{memory.text} @ {query.text} * {self.scale(width)}", (length,), memory, query)
        else:
            inner = self.rng.choice([K, P])
            parts = [self.product(memory, inner), self.product(query, inner)]
            if self.chance(0.4):  # where it has attended before
                before = self.fit(self.rng.choice(self.carried), (length, ONE))
                parts.append(self.product(before, inner))
            hidden = self.let(f"tanh({' + '.join(part.text for part in parts)})", (length, inner), *parts)
            spellings = [f"{hidden.text} @ param({self.name('p')!r}, {inner})"]
            spellings += [f"linear({hidden.text}, 1, {self.name('w')!r}).squeeze(-1)"]
            scores = self.let(self.rng.choice(spellings), (length,), hidden)
        weights = self.let(f"softmax({scores.text})", (length,), scores)
        spellings = [f"{weights.text} @ {memory.text}", f"({weights.text}[..., None] * {memory.text}).sum(-2)"]
        return self.let(self.rng.choice(spellings), (width,), weights, memory)

    def point(self):
        """Chooses a position, as a pointer network does."""
        term, axis = self.pick_length()
        length = term.shape[axis]
        scores = self.fit(term, (length,))
        # Ties are exact, or else a ramp breaks them: rounding must not decide.
        text = self.rng.choice(["({0} > 0.21) * 1.0", "{0} + cumsum(0 * {0} + 0.0137)"]).format(scores.text)
        self.let(f"one_hot(argmax({text}), {length}) * {scores.text}", (length,), scores)

    def index(self, text, shape, *operands):
        term = self.let(text, shape, *operands)
        self.terms.remove(term)
        self.unused.remove(term)
        self.carried = [other for other in self.carried if other != term]
        self.indices.append(term)
        return term

    def choose(self, shape=None):
        """A new index: a single one, or one for each head or position."""
        shape = shape or self.rng.choice([(ONE,)] * 4 + [(TWO,)] + [(length,) for length in self.lengths])
        source = self.rng.choice(self.carried) if self.chance(0.7) else self.pick_row()
        source = self.fit(source, (K,) if shape == (ONE,) else (*shape, TWO))
        if not source.varies:
            source = self.projection(source.shape)
        logits = self.let(f"linear({source.text}, V, {self.name('w')!r})", replaced(source.shape, -1, V), source)
        spellings = ["argmax({0}, -1)", "{0}.argmax(-1)", "torch.argmax({0}, dim=-1)", "argmax(relu({0}), -1)"]
        found = self.index(
            self.rng.choice([*spellings, "argmax(categorical({0}), -1)"]).format(logits.text), shape, logits
        )
        if (others := [other for other in self.indices[:-1] if other.shape == shape]) and self.chance(0.6):
            condition, other = self.fit(self.pick(), shape, broadcast=True), self.rng.choice(others)
            found = self.index(f"where({condition.text} > 0.13, {found.text}, {other.text})", shape, condition)
        return found

    def look_up(self, index=None):
        index = index or (self.rng.choice(self.indices) if self.indices and self.chance(0.6) else self.choose())
        outside = () if index.shape == (ONE,) else index.shape
        if self.chance(0.3):
            return self.let(f"one_hot({index.text}, V)", (*outside, V), index)
        width = self.rng.choice([K, P, H, ONE])
        name = f"table_{width}" if self.chance(0.5) else self.name("w")  # some are shared
        return self.let(f"embedding({index.text}, V, {width}, {name!r})", (*outside, width), index)

    def emit(self):
        if not self.indices or self.chance(0.7):
            return super().emit()
        self.emitted.append(self.name("e"))
        self.lines.append(f"emit({self.rng.choice(self.indices).text}, {self.emitted[-1]!r})")

    def arguments(self, state_shapes, output_shape, has_index_state):
        found, stacks = [], not self.small and self.chance(0.25)
        if self.chance(0.15):
            stacks, self.x = False, "embedding(x, V, 3, 'tokens')"
            found.append(("x", "Annotated[Input, Index]", (ONE,)))
        elif self.chance(0.15) and output_shape != (ONE,):
            stacks = stacks and not self.settings["bidirectional"]
            found.append(("x", f"Annotated[Input, {as_tuple(output_shape)}]", output_shape))
            axes = tuple(axis for axis in range(-len(output_shape), 0) if is_length(output_shape[axis]))
            self.x = f"x.mean({axes}).flatten()" if axes else "x.flatten()"
        else:  # D differs between layers, so x then goes into products only
            stacks, self.x = stacks and len(output_shape) == 1 and not is_length(output_shape[0]), "x"
            found.append(("x", "Input", None if stacks else (D,)))
        if self.x != "x":
            del self.settings["input_size"]
        self.settings["num_layers"] = 1 + stacks
        for length in self.lengths + self.lengths[:1] * self.chance(0.3):
            shape = (length, self.rng.choice([H, K, P])) if self.chance(0.6) else self.shape_with(length)
            kind = "Static" if self.chance(0.85) else "Input"
            found.append((self.name("b"), f"Annotated[{kind}, {as_tuple(shape)}]", shape))
            self.statics += [Term(found[-1][0], shape)] * (kind == "Static" and len(shape) == 2 and shape[0] == length)
        memories = [name for name, _, _ in found[1:]]
        for kind in ("Static", "Static", "Input"):
            if self.chance(0.15 if self.small else 0.3):
                shape = self.shape_of_any_kind(0.3)
                found.append((self.name("b"), f"Annotated[{kind}, {as_tuple(shape)}]", shape))
        for kind in ("Static", "Input"):
            if self.chance(0.15 if self.lengths else 0.6):
                shape = self.rng.choice([(ONE,), (ONE,), (TWO,), *((length,) for length in self.lengths)])
                found.append((self.name("b"), f"Annotated[{kind}, Index{f', {shape[0]}' * (shape != (ONE,))}]", shape))
        for name, shape in zip("hcm", state_shapes):
            fixed = ONE if is_length(shape[-1]) else shape[-1]
            learned = f"lambda: param({self.name('p')!r}, {spell(fixed)})"
            start = f", Init({self.rng.choice([0.5, -1.25, learned])})" if self.chance(0.3) else ""
            found.append((name, f"Annotated[State, {as_tuple(shape)}{start}]", shape))
        if has_index_state:
            start = f", Init({self.values[V] - 1})" * self.chance(0.4)
            found.append(("hcm"[len(state_shapes)], f"Annotated[State, Index{start}]", (ONE,)))
        for name, annotation, shape in found:
            if shape:
                (self.indices if "Index" in annotation else self.terms).append(Term(name, shape))
        self.memories = [term for term in self.terms if term.text in memories]
        self.unused = [term for term in self.terms if term.text != "x"]
        return ", ".join(f"{name}: {annotation}" for name, annotation, _ in found)

    def moves(self):
        moves = {self.unary: 1.5, self.pointwise: 3, self.gain: 1, self.reduce: 1, self.along: 1, self.regroup: 1}
        moves |= {self.transpose: 1, self.cut: 0.7, self.join: 1, self.matmul: 1.5, self.outer: 0.7, self.einsum: 1}
        moves |= {self.draw: 0.5, self.noise: 1, self.linear: 2, self.emit: 2.5, self.convolve: 2, self.look_up: 1.5}
        if self.lengths:
            moves |= {self.along_a_length: 4, self.over_a_length: 2, self.on_the_memory: 1.5, self.point: 0.7}
            moves |= {self.attend: 1, self.across_memories: 0.7}
        return moves

    def write(self):
        shapes = [self.shape_of_any_kind(0.1), *(self.shape_of_any_kind(0.7) for _ in range(self.chance(0.5)))]
        has_index_state = self.chance(0.2 if self.lengths else 0.7)
        output_shape = self.shape_of_any_kind(0.4) if self.chance(0.3) else None
        arguments = self.arguments(shapes, output_shape or shapes[0], has_index_state)
        self.carried = self.terms[-len(shapes) :]
        self.projection(self.rng.choice([(H,), (K,)]))
        for index in [*self.indices]:
            self.look_up(index)

        if self.lengths and self.chance(0.3 if self.small else 0.6):
            self.attend()
        moves, enough = self.moves(), len(self.lines) + self.rng.randint(1, 3 if self.small else 8)
        while len(self.lines) < enough:
            self.rng.choices(list(moves), list(moves.values()))[0]()
        chosen = [self.choose((ONE,)).text] if has_index_state else []
        results, wanted = [], shapes + [output_shape] * bool(output_shape)
        for index, shape in enumerate(wanted):
            share = min(-(-len(self.unused) // (len(wanted) - index)), 3 if self.small else 5)
            results.append(self.result(shape, share).text)
        header = LENGTHS_HEADER.replace("HEADS", str(self.values[N])).replace("WORDS", str(self.values[V]))
        made = self.finish(header, arguments, results[: len(shapes)] + chosen, output_shape and results[-1])
        return dataclasses.replace(made, takes_zeros=not self.needs_positive)

"""Writes random cells whose values have several axes. As with rows, every one is valid and well conditioned."""

import math
import random

import sympy
from random_cells import BINARY, HEADER, ONE, Term
from random_shapes import (
    MOST_AXES,
    THREE,
    TWO,
    D,
    H,
    K,
    N,
    P,
    ShapeWriter,
    as_tuple,
    broadcast_shape,
    indexed,
    replaced,
    spell,
)

AXES_HEADER = (
    HEADER.partition("\nP = ")[0]
    + """from cellgen import categorical, cholesky, cumsum, einsum, inverse, log_softmax, logsumexp, normal, normalize
from cellgen import outer, solve, stack, uniform

N = Dim("heads", default=HEADS)
K = H // N
P = Dim("{dim}", default={extra})
"""
)
# {0} is the value, {1} an axis.
ALONG = [
    *("softmax({0}, {1})", "{0}.softmax({1})", "log_softmax({0}, {1})", "F.log_softmax({0}, dim={1})"),
    *("cumsum({0}, {1}) * {scale}", "{0}.cumsum({1}) * {scale}", "normalize({0} + 0.37, dim={1})"),
    "F.normalize({0}, dim={1}, eps=0.47)",
]
NORMS = ["layer_norm({0}, eps=0.01)", "layer_norm({0}, {name}, eps=0.01)", "rms_norm({0}, {name}, eps=0.1)"]


def random_cell_with_axes(seed, small=False):
    """With `small`, a few operations on tiny axes: for Triton's interpreter."""
    return AxesWriter(random.Random(f"axes {seed}"), small).write()


def random_cell_with_matrices(seed, small=False):
    """Products of two values, and states with axes whose entries never meet."""
    return MatrixWriter(random.Random(f"matrices {seed}"), small).write()


class AxesWriter(ShapeWriter):
    def let(self, text, shape, *operands, on_edges=None):
        term = super().let(text, shape, *operands, on_edges=on_edges)
        if any(operand in self.carried for operand in operands):
            self.carried.append(term)
        return term

    def pick(self):
        """Favours what depends on a state, since the rest leaves the loop."""
        return self.rng.choice(self.carried[-3:]) if self.chance(0.35) else super().pick()

    def pick_axis(self):
        term = self.pick()
        return term, self.rng.choice(self.axes(term))

    def offer(self, spellings, shape, *operands):
        """One of the spellings, unless the result would be too large."""
        return self.let(self.rng.choice(spellings), shape, *operands) if self.allows(shape) else None

    def partner(self, term):
        """Either of the two may be the one that is broadcast."""
        shape = [*term.shape]
        for axis in self.axes(term):
            shape[axis] = self.any_extent() if shape[axis] == ONE else ONE if self.chance(0.25) else shape[axis]
        if not self.lead and self.chance(0.3):
            shape = shape[1:] if len(shape) > 1 and self.chance(0.6) else [self.any_extent(), *shape]
        fits = self.allows(broadcast_shape(term.shape, shape))
        return self.some(tuple(shape) if fits else term.shape, broadcast=True)

    def pointwise(self):
        first = self.pick()
        first, second = self.rng.sample([first, self.partner(first)], 2)
        text = self.rng.choice(BINARY).format(first.text, second.text)
        self.let(text, broadcast_shape(first.shape, second.shape), first, second)

    def gain(self):
        term = self.pick()
        shape = tuple(ONE if self.chance(0.2) else extent for extent in term.shape[-self.rng.choice([2, 3]) :])
        source = self.rng.choice(["param({0!r}, {1})", "sigmoid(param({0!r}, {1}))", "dropout(param({0!r}, {1}), 0.3)"])
        source = source.format(self.name("p"), as_tuple(shape))
        self.let(f"{term.text} {self.rng.choice('+*')} {source}", term.shape, term)

    def reduce(self):
        term, axis = self.pick_axis()
        if len(self.axes(term)) > 1 and self.chance(0.5):
            self.drop(term, axis)
        else:
            total = self.reduced(term, axis, keep=True)
            if self.chance(0.6):
                self.let(f"{term.text} - tanh({total.text})", term.shape, term, total)

    def along(self):
        term, axis = self.pick_axis()
        name, scale = repr(self.name("n")), self.scale(term.shape[axis])
        self.let(self.rng.choice(ALONG + NORMS).format(term.text, axis, name=name, scale=scale), term.shape, term)

    def regroup(self):
        """Splits an axis, or merges two."""
        term, axis = self.pick_axis()
        extent, v = term.shape[axis], term.text
        factors = [f for f in (TWO, THREE, N, K, P) if f != extent and sympy.cancel(extent / f).is_integer]
        if (factors or extent == H) and self.chance(0.7):
            pair = [N, K] if extent == H else [factor := self.rng.choice(factors), sympy.cancel(extent / factor)]
            self.rng.shuffle(pair)
            shape, spelling = replaced(term.shape, axis, *pair), f"{v}.unflatten({axis}, {as_tuple(pair)})"
        elif axis < -1:
            shape = replaced(replaced(term.shape, axis), axis + 1, extent * term.shape[axis + 1])
            spelling = f"{v}.flatten({axis}, {axis + 1})"
        else:
            shape = (*self.lead, *self.rng.sample(term.shape[len(self.lead) :], len(self.axes(term))))
            spelling = f"{v}.reshape({as_tuple(shape)})"
        inferred = replaced(shape, self.rng.randrange(-len(shape), 0), -1)
        spellings = [spelling, spelling, f"{v}.view({spell(*shape)})"]
        self.offer(spellings + [f"{v}.reshape({spell(*inferred)})"] * (extent != H), shape, term)

    def transpose(self):
        term = self.pick()
        if len(self.axes(term)) > 1:
            a, b = self.rng.sample(self.axes(term), 2)
            shape = replaced(replaced(term.shape, a, term.shape[b]), b, term.shape[a])
            self.offer([f"{term.text}.transpose({a}, {b})"] + [f"{term.text}.mT"] * (a + b == -3), shape, term)

    def repeat(self):
        term, axis = self.pick_axis()
        if self.chance(0.5):
            count = self.rng.choice([2, 3])
            shape = replaced(term.shape, axis, count * term.shape[axis])
            self.offer([f"{term.text}.repeat_interleave({count}, dim={axis})"], shape, term)
        elif len(term.shape) < MOST_AXES:
            term = self.unsqueeze(term)
            shape = tuple(self.any_extent() if extent == ONE else extent for extent in term.shape)
            kept = (-1 if new == old else new for new, old in zip(shape, term.shape))
            self.offer([f"{term.text}.expand({spell(*sizes)})" for sizes in (shape, kept)], shape, term)

    def reorder(self):
        term, axis = self.pick_axis()
        shift = self.rng.choice([1, -1, 2] if term.shape[axis].is_number or self.size(term.shape[axis]) > 2 else [1])
        v, axes = term.text, self.rng.sample(self.axes(term), min(2, len(self.axes(term))))
        flips = [f"{v}.flip({axis})", f"torch.flip({v}, {axes})"]
        self.offer([f"{v}.roll({shift}, {axis})", f"torch.roll({v}, {shift}, {axis})", *flips], term.shape, term)

    def cut(self):
        term, axis = self.pick_axis()
        extent = term.shape[axis]
        if (extent / 2).is_integer and self.chance(0.7):
            for index in range(2):
                self.let(f"{term.text}.chunk(2, {axis})[{index}]", replaced(term.shape, axis, extent / 2), term)
        elif self.size(extent) > 1:
            at = self.rng.randrange(1, self.size(extent))
            split = f"{term.text}.split([{spell(at, extent - at)}], {axis})"
            self.offer([f"{split}[0]", indexed(term, axis, f":{at}")], replaced(term.shape, axis, at), term)
            self.offer([f"{split}[1]", indexed(term, axis, f"{at}:")], replaced(term.shape, axis, extent - at), term)

    def join(self):
        term, axis = self.pick_axis()
        stacks = self.chance(0.35)
        extents = [term.shape[axis] if stacks else self.any_extent() for _ in range(self.rng.choice([1, 1, 2]))]
        if stacks:
            place = self.rng.randint(len(self.lead), len(term.shape))
            shape = (*term.shape[:place], ONE + len(extents), *term.shape[place:])
        else:
            shape = replaced(term.shape, axis, term.shape[axis] + sum(extents))
        if self.allows(shape):
            parts = [term, *(self.some(replaced(term.shape, axis, extent)) for extent in extents)]
            self.rng.shuffle(parts)
            name = self.rng.choice(["stack", "torch.stack"] if stacks else ["concat", "torch.cat"])
            dim = place - len(shape) if stacks else axis
            self.let(f"{name}([{', '.join(part.text for part in parts)}], {dim})", shape, *parts)

    def linear(self):
        term, width = self.pick_row(), self.any_extent()
        if self.allows(replaced(term.shape, -1, width)):
            self.product(term, width)

    def matmul(self):
        term, new = self.pick(), self.any_extent()
        *batch, last = term.shape
        outside = tuple(batch[:-1]) if self.lead or self.chance(0.6) else ()
        cases = []  # the other operand's shape, whether it is on the right, and the result's shape
        if len(self.axes(term)) > 1:
            cases += [((*outside, last, new), True, (*batch, new))]
            cases += [((*outside, new, batch[-1]), False, (*batch[:-1], new, last))]
        if not self.lead:
            cases += [((last,), True, tuple(batch) or (ONE,))]
            cases += [((batch[-1],), False, (*batch[:-1], last))] if batch else [((N, last, new), True, (N, new))]
        if cases := [case for case in cases if self.allows(case[0]) and self.allows(case[2])]:
            other, on_right, shape = self.rng.choice(cases)
            a, b = (term, self.some(other))[:: 1 if on_right else -1]
            self.let(f"tanh({a.text}) @ {b.text} * {self.scale(a.width)}", shape, a, b)

    def outer(self):
        term = self.pick()
        other = (*term.shape[: -1 if self.lead or self.chance(0.7) else 0], self.any_extent())
        if self.allows(shape := (*term.shape, other[-1])):
            second = self.some(other)
            self.let(f"outer(tanh({term.text}), {second.text})", shape, term, second)

    def einsum(self):
        term, lead = self.pick(), len(self.lead)
        letters = "ijkl"[: len(term.shape)]
        extents = dict(zip(letters, term.shape)) | {"z": self.any_extent()}

        def some_of(choices):
            free = choices[lead:]
            return choices[:lead] + "".join(self.rng.sample(free, self.rng.randint(1, min(len(free), 3))))

        inputs = [letters, *(some_of(letters + "z") for _ in range(self.rng.choice([0, 1, 1, 1, 1, 2])))]
        used = "".join(dict.fromkeys("".join(inputs)))
        output = some_of(used)
        *shapes, shape, whole = (tuple(extents[letter] for letter in word) for word in (*inputs[1:], output, used))
        if (
            len(used) <= MOST_AXES
            and self.size(*whole) <= 4 * self.most_numbers
            and all(map(self.allows, (shape, *shapes)))
        ):
            operands = [term, *map(self.some, shapes)]
            listed = ", ".join([term.text, *(f"tanh({operand.text})" for operand in operands[1:])])
            scale = self.scale(self.size(*whole) // self.size(*shape))
            name = self.rng.choice(["einsum", "torch.einsum"])
            self.let(f"{name}('{','.join(inputs)}->{output}', {listed}) * {scale}", shape, *operands)

    def small_matrix(self):
        n = sympy.Integer(self.rng.choice([1, 2, 2] if self.small else [1, 2, 2, 3, 3, 4]))
        batch = self.lead or self.rng.choice([(), (), (N,)])
        given = self.fit(self.pick(), (*batch, n, n))
        # Its diagonal dominates. With its rows rolled it is as well conditioned, but needs pivoting.
        matrix = f"(eye({n}) + {0.7 / int(n):.2f} * tanh({given.text}))"
        general = self.rng.choice([matrix, f"{matrix}.roll(1, -2)"])
        if self.chance(0.4):
            right = self.some(self.rng.choice([(*batch, n), (*batch, n, self.rng.choice([ONE, TWO, P]))]))
            self.let(
                f"{self.rng.choice(['', 'torch.linalg.'])}solve({general}, {right.text})", right.shape, given, right
            )
        else:
            spellings = [f"inverse({general})", f"torch.linalg.inv({general})", f"cholesky({matrix} @ {matrix}.mT)"]
            self.offer([*spellings, f"cholesky({matrix}, upper={self.chance(0.3)})"], given.shape, given)

    def draw(self):
        term = self.pick()
        shape = as_tuple(term.shape[0 if self.lead else self.rng.randrange(len(term.shape)) :])
        spellings = [f"{term.text} + 0.5 * normal({shape})", f"{term.text} * uniform({shape})"]
        self.offer([*spellings, f"categorical({term.text})"], term.shape, term, Term("x", ()))

    def emit(self):
        term = self.on_nodes(self.pick())
        self.emitted.append(self.name("e"))
        self.let(f"emit({term.text}, {self.emitted[-1]!r})", term.shape, term)

    def result(self, shape, share):
        """A value of `shape` made from up to `share` of those that nothing has used yet, and mostly from a state."""
        if self.chance(0.1):  # as it stands
            return self.on_nodes(self.fit(self.pick(), shape))
        taken = self.rng.sample(self.unused, min(share, len(self.unused))) or [self.pick()]
        if not any(term in self.carried for term in taken) and self.chance(0.9):
            taken.append(self.rng.choice(self.carried))
        parts = [self.on_nodes(self.fit(term, shape, broadcast=index > 0)) for index, term in enumerate(taken)]
        total = self.let(f"tanh(0.6 * ({' + '.join(part.text for part in parts)}))", shape, *parts)
        self.unused.remove(total)
        return total

    def arguments(self, state_shapes, output_shape):
        found, stacks = [], not self.small and self.chance(0.2)
        if self.chance(0.25):
            stacks = stacks and not self.settings.get("bidirectional")
            shape = output_shape if stacks else self.any_shape()
            found.append(("x", f"Annotated[Input, {as_tuple(shape)}]", shape))
            del self.settings["input_size"]
            self.x = "x.flatten()"
        else:  # D differs between layers, so x then goes into products only
            stacks = stacks and len(output_shape) == 1
            found.append(("x", "Input", None if stacks or self.lead else (D,)))
            self.x = "x"
        self.settings["num_layers"] = 1 + stacks
        for name, kind in [("u", "Input"), ("e", "Edge") if self.is_tree else ("s", "Static")]:
            if self.chance(0.15 if self.small else 0.3):
                shape = self.any_shape()
                found.append((name, f"Annotated[{kind}, {as_tuple(shape)}]", shape))
        for name, shape in zip("hcm", state_shapes):
            learned = f"lambda: param({self.name('p')!r}, {as_tuple(shape[self.rng.choice([0, 0, -1]) :])})"
            start = f", Init({self.rng.choice([0.5, -1.25, learned])})" if self.chance(0.3) else ""
            found.append(
                (name, f"Annotated[{'Children' if self.is_tree else 'State'}, {as_tuple(shape)}{start}]", shape)
            )
        self.terms = [Term(name, shape, self.is_tree and name in "ehcm") for name, _, shape in found if shape]
        self.unused = [term for term in self.terms if term.text != "x"]
        return ", ".join(f"{name}: {annotation}" for name, annotation, _ in found)

    def moves(self):
        """Each with how often it is drawn."""
        moves = {self.unary: 2, self.pointwise: 5, self.gain: 1.5, self.reduce: 3, self.along: 3, self.regroup: 3}
        moves |= {self.transpose: 3, self.repeat: 1.5, self.reorder: 2, self.cut: 2, self.join: 3, self.matmul: 2.5}
        moves |= {self.outer: 2, self.einsum: 2.5, self.small_matrix: 0.7, self.draw: 1.5, self.noise: 0.7}
        return moves | {self.linear: 3 * (not self.lead), self.emit: 1.5, self.over_children: 4 * self.is_tree}

    def write(self):
        others = self.rng.choice([0, 0, 0, 1] if self.small else [0, 0, 1, 1, 2])
        shapes = [self.any_shape((2, 3)), *(self.any_shape() for _ in range(others))]
        self.rng.shuffle(shapes)
        output_shape = self.any_shape() if self.chance(0.3 if self.small else 0.5) else None
        flattens = output_shape and self.chance(0.5)
        seen = (sympy.expand(math.prod(output_shape)),) if flattens else output_shape or shapes[0]
        arguments = self.arguments(shapes, seen)
        self.carried = self.terms[-len(shapes) :]
        self.projection(self.rng.choice([self.any_shape(), shapes[0], shapes[0], (N, K)]))

        moves, enough = self.moves(), len(self.lines) + self.rng.randint(1, 3 if self.small else 10)
        while len(self.lines) < enough:
            self.rng.choices(list(moves), list(moves.values()))[0]()
        results, wanted = [], shapes + [output_shape] * bool(output_shape)
        for index, shape in enumerate(wanted):
            share = min(-(-len(self.unused) // (len(wanted) - index)), 3 if self.small else 5)
            results.append(self.result(shape, share).text)
        output = output_shape and results[-1] + ".flatten()" * bool(flattens)
        return self.finish(AXES_HEADER.replace("HEADS", str(self.values[N])), arguments, results[: len(shapes)], output)


class MatrixWriter(AxesWriter):
    """Extents are mostly symbolic, since a product with a small literal side stays a multiplication and a sum."""

    def __init__(self, rng, small):
        super().__init__(rng, small)
        self.lead = (N,) if not self.is_tree and self.chance(0.5) else ()
        sizes = [1, 2, 3, 4, 6, 9, 16, 17] + ([] if small else [12, 24, 33, 40])
        heads, keys, self.extra = rng.choice([1, 2, 3, 4]), rng.choice(sizes), rng.choice(sizes)
        self.values |= {N: heads, K: keys, H: heads * keys, P: self.extra}
        self.settings["hidden_size"] = heads * keys
        self.most_numbers = max(200, 2 * heads * max(keys, self.extra, 9) ** 2)

    def any_extent(self):
        return sympy.sympify(self.rng.choice([K, K, K, K, P, P, P, P, N, 1, 8, 9]))

    def any_shape(self, axes=(1, 2, 2, 3, 3, 3)):
        return super().any_shape((3,) if self.lead and self.chance(0.7) else axes)

    def dot(self):
        """Either operand may be transposed, and may lack the leading axes."""
        term, new = self.pick(), self.any_extent()
        if len(self.axes(term)) < 2:
            return
        *batch, height, width = term.shape
        outside = tuple(batch) if self.chance(0.7) else self.rng.choice([(), (ONE,) * len(batch)])
        on_right, flipped = self.chance(0.5), self.chance(0.5)
        sides, shape = ((width, new), (*batch, height, new)) if on_right else ((new, height), (*batch, new, width))
        other = (*outside, *(sides[::-1] if flipped else sides))
        if self.allows(shape) and self.allows(other):
            shared = outside != tuple(batch) and self.lead  # such a value cannot be one of the cell's terms
            partner = self.shared(other) if shared else self.some(other)
            texts = [f"tanh({term.text})", partner.text + ".mT" * flipped][:: 1 if on_right else -1]
            self.let(f"{texts[0]} @ {texts[1]} * {self.scale(sides[not on_right])}", shape, term, partner)

    def shared(self, shape):
        size = spell(sympy.expand(math.prod(shape)))
        return Term(f"linear({self.x}, {size}, {self.name('w')!r}).view({spell(*shape)})", shape)

    def share(self):
        """A factor that lacks some axes, so that its gradient is a sum across them."""
        term = self.pick()
        shape = tuple(ONE if self.chance(0.5) else extent for extent in term.shape)
        self.let(f"{term.text} * tanh({self.shared(shape).text})", term.shape, term, Term("x", ()))

    def moves(self):
        rare = {move: weight / 8 for move, weight in super().moves().items()}
        return rare | {self.dot: 8, self.share: 3, self.pointwise: 3, self.reduce: 2, self.einsum: 2, self.transpose: 1}

    def result(self, shape, share):
        """Often linear in a state of that shape, which keeps its axes apart."""
        states = [term for term in self.terms if term.text in "hcm" and term.shape == shape]
        if self.is_tree or not states or self.chance(0.5):
            return super().result(shape, share)
        inputs = [term for term in self.terms if term not in self.carried and term.varies]
        new = self.fit(self.rng.choice(inputs), shape, broadcast=True)
        return self.let(f"sigmoid({self.shared((*shape[:-1], ONE)).text}) * {states[0].text} + {new.text}", shape, new)

"""Writes random cells with rounding, stencils, and reads and writes at computed indices, which are all in range."""

import dataclasses
import random

import sympy
from random_axes import AxesWriter
from random_cells import ONE, Term
from random_lengths import LengthsWriter, is_length, lengths_in
from random_shapes import TWO, K, N, P, as_tuple, indexed, replaced, spell

IMPORTS = "from cellgen import ceil, conv2d, floor, fmod, frac, gather, round, scatter, scatter_add, sign, trunc\n"
# The offsets keep exact values, such as 0, away from the jumps.
ROUNDINGS = [f"{name}({{0}} * 2.3 + 0.137) * 0.4 + {{0}}" for name in ("floor", "ceil", "round", "trunc", "sign")]
ROUNDINGS += ["frac({0} * 1.7 + 0.137)", "({0} + 0.137) % 0.71", "({0} + 0.137) // -0.71 * 0.3 + {0}"]
ROUNDINGS += ["fmod({0} + 0.137, 1.21 + tanh({0}) * 0.3)", "torch.remainder({0} + 0.137, -1.21 + tanh({0}) * 0.3)"]
ARITHMETIC = ["{0}", "{0} * 7 - 3", "(5 - {0}) // 2", "-{0} + ({0} > 2)", "where({0} % 3 == 1, {0} * {0}, 2)"]


def random_cell_with_indices(seed, small=False):
    """With `small`, a few operations on tiny axes: for Triton's interpreter."""
    return (_OnLengths if seed % 3 == 2 else _OnAxes)(random.Random(f"indices {seed}"), small).write()


class _Indexing:
    def finish(self, header, *rest):
        return super().finish(IMPORTS + header, *rest)

    def moves(self):
        rare = {move: weight / 5 for move, weight in super().moves().items()}
        return rare | {
            self.rounding: 2,
            self.read: 3,
            self.subscript: 3,
            self.write_at: 4,
            self.table: 1,
            self.stencil: 2,
        }

    def rounding(self):
        term = self.pick()
        self.let(self.rng.choice(ROUNDINGS).format(term.text), term.shape, term)

    def places(self, shape, extent):
        """The text of indices of that shape, and the value that they are made from."""
        source = self.some(shape)
        whole = self.rng.choice(ARITHMETIC).format(f"(tanh({source.text}) * 19.3 + 0.137).long()")
        if is_length(extent):  # of which a sequence may have no position
            return f"(({whole}) % where({extent} + ({whole}) * 0 > 0, {extent} + ({whole}) * 0, 1))", source
        rest = f"(({whole}) % ({spell(extent)}))"
        return self.rng.choice([rest, rest, f"({spell(extent - 1)} - {rest})"]), source  # the last is checked

    def chosen_axis(self):
        """A value, an axis, and a shape for indices along it."""
        term = self.pick()
        axis = self.rng.choice(self.axes(term))
        shape = replaced(term.shape, axis, self.rng.choice([ONE, ONE, TWO, self.any_extent()]))
        return term, axis, shape if self.allows(shape) else replaced(shape, axis, ONE)

    def some_places(self, shape, axis, extent):
        own = tuple(size if at == axis or self.chance(0.6) else ONE for at, size in enumerate(shape, -len(shape)))
        own = (*self.lead, *own[len(self.lead) :]) if not lengths_in(shape) else shape
        text, source = self.places(own, extent)
        return text if own == shape else f"{text}.expand({spell(*shape)})", source

    def read(self):
        term, axis, shape = self.chosen_axis()
        index, source = self.some_places(shape, axis, term.shape[axis])
        spelling = self.rng.choice(["gather({}, {}, {})", "{}.gather({}, {})", "torch.gather({}, {}, index={})"])
        self.let(spelling.format(term.text, axis, index), shape, term, source)

    def write_at(self):
        term, axis, shape = self.chosen_axis()
        (index, source), new = self.some_places(shape, axis, term.shape[axis]), self.some(shape)
        name, text = self.rng.choice(["scatter", "scatter_add"]), "0.37" if self.chance(0.15) else new.text
        spelling = self.rng.choice(["{}({}, {}, {}, {})", "torch.{}({}, {}, {}, {})"][: 1 + (text == new.text)])
        self.let(
            spelling.format(name, term.text, axis, index, text), term.shape, term, source, *[new] * (text == new.text)
        )

    def subscript(self):
        term, axis, _ = self.chosen_axis()
        own = () if self.chance(0.6) else (TWO,)
        both = axis < -1 and not lengths_in(term.shape[axis:][:2]) and self.chance(0.4)
        shape = (*term.shape[:axis], *own, *term.shape[axis:][1 + both :]) or (ONE,)
        if not self.lead and self.allows(shape) and (term.varies or len(term.shape) != 2):
            texts, sources = zip(*(self.places(own or (ONE,), extent) for extent in term.shape[axis:][: 1 + both]))
            self.let(indexed(term, axis + both, ", ".join(texts)), shape, term, *sources)

    def stencil(self):
        groups, term = self.rng.choice([1, 1, 2]), self.pick()
        if self.lead or lengths_in(term.shape):
            return
        if len(term.shape) < 3 or self.chance(0.5):
            shape = (groups * self.rng.choice([ONE, TWO]), self.any_extent(), self.any_extent())
            term = self.some(shape) if self.allows(shape) else self.some((groups * ONE, TWO, TWO))
        groups = groups if (term.shape[-3] / groups).is_integer else 1
        channels = groups * self.rng.choice([ONE, ONE, TWO])
        sizes = self.rng.choice([1, (1, 2), (2, 1), 2, 3, 3][: 4 if self.small else 6])
        options = f"bias={self.chance(0.5)}, groups={groups}, dilation={self.rng.choice([1, 1, 2, (1, 3)])}"
        text = f"conv2d({term.text}, {channels}, {sizes}, {self.name('w')!r}, {options})"
        self.offer([text], replaced(term.shape, -3, channels), term)

    def table(self):
        """A parameter at two indices."""
        sizes, width = [sympy.Integer(self.rng.choice([1, 2, 5])) for _ in range(2)], self.any_extent()
        if not self.lead:
            texts, sources = zip(*(self.places((ONE,), size) for size in sizes))
            self.let(f"param({self.name('p')!r}, {as_tuple((*sizes, width))})[{', '.join(texts)}]", (width,), *sources)


class _OnAxes(_Indexing, AxesWriter):
    """Many of these cells have a table: a state that is read and written only at computed indices."""

    ring = None  # the variable that holds it

    def arguments(self, state_shapes, output_shape):
        found = super().arguments(state_shapes, output_shape)
        if self.is_tree or self.lead or self.chance(0.3):
            return found
        others = self.rng.choice([(), (), (K,), (TWO,), (N, P), (ONE, K)])
        place, extent = self.rng.randint(0, len(others)), self.rng.choice([TWO, P + 1, sympy.Integer(9)])
        self.ring = Term("ring", (*others[:place], extent, *others[place:]))
        self.axis = place - len(self.ring.shape)
        return f"{found}, ring: Annotated[State, {as_tuple(self.ring.shape)}]"

    def use_ring(self, writes=None):
        shape = replaced(self.ring.shape, self.axis, self.rng.choice([ONE, ONE, ONE, TWO, K]))
        index, source = self.some_places(shape, self.axis, self.ring.shape[self.axis])
        if self.chance(0.5) if writes is None else writes:
            name, new = self.rng.choice(["scatter", "scatter_add"]), self.some(shape)
            self.lines.append(f"ring = {name}(ring, {self.axis}, {index}, tanh({new.text}))")
        else:
            self.carried.append(self.let(f"gather(ring, {self.axis}, {index})", shape, self.ring, source))

    def moves(self):
        return super().moves() | {self.use_ring: 20 * bool(self.ring)}

    def finish(self, header, arguments, states, output):
        if self.ring and self.chance(0.9):
            self.use_ring(writes=True)
        made = super().finish(header, arguments, states + ["ring"] * bool(self.ring), output)
        kept = made.collectable[: len(states)] + made.collectable[len(made.collectable) - len(self.emitted) :]
        return dataclasses.replace(made, collectable=kept)


class _OnLengths(_Indexing, LengthsWriter):
    pass

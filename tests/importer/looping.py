"""Helpers for the tests of `scan`: a loop, written out, that it must equal."""

import contextlib
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from cellgen import packages, scan
from cellgen.importer.specialize import plan_cache

T, B, H = 4, 3, 6


def numbers(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def each(function, *trees):
    return tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def by_hand(step, init, xs, static=None, length=None, dim=0):
    state, ys = init, []
    for t in range(length or tree_leaves(xs)[0].shape[dim]):
        state, y = step(state, each(lambda x, t=t: x.select(dim, t), xs), **(static or {}))
        ys.append(y)
    return state, each(lambda *column: torch.stack(column, dim), *ys)


def assert_alike(found, expected, sources=(), tolerance=1e-9):
    """In structure, dtypes, values and the gradients of `sources`."""
    assert each(lambda v: v.dtype, found) == each(lambda v: v.dtype, expected)
    sides = [
        [leaf for leaf in tree_leaves(each(lambda _, v: v, found, side)) if leaf is not None]
        for side in (found, expected)
    ]
    sources = [source for source in tree_leaves(sources) if source is not None and source.requires_grad]
    if sources:
        weights = [
            torch.randn(leaf.shape, dtype=leaf.dtype if leaf.is_complex() else None).to(leaf.device)
            for leaf in sides[0]
        ]
        for side in sides:
            loss = sum((leaf * weight).real.sum() for leaf, weight in zip(side, weights))
            side += torch.autograd.grad(loss, sources, materialize_grads=True, retain_graph=True)
    torch.testing.assert_close(*sides, rtol=tolerance, atol=tolerance)


def assert_fused(step, init, xs, shared=(), backend="torch", tolerance=1e-9, **keywords):
    found = scan(step, init, xs, backend=backend, **keywords)
    assert_alike(
        found, by_hand(step, init, xs, **keywords), [init, xs, keywords.get("static"), list(shared)], tolerance
    )
    return found


@contextlib.contextmanager
def one_warning():
    """Yields a list, which afterwards holds its text."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if "scan" in str(warning.message)]
    assert len(texts) == 1, texts


class Work:
    """Counts slow imports, and the different cells that they make."""

    def __init__(self, monkeypatch):
        self.imports, self.cells = 0, set()
        import_step, load = plan_cache.import_step, packages.load

        def counted_import(*args):
            self.imports += 1
            return import_step(*args)

        def counted_load(cell):
            self.cells.add(compiled := load(cell))
            return compiled

        monkeypatch.setattr(plan_cache, "import_step", counted_import)
        monkeypatch.setattr(packages, "load", counted_load)

"""Every ATen operation that imports, as a small function, and the values to try it on."""

import inspect
import itertools
import math

import torch
from torch import linalg
from torch.nn import functional as F

INF, NAN = math.inf, math.nan
SPECIAL = [NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -3.0, 0.3, -1.7, 20.0, 89.0, -89.0, -110.0]
SPECIAL += [1e8, 3e19, -3e19, 3e38, 1e-10, 1e-30, -1e-30]
FEW = [NAN, INF, -INF, 0.0, 1.0, 0.5, -1.7, 1e8]


def each(names, *settings):
    """Functions of one tensor, by their names in torch or torch.nn.functional."""
    functions = {name: getattr(F, name, None) or getattr(torch, name) for name in names.split()}
    return {f"{name}{settings or ''}": lambda a, *, f=f: f(a, *settings) for name, f in functions.items()}


def pairs(names):
    return {name: lambda a, b, *, name=name: getattr(torch, name)(a, b) for name in names.split()}


def unreduced(loss, **settings):
    return lambda a, b: loss(a, b, reduction="none", **settings)


def probability(v):
    """Torch raises for anything else."""
    return torch.where((v >= 0) & (v <= 1), v, 0.25)


POINTWISE = {
    **each("abs neg reciprocal sign sgn sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf logit sinc nan_to_num"),
    **each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh isnan isinf isposinf isneginf logical_not"),
    **each("sigmoid relu relu6 leaky_relu elu selu celu gelu silu mish softplus logsigmoid softsign"),
    **each("floor ceil round trunc frac"),
    **{f"round to {n}": lambda a, *, n=n: a.clamp(-1e3, 1e3).round(decimals=n) for n in (2, -1)},
    "to long": lambda a: a.nan_to_num(0).clamp(-1e6, 1e6).long(),
    "to int8": lambda a: a.nan_to_num(0).clamp(-1e6, 1e6).long().to(torch.int8),
    **each("hardtanh hardsigmoid hardswish hardshrink softshrink"),
    **each("celu softplus", 0.5),
    **each("logit", 0.3),
    **each("clamp_min clamp_max", 0.5),
    **each("clamp threshold", -1, 1),
    **each("clamp", 1, -1),
    **{f"a ** {p}": lambda a, *, p=p: a**p for p in (0, 1, 2, 3, 4, 5, -1, -2, -3, 0.5, -0.5, 1.5)},
    **{f"{p} ** a": lambda a, *, p=p: p**a for p in (0, 2, -2)},
    "gelu by tanh": lambda a: F.gelu(a, approximate="tanh"),
    "rsub": lambda a: 2 - a,
    "to bool": lambda a: a.bool(),
    "bitwise": lambda a: ((a > 0) & (a < 2) | ~(a > -3)) ^ (a == 1),
    **pairs("add sub mul div pow maximum minimum fmax fmin clamp_min clamp_max atan2 hypot logaddexp xlogy"),
    **pairs("eq ne lt le gt ge logical_and logical_or logical_xor"),
    **pairs("remainder fmod"),
    "floor_divide": lambda a, b: a.detach() // b.detach(),
    **{f"div by {mode}": lambda a, b, *, mode=mode: a.div(b, rounding_mode=mode) for mode in ("floor", "trunc")},
    "clamp below": lambda a, b: a.clamp(min=b),
    "clamp above": lambda a, b: a.clamp(max=b),
    "heaviside": lambda a, b: torch.heaviside(a.detach(), b.detach()),
    "prelu": lambda a, b: torch.ops.aten._prelu_kernel(a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, 2),
    "glu": lambda a, b: F.glu(torch.cat([a, b], -1)),
    **{f"lerp by {w}": lambda a, b, *, w=w: a.lerp(b, w) for w in (0, 0.3, 1)},
    "mse_loss": unreduced(F.mse_loss),
    "huber_loss": unreduced(F.huber_loss, delta=0.5),
    "smooth_l1_loss": unreduced(F.smooth_l1_loss, beta=2),
    "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(probability(a), probability(b), reduction="none"),
    "binary_cross_entropy_with_logits": unreduced(F.binary_cross_entropy_with_logits),
    "where": lambda a, b, c: torch.where(a > 0, b, c),
    "clamp": lambda a, b, c: a.clamp(b, c),
    "lerp": lambda a, b, c: a.lerp(b, c),
    "addcmul": lambda a, b, c: a.addcmul(b, c, value=0.5),
    "addcdiv": lambda a, b, c: a.addcdiv(b, c, value=0.5),
}


def places(v):
    """Indices below 4, of which some repeat."""
    return (v.nan_to_num(1).clamp(-9, 9) * 3).long() % 4


def rows_and_columns(a):
    return torch.arange(len(a))[:, None], torch.arange(a.shape[1])


# Of `[B, rows, 4]`.
ALONG = {
    **each("sum mean nansum amax amin any all max min argmax argmin logsumexp prod count_nonzero", -1),
    **each("var std var_mean std_mean cumsum cumprod softmax log_softmax", -1),
    **{f"norm {p}": lambda a, *, p=p: linalg.vector_norm(a, p, -1) for p in (1, 2, 3, INF)},
    "old norm": lambda a: torch.ops.aten.norm(a, 2, [-1]),
    "normalize": lambda a: F.normalize(a, dim=-1),
    "safe softmax": lambda a: torch.ops.aten._safe_softmax(a, -1),
    "sort": lambda a: a.sort(stable=True),
    "sort down": lambda a: a.sort(descending=True, stable=True),
    "many largest": lambda a: torch.cat([a, torch.zeros_like(a[..., :1]) + torch.arange(16) / 7 - 0.913], -1).topk(17)[
        0
    ],
    "largest": lambda a: a.topk(3).values,
    "smallest": lambda a: a.topk(3, largest=False).values,
    "layer_norm": lambda a: F.layer_norm(a, (4,)),
    "rms_norm": lambda a: F.rms_norm(a, (4,), eps=1e-6),
    "group_norm": lambda a: F.group_norm(a, a.shape[1]),
    "batch_norm": lambda a: F.batch_norm(a.mT, a.new_ones(4), a.new_ones(4)).mT,
    "max_pool": lambda a: F.max_pool1d(a, 2, 2, 1),
    "pools that overhang": lambda a: F.max_pool1d(a, 3, 2, ceil_mode=True) + F.avg_pool1d(a, 3, 3, 1, ceil_mode=True),
    "avg_pool": lambda a: F.avg_pool1d(a, 2, 2, 1),
    "cross_entropy": lambda a, b: F.cross_entropy(a.flatten(0, 1), b.argmax(-1).flatten(), reduction="none"),
    "cosine_similarity": lambda a, b: F.cosine_similarity(a, b, -1),
    "cdist": lambda a, b: torch.cdist(a[..., None, :], b[..., None, :]),
    "cross": lambda a, b: linalg.cross(a[..., :3], b[..., :3]),
    "bmm": lambda a, b: a.unflatten(-1, (2, 2)) @ b.unflatten(-1, (2, 2)),
    "gather": lambda a, b: a.gather(-1, b.argmax(-1, keepdim=True)),
    "scatter": lambda a, b: a.scatter(-1, b.argmax(-1, keepdim=True), b[..., :1]),
    "scatter_add": lambda a, b: a.scatter_add(-1, b.argmax(-1, keepdim=True), b[..., :1]),
    "gather several": lambda a, b: a.gather(-1, places(b)),
    "scatter several": lambda a, b: a.scatter(-1, places(b)[..., :3], b[..., :3]),
    "scatter_add several": lambda a, b: a.scatter_add(-1, places(b), b),
    "one_hot": lambda a: F.one_hot(a.argmax(-1), 4),
    "tril": lambda a: a.unflatten(-1, (2, 2)).tril(),
    "triu": lambda a: a.unflatten(-1, (2, 2)).triu(),
    "diag_embed": lambda a: a[..., :2].diag_embed(),
}


def square(a):
    """`[..., 4]` to positive definite matrices `[..., 2, 2]`."""
    return a.unflatten(-1, (2, 2)) @ a.unflatten(-1, (2, 2)).mT + torch.eye(2)


def filled(a):
    copy = a.clone()
    copy[..., 0], copy[..., 1] = 2, a[..., 3]
    copy[..., 2].zero_()
    copy[a > 1] = -1
    return copy


def matrix(like, *shape):
    return torch.linspace(-1, 2, math.prod(shape), dtype=like.dtype).view(shape)


def images(a):
    return a.reshape(-1, 1, 2, 2)


ORDER = torch.tensor([3, 0, 0, 2])
# These only move numbers, or multiply them by a weight.
LINEAR = {
    "cat": lambda a: torch.cat([a.flip(-1), a.roll(1, -1)], -1),
    "stack": lambda a: torch.stack([a, a], -1),
    "repeat": lambda a: a.repeat(1, 1, 2),
    "diagonal": lambda a: torch.diagonal_copy(a.unflatten(-1, (2, 2)), 0, -2, -1),
    **{mode: lambda a, *, mode=mode: F.pad(a, (1, 2), mode) for mode in ("constant", "reflect", "replicate")},
    "writes": filled,
    "index": lambda a: a[..., ORDER],
    "index_select": lambda a: a.index_select(-1, ORDER),
    "index_add": lambda a, b: a.index_add(-1, ORDER, b),
    "index_copy": lambda a, b: a.index_copy(-1, ORDER[:2], b[..., :2]),
    "index_fill": lambda a: a.index_fill(-1, ORDER, 2.5),
    "own index": lambda a, b: a[(*rows_and_columns(a), places(b)[..., 0] - 2)],
    "two indices": lambda a, b: a.unflatten(-1, (2, 2))[(*rows_and_columns(a), *(places(b) % 2).unbind(-1)[:2])],
    "table by two": lambda a: matrix(a, 4, 4, 2)[places(a), places(a).flip(-1) - 4],
    "put": lambda a, b: a.index_put((*rows_and_columns(a), places(b)[..., 0] - 4), b[..., 1]),
    "accumulate": lambda a, b: a.index_put(
        (rows_and_columns(a)[0][..., None], rows_and_columns(a)[1][:, None], places(b)), b, True
    ),
    "embedding": lambda a: F.embedding(a.argmax(-1), matrix(a, 4, 2)),
    "mm": lambda a: a @ matrix(a, 4, 3),
    "addmm": lambda a: F.linear(a, matrix(a, 3, 4), matrix(a, 3)),
    "mv": lambda a: a.flatten(0, 1) @ matrix(a, 4),
    "addmv": lambda a: torch.addmv(a[..., 0].flatten(), a.flatten(0, 1), matrix(a, 4), beta=0),
    "baddbmm": lambda a: torch.baddbmm(a[..., :1], a, matrix(a, 4, 1).expand(len(a), 4, 1)),
    "convolution": lambda a: F.conv1d(a.flatten(0, 1)[:, None], matrix(a, 2, 1, 3), padding=1),
    "conv2d": lambda a: F.conv2d(images(a), matrix(a, 2, 1, 3, 3), matrix(a, 2), padding=1),
    "conv2d, larger": lambda a: F.conv2d(images(a), matrix(a, 1, 1, 2, 1), padding=(2, 1), stride=(2, 1)),
    "conv2d, smaller": lambda a: F.conv2d(images(a).repeat(1, 2, 2, 2), matrix(a, 4, 1, 2, 2), dilation=2, groups=2),
    **{f"{m} 2-D": lambda a, *, m=m: F.pad(images(a), (1, 0, 1, 1), m) for m in ("reflect", "replicate", "circular")},
}

# Torch raises for a matrix with NaN, and pivots in its own order, so these only get ordinary numbers.
LINEAR_ALGEBRA = {
    "det": lambda a: square(a).det(),
    "slogdet": lambda a: square(a).slogdet(),
    "inv": lambda a: square(a).inverse(),
    "cholesky": lambda a: linalg.cholesky(square(a)),
    "solve": lambda a: linalg.solve(square(a), a[..., :2, None]),
    "solve_triangular": lambda a: linalg.solve_triangular(square(a), a[..., :2, None], upper=True),
    "cholesky_solve": lambda a: torch.cholesky_solve(a[..., :2, None], square(a).tril()),
    "bilinear": lambda a: F.bilinear(a, a.flip(-1), matrix(a, 2, 4, 4)),
}

# `k` is a Python number that changes between calls.
WITH_A_NUMBER = {
    "pow": lambda a, k: a**k,
    "pow of": lambda a, k: k**a,
    "clamp": lambda a, k: a.clamp(k, k + 1),
    "clamp above": lambda a, k: a.clamp(max=k),
    "clamp_min": lambda a, k: a.clamp_min(k),
    "clamp_max": lambda a, k: a.clamp_max(k),
    "hardtanh": lambda a, k: F.hardtanh(a, k, k + 1),
    "lerp": lambda a, k: a.clamp(max=1e30).lerp(a.flip(-1).clamp(max=1e30), k),
    "add": lambda a, k: a.add(a.flip(-1), alpha=k),
    "elu": lambda a, k: F.elu(a, k),
    "leaky_relu": lambda a, k: F.leaky_relu(a, k),
    "softplus": lambda a, k: F.softplus(a, k + 1),
    "threshold": lambda a, k: F.threshold(a, k, k),
    "smooth_l1_loss": lambda a, k: F.smooth_l1_loss(a, a.flip(-1), reduction="none", beta=k + 1),
    "addmm": lambda a, k: torch.addmm(a, torch.ones_like(a[:, :2]), matrix(a, 2, a.shape[1]), beta=k),
}


def arity(function):
    return sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in inspect.signature(function).parameters.values())


def pointwise_operands(count):
    """Every combination of special values, `[count, cases]`."""
    return torch.tensor(list(itertools.product(SPECIAL if count < 3 else FEW, repeat=count))).T.contiguous()


def row_operands(count):
    """`[count, cases, 4]`: each special value alone, tied, and throughout; and ordinary rows at several scales."""
    values = [NAN, INF, -INF, 0.0, 1.0, 3e19, -3e19, 1e-30]
    rows = [row for v in values for row in ([0.3, v, -1.7, 2], [v, 1, v, -1], [v] * 4)]
    rows += [[scale * v for v in (0.3, 1, -1.7, 2)] for scale in (1, 100, 1e19, 1e37, 1e-10, 1e-30)]
    rows += [[INF, 1, -INF, 2], [NAN, INF, -INF, 0]]
    first, plain = torch.tensor(rows), torch.tensor([[0.7, -2, 1.5, 0.2]] * len(rows))
    return first[None] if count == 1 else torch.stack([torch.cat([first, plain]), torch.cat([plain, first])])

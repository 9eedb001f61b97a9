"""Each operation that imports equals torch's, in values and gradients, at NaN, infinity, zero, ties and extremes."""

import functools

import torch
from aten_cases import ALONG, LINEAR, LINEAR_ALGEBRA, POINTWISE, WITH_A_NUMBER, arity, pointwise_operands, row_operands
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cellgen import scan
from cellgen.importer.rules import composites, pointwise, structured

# Every tensor has two equal rows. The second gets a gradient of 0, as the side that a `where` leaves out does.
ROWS = 2
AT_ONCE = 24  # cases in one step
TIES_ARE_OPEN = ("largest", "smallest", "many largest")
# Torch divides by each factor, or takes a root of -inf. So only its finite gradients are compared.
NAN_IS_OPEN = ("prod", "cumprod", "a ** 1.5")
# Torch's kernels do not agree among themselves on the sign of these zeros.
SIGN_IS_OPEN = ("relu", "clamp", "logsigmoid", "lerp", "binary_cross", "fm", "maximum", "minimum", "hardtanh")
SIGN_IS_OPEN += ("softshrink", "elu -")
# Triton's interpreter is slow. These have every primitive between them, and the other cases are made of the same.
INTERPRETED = "sqrt rsqrt exp expm1 log log1p erf sin cos atan tanh asinh sigmoid softplus abs neg div pow xlogy"
INTERPRETED += " floor ceil round trunc remainder fmod floor_divide"
INTERPRETED += " maximum minimum clamp lerp std(-1,) max(-1,) logsumexp(-1,) cumsum(-1,) smallest layer_norm"
INTERPRETED = [*INTERPRETED.split(), "a ** -0.5"]


def results(functions, operands):
    """One float tensor for each function, with the cases on its second axis."""
    found = []
    for function, given in zip(functions, operands):
        parts = [part.to(given[0].dtype) for part in tree_leaves(function(*given))]
        found.append(torch.cat([part.reshape(*given[0].shape[:2], -1) for part in parts], -1))
    return found


def with_gradients(run, operands, prepare):
    leaves = [[prepare(operand.expand(ROWS, *operand.shape)).requires_grad_() for operand in one] for one in operands]
    ys = run(leaves)
    weights = [torch.linspace(0.5, 1, y[0].numel()).view(y.shape[1:]).to(y) for y in ys]
    loss = sum((y * torch.stack([weight, 0 * weight])).sum() for y, weight in zip(ys, weights))
    gradients = iter(torch.autograd.grad(loss, tree_leaves(leaves), materialize_grads=True))
    return [[v.detach().cpu() for v in (y, *(next(gradients) for _ in one))] for y, one in zip(ys, leaves)]


def differences(cases, operands, run, device):
    """Torch has several answers: its vector and scalar kernels differ at NaN, and float32 loses what float64 keeps."""
    plain = functools.partial(results, list(cases.values()))
    ways = (torch.clone, lambda v: torch.stack([v, v], -1)[..., 0], torch.Tensor.double)
    expected = zip(*(with_gradients(plain, operands, way) for way in ways))
    found = with_gradients(run, operands, lambda v: v.to(device, copy=True))
    for name, given, ours, theirs in zip(cases, operands, found, expected):
        is_pointwise = given.dim() == 2
        for place, (mine, *answers) in enumerate(zip(ours, *theirs)):
            answers = torch.stack([answer.float() for answer in answers])
            floor = 1e-36 if is_pointwise and not place else 3e-5
            agrees = torch.isclose(mine.expand_as(answers), answers, rtol=1e-4, atol=floor, equal_nan=True)
            if is_pointwise and not place and not name.startswith(SIGN_IS_OPEN):
                agrees &= (answers != 0) | (answers.signbit() == mine.signbit())
            if not is_pointwise and (place or "_mean" in name):  # whether a sum has inf - inf depends on its order
                agrees |= ~answers.isfinite() & ~mine.isfinite()
            if place and name.startswith(NAN_IS_OPEN):
                agrees |= ~answers[0].isfinite()
            has_overflowed = answers[0].isnan() & ~answers[-1].isnan()
            wrong = (~agrees.any(0) & ~has_overflowed).reshape(ROWS, given.shape[1], -1).any(-1)
            if place and name in TIES_ARE_OPEN:
                wrong &= (given[0].nan_to_num(7).sort().values.diff() != 0).all(-1)
            for row, at in wrong.nonzero()[:3].tolist():
                what = f"gradient {place - 1}{' from 0' * row}" if place else "value"
                yield f"{name}{given[:, at].tolist()}: {what} is {mine[row, at]}, not {answers[0, row, at]}"


def fused(cases, backend):
    def run(operands):
        def step(_, x):
            return None, results(cases.values(), x)

        xs = tree_map(lambda operand: operand[None], operands)
        scan(step, None, tree_map(lambda x: torch.rand_like(x).requires_grad_(), xs), backend="torch")  # imports it
        return [y[0] for y in scan(step, None, xs, backend=backend)[1]]

    return run


def assert_like_torch(cases, operands_for, backend, device):
    found, names = [], [name for name in cases if backend != "triton" or device.type != "cpu" or name in INTERPRETED]
    for start in range(0, len(names), AT_ONCE):
        some = {name: cases[name] for name in names[start : start + AT_ONCE]}
        found += differences(some, [operands_for(arity(case)) for case in some.values()], fused(some, backend), device)
    assert not found, "\n".join(found)


def test_pointwise_operations(backend, device):
    assert_like_torch(POINTWISE, pointwise_operands, backend, device)


def test_operations_along_an_axis(backend, device):
    assert_like_torch(ALONG, row_operands, backend, device)


def test_layouts_products_and_linear_algebra():
    assert_like_torch(LINEAR, row_operands, "torch", "cpu")
    assert_like_torch(LINEAR_ALGEBRA, lambda count: torch.randn(count, 3, 4), "torch", "cpu")


def test_a_number_that_changes_is_still_treated_as_a_number():
    for k in (0.25, 0.5, -0.5, 0.0, 1.0, 2.0):
        cases = {f"{name} {k}": functools.partial(function, k=k) for name, function in WITH_A_NUMBER.items()}
        assert_like_torch(cases, pointwise_operands, "torch", "cpu")


def test_the_tables_have_every_rule():
    seen = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__.removesuffix("_"))
            return operator(*args, **kwargs or {})

    with Noting():
        for function in (POINTWISE | ALONG | LINEAR | LINEAR_ALGEBRA).values():
            function(*torch.rand(arity(function), 2, 3, 4))
    # A mode sees only the parts of `one_hot`. The others need a tree, 26 points, an export or an older torch.
    unseen = {"one_hot", "dot", "_euclidean_dist", "_native_batch_norm_legit_no_training", "cholesky"}
    assert {*pointwise.RULES, *structured.RULES, *composites.COMPOSITES} - seen <= unseen

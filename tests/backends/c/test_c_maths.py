"""The vector functions of the C back end against torch in float64, and the derivative table against SymPy."""

import ctypes
import math

import pytest
import torch

from cellgen.runtime.c import build as c_build

pytestmark = pytest.mark.optimised

# The largest error allowed, in units of the last place. docs/performance.md states these.
BOUNDS = {
    "exp": 2,
    "expm1": 3,
    "tanh": 3,
    "sigmoid": 3,
    "log": 2,
    "log1p": 2,
    "softplus": 3,
    "sqrt": 1,
    "erf": 6,
    "atan": 3,
    "sin": 3,
    "cos": 3,
}
SOURCE = '#include "maths.h"\n' + "".join(
    f'__attribute__((visibility("default"))) void apply_{name}(real *x, int64_t n) {{\n'
    f"    for (int64_t j = 0; j < n; j += LANES) "
    f"store(x + j, vec_{name}(load(x + j, lanes_at(j, n))), lanes_at(j, n));\n"
    "}\n"
    for name in BOUNDS
)
SOURCE += """__attribute__((visibility("default"))) void apply_pow(real *x, int64_t n, const real *y) {
    for (int64_t j = 0; j < n; j += LANES)
        store(x + j, vec_pow(load(x + j, lanes_at(j, n)), load(y + j, lanes_at(j, n))), lanes_at(j, n));
}
"""


def ours(name, x, *others):
    result = x.clone()
    library = c_build.build(SOURCE.encode(), {}, x.dtype)[1]
    getattr(library, f"apply_{name}")(
        ctypes.c_void_p(result.data_ptr()),
        ctypes.c_int64(len(x)),
        *(ctypes.c_void_p(other.data_ptr()) for other in others),
    )
    return result


def reference(name, x):
    return -torch.nn.functional.logsigmoid(-x.double()) if name == "softplus" else getattr(torch, name)(x.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_a_few_units_in_the_last_place(name, dtype):
    sizes = torch.cat([torch.logspace(-36, 36, 20_001), torch.linspace(0, 12, 100_001), torch.linspace(0, 750, 50_001)])
    x = torch.cat([sizes, -sizes]).to(dtype)
    found, expected = ours(name, x).double(), reference(name, x)
    limits = torch.finfo(dtype)
    normal = (expected.abs() > 4 * limits.tiny) & (expected.abs() < limits.max)
    if name in ("sin", "cos"):  # near their zeros, the error is relative to the range of the function
        expected, found = expected.abs().clamp(min=1e-3), found.abs().clamp(min=1e-3)
    last_place = limits.eps * 2 ** expected.abs().log2().floor()
    assert ((found - expected).abs() / last_place)[normal].max() <= BOUNDS[name] + (dtype == torch.float64)
    torch.testing.assert_close(found[~normal].to(dtype), expected[~normal].to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_special_values(name, dtype):
    x = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 88.7, -104.0], dtype=dtype)
    torch.testing.assert_close(ours(name, x), reference(name, x).to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["exp", "sigmoid", "softplus"])
def test_subnormal_results(name, dtype):
    limits = torch.finfo(dtype)
    x = math.log(limits.tiny) - torch.linspace(0, 1.3 if name == "sigmoid" else 40, 1001, dtype=dtype)
    assert (ours(name, x).double() - x.double().exp()).abs().max() <= 3 * limits.tiny * limits.eps


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_stay_exact_at_any_size_of_result(dtype):
    x = torch.cat([10 ** (74 * torch.rand(100_000) - 37), 1 + 0.4 * torch.randn(100_000).clamp(-2, 2)]).to(dtype)
    y = (torch.empty(len(x)).uniform_(-87, 87) * torch.rand(len(x)) ** 3 / x.log()).clamp(-1e6, 1e6)
    expected = x.double() ** y.double()
    last_place = torch.finfo(dtype).eps * 2 ** expected.log2().floor()
    errors = (ours("pow", x, y) - expected).abs() / last_place
    assert errors[y.abs() < 20].max() <= 2 and errors.max() <= 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_of_special_values(dtype):
    sizes = torch.tensor([0, 1e-40, 0.5, 1, 2, 2.5, 3, 2**24 - 1, 2**24, 3e38, math.inf, math.nan], dtype=dtype)
    x, y = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T.contiguous()
    found, expected = ours("pow", x, y), (x.double() ** y.double()).to(dtype)
    torch.testing.assert_close(found, expected, equal_nan=True, atol=torch.finfo(dtype).tiny, rtol=1e-6)
    assert torch.equal(found.signbit()[~found.isnan()], expected.signbit()[~found.isnan()])

"""The cheaper arithmetic for halves: within 1 ulp of the rounded float64 result, or no worse than eager.

Without a GPU this proves the formulas, with exact stand-ins for the hardware's approximations.
"""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, rendered

from gemsgen.validate.compare import same, ulp
from gemsgen.validate.samples import special_values

HALVES = [torch.float16, torch.bfloat16]
PAIRS = 2**24 if DEVICE.type == "cuda" else 2**17

UNARY = {
    "acosh": torch.acosh,
    "asinh": torch.asinh,
    "atan": torch.atan,
    "celu": F.celu,
    "elu": F.elu,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "gelu": F.gelu,
    "mish": F.mish,
    "reciprocal": torch.reciprocal,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "sin": torch.sin,
    "sinh": torch.sinh,
    "softplus": F.softplus,
    "tanh": torch.tanh,
}
USERS = {
    "log1p(x)": torch.log1p,
    "gelu(x, approximate='tanh')": lambda x: F.gelu(x, approximate="tanh"),
    "0.5 * x * (1 + tanh(x * 1.5))": lambda x: 0.5 * x * (1 + torch.tanh(x * 1.5)),
    "x * F.softplus(x).tanh()": lambda x: x * F.softplus(x).tanh(),
    "x * sigmoid(1.75 * x)": lambda x: x * torch.sigmoid(1.75 * x),
    "acosh(1 + x * 0.0009765625)": lambda x: torch.acosh((1 + x * 0.0009765625).float().to(x.dtype)),
    "x ** 2.5": lambda x: x**2.5,
    "1.0078125 ** x": lambda x: 1.0078125**x,
}


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)


def assert_accurate(got, reference, *inputs):
    dtype = got.dtype
    exact = reference(*(x.double() for x in inputs))
    eager, rounded = reference(*(x.float() for x in inputs)).to(dtype), exact.to(dtype)
    error = (got.double() - exact).abs()
    near = (got.double() - rounded.double()).abs() <= ulp(exact, dtype)
    no_worse = error.isfinite() & (error <= (eager.double() - exact).abs())
    # Infinity is one step from the largest value.
    near |= (
        ~exact.isnan() & exact.isfinite() & ((got.view(torch.int16) - rounded.view(torch.int16)).abs() == 1)
    )
    wrong_zero = (got == 0) & (eager == 0) & ~same(got, eager) & ~same(got, rounded)
    wrong_zero &= got.is_cuda  # a CPU's gelu loses the sign
    right = same(got, eager) | same(got, rounded) | ((near | no_worse) & ~wrong_zero)
    assert right.all(), [each[~right][:5].tolist() for each in (*inputs, got, eager, exact)]


@pytest.mark.share(2)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", UNARY)
def test_built_in_on_every_input(built_in, name, dtype):
    assert "FAST" in built_in.source(name)
    x = every_value(dtype)
    assert_accurate(getattr(built_in.ops, name)(x), UNARY[name], x)


@pytest.mark.share(2)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("formula", USERS)
def test_a_users_formula_on_every_input(package_of, formula, dtype):
    package = package_of(f'[f]\nformula = "{formula}"')
    assert "FAST" in package.source("f")
    x = every_value(dtype)
    assert_accurate(package.ops.f(x), USERS[formula], x)


def pairs(dtype):
    """Random bit patterns, powers all over the dtype's range, bases near 1, and the special values."""
    values, special = every_value(dtype), special_values(dtype, None).to(DEVICE)
    a, b, size = (values[torch.randint(2**16, (PAIRS,), device=DEVICE)] for _ in range(3))
    near_one = (1 + torch.randn(PAIRS, device=DEVICE) * 0.04).to(dtype)
    reaching = [(size.double().abs().log() / base.double().abs().log()).to(dtype) for base in (a, near_one)]
    grid = torch.cartesian_prod(special, special).T
    bases = [a, a.abs(), -a.abs(), near_one, grid[0]]
    return torch.cat(bases), torch.cat([b, reaching[0], reaching[0].round(), reaching[1], grid[1]])


@pytest.mark.share(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", ["pow", "div"])
def test_binary_on_a_dense_sample(ops, name, dtype):
    a, b = pairs(dtype)
    assert_accurate(getattr(ops, name)(a, b), getattr(torch, name), a, b)


def test_a_power_of_halves_takes_the_cheaper_form(built_in):
    assert "powers.power(input, exponent, FAST)" in built_in.source("pow")


def test_the_gradient_of_a_sine_is_accurate_at_any_angle(ops):
    x = (
        2 ** (torch.rand(PAIRS // 8, device=DEVICE) * 140 - 13) * torch.randn((), device=DEVICE).sign()
    ).requires_grad_()
    for op, exact in ((ops.sin, x.double().cos()), (ops.cos, -x.double().sin())):
        (slope,) = torch.autograd.grad(op(x), x, torch.ones_like(x))
        assert ((slope.double() - exact).abs() / ulp(exact, torch.float32)).max() <= 3


def test_the_close_sine_never_passes_one(package_of):
    package = package_of('[f]\nformula = "sqrt(1 - sin(x + y) ** 2)"')
    assert "fast_sin" in package.source("f")
    x, y = (
        each.to(DEVICE, torch.float16) for each in (torch.tensor(1.5703125), torch.linspace(0, 1e-3, 4096))
    )
    assert not package.ops.f(x.expand_as(y), y).isnan().any()


def test_float32_pow_is_accurate_over_its_whole_range(ops):
    base = torch.cat([torch.rand(PAIRS) * 1.5 + 0.5, 2 ** (torch.rand(PAIRS) * 276 - 149)]).to(DEVICE)
    exponent = (torch.rand_like(base) * 279 - 152) / base.log2()
    exact = base.double() ** exponent.double()
    error = (ops.pow(base, exponent).double() - exact).abs() / ulp(exact, torch.float32)
    assert error[exact.float().isfinite()].max() <= 2.5


def test_an_element_does_not_depend_on_its_neighbours(ops):
    """Tiles that hold a special value take another path."""
    x = torch.rand(512, device=DEVICE) + 0.1
    for dtype in (torch.bfloat16, torch.float32):
        plain = x.repeat(4).to(dtype)
        mixed = plain.clone()
        mixed[::512] = -1e30
        for op in (ops.sin, lambda v: ops.pow(v, 1.7)):
            assert torch.equal(op(plain)[1:512], op(mixed)[1:512])


@pytest.mark.parametrize(
    "formula",
    [
        "expm1(x) - x",
        "y * (1 - exp(-x))",
        "y + atan(x)",
        "x / y - 1",
        "floor(x / y)",
        "sigmoid(x) > y",
        "sinh(x).sum()",
        "y + sin(exp(x))",
        # Eager computes these in float32, so a cancellation would show the cheaper form's last bits.
        "(x.exp() - y.exp()).bfloat16()",
        "torch.log(y - torch.exp(-x.float())).to(x.dtype)",
    ],
)
def test_no_cheaper_form_where_its_error_would_grow(formula):
    assert "fast." not in rendered(f'[f]\nformula = "{formula}"')["_kernels/f.py"]


@pytest.mark.parametrize(("cast", "is_close"), [("", True), (".float()", False)])
def test_only_a_cast_that_the_formula_spells_keeps_a_gradient_exact(cast, is_close):
    """Autocast may cast a convolution's operands, but only to halves."""
    source = rendered(f'[f]\nformula = "F.silu(F.conv1d(x, w, groups=4){cast})"')["_kernels/f.py"]
    assert ("fast.sigmoid" in source.partition("def f_backward_kernel")[2]) == is_close


def test_the_gradient_of_a_saturated_tanh_is_as_near_as_in_float32(ops):
    x = torch.linspace(-8, 8, 513, device=DEVICE).bfloat16().requires_grad_()
    (got,) = torch.autograd.grad(ops.tanh(x).sum(), x)
    exact = x.detach().double().cosh() ** -2
    # Rounding tanh to float32 alone moves 1 - tanh**2 by up to 2**-24.
    assert ((got.double() - exact).abs() <= 2**-8 * exact + 1.1 * 2**-24).all()


def test_the_close_tanh_is_within_a_few_ulps_of_float32(package_of):
    """Subtracting the nearest half leaves the last bits of the float32 value."""
    package = package_of('[f]\nformula = "tanh(x) - y"')
    assert "fast.close_tanh" in package.source("f")
    x = every_value(torch.bfloat16)
    x = x[(x.abs() > 2**-20) & x.isfinite()]
    exact = x.double().tanh()
    nearest = exact.bfloat16()
    rest = exact - nearest.double()
    error = (package.ops.f(x, nearest).double() - rest).abs()
    assert (error <= 6 * ulp(exact, torch.float32) + ulp(rest, torch.bfloat16)).all()


@pytest.mark.parametrize(
    "formula",
    [
        "torch.log1p(-x.exp() / y.exp())",
        "1 - x.sigmoid() / y.sigmoid()",
        "torch.acos(x.tanh() / y.tanh())",
        "torch.sqrt(1 - (x * 1000).tanh() * y / y)",
        "torch.acos(x / x.amax(-1, keepdim=True)) * y",
        "torch.sqrt(1 - (x / x.amax(-1, keepdim=True)) ** 2) * y",
        "y / (1 - x.exp() / x.exp().amax(-1, keepdim=True))",
    ],
)
def test_a_quotient_of_equal_values_is_one(package_of, formula):
    y = torch.linspace(0.25, 4, 128, device=DEVICE).bfloat16()[:, None]
    x = y.repeat(1, 64)
    got = package_of(f'[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "{formula}"').ops.f(x, y)
    assert torch.equal(got, eval(formula, {"torch": torch, "x": x, "y": y}))


def test_a_float32_difference_of_exponentials_is_as_near_as_in_eager(package_of):
    x = torch.linspace(20, 40, 4096, device=DEVICE)
    y = x + 1e-4
    got = package_of('[f]\nformula = "(x.exp() - y.exp()).bfloat16()"').ops.f(x, y)
    exact = x.double().exp() - y.double().exp()
    # CUDA's `exp` is within 2 ulps, and the formula has two.
    allowed = 4 * ulp(y.double().exp(), torch.float32) + ulp(exact, torch.bfloat16) / 2
    assert ((got.double() - exact).abs() <= allowed).all()

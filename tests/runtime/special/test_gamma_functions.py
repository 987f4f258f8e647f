"""The gamma and error functions against mpmath, and against eager at their special values."""

import math

import pytest
import torch
from conftest import DEVICE, ROOT, assert_identical, tensor

from gemsgen.validate.compare import same, ulp
from gemsgen.validate.true_values import value

INF, NAN = math.inf, math.nan
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
COUNT = 48


@pytest.fixture(scope="module")
def ops(package_of):
    specs = [(ROOT / "specs" / name).read_text(encoding="utf-8") for name in ("gamma.toml", "normal.toml")]
    return package_of("\n".join(specs)).ops


def in_torch(name):
    return getattr(torch.special if name.startswith("special_") else torch, name.removeprefix("special_"))


def between(low, high, count=COUNT):
    return low + (high - low) * torch.rand(count, dtype=torch.float64, device=DEVICE)


def decades(low, high, count=COUNT):
    return 10 ** between(low, high, count)


def assert_true_to(ulps, ops, name, dtype, *arguments, floor=0.0):
    """`ulps` is for float64, and the narrower types get 1. They are those of `floor` if that is larger."""
    arguments = [a.to(dtype) if torch.is_tensor(a) else a for a in arguments]
    got = getattr(ops, name)(*arguments)
    columns = [a.tolist() if torch.is_tensor(a) else [a] * len(got) for a in arguments]
    rows = list(zip(*columns, strict=True))
    true = tensor([value(f"torch.{name.removeprefix('special_')}", *row) for row in rows], torch.float64)
    allowed = (ulps if dtype is torch.float64 else 1) * ulp(true.abs().clamp(min=floor), dtype)
    right = true.isnan() | (got == true.to(dtype)) | ((got.double() - true).abs() <= allowed)
    assert true.isfinite().sum() > len(true) / 4
    assert right.all(), [(rows[i], got[i].item(), true[i].item()) for i in (~right).nonzero()[:5, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_ndtri(ops, dtype):
    p = torch.cat(
        [between(0, 1), decades(-8, -1), decades(-45, -8), decades(-323, -45), 1 - decades(-15, -1)]
    )
    assert_true_to(4, ops, "special_ndtri", dtype, p[(p.to(dtype) > 0) & (p.to(dtype) < 1)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_erfcx_and_log_ndtr(ops, dtype):
    # The interpreter's erfcx is torch's, which errs more than CUDA's.
    assert_true_to(12, ops, "special_erfcx", dtype, torch.cat([between(-2, 8), decades(0, 15)]))
    x = torch.cat([between(-4, 4), between(-40, 40), -decades(0, 20)])
    assert_true_to(12, ops, "special_log_ndtr", dtype, x)


@pytest.mark.share(2)
@pytest.mark.parametrize("dtype", DTYPES)
def test_digamma_and_trigamma(ops, dtype):
    x = torch.cat([between(0, 4), between(4, 30), decades(-30, 30), -decades(-30, -1), between(-20, 0)])
    x = x[(x > 0) | (x.to(dtype) % 1 != 0)]
    # Next to a zero of digamma the error is absolute.
    assert_true_to(4, ops, "digamma", dtype, x, floor=2.0 * (dtype is torch.float64))
    assert_true_to(5, ops, "polygamma", dtype, 1, x[::4])


def test_the_gradient_of_lgamma_is_within_four_ulps_in_float32(ops):
    next_to_zero = 1.4616321 + between(-1, 1, 2000) * decades(-7, 0, 2000)
    x = torch.cat([next_to_zero, between(0, 30, 2000), decades(-45, 38.5, 2000), between(-20, 0, 2000)])
    x = torch.cat([x, tensor([0.0, -0.0, -3, INF, -INF, NAN])]).float().requires_grad_()
    (got,) = torch.autograd.grad(ops.lgamma(x), x, torch.ones_like(x))
    true = torch.digamma(x.detach().double())
    # Below 0 the error is that of the reflection's two terms, as eager's is.
    terms = true.abs() + torch.where(x < 0, 1 + 2 * torch.digamma(1 - x.detach()).abs(), 0)
    right = same(got, true.float()) | ((got.double() - true).abs() <= 4 * ulp(terms, torch.float32))
    assert right.all(), (x[~right][:5], got[~right][:5], true[~right][:5])


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeta(ops, dtype):
    s = torch.cat([1 + decades(-2, 0, 2), between(2, 8, 2), between(8, 60, 2), tensor([2, 3, 4, 21])])
    q = torch.cat([decades(-3, 6, 2), between(0, 5, 2), decades(-0.3, 2, 2), -0.25 - tensor([0, 1, 5, 2])])
    assert_true_to(5, ops, "special_zeta", dtype, s, q)


@pytest.mark.parametrize("n", [2, 5, 40])
def test_polygamma(ops, n):
    x = torch.cat([decades(1, 2, 6), tensor([-3.25, -2.5])])
    assert_true_to(6, ops, "polygamma", torch.float64, n, x)
    assert_true_to(6, ops, "polygamma", torch.bfloat16, n, x[:-1])


def test_zeta_does_not_walk_from_a_far_negative_start(ops):
    got = ops.special_zeta(2, tensor([0.25 - 2**50], torch.float64))
    assert got.item() == pytest.approx(2 * math.pi**2, rel=1e-14)


def test_mvlgamma(ops):
    assert_true_to(8, ops, "mvlgamma", torch.float64, between(2, 50), 5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["igamma", "igammac"])
def test_incomplete_gamma(ops, name, dtype):
    large, edge = decades(1, 3.5, 24), between(8, 30, 24)
    pairs = [
        (between(0, 4), between(0, 4)),
        (decades(-7, 0, 24), decades(-5, 0.5, 24)),
        (between(0, 2, 24), decades(-300, -3, 24)),
        (large, large + large.sqrt() * between(-3, 3, 24)),
        (edge, edge * between(0.4, 2.2, 24)),
    ]
    # In a tail the exponential magnifies its argument's rounding.
    assert_true_to(32, ops, name, dtype, *map(torch.cat, zip(*pairs, strict=True)))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", ["lgamma", "digamma", "special_erfcx", "special_ndtri", "special_log_ndtr"])
def test_every_half(ops, name, dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    got, true = getattr(ops, name)(x), in_torch(name)(x.double())
    # Next to a negative zero of digamma the error is absolute, as eager's is.
    allowed = ulp(true, dtype) + 2**-20 * (x < 0) * (name == "digamma")
    right = same(got, true.to(dtype)) | (((got.double() - true).abs() <= allowed) & (true != 0))
    assert right.all(), (x[~right][:5], got[~right][:5])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "first", "values"),
    [
        ("lgamma", (), [0.0, -0.0, 1, 2, -1, -1e30]),
        ("digamma", (), [0.0, -0.0, -1, -1e30]),
        ("polygamma", (1,), [0.0, -0.0]),
        ("polygamma", (2,), [0.0, -0.0, -1, -1e30]),
        ("special_erfcx", (), [-30]),
        ("special_ndtri", (), [0.0, -0.0, 0.5, 1, -1e-30, 1.5]),
        ("special_log_ndtr", (), [50, 1e30]),
    ],
)
def test_special_values(ops, name, first, values, dtype):
    x = tensor([*values, INF, -INF, NAN], dtype)
    assert_identical(getattr(ops, name)(*first, x), in_torch(name)(*first, x.double()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["igamma", "igammac", "special_zeta"])
def test_pairs_of_special_values(ops, name, dtype):
    values = tensor([0.0, -0.0, 0.5, 1, 2.5, -1, -0.25, 1e30, INF, -INF, NAN], dtype)
    a, b = torch.cartesian_prod(values, values).T
    got, eager = getattr(ops, name)(a, b), in_torch(name)(a.double(), b.double())
    special = ~eager.isfinite() | (eager == 0) | (eager == 1)
    assert_identical(got[special], eager[special].to(dtype))


def test_trigamma_misses_the_negative_poles_as_eager_does(ops):
    x = tensor([-1.0, -2.0, -7.0])
    torch.testing.assert_close(ops.polygamma(1, x), torch.polygamma(1, x))

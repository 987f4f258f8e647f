"""The orthogonal polynomials: their accuracy against mpmath, and eager's special values."""

import math

import pytest
import torch
from conftest import assert_identical, tensor

from gemsgen.validate.compare import ulp
from gemsgen.validate.true_values import value

CHEBYSHEV = [f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"]
HERMITE = ["hermite_polynomial_h", "hermite_polynomial_he"]
NAMES = [*CHEBYSHEV, *HERMITE, "laguerre_polynomial_l", "legendre_polynomial_p"]
WIDE = [torch.float32, torch.float64]


def pairs(xs, degrees, dtype):
    return torch.cartesian_prod(tensor(xs, dtype), tensor(degrees, dtype)).T.contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *WIDE], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_accuracy(ops, name, dtype):
    x, n = pairs(
        [-7, -1, -0.999, -0.7, -0.3, 0, 0.1, 0.6, 0.999, 1, 1.01, 3], [0, 1, 2.9, 5, 7, 10, 23], dtype
    )
    rows = list(zip(x.tolist(), n.tolist(), strict=True))
    true, before = (
        tensor([value(f"torch.special.{name}", a, b - less) for a, b in rows], torch.float64)
        for less in (0, 1)
    )
    got = getattr(ops, f"special_{name}")(x, n)
    # Each step rounds terms of this size, and near 1 and -1 the later steps magnify that.
    terms = ulp(true.abs() + before.abs(), torch.promote_types(dtype, torch.float32))
    allowed = ulp(true, dtype) + (n.double() + 1) ** 2 * terms
    assert (((got - true).abs() <= allowed) | (got == true.to(dtype))).all()


@pytest.mark.parametrize("name", CHEBYSHEV)
def test_chebyshevs_float32_error_does_not_grow_with_the_degree(ops, name):
    x, n = pairs([0.013, 0.2, 0.5098814964294434, 0.77, 0.9991], [9, 40, 501], torch.float32)
    rows = zip(x.tolist(), n.tolist(), strict=True)
    true = tensor([value(f"torch.special.{name}", *row) for row in rows], torch.float64)
    assert ((getattr(ops, f"special_{name}")(x, n) - true).abs() <= 2 * ulp(true, torch.float32)).all()


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_special_values_and_overflows_are_eagers(ops, name, dtype):
    xs = [0.0, -0.0, 1, -1, 1e10, -1e10, 3e38, math.inf, -math.inf]
    x, n = pairs(xs, [-math.inf, -1, -0.5, math.nan, *range(12), 30, 31, 32, 33, 34], dtype)
    got, eager = getattr(ops, f"special_{name}")(x, n), getattr(torch.special, name)(x, n)
    special = ~(got.isfinite() & eager.isfinite()) | (eager == 0) | ~(n >= 1)
    assert_identical(got[special], eager[special])


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 128), (torch.float64, 512)], ids=str)
@pytest.mark.parametrize("name", HERMITE)
def test_hermite_has_eagers_limit(ops, name, dtype, limit):
    x, n = pairs([0, 0.5], [limit - 1, limit + 0.5, limit + 1], dtype)
    assert torch.equal(
        getattr(ops, f"special_{name}")(x, n).isnan(), getattr(torch.special, name)(x, n).isnan()
    )


@pytest.mark.parametrize("name", NAMES)
def test_huge_degrees_end_soon(ops, name):
    x, n = pairs([-1e4, 1e4, math.nan], [1e9, 1e20, math.inf], torch.float32)
    assert getattr(ops, f"special_{name}")(x, n).isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, *WIDE], ids=str)
def test_chebyshev_stays_in_bounds_at_any_degree(ops, dtype):
    x, n = pairs([-1, -0.9, 0, 0.3, 1], [1e3, 1e6, 1e9, 1e15, 1e20, math.inf], dtype)
    assert (ops.special_chebyshev_polynomial_t(x, n).abs() <= 1).all()


def test_a_degree_beyond_int64_saturates_as_on_cuda(ops):
    x = tensor([1.0, -1.0])
    assert ops.special_legendre_polynomial_p(x, math.inf).tolist() == [1, -1]
    assert ops.special_chebyshev_polynomial_t(x, math.inf).tolist() == [1, -1]
    assert ops.special_chebyshev_polynomial_u(x, math.inf).tolist() == [-(2**63)] * 2
    assert ops.special_chebyshev_polynomial_w(x, math.inf).tolist() == [-1, -1]


def test_a_result_does_not_require_grad(ops):
    x = tensor([0.5, 3.0]).requires_grad_()
    assert not ops.special_legendre_polynomial_p(x, x).requires_grad

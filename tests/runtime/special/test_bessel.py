"""Bessel's and Airy's functions: their accuracy against mpmath, and eager's special values."""

import math

import pytest
import torch
from conftest import DEVICE, assert_identical, tensor

from gemsgen.validate.compare import ulp
from gemsgen.validate.true_values import value

DIFFERENTIABLE = ["i0", "i0e", "i1", "i1e"]
SECOND_KIND = [f"{scaled}modified_bessel_k{order}" for scaled in ("", "scaled_") for order in "01"]
WAVES = ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"]
DISTINCT = [*DIFFERENTIABLE, *SECOND_KIND, *WAVES, "spherical_bessel_j0", "airy_ai"]
NAMES = [*DISTINCT, "modified_bessel_i0", "modified_bessel_i1"]
ULPS = {torch.float16: 0.6, torch.bfloat16: 0.6, torch.float32: 3, torch.float64: 5}


def inputs(name, dtype):
    """Each side of each change of method, and a spread over the dtype's range."""
    info = torch.finfo(dtype)
    sizes = [edge * side for edge in (1, 2, 8) for side in (1, 1 + info.eps)]
    sizes += [
        0.3,
        0.89,
        1.5,
        2.4,
        3.8,
        5.5,
        7,
        13.3,
        31,
        87,
        100,
        700,
        6e4,
        7e4,
        1e15,
        info.tiny / 2,
        info.max,
    ]
    sizes += torch.logspace(math.log10(info.tiny), math.log10(info.max) - 1, 10, dtype=torch.float64).tolist()
    x = tensor(sizes, torch.float64).clamp(max=info.max).to(dtype)
    if name == "airy_ai":  # further out the phase has lost bits
        return torch.cat([x, -x[x <= 100]])
    return x if name in SECOND_KIND or name.startswith("bessel_y") else torch.cat([x, -x])


def envelope(name, x):
    """Close to a zero, it is the absolute error that is small."""
    if name in WAVES:
        return torch.where(x.abs() > 0.5, 0.8 * (x.abs() + 1).rsqrt(), 0)
    return torch.where(x < -2, 0.56 * x.abs() ** -0.25, 0) if name == "airy_ai" else torch.zeros_like(x)


@pytest.mark.share(2)
@pytest.mark.parametrize("dtype", ULPS, ids=str)
@pytest.mark.parametrize("name", DISTINCT)
def test_accuracy(ops, name, dtype):
    x = inputs(name, dtype)
    x = x[getattr(torch.special, name)(x.to(torch.promote_types(dtype, torch.float32))).to(dtype).isfinite()]
    if DEVICE.type == "cpu" and dtype is torch.float64 and name in WAVES:
        x = x[(x.abs() <= 1000) | (x.abs() >= 1e15)]  # the interpreter's fma keeps only 64 bits of a product
    true = tensor([value(f"torch.special.{name}", each) for each in x.tolist()], torch.float64)
    got = getattr(ops, f"special_{name}")(x)
    error = (got.double() - true).abs() / ulp(torch.maximum(true.abs(), envelope(name, x.double())), dtype)
    assert (error <= ULPS[dtype]).all(), (x[error.argmax()], error.max())


@pytest.mark.parametrize("name", [*WAVES, "airy_ai"])
def test_float16_is_accurate_next_to_the_zeros(ops, name):
    x = torch.arange(0x3800, 0x5000, dtype=torch.int16, device=DEVICE).view(torch.float16)  # 0.5 to 32
    x = -x if name == "airy_ai" else x
    got = getattr(ops, f"special_{name}")(x)
    closest = got.abs().argsort()[:20]
    true = tensor([value(f"torch.special.{name}", each) for each in x[closest].tolist()], torch.float64)
    assert ((got[closest] - true).abs() <= ulp(true, torch.float16)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_special_values_are_eagers(ops, name, dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny * info.eps, 1, 88.5, 89, 709, 710, info.max, math.inf, math.nan]
    x = tensor([sign * size for size in sizes for sign in (1, -1)], dtype)
    got = getattr(ops, f"special_{name}")(x)
    eager = getattr(torch.special, name)(x.to(torch.promote_types(dtype, torch.float32))).to(dtype)
    special = ~(got.isfinite() & eager.isfinite()) | ((got == 0) & (eager == 0) & (x.abs() != info.max))
    assert_identical(got[special], eager[special])


@pytest.mark.parametrize("name", NAMES)
def test_a_result_requires_grad_if_eagers_does(ops, name):
    x = tensor([0.5, 3.0]).requires_grad_()
    assert getattr(ops, f"special_{name}")(x).requires_grad == (name in DIFFERENTIABLE)

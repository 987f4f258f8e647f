"""Calls on which it is easy to differ from eager on CUDA, in a value, a dtype, a layout or a gradient."""

import importlib
import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, randn, tensor
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from gemsgen.validate.oracle import Oracle

HALVES = [torch.float16, torch.bfloat16]
# Each half rounds some of these up and some down.
BOUNDS = [0.1, 0.3, 0.7, 0.9]
SPECS = """
[shrunk]
signature = "x: Tensor"
formula = "F.softshrink(x, 0.3) * 3, F.hardshrink(x, lambd=0.3), F.threshold(x, 0.3, 2.0), F.hardswish(x)"
dtypes = ["floating"]

[clamped]
signature = "x: Tensor"
formula = "x.clamp(0.1, 0.3) * 3"
dtypes = ["floating"]

[unit]
signature = "x: Tensor"
formula = "F.normalize(x, dim=-1) * 2"
dtypes = ["floating"]

[lengths]
signature = "x: Tensor"
formula = "F.normalize(x), F.cosine_similarity(x, x)"

[doubling]
signature = "x: Tensor"
formula = "2 ** x"

[count]
signature = "x: Tensor"
formula = "x.norm(0)"
"""


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(SPECS)


def around(bound, dtype):
    """The value of the dtype that is nearest to the bound and its two neighbours, with both signs."""
    nearest = tensor([bound], dtype)
    values = torch.cat([nearest, nearest.nextafter(nearest * 2), nearest.nextafter(nearest * 0)])
    return torch.cat([values, -values])


def with_gradients(function, *tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, torch.ones_like(result))


def assert_same_layout(got, expected, **tolerances):
    assert_close(got, expected, check_stride=True, equal_nan=True, **tolerances)


def with_cudas_lists(ops):
    """Has autocast on any device cover what it covers on CUDA."""
    amp = importlib.import_module(f"{ops.__package__}._runtime.shapes.amp")
    is_listed = amp._is_listed
    return patch.object(amp, "_is_listed", lambda _, function: is_listed("cuda float16", function))


# Each call is given the module with the ops, the input, and a bound.
ROUNDING = {
    "hardshrink": lambda m, x, b: m.hardshrink(x, b),
    "softshrink": lambda m, x, b: m.softshrink(x, b),
    "threshold": lambda m, x, b: m.threshold(x, b, 2.0),
    "clamp": lambda m, x, b: m.clamp(x, -b, b),
    "clamp_min": lambda m, x, b: m.clamp_min(x, b),
    "clamp_max": lambda m, x, b: m.clamp_max(x, b),
    "clamp to a 0-dim tensor": lambda m, x, b: m.clamp(x, tensor(-b), tensor(b)),
    "remainder": lambda m, x, b: m.remainder(x * 2, b),
    "fmod": lambda m, x, b: m.fmod(x * 2, b),
    "hinge": lambda m, x, b: m.hinge_embedding_loss(x, -torch.ones_like(x), b, reduction="none"),
}


class Eager:
    def __getattr__(self, name):
        return getattr(F, name, None) or getattr(torch, name)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ROUNDING)
def test_a_bound_is_rounded_to_a_half(ops, name, dtype):
    for bound in BOUNDS:
        x, call = around(bound, dtype), ROUNDING[name]
        # A CPU does not round the bound in all of these, so there eager gets it rounded.
        held = tensor(bound, dtype).item() if name in ("softshrink", "threshold") and x.is_cpu else bound
        expected = with_gradients(lambda x: call(Eager(), x, held), x)  # noqa: B023
        assert_close(with_gradients(lambda x: call(ops, x, bound), x), expected, rtol=0, atol=0)  # noqa: B023


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bound", BOUNDS)
def test_the_gradient_of_threshold_as_an_op(ops, bound, dtype):
    x = around(bound, dtype)
    assert_identical(ops.threshold_backward(torch.ones_like(x), x, bound), (x > bound).to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bound", BOUNDS)
def test_a_bound_that_cuda_keeps_in_float32(ops, bound, dtype):
    def passes(function, x):
        return (with_gradients(function, x)[1] != 0).tolist()

    def as_on_cuda(x):
        return x.float() if x.is_cpu else x

    x = around(bound, dtype)
    assert passes(lambda x: ops.hardtanh(x, -bound, bound), x) == passes(
        lambda x: F.hardtanh(x, -bound, bound), as_on_cuda(x)
    )
    x, eps = around(bound / 2, dtype), bound / 2
    assert passes(lambda x: ops.logit(x, eps), x) == passes(lambda x: torch.logit(x, eps), as_on_cuda(x))


@pytest.mark.parametrize("dtype", HALVES)
def test_tests_and_fills_with_a_number_that_no_half_holds(ops, dtype):
    for bound in BOUNDS:
        x = around(bound, dtype)
        zeros = torch.zeros_like(x)
        assert_identical(ops.isclose(x, zeros, 0.0, bound), torch.isclose(x, zeros, 0.0, bound))
        assert_identical(
            ops.isclose(x + 1, zeros + 1, bound, 0.0), torch.isclose(x + 1, zeros + 1, bound, 0.0)
        )
        assert_identical(ops.masked_fill(x, x > 0, bound), x.masked_fill(x > 0, bound))


@pytest.mark.share(2)
@pytest.mark.parametrize("name", ["shrunk", "clamped", "unit", "doubling"])
def test_the_validator_knows_what_these_mean_in_a_formula(mine, name):
    mine.assert_valid(name)
    for dtype in (*HALVES, torch.float64):
        mine.assert_agrees(
            name, x=torch.stack([around(0.3, dtype), torch.zeros(6, dtype=dtype, device=DEVICE)])
        )


@pytest.mark.parametrize("dtype", HALVES)
def test_the_validator_knows_the_gradient_of_clamp_at_a_rounded_bound(mine, built_in, dtype):
    x = torch.cat([around(bound, dtype) for bound in BOUNDS])
    for package, name, bounds in ((mine, "clamped", {}), (built_in, "clamp", {"min": 0.1, "max": 0.3})):
        oracle, leaf = Oracle(package.entries[name], package.entries), x.float().requires_grad_()
        own = next(iter(package.entries[name].parameters)).name
        (wide,) = oracle.widened({own: leaf, **bounds}, torch.float32, {own: dtype})
        got = with_gradients(partial(getattr(package.ops, name), **bounds), x)
        assert_close(
            got, (wide.to(dtype), torch.autograd.grad(wide.sum(), leaf)[0].to(dtype)), rtol=0, atol=0
        )


def test_an_eps_that_float16_rounds_to_zero(ops, mine):
    x = torch.cat([randn(1, 4), torch.zeros(1, 4, device=DEVICE)]).half()
    for name, others in (("normalize", ()), ("cosine_similarity", (x,))):
        expected = getattr(F, name)(x, *others)
        assert expected[1].isnan().all()
        assert_close(getattr(ops, name)(x, *others), expected, equal_nan=True, rtol=2e-3, atol=0)
    # Under CUDA's autocast the length is a float32, which holds eps.
    with with_cudas_lists(mine.ops), torch.autocast(DEVICE.type, torch.float16):
        got = mine.ops.lengths(x)
    assert_close(got, (F.normalize(x.float()), F.cosine_similarity(x.float(), x.float())))


def test_the_least_variance_is_in_the_dtype_of_var(ops):
    x, var = randn(4), torch.zeros(4, dtype=torch.half, device=DEVICE)
    expected = F.gaussian_nll_loss(x, x * 2, var, reduction="none")
    assert_close(ops.gaussian_nll_loss(x, x * 2, var, reduction="none"), expected, rtol=1e-3, atol=1e-2)


def test_float64_hardswish_multiplies_by_float32s_sixth(ops):
    x, sixth = tensor([-2.5, 0.7, 3.0, 40.0], torch.float64), tensor(1 / 6).item()
    gate = F.hardsigmoid(x) if x.is_cuda else (x + 3).clamp(0, 6) * sixth
    assert_close(ops.hardsigmoid(x), gate, rtol=1e-15, atol=0)
    assert_close(ops.hardswish(x), F.hardswish(x) if x.is_cuda else x * gate, rtol=1e-15, atol=0)


@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (2, 4, 2, 3, 5)])
def test_norms_of_a_channels_last_input(ops, shape):
    x, weight = randn(*shape).movedim(1, -1).contiguous().movedim(-1, 1), randn(5)
    got, expected = (with_gradients(lambda x, w: m.rms_norm(x, (5,), w), x, weight) for m in (ops, F))  # noqa: B023
    assert not expected[0].is_contiguous()
    assert_same_layout(got[0], expected[0])
    assert_close(got, expected)
    assert_same_layout(ops.rms_norm(x.mT, (3,)), F.rms_norm(x.mT, (3,)))
    # On CUDA, group_norm first makes its input contiguous.
    assert_same_layout(ops.group_norm(x, 2), F.group_norm(x if x.is_cuda else x.contiguous(), 2))


def test_a_power_of_a_number_is_contiguous(ops, mine):
    x = randn(3, 5).T
    assert_same_layout(ops.pow(2, x), torch.pow(2, x))
    assert_same_layout(mine.ops.doubling(x), 2**x)
    assert_same_layout(ops.float_power(2, x), torch.float_power(2, x))
    assert_same_layout(ops.pow(tensor(2.0), x), torch.pow(tensor(2.0), x))


def test_powers_of_bools(ops):
    mask = tensor([True, False])
    for exponent in (True, False, 0, 2, 7, 0.5):
        assert_identical(ops.pow(mask, exponent), torch.pow(mask, exponent))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_ldexp_takes_the_power_in_eagers_dtype(ops, dtype):
    x, tolerance = randn(3, 5).to(dtype), {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
    assert_same_layout(ops.ldexp(x, tensor(0.5)), torch.ldexp(x, tensor(0.5)), **tolerance)
    assert_same_layout(ops.ldexp(x[0, 0], x.T), torch.ldexp(x[0, 0], x.T), **tolerance)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_dtypes_of_binary_cross_entropies(ops, reduction):
    single = torch.rand(6, device=DEVICE)
    half, double = single.half(), single.double()
    for name, tensors in [
        ("binary_cross_entropy_with_logits", (single, half)),
        ("binary_cross_entropy_with_logits", (half, single)),
        ("binary_cross_entropy_with_logits", (single, single, double)),
        ("binary_cross_entropy", (half, half, single)),
    ]:
        got, expected = (getattr(m, name)(*tensors, reduction=reduction) for m in (ops, F))
        assert_close(got, expected, rtol=4e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_the_hinge_loss_of_integers(ops, dtype):
    x, target = tensor([3, -2, 0, 1], torch.int32), tensor([1, -1, -1, 0], dtype)
    for reduction in ("none", "sum"):
        got, expected = (m.hinge_embedding_loss(x, target, 2.5, reduction=reduction) for m in (ops, F))
        assert_identical(got, expected)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name", ["l1_loss", "mse_loss"])
def test_a_weighted_loss_under_autocast(ops, name, reduction):
    x, target, weight = torch.rand(3, 8, device=DEVICE).half()
    with torch.autocast(DEVICE.type, torch.float16):
        got, expected = (getattr(m, name)(x, target, reduction=reduction, weight=weight) for m in (ops, F))
    assert_close(got, expected, rtol=4e-3, atol=1e-5)
    with (
        FakeTensorMode()
    ):  # `torch.autocast` turns itself off without a GPU, but its lists are in every build
        x = torch.empty(8, dtype=torch.half, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            got, expected = (getattr(m, name)(x, x, reduction=reduction, weight=x) for m in (ops, F))
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert got.dtype is expected.dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prelu_under_autocast_rounds_its_arguments(ops, dtype):
    x, weight = randn(16, 4, dtype=dtype), randn(4)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, expected = (with_gradients(m.prelu, x, weight) for m in (ops, F))
    assert_close(got[:2], expected[:2], rtol=0, atol=0)
    assert_close(got[2], expected[2], rtol=1e-2, atol=0)


def test_a_constant_result_stays_in_the_graph(ops, mine):
    x = tensor([0.0, -2.0, 1e-45, math.inf, -math.inf, math.nan]).requires_grad_()
    ones = torch.ones_like(x)
    for got, expected in [
        (ops.pow(x, 0), x**0),
        (ops.float_power(x, 0), x.float_power(0)),
        (ops.dropout(x, 1.0), F.dropout(x, 1.0)),
        (mine.ops.count(x), x.norm(0)),
        (ops.pairwise_distance(x, ones, 0.0), F.pairwise_distance(x, ones, 0.0)),
        (ops.heaviside(x, ones), torch.heaviside(x, ones)),
        (ops.threshold_backward(ones, x, 0), torch.ops.aten.threshold_backward(ones, x, 0)),
    ]:
        assert_close(got, expected, equal_nan=True)
        assert got.requires_grad and expected.requires_grad
        assert torch.autograd.grad(got.sum(), x)[0].tolist() == [0] * 6

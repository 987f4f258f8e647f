"""The steps that can follow a sum."""

import pytest
import torch
from conftest import DEVICE, assert_identical, randn, tensor


@pytest.mark.parametrize(
    "formula",
    [
        "(x * y).sum(-1).mean()",
        "(x * y).mean(0).sum() / 2",
        "-(x * y).mean(-1, keepdim=True).mean()",
        "(x * y).sum(0).sum()",
        "(x.double() * y).sum(1).to(x.dtype)",
        "(x * y).mean().double() * 3",
    ],
)
def test_a_sum_can_be_summed_again_or_cast(package_of, formula):
    # A float sum of huge integers depends on its order, which an integer result leaves no room for.
    package = package_of(
        f'[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "{formula}"\ndomain = [-99, 99]'
    )
    package.assert_valid("f")
    for x, y in ((randn(0, 3), randn(3)), (randn(3, 0), randn(0))):
        torch.testing.assert_close(package.ops.f(x, y), eval(formula), equal_nan=True)


def test_a_sum_that_is_cast_to_an_integer(package_of):
    ops = package_of('[f]\nformula = "x.sum().int()"\n[g]\nformula = "x.sum().int() * 2"').ops
    halves = torch.full((9001,), 0.5, device=DEVICE)
    assert ops.f(halves).item() == 4500
    with pytest.raises(NotImplementedError, match="no step can follow the cast of a sum"):
        ops.g(halves)


def test_a_float64_sum_is_rounded_only_at_its_cast(package_of):
    f = package_of('[f]\nformula = "x.double().sum().float()"').ops.f
    assert f(torch.tensor([2.0**30, 1, 1, 1, -(2.0**30), 1], device=DEVICE)).item() == 4


@pytest.mark.parametrize("formula", ["(x.sum() / 50).long()", "x.sum(-1).mean().int()"])
def test_a_scaled_sum_is_not_truncated(package_of, formula):
    with pytest.raises(NotImplementedError, match="a scaled sum cannot be cast to an integer"):
        package_of(f'[f]\nformula = "{formula}"').ops.f(randn(25, 2))


@pytest.mark.parametrize("count", [1, 20_000])
def test_integers_are_added_up_exactly_before_a_cast(package_of, count):
    ops = package_of('[f]\nformula = "(x.sum() * 3).float()"\n[g]\nformula = "x.sum() * 0.5"').ops
    assert_identical(ops.f(tensor([2**24 + 1, -(2**24)] * count, torch.int32)), tensor(3.0 * count))
    assert_identical(ops.g(tensor([1, 2] * count, torch.int32)), tensor(1.5 * count))


def test_an_empty_sum_over_its_size_is_nan(package_of, ops):
    f = package_of('[f]\nformula = "x.sum() / len(x)"').ops.f
    assert f(randn(0, 3)).isnan() and f(randn(3, 0)) == 0 and f(tensor([1.0, 2.0])) == 1.5
    assert ops.kl_div(randn(0, 3), randn(0, 3), reduction="batchmean").isnan()


def test_a_sum_that_is_changed_in_place_keeps_its_dtype(package_of):
    f = package_of('[f]\nformula = "s = x.sum()\\ns *= y\\ns *= 2\\nreturn -s"').ops.f
    assert_identical(f(tensor([1.0, 2.0]), tensor(3, torch.float64)), tensor(-18.0))
    assert_identical(f(tensor([1, 2]), 3), tensor(-18))
    with pytest.raises(RuntimeError, match="can't be cast"):
        f(tensor([1, 2]), 0.5)


def test_an_empty_mean_can_be_cast_to_an_integer(package_of):
    """torch leaves the integer of a NaN undefined."""
    assert_identical(package_of('[f]\nformula = "x.mean(0).long()"').ops.f(randn(0, 2)), tensor([0, 0]))

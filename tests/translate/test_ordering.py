"""Scans and topk."""

import pytest
import torch
from conftest import assert_identical, tensor
from support.formulas import Formula, Index, assert_all_forms, assert_halves_are_close, kernels_of, specs

SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
FORMULAS = {
    **{f"last_{name}": Formula(f"(x * w).{name}(-1)", x=(3, 7), w=(7,)) for name in SCANS},
    **{f"middle_{name}": Formula(f"torch.{name}(x, dim=1)", x=(2, 5, 8)) for name in SCANS},
    **{
        f"long_{name}": Formula(f"(x / 64 + 1).{name}(0)", x=(40_000,))
        for name in ("cumsum", "cummax", "logcumsumexp")
    },
    "long_across": Formula("x.cumsum(0)", x=(2_000, 4)),
    "single_terms": Formula("x.cumsum(1) + x.sum().cumsum(0), x.cummax(1).indices", x=(3, 1)),
    "gates": Formula("(F.logsigmoid(x) / 16).cumsum(2).exp() * x", x=(2, 3, 7, 5)),
    "nucleus": Formula("p = x.softmax(-1); x.masked_fill(p.cumsum(-1) - p > 0.9, -1e4)", x=(3, 37)),
    "normalized": Formula("c = x.exp().cumsum(-1); (c / c[:, -1:] + y).mean(-2)", x=(3, 9), y=(2, 1, 9)),
    "backwards": Formula("x.flip(-1).cumsum(-1).flip(-1).cumsum(0)", x=(3, 6)),
    "flattened": Formula("x.t().flatten().cumsum(0)", x=(3, 4)),
    "exclusive": Formula(
        "torch.cat([torch.ones_like(x[:, :1]), 1 - x], -1).cumprod(-1)[:, :-1] * x", x=(3, 5)
    ),
    "with_zeros": Formula("(x * (i > 0)).cumprod(1)", x=(6, 5), i=Index((6, 5), 3)),
    "with_ties": Formula("(i + x * 0).cummax(-1)", x=(4, 9), i=Index((4, 9), 3)),
    "counts": Formula(
        "(i > 0).cumsum(-1) - 1, i.cumprod(0), i.cumsum(1, dtype=torch.int32), i.cummin(1)[0]",
        i=Index((3, 5), 3),
    ),
    "positions": Formula("w[(i > 0).cumsum(-1)]", w=(6, 4), i=Index((3, 5), 3)),
    "router": Formula("w, e = x.softmax(-1).topk(3, dim=-1); w / w.sum(-1, keepdim=True), e", x=(7, 20)),
    "smallest": Formula("torch.topk(x * w, 2, 0, largest=False)", x=(5, 3, 4), w=(4,)),
    "one_best": Formula("x.gather(-1, x.topk(1).indices).expand_as(x)", x=(1, 64)),
    "many_best": Formula("x.topk(12).values.softmax(-1)", x=(3, 40)),
    "threshold": Formula("x.masked_fill(x < x.topk(3).values[..., -1:], -inf).softmax(-1)", x=(2, 3, 9)),
    "best_integers": Formula("i.topk(4).values", i=Index((3, 9), 3, -3)),
    "one_hot_experts": Formula("F.one_hot(x.topk(2).indices, 6).sum(1) * x", x=(5, 6)),
}


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(specs(FORMULAS)).ops


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_like_eager(mine, name):
    assert_all_forms(mine, name, FORMULAS[name])


@pytest.mark.parametrize("name", ["last_cumsum", "middle_cumprod", "long_across", "gates"])
def test_halves_are_scanned_in_float32(mine, name):
    assert_halves_are_close(mine, name, FORMULAS[name])


def test_a_scan_of_many_wide_tensors_fits_in_shared_memory(package_of):
    formula = Formula("(a * b + c * d + e).cumsum(-1)", **dict.fromkeys("abcde", (9, 16_384)))
    kernels = kernels_of(package_of(specs({"f": formula})).ops, "f", formula.tensors(torch.float64))
    assert max(each.metadata.shared for each in kernels) <= 227 * 1024


@pytest.mark.share(4, always=["router", "long_logcumsumexp"])
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_compiles(mine, name):
    assert kernels_of(mine, name, FORMULAS[name].tensors(torch.bfloat16))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32, torch.int64])
def test_topk_names_each_of_the_most_extreme_elements_once(package_of, dtype, largest):
    ops = package_of(specs({"f": Formula(f"x.topk(7, largest={largest}).indices", x=())})).ops
    if dtype.is_floating_point:
        low, high = -torch.inf, torch.nan
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = tensor([[low, high, low, 0, high, low, high], [low] * 7, [high] * 7], dtype=dtype)
    assert_identical(ops.f(x), x.cpu().argsort(dim=-1, descending=largest, stable=True).to(x.device))

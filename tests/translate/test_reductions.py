"""Reductions in formulas, against eager: as kernels, in the fallback, and differentiated twice."""

import math

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, function_of, randn, rendered, tensor
from torch.testing import assert_close

from gemsgen.errors import SpecError


def op_and_eager(package_of, formula, signature="x: Tensor, y: Tensor"):
    *lines, result = formula.split("\n")
    scope = {"torch": torch, "F": F, "math": math, "Tensor": torch.Tensor}
    exec("\n    ".join([f"def f({signature}):", *lines, f"return {result}"]), scope)
    return package_of(tomlkit.dumps({"f": {"signature": signature, "formula": formula}})).ops.f, scope["f"]


def results_and_gradients(function, *arguments, twice=False):
    """The results, the gradients of a loss that weighs each element differently, and maybe theirs in turn."""

    def gradients(values):
        values = [each for each in values if each.requires_grad]
        weights = [torch.arange(each.numel(), device=each.device).view(each.shape).sin() for each in values]
        loss = sum((each * weight).sum() for each, weight in zip(values, weights, strict=True))
        options = {"create_graph": twice, "allow_unused": True, "materialize_grads": True}
        return torch.autograd.grad(loss, leaves, **options) if values else [each * 0 for each in leaves]

    arguments = [each.detach().requires_grad_(each.is_floating_point()) for each in arguments]
    leaves = [each for each in arguments if each.requires_grad]
    results = function(*arguments)
    results = list(results) if isinstance(results, tuple) else [results]
    first = gradients(results)
    return [*results, *first, *(gradients(first) if twice else ())]


FORMULAS = [
    "(x * y).sum(-1).mean()",
    "(x * y).mean(-1, keepdim=True).mean((0, 1)).exp() - (x * y).mean(0).sum() / 2",
    "(x * y).prod(1) + x.prod()",
    "x.amax((0, 2), keepdim=True) * y - x.amin(1, keepdim=True)",
    "values, indices = (x + y).max(-1)\nvalues * indices, x.min(0, keepdim=True).values, x.max() - y.min()",
    "x.argmax(1), (x * y).argmin(), x.min(-1).indices, x.argmax(keepdim=True) * y",
    "(x > 0).any(-1), (x < 3).all(), (x > y).all((0, 1), keepdim=True) * y",
    "x.var(-1) + x.std(2, unbiased=False), x.var(False), torch.var(x, (0, 1), correction=2) * y",
    "variance, mean = torch.var_mean(x, 1, keepdim=True)\n(x - mean) * torch.rsqrt(variance + 0.1) * y",
    "x.norm(dim=-1), x.norm(1, 0), x.norm(), torch.linalg.vector_norm(x * y, 3, 1), x.norm(math.inf, -1)",
    "torch.logsumexp(x * y, (0, 2)), x.logsumexp(-1).unsqueeze(-1) * y",
    "e = (x - x.amax(-1, keepdim=True)).exp()\ne / e.sum(-1, keepdim=True) * y",
    "x.softmax(0).softmax(-1) * y.log_softmax(0)",
    # Rows and columns of one tensor, as in Adafactor
    "s = x * x\nx * (s.mean(-1, keepdim=True) * s.mean(-2, keepdim=True) / s.mean()).rsqrt() + y",
    # The weight makes the result larger than the terms.
    "h = x[0, 0]\nh * (h * h).mean().rsqrt() * x * y",
    "g = x.unflatten(-1, (2, 3))\n(g / g.abs().amax(-1, keepdim=True)).flatten(-2) * y + x",
    "h = x * (x * x).mean(-1, keepdim=True).rsqrt() * y\na, b = h.chunk(2, -1)\ntorch.cat((-b, a), -1) + h",
    "x.mT.sum(-1)[1:, ::2] * y[:3], x[..., 1:].sum(1) - x[..., :-1].amax(1)",
    "torch.cat((x, x * y), -1).softmax(-1), torch.stack((x, x * y.sum())).prod(0)",
    "torch.cat((x, x[:1] * y)).amax(1) + torch.cat((x, x[:1])).var(1)",
    "x.log_softmax(-1).gather(-1, (x * y).argmax(-1, keepdim=True))",
    "(x * y).softmax(1).gather(1, (x[:1, :, :4] > 0).long().repeat(1, 2, 1))",
    "F.one_hot(x.argmax(-1), x.shape[-1]) * x * y",
    "(x.softmax(-1) * torch.arange(x.shape[-1], device=x.device)).sum(-1),"
    " y * torch.arange(1, 4, 0.5, device=x.device)",
    "total = x + y\ntotal * (total * total).mean(-1, keepdim=True).rsqrt(), total",
    "x.sum(-1, dtype=torch.float64).float(), F.softmax(x * y, -1, dtype=torch.float64)",
]


@pytest.mark.share(6)
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_agrees_with_eager(package_of, monkeypatch, formula):
    op, eager = op_and_eager(package_of, formula)
    x, y = randn(2, 5, 6, dtype=torch.float64), randn(6, dtype=torch.float64)
    assert_close(results_and_gradients(op, x, y, twice=True), results_and_gradients(eager, x, y, twice=True))
    for x in (randn(6, 5, 2).permute(2, 1, 0), randn(2, 5, 12)[..., ::2]):
        wanted = results_and_gradients(eager, x, y.float())
        assert_close(results_and_gradients(op, x, y.float()), wanted, rtol=1e-4, atol=1e-4)
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    assert_close(
        results_and_gradients(op, x.cpu(), y.float().cpu()), wanted, rtol=1e-4, atol=1e-4, check_device=False
    )


@pytest.mark.share(6)
@pytest.mark.parametrize(
    "formula",
    ["x.amax(-1)", "x.min(-1)", "x.max()", "x.argmax(-1)", "x.prod(-1)", "x.logsumexp(-1)", "x.softmax(-1)"],
)
def test_ties_zeros_infinities_and_nan(package_of, formula):
    op, eager = op_and_eager(package_of, formula, "x: Tensor")
    inf, nan = math.inf, math.nan
    rows = [
        [2, 1, 2, 1, 2],
        [0, 3, 0, 1, 2],
        [0, 3, -1, 1, 2],
        [-inf] * 5,
        [1, inf, 0, inf, -inf],
        [1, nan, 3, nan, 2],
    ]
    for x in (tensor(rows[:3], torch.float32), tensor(rows), tensor(rows).repeat(1, 4000)):
        if "prod" in formula:  # torch's own gradient is not defined for the other rows
            x = x[:3, :5]
        assert_close(results_and_gradients(op, x), results_and_gradients(eager, x), equal_nan=True)


@pytest.mark.share(2)
@pytest.mark.parametrize(
    "formula", ["x.sum(-1), x.mean(-1), x.prod(-1), x.logsumexp(-1)", "x.softmax(-1), x.all(-1)"]
)
@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (0, 0), (3, 1), ()])
def test_empty_rows_and_no_rows(package_of, formula, shape):
    op, eager = op_and_eager(package_of, formula, "x: Tensor")
    x = randn(*shape)
    assert_close(results_and_gradients(op, x), results_and_gradients(eager, x), equal_nan=True)


def test_an_empty_row_has_no_maximum(package_of):
    with pytest.raises(IndexError, match="'x' is empty along a reduced dimension"):
        op_and_eager(package_of, "x.amax(-1)", "x: Tensor")[0](randn(3, 0))


def test_a_large_mean_costs_a_variance_nothing(package_of, ops):
    x = randn(4, 1000) + 1e5
    variance = op_and_eager(package_of, "x.var(-1)", "x: Tensor")[0](x)
    assert_close(variance, x.double().var(-1).float(), rtol=1e-6, atol=0)
    assert_close(ops.layer_norm(x, (1000,)), F.layer_norm(x.double(), (1000,)).float())
    assert not ops.layer_norm(torch.full((2, 1000), 1000.1, device=DEVICE), (1000,)).any()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64])
def test_integers_and_bools(package_of, dtype):
    formula = "x.sum(-1), x.prod(0), x.amax(-1), x.min(0).values, x.any(-1), x.all(), x.sum(dtype=torch.int8)"
    op, eager = op_and_eager(package_of, formula, "x: Tensor")
    x = torch.randint(-120, 120, (3, 11), device=DEVICE).to(dtype)
    assert_close(op(x), eager(x), rtol=0, atol=0)


def test_dimensions_can_be_arguments(package_of):
    signature = "x: Tensor, dim: int | list[int] | None = None, keepdim: bool = False"
    op, eager = op_and_eager(package_of, "x.sum(dim, keepdim) * x.var(dim, keepdim=keepdim)", signature)
    x, dims = randn(3, 4, 5), [0, 2]
    for options in ((), (1,), (-1, True), (dims,), (None, True)):
        assert_close(op(x, *options), eager(x, *options))
    dims[0] = 1  # the same list, which a cached plan must not take for unchanged
    assert_close(op(x, dims), eager(x, dims))
    with pytest.raises(IndexError, match="Dimension out of range"):
        op(x, 3)


def test_a_step_applies_to_the_finished_sum(package_of):
    formula = "-x.sum(), x.sum() * math.inf, x.sum().half().float(), (x.sum() / 50).long(), x.sum().int() * 2"
    op, eager = op_and_eager(package_of, formula, "x: Tensor")
    for x in (tensor([0.0, 0.0]), tensor([0.0, 1.0]), tensor([2049.0]), torch.ones(50, device=DEVICE)):
        for got, wanted in zip(op(x), eager(x), strict=True):
            assert_identical(got, wanted)


def test_a_float64_sum_is_rounded_only_at_its_cast(package_of):
    f = package_of('[f]\nformula = "x.double().sum().float()"').ops.f
    assert f(torch.tensor([2.0**30, 1, 1, 1, -(2.0**30), 1], device=DEVICE)).item() == 4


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


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
def test_an_index_out_of_range_gives_no_plausible_value(package_of, bad):
    gather = op_and_eager(package_of, "x.gather(1, y)")[0]
    index = tensor([[3], [bad]])
    got = gather(tensor([[1.0, 2, 3, -0.0]] * 2), index)
    assert_identical(got, tensor([[-0.0], [math.nan]]))
    if (
        DEVICE.type == "cpu"
    ):  # on a GPU the kernel stops, as torch's does, and that ends the process's use of it
        for op in (gather, op_and_eager(package_of, "F.one_hot(y, 4)")[0]):
            with pytest.raises(IndexError, match="out of range"):
                op(tensor([[1, 2, 3, 4]] * 2), index)


def test_random_numbers_are_the_same_in_every_pass(package_of):
    formula = "noise = torch.rand_like(x)\nnoise / noise.sum(-1, keepdim=True) * x"
    op = op_and_eager(package_of, formula, "x: Tensor")[0]
    for width in (40, 20_000):
        x = torch.ones(3, width, device=DEVICE, requires_grad=True)
        shares = op(x)
        assert_close(shares.sum(-1), x[:, 0])
        assert_close(torch.autograd.grad(shares.sum(), x)[0], shares)


@pytest.mark.share(2)
@pytest.mark.parametrize(
    "update",
    [
        "x - y * x.norm() / y.norm()",
        "x / x.norm(dim=-1, keepdim=True) + y",
        "x + (x[0] * y).sum(-1) + x.sum(0)",
    ],
)
@pytest.mark.parametrize("size", [6, 150])
def test_an_update_reads_the_old_values(package_of, update, size):
    op = package_of(
        f'[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "x = {update}"\nmutates = ["x"]'
    ).ops.f
    x, y = randn(size, size), randn(size, size)
    wanted = eval(update)
    assert op(x, y) is x
    assert_close(x, wanted, rtol=1e-4, atol=1e-4)


def test_a_grad_formula_is_written_for_one_term(package_of):
    ops = package_of(
        """
        [soft_count]
        signature = "x: Tensor"
        formula = "(x > 0).float().sum(0)"
        grad.x = "grad * result * x"

        [scaled]
        signature = "x: Tensor, y: Tensor"
        formula = "soft_count(x) * y"
        """
    ).ops
    x, y = randn(4, 3).requires_grad_(), randn(2, 3)
    assert_close(torch.autograd.grad(ops.scaled(x, y).sum(), x)[0], y.sum(0) * (x > 0).sum(0) * x)


def test_a_softmax_written_by_hand_gets_a_running_maximum():
    formula = "e = (x - x.amax(-1, keepdim=True).detach()).exp()\ne / e.sum(-1, keepdim=True)"
    assert any("reduced.sum_exp(" in line for line in function_of("f_kernel", formula))
    other = formula.replace("x.amax", "y.amax")
    assert not any("sum_exp(" in line for line in function_of("f_kernel", other))


def test_a_method_means_whichever_function_takes_its_arguments(package_of):
    ops = package_of(
        """
        [length]
        formula = "(a * a + b * b).sqrt()"
        [softmax]
        formula = "x * 0"
        [f]
        formula = "x.length(y) + x.softmax(-1)"
        """
    ).ops
    assert_close(ops.f(tensor([3.0, 3.0]), tensor([4.0, 4.0])), tensor([5.5, 5.5]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("1 + x.sort(-1).values", r"sort needs a whole row in order.*topk.*compute it first(.|\n)*\n {10}\^"),
        ("x.max(0.5)", "takes a dimension or a second tensor"),
        ("F.one_hot(x)", "needs num_classes"),
    ],
)
def test_what_is_refused(formula, message):
    with pytest.raises(SpecError, match=message):
        rendered(tomlkit.dumps({"f": {"formula": formula}}))

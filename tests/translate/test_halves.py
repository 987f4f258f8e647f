"""Halves are rounded as in eager on the way to a decision or a compensation, and nowhere else."""

from unittest.mock import patch

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from conftest import DEVICE, function_of, randn, tensor

import gemsgen
from gemsgen.translate.halves import Halves

HALVES = (torch.bfloat16, torch.float16)
# Every step that leads to the result of one of these is rounded, so an op has to give eager's bits.
EXACT = [
    "x == 0.1",
    "torch.le(x, 0.3)",
    "x.ne(s)",
    "x.masked_fill(y == -1e4, 0)",
    "x * y + x > y",
    "x - 0.1 > 0",
    "x.add(s) >= y",
    "(x * 300 * 300).isinf()",
    "torch.isnan(x * 1e38 * 8 - y * 1e38 * 8)",
    "(x * 37 + 0.5).floor()",
    "(x / y).round()",
    "(x * 100).to(torch.int32)",
    "(x * y * 9).to(i.dtype)",
    "(x * 7) % 0.3",
    "(x * 9) // (y.abs() + 1)",
    "torch.sign(x * y - 0.25)",
    "(x * (127 / x.abs().amax(-1, keepdim=True))).round()",
    "(x / t).round()",
    "(t * x).round()",
    "(x * s).trunc()",
    "i * 301 > x * 1000",
    "(x * i * 301).floor()",
    "(x * 0.01 + 8).argmax(-1)",
    "(x * 0.01 + 8).max(-1).indices",
    "(x + y)[:, ::2] == (x + y)[:, 1::2]",
    "torch.cat([x * y, x / 3]) > 0.1",
    "(x * 3).view(torch.int16)",
    "(x + 300) - x",
    "(x + 192) - 192",
    "((x + y * 0.01) - x) - y * 0.01",
    "(x - (x + y)) + y",
    "x * 17 - (x * 17 - x)",
    "(x * y).float() - x.float() * y.float()",
    "(x * 0.999 + y * 0.01) - x",
    "torch.lerp(x, y, 0.25).sub(x) > 0",
]
# These are smooth but for a kink, where eager's rounding decides which side has the gradient.
KINKED = [
    "F.relu(x * y - 0.25)",
    "(x * y - 0.25).abs()",
    "torch.maximum(x * 0.01 + 8, y * 0.01 + 8)",
    "(x * 0.01 + 8).amax(-1)",
    "(x * 0.01 + 8).clamp(max=8)",
]
SIGNATURE = "x: Tensor, y: Tensor, i: Tensor, t: Tensor, s: float"


def arguments(dtype):
    x, y = randn(16, 64, dtype=dtype), randn(16, 64, dtype=dtype)
    x[0, :4], y[0, :4] = tensor([0.1, 0.3, 0.7, 0.5]), tensor([-1e4, 0.3, 1.4, 0.5])
    x[1] = 0.25 / y[1]
    i = torch.randint(1, 9, x.shape, device=DEVICE, dtype=torch.int32)
    return {"x": x, "y": y, "i": i, "t": tensor(0.0123), "s": 0.7}


def in_eager(formula, given):
    return eval(formula, {"torch": torch, "F": F}, given)


@pytest.fixture(scope="module")
def package(package_of):
    formulas = {f"f{n}": {"signature": SIGNATURE, "formula": text} for n, text in enumerate(EXACT + KINKED)}
    return package_of(tomlkit.dumps(formulas))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("formula", EXACT)
def test_decisions_and_compensations_are_eagers(package, formula, dtype):
    name, given = f"f{EXACT.index(formula)}", arguments(dtype)
    got = getattr(package.ops, name)(**given)
    torch.testing.assert_close(got, in_eager(formula, given), rtol=0, atol=0, equal_nan=True)
    package.assert_agrees(name, **given)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("formula", KINKED)
def test_a_gradient_goes_to_the_side_of_a_kink_that_eager_chooses(package, formula, dtype):
    given = arguments(dtype)
    x = given["x"].requires_grad_()
    result = getattr(package.ops, f"f{len(EXACT) + KINKED.index(formula)}")(**given)
    got, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (result, in_eager(formula, given)))
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("scale", [0.0123, "a tensor", "a tensor on the CPU"])
def test_an_operand_that_is_a_tensor_or_a_number_is_rounded_as_that(scale):
    op, x = gemsgen.op("(x / scale + scale).round(), x * 0.1 > scale"), randn(2000, dtype=torch.bfloat16)
    if isinstance(scale, str):
        scale = torch.tensor(0.0123, device="cpu" if "CPU" in scale else DEVICE)
    torch.testing.assert_close(op(x, scale), ((x / scale + scale).round(), x * 0.1 > scale), rtol=0, atol=0)


def test_the_eager_fallback_rounds_too(package, monkeypatch):
    monkeypatch.delenv("GEMSGEN_BACKEND")
    given = {name: v.cpu() if torch.is_tensor(v) else v for name, v in arguments(torch.bfloat16).items()}
    for number, formula in enumerate(EXACT):
        got = getattr(package.ops, f"f{number}")(**given)
        torch.testing.assert_close(got, in_eager(formula, given), rtol=0, atol=0, equal_nan=True, msg=formula)


def kahan_step(param, update, lost):
    update = update - lost
    total = param + update
    return total, (total - param) - update


@pytest.mark.parametrize(
    "compile", [gemsgen.op, torch.compile(backend=gemsgen.backend)], ids=["op", "backend"]
)
def test_kahan_summation_keeps_small_updates(compile):
    step = compile(kahan_step)
    param, update, lost = (tensor([value] * 8, torch.bfloat16) for value in (1.0, 2.0**-10, 0.0))
    for _ in range(64):
        param, lost = step(param, update, lost)
    assert param.tolist() == [1.0625] * 8


@pytest.mark.parametrize(
    "formula",
    [
        "x * torch.sigmoid(x * y) + y",
        "F.layer_norm(x + y, x.shape[-1:])",
        "(x * y).softmax(-1)",
        "(x * y).std(-1)",
        "x * y - x.exp() * y",
        "torch.logsumexp(x * y, -1)",
        "(x.float().exp() * y).to(x.dtype)",
        "(x * y + y).to(x.dtype)",
        "(x.exp() + y / 3) - y",
        "(x.float() * 3).floor() + y",
        "torch.where(x > 0, x * y, x / y)",
    ],
)
def test_other_steps_are_not_rounded(formula):
    rounded = [line for line in function_of("f_kernel", formula, dtypes=["floating"]) if "round_to" in line]
    assert len(rounded) <= formula.endswith("dtype)")
    assert "rounded_as" not in "".join(function_of("bind", formula, dtypes=["floating"]))


@pytest.mark.share(2)
@pytest.mark.parametrize("formula", ["x * y + x > y", "(x * 37 + y).floor()", "((x + y) - x) - y"])
def test_the_validator_fails_an_op_that_rounds_too_little(package_of, formula):
    with patch.object(Halves, "wanted", dict):
        package = package_of(tomlkit.dumps({"f": {"signature": "x: Tensor, y: Tensor", "formula": formula}}))
    assert package.entries["f"].rounded == ()
    assert any("float16" in failure.input for failure in package.validate("f").failures)


@pytest.mark.parametrize(
    "formula",
    [
        "(x + y).view(-1, 1) - x.view(-1, 1)",
        "(x + y)[:1] - x[:1]",
        "(x + y).sum() - x.sum()",
        "(x + y) / 2 - x * 0.5",
    ],
)
def test_a_compensation_is_found_through_views_sums_and_exact_scales(formula):
    x, y = (torch.tensor([each], dtype=torch.bfloat16, device=DEVICE) for each in (1.0, 0.001))
    assert gemsgen.op(formula, "x: Tensor, y: Tensor")(x, y).item() == 0


def test_a_cast_to_the_dtype_of_an_integer_input_is_a_decision():
    x, y = torch.tensor([0.7], device=DEVICE).bfloat16(), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    assert gemsgen.op("(x * 100 + y).to(y.dtype)", "x: Tensor, y: Tensor")(x, y).item() == 70

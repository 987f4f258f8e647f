"""The ops under specs/: against torch, and on inputs where other kernel libraries went wrong."""

import math
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT, assert_identical, randn, tensor

from gemsgen.package import manifest
from gemsgen.validate.eager_formula import widen

UNARY = {"reciprocal": torch.reciprocal, "sigmoid": torch.sigmoid, "hardswish": F.hardswish}
OPS = manifest.read(ROOT / "generated").ops
# Every run validates these, most of which were chosen for being quick, and an op of any file that has none.
CHOSEN = """
    bitwise_not cross_entropy dropout eq geglu_packed lgamma maximum rms_norm softmax tanh_backward trunc
""".split()
ONE_OF_EACH_FILE = {op.file: name for name, op in OPS.items()} | {OPS[name].file: name for name in CHOSEN}


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=4 * torch.finfo(got.dtype).eps, atol=0, equal_nan=True)


@pytest.mark.share(80, always={*CHOSEN, *ONE_OF_EACH_FILE.values()})
@pytest.mark.parametrize("name", OPS)
def test_validates(built_in, name):
    report = built_in.validate(name)
    # At 0 and 1 torch's gradient is not that of its own limited logarithms, and at -0 it has another sign.
    differs_at_a_kink = name in ("binary_cross_entropy", "float_power")
    assert report.ok and (differs_at_a_kink or not report.warnings), "\n".join(report.lines())


@pytest.mark.parametrize("name", UNARY)
def test_every_spelling(ops, name):
    x = randn(4, 5)
    expected, op = getattr(ops, name)(x), getattr(ops, name)
    assert_close(expected, UNARY[name](x))
    for keyword in ("input", "self", "a"):
        assert_identical(op(**{keyword: x}), expected)
        assert_identical(getattr(ops, f"{name}_")(**{keyword: x.clone()}), expected)
    to_out = getattr(ops, f"{name}_out")
    for call in (lambda y: op(x, out=y), lambda y: to_out(x, y), lambda y: to_out(a=x, out=y)):
        y = torch.empty_like(x)
        assert call(y) is y
        assert_identical(y, expected)


def test_pow_spellings(ops):
    x, y = tensor([2.0, -3.0]), tensor([3.0, 2.0])
    assert_identical(ops.pow_tensor_tensor(A=x, exponent=y), tensor([8.0, 9.0]))
    assert_identical(ops.pow_tensor_scalar(A=x, exponent=3), tensor([8.0, -27.0]))
    assert_identical(ops.pow_scalar(A=2, exponent=y), tensor([8.0, 4.0]))
    for in_place, exponent in (
        (ops.pow_tensor_tensor_, tensor([2.0, 2.0])),
        (ops.pow_tensor_scalar_, 2),
    ):
        base = x.clone()
        assert in_place(A=base, exponent=exponent) is base
        assert_identical(base, tensor([4.0, 9.0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_pow_special_values(ops, dtype):
    values = tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, inf, -inf, nan], dtype)
    base, exponent = torch.cartesian_prod(values, values).T
    got, expected = ops.pow(base, exponent), torch.pow(base.double(), exponent.double()).to(dtype)
    assert_close(got, expected)
    assert_identical(got[expected == 0], expected[expected == 0])


def test_integer_powers_are_exact(ops):
    base, exponent = [3, 7, -5, 11, 1, -1, -1, 2, 0], [39, 21, 25, 9, -3, -3, -4, -1, 0]
    expected = [3**39, 7**21, -(5**25), 11**9, 1, -1, 1, 0, 1]
    assert ops.pow(tensor(base), tensor(exponent)).tolist() == expected
    assert ops.pow(tensor([3]), 39).item() == 3**39
    assert_identical(ops.pow(tensor([True, False]), tensor([True, True])), tensor([1, 0]))


def test_float_powers_that_fit_are_exact(ops):
    base, exponent = torch.cartesian_prod(torch.arange(-60.0, 60) / 2, torch.arange(16.0)).to(DEVICE).T
    exact = base.double().cpu() ** exponent.double().cpu()
    fits = exact.float() == exact
    assert torch.equal(ops.pow(base, exponent).cpu()[fits], exact[fits].float())


def test_small_exponents_are_multiplications(ops):
    x = randn(999)
    assert_identical(ops.pow(x, 2), x * x)
    assert_identical(ops.pow(x, 3), x * x * x)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (7, 3), (3, 7), (300, 300), (5000, 4999)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_trace(ops, shape, dtype):
    storage = torch.randint(0, 200, (2 * sum(shape) + 1,), device=DEVICE).to(dtype)
    x = storage.as_strided(shape, (1, 2), 1)
    expected = x.diagonal().double().sum().to(dtype if dtype.is_floating_point else torch.int64)
    assert_identical(ops.trace(x), expected)
    assert_identical(ops.trace_out(x, torch.empty_like(expected)), expected)


def test_trace_of_large_integers_is_exact(ops):
    assert ops.trace(torch.diag(tensor([2**62, 1, -(2**61)]))).item() == 2**61 + 1


@pytest.mark.parametrize("name", ["reciprocal", "sigmoid", "exp", "tanh", "trace", "silu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.complex128])
def test_cpu_and_complex_input_gets_torchs_answer(ops, monkeypatch, name, dtype):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    x = torch.randn(6, 6, dtype=dtype, device=DEVICE if dtype.is_complex else "cpu")
    reference = F.silu if name == "silu" else getattr(torch, name)
    torch.testing.assert_close(
        getattr(ops, name)(x).cpu(), reference(widen(x.cpu(), torch.float32)).to(dtype)
    )


def test_complex_scalars_and_operands(ops, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    z, x = torch.randn(5, dtype=torch.complex64, device=DEVICE), randn(5)
    for exponent in (2, 0.5, -1, 1.5j, z, x):
        torch.testing.assert_close(ops.pow(z, exponent), torch.pow(z, exponent))
    torch.testing.assert_close(ops.add(x, z, alpha=2j), torch.add(x, z, alpha=2j))
    torch.testing.assert_close(ops.mul(x, 1j), x * 1j)


def test_promotion_traps(ops):
    x, wide = tensor([1.5, -2.0]), tensor(0.25, torch.float64)
    assert_identical(ops.add(wide, x), tensor([1.75, -1.75]))
    assert_identical(ops.clamp(tensor([-3, 2]), min=0.75), tensor([0.75, 2.0]))
    assert_identical(ops.reciprocal(tensor([-4, 0], torch.int32)), tensor([-0.25, inf]))
    a, b = tensor([True, True, False]), tensor([True, False, False])
    assert_identical(ops.add(a, b), a | b)


@pytest.mark.parametrize("name", ["eq", "lt", "div"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32], ids=str)
def test_an_int_that_only_uint64_holds(ops, name, dtype):
    x = tensor([1, 0, 255], dtype)
    for number in (2**63, 2**64 - 1):
        assert_identical(getattr(ops, name)(x, number), getattr(torch, name)(x, number))


def test_python_scalars_keep_their_precision(ops):
    x = tensor([0.0, -0.3], torch.float64)
    assert ops.add(x, 7e60).tolist() == [7e60, 7e60]
    assert ops.add(x, 0.3).tolist() == [0.3, 0.0]
    assert ops.mul(tensor([1]), 2**62 + 1).item() == 2**62 + 1
    assert ops.add(x, 2**63).tolist() == [2.0**63, 2.0**63]
    assert ops.mul(tensor([2.0**-14], torch.float16), 2.0**20).item() == 64
    assert ops.exp(tensor([-300.0], torch.float64)).item() == pytest.approx(math.exp(-300), rel=1e-15, abs=0)


def test_range_ends(ops):
    x = tensor([2.0**126, -(2.0**127), 2.0**-126, 0.0, -0.0, -inf])
    assert_identical(ops.reciprocal(x), tensor([2.0**-126, -(2.0**-127), 2.0**126, inf, -inf, -0.0]))
    half = tensor([12000.0, 60000.0, -60000.0, 1.5], torch.float16)
    assert_identical(ops.hardswish(half), tensor([12000.0, 60000.0, -0.0, 1.125], torch.float16))
    large = tensor([12.0, 300.0, -40.0], torch.bfloat16)
    assert_identical(ops.gelu(large, approximate="tanh"), tensor([12.0, 300.0, -0.0], torch.bfloat16))


def test_division_by_a_shared_divisor_is_correctly_rounded(ops):
    a = torch.cat([randn(4089), tensor([0.0, -0.0, inf, nan, 3e38, 1e-45, 1e-38])])
    for b in (6.0, -0.1, 0.0, -inf, 3e38, 1e-42, 1e-31):
        divisor = tensor([b])
        torch.testing.assert_close(ops.div(a, divisor), a / divisor, rtol=0, atol=2e-45, equal_nan=True)


def test_nan_propagates(ops):
    x, low, high = tensor([[0.5, nan, 9, -9], [nan, 0, 0, 0], [1, 1, nan, 1]])
    assert_identical(ops.clamp(x, low, high), tensor([nan, nan, nan, 0]))
    assert_identical(ops.relu(x), tensor([0.5, nan, 9, 0]))


BAD_CALLS = {
    "bool subtraction": ("sub", lambda: (tensor([True]), 2), {}),
    "float alpha for integers": ("add", lambda: (tensor([1]), tensor([1])), {"alpha": 0.5}),
    "bool alpha": ("add", lambda: (randn(1), randn(1)), {"alpha": True}),
    "alpha overflows": ("add", lambda: (tensor([1], torch.int8),) * 2, {"alpha": 300}),
    "shapes": ("mul", lambda: (randn(2), randn(3)), {}),
    "negative power": ("pow", lambda: (tensor([1]), -1), {}),
    "two scalars": ("pow", lambda: (2, 3), {}),
    "no bounds": ("clamp", lambda: (randn(1),), {}),
    "bound overflows": ("clamp", lambda: (tensor([1], torch.int8), 0, 300), {}),
    "float condition": ("where", lambda: (randn(1),) * 3, {}),
    "scalar for a tensor": ("maximum", lambda: (randn(1), 1), {}),
    "a string": ("add", lambda: (randn(1), "1"), {}),
    "None": ("mul", lambda: (randn(1), None), {}),
    "huge integer": ("add", lambda: (randn(1), 2**64), {}),
    "integer activation": ("hardswish", lambda: (tensor([1]),), {}),
    "unknown option": ("gelu", lambda: (randn(1),), {"approximate": "fast"}),
    "unknown rounding": ("div", lambda: (randn(1), 2), {"rounding_mode": "up"}),
    "trace of a vector": ("trace", lambda: (randn(3),), {}),
    "missing argument": ("add", lambda: (randn(1),), {}),
}


@pytest.mark.parametrize(("name", "make", "keywords"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_what_torch_raises(ops, name, make, keywords):
    with pytest.raises(Exception) as torchs:
        (getattr(torch, name, None) or getattr(F, name))(*make(), **keywords)
    with pytest.raises(torchs.type, match=rf"^{name}\(\)"):
        getattr(ops, name)(*make(), **keywords)

"""float8, reading a tensor's bits as another dtype, and numbers made tensors."""

import math
import re

import pytest
import torch
from conftest import DEVICE, assert_identical, tensor
from support.ahead_of_time import compile_what_is_interpreted, compiled

FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]
E8M0 = torch.float8_e8m0fnu
SPECS = """
[like]
formula = "x.to(y.dtype)"

[scaled]
formula = "(x.float() / scale).to(torch.float8_e4m3fn)"

[code]
formula = "x.to(y.dtype).view(torch.uint8)"

[exponent_bits]
formula = "(x.view(torch.int16) >> 7) & 0xFF"

[from_code]
formula = "x.view(torch.float8_e8m0fnu), x.view(torch.float8_e8m0fnu).double()"

[rescaled]
signature = "x: Tensor, scale: Tensor"
formula = "(x * scale.float()).amax(-1).to(torch.float8_e8m0fnu), scale.view(torch.uint8)"
"""


@pytest.fixture(scope="module")
def casts(package_of):
    return package_of(SPECS).ops


def every(dtype):
    bits = 8 * dtype.itemsize
    return torch.arange(2**bits, device=DEVICE).to({8: torch.uint8, 16: torch.int16}[bits]).view(dtype)


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_every_float16_rounds_as_in_torch(casts, dtype):
    x = every(torch.float16)
    assert_identical(casts.like(x, x.to(dtype)).float(), x.to(dtype).float())
    numbers = ~x.to(dtype).float().isnan()
    codes = casts.code(x, x.to(dtype))
    assert_identical(codes[numbers], x.to(dtype).view(torch.uint8)[numbers])
    assert codes.view(dtype).float()[~numbers].isnan().all()


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_no_shift_follows_a_conversion(casts, dtype):
    """The assembler gets that wrong."""
    x = torch.empty(4096)
    for kernel in compiled(casts, lambda: [op(x, x.to(dtype)) for op in (casts.like, casts.code)]):
        results = re.findall(r"cvt\.rn\.satfinite\S+\s+(%rs\d+)", kernel.asm["ptx"])
        assert results and not set(results) & set(re.findall(r"shr\.u16\s+\S+ (%rs\d+)", kernel.asm["ptx"]))


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_every_float8_widens_as_in_torch(casts, dtype):
    assert_identical(casts.like(every(dtype), tensor([1.0])), every(dtype).float())


@pytest.mark.parametrize("scale", [3.0, 0.1, 7.0])
def test_quantizing_breaks_ties_as_torch_does(casts, scale):
    x = every(torch.bfloat16)
    x, scales = x[x.abs() < 400 * scale], tensor([scale])
    assert_identical(casts.scaled(x, scales).float(), (x.float() / scales).to(FLOAT8S[0]).float())


def test_every_e8m0_widens_and_keeps_its_bits(casts):
    x, codes = every(E8M0), every(torch.uint8)
    assert_identical(casts.like(x, tensor([1.0])), x.float())
    assert_identical(casts.code(x, x), codes)
    viewed, wide = casts.from_code(codes)
    assert viewed.dtype is E8M0 and torch.equal(viewed.view(torch.uint8), codes)
    assert_identical(wide, x.double())


def test_float32_rounds_to_e8m0_as_in_torch_round_every_boundary(casts):
    """The mantissas are round each power of two and each tie. The exponents include the sign."""
    exponents = torch.arange(512, device=DEVICE)[:, None] << 23
    x = (
        (exponents + tensor([0, 1, 0x3FFFFF, 0x400000, 0x400001, 0x600000, 0x7FFFFF]))
        .int()
        .view(torch.float32)
    )
    expected = x.to(E8M0)
    assert_identical(casts.like(x, expected).view(torch.uint8), expected.view(torch.uint8))
    wide = casts.like(x, expected, out=torch.empty_like(x))
    assert_identical(wide, expected.float())


def test_e8m0_scales_in_rows_and_across_a_transpose(casts):
    x, scale = tensor([[0.25, 1, 0.75]]).repeat(256, 1), every(E8M0)[:, None]
    largest, codes = casts.rescaled(x, scale)
    assert_identical(largest.view(torch.uint8), every(torch.uint8))
    assert_identical(codes, scale.view(torch.uint8))
    square = every(E8M0).view(16, 16).t()[:, 1::2]
    assert_identical(casts.like(square, x, out=x.new_empty(16, 8)), square.float())


def test_nothing_flushes_the_smallest_e8m0(casts):
    (kernel,) = compiled(casts, lambda: casts.from_code(torch.empty((), dtype=torch.uint8)))
    assert "cvt.f64.f32" in kernel.asm["ptx"] and ".ftz" not in kernel.asm["ptx"]


def test_bits(casts):
    x = every(torch.bfloat16)
    assert_identical(casts.exponent_bits(x), (x.view(torch.int16) >> 7) & 0xFF)
    with pytest.raises(NotImplementedError, match="would change the size of an element"):
        casts.exponent_bits(x.float())


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_meets_every_other_dtype(package_of, dtype):
    ops, x = package_of('[f]\nformula = "x.float() * y, y.to(x.dtype)"').ops, tensor([1.5, -2.0]).to(dtype)
    with compile_what_is_interpreted(ops.__package__):
        for other in (torch.float64, torch.bfloat16, torch.int8, torch.bool):
            y = tensor([3, 0], other)
            product, narrow = ops.f(x.requires_grad_(), y.requires_grad_(other.is_floating_point))
            assert_identical(product, x.float() * y)
            assert_identical(narrow.float(), y.float())
            if y.requires_grad:
                assert torch.autograd.grad(narrow, y, x.detach())[0].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    "formula",
    [
        "x * torch.square(torch.tensor(2 / math.pi))",
        "torch.where(x > 0, x, torch.tensor(0.1, device=x.device))",
        "torch.max(x, torch.tensor(k, dtype=x.dtype, device=x.device))",
        "x + torch.tensor(k, dtype=torch.float16)",
        "x * torch.tensor(3) * torch.as_tensor(x)",
    ],
)
def test_a_tensor_of_one_number(package_of, formula):
    package = package_of(f'[f]\nsignature = "x: Tensor, k: float = 0.1"\nformula = "{formula}"')
    for x in (tensor([1.5, -2], torch.float64), tensor(-3, torch.bfloat16), tensor([5, -1])):
        expected = eval(formula, {"torch": torch, "math": math, "x": x, "k": 0.1})
        assert_identical(package.ops.f(x), expected)
        package.assert_agrees("f", x=x, k=0.1)

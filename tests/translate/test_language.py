"""Formulas of each kind that the language has, against eager PyTorch."""

import inspect
import math

import pytest
import torch
from conftest import DEVICE, assert_identical, randn, tensor
from support.ahead_of_time import compiled, launches_of

from gemsgen.ir.primitives import PRIMITIVES

SPECS = '''
[swiglu]
formula = "F.silu(gate) * up"

[modulate]
formula = "shift + (1 + scale) * x"

[hardswish]
formula = "x * clamp(x + 3, 0, 6) / 6"

[sigmoid]
signature = "x: Tensor"
formula = "2 * sigmoid(x)"

[calls_both]
signature = "x: Tensor"
formula = "sigmoid(x) - torch.sigmoid(x) + F.hardswish(x) * x.swiglu(x)"

[bias_gelu]
signature = "x: Tensor, bias: Tensor | None = None, approximate: Literal['none', 'tanh'] = 'none'"
formula = """
h = x if bias is None else x + bias
F.gelu(h, approximate=approximate)
"""

[debias]
formula = "m / (1 - beta ** step)"

[scaled]
signature = "x: Tensor, p: float = 0.5, *, training: bool = True"
formula = "x * (1 / (1 - p)) if training and p < 1 else x"

[ddim]
signature = """x: Tensor, pred: Tensor, abar: float, noise: Tensor | None = None, clip: bool = False,
               prediction: Literal['epsilon', 'v'] = 'epsilon'"""
formula = """
signal = math.sqrt(abar)
spread = math.sqrt(1 - abar)
x0 = (x - spread * pred) / signal if prediction == 'epsilon' else signal * x - spread * pred
x0 = x0.clamp(-1, 1) if clip else x0
x0 if noise is None else x0 + spread * noise, x0 > 0
"""

[upcast]
signature = "gate: Tensor, up: Tensor"
formula = "F.gelu(gate.float()).to(up.dtype) * up"

[dequantize]
signature = "weight: Tensor, shifts: Tensor, scales: Tensor"
formula = "(((weight >> shifts) & 0xF) - 8).to(scales.dtype) * scales"

[masked]
signature = "x: Tensor, keep: Tensor, cutoff: float = 2.5"
formula = "torch.where(keep & (x < cutoff), 4 * x ** 6, torch.zeros_like(x))"

[wrapping]
signature = "a: Tensor, b: Tensor, c: Tensor"
formula = "(a + b) * c + -300"

[two_shapes]
signature = "x: Tensor, row: Tensor"
formula = "row.exp(), x + row"

[energy]
signature = "x: Tensor, w: Tensor"
formula = "(w * x * x).sum()"

[literals]
signature = "x: Tensor"
formula = "where(x > 0.1, maximum(x, 0.3), where(x < -1, -0.0, -math.inf))"

[renamed]
formula = "y = x\\ny * 2"

[soft_cap]
formula = "cap * torch.tanh(x / cap)"

[both_positive]
formula = "(x > 0) & (y > 0)"

[modulo]
formula = "x % y"

[flipped]
formula = "where(x > 0, x * pi, -inf) if flag else -x"

[decayed]
formula = "x * (1 - exp(-s)) * torch.sigmoid(s)"

[awkward_names]
signature = "tl: Tensor, torch: Tensor, mask: Tensor, at: float, meta: float, load: int = 1"
formula = """
offsets = tl * at
pid = offsets + torch
out = pid * meta
fn = mask + load
return out + fn
"""
doc = """Says "hi", \\\\n {{ braces }} and ends in a "quote\\""""

[matrix_only]
signature = "x: Tensor, k: int = 1"
formula = "x * k"
dtypes = ["float32", "integral"]
requires = [
  { condition = "x.ndim == 2", exception = "ValueError", message = "x must be a matrix" },
  "k > 0",
]

[uses_matrix_only]
signature = "x: Tensor, twice: bool = False"
formula = "matrix_only(x, 2) if twice else x"
'''

SPECIAL = "airy bessel error_functions gamma_functions incomplete_gamma modified_bessel polynomials".split()
NAMES = [line[1:-1] for line in SPECS.splitlines() if line.startswith("[")]


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(SPECS)


@pytest.mark.share(16)
@pytest.mark.parametrize("name", NAMES)
def test_matches_eager(package, name):
    package.assert_valid(name)


# These take less than torch's function of the same name. The ops that use them see to the rest.
NARROWER = {
    "angle": ("", 'dtypes = ["floating", "complex"]'),
    "whole_pow": ("", 'dtypes = ["integral", "floating", "complex"]'),
    "ldexp": ("other = other.nan_to_num().clamp(-120, 120).long()\\n", ""),
}


@pytest.mark.share(24)
# Only their true values can judge the special functions, which is done for the ops that are made of them.
@pytest.mark.parametrize(
    "name",
    [name for name, row in PRIMITIVES.items() if row.triton.module not in SPECIAL and name != "overwritten"],
)  # torch has no function for that one, and test_updates.py has the formulas that use it
def test_primitive_matches_eager(package_of, name):
    parameters = PRIMITIVES[name].parameters
    signature = ", ".join(f"{each}: {'int' if each == 'alpha' else 'Tensor'}" for each in parameters)
    before, keys = NARROWER.get(name, ("", ""))
    formula = f"{before}prims.{name}({', '.join(parameters)})"
    package = package_of(f'[f]\nsignature = "{signature}"\nformula = "{formula}"\n{keys}')
    package.assert_valid("f")
    for dtype in (torch.bfloat16, torch.float64, torch.int8, torch.bool):
        x = torch.ones(8, dtype=dtype)
        args = [{"condition": x.bool(), "alpha": 2}.get(each, x) for each in parameters]
        try:
            assert compiled(package.ops, lambda args=args: package.ops.f(*args))
        except NotImplementedError as error:
            assert PRIMITIVES[name].accepts, error


@pytest.mark.share(3)
@pytest.mark.parametrize(
    ("promotion", "dtypes", "expected"),
    [
        ("default", (torch.int8, torch.uint8), torch.int16),
        ("default(x)", (torch.float16, torch.float64), torch.float16),
        ("Int_To_Float", (torch.int64, torch.bool), torch.float32),
        ("always_bool", (torch.float32, torch.int64), torch.bool),
        ("bool_to_long", (torch.bool, torch.bool), torch.int64),
        ("no_opmath", (torch.bfloat16, torch.int32), torch.bfloat16),
        ("complex_to_float", (torch.float64, torch.float32), torch.float64),
    ],
)
def test_promotion_kinds(package_of, promotion, dtypes, expected):
    package = package_of(f'[f]\nformula = "abs(x * y)"\npromotion = "{promotion}"')
    assert package.ops.f(*(tensor([1, 0], dtype) for dtype in dtypes)).dtype == expected
    package.assert_valid("f")


def test_a_promotion_for_each_output(package_of):
    package = package_of('[f]\nformula = "x + x, x * 0"\npromotion = ["int_to_float", "always_bool"]')
    twice, zero = package.ops.f(tensor([100], torch.int8))
    assert_identical(twice, tensor([200.0]))
    assert_identical(zero, tensor([False]))


def test_no_opmath_rounds_a_scalar_first(package_of):
    ops = package_of('[f]\nformula = "x - y"\npromotion = "no_opmath"').ops
    assert ops.f(tensor([0.1], torch.bfloat16), 0.1).item() == 0


def test_free_names_are_parameters_in_order_of_appearance(package):
    assert list(inspect.signature(package.ops.modulate).parameters) == [
        "shift",
        "scale",
        "x",
        "out",
    ]


def test_arithmetic_on_scalars_is_in_double_precision(package):
    # In float32, beta is 1 and the result is infinite.
    result = package.ops.debias(tensor([1.0]), 1 - 1e-10, 3)
    assert result.item() == pytest.approx(1 / (1 - (1 - 1e-10) ** 3), rel=1e-6)


def test_functions_of_scalars_are_in_double_precision(package):
    expected = -math.expm1(-1e-6) / (1 + math.exp(-1e-6))
    assert package.ops.decayed(tensor([1.0]), 1e-6).item() == pytest.approx(expected, rel=1e-6)
    assert package.ops.decayed(tensor([1.0], torch.float64), 1e-6).item() == pytest.approx(expected, rel=1e-9)
    assert package.ops.decayed(tensor(1.0, torch.float16), 0.5).dtype == torch.float16


def test_scalars_in_any_position(package):
    x = randn(5)
    for args in [(x, 2, 0.5), (2, x, 0.5), (2, 0.5, x), (x, 2, x)]:
        assert_identical(package.ops.modulate(*args), args[0] + (1 + args[1]) * args[2])


def test_an_arm_that_is_not_taken_is_not_evaluated(package):
    x = randn(5)
    assert_identical(package.ops.scaled(x, 1.0), x)
    assert_identical(package.ops.scaled(x, 0.75), x * 4)


def test_a_result_is_never_the_input_itself(package, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    x = torch.ones(3)
    assert package.ops.scaled(x, training=False).data_ptr() != x.data_ptr()


def test_a_bare_name_is_the_users_op_and_torch_is_the_built_in(package):
    assert package.ops.sigmoid(tensor([0.0])).item() == 1
    assert package.ops.calls_both(tensor([0.0])).item() == 0.5


def test_integers_wrap_at_each_step_as_in_eager(package):
    a, c = tensor([100, -100], torch.int8), tensor([3, 3], torch.int32)
    assert_identical(package.ops.wrapping(a, a, c), tensor([-468, -132], torch.int32))


def test_a_spelled_out_cast_rounds_and_nothing_else_does(package):
    gate, up = randn(999, dtype=torch.bfloat16).abs() + 10, randn(999, dtype=torch.bfloat16)
    assert_identical(package.ops.upcast(gate.float() + 0.01, up), gate * up)
    half = tensor([60000.0], torch.float16)
    assert_identical(package.ops.hardswish(half), half)


def test_literals_keep_float64_and_the_sign_of_zero(package):
    x = tensor([0.2, 0.1000000001, -2.0, 0.1], torch.float64)
    assert_identical(package.ops.literals(x), tensor([0.3, 0.3, -0.0, -math.inf], torch.float64))


def test_results_of_unrelated_shapes(package_of):
    ops = package_of('[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "x + 1, y * 2"').ops
    for x, y in [(randn(5), randn(2, 3)), (randn(0), randn(1)), (randn(3, 1), randn(4))]:
        first, second = ops.f(x, y)
        assert_identical(first, x + 1)
        assert_identical(second, y * 2)
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.f(x, y, out=(x, torch.empty_like(y)))


def test_a_long_sum_takes_two_passes(package):
    x = torch.arange(30_001, device=DEVICE)
    assert package.ops.energy(x, tensor(1)).item() == sum(i * i for i in range(30_001))
    assert len(launches_of(package.ops, lambda: package.ops.energy(x.cpu(), x.cpu()))) == 2


def test_doc_reaches_the_docstring_unchanged(package):
    assert package.ops.awkward_names.__doc__ == 'Says "hi", \\n {{ braces }} and ends in a "quote"'


def test_requires_and_dtypes(package):
    ops, matrix = package.ops, randn(2, 2)
    with pytest.raises(ValueError, match=r"matrix_only\(\): x must be a matrix"):
        ops.matrix_only(randn(2))
    with pytest.raises(RuntimeError, match="requires k > 0"):
        ops.matrix_only(matrix, 0)
    with pytest.raises(NotImplementedError, match="float64, the dtype of 'x'"):
        ops.matrix_only(matrix.double())
    assert ops.uses_matrix_only(randn(2)).shape == (2,)
    with pytest.raises(ValueError, match="x must be a matrix"):
        ops.uses_matrix_only(randn(2), twice=True)


def test_a_tensor_where_the_formula_needs_a_scalar(package_of):
    package = package_of('[f]\nformula = "x * math.sqrt(s)"')
    assert package.ops.f(tensor([1.0]), 4).item() == 2
    with pytest.raises(TypeError, match=r"f\(\): 's' must be a Python scalar, for math.sqrt"):
        package.ops.f(randn(2), randn(2))
    package.assert_valid("f")


def test_an_op_that_shares_a_primitives_name_keeps_its_own_meaning(package_of):
    f = package_of('[f]\nformula = "ldexp(x, y), angle(y.int())"').ops.f
    x, y = tensor([3.0, 1.0]), tensor([0.5, -2.0])
    torch.testing.assert_close(f(x, y), (torch.ldexp(x, y), torch.angle(y.int())))


def test_a_step_that_changes_nothing_keeps_its_parentheses(package_of):
    f = package_of('[f]\nformula = "3 * conj_physical(x + 1)"').ops.f
    assert f(tensor([1.0])).item() == 6


def test_a_cast_to_float64_under_an_option_has_a_float64_gradient(package_of):
    f = package_of('[f]\nformula = "log(1 - sigmoid(x.to(torch.double if wide else x.dtype)))"').ops.f
    x = tensor([20.0]).requires_grad_()
    assert torch.autograd.grad(f(x, True).float(), x)[0].item() == pytest.approx(-1, rel=1e-6)


def test_a_local_that_can_be_none(package_of):
    formula = "h = b * 2 if b is not None else None\n(x if h is None else x + h).clamp(h, 3.0).to(x.device)"
    package = package_of(f'[f]\nsignature = "x: Tensor, b: Tensor | None = None"\nformula = """{formula}"""')
    x, b = randn(9), randn(9)
    assert_identical(package.ops.f(x), x.clamp(max=3))
    assert_identical(package.ops.f(x, b), (x + b * 2).clamp(min=b * 2).clamp(max=3))


@pytest.mark.parametrize("output", ["x * w", "w", "w.sum()", "w.amax(0)", "w.softmax(0)", "w[1:].half()"])
def test_a_local_that_is_none_has_no_value(package_of, output):
    formula = f"w = x.exp() if on else None\\n{output}"
    f = package_of(f'[f]\nsignature = "x: Tensor, on: bool"\nformula = "{formula}"').ops.f
    x = randn(3)
    torch.testing.assert_close(f(x, True), eval(output, {"x": x, "w": x.exp()}))
    with pytest.raises(TypeError, match="None"):
        f(x, False)

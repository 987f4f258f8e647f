"""The validator fails what is wrong, and passes what is only rounded differently."""

from types import SimpleNamespace

import pytest
import torch
from conftest import DEVICE, tensor

from gemsgen.errors import GemsgenError
from gemsgen.spec.op_spec import Tolerance
from gemsgen.validate import compare
from gemsgen.validate.gradients import GradientOracle, GradientTrial
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.trial import Trial


def spec(formula, reference, *more):
    return "\n".join([f'[f]\nformula = "{formula}"\nreference = "{reference}"', *more])


def first_failure(package):
    report = package.validate("f")
    assert not report.ok
    return report.failures[0]


@pytest.mark.exhaustive
def test_a_wrong_formula_with_the_smallest_input(package_of):
    failure = first_failure(package_of(spec("x * clamp(x + 3, 0, 6) / 5", "F.hardswish")))
    assert failure.size == 1
    assert "where eager gives" in failure.detail


@pytest.mark.share(2)
@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("where(x > 0, x, 0)", "torch.relu"),  # drops NaN
        ("log(1 + x)", "torch.log1p"),  # cancels near 0
        ("x * 1.000001", "torch.clone"),
        ("(x.float() * x.float()).to(x.dtype)", "torch.square"),  # float64 computed in float32
    ],
)
def test_a_subtly_wrong_formula(package_of, formula, reference):
    assert "where eager gives" in first_failure(package_of(spec(formula, reference))).detail


def test_a_wrong_result_dtype(package_of):
    failure = first_failure(package_of(spec("x * x", "torch.square", 'promotion = "int_to_float"')))
    assert "dtype is torch.float32, not torch." in failure.detail


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda f, x, **out: f(x, **out) if out else f(x).contiguous(), "the result's strides are"),
        (
            lambda f, x, **out: f(x.as_strided(x.shape, torch.empty_like(x).stride()), **out),
            "eager gives",
        ),
        (
            lambda f, x, **out: (f(x, **out), x.zero_() if x.is_contiguous() else x)[0],
            "changed its input",
        ),
        (lambda f, x, **out: f(x), "does not return the tensor"),
    ],
    ids=["result stride", "input stride", "input written", "out ignored"],
)
def test_a_wrong_stride_or_write(package_of, monkeypatch, tamper, message):
    package = package_of('[f]\nformula = "x + 1"')
    right = package.ops.f
    monkeypatch.setattr(package.ops, "f", lambda x, **out: tamper(right, x, **out))
    assert any(message in failure.detail for failure in package.validate("f").failures)


def test_it_runs_the_kernel_and_not_the_fallback(package_of, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    package = package_of('[f]\nsignature = "x: Tensor"\nformula = "x * 3"')
    module = package.folder / "_kernels" / "f.py"
    module.write_text(module.read_text().replace("return x * 3", "return x * 2"))
    monkeypatch.setattr(f"{package.ops.__package__}._runtime.planning.eager.compute", None)
    assert "where eager gives" in first_failure(package).detail


@pytest.mark.share(2)
@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("x * sigmoid(x)", "F.silu"),
        ("x * clamp(x + 3, 0, 6) / 6", "F.hardswish"),
        ("0.5 * x * (1 + erf(x / math.sqrt(2)))", "F.gelu"),
        ("x * tanh(softplus(x))", "F.mish"),
        ("1 / (1 + exp(-x))", "torch.sigmoid"),
    ],
)
def test_another_spelling_of_the_same_function_passes(package_of, formula, reference):
    package_of(spec(formula, reference, 'dtypes = ["floating"]')).assert_valid("f")


def test_a_dtype_that_the_reference_rejects_is_not_compared(package_of):
    report = package_of(spec("x * sigmoid(x)", "F.silu")).validate("f")
    assert report.ok
    assert any("not implemented for" in reason for reason in report.not_compared)


def test_comparing_nothing_is_no_pass(package_of):
    report = package_of(spec("x + 1", "torch.add")).validate("f")
    assert not report.ok and not report.failures


def test_domain_and_tolerance(package_of):
    package_of(spec("x", "torch.abs", "domain.x = [0, 9]")).assert_valid("f")
    package_of(
        spec(
            "x * 1.000001",
            "torch.clone",
            'dtypes = ["float32"]',
            "domain = [-9, 9]",
            "tolerance.rtol = 1e-5",
        )
    ).assert_valid("f")


def test_a_missing_reference(package_of):
    with pytest.raises(GemsgenError, match="the reference torch.nope cannot be found"):
        package_of(spec("x", "torch.nope")).validate("f")


@pytest.mark.parametrize(("steps", "wrong"), [(2, False), (3, True)])
def test_float32_may_be_two_ulps_off(steps, wrong):
    eager = torch.tensor([1.5], device=DEVICE)
    got = eager + steps * 2.0**-23
    assert (
        compare.wrong_elements(got, eager, eager.double, lambda seed: eager * 0, Tolerance()).item() is wrong
    )


@pytest.mark.gpu
def test_the_sign_of_zero(package_of):
    assert "it gives 0.0" in first_failure(package_of(spec("0 - x", "torch.neg"))).detail


def test_an_op_that_is_called_on_numbers_alone_is_compared(package_of):
    package_of(
        """
        [g]
        signature = "x: Tensor | Scalar"
        formula = "x * x + 1"
        promotion = "int_to_float"

        [f]
        signature = "x: Tensor, k: float = 2.0"
        formula = "x * g(k)"
        """
    ).assert_valid("f")


@pytest.mark.share(2)
@pytest.mark.parametrize(
    "inner", ["x.clamp(min=0)", "F.relu(x)", "F.hardtanh(x, 0.0, 1.0)", "torch.fmax(x, y)", "x.minimum(y)"]
)
def test_a_pole_at_a_tie_between_zeros_is_no_failure(package_of, inner):
    package_of(f'[f]\nformula = "1 / {inner}"').assert_valid("f")


def test_minus_zero_is_the_lesser(ops):
    a, b = tensor([0.0, -0.0, 0.0, -0.0]), tensor([0.0, 0.0, -0.0, -0.0])
    assert ops.maximum(a, b).signbit().tolist() == [False, False, False, True]
    assert ops.minimum(a, b).signbit().tolist() == [False, True, True, True]


def test_eager_gets_no_allowance_where_it_refuses_the_inputs_close_by(package_of):
    entries = package_of('[f]\nformula = "torch.lerp(x, x * x, y.double())"').entries
    x = tensor([0.3, 0.7], torch.float64)
    (noise,) = Oracle(entries["f"], entries).noise({"x": x, "y": x}, 0)
    assert noise.tolist() == [0, 0]


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1 + 1e-5, False)])
def test_a_scalar_in_a_tensors_place_may_be_rounded_to_float32(built_in, factor, is_right):
    """The degree magnifies that rounding to 11 ulps, and eager's float32 steps happen to undo it."""
    name = "special_chebyshev_polynomial_u"
    op = getattr(built_in.ops, name)
    scaled = SimpleNamespace(**{name: lambda *args, **out: op(*args, **out).mul_(factor)})
    trial = Trial(scaled, Oracle(built_in.entries[name], built_in.entries), DEVICE)
    assert (trial.check({"x": 0.3, "n": tensor([26.0])}) is None) == is_right


@pytest.mark.parametrize(("error", "is_right"), [(2e-8, True), (1e-6, False)])
def test_terms_of_a_gradient_that_cancel_may_leave_their_last_bits(built_in, error, is_right):
    """The six terms of x's gradient are 1/6 and -1/6, whatever the inputs' last bits are."""
    arguments = {"input": tensor([0.0]), "target": tensor([1.0, 2, 3, -1, -2, -3]), "grad 0": tensor(1.0)}
    arguments |= {"size_average": None, "reduce": None, "reduction": "mean", "weight": None}
    oracle = GradientOracle(Oracle(built_in.entries["l1_loss"], built_in.entries), ["input"])
    wrong = GradientTrial(built_in.ops, oracle, DEVICE).wrong_elements(
        arguments, 0, tensor([error]), tensor([0.0])
    )
    assert wrong.item() != is_right

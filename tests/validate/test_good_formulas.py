"""The validator accepts formulas from real models, and still refuses wrong kernels for them."""

from types import SimpleNamespace

import pytest
import torch
from conftest import DEVICE

from gemsgen.validate import run
from gemsgen.validate.case import GRADIENT, KINKS, SPECIAL, Case
from gemsgen.validate.judging import outcomes_of
from gemsgen.validate.oracle import Oracle

F32, F64, I64, U8 = torch.float32, torch.float64, torch.int64, torch.uint8
FORMULAS = {
    "denoise": "(x - noise * b ** 0.5) / a ** 0.5",
    "cast_back": "(x * a ** 0.5).to(x.dtype)",
    "to_int": "(x * 2).to(torch.int32) >> 1",
    "power": "(x.float().pow(1.5) + x / 3).to(x.dtype)",
    "centered": "(x * y.cos() + x.float().mean(-1, keepdim=True) * y.sin()).to(x.dtype)",
    "add_noise": "a ** 0.5 * x + (1 - a) ** 0.5 * noise",
    "fake_quant": "(x / s).clamp(-8, 7).round() * s",
    "levels": "2 ** bits - 1",
    "normed": "x * torch.rsqrt(x ** 2 + 1e-6) * (1 + w)",
    "attend": "F.softmax(x * 0.125, dim=-1) * v",
    "focal": "p = torch.sigmoid(x); -(1 - p) ** gamma * torch.log(p) * t",
    "never": "(x.float().abs() + 1e30).long()",
}
SPECS = "".join(f'[{name}]\nformula = "{formula}"\n' for name, formula in FORMULAS.items())
SPECS += '[magnitude]\nformula = "x"\nreference = "torch.abs"\n'


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(SPECS)


def report(package, name, *cases, change=lambda result, *_: result):
    """Validates the op on these cases. `change` takes its result and its arguments, and gives another."""
    op = getattr(package.ops, name)
    ops = SimpleNamespace(**{name: lambda *args: change(op(*args), *args)})
    return run._report(
        name, list(outcomes_of(ops, Oracle(package.entries[name], package.entries), DEVICE, cases))
    )


def off(result, *_):
    return result * 1.001 if result.is_floating_point() else result + 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("denoise", {"x": F32, "noise": F32, "b": 0.3, "a": -2}), ("cast_back", {"x": F32, "a": -1.75})],
)
def test_a_complex_number_from_python_is_not_compared(package, impatient, name, arguments):
    found = report(package, name, Case(arguments))
    assert found.not_compared == {"Python's arithmetic gives a complex number": 1}
    assert report(package, name, Case(arguments | {"a": 0.5}, "one element"), change=off).failures


def test_a_cast_that_overflows_can_give_anything(package, impatient):
    def elsewhere(result, x):
        return torch.where((x * 2).abs() < 2**31, result, 12345)

    case = Case({"x": F32}, SPECIAL)
    assert report(package, "to_int", case, change=elsewhere).ok
    assert report(package, "to_int", case, change=off).failures


def test_an_op_does_not_pass_on_empty_tensors_and_gradients_alone(package):
    cases = Case({"x": F32}), Case({"x": F32}, "empty"), Case({"x": F32}, form=GRADIENT)
    found = report(package, "never", *cases, change=off)
    assert (found.passed, found.failures, found.ok) == (2, [], False)
    assert "nothing could be compared" in found.lines()[1]


@pytest.fixture
def impatient(monkeypatch):
    """A failure takes long to confirm, so this tries one seed, and seeks no smaller input or advice."""
    monkeypatch.setattr("gemsgen.validate.compare.NOISE_SEEDS", 1)
    monkeypatch.setattr("gemsgen.validate.trial.Trial._check_one_element", lambda *_: None)
    monkeypatch.setattr("gemsgen.validate.advice.keys_that_avoid", lambda *_: ())


@pytest.mark.share(2)
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("power", Case({"x": I64}, SPECIAL)),
        ("centered", Case({"x": I64, "y": I64}, SPECIAL)),
        ("add_noise", Case({"a": U8, "x": F64, "noise": U8})),
        ("fake_quant", Case({"x": F32, "s": F32}, KINKS, GRADIENT)),
        ("levels", Case({"bits": F32}, "transposed")),
        ("normed", Case({"x": F32, "w": F32}, "outer product", GRADIENT)),
        ("attend", Case({"x": F32, "v": F32}, "outer product", GRADIENT)),
        ("focal", Case({"x": F32, "gamma": F64, "t": F32}, "with a row", GRADIENT)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_right_kernel_passes_and_a_wrong_one_does_not(package, request, name, case):
    assert report(package, name, case).passed == 1
    request.getfixturevalue("impatient")
    assert report(package, name, case, change=off).failures


@pytest.mark.parametrize(
    ("name", "cases", "change", "flags"),
    [
        ("magnitude", [Case({"x": F32})], lambda result, x: result, ["--domain"]),
        ("levels", [Case({"bits": U8}, "one element")], off, ["--dtypes"]),
        ("fake_quant", [Case({"x": 3, "s": F32}, "one element")], off, ["--signature"]),
        ("levels", [Case({"bits": dtype}, "one element") for dtype in (U8, F32)], off, []),
    ],
)
def test_a_failure_says_what_would_settle_it(package, name, cases, change, flags):
    found = report(package, name, *cases, change=change)
    assert len(found.failures) == len(cases)
    assert [line.split("new-op: ")[1].split()[0] for line in found.lines() if "settle" in line] == flags

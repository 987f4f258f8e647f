"""The validator on formulas with reductions: it finds calls for them, and fails just the wrong kernels."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn, tensor

from gemsgen.runtime.planning.rows import layout as row_layout
from gemsgen.validate import row_cases
from gemsgen.validate.case import GRADIENT, error_of
from gemsgen.validate.cases import cases
from gemsgen.validate.gradients import GradientOracle, GradientTrial, check_gradients
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.search import natural_case
from gemsgen.validate.trial import Trial

RMS = "h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)"
FLOATING = 'dtypes = "floating"'
SPECS = {
    "total": ("x: Tensor", "x.sum(-1)"),
    "peak": ("x: Tensor", "x.amax(-1)"),
    "first": ("x: Tensor", "(x * 0.3).argmax(-1)"),
    "spread": ("x: Tensor", "x.var(-1)"),
    "shares": ("x: Tensor", "x.softmax(-1)"),
    "rms": ("x: Tensor, weight: Tensor", f"h = x.float()\nweight * ({RMS}).to(x.dtype)"),
    "added": ("x: Tensor, y: Tensor", f"s = x + y\nh = s.float()\n({RMS}).to(x.dtype), s", FLOATING),
    "fp8": ("x: Tensor", "s = x.abs().amax(-1, keepdim=True) / 448\n(x / s).to(torch.float8_e4m3fn), s"),
    "picked": ("x: Tensor, k: Tensor", "x.gather(-1, k.unsqueeze(-1))"),
    "loss": ("x: Tensor, y: Tensor", "F.cross_entropy(x, y, ignore_index=-7)"),
    "hot": ("y: Tensor, n: int = 5", "F.one_hot(y, n) + torch.arange(n)"),
    "channels": ("x: Tensor, w: Tensor", "x / x.norm(2, 1, True) * w[:, None, None]"),
    "typed": ("x: Tensor, dims: Sequence[int], dtype: torch.dtype", "x.sum(dims, dtype=dtype)"),
    "pair": ("x: Tensor", "values, indices = x.max(0)\nvalues, indices, torch.min(x, dim=-1).values"),
    "noisy": ("x: Tensor", "F.layer_norm(F.dropout(x, 0.25), x.shape[-1:])"),
    "spelled": (
        "x: Tensor",
        "x.exp().sum(-1).log()",
        'grad.x = "grad * exp(x - result)"',
        "domain = [-9, 9]",
    ),
}


@pytest.fixture(scope="module")
def package(package_of):
    tables = (
        "\n".join([f'[{name}]\nsignature = "{signature}"\nformula = """\n{formula}\n"""', *more])
        for name, (signature, formula, *more) in SPECS.items()
    )
    return package_of("\n".join(tables))


def oracle_of(package, name):
    return Oracle(package.entries[name], package.entries)


def first_failure(package, name, function):
    """Runs the quick cases of rows on a function in the op's place, and describes the first that fails."""
    ops, oracle = SimpleNamespace(**{name: function}), oracle_of(package, name)
    outcomes = (
        check_gradients(ops, oracle, DEVICE, case)
        if case.form == GRADIENT
        else Trial(ops, oracle, DEVICE).run(case)
        for case in row_cases.of_rows(oracle, quick=True)
        if case.layout == "in order" and all(map(all, case.shapes.values()))
    )
    return next((each.case for each in outcomes if each.verdict == "failed"), "")


def padded(x):
    return F.pad(x, (0, row_layout.power_of_two(x.shape[-1]) - x.shape[-1]))


def inverse_rms(x):
    return torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)


def one_pass_variance(x):
    wide = x.double().var(-1).float()
    narrow = ((x * x).mean(-1) - x.mean(-1) ** 2) * x.shape[-1] / max(x.shape[-1] - 1, 1)
    return torch.where(x.mean(-1) > 100, narrow, wide)


WRONG = {
    "padding in a total": ("shares", lambda x: padded(x).softmax(-1)[..., : x.shape[-1]].contiguous(), "65)"),
    "padding in a maximum": ("peak", lambda x: padded(x).amax(-1), "65)"),
    "a lost term of a long row": ("total", lambda x: x[..., :16384].sum(-1), "16385)"),
    "a total in float16": ("total", lambda x: x.sum(-1).half().float(), ""),
    "a biased variance": ("spread", lambda x: x.var(-1, correction=int(x.shape[-1] < 9999)), "16385)"),
    "a variance in one pass": ("spread", one_pass_variance, "a large mean"),
    "a tie for the last index": ("first", lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1), "ties"),
    "a tie's gradient not shared": ("peak", lambda x: x.max(-1).values, "ties; gradient"),
    "a NaN dropped": ("peak", lambda x: x.nan_to_num(0, math.inf, -math.inf).amax(-1), "a few NaNs"),
    "zeros for a row of -inf": ("shares", lambda x: x.softmax(-1).nan_to_num(0), "rows of -inf"),
    "a missing gradient term": ("rms", lambda x, w: w * (x * inverse_rms(x).detach()), "gradient"),
    "a slightly wrong epsilon": ("rms", lambda x, w: F.rms_norm(x, w.shape, w, 1e-4), ""),
    "an ignored target counted": (
        "loss",
        lambda x, y: F.cross_entropy(x, y, ignore_index=-7, reduction="none").mean(),
        "",
    ),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(("name", "function", "case"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_fails(package, name, function, case):
    found = first_failure(package, name, function)
    assert found and case in found


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("total", lambda x: sum(part.sum(-1) for part in x.flip(-1).tensor_split(7, -1))),
        ("shares", lambda x: (e := (x - x.amax(-1, keepdim=True).detach()).exp()) / e.sum(-1, keepdim=True)),
        ("rms", lambda x, w: x * w / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-5).sqrt()),
    ],
)
def test_another_order_passes(package, name, function):
    assert not first_failure(package, name, function)


@pytest.mark.parametrize(("is_near_halfway", "is_right"), [(True, True), (False, False)])
def test_a_float8_can_be_a_step_off_only_near_halfway(package, is_near_halfway, is_right):
    x = tensor([[448, 17.000002 if is_near_halfway else 17.1]])
    ops = SimpleNamespace(fp8=lambda x: (tensor([[448.0, 16]]).to(torch.float8_e4m3fn), tensor([[1.0]])))
    assert (Trial(ops, oracle_of(package, "fp8"), DEVICE).check({"x": x}) is None) == is_right


def test_a_cast_of_one_result_gives_another_no_allowance(package):
    ops = SimpleNamespace(fp8=lambda x: (package.ops.fp8(x)[0], package.ops.fp8(x)[1] * 1.00001))
    assert "output 1" in Trial(ops, oracle_of(package, "fp8"), DEVICE).check({"x": randn(3, 8)})


def test_a_backward_pass_may_read_a_rounded_result(package):
    arguments = {name: randn(16, 64, dtype=torch.bfloat16) for name in ("x", "y", "grad 0", "grad 1")}
    oracle = GradientOracle(oracle_of(package, "added"), ["x", "y"])
    assert GradientTrial(package.ops, oracle, DEVICE).check(arguments) is None
    oracle.reading_results = lambda arguments: ()
    assert GradientTrial(package.ops, oracle, DEVICE).check(arguments) is not None


@pytest.mark.parametrize("name", ["picked", "hot", "typed", "pair", "noisy", "spelled"])
@pytest.mark.share(8)
def test_a_right_kernel_passes(package, name):
    package.assert_valid(name)


@pytest.mark.parametrize(
    ("name", "shapes", "indices"),
    [
        ("rms", [(4, 6, 48), (48,)], {}),
        ("channels", [(4, 6, 48), (4,)], {}),
        ("picked", [(4, 6, 48), (4, 6)], {"k": (48, ())}),
        ("loss", [(6, 48), (6,)], {"y": (48, (-7,))}),
        ("hot", [(4, 6, 48)], {"y": (5, ())}),
    ],
)
def test_it_finds_shapes_and_the_range_of_an_index(package, name, shapes, indices):
    case = natural_case(oracle_of(package, name))
    assert list(case.shapes.values()) == shapes
    assert {key: (each.count, each.ignored) for key, each in case.indices.items()} == indices


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
def test_no_case_has_an_index_out_of_range(built_in, name):
    oracle = oracle_of(built_in, name)
    errors = [str(error_of(oracle, case)) for case in cases(oracle, quick=True)]
    assert errors.count("None") > 80 and not any("out of bounds" in error for error in errors)


def test_the_boundaries_are_those_of_the_schedules():
    """The validator shares no code with the runtime, so this ties its sizes to `row_layout`."""

    def kind(rows, width, layout, _):
        across = layout == row_cases.ACROSS
        tile = row_layout.tile(row_layout.Work(rows, width, across))
        if not row_layout.suits(rows, width, across):
            return "split over programs"
        if tile.is_streamed:
            return "streamed"
        if not row_layout.can_total(width, across):
            return "too wide for a weight's gradient"
        return "several programs" if rows > tile.rows else "one program"

    for name, boundary in row_cases.BOUNDARIES.items():
        if any(word in name for word in ("split", "streamed", "too wide", "several")):
            assert kind(*boundary) in name
    assert row_cases.BOUNDARIES["the widest in registers"].width == row_layout.WIDEST

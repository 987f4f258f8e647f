"""A scan writes specs, and the backend then takes its ops from their package alone."""

import json
import sys
import tomllib

import pytest
import support.compiled
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from conftest import DEVICE, ROOT, randn
from support.compiled import (
    Recorded,
    assert_near,
    calls_left,
    compiled,
    example,
    profiled,
    strict,  # noqa: F401
)
from torch import nn

import gemsgen
from gemsgen.capture import matching, region_ops
from gemsgen.cli import main
from gemsgen.spec import library


def test_scan_writes_specs_that_the_backend_then_uses(tmp_path, package_of):
    model, arguments = example()
    found = gemsgen.scan(model, *arguments)
    counts = {each.name: each.count for each in found.regions}
    assert counts == {"add_norm": 2, "gated_layer": 3, "fused_norm": 1, "tanh_cross_entropy": 1}
    assert "compiled.py:" in repr(found) and "linear: it is a matmul" in repr(found)
    found.write(tmp_path / "model.toml")
    text = (tmp_path / "model.toml").read_text()
    specs = tomllib.loads(text)
    assert specs["fused_norm"] | {"doc": ""} == {
        "signature": "x: Tensor, weight: Tensor",
        "formula": "variance = x.pow(2).mean(-1, keepdim=True)\n"
        "return weight * (x * torch.rsqrt(variance + 1e-06))\n",
        "layer": "Norm",
        "attributes": {"weight": "weight"},
        "dtypes": ["floating"],
        "shapes": {"x": [2, 3, 8], "weight": [8]},
        "doc": "",
    }
    assert text.count("rsqrt") == 1 and "fused_norm(input, weight)" in specs["add_norm"]["formula"]
    package = package_of(text.replace("variance", "mean_square").replace("F.silu", "F.gelu"))
    package.assert_valid("tanh_cross_entropy")
    with pytest.warns(gemsgen.SpecWarning, match="no op for these regions.*\n    gated_layer at compiled.py"):
        calls = calls_left(model, *arguments, compiler=Recorded(package=sys.modules[package.ops.__package__]))
    assert calls.count("add_norm") == 2 and "silu" in calls


def test_a_further_scan_keeps_the_edits_and_adds_what_is_missing(tmp_path):
    model, arguments = example()
    found, path = gemsgen.scan(model, *arguments), tmp_path / "model.toml"
    assert sorted(found.write(path)) == sorted(each.name for each in found.regions)
    renamed = (
        path.read_text()
        .replace("[fused_norm]", "# Reviewed.\n[rms]")
        .replace("fused_norm(", "rms(")
        .replace("variance", "mean_square")
    )
    path.write_text(renamed)
    assert found.write(path) == [] and path.read_text() == renamed

    changed = renamed.replace("F.silu", "F.gelu")
    path.write_bytes(saved := changed.replace("\n", "\r\n").rstrip().encode("utf-8-sig"))
    assert found.write(path) == ["gated_layer_2"] and path.read_bytes().startswith(saved)
    assert "F.silu" in tomllib.loads(path.read_text("utf-8-sig"))["gated_layer_2"]["formula"]

    path.write_text(broken := changed + "[unfinished")
    with pytest.raises(gemsgen.GemsgenError, match="model.toml"):
        found.write(path)
    assert path.read_text() == broken


def test_the_scan_command(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # the command adds the folder of the file
    arguments = [
        "scan",
        f"{support.compiled.__file__}:example",
        "-o",
        tmp_path / "m.toml",
        "--json",
        tmp_path / "m.json",
    ]
    arguments += ["--package", ROOT / "generated"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert "Wrote 4 specs" in result.output and "generated lacks fused_norm, " in result.output
    assert {each["name"] for each in json.loads((tmp_path / "m.json").read_text())["regions"]} == set(
        tomllib.loads((tmp_path / "m.toml").read_text())
    )
    result = CliRunner().invoke(main, ["scan", f"{support.compiled.__file__}:batch"])
    assert result.exit_code == 1 and "has to return a model and its arguments" in result.output


def test_a_package_without_the_casts_and_biases_still_serves(package_of):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8)).to(DEVICE)
    formula = "h = F.gelu(x, approximate='none')\nF.layer_norm(h, h.shape[-1:], weight=w, bias=b)"
    package = package_of(
        f"[own]\nsignature = 'x: Tensor, w: Tensor, b: Tensor'\nformula = {json.dumps(formula)}"
    )
    calls = calls_left(model, randn(4, 8), compiler=Recorded(package=package.ops))
    assert "own" in calls and "add" not in calls and not region_ops._built


class RMSNorm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(8)), eps

    def forward(self, x):
        h = x.to(torch.float32)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * h.to(x.dtype)


class Head(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.inner, self.norm, self.head = nn.Linear(8, 8, False), RMSNorm(eps), nn.Linear(8, 5, False)

    def forward(self, x, labels, count=None):
        logits = self.head(self.norm(x * self.inner(x))).float().view(-1, 5)
        if count is None:
            return F.cross_entropy(logits, labels.view(-1))
        return F.cross_entropy(logits, labels.view(-1), reduction="sum") / count


def head_example(dtype=torch.bfloat16, eps=1e-6, rows=2, count=None):
    labels = torch.randint(5, (rows, 3), device=DEVICE)
    return Head(eps).to(DEVICE, dtype), (randn(rows, 3, 8).to(dtype), labels, count)


def test_a_package_that_was_scanned_once_serves_other_runs(package_of):
    model, arguments = head_example()
    text = gemsgen.scan(model, *arguments).to_toml()
    assert text.count("rsqrt") == 1 and "bfloat16" not in text and "eps: float = 1e-06" in text
    package = package_of(text)
    layer = sys.modules[package.ops.__package__].layers.RMSNorm
    assert_near([layer.forward(model.norm, arguments[0])], [model.norm(arguments[0])])
    others = {"dtype": torch.float32, "eps": 0.1}
    for settings, autocasts in [(others | {"rows": 1}, False), (others | {"count": torch.tensor(4)}, True)]:
        (model, arguments), compiler = head_example(**settings), Recorded(package=package.ops, strict=True)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocasts):
            losses = [each(*arguments) for each in (torch.compile(model, backend=compiler), model)]
        assert_near(*([loss, *torch.autograd.grad(loss, model.parameters())] for loss in losses))
        assert not {"rsqrt", "cross_entropy"} & {*compiler.calls}


def test_strict_makes_a_missing_region_an_error(package_of):
    package = package_of(
        "[own]\nsignature = 'x: Tensor'\nformula = 'x.sin().cos()'\nrequires = ['x.ndim > 1']"
    )
    options = {"package": package.ops, "strict": True}
    with pytest.raises(Exception, match="no op for these regions, and 'strict' is set.*\n.*tanh_exp"):
        compiled(lambda x: x.sin().cos().tanh().exp(), options=options)(randn(4, 2))
    with pytest.raises(Exception, match="op raised, and 'strict' is set"):
        compiled(lambda x: x.sin().cos(), options=options)(randn(4))


def test_a_package_covers_the_sums_of_gradients(package_of):
    def function(x, weight):
        return sum(each.cumsum(0) @ weight for each in (x, x.flip(0), x.roll(1))).sum()

    x, weight = randn(6, 8).requires_grad_(), randn(8, 8)
    found = gemsgen.scan(function, x, weight)
    assert x.grad is None and "gradient_add" in [each.name for each in found.regions]
    options = {"package": package_of(found.to_toml()).ops, "strict": True, "check": True}
    fast = compiled(function, options=options)
    assert "add" not in profiled(lambda: fast(x, weight).backward())
    assert "gradient_add" in [each.name for each in gemsgen.report().regions]
    torch.testing.assert_close(x.grad / 2, torch.autograd.grad(function(x, weight), x)[0])


@pytest.mark.parametrize(
    ("signature", "formula", "serves"),
    [
        ("x: Tensor", "F.dropout((x.float() * 2).to(torch.float16), p=0.25).square()", True),
        ("x: Tensor, n: int, p: float", "F.dropout((x.to(torch.float) * n).type_as(x), p=p).square()", True),
        ("x: Tensor, d: dtype", "F.dropout((x.float() * 2).to(d), p=0.25, training=True).square()", True),
        ("x: Tensor", "F.dropout((x.float() * 2).half(), p=0.25, training=False).square()", False),
        ("x: Tensor, n: float", "F.dropout((x.float() * n).half(), p=0.25).square()", False),
        ("x: Tensor, n: int", "F.dropout((x.float() * n).half(), p=n).square()", False),
        ("x: Tensor", "F.dropout((x.float() * 2).bfloat16().half(), p=0.25).square()", False),
        ("x: Tensor", "F.dropout((x.double() * 2).half(), p=0.25).square()", False),
        ("x: Tensor", "F.dropout((x * 2).half(), p=0.25).square()", False),
        ("x: Tensor", "F.dropout((x.float() * 2).half().flatten(), p=0.25).square()", False),
    ],
)
def test_an_op_stands_only_for_steps_with_the_same_meaning(signature, formula, serves):
    assert serves == is_served(signature, formula, halves_with_dropout)


def test_two_draws_do_not_stand_for_one():
    assert is_served("x: Tensor", "h = F.dropout(x)\nh * h.exp()", one_draw)
    assert not is_served("x: Tensor", "F.dropout(x) * F.dropout(x).exp()", one_draw)


@pytest.mark.parametrize(
    ("more", "serves"),
    [
        ("[scaled]\nsignature = 'x: Tensor, s: int | float'\nformula = 'x * s'", True),
        ("[scaled]\nsignature = 'x: Tensor, s: float'\nformula = 'x * s'", False),
        ("[scaled]\nsignature = 'x: Tensor, s: int'\nformula = 'x * s'\ngrad.x = 'grad'", False),
        ("dtypes = ['integral']\n[scaled]\nsignature = 'x: Tensor, s: int'\nformula = 'x * s'", False),
    ],
)
def test_an_op_that_does_more_than_its_formula_says_stands_for_nothing(more, serves):
    assert serves == is_served("x: Tensor", "scaled(x, 2).round()", rounded, more)


def test_an_int_stays_an_int_if_the_parameter_takes_floats_too(package_of):
    own = package_of("[own]\nsignature = 'x: Tensor, s: int | float'\nformula = 'x * s + 1'").ops.own
    x = torch.arange(3, device=DEVICE)
    torch.testing.assert_close([own(x, 2), own(x, 0.5)], [x * 2 + 1, x * 0.5 + 1])


class CastBack(RMSNorm):
    def forward(self, x):
        h = x.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight).type_as(x)


def test_a_norm_that_ends_in_an_idle_cast_is_called_without_that(tmp_path):
    norm = CastBack(1e-6).to(DEVICE)
    found, path = gemsgen.scan(lambda x, y: x + norm(y), randn(4, 8), randn(4, 8)), tmp_path / "m.toml"
    assert len(found.write(path)) == 2 and found.write(path) == [] and path.read_text().count("type_as") == 1


def rounded(x):
    return (x * 2).round()


def halves_with_dropout(x):
    return F.dropout((x.float() * 2).half(), 0.25).square()


def one_draw(x):
    return (h := F.dropout(x)) * h.exp()


def is_served(signature, formula, function, more="", drafts={}):  # noqa: B006
    if function not in drafts:
        (region,) = gemsgen.scan(function, randn(4, 8).half()).regions
        (drafts[function],) = region.drafts.values()
    text = f"[own]\nsignature = '{signature}'\nformula = {json.dumps(formula)}\n{more}"
    patterns = matching.patterns_of(
        [(s, s.formula) for s in library.load({ROOT / "own.toml": text}).values()]
    )
    return any(
        each.name == "own" and matching.is_whole_match(each, drafts[function].results) for each in patterns
    )

"""A user can see what the backend does, and steer it."""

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
    calls_left,
    compiled,
    example,
    profiled,
    strict,  # noqa: F401
)
from torch import nn

import gemsgen
from gemsgen.capture import region_ops
from gemsgen.cli import main


def test_scan_writes_specs_that_the_backend_then_uses(tmp_path, package_of):
    model, arguments = example()
    found = gemsgen.scan(model, *arguments)
    counts = {each.name: each.count for each in found.regions}
    assert counts == {"add_norm": 2, "gated_layer": 3, "fused_norm": 1, "tanh_cross_entropy": 1}
    assert "compiled.py:" in repr(found) and "linear: it is a matmul" in repr(found)
    found.write(tmp_path / "model.toml")
    text = (tmp_path / "model.toml").read_text()
    assert tomllib.loads(text)["fused_norm"] | {"doc": ""} == {
        "signature": "x: Tensor, weight: Tensor",
        "formula": "variance = x.pow(2).mean(-1, keepdim=True)\n"
        "return weight * (x * torch.rsqrt(variance + 1e-06))\n",
        "dtypes": ["floating"],
        "shapes": {"x": [2, 3, 8], "weight": [8]},
        "doc": "",
    }
    package = package_of(text.replace("variance", "mean_square").replace("F.silu", "F.gelu"))
    package.assert_valid("tanh_cross_entropy")
    with pytest.warns(gemsgen.SpecWarning, match="no op for these regions.*\n    gated_layer at compiled.py"):
        calls = calls_left(model, *arguments, compiler=Recorded(package=sys.modules[package.ops.__package__]))
    assert calls.count("add_norm") == 2 and "silu" in calls


def test_a_further_scan_keeps_the_edits_and_adds_what_is_missing(tmp_path):
    model, arguments = example()
    found, path = gemsgen.scan(model, *arguments), tmp_path / "model.toml"
    assert found.write(path) == [each.name for each in found.regions]
    renamed = (
        path.read_text().replace("[fused_norm]", "# Reviewed.\n[rms]").replace("variance", "mean_square")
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
    assert "Wrote 4 specs" in result.output and "generated lacks add_norm, " in result.output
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


def test_the_report_has_the_regions_and_a_profile_shows_them():
    model, arguments = example()
    fast = compiled(model)
    ran = profiled(lambda: fast(*arguments).backward())
    counts = {each.name: each.count for each in gemsgen.report().regions}
    assert counts == {"add_norm": 2, "gated_layer": 3, "fused_norm": 1, "tanh_cross_entropy": 1}
    assert ran["gemsgen::gated_layer_backward"] == 3 and ran["gemsgen::tanh_cross_entropy"] == 1
    assert ("linear", "it is a matmul", 7) in [(e.step, e.reason, e.count) for e in gemsgen.report().left_out]


def test_every_step_that_is_left_out_has_a_reason_and_counts_in_the_share():
    def function(x, mean, variance):
        return F.relu(F.batch_norm(x, mean, variance, training=True)).cumsum(0).sin() * 2

    found = gemsgen.scan(function, randn(8, 4), randn(4), randn(4))
    assert {each.step: each.reason for each in found.left_out} == {
        "batch_norm": "a formula has no such function",
        "cumsum": "a formula has no such function",
        "relu": "an op would save no bytes",
    }
    # Five steps each read and write 128 bytes, and batch norm reads its statistics too.
    assert (found.fused_bytes, found.total_bytes) == (512, 1312) and "hold 39%" in repr(found)


def test_a_projection_is_no_part_of_the_share(monkeypatch):
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "256")
    found = gemsgen.scan(lambda h, w: (h @ w.T).tanh().sum(-1), randn(10, 4), randn(9, 4))
    assert "@" in found.to_toml() and found.fused_bytes == found.total_bytes


def test_scan_takes_meta_tensors():
    def function(q, gate):
        places = torch.arange(q.shape[2], device=q.device)
        return F.silu(gate) * F.scaled_dot_product_attention(q, q, q, places <= places[:, None])

    found = gemsgen.scan(function, *(torch.empty(64, 32, 512, 128, device="meta") for _ in "qg"))
    assert [each.spec["shapes"]["gate"] for each in found.regions] == [[64, 32, 512, 128]]


def test_an_excluded_region_stays_in_eager():
    model, arguments = example()
    calls = calls_left(model, *arguments, compiler=Recorded(exclude=["gated_layer", "gated"]))
    assert calls.count("silu") == 3 and "rsqrt" not in calls
    assert "its region gated_layer is excluded" in repr(gemsgen.report())
    assert repr(gemsgen.report()).endswith(".\nNo region is named gated, which is excluded.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"exlude": []}}, "did you mean exclude"),
        ({"options": {"exclude": 3}}, "a list of the names"),
        ({"options": {"check": "no"}}, "True or False"),
        ({"mode": "reduce_overhead"}, "did you mean reduce-overhead"),
    ],
)
def test_a_bad_option_is_named(settings, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **settings)(randn(2))


def test_a_check_passes_and_changes_nothing():
    def function(x, total):
        torch._foreach_add_([total], 1)
        return F.dropout(F.silu(x) * total @ x.T) * 2

    def step(**options):
        torch.manual_seed(0)
        total = torch.zeros(8, device=DEVICE)
        return compiled(function, options=options)(x, total), total

    x = randn(4, 8).requires_grad_()
    torch.testing.assert_close(step(check=True), step())
    assert "was not checked, because it draws" in repr(gemsgen.report())


@pytest.mark.parametrize(
    ("wrong", "what"),
    [
        (lambda x, y: x * y, "result 0"),
        (lambda x, y: F.silu(x) * (y.detach() + (y - y.detach()) * 1.01), "gradient"),
    ],
)
def test_a_check_finds_a_wrong_op(wrong, what):
    def function(x, y):
        return F.silu(x) * y

    arguments = [randn(4, 8).requires_grad_() for _ in "xy"]
    compiled(function, options={"check": True})(*arguments)
    region_ops._built.update({key: op._replace(function=wrong) for key, op in region_ops._built.items()})
    torch.compiler.reset()
    with pytest.raises(gemsgen.GemsgenError, match=f"test_report.py.* another {what}"):
        compiled(function, options={"check": True})(*arguments)

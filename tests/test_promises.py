"""What users wrote or stored with a release keeps working. That release wrote the files in `released/`."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from conftest import DEVICE, PYTHONPATH, ROOT, Package, randn
from torch.utils.flop_counter import FlopCounterMode

import gemsgen
from gemsgen.cli import main

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "released").glob("*/specs.toml"))

# A library op is named after its package, so this needs a process in which `generated` is the user's.
LOAD_PROGRAMS = """
import sys, torch, torch.nn.functional as F, gemsgen
from generated import ops

for name in dir(ops):
    getattr(ops, name)
gemsgen.op("x ** 3 * k", signature="x: Tensor, k: float = 2.0", name="cube")

def turn(x, angle):
    re, im = x.chunk(2, dim=-1)
    return torch.cat((re * angle.cos() - im * angle.sin(), re * angle.sin() + im * angle.cos()), dim=-1)

x, angle = torch.randn(4, 16, requires_grad=True), torch.randn(8)
expected = {
    "forward": F.mse_loss(turn((x + 0.5) * torch.sigmoid(2 * (x + 0.5)), angle), x * x),
    "backward": torch.autograd.grad(turn(F.silu(x), angle), x, x.cos())[0],
    "live": x ** 3 * 2,
}
for name, result in expected.items():
    program = torch.export.load(f"{sys.argv[1]}/{name}.pt2")
    torch.testing.assert_close(program.module()(x.detach(), angle), result)
    print(name)
"""


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A user's folder as the release left it."""
    shutil.unpack_archive(release / "generated.zip", tmp_path)
    shutil.copy(release / "specs.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(*args):
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def statements(source):
    """Without their line breaks."""
    return set(map(ast.unparse, ast.parse(source).body))


def test_the_names_commands_and_functions_are_still_there(release):
    released = json.loads((release / "interface.json").read_text())
    flags = {f"{name} {flag}" for name, each in main.commands.items() for p in each.params for flag in p.opts}
    assert set(released["names"]) <= set(gemsgen.__all__)
    assert set(released["flags"]) <= flags
    functions = statements((ROOT / "generated" / "ops.pyi").read_text())
    assert statements("\n".join(released["functions"])) <= functions


def test_list_show_and_validate_read_a_stored_package(stored):
    assert "descend(param: Tensor, grad: Tensor, lr: float)\n" in command("list")
    shown = command("show", "turn")
    assert {"turn_kernel", "turn_backward_kernel"} <= set(re.findall(r"@triton.jit\ndef (\w+)", shown))
    assert "def bind" not in shown
    assert "all passed" in command(
        "validate", "--quick", "--specs", "specs.toml", "square", "turn", "descend"
    )


def test_a_build_replaces_a_stored_package_with_one_that_does_the_same(stored):
    old = Package(shutil.copytree(stored / "generated", stored / "kept"))
    command("build", "specs.toml")
    command("build", "specs.toml", "--check")
    new = Package(stored / "generated")
    assert new.entries == old.entries
    new_stub, old_stub = ((stored / folder / "ops.pyi").read_text() for folder in ("generated", "kept"))
    assert statements(new_stub) == statements(old_stub)

    def results(ops):
        torch.manual_seed(0)
        x, angle = randn(4, 16).requires_grad_(), randn(8).requires_grad_()
        loss = ops.squared_error(ops.turn(ops.swish(ops.noisy(x), 0.5, 2.0), angle), ops.square(x))
        gradients = torch.autograd.grad(loss, (x, angle))
        return loss, gradients, ops.descend_foreach([x.detach(), angle.detach()], list(gradients), 0.1)

    # Without a mode, the package of 796943c draws other random numbers on a GPU.
    with FlopCounterMode(display=False):
        expected = results(old.ops)
    torch.testing.assert_close(results(new.ops), expected)


def test_exported_programs_load_after_a_rebuild(release, stored):
    command("build", "specs.toml")
    settings = {"GEMSGEN_BACKEND": "interpreter", "GEMSGEN_CACHE_DIR": str(stored), "PYTHONPATH": PYTHONPATH}
    run = subprocess.run(
        [sys.executable, "-c", LOAD_PROGRAMS, release],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert run.stdout.split() == ["forward", "backward", "live"], run.stderr


WITH_PICKLES = ROOT / "tests" / "released" / "1a0cdd5"
RESULTS = {
    name: torch.tensor(each) for name, each in json.loads((WITH_PICKLES / "results.json").read_text()).items()
}


def test_a_saved_model_computes_what_it_did():
    model = torch.load(WITH_PICKLES / "model.pt", weights_only=False)
    for name in ("cube", "gated", "mixed"):
        torch.testing.assert_close(getattr(model, name)(RESULTS["x"].to(DEVICE)).cpu(), RESULTS[name])


def test_an_ambiguous_method_is_refused_until_it_is_migrated(tmp_path):
    file = shutil.copy(WITH_PICKLES / "names.toml", tmp_path)
    with pytest.raises(gemsgen.SpecError, match="gemsgen migrate"):
        gemsgen.load(file)
    assert command("migrate", file) == f"Rewrote {file}\n"
    assert command("migrate", file) == "Nothing has to change\n"
    expected = (WITH_PICKLES / "names.toml").read_text()
    for old, new in {
        "= (x + 1).norm().norm()": "= norm(norm(x + 1))",
        "h.mean() +": "torch.Tensor.mean(h) +",
        "* x.norm()": "* norm(x)",
    }.items():
        expected = expected.replace(old, new)
    assert (tmp_path / "names.toml").read_text() == expected
    ops, x = gemsgen.load(file), RESULTS["x"].to(DEVICE, copy=True).requires_grad_()
    torch.testing.assert_close(ops.mixed(x).cpu(), RESULTS["mixed"])
    torch.testing.assert_close(torch.autograd.grad(ops.sloped(x).sum(), x)[0], 2 * x)


def test_a_migrated_op_in_place_and_its_validation(tmp_path, package_of):
    file = tmp_path / "ops.toml"
    text = """
        [norm]
        formula = "x * 2"
        [add]
        formula = "x - y"
        [cumsum]
        formula = "x + 1"
        [f]
        formula = "h = x * 1; h.norm_(); h.add_(y); h.cumsum()"
    """
    file.write_text(text)
    command("migrate", str(file))
    package, x, y = package_of(file.read_text()), randn(5), randn(5)
    torch.testing.assert_close(package.ops.f(x, y), 2 * x + y + 1)
    package.assert_valid("f")


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("from torch import norm\\ndef f(x): return x.norm()", "rename that"),
        ("(x + 1).norm_()", "assign x \\+ 1"),
    ],
)
def test_a_call_that_cannot_be_rewritten_leaves_its_file_alone(tmp_path, formula, advice):
    (file := tmp_path / "ops.toml").write_text(
        text := f'[norm]\nformula = "x * 2"\n[f]\nformula = "{formula}"'
    )
    result = CliRunner().invoke(main, ["migrate", str(file)])
    assert result.exit_code == 1 and re.search(advice, result.output)
    assert file.read_text() == text

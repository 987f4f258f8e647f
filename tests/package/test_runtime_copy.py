"""A package holds the parts of the runtime that its ops can reach, and no others."""

import subprocess
import sys

import pytest
import torch
from conftest import randn, rendered
from support.formulas import Formula, assert_all_forms, specs

from gemsgen.package import build


def held(formula, folder):
    files = rendered(f'[f]\nformula = "{formula}"')
    prefix = f"_runtime/{folder}/"
    return {path.removeprefix(prefix).removesuffix(".py") for path in files if path.startswith(prefix)}


def test_plain_arithmetic_brings_no_special_function_and_no_random_numbers():
    assert held("x * y + 1", "special") == set()
    assert held("x * y + 1", "arithmetic").isdisjoint({"philox", "powers", "trigonometry", "bitwise", "fast"})


@pytest.mark.parametrize(
    ("formula", "folder", "needed", "other"),
    [
        ("lgamma(x)", "special", "gamma_functions", "bessel"),
        ("log_ndtr(x)", "special", "error_functions", "gamma_functions"),
        ("x ** y", "arithmetic", "powers", "philox"),
        ("x * rand_like(x)", "arithmetic", "philox", "powers"),
    ],
)
def test_a_function_brings_its_own_module(package_of, formula, folder, needed, other):
    assert needed in held(formula, folder) and other not in held(formula, folder)
    x, y = randn(40).abs(), randn(40)
    result = package_of(f'[f]\nformula = "{formula}"').ops.f(*(x, y)[: 1 + ("y" in formula)])
    assert result.shape == x.shape and result.isfinite().all()


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ('formula = "x.sum(-1)"', "planning/rows/launch.py"),
        ('formula = "x.cumsum(-1)"', "planning/ordered/launch.py"),
        ('formula = "F.embedding(x, y)"', "planning/scattered/launch.py"),
        ('formula = "x.flip(0) + x"', "planning/core/views.py"),
        ('formula = "F.linear(x, w).logsumexp(-1)"', "planning/projections/steps.py"),
        ('formula = "x + y"\nforeach = true', "planning/lists.py"),
    ],
)
def test_a_schedule_comes_only_with_an_op_that_needs_it(spec, path, tmp_path):
    assert f"_runtime/{path}" not in rendered('[f]\nformula = "x + y"')
    files = rendered(f"[f]\n{spec}")
    assert f"_runtime/{path}" in files
    pytest.importorskip("ruff")
    build.write(files, tmp_path / "package")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", tmp_path / "package"]
    run = subprocess.run(command, capture_output=True, text=True)  # no name is undefined or unused
    assert run.returncode == 0, run.stdout


def test_a_module_has_only_the_functions_that_are_used(package_of):
    spec = '[f]\nformula = "(x * x).mean(-1, keepdim=True).rsqrt() * x"'
    files = rendered(spec)
    assert "def over(" in files["_runtime/shapes/reductions.py"]
    assert "def gather_source(" not in files["_runtime/shapes/reductions.py"]
    assert sum(text.count("\n") for text in files.values()) < 11_150
    x = randn(3, 5, 40).requires_grad_()
    got = torch.func.vmap(torch.func.grad(lambda each: package_of(spec).ops.f(each).sin().sum()))(x)
    (wanted,) = torch.autograd.grad(torch.nn.functional.rms_norm(x, (40,), eps=0).sin().sum(), x)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("text", ["x / x.mean() + y", "(x * y).sum(-1, keepdim=True) * y + y.sum()"])
def test_vmap_needs_no_module_that_only_views_bring(package_of, text):
    formula = Formula(text, x=(3, 4, 5), y=(5,))
    assert_all_forms(package_of(specs({"f": formula})).ops, "f", formula)


def test_a_pull_request_folds_the_runtime_away_and_not_the_kernels(tmp_path):
    build.write(rendered('[f]\nformula = "x + 1"'), folder := tmp_path / "package")
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    paths = [folder / "_runtime" / "shapes" / "meta.py", folder / "_kernels" / "f.py"]
    marks = subprocess.check_output(
        ["git", "check-attr", "linguist-generated", *paths], cwd=tmp_path, text=True
    )
    assert [line.rpartition(" ")[2] for line in marks.splitlines()] == ["set", "unspecified"]


def test_a_rebuild_removes_the_modules_that_are_no_longer_used(package_of):
    folder = package_of('[f]\nformula = "lgamma(x)"').folder
    assert (folder / "_runtime" / "special").is_dir()
    build.write(rendered('[f]\nformula = "x + 1"'), folder)
    assert not (folder / "_runtime" / "special").exists()

"""Installed from a wheel or from a git URL, gemsgen works away from the checkout. So does a package."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from click.testing import CliRunner
from conftest import ROOT, rendered

from gemsgen.cli import main
from gemsgen.package import build

pytest.importorskip("hatchling")


def run(*command, cwd, **env):
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_pip_leaves_the_triton_of_torch_alone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not [each for each in project["dependencies"] if "triton" in each]
    assert project["optional-dependencies"]["triton"][0].startswith("triton")


@pytest.mark.share(2)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_new_op_works_when_installed(tmp_path, source):
    project, site, work = tmp_path / "project", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=project)
        (target,) = (project / "dist").glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
            run("git", *command, cwd=project)
        target = f"git+{project.as_uri()}"
    install = (
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        target,
    )
    run(sys.executable, "-m", "pip", *install, cwd=tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "gemsgen",
    }
    shutil.rmtree(project)

    # -S leaves out the .pth files, and with them an editable install of the checkout.
    python, libraries = (sys.executable, "-S"), sysconfig.get_path("purelib")
    work.mkdir()
    command = (
        site / "bin" / "gemsgen",
        "new-op",
        "hardswish",
        "--formula",
        "x * clamp(x + 3, 0, 6) / 6",
        "--dtypes",
        "float32",
    )
    assert "all passed" in run(*python, *command, cwd=work, PYTHONPATH=f"{site}{os.pathsep}{libraries}")

    code = "from gemsgen import ops; import torch; print(ops.swiglu(*torch.zeros(2, 1)).item())"
    environment = {"PYTHONPATH": f"{site}{os.pathsep}{libraries}", "GEMSGEN_BACKEND": "interpreter"}
    assert source == "git" or run(*python, "-c", code, cwd=work, **environment) == "0.0\n"

    (work / "mine").mkdir()
    (work / "generated").rename(work / "mine" / "kernels")
    code = """
import sys, torch
sys.modules["gemsgen"] = None
from mine.kernels import ops
print(ops.hardswish(torch.tensor([3.0])).item())
"""
    assert run(*python, "-c", code, cwd=work, PYTHONPATH=libraries, GEMSGEN_BACKEND="interpreter") == "3.0\n"


def test_the_commands_work_on_a_package_from_a_default_setuptools_wheel(tmp_path):
    def command(*args):
        result = CliRunner().invoke(main, [*args, "--package", str(installed)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    doc = 'Quotes """ and \\" and \\'
    build.write(
        rendered(f"[f]\nformula = '-x'\ndtypes = 'int8'\ndoc = '{doc}'"), tmp_path / "mine" / "kernels"
    )
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    run(sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('.')", cwd=tmp_path)
    shutil.unpack_archive(*tmp_path.glob("*.whl"), tmp_path / "site", "zip")
    installed = tmp_path / "site" / "mine" / "kernels"
    (installed / "ops.pyi").unlink(missing_ok=True)  # as setuptools does before version 69
    assert command("list") == "f(x: Tensor | Scalar)\n"
    assert doc in command("show", "f")
    assert "all passed" in command("validate", "--quick")
    (tmp_path / "ops.toml").write_text('[g]\nformula = "x"')
    command("build", str(tmp_path / "ops.toml"))
    assert command("list") == "g(x: Tensor | Scalar)\n"

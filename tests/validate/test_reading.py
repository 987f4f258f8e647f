"""The validator notices a reader that misreads Python, although its own eager formula uses that reader."""

import ast

import pytest
import tomlkit
from click.testing import CliRunner

from gemsgen.cli import main
from gemsgen.spec.python.statements import Statements
from gemsgen.validate.eager_formula import parsed

MODEL = """
import torch
from torch import nn
from missing_package import launch

SCALE = 0.5
SCALE = SCALE * 3
STARTED = launch()
open("ran", "w")

def shifted(h, by=SCALE, unused=None):
    h -= by
    return h

class Base(nn.Module):
    def __init__(self, started=launch()):
        open("ran", "w")

    def forward(self, x):
        return shifted(x * self.config.gain)

class Layer(Base):
    def forward(self, x):
        with torch.no_grad():
            top = x.abs().amax(-1, keepdim=True)
        return super().forward(x) / top * self.weight
"""


def subtraction_as_addition(node):
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Sub):
        return ast.copy_location(ast.AugAssign(node.target, ast.Add(), node.value), node)
    return node


def without_contexts(node):
    return (
        ast.copy_location(ast.If(ast.copy_location(ast.Constant(True), node), node.body, []), node)
        if isinstance(node, ast.With)
        else node
    )


def arms_swapped(node):
    return (
        ast.copy_location(ast.If(node.test, node.orelse, node.body), node)
        if isinstance(node, ast.If)
        else node
    )


@pytest.fixture
def misread(monkeypatch):
    def install(change):
        read = Statements._statement
        monkeypatch.setattr(Statements, "_statement", lambda self, node, rest: read(self, change(node), rest))
        parsed.cache_clear()

    yield install
    parsed.cache_clear()


@pytest.mark.share(6)
@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        (
            "def f(x, y):\n    h = x * 2\n    h -= y\n    return h",
            subtraction_as_addition,
            "output 0 differs",
        ),
        ("h = sigmoid(x)\nh = h * 1\nh -= y\nh", subtraction_as_addition, "output 0 differs"),
        (
            "def f(x):\n    h = F.dropout(x, 0.5)\n    h -= x\n    return h",
            subtraction_as_addition,
            "output 0 differs",
        ),
        (
            "def f(x):\n    with torch.no_grad():\n        s = x * 2\n    return x * s",
            without_contexts,
            "the gradient of x",
        ),
        (
            "def f(x):\n    if True:\n        return x * 2\n    else:\n        return x * 3",
            arms_swapped,
            "line 3, which the compiler left out",
        ),
    ],
)
def test_a_misread_formula_fails(package_of, misread, formula, change, message):
    text = tomlkit.dumps({"f": {"formula": formula, "dtypes": ["float32"]}})
    package_of(text).assert_valid("f")
    misread(change)
    failures = package_of(text).validate("f").failures
    assert failures
    assert all("gemsgen has misread the source" in each.detail for each in failures)
    assert message in failures[0].detail


@pytest.mark.share(2)
@pytest.mark.parametrize(
    "change", [None, subtraction_as_addition, pytest.param(without_contexts, marks=pytest.mark.exhaustive)]
)
def test_a_function_from_a_file_is_compared_with_that_file(tmp_path, monkeypatch, misread, change):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    if change:
        misread(change)
    run = CliRunner().invoke(main, ["new-op", "layer", "--from", "model.py:Layer", "--dtypes", "float32"])
    assert (run.exit_code, "misread the source" in run.output) == (int(bool(change)), bool(change)), (
        run.output
    )
    assert (tmp_path / "specs").exists() == (not change)
    assert not (tmp_path / "ran").exists()

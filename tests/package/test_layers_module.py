"""The keys `layer` and `attributes`, and the module `layers` that a package gets from them."""

import ast
import importlib
import inspect
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomlkit
import torch
from click.testing import CliRunner
from conftest import Package, randn, rendered

from gemsgen.cli import main
from gemsgen.errors import GemsgenError, SpecError, SpecWarning
from gemsgen.package import changes, scaffold

NORM = {"signature": "x: Tensor, weight: Tensor, eps: float = 1e-6", "formula": "x * weight + eps"}


def spec(**keys):
    return tomlkit.dumps({"f": {"layer": "Norm", **keys}})


def layers_of(package):
    return importlib.import_module(package.ops.__package__).layers


@pytest.mark.parametrize(
    ("keys", "arguments", "result"),
    [
        (NORM, "self, x", "ops.f(x, self.weight, self.eps)"),
        (NORM | {"attributes": {}}, "self, x, weight, eps=1e-06", "ops.f(x, weight, eps)"),
        (
            NORM | {"attributes": {"weight": "blocks.0.weight"}},
            "self, x, eps=1e-06",
            "ops.f(x, self.blocks[0].weight, eps)",
        ),
        ({"formula": "x * self.norm.weight + y"}, "self, x, y", "ops.f(x, self.norm.weight, y)"),
        ({"formula": "x * self.a + y", "attributes": {"y": "b"}}, "self, x", "ops.f(x, self.a, self.b)"),
        ({"formula": "def forward(self, x, y): return x * y"}, "self, x, y", "ops.f(x, y)"),
        ({"formula": "def scaled(x, weight): return x * weight"}, "self, x", "ops.f(x, self.weight)"),
        (
            {"formula": "def forward(self, x, *, k=2.0): return x * k * self.scale"},
            "self, x, *, k=2.0",
            "ops.f(x, k=k, scale=self.scale)",
        ),
        ({"formula": "def forward(self, x): return (x * 2,)"}, "self, x", "(ops.f(x),)"),
    ],
)
def test_what_forward_takes_and_what_it_reads_from_self(keys, arguments, result):
    forward = ast.parse(rendered(spec(**keys))["layers.py"]).body[-1].body[-1]
    assert ast.unparse(forward) == f"def forward({arguments}):\n    return {result}"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('layer = "A B"', "ops.toml:3: f.layer: 'A B' cannot name a class"),
        ('layer = "class"', "ops.toml:3: f.layer: 'class' cannot name a class"),
        ('layer = "nn"', "ops.toml:3: f.layer: 'nn' cannot name a layer"),
        ("layer = true", "ops.toml:3: f.layer: expected a string"),
        ("attributes = {}", "ops.toml:3: f.attributes: only a layer has attributes"),
        ('layer = "A"\nattributes = ["weight"]', "ops.toml:4: f.attributes: expected a table"),
        (
            'layer = "A"\nattributes.wieght = "w"',
            "ops.toml:4: f.attributes: unknown parameter wieght: did you",
        ),
        ('layer = "A"\nattributes.weight = "w()"', "ops.toml:4: f.attributes: expected a dotted path"),
        ('layer = "A"\nattributes.weight = "a..b"', "ops.toml:4: f.attributes: expected a dotted path"),
        ('layer = "A"\nattributes.weight = "self.w"', "so write 'w' and not 'self.w'"),
        ('[g]\nformula = "self * 2"\nlayer = "A"', "ops.toml:5: g.layer: the op has a parameter named self"),
        (
            'layer = "A"\n[g]\nformula = "x"\nlayer = "A"',
            "ops.toml:6: g.layer: A is already the layer of f, at ops.toml:3",
        ),
    ],
)
def test_a_bad_key_is_reported_at_its_line(lines, message):
    with pytest.raises(SpecError) as error:
        rendered(f'[f]\nformula = "x * weight"\n{lines}')
    assert message in str(error.value)


def test_awkward_names_defaults_and_docs_work_and_compile(package_of):
    doc = 'Ends """ here \\n.\nraise SystemExit'
    signature = "ops: Tensor, nn: Tensor, top: float = math.inf, dtype: torch.dtype = torch.float64"
    formula = "(ops * nn).clamp(max=top).to(dtype)"
    package = package_of(spec(signature=signature, formula=formula, attributes={"nn": "a.1.b"}, doc=doc))
    layer, x, weight = layers_of(package).Norm(), randn(4), randn(4)
    layer.a = [None, SimpleNamespace(b=weight)]
    assert inspect.getdoc(layer) == doc
    torch.testing.assert_close(layer(ops=x), (x * weight).double())
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, 0.25), (x * weight).clamp(max=0.25).double())


def test_only_a_package_with_a_layer_has_the_module():
    assert "layers.py" not in (files := rendered('[f]\nformula = "x"'))
    assert "layers" not in files["__init__.py"]


def test_importing_the_package_does_not_import_torch(package_of):
    code = "import sys, generated; print('torch' in sys.modules, hasattr(generated, 'other'))"
    folder = package_of(spec(**NORM)).folder.parent
    run = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert run.stdout == "False False\n", run.stderr


def test_a_change_to_the_attributes_makes_the_package_stale(package_of):
    folder = package_of(spec(**NORM)).folder
    assert changes.check_is_current(folder, {Path("ops.toml"): spec(**NORM)}, are_its_own=True)
    with pytest.raises(GemsgenError, match="changed: f"):
        changes.check_is_current(folder, {Path("ops.toml"): spec(**NORM, attributes={})}, are_its_own=True)


MODEL = """
class Scale(nn.Module):
    def forward(self, x, shift=0.5):
        return x * self.inner.weight + shift

    def half_of(self, x):
        return x / 2

class Gate(nn.Module):
    def forward(self, gate, up):
        return gate * up

class Open(nn.Module):
    def forward(self, x, **kwargs):
        return x * 2

class Renamed(nn.Module):
    def forward(self, out):
        return out * 2
"""


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)


def added(name, target):
    """Saves the spec that `new-op` would write, without the slow validation, and returns its keys."""
    fields = scaffold.fields_from(f"model.py:{target}", name, {})
    path, text, _ = scaffold.added(Path("specs"), Path("generated"), name, fields, force=True)
    scaffold.save(path, text)
    return tomllib.loads(text)[name]


def test_new_op_gives_a_forward_its_layer(model_file):
    result = CliRunner().invoke(main, "new-op scale --from model.py:Scale.forward --dtypes float32")
    assert result.exit_code == 0 and "layers.Scale" in result.output, result.output
    assert (
        'layer = "Scale"\nattributes = { weight = "inner.weight" }\n' in Path("specs/scale.toml").read_text()
    )
    layer, x = layers_of(Package(Path("generated"))).Scale(), randn(4)
    layer.inner = SimpleNamespace(weight=randn(4))
    torch.testing.assert_close(layer(x, shift=2.0), x * layer.inner.weight + 2)


def test_a_class_gives_one_layer_and_only_from_its_forward(model_file):
    assert "layer" not in added("half_of", "Scale.half_of")
    assert added("gate", "Gate")["attributes"] == {}
    assert added("gate", "Gate")["layer"] == "Gate"  # an op that is replaced keeps its layer
    with pytest.warns(SpecWarning, match="second gets no layer, as Gate is already the layer of gate"):
        assert added("second", "Gate").keys() == {"signature", "formula"}


@pytest.mark.parametrize(("name", "reason"), [("Open", "will refuse the layer"), ("Renamed", "named out")])
def test_new_op_warns_if_the_layer_cannot_take_the_methods_arguments(model_file, name, reason):
    with pytest.warns(SpecWarning, match=rf"model.py:\d+: the layer's forward differs .*{reason}"):
        assert added("f", name)["layer"] == name

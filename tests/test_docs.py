"""The examples in the docs work, and their links and names exist."""

import importlib
import re
import shlex
import sys
import tomllib

import pytest
import tomlkit
import torch
from click.testing import CliRunner
from conftest import DEVICE, ROOT, Package, randn, rendered

from gemsgen.cli import main
from gemsgen.ir.primitives import PRIMITIVES
from gemsgen.package import manifest
from gemsgen.spec import library
from gemsgen.spec.op_spec import KEYS
from gemsgen.translate import (
    complex_numbers,
    factories,
    gathering,
    indexing,
    intrinsics,
    neighbours,
    ordering,
    random_functions,
    reducing_functions,
    views,
)

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path / "cache"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_commands(page):
    lines = [
        line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("gemsgen ")
    ]
    for line in lines:
        result = CliRunner().invoke(main, shlex.split(line, comments=True)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("text", blocks("specs.md", "toml"), ids=lambda text: text.split()[0])
def test_specs_build(text):
    assert {f"_kernels/{name}.py" for name in tomllib.loads(text)} <= set(rendered(text))


@pytest.mark.share(8)
@pytest.mark.parametrize("text", blocks("specs.md", "toml"), ids=lambda text: text.split()[0])
def test_specs(package_of, text):
    package = package_of(text)
    for name in tomllib.loads(text):
        package.assert_valid(name)


def test_calls(package_of, monkeypatch):
    python, built_in = (
        "".join(blocks("ops.md", "python")),
        tomllib.loads("\n".join(path.read_text() for path in (ROOT / "specs").glob("*.toml"))),
    )
    used = {name: built_in[name] for name in "add adamw batch_norm gelu mul pow silu soft_cap".split()}
    ops = package_of("\n".join([tomlkit.dumps(used), *blocks("ops.md", "toml")])).ops
    monkeypatch.setitem(sys.modules, "generated", sys.modules[ops.__package__])
    monkeypatch.setitem(sys.modules, "generated.optim", importlib.import_module(f"{ops.__package__}.optim"))
    exec(python, scope := {"device": DEVICE})
    assert scope["bias"].grad.shape == (16,) and set(scope["handle"].served) == {"silu", "mul"}
    assert scope["optimizer"].state[scope["model"].bias]["velocity"] == 3


def test_the_readme(tmp_path, monkeypatch):
    assert "Wrote specs/swiglu.toml" in run_commands("../README.md")
    monkeypatch.setitem(
        sys.modules, "generated", sys.modules[Package(tmp_path / "generated").ops.__package__]
    )
    gate, up = randn(4).requires_grad_(), randn(4).requires_grad_()
    exec(*blocks("../README.md", "python"), {"gate": gate, "up": up})
    torch.testing.assert_close(up.grad, torch.nn.functional.silu(gate.detach()))


def run_as_file(path, text, scope):
    """A decorated function needs its source in a file."""
    path.write_text(text)
    exec(compile(text, str(path), "exec"), scope)
    return scope


def test_the_tutorial(tmp_path):
    run_as_file(tmp_path / "mlp.py", *blocks("tutorial.md", "python"), {})
    assert "is up to date" in run_commands("tutorial.md")
    assert [(tmp_path / "specs" / "geglu.toml").read_text()] == blocks("tutorial.md", "toml")


def test_functions(tmp_path):
    scope = run_as_file(tmp_path / "model.py", *blocks("functions.md", "python"), {"device": DEVICE})
    assert scope["snake"].alpha.grad.shape == (8, 1)


def test_models(tmp_path):
    torch.compiler.reset()
    exec("".join(blocks("models.md", "python")), scope := {"device": DEVICE})
    assert scope["model"][0].weight.grad.shape == (64, 64)
    spec, *_ = tomllib.loads((tmp_path / "specs" / "model.toml").read_text()).values()
    assert "F.gelu(" in spec["formula"] and "F.layer_norm(" in spec["formula"]


def test_the_architecture_shows_what_the_compiler_writes():
    files = rendered("\n".join(blocks("architecture.md", "toml")))
    source = files["_kernels/swish.py"] + files["_kernels/scale_rows.py"]
    shown = blocks("architecture.md", "python")
    assert shown and all(block in source for block in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = [ROOT, ROOT / "gemsgen", ROOT / "gemsgen" / "runtime", ROOT / "generated"]
    for path in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text()):
        assert "NAME" in path or any((folder / path).exists() for folder in folders), path


def test_the_listed_keys_and_functions_exist():
    page = (ROOT / "docs" / "specs.md").read_text()
    assert set(KEYS) <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    rows = page[page.index("| exponentials") : page.index("| on scalars")]
    listed = {name for names in re.findall("`([a-z0-9_ ]+ [a-z0-9_]+)`", rows) for name in names.split()}
    assert len(listed) > 90
    assert listed <= {
        *PRIMITIVES,
        *library.built_in(),
        *complex_numbers.NAMES,
        *factories.FUNCTIONS,
        *intrinsics.FUNCTIONS,
        *random_functions.FUNCTIONS,
        *reducing_functions.FUNCTIONS,
        *gathering.FUNCTIONS,
        *indexing.FUNCTIONS,
        *neighbours.FUNCTIONS,
        *ordering.FUNCTIONS,
        *views.FUNCTIONS,
        *views.METHODS,
    }


def test_the_count_of_ops():
    count = len(manifest.read(ROOT / "generated").ops)
    assert f"the {count} ops" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor

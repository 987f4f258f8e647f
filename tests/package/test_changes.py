"""Which changes to a spec matter to an op's callers, and which make a package out of date."""

import warnings
from pathlib import Path

import pytest

from gemsgen.errors import GemsgenError, SpecWarning
from gemsgen.package import changes, manifest
from gemsgen.spec import library

PATH = Path("specs/ops.toml")
SIGNATURE = "x, y, k: float = math.nan, *, n: int = 1, m: int"
SPECS = f"""
[f]
signature = "{SIGNATURE}"
formula = "x + y"
requires = {{ condition = "n > 0", message = "too small" }}

[g]
formula = "x"
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    entries = [manifest.entry(spec, 1, False) for spec in library.load({PATH: SPECS}).values()]
    (folder / manifest.FILE).write_text(manifest.dumps([], entries))
    return folder


@pytest.mark.parametrize(
    ("old", "new", "warns"),
    [
        ("x, y", "y, x", True),
        ("k: float", "c: float", True),
        ("= 1", "= 2", True),
        (" = 1", "", True),
        (", m: int", "", True),
        ("x, y,", "x, y, z = 1,", True),
        ("y, k: float = math.nan, *", "y, *, k: float = math.nan", True),
        ("m: int", "m: int, z", True),
        ("x, y", "x: Tensor, y: Tensor", False),
        ("*,", "z = 1, *,", False),
        ("m: int", "m: int = 0", False),
        ("n: int = 1, m: int", "m: int, n: int = 1", False),
    ],
)
def test_changed_parameters(package, old, new, warns):
    specs = library.load({PATH: SPECS.replace(SIGNATURE, SIGNATURE.replace(old, new))})
    with warnings.catch_warnings(record=True, action="always") as caught:
        changes.warn_of_new_parameters(package, specs)
    assert len(caught) == warns


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x + y", "x - y", "changed: f"),
        ("too small", "too low", "changed: f"),
        ("[g]", "[g]\ntakes_numbers = true", "changed: g"),
        ("[g]", "[h]", "not built: h\n  removed: g"),
        ("[g]", "[g", "not valid TOML"),
    ],
)
def test_an_edit_makes_the_package_older_than_its_specs(package, old, new, message):
    with pytest.raises(GemsgenError, match=message):
        changes.check_is_current(package, {PATH: SPECS.replace(old, new)}, are_its_own=False)


def test_comments_and_spacing_do_not(package):
    texts = {PATH: SPECS.replace("x + y", "x+y  # a sum"), Path("specs/empty.toml"): "# Nothing yet"}
    assert changes.check_is_current(package, texts, are_its_own=False)


def test_another_packages_specs_are_no_error(package):
    with pytest.warns(SpecWarning) as caught:
        assert not changes.check_is_current(package, {Path("other.toml"): "[f]\nformula = 1"}, False)
    assert ["other.toml" in str(each.message) for each in caught] == [True, False]

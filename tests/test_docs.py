"""The examples in the docs work."""

import re
import sys
import tomllib

import pytest
from conftest import DEVICE, ROOT

from gemsgen import intrinsics, library
from gemsgen.primitives import PRIMITIVES


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("text", blocks("specs.md", "toml"), ids=lambda text: text.split()[0])
def test_specs(package_of, text):
    package = package_of(text)
    for name in tomllib.loads(text):
        package.assert_valid(name)


def test_calls(built_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "generated", sys.modules[built_in.ops.__package__])
    scope = {"device": DEVICE}
    exec("".join(blocks("ops.md", "python")), scope)
    assert scope["bias"].grad.shape == (16,)


def test_the_listed_functions_exist():
    page = (ROOT / "docs" / "specs.md").read_text()
    rows = page[page.index("| exponentials") : page.index("| casts")]
    listed = {name for names in re.findall("`(.*?)`", rows) for name in names.split()}
    assert len(listed) > 50
    assert listed <= {*PRIMITIVES, *library.built_in(), *intrinsics.FUNCTIONS}

"""A package holds the arithmetic that its ops use, and no other."""

import pytest
from conftest import rendered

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
    package_of(f'[f]\nformula = "{formula}"\ndtypes = ["floating"]').assert_valid("f")


def test_a_rebuild_removes_the_modules_that_are_no_longer_used(package_of):
    folder = package_of('[f]\nformula = "lgamma(x)"').folder
    assert (folder / "_runtime" / "special").is_dir()
    build.write(rendered('[f]\nformula = "x + 1"'), folder)
    assert not (folder / "_runtime" / "special").exists()

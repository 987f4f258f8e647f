"""A `^` that looks like a power gets a warning, and a plain xor does not."""

import warnings
from pathlib import Path

import pytest
import tomlkit

from gemsgen.spec import library
from gemsgen.spec.carets import warn_of_carets


def warned(formula, **keys):
    specs = library.load({Path("ops.toml"): tomlkit.dumps({"f": {"formula": formula, **keys}})})
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_carets(specs.values())
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("x.clamp(-2^7, 2^7 - 1)", [10, 15]),
        ("x * 2^bits", [5]),
        ("x / (2 ^ (bits - 1) - 1)", [7]),
        ("x + 10^-3", [6]),
        ("x^2 + y^2", [1, 7]),
        ("(x + 1)^0.5", [7]),
        ("é * (16^4)", [7]),
        ("a ^ b", []),
        ("bits ^ 0x8000", []),
        ("x ^ 0x2 ^ 1 ^ 128 ^ y", []),
        ("(x >> 2) ^ (y & 2) ^ -1", []),
        ("(x > 2) ^ (2 < y)", []),
    ],
)
def test_what_looks_like_a_power(formula, columns):
    assert [message.split("\n")[-1].index("^") - 4 for message in warned(formula)] == columns


def test_the_other_formulas_of_a_spec():
    (message,) = warned("x", grad={"x": "k = 2^3\ngrad * k"})
    assert message.startswith("ops.toml:5: f.grad.x: ^ is an xor; write ** for a power")


def test_the_built_in_ops_get_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_carets(library.built_in().values())
    assert caught == []

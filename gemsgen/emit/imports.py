"""The names that generated code imports, and the lines that import them."""

from __future__ import annotations

import builtins
from collections.abc import Collection
from dataclasses import replace

from .text import Text, bracketed

_SPECIAL = "airy bessel error_functions gamma_functions incomplete_gamma modified_bessel polynomials"
# The names that each module of the runtime provides, in the order in which they are imported.
_RUNTIME = {
    "arithmetic": ("bitwise", "casts", "fast", "fn", "gathering", "powers", "rounding", "trigonometry"),
    "dispatch": ("_complex",),
    "dispatch.op": ("Op",),
    "lang": ("libdevice", "tl", "triton"),
    "planning.call": ("Call", "Load", "Reread", "Result", "Scalar", "incoming"),
    "planning.definition": ("Definition", "Gradient", "Parameter"),
    "schedules": ("random_numbers", "reduced"),
    "schedules.access": ("load", "reread"),
    "schedules.indexing": ("placed",),
    "shapes": (
        "amp",
        "boxes",
        "indexing",
        "meta",
        "neighbours",
        "projections",
        "reductions",
        "scalars",
        "views",
    ),
    "special": tuple(_SPECIAL.split()),
}
_ALIASES = {"fn": "functions", "_complex": "complex_arguments"}  # no parameter can hide a name with a `_`
# The lines for the standard library, and then for torch, by the names that they import.
_OTHERS = (
    {"math": "import math", "namedtuple": "from collections import namedtuple"},
    {"torch": "import torch"},
)
_BUILT_IN = "abs bool complex float int isinstance len".split()
_BUILT_IN += [name for name in dir(builtins) if name.endswith(("Error", "Exception"))]

# A user's name that is one of these gets a suffix in generated code.
RESERVED = frozenset(name for names in (*_RUNTIME.values(), *_OTHERS, _BUILT_IN) for name in names)


def import_groups(used: Collection[str]) -> list[list[str]]:
    """The lines for the standard library, for torch and for the runtime, as far as each is used."""
    groups = [[line for name, line in lines.items() if name in used] for lines in _OTHERS]
    lines = []
    for module, names in _RUNTIME.items():
        items = [
            f"{_ALIASES[name]} as {name}" if name in _ALIASES else name for name in names if name in used
        ]
        start = f"from .._runtime.{module} import "
        statement = replace(bracketed(f"{start}(", map(Text, items), ")"), code=start + ", ".join(items))
        lines += statement.lines() if items else []
    return [group for group in (*groups, lines) if group]

"""The cases of `bench --rows` and `bench --indexed`: formulas in files, and two norms at several widths."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..spec import library
from ..validate.samples import dense
from .cases import INDEXED, ROWS, WIDTHS, Case, Input, as_python
from .layers import argument

SPECS, INDEXED_SPECS = (Path(__file__).with_name(name) for name in ("rows.toml", "indexed.toml"))
_FILES = {ROWS: (SPECS, "row_calls.toml"), INDEXED: (INDEXED_SPECS, "indexed_calls.toml")}
_NORMS = {"llama_rms_norm": "RMSNorm", "layer_norm": "LayerNorm"}
_WIDTHS = (64, 128, 768, 1152, 3584, 4096, 5120, 8192)
_ELEMENTS = 2**26


def cases() -> list[Case]:
    real = formulas()
    return [*real, *(each for case in real if case.op in _NORMS for each in _at_widths(case))]


def formulas(small: bool = False, group: str = ROWS) -> list[Case]:
    """Lists a case for each formula, at the shapes of a real model or at small ones."""
    file, calls = _FILES[group]
    specs, found = library.load(library.read_files([file])), []
    for name, table in tomllib.loads(file.with_name(calls).read_text(encoding="utf-8")).items():
        given = (table["call"].get(parameter.name, parameter.default) for parameter in specs[name].parameters)
        arguments = tuple(argument(value, "small" if small else "shape") for value in given)
        trained = tuple(table.get("grad", ()))
        source = as_python(name, (each.name for each in specs[name].parameters), specs[name].formula.lines)
        found.append(Case(group, name, name, arguments, trained=trained, source=source))
    return found


def _at_widths(norm: Case) -> Iterator[Case]:
    x, *others = norm.arguments
    for width in _WIDTHS:
        matrix = replace(x, view=dense(_ELEMENTS // width, width))
        rest = (replace(each, view=dense(width)) if isinstance(each, Input) else each for each in others)
        yield replace(norm, group=WIDTHS, name=f"{_NORMS[norm.op]}, {width}", arguments=(matrix, *rest))

"""The cases of `bench --layers`: formulas that people fuse by hand, at the shapes of real models."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..package.manifest import Entry
from ..validate.samples import dense
from .cases import LAYERS, LOSSES, Case, Input

SPECS = Path(__file__).with_name("layers.toml")


def cases(ops: Mapping[str, Entry]) -> list[Case]:
    found = []
    for name, table in tomllib.loads(SPECS.with_name("layer_calls.toml").read_text(encoding="utf-8")).items():
        arguments = tuple(argument(table["call"].get(p.name, p.default)) for p in ops[name].parameters)
        found.append(Case(LAYERS, name, name, arguments, trained=tuple(table.get("grad", ()))))
    return found


def huber_loss() -> Case:
    values = Input(dense(2**26))
    return Case(LOSSES, "mean Huber loss, 2^26 bfloat16", "huber_loss", (values, values, "mean", 1.0, None))


def argument(value: Any, shape: str = "shape") -> Any:
    """Reads one argument of a call. A tensor is a table, which has its shape under the key `shape`."""
    if not isinstance(value, dict):
        return value
    domain = tuple(value.get(f"{shape}_range") or value["range"])
    return Input(
        dense(*value[shape]),
        getattr(torch, value.get("dtype", "float32")),
        domain,
        value.get("spaced", False),
    )

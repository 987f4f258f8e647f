"""Runs the user's function that makes a model and its arguments, for `scan` and `bench --model`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten

from ..errors import GemsgenError, unknown


class Batch(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def kind(self) -> str:
        """Equal for batches that give a model the same regions: only their sizes above 1 differ."""
        leaves, layout = tree_flatten((self.args, self.keywords))
        tensors = [
            (each.dtype, [size > 1 for size in each.shape]) for each in leaves if torch.is_tensor(each)
        ]
        return repr(
            (layout, tensors, [each if isinstance(each, bool | str) else type(each) for each in leaves])
        )


class Example(NamedTuple):
    model: Callable[..., Any]
    batches: list[Batch]
    autocast: torch.dtype | None = None

    def under_autocast(self) -> torch.autocast:
        """For the device of the model's parameters."""
        first = next(iter(getattr(self.model, "parameters", list)()), None)
        device = "cuda" if first is not None and first.is_cuda else "cpu"
        return torch.autocast(device, self.autocast, enabled=self.autocast is not None)


def example_of(target: str, autocast: str | None = None) -> Example:
    """Without the name of a dtype for `autocast`, a model's attribute `under_autocast` asks for bfloat16."""
    match _function(target)():
        case (model, list() as batches) if batches and all(isinstance(b, Mapping | tuple) for b in batches):
            pass
        case (model, Mapping() | tuple() | list() as batch):
            batches = [batch]
        case _:
            model = None
    if not callable(model):
        raise GemsgenError(
            f"{target.rpartition(':')[2]}() has to return a model and its arguments, which are a tuple or a"
            " dict, or a list of those"
        )
    calls = [
        Batch((), dict(each)) if isinstance(each, Mapping) else Batch(tuple(each), {}) for each in batches
    ]
    name = autocast or ("bfloat16" if getattr(model, "under_autocast", False) else None)
    return Example(model, calls, getattr(torch, name) if name else None)


def _function(target: str) -> Callable[[], Any]:
    """`target` is `FILE.py:FUNCTION`. The file can import those beside it, as it could if Python ran it."""
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        raise GemsgenError(f"expected FILE.py:FUNCTION, not {target}")
    path = Path(file).resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(f"_gemsgen_model_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise GemsgenError(f"{file} is not a Python file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise GemsgenError(
            f"{file}: {unknown('function', name, vars(module), 'the file does not define it')}"
        )
    return function

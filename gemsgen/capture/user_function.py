"""Runs the user's function that makes a model and its arguments, for `scan` and `bench --model`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import GemsgenError, unknown


def model_and_arguments(target: str) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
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
    match function():
        case (model, Mapping() as keywords) if callable(model):
            return model, (), dict(keywords)
        case (model, tuple() | list() as args) if callable(model):
            return model, tuple(args), {}
    raise GemsgenError(f"{name}() has to return a model and its arguments, which are a tuple or a dict")

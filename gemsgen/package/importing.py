"""Imports a generated package from its folder, under a name of its own."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


def import_ops(folder: Path) -> ModuleType:
    """The package's `ops` module. A package that has changed on disk is imported afresh."""
    folder = folder.resolve()
    files = sorted((str(path), path.stat().st_mtime_ns) for path in folder.rglob("*.py"))
    return import_as(f"_gemsgen_package_{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}", folder)


def import_as(name: str, folder: Path) -> ModuleType:
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return importlib.import_module(f"{name}.ops")


@contextmanager
def kernels_only(device_type: str) -> Iterator[None]:
    """Makes ops raise rather than fall back to eager PyTorch."""
    from unittest.mock import patch  # imported here because it is slow, and a build does not need it

    with patch.dict(os.environ, GEMSGEN_BACKEND="interpreter" if device_type == "cpu" else "triton"):
        yield

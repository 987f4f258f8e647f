"""Imports a generated package from its folder or from memory, under a name of its own."""

from __future__ import annotations

import hashlib
import importlib.abc
import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType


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


def import_from_memory(name: str, folder: Path, files: Mapping[str, str]) -> ModuleType:
    """The `ops` module of a package that never reads the disk. Tracebacks place its files in `folder`."""
    for path, text in files.items() if name not in _MEMORY.modules else ():
        if path.endswith(".py"):
            module = f"{name}/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            _MEMORY.modules[module] = os.path.join(folder, path), sys.intern(text)
    if _MEMORY not in sys.meta_path:
        sys.meta_path.append(_MEMORY)
    return importlib.import_module(f"{name}.ops")


class _Memory(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.modules: dict[str, tuple[str, str]] = {}  # the file's name and the source of each

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        file, _ = self.modules[name]
        spec = ModuleSpec(name, self, origin=file, is_package=os.path.basename(file) == "__init__.py")
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file, source = self.modules[module.__name__]
        code, lines = _parsed(source)
        # Triton reads a kernel's source through linecache, which never checks an entry that has no time.
        linecache.cache[file] = len(source), None, lines, file
        exec(_placed(code, file), vars(module))

    def get_source(self, name: str) -> str:
        return self.modules[name][1]


_MEMORY = _Memory()


@cache
def _parsed(source: str) -> tuple[CodeType, list[str]]:
    """All packages have the same runtime, so a process compiles that once."""
    return compile(source, "<gemsgen>", "exec", dont_inherit=True), list(io.StringIO(source, newline=None))


def _placed(code: CodeType, file: str) -> CodeType:
    constants = (_placed(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(constants))


@contextmanager
def kernels_only(device_type: str) -> Iterator[None]:
    """Makes ops raise rather than fall back to eager PyTorch."""
    from unittest.mock import patch  # imported here because it is slow, and a build does not need it

    with patch.dict(os.environ, GEMSGEN_BACKEND="interpreter" if device_type == "cpu" else "triton"):
        yield

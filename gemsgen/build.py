"""Puts a rendered package on disk, or compares it with what is there."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import manifest
from .errors import GemsgenError

_LITTER = frozenset(("__pycache__", ".DS_Store"))  # which tools leave in any folder


def differences(files: Mapping[str, str], package: Path) -> list[str]:
    """How the folder differs from `files`, a line for each file."""
    present = _listing(package)
    found = [f"missing: {name}" for name in files if name not in present]
    found += [f"left over: {name}" for name in present if name not in files]
    stale = (n for n in files if n in present and _text(package / n) != files[n].encode())
    return sorted([*found, *(f"stale: {name}" for name in stale)])


def check_replaceable(package: Path) -> None:
    """Raises if the folder holds anything that a build did not write."""
    if package.exists() and not package.is_dir():
        raise GemsgenError(f"{package} is not a folder")
    if foreign := sorted(_listing(package) - set(manifest.written_files(package))):
        shown = ", ".join(foreign[:3]) + (f" and {len(foreign) - 3} more" if foreign[3:] else "")
        raise GemsgenError(
            f"{package} holds files that gemsgen did not write ({shown}), and a build replaces the"
            " whole folder; move them, or choose another folder with -o"
        )


def write(files: Mapping[str, str], package: Path) -> None:
    """Writes beside the folder and then swaps, so that a failure leaves the old package whole."""
    check_replaceable(package)
    if not differences(files, package):
        return
    package = package.resolve()
    if package == Path.cwd() or package in Path.cwd().parents:
        raise GemsgenError(f"a build replaces the folder {package}, so run it from outside that folder")
    package.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{package.name}-", dir=package.parent) as folder:
        new, old = Path(folder, "new"), Path(folder, "old")
        for name, text in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(text.encode())
        try:
            if package.exists():
                package.rename(old)
            new.rename(package)
        finally:
            if old.exists() and not package.exists():
                old.rename(package)


def _text(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git may check files out with either ending


def _listing(package: Path) -> set[str]:
    files = (
        path.relative_to(package) for path in package.rglob("*") if path.is_symlink() or not path.is_dir()
    )
    return {file.as_posix() for file in files if _LITTER.isdisjoint(file.parts)}

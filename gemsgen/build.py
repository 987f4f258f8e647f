"""Puts a rendered package on disk, or compares it with what is there."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from . import folders, manifest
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


def is_whole(package: Path) -> bool:
    """Whether the folder has every file that its build wrote."""
    try:
        names = manifest.written_files(package)
    except GemsgenError:
        return False
    return bool(names) and all((package / name).is_file() for name in names)


def write(files: Mapping[str, str], package: Path, is_ours: bool = False) -> None:
    """`is_ours` says that whatever the folder holds can go, as in a cache."""
    folder = package.resolve()
    if folder == Path.cwd() or folder in Path.cwd().parents:
        check_replaceable(package)
        raise GemsgenError(f"a build replaces the folder {folder}, so run it from outside that folder")
    with folders.claimed(folder):
        if not is_ours:
            check_replaceable(package)
        if differences(files, folder):  # another build may just have written the same
            folders.replace(folder, files)


def _text(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git may check files out with either ending


def _listing(package: Path) -> set[str]:
    files = (
        path.relative_to(package) for path in package.rglob("*") if path.is_symlink() or not path.is_dir()
    )
    return {file.as_posix() for file in files if _LITTER.isdisjoint(file.parts)}

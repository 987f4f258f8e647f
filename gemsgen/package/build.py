"""Puts a rendered package on disk, or compares it with what is there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..errors import GemsgenError
from . import folders, manifest

# What Python and file browsers leave in any folder.
_LITTER = re.compile(r"(^|/)(__pycache__/[^/]+\.pyc(\.\d+)?|\.DS_Store|Thumbs\.db)\Z")


def differences(files: Mapping[str, str], package: Path) -> list[str]:
    """How the folder differs from `files`, a line for each file."""
    present = listing(package)
    found = [f"missing: {name}" for name in files if name not in present]
    found += [f"left over: {name}" for name in present if name not in files]
    stale = (n for n in files if n in present and _text(package / n) != files[n].encode())
    return sorted([*found, *(f"stale: {name}" for name in stale)])


def _check_replaceable(package: Path) -> None:
    """Raises if the folder holds anything that a build did not write."""
    if package.exists() and not package.is_dir():
        raise GemsgenError(f"{package} is not a folder")
    if foreign := sorted(listing(package) - set(manifest.written_files(package))):
        shown = ", ".join(foreign[:3]) + (f" and {len(foreign) - 3} more" if foreign[3:] else "")
        raise GemsgenError(
            f"{package} holds files that gemsgen did not write ({shown}), and a build replaces the"
            " whole folder; move them, or choose another folder with -o"
        )


def write(files: Mapping[str, str], package: Path) -> None:
    """Replaces the folder's contents by `files`."""
    with claimed(package):
        replace(files, package)


@contextmanager
def claimed(package: Path) -> Iterator[None]:
    """Keeps other builds away from the folder. Raises if it is not ours to replace."""
    folder = package.resolve()
    if folder == Path.cwd() or folder in Path.cwd().parents:
        _check_replaceable(package)
        raise GemsgenError(f"a build replaces the folder {folder}, so run it from outside that folder")
    with folders.claimed(folder):
        _check_replaceable(package)
        yield


def replace(files: Mapping[str, str], package: Path) -> None:
    """Writes the files unless the folder already holds them. The caller has to be inside `claimed`."""
    if differences(files, package):  # another build may just have written the same
        folders.replace(package.resolve(), files)


def _text(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git may check files out with either ending


def listing(package: Path) -> set[str]:
    def fail(error: OSError) -> None:
        raise error

    names = set()
    for folder, folders_in_it, files in os.walk(package, onerror=fail) if package.is_dir() else ():
        links = [name for name in folders_in_it if Path(folder, name).is_symlink()]
        names |= {Path(folder, name).relative_to(package).as_posix() for name in (*files, *links)}
    return {name for name in names if not _LITTER.search(name)}

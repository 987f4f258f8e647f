"""Replaces a folder's contents so that, however the process ends, the folder has the old files or the new."""

from __future__ import annotations

import ctypes
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD; its RENAME_EXCHANGE, and macOS's RENAME_SWAP


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Waits for any other process that is replacing `folder`, and clears up after one that was killed."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.parent):
        _tidy(folder)
        try:
            yield
        finally:
            _tidy(folder)


def replace(folder: Path, files: Mapping[str, str]) -> None:
    """Writes the files beside the folder, and then swaps them in. The caller has to be inside `claimed`."""
    check_writable(folder)
    new, old = _beside(folder)
    for name, text in files.items():
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).write_bytes(text.encode())
    if not folder.exists():
        new.rename(folder)
        return
    shutil.copymode(folder, new)
    if not _exchanged(new, folder):
        folder.rename(old)
        new.rename(folder)
        old.rename(new)  # or `_tidy` could restore the old folder after a kill left it half deleted


def check_writable(folder: Path) -> None:
    """Raises unless this process may replace the folder, and delete all that is in it."""
    for each in (folder.parent, *(Path(inner) for inner, _, _ in os.walk(folder))):
        if not os.access(each, os.W_OK):
            raise PermissionError(
                f"{each} is read-only, so nothing was built; make it writable, or build elsewhere"
            )


def _beside(folder: Path) -> tuple[Path, Path]:
    return folder.with_name(f".{folder.name}.gemsgen-new"), folder.with_name(f".{folder.name}.gemsgen-old")


def _tidy(folder: Path) -> None:
    new, old = _beside(folder)
    if old.exists() and not folder.exists():
        old.rename(folder)
    for each in (new, old):
        if each.exists():
            remove(each)


def remove(path: Path) -> None:
    """Deletes something of gemsgen's own, even if it has since been made read-only. It follows no link."""
    if _is_folder(path):
        _open_up(path)
        shutil.rmtree(path)
    else:
        path.unlink()


def _open_up(folder: Path) -> None:
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        folder.chmod(stat.S_IRWXU)
    for inner in filter(_is_folder, folder.iterdir()):
        _open_up(inner)


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _exchanged(a: Path, b: Path) -> bool:
    """Swaps the two paths in one step, if the system and the file system can."""
    if sys.platform == "win32":
        return False
    library, first, second = ctypes.CDLL(None), os.fsencode(a), os.fsencode(b)
    if hasattr(library, "renameat2"):
        return library.renameat2(_CURRENT_FOLDER, first, _CURRENT_FOLDER, second, _EXCHANGE) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(first, second, _EXCHANGE) == 0


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, so that no lock file is left behind, and the lock ends with its process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)

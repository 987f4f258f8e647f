"""Keeps the package of some specs in a cache on disk, and imports it.

Processes share the cache without a lock. A package appears and disappears by one rename. A process reads it
whole, checks its digest, and imports from what it has read. So nothing that later happens to the folder can
reach that process, and a package that fails the check, for whatever reason, is only rendered again.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from ..errors import GemsgenError
from ..package import folders, render
from ..package.importing import import_from_memory
from ..resources import BUILT_IN_SPECS, SOURCE, TEMPLATES
from ..spec import library
from ..spec.carets import warn_of_carets
from ..spec.op_spec import Spec

MOST_PACKAGES = 500
ABANDONED = 3600  # a temporary folder that is this many seconds old has lost its writer
_DIGEST = "sha256"  # the file in each cached package that holds the digest of its other files
# An exported program refers to an op by the name of its package, so that name must not change with
# gemsgen. The first release mixed this text into the name.
_NAME_SALT = "218783620bcd208bc37b7724e8c8821397cdbb4770607ac3d99918a3d5f1e729"
# The folder may be shared with other programs, so only entries with these names are ever deleted.
_PACKAGE = re.compile(r"ops_[0-9a-f]{24}_[0-9a-f]{12}")
_TEMPORARY = re.compile(rf"\.{_PACKAGE.pattern}\.gemsgen-\w+")
_lock = threading.RLock()  # so that threads render a package once
if hasattr(os, "register_at_fork"):  # a child could never get the lock from another thread
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cache_folder() -> Path:
    if own := os.environ.get("GEMSGEN_CACHE_DIR"):
        return Path(own).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gemsgen")


def compiled(texts: Mapping[Path, str], specs: Callable[[], Mapping[str, Spec]] | None = None) -> ModuleType:
    """The `ops` module. `specs` can give the ops of the texts, as read from the functions they came from."""
    contents = ascii([_NAME_SALT, *((path.name, text) for path, text in texts.items())])
    name = f"ops_{hashlib.sha256(contents.encode()).hexdigest()[:24]}"
    package = cache_folder().absolute() / f"{name}_{_compiler_digest()[:12]}"
    with _lock:
        if (files := _read(package)) is None:
            files = render.render_package(specs()) if specs else render.render_texts(texts)[1]
            _store(files, package)
        elif any("^" in text for text in texts.values()):
            warn_of_carets((specs() if specs else library.load(texts)).values())
        with suppress(OSError):  # a read-only cache still serves
            os.utime(package)  # marks it as recently used
        return import_from_memory(f"_gemsgen_{name}", package, files)


def _read(package: Path) -> dict[str, str] | None:
    """The package's files, or None unless they are all as they were written. Bytecode is never read."""
    files = {}
    with suppress(OSError, UnicodeDecodeError):
        for folder, inner, names in os.walk(package):
            inner[:] = (name for name in inner if name != "__pycache__")
            for path in filter(Path.is_file, (Path(folder, name) for name in names)):
                files[path.relative_to(package).as_posix()] = path.read_bytes().decode()
        if files.pop(_DIGEST, None) == _digest(files, package):
            return files
    return None


def _digest(files: Mapping[str, str], package: Path) -> str:
    return hashlib.sha256(json.dumps([package.name, files], sort_keys=True).encode()).hexdigest()


def _store(files: Mapping[str, str], package: Path) -> None:
    own = _temporary(package)
    try:
        _make_private(package.parent)
        with suppress(FileNotFoundError):  # somebody is deleting the cache
            for name, text in {**files, _DIGEST: _digest(files, package)}.items():
                _make_private((own / name).parent)
                (own / name).write_bytes(text.encode())
            _evict(package)
            # Of racing writers the first one wins, and the others leave its package where it is.
            if not _renamed(own, package) and _read(package) is None:
                _discard(package)
                _renamed(own, package)
    except OSError as error:
        raise GemsgenError(f"cannot write to the cache: {error}; set GEMSGEN_CACHE_DIR to a folder") from None
    finally:
        _discard(own)


def _renamed(own: Path, package: Path) -> bool:
    try:
        own.rename(package)
    except OSError:
        return False
    return True


def _evict(new: Path) -> None:
    """Makes room for a new package, and clears up after writers that were killed."""
    used = {}
    for name in os.listdir(new.parent):
        with suppress(OSError):  # another process may be evicting too
            if _PACKAGE.fullmatch(name) and name != new.name:
                used[name] = new.with_name(name).lstat().st_mtime_ns
            elif (
                _TEMPORARY.fullmatch(name) and new.with_name(name).lstat().st_mtime < time.time() - ABANDONED
            ):
                folders.remove(new.with_name(name))
    for name in sorted(used, key=used.__getitem__, reverse=True)[MOST_PACKAGES - 1 :]:
        _discard(new.with_name(name))


def _discard(entry: Path) -> None:
    """Deletes an entry of the cache, if it is there and this user may. No part of it stays under its name."""
    with suppress(OSError):
        folders.remove(entry if _TEMPORARY.fullmatch(entry.name) else entry.rename(_temporary(entry)))


def _temporary(package: Path) -> Path:
    return package.with_name(f".{package.name}.gemsgen-{secrets.token_hex(8)}")


def _make_private(folder: Path) -> None:
    """Creates the folder and any missing parents for this user alone. An existing folder keeps its mode."""
    if not folder.is_dir():
        _make_private(folder.parent)
        folder.mkdir(stat.S_IRWXU, exist_ok=True)
        folder.chmod(stat.S_IRWXU)  # whatever the umask


@cache
def _compiler_digest() -> str:
    """Hashes everything besides the user's specs that decides a package's text."""
    patterns = ((SOURCE, "*.py"), (TEMPLATES, "*.jinja"), (BUILT_IN_SPECS, "*.toml"))
    files = (file for folder, pattern in patterns for file in sorted(folder.rglob(pattern)))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()

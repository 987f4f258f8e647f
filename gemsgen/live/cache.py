"""Builds the package of some specs into a cache on disk, and imports it from there."""

from __future__ import annotations

import hashlib
import importlib
import os
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType

from ..errors import GemsgenError
from ..package import build, render
from ..package.importing import import_as
from ..resources import BUILT_IN_SPECS, SOURCE, TEMPLATES
from ..spec import library
from ..spec.carets import warn_of_carets
from ..spec.op_spec import Spec

_DIGEST = "sha256"  # the file in each cached package that holds the digest of its other files
# An exported program refers to an op by the name of its package, so that name must not change with
# gemsgen. The first release mixed this text into it.
_NAME_SALT = "218783620bcd208bc37b7724e8c8821397cdbb4770607ac3d99918a3d5f1e729"
_folders: dict[str, Path] = {}
_lock = threading.RLock()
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
    with _lock:
        # An imported package goes on reading its ops from the folder that it came from.
        package = _folders.get(name) or cache_folder().absolute() / f"{name}_{_compiler_digest()[:12]}"
        if not _is_intact(package):
            _store(render.render_package(specs()) if specs else render.render_texts(texts)[1], package)
        elif any("^" in text for text in texts.values()):
            warn_of_carets((specs() if specs else library.load(texts)).values())
        _folders[name] = package
        return import_as(f"_gemsgen_{name}", package)


def _is_intact(package: Path) -> bool:
    try:
        return (package / _DIGEST).read_bytes() == build.digest(package, without=_DIGEST).encode()
    except OSError:
        return False


def _store(files: Mapping[str, str], package: Path) -> None:
    try:
        if package.is_file():
            package.unlink(missing_ok=True)
        build.write({**files, _DIGEST: build.digest_of(files)}, package, is_ours=True)
    except OSError as error:
        raise GemsgenError(f"cannot write to the cache: {error}; set GEMSGEN_CACHE_DIR to a folder") from None
    importlib.invalidate_caches()


@cache
def _compiler_digest() -> str:
    """Hashes everything besides the user's specs that decides a package's text."""
    patterns = ((SOURCE, "*.py"), (TEMPLATES, "*.jinja"), (BUILT_IN_SPECS, "*.toml"))
    files = (file for folder, pattern in patterns for file in sorted(folder.rglob(pattern)))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()

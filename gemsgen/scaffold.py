"""Adds an op to the user's spec files, in memory, keeping the rest of each file as it is."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tomlkit

from . import library
from .errors import GemsgenError, Mistake
from .spec import check_op_name


def with_op(
    texts: Mapping[Path, str], folder: Path, name: str, fields: Mapping[str, str], force: bool
) -> tuple[Path, str]:
    """The file that the op goes in, and that file's new text."""
    try:
        check_op_name(name)
    except Mistake as mistake:
        raise GemsgenError(str(mistake)) from None
    path = folder / f"{name}.toml"
    for file, text in texts.items():
        if (line := library.line_of(file, text, name)) is not None:
            if not force:
                raise GemsgenError(f"{name} is already defined at {file}:{line}; pass --force to replace it")
            path = file
    document = tomlkit.parse(texts.get(path, ""))
    table = document.setdefault(name, tomlkit.table())
    for key in [key for key in table if key not in fields]:
        del table[key]
    for key, value in fields.items():
        table[key] = tomlkit.string(f"\n{value}\n", multiline=True) if "\n" in value else value
    return path, tomlkit.dumps(document)


def save(path: Path, text: str) -> None:
    """Replaces the file in one step, so that it is never half written."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        new = Path(folder, "new")
        crlf = path.exists() and b"\r\n" in path.read_bytes()
        new.write_text(text, encoding="utf-8", newline="\r\n" if crlf else "\n")
        if path.exists():
            new.chmod(path.stat().st_mode)
        os.replace(new, path)

"""Reads spec files into a set of ops with distinct names."""

from __future__ import annotations

import codecs
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from .errors import GemsgenError, Origin, SpecError
from .resources import BUILT_IN_SPECS, FUSED_SPECS
from .spec import Spec, parse_spec, public_name

FORMS = ("", "_", "_out")  # the suffixes of an op's public functions


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the .toml files under the given folders, each once."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise GemsgenError(f"{path}: no such file or folder")
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            listed = file.suffix.lower() == ".toml" and file.is_file() and not file.name.startswith(".")
            if listed or file == path:
                files.setdefault(file.resolve(), file)
    return list(files.values())


def read_text(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return normalized(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(str(path), line, "this is not UTF-8 text; save the file as UTF-8") from None


def normalized(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def parse_file(path: Path, text: str) -> Iterator[Spec]:
    for name, table in _tables(path, text).items():
        yield parse_spec(table, Origin(str(path), text, name))


def line_of(path: Path, text: str, name: str) -> int | None:
    """Where a file defines the op, whether or not that definition is valid."""
    return Origin(str(path), text, name).line() if name in _tables(path, text) else None


def _tables(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        lines = text.rstrip("\n").split("\n")
        message, _, rest = str(error).partition(" (at ")
        number, column = map(int, re.findall(r"\d+", rest) or (len(lines), 1))
        line = lines[min(number, len(lines)) - 1]
        if re.search("[‘’“”]", line):
            message += '; use straight quotes (")'
        raise SpecError(str(path), number, f"not valid TOML: {message}", line, column - 1) from None


def load(texts: Mapping[Path, str]) -> dict[str, Spec]:
    """The ops of the given files, sorted by name."""
    specs = [spec for path, text in texts.items() for spec in parse_file(path, text)]
    # An op's module is a file, and some file systems ignore case.
    owners: dict[str, tuple[str, Spec]] = {}
    for spec in specs:
        forms = (*FORMS, "_foreach") if spec.foreach else FORMS
        for public in filter(None, (public_name(n, f) for n in (spec.name, *spec.aliases) for f in forms)):
            if taken := owners.get(public.casefold()):
                name, owner = taken
                clash = "is already" if name == public else f"differs only in case from {name},"
                where = f"{owner.origin.path}:{owner.origin.line()}"
                raise spec.origin.error(f"{public} {clash} a function of {owner.name}, at {where}")
            owners[public.casefold()] = public, spec
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: spec.name)}


def load_some(texts: Mapping[Path, str]) -> dict[str, Spec]:
    """`load`, where having no op is a mistake."""
    if not (ops := load(texts)):
        where = f"in {', '.join(map(str, texts))}" if texts else "there"
        raise GemsgenError(f"there are no ops {where}: expected .toml files with a table for each op")
    return ops


def read_files(paths: Iterable[Path]) -> dict[Path, str]:
    return {file: read_text(file) for file in find_files(paths)}


def by_any_name(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    return {name: spec for spec in specs.values() for name in (spec.name, *spec.aliases)}


@cache
def built_in() -> dict[str, Spec]:
    """The ops that stand for torch's, which every formula can call, by name and alias."""
    ops = by_any_name(load(read_files(file for file in find_files([BUILT_IN_SPECS]) if file != FUSED_SPECS)))
    return {name.removeprefix("special_"): op for name, op in ops.items()} | ops  # torch.special.i1


def stands_for_aten(spec: Spec) -> bool:
    """Whether the op is a built-in one, or names torch's function of its own name as its reference."""
    if spec.is_copy_of(built_in().get(spec.name)):
        return True
    name = spec.reference.replace("special.", "special_").rpartition(".")[2]
    return spec.reference.startswith("torch.") and name == spec.name

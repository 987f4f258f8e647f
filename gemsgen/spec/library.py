"""Reads spec files into a set of ops with distinct names."""

from __future__ import annotations

import codecs
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import GemsgenError, Origin, SpecError, SpecErrors
from ..limits import MAX_BITS, MAX_ENTRIES, MAX_FILE_BYTES, MAX_TOML_DEPTH, deep_stack
from ..resources import BUILT_IN_SPECS, FUSED_SPECS
from .op_spec import Spec, parse_spec, public_name

FORMS = ("", "_", "_out")  # the suffixes of an op's public functions

_NOT_UTF_8 = "this is not UTF-8 text; save the file as UTF-8"
_TOO_DEEP = f"tables or lists are nested over {MAX_TOML_DEPTH} deep"
# tomllib takes time and memory in the square of a dotted key's length.
_LONG_KEY = rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_TOML_DEPTH}}}"""
# Each hint has the start of tomllib's message, a pattern for the faulty line, and the advice to add.
_HINTS = (
    ("", "[‘’“”]", '; use straight quotes (")'),
    ("", "\xa0", "; replace the no-break space with a plain one"),
    ("Invalid statement", "^```", "; take out the Markdown fence"),
    ("Cannot overwrite", "", "; this key is defined twice"),
    ("Invalid value", r"= *(True|False)\b", "; write true and false in lower case"),
    ("Invalid value", "", "; put text in quotes"),
    ("Illegal character '\\n'", "", '; put text of several lines in triple quotes (""")'),
    ("Unescaped", "", "; put text with backslashes in single quotes (')"),
    ("", r"(?<![\w\"'])(?=\w*[^\W\0-\x7f])\w++ *=", "; put a key that is not ASCII in quotes"),
)


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the .toml files under the given folders, each once."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise GemsgenError(f"{path}: no such file or folder")
        for file in _toml_files(path) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _toml_files(folder: Path) -> Iterator[Path]:
    """Yields the folder's .toml files, except hidden ones, where editors and notebooks keep their copies."""
    for file in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.suffix.lower() == ".toml" and not hidden and file.is_file():
            yield file


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    _check_length(path, len(data))
    try:
        return normalized(data.decode(encoding_of(data)))
    except UnicodeDecodeError as error:
        raise SpecError(str(path), data.count(b"\n", 0, error.start) + 1, _NOT_UTF_8) from None


def encoding_of(data: bytes) -> str:
    """Returns the file's encoding, as a codec that keeps any byte order mark as a character."""
    return {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")


def _check_length(path: Path, length: int) -> None:
    if length > MAX_FILE_BYTES:
        raise SpecError(str(path), 1, f"the file has over {MAX_FILE_BYTES:,} bytes; split it")


def normalized(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def names_in(path: Path, text: str) -> list[str]:
    """The ops that a file defines, valid or not. For invalid TOML, the ops that the headers name."""
    try:
        return list(_tables(path, text))
    except SpecError:
        return re.findall(r"""^[ \t]*+\[[ \t"']*+(\w+)""", text, re.MULTILINE)


def line_of(path: Path, text: str, name: str) -> int | None:
    """Where a file defines the op, whether or not that definition is valid."""
    return Origin(str(path), text, name).line() if name in _tables(path, text) else None


def _tables(path: Path, text: str) -> dict[str, Any]:
    _check_length(path, len(text))
    for pattern, message in (("\0", _NOT_UTF_8), (_LONG_KEY, _TOO_DEEP)):
        if found := re.search(pattern, text):
            raise SpecError(str(path), text.count("\n", 0, found.start()) + 1, message)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise SpecError(str(path), 1, _TOO_DEEP) from None
    except ValueError as error:
        raise _syntax_error(path, text, error) from None


def _syntax_error(path: Path, text: str, error: ValueError) -> SpecError:
    lines = text.rstrip("\n").split("\n")
    position = re.search(r" \(at (?:line (\d+), column (\d+)|end of document)\)$", str(error))
    message = str(error)[: position.start() if position else None]
    number, column = map(int, position.groups()) if position and position[1] else (len(lines), 1)
    line = lines[min(number, len(lines)) - 1]
    hints = (hint for cause, sign, hint in _HINTS if message.startswith(cause) and re.search(sign, line))
    return SpecError(str(path), number, f"not valid TOML: {message}{next(hints, '')}", line, column - 1)


def _check_values(table: Any, origin: Origin) -> None:
    level = [table]
    for _ in range(MAX_TOML_DEPTH):
        if any(type(value) is int and value.bit_length() > MAX_BITS for value in level):
            raise origin.error(f"an integer here has over {MAX_BITS} bits")
        groups = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        if any(len(group) > MAX_ENTRIES for group in groups):
            raise origin.error(f"a table or a list here has over {MAX_ENTRIES} entries")
        if not (level := [value for group in groups for value in group]):
            return
    raise origin.error(_TOO_DEEP)


def load(texts: Mapping[Path, str]) -> dict[str, Spec]:
    """The ops of the given files, sorted by name."""
    errors = SpecErrors()
    specs = load_valid(texts, errors)
    errors.raise_any()
    return specs


def load_valid(texts: Mapping[Path, str], errors: SpecErrors) -> dict[str, Spec]:
    """The ops that parse, and call no op that does not. The mistakes of the others go to `errors`."""
    specs: dict[str, Spec] = {}
    owners: dict[str, tuple[str, Spec]] = {}
    layers: dict[str, Spec] = {}  # by the name of the class
    broken: set[str] = set()  # the names and aliases of the ops that do not parse
    for path, text in texts.items():
        tables = None
        with errors.gathering():
            tables = _tables(path, text)
        if tables is None:
            broken.update(names_in(path, text))
        for name, table in (tables or {}).items():
            with errors.gathering(), deep_stack():
                _check_values(table, origin := Origin(str(path), text, name))
                specs[name] = _claiming_layer(_claiming_names(parse_spec(table, origin), owners), layers)
            if name not in specs:
                aliases = table.get("aliases") if isinstance(table, dict) else None
                words = aliases if isinstance(aliases, list) else [aliases]
                broken.update([name], *(re.findall(r"\w+", each) for each in words if isinstance(each, str)))
    callers = callers_of(broken, specs) if broken else set()  # they would be blamed for an unknown function
    return {name: specs[name] for name in sorted(specs) if name not in callers}


def _claiming_names(spec: Spec, owners: dict[str, tuple[str, Spec]]) -> Spec:
    """Adds the op's functions to `owners`, and raises if one is there already."""
    forms = (*FORMS, "_foreach") if spec.foreach else FORMS
    for public in filter(None, (public_name(n, f) for n in (spec.name, *spec.aliases) for f in forms)):
        # An op's module is a file, and some file systems ignore case.
        if taken := owners.get(public.casefold()):
            name, owner = taken
            clash = "is already" if name == public else f"differs only in case from {name},"
            where = f"{owner.origin.path}:{owner.origin.line()}"
            raise spec.origin.error(f"{public} {clash} a function of {owner.name}, at {where}")
        owners[public.casefold()] = public, spec
    return spec


def _claiming_layer(spec: Spec, layers: dict[str, Spec]) -> Spec:
    """Adds the op's layer to `layers`, and raises if another op has a layer of that name."""
    if spec.layer and (owner := layers.setdefault(spec.layer.name, spec)) is not spec:
        where = f"{owner.origin.path}:{owner.origin.at('layer').line()}"
        raise spec.origin.at("layer").error(
            f"{spec.layer.name} is already the layer of {owner.name}, at {where}; rename one of the two"
        )
    return spec


def callers_of(names: Iterable[str], specs: Mapping[str, Spec]) -> set[str]:
    """The ops that call a function with one of these names, themselves or through other ops."""
    direct: dict[str, list[Spec]] = {}
    for spec in specs.values():
        for formula in (spec.formula, *spec.grad.values(), *(each.condition for each in spec.requires)):
            for called in re.findall(r"\b(\w++)\s*+\(", formula.text):
                direct.setdefault(called, []).append(spec)
    found, pending = set(), list(names)
    while pending:
        for spec in direct.pop(pending.pop(), ()):
            found.add(spec.name)
            pending += (spec.name, *spec.aliases)
    return found


def load_some(texts: Mapping[Path, str]) -> dict[str, Spec]:
    """Like `load`, but raises if the files hold no op."""
    if not (ops := load(texts)):
        raise no_ops_in(texts)
    return ops


def no_ops_in(paths: Collection[Path]) -> GemsgenError:
    where = f"in {', '.join(map(str, paths))}" if paths else "there"
    return GemsgenError(f"there are no ops {where}: expected .toml files with a table for each op")


def read_files(paths: Iterable[Path]) -> dict[Path, str]:
    texts, errors = {}, SpecErrors()
    for file in find_files(paths):
        with errors.gathering():
            texts[file] = read_text(file)
    errors.raise_any()
    return texts


def by_any_name(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    return {name: spec for spec in specs.values() for name in (spec.name, *spec.aliases)}


@cache
def built_in() -> dict[str, Spec]:
    """The ops that stand for torch's, which every formula can call, by name and alias."""
    ops = by_any_name(load(read_files(file for file in find_files([BUILT_IN_SPECS]) if file != FUSED_SPECS)))
    # So `torch.special.i1` finds `special_i1`.
    return {name.removeprefix("special_"): op for name, op in ops.items()} | ops


def stands_for_aten(spec: Spec) -> bool:
    """Whether the op can replace ATen's op of the same name.

    It can if it is a built-in op, or if its `reference` is torch's function of that name.
    """
    if spec.is_copy_of(built_in().get(spec.name)):
        return True
    name = spec.reference.replace("special.", "special_").rpartition(".")[2]
    return spec.reference.startswith("torch.") and name == spec.name

"""Adds an op to the user's spec files, in memory, keeping the rest of each file as it is."""

from __future__ import annotations

import os
import tempfile
import textwrap
import tomllib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from ..errors import GemsgenError, Mistake, Origin, SpecError, SpecErrors, SpecWarning, warn
from ..spec import library
from ..spec.from_file import keys_from
from ..spec.op_spec import check_op_name, parse_spec
from ..spec.signature import spell
from . import changes, folders, manifest, render


def added(
    specs: Path, package: Path, name: str, fields: Mapping[str, Any], force: bool
) -> tuple[Path, str, dict[str, str]]:
    """The file that the op goes in, that file's new text, and the package's new files.

    `specs` is a folder or one .toml file, and `fields` is any table of a spec's keys.
    """
    folders.check_writable(package.resolve())
    texts = library.read_files([specs] if specs.exists() else [])
    fields = _without_taken_layer(texts, name, _with_signature(name, fields))
    path, text = with_op(texts, specs, name, fields, force)
    ops, files = render.render_texts({**texts, path: text})
    kernels = (file for file in manifest.written_files(package) if file.startswith("_kernels/"))
    if lost := [Path(file).stem for file in kernels if file not in files]:
        raise GemsgenError(
            f"{package} has ops that are not under {specs} ({', '.join(lost)}), which this would remove;"
            f" move their specs there, or run `gemsgen build {specs} -o {package}` to drop them"
        )
    changes.warn_of_new_parameters(package, ops)
    return path, text, files


def fields_from(function: str, name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The keys for an op that is made from `FILE.py:FUNCTION`. `fields` override the keys from the file."""
    _check_name(name)
    found, formula = keys_from(function, name)
    spec = parse_spec({**found, **fields, "formula": formula}, formula.origin)
    with warnings.catch_warnings(action="ignore", category=SpecWarning):  # the build gives these
        render.render_package({name: spec})  # so that a mistake is shown at its line in the user's file
    return {**found, **fields}


def _check_name(name: str) -> None:
    try:
        check_op_name(name)
    except Mistake as mistake:
        raise GemsgenError(str(mistake)) from None


def _with_signature(name: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Writes an inferred signature out, so that no later change to the formula can reorder the parameters."""
    with suppress(SpecError):  # the build reports the mistake, with its file and line
        if "signature" not in fields:
            return {"signature": spell(parse_spec(dict(fields), Origin("", "", name)).parameters), **fields}
    return fields


def _without_taken_layer(
    texts: Mapping[Path, str], name: str, fields: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Leaves the layer out if another op has one of that name, so that one class can give several ops."""
    if "layer" in fields:
        for other in library.load_valid(texts, SpecErrors()).values():  # the build reports the bad specs
            if other.name != name and other.layer and other.layer.name == fields["layer"]:
                warn(f"{name} gets no layer, as {other.layer.name} is already the layer of {other.name}")
                return {key: value for key, value in fields.items() if key not in ("layer", "attributes")}
    return fields


def with_op(
    texts: Mapping[Path, str], specs: Path, name: str, fields: Mapping[str, Any], force: bool
) -> tuple[Path, str]:
    """The file that the op goes in, and that file's new text."""
    _check_name(name)
    path = specs if specs.suffix.lower() == ".toml" and not specs.is_dir() else specs / f"{name}.toml"
    # The file may have been read under another name: through a link, or in another letter case.
    path = next((file for file in texts if path.exists() and file.samefile(path)), path)
    for file, text in texts.items():
        if (line := library.line_of(file, text, name)) is not None:
            if not force:
                raise GemsgenError(f"{name} is already defined at {file}:{line}; pass --force to replace it")
            path = file
    return path, edited(texts.get(path, ""), name, fields)


def edited(text: str, name: str, fields: Mapping[str, Any]) -> str:
    """Returns the file's text with the op's statements replaced. Lines that hold only a comment all stay."""
    kept: list[str] = []
    remarks: dict[str, str] = {}  # the trailing comment of each of the op's keys
    position, table = None, None
    for statement, data in _statements(text):
        is_header = statement.lstrip().startswith("[")
        table = data if is_header else table
        if not data or name not in (table or data):
            kept.append(statement)
        elif is_header and data == {name: {}}:
            kept.append(statement)
            position = len(kept)
        elif table == {name: {}} and not is_header:
            ((key, value),) = tomlkit.parse(statement).body[:1]
            if key and key.key in fields:
                position = position if remarks else len(kept)
                remarks[key.key] = value.trivia.comment_ws + value.trivia.comment
    lines = [f"{key} = {_toml(value)}{remarks.get(key, '')}\n" for key, value in fields.items()]
    if position is None:
        position, lines = len(kept), ["\n" * bool(kept) + f"[{name}]\n", *lines]
    return "".join([*kept[:position], *lines, *kept[position:]])


def _statements(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the text of each header, key with its value, comment or blank line, and what it parses to."""
    pending = ""
    for line in text.removesuffix("\n").split("\n") if text else ():
        pending += line + "\n"
        with suppress(tomllib.TOMLDecodeError):
            yield pending, tomllib.loads(pending)
            pending = ""


def _toml(value: Any) -> str:
    """Spells a value as it stands after a key's `=`."""
    if isinstance(value, Mapping):
        pairs = (f"{tomlkit.key(key).as_string()} = {_toml(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return toml_string(value) if isinstance(value, str) else tomlkit.item(value).as_string()


def toml_string(value: str) -> str:
    value = textwrap.dedent(library.normalized(value)).strip("\n").rstrip()  # blocks keep their indentation
    if "\n" not in value:
        return tomlkit.string(value).as_string()
    return '"""\n' + tomlkit.string(value + "\n", multiline=True).as_string()[3:]


def save(path: Path, text: str) -> None:
    """Replaces the file in one step, so that it is never half written. Its encoding stays."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.read_bytes() if path.exists() else b""
    encoding = library.encoding_of(data)
    old = data.decode(encoding)
    mark = "\ufeff" if old.startswith("\ufeff") else ""
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        new = Path(folder, "new")
        new.write_text(mark + text, encoding=encoding, newline="\r\n" if "\r\n" in old else "\n")
        if path.exists():
            new.chmod(path.stat().st_mode)
        os.replace(new, path)

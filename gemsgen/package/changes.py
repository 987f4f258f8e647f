"""Compares a built package with specs: for parameters that have changed, and for a build that is due."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import GemsgenError, Origin, warn
from ..spec import library
from ..spec.op_spec import Spec
from ..spec.signature import REQUIRED, Parameter, spell
from ..spec.syntax import parse_statements
from . import manifest


def warn_of_new_parameters(package: Path, specs: Mapping[str, Spec]) -> None:
    """Warns of each op whose callers could mean something else once `specs` have replaced the package."""
    built: Mapping[str, manifest.Entry] = {}
    with suppress(GemsgenError):  # there is no package yet, or one that this version cannot read
        built = manifest.read(package).ops
    new = library.by_any_name(specs)
    for op in built.values():
        for spec in dict.fromkeys(new[name] for name in (op.name, *op.aliases) if name in new):
            if not _keeps_callers(op.parameters, spec.parameters):
                message = (
                    "its parameters have changed; check its callers, or keep the old ones in `signature`"
                    f"\n    was: {op.signature}\n    now: {spec.name}({spell(spec.parameters)})"
                )
                warn(str(spec.origin.error(message)))


def _keeps_callers(old: Sequence[Parameter], new: Sequence[Parameter]) -> bool:
    """Whether each call for the old parameters gives every one of them the same value among the new."""
    before, after = ([p.name for p in each if not p.keyword_only] for each in (old, new))
    defaults = {p.name: p.default for p in new}
    return (
        before == after[: len(before)]
        and all(
            p.name in defaults and repr(p.default) in (repr(REQUIRED), repr(defaults[p.name])) for p in old
        )
        and all(p.default is not REQUIRED or p.name in (each.name for each in old) for p in new)
    )


def has_ops_from(package: Path, files: Sequence[Path]) -> bool:
    """Whether the package was built from any of the files, as far as their names tell."""
    return not {op.file for op in manifest.read(package).ops.values()}.isdisjoint(file.name for file in files)


def check_is_current(package: Path, texts: Mapping[Path, str], are_its_own: bool) -> bool:
    """Raises if the package is older than its specs. Returns whether it holds just the ops of these files.

    Unless `are_its_own`, the files may serve other packages too. A file then counts only if the package has
    one of its ops, from a file of that name, and any other file gets a warning.
    """
    built = manifest.read(package).ops
    names = {path: library.names_in(path, text) for path, text in texts.items()}
    own = {
        path: text
        for path, text in texts.items()
        if are_its_own or any(name in built and built[name].file == path.name for name in names[path])
    }
    files = {path.name for path in own}
    expected = {name: op for name, op in built.items() if are_its_own or op.file in files}
    if found := sorted(_differences(expected, library.load(own))):
        listed = "".join(f"\n  {line}" for line in found)
        raise GemsgenError(f"{package} is older than its specs; run `gemsgen build` first{listed}")
    others = {
        "has nothing from": [str(path) for path in texts if path not in own and names[path]],
        "has ops that are not among the specs, from": sorted({op.file for op in built.values()} - files),
    }
    for what, paths in others.items():
        if paths:
            warn(f"{package} {what} {', '.join(paths)}; run `gemsgen build`, or name its specs with --specs")
    return not any(others.values())


def _differences(built: Mapping[str, manifest.Entry], specs: Mapping[str, Spec]) -> Iterator[str]:
    yield from (f"removed: {name}" for name in built if name not in specs)
    for name, spec in specs.items():
        if (op := built.get(name)) is None:
            yield f"not built: {name}"
            continue
        # What only the compiler can find out about an op follows from the rest.
        now = manifest.entry(spec, op.outputs, op.summed, op.random)
        passed = set(op.mutates) - spec.formula.assigned()  # to ops that update them
        if passed and passed | set(now.mutates) == set(op.mutates):
            now = replace(now, mutates=op.mutates)
        if op.messages is None:
            now = replace(now, messages=None, takes_numbers=None)
        if _meaning(now) != _meaning(op):
            yield f"changed: {name}"


def _meaning(op: manifest.Entry) -> str:
    """The entry without its formulas' comments and spacing, as text, in which a NaN equals a NaN."""

    def plain(formula: str) -> str:
        return ast.dump(ast.Module(parse_statements(formula, Origin(manifest.FILE, "", op.name), ())[1], []))

    return repr(
        replace(
            op,
            file="",
            stands_for_aten=False,
            rounded=None,
            formula=plain(op.formula),
            grad={name: plain(text) for name, text in op.grad.items()},
            requires=tuple((plain(text), exception) for text, exception in op.requires),
        )
    )

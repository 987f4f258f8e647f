"""The ops that stand for regions: built when they are first needed, or taken from a user's package."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..errors import GemsgenError, Origin
from ..live import cache, portable
from ..package import manifest
from ..spec.formula import parse_formula
from .findings import Findings
from .matching import Pattern, patterns_of
from .partition import Fusion


class RegionOp(NamedTuple):
    function: Callable[..., Any]
    order: tuple[int, ...]  # as in `Spelling`


_built: dict[str, RegionOp] = {}  # the ops of all graphs so far, by the keys of their formulas


def built(fusions: Iterable[Fusion], findings: Findings) -> Mapping[str, RegionOp]:
    """Builds one package of the formulas that no earlier graph had. It has no sizes, so it suits any."""
    new = {findings.named(each).name: each.spelling for each in fusions if each.spelling.key not in _built}
    if new:
        tables = {
            name: {"signature": new[name].signature, "formula": new[name].formula} for name in sorted(new)
        }
        ops = cache.compiled(portable.texts_of(tables))
        _built.update({each.key: RegionOp(getattr(ops, name), each.order) for name, each in new.items()})
    return _built


def folder_of(package: Any) -> Path:
    ops = getattr(package, "ops", package)
    if not isinstance(ops, ModuleType) or not (file := getattr(ops, "__file__", None)):
        raise GemsgenError(
            f"the option 'package' takes a generated package that is imported, not {package!r}"
        )
    return Path(file).parent


def patterns_in(folder: Path) -> list[Pattern]:
    """The ops of a generated package that could stand for steps of a region. The package is not run."""
    ops = manifest.read(folder).ops.values()
    return patterns_of([(op, parse_formula(op.formula, Origin(manifest.FILE, "", op.name))) for op in ops])


def of_package(package: Any, pattern: Pattern) -> Callable[..., Any]:
    """An op's function, with its keyword-only parameters in line."""
    function = getattr(getattr(package, "ops", package), pattern.name)
    names = [each.value.name for each in pattern.parameters if each.value.keyword_only]
    count = len(pattern.parameters) - len(names)

    def call(*arguments: Any) -> Any:
        return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))

    call.__name__ = pattern.name
    return call

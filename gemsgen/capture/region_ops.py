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
from . import identity
from .findings import Findings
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


def of_package(package: Any) -> dict[str, RegionOp]:
    """The ops of a generated package that could stand for a region, by the keys of their formulas."""
    ops = getattr(package, "ops", package)
    if not isinstance(ops, ModuleType) or not (file := getattr(ops, "__file__", None)):
        raise GemsgenError(
            f"the option 'package' takes a generated package that is imported, not {package!r}"
        )
    formulas = formulas_in(Path(file).parent)
    return {key: RegionOp(_by_position(ops, op), order) for key, (op, order) in formulas.items()}


def formulas_in(package: Path) -> dict[str, tuple[manifest.Entry, tuple[int, ...]]]:
    found = {}
    for name, op in manifest.read(package).ops.items():
        formula = parse_formula(op.formula, Origin(manifest.FILE, "", name))
        key, order = identity.of_op(formula, op)
        if key:
            found[key] = op, order
    return found


def _by_position(ops: ModuleType, op: manifest.Entry) -> Callable[..., Any]:
    """The op's function, which is imported only if it is called, with its keyword-only parameters in line."""
    count = sum(not each.keyword_only for each in op.parameters)
    names = [each.name for each in op.parameters[count:]]

    def call(*arguments: Any) -> Any:
        return getattr(ops, op.name)(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))

    call.__name__ = op.name
    return call

"""Ops that `pickle` and `torch.save` store as their specs, so that any process with gemsgen can load them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import tomlkit

from ..errors import GemsgenError, SpecError
from ..package import migration
from . import cache, registry

FORMS = {"in_place": "_", "foreach": "_foreach"}  # an op's attributes, and the suffixes of those functions
_modules: dict[str, ModuleType] = {}


class PortableOp:
    """A function of a package in the cache. Pickle would store a plain one by the name of that package."""

    def __init__(self, function: Callable[..., Any], texts: Mapping[Path, str]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._texts, self._name = function, texts, function.__name__
        self.key = registry.new_key(self, self._name)
        self.table: dict[str, Any] | None = None  # the op's spec, if it needs no other spec

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._function(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, ([(path.name, text) for path, text in self._texts.items()], self._name)

    def __repr__(self) -> str:
        return f"<gemsgen op {self._name}>"


def restored(files: list[tuple[str, str]], name: str) -> PortableOp:
    """Saved models name this function, so it has to keep its place and its parameters in every release."""
    texts = {Path(file): text for file, text in files}
    try:
        return _with_forms(module_of(texts), name)
    except SpecError:  # an earlier gemsgen stored the op
        return _with_forms(module_of(texts | migration.migrated(texts)), name)


def module_of(texts: Mapping[Path, str]) -> ModuleType:
    """The `ops` module of some specs, with each of its functions as a `PortableOp`."""
    ops = cache.compiled(texts)
    module = ModuleType(ops.__name__, ops.__doc__)

    def find(name: str) -> Any:
        found = getattr(ops, name)
        return vars(module).setdefault(name, PortableOp(found, texts)) if name in dir(ops) else found

    vars(module).update(__getattr__=find, __dir__=ops.__dir__, __package__=ops.__package__)
    return _modules.setdefault(ops.__name__, module)


def formula_op(name: str, formula: str, keys: Mapping[str, Any]) -> PortableOp:
    # The text decides the name that exported programs know the op by, so its keys keep this order.
    table = {key: keys[key] for key in keys if key == "signature"} | {"formula": formula, **keys}
    function = _with_forms(module_of(texts_of({name: table})), name)
    function.table = table
    return function


def _with_forms(ops: ModuleType, name: str) -> PortableOp:
    function: PortableOp = getattr(ops, name)
    for attribute, suffix in FORMS.items():
        if name + suffix in dir(ops):
            setattr(function, attribute, getattr(ops, name + suffix))
    return function


def spec_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `gemsgen.op` as the keys of a spec. Torch's own dtypes will do for their names."""
    table = {key: value for key, value in keys.items() if value is not None}
    if isinstance(dtypes := table.get("dtypes"), list | tuple | set):
        table["dtypes"] = sorted(map(str, dtypes))
    elif dtypes is not None:
        table["dtypes"] = str(dtypes)
    return table


def texts_of(tables: Mapping[str, Any]) -> dict[Path, str]:
    try:
        return {Path("<gemsgen.op>"): tomlkit.dumps(tables)}
    except (TypeError, ValueError) as error:
        raise GemsgenError(f"a spec holds strings, numbers, lists and tables: {error}") from None

"""Ops for a notebook or a script: the same compiler, with the package kept in a cache on disk."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, overload

from ..spec import library
from . import portable

PathLike = str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@overload
def op(formula: str, signature: str | None = ..., **keys: Any) -> Callable[..., Any]: ...
@overload
def op(formula: _Function, signature: str | None = ..., **keys: Any) -> _Function: ...
@overload
def op(*, signature: str | None = ..., **keys: Any) -> Callable[[_Function], _Function]: ...
def op(formula: Any = None, signature: str | None = None, **keys: Any) -> Any:
    """Compiles one formula, or as a decorator one function or method.

    `keys` are the op's `name`, and the other keys of a spec, such as `promotion` or `mutates`. The result has
    the op's other forms, where they exist, as its attributes `in_place` and `foreach`.
    """
    if formula is None:
        return partial(op, signature=signature, **keys)
    name, keys = keys.pop("name", None), portable.spec_keys({"signature": signature, **keys})
    if callable(formula):
        from .functions import decorated  # which imports torch

        return decorated(formula, name, keys)
    return portable.formula_op("op" if name is None else name, formula, keys)


def load(specs: PathLike | Iterable[PathLike]) -> ModuleType:
    """The `ops` module of some specs: a file, a folder, a list of paths, or the text of a file."""
    if isinstance(specs, str) and "\n" in specs:
        return portable.module_of({Path("<gemsgen.load>"): library.normalized(specs)})
    paths = [specs] if isinstance(specs, str | os.PathLike) else specs
    return portable.module_of(library.read_files(map(Path, paths)))

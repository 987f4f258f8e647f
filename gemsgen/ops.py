"""The built-in ops, with nothing to build: `from gemsgen import ops`.

They are the package `generated/` of gemsgen's own repository, which a wheel holds.
"""

import functools as _functools
import types as _types
import typing as _typing

from .package.importing import import_as as _import_as
from .resources import BUILT_IN_PACKAGE as _PACKAGE

_ops: _types.ModuleType = _import_as("_gemsgen_built_in", _PACKAGE)


def __getattr__(name: str) -> _typing.Any:
    found = getattr(_ops, name) if name in dir(_ops) or name == "__all__" else None
    if found is None:
        raise AttributeError(f"module {__name__!r} has no op {name!r}")
    if callable(found):
        found.__module__ = __name__  # which is where pickle looks for it
    return found


__dir__ = _functools.partial(dir, _ops)

"""What the compiler can know about shapes, which a call decides only at run time.

A type's shape is that of some tensors broadcast together, which are its *sources*. Two types with the same
sources have the same shape in every call. Two with different sources often have too, but only `bind` can
tell.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from . import host_functions as functions
from .conditions import Path, follows
from .graph import Code, Node
from .types import Types

Sources = frozenset[Hashable]

# The shape of a call of one of these is that of these args broadcast together.
_SHAPED_BY = {
    functions.PROMOTE: slice(None),
    functions.PROMOTE_FOR_TENSOR: slice(None),
    functions.ELEMENTWISE: slice(1, None),
    functions.OVER_ALL: slice(0),
    **dict.fromkeys(
        (
            functions.INT_TO_FLOAT,
            functions.BOOL_TO_LONG,
            functions.COMPLEX_TO_FLOAT,
            functions.CONTIGUOUS,
            functions.FORMATTED,
            functions.WIDENED,
            functions.SHAPED_LIKE,
            *functions.AUTOCAST_RULES,
        ),
        slice(1),
    ),
}


class _Reduced(NamedTuple):
    """The shape of a reduction, which has a size of 1 in the reduced dimensions."""

    terms: Sources
    dims: Node


class Shapes:
    def __init__(self, types: Types) -> None:
        self._types = types
        self._known: dict[tuple[Node, Path], Sources] = {}

    def sources(self, type: Node, path: Path = ()) -> Sources:
        """The sources of a type, in the calls for which `path` holds."""
        if (type, path) not in self._known:
            self._types.graph.count_work()
            self._known[type, path] = self._find(type, path)
        return self._known[type, path]

    def _find(self, type: Node, path: Path) -> Sources:
        if not self._types.can_be_tensor(type):
            return frozenset()
        if type.code is Code.SELECT:
            condition, *arms = type.args
            possible = [each for each in (True, False) if not follows((condition, not each), path)]
            found = {self.sources(arms[not taken], _with(path, condition, taken)) for taken in possible}
            return found.pop() if len(found) == 1 else frozenset([type])
        if type.value is functions.OVER:
            return frozenset([_Reduced(self.sources(type.args[0], path), type.args[1])])
        if type.value is functions.VIEW_OF and type.args[1].value is functions.SQUEEZED:
            return frozenset([(self.sources(type.args[0], path), *type.args[1].args[1:])])
        if type.code is not Code.CALL or type.value not in _SHAPED_BY:
            return frozenset([type])
        each = frozenset().union(*(self.sources(arg, path) for arg in type.args[_SHAPED_BY[type.value]]))
        return frozenset(one for one in each if not (isinstance(one, _Reduced) and one.terms <= each))


def _with(path: Path, condition: Node, wanted: bool) -> Path:
    """Adds a test to a short path. A long one stays, so that nested conditionals share their work."""
    return path if (condition, wanted) in path or len(path) >= 4 else (*path, (condition, wanted))

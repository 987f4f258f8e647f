"""Python's own questions about options and objects, which the reader can answer before any call."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .meanings import Given, Library, List, Meaning, Object, items_of

_ALWAYS_FALSE = ("torch.jit.is_scripting", "torch.jit.is_tracing")
_STRING_METHODS = ("endswith", "lower", "startswith", "upper")
# fmt: off
_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}
# fmt: on
_UNKNOWN: Any = object()


def called(callee: Meaning, args: Sequence[Meaning]) -> Meaning | None:
    """The result of a call, or None if only the op's own call can tell."""
    function = callee.path.removeprefix("builtins.") if isinstance(callee, Library) else ""
    match callee, *args:
        case ast.Attribute(value=ast.Constant(value=str(text)), attr=name), *_ if name in _STRING_METHODS:
            given = list(map(_option, args))
            return None if _UNKNOWN in given else ast.Constant(getattr(text, name)(*given))
        case _, Object(is_running=True) as owner, ast.Constant(value=str(name)) if function == "hasattr":
            return ast.Constant(owner.attribute(name) is not None)
        case _, Object() as owner, ast.Constant(value=str(name)), *default if function == "getattr":
            found = owner.attribute(name)
            return default[0] if found is None and default else found
        case _, value, kinds if function == "isinstance":
            answers = [_is_instance(value, kind) for kind in items_of(kinds) or [kinds]]
            return ast.Constant(True) if any(answers) else None if None in answers else ast.Constant(False)
    return ast.Constant(False) if function in _ALWAYS_FALSE else None


def _is_instance(value: Meaning, kind: Meaning) -> bool | None:
    name = kind.path.removeprefix("builtins.") if isinstance(kind, Library) else ""
    if isinstance(value, Object):
        return value.is_instance(kind)
    if name == "str" and isinstance(value, ast.Constant | Given):
        return isinstance(_option(value), str)
    if items_of(value) is not None:
        return name == ("list" if isinstance(value, List | ast.List) else "tuple")
    if name in ("list", "tuple") and isinstance(value, ast.Constant | Given):
        return None if isinstance(value, Given) and value.type == "Sequence[int]" else False
    return None


def compared(a: Meaning, op: ast.cmpop, b: Meaning) -> bool | None:
    left, right = _option(a), _option(b)
    is_object = not a.could_be_value if isinstance(a, Object) else not isinstance(a, ast.expr)
    if isinstance(op, ast.Is | ast.IsNot) and is_object and isinstance(right, bool | None):
        return isinstance(op, ast.IsNot)
    if type(op) not in _COMPARISONS or left is _UNKNOWN or right is _UNKNOWN:
        return None
    try:
        return _COMPARISONS[type(op)](left, right)
    except TypeError:  # as for `None in "ab"`, which the translation reports
        return None


def _option(meaning: Meaning) -> Any:
    """The Python value of None, a bool, a string or a member of an enum, or of a tuple of those."""
    if (items := items_of(meaning)) is not None:
        return _UNKNOWN if _UNKNOWN in (values := tuple(map(_option, items))) else values
    if isinstance(meaning, Object):
        return _UNKNOWN if meaning.member is None else meaning.member
    is_option = isinstance(meaning, ast.Constant) and isinstance(meaning.value, bool | str | None)
    return meaning.value if isinstance(meaning, ast.Constant) and is_option else _UNKNOWN

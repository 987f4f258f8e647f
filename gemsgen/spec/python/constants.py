"""Works out the arithmetic on constants that the reader needs, as for the bounds of a loop."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from ...ir.scalars import OPERATORS

UNKNOWN: Any = object()


def folded(node: ast.expr, known: Mapping[str, Any]) -> Any:
    """The number that an expression is in every call, or else UNKNOWN. `known` has the variables' numbers."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return known.get(name, UNKNOWN)
        case ast.Call(func=ast.Name(id="len"), args=[ast.Tuple(elts=items) | ast.List(elts=items)]):
            return UNKNOWN if any(isinstance(each, ast.Starred) for each in items) else len(items)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            truth = folded(test, known)
            return UNKNOWN if truth is UNKNOWN else folded(body if truth else orelse, known)
        case ast.UnaryOp(op=op, operand=operand):
            operands = [operand]
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            operands = [left, right]
        case _:
            return UNKNOWN
    numbers = [folded(each, known) for each in operands]
    if type(op) not in OPERATORS or UNKNOWN in numbers:
        return UNKNOWN
    try:
        return OPERATORS[type(op)].evaluate(*numbers)
    except (ArithmeticError, TypeError, ValueError):  # which the translation reports
        return UNKNOWN

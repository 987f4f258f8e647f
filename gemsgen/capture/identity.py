"""Tells whether two formulas are the same but for their names, the order of their lines, and their locals.

They also have to share their values alike: one random draw that is used twice is not two draws.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Sequence

from ..package.manifest import Entry
from ..spec.formula import Formula
from ..spec.op_spec import Spec
from ..spec.signature import Parameter

_Scope = dict[str, "_Held"]
_Held = tuple[ast.expr, _Scope, int | None]  # an expression, the names that it sees, and which of its values


def of(
    statements: Sequence[ast.stmt], result: ast.expr, parameters: Sequence[Parameter]
) -> tuple[str, tuple[int, ...]]:
    """Returns a key, and the positions of the parameters in the order in which the result reads them."""
    positions = {parameter.name: index for index, parameter in enumerate(parameters)}
    order: dict[int, int] = {}
    numbers: dict[
        int, int
    ] = {}  # for each value that has been read, and that is therefore shared from now on

    def key(node: object, scope: _Scope) -> str:
        if isinstance(node, ast.Name) and node.id in scope:
            value, earlier, index = scope[node.id]
            own = f"value {numbers[id(value)]}" if id(value) in numbers else key(value, earlier)
            return own if index is None else f"{own}[{index}]"
        if isinstance(node, ast.Name) and node.id in positions:
            position = positions[node.id]
            return f"{parameters[position].annotation} {order.setdefault(position, len(order))}"
        if isinstance(node, ast.AST):
            if not isinstance(node, ast.Name | ast.Constant | ast.operator | ast.unaryop | ast.cmpop):
                numbers[id(node)] = len(numbers)
            fields = [getattr(node, name, None) for name in node._fields if name != "ctx"]
            return _hash(f"{type(node).__name__}{key(fields, scope)}")
        return f"({', '.join(key(item, scope) for item in node)})" if isinstance(node, list) else repr(node)

    scope: _Scope = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                scope = scope | {name: (value, scope, None)}
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=value):
                scope = scope | {ast.unparse(each): (value, scope, i) for i, each in enumerate(names)}
            case _:  # no region has such a statement
                return "", ()
    return key(result, scope), tuple(order)


def of_op(formula: Formula, op: Spec | Entry) -> tuple[str, tuple[int, ...]]:
    """The same for an op of the user's. The key is empty if the op cannot stand for any region."""
    key, order = of(formula.body, formula.result, op.parameters)
    is_plain = len(order) == len(op.parameters) and not (op.mutates or op.promotion)
    return (key, order) if is_plain else ("", ())


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]

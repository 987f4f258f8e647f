"""Builds the host nodes for scalars and conditions, and folds those that are known at build time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from ..errors import Mistake
from .dtypes import DType, Kind
from .graph import ANY, BOOLEAN, INTEGER, Bounds, Code, Graph, Node, either
from .host_functions import Function
from .scalars import EQUAL, Operator, ScalarFunction

_KINDS = {bool: Kind.BOOL, int: Kind.INTEGRAL, float: Kind.FLOATING}


class Host:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.true, self.false, self.none = self.constant(True), self.constant(False), self.constant(None)

    # Scalars

    def constant(self, value: Any) -> Node:
        kind = value.kind if isinstance(value, DType) else _KINDS.get(type(value))
        return self.graph.node(Code.CONSTANT, value=value, bounds=ANY if kind is None else (kind, kind))

    def call(self, function: Function, *args: Node, bounds: Bounds = ANY) -> Node:
        return self.graph.node(Code.CALL, *args, value=function, bounds=bounds)

    def attribute(self, owner: Node, name: str, bounds: Bounds) -> Node:
        return self.graph.node(Code.ATTRIBUTE, owner, value=name, bounds=bounds)

    def item(self, sizes: Node, index: Node) -> Node:
        return self.graph.node(Code.INDEX, sizes, index, bounds=sizes.bounds)

    def tuple_of(self, items: Sequence[Node]) -> Node:
        return self.graph.node(Code.TUPLE, *items, bounds=INTEGER)

    def apply(self, function: Operator | ScalarFunction, args: Sequence[Node]) -> Node:
        if isinstance(function, Operator) and len(args) != function.operands:
            raise Mistake(f"{function.name}() takes {function.operands} arguments, not {len(args)}")
        if not all(arg.is_constant for arg in args):
            bounds = function.bounds([arg.bounds for arg in args])
            if isinstance(function, Operator):
                return self.graph.node(Code.OPERATOR, *args, value=function, bounds=bounds)
            return self.call(function.function, *args, bounds=bounds)
        try:
            value = function.evaluate(*(arg.value for arg in args))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise Mistake(f"this constant cannot be worked out: {error}") from None
        if type(value) not in _KINDS:
            raise Mistake(f"this constant is {value!r}, which is not a real number")
        return self.constant(value)

    # Conditions

    def equals(self, node: Node, constant: Any) -> Node:
        return self.apply(EQUAL, [node, self.constant(constant)])

    def is_none(self, parameter: Node) -> Node:
        return self.graph.node(Code.IS_NONE, parameter, bounds=BOOLEAN)

    def is_scalar(self, *parameters: Node) -> Node:
        ordered = sorted(set(parameters), key=lambda node: node.number)
        return self.graph.node(Code.IS_SCALAR, *ordered, bounds=BOOLEAN)

    def not_(self, node: Node) -> Node:
        if node.is_constant:
            return self.constant(not node.value)
        if node.code is Code.NOT and node.args[0].bounds == BOOLEAN:
            return node.args[0]
        return self.graph.node(Code.NOT, node, bounds=BOOLEAN)

    def and_(self, a: Node, b: Node) -> Node:
        if a.is_constant:
            return b if a.value else a
        if a.code is b.code is Code.IS_SCALAR:
            return self.is_scalar(*a.args, *b.args)
        if a is b or (a.bounds == BOOLEAN and b is self.true):
            return a
        if a.bounds == BOOLEAN and b is self.false:
            return b
        return self.graph.node(Code.AND, a, b, bounds=either(a, b))

    def or_(self, a: Node, b: Node) -> Node:
        if a.is_constant:
            return a if a.value else b
        if a is b or (a.bounds == BOOLEAN and b is self.false):
            return a
        if a.bounds == BOOLEAN and b is self.true:
            return b
        return self.graph.node(Code.OR, a, b, bounds=either(a, b))

    def all_of(self, conditions: Iterable[Node]) -> Node:
        return reduce(self.and_, conditions, self.true)

    def any_of(self, conditions: Iterable[Node]) -> Node:
        return reduce(self.or_, conditions, self.false)

    def select(self, condition: Node, a: Node, b: Node, compute: Node | None = None) -> Node:
        """Builds `a if condition else b`. To make it a device node, pass the result's type as `compute`."""
        if condition.is_constant or a is b:
            return a if a is b or condition.value else b
        if condition.code is Code.NOT:
            return self.select(condition.args[0], b, a, compute)
        if condition.code is not Code.PARAMETER and condition.bounds == BOOLEAN:
            if (a, b) == (self.false, self.true):
                return self.not_(condition)
            if b is self.false:
                return self.and_(condition, a)
        if b.code is Code.SELECT and b.args[2] is a and exclude_each_other(condition, b.args[0]):
            return b
        return self.graph.node(Code.SELECT, condition, a, b, bounds=either(a, b), compute=compute)


def exclude_each_other(a: Node, b: Node) -> bool:
    """Whether the conditions compare one value with two different constants."""
    if not (a.value is b.value is EQUAL and a.args[0] is b.args[0]):
        return False
    return a.args[1].is_constant and b.args[1].is_constant and a.args[1].value != b.args[1].value

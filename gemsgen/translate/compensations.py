"""Finds the sums in which a term cancels, as `a` does in `(a + b) - a`. They show a rounding's error."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import reduce
from operator import or_
from typing import NamedTuple

from ..ir.graph import Code, Node, base_of, reachable

_SUMS = ("add", "add_scaled", "sub")
_PASSED_ON = (Code.CAST, Code.CONVERT, Code.MARK, Code.ROUND)


class _Terms(NamedTuple):
    """The values that a node is a sum of, itself among them. Each value has one bit, in whatever dtype."""

    own: int
    added: int
    subtracted: int = 0
    decayed: int = 0  # those that it has a factor of which may be close to 1, as in `param * decay`

    def negated(self) -> _Terms:
        return self._replace(added=self.subtracted, subtracted=self.added)

    def scaled(self, factor: Node) -> _Terms:
        """`factor` is a device node."""
        if _is_power_of_two(factor):  # which scales a term without rounding it
            return self if factor.args[0].value > 0 else self.negated()
        is_close = factor.code is Code.SCALAR and not (
            factor.is_literal and abs(factor.args[0].value - 1) > 0.1
        )
        return _Terms(0, 0, 0, self.added | self.decayed if is_close else 0)


def _is_power_of_two(node: Node) -> bool:
    return node.is_literal and abs(math.frexp(node.args[0].value)[0]) == 0.5


class Compensations:
    def __init__(self) -> None:
        self._bits: dict[Hashable, int] = {}
        self._terms: dict[Node, _Terms] = {}

    def is_one(self, root: Node) -> bool:
        for node in reachable([root], lambda each: each.on_device and each not in self._terms):
            self._terms[node] = self._terms[node.args[0]] if node.code in _PASSED_ON else self._found(node)
        while root.code in _PASSED_ON:
            root = root.args[0]
        if root.code is not Code.PRIMITIVE or root.value.name not in _SUMS:
            return False
        a, b = self._operands(root)
        undoes_decay = root.value.name == "sub" and (a.decayed & b.own or a.own & b.decayed)
        return bool(a.added & b.subtracted or a.subtracted & b.added or undoes_decay)

    def _found(self, node: Node) -> _Terms:
        key: Hashable = node.args[0] if node.code is Code.SCALAR else node
        if node.code is Code.LOAD:  # all views of a tensor count as one value
            key = base_of(node.args[0])
        if node.code is Code.PRIMITIVE:
            key = (node.value, *(self._terms[arg].own for arg in node.args))
        own = self._bits.setdefault(key, 1 << len(self._bits))
        parts = zip(_Terms(own, own), *self._operands(node), strict=True)
        return _Terms(*(reduce(or_, part) for part in parts))._replace(own=own)

    def _operands(self, node: Node) -> list[_Terms]:
        """What each operand of a linear step gives it. A choice counts as a sum of its arms."""
        name, args = node.value.name if node.code is Code.PRIMITIVE else "", node.args
        terms = [self._terms[arg] for arg in args if arg.on_device]
        if name == "add" or name == "where" or node.code is Code.SELECT:
            return terms[-2:]
        if name == "sub" or name == "neg":
            return [*terms[:-1], terms[-1].negated()]
        if name == "add_scaled":
            return [terms[0], terms[1].scaled(args[2])]
        if node.code is Code.REDUCE and node.value.combine == "sum":
            return terms
        if name == "div" and _is_power_of_two(args[1]):
            return [terms[0].scaled(args[1])]
        if name == "mul":
            return [terms[0].scaled(args[1]), terms[1].scaled(args[0])]
        return []

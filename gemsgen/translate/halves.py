"""Rounds halves as eager does on the way to the steps that would show a rounding that was left out.

A kernel computes halves in float32, where eager rounds after each step. That only brings a smooth result
nearer to the true one. But it could change a *decision*, which is a step whose value or derivative jumps. It
could also undo a *compensation*, such as `(a + b) - a`, which measures what a rounding has lost.

A *step* here is one operator or call in a user's formula. Torch's functions round only their results, so the
steps inside those do not count. Only the whole formula shows which steps lead to a decision. So a first
translation collects them in `wanted`, and a second one rounds them.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from ..ir import host_functions as functions
from ..ir.dtypes import Kind
from ..ir.graph import Code, Graph, Node, base_of, device_nodes, reachable
from ..ir.host import Host
from ..ir.primitives import PRIMITIVES, Typing
from ..ir.program import Names
from ..ir.types import Types
from .compensations import Compensations
from .values import Value

# The roles of the first two operands of some functions. `meta.operand_dtype` says what each role means.
_ROLES = {
    **dict.fromkeys("eq ne lt le gt ge remainder fmod".split(), ("compared", "compared")),
    **dict.fromkeys(("add", "sub"), ("addend", "addend")),
    **dict.fromkeys(("mul", "div", "floor_divide"), ("operand", "scale")),
}
# These primitives give a half without rounding, if their operands are halves.
_EXACT = {PRIMITIVES[name] for name in "abs ceil floor maximum minimum neg round sign trunc where".split()}


class IsRounded(NamedTuple):
    """The key in `Builder.facts` for a step that is rounded as in eager."""

    step: ast.expr


class _Builder(Protocol):
    """What this module uses of the `Builder`, which holds it."""

    facts: dict[Hashable, Any]
    graph: Graph
    host: Host
    names: Names
    types: Types

    def as_tensor(self, value: Value) -> Value: ...
    def convert(self, value: Value, type: Node) -> Node: ...


class Halves:
    """Sets of steps are the bits of an integer here, because they grow along a chain of steps."""

    def __init__(self, builder: _Builder) -> None:
        self._builder, self._types = builder, builder.types
        self._bits: dict[ast.expr, int] = {}
        self._leading_to: dict[Node, int] = {}  # for the result of a step: that step, and those before it
        self._wanted = 0
        self.takes_floats = False  # the op's `dtypes` are all floats
        self._narrowing: set[ast.expr] = set()  # the steps for which eager may round an operand
        self._exact: dict[Node, bool] = {}
        self._compensations = Compensations()

    def wanted(self) -> dict[Hashable, bool]:
        """The facts for the steps that have to be rounded, and were not."""
        facts = (IsRounded(step) for step, bit in self._bits.items() if self._wanted & bit)
        return {fact: True for fact in facts if fact not in self._builder.facts}

    def is_rounded(self, step: ast.expr | None) -> bool:
        return step is not None and IsRounded(step) in self._builder.facts

    def operands(self, step: ast.expr | None, name: str, values: Sequence[Value]) -> list[Value]:
        """Converts the operands of a pointwise function to their common dtype, where that may round them.

        A comparison always does so, and any other step only if it is rounded.
        """
        builder, types, host = self._builder, self._types, self._builder.host
        present = [value for value in values if value.is_none is not host.true]
        if step is None or not present[1:] or not any(value.device for value in present):
            return list(values)
        type = types.promote([value.type for value in present])
        is_comparison = name in PRIMITIVES and PRIMITIVES[name].typing is Typing.COMPARE

        def operand(position: int, value: Value) -> Value:
            role = _ROLES[name][position] if name in _ROLES and position < 2 else "operand"
            if value.is_none is not host.false or not self._can_narrow(value, role, type):
                return value
            self._narrowing.add(step)
            if not (is_comparison or self.is_rounded(step)):
                return value
            is_held = value.loaded or value.is_scalar is host.false
            source = value.device if value.device and is_held else builder.convert(value, type)
            if source.code is Code.ROUND and name in _ROLES:  # one rounding then does the work of both
                source = source.args[0]
            dtype = host.call(functions.OPERAND_DTYPE, value.type, type, host.constant(role))
            node = self._round(source, dtype, role, types.compute(type))
            if own := value.device and builder.names.of(value.device):
                builder.names.hints.setdefault(node, own)
            self._exact[node] = role == "compared" or value.is_scalar is host.false
            return replace(value, device=node, loaded=True)

        return [operand(*each) for each in enumerate(values)] if types.can_be_half(type) else list(values)

    def result(self, step: ast.expr, value: Value) -> Value:
        """Notes what the step decides, and rounds its result if an earlier translation has asked for that."""
        if value.device is None:
            return value
        bit = self._bits.setdefault(step, 1 << len(self._bits))
        before, decided = self._analysed(value.device)
        if decided is not None:
            self._wanted |= decided | (bit if step in self._narrowing else 0)
        if self.is_rounded(step) and not self._is_exact(value.device):
            value = self.rounded(value)
        assert value.device is not None
        self._leading_to[value.device] = before | bit
        return value

    def rounded(self, value: Value) -> Value:
        """The result of a step, rounded to its own dtype."""
        builder, types, type = self._builder, self._types, self._builder.as_tensor(value).type
        if value.device is None or not types.can_be_half(type):
            return value
        if types.dtype_class(type).can_be_number:
            dtype = builder.host.call(functions.KEPT_IN, type, bounds=type.bounds)
        else:
            dtype = types.dtype_of(type)
        return replace(value, device=self._round(value.device, dtype, None, value.device.compute))

    def _round(self, source: Node, dtype: Node, role: str | None, compute: Node | None) -> Node:
        node = self._builder.graph.node(Code.ROUND, source, dtype, value=role, compute=compute)
        self._builder.names.rounded.setdefault(dtype, source if source.is_literal else node)
        return node

    def follow(self, new: dict[Node, Node]) -> None:
        """Takes over what is known of some nodes for their copies, which a view has made."""
        self._leading_to |= {new[node]: self._leading_to[node] for node in new.keys() & self._leading_to}
        self._exact |= {new[node]: self._exact[node] for node in new.keys() & self._exact}

    def _analysed(self, result: Node) -> tuple[int, int | None]:
        """The steps that lead to a step's result, and those that lead to its decisions, if it has any.

        A torch function that tests its own statistic, as a variance does for a negative sum, only guards
        against a special case. So such a test does not count.
        """
        if result in self._leading_to:
            return self._leading_to[result], None

        def is_inside(node: Node) -> bool:
            return node.on_device and node not in self._leading_to

        reads = (node for node in reachable([result], is_inside) if node.code is Code.REDUCE)
        slopes = [part.slope for node in reads for part in node.value.parts if part.slope]
        before, direct, decided = 0, dict[Node, int](), list[int]()
        for node in reachable([result, *slopes], is_inside):
            given = reduce(or_, (self._leading_to.get(arg) or direct.get(arg, 0) for arg in node.args), 0)
            before |= given
            direct[node] = 0 if node.code is Code.REDUCE else given
            decided += [given] * self._jumps(node)
        decided += [before] * self._compensations.is_one(result)
        return before, reduce(or_, decided) if decided else None

    def _jumps(self, node: Node) -> bool:
        if node.code is Code.CAST:
            dtype = node.args[1]
            is_float = self._types.is_float(node) or dtype.value is functions.KEPT_IN
            return not (is_float or _casts_back(node, self.takes_floats))
        if node.code is Code.REDUCE:
            return bool(node.value.combine == "topk")
        return node.code is Code.BITCAST or (node.code is Code.PRIMITIVE and node.value.jumps)

    def _can_narrow(self, value: Value, role: str, type: Node) -> bool:
        if value.device is None:
            return role in ("compared", "addend") and not _is_half(value.type)
        return self._types.can_narrow(value.type, type)

    def _is_exact(self, root: Node) -> bool:
        """Whether a node holds what eager's tensor does, so that rounding it would change nothing."""
        for node in reachable([root], lambda each: each.on_device and each not in self._exact):
            is_chosen = node.code is Code.REDUCE and node.value.combine in (
                "amax",
                "amin",
                "cummax",
                "cummin",
                "stored",
            )
            if node.code in (Code.LOAD, Code.CAST, Code.BITCAST, Code.ROUND):
                self._exact[node] = True
            elif node.code is Code.SCALAR:
                self._exact[node] = _is_half(node.args[0])
            elif node.code is Code.PRIMITIVE and node.value.typing is Typing.COMPARE:
                self._exact[node] = True
            elif node.code is Code.REDUCE or node.code is Code.PRIMITIVE:
                is_kept = is_chosen or node.value in _EXACT
                self._exact[node] = is_kept and all(self._exact.get(arg, True) for arg in node.args)
            else:
                self._exact[node] = all(self._exact.get(arg, True) for arg in node.args)
        return self._exact[root]


def _is_half(number: Node) -> bool:
    """Whether float16 and bfloat16 are both sure to hold a host number."""
    if number.bounds[1] is Kind.BOOL:
        return True
    if not number.is_constant or not isinstance(number.value, int | float):
        return False
    if number.value == 0 or not math.isfinite(number.value):
        return True
    fraction, exponent = math.frexp(number.value)
    return (fraction * 2**8).is_integer() and -13 <= exponent <= 16


def _casts_back(cast: Node, takes_floats: bool) -> bool:
    """Whether it is like `(x * 2).to(x.dtype)`, which casts a half only to a float.

    In `(x * y).to(x.dtype)` the half could come from `y`. Only an op for floats takes `x` for a float there.
    """
    owners = {node for node in reachable(cast.args[1:]) if node.code is Code.PARAMETER}
    loaded = {base_of(node.args[0]) for node in device_nodes(cast.args[:1]) if node.code is Code.LOAD}
    return not owners.isdisjoint(loaded) and (takes_floats or loaded <= owners)

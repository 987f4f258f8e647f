"""Builds host nodes, folding what is known at build time: scalar arithmetic, logic and types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from ..errors import Mistake
from . import dtypes
from .dtypes import DType, Kind
from .graph import ANY, BOOLEAN, Bounds, Code, Graph, Node, arms
from .scalars import ScalarFunction, call_template

_KINDS = {bool: Kind.BOOL, int: Kind.INTEGRAL, float: Kind.FLOATING}


class Host:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.true, self.false = self.constant(True), self.constant(False)
        self.tensors: set[Node] = set()  # the parameters that can be tensors, and views of them
        self.gradient_type: Node | None = None  # of every step that a gradient takes part in
        # For each type that an elementwise step gives: the types that were promoted into it, and
        # the simplest type or dtype that is computed in the same dtype.
        self._covers: dict[Node, int] = {}  # a bit for each node's number, as these sets grow along a chain
        self._compute: dict[Node, Node] = {}

    # Scalars

    def constant(self, value: Any) -> Node:
        kind = value.kind if isinstance(value, DType) else _KINDS.get(type(value))
        return self.graph.node(Code.CONSTANT, value=value, bounds=ANY if kind is None else (kind, kind))

    def python(self, template: str, *args: Node, bounds: Bounds = ANY) -> Node:
        return self.graph.node(Code.PYTHON, *args, value=template, bounds=bounds)

    def call(self, function: str, *args: Node, bounds: Bounds = ANY) -> Node:
        return self.python(call_template(function, len(args)), *args, bounds=bounds)

    def apply(self, function: ScalarFunction, args: Sequence[Node]) -> Node:
        if not all(arg.is_constant for arg in args):
            bounds = function.bounds([arg.bounds for arg in args])
            return self.python(function.template(len(args)), *args, bounds=bounds)
        try:
            value = function.evaluate(*(arg.value for arg in args))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise Mistake(f"this constant cannot be worked out: {error}") from None
        if type(value) not in _KINDS:
            raise Mistake(f"this constant is {value!r}, which is not a real number")
        return self.constant(value)

    # Logic

    def not_(self, node: Node) -> Node:
        if node.is_constant:
            return self.constant(not node.value)
        if node.code is Code.NOT and node.args[0].bounds == BOOLEAN:
            return node.args[0]
        if node.code is Code.OR:  # so that a check reads as the case that is refused
            return self.and_(*map(self.not_, node.args))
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
        return self.graph.node(Code.AND, a, b, bounds=_either(a, b))

    def or_(self, a: Node, b: Node) -> Node:
        if a.is_constant:
            return a if a.value else b
        if a is b or (a.bounds == BOOLEAN and b is self.false):
            return a
        if a.bounds == BOOLEAN and b is self.true:
            return b
        return self.graph.node(Code.OR, a, b, bounds=_either(a, b))

    def is_scalar(self, *parameters: Node) -> Node:
        ordered = sorted(set(parameters), key=lambda node: node.number)
        return self.graph.node(Code.IS_SCALAR, *ordered, bounds=BOOLEAN)

    def select(self, condition: Node, a: Node, b: Node, compute: Node | None = None) -> Node:
        """On the host, or on the device if it is given the compute type of whichever arm is taken."""
        if condition.is_constant or a is b:
            return a if a is b or condition.value else b
        if condition.code is Code.NOT:
            return self.select(condition.args[0], b, a, compute)
        return self.graph.node(Code.SELECT, condition, a, b, bounds=_either(a, b), compute=compute)

    # Types. One is a tensor argument, a Python scalar, or the result of an elementwise step.

    def promote(self, types: Sequence[Node], lowest: Kind = Kind.BOOL, with_tensor: bool = False) -> Node:
        """The type of a step on `types`, which the caller knows to be of kind `lowest` or higher.

        `with_tensor` says that the step has a tensor besides, which has no say in its dtype.
        """
        types = list(dict.fromkeys(types))
        if self.gradient_type in types:
            assert self.gradient_type is not None
            return self.gradient_type
        for candidate in types:
            covered = self._covers.get(candidate)
            if covered is not None and candidate.bounds[0] >= lowest:
                others = (t for t in types if t is not candidate and not covered & _bit(t))
                if all(self._changes_nothing(other, candidate) for other in others):
                    # The first operand's memory order wins, even if the dtype is another's.
                    first = next(t for t in types if self._can_be_tensor(t))
                    if first is candidate or len(self.tensors) == 1:
                        return candidate
                    result = self.call("meta.promote", first, candidate, bounds=candidate.bounds)
                    return self._step(result, [candidate], self.compute(candidate))
        low = max(lowest, *(t.bounds[0] for t in types))
        result = self.call(
            "meta.promote_for_tensor" if with_tensor else "meta.promote",
            *types,
            bounds=(low, max(low, *(t.bounds[1] for t in types))),
        )
        # An operand of a lower kind can change the shape, but not the dtype.
        deciding = {self._compute.get(t) for t in types if t.bounds[1] >= low}
        same = deciding.pop() if len(deciding) == 1 else None
        return self._step(result, types, same if same and same.bounds[0] >= low else None)

    def int_to_float(self, type: Node) -> Node:
        return self._raised("meta.int_to_float", type, Kind.FLOATING)

    def bool_to_long(self, type: Node) -> Node:
        return self._raised("meta.bool_to_long", type, Kind.INTEGRAL)

    def complex_to_float(self, type: Node) -> Node:
        if type.bounds[1] < Kind.COMPLEX:
            return type
        bounds = (min(type.bounds[0], Kind.FLOATING), Kind.FLOATING)
        return self._step(self.call("meta.complex_to_float", type, bounds=bounds), [], None)

    def sum_type(self, type: Node, *options: Node) -> Node:
        bounds = (max(type.bounds[0], Kind.INTEGRAL), max(type.bounds[1], Kind.INTEGRAL))
        same = self._compute.get(type) if bounds[0] >= Kind.FLOATING else None
        return self._step(self.call("meta.sum_type", type, *options, bounds=bounds), [], same)

    def view(self, type: Node, cut: Node) -> Node:
        result = self.call("view_steps.of", type, cut, bounds=type.bounds)
        self.tensors.add(result)
        return result

    def whole(self, layout: Node, types: Sequence[Node]) -> Node:
        """The type of a cat of `types`."""
        result = self.python(
            "{0}.whole", layout, bounds=(max(t.bounds[0] for t in types), max(t.bounds[1] for t in types))
        )
        return self._step(result, [], self._compute.get(types[0]) if len(set(types)) == 1 else None)

    def formatted(self, type: Node, memory_format: Node) -> Node:
        if memory_format is self.constant(None):
            return type
        if memory_format.value == "torch.contiguous_format":
            result = self.call("meta.contiguous", type, bounds=type.bounds)
        else:
            result = self.call("meta.formatted", type, memory_format, bounds=type.bounds)
        return self._step(result, [type], self.compute(type))

    def stored(self, target: Node, value: Node) -> Node:
        """The type of `target` after an operation in place."""
        return self._step(self.call("meta.stored", target, value, bounds=_either(target, value)), [], None)

    def tuple_of(self, items: Sequence[Node]) -> Node:
        template = call_template("", len(items)) if len(items) != 1 else "({0},)"
        return self.python(template, *items, bounds=(Kind.INTEGRAL, Kind.INTEGRAL))

    def new_gradient_type(self, types: Sequence[Node]) -> Node:
        return self._step(
            self.call("meta.gradient_type", *types, bounds=(Kind.FLOATING, Kind.FLOATING)), [], None
        )

    def with_dtype(self, dtype: Node, shaped_by: Sequence[Node]) -> Node:
        """The type of a step on `shaped_by` whose result has the given dtype."""
        result = self.call("meta.elementwise", dtype, *shaped_by, bounds=dtype.bounds)
        if not dtype.is_constant:
            return self._step(result, [], None)
        computed = dtypes.FLOAT32 if dtype.value in (*dtypes.HALVES, *dtypes.FLOAT8S) else dtype.value
        return self._step(result, [], self.constant(computed))

    def reshaped(self, type: Node, shaped_by: Sequence[Node]) -> Node:
        """`type`, broadcast over operands that have no say in the dtype."""
        result = self.call("meta.elementwise", self.dtype_of(type), *shaped_by, bounds=type.bounds)
        return self._step(result, [type], self.compute(type))

    def select_type(self, condition: Node, a: Node, b: Node) -> Node:
        result = self.select(condition, a, b)
        if a in self._covers and b in self._covers and result not in self._covers:
            self._covers[result] = (self._covers[a] | _bit(a)) & (self._covers[b] | _bit(b))
            same = self._compute[a] is self._compute[b]
            self._compute[result] = self._compute[a] if same else result
        return result

    def dtype_of(self, type: Node) -> Node:
        if type in self._covers:
            return self.python("{0}.dtype", type, bounds=type.bounds)
        return self.call("meta.dtype_of", type, bounds=type.bounds)

    def compute(self, type: Node) -> Node:
        """What the kernel is told so that it can compute a step of this type."""
        return self._compute[type]

    def _changes_nothing(self, other: Node, type: Node) -> bool:
        """Whether `other` is a Python scalar that leaves a step of `type` as it is."""
        return other.bounds[1] <= type.bounds[0] and not self._can_be_tensor(other)

    def _can_be_tensor(self, type: Node) -> bool:
        if type.code is Code.SELECT:
            return any(map(self._can_be_tensor, arms(type)))
        return type in self._covers or type in self.tensors

    def _raised(self, function: str, type: Node, kind: Kind) -> Node:
        if type.bounds[0] >= kind:
            return type
        return self._step(self.call(function, type, bounds=(kind, max(kind, type.bounds[1]))), [type], None)

    def _step(self, result: Node, promoted: Sequence[Node], compute: Node | None) -> Node:
        self._covers[result] = reduce(or_, (_bit(t) | self._covers.get(t, 0) for t in promoted), 0)
        self._compute[result] = self.constant(dtypes.BOOL) if result.bounds == BOOLEAN else compute or result
        return result


def _bit(node: Node) -> int:
    return 1 << node.number


def _either(a: Node, b: Node) -> Bounds:
    return min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])

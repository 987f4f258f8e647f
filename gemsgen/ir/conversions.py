"""Removes the dtype conversions that a kernel need not write out. `promotion.py` decides which are safe."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from .dtypes import Kind
from .graph import Code, Graph, Node, device_nodes, rewritten
from .primitives import CONDITION, Typing
from .types import Types


def on_loading(graph: Graph, types: Types, values: Sequence[Node], always: set[Node]) -> dict[Node, Node]:
    """Folds a conversion into the load before it, if all the steps that read that load want one dtype.

    A rounding is folded too, if nothing else reads the load.

    Each LOAD gets the type to load as for its second arg. `always` holds the types that every call evaluates.
    """
    users = defaultdict(list)
    for node in device_nodes(values):
        for arg in node.args:
            users[arg].append(node)

    def load(node: Node) -> Node:
        (source,) = node.args
        # A bitcast reads the tensor in its own dtype, since widening a half can change the bits of a NaN.
        if any(user.code is Code.BITCAST for user in users[node]):
            return graph.node(Code.LOAD, source, types.dtype_of(source))
        only, *others = {*users[node], *([node] * (node in values))}
        if only.code is Code.ROUND and only.value and not others:
            return graph.node(Code.LOAD, source, only.args[1].args[1], value=only.value, compute=only.compute)
        wanted = list(
            dict.fromkeys(user.args[1] if user.code is Code.CONVERT else source for user in users[node])
        )
        classes = set(map(types.dtype_class, wanted))
        # If there are several types, each may exist only under the conditions of its own step.
        usable = [type for type in wanted if type in always or len(wanted) == 1]
        is_converted = len(classes) == 1 and types.dtype_class(source) not in classes and node not in values
        type = usable[0] if is_converted and usable else source
        return graph.node(Code.LOAD, source, type, compute=type)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.code is Code.LOAD:
            return load(node)
        if node.code is Code.ROUND and args[0].code is Code.LOAD and args[0].value:
            return args[0]
        is_done = (
            node.code is Code.CONVERT and args[0].compute and types.have_one_dtype(args[0].compute, args[1])
        )
        return args[0] if is_done else None

    return rewritten(graph, values, rule)


def implicit(graph: Graph, types: Types, values: Sequence[Node]) -> dict[Node, Node]:
    """Drops the conversions that Triton's own promotion makes anyway, so `a.to(T) + b` becomes `a + b`."""

    def widens(node: Node) -> bool:
        # A literal keeps its conversion. It would otherwise be written as a plain number, with no dtype.
        held_as = node.args[0].compute if node.code is Code.CONVERT and not node.args[0].is_literal else None
        return held_as is not None and types.only_widens(held_as, *node.value)

    def is_for_gradient(node: Node) -> bool:
        return node.code is Code.CONVERT and node.value.step is types.gradient

    def for_derivative(node: Node, operand: Node) -> Node:
        """Drops a derivative's widening of a float, since eager too uses each step's own dtype there."""
        while widens(operand):
            operand = operand.args[0]
        converted = graph.with_args(node, [operand, node.args[1]])
        return operand if types.is_float(operand) and widens(converted) else converted

    def rule(node: Node, args: list[Node]) -> Node | None:
        if is_for_gradient(node):
            return for_derivative(node, args[0])
        if node.code is not Code.PRIMITIVE or not node.value.promotes:
            return None
        roles = enumerate(node.value.parameters)
        operands = [i for i, role in roles if role != CONDITION and not args[i].is_literal]
        if node.value.typing is Typing.COMPARE and operands[1:] and any(map(is_for_gradient, node.args)):
            # The gradient's dtype is narrower than a 0-dim float64. To narrow one side only would hide a tie.
            kept = (
                graph.with_args(old, [new, old.args[1]])
                if is_for_gradient(old) and not is_for_gradient(new)
                else new
                for old, new in zip(node.args, args, strict=True)
            )
            return graph.with_args(node, list(kept))
        widened = [i for i in operands if widens(args[i])]
        if node.value.each_operand:  # torch, which runs the same code in the fallback, subtracts no bool
            widened = [i for i in widened if not types.can_be_bool(args[i].args[0])]
        # One operand has to have the step's dtype, for Triton to widen the others to.
        if widened and widened == operands and not _meet_by_themselves(types, [args[i] for i in widened]):
            widened.pop()
        return graph.with_args(node, [arg.args[0] if i in widened else arg for i, arg in enumerate(args)])

    return rewritten(graph, values, rule)


def _meet_by_themselves(types: Types, conversions: Sequence[Node]) -> bool:
    """Whether Triton promotes the unconverted operands to their step's dtype.

    It does not always: for a uint8 and an int8, its rule differs from torch's.
    """
    step = conversions[0].args[1]
    operands = {types.dtype_class(each.args[0].compute) for each in conversions if each.args[0].compute}
    return types.lowest(step) >= Kind.FLOATING and types.dtype_class(step).operands == operands

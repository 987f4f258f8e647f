"""Finds the steps that may use a primitive's cheaper form when the op's results are halves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .dtypes import Kind
from .graph import Code, Node, device_nodes
from .primitives import CONDITION, PRIMITIVES, Sign, Steady
from .types import Types


def forgiving(types: Types, outputs: Iterable[Node]) -> set[Node]:
    """Returns the nodes that can afford a small relative error, as it reaches no output magnified.

    That leaves out whatever feeds a subtraction, a comparison or a rounding: `exp(x) - 1` can cancel all but
    the last bits of the exponential.
    """
    outputs = list(outputs)
    nodes = device_nodes(outputs)
    used = {arg for node in nodes for arg in node.args}
    # Final casts round as a store would.
    closing = {n for n in outputs if n.code is Code.CAST and n not in used}
    positive: set[Node] = set()
    for node in nodes:
        if _is_positive(types, node, positive):
            positive.add(node)
    strict: set[Node] = set()
    for node in reversed(nodes):
        steady = () if node in strict else (0,) if node in closing else _steady_positions(node, positive)
        strict.update(arg for position, arg in enumerate(node.args) if position not in steady)
    return set(nodes) - strict


def close_anywhere(outputs: Sequence[Node]) -> set[Node]:
    """Returns the steps whose cheaper form is within a few ulps of float32, where even the exact one rounds.

    Any kernel may use these. That leaves out a quotient such as `x / y`, which eager often has exactly, and
    all that leads to a decision or to an angle.
    """
    close = {node for node in irrational(outputs) if node.code is Code.PRIMITIVE and node.value.is_fast_close}
    rounded = (node for node in device_nodes(outputs) if node.code is Code.ROUND)
    return close - _before_jumps(outputs) - _before_angles(outputs) - set(device_nodes(rounded))


def close_enough(outputs: Sequence[Node]) -> set[Node]:
    """Returns the steps whose cheaper form adds no more error than the order of a sum does.

    An op that reduces rows may use these wherever they stand, and in its gradient too. That leaves out a
    quotient that may land exactly on the edge of a comparison or a rounding. It also leaves out the terms of
    a maximum, which have to be the same in both kernels.
    """
    nodes = device_nodes(outputs)
    extremes = (node for node in nodes if node.code is Code.REDUCE and node.value.combine in ("amax", "amin"))
    exact = (_before_jumps(outputs) - irrational(outputs)).union(device_nodes(extremes))
    exact |= _before_angles(outputs)
    return {node for node in nodes if node.code is Code.PRIMITIVE and node.value.is_fast_close} - exact


def by_reciprocal(outputs: Sequence[Node]) -> set[Node]:
    """Returns the divisions of elements by a Python number, in an op that reduces rows, that may multiply.

    Eager on CUDA multiplies by the reciprocal too.
    """
    found, elementwise = set(), set[Node]()
    for node in device_nodes(outputs):
        if node.code is Code.LOAD or (node.code is not Code.REDUCE and not elementwise.isdisjoint(node.args)):
            elementwise.add(node)
            found.update([node] * (node.value is PRIMITIVES["div"] and node.args[1].code is Code.SCALAR))
    return found - _before_jumps(outputs)


def smooth_divisions(outputs: Sequence[Node]) -> set[Node]:
    """Returns the divisions whose last bit no comparison or rounding depends on."""
    divisions = {node for node in device_nodes(outputs) if node.value is PRIMITIVES["div"]}
    return divisions - _before_jumps(outputs)


def _before_jumps(outputs: Sequence[Node]) -> set[Node]:
    return set(
        device_nodes(node for node in device_nodes(outputs) if _can_jump(node) and node not in outputs)
    )


def _before_angles(outputs: Sequence[Node]) -> set[Node]:
    """A sine magnifies a relative error by its angle, without any bound. So do many special functions."""
    steps = (node for node in device_nodes(outputs) if node.code is Code.PRIMITIVE)
    waves = (node for node in steps if node.value.name in ("sin", "cos", "tan") or node.value.cost > 1)
    return set(device_nodes(arg for node in waves for arg in node.args if arg.on_device))


def _can_jump(node: Node) -> bool:
    if node.code is Code.PRIMITIVE:
        return not node.value.derivatives or node.value.triton.module == "rounding"
    return node.code in (Code.CAST, Code.BITCAST)


def irrational(outputs: Iterable[Node]) -> set[Node]:
    """Returns the nodes that depend on an exponential or the like, and so are round numbers only by chance.

    Any other quotient often lands on a rounding tie of float8, so it uses `Primitive.fast_rational`.
    """
    found: set[Node] = set()
    for node in device_nodes(outputs):
        is_source = node.code is Code.PRIMITIVE and node.value.fast and not node.value.fast_rational
        if is_source or not found.isdisjoint(node.args):
            found.add(node)
    return found


def _is_positive(types: Types, node: Node, positive: set[Node]) -> bool:
    """Whether a float node can never be negative. An integer never counts, as its arithmetic can wrap."""
    if node.code is Code.LOAD or node.compute is None or types.lowest(node.compute) < Kind.FLOATING:
        return False
    if node.code is Code.SCALAR:
        return node.args[0].is_constant and node.args[0].value >= 0
    inherited = all(arg in positive for arg in node.args if arg.on_device)
    if node.code is not Code.PRIMITIVE:
        return inherited
    square = node.value.name == "mul" and node.args[0] is node.args[1]
    return square or node.value.sign is Sign.ALWAYS or (node.value.sign is Sign.INHERITED and inherited)


def _steady_positions(node: Node, positive: set[Node]) -> tuple[int, ...]:
    """Returns the positions of the args whose relative error the node passes on without magnifying it."""
    if node.code is Code.SELECT:
        return (1, 2)
    if node.code in (Code.CONVERT, Code.MARK, Code.ROUND):
        return (0,)
    if node.code is not Code.PRIMITIVE or node.value.steady is Steady.NEVER:
        return ()
    if node.value.steady is Steady.IF_POSITIVE and not positive.issuperset(node.args):
        return ()
    return tuple(i for i, role in enumerate(node.value.parameters) if role != CONDITION)

"""Chooses the steps that may use a cheaper form of their primitive, mostly where the results are halves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .dtypes import Kind
from .graph import Code, Node, dependents, device_nodes, passed_on
from .host_functions import ROUNDED
from .primitives import CONDITION, PRIMITIVES, Sign, Spelling, Steady
from .program import Kernel, Program
from .types import Types

_ADD, _DIV, _EXP, _SUB = (PRIMITIVES[name] for name in ("add", "div", "exp", "sub"))
_CHOOSING = ("amax", "amin", "cummax", "cummin", "topk")
# The functions whose domain ends at 1 or -1, and the position of each operand whose domain ends at 0.
_EDGE_AT_ONE = "acos acosh asin atanh erfinv log1p".split()
_EDGE_AT_ZERO = {"div": 1, **dict.fromkeys("log log2 log10 pow reciprocal rsqrt sqrt".split(), 0)}


def forms(program: Program, kernel: Kernel) -> dict[Node, Spelling]:
    """The spelling of each of a kernel's steps that does not take its primitive's usual one."""
    types, results, is_backward = program.types, kernel.result_values, kernel is not program.forward
    steps = [node for node in device_nodes(kernel.values) if node.code is Code.PRIMITIVE]
    # The terms of a gradient can cancel, so they get only the cheaper forms that are close.
    loose = set() if is_backward else _forgiving(types, results)
    if program.is_row_wise:
        cheaper = loose | _close_enough(types, results)
    else:
        cheaper = loose | _close_anywhere(types, results, program.forward.result_values)
    inexact, positive = _irrational(kernel.values), _positive(types, device_nodes(kernel.values))

    def cheaper_form(node: Node) -> Spelling:
        if node.value.fast_close and node not in loose:
            return node.value.fast_close
        if node.value is _DIV and node in inexact and _is_at_least_one(node.args[1], positive):
            return Spelling("fast", "div_by_large", takes_fast=True)
        return node.value.fast if node in inexact else node.value.fast_rational or node.value.fast

    found = {node: cheaper_form(node) for node in steps if node in cheaper and node.value.fast}
    place = program.names.position
    if program.is_row_wise:  # the forward kernel decides for both, so that both compute the same values
        places = set(map(place, _by_reciprocal(program.forward.result_values)))
        found |= {n: Spelling("fn", "div_by_number") for n in steps if n.value is _DIV and place(n) in places}
    if is_backward:  # a division that it recomputes has to stay as the forward kernel has it
        recomputed = set(map(place, device_nodes(program.forward.values)))
        own = (node for node in _smooth_divisions(kernel.values) if place(node) not in recomputed)
        found = dict.fromkeys(own, Spelling("fn", "gradient_div")) | found
        found |= {node: node.value.triton_backward for node in steps if node.value.triton_backward}
    return found


def _forgiving(types: Types, outputs: Iterable[Node]) -> set[Node]:
    """Returns the nodes that can afford a small relative error, as it reaches no output magnified.

    That leaves out whatever feeds a subtraction, a comparison or a rounding: `exp(x) - 1` can cancel all but
    the last bits of the exponential.
    """
    outputs = list(outputs)
    nodes = device_nodes(outputs)
    inner: set[Node] = set()  # the nodes that some step computes with; any other is a result as it is
    for node in reversed(nodes):
        inner.update(node.args if node.code is not Code.SELECT or node in inner else ())
    # Final casts round as a store would.
    closing = {node for node in nodes if node.code is Code.CAST and node not in inner}
    positive = _positive(types, nodes)
    strict: set[Node] = set()
    for node in reversed(nodes):
        steady = () if node in strict else (0,) if node in closing else _steady_positions(node, positive)
        strict.update(arg for position, arg in enumerate(node.args) if position not in steady)
    return set(nodes) - strict


def _close_anywhere(types: Types, outputs: Sequence[Node], forward: Sequence[Node]) -> set[Node]:
    """Returns the steps whose cheaper form is within a few ulps of float32, where eager rounds to a half.

    Any kernel of a pointwise op may use these, unless the formula, whose results are `forward`, has a cast:
    eager may then have all of float32's bits. That leaves out a quotient that eager often has exactly, such
    as `x / y` or `exp(x) / exp(y)`, and all that leads to a decision, an angle or the edge of a domain.
    """
    if any(node.code is Code.CAST and not _is_autocasts(node) for node in device_nodes(forward)):
        return set()
    inexact = _irrational(outputs)
    rounded = (node for node in device_nodes(outputs) if node.code is Code.ROUND)
    exact = {node for node in inexact if node.value is _DIV and inexact.issuperset(node.args)}
    exact |= _before_jumps(outputs).union(device_nodes(rounded))
    return (_close_steps(types, outputs) & inexact) - exact


def _is_autocasts(cast: Node) -> bool:
    """Whether autocast makes the cast, and not the formula. Such a cast only ever leads to a half."""
    return any(each.value is ROUNDED for each in cast.args[1].args)


def _close_enough(types: Types, outputs: Sequence[Node]) -> set[Node]:
    """Returns the steps whose cheaper form adds no more error than the order of a sum does.

    An op that reduces rows may use these wherever they stand, and in its gradient too. That leaves out a
    quotient that may land exactly on the edge of a comparison, a rounding or a function's domain. It also
    leaves out the terms of a maximum, which have to be the same in both kernels.
    """
    nodes = device_nodes(outputs)
    extremes = (node for node in nodes if node.code is Code.REDUCE and node.value.combine in _CHOOSING)
    exact = (_before_jumps(outputs) - _irrational(outputs)).union(device_nodes(extremes))
    return _close_steps(types, outputs) - exact


def _by_reciprocal(outputs: Sequence[Node]) -> set[Node]:
    """Returns the divisions of elements by a Python number, in an op that reduces rows, that may multiply.

    Eager on CUDA multiplies by the reciprocal too.
    """
    found, elementwise = set(), set[Node]()
    for node in device_nodes(outputs):
        if node.code is Code.LOAD or (node.code is not Code.REDUCE and not elementwise.isdisjoint(node.args)):
            elementwise.add(node)
            found.update([node] * (node.value is _DIV and node.args[1].code is Code.SCALAR))
    return found - _before_jumps(outputs)


def _smooth_divisions(outputs: Sequence[Node]) -> set[Node]:
    """Returns the divisions whose last bit no comparison or rounding depends on."""
    divisions = {node for node in device_nodes(outputs) if node.value is _DIV}
    return divisions - _before_jumps(outputs)


def _close_steps(types: Types, outputs: Sequence[Node]) -> set[Node]:
    """Returns the steps that have a close form, but for those whose error can grow without any bound."""
    steps = {n for n in device_nodes(outputs) if n.code is Code.PRIMITIVE and n.value.is_fast_close}
    return steps - _before_angles(outputs) - _quotients_before_edges(types, outputs) - _near_one(outputs)


def _near_one(outputs: Sequence[Node]) -> set[Node]:
    """Returns the exponentials in `1 - exp(x)` and `exp(x) - 1`, where a small `x` leaves their last bits."""
    differences = (n for n in device_nodes(outputs) if n.value is _SUB and any(map(_is_one, n.args)))
    return {arg for node in differences for arg in map(passed_on, node.args) if arg.value is _EXP}


def _is_one(node: Node) -> bool:
    return node.is_literal and node.args[0].value == 1


def _quotients_before_edges(types: Types, outputs: Sequence[Node]) -> set[Node]:
    """Returns the quotients whose last bit can take a function past the edge of its domain.

    The largest element of `q = x / x.amax()` has to be exactly 1, or else `acos(q)` and `sqrt(1 - q)` are NaN
    or far from 0. The terms of a reduction do not count, as a sum is inexact anyway. Nor does a mean or
    another division by a Python number, for which eager on CUDA multiplies by the reciprocal.
    """
    nodes = device_nodes(outputs)
    positive = _positive(types, nodes)
    at_zero: set[Node] = set()  # the nodes whose sign or whose being 0 matters
    at_one: set[Node] = set()  # the nodes that have to be exact at some other value
    for node in reversed(nodes):
        if node.code is Code.REDUCE:
            continue
        name = node.value.name if node.code is Code.PRIMITIVE else ""
        steady = _steady_positions(node, positive)
        for position, arg in enumerate(node.args):
            if node in at_one or (position not in steady and (node in at_zero or name in _EDGE_AT_ONE)):
                at_one.add(arg)
            elif node in at_zero or position == _EDGE_AT_ZERO.get(name):
                at_zero.add(arg)
    quotients = (node for node in at_one if node.code is Code.PRIMITIVE and node.value.fast_rational)
    return {node for node in quotients if node.args[-1].code is not Code.SCALAR}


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


def _irrational(outputs: Iterable[Node]) -> set[Node]:
    """Returns the nodes that depend on an exponential or the like, and so are round numbers only by chance.

    Any other quotient often lands on a rounding tie of float8, so it uses `Primitive.fast_rational`.
    """
    nodes = device_nodes(outputs)
    steps = (node for node in nodes if node.code is Code.PRIMITIVE)
    return dependents((node for node in steps if node.value.fast and not node.value.fast_rational), nodes)


def _positive(types: Types, nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if _is_positive(types, node, found):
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


def _is_at_least_one(node: Node, positive: set[Node]) -> bool:
    is_sum = node.value is _ADD and node in positive
    return is_sum and any(map(_is_one, node.args))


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

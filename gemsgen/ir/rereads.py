"""Finds the gradients that a later launch of a backward pass should read again, and not recompute.

In `relu(batch_norm(x) + skip)`, the gradient of `skip` is the incoming gradient under a mask. One launch
writes that gradient and sums it. The launch for the gradient of `x` comes after the sums, and can read the
one tensor in the place of two. A mask rounds nothing, so the values are the same either way.
"""

from __future__ import annotations

from typing import NamedTuple

from .graph import Code, Node, argument_of, reachable
from .primitives import PRIMITIVES
from .program import Backward


class Reread(NamedTuple):
    argument: Node  # whose gradient it is
    incoming: Node  # the parameter that it is a masked copy of


def of(backward: Backward) -> dict[Node, Reread]:
    """Each such gradient by its value."""
    found: dict[Node, Reread] = {}
    values = backward.kernel.result_values
    for result in backward.kernel.results if backward.kernel.reduces else ():
        incoming = _masked(value := result.pieces[0].value) if len(result.pieces) == 1 else None
        if incoming and incoming in backward.grads:
            others = [each for each in values if each is not value]
            if len(_loaded(others) - _loaded(others, without=value)) > 1:
                found.setdefault(value, Reread(result.type, incoming))
    return found


def _masked(value: Node) -> Node | None:
    """The tensor whose elements a value has wherever the value is not 0."""
    while value.value is PRIMITIVES["where"]:
        arms = [arm for arm in value.args[1:] if not (arm.is_literal and arm.args[0].value == 0)]
        if len(arms) != 1:
            return None
        value = arms[0]
    return value.args[0] if value.code is Code.LOAD else None


def _loaded(values: list[Node], without: Node | None = None) -> set[str]:
    """The arguments that a launch for these values reads, once the statistics are known."""
    steps = reachable(
        values, lambda node: node.on_device and node.code is not Code.REDUCE and node is not without
    )
    return {argument_of(node.args[0]) for node in steps if node.code is Code.LOAD}

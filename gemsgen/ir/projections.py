"""Finds the projections that a kernel loads, and the arguments that each is computed from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from . import host_functions as functions
from .graph import Code, Node, argument_of, base_of


def loaded_by(nodes: Iterable[Node]) -> dict[str, Node]:
    """The projections that the loads among `nodes` read, by the names that `argument_of` gives them."""
    bases = (base_of(node.args[0]) for node in nodes if node.code is Code.LOAD)
    return {argument_of(base): base for base in bases if base.value is functions.LINEAR}


def arguments(projection: Node, detached: bool) -> set[str]:
    """The parameters that a projection is computed from. `detached` includes those that get no gradient."""

    def found(operand: Node) -> Iterator[str]:
        if operand.code is Code.SELECT:
            yield from (name for arm in operand.args[1:] for name in found(arm))
        elif operand.value in (functions.CAST_OPERAND, functions.TRANSPOSED, functions.DETACHED):
            yield from found(operand.args[0]) if detached or operand.value is not functions.DETACHED else ()
        elif not operand.is_constant:
            yield argument_of(operand)

    return {name for operand in projection.args[:3] for name in found(operand)}

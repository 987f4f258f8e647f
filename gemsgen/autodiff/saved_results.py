"""Lets a backward kernel read one of the op's results, where recomputing that would read several inputs.

Residual add + RMSNorm returns `x + residual` beside its norm. The backward pass needs only that sum, which is
in memory anyway, so it reads one tensor where it would read two, and neither addend has to be kept.
"""

from __future__ import annotations

from functools import partial

from ..ir.dtypes import Kind
from ..ir.graph import Code, Node, device_nodes, reachable, rewritten
from ..ir.program import Kernel
from ..translate.builder import Builder


def substituted(builder: Builder, forward: Kernel, backward: Kernel) -> tuple[Kernel, dict[int, Node]]:
    """Returns the new backward kernel, and its parameter for each result that it reads."""
    saved: dict[int, Node] = {}
    for index, result in enumerate(forward.results):
        value = result.pieces[0].value
        if (
            result.pieces[0].view
            or result.type.bounds[1] < Kind.FLOATING
            or not _spares_loads(value, backward)
        ):
            continue
        saved[index] = builder.graph.node(Code.PARAMETER, value=f"_result{index}", bounds=result.type.bounds)
        builder.names.hints[saved[index]] = builder.names.of(value) or result.name
        loaded = builder.convert(builder.load(saved[index]), result.type)
        new = rewritten(builder.graph, backward.values, partial(_replacing, value, loaded))
        builder.names.follow(new)
        backward = backward.rewritten(new)
    return backward, saved


def _replacing(old: Node, new: Node, node: Node, _: list[Node]) -> Node | None:
    return new if node is old else None


def _spares_loads(value: Node, backward: Kernel) -> bool:
    steps = device_nodes([value])
    if value not in device_nodes(backward.values) or any(node.code is Code.REDUCE for node in steps):
        return False
    others = set(reachable(backward.values, lambda node: node.on_device and node is not value))
    return sum(node.code is Code.LOAD and node not in others for node in steps) > 1

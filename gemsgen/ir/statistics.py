"""Lists the statistics of a finished kernel, and chooses those to save for the backward pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from . import dtypes
from .conditions import ALWAYS, Guard, guards, merged
from .graph import INTEGER, Code, Node, argument_of, device_nodes, passed_on, reachable
from .primitives import PRIMITIVES
from .program import Backward, Kernel, Piece, Program, Result

_EQUALITIES = (PRIMITIVES["eq"], PRIMITIVES["ne"])


def listed(program: Program, kernel: Kernel) -> Kernel:
    """Makes the terms of each reduction values of the kernel, so that a schedule can combine them."""
    needed = guards(((value, ALWAYS) for value in kernel.values), on_device=True)
    reads = {node.value.statistic: node for node in device_nodes(kernel.values) if node.code is Code.REDUCE}

    def result(node: Node) -> Result:
        guard = guard_of(node.value.statistic, needed)
        pieces = (
            Piece(
                terms if needed[terms] == ALWAYS else _or_zero(program, node, terms, guard),
                part.view,
                part.when,
                part.terms,
            )
            for part, terms in zip(node.value.parts, node.args[1:], strict=True)
        )
        return Result("", node.value.statistic, tuple(pieces), node.value)

    return replace(kernel, statistics=tuple(result(reads[each]) for each in sorted(reads, key=_number)))


def guard_of(statistic: Node, needed: Mapping[Node, Guard]) -> Guard:
    """The conditions under which a kernel reads a statistic, through any view."""
    reads = (node for node in needed if node.code is Code.REDUCE and node.value.statistic is statistic)
    return merged([path for node in reads for path in needed[node]])


def saved(forward: Kernel, backward: Backward) -> tuple[int, ...]:
    """The positions of the forward statistics that the backward kernel reads, and can take as they are.

    That leaves out a maximum that is compared with its terms, since the two kernels may differ in the terms'
    last bits. Nor would a statistic fit terms that the backward kernel takes from a rounded result.
    """
    own = [result.type for result in forward.statistics]
    values = [piece.value for result in backward.kernel.results for piece in result.pieces]
    steps = reachable(
        values, lambda n: n.on_device and not (n.code is Code.REDUCE and n.value.statistic in own)
    )
    reads = {
        arg for arg in (*values, *(arg for step in steps for arg in step.args)) if arg.code is Code.REDUCE
    }
    nodes = device_nodes(values)
    compared = (passed_on(arg) for node in nodes if node.value in _EQUALITIES for arg in node.args)
    extremes = (node.value for node in compared if node.code is Code.REDUCE)
    unfit = {
        each.statistic
        for each in extremes
        if each.combine in ("amax", "amin") and each.statistic.bounds != INTEGER
    }
    results = {parameter.value for parameter in backward.saved_results.values()}
    for read in reads:
        loads = (node for node in device_nodes([read]) if node.code is Code.LOAD)
        unfit.update([read.value.statistic] * any(argument_of(load.args[0]) in results for load in loads))
    wanted = {read.value.statistic for read in reads} - unfit
    return tuple(index for index, statistic in enumerate(own) if statistic in wanted)


def _or_zero(program: Program, read: Node, terms: Node, guard: Guard) -> Node:
    """The terms in the calls for which `guard` holds. In others they may not exist."""
    graph, float32 = program.graph, program.types.host.constant(dtypes.FLOAT32)
    result = graph.node(Code.SCALAR, program.types.host.constant(0), float32, compute=float32)
    for path in reversed(guard):
        taken = terms
        for condition, wanted in reversed(path):
            taken = program.types.host.select(
                condition, *((taken, result) if wanted else (result, taken)), float32
            )
        result = taken
        program.names.terms_of.setdefault(result, read)
    return result


def _number(statistic: Node) -> int:
    return int(statistic.args[-1].value)

"""Lists the statistics of a finished kernel, and chooses those to save for the backward pass."""

from __future__ import annotations

from dataclasses import replace

from .conditions import both, guards, loosened, merged
from .graph import INTEGER, Code, Node, argument_of, device_nodes, passed_on, reachable
from .primitives import PRIMITIVES
from .program import Backward, Kernel, Piece, Result

_EQUALITIES = (PRIMITIVES["eq"], PRIMITIVES["ne"])


def listed(kernel: Kernel) -> Kernel:
    """Makes the terms of each reduction values of the kernel, so that a schedule can combine them."""
    needed = guards(kernel.roots, on_device=True)
    reads = [node for node in device_nodes(kernel.values) if node.code is Code.REDUCE and needed[node]]
    by_statistic = {node.value.statistic: node for node in reads}

    def result(node: Node) -> Result:
        statistic = node.value.statistic
        guard = merged([path for each in reads if each.value.statistic is statistic for path in needed[each]])
        pieces = (
            Piece(terms, part.view, part.when, part.terms, both(guard, loosened(part.when)))
            for part, terms in zip(node.value.parts, node.args[1:], strict=True)
        )
        return Result("", statistic, tuple(pieces), node.value, guard)

    return replace(
        kernel, statistics=tuple(result(by_statistic[each]) for each in sorted(by_statistic, key=_number))
    )


def saved(forward: Kernel, backward: Backward) -> tuple[int, ...]:
    """The positions of the forward statistics that the backward kernel reads, and can take as they are.

    That leaves out a maximum that is compared with its terms, since the two kernels may differ in the terms'
    last bits. Nor would a statistic fit terms that the backward kernel takes from a rounded result.
    """
    own = [result.type for result in forward.statistics]
    values = backward.kernel.result_values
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


def _number(statistic: Node) -> int:
    return int(statistic.args[-1].value)

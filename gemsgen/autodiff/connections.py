"""Finds what autograd would pass a gradient to, even one that is zero, and in which calls it would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..ir.conditions import ALWAYS, Guard, Path, for_arg, merged
from ..ir.dtypes import Kind
from ..ir.graph import Code, Mark, Node, argument_of
from ..translate.values import Override


def connected(output: Node) -> set[Node]:
    """The nodes that get a gradient from `output` under some options."""
    found, pending = set(), [output]
    while pending:
        if (node := pending.pop()) not in found and node.on_device:
            found.add(node)
            pending += (arg for _, arg in _differentiable(node))
    return found


def reaching(outputs: Iterable[Node]) -> dict[str, list[Path]]:
    """For each parameter and projection, the calls in which it gets a gradient from the outputs."""
    paths: dict[Node, list[Path]] = defaultdict(list, {output: [*ALWAYS] for output in outputs})
    found: dict[str, list[Path]] = defaultdict(list)
    for node in sorted(set().union(*map(connected, paths)), key=lambda node: -node.number):
        guard = merged(paths[node])
        if node.code is Code.LOAD:
            found[argument_of(node.args[0])] += guard
        for position, arg in _differentiable(node):
            paths[arg] += for_arg(node, position, guard)
    return found


def holds_for_any_tensor(guard: Guard, parameter: Node) -> bool:
    """Whether the guard holds in all the calls that pass a tensor for the parameter."""

    def is_about_it(condition: Node) -> bool:
        return condition.code in (Code.IS_NONE, Code.IS_SCALAR) and parameter in condition.args

    possible = (path for path in guard if not any(holds and is_about_it(test) for test, holds in path))
    return merged([tuple(test for test in path if not is_about_it(test[0])) for path in possible]) == ALWAYS


def loaded(nodes: Iterable[Node]) -> set[str]:
    return {argument_of(node.args[0]) for node in nodes if node.code is Code.LOAD}


def _differentiable(node: Node) -> Iterator[tuple[int, Node]]:
    """The nodes that a node hands its gradient on to, each with its position among the args, or else 0."""
    if isinstance(node.value, Override):
        given = (node.value.scope[name].device for name in node.value.spec.grad)
        yield from ((0, each) for each in given if each)
    if not isinstance(node.value, Mark) and node.compute and node.compute.bounds[1] >= Kind.FLOATING:
        yield from ((position, arg) for position, arg in enumerate(node.args) if arg.on_device)

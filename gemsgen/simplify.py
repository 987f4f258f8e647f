"""Rewrites a kernel for the usual call: tensors that are all computed in one floating dtype."""

from __future__ import annotations

from dataclasses import dataclass

from .dtypes import Kind
from .ir import Code, Node, Program, reachable


@dataclass(frozen=True)
class Uniform:
    """The same kernel with no conversions between its steps, and when it applies."""

    compute: Node  # stands for the one dtype
    types: tuple[Node, ...]  # these have to be computed in that dtype
    scalar_tests: tuple[Node, ...]  # and these have to be false
    rewritten: dict[Node, Node]


def uniform(program: Program) -> Uniform | None:
    """None if the general kernel is as plain already."""
    graph = program.graph
    nodes = [node for node in reachable(o.value for o in program.outputs) if node.on_device]
    types = dict.fromkeys(n.compute for n in nodes if n.code in (Code.CONVERT, Code.SCALAR))
    variables = tuple(type for type in types if type is not None and not type.is_constant)
    if len(variables) < 2:
        return None
    compute = graph.node(Code.PARAMETER, value="COMPUTE", bounds=(Kind.FLOATING, Kind.FLOATING))
    rewritten: dict[Node, Node] = {}
    tests: dict[Node, None] = {}
    for node in nodes:
        args = [rewritten.get(arg, arg) for arg in node.args]
        own = compute if node.compute in variables else node.compute
        if node.code is Code.SELECT and args[1].compute is args[2].compute:
            own = args[1].compute
        if node.code is Code.SELECT and args[0].code is Code.IS_SCALAR:
            tests[args[0]] = None
            rewritten[node] = args[2]
        elif node.code is Code.CONVERT and args[0].compute is own:
            rewritten[node] = args[0]
        else:
            if node.code is Code.CONVERT and own is not None:
                args[1] = own
            rewritten[node] = graph.node(node.code, *args, value=node.value, bounds=node.bounds, compute=own)
    return Uniform(compute, variables, tuple(tests), rewritten)

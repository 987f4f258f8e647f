"""Rewrites of a kernel that leave its results as they are, and make it plainer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .conditions import guards, narrowed
from .dtypes import Kind
from .graph import Code, Mark, Node, Program, device_nodes, rewritten
from .primitives import PRIMITIVES

_ABS, _NEG = PRIMITIVES["abs"], PRIMITIVES["neg"]


@dataclass(frozen=True)
class Uniform:
    """The same kernel with no conversions between its steps, and when it applies."""

    compute: Node  # stands for the one dtype
    types: tuple[Node, ...]  # these have to be computed in that dtype
    scalar_tests: tuple[Node, ...]  # and these have to be false
    nodes: dict[Node, Node]  # what each of the general kernel's becomes


def settled(program: Program) -> Program:
    """Without the conditionals that come out the same way whenever they are needed."""
    values = [output.value for output in program.outputs]
    needed = guards(((value, None) for value in values), on_device=True)
    arms = {
        node: arm
        for node, guard in needed.items()
        if node.code is Code.SELECT and node.on_device
        for arm, otherwise in ((1, False), (2, True))
        if not narrowed(guard, node.args[0], otherwise)
    }
    if not arms:
        return program
    new = rewritten(program.graph, values, lambda node, args: args[arms[node]] if node in arms else None)

    def carried(names: Mapping[Node, str]) -> dict[Node, str]:
        return dict(reversed([(new.get(node, node), name) for node, name in names.items()]))

    return replace(
        program,
        outputs=tuple(replace(output, value=new[output.value]) for output in program.outputs),
        names=carried(program.names),
        hints=carried(program.hints),
    )


def uniform(program: Program) -> Uniform | None:
    """For the usual call, whose tensors are all computed in one floating dtype.

    None if the general kernel is as plain already.
    """
    graph = program.graph
    nodes = device_nodes(o.value for o in program.outputs)
    types = dict.fromkeys(n.compute for n in nodes if n.code in (Code.CONVERT, Code.SCALAR))
    # A step on bits cannot be in a float, so it keeps its own type.
    on_bits = {
        n.compute
        for n in nodes
        if n.code is Code.PRIMITIVE and n.value.accepts and "floating" not in n.value.accepts
    }
    can_float = (t for t in types if t and not t.is_constant and t.bounds[1] >= Kind.FLOATING)
    variables = tuple(type for type in can_float if type not in on_bits)
    if len(variables) < 2:
        return None
    compute = graph.node(Code.PARAMETER, value="COMPUTE", bounds=(Kind.FLOATING, Kind.FLOATING))
    tests: dict[Node, None] = {}

    def rule(node: Node, args: list[Node]) -> Node:
        own = compute if node.compute in variables else node.compute
        if node.code is Code.MARK:
            return args[0]
        if node.code is Code.SELECT and args[0].code is Code.IS_SCALAR:
            tests[args[0]] = None
            return args[2]
        if node.code is Code.SELECT and args[1] is args[2]:
            return args[1]
        if node.code is Code.SELECT and args[1].compute is args[2].compute:
            own = args[1].compute
        if node.value is _ABS and args[0].value is _NEG and args[0].compute is compute:
            args = list(args[0].args)  # so that f(x) and f(-x) can share their work
        if node.code is Code.CONVERT and own is not None:
            if args[0].compute is own:
                return args[0]
            args[1] = own
        return graph.node(node.code, *args, value=node.value, bounds=node.bounds, compute=own)

    new = rewritten(graph, (output.value for output in program.outputs), rule)
    return Uniform(compute, variables, tuple(tests), new)


def unmarked(program: Program, kept: Mark | None = None) -> dict[Node, Node]:
    """The kernel without the marks that only say where gradients go."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        return args[0] if node.code is Code.MARK and node.value is not kept else None

    return rewritten(program.graph, (output.value for output in program.outputs), rule)

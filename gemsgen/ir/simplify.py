"""Rewrites an op's kernels to be plainer to read. Their results stay as they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from . import conversions, dtypes, host_functions as functions, statistics
from .conditions import guards, narrowed
from .graph import Code, Mark, Node, device_nodes, rewritten
from .primitives import PRIMITIVES, WITH_GRADIENT_OF
from .program import Backward, Gradient, Kernel, Program

_ABS, _ADD, _DIV, _MUL, _NEG, _SUB = (PRIMITIVES[name] for name in ("abs", "add", "div", "mul", "neg", "sub"))

_Pass = Callable[[Kernel], Mapping[Node, Node]]  # maps each old node to its new one


def simplified(program: Program) -> Program:
    def kernel(old: Kernel) -> Kernel:
        passes: list[_Pass] = [
            lambda kernel: _unmarked(program, kernel.values),
            lambda kernel: _decided(program, kernel),
            lambda kernel: _without_ones(program, kernel.values),
            lambda kernel: conversions.on_loading(
                program.graph, program.types, kernel.values, program.certain_nodes
            ),
            lambda kernel: conversions.implicit(program.graph, program.types, kernel.values),
            lambda kernel: _with_subtractions(program, kernel.values),
        ]
        for rewrite in passes:
            new = rewrite(old)
            program.names.follow(new)
            old = old.rewritten(new)
        return statistics.listed(old)

    forward, backward = kernel(_without_float8_casts(program, program.forward)), program.backward
    if backward:
        backward = replace(backward, kernel=kernel(backward.kernel))
        backward = replace(backward, gradients=_shared(backward), saved=statistics.saved(forward, backward))
    if choice := program.choice:
        choice = choice._replace(first=simplified(choice.first), second=simplified(choice.second))
    return replace(program, forward=forward, backward=backward, choice=choice)


def _without_float8_casts(program: Program, kernel: Kernel) -> Kernel:
    """Leaves a closing cast to float8 to the store, which makes it anyway. Triton would keep both."""

    def plain(value: Node, type: Node) -> Node:
        while type.value is functions.VIEW_OF or (type.value is functions.PROMOTE and not type.args[1:]):
            type = type.args[0]
        is_stored = (
            type.value is functions.ELEMENTWISE and value.code is Code.CAST and type.args[0] is value.args[1]
        )
        is_computed = is_stored and program.types.is_float(value.args[0])
        return value.args[0] if is_computed and value.args[1].value in dtypes.FLOAT8S else value

    results = (
        replace(r, pieces=tuple(replace(p, value=plain(p.value, r.type)) for p in r.pieces))
        for r in kernel.results
    )
    return replace(kernel, results=tuple(results))


def _shared(backward: Backward) -> tuple[Gradient, ...]:
    """Notes the gradients that are the same as an earlier one, as those of `x` and `y` are in `x + y`."""
    first: dict[object, str] = {}
    found = []
    for gradient, result in zip(backward.gradients, backward.kernel.results, strict=False):
        is_plain = bool(result.pieces) and not any(
            piece.view or piece.value.is_literal for piece in result.pieces
        )
        is_plain &= len(backward.kernel.results) == len(backward.gradients)  # or a projection may add to it
        owner = first.setdefault((result.pieces, gradient.fed_by), gradient.of) if is_plain else gradient.of
        found.append(gradient if owner == gradient.of else replace(gradient, same_as=owner))
    return tuple(found)


def _unmarked(program: Program, values: Sequence[Node]) -> Mapping[Node, Node]:
    """Removes the nodes that only autodiff needed. A `detach` stays, as the eager fallback needs it."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.code is Code.REDUCE:
            plain = node.value._replace(parts=tuple(part._replace(slope=None) for part in node.value.parts))
            return program.graph.node(Code.REDUCE, *args, value=plain, compute=node.compute)
        if node.code is Code.MARK and node.value is not Mark.DETACH:
            return args[0]
        if node.value is WITH_GRADIENT_OF:
            return args[1]
        if node.code is Code.SELECT and args[1] is args[2]:
            return args[1]
        if node.value is _ABS and args[0].value is _NEG and program.types.is_float(args[0]):
            # Abs(-x) becomes abs(x), so that f(x) and f(-x) can share their work.
            return program.graph.with_args(node, args[0].args)
        return None

    return rewritten(program.graph, values, rule)


def _decided(program: Program, kernel: Kernel) -> Mapping[Node, Node]:
    """Replaces a conditional by one arm if every call that needs it takes that arm."""
    needed = guards(kernel.roots, on_device=True)

    def rule(node: Node, args: list[Node]) -> Node | None:
        for arm, otherwise in ((1, False), (2, True)) if node.code is Code.SELECT else ():
            if not narrowed(needed[node], node.args[0], otherwise):
                return args[arm]
        return None

    return rewritten(program.graph, kernel.values, rule)


def _without_ones(program: Program, values: Sequence[Node]) -> Mapping[Node, Node]:
    """Drops `* 1` and `/ 1`, which an op's default arguments leave in a formula that calls it."""

    def rule(node: Node, args: list[Node]) -> Node | None:
        is_by_one = node.value in (_MUL, _DIV) and args[1].is_literal and args[1].args[0].value == 1
        return args[0] if is_by_one and args[0].compute is node.compute else None

    return rewritten(program.graph, values, rule)


def _with_subtractions(program: Program, values: Sequence[Node]) -> Mapping[Node, Node]:
    """Turns the `a + -b * c` that derivatives give into `a - b * c`, which is the same to the last bit."""
    graph, names = program.graph, program.names
    gradient = program.types.gradient and program.types.compute(program.types.gradient)
    uses = Counter([*values, *(arg for node in device_nodes(values) for arg in node.args)])

    def negated(old: Node, new: Node) -> Node | None:
        """Returns `b` if the operand is `-b`, unless that negation is shared or named and so stays anyway."""
        if new.value is not _NEG:
            return None
        is_free = (uses[old] == 1 and not names.of(old)) or new.args[0].code is Code.LOAD
        return new.args[0] if is_free else None

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.code is not Code.PRIMITIVE or node.compute is not gradient:
            return None

        def step(primitive: object, *operands: Node) -> Node:
            return graph.node(Code.PRIMITIVE, *operands, value=primitive, compute=node.compute)

        inner = [negated(old, new) for old, new in zip(node.args, args, strict=True)]
        if node.value in (_MUL, _DIV) and any(inner):
            product = step(node.value, inner[0] or args[0], inner[1] or args[1])
            return product if all(inner) else step(_NEG, product)
        if node.value is _ADD and inner[1]:
            return step(_SUB, args[0], inner[1])
        if node.value is _ADD and inner[0]:
            return step(_SUB, args[1], inner[0])
        return inner[0] if node.value is _NEG else None

    return rewritten(graph, values, rule)

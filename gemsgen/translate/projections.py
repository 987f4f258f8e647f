"""`F.linear` and `@`. Torch's matmul computes their result, a *projection*, which a kernel then loads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..ir import host_functions as functions, projections
from ..ir.graph import FLOAT, Code, Mark, Node, argument_of, base_of, unreduced
from ..ir.program import KEY
from .builder import COMPUTE_FIRST, Builder
from .intrinsics import row
from .values import Retranslate, Value


class _IsReturned(NamedTuple):
    """The fact that a result has an element for each of this projection's."""

    projection: str


def check_reduced(builder: Builder, values: Iterable[Node]) -> None:
    """Refuses results that read a projection without reducing it, as no memory could be saved."""
    steps = unreduced(values)
    if names := projections.loaded_by(steps):  # the next try raises, at the place of the product
        raise Retranslate({_IsReturned(name): True for name in names})


def _linear(builder: Builder, input: Value, weight: Value, bias: Value) -> Value:
    return _projection(builder, *(_operand(builder, each) for each in (input, weight, bias)))


def _matmul(builder: Builder, input: Value, other: Value) -> Value:
    rows, weight = _operand(builder, input), builder.host.call(functions.TRANSPOSED, _operand(builder, other))
    return _projection(builder, rows, weight, builder.host.none)


def _projection(builder: Builder, *operands: Node) -> Value:
    number = builder.host.constant(builder.projections.setdefault(operands, len(builder.projections) + 1))
    source = builder.host.call(functions.LINEAR, *operands, builder.autocast_state(), number, bounds=FLOAT)
    if builder.facts.get(_IsReturned(argument_of(source))):
        raise builder.refusal(f"a formula can hold a matrix product only if it reduces that; {COMPUTE_FIRST}")
    if builder.types.gradient is not None:
        raise builder.refusal("a gradient's formula cannot hold a matrix product")
    builder.check_shapes_are_own()
    builder.views += 1
    builder.names.hints.setdefault(source, "logits")
    return builder.load(builder.types.projection(source))


def _operand(builder: Builder, value: Value) -> Node:
    """The host node for a tensor that torch's matmul can take without a kernel of ours before it."""
    host, sources = builder.host, builder.shapes.sources

    def described(node: Node, type: Node | None) -> Node:
        """`type` is one whose shape the node has to have."""
        if node.code is Code.SELECT:
            return host.select(node.args[0], *(described(arm, None) for arm in node.args[1:]))
        if node.code is Code.SCALAR and node.args[0].value is functions.ABSENT:
            return host.none
        if node.code is Code.CONVERT and builder.types.have_one_dtype(*node.value):
            return described(node.args[0], type)
        if node.code is Code.CAST:
            return host.call(functions.CAST_OPERAND, described(node.args[0], type), node.args[1])
        if node.value is Mark.DETACH:
            return host.call(functions.DETACHED, described(node.args[0], type))
        if node.code is Code.LOAD and (type is None or sources(type) == sources(node.args[0])):
            base = base_of(node.args[0])
            if base.code is Code.PARAMETER and base.value != KEY:
                return node.args[0]
        raise builder.refusal(
            "a matrix product in a formula takes only arguments, which can be viewed, cast or detached;"
            f" for anything else, {COMPUTE_FIRST}"
        )

    if value.is_none is host.true:
        return host.none
    if value.device is None:
        raise builder.refusal("a matrix product takes tensors, and this is a Python scalar")
    return described(value.device, value.type)


FUNCTIONS = {"linear": row(_linear, "input", "weight", bias=None), "matmul": row(_matmul, "input", "other")}

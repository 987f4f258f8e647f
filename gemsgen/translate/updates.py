"""Follows the updates of arguments that only some calls make, and those that a called op makes.

The value of such an update is None in a call that leaves the argument as it is. A formula that calls the op
passes the update on to its own argument, and the outermost op returns a tensor without elements for None.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace

from ..errors import Mistake
from ..ir import dtypes, host_functions as functions
from ..ir.graph import Code, Mark, Node
from ..spec.aliases import names_behind, positional_arguments
from ..spec.op_spec import Spec, with_passed
from . import intrinsics
from .builder import Builder
from .values import Value
from .variables import Either, Values, current

Held = Values | Either | None


class Undeclared(Exception):
    """A call updates an argument of its caller, so the caller is translated again as this `spec`."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec


def check_can_be_called(op: Spec) -> None:
    if any(op.mutates[: op.returned]) or (op.mutates and op.promotion):
        also = "has a `promotion`" if op.promotion else "returns one of them"
        raise Mistake(f"{op.name} changes tensors in place and {also}, so a formula cannot call it")


def of(builder: Builder, op: Spec, name: str, argument: Value, held: Held) -> Value:
    """The update of an argument, whose name has `held` at the end of the op's formula."""
    host = builder.host
    condition, changed = _changes(builder, held, argument)
    if (is_present := host.not_(argument.is_none)) not in _tests_in(condition):
        condition = host.and_(condition, is_present)
    if condition is host.false:
        return builder.constant(None)
    with builder.assuming(condition):
        new = current(builder, name, changed)
        if not isinstance(new, Value):
            raise Mistake(f"{name} is updated, so it has to be one tensor")
        if name not in {*op.passed, *(each.id for each in op.formula.changed)}:  # it is not yet rounded
            new = intrinsics.stored(builder, argument, new)
        new = builder.marked(new, Mark.DETACH) if name in op.formula.unrecorded else new
    return replace(new, is_none=host.not_(condition))


def _tests_in(condition: Node) -> list[Node]:
    is_several = condition.code is Code.AND
    return [each for arg in condition.args for each in _tests_in(arg)] if is_several else [condition]


def _changes(builder: Builder, held: Held, argument: Value) -> tuple[Node, Held]:
    """The condition under which a name holds another value than its argument, and that value."""
    if not isinstance(held, Either):
        return (builder.host.false, None) if held is argument else (builder.host.true, held)
    (a, first), (b, second) = (_changes(builder, arm, argument) for arm in (held.first, held.second))
    host, test = builder.host, held.condition
    condition = a if a is b else host.or_(host.and_(test, a), host.and_(host.not_(test), b))
    return condition, Either(test, first, second) if first and second else first or second


def applied(builder: Builder, update: Value, held: Values | Either) -> Values | Either:
    """What a name holds after a call that it was passed to."""
    new = replace(update, is_none=builder.host.false)
    return (
        new if update.is_none is builder.host.false else Either(builder.host.not_(update.is_none), new, held)
    )


def as_result(builder: Builder, update: Value) -> Value:
    def nothing() -> Value:
        host, types = builder.host, builder.types
        shape = types.blank(host.call(functions.BLANK, host.constant((0,))))
        type = types.with_dtype(host.constant(dtypes.FLOAT32), [shape])
        return builder.converted(builder.constant(0.0), type)

    return builder.choose(update.is_none, nothing, lambda: replace(update, is_none=builder.host.false))


def passed(caller: Spec, call: ast.Call, op: Spec, updates: Mapping[str, Value]) -> dict[str, Value]:
    """Gives the updates of the op's arguments the names that those arguments have in the caller."""
    given = dict(zip((each.name for each in op.parameters), positional_arguments(call), strict=False))
    given |= {str(each.arg): each.value for each in call.keywords}
    found = {_argument(caller, call, given[name], f"{op.name}() updates {name}"): name for name in updates}
    for own, name in found.items():
        is_unrecorded = name in op.formula.unrecorded
        if own not in caller.passed or (own in caller.formula.unrecorded and not is_unrecorded):
            raise Undeclared(with_passed(caller, own, is_unrecorded))
    return {own: updates[name] for own, name in found.items()}


def _argument(caller: Spec, call: ast.Call, given: ast.expr, what: str) -> str:
    """Returns the name that the call passes. Raises if the update could not reach all who would see it."""
    formula, name = caller.as_written, ast.unparse(given)
    if all(each.name != name or not each.can_be_tensor for each in caller.parameters):
        raise Mistake(f"{what}, so that has to be an argument of the op by its own name, or None")
    if caller.foreach or caller.promotion or caller.grad or caller.answer:
        raise Mistake(f"{what}, which an op with `foreach`, `promotion`, `grad` or item() cannot do")
    if name in formula.assigned():
        raise Mistake(f"{what}, so the formula cannot also assign to {name}")
    for value in (*(each.value for each in formula.statements() if type(each) is ast.Assign), formula.result):
        if call in (nodes := list(ast.walk(value))):
            conditions = (each for each in nodes if isinstance(each, ast.IfExp | ast.BoolOp))
            is_alone = sum(getattr(each, "id", None) == name for each in nodes) == 1
            if is_alone and not any(call in ast.walk(each) for each in conditions):
                return name
        elif name in names_behind(value, through_casts=True):
            raise Mistake(f"{what}, and an earlier line gives {name} a second name; clone it there")
    raise Mistake(f"{what}, so the call needs a line of its own, outside any conditional expression")

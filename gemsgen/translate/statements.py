"""Follows a formula's statements: assignments, `if` and `raise`."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ..errors import Mistake
from ..ir import host_functions as functions
from ..ir.graph import Code
from ..spec.contexts import NO_AUTOCAST, context_of
from . import intrinsics, lost_nans, overwriting, updates, views
from .expressions import Scope
from .values import Value
from .variables import Either, Values


def run(scope: Scope) -> Values:
    op, arguments = scope.spec, dict(scope.variables)
    _block(scope, scope.formula.body)
    if not (op and op.mutates and scope.formula is op.formula) or (scope.is_own and not op.may_skip_updates):
        return scope.result(scope.formula.result)
    outputs = getattr(op.formula.result, "elts", [op.formula.result])
    values = {each: scope.value(each) for each, name in zip(outputs, op.mutates, strict=True) if not name}
    _update_arguments(scope)
    for each, name in zip(outputs, op.mutates, strict=True):
        if name and isinstance(argument := arguments[name], Value):
            values[each] = updates.of(scope.builder, op, name, argument, scope.variables[name])
    return tuple(values[each] for each in outputs)


def _update_arguments(scope: Scope) -> None:
    """Makes the updates of the ops that a statement has called."""
    for name, update in scope.ops.updates.pop(scope.spec, {}).items():
        scope.variables[name] = updates.applied(scope.builder, update, scope.variables[name])


def _block(scope: Scope, statements: Sequence[ast.stmt]) -> bool:
    """Returns whether a call can get past these statements without raising."""
    builder = scope.builder
    for statement in statements:
        match statement:
            case ast.Raise(exc=ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=str(message))])):
                if not builder.path:
                    raise scope.formula.error(statement, f"every call would raise {name}({message!r})")
                builder.require(builder.host.false, name, message)
                return False
            case ast.If() if not _if(scope, statement):
                return False
            case ast.With() if not _with(scope, statement):
                return False
            case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name)) as part], value=value):
                new, whole = scope.value(value), scope.value(part.value)
                try:
                    written = overwriting.with_part(builder, whole, scope.key(part.slice), new)
                except Mistake as mistake:
                    raise scope.formula.error(part, str(mistake)) from None
                lost_nans.note(builder, written)
                scope.assign(name, intrinsics.unrecorded(builder, whole, written))
            case ast.Assign(targets=[target], value=value):
                _assign(scope, target, value)
        _update_arguments(scope)
    return True


def _if(scope: Scope, statement: ast.If) -> bool:
    condition = scope.condition(statement.test)
    if condition.is_constant:
        return _block(scope, statement.body if condition.value else statement.orelse)
    before, arms = scope.variables, []
    for holds, statements in ((condition, statement.body), (scope.host.not_(condition), statement.orelse)):
        scope.variables = dict(before)
        with scope.builder.assuming(holds):
            arms += [scope.variables] if _block(scope, statements) else []
    if len(arms) == 2:
        pairs = {name: (arms[0].get(name), arms[1].get(name)) for name in arms[0] | arms[1]}
        scope.variables = {
            name: a if a and a is b else Either(condition, a, b) for name, (a, b) in pairs.items()
        }
    else:
        scope.variables = arms[0] if arms else before
    return bool(arms)


def _with(scope: Scope, statement: ast.With) -> bool:
    builder, projections = scope.builder, len(scope.builder.projections)
    if context_of(statement) == NO_AUTOCAST:
        with scope.ops.hidden_from_autocast():
            goes_on = _block(scope, statement.body)
        if len(builder.projections) > projections:
            raise scope.formula.error(statement, "a matrix product follows the autocast of the op's call")
        return goes_on
    outer, builder.is_recording = builder.is_recording, False
    goes_on = _block(scope, statement.body)
    builder.is_recording = outer
    return goes_on


def _assign(scope: Scope, target: ast.expr, expression: ast.expr) -> None:
    if isinstance(target, ast.Name) and len(getattr(expression, "elts", ())) == 1:
        return scope.assign(target.id, (scope.value(expression.elts[0]),))  # type: ignore[attr-defined]
    if isinstance(target, ast.Name):
        return scope.assign(target.id, scope.result(expression))
    assert isinstance(target, ast.Tuple)
    result = scope.result(expression, len(target.elts))
    if isinstance(result, Value) and result.device and not isinstance(expression, ast.Tuple | ast.List):
        try:
            result = views.unbound(scope.builder, result, dim=0, count=len(target.elts))
        except Mistake as mistake:
            raise scope.formula.error(target, str(mistake)) from None
    values = result if isinstance(result, tuple) else _unpacked(scope, result, len(target.elts))
    if len(target.elts) != len(values):
        raise scope.formula.error(target, f"{len(target.elts)} names for {len(values)} values")
    for name, value in zip(map(ast.unparse, target.elts), values, strict=True):
        scope.assign(name, value)


def _unpacked(scope: Scope, value: Value, count: int) -> tuple[Value, ...]:
    """Splits a shape into `count` sizes, as in `b, n = x.shape`. Any other value stays whole."""
    builder, host, sizes = scope.builder, scope.host, value.type
    is_shape = sizes.value is functions.SHAPE or sizes.code is Code.SLICE
    if value.device or not value.host or sizes.is_constant or (count == 1 and not is_shape):
        return (value,)
    fits = host.equals(host.call(functions.LEN, sizes, bounds=sizes.bounds), count)
    builder.require(fits, "ValueError", f"the formula unpacks a shape into {count} sizes")
    return tuple(builder.scalar(host.item(sizes, host.constant(i))) for i in range(count))

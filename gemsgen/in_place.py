"""Turns `x += y` and `x.mul_(y)` into assignments, and refuses them where another name would change too."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from .errors import SpecError

STORE = "_store"  # the method that `x += y` becomes: `x = x._store(x + y)`
# Those whose result can be the memory of their first argument.
_SHARING = frozenset(
    """
    broadcast_to chunk contiguous detach diagonal expand expand_as flatten moveaxis movedim narrow permute
    positive reshape reshape_as select split squeeze swapaxes swapdims t transpose unbind unflatten unsqueeze
    view view_as
    """.split()
)


class InPlace:
    """Takes a formula's statements in order."""

    def __init__(self, error: Callable[[ast.expr | ast.stmt, str], SpecError]) -> None:
        self._error = error
        # What each assigned name may be: an argument, by its name, or the result of an expression.
        self._memory: dict[str, set[str | ast.expr]] = {}
        self.changed: dict[str, ast.Name] = {}  # the arguments that are written to

    def rewritten(self, statement: ast.stmt) -> list[ast.stmt]:
        match statement:
            case ast.AugAssign(target=ast.Name() as name, op=op, value=value):
                new = ast.Call(ast.Attribute(name, STORE), [ast.BinOp(name, op, value)], [])
                for node in (new, new.func, new.args[0]):
                    ast.copy_location(node, statement)
                self._check(new.args[0])
                return [self._written(name, new)]
            case ast.Assign(value=value) | ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                *chain, root = _chain(value)
            case _:
                return [statement]
        if not (chain and isinstance(root, ast.Name)):
            self._check(value)
            return [self._noted(statement)]
        for call in chain:
            assert isinstance(call, ast.Call)
            self._check(*call.args, *(keyword.value for keyword in call.keywords))
        written = self._written(root, value)
        if isinstance(statement, ast.Expr):
            return [written]
        statement.value = root
        return [written, self._noted(statement)]

    def _written(self, name: ast.Name, value: ast.expr) -> ast.stmt:
        own = self._of(name.id)
        shared = (other for other, memory in self._memory.items() if other != name.id and memory & own)
        arguments = (each for each in own if isinstance(each, str) and each != name.id)
        if other := min((*shared, *arguments), default=None):
            raise self._error(
                name, f"this would change {other} too, if that is a tensor; write `{name.id} = ...` instead"
            )
        if name.id in own and name.id in self._memory:
            raise self._error(name, f"this would change a part of the argument {name.id}; use its own name")
        if name.id in own:
            self.changed.setdefault(name.id, name)
        return ast.copy_location(ast.Assign([name], value), name)

    def _noted(self, statement: ast.stmt) -> ast.stmt:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name(id=same)) if name == same:
                pass
            case ast.Assign(targets=[target], value=value):
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                apart = isinstance(value, ast.Tuple) and len(value.elts) == len(names)
                values = getattr(value, "elts", []) if apart else [value] * len(names)
                self._memory |= {
                    ast.unparse(name): {held for source in _sources(each) for held in self._of(source)}
                    or {each}
                    for name, each in zip(names, values, strict=True)
                }
        return statement

    def _of(self, name: str) -> set[str | ast.expr]:
        return self._memory.get(name, {name})

    def _check(self, *expressions: ast.expr) -> None:
        """Inside an expression, only a value that has no name can be changed."""
        for node in (node for each in expressions for node in ast.walk(each)):
            if (owner := _changed_by(node)) and (name := next(_sources(owner), None)):
                assert isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
                if name not in ("torch", "F"):
                    raise self._error(
                        node,
                        f"{name} can be changed in place only as a whole, on a line of its own;"
                        f" otherwise use {node.func.attr[:-1]}",
                    )


def _changed_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if is_in_place(name):
            return owner
    return None


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")


def _chain(node: ast.expr) -> list[ast.expr]:
    """The calls in place that an expression ends in, and then what they change."""
    found = [node]
    while owner := _changed_by(found[-1]):
        found.append(owner)
    return found if getattr(found[-1], "id", "") not in ("torch", "F") else [node]


def _sources(expression: ast.expr) -> Iterator[str]:
    """The names whose memory a value may share."""
    pending = [expression]
    while pending:
        match pending.pop():
            case ast.Name(id=name):
                yield name
            case ast.Subscript(value=owner) | ast.Attribute(value=owner, attr="T" | "mT"):
                pending.append(owner)
            case ast.IfExp(body=body, orelse=orelse):
                pending += body, orelse
            case ast.Tuple(elts=items) | ast.List(elts=items):
                pending += items
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name(id="torch"), name), args=args):
                pending += args[:1] if name in _SHARING else ()
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING or is_in_place(
                name
            ):
                pending.append(owner)

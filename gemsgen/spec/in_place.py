"""Turns `x += y` and `x.mul_(y)` into assignments, and refuses them where another name would change too."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterator

from ..errors import SpecError

STORE = "_store"  # the method that `x += y` becomes: `x = x._store(x + y)`
# The functions whose result can share memory with their first argument.
_SHARING = frozenset(
    """
    broadcast_to chunk contiguous detach diagonal expand expand_as flatten moveaxis movedim narrow permute
    positive reshape reshape_as select split squeeze swapaxes swapdims t transpose unbind unflatten unsqueeze
    view view_as
    """.split()
)


class InPlace:
    """Rewrites a formula's statements one by one, in order, and tracks which names may share memory."""

    def __init__(self, error: Callable[[ast.expr | ast.stmt, str], SpecError]) -> None:
        self._error = error
        # The memory that each assigned name may refer to: an argument (by its name), or an expression's
        # result.
        self._memory: dict[str, set[str | ast.expr]] = {}
        self.changed: dict[str, ast.Name] = {}  # the arguments that are written to
        self.rebound: dict[str, ast.expr] = {}  # the changed arguments that are later assigned to

    def rewritten(self, statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(statement, ast.AugAssign) and isinstance(name := statement.target, ast.Name):
            step = ast.BinOp(name, statement.op, statement.value)
            new = ast.Call(ast.Attribute(name, STORE), [step], [])
            for node in (new, new.func, step):
                ast.copy_location(node, statement)
            return [*self._hoisted(step), self._written(name, new)]
        updates = self._hoisted(statement)
        if updates and isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name):
            return updates
        return [*updates, self._noted(statement)]

    def _hoisted(self, root: ast.AST) -> list[ast.stmt]:
        """Moves each in-place call out into an assignment before the statement, in Python's order.

        `y = x.mul_(2) + 1` becomes `x = x.mul_(2)` and `y = x + 1`. This returns the new assignments.
        """
        updates = []
        # How often the statement has read each name so far, not counting the calls that were moved out.
        read: Counter[str] = Counter()
        reads: list[str] = []
        before: dict[ast.AST, int] = {}  # the length of `reads` when each node was entered
        for node, parent, is_conditional, is_done in _in_order(root):
            if not is_done:
                before[node] = len(reads)
                continue
            owner = _changed_by(node)
            if owner and (source := next(_sources(owner), None)) not in (None, "torch", "F"):
                assert isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
                read.subtract(reads[before[node] :])
                del reads[before[node] :]
                if is_conditional or not isinstance(owner, ast.Name) or read[owner.id]:
                    raise self._error(
                        node,
                        f"{source} can be changed in place only as a whole, outside any condition, and before"
                        f" the line reads it; otherwise use {node.func.attr[:-1]}",
                    )
                updates.append(self._written(owner, node))
                _replace(parent, node, owner)
                node = owner
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                read[node.id] += 1
                reads.append(node.id)
        return updates

    def _written(self, name: ast.Name, value: ast.expr) -> ast.stmt:
        """Returns `name = value` for a change in place. Raises if another name may share that memory."""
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
        """Records which memory a plain assignment gives its names, and returns the statement unchanged."""
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name(id=same)) if name == same:
                pass
            case ast.Assign(targets=[target], value=value):
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                apart = isinstance(value, ast.Tuple) and len(value.elts) == len(names)
                values = getattr(value, "elts", []) if apart else [value] * len(names)
                self.rebound |= {key: each for each in names if (key := ast.unparse(each)) in self.changed}
                self._memory |= {
                    ast.unparse(name): {held for source in _sources(each) for held in self._of(source)}
                    or {each}
                    for name, each in zip(names, values, strict=True)
                }
        return statement

    def _of(self, name: str) -> set[str | ast.expr]:
        return self._memory.get(name, {name})


def _in_order(root: ast.AST) -> Iterator[tuple[ast.AST, ast.AST, bool, bool]]:
    """Visits each node twice, before and after its children, as (node, parent, is_conditional, is_done).

    `is_conditional` says that the node is inside an `if`, `and` or `or`, and so may not be evaluated.
    """
    pending = [(root, root, False, False)]
    while pending:
        node, parent, is_conditional, is_done = visit = pending.pop()
        yield visit
        if not is_done:
            inside = is_conditional or isinstance(node, ast.IfExp | ast.BoolOp)
            pending.append((node, parent, is_conditional, True))
            pending += [(child, node, inside, False) for child in reversed([*ast.iter_child_nodes(node)])]


def _replace(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list) and old in value:
            value[value.index(old)] = new


def _changed_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if is_in_place(name):
            return owner
    return None


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")


def _sources(expression: ast.expr) -> Iterator[str]:
    """The names whose memory a value may share."""
    pending = [expression]
    while pending:
        match pending.pop():
            case ast.Name(id=name):
                yield name
            case ast.Subscript(value=owner) | ast.Attribute(value=owner, attr="T" | "mT"):
                pending.append(owner)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                pending.append(operand)
            case ast.IfExp(body=body, orelse=orelse):
                pending += body, orelse
            case ast.Tuple(elts=items) | ast.List(elts=items):
                pending += items
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name(id="torch"), name)) as call:
                named = [each.value for each in call.keywords if each.arg in ("input", "tensor")]
                pending += (call.args or named)[:1] if name in _SHARING else ()
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING or is_in_place(
                name
            ):
                pending.append(owner)

"""Turns `x += y` and `x.mul_(y)` into assignments, and refuses them where another name would change too."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import SpecError
from .aliases import (
    CASTS,
    MAY_STAY_EXPANDED,
    QUERIES,
    Held,
    Memory,
    field_of,
    has_argument,
    held_by,
    is_expansion,
    is_in_place,
    is_split,
    is_view_or_copy,
    may_copy,
    method_of,
    names_behind,
    new_memory,
    sources_of,
    steps_to,
    used_names,
)
from .contexts import NO_GRAD, context_of

STORE = "_store"  # the method that `x += y` becomes: `x = x._store(x + y)`
THROUGH_DATA = "an op cannot write past autograd; change {0} itself, and call the op under torch.no_grad()"
# Torch lets these methods write to a part of an expanded tensor. For most others, it raises.
_PARTIAL = ("index_fill_", "index_put_", "masked_fill_", "tril_", "triu_")


_Refusal = Callable[[ast.Name | None], SpecError]  # takes the place where a name is read


class InPlace:
    """Rewrites a formula's statements one by one, in order, and tracks which names may share memory."""

    def __init__(
        self,
        error: Callable[[ast.expr | ast.stmt, str], SpecError],
        written_as: Mapping[str, str],
        casts_copy: bool,
    ) -> None:
        """`written_as` has the names to show in messages, for the locals of inlined helpers.

        `casts_copy` says that each call in `MAY_COPY` gives a new tensor.
        """
        self._error, self._written_as, self._casts_copy = error, written_as, casts_copy
        # For each name that a change through another name may have reached: the error for reading it.
        self._outdated: dict[str, _Refusal] = {}
        self._memory: dict[str, set[Held]] = {}  # what each assigned name may refer to
        self._may_share: dict[str, set[Held]] = {}  # the same, if no call in `MAY_COPY` copies
        self._expanded: set[str] = set()  # the names that may hold an expanded tensor, or a view of one
        self._overwritten: set[Held] = set()  # all that a change may have reached
        self._recorded_over: set[Held] = set()  # the same, for the changes outside `torch.no_grad()`
        self._checked: set[ast.AST] = set()  # the reads that come before a change on the same line
        # Whether a `MAY_COPY` call that does not copy would let an argument change, or keep its gradient.
        self.depends_on_copies = False
        self.changed: dict[str, ast.Name] = {}  # the arguments that are written to
        self.rebound: dict[str, ast.expr] = {}  # the changed arguments that are later assigned to
        self.recorded: set[str] = set()  # the changed arguments that are written to outside `torch.no_grad()`
        self.read_after: set[tuple[str, str]] = set()  # as in `Formula`
        self._is_recording = True

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self._rewritten(statement)]

    def result(self, expression: ast.expr) -> tuple[list[ast.stmt], ast.expr]:
        """Returns the assignments that an expression makes, and what is left of it."""
        holder = ast.Expr(expression)
        self._check_reads(expression)
        updates = self._hoisted(holder)
        self._check_reads(holder.value)
        return updates, holder.value

    def outdated(self) -> dict[str, SpecError]:
        """The error for each name whose value would be wrong if it were read here."""
        return {name: error(None) for name, error in self._outdated.items()}

    def _rewritten(self, statement: ast.stmt) -> list[ast.stmt]:
        match statement:
            case ast.AugAssign(target=target, op=op, value=value):
                self._check_reads(step := ast.BinOp(target, op, value))
                new = ast.Call(ast.Attribute(target, STORE), [step], [])
                for node in (new, new.func, step):
                    ast.copy_location(node, statement)
                updates = self._hoisted(step)
                self._check_reads(step)
                return [*updates, self._written(target, new)]
            case ast.Assign(targets=[ast.Subscript() as target], value=value):
                updates, _ = self.result(both := ast.Tuple([value, target.slice]))
                value, target.slice = both.elts
                self._check_reads(target)
                return [*updates, self._written(target, value)]
            case ast.Assign(value=value):
                updates, statement.value = self.result(value)
                return [*updates, self._noted(statement)]
            case ast.Expr(value=value):
                return self.result(value)[0]
            case ast.If(test=test, body=body, orelse=orelse):
                updates, statement.test = self.result(test)
                before, arms = (self._memory, self._may_share, self._outdated, self._expanded), []
                for arm in (body, orelse):
                    self._memory, self._may_share, self._outdated = (
                        {**before[0]},
                        {**before[1]},
                        {**before[2]},
                    )
                    self._expanded = before[3]
                    arm[:] = self.block(arm)
                    arms.append((self._memory, self._may_share, self._outdated, self._expanded))
                first, second = arms
                self._memory, self._may_share = _either(first[0], second[0]), _either(first[1], second[1])
                self._outdated, self._expanded = first[2] | second[2], first[3] | second[3]
                return [*updates, statement]
            case ast.With(body=body):
                outer = self._is_recording
                self._is_recording = outer and context_of(statement) != NO_GRAD
                body[:] = self.block(body)
                self._is_recording = outer
        return [statement]

    def _hoisted(self, root: ast.AST) -> list[ast.stmt]:
        """Moves each in-place call out into an assignment before the statement, in Python's order.

        `y = x.mul_(2) + 1` becomes `x = x.mul_(2)` and `y = x + 1`. Returns the new assignments.
        """
        updates = []
        values: list[ast.AST] = []  # that the statement has evaluated so far, and not yet passed to a step
        before: dict[ast.AST, int] = {}  # the length of `values` when each node was entered
        for node, parent, is_conditional, is_done in _in_order(root):
            if not is_done:
                before[node] = len(values)
                continue
            del values[before[node] :]
            if owner := _changed_by(node):
                assert isinstance(node, ast.Call)
                source = changed_name(node)
                if ast.unparse(owner) in (f"{source}.data", f"{source}.detach()"):
                    raise self._error(node, THROUGH_DATA.format(source))
                if method_of(node) == "detach_" and source and has_argument(self._of(source)):
                    raise self._error(node, "an op cannot detach its argument in place; use detach")
                if method_of(node) in _PARTIAL:
                    self._check_is_dense(owner)
                self._check_reads(node)
                if values:  # an earlier value of the line may be what `copy_` overwrites
                    self._check_reads(owner)
                used = {name.id for each in values for name in used_names(each, through_casts=False)}
                steps = (step for each in values for step in ast.walk(each) if is_view_or_copy(step))
                used.update(name for step in steps for name in names_behind(step))
                if source and isinstance(owner, ast.Name) and not is_conditional and source not in used:
                    updates.append(self._written(owner, node))
                    _replace(parent, node, owner)
                    node = owner
                else:
                    self._leave(node, owner, values)
            if isinstance(node, ast.Name):
                self._note_read(node.id)
            values.append(node)
        return updates

    def _leave(self, call: ast.Call, owner: ast.expr, values: Sequence[ast.AST]) -> None:
        """Leaves a change in its line as a plain step, so that nothing may read the changed memory after it.

        `values` are those that the line has evaluated before the change.
        """
        name, source = ast.copy_location(ast.Name(ast.unparse(owner)), call), changed_name(call)
        own = held_by(self._memory, owner, False)
        reached = held_by(self._may_share, owner, not self._casts_copy)

        def refusal(*_: object) -> SpecError:
            shown = self._written_as.get(source or "", source or name.id)
            return self._error(
                call,
                f"{shown} can be changed in place only as a whole, outside any condition, and before the line"
                f" reads it; otherwise use {method_of(call)[:-1]}",
            )

        if source and (not self._is_recording or has_argument(own)):
            raise refusal()
        used = [name for each in values for name in used_names(each, not self._casts_copy)]
        for each in used:
            self._check_reads(each)
        self._checked.update(used, ast.walk(call))
        self._outdate(name, reached, refusal if own else self._may_change)
        self.depends_on_copies |= has_argument(reached)

    def _written(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        """Returns `target = value` for a change in place. Raises if another name may share that memory."""
        name = target.value if isinstance(target, ast.Subscript) else target
        if not isinstance(name, ast.Name):
            raise self._error(target, "only a name can be sliced and assigned to; use one pair of brackets")
        if name is not target:
            self._check_is_dense(name)
        own = self._of(name.id)
        reached = self._may_share.get(name.id, own)
        self._outdate(name, reached, self._may_change)
        del self._outdated[name.id]  # which gets the new value
        self.depends_on_copies |= has_argument(reached - own)
        shared = (other for other, memory in self._memory.items() if other != name.id and memory & own)
        arguments = (each for each in own if isinstance(each, str) and each != name.id)
        for other in sorted({*shared, *arguments}):
            if other in own:
                raise self._would_change(name, other)
            # The other local is usually never read again, as when a helper has returned it.
            self._outdated[other] = partial(self._would_change, name, other)
        if name.id in own and name.id in self._memory:
            raise self._error(name, f"this would change a part of the argument {name.id}; use its own name")
        if name.id in own:
            self.changed.setdefault(name.id, name)
            self.recorded.update([name.id] * self._is_recording)
        return ast.copy_location(ast.Assign([target], value), name)

    def _is_expanded(self, value: ast.expr) -> bool:
        steps = steps_to(value, () if self._casts_copy else MAY_STAY_EXPANDED)
        return any(is_expansion(step) or getattr(step, "id", "") in self._expanded for step in steps)

    def _check_is_dense(self, whole: ast.expr) -> None:
        if self._is_expanded(whole):
            raise self._error(
                whole, "a write to a part of an expanded tensor changes its other parts too; clone() it first"
            )

    def _outdate(self, name: ast.Name, reached: set[Held], error: Callable[..., SpecError]) -> None:
        """Notes the names that a change to this memory may reach."""
        self._overwritten |= reached
        self._recorded_over |= reached if self._is_recording else set()
        unassigned = {each for each in reached if isinstance(each, str) and each not in self._may_share}
        others = {n for n, memory in self._may_share.items() if memory & reached} | unassigned
        self._outdated |= {other: partial(error, name, other) for other in others}

    def _would_change(self, name: ast.Name, other: str, _: ast.Name | None = None) -> SpecError:
        mine, theirs = (self._written_as.get(each, each) for each in (name.id, other))
        theirs = f"the caller's {theirs}" if mine == theirs else theirs
        return self._error(
            name,
            f"this would change {theirs} too, if that is a tensor; write `{mine} = ...` instead,"
            " or change that by its own name",
        )

    def _may_change(self, cast: ast.Name, source: str, read: ast.Name | None) -> SpecError:
        """In Python, `y = x.float(); y *= 2` changes x too, but only if that is float32 already."""
        message = (
            f"the change to {cast.id} reaches {source} for some dtypes only; clone one of them before it"
        )
        return self._error(read or cast, message)

    def _noted(self, statement: ast.stmt) -> ast.stmt:
        """Records which memory a plain assignment gives its names, and returns the statement unchanged."""
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name(id=same)) if name == same:
                pass
            case ast.Assign(targets=[target], value=value):
                names = target.elts if isinstance(target, ast.Tuple) else [target]
                apart = isinstance(value, ast.Tuple) and len(value.elts) == len(names)
                values = getattr(value, "elts", []) if apart else [value] * len(names)
                new = dict(zip(map(ast.unparse, names), values, strict=True))
                self.rebound |= {key: each for each in names if (key := ast.unparse(each)) in self.changed}
                self._outdated = {key: error for key, error in self._outdated.items() if key not in new}
                expanded = {key for key, each in new.items() if self._is_expanded(each)}
                self._expanded = self._expanded - new.keys() | expanded
                memory = {
                    key: held_by(self._memory, each, False)
                    or new_memory(each if is_split(value) or key in expanded else ast.Name(key))
                    for key, each in new.items()
                }
                shared = {
                    key: held_by(self._may_share, each, not self._casts_copy) for key, each in new.items()
                }
                self.depends_on_copies |= not self._is_recording and any(map(_is_cast_of_name, values))
                self._memory |= memory
                self._may_share |= {key: shared[key] | memory[key] for key in new}
        return statement

    def _check_reads(self, root: ast.expr) -> None:
        nodes: list[Any] = list(ast.walk(root)) if self._outdated else []
        asked = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in QUERIES}
        casts = (node for node in nodes if method_of(node) in CASTS)
        asked.update(arg for node in casts for arg in node.args)
        # `copy_` only writes, but under `torch.no_grad()` its tensor keeps its place in the graph.
        for owner in (node.func.value for node in nodes if method_of(node) == "copy_"):
            if self._is_recording or not held_by(self._may_share, owner, True) & self._recorded_over:
                asked.add(owner)
        for field in filter(field_of, nodes):
            if field in asked or not held_by(self._may_share, field, True) & self._overwritten:
                asked.add(field.value)
        for node in (node for node in nodes if isinstance(node, ast.Name) and node not in asked):
            if node not in self._checked and (error := self._outdated.get(node.id)):
                raise error(node)

    def _note_read(self, name: str) -> None:
        arguments = [each for each in self._may_share.get(name, {name}) if isinstance(each, str)]
        self.read_after.update(
            (changed, each) for changed in self.changed for each in arguments if each != changed
        )

    def _of(self, name: str) -> set[Held]:
        return self._memory.get(name, {name})


def _either(first: Memory, second: Memory) -> dict[str, set[Held]]:
    return {name: first.get(name, {name}) | second.get(name, {name}) for name in {*first, *second}}


def _is_cast_of_name(value: ast.expr) -> bool:
    return any(may_copy(each) and any(names_behind(each, True)) for each in sources_of(value))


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


def changed_name(node: ast.AST) -> str | None:
    """The name whose tensor this node changes in place, if there is one."""
    match node:
        case ast.AugAssign(target=changed) | ast.Assign(targets=[ast.Subscript() as changed]):
            return next(names_behind(changed), None)
        case ast.expr() if owner := _changed_by(node):
            return None if (name := next(names_behind(owner), None)) in ("torch", "F") else name
    return None


def is_update(node: ast.expr) -> bool:
    """Whether the node is a call that gives its tensor a new value, like the calls that `InPlace` assigns."""
    return method_of(node) == STORE or is_in_place(method_of(node))

"""Reads statements. What is left of them are assignments, `if` and `raise`, and one result at the end."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial

from ...errors import Mistake
from ...ir import dtypes
from ...limits import MAX_CALL_DEPTH, MAX_ENTRIES
from ..contexts import NO_AUTOCAST, NO_GRAD, within
from ..in_place import THROUGH_DATA, changed_name
from ..listing import Located
from ..syntax import BARE_CONSTANTS
from . import sequences
from .constants import UNKNOWN
from .expressions import Expressions
from .frames import (
    Draft,
    Frame,
    assigned_names,
    body_of,
    changed_names,
    defaults_of,
    names_in,
    own_nodes,
    parameters_of,
)
from .lists import changed_list, is_taken_at_once, lazily_read, looped_over, own_lists, read_by_item
from .meanings import Bound, Function, Given, Library, List, Meaning, Object, OneShot, Unread, items_of

AFTER_OUTPUT = "the line before this one is already the output; assign it to a name"
_NO_TRY = "a formula has no `try`; catch the exception round the call"
_ONE_SHOT = "Python would make these items later, and only once; put list(...) round them"
_REFUSED: dict[type[ast.stmt], str] = {
    ast.Try: _NO_TRY,
    ast.Delete: "a formula has no `del`, and needs none; take the line out",
    ast.Global: "a formula has no `global`, as an op cannot set a name outside it",
    ast.Nonlocal: "a formula has no `nonlocal`; return the value instead",
    ast.Match: "a formula has no `match`; write it with `if` and `elif`",
}


class Ending(Enum):
    """How statements end if they return nothing."""

    GOES_ON = auto()
    RAISES = auto()
    BREAKS = auto()
    CONTINUES = auto()


class Statements:
    """Reads the statements of one frame, and inlines the functions that they call."""

    def __init__(
        self, draft: Draft, frame: Frame, body: Sequence[ast.stmt], callers: tuple[Function, ...] = ()
    ) -> None:
        self.draft, self.frame, self._callers, self._body = draft, frame, callers, body
        self._lists, self._looped_over = own_lists(body), looped_over(body)
        self._read_by_item = read_by_item(body) if draft.asks_conditions else set()
        self.expressions = Expressions(draft, frame, self._inline)
        self._results: dict[int, str] = {}  # the variables that hold what several `return`s give

    def block(self, statements: Sequence[ast.stmt]) -> Meaning | Ending:
        """Reads statements up to the first that ends them, and gives what that returns."""
        for position, statement in enumerate(statements):
            self.draft.note_read(statement)
            self.draft.in_use = set()
            try:
                ending = self._statement(statement, statements[position + 1 :])
            except Mistake as mistake:
                raise self.expressions.error(statement, mistake) from None
            if ending is not None:
                return ending
        return Ending.GOES_ON

    def _statement(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> Meaning | Ending | None:
        """Returns None if the next statement is to be read."""
        read = self.expressions
        if self._changes_list(node):
            return None
        if not isinstance(node, ast.If | ast.For | ast.While | ast.With | ast.Try | ast.FunctionDef):
            self._settle(changed_names([node]), node)
        match node:
            case ast.Pass() | ast.AnnAssign(value=None):
                return None
            case ast.Expr(value=ast.Constant(value=str())) if rest or self.frame.function:  # a docstring
                return None
            case ast.Assign(targets=[first, *others], value=value):
                found = read.meaning(value)
                if isinstance(found, OneShot) and not others and is_taken_at_once(first, rest, self._body):
                    found = tuple(found)
                self._assign(first, found, value)
                for target in others:
                    self._assign(target, read.meaning(_as_read(first)), value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, read.meaning(value), value)
            case ast.AugAssign(target=ast.Name() | ast.Subscript() as target, op=op, value=value):
                changed = read.value(target)
                assert isinstance(changed, ast.Name | ast.Subscript)
                if isinstance(target, ast.Name) and self.draft.is_number.get(ast.unparse(changed)):
                    self._store(
                        [target.id],
                        self.frame.placed(ast.BinOp(changed, op, read.value(value)), node),
                        target,
                    )
                else:
                    self._add(ast.AugAssign(changed, op, read.value(value)), node)
            case ast.AugAssign(target=target):
                raise self.draft.refusal(_not_assignable(target))
            case ast.Expr(value=ast.Call(func=function, args=[test, *message])) if self._asserts(function):
                return self._statement(
                    ast.copy_location(ast.Assert(test, next(iter(message), None)), node), rest
                )
            case ast.Expr(value=value):
                return self._expression(value, rest)
            case ast.Return(value=value):
                return read.meaning(value) if value else ast.Constant(None)
            case ast.If(test=test, body=body, orelse=orelse):
                steers_loop = any(isinstance(each, ast.Break | ast.Continue) for each in own_nodes([node]))
                condition = ast.Constant(read.holds(test)) if steers_loop else read.test(test)
                return self._if(node, condition, body, orelse, rest)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Break() | ast.Continue():
                return Ending.BREAKS if isinstance(node, ast.Break) else Ending.CONTINUES
            case ast.With(items=[first, *others], body=body):
                inner = [ast.copy_location(ast.With(others, body), node)] if others else body
                return self._with(first, inner, node)
            case ast.Try(body=body, orelse=[], finalbody=[]):
                return self._try(body)
            case ast.Assert(test=test, msg=message):
                failure = ast.Call(
                    ast.Name("AssertionError", ast.Load()), [message or ast.Constant(ast.unparse(test))], []
                )
                return self._if(
                    node, read.test(test), [], [ast.copy_location(ast.Raise(failure), node)], rest
                )
            case ast.Raise(exc=exception):
                self._add(_raise(exception), node)
                return Ending.RAISES
            case ast.FunctionDef(name=name, decorator_list=[]):
                self.frame.names[name] = read.function(node)
            case _:
                raise self.draft.refusal(
                    _REFUSED.get(type(node), "expected `name = expression`, an `if`, or the output")
                )
        return None

    def _add(self, statement: ast.stmt, place: Located) -> None:
        self.draft.has_update = False
        self.draft.statements.append(self.frame.placed(statement, place))

    def _expression(self, node: ast.expr, rest: Sequence[ast.stmt]) -> Meaning | None:
        """An expression by itself changes a tensor in place, or else is the output of a formula."""
        found = self.expressions.meaning(node)
        if isinstance(found, ast.expr) and changed_name(found):
            self._add(ast.Expr(found), node)
        elif not self.frame.function:
            if rest:
                raise self.expressions.error(rest[0], f"{AFTER_OUTPUT}, or start it with `return`")
            return found
        elif not isinstance(found, ast.Constant | ast.Name | Given):  # as a helper that only checks gives
            raise Mistake("the value of this line is not used; assign it to a name, or return it")
        return None

    def _asserts(self, function: ast.expr) -> bool:
        match function:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in ("_assert", "_check"):
                return self._path_of(function) == f"torch.{name}"
        return False

    def _path_of(self, node: ast.expr) -> str:
        """The full name of what an expression stands for, if that is in a library."""
        found = self.expressions.meaning(node)
        return (
            found.path
            if isinstance(found, Library)
            else ast.unparse(found)
            if isinstance(found, ast.expr)
            else ""
        )

    # Loops and contexts

    def _loop(self, node: ast.For | ast.While) -> Meaning | Ending | None:
        """Reads the body once for each time that it runs."""
        for _ in self._rounds(node):
            if (ending := self.block(node.body)) is Ending.BREAKS:
                return None
            if ending not in (Ending.GOES_ON, Ending.CONTINUES):
                return ending
        ending = self.block(node.orelse)
        return None if ending is Ending.GOES_ON else ending

    def _rounds(self, node: ast.For | ast.While) -> Iterator[None]:
        read = self.expressions
        if isinstance(node, ast.For):
            items = sequences.iterated(read, read.meaning(node.iter), node.iter)
            lists = {name: self.frame.names.get(name) for name in self._lists & lazily_read(node.iter)}
            for done, item in enumerate(items, 1):
                self.frame.names.update(dict(read.unpacked(node.target, item)))
                yield
                for name, old in lists.items():
                    if isinstance(old, List) and items_of(self.frame.names[name])[done:] != old[done:]:  # type: ignore[index]
                        raise Mistake(f"this loop changes later items of {name}; loop over list({name})")
            return
        for _ in range(MAX_ENTRIES + 1):
            if not read.holds(node.test):
                return
            yield
        raise Mistake(sequences.TOO_MANY)

    def _with(self, item: ast.withitem, body: Sequence[ast.stmt], node: ast.stmt) -> Meaning | Ending | None:
        context = self._context(item)

        def read() -> Meaning | Ending:
            ending = self.block(body)
            place = ast.copy_location(ast.Name("result"), node)
            is_named = isinstance(ending, Ending | ast.Name | Given) or not context
            return ending if is_named else self.expressions.kept("result", ending, place)  # type: ignore[arg-type]

        statements, ending = self.draft.nested(read, context) if context else ([], read())
        if statements:
            self._add(within(context, statements), node)
        return None if ending is Ending.GOES_ON else ending

    def _context(self, item: ast.withitem) -> str:
        """How a formula spells the context, or "" if entering it changes nothing."""
        call, read = item.context_expr, self.expressions
        if isinstance(call, ast.Call) and not item.optional_vars:
            path, named = self._path_of(call.func), {each.arg: each.value for each in call.keywords}
            if path == "torch.no_grad":
                return NO_GRAD
            if path == "torch.set_grad_enabled" and call.args:
                if not read.holds(call.args[0]):
                    return NO_GRAD
                if self.draft.settled(ast.parse("torch.is_grad_enabled()", mode="eval").body) is True:
                    return ""
            if path.startswith("torch.") and path.endswith(".autocast") and "enabled" in named:
                if not read.holds(named["enabled"]):
                    return NO_AUTOCAST
            if path in ("torch.profiler.record_function", "torch.autograd.profiler.record_function"):
                return ""
        raise self.draft.refusal(
            "a formula's `with` can only turn off gradients or autocast; enter other contexts round the call"
        )

    def _try(self, body: Sequence[ast.stmt]) -> Meaning | Ending | None:
        """Takes a body that leaves the op nothing to run, and so nothing to raise, as a test of a version."""
        statements, ending = self.draft.nested(partial(self.block, body))
        if isinstance(ending, ast.Call) and (known := self.draft.settled(ending)) is not UNKNOWN:
            ending = known if isinstance(known, Library) else ast.Constant(known)
        if statements or not isinstance(ending, Ending | ast.Constant | Library):
            raise Mistake(_NO_TRY)
        return None if ending is Ending.GOES_ON else ending

    # Lists

    def _changes_list(self, node: ast.stmt) -> bool:
        """Reads a statement if it changes a list, which then exists only while the function is being read."""
        read, name = self.expressions, changed_list(node)
        if not isinstance(old := self.frame.names.get(name), List):
            return False
        if self.draft.conditions or name not in self._lists:
            raise Mistake(
                f"the list {name} is changed under a condition, or has another name; build a new one"
            )
        new = list(old)
        match node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append"), args=[value])):
                new.append(read.kept(name, read.meaning(value), value))
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="insert"), args=[key, value])):
                new.insert(
                    sequences.whole_number(read, read.value(key)), read.kept(name, read.meaning(value), value)
                )
            case (
                ast.Expr(value=ast.Call(func=ast.Attribute(attr="extend"), args=[value]))
                | ast.AugAssign(target=ast.Name(), op=ast.Add(), value=value)
            ):
                new += sequences.iterated(read, read.meaning(value), value)
            case ast.Assign(targets=[ast.Subscript(slice=key)], value=value):
                if not -len(new) <= (index := sequences.whole_number(read, read.value(key))) < len(new):
                    raise Mistake(f"{name} has {len(new)} items, and so no item {index}")
                new[index] = read.kept(name, read.meaning(value), value)
            case _:
                raise Mistake(f"a formula can only append to the list {name}, extend it, or set an item")
        self.frame.names[name] = List(new)
        return True

    # Assignments

    def _assign(self, target: ast.expr, value: Meaning, place: ast.expr) -> None:
        read, items = self.expressions, items_of(value)
        match target:
            case ast.Name() if isinstance(value, OneShot):
                raise Mistake(_ONE_SHOT)
            case ast.Name(id=name) if self._is_one_tensor(value):
                self.frame.names[name] = value
            case ast.Name(id=name) if name in self._lists:
                self.frame.names[name] = List(sequences.iterated(read, value, place))
            case ast.Name(id=name) if name in self._read_by_item and (pieces := read.pieces(value, place)):
                self.frame.names[name] = pieces
            case ast.Name(id=name) if items is not None and name in self._looped_over:
                self.frame.names[name] = read.kept(name, value, place)
            case ast.Name(id=name) if self.frame.function and (
                not _needs_variable(value) or self._is_output(name, value)
            ):
                self.frame.names[name] = read.kept(name, value, place)
            case ast.Name(id=name) if isinstance(value, Function):
                self.frame.names[name] = value
            case ast.Name(id=name):
                self._store([name], read.as_value(value, place), target)
            case ast.Subscript():
                new = read.as_value(value, place)
                self._add(ast.Assign([read.value(target)], new), target)
            case ast.Tuple(elts=names) | ast.List(elts=names) if _are_plain(names, items or ()):
                self._store(list(map(ast.unparse, names)), read.as_value(value, place), target)
            case ast.Tuple(elts=names) | ast.List(elts=names) if names:
                self._unpack(names, self.expressions.kept("values", value, place), items, place)
            case _:
                raise self.draft.refusal(_not_assignable(target))

    def _is_one_tensor(self, value: Meaning) -> bool:
        """Whether a second name for the value can share its variable, which is then never assigned again."""
        if not (self.draft.asks_identities and isinstance(value, ast.Name | Given)):
            return False
        name = value.id if isinstance(value, ast.Name) else value.name
        return self.draft.settled(ast.parse(f"torch.is_tensor({name})", mode="eval").body) is True

    def _is_output(self, name: str, value: Meaning) -> bool:
        """Whether `value` is a tuple or a list that the function returns, and so has to keep its nesting."""
        assert self.frame.function is not None
        returned = (
            each.value
            for each in own_nodes(body_of(self.frame.function.node))
            if isinstance(each, ast.Return)
        )
        parts = (part for each in returned for part in getattr(each, "elts", [each]))
        return items_of(value) is not None and any(getattr(part, "id", "") == name for part in parts)

    def _unpack(
        self, targets: Sequence[ast.expr], whole: Meaning, items: Sequence[Meaning] | None, place: ast.expr
    ) -> None:
        """Assigns item by item, for targets such as `*batch, width` and `(a, b), c`."""
        star = next((i for i, each in enumerate(targets) if isinstance(each, ast.Starred)), len(targets))
        if items is not None and star == len(targets) != len(items):
            raise Mistake(f"{len(targets)} names for {len(items)} values")

        def number(value: int | None) -> ast.expr:
            return self.frame.placed(ast.Constant(value), place)

        for position, target in enumerate(targets):
            key = number(position if position < star else position - len(targets))
            if isinstance(target, ast.Starred):
                target = target.value
                key = self.frame.placed(
                    ast.Slice(number(star), number(star + 1 - len(targets) or None)), place
                )
            if isinstance(whole, tuple) and star == len(targets):
                self._assign(target, whole[position], place)
            else:
                item = ast.Subscript(self.expressions.as_value(whole, place), key)
                self._assign(target, self.frame.placed(item, place), place)

    def _store(self, names: Sequence[str], value: ast.expr, target: Located) -> None:
        """Adds an assignment to the variables of these locals."""
        if self.draft.asks_identities and not self.draft.conditions:  # another local may share the old one
            self.frame.variables |= {name: self.draft.fresh(name) for name in names}
        variables: list[ast.expr] = [self.frame.placed(ast.Name(self._variable(n)), target) for n in names]
        is_tuple = isinstance(target, ast.Tuple | ast.List)
        written = self.frame.placed(ast.Tuple(variables), target) if is_tuple else variables[0]
        self._add(ast.Assign([written], value), target)
        for name in names:
            self.draft.note_assignment(self._variable(name), value)
        self.frame.names.update({name: ast.Name(self._variable(name)) for name in names})

    def _variable(self, name: str) -> str:
        if name not in self.frame.variables:
            self.frame.variables[name] = self.draft.fresh(name)
        return self.frame.variables[name]

    def _settle(self, names: set[str], place: Located) -> None:
        """Gives these locals their own variables, where they have so far only stood for other values."""
        for name in sorted(names & self.frame.names.keys()):
            value = self.frame.names[name]
            if isinstance(value, ast.Name | Given) and (
                name not in assigned_names([place]) or self._is_one_tensor(value)
            ):
                continue  # a change in place is to the variable that it stands for, which may be the caller's
            if isinstance(value, tuple) and name in self._read_by_item - assigned_names([place]):
                continue  # and likewise for a change to one of its items
            if self.draft.has_call and self._is_output(name, value):
                raise Mistake(f"only a call can decide what {name} holds here; return it in each arm")
            if isinstance(value, Function | Bound | Object | Library) and name in assigned_names([place]):
                if not _is_value(value):
                    raise Mistake(f"only a call can decide what {name} stands for here; call it in each arm")
            if getattr(value, "id", getattr(value, "name", "")) != self.frame.variables.get(name):
                spelled = ast.copy_location(ast.Name(name), place)
                self._store([name], self.expressions.as_value(value, spelled), spelled)
            self.frame.names[name] = ast.Name(self._variable(name))

    # Conditions

    def _if(
        self,
        node: ast.stmt,
        test: ast.expr,
        body: Sequence[ast.stmt],
        orelse: Sequence[ast.stmt],
        rest: Sequence[ast.stmt],
    ) -> Meaning | Ending | None:
        # After an arm that may return, the statements that follow belong to each arm that does not.
        returns = any(map(self._returns, own_nodes([*body, *orelse])))
        body, orelse = ([*arm, *rest] if returns else arm for arm in (body, orelse))
        if isinstance(test, ast.Constant):
            ending = self.block(body if test.value else orelse)
            return None if ending is Ending.GOES_ON and not returns else ending
        written = set() if returns else assigned_names([*body, *orelse]) | changed_names([*body, *orelse])
        self._settle(written, node)
        before, arms = self.frame.names, []
        for statements in (body, orelse):
            self.frame.names = dict(before)
            read = partial(self._arm, statements, written, node)
            arms.append((*self.draft.conditional(read), self.frame.names))
        ways = [
            (statements, ending, names) for statements, ending, names in arms if ending is not Ending.RAISES
        ]
        self.frame.names = {name: value for *_, names in ways for name, value in names.items()}
        result = self._joined([way[:2] for way in ways], node) if returns and ways else None
        if arms[0][0]:
            self._add(ast.If(test, arms[0][0], arms[1][0]), node)
        elif arms[1][0]:
            self._add(ast.If(ast.copy_location(ast.UnaryOp(ast.Not(), test), test), arms[1][0], []), node)
        return result if ways else Ending.RAISES

    def _returns(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Expr) and not self.frame.function:
            return not changed_name(node.value)
        return isinstance(node, ast.Return)

    def _arm(self, statements: Sequence[ast.stmt], written: set[str], node: ast.stmt) -> Meaning | Ending:
        ending = self.block(statements)
        self._settle(written if ending is Ending.GOES_ON else set(), node)
        return ending

    def _joined(
        self, ways: Sequence[tuple[list[ast.stmt], Meaning | Ending]], node: ast.stmt
    ) -> Meaning | Ending:
        """Ends each arm by assigning what it returns to the same variables, and returns the variables."""
        returned = [ending for _, ending in ways if not isinstance(ending, Ending)]
        if len(returned) < len(ways):
            if returned:
                raise Mistake("only one arm of this `if` leads to an output; give the other one too")
            return Ending.GOES_ON
        place = ast.copy_location(ast.Name("if"), node)
        values = [self.expressions.as_value(each, place) for each in returned]
        if all(isinstance(value, ast.Constant) and value.value is None for value in values):
            return values[0]
        rows = [items_of(value) for value in values]
        if len({len(row) for row in rows if row is not None}) > 1:
            raise Mistake("the arms of this `if` have to return the same number of values")
        if is_several := all(row is not None for row in rows):
            columns = list(zip(*(getattr(value, "elts", ()) for value in values), strict=True))
        else:
            columns = [tuple(values)]
        results = [self._result(i if is_several else -1, column) for i, column in enumerate(columns)]
        for way, (statements, _) in enumerate(ways):
            pairs = [(n, c[way]) for n, c in zip(results, columns, strict=True) if ast.unparse(c[way]) != n]
            for name, value in pairs:
                target = self.frame.placed(ast.Name(name), node)
                statements.append(self.frame.placed(ast.Assign([target], value), node))
        kinds = {List if isinstance(value, ast.List) else tuple for value in values}
        if is_several and len(kinds) > 1 and self.draft.has_call:
            raise Mistake("one arm of this `if` returns a list, and the other a tuple")
        return kinds.pop()(map(ast.Name, results)) if is_several else ast.Name(results[0])

    def _result(self, position: int, values: Sequence[ast.expr]) -> str:
        if all(isinstance(each, ast.Name) for each in values) and len(set(map(ast.unparse, values))) == 1:
            return ast.unparse(values[0])
        if position not in self._results:
            base = self.frame.function.name if self._callers and self.frame.function else "result"
            self._results[position] = self.draft.fresh(base if position < 0 else f"{base}{position}")
        return self._results[position]

    # Calls

    def _inline(
        self, function: Function, args: Sequence[Meaning], keywords: dict[str, Meaning], call: Located
    ) -> Meaning:
        callers = (*self._callers, function)
        if len(callers) > MAX_CALL_DEPTH:
            raise Mistake(
                f"{function.name} calls itself, or helpers call each other over {MAX_CALL_DEPTH} deep"
            )
        inner = Statements(self.draft, frame_for(self.draft, function, call), body_of(function.node), callers)
        had_update, self.draft.has_update = self.draft.has_update, False
        before, in_use = len(self.draft.statements), set(self.draft.in_use)
        for name, value in bound_arguments(function, args, keywords).items():
            inner._receive(name, value)
        ending = inner.block(body_of(function.node))
        if had_update and len(self.draft.statements) > before:  # these would run before the change
            raise Mistake("this line changes a tensor in place and then calls a helper; split it in two")
        returned = [ending] if isinstance(ending, ast.expr) else []
        if in_use & changed_names([*self.draft.statements[before:], *returned]):
            raise Mistake(
                "this line reads a tensor and then has a helper change it in place; split it in two"
            )
        self.draft.has_update |= had_update
        self.draft.in_use = in_use | names_in(each for each in returned if not isinstance(each, ast.Name))
        return ast.Constant(None) if isinstance(ending, Ending) else ending

    def _receive(self, name: str, value: Meaning) -> None:
        """Binds a parameter. A name or a constant is used as it is, and anything else is computed once."""
        assert self.frame.function is not None
        place = ast.copy_location(ast.Name(name), self.frame.function.node)

        nodes = own_nodes(body_of(self.frame.function.node))
        has_closures = any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in nodes)

        def passed(each: Meaning) -> Meaning:
            if isinstance(each := self.expressions.resolved(each), OneShot):
                raise Mistake(_ONE_SHOT)
            if (items := items_of(each)) is not None:
                return tuple(map(passed, items))
            if isinstance(each, ast.Starred):
                raise Mistake("the number of items after this `*` is not known; spell the arguments out")
            if isinstance(each, dict):
                return {key: passed(item) for key, item in each.items()}
            # A nested function may read the parameter after the caller has assigned to its own variable.
            is_shared = isinstance(each, ast.Name | Given) and not has_closures
            return each if is_shared else self.expressions.kept(name, each, place)

        self.frame.names[name] = passed(value)


def frame_for(draft: Draft, function: Function, call: Located | None = None) -> Frame:
    own = assigned_names(body_of(function.node)) | {each.arg for each in parameters_of(function.node)}
    offset = draft.listing.add(function.source, call)
    return Frame(function.source, offset, function.outer, function, frozenset(own))


def bound_arguments(
    function: Function, args: Sequence[Meaning], keywords: Mapping[str, Meaning]
) -> dict[str, Meaning]:
    """Matches a call's arguments with the function's parameters, as Python does."""
    declared, name = function.node.args, function.name
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    named = [each.arg for each in (*declared.args, *declared.kwonlyargs)]
    bound: dict[str, Meaning] = dict(zip(positional, args, strict=False))
    others = {key: value for key, value in keywords.items() if key not in named}
    if len(args) > len(positional) and not declared.vararg:
        raise Mistake(f"{name}() takes {len(positional)} arguments by position, not {len(args)}")
    if others and not declared.kwarg:
        raise Mistake(f"{name}() has no argument {min(others)}")
    if twice := bound.keys() & keywords.keys() & set(named):
        raise Mistake(f"{name}() is given {min(twice)} twice")
    bound |= {key: value for key, value in keywords.items() if key in named}
    bound |= {declared.vararg.arg: tuple(args[len(positional) :])} if declared.vararg else {}
    bound |= {declared.kwarg.arg: others} if declared.kwarg else {}
    defaults = defaults_of(function.node)
    for key in (each.arg for each in parameters_of(function.node) if each.arg not in bound):
        if key not in defaults:
            raise Mistake(f"{name}() is missing its argument {key}")
        unread = Unread(defaults[key], function.source, function.outer)
        bound[key] = function.default(key) if function.default else unread
    return bound


def _needs_variable(value: Meaning) -> bool:
    """Whether `value` is a number or a tensor. A formula takes a tuple of one item for that item."""
    if isinstance(value, ast.Constant):
        return not isinstance(value.value, bool | str | None)
    if isinstance(value, Object):
        return False
    if (items := items_of(value)) is not None:
        return len(items) > 1 and all(map(_needs_variable, items))
    return isinstance(value, ast.expr | Given)


def _is_value(meaning: Meaning) -> bool:
    """Whether a variable can hold the meaning. Of torch's names, only a dtype or a constant can."""
    if isinstance(meaning, Library):
        return meaning.path.rpartition(".")[2] in (*dtypes.BY_NAME, *BARE_CONSTANTS, "e")
    return isinstance(meaning, Object) and meaning.could_be_value


def _are_plain(targets: Sequence[ast.expr], items: Sequence[Meaning]) -> bool:
    """Whether a formula's own `a, b = ...` can make the assignment."""
    are_names = bool(targets) and all(isinstance(each, ast.Name) for each in targets)
    return are_names and not any(isinstance(each, Function | Bound) for each in items)


def _as_read(target: ast.expr) -> ast.expr:
    if not isinstance(target, ast.Name):
        raise Mistake("assign to one target at a time")
    return ast.copy_location(ast.Name(target.id), target)


def _not_assignable(target: ast.expr) -> str:
    if isinstance(target, ast.Attribute) and target.attr == "data":
        return THROUGH_DATA.format(ast.unparse(target.value))
    if isinstance(target, ast.Attribute):
        return f"an op cannot set {ast.unparse(target)}; return the value, and set it outside the op"
    return "expected `name = expression`, an `if`, or the output"


def _raise(exception: ast.expr | None) -> ast.Raise:
    """Keeps a built-in exception's class, and the text of its message. Values in the message stay names."""
    call = exception if isinstance(exception, ast.Call) else ast.Call(exception or ast.Name(""), [], [])
    name = ast.unparse(call.func)
    known = getattr(builtins, name, None)
    is_plain = isinstance(known, type) and issubclass(known, Exception) and "Unicode" not in name
    match call.args[:1]:
        case [ast.Constant(value=value)]:
            message = str(value)
        case [ast.JoinedStr(values=parts)]:
            message = "".join(str(p.value) if isinstance(p, ast.Constant) else ast.unparse(p) for p in parts)
        case given:
            message = ", ".join(map(ast.unparse, given)) or name
    return ast.Raise(ast.Call(ast.Name(name if is_plain else "RuntimeError"), [ast.Constant(message)], []))

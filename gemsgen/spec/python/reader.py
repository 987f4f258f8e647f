"""Reads a whole formula or a whole function, and gives its statements and its result."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from ...errors import Mistake, Origin, TooBig
from ..in_place import changed_name
from ..listing import Source
from ..signature import check_name
from .frames import Draft, Frame, assigned_names, body_of, own_nodes
from .meanings import Function, Given, Lookup, Meaning
from .statements import AFTER_OUTPUT, Ending, Statements, frame_for


class FunctionReader:
    """Reads the function that is the op itself. Its parameters and locals keep their names."""

    def __init__(self, draft: Draft, function: Function) -> None:
        self.draft, self.function = draft, function
        self.frame = frame_for(draft, function)
        draft.taken |= self.frame.own
        self.frame.variables = {name: name for name in self.frame.own}
        self._statements = Statements(draft, self.frame, body_of(function.node))
        self.expressions = self._statements.expressions

    def parameter_name(self, name: str) -> str:
        """The op's name for one of the function's parameters, which differs if ops cannot have that name."""
        try:
            check_name(self.frame.variables[name])
        except Mistake:
            self.frame.variables[name] = self.draft.fresh(name)
        return self.frame.variables[name]

    def second_name(self, name: str, first: str) -> Given:
        """Makes a parameter stand for an earlier one's tensor, also where that is changed in place."""
        self.frame.variables[name] = self.frame.variables[first]
        return Given(self.frame.variables[first], "Tensor")

    def check_is_not_assigned(self, name: str) -> None:
        statements = own_nodes(body_of(self.function.node))
        if name in assigned_names(
            each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign | ast.For)
        ):
            raise Mistake(
                f"the call has passed {name} twice, and the function both changes that tensor in place and"
                f" assigns to {name}; clone() the tensor, or give the new value another name"
            )

    def read(self, arguments: Mapping[str, Meaning]) -> ast.expr:
        """Adds the statements to the draft, and returns the result, or None if there is no `return`."""
        node = self.function.node
        self.frame.names.update(arguments)
        ending = _ending(self._statements, body_of(node), self.draft.listing.origin)
        place = ast.copy_location(ast.Name(self.function.name), body_of(node)[-1])
        return self.expressions.as_value(ast.Constant(None) if isinstance(ending, Ending) else ending, place)


def read_lines(
    draft: Draft, statements: Sequence[ast.stmt], source: Source, outer: Lookup, given: Collection[str]
) -> ast.expr:
    """Reads a formula that is no function. Without an output, the result is what the last line assigns."""
    frame = Frame(source, draft.listing.add(source), outer)
    names = {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}
    draft.taken |= names | set(given)
    frame.variables = {name: name for name in names}
    reader = Statements(draft, frame, statements)
    for before, statement in pairwise(statements):
        if isinstance(before, ast.Return):  # Python would skip the rest, which is more likely a mistake here
            raise reader.expressions.error(statement, AFTER_OUTPUT)
    ending = _ending(reader, statements, draft.listing.origin)
    if not isinstance(ending, Ending):
        return reader.expressions.as_value(ending, ast.copy_location(ast.Name("output"), statements[-1]))
    check_can_return(draft)
    if (written := last_written(draft.statements)) is None:
        raise reader.expressions.error(statements[-1], "the formula has no output; end it with one")
    return written


def check_can_return(draft: Draft) -> None:
    match draft.statements[-1:]:
        case [ast.Raise(exc=ast.expr() as exception) as last]:
            raise draft.listing.error(last, f"every call would raise {ast.unparse(exception)}")


def last_written(statements: Sequence[ast.stmt]) -> ast.expr | None:
    """The name or names that the last statement writes to. After an `if`, its arms have to agree."""
    match statements[-1:]:
        case [ast.Expr(value=written)] | [written] if name := changed_name(written):
            return ast.copy_location(ast.Name(name), written)
        case [ast.Assign(targets=[target])]:
            return target
        case [ast.With(body=body)]:
            return last_written(body)
        case [ast.If(body=body, orelse=orelse)]:
            arms = [arm for arm in (body, orelse) if arm and not isinstance(arm[-1], ast.Raise)]
            first, *others = [last_written(arm) for arm in arms] or [last_written(statements[:-1])]
            if first and all(each and ast.unparse(each) == ast.unparse(first) for each in others):
                return first
    return None


def _ending(reader: Statements, statements: Sequence[ast.stmt], origin: Origin) -> Meaning | Ending:
    try:
        return reader.block(statements)
    except TooBig as excess:
        raise origin.error(str(excess)) from None
    except RecursionError:
        raise origin.error("the formula is nested too deeply; split it into locals") from None


def as_text(statements: Sequence[ast.stmt], result: ast.expr) -> str:
    """Spells statements and their result as the text of a formula."""
    output = ast.unparse(result)
    if isinstance(result, ast.Tuple) and result.elts[1:]:
        output = ", ".join(map(ast.unparse, result.elts))
    return "\n".join([*map(ast.unparse, statements), f"return {output}"]) if statements else output

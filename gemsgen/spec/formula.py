"""A formula: plain statements and one result, which is all that the later stages see of Python."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..errors import Mistake, Origin, SpecError
from .in_place import InPlace, changed_name
from .listing import Listing, Located, Source
from .python import header, parsed, reader
from .python.frames import Draft, PythonSource
from .signature import Parameter
from .syntax import BARE_CONSTANTS, NAMESPACES, parse_statements


@dataclass(frozen=True)
class Formula:
    text: str
    # Each statement is an `ast.Assign`, an `ast.Raise`, or an `ast.If` or `ast.With` with more statements. An
    # assignment is to a name, to a tuple of names, or to a slice of a name.
    body: tuple[ast.stmt, ...]
    result: ast.expr
    listing: Listing
    changed: tuple[ast.Name, ...] = ()  # the arguments that the formula changes in place, as by `x += 1`
    rebound: tuple[ast.expr, ...] = ()  # the later plain assignments to `changed` arguments, as in `x = y`
    is_function: bool = False
    unrecorded: frozenset[str] = frozenset()  # the changed arguments that only `torch.no_grad()` writes to
    # The pairs of arguments of which the second is read after the first has been changed.
    read_after: frozenset[tuple[str, str]] = frozenset()
    # For a function, all its parameters. For any other formula, the parameters that stand for attributes of
    # `self`.
    parameters: tuple[Parameter, ...] = ()
    # For each name that a change in place under another name has reached: the error for using it.
    outdated: Mapping[str, SpecError] = field(default_factory=dict, compare=False)
    source: PythonSource | None = field(default=None, compare=False)  # a decorated function has none

    @property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @property
    def origin(self) -> Origin:
        return self.listing.origin

    def error(self, node: Located, message: str) -> SpecError:
        return self.listing.error(node, message)

    def statements(self) -> Iterator[ast.stmt]:
        """Yields the statements at any depth, in the order of the text."""
        pending = list(reversed(self.body))
        while pending:
            yield (statement := pending.pop())
            if isinstance(statement, ast.If | ast.With):
                pending += reversed([*statement.body, *getattr(statement, "orelse", ())])

    def nodes(self) -> Iterator[ast.expr]:
        """Yields each node of each expression that the formula evaluates."""
        roots = [*(root for each in self.statements() for root in _evaluated(each)), self.result]
        return (node for root in roots for node in ast.walk(root) if isinstance(node, ast.expr))

    def assigned(self) -> set[str]:
        """The names that get a new value, as a whole or in a part."""
        targets = (each.targets[0] for each in self.statements() if isinstance(each, ast.Assign))
        in_part = {ast.unparse(each.value) for each in targets if isinstance(each, ast.Subscript)}
        return in_part | {name for statement in self.statements() for name in _assigned(statement)}

    def tests(self) -> Iterator[ast.expr]:
        """Yields the test of each `if`, with `and`, `or` and `not` taken apart."""
        nodes = (*self.statements(), *self.nodes())
        pending = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
        while pending:
            match test := pending.pop():
                case ast.BoolOp(values=operands):
                    pending += operands
                case ast.UnaryOp(op=ast.Not(), operand=operand):
                    pending.append(operand)
                case _:
                    yield test

    def free_names(self) -> list[ast.Name]:
        """The first use of each name that is read before it is assigned, in order."""
        free: dict[str, ast.Name] = {}

        def follow(statements: Sequence[ast.stmt], known: set[str]) -> set[str]:
            for statement in statements:
                for name in (name for root in _evaluated(statement) for name in _value_names(root)):
                    if name.id not in known:
                        free.setdefault(name.id, name)
                if isinstance(statement, ast.If):
                    known |= follow(statement.body, set(known)) | follow(statement.orelse, set(known))
                elif isinstance(statement, ast.With):
                    follow(statement.body, known)
                known.update(_assigned(statement))
            return known

        follow([*self.body, ast.Expr(self.result)], set(BARE_CONSTANTS))
        return list(free.values())


def _evaluated(statement: ast.stmt) -> list[ast.expr]:
    match statement:
        case ast.Assign(targets=[ast.Subscript() as part], value=value):
            return [value, part]
        case ast.Assign(value=value) | ast.Expr(value=value) | ast.If(test=value):
            return [value]
    return []


def _assigned(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
        case ast.Assign(targets=[ast.Tuple(elts=names)]):
            return list(map(ast.unparse, names))
    return []


def _value_names(root: ast.expr) -> list[ast.Name]:
    """The names in an expression that do not name functions, namespaces or types, from left to right."""
    nodes = list(ast.walk(root))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    not_values: set[ast.AST] = {call.func for call in calls}
    owners = (node.value for node in nodes if isinstance(node, ast.Attribute))
    not_values.update(n for n in owners if isinstance(n, ast.Name) and n.id in NAMESPACES)
    for call in calls:
        if isinstance(call.func, ast.Name) and call.func.id == "isinstance":
            not_values.update(node for arg in call.args[1:] for node in ast.walk(arg))
    names = [n for n in nodes if isinstance(n, ast.Name) and n not in not_values]
    return sorted(names, key=lambda node: (node.lineno, node.col_offset))


def parse_formula(text: str, origin: Origin, given: Collection[str] = ()) -> Formula:
    """Parses one formula. `given` are the parameters that the op's signature declares, if it has one."""
    lines, statements = parse_statements(text, origin, given)
    if not statements:
        raise origin.error("the formula is empty")
    draft, source, text = Draft(origin), Source(lines), "\n".join(lines)
    if isinstance(last := statements[-1], ast.FunctionDef):
        function = parsed.function_of(parsed.ParsedModule(statements, source).names[last.name])
        assert function is not None
        try:
            result, parameters = header.read_alone(draft, parsed.undecorated(function))
        except Mistake as mistake:
            raise origin.error(str(mistake), lines[last.lineno - 1]) from None
        formula = finished(draft, result, text, parameters, is_function=True)
        return replace(formula, source=draft.source(statements, last.name))
    instance = parsed.Instance(draft, can_be_tensor=True)
    result = reader.read_lines(draft, statements, source, {"self": parsed.Attribute(instance)}.get, given)
    uses = [node for root in (*draft.statements, result) for node in ast.walk(root) if instance.parameters]
    formula = finished(draft, result, text, tuple(header.attribute_parameters(instance, uses)))
    return replace(formula, source=draft.source(statements))


def finished(
    draft: Draft, result: ast.expr, text: str, parameters: tuple[Parameter, ...], is_function: bool = False
) -> Formula:
    """Makes a formula of what has been read, in which each change in place is an assignment."""
    if isinstance(result, ast.Constant) and result.value is None:  # as in a step of an optimizer
        reader.check_can_return(draft)
        nodes = (node for statement in draft.statements for node in ast.walk(statement))
        names = set(map(changed_name, nodes))
        if not (changed := [each.name for each in parameters if each.name in names]):
            raise draft.listing.error(result, "this returns nothing, and changes none of its arguments")
        result = ast.copy_location(ast.Name(changed[0]), result)
    casts_copy = not is_function or (draft.asks_identities and not draft.has_open_identity)
    in_place = InPlace(draft.listing.error, draft.written_as, casts_copy)
    body = in_place.block(draft.statements)
    updates, result = in_place.result(result)
    changes = tuple(in_place.changed.values()), tuple(in_place.rebound.values())
    noted = frozenset(in_place.changed.keys() - in_place.recorded), frozenset(in_place.read_after)
    return Formula(
        text,
        (*body, *updates),
        result,
        draft.listing,
        *changes,
        is_function,
        *noted,
        parameters,
        in_place.outdated(),
    )

"""Parses a formula's text into statements. It is never run as Python."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain

from ..errors import Origin, SpecError
from ..limits import MAX_BITS, MAX_CHARACTERS, MAX_DEPTH
from .continuation import joined_lines
from .in_place import InPlace

NAMESPACES = ("torch", "F", "math", "prims", "nn", "np")
BARE_CONSTANTS = ("inf", "nan", "pi")
_TYPOGRAPHY = {"‘": "'", "’": "'", "“": '"', "”": '"', "−": "-", "–": "-", "×": "*", "·": "*"}
_TYPOGRAPHY |= {"÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "²": "** 2", "³": "** 3", "\xa0": "a plain space"}
_TOO_DEEP = f"the expression is nested too deeply, or has over {MAX_DEPTH:,} terms; split it into locals"


@dataclass(frozen=True)
class Formula:
    lines: tuple[str, ...]
    assignments: tuple[tuple[ast.expr, ast.expr], ...]  # a name or a tuple of names, and its value
    result: ast.expr
    origin: Origin
    changed: tuple[ast.Name, ...] = ()  # the arguments that the formula changes in place, as by `x += 1`
    rebound: tuple[ast.expr, ...] = ()  # the later plain assignments to those arguments, as in `x = y`

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def error(self, node: ast.expr | ast.stmt, message: str) -> SpecError:
        if isinstance(node, ast.Call):
            node = node.func
        number, offset = node.lineno, node.col_offset
        if isinstance(node, ast.Attribute) and node.end_lineno and node.end_col_offset:
            number, offset = node.end_lineno, node.end_col_offset - len(node.attr.encode())
        line = self.lines[number - 1]
        column = len(line.encode()[:offset].decode(errors="ignore"))  # `ast` counts bytes
        return self.origin.error(message, line, column)

    def tests(self) -> Iterator[ast.expr]:
        """Yields the test of each `a if test else b`, with `and`, `or` and `not` taken apart."""
        expressions = (*(value for _, value in self.assignments), self.result)
        pending = [
            node.test for each in expressions for node in ast.walk(each) if isinstance(node, ast.IfExp)
        ]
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
        known = set(BARE_CONSTANTS)
        for target, value in (*self.assignments, (None, self.result)):
            nodes = list(ast.walk(value))
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            not_values: set[ast.AST] = {call.func for call in calls}
            owners = (node.value for node in nodes if isinstance(node, ast.Attribute))
            not_values.update(n for n in owners if isinstance(n, ast.Name) and n.id in NAMESPACES)
            for call in calls:
                if isinstance(call.func, ast.Name) and call.func.id == "isinstance":
                    not_values.update(node for arg in call.args[1:] for node in ast.walk(arg))
            names = [n for n in nodes if isinstance(n, ast.Name) and n not in not_values]
            for name in sorted(names, key=lambda node: (node.lineno, node.col_offset)):
                if name.id not in known:
                    free.setdefault(name.id, name)
            if target is not None:
                known.update(node.id for node in ast.walk(target) if isinstance(node, ast.Name))
        return list(free.values())


def stripped_lines(text: str, origin: Origin) -> list[str]:
    """Splits the text into lines without indentation, which means nothing in a language without blocks."""
    if len(text) > MAX_CHARACTERS:
        raise origin.error(f"this has over {MAX_CHARACTERS:,} characters; split the op")
    return [line.strip() for line in re.split(r"\r\n?|\n", text.strip())]


def parse_python(text: str, origin: Origin, prefix: str = "", suffix: str = "") -> ast.Module:
    """Runs `ast.parse`, and turns each way in which it can fail into a spec error.

    The text is parsed between `prefix` and `suffix`. `prefix` has to be whole lines, which positions skip.
    """
    lines, skipped = text.split("\n"), prefix.count("\n")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(prefix + text + suffix)
    except SyntaxError as error:
        number = (error.lineno or 1) - skipped
        line = lines[max(1, min(number, len(lines))) - 1]
        column = len(line) if number > len(lines) else max(0, min((error.offset or 1) - 1, len(line)))
        plain = _TYPOGRAPHY.get(line[column : column + 1])
        hint = f"; type {plain} instead" if plain else ""
        if any(each.startswith("if ") and each.endswith(":") for each in lines):
            hint = "; a formula has no blocks, so write `a if test else b`"
        raise origin.error(f"{error.msg}{hint}", line, column) from None
    except (RecursionError, MemoryError):
        raise origin.error(_TOO_DEEP) from None
    except ValueError as error:
        raise origin.error(str(error)) from None
    _check_size(tree, origin)
    return ast.increment_lineno(tree, -skipped) if skipped else tree


def _check_size(tree: ast.Module, origin: Origin) -> None:
    level: list[ast.AST] = [part for statement in tree.body for part in ast.iter_child_nodes(statement)]
    for _ in range(MAX_DEPTH):
        for node in level:
            if isinstance(node, ast.Constant) and type(node.value) is int and node.value >> MAX_BITS:
                raise origin.error(f"an integer here has over {MAX_BITS} bits; write it as a float")
        children = (child for node in level for child in ast.iter_child_nodes(node))
        if not (level := [child for child in children if not isinstance(child, ast.expr_context)]):
            return
    raise origin.error(_TOO_DEEP)


def parse_formula(text: str, origin: Origin, given: Collection[str] = ()) -> Formula:
    """Parses one formula. `given` are the parameters that the op's signature declares, if it has one."""
    lines = joined_lines(stripped_lines(text, origin), origin, given)
    statements = parse_python("\n".join(lines), origin).body
    if not statements:
        raise origin.error("the formula is empty")
    partial = Formula(lines, (), ast.Constant(None), origin)
    assignments = []
    result: ast.expr | None = None
    in_place = InPlace(partial.error)
    for statement in chain.from_iterable(map(in_place.rewritten, statements)):
        if result is not None:
            raise partial.error(
                statement, "the line before this one is already the output; assign it to a name"
            )
        match statement:
            case ast.Assign(targets=[target], value=value) if _is_names(target):
                assignments.append((target, value))
            case ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                result = value
            case ast.Assign(targets=[ast.Subscript()]) | ast.AugAssign(target=ast.Subscript()):
                raise partial.error(statement, "a part of a tensor cannot be assigned to; use cat or where")
            case _:
                raise partial.error(statement, "expected `name = expression`, or the output")
    changed, rebound = tuple(in_place.changed.values()), tuple(in_place.rebound.values())
    return Formula(lines, tuple(assignments), result or assignments[-1][0], origin, changed, rebound)


def _is_names(target: ast.expr) -> bool:
    elements = target.elts if isinstance(target, ast.Tuple) else [target]
    return bool(elements) and all(isinstance(element, ast.Name) for element in elements)

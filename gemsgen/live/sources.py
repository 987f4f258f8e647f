"""Finds the source of a function that Python has loaded, from a file or from a notebook's cell."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

from ..errors import Mistake
from ..spec.listing import Source
from ..spec.python.frames import parameters_of

Node = ast.FunctionDef | ast.Lambda
_COMPUTES = re.compile(
    r"LOAD_(CONST|DEREF|FAST|SMALL)|STORE_|BINARY_|UNARY_|BUILD_|\w+_OP$|\w+_IF_|KW_NAMES|RETURN_CONST"
)


def definition_of(code: CodeType) -> tuple[Node, Source]:
    """The `def` or the `lambda` that was compiled to this code."""
    name = code.co_name
    if not (lines := linecache.getlines(code.co_filename)):
        raise Mistake(
            f"the source of {name} cannot be found, as happens in Python's prompt and under exec; define it"
            " in a file or a notebook, or pass gemsgen.op its text"
        )
    if (node := _source_in("".join(lines), code)) is None:  # the file may have been loaded again
        linecache.checkcache(code.co_filename)
        node = _source_in("".join(lines := linecache.getlines(code.co_filename)), code)
    if node is None:
        raise Mistake(
            f"{name} is not what {code.co_filename} has at line {code.co_firstlineno}; load it again"
        )
    return node, Source(lines, code.co_filename)


@lru_cache(maxsize=256)
def _source_in(text: str, code: CodeType) -> Node | None:
    """The text may have been edited since Python loaded it. So the text has to compile to the same steps."""
    found = min((node for node in _functions(text) if _is_source_of(node, code)), key=_end, default=None)
    if found is None:
        return None
    # pytest rewrites the assertions of a test's file.
    asserts = (each for each in ast.walk(found) if isinstance(each, ast.Assert))
    is_rewritten = any(name.startswith("@py") for each in _nested(code) for name in each.co_names)
    skipped = {n for each in asserts for n in range(each.lineno, _end(each)[0] + 1) if is_rewritten}
    again = _compiled(text, code.co_flags & __future__.annotations.compiler_flag)
    alike = (
        each for each in again if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
    )
    return found if any(_steps(each, skipped) == _steps(code, skipped) for each in alike) else None


@lru_cache(maxsize=16)
def _compiled(text: str, flags: int) -> list[CodeType]:
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError):
        return list(_nested(compile(text, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)))
    return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _steps(code: CodeType, skipped: set[int]) -> set[tuple[Any, ...]]:
    """The names, constants and operators of a function, with their places.

    The result leaves out how calls are made and how far jumps go, which differs between a file and a
    notebook's cell.
    """
    found: set[tuple[Any, ...]] = set()
    for own, step in ((each, step) for each in _nested(code) for step in dis.get_instructions(each)):
        if not step.positions or step.positions.lineno in skipped or isinstance(step.argval, CodeType):
            continue
        if step.opcode in dis.hasname:
            found.add((step.argval, step.positions.end_lineno, step.positions.end_col_offset))
        elif _COMPUTES.match(step.opname) and not (step.opcode in dis.hasconst and step.argval is None):
            operand = own.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            operand = None if step.opcode in dis.hasjrel else operand
            operand = sorted(map(repr, operand)) if isinstance(operand, frozenset) else operand
            found.add((step.opname, repr(operand), step.positions))
    return found


@lru_cache(maxsize=16)
def _functions(text: str) -> list[Node]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Node)]
    except SyntaxError:  # the file has been edited since it was loaded
        return []


def _is_source_of(node: Node, code: CodeType) -> bool:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    if (getattr(node, "name", "<lambda>"), first) != (code.co_name, code.co_firstlineno):
        return False
    if not {each.arg for each in parameters_of(node)} <= set(code.co_varnames):
        return False
    # Several lambdas can share a line, and an edit can leave a function's first line as it was. So each
    # instruction has to lie inside the node. The instructions that start and end a function have no width.
    start, end = (node.lineno, node.col_offset), _end(node)
    return all(
        start <= (line, column) and (last_line, last_column) <= end
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    )


def _end(node: Node | ast.Assert) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0

"""Finds the source of a function that Python has loaded, from a file or from a notebook's cell."""

from __future__ import annotations

import ast
import linecache
import warnings
from functools import lru_cache
from types import CodeType

from ..errors import Mistake
from ..spec.listing import Source
from ..spec.python.frames import parameters_of

Node = ast.FunctionDef | ast.Lambda


def definition_of(code: CodeType) -> tuple[Node, Source]:
    """The `def` or the `lambda` that was compiled to this code."""
    lines, name = linecache.getlines(code.co_filename), code.co_name
    if not lines:
        raise Mistake(
            f"the source of {name} cannot be found, as happens in Python's prompt and under exec; define it"
            " in a file or a notebook, or pass gemsgen.op its text"
        )
    found = [node for node in _functions("".join(lines)) if _is_source_of(node, code)]
    if not found:
        raise Mistake(
            f"{name} is not what {code.co_filename} has at line {code.co_firstlineno}; load it again"
        )
    return min(found, key=_end), Source(lines, code.co_filename)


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
    # instruction has to lie inside the node. Those that start and end a function have no width.
    start, end = (node.lineno, node.col_offset), _end(node)
    return all(
        start <= (line, column) and (last_line, last_column) <= end
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    )


def _end(node: Node) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0

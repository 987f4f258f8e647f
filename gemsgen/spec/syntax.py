"""Parses the text of a formula or a signature into a syntax tree. A build never runs it as Python."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections.abc import Collection, Sequence

from ..errors import Origin
from ..limits import MAX_BITS, MAX_CHARACTERS, MAX_DEPTH
from .continuation import block_keywords, joined_lines

NAMESPACES = ("torch", "F", "math", "prims", "nn", "np")
BARE_CONSTANTS = ("inf", "nan", "pi")
_TYPOGRAPHY = {"‘": "'", "’": "'", "“": '"', "”": '"', "−": "-", "–": "-", "×": "*", "·": "*"}
_TYPOGRAPHY |= {"÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "²": "** 2", "³": "** 3", "\xa0": "a plain space"}
_TOO_DEEP = f"the expression is nested too deeply, or has over {MAX_DEPTH:,} terms; split it into locals"


def stripped_lines(text: str, origin: Origin) -> list[str]:
    return [line.strip() for line in _lines(text, origin)]


def _lines(text: str, origin: Origin) -> list[str]:
    """Splits the text into lines, without the empty ones before and after it."""
    if len(text) > MAX_CHARACTERS:
        raise origin.error(f"this has over {MAX_CHARACTERS:,} characters; split the op")
    lines = [line.rstrip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    return lines[next((i for i, line in enumerate(lines) if line), 0) :]


def parse_statements(text: str, origin: Origin, given: Collection[str]) -> tuple[list[str], list[ast.stmt]]:
    """Returns a formula's lines and its statements. `given` are the names that have a value at its start.

    Indentation counts only in a text with blocks. A text with a `def` is plain Python, and any other can
    continue an expression on the next line without parentheses.
    """
    lines = stripped_lines(text, origin)
    keywords = block_keywords(lines)
    if keywords:
        lines = textwrap.dedent("\n".join(_lines(text, origin))).split("\n")
    if "def" not in keywords:
        lines = joined_lines(lines, origin, given)
    return lines, _parse_block(lines, origin)


def _parse_block(lines: Sequence[str], origin: Origin) -> list[ast.stmt]:
    code = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    if not code[:1].isspace():
        return parse_python("\n".join(lines), origin).body
    # A comment or a docstring further left than the code keeps `dedent` from moving it.
    block, *rest = parse_python("\n".join(lines), origin, prefix="if True:\n").body
    return [*getattr(block, "body", ()), *rest]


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
        raise origin.error(f"{error.msg}{hint}", line, column) from None
    except (RecursionError, MemoryError):
        raise origin.error(_TOO_DEEP) from None
    except ValueError as error:
        raise origin.error(str(error)) from None
    check_size(tree.body, origin)
    return ast.increment_lineno(tree, -skipped) if skipped else tree


def check_size(statements: Sequence[ast.stmt], origin: Origin) -> None:
    level: list[ast.AST] = [part for statement in statements for part in ast.iter_child_nodes(statement)]
    for _ in range(MAX_DEPTH):
        for node in level:
            if isinstance(node, ast.Constant) and type(node.value) is int and node.value >> MAX_BITS > 0:
                raise origin.error(f"an integer here has over {MAX_BITS} bits; write it as a float")
        children = (child for node in level for child in ast.iter_child_nodes(node))
        if not (level := [child for child in children if not isinstance(child, ast.expr_context)]):
            return
    raise origin.error(_TOO_DEEP)

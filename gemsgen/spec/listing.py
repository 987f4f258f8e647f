"""Finds the line that a node of a formula came from, which can be in any function that was inlined."""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import Origin, SpecError

Located = ast.expr | ast.stmt | ast.arg


class Source(NamedTuple):
    lines: Sequence[str]
    path: str = ""  # of a Python file; the text of a spec's key has none


class _Part(NamedTuple):
    offset: int
    source: Source
    caller: Located | None


class Listing:
    """Numbers the lines of several sources in one run, so that a node's `lineno` also tells its source."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._parts: list[_Part] = []

    def add(self, source: Source, caller: Located | None = None) -> int:
        """Returns what to add to the source's own line numbers. `caller` is the call that inlines it."""
        offset = self._parts[-1].offset + len(self._parts[-1].source.lines) if self._parts else 0
        self._parts.append(_Part(offset, source, caller))
        return offset

    def error(self, node: Located, message: str) -> SpecError:
        """Makes an error with a caret at the node, and a line for each call that led there."""
        part, number, column = self._place(node)
        line, path = part.source.lines[number - 1].rstrip(), part.source.path
        if path:
            indent = len(line) - len(line.lstrip())
            error = SpecError(path, number, f"{self.origin.op}: {message}", line[indent:], column - indent)
        else:
            error = self.origin.error(message, line, column)
        while part.caller is not None:
            part, number, _ = self._place(part.caller)
            if part.source.path:
                line = part.source.lines[number - 1].strip()
                error.args = (f"{error}\n  called from {part.source.path}:{number}: {line}",)
        return error

    def _place(self, node: Located) -> tuple[_Part, int, int]:
        """The node's source, and its line and column there. A call's place is that of the function's name."""
        if isinstance(node, ast.Call):
            node = node.func
        number, offset = node.lineno, node.col_offset
        if isinstance(node, ast.Attribute) and node.end_lineno and node.end_col_offset:
            number, offset = node.end_lineno, max(0, node.end_col_offset - len(node.attr.encode()))
        part = self._part(number)
        return part, number - part.offset, len(self.line(number)[:offset].decode(errors="ignore"))

    def line(self, number: int) -> bytes:
        """The line of that number, in bytes, which is what a node's `col_offset` counts."""
        part = self._part(number)
        return part.source.lines[number - part.offset - 1].encode()

    def _part(self, number: int) -> _Part:
        return self._parts[bisect_left(self._parts, number, key=lambda part: part.offset) - 1]

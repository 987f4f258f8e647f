"""The errors for a user's mistakes, each with a position and a likely fix. Any other exception is our bug."""

from __future__ import annotations

import difflib
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, takewhile

_SHOWN = 160  # the most characters of a line or a name that a message shows


class GemsgenError(Exception):
    """A user's mistake. The command line prints its message and exits with status 1, without a traceback."""


class SpecError(GemsgenError):
    """A mistake in a spec file. The message gives the file and line, and points a caret at the place."""

    def __init__(self, path: str, line: int, message: str, snippet: str = "", column: int = 0) -> None:
        text = f"{path}:{line}: {message}"
        if snippet:
            start = max(0, min(column - _SHOWN // 2, len(snippet) - _SHOWN))
            text += f"\n    {snippet[start : start + _SHOWN]}\n    {' ' * (column - start)}^"
        super().__init__(text)
        self.reason, self.place = message, (path, line)


class SpecWarning(UserWarning):
    """Specs that build, but may not do what their author expects. The command line prints the message."""


def warn(message: str) -> None:
    """Gives a `SpecWarning`, at the line of the user's program that called gemsgen."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = list(takewhile(lambda name: name.partition(".")[0] == __package__, modules))
    warnings.warn(message, SpecWarning, stacklevel=len(ours) + 1)


class SpecErrors:
    """Gathers the mistakes of several specs, so that one run can report them all."""

    def __init__(self) -> None:
        self._found: dict[str, SpecError] = {}  # by message, as an op's mistake recurs in those that call it

    def add(self, error: SpecError) -> None:
        self._found.setdefault(str(error), error)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Keeps a `SpecError` that the block raises, and goes on after the block."""
        try:
            yield
        except SpecError as error:
            self.add(error)

    def raise_any(self) -> None:
        """Raises the first error, with the messages of all of them in the order of their files and lines."""
        if errors := sorted(self._found.values(), key=lambda error: error.place):
            if len(errors) > 1:
                errors[0].args = ("\n".join([f"the specs have {len(errors)} mistakes", *map(str, errors)]),)
            raise errors[0]


class Mistake(Exception):
    """Raised by code that knows what is wrong but not where; its caller adds the position."""


class Unsupported(Mistake):
    """A step that no formula can have, and that every call would reach, whatever its arguments are."""


class TooBig(Exception):
    """Raised when an op exceeds a size limit. The error then points at the whole formula, not at one line."""


@dataclass(frozen=True)
class Origin:
    """One key of one op in a spec file."""

    path: str
    text: str  # the contents of the whole file
    op: str
    key: str = ""
    start: int = 0  # for an op that is a Python function: the line of its `def`

    def at(self, key: str) -> Origin:
        return replace(self, key=key)

    def error(self, message: str, snippet: str = "", column: int = 0) -> SpecError:
        """Makes an error at this key. `snippet` is the line of the key's value that is at fault."""
        where = ".".join(filter(None, (self.op, self.key)))
        return SpecError(self.path, self.line(snippet), f"{where}: {message}", snippet, column)

    def line(self, snippet: str = "") -> int:
        """Finds the line number by searching for the table, the key and the snippet in turn.

        The search is needed because TOML parsers keep no positions.
        """
        if self.start:
            return self.start
        lines = self.text.split("\n")
        op, key = re.escape(self.op[:_SHOWN]), re.escape(self.key.partition(".")[0][:_SHOWN])
        patterns = [rf"^\s*(\[\s*[\"']?{op}[\"']?\s*[\].]|[\"']?{op}[\"']?\s*[.=])"]
        if key:
            patterns.append(rf"^\s*+(\[++[^\]]*\.)?[\"']?{key}[\"']?\s*[=.\]]")
        found = 0
        for pattern in patterns:
            matches = (i for i in range(found, len(lines)) if re.search(pattern, lines[i]))
            found = next(matches, found)
        rest = range(found, len(lines) if snippet else found)
        whole = (i for i in rest if snippet in lines[i])
        # A snippet may have been joined from several lines of the file, so also look for its first line.
        begun = (i for i in rest if (code := lines[i].partition("#")[0].strip()) and snippet.startswith(code))
        return next(chain(whole, begun), found) + 1


def unknown(what: str, name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A message for a name that is not among `known`, which suggests the closest one."""
    name = name[:_SHOWN]
    candidates = {each.lower(): each for each in sorted(known)}
    if close := difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0.75):
        return f"unknown {what} {name}: did you mean {candidates[close[0]]}?"
    return f"unknown {what} {name}: {otherwise or 'expected one of ' + ', '.join(candidates.values())}"

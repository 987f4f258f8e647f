"""Python expressions as text, with no more parentheses than they need, and names that do not clash."""

from __future__ import annotations

import keyword
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

CONDITIONAL, OR, AND, NOT, COMPARISON = range(5)
_BINARY = {"or": OR, "and": AND, "|": 5, "^": 6, "&": 7, "<<": 8, ">>": 8, "+": 9, "-": 9, "**": 12}
_BINARY |= dict.fromkeys(("*", "/", "//", "%"), 10)
_BINARY |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "is", "is not"), COMPARISON)
UNARY, ATOM = 11, 13


@dataclass(frozen=True)
class Text:
    code: str
    level: int = ATOM  # how tightly it binds

    def within(self, level: int) -> str:
        return self.code if self.level >= level else f"({self.code})"


def spell(template: str, *args: Text) -> Text:
    """Fills a template: an operator with its operands, a conditional, or a chain of calls."""
    if template == "{0}":
        return args[0]
    level, needed = _shape(template, len(args))
    return Text(template.format(*(arg.within(n) for arg, n in zip(args, needed, strict=True))), level)


@cache
def _shape(template: str, count: int) -> tuple[int, tuple[int, ...]]:
    """The template's own level, and the level that each argument needs in it."""
    if template == "{0} if {1} else {2}":
        return CONDITIONAL, (OR, OR, CONDITIONAL)
    if template in ("-{0}", "~{0}", "not {0}"):
        level = NOT if template[0] == "n" else UNARY
        return level, (level,)
    infix = re.fullmatch(r"\{0\} (.+) (?:\{\d\}|None)", template)
    if infix and infix[1] in _BINARY:
        level = _BINARY[infix[1]]
        left = level + 1 if level == COMPARISON or infix[1] == "**" else level
        return level, (left, level + 1)[:count]
    return ATOM, tuple(ATOM if re.search(rf"\{{{i}\}}[.[]", template) else CONDITIONAL for i in range(count))


def joined(operator: str, parts: Sequence[Text]) -> Text:
    level = _BINARY[operator]
    if len(parts) == 1:
        return parts[0]
    return Text(f" {operator} ".join(part.within(level) for part in parts), level)


def negated(test: Text) -> Text:
    if test.level == COMPARISON and test.code.endswith(" is None"):
        return Text(test.code.removesuffix("None") + "not None", COMPARISON)
    if test.level == COMPARISON and (plain := re.fullmatch(r"([\w.()]+) == ([^()]+)", test.code)):
        return Text(f"{plain[1]} != {plain[2]}", COMPARISON)
    return spell("not {0}", test)


def literal(value: object, infinite: str = "math.{}") -> Text:
    """`infinite` is the template for `inf` and `nan`, which Python has no literal for."""
    if isinstance(value, str):
        return Text(quoted(value))
    if isinstance(value, tuple):
        items = ", ".join(literal(item).code for item in value)
        return Text(f"({items},)" if len(value) == 1 else f"({items})")
    code = "..." if value is ... else repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        code = "-" * code.startswith("-") + infinite.format(code.lstrip("-"))
    return Text(code, UNARY if code.startswith("-") else ATOM)


def quoted(text: str) -> str:
    return '"' + repr("'\"" + text)[4:-1].replace("\\'", "'").replace('"', '\\"') + '"'


def docstring(text: str) -> str:
    """A triple-quoted literal whose value is `text`."""
    escaped = "".join(c if c == "\n" or (c.isprintable() and c != "\\") else repr(c)[1:-1] for c in text)
    return '"""' + re.sub(r'"(?="|\Z)', r'\\"', escaped) + '"""'


class Namer:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist, "__debug__"}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted = unicodedata.normalize("NFKC", wanted)  # as Python will read it
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def copy(self) -> Namer:
        return Namer(self._taken)

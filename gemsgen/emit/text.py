"""Python expressions as text, with only the parentheses that they need, and wrapped when too long."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

WIDTH = 110
INDENT = "    "

# Python's levels of precedence, from the loosest to the tightest
CONDITIONAL, OR, AND, NOT, COMPARISON = range(5)
_BINARY = {"or": OR, "and": AND, "|": 5, "^": 6, "&": 7, "<<": 8, ">>": 8, "+": 9, "-": 9, "**": 12}
_BINARY |= dict.fromkeys(("*", "/", "//", "%"), 10)
_BINARY |= dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "is", "is not", "in", "not in"), COMPARISON)
UNARY, ATOM = 11, 13
_STRING_WIDTH = 80


@dataclass(frozen=True)
class Text:
    """An expression on one line, and how to break it.

    It breaks into its `parts`. If it has an `opening`, they are indented between that and the `closing`.
    If not, they are the operands of a chain such as `a + b - c`, and each but the first has its operator.
    """

    code: str
    level: int = ATOM
    parts: tuple[Text, ...] = ()
    opening: str = ""
    closing: str = ""
    has_commas: bool = False

    @property
    def is_chain(self) -> bool:
        return bool(self.parts) and not self.opening

    def within(self, level: int) -> Text:
        """Returns the expression, in parentheses if it binds less tightly than `level`."""
        return self if self.level >= level else Text(f"({self.code})", ATOM, (self,), "(", ")")

    def affixed(self, prefix: str, suffix: str = "") -> Text:
        """Returns the expression with text before and after it, such as `x = `."""
        code = prefix + self.code + suffix
        if self.is_chain:  # it needs parentheses only when it is broken
            return Text(code, self.level, (self,), f"{prefix}(", f"){suffix}")
        if self.parts:
            return replace(self, code=code, opening=prefix + self.opening, closing=self.closing + suffix)
        return Text(code, self.level)

    def lines(self, indent: str = "", comma: str = "") -> list[str]:
        if len(indent) + len(self.code) + len(comma) <= WIDTH or not self.parts:
            return [indent + self.code + comma]
        if self.is_chain:
            *firsts, last = self.parts
            return [*(line for part in firsts for line in part.lines(indent)), *last.lines(indent, comma)]
        inner = indent + INDENT
        together = inner + ", ".join(part.code for part in self.parts)
        if len(together) <= WIDTH and self.opening.endswith("(") and not self.code.endswith(",)"):
            body = [together]
        else:
            body = [line for part in self.parts for line in part.lines(inner, "," * self.has_commas)]
        return [indent + self.opening, *body, indent + self.closing + comma]


def bracketed(opening: str, items: Iterable[Text], closing: str) -> Text:
    parts = tuple(items)
    return Text(
        opening + ", ".join(part.code for part in parts) + closing, ATOM, parts, opening, closing, True
    )


def call(function: str, *args: Text, **keywords: Text) -> Text:
    return bracketed(
        f"{function}(", [*args, *(value.affixed(f"{key}=") for key, value in keywords.items())], ")"
    )


def tuple_of(items: Sequence[Text]) -> Text:
    text = bracketed("(", items, ")")
    return replace(text, code=f"({items[0].code},)") if len(items) == 1 else text


def suffixed(owner: Text, suffix: str) -> Text:
    """An attribute, a method call or a subscript."""
    return owner.within(ATOM).affixed("", suffix)


def unary(symbol: str, operand: Text) -> Text:
    level = NOT if symbol == "not" else UNARY
    return replace(operand.within(level).affixed("not " if symbol == "not" else symbol), level=level)


def binary(symbol: str, left: Text, right: Text) -> Text:
    level = _BINARY[symbol]
    left = left.within(level + 1 if level == COMPARISON or symbol == "**" else level)
    firsts = left.parts if left.is_chain and left.level == level else (left,)
    return _chain(level, *firsts, right.within(level + 1).affixed(f"{symbol} "))


def joined(symbol: str, operands: Sequence[Text]) -> Text:
    """`a and b and c`, or the same with `or`."""
    first, *others = (operand.within(_BINARY[symbol] + 1) for operand in operands)
    return (
        _chain(_BINARY[symbol], first, *(each.affixed(f"{symbol} ") for each in others))
        if others
        else operands[0]
    )


def conditional(test: Text, a: Text, b: Text) -> Text:
    return _chain(CONDITIONAL, a.within(OR), test.within(OR).affixed("if "), b.affixed("else "))


def returning(values: Sequence[Text]) -> Text:
    """A `return` statement. A tuple has parentheses only if it is broken over lines."""
    if len(values) == 1:
        return values[0].affixed("return ")
    return replace(
        bracketed("return (", values, ")"), code="return " + ", ".join(value.code for value in values)
    )


def literal(value: object, infinite: str = "math.{}") -> Text:
    """Spells a Python value. `infinite` is the template for `inf` and `nan`, which have no literal."""
    if isinstance(value, str):
        pieces = re.findall(rf".{{1,{_STRING_WIDTH}}}(?: |\Z)|.{{1,{_STRING_WIDTH}}}", value, re.DOTALL)
        return Text(quoted(value), ATOM, tuple(Text(quoted(piece)) for piece in pieces) if pieces[1:] else ())
    if isinstance(value, tuple):
        return tuple_of([literal(item, infinite) for item in value])
    code = "..." if value is ... else repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        code = "-" * code.startswith("-") + infinite.format(code.lstrip("-"))
    return Text(code, UNARY if code.startswith("-") else ATOM)


def needs_math(value: object) -> bool:
    """Whether `literal` spells it with the math module."""
    if isinstance(value, tuple):
        return any(map(needs_math, value))
    return isinstance(value, float) and not math.isfinite(value)


def quoted(text: str) -> str:
    return '"' + repr("'\"" + text)[4:-1].replace("\\'", "'").replace('"', '\\"') + '"'


def docstring(text: str) -> str:
    """A triple-quoted literal whose value is `text`."""
    escaped = "".join(c if c == "\n" or (c.isprintable() and c != "\\") else repr(c)[1:-1] for c in text)
    return '"""' + re.sub(r'"(?="|\Z)', r'\\"', escaped) + '"""'


def folded(line: str, first_prefix: str, prefix: str) -> list[str]:
    """Wraps a line of a comment or a docstring at its spaces."""
    wrapper = textwrap.TextWrapper(
        WIDTH, first_prefix, prefix, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(line) or [""]


def _chain(level: int, *parts: Text) -> Text:
    return Text(" ".join(part.code for part in parts), level, parts)

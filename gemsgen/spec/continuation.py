"""Joins the lines of an expression that goes on without parentheses, which Python would misread."""

from __future__ import annotations

import io
import tokenize
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from tokenize import TokenInfo

from ..errors import Origin
from .aliases import is_in_place

_ASSIGNING = frozenset("= += -= *= /= //= %= **= &= |= ^= <<= >>=".split())
_INFIX = _ASSIGNING | set("* / // % ** @ & | ^ << >> < <= > >= == != . and or in is if else".split())
_OPENERS = _INFIX | {","}  # a line that starts with one of these continues the line above
_CLOSERS = _INFIX | {"+", "-", "~", "not", "return"}  # a line that ends with one of these goes on below
_BLOCKS = "class def elif else for if try while with".split()
_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass
class _Statement:
    tokens: list[TokenInfo]
    assigned: set[str]
    read: set[str]

    @property
    def is_signed(self) -> bool:
        return self.tokens[0].string in ("+", "-")


def block_keywords(lines: Sequence[str]) -> set[str]:
    """The words with which the text's blocks start, such as `if` and `def`."""
    has_colon = any(":" in line for line in lines)  # which saves most formulas the tokenizer's time
    return {part[0].string for part in _logical_lines(lines) if _is_block(part)} if has_colon else set()


def joined_lines(lines: Sequence[str], origin: Origin, given: Collection[str]) -> list[str]:
    """Returns the formula's lines with each continued expression joined into one line.

    `given` are the names that have a value before the formula starts.
    """
    bare = [line.lstrip() for line in lines]
    parts = _logical_lines(bare) if len(lines) > 1 else []
    runs: list[list[TokenInfo]] = []
    for part in parts:
        if runs and (runs[-1][-1].string in _CLOSERS or part[0].string in _OPENERS) and not _is_block(part):
            runs[-1] += part
        else:
            runs.append([*part])
    starts = _starts(list(map(_statement, runs)), origin, set(given))
    result = list(lines)
    for before, part in reversed(list(zip(parts, parts[1:], strict=False))):
        if part[0].start not in starts:
            (first, column), last = before[-1].end, part[0].start[0]
            column += len(lines[first - 1]) - len(bare[first - 1])
            space = "" if "." in (before[-1].string, part[0].string) else " "
            result[first - 1 : last] = [result[first - 1][:column] + space + result[last - 1].lstrip()]
    return result


def _starts(statements: Sequence[_Statement], origin: Origin, known: set[str]) -> set[tuple[int, int]]:
    """Returns the positions where statements begin, deciding each line that could stand alone or continue."""
    last_plain = max((i for i, each in enumerate(statements) if not each.is_signed), default=0)
    last_read = {name: i for i, each in enumerate(statements) for name in each.read}
    starts: set[tuple[int, int]] = set()
    assigned: set[str] = set()
    for i, statement in enumerate(statements):
        if not i or statement.assigned or statements[i - 1].tokens[-1].string == ":":
            continues = False
        elif statement.is_signed:
            read_later = any(last_read.get(name, 0) > i for name in assigned)
            could_be_output = bool(assigned) and i > last_plain
            continues = not could_be_output or _is_term(statement, assigned, known, read_later, origin)
        else:
            continues = statements[i - 1].tokens[-1].string == "," and assigned.isdisjoint(statement.read)
        if not continues:
            known |= assigned
            assigned = statement.assigned
            starts.add(statement.tokens[0].start)
        known |= statement.read
    return starts


def _is_term(line: _Statement, assigned: set[str], known: set[str], read_later: bool, origin: Origin) -> bool:
    """Whether a closing line such as `- b` continues the assignment above it, or else is the output.

    Raises if it could be either.
    """
    sign, operand = line.tokens[0], line.tokens[min(1, len(line.tokens) - 1)]
    spaced, used = operand.start != sign.end, assigned & line.read
    if not used and (sign.string == "+" or (spaced and not read_later)):
        return True
    if used and sign.string == "-" and not (spaced and used <= known):
        return False
    raise origin.error(
        f"this line could be the output, or go on with the line above; start it with `return` if it is"
        f" the output, and otherwise move the {sign.string} to the end of the line above",
        sign.line.strip(),
    )


def _statement(tokens: list[TokenInfo]) -> _Statement:
    depth, equals = 0, 0
    for i, token in enumerate(tokens):
        depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
        if token.string in _ASSIGNING and not depth:
            equals = i
            break
    names = [
        (i, token.string)
        for i, token in enumerate(tokens)
        if token.type == tokenize.NAME and not (i and tokens[i - 1].string == ".")
    ]
    assigned = {name for i, name in names if i < equals}
    if not equals and len(tokens) > 2 and tokens[1].string == "." and is_in_place(tokens[2].string):
        assigned = {tokens[0].string}
    return _Statement(tokens, assigned, {name for i, name in names if i >= equals})


def _is_block(tokens: Sequence[TokenInfo]) -> bool:
    """Whether the line starts a block. The rest of `a if test else b` has no colon outside brackets."""
    depths = accumulate(
        (each.string in ("(", "[", "{")) - (each.string in (")", "]", "}")) for each in tokens
    )
    has_colon = any(each.string == ":" and not depth for each, depth in zip(tokens, depths, strict=True))
    return has_colon and tokens[0].string in _BLOCKS


def _logical_lines(lines: Sequence[str]) -> list[list[TokenInfo]]:
    """Returns the tokens of each logical line, or none for broken text, which the parser will report."""
    parts: list[list[TokenInfo]] = [[]]
    try:
        for token in tokenize.generate_tokens(io.StringIO("\n".join(lines) + "\n").readline):
            if token.type == tokenize.NEWLINE:
                parts.append([])
            elif token.type not in _LAYOUT:
                parts[-1].append(token)
    except (tokenize.TokenError, SyntaxError, ValueError):
        return []
    return list(filter(None, parts))

"""Writes a block of statements as indented lines, with `if`, `elif` and `else`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from ..ir.graph import Code
from .statements import Block, Branch, Statement
from .terms import Tests
from .text import INDENT, Text


def lines_of(
    block: Block,
    statement: Callable[[Statement], Text | None],
    condition: Callable[[Tests], Text],
    indent: str = INDENT,
) -> list[str]:
    """Returns the block's lines, using the two callbacks to spell its parts.

    `statement` returns None for one that needs no line, such as `x = x`. `condition` joins tests with `and`.
    """

    statement = cache(statement)

    def write(block: Block, indent: str) -> list[str]:
        lines = []
        for item in block:
            if isinstance(item, Branch):
                lines += branch(item, "if", indent)
            elif text := statement(item):
                lines += text.lines(indent)
        return lines

    def branch(item: Branch, keyword: str, indent: str) -> list[str]:
        arms = [
            (taken, arm) for taken, arm in ((True, item.then), (False, item.otherwise)) if is_written(arm)
        ]
        # `x is not None` reads better first. An arm that is itself an `if` goes last, to become an `elif`.
        arms.sort(
            key=lambda arm: (sole_branch(arm[1]) is not None, arm[0] == (item.test.node.code is Code.IS_NONE))
        )
        if not arms:
            return []
        (taken, body), *others = arms
        tests: Tests = ((item.test, taken),)
        while (
            not others
            and (inner := sole_branch(body))
            and not (is_written(inner.then) and is_written(inner.otherwise))
        ):
            taken = is_written(inner.then)
            tests, body = (*tests, (inner.test, taken)), inner.then if taken else inner.otherwise
        lines = [*condition(tests).affixed(f"{keyword} ", ":").lines(indent), *write(body, indent + INDENT)]
        for _, rest in others:
            inner = sole_branch(rest)
            lines += (
                branch(inner, "elif", indent) if inner else [f"{indent}else:", *write(rest, indent + INDENT)]
            )
        return lines

    def is_written(block: Block) -> bool:
        return any(
            is_written([*each.then, *each.otherwise]) if isinstance(each, Branch) else statement(each)
            for each in block
        )

    def sole_branch(block: Block) -> Branch | None:
        written = [item for item in block if is_written([item])]
        return written[0] if len(written) == 1 and isinstance(written[0], Branch) else None

    return write(block, indent)

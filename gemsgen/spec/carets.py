"""Warns where a formula's `^` looks like a power. In Python it is an xor, and binds more loosely than `+`."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from ..errors import warn
from .formula import Formula
from .op_spec import Spec

_MESSAGE = "^ is an xor; write ** for a power, or call bitwise_xor if you do mean the xor"
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv)
_BASES, _EXPONENTS = ("2", "10"), ("2", "3")  # as they are written, so 0x2 is a mask


def warn_of_carets(specs: Iterable[Spec]) -> None:
    for spec in specs:
        for formula in (spec.formula, *spec.grad.values(), *(each.condition for each in spec.requires)):
            for number, offset in sorted(set(_suspects(formula))):
                warn(str(formula.error(ast.Constant("^", lineno=number, col_offset=offset), _MESSAGE)))


def _suspects(formula: Formula) -> Iterator[tuple[int, int]]:
    """Yields the line and the offset of each `^` that looks like a power."""
    if "^" not in formula.text:
        return
    for node in formula.nodes():
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            if _is_like_a_power(formula, _nearest(node.left, "right"), _nearest(node.right, "left")):
                yield from _caret_in(formula, node)


def _nearest(operand: ast.expr, side: str) -> ast.expr:
    """The term that a reader would take for the base or the exponent: in `2^7 - 1`, the 7."""
    while isinstance(operand, ast.BinOp) and isinstance(operand.op, _ARITHMETIC):
        operand = getattr(operand, side)
    return (
        operand.operand if isinstance(operand, ast.UnaryOp) and isinstance(operand.op, ast.USub) else operand
    )


def _is_like_a_power(formula: Formula, base: ast.expr, exponent: ast.expr) -> bool:
    """Whether the `^` has a usual base or exponent, a float, or two decimal numbers."""
    texts = [
        formula.listing.line(each.lineno)[each.col_offset : each.end_col_offset].decode(errors="ignore")
        if isinstance(each, ast.Constant)
        else ""
        for each in (base, exponent)
    ]
    has_float = any(isinstance(each, ast.Constant) and type(each.value) is float for each in (base, exponent))
    return texts[0] in _BASES or texts[1] in _EXPONENTS or has_float or all(map(str.isdecimal, texts))


def _caret_in(formula: Formula, xor: ast.BinOp) -> Iterator[tuple[int, int]]:
    """Yields the place of the `^`, as a syntax tree has no place for an operator."""
    lines = range(xor.lineno, (xor.end_lineno or xor.lineno) + 1)
    after = (xor.left.end_lineno or 0, xor.left.end_col_offset or 0)
    # An operand that a helper or a constant has given lies elsewhere.
    first, start = after if after[0] in lines else (xor.lineno, xor.col_offset)
    for number in range(first, lines.stop):
        if (offset := formula.listing.line(number).partition(b"#")[0].find(b"^", start)) >= 0:
            yield number, offset
            return
        start = 0

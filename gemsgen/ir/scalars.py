"""The operators and functions that a formula can apply to Python scalars."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import Mistake
from ..limits import MAX_BITS
from .dtypes import Kind
from .graph import BOOLEAN, FLOAT, INTEGER, Bounds
from .host_functions import Function

_Rule = Callable[[Sequence[Bounds]], Bounds]


@dataclass(frozen=True, eq=False)
class Operator:
    symbol: str
    name: str  # the primitive that the operator stands for if an operand is a tensor
    evaluate: Callable[..., Any]
    bounds: _Rule
    operands: int = 2


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    function: Function
    evaluate: Callable[..., Any]
    bounds: _Rule


def _at_least(lowest: Kind, highest: Kind = Kind.BOOL) -> _Rule:
    return lambda args: (
        max(lowest, *(low for low, _ in args)),
        max(lowest, highest, *(high for _, high in args)),
    )


def _fixed(bounds: Bounds) -> _Rule:
    return lambda _: bounds


def _one_of(args: Sequence[Bounds]) -> Bounds:
    return min(low for low, _ in args), max(high for _, high in args)


def _bounded(function: Callable[[Any, Any], Any], bits: Callable[[int, int], int]) -> Callable[..., Any]:
    """Wraps an operator so that it refuses strings, and integer results that are too big to work out."""

    def evaluate(a: Any, b: Any) -> Any:
        if isinstance(a, str) or isinstance(b, str):
            raise Mistake("a string is not a number, so it cannot be an operand")
        if isinstance(a, int) and isinstance(b, int) and bits(abs(a), b) > MAX_BITS:
            raise Mistake(f"this integer has over {MAX_BITS} bits; write it as a float")
        return function(a, b)

    return evaluate


def _round(number: Any, *digits: Any) -> Any:
    """Calls `round` with bounded digits, since `round(n, -d)` makes Python compute `10 ** d`."""
    return round(number, *(max(each, -MAX_BITS) for each in digits))


_mod = _bounded(operator.mod, lambda a, b: 0)
_mul = _bounded(operator.mul, lambda a, b: a.bit_length() + b.bit_length())
_pow = _bounded(operator.pow, lambda a, b: (a.bit_length() - 1) * b if a else 0)
_lshift = _bounded(operator.lshift, lambda a, b: a.bit_length() + b)
_ARITHMETIC, _BITWISE, _TRUTH = _at_least(Kind.INTEGRAL), _at_least(Kind.BOOL), _fixed(BOOLEAN)

OPERATORS: dict[type[ast.AST], Operator] = {
    ast.Add: Operator("+", "add", operator.add, _ARITHMETIC),
    ast.Sub: Operator("-", "sub", operator.sub, _ARITHMETIC),
    ast.Mult: Operator("*", "mul", _mul, _ARITHMETIC),
    ast.Div: Operator("/", "div", operator.truediv, _at_least(Kind.FLOATING)),
    ast.FloorDiv: Operator("//", "floor_divide", operator.floordiv, _ARITHMETIC),
    ast.Mod: Operator("%", "remainder", _mod, _ARITHMETIC),
    ast.Pow: Operator("**", "pow", _pow, _at_least(Kind.INTEGRAL, Kind.FLOATING)),
    ast.LShift: Operator("<<", "bitwise_left_shift", _lshift, _ARITHMETIC),
    ast.RShift: Operator(">>", "bitwise_right_shift", operator.rshift, _ARITHMETIC),
    ast.BitAnd: Operator("&", "bitwise_and", operator.and_, _BITWISE),
    ast.BitOr: Operator("|", "bitwise_or", operator.or_, _BITWISE),
    ast.BitXor: Operator("^", "bitwise_xor", operator.xor, _BITWISE),
    ast.USub: Operator("-", "neg", operator.neg, _ARITHMETIC, operands=1),
    ast.Invert: Operator("~", "bitwise_not", operator.invert, _ARITHMETIC, operands=1),
    ast.Eq: Operator("==", "eq", operator.eq, _TRUTH),
    ast.NotEq: Operator("!=", "ne", operator.ne, _TRUTH),
    ast.Lt: Operator("<", "lt", operator.lt, _TRUTH),
    ast.LtE: Operator("<=", "le", operator.le, _TRUTH),
    ast.Gt: Operator(">", "gt", operator.gt, _TRUTH),
    ast.GtE: Operator(">=", "ge", operator.ge, _TRUTH),
}
EQUAL, NOT_EQUAL = OPERATORS[ast.Eq], OPERATORS[ast.NotEq]

_MATH_NAMES = {
    FLOAT: "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees erf erfc exp exp2"
    " expm1 fabs fmod gamma hypot lgamma log log10 log1p log2 pow radians sin sinh sqrt tan tanh",
    INTEGER: "ceil floor trunc",
    BOOLEAN: "isfinite isinf isnan",
}
MATH = {
    name: ScalarFunction(Function("scalars", name), getattr(math, name), _fixed(bounds))
    for bounds, names in _MATH_NAMES.items()
    for name in names.split()
}
MATH_CONSTANTS = {name: getattr(math, name) for name in ("e", "inf", "nan", "pi", "tau")}

BUILTINS: dict[str, Operator | ScalarFunction] = {
    "abs": ScalarFunction(Function("", "abs"), abs, _ARITHMETIC),
    "bool": ScalarFunction(Function("", "bool"), bool, _TRUTH),
    "float": ScalarFunction(Function("scalars", "float"), float, _fixed(FLOAT)),
    "pow": OPERATORS[ast.Pow],
    "round": ScalarFunction(
        Function("scalars", "round"), _round, lambda args: INTEGER if len(args) == 1 else args[0]
    ),
    "int": ScalarFunction(Function("scalars", "int"), int, _fixed(INTEGER)),
    "max": ScalarFunction(Function("scalars", "max"), max, _one_of),
    "min": ScalarFunction(Function("scalars", "min"), min, _one_of),
}

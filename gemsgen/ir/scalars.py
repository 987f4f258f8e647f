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
from .graph import BOOLEAN, Bounds

_INTEGER: Bounds = (Kind.INTEGRAL, Kind.INTEGRAL)
_FLOAT: Bounds = (Kind.FLOATING, Kind.FLOATING)
_Rule = Callable[[Sequence[Bounds]], Bounds]


@dataclass(frozen=True)
class ScalarFunction:
    spelling: str  # an operator's template, or a function's dotted name
    evaluate: Callable[..., Any]
    bounds: _Rule
    on_tensors: str = ""  # what an operator means if an operand is a tensor

    def template(self, count: int) -> str:
        if "{" not in self.spelling:
            return call_template(self.spelling, count)
        if count != self.spelling.count("{"):
            raise Mistake(f"{self.on_tensors}() takes {self.spelling.count('{')} arguments, not {count}")
        return self.spelling


def call_template(function: str, count: int) -> str:
    return f"{function}({', '.join(f'{{{i}}}' for i in range(count))})"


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
    """Refuses a result that would take long, or much memory, to work out."""

    def evaluate(a: Any, b: Any) -> Any:
        if isinstance(a, str) or isinstance(b, str):
            raise Mistake("a string is not a number, so it cannot be an operand")
        if isinstance(a, int) and isinstance(b, int) and bits(abs(a), b) > MAX_BITS:
            raise Mistake(f"this integer has over {MAX_BITS} bits; write it as a float")
        return function(a, b)

    return evaluate


def _round(number: Any, *digits: Any) -> Any:
    """Python raises 10 to the power of the digits that an integer loses."""
    return round(number, *(max(each, -MAX_BITS) for each in digits))


_mod = _bounded(operator.mod, lambda a, b: 0)
_mul = _bounded(operator.mul, lambda a, b: a.bit_length() + b.bit_length())
_pow = _bounded(operator.pow, lambda a, b: (a.bit_length() - 1) * b if a else 0)
_lshift = _bounded(operator.lshift, lambda a, b: a.bit_length() + b)
_ARITHMETIC, _BITWISE, _TRUTH = _at_least(Kind.INTEGRAL), _at_least(Kind.BOOL), _fixed(BOOLEAN)

OPERATORS: dict[type[ast.AST], ScalarFunction] = {
    ast.Add: ScalarFunction("{0} + {1}", operator.add, _ARITHMETIC, "add"),
    ast.Sub: ScalarFunction("{0} - {1}", operator.sub, _ARITHMETIC, "sub"),
    ast.Mult: ScalarFunction("{0} * {1}", _mul, _ARITHMETIC, "mul"),
    ast.Div: ScalarFunction("{0} / {1}", operator.truediv, _at_least(Kind.FLOATING), "div"),
    ast.FloorDiv: ScalarFunction("{0} // {1}", operator.floordiv, _ARITHMETIC, "floor_divide"),
    ast.Mod: ScalarFunction("{0} % {1}", _mod, _ARITHMETIC, "remainder"),
    ast.Pow: ScalarFunction("{0} ** {1}", _pow, _at_least(Kind.INTEGRAL, Kind.FLOATING), "pow"),
    ast.LShift: ScalarFunction("{0} << {1}", _lshift, _ARITHMETIC, "bitwise_left_shift"),
    ast.RShift: ScalarFunction("{0} >> {1}", operator.rshift, _ARITHMETIC, "bitwise_right_shift"),
    ast.BitAnd: ScalarFunction("{0} & {1}", operator.and_, _BITWISE, "bitwise_and"),
    ast.BitOr: ScalarFunction("{0} | {1}", operator.or_, _BITWISE, "bitwise_or"),
    ast.BitXor: ScalarFunction("{0} ^ {1}", operator.xor, _BITWISE, "bitwise_xor"),
    ast.USub: ScalarFunction("-{0}", operator.neg, _ARITHMETIC, "neg"),
    ast.Invert: ScalarFunction("~{0}", operator.invert, _ARITHMETIC, "bitwise_not"),
    ast.Eq: ScalarFunction("{0} == {1}", operator.eq, _TRUTH, "eq"),
    ast.NotEq: ScalarFunction("{0} != {1}", operator.ne, _TRUTH, "ne"),
    ast.Lt: ScalarFunction("{0} < {1}", operator.lt, _TRUTH, "lt"),
    ast.LtE: ScalarFunction("{0} <= {1}", operator.le, _TRUTH, "le"),
    ast.Gt: ScalarFunction("{0} > {1}", operator.gt, _TRUTH, "gt"),
    ast.GtE: ScalarFunction("{0} >= {1}", operator.ge, _TRUTH, "ge"),
}
EQUAL = OPERATORS[ast.Eq]

_MATH_NAMES = {
    _FLOAT: "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees erf erfc exp exp2"
    " expm1 fabs fmod gamma hypot lgamma log log10 log1p log2 pow radians sin sinh sqrt tan tanh",
    _INTEGER: "ceil floor trunc",
    BOOLEAN: "isfinite isinf isnan",
}
MATH = {
    name: ScalarFunction(f"math.{name}", getattr(math, name), _fixed(bounds))
    for bounds, names in _MATH_NAMES.items()
    for name in names.split()
}
MATH_CONSTANTS = {name: getattr(math, name) for name in ("e", "inf", "nan", "pi", "tau")}

# Parameters can be named `min`, `max` or `round`, so those are spelled through `builtins`.
BUILTINS = {
    "abs": ScalarFunction("abs", abs, _ARITHMETIC),
    "bool": ScalarFunction("bool", bool, _TRUTH),
    "float": ScalarFunction("float", float, _fixed(_FLOAT)),
    "pow": OPERATORS[ast.Pow],
    "round": ScalarFunction("builtins.round", _round, lambda args: _INTEGER if len(args) == 1 else args[0]),
    "int": ScalarFunction("int", int, _fixed(_INTEGER)),
    "max": ScalarFunction("builtins.max", max, _one_of),
    "min": ScalarFunction("builtins.min", min, _one_of),
}

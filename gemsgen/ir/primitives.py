"""The table of primitives: what a kernel can compute for one element. A new one is a row here."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Typing(Enum):
    """How the dtype of a primitive's result follows from its operands' dtypes."""

    COMMON = auto()  # the operands' common dtype
    FLOAT = auto()  # the same, but an integer or a bool becomes the default float
    REAL = auto()  # the same, but a complex dtype gives its real one
    COMPARE = auto()  # computed in the common dtype, and gives bool


class Sign(Enum):
    """When a result is known not to be negative."""

    UNKNOWN = auto()
    ALWAYS = auto()
    INHERITED = auto()  # if no operand is negative


class Steady(Enum):
    """When a small relative error in an operand stays about that small in the result."""

    NEVER = auto()
    ALWAYS = auto()
    IF_POSITIVE = auto()  # if no operand is negative, so that nothing cancels


@dataclass(frozen=True)
class Spelling:
    """How a kernel writes a primitive: as one of Python's operators, or as a call."""

    module: str  # what generated code imports to reach it; empty for an operator
    name: str  # the function's name, or the operator's symbol
    # Whether FAST follows the operands. A cheaper form gets the kernel's, and an exact form gets False.
    takes_fast: bool = False


@dataclass(frozen=True, eq=False)
class Primitive:
    name: str
    parameters: tuple[str, ...]
    typing: Typing
    triton: Spelling
    # A formula for each parameter's gradient, over the parameters, `grad` and `result`. They agree
    # with torch at kinks and ties. An empty or missing one is zero.
    derivatives: tuple[str, ...] = ()
    fast: Spelling | None = None  # the cheaper form, as `runtime/arithmetic/fast.py` describes it
    fast_rational: Spelling | None = None  # replaces `fast` in a quotient that is often a round number
    is_fast_close: bool = False  # a cheaper form is within a few ulps of float32 for usual operands
    fast_close: Spelling | None = None  # a form that is so close, if `fast` itself is not
    triton_bool: Spelling | None = None  # replaces `triton` where the operands can be bools
    triton_backward: Spelling | None = None  # replaces `triton` in a backward kernel
    accepts: tuple[str, ...] = ()  # the kinds that the common dtype can be of; empty for all
    each_operand: bool = False  # `accepts` holds for each operand by itself
    votes: bool = False  # it branches on a test of the whole tile, so its warps wait for each other
    cost: int = 0  # 1 for a division, a root or a function such as `exp`, and more for a special function
    promotes: bool = True  # it takes operands of different dtypes, and widens them as Triton's operators do
    detached: bool = False  # as in torch, autograd takes its result for a constant
    sign: Sign = Sign.UNKNOWN
    steady: Steady = Steady.NEVER

    @property
    def jumps(self) -> bool:
        """Whether its value or its derivative has a jump, so that an operand's last bit can decide much."""
        return self.typing is Typing.COMPARE or self.triton.module == "rounding" or self.name in _KINKED

    @property
    def shown_nans(self) -> int | None:
        """How many of the first operands give a NaN if they are NaN themselves, or None if all of them do."""
        if self.typing is Typing.COMPARE or self.name in ("binary_exponent", "sgn", "sign"):
            return 0
        return 1 if self.name == "copysign" or self.triton.module == "polynomials" else None


# A parameter of one of these names takes no part in promotion.
CONDITION = "condition"  # this operand is read as a bool
COEFFICIENT = "alpha"  # this operand is converted to the dtype of the others
INTEGERS = ("position", "index", "count")  # these operands of a gather keep their own dtypes

LACKING = "?"  # marks a derivative that torch does not have either; asking for that gradient raises

_KINKED = "abs angle binary_exponent copysign maximum minimum sgn sign".split()
_ONE, _TWO = ("input",), ("input", "other")
_NUMBERS = ("integral", "floating", "complex")
_BITS = ("bool", "integral")
_REALS = (*_BITS, "floating")
_DENSITY = "exp((input - 1) * log(other) - other - lgamma(input))"  # of the gamma distribution
_COMMON, _FLOAT = Typing.COMMON, Typing.FLOAT
# The facts of a primitive that keeps both its operands' sign and their relative error.
_KEEPS: dict[str, Any] = {"sign": Sign.INHERITED, "steady": Steady.ALWAYS}


def _fast(name: str, module: str = "fast") -> Spelling:
    return Spelling(module, name, takes_fast=True)


def _function(
    name: str, *derivatives: str, module: str = "libdevice", cheaper: bool = False, **facts: Any
) -> Primitive:
    """Makes the row of a float function with one operand for each derivative.

    `cheaper` says that `runtime/arithmetic/fast.py` has a cheaper form of it.
    """
    fast = _fast(name) if cheaper else None
    return Primitive(
        name, _TWO[: len(derivatives)], _FLOAT, Spelling(module, name), derivatives, fast, cost=1, **facts
    )


def _helper(
    name: str,
    parameters: tuple[str, ...],
    *derivatives: str,
    module: str = "fn",
    helper: str = "",
    **facts: Any,
) -> Primitive:
    """Makes the row of a function in `runtime/arithmetic/` that computes in its operands' common dtype."""
    return Primitive(name, parameters, _COMMON, Spelling(module, helper or name), derivatives, **facts)


def _special(
    module: str, name: str, parameters: tuple[str, ...], *derivatives: str, **facts: Any
) -> Primitive:
    """Makes the row of a function in the given module of `runtime/special/`."""
    return Primitive(
        name,
        parameters,
        _FLOAT,
        Spelling(module, name, takes_fast=True),
        derivatives,
        _fast(name, module),
        accepts=_REALS,
        votes=True,
        cost=3,
        promotes=False,
        detached=not derivatives,
        **facts,
    )


def _infix(name: str, symbol: str, *derivatives: str, typing: Typing = _COMMON, **facts: Any) -> Primitive:
    return Primitive(name, _TWO, typing, Spelling("", symbol), derivatives, **facts)


def _extreme(name: str, loses: str) -> Primitive:
    """Makes the row of maximum or minimum. At a tie, each operand gets half of the gradient."""
    share = "where(input == other, grad * 0.5, where({} " + loses + " {}, 0, grad))"
    return _helper(name, _TWO, share.format(*_TWO), share.format(*reversed(_TWO)), **_KEEPS)


# fmt: off
_ROWS = (
    # Arithmetic
    _infix("add", "+", "grad", "grad", triton_bool=Spelling("fn", "add"),
           sign=Sign.INHERITED, steady=Steady.IF_POSITIVE),
    _infix("sub", "-", "grad", "-grad", accepts=_NUMBERS, each_operand=True),
    _infix("mul", "*", "grad * other", "grad * input", **_KEEPS),
    _helper("add_scaled", (*_TWO, COEFFICIENT), "grad", "grad * alpha", "grad * other"),
    _helper("neg", _ONE, "-grad", accepts=_NUMBERS, steady=Steady.ALWAYS),
    _function("div", "grad / other", "-(grad / other) * result",
              module="fn", cheaper=True, fast_rational=_fast("ratio"), is_fast_close=True, **_KEEPS),
    Primitive("reciprocal", _ONE, _FLOAT, Spelling("fn", "reciprocal"),
              ("-grad * (result * result)",), _fast("reciprocal"), _fast("reciprocal_ratio"),
              is_fast_close=True, **_KEEPS),
    Primitive("pow", ("input", "exponent"), _COMMON, Spelling("powers", "power", takes_fast=True),
              ("where(exponent == 0, 0, grad * (exponent * pow(input, exponent - 1)))",
               "grad * where((input == 0) & (exponent >= 0), 0, result * log(input))"),
              _fast("power", "powers"), accepts=_NUMBERS, votes=True, cost=1),
    Primitive("whole_pow", ("input", COEFFICIENT), _COMMON, Spelling("powers", "whole_power"),
              ("grad * (alpha * pow(input, alpha - 1))",), accepts=_NUMBERS, promotes=False),
    Primitive("abs", _ONE, Typing.REAL, Spelling("tl", "abs"), ("grad * sign(input)",),
              sign=Sign.ALWAYS, steady=Steady.ALWAYS),
    _helper("sign", _ONE),
    _helper("sgn", _ONE),
    Primitive("signbit", _ONE, Typing.COMPARE, Spelling("bitwise", "signbit"), accepts=_REALS),
    Primitive("angle", _ONE, Typing.REAL, Spelling("fn", "angle"),
              accepts=("floating", "complex")),
    _helper("conj", _ONE, "grad", **_KEEPS),
    _function("ldexp", "grad * exp2(other)", "grad * result * math.log(2)",
              module="bitwise", accepts=_REALS),
    _function("binary_exponent", "", module="bitwise", accepts=_REALS),
    _function("copysign", "where(input == 0, 0, grad * (result / input))", "",
              module="bitwise"),
    _function("hypot", "grad * (input / result)", "grad * (other / result)", module="fn"),
    # Division with rounding
    _helper("floor_divide", _TWO, module="rounding", accepts=_NUMBERS),
    _helper("trunc_divide", _TWO, module="rounding", accepts=_NUMBERS),
    _helper("remainder", _TWO, "grad", "-grad * floor_divide(input, other)",
            module="rounding", accepts=_NUMBERS),
    _helper("fmod", _TWO, "grad", "-grad * trunc_divide(input, other)", module="rounding", accepts=_NUMBERS),
    _helper("gcd", _TWO, module="bitwise", accepts=("integral",), votes=True),
    _helper("floor", _ONE, module="rounding", accepts=_NUMBERS),
    _helper("ceil", _ONE, module="rounding", accepts=_NUMBERS),
    _helper("trunc", _ONE, module="rounding", accepts=_NUMBERS),
    _helper("round", _ONE, helper="round_half_even", module="rounding", accepts=_NUMBERS),
    # Selection
    _extreme("maximum", "<"),
    _extreme("minimum", ">"),
    Primitive("where", (CONDITION, *_TWO), _COMMON, Spelling("tl", "where"),
              ("", "where(condition, grad, 0)", "where(condition, 0, grad)"), steady=Steady.ALWAYS),
    # The value of `other` with the gradient of `input`, as after a write that autograd does not record
    _helper("overwritten", _TWO, "grad"),
    # Exponentials, logarithms and roots
    _function("exp", "grad * result", cheaper=True, is_fast_close=True, sign=Sign.ALWAYS),
    _function("exp2", "grad * result * math.log(2)", sign=Sign.ALWAYS),
    _function("expm1", "grad * (result + 1)", cheaper=True),
    _function("log", "grad / input"),
    _function("log2", "grad / (input * math.log(2))"),
    _function("log10", "grad / (input * math.log(10))"),
    _function("log1p", "grad / (input + 1)", cheaper=True, sign=Sign.INHERITED, steady=Steady.IF_POSITIVE),
    _function("sqrt", "grad * (0.5 * rsqrt(input))", module="fn", sign=Sign.ALWAYS, steady=Steady.ALWAYS),
    _function("rsqrt", "-0.5 * grad * (result * result * result)", **_KEEPS),
    _function("sigmoid", "grad * (1 - result) * result",
              module="fn", cheaper=True, is_fast_close=True, sign=Sign.ALWAYS),
    # Trigonometric and hyperbolic
    Primitive("sin", _ONE, _FLOAT, Spelling("libdevice", "sin"), ("grad * cos(input)",),
              _fast("fast_sin", "trigonometry"), triton_backward=Spelling("trigonometry", "sin"),
              is_fast_close=True, votes=True),
    _function("cos", "-grad * sin(input)", triton_backward=Spelling("trigonometry", "cos"), votes=True),
    _function("tan", "grad * (1 + result * result)"),
    _function("asin", "grad * rsqrt(1 - input * input)"),
    _function("acos", "-grad * rsqrt(1 - input * input)"),
    _function("atan", "grad / (input * input + 1)", cheaper=True),
    _function("atan2",
              "squares = input * input + other * other\nwhere(squares == 0, 0, grad * other / squares)",
              "squares = input * input + other * other\nwhere(squares == 0, 0, -grad * input / squares)",
              module="fn"),
    _function("sinh", "grad * cosh(input)", cheaper=True),
    _function("cosh", "grad * sinh(input)", sign=Sign.ALWAYS),
    _function("tanh", "grad * add_scaled(1, result, -result)",
              cheaper=True, is_fast_close=True, fast_close=_fast("close_tanh"), **_KEEPS),
    _function("one_plus_tanh", "grad * (result * one_plus_tanh(-input))",
              module="fn", cheaper=True, is_fast_close=True, sign=Sign.ALWAYS),
    _function("asinh", "grad * rsqrt(input * input + 1)", cheaper=True),
    _function("acosh", "grad * rsqrt(input * input - 1)", cheaper=True),
    _function("atanh", "grad / (1 - input * input)"),
    # The error function's family
    _function("erf", "2 / math.sqrt(math.pi) * exp(-(input * input)) * grad", **_KEEPS),
    _function("erfc", "-2 / math.sqrt(math.pi) * exp(-(input * input)) * grad", sign=Sign.ALWAYS),
    _function("erfinv", "math.sqrt(math.pi) / 2 * exp(result * result) * grad"),
    _function("ndtr", "1 / math.sqrt(2 * math.pi) * exp(-0.5 * input * input) * grad",
              module="fn", cheaper=True, sign=Sign.ALWAYS),
    _special("error_functions", "erfcx", _ONE, "(2 * input * result - 2 / math.sqrt(math.pi)) * grad"),
    _special("error_functions", "ndtri", _ONE, "grad * math.sqrt(2 * math.pi) * exp(result * result * 0.5)"),
    # For a positive input, erfcx(-input / sqrt(2)) would overflow before the gradient is zero.
    _special("error_functions", "log_ndtr", _ONE,
             "scaled = erfcx(where(input > 0, input, -input) * math.sqrt(0.5))\n"
             "bell = exp(input * -0.5 * input)\n"
             "grad * math.sqrt(2 / math.pi) * where(input > 0, bell, 1)"
             " / where(input > 0, 2 - scaled * bell, scaled)"),
    # The gamma function's family
    _special("gamma_functions", "lgamma", _ONE, "grad * digamma(input)"),
    _special("gamma_functions", "digamma", _ONE, "grad * trigamma(input)",
             triton_backward=Spelling("gamma_functions", "gradient_digamma")),
    _special("gamma_functions", "trigamma", _ONE, "grad * (-2 * zeta(3, input))"),
    _special("gamma_functions", "zeta", _TWO, LACKING, "grad * -input * zeta(input + 1, other)"),
    _special("gamma_functions", "mvlgamma", (*_ONE, COEFFICIENT), "grad * mvdigamma(input, alpha)"),
    _special("gamma_functions", "mvdigamma", (*_ONE, COEFFICIENT), LACKING),
    _special("incomplete_gamma", "gammainc", _TWO, LACKING, f"grad * {_DENSITY}"),
    _special("incomplete_gamma", "gammaincc", _TWO, LACKING, f"-grad * {_DENSITY}"),
    # Bessel's and Airy's functions
    _special("modified_bessel", "i0", _ONE, "grad * i1(input)"),
    _special("modified_bessel", "i0e", _ONE, "grad * (i1e(input) - sign(input) * result)"),
    _special("modified_bessel", "i1", _ONE,
             "grad * where(abs(input) > 1e-9, i0(input) - result / input, 0.5)"),
    _special("modified_bessel", "i1e", _ONE,
             "grad * where(abs(input) > 1e-9, i0e(input) - result * sign(input) - result / input, 0.5)"),
    *(_special("modified_bessel", f"{scaled}modified_bessel_k{order}", _ONE)
      for scaled in ("", "scaled_") for order in "01"),
    *(_special("bessel", f"bessel_{name}", _ONE) for name in ("j0", "j1", "y0", "y1")),
    _special("airy", "airy_ai", _ONE),
    # Orthogonal polynomials; `other` is the degree
    *(_special("polynomials", f"{shifted}chebyshev_polynomial_{kind}", _TWO)
      for shifted in ("", "shifted_") for kind in "tuvw"),
    *(_special("polynomials", name, _TWO) for name in
      ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p")),
    # Bits and comparisons
    _infix("bitwise_and", "&", accepts=_BITS),
    _infix("bitwise_or", "|", accepts=_BITS),
    _infix("bitwise_xor", "^", accepts=_BITS),
    Primitive("bitwise_not", _ONE, _COMMON, Spelling("", "~"), accepts=_BITS),
    _helper("bitwise_left_shift", _TWO, helper="shift_left", module="bitwise", accepts=("integral",)),
    _helper("bitwise_right_shift", _TWO, helper="shift_right", module="bitwise", accepts=("integral",)),
    _infix("eq", "==", typing=Typing.COMPARE),
    _infix("ne", "!=", typing=Typing.COMPARE),
    _infix("lt", "<", typing=Typing.COMPARE),
    _infix("le", "<=", typing=Typing.COMPARE),
    _infix("gt", ">", typing=Typing.COMPARE),
    _infix("ge", ">=", typing=Typing.COMPARE),
    Primitive("isnan", _ONE, Typing.COMPARE, Spelling("fn", "isnan")),
)
# fmt: on

PRIMITIVES = {row.name: row for row in _ROWS}

# The value of `other`, with the gradient of `input`, which is the same value in a slower form.
WITH_GRADIENT_OF = _helper("overwritten", _TWO, "grad")

"""The table of primitives: what a kernel can compute for one element. A new one is a row here."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Typing(Enum):
    COMMON = auto()  # the operands' common dtype
    FLOAT = auto()  # the same, but an integer or a bool becomes the default float
    REAL = auto()  # the same, but a complex dtype gives its real one
    COMPARE = auto()  # computed in the common dtype, and gives bool


class Sign(Enum):
    """When a result is known not to be negative."""

    UNKNOWN = auto()
    ALWAYS = auto()
    INHERITED = auto()  # if no operand is


class Steady(Enum):
    """When a small relative error in an operand stays about that small in the result."""

    NEVER = auto()
    ALWAYS = auto()
    IF_POSITIVE = auto()  # if no operand is negative, so that nothing cancels


@dataclass(frozen=True)
class Primitive:
    """The spellings are templates over the parameters, by position."""

    name: str
    parameters: tuple[str, ...]
    typing: Typing
    triton: str
    torch: str
    # A formula for each parameter's gradient, over the parameters, `grad` and `result`. They agree
    # with torch at kinks and ties. An empty or missing one is zero.
    derivatives: tuple[str, ...] = ()
    fast: str = ""  # the cheaper form, from `runtime/fast.py`
    fast_rational: str = ""  # for a quotient: that form where no operand is irrational
    triton_bool: str = ""  # the spelling where the operands can be bools, if it differs
    triton_backward: str = ""  # the spelling in a backward kernel, if it differs
    accepts: tuple[str, ...] = ()  # classes of the common dtype; empty for all
    each_operand: bool = False  # `accepts` holds for each operand by itself
    votes: bool = False  # it branches on a test of the whole tile
    detached: bool = False  # as in torch, autograd takes its result for a constant
    sign: Sign = Sign.UNKNOWN
    steady: Steady = Steady.NEVER


# A parameter of one of these names takes no part in promotion.
CONDITION = "condition"  # it is a bool
COEFFICIENT = "alpha"  # it is converted to the others' dtype

LACKING = "?"  # in place of a derivative that torch does not have either: asking for it raises

_ONE, _TWO = ("input",), ("input", "other")
_NUMBERS = ("integral", "floating", "complex")
_BITS = ("bool", "integral")
_REALS = (*_BITS, "floating")
_DENSITY = "exp((input - 1) * log(other) - other - lgamma(input))"  # of the gamma distribution
_COMMON, _FLOAT = Typing.COMMON, Typing.FLOAT
_KEEPS: dict[str, Any] = {"sign": Sign.INHERITED, "steady": Steady.ALWAYS}


def _function(name: str, *derivatives: str, triton: str = "", fast: bool = False, **facts: Any) -> Primitive:
    """A floating function; libdevice's and torch's of the same name unless told otherwise."""
    operands = "{0}, {1}" if len(derivatives) == 2 else "{0}"
    return Primitive(
        name,
        _TWO[: len(derivatives)],
        _FLOAT,
        triton or f"libdevice.{name}({operands})",
        facts.pop("torch", f"torch.{name}({operands})"),
        derivatives,
        f"fast.{name}({operands}, FAST)" if fast else "",
        **facts,
    )


def _helper(
    name: str, parameters: tuple[str, ...], *derivatives: str, helper: str = "", **facts: Any
) -> Primitive:
    """One of `runtime/functions.py`, in its operands' common dtype."""
    operands = ", ".join(f"{{{i}}}" for i in range(len(parameters)))
    torch = facts.pop("torch", f"torch.{name}({operands})")
    return Primitive(
        name, parameters, _COMMON, f"fn.{helper or name}({operands})", torch, derivatives, **facts
    )


def _special(
    module: str, name: str, parameters: tuple[str, ...], *derivatives: str, torch: str = ""
) -> Primitive:
    """A special function from that module of the runtime."""
    operands = ", ".join(f"{{{i}}}" for i in range(len(parameters)))
    return Primitive(
        name,
        parameters,
        _FLOAT,
        f"{module}.{name}({operands}, False)",
        torch or f"torch.special.{name}({operands})",
        derivatives,
        f"{module}.{name}({operands}, FAST)",
        accepts=_REALS,
        votes=True,
        detached=not derivatives,
    )


def _infix(name: str, symbol: str, *derivatives: str, typing: Typing = _COMMON, **facts: Any) -> Primitive:
    spelling = f"{{0}} {symbol} {{1}}"
    return Primitive(name, _TWO, typing, spelling, spelling, derivatives, **facts)


def _extreme(name: str, loses: str) -> Primitive:
    """Equal operands share the gradient."""
    share = "where(input == other, grad * 0.5, where({} " + loses + " {}, 0, grad))"
    return _helper(name, _TWO, share.format(*_TWO), share.format(*reversed(_TWO)), **_KEEPS)


# fmt: off
_ROWS = (
    # Arithmetic
    _infix("add", "+", "grad", "grad", triton_bool="fn.add({0}, {1})",
           sign=Sign.INHERITED, steady=Steady.IF_POSITIVE),
    _infix("sub", "-", "grad", "-grad", accepts=_NUMBERS, each_operand=True),
    _infix("mul", "*", "grad * other", "grad * input", **_KEEPS),
    _helper("add_scaled", (*_TWO, COEFFICIENT), "grad", "grad * alpha", "grad * other",
            torch="eager.add_scaled({0}, {1}, {2})"),
    _helper("neg", _ONE, "-grad", torch="-{0}", accepts=_NUMBERS, steady=Steady.ALWAYS),
    _function("div", "grad / other", "-(grad / other) * result",
              triton="fn.div({0}, {1})", fast=True, fast_rational="fast.ratio({0}, {1}, FAST)", **_KEEPS),
    Primitive("reciprocal", _ONE, _FLOAT, "fn.div(1, {0})", "torch.reciprocal({0})",
              ("-grad * (result * result)",), "fast.div(1, {0}, FAST)", "fast.ratio(1, {0}, FAST)",
              **_KEEPS),
    Primitive("pow", ("input", "exponent"), _COMMON, "powers.power({0}, {1}, False)", "torch.pow({0}, {1})",
              ("where(exponent == 0, 0, grad * (exponent * pow(input, exponent - 1)))",
               "grad * where((input == 0) & (exponent >= 0), 0, result * log(input))"),
              "powers.power({0}, {1}, FAST)", accepts=_NUMBERS, votes=True),
    Primitive("whole_pow", ("input", COEFFICIENT), _COMMON, "powers.whole_power({0}, {1})",
              "torch.pow({0}, {1})", ("grad * (alpha * pow(input, alpha - 1))",), accepts=_NUMBERS),
    Primitive("abs", _ONE, Typing.REAL, "tl.abs({0})", "torch.abs({0})", ("grad * sign(input)",),
              sign=Sign.ALWAYS, steady=Steady.ALWAYS),
    _helper("sign", _ONE),
    _helper("sgn", _ONE, helper="sign"),
    Primitive("signbit", _ONE, Typing.COMPARE, "fn.signbit({0})", "torch.signbit({0})", accepts=_REALS),
    Primitive("angle", _ONE, Typing.REAL, "fn.angle({0})", "torch.angle({0})",
              accepts=("floating", "complex")),
    Primitive("conj", _ONE, _COMMON, "{0}", "torch.conj_physical({0})", ("grad",), **_KEEPS),
    _function("ldexp", "grad * exp2(other)", "grad * result * math.log(2)",
              triton="fn.ldexp({0}, {1})", torch="eager.ldexp({0}, {1})", accepts=_REALS),
    _function("binary_exponent", "", triton="fn.binary_exponent({0})", accepts=_REALS,
              torch="torch.frexp({0})[1].to({0}.dtype)"),
    _function("copysign", "where(input == 0, 0, grad * (result / input))", "",
              triton="fn.copysign({0}, {1})"),
    _function("hypot", "grad * (input / result)", "grad * (other / result)", triton="fn.hypot({0}, {1})"),
    # Division with rounding
    # torch.floor_divide has no derivative, which that of a remainder's gradient would ask for.
    _helper("floor_divide", _TWO, accepts=_NUMBERS, torch='torch.div({0}, {1}, rounding_mode="floor")'),
    _helper("trunc_divide", _TWO, accepts=_NUMBERS, torch='torch.div({0}, {1}, rounding_mode="trunc")'),
    _helper("remainder", _TWO, "grad", "-grad * floor_divide(input, other)", accepts=_NUMBERS),
    _helper("fmod", _TWO, "grad", "-grad * trunc_divide(input, other)", accepts=_NUMBERS),
    _helper("gcd", _TWO, accepts=("integral",), votes=True),
    _helper("floor", _ONE, accepts=_NUMBERS),
    _helper("ceil", _ONE, accepts=_NUMBERS),
    _helper("trunc", _ONE, accepts=_NUMBERS),
    _helper("round", _ONE, helper="round_half_even", accepts=_NUMBERS),
    # Selection
    _extreme("maximum", "<"),
    _extreme("minimum", ">"),
    Primitive("where", (CONDITION, *_TWO), _COMMON, "tl.where({0}, {1}, {2})", "torch.where({0}, {1}, {2})",
              ("", "where(condition, grad, 0)", "where(condition, 0, grad)"), steady=Steady.ALWAYS),
    # Exponentials, logarithms and roots
    _function("exp", "grad * result", fast=True, sign=Sign.ALWAYS),
    _function("exp2", "grad * result * math.log(2)", sign=Sign.ALWAYS),
    _function("expm1", "grad * (result + 1)", fast=True),
    _function("log", "grad / input"),
    _function("log2", "grad / (input * math.log(2))"),
    _function("log10", "grad / (input * math.log(10))"),
    _function("log1p", "grad / (input + 1)", fast=True, sign=Sign.INHERITED, steady=Steady.IF_POSITIVE),
    _function("sqrt", "grad / (2 * result)", triton="fn.sqrt({0})", sign=Sign.ALWAYS, steady=Steady.ALWAYS),
    _function("rsqrt", "-0.5 * grad * (result * result * result)", **_KEEPS),
    _function("sigmoid", "grad * (1 - result) * result",
              triton="fn.sigmoid({0})", fast=True, sign=Sign.ALWAYS),
    # Trigonometric and hyperbolic
    Primitive("sin", _ONE, _FLOAT, "libdevice.sin({0})", "torch.sin({0})", ("grad * cos(input)",),
              "trigonometry.fast_sin({0}, FAST)", triton_backward="trigonometry.sin({0})", votes=True),
    _function("cos", "-grad * sin(input)", triton_backward="trigonometry.cos({0})", votes=True),
    _function("tan", "grad * (1 + result * result)"),
    _function("asin", "grad * rsqrt(1 - input * input)"),
    _function("acos", "-grad * rsqrt(1 - input * input)"),
    _function("atan", "grad / (input * input + 1)", fast=True),
    _function("atan2",
              "squares = input * input + other * other\nwhere(squares == 0, 0, grad * other / squares)",
              "squares = input * input + other * other\nwhere(squares == 0, 0, -grad * input / squares)",
              triton="fn.atan2({0}, {1})"),
    _function("sinh", "grad * cosh(input)", fast=True),
    _function("cosh", "grad * sinh(input)", sign=Sign.ALWAYS),
    _function("tanh", "grad * add_scaled(1, result, -result)", fast=True, **_KEEPS),
    _function("one_plus_tanh", "t = tanh(input)\ngrad * add_scaled(1, t, -t)",
              triton="(1 + libdevice.tanh({0}))", torch="(1 + torch.tanh({0}))",
              fast=True, sign=Sign.ALWAYS),
    _function("asinh", "grad * rsqrt(input * input + 1)", fast=True),
    _function("acosh", "grad * rsqrt(input * input - 1)", fast=True),
    _function("atanh", "grad / (1 - input * input)"),
    # The error function's family
    _function("erf", "2 / math.sqrt(math.pi) * exp(-(input * input)) * grad", **_KEEPS),
    _function("erfc", "-2 / math.sqrt(math.pi) * exp(-(input * input)) * grad", sign=Sign.ALWAYS),
    _function("erfinv", "math.sqrt(math.pi) / 2 * exp(result * result) * grad"),
    _function("ndtr", "1 / math.sqrt(2 * math.pi) * exp(-0.5 * input * input) * grad", triton="fn.ndtr({0})",
              torch="torch.special.ndtr({0})", fast=True, sign=Sign.ALWAYS),
    _special("error_functions", "erfcx", _ONE, "(2 * input * result - 2 / math.sqrt(math.pi)) * grad"),
    _special("error_functions", "ndtri", _ONE, "grad * math.sqrt(2 * math.pi) * exp(result * result * 0.5)"),
    # For a positive input, erfcx(-input / sqrt(2)) would overflow before the gradient is zero.
    _special("error_functions", "log_ndtr", _ONE,
             "scaled = erfcx(where(input > 0, input, -input) * math.sqrt(0.5))\n"
             "bell = exp(input * -0.5 * input)\n"
             "grad * math.sqrt(2 / math.pi) * where(input > 0, bell, 1)"
             " / where(input > 0, 2 - scaled * bell, scaled)"),
    # The gamma function's family
    _special("gamma_functions", "lgamma", _ONE, "grad * digamma(input)", torch="torch.lgamma({0})"),
    _special("gamma_functions", "digamma", _ONE, "grad * trigamma(input)"),
    _special("gamma_functions", "trigamma", _ONE, "grad * (-2 * zeta(3, input))",
             torch="torch.polygamma(1, {0})"),
    _special("gamma_functions", "zeta", _TWO, LACKING, "grad * -input * zeta(input + 1, other)"),
    _special("gamma_functions", "mvlgamma", (*_ONE, COEFFICIENT), "grad * mvdigamma(input, alpha)",
             torch="eager.over_halves(torch.lgamma, {0}, {1})"),
    _special("gamma_functions", "mvdigamma", (*_ONE, COEFFICIENT), LACKING,
             torch="eager.over_halves(torch.digamma, {0}, {1})"),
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
    Primitive("bitwise_not", _ONE, _COMMON, "~{0}", "~{0}", accepts=_BITS),
    _helper("bitwise_left_shift", _TWO, helper="shift_left", accepts=("integral",)),
    _helper("bitwise_right_shift", _TWO, helper="shift_right", accepts=("integral",)),
    _infix("eq", "==", typing=Typing.COMPARE),
    _infix("ne", "!=", typing=Typing.COMPARE),
    _infix("lt", "<", typing=Typing.COMPARE),
    _infix("le", "<=", typing=Typing.COMPARE),
    _infix("gt", ">", typing=Typing.COMPARE),
    _infix("ge", ">=", typing=Typing.COMPARE),
    Primitive("isnan", _ONE, Typing.COMPARE, "{0} != {0}", "torch.isnan({0})"),
)
# fmt: on

PRIMITIVES = {row.name: row for row in _ROWS}

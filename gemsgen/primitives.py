"""The table of primitives: what a kernel can compute for one element. A new one is a row here."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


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
    fast: str = ""  # the cheaper form, from `runtime/fast.py`
    triton_bool: str = ""  # the spelling where the operands can be bools, if it differs
    accepts: tuple[str, ...] = ()  # classes of the common dtype; empty for all
    each_operand: bool = False  # `accepts` holds for each operand by itself
    sign: Sign = Sign.UNKNOWN
    steady: Steady = Steady.NEVER


# A parameter of one of these names takes no part in promotion.
CONDITION = "condition"  # it is a bool
COEFFICIENT = "alpha"  # it is converted to the others' dtype

_ONE, _TWO = ("input",), ("input", "other")
_NUMBERS = ("integral", "floating", "complex")
_BITS = ("bool", "integral")
_COMMON, _FLOAT = Typing.COMMON, Typing.FLOAT


def _function(
    name: str,
    triton: str = "",
    *,
    fast: bool = False,
    sign: Sign = Sign.UNKNOWN,
    steady: Steady = Steady.NEVER,
) -> Primitive:
    """A floating function of one argument; libdevice's of the same name unless told otherwise."""
    cheaper = f"fast.{name}({{0}}, FAST)" if fast else ""
    exact = triton or f"libdevice.{name}({{0}})"
    return Primitive(name, _ONE, _FLOAT, exact, f"torch.{name}({{0}})", cheaper, sign=sign, steady=steady)


def _rounding(name: str, helper: str = "") -> Primitive:
    eager = f"torch.{name}({{0}})"
    return Primitive(name, _ONE, _COMMON, f"fn.{helper or name}({{0}})", eager, accepts=_NUMBERS)


def _binary(name: str, helper: str, accepts: tuple[str, ...], torch: str = "") -> Primitive:
    eager = torch or f"torch.{name}({{0}}, {{1}})"
    return Primitive(name, _TWO, _COMMON, f"fn.{helper}({{0}}, {{1}})", eager, accepts=accepts)


def _infix(name: str, symbol: str, typing: Typing, accepts: tuple[str, ...] = ()) -> Primitive:
    spelling = f"{{0}} {symbol} {{1}}"
    return Primitive(name, _TWO, typing, spelling, spelling, accepts=accepts)


# fmt: off
_ROWS = (
    Primitive("add", _TWO, _COMMON, "{0} + {1}", "{0} + {1}", triton_bool="fn.add({0}, {1})",
              sign=Sign.INHERITED, steady=Steady.IF_POSITIVE),
    Primitive("sub", _TWO, _COMMON, "{0} - {1}", "{0} - {1}", accepts=_NUMBERS, each_operand=True),
    Primitive("add_scaled", (*_TWO, COEFFICIENT), _COMMON, "fn.add_scaled({0}, {1}, {2})",
              "eager.add_scaled({0}, {1}, {2})"),
    Primitive("mul", _TWO, _COMMON, "{0} * {1}", "{0} * {1}",
              sign=Sign.INHERITED, steady=Steady.ALWAYS),
    Primitive("div", _TWO, _FLOAT, "fn.div({0}, {1})", "torch.div({0}, {1})", "fast.div({0}, {1}, FAST)",
              sign=Sign.INHERITED, steady=Steady.ALWAYS),
    Primitive("reciprocal", _ONE, _FLOAT, "fn.div(1, {0})", "torch.reciprocal({0})",
              "fast.div(1, {0}, FAST)", sign=Sign.INHERITED, steady=Steady.ALWAYS),
    Primitive("pow", ("input", "exponent"), _COMMON, "powers.power({0}, {1}, False)", "torch.pow({0}, {1})",
              "powers.power({0}, {1}, FAST)", accepts=_NUMBERS),
    Primitive("neg", _ONE, _COMMON, "fn.neg({0})", "-{0}", accepts=_NUMBERS, steady=Steady.ALWAYS),
    Primitive("abs", _ONE, Typing.REAL, "tl.abs({0})", "torch.abs({0})",
              sign=Sign.ALWAYS, steady=Steady.ALWAYS),
    Primitive("maximum", _TWO, _COMMON, "fn.maximum({0}, {1})", "torch.maximum({0}, {1})",
              sign=Sign.INHERITED, steady=Steady.ALWAYS),
    Primitive("minimum", _TWO, _COMMON, "fn.minimum({0}, {1})", "torch.minimum({0}, {1})",
              sign=Sign.INHERITED, steady=Steady.ALWAYS),
    Primitive("where", (CONDITION, *_TWO), _COMMON, "tl.where({0}, {1}, {2})",
              "torch.where({0}, {1}, {2})", steady=Steady.ALWAYS),
    Primitive("ndtr", _ONE, _FLOAT, "fn.ndtr({0})", "torch.special.ndtr({0})", "fast.ndtr({0}, FAST)",
              sign=Sign.ALWAYS),
    Primitive("one_plus_tanh", _ONE, _FLOAT, "(1 + libdevice.tanh({0}))", "(1 + torch.tanh({0}))",
              "fast.one_plus_tanh({0}, FAST)", sign=Sign.ALWAYS),
    Primitive("bitwise_not", _ONE, _COMMON, "~{0}", "~{0}", accepts=_BITS),
    Primitive("isnan", _ONE, Typing.COMPARE, "{0} != {0}", "torch.isnan({0})"),
    _function("exp", fast=True, sign=Sign.ALWAYS),
    _function("expm1"),
    _function("log"),
    _function("log1p", fast=True, sign=Sign.INHERITED, steady=Steady.IF_POSITIVE),
    _function("sqrt", "fn.sqrt({0})", sign=Sign.ALWAYS, steady=Steady.ALWAYS),
    _function("rsqrt", sign=Sign.INHERITED, steady=Steady.ALWAYS),
    _function("sin", fast=True),
    _function("cos"),
    _function("erf", sign=Sign.INHERITED, steady=Steady.ALWAYS),
    _function("tanh", fast=True, sign=Sign.INHERITED, steady=Steady.ALWAYS),
    _function("sigmoid", "fn.sigmoid({0})", fast=True, sign=Sign.ALWAYS),
    _rounding("floor"),
    _rounding("ceil"),
    _rounding("trunc"),
    _rounding("round", "round_half_even"),
    _binary("floor_divide", "floor_divide", _NUMBERS),
    _binary("trunc_divide", "trunc_divide", _NUMBERS, 'torch.div({0}, {1}, rounding_mode="trunc")'),
    _binary("remainder", "remainder", _NUMBERS),
    _binary("fmod", "fmod", _NUMBERS),
    _binary("bitwise_left_shift", "shift_left", ("integral",)),
    _binary("bitwise_right_shift", "shift_right", ("integral",)),
    _infix("bitwise_and", "&", _COMMON, _BITS),
    _infix("bitwise_or", "|", _COMMON, _BITS),
    _infix("bitwise_xor", "^", _COMMON, _BITS),
    _infix("eq", "==", Typing.COMPARE),
    _infix("ne", "!=", Typing.COMPARE),
    _infix("lt", "<", Typing.COMPARE),
    _infix("le", "<=", Typing.COMPARE),
    _infix("gt", ">", Typing.COMPARE),
    _infix("ge", ">=", Typing.COMPARE),
)
# fmt: on

PRIMITIVES = {row.name: row for row in _ROWS}

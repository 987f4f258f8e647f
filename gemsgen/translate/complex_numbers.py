"""Complex arithmetic, as in a rotary embedding. Triton has no complex type, so each value is a pair of reals.

A pair starts at `view_as_complex`, `complex`, `polar` or a literal such as `1j`. An argument that meets one
may be complex too, so the op's function passes its real and imaginary parts as two arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..errors import Mistake
from ..ir import dtypes
from ..ir.dtypes import Kind
from ..ir.graph import Code, argument_of, device_nodes
from ..spec.in_place import STORE
from . import intrinsics, views
from .builder import Builder
from .values import Retranslate, Value
from .variables import Values

# Calls one of torch's functions on real values.
Call = Callable[[str, list[Value], dict[str, Value]], Values]

# These do the same to both parts.
_LINEAR = {*views.FUNCTIONS, *views.METHODS, *"clone contiguous detach mean neg roll sum".split()}
_QUESTIONS = ("dim", "numel", "size")  # either part gives the answer
_REAL_DTYPES = {f"complex{2 * bits}": dtypes.BY_NAME[f"float{bits}"] for bits in (16, 32, 64)}


class IsPair(NamedTuple):
    """The fact that an argument is taken as a pair. If it is false, the argument is known to be real."""

    name: str


def pair(builder: Builder, real: Value, imag: Value, maybe_real: frozenset[str] = frozenset()) -> Value:
    false = builder.host.false
    return Value(false, None, None, real.type, real.is_none, parts=(real, imag), maybe_real=maybe_real)


def has_pair(values: Sequence[Value]) -> bool:
    return any(value.parts or has_pair(value.items) for value in values)


def on_parts(builder: Builder, value: Value, function: Callable[[Value], Value]) -> Value:
    """Applies a view to a value, whether it is real or a pair."""
    if value.parts is None:
        return function(value)
    return pair(builder, function(value.parts[0]), function(value.parts[1]), value.maybe_real)


def refuse(value: Value, message: str) -> Exception:
    """The error for a use that no complex number has. If the value need not be one, it is real."""
    return (
        Retranslate(dict.fromkeys(map(IsPair, value.maybe_real), False))
        if value.maybe_real
        else Mistake(message)
    )


def called(builder: Builder, call: Call, name: str, args: list[Value], keywords: dict[str, Value]) -> Values:
    """A call of one of `NAMES`, or of any function with a pair among its arguments."""
    if name in _LINEAR and args and not (name == "view" and intrinsics.is_dtype(builder, args[-1].type)):
        return _linear(builder, call, name, args, keywords)
    if name == STORE and args[0].parts:
        return args[1]
    if name in _QUESTIONS and args[0].parts:
        return call(name, [args[0].parts[0], *args[1:]], keywords)
    if name in ("to", "type_as", "cfloat", "cdouble") and args[0].parts:
        return _cast(builder, name, args, keywords)
    rule = _RULES.get(name)
    if rule is None or keywords or len(args) != rule.__code__.co_argcount - 1:
        first = next(
            (v for each in (*args, *keywords.values()) for v in (each, *each.items) if v.parts), None
        )
        known = ", ".join(sorted({*_RULES} - {"conj_physical"}))
        message = (
            f"{name}() with these arguments has no form for complex numbers; a formula has views, {known}"
        )
        raise refuse(first, message) if first else Mistake(f"{name}() takes its arguments by position")
    if name in _MAKERS:
        return pair(builder, *_MAKERS[name](builder, *(_real(builder, name, each) for each in args)))
    if name == "conj" and not has_pair(args):
        return call("conj_physical", args, {})
    if name == "pow":
        result = rule(builder, _parts(builder, args[0]), args[1])
    else:
        result = rule(builder, *(_parts(builder, each) for each in args))
    return pair(builder, *result, _maybe_real(args)) if isinstance(result, tuple) else result


def _maybe_real(values: Sequence[Value]) -> frozenset[str]:
    pairs = [value for value in values if value.parts]
    return (
        frozenset().union(*(each.maybe_real for each in pairs))
        if all(e.maybe_real for e in pairs)
        else frozenset()
    )


def _real(builder: Builder, function: str, value: Value) -> Value:
    if value.parts:
        raise refuse(value, f"{function}() takes real numbers, and this is complex")
    builder.accept(("floating",), function, [value.type])
    return value


_Parts = tuple[Value, Value | None]  # the imaginary part is None if it is known to be zero


def _parts(builder: Builder, value: Value) -> _Parts:
    if value.parts:
        return value.parts
    if value.device is not None and value.type.bounds[1] >= Kind.COMPLEX:
        loads = (node for node in device_nodes([value.device]) if node.code is Code.LOAD)
        if names := builder.undecided & {argument_of(node.args[0]) for node in loads}:
            raise Retranslate(dict.fromkeys(map(IsPair, names), True))
    builder.accept(("bool", "integral", "floating"), "this step of complex arithmetic", [value.type])
    return value, None


def _both(builder: Builder, parts: _Parts) -> tuple[Value, Value]:
    real, imag = parts
    return real, imag or intrinsics.filled(0, builder, real)


def _linear(builder: Builder, call: Call, name: str, args: list[Value], keywords: dict[str, Value]) -> Values:
    first, others = args[0], [each.parts[0] if each.parts else each for each in args[1:]]
    if first.items:
        columns = zip(*(_both(builder, _parts(builder, item)) for item in first.items), strict=True)
        inputs = [builder.several(column) for column in columns]
    elif first.parts is None:  # as in `x.view_as(pairs)`
        return call(name, [first, *others], keywords)
    else:
        inputs = list(first.parts)
    real, imag = (call(name, [each, *others], dict(keywords)) for each in inputs)
    maybe_real = _maybe_real(first.items or [first])
    if isinstance(real, Value) and isinstance(imag, Value):
        return pair(builder, real, imag, maybe_real)
    assert isinstance(real, tuple) and isinstance(imag, tuple)
    return tuple(pair(builder, *each, maybe_real) for each in zip(real, imag, strict=True))


def _cast(builder: Builder, name: str, args: list[Value], keywords: Mapping[str, Value]) -> Values:
    """A cast to a complex dtype casts both parts, and a move to the op's own device changes nothing."""
    value, maybe_real = args[0], args[0].maybe_real
    given = [each for key, each in (*enumerate(args[1:]), *keywords.items()) if key != "non_blocking"]
    if name in ("cfloat", "cdouble"):
        given = [builder.constant(dtypes.BY_NAME[name])]
    for each in given:
        if each.parts or getattr(each.type.value, "name", "") in _REAL_DTYPES:
            like = each.parts[0] if each.parts else builder.constant(_REAL_DTYPES[each.type.value.name])
            value, maybe_real = (
                on_parts(builder, value, partial(intrinsics.typed, builder, dtype=like)),
                frozenset(),
            )
        elif not intrinsics.is_device(each):
            raise refuse(value, "this cast would drop the imaginary part; use .real, or torch.view_as_real")
    return replace(value, maybe_real=maybe_real)


# Each rule takes the builder and the parts of each argument. It returns two parts, or one real value.


def _sum(builder: Builder, step: str, a: Value | None, b: Value | None) -> Value | None:
    if b is None:
        return a
    return builder.step(step, a, b) if a else b if step == "add" else builder.step("neg", b)


def _alike(builder: Builder, real: Value, imag: Value | None) -> tuple[Value, Value]:
    """Gives both parts the same shape and dtype, which `pairs + x` leaves only the real part with."""
    imag = imag or builder.constant(0)
    type = builder.types.promote([real.type, imag.type])
    return builder.converted(real, type), builder.converted(imag, type)


def _added(builder: Builder, step: str, a: _Parts, b: _Parts) -> tuple[Value, Value]:
    return _alike(builder, builder.step(step, a[0], b[0]), _sum(builder, step, a[1], b[1]))


def _mul(builder: Builder, a: _Parts, b: _Parts) -> tuple[Value, Value]:
    def product(x: Value | None, y: Value | None) -> Value | None:
        return builder.step("mul", x, y) if x and y else None

    real = _sum(builder, "sub", product(a[0], b[0]), product(a[1], b[1]))
    imag = _sum(builder, "add", product(a[0], b[1]), product(a[1], b[0]))
    assert real is not None
    return (real, imag) if imag else _both(builder, (real, None))


def _conj(builder: Builder, a: _Parts) -> tuple[Value, Value]:
    return _both(builder, (a[0], a[1] and builder.step("neg", a[1])))


def _abs(builder: Builder, a: _Parts) -> Value:
    """The magnitude. At zero its gradient is zero, as in torch, and that of `hypot` would be NaN."""
    step, (real, imag) = builder.step, _both(builder, a)
    is_zero = step("bitwise_and", step("eq", real, 0), step("eq", imag, 0))
    return step("where", is_zero, 0, step("hypot", step("where", is_zero, 1, real), imag))


def _div(builder: Builder, a: _Parts, b: _Parts) -> tuple[Value, Value]:
    """Divides by the magnitude twice, since its square could overflow."""
    size = b[0]
    if b[1] is not None:
        size = builder.step("hypot", b[0], b[1])
        a = _mul(
            builder, a, _conj(builder, (builder.step("div", b[0], size), builder.step("div", b[1], size)))
        )
    real, imag = _both(builder, a)
    return builder.step("div", real, size), builder.step("div", imag, size)


def _polar(builder: Builder, size: Value, angle: Value) -> tuple[Value, Value]:
    step = builder.step
    return step("mul", size, step("cos", angle)), step("mul", size, step("sin", angle))


def _pow(builder: Builder, a: _Parts, exponent: Value) -> tuple[Value, Value]:
    count = exponent.type.value if exponent.type.is_constant else None
    if count is None or count not in range(1, 9):
        raise Mistake("a complex number can be raised only to a whole constant from 1 to 8; use polar")
    result = _both(builder, a)
    for _ in range(int(count) - 1):
        result = _mul(builder, result, a)
    return result


def _view_as_complex(builder: Builder, value: Value) -> tuple[Value, Value]:
    real, imag = views.unbound(builder, value, dim=-1, count=2)
    return real, imag


_MAKERS: dict[str, Callable[..., tuple[Value, Value]]] = {  # which take real values
    "complex": _alike,
    "polar": _polar,
    "view_as_complex": _view_as_complex,
}
_RULES: dict[str, Callable[..., Value | tuple[Value, Value]]] = {
    **_MAKERS,
    "abs": _abs,
    "add": lambda builder, a, b: _added(builder, "add", a, b),
    "angle": lambda builder, a: builder.step("atan2", *_both(builder, a)[::-1]),
    "conj": _conj,
    "conj_physical": _conj,
    "div": _div,
    "exp": lambda builder, a: _polar(builder, builder.step("exp", a[0]), _both(builder, a)[1]),
    "imag": lambda builder, a: _both(builder, a)[1],
    "mul": _mul,
    "pow": _pow,
    "real": lambda builder, a: a[0],
    "square": lambda builder, a: _mul(builder, a, a),
    "sub": lambda builder, a, b: _added(builder, "sub", a, b),
    "view_as_real": lambda builder, a: views.stacked(builder, _both(builder, a), dim=-1),
}
NAMES = (*_MAKERS, "conj", "imag", "real", "view_as_real")  # these need no pair among their arguments

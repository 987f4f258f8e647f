"""Primitives whose Triton spelling would not give torch's answer, or depends on the dtype.

Operands arrive in one compute dtype. One of two may be a bare literal.
"""

from __future__ import annotations

from ..lang import libdevice, tl, triton
from . import float8, hardware


@triton.jit
def const(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A literal at the full precision of DTYPE; an integer that is out of range wraps."""
    if isinstance(VALUE, float):
        return tl.full([], VALUE, tl.float64).to(DTYPE)
    else:
        return tl.full([], VALUE, tl.int64).to(DTYPE)


@triton.jit
def alike(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Both operands as tensors of one shape. Triton would narrow a literal to float32."""
    if not isinstance(a, tl.tensor):
        return tl.full(b.shape, a, b.dtype), b
    elif not isinstance(b, tl.tensor):
        return a, tl.full(a.shape, b, a.dtype)
    else:
        return tl.broadcast(a, b)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """Over the whole tile."""
    return x if len(x.shape) == 0 else tl.max(x)


@triton.jit
def anywhere(mask: tl.tensor) -> tl.tensor:
    """In the whole tile."""
    return largest(mask.to(tl.int32)) > 0


@triton.jit
def cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)` by torch's route: to halves through float32, to small integers through int64."""
    if x.dtype == DTYPE:
        return x
    elif x.dtype.is_fp8():
        return _cast(x.to(tl.float32), DTYPE)
    else:
        return _cast(x, DTYPE)


@triton.jit
def _cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp8():
        return float8.narrowed(x.to(tl.float32), DTYPE)
    elif DTYPE.is_fp16() or DTYPE.is_bf16():
        return x.to(tl.float32).to(DTYPE)
    elif x.dtype.is_floating() and DTYPE.is_uint8():
        return x.to(tl.float32 if x.dtype.is_bf16() else x.dtype).to(tl.int64).to(DTYPE)
    elif x.dtype.is_floating() and (DTYPE.is_int8() or DTYPE.is_int16()):
        return x.to(tl.float32 if x.dtype.is_bf16() else x.dtype).to(tl.int32).to(DTYPE)
    else:
        return x.to(DTYPE)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A cast that the formula spells out. A half is widened again for the arithmetic after it."""
    return _widened(cast(x, DTYPE))


@triton.jit
def view(x: tl.tensor, OWN: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits that `x` has in its OWN dtype, read as DTYPE."""
    if OWN.is_fp8():
        x = float8.bits(x.to(tl.float32), OWN)
    else:
        x = cast(x, OWN)
    if OWN.is_bool():
        x = x.to(tl.uint8)
    if DTYPE.is_bool():
        return x.to(tl.uint8, bitcast=True) != 0
    else:
        return _widened(x.to(DTYPE, bitcast=True))


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32 else x


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's one-bit addition wraps, where torch's is `or`."""
    a, b = alike(a, b)
    return a | b if a.dtype.is_bool() else a + b


@triton.jit
def add_scaled(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """`a + alpha * b`, rounded once as it is by torch on CUDA."""
    a, b = alike(a, b)
    a, alpha = alike(a, alpha)
    if a.dtype.is_floating():
        return tl.fma(alpha, b, a)
    else:
        return add(a, alpha * b)


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    """Triton's `-x` is `0 - x`, which loses the sign of zero."""
    return x * -1.0 if x.dtype.is_floating() else 0 - x


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded division. In float32, Triton's `/` is up to 2 ulp off."""
    if not isinstance(a, tl.tensor):
        return tl.div_rn(const(a, b.dtype), b) if b.dtype.is_fp32() else a / b
    elif not a.dtype.is_fp32():
        return a / b
    elif not isinstance(b, tl.tensor):
        return _div_by_shared(a, const(b, tl.float32))
    elif b.numel < a.numel:
        return _div_by_shared(a, b)
    else:
        return tl.div_rn(a, b)


@triton.jit
def _div_by_shared(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For a divisor that serves many elements: its reciprocal, then one correction for each.

    That is half the work of `div_rn`, which also takes a slow path for each zero.
    """
    scale = tl.where(tl.abs(b) < 1e-30, 4294967296.0, tl.where(tl.abs(b) > 1e30, 2.3283064365386963e-10, 1.0))
    a, b = a * scale, b * scale
    inverse = hardware.reciprocal(b)
    guess = a * inverse
    better = tl.fma(tl.fma(guess, neg(b), a), inverse, guess)
    # A guess that is zero or infinite stands: the correction would lose its sign, or make it NaN.
    return tl.where(tl.abs(better) > 0, better, guess)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    """0 for NaN, as in torch."""
    return x if x.dtype.is_bool() else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def copysign(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.copysign(*alike(a, b))


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    if x.dtype.is_fp64():
        return x.to(tl.int64, bitcast=True) < 0
    elif x.dtype.is_fp32():
        return x.to(tl.int32, bitcast=True) < 0
    else:
        return x.to(tl.int64) < 0


@triton.jit
def angle(x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, x, (x < 0).to(x.dtype) * 3.141592653589793)


@triton.jit
def ldexp(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """The exponent is a whole number, in the dtype of `x`."""
    x, exponent = alike(x, exponent)
    return libdevice.ldexp(x, tl.minimum(tl.maximum(exponent, -4096), 4096).to(tl.int32))


@triton.jit
def binary_exponent(x: tl.tensor) -> tl.tensor:
    """That of frexp, in the dtype of `x`."""
    usual = (x != 0) & (tl.abs(x) < float("inf"))
    return tl.where(usual, libdevice.ilogb(x) + 1, 0).to(x.dtype)


@triton.jit
def gcd(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = alike(a, b)
    a, b = tl.abs(a), tl.abs(b)
    while anywhere(a != 0):
        going = a != 0
        rest = b % tl.where(going, a, 1).to(a.dtype)
        b = tl.where(going, a, b)
        a = rest
    return b


@triton.jit
def hypot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.hypot(*alike(a, b))


@triton.jit
def atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.atan2(*alike(a, b))


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype.is_fp32() else libdevice.sqrt(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return div(1, 1 + libdevice.exp(neg(x)))


@triton.jit
def ndtr(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1 + libdevice.erf(x * 0.7071067811865476))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = alike(a, b)
    if a.dtype.is_bool():
        return a | b
    else:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = alike(a, b)
    if a.dtype.is_bool():
        return a & b
    else:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return libdevice.floor(x) if x.dtype.is_floating() else x


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return libdevice.ceil(x) if x.dtype.is_floating() else x


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return libdevice.trunc(x) if x.dtype.is_floating() else x


@triton.jit
def round_half_even(x: tl.tensor) -> tl.tensor:
    return libdevice.nearbyint(x) if x.dtype.is_floating() else x


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `a`. Triton's float `%` is inexact for large quotients."""
    a, b = alike(a, b)
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % b


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `b`."""
    a, b = alike(a, b)
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = alike(a, b)
    return libdevice.trunc(div(a, b)) if a.dtype.is_floating() else a // b


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's `//`. For floats `floor(a / b)` is wrong where the quotient rounds up to a whole."""
    a, b = alike(a, b)
    rest = fmod(a, b)
    borrow = ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    if a.dtype.is_floating():
        near = div(a - rest, b) - borrow
        whole = libdevice.floor(near)
        whole = tl.where(near - whole > 0.5, whole + 1, whole)
        plain = div(a, b)
        return tl.where(b == 0, plain, tl.where(near == 0, libdevice.copysign(near, plain), whole))
    else:
        return a // b - borrow


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A count outside the width gives 0; in Triton it is undefined."""
    a, count = alike(a, count)
    inside = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(inside, a << tl.where(inside, count, 0), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A count outside the width leaves only the sign."""
    a, count = alike(a, count)
    inside = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(inside, a >> tl.where(inside, count, 0), 0 - (a < 0).to(a.dtype))

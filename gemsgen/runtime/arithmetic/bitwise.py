"""Shifts and greatest common divisors of integers, and the sign and exponent bits of floats."""

from __future__ import annotations

from ..lang import libdevice, tl, triton
from . import functions as fn


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`a << count`. A count that is negative or too large gives 0; in Triton it is undefined."""
    a, count = fn.alike(a, count)
    inside = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(inside, a << tl.where(inside, count, 0), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`a >> count`. A count that is negative or too large gives -1 for a negative `a`, and otherwise 0."""
    a, count = fn.alike(a, count)
    inside = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(inside, a >> tl.where(inside, count, 0), 0 - (a < 0).to(a.dtype))


@triton.jit
def gcd(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = fn.alike(a, b)
    a, b = tl.abs(a), tl.abs(b)
    while fn.anywhere(a != 0):
        going = a != 0
        rest = b % tl.where(going, a, 1).to(a.dtype)
        b = tl.where(going, a, b)
        a = rest
    return b


@triton.jit
def copysign(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.copysign(*fn.alike(a, b))


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    if x.dtype.is_fp64():
        return x.to(tl.int64, bitcast=True) < 0
    elif x.dtype.is_fp32():
        return x.to(tl.int32, bitcast=True) < 0
    else:
        return x.to(tl.int64) < 0


@triton.jit
def ldexp(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`x * 2**exponent`, where the exponent is a whole number in the dtype of `x`."""
    x, exponent = fn.alike(x, exponent)
    return libdevice.ldexp(x, tl.minimum(tl.maximum(exponent, -4096), 4096).to(tl.int32))


@triton.jit
def binary_exponent(x: tl.tensor) -> tl.tensor:
    """The exponent that `frexp` gives, in the dtype of `x`."""
    usual = (x != 0) & (tl.abs(x) < float("inf"))
    return tl.where(usual, libdevice.ilogb(x) + 1, 0).to(x.dtype)

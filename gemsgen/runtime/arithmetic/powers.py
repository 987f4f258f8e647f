"""`base ** exponent`, for each dtype."""

from __future__ import annotations

from ..lang import libdevice, tl, triton
from . import functions as fn, hardware


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`base ** exponent`. FAST is as in `fast.py`."""
    base, exponent = fn.alike(base, exponent)
    if base.dtype.is_fp32():
        return _float32(base, exponent, FAST)
    elif base.dtype.is_fp64():
        return libdevice.pow(base, exponent)
    else:
        return _integer(base, exponent)


@triton.jit
def _integer(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """An exact integer power, by squaring. A negative power is 0 unless the base is 1 or -1."""
    unit = tl.abs(base) == 1
    # Of a negative exponent only the parity can matter.
    bits = tl.where(exponent < 0, exponent & 1, exponent)
    result = tl.full(base.shape, 1, base.dtype)
    longest = fn.largest(bits)
    while longest > 0:
        result = tl.where((bits & 1) != 0, result * base, result)
        base = base * base
        bits = bits >> 1
        longest = longest >> 1
    return tl.where((exponent < 0) & ~unit, 0, result)


@triton.jit
def _float32(base: tl.tensor, exponent: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """C's powf. The one in Triton's libdevice is too long to keep up with memory."""
    # A tile skips the special cases if all its bases are positive and normal, and its exponents finite.
    # Any other exponent makes a NaN here, and the bits of the usual bases are one range of integers.
    bits = tl.fma(exponent, 0.0, base).to(tl.uint32, bitcast=True)
    special = fn.largest(bits - 0x00800000) >= 0x7F000000
    size = base
    shift = tl.full(base.shape, 0, tl.float32)
    if special:
        subnormal = tl.abs(base) < 1.1754943508222875e-38
        size = tl.abs(base) * tl.where(subnormal, 16777216.0, 1.0)
        shift = tl.where(subnormal, -24.0, 0.0)
    result = _for_halves(size, shift, exponent) if FAST else _to_an_ulp(size, shift, exponent)
    if special:
        # For 0, infinity and NaN the hardware's logarithm is exact.
        limit = hardware.exp2(exponent * hardware.log2(size))
        result = tl.where((size > 0) & (size < float("inf")), result, limit)
        result = tl.where((size == 1) | (exponent == 0), 1.0, result)
        whole = libdevice.floor(exponent) == exponent
        odd = whole & (libdevice.floor(exponent * 0.5) != exponent * 0.5)
        result = tl.where(odd & (base.to(tl.int32, bitcast=True) < 0), fn.neg(result), result)
        result = tl.where(~whole & (base < 0) & (base > float("-inf")), float("nan"), result)
    return result


@triton.jit
def _for_halves(size: tl.tensor, shift: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """The same power as `_to_an_ulp`, but only as accurately as a half needs."""
    # Near 1, a large exponent would magnify the hardware logarithm's error.
    t = size - 1
    series = t * tl.fma(tl.fma(t, 0.48089834696298783, -0.7213475204444817), t, 1.4426950408889634)
    log = tl.where(tl.abs(t) < 0.03125, series, hardware.log2(size) + shift)
    root = hardware.exp2(exponent * log * 0.5)  # squared below, as exp2 would flush a subnormal
    return root * root


@triton.jit
def _to_an_ulp(size: tl.tensor, shift: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """2 ** (exponent * (log2(size) + shift)), with the product carried as two floats."""
    # size = 2**e * m, with m from sqrt(1/2) to sqrt(2), and log(m) = 2 atanh((m - 1) / (m + 1)).
    bits = size.to(tl.int32, bitcast=True)
    scale = (bits - 0x3F3504F3) & -0x800000
    e = tl.fma(scale.to(tl.float32), 1.1920928955078125e-07, shift)
    t = (bits - scale).to(tl.float32, bitcast=True) - 1
    inverse = hardware.reciprocal(t + 2)
    u = t * inverse
    u_low = tl.fma(fn.neg(u), t, tl.fma(u, -2.0, t)) * inverse
    square = u * u
    tail = tl.fma(tl.fma(square, 0.340225488, 0.411706001), square, 0.577082872)
    tail = tl.fma(tail, square, 0.961796701) * square
    # 2.88539... and 3.85...e-08 add up to 2 / ln(2).
    lead = tl.fma(u, 2.885390043258667, e)
    rest = tl.fma(u, 2.885390043258667, e - lead)
    rest = tl.fma(u_low, tl.fma(tail, 3.0, 2.885390043258667), tl.fma(u, 3.85192597818218e-08, rest))
    rest = tl.fma(u, tail, rest)
    log = lead + rest
    log_low = (lead - log) + rest

    product = exponent * log
    product_low = tl.fma(exponent, log_low, tl.fma(exponent, log, fn.neg(product)))
    rounded = product + 12582912.0  # 1.5 * 2**23, which leaves the nearest integer in the low bits
    f = (product - (rounded - 12582912.0)) + product_low
    p = tl.fma(tl.fma(f, 0.000153533707, 0.00133988773), f, 0.00961843692)
    p = tl.fma(tl.fma(tl.fma(p, f, 0.0555033237), f, 0.240226477), f, 0.693147182)
    # The power of two is applied in two parts, as by itself it may not be a normal float.
    part = tl.where(product > 0, 0x5F800000, 0x1F800000)  # 2**64 or 2**-64
    other = (rounded.to(tl.int32, bitcast=True) << 23) + (0x7F000000 - part)
    result = tl.fma(p, f, 1.0) * other.to(tl.float32, bitcast=True) * part.to(tl.float32, bitcast=True)
    return tl.where(tl.abs(product) < 160, result, hardware.exp2(product))


@triton.jit
def whole_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`power`, for where the exponent is likely to be one whole number from 1 to 15."""
    count = tl.full([], 0, base.dtype) + exponent
    if base.dtype.is_fp32() and len(count.shape) == 0:
        if (count >= 1) & (count < 16) & (count == libdevice.floor(count)):
            result = _by_squaring(base, count.to(tl.int32))
        else:
            result = power(base, exponent, False)
    else:
        result = power(base, exponent, False)
    return result


@triton.jit
def _by_squaring(base: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """`base ** bits` for 1 to 15. A second float carries the products' errors, so it is rounded once."""
    high, low = base, tl.full(base.shape, 0, tl.float32)
    for place in tl.static_range(2, -1, -1):
        if bits >> place > 1:
            square = high * high
            high, low = square, tl.fma(high + high, low, tl.fma(high, high, fn.neg(square)))
            if (bits >> place) & 1:
                product = high * base
                high, low = product, tl.fma(low, base, tl.fma(high, base, fn.neg(product)))
    return tl.where((high != 0) & (tl.abs(high) < float("inf")), high + low, high)

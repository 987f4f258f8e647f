"""Cheaper forms of primitives, for results that are rounded to float16 or bfloat16.

Each takes FAST: the bit width of the op's narrowest result if all its results are halves or float8, and
otherwise 0. With FAST = 0 each is the exact primitive. Otherwise the relative error is about 2**-15 or less
wherever a half can hold the result, against a rounding error of 2**-11 for float16, and special values are as
in the exact form. The compiler only uses these where nothing later in the formula magnifies a relative error.
"""

from __future__ import annotations

from ..lang import libdevice, tl, triton
from . import functions as fn, hardware


@triton.jit
def div(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and isinstance(a, tl.tensor) and isinstance(b, tl.tensor) and b.dtype.is_fp32():
        if b.numel < a.numel:
            scale = fn.scale_for_reciprocal(b)
            return a * scale * hardware.reciprocal(b * scale)
        else:
            a, b = fn.alike(a, b)
            return hardware.quotient(a, b)
    elif FAST:
        a, b = fn.alike(a, b)
        return a / b
    else:
        return fn.div(a, b)


@triton.jit
def div_by_large(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`div` by a value that is at least 1. A quarter of any such value has a normal reciprocal."""
    return a * (hardware.reciprocal(b * 0.25) * 0.25) if FAST and b.dtype.is_fp32() else div(a, b, FAST)


@triton.jit
def ratio(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`div` by a value such as a scale. It is exact for float8, where a quotient is often a rounding tie."""
    return div(a, b, FAST == 16)


@triton.jit
def reciprocal(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return div(1, x, FAST)


@triton.jit
def reciprocal_ratio(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return ratio(1, x, FAST)


@triton.jit
def exp(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        # The hardware flushes subnormals, which bfloat16 can hold, so this squares exp(x / 2) to reach them.
        root = hardware.exp2(x * 0.7213475204444817)
        return root * root
    else:
        return libdevice.exp(x)


@triton.jit
def expm1(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        near = x * tl.fma(x, 0.5, 1.0)
        return tl.where(tl.abs(x) < 0.0078125, near, hardware.exp2(x * 1.4426950408889634) - 1)
    else:
        return libdevice.expm1(x)


@triton.jit
def sigmoid(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        # These are the steps of `x / (1 + exp(-x))`, so that a kernel with both takes them once.
        return div_by_large(1.0, 1 + exp(fn.neg(x), FAST), FAST)
    else:
        return fn.sigmoid(x)


@triton.jit
def tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        share = hardware.reciprocal(1 + hardware.exp2(x * 2.8853900817779268))
        # Below 2**-7, tanh(x) is x to 2**-15; above it the subtraction loses no more than that.
        return tl.where(tl.abs(x) < 0.0078125, x, tl.fma(share, -2.0, 1.0))
    else:
        return libdevice.tanh(x)


@triton.jit
def close_tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Within a few ulps of float32, and rounded correctly near 1 and -1, where the derivative cancels."""
    if FAST and x.dtype.is_fp32():
        share = hardware.reciprocal(1 + hardware.exp2(tl.abs(x) * 2.8853900817779268))
        near = x * fn.horner(x * x, (-0.0477941821, 0.132776282, -0.333318822, 1.0))  # a minimax fit
        return tl.where(tl.abs(x) < 0.4, near, libdevice.copysign(tl.fma(share, -2.0, 1.0), x))
    else:
        return libdevice.tanh(x)


@triton.jit
def one_plus_tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        twice_sigmoid = hardware.reciprocal(tl.fma(hardware.exp2(x * -2.8853900817779268), 0.5, 0.5))
        return tl.where(x < -9.1, 0.0, twice_sigmoid)  # where float32's tanh is -1
    else:
        return fn.one_plus_tanh(x)


@triton.jit
def log1p(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        near = x * tl.fma(x, -0.5, 1.0)
        return tl.where(tl.abs(x) < 0.0078125, near, hardware.log2(1 + x) * 0.6931471805599453)
    else:
        return libdevice.log1p(x)


@triton.jit
def sinh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        # The division by 2 is a -1 in the exponent, which keeps the largest results finite.
        rising = hardware.exp2(tl.fma(x, 1.4426950408889634, -1.0))
        falling = hardware.exp2(tl.fma(x, -1.4426950408889634, -1.0))
        return tl.where(tl.abs(x) < 0.125, x * tl.fma(x * x, 1 / 6, 1.0), rising - falling)
    else:
        return libdevice.sinh(x)


@triton.jit
def asinh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        size = tl.abs(x)
        # (size + sqrt(size**2 + 1)) / 2. The minimum gives the right value where the square overflows.
        half = tl.fma(size, 0.5, 0.5 * tl.minimum(hardware.sqrt(tl.fma(x, x, 1.0)), size + 1))
        far = libdevice.copysign(tl.fma(hardware.log2(half), 0.6931471805599453, 0.6931471805599453), x)
        return tl.where(size < 0.0625, x * tl.fma(x * x, -1 / 6, 1.0), far)
    else:
        return libdevice.asinh(x)


@triton.jit
def acosh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        root = hardware.sqrt(tl.fma(x, x, -1.0))  # the result's sinh
        half = tl.fma(x, 0.5, 0.5 * tl.minimum(root, x))  # as in `asinh`
        far = tl.fma(hardware.log2(half), 0.6931471805599453, 0.6931471805599453)
        near = root * tl.fma(root * root, -1 / 6, 1.0)
        return tl.where(x < 1, float("nan"), tl.where(root < 0.0625, near, far))
    else:
        return libdevice.acosh(x)


@triton.jit
def atan(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        # A minimax fit on [0, 1].
        steep = tl.abs(x) > 1
        t = tl.where(steep, hardware.reciprocal(tl.abs(x)), tl.abs(x))
        fit = fn.horner(t * t, (-0.0139550742, 0.0587701955, -0.122514968, 0.196183081, -0.333088999, 1.0))
        return libdevice.copysign(tl.where(steep, 1.5707963267948966 - t * fit, t * fit), x)
    else:
        return libdevice.atan(x)


@triton.jit
def ndtr(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        # A minimax fit of log2(ndtr(-t)) on [0, 6]. Past 5.5, float32's 1 + erf is 0.
        t = tl.abs(x)
        log_tail = tl.fma(tl.fma(t, 2.63267029e-05, -0.000664961175), t, 0.00751738017)
        log_tail = tl.fma(tl.fma(log_tail, t, -0.0520596318), t, -0.460212976)
        log_tail = tl.fma(tl.fma(log_tail, t, -1.15063739), t, -1.00003219)
        tail = tl.where(t > 6, 0.0, hardware.exp2(log_tail))
        return tl.where(x < 0, tail, 1 - tail)
    else:
        return fn.ndtr(x)

"""Cheaper forms of primitives, for results that are rounded to float16 or bfloat16.

Each takes FAST, the bits of the op's narrowest result if all are halves or float8, and is the exact
primitive if that is 0. Otherwise the relative error is about 2**-15 or less wherever a half can hold
the result, against a rounding error of 2**-11 for float16, and special values are as in the exact form.
The compiler only uses these where nothing later in the formula magnifies a relative error.
"""

from __future__ import annotations

from . import functions as fn, hardware
from .lang import libdevice, tl, triton


@triton.jit
def div(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        a, b = fn.alike(a, b)
        return a / b
    else:
        return fn.div(a, b)


@triton.jit
def ratio(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`div` by a value such as a scale. For float8 it stays exact, as it often lands on a tie."""
    return div(a, b, FAST == 16)


@triton.jit
def exp(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        # Squaring the root reaches the subnormals, which bfloat16 shares with float32.
        root = hardware.exp2(x * 0.7213475204444817)
        return root * root
    else:
        return libdevice.exp(x)


@triton.jit
def sigmoid(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        return 1.0 / (1 + hardware.exp2(x * -1.4426950408889634))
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
def one_plus_tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        twice_sigmoid = hardware.reciprocal(tl.fma(hardware.exp2(x * -2.8853900817779268), 0.5, 0.5))
        return tl.where(x < -9.1, 0.0, twice_sigmoid)  # where float32's tanh is -1
    else:
        return 1 + libdevice.tanh(x)


@triton.jit
def log1p(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        series = x * tl.fma(x, -0.5, 1.0)
        return tl.where(tl.abs(x) < 0.0078125, series, hardware.log2(1 + x) * 0.6931471805599453)
    else:
        return libdevice.log1p(x)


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

"""The modified Bessel functions I and K of orders 0 and 1, plain and scaled by an exponential.

Near 0 they have the form of their power series (DLMF 10.25.2, 10.31.1), and beyond that of their
asymptotic expansions (10.40.1, 10.40.2), with fitted coefficients. Exponentials and logarithms stay in the
operand's dtype: widening them would double the work to save an ulp. FAST is as in `arithmetic/fast.py`.
"""

from __future__ import annotations

from ..arithmetic import fast, functions as fn
from ..lang import libdevice, tl, triton
from . import bessel_fits as fits, series


@triton.jit
def i0(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _first_kind(x, ORDER=0, SCALED=False, FAST=FAST)


@triton.jit
def i0e(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _first_kind(x, ORDER=0, SCALED=True, FAST=FAST)


@triton.jit
def i1(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _first_kind(x, ORDER=1, SCALED=False, FAST=FAST)


@triton.jit
def i1e(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _first_kind(x, ORDER=1, SCALED=True, FAST=FAST)


@triton.jit
def modified_bessel_k0(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _second_kind(x, ORDER=0, SCALED=False, FAST=FAST)


@triton.jit
def modified_bessel_k1(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _second_kind(x, ORDER=1, SCALED=False, FAST=FAST)


@triton.jit
def scaled_modified_bessel_k0(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _second_kind(x, ORDER=0, SCALED=True, FAST=FAST)


@triton.jit
def scaled_modified_bessel_k1(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _second_kind(x, ORDER=1, SCALED=True, FAST=FAST)


@triton.jit
def _first_kind(x: tl.tensor, ORDER: tl.constexpr, SCALED: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    size = series.widened(tl.abs(x), FAST)
    square = size * size
    value = fits.i0_near(square, x.dtype) if ORDER == 0 else size * fits.i1_near(square, x.dtype)
    if SCALED:
        value *= fast.exp(fn.neg(tl.abs(x)), FAST)
    far = tl.abs(x) > 8
    if fn.anywhere(far):
        root = libdevice.rsqrt(size)
        t = root * root
        tail = root * (fits.i0_far(t, x.dtype) if ORDER == 0 else fits.i1_far(t, x.dtype))
        if not SCALED:
            # As in torch, this overflows a little before the function does, and is NaN at infinity.
            tail *= fast.exp(tl.abs(x), FAST)
        value = tl.where(far, tail, value)
    result = value.to(x.dtype)
    return result if ORDER == 0 else tl.where(x < 0, fn.neg(result), result)


@triton.jit
def _second_kind(x: tl.tensor, ORDER: tl.constexpr, SCALED: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    wide = series.widened(x, FAST)
    root = libdevice.rsqrt(wide)
    square = wide * wide
    log = series.log(x, root)
    if ORDER == 0:
        near = tl.fma(fn.neg(log), fits.k0_log(square, x.dtype), fits.k0_rest(square, x.dtype))
        far = root * fits.k0_far(root, x.dtype)
    else:
        near = tl.fma(log, fits.k1_log(square, x.dtype), fits.k1_rest(square, x.dtype))
        near = tl.fma(wide, near, series.inverse(wide, root, x.dtype))
        far = root * fits.k1_far(root, x.dtype)
    if SCALED:
        value = tl.where(x > 1, far, near * fast.exp(x, FAST))
    else:
        value = tl.where(x > 1, far * fast.exp(fn.neg(x), FAST), near)
    result = value.to(x.dtype)
    if not FAST and (ORDER == 1 or SCALED or x.dtype.is_fp64()):
        # torch takes the logarithm of x / 2, which is 0 for the least subnormal.
        result = tl.where((x > 0) & (x * 0.5 == 0), float("inf") if ORDER == 0 else float("nan"), result)
    return tl.where(x == 0, float("inf"), result)

"""Bessel's functions J and Y of orders 0 and 1.

Up to x = 2 they have the form of their power series (DLMF 10.2.2, 10.8.1), and beyond that a modulus and a
phase (10.18), with fitted coefficients. FAST is as in `arithmetic/fast.py`.
"""

from __future__ import annotations

from ..arithmetic import functions as fn, trigonometry
from ..lang import libdevice, tl, triton
from . import bessel_fits as fits, large_angles, series


@triton.jit
def bessel_j0(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    wide = series.widened(x, FAST)
    near = fits.j0_near(wide * wide, x.dtype).to(x.dtype)
    return tl.where(tl.abs(x) > 2, _far(tl.abs(x), 0, 0.25, FAST), near)


@triton.jit
def bessel_j1(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    wide = series.widened(x, FAST)
    near = (wide * fits.j1_near(wide * wide, x.dtype)).to(x.dtype)
    far = _far(tl.abs(x), 1, -0.25, FAST)
    return tl.where(tl.abs(x) > 2, tl.where(x < 0, fn.neg(far), far), near)


@triton.jit
def bessel_y0(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    wide = series.widened(x, FAST)
    square = wide * wide
    log = series.log(x, libdevice.rsqrt(wide))
    if wide.dtype.is_fp32():
        # The hardware's logarithm would misplace the zero at 0.89, even for float16.
        t = x - 1
        log = tl.where(
            tl.abs(t) < 0.125, t * fn.horner(t, (1 / 7, -1 / 6, 0.2, -0.25, 1 / 3, -0.5, 1.0)), log
        )
    near = tl.fma(log, fits.y0_log(square, x.dtype), fits.y0_rest(square, x.dtype))
    near = tl.where(x == 0, float("-inf"), near.to(x.dtype))
    return tl.where(x > 2, _far(x, 0, -0.25, FAST), near)


@triton.jit
def bessel_y1(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    wide = series.widened(x, FAST)
    square = wide * wide
    root = libdevice.rsqrt(wide)
    inverse, log = series.inverse(wide, root, x.dtype), series.log(x, root)
    rest = wide * tl.fma(log, fits.y1_log(square, x.dtype), fits.y1_rest(square, x.dtype))
    near = tl.fma(inverse, fn.const(-0.6366197723675814, wide.dtype), rest).to(x.dtype)
    # torch overflows where 1 / x does, a little before the true function would.
    near = tl.where((x == 0) | ((x > 0) & (inverse.to(x.dtype) == float("inf"))), float("-inf"), near)
    return tl.where(x > 2, _far(x, 1, -0.75, FAST), near)


@triton.jit
def _far(x: tl.tensor, ORDER: tl.constexpr, HALF_TURNS: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """J or Y for x above 2, as modulus * sin(x + HALF_TURNS * pi + phase) / sqrt(x)."""
    wide = series.widened(x, FAST)
    angle = wide
    huge = large_angles.is_huge(wide)
    if fn.anywhere(huge):
        angle = tl.where(huge, trigonometry.wrapped_exactly(x).to(wide.dtype), wide)
    root = libdevice.rsqrt(wide)
    t = series.inverse(wide, root, x.dtype)
    if ORDER == 0:
        modulus, phase = fits.hankel0_modulus(t, x.dtype), fits.hankel0_phase(t, x.dtype)
    else:
        modulus, phase = fits.hankel1_modulus(t, x.dtype), fits.hankel1_phase(t, x.dtype)
    wave = large_angles.sine(angle, fn.const(HALF_TURNS, wide.dtype), t * phase, x.dtype)
    return (root * modulus * wave).to(x.dtype)

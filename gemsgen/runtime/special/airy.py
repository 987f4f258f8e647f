"""Airy's function Ai.

From -2 to 1 it is a fitted polynomial. Above that it decays as exp(-zeta) (DLMF 9.7.5), and below it
oscillates with a phase near zeta + pi / 4 (9.8), where zeta = 2/3 |x|**1.5.
"""

from __future__ import annotations

from ..arithmetic import fast, functions as fn, trigonometry
from ..lang import libdevice, tl, triton
from . import bessel_fits as fits, large_angles, series


@triton.jit
def airy_ai(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """FAST is as in `arithmetic/fast.py`."""
    wide = series.widened(x, FAST)
    size = tl.abs(wide)
    root = libdevice.rsqrt(size)
    fourth_root = root * libdevice.rsqrt(root)
    zeta, zeta_low = _zeta(size, root, x.dtype)
    decay = fourth_root * fits.airy_decay(root, x.dtype)
    decay = tl.fma(fn.neg(zeta_low), decay, decay) * fast.exp(fn.neg(zeta), FAST)
    value = tl.where(x > 1, tl.where(x > 128, 0.0, decay), fits.airy_near(wide, x.dtype))
    if fn.anywhere(x < -2):
        t = root * root * root
        wave = _wave(x, zeta, tl.fma(t, fits.airy_phase(t, x.dtype), zeta_low))
        value = tl.where(x < -2, fourth_root * fits.airy_modulus(t, x.dtype) * wave, value)
    return tl.where(x == float("inf"), float("nan"), value.to(x.dtype))  # as in torch


@triton.jit
def _zeta(size: tl.tensor, inverse_root: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """2/3 * size**1.5 as a sum of two floats, because its absolute error becomes Ai's relative error."""
    root = size * inverse_root
    power = size * root
    two_thirds = fn.const(0.6666666666666666, size.dtype)
    zeta = power * two_thirds
    if size.dtype == DTYPE:
        root_low = tl.fma(fn.neg(root), root, size) * (0.5 * inverse_root)
        power_low = tl.fma(size, root_low, tl.fma(size, root, fn.neg(power)))
        return zeta, (tl.fma(zeta, fn.const(-1.5, DTYPE), power) + power_low) * two_thirds
    else:
        return zeta, tl.full(size.shape, 0, size.dtype)


@triton.jit
def _wave(x: tl.tensor, zeta: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """sin(zeta + pi / 4 + shift), the oscillating factor of Ai for a negative x."""
    huge = large_angles.is_huge(zeta) & (x < 0)
    quarter = fn.const(0.25, zeta.dtype)
    wave = large_angles.sine(zeta, quarter, shift, x.dtype)
    if fn.anywhere(huge):
        size = tl.abs(x).to(tl.float64)
        thrice = 2 * size * libdevice.sqrt(size)
        if x.dtype.is_fp64():
            rough = libdevice.sin(thrice / 3 + 0.7853981633974483)
        else:
            angle = trigonometry.wrapped(thrice * 0.3333333333333333).to(zeta.dtype)
            rough = large_angles.sine(angle, quarter, fn.const(0, zeta.dtype), x.dtype)
            # torch's phase overflows here.
            rough = tl.where(thrice.to(tl.float32) == float("inf"), float("nan"), rough)
        wave = tl.where(huge, rough, wave)
    return wave

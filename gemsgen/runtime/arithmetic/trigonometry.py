"""Sine and cosine where libdevice's are too slow.

libdevice tests each element for a huge argument, and the branches leave no room to overlap work. Here
only a tile that holds a huge argument pays for the long range reduction. In float32 `sin` and `cos` share
most of their work, which helps a backward kernel that needs both.
"""

from __future__ import annotations

from ..lang import libdevice, tl, triton
from . import functions as fn


@triton.jit
def fast_sin(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """A cheaper sine for results that are halves. FAST is as in `fast.py`."""
    return _for_halves(x) if FAST and x.dtype.is_fp32() else libdevice.sin(x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return _turned(x, 0) if x.dtype.is_fp32() else libdevice.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return _turned(x, 1) if x.dtype.is_fp32() else libdevice.cos(x)


@triton.jit
def wrapped(angle: tl.tensor) -> tl.tensor:
    """A float64 angle modulo 2 pi. This adds about as much error as rounding the angle already did."""
    return _fraction(angle * 0.15915494309189535) * 6.283185307179586


@triton.jit
def wrapped_exactly(angle: tl.tensor) -> tl.tensor:
    """An angle modulo 2 pi, as a float64 that is accurate however large the angle is."""
    if angle.dtype.is_fp64():
        return libdevice.atan2(libdevice.sin(angle), libdevice.cos(angle))
    else:
        # 1 / (2 pi) in parts of 29 bits, whose products with a float32 are exact.
        wide = angle.to(tl.float64)
        turns = _fraction(wide * 0.15915494319051504) + _fraction(wide * -9.861970550091581e-11)
        turns += _fraction(wide * -8.151878527836852e-20) + _fraction(wide * 5.666494517031503e-29)
        turns += _fraction(wide * -4.6390169669477666e-38) + wide * -1.7578597149294784e-47
        return _fraction(turns) * 6.283185307179586


@triton.jit
def _fraction(x: tl.tensor) -> tl.tensor:
    return x - libdevice.nearbyint(x)


@triton.jit
def _reduced(x: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """Returns k and r with x = k * TURN * pi + r. Only the low bits of k mean anything."""
    rounded = tl.fma(x, 0.3183098861837907 / TURN, 12582912.0)  # 1.5 * 2**23 leaves no fraction
    k = rounded - 12582912.0
    # Pi in three parts. All are positive, so that -0.0 stays as it is.
    r = tl.fma(k, -1.5099578831723193e-07 * TURN, tl.fma(k, -3.141592502593994 * TURN, x))
    low_bits, r = rounded.to(tl.int32, bitcast=True), tl.fma(k, -1.078060505991553e-14 * TURN, r)
    if fn.largest(tl.abs(x).to(tl.int32, bitcast=True)) > 0x47800000:  # the bits of 65536
        turns = wrapped_exactly(x) * (0.3183098861837907 / TURN)
        huge = tl.abs(x) > 65536
        low_bits = tl.where(huge, libdevice.nearbyint(turns).to(tl.int32), low_bits)
        r = tl.where(huge, (_fraction(turns) * (3.141592653589793 * TURN)).to(tl.float32), r)
    return low_bits, r


@triton.jit
def _turned(x: tl.tensor, QUARTERS: tl.constexpr) -> tl.tensor:
    """sin(x + QUARTERS * pi / 2), from minimax fits of both functions up to pi / 4."""
    k, r = _reduced(x, 0.5)
    square = r * r
    odd = tl.fma(tl.fma(square, -0.000195087283, 0.0083321128), square, -0.166666538)
    even = tl.fma(tl.fma(square, 2.44256717e-05, -0.00138872513), square, 0.0416666456)
    sine = tl.fma(tl.fma(odd, square, 0.0), r, r)
    cosine = tl.fma(tl.fma(even, square, -0.5), square, 1.0)
    bits = tl.where((k & 1) == QUARTERS, sine, cosine).to(tl.int32, bitcast=True)
    return (bits ^ (((k + QUARTERS) & 2) << 30)).to(tl.float32, bitcast=True)


@triton.jit
def _for_halves(x: tl.tensor) -> tl.tensor:
    """sin(x) to 3 ulps, from one minimax fit up to pi / 2, which is lowered so that it never passes 1."""
    k, r = _reduced(x, 1.0)
    square = r * r
    odd = fn.horner(square, (2.60478646e-06, -0.000198092748, 0.00833306089, -0.166666597))
    bits = (r * tl.fma(odd, square, 1.0)).to(tl.int32, bitcast=True)
    return (bits ^ (k << 31)).to(tl.float32, bitcast=True)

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
    return _mended(x, _for_halves(x), False) if FAST and x.dtype.is_fp32() else libdevice.sin(x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return _mended(x, _turned(x, 0), False) if x.dtype.is_fp32() else libdevice.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return _mended(x, _turned(x, 1), True) if x.dtype.is_fp32() else libdevice.cos(x)


@triton.jit
def _mended(x: tl.tensor, result: tl.tensor, COSINE: tl.constexpr) -> tl.tensor:
    """Replaces `result` with libdevice's where `x` is too large for `_reduced`."""
    huge = tl.abs(x) > 65536
    if fn.anywhere(huge):
        result = tl.where(huge, libdevice.cos(x) if COSINE else libdevice.sin(x), result)
    return result


@triton.jit
def _reduced(x: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """Returns k and r with x = k * TURN * pi + r. Only the low bits of k mean anything."""
    rounded = tl.fma(x, 0.3183098861837907 / TURN, 12582912.0)  # 1.5 * 2**23 leaves no fraction
    k = rounded - 12582912.0
    # Pi in three parts. All are positive, so that -0.0 stays as it is.
    r = tl.fma(k, -1.5099578831723193e-07 * TURN, tl.fma(k, -3.141592502593994 * TURN, x))
    return rounded.to(tl.int32, bitcast=True), tl.fma(k, -1.078060505991553e-14 * TURN, r)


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
    """sin(x), only as accurately as a half needs."""
    k, r = _reduced(x, 1.0)
    square = r * r
    odd = tl.fma(tl.fma(square, -0.000185161611, 0.00831349008), square, -0.166658014)
    bits = (r * tl.fma(odd, square, 1.0)).to(tl.int32, bitcast=True)
    return (bits ^ (k << 31)).to(tl.float32, bitcast=True)

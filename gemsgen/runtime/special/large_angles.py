"""The sine of a large angle plus a small one, without the rounding of their sum that would move its zeros.

Operands are widened as in `series.py`.
"""

from __future__ import annotations

from ..arithmetic import functions as fn
from ..lang import tl, triton
from . import bessel_fits as fits


@triton.jit
def sine(angle: tl.tensor, half_turns: tl.tensor, shift: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """sin(angle + half_turns * pi + shift), for `half_turns` a multiple of 1/4 and a `shift` below 0.2.

    The angle must not be one for which `is_huge` holds.
    """
    turned = tl.fma(angle, fn.const(0.3183098861837907, angle.dtype), half_turns)
    # Adding 1.5 * 2**23, or 1.5 * 2**52, leaves the nearest integer in the low bits. Pi is in two parts.
    if angle.dtype.is_fp32():
        rounded = turned + 12582912.0
        k = (rounded - 12582912.0) - half_turns
        r = tl.fma(k, 8.742277657347586e-08, tl.fma(k, -3.1415927410125732, angle))
        sign = rounded.to(tl.int32, bitcast=True) << 31
    else:
        rounded = turned + 6755399441055744.0
        k = (rounded - 6755399441055744.0) - half_turns
        r = tl.fma(k, fn.const(-3.141592653589793, tl.float64), angle)
        r = tl.fma(k, fn.const(-1.2246467991473532e-16, tl.float64), r)
        sign = rounded.to(tl.int64, bitcast=True) << 63
    r += shift
    bits = (r * fits.sinc(r * r, DTYPE)).to(sign.dtype, bitcast=True)
    return (bits ^ sign).to(angle.dtype, bitcast=True)


@triton.jit
def is_huge(angle: tl.tensor) -> tl.tensor:
    """Whether an angle, which must not be negative, is too large for `sine`."""
    return angle > (65536.0 if angle.dtype.is_fp32() else 281474976710656.0)

"""Arithmetic at the precision that a result needs, for the Bessel and Airy functions and the polynomials.

These work in a dtype wider than their result's, if there is one: float32 for halves, and float64 for float32.
DTYPE is always the dtype that the operand had before `widened`.
"""

from __future__ import annotations

from ..arithmetic import hardware
from ..arithmetic.functions import horner
from ..lang import libdevice, tl, triton


@triton.jit
def widened(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`x` in the working dtype: float64, unless FAST (see `arithmetic/fast.py`) says that float32 will do."""
    return x if FAST else x.to(tl.float64)


@triton.jit
def inverse(x: tl.tensor, inverse_root: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """1 / x, as the square of 1 / sqrt(x). A float64 result has no bits to spare for that, so it divides."""
    return 1.0 / x if DTYPE.is_fp64() else inverse_root * inverse_root


@triton.jit
def log(x: tl.tensor, inverse_root: tl.tensor) -> tl.tensor:
    """log(x) in the working dtype, from an `x` that is not widened and its widened 1 / sqrt(x).

    For halves only the absolute error is small, not the relative one.
    """
    if inverse_root.dtype.is_fp32():
        return hardware.log2(inverse_root) * -1.3862943611198906  # the root is never subnormal
    else:
        return libdevice.log(x).to(tl.float64)


@triton.jit
def polynomial(
    t: tl.tensor, DTYPE: tl.constexpr, HALF: tl.constexpr, SINGLE: tl.constexpr, DOUBLE: tl.constexpr
) -> tl.tensor:
    """A polynomial in `t`, with the coefficients for the result's precision, highest power first."""
    if t.dtype.is_fp32():
        return horner(t, HALF)
    elif DTYPE.is_fp32():
        return horner(t, SINGLE)
    else:
        return horner(t, DOUBLE)

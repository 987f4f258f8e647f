"""Arithmetic at the precision that a result needs, for Bessel's functions and their kin.

These work in a dtype wider than their result's, if there is one: float32 for halves, and float64 for
float32. DTYPE is always the operand's, from before it was widened.
"""

from __future__ import annotations

from ..arithmetic import hardware
from ..arithmetic.functions import horner
from ..lang import libdevice, tl, triton


@triton.jit
def widened(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """FAST is as in `fast.py`."""
    return x if FAST else x.to(tl.float64)


@triton.jit
def inverse(x: tl.tensor, inverse_root: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """1 / x. Only float64 has no spare bits to pay for squaring the root."""
    return 1.0 / x if DTYPE.is_fp64() else inverse_root * inverse_root


@triton.jit
def log(x: tl.tensor, inverse_root: tl.tensor) -> tl.tensor:
    """Of an operand that is not widened. For halves it is the absolute error that is small."""
    if inverse_root.dtype.is_fp32():
        return hardware.log2(inverse_root) * -1.3862943611198906  # the root is never subnormal
    else:
        return libdevice.log(x).to(tl.float64)


@triton.jit
def polynomial(
    t: tl.tensor, DTYPE: tl.constexpr, HALF: tl.constexpr, SINGLE: tl.constexpr, DOUBLE: tl.constexpr
) -> tl.tensor:
    """There are coefficients for each precision of the result, with the highest power's first."""
    if t.dtype.is_fp32():
        return horner(t, HALF)
    elif DTYPE.is_fp32():
        return horner(t, SINGLE)
    else:
        return horner(t, DOUBLE)

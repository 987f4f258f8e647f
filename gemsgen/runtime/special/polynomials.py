"""The classical orthogonal polynomials, by their recurrences in the degree (DLMF 18.9.1).

A recurrence runs in the operands' dtype and fuses what CUDA fuses, so that it overflows as torch's does:
to infinity, and a step or two later to NaN. The degree is truncated, and one that is negative or NaN gives 0.
FAST is as in `arithmetic/fast.py`.
"""

from __future__ import annotations

from ..arithmetic import functions as fn, trigonometry
from ..lang import libdevice, tl, triton
from . import large_angles, series


@triton.jit
def chebyshev_polynomial_t(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "T", SHIFTED=False, MOST_STEPS=6, FAST=FAST)


@triton.jit
def chebyshev_polynomial_u(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "U", SHIFTED=False, MOST_STEPS=8, FAST=FAST)


@triton.jit
def chebyshev_polynomial_v(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "V", SHIFTED=False, MOST_STEPS=8, FAST=FAST)


@triton.jit
def chebyshev_polynomial_w(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "W", SHIFTED=False, MOST_STEPS=8, FAST=FAST)


@triton.jit
def shifted_chebyshev_polynomial_t(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "T", SHIFTED=True, MOST_STEPS=6, FAST=FAST)


@triton.jit
def shifted_chebyshev_polynomial_u(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "U", SHIFTED=True, MOST_STEPS=6, FAST=FAST)


@triton.jit
def shifted_chebyshev_polynomial_v(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "V", SHIFTED=True, MOST_STEPS=6, FAST=FAST)


@triton.jit
def shifted_chebyshev_polynomial_w(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _chebyshev(x, degree, "W", SHIFTED=True, MOST_STEPS=4, FAST=FAST)


@triton.jit
def hermite_polynomial_h(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    x, degree = fn.alike(x, degree)
    return _recurrence(x + x, x + x, degree, "H", 129 if x.dtype.is_fp32() else 513)


@triton.jit
def hermite_polynomial_he(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    x, degree = fn.alike(x, degree)
    return _recurrence(x, x, degree, "He", 129 if x.dtype.is_fp32() else 513)


@triton.jit
def laguerre_polynomial_l(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    x, degree = fn.alike(x, degree)
    return _recurrence(1 - x, 1 - x, tl.where((x == 0) & (degree > 0), 0.0, degree), "L", 2147483648.0)


@triton.jit
def legendre_polynomial_p(x: tl.tensor, degree: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    x, degree = fn.alike(x, degree)
    # At 1 and -1 only the parity matters.
    degree = tl.where((tl.abs(x) == 1) & (degree > 0), _is_odd(degree).to(x.dtype), degree)
    return _recurrence(x, x, degree, "P", 2147483648.0)


@triton.jit
def _recurrence(
    first: tl.tensor, factor: tl.tensor, degree: tl.tensor, FAMILY: tl.constexpr, NAN_FROM: tl.constexpr
) -> tl.tensor:
    """Runs a family's recurrence up to `degree`. A degree of NAN_FROM or more gives NaN.

    `first` is the polynomial of degree 1, and `factor` is the part of a step that depends on x. torch limits
    the degree only for Hermite's. By 2**31 steps the others have overflowed, or have kept torch busy for
    minutes.
    """
    steps = tl.where((degree > 0) & (degree < NAN_FROM), degree, 0.0).to(tl.int32)
    before, last, result = tl.full(first.shape, 1, first.dtype), first, first
    k = tl.full([], 1, tl.int32)
    longest = fn.largest(steps)
    while k < longest:
        # An element that is NaN stays NaN, and needs no more steps. Looking for those takes a vote, which is
        # too slow to do at every step.
        pause = k + tl.minimum(longest - k, 64)
        while k < pause:
            before, last = last, _step(factor, k.to(first.dtype), last, before, FAMILY)
            result = tl.where(k < steps, last, result)
            k += 1
        if k < longest:
            longest = fn.largest(tl.where(result == result, steps, 0))
    result = tl.where(degree >= 1, result, (degree > -1).to(first.dtype))
    return tl.where(degree >= NAN_FROM, float("nan"), result)


@triton.jit
def _step(
    factor: tl.tensor, k: tl.tensor, last: tl.tensor, before: tl.tensor, FAMILY: tl.constexpr
) -> tl.tensor:
    """The polynomial of degree k + 1, from those of degree k (`last`) and k - 1 (`before`)."""
    if FAMILY == "H":
        return tl.fma(factor, last, before * (k * -2.0))
    elif FAMILY == "He":
        return tl.fma(factor, last, before * fn.neg(k))
    elif FAMILY == "L":
        return fn.div(tl.fma(factor + (k + k), last, before * fn.neg(k)), k + 1)
    elif FAMILY == "P":
        return fn.div(tl.fma(factor * (k + k + 1), last, before * fn.neg(k)), k + 1)
    else:
        return tl.fma(factor, last, fn.neg(before))


@triton.jit
def _chebyshev(
    x: tl.tensor,
    degree: tl.tensor,
    KIND: tl.constexpr,
    SHIFTED: tl.constexpr,
    MOST_STEPS: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """For an argument from -1 to 1, a degree above MOST_STEPS takes the closed form, as it does in torch."""
    x, degree = fn.alike(x, degree)
    y = x + x - 1 if SHIFTED else x
    if KIND == "T":
        first = y
    elif KIND == "U":
        first = y + y
    else:
        first = y + y + (1 if KIND == "W" else -1)
    closed = (tl.abs(y) <= 1) & (degree >= MOST_STEPS + 1)
    result = _recurrence(first, y + y, tl.where(closed, 0.0, degree), "T", 2147483648.0)
    if fn.anywhere(closed):
        wide = series.widened(x, FAST)
        inside = _inside(wide + wide - 1 if SHIFTED else wide, degree, KIND)
        result = tl.where(closed, inside, result)
        ends = closed & (tl.abs(y) == 1)
        if fn.anywhere(ends):
            result = tl.where(ends, _at_ends(y, degree, KIND), result)
    return result


@triton.jit
def _inside(wide: tl.tensor, degree: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The closed forms of DLMF 18.5.1 to 18.5.4. x is widened, as the degree multiplies acos(x)'s error."""
    # Near x = -1, acos(x) is close to pi and its distance from pi is lost to rounding, so -x is used instead.
    # That swaps V and W.
    mirrored = wide < -0.5
    n = libdevice.trunc(tl.minimum(degree, 9223372036854775808.0)).to(wide.dtype)
    if KIND == "T":
        half_turns = fn.const(0.5, wide.dtype)
    elif KIND == "U":
        n += 1
        half_turns = fn.const(0, wide.dtype)
        scale = libdevice.rsqrt(tl.fma(fn.neg(wide), wide, fn.const(1, wide.dtype)))
    else:
        n += 0.5
        half_turns = tl.where(mirrored == (KIND == "W"), 0.5, 0.0).to(wide.dtype)
        scale = libdevice.rsqrt(0.5 + wide * (0.5 if KIND == "V" else -0.5))
    angle = n * libdevice.acos(tl.where(mirrored, fn.neg(wide), wide))
    huge = large_angles.is_huge(angle)
    if fn.anywhere(huge):
        angle = tl.where(huge, trigonometry.wrapped(angle.to(tl.float64)).to(wide.dtype), angle)
    value = large_angles.sine(angle, half_turns, fn.const(0, wide.dtype), degree.dtype)
    result = (value if KIND == "T" else value * scale).to(degree.dtype)
    return tl.where(mirrored & _is_odd(degree), fn.neg(result), result)


@triton.jit
def _at_ends(x: tl.tensor, degree: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The value at x = 1 or -1, in int64 arithmetic that wraps as torch's does."""
    fits = tl.abs(degree) < 9223372036854775808.0
    n = tl.where(fits, tl.where(fits, degree, 0.0).to(tl.int64), 0x7FFFFFFFFFFFFFFF)
    if KIND == "T":
        size = tl.full(n.shape, 1, tl.int64)
    elif KIND == "U":
        size = n + 1
    else:
        size = tl.where((x > 0) == (KIND == "W"), n + n + 1, 1)
    return tl.where((x < 0) & ((n & 1) == 1), 0 - size, size).to(x.dtype)


@triton.jit
def _is_odd(degree: tl.tensor) -> tl.tensor:
    """Whether the degree is odd. CUDA converts one too large for int64 to the largest, which is odd."""
    return (degree - 2 * libdevice.trunc(degree * 0.5) >= 1) | (degree >= 9223372036854775808.0)

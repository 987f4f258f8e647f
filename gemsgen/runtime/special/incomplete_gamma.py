"""The regularised incomplete gamma functions, P(a, x) and Q(a, x) = 1 - P(a, x).

FAST is as in `arithmetic/fast.py`. Without it float32 is computed in float64. The coefficients come from
gemsgen's tools/fit_gamma.py.

Each loop has a fixed length, so that a result does not depend on the other elements of its tile.
"""

from __future__ import annotations

from ..arithmetic import functions as fn
from ..arithmetic.functions import horner
from ..lang import libdevice, tl, triton


@triton.jit
def gammainc(a: tl.tensor, x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _by_dtype(a, x, False, FAST)


@triton.jit
def gammaincc(a: tl.tensor, x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _by_dtype(a, x, True, FAST)


@triton.jit
def _by_dtype(a: tl.tensor, x: tl.tensor, UPPER: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    a, x = fn.alike(a, x)
    if FAST and x.dtype.is_fp32():
        result = _finite(a, x, UPPER, 16)
    elif x.dtype.is_fp32():
        result = _finite(a.to(tl.float64), x.to(tl.float64), UPPER, 24).to(tl.float32)
    else:
        result = _finite(a, x, UPPER, 53)
    # As in eager, a 0 or an infinity in one operand mostly decides the result even if the other is NaN.
    empty = (x == 0) | (a == float("inf"))
    full = (a == 0) | (x == float("inf"))
    result = tl.where(empty | full, (empty if UPPER else full).to(x.dtype), result)
    undefined = (a < 0) | (x < 0) | (empty & full) | ((a == 0) & (x != x))
    return tl.where(undefined, float("nan"), result)


@triton.jit
def _finite(a: tl.tensor, x: tl.tensor, UPPER: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Q(a, x) if UPPER, and otherwise P(a, x), to about BITS bits, for positive and finite operands.

    It finds P left of the distribution's middle and Q right of it, so that 1 minus either does not cancel.
    """
    STEPS: tl.constexpr = 104 if BITS == 53 else 32 if BITS == 24 else 20
    TERMS: tl.constexpr = 19 if BITS == 53 else 12 if BITS == 24 else 8
    left = x < tl.maximum(a, 1.0)
    close = (a >= 1) & (x >= a * 0.5) & (x * 0.5 <= a)
    ratio, distance = tl.where(a < 1, x, x / a), tl.where(a < 1, x, x - a)
    log = libdevice.log(ratio)
    decay = tl.where(close, _decay_near_peak(a, x), tl.fma(fn.neg(a), log, distance))
    # 1 / gamma(1 + a) - 1, for a below 1
    excess = a * horner(a - 0.5, (
        -6.992674031000851e-10, 1.718034464052509e-08, -9.791352326320023e-08, 1.0701083488655481e-07,
        2.1027682881012655e-06, -1.4948213498111497e-05, 3.282929738152374e-05, 0.00013594297485081477,
        -0.0011787017403857092, 0.0027100823125890965, 0.005257856670427106, -0.04478409770374363,
        0.07335890909958107, 0.13842257149414397, -0.5958657212726165, 0.2567583341910252,
    ))  # fmt: skip
    stirling = horner(1 / a - 0.5, (
        1.993022221349733e-05, 2.343415291673466e-06, -4.6790036990778114e-05, 2.1339383507002454e-05,
        2.198568339333538e-05, -2.1109141983284753e-05, 9.388019690098162e-06, -7.889350525784343e-06,
        4.026641366454535e-06, 5.460596377921295e-06, -1.4632100896163911e-05, 1.8675579587764203e-05,
        -1.3548679256453886e-05, -3.781414539955913e-06, 3.144245773121522e-05, -5.584827361820953e-05,
        4.160817980634867e-05, 7.542937832223235e-05, -0.0003453388395889065, 0.000447049990391829,
        0.00258280737106386, -0.031178447514342178, 0.3827859860416437,
    ))  # fmt: skip
    density = libdevice.exp(fn.neg(decay))
    if BITS == 53:
        # With no wider type, a large logarithm's rounding would show. From a = 200 the result is 0 here.
        tiny = (x < 0.0009765625) & (a < 200)
        if fn.anywhere(tiny):
            root = libdevice.pow(ratio, a * 0.5)
            density = tl.where(tiny, root * libdevice.exp(fn.neg(distance)) * root, density)
    # x**a exp(-x) / gamma(1 + a)
    factor = density * tl.where(a < 1, 1 + excess, stirling / fn.sqrt(a))
    part = tl.where(factor == 0, 0.0, factor * _series_or_fraction(a, x, left, STEPS))
    slow = close & (a >= 12)
    if fn.anywhere(slow):
        eta = fn.sqrt(decay / a * 2) * tl.where(left, -1.0, 1.0)
        correction = factor * _temme_series(a, eta, (
            -5.139111834242572e-16, 2.8534893807047445e-14, -1.392388722418162e-13, 3.371763262400985e-13,
            1.1004392031956135e-13, -5.0276692801141755e-12, 2.4361948020667415e-11, -5.830772132550426e-11,
            -2.5514193994946248e-11, 9.14769958223679e-10, -4.382036018453353e-09, 1.0261809784240309e-08,
            6.707853543401498e-09, -1.7665952736826078e-07, 8.296711340953087e-07, -1.85406221071516e-06,
            -2.185448510679992e-06, 3.919263178522438e-05, -0.0001787551440329218, 0.0003527336860670194,
            0.0011574074074074073, -0.014814814814814815, 0.08333333333333333, -0.3333333333333333,
        ))  # fmt: skip
        uniform = tl.fma(libdevice.erfc(fn.sqrt(decay)), 0.5, tl.where(left, fn.neg(correction), correction))
        part = tl.where(slow, uniform, part)
    part = fn.minimum(part, 1.0)
    result = tl.where(left == UPPER, 1 - part, part)
    if UPPER:
        small = (a < 1) & left  # the exception: for a small a, P is close to 1 here
        if fn.anywhere(small):
            result = tl.where(small, _upper_near_zero(a, x, log, excess, TERMS), result)
    return result


@triton.jit
def _decay_near_peak(a: tl.tensor, x: tl.tensor) -> tl.tensor:
    """x - a - a log(x / a) without its cancellation, by log(x / a) = 2 atanh(u)."""
    u = (x - a) * 0.25 / (x * 0.25 + a * 0.25)
    square = u * u
    rest = horner(square, (
        0.15630577800918283, 0.07492143795548645, 0.1084517839488174, 0.1173427906130279, 0.13335178631449304,
        0.15384543964860545, 0.18181819897962714, 0.2222222219823677, 0.285714285716001, 0.39999999999999525,
        0.6666666666666666,
    ))  # fmt: skip
    return u * tl.fma(a * square, fn.neg(rest), x - a)


@triton.jit
def _series_or_fraction(a: tl.tensor, x: tl.tensor, left: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """P's series (DLMF 8.7.1) on the left, and the even part of Q's fraction (8.9.2) on the right.

    Evaluated from the last term backwards, both take one division a step, and rounding errors die away.
    """
    base = tl.where(left, a, x - a + 1)
    t = tl.full(x.shape, 0, x.dtype)
    k = tl.full([], STEPS, x.dtype)
    for _ in range(STEPS):
        t = tl.where(left, tl.fma(x, t, x), k * (a - k)) / (base + tl.where(left, k, t + 2 * k))
        k -= 1
    return tl.where(left, 1 + t, a / (base + t))


@triton.jit
def _temme_series(a: tl.tensor, eta: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    """The sum in the uniform expansion for a large a (DLMF 8.12), as one power series in eta.

    Its coefficients are b(m) = f(m + 1) + (m + 2) b(m + 2) / a, where f are those of eta / (x / a - 1).
    """
    inverse = 1 / a
    total = tl.full(a.shape, 0, a.dtype)
    last, before = total, total
    for i in tl.static_range(len(COEFFICIENTS)):
        weight = inverse * (len(COEFFICIENTS) + 1 - i)
        last, before = tl.fma(before, weight, tl.full(a.shape, COEFFICIENTS[i], a.dtype)), last
        total = tl.fma(total, eta, last)
    return total


@triton.jit
def _upper_near_zero(
    a: tl.tensor, x: tl.tensor, log: tl.tensor, excess: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """Q by DLMF 8.7.3, with the first term subtracted from 1 in a way that does not cancel."""
    t = tl.full(x.shape, 0, x.dtype)
    k = tl.full([], TERMS, x.dtype)
    for _ in range(TERMS):
        t = x * (-1 / k) * (1 / (a + k) + t)
        k -= 1
    growth = libdevice.expm1(a * log)
    first = tl.fma(growth, excess, growth + excess)  # x**a / gamma(1 + a) - 1
    return fn.neg(tl.fma(tl.fma(first, t, t), a, first))

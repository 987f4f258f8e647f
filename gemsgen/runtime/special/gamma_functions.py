"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function.

FAST is as in `arithmetic/fast.py`. Without it float32 is computed in float64, except in `gradient_digamma`,
and in `lgamma`, which calls libdevice as eager does. The coefficients are from gemsgen's tools/fit_gamma.py.

Each function is first evaluated at y = 1 + |x|, with a polynomial in 1 / y. From there one step of the
recurrence leads to a positive x, and the reflection formula to a negative one (DLMF 5.5 and 5.15).
"""

from __future__ import annotations

from ..arithmetic import functions as fn, hardware, powers
from ..arithmetic.functions import horner
from ..lang import libdevice, tl, triton


@triton.jit
def lgamma(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        return _lgamma_for_halves(x)
    else:
        return libdevice.lgamma(x)


@triton.jit
def digamma(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        y = 1 + tl.abs(x)
        r = hardware.reciprocal(y)
        rest = horner(r, (
            0.000476248773, -0.000754441414, -0.00280250722, 0.00935945074, -0.000171600272, -0.0833226432,
            -0.500000109,
        ))  # fmt: skip
        result = tl.fma(hardware.log2(y), 0.6931471805599453, tl.fma(r, rest, fn.neg(_pole(x))))
        offset = _past_zero(x)  # at that zero the terms above cancel
        near = offset * horner(offset, (0.258645069, -0.442885226, 0.967672229))
        result = tl.where(tl.abs(offset) < 0.03125, near, result)
    else:
        wide = x.to(tl.float64)
        y = 1 + tl.abs(wide)
        r = 1 / y
        rest = horner(r - 0.5, (
            0.0022295646043930116, -0.0013677087368439461, -0.0030358610572409047, 0.0024246543633948984,
            0.000985964980796806, -0.0011227114212289835, 2.545487075141019e-05, -7.699727840518117e-05,
            0.00032738424529520413, -0.00018171351312000123, -5.989719016134186e-05, 0.0002355446401396488,
            -0.0003284217113942787, 0.00029648757331801856, -0.00010835782496966484, -0.0002089420552638578,
            0.0005428942704460572, -0.0006709171602176241, 0.0002656110078376737, 0.000983537451271408,
            -0.0028775480562173196, 0.0030199349035608786, 0.009166474344403262, -0.07802115293989857,
            -0.5407256909229563,
        ))  # fmt: skip
        result = (tl.fma(r, rest, libdevice.log(y)) - _pole(wide)).to(x.dtype)
    return tl.where((x < 0) & (x == libdevice.nearbyint(x)), float("nan"), result)


@triton.jit
def gradient_digamma(x: tl.tensor) -> tl.tensor:
    """`digamma` with no float64 for a float32, and within 4 ulps if that is positive."""
    if x.dtype.is_fp32():
        positive = tl.where(x < 0, 1 - x, x)
        # Each term is its change from digamma's positive zero. Those have one sign, so they do not cancel.
        result = libdevice.log1p(_past_zero(positive) * 0.406234539)
        capped = tl.minimum(positive, 1e30)  # where the other terms have reached their limits
        r = hardware.reciprocal(1 + capped)
        rest = horner(r, (
            -0.000377938862, 0.00194151122, -0.00368277229, -0.0011817707, 0.0333245139, 0.216658035,
        ))  # fmt: skip
        result = tl.fma(_past_zero(capped) * r, rest, result)
        result += fn.gradient_div(_past_zero(capped) * 0.684166672, capped)
        if fn.anywhere(x < 0):
            reflected = tl.where(x == libdevice.nearbyint(x), float("nan"), result - _pole(x))
            result = tl.where(x < 0, reflected, result)
        return result
    else:
        return digamma(x, False)


@triton.jit
def trigamma(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        wide = x
        r = 1 / (1 + tl.abs(x))
        rest = horner(r, (0.0117781444, -0.0316854216, -0.0021542941, 0.167013206, 0.499992782))
    else:
        wide = x.to(tl.float64)
        r = 1 / (1 + tl.abs(wide))
        rest = horner(r - 0.5, (
            0.026335047818868224, -0.04752724835970402, 0.002215609804004748, 0.04637588534063516,
            -0.027960381473934637, -0.005892055172713967, 0.007919760872439618, -0.0002633731209656344,
            0.0013755006955347617, -0.0042903962171656025, 0.003879384733997774, -0.0018901439134921512,
            -0.00013790385392918248, 0.00183483781994525, -0.002834397947524267, 0.002779170596284703,
            -0.0015902811460939922, -0.0004413278066112035, 0.0026313356870616375, -0.003945704878617853,
            0.0031957570297133833, 0.0004889305132795682, -0.006698057689410327, 0.011928896683711599,
            -0.006324643502034567, -0.03202932538870013, 0.14687583153539416, 0.5797362673929057,
        ))  # fmt: skip
    shifted = tl.fma(r * rest, r, r)
    pole = _pole(wide)
    # (pi / sin(pi x))**2 = (pi cot(pi x))**2 + pi**2.
    result = tl.fma(pole, pole, tl.where(x < 0, 9.869604401089358 - shifted, shifted)).to(x.dtype)
    whole = (x < 0) & (x == libdevice.nearbyint(x))
    if fn.anywhere(whole):
        # Eager misses these poles and gives a finite value, as it rounds pi * x. This does the same.
        pi = fn.const(3.141592653589793, x.dtype)
        sine = libdevice.sin(pi * x)
        result = tl.where(whole, fn.div(pi * pi, sine * sine) - shifted.to(x.dtype), result)
    return result


@triton.jit
def zeta(s: tl.tensor, q: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    s, q = fn.alike(s, q)
    if FAST and q.dtype.is_fp32():
        return _zeta(s, q, 16)
    elif q.dtype.is_fp32():
        return _zeta(s.to(tl.float64), q.to(tl.float64), 24).to(tl.float32)
    else:
        return _zeta(s, q, 53)


@triton.jit
def mvlgamma(x: tl.tensor, count: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """torch's mvlgamma without its constant term. The terms can cancel, so FAST is ignored."""
    return _over_halves(x, count, False)


@triton.jit
def mvdigamma(x: tl.tensor, count: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    return _over_halves(x, count, True)


@triton.jit
def _over_halves(x: tl.tensor, count: tl.tensor, DERIVATIVE: tl.constexpr) -> tl.tensor:
    """f(x) + f(x - 1/2) + f(x - 1) + ..., to `count` terms, where f is lgamma or its derivative."""
    _, steps = fn.alike(tl.full([], 0, x.dtype), count)
    total = tl.full(x.shape, 0, tl.float64)
    left = fn.largest(steps).to(tl.int32)
    while left > 0:
        left -= 1
        at = x - left.to(x.dtype) * 0.5
        total += (digamma(at, False) if DERIVATIVE else libdevice.lgamma(at)).to(tl.float64)
    return total.to(x.dtype)


@triton.jit
def _lgamma_for_halves(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    y = 1 + size
    rest = horner(hardware.reciprocal(y), (
        -0.00014790357, 0.000379104441, 0.000405746166, -0.00293401768, 2.68718596e-05, 0.0833316354,
        0.418938551,
    ))  # fmt: skip
    shifted = tl.fma(size + 0.5, tl.fma(hardware.log2(y), 0.6931471805599453, -1.0), rest)
    # The cap keeps infinity from cancelling.
    result = tl.fma(hardware.log2(tl.minimum(size, 1e30)), -0.6931471805599453, shifted)
    # Next to a zero the terms cancel, so there the zeros are factored out.
    offset = x - 1.5
    near = horner(offset, (
        0.00704459103, -0.012084416, 0.0164670501, -0.0307599773, 0.0629278157, -0.145987166, 0.483128951,
    ))  # fmt: skip
    near = tl.fma((x - 1) * (x - 2), near, 0.0)  # the sum turns -0.0 into 0.0
    result = tl.where(tl.abs(offset) < 0.625, near, result)
    unusual = x < 1.1754943508222875e-38
    if fn.anywhere(unusual):
        whole = libdevice.nearbyint(x)
        f = x - whole
        sine = tl.abs(f) * horner(f * f, (0.0247186446, -0.190441753, 0.811714843, -1.64493321, 0.999999996))
        subnormal = size < 1.1754943508222875e-38
        log = hardware.log2(tl.where(subnormal, size * 16777216.0, sine)) - tl.where(subnormal, 24.0, 0.0)
        reflected = tl.fma(log, -0.6931471805599453, fn.neg(shifted))
        offset = x + 2.5
        near = horner(offset, (
            287.209714, 52.1708198, 31.5476589, -5.64115418, 9.45750587, -2.0187793, 5.28398999,
        ))  # fmt: skip
        near *= (offset - 0.0429752618) * (offset + 0.247682647)
        reflected = tl.where(tl.abs(x + 2.6) < 0.165, near, reflected)
        result = tl.where(unusual, tl.where(x == whole, float("inf"), reflected), result)
    return result


@triton.jit
def _past_zero(x: tl.tensor) -> tl.tensor:
    """A float32 minus digamma's positive zero, which is given in two parts."""
    return (x - 1.4616321325302124) - 1.24381499e-08


@triton.jit
def _pole(x: tl.tensor) -> tl.tensor:
    """pi cot(pi x) for a negative x, and 1 / x for any other."""
    f = x - libdevice.nearbyint(x)
    square = f * f
    if x.dtype.is_fp32():
        rest = horner(square, (1.5320371, 0.383128576, 0.70668547, 0.666435741, 0.675933412, 0.710131684))
    else:
        rest = horner(square, (
            5.336813850973906, -4.6697121190000495, 3.7732941699580307, -0.4612382985070083,
            0.9434864404126334, 0.6189951266110891, 0.6725140566022644, 0.6661581784634528,
            0.6667061170202361, 0.6666980187241811, 0.6667979109624553, 0.6671967558174449,
            0.6688378672037106, 0.6758809977918955, 0.7101318663035472,
        ))  # fmt: skip
    zeros = tl.fma(f * -4, f, 1.0)
    return tl.where(x < 0, tl.fma(zeros * square, rest, zeros), 1.0) / tl.where(x < 0, f, x)


@triton.jit
def _zeta(s: tl.tensor, q: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """zeta(s, q), accurate to about BITS bits."""
    floor = libdevice.floor(q)
    mirrored = (q < 0) & (q != floor) & (s == libdevice.floor(s))
    first, rest = _euler_maclaurin(s, tl.abs(q), BITS)
    result = first + rest
    if fn.anywhere(mirrored):
        # The terms left of zero are a difference of two zetas, so no loop has to walk there from q.
        sign = tl.where(s * 0.5 == libdevice.floor(s * 0.5), 1.0, -1.0)
        firsts, rests = tl.full(q.shape, 0, q.dtype), tl.full(q.shape, 0, q.dtype)
        for part in range(3):
            start = tl.where(part == 0, q - floor, tl.where(part == 1, (floor + 1) - q, 1 - q))
            weight = tl.where(part == 0, 1.0, tl.where(part == 1, sign, 0 - sign)).to(q.dtype)
            # The parts can cancel, so their first terms are summed apart, and halves need more bits.
            first, rest = _euler_maclaurin(s, tl.abs(start), 20 if BITS == 16 else BITS)
            firsts, rests = tl.fma(weight, first, firsts), tl.fma(weight, rest, rests)
        result = tl.where(mirrored, firsts + rests, result)
    # Eager gives NaN, from 0 * inf, where s**23 overflows even float64.
    undefined = ((q < 0) & ~mirrored) | (q == float("inf")) | ((s > 2.526e13) & (result == 0))
    result = tl.where((q <= 0) & (q == floor), float("inf"), tl.where(undefined, float("nan"), result))
    return tl.where(s == 1, float("inf"), tl.where(s < 1, float("nan"), result))


@triton.jit
def _euler_maclaurin(s: tl.tensor, q: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """The first term of zeta(s, q) and the sum of the rest, for a positive q.

    TERMS terms are added up directly, and the remainder comes from DLMF 25.11.43.
    """
    TERMS: tl.constexpr = 9 if BITS == 53 else 5 if BITS == 24 else 3 if BITS == 20 else 2
    ORDER: tl.constexpr = 12 if BITS == 53 else TERMS + 1
    w = q + TERMS
    r = 1 / w
    series = _bernoulli_series(s * r, r, ORDER, (
        -1.3954464685812522e-19, 5.5090028283602295e-18, -2.174868698558062e-16, 8.586062056277845e-15,
        -3.3896802963225827e-13, 1.3382536530684679e-11, -5.284190138687493e-10, 2.08767569878681e-08,
        -8.267195767195768e-07, 3.306878306878307e-05, -0.001388888888888889, 0.08333333333333333,
    ))  # fmt: skip
    series += 0.5 - (q - (w - TERMS))  # restores what w rounded away, which s magnifies
    scale = _power(w, 1 - s, BITS)
    # The series diverges for a large s, but can overflow only where `scale` has underflowed to 0.
    total = tl.where(scale == 0, 0.0, scale * tl.fma(r, series, 1 / (s - 1)))
    term = tl.full(q.shape, 0, q.dtype)
    for k in range(TERMS):
        total += term
        term = _power(q + (TERMS - 1 - k), fn.neg(s), BITS)
    return term, total


@triton.jit
def _bernoulli_series(
    ratio: tl.tensor, r: tl.tensor, ORDER: tl.constexpr, COEFFICIENTS: tl.constexpr
) -> tl.tensor:
    """The sum of B(2k) / (2k)! * s (s + 1) ... (s + 2k - 2) * r**(2k - 1) to k = ORDER; ratio is s r."""
    total = tl.full(r.shape, COEFFICIENTS[len(COEFFICIENTS) - ORDER], r.dtype)
    for k in tl.static_range(ORDER - 1, 0, -1):
        growth = tl.fma(r, 2.0 * k - 1, ratio) * tl.fma(r, 2.0 * k, ratio)
        total = tl.fma(total, growth, tl.full(r.shape, COEFFICIENTS[len(COEFFICIENTS) - k], r.dtype))
    return total * ratio


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 24:  # float64 has the bits to spare
        return tl.where(base == 1, 1.0, libdevice.exp(exponent * libdevice.log(base)))
    else:
        return powers.power(base, exponent, BITS == 16)

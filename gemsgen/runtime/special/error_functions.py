"""The scaled error function, and the normal distribution's quantile and logarithm.

FAST is as in `arithmetic/fast.py`. Without it float32 is computed in float64. The coefficients come from
gemsgen's tools/fit_gamma.py.
"""

from __future__ import annotations

from ..arithmetic import fast, functions as fn, hardware
from ..arithmetic.functions import horner
from ..lang import libdevice, tl, triton


@triton.jit
def erfcx(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and x.dtype.is_fp32():
        positive = _erfcx_for_halves(tl.abs(x))
        twice_growth = hardware.exp2(tl.fma(x * 1.4426950408889634, x, 1.0))
        return tl.where(x < 0, twice_growth - positive, positive)
    else:
        return libdevice.erfcx(x.to(tl.float64)).to(x.dtype)


@triton.jit
def log_ndtr(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Uses ndtr(-|x|) = erfcx(|x| / sqrt(2)) / 2 * exp(-x**2 / 2), with one logarithm for both signs."""
    if FAST and x.dtype.is_fp32():
        scaled = _erfcx_for_halves(tl.abs(x) * 0.7071067811865476) * 0.5
        exponent = x * -0.5 * x
        tail = scaled * fast.exp(exponent, True)
        log = hardware.log2(tl.where(x > 0, 1 - tail, scaled))
        result = tl.fma(log, 0.6931471805599453, tl.where(x > 0, 0.0, exponent))
        return tl.where(x > 2.4, tail * tl.fma(tail, -0.5, -1.0), result)
    else:
        return _log_ndtr(x.to(tl.float64)).to(x.dtype)


@triton.jit
def ndtri(p: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """The inverse of ndtr: a polynomial in log(4 p (1 - p)), or in the tails in a root of -log(tail)."""
    if FAST and p.dtype.is_fp32():
        return _ndtri_for_halves(p)
    else:
        return _ndtri(p.to(tl.float64)).to(p.dtype)


@triton.jit
def _erfcx_for_halves(size: tl.tensor) -> tl.tensor:
    r = hardware.reciprocal(tl.fma(size, 0.125, 0.375))  # the eighth keeps it a normal float
    return r * horner(r, (
        -4.25732068e-05, 0.000351486186, -0.000435279916, 0.00180756925, 0.00251951613, 0.00955718217,
        0.0264223587, 0.0705241977,
    ))  # fmt: skip


@triton.jit
def _log_ndtr(x: tl.tensor) -> tl.tensor:
    scaled = libdevice.erfcx(tl.abs(x) * 0.7071067811865476) * 0.5
    half = x * -0.5
    exponent = half * x
    # The exponential would magnify the square's rounding error.
    lost = tl.where(x < 40, tl.fma(half, x, fn.neg(exponent)), 0.0)
    tail = tl.fma(scaled, lost, scaled) * libdevice.exp(exponent)
    rest = 1 - tail
    log = libdevice.log(tl.where(x > 0, rest, scaled))
    # The quotient restores what 1 - tail rounded away. A result of zero is -0.0.
    return tl.where(x > 0, fn.neg((tail - (1 - rest)) / rest - log), log + exponent)


@triton.jit
def _ndtri_for_halves(p: tl.tensor) -> tl.tensor:
    tail = fn.minimum(p, 1 - p)
    far = tail < 0.0078125
    log = hardware.log2(tail * tl.where(far, 16777216.0, tl.fma(tail, -4.0, 4.0)))  # 2**24 lifts subnormals
    middle = horner(log, (0.000118808759, 0.00293523143, 0.0168678551, -0.454174482, 2.50669691))
    root = tl.sqrt(24 - log)
    size = root * horner(hardware.reciprocal(root), (
        -1.45364298, 2.36755567, -2.25486082, -0.111776961, 1.17994305,
    ))  # fmt: skip
    return tl.where(far, tl.where(p < 0.5, fn.neg(size), size), (p - 0.5) * middle)


@triton.jit
def _ndtri(p: tl.tensor) -> tl.tensor:
    tail = fn.minimum(p, 1 - p)
    far = tail < 0.00048828125
    w = fn.neg(libdevice.log(tl.where(far, tail, 4 * p * (1 - p))))
    result = (p - 0.5) * horner(w - 3.125, (
        -1.0163112526444428e-21, 9.034040213212126e-21, 5.654761181920797e-20, -9.824483320682216e-19,
        1.7182838189938179e-18, 4.387113070497217e-17, -3.4551039581052785e-16, -1.1144534961732285e-16,
        1.844511659344912e-14, -1.1319374146123589e-13, -2.283085427478172e-13, 7.440253441907064e-12,
        -3.670960515511878e-11, -1.53139622698403e-10, 2.973308713816725e-09, -1.1632360335342971e-08,
        -8.22234832110089e-08, 1.1977789722554636e-06, -3.862130055059762e-06, -3.9265705727392884e-05,
        0.0005281640990812335, -0.002095023138971234, -0.017065798354534686, 0.6792699174022778,
        4.677241420053186,
    ))  # fmt: skip
    if fn.anywhere(far):
        root = libdevice.sqrt(w)
        ratio = horner(libdevice.rsqrt(root) - 0.40625, (
            283.0999473640862, -71.00792129638127, -31.85164710705042, -7.430107938878, 15.521649303991973,
            -3.0267526140374788, -0.9127259474598544, -1.2865653175331244, 1.810419245022073,
            -0.3735099218748095, -0.26361085342884405, -0.19015163263361393, 0.46933598589349695,
            -0.2795635360607803, 0.19111543449195473, -0.34239605340865586, 0.280920532316579,
            0.29234346315330745, -1.2951005750405788, -1.405701596481281, -0.49814053928619867,
            1.3544335143345152,
        ))  # fmt: skip
        size = tl.where(tail == 0, root, root * ratio)
        result = tl.where(far, tl.where(p < 0.5, fn.neg(size), size), result)
    return result

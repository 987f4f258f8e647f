"""Prints the coefficients in runtime/special/{error_functions,gamma_functions,incomplete_gamma}.py.

Each table has the highest power first. A fit interpolates at Chebyshev's nodes, which is close to minimax.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import mpmath as mp

mp.mp.dps = 60


class Fit(NamedTuple):
    """A polynomial in `x - centre` for `function(x)`."""

    function: Callable[[Any], Any]
    low: float
    high: float
    terms: int
    centre: float = 0


def erfcx_over_r(r: Any) -> Any:
    x = 8 / r - 3
    return mp.exp(x * x) * mp.erfc(x) / r


def quantile(w: Any) -> Any:
    """-ndtri(exp(-w))."""
    return mp.findroot(lambda x: mp.log(mp.ncdf(-x)) + w, mp.sqrt(2 * w))


def quantile_ratio(w: Any) -> Any:
    """ndtri(p) / (p - 1/2), where w = -log(4 p (1 - p))."""
    width = mp.sqrt(-mp.expm1(-w))
    return 2 * quantile(w + mp.log(2 + 2 * width)) / width


def stirling(r: Any) -> Any:
    """What Stirling's formula leaves of lgamma(1 / r)."""
    return mp.loggamma(1 / r) - (1 / r - 0.5) * -mp.log(r) + 1 / r - mp.log(2 * mp.pi) / 2


def without_zeros(first: Any, second: Any) -> Callable[[Any], Any]:
    return lambda x: mp.loggamma(x).real / ((x - first) * (x - second))


def digamma_rest(r: Any) -> Any:
    return (mp.digamma(1 / r) + mp.log(r)) / r


def digamma_slope(r: Any) -> Any:
    """The change in `r * digamma_rest(r)` from digamma's zero to x = 1 / r - 1, over r times that in x."""
    at_zero = 1 / (1 + DIGAMMA_ZERO)
    return (r * digamma_rest(r) - at_zero * digamma_rest(at_zero)) / (1 - r / at_zero)


def trigamma_rest(r: Any) -> Any:
    return (mp.psi(1, 1 / r) - r) / r**2


def cotangent_rest(square: Any) -> Any:
    angle = mp.pi * mp.sqrt(square)
    return (angle * mp.cot(angle) / (1 - 4 * square) - 1) / square


def temme(terms: int) -> list[Any]:
    """The Taylor series of (eta / mu - 1) / eta, where eta**2 / 2 = mu - log(1 + mu)."""
    mu = [mp.mpf(0), mp.mpf(1)]  # from mu mu' = eta (1 + mu)
    for n in range(2, terms + 2):
        mu.append(mu[n - 1] / (n + 1) - sum(mu[k] * mu[n + 1 - k] for k in range(2, n)) / 2)
    ratio = [mp.mpf(1)]
    for n in range(1, terms + 1):
        ratio.append(-sum(mu[k + 1] * ratio[n - k] for k in range(1, n + 1)))
    return ratio[:0:-1]


LGAMMA_ZEROS = [mp.findroot(lambda x: mp.loggamma(x).real, x) for x in (-2.457, -2.7477)]
DIGAMMA_ZERO = mp.findroot(mp.digamma, 1.46)
DIGAMMA_ZERO_IN_FLOAT32 = mp.nint(DIGAMMA_ZERO * 2**23) / 2**23

FLOAT32 = {
    "erfcx": Fit(erfcx_over_r, 0, 8 / 3, 8),
    "ndtri_middle": Fit(lambda log: quantile_ratio(-log * mp.ln2), -5.02, 0, 5),
    "ndtri_tail": Fit(lambda r: quantile(mp.ln2 / r**2) * r, 0.081, 0.378, 5),
    "stirling": Fit(lambda r: stirling(r) + (mp.log(2 * mp.pi) - 1) / 2, 0, 1, 7),
    "lgamma_positive_zeros": Fit(without_zeros(1, 2), 0.875, 2.125, 7, 1.5),
    "lgamma_negative_zeros": Fit(without_zeros(*LGAMMA_ZEROS), -2.765, -2.435, 7, -2.5),
    "sine": Fit(lambda square: mp.sincpi(mp.sqrt(square)), 0, 0.25, 5),
    "digamma": Fit(digamma_rest, 0, 1, 7),
    "digamma_zero": Fit(lambda x: mp.digamma(x) / (x - DIGAMMA_ZERO), 1.43, 1.493, 3, DIGAMMA_ZERO),
    "digamma_slope": Fit(digamma_slope, 0, 1, 6),
    "trigamma": Fit(trigamma_rest, 0, 1, 5),
    "cotangent": Fit(cotangent_rest, 0, 0.25, 6),
}
FLOAT64 = {
    "ndtri_middle": Fit(quantile_ratio, 0, 6.25, 25, 3.125),
    "ndtri_tail": Fit(lambda v: quantile(v**-4) * v**2, 0.191, 0.603, 22, 0.40625),
    "digamma": Fit(digamma_rest, 0, 1, 25, 0.5),
    "trigamma": Fit(trigamma_rest, 0, 1, 28, 0.5),
    "cotangent": Fit(cotangent_rest, 0, 0.25, 15),
    "inverse_stirling": Fit(lambda r: mp.exp(-stirling(r)) / mp.sqrt(2 * mp.pi), 0, 1, 23, 0.5),
    "inverse_gamma": Fit(lambda a: (mp.rgamma(1 + a) - 1) / a, 0, 1, 16, 0.5),
    "atanh": Fit(lambda square: 2 * (mp.atanh(square**0.5) / square**0.5 - 1) / square, 0, 1 / 9, 11),
}


def show(name: str, coefficients: list[Any], digits: int, error: float = 0) -> None:
    numbers = ", ".join(repr(float(f"{float(c):.{digits}g}")) for c in coefficients)
    print(f"{name} {error:.1e}: {numbers}")


def main() -> None:
    for kind, fits, digits in (("float32", FLOAT32, 9), ("float64", FLOAT64, 17)):
        for name, fit in fits.items():
            function = cache(lambda x, fit=fit: fit.function(x + fit.centre))
            # Most of the functions are 0 / 0 at an end.
            low, high = mp.mpf(fit.low) - fit.centre + 1e-12, mp.mpf(fit.high) - fit.centre - 1e-12
            coefficients = mp.chebyfit(function, [low, high], fit.terms)
            points = mp.linspace(low, high, 101)
            error = max(abs(mp.polyval(coefficients, x) / function(x) - 1) for x in points)
            show(f"{kind}_{name}", coefficients, digits, float(error))
    show("temme", temme(24), 17)
    show("bernoulli", [mp.bernoulli(2 * k) / mp.factorial(2 * k) for k in range(12, 0, -1)], 17)
    show("zeros", [*(zero + 2.5 for zero in LGAMMA_ZEROS), DIGAMMA_ZERO - DIGAMMA_ZERO_IN_FLOAT32], 9)
    show("digamma_factors", [1 / (1 + DIGAMMA_ZERO), 1 / DIGAMMA_ZERO], 9)


if __name__ == "__main__":
    main()

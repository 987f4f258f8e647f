"""Fits the polynomials behind Bessel's and Airy's functions.

python tools/fit_bessel.py > gemsgen/runtime/special/bessel_fits.py
"""

import struct
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import mpmath as mp

Real = Any  # mpmath has no types
NODES = 96
HEADER = '''"""Polynomials for Bessel's and Airy's functions. Written by tools/fit_bessel.py: do not edit."""

from __future__ import annotations

from ..lang import tl, triton
from . import series

# fmt: off'''


@dataclass(frozen=True)
class Fit:
    name: str
    doc: str
    function: Callable[[Real], Real]
    low: float
    high: float
    centre: float = 0  # the polynomial is in t - centre, where powers of t itself would cancel
    # If given, the error is absolute and multiplied by this, which suits a term that decides where a zero is.
    # Otherwise the error is relative.
    weight: Callable[[Real], Real] | None = None


def approximations(fit: Fit) -> Iterator[tuple[Real, list[Real]]]:
    """The error and coefficients at each degree: least squares on Chebyshev's nodes, by Gram and Schmidt."""
    nodes = [
        fit.low + (fit.high - fit.low) * mp.cospi((i + 0.5) / mp.mpf(2 * NODES)) ** 2 for i in range(NODES)
    ]
    values = [fit.function(t) for t in nodes]
    weights = [fit.weight(t) if fit.weight else 1 / v for t, v in zip(nodes, values, strict=True)]

    def without(row: list[Real], other: list[Real]) -> list[Real]:
        share = mp.fdot(row[:NODES], other[:NODES]) / mp.fdot(other[:NODES], other[:NODES])
        return [a - share * b for a, b in zip(row, other, strict=True)]

    # A row is a polynomial's weighted values, followed by its coefficients.
    rest = [w * v for w, v in zip(weights, values, strict=True)] + [0] * NODES
    basis: list[list[Real]] = []
    for degree in range(NODES // 2):
        row = [w * (t - fit.centre) ** degree for w, t in zip(weights, nodes, strict=True)]
        row += [int(power == degree) for power in range(NODES)]
        for other in basis:
            row = without(row, other)
        basis.append(row)
        rest = without(rest, row)
        yield max(map(abs, rest[:NODES])), [-c for c in rest[NODES + degree : NODES - 1 : -1]]


def source(fit: Fit) -> str:
    lines = ["@triton.jit", f"def {fit.name}(t: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:"]
    variable = f"t {'-' if fit.centre > 0 else '+'} {abs(fit.centre)}" if fit.centre else "t"
    lines += [f'    """{fit.doc}"""', "    return series.polynomial(", f"        {variable}, DTYPE,"]
    found = approximations(fit)
    for grade, bits in enumerate((25, 32, 57) if fit.weight else (16, 28, 56)):
        exact = next(coefficients for error, coefficients in found if error < 2.0**-bits)
        texts = [
            f"{struct.unpack('f', struct.pack('f', c))[0]:.9g}" if grade == 0 else repr(float(c))
            for c in exact
        ]
        lines += textwrap.wrap(
            f"({', '.join(texts)}),",
            110,
            initial_indent=" " * 8,
            subsequent_indent=" " * 9,
            break_on_hyphens=False,
        )
    return "\n".join([*lines, "    )"])


def near(function: Callable[[int, Real], Real], n: int, t: Real) -> Real:
    return function(n, mp.sqrt(t)) / mp.sqrt(t) ** n


def k_rest(n: int, x: Real) -> Real:
    return mp.besselk(n, x) - n / x + (-1) ** n * mp.log(x) * mp.besseli(n, x)


def y_log(n: int, x: Real) -> Real:
    return 2 / mp.pi * mp.besselj(n, x)


def y_rest(n: int, x: Real) -> Real:
    return mp.bessely(n, x) + 2 * n / (mp.pi * x) - mp.log(x) * y_log(n, x)


def i_far(n: int, t: Real) -> Real:
    return mp.besseli(n, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t)


def k_far(n: int, t: Real) -> Real:
    return mp.besselk(n, t**-2) * mp.exp(t**-2) / t


def hankel(n: int, t: Real) -> Real:
    """DLMF 10.18.4, without the leading terms of the modulus and phase."""
    return mp.hankel1(n, 1 / t) * mp.expj((2 * n + 1) * mp.pi / 4 - 1 / t) / mp.sqrt(t)


def airy(t: Real) -> Real:
    """DLMF 9.8.1 and 9.8.2, without the leading terms of the modulus and phase."""
    x = t ** (mp.mpf(-2) / 3)
    return mp.mpc(mp.airybi(-x), mp.airyai(-x)) * mp.expj(-2 / (3 * t) - mp.pi / 4) * mp.root(x, 4)


def airy_decay(t: Real) -> Real:
    return mp.airyai(t**-2) * mp.exp(2 / (3 * t**3)) / mp.sqrt(t)


def polar(name: str, of: str, function: Callable[[Real], Real], high: float, centre: float) -> Iterator[Fit]:
    yield Fit(f"{name}_modulus", f"Of {of}.", lambda t: abs(function(t)), 0, high, centre)
    yield Fit(f"{name}_phase", f"Of {of}, over t.", lambda t: mp.arg(function(t)) / t, 0, high, centre, abs)


def fits() -> Iterator[Fit]:
    for n, over in enumerate(("", " / x")):
        square = f"{over}, for t = x**2 up to"
        yield Fit(f"i{n}_near", f"I{n}(x){square} 64.", partial(near, mp.besseli, n), 0, 64)
        yield Fit(
            f"i{n}_far",
            f"I{n}(x) exp(-x) sqrt(x), for t = 1 / x up to 1/8.",
            partial(i_far, n),
            0,
            1 / 8,
            1 / 16,
        )
        yield Fit(f"k{n}_log", f"I{n}(x){square} 1.", partial(near, mp.besseli, n), 0, 1)
        yield Fit(f"k{n}_rest", f"K{n}(x) less its singular terms{square} 1.", partial(near, k_rest, n), 0, 1)
        yield Fit(
            f"k{n}_far", f"K{n}(x) exp(x) sqrt(x), for t = x**-0.5 up to 1.", partial(k_far, n), 0, 1, 0.5
        )
        yield Fit(f"j{n}_near", f"J{n}(x){square} 4.", partial(near, mp.besselj, n), 0, 4)
        yield Fit(
            f"y{n}_log", f"2 / pi J{n}(x){square} 4.", partial(near, y_log, n), 0, 4, weight=lambda _: 1
        )
        doc = f"Y{n}(x) less its singular terms{square} 4."
        yield Fit(f"y{n}_rest", doc, partial(near, y_rest, n), 0, 4, weight=lambda _: 2)
        doc = f"(J{n} + i Y{n})(x) sqrt(x) exp(-i (x - {2 * n + 1} pi / 4)) at t = 1 / x up to 1/2"
        yield from polar(f"hankel{n}", doc, partial(hankel, n), 0.5, 0.25)
    yield Fit("airy_near", "Ai(t), from -2 to 1.", mp.airyai, -2, 1, -0.25)
    yield Fit("airy_decay", "Ai(x) exp(zeta) x**0.25, for t = x**-0.5 up to 1.", airy_decay, 0, 1, 0.5)
    doc = "(Bi + i Ai)(-x) x**0.25 exp(-i (zeta + pi / 4)) at t = x**-1.5 up to 0.354"
    yield from polar("airy", doc, airy, 0.354, 0.1875)
    yield Fit("sinc", "sin(x) / x, for t = x**2 up to 3.25.", lambda t: mp.sinc(mp.sqrt(t)), 0, 3.25)


if __name__ == "__main__":
    with mp.workdps(80):
        print(HEADER, *map(source, fits()), sep="\n\n\n")

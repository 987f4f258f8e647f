"""The true values of special functions, from mpmath, for elements on which a kernel and eager disagree."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mpmath as mp
import torch

from ..package.manifest import Entry

MOST_ELEMENTS = 400  # the most that are looked up for one result, as each takes up to a millisecond
_BITS = 160


def _recurrence(first: Callable[[Any], Any], step: Callable[..., Any], x: Any, degree: Any) -> Any:
    """Evaluates a polynomial by its recurrence. `step` takes x, k, and the values at degrees k and k - 1."""
    before, last = mp.mpf(1), first(x)
    for k in range(1, int(degree)):
        before, last = last, step(x, k, last, before)
    return 0 if int(degree) < 0 else last if int(degree) else 1


def _chebyshev(slope: int, start: int, shifted: bool, x: Any, degree: Any) -> Any:
    x = 2 * x - 1 if shifted else x
    return _recurrence(lambda x: slope * x + start, lambda x, _, p, q: 2 * x * p - q, x, degree)


def _multivariate(x: Any, p: int) -> Any:
    return p * (p - 1) * mp.log(mp.pi) / 4 + sum(mp.loggamma(x - mp.mpf(j) / 2).real for j in range(int(p)))


def _ndtri(p: Any) -> Any:
    tail = min(p, 1 - p)
    root = mp.findroot(lambda x: mp.log(mp.ncdf(x) / tail), -mp.sqrt(-2 * mp.log(2 * tail)))
    return root if p < 0.5 else -root


def _incomplete_gamma(upper: bool, a: Any, x: Any) -> Any:
    try:
        return mp.gammainc(a, *((x, mp.inf) if upper else (0, x)), regularized=True)
    except (ValueError, mp.libmp.NoConvergence):  # near the peak of a large `a`
        if a < 1e4 or x <= 0:
            raise
    log_gamma, step = mp.loggamma(a), mp.sqrt(a) * (1 if x > a else -1)
    ends = [x + step * k for k in (0, 1, 4, 16)]
    tail = abs(mp.quad(lambda t: mp.exp((a - 1) * mp.log(t) - t - log_gamma), ends))
    return tail if upper == (x > a) else 1 - tail


def _zeta(s: Any, q: Any) -> Any:
    # mpmath's error is absolute for a large `s`, and the result can be as small as a float64 gets.
    with mp.workprec(_BITS + 1100):
        return mp.zeta(s, q)


# The keys are the last part of a reference's dotted name. Each function takes the op's arguments in order.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "airy_ai": mp.airyai,
    "digamma": mp.digamma,
    "erfcx": lambda x: mp.exp(x * x) * mp.erfc(x),
    "igamma": partial(_incomplete_gamma, False),
    "igammac": partial(_incomplete_gamma, True),
    "lgamma": lambda x: mp.loggamma(x).real,
    "log_ndtr": lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
    "mvlgamma": _multivariate,
    "ndtr": mp.ncdf,
    "ndtri": _ndtri,
    "polygamma": lambda n, x: (-1) ** (n + 1) * mp.factorial(n) * _zeta(n + 1, x) if n else mp.digamma(x),
    "sinc": mp.sincpi,
    "spherical_bessel_j0": mp.sinc,
    "zeta": _zeta,
    "hermite_polynomial_h": partial(_recurrence, lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": partial(_recurrence, lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": partial(
        _recurrence, lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
    ),
    "legendre_polynomial_p": partial(
        _recurrence, lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}
for _order in (0, 1):
    _i, _k = partial(mp.besseli, _order), partial(mp.besselk, _order)
    _FUNCTIONS |= {
        f"bessel_j{_order}": partial(mp.besselj, _order),
        f"bessel_y{_order}": partial(mp.bessely, _order),
        f"i{_order}": _i,
        f"i{_order}e": lambda x, i=_i: i(x) * mp.exp(-abs(x)),
        f"modified_bessel_i{_order}": _i,
        f"modified_bessel_k{_order}": _k,
        f"scaled_modified_bessel_k{_order}": lambda x, k=_k: k(x) * mp.exp(x),
    }
for _kind, _first in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    _FUNCTIONS[f"chebyshev_polynomial_{_kind}"] = partial(_chebyshev, *_first, False)
    _FUNCTIONS[f"shifted_chebyshev_polynomial_{_kind}"] = partial(_chebyshev, *_first, True)


def function(name: str) -> Callable[..., Any] | None:
    """Returns the mpmath version of a function such as "torch.special.erfcx", or None."""
    return _FUNCTIONS.get(name.rpartition(".")[2]) if name.startswith("torch.") else None


def is_known(op: Entry, gradient: bool = False) -> bool:
    """Whether mpmath can give the op's values. A gradient needs a sole tensor, so that it holds no sum."""
    tensors = sum(parameter.can_be_tensor for parameter in op.parameters)
    return function(op.reference) is not None and (tensors == 1 or not gradient)


def value(name: str, *arguments: float, by: int | None = None) -> float:
    """Returns the true value as a float64, or NaN if it is not real. `by` picks a partial derivative."""
    evaluate = function(name)
    assert evaluate is not None
    if not all(map(math.isfinite, arguments)):
        return math.nan
    try:
        with mp.workprec(_BITS):
            exact = [a if type(a) is int else mp.mpf(a) for a in arguments]
            result = evaluate(*exact)  # raises at a pole, which a difference would step over
            if by is not None:
                result = mp.diff(lambda x: evaluate(*exact[:by], x, *exact[by + 1 :]), exact[by])
            return float(result)
    except (ArithmeticError, TypeError, ValueError, mp.libmp.NoConvergence):
        return math.nan


def at(
    op: Entry, arguments: Mapping[str, Any], disputed: torch.Tensor, got: torch.Tensor, eager: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Looks up the disputed elements, and returns a mask of the elements taken and their float64 values.

    If there are too many, it takes the elements where `got` and `eager` differ most, and as many spread over
    the rest.
    """
    places = disputed.flatten().nonzero()[:, 0].cpu()
    if len(places) > MOST_ELEMENTS:
        gaps = (got.double() / eager.double() - 1).abs().nan_to_num(math.inf).flatten().cpu()[places]
        places, half = places[gaps.argsort(descending=True)], MOST_ELEMENTS // 2
        places = places[torch.cat([torch.arange(half), torch.linspace(half, len(places) - 1, half).long()])]
    columns = [
        v.detach().cpu().expand(got.shape).flatten()[places].double().tolist()
        if torch.is_tensor(v)
        else [v] * len(places)
        for v in (arguments[parameter.name] for parameter in op.parameters)
    ]
    true = torch.full((got.numel(),), math.nan, dtype=torch.float64)
    grad = arguments.get("grad 0")
    by = None if grad is None else [parameter.can_be_tensor for parameter in op.parameters].index(True)
    true[places] = true.new_tensor([value(op.reference, *row, by=by) for row in zip(*columns, strict=True)])
    if grad is not None:
        true *= grad.cpu().flatten()
    asked = torch.zeros(got.numel(), dtype=torch.bool).index_fill(0, places, True)
    return asked.view(got.shape).to(got.device), true.view(got.shape).to(got.device)

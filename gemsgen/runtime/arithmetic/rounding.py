"""Rounding to whole numbers, and the divisions and remainders that round their quotient."""

from __future__ import annotations

from ..lang import libdevice, tl, triton
from . import functions as fn


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return libdevice.floor(x) if x.dtype.is_floating() else x


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return libdevice.ceil(x) if x.dtype.is_floating() else x


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return libdevice.trunc(x) if x.dtype.is_floating() else x


@triton.jit
def round_half_even(x: tl.tensor) -> tl.tensor:
    return libdevice.nearbyint(x) if x.dtype.is_floating() else x


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `a`. Triton's float `%` is inexact for large quotients."""
    a, b = fn.alike(a, b)
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % b


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `b`."""
    a, b = fn.alike(a, b)
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = fn.alike(a, b)
    return libdevice.trunc(fn.div(a, b)) if a.dtype.is_floating() else a // b


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's `//`. For floats `floor(a / b)` is wrong where the quotient rounds up to a whole."""
    a, b = fn.alike(a, b)
    rest = fmod(a, b)
    borrow = ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    if a.dtype.is_floating():
        near = fn.div(a - rest, b) - borrow
        whole = libdevice.floor(near)
        whole = tl.where(near - whole > 0.5, whole + 1, whole)
        plain = fn.div(a, b)
        return tl.where(b == 0, plain, tl.where(near == 0, libdevice.copysign(near, plain), whole))
    else:
        return a // b - borrow

"""How a reduction combines its terms. A kernel gets one of `COMBINERS` as a constant."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..arithmetic import functions as fn, hardware
from ..lang import libdevice, tl, triton


class Combiner(NamedTuple):
    PAIR: Any  # the function that combines two terms
    IDENTITY: Any  # the float that changes no result
    INTEGER_IDENTITY: Any  # the same in int64, in which all integers and bools are combined
    EXPONENTIATES: Any = False  # a term is the exponential of the body's value, which is not above 0
    CHECKS: Any = False  # the result is an index, and the kernel stops if that is negative


@triton.jit
def identity(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr, combiner: Combiner) -> tl.tensor:
    return tl.full(
        [ROWS, COLUMNS], combiner.IDENTITY if DTYPE.is_floating() else combiner.INTEGER_IDENTITY, DTYPE
    )


@triton.jit
def terms_of(value: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, combiner: Combiner) -> tl.tensor:
    """The terms that a body's value stands for, with the identity wherever the tile has no element."""
    value = value.to(DTYPE)
    if combiner.EXPONENTIATES:
        value = small_exp(value)
    if combiner.CHECKS:
        check_index(value, mask)
    return tl.where(mask, value, identity(1, 1, DTYPE, combiner))


@triton.jit
def check_index(index: tl.tensor, mask: tl.tensor) -> None:
    tl.device_assert((index >= 0) | ~mask, "an index of one_hot or gather is out of range")


@triton.jit
def along(
    terms: tl.tensor, AXIS: tl.constexpr, PAIR: tl.constexpr, keep_dims: tl.constexpr = True
) -> tl.tensor:
    """Reduces a tile along one axis."""
    if terms.shape[AXIS] == 1 and keep_dims:
        return terms
    elif PAIR == fn.maximum:  # `tl.reduce` has to be given a function by its name
        return tl.reduce(terms, AXIS, fn.maximum, keep_dims)
    elif PAIR == fn.minimum:
        return tl.reduce(terms, AXIS, fn.minimum, keep_dims)
    elif PAIR == _multiply:
        return tl.reduce(terms, AXIS, _multiply, keep_dims)
    elif PAIR == _add_exponentials:
        return tl.reduce(terms, AXIS, _add_exponentials, keep_dims)
    else:
        return tl.reduce(terms, AXIS, add, keep_dims)


@triton.jit
def running(terms: tl.tensor, PAIR: tl.constexpr, REVERSED: tl.constexpr) -> tl.tensor:
    """Scans a tile along its rows."""
    if terms.shape[1] == 1:
        return terms
    elif PAIR == fn.maximum:
        return tl.associative_scan(terms, 1, fn.maximum, REVERSED)
    elif PAIR == fn.minimum:
        return tl.associative_scan(terms, 1, fn.minimum, REVERSED)
    elif PAIR == _multiply:
        return tl.associative_scan(terms, 1, _multiply, REVERSED)
    elif PAIR == _add_exponentials:
        return tl.associative_scan(terms, 1, _add_exponentials, REVERSED)
    else:
        return tl.associative_scan(terms, 1, add, REVERSED)


@triton.jit
def small_exp(x: tl.tensor) -> tl.tensor:
    """exp(x) for a term of a sum, where x is not above 0.

    The hardware's error grows with -x, but the term shrinks faster, so the sum loses nothing by it.
    """
    return hardware.exp2(x * 1.4426950408889634) if x.dtype.is_fp32() else libdevice.exp(x)


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _add_exponentials(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`logaddexp`. Two equal infinities have no difference."""
    return fn.maximum(a, b) + libdevice.log1p(libdevice.exp(tl.where(a == b, 0, 0 - tl.abs(a - b))))


COMBINERS = {
    "sum": Combiner(add, 0.0, 0),
    "prod": Combiner(_multiply, 1.0, 1),
    "amax": Combiner(fn.maximum, -math.inf, -(2**63)),
    "amin": Combiner(fn.minimum, math.inf, 2**63 - 1),
    "sum_exp": Combiner(add, 0.0, 0, EXPONENTIATES=True),
    "stored": Combiner(add, 0.0, 0),  # it has no terms to combine: a later piece replaces an earlier one
    "checked": Combiner(add, 0.0, 0, CHECKS=True),  # it has one term for each element
}
COMBINERS |= {f"cum{name.removeprefix('a')}": COMBINERS[name] for name in ("sum", "prod", "amax", "amin")}
COMBINERS |= {"logcumsumexp": Combiner(_add_exponentials, -math.inf, 0), "topk": COMBINERS["stored"]}

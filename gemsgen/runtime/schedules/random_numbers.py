"""Random numbers as an input of a kernel.

Each call draws one key. An element's number follows from that key and the element's position, so a view of
random numbers is indexed as a view of a tensor is, and the backward kernel draws the same numbers again.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ..arithmetic import philox
from ..lang import python_function, tl, triton
from ..shapes import meta, subdimensions
from ..shapes.meta import Meta
from ..shapes.origins import Noise
from ..shapes.unknown import Unknown
from .access import At, Operand, looked_up, offsets_of


def draw_key(*arguments: Any) -> torch.Tensor:
    """Draws a call's key, a 0-dim int64 tensor, from torch's generator for the device of the arguments."""
    for value in arguments:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return torch.randint(-(2**63), 2**63 - 1, (), device=value.device)
    return torch.randint(-(2**63), 2**63 - 1, (), device="cpu")


def has_tensor(*numbers: Any) -> bool:
    return any([isinstance(each, torch.Tensor) for each in numbers])


@triton.jit
def rand(operand: Operand, at: At, index: tl.tuple = 0) -> tl.tensor:
    """`load` for uniform random numbers in [0, 1). The operand's data is the key."""
    if len(operand) == 0:
        return tl.full([], 0, tl.float32)
    elif operand.stream == 0:  # no output of this launch depends on the numbers, so it is given no key
        return tl.full([], 0, operand.dtype)
    else:
        key = tl.load(operand.data) if operand.data.dtype.is_ptr() else operand.data
        jump = looked_up(operand, at, index, at.checks)[0]
        place = tl.full([1, 1], 0, tl.int32) + offsets_of(operand, at) + jump
        if isinstance(operand.start, tl.tensor):
            place = place.to(tl.int64) + operand.start
        IN_FOURS: tl.constexpr = (
            operand.column_align >= 4 and place.shape[1] >= 4 and len(operand.lookups) == 0
        )
        return philox.uniform(key, place, operand.stream, IN_FOURS).to(operand.dtype)


def rand_in_torch(
    operand: tuple[torch.Tensor, Meta, torch.dtype] | None, at: None, index: tuple[torch.Tensor, ...] = ()
) -> torch.Tensor | None:
    """`rand` for the eager fallback. Its operand is the key, the numbers' `Meta` and a dtype."""
    if operand is None:
        return None
    key, source, dtype = operand
    assert isinstance(source.origin, Noise)
    places = subdimensions.offsets(source)
    if index:
        from ..arithmetic import picking

        places = picking.taken(places, source.selection.picked, index)
    return philox.uniform_in_torch(key, places, source.origin.stream).to(dtype)


# Random integers. One of `count` values is the whole part of `count` times a random fraction. That fraction
# is written in base 2**24, and each of its digits is a uniform number.


@triton.jit
def carry(digit: tl.tensor, count: tl.tensor, carried: tl.tensor) -> tl.tensor:
    """`(digit * count + carried) >> 24` without an overflow, which is one step of a long multiplication.

    All are int64, but their bits are read as unsigned.
    """
    lower = (digit * (count & 0xFFFFFF) + (carried & 0xFFFFFF)) >> 24
    return digit * (count >> 24 & 0xFFFFFFFFFF) + (carried >> 24 & 0xFFFFFFFFFF) + lower


carry_in_torch = python_function(carry)


def digit_count(low: int, high: int) -> int:
    """How many digits it takes for the chances of any two integers to be equal to one part in 2**32.

    A power of two divides the fractions evenly, so it needs no bits to spare. More digits than are needed
    give the same integer, except for that one chance in 2**32.
    """
    count: Any = high - low
    if type(count) is Unknown:
        return 4
    bits = (count - 1).bit_length() + (32 if count & (count - 1) else 0)
    return int((bits + 23) // 24)


def first_held(low: int, dtype: torch.dtype) -> int:
    """The least integer from `low` on that a float dtype can hold."""
    lost = _lost_bits(low, dtype)
    return (low + lost) & ~lost


def last_held(high: int, dtype: torch.dtype) -> int:
    """The greatest integer below `high` that a float dtype can hold."""
    return (high - 1) & ~_lost_bits(high - 1, dtype)


def _lost_bits(number: int, dtype: torch.dtype) -> int:
    """A mask of the low bits that `dtype` has no room for. It has no `if`, so it suits an `Unknown` too."""
    precision = 1 - int(math.log2(torch.finfo(dtype).eps))
    mask = (number ^ (number >> 63)) >> precision
    for shift in (1, 2, 4, 8, 16, 32):
        mask = mask | (mask >> shift)
    return mask


def check_bounds(low: Any, high: Any, dtype: torch.dtype) -> None:
    """Raises where `torch.randint_like` does."""
    for name, bound in (("low", low), ("high", high)):
        if not isinstance(bound, int) or isinstance(bound, bool):
            raise TypeError(f"the bound '{name}' of randint_like must be int, not {bound.__class__.__name__}")
        if type(bound) is not Unknown and not -(2**63) <= bound < 2**63:
            raise ValueError(f"the bound '{name}' of randint_like is too big for a 64-bit integer")
    if dtype.is_complex or dtype in meta.FLOAT8S:
        raise NotImplementedError(f"randint_like is not implemented for {dtype}")
    if low >= high:
        raise RuntimeError(f"randint_like expects low to be less than high, but got low={low} >= high={high}")
    least, greatest = _limits(dtype)
    if low < least or high - 1 > greatest:
        raise RuntimeError(
            f"randint_like from {low} to below {high} is out of bounds for {dtype},"
            f" which holds the integers from {least} to {greatest}"
        )
    is_known = Unknown not in (type(low), type(high))
    if is_known and dtype.is_floating_point and first_held(low, dtype) >= high:
        raise RuntimeError(f"randint_like finds no integer from {low} to below {high} that {dtype} can hold")


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    """The least and the greatest int64 that are within the range of `dtype`."""
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return max(int(info.min), -(2**63)), min(int(info.max), 2**63 - 1)

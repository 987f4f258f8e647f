"""Casts between dtypes that round as torch's do, and `Tensor.view(dtype)`."""

from __future__ import annotations

from ..lang import tl, triton
from . import float8

E8M0 = float8.E8M0  # a body finds it here, as it does not import `float8`


@triton.jit
def cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)` by torch's route: to halves through float32, to small integers through int64."""
    if x.dtype == DTYPE:
        return x
    elif x.dtype.is_fp8():
        return _cast(x.to(tl.float32), DTYPE)
    else:
        return _cast(x, DTYPE)


@triton.jit
def _cast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == float8.E8M0:
        return float8.from_e8m0(float8.to_e8m0(x.to(tl.float32)))
    elif DTYPE.is_fp8():
        return float8.narrowed(x.to(tl.float32), DTYPE)
    elif DTYPE.is_fp16() or DTYPE.is_bf16():
        return x.to(tl.float32).to(DTYPE)
    elif x.dtype.is_floating() and DTYPE.is_uint8():
        return x.to(tl.float32 if x.dtype.is_bf16() else x.dtype).to(tl.int64).to(DTYPE)
    elif x.dtype.is_floating() and (DTYPE.is_int8() or DTYPE.is_int16()):
        return x.to(tl.float32 if x.dtype.is_bf16() else x.dtype).to(tl.int32).to(DTYPE)
    else:
        return x.to(DTYPE)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A cast that is written in the formula. A narrow float is widened to float32 again afterwards."""
    return _widened(cast(x, DTYPE))


@triton.jit
def view(x: tl.tensor, OWN: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits that `x` has in its OWN dtype, read as DTYPE."""
    if OWN != float8.E8M0 and OWN.is_fp8():
        x = float8.bits(x.to(tl.float32), OWN)
    else:
        x = to_memory(x, OWN)
    if x.dtype.is_bool():
        x = x.to(tl.uint8)
    if DTYPE == float8.E8M0:
        return float8.from_e8m0(x.to(tl.uint8, bitcast=True))
    elif DTYPE.is_bool():
        return x.to(tl.uint8, bitcast=True) != 0
    else:
        return _widened(x.to(DTYPE, bitcast=True))


@triton.jit
def to_memory(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What is written for `x` to a tensor of DTYPE."""
    return float8.to_e8m0(x.to(tl.float32)) if DTYPE == float8.E8M0 else cast(x, DTYPE)


@triton.jit
def from_memory(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The value of what was read from a tensor of DTYPE.

    A float8 becomes a float32, as Triton converts it to few other dtypes.
    """
    if DTYPE == float8.E8M0:
        return float8.from_e8m0(x)
    else:
        return x.to(tl.float32) if DTYPE.is_fp8() else x


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32 else x

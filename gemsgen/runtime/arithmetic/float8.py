"""Rounds to float8 as torch does, also on overflow, where the GPU's instruction saturates instead.

Nothing here does arithmetic on the bytes that the instruction gives: the assembler in Triton 3.6 can
move such a step ahead of the conversion. Bits are taken from a float16 of the same value instead.

A float8_e8m0fnu is the exponent of a float32 alone. Triton has no such type, so it is converted by integer
arithmetic, which also keeps its smallest value, a subnormal, from being flushed to zero.
"""

from __future__ import annotations

import math

import torch

from .. import torch_private
from ..lang import tl, triton

# Stands for float8_e8m0fnu wherever a kernel takes a dtype. No Triton tensor has it: a kernel holds such a
# value as a float32, and reads and writes it as a uint8. The number means nothing, but Triton 3.6 cannot have
# a string in a tuple.
E8M0 = 0xE8


def _e4m3_saturates() -> bool:
    """Whether torch saturates on overflow to e4m3. Older versions give NaN instead."""
    with torch_private.unobserved():
        return not math.isnan(torch.full((), 1e3, device="cpu").to(torch.float8_e4m3fn).item())


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds a float32 to the float8 DTYPE."""
    if DTYPE.is_fp8e5():
        half = tl.where(tl.abs(x) >= 61440, (x * 2).to(tl.float16), x.to(DTYPE).to(tl.float16))
        return (half.to(tl.uint16, bitcast=True) >> 8).to(tl.uint8).to(DTYPE, bitcast=True)
    else:
        return _to_e4m3(x)


@triton.jit
def bits(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits of `narrowed(x, DTYPE)`, as a uint8."""
    if DTYPE.is_fp8e5():
        return narrowed(x, DTYPE).to(tl.uint8, bitcast=True)
    else:
        half = (_to_e4m3(x).to(tl.float32) * 0.00390625).to(tl.float16).to(tl.uint16, bitcast=True)
        return ((half >> 8 & 0x80) | tl.minimum(half >> 7 & 0xFF, 0x7F)).to(tl.uint8)


@triton.jit
def to_e8m0(x: tl.tensor) -> tl.tensor:
    """The byte of the float8_e8m0fnu that a float32 rounds to. As in torch, the sign is ignored."""
    size = x.to(tl.uint32, bitcast=True) & 0x7FFFFFFF
    # A tie rounds up. The exception is 2**-127, which has the bits of a tie but is the value of byte 0.
    nearest = tl.where(size == 0x400000, 0, (size + 0x400000) >> 23)
    return tl.minimum(nearest, 255).to(tl.uint8)


@triton.jit
def from_e8m0(byte: tl.tensor) -> tl.tensor:
    """The float32 that a float8_e8m0fnu stands for. Byte 0 is 2**-127 and not 0, and byte 255 is NaN."""
    exponent = byte.to(tl.int32)
    mantissa = tl.where((exponent == 0) | (exponent == 255), 0x400000, 0)
    return (exponent << 23 | mantissa).to(tl.float32, bitcast=True)


if _e4m3_saturates():

    @triton.jit
    def _to_e4m3(x: tl.tensor) -> tl.tensor:
        return x.to(tl.float8e4nv)

else:

    @triton.jit
    def _to_e4m3(x: tl.tensor) -> tl.tensor:
        return tl.where(tl.abs(x) > 464, float("nan"), x).to(tl.float8e4nv)

"""Rounds to float8 as torch does, also on overflow, where the GPU's instruction saturates instead.

Nothing here does arithmetic on the bytes that the instruction gives: the assembler in Triton 3.6 can
move such a step ahead of the conversion. Bits are taken from a float16 of the same value instead.
"""

from __future__ import annotations

import math

import torch

from .. import torch_private
from ..lang import tl, triton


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


if _e4m3_saturates():

    @triton.jit
    def _to_e4m3(x: tl.tensor) -> tl.tensor:
        return x.to(tl.float8e4nv)

else:

    @triton.jit
    def _to_e4m3(x: tl.tensor) -> tl.tensor:
        return tl.where(tl.abs(x) > 464, float("nan"), x).to(tl.float8e4nv)

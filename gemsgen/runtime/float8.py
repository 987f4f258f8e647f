"""Rounds to the 8-bit floats as torch does. The GPU's instruction stops at the largest finite value."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor

import torch

from .lang import tl, triton


def _e4m3_saturates() -> bool:
    """Older versions of torch give NaN instead. Another thread is free of this one's tracers and modes."""
    with ThreadPoolExecutor(1) as pool:
        return not math.isnan(pool.submit(lambda: torch.tensor(1e3).to(torch.float8_e4m3fn).item()).result())


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` is a float32. The next code after the largest value is infinity, or NaN if there is none."""
    if DTYPE.is_fp8e5():
        return _stepped(x.to(DTYPE), tl.abs(x) >= 61440)
    else:
        return _to_e4m3(x)


@triton.jit
def _stepped(value: tl.tensor, overflows: tl.tensor) -> tl.tensor:
    return (value.to(tl.uint8, bitcast=True) + overflows.to(tl.uint8)).to(value.dtype, bitcast=True)


if _e4m3_saturates():

    @triton.jit
    def _to_e4m3(x: tl.tensor) -> tl.tensor:
        return x.to(tl.float8e4nv)

else:

    @triton.jit
    def _to_e4m3(x: tl.tensor) -> tl.tensor:
        return _stepped(x.to(tl.float8e4nv), tl.abs(x) > 464)

"""Random numbers as an input of a kernel.

Each call draws one key. An element's number follows from that key and the element's position, so a view of
random numbers is indexed as a view of a tensor is, and the backward kernel draws the same numbers again.
"""

from __future__ import annotations

from typing import Any

import torch

from ..arithmetic import philox
from ..lang import tl, triton
from ..shapes import subdimensions
from ..shapes.meta import Meta
from .access import At, Operand, offsets_of


def draw_key(*arguments: Any) -> torch.Tensor:
    """Draws a call's key, a 0-dim int64 tensor, from torch's generator for the device of the arguments."""
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


def has_tensor(*numbers: Any) -> bool:
    return any([isinstance(each, torch.Tensor) for each in numbers])


@triton.jit
def rand(operand: Operand, at: At) -> tl.tensor:
    """`load` for uniform random numbers in [0, 1). The operand's data is the key."""
    if len(operand) == 0:
        return tl.full([], 0, tl.float32)
    else:
        key = tl.load(operand.data) if operand.data.dtype.is_ptr() else operand.data
        index = tl.full([1, 1], 0, tl.int32) + offsets_of(operand, at)
        if isinstance(operand.start, tl.tensor):
            index = index.to(tl.int64) + operand.start
        uniform = philox.uniform(
            key, index, operand.stream, operand.column_align >= 4 and index.shape[1] >= 4
        )
        return uniform.to(operand.dtype)


def rand_in_torch(operand: tuple[torch.Tensor, Meta, torch.dtype] | None, at: None) -> torch.Tensor | None:
    """`rand` for the eager fallback. Its operand is the key, the numbers' `Meta` and a dtype."""
    if operand is None:
        return None
    key, source, dtype = operand
    return philox.uniform_in_torch(key, subdimensions.offsets(source), source.stream).to(dtype)

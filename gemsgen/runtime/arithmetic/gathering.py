"""A gather is the maximum of a row in which all but the element at the index are as low as can be."""

from __future__ import annotations

import torch

from ..lang import tl, triton


@triton.jit
def candidates(value: tl.tensor, position: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The terms of that maximum. In a row of `count` floats, an index that is out of range gives NaN."""
    if value.dtype.is_floating():
        is_inside = (index >= 0) & (index < count)
        filler = tl.where(
            is_inside, tl.full([], float("-inf"), value.dtype), tl.full([], float("nan"), value.dtype)
        )
    else:
        filler = tl.full([], value.dtype.get_int_min_value(), value.dtype)
    return tl.where(position == index.to(position.dtype), value, filler)


@triton.jit
def scatter(grad: tl.tensor, position: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The gradient of `candidates`."""
    return tl.where(position == index.to(position.dtype), grad, 0)


def candidates_in_torch(
    value: torch.Tensor, position: torch.Tensor, index: torch.Tensor, count: torch.Tensor
) -> torch.Tensor:
    if value.is_floating_point():
        filler = torch.where((index >= 0) & (index < count), -torch.inf, torch.nan).to(value.dtype)
    else:
        filler = value.new_full((), 0 if value.dtype is torch.bool else torch.iinfo(value.dtype).min)
    return torch.where(position == index, value, filler)


def scatter_in_torch(grad: torch.Tensor, position: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return torch.where(position == index, grad, 0)

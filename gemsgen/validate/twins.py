"""The tensors with which the validator runs a formula. Each tensor is carried twice.

`real` is what eager gives, and decides dtypes and strides. `wide` is computed in at least a given float
dtype. `wide` is rounded only at a cast that the formula spells out, and where `eager_rounding.py` says so.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Twin:
    """One tensor in both of its versions, `real` and `wide`, as the top of this module describes."""

    real: torch.Tensor
    wide: torch.Tensor
    updated: bool = False  # `real` is an argument that the op writes `wide` to


class _Rounded(torch.autograd.Function):
    """Rounds a value to a dtype, but does not round its gradient."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return value.to(dtype).to(value.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grads[0], None


def widen(value: Any, least: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value if value.itemsize >= least.itemsize else value.to(least)
    return value


def rounded_like(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds `value` to the precision of `dtype`. The value keeps its dtype, and an unrounded gradient."""
    result: torch.Tensor = _Rounded.apply(value, dtype)
    return result


def as_tensor(number: Any) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")


def as_twin(value: Any, device: Any = None) -> Twin:
    if isinstance(value, Twin):
        return value
    return Twin(as_tensor(value).to(device), as_tensor(value).to(device))


def real_of(value: Any) -> Any:
    return (
        value.real
        if isinstance(value, Twin)
        else tuple(map(real_of, value))
        if type(value) is tuple
        else value
    )


def wide_of(value: Any) -> Any:
    return (
        value.wide
        if isinstance(value, Twin)
        else tuple(map(wide_of, value))
        if type(value) is tuple
        else value
    )

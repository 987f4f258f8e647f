"""Splits an argument that a formula uses in complex arithmetic, as a kernel can load only real numbers.

Both parts of a complex tensor are views, so nothing is copied, and autograd joins their gradients.
"""

from __future__ import annotations

from typing import Any

import torch

from .op import Mode


def real(value: Any, out: Any = None) -> Any:
    """`out` is given for the argument that a call in place would write to."""
    if out is Mode.IN_PLACE and isinstance(value, torch.Tensor) and value.is_complex():
        raise RuntimeError("the op's result is real, so it cannot be written to a complex argument in place")
    return value.real if isinstance(value, torch.Tensor | complex) else value


def imag(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = torch.int8 if value.dtype is torch.bool else value.dtype  # as a bool cannot be negated
        return value.imag if value.is_complex() else value.new_zeros((), dtype=dtype).expand(value.shape)
    return value.imag if isinstance(value, int | float | complex) else value
